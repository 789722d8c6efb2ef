//! The module allocation API. Allocations count toward `used_memory` and `maxmemory`.

use std::alloc::{Layout, handle_alloc_error};
use std::ptr;

use super::abi::CStrPtr;
use super::api::functions;
use super::context::ModuleContext;
use super::global_lock::with_server;
use crate::store::allocator::{self, raw};

functions! {
    Alloc: alloc,
    TryAlloc: try_alloc,
    Calloc: calloc,
    TryCalloc: try_calloc,
    Realloc: realloc,
    TryRealloc: try_realloc,
    Free: free,
    Strdup: strdup,
    MallocSize: malloc_size,
    MallocUsableSize: malloc_size,
    PoolAlloc: pool_alloc,
    AutoMemory: enable_auto_memory,
    GetUsedMemoryRatio: get_used_memory_ratio,
}

/// Aborts on allocation failure: the API functions without `Try` never return null.
fn abort_if_null(address: *mut u8) -> *mut u8 {
    if address.is_null() { handle_alloc_error(Layout::new::<u8>()) } else { address }
}

extern "C" fn try_alloc(size: usize) -> *mut u8 {
    raw::allocate_block(size, false)
}

pub extern "C" fn alloc(size: usize) -> *mut u8 {
    abort_if_null(try_alloc(size))
}

extern "C" fn try_calloc(count: usize, size: usize) -> *mut u8 {
    raw::allocate_block(count.saturating_mul(size), true)
}

extern "C" fn calloc(count: usize, size: usize) -> *mut u8 {
    abort_if_null(try_calloc(count, size))
}

/// # Safety
/// As for [`free`].
unsafe extern "C" fn try_realloc(address: *mut u8, size: usize) -> *mut u8 {
    match size {
        _ if address.is_null() => try_alloc(size),
        0 => {
            // SAFETY: guaranteed by the caller.
            unsafe { free(address) };
            ptr::null_mut()
        }
        // SAFETY: guaranteed by the caller.
        _ => unsafe { raw::reallocate_block(address, size) },
    }
}

/// # Safety
/// As for [`free`].
unsafe extern "C" fn realloc(address: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: guaranteed by the caller.
    let new_address = unsafe { try_realloc(address, size) };
    if size == 0 { new_address } else { abort_if_null(new_address) }
}

/// # Safety
/// `address` must be null, or allocated by this API and not yet freed.
unsafe extern "C" fn free(address: *mut u8) {
    if !address.is_null() {
        // SAFETY: guaranteed by the caller.
        unsafe { raw::free_block(address) }
    }
}

/// # Safety
/// As for [`free`].
unsafe extern "C" fn malloc_size(address: *mut u8) -> usize {
    // SAFETY: guaranteed by the caller.
    if address.is_null() { 0 } else { unsafe { raw::get_usable_size(address) } }
}

/// Returns a NUL-terminated copy of `bytes`, which the module must free.
pub fn duplicate_bytes(bytes: &[u8]) -> *mut u8 {
    let copy = calloc(bytes.len() + 1, 1);
    // SAFETY: the new allocation is longer than `bytes`.
    unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    copy
}

extern "C" fn strdup(text: CStrPtr) -> *mut u8 {
    duplicate_bytes(text.as_bytes())
}

extern "C" fn pool_alloc(ctx: &ModuleContext, size: usize) -> *mut u128 {
    let mut block = vec![0; size.div_ceil(size_of::<u128>())];
    let address = if size == 0 { ptr::null_mut() } else { block.as_mut_ptr() };
    ctx.auto_memory.pool.borrow_mut().push(block);
    address
}

extern "C" fn enable_auto_memory(ctx: &ModuleContext) {
    ctx.auto_memory.is_enabled.set(true);
}

/// Returns used memory divided by `maxmemory`, or 0 if `maxmemory` is not set.
pub extern "C" fn get_used_memory_ratio() -> f32 {
    let limit = with_server(|cx| cx.config().maxmemory).filter(|&limit| limit > 0);
    limit.map_or(0.0, |limit| allocator::get_counted_bytes() as f32 / limit as f32)
}
