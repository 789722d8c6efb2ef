//! The text format of INFO.

use std::fmt::{Display, Write};

/// Builds the text of an INFO reply.
#[derive(Default)]
pub struct InfoBuilder(pub String);

impl InfoBuilder {
    /// Starts the section `title`.
    pub fn write_section_header(&mut self, title: &str) {
        let separator = if self.0.is_empty() { "" } else { "\r\n" };
        let _ = write!(self.0, "{separator}# {title}\r\n");
    }

    /// Writes a `name:value` line. Line breaks in `value` are replaced by spaces, so they cannot inject another field.
    pub fn write_field(&mut self, name: impl Display, value: impl Display) {
        let _ = write!(self.0, "{name}:{}\r\n", value.to_string().replace(['\r', '\n'], " "));
    }

    /// Writes `duration_us` as seconds with six decimal places.
    pub fn write_seconds_field(&mut self, name: impl Display, duration_us: u64) {
        self.write_field(name, format_args!("{}.{:06}", duration_us / 1_000_000, duration_us % 1_000_000));
    }

    /// Writes `bytes` as the field `name`, and in human-readable form as `<name>_human`.
    pub fn write_size_field(&mut self, name: &str, bytes: usize) {
        self.write_field(name, bytes);
        let human_readable_size = match bytes.checked_ilog(1024).unwrap_or(0).min(5) {
            0 => format!("{bytes}B"),
            power => {
                format!("{:.2}{}", bytes as f64 / 1024_f64.powi(power as i32), char::from(b"BKMGTP"[power as usize]))
            }
        };
        self.write_field(format_args!("{name}_human"), human_readable_size);
    }
}
