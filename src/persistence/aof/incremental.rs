//! An incremental AOF file, to which change log segments are appended.
//!
//! The main thread queues segments and reads the status, under locks that are never held during IO. One job writes all
//! queued segments and may then sync once (group commit). Another thread may sync concurrently with appends.
//!
//! A failed write is retried at the same offset. A failed fsync is permanent: the kernel may have dropped the dirty
//! pages.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;

use super::directory::AofDirectory;
use super::manifest::AofFileType;
use crate::persistence::disk::{TempFile, WritableFile, lock_mutex};
use crate::persistence::workers::{DiskIo, JobQueue};

/// Up to this size, copying queued segments into one buffer is cheaper than writing each.
const MAX_MERGED_BYTES: usize = 32 * 1024;
/// The free disk space is read at the first write, and each time the file has grown by this size.
const FREE_SPACE_INTERVAL_BYTES: u64 = 4 << 20;

/// A segment of the change log. It contains only complete commands and transactions.
#[derive(Clone)]
pub struct LogSegment {
    pub number: u64,
    pub bytes: Bytes,
}

/// The progress and errors of an incremental file.
#[derive(Clone, Default)]
pub struct WriteStatus {
    pub written_segment: u64,
    pub synced_segment: u64,
    pub len: u64,
    /// The free space of the file system, as of a recent write. Zero if it is unknown.
    pub free_disk_bytes: u64,
    pub write_error: Option<String>,
    pub sync_error: Option<String>,
}

enum FileState {
    Existing,
    /// The temporary file of a rewrite, before the first write job creates it. Contains the directory and the rewrite
    /// ID.
    NotCreated(AofDirectory, u64),
    Created(TempFile),
}

pub struct IncrementalFile {
    queue: Mutex<VecDeque<LogSegment>>,
    status: Mutex<WriteStatus>,
    file: OnceLock<Arc<dyn WritableFile>>,
    /// Locked while writing.
    file_state: Mutex<FileState>,
    /// Locked while syncing, since the kernel reports an error to only one of two concurrent fsyncs.
    sync_lock: Mutex<()>,
    is_write_scheduled: AtomicBool,
    is_sync_scheduled: AtomicBool,
}

impl IncrementalFile {
    fn new(file_state: FileState, file: OnceLock<Arc<dyn WritableFile>>, len: u64, segment: u64) -> Arc<Self> {
        Arc::new(Self {
            queue: Mutex::default(),
            status: Mutex::new(WriteStatus {
                written_segment: segment,
                synced_segment: segment,
                len,
                ..WriteStatus::default()
            }),
            file,
            file_state: Mutex::new(file_state),
            sync_lock: Mutex::default(),
            is_write_scheduled: AtomicBool::new(false),
            is_sync_scheduled: AtomicBool::new(false),
        })
    }

    /// Resumes appending to `file`, which is synced and contains all segments up to `segment`.
    pub fn resume(file: Arc<dyn WritableFile>, len: u64, segment: u64) -> Arc<Self> {
        Self::new(FileState::Existing, file.into(), len, segment)
    }

    /// Returns a temporary file for the segments after `segment`. The first write creates it on disk.
    pub fn create(directory: AofDirectory, rewrite_id: u64, segment: u64) -> Arc<Self> {
        Self::new(FileState::NotCreated(directory, rewrite_id), OnceLock::new(), 0, segment)
    }

    /// Appends the segments after `segment` to `temp_file`, which is empty.
    pub fn from_temp_file(temp_file: TempFile, segment: u64) -> Arc<Self> {
        let file = Arc::clone(&temp_file.file).into();
        Self::new(FileState::Created(temp_file), file, 0, segment)
    }

    pub fn get_status(&self) -> WriteStatus {
        lock_mutex(&self.status).clone()
    }

    pub fn queued_bytes(&self) -> usize {
        lock_mutex(&self.queue).iter().map(|segment| segment.bytes.len()).sum()
    }

    pub fn push(&self, segment: LogSegment) {
        lock_mutex(&self.queue).push_back(segment);
    }

    /// Submits a job that writes the queued segments, unless one is already waiting to run.
    pub fn schedule_write(self: &Arc<Self>, io: &DiskIo, should_sync: bool) {
        if !self.is_write_scheduled.swap(true, Ordering::AcqRel) {
            let incremental = Arc::clone(self);
            io.submit(JobQueue::AofWrite, move || {
                incremental.is_write_scheduled.swap(false, Ordering::AcqRel);
                if incremental.write_queued_segments().is_ok() && should_sync {
                    let _ = incremental.sync();
                }
            });
        }
    }

