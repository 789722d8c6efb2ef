//! Codecs for values that need not be UTF-8, since a redis.conf can contain any bytes. Every setting is parsed through
//! [`ByteCodec`]. The codecs for passwords and paths implement it directly; the others implement [`TextCodec`], and
//! require UTF-8.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::codec::{Text, TextCodec, get_single_arg};
use super::value_domain::ValueDomain;
use crate::protocol::quoting;

/// One argument of a directive.
pub type ConfigArg = Vec<u8>;

/// Joins `args` with spaces, quoting any that would not otherwise round-trip. The result is UTF-8.
pub(super) fn join_args<'a>(args: impl IntoIterator<Item = &'a ConfigArg>) -> Vec<u8> {
    let is_safe_unquoted =
        |character: char| !character.is_control() && !character.is_whitespace() && !"\"'".contains(character);
    let format_arg = |arg: &ConfigArg| match str::from_utf8(arg) {
        Ok(text) if !text.is_empty() && text.chars().all(is_safe_unquoted) => text.to_owned(),
        _ => {
            let mut quoted_arg = String::new();
            quoting::append_quoted(arg, &mut quoted_arg);
            quoted_arg
        }
    };
    Vec::from_iter(args.into_iter().map(format_arg)).join(" ").into()
}

/// Parses and formats setting values of type `T` as bytes.
pub(super) trait ByteCodec<T> {
    /// Parses `value`. An error message must not include `value`.
    fn parse_value(&self, value: &[u8]) -> Result<T, String>;

    /// Formats `value` as CONFIG GET does. `parse_value` must accept the result.
    fn format_value(&self, value: &T) -> Vec<u8>;

    /// Returns a Markdown description of the accepted values.
    fn document_values(&self) -> String;

    /// See [`TextCodec::get_domain`].
    fn get_value_domain(&self) -> ValueDomain {
        ValueDomain::String
    }

    /// See [`TextCodec::parse_update`].
    fn parse_line(&self, args: &[ConfigArg], _current: &T, _is_repeated: bool) -> Result<T, String> {
        self.parse_value(get_single_arg(args)?)
    }

    /// See [`TextCodec::is_free_text`].
    fn needs_toml_string(&self) -> bool {
        true
    }
}

pub(super) fn decode_utf8(value: &[u8]) -> Result<&str, String> {
    str::from_utf8(value).map_err(|_| "argument must be valid UTF-8".to_owned())
}

impl<T, K: TextCodec<T>> ByteCodec<T> for K {
    fn parse_value(&self, value: &[u8]) -> Result<T, String> {
        self.parse(decode_utf8(value)?)
    }

    fn format_value(&self, value: &T) -> Vec<u8> {
        self.format_text(value).into()
    }

    fn get_value_domain(&self) -> ValueDomain {
        self.get_domain()
    }

    fn document_values(&self) -> String {
        self.document_syntax()
    }

    fn parse_line(&self, args: &[ConfigArg], current_value: &T, is_repeated: bool) -> Result<T, String> {
        let args: Result<Vec<_>, _> = args.iter().map(|arg| decode_utf8(arg).map(str::to_owned)).collect();
        self.parse_update(&args?, current_value, is_repeated)
    }

    fn needs_toml_string(&self) -> bool {
        self.is_free_text()
    }
}

impl ByteCodec<Vec<u8>> for Text {
    fn parse_value(&self, value: &[u8]) -> Result<Vec<u8>, String> {
        Ok(value.to_vec())
    }

    fn format_value(&self, value: &Vec<u8>) -> Vec<u8> {
        value.clone()
    }

    fn document_values(&self) -> String {
        "text".to_owned()
    }
}

impl ByteCodec<Option<PathBuf>> for Text {
    fn parse_value(&self, value: &[u8]) -> Result<Option<PathBuf>, String> {
        Ok((!value.is_empty()).then(|| OsStr::from_bytes(value).into()))
    }

    fn format_value(&self, value: &Option<PathBuf>) -> Vec<u8> {
        value.as_ref().map(|path| path.as_os_str().as_bytes().to_vec()).unwrap_or_default()
    }

    fn document_values(&self) -> String {
        "a path".to_owned()
    }
}

/// The codec for an existing directory, which is stored as an absolute path.
pub(super) struct ExistingDirectory;

impl ByteCodec<PathBuf> for ExistingDirectory {
    fn parse_value(&self, value: &[u8]) -> Result<PathBuf, String> {
        match std::fs::canonicalize(OsStr::from_bytes(value)) {
            Ok(path) if path.is_dir() => Ok(path),
            Ok(_) => Err("Not a directory".to_owned()),
            // The default must be valid even if the working directory has been deleted.
            Err(_) if value == b"." => Ok(".".into()),
            Err(error) => Err(error.to_string().split(" (os error").next().unwrap_or_default().to_owned()),
        }
    }

    fn format_value(&self, value: &PathBuf) -> Vec<u8> {
        value.as_os_str().as_bytes().to_vec()
    }

    fn get_value_domain(&self) -> ValueDomain {
        ValueDomain::Special
    }

    fn document_values(&self) -> String {
        "a directory".to_owned()
    }
}

/// The codec for a [`FileName`](super::storage::FileName) that need not be UTF-8.
pub(super) struct ByteFileName {
    pub setting: &'static str,
    pub may_be_empty: bool,
}

impl ByteCodec<OsString> for ByteFileName {
    fn parse_value(&self, value: &[u8]) -> Result<OsString, String> {
        if !(self.may_be_empty && value.is_empty()) {
            super::storage::FileName(self.setting).parse(&String::from_utf8_lossy(value))?;
        }
        Ok(OsStr::from_bytes(value).to_owned())
    }

    fn format_value(&self, value: &OsString) -> Vec<u8> {
        value.as_bytes().to_vec()
    }

    fn document_values(&self) -> String {
        super::storage::FileName(self.setting).document_syntax()
    }
}
