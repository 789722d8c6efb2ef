//! Client-side caching (CLIENT TRACKING): sends invalidation messages for keys that clients may have cached.
//!
//! In the default mode, the server records the clients that read each key (`readers.rs`), and notifies them once, at
//! the next change. In broadcast mode, it records no reads, and reports every changed key with a given prefix
//! (`broadcast.rs`). As in Redis, a key is identified by its name only, regardless of the database. Clients are
//! identified by their public IDs (the values of CLIENT ID), which are never reused, so a disconnect requires no scan
//! of the tracking table.

mod broadcast;
mod readers;

use std::collections::BTreeSet;
use std::mem;
use std::rc::Rc;

use broadcast::BroadcastTable;
use readers::TrackingTable;

use super::keyspace::{DatabaseEvent, KeyChange, KeyObserver};
use super::{AclCategories, Args, Client, ClientFlags, ClientId, Clients, Command};
use crate::config::Config;
use crate::protocol::{Protocol, Reply};
use crate::store::{EventClass, Key, Keyspace, Record};

/// The maximum number of keys evicted from the tracking table per tick after `tracking-table-max-keys` is lowered.
const MAX_KEY_EVICTIONS_PER_TICK: usize = 1000;

/// Selects the keys for which a client receives invalidations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TrackingMode {
    /// The keys that the client reads.
    #[default]
    Default,
    /// The keys that the client reads immediately after CLIENT CACHING YES.
    OptIn,
    /// The keys that the client reads, except immediately after CLIENT CACHING NO.
    OptOut,
    /// The keys that start with one of the client's prefixes.
    Broadcast,
}

/// The CLIENT TRACKING options of one client.
#[derive(Default)]
pub struct TrackingOptions {
    /// Selects the tracked keys.
    pub mode: TrackingMode,
    /// True if the client receives no invalidations for its own writes (NOLOOP).
    pub no_loop: bool,
    /// The public ID of the client that receives the invalidations instead (REDIRECT).
    pub redirect_id: Option<u64>,
    /// True if an invalidation was lost because the `redirect_id` client had disconnected.
    pub is_redirect_broken: bool,
    /// The key prefixes, in broadcast mode.
    pub prefixes: BTreeSet<Rc<[u8]>>,
}

/// The tracking state of all clients.
#[derive(Default)]
pub struct TrackingState {
    options_by_client: ahash::HashMap<u64, TrackingOptions>,
    tracking_table: TrackingTable,
    broadcast_table: BroadcastTable,
    /// `tracking-table-max-keys`, or zero for no limit.
    max_keys: u64,
}

impl TrackingState {
    /// Returns the options of the client with `public_id`, if it has tracking enabled.
    pub fn get_client_options(&self, public_id: u64) -> Option<&TrackingOptions> {
        self.options_by_client.get(&public_id)
    }

    /// Returns the number of clients with tracking enabled.
    #[inline]
    pub fn client_count(&self) -> usize {
        self.options_by_client.len()
    }

    /// Returns the number of keys in the tracking table.
    pub fn key_count(&self) -> usize {
        self.tracking_table.key_count()
    }

    /// Returns the number of (key, client) pairs in the tracking table.
    pub fn item_count(&self) -> usize {
        self.tracking_table.item_count()
    }

    /// Returns the number of distinct broadcast prefixes.
    pub fn count_prefixes(&self) -> usize {
        self.broadcast_table.count_prefixes()
    }
}

/// Invalidates the keys whose changes it observes.
struct Invalidator<'a> {
    tracking: &'a mut TrackingState,
    clients: &'a mut Clients,
}

