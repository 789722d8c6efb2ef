//! The `redis` table of the Lua API (`redis.call`, `redis.log` and so on), and Valkey's `server` table.

use std::ffi::{CStr, c_int};

use sha1::{Digest, Sha1};

use super::functions::register_function;
use super::lua::Lua;
use super::values::{push_reply, push_tagged_table, raise_error};
use super::vm::VmType;
use crate::protocol::{Protocol, REDIS_VERSION, ReplyValue, get_packed_redis_version};

/// Approximate maximum length of a `redis.log` line.
const MAX_LOG_LINE_BYTES: usize = 1024;

/// The names of the API tables. They have the same functions, and only `server` has Valkey's version fields.
pub const API_TABLE_NAMES: [&CStr; 2] = [c"redis", c"server"];

/// The Valkey version whose commands are implemented, as text and as `0x00MMmmpp`.
const VALKEY_VERSION: (&str, u32) = ("9.2.0", 0x09_02_00);

/// Adds the API tables to the globals table, which must be on top of the stack.
pub fn register_redis_api(lua: Lua, vm_type: VmType) {
    API_TABLE_NAMES.into_iter().for_each(|name| register_api_table(lua, vm_type, name));
}

fn register_api_table(lua: Lua, vm_type: VmType, name: &CStr) {
    push_common_api(lua, name);
    lua.set_functions(
        &[
            (c"call", redis_call),
            (c"pcall", redis_pcall),
            (c"error_reply", redis_error_reply),
            (c"status_reply", redis_status_reply),
            (c"sha1hex", redis_sha1hex),
            (c"setresp", redis_setresp),
            (c"set_repl", redis_set_repl),
            (c"acl_check_cmd", redis_acl_check_cmd),
        ],
        0,
    );
    set_number_fields(
        lua,
        &[(c"REPL_NONE", 0), (c"REPL_AOF", 1), (c"REPL_SLAVE", 2), (c"REPL_REPLICA", 2), (c"REPL_ALL", 3)],
    );
    if vm_type == VmType::Scripts {
        lua.set_functions(
            &[(c"replicate_commands", replicate_commands), (c"breakpoint", redis_breakpoint), (c"debug", redis_debug)],
            0,
        );
    }
    lua.set_field(-2, name);
}

/// Pushes the globals table that is visible to a library during FUNCTION LOAD.
pub fn push_loading_globals(lua: Lua) {
    lua.push_table(0, 2);
    for name in API_TABLE_NAMES {
        push_common_api(lua, name);
        lua.set_functions(&[(c"register_function", register_function)], 0);
        lua.set_field(-2, name);
    }
}

fn push_common_api(lua: Lua, table_name: &CStr) {
    lua.push_table(0, 0);
    if table_name == c"server" {
        for (name, text) in [(c"SERVER_NAME", "valkey"), (c"VALKEY_VERSION", VALKEY_VERSION.0)] {
            lua.push_bytes(text.as_bytes());
            lua.set_field(-2, name);
        }
        set_number_fields(lua, &[(c"VALKEY_VERSION_NUM", VALKEY_VERSION.1)]);
    }
    lua.set_functions(&[(c"log", redis_log)], 0);
    lua.push_bytes(REDIS_VERSION.as_bytes());
    lua.set_field(-2, c"REDIS_VERSION");
    set_number_fields(lua, &[(c"REDIS_VERSION_NUM", get_packed_redis_version())]);
    set_number_fields(lua, &[(c"LOG_DEBUG", 0), (c"LOG_VERBOSE", 1), (c"LOG_NOTICE", 2), (c"LOG_WARNING", 3)]);
}

fn set_number_fields(lua: Lua, fields: &[(&CStr, u32)]) {
    for &(name, number) in fields {
        lua.push_number(number.into());
        lua.set_field(-2, name);
    }
}

fn return_boolean(lua: Lua, value: bool) -> c_int {
    lua.push_boolean(value);
    1
}

/// Always returns true: scripts are always replicated by their effects.
extern "C-unwind" fn replicate_commands(lua: Lua) -> c_int {
    return_boolean(lua, true)
}

/// Always returns false: the Lua debugger is not supported.
extern "C-unwind" fn redis_breakpoint(lua: Lua) -> c_int {
    return_boolean(lua, false)
}

extern "C-unwind" fn redis_debug(_: Lua) -> c_int {
    0
}

/// Executes the Lua arguments as a command and pushes its reply. Returns false if the reply is an error.
fn call_command(lua: Lua) -> bool {
    // SAFETY: a script cannot call a command that runs a script, and pushing a reply runs no Lua code.
    let script = unsafe { lua.get_running_script() };
    if let Err(message) = script.read_command_args(lua) {
        push_tagged_table(lua, "err", message.as_bytes());
        return false;
    }
    script.call_command();
    let reply = &script.buffers.reply;
    push_reply(lua, &mut reply.iter_values(), script.protocol);
    !matches!(reply.iter_values().next(), Some(ReplyValue::Error(_)))
}

extern "C-unwind" fn redis_call(lua: Lua) -> c_int {
    if call_command(lua) { 1 } else { lua.raise_top_value() }
}

extern "C-unwind" fn redis_pcall(lua: Lua) -> c_int {
    call_command(lua);
    1
}

