//! BITOP. The result is a compressed bitmap if a source is one or if that is the default, and otherwise a string.
//!
//! A string is computed one block at a time, so the block stays in the CPU cache while each source is folded into it.

use bytes::Bytes;

use super::compressed::is_compression_default;
use crate::commands::expiry_options::match_keyword;
use crate::commands::keys::propagate_key_value;
use crate::commands::strings::get_max_string_length;
use crate::engine::{Args, Command, Context, Error, InlineLimit, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::bitmap::{Accumulator, BitmapRef, CONTAINER_BYTES, CompressedBitmap};
use crate::store::string::StringRef;
use crate::store::{BYTES_PER_WORK_UNIT, Entry, ExpiryUpdate, ValueType};

const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(2, "OW update"), KeySpec::range(3, -1, 1, "RO access")];
const USAGE: &str = "AND | OR | XOR | NOT | DIFF | DIFF1 | ANDOR | ONE destkey key [key ...]";

pub const COMMANDS: &[Command] = &[
    Command::new("bitop", -4, execute_bitop)
        .flags("write denyoom")
        .acl("bitmap")
        .keys(KEY_SPECS)
        .doc(USAGE, "Combines bitmaps bit by bit, and stores the result."),
    Command::new("bitroarop", -4, |cx, args, reply| store_result(cx, args, reply, true).map(drop))
        .flags("write denyoom noscript internal")
        .acl("bitmap")
        .keys(KEY_SPECS)
        .doc(USAGE, "Internal: like BITOP, but always stores a compressed bitmap."),
];

/// BITOP NOT may always create this many containers that its source lacks.
const MIN_NEW_CONTAINER_LIMIT: u64 = 65_536;
/// Divides the page size of a paged string, so that each block of a source is contiguous.
const BLOCK_SIZE: usize = 4096;

/// The BITOP operation, which determines the bits set in the result.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BitOperator {
    And,
    Or,
    Xor,
    Not,
    /// Bits set in the first source and in no other source.
    Diff,
    /// Bits set in any other source but not in the first.
    Diff1,
    /// Bits set in the first source and in at least one other source.
    AndOr,
    /// Bits set in exactly one source.
    One,
}

impl BitOperator {
    fn parse(name: &[u8], source_count: usize) -> Result<Self> {
        use BitOperator::*;
        let basic_operators = [("and", And), ("or", Or), ("xor", Xor), ("not", Not)];
        let extended_operators = [("diff", Diff), ("diff1", Diff1), ("andor", AndOr), ("one", One)];
        let operator = match_keyword(name, basic_operators)
            .or_else(|| match_keyword(name, extended_operators))
            .ok_or(Error::SYNTAX)?;
        let requirement = match operator {
            Not if source_count > 1 => "a single source key",
            Diff | Diff1 | AndOr if source_count < 2 => "at least two source keys",
            _ => return Ok(operator),
        };
        Err(format!("ERR BITOP {} must be called with {requirement}.", String::from_utf8_lossy(name).to_uppercase())
            .into())
    }

    /// Computes a compressed bitmap of `byte_len` bytes from `sources`, of which there is at least one.
    fn compute_bitmap(self, sources: &[BitmapRef], byte_len: u64) -> CompressedBitmap {
        let (first_source, other_sources) = sources.split_at(1);
        let result = match self {
            Self::And => Accumulator::from_union(first_source).intersect(other_sources),
            Self::Or => Accumulator::from_union(sources),
            Self::Xor => Accumulator::from_symmetric_difference(sources),
            Self::Not => Accumulator::from_all_bits(byte_len).subtract(first_source),
            Self::Diff => Accumulator::from_union(first_source).subtract(other_sources),
            Self::Diff1 => Accumulator::from_union(other_sources).subtract(first_source),
            Self::AndOr => Accumulator::from_union(other_sources).intersect(first_source),
            Self::One => Accumulator::from_unique_bits(sources),
        };
        result.finish(byte_len)
    }

    /// Computes the zero-initialized `block` from the bytes of `sources` at offset `start`.
    fn compute_block(self, block: &mut [u8], start: usize, sources: &[StringRef]) {
        let mut source_slices = sources.iter().map(|source| source.get_slice_at(start));
        let first_source = source_slices.next().unwrap_or_default();
        match self {
            Self::Not => fold_into_block(block, first_source, |_, byte| !byte),
            Self::And | Self::Or | Self::Xor | Self::One => fold_into_block(block, first_source, |_, byte| byte),
            Self::Diff | Self::Diff1 | Self::AndOr => {
                source_slices.by_ref().for_each(|source_slice| {
                    fold_into_block(block, source_slice, |other_sources, byte| other_sources | byte)
                });
            }
        }
        match self {
            Self::Not => {}
            Self::And => source_slices
                .for_each(|source_slice| fold_into_block(block, source_slice, |and_bits, byte| and_bits & byte)),
            Self::Or => source_slices
                .for_each(|source_slice| fold_into_block(block, source_slice, |or_bits, byte| or_bits | byte)),
            Self::Xor => source_slices
                .for_each(|source_slice| fold_into_block(block, source_slice, |xor_bits, byte| xor_bits ^ byte)),
            Self::Diff => {
                fold_into_block(block, first_source, |other_sources, first_source| first_source & !other_sources)
            }
            Self::Diff1 => {
                fold_into_block(block, first_source, |other_sources, first_source| !first_source & other_sources)
            }
            Self::AndOr => {
                fold_into_block(block, first_source, |other_sources, first_source| first_source & other_sources)
            }
            Self::One => {
                let mut seen_twice = [0; BLOCK_SIZE];
                for source_slice in source_slices {
                    for ((seen_bits, seen_twice), byte) in block.iter_mut().zip(&mut seen_twice).zip(source_slice) {
                        *seen_twice |= *seen_bits & byte;
                        *seen_bits |= byte;
                    }
                }
                fold_into_block(block, &seen_twice, |seen_bits, seen_twice| seen_bits & !seen_twice);
            }
        }
    }
}

