//! A single allocation that holds a key, a payload and an optional expiry time, referenced by a one-word handle.
//!
//! ```text
//! | flags | META bytes | key length | payload length | key | payload | expiry time |
//! | 1     | META       | 1 or 4     | 1 or 4         |     |         | 0 or 8      |
//! ```
//!
//! Each length takes one byte, unless either exceeds 255. The payload is raw bytes or a pointer to an [`Object`]. The
//! handle has unused bits, because an address is 48 bits wide and a multiple of 8. The table stores part of the key's
//! hash in them, so that a table slot is only the handle.

use std::alloc::{self, Layout};
use std::any::Any;
use std::mem::ManuallyDrop;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering, fence};
use std::sync::{Arc, Weak};
use std::{ptr, slice};

use super::defrag::MAX_RELOCATED_BYTES;
use super::table::{TAG_BITS, TableItem};
use super::{Millis, NEVER, Object, allocator, prefetch, retention};

const WIDE_LENGTHS_FLAG: u8 = 0x80;
const HAS_EXPIRY_FLAG: u8 = 0x40;
const HAS_OBJECT_FLAG: u8 = 0x20;
/// The flag bits reserved for the record's owner.
pub(super) const USER_FLAGS_MASK: u8 = 0x1f;

const ALIGNMENT_BYTES: usize = 8;
const ADDRESS_BITS: u32 = 64 - TAG_BITS;
const ADDRESS_MASK: u64 = (1 << ADDRESS_BITS) - 1;
const POINTER_BYTES: usize = size_of::<*const dyn Object>();

/// A key with its payload. `META` bytes before the key are reserved for the record's owner.
#[repr(transparent)]
pub struct Record<const META: usize = 0>(NonZeroU64);

/// A weak reference to a record's object. It cannot be upgraded, because a record modifies an object whose strong count
/// is 1 regardless of weak references.
pub(super) struct WeakObject(Weak<dyn Object>);

impl WeakObject {
    pub fn new(object: &Arc<dyn Object>) -> Self {
        Self(Arc::downgrade(object))
    }

    pub fn address(&self) -> usize {
        self.0.as_ptr().addr()
    }

    pub fn strong_count(&self) -> usize {
        self.0.strong_count()
    }
}

/// The lengths and flags that determine the offsets of a record's parts.
#[derive(Clone, Copy)]
struct RecordLayout<const META: usize> {
    key_len: usize,
    payload_len: usize,
    has_wide_lengths: bool,
    has_expiry: bool,
}

impl<const META: usize> RecordLayout<META> {
    #[inline]
    fn new(key_len: usize, payload_len: usize, has_expiry: bool) -> Self {
        assert!((key_len | payload_len) <= u32::MAX as usize, "key_len and payload_len must fit in 32 bits");
        Self { key_len, payload_len, has_wide_lengths: (key_len | payload_len) > 0xff, has_expiry }
    }

    #[inline]
    fn key_offset(self) -> usize {
        1 + META + if self.has_wide_lengths { 8 } else { 2 }
    }

    #[inline]
    fn payload_offset(self) -> usize {
        self.key_offset() + self.key_len
    }

    #[inline]
    fn expiry_offset(self) -> usize {
        self.payload_offset() + self.payload_len
    }

    /// Rounds the size up to the allocator's size class, so that a record can grow into otherwise wasted bytes.
    #[inline]
    fn to_alloc_layout(self) -> Layout {
        let size = self.expiry_offset() + if self.has_expiry { 8 } else { 0 };
        let size_class_step = if size <= 64 { allocator::QUANTUM } else { 1 << ((size - 1).ilog2() - 2) };
        Layout::from_size_align((size + size_class_step - 1) & !(size_class_step - 1), ALIGNMENT_BYTES)
            .expect("both lengths fit in 32 bits")
    }

