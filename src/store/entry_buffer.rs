//! An append-only list of entry copies that needs no allocation per entry.
//!
//! A snapshot copies every entry on the main thread and drops the copy on another thread. For a small entry, the
//! allocation and the cross-thread free would cost more than the copy, so small entries share bump-allocated chunks.

use std::mem::{ManuallyDrop, MaybeUninit};

use super::Entry;

const CHUNK_BYTES: usize = 32 * 1024;
/// A larger entry gets its own allocation. This bounds the unused bytes at the end of a chunk.
const MAX_CHUNKED_ENTRY_BYTES: usize = CHUNK_BYTES / 8;

/// The unit of allocation within a chunk. It has the alignment of an entry.
type Word = MaybeUninit<u64>;

/// Entries with their database indexes, in unspecified order.
#[derive(Default)]
pub struct EntryBuffer {
    /// Entries whose bytes are in `chunks`. They own no memory.
    chunked_entries: Vec<(usize, ManuallyDrop<Entry>)>,
    /// A chunk is never reallocated, because `chunked_entries` point into it.
    chunks: Vec<Vec<Word>>,
    owned_entries: Vec<(usize, Entry)>,
}

impl EntryBuffer {
    /// Appends a copy of `entry` if it is small and packed. Returns true if it was appended.
    #[inline]
    pub(super) fn try_push_copy(&mut self, db: usize, entry: &Entry) -> bool {
        let byte_count = entry.allocated_bytes();
        if byte_count > MAX_CHUNKED_ENTRY_BYTES || entry.as_dyn_object().is_some() {
            return false;
        }
        let word_count = byte_count.div_ceil(size_of::<Word>());
        let chunk = match self.chunks.last_mut() {
            Some(chunk) if chunk.capacity() - chunk.len() >= word_count => chunk,
            _ => self.chunks.push_mut(Vec::with_capacity(CHUNK_BYTES / size_of::<Word>())),
        };
        // SAFETY: the chunk has `word_count` spare words, which need no initialization. Extending its length reserves
        // them for the copy until `self` is dropped, and `self` exposes only shared references to the copy.
        let copy = unsafe {
            let destination = chunk.as_mut_ptr().add(chunk.len());
            chunk.set_len(chunk.len() + word_count);
            entry.copy_to_address(destination.cast())
        };
        self.chunked_entries.push((db, copy));
        true
    }

    pub(super) fn push(&mut self, db: usize, entry: Entry) {
        self.owned_entries.push((db, entry));
    }

    pub fn len(&self) -> usize {
        self.chunked_entries.len() + self.owned_entries.len()
    }

    /// Returns the size of the buffer, excluding the allocations of the entries that [`EntryBuffer::push`] added.
    #[inline]
    pub(super) fn allocated_bytes(&self) -> usize {
        let handle_count = self.chunked_entries.capacity() + self.owned_entries.capacity();
        self.chunks.len() * CHUNK_BYTES + handle_count * size_of::<(usize, Entry)>()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Entry)> {
        let chunked_entries = self.chunked_entries.iter().map(|(db, entry)| (*db, &**entry));
        chunked_entries.chain(self.owned_entries.iter().map(|(db, entry)| (*db, entry)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ValueType;

    #[test]
    fn copies_of_all_sizes_outlive_their_originals() {
        let (mut buffer, mut rng, mut expected) = (EntryBuffer::default(), fastrand::Rng::with_seed(1), Vec::new());
        for db in 0..2000_usize {
            let max_len = [10, 300, 2 * MAX_CHUNKED_ENTRY_BYTES][db % 3];
            let (value, expires_at) = (vec![rng.u8(..); rng.usize(..max_len)], rng.bool().then(|| rng.i64(0..)));
            let entry = Entry::new(&db.to_le_bytes(), ValueType::String, &value, expires_at);
            if !buffer.try_push_copy(db, &entry) {
                assert!(entry.allocated_bytes() > MAX_CHUNKED_ENTRY_BYTES);
                buffer.push(db, entry);
            }
            expected.push((db, db.to_le_bytes().to_vec(), value, expires_at));
        }
        let mut actual = Vec::from_iter(
            buffer.iter().map(|(db, entry)| (db, entry.key().to_vec(), entry.packed().to_vec(), entry.expires_at())),
        );
        actual.sort();
        assert!(actual == expected && buffer.len() == expected.len());
    }
}
