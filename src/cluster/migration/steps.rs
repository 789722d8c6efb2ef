//! The migration steps of a tick. No transaction or script may be running.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::import_link::{ImportLink, SourceConnector};
use super::protocol::MAIN_CHANNEL;
use super::{CurrentTask, Import, Operation, SlotMigrations, TaskState, Transfer};
use crate::cluster::{Cluster, ClusterSubsystem, NodeFlags};
use crate::config::Endpoint;
use crate::engine::{Engine, Host, ReplyBatch, WritePauseCauses};
use crate::net::TlsContext;
use crate::protocol::encode_command;
use crate::replication::{SpoolGuard, get_apply_deadline_us, must_pause_stream_replay};
use crate::store::{LogConsumer, LogSegment, Millis};

/// A task in progress is announced to the replicas at this interval, for those that have synced since its start.
const ANNOUNCEMENT_INTERVAL_MS: Millis = 1000;
/// An import or a trim waits while a replica's output buffer is larger than this, so that it does not reach its limit.
const MAX_REPLICA_OUTPUT_BYTES: usize = 16 << 20;

/// The effect of an event outside the migration on the current task.
enum Interruption {
    Complete,
    Fail(&'static str),
    Cancel(&'static str),
}

impl CurrentTask {
    fn find_interruption(&self, engine: &Engine, cluster: &Cluster) -> Option<Interruption> {
        let (task, myself) = (&self.task, cluster.myself());
        let is_in_handoff = task.progress.state == TaskState::StreamEof;
        let owns_all_slots = |id| cluster.get_node(id).is_some_and(|node| (&task.slots - &node.slots).is_empty());
        let peer = if task.operation == Operation::Import { task.source } else { task.destination };
        Some(if is_in_handoff && owns_all_slots(task.destination) {
            Interruption::Complete
        } else if myself.has_any_flag(NodeFlags::REPLICA) {
            Interruption::Cancel("switching to replica")
        } else if self.flush_count != engine.keyspace.flush_count() && !is_in_handoff {
            Interruption::Cancel("flush")
        } else if self.transfer.is_none() {
            return None;
        } else if !owns_all_slots(task.source) {
            let shard_id = cluster.get_node(task.source).map(|source| source.shard_id);
            match cluster.find_migration_source(&task.slots).ok().and_then(|id| cluster.get_node(id)) {
                Some(owner) if Some(owner.shard_id) == shard_id => Interruption::Fail("The source has failed over"),
                _ if shard_id.is_none() => Interruption::Cancel("node deleted"),
                _ => Interruption::Cancel("slots configuration updated"),
            }
        } else if is_in_handoff {
            // The destination may already have claimed the slots, so writes must stay paused.
            return None;
        } else if cluster.get_node(peer).is_none() {
            Interruption::Cancel("node deleted")
        } else {
            Interruption::Cancel(engine.admission.find_pause_cause(WritePauseCauses::SLOT_HANDOFF)?)
        })
    }
}

impl SlotMigrations {
    /// Returns true if the steps of a tick have nothing to do.
    pub fn is_idle(&self) -> bool {
        self.get_active_task().is_none() && !self.is_write_pause_active && self.pending_announcement.is_none()
    }

    /// Returns true if [`SlotMigrations::append_segment`] needs the change log.
    pub fn needs_change_log(&self) -> bool {
        matches!(self.get_transfer(), Some(Transfer::Export(_)))
    }

    /// Passes the next sealed `segment` of the change log to an export whose snapshot has started.
    pub fn append_segment(&mut self, engine: &mut Engine, segment: &LogSegment) {
        if let Some((export, task)) = self.get_export_mut()
            && matches!(
                task.progress.state,
                TaskState::SendSnapshotAndStream | TaskState::SendStream | TaskState::Handoff
            )
            && let Err(cause) = export.append_log(engine, task, &segment.get_bytes_for(LogConsumer::Replicas))
        {
            self.cancel_task(engine, cause);
        }
    }

    fn handle_interruption(&mut self, engine: &mut Engine, cluster: &Cluster) {
        match self.current.as_ref().and_then(|current| current.find_interruption(engine, cluster)) {
            Some(Interruption::Complete) => {
                if let Some((export, task)) = self.get_export_mut() {
                    task.progress.write_pause_ms = export.protocol.get_pause_duration_ms(engine.monotonic_ms());
                }
                self.archive_task(engine, TaskState::Completed);
            }
            Some(Interruption::Fail(reason)) => self.fail_attempt(engine, reason),
            Some(Interruption::Cancel(cause)) => self.cancel_task(engine, cause),
            None => {}
        }
    }

    /// Starts an attempt of the current task if it is an import that can start.
    fn start_import_if_due(&mut self, engine: &mut Engine, cluster: &Cluster, tls: Option<&TlsContext>) {
        let Some(CurrentTask { task, transfer: None, retry_at_ms, .. }) = &mut self.current else { return };
        let admission = &engine.admission;
        if task.operation == Operation::Export
            || engine.monotonic_ms() < *retry_at_ms
            || admission.is_paused()
            || admission.is_loading()
        {
            return;
        }
        task.source = match cluster.find_migration_source(&task.slots) {
            Ok(source) if source != cluster.my_id => source,
            result => return self.cancel_task(engine, &result.err().unwrap_or("slots owned by myself now".to_owned())),
        };
        // Keys from an earlier attempt or an earlier ownership must not become part of the import.
        engine.schedule_slot_trim(&task.slots);
        if engine.admission.slot_deletions().intersects(&task.slots) {
            return;
        }
        let (config, source_address) = (engine.config(), &cluster.nodes[&task.source].address);
        let address =
            Endpoint { host: source_address.ip.clone(), port: source_address.get_client_port(config.tls_replication) };
        let connector = SourceConnector {
            address: address.clone(),
            tls: tls.filter(|_| config.tls_replication).cloned(),
            secret: cluster.internal_secret,
            timeout: Duration::from_secs(config.repl_timeout as u64),
        };
        let spool = SpoolGuard::new(&self.resources.disk_io, config);
        match ImportLink::open(connector, task, spool, Arc::clone(&self.resources.notifier)) {
            Ok(link) => {
                let import = Import::new(engine, link, &address);
                self.begin_attempt(engine, Transfer::Import(Box::new(import)), TaskState::Connecting);
            }
            Err(error) => self.fail_attempt(engine, &format!("{MAIN_CHANNEL} - {error}")),
        }
    }

    fn poll_transfer(&mut self, engine: &mut Engine, cluster: &mut Cluster) -> Result<(), String> {
        let Some(CurrentTask { task, transfer: Some(transfer), .. }) = &mut self.current else { return Ok(()) };
        let import = match transfer {
            Transfer::Import(import) => import,
            Transfer::Export(export) => {
                return export.poll(
                    engine,
                    task,
                    &mut self.resources.persistence.borrow_mut(),
                    &self.resources.functions,
                );
            }
        };
        self.peak_input_buffer_bytes = self.peak_input_buffer_bytes.max(import.link.stream_spool.0.memory_usage());
        // A claim is sent only after it is saved, so it would be too late if the nodes file cannot be written.
        if import.poll(engine, &mut task.progress, cluster.saved_version() >= cluster.version())? {
            cluster.claim_imported_slots(&task.slots);
            let timeout_ms = engine.config().cluster_slot_migration_write_pause_timeout;
            self.unsaved_claim = Some((cluster.version(), engine.monotonic_ms().saturating_add(timeout_ms)));
            self.archive_task(engine, TaskState::Completed);
        }
        Ok(())
    }

    /// Pauses writes during the source's handoff, and on the destination until its claim is saved: after a crash before
    /// that, it would trim the slots.
    fn update_write_pause(&mut self, engine: &mut Engine, cluster: &Cluster) {
        let now = engine.monotonic_ms();
        self.unsaved_claim.take_if(|&mut (version, deadline)| cluster.saved_version() >= version || now >= deadline);
        let is_paused =
            self.unsaved_claim.is_some() || matches!(self.get_state(), Some(TaskState::Handoff | TaskState::StreamEof));
        if mem::replace(&mut self.is_write_pause_active, is_paused) != is_paused {
            engine.set_internal_write_pause(WritePauseCauses::SLOT_HANDOFF, is_paused);
        }
    }

    fn announce_task(&mut self, engine: &mut Engine) {
        let now = engine.monotonic_ms();
        if let Some(CurrentTask { task, transfer: Some(_), .. }) = &self.current
            && now - self.last_announcement_ms >= ANNOUNCEMENT_INTERVAL_MS
        {
            self.pending_announcement.get_or_insert_with(|| task.format_announcement());
        }
        // The replication offset must not advance while a failover waits for a replica to reach it.
        let may_announce = engine.admission.find_pause_cause(WritePauseCauses::SLOT_HANDOFF).is_none();
        if let Some(announcement) = self.pending_announcement.take_if(|_| may_announce) {
            let mut command = Vec::new();
            encode_command(&mut command, ["CLUSTER", "SYNCSLOTS", "CONF", "ASM-TASK", &announcement]);
            engine.keyspace.change_log.append_for_replicas(0, &command);
            engine.keyspace.change_log.end_command();
            self.last_announcement_ms = now;
        }
    }
}

impl ClusterSubsystem {
    /// Starts, advances and ends the current task. The change log must have just been sealed. A new import uses `tls`
    /// if `tls-replication` is set. Call [`ClusterSubsystem::apply_effects`] afterwards.
    pub fn advance_migration(&self, engine: &mut Engine, tls: Option<&TlsContext>) {
        let (mut migrations, mut cluster) = (self.migrations.borrow_mut(), self.cluster.borrow_mut());
        migrations.handle_interruption(engine, &cluster);
        migrations.start_import_if_due(engine, &cluster, tls);
        if let Err(reason) = migrations.poll_transfer(engine, &mut cluster) {
            migrations.fail_attempt(engine, &reason);
        }
        migrations.update_write_pause(engine, &cluster);
        migrations.announce_task(engine);
    }

    /// Moves the output of an export to `replies`.
    pub fn flush_export_output(&self, engine: &mut Engine, replies: &mut ReplyBatch) {
        let SlotMigrations { current, resources, .. } = &mut *self.migrations.borrow_mut();
        if let Some(CurrentTask { task, transfer: Some(Transfer::Export(export)), .. }) = current {
            export.flush(engine, &mut task.progress, &resources.disk_io, replies);
        }
    }

    /// Returns true if writes are not paused, and the buffers of the AOF, the replicas and a snapshot have capacity.
    fn can_write_in_bulk(&self, engine: &Engine) -> bool {
        !must_pause_stream_replay(engine, &self.migrations.borrow().resources.persistence.borrow())
            && self.replication.borrow().get_max_output_bytes(engine) <= MAX_REPLICA_OUTPUT_BYTES
    }

    /// Returns true if [`Engine::run_slot_deletion_step`] may be called. A flush has clients waiting, so a slow replica
    /// does not delay it.
    pub fn can_delete_slot_keys(&self, engine: &Engine) -> bool {
        engine.admission.has_pending_slot_deletions()
            && (engine.admission.slot_deletions().has_flush() || self.can_write_in_bulk(engine))
    }

    fn can_apply_import(&self, engine: &Engine) -> bool {
        matches!(self.migrations.borrow().get_transfer(), Some(Transfer::Import(it)) if it.has_ready_input(engine))
            && self.can_write_in_bulk(engine)
    }

    /// Applies one time slice of an import's commands. `command_duration` is the time of this tick's client commands.
    pub fn apply_import(&self, engine: &mut Engine, host: &mut dyn Host, command_duration: Duration) {
        if self.can_apply_import(engine) {
            let deadline_us = get_apply_deadline_us(host, command_duration);
            while self.can_apply_import(engine) && host.monotonic_us() < deadline_us {
                if let Err(reason) = self.apply_import_batch(engine, host, deadline_us) {
                    self.migrations.borrow_mut().fail_attempt(engine, &reason);
                }
            }
        }
    }

    fn apply_import_batch(&self, engine: &mut Engine, host: &mut dyn Host, deadline_us: i64) -> Result<(), String> {
        let mut migrations = self.migrations.borrow_mut();
        let Some((import, task)) = migrations.get_import_mut() else { return Ok(()) };
        import.check_link(engine)?;
        let Some(mut batch) = import.take_batch(engine, &mut task.progress)? else { return Ok(()) };
        drop(migrations);
        let result = batch.apply(engine, host, deadline_us);
        // A module that a command calls may have cancelled the task.
        if let Some((import, task)) = self.migrations.borrow_mut().get_import_mut() {
            import.finish_batch(engine, &mut task.progress, batch, result?);
        }
        Ok(())
    }

    /// Returns true if the next tick can advance the current task without waiting for an event. `can_send` is false
    /// while the IO threads have a backlog.
    pub fn has_migration_work(&self, engine: &Engine, can_send: bool) -> bool {
        let migrations = self.migrations.borrow();
        match migrations.get_transfer() {
            Some(Transfer::Export(export)) => {
                migrations.get_state() == Some(TaskState::Handoff) || (can_send && export.can_flush(engine))
            }
            Some(Transfer::Import(import)) => import.has_unpolled_progress(engine) || self.can_apply_import(engine),
            None => false,
        }
    }
}
