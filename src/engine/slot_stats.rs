//! The counters of CLUSTER SLOT-STATS. While they are enabled, every command takes the dispatch slow path, which
//! measures it. The fast path has no check for them.

use super::dispatch::WaitCause;
use super::{Args, Command, CommandId, Context, Engine};
use crate::config::{Config, SlotMetrics};
use crate::protocol::Reply;
use crate::store::{SLOT_COUNT, Slot, SlotSet, compute_key_slot};

/// The length of MULTI as a RESP array. It is counted with EXEC, when the slot is known.
const MULTI_FRAME_BYTES: usize = 15;

/// The resources that the commands on one slot have used.
#[derive(Clone, Copy, Default)]
pub struct SlotUsage {
    pub cpu_us: u64,
    pub bytes_in: u64,
    /// The bytes of replies, of shard messages, and of the replication stream for each replica.
    pub bytes_out: u64,
}

#[derive(Default)]
pub struct SlotStats {
    metrics: SlotMetrics,
    /// Indexed by slot. Empty until the first command is counted.
    usage_by_slot: Vec<SlotUsage>,
    /// The number of replicas that receive the change log.
    pub replica_count: usize,
}

/// Returns the metrics for which `config` requires commands to be measured.
pub(super) fn get_measured_metrics(config: &Config) -> SlotMetrics {
    if config.cluster_enabled { config.cluster_slot_stats_enabled - SlotMetrics::MEMORY } else { SlotMetrics::empty() }
}

impl SlotStats {
    pub(super) fn apply_config(&mut self, config: &Config) {
        self.metrics = get_measured_metrics(config);
    }

    #[inline]
    pub(super) fn is_enabled(&self) -> bool {
        !self.metrics.is_empty()
    }

    pub fn get_usage(&self, slot: Slot) -> SlotUsage {
        self.usage_by_slot.get(usize::from(slot)).copied().unwrap_or_default()
    }

    pub(super) fn reset_slots(&mut self, slots: &SlotSet) {
        for slot in slots.iter() {
            self.usage_by_slot.get_mut(usize::from(slot)).into_iter().for_each(|usage| *usage = SlotUsage::default());
        }
    }
}

impl Engine {
    /// Adds `usage` to `slot`, if that is a slot of this node's shard.
    fn add_slot_usage(&mut self, slot: Slot, usage: SlotUsage) {
        if self.admission.routes().shard_slots.contains(slot) {
            let SlotStats { metrics, usage_by_slot, .. } = &mut self.slot_stats;
            usage_by_slot.resize(SLOT_COUNT, SlotUsage::default());
            let total = &mut usage_by_slot[usize::from(slot)];
            if metrics.contains(SlotMetrics::CPU) {
                total.cpu_us += usage.cpu_us;
            }
            if metrics.contains(SlotMetrics::NETWORK) {
                (total.bytes_in, total.bytes_out) =
                    (total.bytes_in + usage.bytes_in, total.bytes_out + usage.bytes_out);
            }
        }
    }

    /// Counts the time and the reply of a part of command `id` that runs after its dispatch, such as a job.
    #[inline]
    pub(super) fn record_slot_usage(&mut self, id: CommandId, args: &Args, cpu_us: u64, reply_bytes: usize) {
        if self.slot_stats.is_enabled() {
            let usage = SlotUsage { cpu_us, bytes_in: 0, bytes_out: reply_bytes as u64 };
            self.add_slot_usage(self.commands[id].compute_hash_slot(args), usage);
        }
    }

    /// Counts the delivery of `message` on the shard channel `channel` to `receiver_count` subscribers.
    pub fn record_shard_message(&mut self, channel: &[u8], message: &[u8], receiver_count: usize) {
        if self.slot_stats.is_enabled() {
            let get_bulk_len = |len: usize| len + len.max(1).ilog10() as usize + "$0\r\n\r\n".len();
            let bulk_lens = ["smessage".len(), channel.len(), message.len()].map(get_bulk_len);
            let bytes_out = ((bulk_lens.iter().sum::<usize>() + "*3\r\n".len()) * receiver_count) as u64;
            self.add_slot_usage(compute_key_slot(channel), SlotUsage { bytes_out, ..SlotUsage::default() });
        }
    }
}

impl Context<'_> {
    /// Calls `action`, and returns its result with its duration and the bytes that it has propagated to replicas.
    fn measure_usage<R>(&mut self, action: impl FnOnce(&mut Self) -> R) -> (R, SlotUsage) {
        let is_timed = self.engine.slot_stats.metrics.contains(SlotMetrics::CPU);
        let read_clock = |cx: &mut Self| if is_timed { cx.host.monotonic_us() } else { 0 };
        let (initial_log_len, start_us) = (self.engine.keyspace.change_log.len(), read_clock(self));
        let result = action(self);
        let log_bytes = self.engine.keyspace.change_log.len().saturating_sub(initial_log_len);
        let bytes_out = (log_bytes * self.engine.slot_stats.replica_count) as u64;
        (result, SlotUsage { cpu_us: (read_clock(self) - start_us) as u64, bytes_in: 0, bytes_out })
    }

    /// Like [`Context::dispatch_slow_path`], and counts the command for `slot`, or for the slot of its transaction.
    #[inline(never)]
    pub(super) fn dispatch_with_slot_stats(
        &mut self,
        command: Option<CommandId>,
        slot: Slot,
        args: &Args,
        reply: &mut Reply,
    ) -> Option<WaitCause> {
        let client = &self.engine.clients[self.client_id];
        let transaction = command.and_then(|id| client.get_transaction_executed_by(&self.engine.commands[id]));
        let (counted_slot, extra_bytes) = transaction.map_or((slot, 0), |it| (it.slot(), MULTI_FRAME_BYTES));
        let initial_reply_len = reply.len();
        let (wait_cause, mut usage) = self.measure_usage(|cx| cx.dispatch_slow_path(command, slot, args, reply));
        if wait_cause.is_none() {
            usage.bytes_in = (args.frame.len() + extra_bytes) as u64;
            usage.bytes_out += reply.len().saturating_sub(initial_reply_len) as u64;
            self.engine.add_slot_usage(counted_slot, usage);
        }
        wait_cause
    }

    /// Like [`Context::call_handler`], and counts the command as received from the primary.
    #[inline(never)]
    pub(super) fn replay_with_slot_stats(&mut self, id: CommandId, args: &Args, reply: &mut Reply) {
        let command: &Command = &self.engine.commands[id];
        let ((), usage) = self.measure_usage(|cx| cx.call_handler(id, args, reply));
        if !self.engine.admission.is_loading() {
            let usage = SlotUsage { bytes_in: args.frame.len() as u64, bytes_out: 0, ..usage };
            self.engine.add_slot_usage(command.compute_hash_slot(args), usage);
        }
    }
}
