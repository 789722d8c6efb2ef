//! Decides which threads serve connections, and how much load to move between them. It reads no clock.
//!
//! With a fixed `io-threads`, all IO threads serve. With `auto`, the main thread serves alone until it is saturated and
//! a core is free. Threads are added for a *trial* period, and are removed again unless the throughput rises. Each
//! failed trial doubles the delay before the next one. Threads are also removed when fewer could handle the load, or
//! when other processes need the cores.

#[cfg(test)]
mod tests;

use std::ops::Range;

use super::cpu_usage::CpuUsage;

/// The busy fraction from which a thread is saturated. Time in the poll call does not count as busy.
const SATURATED_BUSY_FRACTION: f64 = 0.8;
/// Threads are removed only if the remaining ones stay below this busy fraction.
const MAX_BUSY_FRACTION_AFTER_SHRINK: f64 = 0.65;
/// The fraction of a core that must be free for each added thread.
const MIN_FREE_CORES_PER_THREAD: f64 = 0.7;
/// The fraction of a core that the last thread must be able to get.
const MIN_CORES_FOR_LAST_THREAD: f64 = 0.35;
/// Below this fraction of socket work on a saturated main thread, a handoff costs more than it saves.
const MIN_SOCKET_FRACTION: f64 = 0.15;
/// The difference between two threads' busy fractions from which connections are moved.
const MIN_IMBALANCE: f64 = 0.1;
/// With at least this many active threads, the main thread serves no connections.
const DEDICATED_MAIN_THREAD_COUNT: usize = 4;
/// The factor by which the throughput must rise during a trial.
const MIN_TRIAL_GAIN: f64 = 1.05;
/// The factor by which the throughput must rise to end the delay after a failed trial.
const MIN_LOAD_INCREASE: f64 = 1.1;

// Durations, as numbers of samples.
const SAMPLES_BEFORE_GROWTH: u32 = 2;
const SAMPLES_BEFORE_SHRINK: u32 = 10;
const SAMPLES_BEFORE_REBALANCING: u32 = 3;
/// The first samples of a trial are ignored, because connections are still migrating.
const TRIAL_WARMUP_SAMPLES: u32 = 1;
const TRIAL_SAMPLES: u32 = 4;
const TRIAL_BACKOFF_SAMPLES: Range<u32> = 20..320;

/// The load during one sampling interval.
pub struct LoadSample {
    /// The fraction of the interval that each thread was busy, starting with the main thread.
    pub busy_fractions: Vec<f64>,
    /// The part of the main thread's busy fraction that is socket work, which another thread could do.
    pub main_socket_fraction: f64,
    pub commands_per_second: f64,
    pub can_start_trial: bool,
    /// `None` unless [`Balancer::needs_cpu_usage`] was true for this sample and the previous one.
    pub cpu_usage: Option<CpuUsage>,
}

/// A request to move `load_share` of the socket work of `source_thread` to `target_thread`.
#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub source_thread: usize,
    pub target_thread: usize,
    pub load_share: f64,
}

/// Counts the consecutive samples for which a condition holds.
#[derive(Default)]
struct ConsecutiveSampleCounter(u32);

impl ConsecutiveSampleCounter {
    /// Returns true, and restarts, if the count has reached `required_count`.
    fn record_sample(&mut self, is_condition_met: bool, required_count: u32) -> bool {
        self.0 = if is_condition_met { (self.0 + 1) % required_count } else { 0 };
        is_condition_met && self.0 == 0
    }
}

struct Trial {
    previous_active_count: usize,
    /// The higher throughput of the two samples before the trial.
    baseline_commands_per_second: f64,
    sample_count: u32,
    commands_per_second_sum: f64,
}

