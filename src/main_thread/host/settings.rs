//! Applies setting changes to the listeners, the threads and the process, and accesses the settings files.

use std::path::Path;

use crate::bio::JobKind;
use crate::config::{self, Config, ConfigApplyError, Setting, create_apply_error};
use crate::engine::{HostSettings, SettingsWrite};
use crate::io_threads::InputLimits;
use crate::logging;
use crate::main_thread::MainLoopContext;
use crate::net::TlsContext;
use crate::process::open_files;

impl HostSettings for MainLoopContext<'_> {
    fn apply_config(
        &mut self,
        old_config: &Config,
        new_config: &Config,
        changed_settings: &[&Setting],
    ) -> Result<(), ConfigApplyError> {
        self.state.subsystems.persistence.borrow().check_config_change(old_config, new_config)?;
        // Load the TLS context first and install it last: a rollback could not reload the previous certificates, which
        // may no longer be on disk.
        let tls = match changed_settings.iter().any(|setting| setting.name.starts_with("tls-")) {
            true => TlsContext::load(new_config).map_err(|ConfigApplyError { setting, reason }| {
                tracing::warn!("TLS configuration not updated: invalid {setting}: {reason}");
                create_apply_error(setting, "Unable to update TLS configuration. Check server logs.")
            })?,
            false => self.state.tls.clone(),
        };
        self.apply_config_changes(old_config, new_config).inspect_err(|_| {
            if let Err(ConfigApplyError { setting, reason }) = self.apply_config_changes(new_config, old_config) {
                tracing::warn!("Cannot restore the previous value of {setting}: {reason}");
            }
        })?;
        self.state.tls = tls;
        self.state.cluster_driver.iter().for_each(|driver| driver.apply_config(new_config));
        Ok(())
    }

    fn read_settings_file(&mut self, path: &Path) -> Result<Vec<u8>, String> {
        self.state.bio.wait_for_jobs(JobKind::Settings);
        config::read_file(path)
    }

    fn replace_settings_file(&mut self, path: &Path, contents: Vec<u8>) -> SettingsWrite {
        self.submit_settings_write(path, move |path| config::replace_file(path, &contents))
    }

    fn rewrite_config(&mut self, path: &Path, config: Config) -> SettingsWrite {
        self.submit_settings_write(path, move |path| {
            config::rewrite_config_file(path, &config)
                .inspect_err(|reason| tracing::warn!("CONFIG REWRITE failed: {reason}"))
        })
    }
}

impl MainLoopContext<'_> {
    /// Calls `write_file` with `path` on a BIO thread, after all earlier writes.
    fn submit_settings_write(
        &self,
        path: &Path,
        write_file: impl FnOnce(&Path) -> Result<(), String> + Send + 'static,
    ) -> SettingsWrite {
        // CONFIG SET may change the working directory before the job runs.
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let write = SettingsWrite::default();
        let result = SettingsWrite::clone(&write);
        self.state.bio.submit_job(JobKind::Settings, move || {
            result.get_or_init(|| write_file(&path));
            Some(0)
        });
        write
    }

    /// Applies the differences between `old_config` and `new_config`, stopping at the first error.
    fn apply_config_changes(&mut self, old_config: &Config, new_config: &Config) -> Result<(), ConfigApplyError> {
        let [old_thread_count, thread_count] =
            [old_config, new_config].map(|config| self.state.io_pool.get_required_thread_count(config));
        let has_more_clients = new_config.maxclients > old_config.maxclients;
        if has_more_clients || thread_count > old_thread_count {
            let setting = if has_more_clients { "maxclients" } else { "io-threads" };
            let supported_clients = open_files::raise_open_files_limit(new_config.maxclients, thread_count)
                .map_err(|error| create_apply_error(setting, error))?;
            if supported_clients < new_config.maxclients {
                let reason = match has_more_clients {
                    true => "The operating system is not able to handle the specified number of clients, try with",
                    false => "The open file limit is too low for this many threads, unless maxclients is at most",
                };
                return Err(create_apply_error(setting, format!("{reason} {supported_clients}")));
            }
        }
        if new_config.io_threads != old_config.io_threads {
            self.state
                .io_pool
                .apply_thread_count(new_config)
                .map_err(|error| create_apply_error("io-threads", error))?;
        }
        let get_ports = |config: &Config| {
            [("port", config.port), ("tls-port", config.tls_port), ("metrics-port", config.metrics_port)]
        };
        let changed_port = get_ports(new_config).into_iter().find(|port| !get_ports(old_config).contains(port));
        if changed_port.is_some()
            || (&new_config.bind, new_config.tls_cluster) != (&old_config.bind, old_config.tls_cluster)
        {
            self.state.listeners.listen_on_tcp(self.event_loop, new_config).map_err(|error| {
                tracing::warn!("{error}");
                match changed_port {
                    Some((name, _)) => create_apply_error(name, "Unable to listen on this port. Check server logs."),
                    None => create_apply_error("bind", "Failed to bind to specified addresses."),
                }
            })?;
        }
        if new_config.dir != old_config.dir {
            std::env::set_current_dir(&new_config.dir).map_err(|error| create_apply_error("dir", error))?;
        }
        if InputLimits::from(new_config) != InputLimits::from(old_config) {
            self.state.io_pool.set_limits(self.event_loop, new_config.into());
        }
        logging::apply_config(new_config);
        Ok(())
    }
}
