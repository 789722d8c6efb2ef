//! Command dispatch: the checks before a command, queuing in MULTI, and the bookkeeping around its handler.

use std::cell::Cell;
use std::mem;

use super::deferred::{Access, JobHandler};
use super::{
    Args, Client, ClientFlags, Command, CommandFlags, CommandHandler, CommandId, CommandTable, Context, DeletionCause,
    Engine, Error, InlineLimit, Result, Transaction,
};
use crate::protocol::{Protocol, Reply, ReplyPosition};
use crate::store::{ExpiryMode, Slot};

thread_local! {
    static CURRENT_COMMAND: Cell<Option<&'static Command>> = const { Cell::new(None) };
}

/// Returns the name of the command whose handler is running on this thread, for crash reports.
pub fn get_current_command_name() -> Option<&'static str> {
    CURRENT_COMMAND.get().map(|command| command.name)
}

/// The state of a client after a command is dispatched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DispatchResult {
    /// The next command may execute.
    Continue,
    /// The command is blocked, and its reply is sent later.
    Blocked(WaitCause),
    /// The command was not executed. The connection resends it after the wait.
    Postponed(WaitCause),
    /// The client is closing, and executes no further command.
    Closing,
}

/// The reason that a client is blocked or postponed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WaitCause {
    /// A blocking command or a pause. As in Redis, EOF on the connection cancels the command.
    Requested,
    /// Server work, such as a job or a snapshot. Even after EOF, the command completes and the rest of the pipeline
    /// executes.
    Internal,
}

impl Command {
    #[inline]
    fn should_queue(&self, client_flags: ClientFlags) -> bool {
        client_flags.contains(ClientFlags::MULTI) && !self.flags.contains(CommandFlags::NEVER_QUEUED)
    }
}

impl Engine {
    /// Returns the error that replaces the current reply, if that depends on a change that may never be committed.
    #[inline]
    pub(super) fn take_commit_error(&mut self) -> Option<Error> {
        let error = self.admission.write_error()?;
        mem::take(&mut self.keyspace.commit_tracker.depends_on_uncommitted).then(|| error.clone())
    }
}

