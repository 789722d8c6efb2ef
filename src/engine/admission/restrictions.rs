//! Rejects the commands that the server's replication role or a write error forbids.

use crate::config::Config;
use crate::engine::slot_stats::get_measured_metrics;
use crate::engine::{Admission, ClientFlags, CommandFlags, Error, Result};

/// The restrictions that the replication state places on commands.
#[derive(Default, PartialEq)]
pub struct ReplicationRestrictions {
    /// True on a replica, which leaves expiry and eviction to its primary.
    pub is_replica: bool,
    /// True if only commands flagged `stale` may execute.
    pub is_stale: bool,
    /// The error for write commands, if they are rejected.
    pub write_rejection_error: Option<Error>,
    /// The error that prevents changes from being committed, if there is one.
    pub commit_error: Option<Error>,
}

impl Admission {
    /// Returns true if this server replicates from a primary.
    pub fn is_replica(&self) -> bool {
        self.replication_restrictions.is_replica
    }

    /// Applies `restrictions`, unless a script is busy. Returns true if the current restrictions have changed.
    pub(in crate::engine) fn set_replication_restrictions(
        &mut self,
        restrictions: ReplicationRestrictions,
        config: &Config,
    ) -> bool {
        // A script that has started writing must be allowed to finish.
        let is_applied = restrictions != self.replication_restrictions && self.busy_script.is_none();
        if is_applied {
            self.slow_path_flags = get_slow_path_flags(&restrictions, config);
            self.slow_path_client_flags = get_slow_path_client_flags(&restrictions);
            self.replication_restrictions = restrictions;
            self.update_write_error();
        }
        self.memory_limit.set_ignored(self.is_loading || (self.is_replica() && config.replica_ignore_maxmemory));
        is_applied
    }

    /// Returns true if only commands flagged `stale` may execute.
    pub(in crate::engine) fn is_stale(&self) -> bool {
        self.replication_restrictions.is_stale
    }

    /// Returns the error that currently prevents changes from being committed.
    #[inline]
    pub(in crate::engine) fn write_error(&self) -> Option<&Error> {
        self.write_error.as_ref()
    }

    /// Sets or clears the disk error. While it is set, writes and reads of uncommitted changes fail with `error`.
    pub fn set_disk_error(&mut self, error: Option<Error>) {
        self.disk_error = error;
        self.update_write_error();
    }

    fn update_write_error(&mut self) {
        self.write_error = self.disk_error.clone().or_else(|| self.replication_restrictions.commit_error.clone());
    }

    /// Checks `flags`, which belong to a command, transaction or script, against `maxmemory`, write errors and the
    /// replication role.
    #[inline]
    pub(in crate::engine) fn check_server_state(&self, flags: CommandFlags) -> Result {
        if flags.contains(CommandFlags::DENYOOM) {
            self.memory_limit.check_oom()?;
        }
        match self.write_error().or(self.replication_restrictions.write_rejection_error.as_ref()) {
            Some(error) if flags.contains(CommandFlags::WRITE) => Err(error.clone()),
            _ if self.is_stale() && !flags.contains(CommandFlags::STALE) => {
                Err(Error::new("MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'."))
            }
            _ => Ok(()),
        }
    }
}

/// Returns the flags that keep a command off the dispatch fast path.
pub(super) fn get_slow_path_flags(restrictions: &ReplicationRestrictions, config: &Config) -> CommandFlags {
    if !get_measured_metrics(config).is_empty() {
        return CommandFlags::all();
    }
    let mut flags = CommandFlags::PROTECTED | CommandFlags::NO_MULTI | CommandFlags::INTERNAL;
    let rejects_writes = restrictions.write_rejection_error.is_some();
    flags.set(CommandFlags::WRITE, rejects_writes);
    // `NEVER_QUEUED` selects EXEC, which must be checked too: its writes may have been queued before writes were
    // rejected, and although it has no keys, the slot of its queued commands may have moved.
    flags.set(CommandFlags::NEVER_QUEUED, rejects_writes || config.cluster_enabled);
    flags
}

/// Returns the flags that keep a client off the dispatch fast path.
pub(super) fn get_slow_path_client_flags(restrictions: &ReplicationRestrictions) -> ClientFlags {
    let mut flags = ClientFlags::FAST_PATH.complement();
    flags.set(ClientFlags::FOLLOWS_REDIRECTS, restrictions.is_replica);
    flags
}
