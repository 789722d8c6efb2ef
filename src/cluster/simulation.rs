//! Deterministic single-threaded cluster simulation, with seeded network and disk delays, partitions and crashes.
//!
//! Packets are encoded and decoded, and a node restarts from its last saved nodes file. Every sent packet is checked
//! against three invariants: no slot has two owners in one epoch, no node votes twice in one epoch, and epochs and
//! votes are saved before they are sent.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::packet::{Packet, PacketBody};
use super::*;
use crate::store::SLOT_COUNT;

const STEP_MS: Millis = 20;
const NODE_TIMEOUT_MS: Millis = 1000;

#[derive(Default)]
struct SimulatedHost {
    cluster: Option<Cluster>,
    saved_nodes_file: String,
    /// The completion time, version and content of the nodes file write in progress.
    pending_save: Option<(Millis, u64, String)>,
    /// Packets are delivered only between hosts in the same partition.
    partition: u8,
    replication_status: ReplicationStatus,
    effects: Vec<ClusterEffect>,
}

/// One direction of a connection. Each item of `queue` has its delivery time. A `None` packet closes the connection.
struct Pipe {
    destination: (usize, LinkId),
    queue: VecDeque<(Millis, Option<Bytes>)>,
}

struct Simulation {
    hosts: Vec<SimulatedHost>,
    /// Keyed by the sending host's index and link ID.
    pipes: BTreeMap<(usize, LinkId), Pipe>,
    slot_claims: BTreeMap<(u64, NodeId), SlotSet>,
    votes: BTreeMap<(u64, NodeId), usize>,
    max_delay_ms: Millis,
    now: Millis,
    rng: fastrand::Rng,
}

impl Simulation {
    /// Creates three primaries, followed by `replica_count` replicas that are assigned to them round-robin.
    fn new(seed: u64, replica_count: usize) -> Self {
        let mut simulation = Self {
            hosts: (0..3 + replica_count).map(|_| SimulatedHost::default()).collect(),
            pipes: BTreeMap::new(),
            slot_claims: BTreeMap::new(),
            votes: BTreeMap::new(),
            max_delay_ms: STEP_MS,
            now: 1_700_000_000_000,
            rng: fastrand::Rng::with_seed(seed),
        };
        for index in 0..3 + replica_count {
            simulation.start_node(index);
            simulation.get_cluster_mut(index).set_config_epoch(index as u64 + 1).unwrap();
            if index < 3 {
                simulation
                    .get_cluster_mut(index)
                    .add_slots(&(0..SLOT_COUNT as Slot).filter(|slot| slot / 5462 == index as Slot).collect())
                    .unwrap();
            }
            simulation.get_cluster_mut(index).meet_node("10.0.0.0".to_owned(), 6379, 16379);
        }
        simulation.run_until("all nodes are connected", |simulation| {
            simulation.iter_running_nodes().all(|cluster| cluster.links().count() == 2 * (2 + replica_count))
        });
        for index in 3..3 + replica_count {
            let primary = simulation.get_node_id(index % 3);
            simulation.get_cluster_mut(index).replicate_node(&primary.0, false).unwrap();
        }
        simulation.run_until("the cluster has converged", Self::has_converged);
        simulation
    }

    fn get_cluster_mut(&mut self, index: usize) -> &mut Cluster {
        self.hosts[index].cluster.as_mut().unwrap()
    }

    fn get_node_id(&mut self, index: usize) -> NodeId {
        self.get_cluster_mut(index).my_id
    }

    fn iter_running_nodes(&self) -> impl Iterator<Item = &Cluster> {
        self.hosts.iter().filter_map(|host| host.cluster.as_ref())
    }

    fn start_node(&mut self, index: usize) {
        let config = Config { cluster_node_timeout: NODE_TIMEOUT_MS, ..Config::default() };
        let host = &mut self.hosts[index];
        host.cluster = Some(Cluster::new(&host.saved_nodes_file, &config, self.now, self.rng.u64(..)).unwrap());
        host.replication_status = ReplicationStatus { data_age_ms: Some(0), ..ReplicationStatus::default() };
    }

