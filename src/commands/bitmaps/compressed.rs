//! Writes to compressed bitmaps, and the conversion of strings to them.
//!
//! Only a primary applies `bitmap-default-roaring`. It propagates the choice of type with the internal commands
//! BITCONVERT and BITROAROP, so that replicas and the AOF do not depend on their own setting.

use crate::engine::{Args, Command, Context, Error, InlineLimit, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::bitmap::{BitmapRef, CompressedBitmap, MAX_BYTE_LEN};
use crate::store::{Entry, Event, KeyWriter, ValueType};

pub const COMMANDS: &[Command] = &[Command::new("bitconvert", 2, execute_bitconvert)
    .flags("write denyoom noscript internal")
    .acl("bitmap")
    .keys(&[KeySpec::at_index(1, "RW access update")])
    .doc("key", "Internal: converts a string to a compressed bitmap, or creates an empty one.")];

const SETBIT_EVENT: Event = ValueType::Bitmap.create_event("setbit").with_in_place_conversion();
const CONVERSION_EVENT: Event = Event::UNNAMED.with_in_place_conversion();

/// Returns true if the current command creates compressed bitmaps instead of strings.
#[inline]
pub fn is_compression_default(cx: &Context) -> bool {
    cx.config().bitmap_default_roaring
        && cx.config().replicaof.is_none()
        && !cx.is_replaying()
        && !cx.engine.admission.is_loading()
        // If a script or a module restricts propagation, the AOF or the replicas would miss the conversion.
        && cx.engine.keyspace.change_log.exclusive_consumer.is_none()
}

/// Makes `key`, which is named by argument 1, a compressed bitmap. Returns true if it was a string or missing.
fn convert_key(key: &mut KeyWriter, args: &Args, limit: InlineLimit) -> Result<bool> {
    let source = BitmapRef::from_optional_entry(key.entry())?;
    let BitmapRef::String(string) = source else { return Ok(false) };
    limit.check_write(source.estimate_segment_work())?;
    let (bitmap, expires_at) = (CompressedBitmap::from_string(string), key.entry().and_then(Entry::expires_at));
    key.set_entry(Entry::with_object(&args[1], Box::new(bitmap), expires_at));
    Ok(true)
}

fn execute_bitconvert(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limit = cx.inline_limit();
    let mut key = cx.lookup_write(args.get_key(1));
    if convert_key(&mut key, args, limit)? {
        key.signal_modified(CONVERSION_EVENT);
    }
    reply.write_ok();
    Ok(())
}

fn check_length(byte_len: u64) -> Result {
    (byte_len <= MAX_BYTE_LEN).ok_or(Error::new("ERR bit offset is out of range"))
}

/// Extends the compressed bitmap in `key` to `min_byte_len`, and calls `edit`, which returns true if it changed a bit.
/// Returns true if the bitmap has changed.
#[inline]
pub fn edit_bitmap(
    key: &mut KeyWriter,
    min_byte_len: u64,
    edit: impl FnOnce(&mut CompressedBitmap) -> bool,
) -> Result<bool> {
    let bitmap = key.get_or_create_object(ValueType::Bitmap, CompressedBitmap::default)?;
    check_length(min_byte_len)?;
    let has_changed = bitmap.extend_to(min_byte_len) | edit(bitmap);
    if has_changed {
        key.signal_modified(SETBIT_EVENT);
    }
    Ok(has_changed)
}

/// Like [`edit_bitmap`] for the key at argument 1, which is first created or converted if necessary.
#[inline(never)]
pub fn convert_and_edit_bitmap(
    cx: &mut Context,
    args: &Args,
    min_byte_len: u64,
    edit: impl FnOnce(&mut CompressedBitmap) -> bool,
) -> Result {
    check_length(min_byte_len)?;
    let limit = cx.inline_limit();
    let mut key = cx.lookup_write(args.get_key(1));
    let is_converted = convert_key(&mut key, args, limit)?;
    if !edit_bitmap(&mut key, min_byte_len, edit)? && is_converted {
        key.signal_modified(CONVERSION_EVENT);
    }
    drop(key);
    if is_converted {
        cx.propagate_as(|command| command.arg("BITCONVERT").arg(args.at(1)));
        cx.propagate_as(|command| command.args(args.iter_from(0)));
    }
    Ok(())
}
