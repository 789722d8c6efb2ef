//! Library loading: parses the shebang line and runs the top-level code, which calls `redis.register_function`.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use mlua_sys as ffi;

use super::{Function, Library};
use crate::engine::{Error, Result, format_excerpt};
use crate::protocol::quoting;
use crate::scripting::flags::{ScriptFlags, has_line_break, split_shebang};
use crate::scripting::lua::{Lua, StackIndex};
use crate::scripting::sandbox;
use crate::scripting::values::raise_error;
use crate::scripting::vm::{ExecutionContext, FunctionRef, GLOBALS, LOADING_GLOBALS, Vm};

const INVALID_NAME_ERROR: &str = "ERR Library names can only contain letters, numbers, or underscores(_) and must be at least one \
    character long";

/// Resource limits for loading one library.
#[derive(Clone, Copy)]
pub struct LoadLimits {
    pub memory_bytes: usize,
    pub timeout: Option<Duration>,
}

/// State of a library while its top-level code runs.
pub struct LoadingLibrary {
    /// Keyed by lowercase name.
    functions: IndexMap<String, Function>,
    deadline: Option<Instant>,
}

impl LoadingLibrary {
    /// Called from the Lua count hook. Returns an error message if `deadline` has passed.
    pub fn check_timeout(&self) -> Option<&'static str> {
        self.deadline.is_some_and(|deadline| Instant::now() > deadline).then_some("ERR FUNCTION LOAD timeout")
    }
}

fn validate_name(name: &[u8]) -> Option<&str> {
    let is_valid = !name.is_empty() && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    str::from_utf8(name).ok().filter(|_| is_valid)
}

/// Returns the library name in the shebang line of `source`.
pub fn parse_library_name(source: &[u8]) -> Result<String> {
    const INVALID_METADATA: Error = Error::new("ERR Invalid library metadata");
    let (line, code) = split_shebang(source);
    let line = line.ok_or(Error::new("ERR Missing library metadata"))?;
    let tokens = quoting::split_args(line).ok().filter(|_| !code.is_empty()).ok_or(INVALID_METADATA)?;
    if has_line_break(&tokens) {
        return Err(Error::new("ERR Invalid symbols in library metadata"));
    }
    let mut name = None;
    for token in &tokens[1..] {
        let Some((_, value)) = token.split_at_checked(5).filter(|(key, _)| key.eq_ignore_ascii_case(b"name=")) else {
            return Err(format!("ERR Invalid metadata value given: {}", format_excerpt(token)).into());
        };
        if name.replace(value).is_some() {
            return Err(Error::new("ERR Invalid metadata value, name argument was given multiple times"));
        }
    }
    let name = validate_name(name.ok_or(Error::new("ERR Library name was not given"))?)
        .ok_or(Error::new(INVALID_NAME_ERROR))?;
    match &tokens[0][2..] {
        engine if engine.eq_ignore_ascii_case(b"lua") => Ok(name.to_owned()),
        engine => Err(format!("ERR Engine '{}' not found", format_excerpt(engine)).into()),
    }
}

/// Compiles and runs a library's top-level code. The caller must release the returned library's functions.
pub fn compile_library(vm: &Vm, name: String, source: &[u8], limits: LoadLimits) -> Result<Library> {
    let compile_result = vm.compile_chunk(split_shebang(source).1, c"@user_function", limits.memory_bytes);
    let chunk = compile_result.map_err(|reason| format!("ERR Error compiling function: {reason}"))?;
    let mut loading_library =
        LoadingLibrary { functions: IndexMap::new(), deadline: limits.timeout.map(|timeout| Instant::now() + timeout) };
    sandbox::set_active_globals(vm.main_thread(), LOADING_GLOBALS);
    vm.push_function(chunk);
    vm.release_function(chunk);
    // SAFETY: `loading_library` is not used or dropped until the call returns.
    let result =
        unsafe { vm.call_function(0, ExecutionContext::LibraryLoad(&raw mut loading_library), limits.memory_bytes) }
            .map(|()| vm.main_thread().pop(1));
    sandbox::set_active_globals(vm.main_thread(), GLOBALS);
    let library = Library { name, source: source.into(), functions: loading_library.functions.into_values().collect() };
    match result {
        Ok(()) if library.functions.is_empty() => Err(Error::new("ERR No functions registered")),
        Ok(()) => Ok(library),
        Err(error) => {
            library.release_functions(vm);
            Err(format!("ERR Error registering functions: {}", String::from_utf8_lossy(&error.message)).into())
        }
    }
}

/// Stack indexes of the parsed arguments of `redis.register_function`. An omitted argument is nil.
const CALLBACK: StackIndex = 2;
const NAME: StackIndex = 3;
const DESCRIPTION: StackIndex = 4;

