//! BLESS, with the commands that overwrite, transfer or delete a blessed key.

use super::{CommandFamily, Reference};
use crate::rules::match_scan_reply;

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestRedis,
    commands: &[
        "BLESS SET {key} NO-EVICT",
        "BLESS SET {key} NO-EVICT",
        "BLESS (SET|CLEAR) {key} NO-EVICT",
        "BLESS GET {key}",
        "BLESS SCAN 0 NO-EVICT [COUNT {100..10000}]",
        "BLESS SCAN 0 NO-EVICT",
        "(SET|GETSET|APPEND|MSET) {key} {word}",
        "SET {key} {word} ({expiry}|KEEPTTL)",
        "(SADD|RPUSH|PFADD) {key} {0..3}",
        "ZADD {key} 1 {0..3}",
        "(SREM|ZREM) {key} {0..3}",
        "(SUNIONSTORE|SDIFFSTORE|PFMERGE|RPOPLPUSH|RENAME|RENAMENX) {key} {key}",
        "SMOVE {key} {key} {0..3}",
        "ZUNIONSTORE {key} 1 {key}",
        "ZRANGESTORE {key} {key} 0 -1",
        "BITOP NOT {key} {key}",
        "SORT {key} STORE {key}",
        "COPY {key} {key} [DB {db}] [REPLACE]",
        "MOVE {key} {db}",
        "DEL {key}",
    ],
    rare_commands: &["SELECT {db}", "SWAPDB {db} {db}", "FLUSHDB [ASYNC]"],
    rules: &[("BLESS SCAN", match_scan_reply)],
    ..CommandFamily::EMPTY
};

register!(FAMILY, newest);
