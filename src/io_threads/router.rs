//! Routes output to the thread that owns each connection, and migrates connections between threads.
//!
//! A connection can migrate in any state, even with commands in flight:
//!
//! 1. The main thread sends `DetachConnection` to the owner, and from then on buffers all messages for the descriptor.
//! 2. The owner has by then handled all earlier output, because its queue is FIFO. It returns the connection, with its
//!    buffers and TLS session, in the batch that also holds the connection's last requests.
//! 3. The main thread sends the connection to the new owner, followed by the buffered messages.
//!
//! Routes are keyed by descriptor. If a connection closes during a migration and a new one reuses its descriptor, the
//! new connection is one of the buffered messages. A thread ignores output for a client that it does not have.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use ahash::HashMap;

use super::buffer_accounting::BufferMemoryGuard;
use super::connection::Connection;
use super::{IoBatch, IoThreadMessage, MigrationEvent, SharedOutput};
use crate::engine::{ReplyBatch, ReplyChunk};

/// Bounds how long migrations delay the requests of a thread, because each one costs it a system call.
const MAX_CONCURRENT_MIGRATIONS: usize = 128;
/// At this many buffered messages for one connection, push output stays in the engine, where its size is limited.
const MAX_BUFFERED_MESSAGES: usize = 16;

/// The threads that a [`Router`] sends to.
pub trait Threads {
    /// Sends `message` to thread `thread_index`, or drops it if that thread has stopped.
    fn send_message(&mut self, thread_index: usize, message: IoThreadMessage);
    /// Returns `preferred_thread` if it accepts connections, and otherwise the accepting thread with the fewest.
    fn select_thread(&self, preferred_thread: Option<usize>) -> usize;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Thread(u16),
    /// The descriptor is a key of `Router::migrations`.
    Migrating,
}

impl Route {
    fn to_thread(thread_index: usize) -> Self {
        Self::Thread(thread_index as u16)
    }
}

struct Migration {
    target_thread: Option<usize>,
    buffered_messages: Vec<IoThreadMessage>,
}

/// A connection that its thread has selected, and whose migration has not started.
struct QueuedMigration {
    fd: RawFd,
    source_thread: usize,
    target_thread: Option<usize>,
}

#[derive(Default)]
pub struct Router {
    routes_by_fd: Vec<Route>,
    migrations: HashMap<RawFd, Migration>,
    queued_migrations: VecDeque<QueuedMigration>,
    pub migrated_connection_count: u64,
}

impl Router {
    /// Returns the route of `fd`. A client without a socket is routed to the main thread, which discards its output.
    #[inline]
    fn get_route(&self, fd: RawFd) -> Route {
        self.routes_by_fd.get(fd as usize).copied().unwrap_or(Route::Thread(0))
    }

    fn buffer_message(&mut self, fd: RawFd, message: IoThreadMessage) {
        self.migrations.get_mut(&fd).expect("the route of fd is Migrating").buffered_messages.push(message);
    }

    /// Assigns `connection` to thread `thread_index`.
    pub fn add_connection(&mut self, threads: &mut impl Threads, thread_index: usize, connection: Box<Connection>) {
        let (fd, message) = (connection.as_raw_fd(), IoThreadMessage::AddConnection(connection));
        if self.get_route(fd) == Route::Migrating {
            return self.buffer_message(fd, message);
        }
        self.routes_by_fd.resize(self.routes_by_fd.len().max(fd as usize + 1), Route::Thread(0));
        self.routes_by_fd[fd as usize] = Route::to_thread(thread_index);
        threads.send_message(thread_index, message);
    }

    /// Sends the replies of `batch` to their connections, and returns `batch` to its thread for reuse.
    #[inline]
    pub fn send_replies(&mut self, threads: &mut impl Threads, mut batch: IoBatch) {
        let batch_route = Route::to_thread(batch.thread_index);
        if batch.replies.chunks.iter().any(|chunk| self.get_route(chunk.socket_fd) != batch_route) {
            self.send_push_output(threads, mem::take(&mut batch.replies));
        }
        if batch.replies.chunks.is_empty() {
            batch.clear()
        } else {
            batch.update_memory_accounting()
        }
        threads.send_message(batch.thread_index, IoThreadMessage::WriteReplies(batch));
    }

