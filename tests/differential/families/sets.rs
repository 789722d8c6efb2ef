//! Set commands.

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::pair::{has_argument, matches_name};
use crate::rules::{ReplyPair, match_reply_type, match_scan_reply, match_unordered};
use crate::support::Value;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "SADD {key} ({-9..9}...|{integer}...|{set-member}...)",
        "SADD {key} ({-9..9}...{1..12}|{set-member}...{1..12}|{0..99}...{20..80})",
        "(SREM|SMISMEMBER) {key} {set-member}...{1..12}",
        "SISMEMBER {key} {set-member}",
        "(SCARD|SMEMBERS) {key}",
        "SMOVE {key} {key} {set-member}",
        "SPOP {key} (0|-1|1000000)",
        "SADD lone-member a|SPOP lone-member [1]",
        "SRANDMEMBER {key} [{-20..20}|1000000]",
        "SSCAN {key} 0 [MATCH (*1*|a*|?)] [COUNT ({-1..3}|1000)]",
        "(SINTER|SUNION|SDIFF) {key}...",
        "(SINTERSTORE|SUNIONSTORE) {key} {key}...",
        // Redis may store a difference in the encoding of the first set, so this key's encoding is never queried.
        "SDIFFSTORE difference {key}...",
        "OBJECT ENCODING {key}",
        "SINTERCARD #({key}) [LIMIT {-1..4}]",
    ],
    placeholders: &[("set-member", Template("{-9..9}|{-9..9}|{word}|{value}"))],
    is_excluded: |command| is_nondeterministic(command) || has_valkey_option(command),
    flags: "--set-max-intset-entries 16 --set-max-listpack-entries 12 --set-max-listpack-value 24",
    rules: &[
        ("SMEMBERS", match_unordered),
        ("SINTER", match_unordered),
        ("SUNION", match_unordered),
        ("SDIFF", match_unordered),
        ("SPOP", match_unordered),
        ("SRANDMEMBER", match_array_length),
        ("SSCAN", match_scan_reply),
    ],
    read_commands: &[("set", "SMEMBERS {key}")],
    ..CommandFamily::EMPTY
};

fn match_array_length(replies: &ReplyPair) -> bool {
    match (replies.actual, replies.expected) {
        (Value::Array(actual), Value::Array(expected)) => actual.len() == expected.len(),
        _ => match_reply_type(replies),
    }
}

fn has_valkey_option(command: &Command) -> bool {
    matches_name(command, "SISMEMBER") && command.len() == 4 && has_argument(command, "XX")
}

/// A mutation can make SPOP remove a random subset, or add a second member to the single-member set.
fn is_nondeterministic(command: &Command) -> bool {
    let is_singleton_key = command.get(1).is_some_and(|key| key == b"lone-member");
    match &command[0].to_ascii_uppercase()[..] {
        b"SPOP" => {
            !is_singleton_key
                && command.get(2).is_none_or(|count| ![&b"0"[..], b"-1", b"1000000"].contains(&&count[..]))
        }
        b"SADD" => is_singleton_key && command[2..] != [b"a"],
        _ => false,
    }
}

register!(FAMILY);
