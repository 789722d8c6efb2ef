//! Starts the job of a command whose handler has deferred it, or queues the command until the job can start.

use super::channel::create_channel;
use super::job::Job;
use super::key_locks::KeyLocks;
use super::{Access, InlineLimit, QueuedCommand, Task};
use crate::engine::{Args, ClientFlags, CommandId, Context, Engine};
use crate::protocol::Reply;
use crate::store::{ExpiryMode, NEVER};

/// After this many conflicts a command runs on the main thread, where it cannot have another.
pub(super) const MAX_CONFLICTS: u8 = 3;

impl Engine {
    /// Returns the limit for the top-level commands of a client batch.
    #[inline]
    pub(in crate::engine) fn get_inline_limit(&self) -> InlineLimit {
        match self.deferred.current_conflict_count {
            MAX_CONFLICTS.. => InlineLimit::UNLIMITED,
            _ => InlineLimit(self.config.deferred_command_threshold),
        }
    }

    /// Call it whenever a job has acquired or released its locks, or has started or ended a scan.
    pub(super) fn update_job_restrictions(&mut self) {
        self.admission.set_has_key_locks(self.deferred.has_locks());
        self.update_event_subscriptions();
    }
}

impl Context<'_> {
    /// Handles the request of the handler of command `id` for a job with `access`. The client then has the `DEFERRED`
    /// flag, unless an error was written to `reply`.
    #[cold]
    pub(in crate::engine) fn defer_command(&mut self, id: CommandId, args: &Args, access: Access, reply: &mut Reply) {
        let (command, handler, is_replaying) =
            (&self.engine.commands[id], self.job_handler.take(), self.is_replaying());
        let conflict_count = self.engine.deferred.current_conflict_count;
        let locks = (access != Access::Read).then(|| KeyLocks::new(self.db, command, args, access, conflict_count));
        let mut keys = Vec::new();
        command.visit_keys(args, |index, _| keys.push(args.get_key(index)));
        // The job repeats the lookups, so it reports the misses. Keys that expire now are not conflicts.
        self.engine.keyspace.key_events.remove_misses();
        keys.iter().for_each(|&key| _ = self.engine.keyspace.check_key_exists(self.db, key));
        self.engine.dispatch_key_events_from(Some(self.client_id));
        if let Some(error) = self.engine.take_commit_error().filter(|_| !is_replaying) {
            self.engine.diagnostics.count_rejected_call(id);
            return self.reply_error(&error, reply);
        }
        if locks.as_ref().is_some_and(|locks| self.engine.deferred.must_job_wait(locks)) {
            return self.wait_for_key_locks(args);
        }
        // The primary has one job at most, and a replica must not fall behind because of its readers.
        if !is_replaying && !self.engine.deferred.has_free_slot(access, &self.engine.config) {
            let queued_command = self.create_queued_command(args);
            return self.engine.deferred.slot_waiters.push_back((access, queued_command));
        }

        let mut keyspace = self.engine.keyspace.create_private_keyspace(self.db, keys);
        // Replicas can attach during any job, but only a repeatable one can be restarted for them.
        keyspace.is_log_enabled |= access == Access::External;
        if access == Access::Read && keyspace.expiry_mode == ExpiryMode::Remove {
            keyspace.expiry_mode = ExpiryMode::Hide;
        }
        // The keys of a write stay in the keyspace, because they are locked.
        if access != Access::Write {
            keyspace.retain_entries(&mut self.engine.keyspace);
        }
        let (job_channel, task_channel) = create_channel(self.host.get_notifier());
        let args = args.to_owned();
        self.engine.deferred.jobs.push(Job {
            client_id: Some(self.client_id),
            command: id,
            args: args.clone(),
            access,
            channel: job_channel,
            started_at_us: self.host.monotonic_us(),
            conflict_count,
            has_conflict: false,
            is_log_enabled: keyspace.is_log_enabled,
            expiry_mode: keyspace.expiry_mode,
            fetched_keys_expire_at: NEVER,
            locks,
            key_scan: None,
            buffered_output: Vec::new(),
            sent_output_bytes: 0,
            outcome: None,
        });
        self.engine.deferred.stats.started_count += 1;
        self.engine.update_job_restrictions();
        if access == Access::Read && conflict_count == 0 {
            self.track_reads(command, &args.args());
            self.notify_monitors(command, &args.args());
        }
        self.client().flags |= ClientFlags::DEFERRED;
        if self.client().flags.contains(ClientFlags::REPLY_OFF) {
            self.engine.deferred.abort_read(self.client_id);
        }
        let task = Task {
            commands: self.engine.commands,
            config: self.config().clone(),
            clock: self.engine.clock,
            keyspace,
            command: id,
            handler,
            args,
            access,
            db: self.db,
            protocol: reply.protocol,
            is_replaying,
            peer_session: (access == Access::External).then(|| self.host.open_peer_session()),
            channel: task_channel,
        };
        self.host.start_task(task);
    }

    /// Returns true if command `id`, or a command of the transaction that it executes, may modify a locked key.
    pub(in crate::engine) fn is_blocked_by_key_locks(&mut self, id: CommandId, args: &Args) -> bool {
        let Engine { deferred, clients, commands, admission, .. } = &mut *self.engine;
        if !admission.has_key_locks() {
            return false;
        }
        match clients[self.client_id].get_transaction_executed_by(&commands[id]) {
            Some(transaction) => {
                transaction.iter().any(|(id, args)| deferred.must_command_wait(self.db, &commands[id], &args))
            }
            None => deferred.must_command_wait(self.db, &commands[id], args),
        }
    }

    /// Queues the command `args` until a job releases its locks.
    pub(in crate::engine) fn wait_for_key_locks(&mut self, args: &Args) {
        if self.is_replaying() {
            self.engine.deferred.is_primary_waiting = true;
        } else {
            let queued_command = self.create_queued_command(args);
            self.engine.deferred.lock_waiters.push(queued_command);
        }
    }

    fn create_queued_command(&mut self, args: &Args) -> QueuedCommand {
        self.client().flags |= ClientFlags::DEFERRED | ClientFlags::POSTPONED;
        let conflict_count = self.engine.deferred.current_conflict_count;
        QueuedCommand { client_id: self.client_id, frame: args.frame.to_bytes(), conflict_count }
    }
}
