//! Tests of the event loop's public API. Every test runs once per backend.

use std::cell::OnceCell;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ternkv::event_loop::{Backend, EventLoop, FileHandler, Interest};

/// The state shared by the handlers: the names of the callbacks that ran, in order.
type CallLog = Vec<&'static str>;
type Loop = EventLoop<CallLog>;

const NO_CALLS: [&str; 0] = [];
const NO_DELAY: Duration = Duration::ZERO;
const HOUR: Duration = Duration::from_secs(3600);

/// Declares a module for each function, with one test per backend.
macro_rules! on_every_backend {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::*;

            #[cfg(target_os = "linux")]
            #[test]
            fn epoll() {
                $test(&mut Loop::new(Backend::Epoll).unwrap());
            }

            #[test]
            fn polling() {
                $test(&mut Loop::new(Backend::Polling).unwrap());
            }

            #[test]
            fn select() {
                $test(&mut Loop::new(Backend::Select).unwrap());
            }
        }
    )*};
}

on_every_backend! {
    events_are_level_triggered,
    hangup_invokes_handler,
    barrier_runs_write_handler_first,
    handler_can_remove_and_replace_itself,
    handler_can_remove_other_events,
    handler_can_add_events,
    reused_descriptor_gets_no_stale_event,
    invalid_descriptor_is_rejected,
    handler_table_resizes,
    timers_run_in_order_and_never_early,
    timer_return_value_reschedules_or_removes_it,
    timer_can_cancel_itself_and_other_timers,
    short_sleep_is_not_rounded_to_a_millisecond,
    long_sleep_reaches_deadline_without_spinning,
    hooks_run_before_and_after_poll,
    before_sleep_hook_limits_poll_timeout,
    hook_can_replace_itself,
    stop_finishes_the_tick,
    stop_from_before_sleep_skips_poll,
    timer_can_run_nested_poll,
    file_handler_can_run_nested_poll,
}

/// A socket that is both readable and writable, with its peer.
struct ReadySocket(UnixStream, UnixStream);

impl ReadySocket {
    fn new() -> Self {
        let (socket, peer) = UnixStream::pair().unwrap();
        let ready_socket = Self(socket, peer);
        (&ready_socket.1).write_all(b"x").unwrap();
        ready_socket
    }

    fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Returns a file handler that logs `name` and then calls `action`.
fn build_handler(name: &'static str, action: impl Fn(&mut Loop, RawFd) + 'static) -> FileHandler<CallLog> {
    Rc::new(move |event_loop, log, fd| {
        log.push(name);
        action(event_loop, fd);
    })
}

fn build_logging_handler(name: &'static str) -> FileHandler<CallLog> {
    build_handler(name, |_, _| {})
}

/// Returns a timer handler or before-sleep hook that logs `name` and returns `result`.
fn build_callback(
    name: &'static str,
    result: Option<Duration>,
) -> impl FnMut(&mut Loop, &mut CallLog) -> Option<Duration> {
    move |_, log| {
        log.push(name);
        result
    }
}

fn run_tick(event_loop: &mut Loop) -> CallLog {
    let mut log = CallLog::new();
    event_loop.tick(&mut log).unwrap();
    log
}

fn poll_once(event_loop: &mut Loop) -> CallLog {
    let mut log = CallLog::new();
    event_loop.poll_files(&mut log, NO_DELAY).unwrap();
    log
}

fn run_until_stopped(event_loop: &mut Loop) -> CallLog {
    let mut log = CallLog::new();
    event_loop.run(&mut log).unwrap();
    log
}

fn stop_after(event_loop: &mut Loop, delay: Duration) {
    event_loop.add_timer(delay, |event_loop, _| {
        event_loop.stop();
        None
    });
}

fn events_are_level_triggered(event_loop: &mut Loop) {
    let (mut reader, mut writer) = io::pipe().unwrap();
    event_loop.on_readable(reader.as_raw_fd(), build_logging_handler("read")).unwrap();
    assert_eq!(poll_once(event_loop), NO_CALLS);
    writer.write_all(b"x").unwrap();
    assert_eq!([run_tick(event_loop), run_tick(event_loop)], [["read"]; 2]);
    reader.read_exact(&mut [0]).unwrap();
    assert_eq!(poll_once(event_loop), NO_CALLS);
}

fn hangup_invokes_handler(event_loop: &mut Loop) {
    let (reader, _) = io::pipe().unwrap();
    event_loop.on_readable(reader.as_raw_fd(), build_logging_handler("read")).unwrap();
    assert_eq!(run_tick(event_loop), ["read"]);
    event_loop.remove(reader.as_raw_fd(), Interest::all());

    let (mut socket, peer) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 4096]).is_ok() {}
    event_loop.on_writable(socket.as_raw_fd(), build_logging_handler("write")).unwrap();
    assert_eq!(poll_once(event_loop), NO_CALLS);
    drop(peer);
    assert_eq!(run_tick(event_loop), ["write"]);
}

