//! The AOF directory. The manifest lists the current files, so one rename of the manifest replaces them all atomically.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::manifest::{AofFileType, Manifest};
use crate::config::Config;
use crate::persistence::disk::{Disk, FileLock, TempFile, ignore_not_found};

const TEMP_FILE_PREFIX: &str = "temp-";
const MAX_MANIFEST_BYTES: u64 = 16 << 20;

/// The files that make up an AOF.
pub struct AofFiles {
    /// In load order. Empty if there is no AOF.
    pub paths: Vec<PathBuf>,
    /// True if new commands can be appended to the last file.
    pub is_appendable: bool,
}

#[derive(Clone)]
pub struct AofDirectory {
    pub disk: Arc<dyn Disk>,
    pub path: PathBuf,
    /// The prefix of the file names: `appendfilename`.
    pub(super) file_prefix: String,
    file_lock: Arc<FileLock>,
}

/// Reads and parses the manifest at `path`.
fn read_manifest(disk: &dyn Disk, path: &Path) -> io::Result<Manifest> {
    let mut text = Vec::new();
    disk.open_for_read(path)?.take(MAX_MANIFEST_BYTES + 1).read_to_end(&mut text)?;
    let parse_result = if text.len() as u64 > MAX_MANIFEST_BYTES {
        Err("the file is too large".into())
    } else {
        Manifest::parse(&text)
    };
    parse_result.map_err(|reason| io::Error::other(format!("invalid AOF manifest {path:?}: {reason}")))
}

/// Returns the files that `path` lists, in load order, if it is a manifest. Otherwise returns only `path`.
pub fn resolve_file_paths(disk: &dyn Disk, path: &Path) -> io::Result<Vec<PathBuf>> {
    if path.extension().is_none_or(|extension| extension != "manifest") {
        return Ok(vec![path.to_owned()]);
    }
    Ok(read_manifest(disk, path)?.files_in_load_order().map(|entry| path.with_file_name(&entry.name)).collect())
}

impl AofDirectory {
    pub fn new(disk: &Arc<dyn Disk>, config: &Config, file_lock: &Arc<FileLock>) -> Self {
        let (path, file_prefix) = (config.dir.join(&config.appenddirname), config.appendfilename.clone());
        Self { disk: Arc::clone(disk), path, file_prefix, file_lock: Arc::clone(file_lock) }
    }

    /// Returns the path of the single-file AOF that Redis used before 7.0.
    pub fn legacy_file_path(&self) -> PathBuf {
        self.path.with_file_name(&self.file_prefix)
    }

    pub fn manifest_path(&self) -> PathBuf {
        self.path.join(Manifest::get_file_name(&self.file_prefix))
    }

    pub(super) fn get_temp_path(&self, suffix: &str) -> PathBuf {
        self.path.join(format!("{TEMP_FILE_PREFIX}{}.{suffix}", self.file_prefix))
    }

    /// Creates the directory, and locks the AOF against other servers.
    pub fn create_and_lock(&self) -> io::Result<()> {
        self.disk.create_dir(&self.path)?;
        self.file_lock.acquire(&*self.disk, &self.path.join(&self.file_prefix))
    }

    /// Returns true if a ternkv server has ever locked this AOF.
    pub fn has_lock_file(&self) -> bool {
        FileLock::has_lock_file(&*self.disk, &self.path.join(&self.file_prefix))
    }

    /// Syncs the directory and its parent, so that the entries of both are durable.
    pub fn sync(&self) -> io::Result<()> {
        self.disk.sync_dir(self.path.parent().expect("the path is a child of `dir`"))?;
        self.disk.sync_dir(&self.path)
    }

    /// Creates a temporary file of `file_type` for the rewrite with `rewrite_id`.
    pub fn create_temp_file(&self, rewrite_id: u64, file_type: AofFileType) -> io::Result<TempFile> {
        self.create_and_lock()?;
        TempFile::create(&self.disk, self.get_temp_path(&format!("{rewrite_id}.{}", file_type.get_file_suffix())))
    }

    pub fn load_manifest(&self) -> io::Result<Option<Manifest>> {
        ignore_not_found(read_manifest(&*self.disk, &self.manifest_path()))
    }

    pub fn list_file_names(&self) -> io::Result<Vec<String>> {
        Ok(ignore_not_found(self.disk.list_dir(&self.path))?.unwrap_or_default())
    }

    /// Returns the sequence number in `name`, or `None` if `name` is not a file name of this AOF.
    pub fn parse_sequence_number(&self, name: &str) -> Option<u64> {
        let (number, suffix) = name.strip_prefix(&self.file_prefix)?.strip_prefix('.')?.split_once('.')?;
        number.parse().ok().filter(|_| ["base.rdb", "base.aof", "incr.aof"].contains(&suffix))
    }

    /// Returns true if a crash interrupted a commit, so that some files may have their final names without being in the
    /// manifest.
    pub fn has_interrupted_commit(&self) -> io::Result<bool> {
        Ok(ignore_not_found(self.disk.stat(&self.get_temp_path("manifest")))?.is_some())
    }

    /// Removes the temporary files of rewrites that a crash interrupted.
    pub fn remove_temp_files(&self) -> io::Result<()> {
        let is_rewrite_temp_file = |name: &&String| {
            name.strip_prefix(TEMP_FILE_PREFIX).and_then(|name| self.parse_sequence_number(name)).is_some()
        };
        self.list_file_names()?
            .iter()
            .filter(is_rewrite_temp_file)
            .try_for_each(|name| self.disk.remove(&self.path.join(name)))
    }

    /// Returns the files of the AOF: those that the manifest lists, or else the legacy single file if it exists.
    pub fn find_files(&self) -> io::Result<AofFiles> {
        let Some(manifest) = self.load_manifest()? else {
            let legacy_path = self.legacy_file_path();
            let paths = Vec::from_iter(ignore_not_found(self.disk.stat(&legacy_path))?.map(|_| legacy_path));
            return Ok(AofFiles { paths, is_appendable: false });
        };
        let paths = manifest.files_in_load_order().map(|entry| self.path.join(&entry.name)).collect();
        // Without a base file, an RDB file would reference the incremental file by its fingerprint, which an append
        // would change.
        let has_file_type = |file_type| manifest.0.iter().any(|entry| entry.file_type == file_type);
        Ok(AofFiles {
            paths,
            is_appendable: has_file_type(AofFileType::Base) && has_file_type(AofFileType::Incremental),
        })
    }

    /// Truncates `path` to `len` bytes. Saves the removed bytes in a sibling file if possible.
    pub fn truncate_file(&self, path: &Path, len: u64) -> io::Result<()> {
        let backup_path = path.with_added_extension(format!("cut-at-{len}"));
        let back_up_tail = || {
            let (mut source, mut backup_file) =
                (self.disk.open_for_read(path)?, TempFile::create(&self.disk, self.get_temp_path("cut"))?);
            io::copy(&mut source.by_ref().take(len), &mut io::sink())?;
            io::copy(&mut source, &mut backup_file)?;
            backup_file.rename(&backup_path)
        };
        match back_up_tail() {
            Ok(()) => tracing::warn!(
                "Truncating the AOF {path:?} at offset {len}: incomplete last command or transaction, saved to \
                 {backup_path:?}"
            ),
            Err(error) => tracing::warn!(
                "Truncating the AOF {path:?} at offset {len}: incomplete last command or transaction, which could not \
                 be saved: {error}"
            ),
        }
        let file = self.disk.open_for_write(path, false)?;
        file.truncate(len).and_then(|()| file.sync())
    }
}
