//! Runs deferred commands against concurrent writers, expiry, eviction, flushes, pauses, role changes, closed clients
//! and snapshots, and checks each history against a sequential model.
//!
//! The seed selects the commands and each step: a client batch, the start of a job's thread, one poll of the jobs, or a
//! fault. Hash table order differs between processes, so a failure may need several runs of its seed to recur.
//! `DEFERRED_SIMULATION_SEEDS=100..200` selects other seeds.

mod history;
mod node;
mod replica;
mod workload;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;

use super::Job;
use crate::commands::testing::{Harness, format_replies};
use crate::config::EvictionPolicy;
use crate::engine::{ConnectionAction, ReplyBatch};
use crate::protocol::{ReplyPart, encode_command};
use crate::store::{Millis, SnapshotBatch};
use history::{Access, Dataset, Event, History, Operation, Request};
use node::Node;
use replica::Replica;
use workload::{ValueSizes, Workload};

const OPEN_CLIENT_COUNT: usize = 6;
/// The index of the client that pauses, kills and changes the role. Its commands never wait.
const ADMIN_CLIENT: usize = 0;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// The encoding limits give even small values several pieces.
const SETTINGS: &[(&str, &str)] = &[
    ("deferred-command-threads", "3"),
    ("deferred-command-max-jobs", "3"),
    ("hash-max-listpack-entries", "8"),
    ("set-max-intset-entries", "8"),
    ("set-max-listpack-entries", "8"),
    ("zset-max-listpack-entries", "8"),
    ("list-max-listpack-size", "8"),
    ("stream-node-max-entries", "4"),
];

struct Scenario {
    seeds: Range<u64>,
    step_count: usize,
    checkpoint_interval: usize,
    /// The value of `deferred-command-threshold`.
    threshold: usize,
    sizes: ValueSizes,
}

/// The number of times that each situation occurred.
type Coverage = BTreeMap<&'static str, u64>;

#[derive(Default)]
struct ClientState {
    /// The indexes of the operations that have no reply yet, each with the length of its request.
    pending_operations: VecDeque<(usize, usize)>,
    /// `Some` while the client does not read. It retains the buffers of the output, as a connection does.
    unread_output: Option<Vec<Bytes>>,
    /// True if the connection is closed, but a deferred write may still execute.
    is_disconnected: bool,
    is_closed: bool,
}

struct Snapshot {
    checkpoint_index: usize,
    cutoff: Millis,
    batches: Vec<SnapshotBatch>,
}

struct Simulation {
    rng: Rng,
    workload: Workload,
    primary: Node,
    replica: Replica,
    clients: Vec<ClientState>,
    snapshot: Option<Snapshot>,
    history: History,
    coverage: Coverage,
}

fn create_harness(threshold: usize) -> Harness {
    Harness::with_settings(&[SETTINGS, &[("deferred-command-threshold", &threshold.to_string())]].concat())
}

/// Returns true if the RESP2 `output` does not end inside a reply.
fn is_complete_output(mut output: &[u8]) -> bool {
    let mut missing_element_count = 0_usize;
    while let Some(line_len) = memchr::memchr(b'\r', output) {
        let len = str::from_utf8(&output[1..line_len]).ok().and_then(|digits| digits.parse::<usize>().ok());
        missing_element_count =
            missing_element_count.saturating_sub(1) + len.filter(|_| output[0] == b'*').unwrap_or(0);
        let element_len = line_len + 2 + len.filter(|_| output[0] == b'$').map_or(0, |len| len + 2);
        let Some(rest) = output.get(element_len..) else { return false };
        output = rest;
    }
    missing_element_count == 0
}

impl Simulation {
    fn new(scenario: &Scenario, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut simulation = Self {
            workload: Workload::new(rng.fork(), scenario.sizes),
            rng,
            primary: Node::new(create_harness(scenario.threshold)),
            replica: Replica::new(create_harness(scenario.threshold)),
            clients: Vec::new(),
            snapshot: None,
            history: History::default(),
            coverage: Coverage::new(),
        };
        (0..=OPEN_CLIENT_COUNT).for_each(|_| simulation.connect_client());
        let requests = simulation.workload.generate_dataset();
        simulation.send_requests(1, requests);
        simulation.run_until_idle();
        simulation
    }

