//! A test harness for commands: an engine with subsystems, clients and a fake clock, but no sockets or files.
//!
//! ```text
//! let mut server = Harness::new();
//! server.assert_replies(&[("SET a 'b c' PX 5", "+OK"), ("MGET a b", "[b c, nil]"), ("STRLEN a", ":3")]);
//! server.advance_clock(6);
//! assert_eq!(server.run_command("GET a"), "nil");
//! ```
//!
//! A reply is formatted with its RESP type prefix, except for bulk strings and arrays.
//! Several replies are joined by `" | "`.

use super::fake_host::{FakeClock, FakeHost, create_client, create_engine_and_host};
pub use super::fake_host::{START_TIME_MS, create_fake_disk_io};
use crate::cluster::Cluster;
use crate::config::Config;
use crate::engine::*;
use crate::persistence::DiskIo;
use crate::protocol::{Reply, encode_command, quoting};
use crate::store::{LogConsumer, Millis};

/// Returns the default configuration with DEBUG enabled and `settings` applied.
pub fn create_config(settings: &[(&str, &str)]) -> Config {
    let mut config = Config::default();
    config.enable_debug_command = crate::config::ProtectedActionPolicy::Yes;
    settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
    config
}

/// The IO thread's side of a client.
pub struct FakeConnection {
    pub parser_state: ParserState,
    pub action: ConnectionAction,
    /// The encoded commands that the engine has not consumed.
    pub input: Vec<u8>,
    pub output: Vec<u8>,
}

impl FakeConnection {
    /// Adds a client to `engine`. Its reply chunks have `socket_fd`.
    pub fn open(engine: &mut Engine, socket_fd: usize) -> Self {
        let parser_state = create_client(engine, socket_fd);
        let action = ConnectionAction::Continue(parser_state.context);
        Self { parser_state, action, input: Vec::new(), output: Vec::new() }
    }

    /// Moves a client batch from `input` to `requests`, unless the previous one is incomplete.
    pub fn add_client_batch(&mut self, commands: &CommandTable, requests: &mut RequestBatch) {
        let Self { parser_state, input, action, .. } = self;
        if input.is_empty() || !matches!(action, ConnectionAction::Continue(_)) {
            return;
        }
        *action = ConnectionAction::Wait;
        match requests.add_client_batch(commands, parser_state, u64::MAX, input) {
            AddBatchResult::Added(consumed) | AddBatchResult::Incomplete(consumed) => drop(input.drain(..consumed)),
            AddBatchResult::LargeFrame(frame) => {
                requests.add_large_frame(commands, parser_state, input.drain(frame).collect())
            }
        }
    }

    /// Applies `chunk`, whose bytes are in `batch_output`.
    pub fn receive_chunk(&mut self, chunk: &ReplyChunk, batch_output: &Reply) {
        batch_output.iter_parts(chunk.output.clone()).for_each(|part| self.output.extend(part.as_slice()));
        self.input.splice(..0, chunk.unexecuted_input.iter().copied());
        if let ConnectionAction::Continue(context) = chunk.action {
            self.parser_state.context = context;
        }
        if chunk.action != ConnectionAction::Unchanged {
            self.action = chunk.action;
        }
    }

    /// Reports to `engine` that the connection is closed.
    pub fn close(&mut self, engine: &mut Engine, host: &mut dyn Host) {
        let mut requests = RequestBatch::default();
        requests.add_connection_event(self.parser_state.client, ConnectionEvent::Closed);
        self.action = ConnectionAction::Close;
        engine.execute_request_batch(host, &requests, &mut ReplyBatch::default());
    }
}

pub struct Harness {
    pub engine: Engine,
    pub host: FakeHost<FakeClock>,
    connections: Vec<FakeConnection>,
    /// True if new jobs wait for [`Harness::resume_jobs`].
    are_jobs_paused: bool,
}

impl Default for Harness {
    fn default() -> Self {
        Self::new()
    }
}

impl Harness {
    /// Creates a server with default settings and one client, whose index is zero.
    pub fn new() -> Self {
        Self::with_settings(&[])
    }

    /// Like [`Harness::new`], with `settings` applied. DEBUG is enabled.
    pub fn with_settings(settings: &[(&str, &str)]) -> Self {
        Self::from_config(create_config(settings))
    }

    /// Like [`Harness::new`], with `config` as the settings.
    pub fn from_config(config: Config) -> Self {
        Self::from_parts(config, create_fake_disk_io(), None)
    }

