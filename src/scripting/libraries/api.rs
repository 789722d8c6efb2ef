//! A thin wrapper, with Rust types, around the subset of the Lua C API that the libraries use.
//!
//! The stack operations add no checks, so the preconditions of the C API apply: an index must refer to a value of the
//! type that the method expects, and the stack must have free slots (20 on function entry, more after
//! [`Lua::reserve_stack`]). Lua asserts both in a debug build. For this reason [`Lua`] is private to `scripting`. Any
//! method that allocates may raise a Lua error instead of returning.
//!
//! The methods that borrow a string are `unsafe`, because no lifetime can express that its value stays on the stack.

use std::ffi::{CStr, c_int};
use std::io::Write;
use std::{array, fmt, mem, ptr, slice};

use mlua_sys::{self as ffi, lua_State};

/// A Lua thread (`lua_State`), as passed to a library function.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(in crate::scripting) struct Lua(*mut lua_State);

/// A native Lua function (`lua_CFunction`). Returns the number of results that it pushed.
pub(in crate::scripting) type NativeFunction = extern "C-unwind" fn(Lua) -> c_int;

/// Defines `Lua` methods whose bodies call the C API on `$state`.
macro_rules! define_lua_methods {
    ($state:ident; $($(#[$doc:meta])* fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        impl Lua {$(
            $(#[$doc])*
            #[inline]
            pub fn $name(self, $($arg: $type),*) $(-> $result)? {
                let $state = self.0;
                // SAFETY: the state is live, and callers satisfy the preconditions in the module documentation.
                unsafe { $body }
            }
        )*}
    };
}

define_lua_methods! { state;
    fn top() -> c_int { ffi::lua_gettop(state) }
    fn set_top(top: c_int) { ffi::lua_settop(state, top) }
    fn pop(count: c_int) { ffi::lua_pop(state, count) }
    /// Moves the top value to `index`, shifting the values at and above `index` up.
    fn insert(index: c_int) { ffi::lua_insert(state, index) }
    /// Pops a value into `index`.
    fn replace(index: c_int) { ffi::lua_replace(state, index) }
    /// Reserves `slots` more stack slots. Returns false if that would exceed Lua's stack limit.
    fn try_reserve_stack(slots: c_int) -> bool { ffi::lua_checkstack(state, slots) != 0 }
    /// Reserves `slots` more stack slots, or raises "stack overflow (`reason`)".
    fn reserve_stack(slots: c_int, reason: &CStr) { ffi::luaL_checkstack_(state, slots, reason.as_ptr()) }

    fn get_type(index: c_int) -> c_int { ffi::lua_type(state, index) }
    fn get_type_name(index: c_int) -> &'static str {
        CStr::from_ptr(ffi::luaL_typename(state, index)).to_str().unwrap_or_default()
    }
    /// Returns true if the value is nil or an omitted argument.
    fn is_none_or_nil(index: c_int) -> bool { ffi::lua_type(state, index) <= ffi::LUA_TNIL }
    /// Returns true if the value is a number or a string convertible to a number.
    fn is_numeric(index: c_int) -> bool { ffi::lua_isnumber(state, index) != 0 }
    /// Returns true if the value is a string or a number.
    fn is_string_or_number(index: c_int) -> bool { ffi::lua_isstring(state, index) != 0 }
    /// Evaluates Lua's `<` operator, including metamethods.
    fn is_less_than(left: c_int, right: c_int) -> bool { ffi::lua_lessthan(state, left, right) != 0 }
    fn to_boolean(index: c_int) -> bool { ffi::lua_toboolean(state, index) != 0 }
    fn to_number(index: c_int) -> f64 { ffi::lua_tonumber(state, index) }
    /// Converts a number to a string in place. Returns false if the value is neither a string nor a number.
    fn convert_to_string(index: c_int) -> bool { !ffi::lua_tolstring(state, index, ptr::null_mut()).is_null() }
    /// Returns the pointer of a full or light userdata.
    fn to_userdata(index: c_int) -> *mut u8 { ffi::lua_touserdata(state, index).cast() }
    /// Evaluates Lua's `#` operator, without metamethods.
    fn len(index: c_int) -> usize { ffi::lua_objlen(state, index) }

    fn check_any(arg: c_int) { ffi::luaL_checkany(state, arg) }
    fn check_table(arg: c_int) { ffi::luaL_checktype(state, arg, ffi::LUA_TTABLE) }
    fn check_function(arg: c_int) { ffi::luaL_checktype(state, arg, ffi::LUA_TFUNCTION) }
    fn check_number(arg: c_int) -> f64 { ffi::luaL_checknumber(state, arg) }
    fn check_integer(arg: c_int) -> i64 { ffi::luaL_checkinteger(state, arg) }
    /// Returns an integer argument truncated to 32 bits, like most of Lua's built-in functions.
    fn check_int(arg: c_int) -> c_int { ffi::luaL_checkinteger(state, arg) as c_int }
    fn get_optional_integer(arg: c_int, default: i64) -> i64 { ffi::luaL_optinteger(state, arg, default) }
    /// Raises an error unless the argument is a string or a number. A number is converted in place.
    fn check_string(arg: c_int) { ffi::luaL_checkstring(state, arg); }
    /// Returns the index of a string argument in `names`, which may have up to three elements.
    fn check_option(arg: c_int, names: &[&CStr]) -> c_int {
        let pointers: [_; 4] = array::from_fn(|index| names.get(index).map_or(ptr::null(), |name| name.as_ptr()));
        assert!(names.len() < pointers.len(), "names has more than three elements");
        ffi::luaL_checkoption(state, arg, ptr::null(), pointers.as_ptr())
    }

    fn push_nil() { ffi::lua_pushnil(state) }
    fn push_boolean(value: bool) { ffi::lua_pushboolean(state, value.into()) }
    fn push_number(value: f64) { ffi::lua_pushnumber(state, value) }
    fn push_bytes(bytes: &[u8]) { ffi::lua_pushlstring_(state, bytes.as_ptr().cast(), bytes.len()) }
    fn push_light_userdata(pointer: *const u8) { ffi::lua_pushlightuserdata(state, pointer.cast_mut().cast()) }
    /// Pushes a full userdata of `size` bytes, aligned for a pointer or a double.
    fn allocate_userdata(size: usize) -> *mut u8 { ffi::lua_newuserdata(state, size).cast() }
    fn push_copy(index: c_int) { ffi::lua_pushvalue(state, index) }
    fn push_table(items: c_int, fields: c_int) { ffi::lua_createtable(state, items, fields) }
    /// Pops `upvalues` values into a new closure.
    fn push_closure(function: NativeFunction, upvalues: c_int) {
        ffi::lua_pushcclosure(state, mem::transmute::<NativeFunction, ffi::lua_CFunction>(function), upvalues)
    }
    /// Pushes `message` prefixed with the source location of the calling Lua code.
    fn push_message_with_location(message: &[u8]) {
        ffi::luaL_where(state, 1);
        Lua(state).push_bytes(message);
        ffi::lua_concat(state, 2)
    }

    /// Pushes `table[position]`, without metamethods.
    fn raw_get_index(table: c_int, position: c_int) { ffi::lua_rawgeti_(state, table, position) }
    /// Pops a value into `table[position]`, without metamethods.
    fn raw_set_index(table: c_int, position: c_int) { ffi::lua_rawseti_(state, table, position) }
    /// Replaces the key on top of the stack with `table[key]`, invoking metamethods.
    fn get_table_value(table: c_int) { ffi::lua_gettable_(state, table) }
    /// Pops a value and a key, and sets `table[key]` without metamethods.
    fn raw_set(table: c_int) { ffi::lua_rawset(state, table) }
    fn get_field(table: c_int, name: &CStr) { ffi::lua_getfield_(state, table, name.as_ptr()) }
    fn set_field(table: c_int, name: &CStr) { ffi::lua_setfield(state, table, name.as_ptr()) }
    /// Pops a key and pushes the next key and value of `table`. Returns false at the end of the table.
    fn next_entry(table: c_int) -> bool { ffi::lua_next(state, table) != 0 }
    /// Pushes the value's metatable if it has one.
    fn get_metatable(index: c_int) -> bool { ffi::lua_getmetatable(state, index) != 0 }
    fn set_metatable(index: c_int) { ffi::lua_setmetatable(state, index); }

    /// Calls the metamethod `name` of the value at `index`, if it has one, and pushes the result.
    fn call_metamethod(index: c_int, name: &CStr) -> bool { ffi::luaL_callmeta(state, index, name.as_ptr()) != 0 }
    fn call_function(args: c_int, results: c_int) { ffi::lua_call(state, args, results) }
    /// Like [`Self::call_function`], but on error pushes the error value and returns false.
    fn try_call_function(args: c_int, results: c_int) -> bool { ffi::lua_pcall(state, args, results, 0) == 0 }
    /// Calls the C function at `index` directly, in the current call frame and with the current arguments.
    fn delegate_call(index: c_int) -> c_int { ffi::lua_tocfunction(state, index).map_or(0, |function| function(state)) }
    /// Runs one of the `luaopen_` functions.
    fn open_library(open: ffi::lua_CFunction) {
        ffi::lua_pushcfunction(state, open);
        ffi::lua_call(state, 0, 0)
    }
    /// Joins the top `count` strings into one.
    fn concat(count: c_int) { ffi::lua_concat(state, count) }
    /// Raises the value on top of the stack as an error.
    fn raise_top_value() -> ! { ffi::lua_error(state) }
    /// Like [`Self::get_table_value`], without metamethods. Returns the type of the value.
    fn raw_get(table: c_int) -> c_int { ffi::lua_rawget(state, table) }
    /// Pops a value, stores it in the registry, and returns its reference (`luaL_ref`).
    fn create_registry_ref() -> c_int { ffi::luaL_ref(state, ffi::LUA_REGISTRYINDEX) }
    fn release_registry_ref(registry_ref: c_int) { ffi::luaL_unref(state, ffi::LUA_REGISTRYINDEX, registry_ref) }
    fn control_gc(operation: c_int, value: c_int) -> c_int { ffi::lua_gc(state, operation, value) }
    /// Calls the state's hook, which handles SCRIPT KILL and sends BUSY replies to other clients.
    fn run_hook() {
        if let Some(hook) = ffi::lua_gethook(state) {
            let mut event: ffi::lua_Debug = mem::zeroed();
            event.event = ffi::LUA_HOOKCOUNT;
            Lua(state).reserve_stack(ffi::LUA_MINSTACK, c"cannot grow the stack to call the hook");
            let top = ffi::lua_gettop(state);
            hook(state, &mut event);
            ffi::lua_settop(state, top);
        }
    }
}

