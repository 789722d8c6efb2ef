//! A single-threaded event loop with file events and timers.
//!
//! The loop owns no application state. Every handler receives `&mut EventLoop<S>` and `&mut S`, so it needs no lock or
//! `RefCell`, and may add or remove any event, including its own. `examples/echo.rs` is a complete example.
//!
//! One [tick](EventLoop::tick) (loop iteration) has these steps:
//!
//! 1. The before-sleep hook runs. It runs first so that the timers it adds affect the poll timeout.
//! 2. The loop polls until a descriptor is ready or the earliest timer expires.
//! 3. The after-sleep hook runs.
//! 4. The handlers of ready descriptors run: read before write, so that a reply can be sent in the tick that read its
//!    request, unless a [barrier](EventLoop::set_barrier) reverses the order.
//! 5. Expired timers run, earliest first.
//!
//! Events are level-triggered on every [`Backend`]: a handler runs in each tick while its descriptor is ready. A
//! handler may therefore do a bounded amount of work and return, and the loop may discard a possibly stale event,
//! because a valid one is reported again. Descriptors should be non-blocking.

mod backend;
mod files;
mod timers;

use std::io;
use std::mem;
use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub use backend::Backend;
pub(crate) use backend::check_syscall;
use backend::{Poller, ReadyEvent};
use files::FileTable;
pub use timers::TimerId;
use timers::TimerQueue;

bitflags::bitflags! {
    /// The readiness events that a descriptor is registered for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Interest: u8 {
        /// A read or an accept would not block.
        const READABLE = 1;
        /// A write would not block.
        const WRITABLE = 2;
    }
}

/// Called with a descriptor that is ready. One handler can serve any number of descriptors.
pub type FileHandler<S> = Rc<dyn Fn(&mut EventLoop<S>, &mut S, RawFd)>;

type TimerHandler<S> = Box<dyn FnMut(&mut EventLoop<S>, &mut S) -> Option<Duration>>;
type BeforeSleepHook<S> = Box<dyn FnMut(&mut EventLoop<S>, &mut S) -> Option<Duration>>;
type AfterSleepHook<S> = Box<dyn FnMut(&mut EventLoop<S>, &mut S)>;

/// An event loop whose handlers share a state of type `S`.
pub struct EventLoop<S> {
    backend: Backend,
    poller: Box<dyn Poller>,
    files: FileTable<FileHandler<S>>,
    timers: TimerQueue<TimerHandler<S>>,
    /// The events returned by the latest poll.
    ready_events: Vec<ReadyEvent>,
    /// The sequence number of the latest poll. It may wrap: a false match only delays an event until the next poll.
    poll_number: u32,
    before_sleep: Option<BeforeSleepHook<S>>,
    after_sleep: Option<AfterSleepHook<S>>,
    busy_poll_deadline: Option<Instant>,
    stop_requested: bool,
}

impl<S> EventLoop<S> {
    /// Creates a loop with no events.
    pub fn new(backend: Backend) -> io::Result<Self> {
        Ok(Self {
            backend,
            poller: backend.create_poller()?,
            files: FileTable::new(),
            timers: TimerQueue::new(),
            ready_events: Vec::with_capacity(backend::MAX_EVENTS.get()),
            poll_number: 0,
            before_sleep: None,
            after_sleep: None,
            busy_poll_deadline: None,
            stop_requested: false,
        })
    }

    /// Returns the backend that this loop polls with.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Calls `handler` whenever `fd` is readable or has an error or hangup. Replaces any existing read handler.
    ///
    /// `fd` must stay open until it is [removed](Self::remove). If this call fails, the registration is unchanged.
    pub fn on_readable(&mut self, fd: RawFd, handler: FileHandler<S>) -> io::Result<()> {
        self.register_handler(fd, Interest::READABLE, handler)
    }

    /// Like [`on_readable`](Self::on_readable), but calls `handler` whenever `fd` is writable.
    pub fn on_writable(&mut self, fd: RawFd, handler: FileHandler<S>) -> io::Result<()> {
        self.register_handler(fd, Interest::WRITABLE, handler)
    }

    fn register_handler(&mut self, fd: RawFd, direction: Interest, handler: FileHandler<S>) -> io::Result<()> {
        let index = usize::try_from(fd).map_err(|_| io::Error::from_raw_os_error(libc::EBADF))?;
        let old_interest = self.interest(fd);
        // Update the backend first, so that the table never grows for an invalid descriptor.
        if !old_interest.contains(direction) {
            self.poller.update_interest(fd, old_interest, old_interest | direction)?;
        }
        self.files.insert(index, direction, handler, self.poll_number);
        Ok(())
    }

