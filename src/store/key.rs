//! Keys with precomputed hashes. A hash is computed once, on an IO thread if there is one.

use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;

use crate::protocol::ToBulk;

/// Randomly seeded per process, to prevent hash flooding.
static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);

/// Returns the hash of a key or collection member.
#[inline(always)]
pub fn hash_bytes(bytes: &[u8]) -> u64 {
    let mut hasher = HASHER.build_hasher();
    hasher.write(bytes);
    hasher.finish()
}

/// A key or collection member, with its hash.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    pub bytes: &'a [u8],
    /// The [`hash_bytes`] of `bytes`.
    pub hash: u64,
}

impl<'a> Key<'a> {
    /// Hashes `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, hash: hash_bytes(bytes) }
    }

    /// Returns true if `other` equals `self.bytes`. Keys of 8 to 16 bytes are compared as two 64-bit words, without a
    /// function call.
    #[inline]
    pub fn eq_bytes(self, other: &[u8]) -> bool {
        let bytes = self.bytes;
        bytes.len() == other.len()
            && match bytes.len() {
                8..=16 => {
                    bytes.first_chunk::<8>() == other.first_chunk() && bytes.last_chunk::<8>() == other.last_chunk()
                }
                _ => bytes == other,
            }
    }
}

impl ToBulk for Key<'_> {
    #[inline]
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
        callback(self.bytes)
    }
}
