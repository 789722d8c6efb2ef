//! A Lua state with its allocator, memory limit, count hook and protected call entry point.
//!
//! Values needed by every invocation are kept at fixed indexes at the bottom of the main thread's stack, which avoids
//! lookups by name.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};

use mlua_sys::{self as ffi, lua_Debug, lua_State};

use super::execution::RunningScript;
use super::functions::LoadingLibrary;
use super::libraries::Libraries;
use super::lua::{Lua, StackIndex};
use super::{api, libraries, sandbox, values};

/// Stack index of the error handler, which records the source location of an error.
const ERROR_HANDLER: StackIndex = 1;
/// Stack index of the real globals table, which scripts see through a read-only proxy.
pub const GLOBALS: StackIndex = 2;
/// Stack index of the globals table used during FUNCTION LOAD.
pub const LOADING_GLOBALS: StackIndex = 3;
/// Stack index of the KEYS table. ARGV is at the next index.
pub const KEYS: StackIndex = 4;
/// Stack index of the first of the interned [`values::TAG_FIELDS`] strings. The others follow in order.
pub const TAG_FIELD_NAMES: StackIndex = 6;

/// Number of Lua instructions between two timeout checks.
const HOOK_INTERVAL_INSTRUCTIONS: c_int = 1000;
/// Alignment of a `double`, the largest that Lua needs.
const ALIGNMENT: usize = 8;
/// Uncollected garbage that a small Lua state may retain between scripts.
const GC_SLACK_BYTES: usize = 4 << 20;
/// Minimum headroom assumed when computing the GC threshold, even if the state is at its memory limit.
const MIN_GC_HEADROOM_BYTES: usize = 64 << 10;

/// Whether a Lua state runs EVAL scripts or functions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VmType {
    Scripts,
    Functions,
}

/// Context of the running Lua code. The pointers refer to the stack frame of the caller of [`Vm::call_function`].
#[derive(Clone, Copy, Default)]
pub enum ExecutionContext {
    #[default]
    None,
    Script(*mut RunningScript<'static, 'static>),
    LibraryLoad(*mut LoadingLibrary),
}

/// State that native functions reach from a [`Lua`], through the allocator's user data pointer.
#[derive(Default)]
struct VmState {
    used_bytes: Cell<usize>,
    limit_bytes: Cell<usize>,
    context: Cell<ExecutionContext>,
    /// The error message, if the running code must be aborted.
    abort_reason: Cell<Option<&'static str>>,
    /// Source location of the last uncaught error, such as `@user_script:1`.
    error_location: Cell<Option<String>>,
}

/// An uncaught Lua error or an abort.
pub struct ScriptError {
    /// The text of an error reply.
    pub message: Vec<u8>,
    /// Source location, such as `@user_script:1`.
    pub location: Option<String>,
    /// True for a command error that is already counted in the error stats.
    pub skip_error_stats: bool,
}

/// Registry reference to a compiled function. Valid until [`Vm::release_function`] is called or the state is closed.
#[derive(Clone, Copy)]
pub struct FunctionRef(pub c_int);

/// A sandboxed Lua state with the `redis` API registered.
pub struct Vm {
    lua: Lua,
    libraries: Libraries,
    vm_state: NonNull<VmState>,
    /// Bytes in use after the last full garbage collection.
    live_bytes_after_gc: Cell<usize>,
}

// SAFETY: this value exclusively owns the Lua state and the `VmState`, and neither is tied to a thread.
unsafe impl Send for Vm {}

