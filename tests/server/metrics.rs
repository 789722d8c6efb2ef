//! The `metrics-port` HTTP endpoint, and the thread statistics in INFO.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use crate::support::{Server, TEST_TIMEOUT, cluster, find_free_port, for_each_thread_mode, wait_for_value, wait_until};

fn enable_metrics_port(server: &Server) -> u16 {
    wait_for_value("a port is free", || {
        Some(find_free_port()).filter(|port| server.connect().call(&format!("CONFIG SET metrics-port {port}")) == "+OK")
    })
}

fn send_http_request(port: u16, request: &str) -> TcpStream {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    socket
}

fn fetch_http_response(port: u16, request: &str) -> String {
    let mut response = String::new();
    send_http_request(port, request).read_to_string(&mut response).unwrap();
    response
}

#[test]
fn metrics_are_served_despite_slow_or_malformed_requests() {
    for_each_thread_mode("", |server| {
        let (port, mut client) = (enable_metrics_port(server), server.connect());
        let _slow_connections = Vec::from_iter((0..40).map(|_| send_http_request(port, "GET /metr")));
        client.call_pipeline(&["SET a 1", "GET a", "GET b"]);
        let response = fetch_http_response(port, "GET /metrics?x=1 HTTP/1.1\r\nHost: x\r\n\r\n");
        for line in ["HTTP/1.1 200 OK", "redis_commands_total{cmd=\"get\"} 2", "redis_keyspace_misses_total 1"] {
            assert!(response.lines().any(|actual| actual == line), "{line} is not in {response}");
        }
        let oversized_request = format!("GET /{}", "x".repeat(8 * 1024 - 5));
        for (request, status) in [
            ("GET /ready HTTP/1.0\n\n", "200"),
            ("GET /other HTTP/1.1\r\n\r\n", "404"),
            ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
            ("\0\r\n", "400"),
            (&oversized_request, "431"),
        ] {
            assert_eq!(&fetch_http_response(port, request)[9..12], status);
        }
        assert!(fetch_http_response(port, "HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
        client.call_ok("REPLICAOF 127.0.0.1 0");
        assert!(fetch_http_response(port, "GET /ready HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 503"));
        client.call_ok("CONFIG SET metrics-port 0");
        assert!(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err());
    });
}

#[test]
fn cluster_node_reports_cluster_metrics_and_is_ready_only_in_state_ok() {
    for thread_count in [1, 3] {
        let node = cluster::start_node(&format!("--io-threads {thread_count}"), |_| {});
        let port = enable_metrics_port(&node);
        let assert_state = |ready_status: &str, expected_lines: &[&str]| {
            assert_eq!(&fetch_http_response(port, "GET /ready HTTP/1.1\r\n\r\n")[9..12], ready_status);
            let response = fetch_http_response(port, "GET /metrics HTTP/1.1\r\n\r\n");
            for expected in expected_lines {
                assert_eq!(response.lines().filter(|line| line == expected).count(), 1, "{expected} in {response}");
            }
        };
        assert_state("503", &["redis_cluster_enabled 1", "redis_cluster_state 0", "redis_cluster_known_nodes 1"]);
        node.connect().call_ok("CLUSTER ADDSLOTSRANGE 0 16383");
        cluster::wait_for_cluster_ok(&node);
        let lines = ["redis_cluster_state 1", "redis_cluster_slots_ok 16384", "redis_cluster_messages_sent_total 0"];
        assert_state("200", &lines);
    }
}

#[test]
fn longest_stall_is_reported_with_its_cause() {
    for_each_thread_mode("--enable-debug-command yes", |server| {
        let mut client = server.connect();
        // On a loaded machine, a longer stall may have another cause.
        wait_until("the command is the reported cause", || {
            client.run_commands(&["CONFIG RESETSTAT"]);
            client.run_commands(&["PING", "DEBUG SLEEP 0.1", "PING"]);
            wait_until("the stall is recorded", || client.get_stat("longest_stall_usec") >= 100_000);
            client.get_info_field("longest_stall_cause") == "command debug"
        });
        assert!(client.get_stat("eventloop_duration_cmd_sum") >= 100_000 && client.get_stat("batch_commands_max") == 3);
        assert_eq!(client.get_info_field("bio_lazy_free"), "pending=0");
    });
}
