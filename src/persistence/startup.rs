//! The startup sequence: select the files, load them, lock them, and create the AOF if it is needed.

use std::io::ErrorKind;
use std::time::Duration;

use super::disk::FileLock;
use super::loading::Loader;
use super::rdb_save::get_rdb_path;
use super::source_selection::LoadPlan;
use super::{Persistence, ReplicationPosition, SharedPersistence, source_selection};
use crate::config::Config;
use crate::engine::{Engine, Host};

const DIR_ERROR_HINT: &str = "Set `dir` to a writable directory that no other server uses";

/// The state of a startup in progress.
pub struct Startup {
    persistence: SharedPersistence,
    /// `None` after the data is loaded, while the first AOF base file is written.
    loader: Option<Loader>,
    /// False if the files are locked only after the load.
    has_locked_files: bool,
}

/// Retries `try_lock` for about one second, since a killed server releases its file locks slightly later than its port.
fn retry_lock(try_lock: impl Fn() -> std::io::Result<()>) -> std::io::Result<()> {
    for _ in 0..50 {
        match try_lock() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(Duration::from_millis(20)),
            result => return result,
        }
    }
    try_lock()
}

impl Startup {
    /// Selects the files and starts loading them. Fails if they cannot be locked or read, or if the selection is
    /// ambiguous.
    pub fn start(engine: &mut Engine, persistence: &SharedPersistence) -> Result<Self, String> {
        let (mut persistence_state, config) = (persistence.borrow_mut(), engine.config());
        // In a directory that ternkv has never used, lock after the load, so that a failed startup creates no file.
        let has_locked_files = persistence_state.has_lock_files(config);
        if has_locked_files {
            persistence_state.lock_files(config)?;
        }
        let plan = source_selection::choose_load_plan(&persistence_state.aof.get_directory(config), config)
            .map_err(|error| error.to_string())?;
        let loader = persistence_state.start_loader(engine, plan)?;
        engine.set_loading(true);
        Ok(Self { persistence: persistence.clone(), loader: Some(loader), has_locked_files })
    }

    /// Returns true if [`Startup::advance`] can make progress without blocking.
    pub fn has_work(&self) -> bool {
        self.loader.as_ref().is_some_and(Loader::has_work)
    }

    /// Loads for about `time_budget`, and returns true if the server is ready for commands. Waits for other threads
    /// only if `may_block` is true. Calls `on_loaded` once, with the replication position of the loaded data.
    pub fn advance(
        &mut self,
        engine: &mut Engine,
        host: &mut dyn Host,
        time_budget: Duration,
        may_block: bool,
        on_loaded: impl FnOnce(Option<ReplicationPosition>),
    ) -> Result<bool, String> {
        while let Some(loader) = &mut self.loader {
            if !loader.advance(engine, host, time_budget, may_block)? {
                return Ok(false);
            }
            engine.update_clock(host);
            let mut loader = self.loader.take().expect("the loop condition matched a loader");
            let mut persistence = self.persistence.borrow_mut();
            if let Some((comparison, search)) = loader.plan.comparison.as_ref().zip(loader.rdb_search.take())
                && let Some(plan) = comparison
                    .resolve_by_replay(search.finish(engine, &persistence.functions))
                    .map_err(|error| error.to_string())?
            {
                self.loader = Some(persistence.start_loader(engine, plan)?);
                continue;
            }
            if !self.has_locked_files {
                if persistence.has_lock_files(engine.config()) {
                    return Err(format!("the files were locked by another server during loading. {DIR_ERROR_HINT}"));
                }
                persistence.lock_files(engine.config())?;
            }
            persistence.finish_loading(engine, loader).map_err(|error| error.to_string())?;
            let position = persistence.replication_position;
            drop(persistence);
            on_loaded(position);
            host.flush_change_log(engine);
            break;
        }
        let mut persistence = self.persistence.borrow_mut();
        if may_block {
            persistence.wait_for_snapshot(engine, host);
        }
        // A write is acknowledged only after it is in the AOF, so no write is accepted until the AOF exists.
        if persistence.aof.needs_rewrite(engine.config()) {
            let rewrite_error = persistence.aof.rewrite_history.last_error.as_ref();
            return rewrite_error.map_or(Ok(false), |reason| Err(format!("cannot create the AOF: {reason}")));
        }
        persistence.load_stats = None;
        engine.set_loading(false);
        Ok(true)
    }
}

impl Persistence {
    /// Returns true if a ternkv server has used any of the files that this server will write.
    fn has_lock_files(&self, config: &Config) -> bool {
        (config.appendonly && self.aof.get_directory(config).has_lock_file())
            || (!config.save.is_empty()
                && get_rdb_path(config).is_some_and(|path| FileLock::has_lock_file(&*self.io.disk, &path)))
    }

    /// Locks the files that this server will write, and removes temporary files left by a crash.
    fn lock_files(&self, config: &Config) -> Result<(), String> {
        if config.appendonly {
            let directory = self.aof.get_directory(config);
            let lock_result = retry_lock(|| directory.create_and_lock()).and_then(|()| directory.remove_temp_files());
            lock_result
                .map_err(|error| format!("cannot use the AOF: {error}. {DIR_ERROR_HINT}, or set `appendonly no`"))?;
        }
        match (!config.save.is_empty()).then(|| retry_lock(|| self.rdb_saver.lock_file(config))) {
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {
                return Err(format!("{error}. {DIR_ERROR_HINT}"));
            }
            Some(Err(error)) => tracing::warn!("Cannot lock the RDB file, so saves are likely to fail: {error}"),
            _ => {}
        }
        Ok(())
    }

    fn start_loader(&mut self, engine: &Engine, plan: LoadPlan) -> Result<Loader, String> {
        plan.files.iter().for_each(|path| tracing::info!("Loading {path:?}"));
        let loader = self.create_loader(engine, plan, false)?;
        self.load_stats = Some(loader.stats.clone());
        Ok(loader)
    }

    fn finish_loading(&mut self, engine: &mut Engine, mut loader: Loader) -> std::io::Result<()> {
        match &loader.truncated_file {
            Some((path, len)) if loader.plan.is_read_only => {
                tracing::warn!("Ignoring {path:?} after offset {len}: incomplete last command or transaction")
            }
            Some((path, len)) => self.aof.get_directory(engine.config()).truncate_file(path, *len)?,
            None => {}
        }
        if let Some(last_file) = loader.plan.files.last() {
            if loader.plan.is_appendable {
                self.aof.resume_appending(engine, last_file, loader.stats.total_bytes)?;
                // A new base file references the RDB file, so that later startups need not repeat the comparison.
                self.aof.is_rewrite_requested |= loader.plan.comparison.is_some();
            }
            let key_count: usize = engine.keyspace.databases().iter().map(|database| database.table().len()).sum();
            let source_label = if loader.plan.is_aof { "append only file" } else { "disk" };
            let elapsed_seconds = loader.stats.start_instant.elapsed().as_secs_f64();
            tracing::info!("DB loaded from {source_label}: {elapsed_seconds:.3} seconds, {key_count} keys");
        }
        engine.reset_stats();
        self.replication_position = loader.position.filter(|position| position.db < engine.keyspace.databases().len());
        self.rdb_saver.record_saved(engine, engine.keyspace.change_count);
        (self.last_load_summary, self.is_startup_pending) = (std::mem::take(&mut loader.summary), false);
        Ok(())
    }
}
