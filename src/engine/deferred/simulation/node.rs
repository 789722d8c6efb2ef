//! A server whose main loop and jobs advance one step at a time.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use fastrand::Rng;

use crate::commands::testing::{FakeConnection, Harness};
use crate::engine::{ReplyBatch, RequestBatch};
use crate::store::LogConsumer;

struct JobThread {
    handle: JoinHandle<()>,
    /// The thread's `stat` file, on systems that have one.
    stat_path: Option<PathBuf>,
}

impl JobThread {
    /// Waits until the thread has exited or is blocked, so that the interleaving does not depend on CPU load.
    fn wait_until_idle(&self) {
        let is_running = |path| {
            fs::read_to_string(path).is_ok_and(|stat| stat.rsplit_once(") ").is_some_and(|it| !it.1.starts_with('S')))
        };
        while !self.handle.is_finished() && self.stat_path.as_ref().is_some_and(is_running) {
            thread::yield_now();
        }
    }
}

pub struct Node {
    /// Only its engine and host are used.
    pub harness: Harness,
    /// Indexed by socket descriptor.
    pub connections: Vec<FakeConnection>,
    threads: Vec<JobThread>,
}

impl Node {
    pub fn new(harness: Harness) -> Self {
        Self { harness, connections: Vec::new(), threads: Vec::new() }
    }

    /// Adds a client, and returns its index.
    pub fn connect_client(&mut self) -> usize {
        let client = self.connections.len();
        self.connections.push(FakeConnection::open(&mut self.harness.engine, client));
        client
    }

    /// Executes the next client batch of `client`.
    pub fn execute_input(&mut self, client: usize) -> ReplyBatch {
        let Harness { engine, host, .. } = &mut self.harness;
        let (mut requests, mut replies) = (RequestBatch::default(), ReplyBatch::default());
        self.connections[client].add_client_batch(engine.commands, &mut requests);
        engine.execute_request_batch(host, &requests, &mut replies);
        replies
    }

    /// Starts one of the jobs that have no thread yet.
    pub fn start_random_task(&mut self, rng: &mut Rng) {
        let tasks = &mut self.harness.host.unstarted_tasks;
        let Some(index) = rng.choice(0..tasks.len()) else { return };
        let (task, (path_sender, path_receiver)) = (tasks.remove(index), mpsc::channel());
        let handle = thread::spawn(move || {
            let directory = fs::read_link("/proc/thread-self").ok();
            path_sender.send(directory.map(|it| Path::new("/proc").join(it).join("stat"))).unwrap();
            task.run();
        });
        self.threads.push(JobThread { handle, stat_path: path_receiver.recv().unwrap() });
    }

    /// Runs one of the steps that the main loop has for jobs. As there, it runs only if the engine reports work, so a
    /// lost wake-up makes the simulation time out.
    pub fn run_job_step(&mut self, rng: &mut Rng) -> ReplyBatch {
        self.threads.iter().for_each(JobThread::wait_until_idle);
        for thread in self.threads.extract_if(.., |thread| thread.handle.is_finished()) {
            thread.handle.join().expect("a job panicked");
        }
        let (Harness { engine, host, .. }, mut replies) = (&mut self.harness, ReplyBatch::default());
        match rng.bool() {
            _ if !engine.has_deferred_work() => {}
            true => engine.poll_jobs(host, &mut replies),
            false => engine.dispatch_queued_commands(host, &mut replies),
        }
        replies
    }

    /// Runs the steps that end a tick.
    pub fn finish_tick(&mut self) -> ReplyBatch {
        let (Harness { engine, host, .. }, mut replies) = (&mut self.harness, ReplyBatch::default());
        engine.process_pending_work(host);
        engine.flush_push_buffers(&mut replies);
        engine.keyspace.process_deferred_removals();
        engine.keyspace.lazy_free_queue = Default::default();
        replies
    }

    /// Removes and returns the content of the change log.
    pub fn take_log(&mut self) -> Bytes {
        self.harness.engine.keyspace.seal_log_segment().unwrap_or_default().1.get_bytes_for(LogConsumer::Replicas)
    }
}
