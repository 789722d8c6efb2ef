//! A node of the radix tree of a path hash.
//!
//! A node's path is that of its parent, then the node's *edge byte*, then its *label*. The root has no edge byte. The
//! label and the fields share one allocation, the *record*: an [`Entry`] of the hash type whose key is the label.
//!
//! A branch without fields has at least two children, except for the root of an empty tree.

use std::mem;

use crate::store::copy_on_write::{CopyOnWrite, Piece};
use crate::store::table::TableItem;
use crate::store::{Entry, ValueType, defrag, prefetch};

/// Up to this many children are searched linearly, so that their cache misses overlap.
const MAX_LINEAR_SEARCH_LEN: usize = 16;

// SAFETY: an entry's own bytes are a pointer.
unsafe impl Piece for Entry {
    fn allocated_bytes(&self) -> usize {
        Entry::allocated_bytes(self)
    }
}

/// A 40-bit count, which keeps a [`Node`] at 32 bytes.
#[derive(Clone, Copy, Default)]
struct PathCount([u8; 5]);

impl PathCount {
    #[inline]
    fn new(count: usize) -> Self {
        let [bytes @ .., _, _, _] = (count as u64).to_le_bytes();
        Self(bytes)
    }

    #[inline]
    fn get(self) -> usize {
        let [a, b, c, d, e] = self.0;
        u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]) as usize
    }
}

/// The slots of a branch: a leaf with the branch's own record if it has one, then its children by edge byte.
#[derive(Clone, Default)]
struct Slots(Box<[Node]>);

// SAFETY: a box's own bytes are a pointer and a length.
unsafe impl Piece for Slots {
    fn allocated_bytes(&self) -> usize {
        self.0.allocated_bytes()
    }
}

impl Slots {
    fn insert(&mut self, index: usize, node: Node) {
        let mut nodes = mem::take(&mut self.0).into_vec();
        nodes.reserve_exact(1);
        nodes.insert(index, node);
        self.0 = nodes.into();
    }

    fn remove(&mut self, index: usize) -> Node {
        let mut nodes = mem::take(&mut self.0).into_vec();
        let node = nodes.remove(index);
        self.0 = nodes.into();
        node
    }
}

/// Clients control the depth of the tree, so it is dropped without recursion.
impl Drop for Slots {
    fn drop(&mut self) {
        let mut nodes = mem::take(&mut self.0).into_vec();
        while let Some(node) = nodes.pop() {
            if let Node(Variant::Branch { mut slots, .. }) = node
                && !slots.is_shared()
            {
                nodes.extend(mem::take(&mut slots.make_mut().0));
            }
        }
    }
}

/// A subtree. Cloning it takes constant time.
#[derive(Clone)]
pub struct Node(Variant);

#[derive(Clone)]
enum Variant {
    Leaf {
        edge_byte: u8,
        record: CopyOnWrite<Entry>,
    },
    Branch {
        edge_byte: u8,
        /// False if the branch has neither a label nor fields.
        has_record: bool,
        path_count: PathCount,
        slots: CopyOnWrite<Slots>,
    },
}

const _: () = assert!(size_of::<Node>() <= 32);

/// Creates an empty tree.
impl Default for Node {
    fn default() -> Self {
        Self::new_branch(0, 0, false, Box::default())
    }
}

impl Node {
    /// Creates a leaf, to which the caller must add a field.
    pub fn new_leaf(edge_byte: u8, label: &[u8]) -> Self {
        Self(Variant::Leaf { edge_byte, record: CopyOnWrite::new(Entry::new(label, ValueType::Hash, b"", None)) })
    }

    fn new_branch(edge_byte: u8, path_count: usize, has_record: bool, slots: Box<[Self]>) -> Self {
        let (path_count, slots) = (PathCount::new(path_count), CopyOnWrite::new(Slots(slots)));
        Self(Variant::Branch { edge_byte, has_record, path_count, slots })
    }

    #[inline]
    pub fn edge_byte(&self) -> u8 {
        let (Variant::Leaf { edge_byte, .. } | Variant::Branch { edge_byte, .. }) = self.0;
        edge_byte
    }

    /// Returns the number of paths in the subtree.
    #[inline]
    pub fn path_count(&self) -> usize {
        match self.0 {
            Variant::Leaf { .. } => 1,
            Variant::Branch { path_count, .. } => path_count.get(),
        }
    }

