//! Replicates commands between ternkv and the reference servers, Redis and Valkey. Covers special cases of propagation
//! that random commands rarely reach.

use crate::support::{Dataset, Launcher, Server};

const FLAGS: &str = "--repl-diskless-sync-delay 0 --appendonly yes --appendfsync no";
const STREAM_SETUP: [&str; 5] =
    ["XADD s 1 f v", "XADD s 2 f v", "XADD s 3 f v", "XGROUP CREATE s g 0", READ_TWO_ENTRIES];
const READ_TWO_ENTRIES: &str = "XREADGROUP GROUP g c COUNT 2 STREAMS s >";

/// Runs `commands` on `primary`, and asserts that `replica` then has the same dataset.
#[track_caller]
fn assert_replicates(primary: &Server, replica: &Server, commands: &[&str]) {
    primary.connect().run_commands(commands);
    replica.wait_for_sync_with(primary);
    Dataset::from_server(replica)
        .assert_equals(&Dataset::from_server(primary), &format!("{:.80}", commands.last().unwrap()));
}

/// Starts ternkv and the reference server in `env_var`, and returns `[primary, replica]`.
fn start_pair(env_var: &str, is_ternkv_primary: bool) -> [Server; 2] {
    let mut servers = [Launcher::for_reference_server(env_var, FLAGS).start(), Server::start(FLAGS)];
    servers.rotate_left(usize::from(is_ternkv_primary));
    servers[1].replicate_from(&servers[0]);
    servers
}

#[test]
fn reference_servers_apply_commands_rewritten_by_ternkv() {
    for env_var in ["REDIS_SERVER", "VALKEY_SERVER", "OLD_REDIS_SERVER"] {
        let [primary, replica] = &start_pair(env_var, true);
        let cases: [&[&str]; 4] = [
            &["XACK s g 2", "XTRIM s MAXLEN 0 ACKED"],
            &["XACK s g 2", "XADD s ACKED MAXLEN 0 4 f v"],
            &["XDEL s 3", "XACK s g 2", "XTRIM s MINID 9 ACKED", "XSETID s 3 MAXDELETEDID 0-0"],
            &[READ_TWO_ENTRIES, "XDEL s 1 2", "XSETID s 3-0 ENTRIESADDED 1"],
        ];
        for commands in cases {
            assert_replicates(primary, replica, &[&["FLUSHALL"], &STREAM_SETUP[..], commands].concat());
        }
        let members = String::from_iter((0..100).map(|index| format!(" {} m{}", index % 7, index * 37 % 100)));
        let (zadd, rpush) = (format!("ZADD z{members}"), format!("RPUSH l{members}"));
        assert_replicates(primary, replica, &[&rpush, "SORT l BY missing:* ALPHA DESC LIMIT 3 50 STORE sorted"]);
        assert_replicates(primary, replica, &[&zadd, "ZRANGESTORE out z [m2 [m8 BYLEX", "ZREMRANGEBYLEX z [m2 [m8"]);
        if env_var != "OLD_REDIS_SERVER" {
            assert_replicates(primary, replica, &["HSETEX h FIELDS 1 a 1 FNX", "HSETEX h FIELDS 1 a 2 KEEPTTL"]);
        }
        assert!(!replica.read_output().contains("CRITICAL"), "{env_var} rejected a command");
    }
}

#[test]
fn acked_trim_of_a_large_stream_is_exact_on_redis_and_removes_the_same_entries_on_valkey() {
    let large_entry = format!("XADD s 4 f {}", "x".repeat(20_000));
    let commands = [&STREAM_SETUP[..], &[&large_entry, "XACK s g 2", "XTRIM s MAXLEN 0 ACKED"]].concat();
    let [primary, replica] = &start_pair("REDIS_SERVER", true);
    assert_replicates(primary, replica, &commands);
    let [primary, replica] = &start_pair("VALKEY_SERVER", true);
    primary.connect().run_commands(&commands);
    replica.wait_for_sync_with(primary);
    assert_eq!(replica.connect().call("XRANGE s - +"), primary.connect().call("XRANGE s - +"));
}

#[test]
fn ternkv_applies_approximate_trims_with_a_limit() {
    for env_var in ["REDIS_SERVER", "VALKEY_SERVER", "OLD_REDIS_SERVER"] {
        let [primary, replica] = &start_pair(env_var, false);
        let trim_commands = ["XADD s MAXLEN ~ 3 LIMIT 1 4 f v", "XTRIM s MINID ~ 9 LIMIT 1"];
        assert_replicates(
            primary,
            replica,
            &[&["CONFIG SET stream-node-max-entries 1"], &STREAM_SETUP[..], &trim_commands].concat(),
        );
        assert_eq!(replica.connect().call("XLEN s"), ":2");
    }
}

#[test]
fn ternkv_applies_sorts_whose_weights_redis_8_rejects() {
    for env_var in ["VALKEY_SERVER", "OLD_REDIS_SERVER"] {
        let [primary, replica] = &start_pair(env_var, false);
        assert_replicates(primary, replica, &["RPUSH l 3 '2\0x' 1", "SORT l STORE out"]);
    }
}

#[test]
fn ternkv_applies_score_bounds_that_contain_a_nul_byte() {
    for env_var in ["REDIS_SERVER", "VALKEY_SERVER"] {
        let [primary, replica] = &start_pair(env_var, false);
        assert_replicates(primary, replica, &["ZADD z 1 a 2 b", "ZREMRANGEBYSCORE z '2\0x' 9"]);
    }
}

#[test]
fn ternkv_applies_valkey_field_expiry_syntax() {
    let [primary, replica] = &mut start_pair("VALKEY_SERVER", false);
    let commands = [
        "HSET h a 1 b 2",
        "HSETEX h PXAT 1 PXAT 4102444800005 FIELDS 1 a 3",
        "HSETEX h KEEPTTL KEEPTTL FIELDS 1 a 4",
        "HPEXPIREAT h 4102444800000 XX LT FIELDS 2 a b",
    ];
    assert_replicates(primary, replica, &commands);
    primary.connect().run_commands(&[
        "HPEXPIREAT h 99999999999999 FIELDS 1 a",
        "HINCRBY h a 1",
        "HGETEX h EX 99999999999 FIELDS 1 b",
    ]);
    replica.wait_for_sync_with(primary);
    let reply = replica.connect().call_pipeline(&["HGET h a", "HPEXPIRETIME h FIELDS 2 a b"]);
    assert_eq!(reply, "['5', [:70368744177663, :70368744177663]]");
}

#[test]
fn idempotent_producers_replicate_between_ternkv_and_redis() {
    let duplicates = ["XADD s IDMP p i * f v", "XADD s IDMPAUTO p MAXLEN 1 * f v"];
    for is_ternkv_primary in [true, false] {
        let [primary, replica] = &start_pair("REDIS_SERVER", is_ternkv_primary);
        assert_replicates(primary, replica, &duplicates.repeat(2));
        replica.connect().call_ok("REPLICAOF NO ONE");
        assert_eq!(replica.connect().call_pipeline(&duplicates), primary.connect().call_pipeline(&duplicates));
    }
}
