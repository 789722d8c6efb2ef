//! BITCOUNT and BITPOS. In a string, whole bytes are processed in bulk, and the unaligned bits at either end of a
//! range individually.

use std::ops::Range;

use super::{get_bit, read_bitmap};
use crate::commands::expiry_options::match_keyword;
use crate::commands::strings::{clamp_range, is_reversed_range};
use crate::engine::{Args, Command, Context, Error, InlineLimit, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::BYTES_PER_WORK_UNIT;
use crate::store::bitmap::BitmapRef;
use crate::store::string::StringRef;

pub const COMMANDS: &[Command] = &[
    Command::new("bitcount", -2, execute_bitcount)
        .flags("readonly")
        .acl("bitmap")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key [start end [BYTE | BIT]]", "Counts the bits that are set in a bitmap."),
    Command::new("bitpos", -3, execute_bitpos)
        .flags("readonly")
        .acl("bitmap")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key bit [start [end [BYTE | BIT]]]", "Finds the first bit that is set, or the first that is clear."),
];

/// Number of bytes that BITPOS skips per iteration.
const BLOCK_SIZE: usize = 128;
/// Number of bytes that BITPOS searches between two checks of its work.
const BYTES_PER_WORK_CHECK: usize = 64 * 1024;

/// Parses the optional BYTE or BIT argument at `index`, and returns the number of bits per unit (8 by default).
pub fn parse_unit_bits(args: &Args, index: usize) -> Result<u64> {
    args.get(index).map_or(Some(8), |arg| match_keyword(arg, [("byte", 8), ("bit", 1)])).ok_or(Error::SYNTAX)
}

#[inline]
fn resolve_bit_range(bitmap: BitmapRef, start: i64, end: i64, unit_bits: u64) -> Range<u64> {
    let units = clamp_range(start, end, bitmap.byte_len() * 8 / unit_bits);
    units.start * unit_bits..units.end * unit_bits
}

/// Like [`resolve_bit_range`] with the rule of BITCOUNT, for which reversed negative indexes select no bit.
#[inline]
pub fn resolve_counted_range(bitmap: BitmapRef, start: i64, end: i64, unit_bits: u64) -> Range<u64> {
    if is_reversed_range(start, end) { 0..0 } else { resolve_bit_range(bitmap, start, end, unit_bits) }
}

/// Splits `bits` into the unaligned leading bits, the whole bytes, and the unaligned trailing bits.
fn split_at_byte_boundaries(bits: Range<u64>) -> (Range<u64>, Range<usize>, Range<u64>) {
    let start = bits.start.next_multiple_of(8).min(bits.end);
    let end = (bits.end / 8 * 8).max(start);
    (bits.start..start, (start / 8) as usize..(end / 8) as usize, end..bits.end)
}

fn count_ones(bytes: &[u8]) -> u64 {
    #[inline(always)]
    fn count_ones_by_word(bytes: &[u8]) -> u64 {
        let (words, rest) = bytes.as_chunks();
        let word_bit_count: u64 = words.iter().map(|&word| u64::from(u64::from_ne_bytes(word).count_ones())).sum();
        word_bit_count + rest.iter().map(|byte| u64::from(byte.count_ones())).sum::<u64>()
    }

    // The x86-64 baseline has no POPCNT instruction.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
        #[target_feature(enable = "avx2,popcnt")]
        fn count_ones_avx2(bytes: &[u8]) -> u64 {
            count_ones_by_word(bytes)
        }
        // SAFETY: AVX2 and POPCNT support was detected above.
        return unsafe { count_ones_avx2(bytes) };
    }
    count_ones_by_word(bytes)
}

fn find_first_bit(bytes: &[u8], bit: bool) -> Option<u64> {
    let skip_byte = if bit { 0 } else { u8::MAX };
    // With no early exit, this compiles to vector instructions.
    let is_skippable = |block: &&[u8; BLOCK_SIZE]| {
        block.iter().fold(0, |differing_bits, byte| differing_bits | (byte ^ skip_byte)) == 0
    };
    let skipped_len = bytes.as_chunks().0.iter().take_while(is_skippable).count() * BLOCK_SIZE;
    let index = skipped_len + bytes[skipped_len..].iter().position(|&byte| byte != skip_byte)?;
    Some(index as u64 * 8 + u64::from((bytes[index] ^ skip_byte).leading_zeros()))
}

