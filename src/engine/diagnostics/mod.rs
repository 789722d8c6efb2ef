//! Diagnostics: the counters of INFO, the command logs, the latency monitor, hot keys and MONITOR.

mod command_log;
mod cpu_time;
mod heavy_hitters;
mod hot_keys;
mod latency;
mod monitors;
mod sampling;
mod stats;

pub use command_log::{CommandLogEntry, CommandLogType};
pub(super) use cpu_time::CpuScope;
pub use heavy_hitters::HeavyHitters;
pub use hot_keys::{CallCosts, HotKeysOptions, HotKeysSession};
pub use latency::{LatencyEvents, LatencyHistory};
pub use sampling::LatencyHistogram;
pub use stats::{LazyFreeStats, ServerStats, SlowCallStats};

use command_log::CommandLog;
use cpu_time::CpuCheckpoint;

use super::clock::Clock;
use super::{Args, Client, ClientId, Command, CommandId};
use crate::config::Config;

/// A call whose reply is complete, with the state that is needed to record it.
pub(super) struct CompletedCall<'a> {
    pub client: &'a Client,
    pub id: CommandId,
    pub command: &'a Command,
    pub args: &'a Args<'a>,
    pub reply_bytes: usize,
    pub config: &'a Config,
    pub clock: &'a Clock,
}

/// The statistics and logs of the commands that the server has executed, and of their durations.
pub struct Diagnostics {
    stats: ServerStats,
    lazy_free_stats: LazyFreeStats,
    /// Indexed by [`CommandLogType`].
    command_logs: [CommandLog; 3],
    /// The lower of the thresholds for large requests and large replies.
    min_logged_bytes: u64,
    /// Indexed by [`CpuScope`].
    cpu_checkpoints: [CpuCheckpoint; 3],
    hot_keys_session: Option<Box<HotKeysSession>>,
    /// True from the start of a session until the first call after its end.
    is_tracking_hot_keys: bool,
    latency_events: LatencyEvents,
    /// The minimum duration that the latency monitor records.
    latency_threshold_us: u64,
    monitors: Vec<ClientId>,
    /// Selects the calls to time. Separate from the keyspace's RNG, so that timing never changes a reply.
    sampling_rng: fastrand::Rng,
    /// The duration in microseconds and the command of the slowest timed call since `take_slowest_command`.
    slowest_call: Option<(u64, CommandId)>,
}

impl Diagnostics {
    /// Creates empty records for a table of `command_count` commands. `seed` determines which calls are sampled.
    pub(super) fn new(command_count: usize, seed: u64) -> Self {
        Self {
            stats: ServerStats::new(command_count),
            lazy_free_stats: LazyFreeStats::default(),
            command_logs: Default::default(),
            min_logged_bytes: u64::MAX,
            cpu_checkpoints: Default::default(),
            hot_keys_session: None,
            is_tracking_hot_keys: false,
            latency_events: LatencyEvents::new(),
            latency_threshold_us: u64::MAX,
            monitors: Vec::new(),
            sampling_rng: fastrand::Rng::with_seed(seed),
            slowest_call: None,
        }
    }

    pub(super) fn apply_config(&mut self, config: &Config) {
        self.latency_threshold_us = match config.latency_monitor_threshold {
            0 => u64::MAX,
            duration_ms => duration_ms.saturating_mul(1000),
        };
        self.min_logged_bytes =
            CommandLogType::LargeRequest.get_threshold(config).min(CommandLogType::LargeReply.get_threshold(config));
        self.reset_sampling();
    }
}
