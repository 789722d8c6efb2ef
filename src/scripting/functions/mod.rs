//! Function libraries (FUNCTION LOAD) and the Lua state in which their functions run.
//!
//! Libraries are part of the dataset: snapshots contain their source code. This module does not write to the change
//! log.

mod loading;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ahash::{HashMap, HashSet};

use super::execution::{CallBuffers, ScriptInvocation, ScriptMetadata};
use super::flags::ScriptFlags;
use super::vm::{FunctionRef, Vm, VmType};
use crate::engine::{Context, Engine, Result};
use crate::protocol::Reply;
use loading::LoadLimits;
pub use loading::parse_library_name;
pub(super) use loading::{LoadingLibrary, register_function};

/// Maximum execution time of the top-level code of a library loaded by a client.
const LOAD_TIMEOUT: Duration = Duration::from_millis(500);

/// One function of a library.
pub struct Function {
    /// The name as registered. Lookups are case-insensitive.
    pub name: String,
    /// Shown by FUNCTION LIST.
    pub description: Option<Box<[u8]>>,
    /// The flags passed to `redis.register_function`.
    pub flags: ScriptFlags,
    callback: FunctionRef,
}

/// A library created by FUNCTION LOAD.
pub struct Library {
    /// The name from the shebang line.
    pub name: String,
    /// The complete source code, including the shebang line.
    pub source: Box<[u8]>,
    /// Never empty.
    pub functions: Vec<Function>,
}

impl Library {
    fn release_functions(&self, vm: &Vm) {
        self.functions.iter().for_each(|function| vm.release_function(function.callback));
    }
}

/// How existing libraries are treated when new ones are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestorePolicy {
    /// Keep existing libraries. A duplicate name is an error.
    Append,
    /// Replace an existing library that has the same name.
    Replace,
    /// Delete all existing libraries.
    Flush,
}

/// Handle to a registered function, and to the Lua state in which it runs.
pub struct FunctionHandle {
    state: Rc<FunctionsState>,
    entry: FunctionEntry,
}

/// The function at `index` of `library`.
#[derive(Clone)]
struct FunctionEntry {
    library: Rc<Library>,
    index: usize,
}

#[derive(Default)]
struct FunctionRegistry {
    libraries: BTreeMap<String, Rc<Library>>,
    /// Keyed by lowercase name.
    functions: HashMap<Vec<u8>, FunctionEntry>,
}

/// The loaded libraries. A running function holds an `Rc` clone of the state, so a flush never closes a Lua state in
/// use.
#[derive(Default)]
pub struct Functions {
    state: RefCell<Option<Rc<FunctionsState>>>,
}

/// The state that FUNCTION FLUSH drops.
struct FunctionsState {
    vm: Vm,
    registry: RefCell<FunctionRegistry>,
    buffers: RefCell<CallBuffers>,
}

impl Functions {
    fn get_state(&self) -> Option<Rc<FunctionsState>> {
        self.state.borrow().clone()
    }

    /// Returns the bytes allocated by Lua.
    pub(super) fn used_memory(&self) -> usize {
        self.get_state().map_or(0, |state| state.vm.used_memory())
    }

    /// Returns all libraries, sorted by name.
    pub fn get_libraries(&self) -> Vec<Rc<Library>> {
        self.get_state().map_or_else(Vec::new, |state| state.registry.borrow().libraries.values().cloned().collect())
    }

    /// Returns the source code of every library.
    pub fn get_library_sources(&self) -> Vec<Vec<u8>> {
        self.get_libraries().iter().map(|library| library.source.to_vec()).collect()
    }

    /// Loads previously accepted libraries, such as those in an RDB file or AOF, without a time or memory limit. On
    /// error, no library is changed.
    pub fn restore_libraries(&self, sources: &[impl AsRef<[u8]>], policy: RestorePolicy) -> Result {
        self.load_with_limits(sources, policy, LoadLimits { memory_bytes: usize::MAX, timeout: None })
    }

    /// Atomically loads libraries sent by a client, each within [`LOAD_TIMEOUT`] and `lua-memory-limit`.
    pub fn load_libraries(&self, engine: &Engine, sources: &[impl AsRef<[u8]>], policy: RestorePolicy) -> Result {
        let limits = LoadLimits { memory_bytes: engine.config().lua_memory_limit, timeout: Some(LOAD_TIMEOUT) };
        self.load_with_limits(sources, policy, limits)
    }

