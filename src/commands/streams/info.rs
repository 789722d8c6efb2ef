//! XINFO: introspection of streams, consumer groups and consumers.

use super::arguments::{build_subcommand_syntax_error, count_to_limit};
use super::work::{DESCRIPTION_WORK, PENDING_REPLY_WORK, estimate_average_entry_work};
use super::{build_no_group_error, read_stream, write_array, write_entry};
use crate::engine::{Args, Command, Context, Error, InlineLimit, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::stream::{ConsumerGroup, Producers, Stream, StreamEntries, StreamId};

const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(2, "RO access")];

pub const COMMANDS: &[Command] = &[
    Command::container("xinfo", "Describes streams and their groups."),
    Command::new("xinfo|stream", -3, execute_xinfo_stream)
        .flags("readonly")
        .acl("stream")
        .keys(KEY_SPECS)
        .doc("key [FULL [COUNT count]]", "Describes a stream; with FULL, its entries and groups too."),
    Command::new("xinfo|groups", 3, execute_xinfo_groups)
        .flags("readonly")
        .acl("stream")
        .keys(KEY_SPECS)
        .doc("key", "Describes a stream's groups."),
    Command::new("xinfo|consumers", 4, execute_xinfo_consumers)
        .flags("readonly")
        .acl("stream")
        .keys(KEY_SPECS)
        .tips("nondeterministic_output")
        .doc("key group", "Describes a group's consumers."),
    Command::help("xinfo|help").acl("stream"),
];

/// Number of items per list that FULL returns without COUNT.
const DEFAULT_FULL_COUNT: i64 = 10;

/// Writes the map key `name`. The caller must write its value next.
fn write_map_key<'a>(reply: &'a mut Reply, name: &str) -> &'a mut Reply {
    reply.write_bulk(name);
    reply
}

fn read_existing_stream<'a>(cx: &'a mut Context, args: &Args) -> Result<&'a Stream> {
    read_stream(cx, args.get_key(2))?.ok_or(Error::NO_SUCH_KEY)
}

/// Checks the work of XINFO STREAM FULL with up to `count` items per list.
fn check_full_info_work(limit: InlineLimit, Stream { entries, groups, .. }: &Stream, count: usize) -> Result {
    let mut work = entries.len().min(count) * estimate_average_entry_work(entries);
    for group in groups.values() {
        let list_count = 1 + group.consumers().len();
        let pending_count = (2 * group.pending_entries().len()).min(count.saturating_mul(list_count));
        work += list_count * DESCRIPTION_WORK + pending_count * PENDING_REPLY_WORK;
        limit.check_read(work)?;
    }
    limit.check_read(work)
}

fn execute_xinfo_stream(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limit = cx.inline_limit();
    let stream @ Stream { entries, groups, producers, .. } = read_existing_stream(cx, args)?;
    let full_count = match args.len() {
        3 => None,
        4 if args.is_keyword(3, "FULL") => Some(DEFAULT_FULL_COUNT),
        6 if args.is_keyword(3, "FULL") && args.is_keyword(4, "COUNT") => Some(args.parse_integer(5)?),
        _ => return Err(build_subcommand_syntax_error(args)),
    };
    let full_count = full_count.map(|count| count_to_limit(if count < 0 { DEFAULT_FULL_COUNT } else { count }));
    full_count.map_or(Ok(()), |count| check_full_info_work(limit, stream, count))?;
    reply.write_map_len(if full_count.is_some() { 15 } else { 16 });
    write_map_key(reply, "length").write_count(entries.len());
    write_map_key(reply, "radix-tree-keys").write_count(entries.block_count());
    write_map_key(reply, "radix-tree-nodes").write_count(entries.block_count() + 1);
    write_map_key(reply, "last-generated-id").write_bulk(entries.last_id);
    write_map_key(reply, "max-deleted-entry-id").write_bulk(entries.max_deleted_id);
    write_map_key(reply, "entries-added").write_integer(entries.entries_added as i64);
    write_map_key(reply, "recorded-first-entry-id").write_bulk(entries.first_id());
    write_producer_info(reply, producers);
    if let Some(count) = full_count {
        write_array(
            write_map_key(reply, "entries"),
            entries.len().min(count),
            entries.iter_from(StreamId::ZERO),
            write_entry,
        );
        write_array(write_map_key(reply, "groups"), groups.len(), groups.iter(), |reply, (name, group)| {
            write_full_group_info(reply, name, group, entries, count)
        });
        return Ok(());
    }
    write_map_key(reply, "groups").write_count(groups.len());
    for (name, entry) in [("first-entry", entries.first()), ("last-entry", entries.last())] {
        match entry {
            Some(entry) => write_entry(write_map_key(reply, name), entry),
            None => write_map_key(reply, name).write_null(),
        }
    }
    Ok(())
}

