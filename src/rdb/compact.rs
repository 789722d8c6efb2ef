//! Parsers for Redis's compact encodings, which store a small collection in one string: ziplist, intset and zipmap. The
//! listpack parser is in `listpack.rs`.
//!
//! Each parser returns all elements, or `None` if the input is malformed.

use crate::protocol::number::parse_i64;

/// The last byte of a listpack, ziplist or zipmap.
pub(super) const END_MARKER: u8 = 0xff;

/// One element of a compact collection.
#[derive(Clone, Copy)]
pub enum Element<'a> {
    Integer(i64),
    Text(&'a [u8]),
}

/// A parser for one compact encoding.
pub type ParseFn = fn(&[u8]) -> Option<Vec<Element<'_>>>;

impl Element<'_> {
    #[inline]
    pub fn to_integer(self) -> Option<i64> {
        match self {
            Self::Integer(number) => Some(number),
            Self::Text(text) => parse_i64(text),
        }
    }
}

/// Removes and returns the first `N` bytes of `bytes`.
#[inline]
pub(super) fn take_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// Removes and returns a string of `len` bytes from the start of `bytes`.
#[inline]
pub(super) fn take_text<'a>(bytes: &mut &'a [u8], len: u32) -> Option<Element<'a>> {
    bytes.split_off(..len as usize).map(Element::Text)
}

/// Removes and returns a signed little-endian integer of `width` bytes (1 to 8) from the start of `bytes`.
#[inline]
pub(super) fn take_integer<'a>(bytes: &mut &[u8], width: usize) -> Option<Element<'a>> {
    let mut padded_bytes = [0; 8];
    padded_bytes[8 - width..].copy_from_slice(bytes.split_off(..width)?);
    Some(Element::Integer(i64::from_le_bytes(padded_bytes) >> (64 - 8 * width)))
}

/// Parses a listpack or ziplist. Both start with their total size, then `extra_header_bytes` bytes that are ignored,
/// then the element count. A count of `u16::MAX` means unknown.
#[inline]
pub(super) fn parse_framed_elements<'a>(
    encoded: &'a [u8],
    extra_header_bytes: usize,
    take_element: impl Fn(&mut &'a [u8]) -> Option<Element<'a>>,
) -> Option<Vec<Element<'a>>> {
    let mut bytes = encoded.strip_suffix(&[END_MARKER])?;
    let total_bytes = u32::from_le_bytes(take_array(&mut bytes)?);
    bytes.split_off(..extra_header_bytes)?;
    let count = u16::from_le_bytes(take_array(&mut bytes)?);
    let mut elements = Vec::with_capacity(bytes.len().min(count.into()));
    while !bytes.is_empty() {
        elements.push(take_element(&mut bytes)?);
    }
    (total_bytes as usize == encoded.len() && (count == u16::MAX || usize::from(count) == elements.len()))
        .then_some(elements)
}

/// Parses a ziplist. Each entry consists of the previous entry's size, an encoding byte, and the content.
pub fn parse_ziplist(encoded: &[u8]) -> Option<Vec<Element<'_>>> {
    parse_framed_elements(encoded, size_of::<u32>(), |bytes| {
        match take_array(bytes)? {
            [END_MARKER] => return None,
            [0xfe] => _ = take_array::<4>(bytes)?,
            _ => {}
        }
        let [encoding] = take_array(bytes)?;
        let len = match encoding {
            ..0x40 => encoding.into(),
            0x40..0x80 => u16::from_be_bytes([encoding & 0x3f, take_array::<1>(bytes)?[0]]).into(),
            0x80 => u32::from_be_bytes(take_array(bytes)?),
            0xc0 => return take_integer(bytes, 2),
            0xd0 => return take_integer(bytes, 4),
            0xe0 => return take_integer(bytes, 8),
            0xf0 => return take_integer(bytes, 3),
            0xf1..0xfe => return Some(Element::Integer((encoding - 0xf1).into())),
            0xfe => return take_integer(bytes, 1),
            _ => return None,
        };
        take_text(bytes, len)
    })
}

/// Parses an intset: the integer width, the count, and the integers.
pub fn parse_intset(mut bytes: &[u8]) -> Option<Vec<Element<'_>>> {
    let width = u32::from_le_bytes(take_array(&mut bytes)?) as usize;
    let count = u32::from_le_bytes(take_array(&mut bytes)?) as usize;
    if ![2, 4, 8].contains(&width) || count.checked_mul(width)? != bytes.len() {
        return None;
    }
    (0..count).map(|_| take_integer(&mut bytes, width)).collect()
}

/// Parses a zipmap: a count byte, which is ignored, then length-prefixed fields and values. Unused bytes may follow a
/// value.
pub fn parse_zipmap(encoded: &[u8]) -> Option<Vec<Element<'_>>> {
    let mut bytes = encoded.strip_suffix(&[END_MARKER])?.get(1..)?;
    let mut elements = Vec::new();
    while !bytes.is_empty() {
        let len = match take_array(&mut bytes)? {
            [END_MARKER] => return None,
            [0xfe] => u32::from_le_bytes(take_array(&mut bytes)?),
            [len] => len.into(),
        };
        let [unused_byte_count] = if elements.len() % 2 == 1 { take_array(&mut bytes)? } else { [0] };
        elements.push(take_text(&mut bytes, len)?);
        bytes.split_off(..unused_byte_count.into())?;
    }
    Some(elements)
}
