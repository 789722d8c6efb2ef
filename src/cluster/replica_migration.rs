//! Replica migration: a surplus replica moves to an orphaned primary, which is one with no healthy replica. A replica
//! is healthy if it is not flagged PFAIL or FAIL.
//!
//! No election is held. Every replica applies the same rule, which selects the lowest node ID among the replicas of the
//! primaries with the highest replica count.

use std::collections::BTreeMap;

use super::{Cluster, NodeFlags, NodeId};
use crate::store::Millis;

/// After a failover, the new primary appears orphaned until the other replicas have switched to it.
const MIGRATION_DELAY_MS: Millis = 5000;

impl Cluster {
    pub(super) fn migrate_replica_if_needed(&mut self) {
        let mut healthy_replicas = BTreeMap::<NodeId, Vec<NodeId>>::new();
        for node in self.nodes().filter(|node| !node.has_any_flag(NodeFlags::PFAIL_OR_FAIL)) {
            node.primary.inspect(|&primary| healthy_replicas.entry(primary).or_default().push(node.id));
        }
        for node in self.nodes.values_mut() {
            let is_orphaned = node.is_migration_target
                && !node.has_any_flag(NodeFlags::FAIL)
                && !healthy_replicas.contains_key(&node.id);
            if !is_orphaned || !node.is_primary_with_slots() {
                node.orphaned_at = 0;
            } else if node.orphaned_at == 0 {
                node.orphaned_at = self.now;
            }
        }
        let max_replica_count = healthy_replicas.values().map(Vec::len).max().unwrap_or(0);
        let candidate_id =
            healthy_replicas.values().filter(|replicas| replicas.len() == max_replica_count).flatten().min();
        let is_selected = max_replica_count > (self.config.cluster_migration_barrier as usize).max(1)
            && candidate_id == Some(&self.my_id);
        let orphaned_primary =
            self.nodes().find(|node| node.orphaned_at != 0 && self.now - node.orphaned_at > MIGRATION_DELAY_MS);
        if let Some(orphaned_primary) =
            orphaned_primary.filter(|_| is_selected && self.config.cluster_allow_replica_migration && self.is_up())
        {
            self.become_replica_of(orphaned_primary.id);
        }
    }
}
