//! Counters and the last result of RDB saves or AOF rewrites, for INFO and retry backoff.

use std::time::{Duration, Instant};

use crate::engine::InfoBuilder;
use crate::store::Millis;

#[derive(Default)]
pub struct JobHistory {
    pub started_count: u64,
    /// The number of jobs started since CONFIG RESETSTAT.
    pub started_count_since_reset: u64,
    /// The error of the last job, if it failed.
    pub last_error: Option<String>,
    pub consecutive_failure_count: u32,
    /// The finish time of the last job, on the engine's monotonic clock.
    last_finished_at_ms: Millis,
    last_duration: Option<Duration>,
}

impl JobHistory {
    pub fn record_start(&mut self) {
        (self.started_count, self.started_count_since_reset) =
            (self.started_count + 1, self.started_count_since_reset + 1);
    }

    /// Records the end of a job. `started_at` is an `Instant` because the engine's clock does not advance while the
    /// main thread blocks on a save.
    pub fn record_finish(&mut self, started_at: Instant, now_ms: Millis, error: Option<String>) {
        self.consecutive_failure_count =
            if error.is_some() { self.consecutive_failure_count.saturating_add(1) } else { 0 };
        (self.last_error, self.last_finished_at_ms, self.last_duration) = (error, now_ms, Some(started_at.elapsed()));
    }

    /// Returns the duration of the last job, which is zero if there was none, and the time since it finished.
    pub fn get_last_job_times(&self, now_ms: Millis) -> (Duration, Duration) {
        let elapsed_ms = (now_ms - self.last_finished_at_ms).max(0);
        (self.last_duration.unwrap_or_default(), Duration::from_millis(elapsed_ms as u64))
    }

    /// Returns true if the backoff after a failure has elapsed. It doubles from one second up to `max_backoff_ms`.
    pub fn may_retry(&self, now_ms: Millis, max_backoff_ms: Millis) -> bool {
        self.consecutive_failure_count == 0
            || now_ms - self.last_finished_at_ms >= (500 << self.consecutive_failure_count.min(20)).min(max_backoff_ms)
    }

    /// Writes the INFO fields whose names are built from `prefix`, `job_name` and `background_job_name`. `started_at`
    /// is the start time of the running job.
    pub fn write_info(
        &self,
        [prefix, job_name, background_job_name]: [&str; 3],
        started_at: Option<Instant>,
        info: &mut InfoBuilder,
    ) {
        let status = if self.last_error.is_some() { "err" } else { "ok" };
        info.write_field(format_args!("{prefix}_last_{background_job_name}_status"), status);
        info.write_field(
            format_args!("{prefix}_last_{job_name}_time_sec"),
            self.last_duration.map_or(-1, |duration| duration.as_secs() as i64),
        );
        info.write_field(
            format_args!("{prefix}_current_{job_name}_time_sec"),
            started_at.map_or(-1, |started_at| started_at.elapsed().as_secs() as i64),
        );
        info.write_field(format_args!("{prefix}_last_cow_size"), 0);
    }
}
