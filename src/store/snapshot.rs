//! Point-in-time snapshots without a fork.
//!
//! Each entry has a mark bit, and each database records which value of that bit means *captured*: already copied for
//! the snapshot. Inverting the database's value marks all entries as uncaptured at once. A scan then captures the
//! entries in short slices, and the write path captures any entry that is about to change before the scan reaches it.
//! New entries are created as captured.
//!
//! A snapshot of some hash slots must not visit the other entries, so it does not invert the database's value. Instead,
//! an entry of those slots that the scan has not reached has the opposite mark once it is captured, and the scan
//! restores that mark.
//!
//! A small value is copied. A large value is shared with the RDB encoder, so capturing it takes constant time, and a
//! write to it copies only the pieces that it modifies.
//!
//! Memory held only by a snapshot does not count towards `maxmemory`: see `retention/`.

use std::mem;

use super::allocator::MaxmemoryExemption;
use super::entry_buffer::EntryBuffer;
use super::retention::{HUGE_VALUE_BYTES, RetainedVersions, RetentionGuard};
use super::table::EntryPosition;
use super::{AccessClock, Database, Entry, Key, Keyspace, SlotSet, compute_key_slot};

/// Number of elements sampled to estimate the size of a large value.
const MEMORY_SAMPLE_COUNT: usize = 2;
/// Number of entries prefetched together.
const SCAN_BATCH_SIZE: usize = 64;

/// The snapshot's scan position in one database. It stays with the data when databases are swapped or flushed.
#[derive(Clone, Copy)]
pub(super) struct SnapshotCursor {
    /// The database index when the snapshot began.
    db: usize,
    cursor: u64,
}

/// Unordered entries in their state at the start of the snapshot. A batch can be sent to another thread.
#[derive(Default)]
pub struct SnapshotBatch {
    pub entries: EntryBuffer,
    /// Decodes the LRU bits of `entries`. A read may have updated them after the start of the snapshot.
    pub access_clock: AccessClock,
    /// The estimated memory that the entries retain. A huge value is only shared, so it counts as `HUGE_VALUE_BYTES`.
    pub bytes: usize,
    /// Exempts that memory from `maxmemory`.
    _exemption: MaxmemoryExemption,
    /// The part of `bytes` that is allocated outside `entries`, excluding huge values.
    external_bytes: usize,
    /// One guard for each huge value. Declared after `entries`, so that they are dropped later.
    retention_guards: Vec<RetentionGuard>,
}

impl SnapshotBatch {
    #[inline]
    fn push_copy(&mut self, db: usize, entry: &Entry, retained_versions: &mut RetainedVersions) {
        if self.entries.try_push_copy(db, entry) {
            self.bytes += entry.allocated_bytes();
        } else if let Some(entry_copy) = entry.copy_for_snapshot(db) {
            self.push_owned_entry(db, entry_copy, retained_versions);
        }
    }

    fn push_owned_entry(&mut self, db: usize, entry_copy: Entry, retained_versions: &mut RetainedVersions) {
        let bytes = entry_copy.estimate_memory_usage(MEMORY_SAMPLE_COUNT);
        if bytes > HUGE_VALUE_BYTES {
            self.retention_guards.push(retained_versions.retain_entry(&entry_copy));
        } else {
            self.external_bytes += bytes;
        }
        self.bytes += bytes.min(HUGE_VALUE_BYTES);
        self.entries.push(db, entry_copy);
    }
}

/// The keyspace's state for the snapshot in progress.
#[derive(Default)]
pub(super) struct SnapshotState {
    /// The number of databases whose scan is not complete.
    remaining_db_count: usize,
    /// Databases that were flushed before their scan completed.
    pub flushed_databases: Vec<Database>,
    /// The index at which the search for the next database to scan continues.
    next_db: usize,
    /// The entries captured since the last batch was taken.
    batch: SnapshotBatch,
}

impl SnapshotState {
    #[inline]
    pub fn get_retained_bytes(&self) -> usize {
        let SnapshotBatch { entries, external_bytes, .. } = &self.batch;
        entries.allocated_bytes() + external_bytes
    }
}

impl Database {
    /// Returns the [`Entry::snapshot_mark`] that means that `key` is captured.
    #[inline]
    pub(super) fn get_captured_mark(&self, key: Key) -> bool {
        self.captured_mark ^ (self.snapshot_slots.is_some() && self.is_ahead_of_slot_scan(key))
    }

    #[cold]
    fn is_ahead_of_slot_scan(&self, key: Key) -> bool {
        self.snapshot_slots.as_ref().is_some_and(|slots| slots.contains(compute_key_slot(key.bytes)))
            && self.snapshot_cursor.is_some_and(|it| !self.table.is_before_cursor(key, it.cursor))
    }

    /// Copies the entry at `position` and gives it `captured_mark`, unless it already has that mark.
    #[inline]
    fn capture_entry(
        &mut self,
        position: EntryPosition,
        captured_mark: bool,
        db: usize,
        batch: &mut SnapshotBatch,
        retained_versions: &mut RetainedVersions,
    ) {
        let entry = &mut self.table[position];
        if entry.snapshot_mark() != captured_mark {
            entry.set_snapshot_mark(captured_mark);
            batch.push_copy(db, entry, retained_versions);
        }
    }

