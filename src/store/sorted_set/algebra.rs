//! Union, intersection and difference of sorted sets and plain sets. Members of a plain set have the score 1.
//!
//! Inputs are combined from the smallest to the largest, as in Redis, because floating-point addition is not
//! associative. A result is built in one of three ways:
//!
//! - If it differs from a large input in few members, as a clone of that input, which shares its memory.
//! - If it is a union with a large input, in the hash table of the new sorted set.
//! - Otherwise as a list of members that are borrowed from the inputs.

use hashbrown::HashTable;

use super::item::{create_record, read_score, write_score};
use super::{LargeSortedSet, ScoredMember, SortOrder, SortedSetEncoding, SortedSetLimits, SortedSetRef, build_entry};
use crate::store::key_sort::{Keyed, SortItem, f64_to_sort_key, iter_with_prefetch, sort_keyed_items};
use crate::store::set::algebra::{INSERT_WORK, LOOKUP_WORK, MIN_CLONED_INPUT_RATIO, SetOperation, estimate_clone_work};
use crate::store::set::batch::{HashedMember, count_with_work_checks, for_each_batch};
use crate::store::set::selection::Selection;
use crate::store::set::{Member, MemberTable, SetRef};
use crate::store::{Entry, Key, Object as _, ValueType, WrongType};

/// A union that is not stored is built as a sorted set if an input has more members than this. Below that, the list of
/// members fits in the cache, and is faster.
const MAX_LISTED_UNION_INPUT_LEN: usize = if cfg!(test) { 64 } else { 100_000 };

/// The work of sorting one member of the result and adding it to a set or a reply, relative to reading one.
const RESULT_MEMBER_WORK: usize = 6;
/// The work of changing one member of a large sorted set, relative to reading one.
const UPDATE_WORK: usize = 32;

/// How a member's weighted scores from several inputs are combined.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Aggregate {
    Sum,
    Min,
    Max,
    /// The sum of the weights, ignoring the scores.
    Count,
}

impl Aggregate {
    fn apply_weight(self, score: f64, input: &WeightedInput) -> f64 {
        if self == Self::Count { input.weight } else { score * input.weight }
    }

    /// Like [`Aggregate::apply_weight`], for a score that may be the first of its member.
    fn compute_initial_score(self, score: f64, input: &WeightedInput) -> f64 {
        replace_nan_with_zero(self.apply_weight(score, input))
    }

    fn combine_scores(self, total: f64, score: f64) -> f64 {
        match self {
            Self::Sum | Self::Count => replace_nan_with_zero(total + score),
            Self::Min if score < total => score,
            Self::Max if score > total => score,
            Self::Min | Self::Max => total,
        }
    }
}

/// Maps NaN, which results from adding opposite infinities or multiplying infinity by zero, to zero.
fn replace_nan_with_zero(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

/// One of the sets to combine.
pub struct WeightedInput<'a> {
    set: InputSet<'a>,
    len: usize,
    /// The multiplier for this input's scores.
    pub weight: f64,
}

