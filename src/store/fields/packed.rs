//! The packed encoding of fields: a directory, followed by the fields in insertion order.
//!
//! ```text
//! | min expiry | count | tags   | end offsets | name length, name, value | ... | expiry times |
//! | 6          | 2     | 1 each | 2 each      |                          |     | 6 each       |
//! ```
//!
//! A tag is one byte of a field name's hash. A lookup searches the tags with SIMD instructions, and the end offsets
//! give the field's location directly. It therefore costs about the same for 500 fields as for 5, and touches few cache
//! lines.
//!
//! The minimum expiry time and the per-field expiry times are present only if the entry's encoding flag is set. A field
//! without a TTL stores [`NEVER`]. An empty collection has zero bytes.

use std::ops::Range;

use super::{Field, FieldLimits};
use crate::store::packed::{LengthPrefix, get_element_range};
use crate::store::{Entry, ExpiryUpdate, Key, Millis, NEVER, PrefetchStage, ValueType, prefetch};

const COUNT_BYTES: usize = size_of::<u16>();
const END_OFFSET_BYTES: usize = size_of::<u16>();
/// Enough for [`MAX_FIELD_EXPIRES_AT`](super::MAX_FIELD_EXPIRES_AT). The largest value stands for [`NEVER`].
const TIMESTAMP_BYTES: usize = 6;
/// The directory bytes per field: a tag and an end offset.
const DIRECTORY_ENTRY_BYTES: usize = 1 + END_OFFSET_BYTES;
/// The largest end offset. It also bounds the field count, and the bytes moved by an edit.
const MAX_FIELD_DATA_BYTES: usize = u16::MAX as usize;
const CACHE_LINE_BYTES: usize = 64;

/// Computes the offsets of the parts of the encoding.
#[derive(Clone, Copy)]
struct PackedLayout {
    field_count: usize,
    has_expiry_times: bool,
}

impl PackedLayout {
    #[inline]
    fn expiry_time_bytes(self) -> usize {
        if self.has_expiry_times { TIMESTAMP_BYTES } else { 0 }
    }

    /// The count follows the minimum expiry time, if there is one.
    #[inline]
    fn count_offset(self) -> usize {
        self.expiry_time_bytes()
    }

    #[inline]
    fn tag_offset(self, index: usize) -> usize {
        self.count_offset() + COUNT_BYTES + index
    }

    #[inline]
    fn end_offset_position(self, index: usize) -> usize {
        self.tag_offset(self.field_count) + index * END_OFFSET_BYTES
    }

    #[inline]
    fn fields_offset(self) -> usize {
        self.end_offset_position(self.field_count)
    }

    /// The expiry times are at the end of the encoding, whose total length is `len`.
    #[inline]
    fn expiry_offset(self, index: usize, len: usize) -> usize {
        len - (self.field_count - index) * self.expiry_time_bytes()
    }
}

/// A read-only view of packed fields.
#[derive(Clone, Copy)]
pub struct PackedFields<'a> {
    bytes: &'a [u8],
    layout: PackedLayout,
}

impl<'a> PackedFields<'a> {
    #[inline]
    pub fn from_entry(entry: &'a Entry) -> Self {
        /// The encoding substituted for an empty collection, which has zero bytes.
        const EMPTY_BYTES: &[u8] = &[0; COUNT_BYTES];
        let (bytes, has_expiry_times) = match entry.packed() {
            [] => (EMPTY_BYTES, false),
            bytes => (bytes, entry.encoding_flag()),
        };
        let layout = PackedLayout { field_count: 0, has_expiry_times };
        Self { bytes, layout: PackedLayout { field_count: read_u16(bytes, layout.count_offset()), ..layout } }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.layout.field_count
    }

    #[inline]
    pub fn min_expires_at(self) -> Millis {
        if self.layout.has_expiry_times { read_timestamp(self.bytes, 0) } else { NEVER }
    }

    /// Returns the total length of the fields before `index`.
    #[inline]
    fn get_relative_offset(self, index: usize) -> usize {
        index
            .checked_sub(1)
            .map_or(0, |previous_index| read_u16(self.bytes, self.layout.end_offset_position(previous_index)))
    }

    #[inline]
    fn get_field_range(self, index: usize) -> Range<usize> {
        self.layout.fields_offset() + self.get_relative_offset(index)
            ..self.layout.fields_offset() + self.get_relative_offset(index + 1)
    }

