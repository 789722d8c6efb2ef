//! The main thread: it initializes the subsystems and runs the event loop that owns all state.
//!
//! File handlers only transfer bytes and queue work, and the state passed to them, [`MainLoopState`], excludes the
//! engine. Commands run in `before_sleep.rs`, and periodic tasks in `cron.rs`. A long-running command that has borrowed
//! the engine can therefore still poll the loop.
//!
//! A tick is one iteration of the event loop. Background work runs in slices: time-limited steps between commands.

mod admission;
mod before_sleep;
mod busy_poll;
mod cluster_steps;
mod cron;
mod host;
mod listeners;
mod persistence_steps;
pub mod preflight;
mod replication_steps;

use std::cell::RefCell;
use std::error::Error;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use crate::bio::{Bio, Colocation};
use crate::cluster::ClusterDriver;
use crate::commands;
use crate::config::{Config, EventBackend};
use crate::engine::{ClientId, CommandTable, Engine, Users};
use crate::event_loop::{Backend, EventLoop};
use crate::io_threads::{ConnectionOwner, Connections, IoThreadPool};
use crate::logging;
use crate::metrics::MetricsEndpoint;
use crate::net::{MigrateSocketCache, TlsContext};
use crate::notifier::Notifier;
use crate::persistence::disk::SystemDisk;
use crate::persistence::{DiskIo, Startup};
use crate::process::{self, clock, open_files};
use crate::resident_memory::ResidentMemoryManager;
use crate::statistics::{MainLoopStats, Phase};
use crate::store::allocator;
use crate::subsystems::Subsystems;
use busy_poll::BusyPoll;
use listeners::Listeners;

type MainLoop = EventLoop<MainLoopState>;

/// Startup waits this long for loading before it serves clients, so that a short load causes no `-LOADING` errors.
const INITIAL_LOAD_TIMEOUT: Duration = Duration::from_millis(200);

/// The main thread's state other than the engine.
struct MainLoopState {
    notifier: Arc<Notifier>,
    io_pool: IoThreadPool<Self>,
    busy_poll: BusyPoll<ClientId>,
    /// A lazy-free job completes with the number of values freed, and any other job with zero.
    bio: Rc<Bio<usize>>,
    aof_thread_colocation: Colocation,
    subsystems: Rc<Subsystems>,
    /// The loader of the RDB file or AOF. `Some` until the data is loaded.
    startup: Option<Startup>,
    /// The error that stopped the server, if any.
    fatal_error: Option<String>,
    listeners: Listeners,
    /// `Some` if any setting enables TLS.
    tls: Option<TlsContext>,
    migrate_sockets: MigrateSocketCache,
    /// `Some` in cluster mode.
    cluster_driver: Option<ClusterDriver>,
    metrics: MetricsEndpoint,
    /// The name of a received signal that has not been handled yet.
    pending_signal: Option<&'static str>,
    coarse_clock: clock::CoarseClock,
    statistics: MainLoopStats,
    resident_memory: ResidentMemoryManager,
    started_at: Instant,
    /// The memory in use before any data was loaded.
    startup_memory_bytes: usize,
    /// A random ID of this server run.
    run_id: String,
    /// The current frequency of `run_cron`.
    hz: u32,
    /// The last client slot that `run_cron` checked for an idle timeout.
    client_cursor: usize,
    /// True while active expiry runs one slice per tick.
    is_expire_cycle_active: bool,
}

impl ConnectionOwner for MainLoopState {
    fn connections_mut(&mut self) -> &mut Connections<Self> {
        &mut self.io_pool.local_connections
    }
}

/// The event loop and its state, borrowed for one hook or timer call. Implements the engine's `Host` trait.
struct MainLoopContext<'a> {
    event_loop: &'a mut MainLoop,
    state: &'a mut MainLoopState,
}

impl MainLoopContext<'_> {
    /// Adds the time since the previous phase ended to `phase`, and returns that time.
    fn end_phase(&mut self, phase: Phase) -> Duration {
        self.state.statistics.phase_timer.end_phase(phase)
    }

    /// Runs `work` from a timer, and adds its duration to `phase`.
    fn run_as_phase<R>(mut self, phase: Phase, work: impl FnOnce(&mut Self) -> R) -> R {
        self.end_phase(Phase::Sockets);
        let result = work(&mut self);
        self.end_phase(phase);
        result
    }
}

/// A server whose listeners are open.
pub struct Server {
    event_loop: MainLoop,
    state: MainLoopState,
    engine: Engine,
}

impl Server {
    /// Opens the listeners, starts the threads, and starts loading the data.
    pub fn start(config: Config) -> Result<Self, Box<dyn Error>> {
        tracing::info!("ternkv {} is starting", env!("CARGO_PKG_VERSION"));
        let Self { mut event_loop, mut state, mut engine } = Self::initialize(config, false)?;
        tracing::info!("Server initialized with {} IO threads", state.io_pool.thread_stats().len() - 1);
        let mut context = MainLoopContext { event_loop: &mut event_loop, state: &mut state };
        context.start_loading(&mut engine)?;
        // A cluster replica must have its role set before its data is loaded.
        context.run_cluster(&mut engine, false);
        context.continue_loading(&mut engine, Some(INITIAL_LOAD_TIMEOUT))?;
        Ok(Self { event_loop, state, engine })
    }

