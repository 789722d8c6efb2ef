//! Applies slot ownership to the keyspace, and deletes the keys of hash slots.
//!
//! A primary propagates each batch of deletions as one UNLINK. Snapshots, the AOF and replicas therefore need no state
//! of their own for a deletion that is incomplete.

use super::admission::DeletionCause;
use super::{Context, Engine, RoutingTable};
use crate::store::{Event, Key, Slot, SlotSet};

const KEYS_PER_BATCH: usize = 128;
/// The work of deleting a key, in the units of [`InlineLimit`](super::InlineLimit).
const WORK_PER_KEY: usize = 8;

impl DeletionCause {
    /// A trimmed key still exists in the cluster, so it has no keyspace notification.
    fn get_event(self) -> Event {
        if self == Self::Trim { Event::UNNAMED } else { Event::DEL }
    }
}

impl Engine {
    /// Applies `routes`. Redirects blocked clients and unsubscribes shard subscribers whose slot this node no longer
    /// serves.
    pub fn set_routes(&mut self, routes: RoutingTable) {
        let changes = self.admission.routing_mut().set_routes(routes);
        // Stale keys must not reappear in a slot that this node serves again.
        let reclaimed_slots = &self.admission.slot_deletions().get_slots(DeletionCause::Trim) & &changes.served_slots;
        let is_primary = !self.admission.is_replica();
        for slot in reclaimed_slots.iter().filter(|_| is_primary) {
            while self.delete_key_batch(slot, DeletionCause::Trim, true) > 0 {
                self.keyspace.change_log.end_command();
            }
        }
        self.admission.slot_deletions_mut().remove_trim_slots(&reclaimed_slots);
        self.update_served_slots();
        if changes.affects_blocked_clients {
            for (id, error) in self.admission.routing().find_blocked_redirects(&self.clients, self.commands) {
                self.unblock_client(id, Some(error));
            }
        }
        if !changes.removed_shard_slots.is_empty() {
            self.slot_stats.reset_slots(&changes.removed_shard_slots);
            self.pubsub.close_shard_channels(&mut self.clients, &changes.removed_shard_slots);
            self.update_event_subscriptions();
        }
    }

    /// Hides the slots that this node does not serve or is flushing, and takes them off the dispatch fast path.
    fn update_served_slots(&mut self) {
        let flushing_slots = self.admission.slot_deletions().get_slots(DeletionCause::Flush);
        self.admission.routing_mut().update_fast_path_slots(&flushing_slots);
        self.keyspace.set_visible_slots(&self.admission.routes().get_visible_slots() - &flushing_slots);
    }

    /// Schedules the deletion of the keys in those of `slots` that are not visible.
    pub fn schedule_slot_trim(&mut self, slots: &SlotSet) {
        let slots = slots - &self.admission.routes().get_visible_slots();
        let slots = self.keyspace.databases()[0].table().select_occupied_slots(&slots);
        self.admission.slot_deletions_mut().add_job(&slots, DeletionCause::Trim);
    }

    /// Deletes a batch of keys from the scheduled slots. A replica cancels the deletions instead, because its primary
    /// propagates them.
    pub fn run_slot_deletion_step(&mut self) {
        if self.admission.is_replica() {
            self.admission.slot_deletions_mut().cancel_all();
        } else if !self.advance_first_deletion_job() {
            return;
        }
        self.update_served_slots();
        self.resume_postponed_clients();
    }

    /// Deletes a batch of keys of the first job. Returns true if that has completed the job.
    fn advance_first_deletion_job(&mut self) -> bool {
        let Some((cause, next_slot)) = self.admission.slot_deletions_mut().start_first_job(&self.keyspace) else {
            return false;
        };
        let deleted_count = next_slot.map_or(0, |slot| self.delete_key_batch(slot, cause, true));
        self.keyspace.change_log.end_command();
        let emptied_slot = next_slot.filter(|_| deleted_count < KEYS_PER_BATCH);
        self.admission.slot_deletions_mut().record_progress(deleted_count, emptied_slot)
    }

    /// Deletes up to `KEYS_PER_BATCH` keys in `slot`, and returns their number.
    fn delete_key_batch(&mut self, slot: Slot, cause: DeletionCause, must_propagate: bool) -> usize {
        let entries = self.keyspace.databases()[0].table().iter_slot(slot).take(KEYS_PER_BATCH);
        let entries = Vec::from_iter(entries.inspect(|entry| entry.prefetch_value()));
        let keys = Vec::from_iter(entries.into_iter().map(|entry| entry.key().to_vec()));
        for key in &keys {
            self.keyspace.lookup_write(0, Key::new(key)).delete_key_with_event(cause.get_event(), true);
        }
        if must_propagate && !keys.is_empty() {
            self.keyspace.change_log.append(0, |command| command.arg("UNLINK").args(&keys));
        }
        self.dispatch_key_events();
        keys.len()
    }
}

impl Context<'_> {
    /// Deletes the keys in `slots` for a replayed TRIMSLOTS. Returns false if keys remain after one time slice: the
    /// replay then repeats the command, so that the replication offset passes it only once it is complete.
    pub fn replay_slot_trim(&mut self, slots: &SlotSet) -> bool {
        let mut remaining_work = self.inline_limit().max_work();
        for slot in self.engine.keyspace.databases()[0].table().select_occupied_slots(slots).iter() {
            while let deleted_count @ 1.. = self.engine.delete_key_batch(slot, DeletionCause::Trim, false) {
                remaining_work = remaining_work.saturating_sub(deleted_count * WORK_PER_KEY);
                if remaining_work == 0 {
                    self.must_repeat_replayed_command = true;
                    return false;
                }
            }
        }
        true
    }

    /// Deletes the keys in `slot`, and propagates that. If there are too many for the inline limit and `may_schedule`,
    /// only schedules the deletion.
    pub fn flush_slot(&mut self, slot: Slot, may_schedule: bool) {
        let key_count = self.engine.keyspace.databases()[0].table().count_slot_items(slot);
        self.prevent_propagation();
        if may_schedule && !self.is_nested() && key_count * WORK_PER_KEY >= self.inline_limit().max_work().max(1) {
            self.engine.admission.slot_deletions_mut().add_job(&SlotSet::from_iter([slot]), DeletionCause::Flush);
            self.engine.update_served_slots();
        } else {
            while self.engine.delete_key_batch(slot, DeletionCause::Flush, true) > 0 {}
        }
    }
}
