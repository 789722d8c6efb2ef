//! ZMOVE, BZMOVE and ZMOVEMEMBER.

use std::ops::Range;

use super::bounds::{RangeSpec, RangeType};
use super::members::NX_AND_XX_ERROR;
use super::{END_KEYWORDS, ReplyLayout, STORE_WORK, create_zset_event, get_pop_event, remove_ranks};
use crate::commands::multi_pop::{ElementBuffer, parse_end, parse_pop_count};
use crate::engine::{Args, Command, Context, Error, Handler, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::sorted_set::{self, ScoredMember, SortOrder, SortedSetLimits, SortedSetRef, UpdateOutcome};
use crate::store::{Entry, Key, ValueType};

pub const COMMANDS: &[Command] = &[
    define_move_command("zmove", -4, execute_zmove).doc(
        "source destination <MIN | MAX | BYSCORE min max> [COUNT count]",
        "Moves the lowest or highest members, or those in a range of scores, to another sorted set.",
    ),
    define_move_command("bzmove", -5, execute_bzmove).flags("blocking").doc(
        "source destination <MIN | MAX> timeout [COUNT count]",
        "Moves the lowest or highest members to another sorted set, blocking while the source is empty.",
    ),
    define_move_command("zmovemember", -6, execute_zmovemember).doc(
        "source destination [NX | XX] MEMBERS count member [member ...]",
        "Moves the named members to another sorted set.",
    ),
];

const fn define_move_command(name: &'static str, arity: i32, handler: Handler) -> Command {
    const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW access delete"), KeySpec::at_index(2, "RW update")];
    Command::new(name, arity, handler).flags("write denyoom").acl("sortedset").keys(KEY_SPECS)
}

/// The work of moving one member, relative to reading it.
const MOVE_WORK: usize = 2 * STORE_WORK;

/// The keys of a move.
#[derive(Clone, Copy)]
struct MoveKeys<'a> {
    source: Key<'a>,
    destination: Key<'a>,
}

impl<'a> MoveKeys<'a> {
    fn from_args(args: &Args<'a>) -> Self {
        Self { source: args.get_key(1), destination: args.get_key(2) }
    }

    fn are_equal(self) -> bool {
        self.source.eq_bytes(self.destination.bytes)
    }

    /// Checks the types, and returns the source entry and the destination set. Returns `None` if no member can move,
    /// because the source does not exist or is the destination.
    #[inline]
    fn peek_sets<'c>(self, cx: &'c Context) -> Result<Option<(&'c Entry, SortedSetRef<'c>)>> {
        let peek = |key| cx.engine.keyspace.peek_entry(cx.db, key).map(|it| it.check_type(ValueType::SortedSet));
        let Some(source) = peek(self.source).transpose()?.filter(|_| !self.are_equal()) else { return Ok(None) };
        Ok(Some((source, peek(self.destination).transpose()?.map(SortedSetRef::from_entry).unwrap_or_default())))
    }

    /// Adds `members`, which are distinct and have been removed from the source, to the destination. Replies with them.
    #[inline]
    fn complete_move<'m>(
        self,
        cx: &mut Context,
        members: impl ExactSizeIterator<Item = ScoredMember<'m>> + Clone,
        reply: &mut Reply,
    ) -> Result {
        let limits = SortedSetLimits::from_config(cx.config());
        let mut writer = cx.lookup_write(self.destination);
        let changed_count = match writer.get_mut(ValueType::SortedSet)? {
            Some(entry) => members
                .clone()
                .map(|(member, score)| sorted_set::insert_member(entry, Key::new(member), score, limits))
                .filter(|&outcome| outcome != UpdateOutcome::Unchanged)
                .count(),
            None => {
                writer.set_entry(sorted_set::build_entry(self.destination.bytes, members.clone().collect(), limits));
                members.len()
            }
        };
        if changed_count > 0 {
            writer.signal_modified(create_zset_event("zadd"));
        }
        drop(writer);
        // Each removal and each insertion is a change in INFO. The event of each key has counted one.
        cx.engine.keyspace.change_count += (members.len() - 1 + changed_count.saturating_sub(1)) as u64;
        ReplyLayout::Pairs.write_members(members, reply);
        Ok(())
    }
}

/// The members that ZMOVE or BZMOVE selects: the first `max_count` in `order` that are within `score_range`.
struct RangeMove<'a> {
    score_range: Option<RangeSpec<'a>>,
    order: SortOrder,
    max_count: usize,
}

impl RangeMove<'_> {
    /// Moves the members and replies with them. Returns false, without a reply, if there are none.
    fn try_execute(&self, cx: &mut Context, keys: MoveKeys, reply: &mut Reply) -> Result<bool> {
        let Some((source_entry, _)) = keys.peek_sets(cx)? else { return Ok(false) };
        let source = SortedSetRef::from_entry(source_entry);
        let candidate_ranks = self.score_range.map_or(0..source.len(), |range| range.resolve_ranks(source));
        let ranks = self.order.select_ranks(candidate_ranks, 0, self.max_count);
        if ranks.is_empty() {
            return Ok(false);
        }
        cx.inline_limit().check_write(source_entry.estimate_work(ranks.len() * MOVE_WORK))?;
        let mut members = ElementBuffer::with_capacity(ranks.len());
        source.iter_range(ranks.clone(), self.order).for_each(|(member, score)| members.push(member, score));
        let event = if self.score_range.is_some() { create_zset_event("zrem") } else { get_pop_event(self.order) };
        remove_ranks(cx.lookup_write(keys.source), event, |_| ranks)?;
        keys.complete_move(cx, members.iter(), reply).map(|()| true)
    }
}

