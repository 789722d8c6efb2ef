//! Selects the files to load at startup, when both an RDB file and an AOF may exist.
//!
//! The source that is not loaded is overwritten later, so it must provably contain no data that the other lacks.
//! To that end, a base file references the files that existed when it was written, and an RDB file references the base
//! file of the AOF that was enabled when it was saved. A reference is a content fingerprint, so it stays valid when
//! files are copied. Files written by other servers have no references, so `recency.rs` orders them. If the order is
//! ambiguous, startup fails.

use std::io;
use std::path::{Path, PathBuf};

use super::aof::{AofDirectory, AofFileType, AofFiles, AppendState, resolve_file_paths};
use super::disk::ignore_not_found;
use super::file_header::FileHeader;
use super::rdb_save::get_rdb_path;
use super::rdb_state_search::RdbMatch;
use super::recency::{AofMetadata, DataSource, SourceCandidates};
use crate::config::{Config, PreloadFile};
use crate::scripting::functions::RestorePolicy;

/// The files to load, and how to load them.
#[derive(Default)]
pub struct LoadPlan {
    pub files: Vec<PathBuf>,
    /// True if `files` are an AOF, false if they are an RDB file.
    pub is_aof: bool,
    /// True if new commands can be appended to the last file.
    pub is_appendable: bool,
    /// True if `files` are not the server's own, so that they must not be modified.
    pub is_read_only: bool,
    /// If set, the existing dataset is kept, and this policy applies to keys and libraries that the RDB file also has.
    pub merge_policy: Option<RestorePolicy>,
    /// Set if these files must be replayed to determine whether the RDB file should be loaded instead.
    pub comparison: Option<Box<SourceComparison>>,
}

impl LoadPlan {
    fn for_rdb(path: &Path) -> Self {
        Self { files: vec![path.to_owned()], ..Self::default() }
    }
}

/// An RDB file and an AOF, of which one must be selected.
pub struct SourceComparison {
    pub rdb_path: PathBuf,
    aof_path: PathBuf,
    candidates: SourceCandidates,
}

impl SourceComparison {
    /// Returns the plan for the RDB file if it is newer, or `None` if the AOF that was just replayed is newer.
    pub fn resolve_by_replay(&self, rdb_match: RdbMatch) -> io::Result<Option<LoadPlan>> {
        // The RDB file may be a backup that is being restored into a ternkv data directory.
        let is_unrelated = self.candidates.appendonly
            && self.candidates.aof.base.is_written_by_ternkv()
            && !matches!(rdb_match, RdbMatch::FinalState | RdbMatch::EarlierState);
        self.apply_choice(self.candidates.choose_by_replay(rdb_match).filter(|_| !is_unrelated))
    }

    fn apply_choice(&self, newer_source: Option<DataSource>) -> io::Result<Option<LoadPlan>> {
        let Self { rdb_path, aof_path, .. } = self;
        match newer_source {
            Some(DataSource::Rdb) => {
                tracing::warn!("Not loading the AOF in {aof_path:?}: it contains no data newer than {rdb_path:?}");
                Ok(Some(LoadPlan::for_rdb(rdb_path)))
            }
            _ if !self.candidates.appendonly => reject_unused_aof(aof_path),
            Some(DataSource::Aof) => {
                tracing::info!("Not loading {rdb_path:?}, since the AOF supersedes it");
                Ok(None)
            }
            None => reject_ambiguous_files(rdb_path, aof_path),
        }
    }
}

/// Returns the plan for loading the AOF. It has no files if there is no AOF.
pub fn build_aof_plan(directory: &AofDirectory) -> io::Result<LoadPlan> {
    let AofFiles { paths, is_appendable } = directory.find_files()?;
    Ok(LoadPlan { files: paths, is_aof: true, is_appendable, ..LoadPlan::default() })
}

/// Returns the plan for `preload-file`, which takes precedence over all other files.
fn build_preload_plan(directory: &AofDirectory, file: &PreloadFile, appendonly: bool) -> io::Result<LoadPlan> {
    let PreloadFile { path, is_aof } = file;
    directory.disk.stat(path)?;
    if *is_aof && appendonly && *path == directory.manifest_path() {
        return build_aof_plan(directory);
    }
    tracing::warn!("preload-file is set: each startup replaces the data in `dir` with that of {path:?}");
    let files = if *is_aof { resolve_file_paths(&*directory.disk, path)? } else { vec![path.clone()] };
    Ok(LoadPlan { files, is_aof: *is_aof, is_read_only: true, ..LoadPlan::default() })
}

