//! Runs random commands of every type, with values from bytes to megabytes, concurrently with snapshots, AOF rewrites,
//! full syncs, eviction and expiry. The primary, a ternkv replica, a Redis replica and the restarted primary must have
//! the same dataset, and memory usage and evictions must stay proportional to `maxmemory`.
//!
//! The seed determines the data commands and the admin commands, but not their interleaving with background work.

use fastrand::Rng;

use crate::families::{self, CommandFamily};
use crate::generator::CommandGenerator;
use crate::grammar::Command;
use crate::grammar::Expansion::{Function, Template};
use crate::runner::read_env_number;
use crate::support::procfs::get_peak_resident_bytes;
use crate::support::{Client, Dataset, Launcher, Server, Value, encode_args, wait_until};

const MAXMEMORY: u64 = 64 << 20;
/// The size of each filler key. Filler keys keep memory usage at `maxmemory`, and only eviction removes them.
const FILLER_BYTES: u64 = 1 << 20;
/// Both indexes are above those of the databases that the command families select, swap and flush.
const LARGE_VALUE_DB: usize = 17;
const FILLER_DB: usize = 18;
const STEPS_PER_ROUND: u64 = 100;

/// Each collection holds at most two large elements, so these keys use a small part of [`MAXMEMORY`].
const LARGE_VALUES: CommandFamily = CommandFamily {
    commands: &[
        "SET {string} {large} [PX {short-ttl}|KEEPTTL]",
        "SETRANGE {string} {0..999999} {large}|SETBIT {string} {0..9999999} (0|1)",
        "GET {string}|GETRANGE {string} {0..9999} {16000..99999}|BITCOUNT {string} 0 9999",
        "(COPY {string} {string} REPLACE|RENAME {string} {string})",
        "EVAL {push-script} 1 list {large}|(LPOP|RPOP) list|LSET list 0 {large}|LRANGE list 0 -1",
        "HSET hash f{0..1} {large}|HSETEX hash PX {short-ttl} FIELDS 1 f{0..1} {large}|HGETALL hash",
        "EVAL {set-script} 1 set {large}|SPOP set|SMEMBERS set",
        "EVAL {sorted-set-script} 1 zset {0..9} {large}|ZPOPMAX zset|ZRANGE zset 0 -1",
        "XADD stream MAXLEN 2 * field {large}|XRANGE stream - +",
        "XGROUP CREATE stream group 0 MKSTREAM|XREADGROUP GROUP group consumer STREAMS stream >",
        "PEXPIRE {large-key} {short-ttl}|PERSIST {large-key}|(DEL|UNLINK|DUMP) {large-key}",
        // The script does not declare its keys, so it writes to a value that a snapshot may share.
        "EVAL {undeclared-script} 0",
        "SET small:{0..999} {value} PX {short-ttl}|INCR small:{0..999}",
        "HSETEX fields:{0..9} PX {short-ttl} FIELDS 1 f{0..999} {word}|HINCRBY fields:{0..9} f{0..999} 1",
        "SORT sortable BY nosort GET fields:*->f{0..999} STORE sorted|SADD sortable {0..9}",
    ],
    rare_commands: &["FLUSHDB [ASYNC|SYNC]"],
    placeholders: &[
        ("large", Function(generate_large_value)),
        ("short-ttl", Template("{1..40}")),
        ("string", Template("string{0..1}")),
        ("large-key", Template("{string}|list|hash|set|zset|stream")),
        (
            "push-script",
            Function(|_| "redis.call('RPUSH', KEYS[1], ARGV[1]) redis.call('LTRIM', KEYS[1], -2, -1)".into()),
        ),
        ("set-script", Function(|_| "redis.call('SPOP', KEYS[1]) redis.call('SADD', KEYS[1], ARGV[1])".into())),
        (
            "sorted-set-script",
            Function(|_| {
                "redis.call('ZREMRANGEBYRANK', KEYS[1], 1, -1) redis.call('ZADD', KEYS[1], unpack(ARGV))".into()
            }),
        ),
        (
            "undeclared-script",
            Function(|_| "redis.call('APPEND', 'string0', 'x') redis.call('HSET', 'hash', 'n', 1)".into()),
        ),
    ],
    ..CommandFamily::EMPTY
};

