//! Seeded crash simulation: a server writes, saves and rewrites on a disk with injected faults, until it is killed or
//! loses power during a file operation. After a restart, the dataset must equal the state after some complete
//! transaction, and must contain every acknowledged write. `CRASH_RUNS` sets the number of runs.

mod backups;
mod disk;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::{DiskIo, JobQueue, LogSegment, SharedPersistence, Startup, WorkerPool};
use crate::commands::testing::{Harness, create_config};
use crate::config::{Config, FsyncPolicy};
use crate::store::LogConsumer;
use disk::FaultyDisk;

const QUEUES: [JobQueue; 4] = [JobQueue::AofWrite, JobQueue::AofFsync, JobQueue::Snapshot, JobQueue::Close];

type Job = Box<dyn FnOnce() + Send>;

/// A worker pool whose jobs run only when the test requests it.
#[derive(Default)]
struct ManualWorkerPool(RefCell<[VecDeque<Job>; 4]>);

impl ManualWorkerPool {
    fn run_next_job(&self, queue: JobQueue) -> bool {
        let job = self.0.borrow_mut()[queue as usize].pop_front();
        job.map(|job| job()).is_some()
    }
}

impl WorkerPool for ManualWorkerPool {
    fn submit(&self, queue: JobQueue, job: Job) {
        self.0.borrow_mut()[queue as usize].push_back(job);
    }

    fn drain(&self, queue: JobQueue) {
        while self.run_next_job(queue) {}
    }
}

/// The transactions and durability guarantees across all restarts of a server.
#[derive(Default)]
struct TransactionHistory {
    /// The executed transactions. The key `count` stores how many there are.
    transactions: Vec<Vec<String>>,
    /// The number of transactions that must survive a process kill.
    written_count: usize,
    /// The number of transactions that must survive a power loss.
    synced_count: usize,
}

/// A client that sends random commands. `pending_guarantee` contains the `written_count` and `synced_count` of
/// [`TransactionHistory`] that a successful reply to its pending command will guarantee.
struct WritingClient {
    client_index: usize,
    pending_guarantee: Option<(usize, usize)>,
    last_transaction_number: usize,
}

struct ServerRun {
    server: Harness,
    persistence: SharedPersistence,
    worker_pool: Rc<ManualWorkerPool>,
    disk: FaultyDisk,
}

impl ServerRun {
    /// Starts a server, or returns its startup error.
    fn start(disk: &FaultyDisk, config: Config, now_ms: i64) -> Result<Self, String> {
        let worker_pool = Rc::new(ManualWorkerPool::default());
        let io = DiskIo { disk: Arc::new(disk.clone()), workers: worker_pool.clone() };
        let mut server = Harness::from_parts(config, io, None);
        server.engine.keyspace.change_log.is_enabled = false;
        server.advance_clock(now_ms);
        let persistence = Rc::clone(&server.host.subsystems.persistence);
        let mut startup = Startup::start(&mut server.engine, &persistence)?;
        let mut server_run = Self { server, persistence, worker_pool, disk: disk.clone() };
        while !startup.advance(
            &mut server_run.server.engine,
            &mut server_run.server.host,
            Duration::from_secs(1),
            true,
            drop,
        )? {
            server_run.run_tick(0);
        }
        server_run.run_tick(0);
        Ok(server_run)
    }

    fn run_tick(&mut self, elapsed_ms: i64) {
        let (engine, mut persistence) = (&mut self.server.engine, self.persistence.borrow_mut());
        persistence.poll_jobs(engine);
        persistence.cron(engine);
        if let Some((number, segment)) = engine.keyspace.seal_log_segment() {
            persistence.append_segment(engine, &LogSegment { number, bytes: segment.get_bytes_for(LogConsumer::Disk) });
        }
        persistence.start_scheduled_jobs(engine);
        engine.keyspace.configure_change_log(persistence.needs_change_log(), persistence.needs_change_log());
        persistence.advance_snapshot(engine);
        engine.keyspace.commit_tracker.mark_committed(persistence.get_committed_segment(engine.config()));
        drop(persistence);
        self.server.advance_clock(elapsed_ms);
    }

