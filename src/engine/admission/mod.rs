//! Admission control: the server state that decides whether a command executes now, is postponed, or is rejected.

mod acl;
mod busy_script;
mod memory_limit;
mod pause;
mod restrictions;
mod routing;
mod slot_deletions;
mod snapshot_backpressure;

pub use acl::{AclDenial, AclDenialCounts, AclLogEntry, DEFAULT_USER, DenialEvent, Selector, User, Users};
pub use busy_script::BusyScript;
pub use pause::{Pause, WritePauseCauses};
pub use restrictions::ReplicationRestrictions;
pub(super) use routing::{ClusterRedirect, NO_SLOT, merge_slots};
pub use routing::{INTERNAL_USER, InternalSecret, NodeEndpoint, RoutingTable};
pub use slot_deletions::DeletionCause;

use acl::AclLog;
use memory_limit::MemoryLimit;
use pause::PauseState;
use routing::RoutingState;
use slot_deletions::SlotDeletions;

use super::{ClientFlags, ClientId, Command, CommandFlags, CommandTable, Error, Result};
use crate::config::Config;
use crate::store::{ExpiryMode, Slot};

/// The state that the checks before a command read: ACL users, cluster routing, `maxmemory`, pauses, loading, the busy
/// script, replication restrictions and snapshot backpressure.
pub struct Admission {
    users: Users,
    acl_log: AclLog,
    routing: RoutingState,
    slot_deletions: SlotDeletions,
    memory_limit: MemoryLimit,
    pause: PauseState,
    postponed_clients: Vec<ClientId>,
    is_loading: bool,
    /// The `import-mode` setting.
    is_import_mode_enabled: bool,
    is_shutting_down: bool,
    busy_script: Option<Box<BusyScript>>,
    replication_restrictions: ReplicationRestrictions,
    disk_error: Option<Error>,
    /// `disk_error` if it is set, or else the `commit_error` of `replication_restrictions`.
    write_error: Option<Error>,
    snapshot_buffer_free_bytes: Option<usize>,
    has_key_locks: bool,
    /// A command with any of these flags never takes the dispatch fast path.
    slow_path_flags: CommandFlags,
    /// The same for the flags of the client.
    slow_path_client_flags: ClientFlags,
}

impl Admission {
    pub(super) fn new(commands: &CommandTable, config: &Config) -> Self {
        let replication_restrictions = ReplicationRestrictions::default();
        Self {
            users: Users::new(commands, config),
            acl_log: AclLog::default(),
            routing: RoutingState::default(),
            slot_deletions: SlotDeletions::default(),
            memory_limit: MemoryLimit::default(),
            pause: PauseState::default(),
            postponed_clients: Vec::new(),
            is_loading: false,
            is_import_mode_enabled: false,
            is_shutting_down: false,
            busy_script: None,
            slow_path_flags: restrictions::get_slow_path_flags(&replication_restrictions, config),
            slow_path_client_flags: restrictions::get_slow_path_client_flags(&replication_restrictions),
            replication_restrictions,
            disk_error: None,
            write_error: None,
            has_key_locks: false,
            snapshot_buffer_free_bytes: None,
        }
    }

    pub(super) fn apply_config(&mut self, config: &Config) {
        self.memory_limit.reset(config.maxmemory);
        self.slow_path_flags = restrictions::get_slow_path_flags(&self.replication_restrictions, config);
        self.is_import_mode_enabled = config.import_mode;
    }

    /// Returns true if this server is a primary that leaves expiry and eviction to the source of an import.
    #[inline]
    pub(super) fn is_importing(&self) -> bool {
        self.is_import_mode_enabled && !self.is_replica()
    }

    /// Returns true if the server state cannot reject or postpone a command whose keys are in `slot`, from a
    /// client with `client_flags`.
    #[inline]
    pub(super) fn allows_fast_path(&self, client_flags: ClientFlags, slot: Slot) -> bool {
        if client_flags.intersects(self.slow_path_client_flags) {
            return false;
        }
        let has_restrictions = self.pause.is_active()
            | self.memory_limit.needs_eviction_check()
            | self.is_shutting_down
            | self.is_loading
            | self.has_key_locks
            | self.replication_restrictions.is_stale
            | self.write_error.is_some()
            | self.snapshot_buffer_free_bytes.is_some()
            | self.busy_script.is_some();
        !has_restrictions && self.routing.is_fast_path_slot(slot)
    }

    /// Returns true if `command` needs all checks even if [`Admission::allows_fast_path`] is true.
    #[inline]
    pub(super) fn requires_slow_path(&self, command: &Command) -> bool {
        command.flags.intersects(self.slow_path_flags)
    }

    /// Returns an error if a command with `flags` must be rejected because the dataset is loading or a script is busy.
    pub(super) fn check_availability(&self, flags: CommandFlags) -> Result {
        match &self.busy_script {
            _ if self.is_loading && !flags.contains(CommandFlags::LOADING) => Err(Error::LOADING),
            Some(busy_script) if !flags.contains(CommandFlags::ALLOW_BUSY) => Err(busy_script.build_busy_error()),
            _ => Ok(()),
        }
    }

    /// Returns true if a deferred write has locked keys.
    #[inline]
    pub(super) fn has_key_locks(&self) -> bool {
        self.has_key_locks
    }

    pub(super) fn set_has_key_locks(&mut self, has_key_locks: bool) {
        self.has_key_locks = has_key_locks;
    }

    /// Returns true while the dataset is loading. Only commands flagged `loading` execute then, and keys do not expire.
    pub fn is_loading(&self) -> bool {
        self.is_loading
    }

    pub(super) fn set_loading(&mut self, is_loading: bool) {
        self.is_loading = is_loading;
        self.memory_limit.set_ignored(is_loading);
    }

    /// Returns true if the server is about to exit. No further command may execute.
    #[inline]
    pub fn is_shutting_down(&self) -> bool {
        self.is_shutting_down
    }

    pub fn begin_shutdown(&mut self) {
        self.is_shutting_down = true;
    }

    /// Returns the handling of expired keys that the loading state, the pause, the replication role and
    /// `import-mode` require.
    pub(super) fn get_expiry_mode(&self) -> ExpiryMode {
        if self.is_loading {
            ExpiryMode::Ignore
        } else if self.is_paused() || self.is_replica() || self.is_importing() {
            ExpiryMode::Hide
        } else {
            ExpiryMode::Remove
        }
    }

    /// Returns true if keys may be evicted now.
    pub(super) fn may_evict(&self) -> bool {
        !self.memory_limit.is_ignored() && !self.is_paused()
    }

    pub fn memory_limit(&self) -> &MemoryLimit {
        &self.memory_limit
    }

    pub(super) fn memory_limit_mut(&mut self) -> &mut MemoryLimit {
        &mut self.memory_limit
    }

    /// Returns true if the keys of scheduled slots can be deleted now.
    pub fn has_pending_slot_deletions(&self) -> bool {
        !self.slot_deletions.is_empty() && !self.is_paused()
    }

    pub fn slot_deletions(&self) -> &SlotDeletions {
        &self.slot_deletions
    }

    pub(super) fn slot_deletions_mut(&mut self) -> &mut SlotDeletions {
        &mut self.slot_deletions
    }

    pub(super) fn routing(&self) -> &RoutingState {
        &self.routing
    }

    pub(super) fn routing_mut(&mut self) -> &mut RoutingState {
        &mut self.routing
    }
}
