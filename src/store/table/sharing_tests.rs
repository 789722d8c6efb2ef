//! Tests of structural sharing in large hashes, sets and sorted sets.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::thread;

use fastrand::Rng;

use super::member_record::MAX_INLINE_COUNT;
use crate::config::Config;
use crate::store::hash::{self, HashLimits, HashRef};
use crate::store::set::{SetLimits, SetMut, SetRef};
use crate::store::sorted_set::{self, SortedSetLimits, SortedSetRef};
use crate::store::{Entry, ExpiryUpdate, Key, Millis, ValueType, allocator};

const VALUE_TYPES: [ValueType; 3] = [ValueType::Hash, ValueType::Set, ValueType::SortedSet];
/// Enough for several segments and a tree of four levels.
const MEMBER_COUNT: u16 = 3000;

/// A collection with its expected contents: for each member, its score or the number that determines its value and TTL.
#[derive(Clone)]
struct Version {
    entry: Entry,
    model: BTreeMap<[u8; 2], u16>,
}

fn create_field_value(number: u16) -> Vec<u8> {
    vec![number as u8; usize::from(number % 3) * 9]
}

fn compute_field_expires_at(number: u16) -> Option<Millis> {
    number.is_multiple_of(2).then_some(number.into())
}

impl Version {
    fn new(value_type: ValueType, rng: &mut Rng) -> Self {
        let mut version = Self { entry: Entry::new(b"key", value_type, b"", None), model: BTreeMap::new() };
        (0..MEMBER_COUNT).for_each(|member| version.insert_member(member.to_be_bytes(), rng.u16(..1000)));
        version
    }

    fn insert_member(&mut self, member: [u8; 2], number: u16) {
        let (entry, key) = (&mut self.entry, Key::new(&member));
        match entry.value_type() {
            ValueType::Hash => {
                let expiry = compute_field_expires_at(number).map_or(ExpiryUpdate::Clear, ExpiryUpdate::At);
                hash::set_field(entry, key, &create_field_value(number), expiry, HashLimits::default());
            }
            ValueType::Set => _ = SetMut::from_entry(entry, SetLimits::from_config(&Config::default())).insert(key),
            _ => {
                let limits = SortedSetLimits { max_member_count: 0, max_member_len: 0 };
                sorted_set::insert_member(entry, key, number.into(), limits);
            }
        }
        self.model.insert(member, number);
    }

    /// Removes up to `count` members: by field expiry, at random, or as a range of ranks.
    fn remove_members(&mut self, count: usize, rng: &mut Rng) {
        let (entry, count) = (&mut self.entry, count.min(self.model.len().saturating_sub(1)));
        let mut on_removed = |member: &[u8]| assert!(self.model.remove(member).is_some());
        match entry.value_type() {
            ValueType::Hash => {
                let remove_next_expired = entry.descriptor().member_expiry.as_ref().unwrap().remove_next_expired;
                (0..count).for_each(|_| remove_next_expired(entry, rng.i64(..1000), &mut |_, name| on_removed(name)));
            }
            ValueType::Set => {
                let mut set = SetMut::from_entry(entry, SetLimits::from_config(&Config::default()));
                (0..count).for_each(|_| set.pop_random_member(rng, &mut on_removed));
            }
            _ => {
                let set = SortedSetRef::from_entry(entry);
                let start = rng.usize(..=set.len() - count);
                let members = set.iter_range(start..start + count, sorted_set::SortOrder::Ascending);
                members.for_each(|(member, _)| on_removed(member));
                sorted_set::remove_range(entry, start..start + count);
            }
        }
    }

    fn apply_random_change(&mut self, rng: &mut Rng) {
        match rng.u8(..20) {
            0 => self.remove_members(rng.usize(..2500), rng),
            1..5 => self.remove_members(rng.usize(..40), rng),
            5 => self.defragment(),
            _ => (0..10).for_each(|_| self.insert_member(rng.u16(..MEMBER_COUNT).to_be_bytes(), rng.u16(..1000))),
        }
    }

    fn defragment(&mut self) {
        let mut cursor = self.entry.relocate_object(0);
        while cursor != 0 {
            cursor = self.entry.relocate_object(cursor);
        }
    }

