//! Measures command durations without reading the precise clock for every call.
//!
//! Some calls are *sampled*: timed exactly, and weighted by the number of calls since the previous sample. Any other
//! call only checks the coarse (low-resolution) clock when it ends. That clock always advances during a call that lasts
//! at least its resolution, and the call is then timed from the last precise reading, which is never older than the
//! request batch or the previous advance of the coarse clock.
//!
//! A feature that needs every call (a monitor, HOTKEYS, or a threshold below the coarse resolution) makes every call a
//! sample, so it adds no branch to the fast path.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::config::Config;
use crate::engine::{CommandId, CommandLogType, CommandTable, Diagnostics};

/// This many initial calls of a command are all sampled, so the statistics of a rare command are exact.
const ALWAYS_SAMPLED_CALLS: u64 = 256;
/// After a call of at least this duration, the next call is sampled too, because reading the clock is comparatively
/// cheap.
const EXPENSIVE_CALL_US: u64 = 10;
/// The maximum number of calls between samples. The interval is random, to avoid aliasing with a periodic workload.
const MAX_SAMPLE_INTERVAL: u64 = 256;

/// Call counts by duration in microseconds. Durations are rounded up by at most 3%.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LatencyHistogram(BTreeMap<u64, u64>);

impl LatencyHistogram {
    fn record_calls(&mut self, duration_us: u64, call_count: u64) {
        let duration_us = duration_us.max(1);
        *self.0.entry(duration_us.next_multiple_of(1 << duration_us.ilog2().saturating_sub(5))).or_default() +=
            call_count;
    }

    /// Returns true if no call was recorded.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Iterates over the durations in ascending order, each with the number of calls that took at most that long.
    pub fn iter_cumulative(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().scan(0, |total, (&duration_us, call_count)| {
            *total += call_count;
            Some((duration_us, *total))
        })
    }

    /// Returns the duration in microseconds that `percentage` percent of the calls did not exceed.
    pub fn get_percentile_us(&self, percentage: f64) -> u64 {
        let rank = self.0.values().sum::<u64>() as f64 * (percentage / 100.0);
        self.iter_cumulative()
            .find(|&(_, call_count)| call_count as f64 >= rank)
            .map_or(0, |(duration_us, _)| duration_us)
    }
}

impl Diagnostics {
    /// Returns true if the next call of command `id` must be sampled.
    #[inline]
    pub(in crate::engine) fn should_sample_call(&self, id: CommandId) -> bool {
        let stats = self.command_stats(id);
        stats.calls >= stats.next_sampled_call
    }

    /// Records a timed call of command `id`, which is already counted. `resolution_us` is the resolution of the coarse
    /// clock.
    pub(in crate::engine) fn record_call_duration(
        &mut self,
        id: CommandId,
        duration_us: u64,
        is_sampled: bool,
        resolution_us: u64,
        config: &Config,
    ) {
        if self.slowest_call.is_none_or(|(max_us, _)| duration_us >= max_us) {
            self.slowest_call = Some((duration_us, id));
        }
        let must_sample_all =
            self.get_reporting_threshold_us(config) < resolution_us || self.has_monitors() || self.is_tracking_hot_keys;
        let stats = &mut self.stats.commands[id.index()];
        // Every call of at least `resolution_us` is timed, so such a call has a weight of one.
        let mut weight = u64::from(duration_us >= resolution_us);
        if is_sampled {
            weight = if weight == 1 { 1 } else { stats.calls.saturating_sub(stats.last_sampled_call).max(1) };
            let should_sample_next_call =
                must_sample_all || stats.calls < ALWAYS_SAMPLED_CALLS || duration_us >= EXPENSIVE_CALL_US;
            stats.last_sampled_call = stats.calls;
            stats.next_sampled_call =
                stats.calls + if should_sample_next_call { 0 } else { self.sampling_rng.u64(..MAX_SAMPLE_INTERVAL) };
        }
        stats.total_us += duration_us * weight;
        if weight > 0 && config.latency_tracking {
            stats.histogram.record_calls(duration_us, weight);
        }
    }

    /// Records the duration of a call that did not block the main thread for that long.
    pub(in crate::engine) fn record_unsampled_call_duration(
        &mut self,
        id: CommandId,
        duration_us: u64,
        config: &Config,
    ) {
        let stats = &mut self.stats.commands[id.index()];
        stats.total_us += duration_us;
        if config.latency_tracking {
            stats.histogram.record_calls(duration_us, 1);
        }
    }

    /// Forces the next call of each command to be sampled, which recomputes its sampling interval.
    pub(super) fn reset_sampling(&mut self) {
        self.stats.commands.iter_mut().for_each(|stats| stats.next_sampled_call = 0);
    }

    /// Returns and resets the name and duration of the slowest timed call.
    pub fn take_slowest_command(&mut self, commands: &CommandTable) -> Option<(&'static str, Duration)> {
        self.slowest_call.take().map(|(duration_us, id)| (commands[id].name, Duration::from_micros(duration_us)))
    }

    /// Returns the minimum duration that the slow log or the latency monitor records.
    fn get_reporting_threshold_us(&self, config: &Config) -> u64 {
        CommandLogType::Slow.get_threshold(config).min(self.latency_threshold_us)
    }
}
