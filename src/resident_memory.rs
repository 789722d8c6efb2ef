//! Keeps resident memory close to the allocated size: schedules active defrag, purges dirty pages, prefaults pages
//! during growth, and enables or disables transparent huge pages.
//!
//! A defrag pass is one scan of the keyspace, run in time-limited slices. A check reads the allocator statistics, once
//! per `USAGE_CHECK_INTERVAL`. Urgent defrag runs extra slices while fragmentation grows above `maxmemory`.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use crate::bio::{Bio, JobKind};
use crate::config::Config;
use crate::engine::{Engine, InfoBuilder};
use crate::modules::{self, DefragStage};
use crate::process;
use crate::store::DefragState;
use crate::store::allocator::{self, AllocatorStats};

const USAGE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The maximum number of checks between passes while fragmentation remains that no pass can remove.
const MAX_BACKOFF_CHECKS: u32 = 1024;
/// Below this allocated size, huge pages would dominate the resident memory of the process.
const HUGE_PAGES_MIN_BYTES: usize = 4 << 20;
/// The interval at which a busy server compares resident memory with `maxmemory`, when the two are close.
const MAXMEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The approximate maximum number of bytes that clients can write in one `MAXMEMORY_CHECK_INTERVAL`.
const MAX_GROWTH_BYTES_PER_CHECK: usize = 16 << 20;
/// Urgent defrag runs for this multiple of the command duration, because a pass moves several keys per evicted key.
const URGENT_TIME_FACTOR: u32 = 4;
/// The limit on urgent defrag in one tick, in multiples of `active-defrag-cycle-us`.
const MAX_URGENT_SLICES: u32 = 8;
/// Above `maxmemory`, dirty pages up to the larger of this size and `maxmemory / 32` are retained for reuse.
const MIN_DIRTY_LIMIT_BYTES: usize = 8 << 20;
/// The size of the free range that is kept resident while the dataset grows. At most twice as much is unused.
const PREFAULT_BYTES: NonZeroUsize = NonZeroUsize::new(4 << 20).unwrap();
/// Below this allocated size, prefaulted pages would be a noticeable part of resident memory.
const PREFAULT_MIN_BYTES: usize = 256 << 20;

/// Decides when to prefault pages: each time that allocated memory has grown by half of `PREFAULT_BYTES`.
#[derive(Default)]
struct PrefaultSchedule {
    /// The allocated size from which growth is measured.
    baseline_bytes: usize,
}

impl PrefaultSchedule {
    /// Returns true if pages should be prefaulted now that `allocated_bytes` are in use.
    #[inline]
    fn check_growth(&mut self, allocated_bytes: usize, maxmemory: usize) -> bool {
        if allocated_bytes < PREFAULT_MIN_BYTES.max(self.baseline_bytes + PREFAULT_BYTES.get() / 2) {
            return false;
        }
        self.baseline_bytes = allocated_bytes;
        maxmemory == 0 || allocated_bytes + 2 * PREFAULT_BYTES.get() <= maxmemory
    }

    /// Lowers the baseline to `allocated_bytes`. Calling this rarely keeps short-lived buffers from counting as growth.
    fn record_usage(&mut self, allocated_bytes: usize) {
        self.baseline_bytes = self.baseline_bytes.min(allocated_bytes);
    }
}

/// Returns the number of fragmented bytes up to which no pass starts.
fn get_fragmentation_threshold(config: &Config, usage: AllocatorStats) -> usize {
    config.active_defrag_ignore_bytes.max(usage.allocated / 100 * config.active_defrag_threshold_lower)
}

/// Decides when to start a defrag pass, with exponential backoff.
#[derive(Default)]
struct DefragSchedule {
    /// The minimum fragmentation observed since the last pass.
    min_fragmented_bytes: usize,
    /// The number of checks to wait before a pass is retried for the same fragmentation.
    backoff_checks: u32,
    checks_since_pass: u32,
}

