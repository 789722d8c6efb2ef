//! The state machine of one connection: reading, starting client batches, and closing. It is independent of the event
//! loop.
//!
//! A connection has at most one client batch in flight, and starts none while its unwritten output is at the high
//! watermark. A client that does not read its replies is therefore throttled. Its input is still read, because many
//! clients write a whole pipeline before they read any reply.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};

use super::buffer_accounting::{BufferMemoryGuard, SharedBufferAccounting};
use super::connection_load::{ConnectionLoad, ThreadLoad};
use super::input::InputBuffer;
use super::output::OutputBuffer;
use super::{InputLimits, TrafficStats};
use crate::engine::{
    AddBatchResult, BufferSizes, ClientId, CommandTable, ConnectionAction, ConnectionEvent, ParserContext, ParserState,
    ReplyChunk, RequestBatch,
};
use crate::event_loop::Interest;
use crate::net::{READ_BUFFER_BYTES, SocketStream};
use crate::protocol::{MIN_SHARED_BYTES, Reply};

/// No client batch starts while at least this much output is unwritten.
const OUTPUT_HIGH_WATERMARK_BYTES: usize = 64 * 1024;
/// The input buffer limit for an unauthenticated client.
const MAX_UNAUTHENTICATED_INPUT_BYTES: u64 = 1024 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ConnectionState {
    Idle,
    /// A client batch of this connection is in flight to or from the main thread.
    Executing,
    /// The client is in a blocking state, such as BLPOP.
    Blocked,
    /// Only the output remains to be written.
    CloseAfterReply,
}

/// The state shared by all connections of one thread.
pub struct SharedConnectionState {
    pub command_table: &'static CommandTable,
    pub limits: InputLimits,
    /// The request batch being filled.
    pub requests: RequestBatch,
    /// Most reads use this buffer, so most connections never allocate their own.
    pub read_buffer: Vec<u8>,
    pub traffic: TrafficStats,
    pub load: ThreadLoad,
    pub buffer_accounting: SharedBufferAccounting,
}

pub struct Connection {
    stream: SocketStream,
    parser_state: ParserState,
    input: InputBuffer,
    output: OutputBuffer,
    state: ConnectionState,
    /// True if the client has shut down its write side.
    is_input_closed: bool,
    /// True if `input` has reached `READ_BUFFER_BYTES` while a client batch is executing.
    is_read_paused: bool,
    /// The lengths of `input` and `output` in the last [`ConnectionEvent::BufferSizesChanged`].
    reported_buffer_lens: [usize; 2],
    reported_thread_index: usize,
    has_reported_peer_close: bool,
    load: ConnectionLoad,
    /// Accounts for the connection's buffers, excluding the parts tracked in `buffer_accounting`.
    memory_guard: BufferMemoryGuard,
}

/// The reason for closing a connection, which is reported to the main thread.
pub type CloseReason = ConnectionEvent;

