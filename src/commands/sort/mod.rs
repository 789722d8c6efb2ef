//! SORT and SORT_RO.

mod patterns;
mod source;

use super::family::CommandFamily;
use super::keys::propagate_key_value;
use crate::engine::{Args, Command, Context, Error, FindKeys, KeyFlags, KeySearchStart, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::key_sort::iter_with_prefetch;
use crate::store::list::{ListEnd, ListLimits, ListMut};
use crate::store::sorted_set::SortOrder;
use crate::store::{Entry, Key, ValueType, compute_key_slot};
use patterns::{LookupPattern, resolve_patterns};
use source::SortSource;

pub const FAMILIES: &[CommandFamily] = &[CommandFamily::new("generic", COMMANDS)];

/// The work of sorting or looking up an element, relative to reading one.
const SORT_WORK: usize = 4;

const ACL_CATEGORIES: &str = "set sortedset list dangerous";
const SOURCE_KEY_SPEC: KeySpec = KeySpec::at_index(1, "RO access");
const PATTERN_KEY_SPEC: KeySpec =
    KeySpec::new(KeySearchStart::Unknown, FindKeys::Range { last_offset: 0, step: 1, limit: 0 }, "RO access");
const DESTINATION_KEY_SPEC: KeySpec = KeySpec { flags: KeyFlags::OW.union(KeyFlags::UPDATE), ..PATTERN_KEY_SPEC };

const COMMANDS: &[Command] = &[
    Command::new("sort", -2, |cx, args, reply| execute_sort_generic(cx, args, reply, true))
        .flags("write denyoom")
        .acl(ACL_CATEGORIES)
        .keys(&[SOURCE_KEY_SPEC, PATTERN_KEY_SPEC, DESTINATION_KEY_SPEC])
        .key_finder(find_keys)
        .doc(
            "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] [ALPHA] \
             [STORE destination]",
            "Sorts the elements of a list, set or sorted set, and returns them or stores them as a list.",
        ),
    Command::new("sort_ro", -2, |cx, args, reply| execute_sort_generic(cx, args, reply, false))
        .flags("readonly")
        .acl(ACL_CATEGORIES)
        .keys(&[SOURCE_KEY_SPEC, PATTERN_KEY_SPEC])
        .doc(
            "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] [ALPHA]",
            "Returns the elements of a list, set or sorted set, sorted.",
        ),
];

/// Reports the source key and the last STORE destination.
fn find_keys(args: &Args, on_key: &mut dyn FnMut(usize, KeyFlags)) {
    on_key(1, SOURCE_KEY_SPEC.flags);
    let (mut index, mut destination_index) = (2, None);
    while index + 1 < args.len() {
        if args.is_keyword(index, "store") {
            destination_index = Some(index + 1);
        }
        let has_value = ["by", "get", "store"].iter().any(|option| args.is_keyword(index, option));
        index += if args.is_keyword(index, "limit") { 3 } else { 1 + usize::from(has_value) };
    }
    destination_index.into_iter().for_each(|index| on_key(index, DESTINATION_KEY_SPEC.flags));
}

struct SortOptions<'a> {
    /// The source of each element's sort weight. With [`LookupPattern::Constant`], the collection's own order is kept.
    by_pattern: LookupPattern<'a>,
    /// The values to output for each element. Never empty.
    get_patterns: Vec<LookupPattern<'a>>,
    limit_offset: usize,
    limit_count: usize,
    order: SortOrder,
    is_lexicographic: bool,
    destination: Option<Key<'a>>,
}

impl<'a> SortOptions<'a> {
    fn parse(args: &Args<'a>, may_store: bool) -> Result<Self> {
        let (by_pattern, get_patterns, order) = (LookupPattern::Element, Vec::new(), SortOrder::Ascending);
        let mut options = Self {
            by_pattern,
            get_patterns,
            limit_offset: 0,
            limit_count: usize::MAX,
            order,
            is_lexicographic: false,
            destination: None,
        };
        let mut indexes = 2..args.len();
        while let Some(index) = indexes.next() {
            let mut consume_option = |option, value_count| {
                args.is_keyword(index, option) && indexes.by_ref().take(value_count).count() == value_count
            };
            if consume_option("asc", 0) {
                options.order = SortOrder::Ascending;
            } else if consume_option("desc", 0) {
                options.order = SortOrder::Descending;
            } else if consume_option("alpha", 0) {
                options.is_lexicographic = true;
            } else if consume_option("limit", 2) {
                options.limit_offset = usize::try_from(args.parse_integer(index + 1)?).unwrap_or(0);
                options.limit_count = usize::try_from(args.parse_integer(index + 2)?).unwrap_or(usize::MAX);
            } else if may_store && consume_option("store", 1) {
                options.destination = Some(args.get_key(index + 1));
            } else if consume_option("by", 1) {
                // Once a constant pattern disables sorting, a later BY does not re-enable it.
                if !matches!(options.by_pattern, LookupPattern::Constant) {
                    options.by_pattern = LookupPattern::parse(args.at(index + 1));
                }
            } else if consume_option("get", 1) {
                let text = args.at(index + 1);
                options.get_patterns.push(if text == b"#" {
                    LookupPattern::Element
                } else {
                    LookupPattern::parse(text)
                });
            } else {
                return Err(Error::SYNTAX);
            }
        }
        if options.get_patterns.is_empty() {
            options.get_patterns.push(LookupPattern::Element);
        }
        Ok(options)
    }

