//! The context that is passed to every command handler.

mod acl;
mod blocking;
mod modules;
mod primary_redirect;
mod routing;
mod scripts;
mod timing;
mod transaction;

pub(super) use scripts::OtherClientBatches;

use scripts::ScriptScope;

use super::clients::BlockRequest;
use super::deferred::{JobHandler, TaskChannel};
use super::{Args, Client, ClientId, Engine, Host, InlineLimit, OwnedArgs, Result};
use crate::config::Config;
use crate::protocol::{CommandWriter, Protocol, Reply};
use crate::store::{Entry, Key, KeyWriter, Millis, PREFETCH_WINDOW_SIZE, Prefetcher, ValueType};

/// The execution context of one client's commands.
pub struct Context<'a> {
    /// The state that the main thread owns.
    pub engine: &'a mut Engine,
    /// Access to clocks, files and sockets.
    pub host: &'a mut dyn Host,
    /// The calling client.
    pub client_id: ClientId,
    /// The selected database. Change it with [`Context::select_db`].
    pub db: usize,
    /// True if the command executes inside another, such as EXEC.
    pub(super) is_nested: bool,
    /// True if the current handler has propagated its effects (appended them to the change log, for the AOF and
    /// replicas) itself, or has prevented propagation.
    pub(super) is_propagation_handled: bool,
    /// Set if a replayed command has done only one time slice of its work.
    pub(super) must_repeat_replayed_command: bool,
    /// Set if the current handler has requested to block.
    pub(super) block_request: Option<Box<BlockRequest>>,
    script_scope: Option<ScriptScope>,
    /// The other client batches of the request batch, which a busy script must serve.
    pub(super) other_client_batches: Option<OtherClientBatches<'a>>,
    /// The memory of the reply buffer when the client batch started. Growth since then is not yet in any buffer
    /// accounting.
    pub(super) initial_output_bytes: usize,
    pub(super) inline_limit: InlineLimit,
    /// See [`Context::defer_read_to`].
    pub(super) job_handler: Option<JobHandler>,
    /// See [`Context::set_retry_args`].
    pub(super) retry_args: Option<Box<OwnedArgs>>,
    /// `Some` on a compute thread.
    pub(super) task_channel: Option<&'a TaskChannel>,
}

impl<'a> Context<'a> {
    /// Creates the context for `client_id`, which must be connected.
    #[inline]
    pub fn new(engine: &'a mut Engine, host: &'a mut dyn Host, client_id: ClientId) -> Self {
        let db = engine.clients[client_id].db;
        Self {
            engine,
            host,
            client_id,
            db,
            is_nested: false,
            is_propagation_handled: false,
            must_repeat_replayed_command: false,
            block_request: None,
            script_scope: None,
            other_client_batches: None,
            initial_output_bytes: 0,
            inline_limit: InlineLimit::UNLIMITED,
            job_handler: None,
            retry_args: None,
            task_channel: None,
        }
    }

    /// Returns the calling client.
    #[inline]
    pub fn client(&mut self) -> &mut Client {
        &mut self.engine.clients[self.client_id]
    }

    #[inline]
    pub fn config(&self) -> &Config {
        self.engine.config()
    }

    /// Returns the Unix time in milliseconds. It is constant during a top-level command.
    #[inline]
    pub fn now(&self) -> Millis {
        self.engine.keyspace.now
    }

    /// Returns true if the command executes inside a transaction or a script.
    #[inline]
    pub fn is_nested(&self) -> bool {
        self.is_nested
    }

    /// Selects database `db`, which must exist.
    pub fn select_db(&mut self, db: usize) {
        self.db = db;
        self.client().db = db;
    }

    /// Changes the client's protocol, starting with this command's reply.
    pub fn set_protocol(&mut self, reply: &mut Reply, protocol: Protocol) {
        reply.protocol = protocol;
        self.client().push_buffer.protocol = protocol;
    }

    /// Looks up `key` for reading. Returns a WRONGTYPE error if it exists with a type other than `value_type`.
    #[inline(always)]
    pub fn lookup_read(&mut self, key: Key, value_type: ValueType) -> Result<Option<&Entry>> {
        Ok(self.engine.keyspace.lookup_read(self.db, key).map(|entry| entry.check_type(value_type)).transpose()?)
    }

