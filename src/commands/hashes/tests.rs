use std::collections::HashSet;

use crate::commands::testing::{Harness, START_TIME_MS};
use crate::store::{EventClass, ExpiryMode, Key};

/// Runs `test` with the hash `h` (fields a, b and c) in the listpack encoding, then in the hashtable encoding.
fn for_each_encoding(test: impl Fn(&mut Harness)) {
    for limit in ["512", "0"] {
        let mut server = Harness::with_settings(&[("hash-max-ziplist-entries", limit)]);
        server.assert_replies(&[("HSET h a 1 b 2 c 3", ":3")]);
        server.take_propagated();
        test(&mut server);
    }
}

fn split_reply(reply: &str) -> Vec<&str> {
    reply.split(['[', ']', ',', ' ']).filter(|element| !element.is_empty()).collect()
}

fn add_fields(server: &mut Harness, options: &str, count: usize) {
    let pairs: String = (0..count).map(|number| format!(" f{number} v")).collect();
    server.assert_replies(&[(&format!("HSETEX h {options} FIELDS {count}{pairs}"), ":1")]);
}

fn count_expiring_hashes(server: &Harness) -> Vec<usize> {
    server.engine.keyspace.databases()[..2].iter().map(|database| database.volatile_collection_count()).collect()
}

#[test]
fn fields_are_set_read_and_removed() {
    for_each_encoding(|server| {
        server.assert_replies(&[
            ("HSET h a longer d 4", ":1"),
            ("HSETNX h a 5", ":0"),
            ("HMGET h a x d", "[longer, nil, 4]"),
            ("HSTRLEN h a", ":6"),
            ("HINCRBY h b -5", ":-3"),
            ("HINCRBY h a 1", "-ERR hash value is not an integer"),
            ("HINCRBY h d 9223372036854775807", "-ERR increment or decrement would overflow"),
            ("HINCRBYFLOAT h c 0.5", "3.5"),
            ("HGETDEL h FIELDS 3 a a d", "[longer, nil, 4]"),
            ("HDEL h b x", ":1"),
            ("HGETALL h", "[c, 3.5]"),
            ("HSCAN h 0 NOVALUES", "[0, [c]]"),
            ("HDEL h c", ":1"),
        ]);
        assert!(server.engine.keyspace.databases()[0].table().is_empty());
    });
}

#[test]
fn encoding_depends_on_listpack_limits() {
    let mut server = Harness::with_settings(&[("hash-max-listpack-entries", "2"), ("hash-max-listpack-value", "3")]);
    for (command, encoding) in [
        ("HSET a 1 abc 2 abc", "listpack"),
        ("HEXPIRE a 9 FIELDS 1 1", "listpackex"),
        ("HSET a 3 abc", "hashtable"),
        ("HSET b 1 abcd", "hashtable"),
        ("HINCRBY c abcd 1", "hashtable"),
    ] {
        server.run_command(command);
        let key = Key::new(split_reply(command)[1].as_bytes());
        assert_eq!(server.engine.keyspace.peek_entry(0, key).unwrap().encoding(), encoding, "{command}");
    }
    server.assert_replies(&[("HTTL a FIELDS 2 1 2", "[:9, :-1]")]);
}

#[test]
fn hrandfield_returns_distinct_or_repeated_fields_and_rejects_oversized_replies() {
    for_each_encoding(|server| {
        add_fields(server, "", 97);
        for (count, expected) in [(5, 5), (60, 60), (200, 100), (-3000, 100)] {
            let reply = server.run_command(&format!("HRANDFIELD h {count}"));
            assert_eq!(split_reply(&reply).len(), if count < 0 { 3000 } else { expected });
            assert_eq!(HashSet::<_>::from_iter(split_reply(&reply)).len(), expected);
        }
        let too_large_error = "-ERR value is out of range, the reply would be too large";
        server.send_command(0, &["HSET", "long", "f", &"x".repeat(1 << 20)]);
        server.take_output(0);
        server.assert_replies(&[
            ("HRANDFIELD h -9223372036854775807", too_large_error),
            ("HRANDFIELD long -1000 WITHVALUES", too_large_error),
            ("HRANDFIELD long -2", "[f, f]"),
            ("HRANDFIELD missing -9223372036854775807", "[]"),
        ]);
    });
}

