//! Tests of one node's replies for a given nodes file. Key `b` hashes to slot 3300, `c` to 7365 and `a` to 15495.

use crate::cluster::{Cluster, ReplicationStatus};
use crate::commands::testing::{Harness, START_TIME_MS, create_fake_disk_io};
use crate::config::Config;

/// Replaces the placeholders `@P`, `@Q` and `@R` in `text` with node IDs.
fn expand_node_ids(text: &str) -> String {
    ["P", "Q", "R"]
        .iter()
        .fold(text.to_owned(), |text, it| text.replace(&format!("@{it}"), &it.to_lowercase().repeat(40)))
}

/// Starts the node `own_id_placeholder` in a cluster of the primaries `@P` and `@Q` and the replica `@R` of `@P`.
fn start_node(own_id_placeholder: &str) -> Harness {
    let nodes_file_text = "@P 10.0.0.1:6379@16379,,shard-id=@P master - 0 0 1 connected 0-8191\n\
        @Q 10.0.0.2:7000@17000,q.test,shard-id=@Q master - 0 0 2 connected 8192-16383\n\
        @R 10.0.0.3:6379@16379,,shard-id=@P slave @P 0 0 1 connected";
    let lines = nodes_file_text.lines().map(|line| match line.starts_with(own_id_placeholder) {
        true => line.replace(" master", " myself,master").replace(" slave", " myself,slave") + "\n",
        false => format!("{line}\n"),
    });
    let config = Config { cluster_enabled: true, databases: 1, ..Config::default() };
    let mut cluster = Cluster::new(&expand_node_ids(&String::from_iter(lines)), &config, 0, 1).unwrap();
    cluster.set_time_and_status(START_TIME_MS, ReplicationStatus::default());
    cluster.mark_saved(u64::MAX);
    Harness::from_parts(config, create_fake_disk_io(), Some(cluster))
}

#[track_caller]
fn assert_replies(server: &mut Harness, calls: &[(&str, &str)]) {
    calls
        .iter()
        .for_each(|(line, expected)| server.assert_replies(&[(&expand_node_ids(line), &expand_node_ids(expected))]));
}

const CROSSSLOT_ERROR: &str = "-CROSSSLOT Keys in request don't hash to the same slot";
const TRYAGAIN_ERROR: &str = "-TRYAGAIN Multiple keys request during rehashing of slot";
const MOVED_TO_Q_ERROR: &str = "-MOVED 15495 10.0.0.2:7000";

#[test]
fn commands_and_transactions_require_a_single_local_slot() {
    start_node("@P").assert_replies(&[
        ("MSET b 1 {b}2 2", "+OK"),
        ("GET a", MOVED_TO_Q_ERROR),
        ("SPUBLISH a hello", MOVED_TO_Q_ERROR),
        ("MGET b c", CROSSSLOT_ERROR),
        ("MULTI", "+OK"),
        ("GET b", "+QUEUED"),
        ("GET c", "+QUEUED"),
        ("EXEC", CROSSSLOT_ERROR),
        ("MULTI", "+OK"),
        ("GET a", MOVED_TO_Q_ERROR),
        ("EXEC", "-EXECABORT Transaction discarded because of previous errors."),
        ("CLUSTER GETKEYSINSLOT 7365 9", "[]"),
        ("CLUSTER COUNTKEYSINSLOT 3300", ":2"),
        ("SELECT 1", "-ERR SELECT is not allowed in cluster mode"),
        ("COPY b {b}3 DB 1", "-ERR Copying to another database is not allowed in cluster mode"),
        ("SORT {b}list BY {b}:* GET # GET {b}*->f", "[]"),
        (
            "SORT {b}list GET {*}",
            "-ERR GET option of SORT denied in Cluster mode when keys formed by the pattern may be in different slots.",
        ),
    ]);
}

