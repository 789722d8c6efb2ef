//! Slot ownership and the primary-replica topology.
//!
//! A primary claims its slots in every heartbeat, with its config epoch. Of two claims to a slot, the higher epoch
//! wins, and the sender of a stale claim receives an UPDATE. The nodes of a shard that loses its last slot become
//! replicas of the new owner.

use std::mem;

use super::packet::{Packet, PacketBody};
use super::{Cluster, ClusterEffect, LinkId, Node, NodeFlags, NodeId};
use crate::store::{Slot, SlotSet};

impl Cluster {
    /// Returns the primary that owns `slot`.
    pub fn find_slot_owner(&self, slot: Slot) -> Option<&Node> {
        self.nodes().find(|node| node.slots.contains(slot))
    }

    /// Updates the sender's role and slots from the heartbeat `packet`.
    pub(super) fn update_sender_config(&mut self, link: LinkId, packet: &Packet) {
        let (id, has_no_failover_flag) = (packet.sender, packet.flags.contains(NodeFlags::NO_FAILOVER));
        if self.nodes[&id].has_any_flag(NodeFlags::NO_FAILOVER) != has_no_failover_flag {
            self.get_node_mut(id).flags.toggle(NodeFlags::NO_FAILOVER);
            self.mark_config_changed();
        }
        match packet.primary {
            None => {
                self.apply_slot_claim(id, packet.config_epoch, &packet.slots);
                self.resolve_epoch_collision(id);
            }
            Some(primary) if primary != id => self.update_replica_role(id, primary, packet.config_epoch),
            Some(_) => {}
        }
        // Chained replication is not supported: if this node's primary is a replica, replicate from its primary.
        if let Some(root_primary) =
            self.my_primary().and_then(|primary| primary.primary).filter(|&root_primary| root_primary != self.my_id)
        {
            self.become_replica_of(root_primary);
        }
        if self.get_shard_primary(&self.nodes[&id]).slots != packet.slots
            || self.get_shard_primary(&self.nodes[&id]).config_epoch > packet.config_epoch
        {
            self.send_update_if_stale(link, packet);
        }
    }

    fn send_update_if_stale(&mut self, link: LinkId, packet: &Packet) {
        let has_newer_epoch = |node: &&Node| node.config_epoch > packet.config_epoch && node.id != packet.sender;
        let mut claims =
            self.nodes.values().filter(has_newer_epoch).map(|node| (node, &node.slots - &self.unclaimed_slots));
        if let Some((owner, slots)) = claims.find(|(_, slots)| slots.intersects(&packet.slots)) {
            self.queue_packet([link], PacketBody::Update { owner: owner.id, config_epoch: owner.config_epoch, slots });
        }
    }

    /// Records that node `id` is a replica of `primary`, whose config epoch is `epoch`.
    fn update_replica_role(&mut self, id: NodeId, primary: NodeId, epoch: u64) {
        let node = &self.nodes[&id];
        if node.is_primary_with_slots()
            && self.get_node(primary).is_some_and(|new_primary| new_primary.primary == Some(id))
        {
            // The two nodes have swapped roles. Packets on different links can be reordered, so this one may predate
            // the swap.
            if epoch <= node.config_epoch {
                return;
            }
            // Reassign the slots now, so that they are not unassigned until the new primary's heartbeat arrives.
            self.handle_update(primary, epoch, &(&node.slots - &self.unclaimed_slots));
        }
        self.set_role(id, NodeFlags::REPLICA, Some(primary).filter(|primary| self.nodes.contains_key(primary)));
    }

    pub(super) fn handle_update(&mut self, owner: NodeId, epoch: u64, slots: &SlotSet) {
        let is_outdated =
            |node: &Node| !node.has_any_flag(NodeFlags::MYSELF | NodeFlags::HANDSHAKE) && node.config_epoch < epoch;
        if self.get_node(owner).is_some_and(is_outdated) {
            self.apply_slot_claim(owner, epoch, slots);
        }
    }

