//! RDB and AOF persistence. `docs/persistence.md` specifies the durability guarantees.
//!
//! [`Persistence`] is the main thread's state, which schedules the writes. Jobs on background IO (BIO) threads
//! (`workers.rs`) do the file IO, through a [`Disk`](disk::Disk). The keyspace supports one snapshot at a time, so RDB
//! saves (`rdb_save.rs`), AOF rewrites (`aof/`), the snapshots of backups (`backup/`) and full syncs are mutually
//! exclusive. `startup.rs` loads the data, and `blocking.rs` has the operations that block the main thread.
//!
//! The *change log* is the stream of propagated write commands. It is split into numbered *segments*. A segment is
//! *sealed* when it accepts no more commands, and *committed* when it satisfies `appendfsync`.

mod aof;
mod aux_fields;
mod backup;
mod blocking;
mod check;
mod dataset;
mod delay;
pub mod disk;
mod file_header;
mod job_history;
mod loading;
mod page_cache;
mod position;
pub mod rdb;
mod rdb_save;
mod rdb_state_search;
mod recency;
mod scan_schedule;
#[cfg(test)]
mod simulation;
mod slot_snapshot;
mod snapshot;
mod source_selection;
mod startup;
mod workers;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use aof::Aof;
pub use aof::LogSegment;
pub use aux_fields::{AuxFields, find_aux_field};
pub use backup::{Backup, BackupCompletion};
pub use blocking::{prepare_exit, reload_aof, reload_rdb};
pub use check::{check_data_files, check_path};
pub use dataset::{Dataset, LoadOptions, LoadProgress, LoadSummary, ReadError};
pub use delay::sleep_unless_cancelled;
pub use loading::LoadStats;
use loading::Loader;
pub use position::{ReplicationId, ReplicationPosition};
use rdb_save::{RdbSaver, SaveMode, get_rdb_path};
pub use slot_snapshot::SlotSnapshotEncoder;
use snapshot::SnapshotProducer;
pub use snapshot::{JobHandle, SnapshotDestination};
use source_selection::LoadPlan;
pub use startup::Startup;
pub use workers::{DiskIo, JobQueue, WorkerPool};

use crate::config::{Config, ConfigApplyError};
use crate::engine::{Engine, Error, InfoBuilder};
use crate::scripting::functions::Functions;
use crate::store::Millis;

/// [`Persistence`], shared by the host and the command handlers. It must not stay borrowed while a command executes.
pub type SharedPersistence = Rc<RefCell<Persistence>>;

/// The state of RDB saving, the AOF and loading.
pub struct Persistence {
    io: DiskIo,
    functions: Rc<Functions>,
    aof: Aof,
    rdb_saver: RdbSaver,
    pub backup: Backup,
    snapshot: Option<SnapshotProducer>,
    /// Statistics of the load in progress.
    pub load_stats: Option<LoadStats>,
    /// Summary of the last snapshot that was loaded.
    pub last_load_summary: LoadSummary,
    /// The replication position of the dataset, as of the load or the last sealed change log segment.
    pub replication_position: Option<ReplicationPosition>,
    /// True until the startup load completes. Until then, the AOF must not be modified.
    is_startup_pending: bool,
    is_rejecting_writes: bool,
}

impl Persistence {
    /// Creates the state, which is inactive until a [`Startup`] has loaded the data.
    pub fn new(engine: &Engine, io: DiskIo, functions: Rc<Functions>) -> Self {
        let (aof, rdb_saver) = (Aof::new(io.clone()), RdbSaver::new(io.disk.clone(), engine));
        let last_load_summary = LoadSummary::default();
        Self {
            backup: Backup::new(io.clone()),
            io,
            functions,
            aof,
            rdb_saver,
            snapshot: None,
            load_stats: None,
            last_load_summary,
            replication_position: None,
            is_startup_pending: true,
            is_rejecting_writes: false,
        }
    }

