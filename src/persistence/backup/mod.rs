//! Online backups. A backup is a separate AOF in `backupdirname`: a snapshot as its base file, and the change log from
//! that snapshot until the backup is *sealed* as its incremental file. It shares no file with the server's own AOF.
//!
//! This module is the main thread's state machine. All operations on the directory (`directory.rs`) are jobs of one BIO
//! queue, so they run in the order of the state changes.

mod directory;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use directory::{BackupDirectory, BaseFileDestination, TempFiles};

use super::aof::{IncrementalFile, LogSegment};
use super::disk::TempFile;
use super::snapshot::{JobHandle, SnapshotProducer};
use super::workers::{DiskIo, JobQueue};
use crate::config::Config;
use crate::engine::Engine;
use crate::scripting::functions::Functions;
use crate::store::Millis;

const DIRECTORY_QUEUE: JobQueue = JobQueue::Close;

/// The result of a request, which is set when its file operations have finished.
pub type BackupCompletion = Arc<OnceLock<Result<(), String>>>;

/// The reply of BACKUP STATUS. A time is zero until it applies.
pub struct BackupStatus<'a> {
    pub state: &'static str,
    pub error: &'a str,
    pub start_time_ms: Millis,
    pub end_time_ms: Millis,
}

/// The steps of a backup in progress, in order.
enum Phase {
    CreatingFiles(JobHandle<Result<TempFiles, String>>),
    /// Another snapshot is in progress, or the change log segment has not been sealed yet.
    WaitingForSnapshot(Box<TempFiles>),
    WritingBase(JobHandle<io::Result<TempFile>>),
    CommittingBase(JobHandle<io::Result<()>>),
    Incrementing,
    /// The open change log segment is the last one of the backup.
    SealRequested,
    Sealing(JobHandle<io::Result<()>>),
}

struct ActiveBackup {
    directory: BackupDirectory,
    phase: Phase,
    /// `Some` while change log segments are appended.
    incremental: Option<Arc<IncrementalFile>>,
    /// The completion of the request to start or to seal.
    completion: BackupCompletion,
    start_time_ms: Millis,
}

/// The result of the last backup that has ended.
enum Outcome {
    Sealed { directory: BackupDirectory, start_time_ms: Millis, end_time_ms: Millis, end_monotonic_ms: Millis },
    Failed { reason: String, start_time_ms: Millis },
}

/// The backup in progress, or the result of the last one.
pub struct Backup {
    io: DiskIo,
    active: Option<ActiveBackup>,
    outcome: Option<Outcome>,
    started_count: u64,
}

impl Backup {
    pub(super) fn new(io: DiskIo) -> Self {
        Self { io, active: None, outcome: None, started_count: 0 }
    }

    /// Returns true from the start of a backup until it is sealed or has failed.
    pub fn is_in_progress(&self) -> bool {
        self.active.is_some()
    }

