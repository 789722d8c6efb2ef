//! The large list encoding: a sequence of chunks, which clones of the list share.
//!
//! A push writes into the free space of the end chunk, or starts a new chunk; a pop only adjusts a bound. Elements have
//! consecutive logical positions, which can be negative, and each chunk stores the position of its first element. An
//! index is therefore found by binary search, and a push or pop renumbers no other chunk.

use std::iter;

use super::ListEnd;
use super::chunk::Chunk;
use super::sequence::{PackedSequence, get_encoded_len};
use crate::store::shared_tree::{self, SharedTree};
use crate::store::{Object, ValueType, defrag};

/// The size of a full chunk. jemalloc tracks four allocations of this size in one extent, but only one of 8 KB.
const MAX_CHUNK_BYTES: usize = 7 * 1024;
const MIN_CHUNK_BYTES: usize = 128;

/// A list of any size. No chunk is empty.
#[derive(Clone, Default)]
pub struct Quicklist {
    chunks: SharedTree<Chunk>,
    len: usize,
    encoded_bytes: usize,
}

impl Quicklist {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the encoded size of the elements.
    #[inline]
    pub fn encoded_bytes(&self) -> usize {
        self.encoded_bytes
    }

    /// Returns the number of chunks.
    pub fn count_chunks(&self) -> usize {
        self.chunks.len()
    }