impl Vm {
    pub fn new(vm_type: VmType) -> Self {
        let vm_state =
            NonNull::from(Box::leak(Box::new(VmState { limit_bytes: usize::MAX.into(), ..VmState::default() })));
        // SAFETY: `vm_state` outlives the Lua state, and the allocator has no limit yet, so no memory error is raised.
        let (lua, libraries) = unsafe {
            let state = ffi::lua_newstate(lua_allocator, vm_state.as_ptr().cast());
            ffi::lua_sethook(state, Some(count_hook), ffi::LUA_MASKCOUNT, HOOK_INTERVAL_INSTRUCTIONS);
            (Lua::new(state), libraries::open_libraries(state))
        };
        lua.set_top(0);
        lua.try_reserve_stack(64);
        lua.push_closure(handle_error, 0);
        lua.push_copy(ffi::LUA_GLOBALSINDEX);
        api::register_redis_api(lua, vm_type);
        api::push_loading_globals(lua);
        sandbox::make_globals_read_only(lua);
        lua.set_top(TAG_FIELD_NAMES - 1);
        values::TAG_FIELDS.iter().for_each(|name| lua.push_bytes(name.as_bytes()));
        Self { lua, libraries, vm_state, live_bytes_after_gc: 0.into() }
    }

    fn vm_state(&self) -> &VmState {
        // SAFETY: `vm_state` is freed only when `self` is dropped.
        unsafe { self.vm_state.as_ref() }
    }

    /// Returns the main Lua thread.
    #[inline]
    pub fn main_thread(&self) -> Lua {
        self.lua
    }

    /// Returns the bytes allocated by Lua.
    pub fn used_memory(&self) -> usize {
        self.vm_state().used_bytes.get()
    }

    /// Returns true if Lua code is running further up the call stack, in which case the state must not be used.
    #[inline]
    pub fn is_running(&self) -> bool {
        !matches!(self.vm_state().context.get(), ExecutionContext::None)
    }

    /// Compiles `source`, or returns Lua's error message.
    pub fn compile_chunk(&self, source: &[u8], name: &CStr, memory_limit: usize) -> Result<FunctionRef, String> {
        struct CompileRequest<'a>(&'a [u8], &'a CStr, FunctionRef);
        extern "C-unwind" fn compile_protected(lua: Lua) -> c_int {
            // SAFETY: the argument is the `CompileRequest` created below.
            let CompileRequest(source, name, function_ref) = unsafe { &mut *lua.to_userdata(1).cast() };
            // SAFETY: the state is live, and a memory error is caught below.
            if unsafe { libraries::compile_source(lua.state(), source, name) } != 0 {
                lua.raise_top_value();
            }
            *function_ref = FunctionRef(lua.create_registry_ref());
            0
        }
        let mut request = CompileRequest(source, name, FunctionRef(ffi::LUA_NOREF));
        self.lua.push_closure(compile_protected, 0);
        self.lua.push_light_userdata((&raw mut request).cast());
        self.vm_state().limit_bytes.set(memory_limit);
        let is_compiled = self.lua.try_call_function(1, 0);
        self.vm_state().limit_bytes.set(usize::MAX);
        if is_compiled {
            // Without this step, a long series of loads would accumulate as much garbage as compiled code.
            self.lua.control_gc(ffi::LUA_GCSTEP, 2);
            return Ok(request.2);
        }
        let message = String::from_utf8_lossy_owned(self.lua.copy_bytes(-1).unwrap_or_default());
        self.lua.pop(1);
        self.collect_garbage_if_needed(memory_limit);
        Err(message)
    }

    /// Pushes a compiled function.
    #[inline]
    pub fn push_function(&self, function: FunctionRef) {
        self.lua.raw_get_index(ffi::LUA_REGISTRYINDEX, function.0);
    }

    /// Removes `function` from the registry so that it can be garbage collected.
    pub fn release_function(&self, function: FunctionRef) {
        self.lua.release_registry_ref(function.0);
    }

