//! Sorts items by an integer key, and then by a byte string that is stored elsewhere in memory.
//!
//! A comparison sort would have a cache miss in almost every comparison of two strings. This sort compares only the
//! integer keys. For a run of equal keys, it loads the next bytes of each string into the key, with prefetching, and
//! sorts the run again (a multikey sort).

use std::cmp::Ordering;

use super::prefetch_to_l2;
use super::sorted_set::SortOrder;

/// A run of at most this many items is sorted by comparing its strings.
const MAX_COMPARED_RUN_LEN: usize = 12;
/// The number of items by which prefetching leads the reads.
const PREFETCH_DISTANCE: usize = 48;
/// The number of string bytes in a key. The last byte of the key holds the length.
const KEY_STRING_BYTES: usize = 7;

#[inline]
fn apply_direction(ordering: Ordering, order: SortOrder) -> Ordering {
    if order == SortOrder::Descending { ordering.reverse() } else { ordering }
}

/// An item with a byte string, which orders the items that have equal keys.
pub trait SortItem {
    fn sort_bytes(&self) -> &[u8];

    /// Prefetches the string without reading it.
    #[inline]
    fn prefetch_bytes(&self) {
        prefetch_to_l2(self.sort_bytes().as_ptr());
    }

    /// Orders two items with equal keys and equal strings, regardless of the [`SortOrder`].
    #[inline]
    fn break_tie(&self, _other: &Self) -> Ordering {
        Ordering::Equal
    }
}

impl SortItem for &[u8] {
    #[inline]
    fn sort_bytes(&self) -> &[u8] {
        self
    }
}

/// An item with its integer sort key.
pub struct Keyed<T> {
    pub key: u64,
    pub item: T,
}

impl<T: SortItem> SortItem for Keyed<T> {
    #[inline]
    fn sort_bytes(&self) -> &[u8] {
        self.item.sort_bytes()
    }
}

impl<T: SortItem> Keyed<T> {
    /// Compares in the order that [`sort_keyed_items`] produces.
    #[inline]
    pub fn compare(&self, other: &Self, order: SortOrder) -> Ordering {
        let ordering = self.key.cmp(&other.key).then_with(|| self.item.sort_bytes().cmp(other.item.sort_bytes()));
        apply_direction(ordering, order).then_with(|| self.item.break_tie(&other.item))
    }
}

/// Maps `number`, which must not be NaN, to a key with the same order. Both zeros have the same key.
#[inline]
pub fn f64_to_sort_key(number: f64) -> u64 {
    // Adding zero makes negative zero positive.
    let bits = (number + 0.0).to_bits();
    if number < 0.0 { bits.wrapping_neg() } else { bits | 1 << 63 }
}

/// Sorts `items` by key, then by string, and then by [`SortItem::break_tie`].
pub fn sort_keyed_items<T: SortItem>(items: &mut [Keyed<T>], order: SortOrder) {
    if items.len() <= MAX_COMPARED_RUN_LEN {
        return sort_by_comparison(items, order);
    }
    sort_by_key(items, order);
    let (mut start, mut prefetched_count) = (0, 1);
    while start < items.len() {
        for index in prefetched_count.max(start + 1)..items.len().min(start + PREFETCH_DISTANCE) {
            if items[index - 1].key == items[index].key {
                items[index - 1].item.prefetch_bytes();
                items[index].item.prefetch_bytes();
            }
        }
        prefetched_count = start + PREFETCH_DISTANCE;
        let (key, run_len) = (items[start].key, count_equal_keys(&items[start..]));
        let run = &mut items[start..start + run_len];
        if run_len > MAX_COMPARED_RUN_LEN {
            sort_by_string(run, order);
            run.iter_mut().for_each(|keyed| keyed.key = key);
        } else if run_len > 1 {
            sort_by_comparison(run, order);
        }
        start += run_len;
    }
}

/// Iterates over `items`, and prefetches the strings of the items ahead.
#[inline]
pub fn iter_with_prefetch<T: SortItem>(items: &[T]) -> impl ExactSizeIterator<Item = &T> {
    items.iter().enumerate().map(|(index, item)| {
        items.get(index + PREFETCH_DISTANCE).inspect(|item| item.prefetch_bytes());
        item
    })
}

#[inline]
fn count_equal_keys<T>(items: &[Keyed<T>]) -> usize {
    items.iter().take_while(|keyed| keyed.key == items[0].key).count()
}

fn sort_by_comparison<T: SortItem>(items: &mut [Keyed<T>], order: SortOrder) {
    items.sort_unstable_by(|left, right| left.compare(right, order));
}

