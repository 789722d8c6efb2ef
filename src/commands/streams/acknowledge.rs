//! XACK, XNACK, XDEL, XDELEX and XACKDEL: acknowledging, releasing and deleting entries.

use std::ops::Range;

use super::arguments::{self, is_option_with_value};
use super::propagation::propagate_removals;
use super::{build_no_key_or_group_error, create_stream_event, get_stream_mut};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result, format_excerpt};
use crate::protocol::Reply;
use crate::store::stream::{ReferencePolicy, Stream, StreamRemoval};

pub const COMMANDS: &[Command] = &[
    Command::new("xack", -4, execute_xack)
        .flags("write fast bulk_effect")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key group id [id ...]", "Acknowledges entries, so that they are no longer pending in a consumer group."),
    Command::new("xnack", -7, execute_xnack)
        .flags("write fast")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc(
            "key group mode IDS numids id [id ...] [RETRYCOUNT count] [FORCE]",
            "Releases pending entries for any consumer to claim immediately. The mode is SILENT, FAIL or FATAL.",
        ),
    Command::new("xdel", -3, execute_xdel)
        .flags("write fast bulk_effect")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .doc("key id [id ...]", "Deletes entries."),
    Command::new("xdelex", -5, |cx, args, reply| execute_xdelex_generic(cx, args, None, reply))
        .flags("write fast")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .doc(
            "key [KEEPREF | DELREF | ACKED] IDS numids id [id ...]",
            "Deletes entries, with a policy for entries that consumer groups still reference.",
        ),
    Command::new("xackdel", -6, |cx, args, reply| execute_xdelex_generic(cx, args, Some(&args[2]), reply))
        .flags("write fast")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW update delete")])
        .doc("key group [KEEPREF | DELREF | ACKED] IDS numids id [id ...]", "Acknowledges entries and deletes them."),
];

fn execute_xack(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut writer = cx.lookup_write(args.get_key(1));
    let count = match get_stream_mut(&mut writer)?.and_then(|stream| stream.groups.get_mut(&args[2])) {
        Some(group) => arguments::parse_ids(args, 3..args.len())?.filter(|&id| group.acknowledge_entry(id)).count(),
        None => 0,
    };
    if count > 0 {
        writer.signal_modified_without_event();
    }
    reply.write_count(count);
    Ok(())
}

fn execute_xdel(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut writer = cx.lookup_write(args.get_key(1));
    let count = match get_stream_mut(&mut writer)? {
        Some(stream) => {
            arguments::parse_ids(args, 2..args.len())?.filter(|&id| stream.entries.delete_entry(id)).count()
        }
        None => 0,
    };
    if count > 0 {
        writer.signal_modified(create_stream_event("xdel"));
    }
    reply.write_count(count);
    Ok(())
}

