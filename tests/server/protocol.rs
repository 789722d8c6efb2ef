//! Request framing: requests split at any byte, inline commands, and input that is not RESP.

use crate::support::{encode_args, encode_command, for_each_backend, for_each_thread_mode};

#[test]
fn framed_blank_and_inline_requests_mix_in_writes_of_any_size() {
    let request = [
        encode_command("SET a 1"),
        b"\r\n".into(),
        encode_args(&["ECHO", "\0\r\n*9"]),
        b"MSET q \"two words\" r x\n".into(),
    ];
    let request = request.concat();
    for_each_backend("", |server| {
        for size in [request.len(), 7, 1] {
            let mut client = server.connect();
            request.chunks(size).for_each(|chunk| client.send_raw(chunk));
            assert_eq!(client.read_replies(3), r"[+OK, '\x00\r\n*9', +OK]");
            assert_eq!(client.call("GETDEL q"), "'two words'");
        }
    });
}

#[test]
fn empty_requests_get_no_reply() {
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        client.send_raw("*0\r\n*-1\r\n\n   \r\nECHO next\r\n");
        assert_eq!(client.read(), "'next'");
    });
}

#[test]
fn commands_before_a_malformed_frame_run_and_those_after_it_do_not() {
    for_each_backend("", |server| {
        let mut other_client = server.connect();
        for _ in 0..20 {
            let mut client = server.connect();
            client.send_raw([encode_command("INCR n"), b"*1\r\n$oops\r\n".into(), encode_command("INCR n")].concat());
            assert_eq!(client.read_until_closed(), "[:1, -ERR Protocol error: invalid bulk length]");
            assert_eq!(other_client.call("GETDEL n"), "'1'");
        }
    });
}

#[test]
fn each_malformed_frame_gets_its_error_and_closes_only_that_connection() {
    let oversized_line = "1".repeat(64 * 1024 + 1);
    let cases = [
        ("*x\r\n", "invalid multibulk length"),
        ("*2147483648\r\n", "invalid multibulk length"),
        ("*99999999999999999999999\r\n", "invalid multibulk length"),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*1\r\n$\r\n", "invalid bulk length"),
        ("*1\r\n$536870913\r\n", "invalid bulk length"),
        ("*1\r\n$18446744073709551617\r\n", "invalid bulk length"),
        ("*1\r\n:1\r\n", "expected '$', got ':'"),
        ("ECHO \"open\r\n", "unbalanced quotes in request"),
        ("ECHO 'a'b\r\n", "unbalanced quotes in request"),
        (&oversized_line, "too big inline request"),
        (&format!("*{oversized_line}"), "too big mbulk count string"),
        (&format!("*1\r\n${oversized_line}"), "too big bulk count string"),
    ];
    for_each_thread_mode("", |server| {
        let mut other_client = server.connect();
        for (request, error) in cases {
            let mut client = server.connect();
            client.send_raw(request);
            assert_eq!(client.read_until_closed(), format!("[-ERR Protocol error: {error}]"), "{request:.30}");
            assert_eq!(other_client.call("PING"), "+PONG");
        }
    });
}

#[test]
fn random_input_never_crashes_the_server() {
    let fragments =
        ["*", "$", "\r\n", "\r\n", "\n", "1", "2", "4", "-1", "99999999999", "ECHO", " ", "\"", "\\x", "\0"];
    for_each_thread_mode("", |server| {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut client = server.connect();
            client.send_raw((0..rng.usize(1..30)).map(|_| fragments[rng.usize(..fragments.len())]).collect::<String>());
            client.half_close();
            client.read_until_closed();
        }
        assert_eq!(server.connect().call("PING"), "+PONG");
    });
}

#[test]
fn hello_and_reset_change_the_protocol_within_a_pipeline() {
    for_each_thread_mode("", |server| {
        let replies = server.connect().call_pipeline(&["GET none", "HELLO 3", "GET none", "RESET", "GET none"]);
        let [initial_get, hello_reply, resp3_get, reset_reply, final_get] = replies.as_items() else { unreachable!() };
        assert_eq!(hello_reply.get_field("proto"), ":3");
        assert_eq!(
            [initial_get, resp3_get, reset_reply, final_get].map(ToString::to_string),
            ["nil", "null", "+RESET", "nil"]
        );
    });
}

#[test]
#[cfg(target_os = "linux")]
fn declared_length_allocates_no_memory() {
    use crate::support::procfs::get_virtual_bytes;

    for_each_thread_mode("", |server| {
        let initial_bytes = get_virtual_bytes(server.pid());
        let partial_requests = ["*2\r\n$4\r\nECHO\r\n$500000000\r\nabc", "*2000000000\r\n$4\r\nECHO\r\n"];
        let mut clients = Vec::new();
        for partial_request in partial_requests.repeat(10) {
            let mut client = server.connect();
            client.send_raw(format!("PING\r\n{partial_request}"));
            assert_eq!(client.read(), "+PONG");
            clients.push(client);
        }
        clients[0].assert_no_reply();
        let growth_bytes = get_virtual_bytes(server.pid()).saturating_sub(initial_bytes);
        assert!(growth_bytes < 400_000_000, "the address space grew by {growth_bytes} bytes");
    });
}
