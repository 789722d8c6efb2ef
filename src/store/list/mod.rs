//! List values. [`ListRef`] reads a list and [`ListMut`] modifies one, in either encoding.
//!
//! A small list is packed in its entry, as a 2-byte count and one sequence of elements (see `sequence.rs`). A large
//! list is a tree of such sequences (see `quicklist.rs`). A large list is converted back at half the limit, so that a
//! list whose size is near the limit is not converted repeatedly.

mod chunk;
mod codec;
mod descriptor;
mod quicklist;
mod sequence;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::{iter, mem};

use chunk::Chunk;
pub(super) use descriptor::DESCRIPTOR;
use quicklist::Quicklist;
use sequence::{PackedSequence, SequencePatch};

use super::{Entry, Object};
use crate::config::Config;

const COUNT_BYTES: usize = size_of::<u16>();

/// One end of a list. In commands, the front is LEFT and the back is RIGHT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListEnd {
    Front,
    Back,
}

/// The maximum size of a packed list.
#[derive(Clone, Copy, Debug)]
pub struct ListLimits {
    max_element_count: usize,
    max_bytes: usize,
}

impl ListLimits {
    /// Derives the limits from `list-max-listpack-size`.
    #[inline]
    pub fn from_config(config: &Config) -> Self {
        match config.list_max_listpack_size {
            max_element_count @ 0.. => Self { max_element_count: max_element_count.max(1) as usize, max_bytes: 8192 },
            size_level => Self { max_element_count: usize::MAX, max_bytes: 2048 << size_level.unsigned_abs().min(5) },
        }
    }

    /// Returns true if `len` elements of `size` bytes in total can be packed. Each element counts as one byte more than
    /// its size, as in Redis, so that lists convert at about the same length. That also keeps the count within 16 bits.
    #[inline]
    fn allows_packed(self, len: usize, size: usize) -> bool {
        len <= self.max_element_count && size + len <= self.max_bytes
    }
}

#[inline]
fn get_packed_sequence(entry: &Entry) -> PackedSequence<'_> {
    match entry.packed().split_first_chunk() {
        Some((count, bytes)) => PackedSequence { bytes, len: u16::from_le_bytes(*count).into() },
        None => PackedSequence::EMPTY,
    }
}

/// A read-only view of a list.
#[derive(Clone, Copy)]
pub struct ListRef<'a> {
    /// Empty if `quicklist` is set.
    packed: PackedSequence<'a>,
    quicklist: Option<&'a Quicklist>,
}

impl<'a> ListRef<'a> {
    /// Creates a view of the list in `entry`.
    #[inline]
    pub fn from_entry(entry: &'a Entry) -> Self {
        Self { packed: get_packed_sequence(entry), quicklist: entry.as_object() }
    }

    /// Returns the number of elements.
    #[inline]
    pub fn len(self) -> usize {
        self.quicklist.map_or(self.packed.len, Quicklist::len)
    }

    /// Estimates the number of whole chunks that `element_count` elements fill.
    #[inline]
    pub fn estimate_chunk_count(self, element_count: usize) -> usize {
        self.quicklist.map_or(0, |it| element_count.saturating_mul(it.count_chunks()) / it.len().max(1))
    }

