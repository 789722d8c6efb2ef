//! Read-only hash commands.

use crate::commands::fields;
use crate::commands::sampling::SampleRequest;
use crate::commands::scan::{self, ScanTarget};
use crate::engine::{Args, Command, Context, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::fields::Field;
use crate::store::hash::{HashRef, HashType};

pub const READ_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RO access")];
const METADATA_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RO")];

pub const COMMANDS: &[Command] = &[
    Command::new("hget", 3, execute_hget)
        .flags("readonly fast")
        .acl("hash")
        .keys(READ_KEY_SPECS)
        .members(2, 0)
        .doc("key field", "Returns the value of a field."),
    Command::new("hmget", -3, execute_hmget)
        .flags("readonly fast")
        .acl("hash")
        .keys(READ_KEY_SPECS)
        .members(2, 1)
        .doc("key field [field ...]", "Returns the values of several fields."),
    Command::new("hexists", 3, execute_hexists)
        .flags("readonly fast")
        .acl("hash")
        .keys(METADATA_KEY_SPECS)
        .members(2, 0)
        .doc("key field", "Checks whether a hash has a field."),
    Command::new("hstrlen", 3, execute_hstrlen)
        .flags("readonly fast")
        .acl("hash")
        .keys(METADATA_KEY_SPECS)
        .members(2, 0)
        .doc("key field", "Returns the length of a field's value in bytes."),
    Command::new("hlen", 2, execute_hlen)
        .flags("readonly fast")
        .acl("hash")
        .keys(METADATA_KEY_SPECS)
        .doc("key", "Counts the fields of a hash."),
    with_listing_flags(Command::new("hgetall", 2, execute_hgetall))
        .doc("key", "Lists the fields of a hash with their values."),
    with_listing_flags(Command::new("hkeys", 2, execute_hkeys)).doc("key", "Lists the names of a hash's fields."),
    with_listing_flags(Command::new("hvals", 2, execute_hvals)).doc("key", "Lists the values of a hash's fields."),
    Command::new("hscan", -3, execute_hscan)
        .flags("readonly")
        .acl("hash")
        .keys(READ_KEY_SPECS)
        .tips("nondeterministic_output")
        .doc(
            "key cursor [MATCH pattern] [COUNT count] [NOVALUES]",
            "Scans the fields of a hash incrementally with a cursor.",
        ),
    Command::new("hrandfield", -2, execute_hrandfield)
        .flags("readonly")
        .acl("hash")
        .keys(READ_KEY_SPECS)
        .tips("nondeterministic_output")
        .doc("key [count [WITHVALUES]]", "Returns random fields. With a negative count they may repeat."),
];

const fn with_listing_flags(command: Command) -> Command {
    command.flags("readonly").acl("hash").keys(READ_KEY_SPECS).tips("nondeterministic_output_order")
}

/// Looks up the hash at argument 1.
#[inline(always)]
fn read_hash<'a>(cx: &'a mut Context, args: &Args) -> Result<Option<HashRef<'a>>> {
    let expiry_cutoff = cx.engine.keyspace.get_expiry_cutoff();
    Ok(cx.lookup_read(args.get_key(1), ValueType::Hash)?.map(|entry| HashRef::new(entry, expiry_cutoff)))
}

/// Calls `visit` with the value of the field at argument 2, and then deletes that field if it has expired.
#[inline(always)]
fn visit_value(cx: &mut Context, args: &Args, visit: impl FnOnce(Option<&[u8]>)) -> Result {
    let (hash, name) = (read_hash(cx, args)?, args.get_key(2));
    let field = hash.and_then(|hash| hash.get(name));
    visit(field.map(|field| field.value));
    if field.is_none() && hash.is_some_and(HashRef::may_have_expired_fields) {
        cx.engine.keyspace.expire_member::<HashType>(cx.db, args.get_key(1), name);
    }
    Ok(())
}

fn execute_hget(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    visit_value(cx, args, |value| reply.write_optional_bulk(value))
}

fn execute_hmget(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (hash, names) = (read_hash(cx, args)?, args.get_keys(2..args.len()));
    reply.write_array_len(names.len());
    for name in names.clone() {
        reply.write_optional_bulk(hash.and_then(|hash| hash.get(name)).map(|field| field.value));
    }
    if hash.is_some_and(HashRef::may_have_expired_fields) {
        cx.engine.keyspace.expire_named_members::<HashType>(cx.db, args.get_key(1), names);
    }
    Ok(())
}

fn execute_hexists(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    visit_value(cx, args, |value| reply.write_integer(value.is_some().into()))
}

fn execute_hstrlen(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    visit_value(cx, args, |value| reply.write_count(value.map_or(0, <[u8]>::len)))
}

fn execute_hlen(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(read_hash(cx, args)?.map_or(0, HashRef::len));
    Ok(())
}

fn execute_hgetall(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_all_fields(cx, args, reply, Reply::write_map_len, |reply, field| {
        reply.write_bulk(field.name);
        reply.write_bulk(field.value);
    })
}

fn execute_hkeys(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_all_fields(cx, args, reply, Reply::write_array_len, |reply, field| reply.write_bulk(field.name))
}

fn execute_hvals(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_all_fields(cx, args, reply, Reply::write_array_len, |reply, field| reply.write_bulk(field.value))
}

#[inline]
fn write_all_fields(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    write_header: fn(&mut Reply, usize),
    write_field: impl Fn(&mut Reply, Field),
) -> Result {
    let limit = cx.inline_limit();
    let Some(hash) = read_hash(cx, args)? else {
        write_header(reply, 0);
        return Ok(());
    };
    limit.check_read(hash.estimate_work(hash.len()))?;
    write_header(reply, hash.count_live_fields());
    reply.write_elements(hash.iter(), write_field);
    Ok(())
}

fn execute_hscan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (cursor, limit) = (scan::parse_cursor(args, 2)?, cx.inline_limit());
    let Some(hash) = read_hash(cx, args)? else { return scan::write_empty_reply(reply) };
    let options = scan::ScanOptions::parse(args, ScanTarget::Fields)?;
    limit.check_read(hash.estimate_work(options.count.min(hash.len())))?;
    let (cursor, mut fields) = hash.scan(cursor, options.count);
    fields.retain(|field| options.matches(field.name));
    scan::write_reply_header(reply, cursor);
    reply.write_array_len(fields.len() * if options.with_values { 2 } else { 1 });
    reply.write_elements(fields, |reply, field| {
        reply.write_bulk(field.name);
        if options.with_values {
            reply.write_bulk(field.value);
        }
    });
    Ok(())
}

fn execute_hrandfield(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let sample = SampleRequest::parse(args, Some("withvalues"))?;
    let (mut rng, limit) = (cx.engine.keyspace.rng.fork(), cx.inline_limit());
    let mut hash = read_hash(cx, args)?;
    if hash.is_some_and(HashRef::may_have_expired_fields) {
        hash = fields::sampling::expire_some_fields(cx, args.get_key(1));
    }
    fields::sampling::write_sample(hash, sample, limit, &mut rng, reply)
}
