//! STRLEN, GETRANGE, APPEND and SETRANGE.

use std::ops::Range;

use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::string::{self, StringRef};
use crate::store::{BYTES_PER_WORK_UNIT, ExpiryUpdate, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::new("strlen", 2, execute_strlen)
        .flags("readonly fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RO")])
        .doc("key", "Returns the length of a string."),
    Command::new("getrange", 4, execute_getrange)
        .flags("readonly")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key start end", "Returns a byte range of a string."),
    Command::new("substr", 4, execute_getrange)
        .flags("readonly")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key start end", "An older alias for GETRANGE."),
    Command::new("append", 3, execute_append)
        .flags("write denyoom fast")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW insert")])
        .doc("key value", "Adds bytes to the end of a string."),
    Command::new("setrange", 4, execute_setrange)
        .flags("write denyoom")
        .acl("string")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key offset value", "Overwrites a byte range of a string, padding it with zeros if it is too short."),
];

/// Clamps the inclusive range `start..=end` to `len` bytes or bits. Negative indexes count from the end.
///
/// Unlike in a list range, an `end` before the beginning is clamped to index 0.
pub fn clamp_range(start: i64, end: i64, len: u64) -> Range<u64> {
    let resolve_index = |index: i64| if index < 0 { len.saturating_add_signed(index) } else { index as u64 };
    let end = (resolve_index(end) + 1).min(len);
    resolve_index(start).min(end)..end
}

/// Returns true if both indexes are negative and `end < start`, which some commands check before clamping.
pub fn is_reversed_range(start: i64, end: i64) -> bool {
    start < 0 && end < start
}

/// Returns the maximum length to which a command may extend a string: `proto-max-bulk-len` for a client.
///
/// A replayed command has already passed the limit of the server that propagated it, so its limit only rejects corrupt
/// offsets.
#[inline]
pub fn get_max_string_length(cx: &Context) -> u64 {
    const MAX_REPLAYED_BYTES: u64 = 64 << 30;
    cx.config().proto_max_bulk_len.max(if cx.is_replaying() { MAX_REPLAYED_BYTES } else { 0 })
}

/// Returns the work of writing `range` of a string of `old_len` bytes, including the padding before it.
#[inline]
pub fn estimate_write_work(old_len: usize, range: Range<usize>) -> usize {
    (range.end - range.start.min(old_len)) / BYTES_PER_WORK_UNIT
}

fn check_length(len: u64, max_len: u64) -> Result {
    if len > max_len { Err(Error::new("ERR string exceeds maximum allowed size (proto-max-bulk-len)")) } else { Ok(()) }
}

fn execute_strlen(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(StringRef::from_optional_entry(cx.lookup_read(args.get_key(1), ValueType::String)?).len());
    Ok(())
}

fn execute_getrange(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (start, end) = (args.parse_integer(2)?, args.parse_integer(3)?);
    let string = StringRef::from_optional_entry(cx.lookup_read(args.get_key(1), ValueType::String)?);
    let range = if is_reversed_range(start, end) { 0..0 } else { clamp_range(start, end, string.len() as u64) };
    string.write_range_reply(range.start as usize..range.end as usize, reply);
    Ok(())
}

fn execute_append(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (max_len, limit, suffix) = (get_max_string_length(cx), cx.inline_limit(), args.get_bytes_ref(2));
    let mut key = cx.lookup_write(args.get_key(1));
    let mut len = suffix.len();
    match key.get_mut(ValueType::String)? {
        Some(entry) => {
            let offset = StringRef::from_entry(entry).len();
            len += offset;
            check_length(len as u64, max_len)?;
            limit.check_write(estimate_write_work(offset, offset..len))?;
            string::write_bytes(entry, offset, &suffix);
        }
        None => key.set_string(suffix, ExpiryUpdate::Clear),
    }
    key.signal_modified(ValueType::String.create_event("append"));
    reply.write_count(len);
    Ok(())
}

fn execute_setrange(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let offset = u64::try_from(args.parse_integer(2)?).map_err(|_| Error::new("ERR offset is out of range"))?;
    let (max_len, limit, value) = (get_max_string_length(cx), cx.inline_limit(), &args[3]);
    let mut key = cx.lookup_write(args.get_key(1));
    let entry = key.get_or_create_mut(ValueType::String)?;
    let old_len = StringRef::from_entry(entry).len();
    if value.is_empty() {
        reply.write_count(old_len);
        return Ok(());
    }
    check_length(offset + value.len() as u64, max_len)?;
    let range = offset as usize..offset as usize + value.len();
    limit.check_write(estimate_write_work(old_len, range.clone()))?;
    string::write_bytes(entry, range.start, value);
    reply.write_count(old_len.max(range.end));
    key.signal_modified(ValueType::String.create_event("setrange"));
    Ok(())
}
