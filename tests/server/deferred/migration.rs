//! MIGRATE to a mock target that replies only when the test tells it to.

use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};

use crate::support::{Client, Server, TEST_TIMEOUT, Value, for_each_thread_mode, wait_for_value};

/// A MIGRATE command whose target has received RESTORE and has not replied.
struct PendingMigration {
    client: Client,
    target_connection: BufReader<TcpStream>,
}

impl PendingMigration {
    /// Makes a new client of `source` migrate `key` to database `db` of `target`, which must get a new connection.
    fn start(source: &Server, target: &TcpListener, key: &str, db: usize) -> Self {
        let mut client = source.connect();
        client.send_commands(&[format!("MIGRATE 127.0.0.1 {} {key} {db} 600000", target.local_addr().unwrap().port())]);
        let (socket, _) = wait_for_value("the source connects", || target.accept().ok());
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let mut migration = Self { client, target_connection: BufReader::new(socket) };
        migration.receive_restore(db).assert_starts_with(&format!("['RESTORE', '{key}'"));
        migration
    }

    /// Accepts the selection of database `db`, and returns the next command.
    fn receive_restore(&mut self, db: usize) -> Value {
        assert_eq!(Value::read(&mut self.target_connection).unwrap(), format!("['SELECT', '{db}']"));
        self.send_target_reply("+OK");
        Value::read(&mut self.target_connection).unwrap()
    }

    fn send_target_reply(&mut self, line: &str) {
        self.target_connection.get_mut().write_all(format!("{line}\r\n").as_bytes()).unwrap();
    }
}

fn bind_target() -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

#[test]
fn only_writers_of_the_key_wait_for_the_target() {
    for_each_thread_mode("", |source| {
        let (mut admin, mut writer) = (source.connect(), source.connect());
        for (target_reply, expected_reply, expected_len) in [("+OK", "+OK", ":1"), ("-BUSYKEY", "-ERR Target", ":4")] {
            admin.call_ok("SET k old");
            let mut migration = PendingMigration::start(source, &bind_target(), "k", 0);
            writer.send_commands(&["APPEND k x"]);
            admin.wait_for_stat("deferred_clients_waiting_for_key", 1);
            assert_eq!(admin.call_pipeline(&["GET k", "SET other 1"]), "['old', +OK]");
            migration.send_target_reply(target_reply);
            migration.client.read().assert_starts_with(expected_reply);
            assert_eq!(writer.read(), expected_len);
        }
    });
}

#[test]
fn concurrent_migrations_use_separate_connections_and_survive_a_kill() {
    for_each_thread_mode("", |source| {
        let (mut admin, target) = (source.connect(), bind_target());
        admin.call_ok("MSET a 1 b 2");
        let [mut first_migration, mut second_migration] =
            [("a", 1), ("b", 2)].map(|(key, db)| PendingMigration::start(source, &target, key, db));
        second_migration.send_target_reply("+OK");
        assert_eq!(second_migration.client.read(), "+OK");
        assert_eq!(admin.call("MGET a b"), "['1', nil]");

        assert_eq!(admin.call("CLIENT KILL TYPE normal"), ":2");
        first_migration.send_target_reply("+OK");
        admin.wait_for_stat("deferred_jobs", 0);
        assert_eq!(admin.call("EXISTS a"), ":0");
        admin.wait_for_stat("connected_clients", 1);
        assert_eq!(admin.get_stat("migrate_cached_sockets"), 2);
    });
}

#[test]
fn key_that_changes_during_the_transfer_is_sent_again() {
    let source = Server::start("");
    let mut admin = source.connect();
    admin.call_ok("SET k old");
    let mut migration = PendingMigration::start(&source, &bind_target(), "k", 0);
    admin.call_ok("EVAL \"return redis.call('SET', 'k', 'new')\" 0");
    migration.send_target_reply("+OK");
    let restore_command = migration.receive_restore(0);
    assert_eq!(restore_command.as_items()[3..], [admin.call("DUMP k"), Value::Bulk("REPLACE".into())]);
    migration.send_target_reply("+OK");
    assert_eq!(migration.client.read(), "+OK");
    assert_eq!(admin.call("EXISTS k"), ":0");
}
