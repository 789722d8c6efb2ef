//! Creates the Unix socket file: replaces a stale file, and sets the group and mode.

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{fs, mem, ptr};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::config::{self, Config};

/// Binds a socket to `path`. No client can connect before `listen`, so setting the group and mode afterwards is not a
/// race.
pub fn bind_socket(path: &Path, config: &Config) -> io::Result<Socket> {
    let group_id = find_group_id(&config.unixsocketgroup)?;
    if has_stale_socket(path)? {
        fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    set_group_and_mode(path, group_id, config.unixsocketperm).inspect_err(|_| _ = fs::remove_file(path))?;
    Ok(socket)
}

/// Returns the errors that [`bind_socket`] would, without modifying any file.
pub fn check_bind(path: &Path, config: &Config) -> io::Result<()> {
    find_group_id(&config.unixsocketgroup)?;
    SockAddr::unix(path)?;
    has_stale_socket(path)?;
    config::check_can_create(path)
}

/// Returns true if `path` is a socket with no listener. A socket in use, or any other file type, is an error.
fn has_stale_socket(path: &Path) -> io::Result<bool> {
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(false) };
    if !metadata.file_type().is_socket() {
        return Err(io::Error::other("the file is not a socket"));
    }
    match UnixStream::connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(true),
        _ => Err(io::Error::from_raw_os_error(libc::EADDRINUSE)),
    }
}

fn set_group_and_mode(path: &Path, group_id: Option<u32>, mode: u32) -> io::Result<()> {
    if group_id.is_some() {
        chown(path, None, group_id)
            .map_err(|error| io::Error::other(format!("cannot set unixsocketgroup: {error}")))?;
    }
    if mode == 0 { Ok(()) } else { fs::set_permissions(path, fs::Permissions::from_mode(mode)) }
}

/// Returns the ID of the group `name`, or `None` if `name` is empty.
fn find_group_id(name: &[u8]) -> io::Result<Option<u32>> {
    /// The buffer size for the names of the group's members.
    const BUFFER_BYTES: usize = 1 << 20;
    if name.is_empty() {
        return Ok(None);
    }
    let (name, mut buffer, mut result_ptr) = (CString::new(name)?, vec![0; BUFFER_BYTES], ptr::null_mut());
    // SAFETY: `group` contains only integers and pointers. Each pointer argument is valid for the call, and the length
    // passed is that of `buffer`.
    let (status, group_id) = unsafe {
        let mut group: libc::group = mem::zeroed();
        (libc::getgrnam_r(name.as_ptr(), &mut group, buffer.as_mut_ptr(), buffer.len(), &mut result_ptr), group.gr_gid)
    };
    match status {
        0 if result_ptr.is_null() => Err(io::Error::other(format!("unixsocketgroup {name:?} does not exist"))),
        0 => Ok(Some(group_id)),
        _ => Err(io::Error::other(format!("cannot look up unixsocketgroup: {}", io::Error::from_raw_os_error(status)))),
    }
}
