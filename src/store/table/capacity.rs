//! Sizes a table for a known item count, so that a bulk load neither resizes nor splits segments.

use super::segment::{compute_bucket_count, compute_min_bucket_count};
use super::{SLOTS_PER_BUCKET, Table, TableItem};

impl<T: TableItem> Table<T> {
    /// Grows the table to the smallest size that holds `item_count` items.
    ///
    /// Has no effect on a slot-partitioned table, whose items may belong to any subset of the hash slots.
    pub fn reserve(&mut self, item_count: usize) {
        let mut index = 0;
        while let Some(segment) = self.segments.get_mut(index).filter(|_| self.directory.base_depth() == 0) {
            let bucket_count = compute_min_bucket_count(item_count >> segment.depth);
            if bucket_count > segment.get_split_threshold() {
                self.split_segment(index);
                continue;
            }
            if bucket_count * SLOTS_PER_BUCKET > segment.slot_count() {
                segment.resize(bucket_count);
                self.max_segment_slots = self.max_segment_slots.max(segment.slot_count());
            }
            index += 1;
        }
    }

    /// Frees the capacity that [`Table::reserve`] allocated for items that were never inserted.
    pub fn shrink_to_fit(&mut self) {
        // A merge moves the last segment into the gap. In descending order, that segment has already been visited.
        for index in (0..self.segments.len()).rev() {
            if self.segments.get(index).is_some_and(|segment| segment.depth > self.directory.base_depth()) {
                self.shrink_segment(index);
            }
        }
        for segment in &mut self.segments {
            let bucket_count = compute_bucket_count(segment.len());
            if bucket_count * SLOTS_PER_BUCKET < segment.slot_count() {
                segment.resize(bucket_count);
            }
        }
    }
}
