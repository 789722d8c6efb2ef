//! Runs one test against each threading mode or event back end. A failure prints the flags of the failing server.

use super::Server;

const BACKENDS: &[&str] =
    if cfg!(target_os = "linux") { &["epoll", "polling", "select"] } else { &["polling", "select"] };

/// Runs `test` on a new single-threaded server, and on one with two IO threads.
pub fn for_each_thread_mode(flags: &str, mut test: impl FnMut(&mut Server)) {
    for thread_count in [1, 3] {
        test(&mut Server::start(&format!("--io-threads {thread_count} {flags}")));
    }
}

/// Like [`for_each_thread_mode`], with every event back end: for tests of how sockets are read, written and closed.
pub fn for_each_backend(flags: &str, mut test: impl FnMut(&mut Server)) {
    for backend in BACKENDS {
        for_each_thread_mode(&format!("--event-backend {backend} {flags}"), &mut test);
    }
}
