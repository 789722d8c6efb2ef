//! Exchanges DUMP payloads, RDB files and AOFs with real Redis and Valkey servers (the reference servers), in both
//! directions. The data covers every type and size, and function libraries.
//!
//! ```sh
//! export REDIS_SERVER=$(scripts/install-reference-server redis)
//! export VALKEY_SERVER=$(scripts/install-reference-server valkey)
//! export OLD_REDIS_SERVER=$(scripts/install-reference-server old-redis)
//! cargo test --test formats
//! ```

#[path = "formats/migration.rs"]
mod migration;
#[path = "formats/settings.rs"]
mod settings;
mod support;

use std::fs;

use support::{Client, Dataset, Launcher, Server, Value};

/// With `sanitize-dump-payload`, a reference server validates every byte that it loads.
const FLAGS: &str = "--enable-debug-command yes --sanitize-dump-payload yes";

fn start_reference_server(env_var: &str) -> Server {
    Launcher::for_reference_server(env_var, FLAGS).start()
}

/// Returns commands that create collections on both sides of each encoding threshold, with elements of every width.
fn build_commands(has_field_ttls: bool) -> Vec<String> {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut commands = Vec::from_iter(include_str!("fixtures/every-type.txt").lines().map(String::from));
    for name in ["one", "two"] {
        let body = format!("redis.register_function('{name}', function() return '{}' end)", name.repeat(30));
        commands.push(format!("FUNCTION LOAD \"#!lua name={name}\n{body}\""));
    }
    let integers = (0..63).flat_map(|bits| [(1_i64 << bits) - 1, 1 << bits, -(1 << bits), -(1 << bits) - 1]);
    // `listpack_back_length_boundaries_round_trip` covers the lengths that some reference servers cannot read.
    let lengths = [0, 20, 21, 63, 64, 126, 4095, 4096, 16_377, 16_380, 16_384, 70_000, 2_500_000];
    let texts = lengths.map(|len| ["ab".repeat(len / 2), (0..len).map(|_| rng.alphanumeric()).collect()]);
    let elements = integers.map(|number| number.to_string()).chain(texts.into_iter().flatten());
    for (index, element) in elements.enumerate() {
        commands.push(format!("SET string:{index} '{element}'"));
        commands.push(format!("XADD widths {}-{} a '{element}'", index + 1, 1000 - index));
        if element.len() < 100_000 {
            commands.push(format!("RPUSH widths:list '{element}'"));
            commands.push(format!("SADD widths:set:{} '{element}'", index / 50));
            commands.push(format!("HSET widths:hash:{} '{element}' '{element}'", index / 50));
            commands.push(format!("ZADD widths:zset:{} {} '{element}'", index / 50, element.parse().unwrap_or(0.1)));
        }
    }
    for size in [1, 128, 129, 512, 513, 3000] {
        for index in 1..=size {
            commands.push(format!("RPUSH list:{size} element-{index}"));
            commands.push(format!("SADD integers:{size} {}", index * 7));
            commands.push(format!("SADD set:{size} member-{index}"));
            commands.push(format!("ZADD zset:{size} {} member-{index}", rng.f64()));
            commands.push(format!("HSET hash:{size} field-{index} {index}"));
            commands.push(format!("XADD stream:{size} {index}-1 name-{} {index}", index % 7 / 5));
            if has_field_ttls && index % 3 == 1 {
                commands.push(format!("HPEXPIREAT hash:{size} {} FIELDS 1 field-{index}", (1_i64 << 43) - index));
            }
        }
        commands.push(format!("XGROUP CREATE stream:{size} group 0"));
        commands.push(format!("XREADGROUP GROUP group alice COUNT 70 STREAMS stream:{size} >"));
        commands.push(format!("XREADGROUP GROUP group bob COUNT 70 STREAMS stream:{size} >"));
        commands.push(format!("XDEL stream:{size} 1-1 50-1 101-1"));
    }
    commands
}

