//! Atomic slot migration between real processes. Its timeouts are tested in `src/cluster/migration/protocol.rs`.

use crate::cluster::start_cluster;
use crate::support::cluster::attach_replica;
use crate::support::slot_migration::{
    assert_migration_loses_no_write, count_stored_keys, create_keys, get_task_field, start_import,
    wait_for_stored_keys, wait_for_task_state,
};
use crate::support::{Server, wait_until};

/// Starts an import whose snapshot stalls after its first key. Returns the ID of the task once that key has arrived.
fn start_stalled_import(source: &Server, destination: &Server) -> String {
    source.connect().run_commands(&["MSET {b}1 1 {b}2 2", "CONFIG SET rdb-key-save-delay 100000000"]);
    let task_id = start_import(destination);
    wait_for_stored_keys(destination, 1);
    task_id
}

#[test]
fn migration_under_writes_reaches_replicas_and_survives_a_crash() {
    let flags = "--appendonly yes --cluster-slot-stats-enabled yes";
    let [first, mut second, first_replica, second_replica] = start_cluster(flags, ["0 8191", "8192 16383", "", ""]);
    attach_replica(&first_replica, &first);
    attach_replica(&second_replica, &second);
    create_keys(&first);
    first.connect().run_commands(&["BLESS SET {b}list NO-EVICT", "CONFIG SET io-threads 2 sync-replicas 1"]);
    assert_migration_loses_no_write(&[&first, &first_replica], &[&second, &second_replica]);
    second.restart("");
    crate::support::cluster::wait_for_cluster_ok(&second);
    assert_eq!(second.connect().call("BLESS GET {b}list"), "['NO-EVICT']");
    assert_migration_loses_no_write(&[&second, &second_replica], &[&first, &first_replica]);
}

#[test]
fn interrupted_import_is_invisible_and_leaves_no_keys() {
    let [source, mut destination] = start_cluster("--appendonly yes", ["0 8191", "8192 16383"]);
    for (command, expected_error) in [
        ("CLUSTER MIGRATION CANCEL ALL", "Cancelled due to user request"),
        ("FLUSHALL", "Cancelled due to flush"),
        ("CLIENT PAUSE 1 WRITE", "Cancelled due to client pause requested"),
    ] {
        let task_id = start_stalled_import(&source, &destination);
        let mut client = destination.connect();
        assert_eq!(client.call_pipeline(&["DBSIZE", "KEYS *", "RANDOMKEY"]), "[:0, [], nil]");
        client.run_commands(&[command]);
        wait_for_task_state(&destination, &task_id, "canceled");
        assert!(get_task_field(&destination, &task_id, "last_error").starts_with(expected_error));
        wait_for_task_state(&source, &task_id, "failed");
        wait_for_stored_keys(&destination, 0);
    }
    start_stalled_import(&source, &destination);
    destination.connect().call_ok("SET a 1");
    destination.restart("");
    wait_for_stored_keys(&destination, 1);
    assert_eq!(source.connect().call("MGET {b}1 {b}2"), "['1', '2']");
}

#[test]
fn import_is_retried_after_a_flush_or_a_disconnection_on_the_source() {
    let [source, destination] = start_cluster("", ["0 8191", "8192 16383"]);
    let task_id = start_stalled_import(&source, &destination);
    source.connect().run_commands(&["FLUSHALL", "SET {b}3 3"]);
    wait_until("the second attempt has a key", || {
        let [error, state] = ["last_error", "state"].map(|field| get_task_field(&destination, &task_id, field));
        !error.is_empty() && state == "accumulate-buffer" && count_stored_keys(&destination) == 1
    });
    source.connect().run_commands(&["CONFIG SET rdb-key-save-delay 0", "CLIENT KILL TYPE replica"]);
    wait_for_task_state(&destination, &task_id, "completed");
    assert_eq!(destination.connect().call("KEYS *"), "['{b}3']");
}

#[test]
fn promoted_replica_trims_the_import_of_its_primary() {
    let [source, destination, replica] = start_cluster("", ["0 8191", "8192 16383", ""]);
    attach_replica(&replica, &destination);
    let task_id = start_stalled_import(&source, &destination);
    wait_for_stored_keys(&replica, 1);
    replica.connect().call_ok("CLUSTER FAILOVER TAKEOVER");
    wait_for_task_state(&destination, &task_id, "canceled");
    [&replica, &destination].into_iter().for_each(|node| wait_for_stored_keys(node, 0));
    assert_eq!(source.connect().call("MGET {b}1 {b}2"), "['1', '2']");
}

#[test]
fn source_keeps_its_slots_after_the_write_pause_timeout() {
    let flags = "--cluster-slot-migration-write-pause-timeout 0";
    let [source, destination] = start_cluster(flags, ["0 8191", "8192 16383"]);
    source.connect().call_ok("SET b 1");
    let task_id = start_import(&destination);
    wait_until("the handoff times out", || get_task_field(&source, &task_id, "last_error").starts_with("Write pause"));
    assert_eq!(source.connect().call("INCR b"), ":2");
}
