//! One segment of a [`Table`](super::Table): a few kilobytes of buckets with linear probing.
//!
//! An item's tag selects its home bucket, so a segment is resized without reading any key. A bucket fills from the
//! front. An item is stored past its home bucket only while every bucket in between is full, so a search ends at the
//! first non-full bucket. Removal uses backward shifting, so there are no tombstones.

use std::ops::Range;
use std::{mem, ptr};

use super::{TAG_BITS, TableItem};
use crate::store::{Millis, NEVER, defrag, hash_bytes, prefetch};

pub const SLOTS_PER_BUCKET: usize = 8;
/// A segment that needs more buckets than this is split. This bounds the latency of a resize.
pub const MAX_BUCKETS: usize = 224;
/// One past the largest tag.
pub const TAG_COUNT: u32 = 1 << TAG_BITS;

#[derive(Clone)]
#[repr(align(64))]
struct Bucket<T>([Option<T>; SLOTS_PER_BUCKET]);

impl<T: TableItem> Bucket<T> {
    /// Returns a bit mask of the slots that satisfy `predicate`. No branch depends on an item's position in the bucket.
    #[inline]
    fn build_slot_mask(&self, predicate: impl Fn(&Option<T>) -> bool) -> u32 {
        (0..SLOTS_PER_BUCKET).fold(0, |mask, slot| mask | u32::from(predicate(&self.0[slot])) << slot)
    }

    /// Returns a bit mask of the slots with `tag`. Empty slots count as having tag zero.
    #[inline]
    fn match_tag(&self, tag: u32) -> u32 {
        match_lanes(self.0.each_ref().map(|slot| slot.as_ref().map_or(0, T::tag)), tag)
    }

    #[inline]
    fn len(&self) -> usize {
        self.build_slot_mask(Option::is_some).trailing_ones() as usize
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.0[SLOTS_PER_BUCKET - 1].is_some()
    }

    #[inline]
    fn swap_remove(&mut self, slot: usize) -> T {
        let last = self.len() - 1;
        self.0.swap(slot, last);
        self.0[last].take().expect("slot must be occupied")
    }
}

