//! The effects of CLUSTER MIGRATION and CLUSTER SYNCSLOTS. Error messages match Redis's, since tools parse them.

use super::task::parse_announcement;
use super::{Export, MigrationTask, Operation, SlotMigrations, TaskState, Transfer};
use crate::cluster::{Cluster, NodeFlags, NodeId};
use crate::engine::{ClientId, Engine, Error, Result};
use crate::store::SlotSet;

impl Cluster {
    /// Returns the owner of `slots`, if they can be migrated to or from this node. The error has no `ERR` prefix.
    pub(super) fn find_migration_source(&self, slots: &SlotSet) -> std::result::Result<NodeId, String> {
        if self.myself().has_any_flag(NodeFlags::REPLICA) {
            return Err("slot migration not allowed on replica.".to_owned());
        } else if !self.migrating_slots.is_empty() || !self.importing_slots.is_empty() {
            return Err("all slot states must be STABLE to start a slot migration task.".to_owned());
        }
        let find_owner = |slot| self.find_slot_owner(slot).ok_or_else(|| format!("slot has no owner: {slot}"));
        let source = find_owner(slots.iter().next().expect("slots is not empty"))?;
        match (slots - &source.slots).iter().next() {
            Some(other_slot) => find_owner(other_slot).and(Err("slots belong to different source nodes".to_owned())),
            None => Ok(source.id),
        }
    }
}

impl SlotMigrations {
    /// Creates an import of `slots`, which starts in this tick, and returns its ID.
    pub fn request_import(&mut self, engine: &mut Engine, cluster: &mut Cluster, slots: SlotSet) -> Result<String> {
        let source = cluster.find_migration_source(&slots);
        let other_import = self.get_active_task().filter(|task| task.operation == Operation::Import);
        if let Some(task) = other_import
            && let Some(range) = slots.iter_ranges().find(|range| range.clone().any(|slot| task.slots.contains(slot)))
        {
            return Err(
                format!("ERR overlapping import exists for slot range: {}-{}", range.start(), range.end()).into()
            );
        }
        let source = source.map_err(|reason| format!("ERR {reason}"))?;
        if source == cluster.my_id {
            return Err(Error::new("ERR this node is already the owner of the slot range"));
        } else if self.get_state().is_some_and(|state| state != TaskState::Failed) {
            return Err(Error::new("ERR another ASM task is already in progress"));
        }
        self.cancel_task(engine, "new import requested");
        let (id, nodes) = (NodeId::generate_random(&mut cluster.rng).to_string(), [source, cluster.my_id]);
        self.add_task(engine, MigrationTask::new(id.clone(), Operation::Import, slots, nodes, engine.keyspace.now));
        Ok(id)
    }

    /// Cancels the current task if it has `task_id`, or any ID if that is `None`. Returns true if there was one.
    pub fn request_cancel(&mut self, engine: &mut Engine, task_id: Option<&[u8]>) -> Result<bool> {
        if !self.current.as_ref().is_some_and(|current| task_id.is_none_or(|id| id == current.task.id.as_bytes())) {
            return Ok(false);
        }
        // The destination may already have claimed the slots, so writes must stay paused.
        if self.get_state() == Some(TaskState::StreamEof) {
            return Err(Error::new("ERR Slot migration is in handoff, only the cluster implementation can cancel it"));
        }
        self.cancel_task(engine, "user request");
        Ok(true)
    }

    /// Records that `client` is a connection of node `id`.
    pub fn set_peer_id(&mut self, engine: &Engine, client: ClientId, id: NodeId) {
        self.peer_ids.retain(|&(other_client, _)| other_client != client && engine.clients.get(other_client).is_some());
        self.peer_ids.push((client, id));
    }

