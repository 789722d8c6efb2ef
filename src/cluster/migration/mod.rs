//! Atomic slot migration, with Redis's protocol. `docs/cluster.md` specifies the guarantees.
//!
//! The destination opens two connections to the source. The *snapshot channel* (Redis's RDB channel) carries the keys
//! of the slots, as commands. The *main channel* carries the *stream*, the later writes to those slots, and the
//! destination's acknowledgements. Once the destination has nearly caught up, the source pauses writes and ends the
//! stream. The destination then claims the slots on the cluster bus, and the source *trims* (empties) them.
//!
//! | File | Responsibility |
//! |---|---|
//! | `task` | The record of a task, and its states |
//! | `protocol` | The state machines of the two sides |
//! | `import` `import_link` | The destination: on the main thread, and on the threads that read the sockets |
//! | `export` `snapshot_encoder` | The source: on the main thread, and on the snapshot thread |
//! | `requests` | The commands that start, cancel and advance a task |
//! | `steps` | The steps of a tick |

mod export;
mod import;
mod import_link;
mod protocol;
mod requests;
mod snapshot_encoder;
mod steps;
mod task;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use export::Export;
use import::Import;
pub use task::{MigrationTask, Operation, TaskState};

use super::NodeId;
use crate::engine::{ClientId, Engine, InfoBuilder};
use crate::notifier::Notifier;
use crate::persistence::{DiskIo, SharedPersistence};
use crate::scripting::functions::Functions;
use crate::store::{Millis, SlotSet};

/// The delay before a failed import is retried.
const RETRY_DELAY_MS: Millis = 1000;

/// The resources of one attempt.
enum Transfer {
    Import(Box<Import>),
    Export(Box<Export>),
}

/// A task that has been neither completed nor cancelled.
struct CurrentTask {
    task: MigrationTask,
    /// `None` before the first attempt and after a failed one.
    transfer: Option<Transfer>,
    /// The monotonic time before which an import does not start.
    retry_at_ms: Millis,
    /// The engine's flush count when the task or its last attempt started.
    flush_count: u64,
}

/// The parts of the server that a migration uses, other than the engine and the cluster state.
pub struct MigrationResources {
    pub persistence: SharedPersistence,
    pub functions: Rc<Functions>,
    pub disk_io: DiskIo,
    /// Wakes the main thread.
    pub notifier: Arc<Notifier>,
}

/// This node's migration tasks. At most one is in progress.
pub struct SlotMigrations {
    resources: MigrationResources,
    current: Option<CurrentTask>,
    /// The completed and cancelled tasks, newest first.
    archived_tasks: VecDeque<MigrationTask>,
    /// The node IDs that internal connections have reported.
    peer_ids: Vec<(ClientId, NodeId)>,
    /// After a takeover, the version of the nodes file that contains it, and the time at which writes resume even if
    /// that version is not saved.
    unsaved_claim: Option<(u64, Millis)>,
    is_write_pause_active: bool,
    /// The description of a task that has not been sent to the replicas.
    pending_announcement: Option<String>,
    last_announcement_ms: Millis,
    /// On a replica, the slots of its primary's tasks, which it trims if it is promoted without owning them.
    primary_task_slots: SlotSet,
    peak_input_buffer_bytes: usize,
}

impl SlotMigrations {
    pub fn new(resources: MigrationResources) -> Self {
        Self {
            resources,
            current: None,
            archived_tasks: VecDeque::new(),
            peer_ids: Vec::new(),
            unsaved_claim: None,
            is_write_pause_active: false,
            pending_announcement: None,
            last_announcement_ms: 0,
            primary_task_slots: SlotSet::default(),
            peak_input_buffer_bytes: 0,
        }
    }

    /// Iterates over the current task and the archived tasks, newest first.
    pub fn iter_tasks(&self) -> impl Iterator<Item = &MigrationTask> + Clone {
        self.current.iter().map(|current| &current.task).chain(&self.archived_tasks)
    }

    /// Returns the task in progress. A failed import is one, because it is retried.
    pub fn get_active_task(&self) -> Option<&MigrationTask> {
        let current = self.current.as_ref()?;
        (current.transfer.is_some() || current.task.operation == Operation::Import).then_some(&current.task)
    }

    fn get_state(&self) -> Option<TaskState> {
        self.current.as_ref().map(|current| current.task.progress.state)
    }

    fn get_transfer(&self) -> Option<&Transfer> {
        self.current.as_ref()?.transfer.as_ref()
    }

    fn get_import_mut(&mut self) -> Option<(&mut Import, &mut MigrationTask)> {
        let CurrentTask { task, transfer: Some(Transfer::Import(import)), .. } = self.current.as_mut()? else {
            return None;
        };
        Some((import, task))
    }

