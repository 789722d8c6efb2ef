//! String values. Short strings are packed, with numbers stored as decimal digits. Long strings are [`Bytes`], which
//! replies share without copying.
//!
//! A long string is edited in place, unless a reply or a copy still shares it, in which case it is copied first. A huge
//! string is instead converted to pages (see `paged.rs`). [`StringRef`] reads and [`write_bytes`] modifies all three.

mod codec;
mod descriptor;
mod paged;
#[cfg(test)]
mod tests;
mod view;

use std::mem;
use std::ops::Range;

use bytes::{Bytes, BytesMut};
pub(super) use descriptor::DESCRIPTOR;
use paged::{MIN_PAGED_BYTES, PAGE_BYTES, PagedString};
pub use view::StringRef;

use super::copy_on_write::record_released_bytes;
use super::{Entry, Object, ValueType};
use crate::protocol::{BytesRef, MIN_SHARED_BYTES};

/// A contiguous string of at least [`MIN_SHARED_BYTES`] bytes.
pub struct LargeString(pub Bytes);

impl Object for LargeString {
    fn value_type(&self) -> ValueType {
        ValueType::String
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }

    fn is_empty_collection(&self) -> bool {
        false
    }

    /// The cost of freeing is dominated by returning the pages.
    fn estimate_free_effort(&self) -> usize {
        self.0.len() / MIN_SHARED_BYTES
    }

    fn estimate_memory_usage(&self, _samples: usize) -> usize {
        size_of::<Self>() + self.0.len()
    }

    /// Shares the bytes, which are copy-on-write.
    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(Self(self.0.clone()))
    }
}

/// Returns the string in `entry`, which must have the string type, as contiguous memory. A paged string is copied and
/// retains the copy, so use [`StringRef`] where possible.
#[inline]
pub fn get_bytes(entry: &Entry) -> BytesRef<'_> {
    match StringRef::from_entry(entry) {
        StringRef::Packed(bytes) => bytes.into(),
        StringRef::Large(bytes) => bytes.into(),
        StringRef::Paged(string) => string.flatten().into(),
    }
}

/// Returns the string in `entry`, or an empty slice for a missing key.
#[cfg(test)]
pub fn get_bytes_or_empty(entry: Option<&Entry>) -> &[u8] {
    entry.map_or(&[], |entry| get_bytes(entry).as_slice())
}

/// Replaces the string in `entry` with the decimal number `digits`.
#[inline]
pub fn set_digits(entry: &mut Entry, digits: &[u8]) {
    entry.set_packed(digits);
    entry.set_encoding_flag(false);
}

/// Copies `data` to `offset` in the string in `entry`, which is first zero-padded to the end of that range.
#[inline]
pub fn write_bytes(entry: &mut Entry, offset: usize, data: &[u8]) {
    if entry.as_dyn_object().is_some() {
        return write_to_object(entry, offset, data);
    }
    edit_bytes(entry, offset + data.len(), |bytes| bytes[offset..][..data.len()].copy_from_slice(data));
}

fn write_to_object(entry: &mut Entry, offset: usize, data: &[u8]) {
    let end = offset + data.len();
    if let Some(LargeString(bytes)) = entry.as_object_mut() {
        if bytes.len() < MIN_PAGED_BYTES || end <= bytes.len() && bytes.is_unique() {
            grow_zero_padded(bytes, end);
            return edit_buffer(bytes, |bytes| bytes[offset..end].copy_from_slice(data));
        }
        let paged_string = PagedString::from_base(bytes.clone());
        let copied_bytes = bytes.len() % PAGE_BYTES;
        entry.set_cloned_object(Box::new(paged_string), copied_bytes);
    }
    entry.as_object_mut::<PagedString>().expect("the object has the string type").write(offset, data);
}

/// Moves the bytes out of `buffer`, or copies them if they are shared.
#[inline]
fn take_unshared(buffer: &mut Bytes) -> BytesMut {
    mem::take(buffer).try_into_mut().unwrap_or_else(|shared_bytes| {
        record_released_bytes(shared_bytes.len());
        BytesMut::from(&shared_bytes[..])
    })
}

