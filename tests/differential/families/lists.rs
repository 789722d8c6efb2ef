//! List commands. The blocking commands are rare, since Redis takes up to 100 ms even for the shortest timeout.

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::rules::ReplyPair;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "(LPUSH|RPUSH) {key} {element}...",
        "(LPUSH|RPUSH|LPUSHX|RPUSHX) {key} {element}...{1..12}",
        "(LPUSH|RPUSH) {key} ({element}...|{element}...|{element}...{50..200})",
        "(LPOP|RPOP) {key} [{-1..4}|{0..40}|{integer}]",
        "LMPOP #({key}) {list-end} [COUNT {-1..6}]",
        "(LMOVE {key} {key} {list-end} {list-end}|RPOPLPUSH {key} {key})",
        "LLEN {key}",
        "LINDEX {key} ({index}|{integer})",
        "LRANGE {key} ({index}|{integer}) ({index}|{integer})",
        "LPOS {key} {element} [RANK ({-3..3}|{integer})] [COUNT {-1..3}] [MAXLEN {-1..20}]",
        "LINSERT {key} (BEFORE|AFTER) {element} {element}",
        "LSET {key} ({index}|{integer}) {element}",
        "LREM {key} ({-3..3}|{integer}) {element}",
        "LTRIM {key} ({0..3}|{index}) ({-4..-1}|{index}|{integer})",
    ],
    rare_commands: &[
        "(BLPOP|BRPOP) {key}... {timeout}",
        "BLMPOP {timeout} #({key}) {list-end} [COUNT {-1..6}]",
        "BLMOVE {key} {key} {list-end} {list-end} {timeout}",
        "BRPOPLPUSH {key} {key} {timeout}",
    ],
    placeholders: &[
        ("element", Template("{word}|{word}|{0..3}|{value}")),
        ("list-end", Template("LEFT|RIGHT")),
        ("timeout", Template("0.001|0.001|0.001|-1|1e30")),
    ],
    is_excluded: has_long_timeout,
    is_fixed_in_redis_8_12: overflows_in_redis,
    flags: "--list-max-listpack-size 8",
    rules: &[("OBJECT ENCODING", match_any_list_encoding)],
    read_commands: &[("list", "LRANGE {key} 0 -1")],
    ..CommandFamily::EMPTY
};

/// A mutation can replace the timeout with a long or infinite one.
fn has_long_timeout(command: &Command) -> bool {
    let timeout = match &command[0].to_ascii_uppercase()[..] {
        b"BLMPOP" => command.get(1),
        b"BLPOP" | b"BRPOP" | b"BLMOVE" | b"BRPOPLPUSH" => command.last(),
        _ => None,
    };
    timeout.is_some_and(|timeout| ![&b"0.001"[..], b"-1", b"1e30", b"junk"].contains(&&timeout[..]))
}

/// Before 8.10, LSET in Redis truncates the index to 32 bits.
fn overflows_in_redis(command: &Command) -> bool {
    command[0].eq_ignore_ascii_case(b"LSET") && command.get(2).is_some_and(|index| index.len() > 9)
}

/// Redis converts a list back to a listpack only if it has shrunk to one node, which depends on its node boundaries.
fn match_any_list_encoding(replies: &ReplyPair) -> bool {
    replies.are_both_in(&["'listpack'", "'quicklist'"])
}

register!(FAMILY);
