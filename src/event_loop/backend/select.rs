//! The POSIX `select` backend: portable, but limited to descriptors below `FD_SETSIZE`, and each poll scans all of
//! them.

use std::os::fd::RawFd;
use std::time::Duration;
use std::{io, mem, ptr};

use super::{Interest, Poller, ReadyEvent, check_syscall};

const FD_LIMIT: RawFd = libc::FD_SETSIZE as RawFd;

/// An `fd_set` with bounds-checked access.
#[derive(Clone, Copy)]
struct FdSet(libc::fd_set);

impl FdSet {
    fn empty() -> Self {
        // SAFETY: an `fd_set` is an array of integers, and is empty when they are zero.
        Self(unsafe { mem::zeroed() })
    }

    fn set(&mut self, fd: RawFd, is_member: bool) {
        assert!((0..FD_LIMIT).contains(&fd));
        // SAFETY: `fd` is within the set.
        unsafe { if is_member { libc::FD_SET(fd, &mut self.0) } else { libc::FD_CLR(fd, &mut self.0) } }
    }

    fn contains(&self, fd: RawFd) -> bool {
        // SAFETY: `fd` is within the set.
        (0..FD_LIMIT).contains(&fd) && unsafe { libc::FD_ISSET(fd, &self.0) }
    }
}

pub struct Select {
    read_fds: FdSet,
    write_fds: FdSet,
    /// The highest descriptor ever registered plus one; at most `FD_LIMIT`.
    nfds: RawFd,
}

impl Select {
    pub fn new() -> Self {
        Self { read_fds: FdSet::empty(), write_fds: FdSet::empty(), nfds: 0 }
    }
}

impl Poller for Select {
    fn update_interest(&mut self, fd: RawFd, old_interest: Interest, new_interest: Interest) -> io::Result<()> {
        if fd >= FD_LIMIT {
            let message = format!("select cannot watch descriptor {fd}: it must be below FD_SETSIZE ({FD_LIMIT})");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        if old_interest.is_empty() {
            // A closed descriptor would make every later poll fail, so it is rejected here.
            // SAFETY: F_GETFD takes no argument and changes nothing.
            check_syscall(unsafe { libc::fcntl(fd, libc::F_GETFD) })?;
        }
        self.read_fds.set(fd, new_interest.contains(Interest::READABLE));
        self.write_fds.set(fd, new_interest.contains(Interest::WRITABLE));
        self.nfds = self.nfds.max(fd + 1);
        Ok(())
    }

    fn wait(&mut self, timeout: Option<Duration>, ready_events: &mut Vec<ReadyEvent>) -> io::Result<()> {
        let (mut read_fds, mut write_fds) = (self.read_fds, self.write_fds);
        let mut timeout = timeout.map(|timeout| {
            let micros = timeout.as_nanos().div_ceil(1000) as u64;
            libc::timeval { tv_sec: (micros / 1_000_000) as _, tv_usec: (micros % 1_000_000) as _ }
        });
        let timeout = timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: `nfds` is within both sets, and each pointer is null or points to a local that outlives the call.
        check_syscall(unsafe { libc::select(self.nfds, &mut read_fds.0, &mut write_fds.0, ptr::null_mut(), timeout) })?;
        let events = (0..self.nfds).map(|fd| ReadyEvent::new(fd, read_fds.contains(fd), write_fds.contains(fd)));
        ready_events.extend(events.filter(|event| !event.directions.is_empty()));
        Ok(())
    }
}
