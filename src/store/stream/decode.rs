//! Decodes a stream value. `encode.rs` documents the node layout.
//!
//! Each encoding version extends the previous one: version 2 adds counters, version 3 the consumers' active time,
//! version 4 the state of idempotent producers, and version 5 the entries released by XNACK.

use std::collections::BTreeMap;

use super::encode::{DELETED_FLAG, PLACEHOLDER_SEEN_TIME, SAME_FIELDS_FLAG};
use super::producer_codec::read_producers;
use super::{
    BlockLimits, ConsumerGroup, Delivery, MAX_ENTRIES_ADDED, MAX_ENTRY_BYTES, RELEASED_CONSUMER_NAME, SharedName,
    Stream, StreamEntries, StreamId,
};
use crate::rdb::compact::Element;
use crate::rdb::{RdbErrorKind, Result, ensure_valid, listpack, tag};
use crate::store::codec::DynDecoder;
use crate::store::set::Member;
use crate::store::{Entry, Millis};

/// Entries that share a node's field names may each need a copy of them. This limits the ratio of a node's decoded size
/// to its encoded size. With Redis's default of 100 entries per node, the ratio stays far below it.
const MAX_NODE_EXPANSION_RATIO: usize = 1024;

/// The delivery time and delivery count of each pending entry whose consumer has not been read yet.
type UnassignedPendingEntries = BTreeMap<StreamId, (Millis, i64)>;

pub(super) fn read_entry(decoder: &mut DynDecoder, tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let mut stream = Stream::new(decoder.limits.stream_producers);
    let Stream { entries, groups, .. } = &mut stream;
    for _ in 0..decoder.input.read_length()? {
        decoder.input.read_string(&mut decoder.name_buffer)?;
        let base_id = decoder.name_buffer[..]
            .try_into()
            .map_err(|_| RdbErrorKind::Malformed("stream node without a valid ID"))?;
        decoder.input.read_string(&mut decoder.value_buffer)?;
        let node_result = add_node(entries, decode_raw_id(base_id), &decoder.value_buffer, decoder.limits.stream);
        node_result.ok_or(RdbErrorKind::Malformed("invalid stream node"))?;
    }
    ensure_valid(decoder.input.read_length()? == entries.len() as u64, "stream length mismatch")?;
    let last_id = read_stream_id(decoder)?;
    ensure_valid(last_id >= entries.last_id, "entry ID greater than the stream's last ID")?;
    entries.last_id = last_id;
    if tag >= tag::STREAM_2 {
        let _first_id = read_stream_id(decoder)?;
        entries.max_deleted_id = read_stream_id(decoder)?;
        entries.entries_added = decoder.input.read_length()?.clamp(entries.len() as u64, MAX_ENTRIES_ADDED);
    }
    for _ in 0..decoder.input.read_length()? {
        decoder.input.read_string(&mut decoder.name_buffer)?;
        let name = SharedName::from(&decoder.name_buffer[..]);
        ensure_valid(groups.insert(name, read_consumer_group(decoder, tag, entries)?), "duplicate consumer group")?;
    }
    stream.may_have_released_entries = stream.groups.values().any(|group| group.count_released() > 0);
    if tag >= tag::STREAM_4 {
        stream.producers = read_producers(decoder)?;
    }
    Ok(Entry::with_object(key, Box::new(stream), expires_at))
}

pub(super) fn read_stream_id(decoder: &mut DynDecoder) -> Result<StreamId> {
    Ok(StreamId { ms: decoder.input.read_length()?, seq: decoder.input.read_length()? })
}

fn read_consumer_group(decoder: &mut DynDecoder, tag: u8, entries: &StreamEntries) -> Result<ConsumerGroup> {
    let mut group = ConsumerGroup::new(read_stream_id(decoder)?, None);
    group.entries_read = if tag >= tag::STREAM_2 {
        // Some servers write a count above `entries.entries_added`, which Redis 8.10 and later reject when loading.
        Some(decoder.input.read_length()?)
            .filter(|&entries_read| i64::try_from(entries_read).is_ok())
            .map(|entries_read| entries_read.min(entries.entries_added))
    } else {
        entries.count_added_up_to(group.last_delivered_id)
    };
    let mut unassigned_entries = UnassignedPendingEntries::new();
    for _ in 0..decoder.input.read_length()? {
        let (id, delivery_time) = (decode_raw_id(decoder.input.read_array()?), decoder.input.read_timestamp_ms()?);
        let delivery_count = decoder.input.read_length()?.try_into().unwrap_or(i64::MAX);
        ensure_valid(
            unassigned_entries.insert(id, (delivery_time, delivery_count)).is_none(),
            "duplicate pending entry",
        )?;
    }
    for _ in 0..decoder.input.read_length()? {
        let owner = read_consumer(decoder, tag, &mut group)?;
        read_pending_ids(decoder, &mut group, owner, &mut unassigned_entries)?;
    }
    if tag >= tag::STREAM_5 {
        read_pending_ids(decoder, &mut group, None, &mut unassigned_entries)?;
    }
    ensure_valid(unassigned_entries.is_empty(), "pending entry without a consumer")?;
    Ok(group)
}

