use crate::commands::testing::Harness;

const SYNTAX_ERROR: &str = "-ERR syntax error";
const RANGE_ERROR: &str = "-ERR value is out of range, value must between 1 and 9223372036854775807";

fn create_server(settings: &[(&str, &str)]) -> Harness {
    let mut server = Harness::with_settings(settings);
    server.assert_replies(&[("PHMSET t a FIELDS 2 f 1 g 2 ab FIELDS 1 f 3 abcd FIELDS 1 f 4 b FIELDS 1 f 5", "+OK")]);
    server.take_propagated();
    server
}

#[test]
fn conditional_set_applies_to_all_fields_or_none() {
    let mut server = create_server(&[]);
    server.assert_replies(&[
        ("PHSET t a FNX FIELDS 2 f x h x", "nil"),
        ("PHSET t a FXX FIELDS 2 f x h x", "nil"),
        ("PHSET missing a FXX FIELDS 1 f x", "nil"),
        ("EXISTS missing", ":0"),
        ("PHSET t a FXX FIELDS 2 f x g y", "+OK"),
        ("PHSET t abc FNX FIELDS 2 h 1 h 2", "+OK"),
        ("PHGETALL t a", "[f, x, g, y]"),
        ("PHMGET t abc FIELDS 2 h f none FIELDS 1 f", "[2, nil, nil]"),
        ("TYPE t", "+pathhash"),
    ]);
    assert_eq!(server.take_propagated(), ["PHSET t a FXX FIELDS 2 f x g y", "PHSET t abc FNX FIELDS 2 h 1 h 2"]);
}

#[test]
fn reads_and_deletions_have_the_same_replies_inline_and_deferred() {
    for threshold in ["16384", "0"] {
        create_server(&[("deferred-command-threshold", threshold)]).assert_replies(&[
            ("PHGET t a g none", "[2, nil]"),
            ("PHPATHEXISTS t abc", ":0"),
            ("PHPATHCOUNT t PREFIX ab", ":2"),
            ("PHPREFIXES t abcde", "[abcd, ab, a]"),
            ("PHPREFIXES t abcd LENGTHS EXCLUDESELF COUNT 1", "[:2]"),
            ("PHPREFIXES t abcd MAXPATHLEN 1 WITHVALUES", "[[a, [f, 1, g, 2]]]"),
            ("PHPREFIXES t ab FIELDS 1 g", "[[ab, [nil]], [a, [2]]]"),
            ("PHSCAN t a 0 MATCH g*", "[0, [g, 2]]"),
            ("PHPATHSCAN t 0 COUNT 2", "[1:6162, [a, ab]]"),
            ("PHPATHSCAN t 1:6162 COUNT 2", "[0, [abcd, b]]"),
            ("PHPATHSCAN t 1:6162 PREFIX a", "[0, [abcd]]"),
            ("PHDEL t a f none", ":1"),
            ("PHDEL t a g", ":1"),
            ("PHPATHDEL t a", ":0"),
            ("PHPATHDEL t a WITHSUBPATHS", ":2"),
            ("PHDEL t b", ":1"),
            ("EXISTS t", ":0"),
        ]);
    }
}

#[test]
fn invalid_arguments_are_rejected_before_the_type_check() {
    Harness::new().assert_replies(&[
        ("SET s v", "+OK"),
        ("PHSET s a FIELDS 0 f v", RANGE_ERROR),
        ("PHSET s a FIELDS 9223372036854775807 f v", SYNTAX_ERROR),
        ("PHSET s a FIELDS 1 f v extra", SYNTAX_ERROR),
        ("PHMSET s a FIELDS 1 f v b FIELDS", SYNTAX_ERROR),
        ("PHPREFIXES s a COUNT 1 COUNT 0", SYNTAX_ERROR),
        ("PHSCAN s a 0 COUNT 0", RANGE_ERROR),
        ("PHPATHSCAN s 1:6", "-ERR invalid cursor"),
        ("PHPATHSCAN s 1:61 PREFIX b", "-ERR cursor does not belong to the requested prefix"),
        ("PHPATHCOUNT s", "-WRONGTYPE Operation against a key holding the wrong kind of value"),
    ]);
}

#[test]
fn restore_reads_the_format_of_valkey_and_rejects_malformed_values() {
    let mut server = Harness::new();
    let mut restore = |value: &[u8]| {
        server.send_command(
            0,
            &[&b"RESTORE"[..], b"k", b"0", &[b"\x17", value, b"\x51\0", &[0; 8]].concat(), b"REPLACE"],
        );
        server.take_output(0)
    };
    let malformed_values: [&[u8]; _] = [
        b"\x00",
        b"\x01\x01a\x00",
        b"\x02\x01a\x01\x01f\x01v\x01a\x01\x01g\x01v",
        b"\x01\x01a\x02\x01f\x01v\x01f\x01w",
        b"\x81\xff\xff\xff\xff\xff\xff\xff\xff\x01a\x01\x01f\x01v",
    ];
    malformed_values.iter().for_each(|value| assert_eq!(restore(value), "-ERR Bad data format", "{value:?}"));
    let value = b"\x02\x00\x01\x01f\xc0\x07\x02ab\x02\x01f\x01v\x01g\x01w";
    assert_eq!(restore(value), "+OK");
    server.assert_replies(&[("PHPREFIXES k ab LENGTHS WITHVALUES", "[[:2, [f, v, g, w]], [:0, [f, 7]]]")]);
    server.send_command(0, &["DUMP", "k"]);
    let expected_start = [b"$33\r\n\x17", &value[..], b"\x51\0"].concat();
    assert_eq!(server.take_output_bytes(0)[3..][..expected_start.len() - 3], expected_start[3..]);
}
