//! End-to-end tests of the server, through client connections, signals and files. Each topic is a module of this single
//! binary, which links faster than separate binaries would: `cargo test --test server pipelines::` runs one module.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod backups;
mod blocking;
#[cfg(target_os = "linux")]
mod buffers;
mod cluster;
mod config_files;
mod connection_limits;
mod connection_migration;
mod crashes;
mod data_files;
mod deferred;
#[cfg(target_os = "linux")]
mod documented_limits;
mod eviction;
mod expiry;
mod failover;
mod info;
mod lazy_free;
mod listeners;
mod metrics;
mod migrate;
mod modules;
mod pipelines;
mod protocol;
mod push_messages;
mod replication;
#[cfg(target_os = "linux")]
mod resident_memory;
mod scripts;
mod shutdown;
mod slot_migration;
mod snapshots;
#[cfg(target_os = "linux")]
mod threads;
mod tls;
