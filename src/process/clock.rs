//! The wall clock, monotonic clock and coarse clock used for command execution.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

/// Returns the microseconds since the Unix epoch.
#[inline]
pub fn get_unix_time_us() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_micros() as i64)
}

/// Returns monotonic microseconds, unaffected by system time changes. The clock starts at the Unix time of the first
/// call.
#[inline]
pub fn get_monotonic_us() -> i64 {
    static ORIGIN: LazyLock<(i64, Instant)> = LazyLock::new(|| (get_unix_time_us(), Instant::now()));
    let (unix_micros, instant) = *ORIGIN;
    let elapsed = instant.elapsed();
    unix_micros + elapsed.as_secs() as i64 * 1_000_000 + i64::from(elapsed.subsec_micros())
}

/// The last reading of the kernel's coarse clock, which advances every few milliseconds and costs a quarter of a
/// precise read.
#[derive(Default)]
pub struct CoarseClock(i64);

impl CoarseClock {
    /// Reads the coarse clock, and returns true if it has advanced since the last call.
    #[inline]
    pub fn check_advanced(&mut self) -> bool {
        let now = get_coarse_time_ns();
        std::mem::replace(&mut self.0, now) != now
    }
}

#[cfg(any(target_os = "linux", target_os = "freebsd"))]
#[inline]
fn get_coarse_time_ns() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writes.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

#[cfg(not(any(target_os = "linux", target_os = "freebsd")))]
fn get_coarse_time_ns() -> i64 {
    get_monotonic_us() / 1000 * 1_000_000
}

/// Returns the resolution of the coarse clock.
pub fn get_coarse_resolution_us() -> u64 {
    #[allow(unused_mut)]
    let mut resolution = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
    #[cfg(any(target_os = "linux", target_os = "freebsd"))]
    // SAFETY: `resolution` is valid for writes.
    unsafe {
        libc::clock_getres(libc::CLOCK_MONOTONIC_COARSE, &mut resolution);
    }
    resolution.tv_nsec as u64 / 1000
}
