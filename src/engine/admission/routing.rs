//! Cluster routing: checks whether this node serves a command's keys, and determines the redirect if not.
//!
//! The thread that parses a command also computes its hash slot. One bit per slot records that this node owns the slot,
//! the slot is not migrating and the cluster is up. Commands for those slots stay on the dispatch fast path; only
//! commands for other slots are checked here.

use std::collections::BTreeMap;

use crate::config::Config;
use crate::engine::{
    Admission, Args, ClientFlags, ClientId, Clients, Command, CommandFlags, CommandTable, Error, KeyFlags,
};
use crate::store::{Keyspace, Slot, SlotSet, compute_key_slot};

/// The slot of a command without keys, and of every command if cluster mode is disabled.
pub(in crate::engine) const NO_SLOT: Slot = Slot::MAX;
/// The slot of a command whose keys hash to different slots.
const CROSS_SLOT: Slot = Slot::MAX - 1;

/// The user name with which a node authenticates to another. No ACL user can have it, because it contains a space.
pub const INTERNAL_USER: &[u8] = b"internal connection";

/// The password of [`INTERNAL_USER`], which the nodes share through the cluster bus.
pub type InternalSecret = [u8; 40];

/// The endpoint of a node, as reported in redirects.
#[derive(Clone)]
pub struct NodeEndpoint {
    pub host: String,
    pub port: u16,
    pub tls_port: u16,
}

impl NodeEndpoint {
    /// Returns the port for a client that connected with TLS if `is_tls`.
    pub fn get_port(&self, is_tls: bool) -> u16 {
        if is_tls { self.tls_port } else { self.port }
    }
}

/// The assignment of hash slots to nodes.
#[derive(Default)]
pub struct RoutingTable {
    /// True if the cluster state is `ok`.
    pub is_cluster_up: bool,
    /// `Some` in cluster mode.
    pub internal_secret: Option<InternalSecret>,
    /// The slots that this node owns.
    pub own_slots: SlotSet,
    /// The slots of this node's shard: its own, or its primary's.
    pub shard_slots: SlotSet,
    /// The slots and endpoint of every primary that owns slots.
    pub slot_owners: Vec<(SlotSet, NodeEndpoint)>,
    /// The slots that are migrating from this node, with their targets.
    pub migrating_slots: BTreeMap<Slot, NodeEndpoint>,
    /// The slots that are being imported to this node.
    pub importing_slots: SlotSet,
}

impl RoutingTable {
    /// Returns true if this node's shard owns `slot`, or if this node imports it with CLUSTER SETSLOT.
    pub fn is_slot_visible(&self, slot: Slot) -> bool {
        self.shard_slots.contains(slot) || self.importing_slots.contains(slot)
    }

    /// Returns the slots that satisfy [`RoutingTable::is_slot_visible`].
    pub(in crate::engine) fn get_visible_slots(&self) -> SlotSet {
        let mut slots = self.shard_slots.clone();
        slots |= &self.importing_slots;
        slots
    }
}

/// The work that a new [`RoutingTable`] requires of other components.
pub(in crate::engine) struct RouteChanges {
    /// The slots that this node now owns or imports with CLUSTER SETSLOT.
    pub served_slots: SlotSet,
    /// True if this node may no longer serve the key of a blocked client.
    pub affects_blocked_clients: bool,
    /// The slots that have left this node's shard.
    pub removed_shard_slots: SlotSet,
}

#[derive(Default)]
pub(in crate::engine) struct RoutingState {
    routes: RoutingTable,
    fast_path_slots: SlotSet,
}

/// The reason that this node does not execute a command.
pub(in crate::engine) enum ClusterRedirect {
    CrossSlot,
    SlotNotServed,
    ClusterDown,
    ClusterDownReadOnly,
    TryAgain,
    /// `MOVED` or `ASK`.
    Redirect(&'static str, Slot, NodeEndpoint),
}

impl ClusterRedirect {
    pub fn into_error(self, is_tls: bool) -> Error {
        match self {
            Self::CrossSlot => Error::new("CROSSSLOT Keys in request don't hash to the same slot"),
            Self::SlotNotServed => Error::new("CLUSTERDOWN Hash slot not served"),
            Self::ClusterDown => Error::new("CLUSTERDOWN The cluster is down"),
            Self::ClusterDownReadOnly => Error::new("CLUSTERDOWN The cluster is down and only accepts read commands"),
            Self::TryAgain => Error::new("TRYAGAIN Multiple keys request during rehashing of slot"),
            Self::Redirect(code, slot, node) => format!("{code} {slot} {}:{}", node.host, node.get_port(is_tls)).into(),
        }
    }

