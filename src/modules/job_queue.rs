//! A queue of jobs that any thread can submit for the main thread to run in its next tick.

use std::sync::{Arc, OnceLock};

use super::abi::NonPoisoningMutex;
use crate::engine::Context;
use crate::notifier::Notifier;

pub type Job = Box<dyn FnOnce(&mut Context) + Send>;

static JOBS: NonPoisoningMutex<Vec<Job>> = NonPoisoningMutex::new(Vec::new());
static NOTIFIER: OnceLock<Arc<Notifier>> = OnceLock::new();

/// Sets the notifier that wakes the main thread.
pub fn set_notifier(notifier: &Arc<Notifier>) {
    NOTIFIER.get_or_init(|| Arc::clone(notifier));
}

pub fn submit_job(job: impl FnOnce(&mut Context) + Send + 'static) {
    JOBS.lock().push(Box::new(job));
    NOTIFIER.get().inspect(|notifier| notifier.notify());
}

pub fn is_empty() -> bool {
    JOBS.lock().is_empty()
}

/// Takes all queued jobs. Jobs submitted afterwards run in the next tick, so that no thread can starve clients.
pub fn take_jobs() -> Vec<Job> {
    std::mem::take(&mut JOBS.lock())
}