    /// Processes the results of BIO jobs, and updates the write error and snapshot backpressure in `engine`.
    pub fn poll_jobs(&mut self, engine: &mut Engine) {
        // Clear `snapshot` first: its result is then already stored, so the polls below cannot miss it.
        if self.snapshot.take_if(|snapshot| snapshot.is_done()).is_some() {
            engine.set_snapshot_buffer_free_bytes(None);
        }
        self.rdb_saver.poll_save(engine);
        self.aof.poll_jobs(engine);
        self.backup.poll_jobs(engine);
        let disk_error = self
            .get_aof_error()
            .or_else(|| self.rdb_saver.must_reject_writes(engine.config()).then_some(SAVE_FAILED_ERROR));
        if std::mem::replace(&mut self.is_rejecting_writes, disk_error.is_some()) || disk_error.is_some() {
            engine.admission.set_disk_error(disk_error);
        }
    }

    /// Returns the MISCONF error if the AOF cannot be written or synced.
    pub fn get_aof_error(&self) -> Option<Error> {
        // Strip the leading path: it belongs in the server log, not in a reply.
        let cause = self.aof.get_error()?.rsplit("\": ").next()?;
        Some(format!("MISCONF Errors writing to the AOF file: {cause}").into())
    }

    /// Returns true until a [`Startup`] has loaded the data.
    pub fn is_startup_pending(&self) -> bool {
        self.is_startup_pending
    }

    /// Returns true if the AOF or a backup consumes change log segments.
    pub fn needs_change_log(&self) -> bool {
        self.aof.needs_change_log() || self.backup.get_incremental_file().is_some()
    }

    /// Queues `segment`, the next one of the change log, for the AOF and the backup.
    pub fn append_segment(&mut self, engine: &Engine, segment: &LogSegment) {
        if !segment.bytes.is_empty() || segment.number <= engine.keyspace.commit_tracker.last_changed_segment() {
            let segment = self.aof.add_timestamp(engine, segment);
            self.backup.append_segment(&segment);
            self.aof.append_segment(engine, segment);
        }
    }

    /// Returns the number of change log bytes that are queued for the AOF or the backup.
    pub fn unwritten_bytes(&self) -> usize {
        self.aof.unwritten_bytes().max(self.backup.get_incremental_file().map_or(0, |file| file.queued_bytes()))
    }

    /// Returns the number of the last segment that satisfies `appendfsync`. Replies that depend on later ones must
    /// wait.
    pub fn get_committed_segment(&self, config: &Config) -> u64 {
        // A backup promises no durability until it is sealed, but write commands need backpressure from its disk.
        let backup_segment = self.backup.get_incremental_file().map(|file| file.get_status().written_segment);
        self.aof.get_committed_segment(config).min(backup_segment.unwrap_or(u64::MAX))
    }

    /// Returns true if `segment` has been written to the AOF and synced.
    pub fn is_synced(&self, segment: u64) -> bool {
        self.aof.is_synced(segment)
    }

    /// Records that a client is waiting for `segment` to be synced.
    pub fn request_fsync(&mut self, segment: u64) {
        self.aof.request_fsync(segment);
    }

    /// Restarts the AOF with a rewrite, and fails a backup in progress. Call this after replacing the dataset without
    /// propagating to the change log.
    pub fn restart_aof(&mut self) {
        self.backup.interrupt_backup("the dataset was replaced");
        self.aof.restart();
    }

    /// Schedules a periodic fsync, a write retry, an automatic rewrite, an automatic save or the removal of a backup,
    /// if one is due.
    pub fn cron(&mut self, engine: &Engine) {
        if !engine.admission.is_loading() {
            self.aof.cron(engine);
            self.rdb_saver.cron(engine);
            self.backup.cron(engine);
        }
    }

    /// Returns true if a snapshot, save or rewrite is in progress, so that a new snapshot cannot start.
    pub fn is_snapshot_in_progress(&self) -> bool {
        self.snapshot.is_some() || self.aof.is_rewriting() || self.rdb_saver.is_running()
    }

