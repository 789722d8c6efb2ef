//! The file operations of a backup, which run on a BIO thread.
//!
//! A file gets its final name only when it is complete and synced. The manifest is created last and removed first, so
//! after a crash the directory has a manifest only if it holds a complete backup.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use crate::config::Config;
use crate::persistence::aof::{AofFileType, IncrementalFile, Manifest};
use crate::persistence::aux_fields::{AOF_BASE_AUX_FIELD, AuxFields};
use crate::persistence::disk::{Disk, TempFile, ignore_not_found};
use crate::persistence::snapshot::SnapshotDestination;

/// The directory that `backupdirname` names.
#[derive(Clone)]
pub struct BackupDirectory {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    /// The names of the base file, the incremental file and the manifest, which is the order of their completion.
    file_names: [String; 3],
    manifest_text: String,
}

/// The empty files of a new backup, under temporary names.
pub struct TempFiles {
    pub base: TempFile,
    pub incremental: TempFile,
}

impl BackupDirectory {
    pub fn new(disk: &Arc<dyn Disk>, config: &Config) -> Self {
        let manifest = Manifest::for_sequence(&config.appendfilename, 1);
        let [base_name, incremental_name] = [0, 1].map(|index| manifest.0[index].name.clone());
        Self {
            disk: Arc::clone(disk),
            path: config.dir.join(&config.backupdirname),
            file_names: [base_name, incremental_name, Manifest::get_file_name(&config.appendfilename)],
            manifest_text: manifest.to_text(),
        }
    }

    /// Returns the paths of the base file, the incremental file and the manifest.
    pub fn get_file_paths(&self) -> [PathBuf; 3] {
        self.file_names.each_ref().map(|name| self.path.join(name))
    }

    /// Creates the directory, which must be empty if it exists, and the files. `backup_id` makes their names unique,
    /// because the snapshot thread removes the file of an aborted backup at an arbitrary later time.
    pub fn create_temp_files(&self, backup_id: u64) -> Result<TempFiles, String> {
        let name = self.path.file_name().unwrap_or_default().display();
        let format_error = |error: io::Error| format!("Can't create backup directory {name}: {error}");
        let file_names = self.disk.create_dir(&self.path).and_then(|()| self.disk.list_dir(&self.path));
        if !file_names.map_err(format_error)?.is_empty() {
            return Err(format!("Backup directory {name} is not empty, CLEANUP it first"));
        }
        self.disk.sync_dir(self.path.parent().expect("the path is a child of `dir`")).map_err(format_error)?;
        let create_file = |file_type: AofFileType| {
            let path = self.path.join(format!("temp-{backup_id}.{}", file_type.get_file_suffix()));
            TempFile::create(&self.disk, path).map_err(format_error)
        };
        Ok(TempFiles { base: create_file(AofFileType::Base)?, incremental: create_file(AofFileType::Incremental)? })
    }

    /// Gives `base`, which must be synced, its final name.
    pub fn commit_base_file(&self, mut base: TempFile) -> io::Result<()> {
        let [base_path, ..] = self.get_file_paths();
        base.rename(&base_path)
    }

    /// Completes the backup: syncs `incremental`, gives it its final name, and writes the manifest.
    pub fn seal_files(&self, incremental: &IncrementalFile) -> io::Result<()> {
        let [_, incremental_path, manifest_path] = self.get_file_paths();
        incremental.flush()?;
        incremental.rename(&incremental_path)?;
        self.disk.sync_dir(&self.path)?;
        let mut manifest = TempFile::create(&self.disk, self.path.join("temp-manifest"))?;
        manifest.write_all(self.manifest_text.as_bytes())?;
        manifest.flush()?;
        manifest.file.sync()?;
        manifest.rename(&manifest_path)?;
        self.disk.sync_dir(&self.path)
    }

    /// Removes all files in the directory.
    pub fn remove_files(&self) -> io::Result<()> {
        let Some(names) = ignore_not_found(self.disk.list_dir(&self.path))? else { return Ok(()) };
        let [.., manifest_path] = self.get_file_paths();
        ignore_not_found(self.disk.remove(&manifest_path))?;
        self.disk.sync_dir(&self.path)?;
        names.iter().try_for_each(|name| ignore_not_found(self.disk.remove(&self.path.join(name))).map(drop))?;
        self.disk.sync_dir(&self.path)
    }
}

/// Writes a snapshot to the base file of a backup.
pub(super) struct BaseFileDestination(pub Option<TempFile>);

impl SnapshotDestination for BaseFileDestination {
    type Sink = TempFile;
    type Output = TempFile;

    fn open_sink(&mut self, aux_fields: &mut AuxFields) -> io::Result<TempFile> {
        aux_fields.push((AOF_BASE_AUX_FIELD.to_owned(), "1".to_owned()));
        Ok(self.0.take().expect("a sink is opened only once"))
    }

    fn close_sink(&mut self, file: TempFile) -> io::Result<TempFile> {
        file.file.sync().map(|()| file)
    }
}
