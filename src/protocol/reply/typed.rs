//! Typed replies for scripts. They are stored as values, which avoids encoding RESP only to parse it again.
//!
//! A value is its RESP type byte, an 8-byte number and, for a string, that number of bytes. It is stored in the same
//! buffer as RESP output, so positions and deferred headers work unchanged.

use super::{Reply, SharedValue};

/// The type byte of a string that is stored as the next shared value instead of in the buffer.
pub(super) const SHARED_TYPE_BYTE: u8 = b'&';

/// One value of a typed reply. An aggregate is followed by its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyValue<'a> {
    Status(&'a [u8]),
    Error(&'a [u8]),
    Integer(i64),
    Bulk(&'a [u8]),
    Null,
    Array(usize),
    // The remaining variants occur only in RESP3.
    Double(&'a [u8]),
    Boolean(bool),
    BigNumber(&'a [u8]),
    Verbatim { format: &'a [u8], text: &'a [u8] },
    Map(usize),
    Set(usize),
    Attributes(usize),
}

/// An iterator over the values of a typed reply.
pub struct ReplyValues<'a> {
    bytes: &'a [u8],
    shared_values: &'a [SharedValue],
}

impl Reply {
    /// Creates a typed reply, which is read with [`Reply::iter_values`].
    pub fn new_typed() -> Self {
        Self { is_typed: true, ..Self::default() }
    }

    /// Iterates over the values of a typed reply.
    #[inline]
    pub fn iter_values(&self) -> ReplyValues<'_> {
        debug_assert!(self.is_typed);
        ReplyValues { bytes: &self.bytes, shared_values: &self.shared_values }
    }

    /// Not inlined, to keep the code size of the handlers small.
    #[cold]
    #[inline(never)]
    pub(super) fn write_typed_value(&mut self, type_byte: u8, number: i64, text: &[u8]) {
        self.bytes.push(type_byte);
        self.bytes.extend_from_slice(&number.to_ne_bytes());
        if !text.is_empty() {
            self.bytes.extend_from_slice(text);
        }
    }
}

impl<'a> Iterator for ReplyValues<'a> {
    type Item = ReplyValue<'a>;

    #[inline]
    fn next(&mut self) -> Option<ReplyValue<'a>> {
        let ([type_byte, number @ ..], rest) = self.bytes.split_first_chunk::<9>()?;
        let number = i64::from_ne_bytes(*number);
        self.bytes = rest;
        let mut take_text = || self.bytes.split_off(..number as usize);
        Some(match *type_byte {
            b':' => ReplyValue::Integer(number),
            b'$' | b'*' if number < 0 => ReplyValue::Null,
            b'$' => ReplyValue::Bulk(take_text()?),
            SHARED_TYPE_BYTE => ReplyValue::Bulk(&self.shared_values.split_off_first()?.bytes),
            b'+' => ReplyValue::Status(take_text()?),
            b'-' => ReplyValue::Error(take_text()?),
            b',' => ReplyValue::Double(take_text()?),
            b'#' => ReplyValue::Boolean(take_text()? == b"t"),
            b'(' => ReplyValue::BigNumber(take_text()?),
            b'=' => take_text().map(|payload| ReplyValue::Verbatim { format: &payload[..3], text: &payload[4..] })?,
            b'%' => ReplyValue::Map(number as usize),
            b'~' => ReplyValue::Set(number as usize),
            b'|' => ReplyValue::Attributes(number as usize),
            _ => ReplyValue::Array(number as usize),
        })
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::ReplyValue::*;
    use crate::protocol::{MIN_SHARED_BYTES, Protocol, Reply};

    #[test]
    fn typed_values_round_trip() {
        let large_value = Bytes::from(vec![b'x'; MIN_SHARED_BYTES]);
        let mut reply = Reply::new_typed();
        let header = reply.defer_header();
        reply.write_shared_bulk((&large_value).into());
        reply.write_double(1.5);
        reply.write_null_array();
        reply.write_deferred_header(header, |reply| reply.write_array_len(3));
        reply.protocol = Protocol::Resp3;
        reply.write_map_len(1);
        reply.write_text("a");
        reply.write_double(1.5);
        reply.write_null();
        reply.write_ok();
        let (resp2, text) =
            ([Array(3), Bulk(&large_value), Bulk(b"1.5"), Null], Verbatim { format: b"txt", text: b"a" });
        let resp3 = [Map(1), text, Double(b"1.5"), Null, Status(b"OK")];
        assert_eq!(reply.iter_values().collect::<Vec<_>>(), [&resp2[..], &resp3].concat());
    }
}
