//! The global allocator, jemalloc, and its memory statistics.

mod counter;
pub mod raw;

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::num::NonZeroUsize;
use std::ptr;
use std::sync::{Mutex, PoisonError};

pub use counter::{
    MaxmemoryExemption, ThreadExemption, disable_automatic_counter_flush, flush_thread_counter, get_counted_bytes,
    get_exempt_bytes, get_thread_net_bytes, get_used_bytes,
};
use tikv_jemalloc_sys::{MALLOCX_ALIGN, MALLOCX_ARENA, dallocx, mallocx, rallocx};
use tikv_jemallocator::Jemalloc;

/// Wraps jemalloc to count allocated bytes, and pads each size to its alignment.
///
/// With the padding, [`round_to_size_class`] also gives the size class of a layout whose alignment exceeds [`QUANTUM`].
struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// jemalloc reads its options from this symbol.
///
/// - Huge pages make a lookup in a large table about 10% faster, and are safe because the server does not fork to save.
/// - All data shares one arena, whichever thread loads it, so that any freed slot can be reused.
/// - Without `cache_oblivious`, a large allocation takes no extra page.
/// - The slabs of the size classes that table segments grow through are at least as large as those of small records, so
///   new keys reuse the slabs that growth frees. Returning those to the system would split most huge pages.
/// - `lg_extent_max_active_fit` lets the smallest slab reuse the free pages that [`prefault_free_pages`] creates.
#[cfg(target_os = "linux")]
#[unsafe(export_name = "_rjem_malloc_conf")]
static OPTIONS: &[u8; 135] = b"thp:always,narenas:1,cache_oblivious:false,lg_extent_max_active_fit:12,\
    slab_sizes:4096-4096:7|5120-6144:15|8192-8192:14|10240-12288:15\0";

/// The spacing of the smallest size classes. `.cargo/config.toml` sets 8; a build without that file gets 16.
pub const QUANTUM: usize = if tikv_jemalloc_sys::MALLOC_ALIGNMENT == 8 { 8 } else { 16 };
/// Up to this size, the size classes do not depend on the page size.
const MAX_FIXED_SIZE_CLASS: usize = 16 * 1024;

/// Returns the size class of an allocation of `size` bytes, which is the size that is counted.
#[inline]
pub fn round_to_size_class(size: usize) -> usize {
    let size_class_step = match size {
        ..=8 => 8,
        9..=64 => QUANTUM,
        65..=MAX_FIXED_SIZE_CLASS => 1 << ((size - 1).ilog2() - 2),
        // SAFETY: the size is not zero.
        _ => return unsafe { tikv_jemalloc_sys::nallocx(size, 0) },
    };
    (size + size_class_step - 1) & !(size_class_step - 1)
}

#[inline]
fn get_allocation_size(layout: Layout) -> isize {
    round_to_size_class(layout.pad_to_align().size()) as isize
}

thread_local! {
    static HAS_OWN_ARENA: Cell<bool> = const { Cell::new(false) };
}

/// Returns the flags that direct a large allocation to the data arena, on a thread that has its own arena.
///
/// The buffer of a large request becomes the stored value, so it must be able to reuse the pages of deleted keys.
#[inline]
fn get_data_arena_flags(layout: Layout) -> Option<c_int> {
    (layout.size() > MAX_FIXED_SIZE_CLASS && HAS_OWN_ARENA.get())
        .then(|| MALLOCX_ARENA(0) | MALLOCX_ALIGN(layout.align()))
}

/// Adds `delta_bytes` to the allocation counter unless `address` is null. Returns `address`.
#[inline]
fn record_allocation(address: *mut u8, delta_bytes: isize) -> *mut u8 {
    if !address.is_null() {
        counter::add_bytes(delta_bytes);
    }
    address
}

