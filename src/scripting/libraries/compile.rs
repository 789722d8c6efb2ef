//! The single entry point for compiling Lua source. Rejects the inputs that are unsafe for the Lua 5.1 compiler.

use std::ffi::{CStr, c_int};

use mlua_sys::{self as ffi, lua_State};

use super::api::Lua;
use super::buffer::StringBuilder;

/// The lexer counts the `=` characters of a long bracket in an `int` and doubles the count (CVE-2025-46819). A source
/// of at most this size cannot overflow that count.
pub(super) const MAX_SOURCE_BYTES: usize = 512 << 20;

/// Compiles `source` like `luaL_loadbuffer`: pushes the function and returns 0, or pushes a message and returns a Lua
/// error code. Rejects bytecode.
///
/// # Safety
/// `state` must be a live Lua state with three free stack slots. Pushing `name` can raise a Lua memory error.
pub unsafe fn compile_source(state: *mut lua_State, source: &[u8], name: &CStr) -> c_int {
    // SAFETY: the caller guarantees that `state` is live and has enough stack slots.
    unsafe {
        if source.len() > MAX_SOURCE_BYTES {
            ffi::lua_pushliteral(state, c"source code is longer than 512 MB");
            return ffi::LUA_ERRSYNTAX;
        }
        // Lua detects bytecode by the first byte (0x1b). The lexer rejects that byte regardless of what follows, so
        // prefixing a space produces the same syntax error as Redis.
        let source = if source.first() == Some(&0x1b) { b" \x1b" } else { source };
        // The parser interns the chunk name but does not reference it, so a garbage collection during parsing would
        // free it (CVE-2025-49844). Equal strings are the same object, so this copy on the stack keeps it alive.
        ffi::lua_pushstring_(state, name.as_ptr());
        let status = ffi::luaL_loadbuffer(state, source.as_ptr().cast(), source.len(), name.as_ptr());
        ffi::lua_remove(state, -2);
        status
    }
}

/// `loadstring(source [, name])`
pub(super) extern "C-unwind" fn base_loadstring(lua: Lua) -> c_int {
    // SAFETY: the arguments stay on the stack until this function returns.
    let (source, name) = unsafe { (lua.check_bytes(1), lua.check_c_string(if lua.is_none_or_nil(2) { 1 } else { 2 })) };
    compile_for_script(lua, source, name)
}

/// `load(reader [, name])`. Reads all pieces first, so that no script code runs during parsing.
pub(super) extern "C-unwind" fn base_load(lua: Lua) -> c_int {
    // SAFETY: the argument stays on the stack until this function returns.
    let name = if lua.is_none_or_nil(2) { c"=(load)" } else { unsafe { lua.check_c_string(2) } };
    lua.check_function(1);
    let mut has_failed = false;
    StringBuilder::build(lua, |source| {
        while source.len() <= MAX_SOURCE_BYTES {
            lua.push_copy(1);
            has_failed = !lua.try_call_function(0, 1);
            if !has_failed && !lua.is_none_or_nil(-1) && !lua.is_string_or_number(-1) {
                lua.push_message_with_location(b"reader function must return a string");
                has_failed = true;
            }
            if has_failed {
                // The reader is no longer needed, so store the error in its stack slot.
                return lua.replace(1);
            }
            if lua.is_none_or_nil(-1) || lua.len(-1) == 0 {
                return;
            }
            source.extend_from_stack(-1);
            lua.pop(1);
        }
    });
    if has_failed {
        lua.push_nil();
        lua.push_copy(1);
        return 2;
    }
    // SAFETY: compiling removes only values that it has pushed.
    compile_for_script(lua, unsafe { lua.to_bytes(-1) }, name)
}

/// Pushes the compiled function, or nil and an error message. Returns the number of results.
fn compile_for_script(lua: Lua, source: &[u8], name: &CStr) -> c_int {
    // SAFETY: a library function has a live state and enough free stack slots.
    if unsafe { compile_source(lua.state(), source, name) } == 0 {
        return 1;
    }
    lua.push_nil();
    lua.insert(-2);
    2
}
