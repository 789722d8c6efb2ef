//! Command-level tests of `maxmemory` and eviction.

use std::ops::Range;

use crate::commands::testing::Harness;
use crate::store::allocator;

const OOM_ERROR: &str = "-OOM command not allowed when used memory > 'maxmemory'.";

fn create_server_with_policy(policy: &str) -> Harness {
    let mut server = Harness::with_settings(&[("maxmemory-policy", policy)]);
    server.engine.keyspace.change_log.is_enabled = false;
    server
}

/// Sends `template` once per number, replacing `#` with the number and `$` with a 1,000-byte value.
fn run_for_each_number(server: &mut Harness, template: &str, numbers: Range<usize>) -> Vec<String> {
    let template = template.replace('$', &"v".repeat(1000));
    numbers.map(|number| server.run_command(&template.replace('#', &number.to_string()))).collect()
}

fn count_existing_keys(server: &mut Harness, prefix: &str, numbers: Range<usize>) -> usize {
    run_for_each_number(server, &format!("EXISTS {prefix}#"), numbers).iter().filter(|reply| *reply == ":1").count()
}

/// Sets `maxmemory` to the current usage plus `offset_bytes`, and returns the limit.
fn set_maxmemory_relative(server: &mut Harness, offset_bytes: isize) -> usize {
    let limit = (allocator::get_counted_bytes() - server.engine.keyspace.get_buffered_bytes())
        .saturating_add_signed(offset_bytes);
    server.assert_replies(&[(&format!("CONFIG SET maxmemory {limit}"), "+OK")]);
    limit
}

#[test]
fn each_policy_evicts_expected_keys() {
    for (policy, retains_b_keys) in [
        ("allkeys-lru", true),
        ("volatile-lru", true),
        ("allkeys-lfu", true),
        ("volatile-lfu", true),
        ("allkeys-lrm", false),
        ("volatile-lrm", false),
        ("volatile-ttl", false),
    ] {
        let mut server = create_server_with_policy(policy);
        run_for_each_number(&mut server, "SET b# $ EX 1000", 0..500);
        server.advance_clock(2000);
        run_for_each_number(&mut server, "SET a# $ EX 2000", 0..500);
        server.advance_clock(2000);
        run_for_each_number(&mut server, "GET b#", 0..500);
        set_maxmemory_relative(&mut server, -150_000);
        let (a_key_count, b_key_count) =
            (count_existing_keys(&mut server, "a", 0..500), count_existing_keys(&mut server, "b", 0..500));
        let (retained_count, partly_evicted_count) =
            if retains_b_keys { (b_key_count, a_key_count) } else { (a_key_count, b_key_count) };
        assert!(
            retained_count == 500 && (300..400).contains(&partly_evicted_count),
            "{policy} has {retained_count} keys remaining in the retained group and {partly_evicted_count} in the evicted group"
        );
    }
}

#[test]
fn maxmemory_is_enforced_across_databases() {
    for policy in ["allkeys-random", "volatile-random", "allkeys-lru"] {
        let mut server = create_server_with_policy(policy);
        let limit = set_maxmemory_relative(&mut server, 300_000);
        for db in 0..4 {
            server.run_command(&format!("SELECT {db}"));
            server.advance_clock(1000);
            assert!(run_for_each_number(&mut server, "SET # $ EX 100", 0..500).iter().all(|reply| reply == "+OK"));
            assert!(allocator::get_counted_bytes() < limit + 4096);
        }
        assert!(server.engine.keyspace.databases()[0].table().len() < 20, "{policy}");
    }
}

#[test]
fn volatile_policy_finds_sparse_keys_with_ttl() {
    let mut server = create_server_with_policy("volatile-lru");
    server.run_command("DEBUG POPULATE 50000");
    run_for_each_number(&mut server, "SET few# v EX 100", 0..5);
    run_for_each_number(&mut server, "HSETEX fields# EX 100 FIELDS 1 f v", 0..5);
    server.assert_replies(&[("CONFIG SET maxmemory 1", "+OK"), ("DBSIZE", ":50005"), ("SET a 1", OOM_ERROR)]);
}

