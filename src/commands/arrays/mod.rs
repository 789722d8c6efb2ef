//! Array commands.

mod aggregate;
mod arguments;
mod grep;
mod info;
mod read;
mod regex;
mod ring;
#[cfg(test)]
mod tests;
mod write;

use super::family::CommandFamily;
use crate::engine::{Args, Command, Context, KeySpec, Result};
use crate::protocol::{Reply, ToBulk};
use crate::store::array::{self, ArrayRef, Element};
use crate::store::{Entry, KeyWriter, ValueType};

pub const FAMILIES: &[CommandFamily] = &[
    define_family(write::COMMANDS),
    define_family(read::COMMANDS),
    define_family(ring::COMMANDS),
    define_family(aggregate::COMMANDS),
    define_family(grep::COMMANDS),
    define_family(info::COMMANDS),
];

const READ_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RO access")];
const UPDATE_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW update")];

const fn define_family(commands: &'static [Command]) -> CommandFamily {
    CommandFamily::new("array", commands)
}

/// Looks up the command's key. A missing key is an empty array.
#[inline]
fn lookup_array<'a>(cx: &'a mut Context, args: &Args) -> Result<ArrayRef<'a>> {
    Ok(cx.lookup_read(args.get_key(1), ValueType::Array)?.map(ArrayRef::from_entry).unwrap_or_default())
}

/// Returns the entry of the command's key, after creating an empty array if there is none.
#[inline]
fn get_or_create_entry<'a>(key: &'a mut KeyWriter, args: &Args) -> Result<&'a mut Entry> {
    if key.entry().is_none() {
        key.set_entry(array::create_entry(&args[1], None));
    }
    Ok(key.get_mut(ValueType::Array)?.expect("the key exists"))
}

/// Writes an index or a length. One that does not fit in an integer reply is a big number.
#[inline]
fn write_index(reply: &mut Reply, index: u64) {
    match i64::try_from(index) {
        Ok(index) => reply.write_integer(index),
        Err(_) => index.with_bytes(|digits| reply.write_big_number(digits)),
    }
}

#[inline(always)]
fn write_element(reply: &mut Reply, element: Element) {
    match element {
        Element::Integer(integer) => reply.write_bulk(integer),
        Element::Text(text) => reply.write_shared_bulk(text),
    }
}

#[inline]
fn write_index_and_element(reply: &mut Reply, index: u64, element: Element) {
    reply.write_array_len(2);
    write_index(reply, index);
    write_element(reply, element);
}