/// Returns the offset in `string` of the first `bit` in `byte_range`. Defers the command once the search reaches
/// `limit`.
fn find_bit_in_bytes(
    limit: InlineLimit,
    string: StringRef,
    byte_range: Range<usize>,
    bit: bool,
) -> Result<Option<u64>> {
    let mut offset = byte_range.start;
    while offset < byte_range.end {
        limit.check_read((offset - byte_range.start) / BYTES_PER_WORK_UNIT)?;
        let slice = string.get_slice_at(offset);
        let slice = &slice[..slice.len().min(byte_range.end - offset).min(BYTES_PER_WORK_CHECK)];
        if let Some(offset_in_slice) = find_first_bit(slice, bit) {
            return Ok(Some(offset as u64 * 8 + offset_in_slice));
        }
        offset += slice.len();
    }
    Ok(None)
}

/// Returns the offset of the first `bit` in `bits`. Defers the command if the search reaches `limit`.
#[inline]
fn find_bit(bitmap: BitmapRef, bits: Range<u64>, bit: bool, limit: InlineLimit) -> Result<Option<u64>> {
    let string = match bitmap {
        BitmapRef::String(string) => string,
        BitmapRef::Compressed(bitmap) if bit => return Ok(bitmap.iter_set_bits(bits).next()),
        BitmapRef::Compressed(bitmap) => {
            limit.check_read(bitmap.estimate_run_skipping_work())?;
            return Ok(bitmap.iter_clear_bits(bits).next());
        }
    };
    let (head, whole_bytes, tail) = split_at_byte_boundaries(bits);
    let find_in_range = |mut bits: Range<u64>| bits.find(|&offset| get_bit(BitmapRef::String(string), offset) == bit);
    let found_offset = match find_in_range(head) {
        None => find_bit_in_bytes(limit, string, whole_bytes, bit)?,
        found_offset => found_offset,
    };
    Ok(found_offset.or_else(|| find_in_range(tail)))
}

/// Counts the set bits in `bits`. Defers the command if that reaches `limit`.
#[inline(always)]
pub fn count_set_bits(bitmap: BitmapRef, bits: Range<u64>, limit: InlineLimit) -> Result<u64> {
    let string = match bitmap {
        BitmapRef::String(string) => string,
        BitmapRef::Compressed(bitmap) => {
            limit.check_read(bitmap.estimate_count_work(&bits))?;
            return Ok(bitmap.count_set_bits(bits));
        }
    };
    let (head, whole_bytes, tail) = split_at_byte_boundaries(bits);
    limit.check_read(whole_bytes.len() / BYTES_PER_WORK_UNIT)?;
    let mut count = 0;
    for slice in string.iter_slices(whole_bytes) {
        count += count_ones(slice);
    }
    for offset in head.chain(tail) {
        count += u64::from(get_bit(BitmapRef::String(string), offset));
    }
    Ok(count)
}

fn execute_bitcount(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (start, end, unit_bits) = match args.len() {
        2 => (0, -1, 8),
        4 | 5 => (args.parse_integer(2)?, args.parse_integer(3)?, parse_unit_bits(args, 4)?),
        _ => return Err(Error::SYNTAX),
    };
    let limit = cx.inline_limit();
    let bitmap = read_bitmap(cx, args)?;
    reply.write_integer(count_set_bits(bitmap, resolve_counted_range(bitmap, start, end, unit_bits), limit)? as i64);
    Ok(())
}

fn execute_bitpos(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let bit = match args.parse_integer(2)? {
        bit @ (0 | 1) => bit == 1,
        _ => return Err(Error::new("ERR The bit argument must be 1 or 0.")),
    };
    if args.len() > 6 {
        return Err(Error::SYNTAX);
    }
    let parse_optional_integer = |index| (index < args.len()).then(|| args.parse_integer(index)).transpose();
    let (start, unit_bits, end) =
        (parse_optional_integer(3)?.unwrap_or(0), parse_unit_bits(args, 5)?, parse_optional_integer(4)?);
    let limit = cx.inline_limit();
    let Some(entry) = cx.engine.keyspace.lookup_read(cx.db, args.get_key(1)) else {
        reply.write_integer(if bit { -1 } else { 0 });
        return Ok(());
    };
    let bitmap = BitmapRef::from_optional_entry(Some(entry))?;
    let bits = resolve_bit_range(bitmap, start, end.unwrap_or(-1), unit_bits);
    let found_offset = find_bit(bitmap, bits.clone(), bit, limit)?
        // Without an `end` argument, the bitmap is treated as zero-padded.
        .or((!bit && end.is_none() && !bits.is_empty()).then_some(bits.end));
    reply.write_integer(found_offset.map_or(-1, |offset| offset as i64));
    Ok(())
}
