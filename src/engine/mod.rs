//! The state that the main thread owns, and command execution against that state.
//!
//! The input is a [`RequestBatch`] and the output is a [`ReplyBatch`]. A request batch consists of *client batches*,
//! each with consecutive commands of one connection. `client_batch.rs` iterates over them, `dispatch.rs` checks each
//! command and calls its handler, and `keyspace/` passes the resulting key events to their observers. All socket, file
//! and clock access goes through [`Host`], so tests need no port and no sleep.
//!
//! The state is divided among components, each with private fields: [`Clients`], [`Admission`], [`PendingReplyQueue`],
//! [`DeferredCommands`], [`PubSub`], [`TrackingState`], [`Diagnostics`] and [`DebugSettings`]. A component's methods
//! take what else they need as parameters. The methods of [`Engine`] coordinate several components, and those of
//! [`Context`] do so for one client's command.

mod admission;
mod args;
mod client_batch;
mod client_lifecycle;
mod client_output;
mod clients;
mod clock;
mod command;
mod context;
mod debug_settings;
mod deferred;
mod diagnostics;
mod dispatch;
mod error;
mod eviction;
mod host;
mod info_builder;
mod key_spec;
mod keyspace;
mod log_filter;
mod pending_replies;
mod pubsub;
mod replay;
mod replies;
mod requests;
mod server_state;
mod slot_deletion;
mod slot_stats;
mod table;
mod tracking;
mod unblocking;

pub use admission::{
    AclDenial, AclDenialCounts, AclLogEntry, Admission, BusyScript, DEFAULT_USER, DeletionCause, DenialEvent,
    INTERNAL_USER, InternalSecret, NodeEndpoint, Pause, ReplicationRestrictions, RoutingTable, Selector, User, Users,
    WritePauseCauses,
};
pub use args::{Args, ArgsBuffer, OwnedArgs};
pub use clients::{
    BlockRequest, BufferSizes, Client, ClientFlags, ClientId, Clients, ConnectionHandle, Fieldset, Fieldsets,
    Transaction, WaitCondition,
};
pub use command::{
    AclCategories, ChannelArgs, Command, CommandFlags, CommandHandler, DatabaseArgs, Handler, SubsystemDispatcher,
};
pub use context::Context;
pub use debug_settings::DebugSettings;
pub use deferred::{DeferredCommands, InlineLimit, ScanScope, Task};
pub use diagnostics::{
    CallCosts, CommandLogEntry, CommandLogType, Diagnostics, HeavyHitters, HotKeysOptions, HotKeysSession,
    LatencyHistogram, LatencyHistory, SlowCallStats,
};
pub use dispatch::get_current_command_name;
pub use error::{Error, Result, format_excerpt};
pub use host::{
    Host, HostClock, HostDiagnostics, HostEventLoop, HostJobs, HostPeers, HostProcess, HostSettings, HostSubsystems,
    ProcessCpuTime, SettingsWrite,
};
pub use info_builder::InfoBuilder;
pub use key_spec::{FindKeys, KeyFlags, KeySearchStart, KeySpec};
pub use keyspace::{DbKey, KeyMap};
pub use pending_replies::PendingReplyQueue;
pub use pubsub::{PubSub, SubscriptionType};
pub use replay::{CommandBoundaryScanner, ReplayFailure, Replayer};
pub use replies::{ConnectionAction, ParserContext, ReplyBatch, ReplyChunk};
pub use requests::{AddBatchResult, ConnectionEvent, ParserState, RequestBatch};
pub use slot_stats::SlotStats;
pub use table::{CommandId, CommandTable};
pub use tracking::{TrackingMode, TrackingOptions, TrackingState};

pub use crate::config::ShutdownOptions;

use clock::Clock;
use keyspace::{ModuleKeyEvents, WritableReplicaExpires};

use crate::config::Config;
use crate::store::{Keyspace, LazyFreeOptions, Millis, NEVER, SlotSet};

/// The keyspace, the clients, and the server state that commands operate on.
pub struct Engine {
    pub keyspace: Keyspace,
    pub clients: Clients,
    pub admission: Admission,
    pub pending_replies: PendingReplyQueue,
    pub deferred: DeferredCommands,
    pub pubsub: PubSub,
    pub tracking: TrackingState,
    pub diagnostics: Diagnostics,
    pub slot_stats: SlotStats,
    pub debug_settings: DebugSettings,
    /// The command table, including module commands.
    pub commands: &'static CommandTable,
    /// Called after every command, including nested ones. Set while any module is loaded.
    pub post_command_hook: Option<fn(&mut Context)>,
    config: Config,
    clock: Clock,
    replica_expires: WritableReplicaExpires,
    module_key_events: ModuleKeyEvents,
    #[cfg(test)]
    recording_observer: keyspace::RecordingObserver,
}

impl Engine {
    /// Creates an engine with no keys and no clients. `seed` determines all randomness in commands.
    pub fn new(commands: &'static CommandTable, config: Config, seed: u64) -> Self {
        let mut engine = Self {
            keyspace: Keyspace::new(config.databases, seed),
            clients: Clients::default(),
            admission: Admission::new(commands, &config),
            pending_replies: PendingReplyQueue::default(),
            deferred: DeferredCommands::default(),
            pubsub: PubSub::default(),
            tracking: TrackingState::default(),
            diagnostics: Diagnostics::new(commands.ids().len(), !seed),
            slot_stats: SlotStats::default(),
            debug_settings: DebugSettings::default(),
            commands,
            post_command_hook: None,
            config: Config::default(),
            clock: Clock::default(),
            replica_expires: WritableReplicaExpires::default(),
            module_key_events: ModuleKeyEvents::default(),
            #[cfg(test)]
            recording_observer: Default::default(),
        };
        if config.cluster_enabled {
            engine.keyspace.enable_cluster_mode();
        }
        engine.set_config(config);
        engine
    }

