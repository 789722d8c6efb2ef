//! Increment and decrement commands. A missing key counts as 0, and the TTL is preserved.

use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::long_double::LongDouble;
use crate::protocol::number::parse_i64;
use crate::protocol::{Reply, ToBulk};
use crate::store::{Event, KeyWriter, ValueType, string};

pub const COMMANDS: &[Command] = &[
    Command::new("incr", 2, |cx, args, reply| execute_incr_generic(cx, args, reply, 1))
        .flags("write denyoom fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc("key", "Adds one to an integer."),
    Command::new("decr", 2, |cx, args, reply| execute_incr_generic(cx, args, reply, -1))
        .flags("write denyoom fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc("key", "Subtracts one from an integer."),
    Command::new("incrby", 3, |cx, args, reply| execute_incr_generic(cx, args, reply, args.parse_integer(2)?))
        .flags("write denyoom fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc("key increment", "Adds to an integer."),
    Command::new("decrby", 3, execute_decrby)
        .flags("write denyoom fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc("key decrement", "Subtracts from an integer."),
    Command::new("incrbyfloat", 3, execute_incrbyfloat)
        .flags("write denyoom fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc("key increment", "Adds to a floating-point number."),
];

pub const INCRBY_EVENT: Event = ValueType::String.create_event("incrby");
pub const INCRBYFLOAT_EVENT: Event = ValueType::String.create_event("incrbyfloat");

/// Parses the value of `key` as an integer, or returns 0 if the key does not exist.
#[inline]
pub fn read_integer(key: &KeyWriter) -> Result<i64> {
    // A string too long to be stored inline in the entry cannot be an integer. For such a string `packed` returns no
    // bytes, so parsing fails.
    key.get(ValueType::String)?.map_or(Some(0), |entry| parse_i64(entry.packed())).ok_or(Error::NOT_INTEGER)
}

/// Parses the value of `key` as a float, or returns 0 if the key does not exist.
pub fn read_float(key: &KeyWriter) -> Result<LongDouble> {
    let entry = key.get(ValueType::String)?;
    // As in `read_integer`, a string that is not inline is too long to be a number.
    entry.map_or(Some(LongDouble::ZERO), |entry| LongDouble::parse(entry.packed())).ok_or(Error::NOT_FLOAT)
}

/// Stores `number` in `key` and records `event`.
#[inline]
pub fn store_number(key: &mut KeyWriter, number: impl ToBulk, event: Event) -> Result {
    number.with_bytes(|digits| key.get_string_for_overwrite(digits.len()).map(|it| string::set_digits(it, digits)))?;
    key.signal_modified(event);
    Ok(())
}

#[inline]
fn execute_incr_generic(cx: &mut Context, args: &Args, reply: &mut Reply, increment: i64) -> Result {
    let mut key = cx.lookup_write(args.get_key(1));
    let sum = read_integer(&key)?.checked_add(increment).ok_or(Error::OVERFLOW)?;
    reply.write_integer(sum);
    store_number(&mut key, sum, INCRBY_EVENT)
}

fn execute_decrby(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    execute_incr_generic(
        cx,
        args,
        reply,
        args.parse_integer(2)?.checked_neg().ok_or(Error::new("ERR decrement would overflow"))?,
    )
}

fn execute_incrbyfloat(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut key = cx.lookup_write(args.get_key(1));
    let sum = read_float(&key)?.checked_add(LongDouble::parse(&args[2]).ok_or(Error::NOT_FLOAT)?);
    let digits = sum.ok_or(Error::new("ERR increment would produce NaN or Infinity"))?.to_bytes();
    store_number(&mut key, &digits, INCRBYFLOAT_EVENT)?;
    drop(key);
    cx.propagate_as(|writer| writer.arg("SET").arg(&args[1]).arg(&digits).arg("KEEPTTL"));
    reply.write_bulk(digits);
    Ok(())
}
