//! The engine's interface to the operating system. The main thread implements it, and tests use a fake.

use std::os::fd::RawFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;

use super::{Engine, InfoBuilder, ReplyBatch, Result, SubsystemDispatcher, Task};
use crate::config::{Config, ConfigApplyError, Setting, ShutdownOptions};
use crate::event_loop::Interest;
use crate::net::PeerSession;
use crate::notifier::Notifier;

/// Everything that a command may need from outside the engine. A function that needs only one of the supertraits takes
/// that trait instead.
pub trait Host:
    HostClock + HostSettings + HostPeers + HostDiagnostics + HostEventLoop + HostJobs + HostProcess + HostSubsystems
{
}

impl<
    T: HostClock + HostSettings + HostPeers + HostDiagnostics + HostEventLoop + HostJobs + HostProcess + HostSubsystems,
> Host for T
{
}

/// The system clocks. Reading them has no effect on the server. The monotonic clock never decreases, but the wall clock
/// can step in either direction.
pub trait HostClock {
    /// Returns the microseconds since the Unix epoch.
    fn now_unix_us(&mut self) -> i64;

    /// Returns the monotonic time in microseconds. The clock starts at the Unix time of process startup.
    fn monotonic_us(&mut self) -> i64;

    /// Returns true if the coarse (low-resolution) clock has advanced since the last [`Self::monotonic_us`] call, which
    /// is much more expensive.
    fn has_coarse_clock_advanced(&mut self) -> bool;

    /// Returns the maximum time in microseconds until [`Self::has_coarse_clock_advanced`] becomes true.
    fn coarse_clock_resolution_us(&self) -> u64;

    /// Blocks the main thread for `duration`.
    fn sleep(&mut self, duration: Duration);
}

/// The result of a write to a settings file, which is set when the write has finished.
pub type SettingsWrite = Arc<OnceLock<std::result::Result<(), String>>>;

/// The settings that concern the host, and the files that store settings. Files are written in the background, in call
/// order, and before the process exits. A `String` error is a message for the client or the log.
pub trait HostSettings {
    /// Applies the change from `old_config` to `new_config`. `assigned_settings` lists the settings that were set, even
    /// to their previous value. On an error, nothing is changed.
    fn apply_config(
        &mut self,
        old_config: &Config,
        new_config: &Config,
        assigned_settings: &[&Setting],
    ) -> std::result::Result<(), ConfigApplyError>;

    /// Reads the configuration file or ACL file at `path`. Blocks until all earlier writes have finished.
    fn read_settings_file(&mut self, path: &Path) -> std::result::Result<Vec<u8>, String>;

    /// Atomically replaces the configuration file or ACL file at `path` with `contents`, and syncs it to disk.
    fn replace_settings_file(&mut self, path: &Path, contents: Vec<u8>) -> SettingsWrite;

    /// Rewrites the configuration file at `path` to match `config`, and syncs it to disk.
    fn rewrite_config(&mut self, path: &Path, config: Config) -> SettingsWrite;
}

/// Connections to other servers, for MIGRATE.
pub trait HostPeers {
    /// Returns a session for one command. It connects on its first request, and any thread may use it.
    fn open_peer_session(&mut self) -> Box<dyn PeerSession + Send>;
}

/// The compute threads, which run deferred commands.
pub trait HostJobs {
    /// Calls [`Task::run`] on a thread that runs nothing else until it returns.
    fn start_task(&mut self, task: Task);

    /// Returns the notifier that wakes the main thread.
    fn get_notifier(&self) -> Arc<Notifier>;
}

/// The CPU time that all threads of the process have used.
#[derive(Clone, Copy, Default)]
pub struct ProcessCpuTime {
    pub user_us: u64,
    pub system_us: u64,
}

/// The statistics of everything outside the engine. No method changes data or runs a command.
pub trait HostDiagnostics {
    /// Writes the host's fields of the INFO section with the lowercase name `section`.
    fn write_info_section(&mut self, engine: &Engine, section: &str, info: &mut InfoBuilder);

    /// Returns the memory of connection buffers and batches: the host's part of [`Engine::get_client_buffer_bytes`].
    fn connection_buffer_bytes(&self) -> usize;

    fn get_process_cpu_time(&self) -> ProcessCpuTime;

    /// Returns the CPU time of the calling thread in microseconds. Costs a system call.
    fn get_thread_cpu_us(&self) -> u64;

    /// Resets the host's counters to zero.
    fn reset_stats(&mut self);
}

/// The event loop, for code that cannot wait for the end of the tick (event loop iteration) or has its own file
/// descriptors.
///
/// A method that takes the engine runs steps of a tick, so the caller must not hold a borrow of a subsystem.
pub trait HostEventLoop {
    /// Sends `replies`, and executes the requests received so far, without blocking. Called
    /// with [`Admission::busy_script`](super::Admission::busy_script) set.
    fn serve_while_busy(&mut self, engine: &mut Engine, replies: ReplyBatch);

    /// Seals the open change log segment before the end of the tick, and passes it to the AOF and the replicas.
    fn flush_change_log(&mut self, engine: &mut Engine);

    /// Registers a module's file descriptor `fd` with the event loop for `direction`.
    fn register_module_fd(&mut self, fd: RawFd, direction: Interest) -> std::io::Result<()>;

    /// Unregisters `fd` for `direction`.
    fn unregister_module_fd(&mut self, fd: RawFd, direction: Interest);
}

/// The subsystems (scripting, persistence, replication and cluster), which depend on the engine, so that it cannot name
/// their types.
pub trait HostSubsystems {
    /// Returns the dispatcher for the commands that use a subsystem. It is reference-counted, because a handler also
    /// borrows the host.
    fn get_subsystem_dispatcher(&self) -> Rc<dyn SubsystemDispatcher>;

    /// Sends a pub/sub `message` to the other nodes of the cluster, or only to those of this shard if `is_sharded`.
    fn publish_to_cluster(&mut self, is_sharded: bool, channel: &[u8], message: Bytes);
}

/// The server process: its source of entropy and its exit.
pub trait HostProcess {
    /// Fills `bytes` with cryptographically secure random data.
    fn fill_secure_random(&mut self, bytes: &mut [u8]) -> std::result::Result<(), String>;

    /// Shuts the server down after this tick, unless that would lose data.
    fn shut_down(&mut self, engine: &mut Engine, options: ShutdownOptions) -> Result;
}
