//! Clients blocked by a module. Any thread can unblock a client, but the reply is always sent from the main thread.

use std::ffi::c_int;
use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::abi::{ApiStatus, NonPoisoningMutex, OK, OpaquePtr};
use super::api::functions;
use super::blocked_on_keys::{self, DbKeyPair};
use super::commands::CommandFn;
use super::context::{CallbackReason, CallingClient, ModuleContext, ReplyTarget};
use super::global_lock::with_server;
use super::loading::Module;
use super::replies::{self, ReplyBuilder};
use super::strings::ModuleString;
use super::{job_queue, timers};
use crate::engine::{ClientId, Context, Error, OwnedArgs};
use crate::protocol::Protocol;

functions! {
    BlockClient: block_client,
    UnblockClient: unblock_client,
    AbortBlock: abort_block,
    SetDisconnectCallback: set_disconnect_callback,
    BlockClientGetPrivateData: block_client_get_private_data,
    BlockClientSetPrivateData: block_client_set_private_data,
    BlockedClientMeasureTimeStart: blocked_client_measure_time_start,
    BlockedClientMeasureTimeEnd: blocked_client_measure_time_end,
    IsBlockedReplyRequest: is_blocked_reply_request,
    IsBlockedTimeoutRequest: is_blocked_timeout_request,
    BlockedClientDisconnected: is_blocked_client_disconnected,
    GetBlockedClientHandle: get_blocked_client_handle,
    GetBlockedClientPrivateData: get_blocked_client_private_data,
}

pub type FreePrivateDataFn = extern "C" fn(&ModuleContext, OpaquePtr);

/// `RedisModuleBlockedClient`. Stays alive until the module unblocks it, even if the client has disconnected or timed
/// out.
pub struct BlockedClient {
    weak_self: Weak<Self>,
    pub module: Option<&'static Module>,
    pub caller: Option<CallingClient>,
    pub db: usize,
    /// The command that blocked.
    pub command: Option<OwnedArgs>,
    /// Replies written through thread-safe contexts.
    pub output: NonPoisoningMutex<ReplyBuilder>,
    on_timeout: Option<CommandFn>,
    free_private_data: Option<FreePrivateDataFn>,
    state: NonPoisoningMutex<BlockedClientState>,
}

struct BlockedClientState {
    /// The strong reference owned by the module, dropped after it unblocks the client.
    module_ref: Option<Arc<BlockedClient>>,
    on_reply: Option<CommandFn>,
    on_disconnect: Option<extern "C" fn(&ModuleContext, &BlockedClient)>,
    private_data: OpaquePtr,
    args: Vec<ModuleString>,
    /// The keys that the client is blocked on, or `None` if it is not blocked on keys.
    db_keys: Option<Vec<DbKeyPair>>,
    unblock_on_delete: bool,
    /// False where blocking is not allowed, such as in a transaction.
    can_block: bool,
    is_blocked: bool,
    is_disconnected: bool,
    timer_id: Option<u64>,
    measurement_start: Option<Instant>,
    background_duration_us: u64,
}

/// Stored in the engine's `Client` while it is blocked. Its destructor detects when the engine ends the block, for
/// example on disconnect.
struct BlockGuard(Arc<BlockedClient>);

impl Drop for BlockGuard {
    fn drop(&mut self) {
        if self.0.state.lock().is_blocked {
            let blocked_client = Arc::clone(&self.0);
            blocked_client.state.lock().is_disconnected = true;
            job_queue::submit_job(move |cx| {
                let on_disconnect = blocked_client.state.lock().on_disconnect;
                on_disconnect.inspect(|callback| {
                    blocked_client
                        .create_context(CallbackReason::Disconnected)
                        .run_callback(cx, |ctx| callback(ctx, &blocked_client))
                });
            });
            self.0.clear_blocked_state();
        }
    }
}

impl BlockedClient {
    pub fn to_arc(&self) -> Arc<Self> {
        self.weak_self.upgrade().expect("a borrowed BlockedClient has a strong reference")
    }

