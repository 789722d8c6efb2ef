//! The `entries-read` and `lag` values of a consumer group.
//!
//! Both are derived from counters, never by iterating over entries. A deletion in the middle of a stream makes them
//! unknown for a group until it has read to the end.

use super::{ConsumerGroup, StreamEntries, StreamId};

impl StreamEntries {
    /// Returns the number of entries ever added up to and including `id`, if it can be derived from the counters.
    pub fn count_added_up_to(&self, id: StreamId) -> Option<u64> {
        if self.entries_added == 0 || self.is_empty() && id <= self.last_id {
            return Some(self.entries_added);
        } else if id != StreamId::ZERO && id < self.max_deleted_id {
            return None;
        } else if id >= self.last_id {
            return (id == self.last_id).then_some(self.entries_added);
        }
        let first_id = self.first_id();
        let removed_count = self.entries_added.saturating_sub(self.len() as u64);
        (self.max_deleted_id < first_id && id <= first_id).then(|| removed_count + u64::from(id == first_id))
    }

    fn has_deletions_from(&self, id: StreamId) -> bool {
        self.max_deleted_id != StreamId::ZERO && id <= self.max_deleted_id
    }
}

impl ConsumerGroup {
    /// Advances the group to `id`, which must be the entry after the last delivered one.
    pub fn advance_last_delivered(&mut self, entries: &StreamEntries, id: StreamId) {
        let is_contiguous =
            self.last_delivered_id >= entries.first_id() && !entries.has_deletions_from(self.last_delivered_id);
        self.entries_read = match self.entries_read {
            Some(entries_read) if is_contiguous => Some((entries_read + 1).min(entries.entries_added)),
            _ => entries.count_added_up_to(id),
        };
        self.last_delivered_id = id;
    }

    /// Returns the number of entries that the group has not read yet, if known.
    pub fn compute_lag(&self, entries: &StreamEntries) -> Option<i64> {
        if entries.is_empty() || self.last_delivered_id.max(entries.max_deleted_id) < entries.first_id() {
            return Some(entries.len() as i64);
        }
        let valid_entries_read = self.entries_read.filter(|_| !entries.has_deletions_from(self.last_delivered_id));
        let entries_read = valid_entries_read.or_else(|| entries.count_added_up_to(self.last_delivered_id))?;
        Some(entries.entries_added.wrapping_sub(entries_read) as i64)
    }
}