/// Replaces all keys and function libraries of `destination` with those of `source`, using DUMP and RESTORE.
fn copy_with_dump_restore(source: &mut Client, destination: &mut Client) {
    destination.call_ok("FLUSHALL");
    assert_eq!(
        destination.call_args(&[&b"FUNCTION"[..], b"RESTORE", source.call("FUNCTION DUMP").as_bytes(), b"FLUSH"]),
        "+OK"
    );
    for select_command in ["SELECT 0", "SELECT 1"] {
        source.call_ok(select_command);
        destination.call_ok(select_command);
        for key in source.call("KEYS *").as_items().iter().map(Value::to_text) {
            let expires_at = source.call_args(&["PEXPIRETIME", &key]).as_integer().max(0).to_string();
            let payload = source.call_args(&["DUMP", &key]);
            let reply = destination.call_args(&[
                b"RESTORE",
                key.as_bytes(),
                expires_at.as_bytes(),
                payload.as_bytes(),
                b"ABSTTL",
            ]);
            assert_eq!(reply, "+OK", "{key}");
        }
    }
}

fn assert_round_trip(env_var: &str, has_field_ttls: bool, is_bidirectional: bool) {
    let (server, reference_server) = (Server::start(FLAGS), start_reference_server(env_var));
    let (mut ternkv_client, mut reference_client) = (server.connect(), reference_server.connect());
    for commands in build_commands(has_field_ttls).chunks(1000) {
        ternkv_client.run_commands(commands);
        reference_client.run_commands(commands);
    }
    let expected = Dataset::from_server(&reference_server);
    Dataset::from_server(&server).assert_equals(&expected, "after identical commands");

    copy_with_dump_restore(&mut reference_client, &mut ternkv_client);
    Dataset::from_server(&server).assert_equals(&expected, "the reference server's DUMP payloads");
    Dataset::from_server(&start_from_rdb(&reference_server, Launcher::for_ternkv("")))
        .assert_equals(&expected, "the reference server's RDB file");
    if !is_bidirectional {
        return;
    }
    copy_with_dump_restore(&mut ternkv_client, &mut reference_client);
    Dataset::from_server(&reference_server).assert_equals(&expected, "ternkv's DUMP payloads");
    let uncompressed_server = start_from_rdb(&server, Launcher::for_ternkv("--rdbcompression no --rdbchecksum no"));
    for source_server in [&server, &uncompressed_server] {
        Dataset::from_server(&start_from_rdb(source_server, Launcher::for_reference_server(env_var, FLAGS)))
            .assert_equals(&expected, "ternkv's RDB file");
    }
}

/// Starts `destination` with an RDB file saved by `source`.
fn start_from_rdb(source: &Server, destination: Launcher) -> Server {
    source.connect().call_ok("SAVE");
    fs::copy(source.get_path("dump.rdb"), destination.get_path("dump.rdb")).unwrap();
    destination.start()
}

/// Asserts that `destination` loads an AOF written by `source`, with half of the data in the base file.
fn assert_aof_transfers(source: Launcher, destination: Launcher) {
    let (mut source, commands) = (source.start(), build_commands(false));
    let (mut client, (base_commands, incremental_commands)) = (source.connect(), commands.split_at(commands.len() / 2));
    base_commands.chunks(1000).for_each(|commands| client.run_commands(commands));
    client.run_commands(&["BGREWRITEAOF"]);
    client.wait_for_stat("aof_rewrite_in_progress", 0);
    incremental_commands.chunks(1000).for_each(|commands| client.run_commands(commands));
    let expected = Dataset::from_server(&source);
    source.connect().send_commands(&["SHUTDOWN"]);
    assert!(source.wait_for_exit().success());
    fs::rename(source.get_path("appendonlydir"), destination.get_path("appendonlydir")).unwrap();
    Dataset::from_server(&destination.start()).assert_equals(&expected, "the AOF");
}

#[test]
fn aof_directories_load_in_both_directions() {
    const AOF_FLAGS: &str = "--appendonly yes --aof-timestamp-enabled yes";
    for env_var in ["REDIS_SERVER", "VALKEY_SERVER"] {
        assert_aof_transfers(Launcher::for_ternkv(AOF_FLAGS), Launcher::for_reference_server(env_var, AOF_FLAGS));
        assert_aof_transfers(Launcher::for_reference_server(env_var, AOF_FLAGS), Launcher::for_ternkv(AOF_FLAGS));
        assert_aof_transfers(
            Launcher::for_reference_server(env_var, "--appendonly yes --aof-use-rdb-preamble no"),
            Launcher::for_ternkv(AOF_FLAGS),
        );
    }
}

#[test]
fn round_trip_with_redis() {
    assert_round_trip("REDIS_SERVER", false, true);
}

#[test]
fn round_trip_with_redis_and_field_ttls() {
    assert_round_trip("REDIS_SERVER", true, true);
}

