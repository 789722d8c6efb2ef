//! Streams a large reply in chunks, so that it is produced as fast as its client reads it.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;

use super::{Protocol, Reply};
use crate::protocol::ToBulk;

/// A chunk is sent once it has this size.
const MIN_CHUNK_BYTES: usize = 120 * 1024;
/// Leaves space for the element that completes a chunk.
const CHUNK_CAPACITY_BYTES: usize = 128 * 1024;
/// A generated bulk string above this size is generated twice instead of being held in memory.
const MAX_BUFFERED_BULK_BYTES: usize = if cfg!(test) { 256 } else { 2 << 20 };

/// The destination of a reply's chunks.
pub struct ReplyStream {
    send_chunk: Box<dyn Fn(Reply) + Send + Sync>,
    is_cancelled: Arc<AtomicBool>,
}

impl ReplyStream {
    /// `send_chunk` may block. Once `is_cancelled` is set, the rest of the reply is not needed.
    pub fn new(is_cancelled: Arc<AtomicBool>, send_chunk: impl Fn(Reply) + Send + Sync + 'static) -> Self {
        Self { send_chunk: Box::new(send_chunk), is_cancelled }
    }
}

/// The buffer of a reply, and a value that is dropped after it.
struct GuardedBuffer<G> {
    bytes: Vec<u8>,
    _guard: G,
}

impl<G> AsRef<[u8]> for GuardedBuffer<G> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Adapts a function that consumes all of its bytes to [`Write`]. The function returns false to cancel the writer.
pub struct CallbackWriter<F>(pub F);

impl<F: FnMut(&[u8]) -> bool> Write for CallbackWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0(bytes) { Ok(bytes.len()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Reply {
    /// Creates a reply whose [`Reply::write_elements`] sends chunks to `stream`.
    pub fn with_stream(protocol: Protocol, stream: ReplyStream) -> Self {
        Self { protocol, stream: Some(Box::new(stream)), ..Self::default() }
    }

    /// Returns true if the reply is sent in chunks, so that its size does not determine its memory usage.
    #[inline]
    pub fn is_streamed(&self) -> bool {
        self.stream.is_some()
    }

    /// Returns true if the command's result is no longer needed. Its handler may then return with any reply.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.is_cancelled.load(Ordering::Relaxed))
    }

    /// If the reply is streamed and has a full chunk, sends that chunk. Returns false if the reply is cancelled.
    ///
    /// No deferred header may be open, and the handler must not fail afterwards.
    #[inline]
    pub fn flush_full_chunk(&mut self) -> bool {
        self.stream.is_none() || self.bytes.len() < MIN_CHUNK_BYTES || self.send_chunk()
    }

    #[cold]
    fn send_chunk(&mut self) -> bool {
        let bytes = mem::replace(&mut self.bytes, Vec::with_capacity(CHUNK_CAPACITY_BYTES));
        let chunk = Self { bytes, shared_values: mem::take(&mut self.shared_values), ..Self::default() };
        self.stream.as_ref().inspect(|stream| (stream.send_chunk)(chunk));
        !self.is_cancelled()
    }

    /// Calls `write_element` for each of `elements`, with [`Reply::flush_full_chunk`] in between.
    #[inline]
    pub fn write_elements<T>(
        &mut self,
        elements: impl IntoIterator<Item = T>,
        mut write_element: impl FnMut(&mut Self, T),
    ) {
        elements.into_iter().all(|element| {
            write_element(self, element);
            self.flush_full_chunk()
        });
    }

    /// Like [`Reply::write_bulk_array`], with [`Reply::flush_full_chunk`] between the values.
    pub fn write_bulk_array_in_chunks(&mut self, values: impl ExactSizeIterator<Item: ToBulk>) {
        self.write_array_len(values.len());
        self.write_elements(values, Self::write_bulk);
    }

    /// Like [`Reply::write_elements`], preceded by a header with the number of elements. A streamed reply calls
    /// `iter_elements` twice, because its header is sent first.
    #[inline]
    pub fn write_counted_elements<I: Iterator>(
        &mut self,
        write_header: impl FnOnce(&mut Self, usize),
        iter_elements: impl Fn() -> I,
        mut write_element: impl FnMut(&mut Self, I::Item),
    ) {
        if self.is_streamed() {
            let count = iter_elements().take_while(|_| !self.is_cancelled()).count();
            write_header(self, count);
            return self.write_elements(iter_elements(), write_element);
        }
        let header = self.defer_header();
        let count = iter_elements().map(|element| write_element(self, element)).count();
        self.write_deferred_header(header, |reply| write_header(reply, count));
    }

    /// Writes the bulk string that `generate` produces. A streamed reply may call it twice, because the length is sent
    /// first. `generate` must fail only if its writer does, which means that the reply is cancelled.
    pub fn write_generated_bulk(&mut self, generate: impl Fn(&mut dyn Write) -> io::Result<()>) {
        let (mut buffer, mut len) = (Vec::new(), 0);
        _ = generate(&mut CallbackWriter(|bytes: &[u8]| {
            len += bytes.len();
            if len <= MAX_BUFFERED_BULK_BYTES || !self.is_streamed() {
                buffer.extend_from_slice(bytes);
            }
            !self.is_cancelled()
        }));
        if buffer.len() == len {
            return self.write_shared_bulk((&Bytes::from(buffer)).into());
        }
        drop(buffer);
        self.write_header(b'$', len as i64);
        _ = generate(&mut CallbackWriter(|bytes: &[u8]| {
            bytes.chunks(CHUNK_CAPACITY_BYTES - MIN_CHUNK_BYTES).all(|part| {
                self.bytes.extend_from_slice(part);
                self.flush_full_chunk()
            })
        }));
        self.bytes.extend_from_slice(b"\r\n");
    }

    /// Converts the content to buffers without a copy. `guard` is dropped with the last part of the reply's own buffer.
    pub fn into_shared_parts(self, guard: impl Send + 'static) -> Vec<Bytes> {
        let bytes = Bytes::from_owner(GuardedBuffer { bytes: self.bytes, _guard: guard });
        let (mut parts, mut offset) = (Vec::new(), 0);
        for shared_value in self.shared_values {
            parts.extend([bytes.slice(mem::replace(&mut offset, shared_value.offset)..offset), shared_value.bytes]);
        }
        parts.push(bytes.slice(offset..));
        parts
    }
}
