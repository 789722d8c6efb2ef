//! A propagated command must give the same result when it is replayed later, under other settings, from the AOF or on a
//! replica. This also applies to the commands that Redis and Valkey propagate, which
//! `tests/differential/propagation.rs` checks against those reference servers.

mod support;

use std::fs;

use support::{Dataset, Launcher, Server, Value, encode_command, for_each_thread_mode, wait_until};

const FLAGS: &str = "--appendonly yes --enable-debug-command yes --repl-diskless-sync-delay 0";

/// Calls `run_writes` on a primary. Asserts that a replica with `replay_flags`, and the primary restarted with
/// `replay_flags`, have the same dataset.
fn assert_replay_is_identical(replay_flags: &str, run_writes: impl Fn(&Server)) {
    for_each_thread_mode(FLAGS, |primary| {
        let thread_count = primary.connect().get_config("io-threads");
        let mut replica = Server::start(&format!("{FLAGS} --io-threads {thread_count} {replay_flags}"));
        replica.replicate_from(primary);
        run_writes(primary);
        replica.wait_for_sync_with(primary);
        let expected = Dataset::from_server(primary);
        Dataset::from_server(&replica).assert_equals(&expected, "the replica");
        replica.kill();
        primary.restart(replay_flags);
        Dataset::from_server(primary).assert_equals(&expected, "the AOF");
        primary.connect().call_ok("DEBUG RELOAD");
        Dataset::from_server(primary).assert_equals(&expected, "a snapshot");
    });
}

/// Starts ternkv with an AOF that contains `commands`, and asserts the reply to each of `queries`.
fn assert_aof_loads(commands: &[&str], queries: &[(&str, &str)]) {
    for thread_count in [1, 3] {
        let launcher = Launcher::for_ternkv(&format!("--appendonly yes --io-threads {thread_count}"));
        fs::create_dir(launcher.get_path("appendonlydir")).unwrap();
        let aof = Vec::from_iter(commands.iter().flat_map(|command| encode_command(command)));
        fs::write(launcher.get_path("appendonlydir/appendonly.aof.1.incr.aof"), aof).unwrap();
        let manifest = "file appendonly.aof.1.incr.aof seq 1 type i\n";
        fs::write(launcher.get_path("appendonlydir/appendonly.aof.manifest"), manifest).unwrap();
        let server = launcher.start();
        let mut client = server.connect();
        queries.iter().for_each(|(query, expected)| assert_eq!(client.call(query), *expected, "{query}"));
    }
}

/// Returns `entries-read` and `lag` of the first consumer group of the stream `s`.
fn get_group_progress(server: &Server) -> [Value; 2] {
    let groups = server.connect().call("XINFO GROUPS s");
    ["entries-read", "lag"].map(|name| groups.as_items()[0].get_field(name))
}

#[test]
fn sort_store_replay_ignores_an_expired_field() {
    for options in ["BY nosort GET h:*->f", "BY h:*->f"] {
        assert_replay_is_identical("", |primary| {
            let mut client = primary.connect();
            client.run_commands(&["DEBUG SET-ACTIVE-EXPIRE 0", "RPUSH l 1 2", "HSET h:1 f 9 g 0", "HSET h:2 f 5"]);
            client.run_commands(&["HPEXPIRE h:1 1 FIELDS 1 f"]);
            // HKEYS hides an expired field without deleting it.
            wait_until("the field has expired", || client.call("HKEYS h:1") == "['g']");
            client.run_commands(&[format!("SORT l {options} STORE out")]);
            assert_eq!(
                client.call("LRANGE out 0 -1"),
                if options.contains("GET") { "['', '5']" } else { "['1', '2']" }
            );
        });
    }
}

#[test]
fn lex_ranges_over_unequal_scores_do_not_depend_on_the_encoding() {
    assert_replay_is_identical("--zset-max-listpack-entries 0", |primary| {
        let (mut rng, mut client) = (fastrand::Rng::with_seed(1), primary.connect());
        for index in 0..20 {
            client.run_commands(&Vec::from_iter(
                (0..100).map(|_| format!("ZADD z{index} {} m{}", rng.u8(..), rng.u8(..))),
            ));
            let range = format!("[m{} [m{}", rng.u8(10..15), rng.u8(50..99));
            client.run_commands(&[
                format!("ZRANGESTORE out{index} z{index} {range} BYLEX"),
                format!("ZREMRANGEBYLEX z{index} {range}"),
            ]);
        }
    });
}