#[derive(Default)]
pub struct Balancer {
    is_automatic: bool,
    /// The number of threads, including the main thread.
    thread_count: usize,
    /// The number of threads that are in use, including the main thread.
    active_count: usize,
    trial: Option<Trial>,
    /// The throughput in the previous sample.
    previous_commands_per_second: f64,
    /// The delay after the last trial if it failed, and otherwise zero.
    backoff_samples: u32,
    remaining_backoff_samples: u32,
    /// A throughput above this ends the backoff, because the load has changed since the failed trial.
    backoff_commands_per_second: f64,
    growth_counter: ConsecutiveSampleCounter,
    shrink_counter: ConsecutiveSampleCounter,
    imbalance_counter: ConsecutiveSampleCounter,
}

impl Balancer {
    pub fn new(thread_count: usize, is_automatic: bool) -> Self {
        let active_count = if is_automatic { 1 } else { thread_count };
        Self { is_automatic, thread_count, active_count, ..Self::default() }
    }

    /// Like [`Balancer::new`], but keeps the state if the arguments are unchanged.
    pub fn configure_threads(&mut self, thread_count: usize, is_automatic: bool) {
        if (thread_count, is_automatic) != (self.thread_count, self.is_automatic) {
            *self = Self::new(thread_count, is_automatic);
        }
    }

    pub fn thread_count(&self) -> usize {
        self.thread_count
    }

    /// Returns the indexes of the threads that should own connections.
    pub fn get_serving_threads(&self) -> Range<usize> {
        let dedicated_main_count = if self.is_automatic { DEDICATED_MAIN_THREAD_COUNT } else { 2 };
        usize::from(self.active_count >= dedicated_main_count)..self.active_count
    }

    /// Returns true if the number of active threads could change. An idle server then never measures the CPU usage.
    pub fn needs_cpu_usage(&self, main_busy_fraction: f64) -> bool {
        self.is_automatic && (self.active_count > 1 || main_busy_fraction >= SATURATED_BUSY_FRACTION / 2.0)
    }

    /// Updates the serving threads, and returns the transfers that balance their load.
    pub fn process_sample(&mut self, sample: &LoadSample) -> Vec<Transfer> {
        let previous_active_count = self.active_count;
        if self.is_automatic {
            self.active_count = self.select_active_count(sample);
        }
        self.previous_commands_per_second = sample.commands_per_second;
        let transfers = self.plan_transfers(sample);
        let is_persistent = self.imbalance_counter.record_sample(!transfers.is_empty(), SAMPLES_BEFORE_REBALANCING);
        if is_persistent || self.active_count > previous_active_count { transfers } else { Vec::new() }
    }

    fn select_active_count(&mut self, sample: &LoadSample) -> usize {
        if let Some(trial) = self.trial.take() {
            return self.continue_trial(trial, sample.commands_per_second);
        }
        self.remaining_backoff_samples = self.remaining_backoff_samples.saturating_sub(1);
        let (required_count, addable_count) = (self.get_required_count(sample), self.get_addable_count(sample));
        if self.shrink_counter.record_sample(required_count < self.active_count, SAMPLES_BEFORE_SHRINK) {
            return required_count;
        }
        let has_load_risen = sample.commands_per_second > self.backoff_commands_per_second;
        let can_grow =
            addable_count > 0 && sample.can_start_trial && (self.remaining_backoff_samples == 0 || has_load_risen);
        if !self.growth_counter.record_sample(can_grow, SAMPLES_BEFORE_GROWTH) {
            return self.active_count;
        }
        self.trial = Some(Trial {
            previous_active_count: self.active_count,
            baseline_commands_per_second: sample.commands_per_second.max(self.previous_commands_per_second),
            sample_count: 0,
            commands_per_second_sum: 0.0,
        });
        self.active_count + addable_count
    }

