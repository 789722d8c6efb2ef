//! Visits the paths of a radix tree in lexicographic order.

use std::slice;

use super::node::Node;
use crate::store::Entry;

/// A position in a subtree. It is not an `Iterator`, because each path is assembled in the cursor's buffer.
#[derive(Clone)]
pub struct PathCursor<'a> {
    path: Vec<u8>,
    /// The next node, if `path` already ends where its label starts.
    next_node: Option<&'a Node>,
    /// For each ancestor of the next node, its unvisited children and the length of its path.
    ancestors: Vec<(slice::Iter<'a, Node>, usize)>,
}

impl<'a> PathCursor<'a> {
    /// Creates a cursor before the first path of `subtree`, whose root's label follows `path`.
    pub(super) fn new(subtree: Option<&'a Node>, path: &[u8]) -> Self {
        Self { path: path.into(), next_node: subtree, ancestors: Vec::new() }
    }

    /// Skips the paths of a new cursor up to and including `last_path`, which must start with the cursor's `path`.
    pub(super) fn skip_through(&mut self, last_path: &[u8]) {
        while let Some(node) = self.next_node {
            let rest = &last_path[self.path.len()..];
            let Some(rest) = rest.strip_prefix(node.label()) else {
                self.next_node.take_if(|node| node.label() < rest);
                return;
            };
            self.path.extend_from_slice(node.label());
            let search_result = rest.first().map_or(Err(0), |&edge_byte| node.search_children(edge_byte));
            let later_children = &node.children()[search_result.map_or_else(|index| index, |index| index + 1)..];
            self.ancestors.push((later_children.iter(), self.path.len()));
            self.next_node = search_result.ok().map(|index| &node.children()[index]);
            self.path.extend(self.next_node.map(Node::edge_byte));
        }
    }

    /// Advances to the next path, and returns it with its fields.
    pub fn next_path(&mut self) -> Option<(&[u8], &'a Entry)> {
        loop {
            let node = self.next_node.take().or_else(|| self.enter_next_child())?;
            self.path.extend_from_slice(node.label());
            if !node.children().is_empty() {
                node.prefetch_leaf_records();
                self.ancestors.push((node.children().iter(), self.path.len()));
            }
            if let Some(fields) = node.get_fields() {
                return Some((&self.path, fields));
            }
        }
    }

    fn enter_next_child(&mut self) -> Option<&'a Node> {
        loop {
            let (children, parent_path_len) = self.ancestors.last_mut()?;
            if let Some(child) = children.next() {
                self.path.truncate(*parent_path_len);
                self.path.push(child.edge_byte());
                return Some(child);
            }
            self.ancestors.pop();
        }
    }
}
