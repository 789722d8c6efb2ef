//! Module timers, file descriptors, event loop events, blocked clients and threads.

use super::{PROBE_MODULE, assert_replies, build_load_flags, get_module_stat};
use crate::support::{Client, Server, for_each_backend, for_each_thread_mode, wait_until};

/// Waits until the probe module has recorded exactly the space-separated events in `expected`.
#[track_caller]
fn assert_probe_events(client: &mut Client, expected: &str) {
    let mut events = String::new();
    wait_until(expected, || {
        events += &client.call("PROBE.SEEN").to_text();
        events.len() > expected.len()
    });
    assert_eq!(events.trim_end(), expected);
}

#[test]
fn only_elapsed_timers_fire() {
    let server = Server::start(&build_load_flags(&PROBE_MODULE));
    let mut client = server.connect();
    let replies =
        client.call_pipeline(&["PROBE.TIMERS 100000 10000000", "PROBE.STOP", "PROBE.STOP", "PROBE.TIMERS 1000 2"]);
    assert_eq!(replies, "[nil, :1, :0, nil]");
    wait_until("the short timers have fired", || get_module_stat(&mut client, "probe_fired") >= 1000);
    assert_eq!(get_module_stat(&mut client, "probe_fired"), 1000);
}

#[test]
fn module_is_notified_of_cron_and_of_each_sleep() {
    let server = Server::start(&build_load_flags(&PROBE_MODULE));
    let mut client = server.connect();
    wait_until("cron has run", || get_module_stat(&mut client, "probe_crons") > 1);
    let info = client.call("INFO probe_counts").to_text();
    let get_count = |name| info.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok()).unwrap();
    assert!(get_count("probe_sleeps:") > 1);
    assert_eq!(get_count("probe_wakes:"), get_count("probe_sleeps:") + 1);
}

#[test]
fn descriptor_callback_runs_until_it_is_unregistered() {
    for_each_backend(&build_load_flags(&PROBE_MODULE), |server| {
        let mut client = server.connect();
        for _ in 0..2 {
            assert_eq!(client.call("PROBE.PIPE"), ":5");
            assert_probe_events(&mut client, "piped closed");
        }
    });
}

#[test]
fn blocked_client_gets_one_reply_however_it_is_unblocked() {
    for_each_thread_mode(&build_load_flags(&PROBE_MODULE), |server| {
        let (mut blocked_client, mut other_client) = (server.connect(), server.connect());
        let id = blocked_client.call("CLIENT ID").as_integer();
        for (timeout_ms, unblocking_command, reply) in [
            (0, "PROBE.RELEASE".to_owned(), "'PROBE.HOLD'"),
            (0, format!("CLIENT UNBLOCK {id}"), "-TIMEOUT"),
            (0, format!("CLIENT UNBLOCK {id} ERROR"), "-UNBLOCKED client unblocked via CLIENT UNBLOCK"),
            (1, "PING".to_owned(), "-TIMEOUT"),
        ] {
            blocked_client.send_commands(&[&format!("PROBE.HOLD {timeout_ms}"), "ECHO next"]);
            other_client.wait_for_stat("blocked_clients", 1 - timeout_ms);
            other_client.call(&unblocking_command);
            assert_eq!([blocked_client.read(), blocked_client.read()], [reply, "'next'"]);
            if unblocking_command != "PROBE.RELEASE" {
                other_client.call("PROBE.RELEASE");
            }
            assert_probe_events(&mut other_client, "freed");
        }

        blocked_client.send_commands(&["PROBE.HOLD 0"]);
        other_client.wait_for_stat("blocked_clients", 1);
        drop(blocked_client);
        assert_probe_events(&mut other_client, "left");
        other_client.call("PROBE.RELEASE");
        assert_probe_events(&mut other_client, "freed");

        let expected_error = "[-ERR Blocking module command called from transaction]";
        assert_replies(
            &mut other_client,
            &[("MULTI", "+OK"), ("PROBE.HOLD 0", "+QUEUED"), ("EXEC", expected_error), ("PROBE.RELEASE", ":0")],
        );
        assert_probe_events(&mut other_client, "freed");
        other_client.call_ok("MODULE UNLOAD probe");
    });
}

#[test]
fn thread_has_exclusive_access_while_it_holds_the_global_lock() {
    for_each_thread_mode(&format!("{} --appendonly yes", build_load_flags(&PROBE_MODULE)), |server| {
        let mut client = server.connect();
        assert_eq!(client.call_pipeline(&["PROBE.THREAD"; 4]), "[:0, :0, :0, :0]");
        wait_until("the threads are done", || {
            let pair = client.call("MGET a b");
            assert_eq!(pair.as_items()[0], pair.as_items()[1]);
            pair == "['1000', '1000']"
        });
        server.restart("");
        assert_eq!(server.connect().call("MGET a b"), "['1000', '1000']");
    });
}

#[test]
fn clients_blocked_on_keys_are_served_in_order_when_the_callback_succeeds() {
    let mut server = Server::start(&format!("{} --appendonly yes", build_load_flags(&PROBE_MODULE)));
    let (mut other_client, mut blocked_clients) = (server.connect(), server.connect_clients(3));
    for (index, blocked_client) in blocked_clients.iter_mut().enumerate() {
        blocked_client.send_commands(&["PROBE.AWAIT 0 a b"]);
        other_client.wait_for_stat("blocked_clients", index as u64 + 1);
    }
    assert_eq!(other_client.call_pipeline(&["SET a string", "RPUSH b 1 2", "EXISTS b"]), "[+OK, :2, :0]");
    assert_eq!(
        [blocked_clients[0].read(), blocked_clients[1].read(), other_client.call("PROBE.AWAIT 1 b")],
        ["'1'", "'2'", "-TIMEOUT"]
    );
    drop(blocked_clients);
    assert_probe_events(&mut other_client, "freed freed freed freed");
    other_client.call_ok("MODULE UNLOAD probe");
    server.restart("");
    assert_eq!(server.connect().call("KEYS *"), "['a']", "the reply callback replicates the command");
}
