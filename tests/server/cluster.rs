//! Cluster nodes as real processes, with sockets, files and replicas. The protocol itself is tested in
//! `src/cluster/simulation.rs`.
//!
//! The key `b` is in slot 3300, `c` in 7365 and `a` in 15495.

use std::net::Ipv4Addr;

use crate::support::cluster::{self, attach_replica, form_cluster, get_node_id, get_node_line, wait_for_cluster_ok};
use crate::support::{Client, Launcher, Server, wait_for_value, wait_until};

/// Starts one node for each slot range in `ranges`, and joins them into a cluster.
pub fn start_cluster<const N: usize>(flags: &str, ranges: [&str; N]) -> [Server; N] {
    let nodes = ranges.map(|range| {
        let node = cluster::start_node(flags, |_| {});
        if !range.is_empty() {
            node.connect().call_ok(&format!("CLUSTER ADDSLOTSRANGE {range}"));
        }
        node
    });
    form_cluster(&nodes.each_ref());
    nodes
}

fn format_redirect(error_code: &str, slot: u16, node: &Server) -> String {
    format!("-{error_code} {slot} 127.0.0.1:{}", node.port())
}

#[test]
fn slot_migration_moves_keys_and_persists_across_a_crash() {
    let [mut source, mut target] = start_cluster("--appendonly yes --io-threads 2", ["0 8191", "8192 16383"]);
    let (mut source_client, mut target_client, mut blocked_client) =
        (source.connect(), target.connect(), source.connect());
    source_client.run_commands(&["SET b 1", "RPUSH {b}list x", "SET c stays"]);
    blocked_client.send_commands(&["BLPOP {b}none 0"]);
    target_client.call_ok(&format!("CLUSTER SETSLOT 3300 IMPORTING {}", get_node_id(&source)));
    source_client.call_ok(&format!("CLUSTER SETSLOT 3300 MIGRATING {}", get_node_id(&target)));
    source_client.call_ok(&format!("MIGRATE 127.0.0.1 {} '' 0 60000 KEYS b {{b}}list", target.port()));
    assert_eq!(source_client.call("GET b"), &*format_redirect("ASK", 3300, &target));
    assert_eq!(target_client.call_pipeline(&["ASKING", "INCR b"]), "[+OK, :2]");
    target_client.call_ok(&format!("CLUSTER SETSLOT 3300 NODE {}", get_node_id(&target)));
    source_client.call_ok(&format!("CLUSTER SETSLOT 3300 NODE {}", get_node_id(&target)));
    assert_eq!(blocked_client.read(), &*format_redirect("MOVED", 3300, &target));

    let node_ids = [get_node_id(&source), get_node_id(&target)];
    [&mut source, &mut target].into_iter().for_each(|node| node.restart(""));
    [&source, &target].into_iter().for_each(wait_for_cluster_ok);
    assert_eq!([get_node_id(&source), get_node_id(&target)], node_ids);
    assert_eq!(source.connect().call("GET b"), &*format_redirect("MOVED", 3300, &target));
    assert_eq!(source.connect().call_pipeline(&["GET c", "DBSIZE"]), "['stays', :1]");
    assert_eq!(target.connect().call_pipeline(&["GET b", "CLUSTER COUNTKEYSINSLOT 3300"]), "['2', :2]");
}

#[test]
fn replica_replaces_a_killed_primary_which_rejoins_as_a_replica() {
    let ranges = ["0 5000", "5001 10000", "10001 16383", ""];
    let [mut primary, other_node, _third_node, replica] =
        start_cluster("--appendonly yes --cluster-node-timeout 1500", ranges);
    attach_replica(&replica, &primary);
    assert_eq!(primary.connect().call_pipeline(&["SET b 1", "WAIT 1 0"]), "[+OK, :1]");
    assert_eq!(replica.connect().call_pipeline(&["READONLY", "GET b"]), "[+OK, '1']");
    primary.kill();
    wait_until("the replica is promoted", || replica.connect().call("INCR b") == ":2");
    wait_until("the other node redirects to the new primary", || {
        other_node.connect().call("GET b") == &*format_redirect("MOVED", 3300, &replica)
    });
    primary.restart("");
    primary.wait_for_sync_with(&replica);
    wait_until("the old primary has the new write", || {
        primary.connect().call_pipeline(&["READONLY", "GET b"]) == "[+OK, '2']"
    });
}

#[test]
fn manual_failover_loses_no_write_and_restart_needs_no_full_sync() {
    let [mut primary, replica] = start_cluster("--appendonly yes", ["0 16383", ""]);
    attach_replica(&replica, &primary);
    let (mut writer, mut last_count) = (primary.connect(), 0);
    replica.connect().call_ok("CLUSTER FAILOVER");
    let error_reply = loop {
        match writer.call("INCR a") {
            reply if reply == &*format!(":{}", last_count + 1) => last_count += 1,
            error_reply => break error_reply,
        }
    };
    assert_eq!(error_reply, &*format_redirect("MOVED", 15495, &replica));
    assert_eq!(replica.connect().call("INCR a").as_integer(), last_count + 1);
    primary.wait_for_sync_with(&replica);
    writer.send_commands(&["SHUTDOWN"]);
    assert!(primary.wait_for_exit().success());
    primary.restart("");
    primary.wait_for_sync_with(&replica);
    assert_eq!(replica.connect().get_stat("sync_full"), 0);

    assert_eq!(primary.connect().call_pipeline(&["CLUSTER RESET", "DBSIZE"]), "[+OK, :0]");
    assert_eq!(primary.connect().get_info_field("role"), "master");
    primary.restart("");
    assert_eq!(primary.connect().call("DBSIZE"), ":0");
}

