use std::collections::BTreeSet;

use super::algebra::{SetCombination, SetOperation};
use super::*;
use crate::store::ValueType;

type Model = BTreeSet<Vec<u8>>;

const LIMITS: SetLimits = SetLimits { max_intset_entries: 24, max_listpack_entries: 16, max_member_len: 300 };

fn create_empty_set() -> Entry {
    Entry::new(b"set", ValueType::Set, b"", None)
}

/// Returns an integer of any width or, unless `only_integers`, possibly a non-canonical integer or a long string.
fn generate_member(rng: &mut Rng, only_integers: bool) -> Vec<u8> {
    match rng.u8(..if only_integers { 8 } else { 12 }) {
        0..7 => rng.i64(-9..9).to_string().into(),
        7 => [127, 128, -129, 32768, -1 << 31, 1 << 31, i64::MIN, i64::MAX][rng.usize(..8)].to_string().into(),
        8..11 => ["", "-0", "+1", "01", "a", "9223372036854775808"][rng.usize(..6)].into(),
        _ => vec![b'x'; [254, 255, 300, 301][rng.usize(..4)]],
    }
}

/// Collects the members that `visit_members` visits, and asserts that they are distinct.
fn collect_distinct<'a>(visit_members: impl FnOnce(&mut dyn FnMut(Member<'a>))) -> Model {
    let mut members = Model::new();
    visit_members(&mut |member| assert!(members.insert(member.to_vec())));
    members
}

#[test]
fn random_operations_match_btree_set_model() {
    let mut encodings = BTreeSet::new();
    for seed in 0..100 {
        let (mut entry, mut model, mut rng) = (create_empty_set(), Model::new(), Rng::with_seed(seed));
        for round in 0..200 {
            let (mut set, member) =
                (SetMut::from_entry(&mut entry, LIMITS), generate_member(&mut rng, round < seed * 2));
            match rng.u64(..5 + seed % 5) {
                0..4 => assert_eq!(set.insert(Key::new(&member)), model.insert(member.clone())),
                4 | 7 if !model.is_empty() => {
                    set.pop_random_member(&mut rng, |popped_member| assert!(model.remove(popped_member)))
                }
                _ => assert_eq!(set.remove(Key::new(&member)), model.remove(&member)),
            }
            let set = SetRef::from_entry(&entry);
            assert_eq!(set.contains(Key::new(&member)), model.contains(&member));
            assert_eq!((set.len(), entry.is_empty_collection()), (model.len(), model.is_empty()));
            assert_eq!(collect_distinct(|visit| set.iter().for_each(visit)), model, "seed {seed}, round {round}");
            assert!(model.is_empty() || model.contains(&*set.pick_random_member(&mut rng)));
            encodings.insert(entry.encoding());
        }
    }
    assert_eq!(Vec::from_iter(encodings), ["hashtable", "intset", "listpack"]);
}

#[test]
fn intersection_difference_and_union_match_btree_set_model() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..200 {
        let (mut entries, mut models) = (Vec::new(), Vec::new());
        for _ in 0..rng.usize(1..7) {
            let numbers = (0..[0, 3, 12, 200, 600][rng.usize(..5)]).map(|_| rng.u8(..).to_string().into_bytes());
            let mut model = Model::from_iter(numbers);
            model.extend(rng.bool().then(|| b"text".to_vec()));
            let mut entry = create_empty_set();
            SetMut::from_entry(&mut entry, LIMITS).extend(model.iter().map(|member| member[..].into()));
            entries.push(entry);
            models.push(model);
        }
        let reduce_models =
            |combine: fn(&Model, &Model) -> Model| models.iter().cloned().reduce(|a, b| combine(&a, &b)).unwrap();
        for (operation, expected) in [
            (SetOperation::Intersection, reduce_models(|a, b| a & b)),
            (SetOperation::Difference, reduce_models(|a, b| a - b)),
            (SetOperation::Union, reduce_models(|a, b| a | b)),
        ] {
            let combination = SetCombination::new(operation, entries.iter().map(SetRef::from_entry).collect());
            assert_eq!(collect_distinct(|visit| combination.for_each_member(visit)), expected);
            let selection = combination.select_candidates(|| false);
            let (count, members) = combination.iter_members(&selection);
            assert_eq!((count, &collect_distinct(|visit| members.for_each(visit))), (expected.len(), &expected));
            for max_count in [1, 40, usize::MAX] {
                assert_eq!(
                    combination.count_members(max_count, |_| Ok::<_, ()>(())),
                    Ok(expected.len().min(max_count))
                );
            }
            let (result, mut expected_entry) = (combination.build_entry(b"result", LIMITS), create_empty_set());
            combination.for_each_member(|it| _ = SetMut::from_entry(&mut expected_entry, LIMITS).insert(Key::new(&it)));
            let set = SetRef::from_entry(&result);
            assert_eq!(collect_distinct(|visit| set.iter().for_each(visit)), expected);
            assert!(expected.iter().all(|member| set.contains(Key::new(member))));
            assert_eq!((set.len(), result.encoding()), (expected.len(), expected_entry.encoding()));
        }
        for (entry, model) in entries.iter().zip(&models) {
            assert_eq!(&collect_distinct(|visit| SetRef::from_entry(entry).iter().for_each(visit)), model);
        }
    }
}

#[test]
fn packed_string_set_has_at_most_32767_members() {
    let config = Config { set_max_listpack_entries: usize::MAX, ..Config::default() };
    for (member_count, encoding) in [(32_767, "listpack"), (32_768, "hashtable")] {
        let mut entry = Entry::new(b"s", ValueType::Set, b"", None);
        let mut set = SetMut::from_entry(&mut entry, SetLimits::from_config(&config));
        set.insert(Key::new(b"a"));
        set.reserve(member_count);
        assert_eq!(entry.encoding(), encoding);
    }
}
