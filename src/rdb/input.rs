//! Reads RDB lengths and strings from a buffered source.
//!
//! Small reads use the *window*, a copy of the start of the source's buffer. They do not call the source, so they cost
//! the same if it is a trait object. Bytes are consumed and checksummed only when the window is exhausted or the RDB
//! data ends. The checksum is therefore computed over large blocks, and any data after the RDB data stays in the
//! source. Memory is allocated only for bytes that have been received.

use std::io::{BufRead, ErrorKind};

use crc_fast::Digest;

use super::error::{RdbErrorKind, Result, ensure_valid};
use super::format::{new_checksum, prefix};
use super::lzf;

/// The store uses 32-bit lengths for keys and elements.
const MAX_ELEMENT_BYTES: u64 = i32::MAX as u64;
/// The maximum size of the window. It fits in the L1 cache.
const WINDOW_BYTES: usize = 8 * 1024;

pub struct RdbInput<R: ?Sized> {
    /// A copy of the first unconsumed bytes in the buffer of `source`.
    window: Vec<u8>,
    /// The number of bytes in `window` that have been read.
    window_offset: usize,
    consumed_bytes: u64,
    checksum: Option<Digest>,
    compressed_buffer: Vec<u8>,
    source: R,
}

impl<R: BufRead> RdbInput<R> {
    pub fn new(source: R, compute_checksum: bool) -> Self {
        Self {
            window: Vec::new(),
            window_offset: 0,
            consumed_bytes: 0,
            checksum: compute_checksum.then(new_checksum),
            compressed_buffer: Vec::new(),
            source,
        }
    }
}

impl<R: BufRead + ?Sized> RdbInput<R> {
    /// Returns the number of bytes read so far.
    pub fn offset(&self) -> u64 {
        self.consumed_bytes + self.window_offset as u64
    }

    /// Returns the source. It is positioned at [`RdbInput::offset`] after [`RdbInput::consume_read_bytes`].
    pub fn source_mut(&mut self) -> &mut R {
        &mut self.source
    }

    /// Consumes the bytes that have been read. Returns the checksum of all bytes so far, or `None` if checksums are
    /// disabled.
    pub fn consume_read_bytes(&mut self) -> Option<u64> {
        if let Some(checksum) = &mut self.checksum {
            checksum.update(&self.window[..self.window_offset]);
        }
        self.source.consume(self.window_offset);
        self.consumed_bytes += std::mem::take(&mut self.window_offset) as u64;
        self.window.clear();
        self.checksum.as_ref().map(Digest::finalize)
    }

    /// Passes the next `len` bytes to `on_chunk`, in one or more chunks.
    #[inline]
    fn read_chunks(&mut self, len: usize, mut on_chunk: impl FnMut(&[u8])) -> Result {
        if let Some(bytes) = self.window[self.window_offset..].get(..len) {
            on_chunk(bytes);
            self.window_offset += len;
            return Ok(());
        }
        self.read_from_source(len, &mut on_chunk)
    }

    /// Reads `len` bytes directly from the source's buffer, and refills the window with the bytes that follow them.
    #[cold]
    fn read_from_source(&mut self, mut len: usize, on_chunk: &mut dyn FnMut(&[u8])) -> Result {
        self.consume_read_bytes();
        while len > 0 {
            let (chunk, rest) = match self.source.fill_buf() {
                Ok([]) => return Err(RdbErrorKind::Truncated),
                Ok(bytes) => bytes.split_at(len.min(bytes.len())),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(RdbErrorKind::Io(error)),
            };
            on_chunk(chunk);
            if let Some(checksum) = &mut self.checksum {
                checksum.update(chunk);
            }
            self.window.extend_from_slice(&rest[..rest.len().min(WINDOW_BYTES)]);
            let chunk_len = chunk.len();
            self.source.consume(chunk_len);
            self.consumed_bytes += chunk_len as u64;
            len -= chunk_len;
        }
        Ok(())
    }

