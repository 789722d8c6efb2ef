//! Selects and evicts keys when `maxmemory` is reached.
//!
//! A cursor scans each table cyclically. It samples `maxmemory-samples` keys per victim, for a few dozen victims at a
//! time so that the cache misses overlap, and evicts the highest-ranked samples. Unlike random sampling, the scan
//! visits every key once per cycle, so no good candidate is missed by chance. Under a `volatile-*` policy it scans the
//! expiry index. Blessed keys (`blessed_keys.rs`) are dropped from the samples.

use std::cmp::Reverse;
use std::mem;

use super::table::EntryPosition;
use super::{Database, Entry, Event, Key, Keyspace};
use crate::config::{EvictionOrder, EvictionPolicy};

/// Number of victims selected at a time.
const EVICTION_BATCH_SIZE: usize = 32;
/// With more blessed keys than this for each evictable key in a sample, the search for victims is too slow to keep up.
const MAX_BLESSED_KEYS_PER_CANDIDATE: usize = 32;

/// The result of [`Keyspace::run_eviction_step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionStep {
    /// Further steps can free memory.
    Progress,
    /// Further steps can free memory, but slowly: nearly all keys in the last sample were blessed.
    MostlyBlessed,
    /// The policy applies to some keys, and all of them are blessed.
    OnlyBlessed,
    /// The policy applies to no key.
    Exhausted,
}

/// A key that may be evicted. The table may have changed since sampling, so `fingerprint` must be verified.
#[derive(Clone, Copy)]
struct EvictionCandidate {
    /// The candidate with the highest rank is evicted first.
    rank: u64,
    db: usize,
    position: EntryPosition,
    fingerprint: (usize, u32, Option<i64>),
}

/// Returns a value that changes if the entry is replaced, is accessed, or gets a different expiry time.
fn compute_fingerprint(entry: &Entry) -> (usize, u32, Option<i64>) {
    (entry.key().as_ptr().addr(), entry.lru_bits(), entry.expires_at())
}

/// The keys to evict next, in ascending order of rank.
#[derive(Default)]
pub(super) struct EvictionPool {
    candidates: Vec<EvictionCandidate>,
    policy: Option<EvictionPolicy>,
    /// The number of times that the cursor has wrapped since a sample had a key that is not hidden.
    empty_pass_count: u8,
    /// True if nearly all keys in the sample that produced `candidates` were blessed.
    is_mostly_blessed: bool,
}

impl Database {
    fn count_evictable_keys(&self, policy: EvictionPolicy) -> usize {
        let key_count = if policy.is_volatile() { self.volatile_key_count() } else { self.table.len() };
        key_count - self.count_blessed_keys(policy)
    }

    fn count_blessed_keys(&self, policy: EvictionPolicy) -> usize {
        if policy.is_volatile() { self.blessed_keys.volatile_key_count() } else { self.blessed_keys.len() }
    }

    /// Like [`Database::sample_keys`], but skips blessed keys, and returns their number.
    fn sample_unblessed_keys(
        &mut self,
        policy: EvictionPolicy,
        sample_count: usize,
        visit: impl FnMut(EntryPosition),
    ) -> usize {
        if self.blessed_keys.is_empty() {
            self.sample_keys(policy, sample_count, visit);
            return 0;
        }
        let mut positions = Vec::with_capacity(2 * sample_count);
        self.sample_keys(policy, sample_count, |position| positions.push(position));
        let keys = Vec::from_iter(positions.iter().map(|&position| Key::new(self.table[position].key())));
        self.blessed_keys.prefetch_keys(&keys);
        let unblessed_samples = positions.into_iter().zip(&keys).filter(|(_, key)| !self.blessed_keys.contains(**key));
        let unblessed_positions = Vec::from_iter(unblessed_samples.map(|(position, _)| position));
        unblessed_positions.iter().copied().for_each(visit);
        keys.len() - unblessed_positions.len()
    }

    /// Advances the eviction cursor past about `sample_count` evictable keys, or fewer if they are sparse.
    fn sample_keys(&mut self, policy: EvictionPolicy, sample_count: usize, mut visit: impl FnMut(EntryPosition)) {
        if policy.is_volatile() {
            self.eviction_cursor = self.table.scan_volatile_items(self.eviction_cursor, sample_count, visit);
        } else {
            let cursor = if self.table.len() <= sample_count { 0 } else { self.eviction_cursor };
            self.eviction_cursor = self.table.scan(cursor, sample_count, |position, _| visit(position));
        }
    }
}

