use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::store::versions::run_version_model;

type FieldsAndValues = Vec<Vec<u8>>;

fn to_owned_entry(entry: StreamEntry) -> (StreamId, FieldsAndValues) {
    assert_eq!(entry.count_fields_and_values(), entry.iter_fields_and_values().count());
    let mut fields_and_values = Vec::new();
    entry.visit_fields_and_values(|element| fields_and_values.push(element.to_vec()));
    assert!(entry.iter_fields_and_values().eq(&fields_and_values));
    (entry.id, fields_and_values)
}

fn create_exact_trim(threshold: TrimThreshold) -> TrimRequest {
    TrimRequest { threshold, is_approximate: false, limit: usize::MAX, reference_policy: ReferencePolicy::Keep }
}

#[test]
fn random_operations_match_btree_map_model() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let limits =
            BlockLimits { max_entries: [0, 1, 3, 20][seed as usize % 4], max_bytes: [0, 100, 4096][seed as usize % 3] };
        let (mut stream, mut model) = (Stream::default(), BTreeMap::<StreamId, FieldsAndValues>::new());
        for _ in 0..1000 {
            let last_id = stream.entries.last_id;
            let existing_id = model.keys().nth(rng.usize(..=model.len())).copied().unwrap_or(last_id);
            let id = [existing_id.checked_decrement(), Some(existing_id), existing_id.checked_increment()]
                [rng.usize(..3)]
            .unwrap_or_default();
            match rng.u8(..40) {
                0..25 => {
                    let later_id = StreamId { ms: last_id.ms + (1 << rng.u8(..50)), seq: rng.u64(..) >> rng.u8(..64) };
                    let id = if rng.bool() { last_id.checked_increment().unwrap() } else { later_id };
                    let generate_field =
                        |_| [vec![b'f'; rng.usize(..2)], vec![rng.u8(..); [0, 5, 130, 300][rng.usize(..4)]]];
                    let fields_and_values: FieldsAndValues = (0..1 + id.seq % 2).flat_map(generate_field).collect();
                    stream.entries.append(id, fields_and_values.iter().map(Vec::as_slice), limits);
                    model.insert(id, fields_and_values);
                }
                25..38 => assert_eq!(stream.entries.delete_entry(id), model.remove(&id).is_some()),
                38 => {
                    let retained_entries = model.split_off(&id);
                    assert_eq!(
                        stream
                            .trim_entries(&create_exact_trim(TrimThreshold::MinId(id)), &mut Vec::new())
                            .removed_count,
                        model.len()
                    );
                    model = retained_entries;
                }
                _ => {
                    let len = rng.usize(..30);
                    stream.trim_entries(&create_exact_trim(TrimThreshold::MaxLen(len)), &mut Vec::new());
                    (len..model.len()).for_each(|_| _ = model.pop_first());
                }
            }
            let clone_entry = |(id, fields_and_values): (&StreamId, &FieldsAndValues)| (*id, fields_and_values.clone());
            assert_eq!(stream.entries.len(), model.len());
            let (end_id, max_count) =
                (model.keys().nth(rng.usize(..=model.len())).copied().unwrap_or(last_id), rng.usize(1..40));
            let expected_count = model.keys().filter(|it| (id..=end_id).contains(it)).take(max_count).count();
            assert_eq!(stream.entries.count_range(id..=end_id, max_count), expected_count);
            assert!(
                stream.entries.iter_from(id).map(to_owned_entry).eq(model.range(id..).map(clone_entry)),
                "seed {seed}"
            );
            assert!(
                stream.entries.iter_rev_from(id).map(to_owned_entry).eq(model.range(..=id).rev().map(clone_entry)),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn capped_stream_reuses_block_buffers_and_stores_field_names_once() {
    let (mut stream, mut allocations) = (Stream::default(), std::collections::HashSet::new());
    for seq in 1..20_000 {
        let fields_and_values = [&b"temperature"[..], b"21.5", b"humidity", b"40.25"];
        stream.entries.append(
            StreamId { ms: 1, seq },
            fields_and_values.into_iter(),
            BlockLimits { max_entries: 100, max_bytes: 4096 },
        );
        stream.trim_entries(&create_exact_trim(TrimThreshold::MaxLen(1000)), &mut Vec::new());
        if seq > 5000 {
            let bytes = stream.entries.blocks.last().unwrap().bytes();
            allocations.insert((bytes.as_ptr(), bytes.capacity()));
        }
    }
    assert!(allocations.len() <= 12, "{} allocations", allocations.len());
    assert!(stream.estimate_memory_usage(usize::MAX) < 20 * 1000, "{} bytes", stream.estimate_memory_usage(usize::MAX));
}

#[test]
fn pending_entry_indexes_stay_consistent() {
    let (mut rng, mut group) = (fastrand::Rng::with_seed(1), ConsumerGroup::default());
    let mut model = BTreeMap::<StreamId, (Option<SharedName>, i64)>::new();
    for step in 0..2000 {
        let (id, name) = (StreamId { ms: rng.u64(..20), seq: 0 }, [rng.u8(..3)]);
        let consumer = group.get_or_create_consumer(&name, 0).0.name().clone();
        match rng.u8(..10) {
            0 => {
                let owned_count = model.extract_if(.., |_, (owner, _)| owner.as_ref() == Some(&consumer)).count();
                assert_eq!(group.remove_consumer(&name), Some(owned_count));
            }
            1..4 => assert_eq!(group.acknowledge_entry(id), model.remove(&id).is_some()),
            4 => {
                group.set_pending(id, None, 1);
                model.insert(id, (None, step - 10_000));
            }
            _ => {
                let delivered_at = rng.i64(0..1000);
                group.set_pending(id, Some(Delivery { consumer: consumer.clone(), delivered_at }), 1);
                model.insert(id, (Some(consumer), delivered_at));
            }
        }
        let get_ids_owned_by =
            |name: Option<&SharedName>| Vec::from_iter(model.keys().filter(|id| model[id].0.as_ref() == name));
        assert!(group.consumers().iter().all(|(name, it)| it.pending_ids().keys().eq(get_ids_owned_by(Some(name)))));
        assert_eq!([group.iter_released_ids().count(), group.count_released()], [get_ids_owned_by(None).len(); 2]);
        let mut expected_queue = Vec::from_iter(model.keys().copied());
        expected_queue.sort_by_key(|id| model[id].1);
        assert!(group.iter_claim_queue().map(|(id, _)| id).eq(expected_queue));
    }
}

#[test]
fn group_index_matches_scan_of_all_groups() {
    let (mut rng, mut groups, mut max_count) = (fastrand::Rng::with_seed(1), ConsumerGroups::default(), 0);
    for step in 0..20_000 {
        let name = SharedName::from(&[rng.u8(..3 * groups::MAX_SCANNED_GROUPS as u8)][..rng.usize(..30).min(1)]);
        let (id, last_delivered_id) =
            (StreamId { ms: rng.u64(..200), seq: 0 }, StreamId { ms: rng.u64(100..300), seq: 0 });
        // The group count rises and falls, so that the index is created and dropped.
        let is_growing = step / 2000 % 2 == 0;
        match rng.u8(..6) {
            0 if is_growing => {
                let mut group = ConsumerGroup::new(last_delivered_id, None);
                group.set_pending(id, None, 1);
                assert_eq!(!groups.contains_key(&name), groups.insert(name, group));
            }
            0 => assert_eq!(groups.contains_key(&name), groups.remove(&name).is_some()),
            1 => groups.get_mut(&name).into_iter().for_each(|group| group.last_delivered_id = last_delivered_id),
            2 | 3 => groups.get_mut(&name).into_iter().for_each(|group| group.set_pending(id, None, 1)),
            4 => groups.get_mut(&name).into_iter().for_each(|group| _ = group.acknowledge_entry(id)),
            _ => {
                let (expected_count, mut removals) = (count_groups_with_pending(&groups, id), Vec::new());
                groups.acknowledge_in_all_groups(id, &mut removals);
                assert_eq!((removals.len(), count_groups_with_pending(&groups, id)), (expected_count, 0));
            }
        }
        if rng.bool() {
            assert_eq!(groups.is_pending(id), count_groups_with_pending(&groups, id) > 0, "step {step}");
            assert_eq!(groups.is_unread(id), groups.values().any(|group| group.last_delivered_id < id), "step {step}");
        }
        max_count = max_count.max(groups.len());
    }
    assert!(max_count > 2 * groups::MAX_SCANNED_GROUPS);
}

fn count_groups_with_pending(groups: &ConsumerGroups, id: StreamId) -> usize {
    groups.values().filter(|group| group.pending_entries().contains_key(&id)).count()
}

/// The value of each entry, and the pending IDs of each group.
#[derive(Clone, Default)]
struct StreamModel {
    values: BTreeMap<StreamId, Vec<u8>>,
    pending_ids: BTreeMap<u8, BTreeSet<StreamId>>,
}

fn apply_random_operation(stream: &mut Stream, model: &mut StreamModel, rng: &mut fastrand::Rng) {
    let (id, group_name) = (StreamId { ms: 0, seq: rng.u64(..=stream.entries.last_id.seq) }, rng.u8(..20));
    let ids = (id.seq..id.seq + 10).map(|seq| StreamId { ms: 0, seq });
    if stream.groups.insert([group_name].into(), ConsumerGroup::default()) {
        model.pending_ids.insert(group_name, BTreeSet::new());
    }
    let (group, pending_ids) =
        (stream.groups.get_mut(&[group_name]).unwrap(), model.pending_ids.get_mut(&group_name).unwrap());
    match rng.u8(..20) {
        0..8 => {
            for _ in 0..rng.usize(..8) {
                let (id, value) =
                    (stream.entries.last_id.checked_increment().unwrap(), vec![rng.u8(..); rng.usize(..9)]);
                stream.entries.append(id, [b"f", &value[..]].into_iter(), BlockLimits { max_entries: 3, max_bytes: 0 });
                model.values.insert(id, value);
            }
        }
        8..11 => ids.for_each(|id| assert_eq!(stream.entries.delete_entry(id), model.values.remove(&id).is_some())),
        11..15 => {
            let consumer = group.get_or_create_consumer(&[rng.u8(..10)], 0).0.name().clone();
            let delivery = Delivery { consumer, delivered_at: rng.i64(0..100) };
            ids.clone().for_each(|id| group.set_pending(id, Some(delivery.clone()), 1));
            pending_ids.extend(ids);
        }
        15..18 => ids.for_each(|id| assert_eq!(group.acknowledge_entry(id), pending_ids.remove(&id))),
        18 => _ = stream.defragment_allocations(rng.u64(..30)),
        _ => {
            let trim = TrimRequest {
                reference_policy: ReferencePolicy::Delete,
                ..create_exact_trim(TrimThreshold::MinId(id))
            };
            stream.trim_entries(&trim, &mut Vec::new());
            for (id, _) in model.values.extract_if(..id, |_, _| true) {
                model.pending_ids.values_mut().for_each(|pending_ids| _ = pending_ids.remove(&id));
            }
        }
    }
}

#[test]
fn versions_match_model() {
    run_version_model(Stream::default(), StreamModel::default(), 800, apply_random_operation, |stream, model, _| {
        let values =
            stream.entries.iter_from(StreamId::ZERO).map(|it| (it.id, it.iter_fields_and_values().last().unwrap()));
        assert!(values.eq(model.values.iter().map(|(id, value)| (*id, &value[..]))));
        let encoded_bytes: usize = stream.entries.blocks.iter().map(|block| block.bytes().len()).sum();
        assert_eq!(stream.estimate_element_bytes(), encoded_bytes / model.values.len().max(1));
        for (group, pending_ids) in stream.groups.values().zip(model.pending_ids.values()) {
            assert!(group.pending_entries().keys().eq(pending_ids));
            assert_eq!(group.consumers().values().map(|it| it.pending_ids().len()).sum::<usize>(), pending_ids.len());
        }
    });
}

#[test]
fn write_to_shared_stream_copies_only_modified_pieces() {
    let (mut stream, mut group) = (Stream::default(), ConsumerGroup::default());
    let append_entry = |stream: &mut Stream, seq| {
        stream.entries.append(
            StreamId { ms: 0, seq },
            [&b"f"[..], b"v"].into_iter(),
            BlockLimits { max_entries: 10, max_bytes: 0 },
        );
    };
    for seq in 1..1000 {
        append_entry(&mut stream, seq);
        group.set_pending(StreamId { ms: 0, seq }, None, 1);
    }
    stream.groups.insert([0].into(), group);
    let original = stream.clone();
    append_entry(&mut stream, 1000);
    stream.groups.get_mut(&[0]).unwrap().acknowledge_entry(StreamId { ms: 0, seq: 999 });
    assert!(
        std::iter::successors(Some(0), |&it| Some(stream.defragment_allocations(it)).filter(|&it| it != 0)).count() > 1
    );

    let block_pairs = stream.entries.blocks.iter().zip(original.entries.blocks.iter());
    assert_eq!(block_pairs.filter(|(new, old)| new.bytes().as_ptr() != old.bytes().as_ptr()).count(), 1);
    let [new_entries, old_entries] = [&stream, &original].map(|it| it.groups[&[0][..]].pending_entries().values());
    assert!(new_entries.zip(old_entries).filter(|(new, old)| !std::ptr::eq(*new, *old)).count() < 20);
}
