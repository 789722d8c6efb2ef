//! Huge replies, and clients that read them late or never.

use std::io::Read;

use super::{READ_HUGE_KEY, assert_huge_reply, create_huge_key, wait_for_stalled_jobs};
use crate::support::{Client, Server, encode_command, for_each_thread_mode, wait_until};

/// Opens a connection that sends `commands` and does not read.
fn connect_and_send(server: &Server, commands: &[&str]) -> Client {
    let mut client = server.connect();
    client.send_commands(commands);
    client
}

#[test]
fn stalled_reply_uses_little_memory_and_is_unaffected_by_later_writes() {
    for_each_thread_mode("", |server| {
        let mut admin = server.connect();
        create_huge_key(&mut admin);
        let initial_bytes = admin.get_stat("used_memory");
        let mut reader = connect_and_send(server, &[READ_HUGE_KEY, "EXISTS huge"]);
        wait_for_stalled_jobs(&mut admin, 1);
        assert_eq!(admin.call_pipeline(&["ZADD huge 7000.5 new", "ZREMRANGEBYRANK huge -2 -1"]), "[:1, :2]");
        for _ in 0..20 {
            let added_bytes = admin.get_stat("used_memory").saturating_sub(initial_bytes);
            assert!(added_bytes < 4 << 20, "the stalled reply uses {added_bytes} bytes");
        }
        assert_eq!(admin.call("DEL huge"), ":1");
        assert_eq!(admin.get_stat("deferred_jobs"), 1);
        assert_huge_reply(&reader.read());
        assert_eq!(reader.read(), ":0");
        wait_until("the old value is freed", || admin.get_stat("used_memory") < initial_bytes / 2);
    });
}

#[test]
fn client_may_write_a_huge_pipeline_and_half_close_before_it_reads() {
    const WRITE_COUNT: usize = 2000;
    for_each_thread_mode("", |server| {
        let mut client = server.connect();
        create_huge_key(&mut client);
        let write_request = encode_command(&format!("SET k {}", "x".repeat(10_000)));
        client.send_raw([encode_command(READ_HUGE_KEY), write_request.repeat(WRITE_COUNT)].concat());
        client.send_commands(&[READ_HUGE_KEY, "STRLEN k"]);
        client.half_close();
        assert_huge_reply(&client.read());
        (0..WRITE_COUNT).for_each(|_| assert_eq!(client.read(), "+OK"));
        assert_huge_reply(&client.read());
        assert_eq!(client.read_until_closed(), "[:10000]");
    });
}

#[test]
fn kill_or_disconnection_ends_the_job() {
    for_each_thread_mode("", |server| {
        let mut admin = server.connect();
        create_huge_key(&mut admin);
        let reader = connect_and_send(server, &[READ_HUGE_KEY]);
        wait_for_stalled_jobs(&mut admin, 1);
        assert_eq!(admin.call("CLIENT KILL TYPE normal"), ":1");
        admin.wait_for_stat("deferred_jobs", 0);
        let received_bytes = reader.socket().read_to_end(&mut Vec::new()).unwrap_or(0);
        assert!(received_bytes < 16 << 20, "the killed client received {received_bytes} bytes");

        for close_connection in [drop, Client::reset_connection] {
            let reader = connect_and_send(server, &[READ_HUGE_KEY]);
            wait_for_stalled_jobs(&mut admin, 1);
            close_connection(reader);
            admin.wait_for_stat("deferred_jobs", 0);
            admin.wait_for_stat("connected_clients", 1);
        }
        assert_eq!(admin.get_stat("total_deferred_jobs_cancelled"), 3);
    });
}

#[test]
fn reads_above_max_jobs_wait_but_writes_do_not() {
    for_each_thread_mode("--deferred-command-max-jobs 2 --deferred-command-threads 1", |server| {
        let mut admin = server.connect();
        create_huge_key(&mut admin);
        let mut readers = [(); 2].map(|()| connect_and_send(server, &[READ_HUGE_KEY]));
        wait_for_stalled_jobs(&mut admin, 2);
        let mut queued_reader = connect_and_send(server, &[READ_HUGE_KEY]);
        admin.wait_for_stat("deferred_clients_waiting_for_job", 1);
        queued_reader.assert_no_reply();
        assert_eq!(admin.call("ZRANGESTORE copy huge 0 999"), ":1000");
        assert_eq!(admin.get_stat("total_deferred_jobs"), 3);
        assert_huge_reply(&readers[0].read());
        assert_huge_reply(&queued_reader.read());
        assert_huge_reply(&readers[1].read());
    });
}

#[test]
fn slow_log_and_command_statistics_have_one_call_with_the_whole_duration() {
    for_each_thread_mode("", |server| {
        let mut admin = server.connect();
        create_huge_key(&mut admin);
        let mut reader = connect_and_send(server, &["CLIENT SETNAME reader", READ_HUGE_KEY]);
        wait_for_stalled_jobs(&mut admin, 1);
        // The job lasts for at least the 100 ms of this wait.
        admin.assert_no_reply();
        assert_eq!(reader.read(), "+OK");
        assert_huge_reply(&reader.read());
        assert_eq!(reader.call("PING"), "+PONG");

        let slow_log = admin.call("SLOWLOG GET -1");
        let entries = slow_log.as_items().iter().map(|entry| entry.as_items());
        let entries = Vec::from_iter(entries.filter(|entry| entry[3] == "['ZRANGE', 'huge', '0', '-1']"));
        assert_eq!(entries.len(), 1);
        let duration_us = entries[0][2].as_integer();
        assert!(duration_us >= 100_000 && entries[0][5] == "'reader'", "{:?}", entries[0]);
        let statistics = admin.get_info_field("cmdstat_zrange");
        assert!(statistics.starts_with(&format!("calls=1,usec={duration_us},")), "{statistics}");
    });
}

#[test]
fn memory_that_only_jobs_hold_causes_no_evictions() {
    for_each_thread_mode("--maxmemory-policy allkeys-lru --enable-debug-command yes", |server| {
        let mut admin = server.connect();
        create_huge_key(&mut admin);
        // KEYS holds a copy of each name until its reply is written.
        admin.call_ok(&format!("DEBUG POPULATE 20000 {}", "k".repeat(1000)));
        let counted_bytes = admin.get_stat("used_memory") - admin.get_stat("mem_not_counted_for_evict");
        admin.call_ok(&format!("CONFIG SET maxmemory {}", counted_bytes + (4 << 20)));
        let mut readers = ["KEYS k*", READ_HUGE_KEY].map(|command| connect_and_send(server, &[command]));
        wait_for_stalled_jobs(&mut admin, 2);
        assert!(admin.get_stat("used_memory") > counted_bytes + (16 << 20));
        admin.run_commands(&["SET small 1", "DEL huge"]);
        admin.wait_for_stat("lazyfree_pending_objects", 0);
        create_huge_key(&mut admin);
        assert_eq!(readers[0].read().as_items().len(), 20_000);
        assert_huge_reply(&readers[1].read());
        admin.call_ok("SET small 2");
        assert_eq!(admin.get_stat("evicted_keys"), 0);
    });
}
