use crate::commands::testing::{Harness, START_TIME_MS};
use crate::persistence::rdb::payload;
use crate::rdb::tag;
use crate::store::{ExpiryMode, Key};

/// Runs `test` with the set `s` (members 1, 2 and 3) as an intset, a listpack and a hashtable.
fn for_each_encoding(test: impl Fn(&mut Harness)) {
    for (max_intset_entries, max_listpack_entries) in [("512", "128"), ("0", "128"), ("0", "0")] {
        let mut server = Harness::with_settings(&[
            ("set-max-intset-entries", max_intset_entries),
            ("set-max-listpack-entries", max_listpack_entries),
        ]);
        server.assert_replies(&[("SADD s 1 2 3", ":3")]);
        server.take_propagated();
        test(&mut server);
    }
}

/// Like [`for_each_encoding`], but the members 1 and 2 have expired and are not deleted yet.
fn for_each_encoding_with_expired_members(test: impl Fn(&mut Harness)) {
    for_each_encoding(|server| {
        server.assert_replies(&[("SPEXPIRE s 5 MEMBERS 2 1 2", "[:1, :1]")]);
        server.take_propagated();
        server.advance_clock(6);
        test(server);
    });
}

fn add_members(server: &mut Harness, key: &str, options: &str, count: usize) {
    let members = String::from_iter((0..count).map(|number| format!(" m{number}")));
    server.assert_replies(&[(&format!("SADDEX {key} {options} MEMBERS {count}{members}"), ":1")]);
}

fn dump_key(server: &Harness, key: &str) -> Vec<u8> {
    payload::dump_value(server.engine.keyspace.peek_entry(0, Key::new(key.as_bytes())).unwrap(), true)
}

#[test]
fn member_ttls_are_set_read_removed_and_propagated() {
    for_each_encoding(|server| {
        server.assert_replies(&[
            ("SPEXPIRE s 1500 MEMBERS 2 1 x", "[:1, :-2]"),
            ("SEXPIRE s 9 NX MEMBERS 2 1 2", "[:0, :1]"),
            ("SEXPIRE s 5 MEMBERS 2 2 3 GT", "[:0, :0]"),
            ("STTL s MEMBERS 4 1 2 3 x", "[:2, :9, :-1, :-2]"),
            ("SPEXPIRETIME s MEMBERS 1 1", &format!("[:{}]", START_TIME_MS + 1500)),
            ("SADD s 1", ":0"),
            ("SPERSIST s MEMBERS 3 1 3 x", "[:1, :-1, :-2]"),
            ("SEXPIREAT s 1 MEMBERS 3 1 2 3", "[:2, :2, :2]"),
            ("SPTTL s MEMBERS 1 1", "[:-2]"),
            ("EXISTS s", ":0"),
        ]);
        let expected = [
            &format!("SPEXPIREAT s {} MEMBERS 1 1", START_TIME_MS + 1500),
            &format!("SPEXPIREAT s {} NX MEMBERS 1 2", START_TIME_MS + 9000),
            "SPERSIST s MEMBERS 1 1",
            "SREM s 1 2 3",
        ];
        assert_eq!(server.take_propagated(), expected);
    });
}

#[test]
fn saddex_reports_and_propagates_only_changes() {
    for_each_encoding(|server| {
        server.assert_replies(&[
            ("SADDEX s MEMBERS 1 1", ":0"),
            ("SADDEX s MNX PX 70 MEMBERS 2 1 4", ":0"),
            ("SADDEX s MXX PX 70 MEMBERS 2 1 4", ":0"),
            ("SADDEX s MEMBERS 2 1 4 PX 70", ":1"),
            ("SADDEX s PX 70 MEMBERS 2 1 4", ":0"),
            ("SADDEX s KEEPTTL MEMBERS 2 1 5", ":1"),
            ("SADDEX s MXX MEMBERS 1 4", ":1"),
            ("SPTTL s MEMBERS 3 1 4 5", "[:70, :-1, :-1]"),
            ("SADDEX s PXAT 1 MEMBERS 2 2 x", ":1"),
            ("SADDEX missing PXAT 1 MEMBERS 1 x", ":0"),
            ("EXISTS missing", ":0"),
        ]);
        let expected = [
            &format!("SADDEX s PXAT {} MEMBERS 2 1 4", START_TIME_MS + 70),
            "SADDEX s KEEPTTL MEMBERS 2 1 5",
            "SADDEX s MEMBERS 1 4",
            "SREM s 2",
        ];
        assert_eq!(server.take_propagated(), expected);
    });
}

