//! DEBUG, a set of testing tools. The command table has one entry for it, so this file dispatches the subcommands.
//!
//! Most Redis subcommands that expose or tune Redis-specific data structures do not apply, and are rejected as unknown.

use std::time::Duration;

use super::debug_storage;
use super::digest::{execute_debug_digest, execute_debug_digest_value};
use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, ClientFlags, Command, CommandHandler, Context, Error, Result};
use crate::protocol::{Reply, glob};
use crate::store::{ExpiryUpdate, Key, ValueType};
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[Command::with_subsystems("debug", -2, execute_debug)
    .flags("admin noscript loading stale protected")
    .doc("subcommand [argument [argument ...]]", "Runs a debugging subcommand. DEBUG HELP lists them.")];

const SUBCOMMANDS: &[SubsystemCommand] = &[
    Command::new("bitmap-raw", 3, debug_storage::execute_debug_bitmap_raw)
        .doc("key", "Returns the string that is equivalent to a compressed bitmap."),
    Command::new("digest", 2, execute_debug_digest).doc("", "Returns a digest of the dataset."),
    Command::new("digest-value", -2, execute_debug_digest_value)
        .doc("[key [key ...]]", "Returns a digest of each key's value."),
    Command::new("error", 3, execute_debug_error).doc("text", "Replies with the given error."),
    Command::new("help", 2, execute_debug_help).doc("", "Lists the subcommands."),
    Command::new("htstats", -3, debug_storage::execute_debug_htstats)
        .doc("db [FULL]", "Returns the hash table statistics of a database."),
    Command::new("htstats-key", -3, debug_storage::execute_debug_htstats_key)
        .doc("key [FULL]", "Returns the hash table statistics of a large value."),
    Command::new("listpack", 3, debug_storage::execute_debug_listpack)
        .doc("key", "Writes the bytes of a listpack-encoded value to the log."),
    Command::with_subsystems("loadaof", 2, super::persistence::execute_debug_loadaof)
        .doc("", "Replaces the dataset with the contents of the AOF."),
    Command::new("log", 3, execute_debug_log).doc("message", "Writes a line to the log."),
    Command::new("mark-internal-client", -2, execute_debug_mark_internal_client)
        .doc("[UNMARK]", "Allows or forbids internal commands on this connection."),
    Command::new("object", 3, execute_debug_object)
        .doc("key", "Returns the internal representation details of a value."),
    Command::new("panic", -2, |_, args, _| panic!("DEBUG PANIC with {:?}", args.get(2)))
        .doc("", "Crashes the server with a panic."),
    Command::new("pause-cron", 3, execute_debug_pause_cron).doc("<0 | 1>", "Pauses or resumes the periodic tasks."),
    Command::new("populate", -3, execute_debug_populate).doc(
        "count [prefix [size]]",
        "Creates the string keys key:0, key:1 and so on. They are not written to the AOF or replicated.",
    ),
    Command::new("protocol", 3, execute_debug_protocol).doc("type", "Replies with an example of a RESP type."),
    Command::new("quicklist-packed-threshold", 3, debug_storage::execute_debug_quicklist_packed_threshold)
        .doc("size", "Sets the size from which an element pushed to a large list gets its own node. 0 disables this."),
    Command::with_subsystems("reload", -2, super::persistence::execute_debug_reload)
        .doc("[NOSAVE] [NOFLUSH] [MERGE]", "Saves an RDB snapshot and reloads it."),
    Command::new("segfault", 2, |_, _, _| signal_hook::low_level::raise(libc::SIGSEGV).or(Err(Error::SYNTAX)))
        .doc("", "Crashes the server with a segmentation fault."),
    Command::new("set-active-expire", 3, execute_debug_set_active_expire)
        .doc("<0 | 1>", "Enables or disables active expiry."),
    Command::new("set-disable-deny-scripts", 3, execute_debug_set_disable_deny_scripts)
        .doc("<0 | 1>", "Sets whether scripts may call commands that have the noscript flag."),
    Command::new("sleep", 3, execute_debug_sleep)
        .doc("seconds", "Blocks the main thread for the given number of seconds."),
    Command::new("stringmatch-len", 2, execute_debug_stringmatch_len).doc("", "Fuzz tests the glob pattern matcher."),
];

