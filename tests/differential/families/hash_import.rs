//! HIMPORT, with the commands that read and modify the imported hashes.

use super::{CommandFamily, Reference};

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestRedis,
    commands: &[
        "HIMPORT PREPARE (a|b|'') (f{0..12}|{word})...{1..3}",
        "HIMPORT SET {key} (a|b|'') {value}...{1..3}",
        "HIMPORT SET {key} (a|b|'') {value}...{1..3}",
        "HIMPORT SET {key} (a|b|'') {word}...{1..3}",
        "(HGETALL|HLEN|PEXPIRETIME) {key}",
        "(HGET|HDEL) {key} f{0..12}",
        "HSET {key} f{0..12} {word}",
        "PEXPIREAT {key} {unix-milliseconds}",
    ],
    rare_commands: &["HIMPORT DISCARD (a|b|'')", "HIMPORT DISCARDALL", "SET {key} {word}", "DEL {key}..."],
    // ternkv has no template encodings.
    rules: &[("OBJECT ENCODING", |replies| {
        replies.are_both_in(&["'template-listpack'", "'listpack'"])
            || replies.are_both_in(&["'template-array'", "'hashtable'"])
    })],
    ..CommandFamily::EMPTY
};

register!(FAMILY, newest);
