//! Clients blocked on a key or on a [`WaitCondition`].
//!
//! A handler that finds no data calls `Context::block_on_keys` and writes no reply. When one of the keys changes, the
//! same command is executed again, and either replies or keeps its position in the queue. So a blocking command needs
//! no separate handler for the retry. Blocked clients are served in FIFO order, after the top-level command that
//! changed the key.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;

use crate::engine::keyspace::{DatabaseEvent, KeyChange, KeyObserver};
use crate::engine::{
    Args, Client, ClientFlags, ClientId, Clients, CommandId, DbKey, Engine, KeyMap, OwnedArgs, Result,
};
use crate::protocol::{Reply, ReplyPosition};
use crate::store::{EventClass, Key, Keyspace, Millis, ValueType};

/// The keys or condition that a command blocks on, and its timeout.
pub struct BlockRequest {
    /// The command is retried when one of the keys changes and holds this type.
    pub value_type: ValueType,
    /// The monotonic time at which the command times out and replies with a null array.
    pub deadline: Option<Millis>,
    /// True if the command is also retried when a key no longer holds `value_type`.
    pub wake_on_delete: bool,
    /// The arguments for the retry, if the original ones would have a different meaning by then.
    pub retry_args: Option<OwnedArgs>,
    /// The Unix time at which to retry even if no key has changed. Each attempt sets it again.
    pub retry_at: Option<Millis>,
    keys: Vec<DbKey>,
    /// See `Context::block_on_module`.
    module_handle: Option<Box<dyn Any>>,
    condition: Option<Box<dyn WaitCondition>>,
}

impl BlockRequest {
    pub(in crate::engine) fn new(keys: Vec<DbKey>, value_type: ValueType, deadline: Option<Millis>) -> Self {
        Self {
            value_type,
            deadline,
            wake_on_delete: false,
            retry_args: None,
            retry_at: None,
            keys,
            module_handle: None,
            condition: None,
        }
    }

    pub(in crate::engine) fn set_condition(&mut self, condition: Box<dyn WaitCondition>) {
        self.condition = Some(condition);
    }

    pub(in crate::engine) fn set_module_handle(&mut self, handle: Box<dyn Any>) {
        self.module_handle = Some(handle);
    }
}

/// A condition other than a key change that a command blocks on. It is polled in every tick.
pub trait WaitCondition {
    /// Returns true if the client can be unblocked.
    fn is_met(&self, engine: &Engine) -> bool;
    /// Writes the command's reply. Also called if the client is unblocked before the condition is met.
    fn write_reply(&self, engine: &Engine, reply: &mut Reply) -> Result;
    /// Returns true if the command waits for server work, such as a save, and false for a blocking command, such as
    /// WAIT.
    ///
    /// To the client, an internal wait is only a slow command: neither EOF on the connection nor demotion of the server
    /// to a replica cancels it.
    fn is_internal(&self) -> bool {
        true
    }
}

pub(super) struct BlockedState {
    /// The client's sort key in every wait queue.
    sequence_number: u64,
    command: CommandId,
    request: BlockRequest,
}

#[derive(Default)]
struct KeyWaitQueue {
    clients: BTreeMap<u64, ClientId>,
    /// The number of clients that wait for each [`ValueType`].
    count_by_type: [usize; ValueType::ALL.len()],
    wake_on_delete_count: usize,
    is_ready: bool,
}

/// All blocked clients, indexed by key, deadline and retry time.
#[derive(Default)]
pub struct BlockedClients {
    wait_queues: KeyMap<KeyWaitQueue>,
    ready_keys: VecDeque<DbKey>,
    deadlines: BTreeSet<(Millis, ClientId)>,
    retry_times: BTreeSet<(Millis, ClientId)>,
    /// The clients blocked on a condition, by sequence number.
    condition_waiters: BTreeMap<u64, ClientId>,
    last_sequence_number: u64,
    client_count: usize,
}

impl BlockedClients {
    /// Returns the number of blocked clients, excluding hidden ones.
    pub fn client_count(&self) -> usize {
        self.client_count
    }

