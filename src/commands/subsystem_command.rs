//! Declarations of the commands whose handlers use a subsystem, such as SAVE and EVAL.
//!
//! ```text
//! pub const COMMANDS: &[SubsystemCommand] = &[
//!     Command::with_subsystems("lastsave", 1, execute_lastsave).flags("loading stale fast"),
//!     Command::new("time", 1, execute_time).flags("loading stale fast"),
//! ];
//! ```

use crate::engine::{Args, Command, CommandHandler, Context, Result};
use crate::protocol::Reply;
use crate::subsystems::Subsystems;

/// Like [`Handler`](crate::engine::Handler), with access to the subsystems.
pub type SubsystemFn = fn(&Subsystems, &mut Context, &Args, &mut Reply) -> Result;

/// The functions of a command that have [`Subsystems`] as a parameter.
#[derive(Clone, Copy)]
pub struct SubsystemHandler {
    pub execute: SubsystemFn,
    pub is_read_only_call: fn(&Subsystems, &Args) -> bool,
}

/// The declaration of a command that may have a [`SubsystemHandler`].
pub type SubsystemCommand = Command<SubsystemHandler>;

impl SubsystemCommand {
    /// Like [`Command::new`], for a handler that uses the subsystems.
    pub const fn with_subsystems(name: &'static str, arity: i32, execute: SubsystemFn) -> Self {
        let handler = SubsystemHandler { execute, is_read_only_call: |_, _| false };
        Self::with_handler(name, arity, CommandHandler::Subsystem(handler))
    }

    /// Sets a predicate that is true for the calls that cannot write, although the command is flagged as possibly
    /// writing. A write pause does not postpone those calls.
    pub const fn read_only_if(mut self, is_read_only_call: fn(&Subsystems, &Args) -> bool) -> Self {
        let CommandHandler::Subsystem(handler) = &mut self.handler else {
            panic!("read_only_if requires a command declared with Command::with_subsystems");
        };
        handler.is_read_only_call = is_read_only_call;
        self
    }
}
