//! The module API: `RedisModule_Call`, key access, ACL permissions and keyspace notifications.

use super::{PROBE_MODULE, assert_replies, build_load_flags};
use crate::support::{Server, cluster, for_each_thread_mode, wait_until};

#[test]
fn unimplemented_api_function_is_not_exported() {
    let server = Server::start(&build_load_flags(&PROBE_MODULE));
    let steps = [("PROBE.HAS RedisModule_Call", ":1"), ("PROBE.HAS RedisModule_Fork", ":0"), ("PROBE.HAS Call", ":0")];
    assert_replies(&mut server.connect(), &steps);
}

#[test]
fn call_flags_select_the_protocol_and_the_checks() {
    let server = Server::start(&build_load_flags(&PROBE_MODULE));
    let format_errno = |number| format!("-ERRNO {number}");
    assert_replies(
        &mut server.connect(),
        &[
            ("PROBE.CALL '' HSET h a 1", ":1"),
            ("PROBE.CALL 0 HGETALL h", "['a', '1']"),
            ("PROBE.CALL '' BLPOP list 0", "nil-array"),
            ("PROBE.CALL '' PROBE.CALL '' ECHO deep", "'deep'"),
            ("PROBE.CALL '' NOTHING", &format_errno(libc::ENOENT)),
            ("PROBE.CALL '' GET", &format_errno(libc::EINVAL)),
            ("PROBE.CALL ? PING", &format_errno(libc::EBADF)),
            ("PROBE.CALL W DEL h", &format_errno(libc::ENOSPC)),
            ("PROBE.CALL SE SHUTDOWN", "-ERR command 'shutdown' is not allowed on script mode"),
            ("PROBE.CALL '' SELECT 3", "+OK"),
            ("PROBE.CALL '' MULTI", "+OK"),
            ("EVAL \"return redis.call('probe.call', '', 'hgetall', 'h')\" 0", "['a', '1']"),
        ],
    );
    assert_eq!(server.connect_resp3().call("PROBE.CALL 0 HGETALL h"), "{'a': '1'}");
    assert_eq!(server.connect().call("PROBE.CALL '' CLIENT LIST").to_text().matches("id=0").count(), 0);
}

#[test]
fn blocking_call_replies_asynchronously() {
    for_each_thread_mode(&build_load_flags(&PROBE_MODULE), |server| {
        let (mut blocked_client, mut other_client) = (server.connect(), server.connect());
        assert_eq!(blocked_client.call("PROBE.CALL K BLPOP list 0.001"), "nil-array");
        blocked_client.send_commands(&["PROBE.CALL K BLPOP list 0", "PING"]);
        other_client.wait_for_stat("total_blocking_keys", 1);
        assert_eq!(other_client.call("RPUSH list a"), ":1");
        assert_eq!(blocked_client.read_replies(2), "[['list', 'a'], +PONG]");
    });
}

#[test]
fn module_may_kill_its_own_caller() {
    for_each_thread_mode(&build_load_flags(&PROBE_MODULE), |server| {
        for mut client in server.connect_clients(3) {
            let id = client.call("CLIENT ID").as_integer();
            client.send_commands(&[&format!("PROBE.CALL '' CLIENT KILL ID {id}"), "SET ghost 1"]);
            client.read_until_closed();
        }
        let mut client = server.connect();
        client.wait_for_stat("connected_clients", 1);
        assert_eq!(client.call("EXISTS ghost"), ":0");
    });
}

#[test]
fn key_changes_abort_watchers_and_unblock_clients() {
    let server = Server::start(&build_load_flags(&PROBE_MODULE));
    let [mut client, mut watcher, mut blocked_client] = [(); 3].map(|()| server.connect());
    assert_eq!(watcher.call_pipeline(&["WATCH h", "MULTI"]), "[+OK, +OK]");
    blocked_client.send_commands(&["BLPOP to 0"]);
    client.wait_for_stat("blocked_clients", 1);
    assert_replies(
        &mut client,
        &[
            ("RPUSH from a b", ":2"),
            ("PROBE.MOVE from to", "'a'"),
            ("PROBE.MOVE from to", "'b'"),
            ("PROBE.MOVE from to", "nil"),
            ("PROBE.SWAP f 1 h", "nil"),
            ("PROBE.SWAP f 2 h", "'1'"),
            ("PROBE.SWAP f 2 to", "-ERR no hash"),
            ("PROBE.FILL s 40000 -1", ":40000"),
            ("GETRANGE s 39998 -1", "'xx'"),
            ("PROBE.FILL s 3 100000", ":3"),
            ("GET s", "'xxx'"),
            ("PERSIST s", ":1"),
        ],
    );
    assert_eq!(
        [blocked_client.read(), watcher.call("EXEC"), client.call("PROBE.KEYS").into_sorted()],
        ["['to', 'a']", "nil-array", "['h', 's', 'to']"]
    );
    client.call_pipeline(&Vec::from_iter((0..500).map(|number| format!("SET {number} v"))));
    assert_eq!(client.call("PROBE.KEYS").into_sorted(), client.call("KEYS *").into_sorted());
}