#[derive(Clone, Copy)]
enum InputSet<'a> {
    Sorted(SortedSetRef<'a>),
    Plain(SetRef<'a>),
}

impl<'a> WeightedInput<'a> {
    /// Creates an input with weight 1. A missing key is an empty set.
    pub fn from_entry(entry: Option<&'a Entry>) -> Result<Self, WrongType> {
        let (input_set, len) = match entry {
            None => (InputSet::Sorted(SortedSetRef::default()), 0),
            Some(entry) if entry.value_type() == ValueType::Set => {
                (InputSet::Plain(SetRef::from_entry(entry)), SetRef::from_entry(entry).len())
            }
            Some(entry) => {
                let set = SortedSetRef::from_entry(entry.check_type(ValueType::SortedSet)?);
                (InputSet::Sorted(set), set.len())
            }
        };
        Ok(Self { set: input_set, len, weight: 1.0 })
    }

    fn iter(&self) -> Box<dyn Iterator<Item = (Member<'a>, f64)> + 'a> {
        match self.set {
            InputSet::Sorted(set) => Box::new(set.iter().map(|(member, score)| (member.into(), score))),
            InputSet::Plain(set) => Box::new(set.iter().map(|member| (member, 1.0))),
        }
    }

    fn get_score(&self, member: Key) -> Option<f64> {
        match self.set {
            InputSet::Sorted(set) => set.get_score(member),
            InputSet::Plain(set) => set.contains(member).then_some(1.0),
        }
    }

    fn is_packed(&self) -> bool {
        match self.set {
            InputSet::Sorted(set) => set.is_packed(),
            InputSet::Plain(set) => set.is_packed(),
        }
    }

    fn as_large_sorted_set(&self) -> Option<&'a LargeSortedSet> {
        let InputSet::Sorted(SortedSetRef(SortedSetEncoding::Large(large_set))) = self.set else { return None };
        Some(large_set)
    }

    /// See [`Entry::estimate_work`].
    fn estimate_work(&self, member_count: usize) -> usize {
        match self.set {
            InputSet::Sorted(_) => {
                self.as_large_sorted_set().map_or(member_count, |set| set.estimate_work(member_count))
            }
            InputSet::Plain(set) => set.estimate_work(member_count),
        }
    }

    /// Prefetches the lookups of `batch`.
    fn prefetch_batch<T>(&self, batch: &[HashedMember<T>]) {
        let hashes = batch.iter().map(|it| it.hash);
        match self.set {
            InputSet::Sorted(_) => _ = self.as_large_sorted_set().map(|set| set.prefetch_records(hashes)),
            InputSet::Plain(set) => set.prefetch(hashes),
        }
    }
}

/// Members with their aggregated scores, and a hash index over them.
struct ScoreAccumulator<'a> {
    members: Vec<(Member<'a>, f64)>,
    /// Each member's hash and position, so that growing the index reads no member.
    index: HashTable<(u64, usize)>,
}

impl<'a> ScoreAccumulator<'a> {
    fn with_capacity(capacity: usize) -> Self {
        Self { members: Vec::with_capacity(capacity), index: HashTable::with_capacity(capacity) }
    }

    fn get_score_mut(&mut self, member: Key) -> Option<&mut f64> {
        let is_match =
            |&(hash, position): &(u64, usize)| hash == member.hash && member.eq_bytes(&self.members[position].0);
        let &(_, position) = self.index.find(member.hash, is_match)?;
        Some(&mut self.members[position].1)
    }

    fn push(&mut self, hash: u64, member: Member<'a>, score: f64) {
        self.index.insert_unique(hash, (hash, self.members.len()), |&(hash, _)| hash);
        self.members.push((member, score));
    }
}

/// An operation with its input sets.
pub struct SortedSetCombination<'a> {
    operation: SetOperation,
    aggregate: Aggregate,
    /// In ascending order of size, except for the first input of a difference.
    inputs: Vec<WeightedInput<'a>>,
}

impl<'a> SortedSetCombination<'a> {
    /// `inputs` must not be empty. A difference ignores `aggregate` and the weights.
    pub fn new(operation: SetOperation, aggregate: Aggregate, mut inputs: Vec<WeightedInput<'a>>) -> Self {
        inputs[usize::from(operation == SetOperation::Difference)..].sort_by_key(|input| input.len);
        Self { operation, aggregate, inputs }
    }

    fn get_largest_len(&self) -> usize {
        self.inputs.last().map_or(0, |input| input.len)
    }

