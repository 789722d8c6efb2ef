//! Checks that the generic commands and features work for a type that only registers its descriptor.

use crate::commands::family::CommandFamily;
use crate::commands::testing::Harness;
use crate::config::Config;
use crate::persistence::rdb::{RdbReader, RdbRecord, RdbWriter, WriteOptions};
use crate::rdb::RdbVersion;
use crate::rdb::tag;
use crate::store::module_value::ModuleTypeId;
use crate::store::{EncodingLimits, Event, Key};

const WRONG_TYPE_ERROR: &str = "-WRONGTYPE Operation against a key holding the wrong kind of value";

/// Returns a server with the example commands, whose key `k` holds the integers 1 and 2.
fn start_server() -> Harness {
    let mut server = Harness::new();
    let commands = super::FAMILIES.iter().flat_map(CommandFamily::split_handlers).map(|(command, _)| command);
    assert!(server.engine.add_commands(&Vec::from_iter(commands)));
    server.assert_replies(&[("EXAMPLE.PUSH k 1", ":1"), ("EXAMPLE.PUSH k 2", ":2")]);
    server
}

fn dump_key(server: &mut Harness, key: &str) -> Vec<u8> {
    server.send_command(0, &["DUMP", key]);
    let reply = server.take_output_bytes(0);
    reply[memchr::memchr(b'\n', &reply).unwrap() + 1..reply.len() - 2].to_vec()
}

fn restore_key(server: &mut Harness, key: &str, payload: &[u8]) -> String {
    server.send_command(0, &[b"RESTORE", key.as_bytes(), b"0", payload]);
    server.take_output(0)
}

/// Returns a DUMP payload without a checksum, whose module data is `items`.
fn build_payload(encoding_version: i32, items: &[u8]) -> Vec<u8> {
    let id = ModuleTypeId::new(b"example-t", encoding_version).unwrap();
    [&[tag::MODULE, 0x81][..], &id.0.to_be_bytes(), items, b"\x0b\0", &[0; 8]].concat()
}

#[test]
fn type_scan_and_object_report_the_type() {
    start_server().assert_replies(&[
        ("SET string v", "+OK"),
        ("TYPE k", "+example"),
        ("OBJECT ENCODING k", "vector"),
        ("SCAN 0 COUNT 1000 TYPE example", "[0, [k]]"),
        ("SCAN 0 COUNT 1000 TYPE string", "[0, [string]]"),
    ]);
}

#[test]
fn commands_of_other_types_reply_wrongtype() {
    start_server().assert_replies(&[
        ("GET k", WRONG_TYPE_ERROR),
        ("LPUSH k a", WRONG_TYPE_ERROR),
        ("XADD k * a b", WRONG_TYPE_ERROR),
        ("SET k v", "+OK"),
        ("TYPE k", "+string"),
        ("EXAMPLE.GET k", WRONG_TYPE_ERROR),
        ("EXAMPLE.PUSH k 1", WRONG_TYPE_ERROR),
        ("EXAMPLE.POP k", WRONG_TYPE_ERROR),
    ]);
}

#[test]
fn copy_is_independent_and_rename_keeps_value_and_ttl() {
    start_server().assert_replies(&[
        ("EXPIRE k 100", ":1"),
        ("COPY k copy", ":1"),
        ("EXAMPLE.POP copy", "2"),
        ("RENAME k renamed", "+OK"),
        ("EXAMPLE.GET renamed", "[1, 2]"),
        ("EXAMPLE.GET copy", "[1]"),
        ("TTL renamed", ":100"),
    ]);
}

#[test]
fn dump_uses_the_module_format_and_restore_reads_it() {
    let mut server = start_server();
    let (payload, expected) = (dump_key(&mut server, "k"), build_payload(1, b"\x02\x02\x02\x01\x02\x02\0"));
    assert_eq!(payload[..payload.len() - 8], expected[..expected.len() - 8]);
    assert_eq!(restore_key(&mut server, "restored", &payload), "+OK");
    server.assert_replies(&[("TYPE restored", "+example"), ("EXAMPLE.GET restored", "[1, 2]")]);
}

