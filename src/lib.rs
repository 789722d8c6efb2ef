//! A drop-in replacement for Redis. `docs/architecture.md` describes the architecture.
//!
//! The library exports the executable's entry point, and [`event_loop`], which is usable on its own. The other modules
//! are private, so that the dead-code lint covers them.

mod bio;
mod cli;
mod cluster;
mod commands;
mod config;
mod engine;
pub mod event_loop;
mod io_threads;
mod logging;
mod main_thread;
mod metrics;
mod modules;
mod net;
mod notifier;
mod persistence;
mod process;
mod protocol;
mod rdb;
mod replication;
mod resident_memory;
mod scripting;
mod statistics;
mod store;
mod subsystems;

pub use cli::run_cli;

#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
#[cfg(any(test, fuzzing))]
#[path = "../tests/fuzz/bodies/mod.rs"]
pub mod fuzz;