impl Lua {
    /// # Safety
    /// `state` must stay live for as long as the returned value is used.
    pub unsafe fn new(state: *mut lua_State) -> Self {
        Self(state)
    }

    pub fn state(self) -> *mut lua_State {
        self.0
    }

    /// Returns the string at `index`, or `None` for other types. A number is converted to a string in place.
    ///
    /// # Safety
    /// The string must stay on the stack, or in an upvalue of the running function, for `'a`. Otherwise the garbage
    /// collector may free it.
    #[inline]
    pub unsafe fn try_get_bytes<'a>(self, index: c_int) -> Option<&'a [u8]> {
        let mut len = 0;
        // SAFETY: Lua returns null or a string of `len` bytes, which the caller keeps alive.
        unsafe {
            let start = ffi::lua_tolstring(self.0, index, &mut len);
            (!start.is_null()).then(|| slice::from_raw_parts(start.cast(), len))
        }
    }

    /// Like [`Self::try_get_bytes`], but returns an empty slice for other types.
    ///
    /// # Safety
    /// As for [`Self::try_get_bytes`].
    #[inline]
    pub unsafe fn to_bytes<'a>(self, index: c_int) -> &'a [u8] {
        // SAFETY: guaranteed by the caller.
        unsafe { self.try_get_bytes(index) }.unwrap_or_default()
    }

