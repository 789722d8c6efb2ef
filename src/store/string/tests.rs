use fastrand::Rng;

use super::*;
use crate::protocol::{Reply, ReplyValue};
use crate::rdb::digest::{DigestBuilder, combine_unordered};
use crate::rdb::{DynOutput, RdbOutput};
use crate::store::codec::RdbCodec;
use crate::store::versions::run_version_model;

fn create_large_string(bytes: Vec<u8>) -> Entry {
    Entry::with_object(b"string", Box::new(LargeString(bytes.into())), None)
}

/// Returns an offset of at most `len` that is near a page boundary.
fn generate_offset(rng: &mut Rng, len: usize) -> usize {
    (rng.usize(..=len.div_ceil(PAGE_BYTES)) * PAGE_BYTES + rng.usize(..5)).saturating_sub(2).min(len)
}

#[test]
fn versions_match_vec_model() {
    let modify = |entry: &mut Entry, model: &mut Vec<u8>, rng: &mut Rng| {
        let offset = generate_offset(rng, (model.len() + PAGE_BYTES).min(2 * MIN_PAGED_BYTES));
        let data = vec![rng.u8(..); [0, 1, 3, PAGE_BYTES + 1][rng.usize(..4)]];
        match rng.u8(..20) {
            0 => edit_bytes(entry, 0, |bytes| assert!(bytes == model)),
            1 => assert!(*get_bytes(entry) == **model),
            2 => _ = entry.relocate_object(0),
            _ => {
                write_bytes(entry, offset, &data);
                model.extend(vec![0; (offset + data.len()).saturating_sub(model.len())]);
                model[offset..][..data.len()].copy_from_slice(&data);
            }
        }
    };
    run_version_model(
        Entry::new(b"string", ValueType::String, b"", None),
        Vec::new(),
        400,
        modify,
        |entry, model, rng| {
            let (string, end) = (StringRef::from_entry(entry), generate_offset(rng, model.len()));
            let (range, mut reply) = (generate_offset(rng, end)..end, Reply::default());
            assert!(string.is_equal_to(model));
            assert_eq!(string.get_byte(end), model.get(end).copied().unwrap_or(0));
            string.write_range_reply(range.clone(), &mut reply);
            assert!(reply.to_vec() == [format!("${}\r\n", range.len()).as_bytes(), &model[range], b"\r\n"].concat());
        },
    );
}

#[test]
fn write_to_shared_string_copies_one_page_until_it_is_unshared() {
    let (mut entry, mut reply) = (create_large_string(vec![1; 8 * PAGE_BYTES]), Reply::default());
    let count_pages = |entry: &Entry| entry.estimate_memory_usage(1) / PAGE_BYTES;
    StringRef::from_entry(&entry).write_range_reply(PAGE_BYTES..6 * PAGE_BYTES, &mut reply);
    let base_address = StringRef::from_entry(&entry).get_slice_at(0).as_ptr();
    write_bytes(&mut entry, 3 * PAGE_BYTES, b"a");
    assert_eq!(count_pages(&entry), 9);

    StringRef::from_entry(&entry).write_range_reply(0..8 * PAGE_BYTES, &mut reply);
    assert!(reply.memory_usage() < 4096, "the pages were copied");
    drop(reply);
    write_bytes(&mut entry, 8 * PAGE_BYTES, b"b");
    let string = StringRef::from_entry(&entry);
    assert_eq!((count_pages(&entry), string.get_slice_at(0).as_ptr()), (9, base_address));
    assert_eq!([3, 8].map(|index| string.get_byte(index * PAGE_BYTES)), *b"ab");
}

#[test]
fn base_is_released_once_every_page_is_replaced() {
    let base = Bytes::from(vec![1; MIN_PAGED_BYTES + 1]);
    let mut entry = Entry::with_object(b"string", Box::new(LargeString(base.clone())), None);
    for offset in (0..MIN_PAGED_BYTES).step_by(PAGE_BYTES) {
        assert!(!base.is_unique());
        write_bytes(&mut entry, offset, b"a");
    }
    assert!(base.is_unique());
    assert_eq!(entry.estimate_memory_usage(1) / PAGE_BYTES, 5);
}

#[test]
fn paged_string_has_the_same_serialization_digest_and_typed_reply() {
    let bytes = b"abc".repeat(MIN_PAGED_BYTES / 2);
    let mut paged_entry = create_large_string(bytes[..MIN_PAGED_BYTES].to_vec());
    write_bytes(&mut paged_entry, MIN_PAGED_BYTES, &bytes[MIN_PAGED_BYTES..]);
    let RdbCodec::Tagged(codec) = &DESCRIPTOR.rdb else { panic!("strings have a tagged codec") };
    for is_compression_enabled in [false, true] {
        let [mut out, mut expected_out] = [(); 2].map(|()| RdbOutput::new(Vec::new(), is_compression_enabled, true));
        (codec.write)(&mut out as &mut DynOutput, 0, &paged_entry).unwrap();
        expected_out.write_string(&bytes).unwrap();
        assert!(out.finish().unwrap() == expected_out.finish().unwrap());
    }
    let digest = (DESCRIPTOR.append_digest)(DigestBuilder::default(), &paged_entry, 0);
    assert_eq!(combine_unordered([digest]), combine_unordered([DigestBuilder::default().append(&bytes[..])]));

    let mut reply = Reply::new_typed();
    StringRef::from_entry(&paged_entry).write_range_reply(0..bytes.len(), &mut reply);
    assert!(reply.iter_values().eq([ReplyValue::Bulk(&bytes)]));
}
