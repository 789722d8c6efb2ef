//! `malloc`-style allocation for C code, which passes no size to `free`. These blocks are counted like any other.

use std::ptr;

use tikv_jemalloc_sys::{MALLOCX_ZERO, dallocx, mallocx, rallocx, sallocx};

use super::record_allocation;

/// Allocates at least `size` bytes. Returns null on failure.
pub fn allocate_block(size: usize, should_zero: bool) -> *mut u8 {
    // SAFETY: the size is not zero, and `address` was just allocated.
    unsafe {
        let address = mallocx(size.max(1), if should_zero { MALLOCX_ZERO } else { 0 }).cast::<u8>();
        if address.is_null() { ptr::null_mut() } else { record_allocation(address, get_usable_size(address) as isize) }
    }
}

/// Returns the usable size of the block at `address`.
///
/// # Safety
/// `address` must have been allocated by this module and not freed.
pub unsafe fn get_usable_size(address: *mut u8) -> usize {
    // SAFETY: guaranteed by the caller.
    unsafe { sallocx(address.cast(), 0) }
}

/// Resizes the block at `address` to `size` bytes. On failure, returns null and leaves the block valid.
///
/// # Safety
/// As for [`get_usable_size`].
pub unsafe fn reallocate_block(address: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: guaranteed by the caller; the old size is read before `rallocx` can free the block.
    unsafe {
        let (old_size, new_address) = (get_usable_size(address), rallocx(address.cast(), size.max(1), 0).cast::<u8>());
        if new_address.is_null() {
            new_address
        } else {
            record_allocation(new_address, get_usable_size(new_address) as isize - old_size as isize)
        }
    }
}

/// Frees the block at `address`.
///
/// # Safety
/// As for [`get_usable_size`].
pub unsafe fn free_block(address: *mut u8) {
    // SAFETY: guaranteed by the caller.
    unsafe { dallocx(record_allocation(address, -(get_usable_size(address) as isize)).cast(), 0) }
}
