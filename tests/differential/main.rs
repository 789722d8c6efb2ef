//! Sends the same seeded random commands, valid and invalid, to ternkv and to Redis, and compares their replies and
//! their datasets.
//!
//! ```sh
//! export REDIS_SERVER=$(scripts/install-reference-server redis)
//! export VALKEY_SERVER=$(scripts/install-reference-server valkey)
//! export OLD_REDIS_SERVER=$(scripts/install-reference-server old-redis)
//! cargo test --test differential [FAMILY]
//! ```
//!
//! The target version is Redis 8.12. With an older `REDIS_SERVER`, commands that trigger its known bugs are skipped.
//! The families that need Redis 8.12 or Valkey 9.2 are ignored tests: add `-- --include-ignored` to run them.
//!
//! The seeds are fixed, so a run is reproducible. `DIFFERENTIAL_SEED` selects another seed, and `DIFFERENTIAL_COMMANDS`
//! sets the number of commands in a run. To cover new commands, add a file to [`families`].

#[cfg(target_os = "linux")]
mod background_work;
mod command_table;
mod data_directories;
mod diagnostics;
mod families;
mod generator;
mod grammar;
mod newest_files;
mod notifications;
mod pair;
mod placeholders;
mod propagation;
mod reference;
mod replication;
mod replication_limits;
mod rules;
mod runner;
mod slot_migration;
#[path = "../support/mod.rs"]
mod support;
