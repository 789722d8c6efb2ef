//! The CLUSTER NODES format and the nodes file, which adds a few auxiliary fields. The file is compatible with Redis in
//! both directions.
//!
//! ```text
//! <id> <ip>:<port>@<bus port>,<hostname>,<key>=<value>... <flags> <primary> <ping> <pong> <epoch> <link> <slots>...
//! vars currentEpoch <epoch> lastVoteEpoch <epoch>
//! ```

use std::fmt::Write;
use std::str::FromStr;

use super::{Cluster, Node, NodeAddress, NodeFlags, NodeId};
use crate::config::AnnouncedField;
use crate::config::BUS_PORT_OFFSET;
use crate::store::{SLOT_COUNT, Slot};

const FLAG_NAMES: [(&str, NodeFlags); 8] = [
    ("myself", NodeFlags::MYSELF),
    ("master", NodeFlags::PRIMARY),
    ("slave", NodeFlags::REPLICA),
    ("fail?", NodeFlags::PFAIL),
    ("fail", NodeFlags::FAIL),
    ("handshake", NodeFlags::HANDSHAKE),
    ("noaddr", NodeFlags::NO_ADDRESS),
    ("nofailover", NodeFlags::NO_FAILOVER),
];
const MIGRATING_ARROW: &str = "->-";
const IMPORTING_ARROW: &str = "-<-";

fn parse_number<T: FromStr>(text: &str, description: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("{text:?} is not {description}"))
}

fn parse_epoch(text: &str) -> Result<u64, String> {
    parse_number(text, "a valid epoch")
        .and_then(|epoch: i64| u64::try_from(epoch).map_err(|_| format!("epoch {epoch} is negative")))
}

fn parse_slot(text: &str) -> Result<Slot, String> {
    text.parse()
        .ok()
        .filter(|&slot| usize::from(slot) < SLOT_COUNT)
        .ok_or_else(|| format!("{text:?} is not a valid slot"))
}

fn parse_node_id(text: &str) -> Result<NodeId, String> {
    NodeId::parse(text.as_bytes()).ok_or_else(|| format!("{text:?} is not a valid node ID"))
}

fn parse_announced_field(text: &str, field: AnnouncedField) -> Result<String, String> {
    field.validate_value(text).map(|()| text.to_owned()).map_err(|reason| format!("{text:?}: {reason}"))
}

impl Cluster {
    /// Returns true if `node` is the local node, or has sent a packet since its outbound link was opened.
    pub(super) fn is_connected(&self, node: &Node) -> bool {
        node.id == self.my_id
            || node.outbound_link.is_some_and(|link| node.data_received_at >= self.bus.links[&link].created_at)
    }

    /// Returns the CLUSTER NODES line of `node`, with its TLS port if `is_tls`.
    pub fn format_node_description(&self, node: &Node, is_tls: bool) -> String {
        let hostname = if node.hostname.is_empty() { String::new() } else { format!(",{}", node.hostname) };
        self.format_node_line(node, is_tls, &hostname)
    }

    fn format_node_line(&self, node: &Node, is_tls: bool, aux_fields: &str) -> String {
        let Node { id, address, ping_sent_at, pong_received_at, .. } = node;
        let flags =
            Vec::from_iter(FLAG_NAMES.iter().filter(|(_, flag)| node.has_any_flag(*flag)).map(|(name, _)| *name));
        let mut line = format!(
            "{id} {}:{}@{}{aux_fields} {} {} {ping_sent_at} {pong_received_at} {} {}",
            address.ip,
            address.get_client_port(is_tls),
            address.bus_port,
            if flags.is_empty() { "noflags".to_owned() } else { flags.join(",") },
            node.primary.as_ref().map_or("-", NodeId::as_str),
            self.get_shard_primary(node).config_epoch,
            if self.is_connected(node) { "connected" } else { "disconnected" },
        );
        for (first_slot, last_slot) in node.slots.iter_ranges().map(|range| range.into_inner()) {
            let _ = if first_slot == last_slot {
                write!(line, " {first_slot}")
            } else {
                write!(line, " {first_slot}-{last_slot}")
            };
        }
        for (arrow, migrations) in [(MIGRATING_ARROW, &self.migrating_slots), (IMPORTING_ARROW, &self.importing_slots)]
        {
            for (slot, peer_id) in migrations.iter().filter(|_| *id == self.my_id) {
                let _ = write!(line, " [{slot}{arrow}{peer_id}]");
            }
        }
        line
    }

    /// Returns the content of the nodes file.
    pub fn format_nodes_file(&self) -> String {
        let (mut text, is_tls) = (String::new(), self.config.tls_cluster);
        for node in self.nodes().filter(|node| !node.has_any_flag(NodeFlags::HANDSHAKE)) {
            let (key, port) = (if is_tls { "tcp-port" } else { "tls-port" }, node.address.get_client_port(!is_tls));
            let nodename_field = if node.human_nodename.is_empty() {
                String::new()
            } else {
                format!(",nodename={}", node.human_nodename)
            };
            let aux_fields = format!(",{},{key}={port}{nodename_field},shard-id={}", node.hostname, node.shard_id);
            text += &(self.format_node_line(node, is_tls, &aux_fields) + "\n");
        }
        text + &format!("vars currentEpoch {} lastVoteEpoch {}\n", self.current_epoch, self.last_vote_epoch)
    }

