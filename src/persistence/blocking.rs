//! Operations that block the main thread: the final writes before exit, DEBUG RELOAD and DEBUG LOADAOF.

use std::time::Duration;

use super::rdb_save::get_rdb_path;
use super::source_selection::{self, LoadPlan};
use super::{JobQueue, LogSegment, Persistence, SharedPersistence};
use crate::engine::{Engine, Host, HostClock, ShutdownOptions};
use crate::modules::{self, LoadingSubevent};
use crate::scripting::functions::RestorePolicy;

// These methods run while `SharedPersistence` is borrowed, so they take only a `HostClock`: other `Host` methods would
// borrow it again.
impl Persistence {
    /// Runs the snapshot in progress to completion.
    pub(super) fn wait_for_snapshot(&mut self, engine: &mut Engine, clock: &mut dyn HostClock) {
        while self.is_snapshot_in_progress() {
            self.advance_snapshot(engine);
            if !self.has_work() {
                self.io.workers.drain(JobQueue::Snapshot);
            }
            engine.update_clock(clock);
            self.poll_jobs(engine);
        }
    }

    fn save_blocking(&mut self, engine: &mut Engine, clock: &mut dyn HostClock) -> Result<(), String> {
        self.cancel_background_save();
        self.wait_for_snapshot(engine, clock);
        self.start_save(engine);
        self.wait_for_snapshot(engine, clock);
        self.rdb_saver
            .history
            .last_error
            .clone()
            .map_or(Ok(()), |reason| Err(format!("cannot save the RDB file: {reason}")))
    }

    /// Writes and syncs all segments that are queued for the AOF.
    pub fn flush_aof(&mut self, engine: &mut Engine) {
        self.aof.flush();
        self.poll_jobs(engine);
    }

    /// Cancels the snapshot in progress, unless it is a rewrite that the AOF requires.
    fn cancel_optional_snapshot(&mut self, engine: &Engine) {
        if !(self.aof.needs_rewrite(engine.config()) && self.aof.is_rewriting()) {
            self.aof.cancel_rewrite();
            self.snapshot.iter().for_each(super::SnapshotProducer::cancel);
        }
    }

    /// The last step of shutdown: syncs the AOF, removes temporary files and releases the file locks.
    pub fn shut_down(&mut self, engine: &mut Engine, clock: &mut dyn HostClock) {
        self.backup.interrupt_backup("the server is shutting down");
        self.cancel_optional_snapshot(engine);
        self.wait_for_snapshot(engine, clock);
        if let Some(position) = self.replication_position {
            let number = engine.keyspace.commit_tracker.last_sealed_segment() + 1;
            self.aof.append_segment(engine, LogSegment { number, bytes: position.to_aof_annotation().into() });
        }
        self.flush_aof(engine);
        [JobQueue::AofWrite, JobQueue::AofFsync, JobQueue::Close]
            .into_iter()
            .for_each(|queue| self.io.workers.drain(queue));
        // Process exit can be slow. Releasing the locks here lets the next server start without waiting for it.
        [&self.aof.file_lock, &self.rdb_saver.file_lock].into_iter().for_each(|file_lock| file_lock.release());
    }
}

/// Persists the data as the configuration and `options` require. Returns an error if exiting would lose data.
pub fn prepare_exit(
    shared_persistence: &SharedPersistence,
    engine: &mut Engine,
    host: &mut dyn Host,
    options: ShutdownOptions,
) -> Result<(), String> {
    // A partially loaded dataset must never overwrite the complete files.
    if engine.admission.is_loading() {
        return Ok(());
    }
    host.flush_change_log(engine);
    let mut persistence = shared_persistence.borrow_mut();
    persistence.flush_aof(engine);
    let should_save = options.save.unwrap_or(!engine.config().save.is_empty());
    let mut result = Ok(());
    if persistence.aof.needs_rewrite(engine.config()) {
        persistence.cancel_optional_snapshot(engine);
        persistence.wait_for_snapshot(engine, host);
        // While a script is running, the dataset contains only part of its writes.
        if persistence.aof.needs_rewrite(engine.config()) && engine.admission.busy_script().is_none() {
            persistence.start_rewrite(engine);
            persistence.wait_for_snapshot(engine, host);
        }
        if persistence.aof.needs_rewrite(engine.config()) {
            result = Err("the AOF is incomplete and cannot be rewritten".to_owned());
        }
    }
    if should_save {
        persistence.cancel_optional_snapshot(engine);
        result = result.and(persistence.save_blocking(engine, host));
    }
    drop(persistence);
    // The AOF may just have started. It must receive the change log if the shutdown is aborted.
    host.flush_change_log(engine);
    result
}