fn barrier_runs_write_handler_first(event_loop: &mut Loop) {
    let socket = ReadySocket::new();
    let register_handlers = |event_loop: &mut Loop| {
        event_loop.on_writable(socket.fd(), build_logging_handler("write")).unwrap();
        event_loop.on_readable(socket.fd(), build_logging_handler("read")).unwrap();
    };
    register_handlers(event_loop);
    assert_eq!(run_tick(event_loop), ["read", "write"]);
    event_loop.set_barrier(socket.fd(), true);
    assert_eq!(run_tick(event_loop), ["write", "read"]);
    event_loop.set_barrier(socket.fd(), false);
    assert_eq!(run_tick(event_loop), ["read", "write"]);

    event_loop.set_barrier(socket.fd(), true);
    event_loop.remove(socket.fd(), Interest::all());
    register_handlers(event_loop);
    assert_eq!(run_tick(event_loop), ["read", "write"], "removing the last handler clears the barrier");
}

fn handler_can_remove_and_replace_itself(event_loop: &mut Loop) {
    let socket = ReadySocket::new();
    let second_handler = build_handler("second", |event_loop, fd| event_loop.remove(fd, Interest::READABLE));
    let first_handler =
        build_handler("first", move |event_loop, fd| event_loop.on_readable(fd, second_handler.clone()).unwrap());
    event_loop.on_readable(socket.fd(), first_handler).unwrap();
    assert_eq!([run_tick(event_loop), run_tick(event_loop)], [["first"], ["second"]]);
    assert_eq!(poll_once(event_loop), NO_CALLS);
    assert_eq!(event_loop.interest(socket.fd()), Interest::empty());
}

fn handler_can_remove_other_events(event_loop: &mut Loop) {
    let sockets = [ReadySocket::new(), ReadySocket::new()];
    let fds = sockets.each_ref().map(ReadySocket::fd);
    let timer = event_loop.add_timer(NO_DELAY, build_callback("timer", None));
    let remove_all_events = build_handler("read", move |event_loop, _| {
        fds.into_iter().for_each(|fd| event_loop.remove(fd, Interest::all()));
        event_loop.cancel_timer(timer);
    });
    for fd in fds {
        event_loop.on_readable(fd, remove_all_events.clone()).unwrap();
        event_loop.on_writable(fd, build_logging_handler("write")).unwrap();
    }
    assert_eq!(run_tick(event_loop), ["read"]);
}

fn handler_can_add_events(event_loop: &mut Loop) {
    let (socket, other_socket) = (ReadySocket::new(), ReadySocket::new());
    let other_fd = other_socket.fd();
    let add_events = build_handler("read", move |event_loop, fd| {
        event_loop.on_writable(fd, build_logging_handler("own write")).unwrap();
        event_loop.on_readable(other_fd, build_logging_handler("other read")).unwrap();
        event_loop.remove(fd, Interest::READABLE);
    });
    event_loop.on_readable(socket.fd(), add_events).unwrap();
    assert_eq!(run_tick(event_loop), ["read"]);
    let mut log = run_tick(event_loop);
    log.sort_unstable();
    assert_eq!(log, ["other read", "own write"]);
}

