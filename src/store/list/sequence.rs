//! A packed sequence of elements that can be traversed in both directions, with one byte of overhead per element.
//!
//! ```text
//! | 0 ^ a | element a | a ^ b | element b | b ^ 0 |
//! ```
//!
//! An element's *length tag* is its length, or 255 if the length is at least 255; such an element has its 4-byte length
//! on both sides. The *separator* byte between two elements holds the XOR of their length tags, as in an XOR linked
//! list. A cursor knows the tag of the element that it just passed, so the separator yields the next tag in either
//! direction.

use std::ops::Range;

use super::ListEnd;

const LONG_LENGTH_TAG: u8 = 0xff;
const LENGTH_BYTES: usize = size_of::<u32>();

/// Returns the number of bytes that `element` adds to a sequence.
#[inline]
pub fn get_encoded_len(element: &[u8]) -> usize {
    element.len() + if element.len() < LONG_LENGTH_TAG.into() { 1 } else { 1 + 2 * LENGTH_BYTES }
}

/// A borrowed sequence of elements. `bytes` begins and ends with a separator.
#[derive(Clone, Copy)]
pub struct PackedSequence<'a> {
    pub bytes: &'a [u8],
    pub len: usize,
}

/// The offset of a separator, with the length tag of the element after it.
#[derive(Clone, Copy)]
struct SequenceCursor {
    offset: usize,
    next_tag: u8,
}

impl<'a> PackedSequence<'a> {
    pub const EMPTY: PackedSequence<'static> = PackedSequence { bytes: &[0], len: 0 };

    #[inline]
    fn get_end_cursor(self, end: ListEnd) -> SequenceCursor {
        match end {
            ListEnd::Front => SequenceCursor { offset: 0, next_tag: self.bytes[0] },
            ListEnd::Back => SequenceCursor { offset: self.bytes.len() - 1, next_tag: 0 },
        }
    }

    #[inline]
    fn get_previous_tag(self, cursor: SequenceCursor) -> u8 {
        self.bytes[cursor.offset] ^ cursor.next_tag
    }

    #[inline]
    fn read_long_length(self, offset: usize) -> usize {
        u32::from_le_bytes(*self.bytes[offset..].first_chunk().expect("a long element has a 4-byte length")) as usize
    }

