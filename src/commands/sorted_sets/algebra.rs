//! Argument parsing and replies for sorted set union, intersection and difference.

use super::{ReplyLayout, create_zset_event, store_result};
use crate::commands::keys::propagate_key_value;
use crate::engine::{Args, Command, Context, Error, Handler, KeySpec, Result};
use crate::protocol::Reply;
use crate::protocol::number::parse_f64;
use crate::store::set::algebra::SetOperation;
use crate::store::sorted_set::SortedSetLimits;
use crate::store::sorted_set::algebra::{Aggregate, SortedSetCombination, WeightedInput};
use crate::store::{Keyspace, NEVER};

pub const COMMANDS: &[Command] = &[
    define_read_command("zunion", |cx, args, reply| execute_set_operation(cx, args, SetOperation::Union, reply)).doc(
        "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE SUM | MIN | MAX | COUNT] [WITHSCORES]",
        "Returns the members that are in any of the sorted sets.",
    ),
    define_read_command("zinter", |cx, args, reply| execute_set_operation(cx, args, SetOperation::Intersection, reply))
        .doc(
            "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE SUM | MIN | MAX | COUNT] [WITHSCORES]",
            "Returns the members that are in all of the sorted sets.",
        ),
    define_read_command("zdiff", |cx, args, reply| execute_set_operation(cx, args, SetOperation::Difference, reply))
        .doc("numkeys key [key ...] [WITHSCORES]", "Returns the members found only in the first sorted set."),
    define_read_command("zintercard", execute_zintercard)
        .doc("numkeys key [key ...] [LIMIT limit]", "Counts the members that are in all of the sorted sets."),
    define_store_command("zunionstore", |cx, args, reply| {
        execute_set_operation_store(cx, args, SetOperation::Union, "zunionstore", reply)
    })
    .doc(
        "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE SUM | MIN | MAX | COUNT]",
        "Stores the members that are in any of the sorted sets.",
    ),
    define_store_command("zinterstore", |cx, args, reply| {
        execute_set_operation_store(cx, args, SetOperation::Intersection, "zinterstore", reply)
    })
    .doc(
        "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE SUM | MIN | MAX | COUNT]",
        "Stores the members that are in all of the sorted sets.",
    ),
    define_store_command("zdiffstore", |cx, args, reply| {
        execute_set_operation_store(cx, args, SetOperation::Difference, "zdiffstore", reply)
    })
    .doc("destination numkeys key [key ...]", "Stores the members found only in the first sorted set."),
];

const fn define_read_command(command_name: &'static str, handler: Handler) -> Command {
    const KEY_SPECS: &[KeySpec] = &[KeySpec::key_num(1, "RO access")];
    Command::new(command_name, -3, handler).flags("readonly").acl("sortedset").keys(KEY_SPECS)
}

const fn define_store_command(command_name: &'static str, handler: Handler) -> Command {
    const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "OW update"), KeySpec::key_num(2, "RO access")];
    Command::new(command_name, -4, handler).flags("write denyoom").acl("sortedset").keys(KEY_SPECS)
}

const AGGREGATE_KEYWORDS: [(&str, Aggregate); 4] =
    [("sum", Aggregate::Sum), ("min", Aggregate::Min), ("max", Aggregate::Max), ("count", Aggregate::Count)];

/// Parses `numkeys` at `numkeys_index` and looks up the keys. Returns their values and the index of the first option.
fn read_inputs<'a>(cx: &'a mut Context, args: &Args, numkeys_index: usize) -> Result<(Vec<WeightedInput<'a>>, usize)> {
    let key_count = args.parse_integer(numkeys_index)?;
    if key_count < 1 {
        let command_name = String::from_utf8_lossy(&args[0]).to_lowercase();
        return Err(format!("ERR at least 1 input key is needed for '{command_name}' command").into());
    }
    let first_option_index = (numkeys_index + 1).saturating_add(key_count as usize);
    if first_option_index > args.len() {
        return Err(Error::SYNTAX);
    }
    let (keys, db) = (args.get_keys(numkeys_index + 1..first_option_index), cx.db);
    for key in keys.clone() {
        let entry = cx.engine.keyspace.lookup_read(db, key);
        WeightedInput::from_entry(entry)?;
        if entry.is_some_and(|entry| entry.min_member_expires_at() != NEVER) {
            return Err(Error::new("ERR operation not supported on a set with member expirations"));
        }
    }
    let keyspace: &Keyspace = &cx.engine.keyspace;
    let inputs = keys.map(|key| Ok(WeightedInput::from_entry(keyspace.peek_entry(db, key))?)).collect::<Result<_>>()?;
    Ok((inputs, first_option_index))
}

