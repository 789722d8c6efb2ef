//! An order-statistic B+ tree: each branch stores the end rank of each child, so ranks are computed during descent.
//!
//! - A leaf's items are the set's members. A branch's items are the first item of each child, so both use the same
//!   search.
//! - A node's allocation grows and shrinks in small steps, so memory usage does not depend on the fill factor, which
//!   depends on the insertion order.
//! - Removal is by rank and reads no member. It detaches whole subtrees, and rebalances only the two edges of the
//!   removed range.
//! - Every node but the root is a copy-on-write piece. A clone copies the root, and a write copies the shared nodes on
//!   its path.

mod bulk;

use std::ops::Range;
use std::{iter, mem, ptr, slice};

use super::SortOrder;
use super::item::TreeItem;
use super::search::PrefixSearch;
use crate::store::copy_on_write::{CopyOnWrite, Piece};
use crate::store::{defrag, prefetch};

/// A node with this many items is split. It is low in tests, so that small sets produce deep trees.
pub const MAX_NODE_ITEMS: usize = if cfg!(test) { 16 } else { 64 };
/// A node with fewer items is merged with a sibling.
const MIN_NODE_ITEMS: usize = MAX_NODE_ITEMS / 4;

/// A tree or a subtree. Only the root can be empty.
#[derive(Clone, Default)]
pub struct RankTree {
    items: Vec<TreeItem>,
    branch: Option<Box<Branch>>,
}

// SAFETY: a node's own bytes are pointers and lengths.
unsafe impl Piece for RankTree {
    fn allocated_bytes(&self) -> usize {
        let branch_bytes = self.branch.as_deref().map_or(0, |Branch { end_ranks, children }| {
            size_of::<Branch>()
                + end_ranks.capacity() * size_of::<usize>()
                + children.capacity() * size_of::<SharedTree>()
        });
        self.items.capacity() * size_of::<TreeItem>() + branch_bytes
    }
}

/// A subtree that other versions of the tree may share.
pub type SharedTree = CopyOnWrite<RankTree>;

#[derive(Clone, Default)]
struct Branch {
    /// For each child, the number of items in its subtree and in those of the preceding children.
    end_ranks: Vec<usize>,
    children: Vec<SharedTree>,
}

/// A part of the range removed from a tree.
pub enum RemovedItems<'a> {
    /// Consecutive items of one leaf.
    LeafSlice(&'a [TreeItem]),
    Subtree(SharedTree),
}

impl RemovedItems<'_> {
    /// Calls `visit` on the items, one leaf slice at a time.
    #[inline]
    pub fn for_each_slice(self, visit: &mut impl FnMut(&[TreeItem])) {
        match self {
            Self::LeafSlice(items) => visit(items),
            Self::Subtree(subtree) => subtree.into_inner().for_each_leaf(visit),
        }
    }

    pub fn into_tree(self) -> SharedTree {
        match self {
            Self::LeafSlice(items) => SharedTree::new(RankTree { items: items.to_vec(), branch: None }),
            Self::Subtree(subtree) => subtree,
        }
    }
}

impl Branch {
    /// Returns the number of items in the subtrees before the child at `index`.
    #[inline]
    fn get_start_rank(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |previous_index| self.end_ranks[previous_index])
    }

    #[inline]
    fn count_child_items(&self, index: usize) -> usize {
        self.end_ranks[index] - self.get_start_rank(index)
    }

    /// Adds `delta` to the item count of the child at `index`.
    #[inline]
    fn adjust_child_count(&mut self, index: usize, delta: isize) {
        self.end_ranks[index..].iter_mut().for_each(|end_rank| *end_rank = end_rank.wrapping_add_signed(delta));
    }

    /// Returns the index of the child that contains `rank`, and the rank within that child.
    #[inline]
    fn locate_rank(&self, rank: usize) -> (usize, usize) {
        let index = self.end_ranks.partition_point(|&end_rank| end_rank <= rank);
        (index, rank - self.get_start_rank(index))
    }

    fn split_off_upper_half(&mut self) -> Self {
        let (mut end_ranks, children) =
            (split_off_upper_half(&mut self.end_ranks), split_off_upper_half(&mut self.children));
        let lower_count = self.get_start_rank(self.children.len());
        end_ranks.iter_mut().for_each(|end_rank| *end_rank -= lower_count);
        Self { end_ranks, children }
    }

    fn append(&mut self, mut upper_branch: Self) {
        upper_branch.adjust_child_count(0, self.get_start_rank(self.children.len()).cast_signed());
        append_exact(&mut self.end_ranks, upper_branch.end_ranks);
        append_exact(&mut self.children, upper_branch.children);
    }
}

