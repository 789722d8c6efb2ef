//! The write path: every modification that a command makes to a key goes through a [`KeyWriter`].
//!
//! A command handler edits the value and specifies the event. The writer looks up the key once, counts and indexes
//! expiry times, updates the size histograms, deletes a collection that has become empty, queues large values for lazy
//! free, and records the key event.

use std::sync::Arc;

use super::keyspace::LAZY_FREE_THRESHOLD;
use super::module_value::DbKeyRef;
use super::size_histograms::{ValueSize, is_same_bin};
use super::sorted_set::has_deferred_removals;
use super::string::LargeString;
use super::table::EntryPosition;
use super::{
    Database, Entry, Event, EventClass, Key, KeyEvent, Keyspace, Millis, Object, ValueType, WrongType, copy_on_write,
    retention,
};
use crate::protocol::{BytesRef, MIN_SHARED_BYTES};
use crate::rdb::RdbFeatures;

/// Approximate maximum size of one allocation in a detached part of a value: a full list chunk.
const MAX_BYTES_PER_ALLOCATION: usize = 8 * 1024;

/// How overwriting a value affects the key's expiry time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpiryUpdate {
    /// The expiry time is unchanged.
    Keep,
    /// The TTL is removed.
    Clear,
    /// The key expires at this time.
    At(Millis),
}

impl ExpiryUpdate {
    /// Returns the expiry time that replaces `old_expires_at`.
    #[inline]
    pub fn apply_to(self, old_expires_at: Option<Millis>) -> Option<Millis> {
        match self {
            Self::Keep => old_expires_at,
            Self::Clear => None,
            Self::At(expires_at) => Some(expires_at),
        }
    }
}

/// Exclusive write access to one key, which may or may not exist. After a modification, call
/// [`KeyWriter::signal_modified`].
pub struct KeyWriter<'a> {
    pub(super) keyspace: &'a mut Keyspace,
    pub(super) db: usize,
    pub(super) key: Key<'a>,
    pub(super) position: Option<EntryPosition>,
    /// `is_new_key` and `old_and_new_type` are reported in the next [`KeyEvent`].
    is_new_key: bool,
    old_and_new_type: Option<(ValueType, ValueType)>,
}

impl Keyspace {
    /// Looks up `key` for modification.
    #[inline(always)]
    pub fn lookup_write<'a>(&'a mut self, db: usize, key: Key<'a>) -> KeyWriter<'a> {
        let position = self.find_live_key(db, key, true);
        if let Some(position) = position {
            self.capture_before_write(db, position);
            self.touch_entry(db, position);
        }
        copy_on_write::reset_released_bytes();
        KeyWriter { keyspace: self, db, key, position, is_new_key: false, old_and_new_type: None }
    }

    /// Removes the entry at `position` from database `db`. Every removal of a single key goes through this function.
    #[inline]
    pub(super) fn unlink_entry(&mut self, db: usize, position: EntryPosition) -> Entry {
        self.end_value_edit();
        self.capture_before_write(db, position);
        let database = &mut self.databases[db];
        let entry = database.table.remove(position);
        database.size_histograms.remove_entry(&entry);
        database.update_expiry_stats(entry.expires_at(), None);
        database.blessed_keys.record_removal(&entry);
        database.feature_counts.update(entry.get_rdb_features(), RdbFeatures::empty());
        entry
    }
}

