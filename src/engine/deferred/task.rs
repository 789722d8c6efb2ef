//! The compute thread's side of a job: it builds a private engine and calls the handler.

use super::channel::{JobEvent, JobOutcome, TaskChannel, to_output};
use super::key_locks::KeyPattern;
use super::task_host::TaskHost;
use super::{Access, JobHandler};
use crate::config::Config;
use crate::engine::clock::Clock;
use crate::engine::{CommandId, CommandTable, Context, DbKey, Engine, OwnedArgs, Result};
use crate::net::PeerSession;
use crate::protocol::{Protocol, Reply};
use crate::store::allocator::ThreadExemption;
use crate::store::{Key, PrivateKeyspace};

/// Everything that a job's thread needs. It shares no mutable state with the main thread.
pub struct Task {
    pub(super) commands: &'static CommandTable,
    pub(super) config: Config,
    pub(super) clock: Clock,
    pub(super) keyspace: PrivateKeyspace,
    pub(super) command: CommandId,
    /// See [`Context::defer_read_to`].
    pub(super) handler: Option<JobHandler>,
    pub(super) args: OwnedArgs,
    pub(super) access: Access,
    pub(super) db: usize,
    pub(super) protocol: Protocol,
    pub(super) is_replaying: bool,
    pub(super) peer_session: Option<Box<dyn PeerSession + Send>>,
    pub(super) channel: TaskChannel,
}

impl Task {
    /// Runs the job to its end. Blocks while the job waits for its client, for another server or for the main thread.
    pub fn run(self) {
        let (exemption, channel) = (ThreadExemption::begin(), self.channel.clone());
        let mut outcome = self.call_handler();
        outcome.exemption = exemption.finish();
        channel.send_event(JobEvent::Finished(outcome));
    }

    /// Calls the handler, and drops the private engine with its copies of the keys.
    fn call_handler(self) -> Box<JobOutcome> {
        // A few keys need no table per hash slot, and no database after the selected one.
        let Config { cluster_enabled, databases, .. } = self.config;
        let mut engine =
            Engine::new(self.commands, Config { cluster_enabled: false, databases: self.db + 1, ..self.config }, 0);
        (engine.config.cluster_enabled, engine.config.databases, engine.clock) =
            (cluster_enabled, databases, self.clock);
        let retention_guards = self.keyspace.install_into(&mut engine.keyspace, self.db);

        let mut reply =
            Reply::with_stream(self.protocol, self.channel.create_reply_stream(self.access == Access::Read));
        let mut host = TaskHost { peer_session: self.peer_session };
        let client_id = engine.clients.add_hidden_client(self.db, self.protocol, None);
        // A client that has an ID but no connection replays a change log.
        engine.clients[client_id].public_id = self.is_replaying.into();
        let mut cx = Context::new(&mut engine, &mut host, client_id);
        (cx.is_nested, cx.task_channel) = (self.is_replaying, Some(&self.channel));
        let result = cx.call_job_handler(self.command, self.handler, &self.args.args(), &mut reply);
        let (result, retry_args) = (cx.block_request.is_none().then_some(result), cx.retry_args.take().map(|it| *it));
        let changes = engine.keyspace.take_changes();
        drop((engine, retention_guards));
        Box::new(JobOutcome {
            result,
            output: to_output(reply, ()),
            changes,
            retry_args,
            exemption: Default::default(),
        })
    }
}

impl Context<'_> {
    /// In a job, locks the keys with `prefix` and `suffix` until the job ends. Call it after
    /// [`InlineLimit::check_write`](super::InlineLimit::check_write), and before [`Context::fetch_keys`] reads them.
    pub fn lock_key_pattern(&self, prefix: &[u8], suffix: &[u8]) {
        if let Some(channel) = self.task_channel {
            channel.send_event(JobEvent::LockPattern(KeyPattern { prefix: prefix.into(), suffix: suffix.into() }));
        }
    }

    /// Makes a job with external effects repeatable: if it has a conflict, `retry_args` is dispatched instead.
    pub fn set_retry_args(&mut self, retry_args: impl FnOnce() -> OwnedArgs) {
        self.retry_args = self.task_channel.map(|_| Box::new(retry_args()));
    }

    /// Makes `keys`, which the command does not declare, available to lookups. Outside a job, they already are.
    ///
    /// The main thread copies them in one step, so pass no more than a few thousand.
    pub fn fetch_keys<'k>(&mut self, keys: impl Iterator<Item = Key<'k>>) -> Result {
        let Some(channel) = self.task_channel else { return Ok(()) };
        let table = self.engine.keyspace.databases()[self.db].table();
        let missing_keys = keys.filter(|&key| table.get(key).is_none()).map(|key| DbKey::new(self.db, key));
        channel.send_event(JobEvent::FetchKeys(missing_keys.collect()));
        let batch = channel.receive_key_batch()?;
        self.engine.keyspace.now = batch.now;
        for (db, entry) in batch.entries {
            self.engine.keyspace.insert_copy(db, entry);
        }
        Ok(())
    }
}