/// Returns the capacity for `len` elements that fills one of the allocator's size classes, of which there are four per
/// doubling.
fn round_up_capacity<T>(len: usize) -> usize {
    let bytes = (len * size_of::<T>()).max(64);
    bytes.next_multiple_of(1 << ((bytes - 1).ilog2() - 2)) / size_of::<T>()
}

#[inline]
fn insert_with_minimal_growth<T>(vec: &mut Vec<T>, index: usize, value: T) {
    if vec.len() == vec.capacity() {
        vec.reserve_exact(round_up_capacity::<T>(vec.len() + 1) - vec.len());
    }
    vec.insert(index, value);
}

#[inline]
fn shrink_if_underused<T>(vec: &mut Vec<T>) {
    if vec.capacity() >= 2 * vec.len() {
        vec.shrink_to(round_up_capacity::<T>(vec.len() + 1));
    }
}

fn split_off_upper_half<T>(vec: &mut Vec<T>) -> Vec<T> {
    let upper_half = vec.split_off(vec.len() / 2);
    vec.shrink_to_fit();
    upper_half
}

fn append_exact<T>(vec: &mut Vec<T>, mut tail: Vec<T>) {
    vec.reserve_exact(tail.len());
    vec.append(&mut tail);
}

/// Prefetches `elements`, which are part of a node. The number of prefetches is constant, so that no branch depends on
/// the node's size.
#[inline]
pub fn prefetch_node_slice<T>(elements: &[T]) {
    let max_line_count = size_of::<[T; MAX_NODE_ITEMS]>().div_ceil(64);
    let (start, step) = (elements.as_ptr().cast::<u8>(), size_of_val(elements) / max_line_count);
    (0..=max_line_count).for_each(|index| prefetch(start.wrapping_add(index * step)));
}

/// Iterates over the indexes of the bits that are set in `mask`, in ascending order.
#[inline]
fn iter_set_bits(mut mask: u64) -> impl Iterator<Item = usize> + Clone {
    iter::from_fn(move || (mask != 0).then(|| mask.trailing_zeros() as usize).inspect(|_| mask &= mask - 1))
}

impl RankTree {
    /// Returns the items of this node, without those of its children.
    #[inline]
    pub fn node_items(&self) -> &[TreeItem] {
        &self.items
    }

    /// Returns the child at `index`, or `None` if this is a leaf. Prefetches the child's header and start rank, and if
    /// `is_write` the end ranks that change with it.
    #[inline]
    pub fn prefetch_child(&self, index: usize, is_write: bool) -> Option<&Self> {
        let Branch { end_ranks, children } = self.branch.as_deref()?;
        if is_write {
            prefetch_node_slice(end_ranks);
        } else {
            prefetch(end_ranks.as_ptr().wrapping_add(index).wrapping_sub(1).cast());
        }
        // A header can span two cache lines.
        let header = ptr::from_ref(&children[index]).cast::<u8>();
        prefetch(header);
        prefetch(header.wrapping_add(size_of::<SharedTree>() - 1));
        Some(&children[index])
    }

    fn count_items(&self) -> usize {
        self.branch.as_ref().map_or(self.items.len(), |branch| branch.get_start_rank(branch.children.len()))
    }

    /// Returns the number of items before a search key. `count_before` returns that number for the items of one node.
    #[inline]
    pub fn compute_rank(&self, mut count_before: impl FnMut(&[TreeItem]) -> usize) -> usize {
        let (mut node, mut rank) = (self, 0);
        loop {
            let before_count = count_before(&node.items);
            let (Some(branch), Some(index)) = (&node.branch, before_count.checked_sub(1)) else {
                return rank + before_count;
            };
            rank += branch.get_start_rank(index);
            node = &branch.children[index];
        }
    }

