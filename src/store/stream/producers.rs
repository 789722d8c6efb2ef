//! The idempotent producers of a stream: the state with which XADD IDMP detects a duplicate.
//!
//! Each producer has a queue of its most recent idempotent IDs (`id_queue.rs`). An ID expires a fixed time after the
//! timestamp in its entry's ID, so every server derives the same expiry time, and expiry needs no propagation. A lookup
//! ignores an expired ID, and `producer_expiry.rs` removes it.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use xxhash_rust::xxh3::xxh3_64;

use super::id_queue::IdQueue;
use super::{SharedName, StreamId};
use crate::config::Config;
use crate::store::copy_on_write::CopyOnWrite;
use crate::store::shared_map::SharedSet;
use crate::store::shared_tree::SharedTree;
use crate::store::{Key, Millis, NEVER};

/// The number of each producer's records that one step of defragmentation relocates.
const RELOCATED_IDS_PER_STEP: u16 = 16;

/// How long, and how many, idempotent IDs are tracked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProducerSettings {
    /// IDMP-DURATION.
    pub duration_seconds: u32,
    /// IDMP-MAXSIZE: the maximum number of IDs per producer.
    pub max_id_count: u16,
}

impl ProducerSettings {
    pub const DURATION_SECONDS_RANGE: RangeInclusive<u32> = 1..=86_400;
    pub const MAX_ID_COUNT_RANGE: RangeInclusive<u16> = 1..=10_000;

    /// Returns the settings of a new stream.
    #[inline]
    pub fn from_config(config: &Config) -> Self {
        Self { duration_seconds: config.stream_idmp_duration, max_id_count: config.stream_idmp_maxsize as u16 }
    }

    /// Returns the last time at which the idempotent ID of the entry `entry_id` is tracked.
    #[inline]
    pub(super) fn get_expires_at(self, entry_id: StreamId) -> Millis {
        Millis::try_from(entry_id.ms).unwrap_or(NEVER).saturating_add(Millis::from(self.duration_seconds) * 1000 - 1)
    }
}

/// The statistics of a stream's producers since its creation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProducerCounters {
    /// The number of idempotent IDs that were recorded.
    pub added_count: u64,
    /// The number of entries that were not added because they were duplicates.
    pub duplicate_count: u64,
}

/// The producers of a stream, and their settings.
#[derive(Clone, Default)]
pub struct Producers {
    settings: ProducerSettings,
    /// `None` until the stream uses the feature. Until then, `settings` are not persisted.
    state: Option<Box<ProducerState>>,
}

#[derive(Clone, Default)]
struct ProducerState {
    /// Sorted by [`ProducerKey`].
    producers: SharedTree<Producer>,
    /// Each producer's `check_at` and ID.
    expiry_queue: SharedSet<(Millis, SharedName)>,
    id_count: usize,
    counters: ProducerCounters,
}

#[derive(Clone)]
struct Producer {
    id_hash: u64,
    id: SharedName,
    /// A lower bound on the expiry time of the first of `tracked_ids`. It is not raised when that ID is evicted, so
    /// that a steady producer does not update the expiry queue.
    check_at: Millis,
    /// Never empty.
    tracked_ids: CopyOnWrite<IdQueue>,
}

/// The sort key of a producer. It starts with a hash, so that a search reads only the ID that it finds. The hash has no
/// random seed, so that all servers have the same order.
#[derive(Clone, Copy)]
pub struct ProducerKey<'a> {
    id_hash: u64,
    id: &'a [u8],
}

impl<'a> ProducerKey<'a> {
    #[inline]
    pub fn new(producer_id: &'a [u8]) -> Self {
        Self { id_hash: xxh3_64(producer_id), id: producer_id }
    }

    #[inline]
    pub fn id(self) -> &'a [u8] {
        self.id
    }

    #[inline]
    fn to_comparator(self) -> impl Fn(&Producer) -> Ordering {
        move |producer| producer.id_hash.cmp(&self.id_hash).then_with(|| (*producer.id).cmp(self.id))
    }
}

