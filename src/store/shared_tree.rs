//! A sequence of items in a B-tree whose nodes are shared between clones.
//!
//! Cloning takes constant time, and a write copies only the nodes on its path. An item is located by its index or, if
//! the items are sorted, by a comparison. A short sequence is a single leaf, which costs no more than a `Vec`.

use std::cmp::Ordering;
use std::ops::{Index, IndexMut, Range};
use std::{iter, mem, slice};

use super::copy_on_write::{CopyOnWrite, Piece};
use super::defrag;

/// A node is split when it reaches this number of items or children.
const MAX_NODE_WIDTH: usize = if cfg!(test) { 8 } else { 64 };
/// The number of items that one step of defragmentation relocates.
const RELOCATED_ITEMS_PER_STEP: usize = 8;

/// An item of a [`SharedTree`]. Copying a leaf clones all its items, so a large item must share its contents.
pub trait TreeItem: Clone + Send + Sync {}

impl<T: Clone + Send + Sync> TreeItem for T {}

/// A sequence with logarithmic access, insertion and removal, and constant-time cloning.
#[derive(Clone)]
pub struct SharedTree<T: TreeItem>(CopyOnWrite<Node<T>>);

/// All leaves are at the same depth. Only the root can be empty.
#[derive(Clone)]
enum Node<T: TreeItem> {
    Leaf(Vec<T>),
    Branch(Box<[Child<T>]>),
}

// SAFETY: a node's own bytes are a pointer and lengths.
unsafe impl<T: TreeItem> Piece for Node<T> {
    fn allocated_bytes(&self) -> usize {
        match self {
            Self::Leaf(items) => items.allocated_bytes(),
            Self::Branch(children) => children.allocated_bytes(),
        }
    }
}

#[derive(Clone)]
struct Child<T: TreeItem> {
    /// The index of the child's first item, plus an offset that all siblings have in common. A length change at either
    /// end of a branch therefore updates at most one child.
    first_position: isize,
    tree: SharedTree<T>,
}

/// `Ok` with the index of an item in its leaf, or `Err` with the index at which a missing item belongs.
type LeafIndex = Result<usize, usize>;

/// Selects the path from the root to one item.
trait Locator<T: TreeItem> {
    fn select_child(&mut self, children: &[Child<T>]) -> usize;
    fn search_leaf(&self, items: &[T]) -> LeafIndex;
}

struct AtIndex(usize);

impl<T: TreeItem> Locator<T> for AtIndex {
    #[inline]
    fn select_child(&mut self, children: &[Child<T>]) -> usize {
        let position = children[0].first_position + self.0 as isize;
        let child_index = children[1..].partition_point(|child| child.first_position <= position);
        self.0 = (position - children[child_index].first_position) as usize;
        child_index
    }

    #[inline]
    fn search_leaf(&self, items: &[T]) -> LeafIndex {
        if self.0 < items.len() { Ok(self.0) } else { Err(items.len()) }
    }
}

/// Holds a function that compares an item with the target. Both ends are tried before a binary search,
/// because most sequences are queues.
struct ByOrder<F>(F);

impl<T: TreeItem, F: Fn(&T) -> Ordering> Locator<T> for ByOrder<F> {
    #[inline]
    fn select_child(&mut self, children: &[Child<T>]) -> usize {
        let starts_by_target = |child: &Child<T>| child.tree.first().is_some_and(|item| self.0(item).is_le());
        match children {
            [.., last] if starts_by_target(last) => children.len() - 1,
            [_, second, middle @ .., _] if starts_by_target(second) => 1 + middle.partition_point(starts_by_target),
            _ => 0,
        }
    }

    #[inline]
    fn search_leaf(&self, items: &[T]) -> LeafIndex {
        match items.last().map_or(Ordering::Less, &self.0) {
            Ordering::Less => Err(items.len()),
            Ordering::Equal => Ok(items.len() - 1),
            Ordering::Greater if self.0(&items[0]).is_eq() => Ok(0),
            Ordering::Greater => items[..items.len() - 1].binary_search_by(&self.0),
        }
    }
}

impl<T: TreeItem> Default for SharedTree<T> {
    fn default() -> Self {
        Self::from_node(Node::Leaf(Vec::new()))
    }
}

/// Access by index.
impl<T: TreeItem> SharedTree<T> {
    #[inline]
    pub fn len(&self) -> usize {
        let mut preceding_count = 0;
        let last_leaf = self.find_leaf(|children| {
            preceding_count += count_preceding_items(children, children.len() - 1);
            children.len() - 1
        });
        preceding_count + last_leaf.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.get_width() == 0
    }

