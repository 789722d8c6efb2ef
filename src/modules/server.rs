//! Module API functions for server and client state, pub/sub, logging, time and random bytes.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use super::abi::{ApiStatus, ArrayLen, CStrPtr, OutArray, VarArgs};
use super::api::functions;
use super::call::call_internal_command;
use super::context::ModuleContext;
use super::global_lock::{get_inherited_context_flags, with_server};
use super::loading::Module;
use super::memory::get_used_memory_ratio;
use super::strings::ModuleStr;
use crate::engine::Context;
use crate::protocol::{Protocol, get_packed_redis_version};
use crate::store::compute_key_slot;

functions! {
    GetServerVersion: get_server_version,
    GetContextFlags: get_context_flags,
    GetContextFlagsAll: get_context_flags_all,
    AvoidReplicaTraffic: avoid_replica_traffic,
    GetSelectedDb: get_selected_db,
    SelectDb: select_db,
    DbSize: get_db_size,
    RandomKey: get_random_key,
    GetClientId: get_client_id,
    GetCurrentUserName: get_current_user_name,
    PublishMessage: publish_message,
    PublishMessageShard: publish_message_shard,
    ClusterKeySlot: get_cluster_key_slot,
    Milliseconds: get_milliseconds,
    Microseconds: get_microseconds,
    CachedMicroseconds: get_cached_microseconds,
    MonotonicMicroseconds: get_monotonic_microseconds,
    GetRandomBytes: get_random_bytes,
    GetRandomHexChars: get_random_hex_chars,
    _Assert: fail_assertion,
    ;
    Log: ternkv_log,
}

pub fn is_read_only_replica(cx: &Context) -> bool {
    cx.engine.admission.is_replica() && cx.config().replica_read_only
}

extern "C" fn get_server_version() -> c_int {
    get_packed_redis_version().cast_signed()
}

extern "C" fn get_context_flags(ctx: Option<&ModuleContext>) -> c_int {
    let (caller, memory_ratio) = (ctx.and_then(|ctx| ctx.caller), get_used_memory_ratio());
    let server_flags = with_server(|cx| {
        let config = cx.config();
        let flag_bits = [
            (2, !cx.engine.admission.is_replica()),
            (3, cx.engine.admission.is_replica()),
            (4, is_read_only_replica(cx)),
            (5, config.cluster_enabled),
            (6, config.appendonly),
            (7, !config.save.is_empty()),
            (8, config.maxmemory > 0),
            (9, config.maxmemory > 0 && config.maxmemory_policy.name() != "noeviction"),
            (10, memory_ratio > 1.0),
            (11, memory_ratio > 0.75),
            (13, cx.engine.admission.is_loading()),
            (18, cx.engine.keyspace.is_snapshot_scan_active()),
            (21, cx.is_nested()),
        ];
        flag_bits.into_iter().map(|(bit, is_set)| c_int::from(is_set) << bit).sum()
    });
    server_flags.unwrap_or(0)
        | get_inherited_context_flags().bits()
        | c_int::from(caller.is_some_and(|caller| caller.protocol == Protocol::Resp3)) << 22
}

/// Returns the mask of all supported context flags.
extern "C" fn get_context_flags_all() -> c_int {
    (0..=13).chain([18, 21, 22]).map(|bit| 1 << bit).sum()
}

extern "C" fn avoid_replica_traffic() -> c_int {
    with_server(|cx| cx.engine.admission.is_paused()).unwrap_or(false).into()
}

extern "C" fn get_selected_db(ctx: &ModuleContext) -> c_int {
    ctx.db.get() as c_int
}

extern "C" fn select_db(ctx: &ModuleContext, db: c_int) -> ApiStatus {
    let db_count = with_server(|cx| cx.engine.keyspace.databases().len()).unwrap_or(1);
    usize::try_from(db).ok().filter(|&db| db < db_count).map(|db| ctx.db.set(db)).into()
}

extern "C" fn get_db_size(ctx: &ModuleContext) -> u64 {
    with_server(|cx| cx.engine.keyspace.databases()[ctx.db.get()].table().len() as u64).unwrap_or(0)
}

extern "C" fn get_random_key(ctx: &ModuleContext) -> Option<ModuleStr> {
    let reply = call_internal_command(ctx, &[b"randomkey"])?;
    let key = reply.get_text_if_type(b"$").map(|key| ModuleStr::new_for_module(Some(&ctx.auto_memory), key));
    reply.free();
    key
}

