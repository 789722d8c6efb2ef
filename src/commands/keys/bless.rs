//! BLESS: protects individual keys from eviction.

use crate::commands::scan;
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::{Event, EventClass};

const WRITE_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(2, "RW")];

pub const COMMANDS: &[Command] = &[
    Command::container("bless", "Protects keys from eviction."),
    Command::new("bless|set", 4, execute_bless_set)
        .flags("write denyoom fast")
        .acl("dangerous")
        .keys(WRITE_KEY_SPECS)
        .doc("key NO-EVICT", "Protects a key from eviction until the key is deleted."),
    Command::new("bless|clear", 4, execute_bless_clear)
        .flags("write fast")
        .acl("dangerous")
        .keys(WRITE_KEY_SPECS)
        .doc("key NO-EVICT", "Makes a key evictable again."),
    Command::new("bless|get", 3, execute_bless_get)
        .flags("fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(2, "RO")])
        .doc("key", "Returns the protection flags of a key."),
    Command::new("bless|scan", -4, execute_bless_scan)
        .acl("keyspace")
        .tips("nondeterministic_output request_policy:special response_policy:special")
        .doc("cursor NO-EVICT [COUNT count]", "Returns a batch of protected keys and the cursor for the next batch."),
];

const DEFAULT_SCAN_COUNT: usize = 1024;
/// A larger COUNT is reduced to this, so that one call does not delay other clients.
const MAX_SCAN_COUNT: usize = 4096;

/// Checks the flag argument of SET, CLEAR and SCAN.
fn check_flag(args: &Args) -> Result {
    args.is_keyword(3, "no-evict").ok_or(Error::SYNTAX)
}

fn set_blessed(cx: &mut Context, args: &Args, reply: &mut Reply, is_blessed: bool) -> Result {
    check_flag(args)?;
    let mut key = cx.lookup_write(args.get_key(2));
    key.entry().ok_or(Error::NO_SUCH_KEY)?;
    let has_changed = key.set_blessed(is_blessed);
    if has_changed {
        key.signal_modified(Event::new(EventClass::GENERIC, if is_blessed { "bless" } else { "unbless" }));
    }
    reply.write_integer(has_changed.into());
    Ok(())
}

fn execute_bless_set(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    set_blessed(cx, args, reply, true)
}

fn execute_bless_clear(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    set_blessed(cx, args, reply, false)
}

fn execute_bless_get(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (keyspace, key) = (&mut cx.engine.keyspace, args.get_key(2));
    keyspace.lookup_read_no_touch(cx.db, key).ok_or(Error::NO_SUCH_KEY)?;
    reply.write_bulk_array(keyspace.databases()[cx.db].blessed_keys().contains(key).then_some("NO-EVICT"));
    Ok(())
}

fn execute_bless_scan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let cursor = scan::parse_cursor(args, 2)?;
    check_flag(args)?;
    let count = match args.len() {
        4 => DEFAULT_SCAN_COUNT,
        6 if args.is_keyword(4, "count") => MAX_SCAN_COUNT.min(args.parse_integer_in_range(5, 1..=i64::MAX)? as usize),
        _ => return Err(Error::SYNTAX),
    };
    let (next_cursor, keys) = cx.engine.keyspace.scan_blessed_keys(cx.db, cursor, count);
    scan::write_reply_header(reply, next_cursor);
    reply.write_bulk_array(keys);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::testing::Harness;

    /// Returns the sorted keys of a complete BLESS SCAN with `count`, and the number of calls.
    fn scan_blessed_keys(server: &mut Harness, count: usize) -> (Vec<String>, usize) {
        let (mut cursor, mut keys, mut call_count) = ("0".to_owned(), Vec::new(), 0);
        while cursor != "0" || call_count == 0 {
            let reply = server.run_command(&format!("BLESS SCAN {cursor} NO-EVICT COUNT {count}"));
            let mut words = reply.split(['[', ']', ',', ' ']).filter(|word| !word.is_empty()).map(String::from);
            (cursor, call_count) = (words.next().unwrap(), call_count + 1);
            keys.extend(words);
        }
        keys.sort();
        (keys, call_count)
    }

    #[test]
    fn subcommands_validate_arguments_and_propagate_only_changes() {
        let mut server = Harness::new();
        server.assert_replies(&[
            ("BLESS SET k other", "-ERR syntax error"),
            ("BLESS SET k no-evict", "-ERR no such key"),
            ("BLESS GET k", "-ERR no such key"),
            ("SET k v", "+OK"),
            ("BLESS CLEAR k NO-EVICT", ":0"),
            ("BLESS SET k NO-EVICT", ":1"),
            ("BLESS SET k NO-EVICT", ":0"),
            ("BLESS GET k", "[NO-EVICT]"),
            ("BLESS SCAN 0 NO-EVICT", "[0, [k]]"),
            ("BLESS SCAN x other", "-ERR invalid cursor"),
            ("BLESS SCAN 0 NO-EVICT COUNT", "-ERR syntax error"),
            ("BLESS CLEAR k NO-EVICT", ":1"),
            ("BLESS GET k", "[]"),
        ]);
        assert_eq!(server.take_propagated(), ["SET k v", "BLESS SET k NO-EVICT", "BLESS CLEAR k NO-EVICT"]);
    }

    #[test]
    fn blessing_survives_overwrites_and_follows_transfers_in_inline_and_deferred_commands() {
        for threshold in ["16384", "0"] {
            for (commands, expected_keys) in [
                ("SET a v; EXPIRE a 9; SET a w", "a"),
                ("SUNIONSTORE a a b; SUNIONSTORE b a b; SPOP a 1", "a"),
                ("SORT b BY x ALPHA STORE a", "a"),
                ("SPOP a 9; SADD a 1", ""),
                ("SDIFFSTORE a b b; SADD a 1", ""),
                ("PEXPIRE a 1", ""),
                ("RENAME a b", "b"),
                ("RENAME b a", ""),
                ("COPY a c", "a c"),
                ("COPY b a REPLACE", ""),
                ("MOVE a 1; SADD a 1; SELECT 1; DEL a; SELECT 0", ""),
                ("MOVE a 1; SWAPDB 0 1", "a"),
                ("FLUSHDB; SADD a 1", ""),
            ] {
                let (mut server, mut replica) =
                    (Harness::with_settings(&[("deferred-command-threshold", threshold)]), Harness::new());
                for line in
                    ["SADD a 1 2 3", "SADD b 4 5", "BLESS SET a NO-EVICT"].into_iter().chain(commands.split("; "))
                {
                    assert!(!server.run_command(line).starts_with('-'), "{line}");
                }
                replica.replicate_from(&mut server);
                for node in [&mut server, &mut replica] {
                    node.advance_clock(2);
                    assert_eq!(scan_blessed_keys(node, 10).0.join(" "), expected_keys, "{commands}");
                    node.run_active_expiry();
                    let expected_field = format!("blessed_keys:{}\r", expected_keys.split_whitespace().count());
                    assert!(node.run_command("INFO stats").contains(&expected_field), "{commands}");
                }
            }
        }
    }

    #[test]
    fn scan_returns_each_key_once_and_limits_count() {
        let mut server = Harness::new();
        let mut expected_keys = Vec::from_iter((0..2 * MAX_SCAN_COUNT).map(|number| format!("key:{number}")));
        server.run_command(&format!("DEBUG POPULATE {}", expected_keys.len()));
        for key in &expected_keys {
            server.engine.keyspace.lookup_write(0, crate::store::Key::new(key.as_bytes())).set_blessed(true);
        }
        expected_keys.sort();
        let (keys, call_count) = scan_blessed_keys(&mut server, i64::MAX as usize);
        assert!(keys == expected_keys && call_count > 1, "{} keys in {call_count} calls", keys.len());
    }
}
