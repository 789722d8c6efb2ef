//! The hasher for value digests, as in DEBUG DIGEST. A digest is independent of the encoding and of hash table
//! iteration order.

use sha2::{Digest, Sha256};

use crate::protocol::ToBulk;

/// The first 160 bits of a SHA-256 hash.
pub type Fingerprint = [u8; 20];

/// XORs the digests of `parts`. The parts must be distinct, since equal digests cancel out.
pub fn combine_unordered(parts: impl IntoIterator<Item = DigestBuilder>) -> Fingerprint {
    combine_fingerprints(parts.into_iter().map(DigestBuilder::finish))
}

/// Like [`combine_unordered`], for finished digests.
pub fn combine_fingerprints(parts: impl Iterator<Item = Fingerprint>) -> Fingerprint {
    parts.fold([0; _], |combined, part| std::array::from_fn(|index| combined[index] ^ part[index]))
}

/// An order-dependent digest of length-prefixed byte strings.
#[derive(Default)]
pub struct DigestBuilder(Sha256);

impl DigestBuilder {
    pub fn finish(self) -> Fingerprint {
        let digest = self.0.finalize();
        std::array::from_fn(|index| digest[index])
    }

    /// Appends `value`, prefixed with its length.
    pub fn append(self, value: impl ToBulk) -> Self {
        value.with_bytes(|bytes| Self(self.0.chain_update((bytes.len() as u64).to_le_bytes()).chain_update(bytes)))
    }

    /// Like [`DigestBuilder::append`], for a value that consists of `parts`, of `len` bytes in total.
    pub fn append_parts<'a>(self, len: usize, parts: impl Iterator<Item = &'a [u8]>) -> Self {
        Self(parts.fold(self.0.chain_update((len as u64).to_le_bytes()), Sha256::chain_update))
    }

    /// Appends the combined digest of `parts`, whose order is irrelevant. See [`combine_unordered`].
    pub fn append_unordered(self, parts: impl IntoIterator<Item = Self>) -> Self {
        self.append(&combine_unordered(parts)[..])
    }
}
