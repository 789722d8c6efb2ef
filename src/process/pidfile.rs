//! The pidfile. Startup never overwrites a pidfile that belongs to a live process.
//!
//! ternkv locks its pidfile, which resolves conflicts between ternkv servers, even across containers. An unlocked file,
//! such as Redis's, belongs to the process that it names only if that process is older than the file. A process ID that
//! was reused, after a reboot or in a new container, therefore does not block startup.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{process, thread};

/// The time to wait for the owner to exit, because an exiting server closes its ports before it removes its pidfile.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
/// The maximum error between a process's start time and a file's modification time, which both come from coarse clocks.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(50);

/// A file that contains the ID of this process, and is removed when this value is dropped.
pub struct Pidfile {
    path: PathBuf,
    file: File,
}

impl Pidfile {
    /// Writes the pidfile, unless it belongs to a live process other than `launcher_pid`, the process that the user
    /// started. As in Redis, any other failure is logged and does not stop the server.
    pub fn acquire(path: &Path, launcher_pid: u32) -> Result<Option<Self>, String> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        loop {
            match Self::try_acquire(path, launcher_pid) {
                Ok(pidfile) => return Ok(Some(pidfile)),
                Err(error) if error.kind() != ErrorKind::ResourceBusy => {
                    tracing::warn!("Cannot write the pidfile {path:?}: {error}");
                    return Ok(None);
                }
                Err(error) if Instant::now() >= deadline => return Err(error.to_string()),
                Err(_) => thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    /// Returns a message that names the live owner of the file at `path`, if there is one. Does not modify the file.
    pub fn get_conflict_message(path: &Path) -> Option<String> {
        let file = open_regular_file(path, false).ok()?;
        lock_if_unowned(&file, path, process::id()).err().map(|error| error.to_string())
    }

    fn try_acquire(path: &Path, launcher_pid: u32) -> io::Result<Self> {
        let file = open_regular_file(path, true).or_else(|error| {
            // The file may be unwritable because it belongs to another user's server.
            lock_if_unowned(&open_regular_file(path, false).map_err(|_| error.kind())?, path, launcher_pid)
                .and(Err(error))
        })?;
        lock_if_unowned(&file, path, launcher_pid)?;
        if !is_file_at(&file, path) {
            // The previous owner removed the file after it was opened here.
            return Err(build_busy_error(path, None));
        }
        file.set_len(0)?;
        file.write_all_at(format!("{}\n", process::id()).as_bytes(), 0)?;
        // Absolute, because CONFIG SET may change the working directory.
        Ok(Self { path: std::path::absolute(path)?, file })
    }
}

impl Drop for Pidfile {
    fn drop(&mut self) {
        // A server that takes no lock may have replaced or overwritten the file.
        if is_file_at(&self.file, &self.path)
            && read_pid(&self.file) == Some(process::id())
            && let Err(error) = fs::remove_file(&self.path)
        {
            tracing::warn!("Cannot remove the pidfile {:?}: {error}", self.path);
        }
    }
}

/// Fails unless `path` is a regular file or does not exist: a device such as /dev/null must be neither locked nor
/// removed.
fn open_regular_file(path: &Path, may_write: bool) -> io::Result<File> {
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("not a regular file"));
    }
    File::options().read(true).write(may_write).create(may_write).truncate(false).open(path)
}

fn is_file_at(file: &File, path: &Path) -> bool {
    let get_identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    fs::metadata(path).map(get_identity).ok() == file.metadata().map(get_identity).ok()
}

fn read_pid(file: &File) -> Option<u32> {
    let mut buffer = [0; 32];
    let length = file.read_at(&mut buffer, 0).ok()?;
    str::from_utf8(&buffer[..length]).ok()?.trim().parse().ok()
}

fn build_busy_error(path: &Path, pid: Option<u32>) -> io::Error {
    let owner = pid.map_or("another process".to_owned(), |pid| format!("process {pid}"));
    let message = format!("the pidfile {path:?} is in use by {owner}; set `pidfile` to a different path");
    io::Error::new(ErrorKind::ResourceBusy, message)
}

/// Fails with [`ErrorKind::ResourceBusy`] if the file has a live owner.
fn lock_if_unowned(file: &File, path: &Path, launcher_pid: u32) -> io::Result<()> {
    // On a file system without locks, only the start time of the process determines ownership.
    let is_locked = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    let (pid, modified_at) = (read_pid(file), file.metadata()?.modified()?);
    let other_pid = pid.filter(|pid| ![process::id(), launcher_pid].contains(pid));
    let is_owned =
        other_pid.and_then(read_start_time).is_some_and(|started_at| started_at <= modified_at + CLOCK_TOLERANCE);
    if is_locked || is_owned { Err(build_busy_error(path, pid)) } else { Ok(()) }
}

/// Returns the start time of the live process `pid`. Returns `None` for a zombie, for a thread ID, and without Linux's
/// /proc.
fn read_start_time(pid: u32) -> Option<SystemTime> {
    let read_text = |path: &str| fs::read(path).ok().map(String::from_utf8_lossy_owned);
    let (stat, status) = (read_text(&format!("/proc/{pid}/stat"))?, read_text(&format!("/proc/{pid}/status"))?);
    // The state and the start time are fields 3 and 22. Field 2, the name, may contain any character.
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    let (state, start_ticks) = (fields.next()?, fields.nth(18)?.parse::<f64>().ok()?);
    if matches!(state, "Z" | "X") || !status.contains(&format!("\nTgid:\t{pid}\n")) {
        return None;
    }
    // SAFETY: `sysconf` accesses no memory.
    let ticks_per_second = unsafe { libc::sysconf(libc::_SC_CLK_TCK) } as f64;
    // Read before the uptime, so that a delay can only make the computed start time earlier.
    let now = SystemTime::now();
    let uptime_seconds: f64 = read_text("/proc/uptime")?.split(' ').next()?.parse().ok()?;
    now.checked_sub(Duration::try_from_secs_f64(uptime_seconds - start_ticks / ticks_per_second).unwrap_or_default())
}
