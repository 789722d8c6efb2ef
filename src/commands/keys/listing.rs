//! Key enumeration: KEYS, SCAN and RANDOMKEY.

use crate::commands::scan::{self, ScanTarget};
use crate::engine::{Args, Command, Context, Result, ScanScope};
use crate::protocol::{Reply, ToBulk, glob};
use crate::store::{Entry, ExpiryMode, Key, Keyspace};

pub const COMMANDS: &[Command] = &[
    Command::new("keys", 2, execute_keys)
        .flags("readonly")
        .acl("keyspace dangerous")
        .tips("request_policy:all_shards nondeterministic_output_order")
        .doc("pattern", "Returns every key that matches a pattern."),
    Command::new("scan", -2, execute_scan)
        .flags("readonly")
        .acl("keyspace")
        .tips("nondeterministic_output request_policy:special response_policy:special")
        .doc(
            "cursor [MATCH pattern] [COUNT count] [TYPE type]",
            "Returns a batch of keys and the cursor for the next batch.",
        ),
    Command::new("randomkey", 1, execute_randomkey)
        .flags("readonly")
        .acl("keyspace")
        .tips("request_policy:all_shards response_policy:special nondeterministic_output")
        .doc("", "Returns a key at random."),
];

/// Enough that SCAN with a typical COUNT does not reallocate its batch.
const INITIAL_BATCH_CAPACITY: usize = 64;

/// Number of expired keys that RANDOMKEY skips when it may not delete them. After that it returns an expired key.
const MAX_EXPIRED_KEY_RETRIES: usize = 100;

/// The work of finding and deleting an expired key, relative to reading an element.
const EXPIRY_WORK: usize = 32;

/// Returns true if the current command may delete the expired keys that it enumerates.
fn may_delete_expired_keys(cx: &Context) -> bool {
    cx.engine.keyspace.expiry_mode == ExpiryMode::Remove
        && (cx.config().lazyexpire_nested_arbitrary_keys || !cx.is_nested())
}

/// Deletes an expired key found during enumeration, by looking it up, if that is allowed.
///
/// Such keys are unrelated, so the deletions are not propagated as one transaction, which could span cluster slots.
fn delete_expired_key(cx: &mut Context, key: &[u8]) {
    if !may_delete_expired_keys(cx) {
        return;
    }
    cx.engine.keyspace.check_key_exists(cx.db, Key::new(key));
    if !cx.is_nested() {
        cx.engine.keyspace.change_log.end_command();
    }
}

fn execute_keys(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (keyspace, pattern) = (&cx.engine.keyspace, &args[1]);
    if glob::is_literal(pattern) {
        let entry = keyspace.peek_entry(cx.db, Key::new(pattern)).filter(|_| !keyspace.is_key_hidden(pattern));
        reply.write_bulk_array(entry.map(Entry::key));
        return Ok(());
    }
    cx.inline_limit().check_read(keyspace.databases()[cx.db].table().len())?;
    let (_, keys) = cx.scan_keyspace(ScanScope::for_keys(cx.db, pattern), |_, _, _| ())?;
    reply.write_bulk_array_in_chunks(keys.iter().map(|(entry, ())| entry.key()));
    Ok(())
}

fn execute_scan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let cursor = scan::parse_cursor(args, 1)?;
    let options = scan::ScanOptions::parse(args, ScanTarget::Keys)?;
    let keyspace = &cx.engine.keyspace;
    // A job could not name the type of a module value.
    if options.type_name.is_none() || cx.engine.post_command_hook.is_none() {
        cx.inline_limit().check_read(options.count.min(keyspace.databases()[cx.db].table().len()))?;
    }
    if reply.is_streamed() {
        let (includes_values, cursor_and_count) = (options.type_name.is_some(), Some((cursor, options.count)));
        let scope = ScanScope { includes_values, cursor_and_count, ..ScanScope::for_keys(cx.db, b"*") };
        let (cursor, mut keys) = cx.scan_keyspace(scope, |_, entry, _| is_selected(&options, entry))?;
        keys.retain(|&(_, is_selected)| is_selected);
        scan::write_reply_header(reply, cursor);
        reply.write_bulk_array_in_chunks(keys.iter().map(|(entry, _)| entry.key()));
        return Ok(());
    }
    let db = cx.db;
    write_key_batch(cx, &options, reply, |keyspace, batch| {
        keyspace.scan_visible_keys(db, cursor, options.count, |_, entry| batch.push(entry))
    });
    Ok(())
}

fn is_selected(options: &scan::ScanOptions, entry: &Entry) -> bool {
    let has_type = |type_name: &[u8]| type_name.eq_ignore_ascii_case(entry.type_name().as_bytes());
    options.type_name.is_none_or(has_type) && options.matches(entry.key())
}

/// Writes a SCAN reply with the cursor that `collect_entries` returns, and those of its entries that `options` select.
#[inline]
pub fn write_key_batch<C: ToBulk>(
    cx: &mut Context,
    options: &scan::ScanOptions,
    reply: &mut Reply,
    collect_entries: impl for<'k> FnOnce(&'k Keyspace, &mut Vec<&'k Entry>) -> C,
) {
    let keyspace = &cx.engine.keyspace;
    let (mut batch, mut expired_keys) = (Vec::with_capacity(INITIAL_BATCH_CAPACITY), Vec::new());
    let cursor = collect_entries(keyspace, &mut batch);
    batch.retain(|entry| {
        if !keyspace.is_live(entry) {
            expired_keys.extend(options.matches(entry.key()).then(|| entry.key().to_vec()));
            return false;
        }
        is_selected(options, entry)
    });
    scan::write_reply_header(reply, cursor);
    reply.write_bulk_array(batch.into_iter().map(Entry::key));
    expired_keys.iter().for_each(|key| delete_expired_key(cx, key));
}

fn execute_randomkey(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let mut rng = cx.engine.keyspace.rng.fork();
    // Nearly all keys have expired, so the job selects from a scan of the rest.
    if reply.is_streamed() {
        let (_, keys) = cx.scan_keyspace(ScanScope::for_keys(cx.db, b"*"), |_, _, _| ())?;
        reply.write_optional_bulk(rng.choice(&keys).map(|(entry, ())| entry.key()));
        return Ok(());
    }
    for attempt in 1.. {
        let keyspace = &cx.engine.keyspace;
        let entry = keyspace.pick_visible_entry(cx.db, &mut rng);
        let accept_expired = attempt > MAX_EXPIRED_KEY_RETRIES && !may_delete_expired_keys(cx);
        let Some(expired_entry) = entry.filter(|entry| !keyspace.is_live(entry) && !accept_expired) else {
            reply.write_optional_bulk(entry.map(Entry::key));
            break;
        };
        let key = expired_entry.key().to_vec();
        delete_expired_key(cx, &key);
        cx.inline_limit().check_read(attempt * EXPIRY_WORK)?;
    }
    Ok(())
}
