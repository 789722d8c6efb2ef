//! `RedisModule_Call` and `RedisModule_Replicate`: executing and propagating commands from a module.
//!
//! Each call uses its own hidden client (one with no connection), so that it cannot change the state of the client that
//! invoked the module.

use std::rc::Rc;
use std::sync::Arc;

use super::abi::{ApiStatus, CStrPtr, ErrnoResult, NonPoisoningMutex, OpaquePtr, OutParam, VarArgs, report_errno};
use super::api::functions;
use super::blocking::get_blocked_client_handle;
use super::call_reply::{CallReply, CallReplyHandle};
use super::context::{CallbackReason, ModuleContext};
use super::global_lock::{InheritedContextFlags, get_inherited_context_flags, with_server};
use super::loading::Module;
use super::strings::ModuleStr;
use crate::engine::{
    ArgsBuffer, Client, ClientFlags, ClientId, CommandFlags, CommandId, Context, Engine, Error, OwnedArgs, User,
};
use crate::protocol::{Protocol, Reply, ToBulk};
use crate::store::LogConsumer;

functions! {
    CallReplyPromiseSetUnblockHandler: promise_set_unblock_handler,
    CallReplyPromiseAbort: promise_abort,
    ReplicateVerbatim: replicate_verbatim,
    ;
    Call: ternkv_call,
    Replicate: ternkv_replicate,
}

/// Format characters that are options and consume no argument: `!` propagates, `A` and `R` exclude the AOF and
/// replicas, `3` selects RESP3 and `0` the caller's protocol, `C` checks the user's ACL, `S` applies script
/// restrictions, `W` rejects writes, `M` enforces `maxmemory`, `E` returns errors as replies, `D` is a dry run, and `K`
/// allows blocking.
const FORMAT_OPTIONS: &[u8] = b"!AR30CSWMEDK";

type OnUnblockedFn = extern "C" fn(&ModuleContext, CallReplyHandle, OpaquePtr);

/// The pending reply of a command that was called with the `K` option and has blocked.
pub struct Promise {
    module: Option<&'static Module>,
    client_id: ClientId,
    handler: NonPoisoningMutex<(Option<OnUnblockedFn>, OpaquePtr)>,
}

static PROMISES: NonPoisoningMutex<Vec<Arc<Promise>>> = NonPoisoningMutex::new(Vec::new());

/// A command and the format string that it was built from.
struct CallRequest<'a> {
    command: ArgsBuffer,
    format: &'a [u8],
    /// True if the server itself makes the call, so that `rename-command` does not apply.
    is_internal: bool,
}

impl<'a> CallRequest<'a> {
    /// # Safety
    /// `varargs` must match `format`.
    unsafe fn from_varargs(name: CStrPtr, format: &'a [u8], mut varargs: VarArgs) -> ErrnoResult<Self> {
        let mut arguments = vec![name.as_bytes().to_vec()];
        for specifier in format.iter().filter(|specifier| !FORMAT_OPTIONS.contains(specifier)) {
            // SAFETY: each arm reads the argument types that its specifier stands for.
            unsafe {
                match specifier {
                    b'c' => arguments.push(varargs.next_pointer::<CStrPtr>().as_bytes().to_vec()),
                    b's' => arguments
                        .push(varargs.next_pointer::<Option<ModuleStr>>().ok_or(libc::EBADF)?.as_bytes().to_vec()),
                    b'b' => arguments.push(varargs.next_slice::<u8>().to_vec()),
                    b'l' => arguments.push(varargs.next_integer().with_bytes(<[u8]>::to_vec)),
                    b'v' => arguments.extend(varargs.next_slice::<ModuleStr>().iter().map(|it| it.as_bytes().into())),
                    _ => return Err(libc::EBADF),
                }
            }
        }
        let mut command = ArgsBuffer::default();
        command.start_command(arguments.len());
        let is_within_limit = arguments.iter().all(|argument| command.push(argument, usize::MAX));
        if is_within_limit { Ok(Self { command, format, is_internal: false }) } else { Err(libc::E2BIG) }
    }

    fn has_option(&self, option: u8) -> bool {
        self.format.contains(&option)
    }

    /// Runs `action` with propagation limited by the `A` and `R` options, or disabled if `should_propagate` is false.
    fn with_propagation<R>(
        &self,
        cx: &mut Context,
        should_propagate: bool,
        action: impl FnOnce(&mut Context) -> R,
    ) -> R {
        let change_log = &mut cx.engine.keyspace.change_log;
        let previous_state = (change_log.is_enabled, change_log.exclusive_consumer);
        let mut targets = [(b'A', LogConsumer::Disk), (b'R', LogConsumer::Replicas)].into_iter().filter_map(
            |(exclude_option, target)| {
                (should_propagate
                    && !self.has_option(exclude_option)
                    && previous_state.1.is_none_or(|exclusive_consumer| exclusive_consumer == target))
                .then_some(target)
            },
        );
        match (targets.next(), targets.next()) {
            (None, _) => (change_log.is_enabled, change_log.exclusive_consumer) = (false, Some(LogConsumer::Disk)),
            (exclusive_consumer, None) => change_log.exclusive_consumer = exclusive_consumer,
            _ => {}
        }
        let result = action(cx);
        let change_log = &mut cx.engine.keyspace.change_log;
        (change_log.is_enabled, change_log.exclusive_consumer) =
            (change_log.is_enabled | previous_state.0, previous_state.1);
        result
    }

