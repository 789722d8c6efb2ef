//! The append-only file, in Redis's multi-part layout: a base file with a snapshot, and an incremental file with the
//! subsequent change log.
//!
//! This module is the main thread's side. It queues change log segments for writing, reports the last committed
//! segment, and schedules rewrites. A rewrite also creates the AOF, and recovers it from a failed fsync.

mod commit;
mod directory;
mod incremental;
mod manifest;
pub(super) mod reader;
mod rewrite;
mod rewrite_trigger;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, mem};

pub(super) use directory::{AofDirectory, AofFiles, resolve_file_paths};
pub(super) use incremental::IncrementalFile;
pub use incremental::LogSegment;
use incremental::WriteStatus;
pub(super) use manifest::{AofFileType, AppendState, Manifest};
use rewrite::Rewrite;
use rewrite_trigger::AofGrowth;

use super::disk::FileLock;
use super::job_history::JobHistory;
use super::snapshot::SnapshotProducer;
use super::workers::{DiskIo, JobQueue};
use crate::config::{Config, FsyncPolicy};
use crate::engine::{Engine, InfoBuilder};
use crate::scripting::functions::Functions;
use crate::store::Millis;

const FSYNC_INTERVAL_MS: Millis = 1000;
/// The retry delay after a failed rewrite doubles from one second up to this limit.
const MAX_BACKOFF_MS: Millis = 600_000;
/// The maximum retry delay for a rewrite that is required because there is no file to append to.
const MAX_REQUIRED_REWRITE_BACKOFF_MS: Millis = 8000;

enum AofState {
    Off,
    /// Enabled, and waiting for the first rewrite.
    Starting,
    Active(Arc<IncrementalFile>),
    /// Appending is impossible because of the contained error. Only a rewrite recovers from this state.
    Failed(String),
}

pub(super) struct Aof {
    io: DiskIo,
    pub file_lock: Arc<FileLock>,
    state: AofState,
    /// The status of the active incremental file, as of the last poll.
    status: WriteStatus,
    rewrite: Option<Rewrite>,
    pub is_rewrite_requested: bool,
    pub rewrite_history: JobHistory,
    /// The total size of the files that precede the active incremental file.
    closed_files_bytes: u64,
    /// The total size of all files after the last rewrite or load.
    base_size_bytes: u64,
    last_fsync_at_ms: Millis,
    /// The highest segment whose fsync a client is waiting for, or zero.
    fsync_awaited_segment: u64,
    /// After `appendonly` is disabled, the last segment that must still be written.
    final_segment: Option<u64>,
    /// The Unix time of the last `#TS` annotation.
    last_timestamp_seconds: Option<i64>,
}

impl Aof {
    pub fn new(io: DiskIo) -> Self {
        Self {
            io,
            file_lock: Arc::default(),
            state: AofState::Off,
            status: WriteStatus::default(),
            rewrite: None,
            is_rewrite_requested: false,
            rewrite_history: JobHistory::default(),
            closed_files_bytes: 0,
            base_size_bytes: 0,
            last_fsync_at_ms: 0,
            fsync_awaited_segment: 0,
            final_segment: None,
            last_timestamp_seconds: None,
        }
    }

    pub fn get_directory(&self, config: &Config) -> AofDirectory {
        AofDirectory::new(&self.io.disk, config, &self.file_lock)
    }

    /// Resumes appending to `last_file`, after AOF files of `total_bytes` have been loaded.
    pub fn resume_appending(&mut self, engine: &Engine, last_file: &Path, total_bytes: u64) -> io::Result<()> {
        let (file, (len, _)) = (self.io.disk.open_for_write(last_file, false)?, self.io.disk.stat(last_file)?);
        // A killed process may have left some of the loaded data unsynced.
        file.sync()?;
        self.get_directory(engine.config()).sync()?;
        self.activate_file(
            IncrementalFile::resume(file, len, engine.keyspace.commit_tracker.last_sealed_segment()),
            total_bytes.saturating_sub(len),
        );
        Ok(())
    }

    fn activate_file(&mut self, file: Arc<IncrementalFile>, closed_files_bytes: u64) {
        let status = file.get_status();
        self.set_state(AofState::Active(file));
        (self.closed_files_bytes, self.base_size_bytes, self.status) =
            (closed_files_bytes, closed_files_bytes + status.len, status);
    }

    fn set_state(&mut self, state: AofState) {
        if let AofState::Active(old_file) = mem::replace(&mut self.state, state) {
            self.io.close_in_background(old_file);
        }
        self.status = WriteStatus::default();
    }

