//! `cjson.decode`.
//!
//! The parser dispatches on one byte of lookahead and pushes values directly from the input. It identifies the token
//! type only to build an error message.

use std::ffi::c_int;
use std::ptr;

use super::{
    ARRAY_MARKER_FIELD, JsonOptions, MAX_DEPTH, OptionValue, count_plain_bytes, expect_one_argument, get_options,
    number,
};
use crate::scripting::libraries::api::Lua;
use crate::scripting::libraries::buffer::StringBuilder;
use crate::scripting::sandbox::push_proxy;

/// Stack index of the array metatable, if enabled. Each call creates a new one, so scripts never share it.
const ARRAY_METATABLE: c_int = 2;

/// Maximum number of items buffered on the Lua stack so that their array can be created with the exact size.
const MAX_BATCH_LEN: c_int = 64;
/// Arrays nested deeper than this are not batched, so that the Lua stack suffices for the maximum depth.
const MAX_BATCH_DEPTH: c_int = 16;

pub(super) extern "C-unwind" fn cjson_decode(lua: Lua) -> c_int {
    expect_one_argument(lua);
    // SAFETY: the argument stays on the stack until this function returns.
    let text = unsafe { lua.check_bytes(1) };
    let mut decoder = Decoder { lua, options: get_options(&lua).get(), text, offset: 0 };
    if matches!(decoder.text, [0, _, ..] | [_, 0, ..]) {
        lua.raise_error(format_args!("JSON parser does not support UTF-16 or UTF-32"));
    }
    if decoder.options.decode_array_with_metatable == OptionValue::On {
        lua.push_table(0, 1);
        lua.push_boolean(true);
        lua.set_field(ARRAY_METATABLE, ARRAY_MARKER_FIELD);
        push_proxy(lua);
        lua.replace(ARRAY_METATABLE);
    }
    decoder.parse_value(0);
    if decoder.peek_byte() != 0 {
        decoder.raise_unexpected_token("the end");
    }
    1
}

/// Describes the invalid token at the decoder's offset.
type TokenError = &'static str;

struct Decoder<'a> {
    lua: Lua,
    options: JsonOptions,
    /// A complete Lua string. A NUL byte ends the input.
    text: &'a [u8],
    offset: usize,
}

impl<'a> Decoder<'a> {
    #[inline]
    fn byte_at(&self, offset: usize) -> u8 {
        self.text.get(offset).copied().unwrap_or(0)
    }

    /// Skips whitespace and returns the next byte without consuming it.
    #[inline]
    fn peek_byte(&mut self) -> u8 {
        while matches!(self.byte_at(self.offset), b' ' | b'\t' | b'\n' | b'\r') {
            self.offset += 1;
        }
        self.byte_at(self.offset)
    }

    #[inline]
    fn consume_byte(&mut self, expected: u8) -> bool {
        let is_match = self.peek_byte() == expected;
        self.offset += usize::from(is_match);
        is_match
    }

    #[cold]
    fn raise_syntax_error(&self, expected: &str, actual: &str) -> ! {
        self.lua.raise_error(format_args!("Expected {expected} but found {actual} at character {}", self.offset + 1))
    }

    #[cold]
    fn raise_unexpected_token(&mut self, expected: &str) -> ! {
        let (first_byte, start) = (self.peek_byte(), self.offset);
        let token = match first_byte {
            b'{' => "T_OBJ_BEGIN",
            b'}' => "T_OBJ_END",
            b'[' => "T_ARR_BEGIN",
            b']' => "T_ARR_END",
            b':' => "T_COLON",
            b',' => "T_COMMA",
            0 => "T_END",
            _ => self.parse_scalar(first_byte).unwrap_or_else(|error| self.raise_syntax_error(expected, error)),
        };
        self.offset = start;
        self.raise_syntax_error(expected, token)
    }

