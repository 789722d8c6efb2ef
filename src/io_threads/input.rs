//! A connection's input that has been read but not yet executed. It holds no allocation while empty.

use std::io;
use std::mem;
use std::ops::{Deref, Range};

use bytes::Bytes;

use crate::net::{READ_BUFFER_BYTES, SocketStream};
use crate::store::allocator;

/// Extra capacity after a large argument, for the short arguments that may follow it.
const TRAILING_ARGS_BYTES: usize = 256;
/// The limit on a growth step that more than doubles the buffer.
const MAX_GROWTH_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct InputBuffer {
    buffer: Vec<u8>,
    /// The bytes before this offset are consumed.
    read_offset: usize,
}

impl Deref for InputBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer[self.read_offset..]
    }
}

impl InputBuffer {
    #[inline]
    pub fn memory_usage(&self) -> usize {
        allocator::round_to_size_class(self.buffer.capacity())
    }

    pub fn free_capacity(&self) -> usize {
        self.buffer.capacity() - self.buffer.len()
    }

    pub fn consume(&mut self, byte_count: usize) {
        self.read_offset += byte_count;
        if self.is_empty() {
            *self = Self::default();
        }
    }

    /// Inserts `bytes` before the unconsumed input.
    #[inline]
    pub fn prepend(&mut self, bytes: &[u8]) {
        match self.read_offset.checked_sub(bytes.len()) {
            _ if bytes.is_empty() => {}
            Some(read_offset) => {
                self.buffer[read_offset..self.read_offset].copy_from_slice(bytes);
                self.read_offset = read_offset;
            }
            None => *self = Self { buffer: [bytes, self].concat(), read_offset: 0 },
        }
    }

    /// Consumes the input up to the end of `frame` and returns the frame. A frame that starts the buffer and fills at
    /// least half of it takes over the allocation without a copy.
    pub fn take_frame(&mut self, frame: Range<usize>) -> Bytes {
        if self.read_offset + frame.start > 0 || frame.len() < self.len() / 2 {
            let frame_copy = Bytes::copy_from_slice(&self[frame.clone()]);
            self.consume(frame.end);
            return frame_copy;
        }
        let remaining_input = self.buffer.split_off(frame.end);
        let mut frame_buffer = mem::replace(&mut self.buffer, remaining_input);
        if frame_buffer.capacity() - frame_buffer.len() > TRAILING_ARGS_BYTES {
            frame_buffer.shrink_to_fit();
        }
        frame_buffer.into()
    }

    #[inline]
    pub fn append(&mut self, bytes: &[u8]) {
        // Moving no more bytes than were consumed keeps the amortized cost linear.
        if self.read_offset > self.len() {
            self.compact();
        }
        self.buffer.extend_from_slice(bytes);
    }

    fn compact(&mut self) {
        self.buffer.drain(..mem::take(&mut self.read_offset));
    }

    /// Reads once, directly into the buffer, for a first frame that lacks at least `missing_bytes`.
    ///
    /// Regardless of the length that the frame declares, the buffer grows in proportion to the bytes received: by a
    /// factor of 20 at first, because each reallocation may copy it, and later by a factor of 2.
    pub fn read_from(&mut self, stream: &mut SocketStream, missing_bytes: usize) -> io::Result<usize> {
        self.compact();
        let (len, requested_bytes) = (self.len(), missing_bytes + TRAILING_ARGS_BYTES);
        if self.buffer.capacity() - len < missing_bytes.min(READ_BUFFER_BYTES) {
            self.buffer.reserve_exact(
                requested_bytes.clamp(len / 8, len.max((20 * len).clamp(2 * READ_BUFFER_BYTES, MAX_GROWTH_BYTES))),
            );
        }
        stream.read_into(&mut self.buffer, requested_bytes.min(16 * READ_BUFFER_BYTES))
    }
}
