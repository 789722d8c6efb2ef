//! Tests of legacy encodings and malformed input. `tests/formats.rs` covers the current encodings.

use std::io::{BufReader, Read};

use fastrand::Rng;

use super::*;
use crate::config::Config;
use crate::rdb::listpack::{self, get_back_length_width};
use crate::rdb::{RdbError, RdbErrorKind, RdbVersion, tag};
use crate::store::set::Member;
use crate::store::stream::Stream;
use crate::store::{AccessStats, EncodingLimits, Entry, ValueType, string};

const WRITE_OPTIONS: WriteOptions = WriteOptions { is_compression_enabled: true, is_checksum_enabled: true };
const FIXTURE_FILES: [&[u8]; 3] = [
    include_bytes!("../../../tests/fixtures/ternkv-12.rdb"),
    include_bytes!("../../../tests/fixtures/redis-14.rdb"),
    include_bytes!("../../../tests/fixtures/valkey-80.rdb"),
];

/// Pairs of a type tag and value in a legacy encoding, and the same value as ternkv writes it.
const LEGACY_ENCODINGS: &[(&[u8], &[u8])] = &[
    (b"\x03\x02\x01a\x031.5\x01b\xff", b"\x05\x02\x01b\0\0\0\0\0\0\xf0\xff\x01a\0\0\0\0\0\0\xf8\x3f"),
    (b"\x09\x09\x01\x01a\x01\x02bxx\xff", b"\x04\x01\x01a\x01b"),
    (
        b"\x0a\x18\x18\0\0\0\x12\0\0\0\x04\0\0\x01a\x03\xf3\x02\xfe\xff\x03\xf0\0\0\x80\xff",
        b"\x01\x04\x01a\xc0\x02\xc0\xff\xc2\0\0\x80\xff",
    ),
    (b"\x0c\x10\x10\0\0\0\x0d\0\0\0\x02\0\0\x01a\x03\xf3\xff", b"\x05\x01\x01a\0\0\0\0\0\0\0\x40"),
    (b"\x0d\x10\x10\0\0\0\x0d\0\0\0\x02\0\0\x01a\x03\xf3\xff", b"\x04\x01\x01a\xc0\x02"),
    (b"\x0e\x01\x10\x10\0\0\0\x0d\0\0\0\x02\0\0\x01a\x03\xf3\xff", b"\x01\x02\x01a\xc0\x02"),
    (b"\x0f\0\0\x05\x01\0", b"\x15\0\0\x05\x01\0\0\0\0\0\0"),
    (b"\x13\0\0\x05\x01\0\0\x04\0\x09\0", b"\x15\0\0\x05\x01\0\0\x04\0\x09\0"),
    (b"\x16\x01\x09\x01a\x01b", b"\x18\x09\0\0\0\0\0\0\0\x01\x01\x01a\x01b"),
    (b"\x17\x0f\x0f\0\0\0\x03\0\x81a\x02\x81b\x02\x09\x01\xff", b"\x18\x09\0\0\0\0\0\0\0\x01\x01\x01a\x01b"),
    // Hash templates with embedded names, as a listpack or as strings, and a set whose members have no TTL.
    (b"\x1d\0\x0a\x0a\0\0\0\x01\0\x81a\x02\xff\x0c\x0c\0\0\0\x02\0\x07\x01\x81b\x02\xff", b"\x04\x01\x01a\x01b"),
    (b"\x1f\x01\x02\x01a\x01c\x01b\x01d", b"\x04\x02\x01a\x01b\x01c\x01d"),
    (b"\x22\0\0\0\0\0\0\0\0\x0c\x0c\0\0\0\x02\0\x81a\x02\0\x01\xff", b"\x02\x01\x01a"),
    (b"\x1a\0\0\x05\x01\0\0\x04\0\x09\0\x40\x64\x40\x64\0\0\0", b"\x15\0\0\x05\x01\0\0\x04\0\x09\0"),
];

fn get_default_limits() -> EncodingLimits {
    EncodingLimits::from_config(&Config::default())
}

fn read_entries(file: &[u8], verify_checksum: bool) -> Result<Vec<Entry>, RdbError> {
    let records = RdbReader::new(file, get_default_limits(), verify_checksum)?.collect::<Result<Vec<_>, _>>()?;
    Ok(records
        .into_iter()
        .filter_map(|record| if let RdbRecord::Key { entry, .. } = record { Some(entry) } else { None })
        .collect())
}

