//! The hash table for keys, and for the members of large collections.
//!
//! It uses extendible hashing. The leading bits of a hash select, through a directory, a segment of at most 14 KB. The
//! next 19 bits are the item's tag, which selects a bucket and distinguishes items without dereferencing them. A bucket
//! is one cache line of eight one-word slots.
//!
//! - **Incremental resizing.** Each segment grows, shrinks, splits and merges independently, in tens of microseconds.
//!   It grows in small steps, so the load factor stays near 70% at every size.
//! - **Cursors.** Items are stored in hash order, so a cursor is a hash and stays valid across resizing.
//! - **Expiry times** are indexed by lower bounds on three levels: see `expiry_index.rs`.
//! - **Structural sharing.** A clone of a table of [`MemberRecord`]s shares its segments, and a write copies the segment
//!   that it modifies: see `shareable_segment.rs`.
//! - **Hash slots.** In cluster mode the table hash starts with the key's hash slot: see `directory.rs`.

mod capacity;
mod directory;
mod expiry_index;
mod iter;
mod member_record;
mod segment;
mod shareable_segment;
#[cfg(test)]
mod sharing_tests;
mod slot_sets;
#[cfg(test)]
mod tests;

use std::mem;
use std::ops::{Index, IndexMut};
use std::sync::atomic::{AtomicU64, Ordering};

use directory::{Directory, EMPTY_SEGMENT_INDEX, Subdirectory};
pub use expiry_index::ExpiryScanStep;
pub use member_record::MemberRecord;
use segment::{MAX_BUCKETS, SLOTS_PER_BUCKET, Segment, SegmentBuilder, TAG_COUNT, compute_bucket_count};
use shareable_segment::ShareableSegment;
pub use slot_sets::{get_cursor_slot, get_slot_cursor};

use super::{
    Key, Millis, NEVER, PrefetchStage, SLOT_BITS, Slot, compute_key_slot, defrag, hash_bytes, prefetch, prefetch_to_l2,
};

/// Number of hash bits stored in an item's handle.
pub const TAG_BITS: u32 = 19;

/// Most items are smaller than this, but span two cache lines.
pub const MAX_PREFETCHED_ITEM_BYTES: usize = 64;

/// Cursors omit the low bits of a hash, so that clients can represent them exactly as a double.
const CURSOR_SHIFT: u32 = 14;
const MAX_SEGMENT_ITEMS: usize = MAX_BUCKETS * SLOTS_PER_BUCKET * 13 / 16;

/// An element of a [`Table`]: a one-word handle with unused bits for a tag.
pub trait TableItem: Clone + Send + Sync {
    /// True if the clones of a table share its segments. Otherwise a write does not check whether its segment is
    /// shared.
    const IS_SHAREABLE: bool = false;

    /// Returns the lookup key.
    fn key(&self) -> &[u8];
    /// Returns the earliest expiry time of the item or its members, or [`NEVER`].
    fn min_expires_at(&self) -> Millis;
    /// Returns the tag last set. Reads only the handle.
    fn tag(&self) -> u32;
    /// Stores `tag` in the handle. Only the table may call this on an item that it holds.
    fn set_tag(&mut self, tag: u32);
    /// Returns the address of the item's allocation, which uniquely identifies it. Reads only the handle.
    fn address(&self) -> *const u8;

    /// Prefetches the item's allocation.
    #[inline]
    fn prefetch(&self) {
        prefetch(self.address());
        prefetch(self.address().wrapping_add(MAX_PREFETCHED_ITEM_BYTES - 1));
    }

    /// Prefetches the first `len` bytes of the item's allocation with [`prefetch_to_l2`]. `len` must be in
    /// `1..=MAX_PREFETCHED_ITEM_BYTES`.
    #[inline]
    fn prefetch_leading_bytes(&self, len: usize) {
        prefetch_to_l2(self.address());
        prefetch_to_l2(self.address().wrapping_add(len - 1));
    }
}

/// The position of an item in a table. Valid until the next insertion or removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryPosition {
    segment: u32,
    slot: u32,
}

impl EntryPosition {
    /// A position that is out of range for every table.
    pub const INVALID: Self = Self { segment: u32::MAX, slot: 0 };

