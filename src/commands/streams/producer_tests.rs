//! Tests of idempotent producers.

use crate::commands::testing::{Harness, START_TIME_MS};
use crate::config::Config;
use crate::persistence::rdb::{RdbReader, RdbRecord, payload};
use crate::rdb::{RdbErrorKind, RdbFeatures, new_checksum, tag};
use crate::store::{DefragState, EncodingLimits, Key, NEVER};

/// Returns the six producer fields of XINFO STREAM: the duration, the maximum size, and the numbers of producers,
/// tracked IDs, added IDs and duplicates.
fn get_producer_info(server: &mut Harness, key: &str) -> Vec<u64> {
    let info = server.run_command(&format!("XINFO STREAM {key}"));
    let fields = info.split_once("idmp-duration, ").unwrap().1.split(", ").step_by(2).take(6);
    fields.map(|field| field[1..].parse().unwrap()).collect()
}

fn dump_key(server: &Harness, key: &str) -> Vec<u8> {
    payload::dump_value(server.engine.keyspace.peek_entry(0, Key::new(key.as_bytes())).unwrap(), false)
}

fn restore_key(server: &mut Harness, key: &str, dump_payload: &[u8]) {
    server.send_command(0, &[b"RESTORE", key.as_bytes(), b"0", dump_payload]);
    assert_eq!(server.take_output(0), "+OK");
}

/// Returns the entry ID with `seq` at the start time of the harness.
fn format_id(seq: u64) -> String {
    format!("{START_TIME_MS}-{seq}")
}

#[test]
fn duplicate_returns_the_original_id_until_it_is_evicted() {
    let mut server = Harness::with_settings(&[("stream-idmp-maxsize", "2")]);
    for (request, expected_seq) in [("p a", 0), ("p a", 0), ("q a", 1), ("p b", 2), ("p c", 3), ("p b", 2), ("p a", 4)]
    {
        server.assert_replies(&[(&format!("XADD s IDMP {request} * f v"), &format_id(expected_seq))]);
    }
    server.assert_replies(&[("XADD s IDMP q a MAXLEN 0 * other value", &format_id(1)), ("XLEN s", ":5")]);
    assert_eq!(get_producer_info(&mut server, "s"), [100, 2, 2, 3, 5, 3]);
}

#[test]
fn invalid_arguments_are_rejected() {
    Harness::new().assert_replies(&[
        ("XADD s IDMP '' i * f v", "-ERR syntax error, IDMP requires a non-empty producer ID"),
        ("XADD s IDMP p '' * f v", "-ERR syntax error, IDMP requires a non-empty idempotent ID"),
        ("XADD s IDMPAUTO '' * f v", "-ERR syntax error, IDMPAUTO requires a non-empty producer ID"),
        ("XADD s IDMPAUTO p IDMP p i * f v", "-ERR syntax error, IDMP/IDMPAUTO specified multiple times"),
        ("XADD s IDMPAUTO p 1-* f v", "-ERR syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs"),
        ("XCFGSET s", "-ERR no such key"),
        ("XADD s 1 f v", "1-0"),
        ("XCFGSET s", "-ERR At least one parameter must be specified"),
        ("XCFGSET s IDMP-DURATION 86401", "-ERR IDMP-DURATION must be between 1 and 86400 seconds"),
        ("XCFGSET s IDMP-MAXSIZE 10001", "-ERR IDMP-MAXSIZE must be between 1 and 10000 entries"),
        ("XCFGSET s IDMP-MAXSIZE 1 IDMP-MAXSIZE 1", "-ERR IDMP-MAXSIZE specified multiple times"),
        ("XCFGSET s IDMP-DURATION 86400 IDMP-MAXSIZE 10000", "+OK"),
        ("XIDMPRECORD s p i 2", "-ERR No such message in stream"),
        ("XIDMPRECORD s '' i 1", "-ERR producer ID must be non-empty"),
    ]);
}

#[test]
fn idmpauto_derives_the_same_ids_as_redis() {
    let long_fields = format!("f {} g {}", "x".repeat(300), "y".repeat(2000));
    for (fields, expected_id) in [
        ("a 1", 0x034b44ff_c743320c_e2cb0799_9104fc02_u128),
        ("a 1 bb ''", 0xfa06c631_c9af4f97_1e28a406_3618d7da),
        ("bb '' a 1", 0xfa06c631_c9af4f97_1e28a406_3618d7da),
        (&long_fields, 0x8af5fa73_dc38069f_f032f383_af07fe5d),
    ] {
        let mut server = Harness::new();
        server.run_command(&format!("XADD s IDMPAUTO p * {fields}"));
        server.send_command(0, &[&b"XADD"[..], b"s", b"IDMP", b"p", &expected_id.to_be_bytes(), b"*", b"f", b"v"]);
        assert_eq!(server.take_output(0), format_id(0), "{fields}");
    }
}

