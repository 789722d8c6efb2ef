//! Saves the RDB file (`dbfilename`), on request and at the configured save points.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use super::aof::AofDirectory;
use super::aux_fields::{AOF_BASE_AUX_FIELD, AuxFields};
use super::disk::{Disk, FileLock, TempFile, ignore_not_found};
use super::file_header::build_active_aof_field;
use super::job_history::JobHistory;
use super::position::ReplicationPosition;
use super::snapshot::{JobHandle, SnapshotDestination, SnapshotProducer};
use crate::config::Config;
use crate::engine::{Engine, InfoBuilder};
use crate::scripting::functions::Functions;
use crate::store::Millis;

/// The retry delay after a failed save doubles from one second up to this limit.
const MAX_BACKOFF_MS: Millis = 8000;

/// Returns the path of the RDB file, or `None` if `dbfilename` is empty, which disables the file.
pub(super) fn get_rdb_path(config: &Config) -> Option<PathBuf> {
    (!config.dbfilename.is_empty()).then(|| config.dir.join(&config.dbfilename))
}

struct RdbFileDestination {
    disk: Arc<dyn Disk>,
    file_lock: Arc<FileLock>,
    dir: PathBuf,
    file_name: OsString,
    /// The AOF directory, if the AOF contains all data of this snapshot.
    aof_directory: Option<AofDirectory>,
    replication_position: Option<ReplicationPosition>,
}

impl RdbFileDestination {
    fn lock_and_get_temp_path(&self) -> io::Result<PathBuf> {
        if self.file_name.is_empty() {
            return Err(io::Error::other("dbfilename is empty"));
        }
        self.file_lock.acquire(&*self.disk, &self.dir.join(&self.file_name))?;
        Ok(self.dir.join(OsString::from_iter(["temp-".as_ref(), self.file_name.as_os_str()])))
    }
}

impl SnapshotDestination for RdbFileDestination {
    type Sink = TempFile;
    type Output = ();

    fn open_sink(&mut self, aux_fields: &mut AuxFields) -> io::Result<TempFile> {
        aux_fields.push((AOF_BASE_AUX_FIELD.to_owned(), "0".to_owned()));
        if let Some(aof_directory) = &self.aof_directory {
            aof_directory.sync()?;
            aux_fields.push(build_active_aof_field(&*aof_directory.disk, &aof_directory.find_files()?.paths)?);
        }
        aux_fields.extend(self.replication_position.into_iter().flat_map(ReplicationPosition::to_aux_fields));
        TempFile::create(&self.disk, self.lock_and_get_temp_path()?)
    }

    fn close_sink(&mut self, mut file: TempFile) -> io::Result<()> {
        file.file.sync()?;
        file.rename(&self.dir.join(&self.file_name))?;
        self.disk.sync_dir(&self.dir)
    }
}

/// How a save was requested. The variants are ordered: `Foreground` is less than `Background`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SaveMode {
    /// A client is blocked on the save, so other clients do not see it as a background save.
    Foreground,
    /// BGSAVE, or a save point.
    Background,
}

impl SaveMode {
    fn to_log_label(self) -> &'static str {
        match self {
            Self::Foreground => "Foreground saving",
            Self::Background => "Background saving",
        }
    }
}

struct RunningSave {
    handle: JobHandle<io::Result<()>>,
    mode: SaveMode,
    started_at: Instant,
    change_count: u64,
}

pub(super) struct RdbSaver {
    disk: Arc<dyn Disk>,
    pub file_lock: Arc<FileLock>,
    running_save: Option<RunningSave>,
    pub requested_mode: Option<SaveMode>,
    pub history: JobHistory,
    pub last_successful_save_id: u64,
    /// The Unix time of the last successful save, for LASTSAVE and INFO.
    pub last_save_time_ms: Millis,
    /// The same instant on the monotonic clock, for the save points.
    last_save_monotonic_ms: Millis,
    /// The keyspace's change counter at the time of the last saved snapshot.
    pub saved_change_count: u64,
}

impl RdbSaver {
    pub fn new(disk: Arc<dyn Disk>, engine: &Engine) -> Self {
        Self {
            disk,
            file_lock: Arc::default(),
            running_save: None,
            requested_mode: None,
            history: JobHistory::default(),
            last_successful_save_id: 0,
            last_save_time_ms: engine.keyspace.now,
            last_save_monotonic_ms: engine.monotonic_ms(),
            saved_change_count: 0,
        }
    }

    /// Records that the first `change_count` changes of the keyspace are persisted, and sets the last save time.
    pub fn record_saved(&mut self, engine: &Engine, change_count: u64) {
        (self.last_save_time_ms, self.last_save_monotonic_ms) = (engine.keyspace.now, engine.monotonic_ms());
        self.saved_change_count = change_count;
    }

