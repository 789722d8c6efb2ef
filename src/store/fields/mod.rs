//! *Fields*: distinct names, each with a value and an optional expiry time. They represent a hash, and, with empty
//! values, a set whose members can have TTLs.
//!
//! A few fields are packed in their entry (`packed.rs`). More are a table of records (`table.rs`), which is never
//! converted back. [`FieldsRef`] reads both encodings, and the functions in this file modify both. Commands write
//! through a [`FieldWriter`], which keeps the database's expiry index consistent; `expiry.rs` deletes expired fields.
//!
//! The entry's encoding flag is set if a field has, or ever had, a TTL. If it is clear, field expiry is not checked.

pub(super) mod codec;
pub(super) mod expiry;
mod packed;
mod table;
mod writer;

use packed::PackedFields;
pub(super) use packed::{add_expiry_times, prefetch_field, should_prefetch_by_field};
pub(super) use table::FieldTable;
pub use writer::FieldWriter;

use super::{Entry, ExpiryUpdate, Key, Millis, NEVER, ValueType};
use crate::config::Config;

/// The largest field expiry time that Redis supports, and therefore the largest that can be sent to Redis.
pub const MAX_FIELD_EXPIRES_AT: Millis = (1 << 46) - 1;

/// A value type whose members can have TTLs. While the encoding flag of a value is clear, the type may use encodings of
/// its own instead of fields, and the functions of this trait accept those too.
pub trait FieldType: Copy + Default + Send + Sync + 'static {
    const VALUE_TYPE: ValueType;
    /// False if the values of all fields are empty.
    const HAS_VALUES: bool;
    /// The maximum size of a packed value.
    type Limits: Copy;

    fn read_limits(config: &Config) -> Self::Limits;

    /// Returns `None` if the member `name` does not exist, and otherwise its expiry time, even if that has passed.
    fn find_expiry(entry: &Entry, name: Key) -> Option<Option<Millis>>;

    /// Sets the member `name` to `value`, and returns true if it is new.
    fn set_member(entry: &mut Entry, name: Key, value: &[u8], expiry: ExpiryUpdate, limits: Self::Limits) -> bool;

    /// Removes the member `name`, even if it has expired. Returns true if it existed.
    fn remove_member(entry: &mut Entry, name: Key) -> bool;

    /// Converts the value to fields that can have expiry times, and sets its encoding flag.
    fn enable_expiry(entry: &mut Entry, limits: Self::Limits);
}

/// The maximum size of packed fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct FieldLimits {
    pub max_field_count: usize,
    /// The maximum length of a field name or value.
    pub max_value_len: usize,
}

/// One field. The value of a set member is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    pub expires_at: Option<Millis>,
}

#[derive(Clone, Copy)]
enum FieldEncoding<'a, T> {
    Packed(PackedFields<'a>),
    Large(&'a FieldTable<T>),
}

/// A read-only view of the fields of a collection, which hides expired fields.
#[derive(Clone, Copy)]
pub struct FieldsRef<'a, T> {
    encoding: FieldEncoding<'a, T>,
    expiry_cutoff: Millis,
}

#[allow(clippy::len_without_is_empty)]
impl<'a, T: FieldType> FieldsRef<'a, T> {
    /// Creates a view of the fields in `entry`, hiding those whose expiry time is before `expiry_cutoff`. Commands pass
    /// [`Keyspace::get_expiry_cutoff`](super::Keyspace::get_expiry_cutoff).
    #[inline]
    pub fn new(entry: &'a Entry, expiry_cutoff: Millis) -> Self {
        Self {
            encoding: entry
                .as_object()
                .map_or_else(|| FieldEncoding::Packed(PackedFields::from_entry(entry)), FieldEncoding::Large),
            expiry_cutoff,
        }
    }

    /// Returns the number of fields, including expired fields that have not been deleted yet.
    #[inline]
    pub fn len(self) -> usize {
        match self.encoding {
            FieldEncoding::Packed(packed) => packed.len(),
            FieldEncoding::Large(field_table) => field_table.table().len(),
        }
    }

    /// See [`Entry::estimate_work`].
    #[inline]
    pub fn estimate_work(self, field_count: usize) -> usize {
        match self.encoding {
            FieldEncoding::Packed(_) => field_count,
            FieldEncoding::Large(field_table) => super::Object::estimate_work(field_table, field_count),
        }
    }

    /// Returns a lower bound on the fields' expiry times. It is [`NEVER`] if and only if no field has a TTL.
    #[inline]
    pub fn min_expires_at(self) -> Millis {
        match self.encoding {
            FieldEncoding::Packed(packed) => packed.min_expires_at(),
            FieldEncoding::Large(field_table) => field_table.min_expires_at(),
        }
    }

    /// Returns true if [`FieldsRef::len`] may include expired fields.
    #[inline]
    pub fn may_have_expired_fields(self) -> bool {
        self.min_expires_at() < self.expiry_cutoff
    }

    /// Returns the number of fields that have not expired. Takes linear time if [`FieldsRef::may_have_expired_fields`].
    #[inline]
    pub fn count_live_fields(self) -> usize {
        if self.may_have_expired_fields() { self.iter().count() } else { self.len() }
    }

