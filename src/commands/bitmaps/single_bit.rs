//! GETBIT and SETBIT.

use super::compressed::{convert_and_edit_bitmap, edit_bitmap, is_compression_default};
use super::{get_bit, locate_bit, parse_with_max_len, read_bitmap, validate_bit_offset};
use crate::commands::strings::estimate_write_work;
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::protocol::number::parse_i64;
use crate::store::bitmap::CompressedBitmap;
use crate::store::string::{self, StringRef};
use crate::store::{Event, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::new("getbit", 3, execute_getbit)
        .flags("readonly fast")
        .acl("bitmap")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key offset", "Returns one bit of a bitmap."),
    Command::new("setbit", 4, execute_setbit)
        .flags("write denyoom")
        .acl("bitmap")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc("key offset value", "Sets or clears one bit of a bitmap, and returns its previous value."),
];

pub const SETBIT_EVENT: Event = ValueType::String.create_event("setbit");

#[inline(always)]
fn parse_offset(cx: &Context, args: &Args) -> Result<u64> {
    let number = parse_i64(&args[2]);
    parse_with_max_len(cx, args, |max_len| validate_bit_offset(number, max_len))
}

fn execute_getbit(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let offset = parse_offset(cx, args)?;
    reply.write_integer(get_bit(read_bitmap(cx, args)?, offset).into());
    Ok(())
}

/// Replies with the old bit, and returns true if it differs from `new_bit`.
#[inline(never)]
fn set_compressed_bit(bitmap: &mut CompressedBitmap, offset: u64, new_bit: bool, reply: &mut Reply) -> bool {
    let old_bit = bitmap.get_bit(offset);
    if old_bit != new_bit {
        bitmap.flip_bits([offset]);
    }
    reply.write_integer(old_bit.into());
    old_bit != new_bit
}

fn execute_setbit(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let offset = parse_offset(cx, args)?;
    let new_bit = match &args[3] {
        b"0" => false,
        b"1" => true,
        _ => return Err(Error::new("ERR bit is not an integer or out of range")),
    };
    let set_bit = |bitmap: &mut CompressedBitmap| set_compressed_bit(bitmap, offset, new_bit, reply);
    if is_compression_default(cx) {
        return convert_and_edit_bitmap(cx, args, offset / 8 + 1, set_bit);
    }
    let limit = cx.inline_limit();
    let mut key = cx.lookup_write(args.get_key(1));
    let Ok(entry) = key.get_or_create_mut(ValueType::String) else {
        return edit_bitmap(&mut key, offset / 8 + 1, set_bit).map(drop);
    };
    let (string, (index, mask)) = (StringRef::from_entry(entry), locate_bit(offset));
    let stored_byte = string.get_slice_at(index).first();
    let (old_byte, is_extended) = (stored_byte.copied().unwrap_or(0), stored_byte.is_none());
    if is_extended {
        limit.check_write(estimate_write_work(string.len(), index..index + 1))?;
    }
    let old_bit = old_byte & mask != 0;
    if old_bit != new_bit || is_extended {
        string::write_bytes(entry, index, &[old_byte & !mask | if new_bit { mask } else { 0 }]);
        key.signal_modified(SETBIT_EVENT);
    }
    reply.write_integer(old_bit.into());
    Ok(())
}
