use crate::commands::testing::{Harness, START_TIME_MS};
use crate::protocol::MIN_SHARED_BYTES;
use crate::store::{Key, string};

const SYNTAX_ERROR: &str = "-ERR syntax error";

#[test]
fn set_honors_its_conditions() {
    Harness::new().assert_replies(&[
        ("SET a 1 XX", "nil"),
        ("SET a 1 IFEQ 1", "nil"),
        ("SET a 1 NX GET", "nil"),
        ("SET a 2 NX GET", "1"),
        ("SET a abc IFEQ 1", "+OK"),
        ("SET a 3 IFNE abc", "nil"),
        ("DIGEST a", "78af5f94892f3950"),
        ("SET a 3 IFDEQ 78af", "-ERR must be exactly 16 hexadecimal characters"),
        ("SET a 3 IFDEQ 78AF5F94892F3950", "+OK"),
        ("SET a 4 NX XX", SYNTAX_ERROR),
        ("SET a 4 EX 1 PX 1", SYNTAX_ERROR),
        ("SET a 4 EX", SYNTAX_ERROR),
        ("SET a 4 EX 0", "-ERR invalid expire time in 'set' command"),
        ("DELEX a IFEQ 4", ":0"),
        ("DELEX a IFEQ 3", ":1"),
    ]);
}

#[test]
fn multi_key_set_is_all_or_nothing() {
    Harness::new().assert_replies(&[
        ("MSET a 1 b 2 a 3", "+OK"),
        ("MSETNX c 1 b 1", ":0"),
        ("MSETEX 2 a 1 c 1 XX", ":0"),
        ("MGET a b c", "[3, 2, nil]"),
        ("MSETEX 2 c 1 d 2 NX PX 50", ":1"),
        ("PTTL d", ":50"),
        ("MSETEX 3 c 1 d 2", "-ERR wrong number of key-value pairs"),
    ]);
}

#[test]
fn commands_propagate_results_with_absolute_expiry_times() {
    let mut server = Harness::new();
    let to_expires_at = |milliseconds| START_TIME_MS + milliseconds;
    for (command, expected) in [
        ("SET a 1 NX EX 2", format!("SET a 1 PXAT {}", to_expires_at(2000))),
        ("SET a 2 IFEQ 1 KEEPTTL", "SET a 2 KEEPTTL".to_owned()),
        ("INCRBYFLOAT a 0.5", "SET a 2.5 KEEPTTL".to_owned()),
        ("GETEX a PX 7", format!("PEXPIREAT a {}", to_expires_at(7))),
        ("GETEX a PERSIST", "PERSIST a".to_owned()),
        ("INCREX b PX 9", format!("SET b 1 PXAT {}", to_expires_at(9))),
        ("DELEX b IFEQ 1", "DEL b".to_owned()),
        ("SET a 1 PXAT 5", "UNLINK a".to_owned()),
        ("SET a 1 XX", String::new()),
        ("set a 1 pxat 9000000000000", "set a 1 pxat 9000000000000".to_owned()),
        ("GETDEL a", "DEL a".to_owned()),
    ] {
        server.run_command(command);
        assert_eq!(server.take_propagated().concat(), expected, "{command}");
    }
}

#[test]
fn counters_preserve_ttl_and_reject_overflow() {
    Harness::new().assert_replies(&[
        ("SET n 9 PX 50", "+OK"),
        ("INCR n", ":10"),
        ("DECRBY n 12", ":-2"),
        ("PTTL n", ":50"),
        ("DECRBY n 9223372036854775807", "-ERR increment or decrement would overflow"),
        ("INCRBYFLOAT n 2.1", "0.1"),
        ("INCR n", "-ERR value is not an integer or out of range"),
        ("INCRBYFLOAT new inf", "-ERR increment would produce NaN or Infinity"),
        ("EXISTS new", ":0"),
    ]);
}

#[test]
fn increx_stays_within_its_bounds() {
    Harness::new().assert_replies(&[
        ("INCREX n BYINT 5 UBOUND 3", "[:0, :0]"),
        ("EXISTS n", ":0"),
        ("INCREX n BYINT 5 UBOUND 3 SATURATE PX 50 ENX", "[:3, :3]"),
        ("INCREX n BYFLOAT -0.5 PX 90 ENX", "[2.5, -0.5]"),
        ("PTTL n", ":50"),
        ("INCREX n BYFLOAT 1 PERSIST", "[3.5, 1]"),
        ("PTTL n", ":-1"),
    ]);
}

#[test]
fn ranges_are_clamped_and_sizes_limited() {
    Harness::new().assert_replies(&[
        ("SETRANGE a 5 ''", ":0"),
        ("SETRANGE a 536870912 x", "-ERR string exceeds maximum allowed size (proto-max-bulk-len)"),
        ("EXISTS a", ":0"),
        ("APPEND a hello", ":5"),
        ("GETRANGE a -3 9223372036854775807", "llo"),
        ("GETRANGE a -9223372036854775808 -100", "h"),
        ("GETRANGE a -50 -100", ""),
        ("GETRANGE a 7 9", ""),
    ]);
}

