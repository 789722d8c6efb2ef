//! Sorted set values: members ordered by score, and lexicographically if scores are equal.
//!
//! A small set is packed in its entry (`packed.rs`). A set that exceeds its [`SortedSetLimits`] is converted to a hash
//! table with a B+ tree (`large.rs`), and is never converted back.
//!
//! Every range is a range of *ranks*. Score and member bounds are first converted to ranks, so counting, skipping,
//! reading and removing are each implemented once, and an offset has no extra cost.

pub mod algebra;
mod bulk;
mod codec;
mod deferred_removals;
mod descriptor;
mod item;
mod large;
mod packed;
mod path_prefetch;
mod search;
#[cfg(test)]
mod tests;
mod tree;

use std::cmp::Ordering;
use std::ops::{Bound, ControlFlow, Range, RangeBounds, RangeInclusive};
use std::sync::Arc;

pub use bulk::build_entry;
pub(super) use deferred_removals::has_deferred_removals;
pub(super) use descriptor::DESCRIPTOR;
use item::ScorePrefix;
use large::LargeSortedSet;
pub use path_prefetch::OrderHint;
pub(super) use path_prefetch::prefetch_tree_paths;
use search::PrefixSearch;

use super::{Entry, Key, Object};
use crate::config::Config;

/// The maximum number of members that a removal frees or copies synchronously. It is low in tests, so that small sets
/// exercise deferred removal.
const MAX_SYNC_REMOVAL_COUNT: usize = if cfg!(test) { 32 } else { 2048 };
/// Like `MAX_SYNC_REMOVAL_COUNT`, while each removal is likely to copy a shared segment of the table.
const MAX_SHARED_SYNC_REMOVAL_COUNT: usize = 16;

/// A member with its score, which is never NaN.
pub type ScoredMember<'a> = (&'a [u8], f64);

/// Compares by score, then by member bytes.
#[inline]
pub fn compare_members(left: ScoredMember, right: ScoredMember) -> Ordering {
    left.1.partial_cmp(&right.1).unwrap_or(Ordering::Equal).then_with(|| left.0.cmp(right.0))
}

/// The direction of iteration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SortOrder {
    Ascending,
    Descending,
}

impl SortOrder {
    /// Returns the subrange of `ranks` that skips `skip_count` members and takes at most `take_count` in this
    /// direction.
    #[inline]
    pub fn select_ranks(self, ranks: Range<usize>, skip_count: usize, take_count: usize) -> Range<usize> {
        let skip_count = skip_count.min(ranks.len());
        let take_count = take_count.min(ranks.len() - skip_count);
        match self {
            Self::Ascending => ranks.start + skip_count..ranks.start + skip_count + take_count,
            Self::Descending => ranks.end - skip_count - take_count..ranks.end - skip_count,
        }
    }
}

/// The maximum size of a packed sorted set.
#[derive(Clone, Copy)]
pub struct SortedSetLimits {
    /// `zset-max-listpack-entries`.
    pub max_member_count: usize,
    /// `zset-max-listpack-value`, in bytes.
    pub max_member_len: usize,
}

impl SortedSetLimits {
    #[inline]
    pub fn from_config(config: &Config) -> Self {
        Self { max_member_count: config.zset_max_listpack_entries, max_member_len: config.zset_max_listpack_value }
    }

    /// Returns true if `member` can be added to `packed`. A record's length is limited to 32 bits, regardless of the
    /// settings.
    #[inline]
    fn allows_packed_insert(self, packed: &[u8], member: &[u8]) -> bool {
        packed::len(packed) < self.max_member_count
            && member.len() <= self.max_member_len
            && packed.len() + member.len() < 1 << 30
    }
}

/// A read-only view of a sorted set. The default is the empty set, which represents a missing key.
#[derive(Clone, Copy)]
pub struct SortedSetRef<'a>(SortedSetEncoding<&'a [u8], &'a LargeSortedSet>);

