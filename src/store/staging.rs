//! Staging databases that are loaded on any thread and then swapped into the keyspace atomically (Redis's tempDb).

use std::mem;

use super::table::TableItem;
use super::{AccessClock, Database, Entry, Key, Keyspace, hash_bytes};
use crate::rdb::RdbFeatures;

/// Number of keys that are prefetched together. A loop that only prefetches overlaps more cache and TLB misses.
const PREFETCH_WINDOW_SIZE: usize = 16;
/// A table is sized for at most this multiple of the keys that it holds, because a key count hint may be corrupt.
const MAX_RESERVATION_FACTOR: usize = 16;

/// A decoded entry with its hash and database, ready for insertion into a [`StagingKeyspace`].
pub struct LoadedEntry {
    db: usize,
    hash: u64,
    entry: Entry,
    is_blessed: bool,
}

/// Databases that are not yet visible to commands.
pub struct StagingKeyspace {
    databases: Vec<Database>,
    /// One element for each of `databases`.
    reservations: Vec<Reservation>,
}

/// Sizes a table for an unverified key count, in steps that the keys inserted so far justify.
#[derive(Clone, Copy, Default)]
struct Reservation {
    hinted_key_count: usize,
    reserved_key_count: usize,
}

impl Reservation {
    /// Returns the key count to reserve for a table that has `key_count` keys, or `None` if it needs no more capacity.
    #[inline]
    fn take_next_step(&mut self, key_count: usize) -> Option<usize> {
        if !(self.reserved_key_count..self.hinted_key_count).contains(&key_count) {
            return None;
        }
        // Each step rehashes the table. Dividing down from the hint keeps the table small before the last step.
        self.reserved_key_count = self.hinted_key_count;
        while self.reserved_key_count / MAX_RESERVATION_FACTOR > key_count {
            self.reserved_key_count /= MAX_RESERVATION_FACTOR;
        }
        Some(self.reserved_key_count)
    }
}

/// The properties of the target keyspace that are required to build a [`StagingKeyspace`].
#[derive(Clone, Copy)]
pub struct StagingOptions {
    pub database_count: usize,
    is_slot_partitioned: bool,
    counts_groups: bool,
    pub access_clock: AccessClock,
}

impl LoadedEntry {
    /// `db` must be less than [`StagingOptions::database_count`].
    #[inline(always)]
    pub fn new(db: usize, entry: Entry, is_blessed: bool) -> Self {
        Self { db, hash: hash_bytes(entry.key()), entry, is_blessed }
    }
}

impl StagingKeyspace {
    /// Creates empty databases.
    pub fn new(options: StagingOptions) -> Self {
        Self {
            databases: (0..options.database_count)
                .map(|_| Database::new(options.is_slot_partitioned, options.counts_groups))
                .collect(),
            reservations: vec![Reservation::default(); options.database_count],
        }
    }

    /// Records that database `db` is expected to receive `key_count` keys. Any values are accepted.
    pub fn set_key_count_hint(&mut self, db: usize, key_count: usize) {
        if let Some(reservation) = self.reservations.get_mut(db) {
            reservation.hinted_key_count = key_count;
        }
    }

    /// Frees the capacity that was reserved for keys that were not inserted.
    pub fn release_unused_capacity(&mut self) {
        for (database, reservation) in self.databases.iter_mut().zip(&self.reservations) {
            if database.table.len() < reservation.reserved_key_count {
                database.table.shrink_to_fit();
            }
        }
    }

    /// Iterates over all entries, each with its database index.
    pub fn iter_entries(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.databases.iter().enumerate().flat_map(|(db, database)| database.table.iter().map(move |entry| (db, entry)))
    }

    /// Returns true if `entry` of database `db` is protected from eviction.
    pub fn is_blessed(&self, db: usize, entry: &Entry) -> bool {
        self.databases[db].blessed_keys.contains_entry(entry)
    }

