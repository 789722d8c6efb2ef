//! The TLS session of one connection. It uses rustls's unbuffered API, so an idle connection holds its keys but no
//! buffers.
//!
//! Records are decrypted in a thread-local buffer; only a partially received record is stored. Encrypted output is
//! stored only if the kernel does not accept it, and nothing more is encrypted until it is flushed.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;

use rustls::CommonState;
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};

use super::{TlsContext, get_placeholder_server_name};
use crate::net::stream::{READ_BUFFER_BYTES, RawSocket};

/// The maximum plaintext length of a TLS record.
const MAX_RECORD_BYTES: usize = 16 * 1024;
/// An upper bound on the bytes that any cipher suite adds to a record.
const RECORD_OVERHEAD_BYTES: usize = 32;
/// The amount of plaintext encrypted per system call.
const WRITE_CHUNK_BYTES: usize = 4 * MAX_RECORD_BYTES;
/// One write stops after this many bytes, so that other connections are not starved.
const MAX_BYTES_PER_WRITE: usize = 16 * WRITE_CHUNK_BYTES;
/// The maximum total size of the records of an incomplete handshake message.
const MAX_PARTIAL_INPUT_BYTES: usize = 128 * 1024;
/// The start of the plaintext in the page-aligned `PLAINTEXT_BUFFER`. rustls copies a record's plaintext to five bytes
/// after a page boundary. On AMD Zen 3 and 4, glibc's `memcpy` can be 25 times slower if the destination's page offset
/// is just above the source's, as it would be for page-aligned plaintext.
const PLAINTEXT_OFFSET: usize = 2048;

thread_local! {
    /// Output is gathered here, so that short parts share a record and a system call.
    static PLAINTEXT_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; PLAINTEXT_OFFSET + WRITE_CHUNK_BYTES]);
    static RECORD_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

enum TlsConnection {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
}