    /// Like [`Context::lookup_read`] for several `keys`, whose entries are borrowed at the same time.
    pub fn lookup_read_all<'k>(
        &mut self,
        keys: impl Iterator<Item = Key<'k>> + Clone,
        value_type: ValueType,
    ) -> Result<Vec<Option<&Entry>>> {
        keys.clone().try_for_each(|key| self.lookup_read(key, value_type).map(drop))?;
        Ok(keys.map(|key| self.engine.keyspace.peek_entry(self.db, key)).collect())
    }

    /// Looks up `key` for writing.
    #[inline(always)]
    pub fn lookup_write<'w>(&'w mut self, key: Key<'w>) -> KeyWriter<'w> {
        self.engine.keyspace.lookup_write(self.db, key)
    }

    /// Calls `visit` with each key and its position, prefetching ahead. For commands that take any number of keys.
    #[inline]
    pub fn for_each_key<'k>(
        &mut self,
        keys: impl Iterator<Item = Key<'k>> + Clone,
        mut visit: impl FnMut(&mut Self, usize, Key<'k>),
    ) {
        // The first `PREFETCH_WINDOW_SIZE` keys were prefetched with the request batch.
        let build_hint = |key| self.engine.keyspace.create_prefetch_hint(self.db, key);
        let prefetch_hints: Vec<_> = keys.clone().skip(PREFETCH_WINDOW_SIZE).map(build_hint).collect();
        let mut prefetcher = (!prefetch_hints.is_empty()).then(|| Prefetcher::new(&prefetch_hints));
        for (position, key) in keys.enumerate() {
            if let Some(prefetcher) = &mut prefetcher {
                prefetcher
                    .prefetch_up_to(&mut self.engine.keyspace, (position + 1).saturating_sub(PREFETCH_WINDOW_SIZE));
            }
            visit(self, position, key);
        }
    }

    /// Propagates the command that `write_command` builds instead of the current one, whose replay would not give the
    /// same result: `cx.propagate_as(|command| command.arg("PEXPIREAT").arg(key).arg(expires_at))`. May be called
    /// several times.
    #[inline]
    pub fn propagate_as(&mut self, write_command: impl FnOnce(CommandWriter) -> CommandWriter) {
        self.is_propagation_handled = true;
        self.engine.keyspace.change_log.append(self.db, write_command);
    }

    /// Propagates the deletion of `key` as a side effect: UNLINK if `lazyfree-lazy-server-del` is set, otherwise DEL.
    pub fn propagate_delete(&mut self, key: Key) {
        let command_name = if self.config().lazyfree_lazy_server_del { "UNLINK" } else { "DEL" };
        self.propagate_as(|command| command.arg(command_name).arg(key));
    }

    /// Propagates `args`, a command that modifies no data, to replicas only.
    #[inline]
    pub fn propagate_to_replicas(&mut self, args: &Args) {
        let keyspace = &mut self.engine.keyspace;
        if keyspace.change_log.has_replicas && keyspace.change_log.is_enabled {
            keyspace.change_log.append_for_replicas(self.db, &args.frame);
            self.engine.clients[self.client_id].last_write_segment = keyspace.commit_tracker.last_sealed_segment() + 1;
        }
    }

    /// Returns true if the command comes from the AOF or from a primary.
    pub fn is_replaying(&self) -> bool {
        self.engine.clients[self.client_id].is_replaying()
    }

    /// Prevents propagation of the current command, for a handler whose effects are propagated by other means.
    #[inline]
    pub fn prevent_propagation(&mut self) {
        self.is_propagation_handled = true;
    }

    /// Returns true if the change log is enabled. Otherwise a handler can skip collecting data to propagate.
    #[inline]
    pub fn is_propagation_enabled(&self) -> bool {
        self.engine.keyspace.change_log.is_enabled
    }

    /// Returns the last change log segment with a change that this client has written or read.
    pub fn get_required_segment(&self) -> u64 {
        let commit_tracker = &self.engine.keyspace.commit_tracker;
        if commit_tracker.depends_on_uncommitted {
            commit_tracker.last_changed_segment()
        } else {
            self.engine.clients[self.client_id].pending_segment
        }
    }
}
