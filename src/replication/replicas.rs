//! The replicas of this server. Each is a client, and its IO thread writes the replication stream to the socket.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;

use super::Replication;
use super::history::generate_replication_id;
use super::spool::{Spool, SpoolGuard};
use crate::config::{Config, Endpoint};
use crate::engine::{ClientFlags, ClientId, Engine, Error, ReplyBatch, Result};
use crate::net::Address;
use crate::persistence::{DiskIo, ReplicationId, ReplicationPosition};
use crate::store::Millis;

/// The send window: a [`Spool`] is drained only while the connection's output buffer is smaller than this.
pub const SEND_WINDOW_BYTES: usize = 1 << 20;
/// A replica with at most this many unsent stream bytes has caught up.
const CAUGHT_UP_THRESHOLD_BYTES: usize = 256 << 10;

/// The options that a replica has sent with REPLCONF.
#[derive(Default)]
pub struct ReplconfOptions {
    /// `listening-port`: the port on which the replica accepts clients.
    pub port: u16,
    /// `ip-address`: the announced address, which overrides the peer address.
    pub host: Option<String>,
    /// `capa eof`: the replica accepts an RDB transfer that ends with a marker and has no length prefix.
    pub supports_eof_marker: bool,
    /// `capa psync2`: the replica accepts a new replication ID in `+CONTINUE`.
    pub supports_psync2: bool,
    /// True if the replica reads Valkey's RDB format for hash field expiry times.
    pub uses_valkey_format: bool,
    /// `rdb-only`: the replica requests the RDB file without the command stream.
    pub is_rdb_only: bool,
    /// `Some` if `rdb-filter-only` excludes the keys. The value is true if the function libraries are requested.
    pub filter_includes_functions: Option<bool>,
}

pub(super) enum ReplicaState {
    /// The full sync has not started yet.
    WaitingForSnapshot,
    /// `snapshot_spool` buffers the RDB file, and `command_spool` the replication stream after it. `eof_marker` follows
    /// the RDB file. Without a marker, the length precedes it. `has_sent_header` is true once the `$EOF:` or length
    /// line is queued.
    SendingSnapshot {
        snapshot_spool: SpoolGuard,
        command_spool: SpoolGuard,
        eof_marker: Option<ReplicationId>,
        has_sent_header: bool,
    },
    /// A replica looks for the EOF marker at the end of each read, so nothing may follow until it sends `REPLCONF ACK`.
    WaitingForAck(SpoolGuard),
    /// The state after a full sync, a partial resync or a write larger than `client-output-buffer-limit`. That limit
    /// does not apply, and output that exceeds `SEND_WINDOW_BYTES` is spooled.
    CatchingUp(SpoolGuard),
    Streaming,
    /// The replica requested `rdb-only`. The connection closes once the RDB file is written.
    Closing,
}

pub(super) struct Replica {
    pub client: ClientId,
    pub options: ReplconfOptions,
    pub address: Endpoint,
    pub state: ReplicaState,
    /// True if the replica sent PSYNC rather than SYNC, and so receives and acknowledges offsets.
    uses_psync: bool,
    /// The last offset that the replica has acknowledged as applied.
    pub ack_offset: Option<u64>,
    /// The last offset that the replica has acknowledged as fsynced to its AOF.
    pub aof_ack_offset: Option<u64>,
    /// The time of the replica's sync request, last snapshot progress or last acknowledgement.
    pub last_activity_ms: Millis,
    last_keepalive_ms: Millis,
    /// The replica stays in [`ReplicaState::CatchingUp`] until it acknowledges this offset. The IO thread reports the
    /// output buffer size with a delay, so only an acknowledgement proves that a large write has left that buffer.
    catch_up_offset: u64,
    /// The size of the output buffer in the previous tick.
    previous_output_bytes: usize,
    pending_output: Vec<Bytes>,
}

/// Returns the size of the output buffer of `client`, or `None` if it is closed or has replies pending commit.
pub fn get_output_buffer_bytes(engine: &Engine, client: ClientId) -> Option<usize> {
    let client = engine.clients.get(client).filter(|client| !engine.pending_replies.has_replies_for(client))?;
    Some(client.buffer_sizes.output_bytes)
}

impl Replica {
    pub fn is_online(&self) -> bool {
        matches!(self.state, ReplicaState::CatchingUp(_) | ReplicaState::Streaming)
    }

    fn get_command_spool(&self) -> Option<&Arc<Spool>> {
        match &self.state {
            ReplicaState::SendingSnapshot { command_spool, .. }
            | ReplicaState::WaitingForAck(command_spool)
            | ReplicaState::CatchingUp(command_spool) => Some(&command_spool.0),
            _ => None,
        }
    }