    /// Moves `cursor` over one element, away from `end`, and returns that element.
    #[inline(always)]
    fn advance_cursor(self, cursor: &mut SequenceCursor, end: ListEnd) -> &'a [u8] {
        match end {
            ListEnd::Front => {
                let (len, length_bytes) = match cursor.next_tag {
                    LONG_LENGTH_TAG => (self.read_long_length(cursor.offset + 1), LENGTH_BYTES),
                    short_length => (short_length.into(), 0),
                };
                let start = cursor.offset + 1 + length_bytes;
                cursor.offset = start + len + length_bytes;
                cursor.next_tag ^= self.bytes[cursor.offset];
                &self.bytes[start..start + len]
            }
            ListEnd::Back => {
                cursor.next_tag = self.get_previous_tag(*cursor);
                let (len, length_bytes) = match cursor.next_tag {
                    LONG_LENGTH_TAG => (self.read_long_length(cursor.offset - LENGTH_BYTES), LENGTH_BYTES),
                    short_length => (short_length.into(), 0),
                };
                let start = cursor.offset - length_bytes - len;
                cursor.offset = start - length_bytes - 1;
                &self.bytes[start..start + len]
            }
        }
    }

    /// Returns a cursor before the element at `index`, traversing from the nearer end.
    #[inline]
    fn seek_to_index(self, index: usize) -> SequenceCursor {
        let (end, step_count) =
            if index <= self.len / 2 { (ListEnd::Front, index) } else { (ListEnd::Back, self.len - index) };
        let mut cursor = self.get_end_cursor(end);
        (0..step_count).for_each(|_| _ = self.advance_cursor(&mut cursor, end));
        cursor
    }

    /// Iterates from `index` to the back.
    #[inline]
    pub fn iter_from(self, index: usize) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.iter_range(index..self.len)
    }

    /// Iterates over the elements at `indexes`, which must be in bounds.
    #[inline]
    pub fn iter_range(self, indexes: Range<usize>) -> impl Iterator<Item = &'a [u8]> + Clone {
        let mut cursor = self.seek_to_index(indexes.start);
        indexes.map(move |_| self.advance_cursor(&mut cursor, ListEnd::Front))
    }

    /// Iterates over all elements, starting at `end`.
    #[inline]
    pub fn iter_from_end(self, end: ListEnd) -> impl Iterator<Item = &'a [u8]> + Clone {
        let mut cursor = self.get_end_cursor(end);
        (0..self.len).map(move |_| self.advance_cursor(&mut cursor, end))
    }

    /// Returns the patch that replaces the elements at `indexes`, which may be empty, with `element`.
    #[inline]
    pub fn plan_replace<'e>(self, indexes: Range<usize>, element: &'e [u8]) -> SequencePatch<'e> {
        let start_cursor = self.seek_to_index(indexes.start);
        let mut end_cursor = start_cursor;
        indexes.clone().for_each(|_| _ = self.advance_cursor(&mut end_cursor, ListEnd::Front));
        self.plan_insert_between(start_cursor, end_cursor, element, self.len - indexes.len() + 1)
    }

    /// Returns the patch that adds `element` at `end`.
    #[inline]
    pub fn plan_push<'e>(self, end: ListEnd, element: &'e [u8]) -> SequencePatch<'e> {
        self.plan_insert_between(self.get_end_cursor(end), self.get_end_cursor(end), element, self.len + 1)
    }

    #[inline]
    fn plan_insert_between<'e>(
        self,
        start_cursor: SequenceCursor,
        end_cursor: SequenceCursor,
        element: &'e [u8],
        new_len: usize,
    ) -> SequencePatch<'e> {
        let length_tag = element.len().min(LONG_LENGTH_TAG.into()) as u8;
        let [a, b, c, d] = (element.len() as u32).to_le_bytes();
        let overhead_len = if length_tag == LONG_LENGTH_TAG { 1 + LENGTH_BYTES } else { 1 };
        let (head, tail) = (
            [self.get_previous_tag(start_cursor) ^ length_tag, a, b, c, d],
            [a, b, c, d, length_tag ^ end_cursor.next_tag],
        );
        SequencePatch {
            range: start_cursor.offset..end_cursor.offset + 1,
            new_len,
            head,
            head_len: overhead_len,
            element,
            tail,
            tail_len: overhead_len,
        }
    }

    /// Calls `visit` on `count` elements starting at `end`, and returns the patch that removes them.
    #[inline]
    pub fn plan_pop(self, end: ListEnd, count: usize, mut visit: impl FnMut(&[u8])) -> SequencePatch<'static> {
        let mut cursor = self.get_end_cursor(end);
        (0..count).for_each(|_| visit(self.advance_cursor(&mut cursor, end)));
        match end {
            ListEnd::Front => self.plan_remove_between(self.get_end_cursor(end), cursor, self.len - count),
            ListEnd::Back => self.plan_remove_between(cursor, self.get_end_cursor(end), self.len - count),
        }
    }

    /// Returns the patch that removes the element at `index`.
    pub fn plan_remove(self, index: usize) -> SequencePatch<'static> {
        let start_cursor = self.seek_to_index(index);
        let mut end_cursor = start_cursor;
        self.advance_cursor(&mut end_cursor, ListEnd::Front);
        self.plan_remove_between(start_cursor, end_cursor, self.len - 1)
    }

    #[inline]
    fn plan_remove_between(
        self,
        start_cursor: SequenceCursor,
        end_cursor: SequenceCursor,
        new_len: usize,
    ) -> SequencePatch<'static> {
        let head = [self.get_previous_tag(start_cursor) ^ end_cursor.next_tag; 5];
        SequencePatch {
            range: start_cursor.offset..end_cursor.offset + 1,
            new_len,
            head,
            head_len: 1,
            element: &[],
            tail: [0; 5],
            tail_len: 0,
        }
    }

    /// Iterates over the elements, omitting up to `max_count` that equal `target`, counted from `end`. Returns `None`
    /// if no element equals `target`.
    pub fn filter_out_matches(
        self,
        target: &[u8],
        end: ListEnd,
        max_count: usize,
    ) -> Option<impl Iterator<Item = &'a [u8]> + Clone> {
        let match_count = self.iter_from_end(ListEnd::Front).filter(|&element| element == target).count();
        let removed_matches =
            if end == ListEnd::Front { 0..max_count } else { match_count.saturating_sub(max_count)..match_count };
        let mut seen_count = 0;
        (match_count > 0).then_some(self.iter_from_end(ListEnd::Front).filter(move |&element| {
            element != target || {
                seen_count += 1;
                !removed_matches.contains(&(seen_count - 1))
            }
        }))
    }
}

/// An edit of a sequence: the byte `range` is replaced with [`SequencePatch::parts`].
pub struct SequencePatch<'a> {
    pub range: Range<usize>,
    /// The number of elements after the edit.
    pub new_len: usize,
    head: [u8; 5],
    head_len: usize,
    element: &'a [u8],
    tail: [u8; 5],
    tail_len: usize,
}

impl SequencePatch<'_> {
    /// Returns the replacement bytes.
    #[inline]
    pub fn parts(&self) -> [&[u8]; 3] {
        [&self.head[..self.head_len], self.element, &self.tail[self.tail.len() - self.tail_len..]]
    }

    /// Returns the total length of the replacement bytes.
    #[inline]
    pub fn replacement_len(&self) -> usize {
        self.head_len + self.element.len() + self.tail_len
    }

    /// Returns the size of `sequence` in bytes after the edit.
    #[inline]
    pub fn get_patched_size(&self, sequence: PackedSequence) -> usize {
        sequence.bytes.len() - self.range.len() + self.replacement_len()
    }
}