    /// Advances the snapshot cursor by about `SCAN_BATCH_SIZE` entries, and returns the number visited.
    fn scan_snapshot_batch(
        &mut self,
        positions: &mut Vec<EntryPosition>,
        batch: &mut SnapshotBatch,
        retained_versions: &mut RetainedVersions,
    ) -> usize {
        let Some(SnapshotCursor { db, cursor }) = self.snapshot_cursor else { return 0 };
        positions.clear();
        let cursor = match &self.snapshot_slots {
            Some(slots) => {
                self.table.scan_slots(slots, cursor, SCAN_BATCH_SIZE, |position, _| positions.push(position))
            }
            None => self.table.scan(cursor, SCAN_BATCH_SIZE, |position, _| positions.push(position)),
        };
        positions.iter().for_each(|&position| self.table[position].prefetch_value());
        let captured_mark = self.captured_mark ^ self.snapshot_slots.is_some();
        positions
            .iter()
            .for_each(|&position| self.capture_entry(position, captured_mark, db, batch, retained_versions));
        if self.snapshot_slots.is_some() {
            positions.iter().for_each(|&position| self.table[position].set_snapshot_mark(self.captured_mark));
            self.snapshot_slots.take_if(|_| cursor == 0);
        }
        self.snapshot_cursor = (cursor != 0).then_some(SnapshotCursor { db, cursor });
        positions.len()
    }
}

impl Keyspace {
    /// Begins a snapshot of the current state. The scan of the previous snapshot must be complete, even if it was
    /// cancelled.
    pub fn begin_snapshot(&mut self) {
        assert!(!self.is_snapshot_scan_active(), "the previous snapshot scan is not complete");
        for (db, database) in self.databases.iter_mut().enumerate().filter(|(_, it)| !it.table.is_empty()) {
            database.captured_mark = !database.captured_mark;
            database.snapshot_cursor = Some(SnapshotCursor { db, cursor: 0 });
            self.snapshot.remaining_db_count += 1;
        }
    }

    /// Like [`Keyspace::begin_snapshot`], for the keys in `slots`. Its scan visits only those.
    pub fn begin_slot_snapshot(&mut self, slots: &SlotSet) {
        assert!(!self.is_snapshot_scan_active(), "the previous snapshot scan is not complete");
        if let Some(database) = self.databases.first_mut().filter(|database| !database.table.is_empty()) {
            database.snapshot_cursor = Some(SnapshotCursor { db: 0, cursor: 0 });
            database.snapshot_slots = Some(slots.clone());
            self.snapshot.remaining_db_count += 1;
        }
    }

    /// Returns true if a snapshot has entries that are not captured yet.
    pub fn is_snapshot_scan_active(&self) -> bool {
        self.snapshot.remaining_db_count > 0
    }

    /// Scans about `remaining_count` entries. Stops early once the batch holds `max_batch_bytes`.
    pub fn advance_snapshot_scan(&mut self, mut remaining_count: usize, max_batch_bytes: usize) {
        let SnapshotState { remaining_db_count, flushed_databases, next_db, batch } = &mut self.snapshot;
        let mut positions = Vec::with_capacity(2 * SCAN_BATCH_SIZE);
        while *remaining_db_count > 0 && remaining_count > 0 && batch.bytes < max_batch_bytes {
            // Flushed databases are scanned first, because only the scan keeps their memory allocated.
            let database = flushed_databases.last_mut().unwrap_or(&mut self.databases[*next_db]);
            let was_scanning = database.snapshot_cursor.is_some();
            let visited_count = database.scan_snapshot_batch(&mut positions, batch, &mut self.retained_versions);
            remaining_count = remaining_count.saturating_sub(visited_count.max(1));
            if database.snapshot_cursor.is_none() {
                *remaining_db_count -= usize::from(was_scanning);
                match flushed_databases.pop() {
                    Some(database) => self.lazy_free_queue.push_database(database),
                    None => *next_db = (*next_db + 1) % self.databases.len(),
                }
            }
        }
    }

    /// Returns the estimated memory retained by the current batch.
    pub fn snapshot_batch_bytes(&self) -> usize {
        self.snapshot.batch.bytes
    }

    /// Takes the entries that the scan and the write path have captured.
    pub fn take_snapshot_batch(&mut self) -> SnapshotBatch {
        SnapshotBatch {
            access_clock: self.get_access_clock(),
            _exemption: MaxmemoryExemption::new(self.snapshot.get_retained_bytes()),
            ..mem::take(&mut self.snapshot.batch)
        }
    }

