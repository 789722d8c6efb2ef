//! The replica side on the main thread: opens the link to the primary, applies its stream and acknowledges offsets.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use crossbeam::channel::{self, Receiver};

use super::link_thread::{LinkError, LinkErrorKind, LinkEvent, LinkThread};
use super::primary_connection::SharedLinkState;
use super::retry::{LinkOutcome, RetryPolicy};
use super::{Replication, SharedReplication};
use crate::config::Endpoint;
use crate::engine::{ClientId, Engine, Host, ReplayFailure};
use crate::modules::{self, LoadingSubevent};
use crate::net::{Address, TlsContext};
use crate::persistence::{Dataset, JobQueue, LoadOptions, Persistence, ReadError, ReplicationId, find_aux_field};
use crate::store::Millis;

const EVENT_CHANNEL_CAPACITY: usize = 64;
/// The time limit for applying the stream in one tick, unless the tick's client commands took longer.
const APPLY_SLICE: Duration = Duration::from_millis(1);
const ACK_INTERVAL_MS: Millis = 1000;
/// The stream is not applied while more than this many bytes are queued for the AOF.
const MAX_UNWRITTEN_AOF_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LinkPhase {
    Connecting,
    Handshake,
    /// Holds the snapshot length, if known.
    ReceivingSnapshot(Option<u64>),
    Up,
}

pub(super) struct PrimaryLink {
    pub shared_state: Arc<SharedLinkState>,
    event_receiver: Receiver<LinkEvent>,
    pub phase: LinkPhase,
    socket_addresses: Option<[std::net::SocketAddr; 2]>,
    /// The client that represents the primary, once the link is up.
    client: Option<ClientId>,
    /// Complete commands that were taken from `event_receiver` but not applied yet.
    unapplied_commands: Bytes,
    /// The value of `shared_state.received_bytes` at the last check.
    last_received_bytes: u64,
    /// The time of the last `REPLCONF ACK` or keepalive, and the last AOF offset that was acknowledged.
    last_ack: (Millis, Option<u64>),
    is_ack_requested: bool,
    outcome: LinkOutcome,
}

pub(super) struct PrimaryState {
    pub address: Endpoint,
    pub link: Option<PrimaryLink>,
    /// The error that ended the last link.
    pub last_error: Option<String>,
    /// Set if a command could not be applied or a snapshot could not be loaded. No link is opened until the next
    /// REPLICAOF.
    pub is_stopped: bool,
    retry_policy: RetryPolicy,
    /// The time at which data was last received.
    pub last_io_ms: Millis,
    /// The time at which the link was last up, or `None` if it never was.
    pub last_up_ms: Option<Millis>,
    pub link_stats: LinkStats,
}

/// The history of the links to one primary, for INFO.
#[derive(Default)]
pub(super) struct LinkStats {
    /// The number of links that were opened since a link was last up.
    pub current_attempt_count: u64,
    pub total_attempt_count: u64,
    /// The time at which the latest link was opened.
    opened_at_ms: Millis,
    /// The time at which the latest successful sync was complete.
    pub synced_at_ms: Millis,
    /// The time from opening the link until the end of the latest full sync.
    pub full_sync_duration_ms: Option<Millis>,
    /// The total time between links that were up, excluding the current period.
    pub total_down_ms: Millis,
}

impl PrimaryState {
    pub fn new(address: Endpoint) -> Self {
        let (link, last_error, retry_policy) = (None, None, RetryPolicy::default());
        Self {
            address,
            link,
            last_error,
            is_stopped: false,
            retry_policy,
            last_io_ms: 0,
            last_up_ms: None,
            link_stats: LinkStats::default(),
        }
    }

    pub fn phase(&self) -> Option<LinkPhase> {
        self.link.as_ref().map(|link| link.phase)
    }

    pub fn is_up(&self) -> bool {
        self.phase() == Some(LinkPhase::Up)
    }
}

/// Returns true if the stream must not be applied: during a client pause, or to bound the snapshot and AOF buffers.
pub fn must_pause_stream_replay(engine: &Engine, persistence: &Persistence) -> bool {
    engine.admission.is_paused()
        || engine.admission.is_snapshot_buffer_full(&engine.keyspace)
        || persistence.unwritten_bytes() > MAX_UNWRITTEN_AOF_BYTES
}