    #[inline]
    fn new(segment: usize, slot: usize) -> Self {
        Self { segment: segment as u32, slot: slot as u32 }
    }
}

/// The size and load of a table.
pub struct TableStats {
    pub item_count: usize,
    pub slot_count: usize,
    pub segment_count: usize,
    /// See [`Table::allocated_bytes`].
    pub bytes: usize,
}

/// A set of items with distinct keys.
///
/// An item in the table may be modified but not assigned to, because that would lose its tag: use [`Table::replace`].
#[derive(Clone)]
pub struct Table<T: TableItem> {
    directory: Directory,
    segments: Vec<ShareableSegment<T>>,
    /// An upper bound on the slot count of any segment.
    max_segment_slots: usize,
    len: usize,
    /// Gives each table its own item order. Otherwise filling one table from another would overload consecutive
    /// buckets.
    hash_multiplier: u64,
    /// A lower bound on the expiry times of all items.
    min_expires_at: Millis,
    /// The segment index and tag group (see `expiry_index.rs`) at which the search for expired items continues.
    expiry_cursor: (usize, usize),
    /// The segment at which [`Table::reclaim_expiry_bounds`] continues.
    reclaim_cursor: usize,
}

impl<T: TableItem> Default for Table<T> {
    fn default() -> Self {
        static TABLE_COUNTER: AtomicU64 = AtomicU64::new(0);
        Self {
            directory: Directory::Single(Subdirectory::from_segment(0)),
            segments: vec![Segment::new(1, 0, 0).into()],
            max_segment_slots: SLOTS_PER_BUCKET,
            len: 0,
            hash_multiplier: hash_bytes(&TABLE_COUNTER.fetch_add(1, Ordering::Relaxed).to_le_bytes()) | 1,
            min_expires_at: NEVER,
            expiry_cursor: (0, 0),
            reclaim_cursor: usize::MAX,
        }
    }
}

impl<T: TableItem> Table<T> {
    /// Creates a table that stores the keys of each hash slot contiguously.
    pub fn new_slot_partitioned() -> Self {
        Self {
            directory: Directory::new_per_slot(),
            segments: vec![Segment::new(1, SLOT_BITS, 0).into()],
            ..Self::default()
        }
    }

    /// Returns true if the table was created by [`Table::new_slot_partitioned`].
    #[inline]
    pub fn is_slot_partitioned(&self) -> bool {
        self.directory.base_depth() > 0
    }

    /// Returns an empty table with the same item order, in which this table's cursors remain valid.
    pub fn clone_empty(&self) -> Self {
        Self { hash_multiplier: self.hash_multiplier, ..Self::default() }
    }

    /// Returns a number that differs between tables whose cursors are incompatible. It does not reveal the order.
    pub fn get_order_fingerprint(&self) -> u32 {
        hash_bytes(&self.hash_multiplier.to_le_bytes()) as u32
    }

    /// Returns the number of items.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns true if the table has no items.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the size of the table in bytes, excluding its items' allocations.
    pub fn allocated_bytes(&self) -> usize {
        self.estimate_allocated_bytes(usize::MAX)
    }

    /// Estimates [`Table::allocated_bytes`] from at least `min_sample_count` evenly spaced segments.
    pub fn estimate_allocated_bytes(&self, min_sample_count: usize) -> usize {
        let step = (self.segments.len() / min_sample_count).max(1);
        let sampled_bytes: usize = self.segments.iter().step_by(step).map(|segment| segment.allocated_bytes()).sum();
        sampled_bytes * step + self.directory.allocated_bytes() + size_of_val(&*self.segments)
    }

    /// Returns the table's size and load.
    pub fn get_stats(&self) -> TableStats {
        let slot_count = self.segments.iter().map(|segment| segment.slot_count()).sum();
        TableStats {
            item_count: self.len,
            slot_count,
            segment_count: self.segments.len(),
            bytes: self.allocated_bytes(),
        }
    }

    /// Maps a key's `hash` to its table hash, by which this table orders items.
    #[inline]
    fn compute_table_hash(&self, hash: u64, get_hash_slot: impl FnOnce() -> Slot) -> u64 {
        let mixed_hash = hash.wrapping_mul(self.hash_multiplier);
        if self.is_slot_partitioned() {
            slot_to_table_hash(get_hash_slot()) | mixed_hash >> SLOT_BITS
        } else {
            mixed_hash
        }
    }

