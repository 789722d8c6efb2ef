//! Stream commands.
//!
//! Commands that depend on the clock or on the boundaries of storage blocks are propagated in deterministic form: XADD
//! with the generated ID and an exact trim, and reads and claims as the commands that [`session`] writes.

mod acknowledge;
mod add;
mod arguments;
mod claim;
mod delivery;
mod groups;
mod info;
mod pending;
#[cfg(test)]
mod producer_tests;
mod producers;
mod propagation;
mod quota;
mod range;
mod read;
mod session;
#[cfg(test)]
mod tests;
mod work;

use super::family::CommandFamily;
use crate::engine::{Context, Error, Result, format_excerpt};
use crate::protocol::Reply;
use crate::store::stream::{Stream, StreamEntry};
use crate::store::{Event, Key, KeyWriter, ValueType};

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("stream", add::COMMANDS),
    CommandFamily::new("stream", producers::COMMANDS),
    CommandFamily::new("stream", range::COMMANDS),
    CommandFamily::new("stream", read::COMMANDS),
    CommandFamily::new("stream", groups::COMMANDS),
    CommandFamily::new("stream", acknowledge::COMMANDS),
    CommandFamily::new("stream", claim::COMMANDS),
    CommandFamily::new("stream", pending::COMMANDS),
    CommandFamily::new("stream", info::COMMANDS),
];

const fn create_stream_event(name: &'static str) -> Event {
    ValueType::Stream.create_event(name)
}

fn read_stream<'a>(cx: &'a mut Context, key: Key) -> Result<Option<&'a Stream>> {
    Ok(cx.lookup_read(key, ValueType::Stream)?.map(Stream::from_entry))
}

/// Returns the stream at `key` without counting as an access, for a command that also looks it up.
fn peek_stream<'a>(cx: &'a Context, key: Key) -> Option<&'a Stream> {
    cx.engine.keyspace.peek_entry(cx.db, key)?.as_object()
}

fn get_stream_mut<'a>(writer: &'a mut KeyWriter) -> Result<Option<&'a mut Stream>> {
    Ok(writer.get_mut(ValueType::Stream)?.map(Stream::from_entry_mut))
}

fn build_no_key_or_group_error(key: &[u8], group: &[u8]) -> Error {
    format!("NOGROUP No such key '{}' or consumer group '{}'", format_excerpt(key), format_excerpt(group)).into()
}

fn build_no_group_error(key: &[u8], group: &[u8]) -> Error {
    format!("NOGROUP No such consumer group '{}' for key name '{}'", format_excerpt(group), format_excerpt(key)).into()
}

/// Writes the ID and fields of `entry` as two elements of an array whose header the caller has written.
fn write_id_and_fields(reply: &mut Reply, entry: StreamEntry) {
    reply.write_bulk(entry.id);
    reply.write_array_len(entry.count_fields_and_values());
    entry.visit_fields_and_values(
        #[inline(always)]
        |field_or_value| reply.write_bulk(field_or_value),
    );
}

fn write_entry(reply: &mut Reply, entry: StreamEntry) {
    reply.write_array_len(2);
    write_id_and_fields(reply, entry);
}

/// Writes an array of the first `count` of `items`, which must have that many. The reply may be streamed.
fn write_array<T>(
    reply: &mut Reply,
    count: usize,
    items: impl Iterator<Item = T>,
    write_item: impl FnMut(&mut Reply, T),
) {
    reply.write_array_len(count);
    reply.write_elements(items.take(count), write_item);
}
