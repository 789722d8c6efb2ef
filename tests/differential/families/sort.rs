//! SORT. BY with ALPHA is excluded, since the order of equal weights is then unspecified.

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "RPUSH {list} {element}...|SADD {set} {element}...|ZADD {zset} ({-5..5} {element})...",
        "SET weight:{element} {-20..20}|HSET object:{element} (field|other) {-20..20}.5",
        "(SORT|SORT_RO) {source} [ALPHA] {options}",
        "(SORT|SORT_RO) {source} BY {lookup} {options}",
        "(SORT|SORT_RO) ({list}|{zset}) BY nothing [ALPHA] {options}",
        "SORT {source} [BY ({lookup}|nothing)] {options} STORE {key}",
        "SORT texts [ALPHA|BY weight:*] [DESC]",
    ],
    rare_commands: &[
        "DEL {source} texts",
        // Redis compares strings only up to their first NUL byte.
        "RPUSH texts ({word}|{integer}|{float})",
        "RPUSH {list} {element}...{100..200}|SADD {set} {0..1000}...{100..600}|ZADD {zset} ({0..9} {0..999})...{130..140}",
    ],
    placeholders: &[
        ("list", Template("sort-list")),
        ("set", Template("sort-set")),
        ("zset", Template("sort-zset")),
        ("source", Template("{list}|{set}|{zset}|{list}|{set}|{zset}|weight:1")),
        ("element", Template("{-5..30}|{-5..30}|{0..9}.(0|5)")),
        ("lookup", Template("weight:*|object:*->field|object:*|weight:*->field|object:*->|*")),
        ("options", Template("[ASC|DESC] [LIMIT {index} {index}] [(GET ({lookup}|'#'|nothing))...]")),
    ],
    is_excluded: has_unspecified_order,
    ..CommandFamily::EMPTY
};

/// The order of an unsorted set is implementation-specific.
fn has_unspecified_order(command: &Command) -> bool {
    let is_unsorted = |pair: &[Vec<u8>]| pair[0].eq_ignore_ascii_case(b"BY") && !pair[1].contains(&b'*');
    let has_argument = |expected: &[u8]| command.iter().any(|argument| argument.eq_ignore_ascii_case(expected));
    has_argument(b"sort-set") && command.windows(2).any(is_unsorted) && !has_argument(b"STORE")
}

register!(FAMILY);
