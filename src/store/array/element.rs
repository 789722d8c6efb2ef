//! An element of an array, and a range of indexes.

use std::iter;

use crate::protocol::number::parse_i64;
use crate::protocol::{BytesRef, ToBulk};

/// The greatest index, which keeps the length of an array within 64 bits.
pub const MAX_INDEX: u64 = u64::MAX - 1;

/// A string in an array. Every string has exactly one representation.
#[derive(Clone, Copy, Debug)]
pub enum Element<'a> {
    /// A string that is the canonical form of an integer.
    Integer(i64),
    /// Any other string.
    Text(BytesRef<'a>),
}

impl<'a> Element<'a> {
    #[inline]
    pub fn from_bytes(bytes: BytesRef<'a>) -> Self {
        parse_i64(&bytes).map_or(Self::Text(bytes), Self::Integer)
    }

    /// Returns the least number of bytes that store the element.
    #[inline]
    pub fn min_bytes(self) -> usize {
        match self {
            Self::Integer(integer) => (64 - (integer ^ (integer >> 63)).leading_zeros() as usize) / 8 + 1,
            Self::Text(text) => text.len(),
        }
    }
}

impl PartialEq for Element<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => left == right,
            (Self::Text(left), Self::Text(right)) => **left == **right,
            _ => false,
        }
    }
}

impl ToBulk for Element<'_> {
    #[inline]
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
        let mut buffer = itoa::Buffer::new();
        callback(match self {
            Self::Integer(integer) => buffer.format(*integer).as_bytes(),
            Self::Text(text) => text,
        })
    }
}

/// A non-empty, inclusive range of indexes, with the direction in which it is traversed.
#[derive(Clone, Copy, Debug)]
pub struct DirectedRange {
    pub min: u64,
    pub max: u64,
    pub is_descending: bool,
}

impl DirectedRange {
    pub const ALL: Self = Self { min: 0, max: MAX_INDEX, is_descending: false };

    /// Creates the range from `start` to `end`, neither of which may exceed [`MAX_INDEX`].
    #[inline]
    pub fn new(start: u64, end: u64) -> Self {
        Self { min: start.min(end), max: start.max(end), is_descending: start > end }
    }

    /// Returns the range with the opposite direction.
    pub fn reverse(self) -> Self {
        Self { is_descending: !self.is_descending, ..self }
    }

    /// Returns the number of indexes.
    #[inline]
    pub fn len(self) -> u64 {
        self.max - self.min + 1
    }

    /// Returns the number of indexes that are traversed before `index`, which must be in the range.
    #[inline]
    pub fn count_preceding(self, index: u64) -> u64 {
        if self.is_descending { self.max - index } else { index - self.min }
    }

    /// Iterates over ascending `items` in the direction of the range.
    #[inline]
    pub(super) fn orient<I: DoubleEndedIterator>(self, mut items: I) -> impl Iterator<Item = I::Item> {
        iter::from_fn(move || if self.is_descending { items.next_back() } else { items.next() })
    }
}
