//! Large values are freed on a background thread, however they are removed from the keyspace.

use crate::support::{Client, Server, Value, for_each_thread_mode, wait_until};

fn store_large_value(client: &mut Client) {
    assert_eq!(client.call_args(&["SET", "large", &"x".repeat(5_000_000)]), "+OK");
}

#[track_caller]
fn assert_frees_in_background(client: &mut Client, command: &str) {
    let initial_freed_count = client.get_stat("lazyfreed_objects");
    assert!(!matches!(client.call(command), Value::Error(_)), "{command} failed");
    wait_until(&format!("{command} frees in the background"), || {
        client.get_stat("lazyfreed_objects") > initial_freed_count
    });
    client.wait_for_stat("lazyfree_pending_objects", 0);
}

#[test]
fn large_value_is_freed_lazily_when_deleted_overwritten_or_expired() {
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        for command in ["DEL large", "UNLINK large", "SET large small", "RENAME other large", "PEXPIRE large 1"] {
            client.call_ok("FLUSHALL SYNC");
            client.call_ok("SET other v");
            store_large_value(&mut client);
            assert_frees_in_background(&mut client, command);
        }
    });
}

#[test]
fn flushed_database_is_freed_lazily() {
    let populate_commands = Vec::from_iter((0..5_000).map(|number| format!("SET key:{number} v")));
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        for command in ["FLUSHALL", "FLUSHDB", "FLUSHALL ASYNC"] {
            client.call_pipeline(&populate_commands);
            assert_frees_in_background(&mut client, command);
            assert_eq!(client.call("DBSIZE"), ":0");
        }
        client.call_pipeline(&populate_commands);
        client.run_commands(&["CONFIG RESETSTAT", "FLUSHALL SYNC"]);
        assert_eq!(client.get_stat("lazyfreed_objects"), 5000, "SYNC waits for the background thread");
    });
}

#[test]
fn removed_sorted_set_range_is_freed_incrementally_after_rename_and_swapdb() {
    let populate_commands = Vec::from_iter((0..20_000).map(|number| format!("ZADD z {number} {number:060}")));
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        client.call_pipeline(&populate_commands);
        let initial_bytes = client.call("MEMORY USAGE z").as_integer();
        client.call_pipeline(&["MULTI", "ZREMRANGEBYSCORE z 2500 (17500", "RENAME z y", "SWAPDB 0 1", "SELECT 1"]);
        assert_eq!(client.call("EXEC"), "[:15000, +OK, +OK, +OK]");
        wait_until("the members are freed", || client.call("MEMORY USAGE y").as_integer() < initial_bytes / 3);
        assert_eq!(client.call_pipeline(&["ZCARD y", &format!("ZRANK y {:060}", 17_500)]), "[:5000, :2500]");
    });
}

#[test]
fn small_values_and_non_lazy_deletes_are_freed_synchronously() {
    let server = Server::start("--lazyfree-lazy-user-del no");
    let mut client = server.connect();
    assert_eq!(client.call_pipeline(&["SET small v", "UNLINK small"]), "[+OK, :1]");
    store_large_value(&mut client);
    assert_eq!(client.call("DEL large"), ":1");
    client.wait_for_stat("lazyfree_pending_objects", 0);
    assert_eq!(client.get_stat("lazyfreed_objects"), 0);
}
