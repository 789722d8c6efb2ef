//! Packet handling, and the heartbeats and gossip through which nodes discover each other.
//!
//! A node trusts only packets from known nodes. A node becomes known through a handshake that either side started with
//! MEET, or through gossip from a known node. Each heartbeat has gossip entries for a tenth of the nodes, and for every
//! node flagged PFAIL.

use super::packet::{GossipEntry, HeartbeatExtension, HeartbeatType, Packet, PacketBody};
use super::{Cluster, ClusterEffect, LinkId, Node, NodeAddress, NodeFlags, NodeId};
use crate::store::Millis;

/// How long a node stays blacklisted after CLUSTER FORGET.
pub(super) const BLACKLIST_TTL_MS: Millis = 60_000;
/// A gossiped PONG time is ignored if it is further than this in the future.
const MAX_CLOCK_SKEW_MS: Millis = 500;
/// A MEET from an unknown node starts no handshake while this many handshakes are in progress.
const MAX_HANDSHAKES: usize = 1024;

impl Cluster {
    /// Processes `packet`, which was received on `link`.
    pub fn process_packet(&mut self, link: LinkId, packet: Packet) {
        let Some(inbound_ips) = self.bus.links.get(&link).map(|link| link.inbound_ips.clone()) else { return };
        self.packet_counts.received[usize::from(packet.body.type_code())] += 1;
        self.needs_state_update |= !matches!(packet.body, PacketBody::Publish { .. });
        if inbound_ips.is_none() && !self.verify_outbound_peer(link, &packet) {
            return;
        }
        let sender = packet.sender;
        let is_sender_known =
            sender != self.my_id && self.get_node(sender).is_some_and(|node| !node.has_any_flag(NodeFlags::HANDSHAKE));
        if is_sender_known {
            self.attach_inbound_link(link, sender);
            self.process_header(&packet);
        }
        if let (PacketBody::Heartbeat(heartbeat_type @ (HeartbeatType::Ping | HeartbeatType::Meet), ..), Some(ips)) =
            (&packet.body, inbound_ips.clone())
        {
            self.process_ping_addresses(&packet, *heartbeat_type, is_sender_known, ips);
            self.send_heartbeat([link], HeartbeatType::Pong);
        }
        match packet.body {
            _ if !is_sender_known => {}
            PacketBody::Heartbeat(heartbeat_type, ref gossip_entries, ref extensions) => {
                if heartbeat_type == HeartbeatType::Pong && inbound_ips.is_none() {
                    self.record_pong_received(sender);
                }
                self.process_node_extensions(sender, extensions);
                self.update_sender_config(link, &packet);
                gossip_entries.iter().for_each(|entry| self.process_gossip_entry(sender, entry));
                self.process_blacklist_extensions(extensions);
            }
            PacketBody::Fail(id) => self.mark_node_failed(id),
            PacketBody::Publish { is_sharded, channel, message } => {
                self.effects.push_back(ClusterEffect::Publish { is_sharded, channel, message });
            }
            PacketBody::VoteRequest => self.handle_vote_request(&packet),
            PacketBody::Vote => self.handle_vote(&packet),
            PacketBody::Update { owner, config_epoch: epoch, slots } => self.handle_update(owner, epoch, &slots),
            PacketBody::ManualFailoverStart => self.handle_manual_failover_start(sender),
        }
    }

    /// Checks the sender of `packet` on the outbound `link`, and completes a pending handshake. Returns false if the
    /// link was closed.
    fn verify_outbound_peer(&mut self, link: LinkId, packet: &Packet) -> bool {
        let expected_id = self.bus.links[&link].peer.expect("an outbound link has a peer");
        if expected_id == packet.sender && !self.nodes[&expected_id].has_any_flag(NodeFlags::HANDSHAKE) {
            return true;
        }
        if !self.nodes[&expected_id].has_any_flag(NodeFlags::HANDSHAKE) {
            tracing::info!(
                "Node ID mismatch: a different node replied at the address of node {}",
                self.nodes[&expected_id]
            );
            self.close_link(link);
            let node = self.get_node_mut(expected_id);
            node.address = NodeAddress::default();
            node.flags |= NodeFlags::NO_ADDRESS;
            self.mark_config_changed();
            return false;
        }
        let connected_ip = self.nodes[&expected_id].address.ip.clone();
        if self.nodes.contains_key(&packet.sender) {
            self.remove_node(expected_id);
            if self.get_node(packet.sender).is_some_and(|node| !node.has_any_flag(NodeFlags::MYSELF)) {
                self.update_node_address(packet.sender, get_sender_address(packet, connected_ip));
            }
            return false;
        }
        let mut node = self.nodes.remove(&expected_id).expect("the peer of a link is a known node");
        (node.id, node.flags) = (packet.sender, NodeFlags::empty());
        node.address = NodeAddress { ip: connected_ip, bus_port: node.address.bus_port, ..packet.address };
        self.bus.links.entry(link).and_modify(|link| link.peer = Some(node.id));
        self.nodes.insert(node.id, node);
        self.schedule_broadcast();
        true
    }

