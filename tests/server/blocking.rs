//! Clients that are blocked on a key or by CLIENT PAUSE, with more commands pipelined after the blocked one.

use crate::support::for_each_thread_mode;

#[test]
fn half_closed_blocked_client_is_closed_immediately() {
    for_each_thread_mode("", |server| {
        let (mut client, mut other_client) = (server.connect(), server.connect());
        client.send_commands(&["XREAD BLOCK 0 STREAMS s $"]);
        client.half_close();
        assert_eq!(client.read_until_closed(), "[]");
        other_client.wait_for_stat("blocked_clients", 0);
    });
}

#[test]
fn disconnected_blocked_client_pops_nothing_and_executes_nothing() {
    for_each_thread_mode("", |server| {
        let (mut client, mut other_client) = (server.connect(), server.connect());
        client.send_commands(&["BLMOVE in out LEFT LEFT 0", "SET ghost 1"]);
        other_client.wait_for_stat("blocked_clients", 1);
        drop(client);
        other_client.wait_for_stat("blocked_clients", 0);
        assert_eq!(other_client.call_pipeline(&["RPUSH in x", "LLEN in", "EXISTS out ghost"]), "[:1, :1, :0]");
    });
}

#[test]
fn pipeline_resumes_after_each_blocking_command() {
    for_each_thread_mode("", |server| {
        let (mut client, mut other_client) = (server.connect(), server.connect());
        client.send_commands(&["INCR n", "BRPOPLPUSH a b 0", "BRPOPLPUSH a b 0", "ECHO tail"]);
        assert_eq!(client.read(), ":1");
        other_client.call("RPUSH a first");
        assert_eq!(client.read(), "'first'");
        client.assert_no_reply();
        other_client.call("RPUSH a second");
        assert_eq!(client.read_replies(2), "['second', 'tail']");
    });
}

#[test]
fn blocked_clients_are_served_in_fifo_order() {
    for_each_thread_mode("", |server| {
        let (mut clients, mut other_client) = (server.connect_clients(6), server.connect());
        for (index, client) in clients.iter_mut().enumerate() {
            client.send_commands(&["BLPOP q 0"]);
            other_client.wait_for_stat("blocked_clients", index as u64 + 1);
        }
        other_client.call("RPUSH q 0 1 2 3 4 5");
        for (index, client) in clients.iter_mut().enumerate() {
            assert_eq!(client.read().as_items()[1].to_text(), index.to_string());
        }
    });
}

#[test]
fn blocking_timeout_does_not_wait_for_cron() {
    // With `hz 1`, the 100 timeouts would exceed `TEST_TIMEOUT` if each had to wait for a cron run.
    for_each_thread_mode("--hz 1 --dynamic-hz no", |server| {
        let mut client = server.connect();
        client.send_commands(&[vec!["BLPOP q 0.002"; 100], vec!["ECHO end"]].concat());
        let started_at = std::time::Instant::now();
        assert!(client.read_replies(100).as_items().iter().all(|reply| *reply == "nil-array"));
        assert_eq!(client.read(), "'end'");
        assert!(started_at.elapsed() < crate::support::TEST_TIMEOUT);
    });
}

#[test]
fn write_pause_blocks_a_pipeline_at_its_first_write() {
    for_each_thread_mode("", |server| {
        let (mut client, mut other_client) = (server.connect(), server.connect());
        other_client.call_ok("CLIENT PAUSE 600000 WRITE");
        client.send_commands(&["GET p", "INCR p", "ECHO end"]);
        assert_eq!(client.read(), "nil");
        client.assert_no_reply();
        other_client.call_ok("CLIENT UNPAUSE");
        assert_eq!(client.read_replies(2), "[:1, 'end']");
    });
}
