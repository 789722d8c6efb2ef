//! Replication: full syncs, partial resyncs, and the commands that a replica accepts and rejects.

mod recovery;

use std::io::{BufRead, BufReader, Write};

use recovery::{EMPTY_SNAPSHOT, accept_replica, encode_full_sync, start_mock_primary};

use crate::support::{Dataset, Server, Value, encode_command, for_each_thread_mode, wait_until};

fn get_sync_counts(server: &Server) -> [u64; 2] {
    ["sync_full", "sync_partial_ok"].map(|field| server.connect().get_stat(field))
}

#[test]
fn replica_receives_data_writes_and_messages_and_is_read_only() {
    for_each_thread_mode("", |primary| {
        let (replica, mut writer) = (Server::start(""), primary.connect());
        writer.run_commands(&["SELECT 3", "SET early 1"]);
        let (mut reader, mut multi_client, mut subscriber) = (replica.connect(), replica.connect(), replica.connect());
        multi_client.run_commands(&["SET stray 1", "MULTI", "SET queued 1"]);
        replica.replicate_from(primary);
        multi_client.call("EXEC").assert_starts_with("-EXECABORT");
        subscriber.call("SUBSCRIBE news");

        writer.run_commands(&["SPOP nothing", "INCRBYFLOAT late 1.5", "PUBLISH news hello"]);
        assert_eq!(writer.call("WAIT 1 0"), ":1");
        assert_eq!(subscriber.read(), "['message', 'news', 'hello']");
        assert_eq!(reader.call_pipeline(&["DBSIZE", "SELECT 3", "MGET early late"]), "[:0, +OK, ['1', '1.5']]");
        reader.call("SET a 1").assert_starts_with("-READONLY");
        reader.call("EVAL \"return redis.call('DEL', 'early')\" 0").assert_starts_with("-READONLY");
        reader.call("ROLE").assert_starts_with(&format!("['slave', '127.0.0.1', :{}, 'connected'", primary.port()));
        assert!(
            writer.get_info_field("slave0").starts_with(&format!("ip=127.0.0.1,port={},state=online", replica.port()))
        );
        assert_eq!(writer.call("WAIT 2 10"), ":1");
    });
}

#[test]
fn replica_hides_expired_keys_until_the_primary_deletes_them() {
    let (primary, replica) = (Server::start("--enable-debug-command yes"), Server::start(""));
    replica.replicate_from(&primary);
    let (mut writer, mut reader) = (primary.connect(), replica.connect());
    writer.run_commands(&["DEBUG SET-ACTIVE-EXPIRE 0", "SET a 1 PX 50", "WAIT 1 0"]);
    wait_until("the key is hidden", || reader.call("GET a") == "nil");
    assert_eq!(reader.call("DBSIZE"), ":1");
    writer.call_ok("DEBUG SET-ACTIVE-EXPIRE 1");
    wait_until("the key is removed", || reader.call("DBSIZE") == ":0");
}

#[test]
fn writable_replica_removes_only_the_expired_keys_that_it_wrote_last() {
    let (primary, replica) = (Server::start("--enable-debug-command yes"), Server::start("--replica-read-only no"));
    replica.replicate_from(&primary);
    let (mut primary_client, mut replica_client) = (primary.connect(), replica.connect());
    replica_client.run_commands(&["MULTI", "SET kept 1 PX 1", "PERSIST kept", "EXEC"]);
    primary_client.run_commands(&["DEBUG SET-ACTIVE-EXPIRE 0", "SET theirs 1 PX 1", "WAIT 1 0"]);
    replica_client.run_commands(&["SET ours 1 PX 5"]);
    wait_until("the key written on the replica is removed", || replica_client.call("DBSIZE") == ":2");
    assert_eq!(replica_client.get_stat("expired_keys"), 1);
    assert_eq!(replica_client.call("EXISTS kept"), ":1");
}

