//! Connection limits: client count, idle timeout and input size.

use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::{Launcher, encode_args, for_each_thread_mode, wait_until};

const MAXCLIENTS_ERROR: &str = "[-ERR max number of clients reached]";

#[test]
fn clients_beyond_maxclients_are_rejected_until_the_count_is_below_the_limit() {
    for_each_thread_mode("--maxclients 3", |server| {
        let mut clients = server.connect_clients(3);
        assert_eq!(server.connect().read_until_closed(), MAXCLIENTS_ERROR);
        assert_eq!(clients[0].get_stat("rejected_connections"), 1);

        clients.pop();
        clients[0].wait_for_stat("connected_clients", 2);
        clients.extend(server.connect_clients(1));
        assert_eq!(server.connect().read_until_closed(), MAXCLIENTS_ERROR);

        clients[0].call_ok("CONFIG SET maxclients 4");
        clients.extend(server.connect_clients(1));
    });
}

#[test]
fn descriptor_limit_is_raised_to_fit_maxclients() {
    let server = Launcher::for_ternkv("--maxclients 100").with_shell_setup("ulimit -Sn 64").start();
    assert_eq!(server.connect_clients(100)[0].get_stat("connected_clients"), 100);
}

#[test]
fn maxclients_is_lowered_to_fit_a_hard_limit() {
    let server = Launcher::for_ternkv("--io-threads 2").with_shell_setup("ulimit -n 200").start();
    let mut clients = server.connect_clients(1);
    let max_clients: usize = clients[0].get_config("maxclients").parse().unwrap();
    assert!((2..200).contains(&max_clients), "maxclients is {max_clients}");
    clients.extend(server.connect_clients(max_clients - 1));
    assert_eq!(server.connect().read_until_closed(), MAXCLIENTS_ERROR);
}

#[test]
#[cfg(target_os = "linux")]
fn descriptor_exhaustion_causes_no_busy_loop_and_recovers() {
    use crate::support::procfs::{assert_idle, count_open_descriptors, set_descriptor_limit};

    crate::support::for_each_backend("", |server| {
        let mut connected_client = server.connect_clients(1).remove(0);
        let previous_limit = set_descriptor_limit(server.pid(), count_open_descriptors(server.pid()) + 4);
        let pending_clients = Vec::from_iter((0..30).map(|_| server.connect()));
        assert_eq!(connected_client.call("PING"), "+PONG");
        assert_idle(server.pid());
        assert_eq!(connected_client.call("PING"), "+PONG");

        set_descriptor_limit(server.pid(), previous_limit);
        assert_eq!(server.connect().call("PING"), "+PONG");
        drop(pending_clients);
        connected_client.wait_for_stat("connected_clients", 1);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn closed_connections_leak_no_descriptors() {
    use crate::support::procfs::count_open_descriptors;

    crate::support::for_each_backend("", |server| {
        let initial_descriptor_count = count_open_descriptors(server.pid());
        for (number, mut client) in server.connect_clients(40).into_iter().enumerate() {
            client.send_raw(["", "QUIT\r\n", "*x\r\n", "*2\r\n$3\r\nGE"][number / 10]);
            if number % 2 == 0 {
                client.reset_connection();
            }
        }
        wait_until("the descriptors are closed", || count_open_descriptors(server.pid()) <= initial_descriptor_count);
    });
}

#[test]
fn timeout_closes_idle_clients_and_no_others() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    for_each_thread_mode("--timeout 1", |server| {
        let (mut active_client, started_at) = (server.connect(), Instant::now());
        let mut idle_client = server.connect();
        std::thread::scope(|scope| {
            let reader_thread = scope.spawn(|| (idle_client.read_until_closed(), started_at.elapsed()));
            let mut last_ping_at = started_at;
            while !reader_thread.is_finished() {
                let now = Instant::now();
                if active_client.socket().write_all(b"PING\r\n").and_then(|()| active_client.try_read()).is_err() {
                    // On an overloaded machine, this thread can itself be delayed for `TIMEOUT`.
                    assert!(last_ping_at.elapsed() >= TIMEOUT, "an active client was closed");
                    break;
                }
                last_ping_at = now;
                sleep(Duration::from_millis(20));
            }
            let (replies, lifetime) = reader_thread.join().unwrap();
            assert_eq!(replies, "[]");
            assert!(lifetime >= TIMEOUT, "closed after {lifetime:?}");
        });
    });
}

#[test]
fn new_timeout_applies_to_existing_connections() {
    for_each_thread_mode("", |server| {
        let mut idle_client = server.connect_clients(1).remove(0);
        server.connect().call_ok("CONFIG SET timeout 1");
        assert_eq!(idle_client.read_until_closed(), "[]");
    });
}

#[test]
fn proto_max_bulk_len_is_exact_and_can_be_changed() {
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        client.call_ok("CONFIG SET proto-max-bulk-len 1mb");
        assert_eq!(client.call_args(&["SET", "k", &"x".repeat(1 << 20)]), "+OK");
        client.send_raw("*2\r\n$4\r\nECHO\r\n$1048577\r\n");
        assert_eq!(client.read_until_closed(), "[-ERR Protocol error: invalid bulk length]");
    });
}

#[test]
fn client_over_the_query_buffer_limit_is_disconnected() {
    let request = encode_args(&["SET", "k", &"x".repeat(8 << 20)]);
    for_each_thread_mode("--client-query-buffer-limit 1mb", |server| {
        let mut client = server.connect();
        // The server may close the connection before the whole request is written.
        let _ = client.socket().write_all(&request);
        assert_eq!(client.read_until_closed(), "[]");
        assert_eq!(server.connect().call("EXISTS k"), ":0");
    });
}
