//! Iteration over a whole table, with prefetching.

use super::segment::SlotGroup;
use super::{Table, TableItem};

/// Returns the items of one slot group while it prefetches those of the next.
struct PrefetchingIter<'a, T, I> {
    later_groups: I,
    current_group: SlotGroup<'a, T>,
    /// `None` after the last group.
    next_group: Option<SlotGroup<'a, T>>,
    /// The part of `next_group` that has not been prefetched.
    unprefetched_items: SlotGroup<'a, T>,
    item_bytes: usize,
}

impl<'a, T: TableItem, I: Iterator<Item = SlotGroup<'a, T>>> PrefetchingIter<'a, T, I> {
    /// Returns `None` if there is no next group.
    #[inline(never)]
    fn advance_group(&mut self) -> Option<()> {
        self.current_group = self.next_group.take()?;
        self.unprefetched_items.by_ref().for_each(|item| item.prefetch_leading_bytes(self.item_bytes));
        self.next_group = self.later_groups.next();
        self.unprefetched_items = self.next_group.clone().unwrap_or_default();
        Some(())
    }
}

impl<'a, T: TableItem, I: Iterator<Item = SlotGroup<'a, T>>> Iterator for PrefetchingIter<'a, T, I> {
    type Item = &'a T;

    #[inline]
    fn next(&mut self) -> Option<&'a T> {
        loop {
            if let Some(item) = self.current_group.next() {
                self.unprefetched_items.next().inspect(|item| item.prefetch_leading_bytes(self.item_bytes));
                return Some(item);
            }
            self.advance_group()?;
        }
    }
}

impl<T: TableItem> Table<T> {
    /// Iterates over all items in unspecified order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.iter_with_prefetch(super::MAX_PREFETCHED_ITEM_BYTES)
    }

    /// Like [`Table::iter`], but prefetches only `item_bytes` of each item.
    pub fn iter_with_prefetch(&self, item_bytes: usize) -> impl Iterator<Item = &T> {
        PrefetchingIter {
            later_groups: self.segments.iter().flat_map(|segment| segment.iter_slot_groups()),
            current_group: SlotGroup::default(),
            next_group: Some(SlotGroup::default()),
            unprefetched_items: SlotGroup::default(),
            item_bytes,
        }
    }
}
