//! The [`Context`] methods that the module subsystem uses. The engine itself does not depend on that subsystem.

use std::any::Any;

use crate::engine::{Args, ClientFlags, CommandId, Context, OwnedArgs};
use crate::protocol::{Reply, ReplyValue};
use crate::store::ValueType;

impl Context<'_> {
    /// Runs `callback`, which may call any command, including CLIENT KILL. The client is not freed until its command
    /// ends.
    pub fn with_protected_client<R>(&mut self, callback: impl FnOnce(&mut Self) -> R) -> R {
        let previous_flag = self.client().flags & ClientFlags::IN_MODULE;
        self.client().flags |= ClientFlags::IN_MODULE;
        let result = callback(self);
        self.client().flags -= ClientFlags::IN_MODULE - previous_flag;
        result
    }

    /// Returns true if the command that just returned is top-level and not blocked, and no script is busy.
    pub fn is_top_level_command_complete(&self) -> bool {
        !self.is_nested && self.block_request.is_none() && self.engine.admission.busy_script().is_none()
    }

    /// Executes the command of a hidden client (one without a connection, for a module's call) as part of the current
    /// operation. Returns true if the client is now blocked.
    pub fn call_as_hidden_client(&mut self, id: CommandId, args: &Args, reply: &mut Reply, may_block: bool) -> bool {
        let now = self.now();
        (self.is_nested, self.client().last_command) = (!may_block, Some(id));
        self.call_handler(id, args, reply);
        self.engine.keyspace.now = now;
        self.block_request.take().map(|request| self.engine.block_client(self.client_id, id, args, *request)).is_some()
    }

    /// Calls a built-in `subcommand` without arguments and returns its trimmed text reply, which is empty on failure.
    /// The call bypasses checks, statistics and monitors.
    pub fn get_subcommand_text_reply(&mut self, container: &str, subcommand: &str) -> Vec<u8> {
        let (table, mut reply) = (self.engine.commands.original_table(), Reply::new_typed());
        let command = OwnedArgs::build(|command| command.arg(container).arg(subcommand));
        let args = command.args();
        table.find_command(&args).and_then(|id| self.invoke_handler(id, &table[id], &args, &mut reply).ok());
        match reply.iter_values().next() {
            Some(ReplyValue::Bulk(text)) => text.trim_ascii_end().to_vec(),
            _ => Vec::new(),
        }
    }

    /// Appends `args` to the change log for database `db`, regardless of the current command's flags.
    pub fn propagate_module_command(&mut self, db: usize, args: &Args) {
        let keyspace = &mut self.engine.keyspace;
        keyspace.change_count += 1;
        keyspace.change_log.append_frame(db, &args.frame);
        self.record_write();
    }

    /// Blocks the client until `Context::unblock_module_client`. `handle` is dropped when the client is unblocked for
    /// any reason.
    pub fn block_on_module(&mut self, handle: Box<dyn Any>) {
        if let Some(request) = self.block_on_keys([], ValueType::Module, None) {
            request.set_module_handle(handle);
        }
    }
}