#[test]
fn reconnection_promotion_and_clean_restarts_need_no_full_sync() {
    for persistence_flags in ["--appendonly yes", "--save '3600 1'"] {
        let [mut first_server, mut second_server, third_server] = [(); 3].map(|()| Server::start(persistence_flags));
        let increment_counter = |server: &Server| server.connect().run_commands(&["SELECT 2", "INCR count"]);
        second_server.replicate_from(&first_server);
        third_server.replicate_from(&second_server);
        assert_eq!(first_server.connect().call("CLIENT KILL TYPE replica"), ":1");
        increment_counter(&first_server);
        second_server.wait_for_sync_with(&first_server);
        assert_eq!(second_server.connect().call("CLIENT KILL TYPE master"), ":1");
        increment_counter(&first_server);
        second_server.wait_for_sync_with(&first_server);
        third_server.wait_for_sync_with(&first_server);

        let restart_cleanly = |server: &mut Server, flags: &str| {
            server.connect().send_commands(&["SHUTDOWN"]);
            assert!(server.wait_for_exit().success());
            server.restart(flags);
        };
        restart_cleanly(&mut second_server, &format!("--replicaof 127.0.0.1 {}", first_server.port()));
        increment_counter(&first_server);
        second_server.wait_for_sync_with(&first_server);
        assert_eq!(get_sync_counts(&first_server), [1, 3]);
        restart_cleanly(&mut first_server, "");
        increment_counter(&first_server);
        second_server.wait_for_sync_with(&first_server);
        assert_eq!(get_sync_counts(&first_server), [0, 1]);

        third_server.wait_for_sync_with(&first_server);
        second_server.connect().call_ok("REPLICAOF NO ONE");
        increment_counter(&second_server);
        first_server.replicate_from(&second_server);
        third_server.wait_for_sync_with(&second_server);
        assert_eq!(get_sync_counts(&second_server)[0], 0);
        for server in [first_server, second_server, third_server] {
            assert_eq!(server.connect().call_pipeline(&["SELECT 2", "GET count"]), "[+OK, '5']");
        }
    }
}

#[test]
fn replica_beyond_the_backlog_or_with_diverged_data_needs_a_full_sync() {
    let (primary, mut replica) = (Server::start("--repl-backlog-size 16kb"), Server::start("--appendonly yes"));
    replica.replicate_from(&primary);
    replica.connect().run_commands(&["REPLICAOF NO ONE", "SET stray 1"]);
    replica.replicate_from(&primary);
    replica.connect().call_ok("REPLICAOF 127.0.0.1 0");
    (0..3).for_each(|_| _ = primary.connect().call_args(&["APPEND", "large", &"x".repeat(20_000)]));
    replica.replicate_from(&primary);
    assert_eq!(get_sync_counts(&primary), [3, 0]);
    assert_eq!(primary.connect().call_pipeline(&["SET last 1", "WAITAOF 0 1 0"]), "[+OK, [:0, :1]]");
    replica.restart("");
    Dataset::from_server(&replica).assert_equals(&Dataset::from_server(&primary), "the replica's AOF");
}

#[test]
fn writes_during_a_full_sync_are_buffered_on_disk_while_the_replica_serves_stale_data() {
    let primary = Server::start("--client-output-buffer-limit 'replica 1mb 0 0' --rdb-key-save-delay 10000000");
    let (mut replica, mut writer, value) = (Server::start(""), primary.connect(), "x".repeat(1 << 20));
    writer.call_ok("SET slow 1");
    replica.connect().run_commands(&["SET old 1", &format!("REPLICAOF 127.0.0.1 {}", primary.port())]);
    replica.connect().wait_for_stat("master_sync_in_progress", 1);
    assert_eq!(replica.connect().call("GET old"), "'1'");
    replica.connect().call_ok("REPLICAOF NO ONE");
    writer.wait_for_stat("connected_slaves", 0);
    writer.run_commands(&["CONFIG SET rdb-key-save-delay 200000", "CONFIG RESETSTAT"]);

    replica.connect().call_ok(&format!("REPLICAOF 127.0.0.1 {}", primary.port()));
    writer.wait_for_stat("connected_slaves", 1);
    replica.send_signal(libc::SIGSTOP);
    for number in 0..100 {
        writer.run_commands(&["INCR count"]);
        assert_eq!(writer.call_args(&["SET", &format!("{}", number % 3), &value]), "+OK");
        wait_until("the replica's buffers use less than 20 MB", || writer.get_stat("mem_clients_slaves") < 20 << 20);
    }
    replica.send_signal(libc::SIGCONT);
    replica.wait_for_sync_with(&primary);
    Dataset::from_server(&replica).assert_equals(&Dataset::from_server(&primary), "after the sync");
    assert_eq!(get_sync_counts(&primary), [1, 0]);
}

#[test]
fn replica_that_stops_reading_is_disconnected_at_the_output_buffer_limit() {
    let (primary, mut replica) = (Server::start("--client-output-buffer-limit 'replica 2mb 0 0'"), Server::start(""));
    replica.replicate_from(&primary);
    replica.send_signal(libc::SIGSTOP);
    let mut writer = primary.connect();
    wait_until("the replica is disconnected", || {
        writer.call_args(&["SET", "large", &"x".repeat(1 << 20)]);
        writer.get_stat("connected_slaves") == 0
    });
    assert_eq!(writer.get_stat("client_output_buffer_limit_disconnections"), 1);
}