#[test]
fn proto_max_bulk_len_limits_only_clients() {
    let commands =
        ["SETRANGE a 2000000 x", "APPEND a y", "SETBIT b 16000000 1", "BITFIELD c SET u8 16000000 1 GET u8 17000000"];
    assert_replay_is_identical("--proto-max-bulk-len 1mb", |primary| {
        primary.connect().run_commands(&commands);
        primary.connect().run_commands(&[format!("SET d {}", "x".repeat(2_000_000))]);
    });
    let server = Server::start("--proto-max-bulk-len 1mb");
    for command in [commands[0], commands[2], commands[3]] {
        server.connect().call(command).assert_starts_with("-ERR");
    }
}

#[test]
fn client_query_buffer_limit_limits_only_clients() {
    assert_replay_is_identical("--client-query-buffer-limit 1mb", |primary| {
        primary.connect().run_commands(&[format!("SET k {}", "x".repeat(3_000_000))]);
    });
}

#[test]
fn lua_memory_limit_limits_only_clients() {
    let body =
        format!("local text = '{}' redis.register_function('f', function() return #text end)", "x".repeat(3 << 20));
    let load_command = format!("FUNCTION LOAD \"#!lua name=large\n{body}\"");
    assert_replay_is_identical("--lua-memory-limit 1mb", |primary| primary.connect().run_commands(&[&load_command]));
    Server::start("--lua-memory-limit 1mb").connect().call(&load_command).assert_starts_with("-ERR");
}

#[test]
fn acked_trim_keeps_max_deleted_entry_id() {
    // A small stream, a large stream and a stream with a deleted entry are each propagated differently.
    for (value_length, delete_command) in [(1, "XDEL s 9"), (20_000, "XDEL s 9"), (1, "XDEL s 4")] {
        assert_replay_is_identical("--stream-node-max-entries 1", |primary| {
            let mut client = primary.connect();
            client.run_commands(&[1, 2, 3, 4].map(|id| format!("XADD s {id} f {}", "x".repeat(value_length))));
            client.run_commands(&[
                delete_command,
                "XGROUP CREATE s g 0",
                "XREADGROUP GROUP g c COUNT 2 STREAMS s >",
                "XACK s g 2",
            ]);
            let max_deleted_id = client.call("XINFO STREAM s").get_field("max-deleted-entry-id");
            assert_eq!(client.call("XTRIM s MAXLEN 0 ACKED"), ":1");
            assert_eq!(client.call("XINFO STREAM s").get_field("max-deleted-entry-id"), max_deleted_id);
        });
    }
}

#[test]
fn xsetid_with_a_zero_max_deleted_id_changes_nothing() {
    assert_replay_is_identical("", |primary| {
        primary.connect().run_commands(&["XADD s 1 f v", "XADD s 2 f v", "XDEL s 1", "XSETID s 2 MAXDELETEDID 0-0"]);
        assert_eq!(primary.connect().call("XINFO STREAM s").get_field("max-deleted-entry-id"), "'1-0'");
    });
}

#[test]
fn entries_read_never_exceeds_entries_added() {
    let cases: [(&[&str], &str); 2] = [
        (&["XREADGROUP GROUP g c STREAMS s >", "XDEL s 1 2", "XSETID s 3-0 ENTRIESADDED 1"], ":1"),
        (&["XGROUP SETID s g 1 ENTRIESREAD 3", "XREADGROUP GROUP g c STREAMS s >"], ":3"),
    ];
    for (commands, expected_entries_read) in cases {
        assert_replay_is_identical("", |primary| {
            primary.connect().run_commands(&["XADD s 1 f v", "XADD s 2 f v", "XADD s 3 f v", "XGROUP CREATE s g 0"]);
            primary.connect().run_commands(commands);
            assert_eq!(get_group_progress(primary), [expected_entries_read, ":0"]);
        });
    }
}

