//! Writes RDB lengths and strings through a bounded buffer. The checksum is updated once per buffer flush.

use std::io::{Result, Write};
use std::ops::{Deref, Range};

use crc_fast::Digest;

use super::format::{new_checksum, prefix};
use super::lzf::Compressor;
use crate::protocol::number::parse_i64;

/// The buffer is flushed when it reaches this size.
const BUFFER_BYTES: usize = 128 * 1024;
/// Shorter strings are not compressed.
const MIN_COMPRESSED_STRING_BYTES: usize = 21;
/// Longer strings are compressed in chunks of this size.
const COMPRESSION_CHUNK_BYTES: usize = 1 << 20;
/// After this many consecutive incompressible strings, this many short strings are skipped between compression
/// attempts.
const INCOMPRESSIBLE_STREAK_LIMIT: usize = 16;
/// Compression is always attempted for strings of at least this size: the compressor skips quickly over incompressible
/// data.
const ALWAYS_COMPRESS_MIN_BYTES: usize = 1024;

/// An [`RdbOutput`] with any sink. The sink is called only when the buffer is flushed.
pub type DynOutput<'a> = RdbOutput<dyn Write + 'a>;

pub struct RdbOutput<W: ?Sized> {
    buffer: Vec<u8>,
    checksum: Option<Digest>,
    is_compression_enabled: bool,
    compressor: Option<Compressor>,
    compressed_buffer: Vec<u8>,
    /// The number of compression candidates since the last string that was written compressed.
    incompressible_streak: usize,
    sink: W,
}

impl<W: Write> RdbOutput<W> {
    pub fn new(sink: W, is_compression_enabled: bool, compute_checksum: bool) -> Self {
        let checksum = compute_checksum.then(new_checksum);
        Self {
            sink,
            buffer: Vec::new(),
            checksum,
            is_compression_enabled,
            compressor: None,
            compressed_buffer: Vec::new(),
            incompressible_streak: 0,
        }
    }

    /// Flushes the buffer and writes the checksum, which is zero if checksums are disabled.
    pub fn finish(mut self) -> Result<W> {
        self.flush_buffer(b"")?;
        self.sink.write_all(&self.checksum.map_or(0, |checksum| checksum.finalize()).to_le_bytes())?;
        self.sink.flush()?;
        Ok(self.sink)
    }
}

impl<W: Write + ?Sized> RdbOutput<W> {
    /// Appends `bytes` to the buffer, without flushing it.
    #[inline]
    pub fn write_array<const N: usize>(&mut self, bytes: [u8; N]) {
        self.buffer.extend_from_slice(&bytes);
    }

