//! A top-level key with its value, value type, expiry time and LRU bits.
//!
//! A small value is *packed*: its bytes are stored inline in the entry's allocation, in a format defined by the module
//! of its value type. A large value is an [`Object`] that the entry points to.
//!
//! The entry stores the value type in a 3-bit tag. Each of the first seven registered types has its own tag value. All
//! later types share the last value: their values are always objects, and [`Object::value_type`] identifies the type.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use super::module_value::ModuleValue;
use super::record::WeakObject;
use super::table::{TableItem, TableStats};
use super::{Millis, NEVER, PackedFormat, Record, ValueType};
use crate::rdb::RdbFeatures;

/// The number of bytes that cost as much to copy and send as one small element.
pub const BYTES_PER_WORK_UNIT: usize = 128;

/// Error: the key holds a different value type than the command requires.
#[derive(Debug, PartialEq, Eq)]
pub struct WrongType;

/// The stages of prefetching a member of a large collection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrefetchStage {
    /// See [`Table::prefetch_bucket`](super::Table::prefetch_bucket).
    Index,
    /// See [`Table::prefetch_item`](super::Table::prefetch_item).
    Item,
}

/// A value that is too large to be packed, or whose type has no packed format.
pub trait Object: Any + Send + Sync {
    /// Returns the type of the value.
    fn value_type(&self) -> ValueType;

    /// Returns the name that OBJECT ENCODING replies with.
    fn encoding(&self) -> &'static str;

    /// Returns true if the value is a collection with no elements, whose key must be deleted.
    fn is_empty_collection(&self) -> bool;

    /// Estimates the number of allocations freed by dropping the value. Expensive values are dropped on a BIO thread.
    fn estimate_free_effort(&self) -> usize;

    /// Estimates the size in bytes from at most `sample_count` elements.
    fn estimate_memory_usage(&self, sample_count: usize) -> usize;

    /// Estimates the work of reading `element_count` elements: one unit each, plus one per [`BYTES_PER_WORK_UNIT`].
    fn estimate_work(&self, element_count: usize) -> usize {
        element_count.saturating_mul(1 + self.estimate_element_bytes() / BYTES_PER_WORK_UNIT)
    }
    /// Estimates the average size of an element in constant time. Zero if the type does not track it.
    fn estimate_element_bytes(&self) -> usize {
        0
    }
    /// Returns a copy that shares no mutable state. A large value shares its pieces: see `copy_on_write.rs`.
    fn clone_boxed(&self) -> Box<dyn Object>;

    /// Returns the statistics of the hash table that holds the members, if the value has one.
    fn get_table_stats(&self) -> Option<TableStats> {
        None
    }

    /// Relocates a few of the value's allocations, starting at `cursor`, and returns the next cursor. A pass starts and
    /// ends with cursor zero. Must accept any cursor, even one returned by another value.
    fn defragment_allocations(&mut self, _cursor: u64) -> u64 {
        0
    }

    /// Moves the value to a new allocation, if supported. Afterwards `self` may only be dropped.
    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        None
    }

    /// Returns `None` for a built-in type and for a serialized module value.
    fn as_module_value(&self) -> Option<&dyn ModuleValue> {
        None
    }

    /// Prefetches the member with hash `_member_hash`, which a command is about to look up.
    fn prefetch(&self, _member_hash: u64, _stage: PrefetchStage) {}
}

const TYPE_TAG_MASK: u8 = 0b0111;
/// The type tag of every type that has none of its own.
const SHARED_TYPE_TAG: u8 = TYPE_TAG_MASK;
/// Distinguishes two encodings of one value type. Each value type defines its meaning.
const ENCODING_FLAG: u8 = 0b1000;
/// Records whether the current snapshot has captured the entry. See `snapshot.rs`.
const SNAPSHOT_MARK_FLAG: u8 = 0b1_0000;

/// A bitmap, indexed by type tag and encoding flag, of the entries whose members may have TTLs.
const MEMBER_EXPIRY_BITMAP: u16 = {
    let (mut flag_bitmap, mut value_types) = (0, ValueType::ALL);
    while let [value_type, rest @ ..] = value_types {
        if value_type.descriptor().member_expiry.is_some() {
            flag_bitmap |= 1 << (value_type.type_tag() | ENCODING_FLAG);
        }
        value_types = rest;
    }
    flag_bitmap
};

