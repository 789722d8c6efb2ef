//! Prefetches the tree paths that upcoming commands on large sorted sets will search.
//!
//! One search has a chain of dependent cache misses, several for each level of the tree. The searches of a prefetch
//! window advance together, one comparison at a time, so that their misses overlap. Their results are cached for the
//! commands (see `search.rs`).

use std::hint::select_unpredictable;

use super::item::{ScorePrefix, TreeItem};
use super::large::LargeSortedSet;
use super::search::PrefixSearch;
use super::tree::{MAX_NODE_ITEMS, RankTree, prefetch_node_slice};
use crate::store::{Entry, PREFETCH_WINDOW_SIZE};

/// With fewer hints, the overlap of the cache misses does not compensate for the additional searches.
const MIN_HINT_COUNT: usize = 4;

/// A command's access to the order of a sorted set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OrderHint {
    /// Computes the hinted member's rank.
    Rank,
    /// Removes the hinted member.
    Remove,
    /// Sets the hinted member's score.
    SetScore(f64),
    /// Adds to the hinted member's score.
    AddToScore(f64),
    /// Searches for one end of a score range.
    Bound(f64),
}

impl OrderHint {
    #[inline]
    fn is_write(self) -> bool {
        !matches!(self, Self::Rank | Self::Bound(_))
    }

    /// Returns the scores that the command searches for, if the hinted member has `old_score`.
    #[inline]
    fn get_searched_scores(self, old_score: Option<f64>) -> [Option<f64>; 2] {
        match self {
            Self::Rank | Self::Remove => [old_score, None],
            Self::SetScore(score) if old_score == Some(score) => [None, None],
            Self::SetScore(score) => [old_score, Some(score)],
            Self::AddToScore(increment) => [old_score, Some(old_score.unwrap_or(0.0) + increment)],
            Self::Bound(score) => [None, Some(score)],
        }
    }
}

/// A descent of a tree, with the state of the binary search in its current node.
#[derive(Clone, Copy)]
struct Descent<'a> {
    node: &'a RankTree,
    search: PrefixSearch,
    is_write: bool,
    /// The node's items, of which `candidate_count` from `start_index` on can be the last with a lower prefix.
    items: &'a [TreeItem],
    start_index: usize,
    candidate_count: usize,
}

impl<'a> Descent<'a> {
    #[inline]
    fn new(node: &'a RankTree, score: f64, is_write: bool) -> Self {
        let search = PrefixSearch::without_path(ScorePrefix::from_score(score));
        Self { node, search, is_write, items: &[], start_index: 0, candidate_count: 0 }
    }

    #[inline]
    fn start_node_search(&mut self) {
        self.items = self.node.node_items();
        (self.start_index, self.candidate_count) = (0, self.items.len());
    }

    #[inline]
    fn is_lower_item(&self, index: usize) -> bool {
        self.items.get(index).is_some_and(|item| item.score_prefix() < self.search.prefix)
    }

    /// Runs one step of the binary search. It has no effect once the search is complete.
    #[inline]
    fn halve_candidates(&mut self) {
        let middle_index = self.start_index + self.candidate_count / 2;
        self.start_index = select_unpredictable(self.is_lower_item(middle_index), middle_index, self.start_index);
        self.candidate_count -= self.candidate_count / 2;
    }

    /// Caches the result for the node at `depth`, and moves to the child. Returns false if the descent is complete, or
    /// if only the records can determine the child.
    #[inline]
    fn finish_node_search(&mut self, depth: u32) -> bool {
        let lower_count = self.start_index + usize::from(self.is_lower_item(self.start_index));
        self.search.cache_prediction(depth, lower_count);
        let other_items = &self.items[lower_count..];
        let has_equal_prefix = |item: &&TreeItem| item.score_prefix() == self.search.prefix;
        let Some(child) = self.node.prefetch_child(lower_count.saturating_sub(1), self.is_write) else {
            if self.is_write {
                other_items.iter().take(2).take_while(has_equal_prefix).for_each(TreeItem::prefetch);
                prefetch_node_slice(other_items);
            }
            return false;
        };
        self.node = child;
        other_items.get(1).filter(has_equal_prefix).is_none()
    }
}

/// Prefetches the tree nodes for at most [`PREFETCH_WINDOW_SIZE`] `hints`, each with the entry of its key and a member
/// hash or zero. The records of those members should already be prefetched.
#[inline(never)]
pub(in crate::store) fn prefetch_tree_paths<'a>(hints: impl Iterator<Item = (&'a Entry, u64, OrderHint)> + Clone) {
    if hints.clone().nth(MIN_HINT_COUNT - 1).is_none() {
        return;
    }
    let empty_tree = RankTree::default();
    let (mut descents, mut descent_count) = ([Descent::new(&empty_tree, 0.0, false); 2 * PREFETCH_WINDOW_SIZE], 0);
    for (entry, member_hash, order_hint) in hints {
        let Some(large_set) = entry.as_object::<LargeSortedSet>() else { continue };
        let old_score = if member_hash == 0 { None } else { large_set.estimate_score(member_hash) };
        for score in order_hint.get_searched_scores(old_score).into_iter().flatten() {
            descents[descent_count] = Descent::new(large_set.tree(), score, order_hint.is_write());
            descent_count += 1;
        }
    }
    run_descents(&mut descents[..descent_count]);
}

fn run_descents(mut descents: &mut [Descent]) {
    let mut depth = 0;
    while !descents.is_empty() {
        descents.iter_mut().for_each(Descent::start_node_search);
        for _ in 0..MAX_NODE_ITEMS.ilog2() {
            descents.iter_mut().for_each(Descent::halve_candidates);
        }
        let mut remaining_count = 0;
        for index in 0..descents.len() {
            if descents[index].finish_node_search(depth) {
                if remaining_count != index {
                    descents[remaining_count] = descents[index];
                }
                remaining_count += 1;
            }
        }
        (descents, depth) = (&mut descents[..remaining_count], depth + 1);
    }
}
