//! Valkey's path hash commands. The paths consist of a few parts, so that many are prefixes of others.

use super::{CommandFamily, Reference};
use crate::grammar::Expansion::Template;
use crate::rules::{ReplyPair, match_reply_type, match_unordered};

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestValkey,
    commands: &[
        "PHSET {key} {path} [FNX|FXX] FIELDS #({field} {value})",
        "PHSET {key} {path} FIELDS #({field} {word})",
        "PHMSET {key} ({path} FIELDS #({field} {word}))...",
        "PHGET {key} {path} {field}...",
        "PHMGET {key} ({path} FIELDS #({field}))...",
        "(PHGETALL|PHPATHEXISTS) {key} {path}",
        "PHDEL {key} {path} [{field}...]",
        "PHPATHDEL {key} {path}{path} [WITHSUBPATHS]",
        "PHPATHCOUNT {key} [PREFIX {path}]",
        "PHPREFIXES {key} {path}{path} [LENGTHS] [WITHVALUES|FIELDS #({field})] [COUNT {0..4}] [MAXPATHLEN {-1..6}]",
        "PHPREFIXES {key} {path} (EXCLUDESELF|LENGTHS|WITHVALUES|COUNT {1..4})...",
        "PHPATHSCAN {key} (0|0|'1:'|'1:'(61|62|00|6A|'6')...) [PREFIX {path}] [COUNT {0..30}]",
        "PHSCAN {key} {path} 0 [MATCH (f*|f1*|{pattern})] [COUNT {0..100}]",
    ],
    rare_commands: &["PHPATHDEL {key} {path} WITHSUBPATHS", "DEL {key}", "SET {key} v", "COPY {key} {key} REPLACE"],
    placeholders: &[
        ("path", Template("''|{part}|{part}{part}|{part}{part}|{part}{part}{part}")),
        ("part", Template("a|a|b|abc|'\0'|é")),
        ("field", Template("f{0..3}|f{0..3}|{word}")),
    ],
    rules: &[("PHGETALL", match_unordered), ("PHSCAN", match_field_scans), ("PHPREFIXES", match_prefixes)],
    read_commands: &[("pathhash", "PHPATHSCAN {key} 0 COUNT 1000"), ("pathhash", "PHPREFIXES {key} aaa WITHVALUES")],
    ..CommandFamily::EMPTY
};

/// Cursors are implementation-specific, so only scans that complete in one call are compared.
fn match_field_scans(replies: &ReplyPair) -> bool {
    let ([actual_cursor, actual], [expected_cursor, expected]) =
        (replies.actual.as_items(), replies.expected.as_items())
    else {
        return false;
    };
    let is_complete = replies.command[3] == b"0" && *actual_cursor == "'0'" && *expected_cursor == "'0'";
    if is_complete { match_unordered(&ReplyPair { actual, expected, ..*replies }) } else { match_reply_type(replies) }
}

/// The paths are ordered, but the fields that WITHVALUES returns are not.
fn match_prefixes(replies: &ReplyPair) -> bool {
    let (actual, expected) = (replies.actual.as_items(), replies.expected.as_items());
    crate::pair::has_argument(replies.command, "WITHVALUES")
        && actual.len() == expected.len()
        && actual.iter().zip(expected).all(|(actual, expected)| match (actual.as_items(), expected.as_items()) {
            ([actual_path, actual], [expected_path, expected]) => {
                actual_path == expected_path && match_unordered(&ReplyPair { actual, expected, ..*replies })
            }
            _ => false,
        })
}

register!(FAMILY, newest);
