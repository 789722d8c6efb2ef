//! The pair of arguments that delimits a sorted set range: by rank, by score or lexicographically.

use std::ops::{Bound, Range};

use crate::commands::index_range::IndexRange;
use crate::engine::{Args, Error, Result};
use crate::protocol::number::parse_f64;
use crate::store::sorted_set::{OrderHint, SortOrder, SortedSetRef};

/// How the two range arguments are interpreted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RangeType {
    Rank,
    Score,
    Lex,
}

/// A parsed range, not yet resolved against a sorted set.
#[derive(Clone, Copy)]
pub enum RangeSpec<'a> {
    /// Indexes counted in the given order.
    Ranks(IndexRange, SortOrder),
    Scores(Bound<f64>, Bound<f64>),
    Lex(Bound<&'a [u8]>, Bound<&'a [u8]>),
    /// A lexicographic range whose minimum is `+` or whose maximum is `-`.
    Empty,
}

impl<'a> RangeSpec<'a> {
    /// Parses the arguments at `start_index` and `start_index + 1`: the start and stop of an iteration in `order`.
    #[inline]
    pub fn parse(args: &Args<'a>, start_index: usize, range_type: RangeType, order: SortOrder) -> Result<Self> {
        let (start, stop) = (args.at(start_index), args.at(start_index + 1));
        let (min, max) = if order == SortOrder::Ascending { (start, stop) } else { (stop, start) };
        Ok(match range_type {
            RangeType::Rank => Self::Ranks(IndexRange::parse(args, start_index)?, order),
            RangeType::Score => {
                Self::Scores(parse_score_bound(min, f64::NEG_INFINITY)?, parse_score_bound(max, f64::INFINITY)?)
            }
            RangeType::Lex => match (parse_lex_bound(min)?, parse_lex_bound(max)?) {
                _ if min == b"+" || max == b"-" => Self::Empty,
                (min, max) => Self::Lex(min, max),
            },
        })
    }

    /// Returns true if the ranks depend on the encoding of `set`: a lexicographic range is undefined if the scores
    /// differ.
    pub fn is_ambiguous_in(self, set: SortedSetRef) -> bool {
        let get_end_score = |order| set.iter_range(0..set.len(), order).next().map(|(_, score)| score);
        matches!(self, Self::Lex(..)) && get_end_score(SortOrder::Ascending) != get_end_score(SortOrder::Descending)
    }

    /// Returns the ranks of the members of `set` within this range.
    #[inline]
    pub fn resolve_ranks(self, set: SortedSetRef) -> Range<usize> {
        match self {
            Self::Ranks(indexes, order) => {
                let positions = indexes.clamp_to_len(set.len());
                order.select_ranks(0..set.len(), positions.start, positions.len())
            }
            Self::Scores(min, max) => set.find_ranks_by_score((min, max)),
            Self::Lex(min, max) => set.find_ranks_by_lex(min, max),
            Self::Empty => 0..0,
        }
    }
}

/// Returns the hint for a score range whose start is the argument after `key_index`.
pub fn get_score_range_order_hint(args: &Args, key_index: usize) -> Option<OrderHint> {
    let start = args.at(key_index + 1);
    parse_f64(start.strip_prefix(b"(").unwrap_or(start)).filter(|score| score.is_finite()).map(OrderHint::Bound)
}

/// An inclusive bound equal to `infinity` becomes `Unbounded`, which needs no search.
#[inline]
fn parse_score_bound(text: &[u8], infinity: f64) -> Result<Bound<f64>> {
    let parse_score =
        |text| parse_f64(text).or_else(|| parse_f64_lenient(text)).ok_or(Error::new("ERR min or max is not a float"));
    match text {
        [b'(', rest @ ..] => parse_score(rest).map(Bound::Excluded),
        _ => parse_score(text).map(|score| if score == infinity { Bound::Unbounded } else { Bound::Included(score) }),
    }
}

/// Parses like `strtod`. Unlike a score, `text` may be empty, start with whitespace, end at a NUL, or round to zero or
/// infinity.
#[cold]
pub fn parse_f64_lenient(text: &[u8]) -> Option<f64> {
    let text = &text[..memchr::memchr(0, text).unwrap_or(text.len())];
    if text.is_empty() {
        return Some(0.0);
    }
    let text = &text[text.iter().position(|byte| !matches!(byte, b' ' | b'\t'..=b'\r'))?..];
    parse_f64(text).or_else(|| str::from_utf8(text).ok()?.parse().ok().filter(|score: &f64| !score.is_nan()))
}

fn parse_lex_bound(text: &[u8]) -> Result<Bound<&[u8]>> {
    match text {
        b"-" | b"+" => Ok(Bound::Unbounded),
        [b'[', member @ ..] => Ok(Bound::Included(member)),
        [b'(', member @ ..] => Ok(Bound::Excluded(member)),
        _ => Err(Error::new("ERR min or max not valid string range item")),
    }
}
