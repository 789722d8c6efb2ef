//! Blocks clients, and ends their waits: by a retry of the command, a met condition, a timeout or an error.

use super::{
    Args, BlockRequest, ClientFlags, ClientId, CommandId, ConnectionAction, ConnectionHandle, Context, Engine, Error,
    Host, OwnedArgs, ReplyBatch, ReplyChunk,
};
use crate::protocol::Reply;

impl Engine {
    #[cold]
    pub(super) fn block_client(&mut self, id: ClientId, command: CommandId, args: &Args, request: BlockRequest) {
        self.clients.block_client(id, command, args, request);
        self.diagnostics.revert_call_count(command);
        self.update_event_subscriptions();
    }

    /// Returns the blocked command, or `None` if client `id` was not blocked.
    fn remove_blocked_state(&mut self, id: ClientId) -> Option<CommandId> {
        self.clients.remove_blocked_state(id).inspect(|_| self.update_event_subscriptions())
    }

    /// Unblocks client `id` with `error`, or as if it had timed out. Returns true if the client was blocked.
    pub fn unblock_client(&mut self, id: ClientId, error: Option<Error>) -> bool {
        let condition = self.clients.take_wait_condition(id);
        let Some(command) = self.remove_blocked_state(id) else { return false };
        let mut reply = Reply::default();
        reply.protocol = self.clients[id].protocol();
        let result = match (error, condition) {
            (Some(error), _) => Err(error),
            (None, Some(condition)) => condition.write_reply(self, &mut reply),
            (None, None) => {
                reply.write_null_array();
                Ok(())
            }
        };
        self.diagnostics.count_call(command);
        if let Err(error) = result {
            self.diagnostics.count_failed_call(command);
            self.diagnostics.count_error(&error);
            reply.write_error(error.text());
        }
        self.clients.reply_and_resume(id, &reply, self.clock.monotonic_ms());
        true
    }

    /// Unblocks the clients whose condition is met.
    pub(super) fn unblock_clients_with_met_conditions(&mut self) {
        let ready_clients = self.clients.iter_wait_conditions().filter(|(_, condition)| condition.is_met(self));
        for id in Vec::from_iter(ready_clients.map(|(id, _)| id)) {
            self.unblock_client(id, None);
        }
    }

    /// Unblocks the clients whose deadline has passed.
    pub(super) fn handle_blocked_timeouts(&mut self) {
        while let Some(id) = self.clients.blocked().find_timed_out_client(self.monotonic_ms()) {
            self.unblock_client(id, None);
        }
    }

    /// Retries the clients blocked on ready keys (keys that have changed), including keys that those retries make
    /// ready.
    #[inline(always)]
    pub(super) fn serve_blocked_clients(&mut self, host: &mut dyn Host) {
        if self.clients.blocked().has_ready_keys() {
            self.serve_ready_keys(host);
        }
    }

    #[inline(never)]
    fn serve_ready_keys(&mut self, host: &mut dyn Host) {
        while let Some(db_key) = self.clients.blocked_mut().pop_ready_key() {
            let mut cursor = 0;
            while let Some((id, command, args)) = self.clients.take_next_retry(&db_key, &mut cursor, &self.keyspace) {
                self.retry_command(host, id, command, args);
            }
        }
    }

    fn retry_command(&mut self, host: &mut dyn Host, id: ClientId, command: CommandId, args: OwnedArgs) {
        let mut reply = Reply::default();
        reply.protocol = self.clients[id].protocol();
        let push_start = self.clients[id].push_buffer.position();
        let mut cx = Context::new(self, host, id);
        if cx.recheck_permissions(command, &args.args(), &mut reply) {
            cx.call_handler(command, &args.args(), &mut reply);
        }
        let next_request = cx.block_request.take();
        self.keyspace.change_log.end_command();
        if let Some(request) = next_request {
            self.diagnostics.revert_call_count(command);
            self.clients.keep_client_blocked(id, args, request.retry_at);
        } else {
            self.record_slot_usage(command, &args.args(), 0, reply.len());
            self.remove_blocked_state(id);
            self.clients.reply_before_pushes(id, &reply, push_start, self.clock.monotonic_ms());
        }
    }

    /// Sends an error to each client in a blocking command and closes it, so that the rest of its pipeline does not
    /// execute against the new primary's data. A client that follows redirects stays connected.
    pub fn unblock_clients_on_demotion(&mut self, batch: &mut ReplyBatch) {
        let error = "UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)";
        let blocked_clients = self.clients.iter().filter(|(_, client)| client.is_in_blocking_command());
        for id in Vec::from_iter(blocked_clients.map(|(id, _)| id)) {
            let client = &self.clients[id];
            if client.flags.contains(ClientFlags::FOLLOWS_REDIRECTS)
                && !self.config.cluster_enabled
                && let Some((command, _)) = client.get_blocked_command_and_key()
            {
                if let Some(redirect) = self.find_primary_redirect(id, self.commands[command].flags) {
                    self.unblock_client(id, Some(redirect));
                }
                continue;
            }
            self.unblock_client(id, Some(Error::new(error)));
            // The push buffer may also contain messages that depend on uncommitted changes.
            let required_segment = self.pending_replies.get_push_segment(&self.keyspace.commit_tracker);
            let client = &mut self.clients[id];
            if client.connection == ConnectionHandle::NONE {
                continue;
            }
            let start = batch.output.position();
            client.drain_push_buffer(&mut batch.output);
            client.flags = (client.flags | ClientFlags::CLOSING) - ClientFlags::RESUMING;
            let (socket_fd, output) = (client.connection.socket_fd, start..batch.output.position());
            let chunk = ReplyChunk::new(socket_fd, id, output, ConnectionAction::CloseAfterReply);
            self.pending_replies.send_or_enqueue(client, required_segment, chunk, batch);
            self.clear_client_state(id);
        }
    }
}

impl Context<'_> {
    /// Sends `reply` to the client if it is still blocked on a module. `duration_us` is the time that the module spent
    /// on the command.
    pub fn unblock_module_client(&mut self, reply: &Reply, has_failed: bool, duration_us: u64) {
        let Some(args) = self.engine.clients.take_retry_args(self.client_id) else { return };
        let Some(command) = self.engine.remove_blocked_state(self.client_id) else { return };
        self.record_completed_call(command, &args.args(), has_failed, reply.len(), duration_us);
        self.engine.clients.reply_and_resume(self.client_id, reply, self.engine.clock.monotonic_ms());
    }
}
