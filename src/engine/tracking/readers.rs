//! The tracking table, which maps each key to the clients that have read it. It can hold millions of keys, so it uses
//! the store's table, which grows incrementally. A record's payload is the sorted list of the readers' public IDs.

use crate::store::table::EntryPosition;
use crate::store::{Key, Record, Table};

const CLIENT_ID_BYTES: usize = size_of::<u64>();

/// A reader list of at least this length is pruned of clients that have stopped tracking.
const MIN_READERS_TO_PRUNE: usize = 64;

#[derive(Default)]
pub struct TrackingTable {
    table: Table<Record>,
    item_count: usize,
}

fn get_encoded_ids(record: &Record) -> &[[u8; CLIENT_ID_BYTES]] {
    record.payload().as_chunks().0
}

/// Iterates over the public IDs of the readers in `record`.
pub fn iter_reader_ids(record: &Record) -> impl Iterator<Item = u64> {
    get_encoded_ids(record).iter().map(|&bytes| u64::from_ne_bytes(bytes))
}

impl TrackingTable {
    pub fn key_count(&self) -> usize {
        self.table.len()
    }

    pub fn item_count(&self) -> usize {
        self.item_count
    }

    /// Adds `public_id` to the readers of `key`. Each time the list doubles, removes the readers for which
    /// `is_tracking` is false, so that the list of a key that never changes does not grow without bound.
    pub fn add_reader(&mut self, key: Key, public_id: u64, is_tracking: impl Fn(u64) -> bool) {
        let Some((position, record)) = self.table.find(key) else {
            self.table.insert(key.hash, Record::new(key.bytes, &public_id.to_ne_bytes(), None));
            self.item_count += 1;
            return;
        };
        let Err(index) = get_encoded_ids(record).binary_search_by_key(&public_id, |&bytes| u64::from_ne_bytes(bytes))
        else {
            return;
        };
        let record = &mut self.table[position];
        record.splice(index * CLIENT_ID_BYTES..index * CLIENT_ID_BYTES, &[&public_id.to_ne_bytes()]);
        self.item_count += 1;
        let reader_count = get_encoded_ids(record).len();
        if reader_count >= MIN_READERS_TO_PRUNE && reader_count.is_power_of_two() {
            let retained_ids: Vec<_> =
                iter_reader_ids(record).filter(|&reader_id| is_tracking(reader_id)).map(u64::to_ne_bytes).collect();
            record.splice(0..reader_count * CLIENT_ID_BYTES, &[retained_ids.as_flattened()]);
            self.item_count -= reader_count - retained_ids.len();
        }
    }

    /// Removes `key` and returns its record.
    pub fn remove_key(&mut self, key: Key) -> Option<Record> {
        self.table.find(key).map(|(position, _)| position).map(|position| self.remove_at(position))
    }

    /// Removes a random key and returns its record.
    pub fn remove_random_key(&mut self, rng: &mut fastrand::Rng) -> Option<Record> {
        self.table.pick_random_position(rng).map(|position| self.remove_at(position))
    }

    fn remove_at(&mut self, position: EntryPosition) -> Record {
        let record = self.table.remove(position);
        self.item_count -= get_encoded_ids(&record).len();
        record
    }
}
