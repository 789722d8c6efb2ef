//! Blocking and non-blocking list pop commands.

use super::{END_KEYWORDS, get_pop_event};
use crate::commands::multi_pop::MultiPopArgs;
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::list::{ListEnd, ListLimits, ListMut, ListRef};
use crate::store::{Key, Millis, ValueType};

const POP_KEY_FLAGS: &str = "RW access delete";

pub const COMMANDS: &[Command] = &[
    Command::new("lpop", -2, |cx, args, reply| execute_pop_generic(cx, args, reply, ListEnd::Front))
        .flags("write fast")
        .acl("list")
        .keys(&[KeySpec::at_index(1, POP_KEY_FLAGS)])
        .doc("key [count]", "Removes and returns elements from the front of a list."),
    Command::new("rpop", -2, |cx, args, reply| execute_pop_generic(cx, args, reply, ListEnd::Back))
        .flags("write fast")
        .acl("list")
        .keys(&[KeySpec::at_index(1, POP_KEY_FLAGS)])
        .doc("key [count]", "Removes and returns elements from the back of a list."),
    Command::new("blpop", -3, |cx, args, reply| execute_blocking_pop(cx, args, reply, ListEnd::Front))
        .flags("write blocking")
        .acl("list")
        .keys(&[KeySpec::range(1, -2, 1, POP_KEY_FLAGS)])
        .doc(
            "key [key ...] timeout",
            "Pops the front element of the first non-empty list, blocking while all are empty.",
        ),
    Command::new("brpop", -3, |cx, args, reply| execute_blocking_pop(cx, args, reply, ListEnd::Back))
        .flags("write blocking")
        .acl("list")
        .keys(&[KeySpec::range(1, -2, 1, POP_KEY_FLAGS)])
        .doc(
            "key [key ...] timeout",
            "Pops the back element of the first non-empty list, blocking while all are empty.",
        ),
    Command::new("lmpop", -4, execute_lmpop)
        .flags("write")
        .acl("list")
        .keys(&[KeySpec::key_num(1, POP_KEY_FLAGS)])
        .doc("numkeys key [key ...] <LEFT | RIGHT> [COUNT count]", "Pops elements from the first non-empty list."),
    Command::new("blmpop", -5, execute_blmpop)
        .flags("write blocking")
        .acl("list")
        .keys(&[KeySpec::key_num(2, POP_KEY_FLAGS)])
        .doc(
            "timeout numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
            "Pops elements from the first non-empty list, blocking while all are empty.",
        ),
];

/// Pops one element, or an array of up to `count` elements, into `reply`. Returns the number popped, or `None` if `key`
/// does not exist.
#[inline]
fn pop_into_reply(
    cx: &mut Context,
    key: Key,
    end: ListEnd,
    count: Option<usize>,
    reply: &mut Reply,
) -> Result<Option<usize>> {
    let (limits, inline_limit) = (ListLimits::from_config(cx.config()), cx.inline_limit());
    let mut key = cx.lookup_write(key);
    let Some(entry) = key.get_mut(ValueType::List)? else { return Ok(None) };
    let count = match count.map(|count| count.min(ListRef::from_entry(entry).len())) {
        None => 1,
        Some(count) => {
            inline_limit.check_write(entry.estimate_work(count))?;
            reply.write_array_len(count);
            count
        }
    };
    if count > 0 {
        ListMut::from_entry(entry, limits).pop(end, count, |element| {
            reply.write_bulk(element);
            reply.flush_full_chunk();
        });
        key.signal_modified(get_pop_event(end));
    }
    Ok(Some(count))
}

#[inline]
fn execute_pop_generic(cx: &mut Context, args: &Args, reply: &mut Reply, end: ListEnd) -> Result {
    let count = match args.len() {
        2 => None,
        3 => Some(args.parse_count(2, 0, Error::NOT_POSITIVE)?),
        _ => return Err(Error::wrong_arity(get_pop_event(end).name)),
    };
    if pop_into_reply(cx, args.get_key(1), end, count, reply)?.is_none() {
        if count.is_some() { reply.write_null_array() } else { reply.write_null() }
    }
    Ok(())
}

/// Pops from the first of `keys` that exists, and replies with the key and the popped elements. Returns false if none
/// exists.
fn pop_first_nonempty<'k>(
    cx: &mut Context,
    keys: impl Iterator<Item = Key<'k>>,
    end: ListEnd,
    count: Option<usize>,
    reply: &mut Reply,
) -> Result<bool> {
    let reply_start = reply.position();
    for key in keys {
        reply.write_array_len(2);
        reply.write_bulk(key);
        if let Some(popped_count) = pop_into_reply(cx, key, end, count, reply)? {
            let count = count.and(Some(popped_count));
            cx.propagate_as(|writer| {
                writer.arg(if end == ListEnd::Front { "LPOP" } else { "RPOP" }).arg(key).args(count)
            });
            return Ok(true);
        }
        reply.truncate(reply_start);
    }
    Ok(false)
}

fn pop_or_block<'k>(
    cx: &mut Context,
    keys: impl Iterator<Item = Key<'k>> + Clone,
    end: ListEnd,
    count: Option<usize>,
    deadline: Option<Millis>,
    reply: &mut Reply,
) -> Result {
    if !pop_first_nonempty(cx, keys.clone(), end, count, reply)?
        && cx.block_on_keys(keys, ValueType::List, deadline).is_none()
    {
        reply.write_null_array();
    }
    Ok(())
}

fn execute_blocking_pop(cx: &mut Context, args: &Args, reply: &mut Reply, end: ListEnd) -> Result {
    let timeout_index = args.len() - 1;
    let deadline = cx.parse_timeout_seconds(&args[timeout_index])?;
    pop_or_block(cx, args.get_keys(1..timeout_index), end, None, deadline, reply)
}

fn execute_lmpop(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let MultiPopArgs { key_range: keys, end, count } = MultiPopArgs::parse(args, 1, END_KEYWORDS)?;
    if !pop_first_nonempty(cx, args.get_keys(keys), end, Some(count), reply)? {
        reply.write_null_array();
    }
    Ok(())
}

fn execute_blmpop(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let MultiPopArgs { key_range: keys, end, count } = MultiPopArgs::parse(args, 2, END_KEYWORDS)?;
    let deadline = cx.parse_timeout_seconds(&args[1])?;
    pop_or_block(cx, args.get_keys(keys), end, Some(count), deadline, reply)
}
