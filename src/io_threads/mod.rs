//! Client sockets, and the threads that read, parse and write them.
//!
//! A socket is owned by one thread at a time. That thread collects the commands of all its connections in an
//! [`IoBatch`], the main thread adds the replies, and the batch is sent back to be written and reused. The threads
//! therefore synchronize twice per batch, regardless of its command count. The main thread runs the same
//! [`Connections`] code for the sockets that it owns.
//!
//! A client batch is one connection's pipelined commands within an [`IoBatch`]. Push output is output that is sent
//! outside the reply to a request batch, such as pub/sub messages and replies that waited for a commit.
//!
//! `balancer.rs` decides which threads serve connections, and `router.rs` migrates connections between threads.

mod affinity;
mod balancer;
mod buffer_accounting;
mod connection;
mod connection_load;
mod connections;
mod cpu_usage;
mod input;
#[cfg(test)]
mod model_check;
mod output;
mod pool;
mod router;
mod stats;
mod thread;

use std::os::fd::RawFd;
use std::sync::Arc;

pub use buffer_accounting::get_total_buffer_bytes;
pub use connections::{ConnectionOwner, Connections};
pub use pool::{IoThreadPool, MainThreadLoad};
pub use stats::{IoThreadStats, TrafficStats};

use crate::config::Config;
use crate::engine::{ReplyBatch, ReplyChunk, RequestBatch};
use crate::protocol::Reply;
use buffer_accounting::BufferMemoryGuard;
use connection::Connection;

/// Carries requests to the main thread, and their replies back to the IO thread.
#[derive(Default)]
pub struct IoBatch {
    /// The thread that filled the batch; zero is the main thread.
    thread_index: usize,
    pub requests: RequestBatch,
    pub replies: ReplyBatch,
    migration_events: Vec<MigrationEvent>,
    memory_guard: BufferMemoryGuard,
}

impl IoBatch {
    fn update_memory_accounting(&mut self) {
        self.memory_guard.set_bytes(self.requests.memory_usage() + self.replies.memory_usage());
    }

    fn clear(&mut self) {
        self.requests.clear();
        self.replies.clear();
        self.update_memory_accounting();
    }
}

/// An output buffer whose chunks may be written by different threads.
struct SharedOutput {
    output: Reply,
    _memory_guard: BufferMemoryGuard,
}

/// The configured limits on connection input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputLimits {
    max_bulk_bytes: u64,
    max_query_buffer_bytes: u64,
}

impl From<&Config> for InputLimits {
    fn from(config: &Config) -> Self {
        Self { max_bulk_bytes: config.proto_max_bulk_len, max_query_buffer_bytes: config.client_query_buffer_limit }
    }
}

/// A message from the main thread to the thread that owns a connection.
#[allow(clippy::large_enum_variant, reason = "nearly every message is a batch")]
enum IoThreadMessage {
    /// A new or migrated connection.
    AddConnection(Box<Connection>),
    WriteReplies(IoBatch),
    /// Like `WriteReplies`, for push output. The thread did not request it, so it cannot throttle it by sending fewer
    /// batches.
    WritePushOutput(Arc<SharedOutput>, Vec<ReplyChunk>),
    /// Requests a [`MigrationEvent::Selected`] for each connection of a set that causes about `load_share` of the
    /// thread's load. A share of 1 selects all connections.
    SelectConnections {
        load_share: f64,
        target_thread: Option<usize>,
    },
    /// Requests a [`MigrationEvent::Detached`].
    DetachConnection(RawFd),
    SetLimits(InputLimits),
    Stop,
}

/// A thread's response to a step of a connection migration.
enum MigrationEvent {
    /// The connection should move to `target_thread` or, if that is `None`, to the thread with the fewest connections.
    Selected { fd: RawFd, target_thread: Option<usize> },
    /// The thread no longer owns the connection, which is `None` if it was already closed.
    Detached { fd: RawFd, connection: Option<Box<Connection>> },
}
