//! A stream's consumer groups, with an index of the groups that still reference each entry.
//!
//! DELREF and ACKED query those groups for every entry. The first few groups are scanned linearly, so that a typical
//! stream has no index overhead. Each additional group is indexed from its creation, so the index is never built in one
//! step.

use std::ops::Deref;

use super::group_histograms::GroupEditLog;
use super::{ConsumerGroup, SharedName, StreamId, StreamRemoval};
use crate::store::shared_map::{SharedMap, SharedSet};

/// The number of groups above which new groups are indexed.
pub(super) const MAX_SCANNED_GROUPS: usize = 16;

/// The consumer groups, by name.
#[derive(Clone, Default)]
pub struct ConsumerGroups {
    by_name: SharedMap<SharedName, ConsumerGroup>,
    index: Option<Box<GroupIndex>>,
    /// `Some` during a value edit, if `stream-stats` is enabled.
    pub(super) edit_log: Option<Box<GroupEditLog>>,
}

#[derive(Clone, Default)]
struct GroupIndex {
    /// The groups that are not in `pending_ids` and `last_delivered_ids`, and are scanned instead.
    unindexed_names: Vec<SharedName>,
    /// Each pending ID, with its group.
    pending_ids: SharedSet<(StreamId, SharedName)>,
    /// The last delivered ID of each group.
    last_delivered_ids: SharedSet<(StreamId, SharedName)>,
    /// The group that [`ConsumerGroups::get_mut`] returned last, with its ID in `last_delivered_ids`. Its changes are
    /// not indexed yet.
    dirty_group: Option<(StreamId, SharedName)>,
    /// The empty name, which sorts first: the lower bound of range queries.
    min_name: SharedName,
}

impl Deref for ConsumerGroups {
    type Target = SharedMap<SharedName, ConsumerGroup>;

    fn deref(&self) -> &Self::Target {
        &self.by_name
    }
}

impl ConsumerGroups {
    #[inline]
    fn log_access(&mut self, name: &[u8]) {
        if let Some(log) = &mut self.edit_log {
            log.record_access(name, self.by_name.get(name));
        }
    }

    /// Returns the group `name` for modification.
    #[inline]
    pub fn get_mut(&mut self, name: &[u8]) -> Option<&mut ConsumerGroup> {
        self.log_access(name);
        self.update_index();
        if let Some(index) = &mut self.index {
            let indexed_group = self.by_name.get_key_value(name).filter(|(_, group)| group.is_indexed());
            index.dirty_group = indexed_group.map(|(name, group)| (group.last_delivered_id, name.clone()));
        }
        self.by_name.get_mut(name)
    }

    /// Inserts `group`. Returns false, and changes nothing, if `name` already exists.
    pub fn insert(&mut self, name: SharedName, mut group: ConsumerGroup) -> bool {
        if self.by_name.contains_key(&name) {
            return false;
        }
        self.log_access(&name);
        if self.index.is_none() && self.by_name.len() == MAX_SCANNED_GROUPS {
            self.index = Some(Box::new(GroupIndex {
                unindexed_names: self.by_name.keys().cloned().collect(),
                ..GroupIndex::default()
            }));
        }
        if let Some(index) = &mut self.index {
            group.pending_entries().keys().for_each(|&id| index.pending_ids.insert((id, name.clone()), ()));
            index.last_delivered_ids.insert((group.last_delivered_id, name.clone()), ());
            group.changed_ids = Some(Vec::new());
        }
        self.by_name.insert(name, group);
        true
    }

    /// Removes a group and returns it.
    pub fn remove(&mut self, name: &[u8]) -> Option<ConsumerGroup> {
        self.log_access(name);
        self.update_index();
        let (name, group) = self.by_name.remove(name)?;
        if let Some(index) = &mut self.index {
            if index.last_delivered_ids.remove(&(group.last_delivered_id, name.clone())).is_some() {
                group.pending_entries().keys().for_each(|&id| _ = index.pending_ids.remove(&(id, name.clone())));
            }
            index.unindexed_names.retain(|unindexed_name| *unindexed_name != name);
        }
        self.index.take_if(|index| index.last_delivered_ids.is_empty());
        Some(group)
    }

