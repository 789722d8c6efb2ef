//! The blocks of a large array, in a sorted list of *pages* of up to 128 blocks.
//!
//! Both levels are searched by interpolation, so a lookup takes constant time if the indexes are evenly distributed,
//! and logarithmic time otherwise. A clone copies only the list of pages, and shares the pages and their blocks.

use std::ops::Range;

use super::DirectedRange;
use super::owned_block::OwnedBlock;
use crate::store::copy_on_write::CopyOnWrite;
use crate::store::{defrag, prefetch};

const MAX_PAGE_LEN: usize = if cfg!(test) { 8 } else { 128 };
/// If interpolation is wrong by at most this many entries, only those are searched.
const SEARCH_RADIUS: usize = 3;
/// The number of blocks that one step of defragmentation relocates.
const RELOCATED_BLOCKS_PER_STEP: usize = 4;

/// A non-empty list of blocks.
#[derive(Clone)]
struct Page {
    first_index: u64,
    blocks: CopyOnWrite<Vec<OwnedBlock>>,
}

impl Page {
    fn new(mut blocks: Vec<OwnedBlock>) -> Self {
        blocks.shrink_to_fit();
        Self { first_index: blocks[0].header.first_index, blocks: CopyOnWrite::new(blocks) }
    }
}

/// An entry of either level.
trait DirectoryEntry {
    fn first_index(&self) -> u64;
}

impl DirectoryEntry for Page {
    #[inline]
    fn first_index(&self) -> u64 {
        self.first_index
    }
}

impl DirectoryEntry for OwnedBlock {
    #[inline]
    fn first_index(&self) -> u64 {
        self.header.first_index
    }
}

/// Estimates the result of [`find_floor`] from the first and last entries. The estimate is exact at either end.
#[inline]
fn estimate_floor(entries: &[impl DirectoryEntry], index: u64) -> usize {
    let last = entries.len() - 1;
    let (min_index, max_index) = (entries[0].first_index(), entries[last].first_index());
    match index {
        _ if index >= max_index => last,
        _ if index <= min_index => 0,
        _ => (((index - min_index) as f64 * last as f64 / (max_index - min_index) as f64) as usize).min(last - 1),
    }
}

/// Returns the position of the last entry that starts at or before `index`, or zero if there is none.
#[inline]
fn find_floor(entries: &[impl DirectoryEntry], index: u64) -> usize {
    let starts_by_index = |position: usize| entries.get(position).is_some_and(|entry| entry.first_index() <= index);
    let contains_floor = |range: &Range<usize>| starts_by_index(range.start) && !starts_by_index(range.end);
    let estimate = estimate_floor(entries, index);
    if contains_floor(&(estimate..estimate + 1)) {
        return estimate;
    }
    let window = estimate.saturating_sub(SEARCH_RADIUS)..entries.len().min(estimate + SEARCH_RADIUS + 1);
    let range = if contains_floor(&window) { window } else { 0..entries.len() };
    range.start + entries[range][1..].partition_point(|entry| entry.first_index() <= index)
}

/// The location of a block. It is valid until blocks are added or removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BlockPosition {
    page: usize,
    block: usize,
}

/// Sums over a set of blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub element_count: usize,
    pub block_count: usize,
    pub buffer_bytes: usize,
}

impl Totals {
    #[inline]
    fn add(&mut self, block: &OwnedBlock) {
        self.element_count += block.header.len();
        self.block_count += 1;
        self.buffer_bytes += block.allocated_bytes();
    }

    #[inline]
    fn subtract(&mut self, block: &OwnedBlock) {
        self.element_count -= block.header.len();
        self.block_count -= 1;
        self.buffer_bytes -= block.allocated_bytes();
    }
}

/// Blocks that were removed from an array, and that may be slow to free.
#[derive(Default)]
pub struct DetachedBlocks(Vec<CopyOnWrite<Vec<OwnedBlock>>>);

impl DetachedBlocks {
    pub fn count_blocks(&self) -> usize {
        self.0.iter().map(|blocks| blocks.len()).sum()
    }
}

/// Blocks in index order. The methods that take an index or a position require at least one block.
#[derive(Clone, Default)]
pub struct Directory {
    pages: Vec<Page>,
    totals: Totals,
}