/// `redis.register_function(name, callback)`, or the same with a table of named arguments.
pub extern "C-unwind" fn register_function(lua: Lua) -> c_int {
    // SAFETY: this function runs no Lua code.
    let Some(loading_library) = (unsafe { lua.get_loading_library() }) else {
        raise_error(lua, "ERR redis.register_function can only be called on FUNCTION LOAD command")
    };
    let flags = match lua.top() {
        1 => parse_named_arguments(lua),
        2 => parse_positional_arguments(lua),
        _ => Err("ERR wrong number of arguments to redis.register_function"),
    };
    let flags = flags.unwrap_or_else(|message| raise_error(lua, message));
    // SAFETY: both values stay on the stack until this function returns.
    let [name, description] = [NAME, DESCRIPTION].map(|index| unsafe { lua.try_get_bytes(index) });
    let Some(name) = name else { raise_error(lua, "ERR redis.register_function must get a function name argument") };
    if lua.is_none_or_nil(CALLBACK) {
        raise_error(lua, "ERR redis.register_function must get a callback argument");
    }
    let Some(name) = validate_name(name) else { raise_error(lua, INVALID_NAME_ERROR) };
    lua.push_copy(CALLBACK);
    let callback = FunctionRef(lua.create_registry_ref());
    let function = Function { name: name.to_owned(), description: description.map(Box::from), flags, callback };
    // Registering a name again (case-insensitively) replaces the earlier function.
    let replaced_callback =
        loading_library.functions.insert(name.to_ascii_lowercase(), function).map(|old_function| old_function.callback);
    if let Some(FunctionRef(registry_ref)) = replaced_callback {
        lua.release_registry_ref(registry_ref);
    }
    0
}

type ParseResult<T> = std::result::Result<T, &'static str>;

fn parse_positional_arguments(lua: Lua) -> ParseResult<ScriptFlags> {
    if !lua.is_string_or_number(1) {
        return Err("ERR first argument to redis.register_function must be a string");
    }
    if lua.get_type(CALLBACK) != ffi::LUA_TFUNCTION {
        return Err("ERR second argument to redis.register_function must be a function");
    }
    lua.push_copy(1);
    lua.set_top(DESCRIPTION);
    Ok(ScriptFlags::empty())
}

fn parse_named_arguments(lua: Lua) -> ParseResult<ScriptFlags> {
    if !lua.is_table(1) {
        return Err("ERR calling redis.register_function with a single argument is only applicable to Lua table \
            (representing named arguments).");
    }
    const ITERATION_KEY: StackIndex = DESCRIPTION + 1;
    lua.set_top(ITERATION_KEY);
    let store_string = |index: StackIndex| {
        lua.replace(index);
        lua.is_string_or_number(index)
    };
    let mut flags = ScriptFlags::empty();
    while lua.next_entry(1) {
        lua.push_copy(-2);
        // SAFETY: this copy of the key stays on the stack until the end of the iteration.
        let key = unsafe { lua.try_get_bytes(-1) }
            .ok_or("ERR named argument key given to redis.register_function is not a string")?;
        let key_equals = |name: &str| key.eq_ignore_ascii_case(name.as_bytes());
        lua.push_copy(-2);
        if key_equals("function_name") {
            let message = "ERR function_name argument given to redis.register_function must be a string";
            store_string(NAME).ok_or(message)?;
        } else if key_equals("description") {
            let message = "ERR description argument given to redis.register_function must be a string";
            store_string(DESCRIPTION).ok_or(message)?;
        } else if key_equals("callback") {
            if lua.get_type(-1) != ffi::LUA_TFUNCTION {
                return Err("ERR callback argument given to redis.register_function must be a function");
            }
            lua.replace(CALLBACK);
        } else if key_equals("flags") {
            flags = read_flags(lua)?;
        } else {
            return Err("ERR unknown argument given to redis.register_function");
        }
        lua.set_top(ITERATION_KEY);
    }
    Ok(flags)
}

/// Parses the array of flag names on top of the stack.
fn read_flags(lua: Lua) -> ParseResult<ScriptFlags> {
    if !lua.is_table(-1) {
        return Err("ERR flags argument to redis.register_function must be a table representing function flags");
    }
    let mut flags = ScriptFlags::empty();
    for index in 1.. {
        lua.raw_get_index(-1, index);
        if lua.get_type(-1) == ffi::LUA_TNIL {
            break;
        }
        let flag = lua.copy_bytes(-1).and_then(|name| ScriptFlags::from_flag_name(&name.to_ascii_lowercase()));
        flags |= flag.ok_or("ERR unknown flag given")?;
        lua.pop(1);
    }
    Ok(flags)
}