fn write_producer_info(reply: &mut Reply, producers: &Producers) {
    for (name, number) in [
        ("idmp-duration", producers.settings().duration_seconds.into()),
        ("idmp-maxsize", producers.settings().max_id_count.into()),
        ("pids-tracked", producers.producer_count() as u64),
        ("iids-tracked", producers.id_count() as u64),
        ("iids-added", producers.counters().added_count),
        ("iids-duplicates", producers.counters().duplicate_count),
    ] {
        write_map_key(reply, name).write_integer(number.try_into().unwrap_or(i64::MAX));
    }
}

/// Writes the `last-delivered-id`, `entries-read` and `lag` fields.
fn write_group_progress(reply: &mut Reply, group: &ConsumerGroup, entries: &StreamEntries) {
    write_map_key(reply, "last-delivered-id").write_bulk(group.last_delivered_id);
    for (name, number) in [
        ("entries-read", group.entries_read.map(|entries_read| entries_read as i64)),
        ("lag", group.compute_lag(entries)),
    ] {
        match number {
            Some(number) => write_map_key(reply, name).write_integer(number),
            None => write_map_key(reply, name).write_null(),
        }
    }
}

fn write_full_group_info(reply: &mut Reply, name: &[u8], group: &ConsumerGroup, entries: &StreamEntries, count: usize) {
    reply.write_map_len(8);
    write_map_key(reply, "name").write_bulk(name);
    write_group_progress(reply, group, entries);
    write_map_key(reply, "pel-count").write_count(group.pending_entries().len());
    write_map_key(reply, "nacked-count").write_count(group.count_released());
    write_array(
        write_map_key(reply, "pending"),
        group.pending_entries().len().min(count),
        group.pending_entries().iter(),
        |reply, (id, pending_entry)| {
            reply.write_array_len(4);
            reply.write_bulk(id);
            reply.write_bulk(pending_entry.consumer().map_or(&[][..], |name| name));
            reply.write_integer(pending_entry.delivered_at());
            reply.write_integer(pending_entry.delivery_count);
        },
    );
    write_array(
        write_map_key(reply, "consumers"),
        group.consumers().len(),
        group.consumers().iter(),
        |reply, (name, consumer)| {
            reply.write_map_len(5);
            write_map_key(reply, "name").write_bulk(&**name);
            write_map_key(reply, "seen-time").write_integer(consumer.seen_at);
            write_map_key(reply, "active-time").write_integer(consumer.active_at.unwrap_or(-1));
            write_map_key(reply, "pel-count").write_count(consumer.pending_ids().len());
            let pending_ids = consumer.pending_ids();
            write_array(
                write_map_key(reply, "pending"),
                pending_ids.len().min(count),
                pending_ids.keys(),
                |reply, id| {
                    let pending_entry = &group.pending_entries()[id];
                    reply.write_array_len(3);
                    reply.write_bulk(id);
                    reply.write_integer(pending_entry.delivered_at());
                    reply.write_integer(pending_entry.delivery_count);
                },
            );
        },
    );
}

fn execute_xinfo_groups(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limit = cx.inline_limit();
    let Stream { entries, groups, .. } = read_existing_stream(cx, args)?;
    limit.check_read(groups.len() * DESCRIPTION_WORK)?;
    write_array(reply, groups.len(), groups.iter(), |reply, (name, group)| {
        reply.write_map_len(6);
        write_map_key(reply, "name").write_bulk(&**name);
        write_map_key(reply, "consumers").write_count(group.consumers().len());
        write_map_key(reply, "pending").write_count(group.pending_entries().len());
        write_group_progress(reply, group, entries);
    });
    Ok(())
}

fn execute_xinfo_consumers(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (now, limit) = (cx.now(), cx.inline_limit());
    let group =
        read_existing_stream(cx, args)?.groups.get(&args[3]).ok_or_else(|| build_no_group_error(&args[2], &args[3]))?;
    limit.check_read(group.consumers().len() * DESCRIPTION_WORK)?;
    write_array(reply, group.consumers().len(), group.consumers().iter(), |reply, (name, consumer)| {
        reply.write_map_len(4);
        write_map_key(reply, "name").write_bulk(&**name);
        write_map_key(reply, "pending").write_count(consumer.pending_ids().len());
        write_map_key(reply, "idle").write_integer(now.saturating_sub(consumer.seen_at).max(0));
        write_map_key(reply, "inactive")
            .write_integer(consumer.active_at.map_or(-1, |active_at| now.saturating_sub(active_at).max(0)));
    });
    Ok(())
}
