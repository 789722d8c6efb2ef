//! Integrates the cluster protocol with the engine: builds the routing table and applies the protocol's effects.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{Cluster, ClusterEffect, MigrationResources, Node, ReplicationStatus, SlotMigrations};
use crate::config::{Endpoint, EndpointType};
use crate::engine::{
    Context, Engine, HostEventLoop, NodeEndpoint, Result, RoutingTable, WaitCondition, WritePauseCauses,
};
use crate::protocol::Reply;
use crate::replication::{Replication, SharedReplication};
use crate::store::Millis;

/// This server's cluster state.
pub struct ClusterSubsystem {
    /// The protocol state. Call [`ClusterSubsystem::apply_effects`] after a change.
    pub cluster: RefCell<Cluster>,
    pub migrations: RefCell<SlotMigrations>,
    /// The version and error message of the last nodes file write, if it failed.
    pub save_error: RefCell<Option<(u64, String)>>,
    /// The version from which the engine's routing table was built.
    routing_table_version: Cell<u64>,
    pub(super) replication: SharedReplication,
}

impl ClusterSubsystem {
    /// The role changes of `cluster` are applied to `replication`.
    pub fn new(cluster: Cluster, replication: SharedReplication, resources: MigrationResources) -> Self {
        Self {
            cluster: cluster.into(),
            migrations: SlotMigrations::new(resources).into(),
            save_error: None.into(),
            routing_table_version: Cell::new(0),
            replication,
        }
    }

    /// Applies a command's configuration change, and replies OK once the nodes file has been saved. The reply is an
    /// error if that takes until the monotonic time `deadline`.
    pub fn apply_and_wait_for_save(
        self: &Rc<Self>,
        cx: &mut Context,
        deadline: Option<Millis>,
        reply: &mut Reply,
    ) -> Result {
        if cx.is_nested() {
            self.update_routing_table(cx.engine);
        } else {
            self.apply_effects(cx.engine, cx.host);
        }
        let version = self.cluster.borrow().version();
        cx.block_until(NodesFileSavedCondition(Rc::clone(self), version, deadline), deadline, reply)
    }

    fn update_routing_table(&self, engine: &mut Engine) {
        let mut cluster = self.cluster.borrow_mut();
        cluster.update_state();
        if self.routing_table_version.replace(cluster.version()) != cluster.version() {
            let routing_table = cluster.build_routing_table();
            // `set_routes` can call a module, which may publish and so borrow `cluster` again.
            drop(cluster);
            engine.set_routes(routing_table);
        }
    }

    /// Updates the routing table and applies all pending effects. No transaction or script may be running.
    pub fn apply_effects(&self, engine: &mut Engine, host: &mut dyn HostEventLoop) {
        self.update_routing_table(engine);
        let pop_effect = || self.cluster.borrow_mut().pop_effect();
        while let Some(effect) = pop_effect() {
            match effect {
                ClusterEffect::ReplicateFrom(host, port) => {
                    self.replication.borrow_mut().replicate_from(engine, Endpoint { host, port })
                }
                ClusterEffect::PromoteToPrimary => {
                    host.flush_change_log(engine);
                    self.replication.borrow_mut().promote_to_primary(engine);
                    host.flush_change_log(engine);
                    let task_slots = self.migrations.borrow_mut().take_primary_task_slots();
                    engine.schedule_slot_trim(&task_slots);
                }
                ClusterEffect::PauseWrites => engine.set_internal_write_pause(WritePauseCauses::MANUAL_FAILOVER, true),
                ClusterEffect::ResumeWrites => {
                    engine.set_internal_write_pause(WritePauseCauses::MANUAL_FAILOVER, false)
                }
                ClusterEffect::DeleteKeysInSlots(slots) => engine.schedule_slot_trim(&slots),
                ClusterEffect::DeleteAllKeys => {
                    engine.flush_databases(None, true);
                    engine.keyspace.change_log.append(0, |command| command.arg("FLUSHALL"));
                    engine.keyspace.change_log.end_command();
                }
                ClusterEffect::Publish { is_sharded: false, channel, message } => {
                    _ = engine.pubsub.publish_message(&mut engine.clients, &channel, (&message).into())
                }
                ClusterEffect::Publish { channel, message, .. } => {
                    let count = engine.pubsub.publish_shard_message(&mut engine.clients, &channel, (&message).into());
                    engine.record_shard_message(&channel, &message, count);
                }
            }
        }
    }
}

impl ReplicationStatus {
    /// Reads the status from `engine` and `replication`. If writes are paused, the change log must have been sealed
    /// since the pause began.
    pub fn from_engine(engine: &Engine, replication: &Replication) -> Self {
        let data_age_ms = replication.get_data_age_ms(engine.monotonic_ms());
        Self {
            // Until a replica has synced with its primary, its offset may belong to another shard's stream.
            offset: if engine.admission.is_replica() && data_age_ms.is_none() { 0 } else { replication.offset() },
            data_age_ms,
            ping_period_ms: engine.config().repl_ping_replica_period * 1000,
            is_paused: engine.admission.is_paused() && engine.admission.busy_script().is_none(),
        }
    }
}

/// The condition that the given version of the nodes file has been saved, or that saving it has failed, with the
/// deadline of the wait.
struct NodesFileSavedCondition(Rc<ClusterSubsystem>, u64, Option<Millis>);

impl NodesFileSavedCondition {
    fn get_save_error(&self) -> Option<String> {
        self.0.save_error.borrow().clone().filter(|(version, _)| *version >= self.1).map(|(_, reason)| reason)
    }
}

impl WaitCondition for NodesFileSavedCondition {
    fn is_met(&self, _: &Engine) -> bool {
        self.0.cluster.borrow().saved_version() >= self.1 || self.get_save_error().is_some()
    }

    fn write_reply(&self, engine: &Engine, reply: &mut Reply) -> Result {
        let has_timed_out = !self.is_met(engine) && self.2.is_some_and(|deadline| deadline <= engine.monotonic_ms());
        if let Some(reason) = self.get_save_error().or(has_timed_out.then(|| "timeout".to_owned())) {
            return Err(format!("ERR error saving the cluster node config: {reason}").into());
        }
        reply.write_ok();
        Ok(())
    }
}

impl Cluster {
    /// Returns the host of `node` for `cluster-preferred-endpoint-type`. `None` means that clients reuse the host of
    /// their current connection.
    pub fn get_preferred_endpoint<'a>(&self, node: &'a Node) -> Option<&'a str> {
        match self.config.cluster_preferred_endpoint_type {
            EndpointType::Ip => Some(&node.address.ip),
            EndpointType::Hostname => Some(if node.hostname.is_empty() { "?" } else { &node.hostname }),
            EndpointType::Unknown => None,
        }
    }

    fn build_routing_table(&self) -> RoutingTable {
        let build_endpoint = |node: &Node| NodeEndpoint {
            host: self.get_preferred_endpoint(node).unwrap_or_default().to_owned(),
            port: node.address.port,
            tls_port: node.address.tls_port,
        };
        RoutingTable {
            is_cluster_up: self.is_up(),
            internal_secret: Some(self.internal_secret),
            own_slots: self.myself().slots.clone(),
            shard_slots: self.get_shard_primary(self.myself()).slots.clone(),
            slot_owners: self
                .iter_primaries_with_slots()
                .map(|node| (node.slots.clone(), build_endpoint(node)))
                .collect(),
            migrating_slots: self
                .migrating_slots
                .iter()
                .map(|(&slot, target)| (slot, build_endpoint(&self.nodes[target])))
                .collect(),
            importing_slots: self.importing_slots.keys().copied().collect(),
        }
    }
}