    /// Returns the lowest last delivered ID of all groups, or the maximum ID if there are none.
    pub fn get_min_last_delivered_id(&mut self) -> StreamId {
        self.update_index();
        let indexed_id = self.index.as_ref().and_then(|index| index.last_delivered_ids.first_key()).map(|&(id, _)| id);
        self.iter_unindexed()
            .fold(indexed_id.unwrap_or(StreamId::MAX), |id, (_, group)| id.min(group.last_delivered_id))
    }

    /// Returns true if any group has not read `id` yet.
    pub fn is_unread(&mut self, id: StreamId) -> bool {
        self.get_min_last_delivered_id() < id
    }

    /// Returns the total length of the groups' pending entries lists, without the changes that are not indexed yet.
    pub(super) fn count_pending(&self) -> usize {
        let indexed_count = self.index.as_ref().map_or(0, |index| index.pending_ids.len());
        self.iter_unindexed().fold(indexed_count, |count, (_, group)| count + group.pending_entries().len())
    }

    /// Returns true if `id` is pending in any group.
    pub fn is_pending(&mut self, id: StreamId) -> bool {
        self.update_index();
        self.find_groups_with_pending(id).next().is_some()
    }

    /// Acknowledges `id` in every group, and appends an item to `removals` for each group in which it was pending.
    pub fn acknowledge_in_all_groups(&mut self, id: StreamId, removals: &mut Vec<StreamRemoval>) {
        self.update_index();
        for name in Vec::from_iter(self.find_groups_with_pending(id).cloned()) {
            self.get_mut(&name).expect("every indexed name is an existing group").acknowledge_entry(id);
            removals.push(StreamRemoval::Pending(name, id));
        }
    }

    /// Estimates the size in bytes from the first `sample_count` groups.
    pub(super) fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        let sample_count = sample_count.clamp(1, self.len().max(1));
        let sampled_bytes: usize = self.values().take(sample_count).map(ConsumerGroup::estimate_memory_usage).sum();
        let index_entry_count =
            self.index.as_ref().map_or(0, |index| index.pending_ids.len() + index.last_delivered_ids.len());
        sampled_bytes / sample_count * self.len() + index_entry_count * size_of::<(StreamId, SharedName)>() * 3 / 2
    }

    /// Returns the names of the groups in which `id` is pending. The index must be up to date.
    fn find_groups_with_pending(&self, id: StreamId) -> impl Iterator<Item = &SharedName> {
        let unindexed_matches =
            self.iter_unindexed().filter(move |(_, group)| group.pending_entries().contains_key(&id));
        let index_entries =
            self.index.iter().flat_map(move |index| index.pending_ids.iter_from((id, index.min_name.clone())));
        unindexed_matches
            .map(|(name, _)| name)
            .chain(index_entries.map_while(move |((pending_id, name), ())| (*pending_id == id).then_some(name)))
    }

    /// Iterates over the groups that are not indexed.
    fn iter_unindexed(&self) -> impl Iterator<Item = (&SharedName, &ConsumerGroup)> {
        let unindexed_groups =
            self.index.iter().flat_map(|index| &index.unindexed_names).map(|name| (name, &self.by_name[name]));
        self.index.is_none().then(|| self.by_name.iter()).into_iter().flatten().chain(unindexed_groups)
    }

    /// Applies the dirty group's changes to the index. Every query does so first. A command that changes many pending
    /// entries also calls this, so that the next command does not inherit the work.
    #[inline]
    pub fn update_index(&mut self) {
        let Some(index) = &mut self.index else { return };
        let Some((old_id, name)) = index.dirty_group.take() else { return };
        let group = self.by_name.get_mut(&name).expect("`remove` updates the index first");
        for id in group.changed_ids.replace(Vec::new()).unwrap_or_default() {
            if group.pending_entries().contains_key(&id) {
                index.pending_ids.insert((id, name.clone()), ());
            } else {
                index.pending_ids.remove(&(id, name.clone()));
            }
        }
        if old_id != group.last_delivered_id {
            index.last_delivered_ids.remove(&(old_id, name.clone()));
            index.last_delivered_ids.insert((group.last_delivered_id, name), ());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookup_scans_a_bounded_number_of_groups() {
        let mut groups = ConsumerGroups::default();
        (0..100_000_u32).for_each(|number| _ = groups.insert(number.to_be_bytes().into(), ConsumerGroup::default()));
        assert_eq!((groups.len(), groups.iter_unindexed().count()), (100_000, MAX_SCANNED_GROUPS));
    }
}
