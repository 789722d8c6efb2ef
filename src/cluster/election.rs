//! Failover: the election that promotes a replica to replace its primary.
//!
//! When a primary is flagged FAIL, its replicas request votes in descending order of replication offset. Each election
//! has a new epoch, in which each primary with slots has one vote. The winner claims the slots with that epoch as its
//! config epoch, which overrides the old primary's claim.
//!
//! In a manual failover, the primary first pauses writes and sends its final replication offset. The replica starts the
//! election only after it has reached that offset, so no write is lost. A primary that shuts down can start that
//! process too, by sending MFSTART to a replica. Redis ignores the packet in that direction.

use std::collections::BTreeSet;

use super::packet::{Packet, PacketBody};
use super::{Cluster, ClusterEffect, Node, NodeFlags, NodeId};
use crate::config::{Endpoint, NoFailoverMode};
use crate::store::Millis;

/// The replica's timeout. The primary pauses for twice as long, so that it accepts no write while it can be replaced.
const MANUAL_FAILOVER_TIMEOUT_MS: Millis = 5000;
/// The delay for the FAIL message to reach the voting primaries. A random jitter of up to the same duration is added.
const FAIL_PROPAGATION_DELAY_MS: Millis = 500;
/// The additional election delay per rank. A replica's rank is the number of other replicas with a higher replication
/// offset.
const RANK_DELAY_MS: Millis = 1000;

pub(super) struct Election {
    /// The time at which the vote request is scheduled or was sent.
    start_time_ms: Millis,
    rank: usize,
    /// The election's epoch, set when the vote request is sent.
    epoch: Option<u64>,
    votes: BTreeSet<NodeId>,
}

pub(super) struct ManualFailover {
    deadline: Millis,
    stage: ManualFailoverStage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ManualFailoverStage {
    /// On the primary: a write pause has been requested for this replica's failover.
    Pausing(NodeId),
    /// On the primary: writes are paused, and the final offset has been sent to this replica.
    Paused(NodeId),
    /// On the replica: MFSTART has been sent to the primary.
    Requested,
    /// On the replica: waiting to reach this replication offset.
    CatchingUp(u64),
    /// On the replica: the election may start.
    Ready,
}

impl Cluster {
    fn get_manual_failover_stage(&self) -> Option<ManualFailoverStage> {
        self.manual_failover.as_ref().map(|failover| failover.stage)
    }

    fn set_manual_failover_stage(&mut self, stage: ManualFailoverStage) {
        self.manual_failover.iter_mut().for_each(|failover| failover.stage = stage);
    }

    /// Starts a manual failover on a replica. If `is_forced`, the primary is not contacted.
    pub(super) fn start_manual_failover(&mut self, is_forced: bool) {
        let stage = if is_forced { ManualFailoverStage::Ready } else { ManualFailoverStage::Requested };
        (self.manual_failover, self.election) =
            (Some(ManualFailover { deadline: self.now + MANUAL_FAILOVER_TIMEOUT_MS, stage }), None);
        if !is_forced {
            self.queue_packet(
                self.my_primary().and_then(|primary| primary.outbound_link),
                PacketBody::ManualFailoverStart,
            );
        }
    }

    /// Asks the most up-to-date replica to replace this primary, which is about to exit. `caught_up_replicas` are the
    /// addresses of those that are known to have all writes.
    pub fn request_shutdown_failover(&mut self, caught_up_replicas: &[Endpoint]) {
        if !self.myself().is_primary_with_slots() {
            return;
        }
        let is_caught_up = |node: &Node| {
            let ports = [node.address.port, node.address.tls_port];
            caught_up_replicas.iter().any(|replica| replica.host == node.address.ip && ports.contains(&replica.port))
        };
        let excluded_flags = NodeFlags::FAIL | NodeFlags::PFAIL | NodeFlags::NO_FAILOVER;
        let candidates =
            self.iter_replicas(self.my_id).filter(|it| !it.has_any_flag(excluded_flags) && self.is_connected(it));
        let Some(replica) = candidates.max_by_key(|node| (is_caught_up(node), node.replication_offset)) else {
            return tracing::warn!("Failover on shutdown skipped: no replica is eligible");
        };
        tracing::warn!("Requesting a failover from replica {replica} before shutdown");
        self.queue_packet(replica.outbound_link, PacketBody::ManualFailoverStart);
    }

