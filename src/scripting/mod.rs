//! Lua scripts (EVAL) and functions (FCALL). See `docs/scripting.md` for the user documentation.
//!
//! [`scripts`] and [`functions`] each have a separate, lazily created Lua state (`vm.rs`) with read-only globals
//! (`sandbox.rs`). `execution.rs` executes one invocation. `redis.call` (`api.rs`) calls the command dispatcher
//! directly, and `values.rs` converts the typed reply to Lua values.
//!
//! While Lua code runs, any Lua API call that allocates may raise an error. The error is a `longjmp` over Rust frames
//! and runs no destructors, so a function called from Lua must not own heap data while it uses the Lua stack. Outside
//! of Lua code the allocator has no limit and no error is raised.

mod api;
mod execution;
mod flags;
pub mod functions;
pub mod libraries;
mod lua;
mod sandbox;
pub mod scripts;
mod values;
mod vm;

use std::rc::Rc;

pub use execution::ScriptInvocation;
pub use flags::ScriptFlags;

use crate::engine::{Engine, Error, InfoBuilder};
use functions::Functions;
use scripts::Scripts;
use vm::Vm;

/// Error for a nested script invocation. Reachable only if DEBUG has allowed scripts to call `NOSCRIPT` commands.
const ALREADY_RUNNING_ERROR: Error = Error::new("ERR a script is running");

/// State of the scripting subsystem.
#[derive(Default)]
pub struct Scripting {
    pub scripts: Scripts,
    /// Shared with persistence and replication, since snapshots contain the libraries.
    pub functions: Rc<Functions>,
}

/// Closes `vm`, on a BIO thread if `lazy` is set. `object_count` is its number of scripts or functions.
fn free_vm(engine: &mut Engine, vm: Vm, object_count: usize, lazy: bool) {
    if lazy {
        engine.keyspace.lazy_free_queue.items.push(Box::new(vm));
        engine.keyspace.lazy_free_queue.value_count += object_count;
    }
}

impl Scripting {
    /// Writes the scripting fields of the INFO memory section.
    pub fn write_info_memory(&self, info: &mut InfoBuilder) {
        let (script_count, script_bytes, script_vm_bytes) = self.scripts.get_memory_stats();
        let function_vm_bytes = self.functions.used_memory();
        let libraries = self.functions.get_libraries();
        let function_bytes: usize = libraries.iter().map(|library| library.source.len()).sum();
        info.write_size_field("used_memory_lua", script_vm_bytes);
        info.write_field("used_memory_vm_eval", script_vm_bytes);
        info.write_field("used_memory_scripts_eval", script_bytes);
        info.write_field("number_of_cached_scripts", script_count);
        info.write_field("number_of_functions", libraries.iter().map(|library| library.functions.len()).sum::<usize>());
        info.write_field("number_of_libraries", libraries.len());
        info.write_field("used_memory_vm_functions", function_vm_bytes);
        info.write_size_field("used_memory_vm_total", script_vm_bytes + function_vm_bytes);
        info.write_field("used_memory_functions", function_bytes);
        info.write_size_field("used_memory_scripts", script_bytes + function_bytes);
    }
}
