//! RDB decoding errors.

use std::{fmt, io};

use super::RdbVersion;

/// The cause of a decoding error.
#[derive(Debug)]
pub enum RdbErrorKind {
    /// Reading from the source failed.
    Io(io::Error),
    /// The input ended unexpectedly.
    Truncated,
    /// The input does not start with an RDB header.
    NotRdb,
    /// The RDB version is newer than any supported version.
    UnsupportedVersion(RdbVersion),
    /// The checksum does not match.
    ChecksumMismatch,
    /// The input is invalid: no server writes such data. The string describes the defect.
    Malformed(&'static str),
    /// The input uses a feature that ternkv does not support. The string names the feature.
    Unsupported(String),
}

/// The result of decoding.
pub type Result<T = ()> = std::result::Result<T, RdbErrorKind>;

/// Returns a `Malformed` error with `description` if `condition` is false.
#[inline]
pub fn ensure_valid(condition: bool, description: &'static str) -> Result {
    condition.ok_or(RdbErrorKind::Malformed(description))
}

impl fmt::Display for RdbErrorKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(formatter),
            Self::Truncated => formatter.write_str("unexpected end of data"),
            Self::NotRdb => formatter.write_str("not an RDB file"),
            Self::UnsupportedVersion(version) => write!(formatter, "unknown RDB version {version}"),
            Self::ChecksumMismatch => formatter.write_str("checksum mismatch"),
            Self::Malformed(description) => write!(formatter, "corrupt data: {description}"),
            Self::Unsupported(description) => write!(formatter, "ternkv cannot load {description}"),
        }
    }
}

/// A decoding error and its location in the file.
#[derive(Debug)]
pub struct RdbError {
    pub kind: RdbErrorKind,
    /// The number of bytes that had been read when the error was detected.
    pub offset: u64,
    /// The key whose value was being read.
    pub key: Option<Vec<u8>>,
}

impl fmt::Display for RdbError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, at offset {}", self.kind, self.offset)?;
        self.key.as_ref().map_or(Ok(()), |key| write!(formatter, ", in key {}", quote_for_log(key)))
    }
}

impl std::error::Error for RdbError {}

/// Returns the first 128 bytes of `key`, quoted and escaped for a log line, or a placeholder if
/// `hide-user-data-from-log` is set.
pub fn quote_for_log(key: &[u8]) -> String {
    if crate::config::is_user_data_hidden() {
        return "(redacted)".to_owned();
    }
    format!("\"{}\"", key[..key.len().min(128)].escape_ascii())
}
