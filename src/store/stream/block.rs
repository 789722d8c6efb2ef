//! A block of consecutive stream entries in one allocation.
//!
//! ```text
//! block:  the first entry's field names, then the entries
//! entry:  length and flags | ms | seq | body | length, with its bytes reversed
//! body:   only the values if the field names are the block's, otherwise alternating names and values
//! ```
//!
//! Numbers are LEB128 varints, and strings are [`packed`]. An ID is stored as a delta from the block's first ID, so
//! each entry can be decoded independently and in either direction. Deleting an entry only sets a flag; its bytes are
//! freed with the block.

use std::ops::Range;

use super::{BlockLimits, MAX_ENTRY_BYTES, StreamId, listpack_size};
use crate::store::copy_on_write::CopyOnWrite;
use crate::store::defrag;
use crate::store::packed::{self, LengthPrefix};

const DELETED_FLAG: u8 = 1;
const OWN_FIELD_NAMES_FLAG: u8 = 2;
const FLAG_BITS: u32 = 2;

/// One entry of a stream.
#[derive(Clone, Copy)]
pub struct StreamEntry<'a> {
    pub id: StreamId,
    /// Empty if the field names are in `body`.
    field_names: &'a [u8],
    body: &'a [u8],
}

impl<'a> StreamEntry<'a> {
    /// Iterates over the alternating field names and values.
    #[inline]
    pub fn iter_fields_and_values(&self) -> impl Iterator<Item = &'a [u8]> + Clone + use<'a> {
        let (mut names, mut body) = (packed::iter_elements(self.field_names), packed::iter_elements(self.body));
        let mut is_name = false;
        std::iter::from_fn(move || {
            is_name = !is_name;
            if is_name { names.next().or_else(|| body.next()) } else { body.next() }
        })
    }

    /// Calls `visit` on the items of [`StreamEntry::iter_fields_and_values`], with fewer branches.
    #[inline(always)]
    pub fn visit_fields_and_values(&self, mut visit: impl FnMut(&'a [u8])) {
        let mut names = packed::iter_elements(self.field_names);
        for element in packed::iter_elements(self.body) {
            if let Some(name) = names.next() {
                visit(name);
            }
            visit(element);
        }
    }

    /// Returns the encoded size of the field names and values.
    #[inline]
    pub fn encoded_bytes(&self) -> usize {
        self.field_names.len() + self.body.len()
    }

    /// Returns the number of field names plus values.
    #[inline]
    pub fn count_fields_and_values(&self) -> usize {
        packed::iter_elements(self.body).count() * if self.field_names.is_empty() { 1 } else { 2 }
    }
}

/// The buffer of a block, which clones of the stream share.
pub type BlockBuffer = CopyOnWrite<Vec<u8>>;

#[derive(Clone)]
pub(super) struct Block {
    bytes: BlockBuffer,
    /// The first and last IDs ever added to the block.
    pub base_id: StreamId,
    pub last_id: StreamId,
    names_end: u32,
    /// The offset of the first entry that is not deleted.
    first_live_offset: u32,
    live_count: u32,
    deleted_count: u32,
    /// See [`listpack_size`]. Excludes the two entry counts, whose encoded sizes change.
    listpack_bytes: usize,
}

/// The decoded header and byte range of an entry, which may be deleted.
struct RawEntry {
    id: StreamId,
    flags: u8,
    body: Range<usize>,
    end: usize,
}

impl Block {
    pub fn relocate(&mut self) {
        if !self.bytes.is_shared() {
            defrag::relocate_vec(self.bytes.make_mut());
        }
    }

    /// Creates an empty block that reuses the allocation of `bytes`, for a first entry with `base_id` and
    /// `fields_and_values`.
    pub fn new<'w>(mut bytes: Vec<u8>, base_id: StreamId, fields_and_values: impl Iterator<Item = &'w [u8]>) -> Self {
        bytes.clear();
        let (mut field_count, mut listpack_bytes) =
            (0, listpack_size::LISTPACK_OVERHEAD_BYTES + listpack_size::get_integer_size(0));
        for name in fields_and_values.step_by(2) {
            packed::push_element(&mut bytes, name);
            listpack_bytes += listpack_size::get_string_size(name);
            field_count += 1;
        }
        listpack_bytes += listpack_size::get_integer_size(field_count);
        let start = bytes.len() as u32;
        Self {
            bytes: CopyOnWrite::new(bytes),
            base_id,
            last_id: base_id,
            names_end: start,
            first_live_offset: start,
            live_count: 0,
            deleted_count: 0,
            listpack_bytes,
        }
    }

