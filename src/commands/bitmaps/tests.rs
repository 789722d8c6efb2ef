use super::get_bit;
use crate::commands::testing::Harness;
use crate::store::bitmap::BitmapRef;
use crate::store::{Key, string};

fn set_string(server: &mut Harness, key: &str, bytes: &[u8]) {
    server.send_command(0, &[b"SET", key.as_bytes(), bytes]);
    assert_eq!(server.take_output(0), "+OK");
}

#[test]
fn setbit_zero_pads_and_propagates_only_changes() {
    let mut server = Harness::new();
    server.assert_replies(&[
        ("SETBIT a 9 0", ":0"),
        ("SETBIT a 9 0", ":0"),
        ("SETBIT a 200000 1", ":0"),
        ("SETBIT a 200000 1", ":1"),
        ("STRLEN a", ":25001"),
        ("GETBIT a 4294967295", ":0"),
        ("SETBIT a 4294967296 1", "-ERR bit offset is not an integer or out of range"),
        ("SETBIT a 0 2", "-ERR bit is not an integer or out of range"),
    ]);
    assert_eq!(server.take_propagated(), ["SETBIT a 9 0", "SETBIT a 200000 1"]);
}

#[test]
fn bitcount_and_bitpos_match_naive_bit_scan() {
    let (mut server, mut rng) = (Harness::new(), fastrand::Rng::with_seed(1));
    for _ in 0..300 {
        let mut bytes = vec![[0, 255][rng.usize(..2)]; rng.usize(1..400)];
        let len = bytes.len();
        (0..rng.u8(..4)).for_each(|_| bytes[rng.usize(..len)] = rng.u8(..));
        set_string(&mut server, "a", &bytes);
        let start = rng.u64(..len as u64 * 8);
        let end = if rng.bool() { rng.u64(start..len as u64 * 8) } else { (start + 3).min(len as u64 * 8 - 1) };
        let find_matching_offsets = |bit| {
            Vec::from_iter(
                (start..=end)
                    .filter(|&offset| get_bit(BitmapRef::String(string::StringRef::Packed(&bytes)), offset) == bit),
            )
        };
        assert_eq!(
            server.run_command(&format!("BITCOUNT a {start} {end} BIT")),
            format!(":{}", find_matching_offsets(true).len())
        );
        for bit in [0, 1] {
            let expected_offset = find_matching_offsets(bit == 1).first().map_or(-1, |&offset| offset as i64);
            assert_eq!(server.run_command(&format!("BITPOS a {bit} {start} {end} BIT")), format!(":{expected_offset}"));
        }
    }
}

#[test]
fn bitpos_finds_clear_bit_past_string_end_only_without_end_argument() {
    let mut server = Harness::new();
    set_string(&mut server, "a", &[255, 255]);
    server.assert_replies(&[
        ("BITPOS a 0", ":16"),
        ("BITPOS a 0 0 -1", ":-1"),
        ("BITPOS a 0 2", ":-1"),
        ("BITPOS b 0", ":0"),
    ]);
}

#[test]
fn bitop_matches_its_truth_tables_on_sources_of_unequal_length() {
    let (mut server, mut rng) = (Harness::new(), fastrand::Rng::with_seed(2));
    let sources = [5000, 17_000, 100].map(|len| Vec::from_iter((0..len).map(|_| rng.u8(..))));
    ["a", "b", "c"].iter().zip(&sources).for_each(|(key, bytes)| set_string(&mut server, key, bytes));
    let mut assert_bitop_result = |command: &str, compute_expected_byte: fn([u8; 3]) -> u8| {
        assert_eq!(server.run_command(&format!("BITOP {command}")), ":17000");
        let result = string::get_bytes_or_empty(server.engine.keyspace.peek_entry(0, Key::new(b"to")));
        let get_source_bytes = |index| sources.each_ref().map(|source| source.get(index).copied().unwrap_or(0));
        assert!(result.iter().copied().eq((0..17_000).map(get_source_bytes).map(compute_expected_byte)), "{command}");
    };
    assert_bitop_result("AND to a b c", |[a, b, c]| a & b & c);
    assert_bitop_result("OR to a b c", |[a, b, c]| a | b | c);
    assert_bitop_result("XOR to a b c", |[a, b, c]| a ^ b ^ c);
    assert_bitop_result("NOT to b", |[_, b, _]| !b);
    assert_bitop_result("DIFF to a b c", |[a, b, c]| a & !(b | c));
    assert_bitop_result("DIFF1 to a b c", |[a, b, c]| !a & (b | c));
    assert_bitop_result("ANDOR to a b c", |[a, b, c]| a & (b | c));
    assert_bitop_result("ONE to a b c", |[a, b, c]| (a ^ b ^ c) & !(a & b & c));
    server.assert_replies(&[("BITOP OR to missing", ":0"), ("EXISTS to", ":0")]);
}

#[test]
fn bitfield_overflow_wraps_saturates_or_fails() {
    Harness::new().assert_replies(&[
        ("BITFIELD a GET u8 0", "[:0]"),
        ("EXISTS a", ":0"),
        ("BITFIELD a SET u8 #1 250 INCRBY u8 8 10 GET u4 12 GET i3 13", "[:0, :4, :4, :-4]"),
        ("BITFIELD a OVERFLOW SAT INCRBY i8 8 -999 SET u8 8 -1 GET u8 8", "[:-128, :128, :255]"),
        ("BITFIELD a OVERFLOW FAIL INCRBY u8 8 1 GET u8 8", "[nil, :255]"),
        ("BITFIELD b SET i64 7 9223372036854775807 INCRBY i64 7 1", "[:0, :-9223372036854775808]"),
        ("BITCOUNT b", ":1"),
        ("BITFIELD b GET i64 #9223372036854775807", "-ERR bit offset is not an integer or out of range"),
        ("BITFIELD_RO b SET u1 0 1", "-ERR BITFIELD_RO only supports the GET subcommand"),
    ]);
}
