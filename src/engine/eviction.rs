//! Evicts keys to enforce `maxmemory`. `admission/memory_limit.rs` decides when to evict, and the target memory usage.

use super::{Engine, HostClock, InfoBuilder};
use crate::config::EvictionPolicy;
use crate::store::{EvictionStep, allocator};

/// The number of eviction steps between two clock readings.
const EVICTIONS_PER_CLOCK_CHECK: usize = 64;
/// If blessed keys obstruct eviction, memory may exceed `maxmemory` by `maxmemory` divided by this, as in Redis.
const OVERSHOOT_DIVISOR: usize = 4;
/// During such an overshoot, the next search for victims waits for the next tick or for this much growth.
const OVERSHOOT_CHECK_INTERVAL_BYTES: usize = 16 * 1024;

/// Returns the time limit of one eviction slice (uninterrupted run of evictions) for `maxmemory-eviction-tenacity`.
fn get_eviction_time_limit_us(tenacity: u32) -> i64 {
    match tenacity {
        0..=10 => 50 * i64::from(tenacity),
        11..100 => (500.0 * 1.15_f64.powi(tenacity as i32 - 10)) as i64,
        _ => i64::MAX,
    }
}

impl Engine {
    /// Returns the bytes that do not count towards `maxmemory`, excluding those covered by an
    /// [`allocator::MaxmemoryExemption`].
    fn get_uncounted_buffer_bytes(&self) -> usize {
        self.keyspace.get_buffered_bytes() + self.get_engine_buffer_bytes()
    }

    /// Evicts keys to offset the allocations of preceding commands. `unreported_bytes` is reply memory that is not yet
    /// exempted from `maxmemory`.
    pub(super) fn perform_evictions(&mut self, clock: &mut dyn HostClock, unreported_bytes: usize) {
        let memory_limit = self.admission.memory_limit();
        if memory_limit.needs_eviction_check() && self.admission.busy_script().is_none() {
            let limit_bytes = memory_limit.get_command_limit_bytes();
            self.evict_down_to(clock, limit_bytes, unreported_bytes);
        }
    }

    /// Evicts for one time slice if an earlier slice ended above `maxmemory`. Call it in every tick.
    pub fn run_eviction_slice(&mut self, clock: &mut dyn HostClock) {
        self.keyspace.exempt_released_values();
        if self.admission.memory_limit_mut().begin_eviction_slice() {
            self.evict_down_to(clock, self.config.maxmemory, 0);
        }
    }

    fn evict_down_to(&mut self, clock: &mut dyn HostClock, limit_bytes: usize, unreported_bytes: usize) {
        // Read the allocation counter first: lazy free may end its exemption of a shared value at any time.
        let get_used_bytes = |engine: &mut Self| {
            allocator::get_counted_bytes().saturating_sub(
                engine.keyspace.exempt_released_values() + engine.get_uncounted_buffer_bytes() + unreported_bytes,
            )
        };
        let policy =
            if self.admission.is_importing() { EvictionPolicy::NoEviction } else { self.config.maxmemory_policy };
        let sample_count = self.config.maxmemory_samples;
        let overshoot_limit_bytes = self.config.maxmemory.saturating_add(self.config.maxmemory / OVERSHOOT_DIVISOR);
        let (mut is_out_of_memory, mut is_obstructed) = (false, false);
        if get_used_bytes(self) > limit_bytes && self.admission.may_evict() {
            // Evict slightly below the limit, so that the next few commands skip eviction.
            let target_bytes = limit_bytes - (limit_bytes >> 14).min(16 * 1024);
            let (mut eviction_count, mut timer_start_us) = (0, None);
            while get_used_bytes(self) > target_bytes {
                let step = self.keyspace.run_eviction_step(policy, sample_count);
                eviction_count += 1;
                self.dispatch_key_events();
                if step != EvictionStep::Progress {
                    is_obstructed = step != EvictionStep::Exhausted;
                    let max_bytes = if is_obstructed { overshoot_limit_bytes } else { self.config.maxmemory };
                    let is_over_limit = get_used_bytes(self) > max_bytes;
                    if !is_over_limit || step != EvictionStep::MostlyBlessed {
                        is_out_of_memory = is_over_limit;
                        break;
                    }
                }
                if eviction_count % EVICTIONS_PER_CLOCK_CHECK == 0 {
                    let now_us = clock.monotonic_us();
                    if now_us - *timer_start_us.get_or_insert(now_us)
                        >= get_eviction_time_limit_us(self.config.maxmemory_eviction_tenacity)
                    {
                        let used_bytes = get_used_bytes(self);
                        // A backlog would admit writes faster than the search among blessed keys finds victims.
                        is_out_of_memory = is_obstructed && used_bytes > overshoot_limit_bytes;
                        self.admission.memory_limit_mut().record_slice_timeout(used_bytes);
                        break;
                    }
                }
            }
            if let Some(start_us) = timer_start_us {
                let duration_us = (clock.monotonic_us() - start_us) as u64;
                self.diagnostics.record_latency("eviction-cycle", duration_us, self.keyspace.now);
            }
        }
        let buffer_bytes = self.get_uncounted_buffer_bytes() + unreported_bytes;
        self.diagnostics.stats_mut().eviction_exceeded_us +=
            self.admission.memory_limit_mut().finish_evictions(is_out_of_memory, buffer_bytes, self.clock.monotonic_us);
        if is_obstructed {
            let next_check_bytes = overshoot_limit_bytes.min(get_used_bytes(self) + OVERSHOOT_CHECK_INTERVAL_BYTES);
            self.admission.memory_limit_mut().postpone_eviction_check(next_check_bytes.saturating_add(buffer_bytes));
        }
    }

    /// Writes the `maxmemory` fields of INFO's memory section.
    pub fn write_info_memory_limit(&self, info: &mut InfoBuilder) {
        info.write_size_field("maxmemory", self.config.maxmemory);
        info.write_field("maxmemory_policy", self.config.maxmemory_policy.name());
        info.write_field(
            "mem_not_counted_for_evict",
            (allocator::get_exempt_bytes() + self.get_uncounted_buffer_bytes()).min(allocator::get_used_bytes()),
        );
    }

    /// Writes the eviction counters of INFO's stats section.
    pub fn write_info_eviction(&self, info: &mut InfoBuilder) {
        let current_us = self.admission.memory_limit().get_exceeded_us(self.clock.monotonic_us);
        let previous_us = self.diagnostics.stats().eviction_exceeded_us;
        info.write_field("evicted_keys", self.keyspace.stats.evicted_keys);
        let blessed_key_count: usize = self.keyspace.databases().iter().map(|db| db.blessed_keys().len()).sum();
        info.write_field("blessed_keys", blessed_key_count);
        info.write_field("total_eviction_exceeded_time", (previous_us + current_us) / 1000);
        info.write_field("current_eviction_exceeded_time", current_us / 1000);
    }
}
