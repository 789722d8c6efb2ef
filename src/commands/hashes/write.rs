//! Commands that set, increment and delete hash fields.

use std::ops::Range;

use super::{HSET_EVENT, open_hash_for_write};
use crate::commands::fields::{ChangedFields, FieldCommands, arguments};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::long_double::LongDouble;
use crate::protocol::number::parse_i64;
use crate::protocol::{Reply, ToBulk};
use crate::store::hash::{HashType, HashWriter};
use crate::store::{ExpiryUpdate, Key, ValueType};

pub const UPDATE_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW update")];
pub const READ_UPDATE_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW access update")];

pub const COMMANDS: &[Command] = &[
    Command::new("hset", -4, execute_hset)
        .flags("write denyoom fast")
        .acl("hash")
        .keys(UPDATE_KEY_SPECS)
        .members(2, 2)
        .doc(
            "key field value [field value ...]",
            "Sets fields, removes their TTLs, and returns the number of new fields.",
        ),
    Command::new("hmset", -4, execute_hmset)
        .flags("write denyoom fast")
        .acl("hash")
        .keys(UPDATE_KEY_SPECS)
        .members(2, 2)
        .doc("key field value [field value ...]", "Sets fields like HSET, but replies with OK."),
    Command::new("hsetnx", 4, execute_hsetnx)
        .flags("write denyoom fast")
        .acl("hash")
        .keys(&[KeySpec::at_index(1, "RW insert")])
        .members(2, 0)
        .doc("key field value", "Sets a field unless it exists."),
    Command::new("hincrby", 4, execute_hincrby)
        .flags("write denyoom fast")
        .acl("hash")
        .keys(READ_UPDATE_KEY_SPECS)
        .members(2, 0)
        .doc("key field increment", "Adds to the integer in a field. A missing field counts as 0."),
    Command::new("hincrbyfloat", 4, execute_hincrbyfloat)
        .flags("write denyoom fast")
        .acl("hash")
        .keys(READ_UPDATE_KEY_SPECS)
        .members(2, 0)
        .doc("key field increment", "Adds to the number in a field. A missing field counts as 0."),
    Command::new("hdel", -3, execute_hdel)
        .flags("write fast")
        .acl("hash")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .members(2, 1)
        .doc("key field [field ...]", "Removes fields, and returns the number removed."),
    Command::new("hgetdel", -5, execute_hgetdel)
        .flags("write fast")
        .acl("hash")
        .keys(&[KeySpec::at_index(1, "RW access delete")])
        .members(4, 1)
        .doc("key FIELDS numfields field [field ...]", "Removes fields, and returns their values."),
];

/// Iterates over the field names in `pairs`, an argument range of alternating names and values.
#[inline]
pub fn iter_field_names<'a>(args: &Args<'a>, pairs: Range<usize>) -> impl ExactSizeIterator<Item = Key<'a>> {
    pairs.step_by(2).map(|index| args.get_key(index))
}

/// Sets the field-value pairs in the argument range `pairs`. Returns the number of new fields.
#[inline]
pub fn set_pairs(hash: &mut HashWriter, args: &Args, pairs: Range<usize>, expiry: ExpiryUpdate) -> usize {
    hash.reserve(pairs.len() / 2);
    let added_count =
        pairs.clone().step_by(2).filter(|&index| hash.set(args.get_key(index), &args[index + 1], expiry)).count();
    hash.signal_fields_modified(HSET_EVENT, iter_field_names(args, pairs));
    added_count
}

#[inline]
fn set_all_pairs(cx: &mut Context, args: &Args, command_name: &str) -> Result<usize> {
    if !args.len().is_multiple_of(2) {
        return Err(Error::wrong_arity(command_name));
    }
    let mut hash = open_hash_for_write(cx, args)?;
    hash.expire_fields_before_set(iter_field_names(args, 2..args.len()));
    Ok(set_pairs(&mut hash, args, 2..args.len(), ExpiryUpdate::Clear))
}

