//! Executes a request batch, with key prefetching. Its *client batches*, each with consecutive commands of one
//! connection, execute in order.

use super::context::OtherClientBatches;
use super::dispatch::{DispatchResult, WaitCause};
use super::requests::ClientBatch;
use super::{
    ClientFlags, ClientId, ConnectionAction, ConnectionEvent, Context, Engine, Error, Host, ReplyBatch, ReplyChunk,
    RequestBatch,
};
use crate::protocol::ReplyPosition;
use crate::store::Prefetcher;

/// A client batch ends early at this output size, which bounds the memory of a client that does not read its replies.
const MAX_CLIENT_BATCH_OUTPUT_BYTES: usize = 1024 * 1024;
/// A client is prefetched this many client batches before its own. Prefetching all clients at once is much slower.
const CLIENT_PREFETCH_DISTANCE: usize = 8;

impl Engine {
    /// Executes `requests`, and adds a reply chunk for each client batch to `replies`.
    pub fn execute_request_batch(&mut self, host: &mut dyn Host, requests: &RequestBatch, replies: &mut ReplyBatch) {
        // A closed connection's client must be unblocked before another client's command can serve it.
        for &(client, event) in &requests.connection_events {
            self.handle_connection_event(client, event);
        }
        self.execute_client_batches(host, requests, 0, replies);
        self.clients.set_batch_output_bytes(0);
        if self.admission.busy_script().is_none()
            && let Some(id) = self.clients.take_deferred_free_client()
        {
            self.free_client(id);
        }
    }

    /// Executes the client batches starting at `next_index`. A busy script may execute the later ones itself.
    pub(super) fn execute_client_batches(
        &mut self,
        host: &mut dyn Host,
        requests: &RequestBatch,
        mut next_index: usize,
        replies: &mut ReplyBatch,
    ) {
        let (mut prefetcher, initial_output_bytes) =
            (Prefetcher::new(&requests.prefetch_hints), replies.output.retained_memory_usage());
        let mut batches_to_prefetch = requests.client_batches[next_index..].iter();
        batches_to_prefetch.by_ref().take(CLIENT_PREFETCH_DISTANCE).for_each(|batch| self.prefetch_client(batch));
        // All commands were received before this reading. The call timers keep the time current from here on.
        self.update_clock(host);
        while let Some(client_batch) = requests.client_batches.get(next_index) {
            next_index += 1;
            batches_to_prefetch.next().inspect(|batch| self.prefetch_client(batch));
            if self.clients.get(client_batch.client).is_some_and(|client| !client.flags.contains(ClientFlags::CLOSING))
                && !self.admission.is_shutting_down()
                && client_batch
                    .large_frame
                    .as_ref()
                    .is_none_or(|frame| self.enforce_limit_for_large_command(client_batch.client, frame.len()))
            {
                self.execute_client_batch(host, requests, client_batch, &mut next_index, &mut prefetcher, replies);
                let output_bytes = replies.output.retained_memory_usage().saturating_sub(initial_output_bytes);
                self.clients.set_batch_output_bytes(output_bytes);
            }
        }
    }

    #[inline]
    fn prefetch_client(&self, client_batch: &ClientBatch) {
        if let Some(client) = self.clients.get(client_batch.client) {
            client.prefetch();
        }
    }

    fn handle_connection_event(&mut self, id: ClientId, event: ConnectionEvent) {
        let now = self.monotonic_ms();
        let Some(client) = self.clients.get_mut(id) else { return };
        match event {
            ConnectionEvent::BufferSizesChanged(buffer_sizes) => {
                (client.buffer_sizes, client.last_active_at) = (buffer_sizes, now);
                self.enforce_output_buffer_limit(id, 0);
            }
            ConnectionEvent::Migrated { thread_index } => client.connection.thread_index = thread_index,
            ConnectionEvent::Closed => self.free_client_after_command(id),
            ConnectionEvent::ClosedByPeer => {
                client.flags |= ClientFlags::REPLY_OFF;
                self.deferred.abort_read(id);
            }
            ConnectionEvent::InputOverflow => {
                self.diagnostics.record_input_overflow(client);
                self.free_client(id);
            }
        }
    }

