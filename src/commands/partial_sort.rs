//! Partial sorting, for replies that need only a window of the sorted order.

use std::cmp::Ordering;
use std::ops::Range;

use crate::store::key_sort::{Keyed, SortItem, sort_keyed_items};
use crate::store::sorted_set::SortOrder;

/// The minimum number of items that [`TopItems`] accepts between two selections.
const MIN_SURPLUS_ITEMS: usize = 64;

/// Collects the items that can still be in a window of the sorted order (a streaming top-k). It holds about twice as
/// many items as precede the end of the window, and takes amortized constant time per item.
pub struct TopItems<T> {
    items: Vec<Keyed<T>>,
    order: SortOrder,
    window: Range<usize>,
    /// The lowest discarded item. An item that is not lower cannot be in the window.
    threshold: Option<Keyed<T>>,
}

impl<T: SortItem> TopItems<T> {
    /// Creates a buffer for the items with ranks `offset..offset + count` in `order`.
    pub fn new(order: SortOrder, offset: usize, count: usize) -> Self {
        Self { items: Vec::new(), order, window: offset..offset.saturating_add(count), threshold: None }
    }

    #[inline]
    pub fn push(&mut self, item: Keyed<T>) {
        if self.threshold.as_ref().is_none_or(|threshold| item.compare(threshold, self.order).is_lt()) {
            self.items.push(item);
            if self.items.len().saturating_sub(self.window.end) > self.window.end.max(MIN_SURPLUS_ITEMS) {
                self.discard_surplus_items();
            }
        }
    }

    /// Moves the item with `rank` to that index, and the lower items before it.
    fn partition_at(&mut self, rank: usize) {
        self.items.select_nth_unstable_by(rank, |left, right| left.compare(right, self.order));
    }

    fn discard_surplus_items(&mut self) {
        self.partition_at(self.window.end);
        self.items.truncate(self.window.end + 1);
        self.threshold = self.items.pop();
    }

    /// Returns the items in the window, in sorted order.
    pub fn into_sorted_window(mut self) -> impl Iterator<Item = T> {
        if self.items.len() > self.window.end {
            self.discard_surplus_items();
        }
        let start = self.window.start.min(self.items.len());
        if 0 < start && start < self.items.len() {
            self.partition_at(start);
        }
        sort_keyed_items(&mut self.items[start..], self.order);
        self.items.into_iter().skip(start).map(|keyed| keyed.item)
    }
}

/// Moves the items with ranks `offset..offset + count` to their sorted indexes, and returns that index range. The cost
/// for the remaining items is linear.
pub fn sort_window<T>(
    items: &mut [T],
    offset: usize,
    count: usize,
    compare: impl Fn(&T, &T) -> Ordering,
) -> Range<usize> {
    let end = offset.saturating_add(count).min(items.len());
    let start = offset.min(end);
    if end < items.len() {
        items.select_nth_unstable_by(end, &compare);
    }
    if 0 < start && start < end {
        items[..end].select_nth_unstable_by(start, &compare);
    }
    items[start..end].sort_unstable_by(compare);
    start..end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_matches_slice_of_full_sort() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut items = Vec::from_iter((0..rng.usize(..60)).map(|_| rng.u8(..40)));
            let (offset, count, mut sorted_items) = (rng.usize(..70), rng.usize(..70), items.clone());
            sorted_items.sort();
            let window = sort_window(&mut items, offset, count, u8::cmp);
            assert_eq!(items[window], Vec::from_iter(sorted_items.into_iter().skip(offset).take(count)));
        }
    }
}
