//! A socket to a primary, of its replica or of the destination of a slot migration. A link thread reads it, and both
//! that thread and the main thread write to it.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use crate::config::Endpoint;
use crate::event_loop::{Backend, EventLoop, Interest};
use crate::net::{SocketStream, TlsContext, connect_tcp};
use crate::notifier::Notifier;
use crate::persistence::LoadProgress;
use crate::persistence::disk::lock_mutex;
use crate::protocol::encode_command;

/// The duration of one poll of a read without a timeout.
const IDLE_POLL_DURATION: Duration = Duration::from_secs(3600);

/// The connection state that the main thread and the link thread share. Both queue output. The link thread sends it,
/// except for heartbeats, which must also be sent while that thread decodes a snapshot or waits for the main thread.
pub struct SharedLinkState {
    output_buffer: Mutex<Vec<u8>>,
    /// Set once the socket has connected. A weak reference, so that the socket closes when the link thread exits.
    stream: OnceLock<Weak<Mutex<SocketStream>>>,
    /// Wakes the link thread.
    notifier: Notifier,
    /// The total bytes received from the primary.
    pub received_bytes: AtomicU64,
    pub load_progress: LoadProgress,
}

impl SharedLinkState {
    pub fn new() -> io::Result<Self> {
        let (output_buffer, stream, received_bytes, load_progress) = Default::default();
        Ok(Self { output_buffer, stream, notifier: Notifier::new()?, received_bytes, load_progress })
    }

    pub fn queue_command(&self, command: &[impl AsRef<[u8]>]) {
        encode_command(&mut lock_mutex(&self.output_buffer), command.iter().map(AsRef::as_ref));
        self.notifier.notify();
    }

    /// Queues the newline that a replica sends as a keepalive while it loads a snapshot.
    pub fn queue_keepalive(&self) {
        lock_mutex(&self.output_buffer).push(b'\n');
    }

    /// Writes as much of `output_buffer` as the socket accepts. Returns true if output remains.
    pub fn flush(&self) -> io::Result<bool> {
        let mut output_buffer = lock_mutex(&self.output_buffer);
        if let Some(stream) = self.stream.get().and_then(Weak::upgrade) {
            let slices = &[IoSlice::new(&output_buffer)][..usize::from(!output_buffer.is_empty())];
            let written_bytes = lock_mutex(&stream).write(slices)?;
            output_buffer.drain(..written_bytes);
        }
        Ok(!output_buffer.is_empty())
    }

    pub fn request_close(&self) {
        self.load_progress.is_cancelled.store(true, Ordering::SeqCst);
        self.notifier.notify();
    }

    fn is_close_requested(&self) -> bool {
        self.load_progress.is_cancelled.load(Ordering::SeqCst)
    }
}

/// A connection to a primary. A read blocks until input arrives, and meanwhile sends the output queued in
/// [`SharedLinkState`].
pub struct PrimaryConnection {
    /// The peer address and the local address.
    pub socket_addresses: [SocketAddr; 2],
    event_loop: EventLoop<Arc<SharedLinkState>>,
    /// Locked only for non-blocking calls.
    stream: Arc<Mutex<SocketStream>>,
    shared_state: Arc<SharedLinkState>,
    read_timeout: Option<Duration>,
    input: Vec<u8>,
    read_offset: usize,
}

impl PrimaryConnection {
    /// Connects to `address`. `timeout` applies to the connect and to each read.
    pub fn connect(
        address: &Endpoint,
        tls: Option<&TlsContext>,
        timeout: Duration,
        shared_state: Arc<SharedLinkState>,
    ) -> io::Result<Self> {
        let socket = connect_tcp((address.host.as_str(), address.port), timeout)?;
        let socket_addresses = [socket.peer_addr()?, socket.local_addr()?];
        socket.set_nonblocking(true)?;
        let stream = SocketStream::new_outbound(socket.into(), tls)?;
        let mut event_loop = EventLoop::new(Backend::default())?;
        event_loop.on_readable(
            shared_state.notifier.fd(),
            Rc::new(|_, shared_state: &mut Arc<SharedLinkState>, _| shared_state.notifier.drain()),
        )?;
        event_loop.on_readable(stream.as_raw_fd(), Rc::new(|_, _, _| {}))?;
        let stream = Arc::new(Mutex::new(stream));
        _ = shared_state.stream.set(Arc::downgrade(&stream));
        let read_timeout = Some(timeout);
        Ok(Self { socket_addresses, event_loop, stream, shared_state, read_timeout, input: Vec::new(), read_offset: 0 })
    }

    /// Makes a read wait until there is input, or until [`SharedLinkState::request_close`].
    pub fn disable_read_timeout(&mut self) {
        self.read_timeout = None;
    }

    /// Flushes output and reads up to `max_bytes`. If no input is available, waits for an event until `deadline`.
    fn poll_socket(&mut self, max_bytes: usize, deadline: Option<Instant>) -> io::Result<()> {
        self.shared_state.notifier.prepare_to_sleep();
        if self.shared_state.is_close_requested() {
            return Err(io::Error::other("the replication link was closed"));
        }
        let has_output = self.shared_state.flush()?;
        self.input.reserve(max_bytes);
        lock_mutex(&self.stream).read_into(&mut self.input, max_bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("connection closed by the primary"),
            _ => error,
        })?;
        if self.input.is_empty() {
            let fd = lock_mutex(&self.stream).as_raw_fd();
            let interest = lock_mutex(&self.stream).get_interest(true, has_output);
            match interest.contains(Interest::WRITABLE) {
                true => self.event_loop.on_writable(fd, Rc::new(|_, _, _| {}))?,
                false => self.event_loop.remove(fd, Interest::WRITABLE),
            }
            let remaining_time =
                deadline.map_or(Some(IDLE_POLL_DURATION), |deadline| deadline.checked_duration_since(Instant::now()));
            let remaining_time =
                remaining_time.ok_or_else(|| io::Error::other("no data received within repl-timeout"))?;
            self.event_loop.poll_files(&mut self.shared_state, remaining_time)?;
        }
        self.shared_state.notifier.mark_awake();
        Ok(())
    }
}

/// End of input is an error, because a replication stream is unbounded.
impl Read for PrimaryConnection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.read_offset == self.input.len() {
            self.input.clear();
            self.read_offset = 0;
            let deadline = self.read_timeout.map(|timeout| Instant::now() + timeout);
            while self.input.is_empty() {
                self.poll_socket(buffer.len().max(1), deadline)?;
            }
            self.shared_state.received_bytes.fetch_add(self.input.len() as u64, Ordering::Relaxed);
        }
        let read_bytes = (&self.input[self.read_offset..]).read(buffer)?;
        self.read_offset += read_bytes;
        Ok(read_bytes)
    }
}
