//! IFEQ, IFNE, IFDEQ and IFDNE: conditions on a key's string value.

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::commands::expiry_options::match_keyword;
use crate::engine::{Error, InlineLimit, Result};
use crate::store::BYTES_PER_WORK_UNIT;
use crate::store::string::StringRef;

/// How the stored string is compared with the option's argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ValueComparison {
    by_digest: bool,
    expects_equal: bool,
}

impl ValueComparison {
    /// IFEQ.
    pub const EQUAL: Self = Self { by_digest: false, expects_equal: true };

    /// Parses the option name IFEQ, IFNE, IFDEQ or IFDNE.
    pub fn from_option(option: &[u8]) -> Option<Self> {
        let comparisons =
            [("ifeq", (false, true)), ("ifne", (false, false)), ("ifdeq", (true, true)), ("ifdne", (true, false))];
        match_keyword(option, comparisons).map(|(by_digest, expects_equal)| Self { by_digest, expects_equal })
    }

    /// Returns true if the condition holds for `string`. A missing string is unequal to every `argument`. Defers the
    /// command, as a write, if reading `string` reaches `limit`.
    pub fn is_satisfied(self, limit: InlineLimit, string: Option<StringRef>, argument: &[u8]) -> Result<bool> {
        if let Some(string) = string.filter(|string| self.by_digest || string.len() == argument.len()) {
            limit.check_write(string.len() / BYTES_PER_WORK_UNIT)?;
        }
        let is_equal = match string {
            None => false,
            Some(string) if !self.by_digest => string.is_equal_to(argument),
            Some(_) if argument.len() != 16 => return Err(Error::new("ERR must be exactly 16 hexadecimal characters")),
            Some(string) => compute_digest(string).as_bytes().eq_ignore_ascii_case(argument),
        };
        Ok(is_equal == self.expects_equal)
    }
}

/// Returns the 64-bit XXH3 hash of `string` in hexadecimal, as DIGEST does.
pub fn compute_digest(string: StringRef) -> String {
    let hash = if let StringRef::Paged(_) = string {
        let mut hasher = Xxh3Default::new();
        string.iter_slices(0..string.len()).for_each(|slice| hasher.update(slice));
        hasher.digest()
    } else {
        xxh3_64(string.get_slice_at(0))
    };
    format!("{hash:016x}")
}