    /// Returns the number of blocked clients that have a timeout.
    pub fn timeout_client_count(&self) -> usize {
        self.deadlines.len()
    }

    /// Returns the number of keys that have a blocked client.
    pub fn key_count(&self) -> usize {
        self.wait_queues.len()
    }

    /// Returns the number of keys that have a blocked client with `wake_on_delete`.
    pub fn count_wake_on_delete_keys(&self) -> usize {
        self.wait_queues.iter().filter(|(_, queue)| queue.wake_on_delete_count > 0).count()
    }

    pub(in crate::engine) fn next_deadline(&self) -> Option<Millis> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub(in crate::engine) fn next_retry_time(&self) -> Option<Millis> {
        self.retry_times.first().map(|&(retry_at, _)| retry_at)
    }

    /// Returns a client whose deadline is before the monotonic time `now`.
    pub(in crate::engine) fn find_timed_out_client(&self, now: Millis) -> Option<ClientId> {
        self.deadlines.first().filter(|&&(deadline, _)| deadline < now).map(|&(_, id)| id)
    }

    #[inline]
    pub(in crate::engine) fn has_ready_keys(&self) -> bool {
        !self.ready_keys.is_empty()
    }

    /// Returns the next *ready* key: one that has changed, so that its clients must be retried. A later change makes
    /// the key ready again.
    pub(in crate::engine) fn pop_ready_key(&mut self) -> Option<DbKey> {
        let db_key = self.ready_keys.pop_front()?;
        if let Some(queue) = self.wait_queues.get_mut(db_key.db, db_key.key()) {
            queue.is_ready = false;
        }
        Some(db_key)
    }

    fn signal_databases_ready(&mut self, dbs: &[usize]) {
        for (db_key, queue) in self.wait_queues.iter_mut().filter(|(db_key, _)| dbs.contains(&db_key.db)) {
            if !mem::replace(&mut queue.is_ready, true) {
                self.ready_keys.push_back(db_key.clone());
            }
        }
    }

    fn reschedule_retry(&mut self, id: ClientId, old_retry_at: Option<Millis>, new_retry_at: Option<Millis>) {
        old_retry_at.inspect(|&retry_at| _ = self.retry_times.remove(&(retry_at, id)));
        self.retry_times.extend(new_retry_at.map(|retry_at| (retry_at, id)));
    }

    pub(in crate::engine) fn signal_key_ready(&mut self, db: usize, key: Key) {
        if let Some(queue) = self.wait_queues.get_mut(db, key)
            && !mem::replace(&mut queue.is_ready, true)
        {
            self.ready_keys.push_back(DbKey::new(db, key));
        }
    }
}

impl KeyObserver for BlockedClients {
    fn get_event_classes(&self) -> EventClass {
        if self.key_count() == 0 { EventClass::empty() } else { ValueType::UNBLOCKING_EVENT_CLASSES }
    }

    fn on_key_change(&mut self, change: &KeyChange, _: &Keyspace) {
        self.signal_key_ready(change.key_event.db, change.key);
    }

    fn on_database_event(&mut self, event: &DatabaseEvent, _: &mut Keyspace) {
        match event {
            DatabaseEvent::BeforeFlush(dbs) => dbs.iter().for_each(|&db| self.signal_databases_ready(&[db])),
            DatabaseEvent::BeforeSwap(dbs) | DatabaseEvent::AfterLoad(dbs) => self.signal_databases_ready(dbs),
        }
    }
}

impl Client {
    pub(in crate::engine) fn is_in_blocking_command(&self) -> bool {
        self.blocked_state.is_some() && !self.is_in_internal_wait()
    }

    /// See [`WaitCondition::is_internal`].
    pub(in crate::engine) fn is_in_internal_wait(&self) -> bool {
        self.blocked_state.as_ref().and_then(|it| it.request.condition.as_ref()).is_some_and(|it| it.is_internal())
    }

