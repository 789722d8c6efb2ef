//! Idempotent stream producers.
//!
//! The streams' last IDs are in the far future, so that generated IDs do not depend on the clock and nothing expires.

use super::{CommandFamily, Reference};
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::pair::has_argument;

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::Redis,
    commands: &[
        "XADD {stream} 9000000000000-* f v",
        "XADD {stream} NOMKSTREAM {idempotency} * {fields}",
        "XADD {stream} NOMKSTREAM {idempotency} * {fields}",
        "XADD {stream} NOMKSTREAM {idempotency} * {fields}",
        "XADD {stream} NOMKSTREAM ({idempotency}|MAXLEN {0..20})... (*|*|*|9000000000000-*) {fields}",
        "XIDMPRECORD ({stream}|{stream}|{key}) {producer} {idempotent-id} 9000000000000-{0..40}",
        "XINFO STREAM {stream} [FULL COUNT 1]",
    ],
    rare_commands: &[
        "XCFGSET ({stream}|{stream}|{key}) (IDMP-DURATION ({0..2}|100|86401)|IDMP-MAXSIZE ({0..9}|100|10001))...{0..2}",
        "DEL {stream}|COPY {stream} {stream} REPLACE|RENAME {stream} {stream}",
    ],
    placeholders: &[
        ("stream", Template("producers{0..2}")),
        ("idempotency", Template("IDMP {producer} {idempotent-id}|IDMPAUTO {producer}")),
        ("producer", Template("p{0..1}|p{0..1}|p{0..1}|{word}")),
        ("idempotent-id", Template("{0..9}|{0..80}|{word}")),
        ("fields", Template("a {0..3} b {0..3}|b {0..3} a {0..3}|a {value}")),
    ],
    is_excluded: may_depend_on_clock,
    ..CommandFamily::EMPTY
};

/// A mutation can create a stream with a small ID, or generate an ID in another stream.
fn may_depend_on_clock(command: &Command) -> bool {
    let has_future_ids = command.get(1).is_some_and(|key| key.starts_with(b"producers"));
    let get_option = || command.get(2).map_or(&[][..], Vec::as_slice);
    command[0].eq_ignore_ascii_case(b"XADD")
        && match has_future_ids {
            true => !get_option().eq_ignore_ascii_case(b"NOMKSTREAM") && get_option() != b"9000000000000-*",
            false => has_argument(command, "*") || has_argument(command, "9000000000000-*"),
        }
}

register!(FAMILY);
