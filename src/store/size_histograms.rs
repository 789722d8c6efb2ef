//! Exact histograms of the lengths of each database's values, by type (INFO keysizes).
//!
//! An in-place modification is enclosed in a *value edit*: [`Keyspace::begin_value_edit`] records the counted length,
//! and [`Keyspace::end_value_edit`] compares it with the new one. A histogram is touched only if the bin has changed.
//! The edit identifies its entry by position, so it must end before any entry is inserted, replaced or removed.

use super::stream::GroupHistograms;
use super::table::EntryPosition;
use super::{Database, Entry, Keyspace, ValueType};

/// Divides the number of bins.
const BINS_PER_CHUNK: usize = 13;

/// Counts of samples, in a bin for zero and one for each power of two.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Histogram([u64; usize::BITS as usize + 1]);

impl Default for Histogram {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Histogram {
    #[inline]
    fn get_count_mut(&mut self, sample: usize) -> &mut u64 {
        &mut self.0[sample.bit_width() as usize]
    }

    #[inline]
    pub(super) fn add_sample(&mut self, sample: usize) {
        *self.get_count_mut(sample) += 1;
    }

    #[inline]
    pub(super) fn remove_sample(&mut self, sample: usize) {
        *self.get_count_mut(sample) -= 1;
    }

    /// Iterates over the lower bound and the count of each bin that is not empty.
    pub fn iter_bins(&self) -> impl Iterator<Item = (u64, u64)> {
        // INFO visits every histogram of every database, so the empty upper bins are skipped in bulk.
        let used_chunk_count = self.0.chunks(BINS_PER_CHUNK).rposition(|bins| *bins != [0; BINS_PER_CHUNK]);
        let bins = self.0.iter().enumerate().take(used_chunk_count.map_or(0, |index| (index + 1) * BINS_PER_CHUNK));
        bins.filter(|&(_, &count)| count > 0).map(|(bin, &count)| (if bin == 0 { 0 } else { 1 << (bin - 1) }, count))
    }
}

/// The histograms of one database.
#[derive(Default)]
pub struct SizeHistograms {
    /// Indexed by [`ValueType`], up to the last type that the database has held.
    by_type: Vec<Histogram>,
    /// `Some` while `stream-stats` is enabled.
    groups: Option<Box<GroupHistograms>>,
}

impl SizeHistograms {
    pub(super) fn new(counts_groups: bool) -> Self {
        Self { by_type: Vec::new(), groups: counts_groups.then(Box::default) }
    }

    /// Iterates over the histograms of value lengths, in the order of the type registry.
    pub fn iter_by_type(&self) -> impl Iterator<Item = (ValueType, &Histogram)> {
        ValueType::ALL.iter().copied().zip(&self.by_type)
    }

    pub fn groups(&self) -> Option<&GroupHistograms> {
        self.groups.as_deref()
    }

    #[inline]
    fn get_histogram_mut(&mut self, value_type: ValueType) -> &mut Histogram {
        #[cold]
        fn add_histograms(histograms: &mut Vec<Histogram>, len: usize) {
            histograms.resize(len, Histogram::default());
        }
        if value_type as usize >= self.by_type.len() {
            add_histograms(&mut self.by_type, value_type as usize + 1);
        }
        &mut self.by_type[value_type as usize]
    }

    /// Counts `entry`, whose type and length are `size`.
    #[inline(always)]
    pub(super) fn add_entry(&mut self, entry: &Entry, ValueSize(value_type, length): ValueSize) {
        self.get_histogram_mut(value_type).add_sample(length);
        if value_type == ValueType::Stream {
            self.groups.iter_mut().for_each(|groups| groups.add_stream(entry));
        }
    }

    /// Reverts [`SizeHistograms::add_entry`].
    #[inline]
    pub(super) fn remove_entry(&mut self, entry: &Entry) {
        let ValueSize(value_type, length) = entry.get_value_size();
        self.by_type[value_type as usize].remove_sample(length);
        if value_type == ValueType::Stream {
            self.groups.iter_mut().for_each(|groups| groups.remove_stream(entry));
        }
    }

    /// Counts a string of `length` bytes that is about to overwrite `entry`.
    #[inline(never)]
    pub(super) fn replace_with_string(&mut self, entry: &Entry, length: usize) {
        self.remove_entry(entry);
        self.get_histogram_mut(ValueType::String).add_sample(length);
    }
}

/// The type and the length of a value.
#[derive(Clone, Copy)]
pub(super) struct ValueSize(pub ValueType, pub usize);

/// Returns true if both lengths belong to the same bin.
#[inline]
pub(super) fn is_same_bin(length: usize, other_length: usize) -> bool {
    length ^ other_length <= length & other_length
}

impl Entry {
    /// Returns the length of the value if it is a packed string, which needs no call through the descriptor.
    #[inline]
    pub(super) fn get_packed_string_len(&self) -> Option<usize> {
        (self.check_type(ValueType::String).is_ok() && self.as_dyn_object().is_none()).then(|| self.packed().len())
    }