    #[inline]
    fn get_name_range(self, index: usize) -> Range<usize> {
        get_element_range(self.bytes, self.layout.fields_offset() + self.get_relative_offset(index))
    }

    #[inline]
    fn get_expires_at(self, index: usize) -> Millis {
        let offset = self.layout.expiry_offset(index, self.bytes.len());
        if self.layout.has_expiry_times { read_timestamp(self.bytes, offset) } else { NEVER }
    }

    /// Iterates over the indexes of the fields whose tag matches `hash`.
    #[inline]
    fn find_tag_matches(self, hash: u64) -> impl Iterator<Item = usize> {
        memchr::memchr_iter(hash as u8, &self.bytes[self.layout.tag_offset(0)..self.layout.end_offset_position(0)])
    }

    #[inline]
    pub fn find_index(self, name: Key) -> Option<usize> {
        self.find_tag_matches(name.hash).find(|&index| name.eq_bytes(&self.bytes[self.get_name_range(index)]))
    }

    /// Returns the index of the first field whose expiry time is before `now`.
    pub fn find_first_expired(self, now: Millis) -> Option<usize> {
        (0..if self.min_expires_at() < now { self.len() } else { 0 }).find(|&index| self.get_expires_at(index) < now)
    }

    #[inline]
    pub fn get_field(self, index: usize) -> Field<'a> {
        self.decode_field(self.get_field_range(index), index)
    }

    #[inline]
    fn decode_field(self, field_range: Range<usize>, index: usize) -> Field<'a> {
        let bytes = &self.bytes[field_range];
        let name_range = get_element_range(bytes, 0);
        let expires_at = Some(self.get_expires_at(index)).filter(|&expires_at| expires_at != NEVER);
        Field { value: &bytes[name_range.end..], name: &bytes[name_range], expires_at }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Field<'a>> {
        let fields_offset = self.layout.fields_offset();
        let (end_offsets, mut start) =
            (self.bytes[self.layout.end_offset_position(0)..fields_offset].as_chunks().0, fields_offset);
        end_offsets.iter().enumerate().map(move |(index, &end)| {
            let end = fields_offset + usize::from(u16::from_le_bytes(end));
            self.decode_field(std::mem::replace(&mut start, end)..end, index)
        })
    }
}

/// Returns true if `entry` is a packed hash so long that prefetching its directory and one field is faster than
/// prefetching all of it.
#[inline]
pub fn should_prefetch_by_field(entry: &Entry) -> bool {
    entry.check_type(ValueType::Hash).is_ok() && entry.packed().len() > 4 * CACHE_LINE_BYTES
}

/// Prefetches the directory in the first stage, and in the second stage the first field whose tag matches `hash`.
#[inline]
pub fn prefetch_field(entry: &Entry, hash: u64, stage: PrefetchStage) {
    let packed = PackedFields::from_entry(entry);
    if stage == PrefetchStage::Index {
        let end = packed.layout.fields_offset() + CACHE_LINE_BYTES;
        (CACHE_LINE_BYTES..end)
            .step_by(CACHE_LINE_BYTES)
            .for_each(|offset| prefetch(packed.bytes.as_ptr().wrapping_add(offset)));
    } else if let Some(field_range) = packed.find_tag_matches(hash).next().map(|index| packed.get_field_range(index)) {
        prefetch(&packed.bytes[field_range.start]);
        prefetch(&packed.bytes[field_range.end - 1]);
    }
}

/// Encodes `fields`, which must have distinct names, into the empty `entry` with one allocation. Returns `None`, and
/// changes nothing, if `limits` would be exceeded.
pub fn fill_entry<'a>(
    entry: &mut Entry,
    fields: impl ExactSizeIterator<Item = (Key<'a>, &'a [u8])>,
    limits: FieldLimits,
) -> Option<()> {
    let layout = PackedLayout { field_count: fields.len(), has_expiry_times: false };
    (1..=limits.max_field_count).contains(&layout.field_count).then_some(())?;
    let mut bytes = Vec::with_capacity(layout.field_count * CACHE_LINE_BYTES);
    bytes.resize(layout.fields_offset(), 0);
    write_u16(&mut bytes, layout.count_offset(), layout.field_count);
    for (index, (name, value)) in fields.enumerate() {
        let length_prefix = LengthPrefix::from_element(name.bytes);
        let end_offset = bytes.len() - layout.fields_offset() + length_prefix.len() + name.bytes.len() + value.len();
        if name.bytes.len().max(value.len()) > limits.max_value_len || end_offset > MAX_FIELD_DATA_BYTES {
            return None;
        }
        [&length_prefix, name.bytes, value].into_iter().for_each(|part| bytes.extend_from_slice(part));
        bytes[layout.tag_offset(index)] = name.hash as u8;
        write_u16(&mut bytes, layout.end_offset_position(index), end_offset);
    }
    entry.set_packed(&bytes);
    Some(())
}

