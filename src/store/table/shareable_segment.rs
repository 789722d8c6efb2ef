//! A segment as a copy-on-write piece, which the clones of a table share.

use std::ops::{Deref, DerefMut};

use super::TableItem;
use super::segment::Segment;
use crate::store::copy_on_write::{CopyOnWrite, Piece};

// SAFETY: a segment's own bytes are pointers and integers.
unsafe impl<T: TableItem> Piece for Segment<T> {
    fn allocated_bytes(&self) -> usize {
        self.allocated_bytes()
    }
}

/// A segment that is copied when it is mutably dereferenced while shared. Unless [`TableItem::IS_SHAREABLE`] is true,
/// it is never shared, and the check is compiled out.
pub struct ShareableSegment<T: TableItem>(CopyOnWrite<Segment<T>>);

impl<T: TableItem> ShareableSegment<T> {
    #[inline]
    pub fn is_shared(&self) -> bool {
        T::IS_SHAREABLE && self.0.is_shared()
    }
}

impl<T: TableItem> From<Segment<T>> for ShareableSegment<T> {
    fn from(segment: Segment<T>) -> Self {
        Self(CopyOnWrite::new(segment))
    }
}

impl<T: TableItem> Clone for ShareableSegment<T> {
    fn clone(&self) -> Self {
        if T::IS_SHAREABLE { Self(self.0.clone()) } else { Segment::clone(self).into() }
    }
}

impl<T: TableItem> Deref for ShareableSegment<T> {
    type Target = Segment<T>;

    #[inline]
    fn deref(&self) -> &Segment<T> {
        &self.0
    }
}

impl<T: TableItem> DerefMut for ShareableSegment<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Segment<T> {
        // SAFETY: `clone` shares the piece only if `T::IS_SHAREABLE` is true.
        if T::IS_SHAREABLE { self.0.make_mut() } else { unsafe { self.0.get_mut_unchecked() } }
    }
}
