//! The histograms of one database's consumer groups (INFO streams).
//!
//! During a value edit, a stream logs the previous sizes of each group that is accessed for modification. The cost of
//! an update is therefore independent of the number of other groups.

use std::collections::BTreeMap;

use super::{ConsumerGroup, SharedName, Stream};
use crate::store::Entry;
use crate::store::size_histograms::Histogram;

#[derive(Clone, Copy)]
struct GroupSizes {
    pending_count: usize,
    consumer_count: usize,
}

impl From<&ConsumerGroup> for GroupSizes {
    fn from(group: &ConsumerGroup) -> Self {
        Self { pending_count: group.pending_entries().len(), consumer_count: group.consumers().len() }
    }
}

/// The state of a stream's groups at the beginning of a value edit.
#[derive(Clone)]
pub(super) struct GroupEditLog {
    group_count: usize,
    /// `None` for a group that did not exist.
    sizes_by_name: BTreeMap<SharedName, Option<GroupSizes>>,
}

impl GroupEditLog {
    /// Must precede a modification of the group `name`, whose current state is `group`.
    #[cold]
    pub fn record_access(&mut self, name: &[u8], group: Option<&ConsumerGroup>) {
        if !self.sizes_by_name.contains_key(name) {
            self.sizes_by_name.insert(name.into(), group.map(GroupSizes::from));
        }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct GroupHistograms {
    pub groups_per_stream: Histogram,
    pub pending_entries_per_group: Histogram,
    pub consumers_per_group: Histogram,
}

type HistogramUpdate = fn(&mut Histogram, usize);

impl GroupHistograms {
    fn update_group(&mut self, sizes: GroupSizes, update: HistogramUpdate) {
        update(&mut self.pending_entries_per_group, sizes.pending_count);
        update(&mut self.consumers_per_group, sizes.consumer_count);
    }

    #[cold]
    fn update_stream(&mut self, entry: &Entry, update: HistogramUpdate) {
        let groups = &Stream::from_entry(entry).groups;
        update(&mut self.groups_per_stream, groups.len());
        groups.values().for_each(|group| self.update_group(group.into(), update));
    }

    pub(in crate::store) fn add_stream(&mut self, entry: &Entry) {
        self.update_stream(entry, Histogram::add_sample);
    }

    pub(in crate::store) fn remove_stream(&mut self, entry: &Entry) {
        self.update_stream(entry, Histogram::remove_sample);
    }

    #[cold]
    pub(in crate::store) fn begin_edit(entry: &mut Entry) {
        let groups = &mut Stream::from_entry_mut(entry).groups;
        groups.edit_log = Some(Box::new(GroupEditLog { group_count: groups.len(), sizes_by_name: BTreeMap::new() }));
    }

    #[cold]
    pub(in crate::store) fn end_edit(&mut self, entry: &mut Entry) {
        let groups = &mut Stream::from_entry_mut(entry).groups;
        let log = groups.edit_log.take().expect("begin_edit has started the log");
        self.groups_per_stream.remove_sample(log.group_count);
        self.groups_per_stream.add_sample(groups.len());
        for (name, old_sizes) in log.sizes_by_name {
            old_sizes.into_iter().for_each(|sizes| self.update_group(sizes, Histogram::remove_sample));
            groups.get(&name).into_iter().for_each(|group| self.update_group(group.into(), Histogram::add_sample));
        }
    }
}
