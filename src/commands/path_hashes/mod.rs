//! Valkey's path hash commands. As in Valkey, each validates all its arguments before it looks up the key.

mod field_group;
mod prefixes;
mod read;
mod scan;
#[cfg(test)]
mod tests;
mod write;

use super::family::CommandFamily;
use crate::engine::{Args, Command, Context, Error, Handler, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::hash::HashRef;
use crate::store::path_hash::PathHash;
use crate::store::{Key, ValueType};

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("pathhash", write::COMMANDS),
    CommandFamily::new("pathhash", read::COMMANDS),
    CommandFamily::new("pathhash", prefixes::COMMANDS),
    CommandFamily::new("pathhash", scan::COMMANDS),
];

const READ_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RO access")];

const fn define_read_command(name: &'static str, arity: i32, handler: Handler) -> Command {
    Command::new(name, arity, handler).flags("readonly").acl("pathhash").keys(READ_KEY_SPECS)
}

/// Looks up the path hash at argument 1.
#[inline]
fn read_path_hash<'a>(cx: &'a mut Context, args: &Args) -> Result<Option<&'a PathHash>> {
    Ok(cx.lookup_read(args.get_key(1), ValueType::PathHash)?.map(PathHash::from_entry))
}

/// Looks up the fields of the path at argument 2.
#[inline]
fn read_fields<'a>(cx: &'a mut Context, args: &Args) -> Result<Option<HashRef<'a>>> {
    Ok(read_path_hash(cx, args)?.and_then(|path_hash| path_hash.get_fields(&args[2])))
}

/// Parses the argument at `index` as a count of at least `min`.
fn parse_count(args: &Args, index: usize, min: i64) -> Result<usize> {
    Ok(usize::try_from(args.parse_integer_in_range(index, min..=i64::MAX)?).unwrap_or(usize::MAX))
}

/// Stores the result of `parse` in `option`. A repeated option is a syntax error.
fn set_option<T>(option: &mut Option<T>, parse: impl FnOnce() -> Result<T>) -> Result {
    option.is_none().ok_or(Error::SYNTAX)?;
    *option = Some(parse()?);
    Ok(())
}

/// Writes the value of each of `names`, or null, without an array header.
#[inline]
fn write_values<'k>(fields: Option<HashRef>, names: impl Iterator<Item = Key<'k>>, reply: &mut Reply) {
    reply.write_elements(names, |reply, name| {
        reply.write_optional_bulk(fields.and_then(|fields| fields.get(name)).map(|field| field.value))
    });
}

/// Writes a map of all `fields`.
fn write_field_map(fields: HashRef, reply: &mut Reply) {
    reply.write_map_len(fields.len());
    reply.write_elements(fields.iter(), |reply, field| {
        reply.write_bulk(field.name);
        reply.write_bulk(field.value);
    });
}