    /// Estimates the work of [`SortedSetCombination::sort_members`], and of reading its result.
    pub fn estimate_read_work(&self) -> usize {
        let (candidate_inputs, merged_inputs, probed_inputs) = match self.operation {
            SetOperation::Union => (&self.inputs[..], &[][..], &[][..]),
            SetOperation::Intersection => (&self.inputs[..1], &[][..], &self.inputs[1..]),
            SetOperation::Difference => {
                let (merged_inputs, probed_inputs) = self.split_subtracted_inputs();
                (&self.inputs[..1], merged_inputs, probed_inputs)
            }
        };
        estimate_total_work(candidate_inputs) * (1 + probed_inputs.len() * LOOKUP_WORK + RESULT_MEMBER_WORK)
            + estimate_total_work(merged_inputs) * INSERT_WORK
    }

    /// Estimates the work of [`SortedSetCombination::build_entry`].
    pub fn estimate_store_work(&self, limits: SortedSetLimits) -> usize {
        let Some((large_set, other_inputs)) = self.find_cloned_input(limits.max_member_count) else {
            return self.estimate_read_work();
        };
        estimate_clone_work(large_set.len(), count_members(other_inputs))
            + estimate_total_work(other_inputs) * UPDATE_WORK
    }

    /// Builds an entry for `key` with the result.
    pub fn build_entry(&self, key: &[u8], limits: SortedSetLimits) -> Entry {
        match self.try_build_large_set(limits.max_member_count, &|| false) {
            Some(large_set) => Entry::with_object(key, Box::new(large_set), None),
            None => {
                let members = self.list_members(&|| false);
                build_entry(key, members.iter().map(|(member, score)| (&**member, *score)).collect(), limits)
            }
        }
    }

