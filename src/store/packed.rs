//! The encoding of small collections: a contiguous sequence of length-prefixed strings.
//!
//! A length below 255 takes one byte. Any other length is the byte 255 followed by a little-endian `u32`.

use std::ops::{Deref, Range};

const LONG_LENGTH_MARKER: u8 = 0xff;

/// The length prefix of an element. To insert an element:
/// `entry.splice(offset..offset, &[&LengthPrefix::from_element(element), element])`.
pub struct LengthPrefix([u8; 5]);

impl LengthPrefix {
    /// Encodes the length of `element`.
    #[inline]
    pub fn from_element(element: &[u8]) -> Self {
        let [a, b, c, d] = (element.len() as u32).to_le_bytes();
        Self([element.len().min(LONG_LENGTH_MARKER.into()) as u8, a, b, c, d])
    }
}

impl Deref for LengthPrefix {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0[..if self.0[0] == LONG_LENGTH_MARKER { 5 } else { 1 }]
    }
}

/// Appends `element` with its length prefix.
#[inline]
pub fn push_element(packed: &mut Vec<u8>, element: &[u8]) {
    packed.extend_from_slice(&LengthPrefix::from_element(element));
    packed.extend_from_slice(element);
}

/// Returns the data range of the element whose prefix starts at `offset`. The next element starts at the end of that
/// range.
#[inline]
pub fn get_element_range(packed: &[u8], offset: usize) -> Range<usize> {
    match packed[offset..] {
        [LONG_LENGTH_MARKER, a, b, c, d, ..] => offset + 5..offset + 5 + u32::from_le_bytes([a, b, c, d]) as usize,
        _ => offset + 1..offset + 1 + usize::from(packed[offset]),
    }
}

/// Iterates over the elements of `packed`.
#[inline]
pub fn iter_elements(mut packed: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    std::iter::from_fn(move || {
        let range = (!packed.is_empty()).then(|| get_element_range(packed, 0))?;
        packed.split_off(..range.end).map(|encoded_element| &encoded_element[range.start..])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_of_any_length_round_trip() {
        let elements = [0, 1, 254, 255, 256, 70_000].map(|len| vec![LONG_LENGTH_MARKER; len]);
        let mut packed = Vec::new();
        elements.iter().for_each(|element| push_element(&mut packed, element));
        assert_eq!(iter_elements(&packed).collect::<Vec<_>>(), elements);
    }
}
