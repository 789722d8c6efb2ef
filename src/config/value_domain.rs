//! The values that a setting accepts, as CONFIG INFO reports them.

use std::ops::RangeInclusive;

/// The type of a setting, with its valid values.
pub enum ValueDomain {
    Bool,
    Numeric(RangeInclusive<i64>),
    String,
    /// One of these names, or any number of them if `is_multiple`.
    Enum {
        names: Vec<String>,
        is_multiple: bool,
    },
    /// A value with its own syntax.
    Special,
    /// Like `Special`, with any number of arguments.
    List,
}

impl ValueDomain {
    /// Creates a [`ValueDomain::Enum`].
    pub fn from_names<'a>(names: impl IntoIterator<Item = &'a str>, is_multiple: bool) -> Self {
        Self::Enum { names: names.into_iter().map(str::to_owned).collect(), is_multiple }
    }

    /// Returns the `type` field of CONFIG INFO.
    pub fn get_type_name(&self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::Numeric(_) => "numeric",
            Self::String => "string",
            Self::Enum { .. } => "enum",
            Self::Special | Self::List => "special",
        }
    }

    /// Returns true if a directive can have several arguments.
    pub fn is_variadic(&self) -> bool {
        matches!(self, Self::List | Self::Enum { is_multiple: true, .. })
    }
}
