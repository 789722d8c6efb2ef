use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use fastrand::Rng;

use super::algebra::{Aggregate, SortedSetCombination, WeightedInput};
use super::*;
use crate::store::ValueType;
use crate::store::set::algebra::SetOperation;
use crate::store::set::{SetLimits, SetMut, SetRef};

/// Applies random operations to a sorted set and to a sorted vector, and compares them. Returns the maximum tree
/// height.
fn compare_with_model(
    seed: u64,
    limits: SortedSetLimits,
    member_count: usize,
    step_count: usize,
    next_score: fn(&mut Rng) -> f64,
) -> usize {
    let mut rng = Rng::with_seed(seed);
    let mut names = vec![String::new(), "long".repeat(100)];
    names.extend((2..member_count).map(|number| number.to_string() + ["", "-with-a-shared-end"][number % 2]));
    let mut entry = Entry::new(b"key", ValueType::SortedSet, b"", None);
    let (mut model, mut height) = (Vec::<ScoredMember>::new(), 0);
    for step in 0..step_count {
        let member = Key::new(names[rng.usize(..member_count)].as_bytes());
        // Paths stay cached while the tree changes, so searches also get incorrect predictions.
        if step % 8 == 0 {
            let (score, increment) = (next_score(&mut rng), next_score(&mut rng));
            let order_hints = [
                OrderHint::Rank,
                OrderHint::SetScore(score),
                OrderHint::AddToScore(increment),
                OrderHint::Bound(score),
            ];
            prefetch_tree_paths(order_hints.into_iter().map(|order_hint| (&entry, member.hash, order_hint)));
        }
        let existing_rank = model.iter().position(|&(name, _)| name == member.bytes);
        assert_eq!(
            SortedSetRef::from_entry(&entry).get_rank_and_score(member),
            existing_rank.map(|rank| (rank, model[rank].1))
        );
        let start = rng.usize(..=model.len());
        let max_range_len = if rng.usize(..member_count) < 20 { model.len() } else { 3 };
        let ranks = start..rng.usize(start..=model.len().min(start + max_range_len));
        match rng.u8(..20) {
            0 => {
                remove_range(&mut entry, ranks.clone());
                model.drain(ranks);
            }
            1 | 2 => {
                assert_eq!(remove_member(&mut entry, member), existing_rank.map(|rank| model.remove(rank)).is_some())
            }
            3 => {
                let set = SortedSetRef::from_entry(&entry);
                assert!(set.iter_range(ranks.clone(), SortOrder::Descending).eq(model[ranks].iter().rev().copied()));
                let bounds = (Excluded(next_score(&mut rng)), Included(next_score(&mut rng)));
                let expected_members = model.iter().copied().filter(|(_, score)| bounds.contains(score));
                assert!(set.iter_range(set.find_ranks_by_score(bounds), SortOrder::Ascending).eq(expected_members));
            }
            _ => {
                let new_member = (member.bytes, next_score(&mut rng));
                let expected = match existing_rank.map(|rank| model.remove(rank)) {
                    None => UpdateOutcome::Added,
                    Some(old_member) if old_member == new_member => UpdateOutcome::Unchanged,
                    Some(_) => UpdateOutcome::Changed,
                };
                assert_eq!(insert_member(&mut entry, member, new_member.1, limits), expected);
                model.insert(model.partition_point(|&other| compare_members(other, new_member).is_lt()), new_member);
            }
        }
        if step % (1 + member_count / 20) == 0 {
            if rng.u8(..50) == 0 {
                entry = entry.clone();
            }
            assert!(SortedSetRef::from_entry(&entry).iter().eq(model.iter().copied()));
            assert_eq!(entry.is_empty_collection(), model.is_empty());
            height = height
                .max(entry.as_object::<LargeSortedSet>().map_or(0, |large_set| large_set.tree().assert_invariants()));
        }
    }
    height
}

const ALWAYS_PACKED: SortedSetLimits = SortedSetLimits { max_member_count: usize::MAX, max_member_len: usize::MAX };
const NEVER_PACKED: SortedSetLimits = SortedSetLimits { max_member_count: 0, max_member_len: 0 };

