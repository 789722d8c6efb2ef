//! Set member TTLs, with the set commands that preserve or depend on them, and SUNIONCARD and SDIFFCARD.

use super::hashes::{match_each_element, may_quote_truncated_argument};
use super::{CommandFamily, Reference};
use crate::grammar::Expansion::Template;
use crate::rules::{match_duration, match_expiry_time};

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestRedis,
    commands: &[
        "SADD {key} ({-4..4}...{1..12}|{member}...{1..8})",
        "(SREM|SMISMEMBER) {key} {member}...",
        "SMOVE {key} {key} {member}",
        "(SCARD|SMEMBERS) {key}",
        "SSCAN {key} 0 COUNT 1000",
        "SEXPIRE {key} {seconds} {conditional-members}",
        "SPEXPIRE {key} {milliseconds} {conditional-members}",
        "SEXPIREAT {key} {unix-seconds} {conditional-members}",
        "SPEXPIREAT {key} {unix-milliseconds} {conditional-members}",
        "(STTL|SPTTL|SEXPIRETIME|SPEXPIRETIME) {key} {members}",
        "SPERSIST {key} {members}",
        "SADDEX {key} [MNX|MXX] [{expiry}|KEEPTTL] {members}",
        "SADDEX {key} {members} [{expiry}|KEEPTTL] [MNX|MXX]",
        "(SINTER|SUNION|SDIFF) {key}...",
        "(SINTERSTORE|SUNIONSTORE) {key} {key}...",
        "SDIFFSTORE difference {key}...",
        "SPEXPIRETIME difference {members}",
        "OBJECT ENCODING {key}",
        "(SINTERCARD|SUNIONCARD|SDIFFCARD) #({key}) [LIMIT {-1..9}]",
        "SUNIONCARD #({key}) [LIMIT {0..200}] APPROX [LIMIT {0..9}]",
        "ZINTERCARD #({key})",
        "SORT {key} ALPHA",
    ],
    rare_commands: &["SADD {key} m{0..3000}...{10..600}", "DEL {key}...", "DEL {key}...", "COPY {key} {key} REPLACE"],
    placeholders: &[
        ("member", Template("{-4..4}|{-4..4}|m{0..20}|{word}")),
        ("members", Template("MEMBERS #({member})")),
        ("conditional-members", Template("[NX|XX|GT|LT] {members}|[NX|XX|GT|LT] {members} [NX|XX|GT|LT]")),
    ],
    is_excluded: may_quote_truncated_argument,
    flags: "--set-max-intset-entries 16 --set-max-listpack-entries 12 --set-max-listpack-value 24",
    rules: &[
        ("STTL", |replies| match_each_element(replies, match_duration::<1>)),
        ("SPTTL", |replies| match_each_element(replies, match_duration::<1000>)),
        ("SEXPIRETIME", |replies| match_each_element(replies, match_expiry_time::<1>)),
        ("SPEXPIRETIME", |replies| match_each_element(replies, match_expiry_time::<1000>)),
    ],
    read_commands: &[("set", "SPEXPIRETIME {key} MEMBERS 9 -4 -3 -2 -1 0 1 2 3 4")],
    ..CommandFamily::EMPTY
};

register!(FAMILY, newest);
