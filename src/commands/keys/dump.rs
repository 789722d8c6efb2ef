//! DUMP and RESTORE: serialization of a value to a payload that another server can load.

use crate::commands::expiry_options::build_invalid_expire_error;
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::persistence::rdb::payload;
use crate::protocol::Reply;
use crate::rdb::RdbErrorKind;
use crate::rdb::{opcode, tag};
use crate::store::{BYTES_PER_WORK_UNIT, EncodingLimits, Entry, Event, EventClass, Key, NEVER, ValueType};

/// The number of bytes that compression processes in one unit of work.
const COMPRESSED_BYTES_PER_WORK_UNIT: usize = 32;
/// The size of the part of a collection's payload that RESTORE decodes in one unit of work.
const PAYLOAD_BYTES_PER_WORK_UNIT: usize = 2;

const RESTORE_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "OW update")];
const RESTORE_USAGE: &str = "key ttl payload [REPLACE] [ABSTTL] [IDLETIME seconds] [FREQ frequency]";

pub const COMMANDS: &[Command] = &[
    Command::new("dump", 2, execute_dump)
        .flags("readonly")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .tips("nondeterministic_output")
        .doc("key", "Returns a key's value as a payload for RESTORE."),
    Command::new("restore", -4, execute_restore)
        .flags("write denyoom")
        .acl("keyspace dangerous")
        .keys(RESTORE_KEY_SPECS)
        .doc(RESTORE_USAGE, "Creates a key from a DUMP payload."),
    Command::new("restore-asking", -4, execute_restore)
        .flags("write denyoom asking")
        .acl("keyspace dangerous")
        .keys(RESTORE_KEY_SPECS)
        .doc(RESTORE_USAGE, "The variant of RESTORE that MIGRATE sends between cluster nodes."),
];

fn execute_dump(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (compression, limit) = (cx.config().rdbcompression, cx.inline_limit());
    let Some(entry) = cx.engine.keyspace.lookup_read(cx.db, args.get_key(1)) else {
        reply.write_null();
        return Ok(());
    };
    limit.check_read(match entry.value_type() {
        ValueType::String => entry.get_value_length() / COMPRESSED_BYTES_PER_WORK_UNIT,
        _ => entry
            .estimate_work(entry.get_value_length())
            .saturating_mul(BYTES_PER_WORK_UNIT / COMPRESSED_BYTES_PER_WORK_UNIT),
    })?;
    let entry = entry.to_serializable(cx.db);
    reply.write_generated_bulk(|sink| payload::write_value(&entry, compression, sink).map(drop));
    Ok(())
}

#[derive(Default)]
struct RestoreOptions {
    replace: bool,
    is_absolute_ttl: bool,
    idle_seconds: Option<u64>,
    frequency: Option<u8>,
}

impl RestoreOptions {
    fn parse(args: &Args) -> Result<Self> {
        let (mut options, mut index) = (Self::default(), 4);
        while index < args.len() {
            let has_value = index + 1 < args.len();
            if args.is_keyword(index, "replace") {
                options.replace = true;
            } else if args.is_keyword(index, "absttl") {
                options.is_absolute_ttl = true;
            } else if args.is_keyword(index, "idletime") && has_value && options.frequency.is_none() {
                index += 1;
                let range_error = Error::new("ERR Invalid IDLETIME value, must be >= 0");
                options.idle_seconds = Some(args.parse_integer(index)?.try_into().or(Err(range_error))?);
            } else if args.is_keyword(index, "freq") && has_value && options.idle_seconds.is_none() {
                index += 1;
                let range_error = Error::new("ERR Invalid FREQ value, must be >= 0 and <= 255");
                options.frequency = Some(args.parse_integer(index)?.try_into().or(Err(range_error))?);
            } else {
                return Err(Error::SYNTAX);
            }
            index += 1;
        }
        Ok(options)
    }
}