    /// Sends each chunk of `replies` to its connection. The threads share the output buffer.
    pub fn send_push_output(&mut self, threads: &mut impl Threads, replies: ReplyBatch) {
        let mut memory_guard = BufferMemoryGuard::default();
        memory_guard.set_bytes(replies.memory_usage());
        let output = Arc::new(SharedOutput { output: replies.output, _memory_guard: memory_guard });
        let create_message = |chunks| IoThreadMessage::WritePushOutput(Arc::clone(&output), chunks);
        let Some(first_route) = replies.chunks.first().map(|chunk| self.get_route(chunk.socket_fd)) else { return };
        if let Route::Thread(thread_index) = first_route
            && replies.chunks.iter().all(|chunk| self.get_route(chunk.socket_fd) == first_route)
        {
            return threads.send_message(thread_index.into(), create_message(replies.chunks));
        }
        let mut chunks_by_thread: Vec<Vec<ReplyChunk>> = Vec::new();
        for chunk in replies.chunks {
            match self.get_route(chunk.socket_fd) {
                Route::Migrating => self.buffer_message(chunk.socket_fd, create_message(vec![chunk])),
                Route::Thread(thread_index) => {
                    chunks_by_thread.resize_with(chunks_by_thread.len().max(usize::from(thread_index) + 1), Vec::new);
                    chunks_by_thread[usize::from(thread_index)].push(chunk);
                }
            }
        }
        // In reverse, so that the IO threads already write while the main thread writes to its own sockets.
        for (thread_index, chunks) in chunks_by_thread.into_iter().enumerate().rev() {
            if !chunks.is_empty() {
                threads.send_message(thread_index, create_message(chunks));
            }
        }
    }

    /// Handles the `events` of thread `source_thread`, and starts queued migrations.
    pub fn handle_migration_events(
        &mut self,
        threads: &mut impl Threads,
        source_thread: usize,
        events: Vec<MigrationEvent>,
    ) {
        for event in events {
            match event {
                MigrationEvent::Selected { fd, target_thread } => {
                    self.queued_migrations.push_back(QueuedMigration { fd, source_thread, target_thread })
                }
                MigrationEvent::Detached { fd, connection } => self.finish_migration(threads, fd, connection),
            }
        }
        while self.migrations.len() < MAX_CONCURRENT_MIGRATIONS
            && let Some(QueuedMigration { fd, source_thread, target_thread }) = self.queued_migrations.pop_front()
        {
            if self.get_route(fd) == Route::to_thread(source_thread) {
                self.routes_by_fd[fd as usize] = Route::Migrating;
                self.migrations.insert(fd, Migration { target_thread, buffered_messages: Vec::new() });
                threads.send_message(source_thread, IoThreadMessage::DetachConnection(fd));
            }
        }
    }

    fn finish_migration(&mut self, threads: &mut impl Threads, fd: RawFd, connection: Option<Box<Connection>>) {
        let migration = self.migrations.remove(&fd).expect("DetachConnection was sent for fd");
        let thread_index = threads.select_thread(migration.target_thread);
        self.routes_by_fd[fd as usize] = Route::to_thread(thread_index);
        self.migrated_connection_count += u64::from(connection.is_some());
        for message in connection.map(IoThreadMessage::AddConnection).into_iter().chain(migration.buffered_messages) {
            threads.send_message(thread_index, message);
        }
    }

    /// Returns true if any migration is queued or in progress.
    pub fn is_migrating(&self) -> bool {
        !self.migrations.is_empty()
    }

    /// Routes the descriptors of the stopped thread `thread_index`, whose connections are all closed, to the main
    /// thread. A selection that the stopped thread made then starts no migration.
    pub fn remove_thread(&mut self, thread_index: usize) {
        let stopped_routes = self.routes_by_fd.iter_mut().filter(|route| **route == Route::to_thread(thread_index));
        stopped_routes.for_each(|route| *route = Route::Thread(0));
    }

    /// Returns true if a migrating connection has too much buffered output.
    pub fn is_buffer_full(&self) -> bool {
        self.migrations.values().any(|migration| migration.buffered_messages.len() >= MAX_BUFFERED_MESSAGES)
    }
}
