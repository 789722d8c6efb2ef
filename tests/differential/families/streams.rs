//! Streams and consumer groups.
//!
//! No result may depend on the clock, so IDs are explicit, and an idle time is either zero or longer than any run.

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::pair::has_argument;
use crate::rules::ReplyPair;
use crate::support::Value;

const FAMILY: CommandFamily = CommandFamily {
    reference: super::Reference::Common,
    commands: &[
        "XADD {stream} {new-id} {fields}",
        "XADD {stream} {new-id} {fields}",
        "XADD {stream} {new-id} {fields}",
        "XADD {stream} {new-id} {fields}",
        "XADD {stream} {new-id} {fields}",
        "XADD {stream} [NOMKSTREAM] [{ref-policy}] [{trim}] {new-id} {fields}",
        "XTRIM {stream} {trim} [{ref-policy}]|XTRIM {stream} ({trim}|{ref-policy}|LIMIT {-1..3})...",
        "XLEN {stream}|XSETID {stream} {id} [MAXDELETEDID {id}]",
        "XADD counters {new-id} f v|XDEL counters {id}...|XSETID counters {id} ENTRIESADDED {-1..30}|\
         XGROUP (CREATE|SETID) counters {group} ({id}|$) ENTRIESREAD {-2..30}|XINFO GROUPS counters",
        "(XRANGE|XREVRANGE) {stream} {bound} {bound} [COUNT {-1..5}]",
        "XREAD [COUNT {-1..3}] STREAMS ({stream} {read-id}|{stream} {stream} {read-id} {read-id})",
        "XDEL {stream} {id}...|XDELEX {stream} [{ref-policy}] IDS #({id})",
        "XGROUP CREATE {stream} {group} ({id}|0|$) [MKSTREAM] [ENTRIESREAD {-2..0}]",
        "XGROUP SETID {stream} {group} ({id}|-|$) [ENTRIESREAD {-2..0}]|XGROUP (CREATECONSUMER|DELCONSUMER) {consumer-args}",
        "XREADGROUP GROUP {group} {consumer} [COUNT {-1..3}] [NOACK] STREAMS {stream} (>|>|>|{read-id})",
        "XREADGROUP GROUP {group} {consumer} [COUNT {1..3}] STREAMS {stream} {stream} (>|0) >",
        "XREADGROUP GROUP {group} {consumer} [COUNT {1..3}] CLAIM 99999999 [NOACK] STREAMS {stream} (>|>|0)",
        "XACK {stream} {group} {id}...|XACKDEL {stream} {group} [{ref-policy}] IDS #({id})",
        "XNACK {stream} {group} (SILENT|FAIL|FATAL) IDS #({id}) [RETRYCOUNT {-1..3}] [FORCE]",
        "XCLAIM {consumer-args} {idle} {id}... [IDLE {0..9}|TIME -1] [RETRYCOUNT {-1..3}] [FORCE] [JUSTID] [LASTID {id}]",
        "XAUTOCLAIM {consumer-args} {idle} {bound} [COUNT {0..3}] [JUSTID]",
        "XPENDING {stream} {group} [[IDLE {idle}] {bound} {bound} {-1..9} [{consumer}]]",
        "XINFO STREAM {stream} [FULL [COUNT {-1..3}]]|XINFO GROUPS {stream}|XINFO CONSUMERS {stream} {group}",
    ],
    rare_commands: &["FLUSHDB", "DEL {stream}", "XGROUP DESTROY {stream} {group}"],
    placeholders: &[
        // No unusual keys: errors quote the key, and ternkv truncates it at a different offset than Redis.
        ("stream", Template("k{0..1}|k{0..1}|k{0..1}|k{0..7}")),
        ("id", Template("{0..3}-{0..9}|1-{0..20}|1-{0..20}|{0..3}")),
        ("new-id", Template("1-*|1-*|1-*|1-*|1-*|1-*|1-*|1-*|1-*|1-*|1-*|(0-*|1-{0..20}|1|{0..2}-*)")),
        ("read-id", Template("{id}|{id}|0|$|+")),
        ("bound", Template("-|+|{id}|'('{id}")),
        ("fields", Template("a {value}|a {word} b {integer}|({word} {word})...")),
        ("trim", Template("(MAXLEN [=] {-1..20}|MINID [=] {id}|(MAXLEN ~ {0..12}|MINID ~ {id}) [LIMIT {0..9}])")),
        ("ref-policy", Template("KEEPREF|DELREF|ACKED")),
        ("group", Template("g{0..1}")),
        ("consumer", Template("c{0..2}")),
        ("consumer-args", Template("{stream} {group} {consumer}")),
        ("idle", Template("0|0|-1|99999999999999")),
    ],
    is_excluded: |command| depends_on_clock(command) || may_overcount_reads(command),
    // An ACKED trim stops early, and ENTRIESADDED leaves `entries-read` above `entries-added`.
    is_fixed_in_redis_8_12: |command| {
        has_argument(command, "MAXLEN") && has_argument(command, "ACKED") || has_argument(command, "ENTRIESADDED")
    },
    flags: "--stream-node-max-entries 4 --stream-node-max-bytes 120",
    rules: &[
        ("XINFO", |replies| match_after_stripping(replies, strip_server_specific_fields)),
        ("XPENDING", |replies| match_after_stripping(replies, strip_idle_times)),
        ("XREADGROUP", |replies| match_after_stripping(replies, strip_idle_times)),
    ],
    read_commands: &[("stream", "XINFO STREAM {key} FULL COUNT 0")],
};

