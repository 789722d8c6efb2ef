//! A spool is a FIFO buffer for a replica's output during a full sync or while it catches up, and for the data of a
//! slot migration. Beyond `MAX_MEMORY_BYTES` it spills to unlinked files.
//!
//! The bytes are in three consecutive parts: `head` (read back from the files), the files, and `tail` (not spilled
//! yet). One thread appends to the end, and the same or another thread removes from the front, under a lock
//! that is never held during IO.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use bytes::Bytes;

use crate::config::Config;
use crate::persistence::disk::{Disk, WritableFile, lock_mutex};
use crate::persistence::{DiskIo, JobQueue};
use crate::store::allocator::{self, MaxmemoryExemption};

/// The memory that `tail` may use before it is spilled.
const MAX_MEMORY_BYTES: usize = 8 << 20;
/// The maximum size of one file read or write.
const IO_CHUNK_BYTES: usize = 1 << 20;
/// A new spill file is started at this size, so that the disk space of consumed bytes is released.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// The approximate memory overhead per chunk.
const CHUNK_OVERHEAD_BYTES: usize = 128;
/// The spool of a stream exceeds its limit if it uses more memory than both this and the replica hard output buffer
/// limit.
const MAX_STREAM_MEMORY_BYTES: usize = 64 << 20;
/// It also does if its size, including files, exceeds both this and the server's used memory.
const MAX_STREAM_BYTES: usize = 4 << 30;

#[derive(Default)]
struct ChunkQueue {
    queue: VecDeque<Bytes>,
    len: usize,
    /// The bytes split off the first chunk. They stay allocated until the rest of that chunk is dropped.
    retained_prefix_len: usize,
}

impl ChunkQueue {
    fn memory_usage(&self) -> usize {
        self.len + self.queue.len() * CHUNK_OVERHEAD_BYTES
    }

    fn push(&mut self, bytes: Bytes) {
        self.len += bytes.len();
        self.queue.push_back(bytes);
    }

    /// Removes and returns up to `IO_CHUNK_BYTES` bytes from the front.
    fn pop_chunks(&mut self) -> Vec<Bytes> {
        let (mut chunks, mut remaining_bytes) = (Vec::new(), IO_CHUNK_BYTES);
        while let Some(first_chunk) = self.queue.front_mut().filter(|_| remaining_bytes > 0) {
            let chunk = if first_chunk.len() > remaining_bytes {
                self.retained_prefix_len += remaining_bytes;
                first_chunk.split_to(remaining_bytes)
            } else {
                self.retained_prefix_len = 0;
                self.queue.pop_front().expect("the queue has a front chunk")
            };
            (remaining_bytes, self.len) = (remaining_bytes - chunk.len(), self.len - chunk.len());
            chunks.push(chunk);
        }
        // Copy the remainder of a large write: it may stay queued for a long time, and must not keep the whole
        // allocation alive.
        if let Some(first_chunk) = self.queue.front_mut().filter(|first_chunk| {
            self.retained_prefix_len > MAX_MEMORY_BYTES && first_chunk.len() <= MAX_MEMORY_BYTES / 2
        }) {
            (*first_chunk, self.retained_prefix_len) = (Bytes::copy_from_slice(first_chunk), 0);
        }
        chunks
    }
}

#[derive(Default)]
struct SpoolState {
    head: ChunkQueue,
    spilled_bytes: usize,
    tail: ChunkQueue,
    /// The length of the largest chunk pushed since `tail` was last within [`MAX_MEMORY_BYTES`].
    max_chunk_len: usize,
    /// Set after a failed file write. All further bytes stay in memory.
    has_write_failed: bool,
    /// `Some` once the spool is closed: `Ok` if its content is complete, otherwise the reason why it is not.
    close_status: Option<Result<(), String>>,
    maxmemory_exemption: MaxmemoryExemption,
}

