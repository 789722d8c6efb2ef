//! Read-only list commands.

use super::search::count_inline_comparisons;
use crate::commands::index_range::{IndexRange, resolve_index};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::list::{ListEnd, ListRef};
use crate::store::{BYTES_PER_WORK_UNIT, ValueType};

const READ_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RO access")];

pub const COMMANDS: &[Command] = &[
    Command::new("llen", 2, execute_llen)
        .flags("readonly fast")
        .acl("list")
        .keys(&[KeySpec::at_index(1, "RO")])
        .doc("key", "Returns the length of a list."),
    Command::new("lindex", 3, execute_lindex)
        .flags("readonly")
        .acl("list")
        .keys(READ_KEY_SPECS)
        .doc("key index", "Returns the element at an index in a list."),
    Command::new("lrange", 4, execute_lrange)
        .flags("readonly")
        .acl("list")
        .keys(READ_KEY_SPECS)
        .doc("key start stop", "Returns the elements between two indexes in a list."),
    Command::new("lpos", -3, execute_lpos).flags("readonly").acl("list").keys(READ_KEY_SPECS).doc(
        "key element [RANK rank] [COUNT num-matches] [MAXLEN len]",
        "Returns the indexes of an element in a list.",
    ),
];

fn execute_llen(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(
        cx.lookup_read(args.get_key(1), ValueType::List)?.map_or(0, |entry| ListRef::from_entry(entry).len()),
    );
    Ok(())
}

fn execute_lindex(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limit = cx.inline_limit();
    let element = match cx.lookup_read(args.get_key(1), ValueType::List)?.map(ListRef::from_entry) {
        Some(list) => resolve_index(args.parse_integer(2)?, list.len()).and_then(|index| list.get(index)),
        None => None,
    };
    limit.check_read(element.map_or(0, <[u8]>::len) / BYTES_PER_WORK_UNIT)?;
    reply.write_optional_bulk(element);
    Ok(())
}

fn execute_lrange(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (range, limit) = (IndexRange::parse(args, 2)?, cx.inline_limit());
    let Some(entry) = cx.lookup_read(args.get_key(1), ValueType::List)? else {
        reply.write_array_len(0);
        return Ok(());
    };
    let list = ListRef::from_entry(entry);
    let range = range.clamp_to_len(list.len());
    limit.check_read(entry.estimate_work(range.len()))?;
    reply.write_array_len(range.len());
    for elements in list.iter_range_by_chunk(range) {
        for element in elements {
            reply.write_bulk(element);
            if !reply.flush_full_chunk() {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn execute_lpos(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    const ZERO_RANK_ERROR: Error = Error::new(
        "ERR RANK can't be zero: use 1 to start from the first match, 2 from the second ... or use negative to start \
         from the end of the list",
    );
    let parse_limit =
        |index, error| args.parse_count(index, 0, Error::new(error)).map(|it| if it == 0 { usize::MAX } else { it });
    let (mut rank, mut count, mut max_comparisons) = (1, None, usize::MAX);
    for index in (3..args.len()).step_by(2) {
        if args.is_keyword(index, "rank") {
            rank = Some(args.parse_integer_in_range(index + 1, -i64::MAX..=i64::MAX)?)
                .filter(|&it| it != 0)
                .ok_or(ZERO_RANK_ERROR)?;
        } else if args.is_keyword(index, "count") {
            count = Some(parse_limit(index + 1, "ERR COUNT can't be negative")?);
        } else if args.is_keyword(index, "maxlen") {
            max_comparisons = parse_limit(index + 1, "ERR MAXLEN can't be negative")?;
        } else {
            return Err(Error::SYNTAX);
        }
    }
    let end = if rank > 0 { ListEnd::Front } else { ListEnd::Back };
    let limit = cx.inline_limit();
    let Some(entry) = cx.lookup_read(args.get_key(1), ValueType::List)? else {
        if count.is_some() {
            reply.write_array_len(0)
        } else {
            reply.write_null()
        }
        return Ok(());
    };
    let (list, inline_comparisons) = (ListRef::from_entry(entry), count_inline_comparisons(limit, entry));
    let iter_match_indexes = || {
        list.find_indexes(&args[2], end, max_comparisons.min(inline_comparisons)).skip(rank.unsigned_abs() as usize - 1)
    };
    let mut match_count = 0;
    let mut write_index = |reply: &mut Reply, index| {
        reply.write_count(index);
        match_count += 1;
    };
    if let Some(count) = count {
        reply.write_counted_elements(Reply::write_array_len, || iter_match_indexes().take(count), write_index);
    } else if let Some(index) = iter_match_indexes().next() {
        write_index(reply, index);
    } else {
        reply.write_null();
    }
    if match_count < count.unwrap_or(1) && inline_comparisons < max_comparisons.min(list.len()) {
        limit.check_read(usize::MAX)?;
    }
    Ok(())
}
