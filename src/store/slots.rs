//! Cluster hash slots and sets of slots.

use std::ops::{BitAnd, BitOrAssign, RangeInclusive, Sub, SubAssign};
use std::{fmt, iter};

/// The number of a hash slot.
pub type Slot = u16;

/// Number of bits in a slot number.
pub const SLOT_BITS: u32 = 14;
/// Number of hash slots.
pub const SLOT_COUNT: usize = 1 << SLOT_BITS;

/// `CRC16_TABLES[n][byte]` is the CRC-16/XMODEM of `byte` followed by `n` zero bytes. CRC is linear, so the checksum of
/// a short key is the XOR of independent lookups. Library implementations process a tail of under 16 bytes serially.
static CRC16_TABLES: [[u16; 256]; 16] = {
    let mut tables = [[0; 256]; 16];
    let mut byte = 0;
    while byte < 256 {
        let (mut crc, mut bit) = ((byte as u16) << 8, 0);
        while bit < 16 * 8 {
            crc = (crc << 1) ^ (0x1021 * (crc >> 15));
            tables[bit / 8][byte] = crc;
            bit += 1;
        }
        byte += 1;
    }
    tables
};

/// Returns the checksum of up to 16 bytes, and true if `block` contains an opening brace.
#[inline(always)]
fn compute_block_crc16(block: &[u8]) -> (u16, bool) {
    let bytes_with_tables = block.iter().rev().zip(&CRC16_TABLES);
    bytes_with_tables.fold((0, false), |(crc, has_brace), (&byte, table)| {
        (crc ^ table[usize::from(byte)], has_brace | (byte == b'{'))
    })
}

fn compute_crc16(bytes: &[u8]) -> u16 {
    let (head, blocks) = bytes.as_rchunks::<16>();
    blocks.iter().fold(compute_block_crc16(head).0, |crc, block| {
        let mut block = *block;
        block[0] ^= (crc >> 8) as u8;
        block[1] ^= crc as u8;
        compute_block_crc16(&block).0
    })
}

/// Returns the bytes between the first `{` of `key` and the next `}`, unless they are empty.
pub fn find_hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[memchr::memchr(b'{', key)? + 1..];
    Some(&rest[..memchr::memchr(b'}', rest)?]).filter(|tag| !tag.is_empty())
}

/// Returns the hash slot of a key or shard channel.
#[inline(never)]
pub fn compute_key_slot(key: &[u8]) -> Slot {
    let crc = match (key.len() <= 16).then(|| compute_block_crc16(key)) {
        Some((crc, false)) => crc,
        _ => compute_crc16(find_hash_tag(key).unwrap_or(key)),
    };
    crc % SLOT_COUNT as Slot
}

/// A set of slots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotSet(Box<[u64; SLOT_COUNT / 64]>);

impl Default for SlotSet {
    fn default() -> Self {
        Self(Box::new([0; _]))
    }
}

impl SlotSet {
    /// The length of the bitmap encoding.
    pub const BITMAP_BYTES: usize = SLOT_COUNT / 8;

    /// Returns the set of all slots.
    pub fn all() -> Self {
        Self(Box::new([!0; _]))
    }

    /// Returns the set of the slots in `range`, in a time that is independent of its length.
    pub fn from_range(range: RangeInclusive<Slot>) -> Self {
        let get_mask_from = |slot: usize, index: usize| (!0_u64).unbounded_shl(slot.saturating_sub(index * 64) as u32);
        let (start, end) = (usize::from(*range.start()), usize::from(*range.end()) + 1);
        Self(Box::new(std::array::from_fn(|index| get_mask_from(start, index) & !get_mask_from(end, index))))
    }

    /// Parses the format of [`fmt::Display`].
    pub fn parse_ranges(text: &str) -> Option<Self> {
        let parse_slot = |text: &str| text.parse().ok().filter(|&slot| usize::from(slot) < SLOT_COUNT);
        text.split(' ').try_fold(Self::default(), |mut set, range| {
            let (first_slot, last_slot) = range.split_once('-')?;
            set |= &Self::from_range(parse_slot(first_slot)?..=parse_slot(last_slot)?);
            Some(set)
        })
    }

    /// Decodes a bitmap in which the lowest bit of the first byte is slot zero.
    pub fn from_bytes(bytes: &[u8; Self::BITMAP_BYTES]) -> Self {
        Self(Box::new(std::array::from_fn(|word_index| u64::from_le_bytes(bytes.as_chunks().0[word_index]))))
    }

    /// Appends the bitmap that [`SlotSet::from_bytes`] reads.
    pub fn write_bytes(&self, out: &mut Vec<u8>) {
        self.0.iter().for_each(|word| out.extend_from_slice(&word.to_le_bytes()));
    }

    /// Returns true if the set contains `slot`, which may be out of range.
    #[inline]
    pub fn contains(&self, slot: Slot) -> bool {
        self.0.get(usize::from(slot / 64)).is_some_and(|word| word >> (slot % 64) & 1 != 0)
    }

    /// Inserts `slot`, and returns true if it was not in the set.
    pub fn insert(&mut self, slot: Slot) -> bool {
        let is_new = !self.contains(slot);
        self.0[usize::from(slot / 64)] |= 1 << (slot % 64);
        is_new
    }

