//! The commands that read an array by index.

use super::arguments::{parse_index, parse_limit, parse_range};
use super::{READ_KEY_SPECS, lookup_array, write_element, write_index, write_index_and_element};
use crate::engine::{Args, Command, Context, Error, Result};
use crate::protocol::Reply;
use crate::store::array::{ArrayRef, DirectedRange};

/// The maximum length of a reply that includes empty indexes.
pub const MAX_PADDED_REPLY_LEN: u64 = 1_000_000;

pub const COMMANDS: &[Command] = &[
    Command::new("arget", 3, execute_arget)
        .flags("readonly fast")
        .acl("array")
        .keys(READ_KEY_SPECS)
        .indexes(2, 0)
        .doc("key index", "Returns the element at an index of an array."),
    Command::new("armget", -3, execute_armget)
        .flags("readonly fast")
        .acl("array")
        .keys(READ_KEY_SPECS)
        .indexes(2, 1)
        .doc("key index [index ...]", "Returns the elements at several indexes of an array."),
    Command::new("arlen", 2, execute_arlen)
        .flags("readonly fast")
        .acl("array")
        .keys(READ_KEY_SPECS)
        .doc("key", "Returns one more than the greatest index that has an element."),
    Command::new("arcount", 2, execute_arcount)
        .flags("readonly fast")
        .acl("array")
        .keys(READ_KEY_SPECS)
        .doc("key", "Counts the elements of an array."),
    Command::new("argetrange", 4, execute_argetrange)
        .flags("readonly")
        .acl("array")
        .keys(READ_KEY_SPECS)
        .indexes(2, 0)
        .doc("key start end", "Returns the element or null at each index of a range."),
    Command::new("arscan", -4, execute_arscan)
        .flags("readonly")
        .acl("array")
        .keys(READ_KEY_SPECS)
        .indexes(2, 0)
        .doc("key start end [LIMIT limit]", "Returns the elements in a range with their indexes, skipping empty ones."),
];

#[inline]
fn write_element_at(reply: &mut Reply, array: ArrayRef, index_text: &[u8]) -> Result {
    match array.get(parse_index(index_text)?) {
        Some(element) => write_element(reply, element),
        None => reply.write_null(),
    }
    Ok(())
}

fn execute_arget(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_element_at(reply, lookup_array(cx, args)?, &args[2])
}

fn execute_armget(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let array = lookup_array(cx, args)?;
    reply.write_array_len(args.len() - 2);
    args.iter_from(2).try_for_each(|index_text| write_element_at(reply, array, index_text))
}

fn execute_arlen(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_index(reply, lookup_array(cx, args)?.len());
    Ok(())
}

fn execute_arcount(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(lookup_array(cx, args)?.count_elements());
    Ok(())
}

fn execute_argetrange(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (range, inline_limit) = (parse_range(args, 2)?, cx.inline_limit());
    let array = lookup_array(cx, args)?;
    if range.len() > MAX_PADDED_REPLY_LEN {
        return Err(format!("ERR range exceeds maximum of {MAX_PADDED_REPLY_LEN} items").into());
    }
    inline_limit.check_read(estimate_padded_work(array, range))?;
    reply.write_array_len(range.len() as usize);
    write_padded_range(reply, array, range);
    Ok(())
}

/// Estimates the work of [`write_padded_range`].
#[inline]
pub fn estimate_padded_work(array: ArrayRef, range: DirectedRange) -> usize {
    array.estimate_work(range, usize::MAX).max(range.len() as usize)
}

/// Writes the element or null at each index of `range`.
pub fn write_padded_range(reply: &mut Reply, array: ArrayRef, range: DirectedRange) {
    #[inline(never)]
    fn write_nulls(reply: &mut Reply, count: u64) {
        reply.write_elements(0..count, |reply, _| reply.write_null());
    }
    let mut written_count = 0;
    let is_complete = array.visit_range(range, |index, element| {
        let preceding_count = range.count_preceding(index);
        if preceding_count > written_count {
            write_nulls(reply, preceding_count - written_count);
        }
        written_count = preceding_count + 1;
        write_element(reply, element);
        reply.flush_full_chunk()
    });
    if is_complete {
        write_nulls(reply, range.len() - written_count);
    }
}

fn execute_arscan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (range, inline_limit) = (parse_range(args, 2)?, cx.inline_limit());
    let max_count = match args.len() {
        4 => usize::MAX,
        6 if args.is_keyword(4, "limit") => parse_limit(args, 5)?,
        6 => return Err(Error::SYNTAX),
        _ => return Err(Error::wrong_arity("arscan")),
    };
    let array = lookup_array(cx, args)?;
    inline_limit.check_read(array.estimate_work(range, max_count).saturating_mul(2))?;
    let mut remaining_count = array.count_in_range(range, max_count);
    reply.write_array_len(remaining_count);
    array.visit_range(range, |index, element| {
        write_index_and_element(reply, index, element);
        remaining_count -= 1;
        remaining_count > 0 && reply.flush_full_chunk()
    });
    Ok(())
}
