//! SET and its variants.
//!
//! A command with options is propagated as an unconditional SET with an absolute expiry time, which every server
//! replays identically.

use std::ops::Range;

use super::get::write_string_reply;
use super::options::{OptionSyntax, StringOptions};
use crate::commands::expiry_options::TimeFormat;
use crate::engine::{Args, Command, Context, Error, FindKeys, KeyFlags, KeySearchStart, KeySpec, Result};
use crate::protocol::{BytesRef, Reply, ToBulk};
use crate::store::string::StringRef;
use crate::store::{Event, ExpiryUpdate, Key, KeyWriter, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::new("set", -3, execute_set)
        .flags("write denyoom")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access update variable_flags")])
        .key_finder(find_set_key)
        .doc(
            "key value [NX | XX | IFEQ value | IFNE value | IFDEQ digest | IFDNE digest] [GET] \
             [EX seconds | PX milliseconds | EXAT unix-seconds | PXAT unix-milliseconds | KEEPTTL]",
            "Stores a string in a key, replacing any existing value of any type.",
        ),
    Command::new("setnx", 3, execute_setnx)
        .flags("write denyoom fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "OW insert")])
        .doc("key value", "Sets a string unless the key exists."),
    Command::new("setex", 4, |cx, args, reply| execute_setex_generic(cx, args, reply, TimeFormat::Seconds))
        .flags("write denyoom")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "OW update")])
        .doc("key seconds value", "Sets a string with a TTL in seconds."),
    Command::new("psetex", 4, |cx, args, reply| execute_setex_generic(cx, args, reply, TimeFormat::Milliseconds))
        .flags("write denyoom")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "OW update")])
        .doc("key milliseconds value", "Sets a string with a TTL in milliseconds."),
    Command::new("getset", 3, execute_getset)
        .flags("write denyoom fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc("key value", "Sets a string and returns the previous value."),
    Command::new("mset", -3, execute_mset)
        .flags("write denyoom")
        .acl("string")
        .keys(&[KeySpec::range(1, -1, 2, "OW update")])
        .tips("request_policy:multi_shard response_policy:all_succeeded")
        .doc("key value [key value ...]", "Sets several strings at once."),
    Command::new("msetnx", -3, execute_msetnx)
        .flags("write denyoom")
        .acl("string")
        .keys(&[KeySpec::range(1, -1, 2, "OW insert")])
        .doc("key value [key value ...]", "Sets several strings unless any of the keys exists."),
    Command::new("msetex", -4, execute_msetex)
        .flags("write denyoom")
        .acl("string")
        .keys(&[KeySpec::new(KeySearchStart::Index(1), FindKeys::KeyNum { step: 2 }, "OW update")])
        .tips("request_policy:multi_shard response_policy:all_succeeded")
        .doc(
            "numkeys key value [key value ...] [NX | XX] \
             [EX seconds | PX milliseconds | EXAT unix-seconds | PXAT unix-milliseconds | KEEPTTL]",
            "Sets several strings with a common TTL.",
        ),
];

/// SET returns the old value only with GET (`ACCESS`), and otherwise reads it only for a comparison (`RW`).
fn find_set_key(args: &Args, on_key: &mut dyn FnMut(usize, KeyFlags)) {
    let has_option = |option| (3..args.len()).any(|index| args.is_keyword(index, option));
    let flags = match has_option("get") {
        true => KeyFlags::RW | KeyFlags::ACCESS,
        false if ["ifeq", "ifne", "ifdeq", "ifdne"].into_iter().any(has_option) => KeyFlags::RW,
        false => KeyFlags::OW,
    };
    on_key(1, flags | KeyFlags::UPDATE);
}

const SET_EVENT: Event = ValueType::String.create_event("set");

#[inline(always)]
fn store_string(key: &mut KeyWriter, value: BytesRef, expiry: ExpiryUpdate) {
    key.set_string(value, expiry);
    key.signal_modified(SET_EVENT);
    if let ExpiryUpdate::At(_) = expiry {
        key.signal_modified(Event::EXPIRE);
    }
}

/// If `is_condition_met` returns true, sets the key at `key_index` to the value at `value_index` and propagates the
/// change. An expiry time in the past deletes the key. Returns the result of `is_condition_met`.
#[inline]
fn store_string_if(
    cx: &mut Context,
    args: &Args,
    (key_index, value_index): (usize, usize),
    expiry: ExpiryUpdate,
    is_condition_met: impl FnOnce(&KeyWriter) -> Result<bool>,
) -> Result<bool> {
    let (key_name, value) = (args.get_key(key_index), args.get_bytes_ref(value_index));
    let is_already_expired =
        matches!(expiry, ExpiryUpdate::At(expires_at) if cx.engine.keyspace.is_already_expired(expires_at));
    let mut key = cx.lookup_write(key_name);
    if !is_condition_met(&key)? {
        return Ok(false);
    }
    if is_already_expired {
        let was_deleted = key.delete_key();
        drop(key);
        if was_deleted {
            cx.propagate_delete(key_name);
        }
        cx.engine.keyspace.stats.expired_keys += 1;
        return Ok(true);
    }
    store_string(&mut key, value, expiry);
    drop(key);
    if cx.is_propagation_enabled() && !is_in_propagated_form(args) {
        propagate_set(cx, key_name, &*value, expiry);
    }
    Ok(true)
}