    fn assert_recovered_state(&mut self, history: &mut TransactionHistory) {
        let recovered_count = self.server.run_command("GET count").parse().unwrap_or(0);
        assert!(
            recovered_count >= history.written_count,
            "{recovered_count} of the {} acknowledged transactions were recovered",
            history.written_count
        );
        history.transactions.truncate(recovered_count);
        let mut model = Harness::new();
        history.transactions.iter().flatten().for_each(|line| drop(model.run_command(line)));
        assert_eq!(self.server.run_command("DEBUG DIGEST"), model.run_command("DEBUG DIGEST"));
    }

    fn run_workload(&mut self, history: &mut TransactionHistory, rng: &mut Rng) {
        let connect_writer = |server: &mut Harness| WritingClient {
            client_index: server.connect_client(),
            pending_guarantee: None,
            last_transaction_number: 0,
        };
        let mut writers = [(); 3].map(|()| connect_writer(&mut self.server));
        for _ in 0..1000 {
            match rng.u8(..3) {
                _ if self.disk.has_crashed() => return,
                0 => self.run_tick(rng.i64(0..300)),
                1 => _ = self.worker_pool.run_next_job(QUEUES[rng.usize(..4)]),
                _ => self.send_random_command(&mut writers[rng.usize(..3)], history, rng),
            }
            for writer in &mut writers {
                let reply = self.server.take_output(writer.client_index);
                let last_reply = reply.rsplit(" | ").next().filter(|last_reply| !last_reply.is_empty());
                if let Some((written_count, synced_count)) = writer.pending_guarantee.take_if(|_| last_reply.is_some())
                    && !reply.starts_with('-')
                {
                    (history.written_count, history.synced_count) =
                        (history.written_count.max(written_count), history.synced_count.max(synced_count));
                } else if writer.pending_guarantee.is_some() && rng.u8(..100) == 0 {
                    self.server.disconnect_client(writer.client_index);
                    *writer = connect_writer(&mut self.server);
                }
            }
        }
    }

    fn send_random_command(&mut self, writer: &mut WritingClient, history: &mut TransactionHistory, rng: &mut Rng) {
        let (server, transaction_count) = (&mut self.server, history.transactions.len());
        let (is_aof_enabled, fsync_policy) = (server.engine.config().appendonly, server.engine.config().appendfsync);
        let (line, guarantee) = match rng.u8(..25) {
            _ if writer.pending_guarantee.is_some() => return,
            0 => ("SAVE", if is_aof_enabled { (0, 0) } else { (transaction_count, transaction_count) }),
            1 => ("BGSAVE", (0, 0)),
            2 if is_aof_enabled => ("BGREWRITEAOF", (0, 0)),
            3 => ("WAITAOF 1 0 0", (writer.last_transaction_number, writer.last_transaction_number)),
            _ => {
                let (lines, initial_change_count) = (generate_transaction(rng), server.engine.keyspace.change_count);
                let (exec_command, queued_commands) = lines.split_last().unwrap();
                queued_commands.iter().for_each(|line| drop(server.run_command_as(writer.client_index, line)));
                server.send_command(writer.client_index, &[exec_command]);
                if server.engine.keyspace.change_count != initial_change_count {
                    history.transactions.push(lines);
                    writer.last_transaction_number = transaction_count + 1;
                }
                let guaranteed_count = if is_aof_enabled { writer.last_transaction_number } else { 0 };
                return writer.pending_guarantee =
                    Some((guaranteed_count, if fsync_policy == FsyncPolicy::Always { guaranteed_count } else { 0 }));
            }
        };
        server.send_command(writer.client_index, &Vec::from_iter(line.split(' ')));
        writer.pending_guarantee = Some(guarantee);
    }
}

