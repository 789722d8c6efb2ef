//! Convenience methods for [`Lua`], the Lua C API wrapper in `libraries/api.rs`. The preconditions documented there
//! apply here too.

use std::ffi::{CStr, c_int};

use mlua_sys as ffi;

pub(super) use super::libraries::Lua;

/// A Lua stack index: counted from the bottom if positive, from the top if negative.
pub type StackIndex = c_int;

/// Clamps `len` to the maximum number of slots that Lua can preallocate in a new table.
pub fn clamp_table_capacity(len: usize) -> c_int {
    len.min(1 << 26) as c_int
}

impl Lua {
    #[inline]
    pub fn is_table(self, index: StackIndex) -> bool {
        self.get_type(index) == ffi::LUA_TTABLE
    }

    /// Pushes `table[name]` without invoking metamethods, and returns its Lua type.
    pub fn raw_get_field(self, table: StackIndex, name: &CStr) -> c_int {
        self.push_bytes(name.to_bytes());
        self.raw_get(if table < 0 { table - 1 } else { table })
    }

    /// Pushes an array of strings.
    #[inline]
    pub fn push_string_array<'a>(self, strings: impl ExactSizeIterator<Item = &'a [u8]>) {
        self.push_table(clamp_table_capacity(strings.len()), 0);
        self.set_array_items(-2, strings);
    }

    /// Stores `strings` in a table starting at position 1. `table` is the table's stack index after one value is
    /// pushed.
    #[inline]
    pub fn set_array_items<'a>(self, table: StackIndex, strings: impl Iterator<Item = &'a [u8]>) {
        for (string, position) in strings.zip(1..) {
            self.push_bytes(string);
            self.raw_set_index(table, position);
        }
    }
}
