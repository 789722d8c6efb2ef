//! The packed encoding of string sets: a big-endian 2-byte count, followed by the members in insertion order.

use std::iter;
use std::ops::Range;

use crate::store::packed::{self, LengthPrefix};
use crate::store::{Entry, Key};

const COUNT_BYTES: usize = size_of::<u16>();

/// The largest count. Its highest bit distinguishes packed integers.
pub const MAX_MEMBER_COUNT: usize = i16::MAX as usize;

/// A packed set of strings.
#[derive(Clone, Copy)]
pub struct PackedStrings<'a> {
    pub len: usize,
    bytes: &'a [u8],
}

impl<'a> PackedStrings<'a> {
    #[inline]
    pub fn from_packed(packed: &'a [u8]) -> Self {
        let (&count, bytes) = packed.split_first_chunk().unwrap_or((&[0; COUNT_BYTES], &[]));
        Self { len: u16::from_be_bytes(count).into(), bytes }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> + Clone {
        packed::iter_elements(self.bytes)
    }

    /// Iterates over the members, each with its byte range including the length prefix.
    #[inline]
    pub fn iter_with_ranges(self) -> impl Iterator<Item = (Range<usize>, &'a [u8])> {
        let mut offset = 0;
        iter::from_fn(move || {
            let member_range = (offset < self.bytes.len()).then(|| packed::get_element_range(self.bytes, offset))?;
            Some((std::mem::replace(&mut offset, member_range.end)..member_range.end, &self.bytes[member_range]))
        })
    }

    /// Returns the byte range of `target`. Members often share a prefix, so their last bytes are compared first.
    #[inline]
    pub fn find_range(self, target: Key) -> Option<Range<usize>> {
        let last_byte = target.bytes.last();
        self.iter_with_ranges()
            .find(|(_, member)| member.last() == last_byte && target.eq_bytes(member))
            .map(|(byte_range, _)| byte_range)
    }
}

/// Appends `member`, which must not be in the set.
#[inline]
pub fn push_member(entry: &mut Entry, member: &[u8]) {
    let (len, end) = (PackedStrings::from_packed(entry.packed()).len, entry.packed().len());
    let count_placeholder = &[0; COUNT_BYTES][..if len == 0 { COUNT_BYTES } else { 0 }];
    entry.splice(end..end, &[count_placeholder, &LengthPrefix::from_element(member), member]);
    set_count(entry, len + 1);
}

/// Removes the member at `byte_range`.
pub fn remove_member(entry: &mut Entry, byte_range: Range<usize>) {
    match PackedStrings::from_packed(entry.packed()).len {
        1 => drop(entry.set_packed(b"")),
        len => {
            entry.splice(COUNT_BYTES + byte_range.start..COUNT_BYTES + byte_range.end, &[]);
            set_count(entry, len - 1);
        }
    }
}

#[inline]
fn set_count(entry: &mut Entry, len: usize) {
    entry.packed_mut()[..COUNT_BYTES].copy_from_slice(&(len as u16).to_be_bytes());
}