    pub(super) fn load_nodes_file(&mut self, text: &str) -> Result<(), String> {
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let fields = Vec::from_iter(line.split_ascii_whitespace());
            self.load_line(&fields).map_err(|reason| format!("line {}: {reason}", index + 1))?;
        }
        let myself_ids =
            Vec::from_iter(self.nodes().filter(|node| node.has_any_flag(NodeFlags::MYSELF)).map(|node| node.id));
        [self.my_id] = myself_ids.try_into().map_err(|_| "exactly one node must be flagged \"myself\"")?;
        self.myself_mut().flags -= NodeFlags::PFAIL_OR_FAIL | NodeFlags::HANDSHAKE;
        let referenced_ids = self.nodes().filter_map(|node| node.primary);
        let mut referenced_ids =
            referenced_ids.chain(self.migrating_slots.values().chain(self.importing_slots.values()).copied());
        if let Some(missing_id) = referenced_ids.find(|id| !self.nodes.contains_key(id)) {
            return Err(format!("node {missing_id} is referenced but not defined"));
        }
        drop(referenced_ids);
        for (id, primary) in Vec::from_iter(self.nodes().filter_map(|node| Some((node.id, node.primary?)))) {
            self.set_primary(id, Some(primary));
        }
        if self.myself().primary.is_none() {
            self.set_role(self.my_id, NodeFlags::PRIMARY, None);
        }
        Ok(())
    }

    fn load_line(&mut self, fields: &[&str]) -> Result<(), String> {
        match *fields {
            [] => {}
            ["vars", ref pairs @ ..] => {
                for pair in pairs.chunks(2) {
                    match *pair {
                        ["currentEpoch", value] => self.current_epoch = self.current_epoch.max(parse_epoch(value)?),
                        ["lastVoteEpoch", value] => self.last_vote_epoch = parse_epoch(value)?,
                        [_, _] => {}
                        _ => return Err(format!("missing value of {:?} in the vars line", pair[0])),
                    }
                }
            }
            [node_id, address, flags, primary, _, pong_received_at, config_epoch, _, ref slots @ ..] => {
                let shard_id = NodeId::generate_random(&mut self.rng);
                let mut node =
                    Node::new(parse_node_id(node_id)?, shard_id, NodeFlags::empty(), NodeAddress::default(), self.now);
                self.load_address(&mut node, address)?;
                for token in flags.split(',').filter(|&token| token != "noflags") {
                    let flag = FLAG_NAMES.iter().find(|(name, _)| *name == token);
                    node.flags |= flag.ok_or_else(|| format!("unknown node flag {token:?}"))?.1;
                }
                node.primary =
                    (primary != "-").then(|| parse_node_id(primary)).transpose()?.filter(|&primary| primary != node.id);
                (node.failed_at, node.pong_received_at) = (
                    self.now,
                    parse_number::<i64>(pong_received_at, "a valid pong-received time in milliseconds")?
                        .clamp(0, self.now),
                );
                self.current_epoch = self.current_epoch.max(parse_epoch(config_epoch)?);
                // A replica's line contains its primary's config epoch.
                node.config_epoch = if node.has_any_flag(NodeFlags::REPLICA) { 0 } else { parse_epoch(config_epoch)? };
                slots.iter().try_for_each(|token| self.load_slots(&mut node, token))?;
                if self.nodes().any(|other_node| other_node.id == node.id || other_node.slots.intersects(&node.slots)) {
                    return Err(format!("node {node_id} has a duplicate node ID or slot"));
                }
                self.nodes.insert(node.id, node);
            }
            _ => return Err("too few fields".to_owned()),
        }
        Ok(())
    }

    fn load_address(&self, node: &mut Node, field: &str) -> Result<(), String> {
        let mut parts = field.split(',');
        let (ip, ports) =
            parts.next().and_then(|part| part.rsplit_once(':')).ok_or("missing port in the node address")?;
        let (client_port, bus_port) =
            ports.split_once('@').map_or((ports, None), |(client_port, bus_port)| (client_port, Some(bus_port)));
        let client_port: u16 = parse_number(client_port, "a valid port")?;
        let bus_port = bus_port.map_or(Ok(client_port.saturating_add(BUS_PORT_OFFSET)), |bus_port| {
            parse_number(bus_port, "a valid port")
        })?;
        node.hostname = parse_announced_field(parts.next().unwrap_or_default(), AnnouncedField::Hostname)?;
        let (mut aux_client_port, mut is_tls) = (0, self.config.tls_cluster);
        for (key, value) in parts.filter_map(|part| part.split_once('=')) {
            match key {
                "tcp-port" | "tls-port" => {
                    (aux_client_port, is_tls) = (parse_number(value, "a valid port")?, key == "tcp-port")
                }
                "nodename" => node.human_nodename = parse_announced_field(value, AnnouncedField::HumanNodename)?,
                "shard-id" => node.shard_id = parse_node_id(value)?,
                _ => {}
            }
        }
        node.address = NodeAddress::from_ports(
            parse_announced_field(ip, AnnouncedField::Ip)?,
            [client_port, aux_client_port, bus_port],
            is_tls,
        );
        Ok(())
    }

    fn load_slots(&mut self, node: &mut Node, token: &str) -> Result<(), String> {
        let migration_entry = token.strip_prefix('[').and_then(|token| token.strip_suffix(']')).unwrap_or_default();
        if let Some((slot, target)) = migration_entry.split_once(MIGRATING_ARROW) {
            self.migrating_slots.insert(parse_slot(slot)?, parse_node_id(target)?);
        } else if let Some((slot, source)) = migration_entry.split_once(IMPORTING_ARROW) {
            self.importing_slots.insert(parse_slot(slot)?, parse_node_id(source)?);
        } else {
            let (first_slot, last_slot) = token.split_once('-').unwrap_or((token, token));
            (parse_slot(first_slot)?..=parse_slot(last_slot)?).for_each(|slot| _ = node.slots.insert(slot));
        }
        Ok(())
    }
}
