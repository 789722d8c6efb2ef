//! Status notifications to systemd or Upstart.

use std::{env, io};

use sd_notify::NotifyState;

use crate::config::{Config, SupervisionMode};

/// Returns the init system that started this process and expects a readiness notification.
fn detect_supervisor(config: &Config) -> Option<SupervisionMode> {
    let candidates =
        [(SupervisionMode::Upstart, "UPSTART_JOB"), (SupervisionMode::Systemd, "NOTIFY_SOCKET")].into_iter();
    let mut allowed_supervisors =
        candidates.filter(|&(supervisor, _)| [supervisor, SupervisionMode::Auto].contains(&config.supervised));
    allowed_supervisors.find(|(_, variable)| env::var_os(variable).is_some()).map(|(supervisor, _)| supervisor)
}

/// Returns true if an init system started this process and expects a readiness notification. Such a process must not
/// fork.
pub fn is_supervised(config: &Config) -> bool {
    detect_supervisor(config).is_some()
}

/// Notifies Upstart, if it supervises the process, that the server is listening. Its `expect stop` waits for SIGSTOP,
/// and responds with SIGCONT.
pub fn notify_upstart(config: &Config) -> io::Result<()> {
    match detect_supervisor(config) {
        Some(SupervisionMode::Upstart) => return signal_hook::low_level::raise(libc::SIGSTOP),
        None if config.supervised == SupervisionMode::Upstart => {
            tracing::warn!("'supervised upstart' has no effect, since UPSTART_JOB is not set");
        }
        _ => {}
    }
    Ok(())
}

/// Notifies systemd, if it supervises the process, that the data is loaded.
pub fn notify_systemd_ready(config: &Config) {
    notify_systemd(config, NotifyState::Ready);
}

/// Notifies systemd, if it supervises the process, that shutdown has begun.
pub fn notify_systemd_stopping(config: &Config) {
    notify_systemd(config, NotifyState::Stopping);
}

fn notify_systemd(config: &Config, state: NotifyState) {
    if detect_supervisor(config) == Some(SupervisionMode::Systemd)
        && let Err(error) = sd_notify::notify(&[state])
    {
        tracing::warn!("Cannot notify systemd: {error}");
    }
}
