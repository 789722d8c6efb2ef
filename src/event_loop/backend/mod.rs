//! The IO multiplexing backends, and the [`Poller`] trait that they implement.

#[cfg(target_os = "linux")]
mod epoll;
mod portable;
mod select;

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::time::Duration;

use super::Interest;

/// The maximum number of events per poll. The kernel reports the remaining events first in the next poll.
pub(super) const MAX_EVENTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The maximum timeout of one poll; every backend's system call can represent it.
pub(super) const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// The system interface that a loop polls with. The default is the preferred backend of the platform.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Linux's epoll, called directly.
    #[cfg(target_os = "linux")]
    Epoll,
    /// The `polling` crate: kqueue on macOS and the BSDs, event ports on illumos and Solaris, epoll on Linux.
    Polling,
    /// POSIX `select`, the fallback. It rejects descriptors at or above `FD_SETSIZE` (usually 1024).
    Select,
}

impl Default for Backend {
    fn default() -> Self {
        Self::available()[0]
    }
}

impl Backend {
    /// Returns the backends of this platform in order of preference.
    pub fn available() -> &'static [Backend] {
        &[
            #[cfg(target_os = "linux")]
            Self::Epoll,
            Self::Polling,
            Self::Select,
        ]
    }

    /// Returns the name that INFO reports as `multiplexing_api`.
    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_os = "linux")]
            Self::Epoll => "epoll",
            Self::Polling => portable::NAME,
            Self::Select => "select",
        }
    }

    /// Finds an available backend by [name](Self::name), ignoring case. `polling` is valid on every platform.
    pub fn from_name(name: &str) -> Option<Backend> {
        if name.eq_ignore_ascii_case("polling") {
            return Some(Self::Polling);
        }
        Self::available().iter().copied().find(|backend| name.eq_ignore_ascii_case(backend.name()))
    }

    pub(super) fn create_poller(self) -> io::Result<Box<dyn Poller>> {
        Ok(match self {
            #[cfg(target_os = "linux")]
            Self::Epoll => Box::new(epoll::Epoll::new()?),
            Self::Polling => Box::new(portable::PortablePoller::new()?),
            Self::Select => Box::new(select::Select::new()),
        })
    }
}

/// A descriptor and the directions in which it is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ReadyEvent {
    pub fd: RawFd,
    pub directions: Interest,
}

impl ReadyEvent {
    fn new(fd: RawFd, is_readable: bool, is_writable: bool) -> Self {
        let mut directions = Interest::empty();
        directions.set(Interest::READABLE, is_readable);
        directions.set(Interest::WRITABLE, is_writable);
        Self { fd, directions }
    }
}

/// The contract of every backend, for sockets, pipes and similar descriptors (regular files are not supported).
///
/// - It is level-triggered: every `wait` reports a registered descriptor while it is ready.
/// - A descriptor with an error or hangup is ready in each registered direction.
/// - One `wait` reports a descriptor at most once, which barriers rely on. The event may include an unregistered
///   direction.
pub(super) trait Poller {
    /// Changes the interest of `fd` from `old_interest`, its current interest, to `new_interest`, which must differ.
    /// `fd` is non-negative. An empty interest means unregistered.
    fn update_interest(&mut self, fd: RawFd, old_interest: Interest, new_interest: Interest) -> io::Result<()>;

    /// Appends events to `ready_events`, which must be empty. Blocks until an event occurs, a signal arrives (which may
    /// be reported as `Interrupted`) or `timeout` elapses. `timeout` is at most [`MAX_TIMEOUT`] and is rounded up, so
    /// that waiting for a near deadline does not spin.
    fn wait(&mut self, timeout: Option<Duration>, ready_events: &mut Vec<ReadyEvent>) -> io::Result<()>;
}

/// Converts the return value of a system call to an `io::Result`.
pub(crate) fn check_syscall(return_value: libc::c_int) -> io::Result<libc::c_int> {
    if return_value < 0 { Err(io::Error::last_os_error()) } else { Ok(return_value) }
}