    /// If `barrier` is true, the write handler of `fd` runs before its read handler. Output of the read handler is then
    /// not written until the before-sleep hook has run, which may have to fsync first.
    ///
    /// The barrier applies only to a registered descriptor, and is cleared when its last handler is removed.
    pub fn set_barrier(&mut self, fd: RawFd, barrier: bool) {
        self.files.set_barrier(fd, barrier);
    }

    /// Removes the handlers of `fd` for `interest`, effective immediately. Call this before closing `fd`.
    pub fn remove(&mut self, fd: RawFd, interest: Interest) {
        let old_interest = self.interest(fd);
        if old_interest.intersects(interest) {
            // This fails only if `fd` is already closed, in which case the kernel has already unregistered it.
            let _ = self.poller.update_interest(fd, old_interest, old_interest - interest);
            self.files.remove(fd, interest);
        }
    }

    /// Returns the directions for which `fd` has a handler.
    pub fn interest(&self, fd: RawFd) -> Interest {
        self.files.get_interest(fd)
    }

    /// Returns the capacity of the handler table, which is indexed by descriptor.
    pub fn capacity(&self) -> usize {
        self.files.capacity()
    }

    /// Sets the capacity of the handler table to exactly `capacity` descriptors. The table grows on demand, so this
    /// only preallocates or releases memory. Fails if a registered descriptor is not below `capacity`.
    pub fn resize(&mut self, capacity: usize) -> io::Result<()> {
        self.files.resize(capacity)
    }

    /// Calls `handler` after `delay` has elapsed on the monotonic clock, never earlier.
    ///
    /// If `handler` returns `Some(delay)`, it runs again in a later tick, `delay` after it returned.
    pub fn add_timer(
        &mut self,
        delay: Duration,
        handler: impl FnMut(&mut EventLoop<S>, &mut S) -> Option<Duration> + 'static,
    ) -> TimerId {
        self.timers.add_timer(compute_deadline(delay), Box::new(handler))
    }

    /// Cancels timer `id`, also from within its own handler. Returns false if the timer no longer exists.
    pub fn cancel_timer(&mut self, id: TimerId) -> bool {
        self.timers.cancel_timer(id)
    }

    /// Sets the hook that runs at the start of each tick. It may return a maximum sleep duration; zero polls without
    /// blocking.
    pub fn set_before_sleep(&mut self, hook: impl FnMut(&mut EventLoop<S>, &mut S) -> Option<Duration> + 'static) {
        self.before_sleep = Some(Box::new(hook));
    }

    /// Makes ticks poll repeatedly until `deadline` instead of sleeping, which avoids the latency of a wakeup. Timers
    /// can be delayed until then.
    pub fn set_busy_poll_deadline(&mut self, deadline: Option<Instant>) {
        self.busy_poll_deadline = deadline;
    }

    /// Sets the hook that runs after each sleep, before any handler.
    pub fn set_after_sleep(&mut self, hook: impl FnMut(&mut EventLoop<S>, &mut S) + 'static) {
        self.after_sleep = Some(Box::new(hook));
    }

    /// Makes [`run`](Self::run) return at the end of this tick. If the before-sleep hook calls this, the tick does not
    /// poll or run handlers; only the after-sleep hook runs, so the hook calls stay paired.
    pub fn stop(&mut self) {
        self.stop_requested = true;
    }

    /// Runs ticks until [`stop`](Self::stop) is called or polling fails. A stopped loop can be run again.
    pub fn run(&mut self, state: &mut S) -> io::Result<()> {
        while !mem::take(&mut self.stop_requested) {
            self.run_iteration(state)?;
        }
        Ok(())
    }

    /// Runs one iteration. Without a timer or a maximum sleep duration from the hook, it blocks until a descriptor is
    /// ready. It may return without running a handler: after a signal, or shortly before a long timer expires.
    pub fn tick(&mut self, state: &mut S) -> io::Result<()> {
        let result = self.run_iteration(state);
        self.stop_requested = false;
        result
    }

