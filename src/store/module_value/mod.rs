//! Values of module-defined types. Only the module's own code, on the main thread, can read such a value.
//!
//! A module value is therefore never shared with another thread. A snapshot receives a [`SerializedModuleValue`]
//! instead, which holds the items written by the type's `rdb_save` callback. An RDB file is decoded into the same form
//! before the module loads it.

mod codec;
mod descriptor;

use std::borrow::Cow;

pub(super) use codec::write_module_data;
#[cfg_attr(not(test), expect(unused_imports, reason = "no built-in type uses the module format yet"))]
pub use codec::{read_item, write_item};
pub(super) use descriptor::DESCRIPTOR;

use super::{Entry, Object, ValueType};

const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const NAME_LEN: usize = 9;
const VERSION_BITS: u32 = 10;

/// A module type's ID in RDB files: a name of nine 6-bit characters, followed by a 10-bit encoding version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModuleTypeId(pub u64);

impl ModuleTypeId {
    /// Returns `None` if `name` or `version` is not representable. The all-zero name is reserved.
    pub const fn new(mut name: &[u8], version: i32) -> Option<Self> {
        if name.len() != NAME_LEN || version < 0 || version >= 1 << VERSION_BITS {
            return None;
        }
        let mut bits = 0;
        while let [character, rest @ ..] = name {
            let mut index = 0;
            while index < ALPHABET.len() && ALPHABET[index] != *character {
                index += 1;
            }
            if index == ALPHABET.len() {
                return None;
            }
            (bits, name) = (bits << 6 | index as u64, rest);
        }
        if bits == 0 { None } else { Some(Self(bits << VERSION_BITS | version as u64)) }
    }

    /// Decodes the type's name.
    pub fn name(self) -> String {
        (0..NAME_LEN).map(|index| char::from(ALPHABET[(self.0 >> (58 - 6 * index)) as usize % 64])).collect()
    }

    /// Returns the encoding version.
    pub fn version(self) -> i32 {
        (self.0 % (1 << VERSION_BITS)) as i32
    }

    /// Returns true if `self` and `other` are equal, ignoring the version.
    pub fn has_same_name(self, other: Self) -> bool {
        self.0 >> VERSION_BITS == other.0 >> VERSION_BITS
    }
}

/// A borrowed (database, key) pair.
#[derive(Clone, Copy)]
pub struct DbKeyRef<'a> {
    pub db: usize,
    pub key: &'a [u8],
}

/// A deserialized value of a module-defined type.
pub trait ModuleValue {
    /// Returns the name that TYPE replies with.
    fn type_name(&self) -> &'static str;
    /// Returns the type's ID in RDB files.
    fn type_id(&self) -> ModuleTypeId;
    /// Serializes the value with the module's callback. Returns `None` if the type cannot be saved.
    fn serialize_value(&self, db_key: DbKeyRef) -> Option<SerializedModuleValue>;
    /// Returns a copy for the key `destination`, or the text of an error reply.
    fn copy_value(&self, source: DbKeyRef, destination: DbKeyRef) -> Result<Box<dyn Object>, &'static str>;
    /// Returns the size in bytes, or `None` unless the module's callback takes the key as a parameter. If
    /// `sample_count` is zero, all elements are sampled.
    fn get_memory_usage(&self, db_key: DbKeyRef, sample_count: usize) -> Option<usize>;
    /// Like [`Object::defragment_allocations`], with the module's callback, which takes the `key`.
    fn defragment_value(&self, key: &[u8], cursor: u64) -> u64;
    /// Called when the value's key is deleted or overwritten, before the value is dropped on any thread.
    fn notify_unlink(&self, db_key: DbKeyRef);
}

/// One item written by a module's `rdb_save` callback.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SerializedItem<'a> {
    Integer(u64),
    Float(f32),
    Double(f64),
    String(&'a [u8]),
}

/// The output of a module type's `rdb_save` callback for one value.
#[derive(Clone)]
pub struct SerializedModuleValue {
    /// The module type, with the encoding version of the items.
    pub id: ModuleTypeId,
    /// For each item: a tag byte, an 8-byte number and, for a string, that number of bytes.
    bytes: Vec<u8>,
}

/// Iterator over the items of a [`SerializedModuleValue`].
#[derive(Default)]
pub struct SerializedItems<'a>(&'a [u8]);

impl SerializedModuleValue {
    /// Creates a value with no items.
    pub fn new(id: ModuleTypeId) -> Self {
        Self { id, bytes: Vec::new() }
    }

    /// Returns the value of `entry`, which must have a module type and come from [`Entry::to_serializable`].
    pub fn from_entry(entry: &Entry) -> &Self {
        entry.as_object().expect("entry must hold a serialized module value")
    }

