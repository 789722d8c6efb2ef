//! The table of a large set, hash or sorted set. It tracks the total size of its records, so that MEMORY USAGE does not
//! read them.

use std::ops::{Deref, DerefMut};

use super::batch::MAX_BATCH_LEN;
use crate::store::table::{EntryPosition, MAX_PREFETCHED_ITEM_BYTES, MemberRecord, TableItem as _};
use crate::store::{Key, Table, hash_bytes};

/// A [`Table`] of records with their total size. To resize a record, use [`MemberTable::modify_record`].
#[derive(Clone, Default)]
pub struct MemberTable {
    table: Table<MemberRecord>,
    record_bytes: usize,
}

impl Deref for MemberTable {
    type Target = Table<MemberRecord>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl DerefMut for MemberTable {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.table
    }
}

impl MemberTable {
    /// Builds a table that is sized for `records`. Returns `None` if two of them have the same key.
    pub fn from_records(records: Vec<MemberRecord>) -> Option<Self> {
        let (mut table, mut records, mut hashes) = (Self::default(), records.into_iter(), Vec::new());
        table.reserve(records.len());
        while records.len() > 0 {
            hashes.extend(records.as_slice().iter().take(MAX_BATCH_LEN).map(|record| hash_bytes(record.key())));
            hashes.iter().for_each(|&hash| table.prefetch_bucket_to_l2(hash));
            for (hash, record) in hashes.drain(..).zip(&mut records) {
                table.find(Key { bytes: record.key(), hash }).is_none().then(|| table.insert(hash, record))?;
            }
        }
        Some(table)
    }

    /// See [`Table::iter`].
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &MemberRecord> {
        self.table.iter_with_prefetch(self.get_prefetched_record_bytes())
    }

    /// Prefetches the records with `hashes`, which are about to be looked up.
    #[inline]
    pub fn prefetch_records(&self, hashes: impl Iterator<Item = u64> + Clone) {
        let record_bytes = self.get_prefetched_record_bytes();
        hashes.clone().for_each(|hash| self.prefetch_bucket_to_l2(hash));
        hashes.filter_map(|hash| self.find_by_tag(hash)).for_each(|it| it.prefetch_leading_bytes(record_bytes));
    }

    /// Prefetching more than a short record would nearly double the memory traffic.
    #[inline]
    fn get_prefetched_record_bytes(&self) -> usize {
        self.get_average_record_bytes().clamp(1, MAX_PREFETCHED_ITEM_BYTES)
    }

    /// See [`Table::clone_empty`].
    pub fn clone_empty(&self) -> Self {
        Self { table: self.table.clone_empty(), record_bytes: 0 }
    }

    /// See [`Table::insert`].
    #[inline]
    pub fn insert(&mut self, hash: u64, record: MemberRecord) -> EntryPosition {
        self.record_bytes += record.allocated_bytes();
        self.table.insert(hash, record)
    }

    /// See [`Table::remove`].
    #[inline]
    pub fn remove(&mut self, position: EntryPosition) -> MemberRecord {
        let record = self.table.remove(position);
        self.record_bytes -= record.allocated_bytes();
        record
    }

    /// Calls `modify`, which may resize the record, on the record at `position`.
    #[inline]
    pub fn modify_record(&mut self, position: EntryPosition, modify: impl FnOnce(&mut MemberRecord)) {
        let record = &mut self.table[position];
        self.record_bytes -= record.allocated_bytes();
        modify(record);
        self.record_bytes += record.allocated_bytes();
    }

    /// Returns the size of the table and its records. The size of a table with very many segments is sampled.
    pub fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        const MIN_SEGMENT_SAMPLES: usize = 512;
        self.table.estimate_allocated_bytes(sample_count.max(MIN_SEGMENT_SAMPLES)) + self.record_bytes
    }

    /// Returns the average size of a record.
    #[inline]
    pub fn get_average_record_bytes(&self) -> usize {
        self.record_bytes / self.table.len().max(1)
    }
}
