//! Sorted set commands, on both the packed and the large encoding.

use std::collections::BTreeSet;

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::pair::has_argument;
use crate::rules::{ReplyPair, match_reply_type, match_scan_reply};
use crate::support::Value;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "ZADD {key} ({score} {member})...",
        "ZADD {key} ({score} {member})...{1..12}",
        "ZADD {key} ({score} m{0..400})...{20..150}",
        "ZADD {key} [NX|XX] [GT|LT] [CH] ({score} {member})...",
        "ZADD {key} (NX|XX|GT|LT|CH|INCR|INCR)... {score} {member}",
        "ZINCRBY {key} {score} {member}",
        "(ZREM|ZMSCORE) {key} {member}...",
        "ZCARD {key}|ZSCORE {key} {member}",
        "(ZRANK|ZREVRANK) {key} {member} [WITHSCORE]",
        "ZRANDMEMBER {key} [{-20..20} [WITHSCORES]]",
        "ZSCAN {key} 0 [MATCH ({pattern}|m1*)] [COUNT {-1..1000}]",
        "(ZRANGE|ZREVRANGE) {key} ({index}|{integer}) ({index}|{integer}) [REV] [WITHSCORES]",
        "ZRANGE {key} {bound} {bound} BYSCORE [REV] [{limit}] [WITHSCORES]",
        "ZRANGE {key} {index} {index} (BYSCORE|BYLEX|REV|{limit}|WITHSCORES)...",
        "(ZRANGEBYSCORE|ZREVRANGEBYSCORE) {key} {bound} {bound} [WITHSCORES] [{limit}]",
        "(ZCOUNT|ZCOUNT|ZREMRANGEBYSCORE) {key} {bound} {bound}",
        "ZREMRANGEBYRANK {key} {index} {index}",
        "ZRANGESTORE {key} {key} ({index} {index}|{bound} {bound} BYSCORE) [REV] [{limit}]",
        "(ZPOPMIN|ZPOPMAX) {key} [{-1..5}]",
        "ZMPOP #({key}) (MIN|MAX) [COUNT {0..5}]",
        "(BZPOPMIN|BZPOPMAX) {key}... 0.001|BZMPOP 0.001 #({key}) (MIN|MAX) [COUNT {0..5}]",
        "(ZUNION|ZINTER|(ZUNIONSTORE|ZINTERSTORE) {key}) #({key}) [{aggregate}] [WITHSCORES]",
        "(ZUNION|ZINTER) 2 {key} {key} WEIGHTS {score} {score} [{aggregate}] WITHSCORES",
        "(ZUNIONSTORE|ZINTERSTORE) {key} 2 {key} {key} WEIGHTS {-3..3} {1..3} [{aggregate}]",
        "(ZDIFF|ZDIFFSTORE {key}) #({key}) [WITHSCORES]",
        "ZINTERCARD #({key}) [LIMIT {-1..5}]",
        // Lexicographic ranges are defined only if all scores are equal, so they use dedicated keys.
        "ZADD {lex-key} (0 {member})...|ZADD {lex-key} (0 m{0..400})...{1..100}",
        "(ZRANGEBYLEX|ZREVRANGEBYLEX) {lex-key} {lex-bound} {lex-bound} [{limit}]",
        "(ZRANGE|ZRANGESTORE {key}) {lex-key} {lex-bound} {lex-bound} BYLEX [REV] [{limit}]",
        "(ZLEXCOUNT|ZREMRANGEBYLEX) {lex-key} {lex-bound} {lex-bound}",
    ],
    rare_commands: &["FLUSHDB", "DEL {key}", "SADD {key} {member}...|SADD {key} {0..9}..."],
    placeholders: &[
        ("member", Template("m{0..12}|m{0..12}|m{0..400}|{0..9}|{word}|{bytes}")),
        ("score", Template("{-5..5}|{-5..5}|{-200..200}|{float}")),
        ("bound", Template("['(']{score}|['(']{score}|['('](-inf|+inf)")),
        ("lex-bound", Template("-|+|('('|'[')(m{0..400}|{word})|('('|'[')m{0..12}")),
        ("limit", Template("LIMIT ({0..3}|{-1..60}) ({-1..5}|{integer})")),
        ("aggregate", Template("AGGREGATE (SUM|MIN|MAX|COUNT)")),
        ("lex-key", Template("index{0..1}")),
    ],
    is_excluded: |command| is_slow_or_unspecified(command) || has_valkey_option(command),
    flags: "--zset-max-listpack-entries 16",
    rules: &[
        ("ZRANDMEMBER", match_array_length),
        ("ZSCAN", match_zscan_reply),
        ("OBJECT ENCODING", |it| it.are_both_in(&["'skiplist'", "'btree'"])),
        ("Z*", match_ignoring_zero_signs),
        ("BZ*", match_ignoring_zero_signs),
    ],
    read_commands: &[("zset", "ZRANGE {key} 0 -1 WITHSCORES")],
    ..CommandFamily::EMPTY
};

