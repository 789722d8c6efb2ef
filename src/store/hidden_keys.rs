//! In cluster mode, the keys in slots that this node's shard does not serve are *hidden*: they are being imported, or
//! await a trim. Commands that enumerate keys skip them, and they neither expire nor are evicted.

use super::table::EntryPosition;
use super::{Entry, Keyspace, SlotSet, compute_key_slot};

impl Keyspace {
    /// Hides the keys that are not in `slots`. The keyspace must be in cluster mode.
    pub fn set_visible_slots(&mut self, slots: SlotSet) {
        if self.visible_slots.as_ref() != Some(&slots) {
            self.visible_slots = Some(slots);
            self.databases[0].table.recompute_min_expires_at(self.visible_slots.as_ref());
        }
    }

    /// Returns the visible slots if any key may be hidden.
    #[inline]
    pub fn get_slot_filter(&self) -> Option<&SlotSet> {
        self.visible_slots.as_ref().filter(|slots| self.databases[0].table.may_have_items_outside(slots))
    }

    pub fn is_key_hidden(&self, key: &[u8]) -> bool {
        self.visible_slots.as_ref().is_some_and(|slots| !slots.contains(compute_key_slot(key)))
    }

    pub fn get_slots_with_hidden_keys(&self) -> SlotSet {
        let select_hidden_slots = |slots| self.databases[0].table.select_occupied_slots(&(&SlotSet::all() - slots));
        self.get_slot_filter().map(select_hidden_slots).unwrap_or_default()
    }

    /// Returns the number of keys in `slots`, including hidden ones.
    pub fn count_keys_in_slots(&self, slots: &SlotSet) -> usize {
        self.databases[0].table.count_items_in_slots(slots)
    }

    /// Returns the number of keys in database `db` that are not hidden.
    #[inline]
    pub fn count_visible_keys(&self, db: usize) -> usize {
        let hidden_count =
            self.get_slot_filter().map_or(0, |slots| self.count_keys_in_slots(&(&SlotSet::all() - slots)));
        self.databases[db].table.len() - hidden_count
    }

    /// Like [`Table::scan`](super::Table::scan), for the keys of database `db` that are not hidden.
    #[inline]
    pub fn scan_visible_keys<'a>(
        &'a self,
        db: usize,
        cursor: u64,
        count: usize,
        visit: impl FnMut(EntryPosition, &'a Entry),
    ) -> u64 {
        match self.get_slot_filter() {
            Some(slots) => self.databases[db].table.scan_slots(slots, cursor, count, visit),
            None => self.databases[db].table.scan(cursor, count, visit),
        }
    }

    /// Returns a uniformly random entry of database `db` that is not hidden. It may have expired.
    pub fn pick_visible_entry(&self, db: usize, rng: &mut fastrand::Rng) -> Option<&Entry> {
        const MAX_ATTEMPTS: usize = 64;
        let (table, slots) = (&self.databases[db].table, self.get_slot_filter());
        let mut positions = std::iter::from_fn(|| table.pick_random_position(rng)).take(MAX_ATTEMPTS);
        match positions.find(|&it| slots.is_none_or(|slots| slots.contains(table.get_position_slot(it)))) {
            Some(position) => Some(&table[position]),
            None => table.pick_random_in_slots(slots?, rng),
        }
    }
}
