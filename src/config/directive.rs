//! A directive, which every source of settings is reduced to, and the errors that refer to its location.

use std::fmt;
use std::path::{Path, PathBuf};

use super::byte_codec::ConfigArg;

/// The name of the directive that reads other files.
pub(super) const INCLUDE_DIRECTIVE: &str = "include";

/// An error from loading the settings. It displays as one line that starts with the source location.
#[derive(Debug)]
pub struct LoadError {
    location: SourceLocation,
    reason: String,
}

impl fmt::Display for LoadError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            SourceLocation::CommandLine => write!(formatter, "command line: {}", self.reason),
            SourceLocation::Line(path, line_number) => {
                write!(formatter, "{}:{line_number}: {}", path.display(), self.reason)
            }
        }
    }
}

impl std::error::Error for LoadError {}

/// The origin of a directive.
#[derive(Clone, Debug)]
pub(super) enum SourceLocation {
    CommandLine,
    Line(PathBuf, usize),
}

impl SourceLocation {
    /// Returns the line of the file at `path` that contains the byte at `offset`.
    pub fn from_byte_offset(path: &Path, contents: &[u8], offset: usize) -> Self {
        Self::Line(path.to_owned(), 1 + contents.iter().take(offset).filter(|byte| **byte == b'\n').count())
    }

    pub fn build_error(&self, reason: impl Into<String>) -> LoadError {
        LoadError { location: self.clone(), reason: reason.into() }
    }
}

/// One line of a redis.conf, one key of a TOML file, or one flag.
pub(super) struct Directive {
    pub location: SourceLocation,
    pub name: String,
    pub args: Vec<ConfigArg>,
}

impl Directive {
    /// Returns true for `save` without arguments. Redis treats it as `save ""`, because launch scripts and templates
    /// often drop an empty argument.
    pub fn is_save_without_args(&self) -> bool {
        self.args.is_empty() && self.name.eq_ignore_ascii_case("save")
    }
}

/// Returns true if `line`, in redis.conf or TOML syntax, is an `include` directive.
pub(super) fn is_include(line: &[u8]) -> bool {
    line.trim_ascii_start()
        .get(..INCLUDE_DIRECTIVE.len())
        .is_some_and(|prefix| prefix.eq_ignore_ascii_case(INCLUDE_DIRECTIVE.as_bytes()))
}
