//! Commands on keys of any type, and on whole databases.

use super::CommandFamily;
use crate::rules::{match_duration, match_reply_type, match_scan_reply, match_unordered};

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "SET {key} {value} [{expiry}]",
        "MSET ({key} {value})...",
        "(DEL|UNLINK) {key}...",
        "(EXISTS|TOUCH) ({key}...|{key}...{20..70})",
        "(TYPE|GET|PEXPIRETIME) {key}",
        "(RENAME|RENAMENX) {key} {key}",
        "COPY {key} {key} [DB {db}] [REPLACE]",
        "MOVE {key} {db}",
        "KEYS {pattern}",
        "SCAN 0 [MATCH {pattern}] COUNT 10000 [TYPE (STRING|list|hash|nothing)]",
        "OBJECT (IDLETIME|FREQ|REFCOUNT) {key}",
        "RANDOMKEY|DBSIZE",
    ],
    rare_commands: &["SELECT {db}", "SELECT {db}", "SWAPDB {db} {db}", "(FLUSHDB|FLUSHALL) [SYNC|ASYNC]"],
    rules: &[
        ("KEYS", match_unordered),
        ("SCAN", match_scan_reply),
        ("RANDOMKEY", match_reply_type),
        ("OBJECT IDLETIME", match_duration::<1>),
        // Reference counts are an implementation detail of Redis.
        ("OBJECT REFCOUNT", match_reply_type),
        // In Redis, a string's encoding also depends on the length of its key, and on the command that created it.
        ("OBJECT ENCODING", |replies| replies.are_both_in(&["'int'", "'embstr'", "'raw'"])),
    ],
    ..CommandFamily::EMPTY
};

register!(FAMILY);
