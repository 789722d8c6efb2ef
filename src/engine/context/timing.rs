//! Times the calls of a command handler. `diagnostics/sampling.rs` explains which calls are timed.

use crate::engine::diagnostics::{CompletedCall, CpuScope};
use crate::engine::{Args, ClientId, Command, CommandFlags, CommandId, Context, Diagnostics, Engine, Host};
use crate::protocol::{Reply, ReplyPosition};

/// The start time of a call.
#[derive(Clone, Copy)]
pub(in crate::engine) struct CallTimer {
    /// The monotonic time. For a call that is not sampled, it is the last clock reading before the call.
    start_us: i64,
    is_sampled: bool,
}

impl Engine {
    /// Starts measuring the CPU time of a tick. The clock must be current.
    pub fn start_tick_timer(&mut self, host: &dyn Host) {
        self.diagnostics.renew_cpu_checkpoint(host, CpuScope::Tick, self.clock.monotonic_us, &self.config);
    }

    /// Records that the tick has ended after `duration_us`.
    pub fn stop_tick_timer(&mut self, host: &dyn Host, duration_us: u64) {
        self.diagnostics.count_tick_if_off_cpu(host, duration_us, &self.config);
    }

    /// Borrows the diagnostics together with the description of a call of command `id`.
    fn split_completed_call<'a>(
        &'a mut self,
        client_id: ClientId,
        id: CommandId,
        args: &'a Args<'a>,
        reply_bytes: usize,
    ) -> (&'a mut Diagnostics, CompletedCall<'a>) {
        let Self { diagnostics, clients, commands, config, clock, .. } = self;
        let (client, command) = (&clients[client_id], &commands[id]);
        (diagnostics, CompletedCall { client, id, command, args, reply_bytes, config, clock })
    }
}

impl Context<'_> {
    /// Records a call that a module or a job has completed after its handler returned.
    pub(in crate::engine) fn record_completed_call(
        &mut self,
        id: CommandId,
        args: &Args,
        has_failed: bool,
        reply_bytes: usize,
        duration_us: u64,
    ) {
        self.engine.clock.monotonic_us = self.host.monotonic_us();
        self.engine.record_slot_usage(id, args, duration_us, reply_bytes);
        let (diagnostics, call) = self.engine.split_completed_call(self.client_id, id, args, reply_bytes);
        diagnostics.log_if_slow(&call, duration_us, None);
        diagnostics.log_if_large(&call);
        diagnostics.record_hot_keys(self.host, &call, duration_us);
        diagnostics.count_call(id);
        if has_failed {
            diagnostics.count_failed_call(id);
        }
        diagnostics.record_unsampled_call_duration(id, duration_us, call.config);
    }

    #[inline]
    pub(in crate::engine) fn start_call_timer(&mut self, id: CommandId) -> CallTimer {
        let is_sampled = self.engine.diagnostics.should_sample_call(id);
        if is_sampled {
            self.engine.clock.monotonic_us = self.host.monotonic_us();
        }
        CallTimer { start_us: self.engine.clock.monotonic_us, is_sampled }
    }

    /// Stops `timer` for the call whose reply begins at `reply_start`. Call it after the command's `calls` counter is
    /// incremented.
    #[inline(always)]
    pub(in crate::engine) fn stop_call_timer(
        &mut self,
        timer: CallTimer,
        id: CommandId,
        args: &Args,
        reply: &Reply,
        reply_start: ReplyPosition,
    ) {
        // A nested command may already have observed the advance of the coarse clock.
        if self.host.has_coarse_clock_advanced() || timer.is_sampled || self.engine.clock.monotonic_us != timer.start_us
        {
            self.record_call(timer, id, args, reply.get_len_since(reply_start));
        }
        // The length of the whole buffer is an upper bound that is cheaper to compute.
        if self.engine.diagnostics.may_log_sizes(args.frame.len(), reply.len()) {
            self.log_call_if_large(id, args, reply.get_len_since(reply_start));
        }
    }

    /// Returns false for a command that a script or a module calls, which causes no network traffic.
    fn is_network_command(&self) -> bool {
        self.script_scope.is_none() && !self.engine.clients[self.client_id].is_hidden()
    }

    #[cold]
    fn log_call_if_large(&mut self, id: CommandId, args: &Args, reply_bytes: usize) {
        if self.block_request.is_none() && self.is_network_command() {
            let (diagnostics, call) = self.engine.split_completed_call(self.client_id, id, args, reply_bytes);
            diagnostics.log_if_large(&call);
        }
    }

    #[inline]
    pub(in crate::engine) fn notify_monitors(&mut self, command: &Command, args: &Args) {
        let Engine { diagnostics, clients, clock, .. } = &mut *self.engine;
        if diagnostics.has_monitors() && !command.flags.intersects(CommandFlags::ADMIN | CommandFlags::SKIP_MONITOR) {
            let (is_in_script, args) = (self.script_scope.is_some(), command.redact_args(args));
            diagnostics.send_monitor_line(clients, clock, self.client_id, is_in_script, args);
        }
    }

    #[cold]
    fn record_call(
        &mut self,
        CallTimer { start_us, is_sampled }: CallTimer,
        id: CommandId,
        args: &Args,
        reply_bytes: usize,
    ) {
        let (engine, resolution_us) = (&mut *self.engine, self.host.coarse_clock_resolution_us());
        engine.clock.monotonic_us = self.host.monotonic_us();
        if !self.is_nested {
            engine.keyspace.now = engine.clock.unix_us() / 1000;
        }
        let command = &engine.commands[id];
        // A blocking command is sent to monitors when it is received, and timed when it completes.
        if !engine.clients[self.client_id].is_blocked() {
            self.notify_monitors(command, args);
        }
        if self.block_request.is_some() {
            return;
        }

        let (unix_ms, is_network_command) = (self.now(), self.is_network_command());
        let (diagnostics, call) = self.engine.split_completed_call(self.client_id, id, args, reply_bytes);
        let duration_us = (call.clock.monotonic_us - start_us) as u64;
        diagnostics.record_call_duration(id, duration_us, is_sampled, resolution_us, call.config);
        let latency_event = if command.flags.contains(CommandFlags::FAST) { "fast-command" } else { "command" };
        diagnostics.record_latency(latency_event, duration_us, unix_ms);
        let cpu_scope = if is_network_command { CpuScope::Command } else { CpuScope::NestedCall };
        let cpu_us = diagnostics.measure_cpu_us(self.host, cpu_scope, duration_us, call.config);
        diagnostics.renew_cpu_checkpoint(self.host, cpu_scope, call.clock.monotonic_us, call.config);
        diagnostics.log_if_slow(&call, duration_us, cpu_us);
        if is_network_command {
            diagnostics.record_hot_keys(self.host, &call, duration_us);
        }
    }
}
