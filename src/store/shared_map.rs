//! An ordered map and an ordered set whose clones share their nodes. See [`SharedTree`].

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::ops::Index;

use super::shared_tree::{SharedTree, TreeItem};

/// Like a `BTreeMap`, but cloning takes constant time, and a write copies only the nodes on its path.
#[derive(Clone)]
pub struct SharedMap<K: TreeItem, V: TreeItem>(SharedTree<(K, V)>);

/// A [`SharedMap`] that has only keys.
pub type SharedSet<K> = SharedMap<K, ()>;

#[inline]
fn compare_with_key<K: Borrow<Q>, V, Q: Ord + ?Sized>(key: &Q) -> impl Fn(&(K, V)) -> Ordering {
    move |(item_key, _)| item_key.borrow().cmp(key)
}

impl<K: TreeItem + Ord, V: TreeItem> SharedMap<K, V> {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first_key(&self) -> Option<&K> {
        self.0.first().map(|(key, _)| key)
    }

    pub fn last_key(&self) -> Option<&K> {
        self.0.last().map(|(key, _)| key)
    }

    #[inline]
    pub fn get_key_value<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&(K, V)>
    where
        K: Borrow<Q>,
    {
        self.0.find(compare_with_key(key))
    }

    #[inline]
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.get_key_value(key).map(|(_, value)| value)
    }

    #[inline]
    pub fn contains_key<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.get_key_value(key).is_some()
    }

    #[inline]
    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.0.find_mut(compare_with_key(key)).map(|(_, value)| value)
    }

    /// Inserts `key`, or replaces its value.
    #[inline]
    pub fn insert(&mut self, key: K, value: V) {
        self.0.insert_sorted((key.clone(), value), compare_with_key(&key));
    }

    /// Removes `key`, and returns it with its value.
    #[inline]
    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<(K, V)>
    where
        K: Borrow<Q>,
    {
        self.0.remove_sorted(compare_with_key(key))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> + Clone {
        self.0.iter().map(|(key, value)| (key, value))
    }

    /// Iterates over the entries whose key is at least `min_key`.
    pub fn iter_from(&self, min_key: K) -> impl Iterator<Item = (&K, &V)> + Clone {
        self.0.iter_from_ceiling(|(key, _)| key.cmp(&min_key)).map(|(key, value)| (key, value))
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> + Clone {
        self.0.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> + Clone {
        self.0.iter().map(|(_, value)| value)
    }

    /// Returns the number of keys that are at least `min_key`, in logarithmic time.
    pub fn count_from(&self, min_key: K) -> usize {
        self.len() - self.0.iter_from_ceiling(compare_with_key(&min_key)).get_next_index()
    }
}

impl<K: TreeItem, V: TreeItem> Default for SharedMap<K, V> {
    fn default() -> Self {
        Self(SharedTree::default())
    }
}

impl<K: TreeItem + Ord + Borrow<Q>, V: TreeItem, Q: Ord + ?Sized> Index<&Q> for SharedMap<K, V> {
    type Output = V;

    #[inline]
    fn index(&self, key: &Q) -> &V {
        self.get(key).expect("key is not in the map")
    }
}

impl<K: TreeItem + PartialEq, V: TreeItem + PartialEq> PartialEq for SharedMap<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().eq(other.0.iter())
    }
}

impl<K: TreeItem + Ord + fmt::Debug, V: TreeItem + fmt::Debug> fmt::Debug for SharedMap<K, V> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::store::versions::run_version_model;

    #[test]
    fn versions_match_btree_map_model() {
        let modify = |map: &mut SharedMap<u32, u8>, model: &mut BTreeMap<u32, u8>, rng: &mut fastrand::Rng| {
            let (operation, first_key, value) = (rng.u8(..3), rng.u32(..500), rng.u8(..));
            for key in (first_key..first_key + rng.u32(..100)).step_by(rng.usize(1..4)) {
                match operation {
                    0 => assert_eq!(map.remove(&key), model.remove_entry(&key)),
                    1 => assert_eq!(map.get_mut(&key).map(|it| *it = value), model.get_mut(&key).map(|it| *it = value)),
                    _ => _ = (map.insert(key, value), model.insert(key, value)),
                }
            }
        };
        run_version_model(SharedMap::default(), BTreeMap::new(), 1500, modify, |map, model, rng| {
            let key = rng.u32(..620);
            assert_eq!((map.len(), map.get(&key)), (model.len(), model.get(&key)));
            assert_eq!((map.first_key(), map.last_key()), (model.keys().next(), model.keys().next_back()));
            assert_eq!(map.count_from(key), model.range(key..).count());
            assert!(map.iter_from(key).eq(model.range(key..)));
        });
    }
}
