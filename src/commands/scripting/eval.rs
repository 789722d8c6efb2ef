//! EVAL and SCRIPT.

use super::{
    ONE_SUCCEEDED_TIPS, declare_read_only_script_command, declare_script_command, declare_subcommand, kill_busy_script,
    parse_invocation, parse_lazy_flush_option,
};
use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, Command, Context, Error, Result};
use crate::protocol::Reply;
use crate::scripting::ScriptFlags;
use crate::scripting::scripts::{NO_SCRIPT_ERROR, ScriptRef};
use crate::subsystems::Subsystems;

const EVAL_SYNTAX: &str = "script numkeys [key [key ...]] [arg [arg ...]]";
const EVALSHA_SYNTAX: &str = "sha1 numkeys [key [key ...]] [arg [arg ...]]";
const ALL_NODES_TIPS: &str = "request_policy:all_nodes response_policy:all_succeeded";

pub const COMMANDS: &[SubsystemCommand] = &[
    declare_script_command("eval", execute_eval::<false>)
        .read_only_if(|subsystems, args| declares_no_writes(subsystems, ScriptRef::Source(args.at(1))))
        .doc(EVAL_SYNTAX, "Runs a Lua script."),
    declare_script_command("evalsha", execute_evalsha::<false>)
        .read_only_if(|subsystems, args| declares_no_writes(subsystems, ScriptRef::Sha(args.at(1))))
        .doc(EVALSHA_SYNTAX, "Runs a cached Lua script."),
    declare_read_only_script_command("eval_ro", execute_eval::<true>).doc(EVAL_SYNTAX, "Runs a read-only Lua script."),
    declare_read_only_script_command("evalsha_ro", execute_evalsha::<true>)
        .doc(EVALSHA_SYNTAX, "Runs a cached read-only Lua script."),
    Command::container("script", "Manages the Lua script cache."),
    declare_subcommand("script|debug", 3, execute_script_debug)
        .extra_options(|args| args.len() == 4 && args.is_keyword(3, "lua"))
        .doc("<YES | SYNC | NO> [LUA]", "Accepts only NO, since the Lua debugger is not supported."),
    declare_subcommand("script|exists", -3, execute_script_exists)
        .tips("request_policy:all_shards response_policy:agg_logical_and")
        .doc("sha1 [sha1 ...]", "Checks whether scripts are in the script cache."),
    declare_subcommand("script|flush", -2, execute_script_flush)
        .tips(ALL_NODES_TIPS)
        .doc("[ASYNC | SYNC]", "Removes all scripts from the script cache."),
    Command::help("script|help").acl("scripting"),
    declare_subcommand("script|kill", 2, |_, cx, _, reply| kill_busy_script(cx, false, reply))
        .flags("allow_busy")
        .tips(ONE_SUCCEEDED_TIPS)
        .doc("", "Terminates a busy script that has not executed a write command."),
    declare_subcommand("script|load", 3, execute_script_load)
        .flags("stale")
        .tips(ALL_NODES_TIPS)
        .doc("script", "Adds a script to the script cache, and returns its SHA-1 digest."),
    declare_subcommand("script|show", 3, execute_script_show)
        .flags("stale")
        .doc("sha1", "Returns the source of a script in the script cache."),
];

fn declares_no_writes(subsystems: &Subsystems, script: ScriptRef) -> bool {
    subsystems.scripting.scripts.get_declared_flags(script).is_some_and(|flags| flags.contains(ScriptFlags::NO_WRITES))
}

fn execute_eval<const READ_ONLY: bool>(
    subsystems: &Subsystems,
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
) -> Result {
    subsystems.scripting.scripts.eval_script(
        cx,
        ScriptRef::Source(args.at(1)),
        parse_invocation(args, args.parse_integer(2)?, READ_ONLY)?,
        reply,
    )
}

fn execute_evalsha<const READ_ONLY: bool>(
    subsystems: &Subsystems,
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
) -> Result {
    if args.at(1).len() != 40 {
        return Err(NO_SCRIPT_ERROR);
    }
    subsystems.scripting.scripts.eval_script(
        cx,
        ScriptRef::Sha(args.at(1)),
        parse_invocation(args, args.parse_integer(2)?, READ_ONLY)?,
        reply,
    )
}

fn execute_script_debug(_: &Subsystems, _: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.is_keyword(2, "yes") || args.is_keyword(2, "sync") {
        return Err(Error::new("ERR the Lua debugger is not supported"));
    } else if !args.is_keyword(2, "no") {
        return Err(Error::new("ERR Use SCRIPT DEBUG YES/SYNC/NO"));
    }
    reply.write_ok();
    Ok(())
}

fn execute_script_exists(subsystems: &Subsystems, _: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_array_len(args.len() - 2);
    args.iter_from(2)
        .for_each(|sha| reply.write_integer(subsystems.scripting.scripts.get_script_source(sha).is_some().into()));
    Ok(())
}

fn execute_script_flush(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let lazy =
        parse_lazy_flush_option(cx, args).ok_or(Error::new("ERR SCRIPT FLUSH only support SYNC|ASYNC option"))?;
    subsystems.scripting.scripts.flush_scripts(cx.engine, lazy);
    reply.write_ok();
    Ok(())
}

fn execute_script_load(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_bulk(subsystems.scripting.scripts.load_script(cx.engine, args.at(2))?);
    Ok(())
}

fn execute_script_show(subsystems: &Subsystems, _: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let source = subsystems.scripting.scripts.get_script_source(args.at(2));
    reply.write_bulk(&*source.ok_or(Error::new("NOSCRIPT No matching script."))?);
    Ok(())
}
