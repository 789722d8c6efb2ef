//! Runs a BIO thread on the main thread's core while its jobs are short.
//!
//! A job that a reply waits for normally costs two wakeups across cores, and each one takes longer than a short write.
//! A *colocated* thread is pinned to the main thread's core, and the main thread yields to it, which costs two context
//! switches instead. If the job blocks on the disk, the main thread resumes immediately.

use std::os::unix::thread::RawPthread;
use std::time::{Duration, Instant};

/// Colocation starts below this average job size, and ends above twice this size. A larger job is cheaper to run in
/// parallel.
const MAX_COLOCATED_JOB_BYTES: usize = 32 * 1024;
/// The number of jobs that the average size mostly depends on.
const AVERAGE_JOB_COUNT: usize = 16;
/// A longer yield means that another thread competes for the core.
const MAX_YIELD_DURATION: Duration = Duration::from_millis(1);
/// After a long yield, colocation is suspended for this multiple of its duration, which bounds the time lost.
const SUSPENSION_FACTOR: u32 = 50;
const MAX_SUSPENSION: Duration = Duration::from_secs(2);

/// The colocation state of one BIO thread.
#[derive(Default)]
pub struct Colocation {
    average_job_bytes: usize,
    /// The core that the thread is pinned to.
    core: Option<usize>,
    suspended_until: Option<Instant>,
}

impl Colocation {
    /// Pins or unpins `thread` for a job that writes `job_bytes`, or for a job that always blocks if that is `None`.
    pub(super) fn prepare_job(&mut self, thread: RawPthread, job_bytes: Option<usize>) {
        self.suspended_until.take_if(|deadline| *deadline <= Instant::now());
        let core = self.should_colocate(job_bytes).then(get_current_core).flatten();
        if core != self.core && set_thread_core(thread, core) {
            self.core = core;
        }
    }

    fn should_colocate(&mut self, job_bytes: Option<usize>) -> bool {
        let Some(job_bytes) = job_bytes else { return false };
        self.average_job_bytes = (self.average_job_bytes * (AVERAGE_JOB_COUNT - 1) + job_bytes) / AVERAGE_JOB_COUNT;
        let max_bytes = if self.core.is_some() { 2 * MAX_COLOCATED_JOB_BYTES } else { MAX_COLOCATED_JOB_BYTES };
        self.suspended_until.is_none() && self.average_job_bytes.max(job_bytes / 8) <= max_bytes
    }

    /// Yields the core to the thread if it is colocated. Call this after submitting the job.
    pub fn yield_to_thread(&mut self) {
        if self.core.is_some() {
            let started_at = Instant::now();
            std::thread::yield_now();
            self.record_yield(started_at, started_at.elapsed());
        }
    }

    fn record_yield(&mut self, started_at: Instant, duration: Duration) {
        if duration > MAX_YIELD_DURATION {
            self.suspended_until = Some(started_at + (duration * SUSPENSION_FACTOR).min(MAX_SUSPENSION));
        }
    }
}

#[cfg(target_os = "linux")]
fn get_current_core() -> Option<usize> {
    // SAFETY: the call has no arguments.
    usize::try_from(unsafe { libc::sched_getcpu() }).ok().filter(|&core| core < libc::CPU_SETSIZE as usize)
}

/// Pins `thread` to `core` or, for `None`, gives it the caller's affinity. Returns true on success.
#[cfg(target_os = "linux")]
fn set_thread_core(thread: RawPthread, core: Option<usize>) -> bool {
    // SAFETY: an all-zero `cpu_set_t` is the empty set, both calls get its size, and `get_current_core` returns only
    // cores that fit in it. The worker holds the join handle of `thread`, so the ID is valid.
    unsafe {
        let mut cores: libc::cpu_set_t = std::mem::zeroed();
        match core {
            Some(core) => libc::CPU_SET(core, &mut cores),
            None => _ = libc::sched_getaffinity(0, size_of_val(&cores), &mut cores),
        }
        libc::pthread_setaffinity_np(thread as libc::pthread_t, size_of_val(&cores), &cores) == 0
    }
}

/// Other platforms never colocate a thread.
#[cfg(not(target_os = "linux"))]
fn get_current_core() -> Option<usize> {
    None
}

#[cfg(not(target_os = "linux"))]
fn set_thread_core(_: RawPthread, _: Option<usize>) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the decision for the last of 100 jobs of `job_bytes`.
    fn simulate_jobs(colocation: &mut Colocation, job_bytes: Option<usize>) -> bool {
        (0..100).for_each(|_| colocation.core = colocation.should_colocate(job_bytes).then_some(0));
        colocation.core.is_some()
    }

    #[test]
    fn small_jobs_are_colocated_with_hysteresis() {
        let mut colocation = Colocation::default();
        let decisions = [100, 48_000, 100_000, 48_000, 100].map(|bytes| simulate_jobs(&mut colocation, Some(bytes)));
        assert_eq!(decisions, [true, true, false, false, true]);
        assert!(!colocation.should_colocate(Some(600_000)), "one large job runs in parallel");
        assert!(!simulate_jobs(&mut colocation, None));
    }

    #[test]
    fn long_yield_suspends_colocation() {
        let (mut colocation, now) = (Colocation::default(), Instant::now());
        colocation.record_yield(now, MAX_YIELD_DURATION);
        assert!(simulate_jobs(&mut colocation, Some(100)));
        colocation.record_yield(now, Duration::from_millis(4));
        assert!(!simulate_jobs(&mut colocation, Some(100)));
        assert_eq!(colocation.suspended_until, Some(now + Duration::from_millis(200)));
    }
}