fn execute_debug(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let subcommand = SUBCOMMANDS
        .iter()
        .find(|candidate| args.is_keyword(1, candidate.name) && candidate.accepts_arg_count(args.len()));
    match subcommand.ok_or_else(|| Error::subcommand_syntax(args))?.handler {
        CommandHandler::Direct(execute) => execute(cx, args, reply),
        CommandHandler::Subsystem(handler) => (handler.execute)(subsystems, cx, args, reply),
    }
}

fn execute_debug_help(_: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    Command::write_help("debug", SUBCOMMANDS.iter().copied(), reply);
    Ok(())
}

fn execute_debug_error(_: &mut Context, args: &Args, _: &mut Reply) -> Result {
    Err(String::from_utf8_lossy(args.at(2)).into_owned().into())
}

fn execute_debug_log(_: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    tracing::warn!("DEBUG LOG: {}", String::from_utf8_lossy(args.at(2)));
    reply.write_ok();
    Ok(())
}

fn execute_debug_mark_internal_client(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_internal = !args.is_keyword(2, "unmark");
    if args.len() != if is_internal { 2 } else { 3 } {
        return Err(Error::subcommand_syntax(args));
    }
    cx.client().flags.set(ClientFlags::INTERNAL, is_internal);
    reply.write_ok();
    Ok(())
}

fn execute_debug_object(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let keyspace = &cx.engine.keyspace;
    let entry = debug_storage::get_entry_ignoring_expiry(cx, args)?;
    reply.write_status(format!(
        "Value at:{:p} refcount:1 encoding:{} lru:{} lru_seconds_idle:{}",
        entry.key().as_ptr(),
        entry.encoding(),
        entry.lru_bits(),
        keyspace.get_access_clock().get_idle_seconds(entry).unwrap_or(0)
    ));
    Ok(())
}

fn execute_debug_pause_cron(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.engine.debug_settings.set_cron_paused(args.parse_integer(2)? != 0);
    reply.write_ok();
    Ok(())
}

fn execute_debug_populate(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.len() > 5 {
        return Err(Error::subcommand_syntax(args));
    }
    let key_count = args.parse_count(2, 0, Error::NOT_POSITIVE)?;
    let value_size = if args.len() == 5 { args.parse_count(4, 0, Error::NOT_POSITIVE)? } else { 0 };
    if value_size as u64 > cx.config().proto_max_bulk_len {
        return Err(Error::new("ERR string exceeds maximum allowed size (proto-max-bulk-len)"));
    }
    for index in 0..key_count {
        let key_name = [args.get(3).unwrap_or(b"key"), format!(":{index}").as_bytes()].concat();
        let mut value = format!("value:{index}").into_bytes();
        if value_size > 0 {
            value.resize(value_size, 0);
        }
        let mut key = cx.lookup_write(Key::new(&key_name));
        if key.entry().is_none() {
            key.set_string(value.as_slice().into(), ExpiryUpdate::Clear);
            key.signal_modified(ValueType::String.create_event("set"));
        }
    }
    reply.write_ok();
    Ok(())
}

