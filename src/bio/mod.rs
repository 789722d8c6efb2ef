//! Background IO (BIO) threads for jobs that would block the main thread.
//!
//! Each job kind has its own thread and queue, so a slow disk never delays lazy freeing. Jobs of one kind run in
//! submission order; there is no ordering between kinds. A job owns all data that it accesses, and may return a
//! completion, which wakes the main thread and is processed before that thread sleeps.

mod colocation;
mod compute;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::sync::Arc;

use crate::notifier::{self, Notifier, Receiver};
pub use colocation::Colocation;
use compute::ComputePool;
use worker::Worker;

/// Selects the queue of a job. A new kind needs an element in [`JobKind::ALL`] and a `WorkerPolicy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobKind {
    /// Dropping a large value. Also prefaulting pages.
    LazyFree,
    /// Appending to the AOF.
    Append,
    /// Encoding and writing a snapshot.
    Snapshot,
    /// Flushing a file to disk.
    Fsync,
    /// Closing a file, which is slow if it releases the last reference to an unlinked file. Also purging dirty pages.
    Close,
    /// Writing pending replica output to a temporary file.
    Spool,
    /// Writing the configuration file or the ACL file.
    Settings,
    /// Starting a compute thread, which inherits this worker's scheduling policy and CPU affinity.
    Spawn,
}

/// The settings of the worker thread for one job kind.
#[derive(Clone, Copy)]
struct WorkerPolicy {
    /// Linux keeps only the first 15 bytes.
    thread_name: &'static str,
    priority: Priority,
    /// True if the jobs have effects that outlive the process, so they must finish before it exits.
    finish_on_drop: bool,
}

/// How a worker thread shares a core with the other threads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Priority {
    Normal,
    /// For CPU-bound jobs: the thread does not preempt others.
    Low,
    /// As `Low`, and a waking thread preempts this one. Not for a thread whose input accumulates while it waits.
    Lowest,
}

impl JobKind {
    /// Every kind, in declaration order.
    pub const ALL: [JobKind; 8] = [
        Self::LazyFree,
        Self::Append,
        Self::Snapshot,
        Self::Fsync,
        Self::Close,
        Self::Spool,
        Self::Settings,
        Self::Spawn,
    ];

    /// Returns the name of the worker thread for this kind.
    pub fn thread_name(self) -> &'static str {
        self.worker_policy().thread_name
    }

    fn worker_policy(self) -> WorkerPolicy {
        let (thread_name, priority, finish_on_drop) = match self {
            Self::LazyFree => ("bio_lazy_free", Priority::Lowest, false),
            Self::Append => ("bio_aof", Priority::Normal, true),
            Self::Snapshot => ("bio_snapshot", Priority::Low, false),
            Self::Fsync => ("bio_fsync", Priority::Normal, true),
            Self::Spawn => ("bio_spawn", Priority::Lowest, false),
            Self::Spool => ("bio_spool", Priority::Normal, false),
            Self::Settings => ("bio_settings", Priority::Normal, true),
            Self::Close => ("bio_close", Priority::Normal, true),
        };
        WorkerPolicy { thread_name, priority, finish_on_drop }
    }
}

/// The background threads, whose jobs return completions of type `C`.
///
/// Dropping it waits for the append, fsync, close and settings jobs. It does not wait for lazy frees, which are
/// unnecessary at exit.
pub struct Bio<C: Send + 'static> {
    /// Indexed by kind.
    workers: Vec<Worker<C>>,
    completions: Receiver<C>,
    compute_pool: ComputePool,
}

impl<C: Send + 'static> Bio<C> {
    /// Starts the threads; completions notify `main_notifier`. The threads inherit the caller's CPU affinity, so call
    /// this before pinning the calling thread.
    pub fn start(main_notifier: Arc<Notifier>) -> io::Result<Self> {
        let (sender, completions) = notifier::channel(main_notifier);
        let workers = JobKind::ALL.iter().map(|kind| Worker::start(kind.worker_policy(), sender.clone()));
        Ok(Self { workers: workers.collect::<io::Result<_>>()?, completions, compute_pool: ComputePool::new() })
    }

    /// Appends `job` to the queue for `kind`. Never blocks.
    pub fn submit_job(&self, kind: JobKind, job: impl FnOnce() -> Option<C> + Send + 'static) {
        self.workers[kind as usize].submit_job(Box::new(job));
    }

    /// Runs `job` on a compute thread of its own. Never blocks.
    pub fn submit_compute_job(&self, job: impl FnOnce() + Send + 'static) {
        if let Err(job) = self.compute_pool.try_submit_job(Box::new(job)) {
            let compute_pool = self.compute_pool.clone();
            self.submit_job(JobKind::Spawn, move || {
                compute_pool.spawn_thread_for_job(job);
                None
            });
        }
    }

    /// Updates `colocation` for the next append job, which writes `job_bytes`, or also syncs if that is `None`.
    pub fn prepare_append_job(&self, colocation: &mut Colocation, job_bytes: Option<usize>) {
        colocation.prepare_job(self.workers[JobKind::Append as usize].get_pthread(), job_bytes);
    }

    /// Dequeues the oldest completion, if any.
    pub fn pop_completion(&self) -> Option<C> {
        self.completions.try_recv()
    }

    /// Returns true if a completion is queued.
    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    /// Returns the number of queued or running jobs of `kind`. A job is counted until its completion is enqueued.
    pub fn pending_job_count(&self, kind: JobKind) -> usize {
        self.workers[kind as usize].pending_job_count()
    }

    /// Blocks until all submitted jobs of `kind` have finished and their completions are enqueued.
    pub fn wait_for_jobs(&self, kind: JobKind) {
        self.workers[kind as usize].wait_for_jobs();
    }
}
