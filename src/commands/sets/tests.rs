use crate::commands::testing::Harness;

const WRONG_TYPE_ERROR: &str = "-WRONGTYPE Operation against a key holding the wrong kind of value";

/// Asserts the `(command, expected reply)` pairs in `cases` with the intset, listpack and hashtable encodings.
#[track_caller]
fn assert_replies_in_all_encodings(cases: &[(&str, &str)]) {
    for (max_intset_entries, max_listpack_entries) in [("512", "128"), ("0", "128"), ("0", "0")] {
        Harness::with_settings(&[
            ("set-max-intset-entries", max_intset_entries),
            ("set-max-listpack-entries", max_listpack_entries),
        ])
        .assert_replies(cases);
    }
}

#[test]
fn members_are_added_moved_and_removed() {
    assert_replies_in_all_encodings(&[
        ("SADD s 1 2 2 3", ":3"),
        ("SMISMEMBER s 1 01 4", "[:1, :0, :0]"),
        ("SSCAN s 0 MATCH 2", "[0, [2]]"),
        ("SREM s 1 x", ":1"),
        ("SET text x", "+OK"),
        ("SMOVE s text 2", WRONG_TYPE_ERROR),
        ("SMOVE s s 2", ":1"),
        ("SMOVE s t 2", ":1"),
        ("SISMEMBER t 2", ":1"),
        ("SISMEMBER t 3 XX", ":0"),
        ("SISMEMBER missing 3 XX", ":-1"),
        ("SRANDMEMBER s -2", "[3, 3]"),
        ("SPOP s 0", "[]"),
        ("SPOP s", "3"),
        ("EXISTS s", ":0"),
    ]);
}

#[test]
fn intersection_union_and_difference_are_computed_and_stored() {
    assert_replies_in_all_encodings(&[
        ("SADD a 1 2 3", ":3"),
        ("SADD b 2 3 4", ":3"),
        ("SDIFF a none b", "[1]"),
        ("SINTERCARD 2 a b LIMIT 1", ":1"),
        ("SUNIONCARD 3 a none b", ":4"),
        ("SUNIONCARD 2 a b APPROX", ":4"),
        ("SUNIONCARD 2 a b LIMIT 3 APPROX", ":3"),
        ("SUNIONCARD 2 a b LIMIT 2", ":2"),
        ("SDIFFCARD 2 a b LIMIT 0", ":1"),
        ("SDIFFCARD 2 a b APPROX", "-ERR syntax error"),
        ("SINTERCARD 3 a b", "-ERR Number of keys can't be greater than number of args"),
        ("SET c x", "+OK"),
        ("SINTER none c", WRONG_TYPE_ERROR),
        ("SUNIONSTORE c a b", ":4"),
        ("SINTERSTORE a a b c", ":2"),
        ("SDIFFSTORE c a b", ":0"),
        ("EXISTS c", ":0"),
    ]);
}

#[test]
fn encoding_depends_on_configured_limits() {
    let limits = [("set-max-intset-entries", "3"), ("set-max-listpack-entries", "4"), ("set-max-listpack-value", "2")];
    for (initial_members, added_members, encoding) in [
        ("1 2", "3", "intset"),
        ("1 2 3", "4", "hashtable"),
        ("1 2 3 4", "4", "listpack"),
        ("1 2 3", "a", "listpack"),
        ("100", "a", "hashtable"),
        ("a", "abc", "hashtable"),
        ("a b c d", "e", "hashtable"),
    ] {
        let mut server = Harness::with_settings(&limits);
        server.run_command(&format!("SADD s {initial_members}"));
        server.run_command(&format!("SADD s {added_members}"));
        assert_eq!(server.run_command("OBJECT ENCODING s"), encoding, "{initial_members}, {added_members}");
    }
}

#[test]
fn spop_is_propagated_as_srem_or_key_deletion() {
    let mut server = Harness::new();
    server.run_command("SADD s a b c d e");
    server.take_propagated();
    let (first_popped_member, next_popped_members) =
        (server.run_command("SPOP s"), server.run_command("SPOP s 2").replace(['[', ']', ','], ""));
    server.run_command("SPOP s 2");
    assert_eq!(
        server.take_propagated(),
        [format!("SREM s {first_popped_member}"), format!("SREM s {next_popped_members}"), "UNLINK s".to_owned()]
    );
    server.assert_replies(&[("CONFIG SET lazyfree-lazy-server-del no", "+OK"), ("SADD t a", ":1")]);
    server.run_command("SPOP t 2");
    assert_eq!(server.take_propagated(), ["SADD t a", "DEL t"]);
}

#[test]
fn algebra_is_deferred_according_to_its_work() {
    let mut server = Harness::with_settings(&[("deferred-command-threshold", "2000")]);
    let build_members = |range: std::ops::Range<usize>| String::from_iter(range.map(|number| format!(" 1 m{number}")));
    for (key, range) in [("low", 0..3000), ("high", 2999..6000), ("tiny", 0..2)] {
        server.run_command(&format!("SADD {key} {}", build_members(range.clone())));
        server.run_command(&format!("ZADD z{key} {}", build_members(range)));
    }
    for (command, expected, is_deferred) in [
        ("SINTERSTORE out low tiny", ":3", false),
        ("SINTERCARD 2 low low LIMIT 5", ":5", false),
        ("SINTERCARD 2 low high LIMIT 5", ":2", true),
        ("SINTERCARD 2 low high", ":2", true),
        ("SUNIONCARD 2 low tiny", ":3001", false),
        ("SUNIONCARD 2 low high", ":6001", true),
        ("SUNIONCARD 2 low high APPROX LIMIT 500", ":500", false),
        ("SDIFFCARD 2 low high LIMIT 5", ":5", false),
        ("SDIFFCARD 2 low high", ":2999", true),
        ("SUNIONSTORE out low missing", ":3001", false),
        ("SUNIONSTORE out low high", ":6001", true),
        ("SDIFF low low", "[]", true),
        ("SDIFFSTORE out tiny high high", ":2", false),
        ("ZINTER 2 zlow ztiny", "[m0, m1]", false),
        ("ZINTER 2 zlow zhigh WITHSCORES", "[m2999, 2]", true),
        ("ZINTERCARD 2 zlow low LIMIT 5", ":5", false),
        ("ZINTERCARD 2 zlow high LIMIT 5", ":1", true),
        ("ZUNIONSTORE out 1 zlow", ":3000", false),
        ("ZUNIONSTORE out 2 zlow zhigh", ":6000", true),
        ("ZDIFF 2 out out", "[]", true),
    ] {
        server.pause_jobs();
        let inline_reply = server.run_command(command);
        assert_eq!(inline_reply.is_empty(), is_deferred, "{command}");
        server.resume_jobs();
        assert_eq!(inline_reply + &server.take_output(0), expected, "{command}");
    }
    assert_eq!(server.run_command("SUNION low high tiny").split(", ").count(), 6001);
}

#[test]
fn approximate_union_size_equals_pfcount() {
    let (mut server, members) = (Harness::new(), String::from_iter((0..3000).map(|number| format!(" m{number}"))));
    server.assert_replies(&[(&format!("SADD s {members}"), ":3000"), (&format!("PFADD h {members}"), ":1")]);
    assert_eq!(server.run_command("SUNIONCARD 2 s s APPROX"), server.run_command("PFCOUNT h"));
}