/// Calls `modify` on `buffer`. A shared buffer is copied first.
#[inline]
fn edit_buffer<R>(buffer: &mut Bytes, modify: impl FnOnce(&mut [u8]) -> R) -> R {
    let mut bytes = take_unshared(buffer);
    let result = modify(&mut bytes);
    *buffer = bytes.freeze();
    result
}

/// Zero-pads the string in `entry` to at least `len` bytes, then calls `modify` on it. This may copy the whole string,
/// so use [`write_bytes`] unless contiguous memory is required.
#[inline]
pub fn edit_bytes<R>(entry: &mut Entry, len: usize, modify: impl FnOnce(&mut [u8]) -> R) -> R {
    #[inline(never)]
    fn convert_to_large_string(entry: &mut Entry, len: usize) -> &mut Bytes {
        match StringRef::from_entry(entry) {
            StringRef::Packed(bytes) => entry.set_object(Box::new(LargeString(copy_zero_padded(bytes, len).into()))),
            StringRef::Large(_) => None,
            StringRef::Paged(string) => entry.set_object(Box::new(LargeString(string.flatten().clone()))),
        };
        let LargeString(bytes) = entry.as_object_mut().expect("the string was converted");
        grow_zero_padded(bytes, len);
        bytes
    }
    static ZEROS: [u8; MIN_SHARED_BYTES] = [0; MIN_SHARED_BYTES];
    if entry.as_dyn_object().is_some() || len >= MIN_SHARED_BYTES {
        return edit_buffer(convert_to_large_string(entry, len), modify);
    }
    let old_len = entry.packed().len();
    if old_len < len {
        entry.splice(old_len..old_len, &[&ZEROS[..len - old_len]]);
    }
    entry.set_encoding_flag(true);
    modify(entry.packed_mut())
}

/// Replaces `range` of the string in `entry` with the concatenation of `parts`. A long string is copied.
#[inline]
pub fn splice_bytes(entry: &mut Entry, range: Range<usize>, parts: &[&[u8]]) {
    let old_bytes = get_bytes(entry);
    let len = old_bytes.len() - range.len() + parts.iter().map(|part| part.len()).sum::<usize>();
    if entry.as_dyn_object().is_none() && len < MIN_SHARED_BYTES {
        entry.splice(range, parts);
    } else {
        let new_bytes = [&old_bytes[..range.start], &parts.concat(), &old_bytes[range.end..]].concat();
        if len < MIN_SHARED_BYTES {
            entry.set_packed(&new_bytes)
        } else {
            entry.set_object(Box::new(LargeString(new_bytes.into())))
        };
    }
    entry.set_encoding_flag(true);
}

/// Copies `bytes` into a zeroed buffer of `len` bytes. Zeroed pages are mapped lazily, so even a huge offset causes no
/// latency spike.
fn copy_zero_padded(bytes: &[u8], len: usize) -> Vec<u8> {
    let mut padded_bytes = vec![0; len];
    padded_bytes[..bytes.len()].copy_from_slice(bytes);
    padded_bytes
}

/// Zero-pads `buffer` to at least `len` bytes.
#[inline]
fn grow_zero_padded(buffer: &mut Bytes, len: usize) {
    if buffer.len() < len {
        *buffer = resize_buffer(mem::take(buffer), len);
    }
}

/// Zero-pads `bytes` to `len`. Reserving 25% extra capacity keeps a series of appends linear in time.
fn resize_buffer(mut bytes: Bytes, len: usize) -> Bytes {
    if len / 2 > bytes.len() {
        return copy_zero_padded(&bytes, len).into();
    }
    let mut bytes = take_unshared(&mut bytes);
    if len <= bytes.capacity() {
        bytes.resize(len, 0);
        return bytes.freeze();
    }
    let mut bytes = Vec::from(bytes);
    bytes.reserve_exact(len + len / 4 - bytes.len());
    bytes.resize(len, 0);
    bytes.into()
}