    /// Returns the error for command `name` in a script, which cannot be redirected once it has started.
    pub fn into_script_error(self, name: &str) -> Error {
        let attempted_action = match self {
            Self::CrossSlot => {
                return format!(
                    "ERR Command '{name}' in script attempted to access keys that don't hash to the same slot"
                )
                .into();
            }
            Self::TryAgain => {
                return format!(
                    "ERR Unable to execute multiple keys command '{name}' in script because undeclared keys were \
                     accessed during rehashing of the slot"
                )
                .into();
            }
            Self::SlotNotServed => "access a slot not served",
            Self::ClusterDown => "execute a command while the cluster is down",
            Self::ClusterDownReadOnly => "execute a write command while the cluster is down and readonly",
            Self::Redirect(..) => "access a non local key in a cluster node",
        };
        format!("ERR Script attempted to {attempted_action}").into()
    }
}

/// Returns the slot of the union of two sets of keys, or `CROSS_SLOT` if their slots differ.
#[inline]
pub(in crate::engine) fn merge_slots(first_slot: Slot, second_slot: Slot) -> Slot {
    if first_slot == NO_SLOT || second_slot == NO_SLOT || first_slot == second_slot {
        first_slot.min(second_slot)
    } else {
        CROSS_SLOT
    }
}

impl Command {
    /// Returns the hash slot of the keys in `args`.
    pub(in crate::engine) fn compute_hash_slot(&self, args: &Args) -> Slot {
        let mut slot = NO_SLOT;
        self.visit_keys(args, |index, _| slot = merge_slots(slot, compute_key_slot(args.at(index))));
        slot
    }

    /// Returns the hash slot of the keys in `args`, if they have exactly one.
    pub(in crate::engine) fn find_hash_slot(&self, args: &Args) -> Option<Slot> {
        Some(self.compute_hash_slot(args)).filter(|&slot| slot < CROSS_SLOT)
    }
}

impl Admission {
    /// Returns the assignment of hash slots to nodes.
    pub fn routes(&self) -> &RoutingTable {
        &self.routing.routes
    }
}

impl RoutingState {
    #[inline]
    pub fn is_fast_path_slot(&self, slot: Slot) -> bool {
        slot == NO_SLOT || self.fast_path_slots.contains(slot)
    }

    /// Returns the endpoint of the primary of this node's shard, unless the shard has no slots.
    pub fn find_shard_primary(&self) -> Option<&NodeEndpoint> {
        self.routes.slot_owners.iter().find(|(slots, _)| *slots == self.routes.shard_slots).map(|(_, owner)| owner)
    }

    pub fn set_routes(&mut self, routes: RoutingTable) -> RouteChanges {
        let old_routes = &self.routes;
        let (mut served_slots, mut previously_served_slots) = (routes.own_slots.clone(), old_routes.own_slots.clone());
        served_slots |= &routes.importing_slots;
        previously_served_slots |= &old_routes.importing_slots;
        let has_lost_slots = !(&previously_served_slots - &served_slots).is_empty()
            || (old_routes.is_cluster_up && !routes.is_cluster_up);
        let removed_shard_slots = &old_routes.shard_slots - &routes.shard_slots;
        self.routes = routes;
        RouteChanges {
            served_slots,
            affects_blocked_clients: has_lost_slots || !removed_shard_slots.is_empty(),
            removed_shard_slots,
        }
    }

    /// Must be called after [`RoutingState::set_routes`], and when `flushing_slots` changes.
    pub fn update_fast_path_slots(&mut self, flushing_slots: &SlotSet) {
        let routes = &self.routes;
        self.fast_path_slots =
            if routes.is_cluster_up { &routes.own_slots - flushing_slots } else { SlotSet::default() };
        routes.migrating_slots.keys().for_each(|&slot| self.fast_path_slots.remove(slot));
    }

