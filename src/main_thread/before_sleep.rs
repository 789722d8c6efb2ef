//! The main thread's before-sleep hook, which runs in every tick before the poll. All commands execute here.

use std::mem;
use std::time::{Duration, Instant};

use super::MainLoopContext;
use crate::bio::JobKind;
use crate::engine::{Engine, Host, HostProcess, ReplyBatch};
use crate::io_threads::IoBatch;
use crate::persistence::Startup;
use crate::process::clock;
use crate::statistics::Phase;
use crate::store::NEVER;
use crate::{metrics, modules};

/// The maximum number of batches per thread in one tick, so that timers and new connections are not starved.
const MAX_BATCHES_PER_THREAD: usize = 8;
/// The number of active expiry steps between two clock reads.
const EXPIRY_STEPS_PER_CLOCK_CHECK: usize = 128;
/// The maximum time that active expiry blocks the loop, unless the tick's commands took much longer.
const MAX_EXPIRY_SLICE: Duration = Duration::from_millis(1);
/// The maximum expiry slice in any tick.
const MAX_EXPIRY_SLICE_AFTER_SLOW_COMMANDS: Duration = Duration::from_millis(25);
/// The maximum sleep duration while data is loading.
const LOADING_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Returns the duration of an active expiry slice: `command_duration`, clamped, so that expiry matches the write rate
/// and writers keep half of the time. After slow commands it returns a quarter of `command_duration`; otherwise
/// repeated slow commands would starve expiry. `effort` is `active-expire-effort`.
fn get_expiry_slice(command_duration: Duration, effort: u32) -> Duration {
    let min_slice = MAX_EXPIRY_SLICE * (effort + 2) / 12;
    let max_slice = (command_duration / 4).clamp(MAX_EXPIRY_SLICE, MAX_EXPIRY_SLICE_AFTER_SLOW_COMMANDS);
    command_duration.clamp(min_slice, max_slice)
}

