//! The size histograms of INFO, HOTKEYS and COMMANDLOG. These families are not registered, because their replies depend
//! on every command that the server has executed.

use crate::families::{CommandFamily, Reference};
use crate::grammar::Command;
use crate::runner::compare_with_reference;

/// Returns true for a mutated command that requests other sections of INFO.
fn requests_other_sections(command: &Command) -> bool {
    let is_histogram_section = |name: &Vec<u8>| [&b"keysizes"[..], b"streams"].contains(&&name[..]);
    command[0].eq_ignore_ascii_case(b"info") && !(command.len() > 1 && command[1..].iter().all(is_histogram_section))
}

const HISTOGRAMS: CommandFamily = CommandFamily {
    commands: &[
        "INFO keysizes streams",
        "INFO keysizes streams",
        "(SET|APPEND) {key} {value}|INCRBY {key} {-2000..2000}|SETRANGE {key} {0..3000} x",
        "(RPUSH|SADD|SREM|HDEL|ZREM) {key} {0..20}...|(LPOP|ZPOPMIN) {key} {1..3}",
        "(HSET|ZADD) {key} ({0..20} {0..20})...",
        "(SUNIONSTORE|RPOPLPUSH|RENAME) {key} {key}|COPY {key} {key} [DB {db}] [REPLACE]",
        "XADD s{0..2} [MAXLEN {0..9} [DELREF]] 1-* f v",
        "XGROUP CREATE s{0..2} g{0..3} 0 [MKSTREAM]|XGROUP (CREATECONSUMER|DELCONSUMER) s{0..2} g{0..3} c{0..4}",
        "XREADGROUP GROUP g{0..3} c{0..4} COUNT {1..3} STREAMS s{0..2} >",
        "XACK s{0..2} g{0..3} 1-{0..20}...",
        "XGROUP DESTROY s{0..2} g{0..9}|DEL {key}|MOVE ({key}|s{0..9}) {db}",
    ],
    rare_commands: &["SELECT {db}", "SWAPDB {db} {db}", "FLUSHDB [ASYNC]"],
    is_excluded: requests_other_sections,
    flags: "--stream-stats yes",
    ..CommandFamily::EMPTY
};

const HOT_KEYS: CommandFamily = CommandFamily {
    commands: &[
        "HOTKEYS START METRICS (1 {metric}|2 {metric} {metric}) [COUNT {0..70}] [SAMPLE {0..5}] [SLOTS 1 0]",
        "HOTKEYS (STOP|RESET)",
    ],
    placeholders: &[("metric", crate::grammar::Expansion::Template("CPU|NET|GPU"))],
    ..CommandFamily::EMPTY
};

const COMMAND_LOGS: CommandFamily = CommandFamily {
    commands: &["COMMANDLOG (LEN|RESET|GET 0) (LARGE-REQUEST|LARGE-REPLY)", "ECHO {bytes}", "SET {key} {value}"],
    // A mutated count would return timestamps and addresses.
    is_excluded: |command| command.len() == 4 && command[1].eq_ignore_ascii_case(b"get") && command[2] != b"0",
    // The reply threshold is above the size of the reply to HELLO, which differs between the servers.
    flags: "--commandlog-request-larger-than 60 --commandlog-reply-larger-than 2000",
    ..CommandFamily::EMPTY
};

#[test]
#[ignore = "requires Redis 8.12"]
fn size_histograms_equal_redis() {
    compare_with_reference(Reference::NewestRedis, &[&HISTOGRAMS]);
}

#[test]
#[ignore = "requires Redis 8.12"]
fn hot_key_sessions_equal_redis() {
    compare_with_reference(Reference::NewestRedis, &[&HOT_KEYS]);
}

#[test]
#[ignore = "requires Valkey 9.2"]
fn command_logs_equal_valkey() {
    compare_with_reference(Reference::NewestValkey, &[&COMMAND_LOGS]);
}
