//! The packed encoding of integer sets (intset): a header byte, followed by the integers in ascending order.

use std::cmp::Ordering;

use crate::store::Entry;

/// The header is this bit plus [`PackedIntegers::width_log2`]. The bit is clear in the first byte of packed strings.
const MARKER_BIT: u8 = 0x80;

/// Returns true if `packed`, which must have this encoding or that of strings, has this one.
#[inline]
pub fn is_intset(packed: &[u8]) -> bool {
    packed.first().is_some_and(|header| header & MARKER_BIT != 0)
}

/// A packed set of integers.
#[derive(Clone, Copy)]
pub struct PackedIntegers<'a> {
    /// The base-2 logarithm of the width of each integer in bytes.
    width_log2: u8,
    bytes: &'a [u8],
}

impl<'a> PackedIntegers<'a> {
    #[inline]
    pub fn from_packed(packed: &'a [u8]) -> Self {
        let (header, bytes) = packed.split_first().unwrap_or((&0, &[]));
        Self { width_log2: header & !MARKER_BIT, bytes }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.bytes.len() >> self.width_log2
    }

    #[inline]
    pub fn get(self, index: usize) -> i64 {
        match self.width_log2 {
            0 => i8::from_le_bytes([self.bytes[index]]).into(),
            1 => i16::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
            2 => i32::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
            _ => i64::from_le_bytes(self.bytes.as_chunks().0[index]),
        }
    }

    /// Returns `Ok` with the index of `number`, or `Err` with its insertion index.
    #[inline]
    pub fn binary_search(self, number: i64) -> Result<usize, usize> {
        let (mut base, mut size) = (0, self.len());
        while size > 1 {
            let half = size / 2;
            base = std::hint::select_unpredictable(self.get(base + half) > number, base, base + half);
            size -= half;
        }
        match (size > 0).then(|| self.get(base).cmp(&number)) {
            Some(Ordering::Equal) => Ok(base),
            Some(Ordering::Less) => Err(base + 1),
            _ => Err(base),
        }
    }
}

/// Inserts `number` at `index`. Widens all integers if `number` does not fit in the current width.
pub fn insert_integer(entry: &mut Entry, index: usize, number: i64) {
    let old_integers = PackedIntegers::from_packed(entry.packed());
    let exceeds_width = [i8::try_from(number).is_err(), i16::try_from(number).is_err(), i32::try_from(number).is_err()];
    let width_log2 = old_integers.width_log2.max(exceeds_width.into_iter().map(u8::from).sum());
    if old_integers.len() == 0 {
        return entry.splice(0..0, &[&[MARKER_BIT | width_log2], &number.to_le_bytes()[..1 << width_log2]]);
    }
    if width_log2 > old_integers.width_log2 {
        let widened_bytes = (0..old_integers.len())
            .flat_map(|index| old_integers.get(index).to_le_bytes().into_iter().take(1 << width_log2));
        entry.set_packed(&Vec::from_iter([MARKER_BIT | width_log2].into_iter().chain(widened_bytes)));
    }
    let offset = 1 + (index << width_log2);
    entry.splice(offset..offset, &[&number.to_le_bytes()[..1 << width_log2]]);
}

/// Removes the integer at `index`.
pub fn remove_integer(entry: &mut Entry, index: usize) {
    let old_integers = PackedIntegers::from_packed(entry.packed());
    let start = if old_integers.len() == 1 { 0 } else { 1 + (index << old_integers.width_log2) };
    entry.splice(start..1 + ((index + 1) << old_integers.width_log2), &[]);
}
