//! Execution of one script or function: setup, cleanup, nested commands and the `busy-reply-threshold` check.

use std::ffi::c_int;

use mlua_sys as ffi;

use super::flags::ScriptFlags;
use super::lua::Lua;
use super::values::{self, ResultWriter};
use super::vm::{ExecutionContext, ScriptError, Vm};
use crate::engine::{AclCategories, Args, ArgsBuffer, BusyScript, CommandFlags, CommandId, Context, Error, Result};
use crate::protocol::{Protocol, Reply, ToBulk};
use crate::store::{LogConsumer, Slot, compute_key_slot};

/// Interval at which a busy script (one that has exceeded `busy-reply-threshold`) pauses to serve other clients.
const BUSY_POLL_INTERVAL_US: i64 = 500;
/// Capacity that each buffer retains between scripts.
const RETAINED_BUFFER_BYTES: usize = 64 * 1024;

/// Buffers reused by every `redis.call`. That function cannot own them, because a Lua error skips its destructors.
pub struct CallBuffers {
    pub command: ArgsBuffer,
    pub reply: Reply,
}

impl Default for CallBuffers {
    fn default() -> Self {
        Self { command: ArgsBuffer::default(), reply: Reply::new_typed() }
    }
}

/// A request to run a script or function.
#[derive(Clone, Copy)]
pub struct ScriptInvocation<'a> {
    /// The complete command. The keys start at index 3.
    pub args: &'a Args<'a>,
    pub key_count: usize,
    /// True for `EVAL_RO`, `EVALSHA_RO` and `FCALL_RO`.
    pub is_read_only: bool,
}

/// Name and flags of the script or function to execute.
#[derive(Clone, Copy)]
pub struct ScriptMetadata<'a> {
    /// A script's SHA-1, or a function's name.
    pub name: &'a str,
    pub is_function: bool,
    /// `None` for a script without a shebang, which is checked per command instead of before it starts.
    pub flags: Option<ScriptFlags>,
}

/// The state of a running script.
pub struct RunningScript<'a, 'c> {
    pub cx: &'a mut Context<'c>,
    pub buffers: &'a mut CallBuffers,
    /// RESP version of the replies that the script receives (`redis.setresp`).
    pub protocol: Protocol,
    /// Propagation targets set by `redis.set_repl`, as a bit mask: 1 for the AOF, 2 for replicas.
    pub propagation_targets: u8,
    invocation: ScriptInvocation<'a>,
    metadata: ScriptMetadata<'a>,
    client_reply: &'a Reply,
    has_written: bool,
    /// In cluster mode, the hash slot of the declared keys or of the first key accessed.
    slot: Option<Slot>,
    started_at_us: i64,
    /// Monotonic time at which other clients were last served.
    last_served_at_us: i64,
    busy_script: Option<Box<BusyScript>>,
}

