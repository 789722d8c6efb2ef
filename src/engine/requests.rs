//! A batch of parsed commands from many connections, sent to the main thread.
//!
//! The thread that owns the sockets fills the batch, and therefore performs all the stateless work: parsing, command
//! lookup, arity checks and key hashing. A batch consists of a few flat arrays, which are reused.

use std::mem;
use std::ops::Range;

use bytes::Bytes;

use super::admission::NO_SLOT;
use super::args::Span;
use super::table::PrefetchKeys;
use super::{Args, BufferSizes, ClientId, Command, CommandId, CommandTable, KeyFlags, ParserContext};
use crate::protocol::BytesRef;
use crate::protocol::number::parse_lenient_u64;
use crate::protocol::request::{
    ParseProgress, ProtocolError, RequestLimits, parse_frame, parse_frame_fast_path, transcode_inline,
};
use crate::store::{PREFETCH_WINDOW_SIZE, PrefetchHint, Slot, compute_key_slot};

/// Bounds how long a deep pipeline delays other clients.
const MAX_CLIENT_BATCH_COMMANDS: usize = 200;
/// No further command is added to a client batch that has reached this size.
const MAX_CLIENT_BATCH_BYTES: usize = 128 * 1024;
/// A frame of at least this size is not copied into the batch: see [`RequestBatch::add_large_frame`].
const LARGE_FRAME_BYTES: usize = 32 * 1024;

pub(super) struct Request {
    /// `None` if the command is unknown or has the wrong arity.
    pub command: Option<CommandId>,
    /// The hash slot of the command's keys, in cluster mode.
    pub slot: Slot,
    frame_range: Range<u32>,
    span_range: Range<u32>,
    /// The number of prefetch hints in the batch up to and including this request.
    pub prefetch_hints_end: u32,
}

/// Commands stored contiguously.
#[derive(Default)]
pub(super) struct CommandList {
    pub requests: Vec<Request>,
    frames: Vec<u8>,
    spans: Vec<Span>,
}

impl CommandList {
    /// Appends a copy of `args`. The list must stay under 4 GB.
    #[inline]
    pub fn push(&mut self, command: CommandId, args: &Args) {
        let (frame_start, first_span_index) = (self.frames.len() as u32, self.spans.len() as u32);
        self.frames.extend_from_slice(&args.frame);
        self.spans.extend_from_slice(args.spans);
        let (frame_range, span_range) =
            (frame_start..self.frames.len() as u32, first_span_index..self.spans.len() as u32);
        self.requests.push(Request {
            command: Some(command),
            slot: NO_SLOT,
            frame_range,
            span_range,
            prefetch_hints_end: 0,
        });
    }

    /// Returns the arguments of `request`. Pass `large_frame` if the request's frame is not stored in the list.
    #[inline]
    pub fn get_args<'a>(&'a self, request: &Request, large_frame: Option<&'a Bytes>) -> Args<'a> {
        let to_usize_range = |range: &Range<u32>| range.start as usize..range.end as usize;
        let frame = large_frame
            .map_or_else(|| BytesRef::from(&self.frames[to_usize_range(&request.frame_range)]), BytesRef::from);
        Args { frame, spans: &self.spans[to_usize_range(&request.span_range)] }
    }

    pub fn frame_bytes(&self) -> usize {
        self.frames.len()
    }

    /// Returns the size of the frames, requests and argument spans.
    pub fn used_bytes(&self) -> usize {
        self.frames.len() + size_of_val(&self.requests[..]) + size_of_val(&self.spans[..])
    }

    pub fn memory_usage(&self) -> usize {
        self.frames.capacity()
            + self.requests.capacity() * size_of::<Request>()
            + self.spans.capacity() * size_of::<Span>()
    }

    /// Removes all commands, and frees unusually large allocations.
    #[inline]
    pub fn clear(&mut self) {
        clear_for_reuse(&mut self.requests, 16 * 1024);
        clear_for_reuse(&mut self.spans, 64 * 1024);
        clear_for_reuse(&mut self.frames, 1024 * 1024);
    }
}

