//! A stream's entries: a sequence of blocks, which clones of the stream share, located by binary search.
//!
//! The buffer of a trimmed block is reused for the next new block, so a capped stream does not allocate one.

use std::ops::RangeInclusive;
use std::{iter, mem};

use super::block::{Block, BlockBuffer};
use super::{StreamEntry, StreamId};
use crate::config::Config;
use crate::store::shared_tree::{self, SharedTree};

/// The maximum total size of an entry's field names and values.
pub const MAX_ENTRY_BYTES: usize = 1 << 30;

/// The value at which [`StreamEntries::entries_added`] saturates. Redis rejects a larger count when loading.
pub const MAX_ENTRIES_ADDED: u64 = i64::MAX as u64;

/// The largest block buffer that is retained for reuse or preallocated.
const MAX_REUSABLE_BUFFER_BYTES: usize = 64 * 1024;

/// The maximum size of a block. Zero means no limit.
#[derive(Clone, Copy)]
pub struct BlockLimits {
    /// `stream-node-max-entries`.
    pub max_entries: usize,
    /// `stream-node-max-bytes`.
    pub max_bytes: usize,
}

impl BlockLimits {
    #[inline]
    pub fn from_config(config: &Config) -> Self {
        Self { max_entries: config.stream_node_max_entries, max_bytes: config.stream_node_max_bytes as usize }
    }
}

/// The entries of a stream, with its ID and entry counters.
#[derive(Clone, Default)]
pub struct StreamEntries {
    /// No block is empty.
    pub(super) blocks: SharedTree<Block>,
    pub(super) len: usize,
    /// The total size of the blocks, including their deleted entries.
    encoded_bytes: usize,
    reusable_buffer: Box<[u8]>,
    /// New IDs must be greater than this ID. It is at least the ID of every entry.
    pub last_id: StreamId,
    /// The highest ID that was deleted other than by trimming.
    pub max_deleted_id: StreamId,
    /// The number of entries ever added.
    pub entries_added: u64,
}

