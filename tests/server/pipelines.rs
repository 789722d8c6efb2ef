//! Every command is executed once and its reply is sent in order, regardless of pipeline depth and of how the
//! connection is closed.

use crate::support::{Client, Value, encode_args, encode_command, for_each_backend, for_each_thread_mode, wait_until};

/// The number of times that a test repeats a timing-dependent scenario.
const ROUND_COUNT: usize = 20;

/// Generates pseudorandom bytes, so that a lost, duplicated or reordered range is detected.
fn generate_random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[test]
fn half_closed_client_still_gets_its_replies() {
    for_each_backend("", |server| {
        for _ in 0..ROUND_COUNT {
            let mut client = server.connect();
            client.send_commands(&["SET k v", "GET k"]);
            client.half_close();
            assert_eq!(client.read_until_closed(), "[+OK, 'v']");
        }
    });
}

#[test]
fn half_close_cancels_no_command_that_waits_for_the_server() {
    for_each_thread_mode("--appendonly yes --save '3600 1'", |server| {
        for command in ["FLUSHALL ASYNC", "FLUSHALL SYNC", "FLUSHDB SYNC", "SAVE"] {
            let mut client = server.connect();
            client.send_commands(&["SET old 1", command, "SET a 1", "GETDEL a"]);
            client.half_close();
            assert_eq!(client.read_until_closed(), "[+OK, +OK, +OK, '1']", "{command}");
        }
    });
}

#[test]
fn half_close_cancels_no_write_that_waits_for_a_snapshot() {
    for_each_thread_mode("--rdb-key-save-delay 200000", |server| {
        let mut client = server.connect();
        client.send_commands(&["SETRANGE k 999999 x", "BGSAVE"]);
        client.read_replies(2);
        client.send_commands(&["APPEND k y", "GETRANGE k -2 -1"]);
        client.half_close();
        assert_eq!(client.read_until_closed(), "[:1000001, 'xy']");
    });
}

#[test]
fn half_close_cancels_a_blocking_command_and_the_rest_of_its_pipeline() {
    for_each_thread_mode("", |server| {
        for command in ["BLPOP list 0", "WAIT 1 0"] {
            let mut client = server.connect();
            client.send_commands(&["ECHO before", command, "SET after 1"]);
            client.half_close();
            assert_eq!(client.read_until_closed(), "['before']", "{command}");
        }
        assert_eq!(server.connect().call("EXISTS after"), ":0");
    });
}

/// The first reply makes the client's kernel reset the connection, before most of the commands have been executed.
#[test]
fn client_that_closes_without_reading_loses_no_command() {
    let request = [encode_command("SAVE"), encode_command("INCR n").repeat(1000)].concat();
    for_each_backend("--appendonly yes", |server| {
        let mut observer = server.connect();
        for _ in 0..ROUND_COUNT {
            server.connect().send_raw(&request);
            wait_until("all commands have run", || observer.call("GET n") == "'1000'");
            observer.call("DEL n");
        }
        observer.wait_for_stat("connected_clients", 1);
    });
}

#[test]
fn commands_after_quit_are_not_executed() {
    for_each_backend("", |server| {
        for _ in 0..ROUND_COUNT {
            let mut client = server.connect();
            client.send_commands(&["INCR n", "QUIT", "INCR n"]);
            assert_eq!(client.read_until_closed(), "[:1, +OK]");
            assert_eq!(server.connect().call("GETDEL n"), "'1'");
        }
    });
}

#[test]
fn commands_of_a_killed_client_are_not_executed_after_the_kill() {
    let request = [encode_command("INCR n").repeat(20), b"*2\r\n$4\r\nINCR\r\n$1".into()].concat();
    for_each_backend("", |server| {
        let mut admin = server.connect();
        for _ in 0..ROUND_COUNT {
            let mut clients = server.connect_clients(6);
            clients.iter_mut().for_each(|client| client.send_raw(&request));
            let replies = admin.call_pipeline(&["CLIENT KILL TYPE normal", "GET n"]);
            assert_eq!(replies.as_items()[0], ":6");
            for client in &mut clients {
                client.read_until_closed();
            }
            assert_eq!(admin.call("GET n"), replies.as_items()[1]);
        }
    });
}

