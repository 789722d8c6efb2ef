//! The artificial delays of `rdb-key-save-delay` and `key-load-delay`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Sleeps for `duration` or until `is_cancelled` is set.
pub fn sleep_unless_cancelled(mut duration: Duration, is_cancelled: &AtomicBool) {
    while !duration.is_zero() && !is_cancelled.load(Ordering::Relaxed) {
        let step = duration.min(Duration::from_millis(10));
        std::thread::sleep(step);
        duration -= step;
    }
}