    pub fn get_spool_memory_bytes(&self) -> usize {
        let snapshot_spool_bytes =
            if let ReplicaState::SendingSnapshot { snapshot_spool: snapshot_spool_bytes, .. } = &self.state {
                snapshot_spool_bytes.0.memory_usage()
            } else {
                0
            };
        snapshot_spool_bytes + self.get_command_spool().map_or(0, |command_spool| command_spool.memory_usage())
    }

    /// Queues the next bytes of the stream, which end at `end_offset`.
    pub fn queue_stream_bytes(&mut self, bytes: &Bytes, end_offset: u64, disk_io: &DiskIo, config: &Config) {
        // A write larger than the output buffer limit would exceed it however fast the replica reads.
        let limit = config.client_output_buffer_limit.replica;
        if [limit.soft_bytes, limit.hard_bytes]
            .iter()
            .any(|&limit_bytes| limit_bytes > 0 && bytes.len() as u64 > limit_bytes.max(config.repl_backlog_size))
        {
            self.catch_up_offset = end_offset;
            if matches!(self.state, ReplicaState::Streaming) {
                self.state = ReplicaState::CatchingUp(SpoolGuard::new(disk_io, config));
                if self.uses_psync {
                    return self.pending_output.push(bytes.clone());
                }
            }
        }
        match self.get_command_spool() {
            Some(_) if self.options.is_rdb_only => {}
            Some(command_spool) => command_spool.push(bytes.clone()),
            None if matches!(self.state, ReplicaState::Streaming) => self.pending_output.push(bytes.clone()),
            None => {}
        }
    }

    fn queue_line(&mut self, line: String) {
        self.pending_output.push((line + "\r\n").into());
    }

    fn queue_fullresync_reply(&mut self, position: ReplicationPosition) {
        if self.uses_psync {
            self.queue_line(format!("+FULLRESYNC {} {}", position.id, position.offset));
        }
    }

    /// Sends a complete `snapshot` at once, and then the stream unless `rdb-only` was requested.
    pub fn send_filtered_snapshot(&mut self, position: ReplicationPosition, snapshot: Vec<u8>) {
        self.queue_fullresync_reply(position);
        self.queue_line(format!("${}", snapshot.len()));
        self.pending_output.push(snapshot.into());
        self.state = if self.options.is_rdb_only { ReplicaState::Closing } else { ReplicaState::Streaming };
    }

    pub fn start_full_sync(
        &mut self,
        position: ReplicationPosition,
        snapshot_spool: SpoolGuard,
        command_spool: SpoolGuard,
        now: Millis,
    ) {
        self.queue_fullresync_reply(position);
        let eof_marker = self.options.supports_eof_marker.then(generate_replication_id);
        eof_marker.inspect(|marker| self.queue_line(format!("$EOF:{marker}")));
        (self.state, self.last_activity_ms) = (
            ReplicaState::SendingSnapshot {
                snapshot_spool,
                command_spool,
                eof_marker,
                has_sent_header: eof_marker.is_some(),
            },
            now,
        );
    }

    pub fn has_pending_work(&self, engine: &Engine) -> bool {
        let has_window_capacity = || {
            get_output_buffer_bytes(engine, self.client).is_some_and(|output_bytes| output_bytes < SEND_WINDOW_BYTES)
        };
        match &self.state {
            ReplicaState::SendingSnapshot { snapshot_spool: spool, has_sent_header: true, .. }
            | ReplicaState::CatchingUp(spool) => has_window_capacity() && spool.0.has_readable_chunks(),
            _ => false,
        }
    }

    /// Moves spooled chunks to `pending_output` if `output_bytes` is below `SEND_WINDOW_BYTES`, and advances `state`.
    fn drain_spools(&mut self, disk_io: &DiskIo, output_bytes: usize, now: Millis) -> std::result::Result<(), String> {
        self.state = match mem::replace(&mut self.state, ReplicaState::Closing) {
            ReplicaState::SendingSnapshot { snapshot_spool, command_spool, eof_marker, mut has_sent_header } => {
                let is_complete = snapshot_spool.0.close_status().transpose()?.is_some();
                if is_complete && !mem::replace(&mut has_sent_header, true) {
                    self.queue_line(format!("${}", snapshot_spool.0.len()));
                }
                if !has_sent_header || output_bytes < SEND_WINDOW_BYTES {
                    self.pending_output.extend(if has_sent_header {
                        snapshot_spool.0.pop_chunks()
                    } else {
                        Vec::new()
                    });
                    self.last_activity_ms = now;
                }
                snapshot_spool.0.schedule_disk_io(disk_io, false);
                if is_complete && snapshot_spool.0.len() == 0 {
                    self.pending_output.extend(eof_marker.map(|marker| Bytes::copy_from_slice(&marker.0)));
                    match eof_marker {
                        _ if self.options.is_rdb_only => ReplicaState::Closing,
                        Some(_) => ReplicaState::WaitingForAck(command_spool),
                        None => ReplicaState::CatchingUp(command_spool),
                    }
                } else {
                    ReplicaState::SendingSnapshot { snapshot_spool, command_spool, eof_marker, has_sent_header }
                }
            }
            ReplicaState::CatchingUp(command_spool) => {
                command_spool.0.close_status().transpose()?;
                let is_within_threshold = output_bytes + command_spool.0.len() <= CAUGHT_UP_THRESHOLD_BYTES;
                if output_bytes < SEND_WINDOW_BYTES {
                    self.pending_output.extend(command_spool.0.pop_chunks());
                }
                let has_acknowledged = !self.uses_psync || self.ack_offset.unwrap_or(0) >= self.catch_up_offset;
                if is_within_threshold && has_acknowledged && command_spool.0.len() == 0 {
                    ReplicaState::Streaming
                } else {
                    ReplicaState::CatchingUp(command_spool)
                }
            }
            state => state,
        };
        self.get_command_spool().inspect(|command_spool| command_spool.schedule_disk_io(disk_io, true));
        Ok(())
    }

