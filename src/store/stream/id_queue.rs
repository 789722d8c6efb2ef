//! The idempotent IDs that a stream tracks for one producer: a FIFO queue with lookup by ID.
//!
//! Each record has the idempotent ID as its key and the ID of the stream entry as its payload. Its handle holds a tag
//! from the key's hash, so neither a failed comparison nor the removal of a record has to read a key. A short queue is
//! searched linearly, and a long one has a hash index.

use std::collections::VecDeque;
use std::ops::Range;

use hashbrown::HashTable;

use super::StreamId;
use crate::store::Key;
use crate::store::copy_on_write::Piece;
use crate::store::defrag::MAX_RELOCATED_BYTES;
use crate::store::table::{MemberRecord, TAG_BITS, TableItem as _};

/// The length above which a queue has an index.
const MAX_SCANNED_LEN: usize = if cfg!(test) { 4 } else { 32 };

/// A queue of distinct idempotent IDs, oldest first.
#[derive(Clone, Default)]
pub(super) struct IdQueue {
    records: VecDeque<MemberRecord>,
    index: Option<Box<QueueIndex>>,
}

/// Maps tags to queue positions. Records are numbered consecutively, with wraparound, so that removing the first one
/// renumbers no other.
#[derive(Clone, Default)]
struct QueueIndex {
    record_numbers: HashTable<u16>,
    first_record_number: u16,
}

// SAFETY: the queue's own bytes are pointers and lengths.
unsafe impl Piece for IdQueue {
    fn allocated_bytes(&self) -> usize {
        let index_bytes =
            self.index.as_ref().map_or(0, |index| size_of::<QueueIndex>() + index.record_numbers.allocation_size());
        self.records.capacity() * size_of::<MemberRecord>() + index_bytes
    }
}

#[inline]
fn get_tag(idempotent_id: Key) -> u32 {
    (idempotent_id.hash >> (u64::BITS - TAG_BITS)) as u32
}

/// Spreads `tag` over the high and the low bits, both of which the index uses.
#[inline]
fn tag_to_hash(tag: u32) -> u64 {
    u64::from(tag).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline]
fn read_entry_id(record: &MemberRecord) -> StreamId {
    StreamId::from_u128(u128::from_ne_bytes(record.payload().try_into().expect("the payload is a stream ID")))
}

impl QueueIndex {
    /// Adds the record at `position` of `records`.
    #[inline]
    fn insert(&mut self, records: &VecDeque<MemberRecord>, position: usize) {
        let first_number = self.first_record_number;
        let get_hash = |number: &u16| tag_to_hash(records[number.wrapping_sub(first_number).into()].tag());
        let number = first_number.wrapping_add(position as u16);
        self.record_numbers.insert_unique(get_hash(&number), number, get_hash);
    }

    /// Removes the record at `position` of `records`, and renumbers those before it.
    #[inline]
    fn remove(&mut self, records: &VecDeque<MemberRecord>, position: usize) {
        for renumbered_position in (0..=position).rev() {
            let number = self.first_record_number.wrapping_add(renumbered_position as u16);
            let slot =
                self.record_numbers.find_entry(tag_to_hash(records[renumbered_position].tag()), |&it| it == number);
            let slot = slot.expect("every record is indexed");
            if renumbered_position == position { _ = slot.remove() } else { *slot.into_mut() = number.wrapping_add(1) }
        }
        self.first_record_number = self.first_record_number.wrapping_add(1);
    }
}

impl IdQueue {
    #[inline]
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Returns the entry ID of the oldest record.
    #[inline]
    pub fn first_entry_id(&self) -> Option<StreamId> {
        self.records.front().map(read_entry_id)
    }

