//! BITFIELD and BITFIELD_RO: integers of arbitrary width at arbitrary bit offsets. Arithmetic uses 128 bits, so neither
//! a field's bytes nor its sums overflow.

use std::iter;
use std::ops::Range;

use super::compressed::{convert_and_edit_bitmap, edit_bitmap, is_compression_default};
use super::single_bit::SETBIT_EVENT;
use super::{parse_with_max_len, read_bitmap, take_first_set_bit, validate_bit_offset};
use crate::commands::expiry_options::match_keyword;
use crate::commands::strings::estimate_write_work;
use crate::engine::{Args, Command, Context, Error, KeyFlags, KeySpec, Result};
use crate::protocol::Reply;
use crate::protocol::number::parse_i64;
use crate::store::bitmap::{BitmapRef, CompressedBitmap};
use crate::store::string::{self, StringRef};
use crate::store::{Entry, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::new("bitfield", -2, execute_bitfield)
        .flags("write denyoom")
        .acl("bitmap")
        .keys(&[KeySpec::at_index(1, "RW access update variable_flags")])
        .key_finder(find_bitfield_key)
        .doc(
            "key [GET type offset | SET type offset value | INCRBY type offset increment | \
             OVERFLOW WRAP | OVERFLOW SAT | OVERFLOW FAIL ...]",
            "Reads and changes integers of any width within a bitmap.",
        ),
    Command::new("bitfield_ro", -2, execute_bitfield_ro)
        .flags("readonly fast")
        .acl("bitmap")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key [GET type offset ...]", "Reads integers of any width within a bitmap."),
];

/// Reports the key as read-only if GET and OVERFLOW are the only subcommands.
fn find_bitfield_key(args: &Args, on_key: &mut dyn FnMut(usize, KeyFlags)) {
    let mut index = 2;
    while args.is_keyword(index, "get") || args.is_keyword(index, "overflow") {
        index += if args.is_keyword(index, "get") { 3 } else { 2 };
    }
    on_key(1, KeyFlags::ACCESS | if index == args.len() { KeyFlags::RO } else { KeyFlags::RW | KeyFlags::UPDATE });
}

/// How a value outside the field's range is handled.
#[derive(Clone, Copy)]
enum OverflowMode {
    Wrap,
    Saturate,
    Fail,
}

#[derive(Clone, Copy)]
struct BitField {
    is_signed: bool,
    width: u32,
    offset: u64,
}

impl BitField {
    /// Parses `field_type` (such as `i16`) and `offset`, which is in bits or, with a `#` prefix, in multiples of the
    /// width.
    fn parse(field_type: &[u8], offset: &[u8], max_len: u64) -> Result<Self> {
        let (is_signed, width) = match field_type.split_first().map(|(sign, width)| (sign, parse_i64(width))) {
            Some((b'i', Some(width @ 1..=64))) => (true, width),
            Some((b'u', Some(width @ 1..=63))) => (false, width),
            _ => {
                return Err(Error::new(
                    "ERR Invalid bitfield type. Use something like i16 u8. Note that u64 is not supported but i64 is.",
                ));
            }
        };
        let offset = match offset {
            [b'#', index @ ..] => parse_i64(index).and_then(|index| index.checked_mul(width)),
            _ => parse_i64(offset),
        };
        Ok(Self { is_signed, width: width as u32, offset: validate_bit_offset(offset, max_len)? })
    }

    /// Returns the range of bytes that the field overlaps.
    fn byte_range(self) -> Range<usize> {
        (self.offset / 8) as usize..self.end_offset().div_ceil(8) as usize
    }

    fn end_offset(self) -> u64 {
        self.offset + u64::from(self.width)
    }

    /// Loads the field's bytes into the most significant bytes of a `u128`.
    #[inline(always)]
    fn load_window(self, string: StringRef) -> u128 {
        let (byte_range, mut window) = (self.byte_range(), [0; 16]);
        let slice = string.get_slice_at(byte_range.start);
        for (index, byte) in window[..byte_range.len()].iter_mut().enumerate() {
            *byte = slice.get(index).copied().unwrap_or_else(|| string.get_byte(byte_range.start + index));
        }
        u128::from_be_bytes(window)
    }

    /// Returns the field's shift from bit 0 of its window.
    fn get_window_shift(self) -> u32 {
        128 - (self.offset % 8) as u32 - self.width
    }

