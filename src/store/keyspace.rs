//! The databases and the read path. The write path is in `write.rs`, and expiry in `expiry.rs`.

use std::mem;
use std::sync::Arc;

use indexmap::IndexSet;

use super::AccessTracking;
use super::allocator::{self, MaxmemoryExemption};
use super::eviction::EvictionPool;
use super::module_value::DbKeyRef;
use super::prefetcher::LookupCache;
use super::retention::RetainedVersions;
use super::size_histograms::{SizeHistograms, ValueEdit};
use super::snapshot::{SnapshotCursor, SnapshotState};
use super::stream::ProducerExpirySchedule;
use super::table::EntryPosition;
use super::{
    BlessedKeys, ChangeLog, CommitTracker, Entry, Event, ExpiryMode, Key, KeyEvent, KeyEventBuffer, LogSegment, Millis,
    Object, SlotSet, Table, copy_on_write,
};
use crate::rdb::{RdbFeatureCounts, RdbFeatures};

/// A value with more allocations than this is dropped on a BIO thread.
pub(super) const LAZY_FREE_THRESHOLD: usize = 64;

/// Number of keys sampled to estimate the size of a flushed database.
const MEMORY_SAMPLE_COUNT: usize = 64;

/// One numbered database.
#[derive(Default)]
pub struct Database {
    pub(super) table: Table<Entry>,
    pub(super) blessed_keys: BlessedKeys,
    /// The value of [`Entry::snapshot_mark`] that means that the entry is already captured.
    pub(super) captured_mark: bool,
    pub(super) snapshot_cursor: Option<SnapshotCursor>,
    /// `Some` while a snapshot scans only these hash slots.
    pub(super) snapshot_slots: Option<SlotSet>,
    /// The table cursor of the eviction scan.
    pub(super) eviction_cursor: u64,
    /// Exempts the database's memory from `maxmemory` after a flush. Declared after `table`, so that it is dropped
    /// later.
    exemption: MaxmemoryExemption,
    volatile_key_count: usize,
    expires_at_sum: i128,
    pub(super) feature_counts: RdbFeatureCounts,
    pub(super) size_histograms: SizeHistograms,
    pub(super) producer_expiry_schedule: ProducerExpirySchedule,
}

impl Database {
    pub(super) fn new(is_slot_partitioned: bool, counts_groups: bool) -> Self {
        Self {
            size_histograms: SizeHistograms::new(counts_groups),
            table: if is_slot_partitioned { Table::new_slot_partitioned() } else { Table::default() },
            ..Self::default()
        }
    }

    /// Returns the table of keys, including expired keys that have not been deleted yet.
    #[inline]
    pub fn table(&self) -> &Table<Entry> {
        &self.table
    }

    /// Returns the keys that are protected from eviction.
    #[inline]
    pub fn blessed_keys(&self) -> &BlessedKeys {
        &self.blessed_keys
    }

    /// Returns the number of keys with a TTL.
    pub fn volatile_key_count(&self) -> usize {
        self.volatile_key_count
    }

    /// Returns the number of collections that have a member with a TTL.
    pub fn volatile_collection_count(&self) -> usize {
        self.feature_counts.count_keys(RdbFeatures::FIELD_TTLS | RdbFeatures::MEMBER_TTLS)
    }

    /// Returns the number of keys that use each feature that limits the RDB version.
    pub fn feature_counts(&self) -> &RdbFeatureCounts {
        &self.feature_counts
    }

    /// Returns the average TTL of the keys that have one.
    pub fn get_average_ttl_ms(&self, now: Millis) -> Millis {
        self.expires_at_sum.checked_div(self.volatile_key_count as i128).map_or(0, |mean| (mean as Millis - now).max(0))
    }

