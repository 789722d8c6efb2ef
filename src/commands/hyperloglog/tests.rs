use std::ops::Range;

use crate::commands::testing::Harness;
use crate::store::{Key, string};

const CORRUPT_ERROR: &str = "-INVALIDOBJ Corrupted HLL object detected";

fn add_elements(server: &mut Harness, key: &str, numbers: Range<u32>) {
    server.run_command(&numbers.fold(format!("PFADD {key}"), |command, number| command + &format!(" {number}")));
}

fn get_stored_bytes(server: &Harness, key: &str) -> Vec<u8> {
    string::get_bytes_or_empty(server.engine.keyspace.peek_entry(0, Key::new(key.as_bytes()))).to_vec()
}

#[test]
fn stored_bytes_match_redis() {
    let mut server = Harness::new();
    server.assert_replies(&[("PFADD h a", ":1"), ("PFADD h a", ":0"), ("PFDEBUG DECODE h", "Z:12711 v:2,1 Z:3672")]);
    assert_eq!(get_stored_bytes(&server, "h"), b"HYLL\x01\0\0\0\0\0\0\0\0\0\0\x80\x71\xa6\x84\x4e\x57");
    server.assert_replies(&[("PFCOUNT h", ":1"), ("PFCOUNT h", ":1")]);
    assert_eq!(get_stored_bytes(&server, "h")[8..16], 1_u64.to_le_bytes());
    assert_eq!(server.take_propagated(), ["PFADD h a", "PFCOUNT h"]);
}

#[test]
fn self_test_passes_for_any_sparse_limit() {
    for limit in ["0", "3000"] {
        Harness::with_settings(&[("hll-sparse-max-bytes", limit)]).assert_replies(&[("PFSELFTEST", "+OK")]);
    }
}

#[test]
fn merging_equals_adding_to_one_key() {
    for (size, encoding) in [(100, "+sparse"), (5000, "+dense")] {
        let mut server = Harness::new();
        add_elements(&mut server, "a", 0..size);
        add_elements(&mut server, "b", size - 20..size + 50);
        add_elements(&mut server, "all", 0..size + 50);
        let count = server.run_command("PFCOUNT all");
        server.assert_replies(&[("PFCOUNT a b missing", &count), ("PFMERGE b a", "+OK"), ("PFCOUNT b", &count)]);
        server.assert_replies(&[("PFDEBUG ENCODING b", encoding)]);
        assert!(server.run_command("PFDEBUG GETREG b") == server.run_command("PFDEBUG GETREG all"));
    }
}

#[test]
fn non_hll_and_corrupt_strings_are_rejected() {
    Harness::new().assert_replies(&[
        ("SET s HYLL", "+OK"),
        ("PFADD s a", "-WRONGTYPE Key is not a valid HyperLogLog string value."),
        ("PFADD h a", ":1"),
        ("APPEND h x", ":22"),
        ("PFCOUNT h", CORRUPT_ERROR),
        ("PFMERGE new h", CORRUPT_ERROR),
        ("EXISTS new", ":0"),
        ("SETRANGE h 20000 x", ":20001"),
        ("PFADD h b", CORRUPT_ERROR),
        ("CONFIG SET hll-sparse-max-bytes 30000", "+OK"),
        ("PFADD h b", ":1"),
        ("PFDEBUG TODENSE h", CORRUPT_ERROR),
    ]);
}

#[test]
fn random_payloads_return_integer_or_corruption_error() {
    let (mut server, mut rng) = (Harness::new(), fastrand::Rng::with_seed(1));
    for round in 0..200 {
        let (encoding, len) = if round % 10 == 0 { (0, 12288) } else { (1, rng.usize(..40)) };
        let value = Vec::from_iter(b"HYLL".iter().copied().chain([encoding]).chain((0..11 + len).map(|_| rng.u8(..))));
        server.send_command(0, &[b"SET", &b"h"[..], &value]);
        server.take_output(0);
        for command in ["PFADD h a b c", "PFCOUNT h h", "PFCOUNT h", "PFDEBUG TODENSE h"] {
            let reply = server.run_command(command);
            assert!(reply.starts_with(':') || reply == CORRUPT_ERROR, "{command}: {reply}");
        }
    }
}
