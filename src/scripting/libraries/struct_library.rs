//! `struct`: converts between Lua values and C binary layouts according to a format string.

use std::ffi::{CStr, c_int};

use super::api::Lua;
use super::buffer::StringBuilder;

const MAX_INTEGER_SIZE: usize = 32;
const NATIVE_ALIGNMENT: usize = 8;
const DIRECTIVES: &[u8] = b" <>!";

pub(super) fn open_library(lua: Lua) {
    lua.extend_library(c"struct", &[(c"pack", struct_pack), (c"unpack", struct_unpack), (c"size", struct_size)]);
    lua.pop(1);
}

#[derive(Clone, Copy)]
enum FieldType {
    Signed,
    Unsigned,
    Float,
    Double,
    /// `x`: one padding byte.
    Padding,
    /// `cN`. Size 0 means the whole string when packing, and a length given by the previous value when unpacking.
    Chars,
    /// `s`: a NUL-terminated string.
    CString,
    /// Any other character that is not a directive (a space, `<`, `>` or `!`).
    Unknown(u8),
}

struct Field {
    field_type: FieldType,
    size: usize,
    /// Number of padding bytes before the field, for alignment.
    padding: usize,
}

/// Parser for a format string.
struct FormatParser<'a> {
    lua: Lua,
    remaining_format: &'a [u8],
    is_big_endian: bool,
    alignment: usize,
}

impl<'a> FormatParser<'a> {
    fn new(lua: Lua, format: &'a CStr) -> Self {
        Self { lua, remaining_format: format.to_bytes(), is_big_endian: cfg!(target_endian = "big"), alignment: 1 }
    }

    /// Parses the next field. `offset` is the end offset of the previous field.
    fn next_field(&mut self, offset: usize) -> Option<Field> {
        loop {
            let option = *self.remaining_format.split_off_first()?;
            let integer_type = if option.is_ascii_lowercase() { FieldType::Signed } else { FieldType::Unsigned };
            let (field_type, size) = match option {
                b'b' | b'B' => (integer_type, 1),
                b'h' | b'H' => (integer_type, 2),
                b'l' | b'L' | b'T' => (integer_type, 8),
                b'i' | b'I' => match self.parse_number(4) {
                    size @ ..=MAX_INTEGER_SIZE => (integer_type, size),
                    size => self
                        .lua
                        .raise_error(format_args!("integral size {size} is larger than limit of {MAX_INTEGER_SIZE}")),
                },
                b'f' => (FieldType::Float, 4),
                b'd' => (FieldType::Double, 8),
                b'x' => (FieldType::Padding, 1),
                b'c' => return Some(Field { field_type: FieldType::Chars, size: self.parse_number(1), padding: 0 }),
                b's' => (FieldType::CString, 0),
                _ if DIRECTIVES.contains(&option) => {
                    self.apply_directive(option);
                    continue;
                }
                _ => (FieldType::Unknown(option), 0),
            };
            let alignment = size.clamp(1, self.alignment);
            return Some(Field {
                field_type,
                size,
                padding: (alignment - (offset & (alignment - 1))) & (alignment - 1),
            });
        }
    }

    fn apply_directive(&mut self, directive: u8) {
        match directive {
            b'<' | b'>' => self.is_big_endian = directive == b'>',
            b'!' => self.alignment = self.parse_number(NATIVE_ALIGNMENT),
            _ => {}
        }
        if !self.alignment.is_power_of_two() {
            self.lua.raise_error(format_args!("alignment {} is not a power of 2", self.alignment));
        }
    }

    fn parse_number(&mut self, default: usize) -> usize {
        let (digits, rest) = self
            .remaining_format
            .split_at(self.remaining_format.iter().take_while(|byte| byte.is_ascii_digit()).count());
        self.remaining_format = rest;
        if digits.is_empty() {
            return default;
        }
        let value =
            digits.iter().try_fold(0i32, |value, digit| value.checked_mul(10)?.checked_add((digit - b'0').into()));
        value.unwrap_or_else(|| self.lua.raise_error(format_args!("integral size overflow"))) as usize
    }

    fn raise_invalid_option(&self, option: u8) -> ! {
        self.lua.raise_argument_error(1, format_args!("invalid format option '{}'", char::from(option)))
    }

    /// Writes `bits` as a `size`-byte integer, zero-extended if `size` exceeds 8.
    fn write_integer(&self, out: &mut StringBuilder, bits: u64, size: usize) {
        let mut bytes = [0; MAX_INTEGER_SIZE];
        bytes[..8].copy_from_slice(&bits.to_le_bytes());
        if self.is_big_endian {
            bytes[..size].reverse();
        }
        out.extend(&bytes[..size]);
    }

    /// Returns the low 64 bits of the integer in `bytes`.
    fn read_integer(&self, bytes: &[u8]) -> u64 {
        let append_byte = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        if self.is_big_endian { bytes.iter().fold(0, append_byte) } else { bytes.iter().rfold(0, append_byte) }
    }
}

/// Converts `number` like the C casts in Redis on x86-64, including for out-of-range values.
fn to_integer_bits(number: f64) -> u64 {
    match number {
        ..0.0 => (number as i64).cast_unsigned(),
        _ if number.is_nan() => 1 << 63,
        _ if number >= u64::MAX as f64 => 0,
        _ => number as u64,
    }
}