    /// Like [`Harness::from_config`], with `disk_io` for file access, and as a node of `cluster` if there is one.
    pub fn from_parts(config: Config, disk_io: DiskIo, cluster: Option<Cluster>) -> Self {
        let (mut engine, host) = create_engine_and_host(config, disk_io, cluster);
        engine.keyspace.change_log.is_enabled = true;
        let mut harness = Self { engine, host, connections: Vec::new(), are_jobs_paused: false };
        harness.connect_client();
        harness
    }

    /// Adds a client, and returns its index.
    pub fn connect_client(&mut self) -> usize {
        let client_index = self.connections.len();
        self.connections.push(FakeConnection::open(&mut self.engine, client_index));
        client_index
    }

    /// Closes the connection of `client`.
    pub fn disconnect_client(&mut self, client: usize) {
        self.connections[client].close(&mut self.engine, &mut self.host);
    }

    /// Returns true if the connection of `client` is closed.
    pub fn is_closed(&self, client: usize) -> bool {
        matches!(self.connections[client].action, ConnectionAction::CloseAfterReply | ConnectionAction::Close)
    }

    /// Sends the command `line` as the first client, and returns that client's formatted output, which is empty if it
    /// is blocked.
    pub fn run_command(&mut self, line: &str) -> String {
        self.run_command_as(0, line)
    }

    /// Like [`Harness::run_command`], but as `client`.
    pub fn run_command_as(&mut self, client: usize, line: &str) -> String {
        self.send_command(client, &quoting::split_args(line.as_bytes()).unwrap());
        self.engine.keyspace.databases()[0].debug_assert_size_histograms();
        self.take_output(client)
    }

    /// Runs each `(line, expected)` of `calls` as the first client, and asserts that the reply is `expected`.
    #[track_caller]
    pub fn assert_replies(&mut self, calls: &[(&str, &str)]) {
        for (line, expected) in calls {
            assert_eq!(self.run_command(line), *expected, "{line}");
        }
    }

    /// Sends `command`, whose arguments may be binary, as `client`. The reply stays in the client's output.
    pub fn send_command(&mut self, client: usize, command: &[impl AsRef<[u8]>]) {
        encode_command(&mut self.connections[client].input, command.iter().map(AsRef::as_ref));
        self.run_until_idle();
    }

    /// Removes and formats the output of `client`.
    pub fn take_output(&mut self, client: usize) -> String {
        format_replies(&self.take_output_bytes(client)).join(" | ")
    }

    /// Removes and returns the raw output of `client`.
    pub fn take_output_bytes(&mut self, client: usize) -> Vec<u8> {
        std::mem::take(&mut self.connections[client].output)
    }

    /// Drains the change log and returns each command as space-separated arguments, without the initial SELECT.
    pub fn take_propagated(&mut self) -> Vec<String> {
        let commands = format_replies(
            &self.engine.keyspace.seal_log_segment().unwrap_or_default().1.get_bytes_for(LogConsumer::Disk),
        );
        let mut commands =
            Vec::from_iter(commands.iter().map(|command| command[1..command.len() - 1].replace(", ", " ")));
        let select_index = usize::from(commands.first().is_some_and(|command| command == "MULTI"));
        if commands.get(select_index).is_some_and(|command| command == "SELECT 0") {
            commands.remove(select_index);
        }
        commands
    }

    /// Drains the change log of `primary` and replays it as a replica does. Panics if a command fails.
    pub fn replicate_from(&mut self, primary: &mut Self) {
        let stream =
            primary.engine.keyspace.seal_log_segment().unwrap_or_default().1.get_bytes_for(LogConsumer::Replicas);
        Replayer::default()
            .replay_commands(&mut self.engine, &mut self.host, &stream, &mut |failure| Err(failure.error))
            .unwrap();
    }

    /// Advances the clock by `duration_ms`. Timeouts fire, but expired keys remain until they are accessed or
    /// [`Harness::run_active_expiry`] is called.
    pub fn advance_clock(&mut self, duration_ms: Millis) {
        self.host.clock.now_ms += duration_ms;
        self.engine.update_clock(&mut self.host);
        self.run_until_idle();
    }

    /// Steps the wall clock by `step_ms`, which may be negative, without advancing the monotonic clock.
    pub fn step_wall_clock(&mut self, step_ms: Millis) {
        self.host.clock.now_ms += step_ms;
        self.host.clock.wall_clock_offset_ms += step_ms;
        self.engine.synchronize_clock(&mut self.host);
        self.run_until_idle();
    }