    /// Defers the sorting of `entry` if it is large. In a job, locks the keys that the patterns can produce.
    fn check_work(&self, cx: &Context, entry: Option<&Entry>) -> Result {
        let len = entry.map_or(0, Entry::get_value_length);
        let output_count = self.limit_count.min(len.saturating_sub(self.limit_offset));
        let input_count = match self.by_pattern {
            // Only a set has to be iterated up to the window.
            LookupPattern::Constant if entry.is_some_and(|entry| entry.value_type() != ValueType::Set) => 0,
            LookupPattern::Constant => len.min(self.limit_offset),
            _ => len,
        };
        let element_count = output_count.saturating_mul(self.get_patterns.len()).saturating_add(input_count);
        let work = entry.map_or(0, |entry| entry.estimate_work(element_count)).saturating_mul(SORT_WORK);
        let patterns = || self.get_patterns.iter().chain([&self.by_pattern]);
        if self.destination.is_none() && !patterns().any(LookupPattern::is_key) {
            return cx.inline_limit().check_read(work);
        }
        cx.inline_limit().check_write(work)?;
        for pattern in patterns() {
            if let LookupPattern::Key { prefix, suffix, .. } = pattern {
                cx.lock_key_pattern(prefix, suffix);
            }
        }
        Ok(())
    }
}