    /// Performs the checks selected by the format options. `cx` is the context of the hidden client.
    fn check_command(&self, cx: &mut Context, is_replaying: bool) -> Result<CommandId, (i32, Error)> {
        let command_table = if self.is_internal { cx.engine.commands.original_table() } else { cx.engine.commands };
        let args = self.command.args();
        let errno = if command_table.find_ignoring_arity(&args).is_some() { libc::EINVAL } else { libc::ENOENT };
        let id = command_table.find_command(&args).ok_or_else(|| (errno, command_table.build_lookup_error(&args)))?;
        let (name, mut flags) = (command_table[id].name, command_table[id].flags);
        if self.has_option(b'S') && flags.contains(CommandFlags::NOSCRIPT) {
            return Err((libc::ESPIPE, format!("ERR command '{name}' is not allowed on script mode").into()));
        }
        if self.has_option(b'W') && flags.contains(CommandFlags::WRITE) {
            let text = format!("ERR Write command '{name}' was called while write is not allowed.");
            return Err((libc::ENOSPC, text.into()));
        }
        cx.check_nested_routing(id, &args, flags).map_err(|error| (libc::EPERM, error))?;
        flags.set(
            CommandFlags::DENYOOM,
            flags.contains(CommandFlags::DENYOOM) && self.has_option(b'M') && !is_replaying,
        );
        if !self.has_option(b'S') || is_replaying {
            flags = (flags - CommandFlags::WRITE) | CommandFlags::STALE;
        }
        cx.check_nested_command(id, &args, flags).map(|()| id).map_err(|error| match error.code() {
            "NOPERM" => (libc::EACCES, error),
            "OOM" => (libc::ENOSPC, error),
            _ => (libc::ESPIPE, error),
        })
    }

    /// Executes the command. Returns true if it blocked.
    fn execute_command(&self, cx: &mut Context, id: CommandId, reply: &mut Reply) -> bool {
        let args = self.command.args();
        // Expire the keys first: their deletion must be propagated even if the module disables propagation.
        cx.engine.commands[id]
            .visit_keys(&args, |index, _| _ = cx.engine.keyspace.check_key_exists(cx.db, args.get_key(index)));
        self.with_propagation(cx, self.has_option(b'!'), |cx| {
            cx.call_as_hidden_client(id, &args, reply, self.has_option(b'K'))
        })
    }

    fn execute_call(&self, caller_cx: &mut Context, ctx: &ModuleContext) -> ErrnoResult<CallReplyHandle> {
        let mut reply = Reply::default();
        reply.protocol = match ctx.caller {
            _ if self.has_option(b'3') => Protocol::Resp3,
            Some(caller) if self.has_option(b'0') => caller.protocol,
            _ => Protocol::Resp2,
        };
        let user = if self.has_option(b'C') { find_checked_user(ctx, caller_cx.engine)? } else { None };
        let is_replaying = get_inherited_context_flags().contains(InheritedContextFlags::REPLAY);
        let mut routing_flags = caller_cx.client().flags & (ClientFlags::READONLY | ClientFlags::ASKING);
        routing_flags.set(
            ClientFlags::CLUSTER_ROUTED,
            caller_cx.config().cluster_enabled && !is_replaying && !caller_cx.engine.admission.is_loading(),
        );
        let client_id = caller_cx.engine.clients.add_hidden_client(ctx.db.get(), reply.protocol, user);
        let cx = &mut Context::new(caller_cx.engine, caller_cx.host, client_id);
        cx.client().flags |= routing_flags;
        let result = match self.check_command(cx, is_replaying) {
            Ok(_) if self.has_option(b'D') => Err(0),
            Ok(id) if self.execute_command(cx, id, &mut reply) => {
                let handler = NonPoisoningMutex::new((None, OpaquePtr::NULL));
                let promise = Arc::new(Promise { module: ctx.module, client_id, handler });
                PROMISES.lock().push(Arc::clone(&promise));
                return Ok(CallReply::from_promise(&ctx.auto_memory, promise));
            }
            Ok(_) => Ok(()),
            Err((_, error)) if self.has_option(b'E') || self.has_option(b'D') => {
                reply.write_error(error.text());
                Ok(())
            }
            Err((errno, _)) => Err(errno),
        };
        cx.engine.remove_hidden_client(client_id);
        result.map(|()| CallReply::from_encoded(&ctx.auto_memory, reply.to_vec()))
    }
}

/// Returns the user whose permissions the `C` option checks. It is `None` for a caller that has all permissions.
fn find_checked_user(ctx: &ModuleContext, engine: &Engine) -> ErrnoResult<Option<Rc<User>>> {
    match &*ctx.user.borrow() {
        Some(user) => user.find_user(engine).map(Some).ok_or(libc::EACCES),
        None => {
            ctx.caller.and_then(|caller| engine.clients.get(caller.id)).map(Client::clone_user).ok_or(libc::ENOTSUP)
        }
    }
}

