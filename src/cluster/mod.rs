//! The Redis Cluster protocol, as a state machine, and the IO that drives it.
//!
//! A [`Cluster`] is one node's view of the cluster. It performs no IO and reads no clock. The caller supplies the time,
//! the [`ReplicationStatus`] and received packets, calls [`Cluster::run_cron`] ten times a second, and then calls
//! [`Cluster::update_state`]. The outputs are [`BusAction`]s, [`ClusterEffect`]s and the text of the nodes file.
//!
//! | File | Responsibility |
//! |---|---|
//! | `node` `packet` `nodes_file` | The state of one node; the bus packet format; the nodes file format |
//! | `links` | Bus links, and deferring packets until the epochs in them are saved |
//! | `gossip` | Membership, addresses and heartbeats |
//! | `ownership` | Slot ownership and roles |
//! | `failure` | Failure detection (PFAIL, FAIL) and the cluster state |
//! | `election` `replica_migration` | Failover; moving a replica to an orphaned primary |
//! | `admin` | The CLUSTER subcommands that change the configuration |
//! | `migration` | Atomic slot migration |
//! | `subsystem` | Integration with the engine |
//! | `driver` `bus` `storage` | All IO: the steps of a tick; the sockets; reading and writing the nodes file |

mod admin;
mod bus;
mod driver;
mod election;
mod failure;
mod gossip;
mod links;
mod migration;
mod node;
mod nodes_file;
mod ownership;
pub mod packet;
mod replica_migration;
#[cfg(test)]
mod simulation;
mod storage;
mod subsystem;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use bytes::Bytes;

pub use admin::{FailoverMode, SetSlotAction};
pub use bus::{BusNetwork, BusOwner, ClusterBus};
pub use driver::ClusterDriver;
pub use links::{BusAction, LinkId};
pub use migration::{MigrationResources, MigrationTask, SlotMigrations, TaskState};
pub use node::{Node, NodeAddress, NodeFlags, NodeId};
pub use storage::check_nodes_file;
pub use subsystem::ClusterSubsystem;

use crate::config::{Config, NoFailoverMode};
use crate::engine::InternalSecret;
use crate::store::{Millis, Slot, SlotSet};

/// The replication state that the cluster protocol depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicationStatus {
    /// This node's replication offset.
    pub offset: u64,
    /// On a replica, the time since the last contact with its primary. `None` if it has never synced or replication has
    /// stopped.
    pub data_age_ms: Option<Millis>,
    /// The value of `repl-ping-replica-period`, in milliseconds.
    pub ping_period_ms: Millis,
    /// True if writes are paused, so that `offset` does not advance.
    pub is_paused: bool,
}

/// An action that the server must perform for the cluster protocol.
#[derive(Debug, PartialEq, Eq)]
pub enum ClusterEffect {
    /// Replicate from the node at this host and port.
    ReplicateFrom(String, u16),
    /// Stop replicating and accept writes.
    PromoteToPrimary,
    /// Pause write commands for a manual failover.
    PauseWrites,
    /// End the pause that `PauseWrites` started.
    ResumeWrites,
    /// Delete the keys in slots that another primary owns.
    DeleteKeysInSlots(SlotSet),
    /// Delete the data replicated from a former primary.
    DeleteAllKeys,
    /// Deliver a message from another node to local subscribers.
    Publish { is_sharded: bool, channel: Bytes, message: Bytes },
}

/// Counters for CLUSTER INFO, indexed by packet type.
#[derive(Default)]
pub struct PacketCounts {
    pub sent: [u64; packet::PACKET_TYPE_NAMES.len()],
    pub received: [u64; packet::PACKET_TYPE_NAMES.len()],
    /// The number of links closed for exceeding `cluster-link-sendbuf-limit`.
    pub buffer_limit_exceeded_count: u64,
}

