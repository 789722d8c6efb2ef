//! Exempts from `maxmemory` the memory that only a snapshot, a deferred command or the lazy-free queue still holds.
//!
//! Such a holder *retains* one version of a value. The keyspace may still have that version, or versions that share
//! most of its pieces, or none. Only the bytes that it does not share with the keyspace are exempt. If they counted,
//! evicting a retained value would free nothing, and each write would cause evictions for the old copy of its piece.
//!
//! `versions.rs` estimates those bytes without reading any piece, for every value type. A value that is not huge is not
//! worth tracking, and is exempt as a whole while it is retained.

#[cfg(test)]
mod tests;
mod versions;

use std::sync::{Arc, Mutex, PoisonError};

use indexmap::IndexSet;
pub(super) use versions::{record_clone, record_write, track_write};

use super::allocator::MaxmemoryExemption;
use super::record::WeakObject;
use super::{Entry, Keyspace, Object};

/// The size above which a value counts as *huge*.
pub(super) const HUGE_VALUE_BYTES: usize = 256 * 1024;
/// Number of elements sampled to estimate the size of a version.
const MEMORY_SAMPLE_COUNT: usize = 16;

/// The exemption of one version. It has one strong reference for each holder of that version.
type SharedExemption = Mutex<MaxmemoryExemption>;

/// RAII guard for the exemption of a retained value. Drop it after that value, on any thread.
pub struct RetentionGuard {
    _exemption: Arc<SharedExemption>,
}

impl RetentionGuard {
    /// Exempts `bytes` regardless of sharing.
    fn with_fixed_bytes(bytes: usize) -> Self {
        Self { _exemption: Arc::new(Mutex::new(MaxmemoryExemption::new(bytes))) }
    }
}

/// The huge versions that have a [`RetentionGuard`], by the address of their object.
#[derive(Default)]
pub(super) struct RetainedVersions(IndexSet<usize>);

impl RetainedVersions {
    /// Registers the holder of one strong reference to `object`, whose size is `bytes`.
    fn register_holder(&mut self, object: WeakObject, bytes: usize) -> RetentionGuard {
        self.0.insert(object.address());
        RetentionGuard { _exemption: versions::lock_versions().add_holder(object, bytes) }
    }

    /// See [`Keyspace::retain_entry`].
    pub fn retain_entry(&mut self, copy: &Entry) -> RetentionGuard {
        let bytes = copy.estimate_memory_usage(MEMORY_SAMPLE_COUNT);
        match copy.downgrade_object().filter(|_| bytes > HUGE_VALUE_BYTES) {
            Some(object) => self.register_holder(object, bytes - copy.allocated_bytes()),
            None => RetentionGuard::with_fixed_bytes(bytes),
        }
    }

    /// Like [`Keyspace::retain_entry`], for a reference that the keyspace has released to the lazy-free queue.
    pub fn retain_deleted_object(&mut self, object: &Arc<dyn Object>) -> RetentionGuard {
        let bytes = object.estimate_memory_usage(MEMORY_SAMPLE_COUNT);
        let (is_shared, is_tracked) = (Arc::strong_count(object) > 1, Arc::weak_count(object) > 0);
        if is_tracked || is_shared && bytes > HUGE_VALUE_BYTES {
            self.register_holder(WeakObject::new(object), bytes)
        } else {
            // Dropping a shared object frees nothing.
            RetentionGuard::with_fixed_bytes(if is_shared { 0 } else { bytes })
        }
    }

    #[inline(never)]
    fn update_exemptions(&mut self) -> usize {
        let (versions, mut added_bytes) = (versions::lock_versions(), 0);
        self.0.retain(|&address| {
            let Some((exemption, bytes)) = versions.estimate_exempt_bytes(address) else { return false };
            let mut exemption = exemption.lock().unwrap_or_else(PoisonError::into_inner);
            added_bytes += bytes.saturating_sub(exemption.bytes());
            exemption.set_bytes(bytes);
            true
        });
        added_bytes
    }
}

impl Keyspace {
    /// Registers `copy`, which must come from [`Entry::clone_shallow`], as retained outside the keyspace. Until the
    /// guard is dropped, the memory of `copy` that the keyspace no longer uses does not count towards `maxmemory`.
    ///
    /// Every copy needs its own guard, because any other reference to an object is assumed to be a key.
    pub fn retain_entry(&mut self, copy: &Entry) -> RetentionGuard {
        self.retained_versions.retain_entry(copy)
    }

    /// Updates the exemptions of the retained values for the deletions and writes since the last call. Returns the
    /// number of newly exempted bytes.
    #[inline]
    pub fn exempt_released_values(&mut self) -> usize {
        if self.retained_versions.0.is_empty() { 0 } else { self.retained_versions.update_exemptions() }
    }
}
