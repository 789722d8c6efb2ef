//! The main thread's record of one job.

use std::sync::atomic::Ordering;

use bytes::Bytes;

use super::Access;
use super::channel::{JobChannel, JobOutcome};
use super::key_locks::KeyLocks;
use super::key_scan::KeyScan;
use crate::engine::keyspace::{DatabaseEvent, KeyChange};
use crate::engine::{ClientId, CommandId, OwnedArgs};
use crate::store::{ExpiryMode, Keyspace, Millis, ValueType};

pub(super) struct Job {
    /// `None` once the job is cancelled.
    pub client_id: Option<ClientId>,
    pub command: CommandId,
    pub args: OwnedArgs,
    pub access: Access,
    pub channel: JobChannel,
    pub started_at_us: i64,
    /// The number of the command's earlier jobs, which all ended in a conflict.
    pub conflict_count: u8,
    pub has_conflict: bool,
    /// True if the job records its effects in a change log.
    pub is_log_enabled: bool,
    /// The mode of the private keyspace.
    pub expiry_mode: ExpiryMode,
    /// The earliest expiry time of the fetched keys and their members. A write has a conflict once it has passed.
    pub fetched_keys_expire_at: Millis,
    /// `Some` unless the job is a read.
    pub locks: Option<KeyLocks>,
    /// `Some` while the main thread scans the keyspace for the job.
    pub key_scan: Option<KeyScan>,
    /// The reply of a write, which is sent once its changes are applied.
    pub buffered_output: Vec<Bytes>,
    /// The size of the part of the reply that was sent.
    pub sent_output_bytes: usize,
    /// `Some` once the compute thread has finished.
    pub outcome: Option<Box<JobOutcome>>,
}

impl Job {
    /// Returns true if the job's thread needs a core: it has not finished and does not wait for the network.
    pub fn is_running(&self) -> bool {
        self.outcome.is_none() && self.access != Access::External && !self.channel.is_output_full()
    }

    /// Returns true if polling the job would make progress.
    pub fn has_work(&self) -> bool {
        !self.channel.events.is_empty()
            || (self.key_scan.is_some() && self.channel.accepts_key_batch())
            || self.must_restart()
    }

    /// Returns true if the job's result is invalid and its command can be dispatched again.
    pub fn must_restart(&self) -> bool {
        let is_repeatable =
            self.access != Access::External || self.outcome.as_ref().is_some_and(|it| it.retry_args.is_some());
        self.has_conflict && self.client_id.is_some() && is_repeatable
    }

    /// Asks the thread to finish early, with any result.
    pub fn stop_thread(&mut self) {
        self.channel.is_cancelled.store(true, Ordering::Relaxed);
        (self.key_scan, self.channel.key_batches) = (None, None);
    }

    /// Stops the thread, and releases the client and the locks.
    pub fn cancel(&mut self) {
        self.stop_thread();
        (self.client_id, self.locks) = (None, None);
    }

    pub fn record_key_change(&mut self, change: &KeyChange, keyspace: &Keyspace) {
        let (db, event) = (change.key_event.db, change.key_event.event);
        if let Some(scan) = &mut self.key_scan {
            scan.record_key_change(db, change.key);
        }
        if self.locks.as_ref().is_some_and(|locks| locks.contains(db, change.key)) {
            // MIGRATE only deletes keys, so it loses no write if a key or some of its members are already gone.
            let is_removal = || {
                let mut member_expiries = ValueType::ALL.iter().filter_map(|it| it.descriptor().member_expiry.as_ref());
                keyspace.peek_entry(db, change.key).is_none() || member_expiries.any(|it| it.event_name == event.name)
            };
            self.has_conflict |= self.access != Access::External || !is_removal();
        }
    }

    pub fn record_database_event(&mut self, event: &DatabaseEvent) {
        let dbs = match event {
            DatabaseEvent::BeforeFlush(_) if self.access == Access::External => return,
            DatabaseEvent::BeforeFlush(dbs) | DatabaseEvent::BeforeSwap(dbs) | DatabaseEvent::AfterLoad(dbs) => dbs,
        };
        self.has_conflict |= dbs.iter().any(|db| {
            self.locks.as_ref().is_some_and(|locks| locks.db == *db)
                || self.key_scan.as_ref().is_some_and(|scan| scan.scope.dbs.contains(db))
        });
    }
}