extern "C-unwind" fn struct_pack(lua: Lua) -> c_int {
    // SAFETY: the argument stays on the stack until this function returns.
    let mut format = FormatParser::new(lua, unsafe { lua.check_c_string(1) });
    // Make the first missing argument read as nil rather than as the string builder's stack slot.
    lua.push_nil();
    // SAFETY: the arguments stay on the stack until this function returns.
    let check_text = |arg| unsafe { lua.check_bytes(arg) };
    let mut arg = 1;
    StringBuilder::build(lua, |out| {
        while let Some(Field { field_type, size, padding }) = format.next_field(out.len()) {
            format.write_integer(out, 0, padding);
            arg += c_int::from(!matches!(field_type, FieldType::Padding));
            match field_type {
                FieldType::Signed | FieldType::Unsigned => {
                    format.write_integer(out, to_integer_bits(lua.check_number(arg)), size)
                }
                FieldType::Float => format.write_integer(out, (lua.check_number(arg) as f32).to_bits().into(), size),
                FieldType::Double => format.write_integer(out, lua.check_number(arg).to_bits(), size),
                FieldType::Padding => out.push(0),
                FieldType::Chars if size == 0 => out.extend(check_text(arg)),
                FieldType::Chars => match check_text(arg).get(..size) {
                    Some(text) => out.extend(text),
                    // Redis reports the index of the following argument.
                    None => lua.raise_argument_error(arg + 1, format_args!("string too short")),
                },
                FieldType::CString => {
                    out.extend(check_text(arg));
                    out.push(0);
                }
                FieldType::Unknown(option) => format.raise_invalid_option(option),
            }
        }
    });
    1
}

/// `unpack(format, data [, position])`. Returns the values followed by the next position.
extern "C-unwind" fn struct_unpack(lua: Lua) -> c_int {
    // SAFETY: the arguments stay on the stack until this function returns.
    let (mut format, data) = unsafe { (FormatParser::new(lua, lua.check_c_string(1)), lua.check_bytes(2)) };
    let Some(mut offset) = (lua.get_optional_integer(3, 1) as usize).checked_sub(1) else {
        lua.raise_argument_error(3, format_args!("offset must be 1 or greater"))
    };
    let get_slice = |offset: usize, size: usize| {
        let bytes = data.get(offset..).and_then(|rest| rest.get(..size));
        bytes.unwrap_or_else(|| lua.raise_argument_error(2, format_args!("data string too short")))
    };
    // Redis treats a directive as a zero-size field, so its offset must be within the data.
    if format.remaining_format.first().is_some_and(|option| DIRECTIVES.contains(option)) {
        get_slice(offset, 0);
    }
    let initial_top = lua.top();
    while let Some(Field { field_type, mut size, padding }) = format.next_field(offset) {
        offset = offset.saturating_add(padding);
        let bytes = get_slice(offset, size);
        lua.reserve_stack(2, c"too many results");
        match field_type {
            FieldType::Signed => {
                // Redis takes the sign of a field wider than 64 bits from the byte at its size modulo 8.
                let sign_mask = u64::MAX.wrapping_shl((size as u32 * 8).wrapping_sub(1));
                let bits = format.read_integer(bytes);
                lua.push_number((if bits & sign_mask == 0 { bits } else { bits | sign_mask }).cast_signed() as f64);
            }
            FieldType::Unsigned => lua.push_number(format.read_integer(bytes) as f64),
            FieldType::Float => lua.push_number(f32::from_bits(format.read_integer(bytes) as u32).into()),
            FieldType::Double => lua.push_number(f64::from_bits(format.read_integer(bytes))),
            FieldType::Padding => {}
            FieldType::Chars if size == 0 => {
                if lua.top() == initial_top || !lua.is_numeric(-1) {
                    lua.raise_error(format_args!("format 'c0' needs a previous size"));
                }
                size = to_integer_bits(lua.to_number(-1)) as usize;
                lua.pop(1);
                lua.push_bytes(get_slice(offset, size));
            }
            FieldType::Chars => lua.push_bytes(bytes),
            FieldType::CString => {
                let Some(len) = memchr::memchr(0, &data[offset..]) else {
                    lua.raise_error(format_args!("unfinished string in data"))
                };
                lua.push_bytes(get_slice(offset, len));
                size = len + 1;
            }
            FieldType::Unknown(option) => format.raise_invalid_option(option),
        }
        offset += size;
    }
    lua.push_number((offset + 1).cast_signed() as f64);
    lua.top() - initial_top
}

extern "C-unwind" fn struct_size(lua: Lua) -> c_int {
    // SAFETY: the argument stays on the stack until this function returns.
    let mut format = FormatParser::new(lua, unsafe { lua.check_c_string(1) });
    let mut total_size = 0;
    while let Some(Field { field_type, size, padding }) = format.next_field(total_size) {
        match field_type {
            FieldType::CString => lua.raise_argument_error(1, format_args!("option 's' has no fixed size")),
            FieldType::Chars if size == 0 => lua.raise_argument_error(1, format_args!("option 'c0' has no fixed size")),
            FieldType::Unknown(option) if !option.is_ascii_alphanumeric() => format.raise_invalid_option(option),
            _ => total_size += padding + size,
        }
    }
    lua.push_number(total_size as f64);
    1
}