    /// Returns the reason to disconnect the replica: a timeout or an exceeded spool limit.
    fn get_disconnect_reason(&self, engine: &Engine) -> Option<&'static str> {
        let config = engine.config();
        let is_timeout_enabled =
            matches!(self.state, ReplicaState::SendingSnapshot { .. }) || self.ack_offset.is_some();
        if is_timeout_enabled && engine.monotonic_ms() - self.last_activity_ms > config.repl_timeout * 1000 {
            return Some("no data received within repl-timeout");
        }
        self.get_command_spool()?.find_exceeded_limit(config)
    }
}

impl Replication {
    /// Returns the REPLCONF options of `client`, inserting the defaults if it has none.
    pub fn get_replconf_options_mut(&mut self, client: ClientId) -> &mut ReplconfOptions {
        self.pending_replconf_options.entry(client).or_default()
    }

    /// Handles SYNC or PSYNC from `client_id`. `psync_args` is the replication ID and the offset of the first missing
    /// byte, or `None` for SYNC.
    pub fn attach_replica(
        &mut self,
        engine: &mut Engine,
        client_id: ClientId,
        psync_args: Option<(&[u8], i64)>,
    ) -> Result {
        if self.is_failing_over() {
            return Err(Error::new("NOMASTERLINK Can't SYNC while failing over"));
        } else if self.primary_state.as_ref().is_some_and(|primary_state| !primary_state.is_up()) {
            return Err(Error::new("NOMASTERLINK Can't SYNC while not connected with my master"));
        }
        let (options, now) =
            (self.pending_replconf_options.remove(&client_id).unwrap_or_default(), engine.monotonic_ms());
        if options.filter_includes_functions.is_some() && !options.supports_eof_marker {
            return Err(Error::new("ERR Filtered replica requires EOF capability"));
        }
        let host = options.host.clone().unwrap_or_else(|| match &engine.clients[client_id].address {
            Address::Tcp(address) => address.ip().to_canonical().to_string(),
            Address::Unix(_) => "127.0.0.1".to_owned(),
        });
        let mut replica = Replica {
            client: client_id,
            address: Endpoint { host, port: options.port },
            options,
            state: ReplicaState::WaitingForSnapshot,
            uses_psync: psync_args.is_some(),
            ack_offset: None,
            aof_ack_offset: None,
            last_activity_ms: now,
            last_keepalive_ms: now,
            catch_up_offset: 0,
            previous_output_bytes: 0,
            pending_output: Vec::new(),
        };
        let replica_position = psync_args.and_then(|(replication_id, next_offset)| {
            Some((replication_id, u64::try_from(next_offset).ok()?.checked_sub(1)?))
        });
        if let Some(missing_chunks) =
            replica_position.and_then(|(replication_id, offset)| self.history.get_bytes_since(replication_id, offset))
        {
            tracing::info!(
                "Partial resynchronization request from {} accepted: sending {} bytes of backlog",
                replica.address,
                missing_chunks.iter().map(|chunk| chunk.len()).sum::<usize>()
            );
            let id_suffix =
                if replica.options.supports_psync2 { format!(" {}", self.history.id) } else { String::new() };
            replica.queue_line(format!("+CONTINUE{id_suffix}"));
            // The backlog can exceed the output buffer limit, since it never splits a write.
            (replica.state, replica.catch_up_offset) = match missing_chunks.is_empty() {
                true => (ReplicaState::Streaming, 0),
                false => {
                    (ReplicaState::CatchingUp(SpoolGuard::new(&self.disk_io, engine.config())), self.history.offset)
                }
            };
            replica.pending_output.extend(missing_chunks);
            replica.ack_offset = replica_position.map(|(_, offset)| offset);
            self.stats.partial_resync_count += 1;
        } else {
            self.stats.rejected_partial_resync_count +=
                u64::from(psync_args.is_some_and(|(replication_id, _)| replication_id != b"?"));
            self.stats.full_sync_count += 1;
        }
        engine.clients[client_id].flags |= ClientFlags::REPLICA | ClientFlags::REPLY_OFF;
        self.replicas.push(replica);
        Ok(())
    }

