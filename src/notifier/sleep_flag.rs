//! Selects the producer that must wake the consumer, so that no wakeup is lost or duplicated.
//!
//! The consumer writes the flag and then reads its queues; a producer writes a queue and then reads the flag. With a
//! sequentially consistent fence between the two steps on both sides, at least one side observes the other's write.
//! Acquire/release ordering is insufficient: it allows a load to be reordered before an earlier store.
//!
//! The atomics are imported from the parent module so that `loom_tests.rs` can compile this file with loom's atomics.

use super::atomic::{AtomicBool, Ordering, fence};

pub struct SleepFlag {
    needs_wakeup: AtomicBool,
}

impl SleepFlag {
    pub fn new() -> Self {
        Self { needs_wakeup: AtomicBool::new(false) }
    }

    #[inline]
    pub fn set_sleeping(&self) {
        self.needs_wakeup.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    #[inline]
    pub fn clear_sleeping(&self) {
        self.needs_wakeup.store(false, Ordering::Relaxed);
    }

    /// Returns true to at most one caller per `set_sleeping` call. That caller must wake the consumer.
    #[inline]
    pub fn claim_wakeup(&self) -> bool {
        fence(Ordering::SeqCst);
        // Loading first keeps the cache line shared while the consumer is busy. A swap would write even if the flag is
        // already clear, and loom cannot order that write against the next `set_sleeping`.
        self.needs_wakeup.load(Ordering::Relaxed)
            && self.needs_wakeup.compare_exchange(true, false, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }
}
