//! Server events (`RedisModule_SubscribeToServerEvent`). Subscribing to an unsupported event fails.

use std::ffi::{CString, c_int};
use std::ptr;

use super::abi::{ApiStatus, CStrPtr, NonPoisoningMutex, OpaquePtr};
use super::api::functions;
use super::context::ModuleContext;
use super::loading::Module;
use crate::engine::Context;

functions! {
    SubscribeToServerEvent: subscribe_to_server_event,
    IsSubEventSupported: is_sub_event_supported,
}

/// The discriminants are the `REDISMODULE_EVENT_*` IDs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ServerEventType {
    ReplicationRoleChanged = 0,
    FlushDb = 2,
    Loading = 3,
    Shutdown = 5,
    CronLoop = 8,
    ModuleChange = 9,
    SwapDb = 11,
    EventLoop = 15,
    ConfigChange = 16,
}

/// Each supported event type and its number of subevents.
const SUPPORTED_EVENTS: [(ServerEventType, u64); 9] = [
    (ServerEventType::ReplicationRoleChanged, 2),
    (ServerEventType::FlushDb, 2),
    (ServerEventType::Loading, 5),
    (ServerEventType::Shutdown, 0),
    (ServerEventType::CronLoop, 0),
    (ServerEventType::ModuleChange, 2),
    (ServerEventType::SwapDb, 0),
    (ServerEventType::EventLoop, 2),
    (ServerEventType::ConfigChange, 1),
];

/// `RedisModuleEvent`.
#[derive(Clone, Copy)]
#[repr(C)]
struct ServerEvent {
    id: u64,
    data_version: u64,
}

type EventCallback = extern "C" fn(&ModuleContext, ServerEvent, u64, OpaquePtr);

static SUBSCRIPTIONS: NonPoisoningMutex<Vec<(&'static Module, ServerEvent, EventCallback)>> =
    NonPoisoningMutex::new(Vec::new());

/// The payload of an event: a version, which is always 1, and up to two fields.
#[repr(C)]
struct EventData<A, B>(u64, A, B);

pub fn has_subscribers(event_type: ServerEventType) -> bool {
    SUBSCRIPTIONS.lock().iter().any(|(_, event, _)| event.id == event_type as u64)
}

fn fire_event_with_data<A, B>(
    cx: &mut Context,
    event_type: ServerEventType,
    subevent: u64,
    db: usize,
    data: Option<EventData<A, B>>,
) {
    let data = OpaquePtr(data.as_ref().map_or(ptr::null(), ptr::from_ref).cast_mut().cast());
    let subscriptions = Vec::from_iter(SUBSCRIPTIONS.lock().iter().filter(|it| it.1.id == event_type as u64).copied());
    for (module, event, callback) in subscriptions {
        ModuleContext::new(Some(module), db).run_callback(cx, |ctx| callback(ctx, event, subevent, data));
    }
}

/// Fires an event that has no payload.
pub fn fire_event(cx: &mut Context, event_type: ServerEventType, subevent: u64) {
    fire_event_with_data::<(), ()>(cx, event_type, subevent, 0, None);
}

pub fn fire_cron_event(cx: &mut Context, hz: u32) {
    fire_event_with_data(cx, ServerEventType::CronLoop, 0, 0, Some(EventData(1, hz, 0_u32)));
}

pub fn fire_module_change_event(cx: &mut Context, module: &Module, is_loaded: bool) {
    let name = CString::new(module.name()).expect("a name from a C string contains no NUL byte");
    fire_event_with_data(
        cx,
        ServerEventType::ModuleChange,
        (!is_loaded).into(),
        0,
        Some(EventData(1, CStrPtr::from_c_str(&name), module.version())),
    );
}

/// Flushes database `db`, or all databases if `None`, and fires the flush start and end events.
pub fn flush_and_notify(cx: &mut Context, db: Option<usize>, lazy: bool) {
    super::blocked_on_keys::mark_all_keys_ready(|other_db| db.is_none_or(|db| db == other_db));
    with_flush_events(cx, db, lazy, |cx| cx.engine.flush_databases(db, lazy));
}

pub fn with_flush_events(cx: &mut Context, db: Option<usize>, lazy: bool, flush: impl FnOnce(&mut Context)) {
    let data = || Some(EventData(1, c_int::from(!lazy), db.map_or(-1, |db| db as c_int)));
    fire_event_with_data(cx, ServerEventType::FlushDb, 0, db.unwrap_or(0), data());
    flush(cx);
    fire_event_with_data(cx, ServerEventType::FlushDb, 1, db.unwrap_or(0), data());
}

/// Notifies modules that `first_db` and `second_db` were swapped.
pub fn notify_swap_db(cx: &mut Context, first_db: usize, second_db: usize) {
    super::blocked_on_keys::mark_all_keys_ready(|db| db == first_db || db == second_db);
    fire_event_with_data(cx, ServerEventType::SwapDb, 0, 0, Some(EventData(1, first_db as c_int, second_db as c_int)));
}

/// Notifies modules that CONFIG SET changed the settings in `names`.
pub fn notify_config_change<'a>(cx: &mut Context, names: impl Iterator<Item = &'a [u8]>) {
    let names = Vec::from_iter(names.filter_map(|name| CString::new(name.to_ascii_lowercase()).ok()));
    let pointers = Vec::from_iter(names.iter().map(|name| CStrPtr::from_c_str(name)));
    fire_event_with_data(
        cx,
        ServerEventType::ConfigChange,
        0,
        0,
        Some(EventData(1, pointers.len() as u32, pointers.as_ptr())),
    );
}

pub fn remove_module_subscriptions(module: &Module) {
    SUBSCRIPTIONS.lock().retain(|(owner, ..)| !module.is_same_as(Some(owner)));
}

fn get_subevent_count(event: ServerEvent) -> Option<u64> {
    SUPPORTED_EVENTS
        .iter()
        .find(|(event_type, _)| *event_type as u64 == event.id)
        .map(|(_, subevent_count)| *subevent_count)
}

/// A module has at most one callback per event. A null `callback` unsubscribes.
extern "C" fn subscribe_to_server_event(
    ctx: &ModuleContext,
    event: ServerEvent,
    callback: Option<EventCallback>,
) -> ApiStatus {
    let Some(module) = ctx.module.filter(|_| get_subevent_count(event).is_some() && event.data_version <= 1) else {
        return ApiStatus::Err;
    };
    let mut subscriptions = SUBSCRIPTIONS.lock();
    subscriptions
        .retain(|(owner, subscribed_event, _)| !module.is_same_as(Some(owner)) || subscribed_event.id != event.id);
    subscriptions.extend(callback.map(|callback| (module, event, callback)));
    ApiStatus::Ok
}

extern "C" fn is_sub_event_supported(event: ServerEvent, subevent: u64) -> c_int {
    get_subevent_count(event).is_some_and(|count| subevent < count).into()
}
