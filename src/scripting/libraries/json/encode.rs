//! `cjson.encode`.

use std::ffi::c_int;

use mlua_sys as ffi;

use super::{
    ARRAY_MARKER_FIELD, JsonOptions, MAX_DEPTH, OptionValue, count_plain_bytes, expect_one_argument, get_options,
    number,
};
use crate::scripting::libraries::api::Lua;
use crate::scripting::libraries::buffer::StringBuilder;

pub(super) extern "C-unwind" fn cjson_encode(lua: Lua) -> c_int {
    expect_one_argument(lua);
    StringBuilder::build(lua, |out| Encoder { lua, options: get_options(&lua).get(), out }.write_value(1, 3, 0));
    1
}

struct Encoder<'a> {
    lua: Lua,
    options: JsonOptions,
    out: &'a mut StringBuilder,
}

impl Encoder<'_> {
    /// Writes the value at `index`. `free_index` is the first unused stack slot. Both are absolute stack indexes.
    #[inline]
    fn write_value(&mut self, index: c_int, free_index: c_int, depth: c_int) {
        let lua = self.lua;
        match lua.get_type(index) {
            ffi::LUA_TSTRING => self.write_string(index),
            ffi::LUA_TNUMBER => self.write_number(lua.to_number(index)),
            ffi::LUA_TTABLE => self.write_table(index, free_index, depth + 1),
            ffi::LUA_TBOOLEAN if lua.to_boolean(index) => self.out.extend(b"true"),
            ffi::LUA_TBOOLEAN => self.out.extend(b"false"),
            ffi::LUA_TNIL => self.out.extend(b"null"),
            ffi::LUA_TLIGHTUSERDATA if lua.to_userdata(index).is_null() => self.out.extend(b"null"),
            _ => self.raise_encode_error(lua.get_type_name(index), "type not supported"),
        }
    }

    #[cold]
    fn raise_encode_error(&self, type_name: &str, reason: &str) -> ! {
        self.lua.raise_error(format_args!("Cannot serialise {type_name}: {reason}"))
    }

    fn write_number(&mut self, value: f64) {
        match self.options.encode_invalid_numbers {
            _ if value.is_finite() => number::write_number(self.out, value, self.options.precision),
            OptionValue::Off => self.raise_encode_error("number", "must not be NaN or Inf"),
            OptionValue::Null => self.out.extend(b"null"),
            OptionValue::On if value.is_nan() => self.out.extend(b"nan"),
            OptionValue::On => self.out.extend(if value < 0.0 { b"-inf" } else { b"inf" }),
        }
    }

    fn write_string(&mut self, index: c_int) {
        // SAFETY: writing to `out` leaves the string on the stack.
        let mut text = unsafe { self.lua.to_bytes(index) };
        let needs_escape = |byte| (byte < 0x20) | (byte == b'"') | (byte == b'\\') | (byte == b'/') | (byte == 0x7f);
        self.out.push(b'"');
        loop {
            let (unescaped_bytes, rest) = text.split_at(count_plain_bytes(text, needs_escape));
            self.out.extend(unescaped_bytes);
            let Some((&byte, rest)) = rest.split_first() else { break };
            let to_hex_digit = |digit: u8| b"0123456789abcdef"[usize::from(digit)];
            match byte {
                b'"' | b'\\' | b'/' => self.out.extend(&[b'\\', byte]),
                8..=10 | 12 | 13 => self.out.extend(&[b'\\', b"btn-fr"[usize::from(byte - 8)]]),
                _ => self.out.extend(&[b'\\', b'u', b'0', b'0', to_hex_digit(byte >> 4), to_hex_digit(byte & 15)]),
            }
            text = rest;
        }
        self.out.push(b'"');
    }

    fn write_table(&mut self, table: c_int, free_index: c_int, depth: c_int) {
        let lua = self.lua;
        // Stack slots for a key, a value, and growing the string builder.
        if depth > self.options.encode_max_depth.min(MAX_DEPTH) || !lua.try_reserve_stack(3) {
            lua.raise_error(format_args!("Cannot serialise, excessive nesting ({depth})"));
        }
        if self.is_marked_as_array(table) {
            return self.write_array(table, lua.len(table) as c_int, free_index, depth);
        }
        lua.push_nil();
        if !lua.next_entry(table) {
            return self.out.extend(b"{}");
        }
        // A non-numeric first key identifies almost every object, which is then traversed only once.
        if lua.get_type(free_index) == ffi::LUA_TNUMBER {
            if let Some(len) = self.get_array_length(table, free_index) {
                return self.write_array(table, len, free_index, depth);
            }
            lua.push_nil();
            lua.next_entry(table);
        }
        self.write_object(table, free_index, depth);
    }

    fn is_marked_as_array(&self, table: c_int) -> bool {
        self.lua.get_metatable(table) && {
            self.lua.get_field(-1, ARRAY_MARKER_FIELD);
            let is_marked = self.lua.to_boolean(-1);
            self.lua.pop(2);
            is_marked
        }
    }

    /// Returns the maximum key if `table` should be encoded as an array. Pops the first key, at stack index
    /// `key_index`, and its value.
    fn get_array_length(&self, table: c_int, key_index: c_int) -> Option<c_int> {
        let (lua, options) = (self.lua, &self.options);
        let (mut entry_count, mut max_key) = (0i64, 0);
        loop {
            let number = if lua.get_type(key_index) == ffi::LUA_TNUMBER { lua.to_number(key_index) } else { 0.0 };
            if number < 1.0 || f64::from(number as c_int) != number {
                lua.pop(2);
                return None;
            }
            (entry_count, max_key) = (entry_count + 1, max_key.max(number as c_int));
            lua.pop(1);
            if !lua.next_entry(table) {
                break;
            }
        }
        let ratio = i64::from(options.sparse_ratio);
        let is_sparse = ratio > 0 && i64::from(max_key) > entry_count * ratio && max_key > options.sparse_safe_len;
        if is_sparse && options.sparse_as_object == OptionValue::Off {
            self.raise_encode_error("table", "excessively sparse array");
        }
        (!is_sparse).then_some(max_key)
    }

    fn write_array(&mut self, table: c_int, len: c_int, free_index: c_int, depth: c_int) {
        self.out.push(b'[');
        for position in 1..=len {
            if position > 1 {
                self.out.push(b',');
            }
            self.lua.raw_get_index(table, position);
            self.write_value(free_index, free_index + 1, depth);
            self.lua.pop(1);
        }
        self.out.push(b']');
    }

    /// The first key must be at stack index `key_index`, with its value above it.
    fn write_object(&mut self, table: c_int, key_index: c_int, depth: c_int) {
        let lua = self.lua;
        self.out.push(b'{');
        loop {
            match lua.get_type(key_index) {
                ffi::LUA_TSTRING => self.write_string(key_index),
                ffi::LUA_TNUMBER => {
                    self.out.push(b'"');
                    self.write_number(lua.to_number(key_index));
                    self.out.push(b'"');
                }
                _ => self.raise_encode_error(lua.get_type_name(key_index), "table key must be a number or string"),
            }
            self.out.push(b':');
            self.write_value(key_index + 1, key_index + 2, depth);
            lua.pop(1);
            if !lua.next_entry(table) {
                return self.out.push(b'}');
            }
            self.out.push(b',');
        }
    }
}
