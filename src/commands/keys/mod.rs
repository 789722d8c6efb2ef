//! Generic key commands (any value type) and database-level commands.

mod basic;
mod bless;
mod databases;
#[cfg(test)]
mod defrag_tests;
mod dump;
#[cfg(test)]
mod eviction_tests;
mod expiry;
mod listing;
mod migrate;
mod move_copy;
mod object;
#[cfg(test)]
mod tests;

pub(super) use expiry::{persist_key, set_key_expiry};

pub use dump::{propagate_key_value, propagate_restore};
pub use listing::write_key_batch;

use super::family::CommandFamily;

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("generic", basic::COMMANDS),
    CommandFamily::new("generic", move_copy::COMMANDS),
    CommandFamily::new("generic", expiry::COMMANDS),
    CommandFamily::new("generic", listing::COMMANDS),
    CommandFamily::new("generic", object::COMMANDS),
    CommandFamily::new("generic", bless::COMMANDS),
    CommandFamily::new("generic", dump::COMMANDS),
    CommandFamily::new("generic", migrate::COMMANDS),
    CommandFamily::with_subsystems("server", databases::COMMANDS),
    CommandFamily::new("connection", databases::SELECT_COMMANDS),
];