/// Clears `list`, and frees its allocation if the capacity exceeds `max_capacity`.
#[inline]
fn clear_for_reuse<T>(list: &mut Vec<T>, max_capacity: usize) {
    if list.capacity() > max_capacity { *list = Vec::new() } else { list.clear() }
}

/// The commands of one connection that execute consecutively. A connection has at most one client batch in flight.
pub(super) struct ClientBatch {
    pub client: ClientId,
    pub request_range: Range<usize>,
    /// The number of socket reads since the connection's previous client batch.
    pub read_count: u32,
    /// The frame, if the client batch consists of one large command.
    pub large_frame: Option<Box<Bytes>>,
    /// A protocol error. If it is set, the client batch has no commands.
    pub protocol_error: Option<ProtocolError>,
}

/// An event that a connection reports to the main thread.
#[derive(Clone, Copy, Debug)]
pub enum ConnectionEvent {
    /// The connection was closed.
    Closed,
    /// The client can no longer receive output. The commands that it has sent still execute.
    ClosedByPeer,
    /// The connection was closed because its buffered input exceeded `client-query-buffer-limit`.
    InputOverflow,
    /// The sizes of the connection's buffers have changed.
    BufferSizesChanged(BufferSizes),
    /// The connection has moved to another thread.
    Migrated { thread_index: usize },
}

/// The per-connection state of the request parser.
pub struct ParserState {
    /// The client of the connection.
    pub client: ClientId,
    /// The client state last received from the main thread.
    pub context: ParserContext,
    /// The parse position in the first incomplete frame.
    pub progress: ParseProgress,
    /// The number of socket reads that no client batch has reported yet.
    pub unreported_read_count: u32,
}

impl ParserState {
    pub fn new(client: ClientId, context: ParserContext) -> Self {
        Self { client, context, progress: ParseProgress::default(), unreported_read_count: 0 }
    }
}

/// The result of [`RequestBatch::add_client_batch`]. The values are byte offsets in the input.
#[derive(Debug, PartialEq, Eq)]
pub enum AddBatchResult {
    /// A client batch was added, and this many bytes were consumed.
    Added(usize),
    /// There is no complete command. This many bytes of empty frames were consumed.
    Incomplete(usize),
    /// The first command is a large frame in this range. Pass it to [`RequestBatch::add_large_frame`].
    LargeFrame(Range<usize>),
}

/// The result of [`RequestBatch::add_frame_slow_path`], with the length of the frame.
enum SlowParseResult {
    Consumed(usize),
    LargeFrame(usize),
    Incomplete,
}

/// The client batches and connection events of any number of connections.
#[derive(Default)]
pub struct RequestBatch {
    pub(super) command_list: CommandList,
    pub(super) prefetch_hints: Vec<PrefetchHint>,
    pub(super) client_batches: Vec<ClientBatch>,
    /// The total size of the large frames in `client_batches`.
    large_frame_bytes: usize,
    pub(super) connection_events: Vec<(ClientId, ConnectionEvent)>,
}

impl RequestBatch {
    /// Returns true if there are no client batches and no connection events.
    pub fn is_empty(&self) -> bool {
        self.client_batches.is_empty() && self.connection_events.is_empty()
    }

    /// Returns the number of commands.
    pub fn len(&self) -> usize {
        self.command_list.requests.len()
    }

    pub fn client_batch_count(&self) -> usize {
        self.client_batches.len()
    }

    /// Returns the number of keys and members that are prefetched for the commands.
    pub fn prefetch_count(&self) -> usize {
        self.prefetch_hints.len()
    }

    /// Returns the client if the batch has exactly one command.
    pub fn get_single_command_client(&self) -> Option<ClientId> {
        self.client_batches.first().filter(|_| self.len() == 1).map(|client_batch| client_batch.client)
    }

    /// Returns the size of the frames that were copied into the batch.
    pub fn frame_bytes(&self) -> usize {
        self.command_list.frame_bytes()
    }

