//! The destination's two connections to the source, each with its own thread.
//!
//! The main channel's thread performs the handshake, and then copies the stream to a [`Spool`]. The snapshot channel's
//! thread passes the commands of the snapshot to the main thread, and then those in the spool.

use std::convert::Infallible;
use std::io::{self, BufRead, BufReader, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use crossbeam::channel::{self, Receiver, Sender};

use super::protocol::{MAIN_CHANNEL, SNAPSHOT_CHANNEL};
use super::task::{MigrationTask, TaskState};
use crate::config::Endpoint;
use crate::engine::{INTERNAL_USER, InternalSecret};
use crate::net::TlsContext;
use crate::notifier::Notifier;
use crate::replication::{
    PrimaryConnection, READ_BUFFER_BYTES, SharedLinkState, Spool, SpoolGuard, SpoolReader, SpoolWriter, read_commands,
    read_line,
};

const EVENT_CHANNEL_CAPACITY: usize = 8;

pub enum ImportEvent {
    /// The handshake has reached this state.
    Handshake(TaskState),
    /// Complete commands: of the snapshot until `SnapshotChannelClosed`, and of the stream after it.
    Commands(Bytes),
    /// The snapshot channel has ended with this error, which is expected after SNAPSHOT-EOF.
    SnapshotChannelClosed(String),
}

/// How to connect to the source.
pub struct SourceConnector {
    pub address: Endpoint,
    /// `Some` with `tls-replication`.
    pub tls: Option<TlsContext>,
    pub secret: InternalSecret,
    pub timeout: Duration,
}

/// The state that the main thread shares with the two threads.
struct SharedImportState {
    main_channel: Arc<SharedLinkState>,
    snapshot_channel: Arc<SharedLinkState>,
    /// The stream that has not been passed to the main thread. It is closed with the error of the main channel.
    stream_spool: Arc<Spool>,
    received_stream_bytes: AtomicU64,
    main_thread_notifier: Arc<Notifier>,
}

/// The main thread's handle to the connections. Dropping it closes them.
pub struct ImportLink {
    shared_state: Arc<SharedImportState>,
    pub event_receiver: Receiver<ImportEvent>,
    pub stream_spool: SpoolGuard,
}

impl ImportLink {
    /// Connects in the background, and requests the slots of `task`.
    pub fn open(
        connector: SourceConnector,
        task: &MigrationTask,
        stream_spool: SpoolGuard,
        main_thread_notifier: Arc<Notifier>,
    ) -> io::Result<Self> {
        let shared_state = Arc::new(SharedImportState {
            main_channel: Arc::new(SharedLinkState::new()?),
            snapshot_channel: Arc::new(SharedLinkState::new()?),
            stream_spool: Arc::clone(&stream_spool.0),
            received_stream_bytes: AtomicU64::new(0),
            main_thread_notifier,
        });
        let (event_sender, event_receiver) = channel::bounded(EVENT_CHANNEL_CAPACITY);
        let slot_args = task.slots.iter_ranges().flat_map(|range| [*range.start(), *range.end()]);
        let session = Arc::new(ImportSession {
            connector,
            task_id: task.id.clone(),
            node_id: task.destination.to_string(),
            slot_args: slot_args.map(|slot| slot.to_string()).collect(),
            shared_state: Arc::clone(&shared_state),
            event_sender,
        });
        thread::Builder::new().name("import_stream".into()).spawn(move || session.run_main_channel())?;
        Ok(Self { shared_state, event_receiver, stream_spool })
    }

    pub fn get_received_stream_bytes(&self) -> u64 {
        self.shared_state.received_stream_bytes.load(Ordering::Relaxed)
    }

    /// Returns the bytes received on the snapshot channel, including keepalives.
    pub fn get_received_snapshot_bytes(&self) -> u64 {
        self.shared_state.snapshot_channel.received_bytes.load(Ordering::Relaxed)
    }

    pub fn send_ack(&self, state: TaskState, offset: u64) {
        let main_channel = &self.shared_state.main_channel;
        main_channel.queue_command(&["CLUSTER", "SYNCSLOTS", "ACK", state.name(), &offset.to_string()]);
    }

    pub fn close_snapshot_channel(&self) {
        self.shared_state.snapshot_channel.request_close();
    }
}

impl Drop for ImportLink {
    fn drop(&mut self) {
        self.shared_state.main_channel.request_close();
        self.close_snapshot_channel();
    }
}

/// One connection to the source.
struct Channel<'a> {
    input: BufReader<PrimaryConnection>,
    link_state: &'a SharedLinkState,
}

