//! Adds and frees clients, and changes the client state that spans several components.

use std::rc::Rc;

use super::{
    Client, ClientFlags, ClientId, ConnectionHandle, Context, Engine, Host, SubscriptionType, TrackingOptions, User,
    Users,
};
use crate::net::Address;
use crate::store::Key;

impl Engine {
    /// Registers a newly connected `client` with the default ACL user, and returns its ID.
    pub fn add_client(&mut self, mut client: Client) -> ClientId {
        (client.created_at, client.last_active_at) = (self.monotonic_ms(), self.monotonic_ms());
        client.flags.set(ClientFlags::CLUSTER_ROUTED, self.config.cluster_enabled);
        self.diagnostics.stats_mut().accepted_connections += 1;
        self.admission.reset_authentication(&mut client);
        self.clients.insert(client)
    }

    /// Adds the client that executes the primary's replication stream. It does not own the connection to the primary.
    pub fn add_primary_client(&mut self, address: Address, local_address: Address) -> ClientId {
        let mut client = Client::new(ConnectionHandle::NONE, address, local_address);
        (client.flags, client.created_at, client.last_active_at) =
            (ClientFlags::PRIMARY, self.monotonic_ms(), self.monotonic_ms());
        self.clients.insert(client)
    }

    /// Runs `callback` with an *internal client*, a temporary client that has no connection, and then frees that
    /// client.
    pub fn with_internal_client<R>(&mut self, host: &mut dyn Host, callback: impl FnOnce(&mut Context) -> R) -> R {
        let address = Address::Unix(std::path::Path::new("internal").into());
        let id = self.clients.insert(Client::new(ConnectionHandle::NONE, address.clone(), address));
        let result = callback(&mut Context::new(self, host, id));
        self.free_client(id);
        result
    }

    /// Frees a client that [`Clients::add_hidden_client`](super::Clients::add_hidden_client) has added.
    pub fn remove_hidden_client(&mut self, id: ClientId) {
        self.free_client(id);
    }

    /// Frees client `id` and schedules its connection to close. Its remaining commands are not executed.
    ///
    /// To disconnect the client whose command is executing, set [`ClientFlags::CLOSING`] instead.
    pub fn disconnect_client(&mut self, id: ClientId) {
        self.clients.schedule_close(id);
        self.free_client(id);
    }

    /// Frees client `id`. If its script, module call or MIGRATE is running, the client is freed after that returns.
    pub(super) fn free_client(&mut self, id: ClientId) {
        if self.deferred.has_external_job(id) {
            self.clients[id].flags |= ClientFlags::DISCONNECTED | ClientFlags::CLOSING;
        } else if !self.is_client_in_use(id) {
            self.clear_client_state(id);
            self.clients.remove(id);
        } else if let Some(previous_id) = self.clients.defer_free(id)
            && !self.is_client_in_use(previous_id)
        {
            self.free_client(previous_id);
        }
    }

    /// Returns true if a script or module call of client `id` is on the call stack.
    fn is_client_in_use(&self, id: ClientId) -> bool {
        self.admission.busy_script().is_some_and(|busy_script| busy_script.client_id == id)
            || self.clients.get(id).is_some_and(|client| client.flags.contains(ClientFlags::IN_MODULE))
    }

    /// Clears the deferral, blocking, MONITOR, transaction, subscription and tracking state of client `id`, as RESET
    /// does.
    pub fn clear_client_state(&mut self, id: ClientId) {
        self.cancel_deferred_command(id);
        self.clients.remove_blocked_state(id);
        self.clients[id].fieldsets = None;
        self.diagnostics.remove_monitor(&mut self.clients, id);
        self.discard_transaction(id);
        self.pubsub.unsubscribe_from_all(&mut self.clients, id);
        self.tracking.stop_tracking(&mut self.clients, id, &mut self.keyspace);
        self.update_event_subscriptions();
    }

