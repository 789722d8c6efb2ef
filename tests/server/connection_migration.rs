//! Connections that move between threads while they are in use.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::support::procfs::get_thread_cpus;
use crate::support::{Client, Launcher, Server, wait_until};

/// Sets `io-threads`, and waits until exactly the IO threads of that count run and serve `client`.
fn set_thread_count(server: &Server, client: &mut Client, thread_count: usize) {
    client.call_ok(&format!("CONFIG SET io-threads {thread_count}"));
    wait_until(&format!("io-threads {thread_count} is in effect"), || {
        get_thread_cpus(server.pid(), "io_").len() == thread_count - 1
            && (client.get_client_info_field("io-thread") == "0") == (thread_count == 1)
    });
}

#[test]
fn config_set_io_threads_under_load_loses_and_reorders_nothing() {
    let (server, is_done) = (Server::start("--io-threads 1 --appendonly yes"), AtomicBool::new(false));
    let [mut admin, mut blocked_client, mut subscriber] = [(); 3].map(|()| server.connect());
    // More than migrate concurrently.
    let mut idle_clients = server.connect_clients(300);
    blocked_client.send_commands(&["BLPOP queue 0", "PING"]);
    subscriber.call("SUBSCRIBE channel");
    thread::scope(|scope| {
        for writer_index in 0..3 {
            let (mut writer, is_done) = (server.connect(), &is_done);
            scope.spawn(move || {
                for count in (0..).step_by(300).take_while(|_| !is_done.load(Relaxed)) {
                    writer.send_commands(&vec![format!("INCR count:{writer_index}"); 300]);
                    (1..=300).for_each(|offset| assert_eq!(writer.read().as_integer(), count + offset));
                }
            });
        }
        scope.spawn(|| {
            let mut publisher = server.connect();
            for number in (0..).take_while(|_| !is_done.load(Relaxed)) {
                publisher.call(&format!("PUBLISH channel {number}"));
                assert_eq!(subscriber.read(), format!("['message', 'channel', '{number}']").as_str());
            }
        });
        let admin_thread = scope.spawn(|| [4, 2, 1, 3, 1, 2].map(|count| set_thread_count(&server, &mut admin, count)));
        let admin_result = admin_thread.join();
        is_done.store(true, Relaxed);
        admin_result.unwrap();
    });
    admin.call("RPUSH queue element");
    assert_eq!(blocked_client.read_replies(2), "[['queue', 'element'], +PONG]");
    for client in &mut idle_clients {
        wait_until("the idle client has migrated", || client.get_client_info_field("io-thread") == "1");
    }
    assert!(admin.get_stat("migrated_connections") >= 600);
}

#[test]
fn traffic_counters_include_stopped_threads() {
    let server = Server::start("--io-threads 2");
    let mut client = server.connect();
    client.call(&format!("ECHO {}", "x".repeat(100_000)));
    set_thread_count(&server, &mut client, 1);
    assert!(client.get_stat("total_net_input_bytes") > 100_000);
}

#[test]
fn switching_to_auto_returns_idle_connections_to_the_main_thread() {
    let server = Server::start("--io-threads 3");
    let mut client = server.connect();
    client.call_ok("CONFIG SET io-threads auto");
    wait_until("the main thread serves the client", || client.get_client_info_field("io-thread") == "0");
    assert_eq!(client.get_config("io-threads"), "auto");
}

#[test]
fn thread_count_beyond_the_open_file_limit_is_rejected_without_starting_threads() {
    let server = Launcher::for_ternkv("--io-threads 2").with_shell_setup("ulimit -n 200").start();
    let mut client = server.connect();
    let reply = client.call("CONFIG SET io-threads 8");
    assert!(reply.to_string().contains("unless maxclients is at most 140"), "{reply}");
    assert_eq!(get_thread_cpus(server.pid(), "io_").len(), 1);
    set_thread_count(&server, &mut client, 1);
}
