//! BITRANGEINTARRAY: the offsets of the set or clear bits in a range.

use std::iter;
use std::ops::Range;

use super::search::{count_set_bits, parse_unit_bits, resolve_counted_range};
use super::{get_bit, read_bitmap, take_first_set_bit};
use crate::commands::sampling::{MAX_SAMPLE_ELEMENTS, REPLY_TOO_LARGE_ERROR};
use crate::engine::{Args, Command, Context, Error, InlineLimit, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::bitmap::BitmapRef;
use crate::store::string::StringRef;

pub const COMMANDS: &[Command] = &[Command::new("bitrangeintarray", -4, execute_bitrangeintarray)
    .flags("readonly")
    .acl("bitmap")
    .keys(&[KeySpec::at_index(1, "RO access")])
    .doc("key start end [BYTE | BIT] [LIMIT count] [ZEROS]", "Lists the offsets of the set or clear bits in a range.")];

/// A match at most this far ahead is found by iterating. A later one is first approached by counting.
const MAX_ITERATED_MATCHES: u64 = 1024;
/// The number of bits that the search for a match counts first.
const INITIAL_WINDOW_BITS: u64 = 4096;

/// The bits of a bitmap that have one value.
#[derive(Clone, Copy)]
struct Matches<'a> {
    bitmap: BitmapRef<'a>,
    bit: bool,
    limit: InlineLimit,
}

impl Matches<'_> {
    fn count_in_range(self, offsets: Range<u64>) -> Result<u64> {
        let set_bit_count = count_set_bits(self.bitmap, offsets.clone(), self.limit)?;
        Ok(if self.bit { set_bit_count } else { offsets.end - offsets.start - set_bit_count })
    }

    /// Calls `visit` with the offset of each match in `offsets`, until it returns false.
    #[inline]
    fn visit_range(self, offsets: Range<u64>, visit: impl FnMut(u64) -> bool) {
        match self.bitmap {
            BitmapRef::String(string) => iter_matches_in_string(string, offsets, self.bit).all(visit),
            BitmapRef::Compressed(bitmap) if self.bit => bitmap.iter_set_bits(offsets).all(visit),
            BitmapRef::Compressed(bitmap) => bitmap.iter_clear_bits(offsets).all(visit),
        };
    }

    /// Returns a part of `offsets` that is cheap to iterate over up to the match that follows `skipped_count` others,
    /// and the number of matches before that part. The time depends on the distance to that match, not on `offsets`.
    fn narrow_range(self, mut offsets: Range<u64>, skipped_count: u64) -> Result<(Range<u64>, u64)> {
        let (mut window_bits, mut preceding_count) = (INITIAL_WINDOW_BITS, 0);
        while !offsets.is_empty() {
            let is_near = skipped_count - preceding_count < MAX_ITERATED_MATCHES;
            // Iterating over a compressed bitmap skips the bits that do not match.
            if is_near && matches!(self.bitmap, BitmapRef::Compressed(_)) {
                break;
            }
            let window = offsets.start..offsets.end.min(offsets.start.saturating_add(window_bits));
            let window_count = self.count_in_range(window.clone())?;
            if preceding_count + window_count <= skipped_count {
                (offsets.start, window_bits) = (window.end, window_bits.saturating_mul(2));
                preceding_count += window_count;
            } else if is_near {
                return Ok((window, preceding_count));
            } else {
                window_bits /= 2;
            }
        }
        Ok((offsets, preceding_count))
    }

    /// Shortens `offsets` to the unit of `unit_bits` that has match number `max_count`. Returns the shortened range and
    /// the number of its matches.
    fn apply_limit(self, offsets: Range<u64>, max_count: u64, unit_bits: u64) -> Result<(Range<u64>, u64)> {
        let Some(skipped_count) = max_count.checked_sub(1) else { return Ok((0..0, 0)) };
        let ((window, mut count), mut end) = (self.narrow_range(offsets.clone(), skipped_count)?, None);
        self.visit_range(window, |offset| {
            count += 1;
            end = (count == max_count).then_some(offset + 1);
            end.is_none()
        });
        let Some(end) = end else { return Ok((offsets, count)) };
        let unit_end = end.next_multiple_of(unit_bits);
        count += (end..unit_end).filter(|&offset| get_bit(self.bitmap, offset) == self.bit).count() as u64;
        Ok((offsets.start..unit_end, count))
    }
}

/// Iterates over the offsets in `offsets` at which `string` has `bit`, 64 bits at a time.
fn iter_matches_in_string(string: StringRef, offsets: Range<u64>, bit: bool) -> impl Iterator<Item = u64> {
    let Range { start, end } = offsets;
    (start / 64..end.div_ceil(64)).flat_map(move |word_index| {
        let (bytes, first_offset) = (string.get_slice_at(word_index as usize * 8), word_index * 64);
        let padded_bytes = || std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
        let word = u64::from_be_bytes(bytes.first_chunk().copied().unwrap_or_else(padded_bytes));
        let mask_from = |offset: u64| u64::MAX.unbounded_shr(offset.saturating_sub(first_offset).min(64) as u32);
        let mut matches = if bit { word } else { !word } & mask_from(start) & !mask_from(end);
        iter::from_fn(move || take_first_set_bit(&mut matches).map(|index| first_offset + index))
    })
}

fn execute_bitrangeintarray(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (start, end, limit) = (args.parse_integer(2)?, args.parse_integer(3)?, cx.inline_limit());
    let (mut unit_bits, mut max_count, mut bit, mut index) = (8, None, true, 4);
    while index < args.len() {
        if args.is_keyword(index, "zeros") {
            bit = false;
        } else if args.is_keyword(index, "limit") {
            index += 1;
            let count = u64::try_from(args.parse_integer(index)?);
            max_count = Some(count.or(Err(Error::new("ERR LIMIT can't be negative")))?);
        } else {
            unit_bits = parse_unit_bits(args, index)?;
        }
        index += 1;
    }
    let bitmap = read_bitmap(cx, args)?;
    if let (BitmapRef::Compressed(bitmap), false) = (bitmap, bit) {
        limit.check_read(bitmap.estimate_run_skipping_work())?;
    }
    let (matches, offsets) = (Matches { bitmap, bit, limit }, resolve_counted_range(bitmap, start, end, unit_bits));
    let (offsets, count) = match max_count {
        Some(max_count) => matches.apply_limit(offsets, max_count, unit_bits)?,
        None => (offsets.clone(), matches.count_in_range(offsets)?),
    };
    let element_count = usize::try_from(count).or(Err(REPLY_TOO_LARGE_ERROR))?;
    limit.check_read(element_count)?;
    // A tiny compressed bitmap can have billions of matches, and only a streamed reply needs no memory for them.
    if count > MAX_SAMPLE_ELEMENTS && !reply.is_streamed() {
        return Err(REPLY_TOO_LARGE_ERROR);
    }
    reply.write_array_len(element_count);
    matches.visit_range(offsets, |offset| {
        reply.write_integer(offset as i64);
        reply.flush_full_chunk()
    });
    Ok(())
}