    #[inline]
    pub(super) fn get_value_size(&self) -> ValueSize {
        match self.get_packed_string_len() {
            Some(length) => ValueSize(ValueType::String, length),
            None => ValueSize(self.value_type(), self.get_value_length()),
        }
    }

    /// Like [`Entry::get_value_length`], for a caller that knows the type.
    #[inline(always)]
    fn get_length_as(&self, value_type: ValueType) -> usize {
        if value_type == ValueType::String && self.as_dyn_object().is_none() {
            self.packed().len()
        } else {
            (value_type.descriptor().get_length)(self)
        }
    }
}

/// An entry that may have been modified since it was counted with `counted_size`.
#[derive(Clone, Copy)]
pub(super) struct ValueEdit {
    db: usize,
    position: EntryPosition,
    counted_size: ValueSize,
}

impl Database {
    pub fn size_histograms(&self) -> &SizeHistograms {
        &self.size_histograms
    }

    /// In a debug build, panics if the histograms of a small database differ from those that a scan produces.
    pub fn debug_assert_size_histograms(&self) {
        const MAX_CHECKED_KEY_COUNT: usize = 200;
        if !cfg!(debug_assertions) || self.table.len() > MAX_CHECKED_KEY_COUNT {
            return;
        }
        let (actual, mut expected) = (&self.size_histograms, SizeHistograms::new(self.counts_groups()));
        expected.by_type.resize(actual.by_type.len(), Histogram::default());
        self.table.iter().for_each(|entry| expected.add_entry(entry, entry.get_value_size()));
        assert_eq!((&actual.by_type, &actual.groups), (&expected.by_type, &expected.groups));
    }

    pub(super) fn counts_groups(&self) -> bool {
        self.size_histograms.groups.is_some()
    }

    fn count_all_groups(&self) -> GroupHistograms {
        let mut groups = GroupHistograms::default();
        let stream_lengths = self.size_histograms.by_type.get(ValueType::Stream as usize);
        let stream_count: u64 = stream_lengths.map_or(0, |lengths| lengths.0.iter().sum());
        let streams = self.table.iter().filter(|entry| entry.value_type() == ValueType::Stream);
        streams.take(stream_count as usize).for_each(|entry| groups.add_stream(entry));
        groups
    }
}

impl Keyspace {
    /// Enables or disables the histograms of consumer groups. Enabling them scans each database that has a stream.
    pub fn set_group_counting(&mut self, is_enabled: bool) {
        for database in self.databases.iter_mut().filter(|database| database.counts_groups() != is_enabled) {
            database.size_histograms.groups = is_enabled.then(|| Box::new(database.count_all_groups()));
        }
    }

    /// Must precede an in-place modification of the value at `position`, which has the type `value_type`. Does nothing
    /// if the edit of that value has already begun.
    #[inline(always)]
    pub(super) fn begin_value_edit(&mut self, db: usize, position: EntryPosition, value_type: ValueType) {
        if self.value_edit.is_none() {
            let Database { table, size_histograms, .. } = &mut self.databases[db];
            let counted_size = ValueSize(value_type, table[position].get_length_as(value_type));
            self.value_edit = Some(ValueEdit { db, position, counted_size });
            if value_type == ValueType::Stream && size_histograms.groups.is_some() {
                GroupHistograms::begin_edit(&mut table[position]);
            }
        }
    }

    /// Ends the value edit, if there is one, and returns the new length of its value.
    #[inline(always)]
    pub(super) fn end_value_edit(&mut self) -> Option<usize> {
        self.value_edit.is_some().then(|| self.count_edited_value())
    }

    #[inline(never)]
    fn count_edited_value(&mut self) -> usize {
        let Some(ValueEdit { db, position, counted_size: ValueSize(value_type, old_length) }) = self.value_edit.take()
        else {
            return 0;
        };
        let Database { table, size_histograms, .. } = &mut self.databases[db];
        let entry = &mut table[position];
        debug_assert_eq!(entry.value_type(), value_type, "an in-place modification has changed the type");
        let new_length = entry.get_length_as(value_type);
        if !is_same_bin(old_length, new_length) {
            let histogram = &mut size_histograms.by_type[value_type as usize];
            histogram.remove_sample(old_length);
            histogram.add_sample(new_length);
        }
        if value_type == ValueType::Stream {
            size_histograms.groups.iter_mut().for_each(|groups| groups.end_edit(entry));
        }
        new_length
    }
}
