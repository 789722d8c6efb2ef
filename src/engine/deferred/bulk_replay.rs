//! Runs a large transaction of the primary's stream as one job.
//!
//! A large XREADGROUP or SPOP is propagated as a transaction of very many small commands on one key, none of which
//! would be deferred by itself. The main thread examines only the first of them. The job checks the rest.

use std::sync::{Arc, OnceLock};

use super::Access;
use crate::engine::args::Span;
use crate::engine::replay::REPLAY_LIMITS;
use crate::engine::{Args, CommandFlags, CommandId, CommandTable, Context, Result};
use crate::protocol::request::parse_frame_fast_path;
use crate::protocol::{BytesRef, Reply};

/// The stream is read in smaller parts, so an input of this size starts with a large transaction or command.
const MIN_INPUT_BYTES: usize = 256 * 1024;
/// The size of the commands that are replayed in one unit of work.
const BYTES_PER_WORK_UNIT: usize = 4;

/// The job of one transaction.
pub(in crate::engine) struct BulkReplay(Arc<OnceLock<usize>>);

impl BulkReplay {
    /// Defers the transaction at the start of `input` if it is large. Its first effect is command `id` with `args`, at
    /// `effect_offset`.
    pub fn try_defer(
        cx: &mut Context,
        id: CommandId,
        args: &Args,
        input: BytesRef,
        effect_offset: usize,
    ) -> Option<Self> {
        if input.len() < MIN_INPUT_BYTES
            || !cx.engine.commands[id].flags.contains(CommandFlags::BULK_EFFECT)
            || cx.engine.diagnostics.has_monitors()
            || cx.engine.get_inline_limit().check_write(input.len() / BYTES_PER_WORK_UNIT).is_ok()
        {
            return None;
        }
        let (input, applied_len) = (input.to_bytes(), Arc::new(OnceLock::new()));
        let job_applied_len = Arc::clone(&applied_len);
        cx.job_handler = Some(Box::new(move |cx, first_args, reply| {
            let result = replay_effects(cx, first_args, &input[effect_offset..], reply);
            cx.prevent_propagation();
            result.map(|len| _ = len.map(|len| job_applied_len.set(effect_offset + len)))
        }));
        cx.defer_command(id, args, Access::Write, &mut Reply::default());
        Some(Self(applied_len))
    }

    /// Returns the length of the transaction, or `None` if the finished job could not execute it.
    pub fn get_applied_len(&self) -> Option<usize> {
        self.0.get().copied()
    }
}

/// Calls `visit` with each command in `input` before EXEC, and returns the offset after EXEC. Returns `None` at an
/// unknown command, or once `visit` returns false.
fn visit_effects(table: &CommandTable, input: &[u8], mut visit: impl FnMut(CommandId, &Args) -> bool) -> Option<usize> {
    let (mut spans, mut offset) = (Vec::new(), 0);
    loop {
        spans.clear();
        let len = parse_frame_fast_path(&input[offset..], REPLAY_LIMITS, |range| spans.push(Span::new(range)))?;
        let args = Args { frame: input[offset..][..len].into(), spans: &spans };
        let id = table.find_command(&args)?;
        offset += len;
        if table[id].executes_transaction() {
            return Some(offset);
        }
        visit(id, &args).then_some(())?;
    }
}

/// Executes the rest of a transaction, and returns its length. Returns `None` without any effect, unless all commands
/// are bulk effects on the key of `first_args`.
fn replay_effects(cx: &mut Context, first_args: &Args, input: &[u8], reply: &mut Reply) -> Result<Option<usize>> {
    let table = cx.engine.commands.original_table();
    let first_key = table.find_command(first_args).and_then(|id| Some(first_args.at(table[id].single_key_index()?)));
    let is_bulk_effect = |id: CommandId, args: &Args| {
        table[id].flags.contains(CommandFlags::BULK_EFFECT)
            && table[id].single_key_index().map(|index| args.at(index)) == first_key
    };
    if visit_effects(table, input, is_bulk_effect).is_none() {
        return Ok(None);
    }
    let mut result = Ok(());
    let len = visit_effects(table, input, |id, args| {
        result = cx.call_job_handler(id, None, args, reply);
        reply.truncate(Default::default());
        result.is_ok() && !reply.is_cancelled()
    });
    result.map(|()| len)
}