    /// Writes the flags, combined with `other_flags`, and the lengths.
    ///
    /// # Safety
    /// `base` must be writable for `self.to_alloc_layout()`.
    #[inline]
    unsafe fn write_header(self, base: *mut u8, other_flags: u8) {
        let flags = other_flags
            | if self.has_wide_lengths { WIDE_LENGTHS_FLAG } else { 0 }
            | if self.has_expiry { HAS_EXPIRY_FLAG } else { 0 };
        // SAFETY: the header is the first part of the layout.
        unsafe {
            base.write(flags);
            let lengths = base.add(1 + META);
            if self.has_wide_lengths {
                lengths.cast::<[u32; 2]>().write_unaligned([self.key_len as u32, self.payload_len as u32]);
            } else {
                lengths.cast::<[u8; 2]>().write([self.key_len as u8, self.payload_len as u8]);
            }
        }
    }
}

/// Returns the low 48 bits of an aligned `address`, without the three zero bits.
#[inline]
fn compress_address(address: u64) -> u64 {
    (address / ALIGNMENT_BYTES as u64) & ADDRESS_MASK
}

/// Extracts the address from a handle. On x86-64 the top 16 bits sign-extend bit 47, and illumos maps memory at
/// addresses where they are set.
#[inline]
fn expand_address(handle: u64) -> u64 {
    let (left_aligned_address, shift) = (handle << TAG_BITS, TAG_BITS - ALIGNMENT_BYTES.ilog2());
    if cfg!(target_arch = "x86_64") {
        (left_aligned_address.cast_signed() >> shift).cast_unsigned()
    } else {
        left_aligned_address >> shift
    }
}

#[inline]
fn pack_address(address: *mut u8, layout: Layout) -> NonZeroU64 {
    let address = address.expose_provenance() as u64;
    let handle = compress_address(address);
    assert!(expand_address(handle) == address, "the address of an allocation does not fit in 48 bits");
    NonZeroU64::new(handle).unwrap_or_else(|| alloc::handle_alloc_error(layout))
}

impl<const META: usize> Record<META> {
    /// Creates a record whose user flags and meta bytes are zero.
    #[inline]
    pub fn new(key: &[u8], payload: &[u8], expires_at: Option<Millis>) -> Self {
        let record_layout = RecordLayout::<META>::new(key.len(), payload.len(), expires_at.is_some());
        let layout = record_layout.to_alloc_layout();
        // SAFETY: `layout` is never zero-sized; `pack_address` checks for null before any write, and every write is
        // within `record_layout`, from which `layout` was computed.
        unsafe {
            let base = alloc::alloc(layout);
            let record = Self(pack_address(base, layout));
            record_layout.write_header(base, 0);
            base.add(1).write_bytes(0, META);
            ptr::copy_nonoverlapping(key.as_ptr(), base.add(record_layout.key_offset()), key.len());
            ptr::copy_nonoverlapping(payload.as_ptr(), base.add(record_layout.payload_offset()), payload.len());
            if let Some(expires_at) = expires_at {
                base.add(record_layout.expiry_offset()).cast::<Millis>().write_unaligned(expires_at);
            }
            record
        }
    }