fn execute_hset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(set_all_pairs(cx, args, "hset")?);
    Ok(())
}

fn execute_hmset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    set_all_pairs(cx, args, "hmset")?;
    reply.write_ok();
    Ok(())
}

/// Opens the hash for writing and deletes the field at argument 2 if it has expired. Returns the hash and the field
/// name.
#[inline]
fn open_field<'a>(cx: &'a mut Context, args: &Args<'a>) -> Result<(HashWriter<'a>, Key<'a>)> {
    let (mut hash, name) = (open_hash_for_write(cx, args)?, args.get_key(2));
    hash.expire_fields([name]);
    Ok((hash, name))
}

fn execute_hsetnx(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut hash, name) = open_field(cx, args)?;
    reply.write_count(if hash.get(name).is_some() { 0 } else { set_pairs(&mut hash, args, 2..4, ExpiryUpdate::Clear) });
    Ok(())
}

fn execute_hincrby(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let increment = args.parse_integer(3)?;
    let (mut hash, name) = open_field(cx, args)?;
    let old_value = hash.get(name).map_or(Some(0), |field| parse_i64(field.value));
    let old_value = old_value.ok_or(Error::new("ERR hash value is not an integer"))?;
    let sum = old_value.checked_add(increment).ok_or(Error::OVERFLOW)?;
    sum.with_bytes(|digits| hash.set(name, digits, ExpiryUpdate::Keep));
    hash.signal_fields_modified(ValueType::Hash.create_event("hincrby"), [name]);
    reply.write_integer(sum);
    Ok(())
}

fn execute_hincrbyfloat(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let increment = LongDouble::parse(&args[3]).ok_or(Error::NOT_FLOAT)?;
    if !increment.is_finite() {
        return Err(Error::new("ERR value is NaN or Infinity"));
    }
    let (mut hash, name) = open_field(cx, args)?;
    let (old_value, expires_at) = hash.get(name).map_or((&b"0"[..], None), |field| (field.value, field.expires_at));
    let old_value = LongDouble::parse(old_value).ok_or(Error::new("ERR hash value is not a float"))?;
    let sum =
        old_value.checked_add(increment).ok_or(Error::new("ERR increment would produce NaN or Infinity"))?.to_bytes();
    hash.set(name, &sum, ExpiryUpdate::Keep);
    hash.signal_fields_modified(ValueType::Hash.create_event("hincrbyfloat"), [name]);
    drop(hash);
    cx.propagate_as(|writer| match expires_at {
        Some(_) => writer.arg("HSETEX").arg(&args[1]).args(["KEEPTTL", "FIELDS", "1"]).arg(&args[2]).arg(&sum),
        None => writer.arg("HSET").arg(&args[1]).arg(&args[2]).arg(&sum),
    });
    reply.write_bulk(sum);
    Ok(())
}

fn execute_hdel(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut hash = open_hash_for_write(cx, args)?;
    let mut removed_fields = ChangedFields::new(&hash, false);
    args.get_keys(2..args.len()).filter(|&name| hash.remove(name)).for_each(|name| removed_fields.push(name));
    removed_fields.signal(&mut hash, HashType::DELETE_EVENT);
    reply.write_count(removed_fields.count());
    Ok(())
}

fn execute_hgetdel(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut hash = open_hash_for_write(cx, args)?;
    let names = args.get_keys(arguments::parse_fields_after_key::<HashType>(args)?);
    hash.expire_fields(names.clone());
    reply.write_array_len(names.len());
    let mut removed_fields = ChangedFields::new(&hash, false);
    for name in names.clone() {
        reply.write_optional_bulk(hash.get(name).map(|field| field.value));
        if hash.remove(name) {
            removed_fields.push(name);
        }
    }
    removed_fields.signal(&mut hash, HashType::DELETE_EVENT);
    drop(hash);
    if removed_fields.count() > 0 {
        cx.propagate_as(|writer| writer.arg("HDEL").arg(&args[1]).args(names));
    }
    Ok(())
}
