//! `RedisModuleCtx`: the reason for a module callback and the destination of its replies.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::sync::Arc;

use super::abi::{ApiStatus, CStrPtr, OutParam};
use super::acl::ModuleUser;
use super::auto_memory::AutoMemory;
use super::blocking::BlockedClient;
use super::loading::Module;
use super::replies::ReplyBuilder;
use super::strings::ModuleString;
use super::{api, global_lock};
use crate::engine::{Args, ClientId, Context, KeyFlags};
use crate::protocol::Protocol;

/// The client on whose behalf module code runs. It may have disconnected.
#[derive(Clone, Copy)]
pub struct CallingClient {
    pub id: ClientId,
    pub public_id: u64,
    pub protocol: Protocol,
}

/// The reason for a module callback.
pub enum CallbackReason<'a> {
    Other,
    /// `RedisModule_OnLoad`.
    Loading,
    /// Executing a command: its name, its arguments, and the blocked client if the command blocks.
    Command(&'static CStr, Args<'a>, Cell<Option<Arc<BlockedClient>>>),
    /// A request for a command's key positions (`getkeys-api`).
    KeyPositions(RefCell<Vec<(usize, KeyFlags)>>),
    /// The reply callback of a client that was unblocked, or for which the given key may be ready.
    Unblocked(Arc<BlockedClient>, Option<ModuleString>),
    /// The timeout callback of a blocked client.
    TimedOut(Arc<BlockedClient>),
    /// Cleanup after a blocked client has disconnected.
    Disconnected,
}

/// The destination of a context's replies.
pub enum ReplyTarget {
    Discard,
    Buffer(RefCell<ReplyBuilder>),
    /// Buffered until the blocked client is unblocked.
    Blocked(Arc<BlockedClient>),
}

#[repr(C)]
pub struct ModuleContext<'a> {
    /// The only field that a module reads directly.
    get_api: extern "C" fn(CStrPtr, OutParam<*const ()>) -> ApiStatus,
    /// `None` in a thread-safe context that was created without an associated module.
    pub module: Option<&'static Module>,
    pub db: Cell<usize>,
    pub caller: Option<CallingClient>,
    /// The user whose permissions `Call` checks, instead of the caller's.
    pub user: RefCell<Option<ModuleUser>>,
    pub reason: CallbackReason<'a>,
    pub reply_target: ReplyTarget,
    pub auto_memory: AutoMemory,
}

impl ModuleContext<'_> {
    pub fn new(module: Option<&'static Module>, db: usize) -> Self {
        let (reason, reply_target, auto_memory) = (CallbackReason::Other, ReplyTarget::Discard, AutoMemory::default());
        Self {
            get_api: api::get_api,
            module,
            db: Cell::new(db),
            caller: None,
            user: RefCell::default(),
            reason,
            reply_target,
            auto_memory,
        }
    }

    /// Runs the module code in `callback` with this context and with server access (see `global_lock.rs`), then frees
    /// the automatic memory.
    pub fn run_callback<R>(&self, cx: &mut Context, callback: impl FnOnce(&Self) -> R) -> R {
        global_lock::run_with_server_access(cx, self.module, || {
            let result = callback(self);
            self.auto_memory.free_all();
            result
        })
    }

    /// Returns the module if it is in `OnLoad`, the only time at which it may register commands, types and settings.
    pub fn loading_module(&self) -> Option<&'static Module> {
        self.module.filter(|_| matches!(self.reason, CallbackReason::Loading))
    }
}
