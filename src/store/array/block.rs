//! The encoding of a *block*: up to 128 elements of an array, in index order. A *position* is a rank within a block.
//!
//! ```text
//! | data            | end offsets                       | indexes                              |
//! | of all elements | 2 bytes each, for `Format::Mixed` | 1 to 8 bytes each, in a sparse block |
//! ```
//!
//! A *dense* block has consecutive indexes, and stores none. A *sparse* block stores only the low bytes of each index,
//! as many as the distance from its first index to its last needs. A dense block of similar elements therefore has no
//! overhead per element. The [`BlockHeader`] is stored separately, so a lookup in such a block has one cache miss.

use std::ops::Range;

use super::{ArrayLimits, DirectedRange, Element};
use crate::protocol::{BytesRef, MIN_SHARED_BYTES};
use crate::store::prefetch;

pub const MAX_BLOCK_LEN: usize = 128;
/// The bit of an end offset that marks an integer. A block with several elements is too small to need it.
const INTEGER_FLAG: u16 = 0x8000;
const END_OFFSET_BYTES: usize = size_of::<u16>();
const CACHE_LINE_BYTES: usize = 64;

/// An element with its index.
pub type Item<'a> = (u64, Element<'a>);

/// `Ok` with the position of an index, or `Err` with the position at which it belongs.
pub type SearchResult = Result<usize, usize>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Format {
    /// All elements are text of the same length.
    #[default]
    Text,
    /// All elements are little-endian integers of the same width.
    Integer,
    /// Each element has its own kind and length.
    Mixed,
}

/// The layout of a block's bytes. The default is an empty block.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockHeader {
    pub first_index: u64,
    /// The size of all data for `Format::Mixed`, and otherwise the size of each element.
    format_bytes: u32,
    format: Format,
    /// The size of each stored index, or zero in a dense block.
    index_bytes: u8,
    len: u8,
}

impl BlockHeader {
    pub const ENCODED_BYTES: usize = 15;

    /// Returns the smallest layout of `items`, or `None` if they need several blocks. `items` must not be empty.
    pub fn select_layout(items: &[Item], max_bytes: usize) -> Option<Self> {
        let (mut total_bytes, mut max_element_bytes, mut integer_count) = (0, 0, 0);
        for (_, element) in items {
            total_bytes += element.min_bytes();
            max_element_bytes = max_element_bytes.max(element.min_bytes());
            integer_count += usize::from(matches!(element, Element::Integer(_)));
        }
        let (len, uniform_bytes) = (items.len(), max_element_bytes * items.len());
        let (format, format_bytes) = match integer_count {
            0 if uniform_bytes == total_bytes => (Format::Text, max_element_bytes),
            _ if integer_count == len && uniform_bytes <= total_bytes + len * END_OFFSET_BYTES => {
                (Format::Integer, max_element_bytes)
            }
            _ => (Format::Mixed, total_bytes),
        };
        let first_index = items[0].0;
        let distance = items[len - 1].0 - first_index;
        let index_bytes = if distance == len as u64 - 1 { 0 } else { distance.ilog2() as u8 / 8 + 1 };
        let header =
            Self { first_index, format_bytes: format_bytes.try_into().ok()?, format, index_bytes, len: len as u8 };
        (len == 1 || len <= MAX_BLOCK_LEN && header.size() <= max_bytes).then_some(header)
    }

    /// Writes `items`, for which the layout was selected, to the start of `buffer`.
    pub fn write_items(self, items: &[Item], buffer: &mut [u8]) {
        let mut offset = 0;
        for (position, &(index, element)) in items.iter().enumerate() {
            let end = offset + self.get_stored_bytes(element);
            self.write_item(buffer, position, offset..end, (index, element));
            offset = end;
        }
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; Self::ENCODED_BYTES] {
        let mut bytes = [0; _];
        bytes[..8].copy_from_slice(&self.first_index.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.format_bytes.to_le_bytes());
        bytes[12..].copy_from_slice(&[self.format as u8, self.index_bytes, self.len]);
        bytes
    }