/// Returns a bit mask of the lanes that equal `target`.
#[cfg(target_arch = "x86_64")]
#[inline]
fn match_lanes(lanes: [u32; SLOTS_PER_BUCKET], target: u32) -> u32 {
    use std::arch::x86_64::*;
    // SAFETY: SSE2 is part of every x86-64 processor, and eight `u32` are two vectors.
    unsafe {
        let halves = mem::transmute::<[u32; SLOTS_PER_BUCKET], [__m128i; 2]>(lanes);
        let [low, high] = halves.map(|half| _mm_cmpeq_epi32(half, _mm_set1_epi32(target as i32)));
        _mm_movemask_epi8(_mm_packs_epi16(_mm_packs_epi32(low, high), _mm_setzero_si128())) as u32
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline]
fn match_lanes(lanes: [u32; SLOTS_PER_BUCKET], target: u32) -> u32 {
    (0..SLOTS_PER_BUCKET).fold(0, |mask, lane| mask | u32::from(lanes[lane] == target) << lane)
}

pub struct Segment<T> {
    buckets: Box<[Bucket<T>]>,
    len: u32,
    /// The number of leading bits that all hashes in this segment share.
    pub depth: u32,
    /// The shared leading bits, padded with zeros.
    pub prefix: u64,
    /// For each tag group (an equal range of tags), a lower bound on its items' expiry times. Empty while no item has
    /// one.
    pub expiry_bounds: Box<[Millis]>,
    /// A lower bound on all times in `expiry_bounds`.
    pub min_expires_at: Millis,
}

impl<T: TableItem> Clone for Segment<T> {
    fn clone(&self) -> Self {
        /// The number of buckets by which prefetching leads cloning, which accesses the first byte of every item.
        const PREFETCH_DISTANCE: usize = 4;
        let clone_bucket = |(index, bucket): (usize, &Bucket<T>)| {
            let later_items = self.buckets.get(index + PREFETCH_DISTANCE).into_iter().flat_map(|bucket| &bucket.0);
            later_items.for_each(|slot| prefetch(slot.as_ref().map_or(ptr::from_ref(self).cast(), T::address)));
            bucket.clone()
        };
        let buckets = self.buckets.iter().enumerate().map(clone_bucket).collect();
        Self { buckets, expiry_bounds: self.expiry_bounds.clone(), ..*self }
    }
}

/// Returns the smallest bucket count, at least `min_buckets`, that fills one of the allocator's size classes.
fn round_up_bucket_count(min_buckets: usize) -> usize {
    if min_buckets <= 8 {
        min_buckets.max(1)
    } else {
        min_buckets.next_multiple_of(1 << ((min_buckets - 1).ilog2() - 2))
    }
}

/// Returns the bucket count that holds `item_count` items at a load factor of about two thirds.
pub fn compute_bucket_count(item_count: usize) -> usize {
    round_up_bucket_count(item_count * 10 / (SLOTS_PER_BUCKET * 7) + 1)
}

/// Returns the smallest bucket count that holds `item_count` items without being overloaded.
pub fn compute_min_bucket_count(item_count: usize) -> usize {
    round_up_bucket_count(item_count * 16 / (SLOTS_PER_BUCKET * 13) + 1)
}

impl<T: TableItem> Segment<T> {
    pub fn new(bucket_count: usize, depth: u32, prefix: u64) -> Self {
        let buckets = (0..bucket_count).map(|_| Bucket([const { None }; SLOTS_PER_BUCKET])).collect();
        Self { buckets, len: 0, depth, prefix, expiry_bounds: Box::default(), min_expires_at: NEVER }
    }

    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn slot_count(&self) -> usize {
        self.buckets.len() * SLOTS_PER_BUCKET
    }

    /// Above a load factor of 13/16, probe sequences for absent keys lengthen quickly.
    #[inline]
    pub fn is_overloaded(&self) -> bool {
        self.len() >= self.slot_count() * 13 / 16
    }

    #[inline]
    pub fn is_underloaded(&self) -> bool {
        self.len() < self.slot_count() * 3 / 8
    }

    /// Returns the bucket count above which the segment is split. Segments fill at the same rate, so each has its own
    /// threshold; otherwise they would all split in the same tick.
    pub fn get_split_threshold(&self) -> usize {
        MAX_BUCKETS - (hash_bytes(&self.prefix.to_le_bytes()) % 3) as usize * 32
    }

    pub fn allocated_bytes(&self) -> usize {
        size_of_val(&*self.buckets) + size_of_val(&*self.expiry_bounds)
    }

    /// Returns the `TAG_BITS` bits of `hash` that follow the prefix.
    #[inline]
    pub fn hash_to_tag(&self, hash: u64) -> u32 {
        (hash << self.depth >> (64 - TAG_BITS)) as u32
    }

    /// Returns the first hash with `tag`. For [`TAG_COUNT`], returns the first hash of the next segment, or zero after
    /// the last segment.
    pub fn tag_to_hash(&self, tag: u32) -> u64 {
        self.prefix.wrapping_add(u64::from(tag).wrapping_mul(1 << (64 - TAG_BITS - self.depth)))
    }

    #[inline]
    fn get_bucket_index(&self, tag: u32) -> usize {
        (tag as usize * self.buckets.len()) >> TAG_BITS
    }

    #[inline]
    fn get_next_bucket_index(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() { 0 } else { bucket + 1 }
    }

    #[inline]
    pub fn get(&self, slot: usize) -> Option<&T> {
        self.buckets.get(slot / SLOTS_PER_BUCKET)?.0[slot % SLOTS_PER_BUCKET].as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, slot: usize) -> Option<&mut T> {
        self.buckets.get_mut(slot / SLOTS_PER_BUCKET)?.0[slot % SLOTS_PER_BUCKET].as_mut()
    }

    /// Returns the addresses of the home bucket of `tag` and of the next bucket, to which one item in ten overflows.
    #[inline]
    pub fn get_probed_addresses(&self, tag: u32) -> [*const u8; 2] {
        let first_bucket = self.buckets.as_ptr().wrapping_add(self.get_bucket_index(tag));
        [first_bucket.cast(), first_bucket.wrapping_add(1).cast()]
    }

    /// Prefetches the buckets and the expiry bound of `tag`.
    #[inline]
    pub fn prefetch(&self, tag: u32) {
        let [home_bucket, next_bucket] = self.get_probed_addresses(tag);
        prefetch(home_bucket);
        prefetch(next_bucket);
        if !self.expiry_bounds.is_empty() {
            prefetch(self.expiry_bounds.as_ptr().wrapping_add(self.tag_to_group(tag)).cast());
        }
    }

    /// Returns the slot and the first item with `tag` that satisfies `predicate`.
    #[inline(always)]
    pub fn find(&self, tag: u32, predicate: impl Fn(&T) -> bool) -> Option<(usize, &T)> {
        let mut index = self.get_bucket_index(tag);
        loop {
            let bucket = &self.buckets[index];
            let mut matches = bucket.match_tag(tag);
            while matches != 0 {
                let slot = matches.trailing_zeros() as usize % SLOTS_PER_BUCKET;
                if let Some(item) = &bucket.0[slot]
                    && predicate(item)
                {
                    return Some((index * SLOTS_PER_BUCKET + slot, item));
                }
                matches &= matches - 1;
            }
            if !bucket.is_full() {
                return None;
            }
            index = self.get_next_bucket_index(index);
        }
    }

    /// Inserts `item`, whose tag must be set, and returns its slot. The segment must not be full.
    #[inline]
    pub fn insert(&mut self, item: T) -> usize {
        let mut index = self.get_bucket_index(item.tag());
        while self.buckets[index].is_full() {
            index = self.get_next_bucket_index(index);
        }
        let bucket = &mut self.buckets[index];
        let slot = bucket.len() % SLOTS_PER_BUCKET;
        bucket.0[slot] = Some(item);
        self.len += 1;
        index * SLOTS_PER_BUCKET + slot
    }

    #[inline]
    pub fn remove(&mut self, slot: usize) -> T {
        let bucket = &mut self.buckets[slot / SLOTS_PER_BUCKET];
        let was_full = bucket.is_full();
        let item = bucket.swap_remove(slot % SLOTS_PER_BUCKET);
        self.len -= 1;
        if was_full {
            self.close_gap(slot / SLOTS_PER_BUCKET);
        }
        item
    }

    /// Backward-shift deletion: refills the previously full bucket `gap` with an item that overflowed past it, and
    /// repeats along the probe sequence.
    fn close_gap(&mut self, mut gap: usize) {
        let bucket_count = self.buckets.len();
        let get_probe_distance = |from_index: usize, to_index: usize| {
            if to_index >= from_index { to_index - from_index } else { to_index + bucket_count - from_index }
        };
        let mut index = self.get_next_bucket_index(gap);
        while index != gap {
            let bucket = &self.buckets[index];
            let was_full = bucket.is_full();
            let has_overflowed_gap = |item: &T| {
                get_probe_distance(self.get_bucket_index(item.tag()), index) >= get_probe_distance(gap, index)
            };
            if let Some(slot) = bucket.0.iter().flatten().position(has_overflowed_gap) {
                self.buckets[gap].0[SLOTS_PER_BUCKET - 1] = Some(self.buckets[index].swap_remove(slot));
                gap = index;
            }
            if !was_full {
                return;
            }
            index = self.get_next_bucket_index(index);
        }
    }

    /// Redistributes the items over `bucket_count` buckets.
    pub fn resize(&mut self, bucket_count: usize) {
        let mut builder = SegmentBuilder::new(bucket_count, self.depth, self.prefix);
        self.drain(|item| builder.insert(item));
        let old_segment = mem::replace(self, builder.finish());
        if old_segment.min_expires_at != NEVER {
            self.min_expires_at = old_segment.min_expires_at;
            let (old_group_count, new_group_count) = (old_segment.expiry_bounds.len(), self.compute_group_count());
            let get_overlapping_bounds = |group: usize| {
                &old_segment.expiry_bounds[group * old_group_count / new_group_count
                    ..((group + 1) * old_group_count).div_ceil(new_group_count)]
            };
            self.expiry_bounds = (0..new_group_count)
                .map(|group| get_overlapping_bounds(group).iter().copied().fold(NEVER, Millis::min))
                .collect();
        }
    }

    pub fn relocate(&mut self) {
        defrag::relocate_slice(&mut self.buckets);
        defrag::relocate_slice(&mut self.expiry_bounds);
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.iter_slot_groups().flatten()
    }

    pub fn iter_slot_groups(&self) -> impl Iterator<Item = SlotGroup<'_, T>> {
        self.buckets.chunks(u64::BITS as usize / SLOTS_PER_BUCKET).map(|buckets| {
            let masks = buckets.iter().map(|bucket| u64::from(bucket.build_slot_mask(Option::is_some)));
            SlotGroup { buckets, remaining_slots: masks.rfold(0, |slots, mask| slots << SLOTS_PER_BUCKET | mask) }
        })
    }

    /// Passes all items to `consume`. Afterwards the segment may only be dropped.
    #[inline]
    pub fn drain(&mut self, mut consume: impl FnMut(T)) {
        /// The items of this many buckets are compacted without branches, because bucket lengths are unpredictable.
        const BUCKETS_PER_GROUP: usize = 16;
        for buckets in self.buckets.chunks_mut(BUCKETS_PER_GROUP) {
            let (mut items, mut item_count) = ([const { None }; BUCKETS_PER_GROUP * SLOTS_PER_BUCKET], 0);
            for bucket in buckets {
                let bucket_len = bucket.len();
                items[item_count..][..SLOTS_PER_BUCKET].swap_with_slice(&mut bucket.0);
                item_count += bucket_len;
            }
            items.iter_mut().map_while(Option::take).for_each(&mut consume);
        }
    }

    /// Calls `visit` with the slot of each item whose tag is in `tags`, which must not be empty.
    pub fn visit_tag_range<'a>(&'a self, tags: Range<u32>, mut visit: impl FnMut(usize, &'a T)) {
        let mut index = self.get_bucket_index(tags.start);
        let bucket_span = self.get_bucket_index(tags.end - 1) - index;
        for step in 0..self.buckets.len() {
            let bucket = &self.buckets[index];
            for (slot, item) in bucket.0.iter().map_while(Option::as_ref).enumerate() {
                if tags.contains(&item.tag()) {
                    visit(index * SLOTS_PER_BUCKET + slot, item);
                }
            }
            if step >= bucket_span && !bucket.is_full() {
                return;
            }
            index = self.get_next_bucket_index(index);
        }
    }

    /// Returns the number of tag groups: about one per bucket.
    fn compute_group_count(&self) -> usize {
        1 << self.buckets.len().ilog2()
    }

    #[inline]
    pub fn tag_to_group(&self, tag: u32) -> usize {
        (tag as usize * self.expiry_bounds.len()) >> TAG_BITS
    }

    pub fn group_to_tags(&self, group: usize) -> Range<u32> {
        let tags_per_group = TAG_COUNT / self.expiry_bounds.len() as u32;
        group as u32 * tags_per_group..(group as u32 + 1) * tags_per_group
    }

    /// Sets the bound of `group` to the earliest expiry time of its items, and returns that time. Calls `visit` with
    /// the slot of each item that has an expiry time.
    #[inline]
    pub fn tighten_expiry_bound(&mut self, group: usize, mut visit: impl FnMut(usize)) -> Millis {
        let mut min_expires_at = NEVER;
        self.visit_tag_range(self.group_to_tags(group), |slot, item| {
            if item.min_expires_at() != NEVER {
                min_expires_at = min_expires_at.min(item.min_expires_at());
                visit(slot);
            }
        });
        self.expiry_bounds[group] = min_expires_at;
        min_expires_at
    }

    /// Frees the bounds if all are `NEVER`, so that a segment without expiry times uses no memory for them.
    #[inline]
    pub fn free_unused_expiry_bounds(&mut self) {
        if self.expiry_bounds.iter().all(|&bound| bound == NEVER) {
            (self.expiry_bounds, self.min_expires_at) = (Box::default(), NEVER);
        }
    }

    #[inline]
    pub fn lower_expiry_bound(&mut self, tag: u32, expires_at: Millis) {
        if self.expiry_bounds.is_empty() {
            self.expiry_bounds = vec![NEVER; self.compute_group_count()].into();
        }
        let bound = &mut self.expiry_bounds[self.tag_to_group(tag)];
        *bound = expires_at.min(*bound);
        self.min_expires_at = expires_at.min(self.min_expires_at);
    }
}