#[test]
fn only_commands_that_may_allocate_are_rejected_when_out_of_memory() {
    let mut server = Harness::new();
    let other_client = server.connect_client();
    server.assert_replies(&[("SET a 1", "+OK"), ("MULTI", "+OK"), ("SET b 1", "+QUEUED")]);
    server.run_command_as(other_client, "CONFIG SET maxmemory 1");
    server.assert_replies(&[
        ("EXEC", &format!("-EXECABORT Transaction discarded because of: {}", &OOM_ERROR[1..])),
        ("SET b 1", OOM_ERROR),
        ("MULTI", "+OK"),
        ("GET a", "+QUEUED"),
        ("EXEC", "[1]"),
        ("MULTI", "+OK"),
        ("SET b 1", OOM_ERROR),
        ("EXEC", "-EXECABORT Transaction discarded because of previous errors."),
        ("EVAL \"return redis.pcall('SET', 'b', 1)\" 0", OOM_ERROR),
        ("EVAL \"#!lua\\nreturn 1\" 0", OOM_ERROR),
        ("EVAL \"#!lua flags=allow-oom\\nreturn redis.call('SET', 'b', 1)\" 0", "+OK"),
        ("EVAL \"redis.call('DEL', 'a') return redis.call('SET', 'c', 1)\" 0", "+OK"),
    ]);
    server.engine.set_replication_restrictions(crate::engine::ReplicationRestrictions {
        is_replica: true,
        ..Default::default()
    });
    server.assert_replies(&[("CONFIG SET maxmemory-policy allkeys-lru", "+OK"), ("SET d 1", "+OK"), ("DBSIZE", ":3")]);
}

#[test]
fn eviction_is_propagated_notified_and_watched_but_deferred_by_client_pause() {
    let mut server = Harness::with_settings(&[("maxmemory-policy", "allkeys-lru"), ("notify-keyspace-events", "Ee")]);
    let (subscriber, tracking_client) = (server.connect_client(), server.connect_client());
    server.assert_replies(&[("SET a 1", "+OK"), ("WATCH a", "+OK"), ("CLIENT PAUSE 50 WRITE", "+OK")]);
    server.run_command_as(subscriber, "SUBSCRIBE __keyevent@0__:evicted");
    ["HELLO 3", "CLIENT TRACKING ON", "GET a"]
        .iter()
        .for_each(|command| drop(server.run_command_as(tracking_client, command)));
    server.assert_replies(&[("CONFIG SET maxmemory 1", "+OK"), ("DBSIZE", ":1")]);
    server.advance_clock(51);
    server.assert_replies(&[("MULTI", "+OK"), ("EXEC", "nil"), ("DBSIZE", ":0")]);
    assert_eq!(server.take_propagated(), ["SET a 1", "DEL a"]);
    assert_eq!(server.take_output(subscriber), "[message, __keyevent@0__:evicted, a]");
    assert_eq!(server.take_output(tracking_client), ">[invalidate, [a]]");
}

#[test]
fn eviction_invalidation_precedes_reply_of_triggering_command() {
    let mut server = Harness::with_settings(&[("maxmemory-policy", "volatile-random")]);
    ["HELLO 3", "CLIENT TRACKING ON", "SET a 1 EX 100", "GET a"]
        .iter()
        .for_each(|command| drop(server.run_command(command)));
    set_maxmemory_relative(&mut server, 100_000);
    server.assert_replies(&[("SETBIT large 8000000 1", ":0"), ("EXISTS a", ">[invalidate, [a]] | :0")]);
}

#[test]
fn snapshot_and_lazy_free_memory_does_not_trigger_eviction() {
    let mut server = Harness::with_settings(&[("maxmemory-policy", "allkeys-lru")]);
    run_for_each_number(&mut server, "SET # $", 0..1000);
    run_for_each_number(&mut server, "HSET large # $", 0..1000);
    set_maxmemory_relative(&mut server, 100_000);
    server.run_command("UNLINK large");
    run_for_each_number(&mut server, "SET # $", 1000..2000);
    server.engine.keyspace.begin_snapshot();
    run_for_each_number(&mut server, "SET # $", 0..1000);
    let batch = server.engine.keyspace.take_snapshot_batch();
    run_for_each_number(&mut server, "SET # $", 1000..2000);
    assert_eq!((batch.entries.len(), server.engine.keyspace.lazy_free_queue.value_count), (1000, 1));
    server.assert_replies(&[("DBSIZE", ":2000")]);
}

