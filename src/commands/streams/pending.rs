//! XPENDING: the entries that a consumer group has delivered but that are not yet acknowledged.

use super::work::{PENDING_REPLY_WORK, estimate_scan_work};
use super::{arguments, build_no_key_or_group_error, read_stream};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::stream::ConsumerGroup;

pub const COMMANDS: &[Command] = &[Command::new("xpending", -3, execute_xpending)
    .flags("readonly")
    .acl("stream")
    .keys(&[KeySpec::at_index(1, "RO access")])
    .tips("nondeterministic_output")
    .doc(
        "key group [[IDLE min-idle-time] start end count [consumer]]",
        "Summarizes or lists a group's pending entries.",
    )];

fn read_group<'a>(cx: &'a mut Context, args: &Args) -> Result<&'a ConsumerGroup> {
    let group = read_stream(cx, args.get_key(1))?.and_then(|stream| stream.groups.get(&args[2]));
    group.ok_or_else(|| build_no_key_or_group_error(&args[1], &args[2]))
}

fn execute_xpending(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    match args.len() {
        3 => {
            let (limit, group) = (cx.inline_limit(), read_group(cx, args)?);
            limit.check_read(group.consumers().len() * PENDING_REPLY_WORK).map(|()| write_pending_summary(group, reply))
        }
        6..=9 => list_pending_entries(cx, args, reply),
        _ => Err(Error::SYNTAX),
    }
}

fn write_pending_summary(group: &ConsumerGroup, reply: &mut Reply) {
    reply.write_array_len(4);
    reply.write_count(group.pending_entries().len());
    reply.write_optional_bulk(group.pending_entries().first_key());
    reply.write_optional_bulk(group.pending_entries().last_key());
    if group.pending_entries().is_empty() {
        return reply.write_null_array();
    }
    let iter_owners = || group.consumers().values().filter(|it| !it.pending_ids().is_empty());
    reply.write_counted_elements(Reply::write_array_len, iter_owners, |reply, consumer| {
        reply.write_array_len(2);
        reply.write_bulk(&**consumer.name());
        reply.write_bulk(consumer.pending_ids().len());
    });
}

fn list_pending_entries(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (min_idle_ms, start_index) = if args.is_keyword(3, "IDLE") { (args.parse_integer(4)?, 5) } else { (0, 3) };
    let count = args.parse_integer(start_index + 2)?.max(0) as usize;
    let (start, end) =
        (arguments::parse_range_start(&args[start_index])?, arguments::parse_range_end(&args[start_index + 1])?);
    let (now, limit, group) = (cx.now(), cx.inline_limit(), read_group(cx, args)?);
    let consumer = args.get(start_index + 3).map(|name| group.consumers().get(name));
    let iter_range = || {
        let mut group_entries = consumer.is_none().then(|| group.pending_entries().iter_from(start));
        let mut consumer_ids = consumer.flatten().map(|consumer| consumer.pending_ids().iter_from(start));
        let pending_entries = std::iter::from_fn(move || match &mut consumer_ids {
            Some(ids) => ids.next().map(|(id, ())| (id, &group.pending_entries()[id])),
            None => group_entries.as_mut()?.next(),
        });
        pending_entries.take_while(move |&(&id, _)| id <= end)
    };
    let max_scanned_count = group.pending_entries().len().min(if min_idle_ms > 0 { usize::MAX } else { count });
    limit.check_read(estimate_scan_work(limit, (max_scanned_count, PENDING_REPLY_WORK), count, || {
        iter_range().map(|(_, it)| it.is_claimable(now, min_idle_ms))
    }))?;
    let iter_idle_entries = || iter_range().filter(|(_, it)| it.is_claimable(now, min_idle_ms)).take(count);
    reply.write_counted_elements(Reply::write_array_len, iter_idle_entries, |reply, (id, pending_entry)| {
        reply.write_array_len(4);
        reply.write_bulk(id);
        reply.write_bulk(pending_entry.consumer().map_or(&[][..], |name| name));
        reply.write_integer(if pending_entry.consumer().is_some() {
            (now - pending_entry.delivered_at()).max(0)
        } else {
            -1
        });
        reply.write_integer(pending_entry.delivery_count);
    });
    Ok(())
}