#[test]
fn published_message_is_delivered_to_a_replica_once() {
    let [primary, replica] = start_cluster("", ["0 16383", ""]);
    attach_replica(&replica, &primary);
    let mut subscriber = replica.connect();
    subscriber.run_commands(&["SUBSCRIBE news", "SSUBSCRIBE a"]);
    primary.connect().run_commands(&["PUBLISH news one", "SPUBLISH a two", "SET a 1", "WAIT 1 0"]);
    assert_eq!(subscriber.read_replies(2), "[['message', 'news', 'one'], ['smessage', 'a', 'two']]");
    subscriber.assert_no_reply();
}

#[test]
fn malformed_bus_packet_closes_only_its_link() {
    let [node, other_node] = start_cluster("--cluster-announce-hostname node.test", ["0 16383", ""]);
    let port = node.connect().get_config("cluster-port").parse().unwrap();
    for packet in [&b"PING\r\n"[..], b"RCmb\0\0\0\x10\0\x01\0\0\0\0\0\0", b"RCmb\xff\xff\xff\xff\0\x01\0\0\0\0\0\0"] {
        let mut bus_client = Client::connect((Ipv4Addr::LOCALHOST, port).into()).unwrap();
        bus_client.send_raw(packet);
        assert_eq!(bus_client.read_until_closed(), "[]");
    }
    node.connect().wait_for_stat("cluster_connections", 2);
    wait_for_value("the other node has the hostname", || {
        get_node_line(&other_node, &get_node_id(&node)).find(",node.test master")
    });
}

#[test]
fn invalid_cluster_settings_and_commands_are_rejected() {
    let mut launcher = Launcher::for_ternkv("--cluster-enabled yes --replicaof 127.0.0.1 1");
    assert!(!launcher.run_to_exit().success() && launcher.read_output().contains("not allowed in cluster mode"));

    let node = cluster::start_node("", |_| {});
    node.connect().call("REPLICAOF NO ONE").assert_starts_with("-ERR REPLICAOF not allowed in cluster mode");
    node.connect().call("FAILOVER").assert_starts_with("-ERR FAILOVER not allowed in cluster mode");
    let nodes_file = node.get_path("nodes.conf");
    let mut second_launcher =
        Launcher::for_ternkv(&format!("--cluster-enabled yes --cluster-config-file {}", nodes_file.display()));
    assert!(
        !second_launcher.run_to_exit().success() && second_launcher.read_output().contains("in use by another server")
    );

    std::fs::remove_file(&nodes_file).and_then(|()| std::fs::create_dir(&nodes_file)).unwrap();
    node.connect().call("CLUSTER SAVECONFIG").assert_starts_with("-ERR error saving the cluster node config");
    std::fs::remove_dir(&nodes_file).unwrap();
    node.connect().call_ok("CLUSTER ADDSLOTS 7");
    assert!(node.read_file("nodes.conf").contains("connected 7\n"));
}

#[test]
fn safe_shutdown_is_rejected_while_the_node_owns_slots() {
    for thread_count in [1, 3] {
        let [mut node] = start_cluster(&format!("--io-threads {thread_count} --shutdown-on-sigterm safe"), ["0 16383"]);
        node.send_signal(libc::SIGTERM);
        node.wait_for_log("SHUTDOWN SAFE rejected");
        node.connect().call_ok("CLUSTER FLUSHSLOTS");
        node.send_signal(libc::SIGTERM);
        assert!(node.wait_for_exit().success());
    }
}

#[test]
fn shutdown_failover_promotes_a_replica_before_the_node_timeout() {
    let ranges = ["0 5000", "5001 10000", "10001 16383", ""];
    let [mut primary, second_node, third_node, replica] = start_cluster("--cluster-node-timeout 600000", ranges);
    attach_replica(&replica, &primary);
    let replica_id = get_node_id(&replica);
    for node in [&primary, &second_node, &third_node] {
        wait_until("every voter knows the replica's role", || get_node_line(node, &replica_id).contains("slave"));
    }
    let redirect = format!("-REDIRECT 127.0.0.1:{}", primary.port());
    let replies = replica.connect().call_pipeline(&["CLIENT CAPA redirect", "DBSIZE", "READONLY", "DBSIZE"]);
    assert_eq!(replies, &*format!("[+OK, {redirect}, +OK, :0]"));
    assert_eq!(primary.connect().call("SHUTDOWN SAFE"), "-ERR Errors trying to SHUTDOWN. Check logs.");

    primary.connect().send_commands(&["SET b 1", "SHUTDOWN FAILOVER"]);
    assert!(primary.wait_for_exit().success());
    wait_until("the replica is promoted with the last write", || replica.connect().call("INCR b") == ":2");
}
