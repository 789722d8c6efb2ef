//! All built-in commands, with one module for each *family*: the commands of one value type or topic. To add a command,
//! write its handler and declare it in its family's `COMMANDS`.

#[cfg(any(test, fuzzing, feature = "bench"))]
pub mod fake_host;
#[cfg(test)]
mod manual;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, expect(dead_code, unused_imports, reason = "the fuzz targets use only part of the harness"))]
pub mod testing;

mod arrays;
mod bitmaps;
mod cluster;
mod connection;
#[cfg(test)]
mod deferred_tests;
#[cfg(test)]
mod example;
mod expiry_options;
mod family;
mod fields;
mod geo;
mod hash_import;
mod hashes;
mod hyperloglog;
mod index_range;
mod keys;
mod lists;
mod multi_pop;
mod partial_sort;
mod path_hashes;
mod pubsub;
mod sampling;
mod scan;
mod scripting;
#[cfg(test)]
mod sequence_deferral_tests;
mod server;
mod sets;
mod sort;
mod sorted_sets;
mod streams;
mod strings;
mod subsystem_command;
mod transactions;

use std::sync::LazyLock;

pub use server::collect_info;

use crate::engine::{Args, CommandId, CommandTable, Context, Result, SubsystemDispatcher};
use crate::protocol::Reply;
use crate::subsystems::Subsystems;
use family::CommandFamily;
use subsystem_command::SubsystemHandler;

const FAMILIES: &[&[CommandFamily]] = &[
    strings::FAMILIES,
    keys::FAMILIES,
    hashes::FAMILIES,
    hash_import::FAMILIES,
    lists::FAMILIES,
    sets::FAMILIES,
    sorted_sets::FAMILIES,
    streams::FAMILIES,
    arrays::FAMILIES,
    bitmaps::FAMILIES,
    path_hashes::FAMILIES,
    hyperloglog::FAMILIES,
    geo::FAMILIES,
    sort::FAMILIES,
    connection::FAMILIES,
    pubsub::FAMILIES,
    transactions::FAMILIES,
    scripting::FAMILIES,
    server::FAMILIES,
    cluster::FAMILIES,
];

/// The declarations of [`FAMILIES`], split into the engine's command table and the subsystem handlers, whose type the
/// engine cannot name.
struct BuiltInCommands {
    table: CommandTable,
    /// Indexed by command ID.
    subsystem_handlers: Vec<Option<SubsystemHandler>>,
}

static BUILT_IN_COMMANDS: LazyLock<BuiltInCommands> = LazyLock::new(|| {
    let (mut commands, mut subsystem_handlers) = (Vec::new(), Vec::new());
    for family in FAMILIES.iter().copied().flatten() {
        for (command, handler) in family.split_handlers() {
            commands.push((command, family.group));
            subsystem_handlers.push(handler);
        }
    }
    BuiltInCommands { table: CommandTable::new(commands), subsystem_handlers }
});

/// Returns the table of all built-in commands.
pub fn get_command_table() -> &'static CommandTable {
    &BUILT_IN_COMMANDS.table
}

/// Returns the subsystem handler of command `id`, or `None` if it has a direct handler, as every module command has.
fn find_subsystem_handler(id: CommandId) -> Option<&'static SubsystemHandler> {
    BUILT_IN_COMMANDS.subsystem_handlers.get(id.index())?.as_ref()
}

impl SubsystemDispatcher for Subsystems {
    fn execute_command(&self, id: CommandId, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
        let handler = find_subsystem_handler(id).expect("the table and the handlers have the same command IDs");
        (handler.execute)(self, cx, args, reply)
    }

    fn is_read_only_call(&self, id: CommandId, args: &Args) -> bool {
        find_subsystem_handler(id).is_some_and(|handler| (handler.is_read_only_call)(self, args))
    }
}
