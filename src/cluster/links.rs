//! The cluster bus links and their outgoing packet queue.
//!
//! Each pair of nodes has two links. A node sends on its outbound link and replies to PINGs on the inbound link.
//!
//! A node that lost its last vote or an epoch in a crash could vote twice or reuse the epoch. A packet that follows a
//! change to either therefore stays queued until the nodes file has been saved with that change.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::packet::{Packet, PacketBody};
use super::{Cluster, Node, NodeAddress, NodeFlags, NodeId};
use crate::store::Millis;

/// While a nodes file save is pending, packets beyond this count are dropped.
const MAX_DEFERRED_PACKETS: usize = 100_000;

/// Identifies a link. IDs are never reused.
pub type LinkId = u64;

/// One cluster bus connection.
#[derive(Debug)]
pub struct ClusterLink {
    /// The remote node, once identified.
    pub peer: Option<NodeId>,
    /// The time at which the link was opened or accepted.
    pub created_at: Millis,
    /// The local IP and the peer IP of an inbound link. `None` for an outbound link.
    pub inbound_ips: Option<(String, String)>,
    /// The bytes not yet written to the socket.
    pub send_buffer_bytes: usize,
}

/// A socket operation that the caller must perform.
#[derive(Debug, PartialEq, Eq)]
pub enum BusAction {
    /// Open a link to this host and port. `Send` actions for the link may follow immediately.
    Connect(LinkId, String, u16),
    /// Send a packet, unless the link is closed.
    Send(LinkId, Bytes),
    /// Close a link.
    Close(LinkId),
}

#[derive(Default)]
pub(super) struct BusState {
    pub links: BTreeMap<LinkId, ClusterLink>,
    last_link_id: LinkId,
    /// `Connect` and `Close` actions, which do not wait for the nodes file.
    link_actions: VecDeque<BusAction>,
    /// Outgoing packets, each with the nodes file version that must be saved before it is sent.
    outgoing_packets: VecDeque<(u64, LinkId, Bytes)>,
    /// The current epoch, last vote epoch and config epoch as of the last packet, and the first nodes file version that
    /// contains them.
    last_sent_epochs: ([u64; 3], u64),
    saved_version: u64,
}

impl Cluster {
    /// Removes and returns the next socket operation that is ready.
    pub fn pop_bus_action(&mut self) -> Option<BusAction> {
        let BusState { link_actions, outgoing_packets, saved_version, .. } = &mut self.bus;
        link_actions.pop_front().or_else(|| {
            outgoing_packets
                .pop_front_if(|(version, ..)| version <= saved_version)
                .map(|(_, link, bytes)| BusAction::Send(link, bytes))
        })
    }

    /// The last version of the nodes file that was saved.
    pub fn saved_version(&self) -> u64 {
        self.bus.saved_version
    }

    /// Records that the output of [`Cluster::format_nodes_file`] at `version` has been saved.
    pub fn mark_saved(&mut self, version: u64) {
        self.bus.saved_version = version;
    }

    pub fn links(&self) -> impl Iterator<Item = &ClusterLink> {
        self.bus.links.values()
    }

    /// Records the send buffer size of link `id`, and closes the link if `bytes` exceeds `cluster-link-sendbuf-limit`.
    pub fn set_send_buffer_bytes(&mut self, id: LinkId, bytes: usize) {
        self.bus.links.entry(id).and_modify(|link| link.send_buffer_bytes = bytes);
        if (1..bytes as u64).contains(&self.config.cluster_link_sendbuf_limit) {
            tracing::warn!("Closing cluster bus link: send buffer of {bytes} bytes exceeds cluster-link-sendbuf-limit");
            self.packet_counts.buffer_limit_exceeded_count += 1;
            self.close_link(id);
        }
    }

    /// Registers an inbound connection from `peer_ip` to `local_ip`.
    pub fn accept_link(&mut self, local_ip: String, peer_ip: String) -> LinkId {
        self.add_link(None, Some((local_ip, peer_ip)))
    }

    fn add_link(&mut self, peer: Option<NodeId>, inbound_ips: Option<(String, String)>) -> LinkId {
        self.bus.last_link_id += 1;
        self.bus.links.insert(
            self.bus.last_link_id,
            ClusterLink { peer, created_at: self.now, inbound_ips, send_buffer_bytes: 0 },
        );
        self.bus.last_link_id
    }

