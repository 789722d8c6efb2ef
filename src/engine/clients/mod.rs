//! The clients, with their push output, memory accounting, transactions, watched keys and blocking state.

mod blocking;
mod client;
mod fieldsets;
mod memory;
mod push_buffer;
mod slots;
mod transaction;
mod watch;

use std::ops::{Index, IndexMut};
use std::rc::Rc;

pub use blocking::{BlockRequest, BlockedClients, WaitCondition};
pub use client::{Client, ClientFlags, ConnectionHandle};
pub use fieldsets::{Fieldset, Fieldsets};
pub use memory::BufferSizes;
pub use slots::ClientId;
pub use transaction::Transaction;
pub use watch::WatchTable;

use memory::ClientMemoryTotals;
use push_buffer::PendingPushQueue;
use slots::ClientSlots;

use crate::config::Config;
use crate::engine::User;
use crate::net::Address;
use crate::protocol::Protocol;

/// All clients, including internal ones (temporary, without a connection) and hidden ones (see
/// [`Clients::add_hidden_client`]).
#[derive(Default)]
pub struct Clients {
    slots: ClientSlots,
    by_public_id: ahash::HashMap<u64, ClientId>,
    last_public_id: u64,
    /// A client that disconnected during its script or module call. It is freed after that call returns.
    deferred_free_client: Option<ClientId>,
    push_queue: PendingPushQueue,
    memory_totals: ClientMemoryTotals,
    reusable_transaction: Option<Box<Transaction>>,
    watches: WatchTable,
    blocked: BlockedClients,
}

impl Clients {
    pub(super) fn apply_config(&mut self, config: &Config) {
        self.memory_totals.apply_config(config);
        self.push_queue.apply_config(config);
    }

    pub(super) fn insert(&mut self, mut client: Client) -> ClientId {
        self.last_public_id += 1;
        client.public_id = self.last_public_id;
        let id = self.slots.insert(client);
        self.by_public_id.insert(self.last_public_id, id);
        id
    }

    /// Adds a hidden client: one that has no connection and is neither listed nor counted. It has the permissions
    /// of `user`, or all permissions if there is none.
    pub fn add_hidden_client(&mut self, db: usize, protocol: Protocol, user: Option<Rc<User>>) -> ClientId {
        let null_address = Address::Tcp(([0; 4], 0).into());
        let mut client = Client::new(ConnectionHandle::NONE, null_address.clone(), null_address);
        // With `PENDING_PUSH` already set, the client is never added to the queue of push buffers to flush.
        (client.db, client.push_buffer.protocol, client.flags) = (db, protocol, ClientFlags::PENDING_PUSH);
        client.set_user(user);
        self.slots.insert(client)
    }

    /// Drops client `id`, which no component may refer to any longer.
    pub(super) fn remove(&mut self, id: ClientId) {
        let client = &mut self.slots[id];
        self.memory_totals.set_client_usage(&mut client.memory_accounting, 0, 0);
        self.by_public_id.remove(&client.public_id);
        self.slots.remove(id);
    }

    /// Marks client `id` as closing, and stores it in `deferred_free_client`. Returns the previous value of that field.
    pub(super) fn defer_free(&mut self, id: ClientId) -> Option<ClientId> {
        self.slots[id].flags |= ClientFlags::CLOSING;
        self.deferred_free_client.replace(id)
    }

    pub(super) fn is_free_deferred(&self, id: ClientId) -> bool {
        self.deferred_free_client == Some(id)
    }

    pub(super) fn take_deferred_free_client(&mut self) -> Option<ClientId> {
        self.deferred_free_client.take()
    }

    /// Returns the number of clients, excluding hidden ones.
    pub fn len(&self) -> usize {
        self.by_public_id.len()
    }

    /// Returns client `id`, or `None` if it has been freed.
    #[inline]
    pub fn get(&self, id: ClientId) -> Option<&Client> {
        self.slots.get(id)
    }

    /// Returns client `id`, or `None` if it has been freed.
    #[inline]
    pub fn get_mut(&mut self, id: ClientId) -> Option<&mut Client> {
        self.slots.get_mut(id)
    }

    /// Returns the client whose CLIENT ID is `public_id`.
    pub fn find_by_public_id(&self, public_id: u64) -> Option<ClientId> {
        self.by_public_id.get(&public_id).copied()
    }

    /// Iterates over the clients in unspecified order, skipping hidden ones.
    pub fn iter(&self) -> impl Iterator<Item = (ClientId, &Client)> {
        (0..self.slot_count()).filter_map(|slot_index| self.get_by_slot(slot_index))
    }

    /// Returns the number of slot map indexes (unrelated to hash slots), for incremental iteration with
    /// [`Clients::get_by_slot`].
    pub fn slot_count(&self) -> usize {
        self.slots.slot_count()
    }

    /// Returns the client at `slot_index`, unless that slot is empty or the client is hidden.
    pub fn get_by_slot(&self, slot_index: usize) -> Option<(ClientId, &Client)> {
        self.slots.get_by_slot(slot_index).filter(|(_, client)| !client.is_hidden())
    }
}

impl Index<ClientId> for Clients {
    type Output = Client;

    #[inline]
    fn index(&self, id: ClientId) -> &Client {
        &self.slots[id]
    }
}

impl IndexMut<ClientId> for Clients {
    #[inline]
    fn index_mut(&mut self, id: ClientId) -> &mut Client {
        &mut self.slots[id]
    }
}
