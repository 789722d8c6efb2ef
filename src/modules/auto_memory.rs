//! Automatic memory management (`RedisModule_AutoMemory`): a context frees the objects that the module has not freed
//! when it ends.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::ptr::NonNull;

/// An object's address and its destructor.
type TrackedObject = (NonNull<()>, unsafe fn(NonNull<()>));

#[derive(Default)]
pub struct AutoMemory {
    pub is_enabled: Cell<bool>,
    objects: RefCell<Vec<TrackedObject>>,
    /// `PoolAlloc` allocations, stored as `u128` for maximum alignment.
    pub pool: RefCell<Vec<Vec<u128>>>,
}

impl AutoMemory {
    /// Takes ownership of `address` if automatic memory is enabled.
    ///
    /// # Safety
    /// It must be sound to call `free(address)` once, at any time until [`AutoMemory::untrack_object`] is called for
    /// `address`.
    pub unsafe fn track_object(&self, address: NonNull<()>, free: unsafe fn(NonNull<()>)) {
        if self.is_enabled.get() {
            self.objects.borrow_mut().push((address, free));
        }
    }

    /// Gives up ownership of `address`. Returns true if it was tracked. Searches from the end, because manually freed
    /// objects are usually recent.
    pub fn untrack_object(&self, address: NonNull<()>) -> bool {
        if !self.is_enabled.get() {
            return false;
        }
        let mut objects = self.objects.borrow_mut();
        objects
            .iter()
            .rposition(|(tracked_address, _)| *tracked_address == address)
            .map(|index| objects.swap_remove(index))
            .is_some()
    }

    pub fn free_all(&self) {
        for (address, free) in self.objects.take() {
            // SAFETY: guaranteed by the caller of `track_object`.
            unsafe { free(address) }
        }
    }
}

impl Drop for AutoMemory {
    fn drop(&mut self) {
        self.free_all();
    }
}

struct HandleData<T> {
    /// The `AutoMemory` that frees this value, and therefore outlives it.
    owner: Option<NonNull<AutoMemory>>,
    value: T,
}

/// A pointer to a server-owned object, passed to a module. Valid until it is freed explicitly or by automatic memory
/// management.
#[repr(transparent)]
pub struct Handle<T>(NonNull<HandleData<T>>);

impl<T> Handle<T> {
    pub fn new(auto_memory: Option<&AutoMemory>, value: T) -> Self {
        unsafe fn free_box<T>(address: NonNull<()>) {
            // SAFETY: `address` is the `Box` that `new_child` leaked.
            drop(unsafe { Box::from_raw(address.cast::<HandleData<T>>().as_ptr()) });
        }
        let handle = Self::new_child(auto_memory, value);
        // SAFETY: `Handle::free` untracks the object before freeing it.
        auto_memory.inspect(|auto_memory| unsafe { auto_memory.track_object(handle.0.cast(), free_box::<T>) });
        handle
    }

    /// Creates an untracked handle owned by a parent object, which must free it with [`Handle::free_untracked`].
    pub fn new_child(auto_memory: Option<&AutoMemory>, value: T) -> Self {
        let owner = auto_memory.filter(|auto_memory| auto_memory.is_enabled.get()).map(NonNull::from);
        Self(NonNull::from(Box::leak(Box::new(HandleData { owner, value }))))
    }

    fn data(&self) -> &HandleData<T> {
        // SAFETY: by the API contract, the handle has not been freed.
        unsafe { self.0.as_ref() }
    }

    /// Returns the `AutoMemory` that this object belongs to, if automatic memory was enabled at its creation.
    pub fn auto_memory(&self) -> Option<&AutoMemory> {
        // SAFETY: `owner` outlives this value, and a context does not move after it is passed to a module.
        self.data().owner.map(|auto_memory| unsafe { auto_memory.as_ref() })
    }

    /// Returns a non-owning copy of the handle, to pass to a module.
    ///
    /// # Safety
    /// The copy must not be freed, or used after `self` is freed.
    pub unsafe fn clone_borrowed(&self) -> Self {
        Self(self.0)
    }

    pub fn free(self) {
        self.auto_memory().inspect(|auto_memory| _ = auto_memory.untrack_object(self.0.cast()));
        // SAFETY: the handle is no longer tracked.
        unsafe { self.free_untracked() };
    }

    /// # Safety
    /// No `AutoMemory` may be tracking the handle.
    pub unsafe fn free_untracked(self) {
        // SAFETY: the pointer came from a `Box`, and by the API contract it is freed only once.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.data().value
    }
}