impl SpoolState {
    fn needs_read_ahead(&self) -> bool {
        self.spilled_bytes > 0 && self.head.len < 2 * IO_CHUNK_BYTES && !matches!(self.close_status, Some(Err(_)))
    }

    fn update_memory_usage(&mut self) {
        self.maxmemory_exemption
            .set_bytes(self.head.memory_usage() + self.tail.memory_usage() + self.tail.retained_prefix_len);
    }
}

struct SpillFile {
    writer: Arc<dyn WritableFile>,
    reader: Box<dyn Read + Send>,
    written_bytes: u64,
    unread_bytes: usize,
}

pub struct Spool {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    state: Mutex<SpoolState>,
    /// Wakes a writer that waits for capacity, and a reader that waits for data.
    state_changed: Condvar,
    /// Locked during file reads and writes.
    files: Mutex<VecDeque<SpillFile>>,
    is_job_queued: AtomicBool,
}

impl Spool {
    pub fn new(disk: &Arc<dyn Disk>, directory: PathBuf) -> Arc<Self> {
        let (state, state_changed, files, is_job_queued) = Default::default();
        Arc::new(Self { disk: Arc::clone(disk), directory, state, state_changed, files, is_job_queued })
    }

    /// The number of buffered bytes, in memory and on disk.
    pub fn len(&self) -> usize {
        let state = lock_mutex(&self.state);
        state.head.len + state.spilled_bytes + state.tail.len
    }

    pub fn memory_usage(&self) -> usize {
        lock_mutex(&self.state).maxmemory_exemption.bytes()
    }

    pub fn close_status(&self) -> Option<Result<(), String>> {
        lock_mutex(&self.state).close_status.clone()
    }

    /// Closes the spool with `status`, unless it is already closed, and wakes the blocked threads.
    pub fn close(&self, status: Result<(), String>) {
        lock_mutex(&self.state).close_status.get_or_insert(status);
        self.state_changed.notify_all();
    }

    pub fn push(&self, bytes: Bytes) {
        let mut state = lock_mutex(&self.state);
        let previous_max_len = if state.tail.memory_usage() > MAX_MEMORY_BYTES { state.max_chunk_len } else { 0 };
        state.max_chunk_len = previous_max_len.max(bytes.len());
        state.tail.push(bytes);
        state.update_memory_usage();
    }