    fn connect_client(&mut self) {
        self.primary.connect_client();
        self.clients.push(ClientState::default());
    }

    fn record_coverage(&mut self, name: &'static str, count: u64) {
        *self.coverage.entry(name).or_default() += count;
    }

    /// Adds an operation to the history, and returns its index.
    fn add_operation(&mut self, client: usize, request: Request) -> usize {
        self.history.operations.push(Operation { client, request, has_blocked: false, reply: None });
        self.history.operations.len() - 1
    }

    fn send_requests(&mut self, client: usize, requests: Vec<Request>) {
        for request in requests {
            let input = &mut self.primary.connections[client].input;
            let initial_len = input.len();
            encode_command(input, request.args.iter().map(Vec::as_slice));
            let request_len = input.len() - initial_len;
            let index = self.add_operation(client, request);
            if self.clients[client].pending_operations.is_empty() {
                self.history.events.push(Event::Start(index));
            }
            self.clients[client].pending_operations.push_back((index, request_len));
        }
    }

    /// Calls `step`, records its replies in the history, and passes its changes to the replica.
    fn run_primary_step(&mut self, step: impl FnOnce(&mut Node, &mut Rng) -> ReplyBatch) {
        let is_read_only = |node: &Node| {
            let admission = &node.harness.engine.admission;
            admission.is_paused() || admission.is_replica()
        };
        let was_read_only = is_read_only(&self.primary);
        let ReplyBatch { output, chunks } = step(&mut self.primary, &mut self.rng);
        for chunk in chunks {
            let client = chunk.socket_fd as usize;
            if self.clients[client].is_closed {
                continue;
            }
            self.primary.connections[client].receive_chunk(&chunk, &output);
            for part in output.iter_parts(chunk.output) {
                if let (ReplyPart::Shared(bytes), Some(unread_output)) = (part, &mut self.clients[client].unread_output)
                {
                    unread_output.push(bytes.clone());
                }
            }
            if is_complete_output(&self.primary.connections[client].output) {
                self.record_replies(client, chunk.action);
            }
        }
        let log = self.primary.take_log();
        let may_change = !was_read_only || !is_read_only(&self.primary);
        assert!(
            log.is_empty() || may_change,
            "change during a pause or on a replica: {:.200}",
            log.escape_ascii().to_string()
        );
        self.replica.receive_commands(log);
    }

    fn record_replies(&mut self, client: usize, action: ConnectionAction) {
        let (connection, state) = (&mut self.primary.connections[client], &mut self.clients[client]);
        let History { operations, events, .. } = &mut self.history;
        for reply in format_replies(&std::mem::take(&mut connection.output)) {
            let (index, _) = state.pending_operations.pop_front().expect("a reply without a request");
            operations[index].reply = Some(reply);
            events.push(Event::Finish(index));
            events.extend(state.pending_operations.front().map(|&(next_index, _)| Event::Start(next_index)));
        }
        // A postponed command is returned to the input, and a blocked one is not.
        let pending_bytes: usize = state.pending_operations.iter().map(|(_, request_len)| request_len).sum();
        if action == ConnectionAction::Wait && pending_bytes > connection.input.len() {
            let (index, _) = state.pending_operations[0];
            operations[index].has_blocked = true;
            events.push(Event::Block(index));
        }
        if state.is_disconnected && action != ConnectionAction::Unchanged {
            self.record_close(client);
        }
    }

    fn record_close(&mut self, client: usize) {
        self.clients[client] = ClientState { is_closed: true, ..ClientState::default() };
        self.history.events.push(Event::Close { client });
    }

