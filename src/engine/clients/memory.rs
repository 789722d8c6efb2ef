//! Client memory accounting, `client-output-buffer-limit` and `maxmemory-clients`.
//!
//! A client's output is in its push buffer or in its connection, whose thread reports each size change. The limits are
//! checked when either has grown. With default limits, a client with no flags is not checked after a client batch: its
//! connection sends no further batch until the replies are read, which already bounds their size.
//!
//! Push messages have no such backpressure. So the `pubsub` limit applies to all output of a subscriber, and also to
//! the unread push messages of any other client, such as a monitor or a tracking client.

use std::collections::BinaryHeap;

use crate::config::{Config, OutputBufferLimit};
use crate::engine::{Client, ClientFlags, ClientId, Clients, Fieldsets, Transaction};
use crate::store::{Millis, NEVER};

/// The lower bound of `maxmemory-clients`, so that a tiny value cannot evict every client.
const MIN_MAXMEMORY_CLIENTS_BYTES: usize = 128 * 1024;
/// The approximate memory of a subscription or watched key, excluding its name.
const NAME_OVERHEAD_BYTES: usize = 64;
/// The minimum interval between two limit checks of all clients.
const FULL_CHECK_INTERVAL_MS: Millis = 100;

/// The sizes of a connection's buffers, as last reported by its thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BufferSizes {
    /// Bytes read but not yet executed.
    pub input_bytes: usize,
    /// Bytes not yet written to the socket.
    pub output_bytes: usize,
    /// The part of `output_bytes` that references values or messages instead of copying them.
    pub shared_output_bytes: usize,
    /// The unused capacity of the input buffer.
    pub free_input_bytes: u32,
    /// The number of queued output parts, which precede the tail.
    pub output_part_count: u32,
    /// The length of the tail: the buffer in which small replies are coalesced.
    pub output_tail_bytes: u32,
    pub output_tail_capacity: u32,
}

/// The memory accounting of one client.
#[derive(Default)]
pub(super) struct ClientMemoryUsage {
    /// The size of the push messages sent to the client since its last reply.
    pub push_bytes: usize,
    /// True if push messages were discarded. The client must then receive no more output.
    pub has_dropped_pushes: bool,
    /// The memory of the client's subscriptions, tracking prefixes and watched keys.
    name_bytes: usize,
    /// The memory that the client's deferred read holds until the client has read the reply.
    job_bytes: usize,
    /// The client's share of [`ClientMemoryTotals::total_bytes`].
    counted_bytes: usize,
    /// The client's share of [`ClientMemoryTotals::transaction_bytes`].
    transaction_bytes: usize,
    soft_limit_exceeded_at: Option<Millis>,
}

/// The memory accounting of all clients.
#[derive(Default)]
pub(super) struct ClientMemoryTotals {
    /// The growth of the reply buffer during the current request batch.
    batch_output_bytes: usize,
    total_bytes: usize,
    /// The memory of open transactions.
    transaction_bytes: usize,
    /// `maxmemory-clients` in bytes, if it is set.
    max_total_bytes: Option<usize>,
    /// True if the settings require a limit check after every client batch.
    checks_every_batch: bool,
    /// The monotonic time at which all clients are checked, because a soft limit expires or the settings have changed.
    next_full_check_at: Millis,
}

impl ClientMemoryTotals {
    pub fn apply_config(&mut self, config: &Config) {
        let max_bytes = config.maxmemory_clients.to_bytes(config.maxmemory as u64) as usize;
        self.max_total_bytes = (max_bytes > 0).then_some(max_bytes.max(MIN_MAXMEMORY_CLIENTS_BYTES));
        self.checks_every_batch =
            max_bytes > 0 || config.client_output_buffer_limit.normal != OutputBufferLimit::default();
        self.next_full_check_at = 0;
    }

    /// Replaces the shares of the totals that `usage` records.
    pub fn set_client_usage(&mut self, usage: &mut ClientMemoryUsage, memory_bytes: usize, transaction_bytes: usize) {
        self.total_bytes = self.total_bytes + memory_bytes - usage.counted_bytes;
        self.transaction_bytes = self.transaction_bytes + transaction_bytes - usage.transaction_bytes;
        (usage.counted_bytes, usage.transaction_bytes) = (memory_bytes, transaction_bytes);
    }

