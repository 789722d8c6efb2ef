//! The write path for hashes and sets.

use super::{FieldType, is_live, set_expires_at};
use crate::store::member_expiry::ExpiryTrigger;
use crate::store::{Entry, Event, ExpiryMode, ExpiryUpdate, Key, KeyWriter, Millis, WrongType};

/// Exclusive write access to a key that holds a value of type `T` or does not exist. After a modification, call
/// [`FieldWriter::signal_modified`] or [`FieldWriter::signal_fields_modified`].
///
/// Expired fields must be deleted before any modification, so that the deletions precede it in the change log.
pub struct FieldWriter<'a, T: FieldType> {
    pub(in crate::store) key_writer: KeyWriter<'a>,
    pub(in crate::store) limits: T::Limits,
}

impl<'a, T: FieldType> FieldWriter<'a, T> {
    /// Returns an error if the key holds another value type.
    #[inline(always)]
    pub fn new(key_writer: KeyWriter<'a>, limits: T::Limits) -> Result<Self, WrongType> {
        key_writer.get(T::VALUE_TYPE)?;
        Ok(Self { key_writer, limits })
    }

    /// Returns false if no field has expired.
    #[inline(always)]
    pub fn may_have_expired_fields(&self) -> bool {
        let entry = self.key_writer.entry().filter(|entry| entry.encoding_flag());
        entry.is_some_and(|entry| entry.min_member_expires_at() < self.get_expiry_cutoff())
    }