/// A bitmap, indexed by type tag and encoding flag, of the entries that may have [`RdbFeatures`].
const RDB_FEATURE_BITMAP: u16 = {
    let (mut flag_bitmap, mut value_types) = (0, ValueType::ALL);
    while let [value_type, rest @ ..] = value_types {
        let descriptor = value_type.descriptor();
        if descriptor.get_rdb_features.is_some() {
            flag_bitmap |= 1 << (value_type.type_tag() | ENCODING_FLAG);
            flag_bitmap |= (descriptor.packed.is_none() as u16) << value_type.type_tag();
        }
        value_types = rest;
    }
    flag_bitmap
};

impl ValueType {
    #[inline]
    const fn has_own_type_tag(self) -> bool {
        (self as usize) < SHARED_TYPE_TAG as usize
    }

    #[inline]
    const fn type_tag(self) -> u8 {
        if self.has_own_type_tag() { self as u8 } else { SHARED_TYPE_TAG }
    }
}

/// A top-level key with its value. The record's three meta bytes hold the LRU bits.
#[derive(Clone)]
#[repr(transparent)]
pub struct Entry(Record<3>);

impl Entry {
    /// Creates an entry with a packed value. `value_type` must have a packed format.
    #[inline]
    pub fn new(key: &[u8], value_type: ValueType, packed: &[u8], expires_at: Option<Millis>) -> Self {
        assert!(value_type.has_own_type_tag(), "value_type has no packed format");
        let mut record = Record::new(key, packed, expires_at);
        record.set_user_flags(value_type.type_tag());
        Self(record)
    }

    /// Creates an entry whose value is `object`.
    #[inline]
    pub fn with_object(key: &[u8], object: Box<dyn Object>, expires_at: Option<Millis>) -> Self {
        let mut record = Record::new(key, b"", expires_at);
        record.set_user_flags(object.value_type().type_tag());
        record.set_object(object.into());
        Self(record)
    }

    /// Returns an entry with the same value, expiry time and LRU bits under `key`. An object is moved, not copied.
    pub fn with_key(mut self, key: &[u8]) -> Self {
        let mut record = Record::new(key, self.packed(), self.expires_at());
        record.set_user_flags(self.0.user_flags());
        record.set_meta(self.0.meta());
        if let Some(object) = self.0.overwrite(b"", None) {
            record.set_object(object);
        }
        Self(record)
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        self.0.key()
    }

    #[inline]
    fn type_tag(&self) -> u8 {
        self.0.user_flags() & TYPE_TAG_MASK
    }

    #[inline]
    pub fn value_type(&self) -> ValueType {
        #[cold]
        fn read_type_from_object(entry: &Entry) -> ValueType {
            entry.as_dyn_object().expect("a value with the shared type tag is an object").value_type()
        }
        match self.type_tag() {
            SHARED_TYPE_TAG => read_type_from_object(self),
            type_tag => ValueType::ALL[usize::from(type_tag)],
        }
    }

    /// Returns `self` if the value has type `value_type`. For a type with its own tag, this is one comparison.
    #[inline]
    pub fn check_type(&self, value_type: ValueType) -> Result<&Self, WrongType> {
        let has_type = self.type_tag() == value_type.type_tag()
            && (value_type.has_own_type_tag() || self.value_type() == value_type);
        if has_type { Ok(self) } else { Err(WrongType) }
    }

    /// Returns the flag whose meaning the value type defines. It is false for a new value.
    #[inline]
    pub fn encoding_flag(&self) -> bool {
        self.0.user_flags() & ENCODING_FLAG != 0
    }

    /// Sets the flag whose meaning the value type defines.
    #[inline]
    pub fn set_encoding_flag(&mut self, is_set: bool) {
        self.0.set_user_flags(self.0.user_flags() & !ENCODING_FLAG | if is_set { ENCODING_FLAG } else { 0 });
    }

    /// Returns the key's absolute expiry time, if it has a TTL.
    #[inline]
    pub fn expires_at(&self) -> Option<Millis> {
        self.0.expires_at()
    }

    /// Returns true if the expiry time is before `now`.
    #[inline]
    pub fn is_expired(&self, now: Millis) -> bool {
        self.expires_at().is_some_and(|expires_at| expires_at < now)
    }

