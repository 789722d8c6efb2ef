//! Builds a tree bottom-up from sorted items.

use super::{Branch, MAX_NODE_ITEMS, RankTree, SharedTree, TreeItem};

/// The maximum number of items in a new node. It leaves space for insertions, and fills a size class of the allocator.
const MAX_NEW_NODE_ITEMS: usize = MAX_NODE_ITEMS * 5 / 6;

/// Distributes `elements` evenly over the fewest nodes, each of which `build_node` creates.
fn build_level<T>(
    mut elements: impl ExactSizeIterator<Item = T>,
    build_node: impl Fn(Vec<T>) -> RankTree,
) -> Vec<SharedTree> {
    let node_count = elements.len().div_ceil(MAX_NEW_NODE_ITEMS);
    let build_next_node = |remaining_node_count: usize| {
        let len = elements.len().div_ceil(remaining_node_count + 1);
        let mut node_elements = Vec::with_capacity(len);
        node_elements.extend(elements.by_ref().take(len));
        SharedTree::new(build_node(node_elements))
    };
    (0..node_count).rev().map(build_next_node).collect()
}

fn build_branch(children: Vec<SharedTree>) -> RankTree {
    let mut end_rank = 0;
    let end_ranks = Vec::from_iter(children.iter().map(|child| {
        end_rank += child.count_items();
        end_rank
    }));
    let items = children.iter().map(|child| child.items[0].clone()).collect();
    RankTree { items, branch: Some(Box::new(Branch { end_ranks, children })) }
}

impl RankTree {
    /// Builds a tree from `items`, which must be in ascending order. Reads no record.
    pub fn from_sorted_items(items: impl ExactSizeIterator<Item = TreeItem>) -> Self {
        let mut nodes = build_level(items, |items| Self { items, branch: None });
        while nodes.len() > 1 {
            nodes = build_level(nodes.into_iter(), build_branch);
        }
        nodes.pop().unwrap_or_default().into_inner()
    }
}