    pub fn remove(&mut self, slot: Slot) {
        self.0[usize::from(slot / 64)] &= !(1 << (slot % 64));
    }

    /// Returns the number of slots in the set.
    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Returns true if the set contains no slots.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    /// Returns true if `self` and `other` have a slot in common.
    pub fn intersects(&self, other: &Self) -> bool {
        iter::zip(&*self.0, &*other.0).any(|(left, right)| left & right != 0)
    }

    /// Returns true if every slot of `self` is in `other`.
    pub fn is_subset(&self, other: &Self) -> bool {
        iter::zip(&*self.0, &*other.0).fold(0, |extra_bits, (left, right)| extra_bits | (left & !right)) == 0
    }

    /// Returns the first slot at or after `start_slot` that is in both `self` and `other`.
    pub fn find_next_common_slot(&self, other: &Self, start_slot: Slot) -> Option<Slot> {
        find_next_bit(start_slot.into(), |index| self.0[index] & other.0[index]).map(|slot| slot as Slot)
    }

    /// Iterates over the ranges of consecutive slots in ascending order.
    pub fn iter_ranges(&self) -> impl Iterator<Item = RangeInclusive<Slot>> {
        let mut end = 0;
        iter::from_fn(move || {
            let first = find_next_bit(end, |index| self.0[index])?;
            end = find_next_bit(first, |index| !self.0[index]).unwrap_or(SLOT_COUNT);
            Some(first as Slot..=(end - 1) as Slot)
        })
    }

    /// Iterates over the slots in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        self.iter_ranges().flatten()
    }

    fn combine_words(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        iter::zip(&mut *self.0, &*other.0).for_each(|(left, &right)| *left = operation(*left, right));
    }
}

/// Returns the first slot at or after `start_slot` whose bit is set in the bitmap that `get_word` returns.
fn find_next_bit(start_slot: usize, get_word: impl Fn(usize) -> u64) -> Option<usize> {
    (start_slot / 64..SLOT_COUNT / 64).find_map(|index| {
        let word = get_word(index) & (!0 << start_slot.saturating_sub(index * 64));
        (word != 0).then(|| index * 64 + word.trailing_zeros() as usize)
    })
}

/// Formats the ranges, as in `0-99 200-200`.
impl fmt::Display for SlotSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter_ranges().enumerate().try_for_each(|(index, range)| {
            write!(formatter, "{}{}-{}", if index == 0 { "" } else { " " }, range.start(), range.end())
        })
    }
}

impl FromIterator<Slot> for SlotSet {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        let mut set = Self::default();
        slots.into_iter().for_each(|slot| _ = set.insert(slot));
        set
    }
}

impl BitOrAssign<&Self> for SlotSet {
    fn bitor_assign(&mut self, other: &Self) {
        self.combine_words(other, |left, right| left | right);
    }
}

impl SubAssign<&Self> for SlotSet {
    fn sub_assign(&mut self, other: &Self) {
        self.combine_words(other, |left, right| left & !right);
    }
}

impl Sub for &SlotSet {
    type Output = SlotSet;

    fn sub(self, other: Self) -> SlotSet {
        let mut difference = self.clone();
        difference -= other;
        difference
    }
}

impl BitAnd for &SlotSet {
    type Output = SlotSet;

    fn bitand(self, other: Self) -> SlotSet {
        let mut intersection = self.clone();
        intersection.combine_words(other, |left, right| left & right);
        intersection
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksum_matches_crc16_xmodem_at_every_length() {
        assert_eq!(compute_crc16(b"123456789"), 0x31c3);
        let shift_crc = |crc: u16, _| (crc << 1) ^ (0x1021 * (crc >> 15));
        let bytes = Vec::from_iter((0..70_u8).map(|number| number.wrapping_mul(38)));
        for key in (0..bytes.len()).map(|len| &bytes[..len]) {
            let expected = key.iter().fold(0, |crc, &byte| (0..8).fold(crc ^ u16::from(byte) << 8, shift_crc));
            assert_eq!(compute_key_slot(key), expected % 16384, "{key:?}");
        }
    }

    #[test]
    fn only_first_hash_tag_is_used_and_only_if_non_empty() {
        for (key, hashed_part) in [("a{b}c{d}", "b"), ("a{{b}}", "{b"), ("a{}{b}", "a{}{b}"), ("}a{b", "}a{b")] {
            assert_eq!(compute_key_slot(key.as_bytes()), compute_crc16(hashed_part.as_bytes()) % 16384, "{key}");
        }
    }

    #[test]
    fn slot_set_round_trips_ranges_and_bitmap() {
        let ranges = [0..=0, 2..=63, 65..=300, 16_320..=16_383];
        let set = SlotSet::from_iter(ranges.clone().into_iter().flatten());
        assert_eq!(Vec::from_iter(set.iter_ranges()), ranges);
        assert_eq!(set.to_string(), "0-0 2-63 65-300 16320-16383");
        assert_eq!(
            [&*set.to_string(), "0-16384", "1", ""].map(SlotSet::parse_ranges),
            [Some(set.clone()), None, None, None]
        );
        let mut bytes = Vec::new();
        set.write_bytes(&mut bytes);
        assert_eq!((bytes[0], SlotSet::from_bytes(&bytes.try_into().unwrap())), (0b1111_1101, set));
    }
}
