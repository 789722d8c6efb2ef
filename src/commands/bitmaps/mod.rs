//! Bitmap commands, which treat a string or a compressed bitmap as a bit array. Bit 0 is the most significant bit of a
//! string's first byte, and bits past the end read as 0.

mod bitfield;
mod bitop;
mod compressed;
#[cfg(test)]
mod compressed_tests;
mod offsets;
mod search;
mod single_bit;
#[cfg(test)]
mod tests;

use super::family::CommandFamily;
use super::strings::get_max_string_length;
use crate::engine::{Args, Context, Error, Result};
use crate::store::ValueType;
use crate::store::bitmap::BitmapRef;

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("bitmap", single_bit::COMMANDS),
    CommandFamily::new("bitmap", search::COMMANDS),
    CommandFamily::new("bitmap", bitop::COMMANDS),
    CommandFamily::new("bitmap", bitfield::COMMANDS),
    CommandFamily::new("bitmap", offsets::COMMANDS),
    CommandFamily::new("bitmap", compressed::COMMANDS),
];

/// Looks up the string or compressed bitmap at argument 1.
#[inline(always)]
fn read_bitmap<'a>(cx: &'a mut Context, args: &Args) -> Result<BitmapRef<'a>> {
    Ok(BitmapRef::from_optional_entry(cx.engine.keyspace.lookup_read(cx.db, args.get_key(1)))?)
}

/// Calls `parse` with the length in bytes that limits the bit offsets of a command on the key at argument 1.
///
/// A replayed command on a compressed bitmap has no limit: the primary has applied its own, and a huge offset allocates
/// no memory.
#[inline(always)]
fn parse_with_max_len<T>(cx: &Context, args: &Args, parse: impl Fn(u64) -> Result<T>) -> Result<T> {
    #[cold]
    fn is_replayed_on_compressed_bitmap(cx: &Context, args: &Args) -> bool {
        let entry = cx.engine.keyspace.peek_entry(cx.db, args.get_key(1));
        cx.is_replaying() && entry.is_some_and(|entry| entry.value_type() == ValueType::Bitmap)
    }
    match parse(get_max_string_length(cx)) {
        Err(_) if is_replayed_on_compressed_bitmap(cx, args) => parse(u64::MAX),
        result => result,
    }
}

/// Validates `number` as a bit offset into a string of at most `max_len` bytes.
#[inline]
fn validate_bit_offset(number: Option<i64>, max_len: u64) -> Result<u64> {
    let offset = number.and_then(|number| u64::try_from(number).ok()).filter(|offset| offset / 8 < max_len);
    offset.ok_or(Error::new("ERR bit offset is not an integer or out of range"))
}

/// Returns the byte index and bit mask for the bit at `offset`.
#[inline]
fn locate_bit(offset: u64) -> (usize, u8) {
    ((offset / 8) as usize, 0x80 >> (offset % 8))
}

#[inline]
fn get_bit(bitmap: BitmapRef, offset: u64) -> bool {
    let (index, mask) = locate_bit(offset);
    match bitmap {
        BitmapRef::String(string) => string.get_byte(index) & mask != 0,
        BitmapRef::Compressed(bitmap) => bitmap.get_bit(offset),
    }
}

/// Clears the most significant set bit of `word`, and returns its index from the most significant bit.
#[inline]
fn take_first_set_bit(word: &mut u64) -> Option<u64> {
    let index = (*word != 0).then(|| word.leading_zeros())?;
    *word ^= 1 << (63 - index);
    Some(index.into())
}
