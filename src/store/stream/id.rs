//! Stream entry IDs.

use crate::protocol::ToBulk;
use crate::protocol::number::parse_lenient_u64;

/// A timestamp in milliseconds and a sequence number within that millisecond. Formatted as `ms-seq`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub ms: u64,
    pub seq: u64,
}

impl StreamId {
    /// Less than the ID of every entry.
    pub const ZERO: Self = Self { ms: 0, seq: 0 };
    /// The greatest possible ID.
    pub const MAX: Self = Self { ms: u64::MAX, seq: u64::MAX };

    /// Parses `ms-seq`, or `ms` alone with `default_seq` as the sequence number.
    pub fn parse(text: &[u8], default_seq: u64) -> Option<Self> {
        Some(match text.iter().position(|&byte| byte == b'-') {
            Some(dash_offset) => {
                Self { ms: Self::parse_part(&text[..dash_offset])?, seq: Self::parse_part(&text[dash_offset + 1..])? }
            }
            None => Self { ms: Self::parse_part(text)?, seq: default_seq },
        })
    }

    /// Parses the `ms` or `seq` part of an ID. Unlike other integers, it may have leading whitespace, a `+` and leading
    /// zeros.
    pub fn parse_part(text: &[u8]) -> Option<u64> {
        parse_lenient_u64(text)
    }

    /// Returns the next greater ID, or `None` on overflow.
    #[inline]
    pub fn checked_increment(self) -> Option<Self> {
        self.to_u128().checked_add(1).map(Self::from_u128)
    }

    /// Returns the next smaller ID, or `None` on underflow.
    pub fn checked_decrement(self) -> Option<Self> {
        self.to_u128().checked_sub(1).map(Self::from_u128)
    }

    /// Returns the ID as one integer with the same ordering.
    #[inline]
    pub fn to_u128(self) -> u128 {
        u128::from(self.ms) << 64 | u128::from(self.seq)
    }

    /// The inverse of [`StreamId::to_u128`].
    #[inline]
    pub fn from_u128(number: u128) -> Self {
        Self { ms: (number >> 64) as u64, seq: number as u64 }
    }
}

impl ToBulk for StreamId {
    #[inline]
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
        let mut text = [b'-'; 41];
        let mut write_part = |offset: usize, part: u64| {
            part.with_bytes(|digits| {
                text[offset..offset + digits.len()].copy_from_slice(digits);
                offset + digits.len()
            })
        };
        let dash_offset = write_part(0, self.ms);
        let end = write_part(dash_offset + 1, self.seq);
        callback(&text[..end])
    }
}
