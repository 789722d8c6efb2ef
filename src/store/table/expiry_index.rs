//! The expiry index: finds expired items without sampling, at a cost of about one byte per item.
//!
//! The table, each segment, and each tag group (a small range of tags in a segment) store a lower bound on their items'
//! expiry times. Setting an expiry time lowers these three bounds. Removing or extending one updates nothing: the
//! bounds remain valid, and the next scan that finds them stale tightens them. A segment's bounds are freed once all
//! are `NEVER`.
//!
//! Tightening a bound is a write to its segment, and copies a shared one. The search does so only for a bound that has
//! passed, where it usually removes an item in any case.

use super::{CURSOR_SHIFT, EntryPosition, TAG_COUNT, Table, TableItem, table_hash_to_slot};
use crate::store::{Millis, NEVER, SlotSet};

/// The result of one step of the search for expired items.
#[derive(Debug, PartialEq, Eq)]
pub enum ExpiryScanStep {
    /// The item at this position has expired. The caller must remove it or update its expiry time before the next step.
    Expired(EntryPosition),
    /// This step found nothing, but the search is not complete.
    InProgress,
    /// No item has expired.
    Done,
}

fn is_prefix_in_slots(segment_prefix: u64, slots: Option<&SlotSet>) -> bool {
    slots.is_none_or(|slots| slots.contains(table_hash_to_slot(segment_prefix)))
}

impl<T: TableItem> Table<T> {
    /// Must be called after the item at `position` was given an earlier expiry time.
    #[inline]
    pub fn update_expiry_index(&mut self, position: EntryPosition) {
        let item = &self[position];
        let (tag, expires_at) = (item.tag(), item.min_expires_at());
        if expires_at != NEVER {
            let segment = &mut self.segments[position.segment as usize];
            if segment.expiry_bounds.is_empty() {
                self.reclaim_cursor = self.reclaim_cursor.min(position.segment as usize);
            }
            segment.lower_expiry_bound(tag, expires_at);
            self.min_expires_at = self.min_expires_at.min(expires_at);
        }
    }

    /// Returns a lower bound on the expiry times of all items.
    pub fn min_expires_at(&self) -> Millis {
        self.min_expires_at
    }

    /// Like [`Table::scan`], for the items with an expiry time. The search is bounded, so it may visit fewer than
    /// `count` items, or none.
    pub fn scan_volatile_items(&mut self, cursor: u64, count: usize, mut visit: impl FnMut(EntryPosition)) -> u64 {
        let (mut table_hash, mut remaining_count) = (if self.len <= count { 0 } else { cursor << CURSOR_SHIFT }, count);
        for _ in 0..count.max(256) {
            let Some(start_hash) = self.skip_empty_hash_slots(table_hash) else { return 0 };
            let (index, _, tag) = self.locate_segment(start_hash);
            let segment = &mut self.segments[index];
            let first_group = segment.tag_to_group(tag);
            let mut end_tag = TAG_COUNT;
            if let Some(group) =
                (first_group..segment.expiry_bounds.len()).find(|&group| segment.expiry_bounds[group] != NEVER)
            {
                let tags = segment.group_to_tags(group);
                end_tag = tags.end;
                segment
                    .visit_tag_range(tags.start..TAG_COUNT.min(end_tag + tags.len() as u32), |_, item| item.prefetch());
                let min_expires_at = segment.tighten_expiry_bound(group, |slot| {
                    remaining_count = remaining_count.saturating_sub(1);
                    visit(EntryPosition::new(index, slot));
                });
                if min_expires_at == NEVER {
                    segment.free_unused_expiry_bounds();
                }
            }
            table_hash = segment.tag_to_hash(end_tag);
            if table_hash == 0 || remaining_count == 0 {
                break;
            }
        }
        table_hash >> CURSOR_SHIFT
    }

    /// Frees the bounds of the next segment that has any, unless one of its items has an expiry time. Returns false if
    /// no segment has allocated bounds since the last pass.
    pub fn reclaim_expiry_bounds(&mut self) -> bool {
        let next_segment =
            self.segments.iter_mut().enumerate().skip(self.reclaim_cursor).find(|(_, it)| !it.expiry_bounds.is_empty());
        let Some((index, segment)) = next_segment else {
            self.reclaim_cursor = usize::MAX;
            return false;
        };
        if (0..segment.expiry_bounds.len())
            .all(|group| segment.expiry_bounds[group] == NEVER || segment.tighten_expiry_bound(group, drop) == NEVER)
        {
            segment.free_unused_expiry_bounds();
        }
        self.reclaim_cursor = index + 1;
        true
    }

    /// Searches one tag group, about one bucket, for an item whose expiry time is before `now`.
    pub fn find_next_expired(&mut self, now: Millis) -> ExpiryScanStep {
        self.find_next_expired_in_slots(now, None)
    }

    /// Tightens [`Table::min_expires_at`]. With `slots`, it then covers only the items in those hash slots, so this
    /// must be called again when the set grows.
    pub fn recompute_min_expires_at(&mut self, slots: Option<&SlotSet>) {
        let segments = self.segments.iter().filter(|segment| is_prefix_in_slots(segment.prefix, slots));
        self.min_expires_at = segments.map(|segment| segment.min_expires_at).fold(NEVER, Millis::min);
    }

    /// Like [`Table::find_next_expired`]. With `slots`, it skips the other hash slots, and calls
    /// [`Table::recompute_min_expires_at`] with them.
    #[inline]
    pub fn find_next_expired_in_slots(&mut self, now: Millis, slots: Option<&SlotSet>) -> ExpiryScanStep {
        if self.min_expires_at >= now {
            return ExpiryScanStep::Done;
        }
        let Some(index) = (self.expiry_cursor.0..self.segments.len()).find(|&index| {
            self.segments[index].min_expires_at < now && is_prefix_in_slots(self.segments[index].prefix, slots)
        }) else {
            self.recompute_min_expires_at(slots);
            self.expiry_cursor = (0, 0);
            return ExpiryScanStep::InProgress;
        };
        let segment = &mut self.segments[index];
        let first_group = if index == self.expiry_cursor.0 { self.expiry_cursor.1 } else { 0 };
        let Some(group) = (first_group..segment.expiry_bounds.len()).find(|&group| segment.expiry_bounds[group] < now)
        else {
            segment.min_expires_at = segment.expiry_bounds.iter().copied().fold(NEVER, Millis::min);
            segment.free_unused_expiry_bounds();
            self.expiry_cursor = (index + 1, 0);
            return ExpiryScanStep::InProgress;
        };
        if self.expiry_cursor != (index, group) {
            self.expiry_cursor = (index, group);
            segment.visit_tag_range(segment.group_to_tags(group), |_, item| item.prefetch());
        }
        let mut earliest_item = (NEVER, 0);
        segment.visit_tag_range(segment.group_to_tags(group), |slot, item| {
            earliest_item = earliest_item.min((item.min_expires_at(), slot))
        });
        segment.expiry_bounds[group] = earliest_item.0;
        if earliest_item.0 < now {
            ExpiryScanStep::Expired(EntryPosition::new(index, earliest_item.1))
        } else {
            ExpiryScanStep::InProgress
        }
    }
}
