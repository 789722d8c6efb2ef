//! Builds a Lua string without owning heap memory, so that a Lua error at any point leaks nothing.
//!
//! Short strings are built on the native stack. Longer ones move to a userdata in a reserved Lua stack slot. Unlike
//! with `luaL_Buffer`, the caller may use the stack above that slot freely.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::api::Lua;

const INLINE_CAPACITY: usize = 1024;

/// A string under construction.
pub(super) struct StringBuilder {
    lua: Lua,
    stack_slot: c_int,
    data: *mut u8,
    len: usize,
    capacity: usize,
}

impl StringBuilder {
    /// Pushes the string that `fill` writes. Any values that `fill` leaves on the stack are discarded.
    #[inline]
    pub fn build(lua: Lua, fill: impl FnOnce(&mut StringBuilder)) {
        let mut inline_buffer = MaybeUninit::<[u8; INLINE_CAPACITY]>::uninit();
        lua.push_nil();
        let mut builder = StringBuilder {
            lua,
            stack_slot: lua.top(),
            data: inline_buffer.as_mut_ptr().cast(),
            len: 0,
            capacity: INLINE_CAPACITY,
        };
        fill(&mut builder);
        // SAFETY: the first `len` bytes are initialized, and are in `inline_buffer` or in the userdata at `stack_slot`.
        lua.push_bytes(unsafe { slice::from_raw_parts(builder.data, builder.len) });
        lua.replace(builder.stack_slot);
        lua.set_top(builder.stack_slot);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn push(&mut self, byte: u8) {
        self.extend(&[byte]);
    }

    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        // SAFETY: the capacity is reserved, and `bytes` cannot overlap the buffer, which never exposes its contents.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.data.add(self.len), bytes.len()) };
        self.len += bytes.len();
    }

    /// Appends the string or number at `index` of the Lua stack.
    #[inline]
    pub fn extend_from_stack(&mut self, index: c_int) {
        // SAFETY: `extend` removes no value from the stack, other than the builder's own userdata.
        self.extend(unsafe { self.lua.to_bytes(index) });
    }

    /// Repeats the contents until the length is `total_len`. Requires `0 < len <= total_len`.
    pub fn repeat_to_len(&mut self, total_len: usize) {
        self.reserve(total_len - self.len);
        while self.len < total_len {
            let copy_len = self.len.min(total_len - self.len);
            // SAFETY: `total_len` bytes are reserved, and the source range ends at or before the start of the
            // destination.
            unsafe { ptr::copy_nonoverlapping(self.data, self.data.add(self.len), copy_len) };
            self.len += copy_len;
        }
    }

    /// Reserves capacity for `additional` bytes. Requires one free Lua stack slot.
    #[inline]
    pub fn reserve(&mut self, additional: usize) {
        if self.capacity - self.len < additional {
            self.grow(additional);
        }
    }

    #[cold]
    fn grow(&mut self, additional: usize) {
        if self.capacity > 1 << 20 {
            self.lua.run_hook();
        }
        // The extra capacity avoids a second reallocation for the few closing bytes after a long string.
        let capacity = additional.saturating_add(self.len + INLINE_CAPACITY).max(self.capacity * 2);
        let data = self.lua.allocate_userdata(capacity);
        // SAFETY: the new allocation is larger, and the old one stays alive until `stack_slot` is overwritten.
        unsafe { ptr::copy_nonoverlapping(self.data, data, self.len) };
        self.lua.replace(self.stack_slot);
        (self.data, self.capacity) = (data, capacity);
    }
}
