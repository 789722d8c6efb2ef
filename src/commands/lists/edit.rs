//! LINSERT, LSET, LREM and LTRIM: modification of a list at arbitrary indexes.

use super::create_list_event;
use super::search::find_element_for_write;
use crate::commands::index_range::{IndexRange, resolve_index};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::list::{ListEnd, ListLimits, ListMut, ListRef};

/// The work of detaching one chunk from a list.
const CHUNK_REMOVAL_WORK: usize = 4;

pub const COMMANDS: &[Command] = &[
    Command::new("linsert", 5, execute_linsert)
        .flags("write denyoom")
        .acl("list")
        .keys(&[KeySpec::at_index(1, "RW insert")])
        .doc(
            "key <BEFORE | AFTER> pivot element",
            "Inserts an element before or after the first occurrence of a pivot in a list.",
        ),
    Command::new("lset", 4, execute_lset)
        .flags("write denyoom")
        .acl("list")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key index element", "Replaces the element at an index in a list."),
    Command::new("lrem", 4, execute_lrem)
        .flags("write")
        .acl("list")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .doc("key count element", "Removes occurrences of an element from a list."),
    Command::new("ltrim", 4, execute_ltrim)
        .flags("write")
        .acl("list")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .doc("key start stop", "Keeps only the elements between two indexes in a list."),
];

fn execute_linsert(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let offset = ["before", "after"].iter().position(|keyword| args.is_keyword(2, keyword)).ok_or(Error::SYNTAX)?;
    let (limits, inline_limit) = (ListLimits::from_config(cx.config()), cx.inline_limit());
    let mut key = cx.lookup_write(args.get_key(1));
    let Some(entry) = key.get_mut(ValueType::List)? else {
        reply.write_integer(0);
        return Ok(());
    };
    let Some(pivot_index) = find_element_for_write(inline_limit, entry, &args[3], ListEnd::Front)? else {
        reply.write_integer(-1);
        return Ok(());
    };
    ListMut::from_entry(entry, limits).insert(pivot_index + offset, &args[4]);
    reply.write_count(ListRef::from_entry(entry).len());
    key.signal_modified(create_list_event("linsert"));
    Ok(())
}

fn execute_lset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limits = ListLimits::from_config(cx.config());
    let mut key = cx.lookup_write(args.get_key(1));
    let mut list = ListMut::from_entry(key.get_mut(ValueType::List)?.ok_or(Error::NO_SUCH_KEY)?, limits);
    let index =
        resolve_index(args.parse_integer(2)?, list.as_view().len()).ok_or(Error::new("ERR index out of range"))?;
    list.set(index, &args[3]);
    key.signal_modified(create_list_event("lset"));
    reply.write_ok();
    Ok(())
}

fn execute_lrem(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let count = args.parse_integer_in_range(2, -i64::MAX..=i64::MAX)?;
    let end = if count < 0 { ListEnd::Back } else { ListEnd::Front };
    let max_count = if count == 0 { usize::MAX } else { count.unsigned_abs() as usize };
    let (limits, inline_limit) = (ListLimits::from_config(cx.config()), cx.inline_limit());
    let mut key = cx.lookup_write(args.get_key(1));
    let removed_count = match key.get_mut(ValueType::List)? {
        None => 0,
        // Job queues acknowledge every job with this form, so it avoids rebuilding a whole chunk.
        Some(entry) if max_count == 1 => {
            find_element_for_write(inline_limit, entry, &args[3], end)?.map_or(0, |index| {
                ListMut::from_entry(entry, limits).remove_at(index);
                1
            })
        }
        Some(entry) => {
            let (list, inline_count) = (ListRef::from_entry(entry), inline_limit.max_work() / entry.estimate_work(1));
            if list.len() > inline_count
                && (max_count > inline_count
                    || list.find_indexes(&args[3], end, inline_count).nth(max_count - 1).is_none())
            {
                inline_limit.check_write(usize::MAX)?;
            }
            ListMut::from_entry(entry, limits).remove_matching(&args[3], end, max_count)
        }
    };
    if removed_count > 0 {
        key.signal_modified(create_list_event("lrem"));
    }
    reply.write_count(removed_count);
    Ok(())
}

fn execute_ltrim(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (range, limits) = (IndexRange::parse(args, 2)?, ListLimits::from_config(cx.config()));
    let inline_limit = cx.inline_limit();
    let mut key = cx.lookup_write(args.get_key(1));
    if let Some(entry) = key.get_mut(ValueType::List)? {
        let list = ListRef::from_entry(entry);
        let retained_range = range.clamp_to_len(list.len());
        // A list that is emptied is detached as a whole.
        let removed_count = if retained_range.is_empty() { 0 } else { list.len() - retained_range.len() };
        if removed_count * CHUNK_REMOVAL_WORK >= inline_limit.max_work() {
            inline_limit.check_write(list.estimate_chunk_count(removed_count) * CHUNK_REMOVAL_WORK)?;
        }
        if let Some(removed_data) = ListMut::from_entry(entry, limits).trim_to_range(retained_range) {
            key.free_detached_part(removed_data.estimate_free_effort(), removed_data);
        }
        key.signal_modified(create_list_event("ltrim"));
    }
    reply.write_ok();
    Ok(())
}
