//! OBJECT: a value's encoding and access statistics. These subcommands do not update the key's LRU or LFU data.

use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::{Entry, Keyspace};

pub const COMMANDS: &[Command] = &[
    Command::container("object", "Inspects the encoding and access statistics of a value."),
    Command::new("object|encoding", 3, execute_object_encoding)
        .flags("readonly")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(2, "RO")])
        .tips("nondeterministic_output")
        .doc("key", "Returns Redis's name for the internal encoding of a value."),
    Command::new("object|idletime", 3, execute_object_idletime)
        .flags("readonly")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(2, "RO")])
        .tips("nondeterministic_output")
        .doc("key", "Returns the seconds since a key was last accessed."),
    Command::new("object|freq", 3, execute_object_freq)
        .flags("readonly")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(2, "RO")])
        .tips("nondeterministic_output")
        .doc("key", "Returns the access frequency counter of a key, under an LFU eviction policy."),
    Command::new("object|refcount", 3, execute_object_refcount)
        .flags("readonly")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(2, "RO")])
        .tips("nondeterministic_output")
        .doc("key", "Returns 1 for any key, since keys share no values."),
    Command::help("object|help").acl("keyspace"),
];

/// Replies with null if the key does not exist, and otherwise calls `write_reply` with its entry.
fn reply_for_entry(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    write_reply: impl FnOnce(&Keyspace, &Entry, &mut Reply) -> Result,
) -> Result {
    let keyspace = &mut cx.engine.keyspace;
    keyspace.lookup_read_no_touch(cx.db, args.get_key(2));
    let Some(entry) = keyspace.peek_entry(cx.db, args.get_key(2)) else {
        reply.write_null();
        return Ok(());
    };
    write_reply(keyspace, entry, reply)
}

fn execute_object_encoding(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_optional_bulk(cx.engine.keyspace.lookup_read_no_touch(cx.db, args.get_key(2)).map(Entry::encoding));
    Ok(())
}

fn execute_object_idletime(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply_for_entry(cx, args, reply, |keyspace, entry, reply| {
        reply.write_integer(
            keyspace
                .get_access_clock()
                .get_idle_seconds(entry)
                .ok_or_else(|| build_not_tracked_error("selected, idle time"))?
                .into(),
        );
        Ok(())
    })
}

fn execute_object_freq(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply_for_entry(cx, args, reply, |keyspace, entry, reply| {
        reply.write_integer(
            keyspace
                .get_access_clock()
                .get_lfu_counter(entry)
                .ok_or_else(|| build_not_tracked_error("not selected, access frequency"))?
                .into(),
        );
        Ok(())
    })
}

fn build_not_tracked_error(detail: &str) -> Error {
    let hint = "Please note that when switching between policies at runtime LRU and LFU data will take some time";
    format!("ERR An LFU maxmemory policy is {detail} not tracked. {hint} to adjust.").into()
}

fn execute_object_refcount(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply_for_entry(cx, args, reply, |_, _, reply| {
        reply.write_integer(1);
        Ok(())
    })
}