#[test]
fn field_ttls_are_propagated_as_absolute_times() {
    for_each_encoding(|server| {
        server.assert_replies(&[
            ("HPEXPIRE h 1500 FIELDS 2 a x", "[:1, :-2]"),
            ("HEXPIRE h 9 NX FIELDS 2 a b", "[:0, :1]"),
            ("HTTL h FIELDS 4 a b c x", "[:2, :9, :-1, :-2]"),
            ("HINCRBYFLOAT h a 1", "2"),
            ("HGETEX h PERSIST FIELDS 1 a", "[2]"),
            ("HSETEX h FNX PX 5 FIELDS 2 d 4 a 1", ":0"),
            ("HSETEX h FXX PX 5 FIELDS 1 a 7", ":1"),
            ("HSETEX h EX 0 FIELDS 1 a 7", ":1"),
            ("HEXPIREAT h 1 FIELDS 1 c", "[:2]"),
            ("HKEYS h", "[b]"),
        ]);
        let expected = [
            &format!("HPEXPIREAT h {} FIELDS 1 a", START_TIME_MS + 1500),
            &format!("HPEXPIREAT h {} NX FIELDS 1 b", START_TIME_MS + 9000),
            "HSETEX h KEEPTTL FIELDS 1 a 2",
            "HPERSIST h FIELDS 1 a",
            &format!("HSETEX h PXAT {} FIELDS 1 a 7", START_TIME_MS + 5),
            "HDEL h a",
            "HDEL h c",
        ];
        assert_eq!(server.take_propagated(), expected);
    });
}

#[test]
fn invalid_field_lists_are_rejected_without_changes() {
    for_each_encoding(|server| {
        server.assert_replies(&[
            ("HEXPIRE h -1 FIELDS 1 a", "-ERR invalid expire time, must be >= 0"),
            ("HPEXPIREAT h 70368744177664 FIELDS 1 a", "-ERR invalid expire time in 'hpexpireat' command"),
            ("HEXPIRE h 9 NX FIELDS 1 a XX", "-ERR Multiple condition flags specified"),
            ("HEXPIRE h 9 NX XX GT", "-ERR missing FIELDS argument"),
            ("HGETEX h FIELDS 1 a EX", "-ERR missing expire time"),
            ("HSETEX h FIELDS 9223372036854775807 a 1", "-ERR invalid number of fields"),
            ("HSETEX h FIELDS 2 a 1 b", "-ERR wrong number of arguments"),
            ("HGETDEL h FIELDS 1 a b", "-ERR The `numfields` parameter must match the number of arguments"),
        ]);
        assert_eq!(server.take_propagated(), [""; 0]);
    });
}

#[test]
fn hsetex_with_past_expiry_time_stores_nothing() {
    let mut server = Harness::with_settings(&[("hash-max-listpack-entries", "2")]);
    server.assert_replies(&[("HSETEX h EXAT 1 FIELDS 2 a 1 b 2", ":1"), ("EXISTS h", ":0"), ("HSET h a 1 b 2", ":2")]);
    server.assert_replies(&[
        ("HSETEX h EXAT 1 FIELDS 2 c 3 a 1", ":1"),
        ("HKEYS h", "[b]"),
        ("OBJECT ENCODING h", "listpackex"),
    ]);
}

#[test]
fn expired_field_is_hidden_and_deleted_on_access() {
    for_each_encoding(|server| {
        server.run_command("HPEXPIRE h 5 FIELDS 2 a b");
        server.take_propagated();
        server.advance_clock(6);
        server.assert_replies(&[("HGETALL h", "[c, 3]"), ("HSCAN h 0", "[0, [c, 3]]"), ("HGET h a", "nil")]);
        server.assert_replies(&[("HINCRBY h b 1", ":1"), ("HTTL h FIELDS 1 b", "[:-1]")]);
        assert_eq!(server.take_propagated(), ["HDEL h a", "MULTI", "HDEL h b", "HINCRBY h b 1", "EXEC"]);
        assert_eq!(server.engine.keyspace.stats.expired_members, 2);
    });
}

#[test]
fn expired_fields_are_not_deleted_in_hide_and_ignore_modes() {
    for_each_encoding(|server| {
        server.run_command("HPEXPIRE h 5 FIELDS 2 a b");
        server.take_propagated();
        server.advance_clock(6);
        server.engine.keyspace.expiry_mode = ExpiryMode::Hide;
        server.run_active_expiry();
        server.assert_replies(&[("HGET h a", "nil"), ("HRANDFIELD h -3", "[c, c, c]"), ("HLEN h", ":3")]);
        server.engine.keyspace.expiry_mode = ExpiryMode::Ignore;
        server.assert_replies(&[("HGET h a", "1"), ("HSETNX h a 2", ":0")]);
        assert_eq!(server.take_propagated(), [""; 0]);
    });
}

