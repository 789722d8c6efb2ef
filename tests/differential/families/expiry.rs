//! Commands that set, read and remove TTLs. The server tests cover keys that actually expire.

use super::CommandFamily;
use crate::grammar::Expansion::Template;
use crate::rules::{match_duration, match_expiry_time};

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "SET {key} {value} [{expiry}|KEEPTTL]",
        "EXPIRE {key} {seconds} {conditions}",
        "PEXPIRE {key} {milliseconds} {conditions}",
        "EXPIREAT {key} {unix-seconds} {conditions}",
        "PEXPIREAT {key} {unix-milliseconds} {conditions}",
        "PERSIST {key}",
        "(TTL|PTTL) {key}",
        "(EXPIRETIME|PEXPIRETIME) {key}",
    ],
    placeholders: &[("conditions", Template("[NX|XX|GT|LT]|[NX|XX|GT|LT] [NX|XX|GT|LT]"))],
    rules: &[
        ("TTL", match_duration::<1>),
        ("PTTL", match_duration::<1000>),
        ("EXPIRETIME", match_expiry_time::<1>),
        ("PEXPIRETIME", match_expiry_time::<1000>),
    ],
    ..CommandFamily::EMPTY
};

register!(FAMILY);