    fn create_destination(&self, config: &Config) -> RdbFileDestination {
        let (dir, file_name) = (config.dir.clone(), OsString::from(&config.dbfilename));
        RdbFileDestination {
            disk: Arc::clone(&self.disk),
            file_lock: Arc::clone(&self.file_lock),
            dir,
            file_name,
            aof_directory: None,
            replication_position: None,
        }
    }

    /// Locks the RDB file, and removes the temporary file of a save that a crash interrupted.
    pub fn lock_file(&self, config: &Config) -> io::Result<()> {
        ignore_not_found(self.disk.remove(&self.create_destination(config).lock_and_get_temp_path()?)).map(drop)
    }

    /// Returns the mode of the running or requested save. `Background` takes precedence if there are both.
    pub fn get_save_mode(&self) -> Option<SaveMode> {
        self.running_save.as_ref().map(|save| save.mode).max(self.requested_mode)
    }

    pub fn is_running(&self) -> bool {
        self.running_save.is_some()
    }

    pub fn get_last_finished_save_id(&self) -> u64 {
        self.history.started_count - u64::from(self.is_running())
    }

    pub fn start_save(
        &mut self,
        engine: &mut Engine,
        functions: &Functions,
        aof_directory: Option<AofDirectory>,
        position: Option<ReplicationPosition>,
    ) -> SnapshotProducer {
        self.history.record_start();
        let (snapshot, handle) = SnapshotProducer::start(
            engine,
            functions,
            RdbFileDestination {
                aof_directory,
                replication_position: position,
                ..self.create_destination(engine.config())
            },
        );
        let mode = self.requested_mode.take().unwrap_or(SaveMode::Foreground);
        tracing::info!("{} started", mode.to_log_label());
        self.running_save =
            Some(RunningSave { handle, mode, started_at: Instant::now(), change_count: engine.keyspace.change_count });
        snapshot
    }

    /// Cancels the running save if it is a background save, and returns true if it is.
    pub fn cancel_background_save(&mut self) -> bool {
        let background_save = self.running_save.as_ref().filter(|save| save.mode == SaveMode::Background);
        background_save.inspect(|save| save.handle.cancel()).is_some()
    }

    pub fn poll_save(&mut self, engine: &Engine) {
        let Some(result) = self.running_save.as_ref().and_then(|save| save.handle.take_result()) else { return };
        let RunningSave { mode, started_at, change_count, .. } =
            self.running_save.take().expect("the result came from the running save");
        match &result {
            Ok(()) => {
                tracing::info!("DB saved on disk in {} ms", started_at.elapsed().as_millis());
                if mode == SaveMode::Background {
                    tracing::info!("Background saving terminated with success");
                }
                self.last_successful_save_id = self.history.started_count;
                self.record_saved(engine, change_count);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {
                return tracing::info!("Background saving cancelled");
            }
            Err(error) => tracing::error!("{} error: {error}", mode.to_log_label()),
        }
        self.history.record_finish(started_at, engine.monotonic_ms(), result.err().map(|error| error.to_string()));
    }

    fn get_unsaved_change_count(&self, engine: &Engine) -> u64 {
        engine.keyspace.change_count - self.saved_change_count
    }

    /// Returns true if `stop-writes-on-bgsave-error` applies because the last save failed.
    pub fn must_reject_writes(&self, config: &Config) -> bool {
        self.history.last_error.is_some() && config.stop_writes_on_bgsave_error && !config.save.is_empty()
    }

    pub fn cron(&mut self, engine: &Engine) {
        let (config, now, change_count) =
            (engine.config(), engine.monotonic_ms(), self.get_unsaved_change_count(engine));
        let elapsed_seconds = (now - self.last_save_monotonic_ms) as u64 / 1000;
        // Retry a failed save regardless of the save points: while writes are rejected, their change counts may never
        // be reached.
        let is_due = self.must_reject_writes(config)
            || config
                .save
                .iter()
                .any(|save_point| change_count >= save_point.changes && elapsed_seconds >= save_point.seconds);
        if is_due && self.get_save_mode().is_none() && self.history.may_retry(now, MAX_BACKOFF_MS) {
            self.requested_mode = Some(SaveMode::Background);
        }
    }

    pub fn write_info(&self, engine: &Engine, info: &mut InfoBuilder) {
        info.write_field("rdb_changes_since_last_save", self.get_unsaved_change_count(engine));
        info.write_field("rdb_bgsave_in_progress", u8::from(self.get_save_mode().is_some()));
        info.write_field("rdb_last_save_time", self.last_save_time_ms / 1000);
        let started_at = self.running_save.as_ref().map(|save| save.started_at);
        self.history.write_info(["rdb", "bgsave", "bgsave"], started_at, info);
        info.write_field("rdb_saves", self.history.started_count_since_reset);
        info.write_field("rdb_saves_consecutive_failures", self.history.consecutive_failure_count);
    }
}
