//! The error for a setting that is valid but cannot take effect, such as a port that is in use.

/// A valid setting that could not be applied.
#[derive(Debug)]
pub struct ConfigApplyError {
    pub setting: &'static str,
    pub reason: String,
}

/// Returns the error for a `setting` that could not be applied because of `reason`.
pub fn create_apply_error(setting: &'static str, reason: impl ToString) -> ConfigApplyError {
    ConfigApplyError { setting, reason: reason.to_string() }
}