/// Returns the monotonic time until which a stream is applied: after `APPLY_SLICE` or `command_duration`, whichever is
/// longer, so that other clients cannot starve the stream.
pub fn get_apply_deadline_us(host: &mut dyn Host, command_duration: Duration) -> i64 {
    host.monotonic_us() + APPLY_SLICE.max(command_duration).as_micros() as i64
}

/// Processes link events for one time slice. The change log must be sealed before any client command runs.
pub fn process_link_events(
    shared_replication: &SharedReplication,
    engine: &mut Engine,
    host: &mut dyn Host,
    persistence: &crate::persistence::SharedPersistence,
    command_duration: Duration,
) {
    let deadline_us = get_apply_deadline_us(host, command_duration);
    while host.monotonic_us() < deadline_us && !engine.admission.is_shutting_down() {
        let mut replication = shared_replication.borrow_mut();
        let Some(event) = replication.poll_event(engine, &persistence.borrow()) else { return };
        let link = replication.link_mut().expect("an event implies an open link");
        match event {
            LinkEvent::Connected(socket_addresses) => {
                (link.phase, link.socket_addresses) = (LinkPhase::Handshake, Some(socket_addresses))
            }
            LinkEvent::FullSyncStarted(snapshot_len) => {
                (link.phase, link.outcome.has_started_full_sync) = (LinkPhase::ReceivingSnapshot(snapshot_len), true)
            }
            LinkEvent::FullSyncLoaded(replication_id, offset, dataset) => {
                drop(replication);
                modules::notify_reload_start(engine, host, LoadingSubevent::ReplicationStart);
                shared_replication.borrow_mut().complete_full_sync(
                    engine,
                    persistence,
                    replication_id,
                    offset,
                    *dataset,
                );
                let is_up = shared_replication.borrow().primary_state.as_ref().is_some_and(PrimaryState::is_up);
                modules::notify_loading(
                    engine,
                    host,
                    if is_up { LoadingSubevent::Ended } else { LoadingSubevent::Failed },
                );
            }
            LinkEvent::PartialResyncAccepted(replication_id) => {
                replication.complete_partial_resync(engine, replication_id)
            }
            LinkEvent::Disconnected(error) => replication.handle_link_error(engine, error),
            LinkEvent::Commands(commands) => {
                drop(replication);
                apply_commands(shared_replication, engine, host, commands, deadline_us);
            }
        }
    }
}

fn apply_commands(
    shared_replication: &SharedReplication,
    engine: &mut Engine,
    host: &mut dyn Host,
    mut commands: Bytes,
    deadline_us: i64,
) {
    let mut replication = shared_replication.borrow_mut();
    let client = replication.link_mut().and_then(|link| link.client).expect("the link is up");
    let (mut replayer, mut has_getack) = (std::mem::take(&mut replication.replayer), false);
    // Applying a job can start a snapshot, which records the stream's database.
    replication.replayer.db = replayer.db;
    drop(replication);
    engine.update_clock(host);
    let replay_result = replayer.replay_as_client(
        engine,
        host,
        client,
        (&commands).into(),
        Some(deadline_us),
        &mut |failure: ReplayFailure| {
            if failure.args.is_keyword(0, "replconf") {
                has_getack |= failure.args.is_keyword(1, "getack");
                return Ok(());
            }
            // The arguments are omitted because they may contain secrets.
            let command_name = crate::engine::format_excerpt(failure.args.at(0));
            Err(format!(
                "cannot apply the replicated command {command_name:?}: {}",
                failure.error.text().escape_debug()
            ))
        },
    );
    let mut replication = shared_replication.borrow_mut();
    replication.replayer = replayer;
    match replay_result {
        Ok(applied_len) => {
            replication.append_to_stream(engine, commands.split_to(applied_len));
            if let Some(link) = replication.link_mut() {
                link.unapplied_commands = commands;
                link.is_ack_requested |= has_getack;
                link.outcome.has_applied_commands = true;
            }
        }
        Err(reason) => {
            replication.history.invalidate();
            replication.disconnect_replicas(engine);
            replication.handle_link_error(engine, LinkErrorKind::Permanent.with_message(reason));
        }
    }
}

impl Replication {
    fn link_mut(&mut self) -> Option<&mut PrimaryLink> {
        self.primary_state.as_mut()?.link.as_mut()
    }

