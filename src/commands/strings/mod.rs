//! String commands: whole values, substrings and counters.

mod comparison;
mod counters;
mod get;
mod increx;
mod lcs;
mod options;
mod ranges;
mod set;
#[cfg(test)]
mod tests;

pub(super) use ranges::{clamp_range, estimate_write_work, get_max_string_length, is_reversed_range};

use super::family::CommandFamily;

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("string", get::COMMANDS),
    CommandFamily::new("string", set::COMMANDS),
    CommandFamily::new("string", ranges::COMMANDS),
    CommandFamily::new("string", counters::COMMANDS),
    CommandFamily::new("string", increx::COMMANDS),
    CommandFamily::new("string", lcs::COMMANDS),
];