    #[inline]
    pub fn from_bytes(bytes: [u8; Self::ENCODED_BYTES]) -> Self {
        let [first_index @ .., byte0, byte1, byte2, byte3, format, index_bytes, len] = bytes;
        Self {
            first_index: u64::from_le_bytes(first_index),
            format_bytes: u32::from_le_bytes([byte0, byte1, byte2, byte3]),
            format: match format {
                0 => Format::Text,
                1 => Format::Integer,
                _ => Format::Mixed,
            },
            index_bytes,
            len,
        }
    }

    /// Returns the number of elements.
    #[inline]
    pub fn len(self) -> usize {
        self.len.into()
    }

    #[inline]
    pub fn is_dense(self) -> bool {
        self.index_bytes == 0
    }

    /// Returns the size of the block's bytes.
    #[inline]
    pub fn size(self) -> usize {
        self.locate_index(self.len())
    }

    /// Returns the offset at which the end offset of `position` is stored.
    #[inline]
    fn locate_end_offset(self, position: usize) -> usize {
        match self.format {
            Format::Mixed => self.format_bytes as usize + position * END_OFFSET_BYTES,
            _ => self.format_bytes as usize * self.len(),
        }
    }

    /// Returns the offset at which the index of `position` is stored.
    #[inline]
    fn locate_index(self, position: usize) -> usize {
        self.locate_end_offset(self.len()) + position * usize::from(self.index_bytes)
    }

    /// Returns the mask of the bits that a sparse block stores of each index.
    #[inline]
    fn index_mask(self) -> u64 {
        u64::MAX >> (64 - 8 * u32::from(self.index_bytes))
    }

    #[inline]
    fn can_store(self, element: Element) -> bool {
        match (self.format, element) {
            (Format::Text, Element::Text(text)) => text.len() == self.format_bytes as usize,
            (Format::Integer, Element::Integer(_)) => element.min_bytes() <= self.format_bytes as usize,
            (format, _) => format == Format::Mixed,
        }
    }

    #[inline]
    fn get_stored_bytes(self, element: Element) -> usize {
        if self.format == Format::Mixed { element.min_bytes() } else { self.format_bytes as usize }
    }

    #[inline]
    fn write_item(self, buffer: &mut [u8], position: usize, data_range: Range<usize>, (index, element): Item) {
        let mut end_offset = data_range.end as u64;
        match element {
            Element::Text(text) => buffer[data_range].copy_from_slice(&text),
            Element::Integer(integer) => {
                write_word(&mut buffer[data_range], integer.cast_unsigned());
                end_offset |= u64::from(INTEGER_FLAG);
            }
        }
        if self.format == Format::Mixed {
            write_word(&mut buffer[self.locate_end_offset(position)..][..END_OFFSET_BYTES], end_offset);
        }
        if !self.is_dense() {
            write_word(&mut buffer[self.locate_index(position)..][..self.index_bytes.into()], index);
        }
    }
}

/// Fills `destination` with the low bytes of `word`.
#[inline]
fn write_word(destination: &mut [u8], word: u64) {
    destination.copy_from_slice(&word.to_le_bytes()[..destination.len()]);
}

/// Reads 8 bytes at `offset`, of which those past the end of `bytes` are zero.
#[inline]
fn read_word(bytes: &[u8], offset: usize) -> u64 {
    match bytes[offset..].first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => bytes[offset..].iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// A read-only view of a block.
#[derive(Clone, Copy)]
pub struct BlockRef<'a> {
    pub header: BlockHeader,
    /// May be longer than the block.
    pub bytes: BytesRef<'a>,
}

impl Default for BlockRef<'_> {
    #[inline]
    fn default() -> Self {
        Self { header: BlockHeader::default(), bytes: (&[][..]).into() }
    }
}

impl<'a> BlockRef<'a> {
    #[inline]
    pub fn get_index(self, position: usize) -> u64 {
        let header = self.header;
        if header.is_dense() {
            return header.first_index + position as u64;
        }
        let low_bytes = read_word(&self.bytes, header.locate_index(position));
        header.first_index + (low_bytes.wrapping_sub(header.first_index) & header.index_mask())
    }

