//! The last step of an AOF rewrite: replaces the old files with the new ones by one atomic rename of the manifest.

use std::io;
use std::path::Path;

use super::directory::AofDirectory;
use super::incremental::IncrementalFile;
use super::manifest::Manifest;
use crate::persistence::disk::{TempFile, ignore_not_found};

/// An error from replacing the old AOF files with the new ones.
pub struct CommitError {
    pub cause: io::Error,
    /// True if a restart after a crash may load either the old or the new files.
    pub is_indeterminate: bool,
}

impl AofDirectory {
    /// Makes `base`, which must be synced, and `incremental` the current AOF, then removes the previous files.
    pub fn commit_rewrite(&self, mut base: TempFile, incremental: &IncrementalFile) -> Result<(), CommitError> {
        let temp_manifest_path = self.get_temp_path("manifest");
        let old_file_names = self.prepare_commit(&mut base, incremental, &temp_manifest_path);
        let old_file_names = old_file_names.map_err(|cause| CommitError { cause, is_indeterminate: false })?;
        let rename_result =
            self.disk.rename(&temp_manifest_path, &self.manifest_path()).and_then(|()| self.disk.sync_dir(&self.path));
        rename_result.map_err(|cause| CommitError { cause, is_indeterminate: true })?;
        for name in old_file_names {
            if let Err(error) = ignore_not_found(self.disk.remove(&self.path.join(name))) {
                tracing::warn!("Cannot remove an obsolete AOF file after the rewrite: {error}");
            }
        }
        Ok(())
    }

    /// Performs all steps of a commit that precede the manifest rename. Returns the names of the files to be replaced.
    fn prepare_commit(
        &self,
        base: &mut TempFile,
        incremental: &IncrementalFile,
        temp_manifest_path: &Path,
    ) -> io::Result<Vec<String>> {
        incremental.flush()?;
        let mut old_file_names = self.list_file_names()?;
        old_file_names.retain(|name| self.parse_sequence_number(name).is_some());
        old_file_names.extend(self.load_manifest()?.unwrap_or_default().0.into_iter().map(|entry| entry.name));
        let sequence = old_file_names
            .iter()
            .filter_map(|name| self.parse_sequence_number(name))
            .max()
            .unwrap_or(0)
            .wrapping_add(1);
        let manifest = Manifest::for_sequence(&self.file_prefix, sequence);

        // The temporary manifest is kept even after an error: it shows that unlisted files come from an interrupted
        // commit.
        let file = ignore_not_found(self.disk.open_for_write(temp_manifest_path, false))?
            .map_or_else(|| self.disk.open_for_write(temp_manifest_path, true), Ok)?;
        file.truncate(0)?;
        file.write_at(manifest.to_text().as_bytes(), 0)?;
        file.sync()?;
        self.disk.sync_dir(&self.path)?;

        base.rename(&self.path.join(&manifest.0[0].name))?;
        incremental.rename(&self.path.join(&manifest.0[1].name))?;
        self.disk.sync_dir(&self.path).map(|()| old_file_names)
    }
}
