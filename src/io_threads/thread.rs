//! An IO thread: an event loop with connections, a message queue from the main thread, and a batch queue to the main
//! thread.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::affinity::{Affinity, CorePinning, REBALANCE_PERIOD};
use super::connections::{ConnectionOwner, Connections};
use super::{InputLimits, IoBatch, IoThreadMessage, IoThreadStats, SharedOutput};
use crate::engine::CommandTable;
use crate::event_loop::{Backend, EventLoop};
use crate::notifier::{self, Notifier, Receiver, Sender};
use crate::store::allocator;

/// At this command count or byte count, a batch is sent during the tick, so that the main thread executes it while this
/// thread continues to read.
const BATCH_FLUSH_THRESHOLD: (usize, usize) = (384, 256 * 1024);
const MAX_MESSAGES_PER_TICK: usize = 256;

/// The parameters for starting an IO thread.
pub struct IoThreadOptions {
    pub thread_index: usize,
    pub affinity: Affinity,
    pub backend: Backend,
    pub command_table: &'static CommandTable,
    pub limits: InputLimits,
    pub stats: Arc<IoThreadStats>,
    pub batch_sender: Sender<IoBatch>,
}

/// The main thread's handle to an IO thread.
pub struct IoThreadHandle {
    pub message_sender: Sender<IoThreadMessage>,
    /// `None` for a thread that a test schedules itself.
    pub join_handle: Option<JoinHandle<()>>,
}

pub struct IoThread {
    pub connections: Connections<Self>,
    notifier: Arc<Notifier>,
    pub message_receiver: Receiver<IoThreadMessage>,
    batch_sender: Sender<IoBatch>,
    /// The push output written since the allocation counter was last flushed. If another thread freed it earlier, the
    /// parts that this thread has buffered would briefly count towards `maxmemory`.
    written_outputs: Vec<Arc<SharedOutput>>,
    /// The number of commands in the batch before the last poll.
    previous_batch_len: usize,
    stats: Arc<IoThreadStats>,
    /// The time at which the last poll returned.
    woke_at: Instant,
    pinning: Option<CorePinning>,
}

impl ConnectionOwner for IoThread {
    fn connections_mut(&mut self) -> &mut Connections<Self> {
        &mut self.connections
    }

    fn after_read(&mut self) {
        let requests = self.connections.pending_requests();
        if requests.len() >= BATCH_FLUSH_THRESHOLD.0 || requests.frame_bytes() >= BATCH_FLUSH_THRESHOLD.1 {
            self.send_batch();
        }
    }
}

/// Blocks until the thread has initialized or failed to initialize.
pub fn spawn_io_thread(options: IoThreadOptions) -> io::Result<IoThreadHandle> {
    let notifier = Arc::new(Notifier::new()?);
    let (message_sender, message_receiver) = notifier::channel(Arc::clone(&notifier));
    let (startup_sender, startup_receiver) = crossbeam::channel::bounded(1);
    let join_handle = thread::Builder::new().name(format!("io_{}", options.thread_index)).spawn(move || {
        allocator::use_thread_arena(options.thread_index);
        allocator::disable_automatic_counter_flush();
        match IoThread::new(options, notifier, message_receiver) {
            Err(error) => drop(startup_sender.send(Err(error))),
            Ok((mut event_loop, mut state)) => {
                drop(startup_sender.send(Ok(())));
                event_loop.run(&mut state).expect("an IO thread can poll its sockets");
                state.send_batch();
            }
        }
    })?;
    startup_receiver.recv().map_err(io::Error::other)??;
    Ok(IoThreadHandle { message_sender, join_handle: Some(join_handle) })
}

impl IoThread {
    pub fn new(
        options: IoThreadOptions,
        notifier: Arc<Notifier>,
        message_receiver: Receiver<IoThreadMessage>,
    ) -> io::Result<(EventLoop<Self>, Self)> {
        let pinning = CorePinning::pin_current_thread(options.affinity);
        let mut event_loop = EventLoop::<Self>::new(options.backend)?;
        event_loop.on_readable(notifier.fd(), Rc::new(|_, state, _| state.notifier.drain()))?;
        if pinning.as_ref().is_some_and(CorePinning::can_move) {
            event_loop.add_timer(REBALANCE_PERIOD, |_, state| {
                state.pinning.as_mut()?.rebalance();
                Some(REBALANCE_PERIOD)
            });
        }
        event_loop.set_before_sleep(|event_loop, state| {
            let max_sleep = state.before_sleep(event_loop);
            state.stats.record_tick(state.woke_at.elapsed(), state.notifier.wakeup_count());
            max_sleep
        });
        event_loop.set_after_sleep(|_, state| {
            state.notifier.mark_awake();
            state.woke_at = Instant::now();
        });
        let connections =
            Connections::new(options.thread_index, options.command_table, options.limits, Arc::clone(&options.stats));
        let (batch_sender, stats, woke_at) = (options.batch_sender, options.stats, Instant::now());
        Ok((
            event_loop,
            Self {
                connections,
                notifier,
                message_receiver,
                batch_sender,
                written_outputs: Vec::new(),
                previous_batch_len: 0,
                stats,
                woke_at,
                pinning,
            },
        ))
    }

    fn before_sleep(&mut self, event_loop: &mut EventLoop<Self>) -> Option<Duration> {
        if !self.should_coalesce_batch() {
            // Send the batch first, so that the main thread executes it while this thread writes replies.
            self.send_batch();
        }
        // Bounded, because replies start new client batches, whose replies could keep the queue non-empty indefinitely.
        for _ in 0..MAX_MESSAGES_PER_TICK {
            let Some(message) = self.message_receiver.try_recv() else { break };
            if let IoThreadMessage::WritePushOutput(output, _) = &message {
                self.written_outputs.push(Arc::clone(output));
            }
            self.connections.handle_message(event_loop, message);
        }
        if self.connections.has_pending_batch() {
            return Some(Duration::ZERO);
        }
        self.send_batch();
        self.notifier.prepare_to_sleep();
        (!self.message_receiver.is_empty()).then_some(Duration::ZERO)
    }

    /// Returns true if the batch is small and has grown since the last poll. It is then delayed until after the next
    /// poll, which does not block, because a wakeup costs the main thread as much as fifty commands.
    fn should_coalesce_batch(&mut self) -> bool {
        let command_count = self.connections.pending_requests().len();
        command_count > std::mem::replace(&mut self.previous_batch_len, command_count)
            && command_count < BATCH_FLUSH_THRESHOLD.0
    }

    pub fn send_batch(&mut self) {
        self.previous_batch_len = 0;
        let batch = self.connections.take_batch();
        allocator::flush_thread_counter();
        self.written_outputs.clear();
        allocator::flush_thread_counter();
        if let Some(batch) = batch {
            self.batch_sender.send(batch);
        }
    }
}