#[test]
fn replica_authenticates_and_reports_authentication_errors() {
    let primary = Server::start("--user 'default on nopass ~* +@all' --user 'copier on >secret +psync +replconf'");
    let flags = format!("--replicaof 127.0.0.1 {} --masteruser copier --masterauth wrong", primary.port());
    let replica = Server::start(&format!("{flags} --replica-serve-stale-data no"));
    replica.wait_for_log("WRONGPASS");
    let mut client = replica.connect();
    client.call("GET a").assert_starts_with("-MASTERDOWN");
    assert!(
        client.get_info_field("master_link_error").contains("WRONGPASS") && !replica.read_output().contains("wrong")
    );
    client.run_commands(&["CONFIG SET replica-serve-stale-data yes", "MULTI", "GET a"]);
    replica.connect().call_ok("CONFIG SET replica-serve-stale-data no");
    client.call("EXEC").assert_starts_with("-EXECABORT Transaction discarded because of: MASTERDOWN");
    client.call_ok("CONFIG SET masterauth secret");
    replica.wait_for_sync_with(&primary);
    assert_eq!(client.call("GET a"), "nil");
}

#[test]
fn unsupported_replicated_command_stops_the_link() {
    let (listener, replica) = start_mock_primary("");
    let (mut client, (mut link, _)) = (replica.connect(), accept_replica(&listener));
    let stream = ["SET before 1", "VADD vectors VALUES 1 1 x", "SET after 1"].map(encode_command).concat();
    link.get_mut().write_all(&[encode_full_sync(EMPTY_SNAPSHOT), stream].concat()).unwrap();
    client.wait_for_stat("master_link_stopped", 1);
    assert!(client.get_info_field("master_link_error").contains("VADD"));
    replica.wait_for_log("VADD");
    assert_eq!([client.get_info_field("master_link_status"), client.get_info_field("slave_priority")], ["down", "0"]);
    assert_eq!(client.call("MGET before after"), "['1', nil]");
    link.skip_until(0).unwrap();
}

/// Reads a length-prefixed RDB payload.
fn read_snapshot(link: &mut impl BufRead) -> Vec<u8> {
    let header = link.lines().map(Result::unwrap).find(|line| line.starts_with('$')).unwrap();
    let mut snapshot = vec![0; header[1..].parse().unwrap()];
    link.read_exact(&mut snapshot).unwrap();
    snapshot
}

#[test]
fn filtered_sync_sends_an_rdb_without_keys_and_then_the_stream_unless_rdb_only_is_set() {
    for_each_thread_mode("", |primary| {
        let (mut writer, library) =
            (primary.connect(), "#!lua name=library\nredis.register_function('f', function() end)");
        writer.call_args(&["FUNCTION", "LOAD", library]);
        writer.run_commands(&["SELECT 2", "SET existing 1"]);
        let request_sync = |options: &str| {
            let mut link = BufReader::new(std::net::TcpStream::connect(primary.address()).unwrap());
            link.get_mut()
                .write_all(&[encode_command(&format!("REPLCONF capa eof {options}")), encode_command("SYNC")].concat())
                .unwrap();
            let snapshot = String::from_utf8_lossy_owned(read_snapshot(&mut link));
            assert!(!snapshot.contains("existing"));
            (link, snapshot.contains("library"))
        };
        // The second client attaches to a replication stream whose database is already selected.
        for _ in 0..2 {
            let (mut link, has_library) = request_sync("rdb-filter-only ''");
            writer.call_ok("SET key 1");
            let stream = Value::Array((0..2).map(|_| Value::read(&mut link).unwrap()).collect());
            assert!(!has_library);
            assert_eq!(stream, "[['SELECT', '2'], ['SET', 'key', '1']]");
        }
        let (mut link, has_library) = request_sync("rdb-only 1 rdb-filter-only functions");
        assert!(has_library && link.fill_buf().unwrap().is_empty());
    });
}

#[test]
fn sync_sends_a_length_prefixed_rdb_and_the_stream_honors_set_repl() {
    let mut primary = Server::start("--appendonly yes");
    let mut link = BufReader::new(std::net::TcpStream::connect(primary.address()).unwrap());
    link.get_mut().write_all(b"SYNC\r\n").unwrap();
    assert!(read_snapshot(&mut link).starts_with(b"REDIS0011"));
    let script = "for _, to in ipairs{2, 0, 1, 3} do redis.set_repl(to) redis.call('RPUSH', 'list', to) end";
    primary.connect().call_args(&["EVAL", script, "0"]);
    let stream = Value::Array((0..5).map(|_| Value::read(&mut link).unwrap()).collect());
    assert_eq!(stream, "[['MULTI'], ['SELECT', '0'], ['RPUSH', 'list', '2'], ['RPUSH', 'list', '3'], ['EXEC']]");
    primary.restart("");
    assert_eq!(primary.connect().call("LRANGE list 0 -1"), "['1', '3']");
}