    /// Performs all startup steps before loading. With `is_dry_run`, it opens no listener and no nodes file.
    fn initialize(mut config: Config, is_dry_run: bool) -> Result<Self, Box<dyn Error>> {
        // Otherwise each thread would start with its own huge page.
        process::memory::set_huge_pages_enabled(false);
        allocator::start_background_thread();
        let mut event_loop = MainLoop::new(resolve_backend(config.event_backend)?)?;
        let notifier = Arc::new(Notifier::new()?);
        event_loop.on_readable(notifier.fd(), Rc::new(|_, state, _| state.notifier.drain()))?;
        register_signal_handlers(&mut event_loop)?;
        let command_table = commands::get_command_table().apply_renames(&config.renames)?;
        let io_pool = IoThreadPool::start(&config, event_loop.backend(), command_table, Arc::clone(&notifier))?;
        open_files::adjust_maxclients(&mut config, io_pool.thread_stats().len())?;
        let tls = TlsContext::load(&config)
            .map_err(|error| format!("invalid value for '{}': {}", error.setting, error.reason))?;
        let bio = Rc::new(Bio::start(Arc::clone(&notifier))?);
        let listeners = if is_dry_run { Listeners::default() } else { Listeners::open(&mut event_loop, &config)? };
        let mut engine = Engine::new(command_table, config, fastrand::u64(..));
        engine.set_monotonic_time(clock::get_monotonic_us());
        let disk_io = DiskIo { disk: Arc::new(SystemDisk), workers: bio.clone() };
        let mut subsystems = Subsystems::new(&mut engine, disk_io.clone(), Arc::clone(&notifier));
        let now_ms = clock::get_monotonic_us() / 1000;
        let cluster_driver = if is_dry_run {
            None
        } else {
            let resources = subsystems.get_migration_resources(disk_io, Arc::clone(&notifier));
            ClusterDriver::start(engine.config(), &subsystems.replication, resources, now_ms)?
        };
        subsystems.cluster = cluster_driver.as_ref().map(|driver| Rc::clone(&driver.subsystem));
        let mut state = MainLoopState {
            startup: None,
            fatal_error: None,
            subsystems: Rc::new(subsystems),
            metrics: MetricsEndpoint::new(Arc::clone(&notifier)),
            bio,
            aof_thread_colocation: Colocation::default(),
            tls,
            listeners,
            notifier,
            io_pool,
            busy_poll: BusyPoll::IDLE,
            migrate_sockets: Default::default(),
            cluster_driver,
            startup_memory_bytes: allocator::get_used_bytes(),
            pending_signal: None,
            coarse_clock: Default::default(),
            statistics: Default::default(),
            resident_memory: Default::default(),
            started_at: Instant::now(),
            run_id: (0..40).map(|_| fastrand::digit(16)).collect(),
            hz: engine.config().hz,
            client_cursor: 0,
            is_expire_cycle_active: false,
        };
        let notifier = Arc::clone(&state.notifier);
        let mut context = MainLoopContext { event_loop: &mut event_loop, state: &mut state };
        // Load modules before ACL users, whose rules may name module commands, and before the data, which may contain
        // module types.
        crate::modules::load_configured_modules(&mut engine, &mut context, &notifier)?;
        engine.set_users(load_users(engine.commands, engine.config())?, None);
        Ok(Self { event_loop, state, engine })
    }

    /// Runs the event loop until SHUTDOWN or a termination signal.
    pub fn run(self) -> io::Result<()> {
        let Self { mut event_loop, mut state, engine } = self;
        // Never dropped: freeing every key, script and backlog block would only delay the exit.
        let engine = &*Box::leak(Box::new(RefCell::new(engine)));
        std::mem::forget(Rc::clone(&state.subsystems));
        event_loop.set_before_sleep(|event_loop, state| {
            MainLoopContext { event_loop, state }.before_sleep(&mut engine.borrow_mut())
        });
        event_loop.set_after_sleep(|_, state| {
            state.notifier.mark_awake();
            state.statistics.phase_timer.begin_tick();
        });
        state.statistics.phase_timer.begin_tick();
        event_loop.add_timer(Duration::ZERO, |event_loop, state| {
            Some(
                MainLoopContext { event_loop, state }
                    .run_as_phase(Phase::Cron, |context| context.run_cron(&mut engine.borrow_mut())),
            )
        });
        event_loop.add_timer(Duration::ZERO, |event_loop, state| {
            Some(MainLoopContext { event_loop, state }.run_as_phase(Phase::Defrag, |context| {
                context.state.resident_memory.run_defrag_cycle(&mut engine.borrow_mut())
            }))
        });
        event_loop.run(&mut state)?;
        state.fatal_error.take().map_or(Ok(()), |reason| Err(io::Error::other(reason)))
    }
}

/// Loads the ACL users from the `user` directives or the ACL file.
fn load_users(command_table: &CommandTable, config: &Config) -> Result<Users, String> {
    let acl_file_contents =
        config.aclfile.as_ref().map(|path| crate::config::read_file(&config.dir.join(path))).transpose()?;
    Users::from_config_or_file(command_table, config, acl_file_contents.as_deref())
}

fn resolve_backend(setting: EventBackend) -> Result<Backend, String> {
    match setting {
        EventBackend::Auto => Ok(Backend::default()),
        _ => Backend::from_name(setting.name())
            .ok_or_else(|| format!("event-backend {} is not available on this system", setting.name())),
    }
}

fn register_signal_handlers(event_loop: &mut MainLoop) -> io::Result<()> {
    let (reader, writer) = UnixStream::pair()?;
    let fd = reader.as_raw_fd();
    let signals = RefCell::new(SignalDelivery::with_pipe(reader, writer, SignalOnly, [SIGINT, SIGTERM, SIGHUP])?);
    let take_signal = move || {
        signals
            .borrow_mut()
            .pending()
            .inspect(|_| logging::reopen_logfile())
            .filter(|&signal| signal != SIGHUP)
            .last()
            .and_then(signal_hook::low_level::signal_name)
    };
    event_loop
        .on_readable(fd, Rc::new(move |_, state, _| state.pending_signal = take_signal().or(state.pending_signal)))
}
