//! Commands that read, count, store or remove a range of a sorted set.

use super::bounds::{RangeSpec, RangeType, get_score_range_order_hint};
use super::{READ_KEY_SPECS, ReplyLayout, STORE_WORK, create_zset_event, read_sorted_set, remove_ranks, store_result};
use crate::commands::keys::propagate_key_value;
use crate::engine::{Args, Command, Context, Error, Handler, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::sorted_set::SortOrder::{self, Ascending, Descending};
use crate::store::sorted_set::{self, ScoredMember, SortedSetLimits, SortedSetRef};

pub const COMMANDS: &[Command] = &[
    define_read_command("zrange", -4, |cx, args, reply| execute_zrange_generic(cx, args, None, reply))
        .order_hint(|args, key_index| {
            args.is_keyword(4, "byscore").then(|| get_score_range_order_hint(args, key_index))?
        })
        .doc(
            "key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES] [XX]",
            "Returns the members in a rank, score or lexicographic range.",
        ),
    define_read_command("zrevrange", -4, |cx, args, reply| {
        execute_zrange_generic(cx, args, Some((RangeType::Rank, Descending)), reply)
    })
    .doc("key start stop [WITHSCORES] [XX]", "Returns the members in a range of ranks, highest first."),
    define_read_command("zrangebyscore", -4, |cx, args, reply| {
        execute_zrange_generic(cx, args, Some((RangeType::Score, Ascending)), reply)
    })
    .order_hint(get_score_range_order_hint)
    .doc("key min max [WITHSCORES] [LIMIT offset count] [XX]", "Returns the members in a range of scores."),
    define_read_command("zrevrangebyscore", -4, |cx, args, reply| {
        execute_zrange_generic(cx, args, Some((RangeType::Score, Descending)), reply)
    })
    .order_hint(get_score_range_order_hint)
    .doc(
        "key max min [WITHSCORES] [LIMIT offset count] [XX]",
        "Returns the members in a range of scores, highest first.",
    ),
    define_read_command("zrangebylex", -4, |cx, args, reply| {
        execute_zrange_generic(cx, args, Some((RangeType::Lex, Ascending)), reply)
    })
    .doc("key min max [LIMIT offset count] [XX]", "Returns the members in a lexicographic range."),
    define_read_command("zrevrangebylex", -4, |cx, args, reply| {
        execute_zrange_generic(cx, args, Some((RangeType::Lex, Descending)), reply)
    })
    .doc("key max min [LIMIT offset count] [XX]", "Returns the members in a lexicographic range, in reverse order."),
    define_read_command("zcount", 4, |cx, args, reply| execute_zcount_generic(cx, args, RangeType::Score, reply))
        .flags("fast")
        .order_hint(get_score_range_order_hint)
        .doc("key min max", "Counts the members in a range of scores."),
    define_read_command("zlexcount", 4, |cx, args, reply| execute_zcount_generic(cx, args, RangeType::Lex, reply))
        .flags("fast")
        .doc("key min max", "Counts the members in a lexicographic range."),
    Command::new("zrangestore", -5, execute_zrangestore)
        .flags("write denyoom")
        .acl("sortedset")
        .keys(&[KeySpec::at_index(1, "OW update"), KeySpec::at_index(2, "RO access")])
        .doc(
            "destination source start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count]",
            "Copies a range of a sorted set to a key.",
        ),
    define_remove_command("zremrangebyrank", |cx, args, reply| {
        execute_zremrange_generic(cx, args, RangeType::Rank, "zremrangebyrank", reply)
    })
    .doc("key start stop", "Removes the members in a range of ranks."),
    define_remove_command("zremrangebyscore", |cx, args, reply| {
        execute_zremrange_generic(cx, args, RangeType::Score, "zremrangebyscore", reply)
    })
    .doc("key min max", "Removes the members in a range of scores."),
    define_remove_command("zremrangebylex", |cx, args, reply| {
        execute_zremrange_generic(cx, args, RangeType::Lex, "zremrangebylex", reply)
    })
    .doc("key min max", "Removes the members in a lexicographic range."),
];

const fn define_read_command(name: &'static str, arity: i32, handler: Handler) -> Command {
    Command::new(name, arity, handler).flags("readonly").acl("sortedset").keys(READ_KEY_SPECS)
}

const fn define_remove_command(name: &'static str, handler: Handler) -> Command {
    const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW delete")];
    Command::new(name, 4, handler).flags("write").acl("sortedset").keys(KEY_SPECS)
}

/// The parsed arguments of ZRANGE and its variants.
struct RangeQuery<'a> {
    range_spec: RangeSpec<'a>,
    order: SortOrder,
    limit_offset: usize,
    limit_count: usize,
    with_scores: bool,
    /// True for XX: the reply for a missing key is null instead of an empty array.
    requires_key: bool,
}

