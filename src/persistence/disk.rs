//! The file operations of persistence, behind traits so that tests can substitute a simulated disk that injects errors
//! and loses unsynced writes.

use std::fs::{self, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::page_cache::{self, BLOCK_BYTES, BlockBuffer, UncachedReader};
use crate::store::Millis;

/// Without direct IO, writeback of a new file starts in chunks of this size, so that its final fsync is short and
/// delays no other fsync.
const WRITEBACK_CHUNK_BYTES: u64 = 8 << 20;

/// A file system. A change to a directory is durable only after [`Disk::sync_dir`].
pub trait Disk: Send + Sync {
    /// Opens `path` for writing. It must not exist if `create_new` is true, and must exist otherwise.
    fn open_for_write(&self, path: &Path, create_new: bool) -> io::Result<Arc<dyn WritableFile>>;
    fn open_for_read(&self, path: &Path) -> io::Result<Box<dyn Read + Send>>;
    /// Like [`Disk::open_for_read`], for a large file that is read only once.
    fn open_for_uncached_read(&self, path: &Path) -> io::Result<Box<dyn Read + Send>> {
        self.open_for_read(path)
    }
    /// Returns the size of `path` in bytes, and its modification time in Unix milliseconds.
    fn stat(&self, path: &Path) -> io::Result<(u64, Millis)>;
    /// Returns the file names in `dir`.
    fn list_dir(&self, dir: &Path) -> io::Result<Vec<String>>;
    /// Creates `dir` if it does not exist.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;
    /// Renames `from` to `to`, replacing any existing file.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes the file at `path`.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes the entries of `dir` durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Locks `path`, creating it if necessary, until the returned guard is dropped. Fails with `WouldBlock` if another
    /// process holds the lock.
    fn lock_file(&self, path: &Path) -> io::Result<Box<dyn Send>>;
}

/// A file that is open for writing.
pub trait WritableFile: Send + Sync {
    /// Returns the free space of the file's file system in bytes, or zero if it is unknown.
    fn get_free_disk_bytes(&self) -> u64 {
        0
    }
    /// Writes all of `bytes` at `offset`. After an error, any part of `bytes` may have been written.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Like [`WritableFile::write_at`], but bypasses the page cache if possible. Must not run concurrently with another
    /// write.
    fn write_direct_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_at(bytes, offset)
    }
    /// Truncates the file to `len` bytes.
    fn truncate(&self, len: u64) -> io::Result<()>;
    /// Makes the contents durable. After an error, unsynced data may be lost even if a later sync succeeds.
    fn sync(&self) -> io::Result<()>;
    /// Hints that `_range` will be synced, so that the kernel can start writing it to disk.
    fn start_writeback(&self, _range: Range<u64>) {}
}

/// The operating system's file system. Its errors include the path.
pub struct SystemDisk;

fn add_path_to_error<T>(path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))
}

impl Disk for SystemDisk {
    fn open_for_write(&self, path: &Path, create_new: bool) -> io::Result<Arc<dyn WritableFile>> {
        Ok(Arc::new(add_path_to_error(path, fs::File::options().write(true).create_new(create_new).open(path))?))
    }

    fn open_for_read(&self, path: &Path) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(add_path_to_error(path, fs::File::open(path))?))
    }

    fn open_for_uncached_read(&self, path: &Path) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(UncachedReader::new(add_path_to_error(path, fs::File::open(path))?)))
    }

    fn stat(&self, path: &Path) -> io::Result<(u64, Millis)> {
        let metadata = add_path_to_error(path, fs::metadata(path))?;
        Ok((metadata.len(), metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000)))
    }

    fn list_dir(&self, dir: &Path) -> io::Result<Vec<String>> {
        add_path_to_error(dir, fs::read_dir(dir))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        add_path_to_error(dir, fs::create_dir_all(dir))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        add_path_to_error(to, fs::rename(from, to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        add_path_to_error(path, fs::remove_file(path))
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        match fs::File::open(dir).and_then(|dir| dir.sync_all()) {
            // Some file systems cannot sync a directory.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            result => add_path_to_error(dir, result),
        }
    }

    fn lock_file(&self, path: &Path) -> io::Result<Box<dyn Send>> {
        let file = add_path_to_error(path, fs::File::options().append(true).create(true).open(path))?;
        let lock_result = file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::new(ErrorKind::WouldBlock, "the files are locked by another server"),
            TryLockError::Error(error) => error,
        });
        add_path_to_error(path, lock_result).map(|()| Box::new(file) as _)
    }
}

