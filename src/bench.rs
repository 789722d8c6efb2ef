//! The interface of the microbenchmarks in `benches/`. It is compiled only with the `bench` feature.
//!
//! The wrappers are opaque and call only items that the server also calls, so they do not suppress dead-code warnings.

use std::hint::black_box;
use std::time::Duration;

use bytes::Bytes;

use crate::commands::fake_host::{FakeHost, create_client, create_engine_and_host, create_fake_disk_io};
use crate::config::Config;
use crate::engine::{AddBatchResult, Engine, HostClock, ParserState, ReplyBatch, RequestBatch};
use crate::process::clock::{self, CoarseClock};
use crate::protocol::{encode_command, quoting};
use crate::store::{Entry, Key, Table, ValueType};

/// Encodes `lines`, which are commands in `redis-cli` syntax, as one RESP pipeline.
pub fn encode_pipeline(lines: impl IntoIterator<Item = String>) -> Bytes {
    let mut pipeline = Vec::new();
    for line in lines {
        let args = quoting::split_args(line.as_bytes()).expect("the quotes of a line are balanced");
        encode_command(&mut pipeline, args.iter().map(Vec::as_slice));
    }
    pipeline.into()
}

/// The clocks that the server reads, since their cost is part of a command's.
impl HostClock for FakeHost<CoarseClock> {
    fn now_unix_us(&mut self) -> i64 {
        clock::get_unix_time_us()
    }

    fn monotonic_us(&mut self) -> i64 {
        clock::get_monotonic_us()
    }

    fn has_coarse_clock_advanced(&mut self) -> bool {
        self.clock.check_advanced()
    }

    fn coarse_clock_resolution_us(&self) -> u64 {
        clock::get_coarse_resolution_us()
    }

    fn sleep(&mut self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

/// An engine with the default settings, but without a change log. Its batches are reused, as in the server.
pub struct Server {
    engine: Engine,
    host: FakeHost<CoarseClock>,
    /// One per client.
    parser_states: Vec<ParserState>,
    requests: RequestBatch,
    replies: ReplyBatch,
}

impl Default for Server {
    fn default() -> Self {
        Self::with_clients(1)
    }
}

impl Server {
    /// Creates a server with `client_count` clients, whose indexes start at zero.
    pub fn with_clients(client_count: usize) -> Self {
        let (mut engine, host) = create_engine_and_host(Config::default(), create_fake_disk_io(), None);
        let parser_states = (0..client_count).map(|client_index| create_client(&mut engine, client_index)).collect();
        let (requests, replies) = Default::default();
        Self { engine, host, parser_states, requests, replies }
    }

    /// Replaces the request batch with the commands of `pipeline`, from the first client. Returns the command count.
    pub fn parse_pipeline(&mut self, pipeline: &Bytes) -> usize {
        self.requests.clear();
        self.append_pipeline(0, pipeline);
        self.requests.len()
    }

    /// Replaces the request batch with the commands of each `(client_index, pipeline)`, as an IO thread does. Returns
    /// the command count.
    pub fn parse_client_pipelines(&mut self, pipelines: impl IntoIterator<Item = (usize, Bytes)>) -> usize {
        self.requests.clear();
        pipelines.into_iter().for_each(|(client_index, pipeline)| self.append_pipeline(client_index, &pipeline));
        self.requests.len()
    }

    fn append_pipeline(&mut self, client_index: usize, pipeline: &Bytes) {
        let Self { engine, parser_states, requests, .. } = self;
        let parser_state = &mut parser_states[client_index];
        let mut unparsed_input = &pipeline[..];
        while !unparsed_input.is_empty() {
            let consumed_bytes =
                match requests.add_client_batch(engine.commands, parser_state, u64::MAX, unparsed_input) {
                    AddBatchResult::Added(consumed_bytes @ 1..) => consumed_bytes,
                    AddBatchResult::LargeFrame(frame) => {
                        requests.add_large_frame(
                            engine.commands,
                            parser_state,
                            pipeline.slice_ref(&unparsed_input[frame.clone()]),
                        );
                        frame.end
                    }
                    _ => panic!("the pipeline is malformed or incomplete"),
                };
            unparsed_input = &unparsed_input[consumed_bytes..];
        }
    }

    /// Executes the request batch, as the main thread does. The batch is kept, so it can be executed again.
    pub fn execute_requests(&mut self) {
        self.replies.clear();
        self.engine.execute_request_batch(&mut self.host, &self.requests, &mut self.replies);
    }

    /// Moves the clients' push output to the reply batch, as the main thread does at the end of a tick. Returns the
    /// number of recipients.
    pub fn flush_push_buffers(&mut self) -> usize {
        self.replies.clear();
        self.engine.enforce_client_limits();
        self.engine.flush_push_buffers(&mut self.replies);
        self.replies.chunks.len()
    }

    /// Executes the request batch, and panics if a command is not executed or a reply contains an error or a null. No
    /// value in a reply may start with `-`.
    pub fn execute_and_check_requests(&mut self) {
        self.execute_requests();
        let ReplyBatch { output, chunks } = &self.replies;
        assert!(!chunks.is_empty(), "there is no reply");
        assert!(chunks.iter().all(|chunk| chunk.unexecuted_input.is_empty()), "a command was not executed");
        for line in String::from_utf8_lossy(&output.to_vec()).lines() {
            assert!(!line.starts_with('-') && !matches!(line, "$-1" | "*-1"), "a command failed: {line}");
        }
    }
}

/// The hash table of a database, with string values.
#[derive(Default)]
pub struct KeyTable(Table<Entry>);

impl KeyTable {
    /// Inserts `key`, which must not be in the table.
    #[inline]
    pub fn insert_key(&mut self, key: &[u8], value: &[u8]) {
        self.0.insert(Key::new(key).hash, Entry::new(key, ValueType::String, value, None));
    }

    #[inline]
    pub fn contains_key(&self, key: &[u8]) -> bool {
        self.0.get(Key::new(key)).is_some()
    }

    /// Returns true if `key` was in the table.
    #[inline]
    pub fn remove_key(&mut self, key: &[u8]) -> bool {
        let position = self.0.find(Key::new(key)).map(|(position, _)| position);
        position.map(|position| self.0.remove(position)).is_some()
    }

    /// Reads every key with a cursor, `batch_size` keys at a time. Returns the number of keys.
    pub fn scan_keys(&self, batch_size: usize) -> usize {
        let (mut cursor, mut key_count, mut batch) = (0, 0, Vec::new());
        loop {
            cursor = self.0.scan(cursor, batch_size, |_, entry| batch.push(entry));
            key_count += batch.len();
            batch.drain(..).for_each(|entry| _ = black_box(entry.key()));
            if cursor == 0 {
                return key_count;
            }
        }
    }
}