fn log_io_error(error: io::Error) -> CloseReason {
    match error.kind() {
        ErrorKind::InvalidData => tracing::warn!("TLS connection error: {error}"),
        _ => tracing::debug!("Connection error: {error}"),
    }
    ConnectionEvent::Closed
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

impl Connection {
    pub fn new(stream: SocketStream, client_id: ClientId, parser_context: ParserContext, thread_index: usize) -> Self {
        Self {
            stream,
            parser_state: ParserState::new(client_id, parser_context),
            input: InputBuffer::default(),
            output: OutputBuffer::default(),
            state: ConnectionState::Idle,
            is_input_closed: false,
            is_read_paused: false,
            reported_buffer_lens: [0; 2],
            reported_thread_index: thread_index,
            has_reported_peer_close: false,
            load: ConnectionLoad::default(),
            memory_guard: BufferMemoryGuard::default(),
        }
    }

    pub fn client_id(&self) -> ClientId {
        self.parser_state.client
    }

    pub fn get_load_units(&self, shared: &SharedConnectionState) -> u32 {
        self.load.get_units(&shared.load)
    }

    /// Adds the connection to the state of thread `thread_index`, and reports a migration to the main thread.
    pub fn attach_to_thread(&mut self, shared: &mut SharedConnectionState, thread_index: usize) {
        self.output.register_parts(&mut shared.buffer_accounting);
        self.load = ConnectionLoad::default();
        if mem::replace(&mut self.reported_thread_index, thread_index) != thread_index {
            shared.requests.add_connection_event(self.client_id(), ConnectionEvent::Migrated { thread_index });
        }
    }

    /// Removes the connection from the state of its thread. Until the next thread runs it, `memory_guard` also covers
    /// the queued output parts, which would otherwise count towards `maxmemory` and cause evictions.
    pub fn detach_from_thread(&mut self, shared: &mut SharedConnectionState) {
        self.memory_guard.set_bytes(self.get_buffer_memory_usage() + self.output.get_parts_memory_usage());
        self.output.release_parts(&mut shared.buffer_accounting);
    }

    /// Returns the events that the socket must be registered for.
    #[inline]
    pub fn get_interest(&self) -> Interest {
        let should_read =
            !self.is_input_closed && !self.is_read_paused && self.state != ConnectionState::CloseAfterReply;
        self.stream.get_interest(should_read, !self.output.is_empty())
    }

    #[inline]
    fn can_start_batch(&self) -> bool {
        self.state == ConnectionState::Idle && self.output.len() < OUTPUT_HIGH_WATERMARK_BYTES
    }

    /// Reading continues while a streamed reply waits for the client, which may write its whole pipeline first.
    #[inline]
    fn should_pause_reading(&self) -> bool {
        self.state == ConnectionState::Executing
            && self.input.len() >= READ_BUFFER_BYTES
            && self.output.len() < OUTPUT_HIGH_WATERMARK_BYTES
    }

    #[inline]
    fn get_buffer_memory_usage(&self) -> usize {
        self.input.memory_usage() + self.output.memory_usage() + self.stream.memory_usage()
    }

    fn is_output_flushed(&self) -> bool {
        self.output.is_empty() && self.stream.is_flushed()
    }

    /// Reads once from the socket and starts a client batch if possible.
    #[inline]
    pub fn handle_readable(&mut self, shared: &mut SharedConnectionState) -> Result<(), CloseReason> {
        if self.should_pause_reading() {
            self.is_read_paused = true;
            return Ok(());
        }
        shared.read_buffer.clear();
        let result = match (self.parser_state.progress.min_frame_bytes as usize).saturating_sub(self.input.len()) {
            missing_bytes @ MIN_SHARED_BYTES.. => self.input.read_from(&mut self.stream, missing_bytes),
            _ => self.stream.read_into(&mut shared.read_buffer, READ_BUFFER_BYTES),
        };
        match result {
            Ok(bytes_read) => {
                shared.traffic.record_read(bytes_read);
                self.parser_state.unreported_read_count = self.parser_state.unreported_read_count.wrapping_add(1);
                self.load.record_transfer(&mut shared.load, bytes_read);
            }
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => self.is_input_closed = true,
            Err(error) => return Err(log_io_error(error)),
        }
        self.process_read_buffer(shared);
        // Check before a client batch consumes the input; otherwise a command completed by this read would bypass the
        // limit.
        let max_input_bytes = if self.parser_state.context.is_authenticated {
            shared.limits.max_query_buffer_bytes
        } else {
            MAX_UNAUTHENTICATED_INPUT_BYTES
        };
        if self.input.len() as u64 > max_input_bytes {
            Err(ConnectionEvent::InputOverflow)
        } else {
            self.update_state(shared)
        }
    }

    /// Starts a client batch directly from `read_buffer` if possible, and appends the unconsumed bytes to `input`.
    #[inline]
    fn process_read_buffer(
        &mut self,
        SharedConnectionState { command_table, limits, requests, read_buffer, .. }: &mut SharedConnectionState,
    ) {
        let mut consumed_bytes = 0;
        if self.can_start_batch() && self.input.is_empty() {
            match requests.add_client_batch(command_table, &mut self.parser_state, limits.max_bulk_bytes, read_buffer) {
                AddBatchResult::Added(batch_bytes) => {
                    (consumed_bytes, self.state) = (batch_bytes, ConnectionState::Executing)
                }
                AddBatchResult::Incomplete(parsed_bytes) => consumed_bytes = parsed_bytes,
                AddBatchResult::LargeFrame(frame) => consumed_bytes = frame.start,
            }
        }
        self.input.append(&read_buffer[consumed_bytes..]);
    }

    /// Writes buffered output to the socket.
    pub fn handle_writable(&mut self, shared: &mut SharedConnectionState) -> Result<(), CloseReason> {
        let result = self.output.flush(&mut self.stream, &mut shared.buffer_accounting);
        self.record_write(shared, result.map_err(log_io_error)?);
        self.update_state(shared)
    }

    #[inline]
    fn record_write(&mut self, shared: &mut SharedConnectionState, bytes_written: usize) {
        shared.traffic.record_write(bytes_written);
        self.load.record_transfer(&mut shared.load, bytes_written);
    }

    /// Writes the output of `chunk` and applies its connection action.
    #[inline]
    pub fn handle_reply_chunk(
        &mut self,
        shared: &mut SharedConnectionState,
        chunk: &ReplyChunk,
        output: &Reply,
    ) -> Result<(), CloseReason> {
        let parts = output.iter_parts(chunk.output.clone());
        let result = self.output.write_or_buffer(&mut self.stream, &mut shared.buffer_accounting, parts);
        self.record_write(shared, result.map_err(log_io_error)?);
        if !chunk.unexecuted_input.is_empty() {
            self.input.prepend(&chunk.unexecuted_input);
            self.parser_state.progress = Default::default();
        }
        match chunk.action {
            ConnectionAction::Unchanged => {}
            ConnectionAction::Continue(parser_context) => {
                (self.state, self.parser_state.context) = (ConnectionState::Idle, parser_context)
            }
            ConnectionAction::Wait => self.state = ConnectionState::Blocked,
            ConnectionAction::CloseAfterReply => {
                (self.state, self.input) = (ConnectionState::CloseAfterReply, InputBuffer::default())
            }
            ConnectionAction::Close => return Err(ConnectionEvent::Closed),
        }
        self.update_state(shared)
    }

    /// Starts the next client batch if possible and reports changed buffer sizes. Returns an error if the connection
    /// must close.
    #[inline]
    fn update_state(&mut self, shared: &mut SharedConnectionState) -> Result<(), CloseReason> {
        if self.can_start_batch() && !self.input.is_empty() {
            self.start_client_batch(shared);
        }
        self.is_read_paused &= self.should_pause_reading();
        let should_close = match self.state {
            ConnectionState::Executing => false,
            ConnectionState::Idle => self.is_input_closed && self.is_output_flushed(),
            // The client may have disconnected, so its blocking command must not consume any data.
            ConnectionState::Blocked => self.is_input_closed,
            ConnectionState::CloseAfterReply => self.is_output_flushed(),
        };
        if self.stream.is_closed_by_peer() && !mem::replace(&mut self.has_reported_peer_close, true) {
            shared.requests.add_connection_event(self.client_id(), ConnectionEvent::ClosedByPeer);
        }
        if [self.input.len(), self.output.len()] != self.reported_buffer_lens {
            self.report_buffer_sizes(&mut shared.requests);
        }
        self.memory_guard.set_bytes(self.get_buffer_memory_usage());
        if should_close { Err(ConnectionEvent::Closed) } else { Ok(()) }
    }

    #[inline(never)]
    fn report_buffer_sizes(&mut self, requests: &mut RequestBatch) {
        self.reported_buffer_lens = [self.input.len(), self.output.len()];
        let buffer_sizes = BufferSizes {
            input_bytes: self.input.len(),
            free_input_bytes: self.input.free_capacity().try_into().unwrap_or(u32::MAX),
            ..self.output.get_buffer_sizes()
        };
        requests.add_connection_event(self.client_id(), ConnectionEvent::BufferSizesChanged(buffer_sizes));
    }

    fn start_client_batch(
        &mut self,
        SharedConnectionState { command_table, limits, requests, .. }: &mut SharedConnectionState,
    ) {
        match requests.add_client_batch(command_table, &mut self.parser_state, limits.max_bulk_bytes, &self.input) {
            AddBatchResult::Incomplete(consumed_bytes) => return self.input.consume(consumed_bytes),
            AddBatchResult::Added(consumed_bytes) => self.input.consume(consumed_bytes),
            AddBatchResult::LargeFrame(frame) => {
                requests.add_large_frame(command_table, &mut self.parser_state, self.input.take_frame(frame))
            }
        }
        self.state = ConnectionState::Executing;
    }
}
