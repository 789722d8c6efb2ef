//! Sequential file IO that leaves at most the last few megabytes of a file in the kernel's page cache.
//!
//! A snapshot is written once and read at most once. Caching it would evict other files, and allocating the cache pages
//! can cost more CPU time than encoding the data.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::store::allocator::{MaxmemoryExemption, round_to_size_class};

/// The size of a direct write. The write is synchronous, so it must be large to use the disk's bandwidth.
pub const BLOCK_BYTES: usize = 1 << 20;
/// Direct IO requires buffers that are aligned to the device's logical block size, which rarely exceeds this.
const BUFFER_ALIGNMENT_BYTES: usize = 4096;
/// [`UncachedReader`] evicts pages in chunks of this size.
const EVICTION_CHUNK_BYTES: u64 = 4 << 20;

/// A buffer of up to [`BLOCK_BYTES`] that is aligned for direct IO, and exempt from `maxmemory`.
pub struct BlockBuffer {
    /// `padding_len` bytes of alignment padding, followed by the contents. Never reallocated.
    bytes: Vec<u8>,
    padding_len: usize,
    _exemption: MaxmemoryExemption,
}

impl Default for BlockBuffer {
    fn default() -> Self {
        let capacity = BUFFER_ALIGNMENT_BYTES + BLOCK_BYTES;
        let exemption = MaxmemoryExemption::new(round_to_size_class(capacity));
        let mut bytes = Vec::<u8>::with_capacity(capacity);
        let padding_len = bytes.as_ptr().addr().wrapping_neg() % BUFFER_ALIGNMENT_BYTES;
        bytes.resize(padding_len, 0);
        Self { bytes, padding_len, _exemption: exemption }
    }
}

impl BlockBuffer {
    /// Appends the longest prefix of `bytes` that fits, and returns its length.
    pub fn append(&mut self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(BLOCK_BYTES - self.as_bytes().len());
        self.bytes.extend_from_slice(&bytes[..len]);
        len
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[self.padding_len..]
    }

    pub fn clear(&mut self) {
        self.bytes.truncate(self.padding_len);
    }
}

/// Writes all of `bytes` at `offset` with direct IO. Writes through the page cache instead if the file system has no
/// direct IO, or rejects the alignment of `bytes` or `offset`. No other thread may write to `file` during the call.
pub fn write_direct(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    if set_direct_io(file, true).is_ok() {
        let result = file.write_all_at(bytes, offset);
        set_direct_io(file, false)?;
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
            return result;
        }
    }
    file.write_all_at(bytes, offset)
}

#[cfg(target_os = "linux")]
fn set_direct_io(file: &File, is_enabled: bool) -> io::Result<()> {
    let fd = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: both calls take only integers.
    let status = unsafe {
        match libc::fcntl(fd, libc::F_GETFL) {
            -1 => -1,
            flags => {
                libc::fcntl(fd, libc::F_SETFL, flags & !libc::O_DIRECT | if is_enabled { libc::O_DIRECT } else { 0 })
            }
        }
    };
    if status == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(not(target_os = "linux"))]
fn set_direct_io(_file: &File, _is_enabled: bool) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Reads a file from its start, and evicts the pages that it has read. Unlike direct IO, this keeps the kernel's
/// asynchronous readahead.
pub struct UncachedReader {
    file: File,
    offset: u64,
}

impl UncachedReader {
    pub fn new(file: File) -> Self {
        advise_kernel(&file, FileAdvice::ReadSequentially);
        Self { file, offset: 0 }
    }
}

impl Read for UncachedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read(buffer)?;
        let chunk_start = self.offset - self.offset % EVICTION_CHUNK_BYTES;
        self.offset += len as u64;
        let chunk_end = self.offset - self.offset % EVICTION_CHUNK_BYTES;
        if chunk_end > chunk_start {
            advise_kernel(&self.file, FileAdvice::Evict(chunk_start..chunk_end));
        }
        Ok(len)
    }
}

#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux receives the advice"))]
enum FileAdvice {
    /// Doubles the readahead window.
    ReadSequentially,
    /// Drops the clean cached pages in this byte range.
    Evict(Range<u64>),
}

#[cfg(target_os = "linux")]
fn advise_kernel(file: &File, advice: FileAdvice) {
    let (advice, range) = match advice {
        FileAdvice::ReadSequentially => (libc::POSIX_FADV_SEQUENTIAL, 0..0),
        FileAdvice::Evict(range) => (libc::POSIX_FADV_DONTNEED, range),
    };
    let (fd, len) = (std::os::fd::AsRawFd::as_raw_fd(file), range.end - range.start);
    // SAFETY: the call takes only integers. A length of zero means the rest of the file.
    unsafe { libc::posix_fadvise(fd, range.start as _, len as _, advice) };
}

#[cfg(not(target_os = "linux"))]
fn advise_kernel(_file: &File, _advice: FileAdvice) {}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use super::*;
    use crate::persistence::disk::{Disk, SystemDisk, TempFile};

    /// Returns a directory on the default file system and, on Linux, one on tmpfs.
    fn create_directories() -> impl Iterator<Item = tempfile::TempDir> {
        [tempfile::tempdir().unwrap()].into_iter().chain(tempfile::tempdir_in("/dev/shm"))
    }

    #[test]
    fn files_of_any_length_round_trip() {
        let (disk, mut rng): (Arc<dyn Disk>, _) = (Arc::new(SystemDisk), fastrand::Rng::with_seed(1));
        let mut contents = vec![0; EVICTION_CHUNK_BYTES as usize + BLOCK_BYTES + 77];
        rng.fill(&mut contents);
        for directory in create_directories() {
            for (len, should_flush_early) in
                [(0, false), (5, false), (BLOCK_BYTES, false), (contents.len(), false), (3 * BLOCK_BYTES, true)]
            {
                let (path, mut actual) = (directory.path().join("file"), Vec::new());
                let mut file = TempFile::create(&disk, directory.path().join("temp")).unwrap();
                for (index, chunk) in contents[..len].chunks(300_001).enumerate() {
                    file.write_all(chunk).unwrap();
                    // All later blocks are at unaligned offsets.
                    if should_flush_early && index == 0 {
                        file.flush().unwrap();
                    }
                }
                file.rename(&path).unwrap();
                disk.open_for_uncached_read(&path).unwrap().read_to_end(&mut actual).unwrap();
                assert!(actual == contents[..len] && file.len == len as u64, "len = {len} in {path:?}");
            }
        }
    }
}
