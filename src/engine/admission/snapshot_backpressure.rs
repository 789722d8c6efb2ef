//! Snapshot backpressure: postpones writes while the snapshot buffer is full because the disk is slow.

use crate::engine::{Admission, Client, Command, CommandTable};
use crate::store::Keyspace;

impl Admission {
    pub(in crate::engine) fn set_snapshot_buffer_free_bytes(&mut self, free_bytes: Option<usize>) {
        self.snapshot_buffer_free_bytes = free_bytes;
    }

    /// Returns true if writes must wait for the snapshot thread to drain the captured values.
    pub fn is_snapshot_buffer_full(&self, keyspace: &Keyspace) -> bool {
        self.snapshot_buffer_free_bytes.is_some_and(|free_bytes| {
            keyspace.is_snapshot_scan_active() && keyspace.snapshot_batch_bytes() >= free_bytes
        })
    }

    /// Returns true if `command` must be postponed until the snapshot makes progress.
    pub(in crate::engine) fn must_wait_for_snapshot(
        &self,
        client: &Client,
        command: &Command,
        commands: &CommandTable,
        keyspace: &Keyspace,
    ) -> bool {
        self.is_snapshot_buffer_full(keyspace)
            && match client.transaction() {
                Some(transaction) => {
                    command.executes_transaction() && transaction.iter().any(|(id, _)| commands[id].may_write())
                }
                None => command.may_write(),
            }
    }
}