    /// Truncates `bits` to the field's width, sign-extending if the field is signed.
    fn wrap_to_width(self, bits: u64) -> i64 {
        let unused_bits = 64 - self.width;
        if self.is_signed {
            (bits << unused_bits) as i64 >> unused_bits
        } else {
            (bits << unused_bits >> unused_bits) as i64
        }
    }

    fn extract_value(self, window: u128) -> i64 {
        self.wrap_to_width((window >> self.get_window_shift()) as u64)
    }

    /// Stores `number` in the field, whose current bytes are in `window`.
    fn write_value(self, entry: &mut Entry, window: u128, number: i64) {
        let mask = ((1 << self.width) - 1) << self.get_window_shift();
        let window = window & !mask | (number as u128) << self.get_window_shift() & mask;
        string::write_bytes(entry, self.byte_range().start, &window.to_be_bytes()[..self.byte_range().len()]);
    }

    fn read_compressed_value(self, bitmap: &CompressedBitmap) -> i64 {
        let set_bits = bitmap.iter_set_bits(self.offset..self.end_offset());
        self.wrap_to_width(set_bits.fold(0, |bits, offset| bits | 1 << (self.end_offset() - 1 - offset)))
    }

    /// Changes the field from `old_value` to `new_value`.
    fn write_compressed_value(self, bitmap: &mut CompressedBitmap, old_value: i64, new_value: i64) {
        let mut changed_bits = ((old_value ^ new_value) as u64) << (64 - self.width);
        bitmap.flip_bits(iter::from_fn(|| take_first_set_bit(&mut changed_bits)).map(|index| self.offset + index));
    }

    fn apply_overflow_mode(self, number: i128, overflow_mode: OverflowMode) -> Option<i64> {
        let max = (1 << (self.width - u32::from(self.is_signed))) - 1;
        let clamped_number = number.clamp(if self.is_signed { -max - 1 } else { 0 }, max);
        match overflow_mode {
            OverflowMode::Wrap => Some(self.wrap_to_width(number as u64)),
            OverflowMode::Fail if clamped_number != number => None,
            OverflowMode::Saturate | OverflowMode::Fail => Some(clamped_number as i64),
        }
    }
}

#[derive(Clone, Copy)]
enum FieldOperation {
    Get,
    Set(i64, OverflowMode),
    Add(i64, OverflowMode),
}

fn parse_operations(args: &Args, max_len: u64) -> Result<Vec<(BitField, FieldOperation)>> {
    let (mut operations, mut overflow_mode, mut index) = (Vec::new(), OverflowMode::Wrap, 2);
    while index < args.len() {
        let arg_count = match_keyword(&args[index], [("get", 3), ("set", 4), ("incrby", 4), ("overflow", 2)]);
        let arg_count = arg_count.filter(|arg_count| index + arg_count <= args.len()).ok_or(Error::SYNTAX)?;
        if args.is_keyword(index, "overflow") {
            let overflow_modes =
                [("wrap", OverflowMode::Wrap), ("sat", OverflowMode::Saturate), ("fail", OverflowMode::Fail)];
            overflow_mode = match_keyword(&args[index + 1], overflow_modes)
                .ok_or(Error::new("ERR Invalid OVERFLOW type specified"))?;
        } else {
            let field = BitField::parse(&args[index + 1], &args[index + 2], max_len)?;
            let operation = if args.is_keyword(index, "get") {
                FieldOperation::Get
            } else if args.is_keyword(index, "set") {
                FieldOperation::Set(args.parse_integer(index + 3)?, overflow_mode)
            } else {
                FieldOperation::Add(args.parse_integer(index + 3)?, overflow_mode)
            };
            operations.push((field, operation));
        }
        index += arg_count;
    }
    Ok(operations)
}

/// Returns the length in bytes that the write operations require, or `None` if all are GET.
fn get_required_len(operations: &[(BitField, FieldOperation)]) -> Option<u64> {
    operations
        .iter()
        .filter(|(_, operation)| !matches!(operation, FieldOperation::Get))
        .map(|(field, _)| field.end_offset().div_ceil(8))
        .max()
}

