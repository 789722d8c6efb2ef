//! Hash field expiration: commands that set, read and remove field TTLs.

use super::read::READ_KEY_SPECS;
use super::write::{READ_UPDATE_KEY_SPECS, UPDATE_KEY_SPECS, iter_field_names, set_pairs};
use super::{HSET_EVENT, open_hash_for_write};
use crate::commands::expiry_options::TimeFormat::{Milliseconds, Seconds, UnixMilliseconds, UnixSeconds};
use crate::commands::fields::ChangedFields;
use crate::commands::fields::arguments::{FieldCommand, FieldOptions, ParseContext};
use crate::commands::fields::expiry::{ExpiryChange, execute_expire, execute_persist, execute_ttl};
use crate::engine::{Args, Command, Context, Handler, Result};
use crate::protocol::Reply;
use crate::store::hash::HashType;
use crate::store::{Entry, ExpiryUpdate};

pub const COMMANDS: &[Command] = &[
    define_expire_command("hexpire", |cx, args, reply| execute_expire::<HashType>(cx, args, reply, Seconds)).doc(
        "key seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
        "Sets the TTL of fields in seconds.",
    ),
    define_expire_command("hpexpire", |cx, args, reply| execute_expire::<HashType>(cx, args, reply, Milliseconds)).doc(
        "key milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
        "Sets the TTL of fields in milliseconds.",
    ),
    define_expire_command("hexpireat", |cx, args, reply| execute_expire::<HashType>(cx, args, reply, UnixSeconds)).doc(
        "key unix-time-seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
        "Makes fields expire at a Unix time in seconds.",
    ),
    define_expire_command("hpexpireat", |cx, args, reply| {
        execute_expire::<HashType>(cx, args, reply, UnixMilliseconds)
    })
    .doc(
        "key unix-time-milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
        "Makes fields expire at a Unix time in milliseconds.",
    ),
    define_ttl_command("httl", |cx, args, reply| execute_ttl::<HashType>(cx, args, reply, Seconds))
        .tips("nondeterministic_output")
        .doc(FIELDS_USAGE, "Returns the remaining TTL of fields in seconds."),
    define_ttl_command("hpttl", |cx, args, reply| execute_ttl::<HashType>(cx, args, reply, Milliseconds))
        .tips("nondeterministic_output")
        .doc(FIELDS_USAGE, "Returns the remaining TTL of fields in milliseconds."),
    define_ttl_command("hexpiretime", |cx, args, reply| execute_ttl::<HashType>(cx, args, reply, UnixSeconds))
        .doc(FIELDS_USAGE, "Returns the Unix times at which fields expire, in seconds."),
    define_ttl_command("hpexpiretime", |cx, args, reply| execute_ttl::<HashType>(cx, args, reply, UnixMilliseconds))
        .doc(FIELDS_USAGE, "Returns the Unix times at which fields expire, in milliseconds."),
    Command::new("hpersist", -5, execute_persist::<HashType>)
        .flags("write fast")
        .acl("hash")
        .keys(UPDATE_KEY_SPECS)
        .members(4, 1)
        .doc(FIELDS_USAGE, "Removes the TTL from fields."),
    Command::new("hgetex", -5, execute_hgetex)
        .flags("write fast")
        .acl("hash")
        .keys(READ_UPDATE_KEY_SPECS)
        .members(-1, 0)
        .doc(
            "key [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST] \
         FIELDS numfields field [field ...]",
            "Returns the values of fields, and sets or removes their TTLs.",
        ),
    Command::new("hsetex", -6, execute_hsetex)
        .flags("write denyoom fast")
        .acl("hash")
        .keys(UPDATE_KEY_SPECS)
        .members(-2, 0)
        .doc(
            "key [NX | XX] [FNX | FXX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | \
         PXAT unix-time-milliseconds | KEEPTTL] FIELDS numfields field value [field value ...]",
            "Sets fields along with their TTLs.",
        ),
];

const FIELDS_USAGE: &str = "key FIELDS numfields field [field ...]";

const fn define_expire_command(name: &'static str, handler: Handler) -> Command {
    Command::new(name, -6, handler).flags("write fast").acl("hash").keys(UPDATE_KEY_SPECS).members(5, 1)
}

