//! A replica tolerates large writes and slow loads, and does not retry after a permanent error.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use super::get_sync_counts;
use crate::support::{Client, Dataset, Server, Value, encode_command, for_each_thread_mode, wait_until};

const SMALL_LIMIT_FLAGS: &str = "--client-output-buffer-limit 'replica 256kb 128kb 1' --repl-backlog-size 16kb";
/// Exceeds the combined socket buffers of both ends of a connection.
const LARGE_VALUE_BYTES: usize = 12 << 20;
pub const EMPTY_SNAPSHOT: &[u8] = b"REDIS0011\xff\0\0\0\0\0\0\0\0";

fn write_large_value(client: &mut Client, key: &str) {
    assert_eq!(client.call_args(&["SET", key, &"x".repeat(LARGE_VALUE_BYTES)]), "+OK");
}

/// Accepts a replica's connection, replies to its handshake, and returns the link and the PSYNC request.
pub fn accept_replica(listener: &TcpListener) -> (BufReader<TcpStream>, Value) {
    let mut link = BufReader::new(listener.accept().unwrap().0);
    link.get_ref().set_read_timeout(Some(crate::support::TEST_TIMEOUT)).unwrap();
    loop {
        match Value::read(&mut link).unwrap() {
            request if request.as_items()[0] == "'PSYNC'" => return (link, request),
            _ => link.get_mut().write_all(b"+OK\r\n").unwrap(),
        }
    }
}

/// Encodes the PSYNC reply that starts a full sync with `snapshot`.
pub fn encode_full_sync(snapshot: &[u8]) -> Vec<u8> {
    [format!("\n+FULLRESYNC {} 0\r\n\n${}\r\n", "a".repeat(40), snapshot.len()).as_bytes(), snapshot].concat()
}

/// Returns a listener that acts as a mock primary, and a replica that connects to it.
pub fn start_mock_primary(replica_flags: &str) -> (TcpListener, Server) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("--replicaof 127.0.0.1 {} {replica_flags}", listener.local_addr().unwrap().port());
    (listener, Server::start(&flags))
}

#[test]
fn write_above_the_output_buffer_limit_reaches_chained_replicas_without_reconnecting() {
    for_each_thread_mode(&format!("{SMALL_LIMIT_FLAGS} --sync-replicas 1 --sync-replicas-timeout 600000"), |primary| {
        let (replica, sub_replica) =
            (Server::start(SMALL_LIMIT_FLAGS), Server::start("--client-query-buffer-limit 1mb"));
        replica.replicate_from(primary);
        sub_replica.replicate_from(&replica);
        let mut writer = primary.connect();
        write_large_value(&mut writer, "large");
        let script = "for index = 1, 120 do redis.call('SET', index, ARGV[1]) end return 1";
        assert_eq!(writer.call_args(&["EVAL", script, "0", &"y".repeat(100_000)]), ":1");
        writer.call_ok("SET small 1");
        sub_replica.wait_for_sync_with(primary);
        assert_eq!(
            sub_replica.connect().call_pipeline(&["DBSIZE", "STRLEN large"]),
            format!("[:122, :{LARGE_VALUE_BYTES}]").as_str()
        );
        assert_eq!([get_sync_counts(primary), get_sync_counts(&replica)], [[1, 0]; 2]);
    });
}

#[test]
fn partial_resync_sends_a_write_above_the_limit_and_the_limit_applies_again_afterwards() {
    for_each_thread_mode(SMALL_LIMIT_FLAGS, |primary| {
        let (mut replica, mut writer) = (Server::start(""), primary.connect());
        replica.replicate_from(primary);
        replica.send_signal(libc::SIGSTOP);
        assert_eq!(writer.call("CLIENT KILL TYPE replica"), ":1");
        write_large_value(&mut writer, "large");
        replica.send_signal(libc::SIGCONT);
        assert_eq!(writer.call("WAIT 1 0"), ":1");
        assert_eq!(get_sync_counts(primary), [1, 1]);
        assert_eq!(writer.call_pipeline(&["SET small 1", "WAIT 1 0"]), "[+OK, :1]");

        replica.send_signal(libc::SIGSTOP);
        // The writes of one tick (one event loop iteration) count as a single write. Even with one command from each
        // request batch of a tick, they stay below the limit.
        let command = format!("SET medium {}", "x".repeat(4000));
        wait_until("the replica is disconnected", || {
            (0..100).for_each(|_| writer.call_ok(&command));
            writer.get_stat("client_output_buffer_limit_disconnections") == 1
        });
    });
}

#[test]
fn write_above_the_spool_memory_limit_does_not_restart_a_full_sync() {
    let primary = Server::start(&format!("{SMALL_LIMIT_FLAGS} --hz 500 --rdb-key-save-delay 500000"));
    let (mut replica, mut writer) = (Server::start(""), primary.connect());
    writer.call_ok("SET slow 1");
    replica.connect().call_ok(&format!("REPLICAOF 127.0.0.1 {}", primary.port()));
    replica.connect().wait_for_stat("master_sync_in_progress", 1);
    replica.send_signal(libc::SIGSTOP);
    assert_eq!(writer.call_args(&["SET", "large", &"x".repeat(100 << 20)]), "+OK");
    wait_until("the write is on the disk", || writer.get_stat("mem_clients_slaves") < 20 << 20);
    replica.send_signal(libc::SIGCONT);
    replica.wait_for_sync_with(&primary);
    assert_eq!(get_sync_counts(&primary), [1, 0]);
}

