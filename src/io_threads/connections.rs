//! The connections of one thread, registered with its event loop. Used by both the IO threads and the main thread.

use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;

use super::buffer_accounting::BufferMemoryGuard;
use super::connection::{CloseReason, Connection, SharedConnectionState};
use super::connection_load::select_by_load;
use super::{InputLimits, IoBatch, IoThreadMessage, IoThreadStats, MigrationEvent, TrafficStats};
use crate::engine::{CommandTable, ConnectionEvent, ReplyChunk, RequestBatch};
use crate::event_loop::{EventLoop, FileHandler, Interest};
use crate::net::READ_BUFFER_BYTES;
use crate::protocol::Reply;

/// The maximum number of batches cached to reuse their allocations.
const MAX_REUSABLE_BATCHES: usize = 4;

/// The state of an event loop that serves connections.
pub trait ConnectionOwner: Sized + 'static {
    fn connections_mut(&mut self) -> &mut Connections<Self>;

    /// Called after each read, which may have added requests to the batch.
    fn after_read(&mut self) {}
}

/// The connections that one thread serves.
pub struct Connections<S> {
    connections_by_fd: Vec<Option<Box<Connection>>>,
    shared: SharedConnectionState,
    /// Counts the memory that the batch being filled had allocated when it was still empty.
    pending_batch_memory: BufferMemoryGuard,
    reusable_batches: Vec<IoBatch>,
    /// Sent to the main thread with the batch being filled.
    migration_events: Vec<MigrationEvent>,
    /// True if this thread's queue of push batches was full and no longer is. The main thread may be withholding push
    /// output and must be woken, even with an empty batch.
    has_push_queue_become_available: bool,
    thread_index: usize,
    stats: Arc<IoThreadStats>,
    read_handler: FileHandler<S>,
    write_handler: FileHandler<S>,
}

impl<S: ConnectionOwner> Connections<S> {
    pub(super) fn new(
        thread_index: usize,
        command_table: &'static CommandTable,
        limits: InputLimits,
        stats: Arc<IoThreadStats>,
    ) -> Self {
        let (requests, read_buffer, traffic) =
            (RequestBatch::default(), Vec::with_capacity(READ_BUFFER_BYTES), TrafficStats::default());
        Self {
            connections_by_fd: Vec::new(),
            shared: SharedConnectionState {
                command_table,
                limits,
                requests,
                read_buffer,
                traffic,
                load: Default::default(),
                buffer_accounting: Default::default(),
            },
            pending_batch_memory: BufferMemoryGuard::default(),
            reusable_batches: Vec::new(),
            migration_events: Vec::new(),
            has_push_queue_become_available: false,
            thread_index,
            stats,
            read_handler: Rc::new(|event_loop, owner: &mut S, fd| {
                owner.connections_mut().run_on_connection(event_loop, fd, Connection::handle_readable);
                owner.after_read();
            }),
            write_handler: Rc::new(|event_loop, owner: &mut S, fd| {
                owner.connections_mut().run_on_connection(event_loop, fd, Connection::handle_writable)
            }),
        }
    }

    /// Returns the request batch being filled.
    pub(super) fn pending_requests(&self) -> &RequestBatch {
        &self.shared.requests
    }

    /// Returns true if the batch being filled has requests or events.
    pub(super) fn has_pending_batch(&self) -> bool {
        !self.shared.requests.is_empty() || !self.migration_events.is_empty()
    }

    /// Takes the batch being filled. Returns `None` if it is empty and the main thread needs no wakeup.
    pub(super) fn take_batch(&mut self) -> Option<IoBatch> {
        self.stats.add_traffic(mem::take(&mut self.shared.traffic));
        if !mem::take(&mut self.has_push_queue_become_available) && !self.has_pending_batch() {
            return None;
        }
        let mut batch = self
            .reusable_batches
            .pop()
            .unwrap_or_else(|| IoBatch { thread_index: self.thread_index, ..IoBatch::default() });
        mem::swap(&mut batch.requests, &mut self.shared.requests);
        batch.migration_events = mem::take(&mut self.migration_events);
        self.pending_batch_memory.set_bytes(self.shared.requests.memory_usage());
        batch.update_memory_accounting();
        Some(batch)
    }