fn reused_descriptor_gets_no_stale_event(event_loop: &mut Loop) {
    let sockets = [ReadySocket::new(), ReadySocket::new()];
    let fds = sockets.each_ref().map(ReadySocket::fd);
    let (empty_reader, mut writer) = io::pipe().unwrap();
    let reuse_descriptors = build_handler("old", move |event_loop, _| {
        for fd in fds {
            event_loop.remove(fd, Interest::all());
            // SAFETY: `sockets` owns `fd` before and after the call; only the file that it refers to changes.
            assert_eq!(unsafe { libc::dup2(empty_reader.as_raw_fd(), fd) }, fd);
            event_loop.on_readable(fd, build_logging_handler("new")).unwrap();
        }
    });
    fds.into_iter().for_each(|fd| event_loop.on_readable(fd, reuse_descriptors.clone()).unwrap());
    assert_eq!(run_tick(event_loop), ["old"]);
    assert_eq!(poll_once(event_loop), NO_CALLS);
    writer.write_all(b"x").unwrap();
    assert_eq!(run_tick(event_loop), ["new", "new"]);
}

fn invalid_descriptor_is_rejected(event_loop: &mut Loop) {
    for fd in [-1, RawFd::MAX] {
        assert!(event_loop.on_readable(fd, build_logging_handler("read")).is_err());
        assert_eq!(event_loop.interest(fd), Interest::empty());
        event_loop.remove(fd, Interest::all());
    }
    assert_eq!(event_loop.capacity(), 0);
    assert_eq!(poll_once(event_loop), NO_CALLS);
}

fn handler_table_resizes(event_loop: &mut Loop) {
    let socket = ReadySocket::new();
    let min_capacity = socket.fd() as usize + 1;
    event_loop
        .on_readable(socket.fd(), build_handler("read", |event_loop, _| event_loop.resize(5000).unwrap()))
        .unwrap();
    event_loop.on_writable(socket.fd(), build_logging_handler("write")).unwrap();
    assert!(event_loop.resize(min_capacity - 1).unwrap_err().to_string().contains("is in use"));
    assert!(event_loop.resize(usize::MAX).is_err());
    event_loop.resize(min_capacity).unwrap();
    assert_eq!(event_loop.capacity(), min_capacity);
    assert_eq!(run_tick(event_loop), ["read", "write"]);
    assert_eq!(event_loop.capacity(), 5000);
    event_loop.remove(socket.fd(), Interest::all());
    event_loop.resize(0).unwrap();
    assert_eq!(event_loop.capacity(), 0);
}

fn timers_run_in_order_and_never_early(event_loop: &mut Loop) {
    // Timers must not fire early even though this descriptor prevents the loop from sleeping.
    let socket = ReadySocket::new();
    event_loop.on_readable(socket.fd(), Rc::new(|_, _, _| {})).unwrap();
    event_loop.add_timer(Duration::MAX, build_callback("never", None));
    for (name, micros) in [("a", 0), ("b", 200), ("c", 1500), ("d", 1500)] {
        let (start, delay) = (Instant::now(), Duration::from_micros(micros));
        event_loop.add_timer(delay, move |_, log| {
            assert!(start.elapsed() >= delay);
            log.push(name);
            None
        });
    }
    stop_after(event_loop, Duration::from_millis(2));
    assert_eq!(run_until_stopped(event_loop), ["a", "b", "c", "d"]);
}

fn timer_return_value_reschedules_or_removes_it(event_loop: &mut Loop) {
    let mut delays = [NO_DELAY, Duration::from_micros(700)].into_iter();
    let mut deadline = Instant::now();
    event_loop.add_timer(HOUR, build_callback("far", None));
    let timer = event_loop.add_timer(NO_DELAY, move |_, log| {
        assert!(Instant::now() >= deadline);
        log.push("timer");
        delays.next().inspect(|&delay| deadline = Instant::now() + delay)
    });
    assert_eq!(
        [run_tick(event_loop), run_tick(event_loop), run_tick(event_loop)],
        [["timer"]; 3],
        "one sleep and one run per tick"
    );
    assert!(!event_loop.cancel_timer(timer));
}

