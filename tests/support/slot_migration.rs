//! Helpers for atomic slot migration. They use slots 0 to 4000, which contain the hash tag `{b}`.

use super::{Server, wait_until};

/// Starts to import the slots into `destination`, and returns the ID of the task.
pub fn start_import(destination: &Server) -> String {
    destination.connect().call("CLUSTER MIGRATION IMPORT 0 4000").to_text()
}

/// Returns `field` of the task with `task_id` on `node`, or an empty string if there is no such task.
pub fn get_task_field(node: &Server, task_id: &str, field: &str) -> String {
    let tasks = node.connect().call(&format!("CLUSTER MIGRATION STATUS ID {task_id}"));
    tasks.as_items().first().map_or(String::new(), |task| task.get_field(field).to_text())
}

#[track_caller]
pub fn wait_for_task_state(node: &Server, task_id: &str, state: &str) {
    wait_until(&format!("the task is in state {state}"), || get_task_field(node, task_id, "state") == state);
}

/// Waits until `node` stores `expected_count` keys, including those that clients cannot see.
#[track_caller]
pub fn wait_for_stored_keys(node: &Server, expected_count: usize) {
    wait_until(&format!("the node stores {expected_count} keys"), || count_stored_keys(node) == expected_count);
}

pub fn count_stored_keys(node: &Server) -> usize {
    let info = node.connect().call("INFO keyspace").to_text();
    info.split_once("keys=").map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
}

const READ_COMMANDS: [&str; 9] = [
    "READONLY",
    "PEXPIRETIME {b}string",
    "BITCOUNT {b}large",
    "LRANGE {b}list 0 -1",
    "SORT_RO {b}set",
    "ZRANGE {b}zset 0 -1 WITHSCORES",
    "HPEXPIRETIME {b}hash FIELDS 2 f g",
    "XRANGE {b}stream - +",
    "XPENDING {b}stream group",
];

/// Creates a key of each type in the slots, on their owner.
pub fn create_keys(owner: &Server) {
    let numbers = String::from_iter((0..700).map(|number| format!(" {number}")));
    owner.connect().run_commands(&[
        "SET {b}string value EX 1000",
        "SETRANGE {b}large 1500000 x",
        &format!("RPUSH {{b}}list {numbers}"),
        &format!("SADD {{b}}set {numbers}"),
        &format!("ZADD {{b}}zset {numbers}"),
        "HSET {b}hash f 1 g 2",
        "HEXPIRE {b}hash 1000 FIELDS 1 f",
        "XADD {b}stream 1-1 f v",
        "XGROUP CREATE {b}stream group 0",
        "XREADGROUP GROUP group consumer STREAMS {b}stream >",
        "SET {b}counter 0",
    ]);
}

/// Migrates the slots with the keys of [`create_keys`] while a client writes to them. Checks that the destination
/// and its replicas have every acknowledged write, and that the source and its replicas have no key. The first node of
/// each shard is its primary.
#[track_caller]
pub fn assert_migration_loses_no_write(source_shard: &[&Server], destination_shard: &[&Server]) {
    let (source, destination) = (source_shard[0], destination_shard[0]);
    let mut writer = source.connect();
    let (expected_values, mut counter) =
        (writer.call_pipeline(&READ_COMMANDS), writer.call("INCR {b}counter").as_integer());
    let task_id = start_import(destination);
    wait_until("the writer is redirected", || {
        (0..50).any(|_| match writer.call("INCR {b}counter") {
            reply if reply == &*format!("-MOVED 3300 127.0.0.1:{}", destination.port()) => true,
            reply => {
                counter += 1;
                assert_eq!(reply.as_integer(), counter);
                false
            }
        })
    });
    [source, destination].into_iter().for_each(|node| wait_for_task_state(node, &task_id, "completed"));
    for node in destination_shard {
        let mut client = node.connect();
        client.call_ok("READONLY");
        wait_until("the node has the last write", || client.call("GET {b}counter") == &*format!("'{counter}'"));
        assert_eq!(client.call_pipeline(&READ_COMMANDS), expected_values);
    }
    source_shard.iter().for_each(|node| wait_for_stored_keys(node, 0));
}
