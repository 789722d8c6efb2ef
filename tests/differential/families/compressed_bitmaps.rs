//! The bit commands on compressed bitmaps, and on mixtures of them with strings.

use super::{CommandFamily, Reference};
use crate::grammar::Command;
use crate::grammar::Expansion::Template;

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestRedis,
    commands: &[
        "SET {key} ({value}|{bytes})",
        "SETBIT {key} {offset} (0|1|1|{-1..2})",
        "SETBIT {key} {offset} (0|1)",
        "GETBIT {key} {offset}",
        "(TYPE|STRLEN) {key}",
        "BITCOUNT {key} [{range-index} {range-index} [BYTE|BIT]]",
        "BITPOS {key} (0|1) [{range-index} [{range-index} [BYTE|BIT]]]",
        "BITOP (AND|OR|XOR|DIFF|DIFF1|ANDOR|ONE) {key} {key}...",
        "BITOP NOT {key} {key}",
        "BITFIELD {key} (GET {field}|(SET|INCRBY) {field} {number}|OVERFLOW (WRAP|SAT|FAIL))...",
        "BITFIELD_RO {key} (GET {field})...",
        "BITRANGEINTARRAY {key} {range-index} {range-index} [BYTE|BIT] [ZEROS] LIMIT ({-1..20}|{1000..1100})",
        "BITRANGEINTARRAY {key} {0..20} {0..200} (BYTE|BIT|ZEROS|LIMIT {0..20})...",
    ],
    rare_commands: &["CONFIG SET 'bitmap-default-roaring' (yes|no)", "DEL {key}...", "COPY {key} {key} REPLACE"],
    placeholders: &[
        ("offset", Template("{-1..70}|{0..3000}|{65500..65600}|{1048500..1048600}|{0..2200000}|4294967296")),
        ("range-index", Template("{index}|{-3000..3000}|{65500..65600}|{-2200000..2200000}|9223372036854775807")),
        ("field", Template("((i|u){1..9}|(i|u){0..65}|i64|u63) ({offset}|'#'{-1..9})")),
        ("number", Template("{-10..10}|{-300..300}|{-100000..100000}|9223372036854775807")),
    ],
    is_excluded: |command| super::bitmaps::overflows_in_redis(command) || may_list_millions_of_offsets(command),
    flags: "--bitmap-default-roaring yes",
    read_commands: &[
        ("bitmap", "BITCOUNT {key}"),
        ("bitmap", "BITRANGEINTARRAY {key} 0 -1 LIMIT 200"),
        ("bitmap", "BITRANGEINTARRAY {key} -1 -1 ZEROS"),
    ],
    ..CommandFamily::EMPTY
};

/// A mutation can remove the LIMIT option, or make its count huge.
fn may_list_millions_of_offsets(command: &Command) -> bool {
    let has_small_limit = command.windows(2).any(|pair| pair[0].eq_ignore_ascii_case(b"LIMIT") && pair[1].len() <= 4);
    let has_small_end = command.get(3).is_some_and(|end| end.len() <= 3 && !end.starts_with(b"-"));
    command[0].eq_ignore_ascii_case(b"BITRANGEINTARRAY") && !has_small_limit && !has_small_end
}

register!(FAMILY, newest);
