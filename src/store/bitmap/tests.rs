use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::config::Config;
use crate::rdb::digest::DigestBuilder;
use crate::rdb::{RdbInput, RdbOutput, RdbVersion, tag};
use crate::store::versions::run_version_model;
use crate::store::{Decoder, EncodingLimits, allocator};

fn create_bitmap(offsets: impl IntoIterator<Item = u64>) -> CompressedBitmap {
    let mut bitmap = CompressedBitmap::default();
    for offset in offsets {
        bitmap.extend_to(offset / 8 + 1);
        bitmap.flip_bits([offset]);
    }
    bitmap
}

fn to_entry(bitmap: &CompressedBitmap) -> Entry {
    Entry::with_object(b"k", Box::new(bitmap.clone()), None)
}

/// Returns an offset near the boundary of a container, a segment or a bucket.
fn generate_offset(rng: &mut Rng) -> u64 {
    let boundaries = [100, 1 << 16, SEGMENT_BITS, 2 * SEGMENT_BITS, 9 * SEGMENT_BITS, 1 << 32, 1 << 62];
    rng.choice(boundaries).unwrap() + rng.u64(..200) - 100
}

#[test]
fn versions_match_btree_set_model() {
    let modify = |bitmap: &mut CompressedBitmap, model: &mut BTreeSet<u64>, rng: &mut Rng| {
        let start = generate_offset(rng);
        let offsets = (start..start + rng.u64(..40)).step_by(rng.usize(1..3));
        bitmap.extend_to(start / 8 + 6);
        bitmap.flip_bits(offsets.clone());
        offsets.for_each(|offset| _ = model.remove(&offset) || model.insert(offset));
        bitmap.defragment_allocations(rng.u64(..9));
    };
    run_version_model(CompressedBitmap::default(), BTreeSet::new(), 250, modify, |bitmap, model, rng| {
        let (first, second) = (generate_offset(rng), generate_offset(rng));
        let (range, short_range) = (first.min(second)..first.max(second), first..first + 150);
        assert_eq!((bitmap.set_bit_count, bitmap.get_bit(first)), (model.len() as u64, model.contains(&first)));
        assert_eq!(bitmap.count_set_bits(range.clone()), model.range(range.clone()).count() as u64);
        assert!(bitmap.iter_set_bits(range.clone()).eq(model.range(range).copied()));
        assert!(bitmap.iter_clear_bits(short_range.clone()).eq(short_range.filter(|it| !model.contains(it))));
    });
}

#[test]
fn write_to_a_shared_bitmap_copies_one_segment() {
    let dense = CompressedBitmap::from_string(StringRef::Packed(&vec![0xaa; 4 * SEGMENT_BYTES]));
    let (mut copy, initial_bytes) = (dense.clone(), allocator::get_thread_net_bytes());
    copy.flip_bits([1]);
    let copied_bytes = (allocator::get_thread_net_bytes() - initial_bytes) as usize;
    assert!((SEGMENT_BYTES..SEGMENT_BYTES + 4096).contains(&copied_bytes), "{copied_bytes} bytes were copied");
}

#[test]
fn memory_estimate_matches_the_allocator() {
    for step in [2, 16, 128] {
        let initial_bytes = allocator::get_thread_net_bytes();
        let bitmap = create_bitmap((0..4 << 16).step_by(step).take(32_768));
        let ratio = bitmap.estimate_memory_usage(5) as f64 / (allocator::get_thread_net_bytes() - initial_bytes) as f64;
        assert!((0.9..1.1).contains(&ratio), "step {step}: ratio {ratio}");
    }
}

#[test]
fn fragmented_run_container_is_converted() {
    let mut bitmap = Accumulator::from_all_bits(CONTAINER_BYTES).finish(CONTAINER_BYTES);
    (0..8192).for_each(|index| bitmap.flip_bits([index * 2]));
    assert!(bitmap.estimate_memory_usage(1) < 9000, "{} bytes", bitmap.estimate_memory_usage(1));
}

/// Returns the RDB encoding of `bitmap`, without the checksum that follows it.
fn encode_bitmap(bitmap: &CompressedBitmap, should_compress: bool) -> Vec<u8> {
    let mut out = RdbOutput::new(Vec::new(), should_compress, false);
    to_entry(bitmap).write_rdb_value(&mut out, tag::COMPRESSED_BITMAP).unwrap();
    let mut bytes = out.finish().unwrap();
    bytes.truncate(bytes.len() - size_of::<u64>());
    bytes
}

#[test]
fn every_container_type_survives_saving_and_loading_with_its_digest() {
    let sparse_offsets = (0..300).map(|index| index * 70_001).chain([1 << 32, (1 << 32) + SEGMENT_BITS, 1 << 62]);
    let bitset_offsets = (1 << 25..1 << 26).step_by(3).take(5000);
    let mut bitmap = create_bitmap(sparse_offsets.chain(bitset_offsets).chain(1 << 30..(1 << 30) + 5000));
    let limits = EncodingLimits::from_config(&Config::default());
    // The second iteration saves the run container that loading has created.
    for should_compress in [false, true] {
        let bytes = encode_bitmap(&bitmap, should_compress);
        let mut decoder = Decoder::new(RdbInput::new(&bytes[..], false), RdbVersion(17), limits, |_| false);
        let restored_entry = decoder.read_entry(tag::COMPRESSED_BITMAP, b"k", None).unwrap();
        let compute_digest = |entry: &Entry| entry.append_to_digest(DigestBuilder::default(), 0).finish();
        assert_eq!(compute_digest(&restored_entry), compute_digest(&to_entry(&bitmap)));
        let restored_bitmap = CompressedBitmap::from_entry(&restored_entry);
        assert!(restored_bitmap.iter_set_bits(0..u64::MAX).eq(bitmap.iter_set_bits(0..u64::MAX)));
        bitmap = restored_bitmap.clone();
    }
}

#[test]
fn serialization_equals_that_of_the_roaring_crate() {
    let offsets = (0..40).map(|index| index * 500_009).chain(1 << 33..(1 << 33) + 3).chain([1 << 40]);
    let mut expected = Vec::new();
    roaring::RoaringTreemap::from_iter(offsets.clone()).serialize_into(&mut expected).unwrap();
    assert!(encode_bitmap(&create_bitmap(offsets), false).ends_with(&expected));
}
