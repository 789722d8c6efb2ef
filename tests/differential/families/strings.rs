//! Strings and counters.

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::pair::has_argument;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "SET {key} {value}",
        "SET {key} {value} [{condition}] [GET] [{expiry}|KEEPTTL]",
        "SET {key} {value} ({condition}|GET|{expiry}|KEEPTTL|PERSIST)...",
        "(SETNX|GETSET|APPEND) {key} {value}",
        "SETEX {key} {seconds} {value}|PSETEX {key} {milliseconds} {value}",
        "(MSET|MSETNX) ({key} {value})...",
        "MSETEX #({key} {value}) [NX|XX] [{expiry}|KEEPTTL]",
        "MSETEX #({key} {value}) (NX|XX|GET|{expiry}|KEEPTTL|PERSIST)...",
        "(GET|GET|GETDEL|STRLEN|DIGEST|PEXPIRETIME) {key}",
        "MGET {key}...",
        "GETEX {key} [{expiry}|PERSIST]|GETEX {key} ({expiry}|PERSIST|KEEPTTL)...",
        "DELEX {key} [{comparison}]",
        "(GETRANGE|SUBSTR) {key} ({index}|{integer}) ({index}|{integer})",
        "SETRANGE {key} ({-1..12}|{0..300}|536870913) {value}",
        "(INCR|DECR) {key}",
        "(INCRBY|DECRBY) {key} {integer}",
        "INCRBYFLOAT {key} {float}",
        "INCREX {key} [BYINT {integer}] [SATURATE] [LBOUND {integer}] [UBOUND {integer}] [{expiry}|PERSIST] [ENX]",
        "INCREX {key} BYFLOAT {float} [SATURATE] [LBOUND {float}] [UBOUND {float}] [{expiry}|PERSIST] [ENX]",
        "INCREX {key} (BYINT {integer}|BYFLOAT {float}|SATURATE|(LBOUND|UBOUND) {value}|{expiry}|PERSIST|ENX)...",
        // LCS takes quadratic time, so it uses dedicated keys that never hold a long value.
        "MSET {text-key} {lcs-text} {text-key} {lcs-text}",
        "LCS {text-key} {text-key} [LEN] [IDX] [MINMATCHLEN {-1..4}] [WITHMATCHLEN]",
    ],
    rare_commands: &["FLUSHDB"],
    placeholders: &[
        ("condition", Template("NX|XX|{comparison}")),
        ("comparison", Template("(IFEQ|IFNE) {word}|(IFDEQ|IFDNE) {digest}")),
        // The digests of "", "a" and "abc", and two malformed digests.
        ("digest", Template("2d06800538d394c2|e6c632b61e964e1f|78AF5F94892F3950|e6c632b61e964e1|zzzzzzzzzzzzzzzz")),
        ("text-key", Template("text{0..2}")),
        ("lcs-text", Template("''[a|b|ab][c|abc|ba][a|b|cc][abc|cab][a|b|c][bb|ca][a|b|ab][c|abc]")),
    ],
    is_excluded: |command| triggers_double_reply(command) || is_conditional_increx(command),
    is_fixed_in_redis_8_12: |command| {
        let has_any_keyword = |keywords: &[&str]| keywords.iter().any(|keyword| has_argument(command, keyword));
        has_any_keyword(&["NX", "XX"]) && has_any_keyword(&["IFEQ", "IFNE", "IFDEQ", "IFDNE"])
    },
    read_commands: &[("string", "GET {key}")],
    ..CommandFamily::EMPTY
};

/// Only Valkey has NX and XX for INCREX.
fn is_conditional_increx(command: &Command) -> bool {
    command[0].eq_ignore_ascii_case(b"increx") && (has_argument(command, "NX") || has_argument(command, "XX"))
}

/// For SET with GET and a malformed digest, Redis sends both the old value and an error.
fn triggers_double_reply(command: &Command) -> bool {
    let equals_keyword = |argument: &[u8], keyword: &str| argument.eq_ignore_ascii_case(keyword.as_bytes());
    let is_malformed_digest = |pair: &[Vec<u8>]| {
        (equals_keyword(&pair[0], "IFDEQ") || equals_keyword(&pair[0], "IFDNE")) && pair[1].len() != 16
    };
    command.iter().any(|argument| equals_keyword(argument, "GET")) && command.windows(2).any(is_malformed_digest)
}

register!(FAMILY);
