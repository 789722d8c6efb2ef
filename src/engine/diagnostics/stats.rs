//! Counters for INFO.

use std::collections::BTreeMap;

use crate::engine::{AclDenialCounts, Client, CommandId, Diagnostics, Error, LatencyHistogram};

/// The maximum number of distinct error codes that are counted. Scripts can generate arbitrarily many.
const MAX_ERROR_CODES: usize = 128;

/// The counters of the calls that were added to the slow log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlowCallStats {
    pub call_count: u64,
    pub total_us: u64,
    pub max_us: u64,
}

impl SlowCallStats {
    pub(super) fn record_call(&mut self, duration_us: u64) {
        self.call_count += 1;
        self.total_us += duration_us;
        self.max_us = self.max_us.max(duration_us);
    }
}

/// The counters of one command.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommandStats {
    /// The number of handler calls.
    pub calls: u64,
    /// The number of calls rejected before the handler.
    pub rejected_calls: u64,
    /// The number of calls whose handler returned an error.
    pub failed_calls: u64,
    /// The estimated total duration of the calls.
    pub total_us: u64,
    /// The estimated latency distribution of the calls.
    pub histogram: LatencyHistogram,
    pub slow_calls: SlowCallStats,
    /// The value of `calls` after the last sampled call.
    pub(super) last_sampled_call: u64,
    /// The value of `calls` at which the next call is sampled.
    pub(super) next_sampled_call: u64,
}

/// The counters that CONFIG RESETSTAT resets.
#[derive(Default)]
pub struct ServerStats {
    /// Indexed by [`CommandId::index`].
    pub commands: Vec<CommandStats>,
    /// Connections that became clients.
    pub accepted_connections: u64,
    pub rejected_connections: u64,
    /// Clients disconnected for exceeding `client-query-buffer-limit`.
    pub query_buffer_limit_disconnections: u64,
    /// Clients disconnected for exceeding `client-output-buffer-limit`.
    pub output_buffer_limit_disconnections: u64,
    /// Clients disconnected to enforce `maxmemory-clients`.
    pub evicted_clients: u64,
    /// Scripts evicted from the script cache.
    pub evicted_scripts: u64,
    /// The total time that memory exceeded `maxmemory`, excluding the current period.
    pub eviction_exceeded_us: u64,
    /// ACL denials, by reason.
    pub acl_denials: AclDenialCounts,
    /// The total number of error replies.
    pub error_replies: u64,
    /// Error replies, by code.
    pub errors_by_code: BTreeMap<String, u64>,
    /// The error replies to commands from the AOF or the primary.
    pub unexpected_error_replies: u64,
    /// The sum over all commands.
    pub slow_calls: SlowCallStats,
    /// The slow commands during which the main thread was blocked or preempted for an abnormal time.
    pub off_cpu_commands: u64,
    /// Like `off_cpu_commands`, for ticks.
    pub off_cpu_ticks: u64,
}

impl ServerStats {
    /// Creates zeroed counters for a table of `command_count` commands.
    pub(super) fn new(command_count: usize) -> Self {
        Self { commands: vec![CommandStats::default(); command_count], ..Self::default() }
    }

    /// Returns the total number of executed commands.
    pub fn total_commands(&self) -> u64 {
        self.commands.iter().map(|command| command.calls).sum()
    }
}

/// The numbers of values submitted to the lazy-free thread and freed by it. CONFIG RESETSTAT keeps them.
#[derive(Default)]
pub struct LazyFreeStats {
    pub submitted_count: usize,
    pub completed_count: usize,
}

impl Diagnostics {
    pub fn stats(&self) -> &ServerStats {
        &self.stats
    }

    pub(in crate::engine) fn stats_mut(&mut self) -> &mut ServerStats {
        &mut self.stats
    }

    #[inline]
    pub fn command_stats(&self, id: CommandId) -> &CommandStats {
        &self.stats.commands[id.index()]
    }

    pub(in crate::engine) fn reset_stats(&mut self) {
        self.stats = ServerStats::new(self.stats.commands.len());
    }

    /// Adds zeroed counters for a command table that has grown to `command_count` commands.
    pub(in crate::engine) fn resize_command_stats(&mut self, command_count: usize) {
        self.stats.commands.resize_with(command_count, Default::default);
    }

    pub(in crate::engine) fn reset_command_stats(&mut self, id: CommandId) {
        self.stats.commands[id.index()] = CommandStats::default();
    }

    #[inline]
    pub(in crate::engine) fn count_call(&mut self, id: CommandId) {
        self.stats.commands[id.index()].calls += 1;
    }

    /// Reverts [`Diagnostics::count_call`] for a call that has blocked. It is counted when the client is unblocked.
    pub(in crate::engine) fn revert_call_count(&mut self, id: CommandId) {
        self.stats.commands[id.index()].calls -= 1;
    }

    pub fn count_failed_call(&mut self, id: CommandId) {
        self.stats.commands[id.index()].failed_calls += 1;
    }

    pub fn count_rejected_call(&mut self, id: CommandId) {
        self.stats.commands[id.index()].rejected_calls += 1;
    }

    pub fn count_rejected_connection(&mut self) {
        self.stats.rejected_connections += 1;
    }

    /// Returns the progress of the lazy-free thread.
    pub fn lazy_free_stats(&self) -> &LazyFreeStats {
        &self.lazy_free_stats
    }

    pub fn count_submitted_lazy_frees(&mut self, value_count: usize) {
        self.lazy_free_stats.submitted_count += value_count;
    }

    pub fn count_completed_lazy_frees(&mut self, value_count: usize) {
        self.lazy_free_stats.completed_count += value_count;
    }

    pub fn count_evicted_script(&mut self) {
        self.stats.evicted_scripts += 1;
    }

    /// Counts an error reply.
    pub fn count_error(&mut self, error: &Error) {
        let ServerStats { error_replies, errors_by_code, .. } = &mut self.stats;
        *error_replies += 1;
        if let Some(count) = errors_by_code.get_mut(error.code()) {
            *count += 1;
        } else if errors_by_code.len() < MAX_ERROR_CODES {
            errors_by_code.insert(error.code().to_owned(), 1);
        }
    }

    /// Logs and counts that `client` is closed for exceeding `client-query-buffer-limit`.
    pub(in crate::engine) fn record_input_overflow(&mut self, client: &Client) {
        tracing::warn!(
            "Closing client {} that reached max query buffer length (client-query-buffer-limit)",
            client.address
        );
        self.stats.query_buffer_limit_disconnections += 1;
    }
}