    /// Returns the last index plus one, or zero for an empty block.
    #[inline]
    pub fn get_end_index(self) -> u64 {
        self.header.len().checked_sub(1).map_or(0, |position| self.get_index(position) + 1)
    }

    #[inline]
    fn read_end_offset(self, position: usize) -> u16 {
        let offset = self.header.locate_end_offset(position);
        u16::from_le_bytes([self.bytes[offset], self.bytes[offset + 1]])
    }

    /// Returns the offset of the data at `position`, which may equal the length.
    #[inline]
    fn locate_data(self, position: usize) -> usize {
        match self.header.format {
            Format::Mixed if position > 0 => (self.read_end_offset(position - 1) & !INTEGER_FLAG).into(),
            _ => position * self.header.format_bytes as usize,
        }
    }

    #[inline(always)]
    pub fn get_element(self, position: usize) -> Element<'a> {
        let range = self.locate_data(position)..self.locate_data(position + 1);
        let is_integer = match self.header.format {
            Format::Mixed => self.read_end_offset(position) & INTEGER_FLAG != 0,
            format => format == Format::Integer,
        };
        if !is_integer {
            return Element::Text(self.bytes.slice(range));
        }
        let unused_bits = 64 - 8 * (range.end - range.start);
        Element::Integer((read_word(&self.bytes, range.start) << unused_bits).cast_signed() >> unused_bits)
    }

    #[inline]
    pub fn search(self, index: u64) -> SearchResult {
        let (len, distance) = (self.header.len(), index.checked_sub(self.header.first_index).ok_or(0_usize)?);
        if self.header.is_dense() {
            return if distance < len as u64 { Ok(distance as usize) } else { Err(len) };
        }
        let (mut position, mut candidate_count) = (0, len);
        while candidate_count > 1 {
            let middle = position + candidate_count / 2;
            position = std::hint::select_unpredictable(self.get_index(middle) <= index, middle, position);
            candidate_count -= candidate_count / 2;
        }
        if self.get_index(position) == index { Ok(position) } else { Err(position + 1) }
    }

    /// Returns the positions of the elements in `range`.
    #[inline]
    pub fn find_positions(self, range: DirectedRange) -> Range<usize> {
        let (Ok(start) | Err(start)) = self.search(range.min);
        let (Ok(end) | Err(end)) =
            if range.max < self.get_end_index() { self.search(range.max + 1) } else { Ok(self.header.len()) };
        start..end
    }

    pub fn iter_items(self) -> impl Iterator<Item = Item<'a>> {
        (0..self.header.len()).map(move |position| (self.get_index(position), self.get_element(position)))
    }

    /// Returns the block's items, with those at `positions` replaced by `item`.
    pub fn splice_items(self, positions: Range<usize>, item: Option<Item<'a>>) -> Vec<Item<'a>> {
        let mut items = Vec::with_capacity(self.header.len() + 1);
        items.extend(self.iter_items());
        items.splice(positions, item);
        items
    }

    /// Prefetches what a lookup of `index` is likely to read.
    #[inline]
    pub fn prefetch(self, index: u64) {
        let (header, start) = (self.header, self.bytes.as_ptr());
        if !header.is_dense() {
            let offsets = header.locate_end_offset(0)..header.size() + CACHE_LINE_BYTES - 1;
            return offsets.step_by(CACHE_LINE_BYTES).for_each(|offset| prefetch(start.wrapping_add(offset)));
        }
        let Ok(position) = self.search(index) else { return };
        let mut element_bytes = header.format_bytes;
        if header.format == Format::Mixed {
            prefetch(start.wrapping_add(header.locate_end_offset(position)));
            element_bytes = element_bytes.div_ceil(header.len.into());
        }
        let offset = position * element_bytes as usize;
        prefetch(start.wrapping_add(offset));
        prefetch(start.wrapping_add(offset + (element_bytes as usize).min(CACHE_LINE_BYTES)));
    }

    /// Plans to replace the elements at `positions`, of which there is at most one, with `item`. Returns `None` if
    /// that needs another layout or several blocks.
    #[inline]
    pub fn plan_set<'e>(self, positions: Range<usize>, item: Item<'e>, limits: ArrayLimits) -> Option<Patch<'e>> {
        let (mut header, (index, element)) = (self.header, item);
        if !header.can_store(element) || element.min_bytes() >= MIN_SHARED_BYTES || header.len == 0 {
            return None;
        }
        if positions.is_empty() {
            header.first_index = header.first_index.min(index);
            let distance = index.max(self.get_end_index() - 1) - header.first_index;
            let max_distance = if header.is_dense() { header.len.into() } else { header.index_mask() };
            if distance > max_distance || header.len() == MAX_BLOCK_LEN {
                return None;
            }
        }
        let patch = self.plan_splice(header, positions, Some(item));
        (patch.new_header.size() <= limits.max_block_bytes.max(self.header.size())).then_some(patch)
    }

    /// Plans to remove the elements at `positions`, which must not be all. Returns `None` if that needs another layout.
    #[inline]
    pub fn plan_remove(self, positions: Range<usize>) -> Option<Patch<'static>> {
        let mut header = self.header;
        if positions.start == 0 {
            header.first_index = self.get_index(positions.end);
        } else if header.is_dense() && positions.end < header.len() {
            return None;
        }
        Some(self.plan_splice(header, positions, None))
    }

    #[inline]
    fn plan_splice<'e>(self, mut header: BlockHeader, positions: Range<usize>, item: Option<Item<'e>>) -> Patch<'e> {
        let old_data_range = self.locate_data(positions.start)..self.locate_data(positions.end);
        let new_data_bytes = item.map_or(0, |(_, element)| header.get_stored_bytes(element));
        header.len = (header.len() - positions.len() + usize::from(item.is_some())) as u8;
        if header.format == Format::Mixed {
            header.format_bytes = header.format_bytes - old_data_range.len() as u32 + new_data_bytes as u32;
        }
        Patch { old_header: self.header, new_header: header, positions, old_data_range, new_data_bytes, item }
    }
}