/// The sample replies match Redis's, because client libraries test their parsers against them.
fn execute_debug_protocol(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    match args.at(2).to_ascii_lowercase().as_slice() {
        b"string" => reply.write_bulk("Hello World"),
        b"integer" => reply.write_integer(12345),
        b"double" => reply.write_formatted_double(b"3.141"),
        b"bignum" => reply.write_big_number(b"1234567999999999999999999999999999999"),
        b"null" => reply.write_null(),
        b"verbatim" => reply.write_text("This is a verbatim\nstring"),
        name @ (b"true" | b"false") => reply.write_boolean(name == b"true"),
        name @ (b"array" | b"set") => {
            if name == b"set" {
                reply.write_set_len(3)
            } else {
                reply.write_array_len(3)
            }
            (0..3).for_each(|number| reply.write_integer(number));
        }
        b"map" => {
            reply.write_map_len(3);
            for number in 0..3 {
                reply.write_integer(number);
                reply.write_boolean(number == 1);
            }
        }
        b"attrib" => {
            if reply.is_resp3() {
                reply.write_attribute_len(1);
                reply.write_bulk("key-popularity");
                reply.write_array_len(2);
                reply.write_bulk("key:123");
                reply.write_integer(90);
            }
            reply.write_bulk("Some real reply following the attribute");
        }
        b"push" if !reply.is_resp3() => return Err(Error::new("ERR RESP2 is not supported by this command")),
        b"push" => {
            reply.write_bulk("Some real reply following the push reply");
            let push_buffer = cx.engine.clients.get_push_buffer(cx.client_id);
            push_buffer.write_push_len(2);
            push_buffer.write_bulk("server-cpu-usage");
            push_buffer.write_integer(42);
        }
        _ => {
            return Err(Error::new(
                "ERR Wrong protocol type name. Please use one of the following: \
                 string|integer|double|bignum|null|array|set|map|attrib|push|verbatim|true|false",
            ));
        }
    }
    Ok(())
}

fn execute_debug_set_active_expire(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.engine.debug_settings.set_active_expiry_enabled(args.parse_integer(2)? != 0);
    reply.write_ok();
    Ok(())
}

fn execute_debug_set_disable_deny_scripts(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.engine.debug_settings.set_noscript_commands_allowed(args.parse_integer(2)? != 0);
    reply.write_ok();
    Ok(())
}

fn execute_debug_sleep(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let duration = Duration::try_from_secs_f64(args.parse_double(2)?.max(0.0));
    cx.host.sleep(duration.or(Err(Error::new("ERR timeout is out of range")))?);
    reply.write_ok();
    Ok(())
}

fn execute_debug_stringmatch_len(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    const ALPHABET: &[u8] = b"*?[]^-\\ab";
    let rng = &mut cx.engine.keyspace.rng;
    let mut generate_string =
        || (0..rng.usize(..32)).map(|_| ALPHABET[rng.usize(..ALPHABET.len())]).collect::<Vec<_>>();
    for _ in 0..100_000 {
        std::hint::black_box(glob::matches(&generate_string(), &generate_string()));
    }
    reply.write_status("Apparently Redis did not crash: test passed");
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::{Harness, START_TIME_MS};
    use crate::config::{Config, ProtectedActionPolicy};

    #[test]
    fn debug_is_rejected_unless_enabled() {
        let mut server = Harness::new();
        server.assert_replies(&[("DEBUG SLEEP 0.5", "+OK")]);
        assert_eq!(server.host.clock.now_ms, START_TIME_MS + 500);
        server.engine.set_config(Config { enable_debug_command: ProtectedActionPolicy::No, ..Config::default() });
        assert!(server.run_command("DEBUG SLEEP 0").starts_with("-ERR DEBUG command not allowed"));
    }

    #[test]
    fn populate_does_not_overwrite_existing_keys() {
        Harness::new().assert_replies(&[
            ("SET k:1 mine", "+OK"),
            ("DEBUG POPULATE 3 k 3", "+OK"),
            ("GET k:1", "mine"),
            ("GET k:2", "val"),
            ("DEBUG OBJECT k:3", "-ERR no such key"),
        ]);
    }

    #[test]
    fn invalid_arguments_return_errors() {
        Harness::new().assert_replies(&[
            ("DEBUG SLEEP inf", "-ERR timeout is out of range"),
            ("DEBUG JMAP", "-ERR unknown subcommand or wrong number of arguments for 'JMAP'. Try DEBUG HELP."),
            ("DEBUG ERROR \"MINE a\\r\\nb\"", "-MINE a  b"),
        ]);
    }
}
