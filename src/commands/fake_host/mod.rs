//! An implementation of `Host` without sockets or files, for the test harness and the microbenchmarks.

#[cfg(any(test, fuzzing))]
mod clock;
mod disk;

use std::os::fd::RawFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

#[cfg(any(test, fuzzing))]
pub use clock::{FakeClock, START_TIME_MS};
pub use disk::create_fake_disk_io;

use crate::cluster::{Cluster, ClusterSubsystem};
use crate::config::{Config, ConfigApplyError, Setting};
use crate::engine::*;
use crate::event_loop::Interest;
use crate::net::{Address, PeerEndpoint, PeerError, PeerSession};
use crate::notifier::Notifier;
use crate::persistence::DiskIo;
use crate::subsystems::Subsystems;

const NO_FILES_ERROR: &str = "files are tested with a real server";

/// [`HostClock`] is implemented for each `Clock` separately: tests use a fake clock, and benchmarks the system's.
pub struct FakeHost<Clock> {
    pub clock: Clock,
    pub shutdown_options: Option<ShutdownOptions>,
    pub subsystems: Rc<Subsystems>,
    pub notifier: Arc<Notifier>,
    /// The tasks of deferred commands. The owner decides when each one runs.
    pub unstarted_tasks: Vec<Task>,
}

impl<Clock> HostSettings for FakeHost<Clock> {
    fn apply_config(&mut self, _: &Config, _: &Config, _: &[&Setting]) -> std::result::Result<(), ConfigApplyError> {
        Ok(())
    }

    fn read_settings_file(&mut self, _: &Path) -> std::result::Result<Vec<u8>, String> {
        Err(NO_FILES_ERROR.to_owned())
    }

    fn replace_settings_file(&mut self, _: &Path, _: Vec<u8>) -> SettingsWrite {
        Arc::new(Err(NO_FILES_ERROR.to_owned()).into())
    }

    fn rewrite_config(&mut self, path: &Path, _: Config) -> SettingsWrite {
        self.replace_settings_file(path, Vec::new())
    }
}

/// A peer that refuses every connection.
struct UnreachablePeer;

impl PeerSession for UnreachablePeer {
    fn send_request(&mut self, _: &PeerEndpoint, _: &[u8], _: &mut [Vec<u8>]) -> std::result::Result<(), PeerError> {
        Err(PeerError { was_sent: false, timed_out: false })
    }
}

impl<Clock> HostPeers for FakeHost<Clock> {
    fn open_peer_session(&mut self) -> Box<dyn PeerSession + Send> {
        Box::new(UnreachablePeer)
    }
}

impl<Clock> HostJobs for FakeHost<Clock> {
    fn start_task(&mut self, task: Task) {
        self.unstarted_tasks.push(task);
    }

    fn get_notifier(&self) -> Arc<Notifier> {
        Arc::clone(&self.notifier)
    }
}

impl<Clock> HostDiagnostics for FakeHost<Clock> {
    fn write_info_section(&mut self, _: &Engine, _: &str, _: &mut InfoBuilder) {}

    fn connection_buffer_bytes(&self) -> usize {
        0
    }

    fn get_process_cpu_time(&self) -> ProcessCpuTime {
        ProcessCpuTime::default()
    }

    fn get_thread_cpu_us(&self) -> u64 {
        0
    }

    fn reset_stats(&mut self) {}
}

impl<Clock> HostEventLoop for FakeHost<Clock> {
    fn serve_while_busy(&mut self, _: &mut Engine, _: ReplyBatch) {
        unreachable!("a busy script is tested with a real server");
    }

    fn flush_change_log(&mut self, _: &mut Engine) {}

    fn register_module_fd(&mut self, _: RawFd, _: Interest) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }

    fn unregister_module_fd(&mut self, _: RawFd, _: Interest) {}
}

impl<Clock> HostSubsystems for FakeHost<Clock> {
    fn get_subsystem_dispatcher(&self) -> Rc<dyn SubsystemDispatcher> {
        self.subsystems.clone()
    }

    fn publish_to_cluster(&mut self, is_sharded: bool, channel: &[u8], message: Bytes) {
        self.subsystems.publish_to_cluster(is_sharded, channel, message);
    }
}

impl<Clock> HostProcess for FakeHost<Clock> {
    fn fill_secure_random(&mut self, bytes: &mut [u8]) -> std::result::Result<(), String> {
        fastrand::Rng::with_seed(1).fill(bytes);
        Ok(())
    }

    fn shut_down(&mut self, engine: &mut Engine, options: ShutdownOptions) -> Result {
        engine.admission.begin_shutdown();
        self.shutdown_options = Some(options);
        Ok(())
    }
}

/// Creates an engine and its host, with `disk_io` for file access. If `cluster` is `Some`, the engine is a cluster
/// node.
pub fn create_engine_and_host<Clock: Default>(
    config: Config,
    disk_io: DiskIo,
    cluster: Option<Cluster>,
) -> (Engine, FakeHost<Clock>)
where
    FakeHost<Clock>: Host,
{
    let mut engine = Engine::new(super::get_command_table(), config, 1);
    let notifier = Arc::new(Notifier::new().unwrap());
    let mut subsystems = Subsystems::new(&mut engine, disk_io.clone(), Arc::clone(&notifier));
    let resources = subsystems.get_migration_resources(disk_io, Arc::clone(&notifier));
    let cluster =
        cluster.map(|cluster| Rc::new(ClusterSubsystem::new(cluster, subsystems.replication.clone(), resources)));
    subsystems.cluster = cluster.clone();
    let mut host = FakeHost {
        clock: Clock::default(),
        shutdown_options: None,
        subsystems: subsystems.into(),
        notifier,
        unstarted_tasks: Vec::new(),
    };
    engine.update_clock(&mut host);
    cluster.inspect(|cluster| cluster.apply_effects(&mut engine, &mut host));
    (engine, host)
}

/// Adds a client whose socket descriptor is `client_index`, and returns the parser state of its connection.
pub fn create_client(engine: &mut Engine, client_index: usize) -> ParserState {
    let build_address = |port| Address::Tcp(([127, 0, 0, 1], port).into());
    let handle = ConnectionHandle { thread_index: 0, socket_fd: client_index as i32 };
    let client =
        engine.add_client(Client::new(handle, build_address(50_000 + client_index as u16), build_address(6379)));
    let context = engine.clients[client].parser_context();
    ParserState::new(client, context)
}
