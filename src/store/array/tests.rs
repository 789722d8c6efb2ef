use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;

use super::*;
use crate::protocol::ToBulk;
use crate::store::versions::run_version_model;

type Model = BTreeMap<u64, Bytes>;

const DEFAULT_LIMITS: ArrayLimits = ArrayLimits { max_block_bytes: 4096 };

fn build_array(items: impl IntoIterator<Item = (u64, String)>) -> Entry {
    let mut entry = create_entry(b"key", None);
    for (index, text) in items {
        ArrayMut::from_entry(&mut entry, DEFAULT_LIMITS).set(index, Element::from_bytes(text.as_bytes().into()));
    }
    entry
}

/// Returns an element of one of several kinds, so that a run with the same `kind` fills blocks of each format.
fn generate_element(kind: u8, rng: &mut Rng) -> Bytes {
    match kind {
        0 => rng.i8(..).to_string().into(),
        1 => (rng.i64(..) >> rng.u32(..64)).to_string().into(),
        2 => vec![rng.alphabetic() as u8; 3].into(),
        3 => Bytes::new(),
        4 if rng.u8(..50) == 0 => vec![b'x'; MIN_SHARED_BYTES - 2 + rng.usize(..4)].into(),
        4 | 5 => vec![rng.alphabetic() as u8; rng.usize(..30)].into(),
        _ => generate_element(rng.u8(..6), rng),
    }
}

fn generate_index(span: u64, rng: &mut Rng) -> u64 {
    match rng.u8(..12) {
        0 => MAX_INDEX - rng.u64(..span),
        1 => rng.u64(..=MAX_INDEX) >> rng.u32(..64),
        _ => rng.u64(..span),
    }
}

fn modify_array(array: &mut ArrayMut, model: &mut Model, span: u64, rng: &mut Rng) {
    let (start, kind) = (generate_index(span, rng), rng.u8(..7));
    let (step, is_removal) = ([1, 1, 1, -1, 2, -3, 70][rng.usize(..7)], rng.u8(..3) == 0);
    if rng.u8(..8) == 0 {
        let range = DirectedRange::new(start, generate_index(span, rng));
        let expected_count = model.extract_if(range.min..=range.max, |_, _| true).count();
        return assert_eq!(array.remove_range(range, &mut DetachedBlocks::default()), expected_count);
    }
    let indexes = (0..rng.i64(1..=span as i64 / 8)).map_while(|count| start.checked_add_signed(count * step));
    for index in indexes.filter(|&index| index <= MAX_INDEX) {
        if is_removal {
            let removed_count = array.remove_range(DirectedRange::new(index, index), &mut DetachedBlocks::default());
            assert_eq!(removed_count, usize::from(model.remove(&index).is_some()));
        } else {
            let bytes = generate_element(kind, rng);
            let is_new = array.set(index, Element::from_bytes((&bytes).into()));
            assert_eq!(is_new, model.insert(index, bytes).is_none());
        }
    }
}

fn assert_matches_model(array: ArrayRef, model: &Model, range: DirectedRange) {
    array.large.inspect(|large| large.directory.assert_invariants());
    assert_eq!((array.count_elements(), array.len()), (model.len(), model.keys().last().map_or(0, |last| last + 1)));
    let expected_items = model.range(range.min..=range.max);
    assert_eq!(array.count_in_range(range, usize::MAX), expected_items.clone().count());
    let mut expected_items = range.orient(expected_items);
    array.visit_range(range, |index, element| {
        element.with_bytes(|bytes| assert_eq!(expected_items.next(), Some((&index, &Bytes::copy_from_slice(bytes)))));
        true
    });
    assert_eq!(expected_items.next(), None);
    assert_eq!(array.get(range.min), model.get(&range.min).map(|bytes| Element::from_bytes(bytes.into())));
}

#[test]
fn versions_match_btree_map_model() {
    for (span, max_block_bytes, step_count) in [(40, 256, 1500), (600, 256, 300), (2000, 4096, 150)] {
        let modify = |entry: &mut Entry, model: &mut Model, rng: &mut Rng| {
            modify_array(&mut ArrayMut::from_entry(entry, ArrayLimits { max_block_bytes }), model, span, rng);
            entry.relocate_object(rng.u64(..40));
        };
        run_version_model(create_entry(b"key", None), Model::new(), step_count, modify, |entry, model, rng| {
            let range = DirectedRange::new(generate_index(span, rng), generate_index(span, rng));
            assert_matches_model(ArrayRef::from_entry(entry), model, range);
        });
    }
}

#[test]
fn memory_per_element_is_small_in_any_write_order() {
    let mut shuffled_indexes = Vec::from_iter(0..4000);
    Rng::with_seed(1).shuffle(&mut shuffled_indexes);
    let sparse_indexes = Vec::from_iter(shuffled_indexes.iter().map(|index| index * 1000));
    for (indexes, max_bytes_per_element) in [
        (Vec::from_iter(0..4000), 7),
        (Vec::from_iter((0..4000).rev()), 8),
        (shuffled_indexes, 9),
        (sparse_indexes, 11),
    ] {
        let entry = build_array(indexes.iter().map(|&index| (index, (1_700_000_000_000 + index).to_string())));
        let bytes = entry.estimate_memory_usage(0);
        assert!(bytes <= 4000 * max_bytes_per_element, "{bytes} bytes for the indexes {:?}", &indexes[..3]);
    }
}

#[test]
fn array_is_packed_again_after_it_shrinks() {
    let mut entry = build_array((0..2000).map(|index| (index, "abc".to_owned())));
    let mut array = ArrayMut::from_entry(&mut entry, DEFAULT_LIMITS);
    array.set_next_insert_index(7);
    for index in (0..2000).filter(|index| index % 100 != 0) {
        array.remove_range(DirectedRange::new(index, index), &mut DetachedBlocks::default());
    }
    assert_eq!((array.as_view().count_elements(), array.as_view().next_insert_index()), (20, 7));
    assert!(entry.as_dyn_object().is_none() && entry.allocated_bytes() <= 160);
}

#[test]
fn write_copies_one_block_and_defragmentation_copies_none() {
    let original = build_array((0..4000).map(|index| (index, "abc".to_owned())));
    let mut entry = original.clone_shallow();
    ArrayMut::from_entry(&mut entry, DEFAULT_LIMITS).set(2000, Element::from_bytes(b"new"[..].into()));
    let mut cursor = entry.relocate_object(0);
    while cursor != 0 {
        cursor = entry.relocate_object(cursor);
    }
    let get_address = |entry, index| ArrayRef::from_entry(entry).large.unwrap().find_block(index).bytes.as_ptr();
    let is_copied = |&index: &u64| get_address(&entry, index) != get_address(&original, index);
    assert_eq!((0..4000).filter(is_copied).count(), MAX_BLOCK_LEN);
}
