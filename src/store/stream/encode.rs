//! Encodes a stream value: one node per block, then the counters, then the consumer groups, then the producers.
//!
//! ```text
//! node:   first ID | listpack of: live count, deleted count, field count, field names, 0, entries
//! entry:  flags, ms and seq relative to the first ID, values or (field count, fields and values), element count
//! ```

use std::io::Result;

use super::producer_codec::write_producers;
use super::{ConsumerGroup, RELEASED_CONSUMER_NAME, Stream, StreamEntry, StreamId};
use crate::rdb::listpack::ListpackBuilder;
use crate::rdb::{DynOutput, tag};
use crate::store::Millis;

/// The flag of a deleted entry.
pub(super) const DELETED_FLAG: i64 = 1;
/// The flag of an entry that has the same field names as its node.
pub(super) const SAME_FIELDS_FLAG: i64 = 2;
/// Encodings before version 5 cannot represent entries released by XNACK, so a placeholder consumer owns them. Its
/// name starts with [`RELEASED_CONSUMER_NAME`], and this seen time distinguishes it from real consumers.
pub(super) const PLACEHOLDER_SEEN_TIME: i64 = -1;

pub(super) fn write_stream(out: &mut DynOutput, tag: u8, stream: &Stream) -> Result<()> {
    let entries = &stream.entries;
    let (mut listpack, mut block) = (ListpackBuilder::default(), Vec::new());
    out.write_count(entries.block_count());
    for entries in entries.iter_blocks() {
        block.clear();
        block.extend(entries);
        out.write_string(&encode_raw_id(block[0].id))?;
        out.write_string(encode_node(&mut listpack, &block))?;
    }
    out.write_count(entries.len());
    [entries.last_id, entries.first_id(), entries.max_deleted_id].into_iter().for_each(|id| write_stream_id(out, id));
    out.write_length(entries.entries_added);
    out.write_count(stream.groups.len());
    stream.groups.iter().try_for_each(|(name, group)| {
        out.write_string(name)?;
        write_consumer_group(out, tag, group)
    })?;
    if tag >= tag::STREAM_4 { write_producers(out, &stream.producers) } else { Ok(()) }
}

pub(super) fn write_stream_id(out: &mut DynOutput, id: StreamId) {
    out.write_length(id.ms);
    out.write_length(id.seq);
}

fn encode_raw_id(id: StreamId) -> [u8; 16] {
    id.to_u128().to_be_bytes()
}

fn encode_node<'a>(listpack: &'a mut ListpackBuilder, entries: &[StreamEntry]) -> &'a [u8] {
    let first_entry = entries[0];
    let names = first_entry.iter_fields_and_values().step_by(2);
    listpack.start();
    [entries.len(), 0, first_entry.count_fields_and_values() / 2]
        .into_iter()
        .for_each(|count| listpack.push_integer(count as i64));
    names.clone().for_each(|name| listpack.push_string(name));
    listpack.push_integer(0);
    for entry in entries {
        let has_same_names = entry.iter_fields_and_values().step_by(2).eq(names.clone());
        let field_count = entry.count_fields_and_values() as i64 / 2;
        listpack.push_integer(if has_same_names { SAME_FIELDS_FLAG } else { 0 });
        listpack.push_integer(entry.id.ms.wrapping_sub(first_entry.id.ms) as i64);
        listpack.push_integer(entry.id.seq.wrapping_sub(first_entry.id.seq) as i64);
        if has_same_names {
            entry.iter_fields_and_values().skip(1).step_by(2).for_each(|value| listpack.push_string(value));
            listpack.push_integer(3 + field_count);
        } else {
            listpack.push_integer(field_count);
            entry.iter_fields_and_values().for_each(|element| listpack.push_string(element));
            listpack.push_integer(4 + 2 * field_count);
        }
    }
    listpack.finish()
}

fn write_consumer_group(out: &mut DynOutput, tag: u8, group: &ConsumerGroup) -> Result<()> {
    write_stream_id(out, group.last_delivered_id);
    out.write_length(group.entries_read.unwrap_or(u64::MAX));
    out.write_count(group.pending_entries().len());
    for (&id, pending_entry) in group.pending_entries().iter() {
        out.write_bytes(&encode_raw_id(id))?;
        out.write_array(pending_entry.delivered_at().to_le_bytes());
        out.write_length(pending_entry.delivery_count as u64);
    }
    let released_count = group.count_released();
    let has_placeholder = released_count > 0 && tag < tag::STREAM_5;
    out.write_count(group.consumers().len() + usize::from(has_placeholder));
    for (name, consumer) in group.consumers().iter() {
        write_consumer_header(out, name, consumer.seen_at, consumer.active_at, consumer.pending_ids().len())?;
        consumer.pending_ids().keys().try_for_each(|&id| out.write_bytes(&encode_raw_id(id)))?;
    }
    if has_placeholder {
        let mut name = RELEASED_CONSUMER_NAME.to_vec();
        while group.consumers().contains_key(&name[..]) {
            name.push(b'+');
        }
        write_consumer_header(out, &name, PLACEHOLDER_SEEN_TIME, None, released_count)?;
    } else if tag >= tag::STREAM_5 {
        out.write_count(released_count);
    }
    group.iter_released_ids().try_for_each(|id| out.write_bytes(&encode_raw_id(id)))
}

/// Writes the fields of a consumer that precede its pending IDs.
fn write_consumer_header(
    out: &mut DynOutput,
    name: &[u8],
    seen_time: Millis,
    active_time: Option<Millis>,
    pending_count: usize,
) -> Result<()> {
    out.write_string(name)?;
    out.write_array(seen_time.to_le_bytes());
    out.write_array(active_time.unwrap_or(-1).to_le_bytes());
    out.write_count(pending_count);
    Ok(())
}
