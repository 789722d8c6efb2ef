//! The engine's time. Timeouts and durations use the monotonic clock; expiry times and timestamps use the wall clock.
//!
//! Commands read only the monotonic clock. Wall-clock time is that reading plus an offset, which is updated once per
//! tick (event loop iteration).

use super::HostClock;
use crate::store::Millis;

/// The last reading of the monotonic clock, and its relation to the wall clock.
#[derive(Clone, Copy, Default)]
pub(super) struct Clock {
    pub monotonic_us: i64,
    /// The wall clock minus the monotonic clock. It changes when the system time is set.
    wall_offset_us: i64,
}

impl Clock {
    /// Returns the last reading in milliseconds.
    #[inline]
    pub fn monotonic_ms(&self) -> Millis {
        self.monotonic_us / 1000
    }

    /// Updates the offset if the wall clock was stepped. Returns a reading of the monotonic clock.
    pub fn synchronize(&mut self, host: &mut dyn HostClock) -> i64 {
        let (monotonic_before_us, wall_us, monotonic_after_us) =
            (host.monotonic_us(), host.now_unix_us(), host.monotonic_us());
        // Every offset in this range is consistent with the readings, so a delay between them does not change the
        // offset.
        self.wall_offset_us = self.wall_offset_us.clamp(wall_us - monotonic_after_us, wall_us - monotonic_before_us);
        monotonic_after_us
    }

    /// Returns the Unix time of the last reading, in microseconds.
    #[inline]
    pub fn unix_us(&self) -> i64 {
        self.monotonic_us + self.wall_offset_us
    }

    /// Returns the monotonic time at which the wall clock reaches `unix_ms`, rounded up.
    pub fn to_monotonic_ms(self, unix_ms: Millis) -> Millis {
        unix_ms.saturating_sub(self.wall_offset_us.div_euclid(1000))
    }
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    const HOUR_MS: i64 = 3_600_000;

    #[test]
    fn blocking_timeouts_and_pauses_ignore_wall_clock_steps() {
        for step_ms in [HOUR_MS, -HOUR_MS] {
            let mut server = Harness::new();
            let [reader, writer] = [server.connect_client(), server.connect_client()];
            assert_eq!(server.run_command_as(reader, "BLPOP list 1"), "");
            server.assert_replies(&[("CLIENT PAUSE 1000 WRITE", "+OK")]);
            assert_eq!(server.run_command_as(writer, "SET a 1"), "");
            server.step_wall_clock(step_ms);
            server.advance_clock(1000);
            assert_eq!([server.take_output(reader), server.take_output(writer)], ["", ""], "step_ms = {step_ms}");
            server.advance_clock(1);
            assert_eq!([server.take_output(reader), server.take_output(writer)], ["nil", "+OK"], "step_ms = {step_ms}");
        }
    }

    #[test]
    fn slow_command_advances_the_time_of_later_clients_in_its_request_batch() {
        let mut server = Harness::new();
        let [slow_client, reader] = [server.connect_client(), server.connect_client()];
        // The end of the pause puts both commands in one request batch.
        server.assert_replies(&[("SET a 1 PX 1000", "+OK"), ("CLIENT PAUSE 10 ALL", "+OK")]);
        assert_eq!(server.run_command_as(slow_client, "DEBUG SLEEP 0.5"), "");
        assert_eq!(server.run_command_as(reader, "PTTL a"), "");
        server.advance_clock(100);
        assert_eq!([server.take_output(slow_client), server.take_output(reader)], ["+OK", ":400"]);
    }

    #[test]
    fn ttl_uses_wall_clock_and_client_age_uses_monotonic_clock() {
        let mut server = Harness::new();
        server.assert_replies(&[("SET a 1 EX 4000", "+OK")]);
        server.step_wall_clock(HOUR_MS);
        server.assert_replies(&[("TTL a", ":400")]);
        let client_info = server.run_command("CLIENT INFO");
        assert!(client_info.contains(" age=0 idle=0 "), "{client_info}");
    }
}