    /// Adds `delta` to the path count of a branch.
    #[inline]
    pub fn add_to_path_count(&mut self, delta: isize) {
        if let Variant::Branch { path_count, .. } = &mut self.0 {
            *path_count = PathCount::new(path_count.get().strict_add_signed(delta));
        }
    }

    #[inline]
    fn get_record(&self) -> Option<&Entry> {
        let leaf = match &self.0 {
            Variant::Branch { has_record: true, slots, .. } => &slots.0[0],
            _ => self,
        };
        if let Variant::Leaf { record, .. } = &leaf.0 { Some(record) } else { None }
    }

    /// Returns the record, which is created if the node has none. The caller must not change its key.
    #[inline]
    pub fn get_or_create_record(&mut self) -> &mut Entry {
        match &mut self.0 {
            Variant::Leaf { record, .. } => record.make_mut(),
            Variant::Branch { has_record, slots, .. } => {
                let slots = slots.make_mut();
                if !mem::replace(has_record, true) {
                    slots.insert(0, Self::new_leaf(0, b""));
                }
                slots.0[0].get_or_create_record()
            }
        }
    }

    #[inline]
    pub fn label(&self) -> &[u8] {
        self.get_record().map_or(&[], Entry::key)
    }

    /// Returns the hash at the node's path, unless the path is only a prefix of others.
    #[inline]
    pub fn get_fields(&self) -> Option<&Entry> {
        self.get_record().filter(|record| !record.packed().is_empty() || !record.is_empty_collection())
    }

    #[inline]
    pub fn children(&self) -> &[Self] {
        match &self.0 {
            Variant::Leaf { .. } => &[],
            Variant::Branch { has_record, slots, .. } => &slots.0[usize::from(*has_record)..],
        }
    }

    /// Returns `Ok` with the index of the child with `edge_byte`, or `Err` with the index at which it belongs.
    #[inline]
    pub fn search_children(&self, edge_byte: u8) -> Result<usize, usize> {
        let (children, precedes_target) = (self.children(), |child: &Self| child.edge_byte() < edge_byte);
        let index = match children.len() {
            ..=MAX_LINEAR_SEARCH_LEN => children.iter().filter(|child| precedes_target(child)).count(),
            _ => children.partition_point(precedes_target),
        };
        if children.get(index).is_some_and(|child| child.edge_byte() == edge_byte) { Ok(index) } else { Err(index) }
    }

    #[inline]
    pub fn find_child(&self, edge_byte: u8) -> Option<&Self> {
        Some(&self.children()[self.search_children(edge_byte).ok()?])
    }

    /// Returns the slots for modification, and the slot index of the first child. A leaf becomes a branch.
    #[inline]
    fn get_slots_mut(&mut self) -> (&mut Slots, usize) {
        if let Variant::Leaf { edge_byte, .. } = self.0 {
            *self = Self::new_branch(edge_byte, 1, true, [mem::take(self)].into());
        }
        let Variant::Branch { has_record, slots, .. } = &mut self.0 else { unreachable!("the leaf was converted") };
        (slots.make_mut(), usize::from(*has_record))
    }

    #[inline]
    pub fn get_child_mut(&mut self, index: usize) -> &mut Self {
        let (slots, first_child_slot) = self.get_slots_mut();
        &mut slots.0[first_child_slot + index]
    }

    /// Inserts `child` at `index`, and adds its paths to the path count.
    pub fn insert_child(&mut self, index: usize, child: Self) {
        let ((slots, first_child_slot), child_path_count) = (self.get_slots_mut(), child.path_count());
        slots.insert(first_child_slot + index, child);
        self.add_to_path_count(child_path_count as isize);
    }

    /// Removes the child at `index`, and subtracts its paths from the path count.
    pub fn remove_child(&mut self, index: usize) -> Self {
        let (slots, first_child_slot) = self.get_slots_mut();
        let child = slots.remove(first_child_slot + index);
        self.add_to_path_count(-(child.path_count() as isize));
        self.merge_if_redundant();
        child
    }

    /// Removes the fields of a branch, and returns them as a leaf.
    pub fn remove_fields(&mut self) -> Self {
        let label_leaf = Self::new_leaf(0, self.label());
        let removed_leaf = mem::replace(&mut self.get_slots_mut().0.0[0], label_leaf);
        self.add_to_path_count(-1);
        self.remove_record_if_empty();
        self.merge_if_redundant();
        removed_leaf
    }

