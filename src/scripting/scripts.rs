//! The EVAL script cache and the Lua state in which its scripts run.
//!
//! Scripts are indexed by both source and SHA-1, so the digest is computed only at compile time. Scripts added by EVAL
//! are evicted in LRU order when there are too many. Scripts added by SCRIPT LOAD are never evicted, because clients
//! rely on that, and are bounded by `lua-memory-limit`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ahash::HashMap;

use super::api;
use super::execution::{CallBuffers, ScriptInvocation, ScriptMetadata};
use super::flags::{self, ScriptFlags};
use super::lua::{Lua, StackIndex};
use super::vm::{FunctionRef, GLOBALS, KEYS, Vm, VmType};
use crate::engine::{Context, Engine, Error, Result};
use crate::protocol::Reply;

/// Maximum number of cached scripts added by EVAL.
const MAX_EVICTABLE_SCRIPTS: usize = 500;
/// Maximum length at which the KEYS and ARGV tables are reused.
const MAX_REUSED_ARRAY_LEN: usize = 32;

/// A compiled script.
struct Script {
    source: Rc<[u8]>,
    sha: String,
    function: FunctionRef,
    flags: Option<ScriptFlags>,
    lru_clock: Cell<u64>,
}

#[derive(Default)]
struct ScriptCache {
    by_source: HashMap<Rc<[u8]>, Rc<Script>>,
    by_sha: HashMap<[u8; 40], Rc<Script>>,
    evictable_scripts: Vec<Rc<Script>>,
    total_source_bytes: usize,
}

/// The cached scripts. A running script holds an `Rc` clone of the state, so a flush never closes a Lua state in use.
#[derive(Default)]
pub struct Scripts {
    state: RefCell<Option<Rc<EvalState>>>,
}

/// The state that SCRIPT FLUSH drops.
struct EvalState {
    vm: Vm,
    cache: RefCell<ScriptCache>,
    buffers: RefCell<CallBuffers>,
    lru_clock: Cell<u64>,
    /// Lengths of KEYS and ARGV in the previous invocation.
    previous_array_lens: [Cell<usize>; 2],
}

