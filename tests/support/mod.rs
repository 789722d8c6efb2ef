//! Shared harness of the integration tests: real server processes and a blocking RESP client.
//!
//! ```text
//! for_each_thread_mode("--timeout 5", |server| {
//!     let mut client = server.connect();
//!     assert_eq!(client.call("SET greeting 'good day'"), "+OK");
//!     assert_eq!(client.call("MGET greeting other"), "['good day', nil]");
//! });
//! ```
//!
//! Every helper panics on failure, so that tests need no error handling. Tests poll for a condition instead of sleeping
//! for a fixed time, and fail only after [`TEST_TIMEOUT`]: they must pass on a heavily overloaded machine.

// Each test binary compiles its own copy of this module and uses only part of it.
#![allow(dead_code, unused_imports)]

mod client;
pub mod cluster;
mod configurations;
mod dataset;
mod launcher;
#[cfg(target_os = "linux")]
pub mod procfs;
mod replicas;
mod server;
pub mod slot_migration;
mod value;

use std::thread;
use std::time::{Duration, Instant};

pub use client::{Client, encode_args, encode_command};
pub use configurations::{for_each_backend, for_each_thread_mode};
pub use dataset::Dataset;
pub use launcher::{Launcher, find_free_port, get_ternkv_binary};
pub use server::{Server, send_signal};
pub use value::Value;

/// The timeout of every wait in a test.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `poll_value` until it returns `Some`. `description` completes the message "timed out waiting until ...".
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll_value: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        if let Some(value) = poll_value() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Polls `condition` until it returns true.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}

/// Splits a command or a list of flags into words, using shell quoting rules.
#[track_caller]
pub fn split_words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap_or_else(|| panic!("unbalanced quotes in {line:?}"))
}
