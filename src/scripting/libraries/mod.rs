//! The Lua libraries available to scripts (other than `redis`), and the single entry point for compiling Lua source.
//!
//! Lua's standard libraries are opened first. Functions that access the host system are then removed. Functions that
//! are unsafe with malicious arguments, or that can run for a long time without calling the hook, are replaced.
//! `cjson`, `cmsgpack`, `struct` and `bit` are implemented in Rust and produce the same output and error messages as in
//! Redis.
//!
//! A Lua error is a `longjmp`, which runs no destructors, so no function here owns heap data while it calls Lua.
//! Strings are built in a [`buffer::StringBuilder`], which is garbage collected and counts toward `lua-memory-limit`.

mod api;
mod bit;
mod buffer;
mod compile;
mod json;
mod msgpack;
mod patterns;
mod standard;
mod struct_library;
mod tables;
#[cfg(test)]
mod tests;

use std::cell::Cell;

use mlua_sys::{self as ffi, lua_State};

pub(super) use api::{Lua, NativeFunction};
pub use compile::compile_source;

/// Library state that a script can modify even though the library tables are read-only.
#[derive(Default)]
struct LibrarySettings {
    json_options: Cell<json::JsonOptions>,
    random_state: Cell<standard::RandomState>,
    saved_gc_parameters: Cell<standard::SavedGcParameters>,
}

/// The libraries of one Lua state.
#[derive(Clone, Copy)]
pub struct Libraries {
    lua: Lua,
    settings: *const LibrarySettings,
}

impl Libraries {
    /// Resets the `cjson` options, the random seed and the garbage collector parameters. Call it between scripts so
    /// that one script cannot affect the next. Never raises a Lua error.
    ///
    /// # Safety
    /// The Lua state must still be open.
    #[inline]
    pub unsafe fn reset_settings(self) {
        // SAFETY: the registry references the settings for as long as the state is open.
        let settings = unsafe { &*self.settings };
        settings.json_options.take();
        settings.random_state.take();
        settings.saved_gc_parameters.take().restore_parameters(self.lua);
    }
}

/// Adds the libraries that scripts may use to the globals of a new state. The caller must make them read-only.
///
/// Long-running library functions periodically call the state's hook with a synthetic count event. The hook may raise
/// an error, but its `lua_Debug` contains no source position.
///
/// # Safety
/// `state` must be a live Lua state whose allocations do not fail.
pub unsafe fn open_libraries(state: *mut lua_State) -> Libraries {
    // SAFETY: the caller guarantees that `state` is live.
    let lua = unsafe { Lua::new(state) };
    let settings = lua.push_userdata(LibrarySettings::default());
    lua.set_field(ffi::LUA_REGISTRYINDEX, c"library settings");
    // Intern these messages now: Lua creates them where errors cannot be caught, and exits if that allocation fails.
    for message in [c"C stack overflow", c"error in error handling"] {
        lua.push_boolean(true);
        lua.set_field(ffi::LUA_REGISTRYINDEX, message);
    }
    // SAFETY: the registry references the settings, and Lua never moves a userdata.
    let settings_ref = unsafe { &*settings };
    standard::open_libraries(lua, &settings_ref.random_state, &settings_ref.saved_gc_parameters);
    tables::open_library(lua);
    patterns::open_library(lua);
    json::open_library(lua, &settings_ref.json_options);
    msgpack::open_library(lua);
    struct_library::open_library(lua);
    bit::open_library(lua);
    Libraries { lua, settings }
}
