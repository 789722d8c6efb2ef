//! The encoding of a huge string that was extended, or modified while shared: pages that are copied individually.
//!
//! The string's original buffer, the *base*, is never copied as a whole. While it is shared, a write copies the page
//! that it touches, and that copy replaces the page of the base. This duplication is temporary: the base is released if
//! all its pages are replaced, and once it is no longer shared, each write moves one copy back into it.

use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;

use super::edit_buffer;
use crate::protocol::MIN_SHARED_BYTES;
use crate::store::copy_on_write::record_released_bytes;
use crate::store::{Object, ValueType};

/// Copying a page takes tens of microseconds, and so does cloning the page table of a 512 MB string.
pub const PAGE_BYTES: usize = 256 * 1024;
/// A shorter string is copied as a whole when it grows, or is modified while shared.
pub const MIN_PAGED_BYTES: usize = 4 * PAGE_BYTES;

/// A string of at least [`MIN_PAGED_BYTES`] bytes.
#[derive(Clone)]
pub struct PagedString {
    base: Bytes,
    /// `None` for a page that is read from `base`. Every page is complete, with zeros after the end of the string.
    pages: Vec<Option<Bytes>>,
    /// The indexes of the complete pages of `base` that a copy replaces.
    replaced_indexes: Vec<usize>,
    len: usize,
    /// See [`PagedString::flatten`].
    contiguous_copy: OnceLock<Bytes>,
}

impl PagedString {
    /// Copies only the incomplete page at the end of `base`.
    pub(super) fn from_base(base: Bytes) -> Self {
        let (pages, len) = (vec![None; base.len() / PAGE_BYTES], base.len() / PAGE_BYTES * PAGE_BYTES);
        let incomplete_page = base[len..].to_vec();
        let mut string = Self { base, pages, replaced_indexes: Vec::new(), len, contiguous_copy: OnceLock::new() };
        string.write(len, &incomplete_page);
        string
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Returns the buffer that holds the byte at `offset`, and the range from that byte to the end of its page or to
    /// `end`, whichever is first. `offset..end` must be in bounds and not empty.
    #[inline]
    pub(super) fn locate_bytes(&self, offset: usize, end: usize) -> (&Bytes, Range<usize>) {
        let offset_in_page = offset % PAGE_BYTES;
        let len = (PAGE_BYTES - offset_in_page).min(end - offset);
        match &self.pages[offset / PAGE_BYTES] {
            Some(page) => (page, offset_in_page..offset_in_page + len),
            None => (&self.base, offset..offset + len),
        }
    }

    /// Returns a contiguous copy of the string, which is retained until the next write.
    #[cold]
    pub(super) fn flatten(&self) -> &Bytes {
        self.contiguous_copy.get_or_init(|| super::StringRef::Paged(self).read_all().into_owned().into())
    }

    /// Copies `data` to `offset`. The string is first zero-padded to the end of that range.
    pub(super) fn write(&mut self, mut offset: usize, mut data: &[u8]) {
        self.contiguous_copy.take();
        self.restore_base_page();
        self.len = self.len.max(offset + data.len());
        self.pages.resize_with(self.len.div_ceil(PAGE_BYTES), || Some(vec![0; PAGE_BYTES].into()));
        while !data.is_empty() {
            let (index, offset_in_page) = (offset / PAGE_BYTES, offset % PAGE_BYTES);
            if self.pages[index].is_none() && !self.base.is_unique() {
                self.replace_base_page(index);
            }
            let (buffer, start) = match &mut self.pages[index] {
                Some(page) => (page, offset_in_page),
                None => (&mut self.base, offset),
            };
            let (part, remaining_data) = data.split_at(data.len().min(PAGE_BYTES - offset_in_page));
            edit_buffer(buffer, |bytes| bytes[start..][..part.len()].copy_from_slice(part));
            (offset, data) = (offset + part.len(), remaining_data);
        }
    }

    fn replace_base_page(&mut self, index: usize) {
        self.pages[index] = Some(Bytes::copy_from_slice(&self.base[index * PAGE_BYTES..][..PAGE_BYTES]));
        self.replaced_indexes.push(index);
        record_released_bytes(PAGE_BYTES);
        if self.replaced_indexes.len() == self.base.len() / PAGE_BYTES {
            (self.base, self.replaced_indexes) = Default::default();
        }
    }

    /// Moves one copied page back into the base, unless the base is shared. Returns true if it did.
    fn restore_base_page(&mut self) -> bool {
        let Some(index) = self.replaced_indexes.pop_if(|_| self.base.is_unique()) else { return false };
        let page = self.pages[index].take().expect("a replaced page has a copy");
        edit_buffer(&mut self.base, |bytes| bytes[index * PAGE_BYTES..][..PAGE_BYTES].copy_from_slice(&page));
        true
    }
}

impl Object for PagedString {
    fn value_type(&self) -> ValueType {
        ValueType::String
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }

    fn is_empty_collection(&self) -> bool {
        false
    }

    fn estimate_free_effort(&self) -> usize {
        self.len / MIN_SHARED_BYTES
    }

    fn estimate_memory_usage(&self, _sample_count: usize) -> usize {
        let allocated_page_count = self.pages.len() - self.base.len() / PAGE_BYTES + self.replaced_indexes.len();
        let buffer_bytes =
            self.base.len() + allocated_page_count * PAGE_BYTES + self.contiguous_copy.get().map_or(0, Bytes::len);
        size_of::<Self>() + self.pages.capacity() * size_of::<Option<Bytes>>() + buffer_bytes
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    fn defragment_allocations(&mut self, _cursor: u64) -> u64 {
        self.restore_base_page().into()
    }
}
