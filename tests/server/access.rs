//! Access control: passwords, protected mode, and commands that are disabled by default.

mod renames;
mod valkey_rules;

use std::io::{self, Write};
use std::net::IpAddr;

use crate::support::{Client, Server, for_each_thread_mode};

const NOAUTH: &str = "-NOAUTH Authentication required.";
const WRONGPASS: &str = "-WRONGPASS invalid username-password pair or user is disabled.";

#[test]
fn authentication_is_required_initially_and_after_reset() {
    for_each_thread_mode("--requirepass sesame", |server| {
        let replies = server.connect().call_pipeline(&["SET k v", "AUTH wrong"]);
        assert_eq!(replies, format!("[{NOAUTH}, {WRONGPASS}]"));
        let replies = server.connect().call_pipeline(&["AUTH sesame", "GET k", "RESET", "GET k"]);
        assert_eq!(replies, format!("[+OK, nil, +RESET, {NOAUTH}]"));
        assert!(!server.read_output().contains("sesame"));
    });
}

#[test]
fn hello_authenticates() {
    for_each_thread_mode("--requirepass sesame", |server| {
        let mut client = server.connect();
        client.call("HELLO 3").assert_starts_with("-NOAUTH");
        assert_eq!(client.call("HELLO 3 AUTH default wrong"), WRONGPASS);
        assert_eq!(client.call("HELLO 3 AUTH nobody sesame"), WRONGPASS);
        assert_eq!(client.call("GET k"), NOAUTH);
        assert_eq!(client.call("HELLO 3 AUTH default sesame").get_field("proto"), ":3");
        assert_eq!(client.call("GET k"), "null");
    });
}

#[test]
fn failed_auth_after_successful_auth_keeps_the_client_authenticated() {
    for_each_thread_mode("--requirepass sesame", |server| {
        let mut client = server.connect();
        client.send_commands(&["AUTH sesame", "AUTH wrong", "ECHO x"]);
        client.half_close();
        assert_eq!(client.read_until_closed(), format!("[+OK, {WRONGPASS}, 'x']"));
    });
}

#[test]
fn request_size_is_limited_before_authentication() {
    for_each_thread_mode("--requirepass sesame", |server| {
        for (request, length_type) in [("*11\r\n", "multibulk"), ("*2\r\n$4\r\nECHO\r\n$16385\r\n", "bulk")] {
            let error = format!("-ERR Protocol error: unauthenticated {length_type} length");
            for (preceding_commands, replies) in [("", ""), ("AUTH sesame\r\nRESET\r\n", "+OK, +RESET, ")] {
                let mut client = server.connect();
                client.send_raw(format!("{preceding_commands}{request}"));
                assert_eq!(client.read_until_closed(), format!("[{replies}{error}]"));
            }
        }
    });
}

#[test]
fn unauthenticated_request_limits_end_at_auth_within_one_pipeline() {
    let (many_args_command, large_command) =
        (format!("EXISTS{}", " k".repeat(12)), format!("SET k {}", "x".repeat(20_000)));
    for_each_thread_mode("--requirepass sesame", |server| {
        for _ in 0..20 {
            let replies = server.connect().call_pipeline(&["AUTH sesame", &many_args_command, &large_command, "DEL k"]);
            assert_eq!(replies, "[+OK, :0, +OK, :1]");
        }
    });
}

#[test]
fn password_set_at_runtime_applies_to_new_connections() {
    for_each_thread_mode("", |server| {
        let mut admin = server.connect();
        admin.call_ok("CONFIG SET requirepass sesame");
        assert_eq!(server.connect().call_pipeline(&["PING", "AUTH sesame", "PING"]), format!("[{NOAUTH}, +OK, +PONG]"));
        admin.call_ok("CONFIG SET requirepass ''");
        assert_eq!(server.connect().call("PING"), "+PONG");
    });
}

#[test]
fn http_request_executes_no_command() {
    for_each_thread_mode("", |server| {
        for request_head in ["POST / HTTP/1.1\r\n", "PUT / HTTP/1.1\r\nHost: localhost\r\n"] {
            let mut http_client = server.connect();
            http_client.send_raw(format!("{request_head}\r\nSET a 1\r\n"));
            http_client.read_until_closed();
            assert_eq!(server.connect().call("EXISTS a").as_integer(), 0);
        }
    });
}