    fn run_admin_command(&mut self, line: &str, access: Access) {
        self.send_requests(ADMIN_CLIENT, vec![Request::new(line, access)]);
        self.run_primary_step(|node, _| node.execute_input(ADMIN_CLIENT));
        let reply = self.history.operations.last().and_then(|operation| operation.reply.as_ref());
        assert!(reply.is_some_and(|reply| !reply.starts_with('-')), "{line}: {reply:?}");
    }

    fn pick_open_client(&mut self) -> usize {
        let is_open = |&client: &usize| !self.clients[client].is_closed && !self.clients[client].is_disconnected;
        self.rng.choice(Vec::from_iter((ADMIN_CLIENT + 1..self.clients.len()).filter(is_open))).unwrap()
    }

    fn run_random_step(&mut self) {
        let client = self.pick_open_client();
        match self.rng.u8(..100) {
            0..35 => {
                while self.clients[client].pending_operations.len() < self.rng.usize(1..4) {
                    let requests = self.workload.generate_commands();
                    self.send_requests(client, requests);
                }
                self.run_primary_step(|node, _| node.execute_input(client));
            }
            35..50 => self.primary.start_random_task(&mut self.rng),
            50..85 => self.run_primary_step(Node::run_job_step),
            85..90 => self.run_primary_step(|node, _| node.finish_tick()),
            90..94 => {
                let duration_ms = self.rng.i64(1..8);
                self.advance_clock(duration_ms);
            }
            94..97 => self.run_fault(client),
            97..99 => self.replica.run_disturbance(&mut self.rng, &mut self.workload),
            _ => self.advance_snapshot(),
        }
        self.replica.run_step(&mut self.rng, &mut self.history);

        let deferred = &self.primary.harness.engine.deferred;
        let is_full = |job: &Job| job.client_id.is_some() && job.channel.is_output_full();
        for (name, count) in [
            ("lock waits", deferred.lock_waiters.len()),
            ("slot waits", deferred.slot_waiters.len()),
            ("key scans", deferred.jobs.iter().filter(|job| job.key_scan.is_some()).count()),
            ("full outputs", deferred.jobs.iter().filter(|job| is_full(job)).count()),
            ("jobs during snapshots", deferred.jobs.len() * usize::from(self.snapshot.is_some())),
        ] {
            *self.coverage.entry(name).or_default() += count as u64;
        }
    }

    fn run_fault(&mut self, client: usize) {
        let admission = &self.primary.harness.engine.admission;
        let (is_paused, is_replica) = (admission.is_paused(), admission.is_replica());
        match self.rng.u8(..16) {
            // A failover is a pause, a demotion and the end of the pause.
            0..8 if is_paused && !is_replica => self.run_admin_command("REPLICAOF 127.0.0.1 1", Access::Write),
            _ if is_paused => self.run_admin_command("CLIENT UNPAUSE", Access::Control),
            _ if is_replica => self.run_admin_command("REPLICAOF NO ONE", Access::Write),
            0 => self.run_admin_command("CLIENT PAUSE 60 WRITE", Access::Control),
            1 => self.run_admin_command("REPLICAOF 127.0.0.1 1", Access::Write),
            2..4 => self.kill_client(client),
            4..6 => self.disconnect_client(client),
            6..8 => self.evict_key(),
            8..11 => self.run_primary_step(|node, rng| {
                node.harness.engine.keyspace.run_active_expiry(rng.usize(1..200));
                node.finish_tick()
            }),
            _ => {
                let was_reading = self.clients[client].unread_output.is_none();
                self.clients.iter_mut().for_each(|state| state.unread_output = was_reading.then(Vec::new));
            }
        }
    }

    fn advance_clock(&mut self, duration_ms: Millis) {
        self.history.events.push(Event::AdvanceClock { duration_ms });
        for node in [&mut self.primary, &mut self.replica.node] {
            let Harness { engine, host, .. } = &mut node.harness;
            host.clock.now_ms += duration_ms;
            engine.update_clock(host);
        }
        // The model's blocked clients also time out at once.
        self.run_primary_step(|node, _| node.finish_tick());
    }