    fn get_rewrite_receiving_log(&self) -> Option<&Rewrite> {
        self.rewrite.as_ref().filter(|rewrite| rewrite.receives_change_log)
    }

    pub fn needs_change_log(&self) -> bool {
        self.has_current_files() || self.get_rewrite_receiving_log().is_some()
    }

    /// Returns true if the AOF files on disk are the ones that a restart should load.
    pub fn has_current_files(&self) -> bool {
        matches!(self.state, AofState::Active(_) | AofState::Failed(_))
    }

    /// Returns true if `appendonly` is enabled but there is no file to append to.
    pub fn needs_rewrite(&self, config: &Config) -> bool {
        config.appendonly && !matches!(self.state, AofState::Active(_))
    }

    pub fn is_rewriting(&self) -> bool {
        self.rewrite.is_some()
    }

    /// Returns `segment`, preceded by a `#TS` annotation if one is due.
    pub fn add_timestamp(&mut self, engine: &Engine, segment: &LogSegment) -> LogSegment {
        let (mut segment, now_seconds) = (segment.clone(), engine.keyspace.now / 1000);
        if engine.config().aof_timestamp_enabled
            && self.last_timestamp_seconds.replace(now_seconds) != Some(now_seconds)
        {
            segment.bytes = [format!("#TS:{now_seconds}\r\n").as_bytes(), &segment.bytes].concat().into();
        }
        segment
    }

    pub fn append_segment(&self, engine: &Engine, segment: LogSegment) {
        let should_sync = engine.config().appendfsync == FsyncPolicy::Always;
        if let AofState::Active(file) = &self.state {
            file.push(segment.clone());
            file.schedule_write(&self.io, should_sync);
        }
        if let Some(rewrite) = self.get_rewrite_receiving_log() {
            rewrite.incremental.push(segment);
            rewrite.incremental.schedule_write(&self.io, should_sync && rewrite.is_committing());
        }
    }

    pub fn unwritten_bytes(&self) -> usize {
        let active_bytes = if let AofState::Active(file) = &self.state { file.queued_bytes() } else { 0 };
        active_bytes.max(self.get_rewrite_receiving_log().map_or(0, |rewrite| rewrite.incremental.queued_bytes()))
    }

    /// Returns the minimum of `get_segment` over the incremental files that a restart could load.
    fn get_min_segment(&self, get_segment: impl Fn(&WriteStatus) -> u64) -> u64 {
        let committing_rewrite = self.get_rewrite_receiving_log().filter(|rewrite| rewrite.is_committing());
        get_segment(&self.status)
            .min(committing_rewrite.map_or(u64::MAX, |rewrite| get_segment(&rewrite.incremental.get_status())))
    }

    /// Returns the number of the last segment that satisfies `appendfsync`. Replies that depend on later ones must
    /// wait.
    pub fn get_committed_segment(&self, config: &Config) -> u64 {
        match self.get_rewrite_receiving_log() {
            // The AOF does not exist yet, so nothing is durable, but write commands still need backpressure from the
            // disk.
            rewrite if !self.has_current_files() => {
                rewrite.map_or(u64::MAX, |rewrite| rewrite.incremental.get_status().written_segment)
            }
            _ if config.appendfsync == FsyncPolicy::Always => self.get_min_segment(|status| status.synced_segment),
            _ => self.get_min_segment(|status| status.written_segment),
        }
    }

    /// Returns true if `segment` would survive a power loss.
    pub fn is_synced(&self, segment: u64) -> bool {
        matches!(self.state, AofState::Active(_)) && self.get_min_segment(|status| status.synced_segment) >= segment
    }

    /// Requests an early fsync under `appendfsync everysec`, for a client that is waiting for `segment`.
    pub fn request_fsync(&mut self, segment: u64) {
        self.fsync_awaited_segment = self.fsync_awaited_segment.max(segment);
    }

    /// Starts the fsync requested by [`Aof::request_fsync`], unless the segment is already synced.
    pub fn start_requested_fsync(&mut self, config: &Config) {
        if self.fsync_awaited_segment > 0 && self.is_synced(self.fsync_awaited_segment) {
            self.fsync_awaited_segment = 0;
        } else if self.fsync_awaited_segment > 0 && config.appendfsync == FsyncPolicy::EverySecond {
            self.schedule_fsync();
        }
    }

    /// Returns the write or fsync error that prevents changes from being committed.
    pub fn get_error(&self) -> Option<&str> {
        match &self.state {
            AofState::Failed(reason) => Some(reason),
            _ => self.status.write_error.as_deref(),
        }
    }

