//! Member TTLs: the [`FieldType`] of sets, and the reads of volatile sets. Those are not inlined, which keeps the code
//! for other sets small.

use std::mem;

use super::{SetEncoding, SetLimits, SetMut, SetRef, integers, strings};
use crate::config::Config;
use crate::protocol::number::parse_i64;
use crate::store::fields::{self, FieldType, FieldWriter, FieldsRef};
use crate::store::{Entry, ExpiryUpdate, Key, Millis, ValueType};

/// The [`FieldType`] of sets.
#[derive(Clone, Copy, Default)]
pub struct SetType;

/// Exclusive write access to a key that holds a set or does not exist.
pub type SetWriter<'a> = FieldWriter<'a, SetType>;

impl FieldType for SetType {
    const VALUE_TYPE: ValueType = ValueType::Set;
    const HAS_VALUES: bool = false;
    type Limits = SetLimits;

    #[inline]
    fn read_limits(config: &Config) -> SetLimits {
        SetLimits::from_config(config)
    }

    #[inline]
    fn find_expiry(entry: &Entry, member: Key) -> Option<Option<Millis>> {
        let set = SetRef::from_entry(entry);
        match set.as_fields() {
            Some(fields) => fields.get(member).map(|field| field.expires_at),
            None => set.contains(member).then_some(None),
        }
    }

    fn set_member(entry: &mut Entry, member: Key, _value: &[u8], expiry: ExpiryUpdate, limits: SetLimits) -> bool {
        if let ExpiryUpdate::At(_) = expiry {
            Self::enable_expiry(entry, limits);
        } else if !entry.encoding_flag() {
            return SetMut::from_entry(entry, limits).insert(member);
        }
        fields::set_field::<Self>(entry, member, b"", expiry, limits.to_field_limits())
    }

    #[inline]
    fn remove_member(entry: &mut Entry, member: Key) -> bool {
        match SetRef::from_entry(entry).0 {
            SetEncoding::Integers(numbers) => parse_i64(member.bytes)
                .and_then(|number| numbers.binary_search(number).ok())
                .map(|index| integers::remove_integer(entry, index))
                .is_some(),
            SetEncoding::Strings(members) => {
                members.find_range(member).map(|byte_range| strings::remove_member(entry, byte_range)).is_some()
            }
            SetEncoding::LargeSet(_) | SetEncoding::Volatile(..) => fields::remove_field::<Self>(entry, member),
        }
    }

    fn enable_expiry(entry: &mut Entry, limits: SetLimits) {
        if entry.encoding_flag() || entry.as_dyn_object().is_some() || entry.packed().is_empty() {
            return entry.set_encoding_flag(true);
        }
        let old_entry = entry.clone_shallow();
        entry.set_packed(b"");
        entry.set_encoding_flag(true);
        for member in SetRef::from_entry(&old_entry).iter() {
            fields::set_field::<Self>(entry, Key::new(&member), b"", ExpiryUpdate::Keep, limits.to_field_limits());
        }
    }
}

impl SetWriter<'_> {
    /// Returns a view of the set, which is empty if the key does not exist.
    #[inline]
    pub fn as_view(&self) -> SetRef<'_> {
        self.key_writer.entry().map(|entry| SetRef::new(entry, self.get_expiry_cutoff())).unwrap_or_default()
    }

    /// Calls `edit` on the set, if the key exists.
    #[inline(always)]
    pub fn edit<R>(&mut self, edit: impl FnOnce(&mut SetMut) -> R) -> Option<R> {
        let limits = self.limits;
        self.edit_entry(|entry| edit(&mut SetMut::from_entry(entry, limits)))
    }

    /// Calls `edit` on the set, creating the key if required.
    #[inline(always)]
    pub fn edit_or_create<R>(&mut self, edit: impl FnOnce(&mut SetMut) -> R) -> R {
        let limits = self.limits;
        self.edit_or_create_entry(|entry| edit(&mut SetMut::from_entry(entry, limits)))
    }

    /// Like [`SetWriter::edit`], with the keyspace's random number generator.
    #[inline(always)]
    pub fn edit_with_rng<R>(&mut self, edit: impl FnOnce(&mut SetMut, &mut fastrand::Rng) -> R) -> Option<R> {
        let mut rng = mem::replace(&mut self.key_writer.keyspace.rng, fastrand::Rng::with_seed(0));
        let result = self.edit(|set| edit(set, &mut rng));
        self.key_writer.keyspace.rng = rng;
        result
    }
}

#[inline(never)]
pub fn count_members(entry: &Entry) -> usize {
    FieldsRef::<SetType>::new(entry, Millis::MIN).len()
}

#[inline(never)]
pub fn contains_member(entry: &Entry, expiry_cutoff: Millis, member: Key) -> bool {
    FieldsRef::<SetType>::new(entry, expiry_cutoff).get(member).is_some()
}

#[inline(never)]
pub fn iter_members(entry: &Entry, expiry_cutoff: Millis) -> Box<dyn Iterator<Item = &[u8]> + '_> {
    Box::new(FieldsRef::<SetType>::new(entry, expiry_cutoff).iter().map(|field| field.name))
}