    /// Recomputes `client`'s shares of the totals.
    pub fn update_client_usage(&mut self, client: &mut Client) {
        let (memory_bytes, transaction_bytes) =
            (client.memory_usage(), client.transaction().map_or(0, Transaction::memory_usage));
        self.set_client_usage(
            &mut client.memory_accounting,
            if client.flags.intersects(ClientFlags::REPLICATION_PEER) { 0 } else { memory_bytes },
            transaction_bytes,
        );
    }
}

impl Client {
    /// Counts the memory of a subscription, tracking prefix or watched key called `name`.
    pub(in crate::engine) fn add_name_memory(&mut self, name: &[u8]) {
        self.memory_accounting.name_bytes += name.len() + NAME_OVERHEAD_BYTES;
    }

    pub(in crate::engine) fn set_job_memory(&mut self, job_bytes: usize) {
        self.memory_accounting.job_bytes = job_bytes;
    }

    /// Reverts [`Client::add_name_memory`].
    pub(in crate::engine) fn remove_name_memory(&mut self, name: &[u8]) {
        self.memory_accounting.name_bytes -= name.len() + NAME_OVERHEAD_BYTES;
    }

    /// Returns the client's approximate size in bytes, including buffers, queued commands, subscriptions, watched
    /// keys and fieldsets.
    pub fn memory_usage(&self) -> usize {
        let transaction_bytes = self.transaction().map_or(0, Transaction::used_bytes);
        size_of::<Self>()
            + self.buffer_sizes.input_bytes
            + self.buffer_sizes.output_bytes
            + self.push_buffer.len()
            + transaction_bytes
            + self.memory_accounting.name_bytes
            + self.memory_accounting.job_bytes
            + self.fieldsets.as_deref().map_or(0, Fieldsets::memory_usage)
    }
}

impl Clients {
    /// Returns the memory of the current request batch's replies, transactions and push buffers. The cost is linear in
    /// the number of clients with push output in this tick.
    pub(in crate::engine) fn get_buffer_bytes(&self) -> usize {
        let reusable_bytes = self.reusable_transaction.as_deref().map_or(0, Transaction::memory_usage);
        self.memory_totals.batch_output_bytes
            + self.memory_totals.transaction_bytes
            + reusable_bytes
            + self.push_queue.memory_usage(self)
    }

    /// Records the growth of the reply buffer during the current request batch.
    #[inline]
    pub(in crate::engine) fn set_batch_output_bytes(&mut self, output_bytes: usize) {
        self.memory_totals.batch_output_bytes = output_bytes;
    }

    /// Returns true if the limits of client `id` must be checked after its client batch.
    #[inline]
    pub(in crate::engine) fn needs_limit_check(&self, id: ClientId) -> bool {
        let client = &self.slots[id];
        self.memory_totals.checks_every_batch
            | !client.flags.is_empty()
            | (client.memory_accounting.transaction_bytes > 0)
            | client.memory_accounting.has_dropped_pushes
    }

    /// Returns true if a limit check of all clients is scheduled at or before the monotonic time `now`, and clears that
    /// schedule.
    pub(in crate::engine) fn take_full_check_request(&mut self, now: Millis) -> bool {
        let is_due = self.memory_totals.next_full_check_at <= now;
        if is_due {
            self.memory_totals.next_full_check_at = NEVER;
        }
        is_due
    }

    /// Counts `frame_len` bytes towards `maxmemory-clients` for client `id`, until the limit check after its client
    /// batch.
    pub(in crate::engine) fn count_large_command(&mut self, id: ClientId, frame_len: usize) {
        if self.memory_totals.max_total_bytes.is_some() {
            let client = &mut self.slots[id];
            client.buffer_sizes.input_bytes += frame_len;
            self.memory_totals.update_client_usage(client);
            client.buffer_sizes.input_bytes -= frame_len;
        }
    }