fn reject_startup<T>(message: String) -> io::Result<T> {
    Err(io::Error::other(message))
}

fn reject_unused_aof<T>(aof_path: &Path) -> io::Result<T> {
    reject_startup(format!(
        "appendonly is disabled, but the AOF in {aof_path:?} may contain data that is in no RDB file. To load it, \
         start with `--appendonly yes`, and then run `CONFIG SET appendonly no` and `SAVE`. To discard it, move it \
         out of `dir`"
    ))
}

fn reject_ambiguous_files<T>(other_path: &Path, aof_path: &Path) -> io::Result<T> {
    reject_startup(format!(
        "either {other_path:?} or the AOF in {aof_path:?} may contain the newer data. Keep the AOF if the last server \
         ran with `appendonly yes` until it stopped and no backup is being restored. Move the other one out of `dir`"
    ))
}

/// Reads the metadata of the files in `aof_plan`. Returns `None` if it has no files.
fn read_aof_metadata(directory: &AofDirectory, aof_plan: &LoadPlan) -> io::Result<Option<AofMetadata>> {
    let headers =
        aof_plan.files.iter().map(|path| FileHeader::from_file(&*directory.disk, path)).collect::<io::Result<Vec<_>>>();
    let headers =
        headers.or_else(|error| reject_startup(format!("cannot read a file listed in the AOF manifest: {error}")))?;
    let Some((base, incrementals)) = headers.split_first() else { return Ok(None) };
    let last_write_ms = headers.iter().filter(|header| header.has_data).map(|header| header.mtime_ms).max();
    let append_state = match directory.load_manifest()? {
        Some(manifest) => {
            manifest.0.iter().rfind(|entry| entry.file_type == AofFileType::Incremental).map(|entry| entry.append_state)
        }
        None => Some(AppendState::Unknown),
    };
    let is_base_a_snapshot = aof_plan.files[0].extension().is_some_and(|extension| extension == "rdb");
    Ok(Some(AofMetadata {
        base: base.clone(),
        has_data: last_write_ms.is_some(),
        may_have_commands: !is_base_a_snapshot || incrementals.iter().any(|header| header.len > 0),
        last_write_ms: last_write_ms.unwrap_or(base.mtime_ms),
        manifest_mtime_ms: ignore_not_found(directory.disk.stat(&directory.manifest_path()))?
            .map(|(_, mtime_ms)| mtime_ms),
        append_state,
    }))
}

/// Fails if a legacy single-file AOF exists next to the AOF directory, unless it is older than the data to be loaded.
/// Redis 6 leaves such a file after a downgrade.
fn check_legacy_aof(
    directory: &AofDirectory,
    aof: &AofMetadata,
    rdb: Option<&FileHeader>,
    config: &Config,
) -> io::Result<()> {
    let path = directory.legacy_file_path();
    let Some(legacy_header) =
        ignore_not_found(FileHeader::from_file(&*directory.disk, &path))?.filter(|it| it.has_data)
    else {
        return Ok(());
    };
    let is_legacy_file_older_than = |snapshot: &FileHeader| {
        legacy_header.has_plausible_mtime() && snapshot.is_newer_than_mtime(legacy_header.mtime_ms)
    };
    let is_superseded = aof.base.supersedes_file(&legacy_header)
        || (!aof.base.is_written_by_ternkv() && aof.has_data && is_legacy_file_older_than(&aof.base))
        || (!config.appendonly && rdb.is_some_and(is_legacy_file_older_than));
    if !is_superseded {
        return if config.appendonly {
            reject_ambiguous_files(&path, &directory.path)
        } else {
            reject_unused_aof(&path)
        };
    }
    tracing::info!("Not loading {path:?}, since a later snapshot supersedes it");
    Ok(())
}

