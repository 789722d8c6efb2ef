//! Error replies.

use std::borrow::Cow;
use std::fmt;

use super::Args;
use crate::store::WrongType;

/// The text of an error reply, starting with its code: `ERR syntax error`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Cow<'static, str>);

/// The result type of command handlers and their helpers.
pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    pub const SYNTAX: Self = Self::new("ERR syntax error");
    pub const WRONG_TYPE: Self = Self::new("WRONGTYPE Operation against a key holding the wrong kind of value");
    pub const NOT_INTEGER: Self = Self::new("ERR value is not an integer or out of range");
    pub const NOT_POSITIVE: Self = Self::new("ERR value is out of range, must be positive");
    pub const NOT_FLOAT: Self = Self::new("ERR value is not a valid float");
    pub const OVERFLOW: Self = Self::new("ERR increment or decrement would overflow");
    pub const LOADING: Self = Self::new("LOADING Redis is loading the dataset in memory");
    /// Ends a deferred command whose result is no longer needed. It is never sent to a client.
    pub const CANCELLED: Self = Self::new("ERR the command was cancelled");
    pub const NO_SUCH_KEY: Self = Self::new("ERR no such key");

    /// Creates an error from a static `text`. For formatted text, convert a `String`.
    pub const fn new(text: &'static str) -> Self {
        Self(Cow::Borrowed(text))
    }

    /// Returns the wrong-arity error for the command with the full name `name`.
    pub fn wrong_arity(name: &str) -> Self {
        format!("ERR wrong number of arguments for '{name}' command").into()
    }

    /// Returns the error for an unknown subcommand in `args`, or one with the wrong number of arguments.
    pub fn subcommand_syntax(args: &Args) -> Self {
        let (subcommand_name, command_name) = (format_excerpt(args.at(1)), format_excerpt(args.at(0)).to_uppercase());
        format!("ERR unknown subcommand or wrong number of arguments for '{subcommand_name}'. Try {command_name} HELP.")
            .into()
    }

    /// Returns true if the error was created by [`Error::new`].
    pub(super) fn is_static(&self) -> bool {
        matches!(self.0, Cow::Borrowed(_))
    }

    /// Returns the full text, including the error code.
    pub fn text(&self) -> &str {
        &self.0
    }

    /// Returns the error code, which is the first word of the text.
    pub fn code(&self) -> &str {
        self.0.split(' ').next().unwrap_or_default()
    }
}

/// Formats user-supplied `bytes` for an error or log message. Truncates them at 128 bytes or at the first NUL byte.
pub fn format_excerpt(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&bytes[..bytes.iter().take(128).take_while(|&&byte| byte != 0).count()])
}

impl From<String> for Error {
    fn from(text: String) -> Self {
        Self(Cow::Owned(text))
    }
}

impl From<WrongType> for Error {
    fn from(_: WrongType) -> Self {
        Self::WRONG_TYPE
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
