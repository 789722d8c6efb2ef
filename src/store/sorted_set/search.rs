//! The search for a score prefix in each node on a path from the root, guided by the prefetcher's earlier search.
//!
//! A binary search is a chain of dependent loads, even if the node is cached. The prefetcher therefore caches the
//! result of its search at each level, and the command only verifies it. The tree may have changed since, or be another
//! tree.

use std::cell::Cell;

use super::item::{ScorePrefix, TreeItem};
use super::tree::prefetch_node_slice;

/// Large enough that the searches of one prefetch window rarely collide.
const PATH_CACHE_SIZE: usize = 512;

thread_local! {
    /// Recent searches of the prefetcher, indexed by a hash of their prefix.
    static PATH_CACHE: [Cell<PrefixSearch>; PATH_CACHE_SIZE] =
        const { [const { Cell::new(PrefixSearch::without_path(ScorePrefix::MIN)) }; _] };
}

#[inline]
fn get_cache_index(prefix: ScorePrefix) -> usize {
    (prefix.to_bits().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - PATH_CACHE_SIZE.ilog2())) as usize
}

/// One descent of a tree.
#[derive(Clone, Copy)]
pub struct PrefixSearch {
    pub prefix: ScorePrefix,
    /// One byte per remaining level, lowest byte first: the predicted number of lower items plus one, or zero.
    predicted_path: u64,
}

impl PrefixSearch {
    /// Starts a search that uses the cached path for `prefix`, if there is one.
    #[inline]
    pub fn new(prefix: ScorePrefix) -> Self {
        let cached_search = PATH_CACHE.with(|cache| cache[get_cache_index(prefix)].get());
        if cached_search.prefix == prefix { cached_search } else { Self::without_path(prefix) }
    }

    #[inline]
    pub const fn without_path(prefix: ScorePrefix) -> Self {
        Self { prefix, predicted_path: 0 }
    }

    /// Caches `lower_count` as the prediction for the node at `depth`.
    #[inline]
    pub fn cache_prediction(&mut self, depth: u32, lower_count: usize) {
        self.predicted_path |= (lower_count as u64 + 1).unbounded_shl(depth * u8::BITS);
        PATH_CACHE.with(|cache| cache[get_cache_index(self.prefix)].set(*self));
    }

    /// Returns the number of `items` with a lower prefix. Call it with the items of each node on the path in turn.
    #[inline(always)]
    pub fn count_lower_items(&mut self, items: &[TreeItem]) -> usize {
        let predicted_count = usize::from(self.predicted_path as u8).wrapping_sub(1);
        self.predicted_path >>= u8::BITS;
        let is_lower = |item: &TreeItem| item.score_prefix() < self.prefix;
        if let Some((lower_items, other_items)) = items.split_at_checked(predicted_count)
            && lower_items.last().is_none_or(is_lower)
            && !other_items.first().is_some_and(is_lower)
        {
            return predicted_count;
        }
        // Prefetching all cache lines of the node at once costs about one miss.
        prefetch_node_slice(items);
        // With many equal scores, most nodes on the path have no lower item.
        if items.first().is_some_and(is_lower) { items.partition_point(is_lower) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{LargeSortedSet, OrderHint, prefetch_tree_paths};
    use super::*;
    use crate::store::Entry;

    #[test]
    fn prefetcher_predicts_result_at_every_level() {
        let names = Vec::from_iter((0..3000).map(|number| number.to_string()));
        let members = names.iter().enumerate().map(|(index, name)| (name.as_bytes(), index as f64));
        let entry = Entry::with_object(b"key", Box::new(LargeSortedSet::from_iter(members)), None);
        let tree = entry.as_object::<LargeSortedSet>().unwrap().tree();
        for rank in 0..=names.len() {
            prefetch_tree_paths([(&entry, 0, OrderHint::Bound(rank as f64)); 4].into_iter());
            let mut search = PrefixSearch::new(ScorePrefix::from_score(rank as f64));
            let computed_rank = tree.compute_rank(|items| {
                let (prediction, lower_count) = (search.predicted_path as u8, search.count_lower_items(items));
                assert_eq!(usize::from(prediction), lower_count + 1);
                lower_count
            });
            assert_eq!(computed_rank, rank);
        }
    }
}