/// Returns an RDB file without a checksum, whose only key `k` has the type tag and value in `value`.
fn build_file_with_value(value: &[u8]) -> Vec<u8> {
    [b"REDIS0017", &value[..1], b"\x01k", &value[1..], b"\xff\0\0\0\0\0\0\0\0"].concat()
}

fn get_load_error(file: &[u8]) -> String {
    read_entries(file, true).err().expect("loading should fail").to_string()
}

#[test]
fn legacy_encodings_are_decoded() {
    for (legacy_value, expected) in LEGACY_ENCODINGS {
        let payload = payload::dump_value(&read_entries(&build_file_with_value(legacy_value), true).unwrap()[0], true);
        assert_eq!(&payload[..payload.len() - 10], *expected, "tag {}", legacy_value[0]);
    }
    let [entry] = &read_entries(b"REDIS0003\xfd\x02\0\0\0\0\x01k\x01v\xff", true).unwrap()[..] else { panic!() };
    assert_eq!(entry.expires_at(), Some(2000));
}

#[test]
fn entries_read_is_derived_for_streams_without_counters() {
    // One node with the entry 0-7, and groups that have read up to 0-0 and 0-7.
    let node = b"\x1d\x1d\0\0\0\x0a\0\x01\x01\0\x01\x01\x01\x81f\x02\0\x01\x02\x01\0\x01\0\x01\x81v\x02\x04\x01\xff";
    let metadata_and_groups = b"\x01\0\x07\x02\x01a\0\0\0\0\x01b\0\x07\0\0";
    let value = [&[tag::STREAM_1, 1, 16][..], &7_u128.to_be_bytes(), node, metadata_and_groups].concat();
    let entries = read_entries(&build_file_with_value(&value), true).unwrap();
    assert_eq!(
        Vec::from_iter(Stream::from_entry(&entries[0]).groups.values().map(|group| group.entries_read)),
        [Some(0), Some(1)]
    );
}

#[test]
fn invalid_and_unsupported_values_are_rejected() {
    let cases: &[(&[u8], &str)] = &[
        (b"\x02\x02\x011\xc0\x01", "duplicate member"),
        (b"\x04\x02\x01a\0\x01a\0", "duplicate hash field"),
        (b"\x05\x01\x01a\0\0\0\0\0\0\xf8\x7f", "invalid sorted set score"),
        (b"\x10\x0a\x0a\0\0\0\x01\0\x81a\x02\xff", "hash field without a value"),
        (b"\0\xc3\x01\x81\0\0\x01\0\0\0\0\0\0", "string length out of range"),
        (b"\0\xc3\x02\x03\x20\x05", "invalid LZF-compressed string"),
        (b"\0\x81\x7f\xff\xff\xff\xff\xff\xff\xff", "unexpected end of data"),
        (b"\x01\x81\xff\xff\xff\xff\xff\xff\xff\xff", "unknown length encoding"),
        (b"\x0f\0\x01\0\0\0", "stream length mismatch"),
        (b"\x0f\0\0\0\0\x01\x01g\0\0\x01________________--------\x01\0", "pending entry without a consumer"),
        (b"\x07\x81\xbd\xe7\x2d\xa2\xbb\x1e\xb4\0", "the module type vectorset"),
        (b"\x63", "unknown type 99"),
        (b"\x21\x01\x01\0", "invalid Roaring bitmap"),
        (b"\x23\x09\0\0\0\0\0\0\0\x02\x01\x01a\0\x01a", "duplicate member"),
        (b"\x23\x09\0\0\0\0\0\0\0\x81\x7f\xff\xff\xff\xff\xff\xff\xff", "unknown length encoding"),
        (b"\x22\x09\0\0\0\0\0\0\0\x0a\x0a\0\0\0\x01\0\x81a\x02\xff", "set member without a TTL field"),
        (b"\x22\x09\0\0\0\0\0\0\0\x0d\x0d\0\0\0\x02\0\x81a\x02\x81b\x02\xff", "invalid field or member expiry time"),
        (b"\x20\x07", "undefined hash template ID"),
        (b"\x1f\x01\x02\x01a\x01a\0\0", "duplicate hash field"),
        (b"\x1d\x01\x01\x01a\x09\x09\0\0\0\x01\0\x07\x01\xff", "value count differs"),
    ];
    for (value, expected) in cases {
        let error = get_load_error(&build_file_with_value(value));
        assert!(error.contains(expected) && error.ends_with("in key \"k\""), "{error}");
    }
    assert!(read_entries(&build_file_with_value(b"\x01\0"), true).unwrap().is_empty());
    let empty_list_payload = payload::dump_value(&Entry::new(b"k", ValueType::List, b"", None), true);
    assert!(matches!(
        payload::restore_value(&empty_list_payload, b"k", None, get_default_limits()),
        Err(RdbErrorKind::Malformed(_))
    ));
}