    fn create_context<'a>(&self, reason: CallbackReason<'a>) -> ModuleContext<'a> {
        let mut ctx = ModuleContext::new(self.module, self.db);
        (ctx.caller, ctx.reason) = (self.caller, reason);
        ctx
    }

    /// Blocks the client on `db_keys`. Such a client is released automatically when the block ends, not by the module.
    pub fn block_on_keys(&self, db_keys: Vec<DbKeyPair>, private_data: OpaquePtr, unblock_on_delete: bool) {
        let mut state = self.state.lock();
        (state.db_keys, state.private_data, state.unblock_on_delete) = (Some(db_keys), private_data, unblock_on_delete);
        if !state.can_block {
            Self::schedule_unblock(&mut state);
        }
    }

    fn schedule_unblock(state: &mut BlockedClientState) -> ApiStatus {
        state
            .module_ref
            .take()
            .map(|blocked_client| job_queue::submit_job(move |cx| blocked_client.complete_unblock(cx)))
            .into()
    }

    /// Cancels the timeout and the key registrations. Returns true if the client was still blocked.
    fn clear_blocked_state(&self) -> bool {
        let mut state = self.state.lock();
        state.timer_id.take().map(timers::cancel_timer);
        if let Some(db_keys) = state.db_keys.take() {
            blocked_on_keys::remove_blocked_client(self, db_keys);
            Self::schedule_unblock(&mut state);
        }
        mem::take(&mut state.is_blocked)
    }

    /// Invokes `callback` with the command's arguments. Returns its status and its replies.
    fn invoke_callback(
        &self,
        cx: &mut Context,
        reason: CallbackReason,
        callback: Option<CommandFn>,
    ) -> (c_int, ReplyBuilder) {
        let (mut ctx, mut args) = (self.create_context(reason), mem::take(&mut self.state.lock().args));
        ctx.reply_target = ReplyTarget::from_builder(ReplyBuilder::with_protocol(self.protocol()));
        let status =
            callback.map(|callback| ctx.run_callback(cx, |ctx| callback(ctx, args.as_mut_ptr(), args.len() as c_int)));
        self.state.lock().args = args;
        (status.unwrap_or(OK), ctx.reply_target.take_builder())
    }

    fn protocol(&self) -> Protocol {
        self.caller.map(|caller| caller.protocol).unwrap_or_default()
    }

    fn send_reply(&self, cx: &mut Context, builders: [ReplyBuilder; 2]) {
        let [(mut reply, first_has_error), (second_reply, second_has_error)] =
            builders.map(|output| output.into_reply(&mut cx.engine.diagnostics));
        reply.append(&second_reply, Default::default());
        let background_duration_us = self.state.lock().background_duration_us;
        if let Some(caller) = self.caller.filter(|caller| cx.engine.clients.get(caller.id).is_some()) {
            let has_error = first_has_error || second_has_error;
            Context::new(cx.engine, cx.host, caller.id).unblock_module_client(
                &reply,
                has_error,
                background_duration_us,
            );
        }
    }

    /// If the client is still blocked, unblocks it with the replies of `callback` followed by `extra_output`.
    fn unblock_with_reply(
        &self,
        cx: &mut Context,
        reason: CallbackReason,
        callback: Option<CommandFn>,
        extra_output: ReplyBuilder,
    ) {
        if self.clear_blocked_state() {
            let (_, output) = self.invoke_callback(cx, reason, callback);
            self.send_reply(cx, [output, extra_output]);
        }
    }

    /// Invokes the reply callback for the ready `key`, and unblocks the client if the callback returns `OK`.
    pub fn try_serve_key(&self, cx: &mut Context, key: ModuleString, is_deleted: bool) {
        let should_wake = |state: &BlockedClientState| state.is_blocked && (!is_deleted || state.unblock_on_delete);
        let on_reply = Some(self.state.lock()).filter(|state| should_wake(state)).map(|state| state.on_reply);
        let callback_result = on_reply
            .map(|callback| self.invoke_callback(cx, CallbackReason::Unblocked(self.to_arc(), Some(key)), callback));
        if let Some((OK, output)) = callback_result
            && self.clear_blocked_state()
        {
            self.send_reply(cx, [output, ReplyBuilder::default()]);
        }
    }

    pub fn handle_timeout(&self, cx: &mut Context) {
        let mut default_output = ReplyBuilder::with_protocol(self.protocol());
        self.on_timeout.is_none().then(|| default_output.reply.write_null_array());
        self.unblock_with_reply(cx, CallbackReason::TimedOut(self.to_arc()), self.on_timeout, default_output);
    }

    fn complete_unblock(&self, cx: &mut Context) {
        let (on_reply, output) = (self.state.lock().on_reply, mem::take(&mut *self.output.lock()));
        self.unblock_with_reply(cx, CallbackReason::Unblocked(self.to_arc(), None), on_reply, output);
        let (private_data, is_disconnected) = {
            let mut state = self.state.lock();
            state.on_disconnect = None;
            (state.private_data, state.is_disconnected)
        };
        if let Some(free_private_data) = self.free_private_data.filter(|_| private_data != OpaquePtr::NULL) {
            let reason = if is_disconnected { CallbackReason::Disconnected } else { CallbackReason::Other };
            self.create_context(reason).run_callback(cx, |ctx| free_private_data(ctx, private_data));
        }
        self.module.inspect(|module| _ = module.blocked_client_count.fetch_sub(1, Ordering::Relaxed));
    }
}

