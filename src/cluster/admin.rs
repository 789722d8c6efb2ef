//! The CLUSTER subcommands that change the configuration. Error messages match Redis's, since tools parse them.

use super::gossip::BLACKLIST_TTL_MS;
use super::{Cluster, ClusterEffect, Node, NodeAddress, NodeFlags, NodeId};
use crate::engine::{Error, Result, format_excerpt};
use crate::store::{Slot, SlotSet};

/// The actions of CLUSTER SETSLOT, each with its node ID argument.
#[derive(Clone, Copy)]
pub enum SetSlotAction<'a> {
    Migrating(&'a [u8]),
    Importing(&'a [u8]),
    Stable,
    Node(&'a [u8]),
}

/// The modes of CLUSTER FAILOVER.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FailoverMode {
    /// The primary pauses writes until the replica has caught up, so no write is lost.
    Coordinated,
    /// Starts an election without contacting the primary.
    Force,
    /// Promotes the replica without contacting the primary and without an election.
    Takeover,
}

fn reject_if(condition: bool, message: impl Into<String>) -> Result {
    if condition { Err(message.into().into()) } else { Ok(()) }
}

impl Cluster {
    /// Returns the node that the command argument `node_id` identifies, or an `Unknown node` error.
    pub fn resolve_node_id(&self, node_id: &[u8]) -> Result<&Node> {
        let node = NodeId::parse(node_id).and_then(|id| self.get_node(id));
        node.ok_or_else(|| format!("ERR Unknown node {}", format_excerpt(node_id)).into())
    }

    /// Starts a handshake with the node at `ip` and `bus_port` (CLUSTER MEET).
    pub fn meet_node(&mut self, ip: String, port: u16, bus_port: u16) {
        let address = NodeAddress::from_ports(ip, [port, 0, bus_port], self.config.tls_cluster);
        self.start_handshake(address, NodeFlags::MEET);
    }

    /// Removes and blacklists the node `node_id` (CLUSTER FORGET). Heartbeats propagate the blacklist to the other
    /// nodes.
    pub fn blacklist_node(&mut self, node_id: &[u8]) -> Result {
        let id = match self.resolve_node_id(node_id) {
            Err(_) if NodeId::parse(node_id).is_some_and(|id| self.blacklist.contains_key(&id)) => return Ok(()),
            result => result?.id,
        };
        reject_if(id == self.my_id, "ERR I tried hard but I can't forget myself...")?;
        reject_if(Some(id) == self.myself().primary, "ERR Can't forget my master!")?;
        self.blacklist.insert(id, self.now + BLACKLIST_TTL_MS);
        self.remove_node(id);
        Ok(())
    }

    /// Assigns `slots`, which must be unassigned, to this node.
    pub fn add_slots(&mut self, slots: &SlotSet) -> Result {
        reject_if(self.myself().has_any_flag(NodeFlags::REPLICA), "ERR Please use ADDSLOTS only with masters.")?;
        self.importing_slots.retain(|&slot, _| !slots.contains(slot));
        self.assign_slots(slots, Some(self.my_id));
        self.schedule_broadcast();
        Ok(())
    }

    /// Marks `slots` as unassigned and clears their migration state.
    pub fn remove_slots(&mut self, slots: &SlotSet) {
        self.importing_slots.retain(|&slot, _| !slots.contains(slot));
        self.migrating_slots.retain(|&slot, _| !slots.contains(slot));
        self.assign_slots(slots, None);
    }

    /// Performs a CLUSTER SETSLOT `action`. `has_keys` is true if this node has keys in `slot`.
    pub fn set_slot(&mut self, slot: Slot, action: SetSlotAction, has_keys: bool) -> Result {
        let require_primary = |node: &Node| {
            reject_if(node.has_any_flag(NodeFlags::REPLICA), "ERR Target node is not a master").map(|()| node.id)
        };
        let resolve_peer = |node_id| {
            require_primary(
                self.resolve_node_id(node_id)
                    .map_err(|_| format!("ERR I don't know about node {}", format_excerpt(node_id)))?,
            )
        };
        let is_owner = self.myself().slots.contains(slot);
        match action {
            SetSlotAction::Migrating(node_id) => {
                reject_if(!is_owner, format!("ERR I'm not the owner of hash slot {slot}"))?;
                let target_id = resolve_peer(node_id)?;
                self.migrating_slots.insert(slot, target_id);
            }
            SetSlotAction::Importing(node_id) => {
                reject_if(is_owner, format!("ERR I'm already the owner of hash slot {slot}"))?;
                let source_id = resolve_peer(node_id)?;
                self.importing_slots.insert(slot, source_id);
            }
            SetSlotAction::Stable => _ = (self.migrating_slots.remove(&slot), self.importing_slots.remove(&slot)),
            SetSlotAction::Node(node_id) => {
                let owner_id = require_primary(self.resolve_node_id(node_id)?)?;
                reject_if(
                    is_owner && owner_id != self.my_id && has_keys,
                    format!(
                        "ERR Can't assign hashslot {slot} to a different node while I still hold keys for this hash slot."
                    ),
                )?;
                self.set_slot_owner(slot, owner_id, has_keys);
            }
        }
        self.mark_config_changed();
        Ok(())
    }

    fn set_slot_owner(&mut self, slot: Slot, owner_id: NodeId, has_keys: bool) {
        let had_slots = self.myself().is_primary_with_slots();
        if !has_keys {
            self.migrating_slots.remove(&slot);
        }
        self.assign_slots(&SlotSet::from_iter([slot]), Some(owner_id));
        if owner_id == self.my_id {
            if self.importing_slots.remove(&slot).is_some() {
                // This node's config epoch must exceed the previous owner's.
                self.bump_config_epoch();
            }
            self.schedule_broadcast();
        } else if had_slots && !self.myself().is_primary_with_slots() && self.config.cluster_allow_replica_migration {
            self.become_replica_of(owner_id);
        }
    }

    /// Takes ownership of `slots` at the end of an atomic slot migration.
    pub(super) fn claim_imported_slots(&mut self, slots: &SlotSet) {
        self.assign_slots(slots, Some(self.my_id));
        self.allocate_config_epoch();
    }

    /// Allocates a new config epoch without consensus, unless this node already has the highest. Returns true if the
    /// config epoch changed.
    pub fn bump_config_epoch(&mut self) -> bool {
        let needs_new_epoch = self.myself().config_epoch == 0 || self.myself().config_epoch < self.current_epoch;
        if needs_new_epoch {
            self.allocate_config_epoch();
        }
        needs_new_epoch
    }

    /// Sets the initial config epoch of a new node.
    pub fn set_config_epoch(&mut self, epoch: u64) -> Result {
        reject_if(
            self.nodes.len() > 1,
            "ERR The user can assign a config epoch only when the node does not know any other node.",
        )?;
        reject_if(self.myself().config_epoch != 0, "ERR Node config epoch is already non-zero")?;
        self.myself_mut().config_epoch = epoch;
        self.current_epoch = self.current_epoch.max(epoch);
        self.mark_config_changed();
        Ok(())
    }

    /// Makes this node a replica of `node_id` (CLUSTER REPLICATE).
    pub fn replicate_node(&mut self, node_id: &[u8], has_keys: bool) -> Result {
        let (primary, myself) = (self.resolve_node_id(node_id)?, self.myself());
        reject_if(primary.id == myself.id, "ERR Can't replicate myself")?;
        reject_if(
            primary.has_any_flag(NodeFlags::REPLICA | NodeFlags::HANDSHAKE),
            "ERR I can only replicate a master, not a replica.",
        )?;
        reject_if(
            myself.has_any_flag(NodeFlags::PRIMARY) && (myself.is_primary_with_slots() || has_keys),
            "ERR To set a master the node must be empty and without assigned slots.",
        )?;
        // Specifying the current primary reopens the link, which restarts replication if it has stopped.
        let reconnect_target = self.replication_target.clone().filter(|_| myself.primary == Some(primary.id));
        self.become_replica_of(primary.id);
        self.effects.extend(reconnect_target.map(|(host, port)| ClusterEffect::ReplicateFrom(host, port)));
        Ok(())
    }

    /// Makes a replica a primary with no slots and no keys (CLUSTER REPLICATE NO ONE). Has no effect on a primary.
    pub fn stop_replicating(&mut self) {
        if self.myself().has_any_flag(NodeFlags::REPLICA) {
            self.leave_shard();
            self.schedule_broadcast();
        }
    }

    /// Makes this node the primary of a new shard. A replica deletes its keys.
    fn leave_shard(&mut self) {
        self.end_manual_failover();
        self.election = None;
        if self.myself().has_any_flag(NodeFlags::REPLICA) {
            self.effects.extend([ClusterEffect::PromoteToPrimary, ClusterEffect::DeleteAllKeys]);
            self.replication_target = None;
        }
        self.set_role(self.my_id, NodeFlags::PRIMARY, None);
        self.myself_mut().shard_id = NodeId::generate_random(&mut self.rng);
    }

    /// Starts a failover from the primary to this replica (CLUSTER FAILOVER).
    pub fn request_failover(&mut self, mode: FailoverMode) -> Result {
        let primary = self.my_primary().ok_or(Error::new("ERR You should send CLUSTER FAILOVER to a replica"))?;
        reject_if(
            mode == FailoverMode::Coordinated && (primary.has_any_flag(NodeFlags::FAIL) || !self.is_connected(primary)),
            "ERR Master is down or failed, please use CLUSTER FAILOVER FORCE",
        )?;
        if mode == FailoverMode::Takeover {
            self.allocate_config_epoch();
            self.replace_primary();
        } else {
            self.start_manual_failover(mode == FailoverMode::Force);
        }
        Ok(())
    }

    /// Leaves the cluster and becomes a primary with no slots (CLUSTER RESET). If `is_hard`, also generates a new node
    /// ID and zeroes the epochs.
    pub fn reset_node(&mut self, is_hard: bool) {
        self.leave_shard();
        Vec::from_iter(self.nodes.keys().copied().filter(|&id| id != self.my_id))
            .into_iter()
            .for_each(|id| self.remove_node(id));
        self.remove_slots(&self.myself().slots.clone());
        self.blacklist.clear();
        if is_hard {
            let mut node = self.nodes.remove(&self.my_id).expect("my_id is a key of nodes");
            self.my_id = NodeId::generate_random(&mut self.rng);
            (node.id, node.config_epoch, self.current_epoch, self.last_vote_epoch) = (self.my_id, 0, 0, 0);
            self.nodes.insert(self.my_id, node);
        }
    }

    /// Reconciles slot ownership with the keys loaded at startup. Of `slots_with_keys`, a primary claims the unassigned
    /// slots. It deletes the keys in those of other nodes, which an interrupted atomic slot migration has left. Slots
    /// that CLUSTER SETSLOT has marked as importing are unaffected.
    pub fn reconcile_slots_with_keys(&mut self, slots_with_keys: &SlotSet) {
        if self.myself().has_any_flag(NodeFlags::REPLICA) {
            return;
        }
        let mut unassigned_slots = slots_with_keys - &self.myself().slots;
        self.importing_slots.keys().for_each(|&slot| unassigned_slots.remove(slot));
        let unowned_slots = unassigned_slots.clone();
        self.nodes.values().for_each(|node| unassigned_slots -= &node.slots);
        let foreign_slots = &unowned_slots - &unassigned_slots;
        if !foreign_slots.is_empty() {
            tracing::warn!("Deleting the loaded keys in slots that other nodes own: {foreign_slots}");
            self.effects.push_back(ClusterEffect::DeleteKeysInSlots(foreign_slots));
        }
        self.assign_slots(&unassigned_slots, Some(self.my_id));
    }
}