/// Parses `[COUNT count]`, which starts at `index` and must end the command.
fn parse_trailing_count(args: &Args, index: usize) -> Result<Option<usize>> {
    match args.len() - index {
        0 => Ok(None),
        2 if args.is_keyword(index, "COUNT") => parse_pop_count(args, index + 1).map(Some),
        _ => Err(Error::SYNTAX),
    }
}

fn execute_zmove(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let range_move = if !args.is_keyword(3, "BYSCORE") {
        let order = parse_end(args, 3, END_KEYWORDS)?;
        RangeMove { score_range: None, order, max_count: parse_trailing_count(args, 4)?.unwrap_or(1) }
    } else if args.len() < 6 {
        return Err(Error::wrong_arity("zmove"));
    } else {
        let order = SortOrder::Ascending;
        let score_range = Some(RangeSpec::parse(args, 4, RangeType::Score, order)?);
        RangeMove { score_range, order, max_count: parse_trailing_count(args, 6)?.unwrap_or(usize::MAX) }
    };
    if !range_move.try_execute(cx, MoveKeys::from_args(args), reply)? {
        reply.write_null_array();
    }
    Ok(())
}

fn execute_bzmove(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    const TIMEOUT_INDEX: usize = 4;
    let (order, deadline) = (parse_end(args, 3, END_KEYWORDS)?, cx.parse_timeout_seconds(&args[TIMEOUT_INDEX])?);
    let (max_count, keys) = (parse_trailing_count(args, TIMEOUT_INDEX + 1)?.unwrap_or(1), MoveKeys::from_args(args));
    if (RangeMove { score_range: None, order, max_count }).try_execute(cx, keys, reply)? {
        cx.propagate_as(|command| {
            command.arg("ZMOVE").args(args.iter_from(1).take(TIMEOUT_INDEX - 1)).args(args.iter_from(TIMEOUT_INDEX + 1))
        });
    } else if keys.are_equal() || cx.block_on_keys([keys.source], ValueType::SortedSet, deadline).is_none() {
        reply.write_null_array();
    }
    Ok(())
}

/// The arguments of ZMOVEMEMBER after its keys.
struct MemberMove {
    member_indexes: Range<usize>,
    /// `Some(true)` for XX and `Some(false)` for NX.
    must_be_in_destination: Option<bool>,
}

impl MemberMove {
    fn parse(args: &Args) -> Result<Self> {
        let (mut has_nx, mut has_xx, mut member_indexes, mut index) = (false, false, None, 3);
        while index < args.len() {
            if member_indexes.is_none() && args.is_keyword(index, "MEMBERS") && index + 1 < args.len() {
                let member_count =
                    args.parse_count(index + 1, 1, Error::new("ERR Number of members must be a positive integer"))?;
                index += 2;
                if member_count > args.len() - index {
                    return Err(Error::new("ERR The `num-members` parameter must match the number of arguments"));
                }
                member_indexes = Some(index..index + member_count);
                index += member_count;
                continue;
            } else if !has_nx && args.is_keyword(index, "NX") {
                has_nx = true;
            } else if !has_xx && args.is_keyword(index, "XX") {
                has_xx = true;
            } else {
                return Err(Error::SYNTAX);
            }
            index += 1;
        }
        if has_nx && has_xx {
            return Err(NX_AND_XX_ERROR);
        }
        let member_indexes = member_indexes.expect("the arity requires more arguments than NX and XX");
        Ok(Self { member_indexes, must_be_in_destination: (has_nx || has_xx).then_some(has_xx) })
    }
}

fn execute_zmovemember(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (MemberMove { member_indexes, must_be_in_destination }, keys) =
        (MemberMove::parse(args)?, MoveKeys::from_args(args));
    let mut members = Vec::new();
    if let Some((_, destination)) = keys.peek_sets(cx)? {
        let meets_condition =
            |&member: &Key| must_be_in_destination.is_none_or(|it| it == destination.get_score(member).is_some());
        let candidates = Vec::from_iter(args.get_keys(member_indexes).filter(meets_condition));
        let mut writer = cx.lookup_write(keys.source);
        let source = writer.get_mut(ValueType::SortedSet)?.expect("peek_sets found the source");
        members.extend(candidates.into_iter().filter_map(|it| Some((it.bytes, sorted_set::take_member(source, it)?))));
        if !members.is_empty() {
            writer.signal_modified(create_zset_event("zrem"));
        }
    }
    if members.is_empty() {
        reply.write_null_array();
        return Ok(());
    }
    keys.complete_move(cx, members.iter().copied(), reply)
}