// SAFETY: every call is forwarded with the layout padded in the same way, so jemalloc receives matching layouts.
unsafe impl GlobalAlloc for CountingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let layout = layout.pad_to_align();
        // SAFETY: the caller's guarantees also hold for the padded layout.
        let address = unsafe {
            match get_data_arena_flags(layout) {
                Some(flags) => mallocx(layout.size(), flags).cast(),
                None => Jemalloc.alloc(layout),
            }
        };
        record_allocation(address, get_allocation_size(layout))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        record_allocation(unsafe { Jemalloc.alloc_zeroed(layout.pad_to_align()) }, get_allocation_size(layout))
    }

    #[inline]
    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        counter::add_bytes(-get_allocation_size(layout));
        // SAFETY: as in `alloc`.
        unsafe { Jemalloc.dealloc(address, layout.pad_to_align()) }
    }

    #[inline]
    unsafe fn realloc(&self, address: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`; the caller guarantees that `size` can be rounded up without overflow.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(size, layout.align()).pad_to_align();
            let address = match get_data_arena_flags(new_layout) {
                Some(flags) => rallocx(address.cast(), new_layout.size(), flags).cast(),
                None => Jemalloc.realloc(address, layout.pad_to_align(), new_layout.size()),
            };
            record_allocation(address, get_allocation_size(new_layout) - get_allocation_size(layout))
        }
    }
}

/// Reads the jemalloc control `name`, and also writes `new_value` to it if that is `Some`.
///
/// # Safety
/// `T` must be the type that jemalloc's manual specifies for `name`.
unsafe fn call_mallctl<T: Default>(name: &CStr, mut new_value: Option<T>) -> Option<T> {
    let (mut old_value, mut size) = (T::default(), size_of::<T>());
    let (new, new_size) = new_value.as_mut().map_or((ptr::null_mut(), 0), |new| (ptr::from_mut(new), size));
    // SAFETY: both buffers hold a `T`, which the caller guarantees to be the control's type.
    let status = unsafe {
        tikv_jemalloc_sys::mallctl(name.as_ptr(), (&raw mut old_value).cast(), &mut size, new.cast(), new_size)
    };
    (status == 0).then_some(old_value)
}

/// Makes a jemalloc background thread purge unused pages, so that purging never blocks the event loop. Call after
/// forking.
pub fn start_background_thread() {
    // SAFETY: these are the types that jemalloc's manual specifies.
    unsafe {
        call_mallctl::<usize>(c"max_background_threads", Some(1));
        call_mallctl::<bool>(c"background_thread", Some(true));
    }
}

/// Keeps glibc's allocator, which only C libraries use, from reserving 64 MB of address space for each thread. Call it
/// before any thread starts.
pub fn limit_system_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this option takes only a number.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives the calling thread its own arena, so that its small buffers neither contend for the data arena's locks nor
/// fragment its pages. Arenas are never destroyed, so a later thread with the same `thread_index` reuses it.
pub fn use_thread_arena(thread_index: usize) {
    static ARENAS_BY_THREAD: Mutex<BTreeMap<usize, Option<u32>>> = Mutex::new(BTreeMap::new());
    let mut arenas = ARENAS_BY_THREAD.lock().unwrap_or_else(PoisonError::into_inner);
    HAS_OWN_ARENA.set(true);
    // SAFETY: these are the types that jemalloc's manual specifies.
    unsafe {
        let arena = arenas.entry(thread_index).or_insert_with(|| call_mallctl::<u32>(c"arenas.create", None));
        arena.and_then(|arena| call_mallctl::<u32>(c"thread.arena", Some(arena)))
    };
}

/// Runs `operation` with the thread cache disabled, so that allocations and frees go directly to the arena.
pub fn run_without_thread_cache<R>(operation: impl FnOnce() -> R) -> R {
    // SAFETY: this is the type that jemalloc's manual specifies.
    let set_cache_enabled = |is_enabled| unsafe { call_mallctl::<bool>(c"thread.tcache.enabled", Some(is_enabled)) };
    let was_enabled = set_cache_enabled(false);
    let result = operation();
    was_enabled.and_then(set_cache_enabled);
    result
}

/// jemalloc's memory statistics, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct AllocatorStats {
    /// The requested bytes, rounded up to size classes.
    pub allocated: usize,
    /// The size of the pages that contain allocations.
    pub active: usize,
    /// `active`, plus allocator metadata and free pages that have not been purged yet.
    pub resident: usize,
}

impl AllocatorStats {
    /// Returns the unused bytes in active pages.
    pub fn fragmentation_bytes(&self) -> usize {
        self.active.saturating_sub(self.allocated)
    }
}

/// Refreshes and reads jemalloc's statistics, which takes a few microseconds.
pub fn read_stats() -> AllocatorStats {
    // SAFETY: these are the types that jemalloc's manual specifies.
    unsafe {
        call_mallctl::<u64>(c"epoch", Some(1));
        let [allocated, active, resident] =
            [c"stats.allocated", c"stats.active", c"stats.resident"].map(|name| call_mallctl(name, None).unwrap_or(0));
        AllocatorStats { allocated, active, resident }
    }
}

/// Returns the size of the free pages that were still resident at the last call of [`read_stats`].
pub fn get_dirty_bytes() -> usize {
    read_page_count_as_bytes(c"stats.arenas.4096.pdirty")
}

/// Like [`get_dirty_bytes`], for the free pages that the kernel may reclaim at any time.
pub fn get_muzzy_bytes() -> usize {
    read_page_count_as_bytes(c"stats.arenas.4096.pmuzzy")
}

/// Reads the statistic `name`, which is a number of pages. Arena index 4096 means all arenas.
fn read_page_count_as_bytes(name: &CStr) -> usize {
    // SAFETY: jemalloc's manual specifies `size_t` for the page size and for page counts.
    [name, c"arenas.page"].map(|name| unsafe { call_mallctl(name, None) }.unwrap_or(0)).iter().product()
}

/// Ensures that the data arena has `byte_count` contiguous free bytes that are resident, so that later allocations
/// cause no page fault. Pages that stay unused are purged like any other free pages.
pub fn prefault_free_pages(byte_count: NonZeroUsize) {
    const MIN_PAGE_BYTES: usize = 4096;
    // SAFETY: the size is not zero, and the writes are within the block, which is freed with the same flags.
    unsafe {
        let flags = MALLOCX_ARENA(0);
        let block = mallocx(byte_count.get(), flags).cast::<u8>();
        if !block.is_null() {
            (0..byte_count.get()).step_by(MIN_PAGE_BYTES).for_each(|offset| block.add(offset).write_volatile(0));
            dallocx(block.cast(), flags);
        }
    }
}

/// Returns every unused page to the operating system. Returns true on success.
pub fn purge_unused_pages() -> bool {
    // SAFETY: this control has no input or output value. Arena index 4096 means all arenas.
    unsafe {
        tikv_jemalloc_sys::mallctl(c"arena.4096.purge".as_ptr(), ptr::null_mut(), ptr::null_mut(), ptr::null_mut(), 0)
            == 0
    }
}

/// Returns the output of jemalloc's `malloc_stats_print`.
pub fn format_stats_report() -> Vec<u8> {
    extern "C" fn append_text(report: *mut std::ffi::c_void, text: *const std::ffi::c_char) {
        // SAFETY: `report` is the vector below, and jemalloc passes a C string.
        unsafe { (*report.cast::<Vec<u8>>()).extend_from_slice(CStr::from_ptr(text).to_bytes()) }
    }
    let mut report = Vec::<u8>::new();
    // SAFETY: the callback runs only during this call, while `report` lives.
    unsafe { tikv_jemalloc_sys::malloc_stats_print(Some(append_text), (&raw mut report).cast(), ptr::null()) };
    report
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefaulted_pages_are_not_counted() {
        let counted_bytes = get_counted_bytes();
        prefault_free_pages(NonZeroUsize::new(1_000_001).unwrap());
        assert_eq!(get_counted_bytes(), counted_bytes);
    }

    #[test]
    fn counted_size_matches_jemalloc_usable_size() {
        for size in (1..=2 * MAX_FIXED_SIZE_CLASS).chain([100_000, 5_000_001]) {
            let block = Vec::<u8>::with_capacity(size);
            // SAFETY: the global allocator made the block, which is still allocated.
            let usable_size = unsafe { tikv_jemallocator::usable_size(block.as_ptr()) };
            assert_eq!(round_to_size_class(size), usable_size, "size = {size}");
        }
    }
}