    #[inline]
    fn parse_value(&mut self, depth: c_int) {
        match self.peek_byte() {
            b'{' => self.parse_object(depth + 1),
            b'[' => self.parse_array(depth + 1),
            b'}' | b']' | b':' | b',' | 0 => self.raise_unexpected_token("value"),
            first_byte => {
                if let Err(error) = self.parse_scalar(first_byte) {
                    self.raise_syntax_error("value", error);
                }
            }
        }
    }

    /// Consumes an opening bracket, checks `depth`, and reserves stack space for `slot_count` values and for parsing
    /// one more.
    fn enter_container(&mut self, depth: c_int, slot_count: c_int) {
        self.offset += 1;
        if depth > self.options.decode_max_depth.min(MAX_DEPTH) || !self.lua.try_reserve_stack(slot_count + 3) {
            self.lua.raise_error(format_args!(
                "Found too many nested data structures ({depth}) at character {}",
                self.offset
            ));
        }
    }

    /// Consumes the comma or `closing_bracket` after a value. Returns true for a comma.
    #[inline]
    fn consume_separator(&mut self, closing_bracket: u8, expected: &str) -> bool {
        let delimiter = self.peek_byte();
        if delimiter != b',' && delimiter != closing_bracket {
            self.raise_unexpected_token(expected);
        }
        self.offset += 1;
        delimiter == b','
    }

    fn parse_object(&mut self, depth: c_int) {
        self.enter_container(depth, 2);
        let mut has_more = !self.consume_byte(b'}');
        // Preallocating two fields avoids two rehashes. A larger size would change the iteration order, and therefore
        // the encoded order, relative to Redis.
        self.lua.push_table(0, if has_more { 2 } else { 0 });
        while has_more {
            if self.peek_byte() != b'"' {
                self.raise_unexpected_token("object key string");
            }
            if let Err(error) = self.parse_string() {
                self.raise_syntax_error("object key string", error);
            }
            if !self.consume_byte(b':') {
                self.raise_unexpected_token("colon");
            }
            self.parse_value(depth);
            self.lua.raw_set(-3);
            has_more = self.consume_separator(b'}', "comma or object end");
        }
    }

    fn parse_array(&mut self, depth: c_int) {
        const EXPECTED: &str = "comma or array end";
        let lua = self.lua;
        let batch_len = if depth <= MAX_BATCH_DEPTH { MAX_BATCH_LEN } else { 0 };
        self.enter_container(depth, batch_len + 1);
        let (mut len, mut has_more) = (0, !self.consume_byte(b']'));
        while has_more && len < batch_len {
            self.parse_value(depth);
            len += 1;
            has_more = self.consume_separator(b']', EXPECTED);
        }
        lua.push_table(len, 0);
        lua.insert(-len - 1);
        (1..=len).rev().for_each(|position| lua.raw_set_index(-position - 1, position));
        while has_more {
            self.parse_value(depth);
            len += 1;
            lua.raw_set_index(-2, len);
            has_more = self.consume_separator(b']', EXPECTED);
        }
        if self.options.decode_array_with_metatable == OptionValue::On {
            lua.push_copy(ARRAY_METATABLE);
            lua.set_metatable(-2);
        }
    }