impl WritableFile for fs::File {
    #[allow(clippy::unnecessary_cast, reason = "the field types differ between platforms")]
    fn get_free_disk_bytes(&self) -> u64 {
        // SAFETY: `statvfs` contains only integers, and `stats` is valid for writes. After an error it is still zero.
        let stats = unsafe {
            let mut stats: libc::statvfs = std::mem::zeroed();
            libc::fstatvfs(std::os::fd::AsRawFd::as_raw_fd(self), &mut stats);
            stats
        };
        (stats.f_bavail as u64).saturating_mul(stats.f_frsize as u64)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn write_direct_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        page_cache::write_direct(self, bytes, offset)
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    #[cfg(target_os = "linux")]
    fn start_writeback(&self, range: Range<u64>) {
        let (fd, len) = (std::os::fd::AsRawFd::as_raw_fd(self), range.end - range.start);
        // SAFETY: the call takes only integers. Without a wait flag, any IO error is left for the next fsync to report.
        unsafe { libc::sync_file_range(fd, range.start as _, len as _, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

/// Converts a `NotFound` error to `Ok(None)`.
pub(super) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Locks `mutex`. A panic aborts the process, so a mutex is never poisoned.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prevents other servers from writing a file, by locking a sibling `.lock` file that is never replaced.
#[derive(Default)]
pub(super) struct FileLock(Mutex<Option<(PathBuf, Box<dyn Send>)>>);

impl FileLock {
    /// Acquires the lock for `path`, and releases any lock held for another path.
    pub fn acquire(&self, disk: &dyn Disk, path: &Path) -> io::Result<()> {
        let mut guard = lock_mutex(&self.0);
        if guard.as_ref().is_none_or(|(locked_path, _)| locked_path != path) {
            *guard = Some((path.to_owned(), disk.lock_file(&path.with_added_extension("lock"))?));
        }
        Ok(())
    }

    /// Returns true if the lock file of `path` exists, which means that a server has locked it before.
    pub fn has_lock_file(disk: &dyn Disk, path: &Path) -> bool {
        disk.stat(&path.with_added_extension("lock")).is_ok()
    }

    /// Releases the lock, if it is held.
    pub fn release(&self) {
        *lock_mutex(&self.0) = None;
    }
}

/// A file with a temporary name. It is removed on drop, unless it has been renamed.
///
/// Its [`Write`] implementation buffers the bytes, and writes whole blocks with direct IO.
pub(super) struct TempFile {
    disk: Arc<dyn Disk>,
    path: Option<PathBuf>,
    pub file: Arc<dyn WritableFile>,
    /// The number of bytes written to `file`, excluding those in `buffer`.
    pub len: u64,
    buffer: Option<BlockBuffer>,
    writeback_offset: u64,
}

impl TempFile {
    /// Creates the file, replacing any that a crash left at `path`.
    pub fn create(disk: &Arc<dyn Disk>, path: PathBuf) -> io::Result<Self> {
        ignore_not_found(disk.remove(&path))?;
        Ok(Self {
            file: disk.open_for_write(&path, true)?,
            disk: Arc::clone(disk),
            path: Some(path),
            len: 0,
            buffer: None,
            writeback_offset: 0,
        })
    }

    /// Writes any buffered bytes, and renames the file to its final path, `to`.
    pub fn rename(&mut self, to: &Path) -> io::Result<()> {
        self.flush()?;
        self.disk.rename(self.path.as_ref().expect("a temporary file is renamed only once"), to)?;
        self.path = None;
        Ok(())
    }
}

impl Write for TempFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let buffer = self.buffer.get_or_insert_default();
        if buffer.as_bytes().len() == BLOCK_BYTES {
            self.file.write_direct_at(buffer.as_bytes(), self.len)?;
            self.len += BLOCK_BYTES as u64;
            buffer.clear();
        }
        let aligned_len = self.len - self.len % WRITEBACK_CHUNK_BYTES;
        if aligned_len > self.writeback_offset {
            self.file.start_writeback(std::mem::replace(&mut self.writeback_offset, aligned_len)..aligned_len);
        }
        Ok(buffer.append(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(buffer) = &self.buffer {
            self.file.write_at(buffer.as_bytes(), self.len)?;
            self.len += buffer.as_bytes().len() as u64;
        }
        self.buffer = None;
        Ok(())
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.path.as_ref().map(|path| ignore_not_found(self.disk.remove(path))) {
            tracing::warn!("Cannot remove a temporary file: {error}");
        }
    }
}
