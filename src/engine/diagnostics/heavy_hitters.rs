//! Finds the keys with the highest total weight in bounded memory: the Space-Saving algorithm, with eviction in
//! batches.
//!
//! When the table is full, the half with the lowest upper bounds is evicted. A key's reported weight is what it has
//! received since its last insertion. That is less than its true weight by at most 1/1,024 of the total.

use std::cmp::Reverse;

use ahash::HashMap;

use super::command_log::truncate_arg;
use crate::store::Key;

const MAX_COUNTERS: usize = 2048;
/// Longer key names are reported truncated.
const MAX_NAME_BYTES: usize = 1024;

struct Counter {
    name: Vec<u8>,
    weight: u64,
    /// The maximum weight that the key can have received before its insertion.
    max_error: u64,
}

impl Counter {
    fn get_upper_bound(&self) -> u64 {
        self.weight + self.max_error
    }
}

#[derive(Default)]
pub struct HeavyHitters {
    /// Indexed by key hash.
    counters: HashMap<u64, Counter>,
    /// An upper bound on the weight of every key that has no counter.
    max_evicted_weight: u64,
}

impl HeavyHitters {
    pub(super) fn add_weight(&mut self, key: Key, weight: u64) {
        if let Some(counter) = self.counters.get_mut(&key.hash) {
            counter.weight += weight;
        } else if weight > 0 {
            let name = truncate_arg(key.bytes, MAX_NAME_BYTES);
            self.counters.insert(key.hash, Counter { name, weight, max_error: self.max_evicted_weight });
            if self.counters.len() == MAX_COUNTERS {
                self.evict_lower_half();
            }
        }
    }

    fn evict_lower_half(&mut self) {
        let mut upper_bounds = Vec::from_iter(self.counters.values().map(Counter::get_upper_bound));
        let median = *upper_bounds.select_nth_unstable(MAX_COUNTERS / 2).1;
        self.counters.retain(|_, counter| counter.get_upper_bound() > median);
        self.max_evicted_weight = median;
    }

    /// Returns the names and weights of at most `key_count` keys, heaviest first.
    pub fn get_top_keys(&self, key_count: usize) -> Vec<(&[u8], u64)> {
        let mut keys = Vec::from_iter(self.counters.values().map(|counter| (&counter.name[..], counter.weight)));
        keys.sort_unstable_by_key(|&(name, weight)| (Reverse(weight), name));
        keys.truncate(key_count);
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heavy_keys_are_found_among_many_distinct_keys() {
        const ROUND_COUNT: u64 = 20_000;
        let mut heavy_hitters = HeavyHitters::default();
        for round in 0..ROUND_COUNT {
            heavy_hitters.add_weight(Key::new(&round.to_le_bytes()), 10);
            heavy_hitters.add_weight(Key::new(b"frequent"), 1);
            if round >= ROUND_COUNT / 2 && round % 100 == 0 {
                heavy_hitters.add_weight(Key::new(b"late"), 50);
            }
            assert!(heavy_hitters.counters.len() < MAX_COUNTERS);
        }
        let (top_keys, max_error) = (heavy_hitters.get_top_keys(2), (ROUND_COUNT * 11 + 5000) / 1024);
        assert_eq!(Vec::from_iter(top_keys.iter().map(|&(name, _)| name)), [&b"frequent"[..], b"late"]);
        for (&(_, weight), true_weight) in top_keys.iter().zip([ROUND_COUNT, 5000]) {
            assert!((true_weight - max_error..=true_weight).contains(&weight), "{weight} instead of {true_weight}");
        }
    }

    #[test]
    fn name_beyond_the_limit_is_truncated() {
        let (mut heavy_hitters, name) = (HeavyHitters::default(), [b'k'; MAX_NAME_BYTES + 1]);
        heavy_hitters.add_weight(Key::new(&name), 1);
        heavy_hitters.add_weight(Key::new(&name[1..]), 2);
        let truncated_name = [&name[1..], b"... (1 more bytes)"].concat();
        assert_eq!(heavy_hitters.get_top_keys(2), [(&name[1..], 2), (&truncated_name[..], 1)]);
    }
}
