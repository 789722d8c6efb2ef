//! Deferred removals: members that were removed from a large sorted set's tree, but are still in its hash table.
//!
//! The tree can detach any range at once, whereas the table has a cache miss per member. After a large range removal
//! the table therefore keeps the records temporarily, and only records that are in the tree count as members. The main
//! thread removes the stale records between commands. Each insertion also removes some, so they cannot accumulate while
//! the main thread is busy.

use std::sync::{Arc, Mutex, PoisonError};

use super::item::TreeItem;
use super::large::LargeSortedSet;
use super::tree::SharedTree;
use crate::store::allocator::MaxmemoryExemption;
use crate::store::set::MemberTable;
use crate::store::table::MemberRecord;
use crate::store::{Entry, Key, Keyspace, copy_on_write, hash_bytes, retention};

/// Number of tree leaves processed between two command batches: about 0.1 ms of work.
const LEAVES_PER_SLICE: usize = 64;
/// A slice also ends after it has copied about this many bytes of shared pieces, which takes as long.
const MAX_RELEASED_BYTES_PER_SLICE: usize = 128 * 1024;

#[derive(Clone, Default)]
pub(super) struct DeferredRemovals {
    /// The subtrees detached from the tree.
    pub subtrees: Vec<SharedTree>,
    /// The number of records of `subtrees` that are still in the table.
    stale_record_count: usize,
    /// Records that left the table because their members were inserted again. They stay allocated because items in
    /// `subtrees` point to them.
    replaced_records: Vec<MemberRecord>,
    /// Prevents evictions for memory that is about to be freed. The clones of a set share it, as they share the
    /// records.
    exemption: Arc<Mutex<MaxmemoryExemption>>,
    bytes_per_member: usize,
}

impl DeferredRemovals {
    #[inline]
    pub fn stale_record_count(&self) -> usize {
        self.stale_record_count
    }

    /// Records that `count` more members are in `subtrees`.
    pub fn record_detached_members(&mut self, count: usize, bytes_per_member: usize) {
        (self.stale_record_count, self.bytes_per_member) = (self.stale_record_count + count, bytes_per_member);
        self.update_exemption();
    }

    fn update_exemption(&self) {
        let mut exemption = self.exemption.lock().unwrap_or_else(PoisonError::into_inner);
        exemption.set_bytes(self.stale_record_count * self.bytes_per_member);
    }

    /// Keeps `record` allocated if it is removed from the table before its leaf in `subtrees` is processed.
    pub fn retain_replaced_record(&mut self, record: MemberRecord) {
        self.replaced_records.push(record);
        self.stale_record_count -= 1;
    }

    /// Drops the records of one leaf. Returns true if more remain.
    pub fn drop_next_leaf(&mut self, table: &mut MemberTable) -> bool {
        while let Some(subtree) = self.subtrees.pop() {
            match subtree.into_inner().try_into_leaf() {
                Ok(items) => {
                    self.stale_record_count -= drop_records(table, &items);
                    self.update_exemption();
                    break;
                }
                Err(children) => self.subtrees.extend(children),
            }
        }
        !self.subtrees.is_empty()
    }
}

/// Drops the records of `items` that are in `table`, and returns their number. `items` must not be read afterwards.
#[inline]
pub(super) fn drop_records(table: &mut MemberTable, items: &[TreeItem]) -> usize {
    /// Number of members whose cache misses overlap.
    const PREFETCH_BATCH_SIZE: usize = 16;
    let initial_len = table.len();
    items.iter().for_each(TreeItem::prefetch);
    for items in items.chunks(PREFETCH_BATCH_SIZE) {
        let mut hashes = [0; PREFETCH_BATCH_SIZE];
        for (hash, item) in hashes.iter_mut().zip(items) {
            *hash = hash_bytes(item.member());
            table.prefetch_bucket(*hash);
        }
        for (hash, item) in hashes.into_iter().zip(items) {
            if let Some((position, record)) = table.find(Key { bytes: item.member(), hash })
                && item.points_to(record)
            {
                table.remove(position);
            }
        }
    }
    initial_len - table.len()
}

/// Returns true if `entry` is a sorted set with deferred removals.
#[inline]
pub(in crate::store) fn has_deferred_removals(entry: &Entry) -> bool {
    entry.as_object().is_some_and(LargeSortedSet::has_deferred_removals)
}

/// Processes some deferred removals of the sorted set in `entry`. Returns true if more remain.
fn run_cleanup_slice(entry: &mut Entry) -> bool {
    let large_set = entry.as_object_mut::<LargeSortedSet>().expect("only a large set has deferred removals");
    (0..LEAVES_PER_SLICE)
        .take_while(|_| copy_on_write::get_released_bytes() < MAX_RELEASED_BYTES_PER_SLICE)
        .all(|_| large_set.run_cleanup_step())
}

impl Keyspace {
    /// Returns true if [`Keyspace::process_deferred_removals`] has work.
    #[inline]
    pub fn has_deferred_removals(&self) -> bool {
        !self.keys_pending_cleanup.is_empty()
    }

    /// Runs one slice of the deferred removals from sorted sets. It has no effect visible to commands.
    pub fn process_deferred_removals(&mut self) {
        let Some((db, key)) = self.keys_pending_cleanup.last() else { return };
        let table = &mut self.databases[*db].table;
        let position =
            table.find(Key::new(key)).filter(|(_, it)| has_deferred_removals(it)).map(|(position, _)| position);
        if !position.is_some_and(|position| retention::track_write(&mut table[position], run_cleanup_slice)) {
            self.keys_pending_cleanup.pop();
        }
    }
}