#[test]
fn migrating_slot_is_served_by_the_node_that_has_the_keys() {
    let mut server = start_node("@P");
    let calls = [
        ("SET b 1", "+OK"),
        ("CLUSTER SETSLOT 3300 MIGRATING @Q", "+OK"),
        ("GET b", "1"),
        ("GET {b}2", "-ASK 3300 10.0.0.2:7000"),
        ("MGET b {b}2", TRYAGAIN_ERROR),
        ("CLUSTER SETSLOT 15495 IMPORTING @Q", "+OK"),
        ("SET a 1", MOVED_TO_Q_ERROR),
        ("ASKING", "+OK"),
        ("SET a 1", "+OK"),
        ("GET a", MOVED_TO_Q_ERROR),
        ("ASKING", "+OK"),
        ("MGET a {a}2", TRYAGAIN_ERROR),
        ("CLUSTER SETSLOT 15495 NODE @P", "+OK"),
        ("GET a", "1"),
        ("CLUSTER BUMPEPOCH", "+STILL 3"),
    ];
    assert_replies(&mut server, &calls);
}

#[test]
fn slot_reassignment_notifies_blocked_subscribed_and_multi_clients() {
    let mut server = start_node("@P");
    let [blocked_client, subscriber, multi_client] = [(); 3].map(|()| server.connect_client());
    for (client, line) in [
        (blocked_client, "BLPOP b 0"),
        (subscriber, "SSUBSCRIBE b"),
        (multi_client, "MULTI"),
        (multi_client, "SET b 1"),
    ] {
        server.run_command_as(client, line);
    }
    assert_replies(&mut server, &[("CLUSTER SETSLOT 3300 NODE @Q", "+OK")]);
    assert_eq!(
        [server.take_output(blocked_client), server.run_command_as(multi_client, "EXEC")],
        ["-MOVED 3300 10.0.0.2:7000"; 2]
    );
    assert_eq!(server.take_output(subscriber), "[sunsubscribe, b, :0]");
}

#[test]
fn replica_serves_only_reads_of_its_shard_after_readonly() {
    let moved_error = "-MOVED 3300 10.0.0.1:6379";
    start_node("@R").assert_replies(&[
        ("GET b", moved_error),
        ("READONLY", "+OK"),
        ("GET b", "nil"),
        ("SET b 1", moved_error),
        ("GET a", MOVED_TO_Q_ERROR),
        ("READWRITE", "+OK"),
        ("GET b", moved_error),
    ]);
}

#[test]
fn unassigned_slot_causes_clusterdown() {
    start_node("@P").assert_replies(&[
        ("CLUSTER DELSLOTS 3300", "+OK"),
        ("GET b", "-CLUSTERDOWN Hash slot not served"),
        ("GET c", "-CLUSTERDOWN The cluster is down"),
        ("CONFIG SET cluster-allow-reads-when-down yes", "+OK"),
        ("GET c", "nil"),
        ("SET c 1", "-CLUSTERDOWN The cluster is down and only accepts read commands"),
        ("CLUSTER ADDSLOTS 3300 3301", "-ERR Slot 3301 is already busy"),
        ("CLUSTER ADDSLOTSRANGE 3300 3300", "+OK"),
        ("SET c 1", "+OK"),
    ]);
}

#[test]
fn script_can_access_only_local_slots() {
    let mut server = start_node("@P");
    for (script, expected_prefix) in [
        ("redis.call('get', 'b') return redis.call('exists', 'c')", ":0"),
        ("return redis.call('get', 'a')", "-ERR Script attempted to access a non local key in a cluster node"),
        ("#!lua\\nredis.call('get', 'b') redis.call('get', 'c')", "-ERR Script attempted to access keys that do not"),
        ("#!lua flags=no-cluster\\nreturn 1", "-ERR Can not run script on cluster"),
    ] {
        let reply = server.run_command(&format!("EVAL \"{script}\" 0"));
        assert!(reply.starts_with(expected_prefix), "{script}: {reply}");
    }
}

