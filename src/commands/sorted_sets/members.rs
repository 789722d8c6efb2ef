//! Commands on individual members: add, remove, lookup, random sampling and scan.

use fastrand::Rng;

use super::{READ_KEY_SPECS, create_zset_event, read_sorted_set};
use crate::commands::sampling::{Population, SampleRequest};
use crate::commands::scan::{self, ScanTarget};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::protocol::number::parse_f64;
use crate::store::ValueType;
use crate::store::sorted_set::{
    self, OrderHint, ScoredMember, SortOrder, SortedSetLimits, SortedSetRef, UpdateOutcome,
};

pub const COMMANDS: &[Command] = &[
    // Options shift the members by any number of arguments, so the prefetcher treats every argument from index 3 as a
    // member.
    Command::new("zadd", -4, |cx, args, reply| execute_zadd_generic(cx, args, ZaddOptions::default(), reply))
        .flags("write denyoom fast")
        .acl("sortedset")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .members(3, 1)
        .order_hint(get_zadd_order_hint)
        .doc(
            "key [NX | XX] [GT | LT] [CH] [INCR] score member [score member ...]",
            "Adds members to a sorted set, or changes their scores.",
        ),
    Command::new("zincrby", 4, |cx, args, reply| {
        execute_zadd_generic(cx, args, ZaddOptions { incr: true, ..Default::default() }, reply)
    })
    .flags("write denyoom fast")
    .acl("sortedset")
    .keys(&[KeySpec::at_index(1, "RW access update")])
    .members(3, 0)
    .order_hint(|args, _| parse_f64(args.at(2)).map(OrderHint::AddToScore))
    .doc("key increment member", "Adds to a member's score, which starts at zero."),
    Command::new("zrem", -3, execute_zrem)
        .flags("write fast")
        .acl("sortedset")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .members(2, 1)
        .order_hint(|_, _| Some(OrderHint::Remove))
        .doc("key member [member ...]", "Removes members from a sorted set."),
    Command::new("zcard", 2, execute_zcard)
        .flags("readonly fast")
        .acl("sortedset")
        .keys(&[KeySpec::at_index(1, "RO")])
        .doc("key", "Counts the members of a sorted set."),
    Command::new("zscore", 3, execute_zscore)
        .flags("readonly fast")
        .acl("sortedset")
        .keys(READ_KEY_SPECS)
        .members(2, 0)
        .doc("key member", "Returns a member's score."),
    Command::new("zmscore", -3, execute_zmscore)
        .flags("readonly fast")
        .acl("sortedset")
        .keys(READ_KEY_SPECS)
        .members(2, 1)
        .doc("key member [member ...]", "Returns the scores of several members."),
    Command::new("zrank", -3, |cx, args, reply| execute_zrank_generic(cx, args, "zrank", SortOrder::Ascending, reply))
        .flags("readonly fast")
        .acl("sortedset")
        .keys(READ_KEY_SPECS)
        .members(2, 0)
        .order_hint(|_, _| Some(OrderHint::Rank))
        .doc("key member [WITHSCORE]", "Returns a member's rank, counting from the lowest score."),
    Command::new("zrevrank", -3, |cx, args, reply| {
        execute_zrank_generic(cx, args, "zrevrank", SortOrder::Descending, reply)
    })
    .flags("readonly fast")
    .acl("sortedset")
    .keys(READ_KEY_SPECS)
    .members(2, 0)
    .order_hint(|_, _| Some(OrderHint::Rank))
    .doc("key member [WITHSCORE]", "Returns a member's rank, counting from the highest score."),
    Command::new("zrandmember", -2, execute_zrandmember)
        .flags("readonly")
        .acl("sortedset")
        .keys(READ_KEY_SPECS)
        .tips("nondeterministic_output")
        .doc("key [count [WITHSCORES]]", "Returns random members of a sorted set."),
    Command::new("zscan", -3, execute_zscan)
        .flags("readonly")
        .acl("sortedset")
        .keys(READ_KEY_SPECS)
        .tips("nondeterministic_output")
        .doc(
            "key cursor [MATCH pattern] [COUNT count] [NOSCORES]",
            "Scans the members of a sorted set incrementally with a cursor.",
        ),
];

/// Returns `None` unless the argument at `index` is a member. The last argument is one, and scores alternate with them.
pub(super) fn get_zadd_order_hint(args: &Args, index: usize) -> Option<OrderHint> {
    let score = (!(args.len() - index).is_multiple_of(2)).then(|| parse_f64(args.at(index - 1)))??;
    Some(if args.is_keyword(index - 2, "incr") { OrderHint::AddToScore(score) } else { OrderHint::SetScore(score) })
}

