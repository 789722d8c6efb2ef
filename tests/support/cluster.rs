//! Helpers that run servers as cluster nodes.

use super::{Launcher, Server, find_free_port, wait_for_value, wait_until};

/// Starts a node that has not joined a cluster. `prepare_directory` may write files into its working directory.
pub fn start_node(flags: &str, prepare_directory: impl Fn(&Launcher)) -> Server {
    let launcher = Launcher::for_ternkv(&format!("--cluster-enabled yes --cluster-port {} {flags}", find_free_port()));
    prepare_directory(&launcher);
    launcher.start()
}

pub fn get_node_id(node: &Server) -> String {
    node.connect().call("CLUSTER MYID").to_text()
}

/// Returns the line for `node_id` in the CLUSTER NODES output of `observer`, or an empty string.
pub fn get_node_line(observer: &Server, node_id: &str) -> String {
    observer
        .connect()
        .call("CLUSTER NODES")
        .to_text()
        .lines()
        .find(|line| line.starts_with(node_id))
        .unwrap_or("")
        .to_owned()
}

/// Waits until `node` reports `cluster_state:ok`.
#[track_caller]
pub fn wait_for_cluster_ok(node: &Server) {
    let mut client = node.connect();
    wait_until("the cluster state is ok", || client.call("CLUSTER INFO").to_text().contains("cluster_state:ok"));
}

/// Joins `nodes`, which together own all slots, with CLUSTER MEET, and waits until all are connected to each other.
#[track_caller]
pub fn form_cluster(nodes: &[&Server]) {
    let bus_port = nodes[0].connect().get_config("cluster-port");
    for (epoch, node) in (1..).zip(nodes) {
        node.connect().call_ok(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}"));
    }
    nodes[1..]
        .iter()
        .for_each(|it| it.connect().call_ok(&format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", nodes[0].port())));
    for observer in nodes {
        for node_id in nodes.iter().map(|node| get_node_id(node)) {
            wait_for_value("the nodes are connected", || get_node_line(observer, &node_id).find(" connected"));
        }
        wait_for_cluster_ok(observer);
    }
}

/// Makes `replica` replicate `primary`, and waits until it is in sync and `primary` lists it as a replica.
#[track_caller]
pub fn attach_replica(replica: &Server, primary: &Server) {
    replica.connect().call_ok(&format!("CLUSTER REPLICATE {}", get_node_id(primary)));
    replica.wait_for_sync_with(primary);
    wait_for_value("the primary lists the replica", || get_node_line(primary, &get_node_id(replica)).find("slave"));
}
