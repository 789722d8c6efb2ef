//! The read-only CLUSTER subcommands.

use std::collections::BTreeMap;

use super::{get_key_table, require_cluster};
use crate::cluster::packet::PACKET_TYPE_NAMES;
use crate::cluster::{Cluster, Node, NodeFlags, NodeId};
use crate::commands::subsystem_command::{SubsystemCommand, SubsystemFn};
use crate::config::EndpointType;
use crate::engine::{Args, Command, Context, Error, InfoBuilder, Result};
use crate::protocol::Reply;
use crate::store::{SLOT_COUNT, Slot, compute_key_slot};
use crate::subsystems::Subsystems;

const fn define_read_only_command(name: &'static str, arity: i32, handler: SubsystemFn) -> SubsystemCommand {
    Command::with_subsystems(name, arity, handler).flags("loading stale").tips("nondeterministic_output")
}

pub const COMMANDS: &[SubsystemCommand] = &[
    define_read_only_command("cluster|info", 2, execute_cluster_info)
        .doc("", "Returns the cluster's state and counters."),
    define_read_only_command("cluster|myid", 2, |subsystems, _, _, reply| {
        write_own_id(subsystems, reply, |node| node.id)
    })
    .tips("")
    .doc("", "Returns this node's ID."),
    define_read_only_command("cluster|myshardid", 2, |subsystems, _, _, reply| {
        write_own_id(subsystems, reply, |node| node.shard_id)
    })
    .doc("", "Returns this node's shard ID."),
    define_read_only_command("cluster|nodes", 2, execute_cluster_nodes)
        .doc("", "Returns the cluster configuration, one node per line."),
    define_read_only_command("cluster|replicas", 3, execute_cluster_replicas)
        .flags("admin")
        .doc("node-id", "Lists the replicas of a primary."),
    define_read_only_command("cluster|slaves", 3, execute_cluster_replicas)
        .flags("admin")
        .doc("node-id", "An older alias for CLUSTER REPLICAS."),
    define_read_only_command("cluster|slots", 2, execute_cluster_slots)
        .doc("", "Lists each range of slots with its nodes."),
    define_read_only_command("cluster|shards", 2, execute_cluster_shards)
        .doc("", "Lists each shard with its slots and nodes."),
    define_read_only_command("cluster|links", 2, execute_cluster_links)
        .doc("", "Lists the cluster bus links to and from other nodes."),
    define_read_only_command("cluster|count-failure-reports", 3, execute_cluster_count_failure_reports)
        .flags("admin")
        .doc("node-id", "Counts the active failure reports for a node."),
    define_read_only_command("cluster|keyslot", 3, execute_cluster_keyslot)
        .tips("")
        .doc("key", "Returns the hash slot of a key."),
    Command::with_subsystems("cluster|countkeysinslot", 3, execute_cluster_countkeysinslot)
        .flags("stale")
        .doc("slot", "Counts this node's keys in a slot."),
    Command::with_subsystems("cluster|getkeysinslot", 4, execute_cluster_getkeysinslot)
        .flags("stale")
        .tips("nondeterministic_output")
        .doc("slot count", "Returns up to count of this node's keys in a slot."),
];

/// Calls `write_reply` with the cluster state and a flag that is true if the client uses TLS.
fn with_cluster(
    subsystems: &Subsystems,
    cx: &mut Context,
    write_reply: impl FnOnce(&Cluster, bool) -> Result,
) -> Result {
    write_reply(&require_cluster(subsystems)?.cluster.borrow(), cx.client().is_tls)
}

fn write_own_id(subsystems: &Subsystems, reply: &mut Reply, select_id: fn(&Node) -> NodeId) -> Result {
    reply.write_bulk(select_id(require_cluster(subsystems)?.cluster.borrow().myself()).as_str());
    Ok(())
}