/// A mutation can replace an idle time with a small number.
pub(super) fn depends_on_clock(command: &Command) -> bool {
    let equals_keyword = |argument: &[u8], keyword: &str| argument.eq_ignore_ascii_case(keyword.as_bytes());
    let is_short = |time: &Vec<u8>| str::from_utf8(time).is_ok_and(|time| matches!(time.parse(), Ok(1..100_000)));
    let claims_all = |pair: &[Vec<u8>]| equals_keyword(&pair[0], "CLAIM") && (pair[1] == b"0" || is_short(&pair[1]));
    let idle_time = command
        .get(4)
        .filter(|_| ["XCLAIM", "XAUTOCLAIM", "XPENDING"].iter().any(|it| equals_keyword(&command[0], it)));
    idle_time.is_some_and(is_short) || command.windows(2).any(claims_all)
}

/// After a counter is set explicitly, Redis lets reads increase `entries-read` above `entries-added`, and ternkv does
/// not. So counters are set only in the stream `counters`, which no group reads.
fn may_overcount_reads(command: &Command) -> bool {
    let is_positive = |argument: &[u8]| matches!(argument, [b'1'..=b'9', ..]);
    let sets_read_count =
        command.windows(2).any(|it| it[0].eq_ignore_ascii_case(b"ENTRIESREAD") && is_positive(&it[1]));
    (sets_read_count || has_argument(command, "ENTRIESADDED")) && !has_argument(command, "counters")
}

fn match_after_stripping(replies: &ReplyPair, strip: fn(&Value) -> Value) -> bool {
    strip(replies.actual) == strip(replies.expected)
}

/// Removes the idle time from each four-element array that starts with an ID.
fn strip_idle_times(value: &Value) -> Value {
    match value {
        Value::Array(items) => Value::Array(match &items[..] {
            [id, consumer_or_fields, Value::Integer(0..), delivery_count] => {
                vec![id.clone(), consumer_or_fields.clone(), delivery_count.clone()]
            }
            _ => items.iter().map(strip_idle_times).collect(),
        }),
        Value::Map(pairs) => Value::Map(pairs.iter().map(|(key, it)| (key.clone(), strip_idle_times(it))).collect()),
        _ => value.clone(),
    }
}

/// Removes timestamps and Redis's radix tree statistics.
fn strip_server_specific_fields(value: &Value) -> Value {
    /// Unix milliseconds from the year 2001 on. Only the delivery count set by XNACK FATAL is also that high.
    const TIMESTAMP_RANGE_MS: std::ops::Range<i64> = 1_000_000_000_000..i64::MAX / 2;
    let strip_field = |name: &Value, value: &Value| match name.to_text().as_str() {
        name if name.starts_with("radix-tree-") => vec![],
        "idle" | "inactive" => vec![name.clone(), Value::Boolean(value.as_integer() < 0)],
        _ => vec![name.clone(), strip_server_specific_fields(value)],
    };
    match value {
        Value::Integer(number) if TIMESTAMP_RANGE_MS.contains(number) => Value::Nil,
        Value::Map(pairs) => Value::Array(pairs.iter().flat_map(|(name, value)| strip_field(name, value)).collect()),
        Value::Array(items) if items.first().is_some_and(|first| *first == "'length'" || *first == "'name'") => {
            Value::Array(items.chunks(2).flat_map(|pair| strip_field(&pair[0], &pair[1])).collect())
        }
        Value::Array(items) => Value::Array(items.iter().map(strip_server_specific_fields).collect()),
        _ => value.clone(),
    }
}

register!(FAMILY);
