//! Flushes push output (output that is not a direct reply), fails pending replies, and disconnects the clients that
//! exceed a memory limit.

use super::{ClientId, Engine, Error, HostDiagnostics, ReplyBatch};

impl Engine {
    /// Moves all push output to `replies`.
    pub fn flush_push_buffers(&mut self, replies: &mut ReplyBatch) {
        let required_segment = self.pending_replies.take_push_segment(&mut self.keyspace.commit_tracker);
        self.clients.flush_push_buffers(replies, |client, chunk, batch| {
            self.pending_replies.send_or_enqueue(client, required_segment, chunk, batch)
        });
    }

    /// Discards all pending replies, and returns the error replies to send instead.
    ///
    /// The commands have been executed, but may or may not become durable, so neither success nor failure can be
    /// reported. Each client receives `error` and is disconnected, which client libraries treat as an unknown outcome.
    pub fn fail_pending_replies(&mut self, error: &Error) -> ReplyBatch {
        let mut replies = ReplyBatch::default();
        for id in self.pending_replies.fail_all_replies(&mut self.clients, error, &mut replies) {
            self.clear_client_state(id);
        }
        replies
    }

    /// Returns the memory of all client buffers on all threads. It does not count towards `maxmemory`.
    pub fn get_client_buffer_bytes(&self, host: &dyn HostDiagnostics) -> usize {
        self.get_engine_buffer_bytes() + host.connection_buffer_bytes()
    }

    /// Returns the memory of the client buffers that the engine owns; the host exempts its buffers from `maxmemory`
    /// itself.
    pub(super) fn get_engine_buffer_bytes(&self) -> usize {
        self.clients.get_buffer_bytes() + self.pending_replies.memory_usage()
    }

    /// Disconnects the clients that exceed `client-output-buffer-limit`, and then enforces `maxmemory-clients`.
    pub fn enforce_client_limits(&mut self) {
        for index in 0..self.clients.pending_push_clients().len() {
            self.enforce_output_buffer_limit(self.clients.pending_push_clients()[index], 0);
        }
        if self.clients.take_full_check_request(self.clock.monotonic_ms()) {
            for slot_index in 0..self.clients.slot_count() {
                if let Some((id, _)) = self.clients.get_by_slot(slot_index) {
                    self.enforce_output_buffer_limit(id, 0);
                }
            }
        }
        self.evict_clients();
    }

    /// Enforces `maxmemory-clients` before a large command executes, with its `frame_len` bytes counted for client
    /// `id`. Returns true if the client is still connected.
    #[cold]
    pub(super) fn enforce_limit_for_large_command(&mut self, id: ClientId, frame_len: usize) -> bool {
        self.clients.count_large_command(id, frame_len);
        self.evict_clients();
        self.clients.get(id).is_some()
    }

    /// Updates the accounting of client `id`, and disconnects it if its output plus `reply_bytes` exceeds a limit.
    /// Returns true if the client is still connected.
    pub(super) fn enforce_output_buffer_limit(&mut self, id: ClientId, reply_bytes: usize) -> bool {
        if self.clients.get(id).is_none() {
            return false;
        }
        let must_close =
            self.clients.check_output_limit_exceeded(id, reply_bytes, &self.config, self.clock.monotonic_ms());
        if must_close {
            tracing::warn!(
                "Client {} closed for overcoming of output buffer limits (client-output-buffer-limit)",
                self.clients[id].address
            );
            self.diagnostics.stats_mut().output_buffer_limit_disconnections += 1;
            self.disconnect_client(id);
        }
        !must_close
    }

    /// Disconnects the largest clients until the total is within `maxmemory-clients`.
    fn evict_clients(&mut self) {
        for (memory_bytes, id) in self.clients.select_clients_to_evict() {
            if !self.clients.is_free_deferred(id) {
                tracing::warn!(
                    "Evicting client {}: it uses {memory_bytes} bytes and maxmemory-clients is exceeded",
                    self.clients[id].address
                );
                self.diagnostics.stats_mut().evicted_clients += 1;
                self.disconnect_client(id);
            }
        }
    }
}