    /// Inserts `item`, which must not be in the tree.
    #[inline]
    pub fn insert(&mut self, item: TreeItem) {
        self.insert_recursive(PrefixSearch::new(item.score_prefix()), item);
        if self.items.len() == MAX_NODE_ITEMS {
            let old_root = mem::replace(self, Self { items: Vec::new(), branch: Some(Box::default()) });
            self.insert_child(0, old_root.count_items(), old_root);
            self.split_child(0);
        }
    }

    fn insert_recursive(&mut self, mut search: PrefixSearch, item: TreeItem) {
        let insertion_index = item.find_insertion_index(&self.items, &mut search);
        let Some(branch) = &mut self.branch else {
            return insert_with_minimal_growth(&mut self.items, insertion_index, item);
        };
        if insertion_index == 0 {
            self.items[0] = item.clone();
        }
        let index = insertion_index.saturating_sub(1);
        branch.adjust_child_count(index, 1);
        let child = branch.children[index].make_mut();
        child.insert_recursive(search, item);
        if child.items.len() == MAX_NODE_ITEMS {
            self.split_child(index);
        }
    }

    fn branch_mut(&mut self) -> &mut Branch {
        self.branch.as_mut().expect("only a branch has children")
    }

    /// Inserts `child` with `end_rank`. Does not change the end ranks of the other children.
    fn insert_child(&mut self, index: usize, end_rank: usize, child: Self) {
        insert_with_minimal_growth(&mut self.items, index, child.items[0].clone());
        let branch = self.branch_mut();
        insert_with_minimal_growth(&mut branch.end_ranks, index, end_rank);
        insert_with_minimal_growth(&mut branch.children, index, SharedTree::new(child));
    }

    /// Removes the child at `index`. Does not change the end ranks of the other children.
    fn remove_child(&mut self, index: usize) -> SharedTree {
        self.items.remove(index);
        let branch = self.branch_mut();
        branch.end_ranks.remove(index);
        branch.children.remove(index)
    }

    #[cold]
    fn split_child(&mut self, index: usize) {
        let Branch { end_ranks, children } = self.branch_mut();
        let (lower_child, end_rank) = (children[index].make_mut(), end_ranks[index]);
        let branch = lower_child.branch.as_mut().map(|branch| Box::new(branch.split_off_upper_half()));
        let upper_child = Self { items: split_off_upper_half(&mut lower_child.items), branch };
        end_ranks[index] -= upper_child.count_items();
        self.insert_child(index + 1, end_rank, upper_child);
    }

    /// Merges the child at `index` with the next one, and splits the result evenly if it is too large for one node.
    #[cold]
    fn merge_children(&mut self, index: usize) {
        let upper_child = self.remove_child(index + 1).into_inner();
        let Branch { end_ranks, children } = self.branch_mut();
        let lower_child = children[index].make_mut();
        end_ranks[index] += upper_child.count_items();
        append_exact(&mut lower_child.items, upper_child.items);
        if let (Some(lower_branch), Some(upper_branch)) = (&mut lower_child.branch, upper_child.branch) {
            lower_branch.append(*upper_branch);
        }
        if lower_child.items.len() >= MAX_NODE_ITEMS {
            self.split_child(index);
        }
    }

    /// Removes the items in the non-empty range `ranks`. `on_removed` receives them first, and may free their records.
    #[inline]
    pub fn remove_range(&mut self, ranks: Range<usize>, mut on_removed: impl FnMut(RemovedItems)) {
        self.remove_range_recursive(ranks, &mut on_removed);
        while self.branch.is_some() && self.items.len() <= 1 {
            *self = self.branch_mut().children.pop().unwrap_or_default().into_inner();
        }
    }

