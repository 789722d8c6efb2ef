//! XLEN, XRANGE and XREVRANGE.

use super::arguments::{self, is_option_with_value};
use super::work::ReadProgress;
use super::{read_stream, write_array, write_entry};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;

pub const COMMANDS: &[Command] = &[
    Command::new("xlen", 2, execute_xlen)
        .flags("readonly fast")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RO")])
        .doc("key", "Counts a stream's entries."),
    Command::new("xrange", -4, execute_xrange_generic::<false>)
        .flags("readonly")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key start end [COUNT count]", "Returns the entries between two IDs, oldest first."),
    Command::new("xrevrange", -4, execute_xrange_generic::<true>)
        .flags("readonly")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key end start [COUNT count]", "Returns the entries between two IDs, newest first."),
];

fn execute_xlen(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(read_stream(cx, args.get_key(1))?.map_or(0, |stream| stream.entries.len()));
    Ok(())
}

fn execute_xrange_generic<const REVERSE: bool>(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (start_index, end_index) = if REVERSE { (3, 2) } else { (2, 3) };
    let (start_id, end_id) =
        (arguments::parse_range_start(&args[start_index])?, arguments::parse_range_end(&args[end_index])?);
    let mut count = usize::MAX;
    for index in (4..args.len()).step_by(2) {
        if !is_option_with_value(args, index, "COUNT") {
            return Err(Error::SYNTAX);
        }
        count = args.parse_integer(index + 1)?.max(0) as usize;
    }
    let mut progress = ReadProgress::new(cx.inline_limit());
    match read_stream(cx, args.get_key(1))?.map(|stream| &stream.entries) {
        None => reply.write_array_len(0),
        Some(_) if count == 0 => reply.write_null_array(),
        Some(entries) if reply.is_streamed() => match entries.count_range(start_id..=end_id, count) {
            count if REVERSE => write_array(reply, count, entries.iter_rev_from(end_id), write_entry),
            count => write_array(reply, count, entries.iter_from(start_id), write_entry),
        },
        Some(entries) if REVERSE => {
            progress.write_entry_array(
                reply,
                entries.iter_rev_from(end_id).take_while(|it| it.id >= start_id).take(count),
            )?;
        }
        Some(entries) => {
            progress
                .write_entry_array(reply, entries.iter_from(start_id).take_while(|it| it.id <= end_id).take(count))?;
        }
    }
    Ok(())
}