#[test]
fn newest_versions_load_in_files_and_payloads() {
    for version in [15, 16, 17, 81].map(RdbVersion) {
        let file = [version.to_string().as_bytes(), b"\0\x01k\x01v\xff", &[0; 8]].concat();
        assert_eq!(read_entries(&file, true).unwrap()[0].packed(), b"v", "{version}");
        // A checksum of zero is not verified.
        let payload = [&b"\0\x01v"[..], &version.0.to_le_bytes(), &[0; 8]].concat();
        assert_eq!(
            payload::restore_value(&payload, b"k", None, get_default_limits()).unwrap().packed(),
            b"v",
            "{version}"
        );
    }
}

#[test]
fn hashes_resolve_template_ids_within_a_file() {
    let template = b"REDIS0015\xf2\x07\x01\x01a";
    let hashes = b"\x1e\x01k\x0c\x0c\0\0\0\x02\0\x07\x01\x81b\x02\xff\x20\x01l\x07\x01b\xff";
    let entries = read_entries(&[&template[..], hashes, &[0; 8]].concat(), true).unwrap();
    assert_eq!(entries.len(), 2);
    assert!(entries.iter().all(|entry| payload::dump_value(entry, false).starts_with(b"\x04\x01\x01a\x01b\x0b")));
    assert!(get_load_error(&[&template[..], &template[9..]].concat()).contains("duplicate hash template ID"));
}

#[test]
fn ignorable_key_metadata_and_slot_imports_are_skipped() {
    let metadata = b"\xf3\x01\x09\xf5\xc4\x28\x05\x02hi\x02\x07\0";
    let file = [&b"REDIS0013\xfc\x09\0\0\0\0\0\0\0"[..], metadata, b"\0\x01k\x01v\xff\0\0\0\0\0\0\0\0"].concat();
    assert_eq!(read_entries(&file, true).unwrap()[0].expires_at(), Some(9));
    let dump_payload = [&metadata[..], b"\0\x01v\x0d\0\0\0\0\0\0\0\0\0"].concat();
    let entry = payload::restore_value(&dump_payload, b"k", None, get_default_limits()).unwrap();
    assert_eq!(entry.packed(), b"v");

    let build_file = |range: &[u8]| [b"VALKEY080\xf3\x01j\x01", range, b"\0\x01k\x01v\xff\0\0\0\0\0\0\0\0"].concat();
    assert_eq!(read_entries(&build_file(b"\x05\x7f\xff"), true).unwrap().len(), 1);
    assert!(get_load_error(&build_file(b"\x05\x04")).contains("invalid slot range"));
}

#[test]
fn unsupported_record_errors_name_the_feature() {
    let cases: &[(&[u8], &str)] = &[
        (b"VALKEY081\x18\x01k", "a value of unknown type 24, at offset 12, in key \"k\""),
        (b"VALKEY081\xf2*1", "a command that Valkey embedded during a forkless full sync, at offset 10"),
        (b"VCS\x01\x03\0\x01..", "a compressed file with the envelope fields [1, 3, 0, 1], at offset 0"),
        (b"REDIS0013\xf3\x01\x08\xf5\xc4\x28", "module key metadata of the class KMT1, at offset 15"),
    ];
    for (file, expected) in cases {
        assert_eq!(get_load_error(file), format!("ternkv cannot load {expected}"));
    }
}

