//! Valkey's path hashes: a map from *paths*, which are byte strings, to hashes.
//!
//! The paths form a radix tree (`node.rs`, `tree.rs`), which stores a common prefix once. Its nodes are shared pieces.
//! The fields of each path are an [`Entry`] of the hash type, which `store::hash` reads and modifies.

mod codec;
mod cursor;
mod descriptor;
mod node;
#[cfg(test)]
mod tests;
mod tree;

pub use cursor::PathCursor;
pub(super) use descriptor::DESCRIPTOR;
use node::Node;

use super::hash::HashRef;
use super::{BYTES_PER_WORK_UNIT, Entry, Millis, Object, PrefetchStage, ValueType, defrag};

/// The maximum number of paths that a memory estimate samples.
const MAX_MEMORY_SAMPLE_COUNT: usize = 1024;
/// The number of paths that one step of defragmentation relocates.
const RELOCATED_PATHS_PER_STEP: usize = 8;

/// A value of the `pathhash` type. Every path has at least one field.
#[derive(Clone, Default)]
pub struct PathHash {
    root: Node,
    /// The sum of [`estimate_path_work`] over all paths.
    total_work: usize,
    /// The cursor in the large hash at which defragmentation continues.
    field_defrag_cursor: u64,
}

/// The paths that [`PathHash::remove_paths`] has removed, so that they can be freed in the background.
pub struct RemovedPaths {
    _subtree: Node,
    pub path_count: usize,
    pub free_effort: usize,
}

/// Returns a view of the fields of a path, which have no TTLs.
#[inline]
fn view_fields(fields: &Entry) -> HashRef<'_> {
    HashRef::new(fields, Millis::MIN)
}

/// Estimates the work of reading a path of `path_len` bytes and all its `fields`.
#[inline]
pub fn estimate_path_work(path_len: usize, fields: HashRef) -> usize {
    1 + path_len / BYTES_PER_WORK_UNIT + fields.estimate_work(fields.len())
}

impl PathHash {
    /// Returns the path hash in `entry`, which must have that type.
    #[inline]
    pub fn from_entry(entry: &Entry) -> &Self {
        entry.as_object().expect("entry must have the path hash type")
    }

    /// Like [`PathHash::from_entry`], for modification.
    #[inline]
    pub fn from_entry_mut(entry: &mut Entry) -> &mut Self {
        entry.as_object_mut().expect("entry must have the path hash type")
    }

    pub fn path_count(&self) -> usize {
        self.root.path_count()
    }

    /// Counts the paths that start with `prefix`, without visiting them.
    pub fn count_paths(&self, prefix: &[u8]) -> usize {
        self.root.find_subtree(prefix).map_or(0, |(subtree, _)| subtree.path_count())
    }