    /// Returns the element at `index`.
    #[inline]
    pub fn get(self, index: usize) -> Option<&'a [u8]> {
        self.iter_range_by_chunk(index..self.len().min(index.saturating_add(1))).next()?.next()
    }

    /// Iterates over the elements from front to back.
    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.iter_from(0)
    }

    /// Iterates from `index` to the back. Locating the first element takes logarithmic time.
    #[inline]
    pub fn iter_from(self, index: usize) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.iter_range_by_chunk(index..self.len()).flatten()
    }

    /// Yields one iterator for each chunk with elements in `range`, whose end must be in bounds. Nested loops over them
    /// are faster than [`ListRef::iter_from`].
    #[inline]
    pub fn iter_range_by_chunk(
        self,
        range: Range<usize>,
    ) -> impl Iterator<Item = impl Iterator<Item = &'a [u8]> + Clone> + Clone {
        let mut remaining_count = range.len();
        let (mut chunks, mut start) = match self.quicklist {
            Some(quicklist) if remaining_count > 0 => {
                let (chunks, index_in_chunk) = quicklist.seek_element(range.start);
                (Some(chunks), index_in_chunk)
            }
            _ => (None, range.start),
        };
        iter::from_fn(move || {
            let sequence = match &mut chunks {
                _ if remaining_count == 0 => return None,
                Some(chunks) => chunks.next()?.as_sequence(),
                None => self.packed,
            };
            let end = sequence.len.min(start + remaining_count);
            remaining_count -= end - start;
            Some(sequence.iter_range(mem::take(&mut start)..end))
        })
    }

    /// Compares up to `max_count` elements, starting at `end`, and yields the indexes of those equal to `target`.
    pub fn find_indexes(self, target: &[u8], end: ListEnd, max_count: usize) -> impl Iterator<Item = usize> {
        iter::once(self.packed)
            .chain(self.quicklist.into_iter().flat_map(move |quicklist| quicklist.iter_sequences(end)))
            .flat_map(move |sequence| sequence.iter_from_end(end))
            .take(max_count)
            .enumerate()
            .filter(move |&(_, element)| element == target)
            .map(move |(distance, _)| if end == ListEnd::Front { distance } else { self.len() - 1 - distance })
    }
}

/// A mutable view of a list. An entry with an empty packed value is an empty list.
pub struct ListMut<'a> {
    entry: &'a mut Entry,
    limits: ListLimits,
}

impl<'a> ListMut<'a> {
    /// Creates a mutable view of the list in `entry`.
    #[inline]
    pub fn from_entry(entry: &'a mut Entry, limits: ListLimits) -> Self {
        Self { entry, limits }
    }