    pub fn push(&mut self, item: SerializedItem) {
        let (tag, number, string) = match item {
            SerializedItem::Integer(number) => (b'i', number, &[][..]),
            SerializedItem::Float(number) => (b'f', number.to_bits().into(), &[][..]),
            SerializedItem::Double(number) => (b'd', number.to_bits(), &[][..]),
            SerializedItem::String(string) => (b's', string.len() as u64, string),
        };
        [&[tag][..], &number.to_le_bytes(), string].iter().for_each(|part| self.bytes.extend_from_slice(part));
    }

    /// Iterates over the items in order.
    pub fn iter(&self) -> SerializedItems<'_> {
        SerializedItems(&self.bytes)
    }

    /// Returns the encoded items. Equal items have equal encodings.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl<'a> Iterator for SerializedItems<'a> {
    type Item = SerializedItem<'a>;

    fn next(&mut self) -> Option<SerializedItem<'a>> {
        let (tag, number) = (*self.0.split_off_first()?, self.0.split_off(..size_of::<u64>())?);
        let number = u64::from_le_bytes(number.try_into().ok()?);
        Some(match tag {
            b'i' => SerializedItem::Integer(number),
            b'f' => SerializedItem::Float(f32::from_bits(number as u32)),
            b'd' => SerializedItem::Double(f64::from_bits(number)),
            _ => SerializedItem::String(self.0.split_off(..number as usize)?),
        })
    }
}

impl Object for SerializedModuleValue {
    fn value_type(&self) -> ValueType {
        ValueType::Module
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }

    fn is_empty_collection(&self) -> bool {
        false
    }

    fn estimate_free_effort(&self) -> usize {
        1
    }

    fn estimate_memory_usage(&self, _samples: usize) -> usize {
        size_of::<Self>() + self.bytes.capacity()
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }
}

impl Entry {
    /// Returns the value if it is a deserialized module value.
    #[inline]
    pub fn as_module_value(&self) -> Option<&dyn ModuleValue> {
        self.check_type(ValueType::Module).ok()?.as_dyn_object()?.as_module_value()
    }

    /// Returns the name that TYPE replies with.
    pub fn type_name(&self) -> &'static str {
        self.as_module_value().map_or(self.descriptor().name, ModuleValue::type_name)
    }

    /// Returns a copy of the value and expiry time under the key `destination`, or the text of an error reply. A
    /// large value of a built-in type is shared.
    pub fn copy_to_key(&self, db: usize, destination: DbKeyRef) -> Result<Self, &'static str> {
        let Some(module_value) = self.as_module_value() else {
            return Ok(self.clone_shallow().with_key(destination.key));
        };
        let copy = module_value.copy_value(DbKeyRef { db, key: self.key() }, destination)?;
        Ok(Self::with_object(destination.key, copy, self.expires_at()))
    }

    /// Returns this entry in a form that the RDB encoder accepts. A module value that cannot be saved has no items.
    pub fn to_serializable(&self, db: usize) -> Cow<'_, Self> {
        let Some(module_value) = self.as_module_value() else { return Cow::Borrowed(self) };
        let create_empty_entry = || {
            Self::with_object(
                self.key(),
                Box::new(SerializedModuleValue::new(module_value.type_id())),
                self.expires_at(),
            )
        };
        Cow::Owned(self.copy_for_snapshot(db).unwrap_or_else(create_empty_entry))
    }

    /// Returns the copy of this entry for a snapshot, or `None` for a module value that cannot be saved.
    #[inline]
    pub(super) fn copy_for_snapshot(&self, db: usize) -> Option<Self> {
        let Some(module_value) = self.as_module_value() else { return Some(self.clone_shallow()) };
        let serialized_value = module_value.serialize_value(DbKeyRef { db, key: self.key() })?;
        Some(Self::with_object(self.key(), Box::new(serialized_value), self.expires_at()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn type_id_encodes_nine_character_name_and_ten_bit_version() {
        let id = ModuleTypeId::new(b"ReJSON-RL", 3).unwrap();
        assert_eq!((id.name().as_str(), id.version()), ("ReJSON-RL", 3));
        assert!(id.has_same_name(ModuleTypeId::new(b"ReJSON-RL", 1023).unwrap()));
        for (name, version) in
            [("short", 0), ("has space", 0), ("AAAAAAAAA", 0), ("ReJSON-RL", 1024), ("ReJSON-RL", -1)]
        {
            assert_eq!(ModuleTypeId::new(name.as_bytes(), version), None, "{name} {version}");
        }
    }
}
