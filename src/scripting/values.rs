//! Conversion between replies and Lua values. A RESP type that Lua lacks is represented by a table with one *tag
//! field*, whose name identifies the type:
//! `{ok = "OK"}` is a status reply.

use std::ffi::{CStr, c_int};

use mlua_sys as ffi;

use super::lua::{Lua, StackIndex, clamp_table_capacity};
use super::vm::TAG_FIELD_NAMES;
use crate::engine::{Diagnostics, Error};
use crate::protocol::number::parse_f64;
use crate::protocol::{Protocol, Reply, ReplyValue, ReplyValues};

/// Tag fields that make a returned table something other than an array, in order of precedence.
pub const TAG_FIELDS: [&str; 7] = ["err", "ok", "double", "big_number", "verbatim_string", "map", "set"];
/// Marks a command error that is already counted in the error stats (INFO errorstats). Visible to scripts, so it has
/// the same name as in Redis.
const IGNORE_ERROR_STATS_FIELD: &CStr = c"ignore_error_stats_update";
/// Maximum nesting depth of the tables in a reply.
const MAX_DEPTH: usize = 1000;

/// Pushes `{tag = text}`.
pub fn push_tagged_table(lua: Lua, tag: &str, text: &[u8]) {
    lua.push_table(0, 1);
    lua.push_bytes(tag.as_bytes());
    lua.push_bytes(text);
    lua.raw_set(-3);
}

/// Raises an error with `text` as its exact message, without a source location prefix.
pub fn raise_error(lua: Lua, text: &str) -> ! {
    push_tagged_table(lua, "err", text.as_bytes());
    lua.raise_top_value()
}

/// Pushes the next reply value from `values`, including its nested elements.
pub fn push_reply(lua: Lua, values: &mut ReplyValues, protocol: Protocol) {
    match values.next().unwrap_or(ReplyValue::Null) {
        ReplyValue::Integer(number) => lua.push_number(number as f64),
        ReplyValue::Bulk(bytes) => lua.push_bytes(bytes),
        ReplyValue::Null if protocol == Protocol::Resp2 => lua.push_boolean(false),
        ReplyValue::Null => lua.push_nil(),
        ReplyValue::Status(text) => push_tagged_table(lua, "ok", text),
        ReplyValue::Boolean(value) => lua.push_boolean(value),
        ReplyValue::BigNumber(digits) => push_tagged_table(lua, "big_number", digits),
        ReplyValue::Error(text) => {
            push_tagged_table(lua, "err", text);
            lua.push_boolean(true);
            lua.set_field(-2, IGNORE_ERROR_STATS_FIELD);
        }
        ReplyValue::Double(digits) => {
            lua.push_table(0, 1);
            lua.push_number(parse_f64(digits).unwrap_or(f64::NAN));
            lua.set_field(-2, c"double");
        }
        ReplyValue::Verbatim { format, text } => {
            lua.push_table(0, 1);
            push_tagged_table(lua, "string", text);
            lua.push_bytes(format);
            lua.set_field(-2, c"format");
            lua.set_field(-2, c"verbatim_string");
        }
        ReplyValue::Array(len) => {
            lua.reserve_stack(8, c"a reply is nested too deeply");
            lua.push_table(clamp_table_capacity(len), 0);
            for index in 1..=len {
                push_reply(lua, values, protocol);
                lua.raw_set_index(-2, index as c_int);
            }
        }
        ReplyValue::Map(pair_count) => push_map_or_set(lua, values, c"map", pair_count),
        ReplyValue::Set(len) => push_map_or_set(lua, values, c"set", len),
        ReplyValue::Attributes(pair_count) => {
            push_map_or_set(lua, values, c"map", pair_count);
            lua.pop(1);
            push_reply(lua, values, protocol);
        }
    }
}