    /// Returns a string argument, or raises an error. The string is followed by a NUL byte in memory.
    ///
    /// # Safety
    /// As for [`Self::try_get_bytes`].
    #[inline]
    pub unsafe fn check_bytes<'a>(self, arg: c_int) -> &'a [u8] {
        let mut len = 0;
        // SAFETY: Lua raises an error or returns a string of `len` bytes, which the caller keeps alive.
        unsafe {
            let start = ffi::luaL_checklstring(self.0, arg, &mut len);
            slice::from_raw_parts(start.cast(), len)
        }
    }

    /// Returns a string argument up to its first NUL byte, or raises an error.
    ///
    /// # Safety
    /// As for [`Self::try_get_bytes`].
    #[inline]
    pub unsafe fn check_c_string<'a>(self, arg: c_int) -> &'a CStr {
        // SAFETY: Lua raises an error or returns a NUL-terminated string, which the caller keeps alive.
        unsafe { CStr::from_ptr(ffi::luaL_checkstring(self.0, arg)) }
    }

    /// Returns a copy of the string or number at `index`, or `None` for other types.
    pub fn copy_bytes(self, index: c_int) -> Option<Vec<u8>> {
        // SAFETY: the bytes are copied before the stack changes.
        unsafe { self.try_get_bytes(index) }.map(<[u8]>::to_vec)
    }