#[test]
fn active_expiry_deletes_fields_and_then_empty_key() {
    for_each_encoding(|server| {
        server.run_command("HPEXPIRE h 5 FIELDS 3 a b c");
        server.take_propagated();
        server.advance_clock(6);
        let keyspace = &mut server.engine.keyspace;
        keyspace.key_events.subscribed_classes = EventClass::all();
        while keyspace.run_active_expiry(100) {}
        assert_eq!(
            Vec::from_iter(keyspace.key_events.iter().map(|(_, key_event)| key_event.event.name)),
            ["hexpired", "del"]
        );
        assert!(keyspace.databases()[0].table().is_empty());
        let mut propagated_commands = server.take_propagated();
        propagated_commands.sort();
        assert_eq!(propagated_commands, ["HDEL h a", "HDEL h b", "HDEL h c"]);
    });
}

#[test]
fn large_hash_expires_incrementally() {
    let mut server = Harness::new();
    add_fields(&mut server, "PX 5", 5000);
    server.run_command("HSET h kept 1");
    server.advance_clock(6);
    assert!(server.engine.keyspace.run_active_expiry(10));
    assert!(server.engine.keyspace.stats.expired_members < 100);
    server.assert_replies(&[("HRANDFIELD h 5", "[kept]")]);
    server.run_active_expiry();
    server.assert_replies(&[("HLEN h", ":1")]);
    assert_eq!(count_expiring_hashes(&server), [0, 0]);
}

#[test]
fn field_ttls_survive_copy_rename_and_move() {
    for_each_encoding(|server| {
        server.run_command("HPEXPIRE h 5 FIELDS 1 a");
        server.assert_replies(&[
            ("COPY h copy", ":1"),
            ("COPY h moved", ":1"),
            ("COPY h string", ":1"),
            ("SET to x", "+OK"),
        ]);
        server.assert_replies(&[("RENAME h to", "+OK"), ("MOVE moved 1", ":1"), ("SET string x", "+OK")]);
        assert_eq!(count_expiring_hashes(server), [2, 1]);
        server.advance_clock(6);
        server.run_active_expiry();
        server.assert_replies(&[("HLEN copy", ":2"), ("HLEN to", ":2"), ("SELECT 1", "+OK"), ("HLEN moved", ":2")]);
        assert_eq!(count_expiring_hashes(server), [0, 0]);
    });
}

#[test]
fn hsetex_is_propagated_with_options_before_fields() {
    let mut server = Harness::new();
    server.assert_replies(&[("HSETEX h FIELDS 1 a 1 FNX", ":1"), ("HSETEX h FIELDS 1 a 2 KEEPTTL FXX", ":1")]);
    assert_eq!(server.take_propagated(), ["HSET h a 1", "HSETEX h KEEPTTL FIELDS 1 a 2"]);
}

#[test]
fn hsetex_accepts_conditions_on_the_key() {
    let mut server = Harness::new();
    server.assert_replies(&[
        ("HSETEX h XX FIELDS 1 a 1", ":0"),
        ("HSETEX h NX FNX FIELDS 1 a 1", ":1"),
        ("HSETEX h NX FIELDS 1 b 2", ":0"),
        ("HSETEX h XX FXX FIELDS 1 b 2", ":0"),
        ("HSETEX h XX FIELDS 1 b 2", ":1"),
        ("HSETEX h NX XX FIELDS 1 b 2", "-ERR syntax error"),
    ]);
    assert_eq!(server.take_propagated(), ["HSET h a 1", "HSET h b 2"]);
}

#[test]
fn setting_the_last_expired_field_keeps_a_key_without_ttl() {
    for (key_command, command, expected_events, expected_len) in [
        ("PERSIST h", "HSET h a 2", &["hexpired", "hset"][..], ":1"),
        ("PERSIST h", "HSETEX h FNX FIELDS 1 a 2", &["hexpired", "hset"], ":1"),
        ("PERSIST h", "HSETEX h FXX FIELDS 1 a 2", &["hexpired", "del"], ":0"),
        ("PERSIST h", "HSETEX h EXAT 1 FIELDS 1 a 2", &["hexpired", "hset", "hdel", "del"], ":0"),
        ("EXPIRE h 9", "HSET h a 2", &["hexpired", "del", "hset"], ":1"),
    ] {
        let mut server = Harness::with_settings(&[("notify-keyspace-events", "KA")]);
        server.run_command("HSETEX h PX 5 FIELDS 1 a 1");
        server.run_command(key_command);
        server.advance_clock(6);
        let subscriber = server.connect_client();
        server.run_command_as(subscriber, "SUBSCRIBE __keyspace@0__:h");
        server.run_command(command);
        let expected = Vec::from_iter(expected_events.iter().map(|it| format!("[message, __keyspace@0__:h, {it}]")));
        assert_eq!(server.take_output(subscriber), expected.join(" | "), "{command}");
        server.assert_replies(&[("HLEN h", expected_len), ("EXISTS h", expected_len)]);
    }
}
