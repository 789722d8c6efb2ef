//! Benchmarks the fixed per-command overhead, on small keys that are in the CPU cache.

use divan::Bencher;

use crate::pipeline::{expand_lines, measure_pipeline};

const PIPELINE_DEPTHS: [usize; 2] = [1, 100];

fn measure_on_keys(bencher: Bencher, key_count: usize, lines: &[&str]) {
    measure_pipeline(bencher, expand_lines(&["SET key:{i} value"], 0..key_count), expand_lines(lines, 0..key_count));
}

#[divan::bench(args = PIPELINE_DEPTHS)]
fn get(bencher: Bencher, depth: usize) {
    measure_on_keys(bencher, depth, &["GET key:{i}"]);
}

#[divan::bench(args = PIPELINE_DEPTHS)]
fn set(bencher: Bencher, depth: usize) {
    measure_on_keys(bencher, depth, &["SET key:{i} value"]);
}

#[divan::bench(args = PIPELINE_DEPTHS)]
fn get_and_set_in_multi(bencher: Bencher, depth: usize) {
    measure_on_keys(bencher, depth, &["MULTI", "GET key:{i}", "SET key:{i} value", "EXEC"]);
}
