use std::collections::BTreeSet;

use crate::commands::testing::{Harness, START_TIME_MS};
use crate::store::ExpiryMode;

#[test]
fn ttl_survives_rename_copy_move_and_swapdb() {
    Harness::new().assert_replies(&[
        ("SET a 1 PX 50", "+OK"),
        ("SET b 2", "+OK"),
        ("RENAMENX a b", ":0"),
        ("RENAME a b", "+OK"),
        ("RENAME a b", "-ERR no such key"),
        ("COPY b c DB 1", ":1"),
        ("MOVE b 1", ":1"),
        ("DBSIZE", ":0"),
        ("SWAPDB 0 1", "+OK"),
        ("PTTL b", ":50"),
        ("PTTL c", ":50"),
        ("COPY b c", ":0"),
        ("COPY b b", "-ERR source and destination objects are the same"),
        ("MOVE b 16", "-ERR DB index is out of range"),
    ]);
}

#[test]
fn expire_honors_conditions_and_propagates_absolute_times() {
    let mut server = Harness::new();
    server.assert_replies(&[
        ("SET a 1", "+OK"),
        ("EXPIRE a 9 GT", ":0"),
        ("EXPIRE a 9 XX LT", ":0"),
        ("PEXPIRE a 1500 LT", ":1"),
        ("TTL a", ":2"),
        ("EXPIRE a 9 NX", ":0"),
        ("EXPIRE a 9 GT LT", "-ERR GT and LT options at the same time are not compatible"),
        ("EXPIRE a 9223372036854775807", "-ERR invalid expire time in 'expire' command"),
        (r#"EXPIRE a 9 "so\x00on""#, "-ERR Unsupported option so"),
        ("EXPIRE a 0", ":1"),
        ("TTL a", ":-2"),
    ]);
    assert_eq!(server.take_propagated(), ["SET a 1", &format!("PEXPIREAT a {}", START_TIME_MS + 1500), "UNLINK a"]);
}

#[test]
fn expired_keys_are_never_listed() {
    for (command, expected) in [("KEYS *", "[b]"), ("KEYS a", "[]"), ("SCAN 0", "[0, [b]]"), ("RANDOMKEY", "b")] {
        let mut server = Harness::new();
        server.assert_replies(&[("MSETEX 3 a 1 c 1 d 1 PX 5", ":1"), ("SET b 1", "+OK")]);
        server.advance_clock(6);
        server.take_propagated();
        assert_eq!(server.run_command(command), expected);
        assert!(
            server.take_propagated().iter().all(|propagated_command| propagated_command.starts_with("DEL")),
            "{command}"
        );
    }
}

#[test]
fn randomkey_terminates_when_all_keys_are_expired_but_undeletable() {
    let mut server = Harness::new();
    server.run_command("SET a 1 PX 5");
    server.advance_clock(6);
    server.engine.keyspace.expiry_mode = ExpiryMode::Hide;
    server.assert_replies(&[("RANDOMKEY", "a")]);
}

#[test]
fn scan_and_keys_find_each_match_once() {
    let mut server = Harness::new();
    (0..2000).for_each(|number| drop(server.run_command(&format!("SET k{number} v"))));
    let split_reply = |reply: String| {
        Vec::from_iter(reply.split([',', ' ', '[', ']']).filter(|element| !element.is_empty()).map(str::to_owned))
    };
    let (mut cursor, mut scanned_keys) = ("0".to_owned(), Vec::new());
    while scanned_keys.is_empty() || cursor != "0" {
        let mut batch = split_reply(server.run_command(&format!("SCAN {cursor} MATCH *7 TYPE string")));
        cursor = batch.remove(0);
        scanned_keys.extend(batch);
    }
    let expected = BTreeSet::from_iter((0..200).map(|index| format!("k{}", index * 10 + 7)));
    for mut found_keys in [scanned_keys, split_reply(server.run_command("KEYS *7"))] {
        found_keys.sort();
        assert!(found_keys.iter().eq(&expected));
    }
}

#[test]
fn only_touch_and_value_reads_update_access_time() {
    let mut server = Harness::new();
    server.run_command("SET a 1");
    server.advance_clock(3000);
    server.assert_replies(&[
        ("EXISTS a a b", ":2"),
        ("TYPE a", "+string"),
        ("OBJECT ENCODING a", "int"),
        ("OBJECT IDLETIME a", ":3"),
        ("TOUCH a b", ":1"),
        ("OBJECT IDLETIME a", ":0"),
        ("OBJECT FREQ b", "nil"),
    ]);
}

#[test]
fn large_values_are_freed_in_the_background_as_configured() {
    for (setting, command, expected_lazy_free_count) in [
        ("yes", "DEL a", 1),
        ("no", "DEL a", 0),
        ("no", "UNLINK a", 1),
        ("no", "FLUSHDB", 1),
        ("no", "FLUSHALL SYNC", 0),
    ] {
        let mut server = Harness::with_settings(&[("lazyfree-lazy-user-del", setting)]);
        server.run_command("SETRANGE a 4000000 x");
        server.run_command(command);
        assert_eq!(server.engine.keyspace.lazy_free_queue.value_count, expected_lazy_free_count, "{command}");
        server.assert_replies(&[("DBSIZE", ":0")]);
    }
}

#[test]
fn move_replace_overwrites_the_destination_and_propagates_common_commands() {
    let mut server = Harness::new();
    server.assert_replies(&[("SET a old", "+OK"), ("MOVE a 1", ":1"), ("SET a new", "+OK"), ("MOVE a 1", ":0")]);
    server.take_propagated();
    server.assert_replies(&[
        ("MOVE a 1 KEEP", "-ERR wrong number of arguments for 'move' command"),
        ("EVAL \"return redis.call('MOVE', 'a', 1, 'REPLACE')\" 0", ":1"),
        ("MOVE a 1 REPLACE", ":0"),
        ("SELECT 1", "+OK"),
        ("GET a", "new"),
    ]);
    assert_eq!(server.take_propagated(), ["MULTI", "COPY a a DB 1 REPLACE", "UNLINK a", "EXEC"]);
}

#[test]
fn scan_deletes_only_the_expired_keys_that_match_and_that_the_settings_allow() {
    let mut server = Harness::with_settings(&[("lazyexpire-nested-arbitrary-keys", "no")]);
    server.assert_replies(&[("SET a 1 PX 1", "+OK"), ("SET b 1 PX 1", "+OK")]);
    server.advance_clock(5);
    server.assert_replies(&[("MULTI", "+OK"), ("SCAN 0", "+QUEUED"), ("EXEC", "[[0, []]]")]);
    server.assert_replies(&[("EVAL \"return #redis.call('RANDOMKEY')\" 0", ":1"), ("DBSIZE", ":2")]);
    server.assert_replies(&[("SCAN 0 MATCH a", "[0, []]"), ("DBSIZE", ":1")]);
}