#[test]
fn xcfgset_clears_the_ids_only_if_a_setting_changes() {
    let mut server = Harness::new();
    server.run_command("XADD s * f v");
    server.run_command("XADD s * f v");
    server.assert_replies(&[
        ("CONFIG SET stream-idmp-duration 7", "+OK"),
        (&format!("XIDMPRECORD s p i {}", format_id(0)), "+OK"),
        (&format!("XIDMPRECORD s p i {}", format_id(0)), "+OK"),
        (
            &format!("XIDMPRECORD s p i {}", format_id(1)),
            "-ERR IID already exists for this producer with a different stream ID",
        ),
        ("XCFGSET s IDMP-DURATION 100", "+OK"),
        ("XADD s IDMP p i * f v", &format_id(0)),
        ("XCFGSET s IDMP-MAXSIZE 5", "+OK"),
    ]);
    assert_eq!(get_producer_info(&mut server, "s"), [100, 5, 0, 0, 1, 1]);
}

#[test]
fn expired_id_is_ignored_before_it_is_removed() {
    let mut server = Harness::with_settings(&[("stream-idmp-duration", "1")]);
    server.run_command("XADD s IDMP p i * f v");
    server.advance_clock(999);
    server.assert_replies(&[("XADD s IDMP p i * f v", &format_id(0))]);
    server.advance_clock(1);
    server.assert_replies(&[("XADD s IDMP p i * f v", &format!("{}-0", START_TIME_MS + 1000))]);
    assert_eq!(get_producer_info(&mut server, "s"), [1, 100, 1, 1, 2, 1]);
}

#[test]
fn active_expiry_follows_a_stream_to_other_keys_and_is_not_a_change() {
    let mut server = Harness::with_settings(&[("stream-idmp-duration", "1")]);
    (0..200).for_each(|number| _ = server.run_command(&format!("XADD s IDMP {} {number} * f v", number % 2)));
    server.advance_clock(500);
    server.run_command("XADD s IDMP 0 late * f v");
    let dump_payload = dump_key(&server, "s");
    restore_key(&mut server, "restored", &dump_payload);
    for command in ["COPY s copied", "COPY s deleted", "DEL deleted", "RENAME s renamed", "SWAPDB 0 1", "SELECT 1"] {
        server.run_command(command);
    }
    server.take_propagated();
    let change_count = server.engine.keyspace.change_count;
    for expected_count in [1, 0] {
        server.advance_clock(500);
        server.run_active_expiry();
        for key in ["restored", "copied", "renamed"] {
            assert_eq!(get_producer_info(&mut server, key)[2..4], [expected_count; 2], "{key}");
        }
    }
    assert_eq!((server.engine.keyspace.change_count, server.take_propagated()), (change_count, vec![]));
    assert_eq!(server.engine.keyspace.get_min_expires_at(), NEVER);
}

#[test]
fn first_use_propagates_the_settings() {
    let mut server = Harness::new();
    server.run_command("XADD s IDMP p a MAXLEN 0 * f v");
    let expected_commands = [
        "MULTI",
        &format!("XADD s {} f v", format_id(0)),
        "XCFGSET s IDMP-DURATION 100 IDMP-MAXSIZE 100",
        &format!("XIDMPRECORD s p a {}", format_id(0)),
        "XTRIM s MAXLEN 0",
        "EXEC",
    ];
    assert_eq!(server.take_propagated(), expected_commands);
    server.run_command("XADD s IDMP p b * f v");
    server.run_command("XADD s IDMP p b * f v");
    assert_eq!(server.take_propagated(), [&format!("XADD s IDMP p b {} f v", format_id(1)), "XADD s IDMP p b * f v"]);
}

#[test]
fn replica_with_other_settings_tracks_the_same_ids() {
    let (mut rng, mut primary) =
        (fastrand::Rng::with_seed(1), Harness::with_settings(&[("stream-idmp-duration", "1")]));
    let mut replica = Harness::with_settings(&[("stream-idmp-maxsize", "1")]);
    for _ in 0..300 {
        let (producer, id, duration_ms) = (rng.u8(..3), rng.u8(..8), rng.i64(0..200));
        primary.run_command(&match rng.u8(..40) {
            0 => "DEL s".to_owned(),
            1 => format!("XCFGSET s IDMP-MAXSIZE {id}"),
            2..20 => format!("XADD s IDMPAUTO {producer} MAXLEN 3 * f {id}"),
            _ => format!("XADD s IDMP {producer} {id} * f v"),
        });
        replica.replicate_from(&mut primary);
        let [primary_state, replica_state] = [&mut primary, &mut replica].map(|server| {
            server.advance_clock(duration_ms);
            server.run_active_expiry();
            ["XINFO STREAM s", "DEBUG DIGEST-VALUE s"].map(|command| server.run_command(command))
        });
        assert_eq!(primary_state, replica_state);
    }
}

#[test]
fn replayed_duplicate_adds_no_entry_after_its_id_has_expired() {
    let (mut primary, mut replica) = (Harness::new(), Harness::new());
    replica.advance_clock(1_000_000);
    (0..2).for_each(|_| _ = primary.run_command("XADD s IDMP p i * f v"));
    replica.replicate_from(&mut primary);
    replica.assert_replies(&[("XLEN s", ":1")]);
}

