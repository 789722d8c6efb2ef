//! Lua's standard libraries, without the functions that escape the sandbox. `string.rep` has a size limit, and the
//! state of `math.random` and `collectgarbage` is stored so that it can be reset between scripts.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;

use mlua_sys::{self as ffi, LUA_GLOBALSINDEX};

use super::api::Lua;
use super::buffer::StringBuilder;
use super::compile::{base_load, base_loadstring};

/// Maximum result size of `string.rep`, equal to the default `proto-max-bulk-len`.
const MAX_REP_BYTES: usize = 512 << 20;

pub(super) fn open_libraries(
    lua: Lua,
    random_state: &Cell<RandomState>,
    saved_gc_parameters: &Cell<SavedGcParameters>,
) {
    let top = lua.top();
    for library in [ffi::luaopen_base, ffi::luaopen_table, ffi::luaopen_string, ffi::luaopen_math, ffi::luaopen_os] {
        lua.open_library(library);
    }
    // `newproxy` would let a script create finalizers, which would run during a later script.
    for name in [c"dofile", c"loadfile", c"print", c"newproxy", c"getfenv", c"setfenv"] {
        lua.push_nil();
        lua.set_field(LUA_GLOBALSINDEX, name);
    }
    lua.get_field(LUA_GLOBALSINDEX, c"os");
    lua.push_table(0, 1);
    lua.get_field(-2, c"clock");
    lua.set_field(-2, c"clock");
    lua.set_field(LUA_GLOBALSINDEX, c"os");

    lua.extend_library(c"_G", &[(c"load", base_load), (c"loadstring", base_loadstring)]);
    lua.push_light_userdata(ptr::from_ref(saved_gc_parameters).cast());
    lua.get_field(LUA_GLOBALSINDEX, c"collectgarbage");
    lua.set_functions(&[(c"collectgarbage", base_collectgarbage)], 2);
    lua.get_field(LUA_GLOBALSINDEX, c"_G");
    lua.get_field(LUA_GLOBALSINDEX, c"tostring");
    lua.set_functions(&[(c"tostring", base_tostring)], 1);
    lua.extend_library(c"string", &[(c"rep", string_rep)]);
    lua.get_field(LUA_GLOBALSINDEX, c"math");
    lua.push_light_userdata(ptr::from_ref(random_state).cast());
    lua.set_functions(&[(c"random", math_random), (c"randomseed", math_randomseed)], 1);
    lua.set_top(top);
}

/// Lua's `tostring`, with `<opaque>` instead of a heap address. No other library function formats an address.
extern "C-unwind" fn base_tostring(lua: Lua) -> c_int {
    lua.check_any(1);
    if matches!(lua.get_type(1), ffi::LUA_TNIL | ffi::LUA_TBOOLEAN | ffi::LUA_TNUMBER | ffi::LUA_TSTRING) {
        return lua.delegate_call(ffi::lua_upvalueindex(1));
    }
    if !lua.call_metamethod(1, c"__tostring") {
        lua.push_bytes(lua.get_type_name(1).as_bytes());
        lua.push_bytes(b": <opaque>");
        lua.concat(2);
    }
    1
}

extern "C-unwind" fn string_rep(lua: Lua) -> c_int {
    // SAFETY: the argument stays on the stack until this function returns.
    let text = unsafe { lua.check_bytes(1) };
    let total_len = text.len().saturating_mul(lua.check_integer(2).try_into().unwrap_or(0));
    if total_len > MAX_REP_BYTES {
        lua.raise_error(format_args!("resulting string is longer than 512 MB"));
    }
    StringBuilder::build(lua, |out| {
        if total_len > 0 {
            out.reserve(total_len);
            out.extend(text);
            out.repeat_to_len(total_len);
        }
    });
    1
}

/// State of the POSIX `lrand48` generator, or `None` until the script sets a seed. Redis uses the same generator, so
/// equal seeds produce equal sequences.
pub(super) type RandomState = Option<u64>;

fn get_random_state(lua: &Lua) -> &Cell<RandomState> {
    // SAFETY: `open_libraries` sets this upvalue for both callers.
    unsafe { lua.get_first_upvalue() }
}

extern "C-unwind" fn math_randomseed(lua: Lua) -> c_int {
    get_random_state(&lua).set(Some(u64::from(lua.check_int(1) as u32) << 16 | 0x330e));
    0
}

extern "C-unwind" fn math_random(lua: Lua) -> c_int {
    const RANGE: u64 = i32::MAX as u64;
    let random_state = get_random_state(&lua);
    random_state.set(random_state.get().map(|state| state.wrapping_mul(0x5_deec_e66d).wrapping_add(11) % (1 << 48)));
    let random_value = random_state.get().map_or_else(|| fastrand::u64(..RANGE), |state| (state >> 17) % RANGE);
    let fraction = random_value as f64 / RANGE as f64;
    let (low, high) = match lua.top() {
        0 => {
            lua.push_number(fraction);
            return 1;
        }
        1 => (1, lua.check_int(1)),
        2 => (lua.check_int(1), lua.check_int(2)),
        _ => lua.raise_error(format_args!("wrong number of arguments")),
    };
    if low > high {
        lua.raise_argument_error(lua.top(), format_args!("interval is empty"));
    }
    lua.push_number((fraction * (f64::from(high) - f64::from(low) + 1.0)).floor() + f64::from(low));
    1
}

const GC_PARAMETERS: [c_int; 2] = [ffi::LUA_GCSETPAUSE, ffi::LUA_GCSETSTEPMUL];

/// The garbage collector parameters before the script's first `collectgarbage` call, or `None` if there was no call.
#[derive(Clone, Copy, Default)]
pub(super) struct SavedGcParameters(Option<[c_int; 2]>);

impl SavedGcParameters {
    #[inline]
    pub fn restore_parameters(self, lua: Lua) {
        if let Some(values) = self.0 {
            for (parameter, value) in GC_PARAMETERS.into_iter().zip(values) {
                lua.control_gc(parameter, value);
            }
            lua.control_gc(ffi::LUA_GCRESTART, 0);
        }
    }
}

extern "C-unwind" fn base_collectgarbage(lua: Lua) -> c_int {
    // SAFETY: `open_libraries` sets this upvalue.
    let saved_parameters: &Cell<SavedGcParameters> = unsafe { lua.get_first_upvalue() };
    if saved_parameters.get().0.is_none() {
        // A parameter can only be read by setting it, which returns the previous value.
        let read_parameter = |parameter| {
            let value = lua.control_gc(parameter, 0);
            lua.control_gc(parameter, value);
            value
        };
        saved_parameters.set(SavedGcParameters(Some(GC_PARAMETERS.map(read_parameter))));
    }
    lua.delegate_call(ffi::lua_upvalueindex(2))
}