fn timer_can_cancel_itself_and_other_timers(event_loop: &mut Loop) {
    let ids = Rc::new(OnceCell::<[_; 2]>::new());
    let shared_ids = Rc::clone(&ids);
    let cancelling_timer = event_loop.add_timer(NO_DELAY, move |event_loop, _| {
        assert_eq!(shared_ids.get().unwrap().map(|id| event_loop.cancel_timer(id)), [true; 2]);
        event_loop.add_timer(Duration::from_micros(100), build_callback("added", None));
        Some(NO_DELAY)
    });
    ids.set([cancelling_timer, event_loop.add_timer(NO_DELAY, build_callback("cancelled", None))]).unwrap();
    assert_eq!(run_tick(event_loop), NO_CALLS);
    assert_eq!(run_tick(event_loop), ["added"]);
}

/// On a loaded machine any attempt may be late, but a sleep rounded up to 1 ms can never finish in less than 1 ms.
fn short_sleep_is_not_rounded_to_a_millisecond(event_loop: &mut Loop) {
    assert!((0..10_000).any(|_| {
        let start = Instant::now();
        event_loop.add_timer(Duration::from_micros(200), build_callback("timer", None));
        assert_eq!(run_tick(event_loop), ["timer"]);
        start.elapsed() < Duration::from_millis(1)
    }));
}

fn long_sleep_reaches_deadline_without_spinning(event_loop: &mut Loop) {
    let (start, delay) = (Instant::now(), Duration::from_millis(250));
    event_loop.set_before_sleep(build_callback("sleep", None));
    stop_after(event_loop, delay);
    assert!(run_until_stopped(event_loop).len() <= 2);
    assert!(start.elapsed() >= delay);
}

fn hooks_run_before_and_after_poll(event_loop: &mut Loop) {
    let socket = ReadySocket::new();
    event_loop.add_timer(NO_DELAY, build_callback("timer", None));
    event_loop.on_readable(socket.fd(), build_logging_handler("read")).unwrap();
    event_loop.set_after_sleep(|_, log| log.push("after"));
    event_loop.set_before_sleep(build_callback("before", None));
    assert_eq!(run_tick(event_loop), ["before", "after", "read", "timer"]);
    assert_eq!(run_tick(event_loop), ["before", "after", "read"]);
}

fn before_sleep_hook_limits_poll_timeout(event_loop: &mut Loop) {
    event_loop.add_timer(HOUR, build_callback("far", None));
    for max_sleep in [NO_DELAY, Duration::from_micros(1500)] {
        let start = Instant::now();
        event_loop.set_before_sleep(build_callback("before", Some(max_sleep)));
        assert_eq!(run_tick(event_loop), ["before"]);
        assert!(start.elapsed() >= max_sleep);
    }
    event_loop.set_before_sleep(|event_loop, _| {
        event_loop.add_timer(Duration::from_micros(100), build_callback("near", None));
        Some(Duration::MAX)
    });
    assert_eq!(run_tick(event_loop), ["near"]);
}

fn hook_can_replace_itself(event_loop: &mut Loop) {
    event_loop.set_before_sleep(|event_loop, _| {
        event_loop.set_before_sleep(build_callback("new before", Some(NO_DELAY)));
        Some(NO_DELAY)
    });
    event_loop.set_after_sleep(|event_loop, _| event_loop.set_after_sleep(|_, log| log.push("new after")));
    assert_eq!(run_tick(event_loop), NO_CALLS);
    assert_eq!(run_tick(event_loop), ["new before", "new after"]);
}

