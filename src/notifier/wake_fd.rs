//! A non-blocking descriptor that any thread can make readable: an eventfd or a pipe.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};

pub struct WakeFd {
    reader: File,
    /// `None` for an eventfd, which is written through `reader`.
    writer: Option<File>,
}

impl WakeFd {
    #[cfg(target_os = "linux")]
    pub fn with_eventfd() -> io::Result<Self> {
        use std::os::fd::FromRawFd;

        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self { reader: unsafe { File::from_raw_fd(fd) }, writer: None })
    }

    #[cfg(any(test, not(target_os = "linux")))]
    pub fn with_pipe() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        Ok(Self { reader: into_nonblocking_file(reader.into())?, writer: Some(into_nonblocking_file(writer.into())?) })
    }

    pub fn fd(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    pub fn wake(&self) {
        let mut writer = self.writer.as_ref().unwrap_or(&self.reader);
        // This fails only if the pipe or the eventfd counter is full, in which case the descriptor is already readable.
        let _ = writer.write_all(&1u64.to_ne_bytes());
    }

    pub fn drain(&self) {
        let mut buffer = [0; 256];
        // A short read means that the descriptor is drained, which saves a final read that would return EAGAIN.
        while (&self.reader).read(&mut buffer).is_ok_and(|length| length == buffer.len()) {}
    }
}

#[cfg(any(test, not(target_os = "linux")))]
fn into_nonblocking_file(fd: std::os::fd::OwnedFd) -> io::Result<File> {
    // SAFETY: the descriptor is open, and F_SETFL takes an integer.
    if unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(fd.into())
}