    fn assert_matches_model(&self) {
        assert_eq!(self.entry.get_value_length(), self.model.len());
        for (member, &number) in &self.model {
            let key = Key::new(member);
            match self.entry.value_type() {
                ValueType::Hash => {
                    let field = HashRef::new(&self.entry, Millis::MIN).get(key).unwrap();
                    assert_eq!(field.value, create_field_value(number));
                    assert_eq!(field.expires_at, compute_field_expires_at(number));
                }
                ValueType::Set => assert!(SetRef::from_entry(&self.entry).contains(key)),
                _ => {
                    let set = SortedSetRef::from_entry(&self.entry);
                    let (rank, score) = set.get_rank_and_score(key).unwrap();
                    assert_eq!(score, f64::from(number));
                    assert!(
                        set.iter_range(rank..rank + 1, sorted_set::SortOrder::Ascending).eq([(&member[..], score)])
                    );
                }
            }
        }
    }
}

/// Calls `operation`, and adds the bytes that this thread allocated in it, less those that it freed, to `total_bytes`.
fn count_net_bytes<R>(total_bytes: &AtomicIsize, operation: impl FnOnce() -> R) -> R {
    let initial_bytes = allocator::get_thread_net_bytes();
    let result = operation();
    total_bytes.fetch_add(allocator::get_thread_net_bytes() - initial_bytes, Ordering::Relaxed);
    result
}

/// Clones, modifies and drops versions that derive from `root`, in random order.
fn run_random_history(root: &Version, mut rng: Rng) {
    let mut versions = Vec::from_iter((0..MAX_INLINE_COUNT / 2).map(|_| root.clone()));
    // After these writes, the versions of all threads together exceed the inline count of a record.
    versions.iter_mut().for_each(|version| version.insert_member([0, 0], 7));
    for _ in 0..150 {
        let index = rng.usize(..versions.len());
        match rng.u8(..10) {
            0 => versions.push(versions[index].clone()),
            1 => versions.push(root.clone()),
            2 if versions.len() > 1 => versions.swap_remove(index).assert_matches_model(),
            _ => versions[index].apply_random_change(&mut rng),
        }
    }
    rng.shuffle(&mut versions);
    versions.into_iter().for_each(|version| version.assert_matches_model());
}

#[test]
fn versions_on_several_threads_match_their_models_and_free_all_memory() {
    let mut rng = Rng::with_seed(1);
    for value_type in VALUE_TYPES {
        let total_bytes = &AtomicIsize::new(0);
        let root = count_net_bytes(total_bytes, || Version::new(value_type, &mut rng));
        thread::scope(|scope| {
            for rng in [(); 3].map(|()| rng.fork()) {
                let root = &root;
                scope.spawn(move || count_net_bytes(total_bytes, || run_random_history(root, rng)));
            }
        });
        count_net_bytes(total_bytes, move || root.assert_matches_model());
        // An empty `BTreeMap` keeps its root node, so the map of overflow counts may still have one.
        assert!((0..256).contains(&total_bytes.load(Ordering::Relaxed)), "{value_type:?}: {total_bytes:?} bytes");
    }
}

#[test]
fn versions_beyond_inline_count_outlive_each_other_in_any_order() {
    let mut rng = Rng::with_seed(2);
    for value_type in VALUE_TYPES {
        let mut versions = vec![Version::new(value_type, &mut rng)];
        versions[0].remove_members(2500, &mut rng);
        for index in 0..usize::from(MAX_INLINE_COUNT) + 5 {
            let mut version = versions[index].clone();
            (0..20).for_each(|_| version.insert_member(rng.u16(..).to_be_bytes(), 1));
            versions.push(version);
        }
        rng.shuffle(&mut versions);
        versions.into_iter().for_each(|version| version.assert_matches_model());
    }
}

#[test]
fn clone_and_defragmentation_copy_no_piece_and_write_copies_few() {
    for value_type in VALUE_TYPES {
        let mut version = Version::new(value_type, &mut Rng::with_seed(3));
        (MEMBER_COUNT..20_000).for_each(|member| version.insert_member(member.to_be_bytes(), member));
        let total_bytes = AtomicIsize::new(0);
        let copy = count_net_bytes(&total_bytes, || version.entry.clone());
        count_net_bytes(&total_bytes, || version.defragment());
        assert!(total_bytes.load(Ordering::Relaxed) < 5000, "{value_type:?}: {total_bytes:?} bytes");
        count_net_bytes(&total_bytes, || version.insert_member(u16::MAX.to_be_bytes(), 1));
        count_net_bytes(&total_bytes, || version.defragment());
        assert!(total_bytes.load(Ordering::Relaxed) < 30_000, "{value_type:?}: {total_bytes:?} bytes");
        assert_eq!(copy.get_value_length(), 20_000);
    }
}
