//! Out-of-band output: push messages, and the replies to blocked commands.
//!
//! This output accumulates in the client's push buffer, which is flushed between two of the client's commands or before
//! the event loop sleeps. So it never interleaves with a reply, and one tick's output for a client needs one write.

use bytes::Bytes;

use crate::config::Config;
use crate::engine::{Client, ClientFlags, ClientId, Clients, ConnectionAction, ReplyBatch, ReplyChunk};
use crate::protocol::{Reply, ReplyPosition};
use crate::store::Millis;

/// The capacity that a push buffer retains after a flush.
const RETAINED_CAPACITY_BYTES: usize = 256;

/// The clients with push output to flush or a connection to close.
#[derive(Default)]
pub(super) struct PendingPushQueue {
    pending_clients: Vec<ClientId>,
    /// The hard limit on the push buffer of a subscriber or monitor, or zero. It is enforced even during one command,
    /// which may be a long script.
    pubsub_hard_limit_bytes: u64,
    /// Freed clients whose connections have not been closed yet, with their socket descriptors.
    pending_closes: Vec<(ClientId, i32)>,
}

impl PendingPushQueue {
    pub fn apply_config(&mut self, config: &Config) {
        self.pubsub_hard_limit_bytes = config.client_output_buffer_limit.pubsub.hard_bytes;
    }

    /// Returns the memory of the pending clients' push buffers in bytes.
    pub fn memory_usage(&self, clients: &Clients) -> usize {
        self.pending_clients
            .iter()
            .filter_map(|&id| clients.get(id))
            .map(|client| client.push_buffer.memory_usage())
            .sum()
    }
}

impl Client {
    /// Returns a copy of the output that a hidden client received while it was blocked.
    pub fn copy_push_buffer(&self) -> Vec<u8> {
        self.push_buffer.to_vec()
    }

    /// Moves the contents of the push buffer to the end of `output`.
    pub(in crate::engine) fn drain_push_buffer(&mut self, output: &mut Reply) {
        self.flags -= ClientFlags::PENDING_PUSH;
        if !self.memory_accounting.has_dropped_pushes {
            output.append(&self.push_buffer, ReplyPosition::default());
        }
        self.push_buffer.reset(RETAINED_CAPACITY_BYTES);
    }
}

impl Clients {
    /// Returns the push buffer of the connected client `id`, and schedules a flush. Write only complete messages to it.
    #[inline]
    pub fn get_push_buffer(&mut self, id: ClientId) -> &mut Reply {
        let (client, queue) = (&mut self.slots[id], &mut self.push_queue);
        if !client.flags.contains(ClientFlags::PENDING_PUSH) {
            client.flags |= ClientFlags::PENDING_PUSH;
            queue.pending_clients.push(id);
        }
        if client.push_buffer.len() as u64 > queue.pubsub_hard_limit_bytes
            && queue.pubsub_hard_limit_bytes > 0
            && client.flags.intersects(ClientFlags::SUBSCRIBED | ClientFlags::MONITOR)
        {
            client.memory_accounting.has_dropped_pushes = true;
            client.push_buffer.reset(RETAINED_CAPACITY_BYTES);
        }
        &mut client.push_buffer
    }

    /// Returns the clients whose push buffers are scheduled to be flushed. Some may have been freed.
    pub(in crate::engine) fn pending_push_clients(&self) -> &[ClientId] {
        &self.push_queue.pending_clients
    }

    /// Schedules the connection of client `id` to close at the next flush.
    pub(in crate::engine) fn schedule_close(&mut self, id: ClientId) {
        self.push_queue.pending_closes.push((id, self.slots[id].connection.socket_fd));
    }

    /// Adds `buffers` for replica `id` to the given batch, and then closes the connection if `should_close`.
    /// Bypasses the pending reply queue, which may be waiting for this replica's acknowledgement.
    pub fn send_to_replica(
        &mut self,
        id: ClientId,
        buffers: impl Iterator<Item = Bytes>,
        should_close: bool,
        ReplyBatch { output, chunks }: &mut ReplyBatch,
    ) {
        let client = &mut self.slots[id];
        let start = output.position();
        for buffer in buffers {
            client.bytes_out += buffer.len() as u64;
            output.write_encoded((&buffer).into());
        }
        client.flags.set(ClientFlags::CLOSING, should_close);
        let (output, action) = (
            start..output.position(),
            if should_close { ConnectionAction::CloseAfterReply } else { ConnectionAction::Unchanged },
        );
        chunks.push(ReplyChunk::new(client.connection.socket_fd, id, output, action));
    }

    /// Resumes the blocked or postponed client `id` when its push buffer is next flushed.
    pub(in crate::engine) fn resume_client(&mut self, id: ClientId, now: Millis) {
        self.get_push_buffer(id);
        let client = &mut self.slots[id];
        client.flags = (client.flags - ClientFlags::BLOCKED - ClientFlags::POSTPONED) | ClientFlags::RESUMING;
        client.last_active_at = now;
    }

    /// Moves all push output to `replies`. `send_chunk` receives each chunk whose output has just been appended.
    pub(in crate::engine) fn flush_push_buffers(
        &mut self,
        replies: &mut ReplyBatch,
        mut send_chunk: impl FnMut(&mut Client, ReplyChunk, &mut ReplyBatch),
    ) {
        self.push_queue.pending_clients.retain(|&id| {
            let Some(client) = self.slots.get_mut(id).filter(|client| client.flags.contains(ClientFlags::PENDING_PUSH))
            else {
                return false;
            };
            // A message must neither split a streamed reply nor invalidate a value before that value is sent.
            if client.flags.contains(ClientFlags::DEFERRED) {
                return true;
            }
            let output = &mut replies.output;
            let start = output.position();
            client.bytes_out += client.push_buffer.len() as u64;
            let action;
            (action, client.memory_accounting.push_bytes) = match client.flags.contains(ClientFlags::RESUMING) {
                true => (ConnectionAction::Continue(client.parser_context()), 0),
                false => (ConnectionAction::Unchanged, client.memory_accounting.push_bytes + client.push_buffer.len()),
            };
            client.drain_push_buffer(output);
            // Output that the connection cannot write is counted again when the connection reports its buffer sizes.
            self.memory_totals.update_client_usage(client);
            client.flags -= ClientFlags::RESUMING;
            let output = start..output.position();
            let chunk = ReplyChunk::new(client.connection.socket_fd, id, output, action);
            send_chunk(client, chunk, replies);
            false
        });
        for (client, socket_fd) in self.push_queue.pending_closes.drain(..) {
            let output = ReplyPosition::default()..ReplyPosition::default();
            replies.chunks.push(ReplyChunk::new(socket_fd, client, output, ConnectionAction::Close));
        }
    }
}
