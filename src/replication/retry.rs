//! The replica's reconnect backoff, and its fallback from partial resync to full sync.

use crate::store::Millis;

/// The initial and maximum reconnect delay, except after a failed full sync. The delay doubles with each failure.
const RECONNECT_DELAY_MS: (Millis, Millis) = (100, 1000);
/// The initial and maximum delay after a failed full sync. They are longer, since each attempt takes a snapshot.
const FULL_SYNC_DELAY_MS: (Millis, Millis) = (500, 60_000);
/// After this many consecutive stalled links, the next link requests a full sync. A link is stalled if it ended inside
/// the first command after a partial resync.
const MAX_STALLED_LINKS: u32 = 3;

/// The progress of a link before it ended.
#[derive(Clone, Copy, Default)]
pub struct LinkOutcome {
    /// The primary started a full sync.
    pub has_started_full_sync: bool,
    /// The link reached `LinkPhase::Up`, in which it receives the command stream.
    pub was_up: bool,
    /// At least one command of the stream was applied.
    pub has_applied_commands: bool,
    /// The link ended with a partially received command or transaction.
    pub ended_inside_command: bool,
}

#[derive(Default)]
pub struct RetryPolicy {
    /// The earliest time for the next attempt, on the monotonic clock.
    pub retry_at_ms: Millis,
    failed_link_count: u32,
    /// Consecutive full syncs after which no command was applied.
    failed_full_sync_count: u32,
    stalled_link_count: u32,
}

fn compute_backoff_delay_ms((initial_ms, max_ms): (Millis, Millis), failure_count: u32) -> Millis {
    (initial_ms << failure_count.min(20)).min(max_ms)
}

impl RetryPolicy {
    /// Schedules the next attempt after a link that ended at `now`.
    pub fn record_failure(&mut self, outcome: LinkOutcome, now: Millis) {
        let is_stalled =
            outcome.ended_inside_command && !outcome.has_applied_commands && !outcome.has_started_full_sync;
        if outcome.was_up {
            self.stalled_link_count = if is_stalled { self.stalled_link_count + 1 } else { 0 };
            self.failed_link_count = 0;
        }
        if outcome.has_applied_commands {
            self.failed_full_sync_count = 0;
        }
        let (delay_bounds_ms, failure_count) = match outcome.has_started_full_sync && !outcome.has_applied_commands {
            true => (FULL_SYNC_DELAY_MS, &mut self.failed_full_sync_count),
            false => (RECONNECT_DELAY_MS, &mut self.failed_link_count),
        };
        self.retry_at_ms = now + compute_backoff_delay_ms(delay_bounds_ms, *failure_count);
        *failure_count = failure_count.saturating_add(1);
    }

    /// Returns true if partial resyncs repeatedly end inside one command, as they do when that command exceeds the
    /// primary's output buffer limit. A full sync transfers the resulting data instead of the command.
    pub fn needs_full_sync(&self) -> bool {
        self.stalled_link_count >= MAX_STALLED_LINKS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect_delays<const COUNT: usize>(policy: &mut RetryPolicy, outcome: LinkOutcome) -> [Millis; COUNT] {
        [(); COUNT].map(|()| {
            policy.record_failure(outcome, 0);
            policy.retry_at_ms
        })
    }

    #[test]
    fn failed_full_syncs_back_off_further_than_failed_connections_until_a_command_is_applied() {
        let (mut policy, failed_connect) = (RetryPolicy::default(), LinkOutcome::default());
        let failed_sync = LinkOutcome { has_started_full_sync: true, ..failed_connect };
        assert_eq!(collect_delays(&mut policy, failed_connect), [100, 200, 400, 800, 1000, 1000]);
        let expected = [500, 1000, 2000, 4000, 8000, 16_000, 32_000, 60_000, 60_000];
        assert_eq!(collect_delays(&mut policy, failed_sync), expected);
        assert_eq!(collect_delays(&mut policy, LinkOutcome { was_up: true, ..failed_sync }), [60_000]);
        assert_eq!(
            collect_delays(&mut policy, LinkOutcome { was_up: true, has_applied_commands: true, ..failed_sync }),
            [100]
        );
        assert_eq!(collect_delays(&mut policy, failed_sync), [500]);
    }

    #[test]
    fn only_consecutive_links_that_end_inside_one_command_force_a_full_sync() {
        let stalled_link = LinkOutcome { was_up: true, ended_inside_command: true, ..LinkOutcome::default() };
        let link_with_progress = LinkOutcome { has_applied_commands: true, ..stalled_link };
        let link_with_full_sync = LinkOutcome { has_started_full_sync: true, ..stalled_link };
        let mut policy = RetryPolicy::default();
        for (outcome, expected) in [
            stalled_link,
            stalled_link,
            link_with_progress,
            stalled_link,
            stalled_link,
            stalled_link,
            LinkOutcome::default(),
            link_with_full_sync,
        ]
        .into_iter()
        .zip([false, false, false, false, false, true, true, false])
        {
            policy.record_failure(outcome, 0);
            assert_eq!(policy.needs_full_sync(), expected);
        }
    }
}
