//! The main thread's interface to all connections: it starts and stops the IO threads, and exchanges batches with them.

use std::io;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::affinity::{compute_thread_count, plan_affinities};
use super::balancer::{Balancer, LoadSample, Transfer};
use super::connection::Connection;
use super::cpu_usage::{CpuLimits, CpuTimes};
use super::router::{Router, Threads};
use super::thread::{IoThreadHandle, IoThreadOptions, spawn_io_thread};
use super::{ConnectionOwner, Connections, InputLimits, IoBatch, IoThreadMessage, IoThreadStats, TrafficStats};
use crate::config::{Config, IoThreads};
use crate::engine::{ClientId, CommandTable, ParserContext, ReplyBatch};
use crate::event_loop::{Backend, EventLoop};
use crate::net::SocketStream;
use crate::notifier::{self, Notifier, Receiver, Sender};

/// The minimum length of the balancer's sampling interval.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(90);

/// The main thread's cumulative counters, which CONFIG RESETSTAT may reset.
#[derive(Clone, Copy, Default)]
pub struct MainThreadLoad {
    pub busy_time: Duration,
    /// The part of `busy_time` in file event handlers, which read the main thread's sockets.
    pub socket_read_time: Duration,
    pub command_count: u64,
    /// True while a snapshot takes time from commands, which would distort the throughput that a trial compares with.
    pub is_snapshot_in_progress: bool,
}

/// The cumulative counters at the start of a sampling interval.
struct LoadCounters {
    read_at: Instant,
    busy_times: Vec<Duration>,
    main_socket_time: Duration,
    command_count: u64,
    cpu_times: Option<CpuTimes>,
}

/// Starts an IO thread. Tests substitute threads that they schedule themselves.
pub(super) type ThreadSpawner = Box<dyn FnMut(IoThreadOptions) -> io::Result<IoThreadHandle>>;

/// The connections of the main thread and of the IO threads.
pub struct IoThreadPool<S> {
    /// The connections that the main thread serves itself.
    pub local_connections: Connections<S>,
    /// The running IO threads. Those beyond the configured count stop once their connections have migrated.
    threads: Vec<IoThreadHandle>,
    /// Indexed by thread; zero is the main thread.
    thread_stats: Vec<Arc<IoThreadStats>>,
    stopped_thread_traffic: TrafficStats,
    batch_sender: Sender<IoBatch>,
    batch_receiver: Receiver<IoBatch>,
    router: Router,
    balancer: Balancer,
    previous_counters: Option<LoadCounters>,
    cpu_limits: CpuLimits,
    spawn_thread: ThreadSpawner,
    backend: Backend,
    command_table: &'static CommandTable,
}

/// The pool's threads, borrowed with the main thread's event loop.
struct PoolThreads<'a, S> {
    event_loop: &'a mut EventLoop<S>,
    local_connections: &'a mut Connections<S>,
    threads: &'a [IoThreadHandle],
    thread_stats: &'a [Arc<IoThreadStats>],
    serving_threads: Range<usize>,
}

impl<S: ConnectionOwner> Threads for PoolThreads<'_, S> {
    fn send_message(&mut self, thread_index: usize, message: IoThreadMessage) {
        let Some(stats) = self.thread_stats.get(thread_index) else { return };
        match message {
            IoThreadMessage::AddConnection(_) => stats.record_connection_added(),
            IoThreadMessage::WritePushOutput(..) => stats.record_push_queued(),
            _ => {}
        }
        let Some(handle) = thread_index.checked_sub(1).map(|index| &self.threads[index]) else {
            let started_at = Instant::now();
            self.local_connections.handle_message(self.event_loop, message);
            return stats.add_busy_time(started_at.elapsed());
        };
        match &message {
            // A batch that is returned only for reuse does not notify the thread.
            IoThreadMessage::WriteReplies(batch) if batch.replies.chunks.is_empty() => {
                handle.message_sender.send_without_notify(message)
            }
            _ => handle.message_sender.send(message),
        }
    }

    fn select_thread(&self, preferred_thread: Option<usize>) -> usize {
        preferred_thread.filter(|thread_index| self.serving_threads.contains(thread_index)).unwrap_or_else(|| {
            let get_connection_count = |&thread_index: &usize| self.thread_stats[thread_index].connection_count();
            self.serving_threads.clone().min_by_key(get_connection_count).expect("at least one thread serves")
        })
    }
}

