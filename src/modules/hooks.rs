//! Entry points that the main loop calls to run module callbacks and fire server events.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::events::{self, ServerEventType};
use super::{call, job_queue, notifications, timers};
use crate::engine::{Context, Engine, Host};
use crate::notifier::Notifier;
use crate::protocol::Protocol;

/// The discriminants are the `REDISMODULE_SUBEVENT_LOADING_*` values.
#[derive(Clone, Copy)]
pub enum LoadingSubevent {
    RdbStart,
    AofStart,
    ReplicationStart,
    Ended,
    Failed,
}

/// Runs `action` with a hidden client (one with no connection), if any module is loaded.
#[inline]
fn run_if_modules_loaded(engine: &mut Engine, host: &mut dyn Host, action: impl FnOnce(&mut Context)) {
    if engine.post_command_hook.is_some() {
        with_hidden_client(engine, host, action);
    }
}

#[inline(never)]
fn with_hidden_client<R>(engine: &mut Engine, host: &mut dyn Host, action: impl FnOnce(&mut Context) -> R) -> R {
    let client_id = engine.clients.add_hidden_client(0, Protocol::Resp2, None);
    let result = action(&mut Context::new(engine, host, client_id));
    engine.remove_hidden_client(client_id);
    result
}

/// Runs `callback` like a top-level command: with one cached time, and with its effects propagated as one transaction.
fn run_as_command(cx: &mut Context, callback: impl FnOnce(&mut Context)) {
    cx.engine.update_clock(cx.host);
    callback(cx);
    notifications::after_command(cx);
    cx.engine.finish_module_callback(cx.host);
}

fn fire_event_as_command(cx: &mut Context, event_type: ServerEventType, subevent: u64) {
    if events::has_subscribers(event_type) {
        run_as_command(cx, |cx| events::fire_event(cx, event_type, subevent));
    }
}

/// Loads the modules listed in the configuration. `notifier` wakes the main thread.
pub fn load_configured_modules(
    engine: &mut Engine,
    host: &mut dyn Host,
    notifier: &Arc<Notifier>,
) -> Result<(), String> {
    job_queue::set_notifier(notifier);
    let config = engine.config();
    let mut setting_values = config.module_settings.clone();
    for path_and_args in config.modules.clone() {
        let path = String::from_utf8_lossy(&path_and_args[0]).into_owned();
        let load_result =
            with_hidden_client(engine, host, |cx| super::load_module(cx, path_and_args, &mut setting_values, false));
        load_result.map_err(|reason| format!("cannot load the module {path:?}: {reason}"))?;
    }
    setting_values
        .keys()
        .next()
        .map_or(Ok(()), |name| Err(format!("no loaded module defines the setting '{}'", name.escape_debug())))
}

/// Runs first in a tick. Since waking up, the event loop has performed only IO.
#[inline]
pub fn after_sleep(engine: &mut Engine, host: &mut dyn Host) {
    run_if_modules_loaded(engine, host, |cx| fire_event_as_command(cx, ServerEventType::EventLoop, 1));
}

/// Runs pending module work: key events, jobs, timers and promises. Must run after every other step that modifies keys
/// or unblocks clients.
#[inline]
pub fn before_sleep(engine: &mut Engine, host: &mut dyn Host) {
    static WAS_REPLICA: AtomicBool = AtomicBool::new(false);
    run_if_modules_loaded(engine, host, |cx| {
        if cx.engine.admission.is_shutting_down() {
            return;
        }
        // Dispatch the key events from expiry and eviction, which occur outside of commands.
        run_as_command(cx, |_| {});
        let is_replica = cx.engine.admission.is_replica();
        if WAS_REPLICA.swap(is_replica, Ordering::Relaxed) != is_replica {
            fire_event_as_command(cx, ServerEventType::ReplicationRoleChanged, is_replica.into());
        }
        job_queue::take_jobs().into_iter().for_each(|job| run_as_command(cx, job));
        // Timers created by these callbacks expire after `now`, so they cannot starve clients.
        let now = Instant::now();
        while let Some(timer) = timers::pop_expired_timer(now) {
            run_as_command(cx, |cx| timer.run_callback(cx));
        }
        fire_event_as_command(cx, ServerEventType::EventLoop, 0);
        // Runs last, because any callback above may have unblocked a command.
        while let Some(promise) = call::take_resolved_promise(cx.engine) {
            run_as_command(cx, |cx| promise.invoke_handler(cx));
        }
    });
}

/// Returns the maximum time that the event loop may sleep for modules. Call it after marking the main thread as
/// sleeping in the notifier.
#[inline]
pub fn get_max_sleep_duration(engine: &Engine) -> Option<Duration> {
    engine.post_command_hook?;
    let get_time_until = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
    if job_queue::is_empty() { timers::get_next_deadline().map(get_time_until) } else { Some(Duration::ZERO) }
}

/// Fires the cron loop event.
pub fn run_cron(engine: &mut Engine, host: &mut dyn Host, hz: u32) {
    run_if_modules_loaded(engine, host, |cx| run_as_command(cx, |cx| events::fire_cron_event(cx, hz)));
}

/// Fires the loading event with `subevent`.
pub fn notify_loading(engine: &mut Engine, host: &mut dyn Host, subevent: LoadingSubevent) {
    run_if_modules_loaded(engine, host, |cx| {
        if let LoadingSubevent::Ended = subevent {
            notifications::notify_loaded_keys(cx);
        }
        events::fire_event(cx, ServerEventType::Loading, subevent as u64);
    });
}

/// Notifies modules that the dataset is about to be replaced, as a flush followed by a loading start event.
pub fn notify_reload_start(engine: &mut Engine, host: &mut dyn Host, start_subevent: LoadingSubevent) {
    run_if_modules_loaded(engine, host, |cx| events::with_flush_events(cx, None, true, |_| {}));
    notify_loading(engine, host, start_subevent);
}

/// Fires the shutdown event.
pub fn notify_shutdown(engine: &mut Engine, host: &mut dyn Host) {
    run_if_modules_loaded(engine, host, |cx| fire_event_as_command(cx, ServerEventType::Shutdown, 0));
}
