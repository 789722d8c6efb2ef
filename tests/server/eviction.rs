//! Eviction frees about as much memory as writes add, regardless of what snapshots and buffers hold at the time.

use std::ops::Range;

use crate::support::{Client, Server, encode_args, for_each_thread_mode, wait_until};

const VALUE_BYTES: u64 = 4 << 20;

/// Creates a value of [`VALUE_BYTES`] for each of `indexes`, using SETRANGE so that the value is not sent.
fn create_values(client: &mut Client, indexes: Range<usize>) {
    indexes.for_each(|index| client.run_commands(&[format!("SETRANGE k{index} {} x", VALUE_BYTES - 1)]));
}

/// Sets `maxmemory` to `free_bytes` above the memory that counts towards it.
fn set_limit_above_usage(client: &mut Client, free_bytes: u64) {
    let counted_bytes = client.get_stat("used_memory") - client.get_stat("mem_not_counted_for_evict");
    client.call_ok(&format!("CONFIG SET maxmemory {}", counted_bytes + free_bytes));
}

/// Starts an RDB save that does not finish during the test.
fn start_slow_save(client: &mut Client) {
    client.run_commands(&["CONFIG SET rdb-key-save-delay 100000000", "BGSAVE"]);
}

#[test]
fn values_that_only_a_snapshot_holds_cause_no_evictions() {
    for is_lazy in ["yes", "no"] {
        for_each_thread_mode(&format!("--maxmemory-policy allkeys-lru --lazyfree-lazy-eviction {is_lazy}"), |server| {
            let mut client = server.connect();
            create_values(&mut client, 0..124);
            set_limit_above_usage(&mut client, VALUE_BYTES / 2);
            start_slow_save(&mut client);
            create_values(&mut client, 124..144);
            client.wait_for_stat("lazyfree_pending_objects", 0);
            let evicted_count = client.get_stat("evicted_keys");
            assert!((19..=22).contains(&evicted_count), "{evicted_count} evictions for 20 writes");
            assert_eq!(client.get_stat("rdb_bgsave_in_progress"), 1);
        });
    }
}

#[test]
fn values_shared_with_a_snapshot_count_towards_maxmemory_until_released() {
    let build_loop_script = |call: &str| format!("EVAL \"for i = 0, 7 do redis.call({call}) end\" 0");
    let release_cases = [
        (build_loop_script("'DEL', 'k' .. i"), 0),
        (build_loop_script("'PEXPIRE', 'k' .. i, 1"), 0),
        (build_loop_script("'SETBIT', 'k' .. i, 0, 1"), 8),
        ("FLUSHDB ASYNC".to_owned(), 0),
    ];
    for (release_command, remaining_count) in release_cases {
        for_each_thread_mode("", |server| {
            let mut client = server.connect();
            create_values(&mut client, 0..8);
            set_limit_above_usage(&mut client, VALUE_BYTES * 3 / 2);
            start_slow_save(&mut client);
            client.run_commands(&[&release_command]);
            wait_until("the keys are removed", || client.call("DBSIZE").as_integer() == remaining_count);
            client.wait_for_stat("lazyfree_pending_objects", 0);
            // The last write exceeds the limit.
            create_values(&mut client, 100..110 - remaining_count as usize);
            client.call("SET small 1").assert_starts_with("-OOM");
        });
    }
}

#[test]
fn writes_to_a_collection_that_a_snapshot_holds_neither_wait_nor_cause_evictions() {
    for_each_thread_mode("--maxmemory-policy allkeys-lru", |server| {
        let mut client = server.connect();
        let build_script = |score: u32| {
            format!(
                "EVAL \"for i = 1, 2000 do redis.call('ZADD', KEYS[1], {score}, i .. string.rep('x', 2000)) end\" 1 z"
            )
        };
        client.run_commands(&[build_script(1)]);
        set_limit_above_usage(&mut client, VALUE_BYTES / 8);
        start_slow_save(&mut client);
        client.run_commands(&[build_script(2)]);
        assert_eq!(client.call("ZCOUNT z 2 2").as_integer(), 2000);
        assert_eq!((client.get_stat("evicted_keys"), client.get_stat("rdb_bgsave_in_progress")), (0, 1));
    });
}

