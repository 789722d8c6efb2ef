//! `bit`: the operations of Lua BitOp, on signed 32-bit integers.

use std::ffi::c_int;

use super::api::Lua;

/// Defines a library function that returns `$result` as a signed 32-bit integer.
macro_rules! operation {
    (|$lua:ident| $result:expr) => {{
        extern "C-unwind" fn operation($lua: Lua) -> c_int {
            $lua.push_number(f64::from($result as i32));
            1
        }
        operation
    }};
}

pub(super) fn open_library(lua: Lua) {
    lua.extend_library(
        c"bit",
        &[
            (c"tobit", operation!(|lua| check_u32(lua, 1))),
            (c"bnot", operation!(|lua| !check_u32(lua, 1))),
            (c"bswap", operation!(|lua| check_u32(lua, 1).swap_bytes())),
            (c"band", operation!(|lua| fold_arguments(lua, |a, b| a & b))),
            (c"bor", operation!(|lua| fold_arguments(lua, |a, b| a | b))),
            (c"bxor", operation!(|lua| fold_arguments(lua, |a, b| a ^ b))),
            (c"lshift", operation!(|lua| check_u32(lua, 1).wrapping_shl(check_u32(lua, 2)))),
            (c"rshift", operation!(|lua| check_u32(lua, 1).wrapping_shr(check_u32(lua, 2)))),
            (
                c"arshift",
                operation!(|lua| check_u32(lua, 1).cast_signed().wrapping_shr(check_u32(lua, 2)).cast_unsigned()),
            ),
            (c"rol", operation!(|lua| check_u32(lua, 1).rotate_left(check_u32(lua, 2)))),
            (c"ror", operation!(|lua| check_u32(lua, 1).rotate_right(check_u32(lua, 2)))),
            (c"tohex", bit_tohex),
        ],
    );
    lua.pop(1);
}

/// Returns argument `arg` rounded to the nearest integer, modulo 2^32. Adding 2^52 + 2^51 puts that integer in the low
/// bits of the mantissa.
fn check_u32(lua: Lua, arg: c_int) -> u32 {
    const ROUNDING_BIAS: f64 = (3u64 << 51) as f64;
    (lua.check_number(arg) + ROUNDING_BIAS).to_bits() as u32
}

/// Folds all arguments with `combine`. The iteration order determines which invalid argument is reported.
fn fold_arguments(lua: Lua, combine: impl Fn(u32, u32) -> u32) -> u32 {
    (2..=lua.top()).rev().fold(check_u32(lua, 1), |result, arg| combine(result, check_u32(lua, arg)))
}

/// `tohex(x [, digits])`. Uses uppercase if `digits` is negative.
extern "C-unwind" fn bit_tohex(lua: Lua) -> c_int {
    let value = check_u32(lua, 1);
    let width = if lua.top() < 2 { 8 } else { check_u32(lua, 2).cast_signed() };
    let alphabet = if width < 0 { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
    let digits: [u8; 8] = std::array::from_fn(|index| alphabet[(value >> (28 - 4 * index)) as usize % 16]);
    lua.push_bytes(&digits[8 - width.unsigned_abs().min(8) as usize..]);
    1
}
