//! XGROUP: creating and deleting consumer groups and consumers.

use super::arguments::{self, build_subcommand_syntax_error, is_option_with_value};
use super::work::PENDING_UPDATE_WORK;
use super::{build_no_group_error, create_stream_event, get_stream_mut};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::stream::{ConsumerGroup, ProducerSettings, Stream};
use crate::store::{KeyWriter, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::container("xgroup", "Manages consumer groups."),
    Command::new("xgroup|create", -5, execute_xgroup_create)
        .flags("write denyoom")
        .acl("stream")
        .keys(&[KeySpec::at_index(2, "RW insert")])
        .doc(
            "key group id [MKSTREAM] [ENTRIESREAD count]",
            "Creates a consumer group that reads the entries after an ID; `$` means the stream's last ID.",
        ),
    Command::new("xgroup|setid", -5, execute_xgroup_setid)
        .flags("write bulk_effect")
        .acl("stream")
        .keys(&[KeySpec::at_index(2, "RW update")])
        .doc("key group id [ENTRIESREAD count]", "Sets the ID after which a group reads."),
    Command::new("xgroup|destroy", 4, execute_xgroup_destroy)
        .flags("write")
        .acl("stream")
        .keys(&[KeySpec::at_index(2, "RW delete")])
        .doc("key group", "Removes a group."),
    Command::new("xgroup|createconsumer", 5, execute_xgroup_createconsumer)
        .flags("write denyoom bulk_effect")
        .acl("stream")
        .keys(&[KeySpec::at_index(2, "RW insert")])
        .doc("key group consumer", "Adds a consumer to a group."),
    Command::new("xgroup|delconsumer", 5, execute_xgroup_delconsumer)
        .flags("write")
        .acl("stream")
        .keys(&[KeySpec::at_index(2, "RW delete")])
        .doc("key group consumer", "Removes a consumer and discards its pending entries."),
    Command::help("xgroup|help").acl("stream"),
];

const NO_KEY_ERROR: Error = Error::new(
    "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use the MKSTREAM option \
     to create an empty stream automatically.",
);

#[derive(Default)]
struct GroupOptions {
    make_stream: bool,
    entries_read: Option<u64>,
}

impl GroupOptions {
    fn parse(args: &Args, is_create: bool) -> Result<Self> {
        let (mut options, mut index) = (Self::default(), 5);
        while index < args.len() {
            if is_create && args.is_keyword(index, "MKSTREAM") {
                options.make_stream = true;
            } else if is_option_with_value(args, index, "ENTRIESREAD") {
                index += 1;
                options.entries_read = match args.parse_integer(index)? {
                    ..-1 => return Err(Error::new("ERR value for ENTRIESREAD must be positive or -1")),
                    count => u64::try_from(count).ok(),
                };
            } else {
                return Err(build_subcommand_syntax_error(args));
            }
            index += 1;
        }
        Ok(options)
    }

    /// Propagates the command with the clamped ENTRIESREAD value if it was lowered, because Valkey does not clamp it.
    fn propagate_if_clamped(&self, cx: &mut Context, args: &Args, entries_read: Option<u64>) {
        if let Some(entries_read) = entries_read.filter(|_| entries_read != self.entries_read) {
            let make_stream = self.make_stream.then_some("MKSTREAM");
            cx.propagate_as(|command| {
                command.args(args.iter_from(0).take(5)).args(make_stream).arg("ENTRIESREAD").arg(entries_read)
            });
        }
    }
}

fn get_group_mut<'a>(writer: &'a mut KeyWriter, args: &Args) -> Result<&'a mut ConsumerGroup> {
    get_stream_mut(writer)?
        .ok_or(NO_KEY_ERROR)?
        .groups
        .get_mut(&args[3])
        .ok_or_else(|| build_no_group_error(&args[2], &args[3]))
}