    /// Applies `appendonly`, and starts a scheduled rewrite, save or backup step. The change log segment must just have
    /// been sealed.
    pub fn start_scheduled_jobs(&mut self, engine: &mut Engine) {
        if self.is_startup_pending || engine.admission.is_shutting_down() {
            return;
        }
        self.aof.apply_appendonly(engine);
        self.aof.start_requested_fsync(engine.config());
        self.backup.start_requested_seal();
        if !self.is_snapshot_in_progress() && self.aof.is_rewrite_due(engine) {
            self.start_rewrite(engine);
        } else if !self.is_snapshot_in_progress() && self.rdb_saver.requested_mode.is_some() {
            self.start_save(engine);
        } else if self.backup.is_in_progress() && !self.is_snapshot_in_progress() {
            self.snapshot = self.backup.start_snapshot(engine, &self.functions);
        }
    }

    fn create_loader(&self, engine: &Engine, plan: LoadPlan, keep_expired: bool) -> Result<Loader, String> {
        Loader::start(engine, Rc::clone(&self.functions), &self.io.disk, plan, keep_expired)
    }

    fn start_rewrite(&mut self, engine: &mut Engine) {
        self.snapshot = Some(self.aof.start_rewrite(engine, &self.functions, get_rdb_path(engine.config())));
    }

    fn start_save(&mut self, engine: &mut Engine) {
        let aof_directory = (self.aof.has_current_files() && engine.config().appendonly)
            .then(|| self.aof.get_directory(engine.config()));
        self.snapshot = Some(self.rdb_saver.start_save(
            engine,
            &self.functions,
            aof_directory,
            self.replication_position.filter(|_| engine.keyspace.change_log.is_empty()),
        ));
    }

    /// Starts a point-in-time snapshot to `destination`. [`Self::is_snapshot_in_progress`] must be false.
    pub fn start_snapshot<D: SnapshotDestination>(
        &mut self,
        engine: &mut Engine,
        destination: D,
    ) -> JobHandle<io::Result<D::Output>> {
        let (snapshot, handle) = SnapshotProducer::start(engine, &self.functions, destination);
        self.snapshot = Some(snapshot);
        handle
    }