/// Writes the reply of one operation on a field with `old_value`. Returns the new value if it is different.
#[inline(always)]
fn evaluate_operation(field: BitField, operation: FieldOperation, old_value: i64, reply: &mut Reply) -> Option<i64> {
    let new_value = match operation {
        FieldOperation::Get => Some(old_value),
        FieldOperation::Set(number, overflow_mode) if field.is_signed => {
            field.apply_overflow_mode(number.into(), overflow_mode)
        }
        // For an unsigned field, a negative `number` is reinterpreted as a `u64`.
        FieldOperation::Set(number, overflow_mode) => field.apply_overflow_mode((number as u64).into(), overflow_mode),
        FieldOperation::Add(increment, overflow_mode) => {
            field.apply_overflow_mode(i128::from(old_value) + i128::from(increment), overflow_mode)
        }
    };
    let Some(new_value) = new_value else {
        reply.write_null();
        return None;
    };
    reply.write_integer(if matches!(operation, FieldOperation::Add(..)) { new_value } else { old_value });
    (new_value != old_value).then_some(new_value)
}

/// Executes one operation on the string in `entry`, and writes its reply. Returns true if the field changed.
fn execute_on_string(entry: &mut Entry, (field, operation): (BitField, FieldOperation), reply: &mut Reply) -> bool {
    let window = field.load_window(StringRef::from_entry(entry));
    let new_value = evaluate_operation(field, operation, field.extract_value(window), reply);
    new_value.map(|new_value| field.write_value(entry, window, new_value)).is_some()
}

/// Executes `operations` and writes the complete reply. Returns true if a field changed.
#[inline(never)]
fn execute_on_compressed(
    bitmap: &mut CompressedBitmap,
    operations: &[(BitField, FieldOperation)],
    reply: &mut Reply,
) -> bool {
    reply.write_array_len(operations.len());
    let mut has_changed = false;
    for &(field, operation) in operations {
        let old_value = field.read_compressed_value(bitmap);
        if let Some(new_value) = evaluate_operation(field, operation, old_value, reply) {
            field.write_compressed_value(bitmap, old_value, new_value);
            has_changed = true;
        }
    }
    has_changed
}

fn read_fields(cx: &mut Context, args: &Args, reply: &mut Reply, operations: &[(BitField, FieldOperation)]) -> Result {
    let bitmap = read_bitmap(cx, args)?;
    reply.write_array_len(operations.len());
    let fields = operations.iter().map(|(field, _)| field);
    match bitmap {
        BitmapRef::String(string) => {
            fields.for_each(|field| reply.write_integer(field.extract_value(field.load_window(string))))
        }
        BitmapRef::Compressed(bitmap) => {
            fields.for_each(|field| reply.write_integer(field.read_compressed_value(bitmap)))
        }
    }
    Ok(())
}

fn execute_bitfield(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let operations = parse_with_max_len(cx, args, |max_len| parse_operations(args, max_len))?;
    let Some(required_len) = get_required_len(&operations) else { return read_fields(cx, args, reply, &operations) };
    let execute_operations = |bitmap: &mut CompressedBitmap| execute_on_compressed(bitmap, &operations, reply);
    if is_compression_default(cx) {
        return convert_and_edit_bitmap(cx, args, required_len, execute_operations);
    }
    let limit = cx.inline_limit();
    let mut key = cx.lookup_write(args.get_key(1));
    let Ok(entry) = key.get_or_create_mut(ValueType::String) else {
        return edit_bitmap(&mut key, required_len, execute_operations).map(drop);
    };
    let (old_len, required_len) = (StringRef::from_entry(entry).len(), required_len as usize);
    limit.check_write(estimate_write_work(old_len, required_len..required_len))?;
    let mut has_changed = old_len < required_len;
    reply.write_array_len(operations.len());
    // A packed string also has to be marked as edited in place.
    if has_changed || entry.as_dyn_object().is_none() && !entry.encoding_flag() {
        string::write_bytes(entry, required_len, &[]);
    }
    operations.into_iter().for_each(|operation| has_changed |= execute_on_string(entry, operation, reply));
    if has_changed {
        key.signal_modified(SETBIT_EVENT);
    }
    Ok(())
}

fn execute_bitfield_ro(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let operations = parse_with_max_len(cx, args, |max_len| parse_operations(args, max_len))?;
    if get_required_len(&operations).is_some() {
        return Err(Error::new("ERR BITFIELD_RO only supports the GET subcommand"));
    }
    read_fields(cx, args, reply, &operations)
}
