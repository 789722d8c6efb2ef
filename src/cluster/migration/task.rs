//! The record of a migration task: what CLUSTER MIGRATION STATUS reports, and what replicas are told.

use crate::cluster::NodeId;
use crate::store::{Millis, SlotSet};

/// This node's side of a migration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Import,
    Export,
}

impl Operation {
    /// Returns Redis's name for the operation.
    pub fn name(self) -> &'static str {
        match self {
            Self::Import => "import",
            Self::Export => "migrate",
        }
    }
}

/// The state of a task. `protocol.rs` has the transitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TaskState {
    /// An import has not started.
    #[default]
    Pending,
    Connecting,
    AuthReply,
    HandshakeReply,
    SyncSlotsReply,
    InitSnapshotChannel,
    /// The destination applies the snapshot, and buffers the stream.
    AccumulateBuffer,
    /// The destination applies the buffered part of the stream.
    StreamingBuffer,
    WaitStreamEof,
    /// The destination has all the data, and claims the slots once that is committed.
    Takeover,
    WaitSnapshotChannel,
    /// The source waits for another snapshot to end.
    WaitSnapshotStart,
    SendSnapshotAndStream,
    SendStream,
    /// The source has paused writes.
    Handoff,
    /// The source has ended the stream, and waits for the destination's claim.
    StreamEof,
    Completed,
    /// The attempt has failed. The destination retries.
    Failed,
    Cancelled,
}

impl TaskState {
    /// Returns Redis's name for the state.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "none",
            Self::Connecting => "connecting",
            Self::AuthReply => "auth-reply",
            Self::HandshakeReply => "handshake-reply",
            Self::SyncSlotsReply => "syncslots-reply",
            Self::InitSnapshotChannel => "init-rdbchannel",
            Self::AccumulateBuffer => "accumulate-buffer",
            Self::StreamingBuffer => "streaming-buffer",
            Self::WaitStreamEof => "wait-stream-eof",
            Self::Takeover => "takeover",
            Self::WaitSnapshotChannel => "wait-rdbchannel",
            Self::WaitSnapshotStart => "wait-bgsave-start",
            Self::SendSnapshotAndStream => "send-bulk-and-stream",
            Self::SendStream => "send-stream",
            Self::Handoff => "handoff",
            Self::StreamEof => "stream-eof",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "canceled",
        }
    }

    /// Returns Redis's name for the state of the snapshot channel during this state.
    fn get_snapshot_channel_state(self) -> &'static str {
        match self {
            Self::InitSnapshotChannel => "connecting",
            Self::WaitSnapshotStart => self.name(),
            Self::AccumulateBuffer | Self::SendSnapshotAndStream => "rdbchannel-transfer",
            Self::StreamingBuffer | Self::WaitStreamEof | Self::Takeover => "completed",
            Self::SendStream | Self::Handoff | Self::StreamEof => "completed",
            _ => "none",
        }
    }
}

/// The progress of one attempt.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub state: TaskState,
    pub is_snapshot_complete: bool,
    pub snapshot_key_count: usize,
    /// The number of keys of the snapshot that have been sent or applied.
    pub processed_key_count: usize,
    /// The stream bytes that the source has produced, as far as this node knows.
    pub source_offset: u64,
    /// The stream bytes that the destination has applied, as far as this node knows.
    pub destination_offset: u64,
    /// The duration of the source's write pause, once the task has completed.
    pub write_pause_ms: Millis,
}

impl Progress {
    pub fn get_lag_bytes(&self) -> u64 {
        self.source_offset.saturating_sub(self.destination_offset)
    }

    pub(super) fn complete_snapshot(&mut self, next_state: TaskState) {
        (self.state, self.is_snapshot_complete, self.processed_key_count) = (next_state, true, self.snapshot_key_count);
    }
}

/// The migration of a set of slots between two primaries. The times are Unix times.
pub struct MigrationTask {
    pub id: String,
    pub operation: Operation,
    pub slots: SlotSet,
    pub source: NodeId,
    pub destination: NodeId,
    pub progress: Progress,
    pub last_error: String,
    pub retry_count: usize,
    pub created_at: Millis,
    pub started_at: Option<Millis>,
    pub ended_at: Option<Millis>,
}

impl MigrationTask {
    pub(super) fn new(
        id: String,
        operation: Operation,
        slots: SlotSet,
        [source, destination]: [NodeId; 2],
        created_at: Millis,
    ) -> Self {
        let (progress, last_error, retry_count, started_at, ended_at) = Default::default();
        Self {
            id,
            operation,
            slots,
            source,
            destination,
            progress,
            last_error,
            retry_count,
            created_at,
            started_at,
            ended_at,
        }
    }

    /// Stores `reason` as the last error, with the current state.
    pub(super) fn record_error(&mut self, reason: &str) {
        let state = self.progress.state;
        let error =
            format!("{reason} (state: {}, rdb_channel_state: {})", state.name(), state.get_snapshot_channel_state());
        // An import is retried every second, so an unchanged error is not logged again.
        if error != self.last_error {
            tracing::warn!(
                "Slot migration task {} ({} {}) stopped: {error}",
                self.id,
                self.operation.name(),
                self.slots
            );
        }
        self.last_error = error;
    }

    /// Returns the value of `CLUSTER SYNCSLOTS CONF ASM-TASK`, which describes the task to replicas.
    pub(super) fn format_announcement(&self) -> String {
        let Self { id, source, destination, operation, slots, .. } = self;
        format!("{id}:{source}:{destination}:{}:{}:{slots}", operation.name(), self.progress.state.name())
    }
}

/// Returns the slots of a task that [`MigrationTask::format_announcement`] has described, and true if the task is a
/// completed import.
pub(super) fn parse_announcement(text: &[u8]) -> Option<(SlotSet, bool)> {
    let fields = Vec::from_iter(str::from_utf8(text).ok()?.split(':').take(6));
    let [_id, _source, _destination, operation, state, slots] = fields[..] else { return None };
    Some((SlotSet::parse_ranges(slots)?, operation == Operation::Import.name() && state == TaskState::Completed.name()))
}
