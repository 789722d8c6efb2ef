//! Option parsing for SET, MSETEX and GETEX. Options may appear in any order, and the last occurrence of a repeated
//! option applies.

use super::comparison::ValueComparison;
use crate::commands::expiry_options::TimeFormat;
use crate::engine::{Args, Error, Result};
use crate::store::{ExpiryUpdate, Millis};

/// The command whose options are parsed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OptionSyntax {
    Set,
    Msetex,
    Getex,
}

/// The parsed options of SET, MSETEX or GETEX.
#[derive(Default)]
pub struct StringOptions {
    /// False for NX, true for XX.
    pub must_exist: Option<bool>,
    /// The comparison and the index of its argument.
    pub comparison: Option<(ValueComparison, usize)>,
    /// The GET option.
    pub return_old_value: bool,
    /// The expiry time format and the index of its argument.
    expiry_arg: Option<(TimeFormat, usize)>,
    /// The TTL change of KEEPTTL or PERSIST, the expiry options that take no value.
    valueless_expiry: Option<ExpiryUpdate>,
}

impl StringOptions {
    /// Parses the arguments starting at `index`.
    #[inline]
    pub fn parse(args: &Args, mut index: usize, syntax: OptionSyntax) -> Result<Self> {
        let mut options = Self::default();
        while let Some(option) = args.get(index) {
            let is_option = |name: &str| option.eq_ignore_ascii_case(name.as_bytes());
            let is_allowed = if let Some(format) = TimeFormat::from_option(option) {
                index += 1;
                options.valueless_expiry.is_none()
                    && options.expiry_arg.replace((format, index)).is_none_or(|(old_format, _)| old_format == format)
            } else if is_option("nx") || is_option("xx") {
                syntax != OptionSyntax::Getex && options.must_exist.replace(is_option("xx")) != Some(is_option("nx"))
            } else if is_option("get") {
                options.return_old_value = true;
                syntax == OptionSyntax::Set
            } else if is_option(if syntax == OptionSyntax::Getex { "persist" } else { "keepttl" }) {
                options.valueless_expiry =
                    Some(if syntax == OptionSyntax::Getex { ExpiryUpdate::Clear } else { ExpiryUpdate::Keep });
                options.expiry_arg.is_none()
            } else {
                let comparison = ValueComparison::from_option(option).ok_or(Error::SYNTAX)?;
                index += 1;
                let old_comparison = options.comparison.replace((comparison, index));
                syntax == OptionSyntax::Set
                    && old_comparison.is_none_or(|(old_comparison, _)| old_comparison == comparison)
            };
            if !is_allowed || index == args.len() {
                return Err(Error::SYNTAX);
            }
            index += 1;
        }
        Ok(options)
    }

    /// Returns the requested TTL change, or `None` if no expiry option was given.
    #[inline]
    pub fn resolve_expiry(&self, args: &Args, now: Millis) -> Result<Option<ExpiryUpdate>> {
        match self.expiry_arg {
            Some((format, index)) => Ok(Some(ExpiryUpdate::At(format.parse_positive_expiry(args, index, now)?))),
            None => Ok(self.valueless_expiry),
        }
    }
}