    /// Returns the fields of `path`, if it exists.
    #[inline]
    pub fn get_fields(&self, path: &[u8]) -> Option<HashRef<'_>> {
        let (node, []) = self.root.find_subtree(path)? else { return None };
        node.get_fields().map(view_fields)
    }

    /// Iterates over the paths that are prefixes of `query`, from the shortest, each as its length and its fields.
    pub fn iter_prefixes<'a>(&'a self, query: &[u8]) -> impl Iterator<Item = (usize, HashRef<'a>)> {
        self.root.iter_prefixes(query).map(|(path_len, fields)| (path_len, view_fields(fields)))
    }

    /// Returns a cursor over the paths that start with `prefix` and follow `last_path`, which must start with `prefix`.
    pub fn create_cursor(&self, prefix: &[u8], last_path: Option<&[u8]>) -> PathCursor<'_> {
        let Some((subtree, label_suffix)) = self.root.find_subtree(prefix) else { return PathCursor::new(None, b"") };
        let label_start = prefix.len() + label_suffix.len() - subtree.label().len();
        let mut cursor = PathCursor::new(Some(subtree), &prefix[..label_start]);
        last_path.into_iter().for_each(|last_path| cursor.skip_through(last_path));
        cursor
    }

    /// Calls `edit` with the hash at `path`, which is empty for a new path. Removes the path if the hash is then empty.
    /// `edit` must not change the entry's key.
    #[inline]
    pub fn edit_fields<R>(&mut self, path: &[u8], edit: impl FnOnce(&mut Entry) -> R) -> R {
        let fields = match self.root.find_fields_mut(path) {
            Some(fields) => {
                self.total_work -= estimate_path_work(path.len(), view_fields(fields));
                fields
            }
            None => self.root.insert_path(path),
        };
        let result = edit(fields);
        if view_fields(fields).len() == 0 {
            self.root.remove_paths(path, 1);
        } else {
            self.total_work += estimate_path_work(path.len(), view_fields(fields));
        }
        result
    }

    /// Removes `path`, and if `with_subpaths` is set, every path that starts with it. The time is proportional to the
    /// number of paths, unless they are all removed. Returns `None` if there is no such path.
    pub fn remove_paths(&mut self, path: &[u8], with_subpaths: bool) -> Option<RemovedPaths> {
        let (path_count, work) = match with_subpaths.then(|| self.count_paths(path)) {
            None => (1, estimate_path_work(path.len(), self.get_fields(path)?)),
            Some(0) => return None,
            Some(path_count) if path_count == self.path_count() => (path_count, self.total_work),
            Some(path_count) => (path_count, self.sum_subtree_work(path)),
        };
        self.total_work -= work;
        Some(RemovedPaths { _subtree: self.root.remove_paths(path, path_count), path_count, free_effort: work })
    }

    fn sum_subtree_work(&self, prefix: &[u8]) -> usize {
        let (mut cursor, mut work) = (self.create_cursor(prefix, None), 0);
        while let Some((path, fields)) = cursor.next_path() {
            work += estimate_path_work(path.len(), view_fields(fields));
        }
        work
    }
}

impl Object for PathHash {
    fn value_type(&self) -> ValueType {
        ValueType::PathHash
    }

    fn encoding(&self) -> &'static str {
        "pathhash"
    }

    fn is_empty_collection(&self) -> bool {
        self.path_count() == 0
    }

    fn estimate_free_effort(&self) -> usize {
        self.total_work
    }

    /// Samples evenly spaced paths. Each accounts for an equal share of every node above it.
    fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        let path_count = self.path_count();
        let sampled_path_count = sample_count.clamp(1, MAX_MEMORY_SAMPLE_COUNT).min(path_count);
        let sampled_bytes: f64 = (0..sampled_path_count)
            .flat_map(|sample| self.root.iter_nodes_to_rank(sample * path_count / sampled_path_count))
            .map(|node| node.estimate_own_memory_usage(sample_count) as f64 / node.path_count() as f64)
            .sum();
        size_of::<Self>() + (sampled_bytes * path_count as f64 / sampled_path_count.max(1) as f64).round() as usize
    }

    fn estimate_work(&self, path_count: usize) -> usize {
        path_count.saturating_mul(self.total_work.div_ceil(self.path_count().max(1)))
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    /// `cursor` is the rank of the next path plus one, so that it is not zero within a large hash at the first path.
    fn defragment_allocations(&mut self, cursor: u64) -> u64 {
        let first_rank = cursor.saturating_sub(1) as usize;
        let end_rank = self.path_count().min(first_rank.saturating_add(RELOCATED_PATHS_PER_STEP));
        for rank in first_rank..end_rank {
            let fields = self.root.relocate_path(rank);
            self.field_defrag_cursor = fields.map_or(0, |fields| fields.relocate_object(self.field_defrag_cursor));
            if self.field_defrag_cursor != 0 {
                return rank as u64 + 1;
            }
        }
        if end_rank < self.path_count() { end_rank as u64 + 1 } else { 0 }
    }

    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        defrag::move_into_box(self)
    }

    /// Prefetches the top of the tree, which is all of a small value.
    fn prefetch(&self, _path_hash: u64, stage: PrefetchStage) {
        match stage {
            PrefetchStage::Index => self.root.prefetch_contents(),
            PrefetchStage::Item => self.root.prefetch_leaf_records(),
        }
    }
}