extern "C" fn get_client_id(ctx: &ModuleContext) -> u64 {
    ctx.caller.map_or(0, |caller| caller.public_id)
}

extern "C" fn get_current_user_name(ctx: &ModuleContext) -> Option<ModuleStr> {
    with_server(|cx| {
        Some(ModuleStr::new_for_module(Some(&ctx.auto_memory), &cx.engine.clients.get(ctx.caller?.id)?.user()?.name))
    })?
}

extern "C" fn publish_message(_: &ModuleContext, channel: ModuleStr, message: ModuleStr) -> c_int {
    forward_to_cluster(false, channel.as_bytes(), message.as_bytes());
    with_server(|cx| {
        cx.engine.pubsub.publish_message(&mut cx.engine.clients, channel.as_bytes(), message.as_bytes().into())
    })
    .unwrap_or(0) as c_int
}

extern "C" fn publish_message_shard(_: &ModuleContext, channel: ModuleStr, message: ModuleStr) -> c_int {
    forward_to_cluster(true, channel.as_bytes(), message.as_bytes());
    with_server(|cx| {
        cx.engine.pubsub.publish_shard_message(&mut cx.engine.clients, channel.as_bytes(), message.as_bytes().into())
    })
    .unwrap_or(0) as c_int
}

/// Forwards a pub/sub message to the other cluster nodes, if cluster mode is enabled.
fn forward_to_cluster(is_sharded: bool, channel: &[u8], message: &[u8]) {
    with_server(|cx| {
        if cx.config().cluster_enabled {
            cx.host.publish_to_cluster(is_sharded, channel, message.to_vec().into());
        }
    });
}

extern "C" fn get_cluster_key_slot(key: ModuleStr) -> u32 {
    compute_key_slot(key.as_bytes()).into()
}

extern "C" fn get_microseconds() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

extern "C" fn get_milliseconds() -> i64 {
    get_microseconds() / 1000
}

extern "C" fn get_cached_microseconds() -> i64 {
    with_server(|cx| cx.now() * 1000).unwrap_or_else(|| get_microseconds())
}

extern "C" fn get_monotonic_microseconds() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_micros() as u64
}

fn generate_random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    getrandom::fill(&mut bytes).expect("the OS random number generator failed");
    bytes
}

extern "C" fn get_random_bytes<'a>(out: OutArray<'a>, len: ArrayLen<'a>) {
    out.write_values(len, generate_random_bytes(len.get()));
}

extern "C" fn get_random_hex_chars<'a>(out: OutArray<'a>, len: ArrayLen<'a>) {
    out.write_values(
        len,
        generate_random_bytes(len.get()).into_iter().map(|byte| b"0123456789abcdef"[usize::from(byte % 16)]),
    );
}

extern "C" fn fail_assertion(condition: CStrPtr, file: CStrPtr, line: c_int) {
    tracing::error!("Module assertion failed at {}:{line}: {}", file.to_string_lossy(), condition.to_string_lossy());
    std::process::abort();
}

/// Always returns 0. The return value exists only because every function in `shim.c` has one.
///
/// # Safety
/// `varargs` must match `format`.
pub unsafe fn log_message(module: Option<&Module>, level: CStrPtr, format: CStrPtr, varargs: VarArgs) -> c_int {
    let format_line = || {
        // SAFETY: guaranteed by the caller.
        let text = unsafe { varargs.format_printf(format) };
        format!("<{}> {}", module.map_or("module", Module::name), String::from_utf8_lossy(&text))
    };
    match &*level.to_string_lossy().to_ascii_lowercase() {
        "debug" => tracing::trace!("{}", format_line()),
        "notice" => tracing::info!("{}", format_line()),
        "warning" => tracing::warn!("{}", format_line()),
        _ => tracing::debug!("{}", format_line()),
    }
    0
}

/// # Safety
/// `varargs` must match `format`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternkv_log_varargs(
    ctx: Option<&ModuleContext>,
    level: CStrPtr,
    format: CStrPtr,
    varargs: VarArgs,
) -> c_int {
    // SAFETY: guaranteed by the caller.
    unsafe { log_message(ctx.and_then(|ctx| ctx.module), level, format, varargs) }
}