#[test]
fn hundreds_of_clients_that_write_once_each_get_exactly_their_replies() {
    let request = encode_command("SET w 1").repeat(100);
    for_each_backend("", |server| {
        let mut clients = Vec::from_iter((0..200).map(|_| server.connect()));
        clients.iter_mut().for_each(|client| client.send_raw(&request));
        for client in &mut clients {
            assert!(client.read_replies(100).as_items().iter().all(|reply| *reply == "+OK"));
        }
        for client in &mut clients {
            assert_eq!(client.call("ECHO end"), "'end'");
        }
    });
}

#[test]
fn late_reply_is_never_sent_to_a_newer_connection() {
    let request = encode_command("ECHO stale").repeat(200);
    for_each_backend("", |server| {
        for _ in 0..5 * ROUND_COUNT {
            let mut aborting_client = server.connect();
            aborting_client.send_raw(&request);
            aborting_client.reset_connection();
            assert_eq!(server.connect().call("ECHO fresh"), "'fresh'");
        }
        server.connect().wait_for_stat("connected_clients", 1);
    });
}

#[test]
fn concurrent_clients_lose_no_update() {
    for_each_backend("", |server| {
        let increment_counter = |mut client: Client| {
            let replies = (0..100).flat_map(|_| client.call_pipeline(&["INCR n"; 5]).as_items().to_vec());
            assert!(Vec::from_iter(replies.map(|reply| reply.as_integer())).is_sorted_by(|a, b| a < b));
        };
        std::thread::scope(|scope| {
            for client in server.connect_clients(8) {
                scope.spawn(move || increment_counter(client));
            }
        });
        assert_eq!(server.connect().call("GET n"), "'4000'");
    });
}

/// The pipeline is larger than the socket buffers in both directions, so a server that stopped reading would deadlock.
#[test]
fn deep_pipeline_may_be_written_before_any_reply_is_read() {
    let payloads = Vec::from_iter((0..30_000).map(|number| format!("{number:01000}")));
    let request = Vec::from_iter(payloads.iter().map(|payload| encode_args(&["ECHO", payload]))).concat();
    for_each_backend("", |server| {
        let mut client = server.connect();
        client.send_raw(&request);
        assert_eq!(server.connect().call("PING"), "+PONG");
        for (number, payload) in payloads.iter().enumerate() {
            assert!(client.read().as_bytes() == payload.as_bytes(), "reply {number} is wrong");
        }
    });
}

#[test]
fn large_reply_is_unaffected_by_later_writes_to_the_key() {
    let value = generate_random_bytes(20_000_000);
    for_each_backend("", |server| {
        let mut client = server.connect();
        client.send_raw(encode_args(&[b"SET", &b"k"[..], &value]));
        client.send_commands(&["GET k", "STRLEN k", "GET k", "SETRANGE k 19999990 changed", "DEL k"]);
        assert_eq!(client.read(), "+OK");
        assert!(client.read().as_bytes() == value);
        assert_eq!(client.read(), ":20000000");
        assert!(client.read().as_bytes() == value);
        assert_eq!(client.read_replies(2), "[:20000000, :1]");
    });
}

#[test]
fn values_of_every_size_round_trip_in_one_pipeline() {
    let lengths = (0..21).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let values = Vec::from_iter(lengths.map(generate_random_bytes));
    let request = values.iter().flat_map(|value| [encode_args(&[b"SET", &b"k"[..], value]), encode_command("GET k")]);
    let request = Vec::from_iter(request).concat();
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        client.send_raw(&request);
        for value in &values {
            assert_eq!(client.read(), "+OK");
            assert!(client.read().as_bytes() == value, "the value of {} bytes is wrong", value.len());
        }
    });
}

#[test]
fn command_with_100000_arguments_is_executed() {
    let request = encode_args(&[vec!["EXISTS"], vec!["k"; 100_000]].concat());
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        client.call_ok("SET k v");
        client.send_raw(&request);
        assert_eq!(client.read(), Value::Integer(100_000));
    });
}

#[test]
fn client_that_disconnects_during_a_large_reply_is_freed() {
    for_each_backend("", |server| {
        let mut observer = server.connect();
        assert_eq!(observer.call("SETRANGE k 4999999 x"), ":5000000");
        let mut aborting_client = server.connect();
        aborting_client.send_commands(&["GET k"; 10]);
        aborting_client.read();
        aborting_client.reset_connection();
        observer.wait_for_stat("connected_clients", 1);
    });
}