#[test]
fn arrays_round_trip_with_redis() {
    let (server, reference_server) = (Server::start(FLAGS), start_reference_server("REDIS_SERVER"));
    let (mut ternkv_client, mut reference_client) = (server.connect(), reference_server.connect());
    let mut commands = vec![format!("ARMSET texts 0 '' 1 short 2 -0.0 3 0.000001 9 {}", "ab".repeat(20_000))];
    for bits in 0..64 {
        let integer = i64::MAX >> bits;
        commands.push(format!("ARINSERT numbers {integer} {} {integer}.0 {bits}.17 -0.{bits}", -integer - 1));
        commands.push(format!("ARSET sparse {} {bits}", (u64::MAX >> bits) - 1));
    }
    commands.push("ARSEEK sparse 18446744073709551615".to_owned());
    reference_client.run_commands(&commands);
    let expected = Dataset::from_server(&reference_server);
    copy_with_dump_restore(&mut reference_client, &mut ternkv_client);
    Dataset::from_server(&start_from_rdb(&reference_server, Launcher::for_ternkv("")))
        .assert_equals(&expected, "the reference server's RDB file");
    Dataset::from_server(&start_from_rdb(&server, Launcher::for_reference_server("REDIS_SERVER", FLAGS)))
        .assert_equals(&expected, "ternkv's RDB file");
    copy_with_dump_restore(&mut ternkv_client, &mut reference_client);
    Dataset::from_server(&reference_server).assert_equals(&expected, "ternkv's DUMP payloads");
}

#[test]
fn round_trip_with_old_redis_and_field_ttls() {
    assert_round_trip("OLD_REDIS_SERVER", true, true);
}

#[test]
fn round_trip_with_valkey() {
    assert_round_trip("VALKEY_SERVER", false, true);
}

#[test]
fn valkey_data_with_field_ttls_loads() {
    assert_round_trip("VALKEY_SERVER", true, false);
}

/// Returns true if `reference_server` reads and writes the minimal encoding of a listpack back-length (an entry's
/// trailing length field) at the size boundaries, unlike all other releases.
fn has_back_length_bug(env_var: &str, reference_server: &Server) -> bool {
    if env_var == "VALKEY_SERVER" {
        matches!(reference_server.connect().get_version("valkey_version"), [9, 1, ..=2])
    } else {
        matches!(reference_server.connect().get_version("redis_version"), [8, 8, ..=4] | [8, 10, ..=3])
    }
}

#[test]
fn listpack_back_length_boundaries_round_trip() {
    let lengths = [125, 126, 16_377, 16_378, 16_379, 2_097_145, 2_097_146, 2_097_147];
    let mut commands = vec!["CONFIG SET stream-node-max-bytes 0 hash-max-listpack-value 20000".to_owned()];
    for (index, text) in lengths.map(|length| "x".repeat(length)).iter().enumerate() {
        commands.extend([format!("XADD s {index}-1 f {text}"), format!("XADD names {index}-1 {text} v")]);
        commands.extend([format!("HSET h:{index} a {text} b y"), format!("RPUSH l:{index} {text} y")]);
    }
    for env_var in ["OLD_REDIS_SERVER", "REDIS_SERVER", "VALKEY_SERVER"] {
        let (server, reference_server) = (Server::start(FLAGS), start_reference_server(env_var));
        let (mut ternkv_client, mut reference_client) = (server.connect(), reference_server.connect());
        reference_client.run_commands(&commands);
        let expected = Dataset::from_server(&reference_server);
        copy_with_dump_restore(&mut reference_client, &mut ternkv_client);
        Dataset::from_server(&server).assert_equals(&expected, env_var);
        if has_back_length_bug(env_var, &reference_server) {
            assert_ne!(env_var, "OLD_REDIS_SERVER", "one reference server must read what ternkv writes");
            continue;
        }
        // Without `sanitize-dump-payload`, a wrong back-length is detected only when the stream is read.
        for flags in [FLAGS, ""] {
            let loaded_server = start_from_rdb(&server, Launcher::for_reference_server(env_var, flags));
            Dataset::from_server(&loaded_server).assert_equals(&expected, env_var);
            assert_eq!(loaded_server.connect().call("XREVRANGE s + -").as_items().len(), lengths.len());
        }
    }
}