/// Returns true if a mutation has given `command` a long timeout, a huge ZRANDMEMBER count, or a lexicographic range
/// over unequal scores.
fn is_slow_or_unspecified(command: &Command) -> bool {
    let get_argument = |index: usize| command.get(index).map_or(&[][..], Vec::as_slice);
    match &get_argument(0).to_ascii_uppercase()[..] {
        b"BZPOPMIN" | b"BZPOPMAX" => get_argument(command.len() - 1) != b"0.001",
        b"BZMPOP" => get_argument(1) != b"0.001",
        b"ZRANDMEMBER" => get_argument(2).len() > 4,
        b"ZADD" if get_argument(1).starts_with(b"index") => command[2..].iter().step_by(2).any(|score| score != b"0"),
        b"ZRANGEBYLEX" | b"ZREVRANGEBYLEX" | b"ZLEXCOUNT" | b"ZREMRANGEBYLEX" => !get_argument(1).starts_with(b"index"),
        b"ZRANGE" | b"ZRANGESTORE" if command.iter().any(|argument| argument.eq_ignore_ascii_case(b"BYLEX")) => {
            let has_lex_bound = command.iter().any(|argument| matches!(argument.first(), Some(b'(' | b'[')));
            has_lex_bound
                && !get_argument(if get_argument(0).len() == "ZRANGE".len() { 1 } else { 2 }).starts_with(b"index")
        }
        _ => false,
    }
}

/// A mutation can add XX to a range command, which ternkv accepts as Valkey does.
fn has_valkey_option(command: &Command) -> bool {
    let name = command[0].to_ascii_uppercase();
    (name.starts_with(b"ZRANGE") || name.starts_with(b"ZREVRANGE")) && has_argument(command, "XX")
}

/// A listpack drops the sign of a zero, and Redis 8.12 builds some large results in a listpack.
fn match_ignoring_zero_signs(replies: &ReplyPair) -> bool {
    drop_zero_signs(replies.actual) == drop_zero_signs(replies.expected)
}

fn drop_zero_signs(value: &Value) -> Value {
    match value {
        Value::Bulk(text) if text == b"-0" => Value::Bulk(b"0".into()),
        Value::Double(text) if text == b"-0" => Value::Double(b"0".into()),
        Value::Array(items) => Value::Array(items.iter().map(drop_zero_signs).collect()),
        _ => value.clone(),
    }
}

fn match_array_length(replies: &ReplyPair) -> bool {
    match (replies.actual, replies.expected) {
        (Value::Array(actual), Value::Array(expected)) => actual.len() == expected.len(),
        _ => match_reply_type(replies),
    }
}

/// Before 8.12, Redis formats the scores of a large set with 17 digits in ZSCAN, so scores are compared as numbers.
/// From 8.12, it may return a member twice, which a scan allows, and drop the sign of a zero.
fn match_zscan_reply(replies: &ReplyPair) -> bool {
    if has_argument(replies.command, "NOSCORES") {
        return match_scan_reply(replies);
    }
    let [actual, expected] = [replies.actual, replies.expected].map(|reply| {
        let to_score_bits =
            |score: &Value| Value::Integer((score.to_text().parse::<f64>().expect("a score") + 0.0).to_bits() as i64);
        let pairs = reply.as_items()[1]
            .as_items()
            .chunks(2)
            .map(|pair| Value::Array(vec![pair[0].clone(), to_score_bits(&pair[1])]));
        Value::Array(vec![reply.as_items()[0].clone(), Value::Array(Vec::from_iter(BTreeSet::from_iter(pairs)))])
    });
    match_scan_reply(&ReplyPair { actual: &actual, expected: &expected, ..*replies })
}

register!(FAMILY);
