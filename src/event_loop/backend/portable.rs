//! The kqueue and event ports backend, based on the `polling` crate. It also runs on Linux, and is tested there.
//!
//! It abstracts two kernel differences. Event ports are one-shot, so a reported descriptor is rearmed. kqueue reports
//! each direction as a separate event, so events are merged by descriptor.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use polling::{Event, Events, PollMode};

use super::{Interest, MAX_EVENTS, Poller, ReadyEvent};

/// The interface that `polling` uses on this platform, named as in Redis's INFO.
pub const NAME: &str = if cfg!(any(
    target_vendor = "apple",
    target_os = "freebsd",
    target_os = "netbsd",
    target_os = "openbsd",
    target_os = "dragonfly"
)) {
    "kqueue"
} else if cfg!(any(target_os = "illumos", target_os = "solaris")) {
    "evport"
} else {
    "polling"
};

pub struct PortablePoller {
    poller: polling::Poller,
    mode: PollMode,
    events: Events,
    /// The interest of each descriptor, used to rearm it.
    interests: Vec<Interest>,
}

impl PortablePoller {
    pub fn new() -> io::Result<Self> {
        let poller = polling::Poller::new()?;
        let mode = if poller.supports_level() { PollMode::Level } else { PollMode::Oneshot };
        Ok(Self { poller, mode, events: Events::with_capacity(MAX_EVENTS), interests: Vec::new() })
    }

    fn arm_fd(&self, fd: RawFd, interest: Interest) -> io::Result<()> {
        self.poller.modify_with_mode(borrow_fd(&fd), build_event(fd, interest), self.mode)
    }
}

impl Poller for PortablePoller {
    fn update_interest(&mut self, fd: RawFd, old_interest: Interest, new_interest: Interest) -> io::Result<()> {
        if old_interest.is_empty() {
            // SAFETY: `polling` requires that a descriptor is deleted before it is closed; `EventLoop` requires the
            // same of its caller.
            unsafe { self.poller.add_with_mode(fd, build_event(fd, new_interest), self.mode)? };
        } else if new_interest.is_empty() {
            self.poller.delete(borrow_fd(&fd))?;
        } else {
            self.arm_fd(fd, new_interest)?;
        }
        let index = fd as usize;
        if index >= self.interests.len() {
            self.interests.resize(index + 1, Interest::empty());
        }
        self.interests[index] = new_interest;
        Ok(())
    }

    fn wait(&mut self, timeout: Option<Duration>, ready_events: &mut Vec<ReadyEvent>) -> io::Result<()> {
        self.events.clear();
        self.poller.wait(&mut self.events, timeout)?;
        ready_events.extend(
            self.events.iter().map(|event| ReadyEvent::new(event.key as RawFd, event.readable, event.writable)),
        );
        merge_by_descriptor(ready_events);
        if self.mode == PollMode::Oneshot {
            for event in ready_events {
                self.arm_fd(event.fd, self.interests[event.fd as usize])?;
            }
        }
        Ok(())
    }
}

fn build_event(fd: RawFd, interest: Interest) -> Event {
    Event::new(fd as usize, interest.contains(Interest::READABLE), interest.contains(Interest::WRITABLE))
}

fn borrow_fd(fd: &RawFd) -> BorrowedFd<'_> {
    // SAFETY: a registered descriptor is non-negative and stays open until it is removed. It is only passed to the
    // kernel, which returns an error if the caller closed it too early.
    unsafe { BorrowedFd::borrow_raw(*fd) }
}

fn merge_by_descriptor(ready_events: &mut Vec<ReadyEvent>) {
    ready_events.sort_unstable_by_key(|event| event.fd);
    ready_events.dedup_by(|next, previous| {
        let is_same_fd = next.fd == previous.fd;
        if is_same_fd {
            previous.directions |= next.directions;
        }
        is_same_fd
    });
}

/// Covers the kernel behaviour that `tests/event_loop.rs` cannot exercise on Linux.
#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn one_shot_events_are_made_level_triggered() {
        let mut poller = PortablePoller { mode: PollMode::Oneshot, ..PortablePoller::new().unwrap() };
        let (socket, _peer) = UnixStream::pair().unwrap();
        let fd = socket.as_raw_fd();
        let poll_events = |poller: &mut PortablePoller| {
            let mut ready_events = Vec::new();
            poller.wait(Some(Duration::ZERO), &mut ready_events).unwrap();
            ready_events
        };
        poller.update_interest(fd, Interest::empty(), Interest::WRITABLE).unwrap();
        for _ in 0..3 {
            assert_eq!(poll_events(&mut poller), [ReadyEvent::new(fd, false, true)]);
        }
        poller.update_interest(fd, Interest::WRITABLE, Interest::empty()).unwrap();
        assert_eq!(poll_events(&mut poller), []);
    }

    #[test]
    fn separate_read_and_write_events_are_merged() {
        let mut ready_events =
            vec![ReadyEvent::new(7, false, true), ReadyEvent::new(3, true, false), ReadyEvent::new(7, true, false)];
        merge_by_descriptor(&mut ready_events);
        assert_eq!(ready_events, [ReadyEvent::new(3, true, false), ReadyEvent::new(7, true, true)]);
    }
}
