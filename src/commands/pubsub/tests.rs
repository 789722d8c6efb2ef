use crate::commands::testing::Harness;
use crate::engine::SubscriptionType;
use crate::protocol::MIN_SHARED_BYTES;

/// Returns a server with `settings` whose second client has executed `commands`.
fn create_server_with_subscriber(settings: &[(&str, &str)], commands: &[&str]) -> Harness {
    let mut server = Harness::with_settings(settings);
    let subscriber = server.connect_client();
    commands.iter().for_each(|command| drop(server.run_command_as(subscriber, command)));
    server
}

#[test]
fn publish_reaches_channels_and_patterns_but_not_shard_channels() {
    let mut server = create_server_with_subscriber(&[], &["SUBSCRIBE news", "PSUBSCRIBE n* x*", "SSUBSCRIBE news"]);
    server.assert_replies(&[("PUBLISH news a", ":2"), ("SPUBLISH news b", ":1"), ("PUBLISH other c", ":0")]);
    assert_eq!(server.take_output(1), "[message, news, a] | [pmessage, n*, news, a] | [smessage, news, b]");
    server.assert_replies(&[
        ("PUBSUB CHANNELS", "[news]"),
        ("PUBSUB SHARDCHANNELS x*", "[]"),
        ("PUBSUB NUMSUB news other", "[news, :1, other, :0]"),
        ("PUBSUB NUMPAT", ":2"),
    ]);
    assert!(server.take_propagated().is_empty());
}

#[test]
fn confirmations_report_subscription_counts_and_last_unsubscribe_exits_subscriber_mode() {
    let mut server = Harness::new();
    server.assert_replies(&[
        ("UNSUBSCRIBE", "[unsubscribe, nil, :0]"),
        ("SUBSCRIBE a a b", "[subscribe, a, :1] | [subscribe, a, :1] | [subscribe, b, :2]"),
        ("PSUBSCRIBE a", "[psubscribe, a, :3]"),
        ("SSUBSCRIBE a", "[ssubscribe, a, :1]"),
        ("UNSUBSCRIBE", "[unsubscribe, a, :2] | [unsubscribe, b, :1]"),
        ("PUNSUBSCRIBE x a", "[punsubscribe, x, :1] | [punsubscribe, a, :0]"),
    ]);
    assert!(server.run_command("GET a").starts_with("-ERR Can't execute 'get'"));
    server.assert_replies(&[("SUNSUBSCRIBE", "[sunsubscribe, a, :0]"), ("GET a", "nil")]);
}

#[test]
fn disconnect_removes_all_subscriptions() {
    let mut server = create_server_with_subscriber(&[], &["SUBSCRIBE a b", "PSUBSCRIBE *", "SSUBSCRIBE c"]);
    server.disconnect_client(1);
    server.assert_replies(&[("PUBLISH a x", ":0"), ("SPUBLISH c x", ":0")]);
    assert_eq!(
        (
            server.engine.pubsub.subscribed_client_count(),
            server.engine.pubsub.iter_names(SubscriptionType::Channel).len()
        ),
        (0, 0)
    );
}

#[test]
fn message_to_the_publisher_follows_the_exec_reply() {
    let mut server = Harness::new();
    ["MULTI", "SUBSCRIBE a", "PUBLISH a x", "GET k"].iter().for_each(|command| drop(server.run_command(command)));
    assert_eq!(server.run_command("EXEC"), "[[subscribe, a, :1], :1, nil] | [message, a, x]");
}

#[test]
fn messages_and_confirmations_are_pushed_even_while_replies_are_off() {
    let mut server = Harness::new();
    server.run_command("HELLO 3");
    server.assert_replies(&[
        ("CLIENT REPLY OFF", ""),
        ("SUBSCRIBE a", ">[subscribe, a, :1]"),
        ("PUBLISH a x", ">[message, a, x]"),
    ]);
    server.assert_replies(&[("RESET", "+RESET"), ("PUBLISH a x", ":0")]);
}