    #[inline]
    fn base_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(expand_address(self.0.get()) as usize)
    }

    #[inline]
    fn flags(&self) -> u8 {
        // SAFETY: a record owns a live allocation that starts with the flags. Only a `MemberRecord`, which has no meta
        // bytes, changes them through a shared reference.
        if META == 0 { self.atomic_flags().load(Ordering::Relaxed) } else { unsafe { self.base_ptr().read() } }
    }

    /// Returns the flags, for the reference count of a [`MemberRecord`](super::table::MemberRecord).
    #[inline]
    pub(super) fn atomic_flags(&self) -> &AtomicU8 {
        // SAFETY: the allocation starts with the flags, and every non-atomic write to them requires `&mut self`.
        unsafe { AtomicU8::from_ptr(self.base_ptr()) }
    }

    #[inline]
    fn set_flags(&mut self, flags: u8) {
        // SAFETY: as in `flags`.
        unsafe { self.base_ptr().write(flags) }
    }

    #[inline]
    fn read_layout(&self) -> RecordLayout<META> {
        self.read_layout_with_flags(self.flags())
    }

    /// `flags` must be the record's flags. The compiler does not merge repeated atomic loads of them.
    #[inline]
    fn read_layout_with_flags(&self, flags: u8) -> RecordLayout<META> {
        let has_wide_lengths = flags & WIDE_LENGTHS_FLAG != 0;
        // SAFETY: `RecordLayout::write_header` stored the lengths here, in the width that `WIDE_LENGTHS_FLAG`
        // indicates.
        let [key_len, payload_len] = unsafe {
            let lengths = self.base_ptr().add(1 + META);
            if has_wide_lengths {
                [
                    lengths.cast::<u32>().read_unaligned() as usize,
                    lengths.add(4).cast::<u32>().read_unaligned() as usize,
                ]
            } else {
                [usize::from(lengths.read()), usize::from(lengths.add(1).read())]
            }
        };
        RecordLayout { key_len, payload_len, has_wide_lengths, has_expiry: flags & HAS_EXPIRY_FLAG != 0 }
    }

    /// Returns the five flag bits reserved for the record's owner.
    #[inline]
    pub fn user_flags(&self) -> u8 {
        self.flags() & USER_FLAGS_MASK
    }

    /// Sets the five flag bits reserved for the record's owner.
    #[inline]
    pub fn set_user_flags(&mut self, user_flags: u8) {
        self.set_flags(self.flags() & !USER_FLAGS_MASK | user_flags & USER_FLAGS_MASK);
    }

    /// Returns the `META` bytes reserved for the record's owner.
    #[inline]
    pub fn meta(&self) -> [u8; META] {
        // SAFETY: the meta bytes follow the flags, and `new` zeroed them.
        unsafe { self.base_ptr().add(1).cast::<[u8; META]>().read() }
    }

    /// Sets the `META` bytes reserved for the record's owner.
    #[inline]
    pub fn set_meta(&mut self, meta: [u8; META]) {
        // SAFETY: as in `meta`.
        unsafe { self.base_ptr().add(1).cast::<[u8; META]>().write(meta) }
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        let record_layout = self.read_layout();
        // SAFETY: `record_layout` gives the key's offset and length; the key changes only through `&mut self`.
        unsafe { slice::from_raw_parts(self.base_ptr().add(record_layout.key_offset()), record_layout.key_len) }
    }

    /// Returns true if the payload is an [`Object`].
    #[inline]
    pub fn has_object(&self) -> bool {
        self.flags() & HAS_OBJECT_FLAG != 0
    }

    /// Returns the payload's pointer and length. The length is zero for an object, so its pointer is never exposed as
    /// bytes.
    #[inline]
    fn get_payload_raw_parts(&self) -> (*mut u8, usize) {
        let flags = self.flags();
        let record_layout = self.read_layout_with_flags(flags);
        (
            self.base_ptr().wrapping_add(record_layout.payload_offset()),
            if flags & HAS_OBJECT_FLAG != 0 { 0 } else { record_layout.payload_len },
        )
    }

    /// Returns the payload's bytes, which are empty if the payload is an object.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        let (start, len) = self.get_payload_raw_parts();
        // SAFETY: these bytes are initialised, and change only through `&mut self`.
        unsafe { slice::from_raw_parts(start, len) }
    }

    /// Returns the payload's bytes for in-place modification.
    #[inline]
    pub fn payload_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.get_payload_raw_parts();
        // SAFETY: these bytes are initialised, and `&mut self` makes the borrow unique.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    /// Returns the absolute expiry time, if any.
    #[inline]
    pub fn expires_at(&self) -> Option<Millis> {
        // SAFETY: if `HAS_EXPIRY_FLAG` is set, the record ends with an expiry time.
        (self.flags() & HAS_EXPIRY_FLAG != 0).then(|| unsafe {
            self.base_ptr().add(self.read_layout().expiry_offset()).cast::<Millis>().read_unaligned()
        })
    }

    /// Returns the size of the record's allocation, excluding any object.
    #[inline]
    pub fn allocated_bytes(&self) -> usize {
        self.read_layout().to_alloc_layout().size()
    }

    /// Moves the record to a new allocation, unless it is large enough to have dedicated pages.
    pub fn relocate(&mut self) {
        let (source, layout) = (self.base_ptr(), self.read_layout().to_alloc_layout());
        if layout.size() <= MAX_RELOCATED_BYTES {
            // SAFETY: both allocations have `layout`, and `pack_address` checks for null. A record has no
            // self-references, so it can be moved bytewise.
            unsafe {
                let destination = alloc::alloc(layout);
                self.0 = pack_address(destination, layout) | (self.0.get() & !ADDRESS_MASK);
                ptr::copy_nonoverlapping(source, destination, layout.size());
                alloc::dealloc(source, layout);
            }
        }
    }

    /// Replaces `removed_range` of the payload with a gap of `inserted_len` bytes, sets the expiry time, and returns a
    /// pointer to the gap.
    ///
    /// # Safety
    /// `removed_range` must be within the payload, and the caller must initialise the gap.
    #[inline]
    unsafe fn resize_payload_range(
        &mut self,
        removed_range: Range<usize>,
        inserted_len: usize,
        expires_at: Option<Millis>,
    ) -> *mut u8 {
        let old_record_layout = self.read_layout();
        let new_record_layout = RecordLayout::<META>::new(
            old_record_layout.key_len,
            old_record_layout.payload_len - removed_range.len() + inserted_len,
            expires_at.is_some(),
        );
        let (head_len, tail_len) =
            (old_record_layout.key_len + removed_range.start, old_record_layout.payload_len - removed_range.end);
        let (source, flags) = (self.base_ptr(), self.flags() & (USER_FLAGS_MASK | HAS_OBJECT_FLAG));
        let (old_layout, new_layout) = (old_record_layout.to_alloc_layout(), new_record_layout.to_alloc_layout());
        let must_reallocate =
            old_layout != new_layout || old_record_layout.has_wide_lengths != new_record_layout.has_wide_lengths;
        // SAFETY: `destination` is an allocation with `new_layout`: either a new one, checked for null before use, or
        // the existing one if the layouts are equal. Each copy reads within `old_record_layout` and writes within
        // `new_record_layout`, and the old allocation is freed, with `old_layout`, only after the last read.
        unsafe {
            let mut destination = source;
            if must_reallocate {
                destination = alloc::alloc(new_layout);
                self.0 = pack_address(destination, new_layout) | (self.0.get() & !ADDRESS_MASK);
                ptr::copy_nonoverlapping(source.add(1), destination.add(1), META);
                ptr::copy_nonoverlapping(
                    source.add(old_record_layout.key_offset()),
                    destination.add(new_record_layout.key_offset()),
                    head_len,
                );
            }
            if tail_len > 0 {
                ptr::copy(
                    source.add(old_record_layout.expiry_offset() - tail_len),
                    destination.add(new_record_layout.expiry_offset() - tail_len),
                    tail_len,
                );
            }
            if must_reallocate {
                alloc::dealloc(source, old_layout);
            }
            new_record_layout.write_header(destination, flags);
            if let Some(expires_at) = expires_at {
                destination.add(new_record_layout.expiry_offset()).cast::<Millis>().write_unaligned(expires_at);
            }
            destination.add(new_record_layout.key_offset() + head_len)
        }
    }

    /// Sets or clears the expiry time. The caller must update the table's expiry index: see
    /// `Table::update_expiry_index`.
    #[inline]
    pub fn set_expires_at(&mut self, expires_at: Option<Millis>) {
        let end = self.read_layout().payload_len;
        // SAFETY: an empty range at the payload's end, and no gap.
        unsafe { self.resize_payload_range(end..end, 0, expires_at) };
    }

    /// Replaces `range` of the payload's bytes with the concatenation of `parts`.
    #[inline]
    pub fn splice(&mut self, range: Range<usize>, parts: &[&[u8]]) {
        assert!(!self.has_object() && range.start <= range.end && range.end <= self.read_layout().payload_len);
        let inserted_len = parts.iter().map(|part| part.len()).sum();
        // SAFETY: the range was just checked, and the parts fill the gap exactly.
        unsafe {
            let mut gap = self.resize_payload_range(range, inserted_len, self.expires_at());
            for part in parts {
                ptr::copy_nonoverlapping(part.as_ptr(), gap, part.len());
                gap = gap.add(part.len());
            }
        }
    }

    /// Replaces the payload and the expiry time, and returns the previous payload if it was an object.
    #[inline]
    pub fn overwrite(&mut self, payload: &[u8], expires_at: Option<Millis>) -> Option<Arc<dyn Object>> {
        // Fast path: a value is often replaced by one of the same size.
        if self.flags() & (HAS_OBJECT_FLAG | HAS_EXPIRY_FLAG) == 0
            && expires_at.is_none()
            && self.payload().len() == payload.len()
        {
            self.payload_mut().copy_from_slice(payload);
            return None;
        }
        let old_object = self.take_object();
        // SAFETY: the range is the whole payload, and `payload` fills the gap exactly.
        unsafe {
            let gap = self.resize_payload_range(0..self.read_layout().payload_len, payload.len(), expires_at);
            ptr::copy_nonoverlapping(payload.as_ptr(), gap, payload.len());
        }
        old_object
    }

    /// Replaces the payload with `object`, and returns the previous payload if it was an object.
    pub fn set_object(&mut self, object: Arc<dyn Object>) -> Option<Arc<dyn Object>> {
        let old_object = self.take_object();
        // SAFETY: the range is the whole payload, and the pointer fills the gap exactly.
        unsafe {
            let gap = self.resize_payload_range(0..self.read_layout().payload_len, POINTER_BYTES, self.expires_at());
            gap.cast::<*const dyn Object>().write_unaligned(Arc::into_raw(object));
        }
        self.set_flags(self.flags() | HAS_OBJECT_FLAG);
        old_object
    }

    #[inline]
    fn object_pointer(&self) -> Option<*const dyn Object> {
        // SAFETY: if `HAS_OBJECT_FLAG` is set, the payload is the pointer that `set_object` wrote.
        self.has_object()
            .then(|| unsafe { self.get_payload_raw_parts().0.cast::<*const dyn Object>().read_unaligned() })
    }

    /// Takes ownership of the object. The stale pointer remains as payload bytes, which the caller overwrites or frees.
    #[inline]
    fn take_object(&mut self) -> Option<Arc<dyn Object>> {
        let pointer = self.object_pointer()?;
        self.set_flags(self.flags() & !HAS_OBJECT_FLAG);
        // SAFETY: the pointer came from `Arc::into_raw`, and with the flag cleared nothing uses it again.
        Some(unsafe { Arc::from_raw(pointer) })
    }

    /// Returns the payload if it is an object.
    #[inline]
    pub fn as_object(&self) -> Option<&dyn Object> {
        // SAFETY: the record owns a reference to the object, so the object outlives the borrow of `self`.
        self.object_pointer().map(|pointer| unsafe { &*pointer })
    }

    /// Returns the record's own `Arc` of the object, which must not be dropped.
    #[inline]
    fn borrow_arc(&self) -> Option<ManuallyDrop<Arc<dyn Object>>> {
        // SAFETY: the pointer came from `Arc::into_raw`, and `ManuallyDrop` keeps the reference count from being
        // decremented.
        self.object_pointer().map(|pointer| ManuallyDrop::new(unsafe { Arc::from_raw(pointer) }))
    }

    /// Returns true if the payload is an object that is shared with another record.
    #[inline]
    fn is_shared(&self) -> bool {
        self.borrow_arc().is_some_and(|object| Arc::strong_count(&object) > 1)
    }

    /// Returns a weak reference to the object, if the payload is one.
    pub(super) fn downgrade_object(&self) -> Option<WeakObject> {
        self.borrow_arc().map(|object| WeakObject::new(&object))
    }

    /// Returns a copy that shares the object, if any, until either record modifies it (copy-on-write).
    #[inline]
    pub fn clone_shallow(&self) -> Self {
        let mut copy = Self::new(self.key(), self.payload(), self.expires_at());
        copy.set_user_flags(self.user_flags());
        copy.set_meta(self.meta());
        if let Some(object) = self.borrow_arc() {
            copy.set_object(Arc::clone(&object));
        }
        copy
    }

    /// Copies the record's bytes to `destination`, and returns a handle to the copy. The copy owns neither its memory
    /// nor the object, if any.
    ///
    /// # Safety
    /// `destination` must be 8-byte aligned and valid for [`Record::allocated_bytes`] bytes. The copy must not be
    /// modified or dropped, and must outlive neither that memory nor the object.
    #[inline]
    pub(super) unsafe fn copy_to_address(&self, destination: *mut u8) -> Self {
        let layout = self.read_layout().to_alloc_layout();
        // SAFETY: both ranges have the size of `layout`. A record has no self-references, so it can be copied bytewise.
        unsafe { ptr::copy_nonoverlapping(self.base_ptr(), destination, layout.size()) };
        Self(pack_address(destination, layout))
    }

    #[cold]
    fn unshare_object(&mut self) {
        let initial_bytes = allocator::get_thread_net_bytes();
        if let Some(clone) = self.as_object().map(Object::clone_boxed) {
            self.set_cloned_object(clone, (allocator::get_thread_net_bytes() - initial_bytes).max(0) as usize);
        }
    }

    /// Replaces the object with `clone`, which shares its memory except for `copied_bytes`.
    pub(super) fn set_cloned_object(&mut self, clone: Box<dyn Object>, copied_bytes: usize) {
        let clone = Arc::from(clone);
        let weak_clone = WeakObject::new(&clone);
        self.set_object(clone).inspect(|original| retention::record_clone(original, weak_clone, copied_bytes));
    }

    /// Returns true if the payload is an object that a [`WeakObject`] identifies by its address.
    pub(super) fn has_weak_references(&self) -> bool {
        self.borrow_arc().is_some_and(|object| Arc::weak_count(&object) > 0)
    }

    /// Returns the payload if it is an object of type `T`. A shared object is copied first.
    #[inline]
    pub fn downcast_mut<T: Object>(&mut self) -> Option<&mut T> {
        if self.is_shared() {
            self.unshare_object();
        }
        // SAFETY: the object is not shared now.
        (unsafe { self.get_object_mut_unchecked() }? as &mut dyn Any).downcast_mut()
    }

    /// Returns the payload if it is an object that is not shared.
    pub fn get_unshared_object_mut(&mut self) -> Option<&mut dyn Object> {
        // SAFETY: the object is not shared.
        if self.is_shared() { None } else { unsafe { self.get_object_mut_unchecked() } }
    }

    /// # Safety
    /// The object, if there is one, must not be shared.
    #[inline]
    unsafe fn get_object_mut_unchecked(&mut self) -> Option<&mut dyn Object> {
        // `Arc::get_mut` is equivalent, but needs a locked instruction to rule out weak references.
        fence(Ordering::Acquire);
        // SAFETY: no other record references the object, a `WeakObject` cannot be upgraded, and the fence orders this
        // access after those of the previous owners. `&mut self` prevents new sharing during the borrow.
        Some(unsafe { &mut *self.object_pointer()?.cast_mut() })
    }

    /// Prefetches a large payload or the object. Stalls until the record's first cache line is loaded.
    #[inline]
    pub fn prefetch_payload(&self) {
        /// Beyond this offset the hardware prefetcher has detected the sequential access.
        const MAX_PREFETCH_BYTES: usize = 1280;
        if let Some(object) = self.object_pointer() {
            return prefetch(object.cast());
        }
        let end = self.read_layout().expiry_offset().min(MAX_PREFETCH_BYTES);
        (127..end + 63).step_by(64).for_each(|offset| prefetch(self.base_ptr().wrapping_add(offset.min(end))));
    }
}