    pub fn get_status(&self) -> BackupStatus<'_> {
        let idle_status = BackupStatus { state: "idle", error: "", start_time_ms: 0, end_time_ms: 0 };
        match (&self.active, &self.outcome) {
            (Some(ActiveBackup { phase, start_time_ms, .. }), _) => {
                let state = match phase {
                    Phase::CreatingFiles(_) | Phase::WaitingForSnapshot(_) => "pending",
                    Phase::WritingBase(_) | Phase::CommittingBase(_) => "snapshotting",
                    Phase::Incrementing | Phase::SealRequested | Phase::Sealing(_) => "incrementing",
                };
                BackupStatus { state, start_time_ms: *start_time_ms, ..idle_status }
            }
            (None, &Some(Outcome::Sealed { start_time_ms, end_time_ms, .. })) => {
                BackupStatus { state: "sealed", start_time_ms, end_time_ms, ..idle_status }
            }
            (None, Some(Outcome::Failed { reason, start_time_ms })) => {
                BackupStatus { state: "failed", error: reason, start_time_ms: *start_time_ms, ..idle_status }
            }
            (None, None) => idle_status,
        }
    }

    /// Returns the paths of the files that are complete.
    pub fn list_files(&self) -> Vec<PathBuf> {
        match (&self.active, &self.outcome) {
            (
                Some(ActiveBackup {
                    phase: Phase::Incrementing | Phase::SealRequested | Phase::Sealing(_),
                    directory,
                    ..
                }),
                _,
            ) => directory.get_file_paths()[..1].to_vec(),
            (None, Some(Outcome::Sealed { directory, .. })) => directory.get_file_paths().into(),
            _ => Vec::new(),
        }
    }

    fn get_directory(&self, config: &Config) -> Result<BackupDirectory, &'static str> {
        if config.backupdirname == config.appenddirname {
            return Err("backupdirname must differ from appenddirname");
        }
        Ok(BackupDirectory::new(&self.io.disk, config))
    }

    /// Starts a backup. The completion is set when the directory has been checked.
    pub fn request_start(&mut self, config: &Config) -> Result<BackupCompletion, &'static str> {
        if self.is_in_progress() {
            return Err("A backup is already in progress, ABORT it first");
        } else if let Some(Outcome::Sealed { .. }) = self.outcome {
            return Err("A sealed backup exists, CLEANUP it first");
        }
        self.started_count += 1;
        let (directory, backup_id) = (self.get_directory(config)?, self.started_count);
        let job_directory = directory.clone();
        let create_files = move || job_directory.create_temp_files(backup_id);
        let phase = Phase::CreatingFiles(JobHandle::spawn(&self.io, DIRECTORY_QUEUE, create_files));
        let backup = ActiveBackup { directory, phase, incremental: None, completion: Arc::default(), start_time_ms: 0 };
        Ok(Arc::clone(&self.active.insert(backup).completion))
    }

    /// Ends the backup with the open change log segment. The completion is set when all files are durable.
    pub fn request_seal(&mut self) -> Result<BackupCompletion, &'static str> {
        let backup = self.active.as_mut().filter(|backup| matches!(backup.phase, Phase::Incrementing));
        let backup = backup.ok_or("No backup ready to seal (must be in the incrementing state)")?;
        (backup.phase, backup.completion) = (Phase::SealRequested, Arc::default());
        Ok(Arc::clone(&backup.completion))
    }

    /// Fails the backup in progress. The completion is set when its files have been removed.
    pub fn request_abort(&mut self) -> Result<BackupCompletion, &'static str> {
        self.fail_backup("aborted by user".to_owned()).ok_or("No backup in progress")
    }

    /// Discards the result of the last backup. The completion is set when the directory is empty.
    pub fn request_cleanup(&mut self, config: &Config) -> Result<BackupCompletion, &'static str> {
        if self.is_in_progress() {
            return Err("Backup is in progress");
        }
        let directory = match self.outcome.take() {
            Some(Outcome::Sealed { directory, .. }) => directory,
            _ => self.get_directory(config)?,
        };
        Ok(self.submit_removal(move || directory.remove_files()))
    }

    /// Fails the backup in progress with `reason`, unless it has already received its last change log segment.
    pub(super) fn interrupt_backup(&mut self, reason: &str) {
        if self.active.as_ref().is_some_and(|backup| !matches!(backup.phase, Phase::Sealing(_))) {
            self.fail_backup(reason.to_owned());
        }
    }

    /// Ends the backup in progress, if there is one, and returns the completion of the removal of its files.
    fn fail_backup(&mut self, reason: String) -> Option<BackupCompletion> {
        let ActiveBackup { directory, phase, incremental, completion, start_time_ms } = self.active.take()?;
        tracing::warn!("Backup failed: {reason}");
        completion.get_or_init(|| Err(format!("Backup failed: {reason}")));
        self.outcome = Some(Outcome::Failed { reason, start_time_ms });
        if let Phase::WritingBase(handle) = &phase {
            handle.cancel();
        }
        // Until the directory is known to have been empty, its files may belong to an earlier backup.
        let owns_directory = !matches!(phase, Phase::CreatingFiles(_));
        Some(self.submit_removal(move || {
            drop((phase, incremental));
            if owns_directory { directory.remove_files() } else { Ok(()) }
        }))
    }

    fn submit_removal(&self, remove_files: impl FnOnce() -> io::Result<()> + Send + 'static) -> BackupCompletion {
        let completion = BackupCompletion::default();
        let job_completion = Arc::clone(&completion);
        self.io.submit(DIRECTORY_QUEUE, move || {
            let result = remove_files().map_err(|error| format!("Can't remove the backup files: {error}"));
            job_completion.get_or_init(|| result.inspect_err(|reason| tracing::warn!("{reason}")));
        });
        completion
    }

    /// Returns the file that receives change log segments.
    pub(super) fn get_incremental_file(&self) -> Option<&Arc<IncrementalFile>> {
        self.active.as_ref()?.incremental.as_ref()
    }

    pub(super) fn append_segment(&self, segment: &LogSegment) {
        if let Some(file) = self.get_incremental_file() {
            file.push(segment.clone());
            file.schedule_write(&self.io, false);
        }
    }

    /// Starts the snapshot if a backup is waiting for it. The change log segment must just have been sealed.
    pub(super) fn start_snapshot(&mut self, engine: &mut Engine, functions: &Functions) -> Option<SnapshotProducer> {
        let backup = self.active.take_if(|backup| matches!(backup.phase, Phase::WaitingForSnapshot(_)))?;
        let Phase::WaitingForSnapshot(files) = backup.phase else { unreachable!("the phase was just checked") };
        let TempFiles { base, incremental } = *files;
        tracing::info!("Backup started");
        let last_segment = engine.keyspace.commit_tracker.last_sealed_segment();
        let (snapshot, handle) = SnapshotProducer::start(engine, functions, BaseFileDestination(Some(base)));
        self.active = Some(ActiveBackup {
            phase: Phase::WritingBase(handle),
            incremental: Some(IncrementalFile::from_temp_file(incremental, last_segment)),
            start_time_ms: engine.keyspace.now,
            ..backup
        });
        Some(snapshot)
    }

    /// Starts sealing the backup if that was requested. The change log segment must just have been sealed.
    pub(super) fn start_requested_seal(&mut self) {
        if let Some(backup @ ActiveBackup { phase: Phase::SealRequested, .. }) = &mut self.active
            && let Some(incremental) = backup.incremental.take()
        {
            let directory = backup.directory.clone();
            let seal_files = move || directory.seal_files(&incremental);
            backup.phase = Phase::Sealing(JobHandle::spawn(&self.io, DIRECTORY_QUEUE, seal_files));
        }
    }

    /// Processes the results of BIO jobs.
    pub(super) fn poll_jobs(&mut self, engine: &Engine) {
        if let Err(error) = self.advance_phase(engine) {
            self.fail_backup(error.to_string());
        }
    }

    fn advance_phase(&mut self, engine: &Engine) -> io::Result<()> {
        let Some(backup) = &mut self.active else { return Ok(()) };
        if let Some(reason) = backup.incremental.as_ref().and_then(|file| file.get_status().write_error) {
            return Err(io::Error::other(reason));
        }
        match &backup.phase {
            Phase::CreatingFiles(handle) if let Some(result) = handle.take_result() => {
                backup.completion.get_or_init(|| result.as_ref().map(drop).map_err(String::clone));
                match result {
                    Ok(files) => backup.phase = Phase::WaitingForSnapshot(Box::new(files)),
                    // A client that waits gets the error as its reply. Any other can find it only in the status.
                    Err(_) if Arc::strong_count(&backup.completion) > 1 => self.active = None,
                    Err(reason) => return Err(io::Error::other(reason)),
                }
            }
            Phase::WritingBase(handle) if let Some(result) = handle.take_result() => {
                let (base, directory) = (result?, backup.directory.clone());
                let commit = move || directory.commit_base_file(base);
                backup.phase = Phase::CommittingBase(JobHandle::spawn(&self.io, DIRECTORY_QUEUE, commit));
            }
            Phase::CommittingBase(handle) if let Some(result) = handle.take_result() => {
                backup.phase = result.map(|()| Phase::Incrementing)?;
            }
            Phase::Sealing(handle) if let Some(result) = handle.take_result() => {
                result?;
                tracing::info!("Backup sealed");
                backup.completion.get_or_init(|| Ok(()));
                self.outcome = self.active.take().map(|backup| Outcome::Sealed {
                    directory: backup.directory,
                    start_time_ms: backup.start_time_ms,
                    end_time_ms: engine.keyspace.now,
                    end_monotonic_ms: engine.monotonic_ms(),
                });
            }
            _ => {}
        }
        Ok(())
    }

    /// Removes a sealed backup that is older than `backup-sealed-ttl`.
    pub(super) fn cron(&mut self, engine: &Engine) {
        let ttl_seconds = engine.config().backup_sealed_ttl;
        if let Some(Outcome::Sealed { end_monotonic_ms, .. }) = self.outcome
            && (1..=(engine.monotonic_ms() - end_monotonic_ms) / 1000).contains(&ttl_seconds)
        {
            tracing::info!("Removing the sealed backup, which is older than backup-sealed-ttl = {ttl_seconds}");
            self.request_cleanup(engine.config()).expect("a sealed backup can be removed");
        }
    }
}
