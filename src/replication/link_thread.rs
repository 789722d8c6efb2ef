//! The replica's thread for one connection to its primary. It connects, performs the handshake, reads the RDB file of a
//! full sync, and then passes complete commands and transactions to the main thread.

use std::convert::Infallible;
use std::io::{self, BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, str};

use bytes::Bytes;
use crossbeam::channel::Sender;

use super::primary_connection::{PrimaryConnection, SharedLinkState};
use crate::config::Endpoint;
use crate::engine::CommandBoundaryScanner;
use crate::net::TlsContext;
use crate::notifier::Notifier;
use crate::persistence::{Dataset, LoadOptions, ReadError, ReplicationId};

pub const READ_BUFFER_BYTES: usize = 128 * 1024;
const MAX_LINE_BYTES: u64 = 4096;

pub(super) enum LinkEvent {
    Connected([SocketAddr; 2]),
    /// The RDB transfer has started. Holds its length, if known.
    FullSyncStarted(Option<u64>),
    FullSyncLoaded(ReplicationId, u64, Box<Dataset>),
    /// The primary replied `+CONTINUE`, optionally with a new replication ID.
    PartialResyncAccepted(Option<ReplicationId>),
    Commands(Bytes),
    Disconnected(LinkError),
}

/// The error that ended a link to the primary.
pub struct LinkError {
    pub message: String,
    pub kind: LinkErrorKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LinkErrorKind {
    /// Another attempt may succeed.
    Transient,
    /// Like `Transient`, but the link ended inside a command or transaction of the stream.
    IncompleteCommand,
    /// The primary has data that this server cannot load, so every attempt would fail.
    Permanent,
}

impl LinkErrorKind {
    pub fn with_message(self, message: impl ToString) -> LinkError {
        LinkError { message: message.to_string(), kind: self }
    }
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        LinkErrorKind::Transient.with_message(error)
    }
}

impl From<ReadError> for LinkError {
    fn from(error: ReadError) -> Self {
        let error_kind = if error.is_transient { LinkErrorKind::Transient } else { LinkErrorKind::Permanent };
        error_kind.with_message(format_args!("cannot load the primary's RDB snapshot: {}", error.message))
    }
}

pub(super) struct LinkThread {
    pub address: Endpoint,
    /// `Some` with `tls-replication`.
    pub tls: Option<TlsContext>,
    pub timeout: Duration,
    /// The commands sent before PSYNC. Error replies are ignored, except to AUTH.
    pub handshake_commands: Vec<Vec<Vec<u8>>>,
    pub psync_command: Vec<Vec<u8>>,
    pub load_options: LoadOptions,
    pub shared_state: Arc<SharedLinkState>,
    pub event_sender: Sender<LinkEvent>,
    pub main_thread_notifier: Arc<Notifier>,
}

/// Reads a reply that consists of one line.
pub fn read_line(input: &mut impl BufRead) -> io::Result<String> {
    loop {
        let mut line = Vec::new();
        input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            return Err(io::Error::other("the primary's reply is not a valid line"));
        }
        // A primary sends empty lines as keepalives until its reply is ready.
        if !line.trim_ascii().is_empty() {
            return Ok(String::from_utf8_lossy(line.trim_ascii()).into_owned());
        }
    }
}

fn build_unexpected_reply_error(command_name: &str, reply: &str) -> LinkError {
    let hint = if reply.starts_with("-NOAUTH") { ". Set `masterauth` to the primary's password" } else { "" };
    LinkErrorKind::Transient.with_message(format_args!("the primary replied to {command_name} with {reply:?}{hint}"))
}

/// Returns true if `reply` to AUTH means that the primary has no password, so the link needs no authentication.
fn is_no_password_error(reply: &str) -> bool {
    reply.starts_with("-ERR")
        && ["without any password configured", "no password is set"].iter().any(|it| reply.contains(it))
}

impl LinkThread {
    pub fn run(self) {
        let Err(error) = self.sync_with_primary();
        let _ = self.send_event(LinkEvent::Disconnected(error));
    }

    fn send_event(&self, event: LinkEvent) -> io::Result<()> {
        self.event_sender.send(event).map_err(|_| io::Error::other("the replication link was closed"))?;
        self.main_thread_notifier.notify();
        Ok(())
    }