    /// Handles MFSTART from `sender_id`, which is a replica of this node, or its primary.
    pub(super) fn handle_manual_failover_start(&mut self, sender_id: NodeId) {
        let sender = &self.nodes[&sender_id];
        if self.myself().primary == Some(sender_id) {
            tracing::warn!("Failover requested by primary {sender}, which is shutting down");
            let stage = ManualFailoverStage::CatchingUp(sender.replication_offset);
            (self.manual_failover, self.election) =
                (Some(ManualFailover { deadline: self.now + MANUAL_FAILOVER_TIMEOUT_MS, stage }), None);
        } else if sender.primary == Some(self.my_id) && self.myself().has_any_flag(NodeFlags::PRIMARY) {
            tracing::info!("Manual failover requested by replica {sender}");
            self.manual_failover = Some(ManualFailover {
                deadline: self.now + 2 * MANUAL_FAILOVER_TIMEOUT_MS,
                stage: ManualFailoverStage::Pausing(sender_id),
            });
            self.effects.push_back(ClusterEffect::PauseWrites);
        }
    }

    pub(super) fn is_paused_for_failover(&self) -> bool {
        matches!(self.get_manual_failover_stage(), Some(ManualFailoverStage::Paused(_)))
            && self.replication_status.is_paused
    }

    pub(super) fn send_final_offset(&mut self) {
        if let Some(ManualFailoverStage::Paused(replica_id)) =
            self.get_manual_failover_stage().filter(|_| self.is_paused_for_failover())
            && self.nodes.contains_key(&replica_id)
        {
            self.send_ping(replica_id);
        }
    }

    pub(super) fn record_final_offset(&mut self, packet: &Packet) {
        if self.myself().primary == Some(packet.sender)
            && self.get_manual_failover_stage() == Some(ManualFailoverStage::Requested)
        {
            self.set_manual_failover_stage(ManualFailoverStage::CatchingUp(packet.replication_offset));
        }
    }

    pub(super) fn advance_manual_failover(&mut self) {
        let Some(ManualFailover { deadline, stage }) = self.manual_failover else { return };
        match stage {
            _ if self.now > deadline => {
                tracing::warn!("Manual failover timed out");
                self.end_manual_failover();
            }
            ManualFailoverStage::Pausing(replica_id) if self.replication_status.is_paused => {
                self.set_manual_failover_stage(ManualFailoverStage::Paused(replica_id));
                self.send_final_offset();
            }
            ManualFailoverStage::CatchingUp(offset)
                if self.replication_status.offset >= offset && self.replication_status.data_age_ms.is_some() =>
            {
                self.set_manual_failover_stage(ManualFailoverStage::Ready);
            }
            _ => {}
        }
    }

    pub(super) fn end_manual_failover(&mut self) {
        match self.manual_failover.take().map(|failover| failover.stage) {
            Some(ManualFailoverStage::Pausing(_) | ManualFailoverStage::Paused(_)) => {
                self.effects.push_back(ClusterEffect::ResumeWrites)
            }
            Some(_) => self.election = None,
            None => {}
        }
    }

    /// Returns true if `primary` is flagged FAIL, this replica's data is recent enough, and the config allows a
    /// failover.
    fn can_start_automatic_failover(&self, primary: &Node) -> bool {
        // One node timeout is added for the time that failure detection took.
        let validity_factor = Millis::from(self.config.cluster_replica_validity_factor);
        let max_data_age_ms = self.replication_status.ping_period_ms + self.node_timeout_ms() * (validity_factor + 1);
        let is_data_recent =
            validity_factor == 0 || self.replication_status.data_age_ms.is_some_and(|age_ms| age_ms <= max_data_age_ms);
        let is_allowed = match self.config.cluster_replica_no_failover {
            NoFailoverMode::No => true,
            NoFailoverMode::Yes => false,
            NoFailoverMode::IfEmpty => self.replication_status.offset > 0,
        };
        primary.has_any_flag(NodeFlags::FAIL) && is_data_recent && is_allowed
    }

