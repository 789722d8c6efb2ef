//! Indexes into a list or sorted set. Negative indexes count from the end.

use std::ops::Range;

use crate::engine::{Args, Result};

/// An inclusive index range, as taken by LRANGE and ZRANGE.
#[derive(Clone, Copy, Debug)]
pub struct IndexRange {
    pub start: i64,
    pub stop: i64,
}

impl IndexRange {
    /// Parses `start` at `arg_index` and `stop` at `arg_index + 1`.
    #[inline]
    pub fn parse(args: &Args, arg_index: usize) -> Result<Self> {
        Ok(Self { start: args.parse_integer(arg_index)?, stop: args.parse_integer(arg_index + 1)? })
    }

    /// Resolves the range for a collection of `len` elements. Returns `0..0` if it selects none.
    #[inline]
    pub fn clamp_to_len(self, len: usize) -> Range<usize> {
        let (start, stop) =
            (normalize_index(self.start, len).max(0), normalize_index(self.stop, len).min(len as i64 - 1));
        if start <= stop { start as usize..stop as usize + 1 } else { 0..0 }
    }
}

/// Resolves `index` for a collection of `len` elements. Returns `None` if it is out of range.
#[inline]
pub fn resolve_index(index: i64, len: usize) -> Option<usize> {
    usize::try_from(normalize_index(index, len)).ok().filter(|&position| position < len)
}

#[inline]
fn normalize_index(index: i64, len: usize) -> i64 {
    if index < 0 { index + len as i64 } else { index }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn range_is_clamped_to_collection_length() {
        let clamp_range = |start, stop, len| IndexRange { start, stop }.clamp_to_len(len);
        assert_eq!(clamp_range(1, -2, 5), 1..4);
        assert_eq!(clamp_range(i64::MIN, i64::MAX, 5), 0..5);
        for (start, stop, len) in [(3, 2, 5), (5, 9, 5), (0, -6, 5), (0, -1, 0), (i64::MAX, i64::MIN, 5)] {
            assert_eq!(clamp_range(start, stop, len), 0..0);
        }
    }

    #[test]
    fn out_of_range_index_resolves_to_none() {
        assert_eq!([-3, -2, 1, 2].map(|index| resolve_index(index, 2)), [None, Some(0), Some(1), None]);
    }
}
