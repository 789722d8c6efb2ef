//! Replays a change log (the AOF or a replication stream) as a client that has no connection.
//!
//! The commands were checked when they first executed, so the dispatch checks are skipped. Keys do not expire during
//! replay, because the log contains their deletions. [`CommandBoundaryScanner`] finds the complete commands and
//! transactions in a stream, on any thread, and [`Replayer`] executes them.

use std::mem;

use super::args::Span;
use super::deferred::{BulkReplay, JobStatus};
use super::{
    Args, ClientId, Command, CommandFlags, CommandId, Context, Engine, Error, Host, InlineLimit, ParserState,
    RequestBatch,
};
use crate::config::is_user_data_hidden;
use crate::protocol::request::{ParseProgress, RequestLimits, parse_frame, parse_frame_fast_path};
use crate::protocol::{BytesRef, Reply};
use crate::store::{ExpiryMode, Prefetcher};

pub(super) const REPLAY_LIMITS: RequestLimits = RequestLimits { max_bulk_bytes: u64::MAX, is_authenticated: true };
/// The maximum number of commands that are parsed in one batch.
const MAX_COMMANDS_PER_BATCH: usize = 256;
const COMMANDS_PER_CLOCK_CHECK: usize = 32;

/// Returns the length of the `#` annotation line at the start of `input`, or `None` if the line is incomplete.
fn get_annotation_len(input: &[u8]) -> Option<usize> {
    memchr::memchr(b'\n', input).map(|end| end + 1)
}

/// Finds the end of the complete commands and transactions in a stream.
#[derive(Default)]
pub struct CommandBoundaryScanner {
    /// The length of the complete commands in the unterminated transaction.
    scanned_bytes: usize,
    progress: ParseProgress,
    is_in_transaction: bool,
}

impl CommandBoundaryScanner {
    /// Returns the length of the complete commands and transactions at the start of `input`. Pass the remainder,
    /// followed by new data, to the next call. If the remainder is malformed, also returns the offset of the invalid
    /// command in it and an error message.
    pub fn scan_complete_prefix(&mut self, input: &[u8]) -> (usize, Option<(usize, String)>) {
        let mut complete_len = 0;
        loop {
            match self.scan_frame(&input[complete_len + self.scanned_bytes..]) {
                Ok(Some(len)) if self.is_in_transaction => self.scanned_bytes += len,
                Ok(Some(len)) => complete_len += mem::take(&mut self.scanned_bytes) + len,
                Ok(None) => return (complete_len, None),
                Err(reason) => return (complete_len, Some((self.scanned_bytes, reason))),
            }
        }
    }

    fn scan_frame(&mut self, input: &[u8]) -> Result<Option<usize>, String> {
        match input.first() {
            None => return Ok(None),
            Some(b'#') => return Ok(get_annotation_len(input)),
            Some(b'*') => {}
            Some(byte) => return Err(format!("expected '*', got '{}'", byte.escape_ascii())),
        }
        let mut name = None;
        let fast_path_len = (self.progress == ParseProgress::default())
            .then(|| parse_frame_fast_path(input, REPLAY_LIMITS, |range| _ = name.get_or_insert(range)));
        let len = match fast_path_len.flatten() {
            Some(len) => len,
            None => {
                match parse_frame(input, REPLAY_LIMITS, &mut self.progress, |range| _ = name.get_or_insert(range)) {
                    Ok(Some(len)) => len,
                    Ok(None) => return Ok(None),
                    Err(error) => return Err(error.to_string().escape_debug().collect()),
                }
            }
        };
        let name = &input[name.ok_or("empty command")?];
        for (command_name, starts_transaction) in [("MULTI", true), ("EXEC", false)] {
            if name.eq_ignore_ascii_case(command_name.as_bytes())
                && mem::replace(&mut self.is_in_transaction, starts_transaction) == starts_transaction
            {
                return Err(format!("unexpected {command_name}"));
            }
        }
        Ok(Some(len))
    }
}

impl Command {
    /// Returns true if the command may appear in a change log. A built-in admin command that writes no data is never
    /// propagated, but a module may propagate any of its commands.
    #[inline]
    pub fn is_replayable(&self) -> bool {
        !self.flags.contains(CommandFlags::ADMIN)
            || self.flags.intersects(CommandFlags::WRITE | CommandFlags::MODULE | CommandFlags::BETWEEN_NODES)
    }
}