impl<S: ConnectionOwner> IoThreadPool<S> {
    /// Starts the IO threads, which wake the main thread through `main_notifier`.
    pub fn start(
        config: &Config,
        backend: Backend,
        command_table: &'static CommandTable,
        main_notifier: Arc<Notifier>,
    ) -> io::Result<Self> {
        Self::start_with_spawner(config, backend, command_table, main_notifier, Box::new(spawn_io_thread))
    }

    pub(super) fn start_with_spawner(
        config: &Config,
        backend: Backend,
        command_table: &'static CommandTable,
        main_notifier: Arc<Notifier>,
        spawn_thread: ThreadSpawner,
    ) -> io::Result<Self> {
        let ((batch_sender, batch_receiver), main_stats) = (notifier::channel(main_notifier), Arc::default());
        let mut pool = Self {
            local_connections: Connections::new(0, command_table, config.into(), Arc::clone(&main_stats)),
            threads: Vec::new(),
            thread_stats: vec![main_stats],
            stopped_thread_traffic: TrafficStats::default(),
            batch_sender,
            batch_receiver,
            router: Router::default(),
            balancer: Balancer::default(),
            previous_counters: None,
            cpu_limits: CpuLimits::detect(),
            spawn_thread,
            backend,
            command_table,
        };
        pool.apply_thread_count(config).map(|()| pool)
    }

    /// Applies `io-threads`. New threads start immediately, and [`Self::rebalance_connections`] then migrates the
    /// connections. After an error, the previous setting stays in effect.
    pub fn apply_thread_count(&mut self, config: &Config) -> io::Result<()> {
        let affinities = plan_affinities(config, &self.cpu_limits).map_err(io::Error::other)?;
        let thread_count = affinities.len() + 1;
        for (thread_index, affinity) in (1..).zip(affinities).skip(self.threads.len()) {
            let stats = Arc::<IoThreadStats>::default();
            self.threads.push((self.spawn_thread)(IoThreadOptions {
                thread_index,
                affinity,
                backend: self.backend,
                command_table: self.command_table,
                limits: config.into(),
                stats: Arc::clone(&stats),
                batch_sender: self.batch_sender.clone(),
            })?);
            self.thread_stats.push(stats);
        }
        self.balancer.configure_threads(thread_count, config.io_threads == IoThreads::Auto);
        Ok(())
    }

    /// Returns the number of threads, including the main thread, that `config` requires.
    pub fn get_required_thread_count(&self, config: &Config) -> usize {
        compute_thread_count(config, self.cpu_limits.usable_core_count)
    }

