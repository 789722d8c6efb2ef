//! The module global lock (GIL) and thread-safe contexts, which control access to the server state.
//!
//! *Server access* is the right to use the engine's `Context`. A module has it for the duration of a callback. A module
//! thread requests it through the job queue: the main thread passes it the `Context` between two commands and blocks
//! until it is released. The server state therefore needs no mutex and has no locking overhead.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{self, Sender};

use super::abi::{ApiStatus, OpaquePtr, report_errno};
use super::api::functions;
use super::blocking::BlockedClient;
use super::context::{ModuleContext, ReplyTarget};
use super::job_queue;
use super::loading::Module;
use crate::engine::Context;

functions! {
    GetThreadSafeContext: get_thread_safe_context,
    GetDetachedThreadSafeContext: get_detached_thread_safe_context,
    FreeThreadSafeContext: free_thread_safe_context,
    ThreadSafeContextLock: thread_safe_context_lock,
    ThreadSafeContextTryLock: thread_safe_context_try_lock,
    ThreadSafeContextUnlock: thread_safe_context_unlock,
}

/// Maximum time that `TryLock` waits for the main thread to wake up.
const TRY_LOCK_TIMEOUT: Duration = Duration::from_millis(2);

bitflags::bitflags! {
    /// The `REDISMODULE_CTX_FLAGS_*` bits that nested callbacks inherit from all enclosing calls.
    #[derive(Clone, Copy)]
    pub struct InheritedContextFlags: c_int {
        const SCRIPT = 1;
        const TRANSACTION = 1 << 1;
        /// The commands come from the AOF or from a primary.
        const REPLAY = 1 << 12;
    }
}

thread_local! {
    static CONTEXT_FLAGS: Cell<InheritedContextFlags> = const { Cell::new(InheritedContextFlags::empty()) };
    /// Pointer to the accessible `Context`. Null while it is borrowed, so that a callback invoked from inside the store
    /// cannot alias it.
    static SERVER_CONTEXT: Cell<OpaquePtr> = const { Cell::new(OpaquePtr::NULL) };
    /// Nesting depth of callbacks and locks on this thread.
    static LOCK_DEPTH: Cell<usize> = const { Cell::new(0) };
    static RUNNING_MODULE: Cell<Option<&'static Module>> = const { Cell::new(None) };
    /// The main thread blocks until this sender is dropped.
    static LOCK_GUARD: RefCell<Option<Sender<()>>> = const { RefCell::new(None) };
}

/// Runs `callback`, which executes code of `module`, with access to `cx` through [`with_server`].
pub fn run_with_server_access<R>(cx: &mut Context, module: Option<&'static Module>, callback: impl FnOnce() -> R) -> R {
    let is_in_exec = cx.is_nested() && cx.is_top_level_exec();
    let mut flags = InheritedContextFlags::empty();
    flags.set(InheritedContextFlags::SCRIPT, cx.is_in_script());
    flags.set(InheritedContextFlags::TRANSACTION, is_in_exec);
    flags.set(InheritedContextFlags::REPLAY, cx.is_replaying());
    cx.with_protected_client(|cx| {
        let previous_flags = CONTEXT_FLAGS.replace(get_inherited_context_flags() | flags);
        let previous_state = (
            SERVER_CONTEXT.replace(OpaquePtr(ptr::from_mut(cx).cast())),
            RUNNING_MODULE.replace(module),
            LOCK_DEPTH.get(),
        );
        LOCK_DEPTH.set(previous_state.2 + 1);
        let result = callback();
        SERVER_CONTEXT.set(previous_state.0);
        RUNNING_MODULE.set(previous_state.1);
        LOCK_DEPTH.set(previous_state.2);
        CONTEXT_FLAGS.set(previous_flags);
        result
    })
}

/// Runs `action` on the server context. Returns `None` if this thread does not currently have access.
pub fn with_server<R>(action: impl FnOnce(&mut Context) -> R) -> Option<R> {
    let context_ptr = SERVER_CONTEXT.replace(OpaquePtr::NULL);
    // SAFETY: the owner does not use the context until access is released, and `SERVER_CONTEXT` is null during this
    // borrow, so there is no alias.
    let result = unsafe { context_ptr.0.cast::<Context>().as_mut() }.map(action);
    SERVER_CONTEXT.set(context_ptr);
    result
}

/// Returns true if this thread is inside a module callback or holds the global lock.
pub fn is_inside_module() -> bool {
    LOCK_DEPTH.get() > 0
}

pub fn get_inherited_context_flags() -> InheritedContextFlags {
    CONTEXT_FLAGS.get()
}

/// Returns the module whose callback is running, for API functions that take no context.
pub fn get_running_module() -> Option<&'static Module> {
    RUNNING_MODULE.get()
}

extern "C" fn get_thread_safe_context(blocked_client: Option<&BlockedClient>) -> Box<ModuleContext<'static>> {
    let Some(blocked_client) = blocked_client.map(BlockedClient::to_arc) else {
        return Box::new(ModuleContext::new(get_running_module(), 0));
    };
    let mut ctx = ModuleContext::new(blocked_client.module, blocked_client.db);
    ctx.caller = blocked_client.caller;
    ctx.reply_target = ReplyTarget::Blocked(Arc::clone(&blocked_client));
    Box::new(ctx)
}

extern "C" fn get_detached_thread_safe_context(ctx: &ModuleContext) -> Box<ModuleContext<'static>> {
    Box::new(ModuleContext::new(ctx.module, 0))
}

extern "C" fn free_thread_safe_context(ctx: Option<Box<ModuleContext>>) {
    drop(ctx);
}

/// Blocks until the main thread grants access. Returns false if `timeout` elapses first.
fn acquire_global_lock(ctx: Option<&ModuleContext>, timeout: Duration) -> bool {
    let ((context_sender, context_receiver), (release_sender, release_receiver)) =
        (channel::bounded(0), channel::bounded::<()>(0));
    job_queue::submit_job(move |cx| {
        if context_sender.send(OpaquePtr(ptr::from_mut(cx).cast())).is_ok() {
            let _ = release_receiver.recv();
        }
    });
    let Ok(context_ptr) = context_receiver.recv_timeout(timeout) else { return false };
    SERVER_CONTEXT.set(context_ptr);
    LOCK_GUARD.set(Some(release_sender));
    RUNNING_MODULE.set(ctx.and_then(|ctx| ctx.module));
    LOCK_DEPTH.set(1);
    true
}

extern "C" fn thread_safe_context_lock(ctx: Option<&ModuleContext>) {
    if is_inside_module() {
        LOCK_DEPTH.set(LOCK_DEPTH.get() + 1);
    } else {
        acquire_global_lock(ctx, Duration::MAX);
    }
}

extern "C" fn thread_safe_context_try_lock(ctx: Option<&ModuleContext>) -> ApiStatus {
    let is_locked = !is_inside_module() && acquire_global_lock(ctx, TRY_LOCK_TIMEOUT);
    report_errno(is_locked.ok_or(libc::EBUSY)).into()
}

extern "C" fn thread_safe_context_unlock(_: Option<&ModuleContext>) {
    LOCK_DEPTH.set(LOCK_DEPTH.get().saturating_sub(1));
    if !is_inside_module() {
        SERVER_CONTEXT.set(OpaquePtr::NULL);
        LOCK_GUARD.set(None);
    }
}