impl DefragSchedule {
    /// Records one check of `usage`, and returns the CPU percentage to spend if a pass should run.
    fn check_fragmentation(&mut self, config: &Config, usage: AllocatorStats) -> Option<usize> {
        let (lower_threshold_percent, upper_threshold_percent) =
            (config.active_defrag_threshold_lower, config.active_defrag_threshold_upper);
        let threshold_bytes = get_fragmentation_threshold(config, usage);
        self.min_fragmented_bytes = self.min_fragmented_bytes.min(usage.fragmentation_bytes());
        self.checks_since_pass += 1;
        if usage.fragmentation_bytes() <= threshold_bytes {
            *self = Self::default();
            return None;
        }
        if usage.fragmentation_bytes() - self.min_fragmented_bytes > threshold_bytes {
            self.backoff_checks = 0;
        }
        let (min_percent, max_percent) = (config.active_defrag_cycle_min, config.active_defrag_cycle_max);
        let excess_percent =
            (usage.fragmentation_bytes() * 100 / usage.allocated.max(1)).saturating_sub(lower_threshold_percent);
        let cpu_percent = min_percent
            + max_percent.saturating_sub(min_percent) * excess_percent
                / upper_threshold_percent.saturating_sub(lower_threshold_percent).max(1);
        (self.checks_since_pass >= self.backoff_checks).then_some(cpu_percent.min(max_percent))
    }

    fn record_pass(&mut self, usage: AllocatorStats) {
        *self = Self {
            min_fragmented_bytes: usage.fragmentation_bytes(),
            backoff_checks: (self.backoff_checks * 4).clamp(1, MAX_BACKOFF_CHECKS),
            checks_since_pass: 0,
        };
    }
}

#[derive(Default)]
pub struct ResidentMemoryManager {
    schedule: DefragSchedule,
    prefault_schedule: PrefaultSchedule,
    /// The current pass and its start time.
    defrag_pass: Option<(DefragState, Instant)>,
    /// The CPU percentage of the current pass. It never decreases during a pass, because that would delay its
    /// completion.
    defrag_cpu_percent: usize,
    last_checked_at: Option<Instant>,
    /// True once the allocated memory has exceeded `HUGE_PAGES_MIN_BYTES`.
    has_reached_huge_page_threshold: bool,
    next_maxmemory_check_at: Option<Instant>,
    /// [`AllocatorStats::fragmentation_bytes`] at the last check.
    last_fragmented_bytes: usize,
    /// True if fragmentation is growing while the server is above `maxmemory`; each tick then runs a slice.
    is_defrag_urgent: bool,
}

impl ResidentMemoryManager {
    pub fn write_info_fields(&self, engine: &Engine, section: &str, info: &mut InfoBuilder) {
        match section {
            "memory" => info.write_field("active_defrag_running", self.defrag_cpu_percent),
            "stats" => {
                info.write_field("active_defrag_key_hits", engine.keyspace.stats.relocated_keys);
                let pass_duration = self.defrag_pass.as_ref().map(|(_, started_at)| started_at.elapsed());
                info.write_field("current_active_defrag_time", pass_duration.unwrap_or_default().as_millis());
            }
            _ => {}
        }
    }

    /// Enables huge pages once the allocated memory exceeds `HUGE_PAGES_MIN_BYTES`. Call this in each tick.
    #[inline]
    pub fn enable_huge_pages_on_growth(&mut self, config: &Config) {
        if !self.has_reached_huge_page_threshold && allocator::get_counted_bytes() > HUGE_PAGES_MIN_BYTES {
            self.has_reached_huge_page_threshold = true;
            process::memory::set_huge_pages_enabled(!config.disable_thp);
        }
    }

    /// Moves the page faults of a growing dataset to a BIO thread. Call this in each tick.
    #[inline]
    pub fn prefault_pages_on_growth(&mut self, config: &Config, bio: &Bio<impl Send>) {
        if self.prefault_schedule.check_growth(allocator::get_used_bytes(), config.maxmemory)
            && bio.pending_job_count(JobKind::LazyFree) == 0
        {
            bio.submit_job(JobKind::LazyFree, || {
                allocator::prefault_free_pages(PREFAULT_BYTES);
                None
            });
        }
    }