#[test]
fn dump_uses_the_oldest_encoding_that_holds_the_producers() {
    let mut server = Harness::with_settings(&[("stream-idmp-maxsize", "9")]);
    let setup = ["XADD s * f v", "XGROUP CREATE s g 0", "XREADGROUP GROUP g c STREAMS s >", "COPY s t"];
    setup.iter().for_each(|command| _ = server.run_command(command));
    for (key, command, expected_tag, expected_version) in [
        ("s", "XLEN s".to_owned(), tag::STREAM_3, 11),
        ("s", format!("XNACK s g FAIL IDS 1 {}", format_id(0)), tag::STREAM_5, 14),
        ("s", "XADD s IDMP p i * f v".to_owned(), tag::STREAM_5, 14),
        ("t", "XCFGSET t IDMP-DURATION 5".to_owned(), tag::STREAM_4, 13),
        ("t", format!("XNACK t g FAIL IDS 1 {}", format_id(0)), tag::STREAM_5, 14),
    ] {
        server.run_command(&command);
        let dump_payload = dump_key(&server, key);
        assert_eq!((dump_payload[0], dump_payload[dump_payload.len() - 10]), (expected_tag, expected_version));
        restore_key(&mut server, "restored", &dump_payload);
        assert_eq!(dump_key(&server, "restored"), dump_payload);
        server.run_command("DEL restored");
    }
    let get_features = |server: &Harness| server.engine.keyspace.databases()[0].feature_counts().get_used_features();
    assert_eq!(get_features(&server), RdbFeatures::STREAM_PRODUCERS | RdbFeatures::RELEASED_ENTRIES);
    server.run_command("DEL s t");
    assert_eq!(get_features(&server), RdbFeatures::empty());
}

#[test]
fn file_from_redis_keeps_its_producers() {
    let (file, mut server) = (&include_bytes!("../../../tests/fixtures/redis-17-producers.rdb")[..], Harness::new());
    for record in RdbReader::new(file, EncodingLimits::from_config(&Config::default()), true).unwrap() {
        if let RdbRecord::Key { entry, .. } = record.unwrap() {
            restore_key(&mut server, str::from_utf8(entry.key()).unwrap(), &payload::dump_value(&entry, true));
        }
    }
    assert_eq!(get_producer_info(&mut server, "s"), [500, 7, 2, 3, 3, 1]);
    server.assert_replies(&[
        ("XADD s IDMP p 2 * f v", "9000000000000-3"),
        ("XADD s IDMPAUTO q * b 4 a 3", "9000000000000-4"),
        ("XPENDING s g", "[:2, 9000000000000-1, 9000000000000-2, [[c, 1]]]"),
    ]);
    assert_eq!(dump_key(&server, "plain")[0], tag::STREAM_3);
}

#[test]
fn malformed_producer_section_is_rejected() {
    let huge_count = [0x81, 0xff, 0, 0, 0, 0, 0, 0, 0];
    let restore_section = |section: &[u8]| {
        // An empty stream has nine zeros before its group count, which is followed by the section.
        let body = [&[tag::STREAM_4][..], &[0; 10], section, &[13, 0]].concat();
        let mut checksum = new_checksum();
        checksum.update(&body);
        let dump_payload = [&body[..], &checksum.finalize().to_le_bytes()].concat();
        payload::restore_value(&dump_payload, b"s", None, EncodingLimits::from_config(&Config::default())).map(drop)
    };
    assert!(restore_section(&[1, 1, 1, 1, b'p', 1, 1, b'i', 0, 0, 0, 0]).is_ok());
    for section in [
        &[0, 1, 0, 0, 0][..],
        &[1, 0x67, 0x11, 0, 0, 0],
        &[1, 2, 1, 1, b'p', 2, 1, b'i', 0, 0, 1, b'i', 0, 1, 0, 0],
        &[&[1, 1][..], &huge_count].concat(),
        &[&[1, 1, 1, 1, b'p'][..], &huge_count].concat(),
    ] {
        assert!(restore_section(section).is_err_and(|it| !matches!(it, RdbErrorKind::ChecksumMismatch)), "{section:?}");
    }
}

#[test]
fn memory_usage_includes_the_ids_and_defragmentation_keeps_them() {
    let mut server = Harness::new();
    (0..600).for_each(|number| _ = server.run_command(&format!("XADD s IDMP {} {number:0100} * f v", number % 12)));
    let (dump_payload, mut defrag_state) = (dump_key(&server, "s"), DefragState::default());
    while server.engine.keyspace.run_defrag_step(&mut defrag_state) {}
    assert_eq!(dump_key(&server, "s"), dump_payload);
    server.assert_replies(&[(&format!("XADD s IDMP 11 {:0100} * f v", 599), &format_id(599))]);
    let get_memory_usage = |server: &mut Harness| server.run_command("MEMORY USAGE s")[1..].parse::<usize>().unwrap();
    let initial_bytes = get_memory_usage(&mut server);
    server.run_command("XCFGSET s IDMP-MAXSIZE 1");
    assert!((600 * 120..600 * 200).contains(&(initial_bytes - get_memory_usage(&mut server))));
}