/// One node's view of the cluster, and its protocol state.
pub struct Cluster {
    pub packet_counts: PacketCounts,
    my_id: NodeId,
    nodes: BTreeMap<NodeId, Node>,
    /// The highest epoch that this node has seen.
    current_epoch: u64,
    last_vote_epoch: u64,
    migrating_slots: BTreeMap<Slot, NodeId>,
    importing_slots: BTreeMap<Slot, NodeId>,
    /// Slots that their owner no longer claims. Any primary may claim them, regardless of its epoch.
    unclaimed_slots: SlotSet,
    /// The nodes removed by CLUSTER FORGET, each with the time until which gossip must not add the node again.
    blacklist: BTreeMap<NodeId, Millis>,
    /// The password of connections between nodes. All nodes adopt the least secret that any of them has generated.
    internal_secret: InternalSecret,
    health: failure::ClusterHealth,
    election: Option<election::Election>,
    manual_failover: Option<election::ManualFailover>,
    bus: links::BusState,
    effects: VecDeque<ClusterEffect>,
    /// The host and port of the last [`ClusterEffect::ReplicateFrom`], or `None` on a primary.
    replication_target: Option<(String, u16)>,
    /// Incremented by every change to the nodes, their slots, the epochs or the cluster state.
    version: u64,
    /// True if an event has occurred since the last [`Cluster::update_state`].
    needs_state_update: bool,
    /// True if this node's configuration must be broadcast without waiting for the next heartbeat.
    must_broadcast_pong: bool,
    last_random_ping_ms: Millis,
    config: Config,
    replication_status: ReplicationStatus,
    now: Millis,
    rng: fastrand::Rng,
}

