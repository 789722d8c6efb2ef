//! Keyspace notifications for modules, and post-notification jobs: callbacks that are deferred until no command is in
//! progress, so that they may write to the keyspace.
//!
//! The engine collects the subscribed key events. They are dispatched after each command, including nested commands.

use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_int};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::abi::{ApiStatus, CStrPtr, NonPoisoningMutex, OpaquePtr};
use super::api::functions;
use super::blocked_on_keys;
use super::context::ModuleContext;
use super::global_lock::{is_inside_module, with_server};
use super::loading::{Module, ModuleOptions};
use super::scan::scan_key_batch;
use super::strings::{ModuleStr, ModuleString};
use crate::engine::{Context, Engine};
use crate::store::{EventClass, Key};

functions! {
    SubscribeToKeyspaceEvents: subscribe_to_keyspace_events,
    NotifyKeyspaceEvent: notify_keyspace_event,
    AddPostNotificationJob: add_post_notification_job,
    GetNotifyKeyspaceEvents: get_notify_keyspace_events,
    GetKeyspaceNotificationFlagsAll: get_keyspace_notification_flags_all,
}

type NotificationCallback = extern "C" fn(&ModuleContext, c_int, CStrPtr, ModuleStr) -> c_int;

struct Subscription {
    module: Option<&'static Module>,
    /// The `REDISMODULE_NOTIFY_*` bits, including any that this server does not define.
    flags: c_int,
    callback: NotificationCallback,
    /// Prevents a callback from being notified of the events that it causes.
    is_running: AtomicBool,
}

struct PostNotificationJob {
    module: Option<&'static Module>,
    db: usize,
    callback: extern "C" fn(&ModuleContext, OpaquePtr),
    private_data: OpaquePtr,
    free_private_data: Option<extern "C" fn(OpaquePtr)>,
}

static SUBSCRIPTIONS: NonPoisoningMutex<Vec<Arc<Subscription>>> = NonPoisoningMutex::new(Vec::new());
static JOBS: NonPoisoningMutex<VecDeque<PostNotificationJob>> = NonPoisoningMutex::new(VecDeque::new());
/// Lets `after_command` skip locking when there are no jobs or ready keys.
static HAS_PENDING_WORK: AtomicBool = AtomicBool::new(false);

fn get_subscribed_classes() -> EventClass {
    EventClass::from_module_flags(SUBSCRIPTIONS.lock().iter().fold(0, |flags, subscription| flags | subscription.flags))
}

pub fn update_collected_event_classes(engine: &mut Engine) {
    let mut classes = get_subscribed_classes();
    if classes.contains(EventClass::NEW) || blocked_on_keys::has_blocked_clients() {
        classes |= EventClass::WRITES;
    }
    engine.set_module_event_classes(classes & (EventClass::WRITES | EventClass::MISS));
}

/// Calls the subscribers of any of the `REDISMODULE_NOTIFY_*` `flags`, which they receive unchanged.
fn notify_subscribers(cx: &mut Context, db: usize, flags: c_int, event: &CStr, key: ModuleStr) {
    let subscriptions = Vec::from_iter(SUBSCRIPTIONS.lock().iter().filter(|it| it.flags & flags != 0).cloned());
    for subscription in subscriptions {
        let Subscription { module, callback, is_running, .. } = &*subscription;
        let was_running = is_running.swap(true, Ordering::Relaxed);
        if !was_running || module.is_some_and(|module| module.has_option(ModuleOptions::NESTED_NOTIFICATIONS)) {
            ModuleContext::new(*module, db)
                .run_callback(cx, |ctx| callback(ctx, flags, CStrPtr::from_c_str(event), key));
            dispatch_key_events(cx);
        }
        is_running.store(was_running, Ordering::Relaxed);
    }
}

fn dispatch_key_events(cx: &mut Context) {
    for (key, key_event) in cx.engine.take_module_key_events() {
        let is_deleted = || {
            blocked_on_keys::has_blocked_clients()
                && cx.engine.keyspace.peek_entry(key_event.db, Key::new(&key)).is_none()
        };
        if key_event.is_new_key || key_event.event.class == EventClass::STREAM || is_deleted() {
            blocked_on_keys::mark_key_ready(key_event.db, &key);
        }
        let key = ModuleString::new(&key);
        if key_event.is_new_key {
            notify_subscribers(cx, key_event.db, EventClass::NEW.to_module_flags(), c"new", *key);
        }
        let name = CString::new(key_event.event.name).expect("an event name contains no NUL byte");
        notify_subscribers(cx, key_event.db, key_event.event.class.to_module_flags(), &name, *key);
    }
}