pub(super) const NX_AND_XX_ERROR: Error = Error::new("ERR XX and NX options at the same time are not compatible");

#[derive(Clone, Copy, Default)]
struct ZaddOptions {
    nx: bool,
    xx: bool,
    gt: bool,
    lt: bool,
    ch: bool,
    incr: bool,
}

impl ZaddOptions {
    /// Parses and validates the options. Returns the index of the first score.
    #[inline]
    fn parse(&mut self, args: &Args) -> Result<usize> {
        let mut first_score_index = 2;
        while let Some(option) = args.get(first_score_index).and_then(|keyword| self.get_flag_mut(keyword)) {
            *option = true;
            first_score_index += 1;
        }
        let remaining_arg_count = args.len() - first_score_index;
        if remaining_arg_count == 0 || remaining_arg_count % 2 == 1 {
            Err(Error::SYNTAX)
        } else if self.nx && self.xx {
            Err(NX_AND_XX_ERROR)
        } else if u8::from(self.nx) + u8::from(self.gt) + u8::from(self.lt) > 1 {
            Err(Error::new("ERR GT, LT, and/or NX options at the same time are not compatible"))
        } else if self.incr && remaining_arg_count > 2 {
            Err(Error::new("ERR INCR option supports a single increment-element pair"))
        } else {
            Ok(first_score_index)
        }
    }

    #[inline]
    fn get_flag_mut(&mut self, keyword: &[u8]) -> Option<&mut bool> {
        match keyword {
            [first_byte, second_byte] => match &[first_byte, second_byte].map(u8::to_ascii_lowercase) {
                b"nx" => Some(&mut self.nx),
                b"xx" => Some(&mut self.xx),
                b"gt" => Some(&mut self.gt),
                b"lt" => Some(&mut self.lt),
                b"ch" => Some(&mut self.ch),
                _ => None,
            },
            _ => keyword.eq_ignore_ascii_case(b"incr").then_some(&mut self.incr),
        }
    }

    /// Returns the member's new score, or `None` if NX, XX, GT or LT prevents the update. Adding opposite infinities
    /// yields NaN.
    #[inline]
    fn compute_new_score(self, old_score: Option<f64>, score_arg: f64) -> Option<f64> {
        let Some(old_score) = old_score else { return (!self.xx).then_some(score_arg) };
        let new_score = if self.incr { old_score + score_arg } else { score_arg };
        let is_skipped = self.nx || (self.gt && new_score <= old_score) || (self.lt && new_score >= old_score);
        (!is_skipped).then_some(new_score)
    }
}

#[inline]
fn execute_zadd_generic(cx: &mut Context, args: &Args, mut options: ZaddOptions, reply: &mut Reply) -> Result {
    let first_score_index = options.parse(args)?;
    let (score_indexes, first_score) =
        ((first_score_index..args.len()).step_by(2), args.parse_double(first_score_index)?);
    score_indexes.clone().skip(1).try_for_each(|index| args.parse_double(index).map(drop))?;

    let limits = SortedSetLimits::from_config(cx.config());
    let mut writer = cx.lookup_write(args.get_key(1));
    let entry = writer.get_or_create_mut(ValueType::SortedSet)?;
    sorted_set::reserve_members(entry, score_indexes.len(), limits);
    let (mut added_count, mut changed_count, mut score) = (0, 0, None);
    for index in score_indexes {
        let score_arg = if index == first_score_index { first_score } else { args.parse_double(index)? };
        let outcome = sorted_set::update_score(entry, args.get_key(index + 1), limits, |old_score| {
            score = options.compute_new_score(old_score, score_arg);
            score.filter(|score| !score.is_nan())
        });
        added_count += usize::from(outcome == UpdateOutcome::Added);
        changed_count += usize::from(outcome != UpdateOutcome::Unchanged);
    }
    if score.is_some_and(f64::is_nan) {
        return Err(Error::new("ERR resulting score is not a number (NaN)"));
    }
    if changed_count > 0 {
        writer.signal_modified(create_zset_event(if options.incr { "zincr" } else { "zadd" }));
    }
    if options.incr {
        write_score(score, reply);
    } else {
        reply.write_count(if options.ch { changed_count } else { added_count });
    }
    Ok(())
}

