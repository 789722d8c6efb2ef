//! The Linux epoll backend. Calling epoll directly costs one system call per tick; `polling` makes up to five.
//!
//! `epoll_wait` has millisecond resolution, so timed waits use `epoll_pwait2` (Linux 5.11). Where that is unavailable,
//! `ppoll` waits for the sub-millisecond remainder; only a tick without events makes this extra call.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;
use std::{io, ptr};

use libc::{EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT, c_int, c_long, epoll_event};

use super::{Interest, MAX_EVENTS, Poller, ReadyEvent, check_syscall};

const EVENT_CAPACITY: c_int = MAX_EVENTS.get() as c_int;

pub struct Epoll {
    epoll: OwnedFd,
    events: Box<[epoll_event; EVENT_CAPACITY as usize]>,
    has_pwait2: bool,
}

impl Epoll {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer, and on success returns a new descriptor that nothing else owns.
        let epoll = unsafe { OwnedFd::from_raw_fd(check_syscall(libc::epoll_create1(libc::EPOLL_CLOEXEC))?) };
        let mut poller = Self { epoll, events: Box::new([epoll_event { events: 0, u64: 0 }; _]), has_pwait2: false };
        // An old kernel returns ENOSYS, but a container's seccomp filter may return any error.
        poller.has_pwait2 = poller.wait_with_pwait2(Duration::ZERO).is_ok();
        Ok(poller)
    }

    fn wait_with_timeout_ms(&mut self, timeout_ms: c_int) -> io::Result<c_int> {
        // SAFETY: the kernel writes at most `EVENT_CAPACITY` events, which is the length of the buffer.
        check_syscall(unsafe {
            libc::epoll_wait(self.epoll.as_raw_fd(), self.events.as_mut_ptr(), EVENT_CAPACITY, timeout_ms)
        })
    }

    /// Uses a raw system call, because glibc has a wrapper only since 2.35.
    fn wait_with_pwait2(&mut self, timeout: Duration) -> io::Result<c_int> {
        // The kernel's own timespec has 64-bit fields on every architecture.
        let timespec = [timeout.as_secs() as i64, i64::from(timeout.subsec_nanos())];
        let (epoll, events) = (c_long::from(self.epoll.as_raw_fd()), self.events.as_mut_ptr());
        let null_signal_mask = ptr::null::<libc::sigset_t>();
        // SAFETY: the kernel writes at most `EVENT_CAPACITY` events, which is the length of the buffer, and only reads
        // `timespec`, which outlives the call.
        let event_count = unsafe {
            libc::syscall(
                libc::SYS_epoll_pwait2,
                epoll,
                events,
                c_long::from(EVENT_CAPACITY),
                timespec.as_ptr(),
                null_signal_mask,
                0usize,
            )
        };
        check_syscall(event_count as c_int)
    }

    fn wait_with_ppoll_fallback(&mut self, timeout: Duration) -> io::Result<c_int> {
        let event_count = self.wait_with_timeout_ms(timeout.as_millis() as c_int)?;
        let remainder_ns = timeout.subsec_nanos() % 1_000_000;
        if event_count > 0 || remainder_ns == 0 {
            return Ok(event_count);
        }
        // An epoll descriptor is itself readable while it has events.
        let mut poll_fd = libc::pollfd { fd: self.epoll.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        let remainder_timeout = libc::timespec { tv_sec: 0, tv_nsec: remainder_ns as _ };
        // SAFETY: the entry count of 1 matches `poll_fd`, and `poll_fd` and `remainder_timeout` outlive the call.
        let has_events = check_syscall(unsafe { libc::ppoll(&mut poll_fd, 1, &remainder_timeout, ptr::null()) })? > 0;
        if has_events { self.wait_with_timeout_ms(0) } else { Ok(0) }
    }
}

impl Poller for Epoll {
    fn update_interest(&mut self, fd: RawFd, old_interest: Interest, new_interest: Interest) -> io::Result<()> {
        let operation = match (old_interest.is_empty(), new_interest.is_empty()) {
            (true, _) => libc::EPOLL_CTL_ADD,
            (_, true) => libc::EPOLL_CTL_DEL,
            _ => libc::EPOLL_CTL_MOD,
        };
        let read_flag = if new_interest.contains(Interest::READABLE) { EPOLLIN } else { 0 };
        let write_flag = if new_interest.contains(Interest::WRITABLE) { EPOLLOUT } else { 0 };
        let mut event = epoll_event { events: (read_flag | write_flag) as u32, u64: fd as u64 };
        // SAFETY: `event` outlives the call, and the kernel validates both descriptors.
        check_syscall(unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, fd, &mut event) }).map(drop)
    }

    fn wait(&mut self, timeout: Option<Duration>, ready_events: &mut Vec<ReadyEvent>) -> io::Result<()> {
        let event_count = match timeout {
            None => self.wait_with_timeout_ms(-1),
            Some(Duration::ZERO) => self.wait_with_timeout_ms(0),
            Some(timeout) if self.has_pwait2 => self.wait_with_pwait2(timeout),
            Some(timeout) => self.wait_with_ppoll_fallback(timeout),
        }?;
        ready_events.extend(self.events[..event_count as usize].iter().map(|event| {
            let has_flags = |flags: c_int| event.events & (flags | EPOLLERR | EPOLLHUP) as u32 != 0;
            ReadyEvent::new(event.u64 as RawFd, has_flags(EPOLLIN), has_flags(EPOLLOUT))
        }));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::Instant;

    use super::*;

    fn create_epoll_without_pwait2() -> Epoll {
        Epoll { has_pwait2: false, ..Epoll::new().unwrap() }
    }

    #[test]
    fn fallback_waits_for_sub_millisecond_remainder() {
        for timeout in [300, 1000, 1700].map(Duration::from_micros) {
            let (mut epoll, mut ready_events) = (create_epoll_without_pwait2(), Vec::new());
            let start = Instant::now();
            epoll.wait(Some(timeout), &mut ready_events).unwrap();
            assert!(start.elapsed() >= timeout);
            assert_eq!(ready_events, []);
        }
    }

    #[test]
    fn fallback_reports_events() {
        let (mut epoll, mut ready_events) = (create_epoll_without_pwait2(), Vec::new());
        let (reader, mut writer) = io::pipe().unwrap();
        epoll.update_interest(reader.as_raw_fd(), Interest::empty(), Interest::READABLE).unwrap();
        writer.write_all(b"x").unwrap();
        epoll.wait(Some(Duration::from_micros(300)), &mut ready_events).unwrap();
        assert_eq!(ready_events, [ReadyEvent::new(reader.as_raw_fd(), true, false)]);
    }
}
