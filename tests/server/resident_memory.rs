//! Resident memory tracks the size of the dataset, without any setting or command.

use crate::support::procfs::{get_peak_resident_bytes, get_resident_bytes, get_virtual_bytes};
use crate::support::{Launcher, Server, encode_args, wait_until};

/// Runs `script` for each `i` from 1 to 100,000.
fn run_script_in_loop(server: &Server, script: &str) {
    let mut client = server.connect();
    for first_index in (1..100_000).step_by(10_000) {
        let script = format!("for i = {first_index}, {first_index} + 9999 do {script} end return 0");
        assert_eq!(client.call_args(&["EVAL", &script, "0"]), ":0");
    }
}

#[test]
fn pages_are_returned_to_the_os_after_scattered_deletions() {
    let server = Server::start("--io-threads 2");
    let mut client = server.connect();
    let baseline_bytes = get_resident_bytes(server.pid());
    run_script_in_loop(
        &server,
        "redis.call('SETRANGE', i, 1500, i) redis.call('HSET', 'h', i, redis.call('GETRANGE', i, 0, 999))",
    );
    run_script_in_loop(&server, "if i % 5 > 0 then redis.call('DEL', i) redis.call('HDEL', 'h', i) end");
    let used_bytes = client.get_stat("used_memory");
    wait_until("memory is returned to the OS", || {
        get_resident_bytes(server.pid()).saturating_sub(baseline_bytes) < used_bytes * 13 / 10
    });
    assert!(client.get_stat("active_defrag_key_hits") > 0);
    assert_eq!(client.call_pipeline(&["DBSIZE", "HLEN h", "GETRANGE 555 1500 -1"]), "[:20001, :20000, '555']");
}

#[test]
fn full_cache_with_growing_values_stays_near_maxmemory_under_an_address_space_limit() {
    const MAXMEMORY: u64 = 300 << 20;
    for thread_count in [1, 3] {
        let flags = format!("--io-threads {thread_count} --maxmemory {MAXMEMORY} --maxmemory-policy allkeys-lru");
        let server = Launcher::for_ternkv(&flags).with_shell_setup("ulimit -v 1048576").start();
        let (mut client, baseline_bytes) = (server.connect(), get_resident_bytes(server.pid()));
        assert!(
            get_virtual_bytes(server.pid()) < 200 << 20,
            "{} bytes of address space",
            get_virtual_bytes(server.pid())
        );
        for value_bytes in [3000, 50_000] {
            let (value, pipeline_len) = ("v".repeat(value_bytes as usize), 500_000 / value_bytes);
            for first_index in (0..MAXMEMORY * 5 / 4 / value_bytes).step_by(pipeline_len as usize) {
                let encode_set = |index| encode_args(&["SET", &format!("{value_bytes}:{index}"), &value]);
                client.send_raw(Vec::from_iter((first_index..first_index + pipeline_len).map(encode_set)).concat());
                assert!(client.read_replies(pipeline_len as usize).as_items().iter().all(|reply| *reply == "+OK"));
            }
        }
        let growth_bytes = get_peak_resident_bytes(server.pid()) - baseline_bytes;
        assert!(
            growth_bytes < MAXMEMORY * 13 / 10,
            "the server grew by {} MB with {thread_count} threads",
            growth_bytes >> 20
        );
    }
}