    fn process_header(&mut self, packet: &Packet) {
        let now = self.now;
        let node = self.get_node_mut(packet.sender);
        (node.data_received_at, node.replication_offset) = (now, packet.replication_offset);
        if packet.current_epoch > self.current_epoch {
            self.current_epoch = packet.current_epoch;
            self.mark_config_changed();
        }
        if packet.is_paused {
            self.record_final_offset(packet);
        }
    }

    /// Updates the sender's address and this node's own IP from a PING or MEET. A MEET from an unknown node starts a
    /// handshake.
    fn process_ping_addresses(
        &mut self,
        packet: &Packet,
        heartbeat_type: HeartbeatType,
        is_sender_known: bool,
        (local_ip, peer_ip): (String, String),
    ) {
        let own_ip = &self.myself().address.ip;
        if self.config.cluster_announce_ip.is_empty()
            && (heartbeat_type == HeartbeatType::Meet || own_ip.is_empty())
            && *own_ip != local_ip
        {
            self.myself_mut().address.ip = local_ip;
            self.mark_config_changed();
        }
        if is_sender_known {
            self.update_node_address(packet.sender, get_sender_address(packet, peer_ip));
        } else if heartbeat_type == HeartbeatType::Meet
            && self.nodes().filter(|node| node.has_any_flag(NodeFlags::HANDSHAKE)).count() < MAX_HANDSHAKES
        {
            self.start_handshake(get_sender_address(packet, peer_ip), NodeFlags::empty());
        }
    }

    fn update_node_address(&mut self, id: NodeId, address: NodeAddress) {
        let node = self.get_node_mut(id);
        if node.address != address {
            let has_bus_address_changed = (&node.address.ip, node.address.bus_port) != (&address.ip, address.bus_port);
            node.address = address;
            node.flags -= NodeFlags::NO_ADDRESS;
            if let Some(link) = node.outbound_link.filter(|_| has_bus_address_changed) {
                self.close_link(link);
            }
            self.mark_config_changed();
        }
    }

    /// Updates the hostname, human-readable name and shard ID of node `id`, and the internal secret. Empty `extensions`
    /// change nothing: the sender does not know yet that this node supports extensions.
    fn process_node_extensions(&mut self, id: NodeId, extensions: &[HeartbeatExtension]) {
        let (mut hostname, mut human_name) = ("", "");
        for extension in extensions {
            match extension {
                HeartbeatExtension::Hostname(name) => hostname = name,
                HeartbeatExtension::HumanName(name) => human_name = name,
                HeartbeatExtension::ShardId(shard_id) if self.nodes[&id].primary.is_none() => {
                    self.set_shard_id(id, *shard_id)
                }
                &HeartbeatExtension::InternalSecret(secret) if secret < self.internal_secret => {
                    self.internal_secret = secret;
                    self.mark_config_changed();
                }
                _ => {}
            }
        }
        let node = self.get_node_mut(id);
        if !extensions.is_empty() && (node.hostname != hostname || node.human_nodename != human_name) {
            (node.hostname, node.human_nodename) = (hostname.to_owned(), human_name.to_owned());
            self.mark_config_changed();
        }
    }

    /// Sets the shard ID of node `id` and its replicas.
    pub(super) fn set_shard_id(&mut self, id: NodeId, shard_id: NodeId) {
        if self.nodes[&id].shard_id != shard_id {
            let shard_nodes = self.nodes.values_mut().filter(|node| node.id == id || node.primary == Some(id));
            shard_nodes.for_each(|node| node.shard_id = shard_id);
            self.mark_config_changed();
        }
    }