impl<'a> RangeQuery<'a> {
    /// Parses the arguments after the source key, which is argument 2 if `has_destination`. `implied_options` is the
    /// range type and order that the command name implies; arguments cannot override them.
    #[inline]
    fn parse(args: &Args<'a>, has_destination: bool, implied_options: Option<(RangeType, SortOrder)>) -> Result<Self> {
        let start_index = 2 + usize::from(has_destination);
        let (mut range_type, mut order) = implied_options.unzip();
        let (mut offset, mut count, mut with_scores, mut requires_key) = (0, -1, false, false);
        let mut index = start_index + 2;
        while index < args.len() {
            if !has_destination && args.is_keyword(index, "withscores") {
                with_scores = true;
            } else if args.is_keyword(index, "limit") && index + 2 < args.len() {
                (offset, count) = (args.parse_integer(index + 1)?, args.parse_integer(index + 2)?);
                index += 2;
            } else if order.is_none() && args.is_keyword(index, "rev") {
                order = Some(Descending);
            } else if range_type.is_none() && args.is_keyword(index, "byscore") {
                range_type = Some(RangeType::Score);
            } else if range_type.is_none() && args.is_keyword(index, "bylex") {
                range_type = Some(RangeType::Lex);
            } else if !has_destination && args.is_keyword(index, "xx") {
                requires_key = true;
            } else {
                return Err(Error::SYNTAX);
            }
            index += 1;
        }
        let (range_type, order) = (range_type.unwrap_or(RangeType::Rank), order.unwrap_or(Ascending));
        if range_type == RangeType::Rank && count != -1 {
            return Err(Error::new(
                "ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
            ));
        }
        if range_type == RangeType::Lex && with_scores {
            return Err(Error::new("ERR syntax error, WITHSCORES not supported in combination with BYLEX"));
        }
        // A negative offset skips all members, and a negative count means no limit.
        let [limit_offset, limit_count] = [if range_type == RangeType::Rank { 0 } else { offset }, count]
            .map(|number| usize::try_from(number).unwrap_or(usize::MAX));
        Ok(Self {
            range_spec: RangeSpec::parse(args, start_index, range_type, order)?,
            order,
            limit_offset,
            limit_count,
            with_scores,
            requires_key,
        })
    }

    #[inline]
    fn iter_members<'s>(&self, set: SortedSetRef<'s>) -> impl ExactSizeIterator<Item = ScoredMember<'s>> + use<'s> {
        set.iter_range(
            self.order.select_ranks(self.range_spec.resolve_ranks(set), self.limit_offset, self.limit_count),
            self.order,
        )
    }
}

fn execute_zrange_generic(
    cx: &mut Context,
    args: &Args,
    implied_options: Option<(RangeType, SortOrder)>,
    reply: &mut Reply,
) -> Result {
    let query = RangeQuery::parse(args, false, implied_options)?;
    let (limit, entry) = (cx.inline_limit(), cx.lookup_read(args.get_key(1), ValueType::SortedSet)?);
    if entry.is_none() && query.requires_key {
        reply.write_null_array();
        return Ok(());
    }
    let members = query.iter_members(entry.map(SortedSetRef::from_entry).unwrap_or_default());
    limit.check_read(entry.map_or(0, |entry| entry.estimate_work(members.len())))?;
    ReplyLayout::select_for_protocol(query.with_scores, reply).write_members(members, reply);
    Ok(())
}

fn execute_zrangestore(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (query, limits) = (RangeQuery::parse(args, true, None)?, SortedSetLimits::from_config(cx.config()));
    let (limit, entry) = (cx.inline_limit(), cx.lookup_read(args.get_key(2), ValueType::SortedSet)?);
    let source = entry.map(SortedSetRef::from_entry).unwrap_or_default();
    let members = query.iter_members(source);
    limit.check_write(entry.map_or(0, |entry| entry.estimate_work(members.len() * STORE_WORK)))?;
    let is_ambiguous = query.range_spec.is_ambiguous_in(source);
    let result = sorted_set::build_entry(&args[1], members.collect(), limits);
    store_result(cx, args.get_key(1), result, create_zset_event("zrangestore"), reply);
    if is_ambiguous {
        propagate_key_value(cx, args.get_key(1));
    }
    Ok(())
}

fn execute_zcount_generic(cx: &mut Context, args: &Args, range_type: RangeType, reply: &mut Reply) -> Result {
    let range_spec = RangeSpec::parse(args, 2, range_type, Ascending)?;
    reply.write_count(range_spec.resolve_ranks(read_sorted_set(cx, args.get_key(1))?).len());
    Ok(())
}

fn execute_zremrange_generic(
    cx: &mut Context,
    args: &Args,
    range_type: RangeType,
    event_name: &'static str,
    reply: &mut Reply,
) -> Result {
    let range_spec = RangeSpec::parse(args, 2, range_type, Ascending)?;
    let mut propagated_ranks = None;
    let count = remove_ranks(cx.lookup_write(args.get_key(1)), create_zset_event(event_name), |set| {
        let ranks = range_spec.resolve_ranks(set);
        propagated_ranks = (!ranks.is_empty() && range_spec.is_ambiguous_in(set)).then(|| [ranks.start, ranks.end - 1]);
        ranks
    })?;
    if let Some(ranks) = propagated_ranks {
        cx.propagate_as(|writer| writer.arg("ZREMRANGEBYRANK").arg(&args[1]).args(ranks));
    }
    reply.write_count(count.unwrap_or(0));
    Ok(())
}