#[test]
fn set_with_a_comparison_and_nx_or_xx_is_an_error_only_for_clients() {
    for_each_thread_mode("", |server| {
        for options in ["IFEQ a NX", "NX IFEQ a", "IFNE a XX", "XX IFDEQ 0000000000000000"] {
            assert_eq!(server.connect().call(&format!("SET k v {options}")), "-ERR syntax error");
        }
    });
    assert_aof_loads(&["SET k a", "SET k b IFEQ a XX"], &[("GET k", "'b'")]);
}

#[test]
fn valkey_field_expiry_commands_load() {
    let commands = [
        "HSET h a 1 b 2 c 3 d 4",
        "HPEXPIREAT h 99999999999999 FIELDS 1 a",
        "HSETEX h PXAT 9223372036854775807 FIELDS 1 b 2",
        "HSETEX h PXAT junk PXAT 4102444800005 FIELDS 1 c 3",
        "HSETEX h KEEPTTL KEEPTTL FIELDS 1 c 5",
        "HPEXPIREAT h 4102444800000 XX LT FIELDS 2 c d",
    ];
    let expected_times = "[:70368744177663, :70368744177663, :4102444800000, :-1]";
    let expected_error = "-ERR invalid expire time in 'hpexpireat' command";
    assert_aof_loads(&commands, &[("HPEXPIRETIME h FIELDS 4 a b c d", expected_times), (commands[1], expected_error)]);
}

#[test]
fn redis_and_valkey_stream_commands_load() {
    let commands = [
        "XADD s 1 f v",
        "XADD s 2 f v",
        "XADD s MAXLEN = 2 LIMIT 1 3 f v",
        "XTRIM s MINID = 3 LIMIT 100",
        "XGROUP CREATE s g 3",
        // From an AOF rewrite: 1-0 and 2-0 are pending although they are deleted. Then an XCLAIM finds 2-0 deleted.
        "XCLAIM s g c 0 1-0 TIME 5 RETRYCOUNT 1 JUSTID FORCE",
        "XCLAIM s g c 0 2-0 TIME 5 RETRYCOUNT 1 JUSTID FORCE",
        "XCLAIM s g c 0 2-0 TIME 5 RETRYCOUNT 1 FORCE JUSTID LASTID 3-0",
        // From a primary whose clock is ahead.
        "XCLAIM s g d 0 3-0 TIME 4102444800000 RETRYCOUNT 1 FORCE JUSTID LASTID 3-0",
    ];
    let queries = [
        ("XLEN s", ":1"),
        ("XPENDING s g", "[:2, '1-0', '3-0', [['c', '1'], ['d', '1']]]"),
        ("XPENDING s g - + 9 d", "[['3-0', 'd', :0, :1]]"),
    ];
    assert_aof_loads(&commands, &queries);
}

#[test]
fn valkey_move_with_replace_loads() {
    let commands = ["SET k new PXAT 4102444800000", "SELECT 1", "SET k old", "SELECT 0", "MOVE k 1 REPLACE"];
    let queries = [
        ("MOVE k 1 REPLACE", ":0"),
        ("EXISTS k", ":0"),
        ("SELECT 1", "+OK"),
        ("GET k", "'new'"),
        ("PEXPIRETIME k", ":4102444800000"),
    ];
    assert_aof_loads(&commands, &queries);
}

#[test]
fn sort_weights_that_only_valkey_and_older_redis_accept_load() {
    let queries = [
        ("LRANGE out 0 -1", r"['-1', '', ' 1', '2\x00x', '3']"),
        ("SORT l", "-ERR One or more scores can't be converted into double"),
    ];
    assert_aof_loads(&["RPUSH l 3 '2\0x' ' 1' '' -1", "SORT l STORE out"], &queries);
}

#[test]
fn score_bound_is_truncated_at_a_nul_byte() {
    let commands = ["ZADD z 1 a 2 b 3 c", "ZRANGESTORE out z '(1\0x' ' 0x2' BYSCORE", "ZREMRANGEBYSCORE z '2\0x' 9"];
    let queries = [("ZRANGE out 0 -1", "['b']"), ("ZRANGE z 0 -1", "['a']"), ("ZCOUNT z '1\0x' 9", ":1")];
    assert_aof_loads(&commands, &queries);
}