impl ScriptInvocation<'_> {
    /// Rejects the script if its declared `flags` conflict with the command or with the server's current state.
    #[inline]
    pub(super) fn check_can_run(self, cx: &mut Context, flags: Option<ScriptFlags>) -> Result {
        let Some(flags) = flags else { return Ok(()) };
        if self.is_read_only && !flags.contains(ScriptFlags::NO_WRITES) {
            return Err(Error::new("ERR Can not execute a script with write flag using *_ro command."));
        }
        if flags.contains(ScriptFlags::NO_CLUSTER) && cx.config().cluster_enabled {
            return Err(Error::new("ERR Can not run script on cluster, 'no-cluster' flag is set."));
        }
        let id = self.get_command_id(cx);
        let flags = flags.apply_to_command_flags(cx.engine.commands[id].flags);
        cx.check_nested_routing(id, self.args, flags)?;
        cx.check_primary_redirect(flags)?;
        cx.check_nested_command(id, self.args, flags)
    }

    fn get_command_id(self, cx: &Context) -> CommandId {
        cx.engine
            .commands
            .original_table()
            .find_command(self.args)
            .expect("the command was dispatched through this table")
    }

    /// Calls the Lua function below the top `arg_count` stack values, and writes its result or error to `reply`.
    #[inline]
    pub(super) fn execute_script(
        self,
        cx: &mut Context,
        (vm, buffers): (&Vm, &mut CallBuffers),
        metadata: ScriptMetadata,
        arg_count: c_int,
        reply: &mut Reply,
    ) -> Result {
        let (memory_limit, started_at_us) = (get_memory_limit(cx), cx.command_start_us());
        let slot = (self.key_count > 0 && cx.config().cluster_enabled).then(|| compute_key_slot(self.args.at(3)));
        cx.begin_script(self.args);
        let mut script = RunningScript {
            cx,
            buffers,
            protocol: Protocol::Resp2,
            propagation_targets: 3,
            invocation: self,
            metadata,
            client_reply: reply,
            has_written: false,
            slot,
            started_at_us,
            last_served_at_us: started_at_us,
            busy_script: None,
        };
        // SAFETY: `script` is not used or dropped until the call returns.
        let result =
            unsafe { vm.call_function(arg_count, ExecutionContext::Script((&raw mut script).cast()), memory_limit) };
        let protocol = script.protocol;
        drop(script);
        cx.end_script();
        buffers.command.reset(RETAINED_BUFFER_BYTES);
        buffers.reply.reset(RETAINED_BUFFER_BYTES);

        let diagnostics = &mut cx.engine.diagnostics;
        match result {
            Ok(()) => {
                let max_reply_len = reply.len().saturating_add(memory_limit);
                let mut writer = ResultWriter {
                    lua: vm.main_thread(),
                    reply,
                    diagnostics,
                    protocol,
                    max_reply_len,
                    is_too_deep: false,
                };
                let is_error = writer.write_value(0);
                if writer.is_too_large() {
                    return Err(Error::new("ERR the script's reply is larger than lua-memory-limit"));
                } else if !is_error {
                    return Ok(());
                }
            }
            Err(ScriptError { mut message, location, skip_error_stats: is_counted }) => {
                message.extend(
                    location
                        .map(|location| format!(" script: {}, on {location}.", metadata.name))
                        .unwrap_or_default()
                        .bytes(),
                );
                values::write_error(reply, diagnostics, &message, is_counted);
            }
        }
        // Write the error instead of returning it: it may contain arbitrary bytes and may already be counted in the
        // error stats.
        let id = self.get_command_id(cx);
        cx.engine.diagnostics.count_failed_call(id);
        Ok(())
    }
}

/// Returns `lua-memory-limit`, or no limit during replay: Redis before 7.0 can log a script instead of its effects.
#[inline]
fn get_memory_limit(cx: &Context) -> usize {
    if cx.is_replaying() { usize::MAX } else { cx.config().lua_memory_limit }
}