#[test]
fn topology_replies_match_redis_format() {
    let slots = "[[:0, :8191, [10.0.0.1, :6379, @P, []]], [:8192, :16383, [10.0.0.2, :7000, @Q, [hostname, q.test]]]]";
    let calls = [
        ("CLUSTER SLOTS", slots),
        ("CLUSTER MYSHARDID", "@P"),
        ("CLUSTER REPLICAS @P", "[@R 10.0.0.3:6379@16379 slave @P 0 0 1 disconnected]"),
        ("CLUSTER KEYSLOT x{a}y", ":15495"),
        ("CLUSTER FORGET @P", "-ERR I tried hard but I can't forget myself..."),
    ];
    assert_replies(&mut start_node("@P"), &calls);
    assert_eq!(Harness::new().run_command("CLUSTER NODES"), "-ERR This instance has cluster support disabled");
}

#[test]
fn condition_keys_of_exec_must_be_in_the_local_slot_of_the_transaction() {
    let mut server = start_node("@P");
    for (command, conditions, expected) in
        [("GET b", "NX {b}2", "[nil]"), ("GET b", "NX c", CROSSSLOT_ERROR), ("PING", "NX a", MOVED_TO_Q_ERROR)]
    {
        server.assert_replies(&[("MULTI", "+OK"), (command, "+QUEUED"), (&format!("EXEC {conditions}"), expected)]);
    }
}

/// Makes `server` delete the keys of the scheduled slots, and resume the clients that wait for that.
fn finish_slot_deletions(server: &mut Harness) {
    while server.engine.admission.has_pending_slot_deletions() {
        server.engine.run_slot_deletion_step();
    }
    server.advance_clock(0);
}

#[test]
fn keys_of_an_unserved_slot_are_hidden_until_they_are_trimmed() {
    let mut server = start_node("@P");
    let calls = [
        ("MSETEX 2 b 1 {b}2 2 PX 10", ":1"),
        ("SET c 1", "+OK"),
        ("TRIMSLOTS RANGES 1 3300 3300", "-ERR the slot 3300 is served by this node"),
        ("CLUSTER DELSLOTS 3300", "+OK"),
        ("DBSIZE", ":1"),
        ("KEYS *", "[c]"),
        ("KEYS b", "[]"),
        ("SCAN 0", "[0, [c]]"),
        ("RANDOMKEY", "c"),
        ("CLUSTER COUNTKEYSINSLOT 3300", ":0"),
        ("CLUSTER GETKEYSINSLOT 3300 9", "[]"),
    ];
    assert_replies(&mut server, &calls);
    server.advance_clock(11);
    server.run_active_expiry();
    assert_eq!(server.engine.keyspace.databases()[0].table().len(), 3);
    server.take_propagated();
    server.assert_replies(&[
        ("TRIMSLOTS RANGES 2 3300 3300", "-ERR invalid number of ranges"),
        ("TRIMSLOTS RANGES 1 3300 3300", "+OK"),
    ]);
    server.run_command("CLUSTER SETSLOT 3300 STABLE").find("There is a pending trim job for slot 3300").unwrap();
    finish_slot_deletions(&mut server);
    assert_eq!(server.engine.keyspace.databases()[0].table().len(), 1);
    assert!(server.run_command("CLUSTER INFO").contains("active_trim_current_job_trimmed:2"));
}

#[test]
fn hidden_keys_expire_once_their_slot_is_served_and_are_never_evicted() {
    let mut server = start_node("@P");
    server.assert_replies(&[("SET b 1 PX 10", "+OK"), ("SET c 1", "+OK"), ("CLUSTER DELSLOTS 3300", "+OK")]);
    server.advance_clock(11);
    server.run_active_expiry();
    server.assert_replies(&[("CONFIG SET maxmemory-policy allkeys-lru maxmemory 1", "+OK"), ("DBSIZE", ":0")]);
    assert_eq!(server.engine.keyspace.databases()[0].table().len(), 1);
    server.assert_replies(&[("CONFIG SET maxmemory 0", "+OK"), ("CLUSTER ADDSLOTS 3300", "+OK"), ("DBSIZE", ":1")]);
    server.run_active_expiry();
    server.assert_replies(&[("DBSIZE", ":0")]);
}

