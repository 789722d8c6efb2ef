//! An array of several blocks: when its blocks are created, split, merged and removed.

use std::ops::Range;

use super::block::{BlockHeader, BlockRef, Item, MAX_BLOCK_LEN, get_replaced_positions};
use super::directory::{BlockPosition, DetachedBlocks, Directory};
use super::owned_block::OwnedBlock;
use super::{ArrayLimits, DirectedRange, ENCODING_NAME};
use crate::store::{Object, PrefetchStage, ValueType, defrag};

/// From this number of blocks, a new last block starts with the capacity of its predecessor.
const MIN_PREALLOCATING_BLOCK_COUNT: usize = 16;
/// Larger blocks are not merged: their directory entries are already a small share of their size.
const MAX_MERGED_BYTES: usize = 1024;

#[derive(Clone, Default)]
pub struct LargeArray {
    pub directory: Directory,
    pub next_insert_index: u64,
}

impl LargeArray {
    /// Creates an array of `items`, which must not be empty.
    pub fn new(items: &[Item], next_insert_index: u64, limits: ArrayLimits) -> Self {
        Self { directory: Directory::new(build_blocks(items, limits.max_block_bytes)), next_insert_index }
    }

    /// Returns the only block that can contain `index`.
    #[inline]
    pub fn find_block(&self, index: u64) -> BlockRef<'_> {
        self.directory.get_block(self.directory.find_block(index)).as_view()
    }

    /// Stores `item`. Returns true if its index was empty.
    #[inline]
    pub fn set(&mut self, item: Item, limits: ArrayLimits) -> bool {
        let (index, element) = item;
        let position = self.directory.find_block(index);
        let block = self.directory.get_block(position);
        let view = block.as_view();
        let positions = get_replaced_positions(view.search(index));
        // Any other write to a full block splits it in half, which keeps descending writes from creating tiny blocks.
        if positions.start == block.header.len()
            && block.should_seal(element, limits)
            && (index == view.get_end_index() || self.directory.is_last_block(position))
        {
            self.start_block_after(position, item);
        } else if let Some(patch) = view.plan_set(positions.clone(), item, limits) {
            self.directory.modify_block(position, |block| block.apply_patch(&patch));
        } else {
            self.rebuild_block(position, positions.clone(), Some(item), limits.max_block_bytes);
        }
        positions.is_empty()
    }

    fn start_block_after(&mut self, position: BlockPosition, item: Item) {
        let previous_header = self.directory.get_block(position).header;
        let should_preallocate = self.directory.is_last_block(position)
            && self.directory.totals().block_count >= MIN_PREALLOCATING_BLOCK_COUNT
            && previous_header.len() > 1;
        let header = BlockHeader::select_layout(&[item], usize::MAX).expect("one element fits in a block");
        let block = OwnedBlock::new(header, &[item], if should_preallocate { previous_header.size() } else { 0 });
        self.directory.modify_block(position, |block| block.shrink_buffer(previous_header.size()));
        self.directory.insert_block_after(position, block);
    }

    /// Replaces `positions` of a block with `item`, by encoding the block again as any number of blocks.
    fn rebuild_block(
        &mut self,
        position: BlockPosition,
        positions: Range<usize>,
        item: Option<Item>,
        max_bytes: usize,
    ) {
        let items = self.directory.get_block(position).as_view().splice_items(positions, item);
        let blocks = build_blocks(&items, max_bytes);
        self.directory.replace_blocks(position, 1, blocks);
    }

    /// Removes the elements in `range`. Moves whole blocks to `detached_blocks`, without reading their buffers.
    #[inline]
    pub fn remove_range(&mut self, range: DirectedRange, limits: ArrayLimits, detached_blocks: &mut DetachedBlocks) {
        let last_position = self.directory.find_block(range.max);
        let is_single_block = self.directory.get_block(last_position).header.first_index <= range.min;
        self.remove_from_block(last_position, range, limits);
        if !is_single_block && !self.is_empty_collection() {
            // The first block loses all its elements in `range`, so every other block that has any lies within it.
            self.remove_from_block(self.directory.find_block(range.min), range, limits);
            if !self.is_empty_collection() {
                self.directory.detach_blocks(range, detached_blocks);
            }
        }
        if !self.is_empty_collection() {
            self.merge_small_blocks(self.directory.find_block(range.min), limits);
        }
    }

    #[inline]
    fn remove_from_block(&mut self, position: BlockPosition, range: DirectedRange, limits: ArrayLimits) {
        let view = self.directory.get_block(position).as_view();
        let positions = view.find_positions(range);
        if positions.len() == view.header.len() {
            self.directory.replace_blocks(position, 1, []);
        } else if !positions.is_empty() {
            match view.plan_remove(positions.clone()) {
                Some(patch) => self.directory.modify_block(position, |block| block.apply_patch(&patch)),
                None => self.rebuild_block(position, positions, None, limits.max_block_bytes),
            }
        }
    }

    /// Merges the block at `position` with a neighbor, if together they fill at most half a block.
    #[inline]
    fn merge_small_blocks(&mut self, position: BlockPosition, limits: ArrayLimits) {
        let is_mergeable = |[front, back]: &[OwnedBlock; 2]| {
            front.header.len() + back.header.len() <= MAX_BLOCK_LEN / 2
                && front.header.size() + back.header.size() <= MAX_MERGED_BYTES.min(limits.max_block_bytes / 2)
        };
        let Some((position, pair)) = self.directory.iter_pairs(position).find(|(_, pair)| is_mergeable(pair)) else {
            return;
        };
        let items = Vec::from_iter(pair.iter().flat_map(|block| block.as_view().iter_items()));
        let blocks = build_blocks(&items, limits.max_block_bytes);
        self.directory.replace_blocks(position, 2, blocks);
    }
}

fn build_blocks(items: &[Item], max_bytes: usize) -> Vec<OwnedBlock> {
    let mut blocks = Vec::new();
    OwnedBlock::build_blocks(items, max_bytes, &mut blocks);
    blocks
}

impl Object for LargeArray {
    fn value_type(&self) -> ValueType {
        ValueType::Array
    }

    fn encoding(&self) -> &'static str {
        ENCODING_NAME
    }

    #[inline]
    fn is_empty_collection(&self) -> bool {
        self.directory.totals().element_count == 0
    }

    fn estimate_free_effort(&self) -> usize {
        self.directory.totals().block_count
    }

    fn estimate_memory_usage(&self, _sample_count: usize) -> usize {
        size_of::<Self>() + self.directory.estimate_memory_usage()
    }

    fn estimate_element_bytes(&self) -> usize {
        let totals = self.directory.totals();
        totals.buffer_bytes / totals.element_count.max(1)
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    fn defragment_allocations(&mut self, cursor: u64) -> u64 {
        self.directory.relocate_blocks(cursor)
    }

    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        defrag::move_into_box(self)
    }

    /// `member_hash` is the complement of an index: see `Command::indexes`.
    fn prefetch(&self, member_hash: u64, stage: PrefetchStage) {
        let index = !member_hash;
        match stage {
            PrefetchStage::Index => self.directory.prefetch_entries(index),
            PrefetchStage::Item => self.find_block(index).prefetch(index),
        }
    }
}
