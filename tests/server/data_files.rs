//! How startup handles existing RDB and AOF files, and `ternkv check`.

mod reference_directories;

use std::fs;
use std::process::Command;

use crate::support::{Launcher, Server, encode_command, get_ternkv_binary};

const INCR_AOF_PATH: &str = "appendonlydir/appendonly.aof.1.incr.aof";
const MANIFEST_PATH: &str = "appendonlydir/appendonly.aof.manifest";

/// Returns a server that was killed after appending two writes to its AOF.
fn create_killed_server() -> Server {
    let mut server = Server::start("--appendonly yes");
    server.connect().call_pipeline(&["SET first 1", "SET second 2"]);
    server.kill();
    server
}

#[track_caller]
fn assert_startup_fails(server: &mut Server, flags: &str, reason: &str) {
    server.respawn(flags);
    assert!(!server.wait_for_exit().success());
    assert!(server.read_output().lines().last().unwrap().contains(reason), "the last log line lacks {reason:?}");
}

fn run_check(server: &Server, name: &str) -> Result<String, String> {
    let output = Command::new(get_ternkv_binary()).arg("check").arg(server.get_path(name)).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

fn modify_file(server: &Server, name: &str, modify_bytes: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = fs::read(server.get_path(name)).unwrap();
    modify_bytes(&mut bytes);
    fs::write(server.get_path(name), &bytes).unwrap();
    bytes
}

#[test]
fn incomplete_aof_tail_is_truncated_after_the_last_complete_transaction() {
    let mut server = create_killed_server();
    assert!(run_check(&server, MANIFEST_PATH).unwrap().contains("is valid"));
    modify_file(&server, INCR_AOF_PATH, |bytes| {
        bytes.extend([encode_command("MULTI"), encode_command("DEL first"), b"*1\r\n$4\r\nEX".into()].concat())
    });
    assert!(run_check(&server, MANIFEST_PATH).unwrap_err().contains("truncated after offset 86"));
    assert_startup_fails(&mut server, "--aof-load-truncated no", "offset 86");
    server.restart("--aof-load-truncated yes");
    server.wait_for_log("Truncating the AOF");
    server.connect().call_ok("SET third 3");
    server.restart("");
    assert_eq!(server.connect().call("DBSIZE"), ":3");
}

#[test]
fn corruption_before_the_tail_aborts_startup_and_keeps_the_file() {
    for (original, replacement, reason) in [("$5", "$9", "offset 23"), ("SET", "XYZ", "\"XYZ\" \"first\" at offset 23")]
    {
        let mut server = create_killed_server();
        let corrupted_bytes = modify_file(&server, INCR_AOF_PATH, |bytes| {
            *bytes = String::from_utf8_lossy(bytes).replacen(original, replacement, 1).into()
        });
        assert_startup_fails(&mut server, "", reason);
        assert_eq!(fs::read(server.get_path(INCR_AOF_PATH)).unwrap(), corrupted_bytes);
    }
    let mut server = Server::start("");
    server.connect().call_pipeline(&["SET key value", "SAVE"]);
    assert!(run_check(&server, "dump.rdb").unwrap().contains("1 keys"));
    modify_file(&server, "dump.rdb", |bytes| *bytes.iter_mut().nth_back(10).unwrap() ^= 1);
    assert!(run_check(&server, "dump.rdb").unwrap_err().contains("checksum"));
    assert_startup_fails(&mut server, "", "checksum");
}

#[test]
fn rdb_file_without_an_aof_becomes_the_aof_base() {
    let mut server = Server::start("");
    server.connect().call_pipeline(&["SET a 1", "SAVE"]);
    server.restart("--appendonly yes");
    server.connect().call_ok("SET b 2");
    server.restart("");
    assert_eq!(server.connect().call("MGET a b"), "['1', '2']");
    fs::remove_file(server.get_path("dump.rdb")).unwrap();
    server.restart("");
    assert_eq!(server.connect().call("MGET a b"), "['1', '2']");
}

#[test]
fn files_that_conflict_with_settings_abort_startup() {
    let mut server = create_killed_server();
    assert_startup_fails(&mut server, "--appendonly no", "--appendonly yes");

    let other_server = Server::start("");
    other_server.connect().call_pipeline(&["SET restored 1", "SAVE"]);
    fs::copy(other_server.get_path("dump.rdb"), server.get_path("dump.rdb")).unwrap();
    assert_startup_fails(&mut server, "--appendonly yes", "Move the other one out of `dir`");

    fs::remove_file(server.get_path(MANIFEST_PATH)).unwrap();
    assert_startup_fails(&mut server, "", "is missing");
}

#[test]
fn flush_after_disabling_the_aof_is_not_undone() {
    let mut server = Server::start("--appendonly yes --save '3600 1'");
    server.connect().run_commands(&["SET a 1", "CONFIG SET appendonly no"]);
    server.wait_for_log("AOF disabled");
    server.connect().call_ok("FLUSHALL");
    assert_startup_fails(&mut server, "", "Move the other one out of `dir`");
    server.restart("--appendonly no");
    assert_eq!(server.connect().call("DBSIZE"), ":0");
}

#[test]
fn manifest_with_carriage_returns_and_blank_lines_loads() {
    let mut server = create_killed_server();
    modify_file(&server, MANIFEST_PATH, |bytes| {
        *bytes = String::from_utf8_lossy(bytes).replace('\n', "\r\n\r\n").into()
    });
    server.restart("");
    assert_eq!(server.connect().call("DBSIZE"), ":2");
}

#[test]
fn file_locks_are_released_before_shutdown_closes_the_connection() {
    let server = Server::start("--appendonly yes --save '60 1'");
    let mut client = server.connect();
    client.send_commands(&["SHUTDOWN"]);
    client.read_until_closed();
    for name in ["dump.rdb.lock", "appendonlydir/appendonly.aof.lock"] {
        fs::File::open(server.get_path(name)).unwrap().try_lock().unwrap();
    }
}

#[test]
fn second_server_cannot_write_the_same_files() {
    for flags in ["--appendonly yes", "--save '60 1'"] {
        let first_server = Server::start(flags);
        let mut second_launcher =
            Launcher::for_ternkv(&format!("{flags} --dir {}", first_server.get_path("").display()));
        assert!(!second_launcher.run_to_exit().success());
        assert!(second_launcher.read_output().contains("the files are locked by another server"));
    }
}