impl MainLoopContext<'_> {
    /// Returns the maximum sleep duration, or `None` for no limit.
    pub(super) fn before_sleep(&mut self, engine: &mut Engine) -> Option<Duration> {
        self.end_phase(Phase::Sockets);
        engine.synchronize_clock(self);
        engine.start_tick_timer(self);
        modules::after_sleep(engine, self);
        self.collect_completions(engine);
        // Before the commands, so that clients with pending replies can send their next request while the commands
        // execute.
        self.release_pending_replies(engine);
        self.end_phase(Phase::Replies);
        let had_commands = self.execute_pending_batches(engine);
        // After the commands, whose batches report closed connections and so free client slots.
        self.register_accepted_connections(engine);
        // After the commands, because it sends their cluster messages and changes; before `flush_push_buffers`, because
        // it adds push output.
        self.run_cluster(engine, false);
        let command_duration = self.end_phase(Phase::Commands);
        self.run_active_expire_slice(engine, command_duration);
        if let Err(reason) = self.continue_loading(engine, None) {
            self.state.fatal_error = Some(reason);
            self.stop_server(engine);
        }
        self.poll_jobs(engine, command_duration);
        // After the commands, so that the replicated changes are sealed before a command can promote this server to
        // primary.
        self.apply_primary_stream(engine, command_duration);
        self.apply_slot_import(engine, command_duration);
        self.end_phase(Phase::Replay);
        // After the primary's stream, so that the stream is the first to use the keys that a job has released.
        self.run_deferred_step(engine, Engine::dispatch_queued_commands);
        // After expiry, which may have freed memory.
        engine.run_eviction_slice(self);
        self.end_phase(Phase::Eviction);
        // After all steps that modify keys, because they can unblock clients.
        engine.process_pending_work(self);
        // After all other steps that modify keys or unblock clients, because modules are notified of both.
        modules::before_sleep(engine, self);
        // After all steps that modify keys; before the snapshot slice, so that the disk write overlaps with it.
        self.seal_log_segment(engine);
        // Before the replies, so that replicas do not lag behind a client that then reads from them.
        self.run_replication(engine);
        self.end_phase(Phase::Propagation);
        self.state.subsystems.persistence.borrow_mut().advance_snapshot(engine);
        self.end_phase(Phase::Snapshot);
        // After all steps that write to push buffers or remove values.
        self.flush_push_buffers(engine);
        // A colocated AOF thread has already written this tick's segment. The completions stay queued, so that another
        // tick follows for the steps that depend on other jobs.
        if self.state.bio.has_completions() {
            self.state.subsystems.persistence.borrow_mut().poll_jobs(engine);
        }
        self.release_pending_replies(engine);
        self.submit_lazy_frees(engine);
        self.state.resident_memory.enable_huge_pages_on_growth(engine.config());
        self.state.resident_memory.prefault_pages_on_growth(engine.config(), &self.state.bio);
        self.send_metrics_report(engine);
        self.handle_pending_signal(engine);
        if engine.admission.is_shutting_down() {
            modules::notify_shutdown(engine, self);
            self.finish_persistence(engine);
            self.flush_nodes_file();
            self.state.io_pool.finish_migrations(self.event_loop);
        }
        self.end_phase(Phase::Replies);
        // After the replies, so that it does not delay them.
        if had_commands && self.state.resident_memory.limit_resident_memory(engine, &self.state.bio, command_duration) {
            self.end_phase(Phase::Defrag);
        }
        self.state.statistics.batches.end_tick();
        let tick_duration = self.state.statistics.phase_timer.end_tick(engine);
        engine.stop_tick_timer(self, tick_duration.as_micros() as u64);
        let max_sleep =
            [self.get_max_sleep(engine), modules::get_max_sleep_duration(engine)].into_iter().flatten().min();
        if max_sleep == Some(Duration::ZERO) && !had_commands && !self.state.io_pool.has_pending_batch() {
            // Only background work remains. Without the yield, a thread waiting for this core would wait for
            // milliseconds.
            std::thread::yield_now();
        }
        max_sleep
    }

    /// Runs the steps of a tick that do not modify data, while a script exceeds `busy-reply-threshold`.
    /// `completed_replies` holds the replies to the other client batches in the script's request batch.
    pub(super) fn process_events_while_busy(&mut self, engine: &mut Engine, completed_replies: ReplyBatch) {
        self.state.io_pool.send_push_output(self.event_loop, completed_replies);
        self.collect_completions(engine);
        self.seal_log_segment(engine);
        self.send_to_replicas(engine);
        self.release_pending_replies(engine);
        if let Err(error) = self.event_loop.poll_files(self.state, Duration::ZERO) {
            tracing::warn!("Cannot poll for events during a busy script: {error}");
        }
        self.execute_pending_batches(engine);
        self.register_accepted_connections(engine);
        self.run_cluster(engine, true);
        self.flush_push_buffers(engine);
    }

    /// Returns true if any batch was executed.
    fn execute_pending_batches(&mut self, engine: &mut Engine) -> bool {
        let mut has_executed = false;
        if let Some(batch) = self.state.io_pool.take_local_batch(self.event_loop) {
            let max_duration = Duration::from_micros(engine.config().busy_poll_us);
            self.state.busy_poll.record_batch(batch.requests.get_single_command_client(), Instant::now(), max_duration);
            self.event_loop.set_busy_poll_deadline(self.state.busy_poll.deadline());
            self.execute_batch(engine, batch);
            has_executed = true;
        }
        for _ in 0..MAX_BATCHES_PER_THREAD * self.state.io_pool.thread_stats().len() {
            let Some(batch) = self.state.io_pool.receive_batch(self.event_loop) else { break };
            self.execute_batch(engine, batch);
            has_executed = true;
        }
        has_executed
    }

    fn execute_batch(&mut self, engine: &mut Engine, mut batch: IoBatch) {
        self.state.statistics.batches.record_batch(&batch.requests);
        engine.execute_request_batch(self, &batch.requests, &mut batch.replies);
        self.state.io_pool.send_replies(self.event_loop, batch);
    }

    /// Polls the jobs. After slow commands it repeats that for a quarter of `command_duration`, so that the commands do
    /// not starve a scan, which advances by one slice per poll.
    fn poll_jobs(&mut self, engine: &mut Engine, command_duration: Duration) {
        if engine.deferred.is_idle() {
            return;
        }
        let deadline = Instant::now() + command_duration / 4;
        self.run_deferred_step(engine, Engine::poll_jobs);
        while Instant::now() < deadline && engine.has_job_work() && !engine.admission.is_shutting_down() {
            self.run_deferred_step(engine, Engine::poll_jobs);
        }
    }

    /// Calls `step` if any command is deferred, and sends its output.
    fn run_deferred_step(&mut self, engine: &mut Engine, step: fn(&mut Engine, &mut dyn Host, &mut ReplyBatch)) {
        if !engine.deferred.is_idle() && !engine.admission.is_shutting_down() {
            let mut replies = ReplyBatch::default();
            step(engine, self, &mut replies);
            self.state.io_pool.send_push_output(self.event_loop, replies);
            self.end_phase(Phase::Commands);
        }
    }

    /// Runs one slice of active expiry, if `run_cron` has started a cycle.
    fn run_active_expire_slice(&mut self, engine: &mut Engine, command_duration: Duration) {
        if !self.state.is_expire_cycle_active {
            return;
        }
        let deadline = Instant::now() + get_expiry_slice(command_duration, engine.config().active_expire_effort);
        while self.state.is_expire_cycle_active && Instant::now() < deadline {
            self.state.is_expire_cycle_active = engine.debug_settings.is_active_expiry_enabled()
                && (engine.keyspace.run_active_expiry(EXPIRY_STEPS_PER_CLOCK_CHECK)
                    || engine.expire_replica_keys(EXPIRY_STEPS_PER_CLOCK_CHECK));
        }
        self.state.statistics.exhausted_expiry_slice_count += u64::from(self.state.is_expire_cycle_active);
        engine.diagnostics.record_latency(
            "expire-cycle",
            self.end_phase(Phase::Expiry).as_micros() as u64,
            engine.keyspace.now,
        );
    }

    fn flush_push_buffers(&mut self, engine: &mut Engine) {
        engine.enforce_client_limits();
        // While a thread's push queue is full, output stays in the push buffers, where it is limited and coalesced into
        // larger writes.
        if self.state.io_pool.is_push_queue_full() && !engine.admission.is_shutting_down() {
            return;
        }
        self.build_and_send_push_output(|replies| engine.flush_push_buffers(replies));
    }

    /// Calls `fill_batch` to fill a reply batch, and sends the batch.
    pub(super) fn build_and_send_push_output(&mut self, fill_batch: impl FnOnce(&mut ReplyBatch)) {
        let mut replies = ReplyBatch::default();
        fill_batch(&mut replies);
        self.state.io_pool.send_push_output(self.event_loop, replies);
    }

    fn submit_lazy_frees(&mut self, engine: &mut Engine) {
        engine.keyspace.process_deferred_removals();
        if !engine.keyspace.lazy_free_queue.items.is_empty() {
            let lazy_free_queue = mem::take(&mut engine.keyspace.lazy_free_queue);
            engine.diagnostics.count_submitted_lazy_frees(lazy_free_queue.value_count);
            self.state.bio.submit_job(JobKind::LazyFree, move || {
                drop(lazy_free_queue.items);
                Some(lazy_free_queue.value_count)
            });
        }
    }

    fn send_metrics_report(&mut self, engine: &mut Engine) {
        if self.state.metrics.is_report_requested() {
            let thread_count = self.state.io_pool.thread_stats().len();
            let report = metrics::build_report(&self.state.subsystems.clone(), engine, self, thread_count);
            self.state.metrics.send_report(report);
        }
    }

    fn handle_pending_signal(&mut self, engine: &mut Engine) {
        if let Some(signal) = self.state.pending_signal.take() {
            tracing::warn!("Received {signal} scheduling shutdown");
            let config = engine.config();
            let options = if signal == "SIGINT" { config.shutdown_on_sigint } else { config.shutdown_on_sigterm };
            if let Err(error) = self.shut_down(engine, options) {
                tracing::warn!("Shutdown aborted: {error}");
            }
        }
    }

    fn get_max_sleep(&mut self, engine: &Engine) -> Option<Duration> {
        let state = &self.state;
        // Work queued after this call wakes the main thread. The checks below find work queued before it.
        state.notifier.prepare_to_sleep();
        let has_disk_work =
            state.subsystems.persistence.borrow().has_work() || state.startup.as_ref().is_some_and(Startup::has_work);
        let replication = state.subsystems.replication.borrow();
        let can_replicate = replication.has_pending_events(engine, &state.subsystems.persistence.borrow())
            || (replication.has_pending_work(engine) && !state.io_pool.is_push_queue_full());
        if has_disk_work
            || can_replicate
            || state.io_pool.has_pending_batch()
            || state.metrics.is_report_requested()
            || state.bio.has_completions()
            || engine.has_deferred_work()
            || state.is_expire_cycle_active
            || engine.admission.memory_limit().has_eviction_backlog()
            || engine.keyspace.has_deferred_removals()
            || self.has_cluster_work(engine)
        {
            state.notifier.mark_awake();
            return Some(Duration::ZERO);
        }
        if state.startup.is_some() {
            return Some(LOADING_POLL_INTERVAL);
        }
        let deadline_ms = Some(engine.get_next_deadline()).filter(|&deadline_ms| deadline_ms != NEVER)?;
        let sleep_us = (deadline_ms + 1).saturating_mul(1000) - clock::get_monotonic_us();
        Some(Duration::from_micros(sleep_us.max(0) as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expiry_slice_scales_with_command_duration() {
        let get_slice_micros =
            |command_duration_us| get_expiry_slice(Duration::from_micros(command_duration_us), 1).as_micros();
        assert_eq!([0, 600, 3000, 40_000, 5_000_000].map(get_slice_micros), [250, 600, 1000, 10_000, 25_000]);
    }
}