    fn kill_client(&mut self, client: usize) {
        let id = self.primary.connections[client].parser_state.client;
        let public_id = self.primary.harness.engine.clients[id].public_id;
        self.run_admin_command(&format!("CLIENT KILL ID {public_id}"), Access::Control);
        self.record_close(client);
        self.connect_client();
    }

    fn disconnect_client(&mut self, client: usize) {
        let (Harness { engine, host, .. }, connection) =
            (&mut self.primary.harness, &mut self.primary.connections[client]);
        connection.close(engine, host);
        (self.clients[client].is_disconnected, self.clients[client].unread_output) = (true, None);
        let is_freed = engine.clients.get(connection.parser_state.client).is_none();
        if is_freed {
            self.record_close(client);
        }
        self.record_coverage("writes of disconnected clients", (!is_freed).into());
        self.connect_client();
    }

    /// Evicts a random key. In the history, the admin client deletes it.
    fn evict_key(&mut self) {
        let keyspace = &mut self.primary.harness.engine.keyspace;
        keyspace.change_log.reset_selected_db();
        keyspace.run_eviction_step(EvictionPolicy::AllKeysRandom, 1);
        let log = self.primary.take_log();
        if let [select_command, delete_command] = &format_replies(&log)[..] {
            // The key may already have expired, so the reply is unknown.
            for command in [select_command, delete_command] {
                let request = Request::new(&command.trim_matches(['[', ']']).replace(", ", " "), Access::Write);
                let index = self.add_operation(ADMIN_CLIENT, request);
                self.history.events.push(Event::Finish(index));
            }
            self.record_coverage("evictions", 1);
        }
        self.replica.receive_commands(log);
        self.run_primary_step(|node, _| node.finish_tick());
    }

    /// Records the current dataset of the primary and of the replica, and begins a snapshot unless one is active.
    fn add_checkpoint(&mut self) {
        let Harness { engine, host, .. } = &mut self.primary.harness;
        let (index, cutoff) = (self.history.checkpoints.len(), host.clock.now_ms);
        self.history.checkpoints.push(vec![("the primary", Dataset::from_keyspace(&engine.keyspace, cutoff))]);
        self.history.events.push(Event::Checkpoint { index });
        self.replica.schedule_checkpoint(index, cutoff);
        if self.snapshot.is_none() {
            engine.keyspace.begin_snapshot();
            self.snapshot = Some(Snapshot { checkpoint_index: index, cutoff, batches: Vec::new() });
        }
    }

    /// The entries are read only at the end, so that they share their pieces for as long as possible.
    fn advance_snapshot(&mut self) {
        let keyspace = &mut self.primary.harness.engine.keyspace;
        if let Some(snapshot) = self.snapshot.take_if(|_| !keyspace.is_snapshot_scan_active()) {
            let (mut dataset, last_batch) = (Dataset::new(snapshot.cutoff), keyspace.take_snapshot_batch());
            for (db, entry) in snapshot.batches.iter().chain([&last_batch]).flat_map(|batch| batch.entries.iter()) {
                dataset.add_entry(db, entry);
            }
            self.history.checkpoints[snapshot.checkpoint_index].push(("the snapshot", dataset));
        } else if let Some(snapshot) = &mut self.snapshot {
            keyspace.advance_snapshot_scan(1, usize::MAX);
            snapshot.batches.push(keyspace.take_snapshot_batch());
        }
    }