#[test]
fn invalid_member_lists_are_rejected() {
    Harness::new().assert_replies(&[
        ("SPEXPIREAT s 70368744177664 MEMBERS 1 a", "-ERR invalid expire time in 'spexpireat' command"),
        ("SADDEX s PXAT 70368744177663 MEMBERS 1 a", ":1"),
        ("SPEXPIRETIME s MEMBERS 1 a", "[:70368744177663]"),
        ("SEXPIRE s 9 MEMBERS 0 a", "-ERR Parameter `numMembers` should be greater than 0"),
        ("SEXPIRE s 9 NX NX MEMBERS 1", "-ERR MEMBERS requires at least nummembers and one member argument"),
        ("STTL s FIELDS 1 a", "-ERR Mandatory argument MEMBERS is missing or not at the right position"),
        ("SPERSIST s MEMBERS 2 a", "-ERR The `nummembers` parameter must match the number of arguments"),
        ("SADDEX s MEMBERS 99999999999 a", "-ERR invalid number of members"),
        ("SADDEX s MXX MNX MEMBERS 1 a", "-ERR Only one of MXX or MNX arguments can be specified"),
        ("SADDEX s NX MEMBERS 1 a", "-ERR unknown argument: NX"),
    ]);
}

#[test]
fn first_ttl_converts_packed_set() {
    let mut server = Harness::with_settings(&[("set-max-listpack-entries", "3"), ("set-max-listpack-value", "2")]);
    for (members, command, encoding) in [
        ("1 2 3", "SEXPIRE s 9 XX MEMBERS 1 1", "intset"),
        ("1 a", "SEXPIRE s 0 MEMBERS 1 1", "listpack"),
        ("1 2 3", "SEXPIRE s 9 MEMBERS 1 1", "listpackex"),
        ("1 100", "SEXPIRE s 9 MEMBERS 1 1", "hashtable"),
        ("1 a b", "SADDEX s EX 9 MEMBERS 1 c", "hashtable"),
    ] {
        for command in ["DEL s", &format!("SADD s {members}"), command] {
            server.run_command(command);
        }
        assert_eq!(server.run_command("OBJECT ENCODING s"), encoding, "{members}, {command}");
    }
}

#[test]
fn reads_skip_expired_members() {
    for_each_encoding_with_expired_members(|server| {
        server.assert_replies(&[
            ("SADD t 1 3", ":2"),
            ("SMEMBERS s", "[3]"),
            ("SSCAN s 0", "[0, [3]]"),
            ("SORT s", "[3]"),
            ("SORT s BY nosort", "[3]"),
            ("SINTER s t", "[3]"),
            ("SDIFF t s", "[1]"),
            ("SUNION s missing", "[3]"),
            ("SUNIONCARD 2 s t", ":2"),
            ("SUNIONCARD 2 s t APPROX", ":2"),
            ("SDIFFCARD 2 s t", ":0"),
            ("SINTERCARD 2 s t", ":1"),
            ("STTL s MEMBERS 1 1", "[:-2]"),
            ("SEXPIRE s 9 MEMBERS 1 1", "[:-2]"),
            ("SPERSIST s MEMBERS 1 1", "[:-2]"),
            ("ZUNION 1 s", "-ERR operation not supported on a set with member expirations"),
            ("SCARD s", ":3"),
            ("SISMEMBER s 1", ":0"),
            ("SRANDMEMBER s -2", "[3, 3]"),
            ("SCARD s", ":1"),
            ("ZUNION 1 s", "[3]"),
        ]);
        assert_eq!(server.take_propagated(), ["SADD t 1 3", "SREM s 1", "SREM s 2"]);
    });
}

