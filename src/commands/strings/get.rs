//! Commands that read a whole string, including those that also delete it or change its TTL.

use super::comparison::{self, ValueComparison};
use super::options::{OptionSyntax, StringOptions};
use crate::commands::keys::{persist_key, set_key_expiry};
use crate::engine::{Args, Command, Context, Error, InlineLimit, KeyFlags, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::string::StringRef;
use crate::store::{BYTES_PER_WORK_UNIT, Entry, ExpiryUpdate, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::new("get", 2, execute_get)
        .flags("readonly fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key", "Returns the string value of a key."),
    Command::new("mget", -2, execute_mget)
        .flags("readonly fast")
        .acl("string")
        .keys(&[KeySpec::range(1, -1, 1, "RO access")])
        .tips("request_policy:multi_shard")
        .doc("key [key ...]", "Returns the string values of several keys."),
    Command::new("getdel", 2, execute_getdel)
        .flags("write fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access delete")])
        .doc("key", "Returns a string and deletes its key."),
    Command::new("getex", -2, execute_getex)
        .flags("write fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc(
            "key [EX seconds | PX milliseconds | EXAT unix-seconds | PXAT unix-milliseconds | PERSIST]",
            "Returns a string and sets or removes its TTL.",
        ),
    Command::new("digest", 2, execute_digest)
        .flags("readonly fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key", "Returns a 64-bit hash of a string, for IFDEQ and IFDNE."),
    Command::new("delex", -2, execute_delex)
        .flags("write fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW delete variable_flags")])
        .key_finder(|args, on_key| {
            on_key(1, KeyFlags::DELETE | if args.len() > 2 { KeyFlags::RW } else { KeyFlags::RM })
        })
        .doc(
            "key [IFEQ value | IFNE value | IFDEQ digest | IFDNE digest]",
            "Deletes a key if its string value satisfies a condition.",
        ),
    Command::new("delifeq", 3, execute_delifeq)
        .flags("write fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RM delete")])
        .doc("key value", "Deletes a key if it holds the given string."),
];

/// Replies with the string in `entry`, or with null if `entry` is `None`.
#[inline]
pub fn write_string_reply(entry: Option<&Entry>, reply: &mut Reply) {
    match entry.map(StringRef::from_entry) {
        Some(StringRef::Packed(bytes)) => reply.write_bulk(bytes),
        Some(string) => string.write_range_reply(0..string.len(), reply),
        None => reply.write_null(),
    }
}

fn execute_get(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_string_reply(cx.lookup_read(args.get_key(1), ValueType::String)?, reply);
    Ok(())
}

fn execute_mget(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_array_len(args.len() - 1);
    cx.for_each_key(args.get_keys(1..args.len()), |cx, _, key| {
        let entry = cx.engine.keyspace.lookup_read(cx.db, key);
        write_string_reply(entry.filter(|entry| entry.check_type(ValueType::String).is_ok()), reply);
    });
    Ok(())
}

fn execute_getdel(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    execute_get(cx, args, reply)?;
    if cx.lookup_write(args.get_key(1)).delete_key() {
        cx.propagate_as(|writer| writer.arg("DEL").arg(&args[1]));
    }
    Ok(())
}

fn execute_getex(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let options = StringOptions::parse(args, 2, OptionSyntax::Getex)?;
    let (key, now) = (args.get_key(1), cx.now());
    let entry = cx.lookup_read(key, ValueType::String)?;
    write_string_reply(entry, reply);
    if entry.is_some() {
        match options.resolve_expiry(args, now)? {
            Some(ExpiryUpdate::At(expires_at)) => _ = set_key_expiry(cx, key, expires_at, |_| true),
            Some(ExpiryUpdate::Clear) => _ = persist_key(cx, key),
            Some(ExpiryUpdate::Keep) | None => {}
        }
    }
    Ok(())
}

fn execute_digest(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limit = cx.inline_limit();
    let string = cx.lookup_read(args.get_key(1), ValueType::String)?.map(StringRef::from_entry);
    limit.check_read(string.map_or(0, StringRef::len) / BYTES_PER_WORK_UNIT)?;
    reply.write_optional_bulk(string.map(comparison::compute_digest));
    Ok(())
}

fn execute_delex(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if !matches!(args.len(), 2 | 4) {
        return Err(Error::wrong_arity("delex"));
    }
    delete_key_if(cx, args, reply, |limit, entry| {
        args.get(2).map_or(Ok(true), |option| check_condition(limit, entry, option, &args[3]))
    })
}

fn execute_delifeq(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    delete_key_if(cx, args, reply, |limit, entry| {
        let string = StringRef::from_entry(entry.check_type(ValueType::String)?);
        ValueComparison::EQUAL.is_satisfied(limit, Some(string), &args[2])
    })
}

/// Deletes the key at index 1 if it exists and `is_condition_met` returns true. Replies with 1 if so, or else 0.
#[inline]
fn delete_key_if(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    is_condition_met: impl FnOnce(InlineLimit, &Entry) -> Result<bool>,
) -> Result {
    let (lazy, limit) = (cx.config().lazyfree_lazy_user_del, cx.inline_limit());
    let mut key = cx.lookup_write(args.get_key(1));
    let is_satisfied = key.entry().map_or(Ok(false), |entry| is_condition_met(limit, entry))?;
    let was_deleted = is_satisfied && key.delete_key_with_lazy_free(lazy);
    drop(key);
    if was_deleted {
        cx.propagate_as(|writer| writer.arg("DEL").arg(&args[1]));
    }
    reply.write_integer(was_deleted.into());
    Ok(())
}

fn check_condition(limit: InlineLimit, entry: &Entry, option: &[u8], argument: &[u8]) -> Result<bool> {
    if entry.value_type() != ValueType::String {
        return Err(Error::new("ERR Key should be of string type if conditions are specified"));
    }
    let comparison = ValueComparison::from_option(option);
    let comparison = comparison.ok_or(Error::new("ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE"))?;
    comparison.is_satisfied(limit, Some(StringRef::from_entry(entry)), argument)
}