#[test]
fn large_write_in_the_backlog_evicts_no_key() {
    let (primary, replica) = (Server::start("--maxmemory-policy allkeys-lru"), Server::start(""));
    replica.replicate_from(&primary);
    let mut writer = primary.connect();
    writer.call_ok("SET kept 1");
    write_large_value(&mut writer, "large");
    writer.run_commands(&["DEL large", "WAIT 1 0"]);
    assert!(writer.get_stat("mem_replication_backlog") > LARGE_VALUE_BYTES as u64);
    let maxmemory = writer.get_stat("used_memory") - LARGE_VALUE_BYTES as u64 / 2;
    writer.run_commands(&[&format!("CONFIG SET maxmemory {maxmemory}"), "SET other 1"]);
    assert_eq!(writer.call("DBSIZE"), ":2");
}

#[test]
fn replica_requests_a_full_sync_after_repeated_disconnects_within_one_command() {
    let (listener, _replica) = start_mock_primary("");
    let (mut link, _) = accept_replica(&listener);
    link.get_mut().write_all(&encode_full_sync(EMPTY_SNAPSHOT)).unwrap();
    let requests = [(); 4].map(|()| {
        link.get_mut().write_all(&encode_command("SET key value")[..20]).unwrap();
        link.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        let request;
        (link, request) = accept_replica(&listener);
        link.get_mut().write_all(b"+CONTINUE\r\n").unwrap();
        request.as_items()[2].to_text()
    });
    assert_eq!(requests, ["1", "1", "1", "-1"]);
}

#[test]
fn replica_sends_heartbeats_while_it_loads_and_while_it_is_paused() {
    let (listener, replica) = start_mock_primary("--key-load-delay 600000000");
    let (mut link, _) = accept_replica(&listener);
    link.get_mut().write_all(&encode_full_sync(b"REDIS0011\0\x01k\x01v\xff\0\0\0\0\0\0\0\0")).unwrap();
    let mut heartbeats = [0; 2];
    link.read_exact(&mut heartbeats).unwrap();
    assert_eq!(&heartbeats, b"\n\n");
    drop(replica);

    let (listener, replica) = start_mock_primary("");
    let (mut link, _) = accept_replica(&listener);
    link.get_mut().write_all(&encode_full_sync(EMPTY_SNAPSHOT)).unwrap();
    wait_until("the link is up", || replica.connect().get_info_field("master_link_status") == "up");
    replica.connect().call_ok("CLIENT PAUSE 600000 WRITE");
    // The replica stops reading once its queue of commands is full.
    link.get_ref().set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    while link.get_mut().write_all(&encode_command("PING").repeat(10_000)).is_ok() {}
    link.get_ref().set_nonblocking(true).unwrap();
    link.skip_until(0).unwrap_err();
    link.get_ref().set_nonblocking(false).unwrap();
    assert_eq!(Value::read(&mut link).unwrap(), "['REPLCONF', 'ACK', '0']");
}

#[test]
fn snapshot_with_too_many_databases_stops_the_link_until_replicaof() {
    for_each_thread_mode("--databases 4", |replica| {
        let (primary, mut client) = (Server::start(""), replica.connect());
        primary.connect().run_commands(&["SELECT 9", "SET key 1"]);
        client.run_commands(&["SET old 1", &format!("REPLICAOF 127.0.0.1 {}", primary.port())]);
        client.wait_for_stat("master_link_stopped", 1);
        assert!(client.get_info_field("master_link_error").contains("increase `databases`"));
        assert_eq!((client.get_stat("slave_priority"), get_sync_counts(&primary)), (0, [1, 0]));
        assert_eq!(client.call("GET old"), "'1'");
        primary.connect().run_commands(&["SWAPDB 9 3"]);
        replica.replicate_from(&primary);
        Dataset::from_server(replica).assert_equals(&Dataset::from_server(&primary), "after REPLICAOF");
    });
}

#[test]
fn snapshot_with_an_unknown_version_type_or_function_stops_the_link() {
    for (snapshot, expected) in [
        (&b"REDIS0050"[..], "version"),
        (b"REDIS0011\x70\x03key", "\"key\""),
        (b"REDIS0011\xf5\x03bad\xff\0\0\0\0\0\0\0\0", "function"),
    ] {
        let (listener, replica) = start_mock_primary("");
        let (mut link, _) = accept_replica(&listener);
        link.get_mut().write_all(&encode_full_sync(snapshot)).unwrap();
        replica.connect().wait_for_stat("master_link_stopped", 1);
        assert!(replica.connect().get_info_field("master_link_error").contains(expected));
    }
}

#[test]
fn interrupted_or_corrupted_transfer_is_retried_with_backoff() {
    let (listener, replica) = start_mock_primary("");
    let (full_sync_reply, started_at) = (encode_full_sync(EMPTY_SNAPSHOT), Instant::now());
    let corrupted_reply = [&full_sync_reply[..full_sync_reply.len() - 1], &[1]].concat();
    for response in [&full_sync_reply[..full_sync_reply.len() - 3], &corrupted_reply] {
        accept_replica(&listener).0.get_mut().write_all(response).unwrap();
    }
    let (mut link, _) = accept_replica(&listener);
    // CPU load cannot make this assertion fail.
    assert!(started_at.elapsed() >= Duration::from_millis(1490));
    link.get_mut().write_all(&full_sync_reply).unwrap();
    wait_until("the link is up", || replica.connect().get_info_field("master_link_status") == "up");
}
