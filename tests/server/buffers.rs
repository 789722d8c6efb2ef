//! Client buffers: a client that sends a large amount of input or reads slowly uses bounded memory, and is disconnected
//! when it exceeds a limit.

use std::io::Write;

use crate::support::procfs::{get_peak_resident_bytes, get_resident_bytes};
use crate::support::{Client, Server, encode_args, encode_command, for_each_thread_mode, wait_until};

const MB: u64 = 1 << 20;
const OUTPUT_LIMIT_DISCONNECTIONS: &str = "client_output_buffer_limit_disconnections";
const QUERY_LIMIT_DISCONNECTIONS: &str = "client_query_buffer_limit_disconnections";

/// Runs `test`, and asserts that the server's resident memory never grew by more than `megabytes`.
#[track_caller]
fn assert_memory_growth_within(megabytes: u64, server: &Server, test: impl FnOnce()) {
    let initial_bytes = get_resident_bytes(server.pid());
    test();
    let growth_bytes = get_peak_resident_bytes(server.pid()).saturating_sub(initial_bytes);
    assert!(growth_bytes <= megabytes * MB, "the server grew by {} MB", growth_bytes / MB);
}

/// Connects a RESP3 client, runs `commands` and reads their replies. Later output stays unread until the test reads it.
fn connect_and_run(server: &Server, commands: &[&str]) -> Client {
    let mut client = server.connect_resp3();
    client.call_pipeline(commands);
    client
}

fn publish_megabytes(publisher: &mut Client, megabytes: u64) {
    let request = encode_args(&["PUBLISH", "news", &"x".repeat(8 << 10)]).repeat(128);
    for _ in 0..megabytes {
        publisher.send_raw(&request);
        publisher.read_replies(128);
    }
}

#[test]
fn unread_replies_of_600_mb_use_bounded_memory_and_all_arrive() {
    // Short enough to be copied into each reply instead of shared.
    let value = "v".repeat(15_000);
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        client.call_args(&["SET", "k", &value]);
        assert_memory_growth_within(16, server, || {
            client.send_commands(&["GET k"; 42_000]);
            let mut observer = server.connect();
            wait_until("the socket buffer is full", || observer.get_stat("client_recent_max_output_buffer") > 0);
            (0..42_000).for_each(|number| assert!(client.read().as_bytes() == value.as_bytes(), "reply {number}"));
        });
    });
}

#[test]
fn client_can_send_200_mb_of_commands_before_reading() {
    let build_payload = |number| format!("{number:010000}");
    for_each_thread_mode("", |server| {
        let (mut client, mut observer) = (server.connect(), server.connect());
        (0..21_000).for_each(|number| client.send_raw(encode_args(&["ECHO", &build_payload(number)])));
        wait_until("the input is counted", || observer.get_stat("mem_client_buffers") > 150 * MB);
        (0..21_000)
            .for_each(|number| assert!(client.read().as_bytes() == build_payload(number).as_bytes(), "reply {number}"));
        wait_until("the buffers are freed", || observer.get_stat("mem_client_buffers") < 16 * MB);
    });
}

#[test]
fn push_receiver_that_never_reads_is_disconnected_by_default() {
    // BCAST sends one invalidation for all changes to a key in a tick (one event loop iteration). With more distinct
    // keys than a tick has request batches, every request causes output of its own size.
    let keys = Vec::from_iter((0..32).map(|index| format!("{index}{}", "k".repeat(128 << 10))));
    let publish_requests = Vec::from_iter(keys.iter().map(|key| encode_args(&["PUBLISH", "news", key])));
    let incr_requests = Vec::from_iter(keys.iter().map(|key| encode_args(&["INCR", key])));
    for (subscribe_command, requests) in [
        ("SUBSCRIBE news", &publish_requests),
        ("MONITOR", &publish_requests),
        ("CLIENT TRACKING ON BCAST", &incr_requests),
    ] {
        for_each_thread_mode("", |server| {
            let (_receiver, mut sender) = (connect_and_run(server, &[subscribe_command]), server.connect());
            assert_memory_growth_within(64, server, || {
                while sender.get_stat("connected_clients") == 2 {
                    for request in requests {
                        sender.send_raw(request);
                        sender.read();
                    }
                    assert!(
                        sender.get_stat("total_net_input_bytes") < 100 * MB,
                        "the {subscribe_command} client is still connected"
                    );
                }
            });
            assert_eq!(sender.get_stat(OUTPUT_LIMIT_DISCONNECTIONS), 1, "{subscribe_command}");
        });
    }
}

