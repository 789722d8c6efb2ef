//! The commands under test, one file for each family (a group of related commands). To add a family, copy `expiry.rs`
//! and add a `mod` line below.
//!
//! [`crate::grammar`] defines the template syntax, [`crate::placeholders`] the shared placeholders, and
//! [`crate::rules`] the allowed differences between replies.

use crate::grammar::{Command, Placeholder};
pub use crate::reference::Reference;
use crate::reference::is_redis_outdated;
use crate::rules::ComparisonRule;

/// Defines a test for one family, and includes the family in the tests that mix families. With `newest`, the test runs
/// only with `--include-ignored`, because no packaged server has the commands.
macro_rules! register {
    ($family:ident, newest) => {
        register!($family, #[ignore = "requires Redis 8.12 and Valkey 9.2"]);
    };
    ($family:ident $(, #[$attribute:meta])?) => {
        inventory::submit!(super::RegisteredFamily { name: module_path!(), family: &$family });

        #[test]
        $(#[$attribute])?
        fn equals_reference() {
            crate::runner::compare_with_reference($family.reference, &[&$family]);
        }
    };
}

mod access;
mod arrays;
mod batch_moves;
mod bitmaps;
mod bless;
mod compressed_bitmaps;
mod connection;
mod expiry;
mod geo;
mod hash_import;
mod hashes;
mod hyperloglog;
mod key_conditions;
mod keys;
mod lists;
mod lua_libraries;
mod path_hashes;
mod scripts;
mod set_expiry;
mod sets;
mod sort;
mod sorted_sets;
mod stream_producers;
mod stream_read_limits;
mod streams;
mod strings;
mod transactions;
mod valkey_options;
mod valkey_sorted_sets;

/// A group of related commands, with the data needed to generate them and to compare their replies.
pub struct CommandFamily {
    /// The server that the commands are compared with.
    pub reference: Reference,
    /// Templates, all equally likely. Listing one twice doubles its probability.
    pub commands: &'static [&'static str],
    /// Templates that are selected rarely, because they delete the data that `commands` create.
    pub rare_commands: &'static [&'static str],
    /// Placeholders specific to this family. They override common placeholders of the same name.
    pub placeholders: &'static [Placeholder],
    /// Returns true for a command that must not be sent, such as a mutated one that blocks or exhausts Redis's memory.
    pub is_excluded: fn(&Command) -> bool,
    /// Returns true for a command that triggers a bug in Redis before 8.12. A separate test, which runs without Redis,
    /// asserts the correct result.
    pub is_fixed_in_redis_8_12: fn(&Command) -> bool,
    /// Flags for both servers, such as low encoding thresholds.
    pub flags: &'static str,
    /// Rules for commands whose replies may legitimately differ. They apply in every test.
    pub rules: &'static [ComparisonRule],
    /// Pairs of a TYPE name and a command that reads the whole value of such a `{key}`. They apply in every test.
    pub read_commands: &'static [(&'static str, &'static str)],
}

impl CommandFamily {
    /// Default values for the fields that a family omits.
    pub const EMPTY: CommandFamily = CommandFamily {
        reference: Reference::Common,
        commands: &[],
        rare_commands: &[],
        placeholders: &[],
        is_excluded: |_| false,
        is_fixed_in_redis_8_12: |_| false,
        flags: "",
        rules: &[],
        read_commands: &[],
    };
}

struct RegisteredFamily {
    name: &'static str,
    family: &'static CommandFamily,
}

inventory::collect!(RegisteredFamily);

/// Returns every family, in an order that does not depend on the linker, so that a seed generates the same commands in
/// every build.
pub fn get_all() -> Vec<&'static CommandFamily> {
    get_all_except(&[])
}

/// Like [`get_all`], without the families in `names`.
pub fn get_all_except(names: &[&str]) -> Vec<&'static CommandFamily> {
    let mut registered_families = Vec::from_iter(inventory::iter::<RegisteredFamily>);
    registered_families.retain(|entry| !names.iter().any(|name| entry.name.ends_with(name)));
    registered_families.sort_by_key(|entry| entry.name);
    registered_families.into_iter().map(|entry| entry.family).collect()
}

/// Returns true if `REDIS_SERVER` has a known bug that `command` can trigger.
pub fn triggers_redis_bug(command: &Command) -> bool {
    is_redis_outdated()
        && inventory::iter::<RegisteredFamily>.into_iter().any(|it| (it.family.is_fixed_in_redis_8_12)(command))
}

/// Commands access the keys of other families, which covers values of the wrong type.
#[test]
fn mixed_families_equal_redis() {
    let mut families = get_all();
    families.retain(|family| family.reference.is_implemented_by("REDIS_SERVER"));
    crate::runner::compare_with_reference(Reference::Redis, &families);
}
