//! Stream values: entries in ID order, and the consumer groups that read them.
//!
//! A [`Stream`] has fields that can be borrowed separately, because a group is modified while it reads entries.
//! [`StreamEntries`] stores the entries in packed blocks; a [`ConsumerGroup`] tracks deliveries to consumers.
//! Operations that need both are in `progress.rs` and `trim.rs`. [`Producers`] detects duplicate requests to add an
//! entry.
//!
//! All state can be read, and can be rebuilt through [`StreamEntries::append`], the public counters,
//! [`ConsumerGroup::get_or_create_consumer`] and [`ConsumerGroup::set_pending`].

mod block;
mod decode;
mod descriptor;
mod encode;
mod entries;
mod group;
mod group_histograms;
mod groups;
mod id;
mod id_queue;
mod listpack_size;
mod producer_codec;
mod producer_expiry;
mod producers;
mod progress;
#[cfg(test)]
mod tests;
mod trim;

pub use block::StreamEntry;
pub(super) use descriptor::DESCRIPTOR;
pub use entries::{BlockLimits, MAX_ENTRIES_ADDED, MAX_ENTRY_BYTES, StreamEntries};
pub use group::{ConsumerGroup, Delivery, SharedName};
pub use group_histograms::GroupHistograms;
pub use groups::ConsumerGroups;
pub use id::StreamId;
pub(super) use producer_expiry::ProducerExpirySchedule;
pub use producers::{ProducerCounters, ProducerKey, ProducerSettings, Producers};
pub use trim::{TrimRequest, TrimResult, TrimThreshold};

use super::keyspace::LAZY_FREE_THRESHOLD;
use super::{BYTES_PER_WORK_UNIT, Entry, Object, ValueType, defrag};

/// The value of a stream key. Unlike other collections, it may be empty.
#[derive(Clone, Default)]
pub struct Stream {
    /// The entries and their counters.
    pub entries: StreamEntries,
    /// The consumer groups, by name.
    pub groups: ConsumerGroups,
    /// The idempotent producers. In the keyspace, modify their IDs and settings only inside
    /// [`KeyWriter::edit_stream`](super::KeyWriter::edit_stream).
    pub producers: Producers,
    /// True if a group has ever had entries that XNACK released. It is never reset, so that other
    /// commands do not change the stream's RDB features.
    pub may_have_released_entries: bool,
}

/// The name of a placeholder consumer that owns the entries released by XNACK, for servers that cannot represent
/// unowned pending entries.
pub const RELEASED_CONSUMER_NAME: &[u8] = b"ternkv:released";

/// An item that a command removed from a stream.
pub enum StreamRemoval {
    /// An ID removed from the pending entries list of the named group.
    Pending(SharedName, StreamId),
    /// A deleted stream entry.
    Entry(StreamId),
}

/// How deleting an entry treats the consumer groups that still reference it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReferencePolicy {
    /// KEEPREF: the ID stays in the pending entries lists.
    #[default]
    Keep,
    /// DELREF: the ID is removed from the pending entries list of every group.
    Delete,
    /// ACKED: the entry is deleted only if every group has read and acknowledged it.
    Acknowledged,
}

impl Stream {
    /// Creates an empty stream.
    pub fn new(producer_settings: ProducerSettings) -> Self {
        Self { producers: Producers::new(producer_settings), ..Self::default() }
    }

    /// Returns the stream in `entry`, which must have the stream type.
    #[inline]
    pub fn from_entry(entry: &Entry) -> &Self {
        entry.as_object().expect("a stream is never packed")
    }

    /// Like [`Stream::from_entry`], for modification.
    #[inline]
    pub fn from_entry_mut(entry: &mut Entry) -> &mut Self {
        entry.as_object_mut().expect("a stream is never packed")
    }
}

impl Object for Stream {
    fn value_type(&self) -> ValueType {
        ValueType::Stream
    }

    fn encoding(&self) -> &'static str {
        "stream"
    }

    fn is_empty_collection(&self) -> bool {
        false
    }

    fn estimate_free_effort(&self) -> usize {
        // Further groups cannot change whether the effort exceeds the threshold.
        let group_efforts = self.groups.values().take(LAZY_FREE_THRESHOLD + 1).map(ConsumerGroup::estimate_free_effort);
        self.entries.block_count() + group_efforts.sum::<usize>() + self.producers.id_count()
    }

    fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        size_of::<Self>()
            + self.entries.estimate_memory_usage(sample_count)
            + self.groups.estimate_memory_usage(sample_count)
            + self.producers.estimate_memory_usage(sample_count)
    }

    /// Includes the consumer groups and the producers, which are serialized with the entries.
    fn estimate_work(&self, entry_count: usize) -> usize {
        entry_count * (1 + self.estimate_element_bytes() / BYTES_PER_WORK_UNIT)
            + self.groups.len()
            + self.groups.count_pending()
            + self.producers.id_count()
    }

    fn estimate_element_bytes(&self) -> usize {
        self.entries.estimate_entry_bytes()
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    fn defragment_allocations(&mut self, cursor: u64) -> u64 {
        /// Marks a cursor of the producers, which are relocated after the blocks.
        const PRODUCER_CURSOR_FLAG: u64 = 1 << 63;
        if cursor & PRODUCER_CURSOR_FLAG != 0 {
            let next_cursor = self.producers.relocate(cursor & !PRODUCER_CURSOR_FLAG);
            return if next_cursor == 0 { 0 } else { next_cursor | PRODUCER_CURSOR_FLAG };
        }
        match self.entries.blocks.relocate_items(cursor, block::Block::relocate) {
            0 if self.producers.id_count() > 0 => PRODUCER_CURSOR_FLAG,
            next_cursor => next_cursor,
        }
    }

    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        defrag::move_into_box(self)
    }
}