    /// Processes the results of BIO jobs.
    pub fn poll_jobs(&mut self, engine: &Engine) {
        let had_failed = self.get_error().is_some();
        if let Some(result) = self.rewrite.as_mut().and_then(|rewrite| rewrite.poll(&self.io)) {
            self.finish_rewrite(engine, result);
        }
        if let AofState::Active(file) = &self.state {
            self.status = file.get_status();
            if let Some(reason) = self.status.sync_error.take() {
                self.set_state(AofState::Failed(reason));
            }
        }
        match self.get_error() {
            Some(reason) if !had_failed => {
                tracing::error!("Error writing to the AOF, rejecting write commands: {reason}")
            }
            None if had_failed => tracing::warn!("AOF write error looks solved: accepting write commands"),
            _ => {}
        }
    }

    fn finish_rewrite(&mut self, engine: &Engine, result: Result<(), commit::CommitError>) {
        let rewrite = self.rewrite.take().expect("the result came from the running rewrite");
        let error_message = result.as_ref().err().map(|error| error.cause.to_string());
        match &error_message {
            None => tracing::info!(
                "Background AOF rewrite finished successfully in {} ms",
                rewrite.started_at.elapsed().as_millis()
            ),
            Some(reason) => tracing::error!("Background AOF rewrite terminated with error: {reason}"),
        }
        self.rewrite_history.record_finish(rewrite.started_at, engine.monotonic_ms(), error_message);
        match result {
            Ok(()) if rewrite.receives_change_log => {
                self.activate_file(Arc::clone(&rewrite.incremental), rewrite.base_size_bytes)
            }
            Err(error) if error.is_indeterminate && self.has_current_files() => {
                self.set_state(AofState::Failed(error.cause.to_string()))
            }
            _ => {}
        }
        rewrite.discard(&self.io);
    }

    /// Schedules an fsync of the incremental files that a restart could load.
    fn schedule_fsync(&self) {
        let active_file = if let AofState::Active(file) = &self.state { Some(file) } else { None };
        let new_file = self
            .get_rewrite_receiving_log()
            .filter(|rewrite| rewrite.is_committing())
            .map(|rewrite| &rewrite.incremental);
        for file in active_file.into_iter().chain(new_file) {
            let WriteStatus { written_segment, synced_segment, sync_error, .. } = file.get_status();
            if written_segment > synced_segment && sync_error.is_none() {
                file.schedule_fsync(&self.io);
            }
        }
    }

    pub fn cron(&mut self, engine: &Engine) {
        let (config, now) = (engine.config(), engine.monotonic_ms());
        let AofState::Active(file) = &self.state else { return };
        if self.status.write_error.is_some() {
            file.schedule_write(&self.io, config.appendfsync == FsyncPolicy::Always);
        }
        // Under `always`, unsynced data remains only if the policy has just changed.
        let is_fsync_due =
            now - self.last_fsync_at_ms >= FSYNC_INTERVAL_MS || config.appendfsync == FsyncPolicy::Always;
        if is_fsync_due
            && config.appendfsync != FsyncPolicy::Never
            && !file.is_syncing()
            && self.status.written_segment > self.status.synced_segment
        {
            self.last_fsync_at_ms = now;
            self.schedule_fsync();
        }
        let (last_rewrite_duration, time_since_last_rewrite) = self.rewrite_history.get_last_job_times(now);
        let growth = AofGrowth {
            total_bytes: self.closed_files_bytes + self.status.len,
            base_bytes: self.base_size_bytes,
            free_disk_bytes: self.status.free_disk_bytes,
            last_rewrite_duration,
            time_since_last_rewrite,
        };
        if growth.requires_rewrite(config) {
            self.is_rewrite_requested |= self.rewrite.is_none() && self.rewrite_history.may_retry(now, MAX_BACKOFF_MS);
        }
    }

    /// Starts or stops the AOF according to `appendonly`. The change log segment must just have been sealed.
    pub fn apply_appendonly(&mut self, engine: &Engine) {
        if engine.config().appendonly {
            self.final_segment = None;
            if matches!(self.state, AofState::Off) {
                self.state = AofState::Starting;
            }
        } else if !matches!(self.state, AofState::Off) {
            let final_segment =
                *self.final_segment.get_or_insert(engine.keyspace.commit_tracker.last_changed_segment());
            let is_writing =
                self.has_current_files() && self.get_error().is_none() && self.status.written_segment < final_segment;
            if !is_writing && !self.get_rewrite_receiving_log().is_some_and(Rewrite::is_committing) {
                self.stop_appending(AofState::Off);
                tracing::info!("AOF disabled");
            }
        }
    }

