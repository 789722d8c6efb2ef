//! Builds a sorted set from all its members at once: one sort, and then a tree that is built bottom-up.

use std::mem::ManuallyDrop;
use std::ptr;

use super::item::{ScorePrefix, TYPICAL_RECORD_BYTES, TreeItem, create_record, read_score};
use super::tree::RankTree;
use super::{LargeSortedSet, ScoredMember, SortOrder, SortedSetLimits, compare_members, packed};
use crate::store::key_sort::{Keyed, SortItem, f64_to_sort_key, iter_with_prefetch, sort_keyed_items};
use crate::store::set::MemberTable;
use crate::store::table::{MemberRecord, TableItem as _};
use crate::store::{Entry, Record, ValueType};

/// A non-owning copy of a record's handle.
struct RecordHandle(ManuallyDrop<Record>);

impl RecordHandle {
    /// Returns the handle of `record`, with its score as the sort key.
    ///
    /// # Safety
    /// The handle must not be used after `record` is dropped or modified.
    #[inline]
    unsafe fn create_keyed(record: &Record) -> Keyed<Self> {
        // SAFETY: the copy is never dropped or written through.
        let item = Self(ManuallyDrop::new(unsafe { ptr::read(record) }));
        Keyed { key: f64_to_sort_key(read_score(record)), item }
    }
}

impl SortItem for RecordHandle {
    #[inline]
    fn sort_bytes(&self) -> &[u8] {
        self.0.key()
    }

    #[inline]
    fn prefetch_bytes(&self) {
        self.0.prefetch_leading_bytes(TYPICAL_RECORD_BYTES);
    }
}

impl SortItem for ScoredMember<'_> {
    #[inline]
    fn sort_bytes(&self) -> &[u8] {
        self.0
    }
}

impl LargeSortedSet {
    /// Builds a set from `records`, which is fastest if they are in sorted order. Returns `None` if a member is
    /// repeated.
    pub(super) fn from_records(records: Vec<MemberRecord>) -> Option<Self> {
        // SAFETY: the handles are used only if the table takes all the records, which does not move their allocations.
        unsafe {
            let handles = records.iter().map(|record| RecordHandle::create_keyed(record)).collect();
            Some(Self::from_handles(MemberTable::from_records(records)?, handles))
        }
    }

    /// Builds a set from a table of the records that [`create_record`] returns.
    pub(super) fn from_table(table: MemberTable) -> Self {
        let mut handles = Vec::with_capacity(table.len());
        // SAFETY: the table keeps the records allocated and unmodified.
        unsafe {
            table.iter().for_each(|record| handles.push(RecordHandle::create_keyed(record)));
            Self::from_handles(table, handles)
        }
    }

    /// # Safety
    /// `handles` must have exactly one handle for each record of `table`.
    unsafe fn from_handles(table: MemberTable, mut handles: Vec<Keyed<RecordHandle>>) -> Self {
        sort_keyed_items(&mut handles, SortOrder::Ascending);
        // SAFETY: each item points to a record of `table`.
        unsafe {
            let items = handles.iter().map(|it| TreeItem::with_prefix(&it.item.0, ScorePrefix::from_sort_key(it.key)));
            Self::from_parts(table, RankTree::from_sorted_items(items))
        }
    }
}

/// Builds an entry from `members`, which must be distinct and may be in any order.
pub fn build_entry(key: &[u8], mut members: Vec<ScoredMember>, limits: SortedSetLimits) -> Entry {
    if members.len() <= limits.max_member_count {
        members.sort_unstable_by(|&left, &right| compare_members(left, right));
        let mut packed = Vec::with_capacity(members.len() * TYPICAL_RECORD_BYTES);
        let is_packed = members.iter().all(|&member| {
            limits.allows_packed_insert(&packed, member.0).then(|| packed::push_member(&mut packed, member)).is_some()
        });
        if is_packed {
            return Entry::new(key, ValueType::SortedSet, &packed, None);
        }
    }
    let records = iter_with_prefetch(&members).map(|&member| create_record(member)).collect();
    drop(members);
    Entry::with_object(key, Box::new(LargeSortedSet::from_records(records).expect("the members are distinct")), None)
}