    /// Computes the result in sorted order. It is incomplete if `is_cancelled` returns true.
    pub fn sort_members(&self, is_cancelled: &dyn Fn() -> bool) -> SortedMembers<'a> {
        if let (SetOperation::Difference, InputSet::Sorted(first_set)) = (self.operation, self.inputs[0].set) {
            let mut selection = Selection::new(first_set.len());
            self.visit_difference(is_cancelled, |batch| batch.iter().for_each(|it| selection.insert(it.value.0)));
            return SortedMembers(SortedMembersRepr::Subset(first_set, selection));
        }
        if let Some(large_set) = self.try_build_large_set(MAX_LISTED_UNION_INPUT_LEN, is_cancelled) {
            return SortedMembers(SortedMembersRepr::Set(Box::new(large_set)));
        }
        let members = self.list_members(is_cancelled).into_iter();
        let mut members = Vec::from_iter(members.map(|item| Keyed { key: f64_to_sort_key(item.1), item }));
        if !is_cancelled() {
            sort_keyed_items(&mut members, SortOrder::Ascending);
        }
        SortedMembers(SortedMembersRepr::List(members))
    }

    /// Returns the size of an intersection, up to `max_count`. See [`count_with_work_checks`] for `check_work`.
    pub fn count_intersection<E>(
        &self,
        max_count: usize,
        check_work: impl Fn(usize) -> Result<(), E>,
    ) -> Result<usize, E> {
        let candidate_work = self.inputs[0].estimate_work(1 + (self.inputs.len() - 1) * LOOKUP_WORK);
        count_with_work_checks(max_count, self.inputs[0].len, candidate_work, check_work, |should_stop| {
            let mut count = 0;
            self.visit_intersection(max_count, |batch| {
                count += batch.len();
                count < max_count && !should_stop()
            });
            count.min(max_count)
        })
    }

    /// Returns the members of the result in unspecified order, except that a difference keeps that of its first input.
    fn list_members(&self, is_cancelled: &dyn Fn() -> bool) -> Vec<(Member<'a>, f64)> {
        let mut members = Vec::new();
        match self.operation {
            SetOperation::Union => return self.accumulate_scores(&self.inputs, is_cancelled).members,
            SetOperation::Intersection => self.visit_intersection(usize::MAX, |batch| {
                members.extend(batch.iter().map(|it| (it.member, it.value)));
                !is_cancelled()
            }),
            SetOperation::Difference => self
                .visit_difference(is_cancelled, |batch| members.extend(batch.iter().map(|it| (it.member, it.value.1)))),
        }
        members
    }

    /// Computes the union of `inputs`, which must be in ascending order of size.
    fn accumulate_scores(&self, inputs: &[WeightedInput<'a>], is_cancelled: &dyn Fn() -> bool) -> ScoreAccumulator<'a> {
        let mut accumulator = ScoreAccumulator::with_capacity(inputs.last().map_or(0, |input| input.len));
        for input in inputs.iter().take_while(|_| !is_cancelled()) {
            for (member, score) in input.iter() {
                let (key, score) = (Key::new(&member), self.aggregate.compute_initial_score(score, input));
                match accumulator.get_score_mut(key) {
                    Some(total) => *total = self.aggregate.combine_scores(*total, score),
                    None => accumulator.push(key.hash, member, score),
                }
            }
        }
        accumulator
    }

    /// Visits batches of the intersection until `visit` returns false, which is expected after `expected_count`
    /// members.
    fn visit_intersection(&self, expected_count: usize, mut visit: impl FnMut(&[HashedMember<'a, f64>]) -> bool) {
        let (smallest_input, aggregate) = (&self.inputs[0], self.aggregate);
        let members = smallest_input
            .iter()
            .map(|(member, score)| (member, aggregate.compute_initial_score(score, smallest_input)));
        for_each_batch(members, expected_count.min(smallest_input.len), |batch| {
            for input in &self.inputs[1..] {
                input.prefetch_batch(batch);
                batch.retain_mut(|it| {
                    let score = input.get_score(it.as_key()).map(|score| aggregate.apply_weight(score, input));
                    score.map(|score| it.value = aggregate.combine_scores(it.value, score)).is_some()
                });
            }
            visit(batch)
        });
    }

    /// Returns the inputs of a difference that are merged into one hash set, and those in which members are looked up.
    /// Lookups in many small inputs would take quadratic time, and a lookup in a packed set is a linear scan.
    fn split_subtracted_inputs(&self) -> (&[WeightedInput<'a>], &[WeightedInput<'a>]) {
        let (first_input, other_inputs) = (&self.inputs[0], &self.inputs[1..]);
        other_inputs.split_at(match other_inputs.partition_point(|input| input.len < first_input.len / 2) {
            small_input_count @ 3.. => small_input_count,
            small_input_count => other_inputs[..small_input_count].iter().take_while(|it| it.is_packed()).count(),
        })
    }

    /// Visits batches of the difference. Each member has its index in the first input, and its score.
    fn visit_difference(
        &self,
        is_cancelled: &dyn Fn() -> bool,
        mut visit: impl FnMut(&[HashedMember<'a, (usize, f64)>]),
    ) {
        let (merged_inputs, probed_inputs) = self.split_subtracted_inputs();
        let mut excluded_members = self.accumulate_scores(merged_inputs, is_cancelled);
        let members = self.inputs[0].iter().enumerate().map(|(index, (member, score))| (member, (index, score)));
        for_each_batch(members, self.inputs[0].len, |batch| {
            if !merged_inputs.is_empty() {
                batch.retain(|it| excluded_members.get_score_mut(it.as_key()).is_none());
            }
            for input in probed_inputs {
                input.prefetch_batch(batch);
                batch.retain(|it| input.get_score(it.as_key()).is_none());
            }
            visit(batch);
            !is_cancelled()
        });
    }

    /// Builds the result directly as a large set, if it is known to have more than `max_listed_len` members and that is
    /// faster than listing them.
    fn try_build_large_set(&self, max_listed_len: usize, is_cancelled: &dyn Fn() -> bool) -> Option<LargeSortedSet> {
        if let Some((large_set, other_inputs)) = self.find_cloned_input(max_listed_len) {
            return Some(self.modify_clone(large_set.clone(), other_inputs));
        }
        (self.operation == SetOperation::Union && self.get_largest_len() > max_listed_len)
            .then(|| self.build_large_union(is_cancelled))
    }

    /// Returns the input from whose clone the result is made, and the other inputs.
    fn find_cloned_input(&self, max_listed_len: usize) -> Option<(&'a LargeSortedSet, &[WeightedInput<'a>])> {
        let (input, other_inputs) = match self.operation {
            SetOperation::Intersection => return None,
            SetOperation::Union => self
                .inputs
                .split_last()
                .filter(|(input, _)| input.weight == 1.0 && self.aggregate != Aggregate::Count)?,
            SetOperation::Difference => self.inputs.split_first()?,
        };
        let large_set = input.as_large_sorted_set().filter(|large_set| !large_set.has_deferred_removals())?;
        let max_changed_count = count_members(other_inputs);
        (max_changed_count <= input.len / MIN_CLONED_INPUT_RATIO && input.len - max_changed_count > max_listed_len)
            .then_some((large_set, other_inputs))
    }

    /// Turns `large_set`, which is a clone of one input, into the result.
    fn modify_clone(&self, mut large_set: LargeSortedSet, other_inputs: &[WeightedInput<'a>]) -> LargeSortedSet {
        for (member, total) in self.accumulate_scores(other_inputs, &|| false).members {
            let member = Key::new(&member);
            // An update would treat a change between the two zeros as none.
            let old_score = large_set.get_rank_and_score(member).map(|(rank, score)| {
                large_set.remove_range(rank..rank + 1);
                score
            });
            if self.operation == SetOperation::Union {
                large_set.insert_new(member, old_score.map_or(total, |it| self.aggregate.combine_scores(total, it)));
            }
        }
        large_set
    }

    fn build_large_union(&self, is_cancelled: &dyn Fn() -> bool) -> LargeSortedSet {
        let mut table = MemberTable::default();
        table.reserve(self.get_largest_len());
        for input in self.inputs.iter().take_while(|_| !is_cancelled()) {
            for_each_batch(input.iter(), input.len, |batch| {
                table.prefetch_records(batch.iter().map(|it| it.hash));
                for it in batch {
                    let score = self.aggregate.compute_initial_score(it.value, input);
                    if let Some((position, record)) = table.find(it.as_key()) {
                        let total = self.aggregate.combine_scores(read_score(record), score);
                        write_score(&mut table[position], total);
                    } else {
                        table.insert(it.hash, create_record((&it.member, score)));
                    }
                }
                !is_cancelled()
            });
        }
        if is_cancelled() { LargeSortedSet::default() } else { LargeSortedSet::from_table(table) }
    }
}

fn count_members(inputs: &[WeightedInput]) -> usize {
    inputs.iter().map(|input| input.len).sum()
}

fn estimate_total_work(inputs: &[WeightedInput]) -> usize {
    inputs.iter().map(|input| input.estimate_work(input.len)).sum()
}

impl SortItem for (Member<'_>, f64) {
    #[inline]
    fn sort_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The result of a [`SortedSetCombination`].
pub struct SortedMembers<'a>(SortedMembersRepr<'a>);

enum SortedMembersRepr<'a> {
    Set(Box<LargeSortedSet>),
    Subset(SortedSetRef<'a>, Selection),
    List(Vec<Keyed<(Member<'a>, f64)>>),
}

impl SortedMembers<'_> {
    /// Iterates over the members in ascending order.
    pub fn iter(&self) -> Box<dyn ExactSizeIterator<Item = ScoredMember<'_>> + '_> {
        match &self.0 {
            SortedMembersRepr::Set(large_set) => Box::new(SortedSetRef(SortedSetEncoding::Large(large_set)).iter()),
            SortedMembersRepr::Subset(set, selection) => Box::new(selection.filter_items(set.iter())),
            SortedMembersRepr::List(members) => {
                Box::new(iter_with_prefetch(members).map(|it| (&*it.item.0, it.item.1)))
            }
        }
    }
}
