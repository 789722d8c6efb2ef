//! The record of one member of a large hash, set or sorted set, which several versions of the value can share.
//!
//! The record's five user flag bits count its additional owners, so sharing costs no memory. An owner is a table
//! segment, not a version: versions that share a segment count once. A global map counts the owners beyond the range of
//! those bits.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as MapEntry;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Mutex, PoisonError};

use super::TableItem;
use crate::store::record::USER_FLAGS_MASK;
use crate::store::{Millis, Record, copy_on_write};

/// The largest number of additional owners that a record can count itself.
pub(super) const MAX_INLINE_COUNT: u8 = USER_FLAGS_MASK;

/// By record address, the number of owners beyond `MAX_INLINE_COUNT`. An inline count of `MAX_INLINE_COUNT` is
/// decremented only under this lock, and only if the record has no entry. Unlike a hash map, a B-tree never rehashes.
static OVERFLOW_COUNTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// A reference-counted [`Record`]. It is immutable while it is shared.
#[repr(transparent)]
pub struct MemberRecord(ManuallyDrop<Record>);

impl MemberRecord {
    #[inline]
    pub fn new(member: &[u8], payload: &[u8], expires_at: Option<Millis>) -> Self {
        Self(ManuallyDrop::new(Record::new(member, payload, expires_at)))
    }

    /// Returns true if the record has another owner. If not, all accesses of its previous owners are complete.
    #[inline]
    fn is_shared(&self) -> bool {
        self.0.atomic_flags().load(Acquire) & USER_FLAGS_MASK != 0
    }

    /// Returns the record for modification. A shared record is copied first, which changes its address. The caller must
    /// not change the user flags.
    #[inline]
    pub fn make_mut(&mut self) -> &mut Record {
        if self.is_shared() {
            *self = self.copy_with(self.payload(), self.expires_at());
        }
        &mut self.0
    }

    /// Replaces the payload and the expiry time. Does not copy the old payload of a shared record.
    #[inline]
    pub fn overwrite(&mut self, payload: &[u8], expires_at: Option<Millis>) {
        if self.is_shared() {
            *self = self.copy_with(payload, expires_at);
        } else {
            self.0.overwrite(payload, expires_at);
        }
    }

    /// Like [`Record::relocate`], but skips a shared record.
    pub fn relocate(&mut self) {
        if !self.is_shared() {
            self.0.relocate();
        }
    }

    #[cold]
    fn copy_with(&self, payload: &[u8], expires_at: Option<Millis>) -> Self {
        let mut copy = Self::new(self.0.key(), payload, expires_at);
        copy.set_tag(self.tag());
        copy
    }

    /// Increments the inline count, unless it is `MAX_INLINE_COUNT`. Returns true on success.
    #[inline]
    fn try_increment_inline_count(&self) -> bool {
        let increment = |flags: u8| (flags & USER_FLAGS_MASK < MAX_INLINE_COUNT).then(|| flags + 1);
        self.0.atomic_flags().try_update(Relaxed, Relaxed, increment).is_ok()
    }

    /// Decrements the inline count if it is in `1..=max_count`. Otherwise returns the count as an error.
    #[inline]
    fn try_decrement_inline_count(&self, max_count: u8) -> Result<(), u8> {
        let decrement = |flags: u8| (1..=max_count).contains(&(flags & USER_FLAGS_MASK)).then(|| flags - 1);
        self.0.atomic_flags().try_update(AcqRel, Acquire, decrement).map(drop).map_err(|flags| flags & USER_FLAGS_MASK)
    }

    #[cold]
    fn add_overflow_owner(&self) {
        let mut overflow_counts = OVERFLOW_COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.try_increment_inline_count() {
            *overflow_counts.entry(self.0.address().addr()).or_default() += 1;
        }
    }

    /// Removes this owner from the count. Returns true if another owner remains, which may free the record at any time.
    #[inline(never)]
    fn release_ownership(&self) -> bool {
        let bytes = self.allocated_bytes();
        let has_other_owner = self.try_decrement_count();
        copy_on_write::record_released_bytes(if has_other_owner { bytes } else { 0 });
        has_other_owner
    }

    /// Decrements the number of additional owners, unless it is zero. Returns true on success.
    #[inline]
    fn try_decrement_count(&self) -> bool {
        match self.try_decrement_inline_count(MAX_INLINE_COUNT - 1) {
            Err(MAX_INLINE_COUNT) => {}
            result => return result.is_ok(),
        }
        match OVERFLOW_COUNTS.lock().unwrap_or_else(PoisonError::into_inner).entry(self.0.address().addr()) {
            MapEntry::Vacant(_) => return self.try_decrement_inline_count(MAX_INLINE_COUNT).is_ok(),
            MapEntry::Occupied(entry) if *entry.get() == 1 => _ = entry.remove(),
            MapEntry::Occupied(mut entry) => *entry.get_mut() -= 1,
        }
        true
    }
}

impl Deref for MemberRecord {
    type Target = Record;

    #[inline]
    fn deref(&self) -> &Record {
        &self.0
    }
}

/// Shares the record. The new handle has the same tag.
impl Clone for MemberRecord {
    #[inline]
    fn clone(&self) -> Self {
        if !self.try_increment_inline_count() {
            self.add_overflow_owner();
        }
        // SAFETY: the count now includes the copy of the handle, so only the last handle frees the record.
        unsafe { ptr::read(self) }
    }
}

impl Drop for MemberRecord {
    #[inline]
    fn drop(&mut self) {
        if !(self.is_shared() && self.release_ownership()) {
            // SAFETY: this is the last owner, and the acquiring load of the count follows the accesses of the others.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}

impl TableItem for MemberRecord {
    const IS_SHAREABLE: bool = true;

    #[inline]
    fn key(&self) -> &[u8] {
        self.0.key()
    }

    #[inline]
    fn min_expires_at(&self) -> Millis {
        self.0.min_expires_at()
    }

    #[inline]
    fn tag(&self) -> u32 {
        self.0.tag()
    }

    #[inline]
    fn set_tag(&mut self, tag: u32) {
        self.0.set_tag(tag);
    }

    #[inline]
    fn address(&self) -> *const u8 {
        self.0.address()
    }
}
