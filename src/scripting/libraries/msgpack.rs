//! `cmsgpack`: MessagePack without the binary and extension types, which Redis does not support either.

use std::ffi::c_int;

use mlua_sys as ffi;

use super::api::Lua;
use super::buffer::StringBuilder;

/// Tables nested deeper than this are packed as nil, which also terminates cycles.
const MAX_DEPTH: usize = 16;

const NIL: u8 = 0xc0;
const FALSE: u8 = 0xc2;
const TRUE: u8 = 0xc3;
const FLOAT: u8 = 0xca;
const DOUBLE: u8 = 0xcb;
// Each of these tags is followed by the tags of its wider formats, each twice as wide as the previous one.
const UNSIGNED_8: u8 = 0xcc;
const SIGNED_8: u8 = 0xd0;
const STRING_8: u8 = 0xd9;
const ARRAY_16: u8 = 0xdc;
const MAP_16: u8 = 0xde;
// These tags store the length in their low bits.
const FIXMAP: u8 = 0x80;
const FIXARRAY: u8 = 0x90;
const FIXSTR: u8 = 0xa0;

pub(super) fn open_library(lua: Lua) {
    lua.extend_library(
        c"cmsgpack",
        &[
            (c"pack", cmsgpack_pack),
            (c"unpack", cmsgpack_unpack),
            (c"unpack_one", cmsgpack_unpack_one),
            (c"unpack_limit", cmsgpack_unpack_limit),
        ],
    );
    lua.set_name_and_version("cmsgpack", "lua-cmsgpack 0.4.0");
    lua.pop(1);
}

extern "C-unwind" fn cmsgpack_pack(lua: Lua) -> c_int {
    let arg_count = lua.top();
    if arg_count == 0 {
        lua.raise_argument_error(0, format_args!("MessagePack pack needs input."));
    }
    // Two stack slots (key and value) per nesting level, plus a few for the string builder.
    if !lua.try_reserve_stack(2 * MAX_DEPTH as c_int + 4) {
        lua.raise_argument_error(0, format_args!("Too many arguments for MessagePack pack."));
    }
    StringBuilder::build(lua, |out| (1..=arg_count).for_each(|arg| write_value(lua, out, arg, 0)));
    1
}

/// `index` must be an absolute stack index.
fn write_value(lua: Lua, out: &mut StringBuilder, index: c_int, depth: usize) {
    match lua.get_type(index) {
        ffi::LUA_TBOOLEAN => out.push(if lua.to_boolean(index) { TRUE } else { FALSE }),
        ffi::LUA_TNUMBER => write_number(out, lua.to_number(index)),
        ffi::LUA_TSTRING => {
            // SAFETY: writing to `out` leaves the string on the stack.
            let text = unsafe { lua.to_bytes(index) };
            match text.len() {
                len @ ..32 => out.push(FIXSTR | len as u8),
                len => write_unsigned(out, STRING_8, 1, len as u64),
            }
            out.extend(text);
        }
        ffi::LUA_TTABLE if depth < MAX_DEPTH => write_table(lua, out, index, depth + 1),
        _ => out.push(NIL),
    }
}

fn write_table(lua: Lua, out: &mut StringBuilder, table: c_int, depth: usize) {
    let key_index = lua.top() + 1;
    let (mut entry_count, mut max_index) = (0, 0);
    lua.push_nil();
    while lua.next_entry(table) {
        lua.pop(1);
        let number = if lua.get_type(key_index) == ffi::LUA_TNUMBER { lua.to_number(key_index) } else { 0.0 };
        let is_array_index = number >= 1.0 && f64::from(number as c_int) == number;
        max_index = max_index.max(if is_array_index { number as u64 } else { u64::MAX });
        entry_count += 1;
    }
    let is_array = max_index == entry_count;
    match entry_count {
        ..16 => out.push(if is_array { FIXARRAY } else { FIXMAP } | entry_count as u8),
        _ => write_unsigned(out, if is_array { ARRAY_16 } else { MAP_16 }, 2, entry_count),
    }
    if is_array {
        for position in 1..=entry_count as c_int {
            lua.raw_get_index(table, position);
            write_value(lua, out, key_index, depth);
            lua.pop(1);
        }
    } else {
        lua.push_nil();
        while lua.next_entry(table) {
            write_value(lua, out, key_index, depth);
            write_value(lua, out, key_index + 1, depth);
            lua.pop(1);
        }
    }
}

fn write_number(out: &mut StringBuilder, number: f64) {
    let integer = number as i64;
    if integer as f64 == number && integer != i64::MAX {
        match integer {
            -32..128 => out.push(integer as u8),
            128.. => write_unsigned(out, UNSIGNED_8, 1, integer as u64),
            _ => write_narrowest(out, SIGNED_8, 1, integer as u64, 65 - integer.leading_ones()),
        }
    } else if f64::from(number as f32) == number {
        out.push(FLOAT);
        out.extend(&(number as f32).to_be_bytes());
    } else {
        out.push(DOUBLE);
        out.extend(&number.to_be_bytes());
    }
}

fn write_unsigned(out: &mut StringBuilder, tag: u8, width: u32, value: u64) {
    write_narrowest(out, tag, width, value, value.bit_width());
}