/// Parses the arguments from `numkeys` onward. Returns the operation with its inputs, and whether WITHSCORES was given.
fn parse_combination<'a>(
    cx: &'a mut Context,
    args: &Args,
    operation: SetOperation,
    has_destination: bool,
) -> Result<(SortedSetCombination<'a>, bool)> {
    let (mut inputs, mut index) = read_inputs(cx, args, 1 + usize::from(has_destination))?;
    let (mut aggregate, mut with_scores) = (Aggregate::Sum, false);
    let combines_scores = operation != SetOperation::Difference;
    while index < args.len() {
        if combines_scores && args.is_keyword(index, "weights") && index + inputs.len() < args.len() {
            for input in &mut inputs {
                index += 1;
                input.weight = parse_f64(&args[index]).ok_or(Error::new("ERR weight value is not a float"))?;
            }
        } else if combines_scores && args.is_keyword(index, "aggregate") {
            index += 1;
            (_, aggregate) = AGGREGATE_KEYWORDS
                .into_iter()
                .find(|(keyword, _)| args.is_keyword(index, keyword))
                .ok_or(Error::SYNTAX)?;
        } else if !has_destination && args.is_keyword(index, "withscores") {
            with_scores = true;
        } else {
            return Err(Error::SYNTAX);
        }
        index += 1;
    }
    Ok((SortedSetCombination::new(operation, aggregate, inputs), with_scores))
}

fn execute_set_operation(cx: &mut Context, args: &Args, operation: SetOperation, reply: &mut Reply) -> Result {
    let (inline_limit, (combination, with_scores)) =
        (cx.inline_limit(), parse_combination(cx, args, operation, false)?);
    inline_limit.check_read(combination.estimate_read_work())?;
    let members = combination.sort_members(&|| reply.is_cancelled());
    ReplyLayout::select_for_protocol(with_scores, reply).write_members(members.iter(), reply);
    Ok(())
}

fn execute_set_operation_store(
    cx: &mut Context,
    args: &Args,
    operation: SetOperation,
    event_name: &'static str,
    reply: &mut Reply,
) -> Result {
    let limits = SortedSetLimits::from_config(cx.config());
    let (inline_limit, (combination, _)) = (cx.inline_limit(), parse_combination(cx, args, operation, true)?);
    inline_limit.check_write(combination.estimate_store_work(limits))?;
    let result = combination.build_entry(&args[1], limits);
    store_result(cx, args.get_key(1), result, create_zset_event(event_name), reply);
    if (4..args.len()).any(|index| args.is_keyword(index, "count") && args.is_keyword(index - 1, "aggregate")) {
        propagate_key_value(cx, args.get_key(1));
    }
    Ok(())
}

fn execute_zintercard(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (inline_limit, (inputs, first_option_index)) = (cx.inline_limit(), read_inputs(cx, args, 1)?);
    let mut limit = 0;
    for index in (first_option_index..args.len()).step_by(2) {
        if !args.is_keyword(index, "limit") {
            return Err(Error::SYNTAX);
        }
        limit = args.parse_count(index + 1, 0, Error::new("ERR LIMIT can't be negative"))?;
    }
    let max_count = if limit == 0 { usize::MAX } else { limit };
    let combination = SortedSetCombination::new(SetOperation::Intersection, Aggregate::Sum, inputs);
    let check_work = |work| if reply.is_cancelled() { Err(Error::CANCELLED) } else { inline_limit.check_read(work) };
    reply.write_count(combination.count_intersection(max_count, check_work)?);
    Ok(())
}