    fn borrow_parts<'a>(&'a mut self, event_loop: &'a mut EventLoop<S>) -> (&'a mut Router, PoolThreads<'a, S>) {
        let Self { local_connections, threads, thread_stats, router, balancer, .. } = self;
        let serving_threads = balancer.get_serving_threads();
        (router, PoolThreads { event_loop, local_connections, threads, thread_stats, serving_threads })
    }

    /// Returns the counters of each running thread, starting with the main thread.
    pub fn thread_stats(&self) -> &[Arc<IoThreadStats>] {
        &self.thread_stats
    }

    /// Returns the traffic of all threads, including stopped ones.
    pub fn get_total_traffic(&self) -> TrafficStats {
        self.thread_stats.iter().fold(self.stopped_thread_traffic, |total, stats| total + stats.traffic())
    }

    /// Returns the number of connections that have moved to another thread.
    pub fn migrated_connection_count(&self) -> u64 {
        self.router.migrated_connection_count
    }

    /// Resets the counters for CONFIG RESETSTAT.
    pub fn reset_stats(&mut self) {
        self.thread_stats.iter().for_each(|stats| stats.reset());
        (self.stopped_thread_traffic, self.router.migrated_connection_count, self.previous_counters) =
            Default::default();
    }

    /// Returns true if any IO thread accepts connections.
    pub fn has_serving_io_threads(&self) -> bool {
        self.balancer.get_serving_threads().end > 1
    }

    /// Assigns a new connection to the serving thread with the fewest connections, and returns that thread's index.
    pub fn add_connection(
        &mut self,
        event_loop: &mut EventLoop<S>,
        stream: SocketStream,
        client_id: ClientId,
        parser_context: ParserContext,
    ) -> usize {
        let (router, mut threads) = self.borrow_parts(event_loop);
        let thread_index = threads.select_thread(None);
        let connection = Box::new(Connection::new(stream, client_id, parser_context, thread_index));
        router.add_connection(&mut threads, thread_index, connection);
        thread_index
    }

    /// Takes the pending batch of the main thread's own connections.
    pub fn take_local_batch(&mut self, event_loop: &mut EventLoop<S>) -> Option<IoBatch> {
        self.local_connections.take_batch().map(|batch| self.handle_migration_events(event_loop, batch))
    }

    /// Dequeues the oldest batch from the IO threads.
    pub fn receive_batch(&mut self, event_loop: &mut EventLoop<S>) -> Option<IoBatch> {
        self.batch_receiver.try_recv().map(|batch| self.handle_migration_events(event_loop, batch))
    }

    /// Runs before the batch executes, so that a long script in it delays no migration.
    #[inline]
    fn handle_migration_events(&mut self, event_loop: &mut EventLoop<S>, mut batch: IoBatch) -> IoBatch {
        if !batch.migration_events.is_empty() {
            let (router, mut threads) = self.borrow_parts(event_loop);
            router.handle_migration_events(&mut threads, batch.thread_index, mem::take(&mut batch.migration_events));
        }
        batch
    }

    /// Returns true if a batch is waiting for execution.
    pub fn has_pending_batch(&self) -> bool {
        !self.batch_receiver.is_empty() || self.local_connections.has_pending_batch()
    }

    /// Sends the replies of `batch` to their connections.
    pub fn send_replies(&mut self, event_loop: &mut EventLoop<S>, batch: IoBatch) {
        let (router, mut threads) = self.borrow_parts(event_loop);
        router.send_replies(&mut threads, batch);
    }

    /// Sends push output, which belongs to no request batch, to its connections.
    #[inline]
    pub fn send_push_output(&mut self, event_loop: &mut EventLoop<S>, replies: ReplyBatch) {
        if !replies.chunks.is_empty() {
            let (router, mut threads) = self.borrow_parts(event_loop);
            router.send_push_output(&mut threads, replies);
        }
    }

    /// Returns true if any thread or migrating connection has too many unprocessed push batches. A batch arrives when
    /// that changes.
    pub fn is_push_queue_full(&self) -> bool {
        self.thread_stats.iter().any(|stats| stats.is_push_queue_full()) || self.router.is_buffer_full()
    }

    /// Sends the new `limits` to every thread.
    pub fn set_limits(&mut self, event_loop: &mut EventLoop<S>, limits: InputLimits) {
        let (_, mut threads) = self.borrow_parts(event_loop);
        (0..threads.thread_stats.len())
            .for_each(|index| threads.send_message(index, IoThreadMessage::SetLimits(limits)));
    }

    /// Samples the load, and migrates connections to balance it. Call this periodically.
    pub fn rebalance_connections(&mut self, event_loop: &mut EventLoop<S>, main_load: MainThreadLoad) {
        if self.threads.is_empty() || self.router.is_migrating() {
            return;
        }
        if let Some(sample) = self.sample_load(main_load) {
            self.balancer
                .process_sample(&sample)
                .into_iter()
                .for_each(|transfer| self.start_transfer(event_loop, transfer));
        }
        self.drain_unused_threads(event_loop);
    }

    fn start_transfer(&mut self, event_loop: &mut EventLoop<S>, transfer: Transfer) {
        let Transfer { source_thread, target_thread, load_share } = transfer;
        let message = IoThreadMessage::SelectConnections { load_share, target_thread: Some(target_thread) };
        self.borrow_parts(event_loop).1.send_message(source_thread, message);
    }

    /// Migrates all connections away from the threads that no longer serve, and stops the empty threads beyond the
    /// configured count.
    pub(super) fn drain_unused_threads(&mut self, event_loop: &mut EventLoop<S>) {
        let (_, mut threads) = self.borrow_parts(event_loop);
        for (thread_index, stats) in threads.thread_stats.iter().enumerate() {
            if !threads.serving_threads.contains(&thread_index) && stats.connection_count() > 0 {
                let message = IoThreadMessage::SelectConnections { load_share: 1.0, target_thread: None };
                threads.send_message(thread_index, message);
            }
        }
        while self.thread_stats.len() > self.balancer.thread_count()
            && let Some(stats) = self.thread_stats.pop_if(|stats| stats.connection_count() == 0)
        {
            self.stopped_thread_traffic = self.stopped_thread_traffic + stats.traffic();
            self.router.remove_thread(self.threads.len());
            // The thread is not joined: it has no output left to write.
            self.threads.pop().inspect(|handle| handle.message_sender.send(IoThreadMessage::Stop));
        }
    }

    /// Returns the load since the previous sample, unless that was too recent or there is none.
    fn sample_load(&mut self, main_load: MainThreadLoad) -> Option<LoadSample> {
        let read_at = Instant::now();
        if self.previous_counters.as_ref().is_some_and(|counters| read_at - counters.read_at < MIN_SAMPLE_INTERVAL) {
            return None;
        }
        let mut busy_times = Vec::from_iter(self.thread_stats.iter().map(|stats| stats.busy_time()));
        let main_socket_time = mem::replace(&mut busy_times[0], main_load.busy_time) + main_load.socket_read_time;
        let command_count = main_load.command_count;
        let new_counters = LoadCounters { read_at, busy_times, main_socket_time, command_count, cpu_times: None };
        let previous = self.previous_counters.replace(new_counters)?;
        let current = self.previous_counters.as_mut().filter(|it| it.busy_times.len() == previous.busy_times.len())?;
        let interval = read_at - previous.read_at;
        let to_fraction = |time: Duration, previous_time| time.saturating_sub(previous_time).div_duration_f64(interval);
        let busy_times = current.busy_times.iter().zip(previous.busy_times);
        let busy_fractions = Vec::from_iter(busy_times.map(|(&time, previous_time)| to_fraction(time, previous_time)));
        current.cpu_times = self.balancer.needs_cpu_usage(busy_fractions[0]).then(|| CpuTimes::read(&self.cpu_limits));
        let cpu_times = current.cpu_times.as_ref().zip(previous.cpu_times);
        Some(LoadSample {
            busy_fractions,
            main_socket_fraction: to_fraction(main_socket_time, previous.main_socket_time),
            can_start_trial: !main_load.is_snapshot_in_progress,
            commands_per_second: command_count.saturating_sub(previous.command_count) as f64 / interval.as_secs_f64(),
            cpu_usage: cpu_times
                .map(|(times, previous_times)| times.get_usage_since(&previous_times, &self.cpu_limits)),
        })
    }

    /// Blocks until no connection is migrating, so that all output has reached a thread. Discards the requests that
    /// arrive meanwhile, so call it only at shutdown.
    pub fn finish_migrations(&mut self, event_loop: &mut EventLoop<S>) {
        while self.router.is_migrating() {
            if self.take_local_batch(event_loop).or_else(|| self.receive_batch(event_loop)).is_none() {
                std::thread::yield_now();
            }
        }
    }
}

/// Waits until the threads have written their queued replies, as far as the sockets accept them without blocking.
impl<S> Drop for IoThreadPool<S> {
    fn drop(&mut self) {
        self.threads.iter().for_each(|handle| handle.message_sender.send(IoThreadMessage::Stop));
        self.threads.drain(..).filter_map(|handle| handle.join_handle).for_each(|handle| drop(handle.join()));
    }
}