    /// Returns a read-only view.
    #[inline]
    pub fn as_view(&self) -> ListRef<'_> {
        ListRef::from_entry(self.entry)
    }

    /// Adds `element` at `end`, and returns the new length.
    #[inline]
    pub fn push(&mut self, end: ListEnd, element: &[u8]) -> usize {
        if let Some(quicklist) = self.entry.as_object_mut::<Quicklist>() {
            quicklist.push(end, element);
            return quicklist.len();
        }
        let patch = get_packed_sequence(self.entry).plan_push(end, element);
        if !self.try_apply_patch(&patch) {
            self.convert_to_quicklist().push(end, element);
        }
        patch.new_len
    }

    /// Like [`ListMut::push`], but a large list stores `element` in a chunk of its own.
    #[cold]
    pub fn push_plain_node(&mut self, end: ListEnd, element: &[u8]) -> usize {
        let Some(quicklist) = self.entry.as_object_mut::<Quicklist>() else { return self.push(end, element) };
        quicklist.push_chunk(end, Chunk::from_elements(iter::once(element)));
        quicklist.len()
    }

    /// Removes `count` elements, at most the list's length, from `end`, and calls `visit` on each.
    #[inline]
    pub fn pop(&mut self, end: ListEnd, count: usize, visit: impl FnMut(&[u8])) {
        let Some(quicklist) = self.entry.as_object_mut::<Quicklist>() else {
            return self.apply_patch(&get_packed_sequence(self.entry).plan_pop(end, count, visit));
        };
        quicklist.pop(end, count, visit);
        if self.limits.allows_packed(quicklist.len() * 2, quicklist.encoded_bytes() * 2) {
            self.convert_to_packed_if_small();
        }
    }

    /// Inserts `element` at `index`, which must not exceed the length.
    pub fn insert(&mut self, index: usize, element: &[u8]) {
        if index == self.as_view().len() {
            _ = self.push(ListEnd::Back, element)
        } else {
            self.splice(index, 0, element)
        }
    }

    /// Replaces the element at `index`, which must exist.
    pub fn set(&mut self, index: usize, element: &[u8]) {
        self.splice(index, 1, element);
        self.convert_to_packed_if_small();
    }

    fn splice(&mut self, index: usize, replaced_count: usize, element: &[u8]) {
        if let Some(quicklist) = self.entry.as_object_mut::<Quicklist>() {
            quicklist.splice(index, replaced_count, element);
        } else if !self
            .try_apply_patch(&get_packed_sequence(self.entry).plan_replace(index..index + replaced_count, element))
        {
            self.convert_to_quicklist().splice(index, replaced_count, element);
        }
    }

    /// Removes up to `max_count` elements equal to `target`, starting at `end`. Returns the number removed.
    pub fn remove_matching(&mut self, target: &[u8], end: ListEnd, max_count: usize) -> usize {
        let initial_len = self.as_view().len();
        if let Some(quicklist) = self.entry.as_object_mut::<Quicklist>() {
            quicklist.remove_matching(target, end, max_count);
            self.convert_to_packed_if_small();
        } else if let Some(filtered_chunk) =
            get_packed_sequence(self.entry).filter_out_matches(target, end, max_count).map(Chunk::from_elements)
        {
            self.set_packed(filtered_chunk.as_sequence());
        }
        initial_len - self.as_view().len()
    }

    /// Removes the element at `index`, which must exist.
    pub fn remove_at(&mut self, index: usize) {
        match self.entry.as_object_mut::<Quicklist>() {
            Some(quicklist) => quicklist.remove_at(index),
            None => self.apply_patch(&get_packed_sequence(self.entry).plan_remove(index)),
        }
        self.convert_to_packed_if_small();
    }

    /// Retains only the elements in `retained_range`, which must be in bounds. Returns removed data that may be slow to
    /// free.
    #[must_use]
    pub fn trim_to_range(&mut self, retained_range: Range<usize>) -> Option<Arc<dyn Object>> {
        let removals =
            [(ListEnd::Back, self.as_view().len() - retained_range.end), (ListEnd::Front, retained_range.start)];
        let removals = removals.into_iter().filter(|&(_, count)| count > 0);
        let Some(quicklist) = self.entry.as_object_mut::<Quicklist>() else {
            removals.for_each(|(end, count)| self.pop(end, count, |_| {}));
            return None;
        };
        if retained_range.is_empty() {
            return self.entry.set_packed(b"");
        }
        let mut removed_chunks = Quicklist::default();
        removals.for_each(|(end, count)| quicklist.remove_from_end(end, count, &mut removed_chunks));
        self.convert_to_packed_if_small();
        (!removed_chunks.is_empty_collection()).then(|| Arc::new(removed_chunks) as _)
    }

    /// Applies `patch` to a packed list. Returns false, without applying it, if the result would exceed the limits.
    #[inline]
    fn try_apply_patch(&mut self, patch: &SequencePatch) -> bool {
        let is_within_limits =
            self.limits.allows_packed(patch.new_len, patch.get_patched_size(get_packed_sequence(self.entry)));
        if is_within_limits {
            self.apply_patch(patch);
        }
        is_within_limits
    }

    #[inline]
    fn apply_patch(&mut self, patch: &SequencePatch) {
        let (count, parts @ [head, element, tail]) = ((patch.new_len as u16).to_le_bytes(), patch.parts());
        if patch.new_len == 0 {
            self.set_packed(PackedSequence::EMPTY);
        } else if self.entry.packed().is_empty() {
            self.entry.splice(0..0, &[&count, head, element, tail]);
        } else {
            self.entry.splice(COUNT_BYTES + patch.range.start..COUNT_BYTES + patch.range.end, &parts);
            self.entry.packed_mut()[..COUNT_BYTES].copy_from_slice(&count);
        }
    }

    fn set_packed(&mut self, sequence: PackedSequence) {
        self.entry.set_packed(b"");
        if sequence.len > 0 {
            self.entry.splice(0..0, &[&(sequence.len as u16).to_le_bytes(), sequence.bytes]);
        }
    }

    #[cold]
    fn convert_to_quicklist(&mut self) -> &mut Quicklist {
        let mut quicklist = Quicklist::default();
        self.as_view().iter().for_each(|element| quicklist.push(ListEnd::Back, element));
        self.entry.set_object(Box::new(quicklist));
        self.entry.as_object_mut().expect("the object was just set")
    }

    fn convert_to_packed_if_small(&mut self) {
        let list = self.as_view();
        if list
            .quicklist
            .is_some_and(|quicklist| self.limits.allows_packed(quicklist.len() * 2, quicklist.encoded_bytes() * 2))
        {
            let chunk = Chunk::from_elements(list.iter());
            self.set_packed(chunk.as_sequence());
        }
    }
}