#[test]
fn migration_commands_validate_their_arguments() {
    let mut server = start_node("@P");
    server.assert_replies(&[
        ("CLUSTER MIGRATION IMPORT 9000", "-ERR wrong number of arguments for 'cluster|migration' command"),
        ("CLUSTER MIGRATION IMPORT 9000 16384", "-ERR Invalid or out of range slot"),
        ("CLUSTER MIGRATION IMPORT 9000 9001 9001 9002", "-ERR Slot 9001 specified multiple times"),
        ("CLUSTER MIGRATION IMPORT 0 1", "-ERR this node is already the owner of the slot range"),
        ("CLUSTER MIGRATION IMPORT 8191 8192", "-ERR slots belong to different source nodes"),
        ("CLUSTER MIGRATION STATUS x", "-ERR unknown argument"),
        ("CLUSTER MIGRATION CANCEL ALL", ":0"),
    ]);
    let task_id = server.run_command("CLUSTER MIGRATION IMPORT 9005 9009 9000 9004");
    server.assert_replies(&[
        ("CLUSTER MIGRATION IMPORT 9009 9010", "-ERR overlapping import exists for slot range: 9009-9010"),
        ("CLUSTER MIGRATION IMPORT 9010 9010", "-ERR another ASM task is already in progress"),
        (&format!("CLUSTER MIGRATION CANCEL ID {task_id}"), ":1"),
    ]);
    let expected = format!(
        "[[id, {task_id}, slots, 9000-9009, source, @Q, dest, @P, operation, import, state, canceled, last_error, \
         Cancelled due to user request (state: none, rdb_channel_state: none), retries, :0, create_time, "
    );
    let status = server.run_command("CLUSTER MIGRATION STATUS ALL");
    assert!(status.starts_with(&expand_node_ids(&expected)), "{status}");
    start_node("@R")
        .assert_replies(&[("CLUSTER MIGRATION IMPORT 9000 9000", "-ERR slot migration not allowed on replica.")]);
}

#[test]
fn internal_secret_grants_only_the_protocol_between_nodes() {
    let mut server = start_node("@P");
    let secret = server.engine.admission.routes().internal_secret.unwrap().escape_ascii().to_string();
    let calls = [
        ("AUTH 'internal connection' x", "-WRONGPASS invalid internal password"),
        (&format!("AUTH 'internal connection' {secret}"), "+OK"),
        ("GET b", "-NOPERM An internal connection has no permissions to run the 'get' command"),
        ("CLUSTER SYNCSLOTS SYNC @R 0 1", "-ERR CLUSTER SYNCSLOTS SYNC requires CONF NODE-ID first"),
        ("CLUSTER SYNCSLOTS CONF NODE-ID @R", "+OK"),
        ("CLUSTER SYNCSLOTS SYNC @R 0 1", "-ERR Destination node @R is not a master"),
        ("CLUSTER SYNCSLOTS SYNC @R 9000 9000", "-ERR This node is not the owner of the slots"),
        ("CLUSTER SYNCSLOTS RDBCHANNEL @R", "-ERR No slot migration task in progress"),
        ("RESET", "+RESET"),
    ];
    assert_replies(&mut server, &calls);
    let reply = server.run_command("CLUSTER SYNCSLOTS STREAM-EOF");
    assert!(reply.starts_with("-ERR CLUSTER SYNCSLOTS subcommands are only allowed for internal clients"), "{reply}");
}