#[test]
fn back_lengths_are_written_padded_and_read_in_both_widths() {
    let cases: [(usize, &[u8]); 7] = [
        (125, b"\x7f"),
        (126, b"\x01\x80"),
        (16_377, b"\x7f\xfe"),
        (16_378, b"\0\xff\xff"),
        (16_379, b"\x01\x80\x80"),
        (2_097_145, b"\x7f\xff\xfe"),
        (2_097_146, b"\0\xff\xff\xff"),
    ];
    for (len, back_length) in cases {
        let (mut builder, text) = (listpack::ListpackBuilder::default(), vec![b'x'; len]);
        builder.start();
        builder.push_string(&text);
        builder.push_integer(1);
        let padded_listpack = builder.finish().to_vec();
        assert!(padded_listpack.ends_with(&[b"x", back_length, b"\x01\x01\xff"].concat()), "length {len}");
        let mut minimal_listpack = padded_listpack.clone();
        if back_length[0] == 0 {
            let start = padded_listpack.len() - 3 - back_length.len();
            minimal_listpack.splice(start..start + 2, [0x7f]);
            minimal_listpack[..4].copy_from_slice(&(padded_listpack.len() as u32 - 1).to_le_bytes());
        }
        for encoded in [padded_listpack, minimal_listpack] {
            let elements = listpack::parse(&encoded).unwrap();
            assert!(*Member::from(elements[0]) == *text && elements[1].to_integer() == Some(1), "length {len}");
        }
    }
    assert_eq!([268_435_454, 268_435_455, 268_435_456].map(get_back_length_width), [4, 5, 5]);
}

#[test]
fn entries_read_is_clamped_to_entries_added_on_load() {
    // An empty stream with entries-added 1, and a group with entries-read 3.
    let entries =
        read_entries(&build_file_with_value(b"\x15\0\0\x03\0\0\0\x03\0\x01\x01\x01g\x03\0\x03\0\0"), true).unwrap();
    assert!(
        payload::dump_value(&entries[0], false).starts_with(b"\x15\0\0\x03\0\0\0\x03\0\x01\x01\x01g\x03\0\x01\0\0")
    );
}

#[test]
fn invalid_header_checksum_and_truncation_are_reported_with_offset() {
    assert_eq!(get_load_error(b"*1\r\n$4\r\nPING"), "not an RDB file, at offset 0");
    assert_eq!(get_load_error(b"REDIS0018\xff"), "unknown RDB version REDIS0018, at offset 0");
    assert_eq!(get_load_error(b"VALKEY082\xff"), "unknown RDB version VALKEY082, at offset 0");
    assert_eq!(get_load_error(b"REDIS0011\xff12345678"), "checksum mismatch, at offset 18");
    assert!(read_entries(b"REDIS0011\xff12345678", false).is_ok());
    for len in 9..FIXTURE_FILES[1].len() {
        assert!(
            get_load_error(&FIXTURE_FILES[1][..len]).starts_with(&format!("unexpected end of data, at offset {len}"))
        );
    }
}

#[test]
fn records_round_trip_at_any_buffer_size_and_trailing_bytes_stay_unread() {
    let mut writer = RdbWriter::new(Vec::new(), RdbVersion(12), WRITE_OPTIONS).unwrap();
    writer.write_aux_field("ctime", "12").unwrap();
    writer.write_function(b"source").unwrap();
    writer.write_database_size(3, 1, 0);
    for db in [3, 0, 3] {
        writer
            .write_entry(db, &Entry::new(b"k", ValueType::String, &[b'v'; 99], Some(7)), AccessStats::default())
            .unwrap();
    }
    let file = [&writer.finish().unwrap()[..], b"tail"].concat();
    for capacity in 1..=file.len() {
        let mut source = BufReader::with_capacity(capacity, &file[..]);
        let mut reader = RdbReader::new(&mut source, get_default_limits(), true).unwrap();
        let records = Vec::from_iter(reader.by_ref().map(|record| match record.unwrap() {
            RdbRecord::AuxField { name, value } => format!("{}={}", name.escape_ascii(), value.escape_ascii()),
            RdbRecord::Function(source) => source.escape_ascii().to_string(),
            RdbRecord::DatabaseSize { db, key_count, expiring_key_count } => {
                format!("{db}:{key_count}:{expiring_key_count}")
            }
            RdbRecord::Key { db, entry, .. } => {
                format!("{db}:{}@{}", entry.packed().len(), entry.expires_at().unwrap())
            }
            RdbRecord::ModuleAuxData(data) => data.id.name(),
            RdbRecord::Skipped(description) => description,
        }));
        assert_eq!(records, ["ctime=12", "source", "3:1:0", "3:99@7", "0:99@7", "3:99@7"]);
        assert_eq!(reader.offset() as usize, file.len() - 4);
        let mut tail = String::new();
        drop(reader);
        source.read_to_string(&mut tail).unwrap();
        assert_eq!(tail, "tail");
    }
}

