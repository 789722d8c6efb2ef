//! Wakes a thread that is blocked in its event loop, with a system call only if the thread is sleeping.
//!
//! Any number of producers enqueue work and then call [`Notifier::notify`]. The single consumer registers
//! [`Notifier::fd`] for reading, and in each tick:
//!
//! 1. calls [`Notifier::prepare_to_sleep`];
//! 2. checks its queues again, and does not sleep if there is work;
//! 3. polls;
//! 4. calls [`Notifier::mark_awake`], and [`Notifier::drain`] if the descriptor is readable.
//!
//! Work enqueued before step 1 is found in step 2, and work enqueued later makes the descriptor readable. An unreadable
//! descriptor therefore does not imply empty queues: a busy consumer is not signalled, and finds its work in step 2.

mod channel;
#[cfg(test)]
mod loom_tests;
mod sleep_flag;
#[cfg(test)]
mod tests;
mod wake_fd;

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{self, AtomicU64, Ordering};

use crossbeam::utils::CachePadded;

pub use channel::{Receiver, Sender, channel};
use sleep_flag::SleepFlag;
use wake_fd::WakeFd;

/// Wakes one consumer thread on behalf of many producers. Share it in an `Arc`.
pub struct Notifier {
    /// The consumer writes this twice per tick, so it has its own cache line.
    sleep_flag: CachePadded<SleepFlag>,
    wake_fd: WakeFd,
    wakeup_count: AtomicU64,
}

impl Notifier {
    /// Creates a notifier backed by an eventfd on Linux, and by a pipe elsewhere.
    pub fn new() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        return WakeFd::with_eventfd().map(Self::with_wake_fd);
        #[cfg(not(target_os = "linux"))]
        Self::with_pipe()
    }

    /// Creates a notifier backed by a pipe on any platform.
    #[cfg(any(test, not(target_os = "linux")))]
    pub fn with_pipe() -> io::Result<Self> {
        WakeFd::with_pipe().map(Self::with_wake_fd)
    }

    fn with_wake_fd(wake_fd: WakeFd) -> Self {
        Self { sleep_flag: CachePadded::new(SleepFlag::new()), wake_fd, wakeup_count: AtomicU64::new(0) }
    }

    /// Returns the descriptor that the consumer registers for reading.
    pub fn fd(&self) -> RawFd {
        self.wake_fd.fd()
    }

    /// Wakes the consumer if its sleep flag is set and no other producer has woken it. Call this after enqueuing work.
    #[inline]
    pub fn notify(&self) {
        if self.sleep_flag.claim_wakeup() {
            self.wakeup_count.fetch_add(1, Ordering::Relaxed);
            self.wake_fd.wake();
        }
    }

    /// Sets the sleep flag. The consumer must check its queues again after this call.
    #[inline]
    pub fn prepare_to_sleep(&self) {
        self.sleep_flag.set_sleeping();
    }

    /// Clears the sleep flag, after the consumer has woken or has found work.
    #[inline]
    pub fn mark_awake(&self) {
        self.sleep_flag.clear_sleeping();
    }

    /// Reads all pending wakeups from the descriptor. Call this from its read handler; it never blocks.
    pub fn drain(&self) {
        self.wake_fd.drain();
    }

    /// Returns the number of system calls that [`notify`](Self::notify) has made.
    pub fn wakeup_count(&self) -> u64 {
        self.wakeup_count.load(Ordering::Relaxed)
    }
}
