//! MULTI, EXEC and WATCH, with commands that succeed, fail or are rejected.
//!
//! This family is excluded from `mixed_families_equal_redis`, since comparison rules cannot be applied to replies
//! nested in the EXEC reply.

use super::CommandFamily;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "MULTI",
        "EXEC",
        "EXEC|EXEC|DISCARD|UNWATCH",
        "WATCH {key}...",
        "SET {key} {value} [NX|XX]|MSET ({key} {value})...",
        "(GET|INCR|DEL|PERSIST|LPOP) {key}",
        "RPUSH {key} {word}|LRANGE {key} 0 -1",
        "RENAME {key} {key}|MOVE {key} {db}|PEXPIREAT {key} {unix-milliseconds}",
        "PING|PUBLISH {word} {value}",
    ],
    rare_commands: &["SELECT {db}", "SWAPDB {db} {db}", "FLUSHDB|FLUSHALL", "NO-SUCH-COMMAND"],
    // Redis has no conditions.
    is_excluded: |command| command.len() == 2 && command[0].eq_ignore_ascii_case(b"exec") && command[1].len() == 2,
    ..CommandFamily::EMPTY
};

#[test]
fn equals_redis() {
    crate::runner::compare_with_reference(FAMILY.reference, &[&FAMILY]);
}
