//! `hide-user-data-from-log` as a process-wide flag, because files are decoded on threads without access to the
//! configuration.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_USER_DATA_HIDDEN: AtomicBool = AtomicBool::new(false);

/// Returns true if keys and arguments must be omitted from log messages.
pub fn is_user_data_hidden() -> bool {
    IS_USER_DATA_HIDDEN.load(Ordering::Relaxed)
}

/// Sets the flag that [`is_user_data_hidden`] returns.
pub fn set_user_data_hidden(is_hidden: bool) {
    IS_USER_DATA_HIDDEN.store(is_hidden, Ordering::Relaxed);
}
