//! Tests of deferred commands, with jobs that are paused at a known point.

use super::testing::Harness;
use crate::engine::Replayer;
use crate::net::Address;
use crate::protocol::encode_command;

/// Returns a server that defers every command it can, with the set `s`, paused jobs, and `client_count` clients.
fn create_server(client_count: usize, settings: &[(&str, &str)]) -> Harness {
    let mut server = Harness::with_settings(&[&[("deferred-command-threshold", "0")], settings].concat());
    (1..client_count).for_each(|_| _ = server.connect_client());
    server.assert_replies(&[("SADD s 1 2 3", ":3")]);
    server.take_propagated();
    server.pause_jobs();
    server
}

fn get_info_field(server: &mut Harness, client: usize, name: &str) -> String {
    let info = server.run_command_as(client, "INFO everything");
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().to_owned()
}

#[test]
fn a_read_sees_the_instant_of_its_request_and_delays_no_writer() {
    let mut server = create_server(2, &[]);
    assert_eq!(server.run_command("SMEMBERS s"), "");
    assert_eq!(server.run_command("SCARD s"), "");
    assert_eq!(server.run_command_as(1, "SADD s 4"), ":1");
    server.resume_jobs();
    assert_eq!(server.take_output(0), "[1, 2, 3] | :4");
    assert_eq!(get_info_field(&mut server, 1, "keyspace_hits"), "2");
    assert!(get_info_field(&mut server, 1, "cmdstat_smembers").starts_with("calls=1,"));
}

#[test]
fn a_write_delays_only_the_writers_of_its_keys() {
    let mut server = create_server(4, &[]);
    assert_eq!(server.run_command("SORT s STORE d"), "");
    assert_eq!(server.run_command_as(1, "SADD s 4"), "");
    assert_eq!(server.run_command_as(2, "RPUSH d x"), "");
    for (command, expected) in [("SET other v", "+OK"), ("SCARD s", ":3"), ("EXISTS d", ":0"), ("COPY s c", ":1")] {
        assert_eq!(server.run_command_as(3, command), expected);
    }
    assert_eq!(get_info_field(&mut server, 3, "deferred_clients_waiting_for_key"), "2");
    server.resume_jobs();
    assert_eq!([0, 1, 2].map(|client| server.take_output(client)), [":3", ":1", ":4"]);
    let expected = ["SET other v", "COPY s c", "SELECT 0", "SORT s STORE d", "SADD s 4", "RPUSH d x"];
    assert_eq!(server.take_propagated(), expected);
}

#[test]
fn a_write_restarts_after_a_change_that_cannot_wait() {
    let changes = [
        ("EVAL \"redis.call('SADD', 's', 4)\" 0", ":4"),
        ("FLUSHALL ASYNC", ":0"),
        ("SWAPDB 0 1", ":0"),
        ("DEBUG SLEEP 2", ":0"),
    ];
    for (change, expected) in changes {
        let mut server = create_server(2, &[]);
        server.assert_replies(&[("EXPIRE s 1", ":1"), ("SORT s STORE d", "")]);
        assert_ne!(server.run_command_as(1, change), "", "{change}");
        server.resume_jobs();
        assert_eq!(server.take_output(0), expected, "{change}");
        assert_eq!(get_info_field(&mut server, 1, "total_deferred_job_conflicts"), "1", "{change}");
    }
}

#[test]
fn scripts_wait_for_a_restarted_write_and_repeated_conflicts_end_inline() {
    let mut server = create_server(3, &[]);
    let script = "EVAL \"return redis.call('SADD', 's', redis.call('SCARD', 's') + 1)\" 0";
    assert_eq!(server.run_command("SORT s STORE d"), "");
    assert_eq!([script; 2].map(|script| server.run_command_as(1, script)), [":1", ""]);
    server.run_command_as(2, "SWAPDB 0 1");
    assert_eq!(server.take_output(0), "");
    server.run_command_as(2, "SWAPDB 0 1");
    assert_eq!(server.take_output(0), ":4");
    assert_eq!(server.take_output(1), ":1");
    server.resume_jobs();
}

#[test]
fn a_waiting_writer_precedes_later_jobs_that_read_its_key() {
    let mut server = create_server(3, &[]);
    for (client, command) in ["SORT s STORE d", "SADD s 4", "SORT s STORE e"].into_iter().enumerate() {
        assert_eq!(server.run_command_as(client, command), "");
    }
    server.resume_jobs();
    assert_eq!([0, 1, 2].map(|client| server.take_output(client)), [":3", ":1", ":4"]);
}

#[test]
fn a_write_is_applied_only_after_a_pause_and_never_after_a_demotion() {
    let mut server = create_server(2, &[]);
    assert_eq!(server.run_command("SPOP s 2"), "");
    server.run_command_as(1, "CLIENT PAUSE 1000 WRITE");
    server.resume_jobs();
    assert_eq!((server.take_output(0), server.run_command_as(1, "SCARD s")), (String::new(), ":3".to_owned()));
    server.run_command_as(1, "REPLICAOF 127.0.0.1 1");
    server.run_command_as(1, "CLIENT UNPAUSE");
    assert!(server.take_output(0).starts_with("-READONLY"));
    assert_eq!(server.run_command_as(1, "SCARD s"), ":3");
}