    fn crash_node(&mut self, index: usize) {
        (self.hosts[index].cluster, self.hosts[index].pending_save) = (None, None);
        for (_, Pipe { destination: (peer, link), .. }) in
            Vec::from_iter(self.pipes.extract_if(.., |(source_index, _), _| *source_index == index))
        {
            self.hosts[peer].cluster.iter_mut().for_each(|cluster| cluster.close_link(link));
        }
        self.pipes.retain(|_, pipe| pipe.destination.0 != index);
    }

    fn advance_time(&mut self, duration_ms: Millis) {
        for _ in 0..duration_ms / STEP_MS {
            self.now += STEP_MS;
            for host in &mut self.hosts {
                host.cluster
                    .iter_mut()
                    .for_each(|cluster| cluster.set_time_and_status(self.now, host.replication_status));
            }
            self.deliver_packets();
            (0..self.hosts.len()).for_each(|index| self.step_node(index));
        }
    }

    #[track_caller]
    fn run_until(&mut self, description: &str, condition: impl Fn(&Self) -> bool) {
        for _ in 0..300 {
            self.advance_time(200);
            if condition(self) {
                return;
            }
        }
        panic!(
            "condition not met before the timeout: {description}\n{}",
            Vec::from_iter(self.iter_running_nodes().map(Cluster::format_nodes_file)).join("\n")
        );
    }

    fn deliver_packets(&mut self) {
        self.pipes.retain(|&(source_index, _), Pipe { destination: (target_index, link), queue }| {
            while self.hosts[source_index].partition == self.hosts[*target_index].partition
                && let Some((_, item)) = queue.pop_front_if(|(delivery_time, _)| *delivery_time <= self.now)
            {
                let cluster = self.hosts[*target_index].cluster.as_mut().unwrap();
                let Some(bytes) = item else {
                    cluster.close_link(*link);
                    return false;
                };
                cluster.process_packet(*link, Packet::decode(bytes, false).unwrap().unwrap());
            }
            true
        });
    }

    fn step_node(&mut self, index: usize) {
        let SimulatedHost {
            cluster: Some(cluster), saved_nodes_file, pending_save, replication_status, effects, ..
        } = &mut self.hosts[index]
        else {
            return;
        };
        if (self.now / STEP_MS + index as Millis) % (100 / STEP_MS) == 0 {
            cluster.run_cron();
        }
        cluster.update_state();
        while let Some(effect) = cluster.pop_effect() {
            replication_status.is_paused = (replication_status.is_paused || effect == ClusterEffect::PauseWrites)
                && effect != ClusterEffect::ResumeWrites;
            effects.push(effect);
        }
        if let Some((_, version, text)) = pending_save.take_if(|(completion_time, ..)| *completion_time <= self.now) {
            *saved_nodes_file = text;
            cluster.mark_saved(version);
        }
        if pending_save.is_none() && cluster.saved_version() < cluster.version() {
            *pending_save =
                Some((self.now + self.rng.i64(0..self.max_delay_ms), cluster.version(), cluster.format_nodes_file()));
        }
        while let Some(action) = self.get_cluster_mut(index).pop_bus_action() {
            let (link, item) = match action {
                BusAction::Connect(link, ip, _) => {
                    self.connect_hosts(index, link, &ip);
                    continue;
                }
                BusAction::Send(link, bytes) => (link, Some(bytes)),
                BusAction::Close(link) => (link, None),
            };
            if let Some(target_index) = self.pipes.get(&(index, link)).map(|pipe| pipe.destination.0) {
                item.iter().for_each(|bytes| {
                    self.check_invariants(index, target_index, Packet::decode(bytes.clone(), false).unwrap().unwrap())
                });
                let delivery_time = self.now + self.rng.i64(0..self.max_delay_ms);
                self.pipes.get_mut(&(index, link)).unwrap().queue.push_back((delivery_time, item));
            }
        }
    }