/// Writes `value` in the narrowest format that holds `bit_count` bits, starting from `tag`, whose payload is `width`
/// bytes.
fn write_narrowest(out: &mut StringBuilder, tag: u8, width: u32, value: u64, bit_count: u32) {
    let required_width = bit_count.div_ceil(8).next_power_of_two().max(width);
    out.push(tag + (required_width / width).ilog2() as u8);
    out.extend(&value.to_be_bytes()[8 - required_width as usize..]);
}

extern "C-unwind" fn cmsgpack_unpack(lua: Lua) -> c_int {
    unpack_values(lua, 0, 0)
}

/// `unpack_one(data [, offset])`
extern "C-unwind" fn cmsgpack_unpack_one(lua: Lua) -> c_int {
    unpack_values(lua, lua.get_optional_integer(2, 0) as c_int, 1)
}

/// `unpack_limit(data, limit [, offset])`
extern "C-unwind" fn cmsgpack_unpack_limit(lua: Lua) -> c_int {
    let limit = lua.check_int(2);
    unpack_values(lua, lua.get_optional_integer(3, 0) as c_int, limit)
}

/// Pushes the next offset (-1 at the end of the input) and up to `limit` values. If `offset` and `limit` are both 0,
/// pushes all values and no offset.
fn unpack_values(lua: Lua, offset: c_int, limit: c_int) -> c_int {
    // SAFETY: the first argument stays on the stack until this function returns.
    let data = unsafe { lua.check_bytes(1) };
    let len = data.len();
    if offset < 0 || limit < 0 {
        // Redis reports the input length as the "limit" in this message.
        lua.raise_error(format_args!("Invalid request to unpack with offset of {offset} and limit of {len}."));
    }
    let Some(remaining_input) = data.get(offset as usize..) else {
        lua.raise_error(format_args!("Start offset {offset} greater than input length {len}."))
    };
    let unpack_all = offset == 0 && limit == 0;
    let mut decoder = Decoder { lua, remaining_input };
    lua.set_top(1);
    while !decoder.remaining_input.is_empty() && (unpack_all || lua.top() <= limit) {
        decoder.push_value();
    }
    if !unpack_all {
        lua.reserve_stack(1, c"in function mp_unpack_full");
        lua.push_number(if decoder.remaining_input.is_empty() {
            -1.0
        } else {
            (len - decoder.remaining_input.len()) as f64
        });
        lua.insert(2);
    }
    lua.top() - 1
}

/// Decodes MessagePack onto the Lua stack. Each nesting level uses two stack slots, so the Lua stack limit bounds the
/// recursion depth.
struct Decoder<'a> {
    lua: Lua,
    remaining_input: &'a [u8],
}

impl<'a> Decoder<'a> {
    fn read_bytes(&mut self, len: u64) -> &'a [u8] {
        self.remaining_input
            .split_off(..len as usize)
            .unwrap_or_else(|| self.lua.raise_error(format_args!("Missing bytes in input.")))
    }

    fn read_unsigned(&mut self, width: u64) -> u64 {
        self.read_bytes(width).iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
    }

    fn push_value(&mut self) {
        let lua = self.lua;
        let tag = self.read_bytes(1)[0];
        lua.reserve_stack(1, c"too many return values at once; use unpack_one or unpack_limit instead.");
        let mut read_length = |fix_tag: u8, first_wide_tag: u8, width: u64| match tag.checked_sub(first_wide_tag) {
            Some(width_shift) => self.read_unsigned(width << width_shift),
            None => (tag - fix_tag).into(),
        };
        match tag {
            ..FIXMAP | 0xe0.. => lua.push_number(tag.cast_signed().into()),
            NIL => lua.push_nil(),
            FALSE | TRUE => lua.push_boolean(tag == TRUE),
            FLOAT => lua.push_number(f32::from_bits(self.read_unsigned(4) as u32).into()),
            DOUBLE => lua.push_number(f64::from_bits(self.read_unsigned(8))),
            // As in Redis, values of 2^63 and above become negative.
            UNSIGNED_8..SIGNED_8 => lua.push_number(self.read_unsigned(1 << (tag - UNSIGNED_8)).cast_signed() as f64),
            SIGNED_8..=0xd3 => {
                let width = 1 << (tag - SIGNED_8);
                let unused_bits = 64 - 8 * width;
                lua.push_number(((self.read_unsigned(width) << unused_bits).cast_signed() >> unused_bits) as f64);
            }
            FIXSTR..NIL | STRING_8..ARRAY_16 => {
                let len = read_length(FIXSTR, STRING_8, 1);
                lua.push_bytes(self.read_bytes(len));
            }
            FIXARRAY..FIXSTR | ARRAY_16..MAP_16 => {
                let len = read_length(FIXARRAY, ARRAY_16, 2);
                self.push_table(len, true);
            }
            FIXMAP..FIXARRAY | MAP_16..0xe0 => {
                let len = read_length(FIXMAP, MAP_16, 2);
                self.push_table(len, false);
            }
            _ => lua.raise_error(format_args!("Bad data format in input.")),
        }
    }

    /// The table is not preallocated, because that would change its iteration order and the result of `#` if it
    /// contains nils.
    fn push_table(&mut self, len: u64, is_array: bool) {
        let lua = self.lua;
        lua.push_table(0, 0);
        lua.reserve_stack(1, c"in function mp_decode_to_lua_array");
        for position in 1..=len {
            if is_array {
                lua.push_number(position as f64);
            } else {
                self.push_value();
            }
            self.push_value();
            lua.raw_set(-3);
        }
    }
}
