//! Benchmarks request processing on an IO thread: parsing, command lookup and key hashing.

use divan::Bencher;
use divan::counter::BytesCount;
use ternkv::bench::{Server, encode_pipeline};

use crate::pipeline::expand_lines;

/// Value sizes in bytes. The largest produces a frame that the parser shares instead of copying.
const VALUE_SIZES: [usize; 3] = [16, 4096, 100_000];

fn measure_parser(bencher: Bencher, lines: Vec<String>) {
    let (mut server, command_count, pipeline) = (Server::default(), lines.len(), encode_pipeline(lines));
    assert_eq!(server.parse_pipeline(&pipeline), command_count);
    server.execute_and_check_requests();
    bencher
        .counter(command_count)
        .counter(BytesCount::new(pipeline.len()))
        .bench_local(|| server.parse_pipeline(&pipeline));
}

fn build_set_lines(value_bytes: usize, command_count: usize) -> Vec<String> {
    expand_lines(&[&format!("SET key:{{i}} {}", "x".repeat(value_bytes))], 0..command_count)
}

#[divan::bench(args = VALUE_SIZES)]
fn single_set(bencher: Bencher, value_bytes: usize) {
    measure_parser(bencher, build_set_lines(value_bytes, 1));
}

#[divan::bench(args = VALUE_SIZES)]
fn pipelined_set(bencher: Bencher, value_bytes: usize) {
    measure_parser(bencher, build_set_lines(value_bytes, 100));
}

#[divan::bench(args = [10, 1000])]
fn mset(bencher: Bencher, key_count: usize) {
    measure_parser(bencher, vec![format!("MSET {}", expand_lines(&["key:{i} value"], 0..key_count).join(" "))]);
}
