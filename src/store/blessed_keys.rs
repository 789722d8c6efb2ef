//! The *blessed* keys of a database: those that BLESS protects from eviction.
//!
//! An entry has no unused bit, so blessing is recorded only in a separate index of key names. An overwrite therefore
//! keeps it without any work, and [`Keyspace::unlink_entry`] ends it. The index shares
//! its segments with its clones, which gives a snapshot a point-in-time copy.

use super::table::MemberRecord;
use super::{Entry, Key, KeyWriter, Keyspace, Millis, Table, copy_on_write};

/// A set of keys that exist in the database. It allocates nothing while it is empty.
#[derive(Clone, Default)]
pub struct BlessedKeys(Option<Box<BlessedIndex>>);

#[derive(Clone, Default)]
struct BlessedIndex {
    table: Table<MemberRecord>,
    volatile_key_count: usize,
    record_bytes: usize,
}

impl BlessedKeys {
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |index| index.table.len())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Returns the number of blessed keys with a TTL.
    pub(super) fn volatile_key_count(&self) -> usize {
        self.0.as_ref().map_or(0, |index| index.volatile_key_count)
    }

    /// Returns the size of the index in bytes.
    pub fn allocated_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |index| index.table.allocated_bytes() + index.record_bytes)
    }

    #[inline]
    pub fn contains(&self, key: Key) -> bool {
        self.0.as_ref().is_some_and(|index| index.table.get(key).is_some())
    }

    /// Like [`BlessedKeys::contains`] for the key of `entry`, which is hashed only if the set is not empty.
    #[inline]
    pub fn contains_entry(&self, entry: &Entry) -> bool {
        !self.is_empty() && self.contains(Key::new(entry.key()))
    }

    /// Prefetches the memory that looking up `keys` reads.
    pub(super) fn prefetch_keys(&self, keys: &[Key]) {
        if let Some(index) = &self.0 {
            keys.iter().for_each(|key| index.table.prefetch_bucket(key.hash));
            keys.iter().for_each(|key| _ = index.table.prefetch_item(key.hash));
        }
    }

    /// Adds or removes the key of `entry`, which has `key_hash`. Returns true if that is a change.
    pub(super) fn set_membership(&mut self, entry: &Entry, key_hash: u64, is_blessed: bool) -> bool {
        let key = Key { bytes: entry.key(), hash: key_hash };
        let position = self.0.as_ref().and_then(|index| index.table.find(key)).map(|(position, _)| position);
        if position.is_some() == is_blessed {
            return false;
        }
        let (index, volatile_key_count) = (self.0.get_or_insert_default(), usize::from(entry.expires_at().is_some()));
        let value_released_bytes = copy_on_write::get_released_bytes();
        if let Some(position) = position {
            index.record_bytes -= index.table.remove(position).allocated_bytes();
            index.volatile_key_count -= volatile_key_count;
            self.0.take_if(|index| index.table.is_empty());
        } else {
            let record = MemberRecord::new(key.bytes, b"", None);
            index.record_bytes += record.allocated_bytes();
            index.volatile_key_count += volatile_key_count;
            index.table.insert(key.hash, record);
        }
        // A segment that the index has left to a snapshot is not a piece of the value that is being written.
        copy_on_write::reset_released_bytes();
        copy_on_write::record_released_bytes(value_released_bytes);
        true
    }

    /// Must be called when `entry` is removed from the database.
    #[inline]
    pub(super) fn record_removal(&mut self, entry: &Entry) {
        #[cold]
        fn remove_key(blessed_keys: &mut BlessedKeys, entry: &Entry) {
            blessed_keys.set_membership(entry, super::hash_bytes(entry.key()), false);
        }
        if !self.is_empty() {
            remove_key(self, entry);
        }
    }

    /// Must be called when the expiry time of the existing `key` changes.
    #[inline]
    pub(super) fn record_expiry_change(&mut self, key: Key, old: Option<Millis>, new: Option<Millis>) {
        #[cold]
        fn update_count(index: &mut BlessedIndex, key: Key, has_ttl: bool) {
            if index.table.get(key).is_some() {
                index.volatile_key_count = index.volatile_key_count.strict_add_signed(if has_ttl { 1 } else { -1 });
            }
        }
        if old.is_some() != new.is_some()
            && let Some(index) = &mut self.0
        {
            update_count(index, key, new.is_some());
        }
    }

    /// Like [`Table::run_defrag_step`].
    pub(super) fn run_defrag_step(&mut self, cursor: u64) -> u64 {
        self.0.as_mut().map_or(0, |index| index.table.run_defrag_step(cursor, MemberRecord::relocate))
    }
}

impl Keyspace {
    /// Returns the next cursor and about `count` blessed keys of database `db`, with the guarantees of [`Table::scan`].
    /// Omits expired and hidden keys.
    pub fn scan_blessed_keys(&self, db: usize, cursor: u64, count: usize) -> (u64, Vec<&[u8]>) {
        let Some(index) = &self.databases[db].blessed_keys.0 else { return (0, Vec::new()) };
        let mut records = Vec::new();
        let next_cursor = index.table.scan(cursor, count, |_, record| records.push(record));
        let is_live = |key: &&[u8]| index.volatile_key_count == 0 || self.peek_entry(db, Key::new(key)).is_some();
        (
            next_cursor,
            records
                .into_iter()
                .map(|record| record.key())
                .filter(is_live)
                .filter(|key| !self.is_key_hidden(key))
                .collect(),
        )
    }
}

impl KeyWriter<'_> {
    /// Returns true if the key is protected from eviction.
    #[inline]
    pub fn is_blessed(&self) -> bool {
        self.keyspace.databases[self.db].blessed_keys.contains(self.key)
    }

    /// Sets whether the key, if it exists, is protected from eviction. Returns true if that is a change.
    #[inline]
    pub fn set_blessed(&mut self, is_blessed: bool) -> bool {
        let database = &mut self.keyspace.databases[self.db];
        (is_blessed || !database.blessed_keys.is_empty())
            && self.position.is_some_and(|position| {
                database.blessed_keys.set_membership(&database.table[position], self.key.hash, is_blessed)
            })
    }
}
