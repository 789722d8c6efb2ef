//! Counts the process's allocated bytes, cheaply enough to read before every command.
//!
//! Each thread keeps a thread-local delta, and adds it to the global counter every few kilobytes. A
//! [`MaxmemoryExemption`] subtracts transient memory, such as a buffer waiting to be written to disk, from the count.

use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

/// The maximum thread-local delta. Unit tests share a process, so they never flush their deltas.
const FLUSH_THRESHOLD_BYTES: usize = if cfg!(test) { usize::MAX / 2 } else { 8 * 1024 };

static COUNTED_BYTES: CachePadded<AtomicIsize> = CachePadded::new(AtomicIsize::new(0));
static EXEMPT_BYTES: CachePadded<AtomicIsize> = CachePadded::new(AtomicIsize::new(0));

thread_local! {
    static THREAD_DELTA_BYTES: Cell<isize> = const { Cell::new(0) };
    /// The sum of the deltas that the thread has added to the global counters.
    static THREAD_FLUSHED_BYTES: Cell<isize> = const { Cell::new(0) };
    /// Zero before the thread's [`ThreadExitGuard`] is initialised and after it is dropped.
    static MAX_THREAD_DELTA_BYTES: Cell<usize> = const { Cell::new(0) };
    /// The bytes that the thread's [`ThreadExemption`] covers, if it has one. Negative after a net free.
    static THREAD_EXEMPT_BYTES: Cell<Option<isize>> = const { Cell::new(None) };
    static THREAD_EXIT_GUARD: ThreadExitGuard = const { ThreadExitGuard };
}

/// Flushes the thread's delta when the thread exits.
struct ThreadExitGuard;

impl Drop for ThreadExitGuard {
    fn drop(&mut self) {
        if !cfg!(test) {
            flush_thread_delta();
        }
    }
}

#[inline]
pub(super) fn add_bytes(bytes: isize) {
    THREAD_DELTA_BYTES.set(THREAD_DELTA_BYTES.get() + bytes);
    if THREAD_DELTA_BYTES.get().unsigned_abs() > MAX_THREAD_DELTA_BYTES.get() {
        flush_thread_delta();
    }
}

#[cold]
fn flush_thread_delta() {
    MAX_THREAD_DELTA_BYTES.set(if THREAD_EXIT_GUARD.try_with(|_| ()).is_ok() { FLUSH_THRESHOLD_BYTES } else { 0 });
    match THREAD_EXEMPT_BYTES.get() {
        _ if cfg!(test) => {}
        None => move_thread_delta_to(&COUNTED_BYTES),
        Some(exempt_bytes) => {
            THREAD_EXEMPT_BYTES.set(Some(exempt_bytes + THREAD_DELTA_BYTES.get()));
            move_thread_delta_to(&EXEMPT_BYTES);
        }
    }
}

#[inline]
fn move_thread_delta_to(counter: &AtomicIsize) {
    let delta_bytes = THREAD_DELTA_BYTES.take();
    THREAD_FLUSHED_BYTES.set(THREAD_FLUSHED_BYTES.get() + delta_bytes);
    counter.fetch_add(delta_bytes, Relaxed);
}

/// Returns the bytes that the calling thread has allocated, less those that it has freed or exempted with a
/// [`MaxmemoryExemption`].
pub fn get_thread_net_bytes() -> isize {
    THREAD_FLUSHED_BYTES.get() + THREAD_DELTA_BYTES.get()
}

/// After this call, only [`flush_thread_counter`] adds the thread's delta to the global counter. A buffer that the
/// thread grows and then exempts is therefore never counted towards `maxmemory` in between.
pub fn disable_automatic_counter_flush() {
    flush_thread_delta();
    MAX_THREAD_DELTA_BYTES.set(usize::MAX);
}