impl KeyWriter<'_> {
    /// Returns the key's entry, of any value type.
    #[inline]
    pub fn entry(&self) -> Option<&Entry> {
        self.position.map(|position| &self.keyspace.databases[self.db].table[position])
    }

    /// Returns the key's entry, or an error if its type is not `value_type`.
    #[inline]
    pub fn get(&self, value_type: ValueType) -> Result<Option<&Entry>, WrongType> {
        self.entry().map(|entry| entry.check_type(value_type)).transpose()
    }

    /// Like [`KeyWriter::get`], for modifying the value.
    #[inline]
    pub fn get_mut(&mut self, value_type: ValueType) -> Result<Option<&mut Entry>, WrongType> {
        self.get(value_type)?;
        Ok(self.position.map(|position| self.edit_value(position, value_type)))
    }

    /// Like [`KeyWriter::get_mut`], but creates a missing key with an empty packed value. A collection that stays empty
    /// is removed again without an event.
    #[inline]
    pub fn get_or_create_mut(&mut self, value_type: ValueType) -> Result<&mut Entry, WrongType> {
        self.get(value_type)?;
        let position = self.position.unwrap_or_else(|| {
            self.insert(Entry::new(self.key.bytes, value_type, b"", None), ValueSize(value_type, 0))
        });
        Ok(self.edit_value(position, value_type))
    }

    /// Like [`KeyWriter::get_or_create_mut`], for a type whose values are always objects of type `T`.
    #[inline]
    pub fn get_or_create_object<T: Object>(
        &mut self,
        value_type: ValueType,
        create_object: impl FnOnce() -> T,
    ) -> Result<&mut T, WrongType> {
        self.get(value_type)?;
        let position = self
            .position
            .unwrap_or_else(|| self.insert_any(Entry::with_object(self.key.bytes, Box::new(create_object()), None)));
        Ok(self.edit_value(position, value_type).as_object_mut().expect("every value of value_type is a T"))
    }

    #[inline]
    fn get_entry_mut(&mut self, position: EntryPosition) -> &mut Entry {
        &mut self.keyspace.databases[self.db].table[position]
    }

    /// Returns the entry at `position`, which has the type `value_type`, for an in-place modification of its value.
    #[inline(always)]
    fn edit_value(&mut self, position: EntryPosition, value_type: ValueType) -> &mut Entry {
        self.keyspace.begin_value_edit(self.db, position, value_type);
        self.get_entry_mut(position)
    }

    fn insert_any(&mut self, entry: Entry) -> EntryPosition {
        let size = entry.get_value_size();
        self.insert(entry, size)
    }

    /// Inserts `entry`, whose type and length the caller knows to be `size`.
    #[inline]
    fn insert(&mut self, mut entry: Entry, size: ValueSize) -> EntryPosition {
        // A moved or restored entry keeps its LRU bits.
        if entry.lru_bits() == 0 {
            entry.set_lru_bits(self.keyspace.get_access_clock().get_initial_lru_bits());
        }
        let database = &mut self.keyspace.databases[self.db];
        entry.set_snapshot_mark(database.get_captured_mark(self.key));
        database.update_expiry_stats(None, entry.expires_at());
        database.feature_counts.update(RdbFeatures::empty(), entry.get_rdb_features());
        database.size_histograms.add_entry(&entry, size);
        self.is_new_key = true;
        *self.position.insert(database.table.insert(self.key.hash, entry))
    }

    /// Inserts `entry`, which must have this key, or replaces the existing entry of any type. The expiry time is that
    /// of `entry`.
    pub fn set_entry(&mut self, mut entry: Entry) {
        debug_assert_eq!(entry.key(), self.key.bytes);
        if has_deferred_removals(&entry) {
            self.schedule_deferred_removals();
        }
        self.keyspace.databases[self.db].producer_expiry_schedule.add_entry(&entry);
        let Some(position) = self.position else {
            self.insert_any(entry);
            return;
        };
        self.keyspace.end_value_edit();
        entry.set_lru_bits(self.get_entry_mut(position).lru_bits());
        let (value_type, expires_at) = (entry.value_type(), entry.expires_at());
        let database = &mut self.keyspace.databases[self.db];
        entry.set_snapshot_mark(database.get_captured_mark(self.key));
        database.size_histograms.add_entry(&entry, entry.get_value_size());
        let old_entry = database.table.replace(position, entry);
        database.size_histograms.remove_entry(&old_entry);
        database.update_expiry_stats(old_entry.expires_at(), expires_at);
        database.blessed_keys.record_expiry_change(self.key, old_entry.expires_at(), expires_at);
        database.feature_counts.update(old_entry.get_rdb_features(), database.table[position].get_rdb_features());
        self.old_and_new_type = Some((old_entry.value_type(), value_type));
        self.keyspace.free_entry(self.db, old_entry, self.keyspace.lazy_free_options.on_server_del);
    }

    /// Replaces or removes the entry and its blessing, without recording a change. A large old value is always freed on
    /// a BIO thread.
    pub(super) fn install_entry(&mut self, entry: Option<Entry>, is_blessed: bool) {
        if let Some(old_entry) = self.take_entry() {
            self.keyspace.free_entry(self.db, old_entry, true);
        }
        entry.into_iter().for_each(|entry| self.set_entry(entry));
        self.set_blessed(is_blessed);
        self.is_new_key = false;
    }

    /// Overwrites the key with a command's `result` and records `event`. An empty `result` deletes the key.
    pub fn store_result(&mut self, result: Entry, event: Event) {
        if result.is_empty_collection() {
            self.delete_key();
        } else {
            self.set_entry(result);
            self.signal_modified(event);
        }
    }

    /// Overwrites the key, of any type, with the string `value`. A short string reuses the existing allocation if
    /// possible.
    #[inline]
    pub fn set_string(&mut self, value: BytesRef, expiry: ExpiryUpdate) {
        if value.len() >= MIN_SHARED_BYTES {
            let expires_at = expiry.apply_to(self.entry().and_then(Entry::expires_at));
            let large_string = Box::new(LargeString(value.to_bytes()));
            return self.set_entry(Entry::with_object(self.key.bytes, large_string, expires_at));
        }
        let Some(position) = self.position else {
            let entry = Entry::new(self.key.bytes, ValueType::String, &value, expiry.apply_to(None));
            self.insert(entry, ValueSize(ValueType::String, value.len()));
            return;
        };
        let entry = self.count_string_overwrite(position, value.len());
        let (old_type, old_expires_at, old_features) =
            (entry.value_type(), entry.expires_at(), entry.get_rdb_features());
        let expires_at = expiry.apply_to(old_expires_at);
        let old_object = entry.overwrite(ValueType::String, &value, expires_at);
        self.old_and_new_type = Some((old_type, ValueType::String));
        self.record_expiry_change(position, old_expires_at, expires_at);
        self.keyspace.databases[self.db].feature_counts.update(old_features, RdbFeatures::empty());
        if let Some(value) = old_object.as_ref().and_then(|object| object.as_module_value()) {
            value.notify_unlink(DbKeyRef { db: self.db, key: self.key.bytes });
        }
        self.keyspace.free_object(old_object, self.keyspace.lazy_free_options.on_server_del);
    }

    /// Like [`KeyWriter::get_or_create_mut`] but faster, for a string that the caller must set to `new_len` bytes.
    #[inline]
    pub fn get_string_for_overwrite(&mut self, new_len: usize) -> Result<&mut Entry, WrongType> {
        let Some(position) = self.position else { return self.get_or_create_mut(ValueType::String) };
        self.get(ValueType::String)?;
        Ok(self.count_string_overwrite(position, new_len))
    }

    /// Counts the entry at `position` as a string of `new_len` bytes, and returns it for being overwritten with one.
    #[inline(always)]
    fn count_string_overwrite(&mut self, position: EntryPosition, new_len: usize) -> &mut Entry {
        self.keyspace.end_value_edit();
        let Database { table, size_histograms, .. } = &mut self.keyspace.databases[self.db];
        let entry = &mut table[position];
        if !entry.get_packed_string_len().is_some_and(|old_len| is_same_bin(old_len, new_len)) {
            size_histograms.replace_with_string(entry, new_len);
        }
        entry
    }

    /// Sets or clears the expiry time of the key, if it exists.
    #[inline]
    pub fn set_expires_at(&mut self, expires_at: Option<Millis>) {
        if let Some(position) = self.position {
            let entry = self.get_entry_mut(position);
            let old_expires_at = entry.expires_at();
            entry.set_expires_at(expires_at);
            self.record_expiry_change(position, old_expires_at, expires_at);
        }
    }

    #[inline]
    fn record_expiry_change(
        &mut self,
        position: EntryPosition,
        old_expires_at: Option<Millis>,
        new_expires_at: Option<Millis>,
    ) {
        let database = &mut self.keyspace.databases[self.db];
        database.update_expiry_stats(old_expires_at, new_expires_at);
        database.blessed_keys.record_expiry_change(self.key, old_expires_at, new_expires_at);
        if new_expires_at.is_some_and(|new| old_expires_at.is_none_or(|old| new < old)) {
            database.table.update_expiry_index(position);
        }
    }

    /// Removes the key and returns its entry, for reinsertion under another key or database.
    #[inline]
    pub fn take_entry(&mut self) -> Option<Entry> {
        self.position.take().map(|position| self.keyspace.unlink_entry(self.db, position))
    }

    /// Deletes the key and records a `del` event. Returns true if the key existed.
    #[inline]
    pub fn delete_key(&mut self) -> bool {
        self.delete_key_with_lazy_free(self.keyspace.lazy_free_options.on_server_del)
    }

    /// Like [`KeyWriter::delete_key`], with `lazy` selecting whether a large value is freed on a BIO thread.
    #[inline]
    pub fn delete_key_with_lazy_free(&mut self, lazy: bool) -> bool {
        self.delete_key_with_event(Event::DEL, lazy)
    }

    /// Like [`KeyWriter::delete_key_with_lazy_free`], but records `event`.
    #[inline]
    pub fn delete_key_with_event(&mut self, event: Event, lazy: bool) -> bool {
        let Some(entry) = self.take_entry() else { return false };
        self.keyspace.free_entry(self.db, entry, lazy);
        self.record_key_event(event);
        true
    }

    /// Records a modification as `event`. Deletes the key if its collection has become empty.
    #[inline(always)]
    pub fn signal_modified(&mut self, event: Event) {
        self.record_key_event(event);
        if event.class != EventClass::STRING
            && self.keyspace.end_value_edit().is_none_or(|length| length == 0)
            && self.entry().is_some_and(Entry::is_empty_collection)
        {
            self.delete_key();
            // The deletion is part of the same change.
            self.keyspace.change_count -= 1;
        }
    }

    /// Records a modification that WATCH, tracking and notifications do not see.
    #[inline]
    pub fn signal_modified_without_event(&mut self) {
        self.count_change();
        self.keyspace.key_events.record_silent_event(self.db, self.key.bytes);
    }

    #[inline]
    fn count_change(&mut self) {
        self.keyspace.commit_tracker.record_key_change(self.key.hash);
        self.keyspace.change_count += 1;
        self.record_modification_time();
    }

    /// Drops `part`, which was removed from the value. Uses a BIO thread if lazy free is enabled and `free_effort` is
    /// high.
    #[inline]
    pub fn free_detached_part(&mut self, free_effort: usize, part: impl Send + 'static) {
        if self.keyspace.lazy_free_options.on_server_del && free_effort > LAZY_FREE_THRESHOLD {
            let bytes = free_effort * MAX_BYTES_PER_ALLOCATION;
            copy_on_write::record_released_bytes(bytes);
            self.keyspace.lazy_free_queue.push(bytes, part);
        }
    }

    /// Drops `object`, which was the key's value until [`Entry::set_object`] replaced it. Uses a BIO thread if lazy
    /// free is enabled and the object is large.
    pub fn free_replaced_object(&mut self, object: Arc<dyn Object>) {
        self.keyspace.free_object(Some(object), self.keyspace.lazy_free_options.on_server_del);
    }

    /// Schedules this key's sorted set for [`Keyspace::process_deferred_removals`], which completes a large range
    /// removal.
    #[cold]
    pub fn schedule_deferred_removals(&mut self) {
        self.keyspace.keys_pending_cleanup.insert((self.db, self.key.bytes.into()));
    }

    #[inline]
    fn record_key_event(&mut self, event: Event) {
        let key_event = KeyEvent {
            db: self.db,
            event,
            is_new_key: self.is_new_key,
            old_and_new_type: self.old_and_new_type.take(),
        };
        self.is_new_key = false;
        self.count_change();
        self.keyspace.key_events.record_event(self.key.bytes, key_event);
    }
}

impl Drop for KeyWriter<'_> {
    /// Removes a key that was created but never signalled as modified: its command failed or added no element.
    /// Accounts for the shared pieces that the write released.
    #[inline]
    fn drop(&mut self) {
        self.keyspace.end_value_edit();
        if self.is_new_key {
            self.take_entry();
        }
        if copy_on_write::get_released_bytes() != 0 {
            retention::record_write(self.entry());
        }
    }
}
