//! SHUTDOWN and signals stop the process cleanly, regardless of the state of its clients.

use crate::support::{Client, Server, for_each_backend, for_each_thread_mode};

/// Connects clients that must not delay shutdown: one idle, one with a partial frame, and one that reads no replies.
fn connect_stalled_clients(server: &Server) -> Vec<Client> {
    let mut clients = server.connect_clients(3);
    clients[1].send_raw("*2\r\n$3\r\nGE");
    assert_eq!(clients[2].call("SETRANGE k 999999 x"), ":1000000");
    clients[2].send_commands(&["GET k"; 30]);
    clients
}

#[track_caller]
fn assert_exits_cleanly(server: &mut Server) {
    assert_eq!(server.wait_for_exit().code(), Some(0));
    assert!(!server.unix_socket_path().exists(), "the Unix socket was not removed");
    assert!(!server.get_path("pid").exists(), "the pidfile was not removed");
}

#[test]
fn shutdown_sends_no_reply_and_exits() {
    for command in ["SHUTDOWN", "SHUTDOWN NOSAVE NOW FORCE"] {
        for_each_backend("--pidfile pid", |server| {
            let _stalled_clients = connect_stalled_clients(server);
            let mut client = server.connect();
            client.send_commands(&[command, "PING"]);
            assert_eq!(client.read_until_closed(), "[]");
            assert_exits_cleanly(server);
        });
    }
}

#[test]
fn sigterm_and_sigint_stop_the_server() {
    for signal in [libc::SIGTERM, libc::SIGINT] {
        for_each_backend("--pidfile pid", |server| {
            let _stalled_clients = connect_stalled_clients(server);
            server.send_signal(signal);
            assert_exits_cleanly(server);
        });
    }
}

#[test]
fn startup_save_and_shutdown_are_logged_with_redis_messages() {
    let mut server = Server::start("--appendonly no");
    server.wait_for_log("Server initialized");
    server.wait_for_log("Ready to accept connections tcp");
    server.wait_for_log("Ready to accept connections unix");
    assert_eq!(server.connect().call("BGSAVE"), "+Background saving started");
    for log_message in ["Background saving started", "DB saved on disk", "Background saving terminated with success"] {
        server.wait_for_log(log_message);
    }
    server.send_signal(libc::SIGTERM);
    assert_exits_cleanly(&mut server);
    server.wait_for_log("Received SIGTERM scheduling shutdown");
    server.wait_for_log("ready to exit, bye bye");

    server.restart("--appendonly no");
    server.wait_for_log("DB loaded from disk");
    server.connect().call_ok("CONFIG SET appendonly yes");
    server.wait_for_log("Background AOF rewrite finished successfully");
    server.connect().send_commands(&["SHUTDOWN NOSAVE"]);
    assert_exits_cleanly(&mut server);
    server.wait_for_log("User requested shutdown");

    server.restart("--appendonly yes");
    server.wait_for_log("DB loaded from append only file");
}

#[test]
fn sighup_and_sigpipe_do_not_stop_the_server() {
    for_each_thread_mode("", |server| {
        for signal in [libc::SIGHUP, libc::SIGPIPE] {
            server.send_signal(signal);
            assert_eq!(server.connect().call("PING"), "+PONG");
        }
    });
}

#[test]
fn rejected_shutdown_leaves_the_server_running() {
    let server = Server::start("--requirepass sesame");
    let mut client = server.connect();
    client.call("SHUTDOWN").assert_starts_with("-NOAUTH");
    client.call_ok("AUTH sesame");
    assert_eq!(client.call("SHUTDOWN SOON"), "-ERR syntax error");
    assert_eq!(client.call("SHUTDOWN SAVE NOSAVE"), "-ERR syntax error");
    assert_eq!(client.call("SHUTDOWN ABORT"), "-ERR No shutdown in progress.");
    assert_eq!(client.call("PING"), "+PONG");
}
