//! The *fieldsets* of HIMPORT: named lists of hash field names, which belong to one client or one script call.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::store::Key;

/// The approximate memory of a fieldset's map entry and allocation headers.
const FIELDSET_OVERHEAD_BYTES: usize = 128;

/// A list of distinct field names.
pub struct Fieldset {
    /// The concatenated names.
    name_bytes: Box<[u8]>,
    fields: Box<[FieldDescriptor]>,
}

struct FieldDescriptor {
    name_offset: u32,
    name_len: u32,
    name_hash: u64,
    /// The index of the field's value among the values of HIMPORT SET.
    value_index: usize,
}

impl Fieldset {
    /// Returns `None` if `names`, which are arguments of one command, contain a duplicate.
    pub fn new<'a>(names: impl Iterator<Item = Key<'a>>) -> Option<Self> {
        let mut names = Vec::from_iter(names.enumerate());
        // This is the order in which Redis returns the fields of an imported hash.
        names.sort_unstable_by_key(|(_, name)| (name.bytes.len(), name.bytes));
        if names.array_windows().any(|[(_, name), (_, next_name)]| name.bytes == next_name.bytes) {
            return None;
        }
        let mut name_bytes = Vec::new();
        let fields = Box::from_iter(names.into_iter().map(|(value_index, name)| {
            // A command is shorter than 4 GB.
            let (name_offset, name_len) = (name_bytes.len() as u32, name.bytes.len() as u32);
            name_bytes.extend_from_slice(name.bytes);
            FieldDescriptor { name_offset, name_len, name_hash: name.hash, value_index }
        }));
        Some(Self { name_bytes: name_bytes.into(), fields })
    }

    /// Iterates over the name and the value index of each field.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Key<'_>, usize)> + Clone {
        self.fields.iter().map(|field| {
            let bytes = &self.name_bytes[field.name_offset as usize..][..field.name_len as usize];
            (Key { bytes, hash: field.name_hash }, field.value_index)
        })
    }

    fn get_memory_usage(&self, name: &[u8]) -> usize {
        FIELDSET_OVERHEAD_BYTES + name.len() + self.name_bytes.len() + size_of_val(&*self.fields)
    }
}

/// Fieldsets by name.
#[derive(Default)]
pub struct Fieldsets {
    fieldsets: BTreeMap<Box<[u8]>, Rc<Fieldset>>,
    memory_bytes: usize,
}

impl Fieldsets {
    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<Rc<Fieldset>> {
        self.fieldsets.get(name).cloned()
    }

    /// Adds `fieldset`, replacing any other with `name`.
    pub fn insert(&mut self, name: &[u8], fieldset: Fieldset) {
        self.remove(name);
        self.memory_bytes += fieldset.get_memory_usage(name);
        self.fieldsets.insert(name.into(), Rc::new(fieldset));
    }

    /// Returns true if a fieldset with `name` existed.
    pub fn remove(&mut self, name: &[u8]) -> bool {
        self.fieldsets.remove(name).inspect(|fieldset| self.memory_bytes -= fieldset.get_memory_usage(name)).is_some()
    }

    pub fn len(&self) -> usize {
        self.fieldsets.len()
    }

    /// Returns the approximate size in bytes.
    pub(super) fn memory_usage(&self) -> usize {
        self.memory_bytes
    }
}
