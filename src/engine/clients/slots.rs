//! The slot map that stores the clients. Its slots are vector indexes, unrelated to cluster hash slots.

use std::ops::{Index, IndexMut};

use crate::engine::Client;

/// Identifies a client across threads. A slot is reused only with a new generation, so that a delayed message cannot
/// reach a newer client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId {
    slot: u32,
    generation: u32,
}

/// A slot map with generations.
#[derive(Default)]
pub(super) struct ClientSlots {
    /// Each slot's generation and client.
    slots: Vec<(u32, Option<Box<Client>>)>,
    free_slots: Vec<u32>,
}

impl ClientSlots {
    pub fn insert(&mut self, client: Client) -> ClientId {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push((0, None));
            self.slots.len() as u32 - 1
        });
        let (generation, slot_client) = &mut self.slots[slot as usize];
        *slot_client = Some(Box::new(client));
        ClientId { slot, generation: *generation }
    }

    /// Drops client `id`, which must exist.
    pub fn remove(&mut self, id: ClientId) {
        self.free_slots.push(id.slot);
        self.slots[id.slot as usize] = (id.generation.wrapping_add(1), None);
    }

    #[inline]
    pub fn get(&self, id: ClientId) -> Option<&Client> {
        let (generation, client) = &self.slots[id.slot as usize];
        client.as_deref().filter(|_| *generation == id.generation)
    }

    #[inline]
    pub fn get_mut(&mut self, id: ClientId) -> Option<&mut Client> {
        let (generation, client) = &mut self.slots[id.slot as usize];
        client.as_deref_mut().filter(|_| *generation == id.generation)
    }

    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub fn get_by_slot(&self, slot: usize) -> Option<(ClientId, &Client)> {
        let (generation, client) = self.slots.get(slot)?;
        Some((ClientId { slot: slot as u32, generation: *generation }, client.as_deref()?))
    }
}

impl Index<ClientId> for ClientSlots {
    type Output = Client;

    #[inline]
    fn index(&self, id: ClientId) -> &Client {
        self.get(id).expect("the client is connected")
    }
}

impl IndexMut<ClientId> for ClientSlots {
    #[inline]
    fn index_mut(&mut self, id: ClientId) -> &mut Client {
        self.get_mut(id).expect("the client is connected")
    }
}