/// The operation to perform after rustls has completed its pending handshake and protocol work.
enum TlsOperation<'a> {
    Decrypt(&'a mut Vec<u8>),
    Encrypt(&'a [u8]),
    Close,
}

#[derive(PartialEq, Eq)]
enum StepResult {
    Continue,
    PeerClosed,
    Done,
}

pub struct TlsSession {
    connection: TlsConnection,
    /// Received bytes that do not yet form a complete record or handshake message.
    partial_input: Vec<u8>,
    /// Encrypted bytes that the kernel has not yet accepted.
    pending_output: Vec<u8>,
    has_peer_closed: bool,
    has_failed: bool,
}

fn to_invalid_data_error(error: impl std::error::Error + Send + Sync + 'static) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error)
}

impl TlsSession {
    fn new(connection: TlsConnection) -> Self {
        Self {
            connection,
            partial_input: Vec::new(),
            pending_output: Vec::new(),
            has_peer_closed: false,
            has_failed: false,
        }
    }

    pub fn accept(tls: &TlsContext) -> io::Result<Self> {
        Ok(Self::new(TlsConnection::Server(
            UnbufferedServerConnection::new(Arc::clone(&tls.server_config)).map_err(to_invalid_data_error)?,
        )))
    }

    pub fn connect(tls: &TlsContext) -> io::Result<Self> {
        let client = UnbufferedClientConnection::new(Arc::clone(&tls.client_config), get_placeholder_server_name())
            .map_err(to_invalid_data_error)?;
        let mut session = Self::new(TlsConnection::Client(client));
        session.process_records(&mut [], TlsOperation::Encrypt(&[]))?;
        Ok(session)
    }

    fn common_state(&self) -> &CommonState {
        match &self.connection {
            TlsConnection::Server(connection) => connection,
            TlsConnection::Client(connection) => connection,
        }
    }

    pub fn wants_write(&self, has_output: bool) -> bool {
        !self.pending_output.is_empty() || (has_output && !self.common_state().is_handshaking())
    }

    pub fn memory_usage(&self) -> usize {
        self.partial_input.capacity() + self.pending_output.capacity()
    }

    pub fn read_into(&mut self, socket: &RawSocket, buffer: &mut Vec<u8>, max_bytes: usize) -> io::Result<usize> {
        if self.has_peer_closed {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let initial_len = buffer.len();
        RECORD_BUFFER.with_borrow_mut(|records| {
            records.clone_from(&self.partial_input);
            records.reserve(READ_BUFFER_BYTES);
            if socket.read_into(records, max_bytes.clamp(MAX_RECORD_BYTES, READ_BUFFER_BYTES))? > 0 {
                let consumed_bytes = self.process_records(records, TlsOperation::Decrypt(buffer))?;
                self.partial_input = records[consumed_bytes..].to_vec();
            }
            io::Result::Ok(())
        })?;
        if self.has_peer_closed {
            // The next read reports end of input, after this read has returned its data.
            socket.shutdown_read();
        } else if self.partial_input.len() > MAX_PARTIAL_INPUT_BYTES {
            return Err(io::Error::new(ErrorKind::InvalidData, "the TLS handshake is too large"));
        }
        self.flush(socket)?;
        Ok(buffer.len() - initial_len)
    }

    pub fn write(&mut self, socket: &RawSocket, slices: &[IoSlice]) -> io::Result<usize> {
        let mut parts = slices.iter().map(|slice| &**slice);
        let (mut current_part, mut written_bytes) = (&[][..], 0);
        PLAINTEXT_BUFFER.with_borrow_mut(|buffer| {
            let chunk = &mut buffer[PLAINTEXT_OFFSET..];
            while self.flush(socket)?
                && !self.common_state().is_handshaking()
                && written_bytes < MAX_BYTES_PER_WRITE
                && let chunk_len @ 1.. = fill_chunk(chunk, &mut current_part, &mut parts)
            {
                self.process_partial_input(TlsOperation::Encrypt(&chunk[..chunk_len]))?;
                written_bytes += chunk_len;
            }
            Ok(written_bytes)
        })
    }

    /// Sends `close_notify`, or the pending error alert, if the socket accepts it without blocking.
    pub fn close(&mut self, socket: &RawSocket) {
        if !self.has_failed {
            let _ = self.process_partial_input(TlsOperation::Close);
        }
        let _ = self.flush(socket);
    }

    /// Returns true if no pending output remains.
    fn flush(&mut self, socket: &RawSocket) -> io::Result<bool> {
        if !self.pending_output.is_empty() {
            match socket.write(&[IoSlice::new(&self.pending_output)])? {
                written_bytes if written_bytes == self.pending_output.len() => self.pending_output = Vec::new(),
                written_bytes => drop(self.pending_output.drain(..written_bytes)),
            }
        }
        Ok(self.pending_output.is_empty())
    }

    /// rustls keeps offsets into its unconsumed input, so every call must pass that input again.
    fn process_partial_input(&mut self, operation: TlsOperation) -> io::Result<()> {
        let mut partial_input = std::mem::take(&mut self.partial_input);
        let consumed_bytes = self.process_records(&mut partial_input, operation)?;
        partial_input.drain(..consumed_bytes);
        self.partial_input = partial_input;
        Ok(())
    }

    /// Returns the number of bytes of `records` consumed.
    fn process_records(&mut self, records: &mut [u8], mut operation: TlsOperation) -> io::Result<usize> {
        let mut consumed_bytes = 0;
        loop {
            let (step_bytes, step) = self.advance_state_machine(&mut records[consumed_bytes..], &mut operation);
            consumed_bytes += step_bytes;
            match step {
                Ok(StepResult::Continue) => {}
                Ok(StepResult::PeerClosed) => self.has_peer_closed = true,
                Ok(StepResult::Done) => return Ok(consumed_bytes),
                Err(error) => {
                    // Encode the alert into `pending_output`.
                    while self.common_state().wants_write()
                        && self.advance_state_machine(&mut [], &mut operation).1.is_ok()
                    {}
                    self.has_failed = true;
                    return Err(error);
                }
            }
        }
    }

    fn advance_state_machine(
        &mut self,
        records: &mut [u8],
        operation: &mut TlsOperation,
    ) -> (usize, io::Result<StepResult>) {
        fn handle_status<Data>(
            status: UnbufferedStatus<Data>,
            operation: &mut TlsOperation,
            pending_output: &mut Vec<u8>,
        ) -> (usize, io::Result<StepResult>) {
            (
                status.discard,
                status
                    .state
                    .map_err(to_invalid_data_error)
                    .and_then(|state| handle_state(state, operation, pending_output)),
            )
        }
        match &mut self.connection {
            TlsConnection::Server(connection) => {
                handle_status(connection.process_tls_records(records), operation, &mut self.pending_output)
            }
            TlsConnection::Client(connection) => {
                handle_status(connection.process_tls_records(records), operation, &mut self.pending_output)
            }
        }
    }
}

/// Moves bytes from `current_part`, and then from `next_parts`, to `chunk` until it is full. Returns their number.
fn fill_chunk<'a>(
    chunk: &mut [u8],
    current_part: &mut &'a [u8],
    next_parts: &mut impl Iterator<Item = &'a [u8]>,
) -> usize {
    let mut chunk_len = 0;
    loop {
        let (head, rest) = current_part.split_at(current_part.len().min(chunk.len() - chunk_len));
        chunk[chunk_len..][..head.len()].copy_from_slice(head);
        (chunk_len, *current_part) = (chunk_len + head.len(), rest);
        if rest.is_empty()
            && let Some(next_part) = next_parts.next()
        {
            *current_part = next_part;
        } else {
            return chunk_len;
        }
    }
}

fn handle_state<Data>(
    state: ConnectionState<Data>,
    operation: &mut TlsOperation,
    pending_output: &mut Vec<u8>,
) -> io::Result<StepResult> {
    let map_encrypt_result = |result| match result {
        Err(EncryptError::InsufficientSize(size)) => Ok(Err(size.required_size)),
        other => other.map(Ok).map_err(to_invalid_data_error),
    };
    match (state, operation) {
        (ConnectionState::ReadTraffic(mut traffic), TlsOperation::Decrypt(buffer)) => {
            while let Some(record) = traffic.next_record() {
                let plaintext = record.map_err(to_invalid_data_error)?.payload;
                // `buffer` may hold most of a large argument, and must not double in capacity for the last few bytes.
                buffer.reserve_exact(plaintext.len());
                buffer.extend_from_slice(plaintext);
            }
        }
        (ConnectionState::EncodeTlsData(mut message), _) => {
            append_with_retry(pending_output, 0, |output| match message.encode(output) {
                Err(EncodeError::InsufficientSize(size)) => Ok(Err(size.required_size)),
                other => other.map(Ok).map_err(to_invalid_data_error),
            })?
        }
        (ConnectionState::TransmitTlsData(messages), _) => messages.done(),
        (ConnectionState::PeerClosed, _) => return Ok(StepResult::PeerClosed),
        (ConnectionState::WriteTraffic(mut traffic), TlsOperation::Encrypt(plaintext)) => {
            let estimated_len = plaintext.len() + plaintext.len().div_ceil(MAX_RECORD_BYTES) * RECORD_OVERHEAD_BYTES;
            return append_with_retry(pending_output, estimated_len, |output| {
                map_encrypt_result(traffic.encrypt(plaintext, output))
            })
            .map(|()| StepResult::Done);
        }
        (ConnectionState::WriteTraffic(mut traffic), TlsOperation::Close) => {
            return append_with_retry(pending_output, 0, |output| {
                map_encrypt_result(traffic.queue_close_notify(output))
            })
            .map(|()| StepResult::Done);
        }
        (_, TlsOperation::Encrypt([_, ..])) => return Err(ErrorKind::NotConnected.into()),
        _ => return Ok(StepResult::Done),
    }
    Ok(StepResult::Continue)
}

/// Calls `fill` with `reserved_len` bytes at the end of `buffer`. `fill` returns `Ok` with the length written, or `Err`
/// with the length required, in which case it is called again.
fn append_with_retry(
    buffer: &mut Vec<u8>,
    mut reserved_len: usize,
    mut fill: impl FnMut(&mut [u8]) -> io::Result<Result<usize, usize>>,
) -> io::Result<()> {
    let start = buffer.len();
    loop {
        buffer.resize(start + reserved_len, 0);
        match fill(&mut buffer[start..]) {
            Ok(Err(required_len)) => reserved_len = required_len,
            Ok(Ok(written_bytes)) => {
                buffer.truncate(start + written_bytes);
                return Ok(());
            }
            Err(error) => {
                buffer.truncate(start);
                return Err(error);
            }
        }
    }
}
