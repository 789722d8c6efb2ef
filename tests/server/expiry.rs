//! Keys expire in real time, whether or not a client accesses them.

use std::time::{Duration, Instant};

use crate::support::{for_each_thread_mode, wait_until};

#[test]
fn active_expiry_deletes_unread_keys_in_every_database() {
    let populate_commands =
        Vec::from_iter((0..3_000).map(|number| format!("SET key:{number} v PX {}", 1 + number % 100)));
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        for database in [0, 7, 15] {
            client.call_ok(&format!("SELECT {database}"));
            client.call_pipeline(&populate_commands);
            assert_eq!(client.call_pipeline(&["SET forever v", "SET later v EX 100000"]), "[+OK, +OK]");
        }
        client.wait_for_stat("expired_keys", 9_000);
        for database in [0, 7, 15] {
            assert!(client.get_info_field(&format!("db{database}")).starts_with("keys=2,expires=1,"));
        }
    });
}

#[test]
fn key_never_expires_early() {
    for_each_thread_mode("", |server| {
        let (mut client, started_at) = (server.connect(), Instant::now());
        client.call_ok("SET k v PX 200");
        wait_until("the key expires", || client.call("GET k") == "nil");
        // Expiry times have millisecond resolution.
        assert!(started_at.elapsed() >= Duration::from_millis(199));
    });
}

#[test]
fn expired_key_is_hidden_before_it_is_deleted() {
    for_each_thread_mode("--enable-debug-command yes", |server| {
        let mut client = server.connect();
        client.call_ok("DEBUG SET-ACTIVE-EXPIRE 0");
        client.call_ok("SET k v PX 1");
        std::thread::sleep(Duration::from_millis(10));
        assert_eq!(client.call_pipeline(&["DBSIZE", "KEYS *", "GET k", "DBSIZE"]), "[:1, [], nil, :0]");
    });
}

#[test]
fn keys_in_a_hundred_thousand_databases_expire_while_a_client_polls_info() {
    const DATABASE_COUNT: u64 = 100_000;
    for_each_thread_mode(&format!("--databases {DATABASE_COUNT} --enable-debug-command yes"), |server| {
        let mut client = server.connect();
        client.call_ok("DEBUG SET-ACTIVE-EXPIRE 0");
        let populate_commands = (0..DATABASE_COUNT).flat_map(|db| [format!("SELECT {db}"), "SET k v PX 1".to_owned()]);
        client.run_commands(&Vec::from_iter(populate_commands));
        client.call_ok("DEBUG SET-ACTIVE-EXPIRE 1");
        client.wait_for_stat("expired_keys", DATABASE_COUNT);
    });
}