/// Adds the thread's delta to the global counter if it exceeds `FLUSH_THRESHOLD_BYTES`.
#[inline]
pub fn flush_thread_counter() {
    if THREAD_DELTA_BYTES.get().unsigned_abs() > FLUSH_THRESHOLD_BYTES {
        move_thread_delta_to(&COUNTED_BYTES);
    }
}

/// Returns the allocated bytes that count towards `maxmemory`.
#[inline]
pub fn get_counted_bytes() -> usize {
    (COUNTED_BYTES.load(Relaxed) + THREAD_DELTA_BYTES.get()).max(0) as usize
}

/// Returns the allocated bytes that are exempt from `maxmemory`.
pub fn get_exempt_bytes() -> usize {
    EXEMPT_BYTES.load(Relaxed).max(0) as usize
}

/// Returns all allocated bytes.
pub fn get_used_bytes() -> usize {
    (COUNTED_BYTES.load(Relaxed) + THREAD_DELTA_BYTES.get() + EXEMPT_BYTES.load(Relaxed)).max(0) as usize
}

/// RAII guard that exempts a number of bytes from `maxmemory`. Store it with the memory that it covers, and drop it
/// after that memory, on any thread.
#[derive(Debug, Default)]
pub struct MaxmemoryExemption(usize);

impl MaxmemoryExemption {
    /// Exempts `bytes`.
    pub fn new(bytes: usize) -> Self {
        let mut exemption = Self(0);
        exemption.set_bytes(bytes);
        exemption
    }

    /// Returns the number of exempted bytes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0
    }

    /// Changes the number of exempted bytes to `bytes`.
    #[inline]
    pub fn set_bytes(&mut self, bytes: usize) {
        let delta_bytes = bytes as isize - std::mem::replace(&mut self.0, bytes) as isize;
        if delta_bytes != 0 {
            EXEMPT_BYTES.fetch_add(delta_bytes, Relaxed);
            add_bytes(-delta_bytes);
        }
    }
}

/// Exempts from `maxmemory` the net bytes that the calling thread allocates until [`ThreadExemption::finish`].
///
/// Meanwhile, a [`MaxmemoryExemption`] that the thread creates takes over some of those bytes, and one that it drops
/// adds to them.
#[must_use]
pub struct ThreadExemption(());

impl ThreadExemption {
    pub fn begin() -> Self {
        flush_thread_delta();
        THREAD_EXEMPT_BYTES.set(Some(0));
        Self(())
    }

    /// Returns the bytes that the calling thread's exemption covers so far.
    pub fn get_current_bytes() -> usize {
        THREAD_EXEMPT_BYTES.get().map_or(0, |bytes| (bytes + THREAD_DELTA_BYTES.get()).max(0) as usize)
    }

    /// Returns the exemption of the bytes that are still allocated.
    pub fn finish(self) -> MaxmemoryExemption {
        flush_thread_delta();
        let net_bytes = THREAD_EXEMPT_BYTES.take().unwrap_or(0);
        EXEMPT_BYTES.fetch_sub(net_bytes.min(0), Relaxed);
        COUNTED_BYTES.fetch_add(net_bytes.min(0), Relaxed);
        MaxmemoryExemption(net_bytes.max(0) as usize)
    }
}

impl Drop for MaxmemoryExemption {
    #[inline]
    fn drop(&mut self) {
        self.set_bytes(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counter_tracks_allocations_and_exemptions() {
        let baseline_allocation = Vec::<u8>::with_capacity(1 << 20);
        let initial_bytes = get_counted_bytes();
        let mut bytes = Vec::<u8>::with_capacity(100);
        assert_eq!(get_counted_bytes() - initial_bytes, 112);
        bytes.reserve_exact(1000);
        assert_eq!(get_counted_bytes() - initial_bytes, 1024);
        let exemption = MaxmemoryExemption::new(1000);
        assert_eq!(get_counted_bytes() - initial_bytes, 24);
        drop((bytes, exemption));
        assert_eq!(get_counted_bytes(), initial_bytes);
        drop(baseline_allocation);
    }
}