    /// Records the offsets of a `REPLCONF ACK` from `client`.
    pub fn record_ack(&mut self, engine: &mut Engine, client: ClientId, ack_offset: u64, aof_ack_offset: Option<u64>) {
        let Some(replica) = self.replicas.iter_mut().find(|replica| replica.client == client) else { return };
        replica.state = match mem::replace(&mut replica.state, ReplicaState::Closing) {
            ReplicaState::WaitingForAck(command_spool) => {
                tracing::info!("Synchronization with replica {} succeeded", replica.address);
                ReplicaState::CatchingUp(command_spool)
            }
            state => state,
        };
        // A client that sent SYNC has no offset, and acknowledges only once, to start the stream.
        if replica.is_online() && replica.uses_psync {
            (replica.ack_offset, replica.aof_ack_offset) =
                (replica.ack_offset.max(Some(ack_offset)), replica.aof_ack_offset.max(aof_ack_offset));
            replica.last_activity_ms = engine.monotonic_ms();
            self.update_restrictions(engine);
        }
    }

    /// Moves the replicas' pending output to `replies`. Spools are not drained if `are_io_threads_backlogged`.
    pub fn flush_replica_output(
        &mut self,
        engine: &mut Engine,
        replies: &mut ReplyBatch,
        are_io_threads_backlogged: bool,
    ) {
        let (disk_io, now, stats) = (&self.disk_io, engine.monotonic_ms(), &mut self.stats);
        self.replicas.retain_mut(|replica| {
            if engine.clients.get(replica.client).is_none() {
                tracing::warn!("Connection with replica {} lost", replica.address);
                return false;
            }
            let Some(output_bytes) = get_output_buffer_bytes(engine, replica.client) else { return true };
            let has_output_buffer_shrunk =
                output_bytes < mem::replace(&mut replica.previous_output_bytes, output_bytes);
            if has_output_buffer_shrunk && matches!(replica.state, ReplicaState::SendingSnapshot { .. }) {
                replica.last_activity_ms = now;
            }
            if let Err(reason) = replica.drain_spools(
                disk_io,
                if are_io_threads_backlogged { SEND_WINDOW_BYTES } else { output_bytes },
                now,
            ) {
                disconnect_replica(engine, replica, &reason);
                return false;
            }
            let must_close = matches!(replica.state, ReplicaState::Closing);
            engine.clients[replica.client]
                .flags
                .set(ClientFlags::SYNCING, !matches!(replica.state, ReplicaState::Streaming));
            if must_close || !replica.pending_output.is_empty() {
                stats.output_bytes += replica.pending_output.iter().map(Bytes::len).sum::<usize>() as u64;
                engine.clients.send_to_replica(replica.client, replica.pending_output.drain(..), must_close, replies);
            }
            !must_close
        });
        engine.slot_stats.replica_count = self.replicas.len();
    }

    /// Returns the size of the largest output buffer of a replica to which `client-output-buffer-limit` applies.
    pub fn get_max_output_bytes(&self, engine: &Engine) -> usize {
        let replicas = self.replicas.iter().filter(|replica| matches!(replica.state, ReplicaState::Streaming));
        replicas.filter_map(|replica| get_output_buffer_bytes(engine, replica.client)).max().unwrap_or(0)
    }

    pub(super) fn check_replica_health(&mut self, engine: &mut Engine) {
        let now = engine.monotonic_ms();
        self.replicas.retain_mut(|replica| {
            let needs_keepalive = matches!(
                replica.state,
                ReplicaState::WaitingForSnapshot | ReplicaState::SendingSnapshot { has_sent_header: false, .. }
            );
            if needs_keepalive && now - replica.last_keepalive_ms >= 1000 {
                replica.last_keepalive_ms = now;
                replica.pending_output.push(Bytes::from_static(b"\n"));
            }
            replica
                .get_disconnect_reason(engine)
                .inspect(|reason| disconnect_replica(engine, replica, reason))
                .is_none()
        });
    }

    pub(super) fn disconnect_replicas(&mut self, engine: &mut Engine) {
        self.replicas.drain(..).for_each(|replica| disconnect_replica(engine, &replica, "the replication ID changed"));
    }
}

fn disconnect_replica(engine: &mut Engine, replica: &Replica, reason: &str) {
    if engine.clients.get(replica.client).is_some() {
        tracing::warn!("Closing connection with replica {}: {reason}", replica.address);
        engine.disconnect_client(replica.client);
    }
}
