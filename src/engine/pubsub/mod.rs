//! Pub/sub subscriptions and message delivery.
//!
//! Each subscription is in two indexed sets, the channel's and the client's, so subscribing and unsubscribing take
//! constant time and publishing iterates over a dense array. `message.rs` encodes a message once for all its
//! recipients.

mod message;
mod notifications;

use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};

use message::MessageEncoder;
use notifications::NotificationSettings;

use super::{ClientFlags, ClientId, Clients, User, Users};
use crate::protocol::{BytesRef, glob};
use crate::store::{SlotSet, compute_key_slot};

type FastIndexSet<T> = IndexSet<T, ahash::RandomState>;
type SubscribersByName = IndexMap<Rc<[u8]>, FastIndexSet<ClientId>, ahash::RandomState>;

/// The type of a subscription. Each type has a separate namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubscriptionType {
    /// A channel (SUBSCRIBE).
    Channel,
    /// Every channel that matches a glob pattern (PSUBSCRIBE).
    Pattern,
    /// A shard channel (SSUBSCRIBE), which belongs to a hash slot. Patterns do not match it.
    Shard,
}

impl SubscriptionType {
    const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::Shard];
}

/// Maps a channel or pattern to the name of the ACL user that subscribed to it.
type UserNamesByChannel = ahash::HashMap<Rc<[u8]>, Box<[u8]>>;

/// All subscriptions.
#[derive(Default)]
pub struct PubSub {
    /// Indexed by [`SubscriptionType`].
    subscribers_by_name: [SubscribersByName; 3],
    /// Each client's channels and patterns, indexed by [`SubscriptionType`].
    names_by_client: ahash::HashMap<ClientId, [FastIndexSet<Rc<[u8]>>; 3]>,
    /// For each client that has authenticated since it subscribed, the ACL users that created its subscriptions,
    /// indexed by [`SubscriptionType`].
    subscribing_users_by_client: ahash::HashMap<ClientId, [UserNamesByChannel; 3]>,
    message_encoder: MessageEncoder,
    notifications: NotificationSettings,
}

impl PubSub {
    /// Returns the number of clients with at least one subscription.
    pub fn subscribed_client_count(&self) -> usize {
        self.names_by_client.len()
    }

    /// Iterates over the channels or patterns of `subscription_type` that have a subscriber.
    pub fn iter_names(&self, subscription_type: SubscriptionType) -> impl ExactSizeIterator<Item = &[u8]> {
        self.subscribers_by_name[subscription_type as usize].keys().map(|name| &**name)
    }

    /// Returns the number of subscribers of the channel or pattern `name`.
    pub fn count_subscribers(&self, subscription_type: SubscriptionType, name: &[u8]) -> usize {
        self.subscribers_by_name[subscription_type as usize].get(name).map_or(0, FastIndexSet::len)
    }

    /// Returns the number of subscriptions of `subscription_type` that client `id` has.
    pub fn count_subscriptions(&self, id: ClientId, subscription_type: SubscriptionType) -> usize {
        self.names_by_client.get(&id).map_or(0, |names| names[subscription_type as usize].len())
    }

    /// Returns the channels or patterns of `subscription_type` that client `id` subscribes to.
    pub fn get_client_subscriptions(&self, id: ClientId, subscription_type: SubscriptionType) -> Vec<Rc<[u8]>> {
        self.names_by_client
            .get(&id)
            .into_iter()
            .flat_map(|names| &names[subscription_type as usize])
            .cloned()
            .collect()
    }

    /// Subscribes client `id` to `name`. Does nothing if it is already subscribed.
    pub(super) fn add_subscription(
        &mut self,
        clients: &mut Clients,
        id: ClientId,
        subscription_type: SubscriptionType,
        name: &[u8],
    ) {
        let subscribers_by_name = &mut self.subscribers_by_name[subscription_type as usize];
        let name =
            subscribers_by_name.get_key_value(name).map_or_else(|| name.into(), |(shared_name, _)| shared_name.clone());
        subscribers_by_name.entry(name.clone()).or_default().insert(id);
        if self.names_by_client.entry(id).or_default()[subscription_type as usize].insert(name.clone()) {
            clients[id].add_name_memory(&name);
        }
        clients[id].flags |= ClientFlags::SUBSCRIBED;
    }

    /// Unsubscribes client `id` from `name`. Does nothing if it is not subscribed.
    pub(super) fn remove_subscription(
        &mut self,
        clients: &mut Clients,
        id: ClientId,
        subscription_type: SubscriptionType,
        name: &[u8],
    ) {
        let Some(names) = self.names_by_client.get_mut(&id) else { return };
        if !names[subscription_type as usize].swap_remove(name) {
            return;
        }
        clients[id].remove_name_memory(name);
        self.subscribing_users_by_client
            .entry(id)
            .and_modify(|users| _ = users[subscription_type as usize].remove(name));
        let subscribers_by_name = &mut self.subscribers_by_name[subscription_type as usize];
        subscribers_by_name[name].swap_remove(&id);
        if subscribers_by_name[name].is_empty() {
            subscribers_by_name.swap_remove(name);
        }
        if names.iter().all(FastIndexSet::is_empty) {
            self.names_by_client.remove(&id);
            self.subscribing_users_by_client.remove(&id);
            clients[id].flags -= ClientFlags::SUBSCRIBED;
        }
    }