#[test]
fn value_that_only_a_reply_holds_causes_no_evictions() {
    for_each_thread_mode("--maxmemory-policy allkeys-lru", |server| {
        let (mut writer, mut observer, mut replica) = (server.connect(), server.connect(), Server::start(""));
        create_values(&mut writer, 0..10);
        replica.replicate_from(server);
        set_limit_above_usage(&mut writer, VALUE_BYTES / 2);
        // The reply waits for the stopped replica, with five copies of the value in it.
        writer.call_ok("CONFIG SET sync-replicas 1 sync-replicas-timeout 600000");
        replica.send_signal(libc::SIGSTOP);
        writer.send_commands(&[&["MULTI"], &["GET k0", "SETBIT k0 0 1"].repeat(5)[..], &["EXEC"]].concat());
        wait_until("the transaction has run", || observer.call("INFO commandstats").to_text().contains("cmdstat_exec"));
        assert_eq!(observer.get_stat("evicted_keys"), 0);
    });
}

#[test]
fn writes_that_wait_for_the_aof_cause_no_evictions() {
    for_each_thread_mode("--maxmemory-policy allkeys-lru --appendonly yes --appendfsync always", |server| {
        let (mut writer, mut reader) = (server.connect(), server.connect());
        create_values(&mut writer, 0..10);
        set_limit_above_usage(&mut writer, VALUE_BYTES * 3 / 2);
        let script =
            format!("local v = string.rep('x', {VALUE_BYTES}) for i = 1, 10 do redis.call('SET', 'k0', v) end");
        for _ in 0..3 {
            writer.send_commands(&[format!("EVAL \"{script}\" 0")]);
            reader.run_commands(&["PING"; 1000]);
            assert_eq!(writer.read(), "nil");
        }
        assert_eq!(reader.get_stat("evicted_keys"), 0);
    });
}

#[test]
fn writes_that_wait_for_a_slow_replica_cause_no_evictions() {
    let request = encode_args(&["SETRANGE", "k0", "0", &"x".repeat(1000)]);
    for_each_thread_mode("--maxmemory-policy allkeys-lru --repl-backlog-size 16kb", |server| {
        let (mut client, mut replica) = (server.connect(), Server::start(""));
        create_values(&mut client, 0..2);
        replica.replicate_from(server);
        replica.send_signal(libc::SIGSTOP);
        set_limit_above_usage(&mut client, 1 << 20);
        // Change log segments of varying sizes maximize the unused capacity of their buffers.
        for pipeline_len in [20, 50, 100].repeat(250) {
            client.send_raw(request.repeat(pipeline_len));
            client.read_replies(pipeline_len);
        }
        // The replica's connection migrates with its output buffer.
        for thread_count in [1, 2] {
            client.call_ok(&format!("CONFIG SET io-threads {thread_count}"));
            wait_until("the replica's connection has migrated", || {
                client.call("CLIENT LIST TYPE replica").to_string().contains(&format!("io-thread={}", thread_count - 1))
            });
        }
        assert!(client.get_stat("mem_clients_slaves") > 20 << 20);
        assert_eq!(client.get_stat("evicted_keys"), 0);
    });
}

#[test]
fn expiry_index_does_not_use_up_free_memory_under_a_volatile_policy() {
    let value = "v".repeat(10_000);
    for_each_thread_mode("--maxmemory-policy volatile-lru --enable-debug-command yes", |server| {
        let mut client = server.connect();
        client.call_ok("DEBUG POPULATE 600000");
        // The first commands allocate buffers that are never freed.
        client.run_commands(&[format!("SET v {value} EX 1000"), "DEL v".to_owned(), "INFO everything".to_owned()]);
        set_limit_above_usage(&mut client, 200_000);
        for index in 0..1500 {
            assert_eq!(client.call_args(&["SET", &format!("v{index}"), &value, "EX", "1000"]), "+OK", "write {index}");
        }
        let volatile_count = client.call("DBSIZE").as_integer() - 600_000;
        assert!(volatile_count >= 8, "only {volatile_count} keys with a TTL are left");
        for index in 0..1500 {
            assert_eq!(
                client.call_pipeline(&[format!("SET d{index} 1 EX 1000"), format!("DEL d{index}")]).as_items()[0],
                "+OK"
            );
        }
    });
}
