//! Listening sockets: IPv4, IPv6 and Unix sockets, and changing the port at runtime.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use crate::support::{
    Client, Launcher, Server, find_free_port, for_each_backend, for_each_thread_mode, wait_for_value, wait_until,
};

/// An address reserved for documentation (RFC 5737). The server only tries to bind it, so nothing is sent to it.
const UNAVAILABLE_ADDRESS: &str = "203.0.113.77";

#[track_caller]
fn assert_bind_fails(address: &str) {
    let mut launcher = Launcher::for_ternkv(&format!("--bind 127.0.0.1 {address}"));
    assert_eq!(launcher.run_to_exit().code(), Some(1));
    assert!(launcher.read_output().contains(address));
}

#[test]
fn ipv6_is_served_or_rejected_at_startup() {
    match TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).map_err(|error| error.raw_os_error()) {
        Ok(_) => {}
        Err(Some(libc::EADDRNOTAVAIL)) => return assert_bind_fails("::1"),
        // As in Redis, a kernel without IPv6 support does not abort startup.
        Err(_) => return Server::start("--bind 127.0.0.1 ::1").wait_for_log("Skipped bind address [::1]"),
    }
    for_each_backend("--bind 127.0.0.1 ::1", |server| {
        let mut client = Client::connect((Ipv6Addr::LOCALHOST, server.port()).into()).unwrap();
        client.call_ok("SET k v");
        assert_eq!(client.get_client_info_field("laddr"), format!("[::1]:{}", server.port()));
        assert_eq!(server.connect().call("GET k"), "'v'");
    });
}

#[test]
fn unavailable_bind_address_aborts_startup_unless_optional() {
    assert_bind_fails(UNAVAILABLE_ADDRESS);
    let server = Server::start(&format!("--bind 127.0.0.1 -{UNAVAILABLE_ADDRESS}"));
    assert_eq!(server.connect().call("PING"), "+PONG");
}

#[test]
fn unix_socket_has_the_configured_permissions() {
    for_each_backend("--unixsocketperm 640", |server| {
        let mut client = Client::connect_unix(&server.unix_socket_path()).unwrap();
        client.call_ok("SET k v");
        assert_eq!(client.get_client_info_field("flags"), "U");
        assert_eq!(server.connect().call("GET k"), "'v'");
        assert_eq!(fs::metadata(server.unix_socket_path()).unwrap().permissions().mode() & 0o777, 0o640);
    });
}

#[test]
fn killed_server_can_rebind_its_port_immediately() {
    let mut server = Server::start("");
    let _open_clients = server.connect_clients(1);
    server.restart("");
    assert_eq!(server.connect().call("PING"), "+PONG");
}

#[test]
fn config_set_port_moves_the_listener_and_keeps_connections() {
    for_each_backend("", |server| {
        let mut client = server.connect();
        client.call_ok("SET k v");
        let port = wait_for_value("the port is changed", || {
            let port = find_free_port();
            (client.call(&format!("CONFIG SET port {port}")) == "+OK").then_some(port)
        });
        assert_eq!(client.get_stat("tcp_port"), u64::from(port));
        assert_eq!(Client::connect((Ipv4Addr::LOCALHOST, port).into()).unwrap().call("GET k"), "'v'");
        wait_until("the previous port is free", || TcpListener::bind(server.address()).is_ok());
    });
}

#[test]
fn config_set_to_a_port_in_use_changes_nothing() {
    let other_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let used_port = other_listener.local_addr().unwrap().port();
    for_each_thread_mode("", |server| {
        let reply = server.connect().call(&format!("CONFIG SET timeout 77 port {used_port}"));
        reply.assert_starts_with("-ERR CONFIG SET failed (possibly related to argument 'port')");
        let mut client = server.connect();
        assert_eq!(client.get_config("port"), server.port().to_string());
        assert_eq!(client.get_config("timeout"), "0");
    });
}

/// The resolver resolves `127.1` and rejects `a..b` without a DNS query.
#[test]
fn bind_hostname_is_resolved_and_reported_as_configured() {
    for_each_thread_mode("--bind 127.1 localhost -a..b", |server| {
        let mut client = server.connect();
        assert_eq!(client.get_config("bind"), "127.1 localhost -a..b");
        client.call("CONFIG SET bind a..b").assert_starts_with("-ERR CONFIG SET failed");
        assert_eq!(server.connect().call("PING"), "+PONG");
    });
}

#[test]
fn unix_socket_has_the_configured_group() {
    let run_id_command = |flag| String::from_utf8(Command::new("id").arg(flag).output().unwrap().stdout).unwrap();
    // Root may assign any group to a file; other users only a group that they belong to.
    let group =
        if run_id_command("-u").trim() == "0" { "daemon".to_owned() } else { run_id_command("-gn").trim().to_owned() };
    let groups = fs::read_to_string("/etc/group").unwrap();
    let entry = groups.lines().find_map(|line| line.strip_prefix(&format!("{group}:"))).unwrap();
    for_each_thread_mode(&format!("--unixsocketgroup {group} --unixsocketperm 770"), |server| {
        assert_eq!(
            fs::metadata(server.unix_socket_path()).unwrap().gid().to_string(),
            entry.split(':').nth(1).unwrap()
        );
    });
}

#[test]
fn reserved_connections_are_only_for_priority_subnets() {
    for_each_thread_mode("--maxclients 4 --maxclients-reserved 2 --priority-subnets 127.0.0.0/8", |server| {
        let mut priority_client = server.connect();
        priority_client.wait_for_stat("connected_clients", 1);
        let connect_unix = || Client::connect_unix(&server.unix_socket_path()).unwrap();
        let mut ordinary_clients = [connect_unix(), connect_unix()];
        ordinary_clients.iter_mut().for_each(|client| assert_eq!(client.call("PING"), "+PONG"));
        assert_eq!(connect_unix().read(), "-ERR max number of clients reached");
        assert_eq!(server.connect().call("PING"), "+PONG");
    });
}