#[test]
fn large_message_is_delivered_intact_to_every_subscription() {
    let mut server = create_server_with_subscriber(&[], &["SUBSCRIBE a", "PSUBSCRIBE a"]);
    let text = "x".repeat(MIN_SHARED_BYTES);
    assert_eq!(server.run_command(&format!("PUBLISH a {text}")), ":2");
    assert_eq!(server.take_output(1), format!("[message, a, {text}] | [pmessage, a, a, {text}]"));
}

#[test]
fn copied_and_shared_messages_reach_resp2_and_resp3_subscribers_in_order() {
    let mut server = Harness::new();
    let subscribers = [("2", ""), ("3", ">"), ("2", ""), ("3", ">")].map(|(version, type_prefix)| {
        let subscriber = server.connect_client();
        server.run_command_as(subscriber, &format!("HELLO {version}"));
        server.run_command_as(subscriber, "SUBSCRIBE a");
        (subscriber, type_prefix)
    });
    let mut rng = fastrand::Rng::with_seed(1);
    let messages = Vec::from_iter((0..50).map(|_| {
        let message_len = rng.usize(..2 * MIN_SHARED_BYTES) >> rng.u8(..8);
        String::from_iter((0..=message_len).map(|_| rng.alphanumeric()))
    }));
    // The transaction makes all messages accumulate in the push buffers.
    server.run_command("MULTI");
    messages.iter().for_each(|message| drop(server.run_command(&format!("PUBLISH a {message}"))));
    server.run_command("EXEC");
    for (subscriber, type_prefix) in subscribers {
        let expected = Vec::from_iter(messages.iter().map(|message| format!("{type_prefix}[message, a, {message}]")));
        assert_eq!(server.take_output(subscriber), expected.join(" | "));
    }
}

#[test]
fn keyspace_and_keyevent_notifications_are_published() {
    let mut server = create_server_with_subscriber(&[("notify-keyspace-events", "KE$")], &["PSUBSCRIBE *"]);
    server.assert_replies(&[("SET a 1", "+OK"), ("GET b", "nil")]);
    assert_eq!(server.take_output(1), "[pmessage, *, __keyspace@0__:a, set] | [pmessage, *, __keyevent@0__:set, a]");
}

#[test]
fn keymiss_new_and_overwritten_are_separate_event_classes() {
    let mut server =
        create_server_with_subscriber(&[("notify-keyspace-events", "Knom")], &["SUBSCRIBE __keyspace@0__:a"]);
    server.assert_replies(&[("GET a", "nil"), ("SET a 1", "+OK"), ("SET a 2", "+OK")]);
    let expected = ["keymiss", "new", "overwritten"].map(|event| format!("[message, __keyspace@0__:a, {event}]"));
    assert_eq!(server.take_output(1), expected.join(" | "));
}

#[test]
fn key_events_are_not_recorded_without_subscribers() {
    let mut server = create_server_with_subscriber(&[("notify-keyspace-events", "KEA")], &["SUBSCRIBE a"]);
    assert!(!server.engine.keyspace.key_events.subscribed_classes.is_empty());
    server.disconnect_client(1);
    assert!(server.engine.keyspace.key_events.subscribed_classes.is_empty());
}

#[test]
fn each_subkey_flag_selects_one_channel_format() {
    for (flags, expected) in [
        ("Sh", "__subkeyspace@0__:h, hset|1:a,2:bc"),
        ("Th", "__subkeyevent@0__:hset, 1:h|1:a,2:bc"),
        ("Ih", "__subkeyspaceitem@0__:h\na, hset] | [pmessage, *, __subkeyspaceitem@0__:h\nbc, hset"),
        ("Vh", "__subkeyspaceevent@0__:hset|h, 1:a,2:bc"),
    ] {
        let mut server = create_server_with_subscriber(&[("notify-keyspace-events", flags)], &["PSUBSCRIBE *"]);
        server.assert_replies(&[("SADDEX s MEMBERS 1 a", ":1"), ("HSET h a 1 bc 2", ":2")]);
        assert_eq!(server.take_output(1), format!("[pmessage, *, {expected}]"));
    }
}