impl Producer {
    #[inline]
    fn get_first_expires_at(&self, settings: ProducerSettings) -> Millis {
        self.tracked_ids.first_entry_id().map_or(NEVER, |entry_id| settings.get_expires_at(entry_id))
    }

    fn reschedule(&mut self, check_at: Millis, expiry_queue: &mut SharedSet<(Millis, SharedName)>) {
        expiry_queue.remove(&(self.check_at, self.id.clone()));
        expiry_queue.insert((check_at, self.id.clone()), ());
        self.check_at = check_at;
    }
}

impl Producers {
    /// Creates the state of a stream that has not used the feature.
    #[inline]
    pub fn new(settings: ProducerSettings) -> Self {
        Self { settings, state: None }
    }

    /// Creates a state without producers that is [in use](Producers::is_in_use).
    pub fn with_own_settings(settings: ProducerSettings, counters: ProducerCounters) -> Self {
        Self { settings, state: Some(Box::new(ProducerState { counters, ..Default::default() })) }
    }

    /// Returns true if the stream has its own settings, or has ever recorded an idempotent ID.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.state.is_some()
    }

    #[inline]
    pub fn settings(&self) -> ProducerSettings {
        self.settings
    }

    pub fn counters(&self) -> ProducerCounters {
        self.state.as_ref().map(|state| state.counters).unwrap_or_default()
    }

    /// Returns the counters for modification, which puts the state in use.
    #[inline]
    pub fn counters_mut(&mut self) -> &mut ProducerCounters {
        &mut self.state.get_or_insert_default().counters
    }

    pub fn producer_count(&self) -> usize {
        self.state.as_ref().map_or(0, |state| state.producers.len())
    }

    /// Returns the number of idempotent IDs of all producers, including expired ones that have not been removed.
    pub fn id_count(&self) -> usize {
        self.state.as_ref().map_or(0, |state| state.id_count)
    }

    /// Yields the ID of each producer, with its idempotent IDs and their entry IDs, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], impl ExactSizeIterator<Item = (&[u8], StreamId)>)> {
        self.state.iter().flat_map(|state| state.producers.iter()).map(|it| (&*it.id, it.tracked_ids.iter()))
    }

    /// Returns the ID of the entry that was recorded for `idempotent_id`, unless it expired before `now`.
    #[inline]
    pub fn find_entry_id(&self, producer: ProducerKey, idempotent_id: Key, now: Millis) -> Option<StreamId> {
        let producer = self.state.as_ref()?.producers.find(producer.to_comparator())?;
        let (_, entry_id) = producer.tracked_ids.find(idempotent_id)?;
        (self.settings.get_expires_at(entry_id) >= now).then_some(entry_id)
    }

    /// Makes `idempotent_id` the newest ID of the producer `key`, and evicts its oldest one if it has too many. Returns
    /// false if that replaced an earlier record of `idempotent_id`.
    #[inline]
    pub fn record_id(&mut self, key: ProducerKey, idempotent_id: Key, entry_id: StreamId) -> bool {
        let (settings, state) = (self.settings, &mut **self.state.get_or_insert_default());
        state.counters.added_count = state.counters.added_count.saturating_add(1);
        let producer = match state.producers.find_mut(key.to_comparator()) {
            Some(producer) => producer,
            None => {
                let producer = Producer {
                    id_hash: key.id_hash,
                    id: key.id.into(),
                    check_at: NEVER,
                    tracked_ids: Default::default(),
                };
                state.producers.insert_sorted(producer, key.to_comparator());
                state.producers.find_mut(key.to_comparator()).expect("the producer was just inserted")
            }
        };
        let tracked_ids = producer.tracked_ids.make_mut();
        let old_position = tracked_ids.find(idempotent_id).map(|(position, _)| position);
        match old_position {
            Some(position) => tracked_ids.remove(position),
            None if tracked_ids.len() == usize::from(settings.max_id_count) => tracked_ids.remove(0),
            None => state.id_count += 1,
        }
        tracked_ids.push(idempotent_id, entry_id, settings.max_id_count);
        let expires_at = producer.get_first_expires_at(settings);
        if expires_at < producer.check_at {
            producer.reschedule(expires_at, &mut state.expiry_queue);
        }
        old_position.is_none()
    }

    /// Returns a lower bound on the time after which [`Producers::remove_expired_ids`] has work.
    #[inline]
    pub(super) fn get_min_expires_at(&self) -> Millis {
        self.state.as_ref().and_then(|state| state.expiry_queue.first_key()).map_or(NEVER, |&(check_at, _)| check_at)
    }

    /// Removes IDs that expired before `now` from the front of their queues, and the producers that have none left.
    /// Returns the number of steps, which is at most `max_steps`.
    pub(super) fn remove_expired_ids(&mut self, now: Millis, max_steps: usize) -> usize {
        let (Some(state), settings, mut step_count) = (self.state.as_deref_mut(), self.settings, 0) else { return 0 };
        while step_count < max_steps
            && let Some(queue_item) = state.expiry_queue.first_key().filter(|(check_at, _)| *check_at < now).cloned()
        {
            step_count += 1;
            let key = ProducerKey::new(&queue_item.1);
            let producer =
                state.producers.find_mut(key.to_comparator()).expect("the queue has only existing producers");
            while step_count < max_steps && producer.get_first_expires_at(settings) < now {
                producer.tracked_ids.make_mut().remove(0);
                (state.id_count, step_count) = (state.id_count - 1, step_count + 1);
            }
            if producer.tracked_ids.len() == 0 {
                state.producers.remove_sorted(key.to_comparator());
                state.expiry_queue.remove(&queue_item);
            } else {
                (!producer.tracked_ids.is_shared()).then(|| producer.tracked_ids.make_mut().shrink_if_sparse());
                producer.reschedule(producer.get_first_expires_at(settings), &mut state.expiry_queue);
            }
        }
        step_count
    }

    /// Estimates the size in bytes from the first `sample_count` producers.
    pub(super) fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        /// The size of a producer's tree items at a typical load, and of the reference counts of its ID.
        const PRODUCER_BYTES: usize = (size_of::<Producer>() + size_of::<(Millis, SharedName)>()) * 4 / 3 + 16;
        let Some(state) = &self.state else { return 0 };
        let (mut sampled_count, mut name_bytes, mut id_count, mut id_bytes) = (0, 0, 0, 0);
        for producer in state.producers.iter().take(sample_count.max(1)) {
            (sampled_count, name_bytes) = (sampled_count + 1, name_bytes + producer.id.len());
            id_count += producer.tracked_ids.len();
            id_bytes += producer.tracked_ids.estimate_memory_usage(sample_count);
        }
        size_of::<ProducerState>()
            + (PRODUCER_BYTES + name_bytes / sampled_count.max(1)) * state.producers.len()
            + id_bytes / id_count.max(1) * state.id_count
    }

    /// Like [`Object::defragment_allocations`](crate::store::Object::defragment_allocations). The low 16 bits of a
    /// cursor are a position in the producers' queues, and the others are the cursor of the tree.
    pub(super) fn relocate(&mut self, cursor: u64) -> u64 {
        let Some(state) = &mut self.state else { return 0 };
        let (start, mut has_more_ids) = (usize::from(cursor as u16), false);
        let positions = start..start + usize::from(RELOCATED_IDS_PER_STEP);
        let next_tree_cursor = state.producers.relocate_items(cursor >> u16::BITS, |producer| {
            if !producer.tracked_ids.is_shared() {
                producer.tracked_ids.make_mut().relocate(positions.clone());
                has_more_ids |= producer.tracked_ids.len() > positions.end;
            }
        });
        if has_more_ids { cursor + u64::from(RELOCATED_IDS_PER_STEP) } else { next_tree_cursor << u16::BITS }
    }
}
