//! The B+ tree's item for each member, and the searches within one node.
//!
//! An item takes 12 bytes: the address of the member's record and a 51-bit [`ScorePrefix`]. A search dereferences
//! records only if prefixes are equal. Iteration dereferences them in any case, to read the members.

use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::ptr;

use super::search::PrefixSearch;
use super::{ScoredMember, compare_members};
use crate::store::key_sort::f64_to_sort_key;
use crate::store::table::{MemberRecord, TAG_BITS, TableItem as _};
use crate::store::{Record, prefetch};

/// The number of leading bytes of a record that are prefetched.
pub const TYPICAL_RECORD_BYTES: usize = 24;

/// The leading bits of a score, as an order-preserving integer. The lowest bit is set if any nonzero bits were
/// truncated, so equal even prefixes imply equal scores. Integers up to 2^39 are exact.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScorePrefix(u64);

impl ScorePrefix {
    /// Lower than the prefix of any score.
    pub const MIN: Self = Self(0);
    const TRUNCATED_BITS: u32 = u64::BITS - u32::BITS - TAG_BITS;

    #[inline]
    pub fn from_score(score: f64) -> Self {
        Self::from_sort_key(f64_to_sort_key(score))
    }

    /// `key` is the [`f64_to_sort_key`] of a score.
    #[inline]
    pub fn from_sort_key(key: u64) -> Self {
        Self(key >> Self::TRUNCATED_BITS | u64::from(key.trailing_zeros() < Self::TRUNCATED_BITS))
    }

    /// Returns a range that contains every score with this prefix, which must be that of a finite, non-negative score.
    #[inline]
    pub fn to_score_range(self) -> RangeInclusive<f64> {
        const UNKNOWN_BITS_MASK: u64 = (2 << ScorePrefix::TRUNCATED_BITS) - 1;
        let bits = (self.0 << Self::TRUNCATED_BITS) & !(1 << 63);
        f64::from_bits(bits & !UNKNOWN_BITS_MASK)..=f64::from_bits(bits | UNKNOWN_BITS_MASK)
    }

    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    #[inline]
    fn is_exact(self) -> bool {
        self.0 & 1 == 0
    }

    /// Returns the items with this prefix at the start of the sorted `items`, none of which has a lower prefix.
    #[inline]
    fn take_equal_items(self, items: &[TreeItem]) -> &[TreeItem] {
        match items {
            [first, ..] if first.score_prefix() != self => &[],
            [_, second, ..] if second.score_prefix() != self => &items[..1],
            [.., last] if last.score_prefix() == self => items,
            _ => &items[..items.partition_point(|item| item.score_prefix() == self)],
        }
    }
}

/// Creates the record of a member, whose payload is the score.
#[inline]
pub fn create_record((member, score): ScoredMember) -> MemberRecord {
    MemberRecord::new(member, &score.to_ne_bytes(), None)
}

/// Replaces the score of `record`, to which no tree item may point.
#[inline]
pub fn write_score(record: &mut MemberRecord, score: f64) {
    record.make_mut().payload_mut().copy_from_slice(&score.to_ne_bytes());
}

/// Decodes the score in the payload of `record`.
#[inline]
pub fn read_score(record: &Record) -> f64 {
    f64::from_ne_bytes(record.payload().try_into().expect("the payload is a score"))
}

/// A score prefix and a non-owning handle to a record that the table owns.
#[repr(C, packed(4))]
pub struct TreeItem {
    /// The handle's tag holds the low bits of the score prefix.
    record: ManuallyDrop<Record>,
    high_bits: u32,
}

impl TreeItem {
    /// # Safety
    /// After `record` is dropped or modified, the member and score must not be read from this item or its clones.
    #[inline]
    pub unsafe fn new(record: &Record) -> Self {
        // SAFETY: the contract is the same.
        unsafe { Self::with_prefix(record, ScorePrefix::from_score(read_score(record))) }
    }

    /// Like [`TreeItem::new`], given the prefix of the record's score. Does not read the record.
    ///
    /// # Safety
    /// See [`TreeItem::new`].
    #[inline]
    pub unsafe fn with_prefix(record: &Record, ScorePrefix(prefix): ScorePrefix) -> Self {
        // SAFETY: the copy is never dropped or written through, and is read through only while the record lives.
        let mut record = ManuallyDrop::new(unsafe { ptr::read(record) });
        record.set_tag(prefix as u32 & ((1 << TAG_BITS) - 1));
        Self { record, high_bits: (prefix >> TAG_BITS) as u32 }
    }

    #[inline]
    fn copy_handle(&self) -> ManuallyDrop<Record> {
        // SAFETY: the field is initialised, and the copy is never dropped.
        unsafe { (&raw const self.record).read_unaligned() }
    }