fn generate_score(rng: &mut Rng) -> f64 {
    match rng.u8(..10) {
        0 => [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, 5e-324][rng.usize(..5)],
        1..4 => rng.i32(-20..20).into(),
        // Scores that differ only in the bits that the score prefix truncates, on both sides of an exact score.
        4..7 => f64::from_bits([1f64, -1.0][rng.usize(..2)].to_bits() - 20_000 + rng.u64(..40) * 1000),
        _ => rng.f64() * 40.0 - 20.0,
    }
}

#[test]
fn packed_set_matches_model() {
    assert_eq!(compare_with_model(1, ALWAYS_PACKED, 40, 4000, generate_score), 0);
    assert_eq!(compare_with_model(2, ALWAYS_PACKED, 2, 300, generate_score), 0);
}

#[test]
fn set_converted_to_large_encoding_matches_model() {
    assert!(
        compare_with_model(3, SortedSetLimits { max_member_count: 8, max_member_len: 64 }, 60, 4000, generate_score)
            > 0
    );
}

#[test]
fn deep_tree_matches_model() {
    assert!(compare_with_model(4, NEVER_PACKED, 1000, 10_000, generate_score) >= 3);
}

#[test]
fn deep_tree_with_equal_scores_matches_model() {
    assert!(compare_with_model(5, NEVER_PACKED, 1000, 10_000, |rng| rng.u8(..2).into()) >= 3);
}

fn generate_member_names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{number:05}")).collect()
}

#[test]
fn large_range_removals_preserve_tree_invariants() {
    let (names, mut rng) = (generate_member_names(3000), Rng::with_seed(6));
    for _ in 0..10 {
        let mut model = Vec::from_iter(names.iter().map(|name| (name.as_bytes(), 0.0)));
        let mut entry = build_entry(b"key", model.clone(), NEVER_PACKED);
        while !model.is_empty() {
            let start = rng.usize(..model.len());
            let ranks = start..rng.usize(start + 1..=model.len());
            remove_range(&mut entry, ranks.clone());
            model.drain(ranks);
            entry.as_object::<LargeSortedSet>().unwrap().tree().assert_invariants();
            assert!(SortedSetRef::from_entry(&entry).iter().eq(model.iter().copied()));
        }
    }
}

#[test]
fn scan_cursor_stays_valid_after_clone_and_removal_of_nearly_all_members() {
    let names = generate_member_names(3000);
    let mut entry = build_entry(b"key", names.iter().map(|name| (name.as_bytes(), 0.0)).collect(), NEVER_PACKED);
    let (cursor, first_batch) = SortedSetRef::from_entry(&entry).scan(0, 1500);
    let mut seen_members = Vec::from_iter(first_batch.iter().map(|(member, _)| member.to_vec()));
    entry = entry.clone();
    assert!(
        matches!(remove_range(&mut entry, 8..2992), RangeRemovalCleanup::Replaced(old_set) if old_set.estimate_free_effort() == 3000)
    );
    seen_members
        .extend(SortedSetRef::from_entry(&entry).scan(cursor, usize::MAX).1.iter().map(|(member, _)| member.to_vec()));
    assert!(names[..8].iter().chain(&names[2992..]).all(|name| seen_members.contains(&name.clone().into_bytes())));
}

#[test]
fn deferred_removals_stay_invisible_across_reinsertion_and_removal() {
    let (names, mut rng) = (generate_member_names(3000), Rng::with_seed(7));
    let mut model = Vec::from_iter(names.iter().map(|name| (name.as_bytes(), 0.0)));
    let mut entry = build_entry(b"key", model.clone(), NEVER_PACKED);
    for (ranks, added_range) in
        [(1000..2500, 1200..1240), (990..1030, 1200..1210), (500..1480, 1205..1207), (0..40, 0..0)]
    {
        assert!(matches!(remove_range(&mut entry, ranks.clone()), RangeRemovalCleanup::Deferred));
        model.drain(ranks);
        for name in names[added_range].iter().map(String::as_bytes) {
            assert_eq!(insert_member(&mut entry, Key::new(name), 0.0, NEVER_PACKED), UpdateOutcome::Added);
            model.insert(model.partition_point(|&(other, _)| other < name), (name, 0.0));
        }
        assert!(remove_member(&mut entry, Key::new(model.remove(rng.usize(..10)).0)));
        let set = SortedSetRef::from_entry(&entry);
        assert!(has_deferred_removals(&entry) && set.iter().eq(model.iter().copied()));
        for name in names.iter().map(String::as_bytes) {
            let rank = model.binary_search_by_key(&name, |&(name, _)| name).ok();
            assert_eq!(set.get_rank_and_score(Key::new(name)), rank.map(|rank| (rank, 0.0)));
            assert_eq!(set.get_score(Key::new(name)), rank.map(|_| 0.0));
        }
        assert_eq!(set.scan(0, usize::MAX).1.len(), model.len());
    }
    let large_set = entry.as_object_mut::<LargeSortedSet>().unwrap();
    while large_set.run_cleanup_step() {}
    assert_eq!((large_set.len(), large_set.estimate_free_effort()), (model.len(), model.len()));
    assert!(SortedSetRef::from_entry(&entry).iter().eq(model));
}