    #[inline]
    pub fn first(&self) -> Option<&T> {
        self.find_leaf(|_| 0).first()
    }

    #[inline]
    pub fn last(&self) -> Option<&T> {
        self.find_leaf(|children| children.len() - 1).last()
    }

    #[inline]
    pub fn first_mut(&mut self) -> Option<&mut T> {
        self.find_leaf_mut(|_| 0).first_mut()
    }

    #[inline]
    pub fn last_mut(&mut self) -> Option<&mut T> {
        self.find_leaf_mut(|children| children.len() - 1).last_mut()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        self.iter_from(index).leaf_items.next()
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.get_leaf_suffix_mut(AtIndex(index)).first_mut()
    }

    /// Inserts `item` at `index`, which must not exceed the length.
    pub fn insert(&mut self, index: usize, item: T) {
        self.edit_leaf(AtIndex(index), |items, (Ok(index) | Err(index))| insert_into_leaf(items, index, item));
    }

    pub fn push(&mut self, item: T) {
        self.insert(self.len(), item);
    }

    pub fn remove(&mut self, index: usize) -> Option<T> {
        self.edit_leaf(AtIndex(index), remove_from_leaf)
    }

    #[inline]
    pub fn iter(&self) -> Iter<'_, T> {
        let first_leaf = self.find_leaf(|_| 0);
        Iter { tree: self, leaf_items: first_leaf.iter(), leaf_end: first_leaf.len() }
    }

    /// Iterates from `index` to the back.
    #[inline]
    pub fn iter_from(&self, index: usize) -> Iter<'_, T> {
        self.seek(AtIndex(index), |(Ok(index) | Err(index))| index)
    }

    /// Iterates backwards over the first `count` items. `count` must not exceed the length.
    pub fn iter_prefix_rev(&self, mut count: usize) -> impl Iterator<Item = &T> + Clone {
        let leaves = iter::from_fn(move || {
            let mut locator = AtIndex(count.checked_sub(1)?);
            let items = self.find_leaf(|children| locator.select_child(children));
            count -= locator.0 + 1;
            Some(&items[..=locator.0])
        });
        leaves.flat_map(|items| items.iter().rev())
    }

    /// Calls `modify` on each item in `range`, which must be in bounds.
    pub fn modify_range(&mut self, mut range: Range<usize>, mut modify: impl FnMut(&mut T)) {
        while !range.is_empty() {
            let items = self.get_leaf_suffix_mut(AtIndex(range.start));
            assert!(!items.is_empty(), "range is out of bounds");
            range.start += items.iter_mut().take(range.len()).map(&mut modify).count();
        }
    }

    /// Implements [`Object::defragment_allocations`](super::Object::defragment_allocations), where `cursor` is an item
    /// index. Skips shared nodes, which relocating would duplicate.
    pub fn relocate_items(&mut self, cursor: u64, mut relocate_item: impl FnMut(&mut T)) -> u64 {
        let end = self.len().min((cursor as usize).saturating_add(RELOCATED_ITEMS_PER_STEP));
        (cursor as usize..end).for_each(|index| self.relocate_path(AtIndex(index), &mut relocate_item));
        if end < self.len() { end as u64 } else { 0 }
    }

    /// Relocates one item, and each node that starts with it.
    fn relocate_path(&mut self, mut locator: AtIndex, relocate_item: &mut impl FnMut(&mut T)) {
        let is_first_item = locator.0 == 0;
        match (!self.0.is_shared()).then(|| self.0.make_mut()) {
            None => {}
            Some(Node::Leaf(items)) => {
                is_first_item.then(|| defrag::relocate_vec(items));
                relocate_item(&mut items[locator.0]);
            }
            Some(Node::Branch(children)) => {
                is_first_item.then(|| defrag::relocate_slice(children));
                let child_index = locator.select_child(children);
                children[child_index].tree.relocate_path(locator, relocate_item);
            }
        }
    }
}

/// Access to sorted items. `compare` returns the order of an item relative to the target.
impl<T: TreeItem> SharedTree<T> {
    #[inline]
    pub fn find(&self, compare: impl Fn(&T) -> Ordering) -> Option<&T> {
        let mut locator = ByOrder(compare);
        let items = self.find_leaf(|children| locator.select_child(children));
        items.get(locator.search_leaf(items).ok()?)
    }