impl StreamEntries {
    /// Returns the number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns true if the stream has no entries.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the number of blocks.
    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// Appends an entry, whose `id` must be greater than [`StreamEntries::last_id`]. `fields_and_values` is one or more
    /// field names, each followed by its value, of at most [`MAX_ENTRY_BYTES`] in total.
    #[inline]
    pub fn append<'w>(
        &mut self,
        id: StreamId,
        fields_and_values: impl Iterator<Item = &'w [u8]> + Clone,
        limits: BlockLimits,
    ) {
        debug_assert!(id > self.last_id);
        let size = fields_and_values.clone().map(<[u8]>::len).sum();
        let (block, old_size) = match self.blocks.last_mut() {
            Some(block) if block.can_append(id, size, limits) => {
                let old_size = block.bytes().len();
                (block, old_size)
            }
            _ => {
                let bytes = self.take_next_block_buffer();
                self.blocks.push(Block::new(bytes, id, fields_and_values.clone()));
                (self.blocks.last_mut().expect("a block was just added"), 0)
            }
        };
        block.push(id, fields_and_values);
        self.encoded_bytes += block.bytes().len() - old_size;
        self.len += 1;
        self.entries_added = (self.entries_added + 1).min(MAX_ENTRIES_ADDED);
        self.last_id = id;
    }

    /// Shrinks the last block, and returns a buffer for the next one, which is likely to be of similar size.
    fn take_next_block_buffer(&mut self) -> Vec<u8> {
        let mut bytes = mem::take(&mut self.reusable_buffer).into_vec();
        match self.blocks.last_mut() {
            // Reused buffers keep some free capacity, or they would be resized on every reuse.
            Some(full_block) if bytes.capacity() > 0 => full_block.shrink_excess_capacity(full_block.bytes().len() / 4),
            Some(full_block) => {
                full_block.shrink_excess_capacity(0);
                bytes.reserve_exact(full_block.bytes().len().min(MAX_REUSABLE_BUFFER_BYTES));
            }
            None => {}
        }
        bytes
    }

    /// Removes the block at `index` with its remaining entries. Returns a buffer that is no longer needed, if any.
    pub(super) fn remove_block(&mut self, index: usize) -> Option<BlockBuffer> {
        let block = self.blocks.remove(index).expect("the block exists");
        self.len -= block.len();
        self.encoded_bytes -= block.bytes().len();
        let buffer = block.into_buffer();
        if !self.reusable_buffer.is_empty() || buffer.capacity() > MAX_REUSABLE_BUFFER_BYTES || buffer.is_shared() {
            return Some(buffer);
        }
        let mut bytes = buffer.into_inner();
        bytes.resize(bytes.capacity(), 0);
        self.reusable_buffer = bytes.into();
        None
    }

    /// Iterates over the blocks, starting at the one that would contain `id`.
    #[inline]
    pub(super) fn seek_block(&self, id: StreamId) -> shared_tree::Iter<'_, Block> {
        self.blocks.iter_from_floor(|block| block.base_id.cmp(&id))
    }

    /// Iterates over the entries with an ID of at least `id`, in ascending order.
    #[inline]
    pub fn iter_from(&self, id: StreamId) -> impl Iterator<Item = StreamEntry<'_>> {
        let mut blocks = self.seek_block(id);
        let mut cursor = blocks.next().map(|block| (block, block.seek_to_id(id)));
        iter::from_fn(move || {
            loop {
                let (block, offset) = cursor.as_mut()?;
                if let Some(entry) = block.read_next_entry(offset) {
                    return Some(entry);
                }
                cursor = blocks.next().map(|block| (block, block.seek_to_id(id)));
            }
        })
    }

    /// Yields one iterator of entries per block.
    pub fn iter_blocks(&self) -> impl Iterator<Item = impl Iterator<Item = StreamEntry<'_>>> {
        self.blocks.iter().map(|block| block.iter_from(StreamId::ZERO))
    }

    /// Iterates over the entries with an ID greater than `id`, in ascending order.
    pub fn iter_after(&self, id: StreamId) -> impl Iterator<Item = StreamEntry<'_>> {
        id.checked_increment().into_iter().flat_map(|next_id| self.iter_from(next_id))
    }

    /// Iterates over the entries with an ID of at most `id`, in descending order.
    pub fn iter_rev_from(&self, id: StreamId) -> impl Iterator<Item = StreamEntry<'_>> {
        let end = self.blocks.len().min(self.seek_block(id).get_next_index() + 1);
        self.blocks.iter_prefix_rev(end).flat_map(move |block| block.iter_rev_from(id))
    }

    /// Returns the number of entries with an ID in `ids`, or `max_count` if that is less. Decodes at most two blocks.
    pub fn count_range(&self, ids: RangeInclusive<StreamId>, max_count: usize) -> usize {
        let mut count = 0;
        for block in self.seek_block(*ids.start()).take_while(|block| block.base_id <= *ids.end()) {
            count += match ids.contains(&block.base_id) && ids.contains(&block.last_id) {
                true => block.len(),
                false => block.iter_from(*ids.start()).take_while(|entry| entry.id <= *ids.end()).count(),
            };
            if count >= max_count {
                return max_count;
            }
        }
        count
    }

    /// Returns an upper bound on the number of entries with an ID greater than `id`, in constant time.
    #[inline]
    pub fn get_max_count_after(&self, id: StreamId) -> usize {
        self.blocks.last().filter(|block| block.base_id <= id).map_or(self.len, Block::len)
    }

    /// Estimates the number of entries in the blocks before the one that would contain `id`.
    #[inline]
    pub(super) fn estimate_count_before(&self, id: StreamId) -> usize {
        match self.blocks.first() {
            Some(block) if block.last_id < id => self.seek_block(id).get_next_index() * (self.len / self.blocks.len()),
            _ => 0,
        }
    }

    /// Returns the entry with `id`.
    pub fn get(&self, id: StreamId) -> Option<StreamEntry<'_>> {
        self.seek_block(id).next()?.iter_from(id).next().filter(|entry| entry.id == id)
    }

    /// Returns the oldest entry.
    pub fn first(&self) -> Option<StreamEntry<'_>> {
        self.blocks.first()?.iter_from(StreamId::ZERO).next()
    }

    /// Returns the newest entry.
    pub fn last(&self) -> Option<StreamEntry<'_>> {
        self.blocks.last()?.iter_rev_from(StreamId::MAX).next()
    }

    /// Returns the ID of the oldest entry, or zero if the stream is empty.
    pub fn first_id(&self) -> StreamId {
        self.first().map_or(StreamId::ZERO, |entry| entry.id)
    }

    /// Deletes the entry with `id`. Returns true if it existed.
    pub fn delete_entry(&mut self, id: StreamId) -> bool {
        let index = self.seek_block(id).get_next_index();
        let Some(block) = self.blocks.get_mut(index) else { return false };
        let initial_len = block.len();
        block.delete_while(id, |entry_id| (entry_id == id).then_some(true));
        if block.len() == initial_len {
            return false;
        } else if block.len() == 0 {
            self.remove_block(index);
        }
        self.len -= 1;
        self.max_deleted_id = self.max_deleted_id.max(id);
        true
    }

    pub(super) fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        let sample_count = sample_count.clamp(1, self.blocks.len().max(1));
        let sampled_bytes: usize = self.blocks.iter().take(sample_count).map(|block| block.bytes().capacity()).sum();
        sampled_bytes / sample_count * self.blocks.len()
            + self.blocks.len() * size_of::<Block>()
            + self.reusable_buffer.len()
    }

    /// Returns the average encoded size of an entry.
    pub fn estimate_entry_bytes(&self) -> usize {
        self.encoded_bytes / self.len.max(1)
    }
}
