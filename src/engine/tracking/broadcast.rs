//! Broadcast tracking (BCAST). The keys that change in one tick are collected per prefix and sent as one message.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::rc::Rc;

use bytes::Bytes;

use crate::engine::{Clients, TrackingState};
use crate::protocol::Reply;

#[derive(Default)]
struct PrefixState {
    /// The public IDs of the clients that track this prefix.
    subscribers: BTreeSet<u64>,
    /// Each changed key, with the public ID of the client that made all of its changes, if a single client did.
    changed_keys: BTreeMap<Box<[u8]>, Option<u64>>,
}

#[derive(Default)]
pub struct BroadcastTable {
    /// Indexed by length and then by prefix, so that a change costs one lookup per distinct length instead of one per
    /// prefix.
    by_length: BTreeMap<usize, ahash::HashMap<Rc<[u8]>, PrefixState>>,
    /// The prefixes that have changed keys.
    dirty_prefixes: Vec<Box<[u8]>>,
}

impl BroadcastTable {
    pub fn count_prefixes(&self) -> usize {
        self.by_length.values().map(|prefixes| prefixes.len()).sum()
    }

    fn get_mut(&mut self, prefix: &[u8]) -> Option<&mut PrefixState> {
        self.by_length.get_mut(&prefix.len())?.get_mut(prefix)
    }

    pub fn add_subscriber(&mut self, prefix: &Rc<[u8]>, public_id: u64) {
        self.by_length
            .entry(prefix.len())
            .or_default()
            .entry(prefix.clone())
            .or_default()
            .subscribers
            .insert(public_id);
    }

    pub fn remove_subscriber(&mut self, prefix: &[u8], public_id: u64) {
        let prefixes = self.by_length.get_mut(&prefix.len()).expect("the client tracks this prefix");
        let subscribers = &mut prefixes.get_mut(prefix).expect("the client tracks this prefix").subscribers;
        subscribers.remove(&public_id);
        if subscribers.is_empty() {
            prefixes.remove(prefix);
        }
        if prefixes.is_empty() {
            self.by_length.remove(&prefix.len());
        }
    }

    pub fn record_changed_key(&mut self, key: &[u8], origin_public_id: Option<u64>) {
        for (&length, prefixes) in self.by_length.range_mut(..=key.len()) {
            let Some(PrefixState { changed_keys, .. }) = prefixes.get_mut(&key[..length]) else { continue };
            if changed_keys.is_empty() {
                self.dirty_prefixes.push(key[..length].into());
            }
            match changed_keys.get_mut(key) {
                Some(single_origin) => {
                    *single_origin = single_origin.filter(|&earlier_origin| Some(earlier_origin) == origin_public_id)
                }
                None => _ = changed_keys.insert(key.into(), origin_public_id),
            }
        }
    }
}

impl TrackingState {
    /// Sends the collected invalidations. Keys are filtered by ACL permissions, so call it before a client's
    /// permissions change.
    pub(in crate::engine) fn send_broadcast_invalidations(&mut self, clients: &mut Clients) {
        for prefix in mem::take(&mut self.broadcast_table.dirty_prefixes) {
            let Some(prefix_state) = self.broadcast_table.get_mut(&prefix).filter(|it| !it.changed_keys.is_empty())
            else {
                continue;
            };
            let (changed_keys, subscribers) =
                (mem::take(&mut prefix_state.changed_keys), Vec::from_iter(prefix_state.subscribers.iter().copied()));
            let origin_public_ids: ahash::HashSet<_> = changed_keys.values().flatten().collect();
            let mut encoded_keys = Reply::default();
            encoded_keys.write_bulk_array(changed_keys.keys().map(|key| &**key));
            let encoded_keys = Bytes::from(encoded_keys.to_vec());
            for public_id in subscribers {
                let skips_own_writes =
                    origin_public_ids.contains(&public_id) && self.options_by_client[&public_id].no_loop;
                let user = clients.find_by_public_id(public_id).and_then(|id| clients[id].user.clone());
                let restricted_user = user.filter(|user| !user.may_read_all_keys());
                if !skips_own_writes && restricted_user.is_none() {
                    self.send_invalidation(clients, public_id, |push_buffer| {
                        push_buffer.write_encoded((&encoded_keys).into())
                    });
                    continue;
                }
                let keys = changed_keys
                    .iter()
                    .filter(|(_, origin_public_id)| !skips_own_writes || **origin_public_id != Some(public_id));
                let is_readable = |key: &&[u8]| restricted_user.as_ref().is_none_or(|user| user.may_read_key(key));
                let keys: Vec<_> = keys.map(|(key, _)| &**key).filter(is_readable).collect();
                if !keys.is_empty() {
                    self.send_invalidation(clients, public_id, |push_buffer| push_buffer.write_bulk_array(keys));
                }
            }
        }
    }
}
