//! The large sorted set encoding: a hash table for lookup by member, and a B+ tree for the order.
//!
//! The table owns one record per member, whose payload is the score. The tree's items point to the same records. That
//! is sound because a record is never resized, is relocated only when its items are replaced, and is dropped only
//! together with its items, in the tree or in `deferred_removals.rs`.
//!
//! A clone shares the table's segments, the records and the tree's nodes. Copying a segment does not move its records,
//! so in every version the items point to records that its own table keeps allocated. A shared record is copied only
//! while the version has no item for it.

use std::ops::{Deref, Range};

use super::deferred_removals::{DeferredRemovals, drop_records};
use super::item::{TreeItem, create_record, read_score, write_score};
use super::search::PrefixSearch;
use super::tree::RankTree;
use super::{ScoredMember, SortOrder, UpdateOutcome};
use crate::store::set::MemberTable;
use crate::store::table::TableStats;
use crate::store::{Key, Object, PrefetchStage, Record, ValueType, defrag, hash_bytes};

#[derive(Clone, Default)]
pub struct LargeSortedSet {
    table: MemberTable,
    /// Its items point to the records of `table`, and no item is read after its record is modified or dropped.
    /// `update_score` modifies a record only while the tree has no item for it. `drop_records` drops a record after the
    /// last read of its leaf item; the copies in branches are replaced or discarded without being read.
    tree: RankTree,
    deferred_removals: Option<Box<DeferredRemovals>>,
}

impl LargeSortedSet {
    /// # Safety
    /// `tree` must have exactly one item for each record of `table`.
    pub unsafe fn from_parts(table: MemberTable, tree: RankTree) -> Self {
        Self { table, tree, deferred_removals: None }
    }

    /// See [`MemberTable::prefetch_records`].
    #[inline]
    pub fn prefetch_records(&self, hashes: impl Iterator<Item = u64> + Clone) {
        self.table.prefetch_records(hashes);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
            - self.deferred_removals.as_ref().map_or(0, |deferred_removals| deferred_removals.stale_record_count())
    }

    #[inline]
    pub fn has_deferred_removals(&self) -> bool {
        self.deferred_removals.is_some()
    }

    /// Returns true if `record`, which is in the table, is a member rather than a deferred removal.
    #[inline]
    fn is_live_record(&self, record: &Record) -> bool {
        !self.has_deferred_removals() || self.is_in_tree(record)
    }

    #[cold]
    fn is_in_tree(&self, record: &Record) -> bool {
        let rank = self.compute_rank(record);
        self.tree.iter_range(rank..self.len().min(rank + 1), SortOrder::Ascending).any(|item| item.points_to(record))
    }

    #[inline]
    fn get(&self, member: Key) -> Option<&Record> {
        self.table.get(member).map(Deref::deref).filter(|record| self.is_live_record(record))
    }

    #[inline]
    pub fn tree(&self) -> &RankTree {
        &self.tree
    }

    #[inline]
    pub fn get_score(&self, member: Key) -> Option<f64> {
        self.get(member).map(read_score)
    }

    /// Returns the score of the member that most likely has `member_hash`, without comparing members.
    #[inline]
    pub fn estimate_score(&self, member_hash: u64) -> Option<f64> {
        self.table.prefetch_item(member_hash).map(|record| read_score(record))
    }

    #[inline]
    pub fn get_rank_and_score(&self, member: Key) -> Option<(usize, f64)> {
        self.get(member).map(|record| (self.compute_rank(record), read_score(record)))
    }

    #[inline]
    fn compute_rank(&self, record: &Record) -> usize {
        // SAFETY: the item is used only while `record` is borrowed.
        let item = unsafe { TreeItem::new(record) };
        let mut search = PrefixSearch::new(item.score_prefix());
        self.tree.compute_rank(|items| item.find_lower_bound(items, &mut search))
    }

    /// Inserts `member`, which must not be in the table.
    #[inline]
    pub fn insert_new(&mut self, member: Key, score: f64) {
        let position = self.table.insert(member.hash, create_record((member.bytes, score)));
        // SAFETY: the record is in the table, so the invariant of `tree` applies.
        self.tree.insert(unsafe { TreeItem::new(&self.table[position]) });
    }

    /// See [`super::update_score`].
    #[inline]
    pub fn update_score(
        &mut self,
        member: Key,
        compute_score: impl FnOnce(Option<f64>) -> Option<f64>,
    ) -> UpdateOutcome {
        if self.has_deferred_removals() {
            self.remove_stale_record(member);
        }
        let existing_record = self.table.find(member);
        let old_score = existing_record.map(|(_, record)| read_score(record));
        let Some(score) = compute_score(old_score).filter(|&score| Some(score) != old_score) else {
            return UpdateOutcome::Unchanged;
        };
        let Some((position, record)) = existing_record else {
            self.insert_new(member, score);
            return UpdateOutcome::Added;
        };
        let rank = self.compute_rank(record);
        self.tree.remove_range(rank..rank + 1, |_| {});
        write_score(&mut self.table[position], score);
        // SAFETY: the record is in the table, so the invariant of `tree` applies.
        self.tree.insert(unsafe { TreeItem::new(&self.table[position]) });
        UpdateOutcome::Changed
    }

    /// Removes the record of `member` from the table if its removal is deferred, and processes one leaf of deferred
    /// removals.
    #[cold]
    fn remove_stale_record(&mut self, member: Key) {
        if let Some((position, _)) = self.table.find(member).filter(|(_, record)| !self.is_live_record(record)) {
            self.deferred_removals
                .as_mut()
                .expect("a stale record implies deferred removals")
                .retain_replaced_record(self.table.remove(position));
        }
        self.run_cleanup_step();
    }

