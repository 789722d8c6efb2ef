//! The commands that use an array's insert index: appending, and ring buffers.
//!
//! An array does not store the size of its ring. The ring is the indexes below the array's length.

use std::sync::Arc;

use super::arguments::{INVALID_INDEX_ERROR, get_element};
use super::read::{MAX_PADDED_REPLY_LEN, estimate_padded_work, write_padded_range};
use super::write::{get_last_index, set_consecutive_elements};
use super::{READ_KEY_SPECS, UPDATE_KEY_SPECS, get_or_create_entry, lookup_array, write_index};
use crate::engine::{Args, Command, Context, Error, Result};
use crate::protocol::Reply;
use crate::protocol::number::{parse_i64, parse_lenient_u64};
use crate::store::array::{ArrayLimits, ArrayMut, ArrayRef, DirectedRange, MAX_INDEX};
use crate::store::{Entry, Object, ValueType};

/// The work of moving an element to a resized ring, relative to reading it.
const RESIZE_WORK_FACTOR: usize = 3;

pub const COMMANDS: &[Command] = &[
    Command::new("arinsert", -3, execute_arinsert)
        .flags("write denyoom fast")
        .acl("array")
        .keys(UPDATE_KEY_SPECS)
        .doc("key value [value ...]", "Stores values at an array's insert index, and advances that index."),
    Command::new("arring", -4, execute_arring)
        .flags("write denyoom")
        .acl("array")
        .keys(UPDATE_KEY_SPECS)
        .doc("key size value [value ...]", "Adds values to an array that keeps only the newest `size` of them."),
    Command::new("arseek", 3, execute_arseek)
        .flags("write fast")
        .acl("array")
        .keys(UPDATE_KEY_SPECS)
        .doc("key index", "Moves an array's insert index."),
    Command::new("arnext", 2, execute_arnext)
        .flags("readonly fast")
        .acl("array")
        .keys(READ_KEY_SPECS)
        .doc("key", "Returns an array's insert index."),
    Command::new("arlastitems", -3, execute_arlastitems)
        .flags("readonly")
        .acl("array")
        .keys(READ_KEY_SPECS)
        .doc("key count [REV]", "Returns the elements before an array's insert index, wrapping around at index zero."),
];

fn execute_arinsert(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limits = ArrayLimits::from_config(cx.config());
    let mut key = cx.lookup_write(args.get_key(1));
    let mut array = ArrayMut::from_entry(get_or_create_entry(&mut key, args)?, limits);
    let first_index = array.as_view().next_insert_index();
    let last_index = get_last_index(first_index, args.len() - 2).ok_or(Error::new("ERR insert index overflow"))?;
    set_consecutive_elements(&mut array, first_index, args, 2);
    array.set_next_insert_index(last_index + 1);
    key.signal_modified(ValueType::Array.create_event("arinsert"));
    write_index(reply, last_index);
    Ok(())
}

fn execute_arring(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let size = parse_i64(&args[2]).ok_or(Error::new("ERR invalid size"))?;
    let size = u64::try_from(size).ok().filter(|&size| size > 0).ok_or(Error::new("ERR size must be positive"))?;
    let (limits, inline_limit) = (ArrayLimits::from_config(cx.config()), cx.inline_limit());
    let mut key = cx.lookup_write(args.get_key(1));
    let entry = get_or_create_entry(&mut key, args)?;
    let array = ArrayRef::from_entry(entry);
    let (len, mut next_index, mut replaced_object) = (array.len(), array.next_insert_index(), None);
    // A ring that grows needs no change unless it has wrapped around.
    if size < len || size > len && (1..len).contains(&next_index) {
        let work = array.estimate_work(DirectedRange::ALL, size as usize);
        inline_limit.check_write(work.saturating_mul(RESIZE_WORK_FACTOR))?;
        (next_index, replaced_object) = keep_newest_elements(entry, size.min(len), limits);
    }
    let mut array = ArrayMut::from_entry(entry, limits);
    for arg_index in 3..args.len() {
        let index = if next_index < size { next_index } else { next_index % size };
        array.set(index, get_element(args, arg_index));
        next_index = index + 1;
    }
    array.set_next_insert_index(next_index);
    replaced_object.into_iter().for_each(|object| key.free_replaced_object(object));
    key.signal_modified(ValueType::Array.create_event("arring"));
    write_index(reply, next_index - 1);
    Ok(())
}