    fn sync_with_primary(&self) -> Result<Infallible, LinkError> {
        let connection =
            PrimaryConnection::connect(&self.address, self.tls.as_ref(), self.timeout, Arc::clone(&self.shared_state))?;
        self.send_event(LinkEvent::Connected(connection.socket_addresses))?;
        let mut input = BufReader::with_capacity(READ_BUFFER_BYTES, connection);
        self.handshake_commands.iter().for_each(|command| self.shared_state.queue_command(command));
        for command in &self.handshake_commands {
            let reply = read_line(&mut input)?;
            let has_auth_failed = command[0] == b"AUTH" && reply.starts_with('-') && !is_no_password_error(&reply);
            if !reply.starts_with(['+', '-']) || has_auth_failed {
                return Err(build_unexpected_reply_error(&String::from_utf8_lossy(&command[0]), &reply));
            }
        }
        self.shared_state.queue_command(&self.psync_command);
        let reply = read_line(&mut input)?;
        let (mut fields, build_error) = (reply.split(' '), || build_unexpected_reply_error("PSYNC", &reply));
        match (fields.next(), fields.next().map(ReplicationId::parse), fields.next().map(str::parse::<i64>)) {
            (Some("+CONTINUE"), replication_id @ (None | Some(Some(_))), _) => {
                self.send_event(LinkEvent::PartialResyncAccepted(replication_id.flatten()))?
            }
            (Some("+FULLRESYNC"), Some(Some(replication_id)), Some(Ok(offset @ 0..))) => self.send_event(
                LinkEvent::FullSyncLoaded(replication_id, offset as u64, Box::new(self.read_snapshot(&mut input)?)),
            )?,
            _ => return Err(build_error()),
        }
        read_commands(input, |commands| self.send_event(LinkEvent::Commands(commands)))
    }

    fn read_snapshot(&self, input: &mut impl BufRead) -> Result<Dataset, LinkError> {
        let header = read_line(input)?;
        let eof_marker = header.strip_prefix("$EOF:");
        let len = header.strip_prefix('$').and_then(|len| len.parse().ok());
        if eof_marker.is_none() && len.is_none() {
            return Err(build_unexpected_reply_error("PSYNC", &header));
        }
        self.send_event(LinkEvent::FullSyncStarted(len))?;
        let mut body = input.take(len.unwrap_or(u64::MAX));
        let dataset = Dataset::read_snapshot(&mut body, self.load_options, &self.shared_state.load_progress)?;
        let mut trailer = vec![0; eof_marker.map_or(0, str::len)];
        body.read_exact(&mut trailer)?;
        let is_complete = eof_marker.map_or(body.limit() == 0, |marker| marker.as_bytes() == trailer);
        if is_complete {
            Ok(dataset)
        } else {
            Err(io::Error::other("the primary's RDB snapshot does not end at the announced length or EOF mark").into())
        }
    }
}

/// Passes the complete commands and transactions in `input` to `send_commands`, until either fails.
pub fn read_commands(
    mut input: impl BufRead,
    send_commands: impl Fn(Bytes) -> io::Result<()>,
) -> Result<Infallible, LinkError> {
    let (mut buffer, mut scanner) = (Vec::new(), CommandBoundaryScanner::default());
    loop {
        let error_kind = if buffer.is_empty() { LinkErrorKind::Transient } else { LinkErrorKind::IncompleteCommand };
        let received_bytes = input.fill_buf().map_err(|error| error_kind.with_message(error))?;
        buffer.extend_from_slice(received_bytes);
        let len = received_bytes.len();
        input.consume(len);
        let (complete_len, parse_error) = scanner.scan_complete_prefix(&buffer);
        if complete_len > 0 {
            let incomplete_suffix = buffer.split_off(complete_len);
            send_commands(mem::replace(&mut buffer, incomplete_suffix).into())?;
        }
        if let Some((_, reason)) = parse_error {
            return Err(
                LinkErrorKind::IncompleteCommand.with_message(format_args!("corrupt replication stream: {reason}"))
            );
        }
    }
}
