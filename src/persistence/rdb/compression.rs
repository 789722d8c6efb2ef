//! Decompresses the snapshots that Valkey writes with `rdbcompression lz4` or `zstd`.
//!
//! Such a snapshot is a 7-byte envelope, followed by one LZ4 or Zstandard frame that contains an ordinary RDB file. The
//! frame has the checksum. Decoding needs a fixed amount of memory: an LZ4 block has at most 8 MB, and the Zstandard
//! window is limited to the same size.

use std::io::{self, BufRead, BufReader, Chain, Cursor, Read};

use crate::rdb::{RdbErrorKind, Result, VALKEY_COMPRESSED_MAGIC, ensure_valid};

const ENVELOPE_BYTES: usize = 7;
/// The envelope after its magic: the format version, the codec, a reserved byte, and the kind of content (RDB).
const LZ4_ENVELOPE_FIELDS: &[u8] = &[1, 1, 0, 1];
const ZSTD_ENVELOPE_FIELDS: &[u8] = &[1, 2, 0, 1];
/// The binary logarithm of the largest Zstandard window. Valkey uses 21.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;
const ZSTD_BUFFER_BYTES: usize = 128 * 1024;

/// The bytes that were read to detect the envelope, followed by the rest of the source.
struct CountingSource<R> {
    source: Chain<Cursor<Vec<u8>>, R>,
    consumed_bytes: u64,
}

impl<R: BufRead> Read for CountingSource<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|&len| self.consumed_bytes += len as u64)
    }
}

impl<R: BufRead> BufRead for CountingSource<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.source.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.source.consume(len);
        self.consumed_bytes += len as u64;
    }
}

enum Codec<R: BufRead> {
    Uncompressed(CountingSource<R>),
    /// After `is_finished` is set, `decoder` would read the following bytes as another frame.
    Lz4 {
        decoder: Box<lz4_flex::frame::FrameDecoder<CountingSource<R>>>,
        is_finished: bool,
    },
    Zstd(Box<BufReader<zstd::Decoder<'static, CountingSource<R>>>>),
}

/// The uncompressed bytes of a snapshot that may be compressed. It consumes nothing after the end of a frame.
pub struct SnapshotSource<R: BufRead>(Codec<R>);

impl<R: BufRead> SnapshotSource<R> {
    pub fn new(mut source: R) -> Result<Self> {
        let mut envelope = Vec::new();
        source.by_ref().take(ENVELOPE_BYTES as u64).read_to_end(&mut envelope).map_err(RdbErrorKind::Io)?;
        let mut source = CountingSource { source: Cursor::new(envelope.clone()).chain(source), consumed_bytes: 0 };
        let Some(fields) = envelope.strip_prefix(VALKEY_COMPRESSED_MAGIC) else {
            return Ok(Self(Codec::Uncompressed(source)));
        };
        source.consume(envelope.len());
        Ok(Self(match fields {
            LZ4_ENVELOPE_FIELDS => {
                Codec::Lz4 { decoder: Box::new(lz4_flex::frame::FrameDecoder::new(source)), is_finished: false }
            }
            ZSTD_ENVELOPE_FIELDS => {
                let mut decoder = zstd::Decoder::with_buffer(source).map_err(RdbErrorKind::Io)?.single_frame();
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG).map_err(RdbErrorKind::Io)?;
                Codec::Zstd(Box::new(BufReader::with_capacity(ZSTD_BUFFER_BYTES, decoder)))
            }
            _ if envelope.len() < ENVELOPE_BYTES => return Err(RdbErrorKind::Truncated),
            _ => {
                return Err(RdbErrorKind::Unsupported(format!(
                    "a compressed file with the envelope fields {fields:?}"
                )));
            }
        }))
    }

    /// Returns the number of bytes consumed from the underlying source.
    pub fn get_source_offset(&self) -> u64 {
        match &self.0 {
            Codec::Uncompressed(source) => source.consumed_bytes,
            Codec::Lz4 { decoder, .. } => decoder.get_ref().consumed_bytes,
            Codec::Zstd(decoder) => decoder.get_ref().get_ref().consumed_bytes,
        }
    }

