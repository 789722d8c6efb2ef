//! Completes a finished job: checks that its result is still valid, applies its changes, and replies.

use bytes::Bytes;

use super::Access;
use super::channel::JobOutcome;
use super::job::Job;
use super::start::MAX_CONFLICTS;
use crate::engine::{
    ClientFlags, ClientId, CommandFlags, CommandId, Context, Engine, Error, Host, OwnedArgs, ReplyBatch, Result,
};
use crate::protocol::{BytesRef, MIN_SHARED_BYTES, Reply};

/// The state of the primary's deferred command.
pub(in crate::engine) enum JobStatus {
    /// The command has a job that has not finished, or waits for a key lock.
    Pending,
    /// The command was executed, with this result.
    Applied(CommandId, OwnedArgs, Result),
    /// The command's job has had a conflict.
    Discarded,
    /// No command is deferred.
    Idle,
}

impl Engine {
    /// Completes the finished job at `index` and replies to client `id`, or marks the job as having a conflict.
    pub(super) fn complete_job(&mut self, host: &mut dyn Host, index: usize, id: ClientId, replies: &mut ReplyBatch) {
        let mut cx = Context::new(self, host, id);
        let Some((job, result)) = cx.apply_job(index) else { return };
        let (output_start, output) = (replies.output.position(), &mut replies.output);
        output.protocol = cx.client().protocol();
        match &result {
            _ if cx.client().flags.contains(ClientFlags::CLOSING) => {}
            Ok(()) => write_output(&job.buffered_output, output),
            Err(_) if job.sent_output_bytes > 0 => cx.client().flags |= ClientFlags::CLOSING,
            Err(error) => cx.reply_error(error, output),
        }
        cx.engine.record_held_pushes(id);
        let result = cx.finish_command(output, output_start);
        self.send_client_output(id, output_start, result, Vec::new(), replies);
        self.free_if_disconnected(id);
    }

    /// Returns true if the replication stream of client `id` cannot continue until a job has finished.
    pub fn is_replay_waiting(&self, id: ClientId) -> bool {
        let job = self.deferred.find_job_index(id).map(|index| &self.deferred.jobs[index]);
        self.deferred.is_primary_waiting || job.is_some_and(|job| job.outcome.is_none())
    }
}

pub(super) fn write_output(parts: &[Bytes], reply: &mut Reply) {
    parts.iter().for_each(|part| reply.write_encoded(BytesRef::from(part)));
}

impl Context<'_> {
    /// Applies the job of the calling client, which replays the primary's stream, if that job has finished.
    pub(in crate::engine) fn poll_replayed_job(&mut self) -> JobStatus {
        if self.engine.is_replay_waiting(self.client_id) {
            return JobStatus::Pending;
        } else if !self.client().flags.contains(ClientFlags::DEFERRED) {
            return JobStatus::Idle;
        }
        if let Some(index) = self.engine.deferred.find_job_index(self.client_id) {
            match self.apply_job(index) {
                Some((job, result)) => return JobStatus::Applied(job.command, job.args, result),
                None => self.engine.restart_job(index),
            }
        }
        self.client().flags -= ClientFlags::DEFERRED;
        JobStatus::Discarded
    }

    /// Removes the finished job at `index` and applies its changes. Returns the job, with all its unsent output
    /// buffered, and its result. Returns `None` if the job has a conflict and must be restarted instead.
    fn apply_job(&mut self, index: usize) -> Option<(Job, Result)> {
        let is_valid = self.with_client_expiry_mode(|cx| cx.validate_job(index));
        let job = &mut self.engine.deferred.jobs[index];
        if job.outcome.as_ref()?.result.is_none() {
            (job.has_conflict, job.conflict_count) = (true, MAX_CONFLICTS);
        }
        job.has_conflict |= !is_valid;
        if job.must_restart() {
            return None;
        }
        let mut job = self.engine.deferred.jobs.remove(index);
        self.engine.release_lock_waiters();
        self.client().flags -= ClientFlags::DEFERRED;
        self.client().set_job_memory(0);

        let JobOutcome { result, output, changes, exemption: _exemption, .. } = *job.outcome.take()?;
        let (command, args) = (&self.engine.commands[job.command], job.args.args());
        let result = result?.or_else(|error| if error == Error::CANCELLED { Ok(()) } else { Err(error) });
        job.buffered_output.extend(output);
        // A job with external effects is not restarted if it has failed, so it can still have a conflict.
        if !job.has_conflict {
            // An empty segment takes the job's log without a copy.
            if changes.log_bytes() >= MIN_SHARED_BYTES {
                self.host.flush_change_log(self.engine);
            }
            let initial_change_count = self.engine.keyspace.change_count;
            self.engine.keyspace.apply_changes(changes);
            if self.engine.keyspace.change_log.is_enabled && self.engine.keyspace.change_count != initial_change_count {
                self.record_write();
            }
        }
        self.engine.dispatch_key_events_from(Some(self.client_id));
        if job.access != Access::Read {
            self.track_reads(command, &args);
            self.notify_monitors(command, &args);
        }
        self.engine.post_command_hook.inspect(|hook| hook(self));
        let duration_us = (self.host.monotonic_us() - job.started_at_us) as u64;
        let reply_bytes = job.sent_output_bytes + job.buffered_output.iter().map(Bytes::len).sum::<usize>();
        self.record_completed_call(job.command, &args, result.is_err(), reply_bytes, duration_us);
        self.engine.keyspace.change_log.end_command();
        self.engine.serve_blocked_clients(self.host);
        Some((job, result))
    }

    /// Returns true if the command of the job at `index` would still be allowed to have its effects.
    fn validate_job(&mut self, index: usize) -> bool {
        let Engine { deferred, keyspace, commands, .. } = &mut *self.engine;
        let job = &deferred.jobs[index];
        let Some(locks) = &job.locks else { return true };
        // A key whose expiry time has passed is deleted now, which is a conflict.
        locks.keys.iter().for_each(|(db_key, _)| _ = keyspace.check_key_exists(db_key.db, db_key.key()));
        if !locks.patterns.is_empty() {
            keyspace.commit_tracker.record_keyspace_read();
        }
        keyspace.change_log.end_command();
        let has_required_log = job.is_log_enabled || !keyspace.change_log.is_enabled;
        // The job may have deleted expired fields, which a paused server or a replica must not do.
        let is_expiry_unchanged =
            job.expiry_mode == keyspace.expiry_mode && job.fetched_keys_expire_at >= keyspace.get_expiry_cutoff();
        let (id, args, flags) = (job.command, job.args.clone(), commands[job.command].flags);
        self.engine.dispatch_key_events();
        has_required_log
            && is_expiry_unchanged
            && (self.is_replaying()
                || (self.engine.admission.check_server_state(flags - CommandFlags::DENYOOM).is_ok()
                    && self.engine.take_commit_error().is_none()
                    && self.check_nested_routing(id, &args.args(), flags).is_ok()))
    }
}
