//! One node of a large list: a packed sequence in a buffer that may have free space on both sides.

use std::ops::Range;

use super::ListEnd;
use super::sequence::{PackedSequence, SequencePatch, get_encoded_len};
use crate::store::copy_on_write::CopyOnWrite;
use crate::store::defrag;

/// A packed sequence of elements. Clones share the buffer until one of them is modified.
#[derive(Clone)]
pub struct Chunk {
    buffer: CopyOnWrite<Box<[u8]>>,
    used_range: Range<usize>,
    len: usize,
    /// The logical position of the chunk's first element. See `quicklist.rs`.
    pub first_position: i64,
}

impl Chunk {
    /// Creates an empty chunk with all its free space at `end`.
    pub fn with_capacity(capacity: usize, end: ListEnd) -> Self {
        let start = if end == ListEnd::Front { capacity - 1 } else { 0 };
        Self {
            buffer: CopyOnWrite::new(vec![0; capacity].into()),
            used_range: start..start + 1,
            len: 0,
            first_position: 0,
        }
    }

    /// Creates a chunk of `elements` with no free space.
    pub fn from_elements<'e>(elements: impl Iterator<Item = &'e [u8]> + Clone) -> Self {
        let mut chunk = Self::with_capacity(1 + elements.clone().map(get_encoded_len).sum::<usize>(), ListEnd::Back);
        elements.for_each(|element| chunk.apply_patch(&chunk.as_sequence().plan_push(ListEnd::Back, element)));
        chunk
    }

    #[inline]
    pub fn as_sequence(&self) -> PackedSequence<'_> {
        PackedSequence { bytes: &self.buffer[self.used_range.clone()], len: self.len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the encoded size of the elements.
    #[inline]
    pub fn encoded_bytes(&self) -> usize {
        self.used_range.len() - 1
    }

    pub fn relocate(&mut self) {
        if !self.buffer.is_shared() {
            defrag::relocate_slice(self.buffer.make_mut());
        }
    }

    pub fn capacity(&self) -> usize {
        self.buffer.len()
    }

    /// Returns the free bytes at `end`.
    #[inline]
    pub fn get_free_bytes(&self, end: ListEnd) -> usize {
        if end == ListEnd::Front { self.used_range.start } else { self.buffer.len() - self.used_range.end }
    }

    /// Moves the elements to a buffer with exactly `free_bytes` of free space, at the back.
    pub fn reallocate(&mut self, free_bytes: usize) {
        let mut buffer = Vec::with_capacity(self.used_range.len() + free_bytes);
        buffer.extend_from_slice(self.as_sequence().bytes);
        buffer.resize(self.used_range.len() + free_bytes, 0);
        (self.buffer, self.used_range) = (CopyOnWrite::new(buffer.into()), 0..self.used_range.len());
    }

    /// Applies `patch`. An edit at an end that has enough free space moves no other element.
    #[inline(always)]
    pub fn apply_patch(&mut self, patch: &SequencePatch) {
        let (head_len, tail_len) = (patch.range.start, self.used_range.len() - patch.range.end);
        let growth_bytes = patch.replacement_len() as isize - patch.range.len() as isize;
        let has_free_space = |end| growth_bytes <= self.get_free_bytes(end) as isize;
        if has_free_space(ListEnd::Front) && (head_len < tail_len || !has_free_space(ListEnd::Back)) {
            let start = self.used_range.start.wrapping_add_signed(-growth_bytes);
            self.move_bytes(self.used_range.start, head_len, start);
            self.used_range.start = start;
        } else {
            if !has_free_space(ListEnd::Back) {
                self.reallocate(growth_bytes as usize + self.encoded_bytes() / 8);
            }
            let end = self.used_range.end.wrapping_add_signed(growth_bytes);
            self.move_bytes(self.used_range.end - tail_len, tail_len, end - tail_len);
            self.used_range.end = end;
        }
        let (buffer, mut offset) = (self.buffer.make_mut(), self.used_range.start + head_len);
        for part in patch.parts() {
            match part {
                [] => {}
                [byte] => buffer[offset] = *byte,
                _ => buffer[offset..offset + part.len()].copy_from_slice(part),
            }
            offset += part.len();
        }
        self.len = patch.new_len;
    }

    #[inline]
    fn move_bytes(&mut self, source_offset: usize, len: usize, destination_offset: usize) {
        if len > 0 && source_offset != destination_offset {
            self.buffer.make_mut().copy_within(source_offset..source_offset + len, destination_offset);
        }
    }
}