    fn remove_range_recursive(&mut self, ranks: Range<usize>, on_removed: &mut impl FnMut(RemovedItems)) {
        let Some(branch) = &self.branch else {
            on_removed(RemovedItems::LeafSlice(&self.items[ranks.clone()]));
            self.items.drain(ranks);
            return shrink_if_underused(&mut self.items);
        };
        let (first_index, mut start) = branch.locate_rank(ranks.start);
        let (mut index, mut remaining_count) = (first_index, ranks.len());
        while remaining_count > 0 {
            let branch = self.branch_mut();
            let child_count = branch.count_child_items(index);
            let removed_count = remaining_count.min(child_count - start);
            branch.adjust_child_count(index, -removed_count.cast_signed());
            if removed_count == child_count {
                on_removed(RemovedItems::Subtree(self.remove_child(index)));
            } else {
                let child = branch.children[index].make_mut();
                child.remove_range_recursive(start..start + removed_count, on_removed);
                if start == 0 {
                    self.items[index] = child.items[0].clone();
                }
                index += 1;
            }
            (start, remaining_count) = (0, remaining_count - removed_count);
        }
        for index in (first_index..index).rev() {
            let children = &self.branch_mut().children;
            if children.len() > 1 && children.get(index).is_some_and(|child| child.items.len() < MIN_NODE_ITEMS) {
                let lower_index = index.min(children.len() - 2);
                self.merge_children(lower_index);
            }
        }
    }

    fn for_each_leaf(self, visit: &mut impl FnMut(&[TreeItem])) {
        match self.try_into_leaf() {
            Ok(items) => visit(&items),
            Err(children) => children.into_iter().for_each(|child| child.into_inner().for_each_leaf(visit)),
        }
    }

    /// Returns `Ok` with the items of a leaf, or `Err` with the children of a branch.
    pub fn try_into_leaf(self) -> Result<Vec<TreeItem>, Vec<SharedTree>> {
        self.branch.map_or(Ok(self.items), |branch| Err(branch.children))
    }

    /// Relocates the leaf that contains `rank`, and replaces each of its items with the result of `relocate_item`.
    /// Returns the number of ranks from `rank` to the end of the leaf. A branch is relocated with its last leaf. A
    /// shared subtree is skipped, as if it were one leaf.
    pub fn relocate_leaf(&mut self, rank: usize, relocate_item: &mut impl FnMut(&TreeItem) -> TreeItem) -> usize {
        let Some(branch) = &mut self.branch else {
            self.items.iter().for_each(TreeItem::prefetch);
            self.items.iter_mut().for_each(|item| *item = relocate_item(item));
            defrag::relocate_vec(&mut self.items);
            return self.items.len() - rank;
        };
        let (index, rank_in_child) = branch.locate_rank(rank);
        let relocated_count = if branch.children[index].is_shared() {
            branch.count_child_items(index) - rank_in_child
        } else {
            branch.children[index].make_mut().relocate_leaf(rank_in_child, relocate_item)
        };
        self.items[index] = branch.children[index].items[0].clone();
        if index + 1 == self.items.len() && rank_in_child + relocated_count == branch.count_child_items(index) {
            defrag::relocate_vec(&mut self.items);
            defrag::relocate_vec(&mut branch.end_ranks);
            defrag::relocate_vec(&mut branch.children);
            self.branch = Some(Box::new(mem::take(branch)));
        }
        relocated_count
    }