impl Cluster {
    /// Loads the state from `nodes_file_text`. If that is blank, creates a single-node cluster with a random node ID.
    pub fn new(nodes_file_text: &str, config: &Config, now: Millis, seed: u64) -> Result<Self, String> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut cluster = Self {
            packet_counts: PacketCounts::default(),
            my_id: NodeId::generate_random(&mut rng),
            nodes: BTreeMap::new(),
            current_epoch: 0,
            last_vote_epoch: 0,
            migrating_slots: BTreeMap::new(),
            importing_slots: BTreeMap::new(),
            unclaimed_slots: SlotSet::default(),
            blacklist: BTreeMap::new(),
            internal_secret: NodeId::generate_random(&mut rng.clone().fork()).0,
            health: failure::ClusterHealth::new(now),
            election: None,
            manual_failover: None,
            bus: links::BusState::default(),
            effects: VecDeque::new(),
            replication_target: None,
            version: 1,
            needs_state_update: true,
            must_broadcast_pong: false,
            last_random_ping_ms: now,
            config: config.clone(),
            replication_status: ReplicationStatus::default(),
            now,
            rng,
        };
        if nodes_file_text.trim().is_empty() {
            cluster.add_node(cluster.my_id, NodeFlags::MYSELF | NodeFlags::PRIMARY, NodeAddress::default());
        } else {
            cluster.load_nodes_file(nodes_file_text)?;
        }
        cluster.apply_config(config);
        Ok(cluster)
    }

    /// Applies `config` and schedules a broadcast of this node's configuration.
    pub fn apply_config(&mut self, config: &Config) {
        let had_announced_ip = !mem::replace(&mut self.config, config.clone()).cluster_announce_ip.is_empty();
        let select_port = |announced_port: u16, listening_port: u16| {
            if announced_port == 0 { listening_port } else { announced_port }
        };
        let myself = self.myself_mut();
        if had_announced_ip || !config.cluster_announce_ip.is_empty() {
            myself.address.ip.clone_from(&config.cluster_announce_ip);
        }
        myself.address.port = select_port(config.cluster_announce_port, config.port);
        myself.address.tls_port = select_port(config.cluster_announce_tls_port, config.tls_port);
        myself.address.bus_port = select_port(config.cluster_announce_bus_port, config.get_bus_port().unwrap_or(0));
        myself.hostname.clone_from(&config.cluster_announce_hostname);
        myself.human_nodename.clone_from(&config.cluster_announce_human_nodename);
        myself.flags.set(NodeFlags::NO_FAILOVER, config.cluster_replica_no_failover == NoFailoverMode::Yes);
        self.schedule_broadcast();
    }

    /// Replaces the internal secret, which is otherwise derived from the seed, with the hex digits of `entropy`.
    pub fn reseed_internal_secret(&mut self, entropy: [u8; 20]) {
        base16ct::lower::encode(&entropy, &mut self.internal_secret).expect("the secret has two digits per byte");
    }

    /// Sets the current time and the replication status.
    pub fn set_time_and_status(&mut self, now: Millis, replication_status: ReplicationStatus) {
        (self.now, self.replication_status) = (now, replication_status);
    }

    /// Runs the periodic tasks: blacklist expiry, pings, failure detection and replica migration.
    pub fn run_cron(&mut self) {
        self.blacklist.retain(|_, expires_at| *expires_at > self.now);
        self.connect_and_ping_nodes();
        self.detect_timed_out_nodes();
        self.send_final_offset();
        self.migrate_replica_if_needed();
        self.needs_state_update = true;
    }

    /// Advances failovers, and updates the cluster state and the replication target after the events since the last
    /// call.
    pub fn update_state(&mut self) {
        self.advance_manual_failover();
        if !mem::take(&mut self.needs_state_update) && self.manual_failover.is_none() {
            return;
        }
        self.advance_election();
        self.update_health();
        let address = self.my_primary().map(|primary| &primary.address);
        let target = address.map(|address| (address.ip.clone(), address.get_client_port(self.config.tls_replication)));
        // If the primary's address is unknown, replication continues from its previous address.
        if target != self.replication_target && target.as_ref().is_none_or(|(ip, _)| !ip.is_empty()) {
            self.replication_target.clone_from(&target);
            self.effects.push_back(
                target.map_or(ClusterEffect::PromoteToPrimary, |(ip, port)| ClusterEffect::ReplicateFrom(ip, port)),
            );
        }
        if mem::take(&mut self.must_broadcast_pong) {
            self.broadcast_pong(|_| true);
        }
    }

    /// Removes and returns the next action for the server.
    pub fn pop_effect(&mut self) -> Option<ClusterEffect> {
        self.effects.pop_front()
    }

    /// A counter that every change to the nodes, their slots, the epochs or the cluster state increments.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The highest epoch that this node has seen.
    pub fn current_epoch(&self) -> u64 {
        self.current_epoch
    }

    /// The local node.
    pub fn myself(&self) -> &Node {
        &self.nodes[&self.my_id]
    }

    /// All known nodes, ordered by ID.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes.values()
    }

    /// Returns the node with ID `id`, if it is known.
    pub fn get_node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    /// Iterates over the replicas of node `id`.
    pub fn iter_replicas(&self, id: NodeId) -> impl Iterator<Item = &Node> + Clone {
        self.nodes().filter(move |node| node.primary == Some(id))
    }

    /// Returns the primary of `node`, or `node` itself if it has none.
    pub fn get_shard_primary<'a>(&'a self, node: &'a Node) -> &'a Node {
        node.primary.map_or(node, |id| &self.nodes[&id])
    }

    /// Returns the last known replication offset of `node`.
    pub fn get_replication_offset(&self, node: &Node) -> u64 {
        if node.id == self.my_id { self.replication_status.offset } else { node.replication_offset }
    }

    fn my_primary(&self) -> Option<&Node> {
        self.myself().primary.map(|id| &self.nodes[&id])
    }

    fn myself_mut(&mut self) -> &mut Node {
        self.get_node_mut(self.my_id)
    }

    fn get_node_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).expect("id is a key of nodes")
    }

    fn node_timeout_ms(&self) -> Millis {
        self.config.cluster_node_timeout
    }

    /// Increments `version`, so that the nodes file is saved and the routing table is rebuilt.
    pub fn mark_config_changed(&mut self) {
        (self.version, self.needs_state_update) = (self.version + 1, true);
    }

    /// Marks the configuration as changed and schedules a PONG to all nodes.
    fn schedule_broadcast(&mut self) {
        self.mark_config_changed();
        self.must_broadcast_pong = true;
    }
}
