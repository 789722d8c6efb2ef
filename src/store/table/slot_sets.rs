//! Operations on a set of hash slots of a slot-partitioned table.

use super::{CURSOR_SHIFT, EntryPosition, Table, TableItem, slot_to_table_hash, table_hash_to_slot};
use crate::store::{Key, Slot, SlotSet, compute_key_slot};

/// Returns the hash slot at which a scan with `cursor` continues.
pub fn get_cursor_slot(cursor: u64) -> Slot {
    table_hash_to_slot(cursor << CURSOR_SHIFT)
}

/// Returns the cursor at which the items of `slot` start.
pub fn get_slot_cursor(slot: Slot) -> u64 {
    slot_to_table_hash(slot) >> CURSOR_SHIFT
}

impl<T: TableItem> Table<T> {
    /// Returns those of `slots` that have items.
    pub fn select_occupied_slots(&self, slots: &SlotSet) -> SlotSet {
        let mut occupied_slots = self.directory.get_mapped_slots().map(|mapped| mapped & slots).unwrap_or_default();
        for slot in occupied_slots.clone().iter() {
            if self.iter_slot_segments(slot).all(|segment| segment.len() == 0) {
                occupied_slots.remove(slot);
            }
        }
        occupied_slots
    }

    /// Returns false if all items are in `slots`. Takes constant time.
    pub fn may_have_items_outside(&self, slots: &SlotSet) -> bool {
        self.directory.get_mapped_slots().is_some_and(|mapped_slots| !mapped_slots.is_subset(slots))
    }

    /// Returns the hash slot of the item at `position`.
    pub fn get_position_slot(&self, position: EntryPosition) -> Slot {
        table_hash_to_slot(self.segments[position.segment as usize].prefix)
    }

    /// Returns true if a scan that continues at `cursor` has passed `key`.
    pub fn is_before_cursor(&self, key: Key, cursor: u64) -> bool {
        self.compute_table_hash(key.hash, || compute_key_slot(key.bytes)) < cursor << CURSOR_SHIFT
    }

    /// Returns the first cursor at or after `cursor` that is in one of `slots` and may have items.
    pub fn seek_slots(&self, slots: &SlotSet, cursor: u64) -> Option<u64> {
        let slot = self.directory.get_mapped_slots()?.find_next_common_slot(slots, get_cursor_slot(cursor))?;
        Some(if slot == get_cursor_slot(cursor) { cursor } else { get_slot_cursor(slot) })
    }

    /// Like [`Table::scan`], for the items in `slots`. It may visit fewer than `count` items at the end of a slot.
    pub fn scan_slots<'a>(
        &'a self,
        slots: &SlotSet,
        cursor: u64,
        count: usize,
        mut visit: impl FnMut(EntryPosition, &'a T),
    ) -> u64 {
        let Some(cursor) = self.seek_slots(slots, cursor) else { return 0 };
        let next_cursor = self.scan(cursor, count, |position, item| {
            if slots.contains(self.get_position_slot(position)) {
                visit(position, item);
            }
        });
        Some(next_cursor).filter(|&it| it != 0).and_then(|it| self.seek_slots(slots, it)).unwrap_or(0)
    }

    /// Returns the number of items in `slots`.
    pub fn count_items_in_slots(&self, slots: &SlotSet) -> usize {
        self.select_occupied_slots(slots).iter().map(|slot| self.count_slot_items(slot)).sum()
    }

    /// Returns a uniformly random item in `slots`. The time is linear in the number of their segments.
    pub fn pick_random_in_slots(&self, slots: &SlotSet, rng: &mut fastrand::Rng) -> Option<&T> {
        let mut index = rng.choice(0..self.count_items_in_slots(slots))?;
        for segment in slots.iter().flat_map(|slot| self.iter_slot_segments(slot)) {
            match index.checked_sub(segment.len()) {
                Some(remaining_index) => index = remaining_index,
                None => return segment.iter().nth(index),
            }
        }
        None
    }
}