    /// Iterates over the items with `ranks`, which must be in bounds.
    #[inline]
    pub fn iter_range(&self, ranks: Range<usize>, order: SortOrder) -> TreeIter<'_> {
        TreeIter { tree: self, ranks, order, leaf_items: [].iter() }
    }

    /// Like [`RankTree::iter_range`] in ascending order, for the items that satisfy `predicate`. Only their records are
    /// prefetched.
    #[inline]
    pub fn iter_matching(
        &self,
        mut ranks: Range<usize>,
        predicate: impl Fn(&TreeItem) -> bool,
    ) -> impl Iterator<Item = &TreeItem> {
        const { assert!(MAX_NODE_ITEMS <= u64::BITS as usize) };
        let leaves = iter::from_fn(move || {
            (!ranks.is_empty()).then(|| self.split_off_leaf_items(&mut ranks, SortOrder::Ascending))
        });
        leaves.flat_map(move |items| {
            let match_mask = items.iter().rfold(0, |mask, item| mask << 1 | u64::from(predicate(item)));
            let matching_items = iter_set_bits(match_mask).map(|index| &items[index]);
            matching_items.clone().for_each(TreeItem::prefetch);
            matching_items
        })
    }

    /// Removes from the non-empty range `ranks` the ranks of its first leaf in `order`, and returns their items.
    #[inline]
    fn split_off_leaf_items(&self, ranks: &mut Range<usize>, order: SortOrder) -> &[TreeItem] {
        let leaf_items = match order {
            SortOrder::Ascending => {
                let (leaf, first_index) = self.find_leaf(ranks.start);
                &leaf[first_index..leaf.len().min(first_index + ranks.len())]
            }
            SortOrder::Descending => {
                let (leaf, last_index) = self.find_leaf(ranks.end - 1);
                &leaf[(last_index + 1).saturating_sub(ranks.len())..=last_index]
            }
        };
        *ranks = order.select_ranks(ranks.clone(), leaf_items.len(), usize::MAX);
        leaf_items
    }

    /// Returns the leaf that contains `rank`, and the rank within that leaf.
    #[inline]
    fn find_leaf(&self, mut rank: usize) -> (&[TreeItem], usize) {
        let mut node = self;
        while let Some(branch) = &node.branch {
            let (index, rank_in_child) = branch.locate_rank(rank);
            (node, rank) = (&branch.children[index], rank_in_child);
        }
        (&node.items, rank)
    }

    /// Asserts the tree's invariants, and returns its height.
    #[cfg(test)]
    pub fn assert_invariants(&self) -> usize {
        assert!(self.items.len() < MAX_NODE_ITEMS);
        assert!(self.items.is_sorted_by(|left, right| {
            super::compare_members(left.as_scored_member(), right.as_scored_member()).is_lt()
        }));
        let Some(branch) = &self.branch else { return 1 };
        let child_counts = (0..branch.end_ranks.len()).map(|index| branch.count_child_items(index));
        assert!(child_counts.eq(branch.children.iter().map(|child| child.count_items())));
        assert!(
            self.items
                .iter()
                .map(TreeItem::as_scored_member)
                .eq(branch.children.iter().map(|child| child.items[0].as_scored_member()))
        );
        let heights = Vec::from_iter(branch.children.iter().map(|child| child.assert_invariants()));
        assert!(heights.iter().all(|&height| height == heights[0]));
        heights[0] + 1
    }

    /// Estimates the size of the nodes from at most `max_sample_count` children per branch.
    pub fn estimate_allocated_bytes(&self, max_sample_count: usize) -> usize {
        let subtree_bytes = self.branch.as_deref().map_or(0, |Branch { children, .. }| {
            let sample_count = max_sample_count.clamp(1, children.len());
            let sampled_bytes: usize =
                children[..sample_count].iter().map(|child| child.estimate_allocated_bytes(max_sample_count)).sum();
            sampled_bytes * children.len() / sample_count
        });
        self.allocated_bytes() + subtree_bytes
    }
}

/// An iterator over a range of ranks. It reads one leaf slice at a time, and prefetches records a few items ahead.
pub struct TreeIter<'a> {
    tree: &'a RankTree,
    /// The ranks that remain after the current leaf slice.
    ranks: Range<usize>,
    order: SortOrder,
    leaf_items: slice::Iter<'a, TreeItem>,
}

impl TreeIter<'_> {
    /// The number of items by which prefetching leads iteration, so that the misses overlap with the caller's work.
    const PREFETCH_DISTANCE: usize = 8;

    /// Prefetches the record `distance` items after the next one, if it is in the current leaf slice.
    #[inline]
    fn prefetch_record(&self, distance: usize) {
        let items = self.leaf_items.as_slice();
        let index = if self.order == SortOrder::Ascending { distance } else { items.len().wrapping_sub(distance + 1) };
        items.get(index).inspect(|item| item.prefetch());
    }

    fn load_next_leaf(&mut self) {
        self.leaf_items = self.tree.split_off_leaf_items(&mut self.ranks, self.order).iter();
        prefetch_node_slice(self.leaf_items.as_slice());
        (0..Self::PREFETCH_DISTANCE).for_each(|distance| self.prefetch_record(distance));
    }
}

impl<'a> Iterator for TreeIter<'a> {
    type Item = &'a TreeItem;

    #[inline]
    fn next(&mut self) -> Option<&'a TreeItem> {
        if self.leaf_items.len() == 0 && !self.ranks.is_empty() {
            self.load_next_leaf();
        }
        self.prefetch_record(Self::PREFETCH_DISTANCE);
        match self.order {
            SortOrder::Ascending => self.leaf_items.next(),
            SortOrder::Descending => self.leaf_items.next_back(),
        }
    }
}