fn stop_finishes_the_tick(event_loop: &mut Loop) {
    let socket = ReadySocket::new();
    event_loop.on_readable(socket.fd(), build_handler("read", |event_loop, _| event_loop.stop())).unwrap();
    event_loop.on_writable(socket.fd(), build_logging_handler("write")).unwrap();
    event_loop.add_timer(NO_DELAY, build_callback("timer", None));
    assert_eq!(run_until_stopped(event_loop), ["read", "write", "timer"]);
    assert_eq!(run_until_stopped(event_loop), ["read", "write"], "a stopped loop runs again");
}

fn stop_from_before_sleep_skips_poll(event_loop: &mut Loop) {
    event_loop.add_timer(NO_DELAY, build_callback("timer", None));
    event_loop.set_before_sleep(|event_loop, _| {
        event_loop.stop();
        None
    });
    event_loop.set_after_sleep(|_, log| log.push("after"));
    assert_eq!(run_until_stopped(event_loop), ["after"]);
}

fn timer_can_run_nested_poll(event_loop: &mut Loop) {
    let socket = ReadySocket::new();
    event_loop.on_readable(socket.fd(), build_logging_handler("read")).unwrap();
    event_loop.set_after_sleep(|_, log| log.push("after"));
    event_loop.add_timer(NO_DELAY, |event_loop, log| {
        log.push("begin");
        event_loop.poll_files(log, HOUR).unwrap();
        log.push("end");
        None
    });
    event_loop.add_timer(NO_DELAY, build_callback("next timer", None));
    assert_eq!(run_tick(event_loop), ["after", "read", "begin", "read", "end", "next timer"]);
}

fn file_handler_can_run_nested_poll(event_loop: &mut Loop) {
    let sockets = [ReadySocket::new(), ReadySocket::new(), ReadySocket::new()];
    for socket in &sockets {
        let stream = socket.0.try_clone().unwrap();
        stream.set_nonblocking(true).unwrap();
        let read_then_poll: FileHandler<CallLog> = Rc::new(move |event_loop, log, _| {
            (&stream).read_exact(&mut [0]).expect("an event handled by a nested poll is not handled again");
            log.push("read");
            if log.len() == 1 {
                event_loop.poll_files(log, NO_DELAY).unwrap();
                log.push("end");
            }
        });
        event_loop.on_readable(socket.fd(), read_then_poll).unwrap();
    }
    assert_eq!(run_tick(event_loop), ["read", "read", "read", "end"]);
}

#[test]
fn only_select_rejects_descriptor_above_fd_setsize() {
    let socket = ReadySocket::new();
    let high_fd = duplicate_above_fd_setsize(socket.fd());
    for &backend in Backend::available() {
        let event_loop = &mut Loop::new(backend).unwrap();
        let registration = event_loop.on_readable(high_fd.as_raw_fd(), build_logging_handler("read"));
        if backend == Backend::Select {
            assert!(registration.unwrap_err().to_string().contains("must be below FD_SETSIZE"));
            assert_eq!(poll_once(event_loop), NO_CALLS);
        } else {
            registration.unwrap();
            assert_eq!(run_tick(event_loop), ["read"]);
        }
    }
}

fn duplicate_above_fd_setsize(fd: RawFd) -> OwnedFd {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` outlives the calls, and the duplicate is a new descriptor that nothing else owns.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = limit.rlim_cur.max(libc::FD_SETSIZE as libc::rlim_t + 1);
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        let high_fd = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, libc::FD_SETSIZE as libc::c_int);
        assert!(high_fd >= 0, "the hard limit on open files must exceed FD_SETSIZE");
        OwnedFd::from_raw_fd(high_fd)
    }
}

#[test]
fn backends_are_found_by_name() {
    for &backend in Backend::available() {
        assert_eq!(Backend::from_name(&backend.name().to_uppercase()), Some(backend));
    }
    assert_eq!(Backend::from_name("carrier pigeon"), None);
    #[cfg(target_os = "linux")]
    assert_eq!(Backend::default(), Backend::Epoll);
}
