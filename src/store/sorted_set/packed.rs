//! The packed sorted set encoding: a count, followed by one element per member in sorted order.
//!
//! ```text
//! | count | score length | member length | member | score  | ...
//! | 4     | 1            | 1 or 5        |        | 0 to 8 |
//! ```
//!
//! A score is stored as the big-endian bytes of its `f64`, without trailing zero bytes. A small integer therefore takes
//! two or three bytes, and no score needs parsing. Negative zero is stored as zero, as in Redis's listpack encoding.
//! The two lengths are adjacent, so that iteration needs one dependent load per element.

use std::ops::Range;

use super::{ScoredMember, SortOrder, compare_members};
use crate::store::packed::{self, LengthPrefix};
use crate::store::{Entry, Key};

const HEADER_BYTES: usize = size_of::<u32>();

/// Calls `callback` with the encoded parts of an element.
#[inline]
fn with_encoded_element((member, score): ScoredMember, callback: impl FnOnce([&[u8]; 4])) {
    let bits = (score + 0.0).to_bits();
    let score_len = 8 - bits.trailing_zeros() as usize / 8;
    callback([&[score_len as u8], &LengthPrefix::from_element(member), member, &bits.to_be_bytes()[..score_len]]);
}

/// Returns the last eight bytes of `range`, or all bytes of a shorter range, as the most significant bytes of a `u64`.
#[inline]
fn read_last_word(bytes: &[u8], range: Range<usize>) -> u64 {
    // If enough bytes precede the end, use one load, and shift out the bytes outside `range`.
    let word = match bytes[..range.end].last_chunk() {
        Some(&chunk) => u64::from_be_bytes(chunk),
        None => bytes[range.clone()].iter().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    word.unbounded_shl(64 - 8 * range.len().min(8) as u32)
}

/// A member with the location of its encoding.
pub struct PackedElement<'a> {
    pub member: &'a [u8],
    packed: &'a [u8],
    start: usize,
    score_range: Range<usize>,
}

impl<'a> PackedElement<'a> {
    #[inline]
    fn from_offset(packed: &'a [u8], start: usize) -> Self {
        let member_range = packed::get_element_range(packed, start + 1);
        let score_range = member_range.end..member_range.end + usize::from(packed[start]);
        Self { member: &packed[member_range], packed, start, score_range }
    }

    #[inline]
    pub fn byte_range(&self) -> Range<usize> {
        self.start..self.score_range.end
    }

    #[inline]
    pub fn score(&self) -> f64 {
        f64::from_bits(read_last_word(self.packed, self.score_range.clone()))
    }

    #[inline]
    fn as_scored_member(&self) -> ScoredMember<'a> {
        (self.member, self.score())
    }
}

#[inline]
pub fn len(packed: &[u8]) -> usize {
    packed.first_chunk().map_or(0, |&count| u32::from_le_bytes(count) as usize)
}

#[inline]
fn encode_header(len: usize) -> [u8; HEADER_BYTES] {
    (len as u32).to_le_bytes()
}

#[inline]
pub fn iter_elements(packed: &[u8]) -> impl Iterator<Item = PackedElement<'_>> {
    iter_elements_from(packed, HEADER_BYTES)
}

#[inline]
fn iter_elements_from(packed: &[u8], mut offset: usize) -> impl Iterator<Item = PackedElement<'_>> {
    std::iter::from_fn(move || {
        (offset < packed.len())
            .then(|| PackedElement::from_offset(packed, offset))
            .inspect(|element| offset = element.score_range.end)
    })
}

/// Returns the offset of the element that is `count` elements after the one at `offset`.
#[inline]
fn skip_elements(packed: &[u8], offset: usize, count: usize) -> usize {
    (0..count).fold(offset, |offset, _| PackedElement::from_offset(packed, offset).score_range.end)
}

/// Returns the rank and element of `member`.
#[inline]
pub fn find_member<'a>(packed: &'a [u8], member: Key) -> Option<(usize, PackedElement<'a>)> {
    // Members often share a prefix, so their last eight bytes are compared first, without a function call.
    let (len, suffix) = (member.bytes.len(), read_last_word(member.bytes, 0..member.bytes.len()));
    iter_elements(packed).enumerate().find(|(_, element)| {
        let has_same_suffix =
            read_last_word(packed, element.score_range.start - element.member.len()..element.score_range.start)
                == suffix;
        has_same_suffix && element.member.len() == len && (len <= 8 || member.eq_bytes(element.member))
    })
}

