//! Benchmarks pub/sub fan-out on the main thread, from PUBLISH to the reply batch. An item is one delivered message.
//!
//! The argument is the message size in bytes.

use divan::Bencher;
use ternkv::bench::{Server, encode_pipeline};

/// The largest message is shared by its recipients instead of copied.
const MESSAGE_SIZES: [usize; 4] = [32, 1000, 10_000, 100_000];

/// Measures a tick in which one client publishes `message_count` messages.
fn measure_fan_out(bencher: Bencher, subscriber_count: usize, message_count: usize, message_bytes: usize) {
    let mut server = Server::with_clients(1 + subscriber_count);
    let subscribe_pipeline = encode_pipeline(["SUBSCRIBE news".to_owned()]);
    server.parse_client_pipelines((1..=subscriber_count).map(|index| (index, subscribe_pipeline.clone())));
    server.execute_and_check_requests();
    server.parse_pipeline(&encode_pipeline(vec![format!("PUBLISH news {}", "x".repeat(message_bytes)); message_count]));
    bencher.counter(subscriber_count * message_count).bench_local(|| {
        server.execute_requests();
        assert_eq!(server.flush_push_buffers(), subscriber_count);
    });
}

#[divan::bench(args = MESSAGE_SIZES)]
fn pipelined_to_1_subscriber(bencher: Bencher, message_bytes: usize) {
    measure_fan_out(bencher, 1, 16, message_bytes);
}

#[divan::bench(args = MESSAGE_SIZES, max_time = 0.3)]
fn pipelined_to_1000_subscribers(bencher: Bencher, message_bytes: usize) {
    measure_fan_out(bencher, 1000, 16, message_bytes);
}

#[divan::bench(args = MESSAGE_SIZES, max_time = 0.3)]
fn single_to_1000_subscribers(bencher: Bencher, message_bytes: usize) {
    measure_fan_out(bencher, 1000, 1, message_bytes);
}
