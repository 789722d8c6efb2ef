//! The host-wide registry of pinned IO threads, implemented as advisory locks on the inode of the user namespace.
//!
//! Every process can open that inode regardless of its user, and containers share it unless they remap users. Nothing
//! is written, and the kernel releases a process's locks when it exits. Each core has a range of offsets, and each
//! thread on that core holds a read lock on one random byte of the range. `flock`, which is independent of those locks,
//! serializes core selection.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int, off_t};

const REGISTRY_PATH: &str = "/proc/self/ns/user";
const BYTES_PER_CORE: off_t = 1 << 32;
/// Bounds the number of system calls in `count_other_threads`.
const MAX_COUNTED_THREADS: usize = 64;

/// One thread's registry entry. Locks belong to the open file description, so each thread opens the file separately.
pub struct Registration(File);

fn get_core_lock_range(core: usize) -> Range<off_t> {
    let start = core as off_t * BYTES_PER_CORE;
    start..start + BYTES_PER_CORE
}

impl Registration {
    /// Opens the registry, and registers the thread on `core` if it is `Some`.
    pub fn open(core: Option<usize>) -> io::Result<Self> {
        let registration = Self(File::open(REGISTRY_PATH)?);
        // Fails if the kernel or a sandbox does not support open file description locks.
        registration.run_lock_command(F_OFD_GETLK, F_WRLCK, get_core_lock_range(0))?;
        core.inspect(|&core| registration.set_core(core));
        Ok(registration)
    }

    /// Registers the thread on `core`, replacing any previous registration.
    pub fn set_core(&self, core: usize) {
        let offset = fastrand::i64(get_core_lock_range(core));
        let result = self
            .run_lock_command(F_OFD_SETLK, F_UNLCK, 0..off_t::MAX)
            .and_then(|_| self.run_lock_command(F_OFD_SETLK, F_RDLCK, offset..offset + 1));
        if let Err(error) = result {
            tracing::warn!("Cannot register core {core} as pinned: {error}");
        }
    }

    /// Returns the number of other threads registered on `core`, up to [`MAX_COUNTED_THREADS`].
    pub fn count_other_threads(&self, core: usize) -> usize {
        let (mut ranges, mut thread_count) = (vec![get_core_lock_range(core)], 0);
        while let Some(range) = ranges.pop().filter(|_| thread_count < MAX_COUNTED_THREADS) {
            // The kernel reports an arbitrary conflicting lock, so the subranges before and after it must be searched.
            if let Ok(lock) = self.run_lock_command(F_OFD_GETLK, F_WRLCK, range.clone())
                && c_int::from(lock.l_type) != F_UNLCK
            {
                thread_count += 1;
                let subranges = [range.start..lock.l_start, lock.l_start.saturating_add(lock.l_len)..range.end];
                ranges.extend(subranges.into_iter().filter(|subrange| !subrange.is_empty()));
            }
        }
        thread_count
    }

    /// Prevents other threads from selecting a core until [`Registration::unlock`]. Returns false after `timeout`.
    pub fn lock(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        while self.0.try_lock().is_err() {
            if Instant::now() >= deadline {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }

    pub fn unlock(&self) {
        // This cannot fail on an open file.
        let _ = self.0.unlock();
    }

    fn run_lock_command(&self, command: c_int, lock_type: c_int, range: Range<off_t>) -> io::Result<libc::flock> {
        // SAFETY: `flock` contains only integers. Zero is `SEEK_SET`, and the `l_pid` that these commands require.
        let mut lock: libc::flock = unsafe { mem::zeroed() };
        (lock.l_type, lock.l_start, lock.l_len) = (lock_type as _, range.start, range.end - range.start);
        // SAFETY: the descriptor is open, and `command` takes a pointer to a `flock`.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), command, &mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registrations_are_counted_until_they_move_or_are_dropped() {
        // No machine has these cores, so running servers and concurrent runs of this test are not counted.
        let core = (1 << 20) + 2 * std::process::id() as usize;
        let observer = Registration::open(Some(core)).unwrap();
        let mut registrations = Vec::from_iter((0..5).map(|_| Registration::open(Some(core)).unwrap()));
        assert_eq!([core, core + 1].map(|core| observer.count_other_threads(core)), [5, 0]);
        registrations[0].set_core(core + 1);
        registrations.pop();
        assert_eq!([core, core + 1].map(|core| observer.count_other_threads(core)), [3, 1]);
    }
}
