//! Set intersection, difference and union.
//!
//! Each operation filters *candidates* by looking them up in other sets. The candidates of an intersection are the
//! members of its smallest set, and those of a difference are the members of its first set. A union consists of its
//! largest set, and of the candidates from the other sets that are not in it.
//!
//! A stored result keeps TTLs. Of a member's expiry times in the inputs, an intersection has the earliest, a union the
//! latest, and a difference that in its first set. An input in which the member has no TTL is ignored.

use ahash::{HashMap, HashMapExt, HashSet, HashSetExt};

use super::batch::{MAX_BATCH_LEN, count_with_work_checks, for_each_batch};
use super::selection::Selection;
use super::{LargeSet, Member, SetEncoding, SetLimits, SetMut, SetRef, SetType};
use crate::store::fields::FieldType;
use crate::store::hyperloglog::Sketch;
use crate::store::table::MemberRecord;
use crate::store::{Entry, ExpiryUpdate, Key, Millis, NEVER, ValueType};

/// A stored difference starts as a clone of its first input if that is this many times as large as the others together.
pub(in crate::store) const MIN_CLONED_INPUT_RATIO: usize = 16;

/// Enough that a small stored result does not reallocate its list of members.
const INITIAL_RESULT_CAPACITY: usize = 32;

/// The work of one lookup in a set, relative to reading one member.
pub(in crate::store) const LOOKUP_WORK: usize = 1;
/// The work of adding one member to a hash table, relative to reading one.
pub(in crate::store) const INSERT_WORK: usize = 3;

/// Estimates the work of cloning a table of `len` members and changing `changed_count` of them. Each change may copy a
/// segment.
pub(in crate::store) fn estimate_clone_work(len: usize, changed_count: usize) -> usize {
    const SEGMENT_LEN: usize = 1024;
    4 * len / SEGMENT_LEN + len.min(changed_count * SEGMENT_LEN)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SetOperation {
    Intersection,
    Union,
    Difference,
}

/// An operation with its input sets.
pub struct SetCombination<'a> {
    operation: SetOperation,
    /// In ascending order of size, except for the first set of a difference.
    sets: Vec<SetRef<'a>>,
}

impl<'a> SetCombination<'a> {
    /// `sets` must not be empty.
    pub fn new(operation: SetOperation, mut sets: Vec<SetRef<'a>>) -> Self {
        sets[usize::from(operation == SetOperation::Difference)..].sort_by_key(|set| set.len());
        Self { operation, sets }
    }

    /// Returns true if an input may have expired members that have not been deleted yet.
    #[inline]
    pub fn may_have_expired_members(&self) -> bool {
        self.sets.iter().any(|set| set.may_have_expired_members())
    }

    /// Returns the sets that contain the candidates, and the sets in which those are looked up.
    fn split_sets(&self) -> (&[SetRef<'a>], &[SetRef<'a>]) {
        self.sets.split_at(if self.operation == SetOperation::Union { self.sets.len() - 1 } else { 1 })
    }