/// Sends a `loaded` notification for every key after loading has finished.
pub fn notify_loaded_keys(cx: &mut Context) {
    if !get_subscribed_classes().contains(EventClass::LOADED) {
        return;
    }
    let flags = EventClass::LOADED.to_module_flags();
    for db in 0..cx.engine.keyspace.databases().len() {
        let mut next_cursor = Some(0);
        while let Some((cursor, keys)) = next_cursor.map(|position| scan_key_batch(&cx.engine.keyspace, db, position)) {
            keys.iter().for_each(|key| notify_subscribers(cx, db, flags, c"loaded", **key));
            next_cursor = Some(cursor).filter(|&cursor| cursor != 0);
        }
    }
}

/// Makes [`after_command`] check for jobs and ready keys.
pub fn mark_pending_work() {
    HAS_PENDING_WORK.store(true, Ordering::Relaxed);
}

fn run_next_job(cx: &mut Context) -> bool {
    let Some(PostNotificationJob { module, db, callback, private_data, free_private_data }) = JOBS.lock().pop_front()
    else {
        return false;
    };
    ModuleContext::new(module, db).run_callback(cx, |ctx| {
        callback(ctx, private_data);
        free_private_data.inspect(|free_private_data| free_private_data(private_data));
    });
    true
}

/// Dispatches the pending key events. If no command is in progress, also runs the post-notification jobs and serves the
/// clients blocked on ready keys. Their effects are propagated together with those of the command.
pub fn after_command(cx: &mut Context) {
    dispatch_key_events(cx);
    while HAS_PENDING_WORK.load(Ordering::Relaxed) && cx.is_top_level_command_complete() && !is_inside_module() {
        if !run_next_job(cx) && !blocked_on_keys::serve_next_ready_key(cx) {
            HAS_PENDING_WORK.store(false, Ordering::Relaxed);
        }
        dispatch_key_events(cx);
    }
}

pub fn remove_module_subscriptions(engine: &mut Engine, module: &Module) {
    SUBSCRIPTIONS.lock().retain(|subscription| !module.is_same_as(subscription.module));
    JOBS.lock().retain(|job| !module.is_same_as(job.module));
    update_collected_event_classes(engine);
}

extern "C" fn subscribe_to_keyspace_events(
    ctx: &ModuleContext,
    flags: c_int,
    callback: NotificationCallback,
) -> ApiStatus {
    let subscription = Subscription { module: ctx.module, flags, callback, is_running: AtomicBool::new(false) };
    let result = with_server(|cx| {
        SUBSCRIPTIONS.lock().push(Arc::new(subscription));
        update_collected_event_classes(cx.engine);
    });
    result.into()
}

extern "C" fn notify_keyspace_event(ctx: &ModuleContext, flags: c_int, event: CStrPtr, key: ModuleStr) -> ApiStatus {
    let result = with_server(|cx| {
        dispatch_key_events(cx);
        notify_subscribers(cx, ctx.db.get(), flags, event.as_c_str().unwrap_or_default(), key);
        cx.engine.pubsub.publish_module_notification(
            &mut cx.engine.clients,
            ctx.db.get(),
            EventClass::from_module_flags(flags),
            event.as_bytes(),
            key.as_bytes(),
        );
    });
    result.into()
}

extern "C" fn add_post_notification_job(
    ctx: &ModuleContext,
    callback: extern "C" fn(&ModuleContext, OpaquePtr),
    private_data: OpaquePtr,
    free_private_data: Option<extern "C" fn(OpaquePtr)>,
) -> ApiStatus {
    // A replayed command stream already contains the effects of the jobs.
    let may_write =
        with_server(|cx| !cx.engine.admission.is_loading() && !super::server::is_read_only_replica(cx)) == Some(true);
    if may_write {
        JOBS.lock().push_back(PostNotificationJob {
            module: ctx.module,
            db: ctx.db.get(),
            callback,
            private_data,
            free_private_data,
        });
        mark_pending_work();
    }
    may_write.into()
}

extern "C" fn get_notify_keyspace_events() -> c_int {
    with_server(|cx| cx.config().notify_keyspace_events).unwrap_or_default().to_module_flags()
}

extern "C" fn get_keyspace_notification_flags_all() -> c_int {
    EventClass::all().to_module_flags()
}
