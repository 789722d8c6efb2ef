//! The interface of the features that react to changes of keys.

use crate::store::{EventClass, Key, KeyEvent, Keyspace, Subkeys};

/// Receives every creation, change and removal of a key: individually if a command, an expiry or an eviction causes it,
/// and as a [`DatabaseEvent`] if whole databases are flushed, swapped or loaded.
///
/// To add an observer, implement this trait and list it in `for_each_observer`.
pub(in crate::engine) trait KeyObserver {
    /// Returns the classes of the events that the observer currently needs. If the set is empty, the observer is not
    /// called and adds no cost to a write. Otherwise it also receives every change of a key's type, and every
    /// [`DatabaseEvent`].
    ///
    /// Whenever the result changes, `Engine::update_event_subscriptions` must be called.
    fn get_event_classes(&self) -> EventClass;

    /// Called for each event in order, after the command that caused it, so `keyspace` may include later changes.
    fn on_key_change(&mut self, change: &KeyChange, keyspace: &Keyspace);

    /// Called once for an operation on whole databases, whose keys are not reported one by one. The observer may pass
    /// its own data to the lazy-free queue of `keyspace`, but must not modify keys.
    fn on_database_event(&mut self, event: &DatabaseEvent, keyspace: &mut Keyspace);
}

/// An event on one key, with its origin.
pub(in crate::engine) struct KeyChange<'a> {
    pub key: Key<'a>,
    pub subkeys: Subkeys<'a>,
    pub key_event: &'a KeyEvent,
    /// The public ID of the client whose command caused the event, if any.
    pub origin_public_id: Option<u64>,
    /// True if the origin is a regular client of this server: neither the primary nor a hidden client.
    pub is_local_write: bool,
}

/// An operation on the databases with the given indexes. It is reported while the affected keys can be read.
#[derive(Debug)]
pub(in crate::engine) enum DatabaseEvent<'a> {
    /// All keys are about to be deleted.
    BeforeFlush(&'a [usize]),
    /// Two different databases are about to exchange their keys.
    BeforeSwap(&'a [usize]),
    /// The databases, which were flushed before, now hold the keys of a snapshot.
    AfterLoad(&'a [usize]),
}
