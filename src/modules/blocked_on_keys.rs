//! Clients that a module has blocked on keys. When a key is signaled, the module's reply callback decides whether the
//! client can be served.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::sync::Arc;

use super::abi::{ArrayLen, ArrayPtr, NonPoisoningMutex, OpaquePtr};
use super::api::functions;
use super::blocking::{self, BlockedClient, FreePrivateDataFn};
use super::commands::CommandFn;
use super::context::{CallbackReason, ModuleContext};
use super::global_lock::with_server;
use super::notifications;
use super::strings::{ModuleStr, ModuleString};
use crate::engine::Context;
use crate::store::{Entry, Key};

functions! {
    BlockClientOnKeys: block_client_on_keys,
    BlockClientOnKeysWithFlags: block_client_on_keys_with_flags,
    SignalKeyAsReady: signal_key_as_ready,
    GetBlockedClientReadyKey: get_blocked_client_ready_key,
}

/// A database index and a key name.
pub type DbKeyPair = (usize, Vec<u8>);

/// Flag for a client that is also woken when the key is deleted (`REDISMODULE_BLOCK_UNBLOCK_DELETED`).
const UNBLOCK_DELETED: c_int = 1;

/// The clients blocked on each key, in FIFO order.
static BLOCKED_CLIENTS_BY_KEY: NonPoisoningMutex<BTreeMap<DbKeyPair, Vec<Arc<BlockedClient>>>> =
    NonPoisoningMutex::new(BTreeMap::new());
static READY_KEYS: NonPoisoningMutex<VecDeque<DbKeyPair>> = NonPoisoningMutex::new(VecDeque::new());

pub fn has_blocked_clients() -> bool {
    !BLOCKED_CLIENTS_BY_KEY.lock().is_empty()
}

/// Marks `key` as ready, so that the clients blocked on it are retried after the current command.
pub fn mark_key_ready(db: usize, key: &[u8]) {
    let db_key = (db, key.to_vec());
    if BLOCKED_CLIENTS_BY_KEY.lock().contains_key(&db_key) {
        READY_KEYS.lock().push_back(db_key);
        notifications::mark_pending_work();
    }
}

/// Marks every key with blocked clients as ready in the databases for which `is_affected_db` returns true.
pub fn mark_all_keys_ready(is_affected_db: impl Fn(usize) -> bool) {
    READY_KEYS.lock().extend(BLOCKED_CLIENTS_BY_KEY.lock().keys().filter(|(db, _)| is_affected_db(*db)).cloned());
    notifications::mark_pending_work();
}

/// Serves the clients blocked on the first ready key. Returns false if no key is ready.
pub fn serve_next_ready_key(cx: &mut Context) -> bool {
    let Some(db_key) = READY_KEYS.lock().pop_front() else { return false };
    let queue = BLOCKED_CLIENTS_BY_KEY.lock().get(&db_key).cloned().unwrap_or_default();
    for blocked_client in queue {
        let descriptor = cx.engine.keyspace.peek_entry(db_key.0, Key::new(&db_key.1)).map(Entry::descriptor);
        if descriptor.is_none_or(|descriptor| descriptor.supports_blocking) {
            blocked_client.try_serve_key(cx, ModuleString::new(&db_key.1), descriptor.is_none());
        }
    }
    true
}

pub fn remove_blocked_client(blocked_client: &BlockedClient, db_keys: Vec<DbKeyPair>) {
    let mut queues = BLOCKED_CLIENTS_BY_KEY.lock();
    for db_key in db_keys {
        if let Some(queue) = queues.get_mut(&db_key) {
            queue.retain(|queued_client| !std::ptr::eq(&**queued_client, blocked_client));
            queue.is_empty().then(|| queues.remove(&db_key));
        }
    }
}

pub fn add_blocked_client(cx: &mut Context, blocked_client: &Arc<BlockedClient>, db_keys: Vec<DbKeyPair>) {
    db_keys
        .into_iter()
        .for_each(|db_key| BLOCKED_CLIENTS_BY_KEY.lock().entry(db_key).or_default().push(Arc::clone(blocked_client)));
    notifications::update_collected_event_classes(cx.engine);
}

extern "C" fn block_client_on_keys<'a>(
    ctx: &ModuleContext,
    on_reply: Option<CommandFn>,
    on_timeout: Option<CommandFn>,
    free_private_data: Option<FreePrivateDataFn>,
    timeout_ms: i64,
    keys: ArrayPtr<'a, ModuleStr>,
    key_count: ArrayLen<'a, c_int>,
    private_data: OpaquePtr,
) -> *const BlockedClient {
    block_client_on_keys_with_flags(
        ctx,
        on_reply,
        on_timeout,
        free_private_data,
        timeout_ms,
        keys,
        key_count,
        private_data,
        0,
    )
}

extern "C" fn block_client_on_keys_with_flags<'a>(
    ctx: &ModuleContext,
    on_reply: Option<CommandFn>,
    on_timeout: Option<CommandFn>,
    free_private_data: Option<FreePrivateDataFn>,
    timeout_ms: i64,
    keys: ArrayPtr<'a, ModuleStr>,
    key_count: ArrayLen<'a, c_int>,
    private_data: OpaquePtr,
    flags: c_int,
) -> *const BlockedClient {
    let blocked_client = blocking::create_blocked_client(ctx, on_reply, on_timeout, free_private_data, timeout_ms);
    let db_keys = keys.as_slice(key_count).iter().map(|key| (blocked_client.db, key.as_bytes().into()));
    blocked_client.block_on_keys(db_keys.collect(), private_data, flags & UNBLOCK_DELETED != 0);
    Arc::as_ptr(&blocked_client)
}

extern "C" fn signal_key_as_ready(ctx: &ModuleContext, key: ModuleStr) {
    with_server(|_| mark_key_ready(ctx.db.get(), key.as_bytes()));
}

extern "C" fn get_blocked_client_ready_key(ctx: &ModuleContext) -> Option<ModuleStr> {
    match &ctx.reason {
        CallbackReason::Unblocked(_, key) => key.as_deref().copied(),
        _ => None,
    }
}
