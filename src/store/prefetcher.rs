//! Prefetches the keys of upcoming commands.
//!
//! A lookup in a large table has two cache misses: the bucket, then the entry. Taken serially, they dominate the cost
//! of a command. The prefetcher processes keys in windows so that the misses overlap: while the commands of one window
//! run, the entries of the next window and the buckets of the window after that are loading. Spreading the prefetches
//! evenly between commands is slower, because each prefetch must wait for address translation before it retires.

use super::sorted_set::{OrderHint, prefetch_tree_paths};
use super::table::EntryPosition;
use super::{Entry, Key, Keyspace, PrefetchStage, Slot, fields};

/// Number of keys per window, and the maximum number of one command's keys that are prefetched before it starts.
pub const PREFETCH_WINDOW_SIZE: usize = 32;

/// Large enough that the keys of two windows rarely collide.
const LOOKUP_CACHE_SIZE: usize = 512;
const VALUE_SAMPLE_COUNT: usize = 5;

/// A key that is about to be looked up. An incorrect hint costs only time.
#[derive(Clone, Copy, Debug)]
pub struct PrefetchHint {
    /// The key's hash.
    pub hash: u64,
    /// The hash of a member that will be looked up in the key's value, or zero.
    pub member_hash: u64,
    /// The command's access to the order of a sorted set.
    pub order: Option<OrderHint>,
    /// The database index.
    pub db: u32,
    /// The key's hash slot, in cluster mode.
    pub slot: Slot,
}

impl PrefetchHint {
    /// Creates a hint for the whole value of the key with `hash`.
    #[inline]
    pub fn for_key(hash: u64, db: u32) -> Self {
        Self { hash, member_hash: 0, order: None, db, slot: 0 }
    }
}

/// Table positions found by the prefetcher, indexed by key hash. Later prefetch stages and the command check this cache
/// first, to avoid another table search. The table may have changed since, so a cached position must be verified.
pub(super) struct LookupCache([(u64, EntryPosition); LOOKUP_CACHE_SIZE]);

impl Default for LookupCache {
    fn default() -> Self {
        Self([(0, EntryPosition::INVALID); LOOKUP_CACHE_SIZE])
    }
}

impl Keyspace {
    /// Returns the hint for a `key` that the parser has not hinted.
    #[inline]
    pub fn create_prefetch_hint(&self, db: usize, key: Key) -> PrefetchHint {
        let slot = if self.databases[db].table.is_slot_partitioned() { super::compute_key_slot(key.bytes) } else { 0 };
        PrefetchHint { slot, ..PrefetchHint::for_key(key.hash, db as u32) }
    }

    #[inline(always)]
    fn get_cached_entry(&self, db: usize, hash: u64) -> Option<(EntryPosition, &Entry)> {
        let (cached_hash, position) = self.lookup_cache.0[hash as usize % LOOKUP_CACHE_SIZE];
        if cached_hash == hash { Some((position, self.databases[db].table.get_by_position(position)?)) } else { None }
    }

    /// Returns the position and entry of `key`, even if it has expired.
    #[inline(always)]
    pub(super) fn find_entry(&self, db: usize, key: Key) -> Option<(EntryPosition, &Entry)> {
        self.get_cached_entry(db, key.hash)
            .filter(|(_, entry)| key.eq_bytes(entry.key()))
            .or_else(|| self.find_entry_uncached(db, key))
    }

    #[inline(never)]
    fn find_entry_uncached(&self, db: usize, key: Key) -> Option<(EntryPosition, &Entry)> {
        self.databases[db].table.find(key)
    }
}

/// Prefetches a list of keys ahead of their use.
pub struct Prefetcher<'a> {
    hints: &'a [PrefetchHint],
    /// The number of keys that are fully prefetched.
    prefetched_count: usize,
}

impl<'a> Prefetcher<'a> {
    /// Creates a prefetcher without starting any prefetch.
    pub fn new(hints: &'a [PrefetchHint]) -> Self {
        Self { hints, prefetched_count: 0 }
    }

    /// Ensures that the first `count` keys are prefetched.
    #[inline]
    pub fn prefetch_up_to(&mut self, keyspace: &mut Keyspace, count: usize) {
        while self.prefetched_count < count {
            self.prefetch_next_window(keyspace);
        }
    }

    #[inline(never)]
    fn prefetch_next_window(&mut self, keyspace: &mut Keyspace) {
        let mut windows = self.hints[self.prefetched_count..].chunks(PREFETCH_WINDOW_SIZE);
        let [current_window, next_window, window_after_next] = [(); 3].map(|()| windows.next().unwrap_or_default());
        if self.prefetched_count == 0 {
            prefetch_buckets(keyspace, current_window);
            prefetch_buckets(keyspace, next_window);
            prefetch_entries(keyspace, current_window);
        }
        prefetch_values(keyspace, current_window);
        prefetch_entries(keyspace, next_window);
        prefetch_buckets(keyspace, window_after_next);
        self.prefetched_count += PREFETCH_WINDOW_SIZE;
    }
}

fn prefetch_buckets(keyspace: &Keyspace, hints: &[PrefetchHint]) {
    for &PrefetchHint { hash, db, slot, .. } in hints {
        keyspace.databases[db as usize].table.prefetch_bucket_in_slot(slot, hash);
    }
}

fn prefetch_entries(keyspace: &mut Keyspace, hints: &[PrefetchHint]) {
    for &PrefetchHint { hash, db, slot, .. } in hints {
        if let Some(position) = keyspace.databases[db as usize].table.prefetch_item_in_slot(slot, hash) {
            keyspace.lookup_cache.0[hash as usize % LOOKUP_CACHE_SIZE] = (hash, position);
        }
    }
}

/// Prefetches the rest of large values, or only the requested member and its path in a sorted set's tree.
fn prefetch_values(keyspace: &Keyspace, hints: &[PrefetchHint]) {
    let iter_cached_entries =
        || hints.iter().filter_map(|it| Some((keyspace.get_cached_entry(it.db as usize, it.hash)?.1, it.member_hash)));
    // Most values fit in the cache lines already prefetched. A few samples indicate whether that holds for this window.
    if iter_cached_entries().take(VALUE_SAMPLE_COUNT).all(|(entry, _)| entry.is_small()) {
        return;
    }
    let mut combined_member_hashes = 0;
    for (entry, member_hash) in iter_cached_entries() {
        if member_hash == 0 || !fields::should_prefetch_by_field(entry) {
            entry.prefetch_value();
        }
        combined_member_hashes |= member_hash;
    }
    for stage in [PrefetchStage::Index, PrefetchStage::Item].into_iter().filter(|_| combined_member_hashes != 0) {
        for (entry, member_hash) in iter_cached_entries().filter(|&(_, member_hash)| member_hash != 0) {
            match entry.as_dyn_object() {
                Some(object) => object.prefetch(member_hash, stage),
                None if fields::should_prefetch_by_field(entry) => fields::prefetch_field(entry, member_hash, stage),
                None => {}
            }
        }
    }
    if hints.iter().any(|hint| hint.order.is_some()) {
        prefetch_tree_paths(
            hints.iter().filter_map(|it| {
                Some((keyspace.get_cached_entry(it.db as usize, it.hash)?.1, it.member_hash, it.order?))
            }),
        );
    }
}