#[test]
fn internal_secret_bypasses_acls_only_if_the_bus_is_trusted() {
    for rule in [">password", "-sync", "resetkeys"] {
        let mut server = start_node("@P");
        let secret = server.engine.admission.routes().internal_secret.unwrap().escape_ascii().to_string();
        let command = format!("AUTH 'internal connection' {secret}");
        server.assert_replies(&[(&format!("ACL SETUSER default {rule}"), "+OK")]);
        assert!(server.run_command(&command).starts_with("-DENIED An internal connection would bypass"), "{rule}");
        server.assert_replies(&[("CONFIG SET cluster-bus-port-protected-mode no", "+OK"), (&command, "+OK")]);
    }
}

#[test]
fn migration_stream_has_only_the_writes_to_its_slots() {
    let encode_commands = |lines: &[&str]| {
        let mut log = Vec::new();
        lines.iter().for_each(|line| crate::protocol::encode_command(&mut log, line.split(' ')));
        log
    };
    let (table, slots) = (crate::commands::get_command_table(), crate::store::SlotSet::from_iter([3300]));
    let select_commands = |lines| table.select_slot_commands(&encode_commands(lines), &slots);
    assert_eq!(
        select_commands(&["SELECT 0", "MULTI", "SET b 1", "DEL a c", "DEL b {b}2", "EXEC"]),
        Ok(encode_commands(&["SET b 1", "DEL b {b}2"]))
    );
    assert_eq!(select_commands(&["DEL a b"]), Err("propagating cross slot command"));
}

#[test]
fn slot_stats_count_network_bytes_while_enabled() {
    let mut server = start_node("@P");
    let blocked_client = server.connect_client();
    server.assert_replies(&[
        ("MSET b 1 {b}2 2", "+OK"),
        ("CLUSTER SLOT-STATS SLOTSRANGE 8191 9000", "[[:8191, [key-count, :0]]]"),
        ("CLUSTER SLOT-STATS ORDERBY key-count LIMIT 2", "[[:3300, [key-count, :2]], [:0, [key-count, :0]]]"),
        ("CLUSTER SLOT-STATS ORDERBY cpu-usec", "-ERR Unrecognized sort metric for ORDERBY."),
        ("CLUSTER SLOT-STATS ORDERBY key-count ASC DESC", "-ERR Multiple filters of the same type are disallowed."),
        ("CONFIG SET cluster-slot-stats-enabled net", "+OK"),
    ]);
    server.send_command(blocked_client, &["BLPOP", "c", "0"]);
    [&["MULTI"][..], &["LPUSH", "c", "x"], &["EXEC"]].into_iter().for_each(|args| server.send_command(0, args));
    server.take_output(0);
    // In: BLPOP (29), MULTI (15), LPUSH (29), EXEC (14). Out: QUEUED (9), EXEC (8), BLPOP (18).
    let expected = "[[:7365, [key-count, :0, network-bytes-in, :87, network-bytes-out, :35]]]";
    server.assert_replies(&[
        ("CLUSTER SLOT-STATS ORDERBY network-bytes-out LIMIT 1", expected),
        ("CONFIG RESETSTAT", "+OK"),
        ("CLUSTER SLOT-STATS SLOTSRANGE 7365 7365", &expected.replace(":87", ":0").replace(":35", ":0")),
        ("CONFIG SET cluster-slot-stats-enabled mem", "+OK"),
        ("SET c 1", "+OK"),
    ]);
    let expected = format!("[[:7365, [key-count, :1, memory-bytes, {}]]]", server.run_command("MEMORY USAGE c"));
    server.assert_replies(&[("CLUSTER SLOT-STATS SLOTSRANGE 7365 7365", &expected)]);
}

