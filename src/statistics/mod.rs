//! The main loop's counters, and rates computed from samples of them.

mod phases;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use phases::Phase;
use phases::PhaseTimer;

use crate::engine::{InfoBuilder, RequestBatch};
use crate::io_threads::{IoThreadStats, TrafficStats};
use crate::store::{Millis, allocator};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(90);
/// Rates are computed over this many samples.
const SAMPLE_WINDOW_LEN: usize = 16;

/// The cumulative counters at one point in time.
pub struct CounterSample {
    sampled_at: Instant,
    pub command_count: u64,
    pub tick_count: u64,
    pub traffic: TrafficStats,
    /// The bytes received from the primary, and the bytes sent to replicas.
    pub replication_bytes: [u64; 2],
    /// The busy time of each thread.
    pub busy_us: Vec<u64>,
}

/// Counters for the batches that contained at least one command.
#[derive(Default)]
pub struct BatchStats {
    pub batch_count: u64,
    pub command_count: u64,
    pub max_command_count: u64,
    pub client_batch_count: u64,
    /// The number of batches that prefetched any key.
    pub prefetching_batch_count: u64,
    /// The number of prefetched keys and members.
    pub prefetch_count: u64,
    /// The number of ticks that executed a batch.
    pub tick_count: u64,
    pub max_tick_command_count: u64,
    /// The value of `command_count` at the end of the previous tick.
    command_count_before_tick: u64,
}

impl BatchStats {
    #[inline]
    pub fn record_batch(&mut self, requests: &RequestBatch) {
        let command_count = requests.len() as u64;
        self.batch_count += u64::from(command_count > 0);
        self.command_count += command_count;
        self.max_command_count = self.max_command_count.max(command_count);
        self.client_batch_count += requests.client_batch_count() as u64;
        self.prefetching_batch_count += u64::from(requests.prefetch_count() > 0);
        self.prefetch_count += requests.prefetch_count() as u64;
    }

    #[inline]
    pub fn end_tick(&mut self) {
        let command_count = self.command_count - mem::replace(&mut self.command_count_before_tick, self.command_count);
        self.tick_count += u64::from(command_count > 0);
        self.max_tick_command_count = self.max_tick_command_count.max(command_count);
    }

    /// Writes the fields of INFO stats. A client batch corresponds to one pass of Redis over a client's input.
    pub fn write_info_stats(&self, info: &mut InfoBuilder) {
        info.write_field("io_threaded_total_prefetch_batches", self.prefetching_batch_count);
        info.write_field("io_threaded_total_prefetch_entries", self.prefetch_count);
        info.write_field("eventloop_cycles_with_clients_processing", self.tick_count);
        info.write_field("total_client_processing_events", self.client_batch_count);
        info.write_field("avg_pipeline_length_sum", self.command_count);
        info.write_field("avg_pipeline_length_cnt", self.client_batch_count);
        let average_length = self.command_count as f64 / self.client_batch_count.max(1) as f64;
        info.write_field("avg_pipeline_length", format_args!("{average_length:.2}"));
    }
}

#[derive(Default)]
pub struct MainLoopStats {
    pub phase_timer: PhaseTimer,
    pub batches: BatchStats,
    pub lazy_freed_count: usize,
    /// The number of active expiry slices that ended at their time limit.
    pub exhausted_expiry_slice_count: u64,
    /// The number of connections from `priority-subnets` that were rejected.
    pub rejected_priority_connection_count: u64,
    /// The peak memory usage observed, and its timestamp.
    pub peak_memory: (usize, Millis),
    samples: VecDeque<CounterSample>,
}

impl MainLoopStats {
    /// Records the current memory usage as the peak if it is the highest so far, and returns that usage in bytes.
    pub fn update_peak_memory(&mut self, now: Millis) -> usize {
        let used_bytes = allocator::get_used_bytes();
        self.peak_memory = self.peak_memory.max((used_bytes, now));
        used_bytes
    }

    /// Returns the busy time of each thread, starting with the main thread.
    pub fn get_busy_us(&self, thread_stats: &[Arc<IoThreadStats>]) -> Vec<u64> {
        let io_thread_times = thread_stats.iter().skip(1).map(|stats| stats.busy_time());
        [self.phase_timer.get_busy_time()]
            .into_iter()
            .chain(io_thread_times)
            .map(|time| time.as_micros() as u64)
            .collect()
    }

    pub fn should_sample(&self) -> bool {
        self.samples.back().is_none_or(|newest_sample| newest_sample.sampled_at.elapsed() >= SAMPLE_INTERVAL)
    }

    pub fn record_sample(
        &mut self,
        command_count: u64,
        replication_bytes: [u64; 2],
        traffic: TrafficStats,
        thread_stats: &[Arc<IoThreadStats>],
    ) {
        if self.samples.len() == SAMPLE_WINDOW_LEN {
            self.samples.pop_front();
        }
        let (tick_count, busy_us) = (self.phase_timer.tick_count, self.get_busy_us(thread_stats));
        self.samples.push_back(CounterSample {
            sampled_at: Instant::now(),
            command_count,
            tick_count,
            traffic,
            replication_bytes,
            busy_us,
        });
    }

    /// Returns the increase per second of the counter that `get_counter` selects.
    pub fn get_rate_per_second(&self, get_counter: impl Fn(&CounterSample) -> u64) -> f64 {
        match (self.samples.front(), self.samples.back()) {
            (Some(oldest_sample), Some(newest_sample)) if oldest_sample.sampled_at < newest_sample.sampled_at => {
                get_counter(newest_sample).saturating_sub(get_counter(oldest_sample)) as f64
                    / (newest_sample.sampled_at - oldest_sample.sampled_at).as_secs_f64()
            }
            _ => 0.0,
        }
    }
}
