//! A consumer group: its last delivered ID, its consumers, and its pending entries list (PEL).
//!
//! Pending entries are indexed by ID, by consumer and by idle time. Only [`ConsumerGroup::set_pending`] and
//! [`ConsumerGroup::acknowledge_entry`] modify them, and they keep the three indexes consistent.

use std::sync::Arc;

use super::StreamId;
use crate::store::Millis;
use crate::store::shared_map::{SharedMap, SharedSet};

/// The name of a group or a consumer.
pub type SharedName = Arc<[u8]>;

/// The consumer and time of an entry's last delivery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    pub consumer: SharedName,
    pub delivered_at: Millis,
}

/// An entry that was delivered but not acknowledged. It may since have been deleted from the stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingEntry {
    consumer: Option<SharedName>,
    /// The sort key in [`ConsumerGroup::iter_claim_queue`]: the delivery time or, for a released entry, a negative
    /// sequence number.
    claim_order: i64,
    /// The number of times the entry was delivered.
    pub delivery_count: i64,
}

impl PendingEntry {
    /// Returns the owning consumer, or `None` if the entry was released with XNACK.
    pub fn consumer(&self) -> Option<&SharedName> {
        self.consumer.as_ref()
    }

    /// Returns the time of the last delivery, or zero if the entry was released.
    pub fn delivered_at(&self) -> Millis {
        self.claim_order.max(0)
    }

    /// Returns true if the entry was released, or has been idle for at least `min_idle_ms`.
    pub fn is_claimable(&self, now: Millis, min_idle_ms: Millis) -> bool {
        self.consumer.is_none() || min_idle_ms <= 0 || now - self.delivered_at() >= min_idle_ms
    }
}

/// A consumer in a consumer group.
#[derive(Clone, Debug, PartialEq)]
pub struct Consumer {
    name: SharedName,
    /// The time of the last read or claim attempt.
    pub seen_at: Millis,
    /// The time at which the consumer last received an entry.
    pub active_at: Option<Millis>,
    pending_ids: SharedSet<StreamId>,
}

impl Consumer {
    pub fn name(&self) -> &SharedName {
        &self.name
    }

    /// Returns the IDs of the pending entries that this consumer owns.
    pub fn pending_ids(&self) -> &SharedSet<StreamId> {
        &self.pending_ids
    }
}

/// The state of one consumer group of a stream.
#[derive(Clone, Debug, Default)]
pub struct ConsumerGroup {
    /// Entries with a greater ID have not been delivered to the group.
    pub last_delivered_id: StreamId,
    /// The number of entries ever added up to `last_delivered_id`, if known.
    pub entries_read: Option<u64>,
    consumers: SharedMap<SharedName, Consumer>,
    pending_entries: SharedMap<StreamId, PendingEntry>,
    claim_queue: SharedSet<(i64, StreamId)>,
    release_count: i64,
    /// For a group that [`super::ConsumerGroups`] indexes: the IDs added to or removed from `pending_entries` since the
    /// last index update.
    pub(super) changed_ids: Option<Vec<StreamId>>,
}

impl ConsumerGroup {
    /// Creates a group with no consumers.
    pub fn new(last_delivered_id: StreamId, entries_read: Option<u64>) -> Self {
        Self { last_delivered_id, entries_read, ..Self::default() }
    }

    /// Returns true if [`super::ConsumerGroups`] indexes the pending entries, so that removing the group visits each.
    pub fn is_indexed(&self) -> bool {
        self.changed_ids.is_some()
    }

    /// Returns the consumers, by name.
    pub fn consumers(&self) -> &SharedMap<SharedName, Consumer> {
        &self.consumers
    }

    /// Returns the pending entries, by ID.
    pub fn pending_entries(&self) -> &SharedMap<StreamId, PendingEntry> {
        &self.pending_entries
    }