#[test]
fn lfu_counter_grows_logarithmically_and_decays() {
    let mut server = create_server_with_policy("allkeys-lfu");
    server.assert_replies(&[("SET a 1", "+OK"), ("OBJECT FREQ a", ":5"), ("GET a", "1"), ("OBJECT FREQ a", ":6")]);
    assert!(
        server.run_command("OBJECT IDLETIME a").starts_with("-ERR An LFU maxmemory policy is selected, idle time not")
    );
    run_for_each_number(&mut server, "GET a", 0..1000);
    server.run_command("RENAME a b");
    let frequency: u8 = server.run_command("OBJECT FREQ b")[1..].parse().unwrap();
    assert!((14..26).contains(&frequency), "{frequency}");
    server.advance_clock(3 * 60_000);
    server.assert_replies(&[("OBJECT FREQ b", &format!(":{}", frequency - 3))]);
    server.send_command(0, &["DUMP", "b"]);
    let reply = server.take_output_bytes(0);
    let payload = &reply[reply.iter().position(|&byte| byte == b'\n').unwrap() + 1..reply.len() - 2];
    server.send_command(0, &[b"RESTORE", &b"c"[..], b"0", payload, b"FREQ", b"100"]);
    assert_eq!(server.run_command("OBJECT FREQ c"), "+OK | :100");
}

/// Creates the blessed keys `b0` to `b{key_count - 1}`, which have a TTL and about 1 KB each.
fn create_blessed_keys(server: &mut Harness, key_count: usize) {
    for template in ["SET b# $", "BLESS SET b# NO-EVICT", "EXPIRE b# 1000"] {
        run_for_each_number(server, template, 0..key_count);
    }
}

#[test]
fn blessed_keys_are_never_evicted_even_after_they_were_sampled() {
    for policy in ["allkeys-lru", "allkeys-random", "volatile-lfu", "volatile-ttl"] {
        let mut server = create_server_with_policy(policy);
        run_for_each_number(&mut server, "SET b# $ EX 1000", 0..200);
        // Without access tracking, blessing does not invalidate the candidates that this eviction leaves in the pool.
        server.assert_replies(&[("CLIENT NO-TOUCH ON", "+OK")]);
        set_maxmemory_relative(&mut server, -5000);
        server.assert_replies(&[("CONFIG SET maxmemory 0", "+OK")]);
        run_for_each_number(&mut server, "BLESS SET b# NO-EVICT", 0..200);
        let blessed_key_count = count_existing_keys(&mut server, "b", 0..200);
        set_maxmemory_relative(&mut server, 30_000);
        assert!(run_for_each_number(&mut server, "SET a# $ EX 2000", 0..300).iter().all(|reply| reply == "+OK"));
        assert_eq!(count_existing_keys(&mut server, "b", 0..200), blessed_key_count, "{policy}");
        assert!(count_existing_keys(&mut server, "a", 0..300) < 50, "{policy}");
    }
}

#[test]
fn memory_may_exceed_maxmemory_by_a_quarter_only_if_blessed_keys_obstruct_eviction() {
    for (policy, template, tolerates_overshoot) in [
        ("allkeys-lru", "PERSIST b#", true),
        ("volatile-lru", "SET b# $ KEEPTTL", true),
        ("volatile-lru", "SET b# $", false),
        ("noeviction", "PING", false),
    ] {
        let mut server = create_server_with_policy(policy);
        create_blessed_keys(&mut server, 300);
        run_for_each_number(&mut server, template, 0..300);
        let used_bytes = set_maxmemory_relative(&mut server, 0);
        for (limit, is_accepted) in [(used_bytes * 100 / 120, tolerates_overshoot), (used_bytes * 100 / 130, false)] {
            server.assert_replies(&[(&format!("CONFIG SET maxmemory {limit}"), "+OK")]);
            assert_eq!(
                server.run_command("SET a 1"),
                if is_accepted { "+OK" } else { OOM_ERROR },
                "{policy} {template}"
            );
        }
        assert_eq!(count_existing_keys(&mut server, "b", 0..300), 300);
    }
}

#[test]
fn eviction_finds_the_last_evictable_keys_among_blessed_keys() {
    let mut server = create_server_with_policy("allkeys-lru");
    create_blessed_keys(&mut server, 2000);
    run_for_each_number(&mut server, "SET a# $", 0..3);
    server.assert_replies(&[("CONFIG SET maxmemory 1", "+OK"), ("SET a 1", OOM_ERROR), ("DBSIZE", ":2000")]);
    server.assert_replies(&[("BLESS CLEAR b7 NO-EVICT", ":1"), ("EXISTS b7", ":0")]);
}