#[test]
fn tracking_client_replies_are_exempt_from_the_pubsub_limit() {
    for_each_thread_mode("--client-output-buffer-limit 'pubsub 1mb 0 0'", |server| {
        let (mut tracking_client, mut writer) = (connect_and_run(server, &["CLIENT TRACKING ON"]), server.connect());
        writer.call("SETRANGE k 29999999 x");
        tracking_client.send_commands(&["GET k"]);
        wait_until("the reply is buffered", || writer.get_stat("client_recent_max_output_buffer") > MB);
        writer.call("DEL k");
        assert_eq!(tracking_client.read().as_bytes().len(), 30_000_000);
        assert!(tracking_client.read().to_string().contains("invalidate"));
    });
}

#[test]
fn soft_limit_disconnects_a_slow_subscriber_but_not_one_that_recovers() {
    for_each_thread_mode("--client-output-buffer-limit 'pubsub 0 1mb 3600'", |server| {
        let (_slow_subscriber, mut recovering_subscriber) =
            (connect_and_run(server, &["SUBSCRIBE news"]), connect_and_run(server, &["SUBSCRIBE news"]));
        let mut publisher = server.connect();
        publish_megabytes(&mut publisher, 16);
        recovering_subscriber.read_replies(16 * 128);
        assert_eq!(recovering_subscriber.call("PING"), "+PONG");
        assert_eq!(publisher.get_stat("connected_clients"), 3);
        publisher.call_ok("CONFIG SET client-output-buffer-limit 'pubsub 0 1mb 2'");
        publisher.wait_for_stat(OUTPUT_LIMIT_DISCONNECTIONS, 1);
        assert_eq!(recovering_subscriber.call("PING"), "+PONG");
    });
}

#[test]
fn message_shared_by_subscribers_is_counted_once_per_thread() {
    for_each_thread_mode("", |server| {
        let subscribers = Vec::from_iter((0..20).map(|_| connect_and_run(server, &["SUBSCRIBE news"])));
        let mut publisher = server.connect();
        assert_eq!(publisher.call_args(&["PUBLISH", "news", &"x".repeat(20 << 20)]), ":20");
        wait_until("the message is buffered", || publisher.get_stat("mem_clients_normal") > 200 * MB);
        // The request batch and the reply batches are also counted while they are in flight.
        wait_until("each thread holds one copy", || {
            (10 * MB..50 * MB).contains(&publisher.get_stat("mem_client_buffers"))
        });
        assert_eq!(publisher.get_stat("connected_clients"), 21);
        subscribers.into_iter().for_each(Client::reset_connection);
        wait_until("the message is freed", || publisher.get_stat("mem_client_buffers") < 4 * MB);
    });
}

#[test]
fn maxmemory_clients_counts_partial_input_and_exempts_no_evict_clients() {
    let request_prefix = [encode_command("PING"), b"*2\r\n$4\r\nECHO\r\n$9000000\r\n".into()].concat();
    for_each_thread_mode("--maxmemory-clients 4mb", |server| {
        let (mut exempt_client, mut evicted_client) =
            (connect_and_run(server, &["CLIENT NO-EVICT ON"]), server.connect());
        let mut observer = connect_and_run(server, &["CLIENT NO-EVICT ON"]);
        exempt_client.send_raw([&request_prefix[..], &vec![b'x'; 3_000_000]].concat());
        let _ = evicted_client.socket().write_all(&[&request_prefix[..], &vec![b'x'; 2_000_000]].concat());
        observer.wait_for_stat("evicted_clients", 1);
        evicted_client.read_until_closed();
        exempt_client.send_raw([&vec![b'x'; 6_000_000][..], b"\r\n"].concat());
        assert_eq!(exempt_client.read_replies(2).as_items()[1].as_bytes().len(), 9_000_000);
    });
}