/// Identifies a script by source (EVAL) or by SHA-1 (EVALSHA).
#[derive(Clone, Copy)]
pub enum ScriptRef<'a> {
    Source(&'a [u8]),
    Sha(&'a [u8]),
}

/// Error for a SHA-1 that is not in the cache.
pub const NO_SCRIPT_ERROR: Error = Error::new("NOSCRIPT No matching script. Please use EVAL.");

impl Scripts {
    /// Executes a script, compiling it first if necessary, and writes its reply.
    pub fn eval_script(
        &self,
        cx: &mut Context,
        script_ref: ScriptRef,
        invocation: ScriptInvocation,
        reply: &mut Reply,
    ) -> Result {
        let state = self.get_or_create_state()?;
        let script = match (state.find_script(script_ref), script_ref) {
            (Some(script), _) => script,
            (None, ScriptRef::Source(source)) => state.compile_script(cx.engine, source, true)?,
            (None, ScriptRef::Sha(_)) => return Err(NO_SCRIPT_ERROR),
        };
        state.lru_clock.update(|clock| clock + 1);
        script.lru_clock.set(state.lru_clock.get());
        invocation.check_can_run(cx, script.flags)?;
        state.set_argument_array(0, invocation.args.iter_from(3).take(invocation.key_count));
        state.set_argument_array(1, invocation.args.iter_from(3 + invocation.key_count));
        state.vm.push_function(script.function);
        let metadata = ScriptMetadata { name: &script.sha, is_function: false, flags: script.flags };
        invocation.execute_script(cx, (&state.vm, &mut state.buffers.borrow_mut()), metadata, 0, reply)
    }

    /// Compiles a script, caches it until the next flush, and returns its SHA-1.
    pub fn load_script(&self, engine: &mut Engine, source: &[u8]) -> Result<String> {
        let state = self.get_or_create_state()?;
        let script = state
            .find_script(ScriptRef::Source(source))
            .map_or_else(|| state.compile_script(engine, source, false), Ok)?;
        state.cache.borrow_mut().evictable_scripts.retain(|evictable_script| !Rc::ptr_eq(evictable_script, &script));
        Ok(script.sha.clone())
    }

    /// Returns the source of the cached script with digest `sha`.
    pub fn get_script_source(&self, sha: &[u8]) -> Option<Rc<[u8]>> {
        Some(Rc::clone(&self.state.borrow().as_ref()?.find_script(ScriptRef::Sha(sha))?.source))
    }

    /// Returns the shebang flags of a script, or `None` if it has no shebang, an invalid one, or is not cached.
    pub fn get_declared_flags(&self, script_ref: ScriptRef) -> Option<ScriptFlags> {
        match script_ref {
            ScriptRef::Source(source) => flags::parse_shebang_flags(source).ok()?,
            ScriptRef::Sha(_) => self.state.borrow().as_ref()?.find_script(script_ref)?.flags,
        }
    }

    /// Drops all scripts and their Lua state, on a BIO thread if `lazy` is set.
    pub fn flush_scripts(&self, engine: &mut Engine, lazy: bool) {
        if let Some(EvalState { vm, cache, .. }) = self.state.take().and_then(Rc::into_inner) {
            super::free_vm(engine, vm, cache.borrow().by_sha.len(), lazy);
        }
    }

    /// Returns the script count, the total source bytes, and the bytes allocated by Lua.
    pub(super) fn get_memory_stats(&self) -> (usize, usize, usize) {
        self.state.borrow().as_ref().map_or((0, 0, 0), |state| {
            let cache = state.cache.borrow();
            (cache.by_sha.len(), cache.total_source_bytes, state.vm.used_memory())
        })
    }

    #[inline]
    fn get_or_create_state(&self) -> Result<Rc<EvalState>> {
        let state = Rc::clone(self.state.borrow_mut().get_or_insert_with(|| Rc::new(EvalState::new())));
        if state.vm.is_running() { Err(super::ALREADY_RUNNING_ERROR) } else { Ok(state) }
    }
}

impl EvalState {
    #[cold]
    fn new() -> Self {
        Self {
            vm: Vm::new(VmType::Scripts),
            cache: RefCell::default(),
            buffers: RefCell::default(),
            lru_clock: 0.into(),
            previous_array_lens: [usize::MAX.into(), usize::MAX.into()],
        }
    }

    #[inline]
    fn find_script(&self, script_ref: ScriptRef) -> Option<Rc<Script>> {
        let cache = self.cache.borrow();
        match script_ref {
            ScriptRef::Source(source) => cache.by_source.get(source).cloned(),
            ScriptRef::Sha(sha) => {
                let sha = <[u8; 40]>::try_from(sha).ok()?.map(|digit| digit.to_ascii_lowercase());
                cache.by_sha.get(&sha).cloned()
            }
        }
    }

    #[cold]
    fn compile_script(&self, engine: &mut Engine, source: &[u8], is_evictable: bool) -> Result<Rc<Script>> {
        let (flags, memory_limit) = (flags::parse_shebang_flags(source)?, engine.config().lua_memory_limit);
        let mut cache = self.cache.borrow_mut();
        while cache.total_source_bytes + source.len() > memory_limit / 8 && cache.evict_lru_script(&self.vm) {
            engine.diagnostics.count_evicted_script();
        }
        let available_bytes = memory_limit.saturating_sub(cache.total_source_bytes + source.len());
        let function = self.vm.compile_chunk(flags::split_shebang(source).1, c"@user_script", available_bytes);
        let function = function.map_err(|reason| format!("ERR Error compiling script (new function): {reason}"))?;
        let sha_hex = api::compute_sha1_hex(source);
        let sha = String::from_utf8_lossy(&sha_hex).into_owned();
        let script = Rc::new(Script { source: source.into(), sha, function, flags, lru_clock: 0.into() });
        if is_evictable {
            if cache.evictable_scripts.len() == MAX_EVICTABLE_SCRIPTS && cache.evict_lru_script(&self.vm) {
                engine.diagnostics.count_evicted_script();
            }
            cache.evictable_scripts.push(Rc::clone(&script));
        }
        cache.total_source_bytes += source.len();
        cache.by_source.insert(Rc::clone(&script.source), Rc::clone(&script));
        // SHA-1 has known collisions. On a collision, the digest keeps referring to the first script.
        cache.by_sha.entry(sha_hex).or_insert_with(|| Rc::clone(&script));
        Ok(script)
    }

    /// Fills KEYS (`array_index` 0) or ARGV (`array_index` 1). The previous script's table is reused unless that script
    /// added entries to it. No script can retain a reference to it, because all state that outlives a script is
    /// read-only.
    #[inline]
    fn set_argument_array<'a>(&self, array_index: usize, values: impl ExactSizeIterator<Item = &'a [u8]> + Clone) {
        let (lua, table, len) = (self.vm.main_thread(), KEYS + array_index as StackIndex, values.len());
        let old_len = self.previous_array_lens[array_index].replace(len);
        if old_len.max(len) <= MAX_REUSED_ARRAY_LEN {
            lua.set_array_items(table, values.clone());
            for index in len..old_len {
                lua.push_nil();
                lua.raw_set_index(table, index as StackIndex + 1);
            }
            if is_plain_array(lua, table, len) {
                return;
            }
        }
        lua.push_string_array(values);
        lua.replace(table);
        lua.push_bytes([b"KEYS", b"ARGV"][array_index]);
        lua.push_copy(table);
        lua.raw_set(GLOBALS);
    }
}

/// Returns true if `table`, which has elements 1 to `len`, has no metatable or other entries and iterates in order.
#[inline]
fn is_plain_array(lua: Lua, table: StackIndex, len: usize) -> bool {
    if lua.get_metatable(table) {
        lua.pop(1);
        return false;
    }
    lua.push_nil();
    let mut entry_count = 0;
    while lua.next_entry(table) {
        entry_count += 1;
        // An extra entry is detected by the count, regardless of its key.
        if entry_count > len || (len > 1 && lua.to_number(-2) != entry_count as f64) {
            lua.pop(2);
            return false;
        }
        lua.pop(1);
    }
    true
}

impl ScriptCache {
    /// Evicts the least recently used script added by EVAL. Returns false if there is none.
    fn evict_lru_script(&mut self, vm: &Vm) -> bool {
        let lru_index =
            (0..self.evictable_scripts.len()).min_by_key(|&index| self.evictable_scripts[index].lru_clock.get());
        let Some(script) = lru_index.map(|index| self.evictable_scripts.swap_remove(index)) else { return false };
        self.by_source.remove(&script.source);
        if self.by_sha.get(script.sha.as_bytes()).is_some_and(|cached_script| Rc::ptr_eq(cached_script, &script)) {
            self.by_sha.remove(script.sha.as_bytes());
        }
        self.total_source_bytes -= script.source.len();
        vm.release_function(script.function);
        true
    }
}