    /// Discards the open transaction of client `id`, if there is one, and unwatches its keys.
    pub fn discard_transaction(&mut self, id: ClientId) {
        self.unwatch_all_keys(id);
        if let Some(transaction) = self.clients.take_transaction(id) {
            self.clients.recycle_transaction(transaction);
        }
    }

    /// Makes the next EXEC of client `id` fail if `key` in database `db` changes first.
    pub fn watch_key(&mut self, id: ClientId, db: usize, key: Key) {
        // An already expired key is deleted now, so that its deletion does not count as a change.
        let existed = self.keyspace.check_key_exists(db, key);
        self.dispatch_key_events();
        self.clients.watch_key(id, db, key, existed);
        self.update_event_subscriptions();
    }

    /// Removes all watches of client `id`.
    #[inline]
    pub fn unwatch_all_keys(&mut self, id: ClientId) {
        if self.clients[id].watched_key_count() > 0 {
            self.clients.unwatch_all_keys(id);
            self.update_event_subscriptions();
        }
    }

    /// Subscribes client `id` to `name`. Does nothing if it is already subscribed.
    pub fn add_subscription(&mut self, id: ClientId, subscription_type: SubscriptionType, name: &[u8]) {
        self.pubsub.add_subscription(&mut self.clients, id, subscription_type, name);
        self.update_event_subscriptions();
    }

    /// Unsubscribes client `id` from `name`. Does nothing if it is not subscribed.
    pub fn remove_subscription(&mut self, id: ClientId, subscription_type: SubscriptionType, name: &[u8]) {
        self.pubsub.remove_subscription(&mut self.clients, id, subscription_type, name);
        self.update_event_subscriptions();
    }

    /// Enables tracking for client `id`, or updates its options. Existing prefixes are kept.
    pub fn start_tracking(&mut self, id: ClientId, options: TrackingOptions) {
        self.tracking.start_tracking(&mut self.clients, id, options);
        self.update_event_subscriptions();
    }

    /// Disables tracking for client `id`, if it is enabled.
    pub fn stop_tracking(&mut self, id: ClientId) {
        self.tracking.stop_tracking(&mut self.clients, id, &mut self.keyspace);
        self.update_event_subscriptions();
    }

    /// Replaces all users. `caller` is the client whose command is executing, if any.
    pub fn set_users(&mut self, users: Users, caller: Option<ClientId>) {
        self.admission.set_users(users);
        self.refresh_client_users(caller);
    }

    /// Assigns each client the current version of its user. Disconnects clients whose user was deleted or may no longer
    /// access one of their subscribed channels.
    pub(super) fn refresh_client_users(&mut self, caller: Option<ClientId>) {
        self.tracking.send_broadcast_invalidations(&mut self.clients);
        let is_outdated = |user: &Rc<User>| {
            self.admission.users().get(&user.name).is_none_or(|current_user| !Rc::ptr_eq(current_user, user))
        };
        let affected_clients = self.clients.iter().filter_map(|(id, client)| {
            let user = client.user.as_ref()?;
            (is_outdated(user) || self.pubsub.has_subscribing_users(id)).then(|| (id, user.clone()))
        });
        for (id, old_user) in Vec::from_iter(affected_clients) {
            let user = self.admission.users().get(&old_user.name).cloned();
            let may_stay_connected =
                user.as_ref().is_some_and(|user| self.pubsub.may_keep_subscriptions(id, user, self.admission.users()));
            let client = &mut self.clients[id];
            let unauthenticated_flag = client.flags & ClientFlags::UNAUTHENTICATED;
            // The rest of a disconnected client's transaction executes with no permissions.
            let user = user.filter(|_| may_stay_connected).unwrap_or_else(|| User::new_unprivileged().into());
            client.set_user(Some(user));
            client.flags |= unauthenticated_flag;
            if !may_stay_connected && caller == Some(id) {
                client.flags |= ClientFlags::CLOSING;
                self.pubsub.unsubscribe_from_all(&mut self.clients, id);
                self.update_event_subscriptions();
            } else if !may_stay_connected {
                self.disconnect_client(id);
            }
        }
    }
}
