//! The replication steps of a tick.

use std::time::Duration;

use super::MainLoopContext;
use crate::engine::{Engine, HostProcess};
use crate::replication;

impl MainLoopContext<'_> {
    /// Applies one slice of the replication stream from the primary.
    pub(super) fn apply_primary_stream(&mut self, engine: &mut Engine, command_duration: Duration) {
        if engine.admission.is_replica() {
            let (replication, persistence) =
                (self.state.subsystems.replication.clone(), self.state.subsystems.persistence.clone());
            replication::process_link_events(&replication, engine, self, &persistence, command_duration);
        }
    }

    /// Maintains the links to the primary and to replicas. The change log segment must have just been sealed.
    pub(super) fn run_replication(&mut self, engine: &mut Engine) {
        let replication_state = self.state.subsystems.replication.clone();
        let pending_shutdown = replication_state.borrow_mut().poll_catch_up_wait(engine);
        if let Some(Err(error)) = pending_shutdown.map(|options| self.shut_down(engine, options)) {
            tracing::warn!("Shutdown aborted: {error}");
        }
        // On demotion, replies that await replica acknowledgement must not be sent as if they were acknowledged.
        if replication_state.borrow().is_being_demoted() {
            self.release_pending_replies(engine);
        }
        if replication_state.borrow_mut().take_primary_change() {
            self.build_and_send_push_output(|replies| engine.unblock_clients_on_demotion(replies));
        }
        replication_state.borrow_mut().end_tick(engine, self.state.tls.as_ref());
        replication_state.borrow_mut().send_ack_if_needed(engine, &mut self.state.subsystems.persistence.borrow_mut());
        self.send_to_replicas(engine);
    }

    pub(super) fn send_to_replicas(&mut self, engine: &mut Engine) {
        let (replication_state, is_push_queue_full) =
            (self.state.subsystems.replication.clone(), self.state.io_pool.is_push_queue_full());
        self.build_and_send_push_output(|replies| {
            replication_state.borrow_mut().flush_replica_output(engine, replies, is_push_queue_full)
        });
        replication_state.borrow().update_restrictions(engine);
    }
}