#[test]
fn clusterscan_visits_each_key_and_then_points_to_the_next_node() {
    let mut server = start_node("@P");
    (0..300).for_each(|index| _ = server.run_command(&format!("SET {{{}}}{index} 1", ["b", "c"][index % 2])));
    let (mut cursor, mut keys) = ("0".to_owned(), Vec::new());
    let final_reply = loop {
        let reply = server.run_command(&format!("CLUSTERSCAN {cursor} COUNT 40"));
        let Some((next_cursor, batch)) = reply.trim_matches(['[', ']']).split_once(", ") else { break reply };
        keys.extend(batch.trim_start_matches('[').split_terminator(", ").map(str::to_owned));
        cursor = next_cursor.to_owned();
    };
    assert_eq!(final_reply, "-MOVED 8192 10.0.0.2:7000");
    assert_eq!((keys.len(), std::collections::BTreeSet::from_iter(keys).len()), (300, 300));
    server.assert_replies(&[
        ("CLUSTERSCAN 0 MATCH {Qi}*", "[0-{Qi}-0, []]"),
        ("CLUSTERSCAN 0 MATCH {b}* SLOT 1", "[0, []]"),
        ("CLUSTERSCAN other-{b}-99 MATCH {b}10 COUNT 999", "[0, [{b}10]]"),
        ("CLUSTERSCAN 0-{b}-0 SLOT 1", "-ERR Cursor slot mismatch with SLOT argument"),
        ("CLUSTERSCAN 0-{b}", "-ERR Invalid cursor"),
    ]);
}

#[test]
fn flushslot_of_many_keys_makes_commands_on_the_slot_wait() {
    let mut server = start_node("@P");
    let other_client = server.connect_client();
    server.assert_replies(&[("SET b 1", "+OK"), ("SET c 1", "+OK"), ("CLUSTER FLUSHSLOT 3300 SYNC", "+OK")]);
    assert_eq!(server.take_propagated().last().unwrap(), "UNLINK b");
    server.assert_replies(&[("CONFIG SET deferred-command-threshold 1", "+OK"), ("SET b 2", "+OK")]);
    assert_eq!(server.run_command("CLUSTER FLUSHSLOT 3300"), "");
    assert_eq!(["DBSIZE", "GET c", "GET b"].map(|line| server.run_command_as(other_client, line)), [":1", "1", ""]);
    finish_slot_deletions(&mut server);
    assert_eq!([server.take_output(0), server.take_output(other_client)], ["+OK", "nil"]);
}

#[test]
fn valkey_options_of_replicate_and_setslot() {
    let calls = [
        ("CLUSTER SETSLOT 1 MIGRATING @Q TIMEOUT 100", "+OK"),
        ("CLUSTER SETSLOT 1 STABLE TIMEOUT", "-ERR Missing timeout value"),
        ("CLUSTER SETSLOT 1 STABLE TIMEOUT -1", "-ERR timeout is negative"),
        ("CLUSTER REPLICATE NO ONE", "+OK"),
        ("CLUSTER MYSHARDID", "@P"),
    ];
    assert_replies(&mut start_node("@P"), &calls);
    let mut replica = start_node("@R");
    assert_replies(&mut replica, &[("CLUSTER REPLICATE NO ONE", "+OK"), ("CLUSTER REPLICAS @P", "[]")]);
    assert_ne!(replica.run_command("CLUSTER MYSHARDID"), expand_node_ids("@P"));
}

#[test]
fn hotkeys_session_is_limited_to_the_selected_slots() {
    let mut server = start_node("@P");
    server.assert_replies(&[
        ("HOTKEYS START METRICS 1 NET SLOTS 1 15495", "-ERR slot 15495 not handled by this node"),
        ("HOTKEYS START METRICS 1 NET SLOTS 2 5 5", "-ERR duplicate slot number"),
        ("HOTKEYS START METRICS 1 NET SLOTS 2 5", "-ERR not enough slot numbers provided"),
        ("HOTKEYS START METRICS 1 NET SLOTS 3 3300 6 5 COUNT 2", "+OK"),
        ("GET b", "nil"),
        ("GET c", "nil"),
    ]);
    let results = server.run_command("HOTKEYS GET");
    for expected in [
        "selected-slots, [[:5, :6], [:3300]],",
        "net-bytes-all-commands-selected-slots, :25, net-bytes-all-commands-all-slots, :50,",
        "by-net-bytes, [b, :25]]]",
    ] {
        assert!(results.contains(expected), "{expected} is not in {results}");
    }
}