fn generate_transaction(rng: &mut Rng) -> Vec<String> {
    let (key, other_key, text) = (rng.u8(..12), rng.u8(..12), "x".repeat(rng.usize(1..200)));
    let write_command = match rng.u8(..20) {
        0 => "FLUSHDB".to_owned(),
        1 => "SWAPDB 1 2".to_owned(),
        2 => format!("RENAME {key} {other_key}"),
        3..6 => format!("DEL {key}"),
        6..10 => format!("RPUSH {key} {text}"),
        10..13 => format!("ZINCRBY {key} 1.5 {other_key}"),
        13..16 => format!("HSET {key} {other_key} {text}"),
        _ => format!("APPEND {key} {text}"),
    };
    let select_command = format!("SELECT {}", rng.u8(1..3));
    ["MULTI", "SELECT 0", "INCR count", &select_command, &write_command, "EXEC"].map(String::from).into()
}

/// Runs the simulation for `seed`. Returns the number of transactions that must have survived.
fn run_simulation(seed: u64) -> usize {
    let (mut rng, disk, mut history) = (Rng::with_seed(seed), FaultyDisk::new(seed), TransactionHistory::default());
    let durability_settings =
        [("appendfsync", "always"), ("appendfsync", "everysec"), ("appendfsync", "no"), ("appendonly", "no")];
    let settings = [durability_settings[seed as usize % 4], ("dir", "/"), ("auto-aof-rewrite-min-size", "4kb")];
    for restart_index in 0..4 {
        let (is_last_restart, now_ms) = (restart_index == 3, restart_index * 1_000_000);
        let failure_rate = if is_last_restart { 0.0 } else { [0.0, 0.01, 0.05][rng.usize(..3)] };
        disk.configure_faults(if is_last_restart { usize::MAX } else { rng.usize(1..200) }, failure_rate);
        match ServerRun::start(&disk, create_config(&settings), now_ms) {
            Err(reason) => assert!(reason.contains("injected"), "{reason}"),
            Ok(mut server_run) => {
                server_run.assert_recovered_state(&mut history);
                if !is_last_restart {
                    server_run.run_workload(&mut history, &mut rng);
                }
                disk.configure_faults(0, 0.0);
            }
        }
        // A process cannot detect an fsync that failed in an earlier process, so a failed fsync is always followed by a
        // power loss.
        if rng.bool() || disk.has_failed_sync() {
            disk.simulate_power_loss();
            history.written_count = history.synced_count;
        }
    }
    history.written_count
}

#[test]
fn crash_at_any_file_operation_loses_no_acknowledged_write() {
    let run_count = std::env::var("CRASH_RUNS").map_or(200, |run_count| run_count.parse().unwrap());
    let acknowledged_count: usize = (0..run_count).inspect(|seed| println!("seed {seed}")).map(run_simulation).sum();
    assert!(acknowledged_count as u64 > 10 * run_count, "only {acknowledged_count} transactions were acknowledged");
}

#[test]
fn save_points_and_fsync_interval_ignore_wall_clock_steps() {
    for step_ms in [3_600_000, -3_600_000] {
        let disk = FaultyDisk::new(0);
        disk.configure_faults(usize::MAX, 0.0);
        let mut server_run =
            ServerRun::start(&disk, create_config(&[("dir", "/"), ("save", "2 1")]), 10_000_000).unwrap();
        // Returns whether the AOF has synced the write, and whether a save has started.
        let write_and_wait = |server_run: &mut ServerRun, elapsed_ms| {
            server_run.server.run_command("INCR count");
            for tick_ms in [0, elapsed_ms, 0, 0] {
                server_run.run_tick(tick_ms);
                QUEUES.into_iter().for_each(|queue| server_run.worker_pool.drain(queue));
            }
            let persistence = server_run.persistence.borrow();
            (
                persistence.is_synced(server_run.server.engine.keyspace.commit_tracker.last_changed_segment()),
                persistence.has_save_started(1),
            )
        };
        assert_eq!(write_and_wait(&mut server_run, 0), (true, false));
        server_run.server.step_wall_clock(step_ms);
        assert_eq!(write_and_wait(&mut server_run, 999), (false, false), "step_ms = {step_ms}");
        assert_eq!(write_and_wait(&mut server_run, 1001), (true, true), "step_ms = {step_ms}");
    }
}
