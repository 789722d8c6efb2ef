//! AOF rewrite: replaces the AOF with a snapshot and the subsequent commands.
//!
//! The new files are written next to the old ones, and each segment is appended to both. The old files therefore stay
//! complete until the manifest is renamed, a failed rewrite leaves no files, and no append waits for the switch.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use super::commit::CommitError;
use super::directory::AofDirectory;
use super::incremental::IncrementalFile;
use super::manifest::AofFileType;
use crate::engine::Engine;
use crate::persistence::aux_fields::{AOF_BASE_AUX_FIELD, AuxFields};
use crate::persistence::disk::TempFile;
use crate::persistence::file_header::build_supersedes_field;
use crate::persistence::snapshot::{JobHandle, SnapshotDestination, SnapshotProducer};
use crate::persistence::workers::{DiskIo, JobQueue};
use crate::scripting::functions::Functions;

struct BaseFileDestination {
    directory: AofDirectory,
    rewrite_id: u64,
    rdb_path: Option<PathBuf>,
    incremental: Arc<IncrementalFile>,
}

impl SnapshotDestination for BaseFileDestination {
    type Sink = TempFile;
    type Output = TempFile;

    fn open_sink(&mut self, aux_fields: &mut AuxFields) -> io::Result<TempFile> {
        let file = self.directory.create_temp_file(self.rewrite_id, AofFileType::Base)?;
        self.directory.sync()?;
        aux_fields.push((AOF_BASE_AUX_FIELD.to_owned(), "1".to_owned()));
        let superseded_paths = self.rdb_path.clone().into_iter().chain([self.directory.legacy_file_path()]);
        aux_fields.push(build_supersedes_field(&*self.directory.disk, superseded_paths)?);
        Ok(file)
    }

    fn close_sink(&mut self, file: TempFile) -> io::Result<TempFile> {
        file.file.sync()?;
        // Flush before the commit, since replies may wait for this file's fsyncs during the commit.
        self.incremental.flush().map(|()| file)
    }
}

enum RewritePhase {
    WritingBase(JobHandle<io::Result<TempFile>>),
    Committing(JobHandle<Result<(), CommitError>>),
}

pub struct Rewrite {
    directory: AofDirectory,
    phase: RewritePhase,
    pub incremental: Arc<IncrementalFile>,
    /// True if change log segments are appended to `incremental`. BGREWRITEAOF with the AOF disabled writes only a base
    /// file.
    pub receives_change_log: bool,
    pub base_size_bytes: u64,
    pub started_at: Instant,
}

impl Rewrite {
    /// Starts a rewrite, which supersedes the RDB file at `rdb_path`. The change log segment must just have been
    /// sealed.
    pub fn start(
        engine: &mut Engine,
        functions: &Functions,
        directory: AofDirectory,
        rewrite_id: u64,
        rdb_path: Option<PathBuf>,
    ) -> (Self, SnapshotProducer) {
        let (receives_change_log, started_at) = (engine.config().appendonly, Instant::now());
        let incremental = IncrementalFile::create(
            directory.clone(),
            rewrite_id,
            engine.keyspace.commit_tracker.last_sealed_segment(),
        );
        let destination = BaseFileDestination {
            directory: directory.clone(),
            rewrite_id,
            rdb_path,
            incremental: Arc::clone(&incremental),
        };
        let (snapshot, save_handle) = SnapshotProducer::start(engine, functions, destination);
        (
            Self {
                directory,
                phase: RewritePhase::WritingBase(save_handle),
                incremental,
                receives_change_log,
                base_size_bytes: 0,
                started_at,
            },
            snapshot,
        )
    }

    /// Returns true if a restart after a crash may load the new files. A segment then counts as committed only when it
    /// is in both the old and the new incremental file.
    pub fn is_committing(&self) -> bool {
        matches!(self.phase, RewritePhase::Committing(_))
    }

    /// Starts the commit once the base file is written. Returns the result once the rewrite has finished.
    pub fn poll(&mut self, io: &DiskIo) -> Option<Result<(), CommitError>> {
        let save_handle = match &self.phase {
            RewritePhase::Committing(commit_handle) => return commit_handle.take_result(),
            RewritePhase::WritingBase(save_handle) => save_handle,
        };
        let write_error = self.incremental.get_status().write_error.map(|error| Err(io::Error::other(error)));
        match write_error.or_else(|| save_handle.take_result())? {
            Ok(base_file) => {
                self.base_size_bytes = base_file.len;
                let (directory, incremental) = (self.directory.clone(), Arc::clone(&self.incremental));
                let commit = move || directory.commit_rewrite(base_file, &incremental);
                self.phase = RewritePhase::Committing(JobHandle::spawn(io, JobQueue::Snapshot, commit));
                None
            }
            Err(cause) => Some(Err(CommitError { cause, is_indeterminate: false })),
        }
    }

    /// Cancels the snapshot if it is still running, and removes the new files unless they were committed.
    pub fn discard(self, io: &DiskIo) {
        if let RewritePhase::WritingBase(save_handle) = &self.phase {
            save_handle.cancel();
        }
        io.close_in_background(self);
    }
}