#[test]
fn acl_applies_to_module_commands_and_their_keys() {
    let rules = "--user some on nopass ~a* +probe.move +probe.swap +probe.call +get --user reader on nopass ~* +@read";
    let server = Server::start(&format!("{} {rules}", build_load_flags(&PROBE_MODULE)));
    let (mut client, denied_error) = (server.connect(), "-NOPERM No permissions to access a key");
    assert_replies(
        &mut client,
        &[
            ("COMMAND GETKEYS probe.swap f v h", "['h']"),
            ("AUTH some x", "+OK"),
            ("PROBE.MOVE a1 a2", "nil"),
            ("PROBE.MOVE a1 b", denied_error),
            ("PROBE.MOVE b", denied_error),
            ("PROBE.SWAP f v a", "nil"),
            ("PROBE.SWAP a a b", denied_error),
            ("PROBE.CALL CE GET b", denied_error),
            ("PROBE.CALL E GET b", "nil"),
            ("AUTH reader x", "+OK"),
            ("PROBE.KEYS", "-NOPERM User reader has no permissions to run the 'probe.keys' command"),
        ],
    );
}

#[test]
fn notifications_fire_after_each_command_and_their_jobs_after_the_transaction() {
    let server = Server::start(&build_load_flags(&PROBE_MODULE));
    let mut client = server.connect();
    assert_eq!(client.call("PROBE.LISTEN"), ":1", "the server never forks, so the fork event subscription is rejected");
    let replies =
        client.call_pipeline(&["MULTI", "RPUSH l a", "SET s v", "LPOP l", "PROBE.SEEN", "GET events", "EXEC"]);
    assert_eq!(replies.as_items()[6], "[:1, +OK, 'a', 'rpush lpop ', nil]");
    assert_replies(&mut client, &[("GET events", "'2'"), ("SET s v PX 1", "+OK")]);
    wait_until("the key has expired", || client.call("GET events") == "'3'");
    assert_replies(&mut client, &[("FLUSHALL", "+OK"), ("PROBE.SEEN", "'expired flushing flushed '")]);
}

#[test]
fn only_calls_flagged_for_replication_are_propagated() {
    let mut server =
        Server::start(&format!("{} --appendonly yes --enable-debug-command yes", build_load_flags(&PROBE_MODULE)));
    let mut client = server.connect();
    client.call_pipeline(&[
        "DEBUG SET-ACTIVE-EXPIRE 0",
        "PROBE.CALL ! SET kept 1",
        "PROBE.CALL '' SET lost 1",
        "PROBE.CALL !A SET lost 2",
        "PROBE.CALL !R INCR kept",
        "SET n 5 PX 1",
    ]);
    // The call lazily expires the key, and that deletion must be propagated for the replay.
    wait_until("the key has expired", || client.call("PROBE.CALL '' GET n") == "nil");
    assert_eq!(client.call("INCR n"), ":1");
    server.restart("");
    assert_eq!(server.connect().call("MGET kept lost n"), "['2', nil, '1']");
}

#[test]
fn long_doubles_are_read_and_written() {
    let server = Server::start(&build_load_flags(&PROBE_MODULE));
    let replies =
        server.connect().call_pipeline(&["5", "200", "inf", "1x", "nan", "''"].map(|it| format!("PROBE.HALVE {it}")));
    assert_eq!(replies, "['2.5', '100', 'inf', nil, nil, nil]");
}

#[test]
fn reload_fires_flush_events_and_then_a_loaded_event_per_key() {
    let server = Server::start(&format!("{} --enable-debug-command yes", build_load_flags(&PROBE_MODULE)));
    let replies = server.connect().call_pipeline(&["MSET a 1 b 2", "PROBE.LISTEN", "DEBUG RELOAD", "PROBE.SEEN"]);
    assert_eq!(replies.as_items()[3], "'flushing flushed loaded loaded '");
}

#[test]
fn module_commands_and_calls_respect_cluster_slot_ownership() {
    let nodes = ["0 8191", "8192 16383"].map(|slots| {
        let node = cluster::start_node(&build_load_flags(&PROBE_MODULE), |_| {});
        node.connect().call_ok(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        node
    });
    cluster::form_cluster(&nodes.each_ref());
    let moved_error = format!("-MOVED 15495 127.0.0.1:{}", nodes[1].port());
    assert_replies(
        &mut nodes[0].connect(),
        &[
            ("PROBE.SWAP f v b", "nil"),
            ("PROBE.SWAP f v a", &moved_error),
            ("PROBE.MOVE b c", "-CROSSSLOT Keys in request don't hash to the same slot"),
            ("PROBE.CALL '' HGET b f", "'v'"),
            ("PROBE.CALL '' SET a 1", &format!("-ERRNO {}", libc::EPERM)),
        ],
    );
    let mut subscriber = nodes[1].connect();
    subscriber.call("SUBSCRIBE news");
    assert_eq!(nodes[0].connect().call("PROBE.PUBLISH news hello"), ":0");
    assert_eq!(subscriber.read(), "['message', 'news', 'hello']");
}