    /// Returns a lower bound on the expiry times of a collection's members, or [`NEVER`] if no member has a TTL.
    #[inline]
    pub fn min_member_expires_at(&self) -> Millis {
        #[cold]
        fn read_min_expires_at_from_value(entry: &Entry) -> Millis {
            entry.descriptor().member_expiry.as_ref().map_or(NEVER, |expiry| (expiry.get_min_expires_at)(entry))
        }
        let flags = self.0.user_flags() & (TYPE_TAG_MASK | ENCODING_FLAG);
        if MEMBER_EXPIRY_BITMAP & 1 << flags != 0 { read_min_expires_at_from_value(self) } else { NEVER }
    }

    /// Returns the features of the key and its value that limit the RDB version.
    #[inline]
    pub fn get_rdb_features(&self) -> RdbFeatures {
        #[cold]
        fn read_features_from_value(entry: &Entry) -> RdbFeatures {
            entry.descriptor().get_rdb_features.map_or(RdbFeatures::empty(), |get_features| get_features(entry))
        }
        let flags = self.0.user_flags() & (TYPE_TAG_MASK | ENCODING_FLAG);
        if RDB_FEATURE_BITMAP & 1 << flags != 0 { read_features_from_value(self) } else { RdbFeatures::empty() }
    }

    /// Returns the packed value, which is empty if the value is an object.
    #[inline]
    pub fn packed(&self) -> &[u8] {
        self.0.payload()
    }

    /// Returns the packed value for in-place modification.
    #[inline]
    pub fn packed_mut(&mut self) -> &mut [u8] {
        self.0.payload_mut()
    }

    /// Replaces `range` of the packed value with the concatenation of `parts`. Reallocates only if the size class
    /// changes.
    #[inline]
    pub fn splice(&mut self, range: Range<usize>, parts: &[&[u8]]) {
        self.0.splice(range, parts);
    }

    /// Replaces the value with `packed`, and returns the previous value if it was an object.
    #[inline]
    pub fn set_packed(&mut self, packed: &[u8]) -> Option<Arc<dyn Object>> {
        self.0.overwrite(packed, self.expires_at())
    }

    /// Replaces the value with `object`, and returns the previous value if it was an object.
    pub fn set_object(&mut self, object: Box<dyn Object>) -> Option<Arc<dyn Object>> {
        debug_assert_eq!(object.value_type(), self.value_type());
        self.0.set_object(object.into())
    }

    /// Replaces the object with `clone`, which shares its memory except for `copied_bytes`.
    pub(super) fn set_cloned_object(&mut self, clone: Box<dyn Object>, copied_bytes: usize) {
        self.0.set_cloned_object(clone, copied_bytes);
    }

    /// Returns the value, unless it is packed.
    #[inline]
    pub fn as_dyn_object(&self) -> Option<&dyn Object> {
        self.0.as_object()
    }

    /// Returns the value if it is a `T`.
    #[inline]
    pub fn as_object<T: Object>(&self) -> Option<&T> {
        (self.as_dyn_object()? as &dyn Any).downcast_ref()
    }

    /// Returns the value if it is a `T`. A shared object is copied first.
    #[inline]
    pub fn as_object_mut<T: Object>(&mut self) -> Option<&mut T> {
        self.0.downcast_mut()
    }

    /// Returns true if the value is a collection with no elements. An empty packed collection has zero bytes.
    #[inline]
    pub fn is_empty_collection(&self) -> bool {
        match self.as_dyn_object() {
            Some(object) => object.is_empty_collection(),
            None => self.packed().is_empty() && self.packed_format().is_collection,
        }
    }