/// Executes a command on behalf of the module API implementation itself.
pub fn call_internal_command(ctx: &ModuleContext, arguments: &[&[u8]]) -> Option<CallReplyHandle> {
    let mut command = ArgsBuffer::default();
    command.start_command(arguments.len());
    arguments.iter().all(|argument| command.push(argument, usize::MAX)).then_some(())?;
    with_server(|cx| CallRequest { command, format: b"", is_internal: true }.execute_call(cx, ctx))?.ok()
}

/// # Safety
/// `varargs` must match `format`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternkv_call_varargs(
    ctx: &ModuleContext,
    name: CStrPtr,
    format: CStrPtr,
    varargs: VarArgs,
) -> Option<CallReplyHandle> {
    // SAFETY: guaranteed by the caller.
    let request = unsafe { CallRequest::from_varargs(name, format.as_bytes(), varargs) };
    report_errno(
        request.and_then(|request| with_server(|cx| request.execute_call(cx, ctx)).unwrap_or(Err(libc::EPERM))),
    )
}

/// # Safety
/// `varargs` must match `format`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternkv_replicate_varargs(
    ctx: &ModuleContext,
    name: CStrPtr,
    format: CStrPtr,
    varargs: VarArgs,
) -> ApiStatus {
    // SAFETY: guaranteed by the caller.
    let Some(request) = report_errno(unsafe { CallRequest::from_varargs(name, format.as_bytes(), varargs) }) else {
        return ApiStatus::Err;
    };
    let args = request.command.args();
    let propagate = |cx: &mut Context| {
        let command_table = cx.engine.commands;
        let id = command_table.find_command(&args).or_else(|| command_table.original_table().find_command(&args))?;
        let restored_args = command_table.restore_name(id, &args);
        let args = restored_args.as_ref().map_or(args, OwnedArgs::args);
        // Propagating a command that cannot be replayed would make the next startup fail. The change log adds its own
        // MULTI and EXEC.
        (command_table[id].is_replayable() && !command_table[id].flags.contains(CommandFlags::NEVER_QUEUED))
            .then(|| request.with_propagation(cx, true, |cx| cx.propagate_module_command(ctx.db.get(), &args)))
    };
    with_server(propagate).flatten().into()
}

extern "C" fn replicate_verbatim(ctx: &ModuleContext) -> ApiStatus {
    let args = match &ctx.reason {
        CallbackReason::Command(_, args, _) => Some(*args),
        _ => get_blocked_client_handle(ctx).and_then(|blocked| blocked.command.as_ref()).map(OwnedArgs::args),
    };
    args.and_then(|args| with_server(|cx| cx.propagate_module_command(ctx.db.get(), &args))).into()
}

extern "C" fn promise_set_unblock_handler(
    reply: CallReplyHandle,
    handler: Option<OnUnblockedFn>,
    private_data: OpaquePtr,
) {
    reply.promise.as_ref().inspect(|promise| *promise.handler.lock() = (handler, private_data));
}

extern "C" fn promise_abort(reply: CallReplyHandle, private_data: OutParam<OpaquePtr>) -> ApiStatus {
    let abort_result = reply.promise.as_ref().and_then(|promise| {
        let is_blocked = |cx: &mut Context| cx.engine.clients.get(promise.client_id).is_some_and(|it| it.is_blocked());
        with_server(is_blocked)?.then(|| private_data.set(promise.handler.lock().1))?;
        with_server(|cx| remove_promises(cx, |pending_promise| pending_promise.client_id == promise.client_id))
    });
    abort_result.into()
}

fn remove_promises(cx: &mut Context, should_remove: impl Fn(&Promise) -> bool) {
    let removed_promises = Vec::from_iter(PROMISES.lock().extract_if(.., |promise| should_remove(promise)));
    removed_promises.iter().for_each(|promise| cx.engine.remove_hidden_client(promise.client_id));
}

pub fn remove_module_promises(cx: &mut Context, module: &Module) {
    remove_promises(cx, |promise| module.is_same_as(promise.module));
}

/// Removes and returns the first promise whose client is no longer blocked.
pub fn take_resolved_promise(engine: &Engine) -> Option<Arc<Promise>> {
    PROMISES.lock().extract_if(.., |promise| !engine.clients[promise.client_id].is_blocked()).next()
}

impl Promise {
    pub fn invoke_handler(&self, cx: &mut Context) {
        let client = &cx.engine.clients[self.client_id];
        let (ctx, encoded_reply) = (ModuleContext::new(self.module, client.db), client.copy_push_buffer());
        cx.engine.remove_hidden_client(self.client_id);
        let (handler, private_data) = *self.handler.lock();
        handler.inspect(|handler| {
            ctx.run_callback(cx, |ctx| {
                handler(ctx, CallReply::from_encoded(&ctx.auto_memory, encoded_reply), private_data)
            })
        });
    }
}