    /// Returns true if a command or snapshot from the primary could not be applied.
    pub fn is_stopped(&self) -> bool {
        self.primary_state.as_ref().is_some_and(|primary_state| primary_state.is_stopped)
    }

    /// Returns the milliseconds since the last contact with the primary over a link that was up, or `None` if no link
    /// was ever up or replication has stopped. `now` is on the monotonic clock.
    pub fn get_data_age_ms(&self, now: Millis) -> Option<Millis> {
        let primary_state = self.primary_state.as_ref().filter(|primary_state| !primary_state.is_stopped)?;
        Some(now - if primary_state.is_up() { primary_state.last_io_ms } else { primary_state.last_up_ms? })
    }

    /// Returns true if [`process_link_events`] can make progress.
    pub fn has_pending_events(&self, engine: &Engine, persistence: &Persistence) -> bool {
        let link = self.primary_state.as_ref().and_then(|primary_state| primary_state.link.as_ref());
        let link = link.filter(|link| match link.client {
            Some(client) if !link.unapplied_commands.is_empty() => !engine.is_replay_waiting(client),
            _ => !link.event_receiver.is_empty(),
        });
        link.is_some_and(|link| link.phase != LinkPhase::Up || !must_pause_stream_replay(engine, persistence))
    }

    fn poll_event(&mut self, engine: &Engine, persistence: &Persistence) -> Option<LinkEvent> {
        if self.link_mut()?.client.is_some_and(|client| engine.clients.get(client).is_none()) {
            return Some(LinkEvent::Disconnected(
                LinkErrorKind::Transient.with_message("the primary's client connection was killed"),
            ));
        }
        let link = self.has_pending_events(engine, persistence).then(|| self.link_mut())??;
        match std::mem::take(&mut link.unapplied_commands) {
            commands if commands.is_empty() => link.event_receiver.try_recv().ok(),
            commands => Some(LinkEvent::Commands(commands)),
        }
    }

    pub(super) fn open_link(&mut self, engine: &mut Engine, tls: Option<&TlsContext>) {
        let Some(primary_state) = &mut self.primary_state else { return };
        let is_retry_due = primary_state.retry_policy.retry_at_ms <= engine.monotonic_ms();
        if primary_state.link.is_none()
            && !primary_state.is_stopped
            && is_retry_due
            && !engine.admission.is_loading()
            && !engine.admission.is_shutting_down()
        {
            // Retries are not logged, so that an unreachable primary does not fill the log.
            if primary_state.last_error.is_none() {
                tracing::info!("Connecting to MASTER {}", primary_state.address);
            }
            let (stats, address) = (&mut primary_state.link_stats, primary_state.address.clone());
            stats.current_attempt_count += 1;
            stats.total_attempt_count += 1;
            stats.opened_at_ms = engine.monotonic_ms();
            match self.spawn_link_thread(engine, address, tls) {
                Ok(link) => self.primary_state.as_mut().expect("primary_state was checked above").link = Some(link),
                Err(error) => self.handle_link_error(engine, error.into()),
            }
        }
    }

