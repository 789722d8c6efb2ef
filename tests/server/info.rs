//! The fields of INFO, CLIENT LIST and SLOWLOG that depend on sockets, threads or the operating system.

use crate::support::{Client, Server, for_each_thread_mode, wait_until};

/// Returns the numeric field `name` of the client `id` in CLIENT LIST.
#[track_caller]
fn get_client_stat(observer: &mut Client, id: &str, name: &str) -> usize {
    let line = observer.call(&format!("CLIENT LIST ID {id}")).to_text();
    line.split_whitespace().find_map(|field| field.strip_prefix(name)?.strip_prefix('=')?.parse().ok()).expect(name)
}

#[test]
fn client_list_reports_reads_pipelines_and_buffers() {
    const VALUE_BYTES: usize = 1 << 20;
    const REPLY_COUNT: usize = 32;
    for_each_thread_mode("", |server| {
        let (mut client, mut observer) = (server.connect(), server.connect());
        let id = client.get_client_info_field("id");
        let mut get_stat = |name| get_client_stat(&mut observer, &id, name);
        let counter_names = ["read-events", "avg-pipeline-len-sum", "avg-pipeline-len-cnt"];
        let [read_count, command_count, batch_count] = counter_names.map(&mut get_stat);
        client.call_pipeline(&["PING", "PING", "PING"]);
        assert_eq!(counter_names.map(&mut get_stat), [read_count + 1, command_count + 3, batch_count + 1]);

        client.call_args(&["SET", "large", &"x".repeat(VALUE_BYTES)]);
        client.send_commands(&[format!("MGET{}", " large".repeat(REPLY_COUNT))]);
        wait_until("the unread reply references the value", || get_stat("omem-shared") > VALUE_BYTES);
        assert!(get_stat("oll") > 1);
        client.read();
        wait_until("the output is written", || ["omem", "omem-shared", "oll", "obl"].map(&mut get_stat) == [0; 4]);

        client.send_commands(&["BLPOP list 0"]);
        wait_until("the command is blocked", || get_stat("argv-mem") == "BLPOPlist0".len());
    });
}

#[test]
fn info_reports_listeners_pipelines_and_pauses() {
    let server = Server::start("--priority-subnets 127.0.0.0/8");
    let mut client = server.connect();
    let port = client.get_info_field("tcp_port");
    let listener = client.get_info_field("listener0");
    assert!(listener.starts_with("name=tcp,bind=127.0.0.1") && listener.ends_with(&format!(",port={port}")));
    assert_eq!(client.get_stat("connected_priority_clients"), client.get_stat("connected_clients"));

    client.call_ok("CONFIG RESETSTAT");
    client.call_pipeline(&["GET a", "GET b", "GET c"]);
    let info = client.call("INFO stats clients debug").to_text();
    for expected in [
        "io_threaded_total_prefetch_entries:3\r",
        "avg_pipeline_length_sum:4\r\navg_pipeline_length_cnt:2\r\navg_pipeline_length:2.00\r",
        "paused_reason:none\r",
    ] {
        assert!(info.contains(expected), "{expected} is not in {info}");
    }
    assert!(info.contains("# Debug\r") && !client.call("INFO everything").to_text().contains("# Debug"));

    client.call_ok("CLIENT PAUSE 100000 WRITE");
    assert_eq!(["paused_reason", "paused_actions"].map(|name| client.get_info_field(name)), ["client_pause", "write"]);
    assert!((1..=100_000).contains(&client.get_stat("paused_timeout_milliseconds")));
}

#[test]
fn replica_counts_its_sync_attempts() {
    let (primary, replica) = (Server::start(""), Server::start(""));
    replica.replicate_from(&primary);
    let mut client = replica.connect();
    assert!(client.get_info_field("last_successful_sync_duration_ms").parse::<u64>().is_ok());
    assert_eq!(primary.connect().call("CLIENT KILL TYPE replica"), ":1");
    client.wait_for_stat("master_total_sync_attempts", 2);
    replica.wait_for_sync_with(&primary);
    assert_eq!(client.get_stat("master_current_sync_attempts"), 1);
    assert!(client.get_stat("master_link_up_since_seconds") <= client.get_stat("uptime_in_seconds"));
}

#[test]
fn sleeping_command_is_reported_as_off_cpu() {
    let server = Server::start("--enable-debug-command yes");
    let mut client = server.connect();
    client.call_ok("DEBUG SLEEP 0.05");
    let log = client.call("SLOWLOG GET 1");
    let [duration_us, cpu_us] = [2, 7].map(|index| log.as_items()[0].as_items()[index].to_string());
    let [duration_us, cpu_us] = [duration_us, cpu_us].map(|integer| integer[1..].parse::<u64>().unwrap());
    assert!((1..duration_us / 2).contains(&cpu_us), "{log}");
    assert!(client.get_stat("slow_command_off_cpu_events") > 0 && client.get_stat("eventloop_off_cpu_events") > 0);
}