/// An iterator over the items in up to 64 slots. No branch depends on the length of a bucket, which is unpredictable.
#[derive(Clone)]
pub struct SlotGroup<'a, T> {
    buckets: &'a [Bucket<T>],
    /// A bit mask of the occupied slots that have not been returned.
    remaining_slots: u64,
}

impl<T> Default for SlotGroup<'_, T> {
    fn default() -> Self {
        Self { buckets: &[], remaining_slots: 0 }
    }
}

impl<'a, T> Iterator for SlotGroup<'a, T> {
    type Item = &'a T;

    #[inline]
    fn next(&mut self) -> Option<&'a T> {
        // If no slot remains, `slot` is 64, which is out of range.
        let slot = self.remaining_slots.trailing_zeros() as usize;
        self.remaining_slots &= self.remaining_slots.wrapping_sub(1);
        self.buckets.get(slot / SLOTS_PER_BUCKET)?.0[slot % SLOTS_PER_BUCKET].as_ref()
    }
}

/// Fills a new segment. It tracks the length of each bucket, because reading it from a bucket that was just written
/// stalls on store forwarding.
pub struct SegmentBuilder<T> {
    segment: Segment<T>,
    bucket_lens: [u8; MAX_BUCKETS],
}

impl<T: TableItem> SegmentBuilder<T> {
    /// `bucket_count` must not exceed [`MAX_BUCKETS`].
    pub fn new(bucket_count: usize, depth: u32, prefix: u64) -> Self {
        Self { segment: Segment::new(bucket_count, depth, prefix), bucket_lens: [0; _] }
    }

    /// Like [`Segment::insert`].
    #[inline(always)]
    pub fn insert(&mut self, item: T) {
        let mut index = self.segment.get_bucket_index(item.tag());
        while usize::from(self.bucket_lens[index]) >= SLOTS_PER_BUCKET {
            index = self.segment.get_next_bucket_index(index);
        }
        // The slot is empty, so there is nothing to drop, and no need to load it.
        mem::forget(self.segment.buckets[index].0[usize::from(self.bucket_lens[index])].replace(item));
        self.bucket_lens[index] += 1;
        self.segment.len += 1;
    }

    /// Sets the tag of `item` from `table_hash`, inserts it, and indexes its expiry time.
    #[inline]
    pub fn insert_with_hash(&mut self, table_hash: u64, mut item: T) {
        item.set_tag(self.segment.hash_to_tag(table_hash));
        if item.min_expires_at() != NEVER {
            self.segment.lower_expiry_bound(item.tag(), item.min_expires_at());
        }
        self.insert(item);
    }

    pub fn finish(self) -> Segment<T> {
        self.segment
    }
}