fn execute_xgroup_create(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (options, producer_settings) = (GroupOptions::parse(args, true)?, ProducerSettings::from_config(cx.config()));
    let mut writer = cx.lookup_write(args.get_key(2));
    if writer.get(ValueType::Stream)?.is_none() && !options.make_stream {
        return Err(NO_KEY_ERROR);
    } else if args.len() > 8 {
        return Err(build_subcommand_syntax_error(args));
    }
    let Stream { entries, groups, .. } =
        writer.get_or_create_object(ValueType::Stream, || Stream::new(producer_settings))?;
    let id = if &args[4] == b"$" { entries.last_id } else { arguments::parse_id(&args[4])? };
    let entries_read = options.entries_read.map(|entries_read| entries_read.min(entries.entries_added));
    if !groups.insert(args[3].into(), ConsumerGroup::new(id, entries_read)) {
        return Err(Error::new("BUSYGROUP Consumer Group name already exists"));
    }
    writer.signal_modified(create_stream_event("xgroup-create"));
    drop(writer);
    options.propagate_if_clamped(cx, args, entries_read);
    reply.write_ok();
    Ok(())
}

fn execute_xgroup_setid(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let options = GroupOptions::parse(args, false)?;
    let mut writer = cx.lookup_write(args.get_key(2));
    let Stream { entries, groups, .. } = get_stream_mut(&mut writer)?.ok_or(NO_KEY_ERROR)?;
    let group = groups.get_mut(&args[3]).ok_or_else(|| build_no_group_error(&args[2], &args[3]))?;
    if args.len() > 7 {
        return Err(build_subcommand_syntax_error(args));
    }
    let id = if &args[4] == b"$" { entries.last_id } else { arguments::parse_id_bound(&args[4], 0)? };
    let entries_read = options.entries_read.map(|entries_read| entries_read.min(entries.entries_added));
    (group.last_delivered_id, group.entries_read) = (id, entries_read);
    writer.signal_modified(create_stream_event("xgroup-setid"));
    drop(writer);
    options.propagate_if_clamped(cx, args, entries_read);
    reply.write_ok();
    Ok(())
}

fn execute_xgroup_destroy(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limit = cx.inline_limit();
    let mut writer = cx.lookup_write(args.get_key(2));
    let groups = &mut get_stream_mut(&mut writer)?.ok_or(NO_KEY_ERROR)?.groups;
    if let Some(group) = groups.get(&args[3]).filter(|group| group.is_indexed()) {
        limit.check_write(group.pending_entries().len() * PENDING_UPDATE_WORK)?;
    }
    let group = groups.remove(&args[3]);
    reply.write_integer(group.is_some().into());
    if let Some(group) = group {
        writer.signal_modified(create_stream_event("xgroup-destroy"));
        writer.free_detached_part(group.estimate_free_effort(), group);
    }
    Ok(())
}

fn execute_xgroup_createconsumer(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let now = cx.now();
    let mut writer = cx.lookup_write(args.get_key(2));
    let (_, is_new) = get_group_mut(&mut writer, args)?.get_or_create_consumer(&args[4], now);
    if is_new {
        writer.signal_modified(create_stream_event("xgroup-createconsumer"));
    }
    reply.write_integer(is_new.into());
    Ok(())
}

fn execute_xgroup_delconsumer(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limit = cx.inline_limit();
    let mut writer = cx.lookup_write(args.get_key(2));
    let groups = &mut get_stream_mut(&mut writer)?.ok_or(NO_KEY_ERROR)?.groups;
    let group = groups.get_mut(&args[3]).ok_or_else(|| build_no_group_error(&args[2], &args[3]))?;
    limit.check_write(group.consumers().get(&args[4]).map_or(0, |it| it.pending_ids().len()) * PENDING_UPDATE_WORK)?;
    let pending_count = group.remove_consumer(&args[4]);
    groups.update_index();
    if pending_count.is_some() {
        writer.signal_modified(create_stream_event("xgroup-delconsumer"));
    }
    reply.write_count(pending_count.unwrap_or(0));
    Ok(())
}