    #[inline]
    fn locate_segment(&self, table_hash: u64) -> (usize, &Segment<T>, u32) {
        let index = self.directory.get_segment_index(table_hash);
        let segment = &self.segments[index];
        (index, segment, segment.hash_to_tag(table_hash))
    }

    /// The first prefetch stage: prefetches the bucket for `hash`.
    #[inline]
    pub fn prefetch_bucket(&self, hash: u64) {
        self.prefetch_bucket_in_slot(0, hash);
    }

    /// Like [`Table::prefetch_bucket`], for a table that may be slot-partitioned.
    #[inline]
    pub fn prefetch_bucket_in_slot(&self, hash_slot: Slot, hash: u64) {
        let (_, segment, tag) = self.locate_segment(self.compute_table_hash(hash, || hash_slot));
        segment.prefetch(tag);
    }

    /// Like [`Table::prefetch_bucket`], with [`prefetch_to_l2`].
    #[inline]
    pub fn prefetch_bucket_to_l2(&self, hash: u64) {
        let (_, segment, tag) = self.locate_segment(self.compute_table_hash(hash, || 0));
        segment.get_probed_addresses(tag).into_iter().for_each(prefetch_to_l2);
    }

    /// The second prefetch stage: prefetches and returns the first item whose tag matches `hash`.
    #[inline]
    pub fn prefetch_item(&self, hash: u64) -> Option<&T> {
        self.get_by_position(self.prefetch_item_in_slot(0, hash)?)
    }

    /// Like [`Table::prefetch_item`], for a table that may be slot-partitioned. Returns the item's position.
    #[inline(always)]
    pub fn prefetch_item_in_slot(&self, hash_slot: Slot, hash: u64) -> Option<EntryPosition> {
        let (index, segment, tag) = self.locate_segment(self.compute_table_hash(hash, || hash_slot));
        let (slot, item) = segment.find(tag, |_| true)?;
        item.prefetch();
        Some(EntryPosition::new(index, slot))
    }

    /// Returns the first item whose tag matches `hash`, without reading it. The table must not be slot-partitioned.
    #[inline]
    pub fn find_by_tag(&self, hash: u64) -> Option<&T> {
        let (_, segment, tag) = self.locate_segment(self.compute_table_hash(hash, || 0));
        segment.find(tag, |_| true).map(|(_, item)| item)
    }

    /// Returns the item at `position`, if any. `position` may be stale.
    #[inline]
    pub fn get_by_position(&self, position: EntryPosition) -> Option<&T> {
        self.segments.get(position.segment as usize)?.get(position.slot as usize)
    }

    /// Returns true if modifying the item at `position` would copy its segment.
    #[inline]
    pub fn is_segment_shared(&self, position: EntryPosition) -> bool {
        self.segments[position.segment as usize].is_shared()
    }

    /// Returns the position and the item for `key`.
    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<(EntryPosition, &T)> {
        let (index, segment, tag) =
            self.locate_segment(self.compute_table_hash(key.hash, || compute_key_slot(key.bytes)));
        segment.find(tag, |item| key.eq_bytes(item.key())).map(|(slot, item)| (EntryPosition::new(index, slot), item))
    }

