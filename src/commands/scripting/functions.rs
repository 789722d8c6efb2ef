//! FCALL and FUNCTION. Subcommands that modify libraries are propagated verbatim.

use super::{
    ALL_SHARDS_TIPS, ONE_SUCCEEDED_TIPS, declare_read_only_script_command, declare_script_command, declare_subcommand,
    kill_busy_script, parse_invocation, parse_lazy_flush_option,
};
use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, Command, Context, Error, Result};
use crate::persistence::rdb::payload;
use crate::protocol::{Reply, glob};
use crate::rdb::RdbErrorKind;
use crate::scripting::ScriptFlags;
use crate::scripting::functions::{self, Functions, Library, RestorePolicy};
use crate::subsystems::Subsystems;

const FCALL_SYNTAX: &str = "function numkeys [key [key ...]] [arg [arg ...]]";
const ENGINE_NAME: &str = "LUA";

pub const COMMANDS: &[SubsystemCommand] = &[
    declare_script_command("fcall", execute_fcall::<false>)
        .read_only_if(|subsystems, args| {
            subsystems
                .scripting
                .functions
                .find_function(args.at(1))
                .is_some_and(|function| function.flags().contains(ScriptFlags::NO_WRITES))
        })
        .doc(FCALL_SYNTAX, "Runs a function."),
    declare_read_only_script_command("fcall_ro", execute_fcall::<true>)
        .doc(FCALL_SYNTAX, "Runs a function that has the no-writes flag."),
    Command::container("function", "Manages Lua function libraries."),
    declare_subcommand("function|delete", 3, execute_function_delete)
        .flags("write")
        .tips(ALL_SHARDS_TIPS)
        .doc("library-name", "Removes a library."),
    declare_subcommand("function|dump", 2, execute_function_dump)
        .doc("", "Returns all libraries as a payload for FUNCTION RESTORE."),
    declare_subcommand("function|flush", -2, execute_function_flush)
        .flags("write")
        .tips(ALL_SHARDS_TIPS)
        .doc("[ASYNC | SYNC]", "Removes all libraries."),
    Command::help("function|help").acl("scripting"),
    declare_subcommand("function|kill", 2, |_, cx, _, reply| kill_busy_script(cx, true, reply))
        .flags("allow_busy")
        .tips(ONE_SUCCEEDED_TIPS)
        .doc("", "Terminates a busy function that has not executed a write command."),
    declare_subcommand("function|list", -2, execute_function_list)
        .tips("nondeterministic_output_order")
        .doc("[LIBRARYNAME library-name-pattern] [WITHCODE]", "Lists the libraries and their functions."),
    declare_subcommand("function|load", -3, execute_function_load)
        .flags("write denyoom")
        .tips(ALL_SHARDS_TIPS)
        .doc("[REPLACE] function-code", "Loads a library, and returns its name."),
    declare_subcommand("function|restore", -3, execute_function_restore)
        .flags("write denyoom")
        .tips(ALL_SHARDS_TIPS)
        .doc(
            "serialized-value [FLUSH | APPEND | REPLACE]",
            "Atomically loads the libraries in a FUNCTION DUMP payload.",
        ),
    declare_subcommand("function|stats", 2, execute_function_stats)
        .flags("allow_busy")
        .tips("nondeterministic_output request_policy:all_shards response_policy:special")
        .doc("", "Returns the running function, and the library and function counts."),
];

fn execute_fcall<const READ_ONLY: bool>(
    subsystems: &Subsystems,
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
) -> Result {
    let function =
        subsystems.scripting.functions.find_function(args.at(1)).ok_or(Error::new("ERR Function not found"))?;
    let key_count = args.parse_integer(2).map_err(|_| Error::new("ERR Bad number of keys provided"))?;
    function.execute_function(cx, parse_invocation(args, key_count, READ_ONLY)?, reply)
}

/// `argument` is often library source code in the wrong position, so trailing line breaks are trimmed.
fn build_unknown_argument_error(description: &str, argument: &[u8]) -> Error {
    format!("ERR Unknown {description} {}", String::from_utf8_lossy(argument).trim_end_matches(['\r', '\n'])).into()
}

fn load_libraries(functions: &Functions, cx: &Context, sources: &[impl AsRef<[u8]>], policy: RestorePolicy) -> Result {
    if cx.is_replaying() {
        functions.restore_libraries(sources, policy)
    } else {
        functions.load_libraries(cx.engine, sources, policy)
    }
}

fn execute_function_load(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let last_index = args.len() - 1;
    if let Some(unknown_index) = (2..last_index).find(|&index| !args.is_keyword(index, "replace")) {
        return Err(build_unknown_argument_error("option given:", args.at(unknown_index)));
    }
    let (name, should_replace) = (functions::parse_library_name(args.at(last_index))?, last_index > 2);
    if !should_replace && subsystems.scripting.functions.library_exists(&name) {
        return Err(format!("ERR Library '{name}' already exists").into());
    }
    load_libraries(&subsystems.scripting.functions, cx, &[args.at(last_index)], RestorePolicy::Replace)?;
    cx.engine.keyspace.change_count += 1;
    reply.write_bulk(name);
    Ok(())
}

