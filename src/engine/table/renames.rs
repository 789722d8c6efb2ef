//! `rename-command`. It changes only the names with which clients, scripts and modules call commands.
//!
//! Handlers, ACL rules, statistics and the change log use the original names. So the AOF and the replication stream can
//! be replayed on a server with different renames, and contain no secret name. The handler of a renamed command is
//! wrapped in one that restores its name, which adds no overhead to other commands.

use super::{CommandId, CommandTable};
use crate::engine::{
    self, Args, CommandFlags, CommandHandler, Context, OwnedArgs, format_excerpt, get_current_command_name,
};
use crate::protocol::Reply;

impl CommandTable {
    /// Returns this table with each `(name, new_name)` of `renames` applied in order. An empty `new_name` disables the
    /// command. An error never contains a `new_name`, which may be secret.
    pub fn apply_renames(&'static self, renames: &[(Vec<u8>, Vec<u8>)]) -> Result<&'static Self, String> {
        if renames.is_empty() {
            return Ok(self);
        }
        let mut table = Self { original: Some(Box::new(self.clone())), ..self.clone() };
        for (name, new_name) in renames {
            let format_error =
                |reason| format!("invalid value for 'rename-command' {:?}: {reason}", format_excerpt(name));
            table.rename_command(name, new_name).map_err(format_error)?;
        }
        let is_write = |id: CommandId| self[id].flags.contains(CommandFlags::WRITE);
        for id in self.ids().filter(|&id| self.parent(id).is_none() && is_write(id)) {
            if let Some(other_id) =
                table.find_by_name(self[id].name.as_bytes()).filter(|&other_id| other_id != id && is_write(other_id))
            {
                let (name, other_name) = (self[id].name, self[other_id].name);
                tracing::warn!(
                    "rename-command is ambiguous: in an AOF or replication stream written by Redis, '{name}' is \
                     replayed as itself, not as '{other_name}'"
                );
            }
        }
        Ok(Box::leak(Box::new(table)))
    }

    fn rename_command(&mut self, name: &[u8], new_name: &[u8]) -> Result<(), &'static str> {
        let id = self.find_by_name(name).ok_or("no such command")?;
        if self.parent(id).is_some() {
            return Err("a subcommand cannot be renamed; deny it with an ACL rule");
        } else if new_name.len() > u16::MAX.into() {
            return Err("the new name is longer than 65535 bytes");
        } else if self.find_bucket(new_name, new_name.len()).is_some_and(|bucket| bucket.id != id) {
            return Err("a command with the new name already exists");
        }
        self.entries[id.index()].invocation_name = new_name.to_ascii_lowercase().leak();
        for id in [&[id], self.subcommands(id)].concat() {
            self.entries[id.index()].command.handler = CommandHandler::Direct(call_with_original_name);
        }
        self.rebuild_index();
        Ok(())
    }

    /// Returns the table before `rename-command`. Use it to look up the arguments that a handler receives, names in ACL
    /// rules, and commands that the server itself calls. Both tables have the same IDs.
    #[inline]
    pub fn original_table(&self) -> &Self {
        self.original.as_deref().unwrap_or(self)
    }

    /// Returns true if `rename-command` has disabled command `id` or its container.
    pub fn is_disabled(&self, id: CommandId) -> bool {
        self.entries[self.parent(id).unwrap_or(id).index()].invocation_name.is_empty()
    }

    /// Finds a command of a change log, given `original_match`, the result of looking `args` up in the original table.
    ///
    /// ternkv propagates original names, and Redis propagates the names that its clients used. If a new name is the
    /// original name of another command, the original command takes precedence, unless only the renamed one is a write.
    #[inline]
    pub fn resolve_replayed_command(&self, original_match: Option<CommandId>, args: &Args) -> Option<CommandId> {
        let is_write = |id: &CommandId| self[*id].flags.contains(CommandFlags::WRITE);
        if self.original.is_none() || original_match.as_ref().is_some_and(is_write) {
            return original_match;
        }
        let renamed_match = self.find_command(args);
        renamed_match.filter(is_write).or(original_match).or(renamed_match)
    }

    /// Returns a copy of `args`, a call of command `id`, with the original name. Returns `None` if `args` already has
    /// that name.
    pub fn restore_name(&self, id: CommandId, args: &Args) -> Option<OwnedArgs> {
        let name = self[self.parent(id).unwrap_or(id)].name;
        let build_args =
            || OwnedArgs::build(|command| command.arg(&*name.to_ascii_uppercase()).args(args.iter_from(1)));
        (!args.is_keyword(0, name)).then(build_args)
    }
}

/// The handler of every renamed command.
fn call_with_original_name(cx: &mut Context, args: &Args, reply: &mut Reply) -> engine::Result {
    let table = cx.engine.commands.original_table();
    let id = get_current_command_name()
        .and_then(|name| table.find_by_name(name.as_bytes()))
        .expect("call_handler sets the current command name");
    let (restored_args, initial_change_count) = (table.restore_name(id, args), cx.engine.keyspace.change_count);
    let args = restored_args.as_ref().map_or(*args, OwnedArgs::args);
    let result = cx.invoke_handler(id, &table[id], &args, reply);
    // The dispatcher would otherwise propagate the frame with the new name.
    if table[id].flags.contains(CommandFlags::WRITE)
        && !cx.is_propagation_handled
        && cx.engine.keyspace.change_count != initial_change_count
    {
        cx.is_propagation_handled = true;
        cx.engine.keyspace.change_log.append_frame(cx.db, &args.frame);
    }
    result
}
