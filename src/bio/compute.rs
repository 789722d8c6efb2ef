//! The compute threads, which run deferred commands.
//!
//! A job may block for as long as its client does not read, so each job has a thread of its own. The caller limits the
//! number of jobs. An idle thread is reused, and exits after `IDLE_TIMEOUT`.

use std::thread;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type ComputeJob = Box<dyn FnOnce() + Send>;

/// A rendezvous channel, on which the idle threads wait.
#[derive(Clone)]
pub(super) struct ComputePool(Sender<ComputeJob>, Receiver<ComputeJob>);

impl ComputePool {
    pub fn new() -> Self {
        let (sender, receiver) = channel::bounded(0);
        Self(sender, receiver)
    }

    /// Passes `job` to an idle thread. Returns it if there is none.
    pub fn try_submit_job(&self, job: ComputeJob) -> Result<(), ComputeJob> {
        self.0.try_send(job).map_err(|error| error.into_inner())
    }

    /// Runs `job` on a new thread, which inherits the caller's scheduling policy and CPU affinity. If no thread can be
    /// started, the caller runs `job`.
    pub fn spawn_thread_for_job(&self, job: ComputeJob) {
        let ((first_job_sender, first_job), later_jobs) = (channel::bounded(1), self.1.clone());
        let run_jobs = move || {
            let later_jobs = std::iter::from_fn(|| later_jobs.recv_timeout(IDLE_TIMEOUT).ok());
            first_job.into_iter().chain(later_jobs).for_each(|job: ComputeJob| job());
        };
        match thread::Builder::new().name("bio_compute".to_owned()).spawn(run_jobs) {
            Ok(_) => first_job_sender.send(job).expect("the new thread waits for its first job"),
            Err(error) => {
                tracing::warn!("Cannot start a compute thread, so deferred commands run one at a time: {error}");
                job();
            }
        }
    }
}
