//! MAXCOUNT and MAXSIZE of XREAD and XREADGROUP.

use super::{CommandFamily, Reference, streams};
use crate::grammar::Expansion::Template;

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestRedis,
    commands: &[
        "XADD {stream} 1-* ({word} {word})...",
        "XADD {stream} 1-* field {value}",
        "XGROUP (CREATE {stream} g 0 MKSTREAM|SETID {stream} g {id})",
        "XDEL {stream} {id}|XACK {stream} g {id}...|XNACK {stream} g FAIL IDS #({id})",
        "XREAD {limit}... STREAMS {stream} {stream} {stream} {id} {id} ({id}|+)",
        "XREADGROUP GROUP g c{0..1} {limit}... [NOACK] STREAMS {stream} {stream} (>|>|{id}) (>|>|{id})",
        // Only the entries that XNACK has released are idle for this long.
        "XREADGROUP GROUP g c{0..1} {limit}... CLAIM 99999999 STREAMS {stream} {stream} > >",
    ],
    rare_commands: &["DEL {stream}"],
    placeholders: &[
        ("stream", Template("limited{0..2}")),
        ("id", Template("1-{0..30}")),
        ("limit", Template("COUNT {0..5}|MAXCOUNT {0..12}|MAXSIZE {0..500}|MAXSIZE {0..500}")),
    ],
    is_excluded: streams::depends_on_clock,
    ..CommandFamily::EMPTY
};

register!(FAMILY, newest);