/// Pushes `{map = {key = value}}` or `{set = {member = true}}`.
fn push_map_or_set(lua: Lua, values: &mut ReplyValues, tag: &CStr, len: usize) {
    lua.reserve_stack(8, c"a reply is nested too deeply");
    lua.push_table(0, 1);
    lua.push_table(0, clamp_table_capacity(len));
    for _ in 0..len {
        push_reply(lua, values, Protocol::Resp3);
        if tag == c"set" {
            lua.push_boolean(true)
        } else {
            push_reply(lua, values, Protocol::Resp3)
        }
        lua.raw_set(-3);
    }
    lua.set_field(-2, tag);
}

/// Returns the message of the error value on top of the stack, and whether it is already counted in the error stats.
pub fn read_error(lua: Lua) -> (Vec<u8>, bool) {
    if lua.is_table(-1) {
        lua.raw_get_field(-1, c"err");
        lua.raw_get_field(-2, IGNORE_ERROR_STATS_FIELD);
        let error = (lua.copy_bytes(-2).unwrap_or_else(|| b"ERR unknown error".into()), lua.to_boolean(-1));
        lua.pop(2);
        return error;
    }
    let text: &[u8] = match lua.get_type(-1) {
        ffi::LUA_TNIL => b"nil",
        ffi::LUA_TBOOLEAN if lua.to_boolean(-1) => b"true",
        ffi::LUA_TBOOLEAN => b"false",
        _ => &lua.copy_bytes(-1).unwrap_or_else(|| b"unknown error".into()),
    };
    ([b"ERR ", text].concat(), false)
}

/// Writes an error reply whose `text` may contain arbitrary bytes, and counts it in the error stats unless
/// `skip_error_stats` is set.
pub fn write_error(reply: &mut Reply, diagnostics: &mut Diagnostics, text: &[u8], skip_error_stats: bool) {
    if !skip_error_stats {
        let code = text.iter().take(32).position(|&byte| byte == b' ').map_or(&b"ERR"[..], |end| &text[..end]);
        diagnostics.count_error(&Error::from(String::from_utf8_lossy(code).into_owned()));
    }
    reply.write_error(text);
}

/// Converts a script's return value to a reply. Ignores metatables, so it never runs Lua code.
pub struct ResultWriter<'a> {
    /// The main Lua thread.
    pub lua: Lua,
    pub reply: &'a mut Reply,
    pub diagnostics: &'a mut Diagnostics,
    /// The RESP version selected by the script, which determines how booleans are converted.
    pub protocol: Protocol,
    /// Maximum length of `reply`. A small table can reference another many times and so expand to a huge reply.
    pub max_reply_len: usize,
    /// Set once a table exceeds the depth limit. No further tables are traversed, because a cyclic table may contain
    /// itself many times.
    pub is_too_deep: bool,
}