/// Returns the insertion offset of `scored_member`, searching from `offset`.
#[inline]
fn find_insertion_offset(packed: &[u8], offset: usize, scored_member: ScoredMember) -> usize {
    iter_elements_from(packed, offset)
        .find(|element| compare_members(element.as_scored_member(), scored_member).is_gt())
        .map_or(packed.len(), |element| element.start)
}

/// Appends `scored_member`, which must sort after all existing members.
pub fn push_member(packed: &mut Vec<u8>, scored_member: ScoredMember) {
    let header = encode_header(len(packed) + 1);
    packed.splice(..packed.len().min(HEADER_BYTES), header);
    with_encoded_element(scored_member, |parts| parts.iter().for_each(|part| packed.extend_from_slice(part)));
}

/// Inserts `scored_member`, whose member must not be in the set.
#[inline]
pub fn insert_member(entry: &mut Entry, scored_member: ScoredMember) {
    let len = len(entry.packed());
    if len == 0 {
        return with_encoded_element(scored_member, |[a, b, c, d]| {
            entry.splice(0..0, &[&encode_header(1), a, b, c, d])
        });
    }
    let offset = find_insertion_offset(entry.packed(), HEADER_BYTES, scored_member);
    with_encoded_element(scored_member, |parts| entry.splice(offset..offset, &parts));
    entry.packed_mut()[..HEADER_BYTES].copy_from_slice(&encode_header(len + 1));
}

/// Sets the score of the element at `byte_range`, and moves the element to its new sorted position.
#[inline]
pub fn update_score(entry: &mut Entry, byte_range: Range<usize>, scored_member: ScoredMember) {
    let element = PackedElement::from_offset(entry.packed(), byte_range.start);
    let (target_offset, old_score_range) = (
        find_insertion_offset(
            entry.packed(),
            if scored_member.1 > element.score() { byte_range.end } else { HEADER_BYTES },
            scored_member,
        ),
        element.score_range,
    );
    with_encoded_element(scored_member, |[score_len, .., score]| {
        let end = old_score_range.start + score.len();
        entry.splice(old_score_range, &[score]);
        let packed = entry.packed_mut();
        packed[byte_range.start] = score_len[0];
        if target_offset <= byte_range.start {
            packed[target_offset..end].rotate_right(end - byte_range.start);
        } else {
            packed[byte_range.start..target_offset - byte_range.end + end].rotate_left(end - byte_range.start);
        }
    });
}

/// Removes the members in the non-empty range `ranks`.
pub fn remove_range(entry: &mut Entry, ranks: Range<usize>) {
    let packed = entry.packed();
    let remaining_count = len(packed) - ranks.len();
    if remaining_count == 0 {
        return entry.splice(0..packed.len(), &[]);
    }
    let start = skip_elements(packed, HEADER_BYTES, ranks.start);
    entry.splice(start..skip_elements(packed, start, ranks.len()), &[]);
    entry.packed_mut()[..HEADER_BYTES].copy_from_slice(&encode_header(remaining_count));
}

/// An iterator that starts at one end of a range of ranks. The caller must stop it at the other end.
pub enum PackedIter<'a> {
    Forward {
        packed: &'a [u8],
        offset: usize,
    },
    /// Elements can only be decoded forwards, so they are buffered for reverse iteration.
    Backward(Vec<ScoredMember<'a>>),
}

impl<'a> PackedIter<'a> {
    #[inline]
    pub fn new(packed: &'a [u8], ranks: Range<usize>, order: SortOrder) -> Self {
        let (offset, len) = (skip_elements(packed, HEADER_BYTES, ranks.start), ranks.len());
        let mut forward_iter = Self::Forward { packed, offset };
        if order == SortOrder::Ascending || len <= 1 {
            return forward_iter;
        }
        let mut members = Vec::with_capacity(len);
        members.extend(forward_iter.by_ref().take(len));
        Self::Backward(members)
    }
}

impl<'a> Iterator for PackedIter<'a> {
    type Item = ScoredMember<'a>;

    #[inline]
    fn next(&mut self) -> Option<ScoredMember<'a>> {
        match self {
            Self::Forward { packed, offset } => {
                let element = iter_elements_from(packed, *offset).next()?;
                *offset = element.score_range.end;
                Some(element.as_scored_member())
            }
            Self::Backward(members) => members.pop(),
        }
    }
}