impl Keyspace {
    /// Runs one step, of a few microseconds at most, towards evicting a key. If `policy` allows no eviction, frees
    /// memory of the expiry index instead.
    pub fn run_eviction_step(&mut self, policy: EvictionPolicy, samples_per_victim: usize) -> EvictionStep {
        let Some(order) = policy.eviction_order() else { return EvictionStep::Exhausted };
        if self.eviction_pool.policy.replace(policy) != Some(policy) {
            self.eviction_pool.candidates.clear();
        }
        if self.eviction_pool.candidates.is_empty() && !self.populate_eviction_pool(policy, order, samples_per_victim) {
            return if self.databases.iter_mut().any(|database| database.table.reclaim_expiry_bounds()) {
                EvictionStep::Progress
            } else if self.databases.iter().any(|database| database.count_blessed_keys(policy) > 0) {
                EvictionStep::OnlyBlessed
            } else {
                EvictionStep::Exhausted
            };
        }
        if let Some(EvictionCandidate { db, position, fingerprint: sampled_fingerprint, .. }) =
            self.eviction_pool.candidates.pop()
            && let Some(entry) = self.databases[db].table.get_by_position(position)
            && compute_fingerprint(entry) == sampled_fingerprint
            && !self.databases[db].blessed_keys.contains_entry(entry)
        {
            self.stats.evicted_keys += 1;
            self.delete_and_propagate(db, position, Event::EVICTED, self.lazy_free_options.on_eviction);
            self.change_log.end_command();
        }
        match self.eviction_pool.is_mostly_blessed && self.eviction_pool.candidates.is_empty() {
            true => EvictionStep::MostlyBlessed,
            false => EvictionStep::Progress,
        }
    }

    fn populate_eviction_pool(
        &mut self,
        policy: EvictionPolicy,
        order: EvictionOrder,
        samples_per_victim: usize,
    ) -> bool {
        let evictable_count: usize = self.databases.iter().map(|database| database.count_evictable_keys(policy)).sum();
        let (mut candidates, mut blessed_count) = (mem::take(&mut self.eviction_pool.candidates), 0);
        for (db, database) in
            self.databases.iter_mut().enumerate().filter(|(_, it)| it.count_evictable_keys(policy) > 0)
        {
            // Each database contributes samples in proportion to its size, with random rounding.
            let sample_count = (EVICTION_BATCH_SIZE * samples_per_victim * database.count_evictable_keys(policy)
                + self.rng.usize(..evictable_count))
                / evictable_count;
            if sample_count > 0 {
                blessed_count += database.sample_unblessed_keys(policy, sample_count, |position| {
                    candidates.push(EvictionCandidate { rank: 0, db, position, fingerprint: Default::default() })
                });
            }
        }
        let may_find_candidates = self.skip_hidden_keys(&mut candidates);
        candidates.retain_mut(|candidate| {
            let entry = &self.databases[candidate.db].table[candidate.position];
            candidate.fingerprint = compute_fingerprint(entry);
            candidate.rank = match order {
                EvictionOrder::Random => self.rng.u64(..),
                EvictionOrder::EarliestExpiry => i64::MAX.abs_diff(entry.expires_at().unwrap_or(i64::MAX)),
                _ => self.compute_idle_score(entry),
            };
            !policy.is_volatile() || entry.expires_at().is_some()
        });
        let is_mostly_blessed = blessed_count > MAX_BLESSED_KEYS_PER_CANDIDATE * candidates.len();
        // Among many blessed keys, more of the candidates are evicted, which bounds the samples for each victim.
        let min_victim_count = blessed_count.div_ceil(MAX_BLESSED_KEYS_PER_CANDIDATE);
        let victim_count = (candidates.len() / samples_per_victim).max(min_victim_count).clamp(1, EVICTION_BATCH_SIZE);
        if victim_count < candidates.len() {
            candidates.select_nth_unstable_by_key(victim_count, |candidate| Reverse(candidate.rank));
            candidates.truncate(victim_count);
        }
        candidates.sort_unstable_by_key(|candidate| candidate.rank);
        (self.eviction_pool.candidates, self.eviction_pool.is_mostly_blessed) = (candidates, is_mostly_blessed);
        evictable_count > 0 && may_find_candidates
    }

    /// Removes the hidden keys from `candidates`, and moves the cursor past their slots. Returns false if a complete
    /// pass has found no other key.
    fn skip_hidden_keys(&mut self, candidates: &mut Vec<EvictionCandidate>) -> bool {
        let Some(slots) = self.get_slot_filter() else { return true };
        let Database { table, eviction_cursor, .. } = &self.databases[0];
        candidates.retain(|candidate| slots.contains(table.get_position_slot(candidate.position)));
        let next_cursor = table.seek_slots(slots, *eviction_cursor).filter(|_| *eviction_cursor != 0);
        self.databases[0].eviction_cursor = next_cursor.unwrap_or(0);
        let pass_count = self.eviction_pool.empty_pass_count + u8::from(next_cursor.is_none());
        // The first pass may have started in the middle of the table.
        self.eviction_pool.empty_pass_count = if candidates.is_empty() { pass_count % 2 } else { 0 };
        pass_count < 2 || !candidates.is_empty()
    }

    /// Returns a score that is higher for a less recently or less frequently used key.
    fn compute_idle_score(&self, entry: &Entry) -> u64 {
        let clock = self.get_access_clock();
        clock
            .get_lfu_counter(entry)
            .map(|frequency| u32::from(!frequency))
            .or(clock.get_idle_seconds(entry))
            .unwrap_or(0)
            .into()
    }
}