impl KeyObserver for Invalidator<'_> {
    fn get_event_classes(&self) -> EventClass {
        if self.tracking.client_count() > 0 { EventClass::WRITES } else { EventClass::empty() }
    }

    fn on_key_change(&mut self, change: &KeyChange, _: &Keyspace) {
        // NOLOOP does not apply to an expiry or eviction, even if the client's own command triggered it.
        let is_explicit_write = !change.key_event.event.class.intersects(EventClass::EXPIRED | EventClass::EVICTED);
        self.tracking.invalidate_key(self.clients, change.key, change.origin_public_id.filter(|_| is_explicit_write));
    }

    fn on_database_event(&mut self, event: &DatabaseEvent, keyspace: &mut Keyspace) {
        match event {
            DatabaseEvent::BeforeFlush(_) | DatabaseEvent::BeforeSwap(_) => {
                self.tracking.invalidate_all_keys(self.clients, keyspace)
            }
            // The flush that precedes a load has invalidated all keys.
            DatabaseEvent::AfterLoad(_) => {}
        }
    }
}

impl TrackingState {
    pub(super) fn apply_config(&mut self, config: &Config) {
        self.max_keys = config.tracking_table_max_keys;
    }

    /// Returns the observer that sends invalidations to `clients`.
    pub(super) fn as_observer<'a>(&'a mut self, clients: &'a mut Clients) -> impl KeyObserver {
        Invalidator { tracking: self, clients }
    }

    /// Sends the broadcast invalidations of this tick, and incrementally enforces `tracking-table-max-keys`.
    pub(super) fn run_tick(&mut self, clients: &mut Clients, rng: &mut fastrand::Rng) {
        self.send_broadcast_invalidations(clients);
        self.evict_excess_keys(clients, rng, MAX_KEY_EVICTIONS_PER_TICK);
    }

    /// Adds the keys of a read-only command to the tracking table, if client `id` may cache them.
    pub(super) fn track_reads(
        &mut self,
        clients: &mut Clients,
        id: ClientId,
        command: &Command,
        args: &Args,
        rng: &mut fastrand::Rng,
    ) {
        let Client { public_id, flags, .. } = clients[id];
        let is_tracked = self.get_client_options(public_id).is_some_and(|options| match options.mode {
            TrackingMode::Default => true,
            TrackingMode::OptIn => flags.contains(ClientFlags::CACHING),
            TrackingMode::OptOut => !flags.contains(ClientFlags::CACHING),
            TrackingMode::Broadcast => false,
        });
        // For a script, the commands that it calls track the keys that it actually reads.
        if is_tracked && !command.get_acl_categories().contains(AclCategories::SCRIPTING) {
            command.visit_keys(args, |index, key_flags| {
                if key_flags.contains(super::KeyFlags::NOT_KEY) {
                    return;
                }
                let TrackingState { options_by_client, tracking_table: readers, .. } = self;
                readers
                    .add_reader(args.get_key(index), public_id, |reader_id| options_by_client.contains_key(&reader_id));
                self.evict_excess_keys(clients, rng, 1);
            });
        }
    }

    /// Enables tracking for client `id`, or updates its options. Existing prefixes are kept.
    pub(super) fn start_tracking(&mut self, clients: &mut Clients, id: ClientId, mut options: TrackingOptions) {
        let public_id = clients[id].public_id;
        options.prefixes.iter().for_each(|prefix| self.broadcast_table.add_subscriber(prefix, public_id));
        let existing_options = self.options_by_client.entry(public_id).or_default();
        options.prefixes.difference(&existing_options.prefixes).for_each(|prefix| clients[id].add_name_memory(prefix));
        existing_options.prefixes.extend(options.prefixes);
        options.prefixes = mem::take(&mut existing_options.prefixes);
        *existing_options = options;
    }

    /// Disables tracking for client `id`, if it is enabled.
    pub(super) fn stop_tracking(&mut self, clients: &mut Clients, id: ClientId, keyspace: &mut Keyspace) {
        let client = &mut clients[id];
        let Some(options) = self.options_by_client.remove(&client.public_id) else { return };
        client.flags -= ClientFlags::CACHING;
        options.prefixes.iter().for_each(|prefix| client.remove_name_memory(prefix));
        options.prefixes.iter().for_each(|prefix| self.broadcast_table.remove_subscriber(prefix, client.public_id));
        if self.options_by_client.is_empty() {
            self.clear_table(keyspace);
        }
    }

    /// Invalidates `key`. `origin_public_id` is the public ID of the client whose command changed it, if any.
    fn invalidate_key(&mut self, clients: &mut Clients, key: Key, origin_public_id: Option<u64>) {
        self.broadcast_table.record_changed_key(key.bytes, origin_public_id);
        if let Some(record) = self.tracking_table.remove_key(key) {
            self.notify_readers(clients, &record, origin_public_id);
        }
    }

    /// Sends a null invalidation, which covers all keys, to every tracking client.
    fn invalidate_all_keys(&mut self, clients: &mut Clients, keyspace: &mut Keyspace) {
        for public_id in self.options_by_client.keys().copied().collect::<Vec<_>>() {
            self.send_invalidation(clients, public_id, Reply::write_null);
        }
        self.clear_table(keyspace);
    }

    /// Returns true if the tracking table exceeds `tracking-table-max-keys`.
    pub(super) fn is_table_over_limit(&self) -> bool {
        (1..self.key_count() as u64).contains(&self.max_keys)
    }

    /// Evicts up to `max_count` keys from the tracking table. Their readers are notified, because they would miss the
    /// next change.
    fn evict_excess_keys(&mut self, clients: &mut Clients, rng: &mut fastrand::Rng, mut max_count: usize) {
        while max_count > 0
            && self.is_table_over_limit()
            && let Some(record) = self.tracking_table.remove_random_key(rng)
        {
            self.notify_readers(clients, &record, None);
            max_count -= 1;
        }
    }

    fn clear_table(&mut self, keyspace: &mut Keyspace) {
        if self.key_count() > 0 {
            keyspace.lazy_free_queue.items.push(Box::new(mem::take(&mut self.tracking_table)));
        }
    }

    fn notify_readers(&mut self, clients: &mut Clients, record: &Record, origin_public_id: Option<u64>) {
        for public_id in readers::iter_reader_ids(record) {
            if let Some(options) = self.get_client_options(public_id)
                && options.mode != TrackingMode::Broadcast
                && !(options.no_loop && origin_public_id == Some(public_id))
            {
                self.send_invalidation(clients, public_id, |push_buffer| push_buffer.write_bulk_array([record.key()]));
            }
        }
    }

    /// Sends the keys that `write_keys` writes to a tracking client, or to the client that it redirects to.
    fn send_invalidation(&mut self, clients: &mut Clients, public_id: u64, write_keys: impl FnOnce(&mut Reply)) {
        let options = self.options_by_client.get_mut(&public_id).expect("the client has tracking enabled");
        let (is_redirected, recipient_id) = (options.redirect_id.is_some(), options.redirect_id.unwrap_or(public_id));
        let Some(id) = clients.find_by_public_id(recipient_id) else {
            options.is_redirect_broken = true;
            if let Some(id) =
                clients.find_by_public_id(public_id).filter(|&id| clients[id].protocol() == Protocol::Resp3)
            {
                let push_buffer = clients.get_push_buffer(id);
                push_buffer.write_push_len(2);
                push_buffer.write_bulk("tracking-redir-broken");
                push_buffer.write_integer(recipient_id as i64);
            }
            return;
        };
        let header_fields: &[&str] = match clients[id].protocol() {
            Protocol::Resp3 => &["invalidate"],
            _ if is_redirected && clients[id].flags.contains(ClientFlags::SUBSCRIBED) => {
                &["message", "__redis__:invalidate"]
            }
            // Any other RESP2 client would misinterpret the message as a reply.
            _ => return,
        };
        let push_buffer = clients.get_push_buffer(id);
        push_buffer.write_push_len(header_fields.len() + 1);
        header_fields.iter().for_each(|field| push_buffer.write_bulk(field));
        write_keys(push_buffer);
    }
}
