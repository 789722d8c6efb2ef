//! Measures how much CPU time the process uses, and how much more it could use.

use std::time::{Duration, Instant};

/// CPU time over an interval, in cores: 1.0 is one core for the whole interval.
#[derive(Clone, Copy, Debug)]
pub struct CpuUsage {
    pub process_cores: f64,
    /// The idle time of the cores that the process may run on, limited to its unused CPU quota.
    pub free_cores: f64,
}

/// The cores that the process may use.
pub struct CpuLimits {
    pub allowed_cores: Vec<usize>,
    /// The number of allowed cores, or the CPU quota if that is lower.
    pub usable_core_count: usize,
}

impl CpuLimits {
    pub fn detect() -> Self {
        Self {
            allowed_cores: core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect(),
            usable_core_count: std::thread::available_parallelism().map_or(1, usize::from),
        }
    }
}

/// Cumulative CPU times at one instant.
pub struct CpuTimes {
    read_at: Instant,
    process_time: Duration,
    /// `None` if `/proc/stat` does not report it. All cores that the process does not use then count as free.
    idle_time: Option<Duration>,
}

impl CpuTimes {
    pub fn read(limits: &CpuLimits) -> Self {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid for writes, and `sysconf` takes only an integer.
        let ticks_per_second = unsafe {
            libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time);
            libc::sysconf(libc::_SC_CLK_TCK)
        };
        let idle_ticks =
            std::fs::read_to_string("/proc/stat").ok().and_then(|text| sum_idle_ticks(&text, &limits.allowed_cores));
        Self {
            read_at: Instant::now(),
            process_time: Duration::new(time.tv_sec as u64, time.tv_nsec as u32),
            idle_time: idle_ticks.map(|ticks| Duration::from_secs(ticks) / ticks_per_second.max(1) as u32),
        }
    }

    /// Returns the usage between `earlier_times` and these times.
    pub fn get_usage_since(&self, earlier_times: &Self, limits: &CpuLimits) -> CpuUsage {
        let to_cores = |time: Duration| time.div_duration_f64(self.read_at - earlier_times.read_at);
        let process_cores = to_cores(self.process_time.saturating_sub(earlier_times.process_time));
        let idle_times = self.idle_time.zip(earlier_times.idle_time);
        let idle_cores =
            idle_times.map_or(f64::MAX, |(time, earlier_time)| to_cores(time.saturating_sub(earlier_time)));
        CpuUsage { process_cores, free_cores: idle_cores.min(limits.usable_core_count as f64 - process_cores).max(0.0) }
    }
}

/// Adds up the `idle` and `iowait` columns of `cores` in the text of `/proc/stat` (proc_stat(5)). Returns `None` if
/// a core is missing or all counters are zero, as in a container with an emulated `/proc`.
fn sum_idle_ticks(text: &str, cores: &[usize]) -> Option<u64> {
    let get_idle_ticks = |line: &str| {
        let (core, columns) = line.strip_prefix("cpu")?.split_once(' ')?;
        let idle_columns = columns.split_ascii_whitespace().skip(3).take(2);
        cores.contains(&core.parse().ok()?).then(|| idle_columns.filter_map(|it| it.parse::<u64>().ok()).sum::<u64>())
    };
    let ticks_by_core = Vec::from_iter(text.lines().filter_map(get_idle_ticks));
    Some(ticks_by_core.iter().sum()).filter(|&ticks| ticks > 0 && ticks_by_core.len() == cores.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_ticks_include_iowait_of_the_given_cores_only() {
        let text =
            "cpu  9 9 9 999 99 9\ncpu0 1 2 3 400 50 6\ncpu1 1 2 3 7000 1 6\ncpu10 1 2 3 20 2 6\nintr 1 2 3 4 5\n";
        assert_eq!(sum_idle_ticks(text, &[0, 10]), Some(472));
        assert_eq!(sum_idle_ticks(text, &[0, 8]), None);
        assert_eq!(sum_idle_ticks("cpu0 0 0 0 0 0 0\n", &[0]), None);
    }

    #[test]
    fn free_cores_are_limited_by_idle_time_and_by_the_quota() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let get_free_cores = |idle_time: Option<Duration>, usable_core_count| {
            let earlier_times = CpuTimes { read_at: start, process_time: seconds(0), idle_time: Some(seconds(0)) };
            let times = CpuTimes { read_at: start + seconds(2), process_time: seconds(2), idle_time };
            times.get_usage_since(&earlier_times, &CpuLimits { allowed_cores: vec![], usable_core_count }).free_cores
        };
        assert_eq!(get_free_cores(Some(seconds(6)), 8), 3.0);
        assert_eq!(get_free_cores(Some(seconds(6)), 2), 1.0);
        assert_eq!(get_free_cores(None, 8), 7.0);
    }
}
