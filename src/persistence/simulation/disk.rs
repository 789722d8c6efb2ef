//! An in-memory disk that injects IO errors, and loses unsynced writes on a simulated power loss.

use std::collections::BTreeMap;
use std::io::{self, Cursor, ErrorKind, Read};
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use crate::persistence::disk::{Disk, WritableFile, lock_mutex};
use crate::store::Millis;

#[derive(Default)]
struct FileContents {
    bytes: Vec<u8>,
    /// The length of the prefix of `bytes` that would survive a power loss.
    synced_len: usize,
    /// True if an fsync has failed. Later fsyncs then do not persist the unsynced bytes.
    has_failed_sync: bool,
}

/// An atomic change of directory entries: each path with its new file index, or `None` if it is removed.
type DirectoryUpdate = Vec<(PathBuf, Option<usize>)>;

#[derive(Default)]
struct DiskState {
    rng: Rng,
    files: Vec<FileContents>,
    paths: BTreeMap<PathBuf, usize>,
    synced_paths: BTreeMap<PathBuf, usize>,
    unsynced_updates: Vec<DirectoryUpdate>,
    /// The number of file operations until the simulated process crashes.
    operations_until_crash: usize,
    /// The probability that an operation fails.
    failure_rate: f32,
}

fn apply_directory_update(paths: &mut BTreeMap<PathBuf, usize>, update: &DirectoryUpdate) {
    for (path, file_index) in update {
        match file_index {
            Some(file_index) => paths.insert(path.clone(), *file_index),
            None => paths.remove(path),
        };
    }
}

impl DiskState {
    fn begin_operation(&mut self) -> io::Result<()> {
        self.operations_until_crash = self.operations_until_crash.saturating_sub(1);
        if self.operations_until_crash == 0 || self.rng.f32() < self.failure_rate {
            Err(io::Error::other("injected"))
        } else {
            Ok(())
        }
    }

    fn find_file_index(&self, path: &Path) -> io::Result<usize> {
        self.paths.get(path).copied().ok_or(ErrorKind::NotFound.into())
    }

    fn update_directory(&mut self, update: DirectoryUpdate) {
        apply_directory_update(&mut self.paths, &update);
        self.unsynced_updates.push(update);
    }
}

#[derive(Clone)]
pub struct FaultyDisk(Arc<Mutex<DiskState>>);

impl FaultyDisk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(DiskState { rng: Rng::with_seed(seed), ..DiskState::default() })))
    }

    /// Configures the faults for a new process, which crashes in operation number `operations_until_crash`.
    pub fn configure_faults(&self, operations_until_crash: usize, failure_rate: f32) {
        let mut state = lock_mutex(&self.0);
        (state.operations_until_crash, state.failure_rate) = (operations_until_crash, failure_rate);
    }

    pub fn has_crashed(&self) -> bool {
        lock_mutex(&self.0).operations_until_crash == 0
    }

    pub fn has_failed_sync(&self) -> bool {
        lock_mutex(&self.0).files.iter().any(|file| file.has_failed_sync)
    }

    /// Discards a random subset of the unsynced directory updates, and truncates or zeroes a random suffix of each
    /// file's unsynced bytes.
    pub fn simulate_power_loss(&self) {
        let DiskState { rng, files, paths, synced_paths, unsynced_updates, .. } = &mut *lock_mutex(&self.0);
        unsynced_updates
            .drain(..)
            .filter(|_| rng.bool())
            .for_each(|update| apply_directory_update(synced_paths, &update));
        *paths = synced_paths.clone();
        for FileContents { bytes, synced_len, has_failed_sync } in files {
            let len = rng.usize(*synced_len..=bytes.len());
            bytes.truncate(len);
            bytes[if rng.bool() { len } else { rng.usize(*synced_len..=len) }..].fill(0);
            (*synced_len, *has_failed_sync) = (len, false);
        }
    }
}

impl Disk for FaultyDisk {
    fn open_for_write(&self, path: &Path, create_new: bool) -> io::Result<Arc<dyn WritableFile>> {
        let mut state = lock_mutex(&self.0);
        state.begin_operation()?;
        if create_new {
            assert!(state.find_file_index(path).is_err(), "{path:?} exists");
            state.files.push(FileContents::default());
            let file_index = state.files.len() - 1;
            state.update_directory(vec![(path.to_owned(), Some(file_index))]);
        }
        Ok(Arc::new(OpenFile(self.clone(), state.find_file_index(path)?)))
    }

    fn open_for_read(&self, path: &Path) -> io::Result<Box<dyn Read + Send>> {
        let state = lock_mutex(&self.0);
        Ok(Box::new(Cursor::new(state.files[state.find_file_index(path)?].bytes.clone())))
    }

    fn stat(&self, path: &Path) -> io::Result<(u64, Millis)> {
        let state = lock_mutex(&self.0);
        Ok((state.files[state.find_file_index(path)?].bytes.len() as u64, 0))
    }

    fn list_dir(&self, dir: &Path) -> io::Result<Vec<String>> {
        let mut state = lock_mutex(&self.0);
        state.begin_operation()?;
        let paths = state.paths.keys().filter(|path| path.parent() == Some(dir));
        Ok(paths.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect())
    }

    fn create_dir(&self, _: &Path) -> io::Result<()> {
        lock_mutex(&self.0).begin_operation()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = lock_mutex(&self.0);
        state.begin_operation()?;
        let file_index = state.find_file_index(from)?;
        state.update_directory(vec![(from.to_owned(), None), (to.to_owned(), Some(file_index))]);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = lock_mutex(&self.0);
        state.begin_operation()?;
        state.find_file_index(path).map(|_| state.update_directory(vec![(path.to_owned(), None)]))
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let state = &mut *lock_mutex(&self.0);
        state.begin_operation()?;
        for update in mem::take(&mut state.unsynced_updates) {
            match update[0].0.parent() == Some(dir) {
                true => apply_directory_update(&mut state.synced_paths, &update),
                false => state.unsynced_updates.push(update),
            }
        }
        Ok(())
    }

    fn lock_file(&self, _: &Path) -> io::Result<Box<dyn Send>> {
        lock_mutex(&self.0).begin_operation().map(|()| Box::new(()) as _)
    }
}

struct OpenFile(FaultyDisk, usize);

impl WritableFile for OpenFile {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let state = &mut *lock_mutex(&self.0.0);
        let (was_running, result) = (state.operations_until_crash > 0, state.begin_operation());
        let len = if result.is_ok() { bytes.len() } else { state.rng.usize(..=bytes.len()) * usize::from(was_running) };
        if len > 0 {
            let (file, range) = (&mut state.files[self.1].bytes, offset as usize..offset as usize + len);
            file.resize(file.len().max(range.end), 0);
            file[range].copy_from_slice(&bytes[..len]);
        }
        result
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        let mut state = lock_mutex(&self.0.0);
        state.begin_operation()?;
        let file = &mut state.files[self.1];
        file.bytes.truncate(len as usize);
        file.has_failed_sync &= len as usize > file.synced_len;
        file.synced_len = file.synced_len.min(len as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *lock_mutex(&self.0.0);
        let result = state.begin_operation();
        let file = &mut state.files[self.1];
        file.has_failed_sync |=
            result.is_err() && state.operations_until_crash > 0 && file.synced_len < file.bytes.len();
        if result.is_ok() && !file.has_failed_sync {
            file.synced_len = file.bytes.len();
        }
        result
    }
}