    #[inline]
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Applies `config` to the engine. [`HostSettings::apply_config`] applies the settings that concern the host.
    pub fn set_config(&mut self, config: Config) {
        self.keyspace.lazy_free_options = LazyFreeOptions {
            on_expire: config.lazyfree_lazy_expire,
            on_eviction: config.lazyfree_lazy_eviction,
            on_server_del: config.lazyfree_lazy_server_del,
        };
        self.keyspace.access_tracking = (&config).into();
        self.keyspace.set_group_counting(config.stream_stats);
        self.clients.apply_config(&config);
        self.admission.apply_config(&config);
        self.pubsub.apply_config(&config);
        self.diagnostics.apply_config(&config);
        self.slot_stats.apply_config(&config);
        self.tracking.apply_config(&config);
        self.replica_expires.apply_role(self.admission.is_replica(), &config);
        if config.import_mode != self.config.import_mode {
            self.update_expiry_mode();
        }
        if config.requirepass != self.config.requirepass {
            self.admission.set_default_password(&config.requirepass);
            self.refresh_client_users(None);
        }
        self.config = config;
        self.update_event_subscriptions();
    }

    /// Returns the last reading of the monotonic clock, for timeouts and durations. The clock starts at the Unix time
    /// of process startup, so zero is always in the past.
    #[inline]
    pub fn monotonic_ms(&self) -> Millis {
        self.clock.monotonic_ms()
    }

    /// Advances [`Engine::monotonic_ms`] and the keyspace's time.
    #[inline]
    pub fn update_clock(&mut self, host: &mut dyn HostClock) {
        self.set_monotonic_time(host.monotonic_us());
    }

    /// Like [`Engine::update_clock`], but also updates the offset if the wall clock was stepped.
    pub fn synchronize_clock(&mut self, host: &mut dyn HostClock) {
        let monotonic_us = self.clock.synchronize(host);
        self.set_monotonic_time(monotonic_us);
    }

    /// Sets the current time from a monotonic clock reading, for a caller that has no [`HostClock`].
    #[inline]
    pub fn set_monotonic_time(&mut self, monotonic_us: i64) {
        self.clock.monotonic_us = monotonic_us;
        self.keyspace.now = self.clock.unix_us() / 1000;
    }

    /// Appends `commands` to the command table. Returns false if the table is full.
    pub fn add_commands(&mut self, commands: &[Command]) -> bool {
        let Some(table) = self.commands.with_commands(commands, "module") else { return false };
        self.diagnostics.resize_command_stats(table.ids().len());
        self.commands = Box::leak(Box::new(table));
        true
    }

    /// Removes the commands `ids` from the command table. Their IDs are not reused.
    pub fn remove_commands(&mut self, ids: &[CommandId]) {
        if !ids.is_empty() {
            ids.iter().for_each(|&id| self.diagnostics.reset_command_stats(id));
            self.commands = Box::leak(Box::new(self.commands.without_commands(ids)));
        }
    }

    /// Borrows the keyspace and the settings at the same time.
    pub fn keyspace_and_config(&mut self) -> (&mut Keyspace, &Config) {
        (&mut self.keyspace, &self.config)
    }

    /// Dispatches key events, ends the current command in the change log and serves blocked clients. Call it after
    /// module code that ran outside a command.
    pub fn finish_module_callback(&mut self, host: &mut dyn Host) {
        self.dispatch_key_events();
        self.keyspace.change_log.end_command();
        self.serve_blocked_clients(host);
    }

    /// Resets the INFO counters to zero.
    pub fn reset_stats(&mut self) {
        self.diagnostics.reset_stats();
        self.deferred.reset_stats();
        self.slot_stats.reset_slots(&SlotSet::all());
        self.keyspace.stats = Default::default();
    }

    /// Ends the pause and the blocking commands whose deadlines have passed. Also serves the blocked clients whose keys
    /// changed outside a command or whose wait conditions are met, and sends broadcast invalidations.
    pub fn process_pending_work(&mut self, host: &mut dyn Host) {
        if self.admission.current_pause().is_some_and(|pause| pause.deadline < self.monotonic_ms()) {
            self.end_pause();
        }
        self.dispatch_key_events();
        // A retry may write, so no retry is scheduled during a pause.
        if !self.admission.is_paused() {
            self.clients.signal_elapsed_retries(self.keyspace.now);
        }
        self.serve_blocked_clients(host);
        self.unblock_clients_with_met_conditions();
        self.handle_blocked_timeouts();
        self.tracking.run_tick(&mut self.clients, &mut self.keyspace.rng);
    }

    /// Returns the [`Engine::monotonic_ms`] time after which [`Engine::process_pending_work`] must be called.
    pub fn get_next_deadline(&self) -> Millis {
        if self.tracking.is_table_over_limit() {
            return self.monotonic_ms();
        }
        let retry_at = self.clients.blocked().next_retry_time().map(|unix_ms| self.clock.to_monotonic_ms(unix_ms));
        let pause_end_or_retry_at = self.admission.current_pause().map(|pause| pause.deadline).or(retry_at);
        self.clients.blocked().next_deadline().unwrap_or(NEVER).min(pause_end_or_retry_at.unwrap_or(NEVER))
    }
}