fn execute_restore(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (key_name, options) = (args.get_key(1), RestoreOptions::parse(args)?);
    if !options.replace && cx.engine.keyspace.check_key_exists(cx.db, key_name) {
        return Err(Error::new("BUSYKEY Target key name already exists."));
    }
    let expires_at = match args.parse_integer(2)? {
        ..0 => return Err(Error::new("ERR Invalid TTL value, must be >= 0")),
        0 => None,
        ttl => Some(
            ttl.checked_add(if options.is_absolute_ttl { 0 } else { cx.now() })
                .ok_or_else(|| build_invalid_expire_error(args))?,
        ),
    };
    match args[3].first() {
        // Only the main thread can call a module, and any type can follow key metadata.
        Some(&(tag::MODULE | opcode::KEY_METADATA_OR_SLOT_IMPORT)) => {}
        Some(&tag::STRING) => {
            cx.inline_limit().check_write(payload::get_string_len(&args[3]) / COMPRESSED_BYTES_PER_WORK_UNIT)?
        }
        _ => cx.inline_limit().check_write(args[3].len() / PAYLOAD_BYTES_PER_WORK_UNIT)?,
    }
    let mut entry =
        payload::restore_value(args.at(3), key_name.bytes, expires_at, EncodingLimits::from_config(cx.config()))
            .map_err(to_restore_error)?;
    crate::modules::deserialize_entry(cx.db, &mut entry).or(Err(Error::new("ERR Bad data format")))?;
    reply.write_ok();
    if expires_at.is_some_and(|expires_at| cx.engine.keyspace.is_already_expired(expires_at)) {
        if cx.lookup_write(key_name).delete_key() {
            cx.propagate_delete(key_name);
        }
        cx.engine.keyspace.stats.expired_keys += 1;
        return Ok(());
    }
    if cx.is_propagation_enabled() {
        let is_relative = expires_at.is_some() && !options.is_absolute_ttl;
        propagate_restore(cx, &entry, args.iter_from(4).chain(is_relative.then_some(&b"ABSTTL"[..])));
    }
    let mut key = cx.lookup_write(key_name);
    key.set_entry(entry);
    key.signal_modified(Event::new(EventClass::GENERIC, "restore"));
    key.set_lru_or_lfu(options.idle_seconds.or(Some(0)), options.frequency);
    Ok(())
}

fn to_restore_error(error: RdbErrorKind) -> Error {
    match error {
        RdbErrorKind::UnsupportedVersion(_) | RdbErrorKind::ChecksumMismatch => {
            Error::new("ERR DUMP payload version or checksum are wrong")
        }
        RdbErrorKind::Unsupported(_) => format!("ERR Bad data format: {error}").into(),
        _ => Error::new("ERR Bad data format"),
    }
}

/// Propagates the current value of `key` (as RESTORE, or DEL) instead of the executing command. For commands that not
/// every Redis or Valkey version supports.
pub fn propagate_key_value(cx: &mut Context, key: Key) {
    match cx.engine.keyspace.peek_entry(cx.db, key).filter(|_| cx.is_propagation_enabled()).map(Entry::clone_shallow) {
        Some(entry) => propagate_restore(cx, &entry, [&b"REPLACE"[..], b"ABSTTL"].into_iter()),
        None => cx.propagate_as(|writer| writer.arg("DEL").arg(key)),
    }
}

