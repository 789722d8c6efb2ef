//! The locks of a deferred write. They make other writers of its keys wait, but never a reader.

use super::{Access, DeferredCommands};
use crate::engine::{Args, Command, CommandFlags, KeyFlags, KeyMap};
use crate::store::Key;

/// The keys that start with `prefix` and end with `suffix`.
pub(super) struct KeyPattern {
    pub prefix: Vec<u8>,
    pub suffix: Vec<u8>,
}

/// The keys that a job has locked, all in one database.
pub(super) struct KeyLocks {
    pub db: usize,
    /// For each key, true if the job may modify it.
    pub keys: KeyMap<bool>,
    pub patterns: Vec<KeyPattern>,
    /// True if scripts and module commands wait too, because they can modify keys that they do not declare.
    excludes_undeclared_writes: bool,
    /// True if commands on whole databases, such as SWAPDB, wait too, because the job cannot simply be discarded.
    excludes_database_writes: bool,
    /// True if a command waits for these locks. No later job may then share them, so that the wait ends.
    has_waiters: bool,
}

impl Command {
    /// Calls `visit` with each key of a command that may write, and with true if that key may be modified.
    fn visit_key_accesses<'a>(&self, args: &Args<'a>, mut visit: impl FnMut(Key<'a>, bool)) {
        // XREADGROUP modifies its streams, although it declares them as read-only.
        let has_writable_key = self.key_specs.iter().any(|spec| !spec.flags.contains(KeyFlags::RO));
        self.visit_keys(args, |index, flags| {
            visit(args.get_key(index), !flags.contains(KeyFlags::RO) || (self.may_write() && !has_writable_key))
        });
    }
}

impl KeyLocks {
    pub fn new(db: usize, command: &Command, args: &Args, access: Access, conflict_count: u8) -> Self {
        let (excludes_undeclared_writes, excludes_database_writes) = (conflict_count > 0, access == Access::External);
        let mut keys = KeyMap::<bool>::default();
        command.visit_key_accesses(args, |key, is_write| *keys.get_or_default(db, key) |= is_write);
        Self {
            db,
            keys,
            patterns: Vec::new(),
            excludes_undeclared_writes,
            excludes_database_writes,
            has_waiters: false,
        }
    }

    pub fn contains(&self, db: usize, key: Key) -> bool {
        let matches =
            |it: &KeyPattern| key.bytes.strip_prefix(&*it.prefix).is_some_and(|rest| rest.ends_with(&it.suffix));
        db == self.db && (self.keys.get(db, key).is_some() || self.patterns.iter().any(matches))
    }

    /// Returns true if `command`, called with `args` in database `db`, may modify a locked key.
    fn blocks_command(&self, db: usize, command: &Command, args: &Args) -> bool {
        let mut is_blocked = self.excludes_undeclared_writes
            && command.flags.intersects(CommandFlags::SCRIPT_RUNNER | CommandFlags::MODULE);
        is_blocked |= self.excludes_database_writes && command.database_args.is_some() && command.key_specs.is_empty();
        // MOVE and COPY can modify a key in another database.
        let db = if command.database_args.is_some() { self.db } else { db };
        command.visit_key_accesses(args, |key, is_write| is_blocked |= is_write && self.contains(db, key));
        is_blocked
    }

    /// Returns true if a job with `new_locks` must not start while these are held.
    fn blocks_locks(&self, new_locks: &Self) -> bool {
        let is_wide = self.excludes_undeclared_writes || self.excludes_database_writes || !self.patterns.is_empty();
        (self.has_waiters && is_wide)
            || new_locks.keys.iter().any(|(db_key, &is_write)| {
                let is_written = self.keys.get(db_key.db, db_key.key()) == Some(&true);
                is_written || ((is_write || self.has_waiters) && self.contains(db_key.db, db_key.key()))
            })
    }
}

impl DeferredCommands {
    pub(super) fn has_locks(&self) -> bool {
        self.jobs.iter().any(|job| job.locks.is_some())
    }

    /// Marks the locks that satisfy `predicate` as having a waiter. Returns true if there are any.
    fn wait_for_locks(&mut self, predicate: impl Fn(&KeyLocks) -> bool) -> bool {
        let blocking_locks = self.jobs.iter_mut().filter_map(|job| job.locks.as_mut()).filter(|locks| predicate(locks));
        blocking_locks.map(|locks| locks.has_waiters = true).count() > 0
    }

    /// Returns true if `command`, called with `args` in database `db`, must wait for a job that has locked its keys.
    pub(in crate::engine) fn must_command_wait(&mut self, db: usize, command: &Command, args: &Args) -> bool {
        command.may_write() && self.wait_for_locks(|locks| locks.blocks_command(db, command, args))
    }

    /// Returns true if a job with `new_locks` must wait for another job.
    pub(super) fn must_job_wait(&mut self, new_locks: &KeyLocks) -> bool {
        self.wait_for_locks(|locks| locks.blocks_locks(new_locks))
    }
}
