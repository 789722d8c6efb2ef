//! Bitmap and bitfield commands.

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "SET {key} ({value}|{bytes})",
        "SETBIT {key} {offset} (0|1|1|{-1..2})",
        "GETBIT {key} {offset}",
        "GET {key}",
        "BITCOUNT {key} [{range-index} {range-index} [BYTE|BIT]]",
        "BITPOS {key} (0|1) [{range-index} [{range-index} [BYTE|BIT]]]",
        "BITOP (AND|OR|XOR|NOT|DIFF|DIFF1|ANDOR|ONE) {key} {key}...",
        "BITFIELD {key} (GET {field}|(SET|INCRBY) {field} {number}|INCRBY {field} {integer}|OVERFLOW (WRAP|SAT|FAIL))...",
        "BITFIELD_RO {key} [(GET {field})...] [SET {field} 1]",
    ],
    rare_commands: &["FLUSHDB"],
    placeholders: &[
        ("offset", Template("{-1..70}|{0..70}|{0..3000}|{0..200000}|4294967296")),
        ("range-index", Template("{index}|{index}|{-3000..3000}|9223372036854775807")),
        ("field", Template("((i|u){1..9}|(i|u){0..65}|i64|u63|I8|U8) ({offset}|'#'{-1..9})")),
        ("number", Template("{-10..10}|{-300..300}|{-100000..100000}|9223372036854775807")),
    ],
    is_excluded: overflows_in_redis,
    ..CommandFamily::EMPTY
};

/// Redis's arithmetic overflows when it sets a narrow signed field to a value near `i64::MIN`.
pub fn overflows_in_redis(command: &Command) -> bool {
    command[0].eq_ignore_ascii_case(b"BITFIELD")
        && command.windows(4).any(|window| window[0].eq_ignore_ascii_case(b"SET") && window[3].starts_with(b"-92233"))
}

register!(FAMILY);
