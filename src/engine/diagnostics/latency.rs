//! The latency monitor (LATENCY).

use std::collections::{BTreeMap, VecDeque};

use crate::engine::Diagnostics;
use crate::store::Millis;

/// The number of one-second samples that are kept for each event.
const MAX_LATENCY_SAMPLES: usize = 160;

/// The latency spikes of one event.
#[derive(Default)]
pub struct LatencyHistory {
    /// Pairs of a Unix time in seconds and the maximum latency in that second, in milliseconds. Oldest first, and never
    /// empty.
    pub samples: VecDeque<(i64, u64)>,
    /// The all-time maximum latency.
    pub max_ms: u64,
}

/// The latency histories, by event name.
pub type LatencyEvents = BTreeMap<&'static str, LatencyHistory>;

impl Diagnostics {
    pub fn latency_events(&self) -> &LatencyEvents {
        &self.latency_events
    }

    /// Removes the events whose names satisfy `predicate`. Returns the number of removed events.
    pub fn remove_latency_events(&mut self, predicate: impl Fn(&str) -> bool) -> usize {
        self.latency_events.extract_if(.., |event, _| predicate(event)).count()
    }

    /// Records that `event` blocked the main thread for `duration_us`, if that reaches `latency-monitor-threshold`.
    pub fn record_latency(&mut self, event: &'static str, duration_us: u64, unix_ms: Millis) {
        if duration_us < self.latency_threshold_us {
            return;
        }
        let (history, unix_seconds, duration_ms) =
            (self.latency_events.entry(event).or_default(), unix_ms / 1000, duration_us / 1000);
        history.max_ms = history.max_ms.max(duration_ms);
        match history.samples.back_mut() {
            Some((sample_seconds, max_ms)) if *sample_seconds == unix_seconds => *max_ms = duration_ms.max(*max_ms),
            _ => history.samples.push_back((unix_seconds, duration_ms)),
        }
        if history.samples.len() > MAX_LATENCY_SAMPLES {
            history.samples.pop_front();
        }
    }
}
