//! WATCH. Each change increments the watched key's version, so its cost does not depend on the number of watchers.

use std::mem;

use crate::engine::keyspace::{DatabaseEvent, KeyChange, KeyObserver};
use crate::engine::{Client, ClientId, Clients, DbKey, KeyMap};
use crate::store::{EventClass, Key, Keyspace};

/// A key that one client watches, with its state at the time of WATCH.
pub(super) struct WatchedKey {
    db_key: DbKey,
    version: u64,
    existed: bool,
}

#[derive(Default)]
struct KeyWatchers {
    version: u64,
    clients: ahash::HashSet<ClientId>,
}

/// All watched keys.
#[derive(Default)]
pub struct WatchTable(KeyMap<KeyWatchers>);

impl WatchTable {
    /// Returns the number of watched keys.
    pub fn key_count(&self) -> usize {
        self.0.len()
    }

    /// Increments the version of each key that is watched in one of `dbs` and exists in any of `dbs`.
    fn touch_databases(&mut self, keyspace: &Keyspace, dbs: &[usize]) {
        for (db_key, watchers) in self.0.iter_mut().filter(|(db_key, _)| dbs.contains(&db_key.db)) {
            watchers.version += u64::from(dbs.iter().any(|&db| keyspace.peek_entry(db, db_key.key()).is_some()));
        }
    }
}

impl KeyObserver for WatchTable {
    fn get_event_classes(&self) -> EventClass {
        if self.key_count() == 0 { EventClass::empty() } else { EventClass::WRITES }
    }

    fn on_key_change(&mut self, change: &KeyChange, _: &Keyspace) {
        if let Some(watchers) = self.0.get_mut(change.key_event.db, change.key) {
            watchers.version += 1;
        }
    }

    fn on_database_event(&mut self, event: &DatabaseEvent, keyspace: &mut Keyspace) {
        match event {
            DatabaseEvent::BeforeFlush(dbs) => dbs.iter().for_each(|&db| self.touch_databases(keyspace, &[db])),
            DatabaseEvent::BeforeSwap(dbs) | DatabaseEvent::AfterLoad(dbs) => self.touch_databases(keyspace, dbs),
        }
    }
}

impl Client {
    /// Returns the number of keys that the client watches.
    pub fn watched_key_count(&self) -> usize {
        self.watched_keys.len()
    }
}

impl Clients {
    pub fn watches(&self) -> &WatchTable {
        &self.watches
    }

    pub(in crate::engine) fn watches_mut(&mut self) -> &mut WatchTable {
        &mut self.watches
    }

    /// Adds `key` in database `db` to the watched keys of client `id`. `existed` is true if the key exists now.
    pub(in crate::engine) fn watch_key(&mut self, id: ClientId, db: usize, key: Key, existed: bool) {
        let watchers = self.watches.0.get_or_default(db, key);
        if watchers.clients.insert(id) {
            self.slots[id].watched_keys.push(WatchedKey {
                db_key: DbKey::new(db, key),
                version: watchers.version,
                existed,
            });
            self.slots[id].add_name_memory(key.bytes);
        }
    }

    /// Removes all watches of client `id`.
    pub(in crate::engine) fn unwatch_all_keys(&mut self, id: ClientId) {
        for WatchedKey { db_key, .. } in mem::take(&mut self.slots[id].watched_keys) {
            self.slots[id].remove_name_memory(db_key.key().bytes);
            let clients = &mut self.watches.0.get_or_default(db_key.db, db_key.key()).clients;
            clients.remove(&id);
            if clients.is_empty() {
                self.watches.0.remove(db_key.db, db_key.key());
            }
        }
    }

    /// Returns true if a key that client `id` watches has changed or expired.
    #[inline]
    pub fn is_watch_dirty(&self, id: ClientId, keyspace: &Keyspace) -> bool {
        self.slots[id].watched_keys.iter().any(|WatchedKey { db_key, version, existed }| {
            self.watches.0.get(db_key.db, db_key.key()).is_none_or(|watchers| watchers.version != *version)
                || (*existed && keyspace.peek_entry(db_key.db, db_key.key()).is_none())
        })
    }
}
