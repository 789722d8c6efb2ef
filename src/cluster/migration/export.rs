//! The source's side of one attempt, on the main thread. The destination's two connections are clients, which receive
//! their output as replicas do.

use std::io;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::protocol::{ExportAction, ExportProtocol, MAIN_CHANNEL, SNAPSHOT_CHANNEL};
use super::snapshot_encoder::CommandEncoder;
use super::task::{MigrationTask, Progress, TaskState};
use crate::engine::{ClientFlags, ClientId, Engine, ReplyBatch};
use crate::persistence::rdb::payload;
use crate::persistence::{DiskIo, JobHandle, Persistence};
use crate::protocol::{CommandWriter, encode_command};
use crate::replication::{SEND_WINDOW_BYTES, SPILL_DELAY, SpoolGuard, SpoolWriter, get_output_buffer_bytes};
use crate::scripting::functions::Functions;
use crate::store::SlotSet;

/// A client that receives the contents of a spool.
struct OutputChannel {
    client: ClientId,
    spool: SpoolGuard,
    /// The size of the client's output buffer at the last flush.
    previous_output_bytes: usize,
}

impl OutputChannel {
    fn open(engine: &mut Engine, client: ClientId, disk_io: &DiskIo) -> Self {
        engine.clients[client].flags |= ClientFlags::REPLICA | ClientFlags::SYNCING | ClientFlags::REPLY_OFF;
        Self { client, spool: SpoolGuard::new(disk_io, engine.config()), previous_output_bytes: 0 }
    }

    fn queue_bytes(&self, bytes: impl Into<Bytes>) {
        self.spool.0.push(bytes.into());
    }

    fn queue_marker(&self, subcommand: &str) {
        let mut command = Vec::new();
        encode_command(&mut command, ["CLUSTER", "SYNCSLOTS", subcommand]);
        self.queue_bytes(command);
    }

    fn check_connection(&self, engine: &Engine, channel_name: &str) -> Result<(), String> {
        let spool_error = self.spool.0.close_status().and_then(Result::err);
        let reason = engine.clients.get(self.client).is_none().then_some("Connection is closed");
        reason.or(spool_error.as_deref()).map_or(Ok(()), |reason| Err(format!("{channel_name} - {reason}")))
    }

    fn can_flush(&self, engine: &Engine) -> bool {
        get_output_buffer_bytes(engine, self.client).is_some_and(|output_bytes| output_bytes < SEND_WINDOW_BYTES)
            && self.spool.0.has_readable_chunks()
    }

    /// Moves spooled output to `replies`. Returns false if the client has read nothing although output is pending.
    fn flush(&mut self, engine: &mut Engine, replies: &mut ReplyBatch) -> bool {
        if self.can_flush(engine) {
            engine.clients.send_to_replica(self.client, self.spool.0.pop_chunks().into_iter(), false, replies);
        }
        let output_bytes = get_output_buffer_bytes(engine, self.client).unwrap_or(0);
        output_bytes != mem::replace(&mut self.previous_output_bytes, output_bytes) || output_bytes == 0
    }
}

pub struct Export {
    pub protocol: ExportProtocol,
    main_channel: OutputChannel,
    snapshot_channel: Option<OutputChannel>,
    /// `Some` while the snapshot is being encoded.
    snapshot_job: Option<JobHandle<io::Result<()>>>,
}

impl Export {
    /// Accepts `client` as the main channel.
    pub fn new(engine: &mut Engine, client: ClientId, disk_io: &DiskIo) -> Self {
        let main_channel = OutputChannel::open(engine, client, disk_io);
        main_channel.queue_bytes("+RDBCHANNELSYNCSLOTS\r\n");
        let protocol = ExportProtocol::new(engine.monotonic_ms());
        Self { protocol, main_channel, snapshot_channel: None, snapshot_job: None }
    }

    pub fn main_client(&self) -> ClientId {
        self.main_channel.client
    }

    pub fn attach_snapshot_channel(&mut self, engine: &mut Engine, client: ClientId, disk_io: &DiskIo) {
        self.snapshot_channel = Some(OutputChannel::open(engine, client, disk_io));
    }

    fn iter_channels(&self) -> impl Iterator<Item = &OutputChannel> {
        [&self.main_channel].into_iter().chain(&self.snapshot_channel)
    }

    pub fn iter_clients(&self) -> impl Iterator<Item = ClientId> {
        self.iter_channels().map(|channel| channel.client)
    }

    /// Returns the memory of the output that has not been written to a socket.
    pub fn get_buffer_bytes(&self) -> usize {
        self.iter_channels().map(|channel| channel.spool.0.memory_usage() + channel.previous_output_bytes).sum()
    }

    pub fn can_flush(&self, engine: &Engine) -> bool {
        self.iter_channels().any(|channel| channel.can_flush(engine))
    }

