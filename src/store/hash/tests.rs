//! Tests both hash encodings against a reference model.

use std::collections::BTreeMap;

use super::*;
use crate::store::{Event, Keyspace, NEVER};

type Model = BTreeMap<Vec<u8>, (Vec<u8>, Option<Millis>)>;

fn assert_matches_model(keyspace: &Keyspace, key: Key, model: &Model) {
    let hash = keyspace.peek_entry(0, key).map(|entry| HashRef::new(entry, Millis::MIN));
    let fields = hash.into_iter().flat_map(HashRef::iter);
    let actual_fields: Model =
        fields.map(|field| (field.name.to_vec(), (field.value.to_vec(), field.expires_at))).collect();
    assert_eq!(actual_fields, *model);
    assert_eq!(hash.map_or(0, HashRef::len), model.len());
    let min_expires_at = model.values().filter_map(|(_, expires_at)| *expires_at).min();
    assert_eq!(keyspace.databases()[0].volatile_collection_count(), usize::from(min_expires_at.is_some()));
    assert!(keyspace.get_min_expires_at() <= min_expires_at.unwrap_or(NEVER));
}

#[test]
fn random_edits_match_reference_model() {
    let (mut rng, key) = (fastrand::Rng::with_seed(1), Key::new(b"hash"));
    for round in 0..60 {
        let limits = HashLimits { max_field_count: [0, 8, 512][round % 3], max_value_len: 100_000 };
        let (name_count, max_value_len) = ([3, 20, 300][rng.usize(..3)], [4, 300, 9000][rng.usize(..3)]);
        let (mut keyspace, mut model) = (Keyspace::new(1, 1), Model::new());
        for step in 0..400 {
            let number = rng.usize(..name_count);
            let name_bytes = number.to_string().repeat([1, 1, 1, 300][number % 4] * number.min(1)).into_bytes();
            let (name, future_time) = (Key::new(&name_bytes), keyspace.now + rng.i64(1..50));
            let mut hash = HashWriter::new(keyspace.lookup_write(0, key), limits).unwrap();
            let stored_field = hash.get(name).map(|field| (field.value.to_vec(), field.expires_at));
            assert_eq!(stored_field.as_ref(), model.get(&name_bytes));
            match rng.u8(..6) {
                0 => assert_eq!(hash.remove(name), model.remove(&name_bytes).is_some()),
                1 if round % 2 == 0 => {
                    let expires_at = rng.bool().then_some(future_time);
                    hash.set_field_expires_at(name, expires_at);
                    model.entry(name_bytes).and_modify(|field| field.1 = expires_at);
                }
                _ => {
                    let expiry = [ExpiryUpdate::Keep, ExpiryUpdate::Clear, ExpiryUpdate::At(future_time)]
                        [rng.usize(..3 - round % 2)];
                    let value = vec![rng.u8(..); rng.usize(..max_value_len)];
                    assert_eq!(hash.set(name, &value, expiry), stored_field.is_none());
                    model.insert(name_bytes, (value, expiry.apply_to(stored_field.and_then(|field| field.1))));
                }
            }
            hash.signal_modified(Event::DEL);
            drop(hash);
            if step % 20 == 0 {
                keyspace.now += rng.i64(0..10);
                while keyspace.run_active_expiry(5) {}
                model.retain(|_, (_, expires_at)| expires_at.is_none_or(|expires_at| expires_at >= keyspace.now));
                assert_matches_model(&keyspace, key, &model);
            }
        }
    }
}

#[test]
fn hash_with_three_short_fields_uses_80_bytes() {
    let mut entry = Entry::new(b"key:123456789", ValueType::Hash, b"", None);
    for (name, value) in [("name", "0123456789abcdef"), ("plan", "pro"), ("seen", "1700000000")] {
        set_field(
            &mut entry,
            Key::new(name.as_bytes()),
            value.as_bytes(),
            ExpiryUpdate::Clear,
            HashLimits { max_field_count: 3, max_value_len: 16 },
        );
    }
    assert_eq!(entry.estimate_memory_usage(0), 80);
}

#[test]
fn hash_exceeding_16_bit_offsets_converts_to_hashtable() {
    let (mut entry, limits) =
        (Entry::new(b"key", ValueType::Hash, b"", None), HashLimits { max_field_count: 9, max_value_len: usize::MAX });
    set_field(&mut entry, Key::new(b"a"), &[1; 65_533], ExpiryUpdate::Clear, limits);
    assert_eq!(entry.encoding(), "listpack");
    for name in [b"a", b"b"] {
        let mut entry = entry.clone();
        set_field(&mut entry, Key::new(name), &[2; 65_534], ExpiryUpdate::Clear, limits);
        assert_eq!(entry.encoding(), "hashtable");
        assert_eq!(HashRef::new(&entry, 0).get(Key::new(name)).unwrap().value, [2; 65_534]);
    }
}
