//! Language-independent engine support for running scripts.
//!
//! A script borrows the whole engine. After `busy-reply-threshold`, it periodically lets the engine serve other
//! clients, with a [`BusyScript`] set. Their commands are then rejected, except for the few flagged `allow_busy`, which
//! access no data.

use std::mem;

use crate::engine::{Args, BusyScript, ClientFlags, Context, Engine, Fieldsets, ReplyBatch, ReplyChunk, RequestBatch};
use crate::protocol::Reply;
use crate::store::ExpiryMode;

/// The state that all commands of one script call share.
pub(super) struct ScriptScope {
    /// The caller's database, which a SELECT in the script must not change.
    caller_db: usize,
    /// The first result of [`Context::get_unix_time_us`].
    cached_time_us: Option<i64>,
    fieldsets: Option<Box<Fieldsets>>,
}

/// The other client batches of the current request batch.
pub(in crate::engine) struct OtherClientBatches<'a> {
    pub requests: &'a RequestBatch,
    /// The index of the first client batch that has not been executed.
    pub next_index: &'a mut usize,
    /// The reply chunks of the client batches that have been executed.
    pub chunks: &'a mut Vec<ReplyChunk>,
}

impl Context<'_> {
    /// Starts the scope of the script that `args` calls. Monitors receive `args` now, before the script's commands.
    #[inline]
    pub fn begin_script(&mut self, args: &Args) {
        if self.engine.diagnostics.has_monitors() {
            let Engine { diagnostics, clients, clock, .. } = &mut *self.engine;
            diagnostics.send_monitor_line(clients, clock, self.client_id, false, args.iter_from(0));
        }
        self.script_scope = Some(ScriptScope { caller_db: self.db, cached_time_us: None, fieldsets: None });
    }

    /// Ends the script's scope, and restores the caller's selected database.
    #[inline]
    pub fn end_script(&mut self) {
        if let Some(scope) = self.script_scope.take().filter(|scope| scope.caller_db != self.db) {
            self.select_db(scope.caller_db);
        }
    }

    /// Returns true if a script has called the current command.
    #[inline]
    pub fn is_in_script(&self) -> bool {
        self.script_scope.is_some()
    }

    /// Returns the HIMPORT fieldsets of the running script, or else those of the client.
    #[inline]
    pub fn fieldsets_mut(&mut self) -> &mut Option<Box<Fieldsets>> {
        match &mut self.script_scope {
            Some(scope) => &mut scope.fieldsets,
            None => &mut self.engine.clients[self.client_id].fieldsets,
        }
    }

    /// Returns the Unix time in microseconds. Within one script call, the value is constant.
    pub fn get_unix_time_us(&mut self) -> i64 {
        let now_us = self.host.now_unix_us();
        self.script_scope.as_mut().map_or(now_us, |scope| *scope.cached_time_us.get_or_insert(now_us))
    }

    /// Returns the approximate monotonic start time of the current command. Valid until it calls a nested command.
    #[inline]
    pub fn command_start_us(&self) -> i64 {
        self.engine.clock.monotonic_us
    }

    /// Serves the other clients once during a busy script. `output` is the reply buffer that the script's handler
    /// received.
    pub fn serve_other_clients(&mut self, busy_script: Box<BusyScript>, output: &Reply) -> Box<BusyScript> {
        let (engine, id) = (&mut *self.engine, self.client_id);
        let (now, is_touch_enabled) = (engine.keyspace.now, engine.keyspace.is_touch_enabled);
        // Other clients use the current time, so they must not delete a key that has not expired at the script's time.
        let expiry_mode = mem::replace(&mut engine.keyspace.expiry_mode, ExpiryMode::Hide);
        // The caller's push output must follow the replies that its client batch has already produced.
        let pending_push_flag = engine.clients[id].flags & ClientFlags::PENDING_PUSH;
        engine.clients[id].flags -= pending_push_flag;
        // The script's dependency on uncommitted changes delays its own reply and push messages, not other clients'
        // replies.
        let depends_on_uncommitted =
            engine.pending_replies.take_required_segment(&mut engine.keyspace.commit_tracker).is_some();
        engine.admission.begin_busy_script(busy_script);

        let mut replies = ReplyBatch::default();
        if let Some(OtherClientBatches { requests, next_index, chunks }) = &mut self.other_client_batches {
            for chunk in chunks.drain(..) {
                let start = replies.output.position();
                replies.output.append_range(output, chunk.output);
                replies.chunks.push(ReplyChunk { output: start..replies.output.position(), ..chunk });
            }
            engine.execute_client_batches(
                self.host,
                requests,
                mem::replace(*next_index, requests.client_batches.len()),
                &mut replies,
            );
        }
        self.host.serve_while_busy(engine, replies);

        (engine.keyspace.now, engine.keyspace.is_touch_enabled, engine.keyspace.expiry_mode) =
            (now, is_touch_enabled, expiry_mode);
        engine.keyspace.commit_tracker.depends_on_uncommitted |= depends_on_uncommitted;
        engine.clients[id].flags |= pending_push_flag;
        let mut busy_script = engine.admission.end_busy_script();
        if engine.admission.is_shutting_down() {
            // The partial effects of the script must not be propagated or reported.
            busy_script.is_killed = true;
            engine.keyspace.change_log.abort_and_disable();
            engine.clients[id].flags |= ClientFlags::REPLY_OFF;
        }
        busy_script
    }
}