    #[inline]
    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (mut array, mut filled_len) = ([0; N], 0);
        self.read_chunks(N, |chunk| {
            array[filled_len..filled_len + chunk.len()].copy_from_slice(chunk);
            filled_len += chunk.len();
        })?;
        Ok(array)
    }

    #[inline]
    pub fn read_byte(&mut self) -> Result<u8> {
        self.read_array().map(|[byte]| byte)
    }

    /// Reads a Unix time in milliseconds.
    pub fn read_timestamp_ms(&mut self) -> Result<i64> {
        self.read_array().map(i64::from_le_bytes)
    }

    #[inline]
    pub fn read_length(&mut self) -> Result<u64> {
        let first_byte = self.read_byte()?;
        self.read_length_with_prefix(first_byte)
    }

    #[inline]
    fn read_length_with_prefix(&mut self, first_byte: u8) -> Result<u64> {
        match first_byte {
            ..prefix::LEN_14 => Ok(first_byte.into()),
            prefix::LEN_14..prefix::LEN_32 => {
                Ok(u16::from_be_bytes([first_byte - prefix::LEN_14, self.read_byte()?]).into())
            }
            prefix::LEN_32 => Ok(u32::from_be_bytes(self.read_array()?).into()),
            prefix::LEN_64 => Ok(u64::from_be_bytes(self.read_array()?)),
            _ => Err(RdbErrorKind::Malformed("unknown length encoding")),
        }
    }

    /// Replaces the contents of `out` with the next `len` bytes.
    #[inline]
    pub fn read_bytes(&mut self, len: u64, out: &mut Vec<u8>) -> Result {
        out.clear();
        self.read_chunks(usize::try_from(len).map_err(|_| RdbErrorKind::Truncated)?, |chunk| {
            out.extend_from_slice(chunk)
        })
    }

    /// Replaces the contents of `out` with the next string, which must not exceed `MAX_ELEMENT_BYTES`.
    #[inline]
    pub fn read_string(&mut self, out: &mut Vec<u8>) -> Result {
        self.read_string_with_limit(MAX_ELEMENT_BYTES, out)
    }

    /// Replaces the contents of `out` with the next string, which must not exceed `max_len` bytes.
    #[inline]
    pub fn read_string_with_limit(&mut self, max_len: u64, out: &mut Vec<u8>) -> Result {
        let number = match self.read_byte()? {
            prefix::INT_8 => i8::from_le_bytes(self.read_array()?).into(),
            prefix::INT_16 => i16::from_le_bytes(self.read_array()?).into(),
            prefix::INT_32 => i32::from_le_bytes(self.read_array()?),
            prefix::LZF => return self.read_compressed_string(max_len, out),
            first_byte => {
                let len = self.read_length_with_prefix(first_byte)?;
                ensure_valid(len <= max_len, "string length out of range")?;
                return self.read_bytes(len, out);
            }
        };
        out.clear();
        out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        Ok(())
    }

    fn read_compressed_string(&mut self, max_len: u64, out: &mut Vec<u8>) -> Result {
        let (compressed_len, len) = (self.read_length()?, self.read_length()?);
        let mut compressed_bytes = std::mem::take(&mut self.compressed_buffer);
        self.read_bytes(compressed_len, &mut compressed_bytes)?;
        out.clear();
        let is_valid_len = len <= max_len.min(compressed_bytes.len().saturating_mul(lzf::MAX_EXPANSION_RATIO) as u64);
        ensure_valid(
            is_valid_len && out.try_reserve_exact(len as usize).is_ok(),
            "compressed string length out of range",
        )?;
        let result = lzf::decompress(&compressed_bytes, len as usize, out);
        self.compressed_buffer = compressed_bytes;
        result.ok_or(RdbErrorKind::Malformed("invalid LZF-compressed string"))
    }
}
