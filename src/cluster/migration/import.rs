//! The destination's side of one attempt, on the main thread: applies the source's commands as a replica does.

use std::mem;
use std::path::Path;

use bytes::Bytes;

use super::import_link::{ImportEvent, ImportLink};
use super::protocol::{ImportAction, ImportProtocol, MAIN_CHANNEL};
use super::task::{Progress, TaskState};
use crate::config::Endpoint;
use crate::engine::{ClientId, Engine, Host, ReplayFailure, Replayer, format_excerpt};
use crate::net::Address;

pub struct Import {
    pub protocol: ImportProtocol,
    pub link: ImportLink,
    /// The client that executes the source's commands.
    pub client: ClientId,
    replayer: Replayer,
    /// Complete commands that were taken from the link but not applied yet.
    unapplied_commands: Bytes,
    /// The received bytes of the current phase at the last check.
    last_received_bytes: u64,
    /// The last change log segment with imported data.
    last_segment: u64,
    /// True if the last poll saw the effects of all commands, and that they were committed.
    is_poll_current: bool,
}

/// Commands with the state that applies them. It is separate from the [`Import`], which a command may access.
pub struct ImportBatch {
    client: ClientId,
    replayer: Replayer,
    commands: Bytes,
    is_from_stream: bool,
}

impl ImportBatch {
    /// Applies commands until the monotonic time `deadline_us`. Returns their length.
    pub fn apply(&mut self, engine: &mut Engine, host: &mut dyn Host, deadline_us: i64) -> Result<usize, String> {
        engine.update_clock(host);
        // The arguments are omitted because they may contain secrets.
        let mut build_error = |ReplayFailure { args, error, .. }: ReplayFailure| {
            let (name, error) = (format_excerpt(args.at(0)).to_lowercase(), error.text().escape_debug());
            Err(format!("Slot migration import failed, the command '{name}' was rejected: {error}"))
        };
        let input = (&self.commands).into();
        self.replayer.replay_as_client(engine, host, self.client, input, Some(deadline_us), &mut build_error)
    }
}

impl Import {
    pub fn new(engine: &mut Engine, link: ImportLink, source: &Endpoint) -> Self {
        let local_address = Address::Unix(Path::new("import").into());
        let source_ip = source.host.parse::<std::net::IpAddr>();
        let address = source_ip.map_or(local_address.clone(), |ip| Address::Tcp((ip, source.port).into()));
        Self {
            protocol: ImportProtocol::new(engine.monotonic_ms()),
            link,
            client: engine.add_primary_client(address, local_address),
            replayer: Replayer::default(),
            unapplied_commands: Bytes::new(),
            last_received_bytes: 0,
            last_segment: 0,
            is_poll_current: true,
        }
    }

    fn has_input(&self) -> bool {
        !self.unapplied_commands.is_empty() || !self.link.event_receiver.is_empty()
    }

    /// Returns true if [`Import::take_batch`] can make progress.
    pub fn has_ready_input(&self, engine: &Engine) -> bool {
        self.has_input() && !engine.is_replay_waiting(self.client)
    }

    /// Fails if the main channel is closed, or if the stream has exceeded its limit.
    pub fn check_link(&self, engine: &Engine) -> Result<(), String> {
        let spool = &self.link.stream_spool.0;
        spool.close_status().transpose()?;
        let is_killed = engine.clients.get(self.client).is_none();
        let reason = is_killed.then_some("Connection is closed").or_else(|| spool.find_exceeded_limit(engine.config()));
        reason.map_or(Ok(()), |reason| Err(format!("{MAIN_CHANNEL} - {reason}")))
    }

    /// Handles the link's events until one has commands. Pass the result to [`Import::finish_batch`].
    pub fn take_batch(&mut self, engine: &Engine, progress: &mut Progress) -> Result<Option<ImportBatch>, String> {
        progress.source_offset = self.link.get_received_stream_bytes();
        while self.unapplied_commands.is_empty() {
            let Ok(event) = self.link.event_receiver.try_recv() else { return Ok(None) };
            self.protocol.record_activity(engine.monotonic_ms());
            match event {
                ImportEvent::Handshake(state) => progress.state = state,
                ImportEvent::Commands(commands) => self.unapplied_commands = commands,
                ImportEvent::SnapshotChannelClosed(_) if progress.is_snapshot_complete => {}
                ImportEvent::SnapshotChannelClosed(error) => return Err(error),
            }
        }
        Ok(Some(ImportBatch {
            client: self.client,
            replayer: mem::take(&mut self.replayer),
            commands: mem::take(&mut self.unapplied_commands),
            is_from_stream: progress.is_snapshot_complete,
        }))
    }

    /// Records that the first `applied_len` bytes of `batch` were applied.
    pub fn finish_batch(&mut self, engine: &Engine, progress: &mut Progress, batch: ImportBatch, applied_len: usize) {
        (self.replayer, self.unapplied_commands) = (batch.replayer, batch.commands.slice(applied_len..));
        progress.destination_offset += if batch.is_from_stream { applied_len as u64 } else { 0 };
        (self.last_segment, self.is_poll_current) = (engine.keyspace.commit_tracker.last_changed_segment(), false);
    }

    /// Returns true if the imported data satisfies `appendfsync` and `sync-replicas`.
    fn is_committed(&self, engine: &Engine) -> bool {
        let commit_tracker = &engine.keyspace.commit_tracker;
        !commit_tracker.is_enabled() || commit_tracker.committed_segment() >= self.last_segment
    }

    /// Returns true if commands have been applied and committed since [`Import::poll`].
    pub fn has_unpolled_progress(&self, engine: &Engine) -> bool {
        !self.is_poll_current && self.is_committed(engine)
    }

    /// Advances the protocol. Returns true if this node must claim the slots now, which requires `can_claim`.
    pub fn poll(&mut self, engine: &Engine, progress: &mut Progress, can_claim: bool) -> Result<bool, String> {
        self.check_link(engine)?;
        progress.source_offset = self.link.get_received_stream_bytes();
        let received_bytes = match progress.state {
            TaskState::StreamingBuffer | TaskState::WaitStreamEof => progress.source_offset,
            _ => self.link.get_received_snapshot_bytes(),
        };
        let now = engine.monotonic_ms();
        if mem::replace(&mut self.last_received_bytes, received_bytes) != received_bytes || self.has_input() {
            self.protocol.record_activity(now);
        }
        self.is_poll_current = self.is_committed(engine);
        let action = self.protocol.poll(progress, can_claim && self.is_poll_current, engine.config(), now)?;
        if action == Some(ImportAction::SendAck) {
            self.link.send_ack(progress.state, progress.destination_offset);
        }
        Ok(action == Some(ImportAction::TakeOver))
    }
}