    fn execute_client_batch(
        &mut self,
        host: &mut dyn Host,
        request_batch: &RequestBatch,
        client_batch: &ClientBatch,
        next_index: &mut usize,
        prefetcher: &mut Prefetcher,
        replies: &mut ReplyBatch,
    ) {
        let output = &mut replies.output;
        let (output_start, initial_output_len) = (output.position(), output.len());
        let (now, client) = (self.monotonic_ms(), &mut self.clients[client_batch.client]);
        client.last_active_at = now;
        client.batch_count += 1;
        client.read_count += u64::from(client_batch.read_count);
        output.protocol = client.protocol();
        if client.flags.contains(ClientFlags::PENDING_PUSH) {
            client.drain_push_buffer(output);
            self.pending_replies.record_push_output(&mut self.keyspace.commit_tracker);
        }

        let mut cx = Context::new(self, host, client_batch.client);
        cx.initial_output_bytes = output.retained_memory_usage();
        cx.inline_limit = cx.engine.get_inline_limit();
        cx.other_client_batches =
            Some(OtherClientBatches { requests: request_batch, next_index, chunks: &mut replies.chunks });
        let (mut remaining_requests, mut result, mut bytes_in) =
            (&request_batch.command_list.requests[client_batch.request_range.clone()], DispatchResult::Continue, 0);
        let get_request_args =
            |request| request_batch.command_list.get_args(request, client_batch.large_frame.as_deref());
        while let [request, rest @ ..] = remaining_requests
            && result == DispatchResult::Continue
            && output.len() - initial_output_len < MAX_CLIENT_BATCH_OUTPUT_BYTES
        {
            prefetcher.prefetch_up_to(&mut cx.engine.keyspace, request.prefetch_hints_end as usize);
            let args = get_request_args(request);
            result = cx.dispatch_command(request.command, request.slot, &args, output);
            if !matches!(result, DispatchResult::Postponed(_)) {
                (remaining_requests, bytes_in) = (rest, bytes_in + args.frame.len());
            }
        }
        if let Some(error) = client_batch.protocol_error {
            tracing::debug!("{error} from {}", cx.client().address);
            cx.reply_error(&Error::from(format!("ERR {error}")), output);
            result = DispatchResult::Closing;
        }

        let mut unexecuted_input = Vec::new();
        remaining_requests
            .iter()
            .for_each(|request| unexecuted_input.extend_from_slice(&get_request_args(request).frame));
        self.clients[client_batch.client].bytes_in += bytes_in as u64;
        if !self.send_client_output(client_batch.client, output_start, result, unexecuted_input, replies) {
            // Otherwise the time to drop the client's state could be attributed to the next command.
            self.update_clock(host);
        }
    }

    /// Sends the output that follows `output_start` in `replies` to client `id`, once the changes that it depends on
    /// are committed. Returns false if the client is closing or has exceeded its output buffer limit.
    #[inline(always)]
    pub(super) fn send_client_output(
        &mut self,
        id: ClientId,
        output_start: ReplyPosition,
        result: DispatchResult,
        unexecuted_input: Vec<u8>,
        replies: &mut ReplyBatch,
    ) -> bool {
        let output_len = replies.output.get_len_since(output_start);
        let required_segment = self.pending_replies.take_required_segment(&mut self.keyspace.commit_tracker);
        if self.clients.needs_limit_check(id) && !self.enforce_output_buffer_limit(id, output_len) {
            replies.output.truncate(output_start);
            return false;
        }
        let client = &mut self.clients[id];
        client.record_replies(output_len);
        let action = match result {
            DispatchResult::Continue => ConnectionAction::Continue(client.parser_context()),
            DispatchResult::Blocked(cause) | DispatchResult::Postponed(cause) => match cause {
                WaitCause::Requested => ConnectionAction::Wait,
                WaitCause::Internal => ConnectionAction::Unchanged,
            },
            DispatchResult::Closing => ConnectionAction::CloseAfterReply,
        };
        let (socket_fd, output) = (client.connection.socket_fd, output_start..replies.output.position());
        let chunk = ReplyChunk { socket_fd, client: id, output, action, unexecuted_input };
        self.pending_replies.send_or_enqueue(client, required_segment, chunk, replies);
        if result == DispatchResult::Closing {
            // The client is not freed until its output is written, so that it can still time out or be killed.
            self.clear_client_state(id);
        }
        result != DispatchResult::Closing
    }
}
