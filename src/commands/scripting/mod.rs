//! EVAL, SCRIPT, FCALL and FUNCTION. The interpreter and its state are in [`crate::scripting`].

mod eval;
mod functions;
#[cfg(test)]
mod tests;

use super::family::CommandFamily;
use super::subsystem_command::{SubsystemCommand, SubsystemFn};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::scripting::ScriptInvocation;

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::with_subsystems("scripting", eval::COMMANDS),
    CommandFamily::with_subsystems("scripting", functions::COMMANDS),
];

const ALL_SHARDS_TIPS: &str = "request_policy:all_shards response_policy:all_succeeded";
const ONE_SUCCEEDED_TIPS: &str = "request_policy:all_shards response_policy:one_succeeded";

/// Declares a command that runs a script that may write.
const fn declare_script_command(name: &'static str, handler: SubsystemFn) -> SubsystemCommand {
    const KEYS: &[KeySpec] = &[KeySpec::key_num(2, "RW access update")];
    declare_base_script_command(name, handler).flags("may_replicate").keys(KEYS)
}

/// Declares the read-only (`_RO`) variant of a script command.
const fn declare_read_only_script_command(name: &'static str, handler: SubsystemFn) -> SubsystemCommand {
    const KEYS: &[KeySpec] = &[KeySpec::key_num(2, "RO access")];
    declare_base_script_command(name, handler).flags("readonly").keys(KEYS)
}

const fn declare_base_script_command(name: &'static str, handler: SubsystemFn) -> SubsystemCommand {
    Command::with_subsystems(name, -3, handler)
        .flags("noscript stale skip_monitor no_mandatory_keys script_runner")
        .acl("scripting")
}

/// Declares a subcommand of SCRIPT or FUNCTION.
const fn declare_subcommand(name: &'static str, arity: i32, handler: SubsystemFn) -> SubsystemCommand {
    Command::with_subsystems(name, arity, handler).flags("noscript").acl("scripting")
}

/// Validates `key_count` against `args` and builds the invocation.
#[inline]
fn parse_invocation<'a>(args: &'a Args, key_count: i64, is_read_only: bool) -> Result<ScriptInvocation<'a>> {
    match usize::try_from(key_count) {
        Ok(key_count) if key_count <= args.len() - 3 => Ok(ScriptInvocation { args, key_count, is_read_only }),
        Ok(_) => Err(Error::new("ERR Number of keys can't be greater than number of args")),
        Err(_) => Err(Error::new("ERR Number of keys can't be negative")),
    }
}

/// Returns whether a FLUSH subcommand frees asynchronously, or `None` if its arguments are invalid.
fn parse_lazy_flush_option(cx: &Context, args: &Args) -> Option<bool> {
    match args.len() {
        2 => Some(cx.config().lazyfree_lazy_user_flush),
        3 if args.is_keyword(2, "sync") => Some(false),
        3 if args.is_keyword(2, "async") => Some(true),
        _ => None,
    }
}

fn kill_busy_script(cx: &mut Context, is_function: bool, reply: &mut Reply) -> Result {
    let busy_script =
        cx.engine.admission.busy_script().ok_or(Error::new("NOTBUSY No scripts in execution right now."))?;
    if busy_script.has_written {
        return Err(Error::new(
            "UNKILLABLE Sorry the script already executed write commands against the dataset. You can either wait the \
             script termination or kill the server in a hard way using the SHUTDOWN NOSAVE command.",
        ));
    } else if busy_script.function_name.is_some() != is_function {
        return Err(busy_script.build_busy_error());
    }
    cx.engine.admission.kill_busy_script();
    reply.write_ok();
    Ok(())
}
