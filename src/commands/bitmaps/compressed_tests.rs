use fastrand::Rng;

use crate::commands::testing::Harness;

const COMPRESSED_BY_DEFAULT: (&str, &str) = ("bitmap-default-roaring", "yes");
/// The serialization of a bitmap in which only bit 0 is set.
const ONE_BIT: &[u8] = b"\x01\0\0\0\0\0\0\0\0\0\0\0\x3a\x30\0\0\x01\0\0\0\0\0\0\0\x10\0\0\0\0\0";

fn restore_bitmap(server: &mut Harness, byte_len: u64, serialization: &[u8]) -> String {
    let lengths = [&b"\x21\x81"[..], &byte_len.to_be_bytes(), &[serialization.len() as u8]].concat();
    let dump_payload = [&lengths, serialization, b"\x10\0", &[0; 8]].concat();
    server.send_command(0, &[&b"RESTORE"[..], b"k", b"0", &dump_payload, b"REPLACE"]);
    server.take_output(0)
}

/// Returns a command on bits near the boundary of a container or a segment.
fn generate_command(rng: &mut Rng) -> String {
    let [key, source, other_source] = [(); 3].map(|()| rng.choice(["a", "b", "c"]).unwrap());
    let [start, end] = [(); 2].map(|()| rng.choice([70, 1 << 16, 1 << 20]).unwrap() + rng.u64(..140) - 70);
    let (bit, width, count) = (rng.u8(..2), rng.u8(1..64), rng.choice([0, 1, 9, 1500]).unwrap());
    let operator = rng.choice(["AND", "OR", "XOR", "DIFF", "DIFF1", "ANDOR", "ONE"]).unwrap();
    let zeros = rng.choice(["", " ZEROS"]).unwrap();
    match rng.u8(..40) {
        0 => format!("BITOP NOT {key} {source}"),
        1..4 => format!("BITOP {operator} {key} {source} {other_source} {key}"),
        4..12 => format!("SETBIT {key} {start} {bit}"),
        12..22 => format!("BITFIELD {key} INCRBY i{width} {start} {} GET u{width} {end}", rng.i64(..)),
        22..28 => format!("BITCOUNT {key} {start} {end} BIT"),
        28..34 => format!("BITPOS {key} {bit} {start} -1 BIT"),
        34..37 => format!("BITRANGEINTARRAY {key} {start} {end} BIT LIMIT {count}{zeros}"),
        _ => format!("BITRANGEINTARRAY {key} {} -1 LIMIT {count}{zeros}", start / 8),
    }
}

#[test]
fn compressed_bitmaps_reply_like_strings() {
    let (mut strings, mut rng) = (Harness::new(), Rng::with_seed(1));
    let mut bitmaps = Harness::with_settings(&[COMPRESSED_BY_DEFAULT]);
    for command in (0..300).map(|_| generate_command(&mut rng)) {
        assert_eq!(bitmaps.run_command(&command), strings.run_command(&command), "{command}");
    }
    bitmaps.send_command(0, &["DEBUG", "BITMAP-RAW", "a"]);
    strings.send_command(0, &["GET", "a"]);
    assert!(bitmaps.take_output_bytes(0) == strings.take_output_bytes(0));
}

#[test]
fn bitrangeintarray_completes_the_last_byte_of_a_limit() {
    for setting in ["no", "yes"] {
        Harness::with_settings(&[("bitmap-default-roaring", setting)]).assert_replies(&[
            ("BITFIELD k SET u16 0 49409 SET u8 80000 127", "[:0, :0]"),
            ("BITRANGEINTARRAY k 0 1", "[:0, :1, :7, :15]"),
            ("BITRANGEINTARRAY k 0 -1 LIMIT 1", "[:0, :1, :7]"),
            ("BITRANGEINTARRAY k 8 -1 BIT LIMIT 2", "[:15, :80001]"),
            ("BITRANGEINTARRAY k -1 99999 ZEROS", "[:80000]"),
            ("BITRANGEINTARRAY k -1 -2", "[]"),
            ("BITRANGEINTARRAY missing 0 -1 ZEROS", "[]"),
            ("BITRANGEINTARRAY k 0 1 LIMIT -1", "-ERR LIMIT can't be negative"),
            ("BITRANGEINTARRAY k 0 1 LIMIT", "-ERR syntax error"),
        ]);
    }
}

#[test]
fn choice_of_type_is_propagated_inline_and_deferred() {
    for threshold in ["16384", "0"] {
        let settings = [COMPRESSED_BY_DEFAULT, ("deferred-command-threshold", threshold)];
        let (mut primary, mut replica) = (Harness::with_settings(&settings), Harness::new());
        let calls = [
            ("SET s a PXAT 4102444800000", "+OK"),
            ("BITOP NOT complement s", ":1"),
            ("SETBIT s 1 1", ":1"),
            ("SETBIT new 9 1", ":0"),
            ("BITOP DIFF difference new s", ":2"),
        ];
        primary.assert_replies(&calls);
        replica.replicate_from(&mut primary);
        replica.assert_replies(&[("PEXPIRETIME s", ":4102444800000"), ("BITCOUNT complement", ":5")]);
        for key in ["s", "new", "complement", "difference"] {
            assert_eq!(replica.run_command(&format!("TYPE {key}")), "+bitmap");
        }
    }
}