/// Generates up to 4 MB, with every order of magnitude equally likely. Half of the values are compressible.
fn generate_large_value(rng: &mut Rng) -> Vec<u8> {
    let max_len = 1 << rng.u32(..=22);
    let mut value = vec![rng.u8(..); rng.usize(max_len / 2..=max_len)];
    if rng.bool() {
        rng.fill(&mut value);
    }
    value
}

/// A connection and its command generator.
struct Writer {
    client: Client,
    generator: CommandGenerator,
}

impl Writer {
    /// Sends one pipeline, and returns its command count.
    fn send_pipeline(&mut self) -> usize {
        // FLUSHALL would remove the filler keys.
        let is_excluded = |command: &Command| command[0].eq_ignore_ascii_case(b"FLUSHALL");
        let commands =
            Vec::from_iter(self.generator.generate_pipeline().into_iter().filter(|command| !is_excluded(command)));
        self.client.send_raw(Vec::from_iter(commands.iter().map(|command| encode_args(command))).concat());
        commands.len()
    }
}

struct StressTest {
    primary: Server,
    /// A ternkv replica and a Redis replica.
    replicas: [Server; 2],
    writers: [Writer; 2],
    /// Writes the filler keys and sends the admin commands.
    admin_client: Client,
    rng: Rng,
    filler_count: u64,
    /// The number of keys evicted in steps that ended during an RDB save or an AOF rewrite.
    evictions_during_snapshots: u64,
}

impl StressTest {
    fn start(primary_flags: &str, seed: u64) -> Self {
        let mut data_families = families::get_all_except(&["access", "connection", "lua_libraries"]);
        data_families.retain(|family| family.reference.is_implemented_by("REDIS_SERVER"));
        let family_flags = Vec::from_iter(data_families.iter().map(|family| family.flags)).join(" ");
        let flags = format!(
            "{family_flags} --databases {} --enable-debug-command yes --repl-diskless-sync-delay 0 --appendfsync no",
            FILLER_DB + 1
        );
        let primary = Server::start(&format!("{flags} --appendonly yes {primary_flags}"));
        let replicas = [
            Server::start(&format!("{flags} --appendonly yes")),
            Launcher::for_reference_server("REDIS_SERVER", &flags).start(),
        ];
        replicas.iter().for_each(|replica| replica.replicate_from(&primary));
        let mut writers = [&data_families[..], &[&LARGE_VALUES]]
            .map(|families| Writer { client: primary.connect(), generator: CommandGenerator::new(families, seed) });
        writers[1].client.call_ok(&format!("SELECT {LARGE_VALUE_DB}"));
        let mut admin_client = primary.connect();
        // The delay makes each snapshot span several steps.
        admin_client.run_commands(&[&format!("SELECT {FILLER_DB}"), "CONFIG SET rdb-key-save-delay 500"]);
        let rng = Rng::with_seed(seed);
        let mut stress_test =
            Self { primary, replicas, writers, admin_client, rng, filler_count: 0, evictions_during_snapshots: 0 };
        (0..MAXMEMORY / FILLER_BYTES).for_each(|_| stress_test.add_filler());
        stress_test
    }

    fn add_filler(&mut self) {
        self.filler_count += 1;
        self.admin_client.run_commands(&[format!("SETRANGE filler:{} {} x", self.filler_count, FILLER_BYTES - 1)]);
    }

    /// Runs one pipeline of each writer, and may concurrently start an RDB save, an AOF rewrite or a resync.
    fn run_step(&mut self) {
        let initial_evicted_count = self.admin_client.get_stat("evicted_keys");
        let command_counts = self.writers.each_mut().map(Writer::send_pipeline);
        self.add_filler();
        match self.rng.u8(..40) {
            // Each command is rejected if it is already in progress.
            0..3 => drop(self.admin_client.call("BGSAVE")),
            3..5 => drop(self.admin_client.call("BGREWRITEAOF")),
            5 => drop(self.admin_client.call("CLIENT KILL TYPE replica")),
            6..8 => {
                let replicaof_command = format!("REPLICAOF 127.0.0.1 {}", self.primary.port());
                // Redis rejects these while it loads the previous full sync.
                self.replicas[self.rng.usize(..2)].connect().call_pipeline(&[
                    "REPLICAOF NO ONE",
                    "SET diverged 1",
                    &replicaof_command,
                ]);
            }
            _ => {}
        }
        for (writer, command_count) in self.writers.iter_mut().zip(command_counts) {
            for reply in writer.client.read_replies(command_count).as_items() {
                assert!(!matches!(reply, Value::Error(text) if text.starts_with(b"OOM")), "{reply}");
            }
        }
        if self.admin_client.get_stat("rdb_bgsave_in_progress") + self.admin_client.get_stat("aof_rewrite_in_progress")
            > 0
        {
            self.evictions_during_snapshots += self.admin_client.get_stat("evicted_keys") - initial_evicted_count;
        }
        let filler_bytes = self.admin_client.call("DBSIZE").as_integer() as u64 * FILLER_BYTES;
        assert!(filler_bytes >= MAXMEMORY / 2, "eviction has left only {} MB of filler", filler_bytes >> 20);
        assert!(filler_bytes <= MAXMEMORY * 5 / 4, "eviction has left {} MB of filler", filler_bytes >> 20);
    }