/// Sets the field `name` and returns `Some(true)` if it is new. Returns `None` if `limits` would be exceeded.
#[inline]
pub fn set_field(
    entry: &mut Entry,
    name: Key,
    value: &[u8],
    expiry: ExpiryUpdate,
    limits: FieldLimits,
) -> Option<bool> {
    let packed = PackedFields::from_entry(entry);
    let (existing_index, field_count) = (packed.find_index(name), packed.len());
    if name.bytes.len().max(value.len()) > limits.max_value_len
        || field_count + usize::from(existing_index.is_none()) > limits.max_field_count
    {
        return None;
    }
    match existing_index {
        Some(index) => replace_value(entry, index, value)?,
        None => append_field(entry, name, value)?,
    }
    match expiry {
        ExpiryUpdate::Keep => {}
        ExpiryUpdate::Clear => set_expires_at(entry, existing_index.unwrap_or(field_count), NEVER),
        ExpiryUpdate::At(expires_at) => set_expires_at(entry, existing_index.unwrap_or(field_count), expires_at),
    }
    Some(existing_index.is_none())
}

#[inline]
fn replace_value(entry: &mut Entry, index: usize, value: &[u8]) -> Option<()> {
    let packed = PackedFields::from_entry(entry);
    let (layout, old_value_range) =
        (packed.layout, packed.get_name_range(index).end..packed.get_field_range(index).end);
    if old_value_range.len() == value.len() {
        entry.packed_mut()[old_value_range].copy_from_slice(value);
    } else if packed.get_relative_offset(layout.field_count) - old_value_range.len() + value.len()
        <= MAX_FIELD_DATA_BYTES
    {
        shift_end_offsets(entry.packed_mut(), layout, index, value.len().wrapping_sub(old_value_range.len()));
        entry.splice(old_value_range, &[value]);
    } else {
        return None;
    }
    Some(())
}

fn append_field(entry: &mut Entry, name: Key, value: &[u8]) -> Option<()> {
    let (length_prefix, packed) = (LengthPrefix::from_element(name.bytes), PackedFields::from_entry(entry));
    let used_bytes = packed.get_relative_offset(packed.len());
    let end_offset = u16::try_from(used_bytes + length_prefix.len() + name.bytes.len() + value.len()).ok()?;
    let old_layout = PackedLayout { field_count: packed.len(), has_expiry_times: entry.encoding_flag() };
    let new_layout = PackedLayout { field_count: old_layout.field_count + 1, ..old_layout };
    let no_expiry_bytes = &encode_timestamp(NEVER)[..old_layout.expiry_time_bytes()];
    if old_layout.field_count == 0 {
        entry.splice(0..0, &[no_expiry_bytes, &[0; COUNT_BYTES]]);
    }
    let offset = old_layout.fields_offset() + used_bytes;
    entry.splice(offset..offset, &[&[0; DIRECTORY_ENTRY_BYTES], &length_prefix, name.bytes, value]);
    if old_layout.has_expiry_times {
        let len = entry.packed().len();
        entry.splice(len..len, &[no_expiry_bytes]);
    }
    // The space for the directory entry was inserted together with the new field, so that one reallocation covers both.
    let bytes = entry.packed_mut();
    bytes.copy_within(old_layout.fields_offset()..offset, new_layout.fields_offset());
    bytes.copy_within(old_layout.end_offset_position(0)..old_layout.fields_offset(), new_layout.end_offset_position(0));
    bytes[new_layout.tag_offset(old_layout.field_count)] = name.hash as u8;
    write_u16(bytes, new_layout.end_offset_position(old_layout.field_count), end_offset.into());
    write_u16(bytes, new_layout.count_offset(), new_layout.field_count);
    Some(())
}