    #[inline]
    pub fn find_mut(&mut self, compare: impl Fn(&T) -> Ordering) -> Option<&mut T> {
        self.get_leaf_suffix_mut(ByOrder(compare)).first_mut()
    }

    /// Inserts `item`, which is the target of `compare`, or replaces an equal item.
    #[inline]
    pub fn insert_sorted(&mut self, item: T, compare: impl Fn(&T) -> Ordering) {
        self.edit_leaf(ByOrder(compare), |items, leaf_index| match leaf_index {
            Ok(index) => items[index] = item,
            Err(index) => insert_into_leaf(items, index, item),
        });
    }

    #[inline]
    pub fn remove_sorted(&mut self, compare: impl Fn(&T) -> Ordering) -> Option<T> {
        self.edit_leaf(ByOrder(compare), remove_from_leaf)
    }

    /// Iterates from the first item that is not less than the target.
    #[inline]
    pub fn iter_from_ceiling(&self, compare: impl Fn(&T) -> Ordering) -> Iter<'_, T> {
        self.seek(ByOrder(compare), |(Ok(index) | Err(index))| index)
    }

    /// Iterates from the last item that is not greater than the target, or from the front if there is none.
    #[inline]
    pub fn iter_from_floor(&self, compare: impl Fn(&T) -> Ordering) -> Iter<'_, T> {
        self.seek(ByOrder(compare), |leaf_index| leaf_index.unwrap_or_else(|index| index.saturating_sub(1)))
    }
}

/// Traversal and rebalancing.
impl<T: TreeItem> SharedTree<T> {
    fn from_node(node: Node<T>) -> Self {
        Self(CopyOnWrite::new(node))
    }

    /// Returns the number of items or children in the root node.
    #[inline]
    fn get_width(&self) -> usize {
        match &*self.0 {
            Node::Leaf(items) => items.len(),
            Node::Branch(children) => children.len(),
        }
    }

    #[inline(always)]
    fn find_leaf(&self, mut select_child: impl FnMut(&[Child<T>]) -> usize) -> &[T] {
        let mut tree = self;
        loop {
            match &*tree.0 {
                Node::Leaf(items) => return items,
                Node::Branch(children) => tree = &children[select_child(children)].tree,
            }
        }
    }

    #[inline(always)]
    fn find_leaf_mut(&mut self, mut select_child: impl FnMut(&[Child<T>]) -> usize) -> &mut [T] {
        let mut tree = self;
        loop {
            match tree.0.make_mut() {
                Node::Leaf(items) => return items,
                Node::Branch(children) => tree = &mut children[select_child(children)].tree,
            }
        }
    }

    /// Returns the located item and those after it in its leaf, or an empty slice if the item is missing.
    #[inline]
    fn get_leaf_suffix_mut(&mut self, mut locator: impl Locator<T>) -> &mut [T] {
        let items = self.find_leaf_mut(|children| locator.select_child(children));
        let start = locator.search_leaf(items).unwrap_or(items.len());
        &mut items[start..]
    }

