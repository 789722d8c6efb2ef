//! A batch of output for many connections, sent from the main thread to the threads that own their sockets.

use std::ops::Range;

use super::ClientId;
use crate::protocol::{Reply, ReplyPosition};

/// The client state that the parser needs. It is sent with every [`ConnectionAction::Continue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParserContext {
    /// True if the pre-authentication request limits no longer apply.
    pub is_authenticated: bool,
    /// True if the parser must compute the hash slot of each command.
    pub is_cluster_routed: bool,
    /// The selected database, for prefetching.
    pub db: u32,
}

/// The action that a connection takes after it receives a [`ReplyChunk`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionAction {
    /// No state change: the output is out-of-band, or the client batch is still in flight because it waits for server
    /// work, such as a snapshot.
    Unchanged,
    /// The connection may send its next client batch.
    Continue(ParserContext),
    /// The client is blocked or paused. The connection sends no client batch until `Continue`, and EOF closes it
    /// immediately.
    Wait,
    /// The connection closes after its output is written.
    CloseAfterReply,
    /// The connection closes immediately.
    Close,
}

/// The output range and the next action for one connection.
pub struct ReplyChunk {
    /// The socket's file descriptor, which may have been reused for a newer connection.
    pub socket_fd: i32,
    /// The recipient.
    pub client: ClientId,
    /// The range in [`ReplyBatch::output`].
    pub output: Range<ReplyPosition>,
    pub action: ConnectionAction,
    /// The commands of the client batch that were not executed. They are prepended to the connection's input, so that
    /// the main thread does not have to store them.
    pub unexecuted_input: Vec<u8>,
}

/// Reply chunks in sending order, with their shared output buffer.
#[derive(Default)]
pub struct ReplyBatch {
    pub output: Reply,
    pub chunks: Vec<ReplyChunk>,
}

impl ReplyChunk {
    /// Creates a chunk that returns no input to the connection.
    pub(super) fn new(
        socket_fd: i32,
        client: ClientId,
        output: Range<ReplyPosition>,
        action: ConnectionAction,
    ) -> Self {
        Self { socket_fd, client, output, action, unexecuted_input: Vec::new() }
    }
}

impl ReplyBatch {
    /// Returns the memory of the batch in bytes, including the large values that it references.
    pub fn memory_usage(&self) -> usize {
        self.output.retained_memory_usage() + self.chunks.capacity() * size_of::<ReplyChunk>()
    }

    /// Clears the batch for reuse.
    pub fn clear(&mut self) {
        self.output.reset(2 * 1024 * 1024);
        self.chunks.clear();
    }
}