    pub(super) fn open_link(&mut self, id: NodeId) -> LinkId {
        let link = self.add_link(Some(id), None);
        let node = self.get_node_mut(id);
        node.outbound_link = Some(link);
        let action = BusAction::Connect(link, node.address.ip.clone(), node.address.bus_port);
        self.bus.link_actions.push_back(action);
        link
    }

    /// Closes link `id`. Also called when its socket has failed.
    pub fn close_link(&mut self, id: LinkId) {
        let Some(link) = self.bus.links.remove(&id) else { return };
        self.bus.link_actions.push_back(BusAction::Close(id));
        if let Some(node) = link.peer.and_then(|peer| self.nodes.get_mut(&peer)) {
            *if link.inbound_ips.is_some() { &mut node.inbound_link } else { &mut node.outbound_link } = None;
        }
    }

    /// Associates the inbound `link` with the known node `id`, and closes that node's previous inbound link.
    pub(super) fn attach_inbound_link(&mut self, link: LinkId, id: NodeId) {
        if let Some(unidentified_link) =
            self.bus.links.get_mut(&link).filter(|cluster_link| cluster_link.peer.is_none())
        {
            unidentified_link.peer = Some(id);
            if let Some(previous_link) = self.nodes[&id].inbound_link {
                self.close_link(previous_link);
            }
            self.get_node_mut(id).inbound_link = Some(link);
        }
    }

    fn encode_packet(&mut self, body: PacketBody) -> Bytes {
        let epochs = [self.current_epoch, self.last_vote_epoch, self.myself().config_epoch];
        if epochs != self.bus.last_sent_epochs.0 {
            self.mark_config_changed();
            self.bus.last_sent_epochs = (epochs, self.version);
        }
        let (myself, shard_primary) = (self.myself(), self.get_shard_primary(self.myself()));
        let packet = Packet {
            sender: myself.id,
            address: NodeAddress { ip: self.config.cluster_announce_ip.clone(), ..myself.address },
            flags: myself.flags,
            primary: myself.primary,
            current_epoch: self.current_epoch,
            config_epoch: shard_primary.config_epoch,
            replication_offset: self.replication_status.offset,
            slots: shard_primary.slots.clone(),
            is_cluster_down: !self.is_up(),
            is_paused: self.is_paused_for_failover(),
            is_forced: body == PacketBody::VoteRequest && self.manual_failover.is_some(),
            body,
        };
        packet.encode(self.config.tls_cluster)
    }

    pub(super) fn queue_packet(&mut self, links: impl IntoIterator<Item = LinkId>, body: PacketBody) {
        let (packet_type, bytes) = (usize::from(body.type_code()), self.encode_packet(body));
        let BusState { outgoing_packets, last_sent_epochs: (_, version), saved_version, .. } = &mut self.bus;
        if version <= saved_version || outgoing_packets.len() < MAX_DEFERRED_PACKETS {
            for link in links {
                outgoing_packets.push_back((*version, link, bytes.clone()));
                self.packet_counts.sent[packet_type] += 1;
            }
        }
    }

    /// Returns the outbound links to the nodes that have completed the handshake and satisfy `predicate`.
    pub(super) fn get_outbound_links(&self, predicate: impl Fn(&Node) -> bool) -> Vec<LinkId> {
        let recipients = self.nodes().filter(|node| !node.has_any_flag(NodeFlags::HANDSHAKE) && predicate(node));
        recipients.filter_map(|node| node.outbound_link).collect()
    }

    /// Sends a pub/sub message to all nodes, or only to this node's shard if `is_sharded`.
    pub fn propagate_publish(&mut self, is_sharded: bool, channel: &[u8], message: Bytes) {
        let shard_primary = self.get_shard_primary(self.myself()).id;
        let links = self
            .get_outbound_links(|node| !is_sharded || node.id == shard_primary || node.primary == Some(shard_primary));
        if !links.is_empty() {
            self.queue_packet(
                links,
                PacketBody::Publish { is_sharded, channel: Bytes::copy_from_slice(channel), message },
            );
        }
    }
}