    fn connect_hosts(&mut self, source_index: usize, link: LinkId, ip: &str) {
        let target_index: usize = ip.strip_prefix("10.0.0.").unwrap().parse().unwrap();
        if self.hosts[target_index].cluster.is_none()
            || self.hosts[target_index].partition != self.hosts[source_index].partition
        {
            return self.get_cluster_mut(source_index).close_link(link);
        }
        let inbound_link =
            self.get_cluster_mut(target_index).accept_link(ip.to_owned(), format!("10.0.0.{source_index}"));
        self.pipes
            .insert((source_index, link), Pipe { destination: (target_index, inbound_link), queue: VecDeque::new() });
        self.pipes
            .insert((target_index, inbound_link), Pipe { destination: (source_index, link), queue: VecDeque::new() });
    }

    fn check_invariants(&mut self, source_index: usize, target_index: usize, packet: Packet) {
        let vars_fields = Vec::from_iter(self.hosts[source_index].saved_nodes_file.lines().last().unwrap().split(' '));
        assert!(
            vars_fields[2].parse::<u64>().unwrap() >= packet.current_epoch,
            "current_epoch was sent before it was saved"
        );
        if packet.body == PacketBody::Vote {
            assert!(
                vars_fields[4].parse::<u64>().unwrap() >= packet.current_epoch,
                "a vote was sent before last_vote_epoch was saved"
            );
            assert_eq!(
                *self.votes.entry((packet.current_epoch, packet.sender)).or_insert(target_index),
                target_index,
                "two votes in an epoch"
            );
        }
        let key = (packet.config_epoch, packet.sender);
        if packet.primary.is_none() && self.slot_claims.get(&key) != Some(&packet.slots) {
            let mut same_epoch_claims = self
                .slot_claims
                .iter()
                .filter(|((epoch, id), _)| *epoch == packet.config_epoch && *id != packet.sender);
            assert!(
                !same_epoch_claims.any(|(_, slots)| slots.intersects(&packet.slots)),
                "two owners in epoch {}",
                packet.config_epoch
            );
            *self.slot_claims.entry(key).or_default() |= &packet.slots;
        }
    }

    /// Returns true if every running node reports the cluster as up, and its view of each node matches that node's own.
    fn has_converged(&self) -> bool {
        let summarize_node =
            |node: &Node| (node.flags - NodeFlags::MYSELF, node.primary, node.shard_id, node.slots.clone());
        self.iter_running_nodes().all(|cluster| {
            let has_matching_view = |other_cluster: &Cluster| {
                cluster.get_node(other_cluster.my_id).map(summarize_node)
                    == Some(summarize_node(other_cluster.myself()))
            };
            let has_valid_primary = cluster.my_primary().is_none_or(|primary| primary.has_any_flag(NodeFlags::PRIMARY));
            cluster.is_up() && has_valid_primary && self.iter_running_nodes().all(has_matching_view)
        })
    }

    fn owns_slot(&self, index: usize, slot: Slot) -> bool {
        self.hosts[index].cluster.as_ref().is_some_and(|cluster| cluster.myself().slots.contains(slot))
    }

    fn migrate_slot(&mut self, slot: Slot, source_index: usize, target_index: usize) {
        let (source, target) = (self.get_node_id(source_index), self.get_node_id(target_index));
        self.get_cluster_mut(target_index).set_slot(slot, SetSlotAction::Importing(&source.0), false).unwrap();
        self.get_cluster_mut(source_index).set_slot(slot, SetSlotAction::Migrating(&target.0), false).unwrap();
        [target_index, source_index].iter().for_each(|&index| {
            self.get_cluster_mut(index).set_slot(slot, SetSlotAction::Node(&target.0), false).unwrap()
        });
    }