    /// Iterates over the idempotent IDs and their entry IDs, oldest first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], StreamId)> {
        self.records.iter().map(|record| (record.key(), read_entry_id(record)))
    }

    /// Returns the position of `idempotent_id`, and the ID of its entry.
    #[inline]
    pub fn find(&self, idempotent_id: Key) -> Option<(usize, StreamId)> {
        let tag = get_tag(idempotent_id);
        let is_match = |record: &MemberRecord| record.tag() == tag && idempotent_id.eq_bytes(record.key());
        let position = match &self.index {
            None => self.records.iter().position(is_match),
            Some(index) => {
                let to_position = |number: &u16| usize::from(number.wrapping_sub(index.first_record_number));
                index
                    .record_numbers
                    .find(tag_to_hash(tag), |it| is_match(&self.records[to_position(it)]))
                    .map(to_position)
            }
        }?;
        Some((position, read_entry_id(&self.records[position])))
    }

    /// Appends `idempotent_id`, which must not be in the queue. The length must be below `max_len`.
    #[inline]
    pub fn push(&mut self, idempotent_id: Key, entry_id: StreamId, max_len: u16) {
        let position = self.len();
        if position == self.records.capacity() {
            self.records.reserve_exact(position.clamp(1, usize::from(max_len) - position));
        }
        let mut record = MemberRecord::new(idempotent_id.bytes, &entry_id.to_u128().to_ne_bytes(), None);
        record.set_tag(get_tag(idempotent_id));
        self.records.push_back(record);
        match &mut self.index {
            Some(index) => index.insert(&self.records, position),
            None if position == MAX_SCANNED_LEN => self.reallocate(),
            None => {}
        }
    }

    /// Removes the record at `position`, in time proportional to `position`.
    #[inline]
    pub fn remove(&mut self, position: usize) {
        if let Some(index) = &mut self.index {
            index.remove(&self.records, position);
        }
        self.records.remove(position);
    }

    /// Frees unused capacity if it is most of the queue's.
    pub fn shrink_if_sparse(&mut self) {
        if self.len() < self.records.capacity() / 4 {
            self.records.shrink_to_fit();
            self.reallocate();
        }
    }

    /// Moves the queue to a new buffer of the same capacity, and builds a new index if it needs one.
    #[cold]
    fn reallocate(&mut self) {
        let mut records = VecDeque::with_capacity(self.records.capacity());
        records.append(&mut self.records);
        self.index = (records.len() > MAX_SCANNED_LEN).then(|| {
            let mut index =
                QueueIndex { record_numbers: HashTable::with_capacity(records.len()), ..Default::default() };
            (0..records.len()).for_each(|position| index.insert(&records, position));
            Box::new(index)
        });
        self.records = records;
    }

    /// Relocates the records at `positions` that exist, and with the first one, small buffers.
    pub fn relocate(&mut self, positions: Range<usize>) {
        if positions.start == 0 && self.allocated_bytes() <= MAX_RELOCATED_BYTES {
            self.reallocate();
        }
        self.records.iter_mut().skip(positions.start).take(positions.len()).for_each(MemberRecord::relocate);
    }

    /// Estimates the size in bytes from the first `sample_count` records.
    pub fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        let sample_count = sample_count.clamp(1, self.len().max(1));
        let sampled_bytes: usize = self.records.iter().take(sample_count).map(|it| it.allocated_bytes()).sum();
        self.allocated_bytes() + sampled_bytes * self.len() / sample_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::versions::run_version_model;

    #[test]
    fn versions_match_vec_model() {
        const MAX_LEN: u16 = 40;
        let modify = |queue: &mut IdQueue, model: &mut Vec<([u8; 1], StreamId)>, rng: &mut fastrand::Rng| {
            let (id, entry_id) = ([rng.u8(..60)], StreamId { ms: rng.u64(..), seq: rng.u64(..) });
            match (rng.u8(..50), queue.find(Key::new(&id))) {
                (0, _) => {
                    model.drain(..rng.usize(..=model.len())).for_each(|_| queue.remove(0));
                    queue.shrink_if_sparse();
                }
                (1, _) => queue.relocate(0..rng.usize(..50)),
                (_, Some((position, _))) => _ = (queue.remove(position), model.remove(position)),
                (_, None) if model.len() == usize::from(MAX_LEN) => _ = (queue.remove(0), model.remove(0)),
                (_, None) => _ = (queue.push(Key::new(&id), entry_id, MAX_LEN), model.push((id, entry_id))),
            }
        };
        run_version_model(IdQueue::default(), Vec::new(), 1500, modify, |queue, model, _| {
            assert!(queue.iter().eq(model.iter().map(|(id, entry_id)| (&id[..], *entry_id))));
            for (position, (id, entry_id)) in model.iter().enumerate() {
                assert_eq!(queue.find(Key::new(id)), Some((position, *entry_id)));
            }
        });
    }

    #[test]
    fn record_numbers_wrap_around() {
        let mut queue = IdQueue::default();
        for number in 0..u64::from(u16::MAX) + 4 {
            if queue.len() == 8 {
                queue.remove(0);
            }
            queue.push(Key::new(&number.to_be_bytes()), StreamId { ms: number, seq: 0 }, 8);
        }
        for (position, (id, entry_id)) in queue.iter().enumerate() {
            assert_eq!(queue.find(Key::new(id)), Some((position, entry_id)));
        }
    }
}
