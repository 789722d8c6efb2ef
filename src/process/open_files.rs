//! The limit on open files that `maxclients` requires.

use std::error::Error;
use std::{io, iter};

use crate::config::Config;

/// Returns the number of descriptors reserved for listeners, files, logs and the IO threads.
fn get_reserved_fd_count(thread_count: usize) -> libc::rlim_t {
    32 + 4 * (thread_count as libc::rlim_t - 1)
}

/// Raises RLIMIT_NOFILE for `max_clients`. Returns the number of clients that the resulting limit supports, which may
/// be lower.
pub fn raise_open_files_limit(max_clients: u32, thread_count: usize) -> io::Result<u32> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for writes.
    if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let reserved_fds = get_reserved_fd_count(thread_count);
    // `rlim_t` is signed on FreeBSD.
    let required_fds = libc::rlim_t::from(max_clients) + reserved_fds;
    // Only a privileged process can exceed the hard limit. macOS also has a lower limit that it does not report.
    let fallback_limits = iter::successors(Some(required_fds.min(limit.rlim_max)), |&soft_limit| {
        (soft_limit > 8).then(|| soft_limit - soft_limit / 8)
    });
    for soft_limit in iter::once(required_fds).chain(fallback_limits) {
        let new_limit = libc::rlimit { rlim_cur: soft_limit, rlim_max: limit.rlim_max.max(soft_limit) };
        // SAFETY: `new_limit` is a valid `rlimit`.
        if soft_limit > limit.rlim_cur && unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &new_limit) } == 0 {
            limit = new_limit;
        }
    }
    Ok((limit.rlim_cur.clamp(reserved_fds, required_fds) - reserved_fds) as u32)
}

/// Raises RLIMIT_NOFILE at startup, and lowers `config.maxclients` to what the resulting limit supports.
pub fn adjust_maxclients(config: &mut Config, thread_count: usize) -> Result<(), Box<dyn Error>> {
    let supported_clients = raise_open_files_limit(config.maxclients, thread_count)?;
    if supported_clients == 0 {
        return Err("the open file limit is too low to accept any client: increase it with ulimit -n".into());
    } else if supported_clients < config.maxclients {
        tracing::warn!(
            "maxclients has been reduced to {supported_clients} from {}: cannot increase the open file limit",
            config.maxclients
        );
        config.maxclients = supported_clients;
    }
    Ok(())
}
