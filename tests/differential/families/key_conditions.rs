//! Valkey's options that test whether a set or hash exists: XX of SISMEMBER, and NX and XX of HSETEX.

use super::{CommandFamily, Reference};
use crate::grammar::Command;
use crate::pair::matches_name;

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestValkey,
    commands: &[
        "(SADD|SREM) {key} {0..1}",
        "SISMEMBER {key} {0..1} [XX]",
        "HSETEX {key} (NX|XX) (FNX|FXX|KEEPTTL) FIELDS 1 f{0..1} v{0..9}",
        "HGET {key} f{0..1}",
        "DEL {key}",
    ],
    is_excluded: has_invalid_options,
    ..CommandFamily::EMPTY
};

/// ternkv rejects invalid options with Redis's errors.
fn has_invalid_options(command: &Command) -> bool {
    let is_keyword =
        |index: usize, keywords: &[&str]| keywords.iter().any(|it| command[index].eq_ignore_ascii_case(it.as_bytes()));
    if matches_name(command, "SISMEMBER") {
        return command.len() > 4 || command.len() == 4 && !is_keyword(3, &["XX"]);
    }
    let keywords: [&[&str]; 4] = [&["NX", "XX"], &["FNX", "FXX", "KEEPTTL"], &["FIELDS"], &["1"]];
    matches_name(command, "HSETEX") && !(command.len() == 8 && (2..).zip(keywords).all(|(i, it)| is_keyword(i, it)))
}

register!(FAMILY, newest);
