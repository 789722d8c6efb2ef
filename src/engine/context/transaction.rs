//! Queues the commands between MULTI and EXEC, and executes them.

use crate::engine::{Args, ClientFlags, CommandId, Context, DatabaseArgs, Engine, Error, Result};
use crate::protocol::Reply;
use crate::store::Slot;

fn build_abort_error(cause: &Error) -> Error {
    let reason = cause.text().strip_prefix("ERR ").unwrap_or(cause.text());
    format!("EXECABORT Transaction discarded because of: {reason}").into()
}

impl Context<'_> {
    /// Returns true if the client's top-level command is EXEC.
    pub fn is_top_level_exec(&self) -> bool {
        self.engine.clients[self.client_id]
            .last_command
            .is_some_and(|id| self.engine.commands[id].executes_transaction())
    }

    pub(in crate::engine) fn queue_command(&mut self, id: CommandId, slot: Slot, args: &Args, reply: &mut Reply) {
        let max_bytes = self.config().client_query_buffer_limit.min(u32::MAX.into()) as usize;
        let Engine { clients, commands, diagnostics, .. } = &mut *self.engine;
        if clients.queue_command(self.client_id, id, commands[id].flags, slot, args, max_bytes) {
            reply.write_queued();
            if commands[id].database_args == Some(DatabaseArgs::NewSelection) {
                self.record_queued_select(args);
            }
        } else {
            clients[self.client_id].flags |= ClientFlags::CLOSING;
            diagnostics.record_input_overflow(&clients[self.client_id]);
        }
    }

    #[cold]
    fn record_queued_select(&mut self, args: &Args) {
        let max_db = self.engine.keyspace.databases().len() as i64 - 1;
        if let Ok(db) = args.parse_integer_in_range(1, 0..=max_db) {
            self.client().set_transaction_db(db as usize);
        }
    }

    /// Marks the open transaction as failed after a command was rejected with `error`, or discards it if `is_exec`.
    /// Returns the error to reply with.
    pub(in crate::engine) fn fail_transaction(&mut self, is_exec: bool, error: Error) -> Error {
        if is_exec {
            self.engine.discard_transaction(self.client_id);
            return build_abort_error(&error);
        }
        self.client().fail_transaction();
        error
    }

    /// Executes the queued commands, unless one was rejected, a watched key has changed, or `check_conditions` does
    /// not return true.
    pub fn execute_transaction(
        &mut self,
        check_conditions: impl FnOnce(&mut Self) -> Result<bool>,
        reply: &mut Reply,
    ) -> Result {
        if self.client().transaction().is_none() {
            return Err(Error::new("ERR EXEC without MULTI"));
        }
        let is_watch_dirty = self.engine.clients.is_watch_dirty(self.client_id, &self.engine.keyspace);
        self.engine.unwatch_all_keys(self.client_id);
        let transaction =
            self.engine.clients.take_transaction(self.client_id).expect("the client has an open transaction");
        let may_execute = if transaction.has_error() {
            Err(Error::new("EXECABORT Transaction discarded because of previous errors."))
        } else if is_watch_dirty {
            Ok(false)
        } else {
            check_conditions(self).map_err(|error| build_abort_error(&error))
        };
        if matches!(may_execute, Ok(true)) {
            reply.write_array_len(transaction.command_count());
            for (id, args) in transaction.iter() {
                if self.recheck_permissions(id, &args, reply) {
                    self.call_nested(id, &args, reply);
                }
            }
        } else if may_execute.is_ok() {
            reply.write_null_array();
        }
        self.engine.clients.recycle_transaction(transaction);
        may_execute.map(drop)
    }
}