    /// Ends all faults, and runs until every operation has finished.
    fn run_until_idle(&mut self) {
        self.run_admin_command("CLIENT UNPAUSE", Access::Control);
        self.run_admin_command("REPLICAOF NO ONE", Access::Write);
        self.clients.iter_mut().for_each(|state| state.unread_output = None);
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        while self.clients.iter().any(|state| !state.pending_operations.is_empty())
            || !self.primary.harness.engine.deferred.is_idle()
            || !self.replica.is_idle()
            || self.snapshot.is_some()
        {
            let pending_lines = self.clients.iter().filter_map(|state| state.pending_operations.front());
            let pending_lines = pending_lines.map(|&(index, _)| &self.history.operations[index].request.line);
            assert!(Instant::now() < deadline, "timed out with pending {:.40?}", Vec::from_iter(pending_lines));
            let client = self.pick_open_client();
            self.run_primary_step(|node, _| node.execute_input(client));
            self.primary.start_random_task(&mut self.rng);
            self.run_primary_step(Node::run_job_step);
            self.run_primary_step(|node, _| node.finish_tick());
            if self.primary.harness.engine.clients.blocked().client_count() > 0 {
                self.advance_clock(10);
            }
            self.advance_snapshot();
            self.replica.run_step(&mut self.rng, &mut self.history);
        }
    }

    /// Runs `scenario`, and checks its history.
    fn run_scenario(&mut self, scenario: &Scenario) -> Result<(), String> {
        for step_index in 0..scenario.step_count {
            if step_index % scenario.checkpoint_interval == 0 {
                self.add_checkpoint();
            }
            self.run_random_step();
        }
        self.run_until_idle();
        self.add_checkpoint();
        self.run_until_idle();

        let stats = &self.primary.harness.engine.deferred.stats;
        for (name, count) in [
            ("jobs", stats.started_count),
            ("conflicts", stats.conflict_count),
            ("cancelled jobs", stats.cancelled_count),
            ("replica jobs", self.replica.node.harness.engine.deferred.stats.started_count),
            ("replica stream waits", self.replica.stream_wait_count),
            ("blocked operations", self.history.operations.iter().filter(|it| it.has_blocked).count() as u64),
        ] {
            self.record_coverage(name, count);
        }
        let mut model = create_harness(i64::MAX as usize);
        model.engine.keyspace.change_log.is_enabled = false;
        (1..self.clients.len()).for_each(|_| _ = model.connect_client());
        self.history.check_against(&mut model)
    }
}

/// Runs `scenario` with each of its seeds, and asserts that each of `expected_situations` has occurred.
fn check_scenario(scenario: Scenario, expected_situations: &[&str]) {
    let seeds = std::env::var("DEFERRED_SIMULATION_SEEDS").map_or(scenario.seeds.clone(), |text| {
        let (start, end) = text.split_once("..").expect("DEFERRED_SIMULATION_SEEDS must be START..END");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let mut coverage = Coverage::new();
    for seed in seeds {
        // Identifies the seed if the simulation itself panics.
        println!("seed {seed}");
        let mut simulation = Simulation::new(&scenario, seed);
        simulation.run_scenario(&scenario).unwrap_or_else(|message| panic!("seed {seed}: {message}"));
        simulation.coverage.into_iter().for_each(|(name, count)| *coverage.entry(name).or_default() += count);
    }
    let common_situations = ["jobs", "conflicts", "lock waits", "jobs during snapshots", "replica stream waits"];
    for name in common_situations.iter().chain(expected_situations) {
        assert!(coverage[name] > 0, "no {name} in {coverage:?}");
    }
}

#[test]
fn histories_with_small_values_match_a_sequential_model() {
    let sizes = ValueSizes { element_count: 24, string_bytes: 300, wide_element_count: 1 };
    check_scenario(
        Scenario { seeds: 0..6, step_count: 5000, checkpoint_interval: 100, threshold: 0, sizes },
        &[
            "slot waits",
            "key scans",
            "cancelled jobs",
            "evictions",
            "blocked operations",
            "writes of disconnected clients",
        ],
    );
}

/// Hash tables and strings also have several pieces, and small commands run inline.
#[test]
fn histories_with_large_values_match_a_sequential_model() {
    let sizes = ValueSizes { element_count: 3000, string_bytes: 1_100_000, wide_element_count: 150 };
    check_scenario(Scenario { seeds: 0..1, step_count: 800, checkpoint_interval: 800, threshold: 200, sizes }, &[]);
}