#[test]
fn conversion_is_propagated_before_its_command() {
    let mut server = Harness::with_settings(&[COMPRESSED_BY_DEFAULT]);
    server.assert_replies(&[("SETBIT a 0 1", ":0"), ("SETBIT a 1 1", ":0"), ("SETBIT a 1 1", ":1")]);
    assert_eq!(server.take_propagated(), ["MULTI", "BITCONVERT a", "SETBIT a 0 1", "EXEC", "SETBIT a 1 1"]);
    let script = "EVAL \"redis.set_repl(redis.REPL_NONE) return redis.call('SETBIT', 'b', 0, 1)\" 0";
    server.assert_replies(&[(script, ":0"), ("TYPE b", "+string")]);
}

#[test]
fn conversion_publishes_type_changed_but_not_overwritten() {
    let mut server = Harness::with_settings(&[COMPRESSED_BY_DEFAULT, ("notify-keyspace-events", "Kbocn")]);
    let subscriber = server.connect_client();
    server.assert_replies(&[("SET k a", "+OK")]);
    server.run_command_as(subscriber, "SUBSCRIBE __keyspace@0__:k");
    for (commands, expected_events) in [
        (&["SETBIT k 1 1"][..], &["type_changed"][..]),
        (&["SET k a", "SETBIT k 0 1"], &["overwritten", "type_changed", "type_changed", "setbit"]),
        (&["DEL k", "SETBIT k 0 1", "BITOP NOT k k"], &["new", "setbit", "overwritten", "set"]),
    ] {
        commands.iter().for_each(|command| _ = server.run_command(command));
        let messages = expected_events.iter().map(|event| format!("[message, __keyspace@0__:k, {event}]"));
        assert_eq!(server.take_output(subscriber), Vec::from_iter(messages).join(" | "));
    }
}

#[test]
fn internal_commands_are_unknown_to_ordinary_clients() {
    Harness::new().assert_replies(&[
        ("BITCONVERT", "-ERR unknown command 'BITCONVERT'"),
        ("BITCONVERT k", "-ERR unknown command 'BITCONVERT', with args beginning with: 'k' "),
        ("COMMAND INFO bitconvert", "[nil]"),
        ("COMMAND LIST FILTERBY PATTERN bitroar*", "[]"),
        ("DEBUG MARK-INTERNAL-CLIENT", "+OK"),
        ("COMMAND LIST FILTERBY PATTERN bitroar*", "[bitroarop]"),
        ("BITCONVERT k", "+OK"),
        ("OBJECT ENCODING k", "bitmap-roaring"),
        ("BITPOS k 0", ":-1"),
    ]);
}

#[test]
fn restore_rejects_malformed_bitmaps() {
    let mut server = Harness::new();
    let repeated_bucket = [b"\x02", &ONE_BIT[1..], &ONE_BIT[8..]].concat();
    let huge_container_count = [&ONE_BIT[..16], b"\xff\xff\xff\xff", &ONE_BIT[20..]].concat();
    let huge_bucket_count = [&[0xff; 8], &ONE_BIT[8..]].concat();
    let trailing_byte = [ONE_BIT, b"\0"].concat();
    for serialization in [&repeated_bucket, &huge_container_count, &huge_bucket_count, &trailing_byte, &ONE_BIT[..29]] {
        assert_eq!(restore_bitmap(&mut server, 1, serialization), "-ERR Bad data format");
    }
    for byte_len in [0, 1 << 60] {
        assert_eq!(restore_bitmap(&mut server, byte_len, ONE_BIT), "-ERR Bad data format");
    }
}

#[test]
fn longest_bitmap_needs_no_time_or_memory_for_its_length() {
    let mut server = Harness::with_settings(&[("proto-max-bulk-len", "9223372036854775807")]);
    assert_eq!(restore_bitmap(&mut server, (1 << 60) - 1, ONE_BIT), "+OK");
    server.assert_replies(&[
        ("SETBIT k 9223372036854775799 1", ":0"),
        ("SETBIT k 9223372036854775800 1", "-ERR bit offset is out of range"),
        ("BITOP XOR other k missing", ":1152921504606846975"),
        ("BITRANGEINTARRAY other 0 -1", "[:0, :9223372036854775799]"),
        ("BITPOS k 0 -2 -1 BIT", ":9223372036854775798"),
        ("CONFIG SET proto-max-bulk-len 512mb", "+OK"),
        ("BITOP NOT other k", "-ERR BITOP NOT would materialize more than 65537 missing Roaring chunks"),
        ("MULTI", "+OK"),
        ("BITRANGEINTARRAY k 0 -1 ZEROS BIT LIMIT 10000001", "+QUEUED"),
        ("BITRANGEINTARRAY k 0 -1 ZEROS LIMIT 999999999999999999", "+QUEUED"),
    ]);
    let error = "-ERR value is out of range, the reply would be too large";
    assert_eq!(server.run_command("EXEC"), format!("[{error}, {error}]"));
}

#[test]
fn complement_is_limited_by_the_containers_that_it_creates() {
    let (mut server, max_len) = (Harness::new(), 65_538 * 8192);
    restore_bitmap(&mut server, max_len, ONE_BIT);
    server.assert_replies(&[("BITOP NOT other k", ":536887296"), ("BITCOUNT other", ":4295098367")]);
    restore_bitmap(&mut server, max_len + 1, ONE_BIT);
    assert!(server.run_command("BITOP NOT other k").starts_with("-ERR BITOP NOT would materialize"));
}

#[test]
fn replica_applies_offsets_beyond_its_own_limit() {
    let mut primary = Harness::with_settings(&[COMPRESSED_BY_DEFAULT, ("proto-max-bulk-len", "1024gb")]);
    let mut replica = Harness::new();
    primary.assert_replies(&[("SETBIT k 1099511627776 1", ":0")]);
    replica.replicate_from(&mut primary);
    replica.assert_replies(&[("BITPOS k 1", ":1099511627776")]);
}