#[test]
fn append_and_setrange_match_vec_model_and_do_not_modify_copies() {
    let (mut server, mut rng) = (Harness::new(), fastrand::Rng::with_seed(1));
    let get_stored_bytes = |server: &Harness, key: &[u8]| {
        string::get_bytes_or_empty(server.engine.keyspace.peek_entry(0, Key::new(key))).to_vec()
    };
    for _ in 0..10 {
        server.run_command("FLUSHDB");
        let (mut model, mut copy) = (Vec::new(), Vec::new());
        for _ in 0..30 {
            let chunk = vec![rng.u8(..); rng.usize(1..MIN_SHARED_BYTES / 4)];
            let mut offset = model.len();
            if rng.bool() {
                server.send_command(0, &[b"APPEND", &b"a"[..], &chunk]);
            } else {
                offset = rng.usize(..(offset * 3 + 1).min(MIN_SHARED_BYTES * 8));
                server.send_command(0, &[b"SETRANGE", &b"a"[..], offset.to_string().as_bytes(), &chunk]);
            }
            model.resize(model.len().max(offset + chunk.len()), 0);
            model[offset..][..chunk.len()].copy_from_slice(&chunk);
            assert_eq!(server.take_output(0), format!(":{}", model.len()));
            assert!(get_stored_bytes(&server, b"a") == model && get_stored_bytes(&server, b"b") == copy);
            if rng.u8(..4) == 0 {
                server.run_command("COPY a b REPLACE");
                copy = model.clone();
            }
        }
    }
}

#[test]
fn lcs_reports_matches_and_rejects_oversized_table() {
    Harness::new().assert_replies(&[
        ("MSET a 'the tern flies' b 'stern lies'", "+OK"),
        ("LCS a b", "tern lies"),
        ("LCS a missing LEN", ":0"),
        ("LCS a b IDX MINMATCHLEN 5 WITHMATCHLEN", "[matches, [[[:4, :8], [:1, :5], :5]], len, :9]"),
        ("SETRANGE a 20000 x", ":20001"),
        ("LCS a a", "-ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len"),
    ]);
}

#[test]
fn lcs_length_matches_reference_implementation() {
    let (mut server, mut rng) = (Harness::new(), fastrand::Rng::with_seed(2));
    for _ in 0..40 {
        let [first, second] = [(); 2].map(|()| String::from_iter((0..rng.usize(1..200)).map(|_| rng.char('a'..='d'))));
        let mut row = vec![0; second.len() + 1];
        for first_byte in first.bytes() {
            let previous_row = row.clone();
            for (index, second_byte) in second.bytes().enumerate() {
                row[index + 1] = if first_byte == second_byte {
                    previous_row[index] + 1
                } else {
                    row[index].max(previous_row[index + 1])
                };
            }
        }
        server.run_command(&format!("MSET a {first} b {second}"));
        assert_eq!(server.run_command("LCS a b").len(), row[second.len()]);
    }
}

#[test]
fn delifeq_deletes_only_an_equal_string() {
    let mut server = Harness::new();
    server.assert_replies(&[("SET a 1", "+OK"), ("RPUSH list 1", ":1")]);
    server.take_propagated();
    server.assert_replies(&[
        ("DELIFEQ a 2", ":0"),
        ("DELIFEQ a 1", ":1"),
        ("DELIFEQ a 1", ":0"),
        ("DELIFEQ list 1", "-WRONGTYPE Operation against a key holding the wrong kind of value"),
    ]);
    assert_eq!(server.take_propagated(), ["DEL a"]);
}

#[test]
fn increx_with_a_false_condition_changes_nothing() {
    let mut server = Harness::new();
    server.assert_replies(&[
        ("INCREX a XX", "[:0, :0]"),
        ("INCREX a NX BYINT 5", "[:5, :5]"),
        ("INCREX a NX SATURATE UBOUND 1 EX 9", "[:5, :0]"),
        ("INCREX a XX PERSIST", "[:6, :1]"),
        ("INCREX a NX XX", SYNTAX_ERROR),
    ]);
    assert_eq!(server.take_propagated(), ["SET a 5 KEEPTTL", "SET a 6"]);
}

#[test]
fn write_with_a_past_expiry_time_counts_as_an_expired_key() {
    let mut server = Harness::new();
    server.assert_replies(&[("SET a 1 PXAT 5", "+OK"), ("INCREX a PXAT 5", "[:1, :1]"), ("DBSIZE", ":0")]);
    assert_eq!(server.engine.keyspace.stats.expired_keys, 2);
}
