//! Compiles the module API functions that Rust cannot define, and Lua 5.1 from the `lua-src` crate, patched by
//! `src/scripting/string_hash.h`.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=src/modules/shim.c");
    cc::Build::new().file("src/modules/shim.c").compile("ternkv_shim");

    println!("cargo::rerun-if-changed=src/scripting/string_hash.h");
    let flags = env::var("CFLAGS").unwrap_or_default() + " -Isrc/scripting -DLUA_USER_H=<string_hash.h>";
    // SAFETY: no other thread is running. The environment is the only way to pass a compiler flag to `lua-src`.
    unsafe { env::set_var("CFLAGS", flags) };
    let enable_api_checks = env::var_os("CARGO_CFG_DEBUG_ASSERTIONS").is_some();
    lua_src::Build::new().opt_level("2").debug(enable_api_checks).build(lua_src::Lua51).print_cargo_metadata();
}
