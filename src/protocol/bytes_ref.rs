//! A borrowed byte slice that can be converted to `Bytes` without a copy if it has a reference-counted owner.

use std::ops::{Deref, Range};

use bytes::Bytes;

/// The minimum length at which sharing bytes is cheaper than copying them.
pub const MIN_SHARED_BYTES: usize = 16 * 1024;

/// A string passed from a request to the store, or from the store to a reply.
#[derive(Clone, Copy, Debug)]
pub struct BytesRef<'a> {
    bytes: &'a [u8],
    owner: Option<&'a Bytes>,
}

impl<'a> BytesRef<'a> {
    /// Returns the bytes with the lifetime of the original borrow.
    #[inline]
    pub fn as_slice(self) -> &'a [u8] {
        self.bytes
    }

    /// Returns the subslice at `range`, with the same owner.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self { bytes: &self.bytes[range], ..self }
    }

    /// Returns the bytes without a copy, if they are at least [`MIN_SHARED_BYTES`] long and cover nearly all of the
    /// owner's buffer.
    ///
    /// A shared slice keeps the whole buffer allocated, and forces the next write to that buffer to copy all of it.
    #[inline]
    pub fn try_share(self) -> Option<Bytes> {
        let should_share =
            |owner: &&Bytes| self.len() >= MIN_SHARED_BYTES && owner.len() - self.len() <= self.len() / 16;
        self.owner.filter(should_share).map(|owner| owner.slice_ref(self.bytes))
    }

    /// Returns owned bytes: shared if [`BytesRef::try_share`] succeeds, otherwise copied.
    pub fn to_bytes(self) -> Bytes {
        self.try_share().unwrap_or_else(|| Bytes::copy_from_slice(self.bytes))
    }
}

impl<'a> From<&'a [u8]> for BytesRef<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { bytes, owner: None }
    }
}

impl<'a> From<&'a Bytes> for BytesRef<'a> {
    #[inline]
    fn from(owner: &'a Bytes) -> Self {
        Self { bytes: owner, owner: Some(owner) }
    }
}

impl Deref for BytesRef<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes
    }
}