#[test]
fn replica_hides_expired_members_but_not_from_its_primary() {
    for_each_encoding_with_expired_members(|server| {
        server.engine.keyspace.expiry_mode = ExpiryMode::Hide;
        server.run_active_expiry();
        server.assert_replies(&[("SMISMEMBER s 1 3", "[:0, :1]"), ("SRANDMEMBER s -2", "[3, 3]"), ("SCARD s", ":3")]);
        server.engine.keyspace.expiry_mode = ExpiryMode::Ignore;
        server.assert_replies(&[("SISMEMBER s 1", ":1"), ("SADD s 1", ":0")]);
        assert_eq!(server.take_propagated(), [""; 0]);
    });
}

#[test]
fn writes_that_depend_on_expired_members_replay_identically() {
    // More members than one command deletes unless it must.
    for member_count in [3, 2500] {
        for (command, expected) in [
            ("SADD s m0 m1", ":2"),
            ("SADDEX s MNX KEEPTTL MEMBERS 1 m1", ":1"),
            ("SMOVE s t m1", ":0"),
            ("SMOVE t s m0", ":1"),
            ("SPOP s", "live"),
            ("SUNIONSTORE d s t", ":2"),
            ("SINTERSTORE d s t", ":0"),
            ("SDIFFSTORE d t s", ":1"),
            ("SORT s ALPHA STORE d", ":1"),
        ] {
            let settings = [("deferred-command-threshold", "2000")];
            let (mut primary, mut replica) = (Harness::with_settings(&settings), Harness::new());
            add_members(&mut primary, "s", "PX 5", member_count);
            primary.assert_replies(&[("SADD s live", ":1"), ("SADD t m0", ":1")]);
            primary.advance_clock(6);
            replica.advance_clock(6);
            primary.assert_replies(&[(command, expected)]);
            replica.replicate_from(&mut primary);
            for query in ["SCARD s", "SORT s ALPHA", "SCARD t", "TYPE d", "SCARD d", "LLEN d"] {
                assert_eq!(replica.run_command(query), primary.run_command(query), "{command}, {query}");
            }
        }
    }
}

#[test]
fn smove_replaces_ttl_of_destination_member() {
    for_each_encoding(|server| {
        server.assert_replies(&[
            ("SADDEX t PX 70 MEMBERS 2 1 x", ":1"),
            ("SMOVE t s x", ":1"),
            ("SMOVE s t 1", ":1"),
            ("SPTTL s MEMBERS 1 x", "[:70]"),
            ("SPTTL t MEMBERS 1 1", "[:-1]"),
        ]);
        server.advance_clock(70);
        server.assert_replies(&[("SMOVE s t x", ":1"), ("SPTTL t MEMBERS 1 x", "[:0]")]);
    });
}

#[test]
fn stored_results_keep_ttls() {
    for padding_count in [1, 600] {
        let mut server = Harness::new();
        add_members(&mut server, "a", "", padding_count);
        add_members(&mut server, "b", "", padding_count);
        server.assert_replies(&[
            ("SADDEX a PX 10 MEMBERS 3 both first only", ":1"),
            ("SADDEX b PX 20 MEMBERS 1 both", ":1"),
            ("SADD b first", ":1"),
        ]);
        for (command, expected) in [
            ("SUNIONSTORE d a b", "[:20, :10, :10, :-1]"),
            ("SINTERSTORE d b a", "[:10, :10, :-2, :-1]"),
            ("SDIFFSTORE d a b", "[:-2, :-2, :10, :-2]"),
            ("SDIFFSTORE d a missing", "[:10, :10, :10, :-1]"),
        ] {
            server.run_command(command);
            assert_eq!(server.run_command("SPTTL d MEMBERS 4 both first only m0"), expected, "{command}");
        }
        server.advance_clock(11);
        server.run_active_expiry();
        server.assert_replies(&[("SCARD d", &format!(":{padding_count}"))]);
    }
}

