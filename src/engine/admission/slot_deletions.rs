//! The queue of hash slots whose keys are deleted in time slices. `engine/slot_deletion.rs` deletes them.

use std::collections::VecDeque;

use crate::store::{Keyspace, Slot, SlotSet};

/// Why the keys of a slot are deleted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeletionCause {
    /// This node does not serve the slot.
    Trim,
    /// CLUSTER FLUSHSLOT. Commands on the slot wait until it is empty.
    Flush,
}

/// Counters for CLUSTER INFO. They do not include flushes.
#[derive(Default)]
pub struct TrimStats {
    pub started_count: u64,
    pub completed_count: u64,
    pub cancelled_count: u64,
    /// The number of keys of the current or last trim.
    pub key_count: usize,
    /// How many of those have been deleted.
    pub deleted_key_count: usize,
}

struct DeletionJob {
    /// The slots that may still have keys.
    slots: SlotSet,
    cause: DeletionCause,
    has_started: bool,
}

#[derive(Default)]
pub struct SlotDeletions {
    /// The first job is the one in progress.
    jobs: VecDeque<DeletionJob>,
    pub stats: TrimStats,
}

impl SlotDeletions {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    fn iter_jobs(&self, cause: DeletionCause) -> impl Iterator<Item = &DeletionJob> {
        self.jobs.iter().filter(move |job| job.cause == cause)
    }

    pub fn count_trims(&self) -> usize {
        self.iter_jobs(DeletionCause::Trim).count()
    }

    pub fn has_flush(&self) -> bool {
        self.iter_jobs(DeletionCause::Flush).next().is_some()
    }

    /// Returns true if the keys of `slot` are scheduled for deletion because of `cause`.
    pub fn contains(&self, slot: Slot, cause: DeletionCause) -> bool {
        self.iter_jobs(cause).any(|job| job.slots.contains(slot))
    }

    /// Returns true if the keys of any of `slots` are scheduled for deletion.
    pub fn intersects(&self, slots: &SlotSet) -> bool {
        self.jobs.iter().any(|job| job.slots.intersects(slots))
    }

    /// Returns the slots that are scheduled for deletion because of `cause`.
    pub(in crate::engine) fn get_slots(&self, cause: DeletionCause) -> SlotSet {
        let mut slots = SlotSet::default();
        self.iter_jobs(cause).for_each(|job| slots |= &job.slots);
        slots
    }

    /// Adds a job for those of `slots` that no job has for `cause`. A flush has clients waiting, so it precedes trims.
    pub(in crate::engine) fn add_job(&mut self, slots: &SlotSet, cause: DeletionCause) {
        let slots = slots - &self.get_slots(cause);
        if !slots.is_empty() {
            let index =
                if cause == DeletionCause::Flush { self.jobs.len() - self.count_trims() } else { self.jobs.len() };
            self.jobs.insert(index, DeletionJob { slots, cause, has_started: false });
        }
    }

    pub(in crate::engine) fn remove_trim_slots(&mut self, slots: &SlotSet) {
        self.jobs.iter_mut().filter(|job| job.cause == DeletionCause::Trim).for_each(|job| job.slots -= slots);
    }

    /// Starts the first job unless it has started, and returns its cause and its next slot.
    pub(in crate::engine) fn start_first_job(&mut self, keyspace: &Keyspace) -> Option<(DeletionCause, Option<Slot>)> {
        let job = self.jobs.front_mut()?;
        if !std::mem::replace(&mut job.has_started, true) && job.cause == DeletionCause::Trim {
            (self.stats.key_count, self.stats.deleted_key_count) = (keyspace.count_keys_in_slots(&job.slots), 0);
            self.stats.started_count += 1;
        }
        Some((job.cause, job.slots.iter().next()))
    }

    /// Records a step of the first job. Returns true if the job is complete, and then removes it.
    pub(in crate::engine) fn record_progress(&mut self, deleted_count: usize, emptied_slot: Option<Slot>) -> bool {
        let job = &mut self.jobs[0];
        emptied_slot.into_iter().for_each(|slot| job.slots.remove(slot));
        let is_complete = job.slots.is_empty();
        if job.cause == DeletionCause::Trim {
            self.stats.deleted_key_count += deleted_count;
            self.stats.completed_count += u64::from(is_complete);
        }
        self.jobs.pop_front_if(|_| is_complete).is_some()
    }

    pub(in crate::engine) fn cancel_all(&mut self) {
        self.stats.cancelled_count += self.count_trims() as u64;
        self.jobs.clear();
    }
}
