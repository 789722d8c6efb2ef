//! Daemonization.
//!
//! The original process forks, and waits until the child reports through a pipe that it is listening or has failed. A
//! script or an init system can therefore rely on the exit status, and connect as soon as the original process has
//! exited.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};

use crate::event_loop::check_syscall;

/// The status that reports success. Any other status is an error message.
const READY_STATUS: &str = "\0";

/// The role of this process after the fork.
pub enum ForkResult {
    /// The original process. The daemon is now listening.
    Parent,
    /// The daemon, which must report its startup status to the waiting parent.
    Daemon(ParentPipe),
}

/// The daemon's pipe to its parent process.
pub struct ParentPipe(PipeWriter);

impl ParentPipe {
    /// Makes the parent exit with a success status.
    pub fn report_ready(self) {
        self.write_status(READY_STATUS);
    }

    /// Makes the parent print `cause` and exit with a failure status.
    pub fn report_failure(self, cause: &dyn std::error::Error) {
        self.write_status(&cause.to_string());
    }

    fn write_status(mut self, text: &str) {
        // This fails only if the parent was killed, in which case the status has no reader.
        let _ = self.0.write_all(text.as_bytes());
    }
}

/// Forks a daemon. In the parent, this returns after the daemon has reported its status, and a startup failure is
/// returned as the error.
///
/// # Safety
///
/// The process must be single-threaded. Other threads do not exist in the child, so their locks would never be
/// released.
pub unsafe fn daemonize() -> io::Result<ForkResult> {
    let (reader, writer) = io::pipe()?;
    // SAFETY: the caller guarantees that there is no other thread.
    let child_pid = check_syscall(unsafe { libc::fork() })?;
    if child_pid != 0 {
        drop(writer);
        return wait_for_daemon_status(reader, child_pid).map(|()| ForkResult::Parent);
    }
    drop(reader);
    let parent_pipe = ParentPipe(writer);
    if let Err(error) = detach_from_terminal() {
        parent_pipe.report_failure(&error);
        process::exit(1);
    }
    Ok(ForkResult::Daemon(parent_pipe))
}

fn wait_for_daemon_status(mut reader: PipeReader, child_pid: libc::pid_t) -> io::Result<()> {
    let mut message = String::new();
    reader.read_to_string(&mut message)?;
    if message == READY_STATUS {
        return Ok(());
    }
    let mut status = 0;
    // SAFETY: `status` is valid for writes.
    check_syscall(unsafe { libc::waitpid(child_pid, &mut status, 0) })?;
    if message.is_empty() {
        message = format!("the daemon exited before it started listening ({})", ExitStatus::from_raw(status));
    }
    Err(io::Error::other(message))
}

/// Starts a new session and redirects the standard streams to /dev/null, so that their readers get EOF.
fn detach_from_terminal() -> io::Result<()> {
    // SAFETY: `setsid` accesses no memory.
    check_syscall(unsafe { libc::setsid() })?;
    let dev_null = File::options().read(true).write(true).open("/dev/null")?;
    for fd in [libc::STDIN_FILENO, libc::STDOUT_FILENO, libc::STDERR_FILENO] {
        // SAFETY: `dev_null` is open, and the standard descriptors stay open, referring to a different file.
        check_syscall(unsafe { libc::dup2(dev_null.as_raw_fd(), fd) })?;
    }
    Ok(())
}