impl RunningScript<'_, '_> {
    /// Copies the arguments on the Lua stack into the command buffer. Returns an error message if they are invalid.
    #[inline]
    pub fn read_command_args(&mut self, lua: Lua) -> std::result::Result<(), &'static str> {
        let (arg_count, memory_limit, command) = (lua.top(), get_memory_limit(self.cx), &mut self.buffers.command);
        if arg_count == 0 {
            return Err("ERR Please specify at least one argument for this redis lib call");
        }
        command.start_command(arg_count as usize);
        for index in 1..=arg_count {
            let mut push_arg = |bytes: &[u8]| command.push(bytes, memory_limit);
            let is_within_limit = match lua.get_type(index) {
                // SAFETY: `push_arg` copies the bytes and does not use the stack.
                ffi::LUA_TSTRING => push_arg(unsafe { lua.to_bytes(index) }),
                // Lua's own conversion would keep only 14 significant digits.
                ffi::LUA_TNUMBER => match lua.to_number(index) {
                    0.0 => push_arg(b"0"),
                    number => number.with_bytes(push_arg),
                },
                _ => return Err("ERR Lua redis lib command arguments must be strings or integers"),
            };
            if !is_within_limit {
                return Err("ERR the command is larger than lua-memory-limit");
            }
        }
        Ok(())
    }

    /// Executes the command in `buffers.command` and stores its reply in `buffers.reply`.
    #[inline]
    pub fn call_command(&mut self) {
        self.buffers.reply.reset(usize::MAX);
        self.buffers.reply.protocol = self.protocol;
        let check_result = self.check_command();
        let CallBuffers { command, reply } = self.buffers;
        match check_result {
            Ok(id) if self.propagation_targets == 3 => self.cx.call_nested(id, &command.args(), reply),
            Ok(id) => {
                let change_log = &mut self.cx.engine.keyspace.change_log;
                let was_enabled = change_log.is_enabled;
                change_log.is_enabled &= self.propagation_targets != 0;
                change_log.exclusive_consumer =
                    Some(if self.propagation_targets == 1 { LogConsumer::Disk } else { LogConsumer::Replicas });
                self.cx.call_nested(id, &command.args(), reply);
                let change_log = &mut self.cx.engine.keyspace.change_log;
                (change_log.is_enabled, change_log.exclusive_consumer) = (was_enabled, None);
            }
            Err(error) => self.cx.reply_error(&error, reply),
        }
    }

    #[inline]
    fn check_command(&mut self) -> Result<CommandId> {
        let (command_table, args) = (self.cx.engine.commands, self.buffers.command.args());
        let id = command_table
            .find_ignoring_arity(&args)
            .ok_or(Error::new("ERR Unknown Redis command called from script"))?;
        let (command, script_flags) = (&command_table[id], self.metadata.flags.unwrap_or_default());
        let mut flags = command.flags;
        let is_read_only = self.invocation.is_read_only || script_flags.contains(ScriptFlags::NO_WRITES);
        // After the first write, an OOM rejection would leave the script partially applied.
        if self.has_written || script_flags.contains(ScriptFlags::ALLOW_OOM) {
            flags -= CommandFlags::DENYOOM;
        }
        let result = if !command.accepts_args(&args) {
            Err(Error::new("ERR Wrong number of args calling Redis command from script"))
        } else if flags.contains(CommandFlags::NOSCRIPT)
            && (!self.cx.engine.debug_settings.allows_noscript_commands()
                || command.get_acl_categories().contains(AclCategories::SCRIPTING))
        {
            Err(Error::new("ERR This Redis command is not allowed from script"))
        } else if is_read_only && flags.intersects(CommandFlags::WRITE | CommandFlags::MAY_REPLICATE) {
            Err(Error::new("ERR Write commands are not allowed from read-only scripts."))
        } else {
            // Only scripts that declare flags are restricted to one hash slot.
            let allows_cross_slot =
                self.metadata.flags.is_none_or(|flags| flags.contains(ScriptFlags::ALLOW_CROSS_SLOT_KEYS));
            match self.cx.check_nested_routing(id, &args, flags) {
                Ok(Some(slot)) if *self.slot.get_or_insert(slot) != slot && !allows_cross_slot => {
                    Err(Error::new("ERR Script attempted to access keys that do not hash to the same slot"))
                }
                routing_result => routing_result.and_then(|_| self.cx.check_nested_command(id, &args, flags)),
            }
        };
        match result {
            Ok(()) => self.has_written |= flags.contains(CommandFlags::WRITE),
            Err(_) => self.cx.engine.diagnostics.count_rejected_call(id),
        }
        result.map(|()| id)
    }

    /// Called from the Lua count hook. Serves other clients once `busy-reply-threshold` is exceeded. Returns an error
    /// message if the script has been killed.
    pub fn check_busy_timeout(&mut self) -> Option<&'static str> {
        let (now_us, threshold_ms) = (self.cx.host.monotonic_us(), self.cx.config().busy_reply_threshold);
        let elapsed_ms = (now_us - self.started_at_us) as u64 / 1000;
        if threshold_ms == 0
            || elapsed_ms < threshold_ms
            || (0..BUSY_POLL_INTERVAL_US).contains(&(now_us - self.last_served_at_us))
        {
            return None;
        }
        let mut busy_script = self.busy_script.take().unwrap_or_else(|| {
            let ScriptMetadata { name, is_function, .. } = self.metadata;
            tracing::warn!(
                "Slow script detected: {name} is still in execution after {elapsed_ms} milliseconds; other clients \
                 receive -BUSY"
            );
            Box::new(BusyScript {
                client_id: self.cx.client_id,
                command: self.invocation.args.to_owned(),
                function_name: is_function.then(|| name.to_owned()),
                started_at: self.started_at_us / 1000,
                has_written: false,
                is_killed: false,
            })
        });
        busy_script.has_written = self.has_written;
        let is_killed = self.busy_script.insert(self.cx.serve_other_clients(busy_script, self.client_reply)).is_killed;
        self.last_served_at_us = self.cx.host.monotonic_us();
        is_killed.then_some("ERR Script killed by user with SCRIPT KILL...")
    }
}