    /// Returns the reason to stop buffering a stream of writes in this spool, if it has exceeded a limit.
    pub fn find_exceeded_limit(&self, config: &Config) -> Option<&'static str> {
        // One large write may still be spilling to disk when the next arrives.
        let margin_bytes = 2 * lock_mutex(&self.state).max_chunk_len;
        let hard_limit_bytes = config.client_output_buffer_limit.replica.hard_bytes as usize;
        if self.memory_usage() > MAX_STREAM_MEMORY_BYTES.max(hard_limit_bytes) + margin_bytes {
            return Some("cannot spill its pending replication stream to disk");
        }
        let len = self.len();
        (len > MAX_STREAM_BYTES && len > allocator::get_used_bytes()).then_some("its replication lag keeps increasing")
    }

    /// Returns true if [`Spool::pop_chunks`] would return data.
    pub fn has_readable_chunks(&self) -> bool {
        let state = lock_mutex(&self.state);
        state.head.len > 0 || (state.spilled_bytes == 0 && state.tail.len > 0)
    }

    /// Removes and returns up to `IO_CHUNK_BYTES` bytes from the front. Returns no chunk if the first bytes are on
    /// disk.
    pub fn pop_chunks(&self) -> Vec<Bytes> {
        let mut state = lock_mutex(&self.state);
        let chunks = if state.head.len == 0 && state.spilled_bytes == 0 {
            state.tail.pop_chunks()
        } else {
            state.head.pop_chunks()
        };
        state.update_memory_usage();
        self.state_changed.notify_all();
        chunks
    }

    /// Submits a BIO job to read ahead from the files and, if `may_spill`, to spill the excess of `tail`.
    pub fn schedule_disk_io(self: &Arc<Self>, disk_io: &DiskIo, may_spill: bool) {
        let state = lock_mutex(&self.state);
        let needs_io = state.needs_read_ahead()
            || (may_spill && state.tail.memory_usage() > MAX_MEMORY_BYTES && !state.has_write_failed);
        if needs_io && !self.is_job_queued.swap(true, Ordering::AcqRel) {
            let spool = Arc::clone(self);
            disk_io.submit(JobQueue::Spool, move || {
                spool.perform_disk_io(may_spill);
                spool.is_job_queued.store(false, Ordering::Release);
            });
        }
    }

    /// Like [`Spool::pop_chunks`], but reads from the files and waits for [`Spool::push_blocking`]. Fails once the
    /// spool is closed with an error.
    pub fn pop_chunks_blocking(&self) -> Result<Vec<Bytes>, String> {
        let is_empty = |state: &mut SpoolState| {
            state.head.len + state.spilled_bytes + state.tail.len == 0 && state.close_status.is_none()
        };
        loop {
            drop(self.state_changed.wait_while(lock_mutex(&self.state), is_empty));
            self.perform_disk_io(false);
            let (is_complete, chunks) = (self.close_status().transpose()?.is_some(), self.pop_chunks());
            if is_complete || !chunks.is_empty() {
                return Ok(chunks);
            }
        }
    }

    /// Appends `bytes`, and blocks until `tail` is within `MAX_MEMORY_BYTES`. Waits up to `spill_delay` for the reader,
    /// then spills to disk. If the spool is still full after `timeout`, closes it with an error.
    pub fn push_blocking(&self, bytes: Bytes, spill_delay: Duration, timeout: Duration) {
        self.push(bytes);
        self.state_changed.notify_all();
        let is_full =
            |state: &mut SpoolState| state.tail.memory_usage() > MAX_MEMORY_BYTES && state.close_status.is_none();
        let is_still_full_after = |duration| {
            self.state_changed
                .wait_timeout_while(lock_mutex(&self.state), duration, is_full)
                .is_ok_and(|(_, wait_result)| wait_result.timed_out())
        };
        let spill_delay = if lock_mutex(&self.state).spilled_bytes > 0 { Duration::ZERO } else { spill_delay };
        if is_still_full_after(spill_delay) {
            self.perform_disk_io(true);
            if is_still_full_after(timeout) {
                self.close(Err("the buffered data is not being read, and cannot be spilled to disk".to_owned()));
            }
        }
    }

    fn perform_disk_io(&self, may_spill: bool) {
        let mut files = lock_mutex(&self.files);
        loop {
            let mut state = lock_mutex(&self.state);
            if state.needs_read_ahead() {
                drop(state);
                self.read_spilled_chunk(&mut files);
            } else if may_spill && state.tail.memory_usage() > MAX_MEMORY_BYTES / 2 && !state.has_write_failed {
                let chunks = state.tail.pop_chunks();
                state.spilled_bytes += chunks.iter().map(Bytes::len).sum::<usize>();
                drop(state);
                self.spill_chunk(&mut files, chunks.concat().into());
            } else {
                return state.update_memory_usage();
            }
        }
    }

    fn read_spilled_chunk(&self, files: &mut VecDeque<SpillFile>) {
        let file = files
            .iter_mut()
            .find(|file| file.unread_bytes > 0)
            .expect("spilled_bytes is positive, so a file has unread bytes");
        let mut bytes = vec![0; file.unread_bytes.min(IO_CHUNK_BYTES)];
        let result = file.reader.read_exact(&mut bytes);
        file.unread_bytes -= bytes.len();
        files.retain(|file| file.unread_bytes > 0);
        let mut state = lock_mutex(&self.state);
        match result {
            Ok(()) => {
                state.spilled_bytes -= bytes.len();
                state.head.push(bytes.into());
            }
            Err(error) => state.close_status = Some(Err(format!("cannot read the replication spill file: {error}"))),
        }
    }

    fn spill_chunk(&self, files: &mut VecDeque<SpillFile>, bytes: Bytes) {
        if let Err(error) = self.append_to_file(files, &bytes) {
            tracing::warn!("Cannot write the replication spill file, buffering in memory instead: {error}");
            let mut state = lock_mutex(&self.state);
            (state.spilled_bytes, state.has_write_failed) = (state.spilled_bytes - bytes.len(), true);
            state.tail.len += bytes.len();
            state.tail.queue.push_front(bytes);
        }
    }

    fn append_to_file(&self, files: &mut VecDeque<SpillFile>, bytes: &[u8]) -> io::Result<()> {
        if files.back().is_none_or(|last_file| last_file.written_bytes >= MAX_FILE_BYTES) {
            let path = self.directory.join(format!("temp-{:016x}.spool", fastrand::u64(..)));
            let (writer, reader) = (self.disk.open_for_write(&path, true)?, self.disk.open_for_read(&path));
            self.disk.remove(&path)?;
            files.push_back(SpillFile { writer, reader: reader?, written_bytes: 0, unread_bytes: 0 });
        }
        let file = files.back_mut().expect("files is not empty");
        file.writer.write_at(bytes, file.written_bytes)?;
        (file.written_bytes, file.unread_bytes) =
            (file.written_bytes + bytes.len() as u64, file.unread_bytes + bytes.len());
        Ok(())
    }
}

