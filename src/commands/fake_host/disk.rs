//! The fake host's disk, on which every operation fails, and its worker pool, which runs BIO jobs on the calling
//! thread.

use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::NO_FILES_ERROR;
use crate::persistence::disk::{Disk, WritableFile};
use crate::persistence::{DiskIo, JobQueue, WorkerPool};
use crate::store::Millis;

pub fn create_fake_disk_io() -> DiskIo {
    DiskIo { disk: Arc::new(FailingDisk), workers: Rc::new(InlineWorkers) }
}

struct InlineWorkers;

impl WorkerPool for InlineWorkers {
    fn submit(&self, _: JobQueue, job: Box<dyn FnOnce() + Send>) {
        job();
    }

    fn drain(&self, _: JobQueue) {}
}

struct FailingDisk;

fn fail_operation<T>() -> io::Result<T> {
    Err(io::Error::other(NO_FILES_ERROR))
}

impl Disk for FailingDisk {
    fn open_for_write(&self, _: &Path, _: bool) -> io::Result<Arc<dyn WritableFile>> {
        fail_operation()
    }

    fn open_for_read(&self, _: &Path) -> io::Result<Box<dyn Read + Send>> {
        fail_operation()
    }

    fn stat(&self, _: &Path) -> io::Result<(u64, Millis)> {
        fail_operation()
    }

    fn list_dir(&self, _: &Path) -> io::Result<Vec<String>> {
        fail_operation()
    }

    fn create_dir(&self, _: &Path) -> io::Result<()> {
        fail_operation()
    }

    fn rename(&self, _: &Path, _: &Path) -> io::Result<()> {
        fail_operation()
    }

    fn remove(&self, _: &Path) -> io::Result<()> {
        fail_operation()
    }

    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        fail_operation()
    }

    fn lock_file(&self, _: &Path) -> io::Result<Box<dyn Send>> {
        fail_operation()
    }
}