    /// Iterates over the pending entries in claim order: released entries first, then by descending idle time.
    pub fn iter_claim_queue(&self) -> impl Iterator<Item = (StreamId, &PendingEntry)> {
        self.claim_queue.keys().map(|(_, id)| (*id, &self.pending_entries[id]))
    }

    /// Iterates over the pending IDs that no consumer owns, in the order of their release.
    pub fn iter_released_ids(&self) -> impl Iterator<Item = StreamId> {
        self.claim_queue.keys().map_while(|&(claim_order, id)| (claim_order < 0).then_some(id))
    }

    /// Returns the number of pending entries that no consumer owns.
    pub fn count_released(&self) -> usize {
        self.claim_queue.len() - self.claim_queue.count_from((0, StreamId::ZERO))
    }

    /// Returns the consumer `name`, and true if it was created.
    pub fn get_or_create_consumer(&mut self, name: &[u8], now: Millis) -> (&mut Consumer, bool) {
        let is_new = !self.consumers.contains_key(name);
        if is_new {
            let name = SharedName::from(name);
            self.consumers.insert(
                name.clone(),
                Consumer { name, seen_at: now, active_at: None, pending_ids: SharedSet::default() },
            );
        }
        (self.consumers.get_mut(name).expect("the consumer exists or was just created"), is_new)
    }

    /// Removes the consumer `name` and its pending entries, and returns the number of those entries.
    pub fn remove_consumer(&mut self, name: &[u8]) -> Option<usize> {
        let (_, consumer) = self.consumers.remove(name)?;
        consumer.pending_ids.keys().for_each(|&id| _ = self.acknowledge_entry(id));
        Some(consumer.pending_ids.len())
    }

    /// Inserts or replaces the pending entry for `id`. It is owned by the consumer of `delivery`, which must be in this
    /// group, or is released if `delivery` is `None`.
    pub fn set_pending(&mut self, id: StreamId, delivery: Option<Delivery>, delivery_count: i64) {
        let pending_entry = match delivery {
            Some(Delivery { consumer, delivered_at }) => {
                PendingEntry { consumer: Some(consumer), claim_order: delivered_at.max(0), delivery_count }
            }
            None => {
                self.release_count += 1;
                PendingEntry { consumer: None, claim_order: i64::MIN + self.release_count, delivery_count }
            }
        };
        self.acknowledge_entry(id);
        if let Some(name) = &pending_entry.consumer {
            self.consumers.get_mut(name).expect("the consumer is in the group").pending_ids.insert(id, ());
        }
        self.claim_queue.insert((pending_entry.claim_order, id), ());
        self.pending_entries.insert(id, pending_entry);
        self.record_change(id);
    }

    /// Removes `id` from the pending entries. Returns true if it was pending.
    pub fn acknowledge_entry(&mut self, id: StreamId) -> bool {
        let Some((_, pending_entry)) = self.pending_entries.remove(&id) else { return false };
        self.claim_queue.remove(&(pending_entry.claim_order, id));
        if let Some(consumer) = pending_entry.consumer.and_then(|name| self.consumers.get_mut(&name)) {
            consumer.pending_ids.remove(&id);
        }
        self.record_change(id);
        true
    }

    #[inline]
    fn record_change(&mut self, id: StreamId) {
        if let Some(changed_ids) = &mut self.changed_ids {
            changed_ids.push(id);
        }
    }

    /// Estimates the number of allocations freed by dropping the group.
    pub fn estimate_free_effort(&self) -> usize {
        1 + self.consumers.len() + self.pending_entries.len() / 16
    }

    pub(super) fn estimate_memory_usage(&self) -> usize {
        let bytes_per_pending_entry =
            size_of::<(StreamId, PendingEntry)>() + size_of::<(i64, StreamId)>() + size_of::<StreamId>();
        let item_bytes = self.pending_entries.len() * bytes_per_pending_entry
            + self.consumers.len() * size_of::<(SharedName, Consumer)>();
        // Acknowledgements out of order leave tree nodes partly empty.
        size_of::<Self>() + item_bytes * 5 / 4
    }
}