    fn load_with_limits(&self, sources: &[impl AsRef<[u8]>], policy: RestorePolicy, limits: LoadLimits) -> Result {
        let state = self.get_state().filter(|_| policy != RestorePolicy::Flush).unwrap_or_else(|| {
            Rc::new(FunctionsState {
                vm: Vm::new(VmType::Functions),
                registry: RefCell::default(),
                buffers: RefCell::default(),
            })
        });
        if state.vm.is_running() {
            return Err(super::ALREADY_RUNNING_ERROR);
        }
        let (vm, mut registry, mut new_libraries) = (&state.vm, state.registry.borrow_mut(), Vec::new());
        let compile_result = sources.iter().map(AsRef::as_ref).try_for_each(|source| {
            let name = parse_library_name(source)?;
            if policy == RestorePolicy::Append && registry.libraries.contains_key(&name) {
                return Err(format!("ERR Library {name} already exists").into());
            }
            loading::compile_library(vm, name, source, limits).map(|library| new_libraries.push(library))
        });
        compile_result
            .and_then(|()| registry.check_name_conflicts(&new_libraries))
            .inspect_err(|_| new_libraries.iter().for_each(|library| library.release_functions(vm)))?;
        new_libraries.iter().for_each(|library| _ = registry.remove_library(vm, &library.name));
        new_libraries.into_iter().for_each(|library| registry.add_library(library));
        drop(registry);
        self.state.replace(Some(state));
        Ok(())
    }

    /// Returns true if a library called `name` is loaded.
    pub fn library_exists(&self, name: &str) -> bool {
        self.get_state().is_some_and(|state| state.registry.borrow().libraries.contains_key(name))
    }

    /// Deletes the library `name`. Returns true if it existed.
    pub fn delete_library(&self, name: &[u8]) -> bool {
        let state_and_name = self.get_state().filter(|state| !state.vm.is_running()).zip(str::from_utf8(name).ok());
        state_and_name.is_some_and(|(state, name)| state.registry.borrow_mut().remove_library(&state.vm, name))
    }

    /// Deletes all libraries and their Lua state, on a BIO thread if `lazy` is set.
    pub fn flush_libraries(&self, engine: &mut Engine, lazy: bool) {
        let state = self.state.take();
        if let Some(FunctionsState { vm, registry, .. }) = state.and_then(Rc::into_inner) {
            super::free_vm(engine, vm, registry.borrow().functions.len() + 1, lazy);
        }
    }

    /// Looks up a function by case-insensitive `name`.
    pub fn find_function(&self, name: &[u8]) -> Option<FunctionHandle> {
        let state = self.get_state()?;
        let entry = state.registry.borrow().find_function(name)?.clone();
        Some(FunctionHandle { state, entry })
    }
}

impl FunctionEntry {
    fn function(&self) -> &Function {
        &self.library.functions[self.index]
    }
}

impl FunctionHandle {
    /// Returns the flags that the function was registered with.
    pub fn flags(&self) -> ScriptFlags {
        self.entry.function().flags
    }

    /// Executes the function and writes its reply. The libraries must not have changed since the handle was obtained.
    pub fn execute_function(self, cx: &mut Context, invocation: ScriptInvocation, reply: &mut Reply) -> Result {
        let (state, function) = (self.state, self.entry.function());
        if state.vm.is_running() {
            return Err(super::ALREADY_RUNNING_ERROR);
        }
        invocation.check_can_run(cx, Some(function.flags))?;
        state.vm.push_function(function.callback);
        state.vm.main_thread().push_string_array(invocation.args.iter_from(3).take(invocation.key_count));
        state.vm.main_thread().push_string_array(invocation.args.iter_from(3 + invocation.key_count));
        let metadata = ScriptMetadata { name: &function.name, is_function: true, flags: Some(function.flags) };
        invocation.execute_script(cx, (&state.vm, &mut state.buffers.borrow_mut()), metadata, 2, reply)
    }
}

impl FunctionRegistry {
    fn find_function(&self, name: &[u8]) -> Option<&FunctionEntry> {
        self.functions.get(name).or_else(|| self.functions.get(&name.to_ascii_lowercase()))
    }

    /// Rejects `new_libraries` if their library or function names conflict with each other or with libraries that are
    /// not being replaced.
    fn check_name_conflicts(&self, new_libraries: &[Library]) -> Result {
        let (mut library_names, mut function_names) = (HashSet::default(), HashSet::default());
        if let Some(duplicate) = new_libraries.iter().find(|library| !library_names.insert(&library.name)) {
            return Err(format!("ERR Library '{}' already exists", duplicate.name).into());
        }
        for Function { name, .. } in new_libraries.iter().flat_map(|library| &library.functions) {
            let lowercase_name = name.to_ascii_lowercase().into_bytes();
            let conflicts_with_existing =
                self.functions.get(&lowercase_name).is_some_and(|entry| !library_names.contains(&entry.library.name));
            if conflicts_with_existing || !function_names.insert(lowercase_name) {
                return Err(format!("ERR Function {name} already exists").into());
            }
        }
        Ok(())
    }

    fn add_library(&mut self, library: Library) {
        let library = Rc::new(library);
        for (index, function) in library.functions.iter().enumerate() {
            let entry = FunctionEntry { library: Rc::clone(&library), index };
            self.functions.insert(function.name.to_ascii_lowercase().into_bytes(), entry);
        }
        self.libraries.insert(library.name.clone(), library);
    }

    fn remove_library(&mut self, vm: &Vm, name: &str) -> bool {
        let Some(library) = self.libraries.remove(name) else { return false };
        for function in &library.functions {
            self.functions.remove(function.name.to_ascii_lowercase().as_bytes());
        }
        library.release_functions(vm);
        true
    }
}