    /// Returns the number of active threads after one more sample of `trial`.
    fn continue_trial(&mut self, mut trial: Trial, commands_per_second: f64) -> usize {
        trial.sample_count += 1;
        if trial.sample_count > TRIAL_WARMUP_SAMPLES {
            trial.commands_per_second_sum += commands_per_second;
        }
        if trial.sample_count < TRIAL_SAMPLES {
            self.trial = Some(trial);
            return self.active_count;
        }
        let mean_rate = trial.commands_per_second_sum / f64::from(TRIAL_SAMPLES - TRIAL_WARMUP_SAMPLES);
        let has_gained = mean_rate >= trial.baseline_commands_per_second * MIN_TRIAL_GAIN;
        self.backoff_samples = match has_gained {
            true => 0,
            false => (self.backoff_samples * 2).clamp(TRIAL_BACKOFF_SAMPLES.start, TRIAL_BACKOFF_SAMPLES.end),
        };
        self.remaining_backoff_samples = self.backoff_samples;
        self.backoff_commands_per_second = trial.baseline_commands_per_second * MIN_LOAD_INCREASE;
        if has_gained { self.active_count } else { trial.previous_active_count }
    }

    /// Returns the number of threads that the load needs and that can get a core.
    fn get_required_count(&self, sample: &LoadSample) -> usize {
        let total_busy: f64 = sample.busy_fractions.iter().sum();
        // A saturated main thread needs a core of its own, which additional IO threads cannot provide.
        let main_excess = (sample.busy_fractions[0] - MAX_BUSY_FRACTION_AFTER_SHRINK).max(0.0);
        let count_for_load = ((total_busy - main_excess) / MAX_BUSY_FRACTION_AFTER_SHRINK).ceil();
        let available_cores = sample.cpu_usage.map_or(f64::MAX, |usage| usage.process_cores + usage.free_cores);
        count_for_load.min((available_cores - MIN_CORES_FOR_LAST_THREAD).ceil()).max(1.0) as usize
    }

    /// Returns how many threads to add: none unless socket work is the bottleneck, and at most as many as are active.
    fn get_addable_count(&self, sample: &LoadSample) -> usize {
        let serving_threads = self.get_serving_threads();
        let busy_fractions = &sample.busy_fractions[serving_threads.clone()];
        let is_saturated = busy_fractions.iter().any(|&fraction| fraction >= SATURATED_BUSY_FRACTION)
            && busy_fractions.iter().sum::<f64>() / busy_fractions.len() as f64 >= MAX_BUSY_FRACTION_AFTER_SHRINK;
        if !is_saturated || (self.active_count == 1 && sample.main_socket_fraction < MIN_SOCKET_FRACTION) {
            return 0;
        }
        let free_core_count = sample.cpu_usage.map_or(0.0, |usage| usage.free_cores + 1.0 - MIN_FREE_CORES_PER_THREAD);
        (free_core_count as usize).min(self.active_count).min(self.thread_count - self.active_count)
    }

    /// Pairs the busiest serving thread with the least busy one, the second busiest with the second least busy, and so
    /// on. Each transfer makes its pair equally busy.
    fn plan_transfers(&self, sample: &LoadSample) -> Vec<Transfer> {
        let mut threads = Vec::from_iter(self.get_serving_threads().map(|index| (index, sample.busy_fractions[index])));
        threads.sort_by(|(_, first_fraction), (_, second_fraction)| second_fraction.total_cmp(first_fraction));
        let plan_transfer = |(&(source_thread, source_fraction), &(target_thread, target_fraction))| {
            let imbalance: f64 = source_fraction - target_fraction;
            let movable_fraction = if source_thread == 0 { sample.main_socket_fraction } else { source_fraction };
            let load_share = f64::min(imbalance / 2.0 / movable_fraction, 1.0);
            (imbalance >= MIN_IMBALANCE && source_fraction >= SATURATED_BUSY_FRACTION / 2.0).then_some(Transfer {
                source_thread,
                target_thread,
                load_share,
            })
        };
        threads.iter().zip(threads.iter().rev()).filter_map(plan_transfer).collect()
    }
}