    /// Pushes the string, number, boolean or null that starts with `first_byte`, and returns its token name.
    fn parse_scalar(&mut self, first_byte: u8) -> Result<&'static str, TokenError> {
        let rest = &self.text[self.offset..];
        let allows_invalid_numbers = self.options.decode_invalid_numbers == OptionValue::On;
        match first_byte {
            b'"' => self.parse_string().map(|()| "T_STRING"),
            b'-' | b'0'..=b'9' if allows_invalid_numbers || is_strict_number(rest) => self.parse_number(),
            b'-' | b'0'..=b'9' => Err("invalid number"),
            _ if rest.starts_with(b"true") || rest.starts_with(b"false") => {
                self.offset += if first_byte == b't' { 4 } else { 5 };
                self.lua.push_boolean(first_byte == b't');
                Ok("T_BOOLEAN")
            }
            _ if rest.starts_with(b"null") => {
                self.offset += 4;
                self.lua.push_light_userdata(ptr::null());
                Ok("T_NULL")
            }
            _ if allows_invalid_numbers && (first_byte == b'+' || starts_with_inf_or_nan(rest)) => self.parse_number(),
            _ => Err("invalid token"),
        }
    }

    fn parse_number(&mut self) -> Result<&'static str, TokenError> {
        // SAFETY: the slice is a suffix of a Lua string, which is always NUL-terminated.
        let (value, len) = unsafe { number::parse_number(&self.text[self.offset..]) };
        self.offset += len;
        self.lua.push_number(value);
        if len == 0 { Err("invalid number") } else { Ok("T_NUMBER") }
    }

    /// Consumes and returns the string bytes before the next quote, backslash or NUL.
    #[inline]
    fn read_unescaped_bytes(&mut self) -> &'a [u8] {
        let rest = &self.text[self.offset..];
        let len = count_plain_bytes(rest, |byte| (byte == b'"') | (byte == b'\\') | (byte == 0));
        self.offset += len;
        &rest[..len]
    }

    #[inline]
    fn parse_string(&mut self) -> Result<(), TokenError> {
        self.offset += 1;
        let unescaped_prefix = self.read_unescaped_bytes();
        if self.byte_at(self.offset) != b'"' {
            return self.parse_escaped_string(unescaped_prefix);
        }
        self.offset += 1;
        self.lua.push_bytes(unescaped_prefix);
        Ok(())
    }

    /// Not inlined, so that its buffer does not enlarge the recursive stack frames.
    #[inline(never)]
    fn parse_escaped_string(&mut self, prefix: &[u8]) -> Result<(), TokenError> {
        let mut result = Ok(());
        StringBuilder::build(self.lua, |out| {
            out.extend(prefix);
            result = self.unescape_string(out);
        });
        result
    }

    fn unescape_string(&mut self, out: &mut StringBuilder) -> Result<(), TokenError> {
        while self.byte_at(self.offset) == b'\\' {
            let (character, len) = match self.byte_at(self.offset + 1) {
                literal @ (b'"' | b'\\' | b'/') => (literal.into(), 2),
                b'b' => ('\x08', 2),
                b't' => ('\t', 2),
                b'n' => ('\n', 2),
                b'f' => ('\x0c', 2),
                b'r' => ('\r', 2),
                b'u' => self.parse_unicode_escape().ok_or("invalid unicode escape code")?,
                _ => return Err("invalid escape code"),
            };
            self.offset += len;
            out.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
            out.extend(self.read_unescaped_bytes());
        }
        self.consume_byte(b'"').ok_or("unexpected end of string")
    }

    /// Returns the character encoded by one `\uXXXX` escape or a surrogate pair, and the input length in bytes.
    fn parse_unicode_escape(&self) -> Option<(char, usize)> {
        let parse_code_unit = |escape: &[u8]| {
            let digits = escape.get(..6)?.strip_prefix(b"\\u")?;
            digits.iter().try_fold(0, |code_unit, &digit| Some(code_unit << 4 | char::from(digit).to_digit(16)? as u16))
        };
        let character =
            char::decode_utf16(self.text[self.offset..].chunks(6).map_while(parse_code_unit)).next()?.ok()?;
        Some((character, 6 * character.len_utf16()))
    }
}

fn starts_with_inf_or_nan(text: &[u8]) -> bool {
    text.get(..3).is_some_and(|name| name.eq_ignore_ascii_case(b"inf") || name.eq_ignore_ascii_case(b"nan"))
}

/// Returns false for hexadecimal, leading zeros, infinity and NaN.
fn is_strict_number(text: &[u8]) -> bool {
    let unsigned_text = text.strip_prefix(b"-").unwrap_or(text);
    !matches!(unsigned_text, [b'0', b'x' | b'X' | b'0'..=b'9', ..]) && !starts_with_inf_or_nan(unsigned_text)
}
