//! Benchmarks the common commands of each value type, on one small value and one large value.

use divan::Bencher;

use crate::pipeline::{expand_lines, measure_pipeline};

/// Element counts that select the compact encoding and the large encoding of each value type.
const SIZES: [usize; 2] = [16, 50_000];
/// Keeps the replies for a large string below the output limit of a client batch, which is 1 MB.
const REPETITIONS_PER_PIPELINE: usize = 16;

/// Executes `setup_line` for each `{i}` from 1 to `size`, and measures `lines` for random `{i}` below `size`. In
/// `lines`, `{size}` stands for `size`, and `{value}` for a string of that length.
fn measure_on_elements(bencher: Bencher, size: usize, setup_line: &str, lines: &[&str]) {
    let mut rng = fastrand::Rng::with_seed(1);
    let indexes = (0..REPETITIONS_PER_PIPELINE).map(|_| rng.usize(1..size));
    let substitute_placeholders =
        |line: &String| line.replace("{size}", &size.to_string()).replace("{value}", &"x".repeat(size));
    let lines = expand_lines(lines, indexes).iter().map(substitute_placeholders).collect();
    measure_pipeline(bencher, expand_lines(&[setup_line], 1..=size), lines);
}

/// Defines a module of benchmarks for each type, from the line that adds element `{i}` and each benchmark's lines.
macro_rules! define_benchmarks {
    ($($value_type:ident: $setup_line:literal { $($name:ident: $lines:expr,)+ })+) => {$(
        mod $value_type {$(
            #[divan::bench(args = super::SIZES)]
            fn $name(bencher: divan::Bencher, size: usize) {
                super::measure_on_elements(bencher, size, $setup_line, &$lines);
            }
        )+}
    )+};
}

define_benchmarks! {
    string: "APPEND key x" {
        get: ["GET key"],
        set: ["SET key {value}"],
        getrange: ["GETRANGE key {i} {i}"],
        setrange: ["SETRANGE key {i} y"],
    }
    list: "RPUSH key element:{i}" {
        rpush_and_lpop: ["RPUSH key element:{i}", "LPOP key"],
        lindex: ["LINDEX key {i}"],
        lrange: ["LRANGE key 0 9"],
    }
    set: "SADD key member:{i}" {
        srem_and_sadd: ["SREM key member:{i}", "SADD key member:{i}"],
        sismember: ["SISMEMBER key member:{i}"],
    }
    integer_set: "SADD key {i}" {
        srem_and_sadd: ["SREM key {i}", "SADD key {i}"],
        sismember: ["SISMEMBER key {i}"],
    }
    sorted_set: "ZADD key {i} member:{i}" {
        zrem_and_zadd: ["ZREM key member:{i}", "ZADD key {i} member:{i}"],
        zscore: ["ZSCORE key member:{i}"],
        zrank: ["ZRANK key member:{i}"],
        zrange: ["ZRANGE key {i} +inf BYSCORE LIMIT 0 10"],
    }
    hash: "HSET key field:{i} value" {
        hdel_and_hset: ["HDEL key field:{i}", "HSET key field:{i} value"],
        hget: ["HGET key field:{i}"],
    }
    stream: "XADD key {i} field value" {
        xadd: ["XADD key MAXLEN {size} * field value"],
        xrange: ["XRANGE key {i} + COUNT 10"],
    }
    hyperloglog: "PFADD key element:{i}" {
        pfadd: ["PFADD key element:{i}"],
        // With two keys, PFCOUNT cannot use the cached cardinality.
        pfcount: ["PFCOUNT key missing"],
    }
}
