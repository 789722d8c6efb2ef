//! Writes to a connection, and buffers the output that the kernel does not accept. It holds no allocation while empty.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem;

use bytes::{Buf, Bytes};

use super::buffer_accounting::{SharedBufferAccounting, get_part_memory_usage};
use crate::engine::BufferSizes;
use crate::net::SocketStream;
use crate::protocol::{MIN_SHARED_BYTES, ReplyPart};
use crate::store::allocator;

/// The maximum number of slices in one vectored write.
const MAX_IOVECS: usize = 128;
/// The maximum size of one write. While a fast client reads, the kernel would accept any amount in one system call,
/// which would delay the thread's other connections.
const MAX_WRITE_BYTES: usize = 1 << 20;

struct OutputPart {
    bytes: Bytes,
    /// True if `bytes` is a [`ReplyPart::Shared`], and not a former tail.
    is_shared: bool,
}

#[derive(Default)]
pub struct OutputBuffer {
    queue: VecDeque<OutputPart>,
    /// The output after `queue`. Small parts are coalesced here.
    tail: Vec<u8>,
    len: usize,
    /// The part of `len` that is in shared parts.
    shared_len: usize,
}

impl OutputBuffer {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the allocated bytes, excluding the queued parts, which `SharedBufferAccounting` tracks.
    #[inline]
    pub fn memory_usage(&self) -> usize {
        allocator::round_to_size_class(self.tail.capacity()) + self.queue.capacity() * size_of::<OutputPart>()
    }

    pub fn get_parts_memory_usage(&self) -> usize {
        self.queue.iter().map(|part| get_part_memory_usage(&part.bytes)).sum()
    }

    /// Returns the sizes that describe the output. Those of the input are zero.
    pub fn get_buffer_sizes(&self) -> BufferSizes {
        BufferSizes {
            output_bytes: self.len,
            shared_output_bytes: self.shared_len,
            output_part_count: self.queue.len() as u32,
            output_tail_bytes: self.tail.len() as u32,
            output_tail_capacity: self.tail.capacity() as u32,
            ..BufferSizes::default()
        }
    }

    /// Adds the queued parts to the accounting of the connection's new thread.
    pub fn register_parts(&self, accounting: &mut SharedBufferAccounting) {
        self.queue.iter().for_each(|part| accounting.add_reference(&part.bytes));
    }

    pub fn release_parts(&self, accounting: &mut SharedBufferAccounting) {
        self.queue.iter().for_each(|part| accounting.remove_reference(&part.bytes));
    }

    /// Writes `parts` directly if the buffer is empty, and buffers the rest. Returns the number of bytes written.
    #[inline]
    pub fn write_or_buffer<'a>(
        &mut self,
        stream: &mut SocketStream,
        accounting: &mut SharedBufferAccounting,
        parts: impl Iterator<Item = ReplyPart<'a>> + Clone,
    ) -> io::Result<usize> {
        let slices = parts.clone().map(|part| part.as_slice());
        let written_bytes = if self.is_empty() { write_slices(stream, slices)? } else { 0 };
        let mut bytes_to_skip = written_bytes;
        for part in parts {
            let len = part.as_slice().len();
            if bytes_to_skip < len {
                self.buffer_part(accounting, part, bytes_to_skip);
            }
            bytes_to_skip = bytes_to_skip.saturating_sub(len);
        }
        Ok(written_bytes)
    }

    fn buffer_part(&mut self, accounting: &mut SharedBufferAccounting, part: ReplyPart, offset: usize) {
        self.len += part.as_slice().len() - offset;
        match part {
            ReplyPart::Copied(bytes) => self.tail.extend_from_slice(&bytes[offset..]),
            ReplyPart::Shared(bytes) => {
                self.enqueue_tail(accounting);
                self.shared_len += bytes.len() - offset;
                self.enqueue_part(accounting, OutputPart { bytes: bytes.slice(offset..), is_shared: true });
            }
        }
        if self.tail.len() >= MIN_SHARED_BYTES {
            self.enqueue_tail(accounting);
        }
    }

    fn enqueue_tail(&mut self, accounting: &mut SharedBufferAccounting) {
        if !self.tail.is_empty() {
            let bytes = mem::take(&mut self.tail).into_boxed_slice().into();
            self.enqueue_part(accounting, OutputPart { bytes, is_shared: false });
        }
    }

    fn enqueue_part(&mut self, accounting: &mut SharedBufferAccounting, part: OutputPart) {
        accounting.add_reference(&part.bytes);
        self.queue.push_back(part);
    }

    /// Writes buffered output once, and returns the number of bytes written.
    pub fn flush(&mut self, stream: &mut SocketStream, accounting: &mut SharedBufferAccounting) -> io::Result<usize> {
        self.enqueue_tail(accounting);
        let written_bytes = write_slices(stream, self.queue.iter().map(|part| &part.bytes[..]))?;
        self.len -= written_bytes;
        let mut remaining_bytes = written_bytes;
        while let Some(written_part) = self.queue.pop_front_if(|front| front.bytes.len() <= remaining_bytes) {
            remaining_bytes -= written_part.bytes.len();
            self.shared_len -= if written_part.is_shared { written_part.bytes.len() } else { 0 };
            accounting.remove_reference(&written_part.bytes);
        }
        match self.queue.front_mut() {
            Some(front) => {
                front.bytes.advance(remaining_bytes);
                self.shared_len -= if front.is_shared { remaining_bytes } else { 0 };
            }
            None => *self = Self::default(),
        }
        Ok(written_bytes)
    }
}

#[inline]
fn write_slices<'a>(stream: &mut SocketStream, slices: impl Iterator<Item = &'a [u8]>) -> io::Result<usize> {
    let mut remaining_bytes = MAX_WRITE_BYTES;
    let mut slices = slices.map_while(|slice| {
        let len = slice.len().min(remaining_bytes);
        remaining_bytes -= len;
        (len > 0).then(|| &slice[..len])
    });
    match (slices.next(), slices.next()) {
        (Some(slice), None) => stream.write(&[IoSlice::new(slice)]),
        (Some(first), Some(second)) => stream
            .write(&[first, second].into_iter().chain(slices).take(MAX_IOVECS).map(IoSlice::new).collect::<Vec<_>>()),
        _ => stream.write(&[]),
    }
}
