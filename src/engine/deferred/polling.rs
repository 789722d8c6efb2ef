//! The main thread's work for running jobs in each tick: it sends their output, and copies keys for them.

use bytes::Bytes;

use super::Access;
use super::channel::{JobEvent, KeyBatch};
use super::completion::write_output;
use super::job::Job;
use super::key_scan::KeyScan;
use crate::engine::dispatch::{DispatchResult, WaitCause};
use crate::engine::{ClientFlags, DbKey, Engine, Host, ReplyBatch};
use crate::store::{ExpiryMode, Keyspace, Millis, NEVER, Prefetcher};

/// While a command waits for `deferred-command-max-jobs`, a client that has not read for this long is disconnected.
const STALLED_READER_TIMEOUT_MS: Millis = 10_000;

/// Runs `action` for a job with `job_mode`. The commands of the primary and of an import source must see the keys that
/// have expired only by this server's clock.
fn with_job_expiry_mode<R>(
    keyspace: &mut Keyspace,
    job_mode: ExpiryMode,
    action: impl FnOnce(&mut Keyspace) -> R,
) -> R {
    let previous_mode = keyspace.expiry_mode;
    if job_mode == ExpiryMode::Ignore {
        keyspace.expiry_mode = job_mode;
    }
    let result = action(keyspace);
    keyspace.expiry_mode = previous_mode;
    result
}

impl Engine {
    /// Processes the messages of all jobs, and completes the finished ones. Adds their output to `replies`.
    pub fn poll_jobs(&mut self, host: &mut dyn Host, replies: &mut ReplyBatch) {
        self.update_clock(host);
        let mut index = 0;
        while index < self.deferred.jobs.len() {
            self.dispatch_key_events();
            self.receive_job_events(index, replies);
            let job = &self.deferred.jobs[index];
            match job.client_id {
                None if job.outcome.is_some() => {
                    let job = self.deferred.jobs.remove(index);
                    self.keyspace.lazy_free_queue.items.push(Box::new((job.outcome, job.buffered_output)));
                }
                Some(_) if job.must_restart() => self.restart_job(index),
                Some(id) if self.can_complete(job) => self.complete_job(host, index, id, replies),
                _ => index += 1,
            }
        }
        self.disconnect_stalled_reader();
    }

    /// Frees a job slot if clients that do not read would otherwise keep a command waiting indefinitely.
    fn disconnect_stalled_reader(&mut self) {
        let jobs = &self.deferred.jobs;
        // A cancelled job is about to free its slot.
        if self.deferred.slot_waiters.is_empty()
            || jobs.iter().filter(|job| job.client_id.is_some()).count() < self.config.deferred_command_max_jobs
        {
            return;
        }
        let stalled_clients = jobs.iter().filter(|job| job.channel.is_output_full()).filter_map(|job| job.client_id);
        if let Some(id) = stalled_clients.min_by_key(|&id| self.clients[id].last_active_at)
            && self.monotonic_ms() - self.clients[id].last_active_at >= STALLED_READER_TIMEOUT_MS
        {
            tracing::warn!(
                "Client {} closed: it does not read its reply, and deferred-command-max-jobs is reached",
                self.clients[id].address
            );
            self.disconnect_client(id);
        }
    }

    /// Returns true if [`Engine::poll_jobs`] or [`Engine::dispatch_queued_commands`] can make progress.
    pub fn has_deferred_work(&self) -> bool {
        let deferred = &self.deferred;
        !deferred.is_idle()
            && (!deferred.ready_commands.is_empty()
                || self.has_job_work()
                || deferred.find_admissible_waiter(&self.config).is_some())
    }

    /// Returns true if [`Engine::poll_jobs`] can make progress.
    pub fn has_job_work(&self) -> bool {
        self.deferred.jobs.iter().any(|job| job.has_work() || self.can_complete(job))
    }

    /// The dataset must not change during a pause. The replayer applies the primary's job, in the same step as it
    /// advances the replication offset.
    fn can_complete(&self, job: &Job) -> bool {
        let Some(outcome) = &job.outcome else { return false };
        job.client_id.is_none_or(|id| {
            !self.clients[id].is_replaying() && (outcome.changes.is_empty() || !self.admission.is_paused())
        })
    }