    /// Reads the end of the frame, which verifies its checksum. All RDB data must have been consumed.
    pub(super) fn finish_frame(&mut self) -> Result {
        let is_at_end =
            matches!(self.0, Codec::Uncompressed(_)) || self.fill_buf().map_err(RdbErrorKind::Io)?.is_empty();
        ensure_valid(is_at_end, "compressed data after the end of the snapshot")
    }
}

impl<R: BufRead> Read for SnapshotSource<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|&len| self.consume(len))
    }
}

impl<R: BufRead> BufRead for SnapshotSource<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let result = match &mut self.0 {
            Codec::Uncompressed(source) => return source.fill_buf(),
            Codec::Lz4 { is_finished: true, .. } => return Ok(&[]),
            Codec::Lz4 { decoder, is_finished } => decoder.fill_buf().inspect(|bytes| *is_finished = bytes.is_empty()),
            Codec::Zstd(decoder) => decoder.fill_buf(),
        };
        result.map_err(|error| io::Error::new(error.kind(), format!("cannot decompress the snapshot: {error}")))
    }

    fn consume(&mut self, len: usize) {
        match &mut self.0 {
            Codec::Uncompressed(source) => source.consume(len),
            Codec::Lz4 { decoder, .. } => decoder.consume(len),
            Codec::Zstd(decoder) => decoder.consume(len),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::config::Config;
    use crate::persistence::rdb::RdbReader;
    use crate::store::EncodingLimits;

    const VALKEY_FILES: [&[u8]; 2] = [
        include_bytes!("../../../tests/fixtures/valkey-81-lz4.rdb"),
        include_bytes!("../../../tests/fixtures/valkey-81-zstd.rdb"),
    ];
    const EMPTY_SNAPSHOT: &[u8] = b"REDIS0011\xff\0\0\0\0\0\0\0\0";

    /// Returns the offset in `source` at which the snapshot ends.
    fn read_snapshot(source: impl BufRead) -> std::result::Result<u64, String> {
        let limits = EncodingLimits::from_config(&Config::default());
        let mut reader = RdbReader::new(source, limits, true).map_err(|error| error.to_string())?;
        reader.try_for_each(|record| record.map(drop)).map_err(|error| error.to_string())?;
        Ok(reader.get_source_offset())
    }

    fn compress_with_zstd(bytes: &[u8], window_log: u32) -> Vec<u8> {
        let mut encoder = zstd::Encoder::new([VALKEY_COMPRESSED_MAGIC, ZSTD_ENVELOPE_FIELDS].concat(), 1).unwrap();
        encoder.window_log(window_log).and_then(|()| encoder.write_all(bytes)).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn reader_stops_at_the_end_of_the_frame_for_any_buffer_size() {
        for (file, capacity) in VALKEY_FILES.into_iter().flat_map(|file| [1, 5, 1 << 16].map(|it| (file, it))) {
            let (mut source, mut rest) = (BufReader::with_capacity(capacity, file.chain(&b"commands"[..])), Vec::new());
            assert_eq!(read_snapshot(&mut source), Ok(file.len() as u64));
            source.read_to_end(&mut rest).unwrap();
            assert_eq!(rest, b"commands");
        }
    }

    #[test]
    fn truncated_or_corrupt_frames_are_rejected() {
        for file in VALKEY_FILES {
            for index in (0..file.len()).filter(|&index| !(20..file.len() - 20).contains(&index) || index % 41 == 0) {
                assert!(read_snapshot(&file[..index]).is_err(), "truncated at {index}");
            }
            for index in (0..11).chain([file.len() / 2]).chain(file.len() - 4..file.len()) {
                let mut corrupt_file = file.to_vec();
                corrupt_file[index] ^= 0x10;
                assert!(read_snapshot(&corrupt_file[..]).is_err(), "corrupt at {index}");
            }
        }
        let error = read_snapshot(&compress_with_zstd(&[EMPTY_SNAPSHOT, b"x"].concat(), 20)[..]).unwrap_err();
        assert!(error.contains("after the end of the snapshot"), "{error}");
    }

    #[test]
    fn zstd_window_is_limited() {
        read_snapshot(&compress_with_zstd(EMPTY_SNAPSHOT, MAX_ZSTD_WINDOW_LOG)[..]).unwrap();
        let error = read_snapshot(&compress_with_zstd(EMPTY_SNAPSHOT, MAX_ZSTD_WINDOW_LOG + 1)[..]).unwrap_err();
        assert!(error.contains("too much memory"), "{error}");
    }
}
