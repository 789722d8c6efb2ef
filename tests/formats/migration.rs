//! Moves the data of a reference server that holds all its types to ternkv and back, by RDB file, by AOF directory and
//! by replication.

use std::fs;

use crate::support::{Dataset, Launcher, Server, Value};
use crate::{FLAGS, start_from_rdb};

/// Commands in which `{}` stands for a key prefix, and `{n}` for each number up to a size.
struct Fixture {
    commands: &'static [&'static str],
    /// Commands that read the state that [`Dataset`] omits.
    queries: &'static [&'static str],
}

const COMMON_TYPES: Fixture = Fixture {
    commands: &[
        "APPEND {}string text-{n}",
        "PEXPIREAT {}string 4102444800000",
        "RPUSH {}list element-{n}",
        "SADD {}integers {n}",
        "SADD {}set member-{n}",
        "ZADD {}zset {n}.5 member-{n}",
        "HSET {}hash field-{n} {n}",
        "HSETEX {}expiring-hash PXAT 41024448{n}0 FIELDS 1 field-{n} {n}",
        "PFADD {}hyperloglog {n}",
        "GEOADD {}geo 13.{n} 38.{n} member-{n}",
        "XADD {}stream {n}-1 field {n}",
        "XGROUP CREATE {}stream group-{n} {n}",
    ],
    queries: &[],
};

const REDIS_8_8_TYPES: Fixture = Fixture {
    commands: &[
        "ARINSERT {}dense-array {n} 1.5 text-{n}",
        "ARSET {}sparse-array {n}00 text-{n}",
        "ARRING {}ring 100 {n}",
        "XADD {}producers IDMP producer-{n} message * field {n}",
        "XCFGSET {}producers IDMP-DURATION 3600",
        "XADD {}released {n}-1 field {n}",
        "XGROUP CREATE {}released group-{n} {n}-0",
        "XREADGROUP GROUP group-{n} consumer STREAMS {}released >",
        "XNACK {}released group-{n} FAIL IDS 1 {n}-1",
    ],
    queries: &[
        "ARNEXT {}dense-array",
        "ARLASTITEMS {}ring 5",
        "XADD {}producers IDMP producer-1002 message * field duplicate",
        "XPENDING {}released group-1001 - + 9",
    ],
};

const REDIS_8_12_TYPES: Fixture = Fixture {
    commands: &[
        "SADDEX {}expiring-set PXAT 41024448{n}0 MEMBERS 1 member-{n}",
        "SADD {}expiring-set persistent-{n}",
        "CONFIG SET bitmap-default-roaring yes",
        "SETBIT {}bitmap {n}00 1",
        "CONFIG SET bitmap-default-roaring no",
        "BLESS SET {}list NO-EVICT",
        "HIMPORT PREPARE user name age",
        "HIMPORT SET {}user:{n} user name-{n} {n}",
    ],
    queries: &[
        "BLESS GET {}list",
        "BLESS GET {}set",
        "SPEXPIRETIME {}expiring-set MEMBERS 2 member-1001 persistent-1001",
    ],
};

const VALKEY_9_2_TYPES: Fixture = Fixture {
    commands: &["PHSET {}paths /a/{n} FIELDS 2 x {n} y z", "PHSET {}paths /b FIELDS 1 f{n} v"],
    queries: &[],
};

struct Migration {
    env_var: &'static str,
    fixtures: &'static [Fixture],
    /// The key prefixes that have been written.
    prefixes: Vec<String>,
}

impl Migration {
    fn get_reference_launcher(&self, flags: &str) -> Launcher {
        Launcher::for_reference_server(self.env_var, &format!("{FLAGS} --repl-diskless-sync-delay 0 {flags}"))
    }

    /// Writes a small and a large value of each type.
    fn write_values(&mut self, server: &Server) {
        for size in [2, 520] {
            let (prefix, mut client) = (format!("{}:", self.prefixes.len()), server.connect());
            for number in 1001..=1000 + size {
                let templates = self.fixtures.iter().flat_map(|fixture| fixture.commands);
                let commands = templates.map(|it| it.replace("{}", &prefix).replace("{n}", &number.to_string()));
                client.run_commands(&Vec::from_iter(commands));
            }
            self.prefixes.push(prefix);
        }
    }

    fn read_state(&self, server: &Server) -> (Dataset, Value) {
        let templates = || self.fixtures.iter().flat_map(|fixture| fixture.queries);
        let queries = self.prefixes.iter().flat_map(|prefix| templates().map(|it| it.replace("{}", prefix)));
        (Dataset::from_server(server), server.connect().call_pipeline(&Vec::from_iter(queries)))
    }

