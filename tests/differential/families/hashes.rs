//! Hash commands, including field TTLs. The thresholds are low, so that hashes often change their encoding.

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::pair::{has_argument, matches_name};
use crate::rules::{ReplyPair, match_duration, match_expiry_time, match_reply_type, match_scan_reply, match_unordered};

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "(HSET|HMSET) {key} ({field} {short-value})...",
        "HSET {key} ({field} {short-value})...",
        "(HSET|HSETNX) {key} {field} {value}",
        "(HGET|HEXISTS|HSTRLEN) {key} {field}",
        "(HMGET|HDEL) {key} {field}...",
        "(HLEN|HGETALL|HKEYS|HVALS) {key}",
        "HINCRBY {key} {field} {integer}",
        "HINCRBYFLOAT {key} {field} {float}",
        "HSCAN {key} 0 [MATCH (f*|f1*|{pattern})] [COUNT {0..100}] [NOVALUES]",
        "HRANDFIELD {key} [{index} ['WITHVALUES']]",
        "HEXPIRE {key} {seconds} {conditional-fields}",
        "HPEXPIRE {key} {milliseconds} {conditional-fields}",
        "HEXPIREAT {key} {unix-seconds} {conditional-fields}",
        "HPEXPIREAT {key} {unix-milliseconds} {conditional-fields}",
        "(HTTL|HPTTL|HEXPIRETIME|HPEXPIRETIME) {key} {fields}",
        "(HPERSIST|HGETDEL) {key} {fields}",
        "HGETEX {key} ([{expiry}|PERSIST] {fields}|{fields} ({expiry}|PERSIST))",
        "HSETEX {key} [FNX|FXX] [{expiry}|KEEPTTL] FIELDS #({field} {short-value})",
        "HSETEX {key} FIELDS #({field} {short-value}) [{expiry}|KEEPTTL] [FNX|FXX]",
        "OBJECT ENCODING {key}",
    ],
    rare_commands: &["HSET {key} (f{0..300} {short-value})...{10..200}", "DEL {key}...", "DEL {key}..."],
    placeholders: &[
        ("field", Template("f{0..5}|f{0..5}|f{0..20}|{word}")),
        ("short-value", Template("{word}|{integer}|{float}")),
        ("fields", Template("FIELDS #({field})")),
        ("conditional-fields", Template("[NX|XX|GT|LT] {fields}|[NX|XX|GT|LT] {fields} [NX|XX|GT|LT]")),
    ],
    is_excluded: |command| may_quote_truncated_argument(command) || has_valkey_option(command),
    flags: "--hash-max-listpack-entries 10",
    rules: &[
        ("HGETALL", match_unordered),
        ("HKEYS", match_unordered),
        ("HVALS", match_unordered),
        ("HSCAN", match_scan_reply),
        ("HRANDFIELD", |it| {
            match_reply_type(it)
                && (it.command.len() == 2 || it.actual.as_items().len() == it.expected.as_items().len())
        }),
        ("HTTL", |replies| match_each_element(replies, match_duration::<1>)),
        ("HPTTL", |replies| match_each_element(replies, match_duration::<1000>)),
        ("HEXPIRETIME", |replies| match_each_element(replies, match_expiry_time::<1>)),
        ("HPEXPIRETIME", |replies| match_each_element(replies, match_expiry_time::<1000>)),
    ],
    read_commands: &[("hash", "HGETALL {key}")],
    ..CommandFamily::EMPTY
};

fn has_valkey_option(command: &Command) -> bool {
    matches_name(command, "HSETEX") && (has_argument(command, "NX") || has_argument(command, "XX"))
}

/// The error for an unknown argument quotes the argument. Redis truncates it at a NUL byte, and ternkv at 128 bytes.
pub fn may_quote_truncated_argument(command: &Command) -> bool {
    let hash_commands = ["HEXPIRE", "HPEXPIRE", "HEXPIREAT", "HPEXPIREAT", "HGETEX", "HSETEX"];
    let set_commands = ["SEXPIRE", "SPEXPIRE", "SEXPIREAT", "SPEXPIREAT", "SADDEX"];
    hash_commands.iter().chain(&set_commands).any(|name| matches_name(command, name))
        && command.iter().skip(2).any(|argument| argument.len() > 128 || argument.contains(&0))
}

/// Returns true if the two arrays match element by element under `rule`.
pub fn match_each_element(replies: &ReplyPair, rule: fn(&ReplyPair) -> bool) -> bool {
    let (actual, expected) = (replies.actual.as_items(), replies.expected.as_items());
    actual.len() == expected.len()
        && actual
            .iter()
            .zip(expected)
            .all(|(actual, expected)| actual == expected || rule(&ReplyPair { actual, expected, ..*replies }))
}

register!(FAMILY);