/// Blocks the client. Called after the command that called `RedisModule_BlockClient` has returned.
pub fn suspend_client(cx: &mut Context, blocked_client: Arc<BlockedClient>, args: Vec<ModuleString>) {
    let db_keys = {
        let mut state = blocked_client.state.lock();
        (state.args, state.is_blocked) = (args, true);
        state.db_keys.clone()
    };
    db_keys.into_iter().for_each(|db_keys| blocked_on_keys::add_blocked_client(cx, &blocked_client, db_keys));
    cx.block_on_module(Box::new(BlockGuard(blocked_client)));
}

/// CLIENT UNBLOCK for a client blocked by a module. Returns `None` for any other client, and `Some(false)` without
/// unblocking if there is no timeout callback.
pub fn force_unblock_client(cx: &mut Context, id: ClientId, error: Option<&Error>) -> Option<bool> {
    let blocked_client = Arc::clone(&cx.engine.clients.get_module_handle(id)?.downcast_ref::<BlockGuard>()?.0);
    match error {
        _ if blocked_client.on_timeout.is_none() => return Some(false),
        None => blocked_client.handle_timeout(cx),
        Some(error) => _ = blocked_client.clear_blocked_state() && cx.engine.unblock_client(id, Some(error.clone())),
    }
    Some(true)
}

extern "C" fn block_client(
    ctx: &ModuleContext,
    on_reply: Option<CommandFn>,
    on_timeout: Option<CommandFn>,
    free_private_data: Option<FreePrivateDataFn>,
    timeout_ms: i64,
) -> *const BlockedClient {
    Arc::as_ptr(&create_blocked_client(ctx, on_reply, on_timeout, free_private_data, timeout_ms))
}

pub fn create_blocked_client(
    ctx: &ModuleContext,
    on_reply: Option<CommandFn>,
    on_timeout: Option<CommandFn>,
    free_private_data: Option<FreePrivateDataFn>,
    timeout_ms: i64,
) -> Arc<BlockedClient> {
    let blocked_client = Arc::new_cyclic(|weak_self| BlockedClient {
        weak_self: weak_self.clone(),
        module: ctx.module,
        caller: ctx.caller,
        db: ctx.db.get(),
        command: if let CallbackReason::Command(_, args, _) = &ctx.reason { Some(args.to_owned()) } else { None },
        output: NonPoisoningMutex::new(ReplyBuilder::with_protocol(
            ctx.caller.map(|caller| caller.protocol).unwrap_or_default(),
        )),
        on_timeout,
        free_private_data,
        state: NonPoisoningMutex::new(BlockedClientState {
            module_ref: None,
            on_reply,
            on_disconnect: None,
            private_data: OpaquePtr::NULL,
            args: Vec::new(),
            db_keys: None,
            unblock_on_delete: false,
            can_block: false,
            is_blocked: false,
            is_disconnected: false,
            timer_id: None,
            measurement_start: None,
            background_duration_us: 0,
        }),
    });
    blocked_client.state.lock().module_ref = Some(Arc::clone(&blocked_client));
    ctx.module.inspect(|module| _ = module.blocked_client_count.fetch_add(1, Ordering::Relaxed));
    match (&ctx.reason, with_server(|cx| (cx.is_nested(), cx.is_in_script()))) {
        (CallbackReason::Command(_, _, blocked_client_slot), Some((false, _))) => {
            blocked_client.state.lock().timer_id =
                (timeout_ms > 0).then(|| timers::add_blocked_client_timeout(Arc::clone(&blocked_client), timeout_ms));
            blocked_client.state.lock().can_block = true;
            blocked_client_slot.set(Some(Arc::clone(&blocked_client)));
        }
        (_, Some((_, true))) => {
            _ = replies::write_error_reply(ctx, b"ERR Blocking module command called from Lua script")
        }
        _ => _ = replies::write_error_reply(ctx, b"ERR Blocking module command called from transaction"),
    }
    blocked_client
}