    /// Returns the number of entries that are not deleted.
    #[inline]
    pub fn len(&self) -> usize {
        self.live_count as usize
    }

    pub fn bytes(&self) -> &Vec<u8> {
        &self.bytes
    }

    pub fn into_buffer(self) -> BlockBuffer {
        self.bytes
    }

    /// Releases the unused capacity if it exceeds `max_unused_bytes`, unless the buffer is shared.
    pub fn shrink_excess_capacity(&mut self, max_unused_bytes: usize) {
        if self.bytes.capacity() - self.bytes.len() > max_unused_bytes && !self.bytes.is_shared() {
            self.bytes.make_mut().shrink_to_fit();
        }
    }

    /// Returns true if an entry with `id`, whose field names and values total `size` bytes, can be appended to this
    /// block.
    #[inline]
    pub fn can_append(&self, id: StreamId, size: usize, limits: BlockLimits) -> bool {
        let entry_counts_bytes = listpack_size::get_integer_size(self.live_count.into())
            + listpack_size::get_integer_size(self.deleted_count.into());
        let max_bytes = if limits.max_bytes == 0 { MAX_ENTRY_BYTES } else { limits.max_bytes.min(MAX_ENTRY_BYTES) };
        // XSETID can set the stream's last ID below that of a deleted entry.
        id > self.last_id
            && self.listpack_bytes + entry_counts_bytes + size < max_bytes
            && (limits.max_entries == 0 || ((self.live_count + self.deleted_count) as usize) < limits.max_entries)
    }

    #[inline]
    fn field_names(&self) -> &[u8] {
        &self.bytes[..self.names_end as usize]
    }

