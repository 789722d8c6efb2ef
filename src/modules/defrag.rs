//! The module API for active defragmentation, which `store/defrag.rs` describes. The callbacks have no server access.

use std::cell::Cell;
use std::ffi::{c_int, c_ulong};
use std::ptr;
use std::time::{Duration, Instant};

use super::abi::{ApiStatus, NonPoisoningMutex, OpaquePtr, OutParam};
use super::api::functions;
use super::context::ModuleContext;
use super::loading::Module;
use super::memory;
use super::strings::{ModuleStr, ModuleString};
use crate::store::MAX_RELOCATED_BYTES;
use crate::store::allocator::raw;

functions! {
    RegisterDefragFunc: register_defrag_func,
    RegisterDefragCallbacks: register_defrag_callbacks,
    DefragAlloc: defrag_alloc,
    DefragRedisModuleString: defrag_module_string,
    DefragShouldStop: defrag_should_stop,
    DefragCursorSet: defrag_cursor_set,
    DefragCursorGet: defrag_cursor_get,
}

/// The time after which a data type's callback is asked to return.
const MAX_STEP_DURATION: Duration = Duration::from_micros(50);

/// The `defrag` callback of a data type. It may replace the value's pointer, and returns nonzero if work remains.
pub type TypeDefragFn = extern "C" fn(&DefragContext, ModuleStr, &mut OpaquePtr) -> c_int;
type GlobalDefragFn = extern "C" fn(&DefragContext);

/// The points of a pass at which global callbacks run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DefragStage {
    Start,
    /// All keys have been visited, and modules relocate their global data.
    GlobalData,
    /// The pass is complete or cancelled.
    End,
}

static CALLBACKS: NonPoisoningMutex<Vec<(&'static Module, DefragStage, GlobalDefragFn)>> =
    NonPoisoningMutex::new(Vec::new());

/// `RedisModuleDefragCtx`.
pub struct DefragContext {
    /// The deadline and the cursor. `None` in a global callback, which cannot be resumed.
    progress: Option<(Instant, Cell<c_ulong>)>,
}

/// Runs one step of `callback` on the `value` of `key`. The cursors are those of `Object::defragment_allocations`: the
/// module's own cursor plus one, because that may be zero although work remains.
pub fn defragment_value(callback: TypeDefragFn, key: &[u8], value: &mut OpaquePtr, cursor: u64) -> u64 {
    let module_cursor = Cell::new(cursor.saturating_sub(1));
    let ctx = DefragContext { progress: Some((Instant::now() + MAX_STEP_DURATION, module_cursor)) };
    let has_more_work = callback(&ctx, *ModuleString::new(key), value) != 0;
    ctx.progress.filter(|_| has_more_work).map_or(0, |(_, module_cursor)| module_cursor.get().wrapping_add(1))
}

/// Calls the global callbacks of all modules for `stage`.
pub fn run_defrag_callbacks(stage: DefragStage) {
    let callbacks = CALLBACKS.lock().clone();
    for (_, _, callback) in callbacks.into_iter().filter(|&(_, callback_stage, _)| callback_stage == stage) {
        callback(&DefragContext { progress: None });
    }
}

pub fn remove_module_defrag_callbacks(module: &Module) {
    CALLBACKS.lock().retain(|(owner, ..)| !module.is_same_as(Some(owner)));
}

/// Replaces the module's callback for `stage`.
fn set_callback(ctx: &ModuleContext, stage: DefragStage, callback: Option<GlobalDefragFn>) -> Option<()> {
    let (module, mut callbacks) = (ctx.module?, CALLBACKS.lock());
    callbacks.retain(|&(owner, owner_stage, _)| !module.is_same_as(Some(owner)) || owner_stage != stage);
    callbacks.extend(callback.map(|callback| (module, stage, callback)));
    Some(())
}

extern "C" fn register_defrag_func(ctx: &ModuleContext, callback: Option<GlobalDefragFn>) -> ApiStatus {
    set_callback(ctx, DefragStage::GlobalData, callback).into()
}

extern "C" fn register_defrag_callbacks(
    ctx: &ModuleContext,
    on_start: Option<GlobalDefragFn>,
    on_end: Option<GlobalDefragFn>,
) -> ApiStatus {
    set_callback(ctx, DefragStage::Start, on_start).and(set_callback(ctx, DefragStage::End, on_end)).into()
}

/// Moves the allocation at `address` and returns its new address, or null if it has dedicated pages and stays.
///
/// # Safety
/// `address` must have been allocated by the module API, and not been freed.
unsafe extern "C" fn defrag_alloc(_: &DefragContext, address: *mut u8) -> *mut u8 {
    // SAFETY: the caller guarantees that `address` is a live block. The new block is distinct, and has the same size.
    unsafe {
        let size = raw::get_usable_size(address);
        if size > MAX_RELOCATED_BYTES {
            return ptr::null_mut();
        }
        let new_address = memory::alloc(size);
        new_address.copy_from_nonoverlapping(address, size);
        raw::free_block(address);
        new_address
    }
}

/// Returns null if `string` has other references, or is too large to move.
///
/// # Safety
/// The module must own a reference to `string`, which it must not use after a non-null result.
unsafe extern "C" fn defrag_module_string(_: &DefragContext, string: ModuleStr) -> Option<ModuleStr> {
    (string.is_unique() && string.as_bytes().len() <= MAX_RELOCATED_BYTES).then(|| {
        // SAFETY: guaranteed by the caller.
        let old_string = unsafe { string.take_ownership(None) };
        ModuleStr::new_for_module(None, old_string.as_bytes())
    })
}

extern "C" fn defrag_should_stop(ctx: &DefragContext) -> c_int {
    ctx.progress.as_ref().is_some_and(|(deadline, _)| Instant::now() >= *deadline).into()
}

extern "C" fn defrag_cursor_set(ctx: &DefragContext, new_cursor: c_ulong) -> ApiStatus {
    ctx.progress.as_ref().map(|(_, cursor)| cursor.set(new_cursor)).into()
}

extern "C" fn defrag_cursor_get(ctx: &DefragContext, output: OutParam<c_ulong>) -> ApiStatus {
    ctx.progress.as_ref().map(|(_, cursor)| output.set(cursor.get())).into()
}
