//! Ends the waits of queued commands: by dispatching them again, or because their client is gone.

use super::{Access, QueuedCommand};
use crate::engine::{ClientFlags, ClientId, CommandFlags, Engine, Host, ParserState, ReplyBatch, RequestBatch};

impl Engine {
    /// Cancels the job at `index`, and schedules its command to be dispatched again.
    pub(super) fn restart_job(&mut self, index: usize) {
        let job = &self.deferred.jobs[index];
        let client_id = job.client_id.expect("a cancelled job is not restarted");
        self.deferred.stats.conflict_count += 1;
        if !self.clients[client_id].is_replaying() {
            let args = job.outcome.as_ref().and_then(|outcome| outcome.retry_args.as_ref()).unwrap_or(&job.args);
            let (frame, conflict_count) = (args.args().frame.to_bytes(), job.conflict_count + 1);
            self.deferred.ready_commands.push_back(QueuedCommand { client_id, frame, conflict_count });
        }
        self.deferred.jobs[index].cancel();
        self.release_lock_waiters();
    }

    pub(super) fn release_lock_waiters(&mut self) {
        self.deferred.ready_commands.extend(self.deferred.lock_waiters.drain(..));
        self.deferred.is_primary_waiting = false;
        self.update_job_restrictions();
    }

    /// Dispatches the commands whose wait for a job has ended, and adds their output to `replies`.
    pub fn dispatch_queued_commands(&mut self, host: &mut dyn Host, replies: &mut ReplyBatch) {
        // A command that must wait again rejoins a queue, so the count is fixed first.
        for _ in 0..self.deferred.ready_commands.len() + self.deferred.slot_waiters.len() {
            let deferred = &mut self.deferred;
            let Some(QueuedCommand { client_id, frame, conflict_count }) =
                deferred.ready_commands.pop_front().or_else(|| {
                    deferred
                        .slot_waiters
                        .remove(deferred.find_admissible_waiter(&self.config)?)
                        .map(|(_, queued_command)| queued_command)
                })
            else {
                return;
            };
            let client = &mut self.clients[client_id];
            // The command was counted when it was first dispatched.
            (client.command_count, client.bytes_in) =
                (client.command_count - 1, client.bytes_in.saturating_sub(frame.len() as u64));
            client.flags -= ClientFlags::DEFERRED | ClientFlags::POSTPONED;
            let mut parser_state = ParserState::new(client_id, client.parser_context());
            let mut requests = RequestBatch::default();
            requests.add_large_frame(self.commands, &mut parser_state, frame);
            self.record_held_pushes(client_id);
            self.deferred.current_conflict_count = conflict_count;
            self.execute_request_batch(host, &requests, replies);
            self.deferred.current_conflict_count = 0;
            self.free_if_disconnected(client_id);
        }
    }

    /// Frees client `id`, whose connection has closed. A deferred write executes first, as it would have inline.
    pub(in crate::engine) fn free_client_after_command(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        let is_read = self.deferred.get_job_access(id) == Some(Access::Read)
            || client.last_command.is_none_or(|command| self.commands[command].flags.contains(CommandFlags::READONLY));
        if client.flags.contains(ClientFlags::DEFERRED) && !is_read {
            client.flags |= ClientFlags::DISCONNECTED;
        } else {
            self.free_client(id);
        }
    }

    pub(super) fn free_if_disconnected(&mut self, id: ClientId) {
        let flags = self.clients.get(id).map(|client| client.flags).unwrap_or_default();
        if flags.contains(ClientFlags::DISCONNECTED) && !flags.contains(ClientFlags::DEFERRED) {
            self.free_client(id);
        }
    }

    /// Cancels the job or the queued command of client `id`, unless it has external effects.
    pub(in crate::engine) fn cancel_deferred_command(&mut self, id: ClientId) {
        if !self.clients[id].flags.contains(ClientFlags::DEFERRED) || self.deferred.has_external_job(id) {
            return;
        }
        self.clients[id].flags -= ClientFlags::DEFERRED;
        let deferred = &mut self.deferred;
        deferred.slot_waiters.retain(|(_, command)| command.client_id != id);
        deferred.lock_waiters.retain(|command| command.client_id != id);
        deferred.ready_commands.retain(|command| command.client_id != id);
        if let Some(index) = deferred.find_job_index(id) {
            deferred.stats.cancelled_count += 1;
            deferred.jobs[index].cancel();
            self.release_lock_waiters();
        }
    }

    /// Push messages that waited for a deferred command may report changes that are still uncommitted.
    pub(super) fn record_held_pushes(&mut self, id: ClientId) {
        if self.clients[id].flags.contains(ClientFlags::PENDING_PUSH) {
            self.keyspace.commit_tracker.record_keyspace_read();
        }
    }
}