/// Propagates `entry` as RESTORE with `options`, which must include ABSTTL if the key has a TTL.
///
/// Redis and Valkey reject each other's payloads and share no encoding for member TTLs, so the value is re-encoded in a
/// portable format and the member TTLs follow as commands, such as HPEXPIREAT.
pub fn propagate_restore<'a>(cx: &mut Context, entry: &Entry, options: impl Iterator<Item = &'a [u8]>) {
    let payload = payload::dump_portable_value(&entry.to_serializable(cx.db), cx.config().rdbcompression);
    let expires_at = entry.expires_at().unwrap_or(0);
    cx.propagate_as(|writer| writer.arg("RESTORE").arg(entry.key()).arg(expires_at).arg(payload).args(options));
    if let Some(expiry) = &entry.descriptor().member_expiry
        && entry.min_member_expires_at() != NEVER
    {
        (expiry.visit_expiry_times)(entry, &mut |member, expires_at| {
            cx.propagate_as(|writer| {
                let writer = writer.arg(expiry.expire_command).arg(entry.key()).arg(expires_at);
                writer.args([expiry.members_keyword, "1"]).arg(member)
            })
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::testing::{Harness, START_TIME_MS};
    use crate::store::Key;

    /// Returns the DUMP payload of `key`, quoted for an inline command.
    fn get_quoted_payload(server: &Harness, key: &str) -> String {
        let payload =
            payload::dump_value(server.engine.keyspace.peek_entry(0, Key::new(key.as_bytes())).unwrap(), true);
        format!("\"{}\"", String::from_iter(payload.iter().map(|byte| format!("\\x{byte:02x}"))))
    }

    #[test]
    fn restore_validates_arguments_before_modifying_key() {
        let mut server = Harness::new();
        server.run_command("SET k v");
        let payload = get_quoted_payload(&server, "k");
        server.assert_replies(&[
            ("DUMP missing", "nil"),
            ("RESTORE k x junk", "-BUSYKEY Target key name already exists."),
            ("RESTORE k -1 junk REPLACE", "-ERR Invalid TTL value, must be >= 0"),
            ("RESTORE k 0 junk REPLACE", "-ERR DUMP payload version or checksum are wrong"),
            ("RESTORE k 0 junk IDLETIME -1", "-ERR Invalid IDLETIME value, must be >= 0"),
            ("RESTORE k 0 junk FREQ 256", "-ERR Invalid FREQ value, must be >= 0 and <= 255"),
            ("RESTORE k 0 junk FREQ 1 IDLETIME 1", "-ERR syntax error"),
            ("GET k", "v"),
            (&format!("RESTORE idle 50 {payload} IDLETIME 1000"), "+OK"),
            ("OBJECT IDLETIME idle", ":1000"),
            ("PTTL idle", ":50"),
            (&format!("RESTORE far {} {payload}", i64::MAX), "-ERR invalid expire time in 'restore' command"),
            (&format!("RESTORE far {} {payload} ABSTTL IDLETIME {0}", i64::MAX), "+OK"),
            ("GET far", "v"),
        ]);
    }

    #[test]
    fn large_values_survive_dump_and_restore() {
        let mut server = Harness::new();
        let pairs = String::from_iter((0..600).map(|number| format!(" {} m{number}", number % 7)));
        let fields = String::from_iter((0..600).map(|number| format!(" f{number} v")));
        for command in [format!("SADD s {pairs}"), format!("ZADD z {pairs}"), format!("HSET h {fields}")] {
            server.run_command(&command);
        }
        server.assert_replies(&[("HPEXPIRE h 70 FIELDS 1 f5", "[:1]")]);
        for (key, query) in
            [("s", "SORT s ALPHA"), ("z", "ZRANGE z 0 -1 WITHSCORES"), ("h", "HPTTL h FIELDS 2 f5 f599")]
        {
            let entry = server.engine.keyspace.peek_entry(0, Key::new(key.as_bytes())).unwrap();
            let (payload, mut expected) = (payload::dump_value(entry, true), Reply::default());
            expected.write_bulk(&payload);
            server.send_command(0, &["DUMP", key]);
            assert_eq!(server.take_output_bytes(0), expected.to_vec());
            let queries = [query.to_owned(), format!("OBJECT ENCODING {key}")];
            let expected_replies = queries.each_ref().map(|query| server.run_command(query));
            server.send_command(0, &[b"RESTORE", key.as_bytes(), b"0", &payload, b"REPLACE"]);
            assert_eq!(server.take_output(0), "+OK");
            assert_eq!(queries.each_ref().map(|query| server.run_command(query)), expected_replies);
        }
        server.advance_clock(71);
        server.run_active_expiry();
        server.assert_replies(&[("HLEN h", ":599")]);
    }

    #[test]
    fn restore_with_past_expiry_time_only_deletes() {
        let mut server = Harness::new();
        server.run_command("SET k v");
        let restore = format!("RESTORE k 1 {} ABSTTL REPLACE", get_quoted_payload(&server, "k"));
        server.assert_replies(&[(&restore, "+OK"), (&restore, "+OK"), ("DBSIZE", ":0")]);
        assert_eq!(server.take_propagated(), ["SET k v", "UNLINK k"]);
    }

    #[test]
    fn restore_propagates_absolute_expiry_and_field_ttls_as_commands() {
        let mut server = Harness::new();
        server.assert_replies(&[("HSET h a 1 b 2", ":2"), ("HPEXPIRE h 70 FIELDS 1 b", "[:1]")]);
        let restore = format!("RESTORE copy 500 {}", get_quoted_payload(&server, "h"));
        server.take_propagated();
        server.assert_replies(&[(&restore, "+OK"), ("HPTTL copy FIELDS 2 a b", "[:-1, :70]")]);
        let propagated_commands = server.take_propagated();
        assert!(
            propagated_commands[1].starts_with(&format!("RESTORE copy {} \x04", START_TIME_MS + 500)),
            "{propagated_commands:?}"
        );
        assert_eq!(
            propagated_commands[2..],
            [format!("HPEXPIREAT copy {} FIELDS 1 b", START_TIME_MS + 70), "EXEC".into()]
        );
        server.advance_clock(71);
        server.run_active_expiry();
        server.assert_replies(&[("HLEN copy", ":1")]);
    }
}
