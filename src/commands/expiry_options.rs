//! Parsing of expiry time options (EX, PX, EXAT, PXAT) and expiry conditions (NX, XX, GT, LT).
//!
//! Valid ranges and option combinations differ between commands, so each command checks its own.

use crate::engine::{Args, Error, Result};
use crate::store::Millis;

/// The unit of a time argument, and whether it is relative or absolute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeFormat {
    /// Seconds from now, as in EX, EXPIRE and TTL.
    Seconds,
    /// Milliseconds from now, as in PX, PEXPIRE and PTTL.
    Milliseconds,
    /// Unix time in seconds, as in EXAT, EXPIREAT and EXPIRETIME.
    UnixSeconds,
    /// Unix time in milliseconds, as in PXAT, PEXPIREAT and PEXPIRETIME.
    UnixMilliseconds,
}

impl TimeFormat {
    /// Parses the option name EX, PX, EXAT or PXAT.
    #[inline]
    pub fn from_option(option: &[u8]) -> Option<Self> {
        let formats = [
            ("ex", Self::Seconds),
            ("px", Self::Milliseconds),
            ("exat", Self::UnixSeconds),
            ("pxat", Self::UnixMilliseconds),
        ];
        match_keyword(option, formats)
    }

    /// Returns the number of milliseconds per unit.
    #[inline]
    pub fn unit_ms(self) -> Millis {
        if matches!(self, Self::Seconds | Self::UnixSeconds) { 1000 } else { 1 }
    }

    /// Returns the Unix time that the value 0 denotes: `now` for relative formats, otherwise 0.
    #[inline]
    pub fn base_time_ms(self, now: Millis) -> Millis {
        if matches!(self, Self::Seconds | Self::Milliseconds) { now } else { 0 }
    }

    /// Converts `number` to an absolute expiry time. Returns `None` on overflow.
    #[inline]
    pub fn to_expires_at(self, number: i64, now: Millis) -> Option<Millis> {
        number.checked_mul(self.unit_ms())?.checked_add(self.base_time_ms(now))
    }

    /// Parses the argument at `index` into an absolute expiry time, for string commands, which accept only positive
    /// values.
    #[inline]
    pub fn parse_positive_expiry(self, args: &Args, index: usize, now: Millis) -> Result<Millis> {
        let number = Some(args.parse_integer(index)?).filter(|&number| number > 0);
        number.and_then(|number| self.to_expires_at(number, now)).ok_or_else(|| build_invalid_expire_error(args))
    }
}

/// Builds the "invalid expire time" error for the command in `args`.
#[cold]
pub fn build_invalid_expire_error(args: &Args) -> Error {
    format!("ERR invalid expire time in '{}' command", String::from_utf8_lossy(&args[0]).to_lowercase()).into()
}

/// The condition under which an expiry time may be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpireCondition {
    /// Only if no expiry time is set.
    Nx,
    /// Only if an expiry time is set.
    Xx,
    /// Only if the new expiry time is later. No expiry time counts as infinity.
    Gt,
    /// Only if the new expiry time is earlier.
    Lt,
}

impl ExpireCondition {
    /// Parses the option name NX, XX, GT or LT.
    pub fn from_option(option: &[u8]) -> Option<Self> {
        match_keyword(option, [("nx", Self::Nx), ("xx", Self::Xx), ("gt", Self::Gt), ("lt", Self::Lt)])
    }

    /// Returns true if `new_expires_at` may replace `current_expires_at`.
    #[inline]
    pub fn is_satisfied(self, current_expires_at: Option<Millis>, new_expires_at: Millis) -> bool {
        match self {
            Self::Nx => current_expires_at.is_none(),
            Self::Xx => current_expires_at.is_some(),
            Self::Gt => current_expires_at.is_some_and(|current_expires_at| new_expires_at > current_expires_at),
            Self::Lt => current_expires_at.is_none_or(|current_expires_at| new_expires_at < current_expires_at),
        }
    }
}

/// Returns the value in `choices` whose name equals `keyword`, ignoring ASCII case.
#[inline]
pub fn match_keyword<T, const N: usize>(keyword: &[u8], choices: [(&str, T); N]) -> Option<T> {
    choices.into_iter().find(|(name, _)| keyword.eq_ignore_ascii_case(name.as_bytes())).map(|(_, choice)| choice)
}
