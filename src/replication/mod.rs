//! Replication with Redis's protocol. `docs/replication.md` specifies the guarantees.
//!
//! A dataset corresponds to an offset in a replication stream, which a replication ID identifies (`history.rs`). A
//! primary builds the stream from its change log, which records the executed writes in numbered segments. Sealing a
//! segment ends it. A replica applies the stream that it receives and forwards the same bytes to its own replicas.
//!
//! | File | Responsibility |
//! |---|---|
//! | `history` `backlog` | Replication IDs and offsets; the replication backlog |
//! | `replicas` `full_sync` `spool` `spool_io` | Connected replicas; their full syncs; output buffered during a sync |
//! | `primary_link` `link_thread` | The replica side: on the main thread, and on the thread that reads the socket |
//! | `primary_connection` | The socket to the primary |
//! | `retry` | Reconnect backoff, and the fallback from partial resync to full sync |
//! | `acknowledgements` | WAIT, `sync-replicas` and `min-replicas-to-write` |
//! | `catch_up` | The write pause until replicas have caught up, for FAILOVER and SHUTDOWN |
//! | `info` | INFO and ROLE |

mod acknowledgements;
mod backlog;
mod catch_up;
mod full_sync;
mod history;
mod info;
mod link_thread;
mod primary_connection;
mod primary_link;
mod replicas;
mod retry;
mod spool;
mod spool_io;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

pub use catch_up::FailoverOptions;
use catch_up::ReplicaCatchUpWait;
use history::ReplicationHistory;
pub use link_thread::{READ_BUFFER_BYTES, read_commands, read_line};
pub use primary_connection::{PrimaryConnection, SharedLinkState};
use primary_link::PrimaryState;
pub use primary_link::{get_apply_deadline_us, must_pause_stream_replay, process_link_events};
use replicas::Replica;
pub use replicas::{ReplconfOptions, SEND_WINDOW_BYTES, get_output_buffer_bytes};
pub use spool::{Spool, SpoolGuard};
pub use spool_io::{SPILL_DELAY, SpoolReader, SpoolWriter};

use crate::config::Endpoint;
use crate::engine::{ClientId, Engine, Replayer};
use crate::net::TlsContext;
use crate::notifier::Notifier;
use crate::persistence::{DiskIo, JobHandle, ReplicationPosition};
use crate::scripting::functions::Functions;
use crate::store::Millis;

const PING_COMMAND: Bytes = Bytes::from_static(b"*1\r\n$4\r\nPING\r\n");
const GETACK_COMMAND: Bytes = Bytes::from_static(b"*3\r\n$8\r\nREPLCONF\r\n$6\r\nGETACK\r\n$1\r\n*\r\n");

/// [`Replication`], shared by the main loop and the command handlers. It must not stay borrowed while a command runs.
pub type SharedReplication = Rc<RefCell<Replication>>;

/// Counters for INFO.
#[derive(Default)]
struct ReplicationStats {
    full_sync_count: u64,
    partial_resync_count: u64,
    rejected_partial_resync_count: u64,
    input_bytes: u64,
    output_bytes: u64,
}

/// This server's replication state, as a primary or a replica.
pub struct Replication {
    disk_io: DiskIo,
    /// Wakes the main thread.
    notifier: Arc<Notifier>,
    functions: Rc<Functions>,
    history: ReplicationHistory,
    replicas: Vec<Replica>,
    /// The REPLCONF options of clients that have not sent SYNC or PSYNC yet.
    pending_replconf_options: ahash::HashMap<ClientId, ReplconfOptions>,
    /// The snapshot in progress for a full sync.
    full_sync_snapshot: Option<JobHandle<std::io::Result<()>>>,
    primary_state: Option<PrimaryState>,
    replayer: Replayer,
    /// Set until the end of the tick in which a primary is demoted. Until then its change log still feeds the stream.
    is_being_demoted: bool,
    /// Set until the end of the tick in which the server's primary changes.
    must_unblock_clients: bool,
    catch_up_wait: Option<ReplicaCatchUpWait>,
    /// Why the last FAILOVER was aborted, until the next one starts.
    failover_error: Option<String>,
    /// The `rejected_calls` counter of PSYNC at the last `run_cron`, and the time at which an increase was last logged.
    rejected_psync_log_state: (u64, Millis),
    /// True if `REPLCONF GETACK` must be sent after the next segment.
    must_request_acks: bool,
    last_ping_ms: Millis,
    /// The last time at which this server had a replica or a primary, for `repl-backlog-ttl`.
    backlog_last_needed_ms: Millis,
    stats: ReplicationStats,
}