    /// Closes the shard channels that hash to one of `slots`.
    pub(super) fn close_shard_channels(&mut self, clients: &mut Clients, slots: &SlotSet) {
        let names = self.iter_names(SubscriptionType::Shard).filter(|name| slots.contains(compute_key_slot(name)));
        for name in Vec::from_iter(names.map(<[u8]>::to_vec)) {
            self.close_shard_channel(clients, &name);
        }
    }

    /// Removes all subscriptions to the shard channel `name`, and sends `sunsubscribe` to each subscriber.
    fn close_shard_channel(&mut self, clients: &mut Clients, name: &[u8]) {
        for id in self.subscribers_by_name[SubscriptionType::Shard as usize].get(name).cloned().unwrap_or_default() {
            self.remove_subscription(clients, id, SubscriptionType::Shard, name);
            let (count, push_buffer) =
                (self.count_subscriptions(id, SubscriptionType::Shard), clients.get_push_buffer(id));
            push_buffer.write_push_len(3);
            push_buffer.write_bulk("sunsubscribe");
            push_buffer.write_bulk(name);
            push_buffer.write_count(count);
        }
    }

    pub(super) fn unsubscribe_from_all(&mut self, clients: &mut Clients, id: ClientId) {
        for subscription_type in SubscriptionType::ALL {
            self.get_client_subscriptions(id, subscription_type)
                .iter()
                .for_each(|name| self.remove_subscription(clients, id, subscription_type, name));
        }
    }

    /// Sends `message` to the subscribers of `channel` and of matching patterns. Returns the number of deliveries.
    pub fn publish_message(&mut self, clients: &mut Clients, channel: &[u8], message: BytesRef) -> usize {
        let mut receiver_count = self.send_to_channel(clients, SubscriptionType::Channel, b"message", channel, message);
        for index in 0..self.subscribers_by_name[SubscriptionType::Pattern as usize].len() {
            let (pattern, _) = self.subscribers_by_name[SubscriptionType::Pattern as usize]
                .get_index(index)
                .expect("index is in range");
            if glob::matches(pattern, channel) {
                receiver_count += self.send_to_subscribers(
                    clients,
                    SubscriptionType::Pattern,
                    index,
                    &[b"pmessage", &pattern.clone(), channel],
                    message,
                );
            }
        }
        receiver_count
    }

    /// Sends `message` to the subscribers of the shard channel `channel`. Returns the number of subscribers.
    pub fn publish_shard_message(&mut self, clients: &mut Clients, channel: &[u8], message: BytesRef) -> usize {
        self.send_to_channel(clients, SubscriptionType::Shard, b"smessage", channel, message)
    }

    #[inline]
    fn send_to_channel(
        &mut self,
        clients: &mut Clients,
        subscription_type: SubscriptionType,
        message_type: &[u8],
        channel: &[u8],
        message: BytesRef,
    ) -> usize {
        let index = self.subscribers_by_name[subscription_type as usize].get_index_of(channel);
        index.map_or(0, |index| {
            self.send_to_subscribers(clients, subscription_type, index, &[message_type, channel], message)
        })
    }

    fn send_to_subscribers(
        &mut self,
        clients: &mut Clients,
        subscription_type: SubscriptionType,
        index: usize,
        header_fields: &[&[u8]],
        message: BytesRef,
    ) -> usize {
        let subscribers = &self.subscribers_by_name[subscription_type as usize][index];
        self.message_encoder.send_message(clients, subscribers.iter().copied(), header_fields, message);
        subscribers.len()
    }

    /// Returns true if client `id` has authenticated since it created one of its subscriptions.
    pub(super) fn has_subscribing_users(&self, id: ClientId) -> bool {
        self.subscribing_users_by_client.contains_key(&id)
    }

    /// Returns true if each subscription of client `id` is allowed for the user that created it: the recorded previous
    /// user, or else `user`.
    pub(super) fn may_keep_subscriptions(&self, id: ClientId, user: &User, users: &Users) -> bool {
        let is_subscription_allowed = |subscription_type: SubscriptionType, name: &Rc<[u8]>| {
            let previous_user_name =
                self.subscribing_users_by_client.get(&id).and_then(|users| users[subscription_type as usize].get(name));
            let subscribing_user = previous_user_name.map_or(Some(user), |name| users.get(name).map(Rc::as_ref));
            subscribing_user
                .is_some_and(|user| user.allows_channel(name, subscription_type == SubscriptionType::Pattern))
        };
        SubscriptionType::ALL.into_iter().all(|subscription_type| {
            self.get_client_subscriptions(id, subscription_type)
                .iter()
                .all(|name| is_subscription_allowed(subscription_type, name))
        })
    }

    /// Records the current user of client `id` as the creator of its subscriptions. Call it before the user changes.
    pub(super) fn record_subscribing_user(&mut self, clients: &Clients, id: ClientId) {
        let Some(user) = clients[id].user() else { return };
        for subscription_type in SubscriptionType::ALL {
            for name in self.get_client_subscriptions(id, subscription_type) {
                let users = &mut self.subscribing_users_by_client.entry(id).or_default()[subscription_type as usize];
                users.entry(name).or_insert_with(|| user.name.clone());
            }
        }
    }
}
