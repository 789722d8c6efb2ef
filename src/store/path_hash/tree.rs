//! Searches and structural changes of a radix tree. None of them is recursive, because clients control the depth.
//!
//! Each function takes a path that starts at the label of `self`.

use std::{iter, mem};

use super::node::Node;
use crate::store::Entry;

impl Node {
    /// Returns the subtree of the paths that start with `prefix`, and the bytes of its root's label that follow
    /// `prefix`.
    #[inline]
    pub fn find_subtree(&self, mut prefix: &[u8]) -> Option<(&Self, &[u8])> {
        let mut node = self;
        loop {
            let label = node.label();
            let Some([edge_byte, suffix @ ..]) = strip_label(prefix, label) else {
                return Some((node, label.strip_prefix(prefix)?));
            };
            (node, prefix) = (node.find_child(*edge_byte)?, suffix);
        }
    }

    /// Iterates over the paths that are prefixes of `query`, from the shortest, each as its length and its fields.
    pub fn iter_prefixes<'a>(&'a self, query: &[u8]) -> impl Iterator<Item = (usize, &'a Entry)> {
        let mut next_step = Some((self, query));
        let nodes = iter::from_fn(move || {
            let (node, rest) = next_step.take()?;
            let rest = strip_label(rest, node.label())?;
            next_step = rest.split_first().and_then(|(&edge_byte, suffix)| Some((node.find_child(edge_byte)?, suffix)));
            Some((query.len() - rest.len(), node))
        });
        nodes.filter_map(|(path_len, node)| Some((path_len, node.get_fields()?)))
    }

    /// Returns the hash at `path` for modification.
    #[inline]
    pub fn find_fields_mut(&mut self, mut path: &[u8]) -> Option<&mut Entry> {
        let mut node = self;
        while let [edge_byte, suffix @ ..] = strip_label(path, node.label())? {
            let index = node.search_children(*edge_byte).ok()?;
            (node, path) = (node.get_child_mut(index), suffix);
        }
        node.get_fields()?;
        Some(node.get_or_create_record())
    }

    /// Inserts `path`, which must be missing, and returns its empty hash. The caller must add a field or remove `path`.
    pub fn insert_path(&mut self, mut path: &[u8]) -> &mut Entry {
        if self.path_count() == 0 {
            *self = Self::new_leaf(0, path);
            return self.get_or_create_record();
        }
        let mut node = self;
        loop {
            let common_len = iter::zip(node.label(), path).take_while(|(a, b)| a == b).count();
            if common_len < node.label().len() {
                node.split_label(common_len);
            }
            let [edge_byte, suffix @ ..] = &path[common_len..] else {
                node.add_to_path_count(1);
                return node.get_or_create_record();
            };
            match node.search_children(*edge_byte) {
                Ok(index) => {
                    node.add_to_path_count(1);
                    (node, path) = (node.get_child_mut(index), suffix);
                }
                Err(index) => {
                    node.insert_child(index, Self::new_leaf(*edge_byte, suffix));
                    return node.get_child_mut(index).get_or_create_record();
                }
            }
        }
    }

    /// Removes and returns `path_count` paths from the subtree that [`Node::find_subtree`] returns for `prefix`: either
    /// all of them, or only that of its root.
    pub fn remove_paths(&mut self, mut prefix: &[u8], path_count: usize) -> Self {
        if self.path_count() == path_count {
            return mem::take(self);
        }
        let mut node = self;
        while let Some([edge_byte, suffix @ ..]) = prefix.get(node.label().len()..) {
            let index = node.search_children(*edge_byte).expect("the subtree exists");
            if node.children()[index].path_count() == path_count {
                return node.remove_child(index);
            }
            node.add_to_path_count(-(path_count as isize));
            (node, prefix) = (node.get_child_mut(index), suffix);
        }
        node.remove_fields()
    }

    /// Iterates over the nodes from this one to that of the path with `rank`.
    pub fn iter_nodes_to_rank(&self, rank: usize) -> impl Iterator<Item = &Self> {
        let steps = iter::successors(Some((self, rank)), |(node, rank)| {
            node.locate_rank(*rank).map(|(index, rank)| (&node.children()[index], rank))
        });
        steps.map(|(node, _)| node)
    }

    /// Relocates each node whose first path has `rank`, and returns the record of that path. Skips shared pieces, which
    /// relocating would duplicate.
    pub fn relocate_path(&mut self, mut rank: usize) -> Option<&mut Entry> {
        let mut node = self;
        while !node.is_shared() {
            if rank == 0 {
                node.relocate_slots();
                node.get_unshared_record().into_iter().for_each(Entry::relocate);
            }
            let Some((index, child_rank)) = node.locate_rank(rank) else { return node.get_unshared_record() };
            (node, rank) = (node.get_child_mut(index), child_rank);
        }
        None
    }
}

/// Like `strip_prefix`, without a call of `memcmp` for the empty label that most nodes have.
#[inline]
fn strip_label<'a>(path: &'a [u8], label: &[u8]) -> Option<&'a [u8]> {
    if label.is_empty() { Some(path) } else { path.strip_prefix(label) }
}