    /// Returns the largest clients, each with its memory in bytes, that must be disconnected to bring the total within
    /// `maxmemory-clients`.
    pub(in crate::engine) fn select_clients_to_evict(&self) -> Vec<(usize, ClientId)> {
        let (mut selected_clients, mut total_bytes) = (Vec::new(), self.memory_totals.total_bytes);
        let Some(max_bytes) = self.memory_totals.max_total_bytes.filter(|&max_bytes| total_bytes > max_bytes) else {
            return selected_clients;
        };
        let evictable_clients = self.iter().filter(|(_, client)| {
            !client.flags.intersects(ClientFlags::NO_EVICT | ClientFlags::REPLICATION_PEER | ClientFlags::DISCONNECTED)
        });
        let mut clients_by_size: BinaryHeap<_> =
            evictable_clients.map(|(id, client)| (client.memory_accounting.counted_bytes, id)).collect();
        // A busy script's client stays in the totals until the script has ended, so it may be selected again.
        while total_bytes > max_bytes
            && let Some((memory_bytes, id)) = clients_by_size.pop()
        {
            total_bytes -= memory_bytes;
            selected_clients.push((memory_bytes, id));
        }
        selected_clients
    }

    /// Updates the accounting of client `id`. Returns true if it must be disconnected, because its output plus
    /// `reply_bytes` exceeds a limit.
    pub(in crate::engine) fn check_output_limit_exceeded(
        &mut self,
        id: ClientId,
        reply_bytes: usize,
        config: &Config,
        now: Millis,
    ) -> bool {
        let (client, limits) = (&mut self.slots[id], &config.client_output_buffer_limit);
        self.memory_totals.update_client_usage(client);

        let output_bytes = client.buffer_sizes.output_bytes + client.push_buffer.len() + reply_bytes;
        let new_push_bytes = if client.flags.contains(ClientFlags::RESUMING) { 0 } else { client.push_buffer.len() };
        let push_bytes = client.memory_accounting.push_bytes.min(client.buffer_sizes.output_bytes) + new_push_bytes;
        // A replica may be sent the whole replication backlog at once.
        let clamp_to_backlog = |limit: u64| if limit == 0 { 0 } else { limit.max(config.repl_backlog_size) };
        let sizes_and_limits = match client.flags.contains(ClientFlags::SUBSCRIBED) {
            _ if client.flags.contains(ClientFlags::SYNCING) => [(0, limits.replica); 2],
            _ if client.flags.contains(ClientFlags::REPLICA) => {
                let OutputBufferLimit { hard_bytes, soft_bytes, .. } = limits.replica;
                [(
                    output_bytes,
                    OutputBufferLimit {
                        hard_bytes: clamp_to_backlog(hard_bytes),
                        soft_bytes: clamp_to_backlog(soft_bytes),
                        ..limits.replica
                    },
                ); 2]
            }
            true => [(0, limits.normal), (output_bytes, limits.pubsub)],
            false => [(output_bytes, limits.normal), (push_bytes, limits.pubsub)],
        };
        let exceeds_limit = |bytes: usize, limit: u64| limit > 0 && bytes as u64 > limit;
        let soft_seconds = sizes_and_limits
            .iter()
            .filter(|(bytes, limit)| exceeds_limit(*bytes, limit.soft_bytes))
            .map(|(_, it)| it.soft_seconds)
            .min();
        client.memory_accounting.soft_limit_exceeded_at =
            soft_seconds.map(|_| client.memory_accounting.soft_limit_exceeded_at.unwrap_or(now));
        let deadline = soft_seconds
            .zip(client.memory_accounting.soft_limit_exceeded_at)
            .map(|(soft_seconds, exceeded_at)| exceeded_at + Millis::from(soft_seconds) * 1000);

        let is_over_limit = client.memory_accounting.has_dropped_pushes
            || sizes_and_limits.iter().any(|(bytes, limit)| exceeds_limit(*bytes, limit.hard_bytes))
            || deadline.is_some_and(|deadline| deadline < now);
        if is_over_limit && !self.is_free_deferred(id) {
            return true;
        }
        if let Some(deadline) = deadline {
            let check_at = (deadline / FULL_CHECK_INTERVAL_MS + 1) * FULL_CHECK_INTERVAL_MS;
            self.memory_totals.next_full_check_at = self.memory_totals.next_full_check_at.min(check_at);
        }
        false
    }
}
