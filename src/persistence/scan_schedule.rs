//! Decides when the main thread scans the keyspace for a snapshot, and for how long.
//!
//! Under a light load, the scan uses the pauses between bursts of commands. Under a heavy load, where ticks are long
//! anyway, each tick has one slice of a quarter of its duration.

use std::time::{Duration, Instant};

const MIN_SLICE_DURATION: Duration = Duration::from_micros(40);
const MAX_SLICE_DURATION: Duration = Duration::from_micros(400);
/// A tick of at least this duration indicates a heavy load.
const LONG_TICK_DURATION: Duration = Duration::from_micros(400);
/// A slice is deferred for this long after a command, because its client is likely to send the next one.
const MIN_IDLE_DURATION: Duration = Duration::from_micros(150);
/// The maximum time between two slices, so that the scan finishes under a continuous light load.
const MAX_DEFERRAL: Duration = Duration::from_millis(1);

pub struct ScanSchedule {
    previous_tick_at: Instant,
    slice_ended_at: Instant,
    access_count: u64,
    accessed_at: Instant,
}

impl ScanSchedule {
    pub fn new(now: Instant, access_count: u64) -> Self {
        Self { previous_tick_at: now, slice_ended_at: now, access_count, accessed_at: now - MIN_IDLE_DURATION }
    }

    /// Returns the duration of this tick's slice, or `None` if it is deferred. `access_count` is the total number of
    /// key reads and changes.
    pub fn get_slice_duration(&mut self, now: Instant, access_count: u64) -> Option<Duration> {
        if std::mem::replace(&mut self.access_count, access_count) != access_count {
            self.accessed_at = now;
        }
        let tick_duration = now - std::mem::replace(&mut self.previous_tick_at, now);
        let time_since_slice = now - self.slice_ended_at;
        let is_deferred = tick_duration < LONG_TICK_DURATION
            && now - self.accessed_at < MIN_IDLE_DURATION
            && time_since_slice < MAX_DEFERRAL;
        let slice_duration = tick_duration.max(time_since_slice.min(LONG_TICK_DURATION)) / 4;
        (!is_deferred).then(|| slice_duration.clamp(MIN_SLICE_DURATION, MAX_SLICE_DURATION))
    }

    pub fn record_slice_end(&mut self, now: Instant) {
        (self.previous_tick_at, self.slice_ended_at) = (now, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the slice of each tick in microseconds, or zero. A tick is its duration and whether it accesses a key.
    fn simulate_ticks<const N: usize>(ticks: [(u64, bool); N]) -> [u128; N] {
        let (mut now, mut access_count) = (Instant::now(), 0);
        let mut schedule = ScanSchedule::new(now, access_count);
        ticks.map(|(duration_us, has_access)| {
            (now, access_count) = (now + Duration::from_micros(duration_us), access_count + u64::from(has_access));
            let Some(slice_duration) = schedule.get_slice_duration(now, access_count) else { return 0 };
            now += slice_duration;
            schedule.record_slice_end(now);
            slice_duration.as_micros()
        })
    }

    #[test]
    fn slices_wait_for_a_pause_between_commands() {
        assert_eq!(
            simulate_ticks([(5, false), (20, true), (100, false), (100, false), (5, false)]),
            [40, 0, 0, 55, 40]
        );
    }

    #[test]
    fn continuous_light_load_defers_a_slice_only_briefly() {
        assert_eq!(simulate_ticks([(300, true); 5]), [0, 0, 0, 100, 0]);
    }

    #[test]
    fn slices_scale_with_long_ticks() {
        assert_eq!(simulate_ticks([(600, true), (5_000_000, true)]), [150, 400]);
    }
}
