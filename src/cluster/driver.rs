//! Connects the cluster protocol state machine (`Cluster`) to its sockets and to the nodes file.
//!
//! In each tick the event loop calls [`ClusterDriver::process_input`], applies the protocol's effects to the engine,
//! and calls [`ClusterDriver::process_output`].

use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use super::storage::NodesFileStorage;
use super::{
    BusNetwork, BusOwner, ClusterBus, ClusterSubsystem, MigrationResources, ReplicationStatus, SlotMigrations,
};
use crate::bio::Bio;
use crate::config::Config;
use crate::engine::{Engine, InfoBuilder};
use crate::net::AcceptedConnection;
use crate::replication::SharedReplication;
use crate::store::{Millis, SlotSet};

/// The protocol's periodic tasks run at most once per this interval, regardless of `hz`.
const MIN_CRON_INTERVAL_MS: Millis = 90;

/// Performs the IO for this node's `Cluster`. Each `now` parameter is a monotonic time that starts at the Unix time.
pub struct ClusterDriver {
    pub subsystem: Rc<ClusterSubsystem>,
    pub bus: ClusterBus,
    storage: NodesFileStorage,
    last_cron_ms: Millis,
    /// True once the keys loaded at startup have been reconciled with slot ownership.
    has_reconciled_slots: bool,
}

impl ClusterDriver {
    /// In cluster mode, loads the cluster state from the nodes file, or creates a new state.
    pub fn start(
        config: &Config,
        replication: &SharedReplication,
        resources: MigrationResources,
        now: Millis,
    ) -> Result<Option<Self>, String> {
        let notifier = &Arc::clone(&resources.notifier);
        let Some((storage, cluster)) = NodesFileStorage::open(config, now, Arc::clone(notifier))? else {
            return Ok(None);
        };
        tracing::info!("Cluster node initialized with ID {}", cluster.myself());
        Ok(Some(Self {
            subsystem: Rc::new(ClusterSubsystem::new(cluster, Rc::clone(replication), resources)),
            bus: ClusterBus::new(config, Arc::clone(notifier)),
            storage,
            last_cron_ms: 0,
            has_reconciled_slots: false,
        }))
    }

    /// Returns true if the event loop must run another tick without sleeping.
    pub fn has_work(&self) -> bool {
        self.bus.has_work() || self.storage.has_save_result()
    }

    /// Writes the cluster fields of INFO `section`. They are zero without a `driver`.
    pub fn write_info_fields(driver: Option<&Self>, section: &str, info: &mut InfoBuilder) {
        let migrations = driver.map(|driver| driver.subsystem.migrations.borrow());
        SlotMigrations::write_info_fields(migrations.as_deref(), section, info);
        ClusterBus::write_info_fields(driver.map(|driver| &driver.bus), section, info);
    }

    pub fn apply_config(&self, config: &Config) {
        self.subsystem.cluster.borrow_mut().apply_config(config);
    }

    /// Returns true if this node is a primary with at least one slot.
    pub fn owns_slots(&self) -> bool {
        !self.subsystem.cluster.borrow().myself().slots.is_empty()
    }

    /// Registers a connection accepted on the cluster bus port.
    pub fn accept_link(&mut self, network: &mut BusNetwork<impl BusOwner>, connection: AcceptedConnection) {
        self.bus.accept_link(network, &mut self.subsystem.cluster.borrow_mut(), connection);
    }

    /// Passes the time, the result of a nodes file write and the received packets to the protocol. If `may_run_cron`,
    /// also runs its periodic tasks once `MIN_CRON_INTERVAL_MS` has elapsed.
    pub fn process_input(
        &mut self,
        network: &mut BusNetwork<impl BusOwner>,
        engine: &Engine,
        now: Millis,
        replication_status: ReplicationStatus,
        may_run_cron: bool,
    ) {
        let mut cluster = self.subsystem.cluster.borrow_mut();
        cluster.set_time_and_status(now, replication_status);
        self.bus.close_links_on_tls_change(&mut cluster, engine.config());
        if let Some((version, result)) = self.storage.take_save_result(&mut cluster) {
            self.subsystem.save_error.replace(result.err().map(|reason| (version, reason)));
        }
        self.bus.connect_resolved_links(network);
        self.bus.receive_packets(&mut cluster, engine.config());
        // Runs after `receive_packets`, so that a local stall does not mark nodes as failing when their replies were
        // already received.
        if may_run_cron && now - self.last_cron_ms >= MIN_CRON_INTERVAL_MS {
            self.last_cron_ms = now;
            cluster.run_cron();
        }
        if !engine.admission.is_loading() && !mem::replace(&mut self.has_reconciled_slots, true) {
            let table = engine.keyspace.databases()[0].table();
            cluster.reconcile_slots_with_keys(&table.select_occupied_slots(&SlotSet::all()));
        }
        cluster.update_state();
    }

    /// Sends the queued packets that do not wait for a nodes file write, and starts saving the nodes file if it has
    /// changed.
    pub fn process_output(&mut self, network: &mut BusNetwork<impl BusOwner>, bio: &Bio<impl Send>) {
        let mut cluster = self.subsystem.cluster.borrow_mut();
        self.bus.send_packets(network, &mut cluster);
        self.storage.save_if_changed(&cluster, bio);
    }

    /// Blocks until the latest nodes file is on disk. Call this before the process exits.
    pub fn flush_nodes_file(&mut self, bio: &Bio<impl Send>) {
        self.storage.save_blocking(&self.subsystem.cluster.borrow(), bio);
    }
}