impl Directory {
    /// Creates a directory of `blocks`, which must not be empty.
    pub fn new(blocks: Vec<OwnedBlock>) -> Self {
        let mut totals = Totals::default();
        blocks.iter().for_each(|block| totals.add(block));
        let mut directory = Self { pages: vec![Page::new(blocks)], totals };
        directory.normalize_page(0, false);
        directory
    }

    #[inline]
    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn count_pages(&self) -> usize {
        self.pages.len()
    }

    /// Returns the size of all allocations, except for the spare capacity of the pages.
    pub fn estimate_memory_usage(&self) -> usize {
        self.pages.capacity() * size_of::<Page>()
            + self.totals.block_count * size_of::<OwnedBlock>()
            + self.totals.buffer_bytes
    }

    /// Locates the last block that starts at or before `index`, or the first block if there is none.
    #[inline]
    pub fn find_block(&self, index: u64) -> BlockPosition {
        let page = find_floor(&self.pages, index);
        BlockPosition { page, block: find_floor(&self.pages[page].blocks, index) }
    }

    /// Prefetches the directory entries that [`Directory::find_block`] is likely to read last.
    #[inline]
    pub fn prefetch_entries(&self, index: u64) {
        let blocks = &self.pages[find_floor(&self.pages, index)].blocks;
        let entry = blocks.as_ptr().wrapping_add(estimate_floor(blocks, index));
        [entry, entry.wrapping_add(1), entry.wrapping_add(2)].into_iter().for_each(|entry| prefetch(entry.cast()));
    }

    #[inline]
    pub fn get_block(&self, position: BlockPosition) -> &OwnedBlock {
        &self.pages[position.page].blocks[position.block]
    }

    #[inline]
    pub fn get_last_block(&self) -> Option<&OwnedBlock> {
        self.pages.last()?.blocks.last()
    }

    #[inline]
    pub fn is_last_block(&self, position: BlockPosition) -> bool {
        position.page + 1 == self.pages.len() && position.block + 1 == self.pages[position.page].blocks.len()
    }

    /// Iterates over the pairs of consecutive blocks in one page that include `position`, with their first positions.
    #[inline]
    pub fn iter_pairs(&self, position: BlockPosition) -> impl Iterator<Item = (BlockPosition, &[OwnedBlock; 2])> {
        let blocks = &self.pages[position.page].blocks;
        (position.block.saturating_sub(1)..position.block + 1)
            .filter_map(move |block| Some((BlockPosition { block, ..position }, blocks[block..].first_chunk()?)))
    }

    /// Iterates in ascending order over the blocks that may have elements in `range`.
    #[inline]
    pub fn iter_blocks(&self, range: DirectedRange) -> impl DoubleEndedIterator<Item = &OwnedBlock> {
        let (first, last) = (self.find_block(range.min), self.find_block(range.max));
        (first.page..last.page + 1).flat_map(move |page| {
            let blocks = &self.pages[page].blocks;
            let end = if page == last.page { last.block + 1 } else { blocks.len() };
            &blocks[if page == first.page { first.block } else { 0 }..end]
        })
    }

    /// Returns an upper bound on the number of blocks that [`Directory::iter_blocks`] yields.
    pub fn estimate_block_count(&self, range: DirectedRange) -> usize {
        let (first, last) = (self.find_block(range.min), self.find_block(range.max));
        ((last.page - first.page) * MAX_PAGE_LEN + last.block + 1 - first.block).min(self.totals.block_count)
    }

    /// Calls `modify` on the block at `position`, which must remain between its neighbors.
    #[inline]
    pub fn modify_block(&mut self, position: BlockPosition, modify: impl FnOnce(&mut OwnedBlock)) {
        let page = &mut self.pages[position.page];
        let block = &mut page.blocks.make_mut()[position.block];
        self.totals.subtract(block);
        modify(block);
        self.totals.add(block);
        if position.block == 0 {
            page.first_index = block.header.first_index;
        }
    }

    /// Inserts `new_block` after the block at `position`.
    pub fn insert_block_after(&mut self, position: BlockPosition, new_block: OwnedBlock) {
        self.replace_blocks(BlockPosition { block: position.block + 1, ..position }, 0, [new_block]);
    }

