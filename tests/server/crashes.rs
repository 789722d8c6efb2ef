//! AOF durability guarantees for a real process that is killed, or whose disk is full.

use std::io::Write;
use std::sync::atomic::{AtomicI64, Ordering};
use std::thread;

use crate::support::{Client, Launcher, Server, Value, encode_command, for_each_thread_mode, wait_until};

const WRITER_COUNT: usize = 3;

/// Increments a counter and appends to a list in each transaction, and stores each acknowledged count in
/// `acknowledged_count`, until the connection fails.
fn run_writer(client: &mut Client, writer_index: usize, acknowledged_count: &AtomicI64) -> std::io::Result<()> {
    let requests = ["MULTI", &format!("INCR count:{writer_index}"), &format!("RPUSH list:{writer_index} x"), "EXEC"]
        .map(encode_command);
    loop {
        client.socket().write_all(&requests.concat().repeat(4))?;
        for _ in 0..16 {
            if let Value::Array(results) = client.try_read()? {
                acknowledged_count.store(results[0].as_integer(), Ordering::Relaxed);
            }
        }
    }
}

/// The environment variable `CRASH_RUNS` sets the number of kills.
#[test]
fn kill_under_load_loses_no_acknowledged_write() {
    let mut server = Server::start("--appendonly yes --auto-aof-rewrite-min-size 20kb");
    for seed in 0..std::env::var("CRASH_RUNS").map_or(18, |runs| runs.parse().unwrap()) {
        let (mut rng, acknowledged_counts) =
            (fastrand::Rng::with_seed(seed), [const { AtomicI64::new(0) }; WRITER_COUNT]);
        thread::scope(|scope| {
            for (writer_index, acknowledged_count) in acknowledged_counts.iter().enumerate() {
                let mut client = server.connect();
                scope.spawn(move || run_writer(&mut client, writer_index, acknowledged_count));
            }
            wait_until("every writer has an acknowledged write", || {
                acknowledged_counts.iter().all(|count| count.load(Ordering::Relaxed) > 0)
            });
            let mut client = server.connect();
            (0..rng.u8(..20)).for_each(|_| drop(client.call(["BGREWRITEAOF", "BGSAVE", "DBSIZE"][rng.usize(..3)])));
            server.kill();
        });
        let policy = ["always", "everysec", "no"][rng.usize(..3)];
        server.restart(&format!("--appendfsync {policy} --io-threads {}", rng.u8(1..3)));
        let mut client = server.connect();
        for (writer_index, acknowledged_count) in acknowledged_counts.map(AtomicI64::into_inner).into_iter().enumerate()
        {
            let count = client.call(&format!("INCRBY count:{writer_index} 0")).as_integer();
            assert!(
                count >= acknowledged_count,
                "seed {seed}: only {count} of {acknowledged_count} acknowledged writes were recovered"
            );
            assert_eq!(client.call(&format!("LLEN list:{writer_index}")).as_integer(), count, "seed {seed}");
        }
    }
}

#[test]
fn expiry_times_are_absolute_and_nothing_expires_during_replay() {
    for_each_thread_mode("--appendonly yes", |server| {
        server.connect().call_pipeline(&["MULTI", "SET a 5 PX 100", "INCR a", "SET b v PX 100", "PERSIST b", "EXEC"]);
        server.kill();
        thread::sleep(std::time::Duration::from_millis(101));
        server.restart("");
        assert_eq!(server.connect().call("MGET a b"), "[nil, 'v']");
    });
}

#[test]
fn script_effects_functions_and_pending_deleted_entries_survive_restart() {
    let mut server = Server::start("--appendonly yes --enable-debug-command yes");
    let mut client = server.connect();
    client.call("FUNCTION LOAD \"#!lua name=l\nredis.register_function('f', function() return 7 end)\"");
    client.call("EVAL \"redis.call('SET', 't', redis.call('TIME')[2]) redis.call('SADD', 's', 1, 2, 3)\" 0");
    client.call_pipeline(&[
        "SPOP s",
        "XADD x 1 a b",
        "XGROUP CREATE x g 0",
        "XREADGROUP GROUP g c STREAMS x >",
        "XDEL x 1",
    ]);
    let queries = ["DEBUG DIGEST", "FCALL f 0", "XPENDING x g"];
    let expected = client.call_pipeline(&queries);
    for _ in 0..2 {
        server.restart("");
        let mut client = server.connect();
        assert_eq!(client.call_pipeline(&queries), expected);
        client.call("BGREWRITEAOF");
        client.wait_for_stat("aof_rewrite_in_progress", 0);
        client.call_ok("DEBUG LOADAOF");
        assert_eq!(client.call_pipeline(&queries), expected);
    }
}

#[test]
fn aof_can_be_enabled_and_disabled_at_runtime() {
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        client.call("WAITAOF 1 0 0").assert_starts_with("-ERR WAITAOF cannot be used");
        client.call_pipeline(&["SET a 1", "CONFIG SET appendonly yes", "SET b 2"]);
        assert_eq!(client.call("WAITAOF 1 0 0"), "[:1, :0]");
        server.restart("--appendonly yes");
        let mut client = server.connect();
        assert_eq!(client.call("MGET a b"), "['1', '2']");
        client.call_ok("CONFIG SET appendonly no");
        client.call_ok("SET c 3");
        client.call_ok("SAVE");
        server.restart("--appendonly no");
        assert_eq!(server.connect().call("DBSIZE"), ":3");
    });
}

#[cfg(target_os = "linux")]
#[test]
fn full_disk_rejects_writes_serves_reads_and_recovers() {
    let mut server =
        Launcher::for_ternkv("--appendonly yes").with_shell_setup("trap '' XFSZ && ulimit -S -f 64").start();
    let (mut writer, mut other_client) = (server.connect(), server.connect());
    writer.call_ok("SET early 1");
    writer.call_args(&["SET", "large", &"x".repeat(100_000)]).assert_starts_with("-MISCONF");
    assert_eq!(writer.read_until_closed(), "[]");
    other_client.call("SET late 1").assert_starts_with("-MISCONF");
    assert_eq!(
        [other_client.call("GET early").to_text(), other_client.get_info_field("aof_last_write_status")],
        ["1", "err"]
    );

    let unlimited = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `unlimited` is a valid `rlimit`, and the old limit may be null.
    assert_eq!(unsafe { libc::prlimit(server.pid() as _, libc::RLIMIT_FSIZE, &unlimited, std::ptr::null_mut()) }, 0);
    wait_until("writes are accepted again", || other_client.call("SET late 1") == "+OK");
    server.restart("");
    assert_eq!(server.connect().call("MGET early late"), "['1', '1']");
}
