//! The blocking connections that MIGRATE opens to other servers. They are cached for `IDLE_TIMEOUT` for later calls.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::connect_tcp;
use super::tls::{BlockingStream, TlsContext};

const MAX_CACHED_SOCKETS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: u64 = 64 * 1024;

/// The address of another server, as given in a command's arguments, and the IO timeout.
pub struct PeerEndpoint<'a> {
    pub host: &'a [u8],
    pub port: &'a [u8],
    /// The maximum time without progress. Must not be zero.
    pub timeout: Duration,
}

/// A failed request to a [`PeerEndpoint`].
#[derive(Clone, Copy, Debug)]
pub struct PeerError {
    /// True if the whole request was sent before the failure.
    pub was_sent: bool,
    /// True if the request timed out.
    pub timed_out: bool,
}

struct CachedConnection {
    /// `host:port`, as specified in the command.
    address: String,
    stream: BufReader<BlockingStream>,
    last_used_at: Instant,
}

/// Blocking requests of one command to one other server.
pub trait PeerSession {
    /// Sends `request` to `peer`, and blocks until one line is read into each element of `replies`. After a success,
    /// the next call uses the same connection.
    fn send_request(&mut self, peer: &PeerEndpoint, request: &[u8], replies: &mut [Vec<u8>]) -> Result<(), PeerError>;
}

/// The idle connections, least recently used first. Clones share them.
#[derive(Clone, Default)]
pub struct MigrateSocketCache(Arc<Mutex<VecDeque<CachedConnection>>>);

impl MigrateSocketCache {
    fn lock(&self) -> MutexGuard<'_, VecDeque<CachedConnection>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn connection_count(&self) -> usize {
        self.lock().len()
    }

    pub fn close_idle_connections(&self) {
        self.lock().retain(|connection| connection.last_used_at.elapsed() < IDLE_TIMEOUT);
    }

    /// Returns a session that takes its connection from this cache, and returns it when it is dropped.
    pub fn open_session(&self, tls: Option<TlsContext>) -> impl PeerSession + use<> {
        CachedSession { cache: self.clone(), tls, connection: None }
    }

    fn take_connection(&self, address: &str) -> Option<CachedConnection> {
        let mut connections = self.lock();
        connections.iter().position(|it| it.address == address).and_then(|index| connections.remove(index))
    }
}

struct CachedSession {
    cache: MigrateSocketCache,
    tls: Option<TlsContext>,
    /// The connection of the last request, if that succeeded.
    connection: Option<CachedConnection>,
}

impl PeerSession for CachedSession {
    fn send_request(&mut self, peer: &PeerEndpoint, request: &[u8], replies: &mut [Vec<u8>]) -> Result<(), PeerError> {
        let build_error = |was_sent, error: io::Error| PeerError {
            was_sent,
            timed_out: matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock),
        };
        let mut connection = self.write_request(peer, request).map_err(|error| build_error(false, error))?;
        for reply in replies {
            *reply = read_line(&mut connection.stream).map_err(|error| build_error(true, error))?;
        }
        self.connection = Some(connection);
        Ok(())
    }
}

impl Drop for CachedSession {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            let mut connections = self.cache.lock();
            if connections.len() == MAX_CACHED_SOCKETS {
                connections.pop_front();
            }
            connections.push_back(CachedConnection { last_used_at: Instant::now(), ..connection });
        }
    }
}

impl CachedSession {
    fn write_request(&mut self, peer: &PeerEndpoint, request: &[u8]) -> io::Result<CachedConnection> {
        let address = format!("{}:{}", String::from_utf8_lossy(peer.host), String::from_utf8_lossy(peer.port));
        let open_connection = self.connection.take().or_else(|| self.cache.take_connection(&address));
        let mut connection = match open_connection.filter(|it| it.stream.get_ref().is_tls() == self.tls.is_some()) {
            Some(connection) => connection,
            None => {
                let stream = BlockingStream::new(connect_tcp(&address, peer.timeout)?, self.tls.as_ref())?;
                CachedConnection { stream: BufReader::new(stream), address, last_used_at: Instant::now() }
            }
        };
        let stream = connection.stream.get_mut();
        stream.socket().set_read_timeout(Some(peer.timeout))?;
        stream.socket().set_write_timeout(Some(peer.timeout))?;
        stream.write_all(request)?;
        Ok(connection)
    }
}

fn read_line(stream: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    stream.take(MAX_REPLY_BYTES).read_until(b'\n', &mut line)?;
    let line = line.strip_suffix(b"\r\n").filter(|line| !line.is_empty());
    line.map(<[u8]>::to_vec).ok_or(ErrorKind::InvalidData.into())
}