fn execute_cluster_info(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let subsystem = require_cluster(subsystems)?;
    let (cluster, deletions) = (subsystem.cluster.borrow(), cx.engine.admission.slot_deletions());
    let count_slots = |failure_flags| -> usize {
        cluster
            .iter_primaries_with_slots()
            .filter(|node| node.flags & NodeFlags::PFAIL_OR_FAIL == failure_flags)
            .map(|node| node.slots.len())
            .sum()
    };
    let [ok_slot_count, pfail_slot_count, fail_slot_count] =
        [NodeFlags::empty(), NodeFlags::PFAIL, NodeFlags::FAIL].map(count_slots);
    let mut info = InfoBuilder::default();
    info.write_field("cluster_state", if cluster.is_up() { "ok" } else { "fail" });
    info.write_field("cluster_slots_assigned", ok_slot_count + pfail_slot_count + fail_slot_count);
    info.write_field("cluster_slots_ok", ok_slot_count);
    info.write_field("cluster_slots_pfail", pfail_slot_count);
    info.write_field("cluster_slots_fail", fail_slot_count);
    info.write_field("cluster_known_nodes", cluster.nodes().count());
    info.write_field("cluster_size", cluster.iter_primaries_with_slots().count());
    info.write_field("cluster_current_epoch", cluster.current_epoch());
    info.write_field("cluster_my_epoch", cluster.get_shard_primary(cluster.myself()).config_epoch);
    for (direction, counts) in [("sent", cluster.packet_counts.sent), ("received", cluster.packet_counts.received)] {
        for (type_name, count) in PACKET_TYPE_NAMES.iter().zip(counts).filter(|(_, count)| *count > 0) {
            info.write_field(format_args!("cluster_stats_messages_{type_name}_{direction}"), count);
        }
        info.write_field(format_args!("cluster_stats_messages_{direction}"), counts.iter().sum::<u64>());
    }
    info.write_field("total_cluster_links_buffer_limit_exceeded", cluster.packet_counts.buffer_limit_exceeded_count);
    for (name, value) in [
        ("active_tasks", u64::from(subsystem.migrations.borrow().get_active_task().is_some())),
        ("active_trim_running", deletions.count_trims() as u64),
        ("active_trim_current_job_keys", deletions.stats.key_count as u64),
        ("active_trim_current_job_trimmed", deletions.stats.deleted_key_count as u64),
        ("stats_active_trim_started", deletions.stats.started_count),
        ("stats_active_trim_completed", deletions.stats.completed_count),
        ("stats_active_trim_cancelled", deletions.stats.cancelled_count),
    ] {
        info.write_field(format_args!("cluster_slot_migration_{name}"), value);
    }
    reply.write_text(info.0);
    Ok(())
}

fn execute_cluster_nodes(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    with_cluster(subsystems, cx, |cluster, is_tls| {
        reply.write_text(String::from_iter(
            cluster.nodes().map(|node| cluster.format_node_description(node, is_tls) + "\n"),
        ));
        Ok(())
    })
}

fn execute_cluster_replicas(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    with_cluster(subsystems, cx, |cluster, is_tls| {
        let primary = cluster.resolve_node_id(&args[2])?;
        if primary.has_any_flag(NodeFlags::REPLICA) {
            return Err(Error::new("ERR The specified node is not a master"));
        }
        let lines =
            Vec::from_iter(cluster.iter_replicas(primary.id).map(|node| cluster.format_node_description(node, is_tls)));
        reply.write_bulk_array(lines.iter().map(String::as_str));
        Ok(())
    })
}

fn get_node_health(cluster: &Cluster, node: &Node) -> &'static str {
    match node.flags {
        flags if flags.contains(NodeFlags::FAIL) => "fail",
        flags if flags.contains(NodeFlags::REPLICA) && cluster.get_replication_offset(node) == 0 => "loading",
        _ => "online",
    }
}

fn execute_cluster_slots(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let preferred_endpoint_type = cx.config().cluster_preferred_endpoint_type;
    with_cluster(subsystems, cx, |cluster, is_tls| {
        let ranges_with_owners = cluster
            .iter_primaries_with_slots()
            .flat_map(|node| node.slots.iter_ranges().map(move |range| (range, node)));
        let mut ranges = Vec::from_iter(ranges_with_owners);
        ranges.sort_by_key(|(range, _)| *range.start());
        reply.write_array_len(ranges.len());
        for (range, primary) in ranges {
            let replicas = cluster.iter_replicas(primary.id).filter(|node| get_node_health(cluster, node) == "online");
            reply.write_array_len(3 + replicas.clone().count());
            [range.start(), range.end()].iter().for_each(|&&slot| reply.write_integer(slot.into()));
            for node in [primary].into_iter().chain(replicas) {
                reply.write_array_len(4);
                reply.write_optional_bulk(cluster.get_preferred_endpoint(node));
                reply.write_integer(node.address.get_client_port(is_tls).into());
                reply.write_bulk(node.id.as_str());
                let ip = (preferred_endpoint_type != EndpointType::Ip).then_some(["ip", &node.address.ip]);
                let has_hostname = preferred_endpoint_type != EndpointType::Hostname && !node.hostname.is_empty();
                let metadata = [ip, has_hostname.then_some(["hostname", &node.hostname])];
                reply.write_map_len(metadata.iter().flatten().count());
                metadata.into_iter().flatten().flatten().for_each(|item| reply.write_bulk(item));
            }
        }
        Ok(())
    })
}

/// A value in a map reply.
pub(super) enum MapValue<'a> {
    Text(&'a str),
    Integer(i64),
    Double(f64),
}

/// Writes a map reply, omitting the fields whose value is `None`.
pub(super) fn write_map(reply: &mut Reply, fields: &[(&str, Option<MapValue>)]) {
    reply.write_map_len(fields.iter().filter(|(_, value)| value.is_some()).count());
    for (name, value) in fields.iter().filter_map(|(name, value)| Some((*name, value.as_ref()?))) {
        reply.write_bulk(name);
        match *value {
            MapValue::Text(text) => reply.write_bulk(text),
            MapValue::Integer(number) => reply.write_integer(number),
            MapValue::Double(number) => reply.write_double(number),
        }
    }
}