    /// Returns the arguments of the blocked command.
    pub fn get_blocked_args(&self) -> Option<Args<'_>> {
        self.blocked_state.as_ref()?.request.retry_args.as_ref().map(OwnedArgs::args)
    }

    /// Returns the blocked command and its first key, if the client is blocked on keys.
    pub(in crate::engine) fn get_blocked_command_and_key(&self) -> Option<(CommandId, &[u8])> {
        self.blocked_state
            .as_ref()
            .and_then(|blocked_state| Some((blocked_state.command, blocked_state.request.keys.first()?.key().bytes)))
    }
}

impl Clients {
    #[inline]
    pub fn blocked(&self) -> &BlockedClients {
        &self.blocked
    }

    pub(in crate::engine) fn blocked_mut(&mut self) -> &mut BlockedClients {
        &mut self.blocked
    }

    /// Adds client `id`, which has called `command` with `args`, to the wait queues of `request`.
    pub(in crate::engine) fn block_client(
        &mut self,
        id: ClientId,
        command: CommandId,
        args: &Args,
        mut request: BlockRequest,
    ) {
        let blocked_clients = &mut self.blocked;
        blocked_clients.last_sequence_number += 1;
        blocked_clients.client_count += usize::from(!self.slots[id].is_hidden());
        let sequence_number = blocked_clients.last_sequence_number;
        request.keys.retain(|db_key| {
            let queue = blocked_clients.wait_queues.get_or_default(db_key.db, db_key.key());
            let is_new = queue.clients.insert(sequence_number, id).is_none();
            queue.count_by_type[request.value_type as usize] += usize::from(is_new);
            queue.wake_on_delete_count += usize::from(is_new && request.wake_on_delete);
            is_new
        });
        blocked_clients.deadlines.extend(request.deadline.map(|deadline| (deadline, id)));
        blocked_clients.condition_waiters.extend(request.condition.as_ref().map(|_| (sequence_number, id)));
        blocked_clients.reschedule_retry(id, None, request.retry_at);
        request.retry_args.get_or_insert_with(|| args.to_owned());
        let client = &mut self.slots[id];
        client.flags |= ClientFlags::BLOCKED;
        client.blocked_state = Some(Box::new(BlockedState { sequence_number, command, request }));
    }

    /// Removes client `id` from every wait queue. Returns the blocked command, or `None` if the client was not blocked.
    pub(in crate::engine) fn remove_blocked_state(&mut self, id: ClientId) -> Option<CommandId> {
        let BlockedState { sequence_number, command, request } = *self.slots[id].blocked_state.take()?;
        let blocked_clients = &mut self.blocked;
        blocked_clients.client_count -= usize::from(!self.slots[id].is_hidden());
        request.deadline.inspect(|&deadline| _ = blocked_clients.deadlines.remove(&(deadline, id)));
        blocked_clients.condition_waiters.remove(&sequence_number);
        blocked_clients.reschedule_retry(id, request.retry_at, None);
        for db_key in &request.keys {
            let queue = blocked_clients.wait_queues.get_or_default(db_key.db, db_key.key());
            queue.clients.remove(&sequence_number);
            queue.count_by_type[request.value_type as usize] -= 1;
            queue.wake_on_delete_count -= usize::from(request.wake_on_delete);
            if queue.clients.is_empty() {
                blocked_clients.wait_queues.remove(db_key.db, db_key.key());
            }
        }
        Some(command)
    }

    /// Returns the handle that was passed to `Context::block_on_module` for client `id`.
    pub fn get_module_handle(&self, id: ClientId) -> Option<&dyn Any> {
        self.slots[id].blocked_state.as_ref()?.request.module_handle.as_deref()
    }

    /// Sends `reply` to the unblocked client `id`, and resumes it.
    pub(in crate::engine) fn reply_and_resume(&mut self, id: ClientId, reply: &Reply, now: Millis) {
        let client = &mut self.slots[id];
        if !client.flags.intersects(ClientFlags::REPLY_OFF | ClientFlags::REPLY_SKIP) {
            client.push_buffer.append(reply, Default::default());
        }
        client.flags -= ClientFlags::REPLY_SKIP;
        self.resume_client(id, now);
    }