    /// Returns the set whose members are all in the result without being candidates.
    fn get_unfiltered_set(&self) -> Option<SetRef<'a>> {
        self.sets.last().copied().filter(|_| self.operation == SetOperation::Union)
    }

    /// Estimates the work of computing and reading the result.
    pub fn estimate_read_work(&self) -> usize {
        let (candidate_sets, probed_sets) = self.split_sets();
        let (merged_sets, probed_sets) = probed_sets.split_at(self.count_merged_sets());
        let deduplication_work = if candidate_sets.len() > 1 { INSERT_WORK } else { 0 };
        estimate_total_work(candidate_sets) * (1 + probed_sets.len() * LOOKUP_WORK + deduplication_work)
            + estimate_total_work(merged_sets) * INSERT_WORK
            + self.get_unfiltered_set().map_or(0, |set| set.estimate_work(set.len()))
    }

    /// Estimates the work of [`SetCombination::build_entry`].
    pub fn estimate_store_work(&self, limits: SetLimits) -> usize {
        match self.find_cloned_input(limits) {
            Some((large_set, other_sets)) => {
                estimate_clone_work(large_set.table().len(), count_members(other_sets))
                    + estimate_total_work(other_sets) * (1 + INSERT_WORK)
            }
            None => {
                let inserted_sets =
                    if self.operation == SetOperation::Union { &self.sets } else { self.split_sets().0 };
                self.estimate_read_work() + estimate_total_work(inserted_sets) * INSERT_WORK
            }
        }
    }

    /// Visits at most `max_count` candidates that are in the result, each with its index among all candidates. Stops
    /// early once `is_cancelled` returns true.
    fn filter_candidates(
        &self,
        mut max_count: usize,
        mut is_cancelled: impl FnMut() -> bool,
        mut visit: impl FnMut(usize, Member<'a>),
    ) {
        let (candidate_sets, probed_sets) = self.split_sets();
        let (merged_sets, probed_sets) = probed_sets.split_at(self.count_merged_sets());
        let mut excluded_members = HashSet::new();
        for set in merged_sets {
            excluded_members.extend(set.iter().take_while(|_| !is_cancelled()));
        }
        let (must_be_in_all, mut first_index) = (self.operation == SetOperation::Intersection, 0);
        for set in candidate_sets {
            let candidates = set.iter().enumerate().map(|(index, member)| (member, first_index + index));
            for_each_batch(candidates, max_count.min(set.len()), |batch| {
                for probed_set in probed_sets {
                    probed_set.prefetch(batch.iter().map(|candidate| candidate.hash));
                    batch.retain(|candidate| probed_set.contains(candidate.as_key()) == must_be_in_all);
                    if batch.is_empty() {
                        break;
                    }
                }
                if candidate_sets.len() > 1 {
                    batch.retain(|candidate| excluded_members.insert(candidate.member));
                } else if !excluded_members.is_empty() {
                    batch.retain(|candidate| !excluded_members.contains(&candidate.member));
                }
                batch.truncate(max_count);
                batch.iter().for_each(|candidate| visit(candidate.value, candidate.member));
                max_count -= batch.len();
                max_count > 0 && !is_cancelled()
            });
            first_index += set.len();
            if candidate_sets.len() > 1 && is_cancelled() {
                return;
            }
        }
    }

    /// Returns the number of small sets that a difference merges into one hash set. Looking up every candidate in each
    /// of them would take quadratic time, and a lookup in a packed set is a linear scan.
    fn count_merged_sets(&self) -> usize {
        let (SetOperation::Difference, [first_set, other_sets @ ..]) = (self.operation, &self.sets[..]) else {
            return 0;
        };
        match other_sets.partition_point(|set| set.len() < first_set.len() / 2) {
            small_set_count @ 3.. => small_set_count,
            _ if first_set.is_packed() => 0,
            small_set_count => other_sets[..small_set_count].iter().take_while(|set| set.is_packed()).count(),
        }
    }

    /// Visits each member of the result once.
    pub fn for_each_member(&self, mut visit: impl FnMut(Member<'a>)) {
        self.get_unfiltered_set().inspect(|set| set.iter().for_each(&mut visit));
        self.filter_candidates(usize::MAX, || false, |_, member| visit(member));
    }

    /// Returns the size of the result, up to `max_count`. See [`count_with_work_checks`] for `check_work`.
    pub fn count_members<E>(&self, max_count: usize, check_work: impl Fn(usize) -> Result<(), E>) -> Result<usize, E> {
        let (candidate_sets, probed_sets) = self.split_sets();
        let (merged_sets, probed_sets) = probed_sets.split_at(self.count_merged_sets());
        let unfiltered_set = self.get_unfiltered_set();
        let initial_work = estimate_total_work(merged_sets) * INSERT_WORK
            + count_skippable_members(candidate_sets)
            + count_skippable_members(unfiltered_set.as_slice());
        check_work(initial_work)?;
        let unfiltered_count = unfiltered_set.map_or(0, SetRef::count_live_members).min(max_count);
        let max_count = max_count - unfiltered_count;
        let Some(largest_set) = candidate_sets.last().filter(|_| max_count > 0) else { return Ok(unfiltered_count) };
        let deduplication_work = if candidate_sets.len() > 1 { INSERT_WORK } else { 0 };
        let candidate_work = largest_set.estimate_work(1 + probed_sets.len() * LOOKUP_WORK + deduplication_work);
        let check_work = |work| check_work(initial_work + work);
        count_with_work_checks(max_count, count_members(candidate_sets), candidate_work, check_work, |should_stop| {
            let mut count = unfiltered_count;
            self.filter_candidates(max_count, should_stop, |_, _| count += 1);
            count
        })
    }

    /// Estimates the size of the union with a HyperLogLog, up to `max_count`. See [`count_with_work_checks`] for
    /// `check_work`.
    pub fn estimate_union_size<E>(
        &self,
        max_count: usize,
        check_work: impl Fn(usize) -> Result<(), E>,
    ) -> Result<usize, E> {
        let (member_count, initial_work) = (count_members(&self.sets), count_skippable_members(&self.sets));
        let member_work = estimate_total_work(&self.sets) / member_count.max(1);
        let check_work = |work| check_work(initial_work + work);
        count_with_work_checks(max_count, member_count, member_work, check_work, |should_stop| {
            let (mut sketch, mut added_count) = (Sketch::default(), 0);
            self.sets.iter().rev().all(|set| {
                set.iter().all(|member| {
                    sketch.add(&member);
                    added_count += 1;
                    // The estimate never decreases, so the result is known once it reaches `max_count`.
                    added_count % MAX_BATCH_LEN != 0
                        || !(should_stop() || added_count >= max_count && sketch.estimate_cardinality() >= max_count)
                })
            });
            sketch.estimate_cardinality().min(max_count)
        })
    }

    /// Computes which candidates are in the result. The selection is incomplete if `is_cancelled` returns true.
    pub fn select_candidates(&self, is_cancelled: impl Fn() -> bool) -> Selection {
        let mut selection = Selection::new(count_members(self.split_sets().0));
        self.filter_candidates(usize::MAX, is_cancelled, |index, _| selection.insert(index));
        selection
    }

    /// Returns the size of the result and its members, given the `selection` of its candidates.
    pub fn iter_members(&self, selection: &Selection) -> (usize, impl Iterator<Item = Member<'a>>) {
        let unfiltered_set = self.get_unfiltered_set().unwrap_or_default();
        let selected_members = selection.filter_items(self.split_sets().0.iter().flat_map(|set| set.iter()));
        (unfiltered_set.count_live_members() + selected_members.len(), unfiltered_set.iter().chain(selected_members))
    }

    /// Returns the input from whose clone a stored result is made, and the other inputs. The result must then be too
    /// large for a packed encoding, and must differ from that input in few members, unless it is a union. It must
    /// have no TTLs.
    fn find_cloned_input(&self, limits: SetLimits) -> Option<(&'a LargeSet, &[SetRef<'a>])> {
        let (set, other_sets) = match self.operation {
            SetOperation::Intersection => return None,
            SetOperation::Union => {
                self.sets.split_last().filter(|(_, sets)| !sets.iter().any(|it| it.has_member_ttls()))?
            }
            SetOperation::Difference => self.sets.split_first()?,
        };
        let SetEncoding::LargeSet(large_set) = set.0 else { return None };
        let max_removed_count = if self.operation == SetOperation::Union { 0 } else { count_members(other_sets) };
        (max_removed_count <= set.len() / MIN_CLONED_INPUT_RATIO
            && set.len() - max_removed_count > limits.get_max_packed_len())
        .then_some((large_set, other_sets))
    }

    /// Builds an entry for `key` with the result.
    pub fn build_entry(&self, key: &[u8], limits: SetLimits) -> Entry {
        if let Some((large_set, other_sets)) = self.find_cloned_input(limits) {
            let mut entry = Entry::with_object(key, Box::new(large_set.clone()), None);
            let mut result = SetMut::from_entry(&mut entry, limits);
            let apply = if self.operation == SetOperation::Union { SetMut::insert } else { SetMut::remove };
            for set in other_sets {
                for_each_batch(set.iter().map(|member| (member, ())), set.len(), |batch| {
                    result.as_view().prefetch(batch.iter().map(|it| it.hash));
                    batch.iter().for_each(|it| _ = apply(&mut result, it.as_key()));
                    true
                });
            }
            return entry;
        }
        let volatile_sets = Vec::from_iter(self.sets.iter().copied().filter(|set| set.has_member_ttls()));
        match self.operation {
            _ if volatile_sets.is_empty() => self.collect_members(key, limits, |_| None),
            SetOperation::Intersection => self.collect_members(key, limits, |member| {
                let member = Key::new(member);
                volatile_sets.iter().filter_map(|set| set.get_expires_at(member)).min()
            }),
            SetOperation::Union => {
                let latest_times = find_latest_expiry_times(&volatile_sets);
                self.collect_members(key, limits, |member| latest_times.get(member).copied())
            }
            SetOperation::Difference => {
                self.collect_members(key, limits, |member| self.sets[0].get_expires_at(Key::new(member)))
            }
        }
    }

    /// Builds an entry for `key` from the individual members of the result.
    fn collect_members(
        &self,
        key: &[u8],
        limits: SetLimits,
        get_expires_at: impl Fn(&[u8]) -> Option<Millis>,
    ) -> Entry {
        // Records are allocated while their members are in the cache, once the result is known not to be packed.
        let (mut first_members, mut records) = (Vec::with_capacity(INITIAL_RESULT_CAPACITY), Vec::new());
        let create_record = |member: Member| MemberRecord::new(&member, b"", get_expires_at(&member));
        self.for_each_member(|member| match first_members.len() < limits.get_max_packed_len() {
            true => first_members.push(member),
            false => records.push(create_record(member)),
        });
        let mut entry = Entry::new(key, ValueType::Set, b"", None);
        if records.is_empty() {
            for member in first_members {
                let name = Key::new(&member);
                match get_expires_at(&member) {
                    Some(expires_at) => {
                        SetType::set_member(&mut entry, name, b"", ExpiryUpdate::At(expires_at), limits)
                    }
                    None => SetMut::from_entry(&mut entry, limits).insert(name),
                };
            }
            return entry;
        }
        records.extend(first_members.into_iter().map(create_record));
        let large_set = LargeSet::from_records(records).expect("each member is visited once");
        entry.set_encoding_flag(large_set.min_expires_at() != NEVER);
        entry.set_object(Box::new(large_set));
        entry
    }
}

/// Returns the latest expiry time of each member that has a TTL in one of `sets`. Looking up every member in each set
/// would take quadratic time.
fn find_latest_expiry_times<'a>(sets: &[SetRef<'a>]) -> HashMap<&'a [u8], Millis> {
    let mut latest_times = HashMap::new();
    for field in sets.iter().filter_map(|set| set.as_fields()).flat_map(|fields| fields.iter()) {
        if let Some(expires_at) = field.expires_at {
            latest_times.entry(field.name).and_modify(|it| *it = expires_at.max(*it)).or_insert(expires_at);
        }
    }
    latest_times
}

/// Returns an upper bound on the number of expired members that iterating over `sets` skips.
fn count_skippable_members(sets: &[SetRef]) -> usize {
    sets.iter().filter(|set| set.may_have_expired_members()).map(|set| set.len()).sum()
}

fn count_members(sets: &[SetRef]) -> usize {
    sets.iter().map(|set| set.len()).sum()
}

fn estimate_total_work(sets: &[SetRef]) -> usize {
    sets.iter().map(|set| set.estimate_work(set.len())).sum()
}
