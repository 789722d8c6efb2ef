//! RESP, and the other text formats that Redis clients rely on: numbers, glob patterns and quoted arguments.

mod bytes_ref;
mod command;
mod decimal;
pub mod glob;
mod grisu;
pub mod long_double;
pub mod number;
pub mod quoting;
mod reply;
pub mod request;

pub use bytes_ref::{BytesRef, MIN_SHARED_BYTES};
pub use command::{CommandWriter, ToBulk, encode_command};
use decimal::ShortDecimal;
pub use reply::{
    CallbackWriter, DeferredHeader, Protocol, Reply, ReplyPart, ReplyPosition, ReplyStream, ReplyValue, ReplyValues,
};

/// The Redis version reported to clients, which use it for feature detection.
pub const REDIS_VERSION: &str = "8.12.2";

/// Returns [`REDIS_VERSION`] as `0x00MMmmpp`, the form that scripts and modules receive.
pub fn get_packed_redis_version() -> u32 {
    REDIS_VERSION.split('.').fold(0, |version, part| version << 8 | part.parse().unwrap_or(0))
}

/// Appends a RESP header line such as `$12\r\n` to `out`.
#[inline(always)]
pub(crate) fn write_header(out: &mut Vec<u8>, type_byte: u8, number: i64) {
    match number {
        0..10 => out.extend_from_slice(&[type_byte, b'0' + number as u8, b'\r', b'\n']),
        10..100 => {
            out.extend_from_slice(&[type_byte, b'0' + number as u8 / 10, b'0' + number as u8 % 10, b'\r', b'\n'])
        }
        _ => write_long_header(out, type_byte, number),
    }
}

#[inline(never)]
fn write_long_header(out: &mut Vec<u8>, type_byte: u8, number: i64) {
    let Some(decimal) = ShortDecimal::from_integer(number) else {
        return write_line(out, type_byte, itoa::Buffer::new().format(number).as_bytes());
    };
    out.push(type_byte);
    decimal.write_line(out);
}

#[inline]
fn write_line(out: &mut Vec<u8>, type_byte: u8, text: &[u8]) {
    out.push(type_byte);
    out.extend_from_slice(text);
    out.extend_from_slice(b"\r\n");
}

#[inline]
pub(crate) fn write_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    let len = bytes.len();
    let (header, header_len) = match len as u8 {
        _ if len >= 100 => return write_long_bulk(out, bytes),
        ones_digit @ 0..10 => ([b'$', b'0' + ones_digit, b'\r', b'\n', 0], 4),
        two_digit_len => ([b'$', b'0' + two_digit_len / 10, b'0' + two_digit_len % 10, b'\r', b'\n'], 5),
    };
    out.reserve(len + 7);
    // SAFETY: all three writes are within the `len + 7` reserved bytes, and initialize every byte added to the length.
    unsafe {
        let start = out.as_mut_ptr().add(out.len());
        start.cast::<[u8; 5]>().write(header);
        start.add(header_len + len).cast::<[u8; 2]>().write(*b"\r\n");
        out.set_len(out.len() + header_len + len + 2);
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), start.add(header_len), len);
    }
}

#[inline(never)]
fn write_long_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    write_long_header(out, b'$', bytes.len() as i64);
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}