impl Channel<'_> {
    /// Sends `command`, and fails unless the reply is `expected_reply`.
    fn send_request(&mut self, command: &[&[u8]], expected_reply: &str) -> io::Result<()> {
        self.link_state.queue_command(command);
        match read_line(&mut self.input)? {
            reply if reply.starts_with(expected_reply) => Ok(()),
            reply => {
                Err(io::Error::other(format!("the source replied to {} with {reply:?}", command[0].escape_ascii())))
            }
        }
    }

    fn authenticate(&mut self, secret: &InternalSecret) -> io::Result<()> {
        self.send_request(&[b"AUTH", INTERNAL_USER, secret], "+OK")
    }

    fn send_syncslots<'s>(&mut self, args: impl IntoIterator<Item = &'s str>, expected_reply: &str) -> io::Result<()> {
        let command = ["CLUSTER", "SYNCSLOTS"].into_iter().chain(args).map(str::as_bytes);
        self.send_request(&Vec::from_iter(command), expected_reply)
    }
}

/// The state of the two threads.
struct ImportSession {
    connector: SourceConnector,
    task_id: String,
    node_id: String,
    slot_args: Vec<String>,
    shared_state: Arc<SharedImportState>,
    event_sender: Sender<ImportEvent>,
}

impl ImportSession {
    fn send_event(&self, event: ImportEvent) -> io::Result<()> {
        self.event_sender.send(event).map_err(|_| io::Error::other("the import has ended"))?;
        self.shared_state.main_thread_notifier.notify();
        Ok(())
    }

    fn connect<'a>(&self, link_state: &'a Arc<SharedLinkState>) -> io::Result<Channel<'a>> {
        let SourceConnector { address, tls, timeout, .. } = &self.connector;
        let mut connection = PrimaryConnection::connect(address, tls.as_ref(), *timeout, Arc::clone(link_state))?;
        // The stream may be idle for the whole snapshot. `ImportProtocol` detects timeouts.
        connection.disable_read_timeout();
        Ok(Channel { input: BufReader::with_capacity(READ_BUFFER_BYTES, connection), link_state })
    }

    /// Ends the import with `error`, unless it has already ended.
    fn report_error(&self, error: impl std::fmt::Display) {
        self.shared_state.stream_spool.close(Err(format!("{MAIN_CHANNEL} - {error}")));
        self.shared_state.main_thread_notifier.notify();
    }

    fn run_main_channel(self: Arc<Self>) {
        let Err(error) = self.receive_stream();
        self.report_error(error);
    }

    fn receive_stream(self: &Arc<Self>) -> io::Result<Infallible> {
        let mut channel = self.connect(&self.shared_state.main_channel)?;
        self.send_event(ImportEvent::Handshake(TaskState::AuthReply))?;
        channel.authenticate(&self.connector.secret)?;
        self.send_event(ImportEvent::Handshake(TaskState::HandshakeReply))?;
        channel.send_syncslots(["CONF", "NODE-ID", &self.node_id], "+OK")?;
        self.send_event(ImportEvent::Handshake(TaskState::SyncSlotsReply))?;
        let sync_args = ["SYNC", &self.task_id].into_iter().chain(self.slot_args.iter().map(String::as_str));
        channel.send_syncslots(sync_args, "+RDBCHANNELSYNCSLOTS")?;
        self.send_event(ImportEvent::Handshake(TaskState::InitSnapshotChannel))?;
        let session = Arc::clone(self);
        thread::Builder::new().name("import_snapshot".into()).spawn(move || session.run_snapshot_channel())?;

        let spool = Arc::clone(&self.shared_state.stream_spool);
        let mut writer = SpoolWriter::new(vec![(spool, Duration::ZERO)], self.connector.timeout);
        loop {
            let received_bytes = channel.input.fill_buf()?;
            let len = received_bytes.len();
            self.shared_state.received_stream_bytes.fetch_add(len as u64, Ordering::Relaxed);
            writer.write_all(received_bytes)?;
            channel.input.consume(len);
        }
    }

    fn run_snapshot_channel(&self) {
        let Err(error) = self.receive_snapshot();
        if self.send_event(ImportEvent::SnapshotChannelClosed(format!("{SNAPSHOT_CHANNEL} - {error}"))).is_ok() {
            let Err(error) = self.forward_commands(SpoolReader::new(&self.shared_state.stream_spool));
            self.report_error(error);
        }
    }

    fn receive_snapshot(&self) -> io::Result<Infallible> {
        let mut channel = self.connect(&self.shared_state.snapshot_channel)?;
        channel.authenticate(&self.connector.secret)?;
        channel.send_syncslots(["RDBCHANNEL", &self.task_id], "+SLOTSSNAPSHOT")?;
        self.send_event(ImportEvent::Handshake(TaskState::AccumulateBuffer))?;
        self.forward_commands(channel.input)
    }

    fn forward_commands(&self, input: impl BufRead) -> io::Result<Infallible> {
        read_commands(input, |commands| self.send_event(ImportEvent::Commands(commands)))
            .map_err(|error| io::Error::other(error.message))
    }
}
