//! LRU and LFU tracking in the 24 LRU bits of each entry.
//!
//! The bits hold a clock in seconds, which wraps after 194 days. Under an LFU policy they hold a clock in minutes and,
//! in the low byte, a logarithmic access counter that decays over time.

use super::table::EntryPosition;
use super::{Entry, KeyWriter, Keyspace, Millis};
use crate::config::{Config, EvictionOrder};

const LRU_CLOCK_MASK: u32 = (1 << 24) - 1;
/// The LFU counter of a new key. It is above zero so that the key is not evicted before its first access.
const LFU_INITIAL_COUNTER: u8 = 5;

/// What the LRU bits record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AccessTracking {
    /// The time of the last access.
    #[default]
    LastAccess,
    /// The time of the last modification.
    LastModification,
    /// The access frequency.
    Frequency {
        /// `lfu-log-factor`.
        log_factor: u32,
        /// `lfu-decay-time`.
        decay_minutes: u32,
    },
}

/// The access statistics of a key, as RDB files and RESTORE specify them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AccessStats {
    pub idle_seconds: Option<u64>,
    pub frequency: Option<u8>,
}

/// Converts between LRU bits and [`AccessStats`] at one point in time. It can be sent to another thread.
#[derive(Clone, Copy, Default)]
pub struct AccessClock {
    tracking: AccessTracking,
    now: Millis,
}

impl From<&Config> for AccessTracking {
    fn from(config: &Config) -> Self {
        match config.maxmemory_policy.eviction_order() {
            Some(EvictionOrder::LeastFrequentlyUsed) => {
                Self::Frequency { log_factor: config.lfu_log_factor, decay_minutes: config.lfu_decay_time }
            }
            Some(EvictionOrder::LeastRecentlyModified) => Self::LastModification,
            _ => Self::LastAccess,
        }
    }
}

impl AccessTracking {
    /// Returns true if the eviction policy reads the LRU bits.
    pub fn is_used_for_eviction(config: &Config) -> bool {
        use EvictionOrder::*;
        matches!(
            config.maxmemory_policy.eviction_order(),
            Some(LeastRecentlyUsed | LeastRecentlyModified | LeastFrequentlyUsed)
        )
    }
}

impl Keyspace {
    /// Records an access to the entry at `position`.
    #[inline]
    pub(super) fn touch_entry(&mut self, db: usize, position: EntryPosition) -> &mut Entry {
        let is_lru_access = self.is_touch_enabled & matches!(self.access_tracking, AccessTracking::LastAccess);
        let lru_bits = if is_lru_access {
            self.get_access_clock().get_lru_clock()
        } else {
            self.compute_lru_bits_after_access(db, position)
        };
        let entry = &mut self.databases[db].table[position];
        entry.set_lru_bits(lru_bits);
        entry
    }

    #[inline(never)]
    fn compute_lru_bits_after_access(&mut self, db: usize, position: EntryPosition) -> u32 {
        let (entry, clock) = (&self.databases[db].table[position], self.get_access_clock());
        match (self.access_tracking, clock.get_lfu_counter(entry)) {
            (AccessTracking::Frequency { log_factor, .. }, Some(frequency)) if self.is_touch_enabled => {
                let increment_threshold =
                    u64::from(frequency.saturating_sub(LFU_INITIAL_COUNTER)) * u64::from(log_factor);
                let should_increment = self.rng.u64(..=increment_threshold) == 0;
                clock.encode_lfu_bits(frequency.saturating_add(should_increment.into()))
            }
            _ => entry.lru_bits(),
        }
    }

    /// Returns the clock that encodes and decodes LRU bits at the current time.
    #[inline]
    pub fn get_access_clock(&self) -> AccessClock {
        AccessClock { tracking: self.access_tracking, now: self.now }
    }
}

impl AccessClock {
    #[inline]
    fn get_lru_clock(self) -> u32 {
        (self.now as u64 / 1000) as u32 & LRU_CLOCK_MASK
    }

    fn get_lfu_clock_minutes(self) -> u16 {
        (self.now as u64 / 60_000) as u16
    }

    fn encode_lfu_bits(self, frequency: u8) -> u32 {
        u32::from(self.get_lfu_clock_minutes()) << 8 | u32::from(frequency)
    }

    /// Returns the [`Entry::lru_bits`] of a new key.
    #[inline]
    pub fn get_initial_lru_bits(self) -> u32 {
        match self.tracking {
            AccessTracking::Frequency { .. } => self.encode_lfu_bits(LFU_INITIAL_COUNTER),
            _ => self.get_lru_clock(),
        }
    }

    /// Returns the [`Entry::lru_bits`] for `idle_seconds` or `frequency`, whichever is being tracked. `idle_seconds` is
    /// clamped to half the clock's range, so that the idle time does not wrap immediately.
    pub fn encode_lru_bits(self, AccessStats { idle_seconds, frequency }: AccessStats) -> Option<u32> {
        match self.tracking {
            AccessTracking::Frequency { .. } => frequency.map(|frequency| self.encode_lfu_bits(frequency)),
            _ => idle_seconds.map(|seconds| {
                self.get_lru_clock().wrapping_sub(seconds.min((LRU_CLOCK_MASK / 2).into()) as u32) & LRU_CLOCK_MASK
            }),
        }
    }

    /// Returns the seconds since the last access to `entry`, or `None` under an LFU policy.
    #[inline]
    pub fn get_idle_seconds(self, entry: &Entry) -> Option<u32> {
        let idle_seconds = self.get_lru_clock().wrapping_sub(entry.lru_bits()) & LRU_CLOCK_MASK;
        (!matches!(self.tracking, AccessTracking::Frequency { .. })).then_some(idle_seconds)
    }

    /// Returns the decayed access counter of `entry`, or `None` unless the policy is LFU.
    #[inline]
    pub fn get_lfu_counter(self, entry: &Entry) -> Option<u8> {
        let AccessTracking::Frequency { decay_minutes, .. } = self.tracking else { return None };
        let elapsed_minutes = u32::from(self.get_lfu_clock_minutes().wrapping_sub((entry.lru_bits() >> 8) as u16));
        Some((entry.lru_bits() & 0xff).saturating_sub(elapsed_minutes.checked_div(decay_minutes).unwrap_or(0)) as u8)
    }

    /// Returns the idle time or the access counter of `entry`, whichever is being tracked.
    #[inline]
    pub fn get_stats(self, entry: &Entry) -> AccessStats {
        AccessStats {
            idle_seconds: self.get_idle_seconds(entry).map(u64::from),
            frequency: self.get_lfu_counter(entry),
        }
    }
}

impl KeyWriter<'_> {
    /// Sets the idle time or access frequency of the key, if it exists. Must be called after
    /// `KeyWriter::signal_modified`.
    pub fn set_lru_or_lfu(&mut self, idle_seconds: Option<u64>, frequency: Option<u8>) {
        if let (Some(position), Some(lru_bits)) =
            (self.position, self.keyspace.get_access_clock().encode_lru_bits(AccessStats { idle_seconds, frequency }))
        {
            self.keyspace.databases[self.db].table[position].set_lru_bits(lru_bits);
        }
    }

    #[inline]
    pub(super) fn record_modification_time(&mut self) {
        if matches!(self.keyspace.access_tracking, AccessTracking::LastModification) {
            self.set_lru_or_lfu(Some(0), None);
        }
    }
}