impl Replication {
    /// Creates the state, in the role that `replicaof` specifies.
    pub fn new(engine: &mut Engine, disk_io: DiskIo, notifier: Arc<Notifier>, functions: Rc<Functions>) -> Self {
        let replication = Self {
            disk_io,
            notifier,
            functions,
            history: ReplicationHistory::new(),
            replicas: Vec::new(),
            pending_replconf_options: Default::default(),
            full_sync_snapshot: None,
            primary_state: engine.config().replicaof.clone().map(PrimaryState::new),
            replayer: Replayer::default(),
            is_being_demoted: false,
            must_unblock_clients: false,
            catch_up_wait: None,
            failover_error: None,
            rejected_psync_log_state: (0, 0),
            must_request_acks: false,
            last_ping_ms: 0,
            backlog_last_needed_ms: engine.monotonic_ms(),
            stats: ReplicationStats::default(),
        };
        replication.update_restrictions(engine);
        replication
    }

    /// Restores the replication ID and offset of a loaded dataset. A primary may have sent data past `position` before
    /// it stopped, so it continues under a new replication ID.
    pub fn restore_position(&mut self, position: ReplicationPosition) {
        self.history.reset_to(position.id, position.offset);
        self.replayer.db = position.db;
        if self.primary_state.is_none() {
            self.history.shift_replication_id(history::generate_replication_id());
        }
    }

    /// Returns the replication position as of the last sealed segment, or `None` if there is no backlog.
    pub fn get_position(&self) -> Option<ReplicationPosition> {
        let ReplicationHistory { id, offset, backlog, .. } = &self.history;
        backlog.as_ref().map(|_| ReplicationPosition { id: *id, offset: *offset, db: self.replayer.db })
    }

    /// The replication offset: stream bytes produced or applied.
    pub fn offset(&self) -> u64 {
        self.history.offset
    }

    /// The address of this server's primary, if it is a replica.
    pub fn primary_address(&self) -> Option<&Endpoint> {
        self.primary_state.as_ref().map(|primary_state| &primary_state.address)
    }

    fn is_stream_producer(&self) -> bool {
        self.primary_state.is_none() || self.is_being_demoted
    }

    /// Returns true if change log segments must be appended to the replication stream.
    pub fn needs_change_log(&self) -> bool {
        self.is_stream_producer() && self.history.backlog.is_some()
    }

    /// Appends change log segment `segment` to the stream. `get_segment_bytes` is called only if its bytes are needed.
    pub fn append_segment(&mut self, engine: &Engine, segment: u64, get_segment_bytes: impl FnOnce() -> Bytes) {
        if self.needs_change_log() {
            self.append_to_stream(engine, get_segment_bytes());
            self.must_request_acks |= engine.config().sync_replicas > 0;
        }
        self.history.add_checkpoint(segment, engine.monotonic_ms());
    }

    fn append_to_stream(&mut self, engine: &Engine, bytes: Bytes) {
        if !bytes.is_empty() {
            self.history.push(&bytes, engine.config().repl_backlog_size);
            self.replicas.iter_mut().for_each(|replica| {
                replica.queue_stream_bytes(&bytes, self.history.offset, &self.disk_io, engine.config())
            });
        }
    }

    /// Makes this server a replica of `address`. The link is opened at the end of the tick.
    pub fn replicate_from(&mut self, engine: &mut Engine, address: Endpoint) {
        tracing::warn!("REPLICAOF {address} enabled");
        self.close_link(engine);
        self.is_being_demoted |= self.primary_state.is_none();
        self.must_unblock_clients = true;
        self.primary_state = Some(PrimaryState::new(address));
        self.update_restrictions(engine);
    }