/// Returns true for `SET key value PXAT time`, the form that a primary sends, which needs no rewriting.
fn is_in_propagated_form(args: &Args) -> bool {
    args.len() == 5 && args.is_keyword(0, "set") && args.is_keyword(3, "pxat")
}

/// Propagates an unconditional SET instead of the executing command.
pub(super) fn propagate_set(cx: &mut Context, key_name: Key, value: impl ToBulk, expiry: ExpiryUpdate) {
    cx.propagate_as(|writer| {
        let writer = writer.arg("SET").arg(key_name).arg(value);
        match expiry {
            ExpiryUpdate::Clear => writer,
            ExpiryUpdate::Keep => writer.arg("KEEPTTL"),
            ExpiryUpdate::At(expires_at) => writer.arg("PXAT").arg(expires_at),
        }
    });
}

fn execute_set(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.len() > 3 {
        return set_with_options(cx, args, reply);
    }
    store_string(&mut cx.lookup_write(args.get_key(1)), args.get_bytes_ref(2), ExpiryUpdate::Clear);
    reply.write_ok();
    Ok(())
}

fn set_with_options(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let options = StringOptions::parse(args, 3, OptionSyntax::Set)?;
    // Redis 8.8 accepts NX or XX after a comparison, and propagates both.
    if options.comparison.is_some() && options.must_exist.is_some() && !cx.is_replaying() {
        return Err(Error::SYNTAX);
    }
    let expiry = options.resolve_expiry(args, cx.now())?.unwrap_or(ExpiryUpdate::Clear);
    if options.return_old_value {
        write_string_reply(cx.lookup_read(args.get_key(1), ValueType::String)?, reply);
    }
    let limit = cx.inline_limit();
    let was_stored = store_string_if(cx, args, (1, 2), expiry, |key| {
        if options.must_exist.is_some_and(|must_exist| must_exist != key.entry().is_some()) {
            return Ok(false);
        }
        let Some((comparison, index)) = options.comparison else { return Ok(true) };
        comparison.is_satisfied(limit, key.get(ValueType::String)?.map(StringRef::from_entry), &args[index])
    })?;
    if !options.return_old_value {
        if was_stored { reply.write_ok() } else { reply.write_null() }
    }
    Ok(())
}

fn execute_setnx(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let was_stored = store_string_if(cx, args, (1, 2), ExpiryUpdate::Clear, |key| Ok(key.entry().is_none()))?;
    reply.write_integer(was_stored.into());
    Ok(())
}

fn execute_setex_generic(cx: &mut Context, args: &Args, reply: &mut Reply, format: TimeFormat) -> Result {
    let expires_at = format.parse_positive_expiry(args, 2, cx.now())?;
    store_string_if(cx, args, (1, 3), ExpiryUpdate::At(expires_at), |_| Ok(true))?;
    reply.write_ok();
    Ok(())
}

fn execute_getset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_string_reply(cx.lookup_read(args.get_key(1), ValueType::String)?, reply);
    store_string(&mut cx.lookup_write(args.get_key(1)), args.get_bytes_ref(2), ExpiryUpdate::Clear);
    Ok(())
}

/// Iterates over the keys in `pairs`, an argument range of alternating keys and values.
#[inline]
fn iter_pair_keys<'a>(args: &Args<'a>, pairs: Range<usize>) -> impl Iterator<Item = Key<'a>> + Clone + use<'a> {
    let args = *args;
    pairs.step_by(2).map(move |index| args.get_key(index))
}

#[inline]
fn store_pairs(cx: &mut Context, args: &Args) {
    cx.for_each_key(iter_pair_keys(args, 1..args.len()), |cx, pair_index, key| {
        store_string(&mut cx.lookup_write(key), args.get_bytes_ref(2 + pair_index * 2), ExpiryUpdate::Clear);
    });
}

fn execute_mset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.len().is_multiple_of(2) {
        return Err(Error::wrong_arity("mset"));
    }
    store_pairs(cx, args);
    reply.write_ok();
    Ok(())
}

fn execute_msetnx(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.len().is_multiple_of(2) {
        return Err(Error::wrong_arity("msetnx"));
    }
    let are_all_keys_new =
        iter_pair_keys(args, 1..args.len()).all(|key| !cx.engine.keyspace.check_key_exists(cx.db, key));
    if are_all_keys_new {
        store_pairs(cx, args);
    }
    reply.write_integer(are_all_keys_new.into());
    Ok(())
}

fn execute_msetex(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let key_count = args
        .parse_integer_in_range(1, 1..=i32::MAX.into())
        .map_err(|_| Error::new("ERR invalid numkeys value"))? as usize;
    if key_count > (args.len() - 2) / 2 {
        return Err(Error::new("ERR wrong number of key-value pairs"));
    }
    let pairs = 2..2 + key_count * 2;
    let options = StringOptions::parse(args, pairs.end, OptionSyntax::Msetex)?;
    let expiry = options.resolve_expiry(args, cx.now())?.unwrap_or(ExpiryUpdate::Clear);
    let is_allowed = options.must_exist.is_none_or(|must_exist| {
        iter_pair_keys(args, pairs.clone()).all(|key| cx.engine.keyspace.check_key_exists(cx.db, key) == must_exist)
    });
    if is_allowed {
        for index in pairs.step_by(2) {
            store_string_if(cx, args, (index, index + 1), expiry, |_| Ok(true))?;
        }
    }
    reply.write_integer(is_allowed.into());
    Ok(())
}
