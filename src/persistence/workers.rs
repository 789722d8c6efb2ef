//! The interface to the background IO (BIO) threads that write and sync files. No job waits for another, so a test can
//! run them sequentially in any order.

use std::rc::Rc;
use std::sync::Arc;

use super::disk::Disk;

/// A BIO job queue. The jobs of one queue run in submission order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobQueue {
    /// AOF appends, and the fsyncs that replies wait for.
    AofWrite,
    /// Background fsyncs, which must not delay appends.
    AofFsync,
    /// Encoding and writing snapshots.
    Snapshot,
    /// Closing files, which is slow if it also deletes them, and the directory operations of a backup.
    Close,
    /// Writing and reading the spool: the temporary file that buffers output for replicas.
    Spool,
}

/// A pool of BIO threads that runs the jobs of each [`JobQueue`].
pub trait WorkerPool {
    /// Adds `job` to `queue`. The main thread is woken when the job finishes.
    fn submit(&self, queue: JobQueue, job: Box<dyn FnOnce() + Send>);
    /// Blocks until all jobs in `queue` have finished.
    fn drain(&self, queue: JobQueue);
}

/// A disk, and the BIO threads that access it.
#[derive(Clone)]
pub struct DiskIo {
    pub disk: Arc<dyn Disk>,
    pub workers: Rc<dyn WorkerPool>,
}

impl DiskIo {
    /// Adds `job` to `queue`.
    pub fn submit(&self, queue: JobQueue, job: impl FnOnce() + Send + 'static) {
        self.workers.submit(queue, Box::new(job));
    }

    pub(super) fn close_in_background(&self, files: impl Send + 'static) {
        self.submit(JobQueue::Close, || drop(files));
    }
}
