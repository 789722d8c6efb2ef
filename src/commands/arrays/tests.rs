use crate::commands::testing::Harness;
use crate::rdb::tag;

const INVALID_INDEX_ERROR: &str = "-ERR invalid array index";

fn restore_array(server: &mut Harness, body: &[u8]) -> String {
    let payload = [&[tag::ARRAY], body, b"\x0e\0", &[0; 8]].concat();
    server.send_command(0, &[&b"RESTORE"[..], b"a", b"0", &payload, b"REPLACE"]);
    server.take_output(0)
}

#[test]
fn huge_indexes_are_big_numbers_and_never_overflow() {
    Harness::new().assert_replies(&[
        ("ARSET a 18446744073709551614 x y", "-ERR array index overflow"),
        ("ARSET a 18446744073709551615 x", INVALID_INDEX_ERROR),
        ("ARMSET a 0 x -1 y", INVALID_INDEX_ERROR),
        ("EXISTS a", ":0"),
        ("ARMSET a +01 x 18446744073709551613 y", ":2"),
        ("ARSEEK a 18446744073709551614", ":1"),
        ("ARINSERT a z z", "-ERR insert index overflow"),
        ("ARINSERT a z", "18446744073709551614"),
        ("ARNEXT a", "nil"),
        ("ARINSERT a z", "-ERR insert index overflow"),
        ("ARLASTITEMS a 3", "[nil, y, z]"),
        ("ARSCAN a 18446744073709551613 0", "[[18446744073709551613, y], [:1, x]]"),
        ("AROP a 0 18446744073709551614 USED", ":3"),
    ]);
    let mut server = Harness::new();
    server.run_command("HELLO 3");
    server.assert_replies(&[
        ("ARSET a 18446744073709551614 x", ":1"),
        ("ARLEN a", "(18446744073709551615"),
        ("ARRING a 9223372036854775807 y", ":1"),
        ("ARDELRANGE a 18446744073709551614 0", ":2"),
        ("EXISTS a", ":0"),
    ]);
}

#[test]
fn last_items_include_empty_indexes_and_wrap_around() {
    Harness::new().assert_replies(&[
        ("ARRING a 5 a b c d e f g", ":1"),
        ("ARDEL a 3", ":1"),
        ("ARLASTITEMS a 10", "[c, nil, e, f, g]"),
        ("ARLASTITEMS a 3 REV", "[g, f, e]"),
        ("ARSEEK a 0", ":1"),
        ("ARLASTITEMS a 2", "[nil, e]"),
        ("ARSEEK a 100", ":1"),
        ("ARLASTITEMS a 2", "[nil, e]"),
    ]);
}

#[test]
fn resized_ring_keeps_its_newest_consecutive_elements_and_its_ttl() {
    Harness::new().assert_replies(&[
        ("ARRING a 5 a b c d e f g", ":1"),
        ("EXPIRE a 100", ":1"),
        ("ARRING a 8 h", ":5"),
        ("ARGETRANGE a 0 6", "[c, d, e, f, g, h, nil]"),
        ("ARRING a 3 i", ":0"),
        ("ARGETRANGE a 0 3", "[i, g, h, nil]"),
        ("ARDEL a 1", ":1"),
        ("ARRING a 4 j", ":2"),
        ("ARGETRANGE a 3 0", "[nil, j, i, h]"),
        ("TTL a", ":100"),
    ]);
}

#[test]
fn aggregates_have_long_double_precision() {
    Harness::new().assert_replies(&[
        ("ARSET a 0 9223372036854775807 9223372036854775807 -9223372036854775808 text 0.1 0.2 -7.9 inf -inf", ":9"),
        ("AROP a 0 1 SUM", "1.8446744073709552e+19"),
        ("AROP a 1 3 SUM", "-1"),
        ("AROP a 3 3 MAX", "nil"),
        ("AROP a 4 5 SUM", "0.3"),
        ("AROP a 3 6 MIN", "-7.9"),
        ("AROP a 0 7 SUM", "inf"),
        ("AROP a 0 8 SUM", "nan"),
        ("AROP a 3 8 XOR", ":-7"),
        ("AROP a 0 8 MATCH 9223372036854775807", ":2"),
        // Redis stores only the first of these as a double.
        ("ARSET a 0 3.17 3.170", ":0"),
        ("AROP a 0 0 SUM", "3.1699999999999999"),
        ("AROP a 1 1 SUM", "3.17"),
        ("ARSET a 0 -0.0 0.0 2.25 -.5 1.2.3 4. .", ":0"),
        ("AROP a 0 1 MIN", "-0"),
        ("AROP a 0 6 SUM", "5.75"),
    ]);
}