    /// Returns the redirect or error for `calls`, whose keys are in `slot` and whose combined flags are `flags`.
    /// Returns `None` if this node can execute them.
    pub fn find_redirect<'a>(
        &self,
        slot: Slot,
        calls: impl Iterator<Item = (&'a Command, Args<'a>)>,
        flags: CommandFlags,
        client_flags: ClientFlags,
        keyspace: &Keyspace,
        config: &Config,
    ) -> Option<ClusterRedirect> {
        if self.is_fast_path_slot(slot) {
            return None;
        }
        if slot == CROSS_SLOT {
            return Some(ClusterRedirect::CrossSlot);
        }
        let routes = &self.routes;
        let Some((_, owner)) = routes.slot_owners.iter().find(|(slots, _)| slots.contains(slot)) else {
            return Some(ClusterRedirect::SlotNotServed);
        };
        let migration_target = routes.migrating_slots.get(&slot).filter(|_| routes.own_slots.contains(slot));
        let is_slot_migrating = migration_target.is_some() || routes.importing_slots.contains(slot);
        let (mut first_key, mut has_multiple_keys, mut is_migrate, mut has_existing_key, mut has_missing_key) =
            (None, false, false, false, false);
        for (command, args) in calls {
            is_migrate |= command.flags.contains(CommandFlags::MIGRATES_KEYS);
            command.visit_keys(&args, |index, key_flags| {
                if !key_flags.contains(KeyFlags::NOT_KEY) {
                    has_multiple_keys |= *first_key.get_or_insert(args.at(index)) != args.at(index);
                    let key_exists = is_slot_migrating && keyspace.peek_entry(0, args.get_key(index)).is_some();
                    (has_existing_key, has_missing_key) =
                        (has_existing_key || key_exists, has_missing_key || !key_exists);
                }
            });
        }
        let (has_only_channels, is_write) =
            (first_key.is_none() && flags.contains(CommandFlags::PUBSUB), flags.contains(CommandFlags::WRITE));
        let is_allowed_when_down = if has_only_channels {
            config.cluster_allow_pubsubshard_when_down
        } else {
            config.cluster_allow_reads_when_down
        };
        let is_asking = client_flags.contains(ClientFlags::ASKING) || flags.contains(CommandFlags::ASKING);
        let allows_replica_read = (has_only_channels || client_flags.contains(ClientFlags::READONLY)) && !is_write;
        match migration_target {
            _ if !routes.is_cluster_up && !is_allowed_when_down => Some(ClusterRedirect::ClusterDown),
            _ if !routes.is_cluster_up && is_write => Some(ClusterRedirect::ClusterDownReadOnly),
            _ if is_slot_migrating && is_migrate => None,
            Some(_) if has_missing_key && has_existing_key => Some(ClusterRedirect::TryAgain),
            Some(migration_target) if has_missing_key => {
                Some(ClusterRedirect::Redirect("ASK", slot, migration_target.clone()))
            }
            _ if routes.own_slots.contains(slot) => None,
            _ if is_slot_migrating && is_asking => {
                (has_multiple_keys && has_missing_key).then_some(ClusterRedirect::TryAgain)
            }
            _ if allows_replica_read && routes.shard_slots.contains(slot) => None,
            _ => Some(ClusterRedirect::Redirect("MOVED", slot, owner.clone())),
        }
    }

    /// Returns the clients that are blocked on a key that this node does not serve, each with its error.
    pub fn find_blocked_redirects(&self, clients: &Clients, commands: &CommandTable) -> Vec<(ClientId, Error)> {
        let routes = &self.routes;
        let mut redirects = Vec::new();
        for (id, client) in clients.iter().filter(|(_, client)| client.flags.contains(ClientFlags::CLUSTER_ROUTED)) {
            let Some((command, key)) = client.get_blocked_command_and_key() else { continue };
            let (slot, is_write) = (compute_key_slot(key), commands[command].flags.contains(CommandFlags::WRITE));
            let is_replica_read =
                client.flags.contains(ClientFlags::READONLY) && !is_write && routes.shard_slots.contains(slot);
            let redirect = match routes.slot_owners.iter().find(|(slots, _)| slots.contains(slot)) {
                _ if !routes.is_cluster_up => ClusterRedirect::ClusterDown,
                None => ClusterRedirect::SlotNotServed,
                Some(_)
                    if routes.own_slots.contains(slot) || routes.importing_slots.contains(slot) || is_replica_read =>
                {
                    continue;
                }
                Some((_, owner)) => ClusterRedirect::Redirect("MOVED", slot, owner.clone()),
            };
            redirects.push((id, redirect.into_error(client.is_tls)));
        }
        redirects
    }
}
