//! The RDB encoding of compressed bitmaps: the length in bytes, and a string with Roaring's portable serialization of
//! 64-bit offsets.
//!
//! That string is a 64-bit count of *buckets*. Each bucket is the high 32 bits that its offsets have in common,
//! followed by the serialization of their low 32 bits (see `portable.rs`).

use std::io::{self, Read};
use std::ops::Range;

use roaring::RoaringBitmap;

use super::portable::{self, ContainerHeader, take_array};
use super::segment::{CONTAINERS_PER_SEGMENT, SEGMENT_BITS, Segment};
use super::{CompressedBitmap, MAX_BYTE_LEN};
use crate::rdb::{DynOutput, RdbErrorKind, Result, ensure_valid, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec};
use crate::store::{Entry, Millis};

const SEGMENTS_PER_BUCKET: u64 = (1 << 32) / SEGMENT_BITS;
const KEYS_PER_SEGMENT: u16 = CONTAINERS_PER_SEGMENT as u16;

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[tag::COMPRESSED_BITMAP],
    valkey_tags: &[],
    read: read_entry,
    select_tag: |_, _| tag::COMPRESSED_BITMAP,
    write: write_bitmap,
});

fn write_bitmap(out: &mut DynOutput, _tag: u8, entry: &Entry) -> io::Result<()> {
    let bitmap = CompressedBitmap::from_entry(entry);
    let serialization = Serialization::from_bitmap(bitmap);
    out.write_length(bitmap.byte_len);
    out.write_long_string(serialization.len, |range| serialization.read_range(range))
}

/// A part of a [`Serialization`].
enum Part<'a> {
    Header(Vec<u8>),
    /// The contents of the segment's containers.
    Contents(&'a Segment),
}

/// The serialization of a bitmap. Only the headers are stored, so that saving a large bitmap does not duplicate it.
#[derive(Default)]
struct Serialization<'a> {
    /// Each part with its byte range.
    parts: Vec<(Range<usize>, Part<'a>)>,
    len: usize,
}

impl<'a> Serialization<'a> {
    fn from_bitmap(bitmap: &'a CompressedBitmap) -> Self {
        let (segments, mut buffer) = (Vec::from_iter(bitmap.segments.iter()), Vec::new());
        let buckets = segments.chunk_by(|a, b| a.index / SEGMENTS_PER_BUCKET == b.index / SEGMENTS_PER_BUCKET);
        let mut serialization = Self::default();
        serialization.push_header((buckets.clone().count() as u64).to_le_bytes().into());
        for bucket in buckets {
            let (mut bucket_containers, mut content_lens) = (Vec::new(), Vec::new());
            for segment in bucket {
                let mut bytes = serialize(segment.relative_offsets(), &mut buffer);
                let (mut containers, contents) = portable::parse(&mut bytes).expect("the serialization is valid");
                let first_key = (segment.index % SEGMENTS_PER_BUCKET) as u16 * KEYS_PER_SEGMENT;
                containers.iter_mut().for_each(|container| container.key += first_key);
                bucket_containers.extend(containers);
                content_lens.push(contents.len());
            }
            let mut header = Vec::from(((bucket[0].index / SEGMENTS_PER_BUCKET) as u32).to_le_bytes());
            portable::write_header(&bucket_containers, &mut header);
            serialization.push_header(header);
            for (segment, content_len) in bucket.iter().zip(content_lens) {
                serialization.push_part(content_len, Part::Contents(segment));
            }
        }
        serialization
    }

    fn push_header(&mut self, header: Vec<u8>) {
        self.push_part(header.len(), Part::Header(header));
    }

    fn push_part(&mut self, len: usize, part: Part<'a>) {
        self.parts.push((self.len..self.len + len, part));
        self.len += len;
    }

    /// Generates the bytes in `range`.
    fn read_range(&self, range: Range<usize>) -> Vec<u8> {
        let (mut bytes, mut buffer) = (Vec::with_capacity(range.len()), Vec::new());
        let parts = &self.parts[self.parts.partition_point(|(part_range, _)| part_range.end <= range.start)..];
        for (part_range, part) in parts.iter().take_while(|(part_range, _)| part_range.start < range.end) {
            let source = match part {
                Part::Header(header) => header,
                Part::Contents(segment) => serialize(segment.relative_offsets(), &mut buffer),
            };
            // The part is a suffix of `source`.
            let to_source_offset = |offset: usize| source.len() - (part_range.end - offset);
            let (start, end) = (range.start.max(part_range.start), range.end.min(part_range.end));
            bytes.extend_from_slice(&source[to_source_offset(start)..to_source_offset(end)]);
        }
        bytes
    }
}

/// Replaces the contents of `buffer` with the serialization of `bits`.
pub(super) fn serialize<'a>(bits: &RoaringBitmap, buffer: &'a mut Vec<u8>) -> &'a [u8] {
    buffer.clear();
    bits.serialize_into(&mut *buffer).expect("writing to memory cannot fail");
    buffer
}

fn read_entry(decoder: &mut DynDecoder, _tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let (byte_len, mut serialization) = (decoder.input.read_length()?, Vec::new());
    ensure_valid(byte_len <= MAX_BYTE_LEN, "bitmap length out of range")?;
    decoder.input.read_string_with_limit(u64::MAX, &mut serialization)?;
    let segments = parse_segments(&serialization).ok_or(RdbErrorKind::Malformed("invalid Roaring bitmap"))?;
    let max_offset = segments.last().and_then(|last| {
        last.relative_offsets().max().map(|relative_offset| last.first_offset() + u64::from(relative_offset))
    });
    ensure_valid(max_offset.is_none_or(|offset| offset / 8 < byte_len), "set bit past the end of a bitmap")?;
    Ok(Entry::with_object(key, Box::new(CompressedBitmap::from_segments(segments, byte_len)), expires_at))
}

/// Parses all of `bytes` into segments that are sorted and not empty.
fn parse_segments(mut bytes: &[u8]) -> Option<Vec<Segment>> {
    let (mut segments, mut previous_bucket) = (Vec::new(), None);
    for _ in 0..u64::from_le_bytes(take_array(&mut bytes)?) {
        let bucket = u32::from_le_bytes(take_array(&mut bytes)?);
        if previous_bucket.replace(bucket) >= Some(bucket) {
            return None;
        }
        let (mut containers, mut contents) = portable::parse(&mut bytes)?;
        for group in containers.chunk_by_mut(|a, b| a.key / KEYS_PER_SEGMENT == b.key / KEYS_PER_SEGMENT) {
            let index = u64::from(bucket) * SEGMENTS_PER_BUCKET + u64::from(group[0].key / KEYS_PER_SEGMENT);
            group.iter_mut().for_each(|container| container.key %= KEYS_PER_SEGMENT);
            segments.push(Segment::from_relative_offsets(index, deserialize(group, &mut contents)?));
        }
    }
    bytes.is_empty().then_some(segments)
}

/// Removes the contents of `containers` from the start of `contents`, and decodes them.
fn deserialize(containers: &[ContainerHeader], contents: &mut &[u8]) -> Option<RoaringBitmap> {
    let mut header = Vec::new();
    portable::write_header(containers, &mut header);
    RoaringBitmap::deserialize_from(header.chain(contents)).ok()
}