#[derive(Clone, Copy)]
enum SortedSetEncoding<S, L> {
    Packed(S),
    Large(L),
}

impl Default for SortedSetRef<'_> {
    fn default() -> Self {
        Self(SortedSetEncoding::Packed(&[]))
    }
}

impl<'a> SortedSetRef<'a> {
    /// Creates a view of `entry`, which must have the type [`ValueType::SortedSet`](super::ValueType::SortedSet).
    #[inline]
    pub fn from_entry(entry: &'a Entry) -> Self {
        Self(entry.as_object().map_or_else(|| SortedSetEncoding::Packed(entry.packed()), SortedSetEncoding::Large))
    }

    /// Returns the number of members.
    #[inline]
    pub fn len(self) -> usize {
        match self.0 {
            SortedSetEncoding::Packed(packed) => packed::len(packed),
            SortedSetEncoding::Large(large_set) => large_set.len(),
        }
    }

    /// Returns true if the set is packed, in which case a lookup by member or rank is a linear scan.
    pub fn is_packed(self) -> bool {
        matches!(self.0, SortedSetEncoding::Packed(_))
    }

    /// Returns the score of `member`.
    #[inline]
    pub fn get_score(self, member: Key) -> Option<f64> {
        match self.0 {
            SortedSetEncoding::Packed(packed) => {
                packed::find_member(packed, member).map(|(_, element)| element.score())
            }
            SortedSetEncoding::Large(large_set) => large_set.get_score(member),
        }
    }

    /// Returns the zero-based rank and the score of `member`.
    #[inline]
    pub fn get_rank_and_score(self, member: Key) -> Option<(usize, f64)> {
        match self.0 {
            SortedSetEncoding::Packed(packed) => {
                packed::find_member(packed, member).map(|(rank, element)| (rank, element.score()))
            }
            SortedSetEncoding::Large(large_set) => large_set.get_rank_and_score(member),
        }
    }

    /// Returns the ranks of the members whose scores are within `scores`.
    #[inline]
    pub fn find_ranks_by_score(self, scores: impl RangeBounds<f64>) -> Range<usize> {
        self.bounds_to_ranks(scores.start_bound(), scores.end_bound(), |&bound, includes_equal| {
            let is_before = |score: f64| (score < bound) | (includes_equal & (score == bound));
            match self.0 {
                SortedSetEncoding::Packed(packed) => {
                    packed::iter_elements(packed).take_while(|element| is_before(element.score())).count()
                }
                SortedSetEncoding::Large(large_set) => {
                    let mut search = PrefixSearch::new(ScorePrefix::from_score(bound));
                    large_set
                        .tree()
                        .compute_rank(|items| item::partition_point_by_score(items, &mut search, bound, is_before))
                }
            }
        })
    }

    /// Returns the ranks of the members between `min` and `max` in lexicographic order. Meaningful only if all scores
    /// are equal.
    pub fn find_ranks_by_lex(self, min: Bound<&[u8]>, max: Bound<&[u8]>) -> Range<usize> {
        self.bounds_to_ranks(min, max, |bound, includes_equal| {
            let is_before = |member: &[u8]| if includes_equal { member <= bound } else { member < bound };
            match self.0 {
                SortedSetEncoding::Packed(packed) => {
                    packed::iter_elements(packed).take_while(|element| is_before(element.member)).count()
                }
                SortedSetEncoding::Large(large_set) => large_set
                    .tree()
                    .compute_rank(|items| item::partition_point_by_record(items, |(member, _)| is_before(member))),
            }
        })
    }

    /// `count_below` returns the number of members below a bound, including those equal to it if its second argument is
    /// true.
    #[inline]
    fn bounds_to_ranks<T>(self, min: Bound<T>, max: Bound<T>, count_below: impl Fn(T, bool) -> usize) -> Range<usize> {
        let start = match min {
            Bound::Included(min) => count_below(min, false),
            Bound::Excluded(min) => count_below(min, true),
            Bound::Unbounded => 0,
        };
        let end = match max {
            Bound::Included(max) => count_below(max, true),
            Bound::Excluded(max) => count_below(max, false),
            Bound::Unbounded => self.len(),
        };
        start..end.max(start)
    }

