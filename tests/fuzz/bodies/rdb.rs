//! Fuzzes the RDB reader: any decoded value must survive DUMP and RESTORE, and be usable by commands.

use crate::commands::testing::Harness;
use crate::config::Config;
use crate::persistence::rdb::{RdbReader, RdbRecord, payload};
use crate::store::{EncodingLimits, ValueType};

pub const TARGET: super::FuzzTarget = super::FuzzTarget { run_input, build_seeds };

/// The parts of a stream refer to each other, so it has the most invariants to violate.
const STREAM_COMMANDS: &[&str] = &[
    "XINFO STREAM s FULL",
    "XREVRANGE s + -",
    "XAUTOCLAIM s g other 0 0",
    "XREADGROUP GROUP g c STREAMS s >",
    "XADD s MAXLEN 1 * a b",
    "XINFO GROUPS s",
    "XADD s IDMP p one * a b",
    "XADD s IDMPAUTO q * a b",
    "XCFGSET s IDMP-MAXSIZE 1",
];

const ARRAY_COMMANDS: &[&str] = &[
    "ARSCAN s 18446744073709551614 0",
    "AROP s 0 18446744073709551614 SUM",
    "ARLASTITEMS s 10",
    "ARINSERT s a",
    "ARDELRANGE s 1 2",
    "ARRING s 4 a",
    "ARINFO s FULL",
];

const BITMAP_COMMANDS: &[&str] = &[
    "BITCOUNT s 1 -2 BIT",
    "BITPOS s 0 1",
    "BITRANGEINTARRAY s 0 -1 LIMIT 5",
    "BITRANGEINTARRAY s 0 -1 ZEROS LIMIT 5",
    "BITFIELD s INCRBY i64 65500 1",
    "BITOP ONE other s s",
];

const PATH_HASH_COMMANDS: &[&str] = &[
    "PHPATHSCAN s 1:61",
    "PHPREFIXES s abc WITHVALUES",
    "PHSET s ab FIELDS 1 f v",
    "PHDEL s a f g",
    "PHPATHDEL s ab WITHSUBPATHS",
];

const VOLATILE_SET_COMMANDS: &[&str] =
    &["SPTTL s MEMBERS 2 a b", "SRANDMEMBER s -3", "SUNIONSTORE other s s", "SADDEX s EX 9 MEMBERS 2 a x", "SPOP s 2"];

fn build_seeds() -> Vec<Vec<u8>> {
    vec![
        include_bytes!("../../fixtures/redis-14.rdb").into(),
        include_bytes!("../../fixtures/redis-17-producers.rdb").into(),
        include_bytes!("../../fixtures/redis-17-arrays.rdb").into(),
        include_bytes!("../../fixtures/redis-17-bitmaps.rdb").into(),
        include_bytes!("../../fixtures/redis-17-member-ttls.rdb").into(),
        include_bytes!("../../fixtures/valkey-80.rdb").into(),
        include_bytes!("../../fixtures/valkey-81-path-hashes.rdb").into(),
        include_bytes!("../../fixtures/valkey-81-lz4.rdb").into(),
        include_bytes!("../../fixtures/valkey-81-zstd.rdb").into(),
        include_bytes!("../../fixtures/redis-17-templates.rdb").into(),
        include_bytes!("../../fixtures/ternkv-11.rdb").into(),
        include_bytes!("../../fixtures/ternkv-12.rdb").into(),
    ]
}

fn run_input(input: &[u8]) {
    let limits = EncodingLimits::from_config(&Config::default());
    // The checksum is not verified, since no mutated input would pass.
    let Ok(reader) = RdbReader::new(input, limits, false) else { return };
    for record in reader.map_while(Result::ok) {
        let RdbRecord::Key { entry, .. } = record else { continue };
        let dump_payload = payload::dump_value(&entry, true);
        assert_eq!(
            payload::restore_value(&dump_payload, entry.key(), None, limits).unwrap().value_type(),
            entry.value_type()
        );
        let commands = match entry.value_type() {
            ValueType::Stream => STREAM_COMMANDS,
            ValueType::Array => ARRAY_COMMANDS,
            ValueType::Bitmap => BITMAP_COMMANDS,
            ValueType::PathHash => PATH_HASH_COMMANDS,
            ValueType::Set if entry.encoding_flag() => VOLATILE_SET_COMMANDS,
            _ => continue,
        };
        let mut server = Harness::new();
        server.send_command(0, &[&b"RESTORE"[..], b"s", b"0", &dump_payload]);
        assert_eq!(server.take_output(0), "+OK");
        commands.iter().for_each(|line| _ = server.run_command(line));
    }
}
