//! Reads and atomically replaces configuration and ACL files.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

const MAX_FILE_BYTES: usize = 16 << 20;

fn check_size(path: &Path, contents: &[u8]) -> Result<(), String> {
    if contents.len() > MAX_FILE_BYTES {
        Err(format!("{path:?} is larger than {} MiB", MAX_FILE_BYTES >> 20))
    } else {
        Ok(())
    }
}

/// Returns the contents of the configuration or ACL file at `path`.
pub fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    read_with_size_limit(path, File::open(path))
}

/// Reads `source`, up to `MAX_FILE_BYTES`. `path` is used only in error messages.
pub(super) fn read_with_size_limit(path: &Path, source: io::Result<impl Read>) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {path:?}: {error}"))?;
    check_size(path, &bytes).map(|()| bytes)
}

/// Atomically replaces the file at `path`, so that a crash leaves either the old or the new contents. Follows a
/// symbolic link. Preserves the mode, and the owner if the process is permitted to set it. A new file has mode 0600.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<(), String> {
    check_size(path, contents)?;
    let write_and_rename = || {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        // The leading dot prevents a wildcard `include` from matching the temporary file.
        let temp_path = path.with_file_name(format!(".ternkv-{:016x}.tmp", fastrand::u64(..)));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&temp_path)?;
        write_replacement(file, &path, contents)
            .and_then(|()| fs::rename(&temp_path, &path))
            .inspect_err(|_| _ = fs::remove_file(&temp_path))?;
        path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    };
    write_and_rename().map_err(|error| format!("cannot write {path:?}: {error}"))
}

/// Fails unless the process may create an entry in the parent directory of `path`. Modifies nothing.
pub fn check_can_create(path: &Path) -> io::Result<()> {
    check_access(&std::path::absolute(path)?.with_file_name("."), libc::W_OK | libc::X_OK)
}

/// Fails unless the process may write or create the file at `path`. Modifies nothing.
pub fn check_can_write(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(_) => check_access(path, libc::W_OK),
        Err(_) => check_can_create(path),
    }
}

fn check_access(path: &Path, mode: libc::c_int) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` ends with NUL, and outlives the call.
    if unsafe { libc::access(path.as_ptr(), mode) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn write_replacement(mut file: File, original_path: &Path, contents: &[u8]) -> io::Result<()> {
    if let Ok(metadata) = fs::metadata(original_path) {
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let _ = fchown(&file, Some(metadata.uid()), None);
        let _ = fchown(&file, None, Some(metadata.gid()));
        file.set_permissions(metadata.permissions())?;
    }
    file.write_all(contents)?;
    file.sync_all()
}