    fn spawn_link_thread(
        &self,
        engine: &Engine,
        address: Endpoint,
        tls: Option<&TlsContext>,
    ) -> io::Result<PrimaryLink> {
        let (config, build_command) =
            (engine.config(), |args: &[&str]| Vec::from_iter(args.iter().map(|&it| Vec::from(it))));
        let (user, password): (&[u8], &[u8]) = (config.masteruser.as_ref(), config.masterauth.as_ref());
        let listening_port = if config.tls_replication && config.tls_port > 0 { config.tls_port } else { config.port };
        let announced_port =
            Some(config.replica_announce_port).filter(|&announced_port| announced_port > 0).unwrap_or(listening_port);
        let handshake_commands = [
            match (user, password) {
                (_, []) => None,
                ([], _) => Some(vec![b"AUTH".into(), password.into()]),
                _ => Some(vec![b"AUTH".into(), user.into(), password.into()]),
            },
            Some(build_command(&["REPLCONF", "listening-port", &announced_port.to_string()])),
            Some(&config.replica_announce_ip)
                .filter(|it| !it.is_empty())
                .map(|it| build_command(&["REPLCONF", "ip-address", it])),
            Some(build_command(&["REPLCONF", "capa", "eof", "capa", "psync2"])),
            // Valkey selects the RDB format by this version, and fails the sync if that format cannot represent its
            // data.
            Some(build_command(&["REPLCONF", "version", "9.2.0"])),
        ];
        let needs_full_sync =
            self.primary_state.as_ref().is_some_and(|primary_state| primary_state.retry_policy.needs_full_sync());
        if needs_full_sync {
            tracing::warn!("Requesting a full sync: partial resyncs repeatedly ended inside the same command");
        }
        let mut psync_command = match self.get_position().filter(|_| !needs_full_sync) {
            Some(position) => build_command(&["PSYNC", &position.id.to_string(), &(position.offset + 1).to_string()]),
            None => build_command(&["PSYNC", "?", "-1"]),
        };
        psync_command.extend(self.is_failing_over().then(|| "FAILOVER".into()));
        let (shared_state, (event_sender, event_receiver)) =
            (Arc::new(SharedLinkState::new()?), channel::bounded(EVENT_CHANNEL_CAPACITY));
        let link_thread = LinkThread {
            address,
            tls: tls.filter(|_| config.tls_replication).cloned(),
            timeout: Duration::from_secs(config.repl_timeout as u64),
            handshake_commands: handshake_commands.into_iter().flatten().collect(),
            psync_command,
            load_options: LoadOptions::from_engine(engine, true),
            shared_state: Arc::clone(&shared_state),
            event_sender,
            main_thread_notifier: Arc::clone(&self.notifier),
        };
        std::thread::Builder::new().name("primary_link".into()).spawn(move || link_thread.run())?;
        let (phase, last_ack, outcome) = (LinkPhase::Connecting, (0, None), LinkOutcome::default());
        Ok(PrimaryLink {
            shared_state,
            event_receiver,
            phase,
            socket_addresses: None,
            client: None,
            unapplied_commands: Bytes::new(),
            last_received_bytes: 0,
            last_ack,
            is_ack_requested: true,
            outcome,
        })
    }

    fn complete_full_sync(
        &mut self,
        engine: &mut Engine,
        persistence: &crate::persistence::SharedPersistence,
        replication_id: ReplicationId,
        offset: u64,
        dataset: Dataset,
    ) {
        let summary = match dataset.install_into(engine, &self.functions) {
            Ok(summary) => summary,
            Err(message) => return self.handle_link_error(engine, ReadError::from(message).into()),
        };
        tracing::info!("MASTER <-> REPLICA sync: Finished with success, {} keys loaded", summary.loaded_key_count);
        let db = find_aux_field(&summary.aux_fields, "repl-stream-db").and_then(|db| db.parse().ok());
        self.replayer.db = db.filter(|&db| db < engine.keyspace.databases().len()).unwrap_or(0);
        self.history.reset_to(replication_id, offset);
        self.disconnect_replicas(engine);
        let mut persistence = persistence.borrow_mut();
        persistence.restart_aof();
        persistence.last_load_summary = summary;
        self.mark_link_up(engine);
    }

    fn complete_partial_resync(&mut self, engine: &mut Engine, replication_id: Option<ReplicationId>) {
        if self.history.backlog.is_none()
            || self.primary_state.as_ref().is_some_and(|it| it.retry_policy.needs_full_sync())
        {
            let error = LinkErrorKind::Transient.with_message("unexpected +CONTINUE reply to a full sync request");
            return self.handle_link_error(engine, error);
        }
        tracing::info!("Successful partial resynchronization with master at offset {}", self.history.offset);
        if let Some(replication_id) = replication_id.filter(|&replication_id| replication_id != self.history.id) {
            self.history.shift_replication_id(replication_id);
            self.disconnect_replicas(engine);
        }
        self.mark_link_up(engine);
    }

    fn mark_link_up(&mut self, engine: &mut Engine) {
        let primary_state = self.primary_state.as_mut().expect("a link implies primary_state");
        (primary_state.last_error, primary_state.last_io_ms) = (None, engine.monotonic_ms());
        let link = primary_state.link.as_mut().expect("a sync event implies an open link");
        let [peer_address, local_address] =
            link.socket_addresses.expect("the Connected event sets socket_addresses").map(Address::Tcp);
        (link.phase, link.client) = (LinkPhase::Up, Some(engine.add_primary_client(peer_address, local_address)));
        link.outcome.was_up = true;
        let (stats, now) = (&mut primary_state.link_stats, engine.monotonic_ms());
        stats.synced_at_ms = now;
        stats.total_down_ms += now - primary_state.last_up_ms.unwrap_or(now);
        if link.outcome.has_started_full_sync {
            stats.full_sync_duration_ms = Some(now - stats.opened_at_ms);
        }
        self.end_failover(engine);
        self.update_restrictions(engine);
    }

