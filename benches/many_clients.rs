//! Benchmarks a saturated main thread: many clients, in random order, access random keys that are not in the CPU cache.
//!
//! The argument is the pipeline depth. `scripts/benchmarks/measure-performance --suite threads` reads the results.

use std::cell::RefCell;

use divan::Bencher;
use ternkv::bench::{Server, encode_pipeline};

use crate::pipeline::expand_lines;

const PIPELINE_DEPTHS: [usize; 3] = [1, 16, 64];
const CLIENT_COUNT: usize = 2000;
const KEY_COUNT: usize = 1_000_000;
/// A busy IO thread sends request batches of 64 to 1,024 commands.
const COMMANDS_PER_REQUEST_BATCH: usize = 256;
/// The value is 32 bytes long.
const SET_LINE: &str = "SET key:{i} 0123456789abcdefghijklmnopqrstuv";

thread_local! {
    /// Shared by all benchmarks, because storing the keys takes longer than a measurement.
    static SERVER: RefCell<Server> = RefCell::new(create_populated_server());
}

fn create_populated_server() -> Server {
    let mut server = Server::with_clients(CLIENT_COUNT);
    for first_index in (0..KEY_COUNT).step_by(1000) {
        server.parse_pipeline(&encode_pipeline(expand_lines(&[SET_LINE], first_index..first_index + 1000)));
        server.execute_requests();
    }
    server
}

/// Measures request batches in which each client sends `line` for `depth` keys. Each sample has new clients and keys.
fn measure_request_batches(bencher: Bencher, line: &str, depth: usize) {
    let (mut rng, mut client_indexes) = (fastrand::Rng::with_seed(1), Vec::from_iter(0..CLIENT_COUNT));
    rng.shuffle(&mut client_indexes);
    let mut client_indexes = client_indexes.into_iter().cycle();
    let mut parse_next_batch = |server: &mut Server| {
        let pipelines = client_indexes.by_ref().take(COMMANDS_PER_REQUEST_BATCH / depth).map(|client_index| {
            (client_index, encode_pipeline(expand_lines(&[line], (0..depth).map(|_| rng.usize(..KEY_COUNT)))))
        });
        assert_eq!(server.parse_client_pipelines(pipelines), COMMANDS_PER_REQUEST_BATCH);
    };
    SERVER.with_borrow_mut(&mut parse_next_batch);
    SERVER.with_borrow_mut(Server::execute_and_check_requests);
    bencher
        .counter(COMMANDS_PER_REQUEST_BATCH)
        .with_inputs(|| SERVER.with_borrow_mut(&mut parse_next_batch))
        .bench_local_values(|()| SERVER.with_borrow_mut(Server::execute_requests));
}

#[divan::bench(args = PIPELINE_DEPTHS, sample_size = 1, sample_count = 2000)]
fn get(bencher: Bencher, depth: usize) {
    measure_request_batches(bencher, "GET key:{i}", depth);
}

#[divan::bench(args = PIPELINE_DEPTHS, sample_size = 1, sample_count = 2000)]
fn set(bencher: Bencher, depth: usize) {
    measure_request_batches(bencher, SET_LINE, depth);
}
