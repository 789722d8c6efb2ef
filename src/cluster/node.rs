//! The ID, flags, address and state of a cluster node.

use std::collections::BTreeMap;
use std::fmt;

use super::LinkId;
use crate::store::{Millis, SlotSet};

/// The ID of a node or shard: 40 digits and lowercase letters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub(super) [u8; 40]);

impl NodeId {
    /// Returns `None` if `text` is not a valid ID.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let is_valid = text.iter().all(|byte| byte.is_ascii_digit() || byte.is_ascii_lowercase());
        text.try_into().ok().filter(|_| is_valid).map(Self)
    }

    pub(super) fn generate_random(rng: &mut fastrand::Rng) -> Self {
        Self([0; 40].map(|_| rng.digit(16) as u8))
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("a node ID is ASCII")
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

bitflags::bitflags! {
    /// A node's role and state. The values are those of the bus protocol.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct NodeFlags: u16 {
        /// The node is a primary and may own slots.
        const PRIMARY = 1;
        /// The node is a replica.
        const REPLICA = 1 << 1;
        /// Possible failure: a PING from the local node has timed out.
        const PFAIL = 1 << 2;
        /// A majority of the primaries with slots have reported the node as failing.
        const FAIL = 1 << 3;
        /// The local node.
        const MYSELF = 1 << 4;
        /// Only the address is known. The ID is a random placeholder.
        const HANDSHAKE = 1 << 5;
        /// The address is unknown, because a node with a different ID replied at it.
        const NO_ADDRESS = 1 << 6;
        /// The handshake must use MEET instead of PING, so that the node adds the local node.
        const MEET = 1 << 7;
        /// The node never starts an automatic failover.
        const NO_FAILOVER = 1 << 9;
    }
}

impl NodeFlags {
    /// Both failure flags.
    pub const PFAIL_OR_FAIL: Self = Self::PFAIL.union(Self::FAIL);
}

/// A node's IP and ports. An unused port is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeAddress {
    /// Empty if unknown. A node may announce a hostname here.
    pub ip: String,
    pub port: u16,
    pub tls_port: u16,
    pub bus_port: u16,
}

impl NodeAddress {
    /// Returns `tls_port` if `is_tls`, otherwise `port`.
    pub fn get_client_port(&self, is_tls: bool) -> u16 {
        if is_tls { self.tls_port } else { self.port }
    }

    /// Packets and the nodes file list the TLS port first if `is_tls` (`tls-cluster`), otherwise the plaintext port.
    pub(super) fn from_ports(ip: String, [first, second, bus_port]: [u16; 3], is_tls: bool) -> Self {
        let (port, tls_port) = if is_tls { (second, first) } else { (first, second) };
        Self { ip, port, tls_port, bus_port }
    }
}

/// The local view of one node. A timestamp is zero if its event has not occurred.
#[derive(Clone, Debug)]
pub struct Node {
    pub id: NodeId,
    /// The ID shared by a primary and its replicas.
    pub shard_id: NodeId,
    pub flags: NodeFlags,
    pub address: NodeAddress,
    /// The node's `cluster-announce-hostname`, or empty.
    pub hostname: String,
    /// The node's `cluster-announce-human-nodename`, used in log messages, or empty.
    pub human_nodename: String,
    /// The node's primary, if the node is a replica and its primary is known.
    pub primary: Option<NodeId>,
    /// The epoch of the node's slot claim. Of two conflicting claims, the one with the higher epoch wins.
    pub config_epoch: u64,
    /// The slots that the node owns. The sets of different nodes are disjoint.
    pub slots: SlotSet,
    /// The replication offset in the node's last packet.
    pub replication_offset: u64,
    pub(super) created_at: Millis,
    /// The send time of the oldest outstanding PING.
    pub(super) ping_sent_at: Millis,
    /// The time of the node's last PONG, received directly or reported by gossip.
    pub(super) pong_received_at: Millis,
    /// The time of the last packet of any type from the node.
    pub(super) data_received_at: Millis,
    pub(super) failed_at: Millis,
    /// The time at which the local node last voted for a replica of this node.
    pub(super) replica_voted_at: Millis,
    /// The time since which the node has had no replica that is not flagged PFAIL or FAIL.
    pub(super) orphaned_at: Millis,
    /// True if the node is eligible to receive a replica through replica migration (Redis's `MIGRATE_TO` flag).
    pub(super) is_migration_target: bool,
    /// The nodes that have reported this node as PFAIL or FAIL, each with the time of its report.
    pub(super) failure_reports: BTreeMap<NodeId, Millis>,
    pub(super) outbound_link: Option<LinkId>,
    pub(super) inbound_link: Option<LinkId>,
}

impl Node {
    pub(super) fn new(id: NodeId, shard_id: NodeId, flags: NodeFlags, address: NodeAddress, now: Millis) -> Self {
        Self {
            id,
            shard_id,
            flags,
            address,
            hostname: String::new(),
            human_nodename: String::new(),
            primary: None,
            config_epoch: 0,
            slots: SlotSet::default(),
            replication_offset: 0,
            created_at: now,
            ping_sent_at: 0,
            pong_received_at: 0,
            data_received_at: 0,
            failed_at: 0,
            replica_voted_at: 0,
            orphaned_at: 0,
            is_migration_target: false,
            failure_reports: BTreeMap::new(),
            outbound_link: None,
            inbound_link: None,
        }
    }

    /// Returns true if any of `flags` is set.
    pub fn has_any_flag(&self, flags: NodeFlags) -> bool {
        self.flags.intersects(flags)
    }

    /// Returns true if the node is a primary with slots. Only such nodes vote and count toward the quorum.
    pub fn is_primary_with_slots(&self) -> bool {
        self.has_any_flag(NodeFlags::PRIMARY) && !self.slots.is_empty()
    }
}

/// Formats the node for log messages.
impl fmt::Display for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.human_nodename.as_str() {
            "" => self.id.fmt(formatter),
            human_nodename => write!(formatter, "{} ({human_nodename})", self.id),
        }
    }
}
