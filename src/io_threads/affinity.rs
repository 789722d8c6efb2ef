//! Selects the number of IO threads and their CPU affinity.

#[cfg(target_os = "linux")]
mod registry;
#[cfg(not(target_os = "linux"))]
#[path = "affinity/no_registry.rs"]
mod registry;

use std::time::Duration;

use core_affinity::CoreId;

use super::cpu_usage::CpuLimits;
use crate::config::{Config, IoThreads};
use registry::Registration;

/// The limit for `io-threads auto`. With more threads, the main thread is the bottleneck.
const MAX_AUTO_THREADS: usize = 16;
/// How often an automatically pinned thread checks whether another core has fewer IO threads.
pub const REBALANCE_PERIOD: Duration = Duration::from_secs(1);
/// The maximum time that a starting thread waits while threads of other servers select their cores.
const START_LOCK_TIMEOUT: Duration = Duration::from_millis(200);

/// The CPU affinity of an IO thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// The scheduler selects the core.
    Unpinned,
    /// Pinned to this core from `io-threads-cpulist`.
    Fixed(usize),
    /// Pinned to the first of these cores that has the fewest IO threads of all servers on the host.
    LeastUsed(Vec<usize>),
}

/// Returns the number of threads to run, including the main thread.
pub fn compute_thread_count(config: &Config, usable_core_count: usize) -> usize {
    match config.io_threads {
        IoThreads::Count(count) => count,
        IoThreads::Auto if usable_core_count < 2 => 1,
        // A quarter of the cores is reserved for kernel network processing and the BIO threads.
        IoThreads::Auto => (usable_core_count * 3 / 4).clamp(2, MAX_AUTO_THREADS),
    }
}

/// Returns the affinity of each IO thread.
pub fn plan_affinities(config: &Config, limits: &CpuLimits) -> Result<Vec<Affinity>, String> {
    compute_affinities(config, &limits.allowed_cores, limits.usable_core_count)
}

fn compute_affinities(
    config: &Config,
    allowed_cores: &[usize],
    usable_core_count: usize,
) -> Result<Vec<Affinity>, String> {
    let thread_count = compute_thread_count(config, usable_core_count);
    let configured_cores = if config.io_threads_pinning { &config.io_threads_cpulist[..] } else { &[] };
    if let Some(core) = configured_cores.iter().find(|core| !allowed_cores.contains(core)) {
        return Err(format!("io-threads-cpulist names core {core}, but the process may run only on {allowed_cores:?}"));
    }
    // With a CPU quota smaller than the CPU set, the cores are shared with workloads that this server cannot observe.
    let default_affinity = match config.io_threads_pinning && usable_core_count >= allowed_cores.len() {
        // Prefer the last cores, because the first core handles most interrupts.
        true => Affinity::LeastUsed(allowed_cores.iter().rev().copied().collect()),
        false => Affinity::Unpinned,
    };
    let mut configured_cores = configured_cores.iter().cycle();
    Ok((1..thread_count)
        .map(|_| configured_cores.next().map_or_else(|| default_affinity.clone(), |&core| Affinity::Fixed(core)))
        .collect())
}

/// The core pinning of the current thread. Until it is dropped, other servers see it in the registry (`registry.rs`).
pub struct CorePinning {
    registration: Registration,
    /// The cores that the thread may move to, in order of preference. Empty if its core is fixed.
    candidate_cores: Vec<usize>,
    core: Option<usize>,
}

impl CorePinning {
    /// Pins the current thread. Without a registry, only a fixed core is pinned, because any other core might be in
    /// use.
    pub fn pin_current_thread(affinity: Affinity) -> Option<Self> {
        let (core, candidate_cores) = match affinity {
            Affinity::Unpinned => return None,
            Affinity::Fixed(core) => (Some(set_affinity(core)?), Vec::new()),
            Affinity::LeastUsed(candidate_cores) => (None, candidate_cores),
        };
        let registration = Registration::open(core)
            .inspect_err(|error| tracing::info!("Cannot read the CPU pinning of other servers: {error}"));
        let mut pinning = Self { registration: registration.ok()?, candidate_cores, core };
        if pinning.can_move() {
            // If this times out, two threads may select the same core until the next `rebalance`.
            pinning.registration.lock(START_LOCK_TIMEOUT);
            pinning.move_to_least_used_core();
        }
        Some(pinning)
    }

    /// Returns true if [`CorePinning::rebalance`] can have an effect.
    pub fn can_move(&self) -> bool {
        !self.candidate_cores.is_empty()
    }

    /// Moves the thread from a shared core to one with fewer IO threads, for example after another server starts or
    /// exits.
    pub fn rebalance(&mut self) {
        let is_shared = self.core.is_some_and(|core| self.registration.count_other_threads(core) > 0);
        if is_shared && self.registration.lock(Duration::ZERO) {
            self.move_to_least_used_core();
        }
    }

    /// Releases the registry lock before returning.
    fn move_to_least_used_core(&mut self) {
        let get_core_cost = |&core: &usize| (self.registration.count_other_threads(core), Some(core) != self.core);
        let best_core =
            self.candidate_cores.iter().copied().min_by_key(get_core_cost).filter(|&core| Some(core) != self.core);
        if let Some(core) = best_core.and_then(set_affinity) {
            self.registration.set_core(core);
            self.core = Some(core);
        } else if let Some(failed_core) = best_core {
            self.candidate_cores.retain(|&core| core != failed_core);
        }
        self.registration.unlock();
    }
}

/// Pins the current thread to `core`, and returns `core` on success.
fn set_affinity(core: usize) -> Option<usize> {
    let is_pinned = core_affinity::set_for_current(CoreId { id: core });
    if !is_pinned {
        tracing::warn!("Cannot pin an IO thread to core {core}");
    }
    is_pinned.then_some(core)
}

#[cfg(test)]
mod tests {
    use super::Affinity::{Fixed, LeastUsed, Unpinned};
    use super::*;

    #[test]
    fn automatic_thread_count_scales_with_usable_cores() {
        let thread_counts = [1, 2, 4, 8, 64]
            .map(|usable_core_count| compute_affinities(&Config::default(), &[0], usable_core_count).unwrap().len());
        assert_eq!(thread_counts, [0, 1, 2, 5, 15]);
    }

    #[test]
    fn threads_are_pinned_only_to_allowed_cores() {
        let mut config = Config::default();
        (config.io_threads, config.io_threads_pinning) = (IoThreads::Count(3), true);
        assert_eq!(compute_affinities(&config, &[2, 5, 7], 3), Ok(vec![LeastUsed(vec![7, 5, 2]); 2]));
        config.io_threads_cpulist = vec![2];
        assert_eq!(compute_affinities(&config, &[2, 5, 7], 3), Ok(vec![Fixed(2); 2]));
        assert!(compute_affinities(&config, &[5, 7], 2).unwrap_err().contains("core 2"));
        config.io_threads_pinning = false;
        assert_eq!(compute_affinities(&config, &[5, 7], 2), Ok(vec![Unpinned; 2]));
    }

    #[test]
    fn a_quota_smaller_than_the_cpu_set_pins_only_listed_cores() {
        let mut config = Config::default();
        assert_eq!(compute_affinities(&config, &[0, 1, 2, 3], 2), Ok(vec![Unpinned]));
        config.io_threads_cpulist = vec![3];
        assert_eq!(compute_affinities(&config, &[0, 1, 2, 3], 2), Ok(vec![Fixed(3)]));
    }
}
