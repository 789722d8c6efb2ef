//! Failure detection and the cluster state (`ok` or `fail`).
//!
//! A node that does not reply to a PING within the node timeout is flagged PFAIL. Once a majority of the primaries with
//! slots have reported that within two node timeouts, the node is flagged FAIL and a FAIL message is broadcast.

use super::packet::PacketBody;
use super::{Cluster, Node, NodeFlags, NodeId};
use crate::store::{Millis, SLOT_COUNT};

/// A restarted primary may have been replaced. It waits this long for configuration updates before it serves keys.
const WRITABLE_DELAY_MS: Millis = 2000;

pub(super) struct ClusterHealth {
    is_up: bool,
    /// On a primary, `is_up` does not change to true before this time.
    earliest_up_time_ms: Millis,
}

impl ClusterHealth {
    pub fn new(now: Millis) -> Self {
        Self { is_up: false, earliest_up_time_ms: now + WRITABLE_DELAY_MS }
    }
}

impl Cluster {
    /// Returns true if the cluster state is `ok` in this node's view.
    pub fn is_up(&self) -> bool {
        self.health.is_up
    }

    pub fn iter_primaries_with_slots(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes().filter(|node| node.is_primary_with_slots())
    }

    pub(super) fn get_quorum(&self) -> usize {
        self.iter_primaries_with_slots().count() / 2 + 1
    }

    /// Returns the number of other primaries with slots that have reported `node` as PFAIL or FAIL within two node
    /// timeouts.
    pub fn get_failure_report_count(&self, node: &Node) -> usize {
        let is_valid_report = |(reporter, reported_at): &(&NodeId, &Millis)| {
            self.now - **reported_at <= 2 * self.node_timeout_ms() && self.nodes[reporter].is_primary_with_slots()
        };
        node.failure_reports.iter().filter(is_valid_report).count()
    }

    /// Returns the milliseconds with a PING outstanding and no data from `node`. Any packet counts, since a PONG can be
    /// queued behind pub/sub messages.
    pub(super) fn get_ping_delay_ms(&self, node: &Node) -> Millis {
        if node.ping_sent_at == 0 { 0 } else { self.now - node.ping_sent_at.max(node.data_received_at) }
    }

    pub(super) fn record_ping_sent(&mut self, id: NodeId) {
        if self.nodes[&id].ping_sent_at == 0 {
            self.get_node_mut(id).ping_sent_at = self.now;
        }
    }

    pub(super) fn record_pong_received(&mut self, id: NodeId) {
        let (now, node_timeout_ms) = (self.now, self.node_timeout_ms());
        let node = self.get_node_mut(id);
        (node.ping_sent_at, node.pong_received_at) = (0, now);
        // A primary with slots keeps the FAIL flag for two node timeouts, so that an election in progress can complete.
        if node.has_any_flag(NodeFlags::PFAIL)
            || (node.has_any_flag(NodeFlags::FAIL)
                && (!node.is_primary_with_slots() || now - node.failed_at > 2 * node_timeout_ms))
        {
            tracing::info!("Clear FAIL state for node {node}: reachable again");
            node.flags -= NodeFlags::PFAIL_OR_FAIL;
            self.mark_config_changed();
        }
    }

    pub(super) fn detect_timed_out_nodes(&mut self) {
        let report_cutoff_ms = self.now - 2 * self.node_timeout_ms();
        self.nodes
            .values_mut()
            .for_each(|node| node.failure_reports.retain(|_, reported_at| *reported_at >= report_cutoff_ms));
        let excluded_flags = NodeFlags::PFAIL_OR_FAIL | NodeFlags::HANDSHAKE;
        let timed_out_nodes = self
            .nodes()
            .filter(|node| !node.has_any_flag(excluded_flags) && self.get_ping_delay_ms(node) > self.node_timeout_ms());
        let timed_out_ids = Vec::from_iter(timed_out_nodes.map(|node| node.id));
        for &id in &timed_out_ids {
            tracing::info!("Node {} possibly failing (PFAIL): no PONG within cluster-node-timeout", self.nodes[&id]);
            self.get_node_mut(id).flags |= NodeFlags::PFAIL;
            self.mark_config_changed();
            self.mark_node_failed_if_quorum(id);
        }
        if !timed_out_ids.is_empty() && self.myself().is_primary_with_slots() {
            self.broadcast_pong(Node::is_primary_with_slots);
        }
    }

    pub(super) fn update_failure_report(&mut self, reporter: NodeId, id: NodeId, is_failing: bool) {
        if is_failing && self.nodes[&reporter].is_primary_with_slots() {
            let now = self.now;
            self.get_node_mut(id).failure_reports.insert(reporter, now);
            self.mark_node_failed_if_quorum(id);
        } else {
            self.get_node_mut(id).failure_reports.remove(&reporter);
        }
    }

    fn mark_node_failed_if_quorum(&mut self, id: NodeId) {
        let node = &self.nodes[&id];
        if node.has_any_flag(NodeFlags::PFAIL)
            && self.get_failure_report_count(node) + usize::from(self.myself().is_primary_with_slots())
                >= self.get_quorum()
        {
            self.mark_node_failed(id);
            self.queue_packet(self.get_outbound_links(|_| true), PacketBody::Fail(id));
        }
    }

    pub(super) fn mark_node_failed(&mut self, id: NodeId) {
        if let Some(node) =
            self.nodes.get_mut(&id).filter(|node| !node.has_any_flag(NodeFlags::FAIL | NodeFlags::MYSELF))
        {
            tracing::warn!("Marking node {node} as failing (FAIL)");
            node.flags = (node.flags - NodeFlags::PFAIL) | NodeFlags::FAIL;
            node.failed_at = self.now;
            self.mark_config_changed();
        }
    }

    pub(super) fn update_health(&mut self) {
        let served_slot_counts = self
            .iter_primaries_with_slots()
            .filter(|node| !node.has_any_flag(NodeFlags::FAIL))
            .map(|node| node.slots.len());
        let has_slot_coverage =
            served_slot_counts.sum::<usize>() == SLOT_COUNT || !self.config.cluster_require_full_coverage;
        let has_majority =
            self.iter_primaries_with_slots().filter(|node| !node.has_any_flag(NodeFlags::PFAIL_OR_FAIL)).count()
                >= self.get_quorum();
        if !has_majority && self.iter_primaries_with_slots().next().is_some() {
            // The majority partition may have replaced this node. After rejoining, wait for configuration updates.
            self.health.earliest_up_time_ms =
                self.health.earliest_up_time_ms.max(self.now + self.node_timeout_ms().clamp(500, 5000));
        }
        let has_delay_elapsed =
            self.health.is_up || self.now >= self.health.earliest_up_time_ms || self.myself().primary.is_some();
        let is_up = has_slot_coverage && has_majority && has_delay_elapsed;
        if is_up != self.health.is_up {
            tracing::info!("Cluster state changed: {}", if is_up { "ok" } else { "fail" });
            self.health.is_up = is_up;
            self.mark_config_changed();
        }
    }
}
