//! The cluster steps of a tick.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{MainLoopContext, MainLoopState};
use crate::bio::Bio;
use crate::cluster::{BusNetwork, BusOwner, ClusterBus, ClusterDriver, ClusterSubsystem, ReplicationStatus};
use crate::engine::Engine;
use crate::net::{AcceptedConnection, TlsContext};
use crate::process::clock;

/// The duration of one slice of deleting the keys in trimmed or flushed slots.
const KEY_DELETION_SLICE: Duration = Duration::from_micros(500);

impl BusOwner for MainLoopState {
    fn cluster_bus_mut(&mut self) -> &mut ClusterBus {
        &mut self.cluster_driver.as_mut().expect("a bus connection exists only in cluster mode").bus
    }
}

impl MainLoopContext<'_> {
    /// The cluster step of `before_sleep` and, with `may_run_cron`, of `run_cron`. While a script is busy, the cluster
    /// bus protocol keeps running so that this node is not marked as failed, but its changes to the engine are
    /// deferred.
    pub(super) fn run_cluster(&mut self, engine: &mut Engine, may_run_cron: bool) {
        let Some(driver) = &self.state.cluster_driver else { return };
        let (subsystem, now_ms) = (Rc::clone(&driver.subsystem), clock::get_monotonic_us() / 1000);
        if engine.admission.is_paused() {
            self.seal_log_segment(engine);
        }
        let status = ReplicationStatus::from_engine(engine, &self.state.subsystems.replication.borrow());
        self.with_cluster_driver(|driver, network, _| {
            driver.process_input(network, engine, now_ms, status, may_run_cron)
        });
        if engine.admission.busy_script().is_none() {
            subsystem.apply_effects(engine, self);
            // At most once per tick, so that the rest of a tick separates the start of a write pause from its effects.
            if !may_run_cron && !subsystem.migrations.borrow().is_idle() {
                self.advance_slot_migration(engine, &subsystem);
            }
            run_slot_deletion_slice(engine, &subsystem);
        }
        self.with_cluster_driver(|driver, network, bio| driver.process_output(network, bio));
    }

    fn advance_slot_migration(&mut self, engine: &mut Engine, subsystem: &ClusterSubsystem) {
        self.seal_log_segment(engine);
        subsystem.advance_migration(engine, self.state.tls.as_ref());
        subsystem.apply_effects(engine, self);
        if !self.state.io_pool.is_push_queue_full() {
            self.build_and_send_push_output(|replies| subsystem.flush_export_output(engine, replies));
        }
    }

    /// Applies one slice of the commands that an atomic slot migration has received.
    pub(super) fn apply_slot_import(&mut self, engine: &mut Engine, command_duration: Duration) {
        if let Some(subsystem) = self.state.subsystems.cluster.clone() {
            subsystem.apply_import(engine, self, command_duration);
        }
    }

    /// Returns true if the cluster steps of the next tick can make progress without waiting for an event.
    pub(super) fn has_cluster_work(&self, engine: &Engine) -> bool {
        self.state.cluster_driver.as_ref().is_some_and(|driver| {
            driver.has_work()
                || driver.subsystem.can_delete_slot_keys(engine)
                || driver.subsystem.has_migration_work(engine, !self.state.io_pool.is_push_queue_full())
        })
    }

    /// Registers a connection accepted on the cluster bus port.
    pub(super) fn register_cluster_link(&mut self, connection: AcceptedConnection) {
        self.with_cluster_driver(|driver, network, _| driver.accept_link(network, connection));
    }

    /// In cluster mode, asks a replica to take over this node's slots. Called when no further write can execute.
    pub(super) fn request_shutdown_failover(&mut self, engine: &Engine) {
        let replication = self.state.subsystems.replication.borrow();
        let (status, synced_replicas) =
            (ReplicationStatus::from_engine(engine, &replication), replication.get_caught_up_replicas());
        drop(replication);
        self.with_cluster_driver(|driver, network, bio| {
            let mut cluster = driver.subsystem.cluster.borrow_mut();
            cluster.set_time_and_status(clock::get_monotonic_us() / 1000, status);
            cluster.request_shutdown_failover(&synced_replicas);
            drop(cluster);
            driver.process_output(network, bio);
        });
    }

    /// Blocks until the latest nodes file is on disk. Called before the process exits.
    pub(super) fn flush_nodes_file(&mut self) {
        self.with_cluster_driver(|driver, _, bio| driver.flush_nodes_file(bio));
    }

    /// In cluster mode, calls `action` with the driver and the resources for its IO.
    fn with_cluster_driver(
        &mut self,
        action: impl FnOnce(&mut ClusterDriver, &mut BusNetwork<MainLoopState>, &Bio<usize>),
    ) {
        if let Some(driver) = &mut self.state.cluster_driver {
            let tls = self.state.tls.as_ref().and_then(TlsContext::for_cluster);
            let mut network =
                BusNetwork { event_loop: self.event_loop, tls, listeners: self.state.listeners.as_slice() };
            action(driver, &mut network, &self.state.bio);
        }
    }
}

fn run_slot_deletion_slice(engine: &mut Engine, subsystem: &ClusterSubsystem) {
    if subsystem.can_delete_slot_keys(engine) {
        let deadline = Instant::now() + KEY_DELETION_SLICE;
        while engine.admission.has_pending_slot_deletions() && Instant::now() < deadline {
            engine.run_slot_deletion_step();
        }
    }
}