    fn process_blacklist_extensions(&mut self, extensions: &[HeartbeatExtension]) {
        for extension in extensions {
            if let &HeartbeatExtension::BlacklistedNode { id, ttl_seconds } = extension
                && id != self.my_id
                && Some(id) != self.myself().primary
                && self.nodes.contains_key(&id)
            {
                self.blacklist.insert(id, self.now + ttl_seconds.min(BLACKLIST_TTL_MS as u64 / 1000) as Millis * 1000);
                self.remove_node(id);
            }
        }
    }

    fn process_gossip_entry(&mut self, sender: NodeId, entry: &GossipEntry) {
        let is_failing = entry.flags.intersects(NodeFlags::PFAIL_OR_FAIL);
        let has_address = !entry.flags.contains(NodeFlags::NO_ADDRESS) && !entry.address.ip.is_empty();
        if entry.id == self.my_id || entry.id == sender {
            return;
        }
        if !self.nodes.contains_key(&entry.id) {
            if has_address && !self.blacklist.contains_key(&entry.id) {
                let role = entry.flags & (NodeFlags::PRIMARY | NodeFlags::REPLICA);
                self.add_node(entry.id, role, entry.address.clone());
            }
            return;
        }
        self.update_failure_report(sender, entry.id, is_failing);
        let (now, pong_received_at) = (self.now, Millis::from(entry.pong_received_seconds) * 1000);
        let node = self.get_node_mut(entry.id);
        // A recent PONG that another node has received postpones this node's next PING.
        if !is_failing
            && node.ping_sent_at == 0
            && node.failure_reports.is_empty()
            && pong_received_at <= now + MAX_CLOCK_SKEW_MS
        {
            node.pong_received_at = node.pong_received_at.max(pong_received_at);
        }
        if !is_failing && has_address && node.has_any_flag(NodeFlags::PFAIL_OR_FAIL) {
            self.update_node_address(entry.id, entry.address.clone());
        }
    }

    pub(super) fn add_node(&mut self, id: NodeId, flags: NodeFlags, address: NodeAddress) {
        self.nodes.insert(id, Node::new(id, NodeId::generate_random(&mut self.rng), flags, address, self.now));
        self.mark_config_changed();
    }

    pub(super) fn start_handshake(&mut self, address: NodeAddress, flags: NodeFlags) {
        let has_same_address =
            |node: &Node| (&node.address.ip, node.address.bus_port) == (&address.ip, address.bus_port);
        if !self.nodes().any(|node| node.has_any_flag(NodeFlags::HANDSHAKE) && has_same_address(node)) {
            let id = NodeId::generate_random(&mut self.rng);
            self.add_node(id, flags | NodeFlags::HANDSHAKE, address);
        }
    }

    pub(super) fn remove_node(&mut self, id: NodeId) {
        let node = &self.nodes[&id];
        [node.outbound_link, node.inbound_link].into_iter().flatten().for_each(|link| self.close_link(link));
        self.set_primary(id, None);
        let removed_node = self.nodes.remove(&id).expect("the node was looked up above");
        self.unclaimed_slots -= &removed_node.slots;
        for node in self.nodes.values_mut() {
            node.failure_reports.remove(&id);
            node.primary.take_if(|primary| *primary == id);
        }
        self.migrating_slots.retain(|_, target| *target != id);
        self.importing_slots.retain(|_, source| *source != id);
        self.mark_config_changed();
    }