    /// Calls the function below the top `arg_count` stack values. On success, its result replaces the function and
    /// arguments.
    ///
    /// # Safety
    /// The pointer in `context` must be valid, and not otherwise used, until this function returns.
    #[inline]
    pub unsafe fn call_function(
        &self,
        arg_count: c_int,
        context: ExecutionContext,
        memory_limit: usize,
    ) -> Result<(), ScriptError> {
        let vm_state = self.vm_state();
        vm_state.context.set(context);
        vm_state.limit_bytes.set(memory_limit);
        // SAFETY: the state is live, and `lua_pcall` catches every error.
        let status = unsafe { ffi::lua_pcall(self.lua.state(), arg_count, 1, ERROR_HANDLER) };
        vm_state.limit_bytes.set(usize::MAX);
        vm_state.context.set(ExecutionContext::None);
        // SAFETY: the state is open.
        unsafe { self.libraries.reset_settings() };
        if status == 0 && vm_state.abort_reason.get().is_none() {
            self.collect_garbage_if_needed(memory_limit);
            return Ok(());
        }
        Err(self.take_error(status, memory_limit))
    }

    #[cold]
    fn take_error(&self, status: c_int, memory_limit: usize) -> ScriptError {
        let vm_state = self.vm_state();
        let (message, skip_error_stats) = match vm_state.abort_reason.take() {
            Some(abort_reason) => (abort_reason.into(), false),
            None if status == ffi::LUA_ERRMEM => {
                ("ERR not enough memory: the script has reached lua-memory-limit".into(), false)
            }
            None => values::read_error(self.lua),
        };
        self.lua.pop(1);
        // SAFETY: the state is live.
        unsafe { ffi::lua_sethook(self.lua.state(), Some(count_hook), ffi::LUA_MASKCOUNT, HOOK_INTERVAL_INSTRUCTIONS) };
        self.collect_garbage_if_needed(memory_limit);
        ScriptError { message, location: vm_state.error_location.take(), skip_error_stats }
    }

    /// Runs a full garbage collection if memory use exceeds a threshold. Lua 5.1 collects neither while idle nor on
    /// allocation failure, so one script's garbage could cause key evictions or make the next script fail. The
    /// threshold scales with the live size, so a large state is not traversed on every call.
    #[inline]
    fn collect_garbage_if_needed(&self, memory_limit: usize) {
        let live_bytes = self.live_bytes_after_gc.get();
        if self.used_memory()
            > (live_bytes * 3 + GC_SLACK_BYTES)
                .min(live_bytes.midpoint(memory_limit.max(live_bytes + MIN_GC_HEADROOM_BYTES)))
        {
            self.lua.control_gc(ffi::LUA_GCCOLLECT, 0);
            self.live_bytes_after_gc.set(self.used_memory());
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        // SAFETY: the Lua state has no remaining users, and `vm_state` was allocated as a `Box`.
        unsafe {
            ffi::lua_close(self.lua.state());
            drop(Box::from_raw(self.vm_state.as_ptr()));
        }
    }
}

impl Lua {
    #[inline]
    fn get_vm_state(&self) -> &VmState {
        let mut vm_state = ptr::null_mut();
        // SAFETY: every Lua state is created by `Vm::new`, and its `VmState` outlives it.
        unsafe {
            ffi::lua_getallocf(self.state(), &mut vm_state);
            &*vm_state.cast()
        }
    }

    /// Returns the running script.
    ///
    /// # Safety
    /// The reference must not be used after the calling native function returns, runs Lua code or the hook, or calls
    /// this method again.
    #[inline]
    pub unsafe fn get_running_script<'a>(self) -> &'a mut RunningScript<'static, 'static> {
        let vm_state = self.get_vm_state();
        match vm_state.context.get() {
            // Other coroutines of a killed script can still run until their next hook call.
            _ if vm_state.abort_reason.get().is_some() => self.abort_script(),
            // SAFETY: the pointer is valid for the duration of `Vm::call_function`, and the caller guarantees that
            // the reference is unique.
            ExecutionContext::Script(script) => unsafe { &mut *script },
            _ => self.raise_error(format_args!("this function can only be called from a script")),
        }
    }

    /// Returns the library being loaded, if any.
    ///
    /// # Safety
    /// As for [`Lua::get_running_script`].
    pub unsafe fn get_loading_library<'a>(self) -> Option<&'a mut LoadingLibrary> {
        match self.get_vm_state().context.get() {
            // SAFETY: same as in `get_running_script`.
            ExecutionContext::LibraryLoad(loading_library) => Some(unsafe { &mut *loading_library }),
            _ => None,
        }
    }

