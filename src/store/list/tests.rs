use std::collections::VecDeque;

use fastrand::Rng;

use super::*;
use crate::store::ValueType;
use crate::store::versions::run_version_model;

const DEFAULT_LIMITS: ListLimits = ListLimits { max_element_count: usize::MAX, max_bytes: 8192 };

fn create_empty_list() -> Entry {
    Entry::new(b"list", ValueType::List, b"", None)
}

/// Returns one of a few distinct elements, with lengths around the long length tag and around the chunk size.
fn generate_element(rng: &mut Rng) -> Vec<u8> {
    let lengths: &[usize] = if rng.u8(..20) == 0 { &[3000, 7160, 9000] } else { &[0, 1, 30, 100, 254, 255, 256] };
    vec![[0, 0xff][rng.usize(..2)]; lengths[rng.usize(..lengths.len())]]
}

fn apply_random_operation(list: &mut ListMut, model: &mut VecDeque<Vec<u8>>, rng: &mut Rng, is_growing: bool) {
    let (element, end, len) = (generate_element(rng), [ListEnd::Front, ListEnd::Back][rng.usize(..2)], model.len());
    match rng.u8(if is_growing { 0..24 } else { 12..32 }) {
        0..14 => {
            model.insert(if end == ListEnd::Front { 0 } else { len }, element.clone());
            let push = if rng.u8(..8) == 0 { ListMut::push_plain_node } else { ListMut::push };
            assert_eq!(push(list, end, &element), model.len());
        }
        14..18 => {
            let index = rng.usize(..=len);
            list.insert(index, &element);
            model.insert(index, element);
        }
        18..22 if len > 0 => {
            let index = rng.usize(..len);
            list.set(index, &element);
            model[index] = element;
        }
        22..28 => list.pop(end, rng.usize(..=len.min(6)), |popped_element| {
            assert_eq!(
                popped_element,
                if end == ListEnd::Front { model.pop_front() } else { model.pop_back() }.unwrap()
            );
        }),
        28 if len > 0 => {
            let index = rng.usize(..len);
            list.remove_at(index);
            model.remove(index);
        }
        28..31 => {
            let mut match_indexes: Vec<_> = (0..len).filter(|&index| model[index] == element).collect();
            if end == ListEnd::Back {
                match_indexes.reverse();
            }
            assert_eq!(list.as_view().find_indexes(&element, end, usize::MAX).collect::<Vec<_>>(), match_indexes);
            let max_count = [1, 3, usize::MAX][rng.usize(..3)];
            match_indexes.truncate(max_count);
            match_indexes.sort_unstable();
            match_indexes.iter().rev().for_each(|&index| drop(model.remove(index)));
            assert_eq!(list.remove_matching(&element, end, max_count), match_indexes.len());
        }
        _ => {
            let retained_range = rng.usize(..=len / 4)..len - rng.usize(..=len / 4);
            *model = model.drain(retained_range.clone()).collect();
            drop(list.trim_to_range(retained_range));
        }
    }
}

#[test]
fn random_operations_match_deque_model() {
    for (seed, limits) in [
        DEFAULT_LIMITS,
        ListLimits { max_element_count: 4, ..DEFAULT_LIMITS },
        ListLimits { max_bytes: 65536, ..DEFAULT_LIMITS },
    ]
    .iter()
    .enumerate()
    {
        let (mut entry, mut model, mut rng) = (create_empty_list(), VecDeque::new(), Rng::with_seed(seed as u64));
        for round in 0..4000 {
            apply_random_operation(
                &mut ListMut::from_entry(&mut entry, *limits),
                &mut model,
                &mut rng,
                round % 800 < 550,
            );
            let (list, index) = (ListRef::from_entry(&entry), rng.usize(..=model.len()));
            assert_eq!((list.len(), entry.is_empty_collection()), (model.len(), model.is_empty()));
            assert!(list.iter_from(index).eq(model.range(index..).map(Vec::as_slice)), "seed {seed}, round {round}");
            list.quicklist.map(Quicklist::assert_invariants);
        }
    }
}

#[test]
fn large_list_overhead_is_under_two_bytes_per_element() {
    const LEN: usize = 100_000;
    for end in [ListEnd::Front, ListEnd::Back] {
        let mut entry = create_empty_list();
        (0..LEN).for_each(|_| _ = ListMut::from_entry(&mut entry, DEFAULT_LIMITS).push(end, &[7; 32]));
        assert!(entry.estimate_memory_usage(usize::MAX) < LEN * 67 / 2, "{}", entry.estimate_memory_usage(usize::MAX));
    }
}

#[test]
fn underfilled_chunks_are_merged_after_removal() {
    let mut entry = create_empty_list();
    let mut list = ListMut::from_entry(&mut entry, DEFAULT_LIMITS);
    (0..20_000).for_each(|index| _ = list.push(ListEnd::Back, &[u8::from(index % 50 == 0); 32]));
    assert_eq!(list.remove_matching(&[0; 32], ListEnd::Front, usize::MAX), 19_600);
    assert!(list.as_view().quicklist.unwrap().assert_invariants() <= 8);
}

#[test]
fn versions_match_deque_model() {
    let modify = |entry: &mut Entry, model: &mut VecDeque<Vec<u8>>, rng: &mut Rng| {
        for _ in 0..5 {
            let is_growing = model.len() < 200;
            apply_random_operation(&mut ListMut::from_entry(entry, DEFAULT_LIMITS), model, rng, is_growing);
        }
        entry.relocate_object(rng.u64(..30));
    };
    run_version_model(create_empty_list(), VecDeque::new(), 1500, modify, |entry, model, _| {
        let list = ListRef::from_entry(entry);
        assert!(list.iter().eq(model.iter().map(Vec::as_slice)));
        list.quicklist.map(Quicklist::assert_invariants);
    });
}

#[test]
fn write_to_shared_list_copies_only_modified_chunks() {
    let mut entry = create_empty_list();
    (0..1000).for_each(|_| _ = ListMut::from_entry(&mut entry, DEFAULT_LIMITS).push(ListEnd::Back, &[7; 1000]));
    let original = entry.clone_shallow();
    ListMut::from_entry(&mut entry, DEFAULT_LIMITS).set(500, &[8; 1000]);
    assert!(iter::successors(Some(0), |&cursor| Some(entry.relocate_object(cursor)).filter(|&it| it != 0)).count() > 1);
    let pairs = ListRef::from_entry(&entry).iter().zip(ListRef::from_entry(&original).iter());
    assert_eq!(pairs.filter(|(new, old)| new.as_ptr() != old.as_ptr()).count(), 7);
}