/// Closes the spool when it is dropped, so that no other thread waits for it.
pub struct SpoolGuard(pub Arc<Spool>);

impl SpoolGuard {
    /// Creates an empty spool that spills to `config.dir`.
    pub fn new(disk_io: &DiskIo, config: &Config) -> Self {
        Self(Spool::new(&disk_io.disk, config.dir.clone()))
    }
}

impl Drop for SpoolGuard {
    fn drop(&mut self) {
        self.0.close(Err("the connection was closed".to_owned()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::persistence::disk::SystemDisk;

    #[test]
    fn spilled_write_is_freed_before_its_remainder_is_read() {
        let (directory, disk): (_, Arc<dyn Disk>) = (tempfile::tempdir().unwrap(), Arc::new(SystemDisk));
        let (spool, large_write) =
            (Spool::new(&disk, directory.path().into()), Bytes::from(vec![7; 3 * MAX_MEMORY_BYTES + 1]));
        spool.push(large_write.clone());
        spool.perform_disk_io(true);
        assert!(large_write.is_unique() && spool.memory_usage() < MAX_MEMORY_BYTES && spool.len() == large_write.len());
    }

    #[test]
    fn preserves_byte_order_with_and_without_disk() {
        let directory = tempfile::tempdir().unwrap();
        for has_disk in [true, false] {
            let disk: Arc<dyn Disk> = Arc::new(SystemDisk);
            let spool = Spool::new(&disk, directory.path().join(if has_disk { "" } else { "missing" }));
            let (mut rng, mut sent_bytes, mut received_bytes) = (fastrand::Rng::with_seed(2), Vec::new(), Vec::new());
            for iteration in 0..400 {
                if rng.u8(..4) < if iteration < 200 { 3 } else { 1 } {
                    let chunk = vec![iteration as u8; rng.usize(1..3 * IO_CHUNK_BYTES) >> rng.u8(..3)];
                    sent_bytes.extend_from_slice(&chunk);
                    spool.push(chunk.into());
                } else {
                    received_bytes.extend_from_slice(&spool.pop_chunks().concat());
                }
                spool.perform_disk_io(true);
                assert_eq!(spool.len(), sent_bytes.len() - received_bytes.len());
                assert!(!has_disk || spool.memory_usage() < MAX_MEMORY_BYTES);
            }
            while spool.has_readable_chunks() {
                received_bytes.extend_from_slice(&spool.pop_chunks().concat());
                spool.perform_disk_io(false);
            }
            assert!(sent_bytes == received_bytes && spool.close_status().is_none());
        }
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    }
}
