//! Connects the store's keyspace to its [`KeyObserver`]s, and performs the operations on whole databases.
//!
//! A *key event* records one change of a key. The write path records only the events that an observer needs, so without
//! observers a write costs one branch. The recorded events are dispatched after each command.

mod key_map;
mod module_events;
mod observer;
mod replica_expires;
#[cfg(test)]
mod tests;

use std::mem;

pub use key_map::{DbKey, KeyMap};
pub(super) use module_events::ModuleKeyEvents;
pub(super) use observer::{DatabaseEvent, KeyChange, KeyObserver};
pub(super) use replica_expires::WritableReplicaExpires;
#[cfg(test)]
pub(super) use tests::RecordingObserver;

use super::{ClientFlags, ClientId, Engine};
use crate::store::{EventClass, Key, KeyEvent, StagingKeyspace};

/// Evaluates `$body` with each observer of `$engine`, in the order in which they see an event. It is a macro so that
/// the calls are statically dispatched, and so that each observer borrows only the components that it needs.
macro_rules! for_each_observer {
    ($engine:ident, |$observer:ident| $body:expr) => {
        for_each_observer!(@each $observer, $body, [
            $engine.clients.watches_mut(),
            $engine.clients.blocked_mut(),
            &mut $engine.deferred,
            &mut $engine.replica_expires,
            &mut $engine.tracking.as_observer(&mut $engine.clients),
            &mut $engine.module_key_events,
            &mut $engine.pubsub.as_observer(&mut $engine.clients),
        ]);
        #[cfg(test)]
        for_each_observer!(@each $observer, $body, [&mut $engine.recording_observer]);
    };
    (@each $observer:ident, $body:expr, [$($source:expr),+ $(,)?]) => {{
        $({
            let $observer = $source;
            $body;
        })+
    }};
}

impl Engine {
    /// Makes the write path record the event classes that the observers need. Call it whenever the result of a
    /// [`KeyObserver::get_event_classes`] may have changed.
    pub(super) fn update_event_subscriptions(&mut self) {
        let mut classes = EventClass::empty();
        for_each_observer!(self, |observer| classes |= observer.get_event_classes());
        self.keyspace.key_events.subscribed_classes = classes;
    }

    /// Dispatches the buffered key events.
    #[inline]
    pub fn dispatch_key_events(&mut self) {
        self.dispatch_key_events_from(None);
    }

    /// Dispatches the buffered key events, which a command of `origin_client` has caused.
    #[inline]
    pub(super) fn dispatch_key_events_from(&mut self, origin_client: Option<ClientId>) {
        if !self.keyspace.key_events.is_empty() {
            self.drain_key_events(origin_client);
        }
    }

    fn drain_key_events(&mut self, origin_client: Option<ClientId>) {
        let origin_client = origin_client.and_then(|id| self.clients.get(id));
        let is_local_write =
            origin_client.is_some_and(|client| !client.flags.contains(ClientFlags::PRIMARY) && !client.is_hidden());
        let origin_public_id = origin_client.map(|client| client.public_id);
        let mut key_events = mem::take(&mut self.keyspace.key_events);
        for (key, subkeys, key_event) in key_events.iter_with_subkeys() {
            let change = KeyChange { key: Key::new(key), subkeys, key_event, origin_public_id, is_local_write };
            for_each_observer!(self, |observer| if key_event.is_selected_by(observer.get_event_classes()) {
                observer.on_key_change(&change, &self.keyspace);
            });
        }
        key_events.clear();
        self.keyspace.key_events = key_events;
    }

    fn dispatch_database_event(&mut self, event: &DatabaseEvent) {
        for_each_observer!(self, |observer| if !observer.get_event_classes().is_empty() {
            observer.on_database_event(event, &mut self.keyspace);
        });
    }

    /// Deletes all keys of database `db`, or of all databases if `db` is `None`.
    pub fn flush_databases(&mut self, db: Option<usize>, lazy: bool) {
        let dbs = Vec::from_iter(db.map_or(0..self.keyspace.databases().len(), |db| db..db + 1));
        self.dispatch_database_event(&DatabaseEvent::BeforeFlush(&dbs));
        dbs.into_iter().for_each(|db| self.keyspace.flush_database(db, lazy));
    }

    /// Swaps the contents of `first_db` and `second_db`.
    pub fn swap_databases(&mut self, first_db: usize, second_db: usize) {
        if first_db != second_db {
            self.dispatch_database_event(&DatabaseEvent::BeforeSwap(&[first_db, second_db]));
        }
        self.keyspace.swap_databases(first_db, second_db);
    }

    /// Replaces all databases with those of `staging_keyspace`.
    pub fn replace_databases(&mut self, staging_keyspace: StagingKeyspace) {
        self.flush_databases(None, true);
        self.keyspace.replace_databases(staging_keyspace);
        let dbs = Vec::from_iter(0..self.keyspace.databases().len());
        self.dispatch_database_event(&DatabaseEvent::AfterLoad(&dbs));
    }

    /// Deletes up to `max_keys` expired keys that clients of this writable replica have written. Returns true if more
    /// may remain.
    pub fn expire_replica_keys(&mut self, max_keys: usize) -> bool {
        !self.admission.is_paused() && self.replica_expires.expire_keys(&mut self.keyspace, max_keys)
    }

    /// Returns the number of keys that this writable replica must expire itself.
    pub fn count_replica_expires(&self) -> usize {
        self.replica_expires.key_count()
    }

    /// Sets the event classes that [`Engine::take_module_key_events`] returns.
    pub fn set_module_event_classes(&mut self, classes: EventClass) {
        self.module_key_events.set_event_classes(classes);
        self.update_event_subscriptions();
    }

    /// Returns the key events since the last call, each with its key.
    #[inline]
    pub fn take_module_key_events(&mut self) -> Vec<(Box<[u8]>, KeyEvent)> {
        self.dispatch_key_events();
        self.module_key_events.take_events()
    }
}