/// Returns the ranges, from newest to oldest, of the `count` indexes that end at `newest_index` in a ring of `len`.
/// `count` must be from 1 to `len`.
#[inline]
fn iter_newest_ranges(
    newest_index: u64,
    count: u64,
    len: u64,
) -> impl DoubleEndedIterator<Item = DirectedRange> + Clone {
    let wrapped_count = count.saturating_sub(newest_index + 1);
    let create_range = |max, count| DirectedRange { min: max + 1 - count, max, is_descending: true };
    let wrapped_range = (wrapped_count > 0).then(|| create_range(len - 1, wrapped_count));
    [create_range(newest_index, count - wrapped_count)].into_iter().chain(wrapped_range)
}

/// Replaces a ring with up to `max_count` of its newest elements, from index zero on. No element is kept that is older
/// than an empty index. Returns the number of kept elements, and the previous value if it was an object.
#[cold]
fn keep_newest_elements(entry: &mut Entry, max_count: u64, limits: ArrayLimits) -> (u64, Option<Arc<dyn Object>>) {
    let old_entry = entry.clone_shallow();
    let (old_array, old_object) = (ArrayRef::from_entry(&old_entry), entry.set_packed(b""));
    let len = old_array.len();
    let newest_index = old_array.next_insert_index().checked_sub(1).map_or(len - 1, |index| index % len);
    let mut kept_count = 0;
    for range in iter_newest_ranges(newest_index, max_count, len) {
        let mut run_len = 0;
        old_array.visit_range(range, |index, _| {
            let is_adjacent = range.count_preceding(index) == run_len;
            run_len += u64::from(is_adjacent);
            is_adjacent
        });
        kept_count += run_len;
        if run_len < range.len() {
            break;
        }
    }
    if kept_count > 0 {
        let (mut array, mut next_index) = (ArrayMut::from_entry(entry, limits), 0);
        for range in iter_newest_ranges(newest_index, kept_count, len).rev() {
            old_array.visit_range(range.reverse(), |_, element| {
                array.set(next_index, element);
                next_index += 1;
                true
            });
        }
    }
    (kept_count, old_object)
}

fn execute_arseek(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    // One past the greatest index is valid, because that is the state after an insert at the greatest index.
    let index = parse_lenient_u64(&args[2]).ok_or(INVALID_INDEX_ERROR)?;
    let limits = ArrayLimits::from_config(cx.config());
    let mut key = cx.lookup_write(args.get_key(1));
    let entry = key.get_mut(ValueType::Array)?;
    reply.write_integer(entry.is_some().into());
    if let Some(entry) = entry {
        ArrayMut::from_entry(entry, limits).set_next_insert_index(index);
        key.signal_modified(ValueType::Array.create_event("arseek"));
    }
    Ok(())
}

fn execute_arnext(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    match lookup_array(cx, args)?.next_insert_index() {
        index @ ..=MAX_INDEX => write_index(reply, index),
        _ => reply.write_null(),
    }
    Ok(())
}

fn execute_arlastitems(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (max_count, inline_limit) = (parse_i64(&args[2]).ok_or(Error::new("ERR invalid COUNT"))?, cx.inline_limit());
    let array = match args.len() {
        _ if max_count <= 0 => ArrayRef::default(),
        4 if !args.is_keyword(3, "rev") => return Err(Error::SYNTAX),
        3 | 4 => lookup_array(cx, args)?,
        _ => return Err(Error::wrong_arity("arlastitems")),
    };
    let len = array.len();
    let count = len.min(max_count.unsigned_abs());
    if count == 0 {
        reply.write_array_len(0);
        return Ok(());
    }
    if count > MAX_PADDED_REPLY_LEN.max(array.count_elements() as u64) {
        return Err(format!("ERR count exceeds maximum of {MAX_PADDED_REPLY_LEN} items").into());
    }
    let newest_index = array.next_insert_index().wrapping_sub(1).min(len - 1);
    let ranges = iter_newest_ranges(newest_index, count, len);
    inline_limit.check_read(ranges.clone().map(|range| estimate_padded_work(array, range)).sum())?;
    reply.write_array_len(count as usize);
    if args.len() == 4 {
        ranges.for_each(|range| write_padded_range(reply, array, range));
    } else {
        ranges.rev().for_each(|range| write_padded_range(reply, array, range.reverse()));
    }
    Ok(())
}
