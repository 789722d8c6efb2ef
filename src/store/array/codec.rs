//! The RDB encoding of arrays.
//!
//! ```text
//! array   = element count, (0 | 1, last inserted index), element...
//! element = index, kind, (string | 8-byte integer | 8-byte double)
//! ```

use std::io;

use super::{ArrayMut, ArrayRef, DirectedRange, Element, MAX_INDEX, create_entry};
use crate::protocol::number::DoubleBuffer;
use crate::rdb::{DynOutput, RdbErrorKind, Result, ensure_valid, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec};
use crate::store::{Entry, Millis};

const STRING_KIND: u64 = 0;
const INTEGER_KIND: u64 = 1;
const DOUBLE_KIND: u64 = 2;
const SHORT_STRING_KIND: u64 = 3;
const MAX_SHORT_STRING_BYTES: usize = 7;
/// The bits of a double that Redis cannot store in an array.
pub const UNSTORED_DOUBLE_BITS: u64 = 0b11;

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[tag::ARRAY],
    valkey_tags: &[],
    read: read_entry,
    select_tag: |_, _| tag::ARRAY,
    write: write_array,
});

fn write_array(out: &mut DynOutput, _tag: u8, entry: &Entry) -> io::Result<()> {
    let array = ArrayRef::from_entry(entry);
    out.write_count(array.count_elements());
    let last_inserted_index = array.next_insert_index().checked_sub(1);
    out.write_length(last_inserted_index.is_some().into());
    last_inserted_index.inspect(|&index| out.write_length(index));
    let mut result = Ok(());
    array.visit_range(DirectedRange::ALL, |index, element| {
        out.write_length(index);
        result = write_element(out, element);
        result.is_ok()
    });
    result
}

#[inline]
fn write_element(out: &mut DynOutput, element: Element) -> io::Result<()> {
    match element {
        Element::Integer(integer) => {
            out.write_length(INTEGER_KIND);
            out.write_bytes(&integer.to_le_bytes())
        }
        Element::Text(text) => {
            out.write_length(STRING_KIND);
            out.write_string(&text)
        }
    }
}

fn read_entry(decoder: &mut DynDecoder, _tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let element_count = decoder.input.read_length()?;
    ensure_valid(element_count > 0, "an array with no elements")?;
    let next_insert_index = match decoder.input.read_length()? {
        0 => 0,
        1 => decoder.input.read_length()?.wrapping_add(1),
        _ => return Err(RdbErrorKind::Malformed("an invalid flag before an array's insert index")),
    };
    let mut entry = create_entry(key, expires_at);
    let mut array = ArrayMut::from_entry(&mut entry, decoder.limits.array);
    for _ in 0..element_count {
        let index = decoder.input.read_length()?;
        ensure_valid(index <= MAX_INDEX, "array index out of range")?;
        array.set(index, read_element(decoder)?);
    }
    array.set_next_insert_index(next_insert_index);
    Ok(entry)
}

fn read_element<'a>(decoder: &'a mut DynDecoder) -> Result<Element<'a>> {
    let (input, text) = (&mut decoder.input, &mut decoder.value_buffer);
    match input.read_length()? {
        INTEGER_KIND => return Ok(Element::Integer(i64::from_le_bytes(input.read_array()?))),
        STRING_KIND => input.read_string(text)?,
        SHORT_STRING_KIND => {
            input.read_string(text)?;
            ensure_valid(text.len() <= MAX_SHORT_STRING_BYTES, "a short string in an array exceeds 7 bytes")?;
        }
        DOUBLE_KIND => {
            let number = f64::from_bits(u64::from_le_bytes(input.read_array()?) & !UNSTORED_DOUBLE_BITS);
            text.clear();
            text.extend(format_double(number, &mut DoubleBuffer::new()));
        }
        _ => return Err(RdbErrorKind::Malformed("unknown kind of array element")),
    }
    Ok(Element::from_bytes(text.as_slice().into()))
}

/// Returns the element that Redis stores as `number`: the format of a score, with `.0` after an integer.
pub fn format_double(number: f64, buffer: &mut DoubleBuffer) -> impl Iterator<Item = &u8> {
    let text = buffer.format(number);
    let is_integer = text.iter().all(|&byte| byte == b'-' || byte.is_ascii_digit());
    text.iter().chain(if is_integer { &b".0"[..] } else { b"" })
}
