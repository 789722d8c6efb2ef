//! Hash values, which consist of [fields](super::fields).

mod codec;
mod descriptor;
mod template;
#[cfg(test)]
mod tests;

pub(super) use descriptor::DESCRIPTOR;
pub(super) use template::HashTemplates;
pub use template::read_template;

use super::fields::{self, Field, FieldLimits, FieldType, FieldWriter, FieldsRef};
use super::member_expiry::ExpiryTrigger;
use super::{Entry, ExpiryMode, ExpiryUpdate, Key, Keyspace, Millis, ValueType};
use crate::config::Config;

/// The [`FieldType`] of hashes.
#[derive(Clone, Copy, Default)]
pub struct HashType;

/// A read-only view of a hash that hides expired fields.
pub type HashRef<'a> = FieldsRef<'a, HashType>;
/// Exclusive write access to a key that holds a hash or does not exist.
pub type HashWriter<'a> = FieldWriter<'a, HashType>;
/// The maximum size of a packed hash.
pub type HashLimits = FieldLimits;

impl HashLimits {
    /// Reads the `hash-max-listpack-*` settings.
    #[inline]
    pub fn from_config(config: &Config) -> Self {
        Self {
            max_field_count: config.hash_max_listpack_entries,
            max_value_len: config.hash_max_listpack_value as usize,
        }
    }
}

impl FieldType for HashType {
    const VALUE_TYPE: ValueType = ValueType::Hash;
    const HAS_VALUES: bool = true;
    type Limits = HashLimits;

    #[inline]
    fn read_limits(config: &Config) -> HashLimits {
        HashLimits::from_config(config)
    }

    #[inline]
    fn find_expiry(entry: &Entry, name: Key) -> Option<Option<Millis>> {
        HashRef::new(entry, Millis::MIN).get(name).map(|field| field.expires_at)
    }

    #[inline]
    fn set_member(entry: &mut Entry, name: Key, value: &[u8], expiry: ExpiryUpdate, limits: HashLimits) -> bool {
        set_field(entry, name, value, expiry, limits)
    }

    #[inline]
    fn remove_member(entry: &mut Entry, name: Key) -> bool {
        fields::remove_field::<Self>(entry, name)
    }

    fn enable_expiry(entry: &mut Entry, _limits: HashLimits) {
        if !entry.encoding_flag() && !entry.packed().is_empty() {
            fields::add_expiry_times(entry);
        }
        entry.set_encoding_flag(true);
    }
}

/// Sets the field `name` of the hash in `entry`, and returns true if the field is new.
#[inline]
pub fn set_field(entry: &mut Entry, name: Key, value: &[u8], expiry: ExpiryUpdate, limits: HashLimits) -> bool {
    if let ExpiryUpdate::At(_) = expiry {
        HashType::enable_expiry(entry, limits);
    }
    fields::set_field::<HashType>(entry, name, value, expiry, limits)
}

impl HashWriter<'_> {
    /// Returns the field `name`, unless it has expired.
    #[inline]
    pub fn get(&self, name: Key) -> Option<Field<'_>> {
        HashRef::new(self.key_writer.entry()?, self.get_expiry_cutoff()).get(name)
    }

    /// Converts the hash to the large encoding in advance if `field_count` fields would exceed the packed limit.
    #[inline]
    pub fn reserve(&mut self, field_count: usize) {
        if field_count > self.limits.max_field_count {
            self.edit_or_create_entry(|entry| _ = fields::convert_to_table::<HashType>(entry));
        }
    }
}

impl Keyspace {
    /// Looks up the field `name` for reading, and deletes it if it has expired. Returns `None` if `key` is not a hash.
    #[inline]
    pub fn lookup_hash_field(&mut self, db: usize, key: Key, name: Key) -> Option<Field<'_>> {
        let mut position = self.find_and_update_stats(db, key)?;
        let min_expires_at = self.touch_entry(db, position).check_type(ValueType::Hash).ok()?.min_member_expires_at();
        if min_expires_at < self.now && self.expiry_mode == ExpiryMode::Remove {
            position = self.expire_named_fields::<HashType>(db, position, ExpiryTrigger::MemberLookup, [name])?;
        }
        HashRef::new(&self.databases[db].table[position], self.get_expiry_cutoff()).get(name)
    }
}
