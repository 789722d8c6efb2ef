//! The server as an operating system process: its clocks, resources and lifecycle. Nothing here uses the event loop.

pub mod clock;
pub mod cpu;
pub mod crash;
pub mod daemon;
pub mod memory;
pub mod open_files;
pub mod pidfile;
pub mod supervisor;