    /// Promotes this server to primary. The change log must be sealed immediately before and after the call.
    pub fn promote_to_primary(&mut self, engine: &mut Engine) {
        self.close_link(engine);
        if self.primary_state.take().is_some() {
            tracing::warn!("MASTER MODE enabled");
            self.history.shift_replication_id(history::generate_replication_id());
            // The replicas reconnect and receive the new replication ID.
            self.disconnect_replicas(engine);
            engine.keyspace.change_log.reset_selected_db();
            self.update_restrictions(engine);
        }
    }

    /// Sets `replicaof` to the current primary, for CONFIG GET and CONFIG REWRITE.
    pub fn update_replicaof_config(&self, engine: &mut Engine) {
        let mut config = engine.config().clone();
        config.replicaof = self.primary_address().cloned();
        engine.set_config(config);
    }

    /// Returns true if this primary was demoted in this tick, so replies that wait for replicas will never be sent.
    pub fn is_being_demoted(&self) -> bool {
        self.is_being_demoted
    }

    /// Runs at the end of a tick, after the change log segment was sealed and committed replies were released. A
    /// new link to the primary uses `tls` if `tls-replication` is set.
    pub fn end_tick(&mut self, engine: &mut Engine, tls: Option<&TlsContext>) {
        // The offset must not advance during a client pause, so that a replica can reach it.
        if self.must_request_acks && !engine.admission.is_paused() {
            self.must_request_acks = false;
            self.send_getack(engine);
        }
        self.is_being_demoted = false;
        self.open_link(engine, tls);
    }

    /// Returns true if this server has become a replica of a new primary since the last call, so that its blocked
    /// clients must be disconnected.
    pub fn take_primary_change(&mut self) -> bool {
        std::mem::take(&mut self.must_unblock_clients) && self.primary_state.is_some()
    }

    fn send_getack(&mut self, engine: &Engine) {
        if self.primary_state.is_none() && self.replicas.iter().any(Replica::is_online) {
            self.append_to_stream(engine, GETACK_COMMAND);
        }
    }

    /// Sends periodic PINGs, disconnects timed-out replicas, and frees the backlog after `repl-backlog-ttl`.
    pub fn run_cron(&mut self, engine: &mut Engine) {
        let (config, now) = (engine.config(), engine.monotonic_ms());
        let (ping_period_ms, backlog_ttl_ms) = (config.repl_ping_replica_period * 1000, config.repl_backlog_ttl * 1000);
        if self.replicas.is_empty() || self.primary_state.is_some() {
            self.last_ping_ms = now;
        } else if now - self.last_ping_ms >= ping_period_ms && !engine.admission.is_paused() {
            self.last_ping_ms = now;
            self.append_to_stream(engine, PING_COMMAND);
        }
        if !self.replicas.is_empty() || self.primary_state.is_some() {
            self.backlog_last_needed_ms = now;
        } else if self.history.backlog.is_some()
            && backlog_ttl_ms > 0
            && now - self.backlog_last_needed_ms > backlog_ttl_ms
        {
            tracing::info!("Replication backlog freed: no replica connected within repl-backlog-ttl");
            self.history.invalidate();
        }
        self.pending_replconf_options.retain(|&client, _| engine.clients.get(client).is_some());
        self.check_replica_health(engine);
        self.log_rejected_psyncs(engine);
    }

    /// Returns true if the next tick can make progress without waiting for an event.
    pub fn has_pending_work(&self, engine: &Engine) -> bool {
        self.replicas.iter().any(|replica| replica.has_pending_work(engine))
    }

    /// Cancels the full syncs and closes the link to the primary, at shutdown.
    pub fn shut_down(&mut self, engine: &mut Engine) {
        self.replicas.retain(Replica::is_online);
        self.close_link(engine);
    }

    /// Resets the INFO counters.
    pub fn reset_stats(&mut self) {
        self.stats = ReplicationStats::default();
    }
}