#[test]
fn restore_rejects_malformed_items_and_later_encoding_versions() {
    let mut server = start_server();
    // A missing item, an extra item, and an empty stack.
    for items in [&b"\x02\x02\x02\x01\0"[..], b"\x02\x01\x02\x01\x02\x02\0", b"\x02\0\0"] {
        assert_eq!(restore_key(&mut server, "new", &build_payload(1, items)), "-ERR Bad data format");
    }
    assert_eq!(
        restore_key(&mut server, "new", &build_payload(2, b"\x02\x01\x02\x01\0")),
        "-ERR Bad data format: ternkv cannot load a value of the module type example-t"
    );
}

#[test]
fn value_and_ttl_survive_an_rdb_round_trip() {
    let mut server = start_server();
    server.run_command("EXPIRE k 100");
    let options = WriteOptions { is_compression_enabled: true, is_checksum_enabled: true };
    let mut writer = RdbWriter::new(Vec::new(), RdbVersion::PORTABLE, options).unwrap();
    writer.write_entry(0, server.engine.keyspace.peek_entry(0, Key::new(b"k")).unwrap(), Default::default()).unwrap();
    let file = writer.finish().unwrap();

    server.run_command("FLUSHALL");
    for record in RdbReader::new(&file[..], EncodingLimits::from_config(&Config::default()), true).unwrap() {
        let RdbRecord::Key { db, entry, .. } = record.unwrap() else { panic!("the file has only a key") };
        assert_eq!(entry.get_value_length(), 2);
        server.engine.keyspace.lookup_write(db, Key::new(b"k")).store_result(entry, Event::UNNAMED);
    }
    server.assert_replies(&[("EXAMPLE.GET k", "[1, 2]"), ("TTL k", ":100")]);
}

#[test]
fn digest_depends_on_the_type_and_the_value() {
    let mut server = start_server();
    server.assert_replies(&[("COPY k equal", ":1"), ("EXAMPLE.PUSH other 1", ":1"), ("RPUSH list 1 2", ":2")]);
    let [digest, equal_digest, other_digest, list_digest] =
        ["k", "equal", "other", "list"].map(|key| server.run_command(&format!("DEBUG DIGEST-VALUE {key}")));
    assert!(digest == equal_digest && digest != other_digest && digest != list_digest);
}

#[test]
fn memory_usage_includes_the_object() {
    let mut server = start_server();
    (0..1000).for_each(|integer| _ = server.run_command(&format!("EXAMPLE.PUSH k {integer}")));
    assert!(server.run_command("MEMORY USAGE k")[1..].parse::<usize>().unwrap() > 1000 * size_of::<u64>());
}

#[test]
fn events_are_published_in_the_event_class_and_an_empty_value_is_deleted() {
    let mut server = start_server();
    let subscriber = server.connect_client();
    server.run_command_as(subscriber, "SUBSCRIBE __keyspace@0__:k");
    server.assert_replies(&[("CONFIG SET notify-keyspace-events Kg", "+OK"), ("EXAMPLE.POP k", "2")]);
    assert_eq!(server.take_output(subscriber), "");
    server.assert_replies(&[
        ("CONFIG SET notify-keyspace-events Kgd", "+OK"),
        ("EXAMPLE.POP k", "1"),
        ("EXISTS k", ":0"),
    ]);
    assert_eq!(
        server.take_output(subscriber),
        "[message, __keyspace@0__:k, example.pop] | [message, __keyspace@0__:k, del]"
    );
}

#[test]
fn acl_category_is_listed_reported_and_enforced() {
    let mut server = start_server();
    assert!(server.run_command("ACL CAT").starts_with(
        "[keyspace, read, write, set, sortedset, list, hash, string, array, bitmap, hyperloglog, geo, stream, pubsub, \
         admin, fast, slow, blocking, dangerous, connection, transaction, scripting, "
    ));
    assert!(server.run_command("ACL CAT").ends_with(", example]"));
    assert!(server.run_command("COMMAND INFO example.get").contains("[+@read, +@slow, +@example]"));
    server.assert_replies(&[
        ("ACL CAT example", "[example.push, example.pop, example.get]"),
        ("ACL SETUSER user on nopass ~* +@example", "+OK"),
    ]);
    assert!(server.run_command("ACL LIST").contains("-@all +@example"));
    server.assert_replies(&[("AUTH user password", "+OK"), ("EXAMPLE.GET k", "[1, 2]")]);
    assert!(server.run_command("TYPE k").starts_with("-NOPERM"));
}
