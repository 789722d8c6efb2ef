//! Holds the elements that a command moves between two keys, which cannot be borrowed for writing at the same time.

use std::ops::Range;

/// The initial capacity for one element. Longer elements make the buffer grow.
const TYPICAL_ELEMENT_BYTES: usize = 32;

/// A sequence of byte strings in one allocation, each with a value such as its score.
pub struct ElementBuffer<T> {
    bytes: Vec<u8>,
    elements: Vec<(Range<usize>, T)>,
}

impl<T: Copy> ElementBuffer<T> {
    /// Creates a buffer for `element_count` elements, which must not exceed the length of their collection.
    #[inline]
    pub fn with_capacity(element_count: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(element_count * TYPICAL_ELEMENT_BYTES),
            elements: Vec::with_capacity(element_count),
        }
    }

    #[inline]
    pub fn push(&mut self, element: &[u8], value: T) {
        self.elements.push((self.bytes.len()..self.bytes.len() + element.len(), value));
        self.bytes.extend_from_slice(element);
    }

    pub fn reverse(&mut self) {
        self.elements.reverse();
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], T)> + Clone {
        self.elements.iter().map(|(range, value)| (&self.bytes[range.clone()], *value))
    }
}
