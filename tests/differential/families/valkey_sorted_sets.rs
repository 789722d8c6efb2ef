//! The sorted set options that only Valkey has.

use super::{CommandFamily, Reference};
use crate::grammar::Expansion::Template;

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestValkey,
    commands: &[
        "ZADD {zset} (0 m{0..30})...|DEL {zset}",
        "(ZRANGE|ZREVRANGE) {zset} {-3..3} {-3..3} [XX] [WITHSCORES] [XX]",
        "(ZRANGEBYSCORE|ZREVRANGEBYSCORE) {zset} {-1..1} {-1..1} [XX] [LIMIT {0..2} {0..2}] [XX]",
        "(ZRANGEBYLEX|ZREVRANGEBYLEX) {zset} (-|+) (-|+) [XX]",
        "ZSCAN {zset} 0 [NOSCORES] [MATCH m1*] [NOSCORES]",
    ],
    placeholders: &[("zset", Template("unscored{0..3}"))],
    // Valkey rejects an empty score bound, which Redis and ternkv read as zero.
    is_excluded: |command| command[0].to_ascii_uppercase().ends_with(b"BYSCORE") && command.iter().any(Vec::is_empty),
    ..CommandFamily::EMPTY
};

register!(FAMILY, newest);