/// A command that failed during replay.
pub struct ReplayFailure<'a> {
    /// The byte offset of the command in the input.
    pub offset: usize,
    pub args: Args<'a>,
    /// `None` if the command is unknown, malformed or not replayable.
    pub command: Option<CommandId>,
    /// The error reply that a client would have received.
    pub error: Error,
}

/// Replays one stream of commands.
#[derive(Default)]
pub struct Replayer {
    /// The database that the stream has selected.
    pub db: usize,
    requests: RequestBatch,
    reply: Reply,
    is_in_transaction: bool,
    /// `Some` while a job executes the next transaction.
    bulk_replay: Option<BulkReplay>,
}

impl Replayer {
    /// Executes `input`, which [`CommandBoundaryScanner`] has found complete. Continues after a failed command unless
    /// `on_failure` returns an error.
    pub fn replay_commands<E>(
        &mut self,
        engine: &mut Engine,
        host: &mut dyn Host,
        input: &[u8],
        on_failure: &mut dyn FnMut(ReplayFailure) -> Result<(), E>,
    ) -> Result<(), E> {
        engine.with_internal_client(host, |cx| {
            self.replay_as_client(cx.engine, cx.host, cx.client_id, input.into(), None, on_failure).map(drop)
        })
    }

    /// Like [`Replayer::replay_commands`], but as the existing client `id`. Returns the number of bytes executed.
    ///
    /// With `deadline_us`, a monotonic time, it stops between transactions once that time has passed, and before a
    /// command that is deferred. The next call must then receive the rest of `input`.
    pub fn replay_as_client<E>(
        &mut self,
        engine: &mut Engine,
        host: &mut dyn Host,
        id: ClientId,
        input: BytesRef,
        deadline_us: Option<i64>,
        on_failure: &mut dyn FnMut(ReplayFailure) -> Result<(), E>,
    ) -> Result<usize, E> {
        let (now, client) = (engine.monotonic_ms(), &mut engine.clients[id]);
        (client.db, client.last_active_at) = (self.db, now);
        let previous_expiry_mode = mem::replace(&mut engine.keyspace.expiry_mode, ExpiryMode::Ignore);
        let (mut cx, mut requests) = (Context::new(engine, host, id), mem::take(&mut self.requests));
        cx.is_nested = true;
        let result = self.replay_input(&mut cx, &mut requests, input, deadline_us, on_failure);
        (self.db, self.requests) = (cx.db, requests);
        engine.keyspace.change_log.end_command();
        engine.keyspace.expiry_mode = previous_expiry_mode;
        if let (Some(client), Ok(len)) = (engine.clients.get_mut(id), &result) {
            client.bytes_in += *len as u64;
        }
        engine.perform_evictions(host, 0);
        result
    }