impl Context<'_> {
    /// Executes, queues or rejects a command received from the client.
    #[inline]
    pub(super) fn dispatch_command(
        &mut self,
        command: Option<CommandId>,
        slot: Slot,
        args: &Args,
        reply: &mut Reply,
    ) -> DispatchResult {
        let client = &mut self.engine.clients[self.client_id];
        client.last_command = command;
        client.command_count += 1;
        let client_flags = client.flags;
        let can_use_fast_path = self.engine.admission.allows_fast_path(client_flags, slot);
        if !can_use_fast_path {
            self.evict_before_command(reply);
        }
        let reply_start = reply.position();
        match command {
            Some(id) if can_use_fast_path && !self.engine.admission.requires_slow_path(&self.engine.commands[id]) => {
                if self.engine.commands[id].should_queue(client_flags) {
                    self.queue_command(id, slot, args, reply)
                } else {
                    self.execute_top_level(id, args, reply)
                }
            }
            _ => {
                let wait_cause = match self.engine.slot_stats.is_enabled() {
                    true => self.dispatch_with_slot_stats(command, slot, args, reply),
                    false => self.dispatch_slow_path(command, slot, args, reply),
                };
                if let Some(cause) = wait_cause {
                    return DispatchResult::Postponed(cause);
                }
            }
        }
        if (ClientFlags::FAST_PATH | ClientFlags::RESTRICTED).contains(self.client().flags) {
            DispatchResult::Continue
        } else {
            self.finish_command(reply, reply_start)
        }
    }

    /// Performs evictions. A tracking client receives the invalidations of evicted keys before the command's reply.
    #[inline(never)]
    fn evict_before_command(&mut self, reply: &mut Reply) {
        self.engine
            .perform_evictions(self.host, reply.retained_memory_usage().saturating_sub(self.initial_output_bytes));
        if self.client().flags.contains(ClientFlags::PENDING_PUSH) {
            self.client().drain_push_buffer(reply);
        }
    }

    /// Dispatches a command with all checks. Returns the cause if the command is postponed.
    #[inline(never)]
    pub(super) fn dispatch_slow_path(
        &mut self,
        command: Option<CommandId>,
        slot: Slot,
        args: &Args,
        reply: &mut Reply,
    ) -> Option<WaitCause> {
        if self.engine.admission.is_shutting_down() {
            return Some(WaitCause::Requested);
        }
        let table = self.engine.commands;
        // The parser uses the built-in command table, which has no module commands.
        let module_command = if command.is_none() { table.find_command(args) } else { None };
        let slot = module_command
            .filter(|_| self.config().cluster_enabled)
            .map_or(slot, |id| table[id].compute_hash_slot(args));
        let command = command.or(module_command);
        if command.or_else(|| table.find_ignoring_arity(args)).is_some_and(|id| !self.is_command_visible(id)) {
            self.reject_command(None, CommandTable::build_unknown_command_error(args), reply);
            return None;
        }
        self.client().last_command = command;
        let Some(id) = command else {
            if args.is_keyword(0, "post") || args.is_keyword(0, "host:") {
                tracing::warn!(
                    "Possible SECURITY ATTACK detected: closing client {}, which sent an HTTP request",
                    self.client().address
                );
                self.client().flags |= ClientFlags::CLOSING;
            } else {
                self.reject_command(table.find_ignoring_arity(args), table.build_lookup_error(args), reply);
            }
            return None;
        };
        let (command, client_flags) = (&table[id], self.client().flags);
        // EXEC is checked with the flags of its queued commands.
        let transaction = self.engine.clients[self.client_id].get_transaction_executed_by(command);
        let effective_flags = transaction.map_or(command.flags, |transaction| {
            let has_non_stale_command = self.engine.admission.is_stale()
                && transaction.iter().any(|(id, _)| !table[id].flags.contains(CommandFlags::STALE));
            if has_non_stale_command {
                transaction.flags() - CommandFlags::STALE
            } else {
                transaction.flags() | CommandFlags::STALE
            }
        });
        let check_result = self.check_command(id, args, client_flags, reply.protocol);
        if check_result.is_ok()
            && client_flags.contains(ClientFlags::CLUSTER_ROUTED)
            && self.redirect_client(id, args, slot, reply)
        {
            return None;
        }
        if client_flags.contains(ClientFlags::FOLLOWS_REDIRECTS)
            && check_result.is_ok()
            && let Some(error) = self.engine.find_primary_redirect(self.client_id, effective_flags)
        {
            // Until the target of a FAILOVER is promoted, it would redirect the client back.
            if self.engine.admission.is_waiting_for_replica() {
                self.engine.admission.postpone_client(&mut self.engine.clients, self.client_id);
                return Some(WaitCause::Requested);
            }
            self.reply_with_redirect(id, error, reply);
            return None;
        }
        if let Err(error) = check_result.and_then(|()| self.engine.admission.check_server_state(effective_flags)) {
            self.reject_command(Some(id), error, reply);
        } else if let Some(cause) = self.find_wait_cause(id, slot, args) {
            self.engine.admission.postpone_client(&mut self.engine.clients, self.client_id);
            return Some(cause);
        } else if command.should_queue(client_flags) {
            self.queue_command(id, slot, args, reply);
        } else if self.is_blocked_by_key_locks(id, args) {
            self.wait_for_key_locks(args);
        } else if self.engine.admission.busy_script().is_some() {
            // The busy script's effects are incomplete, so the command in the change log is not ended and blocked
            // clients are not served.
            self.call_handler(id, args, reply);
        } else {
            self.engine.keyspace.is_touch_enabled = !client_flags.contains(ClientFlags::NO_TOUCH);
            let reply_start = reply.position();
            self.with_client_expiry_mode(|cx| cx.execute_top_level(id, args, reply));
            self.engine.keyspace.is_touch_enabled = true;
            if let Some(error) = self.engine.take_commit_error()
                && reply.position() != reply_start
            {
                reply.truncate(reply_start);
                self.reply_error(&error, reply);
            }
        }
        None
    }

    /// Runs `action`. If the client is an import source, no key counts as expired meanwhile.
    #[inline(always)]
    pub(super) fn with_client_expiry_mode<R>(&mut self, action: impl FnOnce(&mut Self) -> R) -> R {
        let is_import_source =
            self.engine.admission.is_importing() && self.client().flags.contains(ClientFlags::IMPORT_SOURCE);
        if is_import_source {
            self.engine.keyspace.expiry_mode = ExpiryMode::Ignore;
        }
        let result = action(self);
        if is_import_source {
            self.engine.update_expiry_mode();
        }
        result
    }

    /// Returns false if command `id` is internal and the client is not.
    #[inline]
    pub fn is_command_visible(&self, id: CommandId) -> bool {
        !self.engine.commands[id].flags.contains(CommandFlags::INTERNAL)
            || self.engine.clients[self.client_id].flags.contains(ClientFlags::INTERNAL)
    }

    /// Returns the reason to postpone a command that has passed all checks, if there is one.
    fn find_wait_cause(&mut self, id: CommandId, slot: Slot, args: &Args) -> Option<WaitCause> {
        let Engine { admission, clients, commands, keyspace, .. } = &mut *self.engine;
        let client = &clients[self.client_id];
        if admission.is_command_paused(self.host, commands, client, id, args) {
            return Some(WaitCause::Requested);
        }
        let get_slot = || client.get_transaction_executed_by(&commands[id]).map_or(slot, Transaction::slot);
        let deletions = admission.slot_deletions();
        let is_slot_flushing = !deletions.is_empty() && deletions.contains(get_slot(), DeletionCause::Flush);
        (is_slot_flushing || admission.must_wait_for_snapshot(client, &commands[id], commands, keyspace))
            .then_some(WaitCause::Internal)
    }

    /// Returns an error if the command must be rejected. The checks are in the same order as in Redis.
    #[inline]
    fn check_command(&mut self, id: CommandId, args: &Args, client_flags: ClientFlags, protocol: Protocol) -> Result {
        let command = &self.engine.commands[id];
        let flags = command.flags;
        if flags.contains(CommandFlags::PROTECTED) {
            self.check_protected_command(command)?;
        }
        if client_flags.contains(ClientFlags::UNAUTHENTICATED)
            && !flags.contains(CommandFlags::NO_AUTH)
            && self.engine.admission.requires_auth()
        {
            return Err(Error::new("NOAUTH Authentication required."));
        }
        if client_flags.contains(ClientFlags::MULTI) && flags.contains(CommandFlags::NO_MULTI) {
            return Err(Error::new("ERR Command not allowed inside a transaction"));
        }
        self.check_acl_permissions(id, args)?;
        if client_flags.contains(ClientFlags::INTERNAL) {
            self.check_node_command(command)?;
        }
        if client_flags.contains(ClientFlags::REPLICA) && !flags.contains(CommandFlags::FROM_REPLICA) {
            return Err(Error::new("ERR Replica can't interact with the keyspace"));
        }
        if client_flags.contains(ClientFlags::SUBSCRIBED)
            && protocol == Protocol::Resp2
            && !flags.contains(CommandFlags::WHILE_SUBSCRIBED)
        {
            let allowed_commands_hint =
                "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";
            return Err(format!("ERR Can't execute '{}': {allowed_commands_hint}", command.name).into());
        }
        self.engine.admission.check_availability(flags)
    }

    #[cold]
    fn check_protected_command(&mut self, command: &Command) -> Result {
        let (name, permission) = match command.flags.contains(CommandFlags::LOADS_MODULES) {
            true => ("module", self.config().enable_module_command),
            false => ("debug", self.config().enable_debug_command),
        };
        if self.has_permission(permission) {
            return Ok(());
        }
        Err(Error::from(format!(
            "ERR {} command not allowed. If the enable-{name}-command option is set to \"local\", you can run it from \
             a local connection, otherwise you need to set this option in the configuration file, and then restart the \
             server.",
            name.to_uppercase()
        )))
    }

    /// Checks a command that a script calls against the user's ACL permissions and the server state.
    ///
    /// Uses `flags` instead of the command's flags: a script that has written, or has `allow-oom`, omits `DENYOOM` from
    /// `flags`. A script that declares flags is itself checked here before it starts, as a command with those flags.
    #[inline]
    pub fn check_nested_command(&mut self, id: CommandId, args: &Args, flags: CommandFlags) -> Result {
        self.check_acl_permissions(id, args)?;
        self.engine.admission.check_server_state(flags)
    }

    #[cold]
    fn reject_command(&mut self, command: Option<CommandId>, error: Error, reply: &mut Reply) {
        self.client().last_command = command;
        if let Some(id) = command {
            self.engine.diagnostics.count_rejected_call(id);
        }
        let is_exec = command.is_some_and(|id| self.engine.commands[id].executes_transaction());
        let error = self.fail_transaction(is_exec, error);
        self.reply_error(&error, reply);
    }

    /// Rechecks the ACL permissions for a queued or blocked command. If it is denied, writes the error and returns
    /// false.
    #[inline]
    pub(super) fn recheck_permissions(&mut self, id: CommandId, args: &Args, reply: &mut Reply) -> bool {
        let Err(error) = self.check_acl_permissions(id, args) else { return true };
        self.engine.diagnostics.count_rejected_call(id);
        self.reply_error(&error, reply);
        false
    }

    /// Writes `error` to `reply` and counts it in the error statistics.
    pub fn reply_error(&mut self, error: &Error, reply: &mut Reply) {
        self.engine.diagnostics.count_error(error);
        self.engine.diagnostics.stats_mut().unexpected_error_replies += u64::from(self.is_replaying());
        reply.write_error(error.text());
    }

    /// Executes a top-level command, ends it in the change log, and serves blocked clients.
    #[inline(always)]
    fn execute_top_level(&mut self, id: CommandId, args: &Args, reply: &mut Reply) {
        self.call_handler(id, args, reply);
        if let Some(block_request) = self.block_request.take() {
            self.engine.block_client(self.client_id, id, args, *block_request);
        }
        self.engine.keyspace.change_log.end_command();
        self.engine.serve_blocked_clients(self.host);
    }

    /// Executes a command inside the current one. A nested command can neither block nor be deferred.
    #[inline]
    pub fn call_nested(&mut self, id: CommandId, args: &Args, reply: &mut Reply) {
        let outer_state = (self.is_nested, self.inline_limit);
        (self.is_nested, self.inline_limit) = (true, InlineLimit::UNLIMITED);
        self.call_handler(id, args, reply);
        (self.is_nested, self.inline_limit) = outer_state;
    }

    /// Calls the handler of command `id`, propagates its changes, and dispatches its key events.
    #[inline(always)]
    pub(super) fn call_handler(&mut self, id: CommandId, args: &Args, reply: &mut Reply) {
        let command = &self.engine.commands[id];
        let (reply_start, initial_change_count) = (reply.position(), self.engine.keyspace.change_count);
        let initial_lookup_counts = (self.engine.keyspace.stats.hits, self.engine.keyspace.stats.misses);
        self.is_propagation_handled = false;
        let timer = self.start_call_timer(id);
        let outer_command = CURRENT_COMMAND.replace(Some(command));
        let result = self.invoke_handler(id, command, args, reply);
        CURRENT_COMMAND.set(outer_command);
        if let Err(error) = result {
            reply.truncate(reply_start);
            if let Some(access) = Access::from_error(&error) {
                // The job repeats the lookups.
                (self.engine.keyspace.stats.hits, self.engine.keyspace.stats.misses) = initial_lookup_counts;
                return self.defer_command(id, args, access, reply);
            }
            self.engine.diagnostics.count_failed_call(id);
            self.reply_error(&error, reply);
        }
        self.engine.diagnostics.count_call(id);
        if self.engine.keyspace.change_log.is_enabled {
            self.propagate_command(command, args, initial_change_count);
        }
        self.engine.dispatch_key_events_from(Some(self.client_id));
        self.track_reads(command, args);
        if let Some(hook) = self.engine.post_command_hook {
            hook(self);
        }
        self.stop_call_timer(timer, id, args, reply, reply_start);
    }

    #[inline(always)]
    pub(super) fn track_reads(&mut self, command: &Command, args: &Args) {
        if self.engine.tracking.client_count() > 0 && command.flags.contains(CommandFlags::READONLY) {
            let Engine { tracking, clients, keyspace, .. } = &mut *self.engine;
            tracking.track_reads(clients, self.client_id, command, args, &mut keyspace.rng);
        }
    }

    /// Calls `handler`, or else that of command `id`, with a private engine, and propagates its changes.
    pub(super) fn call_job_handler(
        &mut self,
        id: CommandId,
        handler: Option<JobHandler>,
        args: &Args,
        reply: &mut Reply,
    ) -> Result {
        let (command, initial_change_count) = (&self.engine.commands[id], self.engine.keyspace.change_count);
        self.is_propagation_handled = false;
        let outer_command = CURRENT_COMMAND.replace(Some(command));
        let result = match handler {
            Some(handler) => handler(self, args, reply),
            None => self.invoke_handler(id, command, args, reply),
        };
        CURRENT_COMMAND.set(outer_command);
        self.propagate_command(command, args, initial_change_count);
        result
    }

    /// Calls the handler of `command`, whose ID is `id`, without statistics, propagation or key events.
    #[inline(always)]
    pub(super) fn invoke_handler(
        &mut self,
        id: CommandId,
        command: &Command,
        args: &Args,
        reply: &mut Reply,
    ) -> Result {
        match command.handler {
            CommandHandler::Direct(handler) => handler(self, args, reply),
            CommandHandler::Subsystem(()) => self.invoke_subsystem_handler(id, args, reply),
        }
    }

    #[inline(never)]
    fn invoke_subsystem_handler(&mut self, id: CommandId, args: &Args, reply: &mut Reply) -> Result {
        self.host.get_subsystem_dispatcher().execute_command(id, self, args, reply)
    }

    /// Propagates an executed command if the keyspace's change count differs from `initial_change_count`, and records
    /// its writes and keyless reads in the commit tracker.
    #[inline]
    fn propagate_command(&mut self, command: &Command, args: &Args, initial_change_count: u64) {
        let keyspace = &mut self.engine.keyspace;
        if command.flags.contains(CommandFlags::WRITE)
            && (self.is_propagation_handled || keyspace.change_count != initial_change_count)
        {
            if !self.is_propagation_handled {
                keyspace.change_log.append_frame(self.db, &args.frame);
            }
            self.record_write();
        } else if command.flags.contains(CommandFlags::READONLY) && command.key_specs.is_empty() {
            keyspace.commit_tracker.record_keyspace_read();
        }
    }

    /// Records that the client has written to the open segment of the change log.
    #[inline]
    pub(super) fn record_write(&mut self) {
        let keyspace = &mut self.engine.keyspace;
        keyspace.commit_tracker.record_keyless_change();
        if keyspace.change_log.has_replicas {
            self.engine.clients[self.client_id].last_write_segment = keyspace.commit_tracker.last_sealed_segment() + 1;
        }
    }

    /// Handles the client flags after a command whose reply begins at `reply_start`.
    #[inline(never)]
    pub(super) fn finish_command(&mut self, reply: &mut Reply, reply_start: ReplyPosition) -> DispatchResult {
        let (commands, client) = (self.engine.commands, self.client());
        if client.flags.contains(ClientFlags::DEFERRED) {
            return DispatchResult::Blocked(WaitCause::Internal);
        }
        if client.flags.intersects(ClientFlags::CACHING | ClientFlags::ASKING) {
            reset_one_shot_flags(client, commands);
        }
        let client_flags = client.flags;
        if client_flags.intersects(ClientFlags::REPLY_OFF | ClientFlags::REPLY_SKIP | ClientFlags::REPLY_SKIP_NEXT) {
            reply.truncate(reply_start);
        }
        if !client_flags.contains(ClientFlags::BLOCKED) {
            client.flags.set(ClientFlags::REPLY_SKIP, client_flags.contains(ClientFlags::REPLY_SKIP_NEXT));
            client.flags -= ClientFlags::REPLY_SKIP_NEXT | ClientFlags::RESUMING;
        }
        if client_flags.contains(ClientFlags::PENDING_PUSH) {
            client.drain_push_buffer(reply);
        }
        match client_flags {
            _ if client_flags.contains(ClientFlags::CLOSING) => DispatchResult::Closing,
            _ if client.is_in_internal_wait() => DispatchResult::Blocked(WaitCause::Internal),
            _ if client_flags.contains(ClientFlags::BLOCKED) => DispatchResult::Blocked(WaitCause::Requested),
            _ => DispatchResult::Continue,
        }
    }
}

/// Clears the flags of ASKING and CLIENT CACHING after the command, or the whole transaction, that they apply to.
fn reset_one_shot_flags(client: &mut Client, commands: &CommandTable) {
    if client.flags.contains(ClientFlags::MULTI) {
        return;
    }
    let has_flag = |command: Option<CommandId>, flag| command.is_some_and(|id| commands[id].flags.contains(flag));
    if !has_flag(client.last_command, CommandFlags::KEEPS_ASKING) {
        client.flags -= ClientFlags::ASKING;
    }
    if !has_flag(client.last_command.and_then(|id| commands.parent(id)), CommandFlags::KEEPS_CACHING) {
        client.flags -= ClientFlags::CACHING;
    }
}