    fn run_round(&mut self, context: &str) {
        self.admin_client.call_ok(&format!("CONFIG SET maxmemory {MAXMEMORY}"));
        (0..STEPS_PER_ROUND).for_each(|_| self.run_step());
        // The data must not change while it is compared.
        self.writers[0].client.call("DISCARD");
        self.admin_client.call_ok("CONFIG SET maxmemory 0");
        wait_until("the keys and fields with a short TTL have expired", || {
            let info = self.admin_client.call("INFO keyspace").to_text();
            let line = info.lines().find(|line| line.starts_with(&format!("db{LARGE_VALUE_DB}:")));
            line.is_none_or(|line| line.contains(",expires=0,") && line.contains(",subexpiry=0"))
        });
        let expected = Dataset::from_server(&self.primary);
        for (replica, name) in self.replicas.iter().zip(["ternkv", "Redis"]) {
            replica.wait_for_sync_with(&self.primary);
            Dataset::from_server(replica).assert_equals(&expected, &format!("the {name} replica, {context}"));
        }
        assert_eq!(get_digest(&self.replicas[0]), get_digest(&self.primary), "{context}");
    }
}

fn get_digest(server: &Server) -> String {
    server.connect().call("DEBUG DIGEST").to_string()
}

fn run_stress_test(primary_flags: &str) {
    let seed = read_env_number("DIFFERENTIAL_SEED", 1);
    let mut stress_test = StressTest::start(primary_flags, seed);
    // A step has about 40 commands, and is slower than a step of the other tests.
    for round in 0..read_env_number("DIFFERENTIAL_COMMANDS", 20_000).div_ceil(80 * STEPS_PER_ROUND) {
        stress_test.run_round(&format!("round {round} of DIFFERENTIAL_SEED={seed}"));
    }
    assert!(stress_test.evictions_during_snapshots > 0, "no eviction overlapped a snapshot");
    for (field, min_count) in [("sync_full", 3), ("aof_rewrites", 1), ("expired_keys", 1), ("expired_subkeys", 1)] {
        assert!(stress_test.admin_client.get_stat(field) >= min_count, "{field} is below {min_count}");
    }
    // A snapshot may hold a second copy of the dataset. The remainder is for client, replica and AOF buffers.
    let peak_bytes = get_peak_resident_bytes(stress_test.primary.pid());
    assert!(peak_bytes < 4 * MAXMEMORY, "the primary's resident memory reached {} MB", peak_bytes >> 20);

    let (expected, digest) = (Dataset::from_server(&stress_test.primary), get_digest(&stress_test.primary));
    stress_test.admin_client.wait_for_stat("rdb_bgsave_in_progress", 0);
    stress_test.admin_client.call_ok("SAVE");
    let rdb_launcher = Launcher::for_ternkv(&format!("--databases {} --enable-debug-command yes", FILLER_DB + 1));
    std::fs::copy(stress_test.primary.get_path("dump.rdb"), rdb_launcher.get_path("dump.rdb"))
        .expect("cannot copy the RDB file");
    stress_test.primary.restart("");
    for (server, source) in [(&stress_test.primary, "the AOF"), (&rdb_launcher.start(), "the RDB file")] {
        Dataset::from_server(server).assert_equals(&expected, source);
        assert_eq!(get_digest(server), digest, "{source}");
    }
}

#[test]
fn datasets_match_with_one_thread() {
    run_stress_test("--io-threads 1 --maxmemory-policy allkeys-random");
}

#[test]
fn datasets_match_with_io_threads() {
    run_stress_test("--io-threads 3 --maxmemory-policy allkeys-lru");
}