/// Returns true if there is a single string argument. Otherwise pushes an error reply.
fn check_reply_text_argument(lua: Lua) -> bool {
    let is_valid = lua.top() == 1 && lua.get_type(1) == mlua_sys::LUA_TSTRING;
    if !is_valid {
        push_tagged_table(lua, "err", b"ERR wrong number or type of arguments");
    }
    is_valid
}

extern "C-unwind" fn redis_status_reply(lua: Lua) -> c_int {
    if check_reply_text_argument(lua) {
        // SAFETY: the argument stays on the stack until this function returns.
        push_tagged_table(lua, "ok", unsafe { lua.to_bytes(1) });
    }
    1
}

extern "C-unwind" fn redis_error_reply(lua: Lua) -> c_int {
    if !check_reply_text_argument(lua) {
        return 1;
    }
    // SAFETY: the argument stays on the stack until this function returns.
    let text = unsafe { lua.to_bytes(1) };
    let mut text = text.strip_prefix(b"-").unwrap_or(text);
    while let [rest @ .., b'\r' | b'\n'] = text {
        text = rest;
    }
    lua.push_table(0, 1);
    // Text without a space has no error code, so it gets the `ERR` prefix.
    lua.push_bytes(if text.contains(&b' ') { b"" } else { b"ERR " });
    lua.push_bytes(text);
    lua.concat(2);
    lua.set_field(-2, c"err");
    1
}

/// Returns the SHA-1 digest of `bytes` in lowercase hexadecimal.
pub fn compute_sha1_hex(bytes: &[u8]) -> [u8; 40] {
    let mut digits = [0; 40];
    base16ct::lower::encode(&Sha1::digest(bytes), &mut digits).expect("a 20-byte digest fits in 40 hex digits");
    digits
}

extern "C-unwind" fn redis_sha1hex(lua: Lua) -> c_int {
    if lua.top() != 1 {
        raise_error(lua, "ERR wrong number of arguments");
    }
    // SAFETY: the argument stays on the stack until this function returns.
    lua.push_bytes(&compute_sha1_hex(unsafe { lua.to_bytes(1) }));
    1
}

extern "C-unwind" fn redis_setresp(lua: Lua) -> c_int {
    let protocol = match (lua.top(), lua.to_number(1) as i64) {
        (1, 2) => Protocol::Resp2,
        (1, 3) => Protocol::Resp3,
        (1, _) => raise_error(lua, "ERR RESP version must be 2 or 3."),
        _ => raise_error(lua, "ERR redis.setresp() requires one argument."),
    };
    // SAFETY: the reference is used only for this assignment.
    unsafe { lua.get_running_script() }.protocol = protocol;
    0
}

extern "C-unwind" fn redis_set_repl(lua: Lua) -> c_int {
    let targets = match (lua.top(), lua.to_number(1) as i64) {
        (1, targets @ 0..=3) => targets as u8,
        (1, _) => raise_error(lua, "ERR Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE."),
        _ => raise_error(lua, "ERR redis.set_repl() requires one argument."),
    };
    // SAFETY: the reference is used only for this assignment.
    unsafe { lua.get_running_script() }.propagation_targets = targets;
    0
}

extern "C-unwind" fn redis_acl_check_cmd(lua: Lua) -> c_int {
    // SAFETY: this function runs no Lua code.
    let script = unsafe { lua.get_running_script() };
    script.read_command_args(lua).unwrap_or_else(|message| raise_error(lua, message));
    let (command_table, args) = (script.cx.engine.commands, script.buffers.command.args());
    let Some(id) = command_table.find_ignoring_arity(&args) else {
        raise_error(lua, "ERR Invalid command passed to redis.acl_check_cmd()")
    };
    if !command_table[id].accepts_args(&args) {
        raise_error(lua, "ERR Wrong number of args for redis.acl_check_cmd()");
    }
    return_boolean(lua, script.cx.find_denial(id, &args).is_none())
}

extern "C-unwind" fn redis_log(lua: Lua) -> c_int {
    let (arg_count, level) = (lua.top(), lua.to_number(1) as i64);
    if arg_count < 2 {
        raise_error(lua, "ERR redis.log() requires two arguments or more.");
    } else if !lua.is_numeric(1) {
        raise_error(lua, "ERR First argument must be a number (log level).");
    } else if !(0..=3).contains(&level) {
        raise_error(lua, "ERR Invalid log level.");
    }
    // Convert numbers to strings first: the conversion can raise a Lua error, which would leak the `String` below.
    (2..=arg_count).for_each(|index| _ = lua.convert_to_string(index));
    let format_line = || {
        let mut line = String::new();
        // SAFETY: the arguments stay on the stack until this function returns.
        for arg in (2..=arg_count).filter_map(|index| unsafe { lua.try_get_bytes(index) }) {
            let Some(remaining_bytes) = MAX_LOG_LINE_BYTES.checked_sub(line.len()) else { break };
            line += if line.is_empty() { "" } else { " " };
            line += &String::from_utf8_lossy(&arg[..arg.len().min(remaining_bytes)]).replace(char::is_control, " ");
        }
        line
    };
    match level {
        0 => tracing::trace!("{}", format_line()),
        1 => tracing::debug!("{}", format_line()),
        2 => tracing::info!("{}", format_line()),
        _ => tracing::warn!("{}", format_line()),
    }
    0
}
