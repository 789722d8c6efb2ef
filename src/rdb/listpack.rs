//! Listpack parsing and building. Any small collection may be read as a listpack. ternkv writes listpacks only for
//! streams, which have no other encoding.
//!
//! ```text
//! listpack:  size (4 bytes) | count (2 bytes) | elements | 0xff
//! element:   encoding | content | back length: the size of both, 7 bits per byte, for reverse iteration
//! ```

use super::compact::{END_MARKER, Element, parse_framed_elements, take_array, take_integer, take_text};
use crate::protocol::number::parse_i64;

const HEADER_BYTES: usize = 6;

/// Returns the elements of a listpack, or `None` if it is malformed.
pub fn parse(encoded: &[u8]) -> Option<Vec<Element<'_>>> {
    parse_framed_elements(encoded, 0, |bytes| {
        let initial_len = bytes.len();
        let element = take_element(bytes)?;
        // Skip the back-length. For the sizes listed at `get_back_length_width`, it normally has a leading zero byte,
        // which Redis 8.8.0 to 8.8.4 and 8.10.0 to 8.10.3, Valkey 9.1.0 to 9.1.2 and existing ternkv files omit.
        let min_width = (initial_len - bytes.len()).ilog2() as usize / 7 + 1;
        let width = min_width + usize::from(*bytes.first()? == 0);
        bytes.split_off(..width).map(|_| element)
    })
}

#[inline]
fn take_element<'a>(bytes: &mut &'a [u8]) -> Option<Element<'a>> {
    let [encoding] = take_array(bytes)?;
    let len = match encoding {
        ..0x80 => return Some(Element::Integer(encoding.into())),
        0x80..0xc0 => (encoding & 0x3f).into(),
        0xc0..0xe0 => {
            return Some(Element::Integer(
                (i16::from_be_bytes([encoding, take_array::<1>(bytes)?[0]]) << 3 >> 3).into(),
            ));
        }
        0xe0..0xf0 => u16::from_be_bytes([encoding & 0x0f, take_array::<1>(bytes)?[0]]).into(),
        0xf0 => u32::from_le_bytes(take_array(bytes)?),
        0xf1..=0xf3 => return take_integer(bytes, usize::from(encoding - 0xf1) + 2),
        0xf4 => return take_integer(bytes, 8),
        _ => return None,
    };
    take_text(bytes, len)
}

/// Returns the number of bytes in the back-length that follows an element of `element_bytes` bytes.
///
/// The sizes 16,383, 2,097,151 and 268,435,455 get one byte more than they need. Readers derive the width from the
/// size, so they would misparse a minimal encoding.
#[inline]
pub fn get_back_length_width(element_bytes: usize) -> usize {
    if element_bytes < 128 { 1 } else { (element_bytes + 1).ilog2() as usize / 7 + 1 }
}

/// Builds listpacks one at a time, reusing one buffer.
#[derive(Default)]
pub struct ListpackBuilder {
    bytes: Vec<u8>,
    element_count: usize,
}

impl ListpackBuilder {
    /// Starts a new listpack, discarding the previous one.
    pub fn start(&mut self) {
        self.bytes.clear();
        self.bytes.resize(HEADER_BYTES, 0);
        self.element_count = 0;
    }

    pub fn push_integer(&mut self, number: i64) {
        let content = number.to_le_bytes();
        match number {
            0..0x80 => self.push_element(&content[..1], b""),
            -0x1000..0x1000 => self.push_element(&[0xc0 | content[1] & 0x1f], &content[..1]),
            -0x8000..0x8000 => self.push_element(&[0xf1], &content[..2]),
            -0x80_0000..0x80_0000 => self.push_element(&[0xf2], &content[..3]),
            -0x8000_0000..0x8000_0000 => self.push_element(&[0xf3], &content[..4]),
            _ => self.push_element(&[0xf4], &content),
        }
    }

    pub fn push_string(&mut self, text: &[u8]) {
        let [byte0, byte1, byte2, byte3] = (text.len() as u32).to_le_bytes();
        match (parse_i64(text), text.len()) {
            (Some(number), _) => self.push_integer(number),
            (_, ..0x40) => self.push_element(&[0x80 | byte0], text),
            (_, ..0x1000) => self.push_element(&[0xe0 | byte1, byte0], text),
            _ => self.push_element(&[0xf0, byte0, byte1, byte2, byte3], text),
        }
    }

    #[inline]
    fn push_element(&mut self, encoding: &[u8], content: &[u8]) {
        self.bytes.extend_from_slice(encoding);
        self.bytes.extend_from_slice(content);
        let element_bytes = encoding.len() + content.len();
        let last_byte_index = get_back_length_width(element_bytes) - 1;
        self.bytes.push((element_bytes >> (7 * last_byte_index)) as u8);
        self.bytes
            .extend((0..last_byte_index).rev().map(|byte_index| (element_bytes >> (7 * byte_index)) as u8 | 0x80));
        self.element_count += 1;
    }

    /// Writes the end marker and the header, and returns the listpack.
    pub fn finish(&mut self) -> &[u8] {
        self.bytes.push(END_MARKER);
        let total_bytes = self.bytes.len() as u32;
        self.bytes[..4].copy_from_slice(&total_bytes.to_le_bytes());
        self.bytes[4..HEADER_BYTES]
            .copy_from_slice(&u16::try_from(self.element_count).unwrap_or(u16::MAX).to_le_bytes());
        &self.bytes
    }
}