#[inline]
fn write_score(score: Option<f64>, reply: &mut Reply) {
    match score {
        Some(score) => reply.write_double(score),
        None => reply.write_null(),
    }
}

fn execute_zrem(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut writer = cx.lookup_write(args.get_key(1));
    let removed_count = writer.get_mut(ValueType::SortedSet)?.map_or(0, |entry| {
        args.get_keys(2..args.len()).filter(|&member| sorted_set::remove_member(entry, member)).count()
    });
    if removed_count > 0 {
        writer.signal_modified(create_zset_event("zrem"));
    }
    reply.write_count(removed_count);
    Ok(())
}

fn execute_zcard(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(read_sorted_set(cx, args.get_key(1))?.len());
    Ok(())
}

fn execute_zscore(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_score(read_sorted_set(cx, args.get_key(1))?.get_score(args.get_key(2)), reply);
    Ok(())
}

fn execute_zmscore(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let set = read_sorted_set(cx, args.get_key(1))?;
    reply.write_array_len(args.len() - 2);
    args.get_keys(2..args.len()).for_each(|member| write_score(set.get_score(member), reply));
    Ok(())
}

fn execute_zrank_generic(
    cx: &mut Context,
    args: &Args,
    command_name: &str,
    order: SortOrder,
    reply: &mut Reply,
) -> Result {
    let with_score = match args.len() {
        3 => false,
        4 if args.is_keyword(3, "withscore") => true,
        4 => return Err(Error::SYNTAX),
        _ => return Err(Error::wrong_arity(command_name)),
    };
    let set = read_sorted_set(cx, args.get_key(1))?;
    let to_rank_in_order = |rank| if order == SortOrder::Ascending { rank } else { set.len() - 1 - rank };
    match set.get_rank_and_score(args.get_key(2)) {
        Some((rank, score)) if with_score => {
            reply.write_array_len(2);
            reply.write_count(to_rank_in_order(rank));
            reply.write_double(score);
        }
        Some((rank, _)) => reply.write_count(to_rank_in_order(rank)),
        None if with_score => reply.write_null_array(),
        None => reply.write_null(),
    }
    Ok(())
}

impl<'a> Population for SortedSetRef<'a> {
    type Name = &'a [u8];
    type Value = f64;

    fn element_count(&self) -> usize {
        self.len()
    }

    fn is_packed(&self) -> bool {
        SortedSetRef::is_packed(*self)
    }

    fn iter_elements(&self) -> impl Iterator<Item = ScoredMember<'a>> {
        self.iter()
    }

    fn pick_random(&self, rng: &mut Rng) -> ScoredMember<'a> {
        let rank = rng.usize(..self.len());
        self.iter_range(rank..rank + 1, SortOrder::Ascending).next().expect("rank is less than the set length")
    }

    fn write_value(score: f64, reply: &mut Reply) {
        reply.write_double(score);
    }
}

fn execute_zrandmember(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let sample = SampleRequest::parse(args, Some("WITHSCORES"))?;
    let mut rng = cx.engine.keyspace.rng.fork();
    let (limit, entry) = (cx.inline_limit(), cx.lookup_read(args.get_key(1), ValueType::SortedSet)?);
    let set = entry.map(SortedSetRef::from_entry);
    limit.check_read(entry.zip(set).map_or(0, |(entry, set)| entry.estimate_work(sample.estimate_work(set.len()))))?;
    sample.write_reply(set, &mut rng, reply)
}

fn execute_zscan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (cursor, limit) = (scan::parse_cursor(args, 2)?, cx.inline_limit());
    let Some(entry) = cx.lookup_read(args.get_key(1), ValueType::SortedSet)? else {
        return scan::write_empty_reply(reply);
    };
    let options = scan::ScanOptions::parse(args, ScanTarget::ScoredMembers)?;
    limit.check_read(entry.estimate_work(options.count.min(SortedSetRef::from_entry(entry).len())))?;
    let (next_cursor, mut members) = SortedSetRef::from_entry(entry).scan(cursor, options.count);
    members.retain(|(member, _)| options.matches(member));
    scan::write_reply_header(reply, next_cursor);
    reply.write_array_len(members.len() * if options.with_values { 2 } else { 1 });
    reply.write_elements(members, |reply, (member, score)| {
        reply.write_bulk(member);
        if options.with_values {
            // The score is a bulk string even in RESP3.
            reply.write_bulk(score);
        }
    });
    Ok(())
}
