//! Implements `--check-config`: a dry run of startup that does not listen, lock or modify files, or load the data.
//!
//! It shares [`Server::initialize`] with a real startup, so modules are loaded. A resource held by a running server,
//! such as a port or the pidfile, causes only a warning: a new configuration is usually checked before the old server
//! is stopped.

use std::error::Error;

use super::Server;
use crate::config::{self, Config};
use crate::process::pidfile::Pidfile;
use crate::{cluster, logging, net};

/// Returns the first error that would abort startup. The working directory must be `config.dir`.
pub fn check_startup(config: Config) -> Result<(), Box<dyn Error>> {
    logging::init_for_check(&config)?;
    if let Some(conflict_message) = config.pidfile.as_deref().and_then(Pidfile::get_conflict_message) {
        tracing::warn!("Startup would currently fail: {conflict_message}");
    }
    net::check_listeners(&config)?;
    cluster::check_nodes_file(&config)?;
    if config.appendonly {
        let directory = config.dir.join(&config.appenddirname);
        let path_to_create =
            if directory.exists() { directory.join(&config.appendfilename) } else { directory.clone() };
        config::check_can_create(&path_to_create)
            .map_err(|error| format!("cannot use the AOF in {directory:?}: {error}"))?;
    }
    crate::persistence::check_data_files(&config)?;
    // Dropping the server would unload modules whose threads may still be running.
    std::mem::forget(Server::initialize(config, true)?);
    Ok(())
}
