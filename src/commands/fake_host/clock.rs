//! A clock that advances only when a test advances it or a command sleeps.

use std::time::Duration;

use super::FakeHost;
use crate::engine::HostClock;
use crate::store::Millis;

/// The Unix time at which every test starts.
pub const START_TIME_MS: Millis = 1_700_000_000_000;

pub struct FakeClock {
    pub now_ms: Millis,
    /// The sum of the wall clock steps, which `now_ms` includes.
    pub wall_clock_offset_ms: Millis,
}

impl Default for FakeClock {
    fn default() -> Self {
        Self { now_ms: START_TIME_MS, wall_clock_offset_ms: 0 }
    }
}

impl HostClock for FakeHost<FakeClock> {
    fn now_unix_us(&mut self) -> i64 {
        self.clock.now_ms * 1000
    }

    fn monotonic_us(&mut self) -> i64 {
        (self.clock.now_ms - self.clock.wall_clock_offset_ms) * 1000
    }

    fn has_coarse_clock_advanced(&mut self) -> bool {
        true
    }

    fn coarse_clock_resolution_us(&self) -> u64 {
        4000
    }

    fn sleep(&mut self, duration: Duration) {
        self.clock.now_ms += duration.as_millis() as Millis;
    }
}