    /// Submits a job that syncs the written segments, unless one is already queued or running.
    pub fn schedule_fsync(self: &Arc<Self>, io: &DiskIo) {
        if !self.is_sync_scheduled.swap(true, Ordering::AcqRel) {
            let incremental = Arc::clone(self);
            io.submit(JobQueue::AofFsync, move || {
                let _ = incremental.sync();
                incremental.is_sync_scheduled.store(false, Ordering::Release);
            });
        }
    }

    pub fn is_syncing(&self) -> bool {
        self.is_sync_scheduled.load(Ordering::Acquire)
    }

    /// Writes and syncs on the calling thread. The segments that were written are synced even if a later write failed.
    pub fn flush(&self) -> io::Result<()> {
        self.write_queued_segments().and(self.sync())
    }

    /// Renames a flushed temporary file to its final path, `to`.
    pub fn rename(&self, to: &Path) -> io::Result<()> {
        match &mut *lock_mutex(&self.file_state) {
            FileState::Created(file) => file.rename(to),
            _ => unreachable!("flush has created the file"),
        }
    }

    /// Writes the queued segments in order. Stores any error in `write_error`, and clears it on success.
    fn write_queued_segments(&self) -> io::Result<()> {
        let mut file_state = lock_mutex(&self.file_state);
        let result = self.get_or_create_file(&mut file_state).and_then(|file| {
            let mut remaining_count = lock_mutex(&self.queue).len();
            while remaining_count > 0 {
                let ((segment_count, LogSegment { number, bytes }), len) =
                    (self.merge_next_segments(remaining_count), lock_mutex(&self.status).len);
                file.write_at(&bytes, len)?;
                lock_mutex(&self.queue).drain(..segment_count);
                remaining_count -= segment_count;
                let new_len = len + bytes.len() as u64;
                let has_entered_new_interval =
                    new_len.div_ceil(FREE_SPACE_INTERVAL_BYTES) > len.div_ceil(FREE_SPACE_INTERVAL_BYTES);
                let free_disk_bytes = has_entered_new_interval.then(|| file.get_free_disk_bytes());
                let mut status = lock_mutex(&self.status);
                (status.written_segment, status.len) = (number, new_len);
                status.free_disk_bytes = free_disk_bytes.unwrap_or(status.free_disk_bytes);
            }
            Ok(())
        });
        lock_mutex(&self.status).write_error = result.as_ref().err().map(io::Error::to_string);
        result
    }

    /// Returns the first queued segment, concatenated with as many following ones as fit in `MAX_MERGED_BYTES`, and the
    /// number of those segments. That number is at most `max_count`.
    fn merge_next_segments(&self, max_count: usize) -> (usize, LogSegment) {
        let (queue, mut total_bytes) = (lock_mutex(&self.queue), 0);
        let is_within_limit = |segment: &&LogSegment| {
            total_bytes += segment.bytes.len();
            total_bytes <= MAX_MERGED_BYTES
        };
        let segment_count = queue.iter().take(max_count).take_while(is_within_limit).count();
        if segment_count <= 1 {
            return (1, queue[0].clone());
        }
        let parts = Vec::from_iter(queue.range(..segment_count).map(|segment| &segment.bytes[..]));
        (segment_count, LogSegment { number: queue[segment_count - 1].number, bytes: parts.concat().into() })
    }

    fn get_or_create_file(&self, file_state: &mut FileState) -> io::Result<&dyn WritableFile> {
        if let FileState::NotCreated(directory, rewrite_id) = file_state {
            let temp_file = directory.create_temp_file(*rewrite_id, AofFileType::Incremental)?;
            self.file.get_or_init(|| Arc::clone(&temp_file.file));
            *file_state = FileState::Created(temp_file);
        }
        Ok(&**self.file.get().expect("file is set in the Existing and Created states"))
    }

    /// Syncs the written segments. Stores any error in `sync_error`, after which every call fails.
    fn sync(&self) -> io::Result<()> {
        let _sync_guard = lock_mutex(&self.sync_lock);
        let WriteStatus { written_segment, synced_segment, sync_error, .. } = self.get_status();
        if let Some(error) = sync_error {
            return Err(io::Error::other(error));
        }
        let result = self.file.get().filter(|_| written_segment > synced_segment).map_or(Ok(()), |file| file.sync());
        match &result {
            Ok(()) => lock_mutex(&self.status).synced_segment = written_segment,
            Err(error) => lock_mutex(&self.status).sync_error = Some(error.to_string()),
        }
        result
    }
}