#[test]
fn predicates_are_combined_in_either_direction() {
    Harness::new().assert_replies(&[
        ("ARMSET a 0 Timeout 5 '' 6 time 900 120", ":4"),
        ("ARGREP a + - MATCH TIME EXACT 120 NOCASE", "[:900, :6, :0]"),
        ("ARGREP a - + MATCH ime GLOB t* AND WITHVALUES", "[[:6, time]]"),
        ("ARGREP a - + GLOB * LIMIT 2", "[:0, :6]"),
        ("ARGREP a - + GLOB ''", "[:5]"),
    ]);
}

#[test]
fn regular_expressions_have_posix_syntax() {
    let mut server = Harness::new();
    server.run_command(r#"ARSET a 0 "a\nb" A d 7 \ a) "\xff" a.b"#);
    for (pattern, expected) in [
        ("^a.b$", "[:0, :7]"),
        (r"\d", "[:3]"),
        (r"[\d]", "[:2, :4]"),
        (r"\A", "[:1]"),
        ("a)", "[:5]"),
        (r"\xff|\x{100}", "[:6]"),
        (r"\Qa.b\E", "[:7]"),
        ("(?i)^A{,1}$", "[:1]"),
        ("^[^][:alpha:]0-9]$", "[:4, :6]"),
        (r"\<b", "[:0, :7]"),
        ("a**", "-ERR invalid regular expression: Invalid use of repetition operators"),
        (r"(a)\1", "-ERR regular expression backreferences are not supported"),
        ("(?n)a", "-ERR invalid regular expression: Invalid regexp"),
    ] {
        server.send_command(0, &["ARGREP", "a", "-", "+", "RE", pattern]);
        assert_eq!(server.take_output(0), expected, "{pattern}");
    }
    server.assert_replies(&[("ARGREP a - + RE ^D$", "[]"), ("ARGREP a - + RE ^D$ NOCASE WITHVALUES", "[[:2, d]]")]);
}

#[test]
fn regular_expression_that_backtracks_elsewhere_is_matched_in_linear_time() {
    let mut server = Harness::new();
    server.run_command(&format!("ARSET a 0 {}", "a".repeat(20_000)));
    server.assert_replies(&[("ARGREP a - + RE ^(a|aa)*(a*)*b", "[]"), ("ARGREP a - + RE (a{50}){20}$", "[:0]")]);
}

#[test]
fn restore_reads_every_element_kind_in_any_order() {
    let mut server = Harness::new();
    let body = [
        &b"\x06\x01\x08"[..],
        b"\x05\x00\x03old\x00\x03\x01a\x05\x00\xc0\x07",
        &[&b"\x01\x01"[..], &i64::MIN.to_le_bytes()].concat(),
        &[&b"\x02\x02"[..], &3f64.to_le_bytes()].concat(),
        &[&b"\x03\x02"[..], &(-0.25f64).to_le_bytes()].concat(),
    ];
    assert_eq!(restore_array(&mut server, &body.concat()), "+OK");
    server.assert_replies(&[("ARGETRANGE a 0 5", "[a, -9223372036854775808, 3.0, -0.25, nil, 7]"), ("ARNEXT a", ":9")]);
}

#[test]
fn restore_rejects_malformed_arrays() {
    let mut server = Harness::new();
    for body in [
        &b"\x00\x00"[..],
        b"\x01\x02\x00\x00\x01a",
        b"\x01\x00\x00\x04\x01a",
        b"\x01\x00\x00\x03\x08too long",
        b"\x01\x00\x00\x01\x01",
        b"\x01\x00\x81\xff\xff\xff\xff\xff\xff\xff\xff\x00\x01a",
        b"\x81\x7f\xff\xff\xff\xff\xff\xff\xff\x00\x00\x00\x01a",
    ] {
        assert_eq!(restore_array(&mut server, body), "-ERR Bad data format", "{}", body.escape_ascii());
    }
}

#[test]
fn digest_includes_indexes_and_the_insert_index() {
    let mut server = Harness::new();
    server.assert_replies(&[
        ("ARSET a 0 x", ":1"),
        ("ARSET equal 0 x", ":1"),
        ("ARSET moved 1 x", ":1"),
        ("ARINSERT inserted x", ":0"),
    ]);
    let [digest, equal_digest, other_digests @ ..] =
        ["a", "equal", "moved", "inserted"].map(|key| server.run_command(&format!("DEBUG DIGEST-VALUE {key}")));
    assert!(digest == equal_digest && !other_digests.contains(&digest));
}

#[test]
fn removed_blocks_are_freed_in_the_background() {
    let mut server = Harness::with_settings(&[("array-slice-size", "256")]);
    server.run_command(&format!("ARINSERT a{}", format!(" {:0200}", 0).repeat(200)));
    server.assert_replies(&[("ARDELRANGE a 1 198", ":198"), ("AROP a 0 199 USED", ":2")]);
    assert_eq!(server.engine.keyspace.lazy_free_queue.items.len(), 1);
}