#[test]
fn active_expiry_deletes_members_of_copied_and_restored_sets() {
    for_each_encoding(|server| {
        server.assert_replies(&[("SPEXPIRE s 5 MEMBERS 1 1", "[:1]"), ("COPY s copy", ":1")]);
        let payload = dump_key(server, "s");
        assert_eq!(payload[0], tag::SET_MEMBER_EXPIRY);
        server.take_propagated();
        server.send_command(0, &[&b"RESTORE"[..], b"restored", b"0", &payload]);
        assert_eq!(server.take_output(0), "+OK");
        let propagated_commands = server.take_propagated();
        assert!(propagated_commands[1].starts_with("RESTORE restored 0 \x02"), "{propagated_commands:?}");
        assert_eq!(propagated_commands[2], format!("SPEXPIREAT restored {} MEMBERS 1 1", START_TIME_MS + 5));
        assert_eq!(server.run_command("DEBUG DIGEST-VALUE s"), server.run_command("DEBUG DIGEST-VALUE restored"));
        server.advance_clock(6);
        server.run_active_expiry();
        server.assert_replies(&[
            ("SCARD s", ":2"),
            ("SCARD copy", ":2"),
            ("SCARD restored", ":2"),
            ("SADD t 2 3", ":2"),
        ]);
        assert_eq!(server.run_command("DEBUG DIGEST-VALUE s"), server.run_command("DEBUG DIGEST-VALUE t"));
        assert_eq!(dump_key(server, "s")[0], tag::SET);
    });
}

#[test]
fn payloads_of_redis_are_restored() {
    let listpack_payload =
        b"\"\x00\xd8\xc3,\xbb\x03\x00\x00\xc3\"(\x12(\x00\x00\x00\x08\x00\x02\x01\xf4\x00\xd8\xc3,\xbb\
        \x03\x00\x00\t\x01\xe0\x02\x0b\t\x00\x01\x00\x01\x81x\x02\x00\x01\xff\x11\x00\x8fJ\x80\xd3\x96\xb8\xd1\xd1";
    let table_payload = b"#\x00\xd8\xc3,\xbb\x03\x00\x00\x03\x01\x01a\x00\x01c\x06\x01b\x11\x00K\x18\xb0\xbd\x7fU\x00.";
    for_each_encoding(|server| {
        for (payload, members, expected) in [
            (&listpack_payload[..], "1 2 x", "[:4102444800000, :4102444800000, :-1]"),
            (table_payload, "a b c", "[:4102444800000, :4102444800005, :-1]"),
        ] {
            server.send_command(0, &[&b"RESTORE"[..], b"s", b"0", payload, b"REPLACE"]);
            assert_eq!(server.take_output(0), "+OK");
            server.assert_replies(&[(&format!("SPEXPIRETIME s MEMBERS 3 {members}"), expected)]);
        }
    });
}

#[test]
fn deferred_reads_skip_expired_members() {
    let mut server = Harness::with_settings(&[("deferred-command-threshold", "100")]);
    add_members(&mut server, "s", "PX 5", 600);
    server.assert_replies(&[("SADD s live", ":1")]);
    server.advance_clock(6);
    for (command, expected) in [("SMEMBERS s", "[live]"), ("SUNION s t", "[live]"), ("SUNIONCARD 1 s LIMIT 5", ":1")] {
        server.pause_jobs();
        assert_eq!(server.run_command(command), "", "{command}");
        server.resume_jobs();
        assert_eq!(server.take_output(0), expected, "{command}");
    }
}
