//! Microbenchmarks. `cargo bench -- FILTER` runs the benchmarks whose names match `FILTER`. `cargo bench --profile dev
//! -- --test` runs each benchmark once, as a smoke test.

mod dispatch;
mod key_table;
mod many_clients;
mod parser;
mod pipeline;
mod pubsub;
mod value_types;

fn main() {
    divan::main();
}
