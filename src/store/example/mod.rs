//! A minimal value type, which exists only in tests. Copy this directory and `commands/example` to add a type.
//!
//! The value is a stack of unsigned integers. It is registered after the first seven types, so it is always an object.

mod descriptor;

pub(super) use descriptor::DESCRIPTOR;

use super::{Entry, Object, ValueType, defrag};

/// The value of an example key.
#[derive(Clone, Default)]
pub struct IntegerStack(pub Vec<u64>);

impl IntegerStack {
    /// Returns the stack in `entry`, which must have the example type.
    pub fn from_entry(entry: &Entry) -> &Self {
        entry.as_object().expect("entry must have the example type")
    }

    /// Like [`IntegerStack::from_entry`], for modification.
    pub fn from_entry_mut(entry: &mut Entry) -> &mut Self {
        entry.as_object_mut().expect("entry must have the example type")
    }
}

impl Object for IntegerStack {
    fn value_type(&self) -> ValueType {
        ValueType::Example
    }

    fn encoding(&self) -> &'static str {
        "vector"
    }

    fn is_empty_collection(&self) -> bool {
        self.0.is_empty()
    }

    fn estimate_free_effort(&self) -> usize {
        1
    }

    fn estimate_memory_usage(&self, _samples: usize) -> usize {
        size_of::<Self>() + self.0.capacity() * size_of::<u64>()
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        defrag::move_into_box(self)
    }
}