    fn inject_random_fault(&mut self) {
        let index = self.rng.usize(..self.hosts.len());
        let mode = [FailoverMode::Coordinated, FailoverMode::Force][self.rng.usize(..2)];
        match self.rng.u8(..10) {
            _ if self.hosts[index].cluster.is_none() => self.start_node(index),
            0..3 => self.crash_node(index),
            3 => {
                self.crash_node(index);
                self.start_node(index);
            }
            4..6 => self.hosts.iter_mut().for_each(|host| host.partition = self.rng.u8(..3) / 2),
            6 => self.hosts.iter_mut().for_each(|host| host.partition = 0),
            7 => self.max_delay_ms = [STEP_MS, 200, 900][self.rng.usize(..3)],
            _ => _ = self.get_cluster_mut(index).request_failover(mode),
        }
    }
}

#[test]
fn slot_owners_are_unique_per_epoch_and_cluster_converges_after_faults() {
    let seed_count = std::env::var("CLUSTER_SEEDS").map_or(8, |count| count.parse().unwrap());
    let mut election_count = 0;
    for seed in 0..seed_count {
        println!("seed {seed}");
        let mut simulation = Simulation::new(seed, 3 + seed as usize % 3);
        for _ in 0..25 {
            simulation.inject_random_fault();
            let duration_ms = simulation.rng.i64(0..2500);
            simulation.advance_time(duration_ms);
        }
        simulation.max_delay_ms = STEP_MS;
        for index in 0..simulation.hosts.len() {
            simulation.hosts[index].partition = 0;
            if simulation.hosts[index].cluster.is_none() {
                simulation.start_node(index);
            }
        }
        simulation.run_until("the cluster has converged", Simulation::has_converged);
        assert_eq!(
            simulation.iter_running_nodes().map(|cluster| cluster.myself().slots.len()).sum::<usize>(),
            SLOT_COUNT
        );
        election_count +=
            simulation.slot_claims.iter().filter(|((epoch, _), slots)| *epoch > 8 && !slots.is_empty()).count();
    }
    assert!(election_count >= seed_count as usize, "only {election_count} elections were won");
}

#[test]
fn no_failover_if_empty_blocks_election_until_offset_is_nonzero() {
    let mut simulation = Simulation::new(1, 3);
    let config = Config {
        cluster_node_timeout: NODE_TIMEOUT_MS,
        cluster_replica_no_failover: NoFailoverMode::IfEmpty,
        ..Config::default()
    };
    simulation.get_cluster_mut(3).apply_config(&config);
    simulation.crash_node(0);
    simulation.advance_time(10 * NODE_TIMEOUT_MS);
    assert!(!simulation.owns_slot(3, 0));
    simulation.hosts[3].replication_status.offset = 1;
    simulation.run_until("the replica is promoted", |simulation| simulation.owns_slot(3, 0));
}

#[test]
fn replica_with_highest_offset_is_promoted_and_old_primary_becomes_its_replica() {
    let mut simulation = Simulation::new(1, 6);
    simulation.hosts[6].replication_status.offset = 100;
    simulation.crash_node(0);
    simulation.run_until("the cluster has converged on the new primary", |simulation| {
        simulation.owns_slot(6, 0) && simulation.has_converged()
    });
    simulation.start_node(0);
    simulation.run_until("the cluster has converged", Simulation::has_converged);
    assert_eq!(
        [0, 3].map(|index| simulation.get_cluster_mut(index).myself().primary),
        [Some(simulation.get_node_id(6)); 2]
    );
    assert_eq!(simulation.hosts[0].effects.last(), Some(&ClusterEffect::ReplicateFrom("10.0.0.6".to_owned(), 6379)));
    assert_eq!(simulation.hosts[6].effects.last(), Some(&ClusterEffect::PromoteToPrimary));
}