    /// Opens missing links, pings each node twice per node timeout, and pings one randomly sampled node every second.
    pub(super) fn connect_and_ping_nodes(&mut self) {
        let (now, node_timeout_ms) = (self.now, self.node_timeout_ms());
        let peer_ids = Vec::from_iter(self.nodes.keys().copied().filter(|&id| id != self.my_id));
        for &id in &peer_ids {
            let node = &self.nodes[&id];
            match node.outbound_link {
                _ if node.has_any_flag(NodeFlags::HANDSHAKE) && now - node.created_at > node_timeout_ms.max(1000) => {
                    self.remove_node(id)
                }
                None if node.has_any_flag(NodeFlags::NO_ADDRESS) => self.record_ping_sent(id),
                None => {
                    self.open_link(id);
                    self.send_ping(id);
                }
                Some(_) if node.ping_sent_at == 0 && now - node.pong_received_at > node_timeout_ms / 2 => {
                    self.send_ping(id)
                }
                // Only the connection may have failed, and a new one can still deliver a PONG before the timeout.
                Some(link)
                    if self.get_ping_delay_ms(node) > node_timeout_ms / 2
                        && now - self.bus.links[&link].created_at > node_timeout_ms =>
                {
                    self.close_link(link);
                }
                Some(_) => {}
            }
        }
        if now - self.last_random_ping_ms >= 1000 && !peer_ids.is_empty() {
            self.last_random_ping_ms = now;
            let sampled_nodes = (0..5).filter_map(|_| self.nodes.get(&peer_ids[self.rng.usize(..peer_ids.len())]));
            let pingable_nodes = sampled_nodes.filter(|node| node.ping_sent_at == 0 && node.outbound_link.is_some());
            if let Some(id) = pingable_nodes.min_by_key(|node| node.pong_received_at).map(|node| node.id) {
                self.send_ping(id);
            }
        }
    }

    pub(super) fn send_ping(&mut self, id: NodeId) {
        self.record_ping_sent(id);
        let node = &self.nodes[&id];
        self.send_heartbeat(
            node.outbound_link,
            if node.has_any_flag(NodeFlags::MEET) { HeartbeatType::Meet } else { HeartbeatType::Ping },
        );
    }

    /// Sends an unsolicited PONG to the nodes that satisfy `is_recipient`.
    pub(super) fn broadcast_pong(&mut self, is_recipient: impl Fn(&Node) -> bool) {
        self.send_heartbeat(self.get_outbound_links(is_recipient), HeartbeatType::Pong);
    }

    fn send_heartbeat(&mut self, links: impl IntoIterator<Item = LinkId>, heartbeat_type: HeartbeatType) {
        let excluded_flags = NodeFlags::MYSELF | NodeFlags::HANDSHAKE | NodeFlags::NO_ADDRESS;
        // Nodes that have no slots and have never sent a PONG are not gossiped.
        let is_eligible = |node: &&Node| {
            !node.has_any_flag(excluded_flags) && (node.pong_received_at != 0 || node.is_primary_with_slots())
        };
        let is_pfail = |node: &&Node| node.has_any_flag(NodeFlags::PFAIL);
        let candidates = self.nodes.values().filter(is_eligible).filter(|node| !is_pfail(node));
        let mut gossiped_nodes = self.rng.choose_multiple(candidates, (self.nodes.len() / 10).max(3));
        gossiped_nodes.extend(self.nodes.values().filter(is_pfail));
        let gossip_entries = gossiped_nodes.into_iter().take(u16::MAX.into()).map(|node| GossipEntry {
            id: node.id,
            ping_sent_seconds: (node.ping_sent_at / 1000) as u32,
            pong_received_seconds: (node.pong_received_at / 1000) as u32,
            address: node.address.clone(),
            flags: node.flags,
        });

        let myself = self.myself();
        let mut extensions = vec![
            HeartbeatExtension::ShardId(myself.shard_id),
            HeartbeatExtension::InternalSecret(self.internal_secret),
        ];
        extensions.extend((!myself.hostname.is_empty()).then(|| HeartbeatExtension::Hostname(myself.hostname.clone())));
        extensions.extend(
            (!myself.human_nodename.is_empty()).then(|| HeartbeatExtension::HumanName(myself.human_nodename.clone())),
        );
        let blacklist_ttls =
            self.blacklist.iter().map(|(&id, expires_at)| (id, (expires_at - self.now).max(0) as u64 / 1000));
        extensions.extend(
            blacklist_ttls.take(1000).map(|(id, ttl_seconds)| HeartbeatExtension::BlacklistedNode { id, ttl_seconds }),
        );
        self.queue_packet(links, PacketBody::Heartbeat(heartbeat_type, gossip_entries.collect(), extensions));
    }
}

/// Returns the sender's address, with its announced IP, or `observed_ip` if it announces none.
fn get_sender_address(packet: &Packet, observed_ip: String) -> NodeAddress {
    NodeAddress {
        ip: if packet.address.ip.is_empty() { observed_ip } else { packet.address.ip.clone() },
        ..packet.address
    }
}
