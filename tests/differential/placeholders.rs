//! The placeholders that every family may use.
//!
//! Keys are few and values are short, so that commands often access the same data.
//!
//! Results must not depend on the clock, so no expiry time falls within a run: each is in the past, or at least hours
//! in the future. Relative TTLs come from a million values that are hours apart, so that `GT` and `LT` do not depend on
//! the millisecond in which a command ran. Absolute expiry times are later than any relative TTL reaches, and have only
//! a few distinct values, which covers equal expiry times.

use fastrand::Rng;

use crate::grammar::Expansion::{Function, Template};
use crate::grammar::Placeholder;

/// The start of the range of absolute expiry times, in Unix seconds. No relative TTL reaches it.
pub const MIN_ABSOLUTE_EXPIRY_SECS: i64 = 20_000_000_000;

pub const COMMON_PLACEHOLDERS: &[Placeholder] = &[
    ("key", Template("k{0..7}|k{0..7}|k{0..7}|k{0..7}|k{0..7}|{unusual-key}")),
    // Keys contain no NUL byte: Redis truncates a key at a NUL byte when it quotes the key in an error, and ternkv does
    // not. Values do contain NUL bytes.
    ("unusual-key", Template("''|'K0'|'two words'|'\r\né'|long-{hundred-bytes}{hundred-bytes}{hundred-bytes}")),
    ("hundred-bytes", Function(|_| vec![b'x'; 100])),
    ("value", Template("{word}|{word}|{integer}|{integer}|{float}|{bytes}")),
    ("word", Template("''|a|b|abc|'ABC'|'hello world'")),
    ("bytes", Function(generate_random_bytes)),
    ("integer", Template("{-10..10}|{-10..10}|{-100000..100000}|{extreme-integer}")),
    ("extreme-integer", Template("9223372036854775807|9223372036854775806|-9223372036854775807|-9223372036854775808")),
    ("index", Template("{-4..4}|{-12..12}|{-100..100}")),
    ("float", Template("{-20..20}.(0|5|25|125)|{-999..999}.{0..999}|{-9..9}(e|E){-6..6}|{special-float}")),
    ("special-float", Template("inf|-inf|+inf|nan|-0|.5|5.|+1.5|0x10|1e17|1e-17|1e300|1e5000")),
    ("db", Template("0|0|0|1|1|{0..16}")),
    ("pattern", Template("*|k*|k?|*{0..7}|'k[0-3]'|'k[^12]'|'[kK]0'|'\\k1'|'k['|*o*o*|''|{key}")),
    // TTLs and expiry times, of which about one in six is in the past or out of range.
    ("seconds", Template("{long-ttl}|{long-ttl}|{long-ttl}|{long-ttl}|{long-ttl}|{invalid-time}")),
    ("milliseconds", Template("{long-ttl}000|{long-ttl}000|{long-ttl}000|{long-ttl}000|{long-ttl}000|{invalid-time}")),
    ("unix-seconds", Template("2000000000{0..3}|2000000000{0..3}|2000000000{0..3}|{1..1000}|{invalid-time}")),
    ("unix-milliseconds", Template("2000000000{0..3}(000|499|500|999)|2000000000{0..3}000|({1..1000}|{invalid-time})")),
    ("long-ttl", Template("{1000..999999}0000")),
    ("invalid-time", Template("0|-1|-100|-9223372036854775808|9223372036854775808")),
    ("expiry", Template("EX {seconds}|PX {milliseconds}|EXAT {unix-seconds}|PXAT {unix-milliseconds}")),
    // Can be inserted at any index, so it is never a small positive number, which could be a short TTL.
    ("invalid-argument", Template("''|junk|0|-1|-0|+1|01|' 1'|'1 '|1.5|1e2|nan|NX|XX|'a\r\nb'|{huge-integer}")),
    ("huge-integer", Template("9223372036854775807|9223372036854775808|-9223372036854775808|18446744073709551616")),
];

/// Generates random bytes, with lengths on both sides of the thresholds at which a server may change how it stores or
/// sends a value.
fn generate_random_bytes(rng: &mut Rng) -> Vec<u8> {
    let max_len = [8, 8, 24, 24, 70, 70, 300, 300, 2_000, 40_000][rng.usize(..10)];
    (0..rng.usize(..=max_len)).map(|_| rng.u8(..)).collect()
}
