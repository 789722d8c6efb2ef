//! Command families, from which the command table is built.

use super::subsystem_command::{SubsystemCommand, SubsystemHandler};
use crate::engine::Command;

/// The commands of one type or topic. A container command must precede its subcommands.
pub struct CommandFamily {
    /// The group that COMMAND DOCS reports, such as `sorted-set`.
    pub group: &'static str,
    commands: CommandDeclarations,
}

enum CommandDeclarations {
    Direct(&'static [Command]),
    WithSubsystems(&'static [SubsystemCommand]),
}

impl CommandFamily {
    /// Declares a family whose handlers use only their `Context`.
    pub const fn new(group: &'static str, commands: &'static [Command]) -> Self {
        Self { group, commands: CommandDeclarations::Direct(commands) }
    }

    /// Declares a family in which some handlers also use the subsystems.
    pub const fn with_subsystems(group: &'static str, commands: &'static [SubsystemCommand]) -> Self {
        Self { group, commands: CommandDeclarations::WithSubsystems(commands) }
    }

    /// Returns each command's entry in the command table, and its subsystem handler if it has one.
    pub fn split_handlers(&self) -> Vec<(Command, Option<SubsystemHandler>)> {
        match self.commands {
            CommandDeclarations::Direct(commands) => commands.iter().map(|&command| (command, None)).collect(),
            CommandDeclarations::WithSubsystems(commands) => {
                commands.iter().map(|command| command.split_handler()).collect()
            }
        }
    }
}