    #[inline]
    fn seek(&self, mut locator: impl Locator<T>, select_start: impl FnOnce(LeafIndex) -> usize) -> Iter<'_, T> {
        let mut preceding_count = 0;
        let items = self.find_leaf(|children| {
            let child_index = locator.select_child(children);
            preceding_count += count_preceding_items(children, child_index);
            child_index
        });
        let leaf_items = items[select_start(locator.search_leaf(items))..].iter();
        Iter { tree: self, leaf_items, leaf_end: preceding_count + items.len() }
    }

    /// Calls `edit`, which may insert or remove one item, on the located leaf. Then rebalances the tree.
    #[inline]
    fn edit_leaf<R>(&mut self, locator: impl Locator<T>, edit: impl FnOnce(&mut Vec<T>, LeafIndex) -> R) -> R {
        let (result, _) = self.edit_subtree(locator, edit);
        if matches!(&*self.0, Node::Branch(children) if children.len() == 1) || self.get_width() == MAX_NODE_WIDTH {
            self.rebalance_root();
        }
        result
    }

    /// Returns the result of `edit` and the change in length. The caller must rebalance this node.
    fn edit_subtree<R>(
        &mut self,
        mut locator: impl Locator<T>,
        edit: impl FnOnce(&mut Vec<T>, LeafIndex) -> R,
    ) -> (R, isize) {
        let children = match self.0.make_mut() {
            Node::Branch(children) => children,
            Node::Leaf(items) => {
                let (old_len, leaf_index) = (items.len(), locator.search_leaf(items));
                return (edit(items, leaf_index), items.len() as isize - old_len as isize);
            }
        };
        let index = locator.select_child(children);
        let (result, len_delta) = children[index].tree.edit_subtree(locator, edit);
        if index < children.len() / 2 {
            children[..=index].iter_mut().for_each(|child| child.first_position -= len_delta);
        } else {
            children[index + 1..].iter_mut().for_each(|child| child.first_position += len_delta);
        }
        let width = children[index].tree.get_width();
        if width == MAX_NODE_WIDTH || len_delta < 0 && width <= MAX_NODE_WIDTH / 4 {
            rebalance_child(children, index);
        }
        (result, len_delta)
    }

    /// Adds a level above a full root, or removes the levels that have a single child.
    #[cold]
    fn rebalance_root(&mut self) {
        if self.get_width() == MAX_NODE_WIDTH {
            let back = self.split_off(MAX_NODE_WIDTH / 2);
            let back = Child { first_position: self.len() as isize, tree: back };
            *self = Self::from_node(Node::Branch([Child { first_position: 0, tree: mem::take(self) }, back].into()));
        }
        while let Node::Branch(children) = self.0.make_mut()
            && let [only_child] = &mut **children
        {
            *self = mem::take(&mut only_child.tree);
        }
    }

    /// Moves the root's items or children after the first `width` to a new tree.
    fn split_off(&mut self, width: usize) -> Self {
        Self::from_node(match self.0.make_mut() {
            Node::Leaf(items) => Node::Leaf(items.split_off(width)),
            Node::Branch(children) => Node::Branch(edit_children(children, |it| it.split_off(width)).into()),
        })
    }

    /// Appends the root's items or children of `sibling`, which has the same height.
    fn append(&mut self, sibling: Self) {
        match (self.0.make_mut(), sibling.0.into_inner()) {
            (Node::Leaf(items), Node::Leaf(sibling_items)) => items.extend(sibling_items),
            (Node::Branch(children), Node::Branch(sibling_children)) => {
                edit_children(children, |children| children.extend(sibling_children))
            }
            _ => unreachable!("siblings have the same height"),
        }
    }
}

#[inline]
fn count_preceding_items<T: TreeItem>(children: &[Child<T>], child_index: usize) -> usize {
    (children[child_index].first_position - children[0].first_position) as usize
}

/// Doubles the capacity when needed, but starting at one item and never beyond a full leaf.
#[inline]
fn insert_into_leaf<T>(items: &mut Vec<T>, index: usize, item: T) {
    if items.len() == items.capacity() {
        items.reserve_exact(items.len().max(1).min(MAX_NODE_WIDTH - items.len()));
    }
    items.insert(index, item);
}

#[inline]
fn remove_from_leaf<T>(items: &mut Vec<T>, leaf_index: LeafIndex) -> Option<T> {
    let item = items.remove(leaf_index.ok()?);
    if items.is_empty() {
        items.shrink_to(MAX_NODE_WIDTH / 4);
    }
    Some(item)
}

/// Splits the child at `index` if it is full, removes it if it is empty, or merges it with a small sibling.
fn rebalance_child<T: TreeItem>(children: &mut Box<[Child<T>]>, index: usize) {
    let (width, last_index) = (children[index].tree.get_width(), children.len() - 1);
    let is_mergeable = |sibling_index: &usize| {
        children.get(*sibling_index).is_some_and(|sibling| sibling.tree.get_width() + width <= MAX_NODE_WIDTH / 2)
    };
    if width == MAX_NODE_WIDTH {
        // An uneven split at either end leaves full nodes behind a sequence that grows there.
        let front_width = match index {
            _ if index == last_index => width - 1,
            0 => 1,
            _ => width / 2,
        };
        let back = Child { first_position: 0, tree: children[index].tree.split_off(front_width) };
        edit_children(children, |children| children.insert(index + 1, back));
    } else if width == 0 {
        edit_children(children, |children| children.remove(index));
    } else if let Some(sibling_index) = [index.wrapping_sub(1), index + 1].into_iter().find(is_mergeable) {
        edit_children(children, |children| {
            let back = children.remove(index.max(sibling_index));
            children[index.min(sibling_index)].tree.append(back.tree);
        });
    }
}