fn sort_by_key<T>(items: &mut [Keyed<T>], order: SortOrder) {
    let mask = if order == SortOrder::Descending { u64::MAX } else { 0 };
    items.sort_unstable_by_key(|keyed| keyed.key ^ mask);
}

/// Sorts `items` by their strings, and overwrites their keys.
fn sort_by_string<T: SortItem>(items: &mut [Keyed<T>], order: SortOrder) {
    // Each run has the number of leading bytes in which its strings are equal. Recursion could overflow the stack.
    let mut unsorted_runs = vec![(items, 0)];
    while let Some((run, equal_len)) = unsorted_runs.pop() {
        let offset = equal_len + get_common_prefix_len(run, equal_len);
        for index in 0..run.len() {
            run.get(index + PREFETCH_DISTANCE).inspect(|keyed| keyed.item.prefetch_bytes());
            run[index].key = bytes_to_sort_key(&run[index].item.sort_bytes()[offset..]);
        }
        sort_by_key(run, order);
        for subrun in run.chunk_by_mut(|left, right| left.key == right.key).filter(|subrun| subrun.len() > 1) {
            if usize::from(subrun[0].key as u8) <= KEY_STRING_BYTES {
                subrun.sort_unstable_by(|left, right| left.item.break_tie(&right.item));
            } else if subrun.len() <= MAX_COMPARED_RUN_LEN {
                subrun.iter().for_each(|keyed| keyed.item.prefetch_bytes());
                sort_by_comparison(subrun, order);
            } else {
                unsorted_runs.push((subrun, offset + KEY_STRING_BYTES));
            }
        }
    }
}

/// Returns the number of bytes from `offset` onward that are equal in all strings.
fn get_common_prefix_len<T: SortItem>(items: &[Keyed<T>], offset: usize) -> usize {
    let mut prefix = &items[0].item.sort_bytes()[offset..];
    for index in 1..items.len() {
        items.get(index + PREFETCH_DISTANCE).inspect(|keyed| keyed.item.prefetch_bytes());
        let bytes = &items[index].item.sort_bytes()[offset..];
        if !bytes.starts_with(prefix) {
            prefix = &prefix[..prefix.iter().zip(bytes).take_while(|(left, right)| left == right).count()];
        }
        if prefix.is_empty() {
            break;
        }
    }
    prefix.len()
}

/// Returns the first [`KEY_STRING_BYTES`] of `bytes`, padded with zeros, followed by the length, which saturates at one
/// more than that.
#[inline]
fn bytes_to_sort_key(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(&chunk) => u64::from_be_bytes(chunk) & !0xff | (KEY_STRING_BYTES as u64 + 1),
        None => (bytes.iter().rfold(0, |key, &byte| key >> 8 | u64::from(byte) << 56)) | bytes.len() as u64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl SortItem for (Vec<u8>, usize) {
        fn sort_bytes(&self) -> &[u8] {
            &self.0
        }

        fn break_tie(&self, other: &Self) -> Ordering {
            self.1.cmp(&other.1)
        }
    }

    #[test]
    fn result_matches_stable_comparison_sort() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..200 {
            let order = [SortOrder::Ascending, SortOrder::Descending][round % 2];
            let (max_key, prefix_len, max_len) = (rng.u64(..40) / 8, rng.usize(..20), rng.usize(..30));
            let mut expected = Vec::from_iter((0..rng.usize(..600)).map(|index| {
                let mut bytes = vec![b'p'; prefix_len];
                bytes.extend((0..rng.usize(..=max_len)).map(|_| u8::from(rng.u8(..12) == 0) * 255));
                (rng.u64(..=max_key.pow(4)), (bytes, index))
            }));
            let mut items = Vec::from_iter(expected.iter().cloned().map(|(key, item)| Keyed { key, item }));
            sort_keyed_items(&mut items, order);
            expected.sort_by(|left, right| apply_direction((left.0, &left.1.0).cmp(&(right.0, &right.1.0)), order));
            assert_eq!(Vec::from_iter(items.into_iter().map(|keyed| (keyed.key, keyed.item))), expected);
        }
    }

    #[test]
    fn number_keys_preserve_order() {
        let keys = [f64::NEG_INFINITY, -2.5, -5e-324, 0.0, 5e-324, 1.0, f64::INFINITY].map(f64_to_sort_key);
        assert!(keys.is_sorted_by(|left, right| left < right));
        assert_eq!(f64_to_sort_key(-0.0), f64_to_sort_key(0.0));
    }
}