fn execute_cluster_shards(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    with_cluster(subsystems, cx, |cluster, _| {
        let mut shards = BTreeMap::<NodeId, Vec<&Node>>::new();
        for node in cluster.nodes().filter(|node| !node.has_any_flag(NodeFlags::HANDSHAKE)) {
            shards.entry(node.shard_id).or_default().push(node);
        }
        reply.write_array_len(shards.len());
        for mut nodes in shards.into_values() {
            nodes.sort_by_key(|node| !node.is_primary_with_slots());
            let ranges = Vec::from_iter(nodes.iter().flat_map(|node| node.slots.iter_ranges()));
            reply.write_map_len(2);
            reply.write_bulk("slots");
            reply.write_array_len(2 * ranges.len());
            ranges
                .iter()
                .flat_map(|range| [range.start(), range.end()])
                .for_each(|&slot| reply.write_integer(slot.into()));
            reply.write_bulk("nodes");
            reply.write_array_len(nodes.len());
            for node in nodes {
                let to_port_value =
                    |to_port_value: u16| (to_port_value != 0).then_some(MapValue::Integer(to_port_value.into()));
                let fields = [
                    ("id", Some(MapValue::Text(node.id.as_str()))),
                    ("port", to_port_value(node.address.port)),
                    ("tls-port", to_port_value(node.address.tls_port)),
                    ("ip", Some(MapValue::Text(&node.address.ip))),
                    ("endpoint", Some(MapValue::Text(cluster.get_preferred_endpoint(node).unwrap_or_default()))),
                    ("hostname", (!node.hostname.is_empty()).then_some(MapValue::Text(&node.hostname))),
                    (
                        "role",
                        Some(MapValue::Text(if node.has_any_flag(NodeFlags::REPLICA) { "replica" } else { "master" })),
                    ),
                    ("replication-offset", Some(MapValue::Integer(cluster.get_replication_offset(node) as i64))),
                    ("health", Some(MapValue::Text(get_node_health(cluster, node)))),
                ];
                write_map(reply, &fields);
            }
        }
        Ok(())
    })
}

fn execute_cluster_links(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    with_cluster(subsystems, cx, |cluster, _| {
        let links = Vec::from_iter(cluster.links().filter_map(|link| Some((link, link.peer?))));
        reply.write_array_len(links.len());
        for (link, peer) in links {
            let fields = [
                ("direction", MapValue::Text(if link.inbound_ips.is_some() { "from" } else { "to" })),
                ("node", MapValue::Text(peer.as_str())),
                ("create-time", MapValue::Integer(link.created_at)),
                ("events", MapValue::Text(if link.send_buffer_bytes > 0 { "rw" } else { "r" })),
                ("send-buffer-allocated", MapValue::Integer(link.send_buffer_bytes as i64)),
                ("send-buffer-used", MapValue::Integer(link.send_buffer_bytes as i64)),
            ];
            write_map(reply, &fields.map(|(name, value)| (name, Some(value))));
        }
        Ok(())
    })
}

fn execute_cluster_count_failure_reports(
    subsystems: &Subsystems,
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
) -> Result {
    with_cluster(subsystems, cx, |cluster, _| {
        reply.write_count(cluster.get_failure_report_count(cluster.resolve_node_id(&args[2])?));
        Ok(())
    })
}

fn execute_cluster_keyslot(subsystems: &Subsystems, _: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    require_cluster(subsystems)?;
    reply.write_integer(compute_key_slot(&args[2]).into());
    Ok(())
}

pub(super) fn to_valid_slot(number: i64) -> Option<Slot> {
    Slot::try_from(number).ok().filter(|&slot| usize::from(slot) < SLOT_COUNT)
}

fn execute_cluster_countkeysinslot(
    subsystems: &Subsystems,
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
) -> Result {
    require_cluster(subsystems)?;
    let slot = to_valid_slot(args.parse_integer(2)?).ok_or(Error::new("ERR Invalid slot"))?;
    reply.write_count(if cx.engine.admission.routes().is_slot_visible(slot) {
        get_key_table(cx).count_slot_items(slot)
    } else {
        0
    });
    Ok(())
}

fn execute_cluster_getkeysinslot(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    require_cluster(subsystems)?;
    let slot_and_count = to_valid_slot(args.parse_integer(2)?).zip(usize::try_from(args.parse_integer(3)?).ok());
    let (slot, count) = slot_and_count.ok_or(Error::new("ERR Invalid slot or number of keys"))?;
    let count = if cx.engine.admission.routes().is_slot_visible(slot) { count } else { 0 };
    reply.write_bulk_array(Vec::from_iter(get_key_table(cx).iter_slot(slot).take(count).map(|entry| entry.key())));
    Ok(())
}