    fn receive_job_events(&mut self, index: usize, replies: &mut ReplyBatch) {
        let mut output = Vec::new();
        // The count is fixed first, so that a fast job cannot keep the main thread here.
        for _ in 0..self.deferred.jobs[index].channel.events.len() {
            let job = &mut self.deferred.jobs[index];
            match job.channel.events.try_recv() {
                Ok(JobEvent::Finished(outcome)) => job.outcome = Some(outcome),
                _ if job.client_id.is_none() => {}
                Ok(JobEvent::Output { parts, job_bytes }) if job.access == Access::Read => {
                    output.extend(parts);
                    job.client_id.inspect(|&id| self.clients[id].set_job_memory(job_bytes));
                }
                Ok(JobEvent::Output { parts, .. }) => job.buffered_output.extend(parts),
                Ok(JobEvent::LockPattern(pattern)) => {
                    job.locks.as_mut().expect("a write has locks").patterns.push(pattern)
                }
                Ok(JobEvent::FetchKeys(keys)) => self.send_fetched_keys(index, &keys),
                Ok(JobEvent::ScanKeys(scope)) => {
                    job.key_scan = job.channel.key_batches.is_some().then(|| KeyScan::new(scope));
                    self.update_job_restrictions();
                }
                Err(_) => break,
            }
        }
        self.advance_key_scan(index);

        let job = &mut self.deferred.jobs[index];
        let Some(id) = job.client_id else { return };
        job.sent_output_bytes += output.iter().map(Bytes::len).sum::<usize>();
        if !job.channel.is_output_full() {
            self.clients[id].last_active_at = self.clock.monotonic_ms();
        }
        if !output.is_empty() || (job.access == Access::Read && self.keyspace.commit_tracker.depends_on_uncommitted) {
            let output_start = replies.output.position();
            if !self.clients[id].flags.intersects(ClientFlags::REPLY_OFF | ClientFlags::REPLY_SKIP) {
                write_output(&output, &mut replies.output);
            }
            self.send_client_output(
                id,
                output_start,
                DispatchResult::Blocked(WaitCause::Internal),
                Vec::new(),
                replies,
            );
        }
    }

    fn send_fetched_keys(&mut self, index: usize, keys: &[DbKey]) {
        let (job, keyspace) = (&mut self.deferred.jobs[index], &mut self.keyspace);
        let hints = Vec::from_iter(keys.iter().map(|db_key| keyspace.create_prefetch_hint(db_key.db, db_key.key())));
        let mut prefetcher = Prefetcher::new(&hints);
        let entries = with_job_expiry_mode(keyspace, job.expiry_mode, |keyspace| {
            Vec::from_iter(keys.iter().enumerate().filter_map(|(key_index, db_key)| {
                prefetcher.prefetch_up_to(keyspace, key_index + 1);
                Some((db_key.db, keyspace.copy_entry(db_key.db, db_key.key())?))
            }))
        });
        for (_, entry) in &entries {
            let expires_at = entry.min_member_expires_at().min(entry.expires_at().unwrap_or(NEVER));
            job.fetched_keys_expire_at = job.fetched_keys_expire_at.min(expires_at.max(keyspace.now));
        }
        job.channel.send_key_batch(KeyBatch { entries, now: keyspace.now, ..KeyBatch::default() });
        // A key that expired before it was fetched is no conflict.
        let had_conflict = job.has_conflict;
        keyspace.change_log.end_command();
        self.dispatch_key_events();
        self.deferred.jobs[index].has_conflict = had_conflict;
    }

    fn advance_key_scan(&mut self, index: usize) {
        let job = &mut self.deferred.jobs[index];
        let Some(scan) = job.key_scan.as_mut().filter(|_| job.channel.accepts_key_batch() && !job.has_conflict) else {
            return;
        };
        let batch = with_job_expiry_mode(&mut self.keyspace, job.expiry_mode, |keyspace| scan.scan_slice(keyspace));
        let is_complete = batch.scan_end.is_some();
        if is_complete {
            self.keyspace.commit_tracker.record_keyspace_read();
            // Dispatching the command again reports the error.
            if self.take_commit_error().is_some() {
                return self.deferred.jobs[index].has_conflict = true;
            }
        }
        let job = &mut self.deferred.jobs[index];
        if is_complete || !batch.entries.is_empty() || !batch.changed_keys.is_empty() {
            job.channel.send_key_batch(batch);
        }
        if is_complete {
            job.key_scan = None;
            self.update_job_restrictions();
        }
    }
}
