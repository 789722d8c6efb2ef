//! Array commands.

use super::{CommandFamily, Reference};
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::rules::ReplyPair;

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::Redis,
    commands: &[
        "ARSET {key} {array-index} {element}...",
        "ARMSET {key} ({array-index} {element})...",
        "ARINSERT {key} {element}...",
        "ARRING {key} ({-1..12}|10|10|10|200|{integer}) {element}...{1..12}",
        "ARSEEK {key} ({array-index}|0|18446744073709551615)",
        "ARDEL {key} {array-index}...",
        "ARDELRANGE {key} ({array-index} {array-index})...{1..2}",
        "(ARLEN|ARCOUNT|ARNEXT) {key}",
        "(ARGET {key} {array-index}|ARMGET {key} {array-index}...)",
        "ARGETRANGE {key} {small-index} ({small-index}|{small-index}|2000000)",
        "ARSCAN {key} {array-index} {array-index} [LIMIT {-1..9}]",
        "ARLASTITEMS {key} ({-1..12}|{0..150}) [REV]",
        "AROP {key} {array-index} {array-index} (SUM|SUM|MIN|MAX|AND|OR|XOR|USED|MATCH {element})",
        "ARGREP {key} {bound} {bound} {predicate}...{1..3} [AND|OR] [LIMIT {0..5}] [WITHVALUES] [NOCASE]",
        "ARINFO {key} [FULL]",
    ],
    rare_commands: &["ARSET {key} {array-index} ({-999..999}...{100..200}|{element}...{20..90})"],
    placeholders: &[
        ("small-index", Template("{0..3}|{0..12}|{0..12}|{0..20}|{0..150}")),
        ("array-index", Template("{small-index}|{small-index}|{small-index}|{small-index}|{0..9}000000|{huge-index}")),
        ("huge-index", Template("{0..300}|{1..99}000000000000|1844674407370955161{2..5}")),
        ("bound", Template("-|+|{array-index}")),
        ("element", Template("{word}|{0..3}|{-99..99}.{0..99}|{value}")),
        ("predicate", Template("(EXACT|MATCH) ({word}|{0..3})|GLOB ({pattern}|'a*'|'*[1-3]')|RE {regex}")),
        // Redis misses matches of an alternation with `^`, such as `(^|a*)b` in `cb`.
        ("regex", Template("['^']{regex-term}|{regex-term}{regex-term}|'('{regex-term}'|'{regex-term}')'{regex-term}")),
        // In Redis, `$` also matches before a NUL byte.
        ("regex-term", Template("{regex-atom}|{regex-atom}|{regex-atom}('*'|'+'|'?'|'{2}'|'{1,2}'|'{2,}')")),
        ("regex-atom", Template(r"a|b|'B'|1|'.'|'\.'|'\d'|'\w'|'\S'|'[a-c]'|'[^0-9]'|'[[:upper:]-]'|'[\d]'")),
    ],
    is_fixed_in_redis_8_12: differs_in_older_redis,
    flags: "--array-slice-size 256",
    rules: &[("ARINFO", match_array_info)],
    read_commands: &[("array", "ARSCAN {key} 0 18446744073709551614"), ("array", "ARNEXT {key}")],
    ..CommandFamily::EMPTY
};

/// ARLASTITEMS in Redis 8.8 omits one element for each empty index, and starts past the end of the array.
fn differs_in_older_redis(command: &Command) -> bool {
    command[0].eq_ignore_ascii_case(b"ARLASTITEMS")
}

/// Only the first three fields are independent of the representation.
fn match_array_info(replies: &ReplyPair) -> bool {
    let [actual, expected] = [replies.actual, replies.expected].map(|reply| reply.to_pairs());
    actual[..3] == expected[..3] && actual.iter().map(|(name, _)| name).eq(expected.iter().map(|(name, _)| name))
}

register!(FAMILY);
