//! MULTI, EXEC, DISCARD, WATCH and UNWATCH. The engine stores the queued commands and the watched keys.

use super::expiry_options::match_keyword;
use super::family::CommandFamily;
use crate::engine::{Args, Command, Context, Error, KeyFlags, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::string::StringRef;

pub const FAMILIES: &[CommandFamily] = &[CommandFamily::new("transactions", COMMANDS)];

const TRANSACTION_FLAGS: &str = "noscript loading stale fast allow_busy";

const COMMANDS: &[Command] = &[
    Command::new("multi", 1, execute_multi)
        .flags(TRANSACTION_FLAGS)
        .flags("never_queued begins_transaction")
        .acl("transaction")
        .doc("", "Starts a transaction: subsequent commands are queued until EXEC."),
    Command::new("exec", 1, execute_exec)
        .flags("noscript loading stale skip_slowlog never_queued executes_transaction")
        .acl("transaction")
        .extra_options(|args| Condition::from_option(args.at(1)).is_some())
        .key_finder(|args, on_key| {
            let conditions = parse_conditions(args).unwrap_or_default();
            conditions.into_iter().for_each(|(_, key_index)| on_key(key_index, KeyFlags::RO | KeyFlags::ACCESS));
        })
        .doc(
            "[<IFEQ key value | IFNE key value | NX key | XX key> ...]",
            "Executes the queued commands atomically, unless a watched key was modified or a condition is false.",
        ),
    Command::new("discard", 1, execute_discard)
        .flags(TRANSACTION_FLAGS)
        .flags("never_queued")
        .acl("transaction")
        .doc("", "Discards the queued commands and ends the transaction."),
    Command::new("watch", -2, execute_watch)
        .flags(TRANSACTION_FLAGS)
        .flags("never_queued")
        .acl("transaction")
        .keys(&[KeySpec::range(1, -1, 1, "RO")])
        .doc("key [key ...]", "Watches keys, so that the next EXEC aborts if any of them is modified."),
    Command::new("unwatch", 1, execute_unwatch)
        .flags(TRANSACTION_FLAGS)
        .acl("transaction")
        .doc("", "Unwatches all keys."),
];

/// A condition of EXEC on one key.
#[derive(Clone, Copy)]
enum Condition {
    /// XX, or NX if false.
    Exists(bool),
    /// IFEQ, or IFNE if false. The value follows the key.
    Equals(bool),
}

impl Condition {
    fn from_option(option: &[u8]) -> Option<Self> {
        use Condition::{Equals, Exists};
        match_keyword(
            option,
            [("ifeq", Equals(true)), ("ifne", Equals(false)), ("xx", Exists(true)), ("nx", Exists(false))],
        )
    }

    /// Evaluates the condition without updating the key's LRU data or the hit and miss counters.
    fn is_satisfied(self, cx: &mut Context, args: &Args, key_index: usize) -> Result<bool> {
        let (keyspace, key) = (&mut cx.engine.keyspace, args.get_key(key_index));
        let entry = if keyspace.check_key_exists(cx.db, key) { keyspace.peek_entry(cx.db, key) } else { None };
        Ok(match self {
            Self::Exists(expected) => entry.is_some() == expected,
            Self::Equals(expected) => {
                let string = entry.map(|it| it.check_type(ValueType::String)).transpose()?.map(StringRef::from_entry);
                string.is_some_and(|string| string.is_equal_to(args.at(key_index + 1))) == expected
            }
        })
    }
}

/// Returns the conditions of EXEC, each with the index of its key, or `None` if any is malformed.
fn parse_conditions(args: &Args) -> Option<Vec<(Condition, usize)>> {
    let (mut conditions, mut index) = (Vec::new(), 1);
    while index < args.len() {
        let condition = Condition::from_option(args.at(index))?;
        conditions.push((condition, index + 1));
        index += if matches!(condition, Condition::Equals(_)) { 3 } else { 2 };
    }
    (index == args.len()).then_some(conditions)
}

#[inline(never)]
fn check_conditions(cx: &mut Context, args: &Args) -> Result<bool> {
    for (condition, key_index) in parse_conditions(args).ok_or(Error::new("ERR invalid check condition syntax"))? {
        if !condition.is_satisfied(cx, args, key_index)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn execute_exec(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.execute_transaction(|cx| if args.len() == 1 { Ok(true) } else { check_conditions(cx, args) }, reply)
}

fn execute_multi(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    if cx.client().transaction().is_some() {
        return Err(Error::new("ERR MULTI calls can not be nested"));
    }
    cx.engine.clients.begin_transaction(cx.client_id);
    reply.write_ok();
    Ok(())
}

fn execute_discard(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    if cx.client().transaction().is_none() {
        return Err(Error::new("ERR DISCARD without MULTI"));
    }
    cx.engine.discard_transaction(cx.client_id);
    reply.write_ok();
    Ok(())
}

fn execute_watch(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if cx.client().transaction().is_some() {
        return Err(Error::new("ERR WATCH inside MULTI is not allowed"));
    }
    args.get_keys(1..args.len()).for_each(|key| cx.engine.watch_key(cx.client_id, cx.db, key));
    reply.write_ok();
    Ok(())
}

fn execute_unwatch(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    cx.engine.unwatch_all_keys(cx.client_id);
    reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn exec_runs_queued_commands_and_propagates_them_in_multi_exec() {
        let mut server = Harness::new();
        server.assert_replies(&[
            ("MULTI", "+OK"),
            ("SET a 1", "+QUEUED"),
            ("GET a", "+QUEUED"),
            ("SET b 2", "+QUEUED"),
        ]);
        server.assert_replies(&[("EXEC", "[+OK, 1, +OK]"), ("EXEC", "-ERR EXEC without MULTI")]);
        assert_eq!(server.take_propagated(), ["MULTI", "SET a 1", "SET b 2", "EXEC"]);
    }

    #[test]
    fn exec_runs_only_if_all_conditions_hold() {
        const ABORT_PREFIX: &str = "-EXECABORT Transaction discarded because of:";
        let mut server = Harness::new();
        server.assert_replies(&[("SET a 1", "+OK"), ("RPUSH list 1", ":1"), ("SET expired 1 PX 1", "+OK")]);
        server.advance_clock(5);
        for (conditions, expected) in [
            ("IFEQ a 1 IFNE a 2 IFNE b '' NX expired XX list", "[+PONG]"),
            ("XX a IFEQ b ''", "nil"),
            ("NX a IFEQ list 1", "nil"),
            (
                "IFNE list 1",
                &format!("{ABORT_PREFIX} WRONGTYPE Operation against a key holding the wrong kind of value"),
            ),
            ("NX a IFEQ a", &format!("{ABORT_PREFIX} invalid check condition syntax")),
            ("a", &format!("{ABORT_PREFIX} wrong number of arguments for 'exec' command")),
        ] {
            server.assert_replies(&[("MULTI", "+OK"), ("PING", "+QUEUED"), (&format!("EXEC {conditions}"), expected)]);
        }
        server.assert_replies(&[("COMMAND GETKEYS EXEC IFEQ a 1 NX b", "[a, b]")]);
    }

    #[test]
    fn rejected_command_aborts_the_transaction() {
        Harness::new().assert_replies(&[
            ("MULTI", "+OK"),
            ("SET a 1", "+QUEUED"),
            ("GET", "-ERR wrong number of arguments for 'get' command"),
            ("EXEC", "-EXECABORT Transaction discarded because of previous errors."),
            ("GET a", "nil"),
        ]);
    }

    #[test]
    fn modified_watched_key_aborts_only_the_next_exec() {
        let mut server = Harness::new();
        let other_client = server.connect_client();
        server.run_command("WATCH a");
        server.run_command_as(other_client, "SET a 1");
        server.assert_replies(&[("MULTI", "+OK"), ("EXEC", "nil"), ("MULTI", "+OK"), ("EXEC", "[]")]);
        assert_eq!(server.engine.clients.watches().key_count(), 0);
    }
}