    /// Estimates the size in bytes from a sample of keys.
    fn estimate_memory_usage(&self) -> usize {
        let sample_count = self.table.len().min(MEMORY_SAMPLE_COUNT);
        let sampled_bytes: usize =
            self.table.iter().take(sample_count).map(|entry| entry.estimate_memory_usage(2)).sum();
        self.table.allocated_bytes()
            + self.blessed_keys.allocated_bytes()
            + (sampled_bytes / sample_count.max(1)).saturating_mul(self.table.len())
    }

    #[inline]
    pub(super) fn update_expiry_stats(&mut self, old_expires_at: Option<Millis>, new_expires_at: Option<Millis>) {
        if old_expires_at != new_expires_at {
            self.volatile_key_count =
                self.volatile_key_count + usize::from(new_expires_at.is_some()) - usize::from(old_expires_at.is_some());
            self.expires_at_sum += i128::from(new_expires_at.unwrap_or(0)) - i128::from(old_expires_at.unwrap_or(0));
        }
    }
}

/// Counters for INFO.
#[derive(Default)]
pub struct KeyspaceStats {
    pub hits: u64,
    pub misses: u64,
    pub expired_keys: u64,
    pub expired_members: u64,
    /// The parts of `expired_keys` and `expired_members` that active expiry deleted.
    pub actively_expired_keys: u64,
    pub actively_expired_members: u64,
    pub evicted_keys: u64,
    pub relocated_keys: u64,
}

/// Selects the kinds of deletion that free large values on a BIO thread.
#[derive(Clone, Copy, Default)]
pub struct LazyFreeOptions {
    /// Applies when a key expires.
    pub on_expire: bool,
    /// Applies when a key is evicted.
    pub on_eviction: bool,
    /// Applies when a command overwrites a value or deletes it as a side effect.
    pub on_server_del: bool,
}

/// Values waiting to be dropped on a BIO thread.
#[derive(Default)]
pub struct LazyFreeQueue {
    /// The allocations to drop.
    pub items: Vec<Box<dyn Send>>,
    /// The number of top-level values in `items`. A database counts as one per key.
    pub value_count: usize,
}

impl LazyFreeQueue {
    /// Queues `item`, and immediately exempts its estimated size `bytes` from `maxmemory`.
    #[inline(never)]
    pub(super) fn push(&mut self, bytes: usize, item: impl Send + 'static) {
        self.items.push(Box::new((item, MaxmemoryExemption::new(bytes))));
    }

    pub(super) fn push_database(&mut self, database: Database) {
        self.value_count += database.table.len();
        self.items.push(Box::new(database));
    }
}

/// All databases, with the state that the read and write paths update.
pub struct Keyspace {
    pub(super) databases: Vec<Database>,
    /// The current time. It is constant during a top-level command.
    pub now: Millis,
    /// How keys whose expiry time has passed are treated.
    pub expiry_mode: ExpiryMode,
    /// True if accessing a key updates its LRU bits.
    pub is_touch_enabled: bool,
    /// What the LRU bits of entries record.
    pub access_tracking: AccessTracking,
    /// Which deletions free large values on a BIO thread.
    pub lazy_free_options: LazyFreeOptions,
    /// The number of changes that commands have made.
    pub change_count: u64,
    /// Key events that have not been dispatched yet.
    pub key_events: KeyEventBuffer,
    /// The commands to propagate to the append-only file and to replicas.
    pub change_log: ChangeLog,
    /// Tracks which changes are committed.
    pub commit_tracker: CommitTracker,
    /// Deleted large values that have not been freed yet.
    pub lazy_free_queue: LazyFreeQueue,
    /// The random number generator for all commands.
    pub rng: fastrand::Rng,
    /// Counters for INFO.
    pub stats: KeyspaceStats,
    /// In cluster mode, the slots whose keys are not hidden: see `hidden_keys.rs`.
    pub(super) visible_slots: Option<SlotSet>,
    /// The number of times that a database has been flushed.
    flush_count: u64,
    /// The database at which active expiry continues.
    pub(super) active_expiry_db: usize,
    /// The (database, key) pairs of sorted sets that may have deferred removals.
    pub(super) keys_pending_cleanup: IndexSet<(usize, Box<[u8]>)>,
    pub(super) eviction_pool: EvictionPool,
    pub(super) lookup_cache: LookupCache,
    /// See `size_histograms.rs`.
    pub(super) value_edit: Option<ValueEdit>,
    pub(super) snapshot: SnapshotState,
    pub(super) retained_versions: RetainedVersions,
}

