//! Makes the Lua globals read-only, so that one script cannot affect later scripts.
//!
//! Lua 5.1 has no read-only tables, so scripts see a *proxy* for the globals and for each library: an empty table whose
//! protected metatable reads from the target table and rejects writes. The few functions that bypass metatables are
//! wrapped: those that write reject a proxy, and those that read use its target. Scripts never get a target table.

use std::ffi::{CStr, c_int};

use mlua_sys as ffi;

use super::api::API_TABLE_NAMES;
use super::libraries::NativeFunction;
use super::lua::{Lua, StackIndex};
use super::vm::{GLOBALS, LOADING_GLOBALS};

const READ_ONLY_ERROR: &str = "Attempt to modify a readonly table";

/// Stack index, during `make_globals_read_only`, of the table that maps each proxy to its target.
const PROXY_TARGETS: StackIndex = LOADING_GLOBALS + 1;
/// Upvalues of a wrapper function: the proxy-to-target table, the wrapped function, and the wrapper of `next`.
const PROXY_TARGETS_UPVALUE: StackIndex = ffi::lua_upvalueindex(1);
const WRAPPED_FUNCTION_UPVALUE: StackIndex = ffi::lua_upvalueindex(2);
const NEXT_WRAPPER_UPVALUE: StackIndex = ffi::lua_upvalueindex(3);

/// Recursively makes the two globals tables on top of the stack read-only.
pub fn make_globals_read_only(lua: Lua) {
    lua.push_table(0, 0);
    wrap_functions(lua);
    protect_string_metatable(lua);

    for name in API_TABLE_NAMES {
        lua.raw_get_field(LOADING_GLOBALS, name);
        reject_undefined_fields(lua);
    }
    lua.push_copy(LOADING_GLOBALS);
    reject_undefined_fields(lua);
    replace_fields_with_proxies(lua);

    lua.push_copy(GLOBALS);
    lua.push_nil();
    lua.set_field(-2, c"_G");
    reject_undefined_fields(lua);
    replace_with_proxy(lua);
    lua.get_metatable(-1);
    lua.get_metatable(GLOBALS);
    replace_with_proxy(lua);
    lua.set_field(-2, c"__metatable");
    lua.pop(1);
    lua.push_copy(GLOBALS);
    lua.push_copy(-2);
    lua.set_field(-2, c"_G");
    lua.pop(1);
    lua.replace(ffi::LUA_GLOBALSINDEX);
    lua.set_top(LOADING_GLOBALS);
}

/// Points the globals proxy at `table`, which makes it the globals of all Lua code.
pub fn set_active_globals(lua: Lua, table: StackIndex) {
    lua.get_metatable(ffi::LUA_GLOBALSINDEX);
    lua.push_copy(table);
    lua.set_field(-2, c"__index");
    lua.pop(1);
}

/// Pushes a proxy for the table on top of the stack. Unless it is added to `PROXY_TARGETS`, `rawset` can modify the
/// proxy, so scripts must not share it.
pub(super) fn push_proxy(lua: Lua) {
    lua.push_table(0, 0);
    lua.push_table(0, 3);
    lua.push_copy(-3);
    lua.set_field(-2, c"__index");
    lua.set_functions(&[(c"__newindex", raise_read_only_error)], 0);
    lua.push_boolean(false);
    lua.set_field(-2, c"__metatable");
    lua.set_metatable(-2);
}

/// Recursively replaces the table on top of the stack, and its nested tables, with proxies.
fn replace_with_proxy(lua: Lua) {
    replace_fields_with_proxies(lua);
    push_proxy(lua);
    lua.push_copy(-1);
    lua.push_copy(-3);
    lua.raw_set(PROXY_TARGETS);
    lua.replace(-2);
}

fn replace_fields_with_proxies(lua: Lua) {
    let table = lua.top();
    lua.push_nil();
    while lua.next_entry(table) {
        if lua.is_table(-1) {
            replace_with_proxy(lua);
            lua.push_copy(-2);
            lua.insert(-2);
            lua.raw_set(table);
        } else {
            lua.pop(1);
        }
    }
}

/// Makes reading a missing field of the table on top of the stack raise an error.
fn reject_undefined_fields(lua: Lua) {
    lua.push_table(0, 1);
    lua.set_functions(&[(c"__index", raise_undefined_global_error)], 0);
    lua.set_metatable(-2);
}

