//! The persistence steps of a tick: change log propagation, snapshots and loading.

use std::time::Duration;

use super::MainLoopContext;
use crate::bio::{Bio, JobKind};
use crate::config::FsyncPolicy;
use crate::engine::Engine;
use crate::modules::{self, LoadingSubevent};
use crate::persistence::{JobQueue, LogSegment, ReplicationPosition, Startup, WorkerPool};
use crate::process::supervisor;
use crate::store::LogConsumer;

/// The maximum time that one slice of loading blocks the loop.
const LOADING_SLICE: Duration = Duration::from_millis(1);

fn to_job_kind(queue: JobQueue) -> JobKind {
    match queue {
        JobQueue::AofWrite => JobKind::Append,
        JobQueue::AofFsync => JobKind::Fsync,
        JobQueue::Snapshot => JobKind::Snapshot,
        JobQueue::Close => JobKind::Close,
        JobQueue::Spool => JobKind::Spool,
    }
}

impl WorkerPool for Bio<usize> {
    fn submit(&self, queue: JobQueue, job: Box<dyn FnOnce() + Send>) {
        Bio::submit_job(self, to_job_kind(queue), || {
            job();
            Some(0)
        });
    }

    fn drain(&self, queue: JobQueue) {
        Bio::wait_for_jobs(self, to_job_kind(queue));
    }
}

impl MainLoopContext<'_> {
    /// Processes the completions of the BIO threads. A later completion wakes the loop for another tick.
    pub(super) fn collect_completions(&mut self, engine: &mut Engine) {
        while let Some(freed_count) = self.state.bio.pop_completion() {
            engine.diagnostics.count_completed_lazy_frees(freed_count);
            self.state.statistics.lazy_freed_count += freed_count;
        }
        self.state.subsystems.persistence.borrow_mut().poll_jobs(engine);
    }

    /// Seals the open change log segment, and passes it to each log consumer: the AOF, replication and a slot
    /// migration. No other function does this.
    pub(super) fn seal_log_segment(&mut self, engine: &mut Engine) {
        if engine.keyspace.change_log.is_in_command() {
            return;
        }
        let (mut persistence, mut replication) =
            (self.state.subsystems.persistence.borrow_mut(), self.state.subsystems.replication.borrow_mut());
        let mut migrations = self.state.subsystems.cluster.as_ref().map(|cluster| cluster.migrations.borrow_mut());
        if let Some((number, effects)) = engine.keyspace.seal_log_segment() {
            if persistence.needs_change_log() {
                let bytes = effects.get_bytes_for(LogConsumer::Disk);
                let job_bytes = (engine.config().appendfsync != FsyncPolicy::Always).then_some(bytes.len());
                self.state.bio.prepare_append_job(&mut self.state.aof_thread_colocation, job_bytes);
                persistence.append_segment(engine, &LogSegment { number, bytes });
                if !self.state.bio.has_completions() {
                    self.state.aof_thread_colocation.yield_to_thread();
                }
            }
            replication.append_segment(engine, number, || effects.get_bytes_for(LogConsumer::Replicas));
            migrations.iter_mut().for_each(|migrations| migrations.append_segment(engine, &effects));
        }
        persistence.replication_position = replication.get_position();
        // A new log consumer starts from a snapshot taken at a segment boundary.
        if engine.admission.busy_script().is_none() && !engine.admission.is_shutting_down() {
            persistence.start_scheduled_jobs(engine);
            replication.start_full_sync(engine, &mut persistence);
            let withholds_replies =
                persistence.needs_change_log() || replication.requires_replica_acks(engine.config());
            let is_streamed = replication.needs_change_log() || migrations.is_some_and(|it| it.needs_change_log());
            engine.keyspace.configure_change_log(withholds_replies || is_streamed, withholds_replies);
            engine.keyspace.change_log.has_replicas = replication.needs_change_log();
            replication.update_restrictions(engine);
        }
    }

    /// Sends the pending replies whose changes are now committed. No other function advances the committed segment.
    pub(super) fn release_pending_replies(&mut self, engine: &mut Engine) {
        let (persistence, replication) =
            (self.state.subsystems.persistence.borrow(), self.state.subsystems.replication.borrow());
        let committed_segment =
            persistence.get_committed_segment(engine.config()).min(replication.get_committed_segment(engine.config()));
        let commit_error = persistence.get_aof_error().or_else(|| replication.get_commit_error(engine));
        drop((persistence, replication));
        engine.keyspace.commit_tracker.mark_committed(committed_segment);
        while let Some(replies) = engine.pending_replies.take_committed(&engine.keyspace.commit_tracker) {
            self.state.io_pool.send_push_output(self.event_loop, replies);
        }
        if let Some(error) = commit_error.filter(|_| !engine.pending_replies.is_empty()) {
            self.state.subsystems.replication.borrow().update_restrictions(engine);
            self.state.io_pool.send_push_output(self.event_loop, engine.fail_pending_replies(&error));
        }
    }

    pub(super) fn start_loading(&mut self, engine: &mut Engine) -> Result<(), String> {
        self.state.startup = Some(Startup::start(engine, &self.state.subsystems.persistence)?);
        modules::notify_loading(
            engine,
            self,
            if engine.config().appendonly { LoadingSubevent::AofStart } else { LoadingSubevent::RdbStart },
        );
        Ok(())
    }

    /// Runs one slice of loading or, with a `timeout`, waits up to that long for loading to finish.
    pub(super) fn continue_loading(&mut self, engine: &mut Engine, timeout: Option<Duration>) -> Result<(), String> {
        let Some(mut startup) = self.state.startup.take() else { return Ok(()) };
        let replication = self.state.subsystems.replication.clone();
        let restore_replication_position = |position: Option<ReplicationPosition>| {
            position.into_iter().for_each(|it| replication.borrow_mut().restore_position(it))
        };
        if startup.advance(
            engine,
            self,
            timeout.unwrap_or(LOADING_SLICE),
            timeout.is_some(),
            restore_replication_position,
        )? {
            modules::notify_loading(engine, self, LoadingSubevent::Ended);
            self.state.listeners.log_ready_transports();
            supervisor::notify_systemd_ready(engine.config());
        } else {
            self.state.startup = Some(startup);
        }
        Ok(())
    }

    /// Flushes the change log and closes the files at the end of the last tick. Pending replies are sent once their
    /// writes are committed.
    pub(super) fn finish_persistence(&mut self, engine: &mut Engine) {
        self.seal_log_segment(engine);
        self.state.subsystems.replication.borrow_mut().shut_down(engine);
        self.send_to_replicas(engine);
        self.state.subsystems.persistence.clone().borrow_mut().shut_down(engine, self);
        self.release_pending_replies(engine);
    }
}
