//! RDB snapshots are point-in-time consistent, and are taken as configured.

use std::fs;
use std::io::Write;

use crate::support::{Client, Server, encode_command, for_each_thread_mode, wait_for_value, wait_until};

const ACCOUNT_COUNT: usize = 20_000;

fn get_total_balance(client: &mut Client) -> i64 {
    let keys = (0..ACCOUNT_COUNT).map(|number| format!("account:{number}"));
    let values = client.call_args(&Vec::from_iter(["MGET".to_owned()].into_iter().chain(keys)));
    values.as_items().iter().map(|value| value.to_text().parse::<i64>().unwrap()).sum()
}

#[test]
fn snapshot_during_concurrent_transfers_preserves_the_total_balance() {
    for_each_thread_mode("", |server| {
        let (mut client, mut rng) = (server.connect(), fastrand::Rng::with_seed(1));
        // The padding keys make the snapshot scan wait for the disk, so that transfers modify keys both before and
        // after the cursor.
        client.call_pipeline(&Vec::from_iter((0..ACCOUNT_COUNT).map(|number| format!("SET account:{number} 100"))));
        client.call_pipeline(&Vec::from_iter((0..1000).map(|number| format!("SETRANGE padding:{number} 10000 x"))));
        let mut transfer_amount = |client: &mut Client| {
            let (source_account, target_account, amount) =
                (rng.usize(..ACCOUNT_COUNT), rng.usize(..ACCOUNT_COUNT), rng.u8(1..));
            let (debit, credit) = (
                format!("DECRBY account:{source_account} {amount}"),
                format!("INCRBY account:{target_account} {amount}"),
            );
            client.call_pipeline(&[
                "MULTI",
                &debit,
                &credit,
                &format!("SET new:{source_account}:{target_account} 1"),
                "EXEC",
            ]);
        };
        client.call_ok("CONFIG SET rdb-key-save-delay 1");
        assert_eq!(client.call("BGSAVE"), "+Background saving started");
        assert_eq!(client.call("BGSAVE"), "-ERR Background save already in progress");
        while client.get_stat("rdb_bgsave_in_progress") == 1 {
            (0..20).for_each(|_| transfer_amount(&mut client));
        }
        server.restart("");
        let mut client = server.connect();
        assert_eq!(get_total_balance(&mut client), 100 * ACCOUNT_COUNT as i64);
        assert_eq!(client.call("DBSIZE").as_integer(), ACCOUNT_COUNT as i64 + 1000);
    });
}

#[test]
fn save_points_and_shutdown_write_the_rdb_file() {
    let mut server = Server::start("--save '1 2'");
    let mut client = server.connect();
    client.call_ok("MSET a 1 b 2");
    wait_until("the save point is reached", || client.get_stat("rdb_changes_since_last_save") == 0);
    assert_eq!(client.call("LASTSAVE").as_integer() as u64, client.get_stat("rdb_last_save_time"));
    for (shutdown_command, expected_key_count) in [("SHUTDOWN NOSAVE", ":2"), ("SHUTDOWN", ":3")] {
        server.connect().send_commands(&["SET c 3", shutdown_command]);
        assert!(server.wait_for_exit().success());
        server.restart("--save '3600 1'");
        assert_eq!(server.connect().call("DBSIZE"), expected_key_count);
    }
    server.connect().call_ok("SET d 4");
    server.send_signal(libc::SIGTERM);
    assert!(server.wait_for_exit().success());
    server.restart("");
    assert_eq!(server.connect().call_pipeline(&["DBSIZE", "FLUSHALL"]), "[:4, +OK]");
    server.restart("");
    assert_eq!(server.connect().call("DBSIZE"), ":0");
}

#[test]
fn failed_save_blocks_writes_and_shutdown_until_a_save_succeeds() {
    let server = Server::start("--save '3600 1'");
    let mut client = server.connect();
    fs::create_dir(server.get_path("dump.rdb")).unwrap();
    client.call_ok("SET a 1");
    client.call("SAVE").assert_starts_with("-ERR");
    client.call("SET a 2").assert_starts_with("-MISCONF");
    assert_eq!(client.call("SHUTDOWN"), "-ERR Errors trying to SHUTDOWN. Check logs.");
    assert_eq!(client.call("GET a"), "'1'");
    fs::remove_dir(server.get_path("dump.rdb")).unwrap();
    wait_until("writes are accepted again", || client.call("SET a 2") == "+OK");
}

#[test]
fn loading_server_replies_loading_and_never_saves_a_partial_dataset() {
    let mut server = Server::start("--save '3600 1'");
    server.connect().call_pipeline(&["MSET a 1 b 2 c 3", "SAVE"]);
    server.respawn("--key-load-delay 100000000");
    let mut client = wait_for_value("the server listens", || Client::connect(server.address()).ok());
    client.call("GET a").assert_starts_with("-LOADING");
    assert_eq!(client.get_stat("loading"), 1);
    assert_eq!(client.get_stat("loading_total_bytes"), fs::metadata(server.get_path("dump.rdb")).unwrap().len());
    client.socket().write_all(&encode_command("SHUTDOWN")).unwrap();
    assert!(server.wait_for_exit().success());
    server.restart("--key-load-delay 0");
    assert_eq!(server.connect().call("DBSIZE"), ":3");
}

#[test]
fn debug_reload_can_merge_with_the_existing_dataset() {
    let server = Server::start("--enable-debug-command yes");
    let mut client = server.connect();
    client.run_commands(&["SET a 1", "SAVE", "MSET a 2 b 2"]);
    client.call("DEBUG RELOAD NOSAVE NOFLUSH").assert_starts_with("-ERR Error trying to load the RDB");
    assert_eq!(client.call_pipeline(&["DEBUG RELOAD NOSAVE NOFLUSH MERGE", "MGET a b"]), "[+OK, ['1', '2']]");
    assert_eq!(client.call_pipeline(&["DEBUG RELOAD NOSAVE", "MGET a b"]), "[+OK, ['1', nil]]");
}

#[test]
fn save_at_shutdown_is_logged_with_its_duration() {
    for_each_thread_mode("--save '3600 1' --rdb-key-save-delay 100000", |server| {
        server.connect().send_commands(&["SET key 1", "SHUTDOWN"]);
        assert!(server.wait_for_exit().success());
        let output = server.read_output();
        let (_, rest) = output.split_once("DB saved on disk in ").unwrap();
        assert!(rest.split_once(" ms").unwrap().0.parse::<u64>().unwrap() >= 100);
    });
}

#[test]
fn bgsave_cancel_stops_a_scheduled_or_running_save() {
    const NO_SAVE_ERROR: &str = "-ERR Background saving is currently not in progress or scheduled";
    let server = Server::start("--appendonly no --rdb-key-save-delay 10000 --enable-debug-command yes");
    let mut client = server.connect();
    client.call_ok("DEBUG POPULATE 10000");
    let replies = client.call_pipeline(&["MULTI", "BGSAVE", "BGSAVE CANCEL", "BGSAVE CANCEL", "EXEC"]);
    let expected = format!("[+Background saving scheduled, +Scheduled background saving cancelled, {NO_SAVE_ERROR}]");
    assert_eq!(replies.as_items()[4], &*expected);
    let replies = client.call_pipeline(&["BGSAVE", "BGSAVE CANCEL"]);
    assert_eq!(replies, "[+Background saving started, +Background saving cancelled]");
    client.wait_for_stat("rdb_bgsave_in_progress", 0);
    assert_eq!(client.get_info_field("rdb_last_bgsave_status"), "ok");
    assert!(!server.get_path("dump.rdb").exists());
}