    #[inline]
    pub fn push<'w>(&mut self, id: StreamId, fields_and_values: impl Iterator<Item = &'w [u8]> + Clone) {
        let has_own_names = !packed::iter_elements(self.field_names()).eq(fields_and_values.clone().step_by(2));
        let stored_elements = fields_and_values
            .enumerate()
            .filter(|(index, _)| has_own_names || index % 2 == 1)
            .map(|(_, element)| element);
        let ms = id.ms - self.base_id.ms;
        let seq = if ms == 0 { id.seq - self.base_id.seq } else { id.seq };
        let (mut len, mut element_count) = (get_varint_len(ms) + get_varint_len(seq), 0);
        for element in stored_elements.clone() {
            len += LengthPrefix::from_element(element).len() + element.len();
            self.listpack_bytes += listpack_size::get_string_size(element);
            element_count += 1;
        }
        let metadata_integers =
            [0, ms as i64, id.seq.wrapping_sub(self.base_id.seq) as i64, element_count + 3 + i64::from(has_own_names)];
        self.listpack_bytes += metadata_integers.map(listpack_size::get_integer_size).iter().sum::<usize>();
        self.listpack_bytes += if has_own_names { listpack_size::get_integer_size(element_count / 2) } else { 0 };

        let header = (len as u64) << FLAG_BITS | u64::from(if has_own_names { OWN_FIELD_NAMES_FLAG } else { 0 });
        let len = get_varint_len(header) + len;
        let required_bytes = len + get_varint_len(len as u64);
        let bytes = self.bytes.make_mut();
        if bytes.capacity() - bytes.len() < required_bytes {
            bytes.reserve_exact(required_bytes + bytes.len() / 8);
        }
        [header, ms, seq].into_iter().for_each(|number| write_varint(bytes, number));
        stored_elements.for_each(|element| packed::push_element(bytes, element));
        let trailer_offset = bytes.len();
        write_varint(bytes, len as u64);
        bytes[trailer_offset..].reverse();
        self.live_count += 1;
        self.last_id = id;
    }

    #[inline(always)]
    fn decode_raw_entry(&self, offset: usize) -> RawEntry {
        let mut bytes = self.bytes[offset..].iter();
        let header = read_varint(&mut bytes);
        let body_end = self.bytes.len() - bytes.len() + (header >> FLAG_BITS) as usize;
        let (ms, seq) = (read_varint(&mut bytes), read_varint(&mut bytes));
        RawEntry {
            id: StreamId { ms: self.base_id.ms + ms, seq: if ms == 0 { self.base_id.seq + seq } else { seq } },
            flags: header as u8,
            body: self.bytes.len() - bytes.len()..body_end,
            end: body_end + if body_end - offset < 0x80 { 1 } else { get_varint_len((body_end - offset) as u64) },
        }
    }

    /// Returns the start offset of the entry that ends at `end`.
    #[inline]
    fn get_previous_offset(&self, end: usize) -> usize {
        let len = read_varint(&mut self.bytes[..end].iter().rev());
        end - get_varint_len(len) - len as usize
    }

    /// Returns the offset of the first entry with an ID of at least `id`. Scans from the nearer end, because most
    /// clients read the newest entries.
    pub fn seek_to_id(&self, id: StreamId) -> usize {
        let (start, end) = (self.first_live_offset as usize, self.bytes.len());
        if id <= self.base_id {
            return start;
        } else if id > self.last_id {
            return end;
        }
        let mut offset = start;
        if id.to_u128() - self.base_id.to_u128() < self.last_id.to_u128() - id.to_u128() {
            while let Some(raw_entry) =
                (offset < end).then(|| self.decode_raw_entry(offset)).filter(|raw_entry| raw_entry.id < id)
            {
                offset = raw_entry.end;
            }
        } else {
            offset = end;
            while let Some(previous_offset) = (offset > start)
                .then(|| self.get_previous_offset(offset))
                .filter(|&offset| self.decode_raw_entry(offset).id >= id)
            {
                offset = previous_offset;
            }
        }
        offset
    }

    #[inline]
    fn to_live_entry(&self, raw_entry: RawEntry) -> Option<StreamEntry<'_>> {
        let names = if raw_entry.flags & OWN_FIELD_NAMES_FLAG == 0 { self.field_names() } else { &[] };
        (raw_entry.flags & DELETED_FLAG == 0).then(|| StreamEntry {
            id: raw_entry.id,
            field_names: names,
            body: &self.bytes[raw_entry.body],
        })
    }

    /// Iterates over the entries with an ID of at least `id`, in ascending order.
    #[inline]
    pub fn iter_from(&self, id: StreamId) -> impl Iterator<Item = StreamEntry<'_>> {
        let mut offset = self.seek_to_id(id);
        std::iter::from_fn(move || self.read_next_entry(&mut offset))
    }

    /// Returns the first live entry at or after `offset`, and advances `offset` past it.
    #[inline(always)]
    pub fn read_next_entry(&self, offset: &mut usize) -> Option<StreamEntry<'_>> {
        while *offset < self.bytes.len() {
            let raw_entry = self.decode_raw_entry(*offset);
            *offset = raw_entry.end;
            if let Some(entry) = self.to_live_entry(raw_entry) {
                return Some(entry);
            }
        }
        None
    }

    /// Iterates over the entries with an ID of at most `id`, in descending order.
    pub fn iter_rev_from(&self, id: StreamId) -> impl Iterator<Item = StreamEntry<'_>> {
        let end = id.checked_increment().map_or(self.bytes.len(), |next_id| self.seek_to_id(next_id));
        let entry_offsets = std::iter::successors(Some(end), |&offset| {
            (offset > self.first_live_offset as usize).then(|| self.get_previous_offset(offset))
        });
        entry_offsets.skip(1).filter_map(|offset| self.to_live_entry(self.decode_raw_entry(offset)))
    }

    /// Calls `should_delete` on each live ID starting at `start_id`, and deletes the entry if it returns `Some(true)`.
    /// Stops when it returns `None`. Returns true if the end of the block was reached.
    #[inline]
    pub fn delete_while(
        &mut self,
        start_id: StreamId,
        mut should_delete: impl FnMut(StreamId) -> Option<bool>,
    ) -> bool {
        let mut offset = self.seek_to_id(start_id);
        while offset < self.bytes.len() {
            let raw_entry = self.decode_raw_entry(offset);
            if raw_entry.flags & DELETED_FLAG == 0 {
                let Some(is_deleted) = should_delete(raw_entry.id) else { return false };
                if is_deleted {
                    self.live_count -= 1;
                    self.deleted_count += 1;
                    // The caller removes an empty block, so a shared buffer with one huge entry is not copied.
                    if self.live_count == 0 {
                        break;
                    }
                    self.bytes.make_mut()[offset] |= DELETED_FLAG;
                }
            }
            if offset == self.first_live_offset as usize && self.bytes[offset] & DELETED_FLAG != 0 {
                self.first_live_offset = raw_entry.end as u32;
            }
            offset = raw_entry.end;
        }
        true
    }
}

#[inline]
fn get_varint_len(number: u64) -> usize {
    (number | 1).ilog2() as usize / 7 + 1
}

#[inline]
fn write_varint(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline(always)]
fn read_varint<'a>(bytes: &mut impl Iterator<Item = &'a u8>) -> u64 {
    let first_byte = bytes.next().map_or(0, |&byte| u64::from(byte));
    if first_byte < 0x80 {
        return first_byte;
    }
    let (mut number, mut shift) = (first_byte & 0x7f, 7);
    for &byte in bytes {
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
        shift += 7;
    }
    number
}