    #[track_caller]
    fn assert_state(&self, server: &Server, expected: &(Dataset, Value), context: &str) {
        let (dataset, replies) = self.read_state(server);
        dataset.assert_equals(&expected.0, context);
        assert_eq!(replies, expected.1, "{context}");
    }

    /// Writes to `primary` before and after a full sync of `replica`, then promotes `replica`.
    fn migrate_by_replication(&mut self, primary: &Server, replica: &Server, context: &str) {
        replica.replicate_from(primary);
        replica.wait_for_sync_with(primary);
        self.write_values(primary);
        replica.wait_for_sync_with(primary);
        replica.connect().call_ok("REPLICAOF NO ONE");
        self.assert_state(replica, &self.read_state(primary), context);
    }
}

/// Stops `source`, and starts `destination` with its AOF directory.
fn start_from_aof(mut source: Server, destination: Launcher) -> Server {
    source.connect().send_commands(&["SHUTDOWN NOSAVE"]);
    assert!(source.wait_for_exit().success());
    fs::rename(source.get_path("appendonlydir"), destination.get_path("appendonlydir")).unwrap();
    destination.start()
}

fn assert_migrates_in_both_directions(env_var: &'static str, fixtures: &'static [Fixture]) {
    let mut migration = Migration { env_var, fixtures, prefixes: Vec::new() };
    let source = migration.get_reference_launcher("--appendonly yes --appendfsync no").start();
    migration.write_values(&source);
    let expected = migration.read_state(&source);

    let server = start_from_rdb(&source, Launcher::for_ternkv(""));
    migration.assert_state(&server, &expected, "the reference server's RDB file");
    let reloaded = start_from_rdb(&server, migration.get_reference_launcher(""));
    migration.assert_state(&reloaded, &expected, "ternkv's RDB file");
    assert_eq!(reloaded.connect().call("DEBUG DIGEST"), source.connect().call("DEBUG DIGEST"));

    let server = start_from_aof(source, Launcher::for_ternkv("--appendonly yes --appendfsync no"));
    migration.assert_state(&server, &expected, "the reference server's AOF");
    server.connect().run_commands(&["BGREWRITEAOF"]);
    server.connect().wait_for_stat("aof_rewrite_in_progress", 0);
    let source = start_from_aof(server, migration.get_reference_launcher("--appendonly yes --appendfsync no"));
    migration.assert_state(&source, &expected, "ternkv's AOF");

    let server = Server::start("");
    migration.migrate_by_replication(&source, &server, "a ternkv replica");
    migration.migrate_by_replication(&server, &source, "a replica of ternkv");
}

#[test]
fn redis_8_8_types_migrate() {
    assert_migrates_in_both_directions("REDIS_SERVER", &[COMMON_TYPES, REDIS_8_8_TYPES]);
}

#[test]
#[ignore = "requires Redis 8.12"]
fn redis_8_12_types_migrate() {
    assert_migrates_in_both_directions("REDIS_SERVER", &[COMMON_TYPES, REDIS_8_8_TYPES, REDIS_8_12_TYPES]);
}

#[test]
#[ignore = "requires Valkey 9.2"]
fn valkey_9_2_types_migrate() {
    assert_migrates_in_both_directions("VALKEY_SERVER", &[COMMON_TYPES, VALKEY_9_2_TYPES]);
}

#[test]
fn idle_times_and_lfu_counters_migrate() {
    for env_var in ["REDIS_SERVER", "VALKEY_SERVER"] {
        for (policy, option) in [("lru", "IDLETIME"), ("lfu", "FREQ")] {
            let flags = format!("--maxmemory-policy allkeys-{policy} --lfu-decay-time 0");
            let source = Launcher::for_reference_server(env_var, &flags).start();
            let mut client = source.connect();
            client.call_ok("SET key value");
            let payload = client.call("DUMP key");
            let arguments = [&b"RESTORE"[..], b"restored", b"0", payload.as_bytes(), option.as_bytes(), b"100"];
            assert_eq!(client.call_args(&arguments), "+OK");
            let server = start_from_rdb(&source, Launcher::for_ternkv(&flags));
            let reloaded = start_from_rdb(&server, Launcher::for_reference_server(env_var, &flags));
            for server in [&server, &reloaded] {
                let statistic = server.connect().call(&format!("OBJECT {option} restored")).as_integer();
                assert!((99..200).contains(&statistic), "{env_var}: {option} is {statistic}");
            }
        }
    }
}