    /// Raises an error now and at every subsequent instruction, so that `pcall` cannot resume the script. It uses a
    /// memory error, because any other error would run an `xpcall` handler inside the hook, where it could not be
    /// interrupted.
    fn abort_script(self) -> ! {
        self.get_vm_state().limit_bytes.set(0);
        // SAFETY: the state is live, and the caller owns no value with a destructor.
        unsafe { ffi::lua_sethook(self.state(), Some(count_hook), ffi::LUA_MASKCOUNT, 1) };
        self.push_table(0, 0);
        unreachable!("allocation must fail with a memory limit of 0");
    }

    /// Records the source location of the call frame at `level`, or of its caller if that frame is a C function.
    fn record_error_location(self, level: c_int) {
        let mut locations = (level..level + 2).filter_map(|level| {
            // SAFETY: all zeroes is a valid `lua_Debug`, and Lua fills in `source` as a C string.
            unsafe {
                let mut frame: lua_Debug = std::mem::zeroed();
                (ffi::lua_getstack(self.state(), level, &mut frame) != 0).then(|| {
                    ffi::lua_getinfo(self.state(), c"Sl".as_ptr(), &mut frame);
                    (CStr::from_ptr(frame.source), frame.currentline)
                })
            }
        });
        let location = locations.next().and_then(|first_location| {
            if first_location.0 == c"=[C]" { locations.next() } else { Some(first_location) }
        });
        let format_location =
            |(source, line): (&CStr, _)| format!("{}:{line}", crate::engine::format_excerpt(source.to_bytes()));
        self.get_vm_state().error_location.set(location.map(format_location));
    }
}

extern "C-unwind" fn handle_error(lua: Lua) -> c_int {
    lua.record_error_location(1);
    1
}

unsafe extern "C-unwind" fn count_hook(state: *mut lua_State, _: *mut lua_Debug) {
    // SAFETY: Lua passes the running thread.
    let lua = unsafe { Lua::new(state) };
    let vm_state = lua.get_vm_state();
    if vm_state.abort_reason.get().is_none() {
        // SAFETY: no native function holds either reference while the hook can run, and neither check runs code in this
        // Lua state.
        let abort_reason = unsafe {
            lua.get_loading_library().map_or_else(
                || lua.get_running_script().check_busy_timeout(),
                |loading_library| loading_library.check_timeout(),
            )
        };
        if abort_reason.is_none() {
            return;
        }
        vm_state.abort_reason.set(abort_reason);
        lua.record_error_location(0);
    }
    lua.abort_script();
}

unsafe extern "C" fn lua_allocator(
    vm_state: *mut c_void,
    block: *mut c_void,
    old_size: usize,
    new_size: usize,
) -> *mut c_void {
    // SAFETY: `Vm::new` registered a `VmState` as user data. Lua passes a block from this allocator with its size, or
    // null and zero. `new_size` cannot overflow a `Layout`, because it is within the limit or is the size of data
    // already in memory.
    unsafe {
        let vm_state = &*vm_state.cast::<VmState>();
        let create_layout = |size| Layout::from_size_align_unchecked(size, ALIGNMENT);
        let used_bytes = (vm_state.used_bytes.get() - old_size).saturating_add(new_size);
        let new_block = match (old_size, new_size) {
            (0, 0) => return ptr::null_mut(),
            (_, 0) => {
                alloc::dealloc(block.cast(), create_layout(old_size));
                ptr::null_mut()
            }
            _ if new_size > old_size && used_bytes > vm_state.limit_bytes.get().min(isize::MAX as usize / 2) => {
                return ptr::null_mut();
            }
            (0, _) => alloc::alloc(create_layout(new_size)),
            _ => alloc::realloc(block.cast(), create_layout(old_size), new_size),
        };
        if new_size == 0 || !new_block.is_null() {
            vm_state.used_bytes.set(used_bytes);
        }
        new_block.cast()
    }
}