    /// Returns the memory of the batch in bytes. A large frame that is stored as a value counts as dataset memory once
    /// the batch has been replied to.
    pub fn memory_usage(&self) -> usize {
        self.command_list.memory_usage()
            + self.prefetch_hints.capacity() * size_of::<PrefetchHint>()
            + self.client_batches.capacity() * size_of::<ClientBatch>()
            + self.large_frame_bytes
    }

    /// Clears the batch for reuse.
    pub fn clear(&mut self) {
        self.command_list.clear();
        clear_for_reuse(&mut self.prefetch_hints, 64 * 1024);
        self.client_batches.clear();
        self.large_frame_bytes = 0;
        self.connection_events.clear();
    }

    /// Adds `event` for the connection of `client`.
    pub fn add_connection_event(&mut self, client: ClientId, event: ConnectionEvent) {
        self.connection_events.push((client, event));
    }

    /// Adds a client batch with the complete commands at the start of `input`, up to the client batch limits.
    ///
    /// A protocol error is reported only at the start of a client batch. Elsewhere it only ends the client batch,
    /// because a preceding command, such as AUTH, may raise the limit that was exceeded.
    pub fn add_client_batch(
        &mut self,
        table: &CommandTable,
        parser_state: &mut ParserState,
        max_bulk_bytes: u64,
        input: &[u8],
    ) -> AddBatchResult {
        let limits = RequestLimits { max_bulk_bytes, is_authenticated: parser_state.context.is_authenticated };
        let first_request_index = self.len();
        let (mut consumed_bytes, mut error) = (0, None);
        loop {
            if parser_state.progress == ParseProgress::default() {
                consumed_bytes += self.add_small_frames(
                    table,
                    parser_state,
                    limits,
                    &input[consumed_bytes..],
                    first_request_index + MAX_CLIENT_BATCH_COMMANDS,
                );
            }
            let has_commands = self.len() > first_request_index;
            if consumed_bytes == input.len()
                || self.len() == first_request_index + MAX_CLIENT_BATCH_COMMANDS
                || (has_commands && consumed_bytes >= MAX_CLIENT_BATCH_BYTES)
            {
                break;
            }
            match self.add_frame_slow_path(table, parser_state, limits, &input[consumed_bytes..]) {
                Ok(SlowParseResult::Consumed(len)) => {
                    consumed_bytes += len;
                    continue;
                }
                Ok(SlowParseResult::LargeFrame(frame_len)) if !has_commands => {
                    return AddBatchResult::LargeFrame(consumed_bytes..consumed_bytes + frame_len);
                }
                Err(protocol_error) if !has_commands => error = Some(protocol_error),
                _ => {}
            }
            break;
        }
        if self.len() == first_request_index && error.is_none() {
            return AddBatchResult::Incomplete(consumed_bytes);
        }
        if parser_state.context.is_cluster_routed {
            self.compute_hash_slots(table, first_request_index, None);
        }
        self.client_batches.push(ClientBatch {
            client: parser_state.client,
            request_range: first_request_index..self.len(),
            read_count: mem::take(&mut parser_state.unreported_read_count),
            large_frame: None,
            protocol_error: error,
        });
        AddBatchResult::Added(consumed_bytes)
    }

    /// Adds a client batch for the `frame` that [`AddBatchResult::LargeFrame`] reported. Its value can be stored
    /// without a copy.
    pub fn add_large_frame(&mut self, table: &CommandTable, parser_state: &mut ParserState, frame: Bytes) {
        let (first_request_index, first_span_index) = (self.len(), self.command_list.spans.len());
        let parse_result = self.parse_spans(
            &frame,
            RequestLimits { max_bulk_bytes: u64::MAX, is_authenticated: true },
            &mut ParseProgress::default(),
        );
        assert_eq!(parse_result, Ok(Some(frame.len())), "add_client_batch has validated the frame");
        self.add_request(table, parser_state, &frame, 0, first_span_index);
        self.large_frame_bytes += frame.len();
        if parser_state.context.is_cluster_routed {
            self.compute_hash_slots(table, first_request_index, Some(&frame));
        }
        let large_frame = Some(Box::new(frame));
        self.client_batches.push(ClientBatch {
            client: parser_state.client,
            request_range: first_request_index..self.len(),
            read_count: mem::take(&mut parser_state.unreported_read_count),
            large_frame,
            protocol_error: None,
        });
    }

