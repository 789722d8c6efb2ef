//! Server commands: configuration, introspection, persistence, replication and shutdown.

mod acl;
mod backup;
#[cfg(test)]
mod client_limit_tests;
mod command;
mod command_log;
mod config;
mod config_info;
mod debug;
mod debug_storage;
mod digest;
mod hot_keys;
mod info;
mod latency;
mod memory;
mod module;
pub mod persistence;
mod process;
mod replication;
mod settings_write;
mod size_histograms;
mod usage_parser;

pub use info::collect_info;

use super::family::CommandFamily;
pub use crate::protocol::REDIS_VERSION;

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("server", acl::COMMANDS),
    CommandFamily::new("server", config::COMMANDS),
    CommandFamily::with_subsystems("server", debug::COMMANDS),
    CommandFamily::with_subsystems("server", info::COMMANDS),
    CommandFamily::new("server", command::COMMANDS),
    CommandFamily::new("server", command_log::COMMANDS),
    CommandFamily::new("server", hot_keys::COMMANDS),
    CommandFamily::new("server", latency::COMMANDS),
    CommandFamily::new("server", memory::COMMANDS),
    CommandFamily::new("server", module::COMMANDS),
    CommandFamily::with_subsystems("server", persistence::COMMANDS),
    CommandFamily::with_subsystems("server", backup::COMMANDS),
    CommandFamily::with_subsystems("server", replication::COMMANDS),
    CommandFamily::with_subsystems("generic", replication::WAIT_COMMANDS),
    CommandFamily::with_subsystems("server", process::COMMANDS),
];