    fn get_or_start_defrag_pass(&mut self) -> &mut DefragState {
        let start_pass = || {
            modules::run_defrag_callbacks(DefragStage::Start);
            (DefragState::default(), Instant::now())
        };
        &mut self.defrag_pass.get_or_insert_with(start_pass).0
    }

    /// Ends the current pass, if there is one, whether or not it is complete.
    fn end_defrag_pass(&mut self) {
        if self.defrag_pass.take().is_some() {
            modules::run_defrag_callbacks(DefragStage::End);
        }
    }

    fn check_memory_usage(&mut self, config: &Config) {
        self.prefault_schedule.record_usage(allocator::get_used_bytes());
        let usage = allocator::read_stats();
        self.last_fragmented_bytes = usage.fragmentation_bytes();
        if let Some(cpu_percent) = self.schedule.check_fragmentation(config, usage).filter(|_| config.activedefrag) {
            self.get_or_start_defrag_pass();
            self.defrag_cpu_percent = self.defrag_cpu_percent.max(cpu_percent);
        }
        // The kernel repopulates released pages wherever part of a huge page is still in use. Disable huge pages before
        // that overhead accumulates.
        let repopulated_bytes =
            process::memory::read_resident_size().map_or(0, |it| it.anonymous_bytes.saturating_sub(usage.resident));
        let is_rss_inflated = repopulated_bytes > (usage.allocated / 32).max(2 * HUGE_PAGES_MIN_BYTES);
        process::memory::set_huge_pages_enabled(
            self.has_reached_huge_page_threshold && !config.disable_thp && !is_rss_inflated,
        );
    }

    /// Compares resident memory with `maxmemory`, and returns true if dirty pages must be purged now.
    fn check_maxmemory(&mut self, config: &Config, usage: AllocatorStats, now: Instant) -> bool {
        let skipped_checks = config.maxmemory.saturating_sub(usage.resident) / MAX_GROWTH_BYTES_PER_CHECK;
        self.next_maxmemory_check_at = Some(now + MAXMEMORY_CHECK_INTERVAL * (1 + skipped_checks.min(100) as u32));
        // Constant or slowly growing fragmentation is left to the scheduled passes.
        let threshold_bytes = get_fragmentation_threshold(config, usage);
        self.is_defrag_urgent = config.activedefrag
            && usage.active.saturating_sub(threshold_bytes) > config.maxmemory
            && usage.fragmentation_bytes() > threshold_bytes.max(self.last_fragmented_bytes + threshold_bytes / 8);
        usage.resident > config.maxmemory
            && allocator::get_dirty_bytes() > MIN_DIRTY_LIMIT_BYTES.max(config.maxmemory / 32)
    }

    /// Runs one slice of the current pass, or of a new pass, and returns its duration. The slice lasts
    /// `requested_duration`, clamped to between 1 and [`MAX_URGENT_SLICES`] times `active-defrag-cycle-us`.
    fn run_defrag_slice(&mut self, engine: &mut Engine, requested_duration: Duration) -> Duration {
        let pass = self.get_or_start_defrag_pass();
        let configured_duration = Duration::from_micros(engine.config().active_defrag_cycle_us);
        let (started_at, slice_duration) =
            (Instant::now(), requested_duration.clamp(configured_duration, configured_duration * MAX_URGENT_SLICES));
        let has_more_work = allocator::run_without_thread_cache(|| {
            while engine.keyspace.run_defrag_step(pass) {
                if started_at.elapsed() >= slice_duration {
                    return true;
                }
            }
            modules::run_defrag_callbacks(DefragStage::GlobalData);
            false
        });
        let elapsed = started_at.elapsed();
        engine.diagnostics.record_latency("active-defrag-cycle", elapsed.as_micros() as u64, engine.keyspace.now);
        if !has_more_work {
            self.end_defrag_pass();
            self.is_defrag_urgent = false;
            self.schedule.record_pass(allocator::read_stats());
        }
        elapsed
    }