    pub(super) fn advance_election(&mut self) {
        let is_manual = self.get_manual_failover_stage() == Some(ManualFailoverStage::Ready);
        let can_replace_primary = |primary: &&Node| {
            primary.is_primary_with_slots() && (is_manual || self.can_start_automatic_failover(primary))
        };
        let Some(primary) = self.my_primary().filter(can_replace_primary).map(|primary| primary.id) else { return };
        let has_higher_offset = |node: &&Node| {
            !node.has_any_flag(NodeFlags::MYSELF | NodeFlags::NO_FAILOVER)
                && node.replication_offset > self.replication_status.offset
        };
        let rank = if is_manual { 0 } else { self.iter_replicas(primary).filter(has_higher_offset).count() };
        let (now, election_timeout_ms, quorum) = (self.now, (2 * self.node_timeout_ms()).max(2000), self.get_quorum());

        if self.election.as_ref().is_none_or(|election| now - election.start_time_ms > 2 * election_timeout_ms) {
            let delay_ms =
                if is_manual { 0 } else { FAIL_PROPAGATION_DELAY_MS + self.rng.i64(0..FAIL_PROPAGATION_DELAY_MS) };
            self.election =
                Some(Election { start_time_ms: now + delay_ms, rank: 0, epoch: None, votes: BTreeSet::new() });
            // The other replicas need this node's offset to compute their rank.
            self.broadcast_pong(|node| node.primary == Some(primary));
        }
        let election = self.election.as_mut().expect("election was set above");
        match election.epoch {
            None => {
                election.start_time_ms += rank.saturating_sub(election.rank) as Millis * RANK_DELAY_MS;
                election.rank = election.rank.max(rank);
                if now >= election.start_time_ms {
                    self.current_epoch += 1;
                    (election.start_time_ms, election.epoch) = (now, Some(self.current_epoch));
                    tracing::info!("Starting a failover election for epoch {}", self.current_epoch);
                    self.queue_packet(self.get_outbound_links(|_| true), PacketBody::VoteRequest);
                }
            }
            Some(epoch) if election.votes.len() >= quorum && now - election.start_time_ms <= election_timeout_ms => {
                tracing::warn!("Failover election won for epoch {epoch}");
                self.myself_mut().config_epoch = epoch;
                self.replace_primary();
            }
            Some(_) => {}
        }
    }

    /// Promotes this node and assigns its former primary's slots to it.
    pub(super) fn replace_primary(&mut self) {
        let slots = &self.get_shard_primary(self.myself()).slots - &self.unclaimed_slots;
        self.set_role(self.my_id, NodeFlags::PRIMARY, None);
        self.assign_slots(&slots, Some(self.my_id));
        (self.election, self.manual_failover) = (None, None);
        self.schedule_broadcast();
    }

    pub(super) fn handle_vote(&mut self, packet: &Packet) {
        if let Some(election) = &mut self.election
            && election.epoch == Some(packet.current_epoch)
            && self.nodes[&packet.sender].is_primary_with_slots()
        {
            election.votes.insert(packet.sender);
        }
    }

    pub(super) fn handle_vote_request(&mut self, packet: &Packet) {
        let candidate = &self.nodes[&packet.sender];
        let Some(primary) =
            candidate.primary.map(|id| &self.nodes[&id]).filter(|_| self.myself().is_primary_with_slots())
        else {
            return;
        };
        let has_newer_claim = |node: &Node| {
            node.config_epoch > packet.config_epoch && (&node.slots - &self.unclaimed_slots).intersects(&packet.slots)
        };
        let rejection_checks = [
            (packet.current_epoch < self.current_epoch, "the request's epoch is older than the current epoch"),
            (self.last_vote_epoch >= self.current_epoch, "already voted in this epoch"),
            (!primary.has_any_flag(NodeFlags::FAIL) && !packet.is_forced, "its primary is not in the FAIL state"),
            (
                self.now - primary.replica_voted_at < 2 * self.node_timeout_ms(),
                "recently voted for a replica of the same primary",
            ),
            (self.nodes().any(has_newer_claim), "one of its slots is assigned to a node with a higher config epoch"),
        ];
        if let Some((_, reason)) = rejection_checks.iter().find(|(is_rejected, _)| *is_rejected) {
            return tracing::info!("Failover auth denied to {candidate}: {reason}");
        }
        tracing::info!("Failover auth granted to {candidate} for epoch {}", self.current_epoch);
        let (primary, link) = (primary.id, candidate.outbound_link);
        self.get_node_mut(primary).replica_voted_at = self.now;
        self.last_vote_epoch = self.current_epoch;
        self.queue_packet(link, PacketBody::Vote);
    }
}
