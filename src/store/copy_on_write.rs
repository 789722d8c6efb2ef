//! A *piece* of a large value that several versions of the value can share: a table segment, a tree node, a list chunk.
//!
//! Unlike an `Arc`, a [`CopyOnWrite`] stores its value inline and has no reference count until it is first cloned. A
//! piece that is not shared therefore costs no allocation and no indirection, and a write checks one inline word.
//!
//! Dropping or copying a shared piece frees nothing. It is counted as *released* instead, for `retention/`.

use std::cell::Cell;
use std::mem::{self, MaybeUninit};
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering, fence};

thread_local! {
    static RELEASED_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Records that a value no longer uses `bytes` that remain allocated for another version.
#[inline]
pub fn record_released_bytes(bytes: usize) {
    RELEASED_BYTES.set(RELEASED_BYTES.get().wrapping_add(bytes));
}

/// Returns the bytes that this thread has released since [`reset_released_bytes`].
#[inline]
pub fn get_released_bytes() -> usize {
    RELEASED_BYTES.get()
}

#[inline]
pub fn reset_released_bytes() {
    RELEASED_BYTES.set(0);
}

/// A type whose bitwise copies can all be read through shared references, as long as only one of them is dropped.
///
/// # Safety
/// The type must have no interior mutability in its own bytes, such as a `Cell` or a [`CopyOnWrite`] field. Memory
/// behind its pointers may have interior mutability.
pub unsafe trait Piece: Clone + Send + Sync {
    /// Returns the size of the allocations that a clone duplicates.
    fn allocated_bytes(&self) -> usize {
        0
    }
}

// SAFETY: a vector's own bytes are a pointer and two lengths.
unsafe impl<T: Clone + Send + Sync> Piece for Vec<T> {
    fn allocated_bytes(&self) -> usize {
        self.capacity() * size_of::<T>()
    }
}

// SAFETY: a box's own bytes are a pointer and a length.
unsafe impl<T: Clone + Send + Sync> Piece for Box<[T]> {
    fn allocated_bytes(&self) -> usize {
        size_of_val(&**self)
    }
}

/// A piece that is shared by cloning, and copied by the first write while it is shared.
pub struct CopyOnWrite<T: Piece> {
    /// Always initialized. All owners hold the same bits, and the last owner drops them.
    value: MaybeUninit<T>,
    /// The number of owners, or null if this is known to be the only one.
    owner_count: AtomicPtr<AtomicUsize>,
}

impl<T: Piece> CopyOnWrite<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self { value: MaybeUninit::new(value), owner_count: AtomicPtr::default() }
    }

    /// Returns true if another version of the value also owns the piece.
    #[inline]
    pub fn is_shared(&self) -> bool {
        // SAFETY: the counter is allocated for as long as any owner points to it.
        unsafe { self.owner_count.load(Ordering::Acquire).as_ref() }.is_some_and(|it| it.load(Ordering::Acquire) > 1)
    }

    /// Returns the piece for modification. A shared piece is copied first.
    #[inline]
    pub fn make_mut(&mut self) -> &mut T {
        if !self.owner_count.get_mut().is_null() {
            self.unshare();
        }
        // SAFETY: the value is initialized, and has no other owner.
        unsafe { self.value.assume_init_mut() }
    }

    /// Like [`CopyOnWrite::make_mut`], without the check.
    ///
    /// # Safety
    /// The piece must never have been shared.
    #[inline]
    pub unsafe fn get_mut_unchecked(&mut self) -> &mut T {
        // SAFETY: the value is initialized, and the caller guarantees that it has no other owner.
        unsafe { self.value.assume_init_mut() }
    }

    /// Returns the piece. A shared piece is copied.
    pub fn into_inner(mut self) -> T {
        let value = ptr::from_mut(self.make_mut());
        // SAFETY: the value has no other owner, and forgetting `self` prevents a second drop.
        let value = unsafe { value.read() };
        mem::forget(self);
        value
    }

    #[cold]
    fn unshare(&mut self) {
        if self.is_shared() {
            *self = Self::new(T::clone(self));
        } else {
            // SAFETY: the counter came from `Box::into_raw`, and no other owner is left.
            drop(unsafe { Box::from_raw(mem::replace(self.owner_count.get_mut(), ptr::null_mut())) });
        }
    }
}

impl<T: Piece + Default> Default for CopyOnWrite<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Piece> Deref for CopyOnWrite<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the value is initialized, and no owner modifies or drops it while it is shared.
        unsafe { self.value.assume_init_ref() }
    }
}

/// Shares the piece. Several threads may clone the same owner at once.
impl<T: Piece> Clone for CopyOnWrite<T> {
    fn clone(&self) -> Self {
        let mut counter = self.owner_count.load(Ordering::Acquire);
        if counter.is_null() {
            let new_counter = Box::into_raw(Box::new(AtomicUsize::new(1)));
            let exchange = self.owner_count.compare_exchange(counter, new_counter, Ordering::AcqRel, Ordering::Acquire);
            // SAFETY: if the exchange failed, no other thread has seen `new_counter`.
            counter =
                exchange.inspect_err(|_| drop(unsafe { Box::from_raw(new_counter) })).err().unwrap_or(new_counter);
        }
        // SAFETY: `self` keeps the counter allocated. `Piece` allows the bitwise copy, which the counter now includes.
        unsafe {
            (*counter).fetch_add(1, Ordering::Relaxed);
            Self { value: ptr::read(&self.value), owner_count: AtomicPtr::new(counter) }
        }
    }
}

impl<T: Piece> Drop for CopyOnWrite<T> {
    #[inline]
    fn drop(&mut self) {
        let counter = *self.owner_count.get_mut();
        // SAFETY: only the last owner frees the counter and the value. As in `Arc`, the fence orders that after the
        // reads of the other owners.
        unsafe {
            if !counter.is_null() {
                let bytes = self.allocated_bytes();
                if (*counter).fetch_sub(1, Ordering::Release) > 1 {
                    return record_released_bytes(bytes);
                }
                fence(Ordering::Acquire);
                drop(Box::from_raw(counter));
            }
            self.value.assume_init_drop();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_write_copies_a_piece_only_while_it_is_shared() {
        let mut piece = CopyOnWrite::new(vec![1, 2]);
        let (copy, address) = (piece.clone(), piece.as_ptr());
        assert!(piece.is_shared() && copy.as_ptr() == address);

        piece.make_mut()[0] = 3;
        assert_eq!((&piece[..], &copy[..]), (&[3, 2][..], &[1, 2][..]));
        assert!(!piece.is_shared() && !copy.is_shared());
        let unshared_piece = copy.into_inner();
        assert_eq!(unshared_piece.as_ptr(), address);
    }

    #[test]
    fn concurrent_owners_drop_each_element_once() {
        let element = Arc::new(());
        for _ in 0..200 {
            let piece = CopyOnWrite::new(vec![Arc::clone(&element)]);
            std::thread::scope(|scope| {
                scope.spawn(|| drop(piece.clone()));
                scope.spawn(|| piece.clone().make_mut().clear());
            });
            assert_eq!((piece.len(), Arc::strong_count(&element)), (1, 2));
        }
        assert_eq!(Arc::strong_count(&element), 1);
    }
}