    /// Copy-on-write hook. Must be called before the entry at `position` is modified or removed.
    #[inline(always)]
    pub(super) fn capture_before_write(&mut self, db: usize, position: EntryPosition) {
        #[inline(never)]
        fn capture_slow_path(keyspace: &mut Keyspace, db: usize, position: EntryPosition) {
            let database = &mut keyspace.databases[db];
            if let Some(snapshot_cursor) = database.snapshot_cursor {
                let captured_mark = match database.snapshot_slots {
                    Some(_) => database.get_captured_mark(Key::new(database.table[position].key())),
                    None => database.captured_mark,
                };
                database.capture_entry(
                    position,
                    captured_mark,
                    snapshot_cursor.db,
                    &mut keyspace.snapshot.batch,
                    &mut keyspace.retained_versions,
                );
            }
        }
        if self.is_snapshot_scan_active() {
            capture_slow_path(self, db, position);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::protocol::MIN_SHARED_BYTES;
    use crate::store::{Event, ExpiryUpdate, Key, ValueType, string};

    type KeyspaceContents = BTreeMap<(usize, Vec<u8>), (Vec<u8>, Option<i64>)>;

    fn insert_entry(contents: &mut KeyspaceContents, db: usize, entry: &Entry) {
        let old_value =
            contents.insert((db, entry.key().to_vec()), (string::get_bytes(entry).to_vec(), entry.expires_at()));
        assert!(old_value.is_none(), "duplicate entry");
    }

    fn apply_random_change(keyspace: &mut Keyspace, rng: &mut fastrand::Rng, key_count: u32) {
        let db_count = keyspace.databases().len();
        let (db, other_db, now) = (rng.usize(..db_count), rng.usize(..db_count), keyspace.now);
        let [name, other_name] = [(); 2].map(|()| rng.u32(..key_count).to_string().into_bytes());
        let mut writer = keyspace.lookup_write(db, Key::new(&name));
        match rng.u32(..5000) {
            0..2500 => {
                let value = vec![rng.u8(..); if rng.u8(..) == 0 { MIN_SHARED_BYTES } else { 5 }];
                writer.set_string(
                    value[..].into(),
                    if rng.bool() { ExpiryUpdate::At(now + 3) } else { ExpiryUpdate::Clear },
                );
            }
            2500..3300 => string::edit_bytes(writer.get_or_create_mut(ValueType::String).unwrap(), 1, |bytes| {
                bytes[0] = rng.u8(..)
            }),
            3300..4000 => _ = writer.delete_key(),
            4000..4900 => {
                let entry = writer.take_entry();
                drop(writer);
                writer = keyspace.lookup_write(other_db, Key::new(&other_name));
                entry.into_iter().for_each(|entry| writer.set_entry(entry.with_key(&other_name)));
            }
            choice => {
                drop(writer);
                match choice {
                    4900 => keyspace.flush_database(db, rng.bool()),
                    4901..4920 => keyspace.swap_databases(db, other_db),
                    4920..4930 => keyspace.now += 1,
                    _ => _ = keyspace.run_active_expiry(50),
                }
                return;
            }
        }
        writer.signal_modified(Event::EXPIRE);
    }

    /// Takes a snapshot of `slots`, or of all keys, during random changes, and compares it with the initial state.
    fn assert_snapshot_is_exact(
        keyspace: &mut Keyspace,
        rng: &mut fastrand::Rng,
        key_count: u32,
        slots: Option<SlotSet>,
    ) {
        (0..15_000).for_each(|_| apply_random_change(keyspace, rng, key_count));
        let (mut expected, mut actual, mut batches) = (KeyspaceContents::new(), KeyspaceContents::new(), Vec::new());
        for (db, database) in keyspace.databases().iter().enumerate() {
            database.table().iter().for_each(|entry| insert_entry(&mut expected, db, entry));
        }
        expected.retain(|(_, key), _| slots.as_ref().is_none_or(|slots| slots.contains(compute_key_slot(key))));
        match &slots {
            Some(slots) => keyspace.begin_slot_snapshot(slots),
            None => keyspace.begin_snapshot(),
        }
        while keyspace.is_snapshot_scan_active() {
            (0..200).for_each(|_| apply_random_change(keyspace, rng, key_count));
            keyspace.advance_snapshot_scan(50, usize::MAX);
            batches.push(keyspace.take_snapshot_batch());
        }
        batches
            .iter()
            .flat_map(|batch| batch.entries.iter())
            .for_each(|(db, entry)| insert_entry(&mut actual, db, entry));
        assert!(actual == expected, "got {} entries, expected {}", actual.len(), expected.len());
    }

    #[test]
    fn snapshot_matches_keyspace_at_start_despite_concurrent_writes() {
        let (mut rng, mut keyspace) = (fastrand::Rng::with_seed(4), Keyspace::new(3, 0));
        for key_count in [10, 8000, 300, 8000, 8000, 20] {
            assert_snapshot_is_exact(&mut keyspace, &mut rng, key_count, None);
        }
    }

    #[test]
    fn slot_snapshot_is_exact_and_leaves_the_marks_for_the_next_snapshot() {
        let (mut rng, mut keyspace) = (fastrand::Rng::with_seed(5), Keyspace::new(1, 0));
        keyspace.enable_cluster_mode();
        for ranges in ["0-9000 16000-16383", "", "5-5 300-12000", "0-16383", ""] {
            assert_snapshot_is_exact(&mut keyspace, &mut rng, 3000, SlotSet::parse_ranges(ranges));
        }
    }
}