#[test]
fn complete_command_that_exceeds_a_client_limit_is_not_executed() {
    for (setting, stat_name) in
        [("maxmemory-clients", "evicted_clients"), ("client-query-buffer-limit", QUERY_LIMIT_DISCONNECTIONS)]
    {
        for_each_thread_mode(&format!("--{setting} 1mb"), |server| {
            let mut client = server.connect();
            assert_eq!(client.call_args(&["SET", "small", &"x".repeat(900_000)]), "+OK");
            let _ = client.socket().write_all(&encode_args(&["SET", "large", &"x".repeat(1 << 20)]));
            assert_eq!(client.read_until_closed(), "[]", "{setting}");
            let mut observer = server.connect();
            observer.wait_for_stat(stat_name, 1);
            assert_eq!(observer.call("EXISTS large"), ":0", "{setting}");
        });
    }
}

#[test]
fn small_reply_does_not_retain_its_source_value() {
    let commands =
        Vec::from_iter((0..40).flat_map(|bit| ["GETRANGE k 0 16383".to_owned(), format!("SETBIT k {bit} 1")]));
    for_each_thread_mode("--maxmemory 70mb --maxmemory-policy allkeys-lru", |server| {
        let mut client = server.connect();
        assert_memory_growth_within(60, server, || {
            client.run_commands(&["SET unrelated 1", "SETRANGE k 49999999 x"]);
            client.run_commands(&commands);
        });
        assert_eq!(client.call_pipeline(&["BITCOUNT k 0 4", "DBSIZE"]), "[:40, :2]");
    });
}

#[test]
fn queued_commands_and_their_overhead_count_towards_the_query_buffer_limit() {
    for_each_thread_mode("--client-query-buffer-limit 1mb", |server| {
        let mut client = connect_and_run(server, &["MULTI"]);
        let mut queued_count = 0;
        assert_memory_growth_within(8, server, || {
            while client.socket().write_all(&encode_command("INCR n").repeat(100)).is_ok()
                && (0..100).all(|_| client.try_read().is_ok())
            {
                queued_count += 100;
                assert!(queued_count < 20_000, "the transaction uses more than 1 MB");
            }
        });
        assert_eq!(server.connect().call("EXISTS n"), ":0");
        assert_eq!(server.connect().get_stat(QUERY_LIMIT_DISCONNECTIONS), 1);
    });
}

#[test]
fn unauthenticated_client_that_never_reads_is_disconnected_after_1_mb_of_input() {
    for_each_thread_mode("--requirepass secret", |server| {
        let (unauthenticated_client, request) =
            (server.connect(), encode_command(&format!("{0} {0}", "x".repeat(100))).repeat(5000));
        assert_memory_growth_within(8, server, || {
            assert!((0..100).any(|_| unauthenticated_client.socket().write_all(&request).is_err()))
        });
        let mut observer = server.connect();
        observer.call_ok("AUTH secret");
        observer.wait_for_stat(QUERY_LIMIT_DISCONNECTIONS, 1);
    });
}

#[test]
fn client_buffers_cause_no_key_evictions() {
    for_each_thread_mode("--maxmemory-policy allkeys-lru", |server| {
        let mut observer = server.connect();
        observer.call_pipeline(&Vec::from_iter((0..500).map(|number| format!("SETRANGE k{number} 14999 x"))));
        let limit = observer.get_stat("used_memory") - observer.get_stat("mem_not_counted_for_evict") + MB / 2;
        observer.call_ok(&format!("CONFIG SET maxmemory {limit}"));

        let _subscriber = connect_and_run(server, &["SUBSCRIBE news"]);
        let mut slow_readers = Vec::from_iter((0..20).map(|_| server.connect()));
        slow_readers.iter_mut().for_each(|client| client.send_commands(&["GET k1"; 2000]));
        slow_readers[0].send_raw(encode_args(&["ECHO", &"x".repeat(10_000)]).repeat(4000));
        let mut multi_client = connect_and_run(server, &["MULTI"]);
        multi_client.call_pipeline(&vec![format!("ECHO {}", "x".repeat(10_000)); 500]);
        observer.call_args(&["ECHO", &"x".repeat(4 << 20)]);
        publish_megabytes(&mut observer, 16);
        assert!(observer.get_stat("mem_client_buffers") > 40 * MB);
        drop((slow_readers, multi_client));
        observer.wait_for_stat("connected_clients", 2);
        assert_eq!(observer.get_stat("evicted_keys"), 0);
    });
}