extern "C-unwind" fn raise_read_only_error(lua: Lua) -> c_int {
    lua.raise_error(format_args!("{READ_ONLY_ERROR}"))
}

extern "C-unwind" fn raise_undefined_global_error(lua: Lua) -> c_int {
    if !lua.is_string_or_number(2) {
        lua.raise_error(format_args!("Second argument to luaProtectedTableError must be a string or number"));
    }
    lua.push_message_with_location(b"Script attempted to access nonexistent global variable '");
    lua.push_copy(2);
    lua.push_bytes(b"'");
    lua.concat(3);
    lua.raise_top_value()
}

/// The string metatable references the real `string` table, so make `getmetatable` return a read-only copy.
fn protect_string_metatable(lua: Lua) {
    lua.push_bytes(b"");
    lua.get_metatable(-1);
    lua.push_table(0, 1);
    lua.raw_get_field(GLOBALS, c"string");
    lua.set_field(-2, c"__index");
    replace_with_proxy(lua);
    lua.set_field(-2, c"__metatable");
    lua.pop(2);
}

fn wrap_functions(lua: Lua) {
    // For tables that are not proxies, `pairs` returns Lua's built-in `next`, so iteration has no overhead.
    lua.push_copy(GLOBALS);
    lua.push_copy(PROXY_TARGETS);
    lua.raw_get_field(GLOBALS, c"next");
    wrap_library_functions(lua, c"_G", &[(c"next", call_read_function)]);
    lua.raw_get_field(GLOBALS, c"next");
    lua.push_closure(call_pairs, 3);
    lua.set_field(-2, c"pairs");
    lua.pop(1);
    wrap_library_functions(
        lua,
        c"_G",
        &[(c"rawget", call_read_function), (c"rawset", call_write_function), (c"setmetatable", call_write_function)],
    );
    wrap_library_functions(lua, c"_G", &[(c"pcall", call_pcall)]);
    wrap_library_functions(lua, c"table", &[(c"insert", call_write_function), (c"foreach", call_read_function)]);
}

fn wrap_library_functions(lua: Lua, library: &CStr, wrappers: &[(&CStr, NativeFunction)]) {
    lua.raw_get_field(GLOBALS, library);
    for &(name, wrapper) in wrappers {
        lua.push_copy(PROXY_TARGETS);
        lua.raw_get_field(-2, name);
        lua.push_closure(wrapper, 2);
        lua.set_field(-2, name);
    }
    lua.pop(1);
}

/// If the first argument is a proxy, pushes its target table and returns true.
#[inline]
fn push_proxy_target(lua: Lua) -> bool {
    if !lua.is_table(1) {
        return false;
    }
    lua.push_copy(1);
    let is_proxy = lua.raw_get(PROXY_TARGETS_UPVALUE) == ffi::LUA_TTABLE;
    if !is_proxy {
        lua.pop(1);
    }
    is_proxy
}

extern "C-unwind" fn call_write_function(lua: Lua) -> c_int {
    if push_proxy_target(lua) {
        lua.push_bytes(READ_ONLY_ERROR.as_bytes());
        lua.raise_top_value();
    }
    lua.delegate_call(WRAPPED_FUNCTION_UPVALUE)
}

extern "C-unwind" fn call_read_function(lua: Lua) -> c_int {
    if push_proxy_target(lua) {
        lua.replace(1);
    }
    lua.delegate_call(WRAPPED_FUNCTION_UPVALUE)
}

extern "C-unwind" fn call_pairs(lua: Lua) -> c_int {
    if !lua.is_table(1) {
        // Lua's `next` raises the same error message as `pairs`.
        return lua.delegate_call(WRAPPED_FUNCTION_UPVALUE);
    }
    lua.push_copy(if push_proxy_target(lua) { NEXT_WRAPPER_UPVALUE } else { WRAPPED_FUNCTION_UPVALUE });
    lua.push_copy(1);
    lua.push_nil();
    3
}

/// Returns a command error as a string instead of an `{err = ...}` table, because existing scripts expect a string.
extern "C-unwind" fn call_pcall(lua: Lua) -> c_int {
    let result_count = lua.delegate_call(WRAPPED_FUNCTION_UPVALUE);
    if !lua.to_boolean(1) && lua.is_table(2) {
        lua.raw_get_field(2, c"err");
        if lua.convert_to_string(-1) { lua.replace(2) } else { lua.pop(1) }
    }
    result_count
}
