//! A map from (database, key) to per-key metadata, such as blocked clients. Lookups reuse the hash in [`Key`].

use hashbrown::HashTable;

use crate::store::Key;

/// An owned (database, key) pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DbKey {
    /// The database index.
    pub db: usize,
    name: Box<[u8]>,
    hash: u64,
}

impl DbKey {
    /// Copies `key`.
    pub fn new(db: usize, key: Key) -> Self {
        Self { db, name: key.bytes.into(), hash: key.hash }
    }

    /// Borrows the key with its hash.
    pub fn key(&self) -> Key<'_> {
        Key { bytes: &self.name, hash: self.hash }
    }

    fn matches(&self, db: usize, key: Key) -> bool {
        self.db == db && key.eq_bytes(&self.name)
    }
}

/// A map from (database, key) to `T`.
pub struct KeyMap<T>(HashTable<(DbKey, T)>);

impl<T> Default for KeyMap<T> {
    fn default() -> Self {
        Self(HashTable::new())
    }
}

impl<T: Default> KeyMap<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, db: usize, key: Key) -> Option<&T> {
        self.0.find(key.hash, |(db_key, _)| db_key.matches(db, key)).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, db: usize, key: Key) -> Option<&mut T> {
        self.0.find_mut(key.hash, |(db_key, _)| db_key.matches(db, key)).map(|(_, value)| value)
    }

    pub fn get_or_default(&mut self, db: usize, key: Key) -> &mut T {
        let entry = self.0.entry(key.hash, |(db_key, _)| db_key.matches(db, key), |(db_key, _)| db_key.hash);
        &mut entry.or_insert_with(|| (DbKey::new(db, key), T::default())).into_mut().1
    }

    pub fn remove(&mut self, db: usize, key: Key) -> Option<T> {
        Some(self.0.find_entry(key.hash, |(db_key, _)| db_key.matches(db, key)).ok()?.remove().0.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&DbKey, &T)> {
        self.0.iter().map(|(db_key, value)| (db_key, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&DbKey, &mut T)> {
        self.0.iter_mut().map(|(db_key, value)| (&*db_key, value))
    }
}