    #[inline]
    fn is_live(self, field: &Field) -> bool {
        is_live(field.expires_at, self.expiry_cutoff)
    }

    /// Returns the field `name`, even if it has expired.
    #[inline]
    fn get_including_expired(self, name: Key) -> Option<Field<'a>> {
        match self.encoding {
            FieldEncoding::Packed(packed) => packed.find_index(name).map(|index| packed.get_field(index)),
            FieldEncoding::Large(field_table) => field_table.table().get(name).map(table::record_to_field),
        }
    }

    /// Returns the field `name`, unless it has expired.
    #[inline]
    pub fn get(self, name: Key) -> Option<Field<'a>> {
        self.get_including_expired(name).filter(|field| self.is_live(field))
    }

    /// Iterates over the live fields: in insertion order if they are packed, and otherwise in unspecified order.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Field<'a>> {
        let (packed, field_table) = match self.encoding {
            FieldEncoding::Packed(packed) => (Some(packed.iter()), None),
            FieldEncoding::Large(field_table) => (None, Some(field_table.table().iter().map(table::record_to_field))),
        };
        packed.into_iter().flatten().chain(field_table.into_iter().flatten()).filter(move |field| self.is_live(field))
    }

    /// Returns the next cursor and about `count` fields starting at `cursor`. Packed fields are returned in one call.
    pub fn scan(self, cursor: u64, count: usize) -> (u64, Vec<Field<'a>>) {
        let FieldEncoding::Large(field_table) = self.encoding else { return (0, self.iter().collect()) };
        let mut records = Vec::new();
        let cursor = field_table.table().scan(cursor, count, |_, record| records.push(record));
        (cursor, records.into_iter().map(table::record_to_field).filter(|field| self.is_live(field)).collect())
    }

    /// Returns a uniformly random field, which may have expired.
    pub fn pick_random_field(self, rng: &mut fastrand::Rng) -> Field<'a> {
        match self.encoding {
            FieldEncoding::Packed(packed) => packed.get_field(rng.usize(..packed.len())),
            FieldEncoding::Large(field_table) => table::record_to_field(
                &field_table.table()
                    [field_table.table().pick_random_position(rng).expect("a collection has at least one field")],
            ),
        }
    }
}

#[inline]
fn is_live(expires_at: Option<Millis>, expiry_cutoff: Millis) -> bool {
    expires_at.is_none_or(|expires_at| expires_at >= expiry_cutoff)
}

/// Creates a collection of `fields`, which must have distinct names.
pub fn create_entry<'a, T: FieldType>(
    key: &[u8],
    fields: impl ExactSizeIterator<Item = (Key<'a>, &'a [u8])> + Clone,
    limits: FieldLimits,
) -> Entry {
    let mut entry = Entry::new(key, T::VALUE_TYPE, b"", None);
    if packed::fill_entry(&mut entry, fields.clone(), limits).is_none() {
        let field_table = convert_to_table::<T>(&mut entry);
        fields.for_each(|(name, value)| _ = field_table.set(name, value, ExpiryUpdate::Clear));
    }
    entry
}

/// Sets the field `name`, and returns true if it is new. The encoding flag must be set if `expiry` is a time.
#[inline]
pub(super) fn set_field<T: FieldType>(
    entry: &mut Entry,
    name: Key,
    value: &[u8],
    expiry: ExpiryUpdate,
    limits: FieldLimits,
) -> bool {
    if entry.as_dyn_object().is_none()
        && let Some(is_new) = packed::set_field(entry, name, value, expiry, limits)
    {
        return is_new;
    }
    convert_to_table::<T>(entry).set(name, value, expiry)
}

/// Removes the field `name`, even if it has expired. Returns true if it existed.
#[inline]
pub(super) fn remove_field<T: FieldType>(entry: &mut Entry, name: Key) -> bool {
    match entry.as_object_mut::<FieldTable<T>>() {
        Some(field_table) => field_table.remove(name),
        None => {
            PackedFields::from_entry(entry).find_index(name).map(|index| packed::remove_field(entry, index)).is_some()
        }
    }
}

/// Sets or clears the expiry time of the field `name`, if it exists. The encoding flag must be set.
pub(super) fn set_expires_at<T: FieldType>(entry: &mut Entry, name: Key, expires_at: Option<Millis>) {
    if let Some(field_table) = entry.as_object_mut::<FieldTable<T>>() {
        field_table.set_expires_at(name, expires_at);
    } else if let Some(index) = PackedFields::from_entry(entry).find_index(name) {
        packed::set_expires_at(entry, index, expires_at.unwrap_or(NEVER));
    }
}

/// Converts the fields to the large encoding if they are packed, and returns them.
#[inline]
pub(super) fn convert_to_table<T: FieldType>(entry: &mut Entry) -> &mut FieldTable<T> {
    if entry.as_dyn_object().is_none() {
        entry.set_object(FieldTable::<T>::from_fields(PackedFields::from_entry(entry).iter()));
    }
    entry.as_object_mut().expect("the object of a FieldType is always a FieldTable")
}