#[test]
fn prefilter_receives_range_that_contains_score() {
    let (names, mut rng) = (generate_member_names(500), Rng::with_seed(8));
    let members = Vec::from_iter(names.iter().map(|name| (name.as_bytes(), (rng.u64(..) >> rng.u32(..64)) as f64)));
    for limits in [ALWAYS_PACKED, NEVER_PACKED] {
        let entry = build_entry(b"key", members.clone(), limits);
        let set = SortedSetRef::from_entry(&entry);
        for &(member, score) in &members {
            let find_member = |(other, _): ScoredMember| {
                if other == member { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            assert!(set.try_for_each_candidate(0..set.len(), |scores| scores.contains(&score), find_member).is_break());
        }
        assert!(set.try_for_each_candidate(0..set.len(), |_| false, |_| ControlFlow::Break(())).is_continue());
    }
}

#[test]
fn lex_bounds_convert_to_ranks() {
    let names = generate_member_names(300);
    for limits in [ALWAYS_PACKED, NEVER_PACKED] {
        let entry = build_entry(b"key", names.iter().rev().map(|name| (name.as_bytes(), 1.0)).collect(), limits);
        let set = SortedSetRef::from_entry(&entry);
        for (rank, name) in names.iter().map(String::as_bytes).enumerate() {
            assert_eq!(set.find_ranks_by_lex(Included(name), Included(name)), rank..rank + 1);
            assert_eq!(set.find_ranks_by_lex(Excluded(name), Unbounded), rank + 1..300);
            assert_eq!(set.find_ranks_by_lex(Unbounded, Excluded(name)), 0..rank);
        }
    }
}

#[test]
fn bulk_construction_preserves_tree_invariants_and_rejects_duplicates() {
    let (names, mut rng) = (generate_member_names(2500), Rng::with_seed(9));
    for len in (1..200).step_by(3).chain([169, 170, 2500]) {
        let mut members = Vec::from_iter(names[..len].iter().map(|name| (name.as_bytes(), f64::from(rng.i8(-3..4)))));
        rng.shuffle(&mut members);
        let entry = build_entry(b"key", members.clone(), NEVER_PACKED);
        entry.as_object::<LargeSortedSet>().unwrap().tree().assert_invariants();
        members.sort_by(|&left, &right| compare_members(left, right));
        for (rank, &(member, score)) in members.iter().enumerate() {
            assert_eq!(SortedSetRef::from_entry(&entry).get_rank_and_score(Key::new(member)), Some((rank, score)));
        }
        members.push((members[0].0, 9.0));
        assert!(LargeSortedSet::from_records(members.into_iter().map(item::create_record).collect()).is_none());
    }
}

/// Computes `operation` on `inputs`, each of which is a weight and the scores by member.
fn combine_models(
    operation: SetOperation,
    aggregate: Aggregate,
    mut inputs: Vec<(f64, &BTreeMap<String, f64>)>,
) -> Vec<(Vec<u8>, u64)> {
    let replace_nan = |score: f64| if score.is_nan() { 0.0 } else { score };
    let names = BTreeSet::from_iter(inputs.iter().flat_map(|(_, scores)| scores.keys()));
    if operation != SetOperation::Difference {
        inputs.sort_by_key(|(_, scores)| scores.len());
    }
    let compute_score = |name: &String| {
        let scores = Vec::from_iter(inputs.iter().filter_map(|&(weight, scores)| {
            scores.get(name).map(|score| if aggregate == Aggregate::Count { weight } else { score * weight })
        }));
        match operation {
            SetOperation::Difference => return inputs[0].1.get(name).copied().filter(|_| scores.len() == 1),
            SetOperation::Intersection if scores.len() < inputs.len() => return None,
            _ => {}
        }
        Some(scores[1..].iter().fold(replace_nan(scores[0]), |total, &score| {
            let score = if operation == SetOperation::Union { replace_nan(score) } else { score };
            match aggregate {
                Aggregate::Sum | Aggregate::Count => replace_nan(total + score),
                Aggregate::Min if score < total => score,
                Aggregate::Max if score > total => score,
                _ => total,
            }
        }))
    };
    let mut members =
        Vec::from_iter(names.into_iter().filter_map(|name| Some((name.as_bytes(), compute_score(name)?))));
    members.sort_by(|&left, &right| compare_members(left, right));
    to_exact_members(members.into_iter())
}

/// Converts the scores to their bits, which distinguish the two zeros.
fn to_exact_members<'a>(members: impl Iterator<Item = ScoredMember<'a>>) -> Vec<(Vec<u8>, u64)> {
    members.map(|(member, score)| (member.to_vec(), score.to_bits())).collect()
}

#[test]
fn union_intersection_and_difference_match_model() {
    let (mut rng, limits) = (Rng::with_seed(10), SortedSetLimits { max_member_count: 8, max_member_len: 64 });
    let set_limits = SetLimits::from_config(&Config::default());
    for _ in 0..150 {
        let mut inputs = Vec::new();
        for _ in 0..rng.usize(1..6) {
            let is_plain = rng.u8(..4) == 0;
            let mut entry = Entry::new(b"key", if is_plain { ValueType::Set } else { ValueType::SortedSet }, b"", None);
            for _ in 0..[0, 2, 5, 30, 400][rng.usize(..5)] {
                let (name, score) = (rng.u8(..).to_string(), [0.0, -0.0, 0.1, 0.7, 3.0, f64::INFINITY][rng.usize(..6)]);
                match is_plain {
                    true => _ = SetMut::from_entry(&mut entry, set_limits).insert(Key::new(name.as_bytes())),
                    false => _ = insert_member(&mut entry, Key::new(name.as_bytes()), score, limits),
                }
            }
            inputs.push(([1.0, 1.0, 1.0, 0.0, -0.3][rng.usize(..5)], entry));
        }
        let read_model = |entry: &Entry| -> BTreeMap<String, f64> {
            let to_name = |member: &[u8]| String::from_utf8(member.to_vec()).unwrap();
            match entry.value_type() {
                ValueType::Set => SetRef::from_entry(entry).iter().map(|member| (to_name(&member), 1.0)).collect(),
                _ => SortedSetRef::from_entry(entry).iter().map(|(member, score)| (to_name(member), score)).collect(),
            }
        };
        let models = Vec::from_iter(inputs.iter().map(|(_, entry)| read_model(entry)));
        let aggregate = [Aggregate::Sum, Aggregate::Min, Aggregate::Max, Aggregate::Count][rng.usize(..4)];
        for operation in [SetOperation::Union, SetOperation::Intersection, SetOperation::Difference] {
            let expected = combine_models(operation, aggregate, inputs.iter().map(|it| it.0).zip(&models).collect());
            let weighted_inputs = inputs.iter().map(|(weight, entry)| {
                let mut input = WeightedInput::from_entry(Some(entry)).ok().unwrap();
                input.weight = *weight;
                input
            });
            let combination = SortedSetCombination::new(operation, aggregate, weighted_inputs.collect());
            assert_eq!(to_exact_members(combination.sort_members(&|| false).iter()), expected);
            if operation == SetOperation::Intersection {
                assert_eq!(combination.count_intersection(3, |_| Ok::<_, ()>(())), Ok(expected.len().min(3)));
            }
            let result = combination.build_entry(b"result", limits);
            let set = SortedSetRef::from_entry(&result);
            assert_eq!((set.len(), set.is_packed()), (expected.len(), expected.len() <= limits.max_member_count));
            if let Some(large_set) = result.as_object::<LargeSortedSet>() {
                large_set.tree().assert_invariants();
                assert_eq!(to_exact_members(set.iter()), expected);
            }
            assert!(expected.iter().all(|(name, bits)| set.get_score(Key::new(name)) == Some(f64::from_bits(*bits))));
        }
        assert!(inputs.iter().map(|(_, entry)| read_model(entry)).eq(models));
    }
}