    fn replay_input<E>(
        &mut self,
        cx: &mut Context,
        requests: &mut RequestBatch,
        input: BytesRef,
        deadline_us: Option<i64>,
        on_failure: &mut dyn FnMut(ReplayFailure) -> Result<(), E>,
    ) -> Result<usize, E> {
        let (table, mut offset, mut command_count) = (cx.engine.commands.original_table(), 0, 0_usize);
        let mut may_defer = deadline_us.is_some();
        if may_defer {
            match cx.poll_replayed_job() {
                JobStatus::Pending => return Ok(0),
                JobStatus::Idle => {}
                JobStatus::Discarded => may_defer = false,
                JobStatus::Applied(command, args, result) => {
                    let (args, command) = (args.args(), Some(command));
                    result.or_else(|error| on_failure(ReplayFailure { offset, args, command, error }))?;
                    let applied_len =
                        self.bulk_replay.as_ref().map_or(Some(args.frame.len()), BulkReplay::get_applied_len);
                    (offset, may_defer) = (applied_len.unwrap_or(0), applied_len.is_some());
                }
            }
            self.bulk_replay = None;
        }
        // The offset of the open transaction, until its first effect.
        let mut transaction_offset = None;
        // Returns false if the replay must stop at `offset`.
        let mut execute_command =
            |replayer: &mut Self, cx: &mut Context, command: Option<CommandId>, args: Args, offset: &mut usize| {
                let may_stop = may_defer && !replayer.is_in_transaction;
                cx.inline_limit = if may_stop { cx.engine.get_inline_limit() } else { InlineLimit::UNLIMITED };
                if may_stop {
                    transaction_offset = Some(*offset);
                    if command.is_some_and(|id| cx.is_blocked_by_key_locks(id, &args)) {
                        cx.wait_for_key_locks(&args);
                        return Ok(false);
                    }
                } else if let Some(start) = transaction_offset.take_if(|_| !args.is_keyword(0, "select"))
                    && let Some(id) = command
                    && let Some(job) =
                        BulkReplay::try_defer(cx, id, &args, input.slice(start..input.len()), *offset - start)
                {
                    (replayer.bulk_replay, replayer.is_in_transaction, *offset) = (Some(job), false, start);
                    return Ok(false);
                }
                if let Err((command, error)) = replayer.replay_command(cx, command, &args) {
                    on_failure(ReplayFailure { offset: *offset, args, command, error })?;
                }
                if may_stop
                    && (mem::take(&mut cx.must_repeat_replayed_command) || cx.engine.is_replay_waiting(cx.client_id))
                {
                    return Ok(false);
                }
                (*offset, command_count) = (*offset + args.frame.len(), command_count + 1);
                if replayer.is_in_transaction {
                    return Ok(true);
                }
                (may_defer, transaction_offset) = (deadline_us.is_some(), None);
                let must_check_clock = command_count >= COMMANDS_PER_CLOCK_CHECK;
                command_count *= usize::from(!must_check_clock);
                Ok(!must_check_clock || deadline_us.is_none_or(|deadline_us| cx.host.monotonic_us() < deadline_us))
            };
        while let rest @ [first_byte, ..] = &input[offset..] {
            let parser_state = ParserState {
                client: cx.client_id,
                context: cx.client().parser_context(),
                progress: ParseProgress::default(),
                unreported_read_count: 0,
            };
            requests.clear();
            if *first_byte == b'#' {
                offset += get_annotation_len(rest).expect("the input contains only complete lines");
            } else if requests.add_small_frames(table, &parser_state, REPLAY_LIMITS, rest, MAX_COMMANDS_PER_BATCH) > 0 {
                if cx.config().cluster_enabled {
                    requests.compute_hash_slots(table, 0, None);
                }
                let mut prefetcher = Prefetcher::new(&requests.prefetch_hints);
                for request in &requests.command_list.requests {
                    prefetcher.prefetch_up_to(&mut cx.engine.keyspace, request.prefetch_hints_end as usize);
                    let args = requests.command_list.get_args(request, None);
                    if !execute_command(self, cx, request.command, args, &mut offset)? {
                        return Ok(offset);
                    }
                }
            } else {
                let mut spans = Vec::new();
                let len = parse_frame_fast_path(rest, REPLAY_LIMITS, |range| spans.push(Span::new(range)))
                    .expect("the input contains only complete commands");
                let args = Args { frame: input.slice(offset..offset + len), spans: &spans };
                if !execute_command(self, cx, table.find_command(&args), args, &mut offset)? {
                    break;
                }
            }
        }
        Ok(offset)
    }

    #[inline]
    fn replay_command(
        &mut self,
        cx: &mut Context,
        command: Option<CommandId>,
        args: &Args,
    ) -> Result<(), (Option<CommandId>, Error)> {
        let table = cx.engine.commands;
        let id = table.resolve_replayed_command(command, args).ok_or_else(|| match is_user_data_hidden() {
            true => (None, Error::new("ERR unknown command or wrong number of arguments")),
            false => (None, table.original_table().build_lookup_error(args)),
        })?;
        let mut result = Ok(());
        if !table[id].is_replayable() {
            return Err((None, Error::new("ERR this command is not allowed in an AOF or replication stream")));
        } else if table[id].flags.contains(CommandFlags::NEVER_QUEUED) {
            self.is_in_transaction = table[id].flags.contains(CommandFlags::BEGINS_TRANSACTION);
        } else {
            let initial_failed_calls = cx.engine.diagnostics.command_stats(id).failed_calls;
            match cx.engine.slot_stats.is_enabled() {
                true => cx.replay_with_slot_stats(id, args, &mut self.reply),
                false => cx.call_handler(id, args, &mut self.reply),
            }
            if cx.engine.diagnostics.command_stats(id).failed_calls != initial_failed_calls {
                let error_reply = self.reply.to_vec();
                result =
                    Err((Some(id), String::from_utf8_lossy(error_reply[1..].trim_ascii_end()).into_owned().into()));
            }
            self.reply.reset(4096);
        }
        if !self.is_in_transaction {
            cx.engine.keyspace.change_log.end_command();
        }
        result
    }
}
