//! Hash commands.
//!
//! A command that reads or sets a value deletes the expired fields named in its arguments, and skips other expired
//! fields. As in Redis, only HLEN and HDEL count an expired field that has not been deleted yet.

mod field_expiry;
mod read;
#[cfg(test)]
mod tests;
mod write;

use super::family::CommandFamily;
use super::fields::{self, FieldCommands};
use crate::engine::{Args, Context, Result};
use crate::store::hash::{HashType, HashWriter};
use crate::store::{Event, ValueType};

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("hash", read::COMMANDS),
    CommandFamily::new("hash", write::COMMANDS),
    CommandFamily::new("hash", field_expiry::COMMANDS),
];

const HSET_EVENT: Event = ValueType::Hash.create_event("hset");

impl FieldCommands for HashType {
    const NOUN: &str = "field";
    const COUNT_PARAMETER: &str = "numFields";
    const CONDITION_KEYWORDS: [&str; 2] = ["FXX", "FNX"];
    const PERSIST_COMMAND: &str = "HPERSIST";
    const EXPIRE_EVENT: Event = ValueType::Hash.create_event("hexpire");
    const PERSIST_EVENT: Event = ValueType::Hash.create_event("hpersist");
    const DELETE_EVENT: Event = ValueType::Hash.create_event("hdel");
    const IS_EXPIRY_ENABLED_EAGERLY: bool = true;
}

/// Looks up the hash at argument 1 for writing.
#[inline(always)]
fn open_hash_for_write<'a>(cx: &'a mut Context, args: &Args<'a>) -> Result<HashWriter<'a>> {
    fields::open_for_write(cx, args.get_key(1))
}
