//! The argument parsing and the buffer that are shared by the commands that pop or move several elements of a list or a
//! sorted set.

mod element_buffer;

use std::ops::Range;

pub use element_buffer::ElementBuffer;

use crate::engine::{Args, Error, Result};

/// Parses the argument at `index` as one of `end_keywords`, and returns the end that it names.
#[inline]
pub fn parse_end<End>(args: &Args, index: usize, end_keywords: [(&str, End); 2]) -> Result<End> {
    end_keywords
        .into_iter()
        .find(|(keyword, _)| args.is_keyword(index, keyword))
        .map(|(_, end)| end)
        .ok_or(Error::SYNTAX)
}

/// Parses the number of elements to pop, which must be positive.
#[inline]
pub fn parse_pop_count(args: &Args, index: usize) -> Result<usize> {
    args.parse_count(index, 1, Error::new("ERR count should be greater than 0"))
}

/// The arguments of LMPOP, ZMPOP and their blocking variants: `numkeys key [key ...] end [COUNT count]`.
pub struct MultiPopArgs<End> {
    /// Argument range of the keys.
    pub key_range: Range<usize>,
    /// The end of the list or sorted set to pop from.
    pub end: End,
    /// Maximum number of elements to pop; at least 1.
    pub count: usize,
}

impl<End: Copy> MultiPopArgs<End> {
    /// Parses the arguments starting at `numkeys_index`. `end_keywords` maps each keyword (such as LEFT or MIN) to an
    /// end.
    ///
    /// Blocking variants parse their timeout afterwards, because these errors take precedence.
    pub fn parse(args: &Args, numkeys_index: usize, end_keywords: [(&str, End); 2]) -> Result<Self> {
        let key_count = args.parse_count(numkeys_index, 1, Error::new("ERR numkeys should be greater than 0"))?;
        let key_range = numkeys_index + 1..(numkeys_index + 1).saturating_add(key_count);
        let end = parse_end(args, key_range.end, end_keywords)?;
        let (mut next_index, mut count) = (key_range.end + 1, 1);
        if args.is_keyword(next_index, "count") {
            count = parse_pop_count(args, next_index + 1)?;
            next_index += 2;
        }
        if next_index == args.len() { Ok(Self { key_range, end, count }) } else { Err(Error::SYNTAX) }
    }
}
