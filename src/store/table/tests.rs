use std::collections::{HashMap, HashSet};

use super::*;
use crate::store::Record;

fn insert_number(table: &mut Table<Record>, number: u32, expires_at: Option<Millis>) {
    let key = number.to_le_bytes();
    table.insert(hash_bytes(&key), Record::new(&key, b"", expires_at));
}

fn find_position(table: &Table<Record>, number: u32) -> Option<EntryPosition> {
    table.find(Key::new(&number.to_le_bytes())).map(|(position, _)| position)
}

fn decode_number(record: &Record) -> u32 {
    u32::from_le_bytes(record.key().try_into().unwrap())
}

fn create_filled_table(count: u32) -> Table<Record> {
    let mut table = Table::default();
    (0..count).for_each(|number| insert_number(&mut table, number, None));
    table
}

#[test]
fn random_inserts_removals_and_expiry_match_hash_map_model() {
    let mut rng = fastrand::Rng::with_seed(2);
    let (mut table, mut model) = (Table::default(), HashMap::<u32, Option<Millis>>::new());
    let mut now = 0;
    for (key_count, insert_percent) in [(20, 60), (20_000, 95), (20_000, 5), (20_000, 0), (5_000, 70), (5_000, 0)] {
        for step in 0..60_000 {
            let key = rng.u32(..key_count);
            let expires_at = rng.bool().then(|| now + rng.i64(0..400));
            let position = find_position(&table, key);
            assert_eq!(position.map(|position| table[position].expires_at()), model.get(&key).copied());
            if rng.u8(..100) < insert_percent {
                model.insert(key, expires_at);
                match position {
                    Some(position) => {
                        table[position].set_expires_at(expires_at);
                        table.update_expiry_index(position);
                    }
                    None => insert_number(&mut table, key, expires_at),
                }
            } else if let Some(position) = position {
                model.remove(&decode_number(&table.remove(position)));
            }
            if step % 2_000 == 0 {
                now += 10;
                model.retain(|_, expires_at| expires_at.is_none_or(|expires_at| expires_at >= now));
                loop {
                    match table.find_next_expired(now) {
                        ExpiryScanStep::Expired(position) => drop(table.remove(position)),
                        ExpiryScanStep::InProgress => {}
                        ExpiryScanStep::Done => break,
                    }
                }
            }
            assert_eq!(table.len(), model.len());
        }
        let actual: HashMap<_, _> =
            table.clone().iter().map(|record| (decode_number(record), record.expires_at())).collect();
        assert_eq!(actual, model);
    }
}

#[test]
fn scan_visits_each_stable_item_once_during_resizing() {
    let mut table = create_filled_table(3_000);
    let (mut seen_numbers, mut cursor, mut transient_keys) = (HashSet::new(), 0, Vec::new());
    let mut repeat_count = 0;
    for step in 0.. {
        cursor = table.scan(cursor, 50, |_, record| {
            repeat_count += usize::from(decode_number(record) < 3_000 && !seen_numbers.insert(decode_number(record)))
        });
        assert!(cursor < 1 << 53);
        if cursor == 0 {
            break;
        }
        if step % 20 < 10 {
            transient_keys.extend(10_000 + step * 1_000..11_000 + step * 1_000);
            transient_keys[transient_keys.len() - 1_000..]
                .iter()
                .for_each(|&number| insert_number(&mut table, number, None));
        } else {
            transient_keys.drain(..1_000).for_each(|number| drop(table.remove(find_position(&table, number).unwrap())));
        }
    }
    assert_eq!(seen_numbers.len(), 3_000);
    assert_eq!(repeat_count, 0);
}

#[test]
fn memory_usage_is_proportional_to_item_count() {
    let mut table = create_filled_table(100_000);
    assert!(table.allocated_bytes() < 100_000 * 13, "{}", table.allocated_bytes());
    (1_000..100_000).for_each(|number| drop(table.remove(find_position(&table, number).unwrap())));
    assert!(table.allocated_bytes() < 1_000 * 30, "{}", table.allocated_bytes());
}