/// Combines each byte of `block` with the corresponding byte of `source_slice`, which is treated as zero-padded.
#[inline]
fn fold_into_block(block: &mut [u8], source_slice: &[u8], combine: impl Fn(u8, u8) -> u8) {
    let (overlap, rest) = block.split_at_mut(source_slice.len().min(block.len()));
    overlap.iter_mut().zip(source_slice).for_each(|(result, &byte)| *result = combine(*result, byte));
    rest.iter_mut().for_each(|result| *result = combine(*result, 0));
}

fn execute_bitop(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_compression_default = is_compression_default(cx);
    if store_result(cx, args, reply, is_compression_default)? {
        cx.propagate_as(|command| command.arg("BITROAROP").args(args.iter_from(1)));
    }
    Ok(())
}

/// Executes BITOP. Returns true if it stored a compressed bitmap only because of `must_compress`.
fn store_result(cx: &mut Context, args: &Args, reply: &mut Reply, must_compress: bool) -> Result<bool> {
    let operator = BitOperator::parse(&args[1], args.len() - 3)?;
    let (limit, max_len, keys) = (cx.inline_limit(), get_max_string_length(cx), args.get_keys(3..args.len()));
    let keyspace = &mut cx.engine.keyspace;
    let mut has_compressed_source = false;
    for key in keys.clone() {
        let source = BitmapRef::from_optional_entry(keyspace.lookup_read(cx.db, key))?;
        has_compressed_source |= matches!(source, BitmapRef::Compressed(_));
    }
    let entries = keys.map(|key| keyspace.peek_entry(cx.db, key));
    if !must_compress && !has_compressed_source {
        let result =
            compute_string(operator, &Vec::from_iter(entries.map(StringRef::from_optional_entry)), limit, reply)?;
        reply.write_count(result.len());
        store_string(cx, args, operator, result);
        return Ok(false);
    }
    let sources = Vec::from_iter(entries.flat_map(BitmapRef::from_optional_entry));
    let byte_len = sources.iter().map(|source| source.byte_len()).max().unwrap_or(0);
    limit.check_write(estimate_compressed_work(operator, &sources))?;
    if let (BitOperator::Not, [BitmapRef::Compressed(source)]) = (operator, &sources[..]) {
        check_complement_size(source, max_len)?;
    }
    let result = operator.compute_bitmap(&sources, byte_len);
    reply.write_integer(byte_len as i64);
    let mut destination = cx.lookup_write(args.get_key(2));
    if byte_len == 0 {
        destination.delete_key();
    } else {
        destination.set_entry(Entry::with_object(&args[2], Box::new(result), None));
        destination.signal_modified(ValueType::Bitmap.create_event("set"));
    }
    Ok(byte_len > 0 && !has_compressed_source)
}

fn estimate_compressed_work(operator: BitOperator, sources: &[BitmapRef]) -> usize {
    let complemented_len = if operator == BitOperator::Not { sources[0].byte_len() } else { 0 };
    let source_works = sources.iter().map(|source| source.estimate_segment_work());
    source_works.fold(Accumulator::estimate_all_bits_work(complemented_len), usize::saturating_add)
}

/// Rejects the complement of a sparse `source` that is far longer than a command may make a bitmap: `max_len` bytes,
/// plus the end of a 64-bit field that starts in the last one.
fn check_complement_size(source: &CompressedBitmap, max_len: u64) -> Result {
    let max_new_count = (max_len + 8).div_ceil(CONTAINER_BYTES).max(MIN_NEW_CONTAINER_LIMIT);
    if source.byte_len().div_ceil(CONTAINER_BYTES) - source.count_containers() > max_new_count {
        return Err(format!("ERR BITOP NOT would materialize more than {max_new_count} missing Roaring chunks").into());
    }
    Ok(())
}

fn compute_string(operator: BitOperator, sources: &[StringRef], limit: InlineLimit, reply: &Reply) -> Result<Vec<u8>> {
    let len = sources.iter().map(|source| source.len()).max().unwrap_or(0);
    limit.check_write(len.saturating_mul(sources.len() + 1) / BYTES_PER_WORK_UNIT)?;
    let mut result = vec![0; len];
    for (index, block) in result.chunks_mut(BLOCK_SIZE).enumerate() {
        if reply.is_cancelled() {
            return Err(Error::CANCELLED);
        }
        operator.compute_block(block, index * BLOCK_SIZE, sources);
    }
    Ok(result)
}

fn store_string(cx: &mut Context, args: &Args, operator: BitOperator, result: Vec<u8>) {
    let mut destination = cx.lookup_write(args.get_key(2));
    if result.is_empty() {
        destination.delete_key();
    } else {
        destination.set_string((&Bytes::from(result)).into(), ExpiryUpdate::Clear);
        // Redis reports the result's encoding as `raw` regardless of its content.
        destination.get_or_create_mut(ValueType::String).expect("a string was stored").set_encoding_flag(true);
        destination.signal_modified(ValueType::String.create_event("set"));
    }
    drop(destination);
    if !matches!(operator, BitOperator::And | BitOperator::Or | BitOperator::Xor | BitOperator::Not) {
        propagate_key_value(cx, args.get_key(2));
    }
}
