//! Set intersection, union and difference.

use std::ops::Range;

use super::{create_set_event, expire_all_members};
use crate::commands::fields::open_for_write;
use crate::engine::{Args, Command, Context, Error, Handler, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::set::algebra::SetCombination;
use crate::store::set::algebra::SetOperation::{self, *};
use crate::store::set::{SetLimits, SetRef, SetType};
use crate::store::{Entry, ExpiryMode, Millis, ValueType};

pub const COMMANDS: &[Command] = &[
    define_read_command(
        "sinter",
        |cx, args, reply| execute_set_operation(cx, args, reply, Intersection),
        "Returns the members common to all given sets.",
    ),
    define_read_command(
        "sunion",
        |cx, args, reply| execute_set_operation(cx, args, reply, Union),
        "Returns the members in any of the given sets.",
    ),
    define_read_command(
        "sdiff",
        |cx, args, reply| execute_set_operation(cx, args, reply, Difference),
        "Returns the members found only in the first set.",
    ),
    define_store_command(
        "sinterstore",
        |cx, args, reply| execute_set_operation_store(cx, args, reply, Intersection, "sinterstore"),
        "Stores the members common to all given sets.",
    ),
    define_store_command(
        "sunionstore",
        |cx, args, reply| execute_set_operation_store(cx, args, reply, Union, "sunionstore"),
        "Stores the members in any of the given sets.",
    ),
    define_store_command(
        "sdiffstore",
        |cx, args, reply| execute_set_operation_store(cx, args, reply, Difference, "sdiffstore"),
        "Stores the members found only in the first set.",
    ),
    define_count_command("sintercard", |cx, args, reply| execute_count(cx, args, reply, Intersection))
        .doc("numkeys key [key ...] [LIMIT limit]", "Counts the members common to all given sets."),
    define_count_command("sunioncard", |cx, args, reply| execute_count(cx, args, reply, Union)).doc(
        "numkeys key [key ...] [APPROX] [LIMIT limit]",
        "Counts or estimates the members in any of the given sets.",
    ),
    define_count_command("sdiffcard", |cx, args, reply| execute_count(cx, args, reply, Difference))
        .doc("numkeys key [key ...] [LIMIT limit]", "Counts the members found only in the first set."),
];

const fn define_count_command(name: &'static str, handler: Handler) -> Command {
    const KEY_SPECS: &[KeySpec] = &[KeySpec::key_num(1, "RO access")];
    Command::new(name, -3, handler).flags("readonly").acl("set").keys(KEY_SPECS)
}

const fn define_read_command(name: &'static str, handler: Handler, summary: &'static str) -> Command {
    const KEY_SPECS: &[KeySpec] = &[KeySpec::range(1, -1, 1, "RO access")];
    Command::new(name, -2, handler)
        .flags("readonly")
        .acl("set")
        .keys(KEY_SPECS)
        .tips("nondeterministic_output_order")
        .doc("key [key ...]", summary)
}

const fn define_store_command(name: &'static str, handler: Handler, summary: &'static str) -> Command {
    const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "OW update"), KeySpec::range(2, -1, 1, "RO access")];
    Command::new(name, -3, handler)
        .flags("write denyoom")
        .acl("set")
        .keys(KEY_SPECS)
        .doc("destination key [key ...]", summary)
}

/// Looks up the sets in the argument range `key_range`. A missing key is treated as an empty set.
fn read_combination<'a>(
    cx: &'a mut Context,
    args: &Args,
    key_range: Range<usize>,
    operation: SetOperation,
) -> Result<SetCombination<'a>> {
    let expiry_cutoff = cx.engine.keyspace.get_expiry_cutoff();
    Ok(combine_entries(cx.lookup_read_all(args.get_keys(key_range), ValueType::Set)?, expiry_cutoff, operation))
}

fn combine_entries<'a>(
    entries: impl IntoIterator<Item = Option<&'a Entry>>,
    expiry_cutoff: Millis,
    operation: SetOperation,
) -> SetCombination<'a> {
    let sets =
        entries.into_iter().map(|entry| entry.map(|entry| SetRef::new(entry, expiry_cutoff)).unwrap_or_default());
    SetCombination::new(operation, sets.collect())
}

fn execute_set_operation(cx: &mut Context, args: &Args, reply: &mut Reply, operation: SetOperation) -> Result {
    let (inline_limit, combination) = (cx.inline_limit(), read_combination(cx, args, 1..args.len(), operation)?);
    inline_limit.check_read(combination.estimate_read_work())?;
    if reply.is_streamed() {
        let selection = combination.select_candidates(|| reply.is_cancelled());
        let (count, members) = combination.iter_members(&selection);
        reply.write_set_len(count);
        reply.write_elements(members, Reply::write_bulk);
        return Ok(());
    }
    let (header, mut count) = (reply.defer_header(), 0);
    combination.for_each_member(|member| {
        reply.write_bulk(member);
        count += 1;
    });
    reply.write_deferred_header(header, |reply| reply.write_set_len(count));
    Ok(())
}

fn execute_set_operation_store(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    operation: SetOperation,
    event_name: &'static str,
) -> Result {
    let (limits, inline_limit) = (SetLimits::from_config(cx.config()), cx.inline_limit());
    let may_delete_members = cx.engine.keyspace.expiry_mode == ExpiryMode::Remove;
    let mut combination = read_combination(cx, args, 2..args.len(), operation)?;
    if may_delete_members && combination.may_have_expired_members() {
        let keys = args.get_keys(2..args.len());
        keys.clone().try_for_each(|key| expire_all_members(&mut open_for_write::<SetType>(cx, key)?, inline_limit))?;
        combination = combine_entries(keys.map(|key| cx.engine.keyspace.peek_entry(cx.db, key)), cx.now(), operation);
    }
    inline_limit.check_write(combination.estimate_store_work(limits))?;
    let result = combination.build_entry(&args[1], limits);
    reply.write_count(SetRef::from_entry(&result).len());
    cx.lookup_write(args.get_key(1)).store_result(result, create_set_event(event_name));
    Ok(())
}

fn execute_count(cx: &mut Context, args: &Args, reply: &mut Reply, operation: SetOperation) -> Result {
    let key_count = args.parse_count(1, 1, Error::new("ERR numkeys should be greater than 0"))?;
    if key_count > args.len() - 2 {
        return Err(Error::new("ERR Number of keys can't be greater than number of args"));
    }
    let (key_range, mut limit, mut is_approximate) = (2..2 + key_count, 0, false);
    let mut option_indexes = key_range.end..args.len();
    while let Some(index) = option_indexes.next() {
        if args.is_keyword(index, "limit") {
            let limit_index = option_indexes.next().ok_or(Error::SYNTAX)?;
            limit = args.parse_count(limit_index, 0, Error::new("ERR LIMIT can't be negative"))?;
        } else if operation == Union && args.is_keyword(index, "approx") {
            is_approximate = true;
        } else {
            return Err(Error::SYNTAX);
        }
    }
    let max_count = if limit == 0 { usize::MAX } else { limit };
    let (inline_limit, combination) = (cx.inline_limit(), read_combination(cx, args, key_range, operation)?);
    let check_work = |work| if reply.is_cancelled() { Err(Error::CANCELLED) } else { inline_limit.check_read(work) };
    reply.write_count(match is_approximate {
        true => combination.estimate_union_size(max_count, check_work)?,
        false => combination.count_members(max_count, check_work)?,
    });
    Ok(())
}