    /// Replaces `count` blocks of one page, starting at `position`, with `new_blocks`.
    pub fn replace_blocks(
        &mut self,
        position: BlockPosition,
        count: usize,
        new_blocks: impl IntoIterator<Item = OwnedBlock, IntoIter: ExactSizeIterator>,
    ) {
        let (blocks, new_blocks) = (self.pages[position.page].blocks.make_mut(), new_blocks.into_iter());
        let (range, is_append) = (position.block..position.block + count, position.block == blocks.len());
        blocks[range.clone()].iter().for_each(|block| self.totals.subtract(block));
        if blocks.len() - count + new_blocks.len() > blocks.capacity() {
            blocks.reserve_exact(new_blocks.len().max(blocks.len() / 4));
        }
        blocks.splice(range, new_blocks.inspect(|block| self.totals.add(block)));
        self.normalize_page(position.page, is_append);
    }

    /// Moves the blocks whose first index is in `range` to `detached_blocks`.
    pub fn detach_blocks(&mut self, range: DirectedRange, detached_blocks: &mut DetachedBlocks) {
        let (first_page, last_page) = (find_floor(&self.pages, range.min), find_floor(&self.pages, range.max));
        let first_detached = detached_blocks.0.len();
        if last_page > first_page {
            detached_blocks.0.extend(self.pages.drain(first_page + 1..last_page).map(|page| page.blocks));
            self.detach_from_page(first_page + 1, range, detached_blocks);
        }
        self.detach_from_page(first_page, range, detached_blocks);
        let blocks = detached_blocks.0[first_detached..].iter().flat_map(|blocks| blocks.iter());
        blocks.for_each(|block| self.totals.subtract(block));
    }

    fn detach_from_page(&mut self, page: usize, range: DirectedRange, detached_blocks: &mut DetachedBlocks) {
        let blocks = &mut self.pages[page].blocks;
        let start = blocks.partition_point(|block| block.first_index() < range.min);
        let end = blocks.partition_point(|block| block.first_index() <= range.max);
        if start < end {
            detached_blocks.0.push(CopyOnWrite::new(blocks.make_mut().drain(start..end).collect()));
            self.normalize_page(page, false);
        }
    }

    /// Restores the invariants of `page` after its blocks have changed. A page that overflows by an append stays full.
    fn normalize_page(&mut self, page: usize, is_append: bool) {
        let blocks = self.pages[page].blocks.make_mut();
        let (len, Some(first_block)) = (blocks.len(), blocks.first()) else {
            self.pages.remove(page);
            return self.pages.shrink_to(if self.pages.len() < self.pages.capacity() / 4 { 0 } else { usize::MAX });
        };
        let first_index = first_block.first_index();
        let back = (len > MAX_PAGE_LEN).then(|| blocks.split_off(if is_append { MAX_PAGE_LEN } else { len / 2 }));
        if back.is_some() || len < blocks.capacity() / 2 {
            blocks.shrink_to_fit();
        }
        self.pages[page].first_index = first_index;
        if let Some(back) = back {
            self.pages.insert(page + 1, Page::new(back));
        }
    }

    /// Implements [`Object::defragment_allocations`](crate::store::Object::defragment_allocations), except for
    /// shared pieces.
    pub fn relocate_blocks(&mut self, cursor: u64) -> u64 {
        let (page, first_block) = (cursor as usize / MAX_PAGE_LEN, cursor as usize % MAX_PAGE_LEN);
        let Some(Page { blocks, .. }) = self.pages.get_mut(page) else {
            defrag::relocate_vec(&mut self.pages);
            return 0;
        };
        if blocks.is_shared() || first_block >= blocks.len() {
            return ((page + 1) * MAX_PAGE_LEN) as u64;
        }
        if first_block == 0 {
            defrag::relocate_vec(blocks.make_mut());
        }
        blocks.make_mut()[first_block..].iter_mut().take(RELOCATED_BLOCKS_PER_STEP).for_each(OwnedBlock::relocate);
        cursor + RELOCATED_BLOCKS_PER_STEP as u64
    }

    #[cfg(test)]
    pub fn assert_invariants(&self) {
        let mut totals = Totals::default();
        for page in &self.pages {
            assert!(page.blocks.len() <= MAX_PAGE_LEN && page.first_index == page.blocks[0].first_index());
            page.blocks.iter().for_each(|block| totals.add(block));
        }
        assert_eq!(totals, self.totals);
    }
}