    /// Iterates over the members with `ranks`, which must be in bounds.
    #[inline]
    pub fn iter_range(self, ranks: Range<usize>, order: SortOrder) -> impl ExactSizeIterator<Item = ScoredMember<'a>> {
        let remaining_count = ranks.len();
        let inner = match self.0 {
            SortedSetEncoding::Packed(packed) => {
                SortedSetEncoding::Packed(packed::PackedIter::new(packed, ranks, order))
            }
            SortedSetEncoding::Large(large_set) => SortedSetEncoding::Large(large_set.tree().iter_range(ranks, order)),
        };
        RangeIter { inner, remaining_count }
    }

    /// Calls `visit` on the members with `ranks` in ascending order, until it breaks. Their scores must be finite and
    /// non-negative.
    ///
    /// `prefilter` receives a narrow range that contains a member's score, which is known without a cache miss for the
    /// member. If it returns false, the member is skipped.
    #[inline]
    pub fn try_for_each_candidate(
        self,
        ranks: Range<usize>,
        prefilter: impl Fn(RangeInclusive<f64>) -> bool,
        visit: impl FnMut(ScoredMember<'a>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        match self.0 {
            SortedSetEncoding::Packed(_) => self
                .iter_range(ranks, SortOrder::Ascending)
                .filter(|&(_, score)| prefilter(score..=score))
                .try_for_each(visit),
            SortedSetEncoding::Large(large_set) => large_set
                .tree()
                .iter_matching(ranks, |item| prefilter(item.score_prefix().to_score_range()))
                .map(item::TreeItem::as_scored_member)
                .try_for_each(visit),
        }
    }

    /// Iterates over all members in ascending order.
    pub fn iter(self) -> impl ExactSizeIterator<Item = ScoredMember<'a>> {
        self.iter_range(0..self.len(), SortOrder::Ascending)
    }

    /// Returns the next cursor and about `count` members, like [`Table::scan`](super::Table::scan). A packed set is
    /// returned in one call.
    pub fn scan(self, cursor: u64, count: usize) -> (u64, Vec<ScoredMember<'a>>) {
        match self.0 {
            SortedSetEncoding::Packed(_) => (0, self.iter().collect()),
            SortedSetEncoding::Large(large_set) => large_set.scan(cursor, count),
        }
    }
}

struct RangeIter<'a> {
    inner: SortedSetEncoding<packed::PackedIter<'a>, tree::TreeIter<'a>>,
    remaining_count: usize,
}

impl<'a> Iterator for RangeIter<'a> {
    type Item = ScoredMember<'a>;

    #[inline]
    fn next(&mut self) -> Option<ScoredMember<'a>> {
        self.remaining_count = self.remaining_count.checked_sub(1)?;
        match &mut self.inner {
            SortedSetEncoding::Packed(inner) => inner.next(),
            SortedSetEncoding::Large(inner) => inner.next().map(item::TreeItem::as_scored_member),
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining_count, Some(self.remaining_count))
    }
}

impl ExactSizeIterator for RangeIter<'_> {}

/// The result of [`update_score`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateOutcome {
    /// The member is new.
    Added,
    /// The member's score changed.
    Changed,
    /// The set was not modified.
    Unchanged,
}