    fn get_export_mut(&mut self) -> Option<(&mut Export, &mut MigrationTask)> {
        let CurrentTask { task, transfer: Some(Transfer::Export(export)), .. } = self.current.as_mut()? else {
            return None;
        };
        Some((export, task))
    }

    /// Makes `task` the current task. There must be none.
    fn add_task(&mut self, engine: &Engine, task: MigrationTask) {
        self.current =
            Some(CurrentTask { task, transfer: None, retry_at_ms: 0, flush_count: engine.keyspace.flush_count() });
    }

    /// Starts an attempt of the current task, in `state`.
    fn begin_attempt(&mut self, engine: &Engine, transfer: Transfer, state: TaskState) {
        let current = self.current.as_mut().expect("an attempt belongs to the current task");
        let task = &mut current.task;
        if task.started_at.replace(engine.keyspace.now).is_some() {
            task.retry_count += 1;
        } else {
            tracing::info!("Slot migration task {} ({} {}) started", task.id, task.operation.name(), task.slots);
        }
        (task.progress, current.transfer) = (task::Progress { state, ..Default::default() }, Some(transfer));
        self.pending_announcement = Some(task.format_announcement());
        current.flush_count = engine.keyspace.flush_count();
    }

    /// Closes the connections of the current attempt, and enters `state`. The keys of an incomplete import are trimmed.
    fn end_attempt(&mut self, engine: &mut Engine, state: TaskState) {
        let Some(CurrentTask { task, transfer, retry_at_ms, .. }) = &mut self.current else { return };
        if task.progress.state == TaskState::AccumulateBuffer {
            task.progress.processed_key_count = engine.keyspace.count_keys_in_slots(&task.slots);
        }
        *retry_at_ms = engine.monotonic_ms() + RETRY_DELAY_MS;
        if let Some(transfer) = transfer.take() {
            // Redis's replicas know no cancelled state.
            task.progress.state = if state == TaskState::Completed { state } else { TaskState::Failed };
            self.pending_announcement = Some(task.format_announcement());
            let clients = match &transfer {
                Transfer::Import(import) => vec![import.client],
                Transfer::Export(export) => export.iter_clients().collect(),
            };
            for client in clients {
                if engine.clients.get(client).is_some() {
                    engine.disconnect_client(client);
                }
            }
            if task.operation == Operation::Import && state != TaskState::Completed {
                engine.schedule_slot_trim(&task.slots);
            }
        }
        task.progress.state = state;
    }

    fn fail_attempt(&mut self, engine: &mut Engine, reason: &str) {
        self.current.iter_mut().for_each(|current| current.task.record_error(reason));
        self.end_attempt(engine, TaskState::Failed);
    }

    fn cancel_task(&mut self, engine: &mut Engine, cause: &str) {
        self.current.iter_mut().for_each(|current| current.task.record_error(&format!("Cancelled due to {cause}")));
        self.archive_task(engine, TaskState::Cancelled);
    }

    /// Ends the current task in `state`.
    fn archive_task(&mut self, engine: &mut Engine, state: TaskState) {
        self.end_attempt(engine, state);
        let Some(CurrentTask { mut task, .. }) = self.current.take() else { return };
        if state == TaskState::Completed {
            tracing::info!("Slot migration task {} ({} {}) completed", task.id, task.operation.name(), task.slots);
            task.progress.destination_offset = task.progress.source_offset;
        }
        task.ended_at = Some(engine.keyspace.now);
        self.archived_tasks.push_front(task);
        self.archived_tasks.truncate(engine.config().cluster_slot_migration_max_archived_tasks);
    }

    /// Returns the slots of the primary's tasks, when this replica is promoted.
    pub(super) fn take_primary_task_slots(&mut self) -> SlotSet {
        std::mem::take(&mut self.primary_task_slots)
    }

    /// Writes the migration fields of INFO `section`. They are zero without `migrations`.
    pub fn write_info_fields(migrations: Option<&Self>, section: &str, info: &mut InfoBuilder) {
        if section == "memory" {
            let (output_bytes, input_bytes) = match migrations.and_then(Self::get_transfer) {
                Some(Transfer::Export(export)) => (export.get_buffer_bytes(), 0),
                Some(Transfer::Import(import)) => (0, import.link.stream_spool.0.memory_usage()),
                None => (0, 0),
            };
            let peak_input_bytes = migrations.map_or(0, |it| it.peak_input_buffer_bytes).max(input_bytes);
            info.write_field("mem_cluster_slot_migration_output_buffer", output_bytes);
            info.write_field("mem_cluster_slot_migration_input_buffer", input_bytes);
            info.write_field("mem_cluster_slot_migration_input_buffer_peak", peak_input_bytes);
        }
    }
}