    /// Stops appending to the current files, because the dataset has been replaced. A rewrite follows.
    pub fn restart(&mut self) {
        if !matches!(self.state, AofState::Off) {
            self.stop_appending(AofState::Starting);
        }
    }

    fn stop_appending(&mut self, state: AofState) {
        if let AofState::Active(file) = &self.state {
            let file = Arc::clone(file);
            self.io.submit(JobQueue::AofFsync, move || {
                let _ =
                    file.flush().inspect_err(|error| tracing::warn!("Cannot flush the AOF before closing it: {error}"));
            });
        }
        self.set_state(state);
        self.cancel_rewrite();
        self.rewrite.iter_mut().for_each(|rewrite| rewrite.receives_change_log = false);
    }

    /// Cancels the rewrite in progress, unless it is committing: a commit cannot be rolled back.
    pub fn cancel_rewrite(&mut self) {
        if let Some(rewrite) = self.rewrite.take_if(|rewrite| !rewrite.is_committing()) {
            tracing::info!("Background AOF rewrite cancelled");
            rewrite.discard(&self.io);
        }
    }

    pub fn is_rewrite_due(&self, engine: &Engine) -> bool {
        let is_needed = || {
            self.needs_rewrite(engine.config())
                && self.rewrite_history.may_retry(engine.monotonic_ms(), MAX_REQUIRED_REWRITE_BACKOFF_MS)
        };
        self.rewrite.is_none() && (self.is_rewrite_requested || is_needed())
    }

    /// Starts a rewrite. The change log segment must just have been sealed.
    pub fn start_rewrite(
        &mut self,
        engine: &mut Engine,
        functions: &Functions,
        rdb_path: Option<PathBuf>,
    ) -> SnapshotProducer {
        tracing::info!("Background append only file rewriting started");
        self.rewrite_history.record_start();
        let (mut rewrite, snapshot) = Rewrite::start(
            engine,
            functions,
            self.get_directory(engine.config()),
            self.rewrite_history.started_count,
            rdb_path,
        );
        // An AOF that is being disabled must not lose the segments that it still receives.
        rewrite.receives_change_log |= self.has_current_files();
        (self.rewrite, self.is_rewrite_requested, self.last_timestamp_seconds) = (Some(rewrite), false, None);
        snapshot
    }

    /// Writes and syncs the queued segments on the calling thread. The next [`Aof::poll_jobs`] reports any error.
    pub fn flush(&self) {
        if let AofState::Active(file) = &self.state {
            let _ = file.flush();
        }
    }

    /// Writes the AOF fields of INFO. `is_rewrite_blocked` is true if another snapshot or the startup load prevents a
    /// rewrite from starting.
    pub fn write_info(&self, engine: &Engine, is_rewrite_blocked: bool, info: &mut InfoBuilder) {
        let (is_rewrite_due, started_at) =
            (self.is_rewrite_due(engine), self.rewrite.as_ref().map(|rewrite| rewrite.started_at));
        let is_rewriting = started_at.is_some() || (is_rewrite_due && !is_rewrite_blocked);
        let is_scheduled = !is_rewriting && (is_rewrite_due || self.needs_rewrite(engine.config()));
        info.write_field("aof_enabled", u8::from(engine.config().appendonly));
        info.write_field("aof_rewrite_in_progress", u8::from(is_rewriting));
        info.write_field("aof_rewrite_scheduled", u8::from(is_scheduled));
        self.rewrite_history.write_info(["aof", "rewrite", "bgrewrite"], started_at, info);
        info.write_field("aof_rewrites", self.rewrite_history.started_count_since_reset);
        info.write_field("aof_rewrites_consecutive_failures", self.rewrite_history.consecutive_failure_count);
        info.write_field("aof_last_write_status", if self.get_error().is_some() { "err" } else { "ok" });
        if engine.config().appendonly {
            let active_file = if let AofState::Active(file) = &self.state { Some(file) } else { None };
            info.write_field("aof_current_size", self.closed_files_bytes + self.status.len);
            info.write_field("aof_base_size", self.base_size_bytes);
            info.write_field("aof_pending_rewrite", u8::from(is_scheduled));
            info.write_field("aof_buffer_length", self.unwritten_bytes());
            info.write_field("aof_pending_bio_fsync", u8::from(active_file.is_some_and(|file| file.is_syncing())));
            info.write_field("aof_delayed_fsync", 0);
        }
    }
}
