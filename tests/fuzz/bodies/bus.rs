//! Fuzzes the cluster bus: a decoded packet must survive an encode and decode round trip, and a node that receives it
//! must still be able to load its nodes file.

use crate::cluster::packet::{Packet, parse_packet_length};
use crate::cluster::{BusAction, Cluster, FailoverMode, ReplicationStatus};
use crate::config::Config;

pub const TARGET: super::FuzzTarget = super::FuzzTarget { run_input, build_seeds };

/// Builds the state of node `own_name` in a cluster of two primaries and a replica.
fn build_cluster(own_name: char) -> Cluster {
    let lines = [('a', "master -", "1 connected 0-8191"), ('b', "master -", "2 connected 8192-16383")];
    let replica_role = format!("slave {}", "a".repeat(40));
    let lines =
        lines.into_iter().chain([('c', replica_role.as_str(), "1 connected")]).map(|(name, role, line_suffix)| {
            let myself_flag = if name == own_name { "myself," } else { "" };
            format!("{} ::{name}:1@2,{name}.test {myself_flag}{role} 0 0 {line_suffix}\n", name.to_string().repeat(40))
        });
    let mut cluster = Cluster::new(&String::from_iter(lines), &Config::default(), 1_000_000, 1).unwrap();
    cluster.mark_saved(u64::MAX);
    cluster.run_cron();
    cluster
}

fn take_sent_packets(cluster: &mut Cluster) -> Vec<Vec<u8>> {
    cluster.update_state();
    let bus_actions = std::iter::from_fn(|| cluster.pop_bus_action());
    bus_actions.filter_map(|it| if let BusAction::Send(_, bytes) = it { Some(bytes.to_vec()) } else { None }).collect()
}

fn build_seeds() -> Vec<Vec<u8>> {
    let (mut primary, mut replica) = (build_cluster('b'), build_cluster('c'));
    primary.propagate_publish(false, b"news", "hello".into());
    primary.blacklist_node(&[b'c'; 40]).unwrap();
    replica.request_failover(FailoverMode::Force).unwrap();
    let mut seeds = [take_sent_packets(&mut primary), take_sent_packets(&mut replica)].concat();
    replica.request_failover(FailoverMode::Takeover).unwrap();
    seeds.extend(take_sent_packets(&mut replica));
    seeds
}

/// Overwrites the length field, since few mutated inputs would otherwise pass the length check.
fn run_input(input: &[u8]) {
    _ = parse_packet_length(input, 1 << 20);
    let mut input = input.to_vec();
    let length = input.len() as u32;
    input.iter_mut().skip(4).zip(length.to_be_bytes()).for_each(|(byte, length_byte)| *byte = length_byte);
    let Ok(Some(packet)) = Packet::decode(input.into(), false) else { return };
    assert_eq!(Packet::decode(packet.encode(false), false), Ok(Some(packet.clone())));
    for mut cluster in ['a', 'c'].map(build_cluster) {
        let inbound_link = cluster.accept_link("::1".to_owned(), "::2".to_owned());
        // The first two links are the node's outbound links.
        for (link, elapsed_ms) in [(inbound_link, 0), (1, 20_000), (2, 40_000)] {
            cluster.process_packet(link, packet.clone());
            cluster.set_time_and_status(1_000_000 + elapsed_ms, ReplicationStatus::default());
            cluster.run_cron();
            take_sent_packets(&mut cluster);
        }
        Cluster::new(&cluster.format_nodes_file(), &Config::default(), 0, 0).unwrap();
    }
}
