//! Connection commands: PING, ECHO, HELLO, AUTH, RESET and QUIT in `session.rs`, and the CLIENT subcommands in the
//! other files.

mod client;
mod client_filter;
mod client_list;
#[cfg(test)]
mod import_tests;
mod session;
mod tracking;

use super::family::CommandFamily;

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("connection", session::COMMANDS),
    CommandFamily::new("connection", client::COMMANDS),
    CommandFamily::new("connection", client_list::COMMANDS),
    CommandFamily::new("connection", tracking::COMMANDS),
];
