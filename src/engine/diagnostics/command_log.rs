//! The logs of slow commands, large requests and large replies (SLOWLOG and COMMANDLOG).

use std::collections::VecDeque;

use super::CompletedCall;
use crate::config::Config;
use crate::engine::{CommandFlags, Diagnostics};

/// Selects a log, and with it the value that the log measures.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CommandLogType {
    /// Measures the duration in microseconds.
    Slow,
    /// Measures the size of the command in bytes.
    LargeRequest,
    /// Measures the size of the reply in bytes.
    LargeReply,
}

impl CommandLogType {
    /// Returns the minimum value that the log records, and its maximum number of entries.
    fn get_limits(self, config: &Config) -> (u64, usize) {
        let (threshold, max_len) = match self {
            Self::Slow => (config.slowlog_log_slower_than, config.slowlog_max_len),
            Self::LargeRequest => (config.commandlog_request_larger_than, config.commandlog_large_request_max_len),
            Self::LargeReply => (config.commandlog_reply_larger_than, config.commandlog_large_reply_max_len),
        };
        (u64::try_from(threshold).ok().filter(|_| max_len > 0).unwrap_or(u64::MAX), max_len)
    }

    /// Returns the minimum value that the log records, or `u64::MAX` if it is disabled.
    pub(super) fn get_threshold(self, config: &Config) -> u64 {
        self.get_limits(config).0
    }
}

/// One command in a log.
pub struct CommandLogEntry {
    pub id: u64,
    pub unix_seconds: i64,
    /// See [`CommandLogType`].
    pub value: u64,
    /// The arguments, truncated and with secrets redacted.
    pub args: Vec<Vec<u8>>,
    /// The number of arguments before truncation.
    pub arg_count: usize,
    pub address: String,
    pub client_name: Box<str>,
    /// The CPU time of a slow command, or zero if it was not measured.
    pub cpu_us: u64,
}

#[derive(Default)]
pub(super) struct CommandLog {
    entries: VecDeque<CommandLogEntry>,
    next_id: u64,
}

/// Copies `arg`. The part beyond `max_bytes` is replaced with its length.
pub(super) fn truncate_arg(arg: &[u8], max_bytes: usize) -> Vec<u8> {
    match arg.len().saturating_sub(max_bytes) {
        0 => arg.to_vec(),
        excess_bytes => [&arg[..max_bytes], format!("... ({excess_bytes} more bytes)").as_bytes()].concat(),
    }
}

impl Diagnostics {
    /// Returns the entries of a log, newest first.
    pub fn command_log(&self, log_type: CommandLogType) -> &VecDeque<CommandLogEntry> {
        &self.command_logs[log_type as usize].entries
    }

    pub fn clear_command_log(&mut self, log_type: CommandLogType) {
        self.command_logs[log_type as usize].entries.clear();
    }

    /// Returns true if [`Diagnostics::log_if_large`] may log a call whose sizes are at most these.
    #[inline]
    pub(in crate::engine) fn may_log_sizes(&self, request_bytes: usize, reply_bytes: usize) -> bool {
        (request_bytes | reply_bytes) as u64 >= self.min_logged_bytes
    }

    /// Adds `call` to the logs of large requests and large replies whose thresholds it reaches.
    pub(in crate::engine) fn log_if_large(&mut self, call: &CompletedCall) {
        // The reply of EXEC can be large although none of its parts is.
        if !call.command.flags.contains(CommandFlags::SKIP_SLOWLOG) || call.command.executes_transaction() {
            self.log_call(CommandLogType::LargeRequest, call, call.args.frame.len() as u64, 0);
            self.log_call(CommandLogType::LargeReply, call, call.reply_bytes as u64, 0);
        }
    }

    /// Adds `call` to the slow log and its statistics, if `duration_us` reaches the threshold. `cpu_us` is the part of
    /// that time in which the main thread was running, if it was measured.
    pub(in crate::engine) fn log_if_slow(&mut self, call: &CompletedCall, duration_us: u64, cpu_us: Option<u64>) {
        if !call.command.flags.contains(CommandFlags::SKIP_SLOWLOG)
            && self.log_call(CommandLogType::Slow, call, duration_us, cpu_us.unwrap_or(0))
        {
            self.stats.slow_calls.record_call(duration_us);
            self.stats.commands[call.id.index()].slow_calls.record_call(duration_us);
            self.stats.off_cpu_commands += u64::from(super::cpu_time::is_off_cpu_event(duration_us, cpu_us));
        }
    }

    /// Returns true if `value` reaches the log's threshold, and `call` was therefore logged.
    fn log_call(&mut self, log_type: CommandLogType, call: &CompletedCall, value: u64, cpu_us: u64) -> bool {
        let CompletedCall { client, command, args, config, .. } = *call;
        let (threshold, max_len) = log_type.get_limits(config);
        if value < threshold {
            return false;
        }
        let (max_args, max_bytes) = (config.slowlog_entry_max_argc, config.slowlog_entry_max_string_len);
        let kept_count = if args.len() > max_args { max_args - 1 } else { args.len() };
        let mut logged_args =
            Vec::from_iter(command.redact_args(args).take(kept_count).map(|arg| truncate_arg(arg, max_bytes)));
        logged_args.extend(
            (kept_count < args.len()).then(|| format!("... ({} more arguments)", args.len() - kept_count).into()),
        );

        let log = &mut self.command_logs[log_type as usize];
        log.entries.push_front(CommandLogEntry {
            id: log.next_id,
            unix_seconds: call.clock.unix_us() / 1_000_000,
            value,
            args: logged_args,
            arg_count: args.len(),
            address: client.address.to_string(),
            client_name: client.name.clone(),
            cpu_us,
        });
        log.next_id += 1;
        log.entries.truncate(max_len);
        true
    }
}