    fn handle_link_error(&mut self, engine: &mut Engine, LinkError { message: reason, kind }: LinkError) {
        let mut outcome = self.link_mut().map(|link| link.outcome).unwrap_or_default();
        outcome.ended_inside_command = kind == LinkErrorKind::IncompleteCommand;
        self.close_link(engine);
        let primary_state = self.primary_state.as_mut().expect("a link error implies primary_state");
        if primary_state.last_error.as_ref() != Some(&reason) {
            tracing::warn!("Replication link to MASTER {} failed: {reason}", primary_state.address);
        }
        primary_state.retry_policy.record_failure(outcome, engine.monotonic_ms());
        if kind == LinkErrorKind::Permanent {
            primary_state.is_stopped = true;
            tracing::error!(
                "Replication stopped after a permanent error. Run REPLICAOF to restart it with a full sync"
            );
        }
        let failover_error = format!("the target replica was not promoted: {reason}");
        primary_state.last_error = Some(reason);
        self.abort_failover(engine, &failover_error);
        self.update_restrictions(engine);
    }

    pub(super) fn close_link(&mut self, engine: &mut Engine) {
        let Some(primary_state) = &mut self.primary_state else { return };
        let Some(PrimaryLink { shared_state, event_receiver, client, .. }) = primary_state.link.take() else { return };
        shared_state.request_close();
        // The channel may hold an entire dataset, so it is dropped on a BIO thread.
        self.disk_io.submit(JobQueue::Close, || drop(event_receiver));
        if client.is_some() {
            primary_state.link_stats.current_attempt_count = 0;
        }
        primary_state.last_up_ms = client.map(|_| engine.monotonic_ms()).or(primary_state.last_up_ms);
        client
            .filter(|&client| engine.clients.get(client).is_some())
            .inspect(|&client| engine.disconnect_client(client));
    }

    /// Sends `REPLCONF ACK` after a GETACK, when the fsynced AOF offset has advanced, and every `ACK_INTERVAL_MS`.
    pub fn send_ack_if_needed(&mut self, engine: &Engine, persistence: &mut Persistence) {
        let (Some(primary_state), now, history) = (&mut self.primary_state, engine.monotonic_ms(), &self.history)
        else {
            return;
        };
        let Some(link) = &mut primary_state.link else { return };
        let received_bytes = link.shared_state.received_bytes.load(Ordering::Relaxed);
        if received_bytes != link.last_received_bytes {
            self.stats.input_bytes += received_bytes - std::mem::replace(&mut link.last_received_bytes, received_bytes);
            primary_state.last_io_ms = now;
        }
        let is_heartbeat_due = now - link.last_ack.0 >= ACK_INTERVAL_MS;
        if link.phase != LinkPhase::Up {
            if is_heartbeat_due && matches!(link.phase, LinkPhase::ReceivingSnapshot(_)) {
                link.last_ack.0 = now;
                link.shared_state.queue_keepalive();
                // The link thread reports socket errors.
                _ = link.shared_state.flush();
            }
            return;
        }
        let aof_offset = match persistence.is_synced(engine.keyspace.commit_tracker.last_changed_segment()) {
            true => Some(history.offset),
            false => history
                .find_last_checkpoint(|checkpoint| persistence.is_synced(checkpoint.segment))
                .map(|checkpoint| checkpoint.offset),
        };
        let has_aof_offset_advanced = aof_offset > link.last_ack.1
            && history.checkpoints.back().is_some_and(|last_checkpoint| Some(last_checkpoint.offset) > link.last_ack.1);
        if std::mem::take(&mut link.is_ack_requested) || has_aof_offset_advanced || is_heartbeat_due {
            let mut ack_command = vec!["REPLCONF".to_owned(), "ACK".to_owned(), history.offset.to_string()];
            ack_command.extend(aof_offset.into_iter().flat_map(|offset| ["FACK".to_owned(), offset.to_string()]));
            link.shared_state.queue_command(&ack_command);
            link.last_ack = (now, aof_offset);
            if is_heartbeat_due {
                _ = link.shared_state.flush();
            }
        }
    }
}