/// Saves the RDB file if `should_save` is true, then loads it. The loaded data replaces the dataset, or is merged into
/// it if `merge_policy` is set.
pub fn reload_rdb(
    shared_persistence: &SharedPersistence,
    engine: &mut Engine,
    host: &mut dyn Host,
    should_save: bool,
    merge_policy: Option<RestorePolicy>,
) -> Result<(), String> {
    if should_save {
        shared_persistence.borrow_mut().save_blocking(engine, host)?;
    }
    let plan = LoadPlan {
        files: vec![get_rdb_path(engine.config()).ok_or("dbfilename is empty")?],
        merge_policy,
        ..LoadPlan::default()
    };
    load_blocking(shared_persistence, engine, host, plan)?;
    if !should_save {
        shared_persistence.borrow_mut().restart_aof();
    }
    Ok(())
}

/// Flushes all changes to the AOF, then loads the AOF.
pub fn reload_aof(
    shared_persistence: &SharedPersistence,
    engine: &mut Engine,
    host: &mut dyn Host,
) -> Result<(), String> {
    host.flush_change_log(engine);
    let mut persistence = shared_persistence.borrow_mut();
    persistence.wait_for_snapshot(engine, host);
    persistence.flush_aof(engine);
    if persistence.aof.get_error().is_some() || persistence.aof.needs_rewrite(engine.config()) {
        return Err("the AOF is incomplete".to_owned());
    }
    let plan = source_selection::build_aof_plan(&persistence.aof.get_directory(engine.config()))
        .map_err(|error| error.to_string())?;
    drop(persistence);
    if plan.files.is_empty() {
        Err("the AOF does not exist".to_owned())
    } else {
        load_blocking(shared_persistence, engine, host, plan)
    }
}

fn load_blocking(
    shared_persistence: &SharedPersistence,
    engine: &mut Engine,
    host: &mut dyn Host,
    plan: LoadPlan,
) -> Result<(), String> {
    // Keep expired keys if the change log is enabled: its consumers still have them and must receive the deletions.
    let was_change_log_enabled = engine.keyspace.change_log.is_enabled;
    let start_subevent = if plan.is_aof { LoadingSubevent::AofStart } else { LoadingSubevent::RdbStart };
    let interruption_reason = if plan.is_aof { "debug loadaof executed" } else { "debug reload executed" };
    let mut loader = shared_persistence.borrow().create_loader(engine, plan, was_change_log_enabled)?;
    shared_persistence.borrow_mut().backup.interrupt_backup(interruption_reason);
    engine.keyspace.change_log.is_enabled = false;
    engine.set_loading(true);
    modules::notify_reload_start(engine, host, start_subevent);
    let mut result = Ok(false);
    while result == Ok(false) && !engine.admission.is_shutting_down() {
        result = loader.advance(engine, host, Duration::from_secs(1), true);
    }
    engine.set_loading(false);
    modules::notify_loading(
        engine,
        host,
        if result.is_ok() { LoadingSubevent::Ended } else { LoadingSubevent::Failed },
    );
    engine.keyspace.change_log.is_enabled = was_change_log_enabled;
    let mut persistence = shared_persistence.borrow_mut();
    result.map(|_| {
        (persistence.last_load_summary, persistence.rdb_saver.saved_change_count) =
            (std::mem::take(&mut loader.summary), engine.keyspace.change_count)
    })
}