    /// Inserts a parent above this node, whose label is the first `len` bytes of this node's longer label.
    pub fn split_label(&mut self, len: usize) {
        let (label, edge_byte, path_count) = (self.label().to_vec(), self.edge_byte(), self.path_count());
        let mut child = mem::take(self);
        child.set_edge(label[len], &label[len + 1..]);
        let slots: Box<[_]> = if len == 0 { [child].into() } else { [Self::new_leaf(0, &label[..len]), child].into() };
        *self = Self::new_branch(edge_byte, path_count, len > 0, slots);
    }

    /// Replaces a branch with its record if it has no child, or with its child if it has only that and no fields.
    fn merge_if_redundant(&mut self) {
        let label = match self.children() {
            [] => self.label().to_vec(),
            [child] if self.get_fields().is_none() => [self.label(), &[child.edge_byte()], child.label()].concat(),
            _ => return,
        };
        let (edge_byte, (slots, _)) = (self.edge_byte(), self.get_slots_mut());
        *self = mem::take(slots.0.last_mut().expect("a branch has a record or a child"));
        self.set_edge(edge_byte, &label);
    }

    fn set_edge(&mut self, new_edge_byte: u8, label: &[u8]) {
        let (Variant::Leaf { edge_byte, .. } | Variant::Branch { edge_byte, .. }) = &mut self.0;
        *edge_byte = new_edge_byte;
        if self.label() != label {
            let record = self.get_or_create_record();
            *record = mem::replace(record, Entry::new(b"", ValueType::Hash, b"", None)).with_key(label);
            self.remove_record_if_empty();
        }
    }

    fn remove_record_if_empty(&mut self) {
        if self.label().is_empty()
            && self.get_fields().is_none()
            && let Variant::Branch { has_record: has_record @ true, slots, .. } = &mut self.0
        {
            *has_record = false;
            slots.make_mut().remove(0);
        }
    }

    /// Returns the index of the child that has the path with `rank` in this subtree, and the path's rank in that child.
    /// Returns `None` for this node's own path.
    pub fn locate_rank(&self, rank: usize) -> Option<(usize, usize)> {
        let mut rank = rank.checked_sub(self.get_fields().is_some().into())?;
        let index = self.children().iter().position(|child| {
            rank.checked_sub(child.path_count()).map(|remaining_rank| rank = remaining_rank).is_none()
        })?;
        Some((index, rank))
    }

    /// Estimates the size of the slots and the record, from at most `sample_count` fields.
    pub fn estimate_own_memory_usage(&self, sample_count: usize) -> usize {
        let slot_bytes = if let Variant::Branch { slots, .. } = &self.0 { slots.allocated_bytes() } else { 0 };
        slot_bytes + self.get_record().map_or(0, |record| record.estimate_memory_usage(sample_count))
    }

    /// Returns true if modifying the node would copy its slots or, for a leaf, its record.
    pub fn is_shared(&self) -> bool {
        match &self.0 {
            Variant::Leaf { record, .. } => record.is_shared(),
            Variant::Branch { slots, .. } => slots.is_shared(),
        }
    }

    /// Relocates the slots of a branch, which must not be shared.
    pub fn relocate_slots(&mut self) {
        if let Variant::Branch { slots, .. } = &mut self.0 {
            defrag::relocate_slice(&mut slots.make_mut().0);
        }
    }

    /// Returns the record, unless it is missing or shared.
    pub fn get_unshared_record(&mut self) -> Option<&mut Entry> {
        let is_shared = self.is_shared();
        match &mut self.0 {
            Variant::Leaf { record, .. } if !is_shared => Some(record.make_mut()),
            Variant::Branch { has_record: true, slots, .. } if !is_shared => {
                slots.make_mut().0[0].get_unshared_record()
            }
            _ => None,
        }
    }

    /// Prefetches the first slots of a branch, or the record of a leaf.
    pub fn prefetch_contents(&self) {
        match &self.0 {
            Variant::Leaf { record, .. } => prefetch(record.address()),
            Variant::Branch { slots, .. } => {
                slots.0.iter().take(MAX_LINEAR_SEARCH_LEN).for_each(|slot| prefetch(std::ptr::from_ref(slot).cast()))
            }
        }
    }

    /// Prefetches the records of a narrow branch and of its leaves.
    pub fn prefetch_leaf_records(&self) {
        if let Variant::Branch { slots, .. } = &self.0
            && slots.0.len() <= MAX_LINEAR_SEARCH_LEN
        {
            slots.0.iter().filter(|slot| matches!(slot.0, Variant::Leaf { .. })).for_each(Self::prefetch_contents);
        }
    }
}
