//! Module timers and the timeouts of clients blocked by modules. Each tick checks only the earliest deadline.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::{ApiStatus, NonPoisoningMutex, OpaquePtr, OutParam};
use super::api::functions;
use super::blocking::BlockedClient;
use super::context::ModuleContext;
use super::loading::Module;
use crate::engine::Context;

functions! {
    CreateTimer: create_timer,
    StopTimer: stop_timer,
    GetTimerInfo: get_timer_info,
}

/// Effectively infinite, but small enough not to overflow an `Instant`.
const MAX_DELAY_MS: i64 = 1 << 42;

pub enum Timer {
    Callback {
        module: Option<&'static Module>,
        db: usize,
        callback: extern "C" fn(&ModuleContext, OpaquePtr),
        private_data: OpaquePtr,
    },
    Timeout(Arc<BlockedClient>),
}

struct TimerQueue {
    queue: BTreeMap<(Instant, u64), Timer>,
    deadlines: BTreeMap<u64, Instant>,
    last_id: u64,
}

static TIMERS: NonPoisoningMutex<TimerQueue> =
    NonPoisoningMutex::new(TimerQueue { queue: BTreeMap::new(), deadlines: BTreeMap::new(), last_id: 0 });

impl Timer {
    pub fn run_callback(self, cx: &mut Context) {
        match self {
            Self::Callback { module, db, callback, private_data } => {
                ModuleContext::new(module, db).run_callback(cx, |ctx| callback(ctx, private_data))
            }
            Self::Timeout(blocked_client) => blocked_client.handle_timeout(cx),
        }
    }

    fn is_owned_by(&self, owner: &Module) -> bool {
        matches!(self, Self::Callback { module, .. } if owner.is_same_as(*module))
    }
}

fn add_timer(timer: Timer, delay_ms: i64) -> u64 {
    let deadline = Instant::now() + Duration::from_millis(delay_ms.clamp(0, MAX_DELAY_MS) as u64);
    let mut timers = TIMERS.lock();
    timers.last_id += 1;
    let id = timers.last_id;
    timers.deadlines.insert(id, deadline);
    timers.queue.insert((deadline, id), timer);
    id
}

pub fn add_blocked_client_timeout(blocked_client: Arc<BlockedClient>, delay_ms: i64) -> u64 {
    add_timer(Timer::Timeout(blocked_client), delay_ms)
}

pub fn cancel_timer(id: u64) -> Option<Timer> {
    let mut timers = TIMERS.lock();
    let deadline = timers.deadlines.remove(&id)?;
    timers.queue.remove(&(deadline, id))
}

fn get_earliest_timer() -> Option<(Instant, u64)> {
    TIMERS.lock().queue.first_key_value().map(|(key, _)| *key)
}

pub fn get_next_deadline() -> Option<Instant> {
    get_earliest_timer().map(|(deadline, _)| deadline)
}

pub fn pop_expired_timer(now: Instant) -> Option<Timer> {
    get_earliest_timer().filter(|(deadline, _)| *deadline < now).and_then(|(_, id)| cancel_timer(id))
}

pub fn has_module_timers(module: &Module) -> bool {
    TIMERS.lock().queue.values().any(|timer| timer.is_owned_by(module))
}

pub fn remove_module_timers(module: &Module) {
    let TimerQueue { queue, deadlines, .. } = &mut *TIMERS.lock();
    queue.extract_if(.., |_, timer| timer.is_owned_by(module)).for_each(|((_, id), _)| _ = deadlines.remove(&id));
}

extern "C" fn create_timer(
    ctx: &ModuleContext,
    delay_ms: i64,
    callback: extern "C" fn(&ModuleContext, OpaquePtr),
    private_data: OpaquePtr,
) -> u64 {
    add_timer(Timer::Callback { module: ctx.module, db: ctx.db.get(), callback, private_data }, delay_ms)
}

/// Returns the deadline and private data of timer `id`, unless it belongs to another module.
fn find_timer(ctx: &ModuleContext, id: u64) -> Option<(Instant, OpaquePtr)> {
    let timers = TIMERS.lock();
    let deadline = *timers.deadlines.get(&id)?;
    match timers.queue.get(&(deadline, id))? {
        Timer::Callback { module, private_data, .. } if module.is_none_or(|it| it.is_same_as(ctx.module)) => {
            Some((deadline, *private_data))
        }
        _ => None,
    }
}

extern "C" fn stop_timer(ctx: &ModuleContext, id: u64, private_data: OutParam<OpaquePtr>) -> ApiStatus {
    find_timer(ctx, id)
        .inspect(|timer_info| private_data.set(timer_info.1))
        .and_then(|_| cancel_timer(id))
        .is_some()
        .into()
}

extern "C" fn get_timer_info(
    ctx: &ModuleContext,
    id: u64,
    remaining_ms: OutParam<u64>,
    private_data: OutParam<OpaquePtr>,
) -> ApiStatus {
    let found = find_timer(ctx, id).map(|(deadline, found)| {
        remaining_ms.set(deadline.saturating_duration_since(Instant::now()).as_millis() as u64);
        private_data.set(found);
    });
    found.into()
}