impl Keyspace {
    /// Creates `database_count` empty databases.
    pub fn new(database_count: usize, seed: u64) -> Self {
        Self {
            databases: (0..database_count).map(|_| Database::default()).collect(),
            now: 0,
            expiry_mode: ExpiryMode::Remove,
            is_touch_enabled: true,
            lazy_free_options: LazyFreeOptions::default(),
            change_count: 0,
            key_events: KeyEventBuffer::default(),
            change_log: ChangeLog::default(),
            lazy_free_queue: LazyFreeQueue::default(),
            rng: fastrand::Rng::with_seed(seed),
            stats: KeyspaceStats::default(),
            visible_slots: None,
            flush_count: 0,
            active_expiry_db: 0,
            keys_pending_cleanup: IndexSet::new(),
            access_tracking: AccessTracking::default(),
            eviction_pool: EvictionPool::default(),
            snapshot: SnapshotState::default(),
            retained_versions: RetainedVersions::default(),
            commit_tracker: CommitTracker::default(),
            lookup_cache: LookupCache::default(),
            value_edit: None,
        }
    }

    /// Replaces all databases with a single empty one that is partitioned by hash slot.
    pub fn enable_cluster_mode(&mut self) {
        self.databases = vec![Database::new(true, false)];
    }

    /// Returns the databases in index order.
    #[inline]
    pub fn databases(&self) -> &[Database] {
        &self.databases
    }

    /// Looks up `key` for reading: applies lazy expiry, counts the hit or miss, and updates the LRU bits.
    #[inline(always)]
    pub fn lookup_read(&mut self, db: usize, key: Key) -> Option<&Entry> {
        let position = self.find_and_update_stats(db, key)?;
        Some(self.touch_entry(db, position))
    }

    /// Like [`Keyspace::lookup_read`], without updating the LRU bits. For commands such as TTL.
    #[inline]
    pub fn lookup_read_no_touch(&mut self, db: usize, key: Key) -> Option<&Entry> {
        self.find_and_update_stats(db, key).map(|position| &self.databases[db].table[position])
    }

    /// Looks up `key` without side effects. Allows borrowing several entries at once, after `lookup_read` of each.
    #[inline]
    pub fn peek_entry(&self, db: usize, key: Key) -> Option<&Entry> {
        self.find_entry(db, key).map(|(_, entry)| entry).filter(|entry| self.is_live(entry))
    }

    #[inline(always)]
    pub(super) fn find_and_update_stats(&mut self, db: usize, key: Key) -> Option<EntryPosition> {
        let position = self.find_live_key(db, key, false);
        if position.is_some() {
            self.stats.hits += 1;
        } else {
            self.stats.misses += 1;
            self.key_events.record_event(
                key.bytes,
                KeyEvent { db, event: Event::MISS, is_new_key: false, old_and_new_type: None },
            );
        }
        position
    }

    /// Returns the memory held by the open log segment and the current snapshot batch.
    #[inline]
    pub fn get_buffered_bytes(&self) -> usize {
        self.change_log.capacity() + self.snapshot.get_retained_bytes()
    }

    /// Returns a counter that every flush increments, even that of an empty database.
    pub fn flush_count(&self) -> u64 {
        self.flush_count
    }