/// Adds a consumer to `group` and returns its name. Returns `None` for the placeholder consumer that owns released
/// entries.
fn read_consumer(decoder: &mut DynDecoder, tag: u8, group: &mut ConsumerGroup) -> Result<Option<SharedName>> {
    decoder.input.read_string(&mut decoder.name_buffer)?;
    let seen_time = decoder.input.read_timestamp_ms()?;
    let active_time = if tag >= tag::STREAM_3 { decoder.input.read_timestamp_ms()? } else { seen_time };
    if seen_time == PLACEHOLDER_SEEN_TIME && decoder.name_buffer.starts_with(RELEASED_CONSUMER_NAME) {
        return Ok(None);
    }
    let (consumer, is_new) = group.get_or_create_consumer(&decoder.name_buffer, seen_time.max(0));
    ensure_valid(is_new, "duplicate consumer")?;
    consumer.active_at = (active_time >= 0).then_some(active_time);
    Ok(Some(consumer.name().clone()))
}

/// Reads the IDs of the pending entries of `owner`, or of the released entries if `owner` is `None`.
fn read_pending_ids(
    decoder: &mut DynDecoder,
    group: &mut ConsumerGroup,
    owner: Option<SharedName>,
    unassigned_entries: &mut UnassignedPendingEntries,
) -> Result {
    for _ in 0..decoder.input.read_length()? {
        let id = decode_raw_id(decoder.input.read_array()?);
        let (delivery_time, delivery_count) = unassigned_entries
            .remove(&id)
            .ok_or(RdbErrorKind::Malformed("consumer's pending entry is missing from the group's PEL"))?;
        group.set_pending(
            id,
            owner.clone().map(|consumer| Delivery { consumer, delivered_at: delivery_time }),
            delivery_count,
        );
    }
    Ok(())
}

fn decode_raw_id(bytes: [u8; 16]) -> StreamId {
    StreamId::from_u128(u128::from_be_bytes(bytes))
}

fn take_integer(elements: &mut &[Element]) -> Option<i64> {
    elements.split_off_first()?.to_integer()
}

fn take_count(elements: &mut &[Element]) -> Option<usize> {
    take_integer(elements)?.try_into().ok()
}

/// Appends the non-deleted entries of `node` to `entries`. Returns `None` if `node` is malformed.
fn add_node(entries: &mut StreamEntries, base_id: StreamId, node: &[u8], limits: BlockLimits) -> Option<()> {
    let elements = listpack::parse(node)?;
    let remaining_elements = &mut &elements[..];
    let (mut live_count, _deleted_count, field_count) =
        (take_count(remaining_elements)?, take_count(remaining_elements)?, take_count(remaining_elements)?);
    let names = remaining_elements.split_off(..field_count)?;
    take_integer(remaining_elements).filter(|&terminator| terminator == 0)?;
    let mut remaining_bytes = node.len().saturating_mul(MAX_NODE_EXPANSION_RATIO);
    let mut fields_and_values = Vec::<Member>::new();
    while !remaining_elements.is_empty() {
        let flags = take_integer(remaining_elements)?;
        let ms = base_id.ms.wrapping_add_signed(take_integer(remaining_elements)?);
        let id = StreamId { ms, seq: base_id.seq.wrapping_add_signed(take_integer(remaining_elements)?) };
        fields_and_values.clear();
        if flags & SAME_FIELDS_FLAG != 0 {
            let values = remaining_elements.split_off(..field_count)?;
            fields_and_values
                .extend(names.iter().zip(values).flat_map(|(name, value)| [*name, *value].map(Member::from)));
        } else {
            let count = take_count(remaining_elements)?.checked_mul(2)?;
            fields_and_values.extend(remaining_elements.split_off(..count)?.iter().copied().map(Member::from));
        }
        let _element_count = take_count(remaining_elements)?;
        if flags & DELETED_FLAG == 0 {
            let size = fields_and_values.iter().map(|element| element.len()).sum();
            (live_count, remaining_bytes) = (live_count.checked_sub(1)?, remaining_bytes.checked_sub(size)?);
            if id <= entries.last_id || fields_and_values.is_empty() || size > MAX_ENTRY_BYTES {
                return None;
            }
            entries.append(id, fields_and_values.iter().map(|element| &**element), limits);
        }
    }
    (live_count == 0).then_some(())
}