    /// Sets the hash slots of the requests starting at `first_request_index`, and of their prefetch hints.
    pub(super) fn compute_hash_slots(
        &mut self,
        table: &CommandTable,
        first_request_index: usize,
        large_frame: Option<&Bytes>,
    ) {
        let mut first_hint_index = first_request_index
            .checked_sub(1)
            .map_or(0, |previous_index| self.command_list.requests[previous_index].prefetch_hints_end as usize);
        for index in first_request_index..self.len() {
            let request = &self.command_list.requests[index];
            let Some(command) = request.command.map(|id| &table[id]) else { continue };
            let (args, prefetch_hints_end) =
                (self.command_list.get_args(request, large_frame), request.prefetch_hints_end as usize);
            // An argument that is only routed like a key may have exceptions, such as CLUSTERSCAN's initial cursor.
            let is_key = |_: &usize| !command.key_specs[0].flags.contains(KeyFlags::NOT_KEY);
            let slot = command.single_key_index().filter(is_key).map_or_else(
                || command.compute_hash_slot(&args),
                |key_index| args.get(key_index).map_or(NO_SLOT, compute_key_slot),
            );
            self.prefetch_hints[first_hint_index..prefetch_hints_end].iter_mut().for_each(|hint| hint.slot = slot);
            (self.command_list.requests[index].slot, first_hint_index) = (slot, prefetch_hints_end);
        }
    }

    fn parse_spans(
        &mut self,
        input: &[u8],
        limits: RequestLimits,
        progress: &mut ParseProgress,
    ) -> Result<Option<usize>, ProtocolError> {
        parse_frame(input, limits, progress, |range| self.command_list.spans.push(Span::new(range)))
    }

    /// The fast path: adds complete small frames until the batch has `max_requests` requests. Returns the bytes
    /// consumed.
    #[inline(never)]
    pub(super) fn add_small_frames(
        &mut self,
        table: &CommandTable,
        parser_state: &ParserState,
        limits: RequestLimits,
        input: &[u8],
        max_requests: usize,
    ) -> usize {
        let (offset, mut consumed_bytes) = (self.command_list.frames.len(), 0);
        while consumed_bytes < input.len().min(MAX_CLIENT_BATCH_BYTES) && self.len() < max_requests {
            let (rest, first_span_index) = (&input[consumed_bytes..], self.command_list.spans.len());
            let rest = &rest[..rest.len().min(LARGE_FRAME_BYTES)];
            let Some(len) = parse_frame_fast_path(rest, limits, |range| self.command_list.spans.push(Span::new(range)))
            else {
                self.command_list.spans.truncate(first_span_index);
                break;
            };
            self.add_request(table, parser_state, &rest[..len], offset + consumed_bytes, first_span_index);
            consumed_bytes += len;
        }
        self.command_list.frames.extend_from_slice(&input[..consumed_bytes]);
        consumed_bytes
    }