    /// Appends `bytes`, and flushes the buffer if it is full.
    #[inline]
    pub fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        if self.buffer.len() + bytes.len() >= BUFFER_BYTES {
            return self.flush_buffer(bytes);
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    /// Writes the buffer and then `extra_bytes` to the sink.
    #[cold]
    fn flush_buffer(&mut self, extra_bytes: &[u8]) -> Result<()> {
        let (buffered_bytes, unbuffered_bytes) =
            extra_bytes.split_at(if extra_bytes.len() < BUFFER_BYTES { extra_bytes.len() } else { 0 });
        self.buffer.extend_from_slice(buffered_bytes);
        for chunk in std::iter::once(&self.buffer[..]).chain(unbuffered_bytes.chunks(BUFFER_BYTES)) {
            if let Some(checksum) = &mut self.checksum {
                checksum.update(chunk);
            }
            self.sink.write_all(chunk)?;
        }
        self.buffer.clear();
        Ok(())
    }

    #[inline]
    pub fn write_length(&mut self, number: u64) {
        match number {
            ..0x40 => self.write_array([number as u8]),
            0x40..0x4000 => self.write_array([prefix::LEN_14 | (number >> 8) as u8, number as u8]),
            0x4000..0x1_0000_0000 => {
                self.write_array([prefix::LEN_32]);
                self.write_array((number as u32).to_be_bytes());
            }
            _ => {
                self.write_array([prefix::LEN_64]);
                self.write_array(number.to_be_bytes());
            }
        }
    }

    #[inline]
    pub fn write_count(&mut self, len: usize) {
        self.write_length(len as u64);
    }

    /// Writes `string` as an integer if possible, compressed if that is shorter, or else verbatim.
    #[inline]
    pub fn write_string(&mut self, string: &[u8]) -> Result<()> {
        if string.len() < MIN_COMPRESSED_STRING_BYTES {
            if let Some(number) = parse_i64(string).and_then(|number| i32::try_from(number).ok()) {
                return self.write_integer_string(number);
            }
        } else if self.is_compression_enabled && self.try_write_compressed(string.len(), |range| &string[range])? {
            return Ok(());
        }
        self.write_count(string.len());
        self.write_bytes(string)
    }

    /// Like [`RdbOutput::write_string`], for a long string of `len` bytes that is not contiguous. `read_range` is
    /// called with ranges of a bounded size.
    pub fn write_long_string<B: Deref<Target = [u8]>>(
        &mut self,
        len: usize,
        read_range: impl Fn(Range<usize>) -> B,
    ) -> Result<()> {
        if self.is_compression_enabled && self.try_write_compressed(len, &read_range)? {
            return Ok(());
        }
        self.write_count(len);
        split_into_ranges(len, BUFFER_BYTES).try_for_each(|range| self.write_bytes(&read_range(range)))
    }

    fn write_integer_string(&mut self, number: i32) -> Result<()> {
        let [byte0, byte1, byte2, byte3] = number.to_le_bytes();
        match number {
            -0x80..0x80 => self.write_bytes(&[prefix::INT_8, byte0]),
            -0x8000..0x8000 => self.write_bytes(&[prefix::INT_16, byte0, byte1]),
            _ => self.write_bytes(&[prefix::INT_32, byte0, byte1, byte2, byte3]),
        }
    }

    /// Writes a string of `len` bytes compressed if that saves space. Returns true if it was written.
    fn try_write_compressed<B: Deref<Target = [u8]>>(
        &mut self,
        len: usize,
        read_range: impl Fn(Range<usize>) -> B,
    ) -> Result<bool> {
        self.incompressible_streak += 1;
        if self.incompressible_streak > INCOMPRESSIBLE_STREAK_LIMIT
            && !self.incompressible_streak.is_multiple_of(INCOMPRESSIBLE_STREAK_LIMIT + 1)
            && len < ALWAYS_COMPRESS_MIN_BYTES
        {
            return Ok(false);
        }
        let mut compressed_chunk = std::mem::take(&mut self.compressed_buffer);
        // The compressed length precedes the data, so a long string is compressed twice instead of being buffered. Both
        // passes must produce the same output, so each chunk uses a new compressor.
        let is_multi_chunk = len > COMPRESSION_CHUNK_BYTES;
        let mut compressed_len = 0;
        for range in split_into_ranges(len, COMPRESSION_CHUNK_BYTES) {
            self.compressor.take_if(|_| is_multi_chunk);
            self.compressor.get_or_insert_default().compress(&read_range(range), &mut compressed_chunk);
            compressed_len += compressed_chunk.len();
        }
        let saves_space = compressed_len + 4 < len;
        if saves_space {
            self.incompressible_streak = 0;
            self.write_array([prefix::LZF]);
            self.write_count(compressed_len);
            self.write_count(len);
            for range in split_into_ranges(len, COMPRESSION_CHUNK_BYTES) {
                if is_multi_chunk {
                    Compressor::default().compress(&read_range(range), &mut compressed_chunk);
                }
                self.write_bytes(&compressed_chunk)?;
            }
        }
        self.compressed_buffer = compressed_chunk;
        Ok(saves_space)
    }
}

/// Splits `0..len` into consecutive ranges of at most `max_range_len` bytes.
#[inline]
fn split_into_ranges(len: usize, max_range_len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(max_range_len)).map(move |index| index * max_range_len..len.min((index + 1) * max_range_len))
}