fn record_change_and_reply_ok(cx: &mut Context, reply: &mut Reply) -> Result {
    cx.engine.keyspace.change_count += 1;
    reply.write_ok();
    Ok(())
}

fn execute_function_delete(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if subsystems.scripting.functions.delete_library(args.at(2)) {
        record_change_and_reply_ok(cx, reply)
    } else {
        Err(Error::new("ERR Library not found"))
    }
}

fn execute_function_flush(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.len() > 3 {
        return Err(Error::subcommand_syntax(args));
    }
    let lazy =
        parse_lazy_flush_option(cx, args).ok_or(Error::new("ERR FUNCTION FLUSH only supports SYNC|ASYNC option"))?;
    subsystems.scripting.functions.flush_libraries(cx.engine, lazy);
    record_change_and_reply_ok(cx, reply)
}

fn execute_function_dump(subsystems: &Subsystems, _: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_bulk(payload::dump_functions(&subsystems.scripting.functions.get_library_sources()));
    Ok(())
}

fn execute_function_restore(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let policy = match args.len() {
        5.. => return Err(Error::subcommand_syntax(args)),
        4 if args.is_keyword(3, "flush") => RestorePolicy::Flush,
        4 if args.is_keyword(3, "replace") => RestorePolicy::Replace,
        4 if !args.is_keyword(3, "append") => {
            return Err(Error::new("ERR Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE."));
        }
        _ => RestorePolicy::Append,
    };
    let sources = payload::restore_functions(args.at(2)).map_err(|error| match error {
        RdbErrorKind::ChecksumMismatch | RdbErrorKind::UnsupportedVersion(_) => {
            Error::new("ERR DUMP payload version or checksum are wrong")
        }
        _ => Error::new("ERR given type is not a function"),
    })?;
    load_libraries(&subsystems.scripting.functions, cx, &sources, policy)?;
    record_change_and_reply_ok(cx, reply)
}

fn execute_function_list(subsystems: &Subsystems, _: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut with_code, mut pattern, mut remaining_args) = (false, None, args.iter_from(2));
    while let Some(arg) = remaining_args.next() {
        if arg.eq_ignore_ascii_case(b"withcode") && !with_code {
            with_code = true;
        } else if arg.eq_ignore_ascii_case(b"libraryname") && pattern.is_none() {
            pattern = Some(remaining_args.next().ok_or(Error::new("ERR library name argument was not given"))?);
        } else {
            return Err(build_unknown_argument_error("argument", arg));
        }
    }
    let mut libraries = subsystems.scripting.functions.get_libraries();
    libraries.retain(|library| glob::matches_ignoring_case(pattern.unwrap_or(b"*"), library.name.as_bytes()));
    reply.write_array_len(libraries.len());
    libraries.iter().for_each(|library| write_library_info(library, with_code, reply));
    Ok(())
}

fn write_library_info(library: &Library, with_code: bool, reply: &mut Reply) {
    reply.write_map_len(3 + usize::from(with_code));
    ["library_name", &library.name, "engine", ENGINE_NAME, "functions"].iter().for_each(|text| reply.write_bulk(text));
    reply.write_array_len(library.functions.len());
    for function in &library.functions {
        reply.write_map_len(3);
        ["name", &function.name, "description"].iter().for_each(|text| reply.write_bulk(text));
        reply.write_optional_bulk(function.description.as_deref());
        reply.write_bulk("flags");
        reply.write_set_len(function.flags.iter_flag_names().count());
        function.flags.iter_flag_names().for_each(|name| reply.write_status(name));
    }
    if with_code {
        reply.write_bulk("library_code");
        reply.write_bulk(&*library.source);
    }
}

fn execute_function_stats(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_map_len(2);
    reply.write_bulk("running_script");
    match cx.engine.admission.busy_script() {
        None => reply.write_null(),
        Some(busy_script) => {
            let name = busy_script.function_name.as_ref().ok_or_else(|| busy_script.build_busy_error())?;
            reply.write_map_len(3);
            ["name", name, "command"].iter().for_each(|text| reply.write_bulk(text));
            reply.write_bulk_array(busy_script.command.args().iter_from(0));
            reply.write_bulk("duration_ms");
            reply.write_integer(cx.engine.monotonic_ms() - busy_script.started_at);
        }
    }
    let libraries = subsystems.scripting.functions.get_libraries();
    reply.write_bulk("engines");
    reply.write_map_len(1);
    reply.write_bulk(ENGINE_NAME);
    reply.write_map_len(2);
    reply.write_bulk("libraries_count");
    reply.write_count(libraries.len());
    reply.write_bulk("functions_count");
    reply.write_count(libraries.iter().map(|library| library.functions.len()).sum());
    Ok(())
}