    /// Deletes every key of database `db`.
    pub fn flush_database(&mut self, db: usize, lazy: bool) {
        self.databases[db].debug_assert_size_histograms();
        self.flush_count += 1;
        self.change_count += 1;
        if !self.databases[db].table.is_empty() {
            self.commit_tracker.record_global_change();
            let empty_database =
                Database::new(self.databases[db].table.is_slot_partitioned(), self.databases[db].counts_groups());
            let mut old_database = mem::replace(&mut self.databases[db], empty_database);
            // Sampling can miss a few huge values, so flushing the last non-empty database exempts all counted memory.
            let (lower_databases, higher_databases) = self.databases.split_at(db);
            let is_keyspace_empty =
                higher_databases.iter().chain(lower_databases).all(|database| database.table.is_empty());
            let counted_bytes = allocator::get_counted_bytes().saturating_sub(self.get_buffered_bytes());
            old_database.exemption.set_bytes(if is_keyspace_empty {
                counted_bytes
            } else {
                old_database.estimate_memory_usage().min(counted_bytes)
            });
            self.change_count += old_database.table.len() as u64;
            if old_database.snapshot_cursor.is_some() {
                self.snapshot.flushed_databases.push(old_database);
            } else if lazy {
                self.lazy_free_queue.push_database(old_database);
            }
        }
    }

    /// Swaps the contents of two databases.
    pub fn swap_databases(&mut self, first_db: usize, second_db: usize) {
        self.change_count += 1;
        self.commit_tracker.record_global_change();
        self.databases.swap(first_db, second_db);
        let map_db = |db| {
            [(first_db, second_db), (second_db, first_db)].iter().find(|pair| pair.0 == db).map_or(db, |pair| pair.1)
        };
        self.keys_pending_cleanup = self.keys_pending_cleanup.drain(..).map(|(db, key)| (map_db(db), key)).collect();
    }

    /// Enables or disables the change log and commit tracking. Must be called directly after `seal_log_segment`.
    pub fn configure_change_log(&mut self, is_log_enabled: bool, is_commit_tracking_enabled: bool) {
        if mem::replace(&mut self.change_log.is_enabled, is_log_enabled) != is_log_enabled {
            self.change_log.reset_selected_db();
        }
        if self.commit_tracker.is_enabled() != is_commit_tracking_enabled {
            self.commit_tracker.set_enabled(is_commit_tracking_enabled);
        }
    }

    /// Seals the open log segment and returns it with its number, or `None` if nothing changed. Must be called between
    /// commands.
    pub fn seal_log_segment(&mut self) -> Option<(u64, LogSegment)> {
        let segment = self.change_log.take_segment();
        (!segment.is_empty() || self.commit_tracker.has_unsealed_changes())
            .then(|| (self.commit_tracker.seal_segment(), segment))
    }

    /// Drops `object`, or queues it for a BIO thread if it is large and `lazy` is true.
    #[inline]
    pub(super) fn free_object(&mut self, object: Option<Arc<dyn Object>>, lazy: bool) {
        #[inline(never)]
        fn free_slow_path(keyspace: &mut Keyspace, object: Arc<dyn Object>, lazy: bool) {
            if lazy && object.estimate_free_effort() > LAZY_FREE_THRESHOLD {
                let guard = keyspace.retained_versions.retain_deleted_object(&object);
                keyspace.lazy_free_queue.value_count += 1;
                keyspace.lazy_free_queue.items.push(Box::new((object, guard)));
            } else {
                drop(object);
                // The value that replaces `object` has not released its pieces.
                copy_on_write::reset_released_bytes();
            }
        }
        if let Some(object) = object {
            free_slow_path(self, object, lazy);
        }
    }

    #[inline]
    pub(super) fn free_entry(&mut self, db: usize, mut entry: Entry, lazy: bool) {
        if entry.as_dyn_object().is_some() {
            entry.as_module_value().inspect(|value| value.notify_unlink(DbKeyRef { db, key: entry.key() }));
            self.free_object(entry.set_packed(b""), lazy);
        }
    }
}