#[test]
fn reserved_table_keeps_its_items_and_shrinks_to_fit() {
    for (reserved_count, item_count) in [(50_000, 50_000), (50_000, 30_000), (500_000, 3_000), (10, 5_000), (900, 0)] {
        let mut table = create_filled_table(item_count / 10);
        table.reserve(reserved_count);
        assert!(table.get_stats().slot_count > reserved_count);
        (item_count / 10..item_count).for_each(|number| insert_number(&mut table, number, Some(number.into())));
        table.shrink_to_fit();
        assert!((0..item_count).all(|number| find_position(&table, number).is_some()));
        let slot_count = table.get_stats().slot_count;
        assert!(slot_count <= 8 + item_count as usize * 9 / 5, "{slot_count} slots for {item_count} items");
        let mut expired_count = 0;
        loop {
            match table.find_next_expired(NEVER) {
                ExpiryScanStep::Expired(position) => {
                    expired_count += u32::from(table.remove(position).expires_at().is_some())
                }
                ExpiryScanStep::InProgress => {}
                ExpiryScanStep::Done => break,
            }
        }
        assert_eq!(expired_count, item_count - item_count / 10);
    }
}

#[test]
fn random_sampling_is_uniform() {
    let mut rng = fastrand::Rng::with_seed(3);
    assert_eq!(create_filled_table(0).pick_random_position(&mut rng), None);
    for count in [5, 4_000] {
        let table = create_filled_table(count);
        let mut hits = vec![0.0_f64; count as usize];
        (0..count * 50)
            .for_each(|_| hits[decode_number(&table[table.pick_random_position(&mut rng).unwrap()]) as usize] += 1.0);
        let chi_squared: f64 = hits.iter().map(|hits| (hits - 50.0).powi(2) / 50.0).sum();
        assert!(chi_squared < f64::from(count) * 1.15 + 40.0, "{chi_squared}");
    }
}

#[test]
fn slot_partitioned_table_lists_each_slot_while_one_slot_grows_and_shrinks() {
    let format_key =
        |number: u32| if number.is_multiple_of(8) { format!("{number}") } else { format!("{{hot}}{number}") };
    let (mut table, mut rng) = (Table::<Record>::new_slot_partitioned(), fastrand::Rng::with_seed(5));
    let mut current_len = 0;
    for target_len in [3, 40_000, 2_000, 9_000, 1, 0] {
        for key in (current_len..target_len).map(format_key) {
            table.insert(hash_bytes(key.as_bytes()), Record::new(key.as_bytes(), b"", None));
        }
        (target_len..current_len)
            .map(format_key)
            .for_each(|key| drop(table.remove(table.find(Key::new(key.as_bytes())).unwrap().0)));
        current_len = target_len;

        let (mut listed_keys, mut scanned_keys) = (HashSet::new(), HashSet::new());
        for slot in 0..1 << SLOT_BITS {
            assert!(
                table
                    .iter_slot(slot)
                    .all(|record| compute_key_slot(record.key()) == slot && listed_keys.insert(record.key()))
            );
            assert_eq!(table.count_slot_items(slot), table.iter_slot(slot).count());
        }
        let mut run_scan_step = |cursor| table.scan(cursor, 10, |_, record| assert!(scanned_keys.insert(record.key())));
        std::iter::successors(Some(0), |&cursor| Some(run_scan_step(cursor)).filter(|&next| next != 0)).for_each(drop);
        assert_eq!((listed_keys.len(), &listed_keys), (current_len as usize, &scanned_keys));
        assert_eq!(table.pick_random_position(&mut rng).is_some(), current_len > 0);
        assert!(
            table.allocated_bytes() < 900_000 + current_len as usize * 150,
            "{} for {current_len}",
            table.allocated_bytes()
        );
    }
    assert_eq!(table.segments.len(), 1);
}