#[test]
fn a_write_survives_a_disconnection_but_not_a_kill() {
    let mut server = create_server(4, &[]);
    let killed_id = server.run_command_as(1, "CLIENT ID");
    for (client, command) in ["SORT s STORE d", "SORT s STORE e", "SMEMBERS s"].into_iter().enumerate() {
        assert_eq!(server.run_command_as(client, command), "");
    }
    [0, 2].into_iter().for_each(|client| server.disconnect_client(client));
    assert_eq!(server.run_command_as(3, &format!("CLIENT KILL ID {}", &killed_id[1..])), ":1");
    server.resume_jobs();
    assert_eq!(server.run_command_as(3, "KEYS [de]"), "[d]");
    assert_eq!(get_info_field(&mut server, 3, "total_deferred_jobs_cancelled"), "2");
    assert_eq!(get_info_field(&mut server, 3, "connected_clients"), "1");
}

#[test]
fn excess_jobs_wait_without_holding_their_keys() {
    let mut server = create_server(3, &[("deferred-command-threads", "1")]);
    assert_eq!([0, 1].map(|client| server.run_command_as(client, "SMEMBERS s")), ["", ""]);
    assert_eq!(get_info_field(&mut server, 2, "deferred_clients_waiting_for_job"), "1");
    server.run_command_as(2, "SADD s 4");
    server.resume_jobs();
    assert_eq!([0, 1].map(|client| server.take_output(client)), ["[1, 2, 3]", "[1, 2, 3, 4]"]);
}

#[test]
fn an_invalidation_follows_the_reply_that_it_invalidates() {
    let mut server = create_server(2, &[]);
    server.run_command("HELLO 3");
    server.assert_replies(&[("CLIENT TRACKING ON", "+OK"), ("SMEMBERS s", "")]);
    server.run_command_as(1, "SADD s 4");
    assert_eq!(server.take_output(0), "");
    server.resume_jobs();
    assert_eq!(server.take_output(0), "~[1, 2, 3] | >[invalidate, [s]]");
}

#[test]
fn an_applied_write_reaches_watchers_blocked_clients_and_subscribers() {
    let mut server = create_server(4, &[("notify-keyspace-events", "KA")]);
    server.run_command_as(1, "WATCH d");
    server.run_command_as(2, "BLPOP d 0");
    server.run_command_as(3, "SUBSCRIBE __keyspace@0__:d");
    server.run_command("SORT s STORE d");
    server.resume_jobs();
    assert_eq!(["MULTI", "EXEC"].map(|command| server.run_command_as(1, command)), ["+OK", "nil"]);
    assert_eq!(server.take_output(2), "[d, 1]");
    assert_eq!(server.take_output(3), "[message, __keyspace@0__:d, sortstore] | [message, __keyspace@0__:d, lpop]");
}

#[test]
fn transactions_and_scripts_run_inline_and_skipped_replies_stay_skipped() {
    let mut server = create_server(1, &[]);
    server.assert_replies(&[
        ("MULTI", "+OK"),
        ("SMEMBERS s", "+QUEUED"),
        ("EXEC", "[[1, 2, 3]]"),
        ("EVAL \"return redis.call('SORT', 's', 'DESC')\" 0", "[3, 2, 1]"),
        ("EVAL \"return redis.error_reply('DEFER read')\" 0", "-DEFER read"),
        ("CLIENT REPLY SKIP", ""),
        ("SMEMBERS s", ""),
        ("PING", ""),
    ]);
    server.resume_jobs();
    assert_eq!(server.take_output(0), "+PONG");
}

#[test]
fn sort_fetches_the_keys_of_its_patterns() {
    let mut server = create_server(1, &[]);
    server.resume_jobs();
    server.assert_replies(&[
        ("MSET w1 3 w2 2 w3 1", "+OK"),
        ("HSET h2 f x", ":1"),
        ("SORT s BY w* GET # GET h*->f", "[3, nil, 2, x, 1, nil]"),
    ]);
    assert_eq!(get_info_field(&mut server, 0, "total_deferred_jobs"), "1");
}

#[test]
fn a_write_pause_delays_no_sort_that_only_reads() {
    let mut server = create_server(1, &[]);
    server.resume_jobs();
    server.assert_replies(&[("CLIENT PAUSE 1000 WRITE", "+OK"), ("SORT_RO s BY w* GET #", "[1, 2, 3]")]);
}