pub fn remove_field(entry: &mut Entry, index: usize) {
    if PackedFields::from_entry(entry).len() == 1 {
        entry.set_packed(b"");
        return;
    }
    set_expires_at(entry, index, NEVER);
    let packed = PackedFields::from_entry(entry);
    let (layout, field_range, len) = (packed.layout, packed.get_field_range(index), packed.bytes.len());
    let bytes = entry.packed_mut();
    shift_end_offsets(bytes, layout, index, field_range.len().wrapping_neg());
    write_u16(bytes, layout.count_offset(), layout.field_count - 1);
    let gaps = [
        layout.tag_offset(index)..layout.tag_offset(index + 1),
        layout.end_offset_position(index)..layout.end_offset_position(index + 1),
        field_range,
        layout.expiry_offset(index, len)..layout.expiry_offset(index + 1, len),
        len..len,
    ];
    let mut write_offset = gaps[0].start;
    for [gap, next_gap] in gaps.array_windows() {
        bytes.copy_within(gap.end..next_gap.start, write_offset);
        write_offset += next_gap.start - gap.end;
    }
    entry.splice(write_offset..len, &[]);
}

/// Adds space for expiry times to a non-empty collection. The caller must set the encoding flag.
pub fn add_expiry_times(entry: &mut Entry) {
    let no_expiry_bytes = encode_timestamp(NEVER);
    let bytes =
        [&no_expiry_bytes, entry.packed(), &no_expiry_bytes.repeat(PackedFields::from_entry(entry).len())].concat();
    entry.set_packed(&bytes);
}

/// Sets the expiry time of the field at `index`. The encoding flag must be set, unless `expires_at` is [`NEVER`].
#[inline]
pub fn set_expires_at(entry: &mut Entry, index: usize, expires_at: Millis) {
    if !entry.encoding_flag() {
        return;
    }
    let packed = PackedFields::from_entry(entry);
    let (layout, old_expires_at, min_expires_at) =
        (packed.layout, packed.get_expires_at(index), packed.min_expires_at());
    let bytes = entry.packed_mut();
    let expiry_times_offset = layout.expiry_offset(0, bytes.len());
    let expiry_times = bytes[expiry_times_offset..].as_chunks_mut().0;
    expiry_times[index] = encode_timestamp(expires_at);
    let min_expires_at = if old_expires_at == min_expires_at && expires_at > old_expires_at {
        expiry_times.iter().copied().map(decode_timestamp).fold(NEVER, Millis::min)
    } else {
        min_expires_at.min(expires_at)
    };
    bytes[..TIMESTAMP_BYTES].copy_from_slice(&encode_timestamp(min_expires_at));
}

/// Adds `delta`, in two's complement if negative, to the end offsets of the fields from `index` on.
fn shift_end_offsets(bytes: &mut [u8], layout: PackedLayout, index: usize, delta: usize) {
    for end_offset in bytes[layout.end_offset_position(index)..layout.fields_offset()].as_chunks_mut().0 {
        *end_offset = u16::from_le_bytes(*end_offset).wrapping_add(delta as u16).to_le_bytes();
    }
}

#[inline]
fn read_u16(bytes: &[u8], offset: usize) -> usize {
    u16::from_le_bytes(bytes[offset..offset + END_OFFSET_BYTES].as_chunks().0[0]).into()
}

#[inline]
fn write_u16(bytes: &mut [u8], offset: usize, number: usize) {
    bytes[offset..offset + END_OFFSET_BYTES].copy_from_slice(&(number as u16).to_le_bytes());
}

#[inline]
fn read_timestamp(bytes: &[u8], offset: usize) -> Millis {
    decode_timestamp(bytes[offset..offset + TIMESTAMP_BYTES].as_chunks().0[0])
}

#[inline]
fn encode_timestamp(timestamp: Millis) -> [u8; TIMESTAMP_BYTES] {
    let [bytes @ .., _, _] = timestamp.to_le_bytes();
    bytes
}

#[inline]
fn decode_timestamp(bytes: [u8; TIMESTAMP_BYTES]) -> Millis {
    let mut padded_bytes = [0; size_of::<Millis>()];
    padded_bytes[..TIMESTAMP_BYTES].copy_from_slice(&bytes);
    if bytes == encode_timestamp(NEVER) { NEVER } else { Millis::from_le_bytes(padded_bytes) }
}
