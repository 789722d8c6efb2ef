//! Expiry of keys written by the clients of a writable replica, which its primary never deletes. Corresponds to Redis's
//! `slaveKeysWithExpire`.

use std::collections::BTreeSet;

use crate::config::Config;
use crate::engine::KeyMap;
use crate::engine::keyspace::{DatabaseEvent, KeyChange, KeyObserver};
use crate::store::{Entry, EventClass, Key, Keyspace, Millis};

#[derive(Default)]
pub(in crate::engine) struct WritableReplicaExpires {
    is_writable_replica: bool,
    by_key: KeyMap<Millis>,
    /// Entries of (expiry time, database, key).
    by_time: BTreeSet<(Millis, usize, Box<[u8]>)>,
}

impl KeyObserver for WritableReplicaExpires {
    fn get_event_classes(&self) -> EventClass {
        if self.is_writable_replica { EventClass::WRITES } else { EventClass::empty() }
    }

    /// Updates the tracked expiry time of the key. The replica expires a key only if a local client wrote it last.
    fn on_key_change(&mut self, &KeyChange { key, key_event, is_local_write, .. }: &KeyChange, keyspace: &Keyspace) {
        let (db, Self { by_key, by_time, .. }) = (key_event.db, self);
        if let Some(old_expires_at) = by_key.remove(db, key) {
            by_time.remove(&(old_expires_at, db, key.bytes.into()));
        }
        if is_local_write && let Some(expires_at) = keyspace.peek_entry(db, key).and_then(Entry::expires_at) {
            *by_key.get_or_default(db, key) = expires_at;
            by_time.insert((expires_at, db, key.bytes.into()));
        }
    }

    /// An outdated entry is harmless: a key is deleted only if its current expiry time has passed.
    fn on_database_event(&mut self, _: &DatabaseEvent, _: &mut Keyspace) {}
}

impl WritableReplicaExpires {
    pub fn key_count(&self) -> usize {
        self.by_time.len()
    }

    /// Enables tracking only on a writable replica. Call it after the replication role or the settings change.
    pub fn apply_role(&mut self, is_replica: bool, config: &Config) {
        self.is_writable_replica = is_replica && !config.replica_read_only;
    }

    /// Deletes up to `max_keys` tracked keys that have expired. Returns true if more may remain.
    pub fn expire_keys(&mut self, keyspace: &mut Keyspace, max_keys: usize) -> bool {
        for _ in 0..max_keys {
            let Self { by_key, by_time, .. } = self;
            if by_time.first().is_none_or(|(expires_at, ..)| *expires_at >= keyspace.now) {
                return false;
            }
            let (_, db, name) = by_time.pop_first().expect("by_time is not empty");
            let key = Key::new(&name);
            by_key.remove(db, key);
            if keyspace.peek_entry(db, key).is_none() {
                // A write lookup deletes an expired key.
                drop(keyspace.lookup_write(db, key));
                keyspace.change_log.end_command();
            }
        }
        true
    }
}
