//! LMOVEM, ZMOVE and their variants.

use super::{CommandFamily, Reference};
use crate::grammar::Command;
use crate::grammar::Expansion::Template;

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestRedis,
    commands: &[
        "RPUSH {list} {value}...{1..30}",
        "LMOVEM {list} {list} {list-ends} [{list-batch}]",
        "LMOVEM {list} {list} {list-ends} {list-batch}",
        "ZADD {zset} ({score} {member})...{1..30}",
        "ZMOVE {zset} {zset} (MIN|MAX|BYSCORE {bound} {bound}) [COUNT {count}]",
        "ZMOVEMEMBER {zset} {zset} [NX|XX] MEMBERS #({member}) [NX|XX]",
    ],
    rare_commands: &[
        "BLMOVEM {list} {list} {list-ends} (0.001|0.001|-1) [{list-batch}]",
        "BZMOVE {zset} {zset} (MIN|MAX) (0.001|0.001|-1) [COUNT {count}]",
        "DEL {list} {zset}",
    ],
    placeholders: &[
        ("list", Template("list{0..2}|list{0..2}|{key}")),
        ("zset", Template("zset{0..2}|zset{0..2}|{key}")),
        ("list-ends", Template("(LEFT|RIGHT) (LEFT|RIGHT)")),
        ("list-batch", Template("(COUNT|EXACTLY) {count} (OBO|BULK)")),
        ("count", Template("{0..5}|{1..40}|{integer}")),
        ("member", Template("m{0..12}|m{0..60}|{word}")),
        ("score", Template("{-5..5}|{-5..5}|1.5|+inf")),
        ("bound", Template("['('](-inf|{score})")),
    ],
    is_excluded: has_long_timeout,
    flags: "--list-max-listpack-size 8 --zset-max-listpack-entries 16",
    ..CommandFamily::EMPTY
};

/// A mutation can replace the timeout with a long or infinite one.
fn has_long_timeout(command: &Command) -> bool {
    let timeout = match &command[0].to_ascii_uppercase()[..] {
        b"BLMOVEM" => command.get(5),
        b"BZMOVE" => command.get(4),
        _ => None,
    };
    timeout.is_some_and(|timeout| timeout != b"0.001" && timeout != b"-1")
}

register!(FAMILY, newest);
