//! Transitions of the [`Admission`](super::Admission) state that also affect the keyspace or the clients: pauses,
//! loading, the replication role and snapshots.

use super::{Engine, Pause, ReplicationRestrictions, WritePauseCauses};

impl Engine {
    /// Starts a pause, or extends the current one. The dataset must not change during a pause, so expired keys are not
    /// deleted.
    pub fn start_pause(&mut self, pause: Pause) {
        self.admission.start_pause(pause);
        self.update_expiry_mode();
    }

    /// Ends the pause that clients have requested, if there is one.
    pub fn end_pause(&mut self) {
        if self.admission.end_pause() {
            self.update_expiry_mode();
        }
        self.resume_postponed_clients();
    }

    /// Starts or ends the write pause for `cause`. It has no deadline, and CLIENT UNPAUSE cannot end it.
    pub fn set_internal_write_pause(&mut self, cause: WritePauseCauses, is_paused: bool) {
        self.admission.set_internal_write_pause(cause, is_paused);
        self.update_expiry_mode();
        self.resume_postponed_clients();
    }

    /// Starts or ends the loading state.
    pub fn set_loading(&mut self, is_loading: bool) {
        self.admission.set_loading(is_loading);
        self.update_expiry_mode();
    }

    /// Applies `restrictions`, unless a script is busy.
    pub fn set_replication_restrictions(&mut self, restrictions: ReplicationRestrictions) {
        if self.admission.set_replication_restrictions(restrictions, &self.config) {
            self.update_expiry_mode();
            self.replica_expires.apply_role(self.admission.is_replica(), &self.config);
            self.update_event_subscriptions();
        }
    }

    /// Updates the snapshot backpressure state, and resumes postponed clients so that they retry.
    ///
    /// `free_bytes` is the size of the old values that writes may still copy into the snapshot buffer. It is `None`
    /// once no entry is shared with a snapshot.
    pub fn set_snapshot_buffer_free_bytes(&mut self, free_bytes: Option<usize>) {
        self.admission.set_snapshot_buffer_free_bytes(free_bytes);
        if free_bytes != Some(0) && !self.admission.is_paused() {
            self.resume_postponed_clients();
        }
    }

    /// Recomputes the keyspace's expiry mode. Call it after the pause, the loading state, the replication role or
    /// `import-mode` changes.
    pub(super) fn update_expiry_mode(&mut self) {
        self.keyspace.expiry_mode = self.admission.get_expiry_mode();
    }

    pub(super) fn resume_postponed_clients(&mut self) {
        self.admission.resume_postponed_clients(&mut self.clients, self.clock.monotonic_ms());
    }
}
