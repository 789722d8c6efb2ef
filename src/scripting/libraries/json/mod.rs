//! `cjson`: the Lua CJSON 2.1.0 API as provided by Redis. This file defines the module table and its options.

mod decode;
mod encode;
mod number;

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::ops::RangeInclusive;
use std::ptr;

use mlua_sys as ffi;

use super::api::Lua;

/// Metatable field that makes a table encode as an array, even if it is empty.
const ARRAY_MARKER_FIELD: &CStr = c"__is_cjson_array";

/// Hard nesting limit, regardless of the options, because each level uses native stack space.
const MAX_DEPTH: c_int = 4000;

/// Value of an option that scripts set with a boolean or with "on", "off" or "null".
#[derive(Clone, Copy, PartialEq)]
enum OptionValue {
    Off,
    On,
    /// Only valid for `encode_invalid_numbers`: encode NaN and infinity as `null`.
    Null,
}

/// The options of one `cjson` table.
#[derive(Clone, Copy)]
pub(super) struct JsonOptions {
    sparse_as_object: OptionValue,
    sparse_ratio: c_int,
    sparse_safe_len: c_int,
    encode_max_depth: c_int,
    decode_max_depth: c_int,
    precision: c_int,
    /// Has no effect other than being returned to scripts: the encoder does not reuse a buffer.
    keep_buffer: OptionValue,
    encode_invalid_numbers: OptionValue,
    decode_invalid_numbers: OptionValue,
    decode_array_with_metatable: OptionValue,
}

impl Default for JsonOptions {
    fn default() -> Self {
        Self {
            sparse_as_object: OptionValue::Off,
            sparse_ratio: 2,
            sparse_safe_len: 10,
            encode_max_depth: 1000,
            decode_max_depth: 1000,
            precision: 14,
            keep_buffer: OptionValue::On,
            encode_invalid_numbers: OptionValue::Off,
            decode_invalid_numbers: OptionValue::On,
            decode_array_with_metatable: OptionValue::Off,
        }
    }
}

/// Defines a library function that sets each listed option from its argument, unless that is nil, and returns all their
/// values.
macro_rules! accessor {
    ($($option:ident: $access:ident($allowed:expr)),+) => {{
        extern "C-unwind" fn accessor(lua: Lua) -> c_int {
            let count = [$(stringify!($option)),+].len() as c_int;
            if lua.top() > count {
                lua.raise_argument_error(count + 1, format_args!("found too many arguments"));
            }
            lua.set_top(count);
            let (mut changed, mut arg) = (get_options(&lua).get(), 0);
            $(
                arg += 1;
                $access(lua, arg, &mut changed.$option, $allowed);
                get_options(&lua).set(changed);
            )+
            count
        }
        accessor
    }};
}

pub(super) fn open_library(lua: Lua, options: &Cell<JsonOptions>) {
    lua.push_table(0, 0);
    lua.push_light_userdata(ptr::from_ref(options).cast());
    populate_module_table(lua);
    lua.set_field(ffi::LUA_GLOBALSINDEX, c"cjson");
}

/// `cjson.new()`: returns a module table with independent options.
extern "C-unwind" fn cjson_new(lua: Lua) -> c_int {
    lua.push_table(0, 0);
    lua.push_userdata(Cell::new(JsonOptions::default()));
    populate_module_table(lua);
    1
}

/// Pops the options userdata and adds the module's fields to the table below it.
fn populate_module_table(lua: Lua) {
    const MAX: c_int = c_int::MAX;
    lua.set_functions(
        &[
            (c"encode", encode::cjson_encode),
            (c"decode", decode::cjson_decode),
            (c"new", cjson_new),
            (
                c"encode_sparse_array",
                accessor!(sparse_as_object: update_enum_option(false), sparse_ratio: update_integer_option(0..=MAX), sparse_safe_len: update_integer_option(0..=MAX)),
            ),
            (c"encode_max_depth", accessor!(encode_max_depth: update_integer_option(1..=MAX))),
            (c"decode_max_depth", accessor!(decode_max_depth: update_integer_option(1..=MAX))),
            (c"encode_number_precision", accessor!(precision: update_integer_option(1..=14))),
            (c"encode_keep_buffer", accessor!(keep_buffer: update_enum_option(false))),
            (c"encode_invalid_numbers", accessor!(encode_invalid_numbers: update_enum_option(true))),
            (c"decode_invalid_numbers", accessor!(decode_invalid_numbers: update_enum_option(false))),
            (c"decode_array_with_array_mt", accessor!(decode_array_with_metatable: update_enum_option(false))),
        ],
        1,
    );
    lua.push_light_userdata(ptr::null());
    lua.set_field(-2, c"null");
    lua.set_name_and_version("cjson", "2.1.0");
}

fn get_options(lua: &Lua) -> &Cell<JsonOptions> {
    // SAFETY: `populate_module_table` sets this upvalue for every function of the module.
    unsafe { lua.get_first_upvalue() }
}

fn expect_one_argument(lua: Lua) {
    if lua.top() != 1 {
        lua.raise_argument_error(1, format_args!("expected 1 argument"));
    }
}

fn update_integer_option(lua: Lua, arg: c_int, option: &mut c_int, allowed: RangeInclusive<c_int>) {
    if !lua.is_none_or_nil(arg) {
        *option = lua.check_int(arg);
        if !allowed.contains(option) {
            lua.raise_argument_error(
                1,
                format_args!("expected integer between {} and {}", allowed.start(), allowed.end()),
            );
        }
    }
    lua.push_number((*option).into());
}

fn update_enum_option(lua: Lua, arg: c_int, option: &mut OptionValue, allow_null: bool) {
    let names: &[_] = if allow_null { &[c"off", c"on", c"null"] } else { &[c"off", c"on"] };
    let variant_index = match lua.get_type(arg) {
        ffi::LUA_TNIL => *option as usize,
        ffi::LUA_TBOOLEAN => lua.to_boolean(arg).into(),
        _ => lua.check_option(arg, names) as usize,
    };
    *option = [OptionValue::Off, OptionValue::On, OptionValue::Null][variant_index];
    match *option {
        OptionValue::Null => lua.push_bytes(b"null"),
        value => lua.push_boolean(value == OptionValue::On),
    }
}

/// Returns the number of bytes before the first for which `is_special` is true. Tests 16-byte blocks without per-byte
/// branches so that the compiler can vectorize the loop.
#[inline]
fn count_plain_bytes(bytes: &[u8], is_special: impl Fn(u8) -> bool) -> usize {
    let is_plain =
        |block: &&[u8; 16]| !block.iter().fold(false, |has_special_byte, &byte| has_special_byte | is_special(byte));
    let plain_prefix_len = 16 * bytes.as_chunks().0.iter().take_while(is_plain).count();
    plain_prefix_len + bytes[plain_prefix_len..].iter().take_while(|&&byte| !is_special(byte)).count()
}