    /// Waits up to `timeout` for file events and runs their handlers, but no hooks or timers.
    ///
    /// A handler, timer or hook may call this to serve clients during a long operation. A file handler that does so is
    /// re-entered if its descriptor is still ready.
    pub fn poll_files(&mut self, state: &mut S, timeout: Duration) -> io::Result<()> {
        self.poll_events(Some(timeout))?;
        self.run_file_handlers(state);
        Ok(())
    }

    fn run_iteration(&mut self, state: &mut S) -> io::Result<()> {
        let max_sleep = self.run_before_sleep(state);
        if self.stop_requested {
            self.run_after_sleep(state);
            return Ok(());
        }
        let poll_result = self.wait_for_events(max_sleep);
        self.run_after_sleep(state);
        poll_result?;
        self.run_file_handlers(state);
        self.run_timers(state);
        Ok(())
    }

    /// The hook is taken out of its field while it runs, and is restored unless it installed a replacement.
    fn run_before_sleep(&mut self, state: &mut S) -> Option<Duration> {
        let mut hook = self.before_sleep.take()?;
        let max_sleep = hook(self, state);
        self.before_sleep.get_or_insert(hook);
        max_sleep
    }

    fn run_after_sleep(&mut self, state: &mut S) {
        if let Some(mut hook) = self.after_sleep.take() {
            hook(self, state);
            self.after_sleep.get_or_insert(hook);
        }
    }

    fn wait_for_events(&mut self, max_sleep: Option<Duration>) -> io::Result<()> {
        while max_sleep != Some(Duration::ZERO) && self.busy_poll_deadline.is_some_and(|it| Instant::now() < it) {
            self.poll_events(Some(Duration::ZERO))?;
            if !self.ready_events.is_empty() {
                return Ok(());
            }
        }
        self.poll_events(self.compute_poll_timeout(max_sleep))
    }

    fn compute_poll_timeout(&self, max_sleep: Option<Duration>) -> Option<Duration> {
        match self.timers.next_deadline() {
            Some(deadline) if max_sleep != Some(Duration::ZERO) => {
                let time_to_deadline = subtract_timer_slack(deadline.saturating_duration_since(Instant::now()));
                Some(max_sleep.map_or(time_to_deadline, |max_sleep| max_sleep.min(time_to_deadline)))
            }
            _ => max_sleep,
        }
    }

    fn poll_events(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.ready_events.clear();
        self.poll_number = self.poll_number.wrapping_add(1);
        let timeout = timeout.map(|timeout| timeout.min(backend::MAX_TIMEOUT));
        match self.poller.wait(timeout, &mut self.ready_events) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            result => result,
        }
    }

    fn run_file_handlers(&mut self, state: &mut S) {
        let poll_number = self.poll_number;
        for index in 0..self.ready_events.len() {
            let ReadyEvent { fd, directions } = self.ready_events[index];
            for direction in self.files.get_handler_order(fd) {
                // Look up the handler only now, because the previous handler may have changed any registration.
                if directions.contains(direction)
                    && let Some(handler) = self.files.get_handler(fd, direction, poll_number).cloned()
                {
                    handler(self, state, fd);
                    if self.poll_number != poll_number {
                        // The handler made a nested poll, which has already handled the remaining events of this one.
                        return;
                    }
                }
            }
        }
        self.ready_events.clear();
    }

    fn run_timers(&mut self, state: &mut S) {
        if self.timers.next_deadline().is_none() {
            return;
        }
        // Timers scheduled by these handlers expire at `now` or later, so timers cannot starve file events.
        let now = Instant::now();
        while let Some((id, mut handler)) = self.timers.pop_expired(now) {
            match handler(self, state) {
                Some(delay) => self.timers.reschedule_timer(id, compute_deadline(delay), handler),
                None => _ = self.timers.cancel_timer(id),
            }
        }
    }
}

/// Linux timer slack lets a poll exceed its timeout by 0.1% (0.5% in a niced process), so a long `sleep` is shortened
/// and the next tick sleeps the remainder. For a short `sleep` the error does not justify a second wakeup.
fn subtract_timer_slack(sleep: Duration) -> Duration {
    const LONG_SLEEP_THRESHOLD: Duration = Duration::from_millis(200);
    if sleep > LONG_SLEEP_THRESHOLD { sleep - sleep / 128 } else { sleep }
}

fn compute_deadline(delay: Duration) -> Instant {
    /// 100 years: effectively infinite, but too short to overflow an `Instant`.
    const MAX_DELAY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
    Instant::now() + delay.min(MAX_DELAY)
}