    /// Inserts `loaded_entries`. Stops at the first duplicate key and returns its entry as the error.
    pub fn insert_entries(&mut self, loaded_entries: Vec<LoadedEntry>) -> Result<(), Entry> {
        let mut loaded_entries = loaded_entries.into_iter();
        while let Some(window) = loaded_entries.as_slice().chunks(PREFETCH_WINDOW_SIZE).next() {
            window.iter().for_each(|loaded| self.databases[loaded.db].table.prefetch_bucket(loaded.hash));
            window.iter().for_each(|loaded| loaded.entry.prefetch());
            loaded_entries.by_ref().take(PREFETCH_WINDOW_SIZE).try_for_each(|loaded| self.insert_entry(loaded))?;
        }
        Ok(())
    }

    #[inline]
    fn insert_entry(&mut self, LoadedEntry { db, hash, entry, is_blessed }: LoadedEntry) -> Result<(), Entry> {
        let database = &mut self.databases[db];
        if let Some(key_count) = self.reservations[db].take_next_step(database.table.len()) {
            database.table.reserve(key_count);
        }
        if database.table.find(Key { bytes: entry.key(), hash }).is_some() {
            return Err(entry);
        }
        database.update_expiry_stats(None, entry.expires_at());
        database.feature_counts.update(RdbFeatures::empty(), entry.get_rdb_features());
        if is_blessed {
            database.blessed_keys.set_membership(&entry, hash, true);
        }
        database.producer_expiry_schedule.add_entry(&entry);
        database.size_histograms.add_entry(&entry, entry.get_value_size());
        database.table.insert(hash, entry);
        Ok(())
    }
}

impl Keyspace {
    /// Returns the options for a [`StagingKeyspace`] that can replace this keyspace's databases.
    pub fn get_staging_options(&self) -> StagingOptions {
        let is_slot_partitioned = self.databases[0].table.is_slot_partitioned();
        StagingOptions {
            database_count: self.databases.len(),
            is_slot_partitioned,
            counts_groups: self.databases[0].counts_groups(),
            access_clock: self.get_access_clock(),
        }
    }

    /// Replaces the databases, which must have been flushed, with those of `staging`. Writes nothing to the change log.
    pub fn replace_databases(&mut self, staging: StagingKeyspace) {
        assert_eq!(staging.databases.len(), self.databases.len());
        let old_databases = mem::replace(&mut self.databases, staging.databases);
        // `stream-stats` may have changed during the load.
        self.set_group_counting(old_databases[0].counts_groups());
        self.snapshot
            .flushed_databases
            .extend(old_databases.into_iter().filter(|database| database.snapshot_cursor.is_some()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ValueType;

    #[test]
    fn table_size_is_bounded_by_inserted_keys_for_any_hint() {
        const KEY_COUNT: usize = 20_000;
        let options = Keyspace::new(1, 0).get_staging_options();
        for hint in [0, 100, KEY_COUNT, 15 * KEY_COUNT, 1 << 40, usize::MAX] {
            let mut staging = StagingKeyspace::new(options);
            [0, 1, usize::MAX].into_iter().for_each(|db| staging.set_key_count_hint(db, hint));
            for key_count in 1..=KEY_COUNT {
                let entry = Entry::new(&key_count.to_le_bytes(), ValueType::String, b"", None);
                assert!(staging.insert_entries(vec![LoadedEntry::new(0, entry, false)]).is_ok());
                assert!(staging.reservations[0].reserved_key_count <= MAX_RESERVATION_FACTOR * key_count);
            }
            assert!(staging.reservations[0].reserved_key_count >= hint.min(KEY_COUNT));
            staging.release_unused_capacity();
            let table_bytes = staging.databases[0].table.allocated_bytes();
            assert!(table_bytes < 15 * KEY_COUNT, "{table_bytes} bytes for hint = {hint}");
        }
    }
}
