//! The descriptor of the compressed bitmap type.

use super::CompressedBitmap;
use super::codec::{CODEC, serialize};
use crate::rdb::RdbFeatures;
use crate::rdb::digest::DigestBuilder;
use crate::store::{Entry, EventClass, Millis, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "bitmap",
    rdb: CODEC,
    get_rdb_features: Some(|_| RdbFeatures::COMPRESSED_BITMAP),
    append_digest,
    get_length: |entry| usize::try_from(CompressedBitmap::from_entry(entry).byte_len).unwrap_or(usize::MAX),
    size_histogram_name: Some("distrib_bitmaps_sizes"),
    packed: None,
    member_expiry: None,
    event_class: EventClass::BITMAP,
    supports_blocking: false,
    acl_category: Some("bitmap"),
    module_key_type: 9,
};

fn append_digest(digest: DigestBuilder, entry: &Entry, _expiry_cutoff: Millis) -> DigestBuilder {
    let (bitmap, mut buffer) = (CompressedBitmap::from_entry(entry), Vec::new());
    bitmap.segments.iter().fold(digest.append(bitmap.byte_len), |digest, segment| {
        // After both conversions, the encoding of a container depends only on its content.
        let mut bits = segment.relative_offsets().clone();
        bits.remove_run_compression();
        bits.optimize();
        digest.append(segment.index).append(serialize(&bits, &mut buffer))
    })
}