    /// Handles a message from the main thread.
    pub(super) fn handle_message(&mut self, event_loop: &mut EventLoop<S>, message: IoThreadMessage) {
        match message {
            IoThreadMessage::AddConnection(mut connection) => {
                let fd = connection.as_raw_fd();
                connection.attach_to_thread(&mut self.shared, self.thread_index);
                self.connections_by_fd.resize_with(self.connections_by_fd.len().max(fd as usize + 1), || None);
                self.connections_by_fd[fd as usize] = Some(connection);
                self.run_on_connection(event_loop, fd, |_, _| Ok(()));
            }
            IoThreadMessage::WriteReplies(mut batch) => {
                self.write_chunks(event_loop, &batch.replies.output, &batch.replies.chunks);
                if self.reusable_batches.len() < MAX_REUSABLE_BATCHES {
                    batch.clear();
                    self.reusable_batches.push(batch);
                }
            }
            IoThreadMessage::WritePushOutput(shared_output, chunks) => {
                self.write_chunks(event_loop, &shared_output.output, &chunks);
                self.has_push_queue_become_available |= self.stats.record_push_written();
            }
            IoThreadMessage::SelectConnections { load_share, target_thread } => {
                let connections = self.connections_by_fd.iter().flatten();
                let loads = connections.map(|it| (it.as_raw_fd(), it.get_load_units(&self.shared))).collect();
                let events = select_by_load(loads, load_share).map(|fd| MigrationEvent::Selected { fd, target_thread });
                self.migration_events.extend(events);
            }
            IoThreadMessage::DetachConnection(fd) => {
                let connection = self.remove_connection(event_loop, fd);
                self.migration_events.push(MigrationEvent::Detached { fd, connection });
            }
            IoThreadMessage::SetLimits(limits) => self.shared.limits = limits,
            IoThreadMessage::Stop => event_loop.stop(),
        }
    }

    fn write_chunks(&mut self, event_loop: &mut EventLoop<S>, output: &Reply, chunks: &[ReplyChunk]) {
        for chunk in chunks {
            self.run_on_connection(event_loop, chunk.socket_fd, |connection, shared| {
                let is_same_client = connection.client_id() == chunk.client;
                if is_same_client { connection.handle_reply_chunk(shared, chunk, output) } else { Ok(()) }
            });
        }
    }

    /// Runs `action` on the connection for `fd`, then updates its registered interest, or closes it on an error.
    #[inline]
    fn run_on_connection(
        &mut self,
        event_loop: &mut EventLoop<S>,
        fd: RawFd,
        action: impl FnOnce(&mut Connection, &mut SharedConnectionState) -> Result<(), CloseReason>,
    ) {
        let Some(Some(connection)) = self.connections_by_fd.get_mut(fd as usize) else { return };
        let result = action(connection, &mut self.shared).map(|()| connection.get_interest()).and_then(|interest| {
            if interest == event_loop.interest(fd) { Ok(()) } else { self.update_interest(event_loop, fd, interest) }
        });
        if let Err(reason) = result {
            self.close_connection(event_loop, fd, reason);
        }
    }

    fn update_interest(&self, event_loop: &mut EventLoop<S>, fd: RawFd, interest: Interest) -> Result<(), CloseReason> {
        event_loop.remove(fd, interest.complement());
        let mut result = Ok(());
        if interest.contains(Interest::READABLE) {
            result = event_loop.on_readable(fd, self.read_handler.clone());
        }
        if interest.contains(Interest::WRITABLE) {
            result = result.and(event_loop.on_writable(fd, self.write_handler.clone()));
        }
        result
            .inspect_err(|error| tracing::warn!("Closing connection: cannot register it with the event loop: {error}"))
            .or(Err(ConnectionEvent::Closed))
    }

    fn remove_connection(&mut self, event_loop: &mut EventLoop<S>, fd: RawFd) -> Option<Box<Connection>> {
        let mut connection = self.connections_by_fd.get_mut(fd as usize)?.take()?;
        event_loop.remove(fd, Interest::all());
        connection.detach_from_thread(&mut self.shared);
        self.stats.record_connection_removed();
        Some(connection)
    }

    /// Closes the socket, and reports `reason` to the main thread.
    fn close_connection(&mut self, event_loop: &mut EventLoop<S>, fd: RawFd, reason: CloseReason) {
        let connection = self.remove_connection(event_loop, fd).expect("the connection for fd exists");
        self.shared.requests.add_connection_event(connection.client_id(), reason);
    }
}
