//! Loads, locks and saves the nodes file (`cluster-config-file`). A BIO thread writes one version at a time, so a burst
//! of changes causes two writes.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Cluster;
use crate::bio::{Bio, JobKind};
use crate::config::{self, Config};
use crate::notifier::{self, Notifier, Receiver, Sender};
use crate::store::Millis;

/// The delay before a failed write of the nodes file is retried.
const SAVE_RETRY_DELAY_MS: Millis = 1000;

/// The version that a BIO thread wrote, and the result of the write.
type SaveResult = (u64, Result<(), String>);

pub(super) struct NodesFileStorage {
    path: PathBuf,
    /// Prevents a second server from using the nodes file.
    _lock: File,
    /// The earliest time for the next write. `None` while a write is in progress.
    next_save_ms: Option<Millis>,
    result_sender: Sender<SaveResult>,
    result_receiver: Receiver<SaveResult>,
}

/// Returns the path of the nodes file, or `None` if cluster mode is disabled.
fn get_nodes_file_path(config: &Config) -> Result<Option<PathBuf>, String> {
    let file_name =
        config.cluster_enabled.then(|| config.cluster_config_file.as_ref().ok_or("cluster-config-file is empty"));
    Ok(file_name.transpose()?.map(|file_name| config.dir.join(file_name)))
}

fn read_nodes_file(path: &Path, config: &Config, now: Millis) -> Result<Cluster, String> {
    let text = if path.exists() { config::read_file(path)? } else { Vec::new() };
    Cluster::new(&String::from_utf8_lossy(&text), config, now, fastrand::u64(..))
        .map_err(|reason| format!("invalid cluster-config-file {path:?}: {reason}"))
}

/// Returns the error that loading the nodes file at startup would return, without locking or writing the file.
pub fn check_nodes_file(config: &Config) -> Result<(), String> {
    let Some(path) = get_nodes_file_path(config)? else { return Ok(()) };
    config::check_can_create(&path).map_err(|error| format!("cannot write {path:?}: {error}"))?;
    read_nodes_file(&path, config, 0).map(drop)
}

impl NodesFileStorage {
    /// Locks the nodes file, loads the cluster state from it or creates a new state, and saves that state. Returns
    /// `None` if cluster mode is disabled.
    pub fn open(config: &Config, now: Millis, notifier: Arc<Notifier>) -> Result<Option<(Self, Cluster)>, String> {
        let Some(path) = get_nodes_file_path(config)? else { return Ok(None) };
        let lock = File::create(path.with_added_extension("lock"))
            .map_err(|error| format!("cannot lock {path:?}: {error}"))?;
        lock.try_lock().map_err(|error| format!("{path:?} is probably in use by another server: {error}"))?;
        let mut cluster = read_nodes_file(&path, config, now)?;
        let mut entropy = [0; _];
        getrandom::fill(&mut entropy).map_err(|error| format!("cannot generate the internal secret: {error}"))?;
        cluster.reseed_internal_secret(entropy);
        config::replace_file(&path, cluster.format_nodes_file().as_bytes())?;
        cluster.mark_saved(cluster.version());
        let (result_sender, result_receiver) = notifier::channel(notifier);
        Ok(Some((Self { path, _lock: lock, next_save_ms: Some(0), result_sender, result_receiver }, cluster)))
    }

    pub fn has_save_result(&self) -> bool {
        !self.result_receiver.is_empty()
    }

    /// Takes the result of a completed write, and records it in `cluster` if the write succeeded.
    pub fn take_save_result(&mut self, cluster: &mut Cluster) -> Option<SaveResult> {
        let (version, result) = self.result_receiver.try_recv()?;
        self.next_save_ms = Some(if result.is_ok() { 0 } else { cluster.now + SAVE_RETRY_DELAY_MS });
        match &result {
            Ok(()) => cluster.mark_saved(version),
            Err(reason) => tracing::warn!("Cannot save cluster-config-file: {reason}"),
        }
        Some((version, result))
    }

    /// Starts a write if `cluster` has unsaved changes, unless a write is in progress or `SAVE_RETRY_DELAY_MS` has not
    /// elapsed since a failed write.
    pub fn save_if_changed(&mut self, cluster: &Cluster, bio: &Bio<impl Send>) {
        if cluster.saved_version() < cluster.version()
            && self.next_save_ms.take_if(|next_save_ms| *next_save_ms <= cluster.now).is_some()
        {
            let (path, result_sender) = (self.path.clone(), self.result_sender.clone());
            let (version, text) = (cluster.version(), cluster.format_nodes_file());
            bio.submit_job(JobKind::Fsync, move || {
                result_sender.send((version, config::replace_file(&path, text.as_bytes())));
                None
            });
        }
    }

    /// Blocks until the current version of `cluster` has been written.
    pub fn save_blocking(&mut self, cluster: &Cluster, bio: &Bio<impl Send>) {
        self.next_save_ms = Some(0);
        self.save_if_changed(cluster, bio);
        bio.wait_for_jobs(JobKind::Fsync);
    }
}