    /// Appends the writes to the slots of `task` in `log`, a sealed part of the change log, to the stream.
    pub fn append_log(&self, engine: &Engine, task: &mut MigrationTask, log: &[u8]) -> Result<(), &'static str> {
        let commands = engine.commands.select_slot_commands(log, &task.slots)?;
        if !commands.is_empty() {
            task.progress.source_offset += commands.len() as u64;
            self.main_channel.queue_bytes(commands.into_boxed_slice());
        }
        Ok(())
    }

    /// Advances the protocol. The change log must have just been sealed.
    pub fn poll(
        &mut self,
        engine: &mut Engine,
        task: &mut MigrationTask,
        persistence: &mut Persistence,
        functions: &Functions,
    ) -> Result<(), String> {
        self.check_channels(engine, task.progress.state)?;
        if let Some(result) = self.snapshot_job.as_ref().and_then(JobHandle::take_result) {
            self.snapshot_job = None;
            result.map_err(|error| format!("{SNAPSHOT_CHANNEL} - Failed to send slots snapshot: {error}"))?;
            self.get_snapshot_channel().queue_marker("SNAPSHOT-EOF");
        }
        if self.snapshot_job.is_some() {
            task.progress.processed_key_count = persistence.get_snapshot_sent_key_count();
        }
        let can_start_snapshot = !persistence.is_snapshot_in_progress();
        match self.protocol.poll(&mut task.progress, can_start_snapshot, engine.config(), engine.monotonic_ms())? {
            Some(ExportAction::SendKeepalive) => self.get_snapshot_channel().queue_bytes("\n"),
            Some(ExportAction::StartSnapshot) => {
                task.progress.snapshot_key_count = self.start_snapshot(engine, &task.slots, persistence, functions);
            }
            Some(ExportAction::EndStream) => self.main_channel.queue_marker("STREAM-EOF"),
            None => {}
        }
        Ok(())
    }

    fn check_channels(&self, engine: &Engine, state: TaskState) -> Result<(), String> {
        // The destination closes each channel after its last command. Its claim then arrives on the cluster bus.
        if state != TaskState::StreamEof {
            self.main_channel.check_connection(engine, MAIN_CHANNEL)?;
        }
        if matches!(state, TaskState::WaitSnapshotStart | TaskState::SendSnapshotAndStream) {
            self.get_snapshot_channel().check_connection(engine, SNAPSHOT_CHANNEL)?;
        }
        let exceeded_limit = self.main_channel.spool.0.find_exceeded_limit(engine.config());
        exceeded_limit.map_or(Ok(()), |reason| Err(format!("{MAIN_CHANNEL} - {reason}")))
    }

    fn get_snapshot_channel(&self) -> &OutputChannel {
        self.snapshot_channel.as_ref().expect("the state follows WaitSnapshotChannel")
    }

    /// Returns the number of keys in the snapshot.
    fn start_snapshot(
        &mut self,
        engine: &mut Engine,
        slots: &SlotSet,
        persistence: &mut Persistence,
        functions: &Functions,
    ) -> usize {
        let key_count = engine.keyspace.count_keys_in_slots(slots);
        let mut preamble = b"+SLOTSSNAPSHOT\r\n".to_vec();
        CommandWriter::new(&mut preamble).args(["CLUSTER", "SYNCSLOTS", "CONF", "SNAPSHOT-INFO"]).arg(key_count);
        let libraries = payload::dump_functions(&functions.get_library_sources());
        CommandWriter::new(&mut preamble).args(["FUNCTION", "RESTORE"]).arg(libraries).arg("REPLACE");
        let (channel, config) = (self.get_snapshot_channel(), engine.config());
        channel.queue_bytes(preamble);
        let spools = vec![(Arc::clone(&channel.spool.0), SPILL_DELAY)];
        let output = SpoolWriter::new(spools, Duration::from_secs(config.repl_timeout as u64));
        let blessed_keys = engine.keyspace.databases()[0].blessed_keys().clone();
        let encoder = CommandEncoder::new(output, Duration::from_micros(config.rdb_key_save_delay), blessed_keys);
        self.snapshot_job = Some(persistence.start_slot_snapshot(engine, slots, encoder));
        key_count
    }

    /// Moves the spooled output to `replies`.
    pub fn flush(&mut self, engine: &mut Engine, progress: &mut Progress, disk_io: &DiskIo, replies: &mut ReplyBatch) {
        self.main_channel.flush(engine, replies);
        self.main_channel.spool.0.schedule_disk_io(disk_io, true);
        let Some(channel) = &mut self.snapshot_channel else { return };
        let is_reading = channel.flush(engine, replies);
        channel.spool.0.schedule_disk_io(disk_io, false);
        if progress.state == TaskState::SendSnapshotAndStream {
            if is_reading {
                self.protocol.record_activity(engine.monotonic_ms());
            }
            if self.snapshot_job.is_none() && channel.spool.0.len() == 0 {
                progress.complete_snapshot(TaskState::SendStream);
            }
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        self.snapshot_job.iter().for_each(JobHandle::cancel);
    }
}