#[test]
fn subkey_notifications_name_the_changed_fields_and_members() {
    let settings = [("notify-keyspace-events", "Shs"), ("deferred-command-threshold", "0")];
    let mut server = create_server_with_subscriber(&settings, &["PSUBSCRIBE *"]);
    for (command, expected) in [
        ("HSETEX k PX 5 FIELDS 2 a 1 b 2", &["hset|1:a,1:b", "hexpire|1:a,1:b"][..]),
        ("HGET k a", &["hexpired|1:a"]),
        ("HINCRBY k b 1", &["hexpired|1:b", "hincrby|1:b"]),
        ("HGETEX k EX 9 FIELDS 2 a b", &["hexpire|1:b"]),
        ("HPERSIST k FIELDS 2 a b", &["hpersist|1:b"]),
        ("HDEL k a b b", &["hdel|1:b"]),
        ("HSETEX k PX 5 FIELDS 1 a 1", &["hset|1:a", "hexpire|1:a"]),
        ("HGET k a", &[]),
        ("SADD k a b", &[]),
        ("SADDEX k KEEPTTL MEMBERS 2 b c", &["sadd|1:c"]),
        ("SEXPIRE k 0 MEMBERS 2 c d", &["srem|1:c"]),
        ("SPEXPIRE k 5 MEMBERS 2 a d", &["sexpire|1:a"]),
        ("SUNIONSTORE copy k", &["sexpired|1:a"]),
    ] {
        server.run_command(command);
        let expected = Vec::from_iter(expected.iter().map(|it| format!("[pmessage, *, __subkeyspace@0__:k, {it}]")));
        assert_eq!(server.take_output(1), expected.join(" | "), "{command}");
        server.advance_clock(6);
    }
}

#[test]
fn job_publishes_the_members_that_it_expires() {
    let settings = [("notify-keyspace-events", "Ss"), ("deferred-command-threshold", "0")];
    let mut server = create_server_with_subscriber(&settings, &["PSUBSCRIBE *"]);
    let members = String::from_iter((0..3000).map(|number| format!(" m{number}")));
    server.assert_replies(&[(&format!("SADDEX s PX 5 MEMBERS 3000 {members}"), ":1")]);
    server.advance_clock(6);
    server.pause_jobs();
    server.take_output(1);
    server.assert_replies(&[("SPOP s", "")]);
    let inline_count = server.take_output(1).matches(":m").count();
    server.resume_jobs();
    assert!(inline_count < 3000);
    assert_eq!(server.take_output(1).matches(":m").count(), 3000 - inline_count);
}

#[test]
fn smove_publishes_sexpire_even_if_the_destination_has_the_same_ttl() {
    let mut server = create_server_with_subscriber(&[("notify-keyspace-events", "Es")], &["PSUBSCRIBE *:sexpire"]);
    server.assert_replies(&[("SADDEX a EX 9 MEMBERS 1 m", ":1"), ("COPY a b", ":1"), ("SMOVE a b m", ":1")]);
    let expected = ["a", "b"].map(|key| format!("[pmessage, *:sexpire, __keyevent@0__:sexpire, {key}]"));
    assert_eq!(server.take_output(1), expected.join(" | "));
}

#[test]
fn overwritten_event_follows_a_generic_event_and_precedes_others() {
    let mut server = create_server_with_subscriber(&[("notify-keyspace-events", "KAo")], &["PSUBSCRIBE *:a"]);
    server.assert_replies(&[("MSET a 1 b 2", "+OK"), ("SET a 3", "+OK"), ("COPY b a REPLACE", ":1")]);
    let events = ["set", "overwritten", "set", "copy_to", "overwritten"];
    let expected = events.map(|event| format!("[pmessage, *:a, __keyspace@0__:a, {event}]"));
    assert_eq!(server.take_output(1), expected.join(" | "));
}