/// A modification that keeps a block's format and index width.
pub struct Patch<'a> {
    pub old_header: BlockHeader,
    pub new_header: BlockHeader,
    /// The positions that `item` replaces.
    positions: Range<usize>,
    old_data_range: Range<usize>,
    new_data_bytes: usize,
    item: Option<Item<'a>>,
}

impl Patch<'_> {
    /// Modifies the block at the start of `buffer`, which must hold both its old and its new size.
    #[inline]
    pub fn apply(&self, buffer: &mut [u8]) {
        let (old, new, Range { start, end }) = (self.old_header, self.new_header, self.positions.clone());
        let new_end = start + usize::from(self.item.is_some());
        let new_data_range = self.old_data_range.start..self.old_data_range.start + self.new_data_bytes;
        // The three parts that remain between the replaced data, end offsets and indexes, with their destinations.
        let mut moves = [
            (self.old_data_range.end..old.locate_end_offset(start), new_data_range.end),
            (old.locate_end_offset(end)..old.locate_index(start), new.locate_end_offset(new_end)),
            (old.locate_index(end)..old.size(), new.locate_index(new_end)),
        ];
        if new.size() > old.size() {
            moves.reverse();
        }
        for (source, destination) in moves {
            if !source.is_empty() && source.start != destination {
                buffer.copy_within(source, destination);
            }
        }
        if new.format == Format::Mixed && new.format_bytes != old.format_bytes {
            let growth_bytes = new.format_bytes.wrapping_sub(old.format_bytes) as u16;
            for end_offset in buffer[new.locate_end_offset(new_end)..new.locate_index(0)].as_chunks_mut().0 {
                *end_offset = u16::from_le_bytes(*end_offset).wrapping_add(growth_bytes).to_le_bytes();
            }
        }
        if let Some(item) = self.item {
            new.write_item(buffer, start, new_data_range, item);
        }
    }
}

/// Returns the positions that an element replaces if `result` is the search for its index.
#[inline]
pub fn get_replaced_positions(result: SearchResult) -> Range<usize> {
    match result {
        Ok(position) => position..position + 1,
        Err(position) => position..position,
    }
}