fn execute_sort_generic(cx: &mut Context, args: &Args, reply: &mut Reply, may_store: bool) -> Result {
    let mut options = SortOptions::parse(args, may_store)?;
    if (options.by_pattern.is_key() || options.get_patterns.iter().any(LookupPattern::is_key))
        && !cx.may_read_all_keys(args)
    {
        let option = if options.by_pattern.is_key() { "BY" } else { "GET" };
        return Err(format!("ERR {option} option of SORT denied due to insufficient ACL permissions.").into());
    }
    if cx.config().cluster_enabled && !cx.is_replaying() {
        let may_cross_slot = |pattern: &LookupPattern| pattern.may_cross_slot(compute_key_slot(args.at(1)));
        if may_cross_slot(&options.by_pattern) || options.get_patterns.iter().any(may_cross_slot) {
            let option = if may_cross_slot(&options.by_pattern) { "BY" } else { "GET" };
            let reason = "when keys formed by the pattern may be in different slots.";
            return Err(format!("ERR {option} option of SORT denied in Cluster mode {reason}").into());
        }
    }
    let must_be_deterministic = options.destination.is_some() || cx.is_nested();
    let entry = cx.engine.keyspace.lookup_read(cx.db, args.get_key(1));
    if entry.is_some_and(|it| !matches!(it.value_type(), ValueType::List | ValueType::Set | ValueType::SortedSet)) {
        return Err(Error::WRONG_TYPE);
    }
    // A set's iteration order must not affect stored data, because a replay would see a different order.
    if must_be_deterministic
        && matches!(options.by_pattern, LookupPattern::Constant)
        && entry.is_some_and(|entry| entry.value_type() == ValueType::Set)
    {
        (options.by_pattern, options.is_lexicographic) = (LookupPattern::Element, true);
    }
    let entry = entry.map(Entry::clone_shallow);
    options.check_work(cx, entry.as_ref())?;
    let expiry_cutoff = cx.engine.keyspace.get_expiry_cutoff();
    let may_have_expired_members = entry.as_ref().is_some_and(|entry| entry.min_member_expires_at() < expiry_cutoff);
    let source = entry.as_ref().map(|entry| SortSource::new(entry, expiry_cutoff));
    let elements = source.as_ref().map(|source| source.sort_elements(cx, &options)).transpose()?.unwrap_or_default();

    let count = elements.len() * options.get_patterns.len();
    let Some(destination) = options.destination else {
        reply.write_array_len(count);
        return resolve_patterns(cx, iter_with_prefetch(&elements).copied(), &options.get_patterns, |_, value| {
            reply.write_optional_bulk(value);
            if reply.flush_full_chunk() { Ok(()) } else { Err(Error::CANCELLED) }
        });
    };
    let mut result = Entry::new(destination.bytes, ValueType::List, b"", None);
    let mut list = ListMut::from_entry(&mut result, ListLimits::from_config(cx.config()));
    resolve_patterns(cx, iter_with_prefetch(&elements).copied(), &options.get_patterns, |_, value| {
        list.push(ListEnd::Back, value.unwrap_or_default());
        Ok(())
    })?;
    // If the destination is the source, the copy must not become the last owner of the value, which is freed lazily.
    drop(entry);
    cx.lookup_write(destination).store_result(result, ValueType::List.create_event("sortstore"));
    // Redis and Valkey put elements with equal weights in an unspecified order, and a replay includes expired members.
    if options.is_lexicographic && options.by_pattern.is_key() || may_have_expired_members {
        propagate_key_value(cx, destination);
    }
    reply.write_count(count);
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn elements_sort_numerically_or_lexicographically() {
        Harness::new().assert_replies(&[
            ("RPUSH l 10 9 -0 0 1e0", ":5"),
            ("SORT l", "[-0, 0, 1e0, 9, 10]"),
            ("SORT_RO l ALPHA DESC LIMIT 1 2", "[1e0, 10]"),
            ("SORT l LIMIT -1 9223372036854775807 LIMIT 4 -1", "[10]"),
            ("SORT l BY nothing DESC LIMIT 1 2", "[0, -0]"),
            ("RPUSH l x", ":6"),
            ("SORT l LIMIT 0 0", "-ERR One or more scores can't be converted into double"),
            ("SORT l LIMIT 0", "-ERR syntax error"),
            ("SORT_RO l STORE x", "-ERR syntax error"),
        ]);
    }

    #[test]
    fn patterns_resolve_string_keys_and_hash_fields() {
        Harness::new().assert_replies(&[
            ("ZADD z 1 c 2 b 3 a", ":3"),
            ("SET w:a 2", "+OK"),
            ("HSET w:b f -1", ":1"),
            ("SORT z BY w:*", "[b, c, a]"),
            ("SORT z BY w:* ALPHA", "[c, b, a]"),
            ("SORT z BY w:*->f GET # GET w:* GET w:*->", "[b, nil, nil, a, 2, nil, c, nil, nil]"),
        ]);
    }

    #[test]
    fn windows_of_large_collections_match_full_sort() {
        let (mut server, mut rng) = (Harness::new(), fastrand::Rng::with_seed(1));
        let mut numbers = Vec::from_iter(0..2 * super::patterns::MAX_BATCH_LOOKUPS / 3);
        rng.shuffle(&mut numbers);
        for number in &numbers {
            server.run_command(&format!("RPUSH list {number}"));
            server.run_command(&format!("SADD set {number}"));
            server.run_command(&format!("SET w:{number} {}", number % 7));
        }
        let sort_numbers = |key: &dyn Fn(usize) -> String| {
            let mut sorted_numbers = numbers.clone();
            sorted_numbers.sort_by_cached_key(|&number| key(number));
            sorted_numbers
        };
        for (arguments, expected) in [
            ("list", sort_numbers(&|number| format!("{number:5}"))),
            ("set DESC", sort_numbers(&|number| format!("{}", 99_999 - number))),
            ("set ALPHA", sort_numbers(&|number| format!("{number}"))),
            ("list BY w:*", sort_numbers(&|number| format!("{} {number}", number % 7))),
            ("list BY w:* ALPHA DESC", sort_numbers(&|number| format!("{}", 7 - number % 7))),
            ("set BY w:* ALPHA DESC", sort_numbers(&|number| format!("{} {number}", 7 - number % 7))),
        ] {
            for (offset, count) in [(0, 0), (0, 3), (200, 50), (0, numbers.len())] {
                let rows = Vec::from_iter(expected[offset..][..count].iter().map(|it| format!("{}, {it}", it % 7)));
                let command = format!("SORT {arguments} LIMIT {offset} {count} GET w:* GET #");
                assert_eq!(server.run_command(&command), format!("[{}]", rows.join(", ")), "{command}");
            }
        }
    }

    #[test]
    fn stored_result_is_independent_of_set_iteration_order() {
        let mut server = Harness::new();
        server.run_command("SADD s b c a");
        for options in ["BY nothing", "BY missing:* ALPHA"] {
            server.assert_replies(&[(&format!("SORT s {options} STORE out"), ":3"), ("LRANGE out 0 -1", "[a, b, c]")]);
        }
        server.assert_replies(&[("SORT missing STORE out", ":0"), ("LLEN out", ":0")]);
    }
}