    /// Processes one leaf of deferred removals. Returns true if more remain.
    pub fn run_cleanup_step(&mut self) -> bool {
        self.deferred_removals.take_if(|deferred_removals| !deferred_removals.drop_next_leaf(&mut self.table));
        self.has_deferred_removals()
    }

    /// Returns true if removing the member at `rank` would copy a segment of the table.
    pub fn is_member_in_shared_segment(&self, rank: usize) -> bool {
        let item = self.tree.iter_range(rank..rank + 1, SortOrder::Ascending).next();
        item.and_then(|item| self.table.find(Key::new(item.member())))
            .is_some_and(|(position, _)| self.table.is_segment_shared(position))
    }

    /// Removes the non-empty range `ranks` from the tree, in time nearly independent of its length. Removal from the
    /// table is deferred.
    pub fn remove_range_deferred(&mut self, ranks: Range<usize>) {
        let bytes_per_member = self.estimate_memory_usage(4) / self.table.len();
        let deferred_removals = self.deferred_removals.get_or_insert_default();
        deferred_removals.record_detached_members(ranks.len(), bytes_per_member);
        self.tree.remove_range(ranks, |removed_items| deferred_removals.subtrees.push(removed_items.into_tree()));
    }

    /// Removes the members in the non-empty range `ranks`.
    pub fn remove_range(&mut self, ranks: Range<usize>) {
        let end = match ranks {
            Range { start: 0, .. } => Some(SortOrder::Ascending),
            Range { end, .. } => (end == self.len()).then_some(SortOrder::Descending),
        };
        self.tree.remove_range(ranks, |removed_items| {
            removed_items.for_each_slice(&mut |items| _ = drop_records(&mut self.table, items))
        });
        // In a queue workload, the members now at the same end are removed next. Starting the iterator prefetches their
        // records.
        if let Some(next_item) =
            end.and_then(|end| self.tree.iter_range(end.select_ranks(0..self.len(), 0, 4), end).next())
        {
            self.table.prefetch_bucket(hash_bytes(next_item.member()));
        }
    }

    /// Returns a copy without the members in `ranks`. Scan cursors remain valid in the copy.
    pub fn clone_without_range(&self, ranks: Range<usize>) -> Self {
        let mut copy = Self { table: self.table.clone_empty(), ..Self::default() };
        let retained_ranges =
            [0..ranks.start, ranks.end..self.len()].map(|ranks| self.tree.iter_range(ranks, SortOrder::Ascending));
        retained_ranges
            .into_iter()
            .flatten()
            .map(TreeItem::as_scored_member)
            .for_each(|(member, score)| copy.insert_new(Key::new(member), score));
        copy
    }

    pub fn scan(&self, cursor: u64, count: usize) -> (u64, Vec<ScoredMember<'_>>) {
        let mut records = Vec::new();
        let next_cursor = self.table.scan(cursor, count, |_, record| records.push(record));
        records.retain(|record| self.is_live_record(record));
        (next_cursor, records.into_iter().map(|record| (record.key(), read_score(record))).collect())
    }
}

/// The members must be distinct.
impl<'a> FromIterator<ScoredMember<'a>> for LargeSortedSet {
    fn from_iter<I: IntoIterator<Item = ScoredMember<'a>>>(members: I) -> Self {
        let mut large_set = Self::default();
        members.into_iter().for_each(|(member, score)| large_set.insert_new(Key::new(member), score));
        large_set
    }
}

impl Object for LargeSortedSet {
    fn value_type(&self) -> ValueType {
        ValueType::SortedSet
    }

    fn encoding(&self) -> &'static str {
        "skiplist"
    }

    fn is_empty_collection(&self) -> bool {
        self.len() == 0
    }

    fn estimate_free_effort(&self) -> usize {
        self.table.len()
    }

    fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        /// Children sampled per branch. Sibling nodes have similar sizes, and the cost is exponential in the depth.
        const MAX_NODE_SAMPLES: usize = 5;
        size_of::<Self>()
            + self.table.estimate_memory_usage(sample_count)
            + self.tree.estimate_allocated_bytes(sample_count.min(MAX_NODE_SAMPLES))
    }

    fn estimate_element_bytes(&self) -> usize {
        self.table.get_average_record_bytes()
    }

    fn get_table_stats(&self) -> Option<TableStats> {
        Some(self.table.get_stats())
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    fn defragment_allocations(&mut self, cursor: u64) -> u64 {
        /// Marks a cursor as a rank. The table's own allocations are relocated first, then the members, one leaf at a
        /// time.
        const RANK_CURSOR_FLAG: u64 = 1 << 63;
        if cursor & RANK_CURSOR_FLAG == 0 {
            return Some(self.table.run_defrag_step(cursor, |_| {}))
                .filter(|&next_cursor| next_cursor != 0)
                .unwrap_or(RANK_CURSOR_FLAG);
        }
        let rank = (cursor & !RANK_CURSOR_FLAG) as usize;
        if rank >= self.len() {
            return 0;
        }
        let relocated_count = self.tree.relocate_leaf(rank, &mut |item| {
            let (position, _) =
                self.table.find(Key::new(item.member())).expect("every member of the tree is in the table");
            if !self.table.is_segment_shared(position) {
                self.table[position].relocate();
            }
            // SAFETY: the invariant of `tree` applies. Members are distinct, so this is the item's own record, and
            // `relocate_leaf` replaces its items before any is read.
            unsafe { TreeItem::new(&self.table[position]) }
        });
        cursor + relocated_count as u64
    }

    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        defrag::move_into_box(self)
    }

    fn prefetch(&self, member_hash: u64, stage: PrefetchStage) {
        self.table.prefetch(member_hash, stage);
    }
}