/// Parses `IDS numids` at `index`, and returns the argument range of the IDs.
fn parse_id_list(
    args: &Args,
    index: usize,
    max_count: usize,
    [count_error, too_few_ids_error]: [&'static str; 2],
) -> Result<Range<usize>> {
    let (first_id_index, count) = (index + 2, args.parse_count(index + 1, 1, Error::new(count_error))?);
    if count > max_count {
        return Err(Error::new(count_error));
    }
    if count > args.len() - first_id_index {
        Err(Error::new(too_few_ids_error))
    } else {
        Ok(first_id_index..first_id_index + count)
    }
}

fn parse_deletion_options(args: &Args, mut index: usize) -> Result<(ReferencePolicy, Range<usize>)> {
    const ID_LIST_ERRORS: [&str; 2] = [
        "ERR Number of IDs must be a positive integer",
        "ERR The `numids` parameter must match the number of arguments",
    ];
    let (mut reference_policy, mut id_range) = (None, None);
    while index < args.len() {
        if let (None, Some(policy)) = (reference_policy, arguments::parse_reference_policy(args, index)) {
            reference_policy = Some(policy);
            index += 1;
        } else if is_option_with_value(args, index, "IDS") {
            index = id_range.insert(parse_id_list(args, index, usize::MAX, ID_LIST_ERRORS)?).end;
        } else {
            return Err(Error::SYNTAX);
        }
    }
    Ok((reference_policy.unwrap_or_default(), id_range.ok_or(Error::new("ERR IDS option is required"))?))
}

/// Executes XDELEX, or XACKDEL if `group_name` is given.
fn execute_xdelex_generic(cx: &mut Context, args: &Args, group_name: Option<&[u8]>, reply: &mut Reply) -> Result {
    const NOT_FOUND: i64 = -1;
    const DELETED: i64 = 1;
    const STILL_REFERENCED: i64 = 2;
    let mut writer = cx.lookup_write(args.get_key(1));
    let stream = get_stream_mut(&mut writer)?;
    let (reference_policy, id_range) = parse_deletion_options(args, if group_name.is_some() { 3 } else { 2 })?;
    reply.write_array_len(id_range.len());
    let Some(stream) = stream.filter(|stream| group_name.is_none_or(|name| stream.groups.contains_key(name))) else {
        id_range.for_each(|_| reply.write_integer(NOT_FOUND));
        return Ok(());
    };
    let (mut has_deleted, mut changed_id_count, mut removals) = (false, 0_u64, Vec::new());
    for id in arguments::parse_ids(args, id_range)? {
        let initial_removal_count = removals.len();
        let was_pending =
            group_name.and_then(|name| stream.groups.get_mut(name)).map(|group| group.acknowledge_entry(id));
        removals.extend(
            group_name.filter(|_| was_pending == Some(true)).map(|name| StreamRemoval::Pending(name.into(), id)),
        );
        reply.write_integer(if was_pending == Some(false) {
            NOT_FOUND
        } else if reference_policy == ReferencePolicy::Acknowledged
            && (stream.groups.is_unread(id) || stream.groups.is_pending(id))
        {
            STILL_REFERENCED
        } else {
            if reference_policy == ReferencePolicy::Delete {
                stream.groups.acknowledge_in_all_groups(id, &mut removals);
            }
            let entry_existed = stream.entries.delete_entry(id);
            has_deleted |= entry_existed;
            removals.extend(entry_existed.then_some(StreamRemoval::Entry(id)));
            if entry_existed || group_name.is_some() { DELETED } else { NOT_FOUND }
        });
        changed_id_count += u64::from(removals.len() > initial_removal_count);
    }
    if has_deleted {
        writer.signal_modified(create_stream_event("xdel"));
    } else if !removals.is_empty() {
        writer.signal_modified_without_event();
    }
    drop(writer);
    // Each ID is a change in INFO. Signalling the key has counted one.
    cx.engine.keyspace.change_count += changed_id_count.saturating_sub(1);
    propagate_removals(cx, args.get_key(1), &removals);
    Ok(())
}

struct XnackArgs {
    /// Maps the current delivery count to the new one, according to the mode.
    adjust_delivery_count: fn(i64) -> i64,
    retry_count: Option<i64>,
    force: bool,
    id_range: Range<usize>,
}

impl XnackArgs {
    fn parse(args: &Args) -> Result<Self> {
        const ID_LIST_ERRORS: [&str; 2] =
            ["ERR numids must be a positive integer", "ERR number of IDs doesn't match numids"];
        let adjust_delivery_count: fn(i64) -> i64 = match () {
            () if args.is_keyword(3, "SILENT") => |delivery_count| (delivery_count - 1).max(0),
            () if args.is_keyword(3, "FAIL") => |delivery_count| delivery_count,
            () if args.is_keyword(3, "FATAL") => |_| i64::MAX,
            () => return Err(Error::new("ERR mode must be SILENT, FAIL, or FATAL")),
        };
        let (mut options, mut index) =
            (Self { adjust_delivery_count, retry_count: None, force: false, id_range: 0..0 }, 4);
        while index < args.len() {
            if is_option_with_value(args, index, "IDS") {
                options.id_range = parse_id_list(args, index, i32::MAX as usize, ID_LIST_ERRORS)?;
                index = options.id_range.end;
            } else if is_option_with_value(args, index, "RETRYCOUNT") {
                if *options.retry_count.insert(args.parse_integer(index + 1)?) < 0 {
                    return Err(Error::new("ERR Invalid RETRYCOUNT value, must be >= 0"));
                }
                index += 2;
            } else if args.is_keyword(index, "FORCE") {
                options.force = true;
                index += 1;
            } else {
                return Err(format!("ERR Unrecognized XNACK option '{}'", format_excerpt(&args[index])).into());
            }
        }
        if options.id_range.is_empty() {
            Err(Error::new("ERR syntax error, expected IDS keyword"))
        } else {
            Ok(options)
        }
    }
}

fn execute_xnack(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut writer = cx.lookup_write(args.get_key(1));
    let build_missing_group_error = || build_no_key_or_group_error(&args[1], &args[2]);
    let Stream { entries, groups, .. } = get_stream_mut(&mut writer)?.ok_or_else(build_missing_group_error)?;
    let group = groups.get_mut(&args[2]).ok_or_else(build_missing_group_error)?;
    let (options, mut released_count) = (XnackArgs::parse(args)?, 0);
    for id in arguments::parse_ids(args, options.id_range)? {
        let delivery_count = match group.pending_entries().get(&id) {
            Some(pending_entry) => pending_entry.delivery_count,
            None if options.force && entries.get(id).is_some() => 0,
            None => continue,
        };
        let delivery_count = options.retry_count.unwrap_or((options.adjust_delivery_count)(delivery_count));
        group.set_pending(id, None, delivery_count);
        released_count += 1;
    }
    if released_count > 0 {
        writer.edit_stream(|stream| stream.may_have_released_entries = true);
        writer.signal_modified_without_event();
        drop(writer);
        cx.signal_key_ready(args.get_key(1));
    }
    reply.write_count(released_count);
    Ok(())
}
