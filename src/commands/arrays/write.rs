//! ARSET, ARMSET, ARDEL and ARDELRANGE.

use super::arguments::{check_indexes, get_element, parse_index, parse_range};
use super::{UPDATE_KEY_SPECS, get_or_create_entry};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::array::{ArrayLimits, ArrayMut, ArrayRef, DetachedBlocks, DirectedRange, MAX_INDEX};

const DELETE_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW delete")];

pub const COMMANDS: &[Command] = &[
    Command::new("arset", -4, execute_arset)
        .flags("write denyoom fast")
        .acl("array")
        .keys(UPDATE_KEY_SPECS)
        .indexes(2, 0)
        .doc("key index value [value ...]", "Stores values from an index on, and counts the indexes that were empty."),
    Command::new("armset", -4, execute_armset)
        .flags("write denyoom fast")
        .acl("array")
        .keys(UPDATE_KEY_SPECS)
        .indexes(2, 2)
        .doc("key index value [index value ...]", "Stores each value at its index, and counts those that were empty."),
    Command::new("ardel", -3, execute_ardel)
        .flags("write fast")
        .acl("array")
        .keys(DELETE_KEY_SPECS)
        .indexes(2, 1)
        .doc("key index [index ...]", "Empties indexes of an array, without moving other elements."),
    Command::new("ardelrange", -4, execute_ardelrange)
        .flags("write")
        .acl("array")
        .keys(DELETE_KEY_SPECS)
        .doc("key start end [start end ...]", "Empties ranges of an array, without moving other elements."),
];

/// Stores the arguments from `first_arg_index` on at consecutive indexes. Returns the number that were empty.
#[inline]
pub fn set_consecutive_elements(array: &mut ArrayMut, first_index: u64, args: &Args, first_arg_index: usize) -> usize {
    let set_element =
        |arg_index| array.set(first_index + (arg_index - first_arg_index) as u64, get_element(args, arg_index));
    (first_arg_index..args.len()).map(set_element).map(usize::from).sum()
}

/// Returns the last of `count` consecutive indexes, unless it is out of range.
#[inline]
pub fn get_last_index(first_index: u64, count: usize) -> Option<u64> {
    first_index.checked_add(count as u64 - 1).filter(|&index| index <= MAX_INDEX)
}

fn execute_arset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (first_index, limits) = (parse_index(&args[2])?, ArrayLimits::from_config(cx.config()));
    get_last_index(first_index, args.len() - 3).ok_or(Error::new("ERR array index overflow"))?;
    let mut key = cx.lookup_write(args.get_key(1));
    let mut array = ArrayMut::from_entry(get_or_create_entry(&mut key, args)?, limits);
    reply.write_count(set_consecutive_elements(&mut array, first_index, args, 3));
    key.signal_modified(ValueType::Array.create_event("arset"));
    Ok(())
}

fn execute_armset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if !args.len().is_multiple_of(2) {
        return Err(Error::wrong_arity("armset"));
    }
    check_indexes(args, 2, 2)?;
    let limits = ArrayLimits::from_config(cx.config());
    let mut key = cx.lookup_write(args.get_key(1));
    let mut array = ArrayMut::from_entry(get_or_create_entry(&mut key, args)?, limits);
    let mut added_count = 0;
    for arg_index in (2..args.len()).step_by(2) {
        added_count += usize::from(array.set(parse_index(&args[arg_index])?, get_element(args, arg_index + 1)));
    }
    reply.write_count(added_count);
    key.signal_modified(ValueType::Array.create_event("armset"));
    Ok(())
}

fn execute_ardel(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    check_indexes(args, 2, 1)?;
    let ranges = args.iter_from(2).flat_map(parse_index).map(|index| DirectedRange::new(index, index));
    remove_ranges(cx, args, reply, "ardel", ranges, |_| 0)
}

fn execute_ardelrange(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if !args.len().is_multiple_of(2) {
        return Err(Error::wrong_arity("ardelrange"));
    }
    check_indexes(args, 2, 1)?;
    let ranges = (2..args.len()).step_by(2).flat_map(|arg_index| parse_range(args, arg_index));
    // Detaching a block takes about one unit of work.
    let estimate_work = |array: ArrayRef| ranges.clone().map(|range| array.estimate_block_count(range) - 1).sum();
    remove_ranges(cx, args, reply, "ardelrange", ranges.clone(), estimate_work)
}

#[inline]
fn remove_ranges(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    event_name: &'static str,
    ranges: impl Iterator<Item = DirectedRange>,
    estimate_work: impl FnOnce(ArrayRef) -> usize,
) -> Result {
    let (limits, inline_limit) = (ArrayLimits::from_config(cx.config()), cx.inline_limit());
    let mut key = cx.lookup_write(args.get_key(1));
    let (mut removed_count, mut detached_blocks) = (0, DetachedBlocks::default());
    if let Some(entry) = key.get_mut(ValueType::Array)? {
        inline_limit.check_write(estimate_work(ArrayRef::from_entry(entry)))?;
        let mut array = ArrayMut::from_entry(entry, limits);
        removed_count = ranges.map(|range| array.remove_range(range, &mut detached_blocks)).sum();
    }
    if removed_count > 0 {
        key.free_detached_part(detached_blocks.count_blocks(), detached_blocks);
        key.signal_modified(ValueType::Array.create_event(event_name));
    }
    reply.write_count(removed_count);
    Ok(())
}
