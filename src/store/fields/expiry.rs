//! Field expiry: the functions of a [`MemberExpiry`](crate::store::MemberExpiry), and lazy expiry by name.

use super::packed::{self, PackedFields};
use super::{FieldTable, FieldType, FieldsRef, is_live};
use crate::store::member_expiry::{ExpiryTimeVisitor, ExpiryTrigger, MemberRemovedCallback};
use crate::store::table::EntryPosition;
use crate::store::{Entry, ExpiryMode, Key, Keyspace, Millis};

pub fn get_min_expires_at<T: FieldType>(entry: &Entry) -> Millis {
    FieldsRef::<T>::new(entry, Millis::MIN).min_expires_at()
}

pub fn visit_expiry_times<T: FieldType>(entry: &Entry, visit: ExpiryTimeVisitor) {
    for field in FieldsRef::<T>::new(entry, Millis::MIN).iter() {
        field.expires_at.inspect(|&expires_at| visit(field.name, expires_at));
    }
}

/// Removes at most one field whose expiry time is before `now`, and passes its key and name to `on_removed`.
pub fn remove_next_expired<T: FieldType>(entry: &mut Entry, now: Millis, on_removed: MemberRemovedCallback) {
    if let Some(field_table) = entry.as_object_mut::<FieldTable<T>>() {
        field_table.remove_next_expired(now).inspect(|record| on_removed(entry.key(), record.key()));
    } else if let Some(index) = PackedFields::from_entry(entry).find_first_expired(now) {
        on_removed(entry.key(), PackedFields::from_entry(entry).get_field(index).name);
        packed::remove_field(entry, index);
    }
}

impl Keyspace {
    /// Deletes the member `name` if it has expired, for a read of `key` whose type is `T`. A replica does not delete
    /// it.
    #[cold]
    pub fn expire_member<T: FieldType>(&mut self, db: usize, key: Key, name: Key) {
        if let Some(position) = self.find_collection_to_expire(db, key) {
            self.expire_named_fields::<T>(db, position, ExpiryTrigger::MemberLookup, [name]);
        }
    }

    /// Like [`Keyspace::expire_member`], with one event for all of `names`.
    #[cold]
    pub fn expire_named_members<'k, T: FieldType>(
        &mut self,
        db: usize,
        key: Key,
        names: impl IntoIterator<Item = Key<'k>>,
    ) {
        if let Some(position) = self.find_collection_to_expire(db, key) {
            self.expire_named_fields::<T>(db, position, ExpiryTrigger::Command, names);
        }
    }

    /// Deletes expired members for a read of `key`, up to a limit that bounds the latency. A replica deletes none.
    #[cold]
    pub fn expire_some_members(&mut self, db: usize, key: Key) {
        if let Some(position) = self.find_collection_to_expire(db, key) {
            self.run_member_expiry_steps(db, position, ExpiryTrigger::Command);
        }
    }

    fn find_collection_to_expire(&self, db: usize, key: Key) -> Option<EntryPosition> {
        let (position, entry) = self.find_entry(db, key)?;
        (self.expiry_mode == ExpiryMode::Remove && entry.min_member_expires_at() < self.now).then_some(position)
    }

    /// Deletes the expired fields among `names`. Returns the position of the collection, or `None` if it became empty
    /// and was deleted.
    #[cold]
    pub(in crate::store) fn expire_named_fields<'k, T: FieldType>(
        &mut self,
        db: usize,
        position: EntryPosition,
        trigger: ExpiryTrigger,
        names: impl IntoIterator<Item = Key<'k>>,
    ) -> Option<EntryPosition> {
        let expiry_cutoff = self.get_expiry_cutoff();
        self.delete_members_and_propagate(db, position, trigger, |entry, on_removed| {
            for name in names {
                if !is_live(T::find_expiry(entry, name).flatten(), expiry_cutoff) {
                    T::remove_member(entry, name);
                    on_removed(entry.key(), name.bytes);
                }
            }
        })
    }
}
