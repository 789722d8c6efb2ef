//! Reads a string in any encoding, without making it contiguous.

use std::any::Any;
use std::borrow::Cow;
use std::iter;
use std::ops::Range;

use bytes::Bytes;

use super::LargeString;
use super::paged::{MIN_PAGED_BYTES, PagedString};
use crate::protocol::{BytesRef, Reply};
use crate::store::{Entry, Object};

/// A read-only view of a string.
#[derive(Clone, Copy)]
pub enum StringRef<'a> {
    Packed(&'a [u8]),
    Large(&'a Bytes),
    Paged(&'a PagedString),
}

impl<'a> StringRef<'a> {
    /// Creates a view of the string in `entry`, which must have the string type.
    #[inline]
    pub fn from_entry(entry: &'a Entry) -> Self {
        match entry.as_dyn_object() {
            None => Self::Packed(entry.packed()),
            Some(object) => Self::from_object(object),
        }
    }

    /// Like [`StringRef::from_entry`], with an empty string for a missing key.
    #[inline]
    pub fn from_optional_entry(entry: Option<&'a Entry>) -> Self {
        entry.map_or(Self::Packed(&[]), Self::from_entry)
    }

    #[inline]
    fn from_object(object: &'a dyn Object) -> Self {
        match (object as &dyn Any).downcast_ref() {
            Some(LargeString(bytes)) => Self::Large(bytes),
            None => Self::Paged((object as &dyn Any).downcast_ref().expect("the object has the string type")),
        }
    }

    /// Returns the number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Packed(bytes) => bytes.len(),
            Self::Large(bytes) => bytes.len(),
            Self::Paged(string) => string.len(),
        }
    }

    /// Returns the contiguous bytes that start at `offset`. They are empty only if `offset` is at or past the end.
    #[inline]
    pub fn get_slice_at(self, offset: usize) -> &'a [u8] {
        match self {
            Self::Packed(bytes) => bytes.get(offset..).unwrap_or_default(),
            Self::Large(bytes) => bytes.get(offset..).unwrap_or_default(),
            Self::Paged(string) if offset >= string.len() => &[],
            Self::Paged(string) => {
                let (buffer, range) = string.locate_bytes(offset, string.len());
                &buffer[range]
            }
        }
    }

    /// Returns the byte at `offset`, or zero past the end.
    #[inline]
    pub fn get_byte(self, offset: usize) -> u8 {
        self.get_slice_at(offset).first().copied().unwrap_or(0)
    }

    /// Iterates over the contiguous parts of `range`, up to the end of the string.
    #[inline]
    pub fn iter_slices(self, mut range: Range<usize>) -> impl Iterator<Item = &'a [u8]> {
        iter::from_fn(move || {
            let slice = (!range.is_empty()).then(|| self.get_slice_at(range.start)).filter(|it| !it.is_empty())?;
            let slice = &slice[..slice.len().min(range.len())];
            range.start += slice.len();
            Some(slice)
        })
    }

    /// Returns the bytes in `range`, which must be in bounds. They are copied if they span several pages.
    #[inline]
    pub fn read_range(self, range: Range<usize>) -> Cow<'a, [u8]> {
        match self.get_slice_at(range.start).get(..range.len()) {
            Some(bytes) => Cow::Borrowed(bytes),
            None => Cow::Owned(Vec::from_iter(self.iter_slices(range)).concat()),
        }
    }

    /// Returns the whole string. A paged string is copied.
    #[inline]
    pub fn read_all(self) -> Cow<'a, [u8]> {
        self.read_range(0..self.len())
    }

    /// Returns true if the string consists of `bytes`.
    pub fn is_equal_to(self, mut bytes: &[u8]) -> bool {
        self.len() == bytes.len()
            && self.iter_slices(0..self.len()).all(|slice| bytes.split_off(..slice.len()) == Some(slice))
    }

    /// Writes `range`, which must be in bounds, as a bulk string. A wide range is shared instead of copied.
    #[inline]
    pub fn write_range_reply(self, range: Range<usize>, reply: &mut Reply) {
        match self {
            Self::Packed(bytes) => reply.write_bulk(&bytes[range]),
            Self::Large(bytes) if range.len() < MIN_PAGED_BYTES || range.len() == bytes.len() => {
                reply.write_shared_bulk(BytesRef::from(bytes).slice(range))
            }
            Self::Large(bytes) => reply.write_shared_bulk((&bytes.slice(range)).into()),
            Self::Paged(string) => write_paged_reply(string, range, reply),
        }
    }
}

#[inline(never)]
fn write_paged_reply(string: &PagedString, mut range: Range<usize>, reply: &mut Reply) {
    if range.len() < MIN_PAGED_BYTES {
        return reply.write_bulk(&*StringRef::Paged(string).read_range(range));
    }
    let len = range.len();
    let parts = iter::from_fn(|| {
        let (buffer, part_range) = (!range.is_empty()).then(|| string.locate_bytes(range.start, range.end))?;
        range.start += part_range.len();
        Some(buffer.slice(part_range))
    });
    reply.write_shared_bulk_parts(len, parts);
}
