//! Measures the main thread's time per phase, and its longest stall: the tick with the longest duration.
//!
//! A tick lasts from one poll to the next. It is divided into phases, with one clock read per phase.

use std::time::{Duration, Instant};

use crate::engine::{Engine, InfoBuilder};
use crate::store::Millis;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// IO on the main thread's own sockets, and accepting connections.
    Sockets,
    Commands,
    Expiry,
    /// Loading files, and applying the primary's replication stream.
    Replay,
    Eviction,
    /// Serving blocked clients, and propagating the change log to the AOF and to replicas.
    Propagation,
    Snapshot,
    /// Sending push output and pending replies.
    Replies,
    Cron,
    Defrag,
}

/// In the order of [`Phase`].
const PHASE_NAMES: [&str; 10] =
    ["sockets", "commands", "expiry", "replay", "eviction", "changes", "snapshot", "replies", "cron", "defrag"];

#[derive(Default)]
struct Stall {
    duration: Duration,
    cause: String,
    timestamp_ms: Millis,
}

pub struct PhaseTimer {
    pub tick_count: u64,
    phase_totals: [Duration; PHASE_NAMES.len()],
    tick_started_at: Instant,
    phase_started_at: Instant,
    /// The longest phase of this tick.
    slowest_phase: (Duration, Phase),
    longest_stall: Stall,
}

impl Default for PhaseTimer {
    fn default() -> Self {
        let (now, (phase_totals, longest_stall)) = (Instant::now(), Default::default());
        Self {
            tick_count: 0,
            phase_totals,
            tick_started_at: now,
            phase_started_at: now,
            slowest_phase: (Duration::ZERO, Phase::Sockets),
            longest_stall,
        }
    }
}

impl PhaseTimer {
    pub fn begin_tick(&mut self) {
        self.tick_started_at = Instant::now();
        (self.phase_started_at, self.slowest_phase.0) = (self.tick_started_at, Duration::ZERO);
    }

    /// Adds the time since the previous phase ended to `phase`, and returns that time.
    #[inline]
    pub fn end_phase(&mut self, phase: Phase) -> Duration {
        let now = Instant::now();
        let duration = now - std::mem::replace(&mut self.phase_started_at, now);
        self.phase_totals[phase as usize] += duration;
        if duration > self.slowest_phase.0 {
            self.slowest_phase = (duration, phase);
        }
        duration
    }

    /// Returns the duration of the tick.
    pub fn end_tick(&mut self, engine: &mut Engine) -> Duration {
        let (duration, slowest_command) =
            (self.phase_started_at - self.tick_started_at, engine.diagnostics.take_slowest_command(engine.commands));
        self.tick_count += 1;
        if duration > self.longest_stall.duration {
            let cause = match slowest_command.filter(|(_, time)| *time > duration / 2) {
                Some((name, _)) => format!("command {name}"),
                None => PHASE_NAMES[self.slowest_phase.1 as usize].to_owned(),
            };
            self.longest_stall = Stall { duration, cause, timestamp_ms: engine.keyspace.now };
        }
        duration
    }

    pub fn get_phase_time(&self, phase: Phase) -> Duration {
        self.phase_totals[phase as usize]
    }

    pub fn get_busy_time(&self) -> Duration {
        self.phase_totals.iter().sum()
    }

    pub fn get_max_tick_duration(&self) -> Duration {
        self.longest_stall.duration
    }

    pub fn write_info_fields(&self, info: &mut InfoBuilder) {
        for (name, total) in PHASE_NAMES.iter().zip(self.phase_totals) {
            info.write_field(format_args!("phase_{name}"), format_args!("usec={}", total.as_micros()));
        }
        info.write_field("longest_stall_usec", self.longest_stall.duration.as_micros());
        info.write_field("longest_stall_cause", &self.longest_stall.cause);
        info.write_field("longest_stall_time", self.longest_stall.timestamp_ms / 1000);
    }
}