/// Calls `edit`, which may add and remove children, and then recomputes their positions.
fn edit_children<T: TreeItem, R>(children: &mut Box<[Child<T>]>, edit: impl FnOnce(&mut Vec<Child<T>>) -> R) -> R {
    let mut edited_children = mem::take(children).into_vec();
    let (result, mut position) = (edit(&mut edited_children), 0);
    for child in &mut edited_children {
        child.first_position = position;
        position += child.tree.len() as isize;
    }
    *children = edited_children.into();
    result
}

impl<T: TreeItem> Index<usize> for SharedTree<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        self.get(index).expect("index is out of bounds")
    }
}

impl<T: TreeItem> IndexMut<usize> for SharedTree<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.get_mut(index).expect("index is out of bounds")
    }
}

/// A forward iterator over the items of a [`SharedTree`].
#[derive(Clone)]
pub struct Iter<'a, T: TreeItem> {
    tree: &'a SharedTree<T>,
    leaf_items: slice::Iter<'a, T>,
    /// The index of the first item of the next leaf.
    leaf_end: usize,
}

impl<'a, T: TreeItem> Iter<'a, T> {
    /// Returns the index of the next item.
    #[inline]
    pub fn get_next_index(&self) -> usize {
        self.leaf_end - self.leaf_items.len()
    }

    #[inline(never)]
    fn start_next_leaf(&mut self) -> Option<&'a T> {
        if self.leaf_end < self.tree.len() {
            *self = self.tree.iter_from(self.leaf_end);
        }
        self.leaf_items.next()
    }
}

impl<'a, T: TreeItem> Iterator for Iter<'a, T> {
    type Item = &'a T;

    #[inline]
    fn next(&mut self) -> Option<&'a T> {
        self.leaf_items.next().or_else(|| self.start_next_leaf())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::store::versions::run_version_model;

    /// Asserts the invariants of `tree`, and returns its height.
    fn assert_invariants(tree: &SharedTree<u32>) -> usize {
        assert!(tree.get_width() < MAX_NODE_WIDTH);
        let Node::Branch(children) = &*tree.0 else { return 0 };
        assert!(children.iter().all(|child| !child.tree.is_empty()));
        assert!(children.windows(2).all(|it| it[0].first_position + it[0].tree.len() as isize == it[1].first_position));
        let heights: HashSet<_> = children.iter().map(|child| assert_invariants(&child.tree)).collect();
        assert_eq!(heights.len(), 1);
        heights.into_iter().sum::<usize>() + 1
    }

    #[test]
    fn versions_match_vec_model() {
        let modify = |tree: &mut SharedTree<u32>, model: &mut Vec<u32>, rng: &mut fastrand::Rng| {
            let (is_growing, len) = (rng.bool(), model.len());
            let index = [0, len, rng.usize(..=len)][rng.usize(..3)];
            for _ in 0..rng.usize(..40) {
                let (index, item) = (index.min(model.len()), rng.u32(..1000));
                if is_growing {
                    tree.insert(index, item);
                    model.insert(index, item);
                } else {
                    assert_eq!(tree.remove(index), (index < model.len()).then(|| model.remove(index)));
                }
            }
            let range = rng.usize(..=model.len() / 2)..model.len() / 2;
            tree.modify_range(range.clone(), |item| *item += 1);
            model[range].iter_mut().for_each(|item| *item += 1);
            tree.relocate_items(rng.u64(..300), |_| {});
        };
        run_version_model(SharedTree::default(), Vec::new(), 1500, modify, |tree, model, rng| {
            let index = rng.usize(..=model.len());
            assert_invariants(tree);
            assert_eq!((tree.len(), tree.get(index), tree.last()), (model.len(), model.get(index), model.last()));
            assert!(tree.iter_from(index).eq(&model[index..]));
            assert!(tree.iter_prefix_rev(index).eq(model[..index].iter().rev()));
        });
    }

    #[test]
    fn write_copies_one_leaf_and_defragmentation_copies_none() {
        let mut tree = SharedTree::default();
        (0..1000).for_each(|item| tree.push(item));
        let original = tree.clone();
        tree[500] = 0;
        let mut cursor = tree.relocate_items(0, |_| {});
        while cursor != 0 {
            cursor = tree.relocate_items(cursor, |_| {});
        }
        let copied_count = tree.iter().zip(original.iter()).filter(|(new, old)| !std::ptr::eq(*new, *old)).count();
        assert!((1..MAX_NODE_WIDTH).contains(&copied_count), "{copied_count} items were copied");
    }
}