#[test]
fn debug_and_protected_settings_are_rejected_by_default() {
    let server = Server::start("");
    let mut client = server.connect();
    client.call("DEBUG SLEEP 0").assert_starts_with("-ERR DEBUG command not allowed.");
    for setting in ["enable-debug-command yes", "enable-protected-configs yes", "dir ."] {
        client.call(&format!("CONFIG SET {setting}")).assert_starts_with("-ERR CONFIG SET failed");
    }
    for permission in ["yes", "local"] {
        let server =
            Server::start(&format!("--enable-debug-command {permission} --enable-protected-configs {permission}"));
        assert_eq!(server.connect().call_pipeline(&["DEBUG SLEEP 0", "CONFIG SET dir ."]), "[+OK, +OK]");
    }
}

/// The client binds to a non-loopback address of this machine as its source, so the server listens only on loopback.
#[test]
fn protected_mode_rejects_non_loopback_clients_until_a_password_is_set() {
    for_each_thread_mode("--protected-mode yes --enable-debug-command local", |server| {
        let mut loopback_client = server.connect();
        assert_eq!(loopback_client.call("PING"), "+PONG");
        let Some(source) = find_non_loopback_address() else {
            // Writes to stderr directly, to bypass the test runner's output capture.
            return writeln!(
                io::stderr(),
                "This machine has only loopback addresses: non-loopback clients were not tested."
            )
            .unwrap();
        };
        let connect_external = || Client::connect_from(source, server.address()).unwrap();
        connect_external().read_until_closed().assert_starts_with("[-DENIED ");

        loopback_client.call_ok("CONFIG SET requirepass sesame");
        assert_eq!(connect_external().call_pipeline(&["AUTH sesame", "PING"]), "[+OK, +PONG]");

        loopback_client.call_ok("CONFIG SET requirepass '' protected-mode no");
        assert_eq!(connect_external().call("PING"), "+PONG");
        connect_external().call("DEBUG SLEEP 0").assert_starts_with("-ERR DEBUG command not allowed.");
    });
}

/// Returns a non-loopback IPv4 address of this machine.
fn find_non_loopback_address() -> Option<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().expect("cannot list the network interfaces");
    interfaces.iter().map(if_addrs::Interface::ip).find(|address| address.is_ipv4() && !address.is_loopback())
}

#[test]
fn broadcast_tracking_invalidates_only_keys_that_the_user_may_read() {
    for_each_thread_mode("--user ann on nopass ~a* %W~w* +@all", |server| {
        let mut ann_client = server.connect_resp3();
        ann_client.run_commands(&["AUTH ann any", "CLIENT TRACKING on BCAST"]);
        server.connect().run_commands(&["SET secret 1", "MSET writable 1 allowed 1"]);
        assert_eq!(ann_client.read().as_items()[1], "['allowed']");
        // The write precedes the revocation, so the client must still invalidate its cached copy.
        server.connect().run_commands(&["MULTI", "SET also 1", "ACL SETUSER ann resetkeys", "EXEC"]);
        assert_eq!(ann_client.read().as_items()[1], "['also']");
    });
}

#[test]
fn subscription_is_checked_against_the_user_that_created_it() {
    for_each_thread_mode("--user bob on nopass +@all", |server| {
        let mut admin = server.connect();
        for revocation in ["ACL SETUSER ann resetchannels", "ACL DELUSER ann"] {
            admin.call_ok("ACL SETUSER ann on nopass &* +@all");
            let mut subscriber = server.connect_resp3();
            subscriber.run_commands(&["AUTH ann any", "SUBSCRIBE news", "AUTH bob any"]);
            admin.run_commands(&["ACL SETUSER bob ~*", "ACL SETUSER ann ~*"]);
            assert_eq!(subscriber.call("PING"), "+PONG");
            admin.run_commands(&[revocation]);
            assert!(subscriber.read_until_closed().as_items().is_empty());
        }
    });
}
