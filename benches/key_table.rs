//! Benchmarks the hash table of a database, without the prefetching applied to pipelined commands. Each iteration
//! visits every key.

use divan::Bencher;
use ternkv::bench::KeyTable;

/// Key counts for a table that fits in the L2 cache and for a table that exceeds it.
const KEY_COUNTS: [usize; 2] = [1000, 500_000];

/// Returns the keys with `prefix` in random order. They are stored inline, so that reading them adds no cache misses.
fn generate_keys(prefix: [u8; 4], key_count: usize, seed: u64) -> Vec<[u8; 12]> {
    let format_key = |index| [&prefix, format!("{index:08}").as_bytes()].concat().try_into().unwrap();
    let mut keys = Vec::from_iter((0..key_count).map(format_key));
    fastrand::Rng::with_seed(seed).shuffle(&mut keys);
    keys
}

fn build_table(keys: &[[u8; 12]]) -> KeyTable {
    let mut table = KeyTable::default();
    keys.iter().for_each(|key| table.insert_key(key, b"value"));
    table
}

fn measure_lookups(bencher: Bencher, key_count: usize, prefix: [u8; 4], expected_hit_count: usize) {
    let (table, keys) = (build_table(&generate_keys(*b"key:", key_count, 1)), generate_keys(prefix, key_count, 2));
    let count_hits = || keys.iter().filter(|key| table.contains_key(*key)).count();
    assert_eq!(count_hits(), expected_hit_count);
    bencher.counter(key_count).bench_local(count_hits);
}

/// Includes allocating the entries and growing the table.
#[divan::bench(args = KEY_COUNTS)]
fn insert(bencher: Bencher, key_count: usize) {
    let keys = generate_keys(*b"key:", key_count, 1);
    assert_eq!(build_table(&keys).scan_keys(100), key_count);
    bencher.counter(key_count).bench_local(|| build_table(&keys));
}

#[divan::bench(args = KEY_COUNTS)]
fn hit(bencher: Bencher, key_count: usize) {
    measure_lookups(bencher, key_count, *b"key:", key_count);
}

#[divan::bench(args = KEY_COUNTS)]
fn miss(bencher: Bencher, key_count: usize) {
    measure_lookups(bencher, key_count, *b"nil:", 0);
}

/// Includes freeing the entries and shrinking the table.
#[divan::bench(args = KEY_COUNTS)]
fn remove(bencher: Bencher, key_count: usize) {
    let [inserted_keys, removed_keys] = [1, 2].map(|seed| generate_keys(*b"key:", key_count, seed));
    let remove_keys = |table: &mut KeyTable| removed_keys.iter().filter(|key| table.remove_key(*key)).count();
    assert_eq!(remove_keys(&mut build_table(&inserted_keys)), key_count);
    bencher.counter(key_count).with_inputs(|| build_table(&inserted_keys)).bench_local_refs(remove_keys);
}

#[divan::bench(args = KEY_COUNTS)]
fn scan(bencher: Bencher, key_count: usize) {
    let table = build_table(&generate_keys(*b"key:", key_count, 1));
    assert_eq!(table.scan_keys(100), key_count);
    bencher.counter(key_count).bench_local(|| table.scan_keys(100));
}