    /// Iterates over the sequences of all chunks, starting at `end`.
    pub fn iter_sequences(&self, end: ListEnd) -> impl Iterator<Item = PackedSequence<'_>> {
        let (mut forward_chunks, mut backward_chunks) =
            (self.chunks.iter(), self.chunks.iter_prefix_rev(self.chunks.len()));
        iter::from_fn(move || if end == ListEnd::Front { forward_chunks.next() } else { backward_chunks.next() })
            .map(Chunk::as_sequence)
    }

    /// Returns the chunks from the one that holds the element at `index`, which must exist, and the element's index
    /// within that chunk.
    #[inline]
    pub fn seek_element(&self, index: usize) -> (shared_tree::Iter<'_, Chunk>, usize) {
        let front = self.chunks.first().expect("the element exists");
        if index < front.len() {
            return (self.chunks.iter(), index);
        }
        let position = front.first_position + index as i64;
        let chunks = self.chunks.iter_from_floor(|chunk| chunk.first_position.cmp(&position));
        let first_position = chunks.clone().next().expect("the element exists").first_position;
        (chunks, (position - first_position) as usize)
    }

    /// Returns the chunk index, and the index within that chunk, of the element at `index`, which must exist.
    fn locate_element(&self, index: usize) -> (usize, usize) {
        let (chunks, index_in_chunk) = self.seek_element(index);
        (chunks.get_next_index(), index_in_chunk)
    }

    #[inline(always)]
    fn get_end_chunk_mut(&mut self, end: ListEnd) -> Option<&mut Chunk> {
        if end == ListEnd::Front { self.chunks.first_mut() } else { self.chunks.last_mut() }
    }

    pub fn push_chunk(&mut self, end: ListEnd, mut chunk: Chunk) {
        self.len += chunk.len();
        self.encoded_bytes += chunk.encoded_bytes();
        if end == ListEnd::Front {
            chunk.first_position =
                self.chunks.first().map_or(0, |next_chunk| next_chunk.first_position - chunk.len() as i64);
            self.chunks.insert(0, chunk);
        } else {
            chunk.first_position =
                self.chunks.last().map_or(0, |last_chunk| last_chunk.first_position + last_chunk.len() as i64);
            self.chunks.push(chunk);
        }
    }

    fn pop_chunk(&mut self, end: ListEnd) -> Option<Chunk> {
        let chunk = self.chunks.remove(if end == ListEnd::Front { 0 } else { self.chunks.len().checked_sub(1)? })?;
        self.len -= chunk.len();
        self.encoded_bytes -= chunk.encoded_bytes();
        Some(chunk)
    }

    #[inline]
    pub fn push(&mut self, end: ListEnd, element: &[u8]) {
        let size = get_encoded_len(element);
        let chunk = match self.get_end_chunk_mut(end) {
            Some(chunk) if chunk.get_free_bytes(end) >= size => chunk,
            _ => self.start_chunk(end, size),
        };
        chunk.apply_patch(&chunk.as_sequence().plan_push(end, element));
        chunk.first_position -= i64::from(end == ListEnd::Front);
        self.len += 1;
        self.encoded_bytes += size;
    }

    /// Adds a chunk with at least `size` free bytes. Its capacity grows with the list's size, so a short list wastes
    /// little memory.
    #[cold]
    fn start_chunk(&mut self, end: ListEnd, size: usize) -> &mut Chunk {
        if let Some(full_chunk) =
            self.get_end_chunk_mut(end).filter(|full_chunk| full_chunk.get_free_bytes(end) > full_chunk.capacity() / 16)
        {
            full_chunk.reallocate(0);
        }
        let default_capacity = (self.encoded_bytes / 8).next_power_of_two().clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
        self.push_chunk(
            end,
            Chunk::with_capacity(if size < default_capacity / 2 { default_capacity } else { size + 1 }, end),
        );
        self.get_end_chunk_mut(end).expect("a chunk was just added")
    }

    /// Removes `count` elements, at most the list's length, from `end`, and calls `visit` on each.
    #[inline]
    pub fn pop(&mut self, end: ListEnd, mut count: usize, mut visit: impl FnMut(&[u8])) {
        while count > 0 {
            let chunk = self.get_end_chunk_mut(end).expect("count must not exceed the list length");
            let popped_count = count.min(chunk.len());
            let patch = chunk.as_sequence().plan_pop(end, popped_count, &mut visit);
            count -= popped_count;
            if patch.new_len == 0 {
                self.pop_chunk(end);
            } else {
                chunk.apply_patch(&patch);
                chunk.first_position += if end == ListEnd::Front { popped_count as i64 } else { 0 };
                self.len -= popped_count;
                self.encoded_bytes -= patch.range.len() - patch.replacement_len();
            }
        }
    }

    /// Removes `count` elements, at most the list's length, from `end`. Whole chunks are moved to `removed_chunks`
    /// instead of being freed.
    pub fn remove_from_end(&mut self, end: ListEnd, mut count: usize, removed_chunks: &mut Self) {
        while self.get_end_chunk_mut(end).is_some_and(|chunk| chunk.len() <= count) {
            let chunk = self.pop_chunk(end).expect("the loop condition checked the end chunk");
            count -= chunk.len();
            removed_chunks.push_chunk(ListEnd::Back, chunk);
        }
        self.pop(end, count, |_| {});
    }

    /// Replaces `replaced_count` elements (0 or 1) at `index`, which must be in bounds, with `element`.
    pub fn splice(&mut self, index: usize, replaced_count: usize, element: &[u8]) {
        let (chunk_index, index_in_chunk) = self.locate_element(index);
        let chunk = &mut self.chunks[chunk_index];
        let (old_size, first_position) = (chunk.encoded_bytes(), chunk.first_position);
        let patch = chunk.as_sequence().plan_replace(index_in_chunk..index_in_chunk + replaced_count, element);
        let new_size = patch.get_patched_size(chunk.as_sequence());
        let create_single_element_chunk = || {
            let mut chunk = Chunk::from_elements(iter::once(element));
            chunk.first_position = first_position;
            chunk
        };
        if chunk.len() == replaced_count {
            *chunk = create_single_element_chunk();
        } else if new_size <= MAX_CHUNK_BYTES {
            chunk.apply_patch(&patch);
        } else if chunk.len() == 1 {
            self.chunks.insert(chunk_index, create_single_element_chunk());
        } else {
            self.split_chunk(chunk_index);
            return self.splice(index, replaced_count, element);
        }
        self.encoded_bytes = self.encoded_bytes + (new_size - 1) - old_size;
        if replaced_count == 0 {
            self.record_len_change(chunk_index, 1);
        }
        self.merge_if_small(chunk_index + 1);
        self.merge_if_small(chunk_index);
    }

    /// Removes the element at `index`, which must exist.
    pub fn remove_at(&mut self, index: usize) {
        let (chunk_index, index_in_chunk) = self.locate_element(index);
        let patch = self.chunks[chunk_index].as_sequence().plan_remove(index_in_chunk);
        self.encoded_bytes -= patch.range.len() - patch.replacement_len();
        self.record_len_change(chunk_index, -1);
        if patch.new_len == 0 {
            self.chunks.remove(chunk_index);
        } else {
            self.chunks[chunk_index].apply_patch(&patch);
            self.merge_if_small(chunk_index + 1);
        }
        self.merge_if_small(chunk_index);
    }

    /// Records that the length of the chunk at `chunk_index` changed by `delta`. Renumbers the chunks on the shorter
    /// side.
    fn record_len_change(&mut self, chunk_index: usize, delta: isize) {
        self.len = self.len.wrapping_add_signed(delta);
        if chunk_index < self.chunks.len() / 2 {
            self.chunks.modify_range(0..chunk_index + 1, |chunk| chunk.first_position -= delta as i64);
        } else {
            self.chunks.modify_range(chunk_index + 1..self.chunks.len(), |chunk| chunk.first_position += delta as i64);
        }
    }

    fn split_chunk(&mut self, chunk_index: usize) {
        let chunk = &self.chunks[chunk_index];
        let middle = chunk.len() / 2;
        let mut front = Chunk::from_elements(chunk.as_sequence().iter_from(0).take(middle));
        let mut back = Chunk::from_elements(chunk.as_sequence().iter_from(middle));
        (front.first_position, back.first_position) = (chunk.first_position, chunk.first_position + middle as i64);
        self.chunks[chunk_index] = front;
        self.chunks.insert(chunk_index + 1, back);
    }

    /// Merges the chunk at `chunk_index` into its predecessor, if both exist and together fill at most half a chunk.
    fn merge_if_small(&mut self, chunk_index: usize) {
        let Some(mut chunks) = chunk_index.checked_sub(1).map(|index| self.chunks.iter_from(index)) else { return };
        if let (Some(front), Some(back)) = (chunks.next(), chunks.next())
            && front.encoded_bytes() + back.encoded_bytes() <= MAX_CHUNK_BYTES / 2
        {
            let mut merged_chunk =
                Chunk::from_elements(front.as_sequence().iter_from(0).chain(back.as_sequence().iter_from(0)));
            merged_chunk.first_position = front.first_position;
            self.chunks[chunk_index - 1] = merged_chunk;
            self.chunks.remove(chunk_index);
        }
    }

    /// Removes up to `max_count` elements equal to `target`, starting at `end`. Reads no more chunks once that count is
    /// reached.
    pub fn remove_matching(&mut self, target: &[u8], end: ListEnd, mut max_count: usize) {
        let mut visited_chunks = Vec::new();
        while max_count > 0
            && let Some(chunk) = self.pop_chunk(end)
        {
            let (old_len, filtered_chunk) =
                (chunk.len(), chunk.as_sequence().filter_out_matches(target, end, max_count).map(Chunk::from_elements));
            let chunk = filtered_chunk.unwrap_or(chunk);
            max_count -= old_len - chunk.len();
            visited_chunks.extend((chunk.len() > 0).then_some(chunk));
        }
        for chunk in visited_chunks.into_iter().rev() {
            self.push_chunk(end, chunk);
            self.merge_if_small(if end == ListEnd::Front { 1 } else { self.chunks.len() - 1 });
        }
    }

    /// Asserts that the positions and counts are consistent, and returns the number of chunks.
    #[cfg(test)]
    pub fn assert_invariants(&self) -> usize {
        let mut pairs = self.chunks.iter().zip(self.chunks.iter().skip(1));
        assert!(pairs.all(|(front, back)| front.first_position + front.len() as i64 == back.first_position));
        assert!(
            self.chunks.iter().all(|chunk| chunk.len() == 1 || (1..MAX_CHUNK_BYTES).contains(&chunk.encoded_bytes()))
        );
        assert_eq!(self.len, self.chunks.iter().map(Chunk::len).sum::<usize>());
        assert_eq!(self.encoded_bytes, self.chunks.iter().map(Chunk::encoded_bytes).sum::<usize>());
        self.chunks.len()
    }
}