    fn apply_slot_claim(&mut self, id: NodeId, epoch: u64, claimed_slots: &SlotSet) {
        let shard_primary = self.get_shard_primary(self.myself());
        let (shard_primary, had_slots, was_in_my_shard) = (
            shard_primary.id,
            shard_primary.is_primary_with_slots(),
            self.nodes[&id].shard_id == shard_primary.shard_id,
        );
        self.set_role(id, NodeFlags::PRIMARY, None);
        if epoch > self.nodes[&id].config_epoch {
            self.get_node_mut(id).config_epoch = epoch;
            self.current_epoch = self.current_epoch.max(epoch);
            self.mark_config_changed();
        }
        let owned_slots = &self.nodes[&id].slots;
        if epoch == self.nodes[&id].config_epoch {
            self.unclaimed_slots -= owned_slots;
            self.unclaimed_slots |= &(owned_slots - claimed_slots);
        }
        let mut gained_slots = claimed_slots - owned_slots;
        // A slot that is being imported changes owner only through CLUSTER SETSLOT.
        self.importing_slots.keys().for_each(|&slot| gained_slots.remove(slot));
        if gained_slots.is_empty() {
            return;
        }
        for competing_node in self.nodes.values().filter(|competing_node| competing_node.config_epoch >= epoch) {
            gained_slots -= &(&competing_node.slots - &self.unclaimed_slots);
        }
        if gained_slots.is_empty() {
            return;
        }
        let lost_slots = &gained_slots & &self.myself().slots;
        self.assign_slots(&gained_slots, Some(id));
        self.migrating_slots.retain(|&slot, _| !lost_slots.contains(slot));
        let has_lost_all_slots = had_slots && self.nodes[&shard_primary].slots.is_empty();
        if has_lost_all_slots && (was_in_my_shard || self.config.cluster_allow_replica_migration) {
            self.become_replica_of(id);
        } else if !lost_slots.is_empty() {
            self.effects.push_back(ClusterEffect::DeleteKeysInSlots(lost_slots));
        }
    }

    /// Assigns `slots` to `owner`, or marks them as unassigned if `owner` is `None`.
    pub(super) fn assign_slots(&mut self, slots: &SlotSet, owner: Option<NodeId>) {
        self.nodes.values_mut().for_each(|node| node.slots -= slots);
        self.unclaimed_slots -= slots;
        if let Some(id) = owner {
            let cluster_has_replicas = self.nodes().any(|node| node.primary.is_some());
            let node = self.get_node_mut(id);
            node.is_migration_target |= node.slots.is_empty() && cluster_has_replicas;
            node.slots |= slots;
        }
        self.mark_config_changed();
    }

    /// Two primaries can have the same config epoch, since administrative changes need no consensus. The node with the
    /// lower ID then allocates a new epoch.
    fn resolve_epoch_collision(&mut self, peer_id: NodeId) {
        let myself = self.myself();
        if myself.has_any_flag(NodeFlags::PRIMARY)
            && myself.config_epoch == self.nodes[&peer_id].config_epoch
            && self.my_id < peer_id
        {
            self.allocate_config_epoch();
        }
    }

    pub(super) fn allocate_config_epoch(&mut self) {
        self.current_epoch += 1;
        self.myself_mut().config_epoch = self.current_epoch;
        self.schedule_broadcast();
    }

    pub(super) fn set_role(&mut self, id: NodeId, role: NodeFlags, primary: Option<NodeId>) {
        let node = self.get_node_mut(id);
        if node.has_any_flag(role) && node.primary == primary {
            return;
        }
        node.is_migration_target = role == NodeFlags::PRIMARY && node.has_any_flag(NodeFlags::REPLICA);
        node.flags = (node.flags - NodeFlags::PRIMARY - NodeFlags::REPLICA) | role;
        let released_slots = mem::take(&mut node.slots);
        self.unclaimed_slots -= &released_slots;
        self.set_primary(id, primary);
        self.mark_config_changed();
    }

    pub(super) fn set_primary(&mut self, id: NodeId, primary: Option<NodeId>) {
        // A primary whose last replica was reassigned is no longer a replica migration target.
        if let Some(old_primary) = mem::replace(&mut self.get_node_mut(id).primary, primary) {
            let has_replica = self.iter_replicas(old_primary).next().is_some();
            self.get_node_mut(old_primary).is_migration_target = has_replica;
        }
        if let Some(new_primary) = primary {
            self.get_node_mut(new_primary).is_migration_target = true;
            self.set_shard_id(id, self.nodes[&new_primary].shard_id);
        }
    }

    /// Makes this node a replica of `primary`, and cancels its slot migrations and any failover.
    pub(super) fn become_replica_of(&mut self, primary: NodeId) {
        tracing::info!("Reconfiguring myself as a replica of {}", self.nodes[&primary]);
        self.set_role(self.my_id, NodeFlags::REPLICA, Some(primary));
        self.migrating_slots.clear();
        self.importing_slots.clear();
        self.election = None;
        self.end_manual_failover();
        self.schedule_broadcast();
    }
}