    /// Pushes a full userdata that holds `value`.
    pub fn push_userdata<T>(self, value: T) -> *const T {
        const { assert!(!mem::needs_drop::<T>() && align_of::<T>() <= align_of::<f64>()) };
        let memory = self.allocate_userdata(size_of::<T>()).cast::<T>();
        // SAFETY: the memory is newly allocated, with the size and alignment of `T`.
        unsafe { memory.write(value) };
        memory
    }

    /// Returns the value that the running function's first upvalue points to.
    ///
    /// # Safety
    /// The first upvalue must be a userdata that contains or points to a `T`.
    pub unsafe fn get_first_upvalue<T>(&self) -> &T {
        // SAFETY: the caller guarantees the type, and a closure's upvalues stay alive while it runs.
        unsafe { &*self.to_userdata(ffi::lua_upvalueindex(1)).cast() }
    }

    /// Registers `functions` in the table below the top `upvalues` values, as closures over those values, and then pops
    /// the values.
    pub fn set_functions(self, functions: &[(&CStr, NativeFunction)], upvalues: c_int) {
        for &(name, function) in functions {
            (0..upvalues).for_each(|_| self.push_copy(-upvalues));
            self.push_closure(function, upvalues);
            self.set_field(-upvalues - 2, name);
        }
        self.pop(upvalues);
    }

    /// Sets the `_NAME` and `_VERSION` fields of the table on top of the stack.
    pub fn set_name_and_version(self, name: &str, version: &str) {
        for (field, text) in [(c"_NAME", name), (c"_VERSION", version)] {
            self.push_bytes(text.as_bytes());
            self.set_field(-2, field);
        }
    }

    /// Adds `functions` to the global table `name`, creating it if necessary, and leaves the table on the stack.
    pub fn extend_library(self, name: &CStr, functions: &[(&CStr, NativeFunction)]) {
        self.get_field(ffi::LUA_GLOBALSINDEX, name);
        if self.is_none_or_nil(-1) {
            self.pop(1);
            self.push_table(0, 0);
            self.push_copy(-1);
            self.set_field(ffi::LUA_GLOBALSINDEX, name);
        }
        self.set_functions(functions, 0);
    }

    /// Raises `message` as an error, prefixed with the script's source location.
    #[cold]
    #[inline(never)]
    pub fn raise_error(self, message: fmt::Arguments) -> ! {
        // Results that were already pushed may have filled the stack.
        self.try_reserve_stack(2);
        self.push_message_with_location(format_message(&mut [0; MAX_MESSAGE_BYTES], message).to_bytes());
        // SAFETY: the state is live, and the message is on top of the stack.
        unsafe { ffi::lua_error(self.0) }
    }

    /// Raises "bad argument #`arg` to 'function' (`message`)".
    #[cold]
    #[inline(never)]
    pub fn raise_argument_error(self, arg: c_int, message: fmt::Arguments) -> ! {
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        // SAFETY: the state is live, and the message is NUL-terminated.
        unsafe { ffi::luaL_argerror(self.0, arg, format_message(&mut buffer, message).as_ptr()) };
        unreachable!("luaL_argerror does not return")
    }
}

const MAX_MESSAGE_BYTES: usize = 128;

/// Formats `message` into the zeroed `buffer` without allocating. Truncates a message that does not fit.
fn format_message<'a>(buffer: &'a mut [u8; MAX_MESSAGE_BYTES], message: fmt::Arguments) -> &'a CStr {
    let _ = (&mut buffer[..MAX_MESSAGE_BYTES - 1]).write_fmt(message);
    CStr::from_bytes_until_nul(buffer).unwrap_or_default()
}

/// Calls the hook periodically from native loops, which execute no Lua instructions and could otherwise not be
/// interrupted.
pub(super) struct StepCounter {
    lua: Lua,
    step_count: usize,
}

impl StepCounter {
    /// About a millisecond of work.
    const STEPS_PER_HOOK: usize = 200_000;

    pub fn new(lua: Lua) -> Self {
        Self { lua, step_count: 0 }
    }

    /// Adds `step_count` units of work to the counter, and calls the hook when it reaches `STEPS_PER_HOOK`.
    #[inline]
    pub fn add_steps(&mut self, step_count: usize) {
        self.step_count += step_count;
        if self.step_count >= Self::STEPS_PER_HOOK {
            self.step_count = 0;
            self.lua.run_hook();
        }
    }
}
