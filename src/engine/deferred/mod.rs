//! Deferred commands: a command with much work runs as a *job* on a compute thread, so that it delays no other client.
//!
//! A handler reports its work to an [`InlineLimit`] before it modifies anything. Above the limit it returns early, and
//! a job calls the same handler again with a *private engine*, whose keyspace holds shallow copies of the command's
//! keys.
//!
//! - A read is atomic at the instant of those copies. Its reply is streamed as the client reads it.
//! - A write modifies its copies while its keys are locked, and is atomic at the instant that the main thread *applies*
//!   its changes. Commands that declare a locked key wait. Any other change of a locked key, such as its expiry, is a
//!   *conflict*: the result is discarded and the command is dispatched again.
//!
//! | File | Responsibility |
//! |---|---|
//! | `limit.rs`, `start.rs` | The handler's decision to defer; starting a job or queuing the command |
//! | `task.rs`, `task_host.rs`, `channel.rs` | The compute thread's side of a job, and its messages |
//! | `job.rs`, `key_locks.rs`, `key_scan.rs` | The main thread's side of a job |
//! | `polling.rs`, `completion.rs`, `queues.rs` | Serving running jobs; applying finished ones; dispatching queued commands |
//! | `bulk_replay.rs` | The job of a large transaction in the primary's stream |
//! | `simulation` | A seeded test against a sequential model |

mod bulk_replay;
mod channel;
mod completion;
mod job;
mod key_locks;
mod key_scan;
mod limit;
mod polling;
mod queues;
#[cfg(test)]
mod simulation;
mod start;
mod task;
mod task_host;

pub use key_scan::ScanScope;
pub use limit::InlineLimit;
pub use task::Task;

pub(super) use bulk_replay::BulkReplay;
pub(super) use channel::TaskChannel;
pub(super) use completion::JobStatus;
pub(super) use limit::{Access, JobHandler};

use std::collections::VecDeque;

use bytes::Bytes;

use super::keyspace::{DatabaseEvent, KeyChange, KeyObserver};
use super::{ClientId, InfoBuilder};
use crate::config::Config;
use crate::store::{EventClass, Keyspace};
use job::Job;

/// A command that waits for a job slot or for a key lock. It has had no effect yet.
struct QueuedCommand {
    client_id: ClientId,
    frame: Bytes,
    /// The number of the command's jobs that have ended in a conflict.
    conflict_count: u8,
}

/// Counters for INFO.
#[derive(Default)]
struct JobStats {
    started_count: u64,
    conflict_count: u64,
    cancelled_count: u64,
}

/// The jobs, and the commands that wait for them.
#[derive(Default)]
pub struct DeferredCommands {
    /// A cancelled job stays here until its thread has finished.
    jobs: Vec<Job>,
    slot_waiters: VecDeque<(Access, QueuedCommand)>,
    lock_waiters: Vec<QueuedCommand>,
    /// The commands to dispatch again in this tick, in order.
    ready_commands: VecDeque<QueuedCommand>,
    /// The [`QueuedCommand::conflict_count`] of the command that is being dispatched again, or zero.
    current_conflict_count: u8,
    /// True if the primary's next command waits for a key lock.
    is_primary_waiting: bool,
    stats: JobStats,
}

impl DeferredCommands {
    /// Returns true if a job with `access` may start now.
    ///
    /// A job that waits for the network uses no CPU, so only `deferred-command-max-jobs` limits it. A write never waits
    /// for the network, so clients that stop reading cannot delay it.
    fn has_free_slot(&self, access: Access, config: &Config) -> bool {
        (access == Access::Write || self.jobs.len() < config.deferred_command_max_jobs)
            && (access == Access::External || self.count_running_jobs() < config.deferred_command_threads)
    }

    /// Returns the index of the first element of `slot_waiters` whose job may start now.
    fn find_admissible_waiter(&self, config: &Config) -> Option<usize> {
        let may_start = Access::ALL.map(|access| !self.slot_waiters.is_empty() && self.has_free_slot(access, config));
        self.slot_waiters.iter().position(|&(access, _)| may_start[access as usize])
    }

    fn count_running_jobs(&self) -> usize {
        self.jobs.iter().filter(|job| job.is_running()).count()
    }

    /// Returns the number of jobs that have a thread.
    pub fn count_unfinished_jobs(&self) -> usize {
        self.jobs.iter().filter(|job| job.outcome.is_none()).count()
    }

    fn find_job_index(&self, client_id: ClientId) -> Option<usize> {
        self.jobs.iter().position(|job| job.client_id == Some(client_id))
    }

    fn get_job_access(&self, client_id: ClientId) -> Option<Access> {
        self.find_job_index(client_id).map(|index| self.jobs[index].access)
    }

    /// Returns true if client `client_id` has a job that cannot be cancelled.
    pub(super) fn has_external_job(&self, client_id: ClientId) -> bool {
        self.get_job_access(client_id) == Some(Access::External)
    }

    /// Asks the job of client `client_id` to stop if it is a read, whose reply is then discarded. The client continues
    /// with its next command once the job has finished.
    pub(super) fn abort_read(&mut self, client_id: ClientId) {
        if let Some(job) = self.find_job_index(client_id).map(|index| &mut self.jobs[index])
            && job.access == Access::Read
        {
            self.stats.cancelled_count += 1;
            job.stop_thread();
        }
    }

    /// Returns true if no job exists and no command is queued.
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.slot_waiters.is_empty() && self.ready_commands.is_empty()
    }

    pub(super) fn reset_stats(&mut self) {
        self.stats = JobStats::default();
    }

    /// Writes the fields of INFO's stats section.
    pub fn write_info(&self, info: &mut InfoBuilder) {
        info.write_field("deferred_jobs", self.count_unfinished_jobs());
        info.write_field("deferred_jobs_running", self.count_running_jobs());
        info.write_field("deferred_clients_waiting_for_job", self.slot_waiters.len());
        info.write_field("deferred_clients_waiting_for_key", self.lock_waiters.len());
        info.write_field("total_deferred_jobs", self.stats.started_count);
        info.write_field("total_deferred_job_conflicts", self.stats.conflict_count);
        info.write_field("total_deferred_jobs_cancelled", self.stats.cancelled_count);
    }
}

impl KeyObserver for DeferredCommands {
    fn get_event_classes(&self) -> EventClass {
        match self.jobs.iter().any(|job| job.locks.is_some() || job.key_scan.is_some()) {
            true => EventClass::WRITES | EventClass::SILENT,
            false => EventClass::empty(),
        }
    }

    fn on_key_change(&mut self, change: &KeyChange, keyspace: &Keyspace) {
        self.jobs.iter_mut().for_each(|job| job.record_key_change(change, keyspace));
    }

    fn on_database_event(&mut self, event: &DatabaseEvent, _: &mut Keyspace) {
        self.jobs.iter_mut().for_each(|job| job.record_database_event(event));
    }
}
