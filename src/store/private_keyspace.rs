//! Transfers keys to the private keyspace of a deferred command, and its changes back.

use std::mem;

use super::keyspace::KeyspaceStats;
use super::retention::RetentionGuard;
use super::{ChangeLog, Entry, EventClass, ExpiryMode, Key, KeyEventBuffer, Keyspace, Millis};

/// The initial state of a private keyspace: shallow copies of a few entries of one database.
pub struct PrivateKeyspace {
    entries: Vec<Entry>,
    /// The keys of `entries` that are protected from eviction.
    blessed_keys: Vec<Box<[u8]>>,
    retention_guards: Vec<RetentionGuard>,
    now: Millis,
    seed: u64,
    is_touch_enabled: bool,
    event_classes: EventClass,
    pub expiry_mode: ExpiryMode,
    pub is_log_enabled: bool,
}

/// The final state of a key in a private keyspace.
struct ModifiedKey {
    db: usize,
    key: Box<[u8]>,
    entry: Option<Entry>,
    is_blessed: bool,
}

/// The effects of one command on a private keyspace.
pub struct KeyspaceChanges {
    modified_keys: Vec<ModifiedKey>,
    key_events: KeyEventBuffer,
    log: ChangeLog,
    change_count: u64,
    stats: KeyspaceStats,
}

impl PrivateKeyspace {
    /// Exempts from `maxmemory` whatever memory of the entries `source_keyspace` stops using. The entries must not be
    /// modified.
    pub fn retain_entries(&mut self, source_keyspace: &mut Keyspace) {
        self.retention_guards.extend(self.entries.iter().map(|entry| source_keyspace.retain_entry(entry)));
    }

    /// Fills database `db` of the new `keyspace`, and makes it record all changes. Drop the result after `keyspace`.
    #[must_use]
    pub fn install_into(self, keyspace: &mut Keyspace, db: usize) -> Vec<RetentionGuard> {
        (keyspace.now, keyspace.expiry_mode, keyspace.is_touch_enabled) =
            (self.now, self.expiry_mode, self.is_touch_enabled);
        keyspace.rng.seed(self.seed);
        keyspace.change_log.is_enabled = self.is_log_enabled;
        keyspace.key_events.subscribed_classes = self.event_classes;
        self.entries.into_iter().for_each(|entry| keyspace.insert_copy(db, entry));
        self.blessed_keys.iter().for_each(|key| _ = keyspace.lookup_write(db, Key::new(key)).set_blessed(true));
        self.retention_guards
    }
}

impl KeyspaceChanges {
    /// Returns true if no key was modified.
    pub fn is_empty(&self) -> bool {
        self.modified_keys.is_empty() && self.log.is_empty()
    }

    /// Returns the memory of the commands to propagate.
    pub fn log_bytes(&self) -> usize {
        self.log.capacity()
    }
}

impl Keyspace {
    /// Applies lazy expiry to `key`, and returns a shallow copy of its entry that any thread may read.
    pub fn copy_entry(&mut self, db: usize, key: Key) -> Option<Entry> {
        let position = self.find_live_key(db, key, false)?;
        Some(self.databases[db].table[position].to_serializable(db).clone_shallow())
    }

    /// Inserts `entry` without recording a change, unless its key exists.
    pub fn insert_copy(&mut self, db: usize, entry: Entry) {
        let key = Vec::from(entry.key());
        if self.find_entry(db, Key::new(&key)).is_none() {
            self.lookup_write(db, Key::new(&key)).install_entry(Some(entry), false);
        }
    }

    /// Copies those of `keys` that exist in database `db`.
    pub fn create_private_keyspace(&mut self, db: usize, mut keys: Vec<Key>) -> PrivateKeyspace {
        keys.sort_unstable_by_key(|key| key.bytes);
        keys.dedup_by_key(|key| key.bytes);
        let entries = keys.iter().filter_map(|&key| self.copy_entry(db, key)).collect();
        keys.retain(|&key| self.databases[db].blessed_keys.contains(key));
        PrivateKeyspace {
            entries,
            blessed_keys: keys.into_iter().map(|key| key.bytes.into()).collect(),
            retention_guards: Vec::new(),
            now: self.now,
            seed: self.rng.u64(..),
            is_touch_enabled: self.is_touch_enabled,
            event_classes: self.key_events.subscribed_classes | EventClass::WRITES | EventClass::SILENT,
            expiry_mode: self.expiry_mode,
            is_log_enabled: self.change_log.is_enabled,
        }
    }

    /// Removes the keys that were modified since [`PrivateKeyspace::install_into`], and returns all changes.
    pub fn take_changes(&mut self) -> KeyspaceChanges {
        let key_events = mem::take(&mut self.key_events);
        let write_events = key_events.iter().filter(|(_, key_event)| key_event.event.class != EventClass::MISS);
        let mut keys = Vec::from_iter(write_events.map(|(key, key_event)| (key_event.db, key)));
        keys.sort_unstable();
        keys.dedup();
        let take_entry = |(db, key): (usize, &[u8])| {
            let key = Key::new(key);
            let is_blessed = self.databases[db].blessed_keys.contains(key);
            let position = self.find_entry(db, key).map(|(position, _)| position);
            let entry = position.map(|position| self.unlink_entry(db, position));
            ModifiedKey { db, key: key.bytes.into(), entry, is_blessed }
        };
        let modified_keys = keys.into_iter().map(take_entry).collect();
        let (log, stats) = (mem::take(&mut self.change_log), mem::take(&mut self.stats));
        KeyspaceChanges { modified_keys, key_events, log, change_count: self.change_count, stats }
    }

    /// Applies `changes` as one command. No modified key may have changed since it was copied.
    pub fn apply_changes(&mut self, changes: KeyspaceChanges) {
        for ModifiedKey { db, key, entry, is_blessed } in changes.modified_keys {
            let key = Key::new(&key);
            self.lookup_write(db, key).install_entry(entry, is_blessed);
            self.commit_tracker.record_key_change(key.hash);
        }
        self.key_events.record_events_from(&changes.key_events);
        self.change_log.adopt_command(changes.log);
        self.change_count += changes.change_count;
        self.stats.hits += changes.stats.hits;
        self.stats.misses += changes.stats.misses;
        self.stats.expired_members += changes.stats.expired_members;
    }
}
