//! Blocking and non-blocking commands that pop the lowest- or highest-scored members of a sorted set.

use std::ops::Range;

use super::{END_KEYWORDS, ReplyLayout, get_pop_event, remove_ranks};
use crate::commands::multi_pop::MultiPopArgs;
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::sorted_set::SortOrder::{self, Ascending, Descending};
use crate::store::sorted_set::SortedSetRef;
use crate::store::{Key, Millis, ValueType};

const POP_KEY_FLAGS: &str = "RW access delete";

pub const COMMANDS: &[Command] = &[
    Command::new("zpopmin", -2, |cx, args, reply| execute_zpop_generic(cx, args, Ascending, reply))
        .flags("write fast")
        .acl("sortedset")
        .keys(&[KeySpec::at_index(1, POP_KEY_FLAGS)])
        .doc("key [count]", "Removes and returns the members with the lowest scores."),
    Command::new("zpopmax", -2, |cx, args, reply| execute_zpop_generic(cx, args, Descending, reply))
        .flags("write fast")
        .acl("sortedset")
        .keys(&[KeySpec::at_index(1, POP_KEY_FLAGS)])
        .doc("key [count]", "Removes and returns the members with the highest scores."),
    Command::new("bzpopmin", -3, |cx, args, reply| execute_blocking_zpop(cx, args, Ascending, reply))
        .flags("write blocking fast")
        .acl("sortedset")
        .keys(&[KeySpec::range(1, -2, 1, POP_KEY_FLAGS)])
        .doc(
            "key [key ...] timeout",
            "Pops the lowest member of the first non-empty sorted set, blocking while all are empty.",
        ),
    Command::new("bzpopmax", -3, |cx, args, reply| execute_blocking_zpop(cx, args, Descending, reply))
        .flags("write blocking fast")
        .acl("sortedset")
        .keys(&[KeySpec::range(1, -2, 1, POP_KEY_FLAGS)])
        .doc(
            "key [key ...] timeout",
            "Pops the highest member of the first non-empty sorted set, blocking while all are empty.",
        ),
    Command::new("zmpop", -4, execute_zmpop)
        .flags("write")
        .acl("sortedset")
        .keys(&[KeySpec::key_num(1, POP_KEY_FLAGS)])
        .doc(
            "numkeys key [key ...] MIN | MAX [COUNT count]",
            "Pops the lowest or highest members of the first non-empty sorted set.",
        ),
    Command::new("bzmpop", -5, execute_bzmpop)
        .flags("write blocking")
        .acl("sortedset")
        .keys(&[KeySpec::key_num(2, POP_KEY_FLAGS)])
        .doc(
            "timeout numkeys key [key ...] MIN | MAX [COUNT count]",
            "Pops the lowest or highest members of the first non-empty sorted set, blocking while all are empty.",
        ),
];

/// Removes up to `count` members from one end, after passing their ranks to `write_reply`. Returns true if `key`
/// existed.
///
/// Every pop is propagated as ZPOPMIN or ZPOPMAX, which name only the modified key and never block.
#[inline]
fn pop_members(
    cx: &mut Context,
    key: Key,
    order: SortOrder,
    count: Option<usize>,
    write_reply: impl FnOnce(SortedSetRef, Range<usize>),
) -> Result<bool> {
    let command_name = if order == Ascending { "ZPOPMIN" } else { "ZPOPMAX" };
    let (limit, writer) = (cx.inline_limit(), cx.lookup_write(key));
    if let Some(count) = count
        && let Some(entry) = writer.get(ValueType::SortedSet)?
    {
        limit.check_write(entry.estimate_work(count.min(SortedSetRef::from_entry(entry).len())))?;
    }
    let removed_count = remove_ranks(writer, get_pop_event(order), |set| {
        let ranks = order.select_ranks(0..set.len(), 0, count.unwrap_or(1));
        write_reply(set, ranks.clone());
        ranks
    })?;
    if let Some(removed_count @ 1..) = removed_count {
        cx.propagate_as(|writer| writer.arg(command_name).arg(key).args(count.map(|_| removed_count)));
    }
    Ok(removed_count.is_some())
}

fn execute_zpop_generic(cx: &mut Context, args: &Args, order: SortOrder, reply: &mut Reply) -> Result {
    let (count, layout) = match args.len() {
        2 => (None, ReplyLayout::Flat),
        3 => (Some(args.parse_count(2, 0, Error::NOT_POSITIVE)?), ReplyLayout::select_for_protocol(true, reply)),
        _ => return Err(Error::SYNTAX),
    };
    if !pop_members(cx, args.get_key(1), order, count, |set, ranks| {
        layout.write_members(set.iter_range(ranks, order), reply)
    })? {
        reply.write_array_len(0);
    }
    Ok(())
}

fn execute_blocking_zpop(cx: &mut Context, args: &Args, order: SortOrder, reply: &mut Reply) -> Result {
    let (key_range, deadline) = (1..args.len() - 1, cx.parse_timeout_seconds(&args[args.len() - 1])?);
    for key in args.get_keys(key_range.clone()) {
        let write_reply = |set: SortedSetRef, ranks| {
            let (member, score) = set.iter_range(ranks, order).next().expect("a stored sorted set is never empty");
            reply.write_array_len(3);
            reply.write_bulk(key);
            reply.write_bulk(member);
            reply.write_double(score);
        };
        if pop_members(cx, key, order, None, write_reply)? {
            return Ok(());
        }
    }
    block_on_keys(cx, args, key_range, deadline, reply);
    Ok(())
}

fn execute_zmpop(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if !pop_first_nonempty(cx, args, &MultiPopArgs::parse(args, 1, END_KEYWORDS)?, reply)? {
        reply.write_null_array();
    }
    Ok(())
}

fn execute_bzmpop(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (pop_args, deadline) = (MultiPopArgs::parse(args, 2, END_KEYWORDS)?, cx.parse_timeout_seconds(&args[1])?);
    if !pop_first_nonempty(cx, args, &pop_args, reply)? {
        block_on_keys(cx, args, pop_args.key_range, deadline, reply);
    }
    Ok(())
}

/// Pops from the first key that exists and writes the reply. Returns false if none exists.
fn pop_first_nonempty(
    cx: &mut Context,
    args: &Args,
    pop_args: &MultiPopArgs<SortOrder>,
    reply: &mut Reply,
) -> Result<bool> {
    for key in args.get_keys(pop_args.key_range.clone()) {
        let write_reply = |set: SortedSetRef, ranks| {
            reply.write_array_len(2);
            reply.write_bulk(key);
            ReplyLayout::Pairs.write_members(set.iter_range(ranks, pop_args.end), reply);
        };
        if pop_members(cx, key, pop_args.end, Some(pop_args.count), write_reply)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn block_on_keys(cx: &mut Context, args: &Args, key_range: Range<usize>, deadline: Option<Millis>, reply: &mut Reply) {
    if cx.block_on_keys(args.get_keys(key_range), ValueType::SortedSet, deadline).is_none() {
        reply.write_null_array();
    }
}