impl<const META: usize> TableItem for Record<META> {
    #[inline]
    fn key(&self) -> &[u8] {
        self.key()
    }

    #[inline]
    fn min_expires_at(&self) -> Millis {
        self.expires_at().unwrap_or(NEVER)
    }

    #[inline]
    fn tag(&self) -> u32 {
        (self.0.get() >> ADDRESS_BITS) as u32
    }

    #[inline]
    fn set_tag(&mut self, tag: u32) {
        let handle = self.0.get() & ADDRESS_MASK | u64::from(tag) << ADDRESS_BITS;
        // SAFETY: the address bits are kept, and `pack_address` checked that they are not zero.
        self.0 = unsafe { NonZeroU64::new_unchecked(handle) };
    }

    #[inline]
    fn address(&self) -> *const u8 {
        self.base_ptr()
    }
}

/// The copy keeps the tag, so that a table can be cloned slot by slot.
impl<const META: usize> Clone for Record<META> {
    fn clone(&self) -> Self {
        let mut copy = self.clone_shallow();
        copy.set_tag(self.tag());
        copy.unshare_object();
        copy
    }
}

impl<const META: usize> Drop for Record<META> {
    #[inline]
    fn drop(&mut self) {
        drop(self.take_object());
        // SAFETY: the allocation was made with the layout that the current header describes.
        unsafe { alloc::dealloc(self.base_ptr(), self.read_layout().to_alloc_layout()) }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::store::string::LargeString;

    #[test]
    fn handle_preserves_any_48_bit_address_with_tag_bits_set() {
        let high_address = if cfg!(target_arch = "x86_64") { 0xffff_fd7f_ff1a_0008 } else { 0xffff_ff1a_0008 };
        for address in [8, 0x7fff_ffff_fff8, high_address] {
            assert_eq!(expand_address(compress_address(address) | !ADDRESS_MASK), address);
        }
    }

    #[test]
    fn random_edits_match_reference_model() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let generate_bytes = |rng: &mut fastrand::Rng| {
                let max_len = [4, 40, 300][rng.usize(..3)];
                (0..rng.usize(..max_len)).map(|_| rng.u8(..)).collect::<Vec<u8>>()
            };
            let (key, mut payload, mut expires_at) = (generate_bytes(&mut rng), generate_bytes(&mut rng), None);
            let mut record = Record::<3>::new(&key, &payload, expires_at);
            record.set_user_flags(21);
            record.set_meta([1, 2, 3]);
            record.set_tag(77);
            for _ in 0..50 {
                let new_bytes = generate_bytes(&mut rng);
                match rng.u8(..6) {
                    0 => {
                        expires_at = rng.bool().then(|| rng.i64(..));
                        record.set_expires_at(expires_at);
                    }
                    1 => {
                        let had_object = record.has_object();
                        assert_eq!(record.overwrite(&new_bytes, expires_at).is_some(), had_object);
                        payload = new_bytes;
                    }
                    2 => {
                        record.set_object(Arc::new(LargeString(Bytes::from(new_bytes.clone()))));
                        assert_eq!(record.downcast_mut::<LargeString>().unwrap().0, new_bytes);
                        payload.clear();
                    }
                    3 => record = record.clone(),
                    4 => record.relocate(),
                    _ if record.has_object() => {}
                    _ => {
                        let start = rng.usize(..=payload.len());
                        let range = start..rng.usize(start..=payload.len());
                        let (left, right) = new_bytes.split_at(new_bytes.len() / 2);
                        record.splice(range.clone(), &[left, right]);
                        payload.splice(range, new_bytes);
                    }
                }
                assert_eq!((record.key(), record.payload(), record.expires_at()), (&key[..], &payload[..], expires_at));
                assert_eq!((record.user_flags(), record.meta(), record.tag()), (21, [1, 2, 3], 77));
            }
        }
    }
}