impl Object for Quicklist {
    fn value_type(&self) -> ValueType {
        ValueType::List
    }

    fn encoding(&self) -> &'static str {
        "quicklist"
    }

    fn is_empty_collection(&self) -> bool {
        self.len == 0
    }

    fn estimate_free_effort(&self) -> usize {
        self.chunks.len()
    }

    fn estimate_memory_usage(&self, max_sample_count: usize) -> usize {
        let chunk_count = self.chunks.len();
        let sampled_indexes = (0..chunk_count).step_by(chunk_count.div_ceil(max_sample_count.max(1)).max(1));
        let sample_count = sampled_indexes.len().max(1);
        let sampled_free_bytes: usize = sampled_indexes
            .map(|index| &self.chunks[index])
            .map(|chunk| chunk.capacity() - chunk.encoded_bytes())
            .sum();
        let free_bytes = sampled_free_bytes * chunk_count / sample_count;
        size_of::<Self>() + chunk_count * size_of::<Chunk>() + self.encoded_bytes + free_bytes
    }

    fn estimate_element_bytes(&self) -> usize {
        self.encoded_bytes / self.len.max(1)
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    fn defragment_allocations(&mut self, cursor: u64) -> u64 {
        self.chunks.relocate_items(cursor, Chunk::relocate)
    }

    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        defrag::move_into_box(self)
    }
}