#[test]
fn minority_partition_is_down_and_unsynced_replica_starts_no_election() {
    let mut simulation = Simulation::new(2, 3);
    simulation.hosts[0].partition = 1;
    simulation.hosts[3].replication_status.data_age_ms = None;
    simulation.advance_time(10 * NODE_TIMEOUT_MS);
    assert!(simulation.iter_running_nodes().all(|cluster| !cluster.is_up()) && !simulation.owns_slot(3, 0));
    simulation.get_cluster_mut(3).request_failover(FailoverMode::Force).unwrap();
    simulation.run_until("the forced failover has completed", |simulation| simulation.owns_slot(3, 0));
}

#[test]
fn manual_failover_waits_for_final_primary_offset() {
    let mut simulation = Simulation::new(3, 3);
    simulation.hosts[0].replication_status.offset = 7;
    simulation.get_cluster_mut(3).request_failover(FailoverMode::Coordinated).unwrap();
    simulation.advance_time(2000);
    assert!(simulation.hosts[0].replication_status.is_paused && simulation.owns_slot(0, 0));
    simulation.hosts[3].replication_status.offset = 7;
    simulation.advance_time(400);
    assert!(
        !simulation.hosts[0].replication_status.is_paused && simulation.owns_slot(3, 0) && simulation.has_converged()
    );
}

#[test]
fn replica_migrates_to_orphaned_primary() {
    let mut simulation = Simulation::new(4, 4);
    simulation.crash_node(4);
    let orphaned_primary_id = simulation.get_node_id(1);
    simulation.run_until("a replica has migrated", |simulation| {
        simulation.iter_running_nodes().any(|cluster| cluster.myself().primary == Some(orphaned_primary_id))
    });
    simulation.advance_time(8000);
    let primaries = [3, 6].map(|index| simulation.get_cluster_mut(index).myself().primary);
    assert!(primaries.contains(&Some(orphaned_primary_id)) && primaries.contains(&Some(simulation.get_node_id(0))));
}

#[test]
fn slot_migrations_and_node_removal_propagate_to_all_nodes() {
    let mut simulation = Simulation::new(5, 1);
    // Both targets bump their config epoch concurrently, which causes an epoch collision.
    simulation.migrate_slot(0, 0, 1);
    simulation.migrate_slot(16_000, 2, 0);
    simulation.run_until("the cluster has converged", Simulation::has_converged);
    assert!(
        simulation.owns_slot(1, 0)
            && simulation.owns_slot(0, 16_000)
            && simulation.get_cluster_mut(0).myself().config_epoch
                != simulation.get_cluster_mut(1).myself().config_epoch
    );

    let (new_owner, removed_id) = (simulation.get_node_id(2), simulation.get_node_id(3));
    simulation.get_cluster_mut(2).set_slot(1, SetSlotAction::Node(&new_owner.0), false).unwrap();
    simulation.get_cluster_mut(2).bump_config_epoch();
    simulation.crash_node(3);
    simulation.get_cluster_mut(1).blacklist_node(&removed_id.0).unwrap();
    simulation.run_until("all nodes have removed the node", |simulation| {
        simulation.has_converged()
            && simulation.iter_running_nodes().all(|cluster| cluster.get_node(removed_id).is_none())
    });
    assert_eq!(simulation.hosts[0].effects, [ClusterEffect::DeleteKeysInSlots(SlotSet::from_iter([1]))]);
}

#[test]
fn publish_reaches_all_nodes_and_sharded_publish_only_its_shard() {
    let mut simulation = Simulation::new(6, 3);
    [false, true]
        .iter()
        .for_each(|&is_sharded| simulation.get_cluster_mut(3).propagate_publish(is_sharded, b"news", "hello".into()));
    simulation.advance_time(200);
    let count_messages = |host: &SimulatedHost| {
        host.effects.iter().filter(|effect| matches!(effect, ClusterEffect::Publish { .. })).count()
    };
    assert_eq!(Vec::from_iter(simulation.hosts.iter().map(count_messages)), [2, 1, 1, 0, 1, 1]);
}