impl ResultWriter<'_> {
    /// Writes and pops the value on top of the stack. Returns true if it is an error reply.
    #[inline]
    pub fn write_value(&mut self, depth: usize) -> bool {
        let (lua, mut is_error) = (self.lua, false);
        match lua.get_type(-1) {
            ffi::LUA_TNUMBER => self.reply.write_integer(truncate_to_i64(lua.to_number(-1))),
            // SAFETY: the string is popped only after it is written.
            ffi::LUA_TSTRING => self.reply.write_bulk(unsafe { lua.to_bytes(-1) }),
            ffi::LUA_TBOOLEAN if self.protocol == Protocol::Resp3 => self.reply.write_boolean(lua.to_boolean(-1)),
            ffi::LUA_TBOOLEAN if lua.to_boolean(-1) => self.reply.write_integer(1),
            ffi::LUA_TTABLE => is_error = self.write_table(depth),
            _ => self.reply.write_null(),
        }
        lua.pop(1);
        is_error
    }

    /// Returns true if the reply exceeds `max_reply_len`, in which case it is incomplete.
    #[inline]
    pub fn is_too_large(&self) -> bool {
        self.reply.len() > self.max_reply_len
    }

    fn write_table(&mut self, depth: usize) -> bool {
        let (lua, table) = (self.lua, self.lua.top());
        self.is_too_deep |= depth == MAX_DEPTH || !lua.try_reserve_stack(6);
        if self.is_too_deep {
            write_error(self.reply, self.diagnostics, b"ERR reached lua stack limit", false);
            return true;
        }
        for (tag, index) in TAG_FIELDS.into_iter().zip(TAG_FIELD_NAMES..) {
            lua.push_copy(index);
            let lua_type = lua.raw_get(table);
            let is_written = lua_type != ffi::LUA_TNIL && self.write_tagged_table(tag, lua_type, table, depth);
            lua.set_top(table);
            if is_written {
                return tag == "err";
            }
        }
        let (deferred_header, mut len) = (self.reply.defer_header(), 0);
        while !self.is_too_large() {
            lua.raw_get_index(table, len + 1);
            if lua.get_type(-1) == ffi::LUA_TNIL {
                break;
            }
            self.write_value(depth + 1);
            len += 1;
        }
        lua.set_top(table);
        self.reply.write_deferred_header(deferred_header, |reply| reply.write_array_len(len as usize));
        false
    }

    /// Writes `table` according to its tag field `tag`, whose value is on top of the stack. Returns false if that value
    /// has the wrong type.
    fn write_tagged_table(&mut self, tag: &str, lua_type: c_int, table: StackIndex, depth: usize) -> bool {
        let lua = self.lua;
        // SAFETY: the tag's value stays on the stack until this function returns.
        let get_tag_bytes = || unsafe { lua.to_bytes(table + 1) };
        match (tag, lua_type) {
            ("err", ffi::LUA_TSTRING) => {
                lua.raw_get_field(table, IGNORE_ERROR_STATS_FIELD);
                write_error(self.reply, self.diagnostics, get_tag_bytes(), lua.to_boolean(-1));
            }
            ("ok", ffi::LUA_TSTRING) => self.reply.write_status(get_tag_bytes()),
            ("double", ffi::LUA_TNUMBER) => self.reply.write_double(lua.to_number(-1)),
            ("big_number", ffi::LUA_TSTRING) => {
                let sanitized_digits =
                    get_tag_bytes().iter().map(|&byte| if b"\r\n".contains(&byte) { b' ' } else { byte });
                self.reply.write_big_number(&sanitized_digits.collect::<Vec<_>>());
            }
            ("verbatim_string", ffi::LUA_TTABLE) => {
                if [lua.raw_get_field(table + 1, c"format"), lua.raw_get_field(table + 1, c"string")]
                    != [ffi::LUA_TSTRING; 2]
                {
                    return false;
                }
                // SAFETY: both strings stay on the stack until this function returns.
                let [format, text] = [-2, -1].map(|index| unsafe { lua.to_bytes(index) });
                self.reply.write_verbatim(std::array::from_fn(|index| *format.get(index).unwrap_or(&b' ')), text);
            }
            ("map" | "set", ffi::LUA_TTABLE) => self.write_map_or_set(tag == "map", depth),
            _ => return false,
        }
        true
    }

    fn write_map_or_set(&mut self, is_map: bool, depth: usize) {
        let (lua, deferred_header, mut len) = (self.lua, self.reply.defer_header(), 0);
        lua.push_nil();
        while !self.is_too_large() && lua.next_entry(-2) {
            lua.push_copy(-2);
            self.write_value(depth + 1);
            if is_map {
                _ = self.write_value(depth + 1)
            } else {
                lua.pop(1)
            }
            len += 1;
        }
        self.reply.write_deferred_header(deferred_header, |reply| {
            if is_map { reply.write_map_len(len) } else { reply.write_set_len(len) }
        });
    }
}

/// Truncates toward zero. An out-of-range `number` becomes `i64::MIN`, as in Redis on x86.
fn truncate_to_i64(number: f64) -> i64 {
    if number < i64::MAX as f64 { number as i64 } else { i64::MIN }
}