#[test]
fn slot_hints_and_unknown_module_aux_data_are_skipped() {
    let file =
        b"REDIS0004\xf7\x81\xbd\xe7\x2d\xa2\xbb\x1e\xb4\0\x02\x02\x05\x01x\0\xf4\x01\x02\x03\xf8\x09\0\x01k\0\xff";
    let records = Vec::from_iter(RdbReader::new(&file[..], get_default_limits(), true).unwrap().map(Result::unwrap));
    assert!(
        matches!(&records[..], [RdbRecord::Skipped(description), RdbRecord::Key { access_stats: AccessStats { idle_seconds: Some(9), frequency: None }, .. }] if description.contains("vectorset"))
    );
}

#[test]
fn version_11_writer_rejects_hash_field_ttls() {
    let mut writer = RdbWriter::new(Vec::new(), RdbVersion::PORTABLE, WRITE_OPTIONS).unwrap();
    let rejected_entries = read_entries(FIXTURE_FILES[0], true)
        .unwrap()
        .into_iter()
        .filter(|entry| writer.write_entry(0, entry, AccessStats::default()).is_err());
    assert_eq!(Vec::from_iter(rejected_entries.map(|entry| entry.key().to_vec())), [b"expiring"]);
}

#[test]
fn strings_of_any_length_and_entropy_round_trip() {
    let mut rng = Rng::with_seed(1);
    let strings = Vec::from_iter((0..400).map(|iteration| {
        let (len, alphabet_size) = (rng.usize(..2 << (iteration % 14)), rng.u8(1..=1 << (iteration % 8)));
        Vec::from_iter((0..len).map(|_| rng.u8(..alphabet_size)))
    }));
    let long_string = strings[..100].concat().repeat(40);
    assert!(long_string.len() > 2 << 20);
    let mut writer = RdbWriter::new(Vec::new(), RdbVersion(12), WRITE_OPTIONS).unwrap();
    for value in strings.iter().chain([&long_string]) {
        writer.write_entry(0, &Entry::new(b"k", ValueType::String, value, None), AccessStats::default()).unwrap();
    }
    let file = writer.finish().unwrap();
    assert!(file.len() < long_string.len());
    let entries = read_entries(&file, true).unwrap();
    assert!(entries.iter().map(|entry| string::get_bytes(entry).as_slice()).eq(strings.iter().chain([&long_string])));
}

/// Every accepted value must be valid: it can be iterated, encoded, and decoded again to an equivalent value.
#[test]
fn mutated_files_are_rejected_or_decode_to_valid_values() {
    let (mut rng, mut accepted_count, limits) = (Rng::with_seed(2), 0, get_default_limits());
    let mut original_files =
        Vec::from_iter(LEGACY_ENCODINGS.iter().map(|(legacy_value, _)| build_file_with_value(legacy_value)));
    original_files.extend(FIXTURE_FILES.repeat(3).into_iter().map(<[u8]>::to_vec));
    for _ in 0..6000 {
        let mut file = original_files[rng.usize(..original_files.len())].clone();
        for _ in 0..rng.usize(1..4) {
            let offset = rng.usize(9..file.len());
            match rng.u8(..6) {
                0 => _ = file.remove(offset),
                1 => _ = file.splice(offset..=offset, [0x81].into_iter().chain([rng.u8(0xfe..); 8])),
                2 => file[offset] ^= 1 << rng.u8(..8),
                3 => file[offset] = file[rng.usize(..file.len())],
                _ => file[offset] = rng.u8(..),
            }
        }
        for record in RdbReader::new(&file[..], limits, false).unwrap().flatten() {
            if let RdbRecord::Key { entry, .. } = record {
                let payload = payload::dump_value(&entry, false);
                let restored_entry = payload::restore_value(&payload, entry.key(), None, limits).unwrap();
                assert_eq!(payload::dump_value(&restored_entry, false).len(), payload.len());
                accepted_count += 1;
            }
        }
    }
    assert!(accepted_count > 6000);
}