    #[inline]
    pub fn score_prefix(&self) -> ScorePrefix {
        ScorePrefix(u64::from(self.high_bits) << TAG_BITS | u64::from(self.copy_handle().tag()))
    }

    #[inline]
    pub fn member(&self) -> &[u8] {
        // SAFETY: the bytes are in the record, not in the copied handle, and the contract of `new` keeps the record
        // alive.
        unsafe { &*ptr::from_ref(self.copy_handle().key()) }
    }

    #[inline]
    pub fn as_scored_member(&self) -> ScoredMember<'_> {
        (self.member(), read_score(&self.copy_handle()))
    }

    /// Returns true if this item refers to `record`. Compares addresses only.
    #[inline]
    pub fn points_to(&self, record: &Record) -> bool {
        self.copy_handle().address() == record.address()
    }

    /// Prefetches the start of the record, which is usually all of it.
    #[inline]
    pub fn prefetch(&self) {
        prefetch(self.copy_handle().address());
        prefetch(self.copy_handle().address().wrapping_add(TYPICAL_RECORD_BYTES - 1));
    }

    /// Returns the number of sorted `items` that precede this item. `items` must not contain it. `search` must
    /// be for this item's prefix.
    #[inline]
    pub fn find_insertion_index(&self, items: &[Self], search: &mut PrefixSearch) -> usize {
        let lower_count = search.count_lower_items(items);
        let equal_prefix_items = search.prefix.take_equal_items(&items[lower_count..]);
        let Some((last, preceding_items)) = equal_prefix_items.split_last() else { return lower_count };
        // Members with equal scores are often inserted in ascending order, such as IDs or timestamps.
        if compare_members(last.as_scored_member(), self.as_scored_member()).is_lt() {
            lower_count + equal_prefix_items.len()
        } else {
            lower_count + self.count_before(preceding_items)
        }
    }

    /// Returns the number of sorted `items` that precede this item. `items` may contain it. `search` must be for
    /// this item's prefix.
    #[inline(always)]
    pub fn find_lower_bound(&self, items: &[Self], search: &mut PrefixSearch) -> usize {
        let (prefix, lower_count) = (search.prefix, search.count_lower_items(items));
        let rest = &items[lower_count..];
        if rest.first().is_none_or(|first| first.score_prefix() != prefix) {
            return lower_count;
        }
        // If `rest` contains this item, an address comparison finds it without dereferencing any record.
        let own_index = rest.iter().position(|item| item.points_to(&self.copy_handle()));
        lower_count + own_index.unwrap_or_else(|| self.count_before(prefix.take_equal_items(rest)))
    }

    #[inline(never)]
    fn count_before(&self, equal_prefix_items: &[Self]) -> usize {
        let scored_member = self.as_scored_member();
        partition_point_by_record(equal_prefix_items, |other| compare_members(other, scored_member).is_lt())
    }
}

impl Clone for TreeItem {
    #[inline]
    fn clone(&self) -> Self {
        Self { record: self.copy_handle(), high_bits: self.high_bits }
    }
}

/// Returns the number of sorted `items` whose score satisfies `is_before`, whose result may change only at `bound`.
/// `search` must be for the prefix of `bound`.
#[inline]
pub fn partition_point_by_score(
    items: &[TreeItem],
    search: &mut PrefixSearch,
    bound: f64,
    is_before: impl Fn(f64) -> bool,
) -> usize {
    let lower_count = search.count_lower_items(items);
    if search.prefix.is_exact() && !is_before(bound) {
        return lower_count;
    }
    match search.prefix.take_equal_items(&items[lower_count..]) {
        items if items.is_empty() || search.prefix.is_exact() => lower_count + items.len(),
        items => lower_count + partition_point_by_record(items, |(_, score)| is_before(score)),
    }
}

/// Returns the number of `items` that satisfy `is_before`. All such items must precede the rest.
///
/// A binary search would have a cache miss at each of six steps. This search has two rounds of overlapping misses:
/// every eighth record, then the seven records between two of those.
#[inline]
pub fn partition_point_by_record(items: &[TreeItem], is_before: impl Fn(ScoredMember) -> bool) -> usize {
    const STRIDE: usize = 8;
    let (groups, _) = items.as_chunks::<STRIDE>();
    groups.iter().for_each(|[.., last]| last.prefetch());
    let start = STRIDE * groups.partition_point(|[.., last]| is_before(last.as_scored_member()));
    let group = &items[start..items.len().min(start + STRIDE - 1)];
    group.iter().for_each(TreeItem::prefetch);
    start + group.partition_point(|item| is_before(item.as_scored_member()))
}