/// The RDB file contains a group whose `entries-read` exceeds its stream's `entries-added`, which Redis 8.10 and later
/// reject.
#[test]
fn rdb_from_commit_50bd7af_is_resaved_in_a_form_that_redis_loads() {
    let launcher = Launcher::for_ternkv("");
    let rdb_path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/ternkv-50bd7af/dump.rdb");
    fs::copy(rdb_path, launcher.get_path("dump.rdb")).unwrap();
    let server = launcher.start();
    // `trimmed` has an entry that XNACK released, which requires a newer RDB version than Redis 7.4 reads.
    server.connect().run_commands(&["SELECT 15", "DEL trimmed"]);
    for env_var in ["OLD_REDIS_SERVER", "REDIS_SERVER"] {
        if has_back_length_bug(env_var, &start_reference_server(env_var)) {
            server.connect().run_commands(&["SELECT 1", "DEL large restored"]);
        }
        let loaded_server = start_from_rdb(&server, Launcher::for_reference_server(env_var, FLAGS));
        Dataset::from_server(&loaded_server).assert_equals(&Dataset::from_server(&server), env_var);
    }
}

#[test]
fn xnack_released_entries_keep_their_order_in_redis_and_stay_pending_in_a_valkey_replica() {
    let (server, redis, valkey) =
        (Server::start(FLAGS), start_reference_server("REDIS_SERVER"), start_reference_server("VALKEY_SERVER"));
    let (mut ternkv_client, mut reference_client) = (server.connect(), redis.connect());
    let commands = "XADD s 1 a b; XADD s 2 a b; XADD s 3 a b; XGROUP CREATE s g 0; \
        XREADGROUP GROUP g c COUNT 2 STREAMS s >; XNACK s g FAIL IDS 1 2-0; XNACK s g FATAL IDS 1 1-0";
    reference_client.run_commands(&Vec::from_iter(commands.split("; ")));
    copy_with_dump_restore(&mut reference_client, &mut ternkv_client);
    ternkv_client.call_ok("DEBUG RELOAD");
    let (queries, expected) = (["SELECT 0", "XPENDING s g - + 9", "XINFO GROUPS s"], Dataset::from_server(&redis));
    assert_eq!(ternkv_client.call_pipeline(&queries), reference_client.call_pipeline(&queries));
    copy_with_dump_restore(&mut ternkv_client, &mut reference_client);
    Dataset::from_server(&redis).assert_equals(&expected, "ternkv's DUMP payload");

    valkey.replicate_from(&server);
    valkey.wait_for_sync_with(&server);
    assert_eq!(valkey.connect().call("XPENDING s g IDLE 60000 - + 9").as_items().len(), 2);
    for mut client in [server.connect(), redis.connect()] {
        assert!(client.call("XREADGROUP GROUP g d COUNT 1 CLAIM 1 STREAMS s >").to_string().contains("2-0"));
    }
}

#[test]
fn stream_producers_move_between_ternkv_and_redis() {
    let (server, redis) = (Server::start(FLAGS), start_reference_server("REDIS_SERVER"));
    let setup = "FLUSHALL; SELECT 0; XADD s 9000000000000-1 a b; XCFGSET s IDMP-DURATION 500 IDMP-MAXSIZE 7; \
        XADD s IDMP p 1 * a b; XADD s IDMPAUTO q * a b c d; XGROUP CREATE s g 0; XREADGROUP GROUP g c STREAMS s >";
    let get_state = |server: &Server| {
        let mut client = server.connect();
        let duplicate_ids = client.call_pipeline(&["XADD s IDMP p 1 * x y", "XADD s IDMPAUTO q * c d a b"]);
        let info = client.call("XINFO STREAM s");
        let fields = ["idmp-duration", "idmp-maxsize", "pids-tracked", "iids-tracked", "iids-added", "iids-duplicates"];
        (duplicate_ids, fields.map(|name| info.get_field(name)), client.call("XPENDING s g"))
    };
    for (source, destination) in [(&server, &redis), (&redis, &server)] {
        source.connect().run_commands(&Vec::from_iter(setup.split("; ")));
        for command in ["XADD s IDMP p 1 * a b", "XNACK s g FAIL IDS 1 9000000000000-2"] {
            source.connect().run_commands(&[command]);
            copy_with_dump_restore(&mut source.connect(), &mut destination.connect());
            destination.connect().call_ok("DEBUG RELOAD");
            assert_eq!(get_state(destination), get_state(source), "{command}");
        }
    }
}