    /// Signals the keys of clients whose [`BlockRequest::retry_at`] is before `unix_ms`.
    pub(in crate::engine) fn signal_elapsed_retries(&mut self, unix_ms: Millis) {
        while self.blocked.next_retry_time().is_some_and(|retry_at| retry_at < unix_ms) {
            let (_, id) = self.blocked.retry_times.pop_first().expect("retry_times is not empty");
            let blocked_state = self.slots[id].blocked_state.as_ref().expect("only blocked clients have a retry time");
            blocked_state.request.keys.iter().for_each(|db_key| self.blocked.signal_key_ready(db_key.db, db_key.key()));
        }
    }

    /// Iterates over the clients that are blocked on a condition, in FIFO order.
    pub(in crate::engine) fn iter_wait_conditions(&self) -> impl Iterator<Item = (ClientId, &dyn WaitCondition)> {
        let get_condition = |id: ClientId| self.slots[id].blocked_state.as_ref()?.request.condition.as_deref();
        self.blocked.condition_waiters.values().filter_map(move |&id| Some((id, get_condition(id)?)))
    }

    pub(in crate::engine) fn take_wait_condition(&mut self, id: ClientId) -> Option<Box<dyn WaitCondition>> {
        self.slots[id].blocked_state.as_mut()?.request.condition.take()
    }

    /// Takes the arguments of the blocked command. Returns `None` if client `id` is not blocked or has been freed.
    pub(in crate::engine) fn take_retry_args(&mut self, id: ClientId) -> Option<OwnedArgs> {
        self.slots.get_mut(id)?.blocked_state.as_mut()?.request.retry_args.take()
    }

    /// Finds the next client that the current value of `db_key` may serve, and takes its command and arguments.
    /// `cursor` is the position in the key's wait queue, initially zero.
    pub(in crate::engine) fn take_next_retry(
        &mut self,
        db_key: &DbKey,
        cursor: &mut u64,
        keyspace: &Keyspace,
    ) -> Option<(ClientId, CommandId, OwnedArgs)> {
        let queue = self.blocked.wait_queues.get(db_key.db, db_key.key())?;
        let value_type = keyspace.peek_entry(db_key.db, db_key.key()).map(|entry| entry.value_type());
        if queue.wake_on_delete_count == 0
            && value_type.is_none_or(|value_type| queue.count_by_type[value_type as usize] == 0)
        {
            return None;
        }
        for (&sequence_number, &id) in queue.clients.range(*cursor..) {
            let BlockedState { command, request, .. } =
                self.slots[id].blocked_state.as_deref_mut().expect("a client in a wait queue is blocked");
            if request.wake_on_delete || value_type == Some(request.value_type) {
                *cursor = sequence_number + 1;
                return Some((id, *command, request.retry_args.take().expect("block_client sets retry_args")));
            }
        }
        None
    }

    /// Keeps client `id` at its position in the wait queues after a retry with `args` has blocked again.
    pub(in crate::engine) fn keep_client_blocked(&mut self, id: ClientId, args: OwnedArgs, retry_at: Option<Millis>) {
        let request = &mut self.slots[id].blocked_state.as_mut().expect("the client is still blocked").request;
        request.retry_args = Some(args);
        self.blocked.reschedule_retry(id, mem::replace(&mut request.retry_at, retry_at), retry_at);
    }

    /// Like [`Clients::reply_and_resume`], but inserts `reply` at `push_start` in the push buffer: the push messages
    /// that the retried command has caused must follow its reply.
    pub(in crate::engine) fn reply_before_pushes(
        &mut self,
        id: ClientId,
        reply: &Reply,
        push_start: ReplyPosition,
        now: Millis,
    ) {
        let (push_buffer, mut new_pushes) = (&mut self.slots[id].push_buffer, Reply::default());
        new_pushes.append(push_buffer, push_start);
        push_buffer.truncate(push_start);
        self.reply_and_resume(id, reply, now);
        self.get_push_buffer(id).append(&new_pushes, Default::default());
    }
}