    /// Deletes all expired keys, as active expiry does.
    pub fn run_active_expiry(&mut self) {
        while self.engine.keyspace.run_active_expiry(1000) {}
        self.run_until_idle();
    }

    /// Makes each later job wait, with its copies of the keys, until [`Harness::resume_jobs`].
    pub fn pause_jobs(&mut self) {
        self.are_jobs_paused = true;
    }

    /// Runs all jobs to their end.
    pub fn resume_jobs(&mut self) {
        self.are_jobs_paused = false;
        self.run_until_idle();
    }

    /// Simulates the lazy-free thread if a client is blocked, for example in FLUSHALL SYNC. Otherwise the values stay
    /// in the queue, where a test can count them.
    fn free_lazy_values_if_awaited(&mut self) {
        if self.engine.clients.blocked().client_count() > 0 {
            let value_count = std::mem::take(&mut self.engine.keyspace.lazy_free_queue).value_count;
            self.engine.diagnostics.count_submitted_lazy_frees(value_count);
            self.engine.diagnostics.count_completed_lazy_frees(value_count);
        }
    }

    /// Simulates main loop ticks until no work remains.
    fn run_until_idle(&mut self) {
        loop {
            let (mut requests, mut replies) = (RequestBatch::default(), ReplyBatch::default());
            self.connections.iter_mut().for_each(|it| it.add_client_batch(self.engine.commands, &mut requests));
            self.engine.execute_request_batch(&mut self.host, &requests, &mut replies);
            if !self.are_jobs_paused {
                self.host.unstarted_tasks.drain(..).for_each(|task| _ = std::thread::spawn(|| task.run()));
            }
            self.engine.poll_jobs(&mut self.host, &mut replies);
            self.engine.dispatch_queued_commands(&mut self.host, &mut replies);
            self.engine.run_eviction_slice(&mut self.host);
            self.free_lazy_values_if_awaited();
            self.engine.process_pending_work(&mut self.host);
            self.engine.enforce_client_limits();
            self.engine.flush_push_buffers(&mut replies);
            let committed_batch = if replies.chunks.is_empty() {
                self.engine.pending_replies.take_committed(&self.engine.keyspace.commit_tracker)
            } else {
                None
            };
            let ReplyBatch { output, chunks } = committed_batch.unwrap_or(replies);
            let has_active_jobs = !self.are_jobs_paused && self.engine.deferred.count_unfinished_jobs() > 0;
            if chunks.is_empty() && !self.engine.has_deferred_work() {
                if !has_active_jobs {
                    return;
                }
                std::thread::yield_now();
            }
            for chunk in chunks {
                self.connections[chunk.socket_fd as usize].receive_chunk(&chunk, &output);
                if chunk.action == ConnectionAction::CloseAfterReply {
                    self.disconnect_client(chunk.socket_fd as usize);
                }
            }
        }
    }
}

/// Formats each of the complete replies in `bytes`.
pub fn format_replies(mut bytes: &[u8]) -> Vec<String> {
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| format_reply(&mut bytes))).collect()
}

fn format_reply(bytes: &mut &[u8]) -> String {
    let end = bytes.iter().position(|&byte| byte == b'\r').expect("the reply is complete");
    let line = String::from_utf8_lossy(&bytes[..end]).into_owned();
    *bytes = &bytes[end + 2..];
    let (type_prefix, rest) = line.split_at(1);
    let mut format_elements = |format_element: fn(&mut &[u8]) -> String| {
        (0..rest.parse().unwrap()).map(|_: usize| format_element(bytes)).collect::<Vec<_>>().join(", ")
    };
    match type_prefix {
        "_" => "nil".to_owned(),
        "$" | "*" if rest == "-1" => "nil".to_owned(),
        "*" => format!("[{}]", format_elements(format_reply)),
        "~" | ">" => format!("{type_prefix}[{}]", format_elements(format_reply)),
        "%" | "|" => {
            format!("{{{}}}", format_elements(|bytes| format!("{}: {}", format_reply(bytes), format_reply(bytes))))
        }
        "$" | "=" => {
            let (text, remainder) = bytes.split_at(rest.parse().unwrap());
            *bytes = &remainder[2..];
            String::from_utf8_lossy(text).into_owned()
        }
        _ => line,
    }
}
