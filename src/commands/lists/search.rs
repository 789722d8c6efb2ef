//! Searches that run inline only as far as the command's limit allows, so that an early match is never deferred.

use crate::engine::{InlineLimit, Result};
use crate::store::Entry;
use crate::store::list::{ListEnd, ListRef};

/// The number of small elements that are compared in one unit of work.
const COMPARISONS_PER_WORK_UNIT: usize = 4;

/// Returns the number of elements of the list in `entry` that can be compared within `limit`.
#[inline]
pub fn count_inline_comparisons(limit: InlineLimit, entry: &Entry) -> usize {
    (limit.max_work() / entry.estimate_work(1)).saturating_mul(COMPARISONS_PER_WORK_UNIT)
}

/// Returns the index of the first element that equals `target`, starting at `end`. Defers the command, as a write, if
/// the search reaches `limit`.
#[inline]
pub fn find_element_for_write(limit: InlineLimit, entry: &Entry, target: &[u8], end: ListEnd) -> Result<Option<usize>> {
    let (list, comparison_count) = (ListRef::from_entry(entry), count_inline_comparisons(limit, entry));
    let index = list.find_indexes(target, end, comparison_count).next();
    if index.is_none() && comparison_count < list.len() {
        limit.check_write(usize::MAX)?;
    }
    Ok(index)
}