    /// The slow path: an inline command, or a frame that is empty, large, malformed or split across reads.
    fn add_frame_slow_path(
        &mut self,
        table: &CommandTable,
        parser_state: &mut ParserState,
        limits: RequestLimits,
        input: &[u8],
    ) -> Result<SlowParseResult, ProtocolError> {
        let (mut transcoded_frame, first_span_index) = (Vec::new(), self.command_list.spans.len());
        let (frame, consumed_bytes) = if input[0] == b'*' {
            match parse_frame(input, limits, &mut parser_state.progress, |_| {})? {
                None => return Ok(SlowParseResult::Incomplete),
                Some(len @ LARGE_FRAME_BYTES..) => return Ok(SlowParseResult::LargeFrame(len)),
                Some(len) => (&input[..len], len),
            }
        } else {
            let Some(len) = transcode_inline(input, &mut transcoded_frame)? else {
                return Ok(SlowParseResult::Incomplete);
            };
            (&transcoded_frame[..], len)
        };
        if self
            .parse_spans(frame, limits, &mut ParseProgress::default())
            .map(|_| self.command_list.spans.len() > first_span_index)?
        {
            self.add_request(table, parser_state, frame, self.command_list.frames.len(), first_span_index);
            self.command_list.frames.extend_from_slice(frame);
        }
        Ok(SlowParseResult::Consumed(consumed_bytes))
    }

    /// Adds the command in `frame`, which will be stored at `offset` and whose spans start at `first_span_index`.
    #[inline(always)]
    fn add_request(
        &mut self,
        table: &CommandTable,
        parser_state: &ParserState,
        frame: &[u8],
        offset: usize,
        first_span_index: usize,
    ) {
        let spans = &mut self.command_list.spans[first_span_index..];
        let (lookup_result, db) =
            (table.find_with_prefetch_keys(&Args { frame: frame.into(), spans }), parser_state.context.db);
        match lookup_result {
            Some((_, PrefetchKeys::SingleKey(index))) => {
                self.prefetch_hints.push(PrefetchHint::for_key(spans[usize::from(index)].compute_hash(frame), db));
            }
            Some((id, PrefetchKeys::FromKeySpecs)) => hash_keys(&table[id], frame, spans, db, &mut self.prefetch_hints),
            _ => {}
        }
        let command = lookup_result.map(|(id, _)| id);
        self.command_list.requests.push(Request {
            command,
            slot: NO_SLOT,
            frame_range: offset as u32..(offset + frame.len()) as u32,
            span_range: first_span_index as u32..self.command_list.spans.len() as u32,
            prefetch_hints_end: self.prefetch_hints.len() as u32,
        });
    }
}

/// Hashes the keys and members of `command`, and adds a prefetch hint for each of the first `PREFETCH_WINDOW_SIZE`.
#[inline(never)]
fn hash_keys(command: &Command, frame: &[u8], spans: &mut [Span], db: u32, prefetch_hints: &mut Vec<PrefetchHint>) {
    let first_hint_index = prefetch_hints.len();
    let get_order_hint = |spans: &[Span], index| command.get_order_hint?(&Args { frame: frame.into(), spans }, index);
    if let Some(key_index) = command.single_key_index()
        && (command.member_args.is_some() || command.get_order_hint.is_some())
    {
        let key_hint = PrefetchHint::for_key(spans[key_index].compute_hash(frame), db);
        let Some(members) = command.member_args else {
            return prefetch_hints.push(PrefetchHint { order: get_order_hint(spans, key_index), ..key_hint });
        };
        for index in members.iter_indexes(spans.len()) {
            let member_hash = match members.is_numeric {
                true => parse_lenient_u64(&frame[spans[index].range()]).map_or(0, |array_index| !array_index),
                false => spans[index].compute_hash(frame),
            };
            if prefetch_hints.len() < first_hint_index + PREFETCH_WINDOW_SIZE {
                prefetch_hints.push(PrefetchHint { member_hash, order: get_order_hint(spans, index), ..key_hint });
            }
        }
    } else {
        // Each hint temporarily stores its argument index in `hash`, because `spans` is borrowed.
        let args = Args { frame: frame.into(), spans };
        command.visit_keys(&args, |index, _| prefetch_hints.push(PrefetchHint::for_key(index as u64, db)));
        prefetch_hints[first_hint_index..]
            .iter_mut()
            .for_each(|hint| hint.hash = spans[hint.hash as usize].compute_hash(frame));
        prefetch_hints.truncate(first_hint_index + PREFETCH_WINDOW_SIZE);
    }
}