    /// Returns the item for `key`.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        self.find(key).map(|(_, item)| item)
    }

    /// Inserts `item`, whose key has `hash` and must not be in the table.
    #[inline]
    pub fn insert(&mut self, hash: u64, mut item: T) -> EntryPosition {
        let table_hash = self.compute_table_hash(hash, || compute_key_slot(item.key()));
        if self.is_slot_partitioned() && self.directory.get_segment_index(table_hash) == EMPTY_SEGMENT_INDEX {
            self.directory.set_slot_segment(table_hash, Some(self.segments.len()));
            self.segments.push(Segment::new(1, SLOT_BITS, slot_to_table_hash(table_hash_to_slot(table_hash))).into());
        }
        while self.locate_segment(table_hash).1.is_overloaded() {
            self.grow_segment(self.locate_segment(table_hash).0);
        }
        let (index, _, tag) = self.locate_segment(table_hash);
        item.set_tag(tag);
        let position = EntryPosition::new(index, self.segments[index].insert(item));
        self.len += 1;
        self.update_expiry_index(position);
        position
    }

    /// Replaces the item at `position` with `item`, which must have the same key, and returns the old item.
    #[inline]
    pub fn replace(&mut self, position: EntryPosition, mut item: T) -> T {
        item.set_tag(self[position].tag());
        let old_item = mem::replace(&mut self[position], item);
        self.update_expiry_index(position);
        old_item
    }

    /// Removes and returns the item at `position`.
    #[inline]
    pub fn remove(&mut self, position: EntryPosition) -> T {
        let segment = &mut self.segments[position.segment as usize];
        let item = segment.remove(position.slot as usize);
        self.len -= 1;
        if segment.is_underloaded() {
            self.shrink_segment(position.segment as usize);
        }
        item
    }

    #[cold]
    fn grow_segment(&mut self, index: usize) {
        let segment = &mut self.segments[index];
        let bucket_count = compute_bucket_count(segment.len()).max(segment.slot_count() / SLOTS_PER_BUCKET + 1);
        self.max_segment_slots = self.max_segment_slots.max(bucket_count.min(MAX_BUCKETS) * SLOTS_PER_BUCKET);
        if bucket_count <= segment.get_split_threshold() {
            segment.resize(bucket_count)
        } else {
            self.split_segment(index)
        }
    }

    /// Splits a segment by the first bit of its tags. The keys are rehashed to obtain the new last bit of each tag.
    fn split_segment(&mut self, index: usize) {
        let old_segment = &self.segments[index];
        let upper_count =
            old_segment.iter().inspect(|item| item.prefetch()).filter(|item| item.tag() >= TAG_COUNT / 2).count();
        let mut halves =
            [(old_segment.len() - upper_count, 0), (upper_count, TAG_COUNT / 2)].map(|(item_count, tag)| {
                SegmentBuilder::new(
                    compute_bucket_count(item_count).min(MAX_BUCKETS),
                    old_segment.depth + 1,
                    old_segment.tag_to_hash(tag),
                )
            });
        let mut old_segment = mem::replace(&mut self.segments[index], Segment::new(0, 0, 0).into());
        self.directory.prepare_split(old_segment.prefix, old_segment.depth);
        self.max_segment_slots = MAX_BUCKETS * SLOTS_PER_BUCKET;
        let hash_slot = table_hash_to_slot(old_segment.prefix);
        old_segment.drain(|item| {
            let table_hash = self.compute_table_hash(hash_bytes(item.key()), || hash_slot);
            halves[usize::from(item.tag() >= TAG_COUNT / 2)].insert_with_hash(table_hash, item);
        });
        let [lower_half, upper_half] = halves.map(|half| half.finish().into());
        self.segments[index] = lower_half;
        self.segments.push(upper_half);
        self.update_directory_entries(self.segments.len() - 1);
    }

    fn update_directory_entries(&mut self, index: usize) {
        let segment = &self.segments[index];
        self.directory.set_segment_index(segment.prefix, segment.depth, index);
    }

    fn remove_segment(&mut self, index: usize) {
        self.segments.swap_remove(index);
        if index < self.segments.len() {
            self.update_directory_entries(index);
        }
    }

    #[cold]
    fn shrink_segment(&mut self, mut index: usize) {
        while let Some(sibling_index) = self.find_mergeable_sibling(index) {
            index = self.merge_segments(index, sibling_index);
        }
        let segment = &mut self.segments[index];
        let bucket_count = compute_bucket_count(segment.len());
        if segment.len() == 0 && segment.depth == SLOT_BITS && self.directory.base_depth() == SLOT_BITS {
            self.directory.set_slot_segment(segment.prefix, None);
            self.remove_segment(index);
        } else if segment.is_underloaded() && bucket_count * SLOTS_PER_BUCKET < segment.slot_count() {
            segment.resize(bucket_count);
        }
    }

    fn find_mergeable_sibling(&self, index: usize) -> Option<usize> {
        let segment = Some(&self.segments[index]).filter(|segment| segment.depth > self.directory.base_depth())?;
        let (sibling_index, sibling, _) = self.locate_segment(segment.prefix ^ 1 << (64 - segment.depth));
        (sibling.depth == segment.depth && sibling.len() + segment.len() <= MAX_SEGMENT_ITEMS / 2)
            .then_some(sibling_index)
    }

    /// Merges two segments whose prefixes differ in the last bit, and returns the index of the merged segment.
    fn merge_segments(&mut self, first_index: usize, second_index: usize) -> usize {
        let (target_index, removed_index) = (first_index.min(second_index), first_index.max(second_index));
        let (target_segment, removed_segment) = (&self.segments[target_index], &self.segments[removed_index]);
        let mut merged_segment = Segment::new(
            compute_bucket_count(target_segment.len() + removed_segment.len()),
            target_segment.depth - 1,
            target_segment.prefix & removed_segment.prefix,
        );
        for index in [target_index, removed_index] {
            let half = &mut self.segments[index];
            let first_tag = merged_segment.hash_to_tag(half.prefix);
            for group in (0..half.expiry_bounds.len()).filter(|&group| half.expiry_bounds[group] != NEVER) {
                // A halved tag group can span several groups of the merged segment, none of which is narrower than this
                // step.
                for tag in half.group_to_tags(group).step_by(TAG_COUNT as usize / MAX_BUCKETS.next_power_of_two()) {
                    merged_segment.lower_expiry_bound(first_tag + tag / 2, half.expiry_bounds[group]);
                }
            }
            half.drain(|mut item| {
                item.set_tag(first_tag + item.tag() / 2);
                merged_segment.insert(item);
            });
        }
        self.segments[target_index] = merged_segment.into();
        self.remove_segment(removed_index);
        self.update_directory_entries(target_index);
        if self.directory.record_merge(self.segments[target_index].prefix, self.segments[target_index].depth) {
            self.segments.shrink_to(2 * self.segments.len());
        }
        target_index
    }

    /// Visits at least `count` items starting at `cursor`, unless the table ends first, and returns the next cursor.
    ///
    /// A scan starts and ends with cursor zero. Every item that is in the table for the whole scan is visited once.
    /// Items are prefetched, so callers should collect them first and dereference them afterwards.
    pub fn scan<'a>(&'a self, cursor: u64, count: usize, mut visit: impl FnMut(EntryPosition, &'a T)) -> u64 {
        let (mut table_hash, mut remaining_count) = (cursor << CURSOR_SHIFT, count.max(1));
        loop {
            let Some(start_hash) = self.skip_empty_hash_slots(table_hash) else { return 0 };
            let (index, segment, first_tag) = self.locate_segment(start_hash);
            let tag_count =
                remaining_count.min(MAX_SEGMENT_ITEMS) as u64 * u64::from(TAG_COUNT) / segment.len().max(1) as u64;
            let end_tag = (u64::from(first_tag) + tag_count.max(1)).min(u64::from(TAG_COUNT)) as u32;
            // A small table is returned in one call, because clients rely on that behaviour of Redis's SCAN.
            let end_tag = if self.len <= count { TAG_COUNT } else { end_tag };
            // After a merge, the cursor can be inside the range of hashes that `first_tag` stands for.
            let is_before_cursor = |item: &T| {
                segment.tag_to_hash(first_tag) != start_hash
                    && self.compute_table_hash(hash_bytes(item.key()), || table_hash_to_slot(start_hash)) < start_hash
            };
            segment.visit_tag_range(first_tag..end_tag, |slot, item| {
                if item.tag() == first_tag && is_before_cursor(item) {
                    return;
                }
                item.prefetch();
                remaining_count = remaining_count.saturating_sub(1);
                visit(EntryPosition::new(index, slot), item);
            });
            table_hash = segment.tag_to_hash(end_tag);
            if table_hash == 0 || remaining_count == 0 {
                return table_hash >> CURSOR_SHIFT;
            }
        }
    }

    /// Runs one scan step that calls `relocate_item` on each item, and relocates the segments that the step completes.
    /// Skips shared segments.
    pub fn run_defrag_step(&mut self, cursor: u64, mut relocate_item: impl FnMut(&mut T)) -> u64 {
        const ITEMS_PER_STEP: usize = 32;
        let mut positions = Vec::with_capacity(2 * ITEMS_PER_STEP);
        let next_cursor = self.scan(cursor, ITEMS_PER_STEP, |position, _| positions.push(position));
        positions.retain(|&position| !self.is_segment_shared(position));
        positions.iter().for_each(|&position| relocate_item(&mut self[position]));

        let unfinished_segment_index =
            (next_cursor != 0).then(|| self.directory.get_segment_index(next_cursor << CURSOR_SHIFT));
        positions.dedup_by_key(|position| position.segment);
        for index in positions
            .iter()
            .map(|position| position.segment as usize)
            .filter(|&index| Some(index) != unfinished_segment_index)
        {
            self.segments[index].relocate();
            self.directory.relocate(self.segments[index].prefix);
        }
        if next_cursor == 0 {
            defrag::relocate_vec(&mut self.segments);
        }
        next_cursor
    }

    /// Returns the first table hash at or after `table_hash` that has a segment.
    #[inline]
    fn skip_empty_hash_slots(&self, mut table_hash: u64) -> Option<u64> {
        while self.is_slot_partitioned() && self.directory.get_segment_index(table_hash) == EMPTY_SEGMENT_INDEX {
            table_hash = slot_to_table_hash(table_hash_to_slot(table_hash)).checked_add(slot_to_table_hash(1))?;
        }
        Some(table_hash)
    }

    fn iter_slot_segments(&self, slot: Slot) -> impl Iterator<Item = &Segment<T>> {
        debug_assert!(self.is_slot_partitioned());
        let get_segment =
            move |table_hash| (table_hash_to_slot(table_hash) == slot).then(|| self.locate_segment(table_hash).1);
        let first_segment = get_segment(slot_to_table_hash(slot))
            .filter(|_| self.directory.get_segment_index(slot_to_table_hash(slot)) != EMPTY_SEGMENT_INDEX);
        std::iter::successors(first_segment, move |segment| get_segment(segment.tag_to_hash(TAG_COUNT)))
    }

    /// Iterates over the items of hash slot `slot`. The table must be slot-partitioned.
    pub fn iter_slot(&self, slot: Slot) -> impl Iterator<Item = &T> {
        self.iter_slot_segments(slot).flat_map(Segment::iter)
    }

    /// Returns the number of items in hash slot `slot`.
    pub fn count_slot_items(&self, slot: Slot) -> usize {
        self.iter_slot_segments(slot).map(Segment::len).sum()
    }

    /// Returns the position of a uniformly random item.
    pub fn pick_random_position(&self, rng: &mut fastrand::Rng) -> Option<EntryPosition> {
        let slot_count =
            if let [only_segment] = &self.segments[..] { only_segment.slot_count() } else { self.max_segment_slots };
        std::iter::repeat_with(|| (rng.usize(..self.segments.len()), rng.usize(..slot_count)))
            .take_while(|_| !self.is_empty())
            .find(|&(segment, slot)| self.segments[segment].get(slot).is_some())
            .map(|(segment, slot)| EntryPosition::new(segment, slot))
    }
}

impl Table<MemberRecord> {
    /// Runs the prefetch `stage` for the record with `hash`.
    #[inline]
    pub fn prefetch(&self, hash: u64, stage: PrefetchStage) {
        match stage {
            PrefetchStage::Index => self.prefetch_bucket(hash),
            PrefetchStage::Item => _ = self.prefetch_item(hash),
        }
    }
}

/// Returns the first table hash of `slot` in a slot-partitioned table.
#[inline]
fn slot_to_table_hash(slot: Slot) -> u64 {
    u64::from(slot) << (64 - SLOT_BITS)
}

#[inline]
fn table_hash_to_slot(table_hash: u64) -> Slot {
    (table_hash >> (64 - SLOT_BITS)) as Slot
}

impl<T: TableItem> Index<EntryPosition> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, position: EntryPosition) -> &T {
        self.segments[position.segment as usize].get(position.slot as usize).expect("position must not be stale")
    }
}

impl<T: TableItem> IndexMut<EntryPosition> for Table<T> {
    #[inline]
    fn index_mut(&mut self, position: EntryPosition) -> &mut T {
        self.segments[position.segment as usize].get_mut(position.slot as usize).expect("position must not be stale")
    }
}