    /// Runs one time slice of the snapshot in progress.
    pub fn advance_snapshot(&mut self, engine: &mut Engine) {
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.advance(engine, &self.io);
        }
    }

    /// Returns true if the next tick can advance the snapshot.
    pub fn has_work(&self) -> bool {
        self.snapshot.as_ref().is_some_and(SnapshotProducer::has_work)
    }

    /// Returns true if a save requested by BGSAVE or a save point is scheduled or running.
    pub fn is_saving_in_background(&self) -> bool {
        self.rdb_saver.get_save_mode() == Some(SaveMode::Background)
    }

    /// Requests a save and returns its ID. The save starts immediately if `is_between_commands` is true and no snapshot
    /// is in progress. Otherwise [`Self::start_scheduled_jobs`] starts it.
    pub fn request_save(&mut self, engine: &mut Engine, in_background: bool, is_between_commands: bool) -> u64 {
        let (save_id, mode) = (
            self.rdb_saver.history.started_count + 1,
            if in_background { SaveMode::Background } else { SaveMode::Foreground },
        );
        // `Foreground` takes precedence: a save that a client waits for must not be cancelled.
        self.rdb_saver.requested_mode =
            Some(self.rdb_saver.requested_mode.map_or(mode, |requested_mode| requested_mode.min(mode)));
        if is_between_commands && !self.is_snapshot_in_progress() {
            self.start_save(engine);
        }
        save_id
    }

    /// Returns true if the save with `save_id` has started.
    pub fn has_save_started(&self, save_id: u64) -> bool {
        self.rdb_saver.history.started_count >= save_id
    }

    /// Returns whether the save with `save_id` succeeded, or `None` if it has not finished.
    pub fn get_save_result(&self, save_id: u64) -> Option<bool> {
        (self.rdb_saver.get_last_finished_save_id() >= save_id)
            .then_some(self.rdb_saver.last_successful_save_id >= save_id)
    }

    /// Cancels the running background save. Returns false if there is none.
    pub fn cancel_background_save(&mut self) -> bool {
        self.rdb_saver.cancel_background_save()
    }

    /// Cancels the background save that is waiting to start. Returns false if there is none.
    pub fn cancel_scheduled_save(&mut self) -> bool {
        self.rdb_saver.requested_mode.take_if(|mode| *mode == SaveMode::Background).is_some()
    }

    /// Returns the Unix time of the last successful save, or of the server start if there was none.
    pub fn last_save_time_ms(&self) -> Millis {
        self.rdb_saver.last_save_time_ms
    }

    /// Returns true if an AOF rewrite is in progress or will start in this tick.
    pub fn is_rewriting(&self, engine: &Engine) -> bool {
        self.aof.is_rewriting() || (!self.is_snapshot_in_progress() && self.aof.is_rewrite_due(engine))
    }

    /// Schedules an AOF rewrite.
    pub fn request_rewrite(&mut self) {
        self.aof.is_rewrite_requested = true;
    }

    /// Validates the file-related settings of `new_config`, and locks the AOF if `new_config` enables it. The settings
    /// take effect in this tick.
    pub fn check_config_change(&self, old_config: &Config, new_config: &Config) -> Result<(), ConfigApplyError> {
        if new_config.dir != old_config.dir
            && (self.aof.needs_change_log() || self.aof.is_rewriting() || self.is_startup_pending)
        {
            return Err(ConfigApplyError {
                setting: "dir",
                reason: "cannot be changed while the AOF is enabled".to_owned(),
            });
        }
        if new_config.appendonly && !old_config.appendonly {
            let lock_result = self.aof.get_directory(new_config).create_and_lock();
            lock_result.map_err(|error| ConfigApplyError { setting: "appendonly", reason: error.to_string() })?;
        }
        Ok(())
    }

    /// Resets the `rdb_saves` and `aof_rewrites` counters of INFO.
    pub fn reset_stats(&mut self) {
        (self.rdb_saver.history.started_count_since_reset, self.aof.rewrite_history.started_count_since_reset) = (0, 0);
    }

    /// Writes the persistence section of INFO.
    pub fn write_info(&self, engine: &Engine, info: &mut InfoBuilder) {
        info.write_field("loading", u8::from(engine.admission.is_loading()));
        info.write_field("async_loading", u8::from(self.load_stats.is_some() && !engine.admission.is_loading()));
        let (processed_key_count, total_key_count) =
            self.snapshot.as_ref().map_or((0, 0), |snapshot| (snapshot.sent_key_count, snapshot.total_key_count));
        ["current_cow_peak", "current_cow_size", "current_cow_size_age"]
            .iter()
            .for_each(|name| info.write_field(name, 0));
        info.write_field(
            "current_fork_perc",
            format_args!("{:.2}", 100.0 * processed_key_count as f64 / total_key_count.max(1) as f64),
        );
        info.write_field("current_save_keys_processed", processed_key_count);
        info.write_field("current_save_keys_total", total_key_count);
        self.rdb_saver.write_info(engine, info);
        info.write_field("rdb_last_load_keys_expired", self.last_load_summary.expired_key_count);
        info.write_field("rdb_last_load_keys_loaded", self.last_load_summary.loaded_key_count);
        self.aof.write_info(engine, self.is_snapshot_in_progress() || self.is_startup_pending, info);
        info.write_field("backup_in_progress", u8::from(self.backup.is_in_progress()));
        if let Some(load_stats) = &self.load_stats {
            load_stats.write_info(info);
        }
    }
}

const SAVE_FAILED_ERROR: Error = Error::new(
    "MISCONF Redis is configured to save RDB snapshots, but it's currently unable to persist to disk. Write commands \
     are rejected because stop-writes-on-bgsave-error is enabled. Check the server log for the error.",
);