    /// Deletes the expired fields among `names`.
    #[inline(always)]
    pub fn expire_fields<'k>(&mut self, names: impl IntoIterator<Item = Key<'k>>) {
        self.expire_named_fields(names, ExpiryTrigger::Command);
    }

    /// Like [`FieldWriter::expire_fields`], but may leave the key empty. The caller must then set a field.
    #[inline(always)]
    pub fn expire_fields_before_set<'k>(&mut self, names: impl IntoIterator<Item = Key<'k>>) {
        self.expire_named_fields(names, ExpiryTrigger::Overwrite);
    }

    #[inline(always)]
    fn expire_named_fields<'k>(&mut self, names: impl IntoIterator<Item = Key<'k>>, trigger: ExpiryTrigger) {
        if self.may_have_expired_fields() {
            let KeyWriter { keyspace, db, position, .. } = &mut self.key_writer;
            *position = position.and_then(|position| keyspace.expire_named_fields::<T>(*db, position, trigger, names));
        }
    }

    /// Deletes expired fields, up to a limit that bounds the latency. A writable replica deletes none.
    pub fn expire_some_fields(&mut self) {
        if self.key_writer.keyspace.expiry_mode == ExpiryMode::Remove {
            self.run_expiry_steps(ExpiryTrigger::Command);
        }
    }

    /// Deletes all expired fields.
    pub fn expire_all_fields(&mut self) {
        self.run_expiry_steps(ExpiryTrigger::ExhaustiveCommand);
    }

    fn run_expiry_steps(&mut self, trigger: ExpiryTrigger) {
        if self.may_have_expired_fields() {
            let KeyWriter { keyspace, db, position, .. } = &mut self.key_writer;
            *position = position.and_then(|position| keyspace.run_member_expiry_steps(*db, position, trigger).0);
        }
    }

    pub fn key_writer(&mut self) -> &mut KeyWriter<'a> {
        &mut self.key_writer
    }

    /// Returns true if the key exists.
    #[inline]
    pub fn key_exists(&self) -> bool {
        self.key_writer.position.is_some()
    }

    #[inline]
    pub(in crate::store) fn get_expiry_cutoff(&self) -> Millis {
        self.key_writer.keyspace.get_expiry_cutoff()
    }

    /// Returns `None` if the field `name` does not exist or has expired, and otherwise its expiry time.
    #[inline]
    pub fn find_expiry(&self, name: Key) -> Option<Option<Millis>> {
        T::find_expiry(self.key_writer.entry()?, name).filter(|&it| is_live(it, self.get_expiry_cutoff()))
    }

    #[inline(always)]
    pub(in crate::store) fn edit_entry<R>(&mut self, edit: impl FnOnce(&mut Entry) -> R) -> Option<R> {
        let (db, position) = (self.key_writer.db, self.key_writer.position?);
        self.key_writer.keyspace.begin_value_edit(db, position, T::VALUE_TYPE);
        Some(self.key_writer.keyspace.databases[db].edit_collection(position, edit))
    }

    #[inline(always)]
    pub(in crate::store) fn edit_or_create_entry<R>(&mut self, edit: impl FnOnce(&mut Entry) -> R) -> R {
        if self.key_writer.position.is_none() {
            self.key_writer.get_or_create_mut(T::VALUE_TYPE).expect("a missing key cannot have the wrong type");
        }
        self.edit_entry(edit).expect("the key was just created")
    }

    /// Prepares the value for TTLs, which changes its OBJECT ENCODING if it is packed.
    pub fn enable_field_expiry(&mut self) {
        let limits = self.limits;
        self.edit_entry(|entry| T::enable_expiry(entry, limits));
    }

    /// Sets the field `name`, creating the key if required. Returns true if the field is new.
    #[inline]
    pub fn set(&mut self, name: Key, value: &[u8], expiry: ExpiryUpdate) -> bool {
        let limits = self.limits;
        self.edit_or_create_entry(|entry| T::set_member(entry, name, value, expiry, limits))
    }

    /// Removes the field `name`, even if it has expired. Returns true if it existed.
    #[inline]
    pub fn remove(&mut self, name: Key) -> bool {
        self.edit_entry(|entry| T::remove_member(entry, name)) == Some(true)
    }

    /// Sets or clears the expiry time of the field `name`, if it exists. An expiry time in the past deletes the field.
    pub fn set_field_expires_at(&mut self, name: Key, expires_at: Option<Millis>) {
        if expires_at.is_some_and(|expires_at| self.is_already_expired(expires_at)) {
            self.key_writer.keyspace.stats.expired_members += u64::from(self.remove(name));
            return;
        }
        let limits = self.limits;
        self.edit_entry(|entry| {
            if expires_at.is_some() {
                T::enable_expiry(entry, limits);
            }
            if entry.encoding_flag() {
                set_expires_at::<T>(entry, name, expires_at);
            }
        });
    }

    /// Returns true if [`FieldWriter::set_field_expires_at`] with `expires_at` would delete the field.
    pub fn is_already_expired(&self, expires_at: Millis) -> bool {
        self.key_writer.keyspace.is_already_expired(expires_at)
    }

    /// Returns true if [`FieldWriter::signal_fields_modified`] uses its `names`.
    #[inline]
    pub fn are_subkeys_recorded(&self) -> bool {
        self.key_writer.keyspace.key_events.are_subkeys_recorded(T::VALUE_TYPE.descriptor().event_class)
    }

    /// Like [`FieldWriter::signal_modified`], and reports `names` in subkey notifications.
    #[inline]
    pub fn signal_fields_modified<'k>(&mut self, event: Event, names: impl IntoIterator<Item = Key<'k>>) {
        self.key_writer.keyspace.key_events.record_subkeys(event.class, names.into_iter().map(|name| name.bytes));
        self.signal_modified(event);
    }

    /// Like [`FieldWriter::signal_fields_modified`], for the second event of one change.
    pub fn signal_second_event<'k>(&mut self, event: Event, names: impl IntoIterator<Item = Key<'k>>) {
        self.signal_fields_modified(event, names);
        self.key_writer.keyspace.change_count -= 1;
    }

    /// Records a modification as `event`. Deletes the key if its collection has become empty.
    #[inline]
    pub fn signal_modified(&mut self, event: Event) {
        self.key_writer.signal_modified(event);
    }
}
