//! The reply buffer that command handlers write to. It encodes each reply type in RESP2 or RESP3.

mod stream;
mod typed;

use std::ops::Range;

use bytes::Bytes;

use super::decimal::ShortDecimal;
use super::number::{DoubleBuffer, to_exact_integer};
use super::{BytesRef, ToBulk, write_bulk, write_header, write_line};
pub use stream::{CallbackWriter, ReplyStream};
pub use typed::{ReplyValue, ReplyValues};

/// The RESP version that a client uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

/// A position in a [`Reply`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplyPosition {
    byte_offset: usize,
    shared_index: usize,
}

/// The position of a header whose element count is not yet known.
#[must_use]
pub struct DeferredHeader(ReplyPosition);

/// A contiguous part of a reply's bytes.
pub enum ReplyPart<'a> {
    /// Bytes in the reply's own buffer.
    Copied(&'a [u8]),
    /// A large reference-counted value, which can be retained without a copy.
    Shared(&'a Bytes),
}

impl<'a> ReplyPart<'a> {
    /// Returns the bytes of either variant.
    pub fn as_slice(&self) -> &'a [u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

struct SharedValue {
    /// The offset in the reply buffer at which the value is inserted.
    offset: usize,
    bytes: Bytes,
    /// The total length of this and all earlier shared values.
    cumulative_len: usize,
    /// Like `cumulative_len`, but consecutive references to the same buffer count once.
    cumulative_distinct_len: usize,
}

/// A sequence of encoded replies. A large value is stored as a shared value: a reference-counted buffer, not a copy.
#[derive(Default)]
pub struct Reply {
    bytes: Vec<u8>,
    shared_values: Vec<SharedValue>,
    /// The encoding of subsequent writes.
    pub protocol: Protocol,
    /// True if the buffer holds typed values for a script instead of RESP.
    is_typed: bool,
    /// `Some` for the reply of a deferred command.
    stream: Option<Box<ReplyStream>>,
}

impl Reply {
    /// Creates an empty buffer for `capacity` bytes, not counting shared values.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { bytes: Vec::with_capacity(capacity), ..Self::default() }
    }

    /// Returns true if the client uses RESP3, for the few replies whose structure differs between versions.
    #[inline]
    pub fn is_resp3(&self) -> bool {
        self.protocol == Protocol::Resp3
    }

    #[inline]
    fn write_header(&mut self, type_byte: u8, number: i64) {
        if self.is_typed {
            self.write_typed_value(type_byte, number, b"")
        } else {
            write_header(&mut self.bytes, type_byte, number)
        }
    }

    #[inline]
    fn write_string(&mut self, bytes: &[u8]) {
        if self.is_typed {
            self.write_typed_value(b'$', bytes.len() as i64, bytes)
        } else {
            write_bulk(&mut self.bytes, bytes)
        }
    }

    #[inline]
    fn write_raw_line(&mut self, type_byte: u8, text: &[u8]) {
        match self.is_typed {
            true => self.write_typed_value(type_byte, text.len() as i64, text),
            false => write_line(&mut self.bytes, type_byte, text),
        }
    }

    /// Replaces CR and LF with spaces, so that user input in `text` cannot inject another reply.
    fn write_sanitized_line(&mut self, type_byte: u8, text: &[u8]) {
        if self.is_typed {
            return self.write_raw_line(type_byte, text);
        }
        let start = self.bytes.len() + 1;
        write_line(&mut self.bytes, type_byte, text);
        self.bytes[start..start + text.len()]
            .iter_mut()
            .filter(|byte| b"\r\n".contains(byte))
            .for_each(|byte| *byte = b' ');
    }

    /// Writes the simple string `OK`.
    #[inline]
    pub fn write_ok(&mut self) {
        if self.is_typed { self.write_typed_value(b'+', 2, b"OK") } else { self.bytes.extend_from_slice(b"+OK\r\n") }
    }

    /// Writes the simple string `QUEUED`.
    #[inline]
    pub fn write_queued(&mut self) {
        self.write_raw_line(b'+', b"QUEUED");
    }

    /// Writes a simple string such as `PONG`.
    #[inline]
    pub fn write_status(&mut self, text: impl AsRef<[u8]>) {
        self.write_sanitized_line(b'+', text.as_ref());
    }

    /// Writes an error; `text` starts with the error code. Handlers return their errors instead, except for array
    /// elements.
    pub fn write_error(&mut self, text: impl AsRef<[u8]>) {
        self.write_sanitized_line(b'-', text.as_ref());
    }

    /// Writes an integer reply.
    #[inline]
    pub fn write_integer(&mut self, number: i64) {
        self.write_header(b':', number);
    }

    /// Writes a length or count as an integer reply.
    #[inline]
    pub fn write_count(&mut self, count: usize) {
        self.write_integer(count as i64);
    }

    /// Writes a bulk string. A number is formatted in decimal.
    #[inline]
    pub fn write_bulk(&mut self, value: impl ToBulk) {
        value.with_bytes(|bytes| self.write_string(bytes));
    }

    /// Writes a bulk string, or null for `None`.
    #[inline]
    pub fn write_optional_bulk(&mut self, value: Option<impl ToBulk>) {
        match value {
            Some(value) => self.write_bulk(value),
            None => self.write_null(),
        }
    }

    /// Writes a bulk string, sharing `data` instead of copying it if it is large.
    #[inline]
    pub fn write_shared_bulk(&mut self, data: BytesRef) {
        let Some(bytes) = data.try_share() else { return self.write_bulk(&*data) };
        if self.is_typed {
            self.write_header(typed::SHARED_TYPE_BYTE, 0);
            return self.push_shared(bytes);
        }
        self.write_header(b'$', bytes.len() as i64);
        self.push_shared(bytes);
        self.bytes.extend_from_slice(b"\r\n");
    }

    /// Writes a bulk string that consists of `parts`, of `len` bytes in total, and shares them. A typed reply copies
    /// them, because a Lua string is contiguous.
    pub fn write_shared_bulk_parts(&mut self, len: usize, parts: impl Iterator<Item = Bytes>) {
        if self.is_typed {
            return self.write_shared_bulk((&Bytes::from(Vec::from_iter(parts).concat())).into());
        }
        self.write_header(b'$', len as i64);
        parts.for_each(|part| self.push_shared(part));
        self.bytes.extend_from_slice(b"\r\n");
    }

    /// Appends complete replies that are already encoded in this protocol. Shares `data` if it is large.
    #[inline]
    pub fn write_encoded(&mut self, data: BytesRef) {
        match data.try_share() {
            Some(bytes) => self.push_shared(bytes),
            None => self.bytes.extend_from_slice(&data),
        }
    }

    /// Replaces the content with one shared value, so that [`Reply::append`] adds a reference to it instead of a copy.
    pub fn share_content(&mut self) {
        let content = self.to_vec();
        self.truncate(ReplyPosition::default());
        self.push_shared(content.into());
    }

    fn push_shared(&mut self, bytes: Bytes) {
        let cumulative_len = self.get_shared_len_before(self.shared_values.len()) + bytes.len();
        let is_repeat = self.shared_values.last().is_some_and(|last| last.bytes.as_ptr_range() == bytes.as_ptr_range());
        let cumulative_distinct_len = self.distinct_shared_len() + if is_repeat { 0 } else { bytes.len() };
        self.shared_values.push(SharedValue {
            offset: self.bytes.len(),
            bytes,
            cumulative_len,
            cumulative_distinct_len,
        });
    }

    #[inline]
    fn distinct_shared_len(&self) -> usize {
        self.shared_values.last().map_or(0, |last| last.cumulative_distinct_len)
    }

    /// Writes human-readable text as a verbatim string, which a RESP3 client prints unquoted.
    pub fn write_text(&mut self, text: impl AsRef<[u8]>) {
        self.write_verbatim(*b"txt", text.as_ref());
    }

    /// Writes a verbatim string with the given `format`; a bulk string in RESP2.
    pub fn write_verbatim(&mut self, format: [u8; 3], text: &[u8]) {
        if !self.is_resp3() {
            return self.write_bulk(text);
        }
        self.write_header(b'=', text.len() as i64 + 4);
        let terminator: &[u8] = if self.is_typed { b"" } else { b"\r\n" };
        self.bytes.extend_from_slice(&[&format[..], b":", text, terminator].concat());
    }

    /// Writes null; a null bulk string in RESP2.
    #[inline]
    pub fn write_null(&mut self) {
        match self.protocol {
            _ if self.is_typed => self.write_typed_value(b'$', -1, b""),
            Protocol::Resp2 => self.bytes.extend_from_slice(b"$-1\r\n"),
            Protocol::Resp3 => self.bytes.extend_from_slice(b"_\r\n"),
        }
    }

    /// Writes null; a null array in RESP2.
    pub fn write_null_array(&mut self) {
        if self.is_resp3() { self.write_null() } else { self.write_header(b'*', -1) }
    }

    /// Writes a double; a bulk string in RESP2.
    #[inline]
    pub fn write_double(&mut self, number: f64) {
        match to_exact_integer(number).and_then(ShortDecimal::from_integer) {
            Some(decimal) if !self.is_typed => {
                if self.is_resp3() {
                    self.bytes.push(b',')
                } else {
                    write_header(&mut self.bytes, b'$', decimal.len as i64)
                }
                decimal.write_line(&mut self.bytes);
            }
            _ => self.write_formatted_double(DoubleBuffer::new().format(number)),
        }
    }

    /// Writes a double that the caller has formatted.
    #[inline]
    pub fn write_formatted_double(&mut self, digits: &[u8]) {
        if self.is_resp3() { self.write_raw_line(b',', digits) } else { self.write_bulk(digits) }
    }

    /// Writes a boolean; the integer 1 or 0 in RESP2.
    pub fn write_boolean(&mut self, value: bool) {
        if self.is_resp3() {
            self.write_sanitized_line(b'#', if value { b"t" } else { b"f" })
        } else {
            self.write_integer(value.into())
        }
    }

    /// Writes an arbitrary-precision integer; a bulk string in RESP2.
    pub fn write_big_number(&mut self, digits: &[u8]) {
        if self.is_resp3() { self.write_sanitized_line(b'(', digits) } else { self.write_bulk(digits) }
    }

    /// Writes an array header. The caller must then write `len` elements.
    #[inline]
    pub fn write_array_len(&mut self, len: usize) {
        self.write_header(b'*', len as i64);
    }

    /// Writes a complete array of bulk strings.
    pub fn write_bulk_array(&mut self, values: impl IntoIterator<Item: ToBulk, IntoIter: ExactSizeIterator>) {
        let values = values.into_iter();
        self.write_array_len(values.len());
        values.for_each(|value| self.write_bulk(value));
    }

    /// Writes a map header; in RESP2, the header of an array of alternating keys and values.
    #[inline]
    pub fn write_map_len(&mut self, pair_count: usize) {
        if self.is_resp3() { self.write_header(b'%', pair_count as i64) } else { self.write_array_len(pair_count * 2) }
    }

    /// Writes a set header; an array header in RESP2.
    #[inline]
    pub fn write_set_len(&mut self, len: usize) {
        self.write_header(if self.is_resp3() { b'~' } else { b'*' }, len as i64);
    }

    /// Writes the header of an out-of-band push message; an array header in RESP2.
    #[inline]
    pub fn write_push_len(&mut self, len: usize) {
        self.write_header(if self.is_resp3() { b'>' } else { b'*' }, len as i64);
    }

    /// Writes the attribute header for the next reply. RESP3 only.
    pub fn write_attribute_len(&mut self, pair_count: usize) {
        self.write_header(b'|', pair_count as i64);
    }

    /// Records the current position for a later [`Reply::write_deferred_header`].
    #[inline]
    pub fn defer_header(&mut self) -> DeferredHeader {
        DeferredHeader(self.position())
    }

    /// Inserts the few bytes that `write_header_bytes` produces at a deferred position, usually an aggregate header.
    /// Deferred headers must be written in the reverse order of their creation.
    #[inline]
    pub fn write_deferred_header(
        &mut self,
        DeferredHeader(position): DeferredHeader,
        write_header_bytes: impl FnOnce(&mut Self),
    ) {
        let end = self.bytes.len();
        write_header_bytes(self);
        let added_len = self.bytes.len() - end;
        self.bytes[position.byte_offset..].rotate_right(added_len);
        self.shared_values[position.shared_index..]
            .iter_mut()
            .for_each(|shared_value| shared_value.offset += added_len);
    }

    /// Returns the current end position.
    #[inline]
    pub fn position(&self) -> ReplyPosition {
        ReplyPosition { byte_offset: self.bytes.len(), shared_index: self.shared_values.len() }
    }

    /// Discards everything written after `position`.
    pub fn truncate(&mut self, position: ReplyPosition) {
        self.bytes.truncate(position.byte_offset);
        self.shared_values.truncate(position.shared_index);
    }

    #[inline]
    fn get_shared_len_before(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |previous_index| self.shared_values[previous_index].cumulative_len)
    }

    /// Returns the total number of bytes written, including shared values.
    #[inline]
    pub fn len(&self) -> usize {
        self.get_len_before(self.position())
    }

    /// Returns the number of bytes before `position`, including shared values.
    #[inline]
    pub fn get_len_before(&self, position: ReplyPosition) -> usize {
        position.byte_offset + self.get_shared_len_before(position.shared_index)
    }

    /// Returns the number of bytes after `position`, including shared values.
    #[inline]
    pub fn get_len_since(&self, position: ReplyPosition) -> usize {
        self.len() - self.get_len_before(position)
    }

    /// Returns the allocated bytes, excluding shared values.
    #[inline]
    pub fn memory_usage(&self) -> usize {
        self.bytes.capacity() + self.shared_values.capacity() * size_of::<SharedValue>()
    }

    /// Returns the allocated bytes, including shared values. The reply becomes their last owner when their keys are
    /// overwritten or deleted.
    #[inline]
    pub fn retained_memory_usage(&self) -> usize {
        self.memory_usage() + self.distinct_shared_len()
    }

    /// Clears the reply and shrinks each of its buffers to at most `capacity` bytes.
    pub fn reset(&mut self, capacity: usize) {
        self.truncate(ReplyPosition::default());
        self.bytes.shrink_to(capacity);
        self.shared_values.shrink_to(capacity / size_of::<SharedValue>());
    }

    /// Iterates over the parts in `range`, in order. No part is empty.
    #[inline]
    pub fn iter_parts(&self, range: Range<ReplyPosition>) -> impl Iterator<Item = ReplyPart<'_>> + Clone {
        let (mut offset, mut remaining_shared_values) =
            (range.start.byte_offset, &self.shared_values[range.start.shared_index..range.end.shared_index]);
        std::iter::from_fn(move || {
            let end = remaining_shared_values.first().map_or(range.end.byte_offset, |shared_value| shared_value.offset);
            if offset < end {
                return Some(ReplyPart::Copied(&self.bytes[std::mem::replace(&mut offset, end)..end]));
            }
            remaining_shared_values.split_off_first().map(|shared_value| ReplyPart::Shared(&shared_value.bytes))
        })
    }

    /// Appends the content of `other` from `start` to its end.
    #[inline]
    pub fn append(&mut self, other: &Self, start: ReplyPosition) {
        if start.shared_index == other.shared_values.len() {
            self.bytes.extend_from_slice(&other.bytes[start.byte_offset..]);
        } else {
            self.append_range(other, start..other.position());
        }
    }

    /// Appends the content of `other` in `range`.
    pub fn append_range(&mut self, other: &Self, range: Range<ReplyPosition>) {
        for part in other.iter_parts(range) {
            match part {
                ReplyPart::Copied(bytes) => self.bytes.extend_from_slice(bytes),
                ReplyPart::Shared(bytes) => self.push_shared(bytes.clone()),
            }
        }
    }

    /// Copies all bytes, including shared values, into one vector.
    pub fn to_vec(&self) -> Vec<u8> {
        self.iter_parts(ReplyPosition::default()..self.position())
            .map(|part| part.as_slice())
            .collect::<Vec<_>>()
            .concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::MIN_SHARED_BYTES;

    #[test]
    fn types_are_encoded_per_protocol_version() {
        let encode_reply = |protocol| {
            let mut reply = Reply { protocol, ..Reply::default() };
            reply.write_map_len(1);
            reply.write_double(1.5);
            reply.write_null();
            reply.write_text("a");
            reply.write_integer(-120);
            String::from_utf8(reply.to_vec()).unwrap()
        };
        assert_eq!(encode_reply(Protocol::Resp2), "*2\r\n$3\r\n1.5\r\n$-1\r\n$1\r\na\r\n:-120\r\n");
        assert_eq!(encode_reply(Protocol::Resp3), "%1\r\n,1.5\r\n_\r\n=5\r\ntxt:a\r\n:-120\r\n");
    }

    #[test]
    fn double_is_encoded_like_its_formatted_text() {
        for protocol in [Protocol::Resp2, Protocol::Resp3] {
            for number in [0.0, -0.0, 7.0, -7.0, 0.5, 1_700_000_000_000.0, 9_999_999_999_999_998.0, 1e16, 1e19] {
                let [mut reply, mut expected_reply] = [(); 2].map(|()| Reply { protocol, ..Reply::default() });
                reply.write_double(number);
                expected_reply.write_formatted_double(DoubleBuffer::new().format(number));
                assert_eq!(reply.to_vec(), expected_reply.to_vec());
            }
        }
    }

    #[test]
    fn line_break_in_error_is_replaced_with_space() {
        let mut reply = Reply::default();
        reply.write_error("ERR a\r\n+OK");
        assert_eq!(reply.to_vec(), b"-ERR a  +OK\r\n");
    }

    #[test]
    fn deferred_header_is_inserted_before_shared_values() {
        let large_value = Bytes::from(vec![b'x'; MIN_SHARED_BYTES]);
        let bulk = [format!("${MIN_SHARED_BYTES}\r\n").as_bytes(), &large_value, b"\r\n"].concat();
        let mut reply = Reply::default();
        reply.write_shared_bulk((&large_value).into());
        let header = reply.defer_header();
        reply.write_shared_bulk((&large_value).into());
        reply.write_deferred_header(header, |reply| reply.write_array_len(1));
        assert_eq!(reply.to_vec(), [&bulk[..], b"*1\r\n", &bulk].concat());
        assert_eq!(reply.len(), bulk.len() * 2 + 4);
        assert!(reply.bytes.len() < 100, "the values were copied");
    }
}
