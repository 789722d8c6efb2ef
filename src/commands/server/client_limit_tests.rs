//! Tests of `client-output-buffer-limit` and `maxmemory-clients`.

use crate::commands::testing::Harness;

fn start_server_with_clients(setting: &str, value: &str) -> Harness {
    let mut server = Harness::with_settings(&[(setting, value)]);
    (0..3).for_each(|_| _ = server.connect_client());
    server
}

#[test]
fn config_set_changes_only_the_specified_client_classes() {
    let mut server = start_server_with_clients("client-output-buffer-limit", "Replica 1kb 2 3");
    server.assert_replies(&[("CONFIG SET client-output-buffer-limit 'pubsub 4 5 6 normal 0 9m 9'", "+OK")]);
    for invalid_value in ["''", "'normal 1 2'", "'master 1 2 3'", "'normal 1 2 3 pubsub 1 2 -3'", "'normal 1x 2 3'"] {
        assert!(
            server
                .run_command(&format!("CONFIG SET client-output-buffer-limit {invalid_value}"))
                .ends_with("configuration.")
        );
    }
    let expected = "[client-output-buffer-limit, normal 0 9000000 9 slave 1024 2 3 pubsub 4 5 6]";
    server.assert_replies(&[("CONFIG GET client-output-buffer-limit", expected)]);
}

#[test]
fn reply_over_hard_limit_closes_client_but_transaction_completes() {
    let mut server = start_server_with_clients("client-output-buffer-limit", "normal 1000 0 0");
    server.assert_replies(&[
        ("SETRANGE k 991 x", ":992"),
        ("MULTI", "+OK"),
        ("GET k", "+QUEUED"),
        ("INCR n", "+QUEUED"),
    ]);
    assert_eq!(
        server.run_command_as(1, "GET k").len(),
        992,
        "the reply, with RESP framing, is exactly at the hard limit"
    );
    assert_eq!((server.run_command("EXEC").as_str(), server.is_closed(0)), ("", true));
    assert_eq!(
        (
            server.run_command_as(1, "GET n").as_str(),
            server.engine.diagnostics.stats().output_buffer_limit_disconnections
        ),
        ("1", 1)
    );
}

#[test]
fn script_cannot_grow_push_buffer_past_limit() {
    let mut server = start_server_with_clients("client-output-buffer-limit", "pubsub 10kb 0 0");
    server.run_command_as(1, "SUBSCRIBE news");
    server.run_command_as(2, "MONITOR");
    let script = "for i = 1, 1000 do redis.call('publish', 'news', string.rep('x', 100)) end \
                  return redis.call('info', 'memory'):match('mem_clients_normal:(%d+)')";
    assert!(server.run_command(&format!("EVAL \"{script}\" 0")).parse::<usize>().unwrap() < 30_000);
    assert_eq!([1, 2].map(|it| (server.is_closed(it), server.take_output(it).len())), [(true, 0); 2]);
}

#[test]
fn largest_client_is_evicted_unless_no_evict_is_set() {
    let mut server = start_server_with_clients("maxmemory-clients", "1mb");
    let queue_large_command = |server: &mut Harness, client, kilobytes: usize| {
        server.run_command_as(client, "MULTI");
        server.run_command_as(client, &format!("ECHO {}", "x".repeat(kilobytes * 1024)));
    };
    server.run_command_as(1, "CLIENT NO-EVICT ON");
    queue_large_command(&mut server, 1, 500);
    queue_large_command(&mut server, 2, 400);
    assert!(server.engine.get_client_buffer_bytes(&server.host) >= 900 * 1024);
    queue_large_command(&mut server, 3, 200);
    assert_eq!([0, 1, 2, 3].map(|client| server.is_closed(client)), [false, false, true, false]);
    assert_eq!(server.engine.diagnostics.stats().evicted_clients, 1);
    [1, 3].into_iter().for_each(|client| _ = server.run_command_as(client, "DISCARD"));
    // One cleared transaction queue is cached for reuse.
    assert!(server.engine.get_client_buffer_bytes(&server.host) < 250_000);
}

#[test]
fn subscriptions_prefixes_and_watched_keys_count_as_client_memory() {
    let mut server = start_server_with_clients("maxmemory-clients", "1mb");
    for (client, acquire_command, release_command) in [
        (1, "SUBSCRIBE", "UNSUBSCRIBE"),
        (2, "WATCH", "UNWATCH"),
        (3, "CLIENT TRACKING ON BCAST PREFIX", "CLIENT TRACKING OFF"),
    ] {
        let long_name = "x".repeat(600 * 1024);
        for line in
            [&format!("{acquire_command} a{long_name}"), release_command, &format!("{acquire_command} b{long_name}")]
        {
            server.run_command_as(client, line);
        }
        assert!(!server.is_closed(client));
        server.run_command_as(client, &format!("{acquire_command} c{long_name}"));
        assert!(server.is_closed(client));
    }
}