    /// Starts to export `slots`, with `client` as the main channel (CLUSTER SYNCSLOTS SYNC).
    pub fn start_export(
        &mut self,
        engine: &mut Engine,
        cluster: &Cluster,
        client: ClientId,
        task_id: NodeId,
        slots: SlotSet,
    ) -> Result {
        if cluster.find_migration_source(&slots).map_err(|reason| format!("ERR {reason}"))? != cluster.my_id {
            return Err(Error::new("ERR This node is not the owner of the slots"));
        }
        let peer = self.peer_ids.iter().find(|(peer_client, _)| *peer_client == client);
        let &(_, destination) = peer.ok_or(Error::new("ERR CLUSTER SYNCSLOTS SYNC requires CONF NODE-ID first"))?;
        if cluster.get_node(destination).is_none_or(|node| !node.has_any_flag(NodeFlags::PRIMARY)) {
            return Err(format!("ERR Destination node {destination} is not a master").into());
        } else if engine.admission.slot_deletions().intersects(&slots) {
            return Err(Error::new("ERR Trim job in progress for the slots"));
        } else if engine.admission.is_paused() && !self.is_write_pause_active {
            return Err(Error::new("NOTREADY Cluster is not ready to migrate slots"));
        }
        let is_retry = self.current.as_ref().map(|current| &current.task).is_some_and(|task| {
            (task.operation, &*task.id, &task.slots, task.destination)
                == (Operation::Export, task_id.as_str(), &slots, destination)
        });
        match self.get_state() {
            Some(TaskState::Failed) if is_retry => {}
            // A destination that retries has abandoned its previous attempt, even during the handoff.
            Some(_) if is_retry => self.fail_attempt(engine, "The destination has restarted the task"),
            None | Some(TaskState::Failed) => {
                self.cancel_task(engine, "new migration requested");
                let (id, nodes) = (task_id.to_string(), [cluster.my_id, destination]);
                self.add_task(engine, MigrationTask::new(id, Operation::Export, slots, nodes, engine.keyspace.now));
            }
            Some(_) => return Err(Error::new("ERR Another ASM task is already in progress")),
        }
        let export = Export::new(engine, client, &self.resources.disk_io);
        self.begin_attempt(engine, Transfer::Export(Box::new(export)), TaskState::WaitSnapshotChannel);
        Ok(())
    }

    /// Makes `client` the snapshot channel of the export with `task_id` (CLUSTER SYNCSLOTS RDBCHANNEL).
    pub fn attach_snapshot_channel(&mut self, engine: &mut Engine, client: ClientId, task_id: NodeId) -> Result {
        let disk_io = self.resources.disk_io.clone();
        let (export, task) = self.get_export_mut().ok_or(Error::new("ERR No slot migration task in progress"))?;
        if task.id != task_id.as_str() || task.progress.state != TaskState::WaitSnapshotChannel {
            return Err(Error::new("ERR Another migration task is already in progress"));
        }
        export.attach_snapshot_channel(engine, client, &disk_io);
        task.progress.state = TaskState::WaitSnapshotStart;
        Ok(())
    }

    /// Handles CLUSTER SYNCSLOTS ACK, if `client` is the main channel of an export.
    pub fn record_ack(&mut self, engine: &Engine, client: ClientId, destination_state: &[u8], offset: u64) {
        if let Some((export, task)) = self.get_export_mut().filter(|(export, _)| export.main_client() == client) {
            let has_drained_buffer = destination_state.eq_ignore_ascii_case(TaskState::WaitStreamEof.name().as_bytes());
            let now = engine.monotonic_ms();
            export.protocol.record_ack(&mut task.progress, offset, has_drained_buffer, engine.config(), now);
        }
    }

    /// Handles SNAPSHOT-EOF if `is_snapshot`, and otherwise STREAM-EOF. They are ignored unless `client` executes an
    /// import, because a Redis primary forwards them to its replicas.
    pub fn end_channel(&mut self, client: ClientId, is_snapshot: bool) -> Result {
        let result = match self.get_import_mut().filter(|(import, _)| import.client == client) {
            Some((import, task)) if is_snapshot => {
                import.link.close_snapshot_channel();
                import.protocol.end_snapshot(&mut task.progress)
            }
            Some((import, task)) => import.protocol.end_stream(&mut task.progress),
            None => Ok(()),
        };
        result.map_err(|reason| format!("ERR {reason}").into())
    }

    /// Handles CONF SNAPSHOT-INFO, if `client` executes an import.
    pub fn set_snapshot_key_count(&mut self, client: ClientId, key_count: usize) {
        if let Some((_, task)) = self.get_import_mut().filter(|(import, _)| import.client == client) {
            task.progress.snapshot_key_count = key_count;
        }
    }

    /// Handles CONF ASM-TASK on a replica. An unknown format is ignored.
    pub fn record_primary_task(&mut self, engine: &Engine, announcement: &[u8]) {
        let Some((slots, is_completed_import)) = parse_announcement(announcement) else { return };
        // Of the earlier tasks' slots, only those that the primary has yet to trim still matter.
        self.primary_task_slots = &self.primary_task_slots & &engine.keyspace.get_slots_with_hidden_keys();
        if is_completed_import {
            self.primary_task_slots -= &slots;
        } else {
            self.primary_task_slots |= &slots;
        }
    }
}