#[test]
fn a_replayed_sort_reads_pattern_keys_that_have_expired_since() {
    let mut server = create_server(1, &[]);
    server.assert_replies(&[("SET v1 x PX 1", "+OK"), ("REPLICAOF 127.0.0.1 1", "+OK")]);
    server.advance_clock(2);
    let address = Address::Tcp(([127, 0, 0, 1], 1).into());
    let (primary, mut replayer) = (server.engine.add_primary_client(address.clone(), address), Replayer::default());
    let mut stream = Vec::new();
    encode_command(&mut stream, "SORT s GET v* STORE d".split(' ').map(str::as_bytes));
    for expected_len in [0, stream.len()] {
        let Harness { engine, host, .. } = &mut server;
        let result = replayer
            .replay_as_client(engine, host, primary, stream[..].into(), Some(i64::MAX), &mut |it| Err(it.error));
        assert_eq!(result, Ok(expected_len));
        server.resume_jobs();
    }
    assert_eq!(server.run_command("LRANGE d 0 -1"), "[x, , ]");
}

#[test]
fn randomkey_scans_if_it_finds_only_expired_keys() {
    let mut server = create_server(1, &[]);
    server.resume_jobs();
    (0..500).for_each(|index| _ = server.run_command(&format!("SET key{index} v PX 1")));
    server.advance_clock(2);
    server.assert_replies(&[("RANDOMKEY", "s"), ("DEL s", ":1"), ("RANDOMKEY", "nil")]);
    assert!(server.engine.keyspace.stats.expired_keys <= 2);
}

#[test]
fn a_streamed_dump_equals_the_inline_one() {
    let mut server = create_server(1, &[]);
    server.resume_jobs();
    server.run_command("EVAL \"for i = 1, 40000 do redis.call('RPUSH', 'l', string.rep(i, 9)) end\" 0");
    let [streamed_dump, inline_dump] =
        [&["DUMP", "l"][..], &["EVAL", "return redis.call('DUMP', 'l')", "0"]].map(|command| {
            server.send_command(0, command);
            server.take_output_bytes(0)
        });
    assert!(inline_dump.len() > 256 * 1024, "the payload must have several chunks");
    assert!(streamed_dump == inline_dump);
}

#[test]
fn a_sort_restarts_if_a_fetched_key_or_field_expires_before_it_is_applied() {
    for (setup, pattern) in [("SET v1 x PX 5", "v*"), ("HSETEX v1 PX 5 FIELDS 1 f x", "v*->f")] {
        let mut server = create_server(2, &[]);
        server.run_command(setup);
        assert_eq!(server.run_command(&format!("SORT s LIMIT 0 1 GET {pattern} STORE d")), "");
        server.run_command_as(1, "CLIENT PAUSE 1000 WRITE");
        server.resume_jobs();
        server.advance_clock(6);
        server.run_command_as(1, "CLIENT UNPAUSE");
        assert_eq!(server.run_command("LINDEX d 0"), ":1 | ", "{setup}");
    }
}

#[test]
fn a_digest_omits_the_fields_that_expire_before_its_job_reads_them() {
    for command in ["DEBUG DIGEST", "DEBUG DIGEST-VALUE h"] {
        let mut server = create_server(1, &[]);
        server.assert_replies(&[("HSET h a 1 b 2", ":2"), ("HPEXPIRE h 5 FIELDS 1 b", "[:1]"), (command, "")]);
        server.advance_clock(6);
        server.resume_jobs();
        assert_eq!(server.take_output(0), server.run_command(command), "{command}");
    }
}

#[test]
fn a_replica_defers_a_large_transaction_of_bulk_effects() {
    // With the last two commands, the job finds that the transaction must run on the main thread.
    for (last_command, expected_count) in [("SREM s 2", ":1"), ("SREM other 2", ":2"), ("SADD s 4", ":3")] {
        let mut server = create_server(1, &[]);
        let address = Address::Tcp(([127, 0, 0, 1], 1).into());
        let (primary, mut replayer) = (server.engine.add_primary_client(address.clone(), address), Replayer::default());
        let mut stream = Vec::new();
        let commands = [&["INCR n", "MULTI", "SELECT 0"][..], &["SREM s 1"; 10_000], &[last_command, "EXEC", "INCR n"]];
        commands.concat().iter().for_each(|line| encode_command(&mut stream, line.split(' ').map(str::as_bytes)));
        let mut replay = |server: &mut Harness| {
            let Harness { engine, host, .. } = server;
            let result =
                replayer.replay_as_client(engine, host, primary, stream[..].into(), Some(i64::MAX), &mut |it| {
                    Err(it.error)
                });
            stream.drain(..result.unwrap()).count();
            stream.len()
        };
        assert!(replay(&mut server) > 0);
        server.assert_replies(&[("SCARD s", ":3"), ("GET n", "1")]);
        server.resume_jobs();
        assert_eq!(replay(&mut server), 0);
        server.assert_replies(&[("SCARD s", expected_count), ("GET n", "2")]);
        assert_eq!(server.take_propagated().iter().filter(|command| *command == "SREM s 1").count(), 1);
    }
}