    /// Keeps resident memory near `maxmemory` while value sizes change. Call this in each tick that executed commands.
    /// Returns true if it ran a defrag slice.
    ///
    /// Evictions free blocks that larger values cannot reuse, faster than the scheduled passes can compact them.
    pub fn limit_resident_memory(
        &mut self,
        engine: &mut Engine,
        bio: &Bio<impl Send>,
        command_duration: Duration,
    ) -> bool {
        let config = engine.config();
        if config.maxmemory == 0 {
            return false;
        }
        let now = Instant::now();
        if self.next_maxmemory_check_at.is_none_or(|next_check_at| next_check_at <= now)
            && self.check_maxmemory(config, allocator::read_stats(), now)
        {
            bio.submit_job(JobKind::Close, || {
                allocator::purge_unused_pages();
                None
            });
        }
        let should_defrag = self.is_defrag_urgent;
        if should_defrag {
            self.defrag_cpu_percent = self.defrag_cpu_percent.max(config.active_defrag_cycle_min);
            self.run_defrag_slice(engine, command_duration * URGENT_TIME_FACTOR);
        }
        should_defrag
    }

    /// Checks memory usage periodically, and runs a defrag slice if a pass is in progress. Returns the time until the
    /// next call.
    pub fn run_defrag_cycle(&mut self, engine: &mut Engine) -> Duration {
        if self.last_checked_at.is_none_or(|checked_at| checked_at.elapsed() >= USAGE_CHECK_INTERVAL) {
            self.last_checked_at = Some(Instant::now());
            self.check_memory_usage(engine.config());
        }
        if self.defrag_pass.is_none() || !engine.config().activedefrag {
            self.end_defrag_pass();
            self.defrag_cpu_percent = 0;
            return USAGE_CHECK_INTERVAL;
        }
        let elapsed = self.run_defrag_slice(engine, Duration::ZERO);
        (elapsed * (100 - self.defrag_cpu_percent as u32) / self.defrag_cpu_percent as u32).min(USAGE_CHECK_INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_fragmented_usage(megabytes: usize) -> AllocatorStats {
        AllocatorStats { allocated: 1000 << 20, active: (1000 + megabytes) << 20, ..AllocatorStats::default() }
    }

    #[test]
    fn pages_are_prefaulted_only_while_a_large_dataset_grows_below_maxmemory() {
        let mut schedule = PrefaultSchedule::default();
        let mut check_growth = |megabytes: usize| schedule.check_growth(megabytes << 20, 400 << 20);
        assert_eq!(
            [10, 255, 300, 301, 302, 290, 302, 395].map(&mut check_growth),
            [false, false, true, false, true, false, false, false]
        );
        schedule.record_usage(280 << 20);
        assert!(schedule.check_growth(282 << 20, 0));
    }

    #[test]
    fn defrag_cpu_percent_scales_with_fragmentation() {
        let cpu_percents = [101, 551, 1000, 9000]
            .map(|it| DefragSchedule::default().check_fragmentation(&Config::default(), build_fragmented_usage(it)));
        assert_eq!(cpu_percents, [Some(1), Some(13), Some(25), Some(25)]);
        assert_eq!(DefragSchedule::default().check_fragmentation(&Config::default(), build_fragmented_usage(99)), None);
    }

    #[test]
    fn persistent_fragmentation_backs_off_and_new_fragmentation_starts_pass() {
        let (mut schedule, config) = (DefragSchedule::default(), Config::default());
        let mut pass_times = Vec::new();
        for second in 0..400 {
            if schedule.check_fragmentation(&config, build_fragmented_usage(500)).is_some() {
                schedule.record_pass(build_fragmented_usage(500));
                pass_times.push(second);
            }
        }
        assert_eq!(pass_times, [0, 1, 5, 21, 85, 341]);
        assert!(schedule.check_fragmentation(&config, build_fragmented_usage(650)).is_some());
    }
}
