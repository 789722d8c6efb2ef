//! Key expiration: commands that set, read and remove key TTLs.

use crate::commands::expiry_options::TimeFormat::{self, Milliseconds, Seconds, UnixMilliseconds, UnixSeconds};
use crate::commands::expiry_options::{ExpireCondition, build_invalid_expire_error};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::{Entry, Event, Key, Millis};

pub const COMMANDS: &[Command] = &[
    Command::new("expire", -3, |cx, args, reply| execute_expire_generic(cx, args, reply, Seconds))
        .flags("write fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key seconds [NX | XX | GT | LT]", "Sets the TTL of a key in seconds."),
    Command::new("pexpire", -3, |cx, args, reply| execute_expire_generic(cx, args, reply, Milliseconds))
        .flags("write fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key milliseconds [NX | XX | GT | LT]", "Sets the TTL of a key in milliseconds."),
    Command::new("expireat", -3, |cx, args, reply| execute_expire_generic(cx, args, reply, UnixSeconds))
        .flags("write fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key unix-seconds [NX | XX | GT | LT]", "Makes a key expire at a Unix time in seconds."),
    Command::new("pexpireat", -3, |cx, args, reply| execute_expire_generic(cx, args, reply, UnixMilliseconds))
        .flags("write fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key unix-milliseconds [NX | XX | GT | LT]", "Makes a key expire at a Unix time in milliseconds."),
    Command::new("ttl", 2, |cx, args, reply| execute_ttl_generic(cx, args, reply, Seconds))
        .flags("readonly fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .tips("nondeterministic_output")
        .doc("key", "Returns the seconds until a key expires."),
    Command::new("pttl", 2, |cx, args, reply| execute_ttl_generic(cx, args, reply, Milliseconds))
        .flags("readonly fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .tips("nondeterministic_output")
        .doc("key", "Returns the milliseconds until a key expires."),
    Command::new("expiretime", 2, |cx, args, reply| execute_ttl_generic(cx, args, reply, UnixSeconds))
        .flags("readonly fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key", "Returns when a key expires, as a Unix time in seconds."),
    Command::new("pexpiretime", 2, |cx, args, reply| execute_ttl_generic(cx, args, reply, UnixMilliseconds))
        .flags("readonly fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key", "Returns when a key expires, as a Unix time in milliseconds."),
    Command::new("persist", 2, execute_persist)
        .flags("write fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key", "Removes the TTL of a key."),
];

/// Sets the key's expiry time and propagates PEXPIREAT, or, if `expires_at` is in the past, deletes the key and
/// propagates DEL or UNLINK. `is_condition_met` receives the current expiry time. Returns true if the key changed.
#[inline]
pub fn set_key_expiry(
    cx: &mut Context,
    key_name: Key,
    expires_at: Millis,
    is_condition_met: impl FnOnce(Option<Millis>) -> bool,
) -> bool {
    let (is_already_expired, lazy) =
        (cx.engine.keyspace.is_already_expired(expires_at), cx.engine.keyspace.lazy_free_options.on_expire);
    let mut key = cx.lookup_write(key_name);
    if !key.entry().map(Entry::expires_at).is_some_and(is_condition_met) {
        return false;
    }
    if is_already_expired {
        key.delete_key_with_lazy_free(lazy);
        drop(key);
        cx.propagate_as(|writer| writer.arg(if lazy { "UNLINK" } else { "DEL" }).arg(key_name));
    } else {
        key.set_expires_at(Some(expires_at));
        key.signal_modified(Event::EXPIRE);
        drop(key);
        cx.propagate_as(|writer| writer.arg("PEXPIREAT").arg(key_name).arg(expires_at));
    }
    true
}

/// Removes the key's TTL and propagates PERSIST. Returns true if the key had a TTL.
pub fn persist_key(cx: &mut Context, key_name: Key) -> bool {
    let mut key = cx.lookup_write(key_name);
    if key.entry().and_then(Entry::expires_at).is_none() {
        return false;
    }
    key.set_expires_at(None);
    key.signal_modified(Event::PERSIST);
    drop(key);
    cx.propagate_as(|writer| writer.arg("PERSIST").arg(key_name));
    true
}

/// Unlike most errors, this error quotes `option` without limiting its length.
#[cold]
fn build_unsupported_option_error(option: &[u8]) -> Error {
    let text = String::from_utf8_lossy(option.split(|&byte| byte == 0).next().unwrap_or_default());
    format!("ERR Unsupported option {}", text.trim_end_matches(['\r', '\n'])).into()
}

/// Parses the NX, XX, GT and LT options into an array indexed by enum discriminant.
#[inline]
fn parse_conditions(args: &Args) -> Result<[Option<ExpireCondition>; 4]> {
    let mut conditions = [None; 4];
    for option in args.iter_from(3) {
        let condition = ExpireCondition::from_option(option).ok_or_else(|| build_unsupported_option_error(option))?;
        conditions[condition as usize] = Some(condition);
    }
    let has_condition = |condition: ExpireCondition| conditions[condition as usize].is_some();
    if has_condition(ExpireCondition::Nx) && conditions.iter().flatten().count() > 1 {
        return Err(Error::new("ERR NX and XX, GT or LT options at the same time are not compatible"));
    }
    if has_condition(ExpireCondition::Gt) && has_condition(ExpireCondition::Lt) {
        return Err(Error::new("ERR GT and LT options at the same time are not compatible"));
    }
    Ok(conditions)
}

#[inline]
fn execute_expire_generic(cx: &mut Context, args: &Args, reply: &mut Reply, format: TimeFormat) -> Result {
    let conditions = parse_conditions(args)?;
    let expires_at =
        format.to_expires_at(args.parse_integer(2)?, cx.now()).ok_or_else(|| build_invalid_expire_error(args))?;
    let is_condition_met = |current_expires_at| {
        conditions.iter().flatten().all(|condition| condition.is_satisfied(current_expires_at, expires_at))
    };
    reply.write_integer(set_key_expiry(cx, args.get_key(1), expires_at, is_condition_met).into());
    Ok(())
}

#[inline]
fn execute_ttl_generic(cx: &mut Context, args: &Args, reply: &mut Reply, format: TimeFormat) -> Result {
    let (base_time_ms, unit_ms) = (format.base_time_ms(cx.now()), format.unit_ms());
    reply.write_integer(match cx.engine.keyspace.lookup_read_no_touch(cx.db, args.get_key(1)).map(Entry::expires_at) {
        None => -2,
        Some(None) => -1,
        Some(Some(expires_at)) => {
            let milliseconds = expires_at.saturating_sub(base_time_ms).max(0);
            milliseconds / unit_ms + i64::from(milliseconds % unit_ms * 2 >= unit_ms)
        }
    });
    Ok(())
}

fn execute_persist(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_integer(persist_key(cx, args.get_key(1)).into());
    Ok(())
}