/// Selects the files to load, or returns an error if the choice is ambiguous.
pub fn choose_load_plan(directory: &AofDirectory, config: &Config) -> io::Result<LoadPlan> {
    if let Some(preload_file) = &config.preload_file {
        return build_preload_plan(directory, preload_file, config.appendonly);
    }
    let (appendonly, aof_plan, rdb_path) = (config.appendonly, build_aof_plan(directory)?, get_rdb_path(config));
    let rdb = rdb_path
        .as_ref()
        .map(|path| ignore_not_found(FileHeader::from_file(&*directory.disk, path)))
        .transpose()?
        .flatten();
    let rdb_path = rdb_path.unwrap_or_default();
    check_unlisted_files(directory, &aof_plan)?;
    let rdb_plan = rdb.as_ref().map_or_else(LoadPlan::default, |_| LoadPlan::for_rdb(&rdb_path));
    let Some(aof) = read_aof_metadata(directory, &aof_plan)? else { return Ok(rdb_plan) };
    let aof_path = if aof.manifest_mtime_ms.is_some() { directory.path.clone() } else { directory.legacy_file_path() };
    if aof.manifest_mtime_ms.is_some() {
        check_legacy_aof(directory, &aof, rdb.as_ref(), config)?;
    }
    if !appendonly && !aof.has_data {
        tracing::warn!("Not loading the AOF in {aof_path:?}: appendonly is disabled, and the AOF contains no data");
        return Ok(rdb_plan);
    }
    let Some(rdb) = rdb.filter(|rdb| rdb.len > 0) else {
        return if appendonly { Ok(aof_plan) } else { reject_unused_aof(&aof_path) };
    };

    let comparison = SourceComparison { rdb_path, aof_path, candidates: SourceCandidates { rdb, aof, appendonly } };
    let candidates @ SourceCandidates { rdb, aof, .. } = &comparison.candidates;
    let is_rdb_ignorable = !rdb.has_data && !(aof.has_data && candidates.may_rdb_be_newer());
    let newer_source = match candidates.choose_by_time() {
        newer_by_time if !appendonly => newer_by_time,
        _ if aof.base.supersedes_file(rdb) || rdb.was_saved_with_aof(&aof.base) => Some(DataSource::Aof),
        _ if is_rdb_ignorable && (aof.base.is_written_by_ternkv() || rdb.is_written_by_ternkv() || !aof.has_data) => {
            Some(DataSource::Aof)
        }
        // A backup is being restored into a directory that never contained data.
        _ if aof.base.is_written_by_ternkv() && !aof.has_data => Some(DataSource::Rdb),
        _ if rdb.is_written_by_ternkv() => return reject_ambiguous_files(&comparison.rdb_path, &comparison.aof_path),
        _ if aof.base.is_written_by_ternkv() => None,
        // Redis starts empty when `appendonly` is enabled in its configuration file. The RDB file then has the only
        // data.
        Some(DataSource::Aof) if !aof.has_data => {
            return reject_ambiguous_files(&comparison.rdb_path, &comparison.aof_path);
        }
        newer_by_time => newer_by_time,
    };
    if newer_source.is_some() {
        return Ok(comparison.apply_choice(newer_source)?.unwrap_or(aof_plan));
    }
    tracing::info!("Comparing {:?} with the AOF to determine which is newer", comparison.rdb_path);
    Ok(LoadPlan { comparison: Some(Box::new(comparison)), ..aof_plan })
}

/// Fails if AOF files exist but their manifest is missing. Logs a warning for any other unlisted file.
fn check_unlisted_files(directory: &AofDirectory, aof_plan: &LoadPlan) -> io::Result<()> {
    let has_manifest = aof_plan.files.first().is_some_and(|first_path| first_path.parent() == Some(&directory.path));
    for name in directory.list_file_names()? {
        let path = directory.path.join(&name);
        let is_unlisted = directory.parse_sequence_number(&name).is_some() && !aof_plan.files.contains(&path);
        if is_unlisted && !has_manifest && !directory.has_interrupted_commit()? {
            let manifest_path = directory.manifest_path();
            return reject_startup(format!(
                "{path:?} is part of an AOF, but {manifest_path:?} is missing. Restore it, or move the AOF files out of \
                 `dir`"
            ));
        } else if is_unlisted {
            tracing::warn!(
                "Not loading {path:?}: it is not listed in the AOF manifest. The next AOF rewrite removes it"
            );
        } else if name.ends_with(".manifest") && !name.starts_with("temp-") && !has_manifest {
            tracing::warn!("Not loading the AOF manifest {path:?}: it does not match appendfilename");
        }
    }
    Ok(())
}