const fn define_ttl_command(name: &'static str, handler: Handler) -> Command {
    Command::new(name, -5, handler).flags("readonly fast").acl("hash").keys(READ_KEY_SPECS).members(4, 1)
}

fn execute_hgetex(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (parse_context, is_propagation_enabled) = (ParseContext::from(&*cx), cx.is_propagation_enabled());
    let mut hash = open_hash_for_write(cx, args)?;
    let FieldOptions { expiry, field_range, .. } =
        FieldOptions::parse::<HashType>(args, FieldCommand::Hgetex, parse_context)?;
    let (names, expires_at) = (args.get_keys(field_range), expiry.and_then(|expiry| expiry.apply_to(None)));
    hash.expire_fields(names.clone());
    if expiry.is_some() {
        hash.enable_field_expiry();
    }
    reply.write_array_len(names.len());
    let mut changed_fields = ChangedFields::new(&hash, is_propagation_enabled);
    for name in names {
        let field = hash.get(name);
        reply.write_optional_bulk(field.map(|field| field.value));
        if expiry.is_some() && field.is_some_and(|field| field.expires_at.or(expires_at).is_some()) {
            hash.set_field_expires_at(name, expires_at);
            changed_fields.push(name);
        }
    }
    let change = ExpiryChange::from_expires_at(expires_at, &hash);
    changed_fields.signal(&mut hash, change.to_event::<HashType>());
    drop(hash);
    change.propagate::<HashType>(cx, &args[1], None, changed_fields.iter());
    Ok(())
}

fn execute_hsetex(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let options = FieldOptions::parse::<HashType>(args, FieldCommand::Hsetex, ParseContext::from(&*cx))?;
    let (expiry, field_range) = (options.expiry, options.field_range.clone());
    let iter_names = || iter_field_names(args, field_range.clone());
    let mut hash = open_hash_for_write(cx, args)?;
    // Only FXX, NX and XX can reject the command if the hash has become empty.
    if options.must_exist == Some(true) || options.must_key_exist.is_some() {
        hash.expire_fields(iter_names());
    } else {
        hash.expire_fields_before_set(iter_names());
    }
    let is_allowed = options.is_allowed(&hash, iter_names());
    reply.write_integer(is_allowed.into());
    if !is_allowed {
        return Ok(());
    }
    let Some(ExpiryUpdate::At(expires_at)) = expiry else {
        set_pairs(&mut hash, args, field_range.clone(), expiry.unwrap_or(ExpiryUpdate::Clear));
        drop(hash);
        // Valkey rejects options that follow the fields.
        cx.propagate_as(|writer| {
            let prefix = match expiry {
                Some(_) => writer.arg("HSETEX").arg(&args[1]).args(["KEEPTTL", "FIELDS"]).arg(field_range.len() / 2),
                None => writer.arg("HSET").arg(&args[1]),
            };
            prefix.args(field_range.map(|index| &args[index]))
        });
        return Ok(());
    };
    let change = ExpiryChange::from_expires_at(Some(expires_at), &hash);
    hash.enable_field_expiry();
    if change == ExpiryChange::DeleteField {
        // No value is stored, but the events are those of setting and deleting the fields, and of creating and deleting
        // the key if it did not exist.
        if hash.key_writer().entry().is_none_or(Entry::is_empty_collection) {
            hash.set(args.get_key(field_range.start), b"", ExpiryUpdate::Clear);
        }
        hash.signal_fields_modified(HSET_EVENT, iter_names());
        iter_names().for_each(|name| hash.set_field_expires_at(name, Some(expires_at)));
    } else {
        set_pairs(&mut hash, args, field_range.clone(), ExpiryUpdate::At(expires_at));
    }
    hash.signal_second_event(change.to_event::<HashType>(), iter_names());
    drop(hash);
    match change {
        ExpiryChange::DeleteField => change.propagate::<HashType>(cx, &args[1], None, iter_names()),
        _ => cx.propagate_as(|writer| {
            let prefix = writer.arg("HSETEX").arg(&args[1]).arg("PXAT").arg(expires_at);
            prefix.arg("FIELDS").arg(field_range.len() / 2).args(field_range.clone().map(|index| &args[index]))
        }),
    }
    Ok(())
}
