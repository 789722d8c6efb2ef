//! Reads and orders the elements of SORT's collection.
//!
//! The elements are borrowed from a shallow copy of the entry, because a pattern lookup can delete an expired key and
//! so cannot run while the keyspace is borrowed. They pass through a [`TopItems`] buffer, so memory usage is
//! proportional to the end of the LIMIT window. Strings are compared bytewise, regardless of locale.

use std::cmp::Ordering;
use std::slice;

use super::SortOptions;
use super::patterns::{LookupPattern, resolve_patterns};
use crate::commands::partial_sort::TopItems;
use crate::commands::sorted_sets::parse_f64_lenient;
use crate::engine::{Context, Error, Result};
use crate::protocol::number::parse_f64;
use crate::store::key_sort::{Keyed, SortItem, f64_to_sort_key};
use crate::store::list::ListRef;
use crate::store::set::{Member, SetRef};
use crate::store::sorted_set::{SortOrder, SortedSetRef};
use crate::store::{Entry, Millis, ValueType};

type Elements<'e> = Box<dyn Iterator<Item = &'e [u8]> + 'e>;

/// The collection to sort.
pub(super) struct SortSource<'e> {
    entry: &'e Entry,
    /// The entry as a set. Empty for other collections.
    set: SetRef<'e>,
    /// The members of a packed set, which may store them as integers. Empty for other collections.
    packed_members: Vec<Member<'e>>,
}

impl<'e> SortSource<'e> {
    /// Omits the set members whose expiry time is before `expiry_cutoff`.
    pub(super) fn new(entry: &'e Entry, expiry_cutoff: Millis) -> Self {
        let set = entry.check_type(ValueType::Set).map(|entry| SetRef::new(entry, expiry_cutoff)).unwrap_or_default();
        Self { entry, set, packed_members: if set.is_packed() { set.iter().collect() } else { Vec::new() } }
    }

    /// Iterates over at most `count` elements from `offset`, in the collection's own order or its reverse. A set has no
    /// order, and ignores `order`.
    fn iter_window(&self, order: SortOrder, offset: usize, count: usize) -> Elements<'_> {
        match self.entry.value_type() {
            ValueType::List => {
                let list = ListRef::from_entry(self.entry);
                let window = order.select_ranks(0..list.len(), offset, count);
                let elements = list.iter_from(window.start).take(window.len());
                match order {
                    SortOrder::Ascending => Box::new(elements),
                    SortOrder::Descending => Box::new(Vec::from_iter(elements).into_iter().rev()),
                }
            }
            ValueType::SortedSet => {
                let set = SortedSetRef::from_entry(self.entry);
                Box::new(set.iter_range(order.select_ranks(0..set.len(), offset, count), order).map(|it| it.0))
            }
            _ if self.packed_members.is_empty() => {
                Box::new(self.set.iter().skip(offset).take(count).filter_map(Member::as_borrowed))
            }
            _ => Box::new(self.packed_members.iter().skip(offset).take(count).map(|member| &**member)),
        }
    }

    /// Returns the elements in the LIMIT window, in sorted order.
    pub(super) fn sort_elements(&self, cx: &mut Context, options: &SortOptions) -> Result<Vec<&[u8]>> {
        let &SortOptions { order, limit_offset, limit_count, .. } = options;
        if let LookupPattern::Constant = options.by_pattern {
            return Ok(self.iter_window(order, limit_offset, limit_count).collect());
        }
        let elements = self.iter_window(SortOrder::Ascending, 0, usize::MAX);
        let by_pattern = slice::from_ref(&options.by_pattern);
        if options.is_lexicographic && options.by_pattern.is_key() {
            // A set's order is arbitrary, and so would differ on a replica or after a restart.
            let position_step = usize::from(self.entry.value_type() != ValueType::Set);
            let (mut top_items, mut position) = (TopItems::new(order, limit_offset, limit_count), 0);
            resolve_patterns(cx, elements, by_pattern, |element, weight| {
                position += position_step;
                let item = TextWeightedElement { weight: weight.unwrap_or_default().into(), position, element };
                // A missing weight sorts lowest.
                top_items.push(Keyed { key: weight.is_some().into(), item });
                Ok(())
            })?;
            return Ok(top_items.into_sorted_window().map(|item| item.element).collect());
        }
        let mut top_items = TopItems::new(order, limit_offset, limit_count);
        if options.is_lexicographic {
            elements.for_each(|element| top_items.push(Keyed { key: 0, item: element }));
        } else {
            // Valkey and older Redis accept more forms of a weight, and propagate SORT unchanged.
            let parse_weight = if cx.is_replaying() { parse_f64_lenient } else { parse_f64 };
            resolve_patterns(cx, elements, by_pattern, |element, weight| {
                let weight = weight.map_or(Some(0.0), parse_weight);
                let weight = weight.ok_or(Error::new("ERR One or more scores can't be converted into double"))?;
                top_items.push(Keyed { key: f64_to_sort_key(weight), item: element });
                Ok(())
            })?;
        }
        Ok(top_items.into_sorted_window().collect())
    }
}

/// An element with the weight that BY and ALPHA give it.
struct TextWeightedElement<'e> {
    weight: Box<[u8]>,
    /// The element's position in a list or sorted set. Zero in a set.
    position: usize,
    element: &'e [u8],
}

impl SortItem for TextWeightedElement<'_> {
    fn sort_bytes(&self) -> &[u8] {
        &self.weight
    }

    fn break_tie(&self, other: &Self) -> Ordering {
        (self.position, self.element).cmp(&(other.position, other.element))
    }
}