/// Calls `compute_score` with the current score of `member`, if any. If it returns a score, inserts or updates
/// `member`.
#[inline]
pub fn update_score(
    entry: &mut Entry,
    member: Key,
    limits: SortedSetLimits,
    compute_score: impl FnOnce(Option<f64>) -> Option<f64>,
) -> UpdateOutcome {
    if let Some(large_set) = entry.as_object_mut::<LargeSortedSet>() {
        return large_set.update_score(member, compute_score);
    }
    let old_element =
        packed::find_member(entry.packed(), member).map(|(_, element)| (element.byte_range(), element.score()));
    let old_score = old_element.as_ref().map(|&(_, score)| score);
    let Some(score) = compute_score(old_score).filter(|&score| Some(score) != old_score) else {
        return UpdateOutcome::Unchanged;
    };
    if let Some((byte_range, _)) = old_element {
        packed::update_score(entry, byte_range, (member.bytes, score));
        return UpdateOutcome::Changed;
    }
    if limits.allows_packed_insert(entry.packed(), member.bytes) {
        packed::insert_member(entry, (member.bytes, score));
    } else {
        convert_to_large(entry).insert_new(member, score);
    }
    UpdateOutcome::Added
}

/// Inserts `member` with `score`, or updates its score.
pub fn insert_member(entry: &mut Entry, member: Key, score: f64, limits: SortedSetLimits) -> UpdateOutcome {
    update_score(entry, member, limits, |_| Some(score))
}

/// Converts the set to the large encoding in advance if `update_count` members would exceed the packed limit.
#[inline]
pub fn reserve_members(entry: &mut Entry, update_count: usize, limits: SortedSetLimits) {
    if update_count > limits.max_member_count && entry.as_dyn_object().is_none() {
        convert_to_large(entry);
    }
}

#[cold]
fn convert_to_large(entry: &mut Entry) -> &mut LargeSortedSet {
    let large_set = LargeSortedSet::from_iter(SortedSetRef::from_entry(entry).iter());
    entry.set_object(Box::new(large_set));
    entry.as_object_mut().expect("the object was just set")
}

/// Removes `member`, and returns true if it was in the set.
#[inline]
pub fn remove_member(entry: &mut Entry, member: Key) -> bool {
    take_member(entry, member).is_some()
}

/// Removes `member`, and returns its score if it was in the set.
#[inline]
pub fn take_member(entry: &mut Entry, member: Key) -> Option<f64> {
    let (rank, score) = SortedSetRef::from_entry(entry).get_rank_and_score(member)?;
    remove_range(entry, rank..rank + 1);
    Some(score)
}

/// Removes the members with `ranks`, which must be in bounds. For a large range, freeing the members is deferred.
#[inline]
pub fn remove_range(entry: &mut Entry, ranks: Range<usize>) -> RangeRemovalCleanup {
    if ranks.len() > MAX_SYNC_REMOVAL_COUNT
        && let Some(large_set) = entry
            .as_object::<LargeSortedSet>()
            .filter(|large_set| large_set.len() - ranks.len() <= MAX_SYNC_REMOVAL_COUNT / 2)
    {
        return entry
            .set_object(Box::new(large_set.clone_without_range(ranks)))
            .map_or(RangeRemovalCleanup::None, RangeRemovalCleanup::Replaced);
    }
    match entry.as_object_mut::<LargeSortedSet>() {
        _ if ranks.is_empty() => {}
        Some(large_set)
            if ranks.len() > MAX_SYNC_REMOVAL_COUNT
                || ranks.len() > MAX_SHARED_SYNC_REMOVAL_COUNT
                    && large_set.is_member_in_shared_segment(ranks.start) =>
        {
            large_set.remove_range_deferred(ranks);
            return RangeRemovalCleanup::Deferred;
        }
        Some(large_set) => large_set.remove_range(ranks),
        None => packed::remove_range(entry, ranks),
    }
    RangeRemovalCleanup::None
}

/// The work that remains after [`remove_range`].
pub enum RangeRemovalCleanup {
    /// No work remains.
    None,
    /// The few remaining members were copied to a new set. This is the old set, which must be freed.
    Replaced(Arc<dyn Object>),
    /// The caller must call [`KeyWriter::schedule_deferred_removals`](super::KeyWriter::schedule_deferred_removals).
    Deferred,
}