/// # Safety
/// `blocked_client` must not have been unblocked yet. It is a raw pointer because the main thread may free it before
/// this function returns.
unsafe extern "C" fn unblock_client(blocked_client: *const BlockedClient, private_data: OpaquePtr) -> ApiStatus {
    // SAFETY: the caller guarantees that `blocked_client` is valid.
    let blocked_client = unsafe { &*blocked_client }.to_arc();
    let mut state = blocked_client.state.lock();
    if state.db_keys.is_some() {
        // Unblocking a client that is blocked on keys is treated as a timeout.
        let blocked_client = blocked_client.on_timeout.map(|_| blocked_client.to_arc());
        return blocked_client
            .map(|blocked_client| job_queue::submit_job(move |cx| blocked_client.handle_timeout(cx)))
            .into();
    }
    state.private_data = private_data;
    BlockedClient::schedule_unblock(&mut state)
}

/// # Safety
/// Same as for [`unblock_client`].
unsafe extern "C" fn abort_block(blocked_client: *const BlockedClient) -> ApiStatus {
    // SAFETY: the caller guarantees that `blocked_client` is valid, and the borrow ends before `unblock_client`.
    unsafe {
        let mut state = (*blocked_client).state.lock();
        (state.on_reply, state.on_disconnect) = (None, None);
        drop(state);
        unblock_client(blocked_client, OpaquePtr::NULL)
    }
}

extern "C" fn set_disconnect_callback(
    blocked_client: &BlockedClient,
    callback: Option<extern "C" fn(&ModuleContext, &BlockedClient)>,
) {
    blocked_client.state.lock().on_disconnect = callback;
}

extern "C" fn block_client_get_private_data(blocked_client: &BlockedClient) -> OpaquePtr {
    blocked_client.state.lock().private_data
}

extern "C" fn block_client_set_private_data(blocked_client: &BlockedClient, private_data: OpaquePtr) {
    blocked_client.state.lock().private_data = private_data;
}

extern "C" fn blocked_client_measure_time_start(blocked_client: &BlockedClient) -> ApiStatus {
    blocked_client.state.lock().measurement_start = Some(Instant::now());
    ApiStatus::Ok
}

extern "C" fn blocked_client_measure_time_end(blocked_client: &BlockedClient) -> ApiStatus {
    let mut state = blocked_client.state.lock();
    state
        .measurement_start
        .take()
        .map(|start| state.background_duration_us += start.elapsed().as_micros() as u64)
        .into()
}

extern "C" fn is_blocked_reply_request(ctx: &ModuleContext) -> c_int {
    matches!(ctx.reason, CallbackReason::Unblocked(..)).into()
}

extern "C" fn is_blocked_timeout_request(ctx: &ModuleContext) -> c_int {
    matches!(ctx.reason, CallbackReason::TimedOut(_)).into()
}

extern "C" fn is_blocked_client_disconnected(ctx: &ModuleContext) -> c_int {
    matches!(ctx.reason, CallbackReason::Disconnected).into()
}

pub extern "C" fn get_blocked_client_handle<'a>(ctx: &'a ModuleContext) -> Option<&'a BlockedClient> {
    match (&ctx.reason, &ctx.reply_target) {
        (CallbackReason::Unblocked(blocked_client, _) | CallbackReason::TimedOut(blocked_client), _)
        | (_, ReplyTarget::Blocked(blocked_client)) => Some(blocked_client),
        _ => None,
    }
}

extern "C" fn get_blocked_client_private_data(ctx: &ModuleContext) -> OpaquePtr {
    get_blocked_client_handle(ctx)
        .map_or(OpaquePtr::NULL, |blocked_client| block_client_get_private_data(blocked_client))
}