    /// Returns the name that OBJECT ENCODING replies with.
    pub fn encoding(&self) -> &'static str {
        match self.as_dyn_object() {
            Some(object) => object.encoding(),
            None => (self.packed_format().get_encoding)(self),
        }
    }

    fn packed_format(&self) -> &'static PackedFormat {
        self.descriptor().packed.as_ref().expect("the type of a packed value has a packed format")
    }

    /// Estimates the size of the key and value in bytes from at most `sample_count` elements.
    pub fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        self.0.allocated_bytes() + self.as_dyn_object().map_or(0, |object| object.estimate_memory_usage(sample_count))
    }

    /// Estimates the work of reading `element_count` elements of the collection.
    #[inline]
    pub fn estimate_work(&self, element_count: usize) -> usize {
        self.as_dyn_object().map_or(element_count, |object| object.estimate_work(element_count))
    }

    /// Returns the 24-bit LRU clock or LFU counter.
    #[inline]
    pub fn lru_bits(&self) -> u32 {
        let [low, middle, high] = self.0.meta();
        u32::from_le_bytes([low, middle, high, 0])
    }

    /// Sets the 24 bits of [`Entry::lru_bits`].
    #[inline]
    pub fn set_lru_bits(&mut self, lru_bits: u32) {
        let [low, middle, high, _] = lru_bits.to_le_bytes();
        self.0.set_meta([low, middle, high]);
    }

    /// Returns true if prefetching the entry loads its whole value.
    #[inline]
    pub(super) fn is_small(&self) -> bool {
        !self.0.has_object() && self.0.allocated_bytes() <= 64
    }

    /// Prefetches the rest of the value. This is the third prefetch stage, after the bucket and the entry.
    #[inline]
    pub fn prefetch_value(&self) {
        // A long string that is edited in place is a bitmap, a HyperLogLog or an append log, whose start is rarely
        // read.
        if !(self.encoding_flag() && self.check_type(ValueType::String).is_ok() && self.0.allocated_bytes() > 4096) {
            self.0.prefetch_payload();
        }
    }

    /// Returns a copy whose object, if any, is shared (copy-on-write), not copied.
    #[inline]
    pub fn clone_shallow(&self) -> Self {
        Self(self.0.clone_shallow())
    }

    /// Returns the size of the entry's allocation, excluding any object.
    #[inline]
    pub fn allocated_bytes(&self) -> usize {
        self.0.allocated_bytes()
    }

    /// # Safety
    /// As for [`Record::copy_to_address`].
    #[inline]
    pub(super) unsafe fn copy_to_address(&self, destination: *mut u8) -> ManuallyDrop<Self> {
        // SAFETY: guaranteed by the caller.
        ManuallyDrop::new(Self(unsafe { self.0.copy_to_address(destination) }))
    }

    pub(super) fn relocate(&mut self) {
        self.0.relocate();
    }

    /// Like [`Object::defragment_allocations`], and relocates the object itself last. Skips a shared object.
    pub(super) fn relocate_object(&mut self, cursor: u64) -> u64 {
        if let Some(value) = self.as_module_value() {
            return value.defragment_value(self.key(), cursor);
        }
        let is_movable = !self.0.has_weak_references();
        let Some(object) = self.0.get_unshared_object_mut() else { return 0 };
        let next_cursor = object.defragment_allocations(cursor);
        if let Some(relocated_object) = (next_cursor == 0 && is_movable).then(|| object.move_to_new_box()).flatten() {
            self.set_object(relocated_object);
        }
        next_cursor
    }

    /// See [`Record::downgrade_object`].
    pub(super) fn downgrade_object(&self) -> Option<WeakObject> {
        self.0.downgrade_object()
    }

    #[inline]
    pub(super) fn snapshot_mark(&self) -> bool {
        self.0.user_flags() & SNAPSHOT_MARK_FLAG != 0
    }

    #[inline]
    pub(super) fn set_snapshot_mark(&mut self, mark: bool) {
        self.0.set_user_flags(self.0.user_flags() & !SNAPSHOT_MARK_FLAG | if mark { SNAPSHOT_MARK_FLAG } else { 0 });
    }

    /// Not public, because the database counts and indexes expiry times.
    #[inline]
    pub(super) fn set_expires_at(&mut self, expires_at: Option<Millis>) {
        self.0.set_expires_at(expires_at);
    }

    /// Replaces the value type, value and expiry time, reusing the allocation if possible. Returns the previous value
    /// if it was an object.
    #[inline]
    pub(super) fn overwrite(
        &mut self,
        value_type: ValueType,
        packed: &[u8],
        expires_at: Option<Millis>,
    ) -> Option<Arc<dyn Object>> {
        self.0.set_user_flags(self.0.user_flags() & !(TYPE_TAG_MASK | ENCODING_FLAG) | value_type.type_tag());
        self.0.overwrite(packed, expires_at)
    }
}

impl TableItem for Entry {
    #[inline]
    fn key(&self) -> &[u8] {
        self.0.key()
    }

    #[inline]
    fn min_expires_at(&self) -> Millis {
        self.0.min_expires_at().min(self.min_member_expires_at())
    }

    #[inline]
    fn tag(&self) -> u32 {
        self.0.tag()
    }

    #[inline]
    fn set_tag(&mut self, tag: u32) {
        self.0.set_tag(tag);
    }

    #[inline]
    fn address(&self) -> *const u8 {
        self.0.address()
    }
}
