//! Loading and unloading of modules, and the shared API that modules export to each other.

use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::abi::{ApiStatus, CStrPtr, NonPoisoningMutex, OK, OpaquePtr};
use super::api::functions;
use super::commands::CommandFn;
use super::context::{CallbackReason, ModuleContext};
use super::settings::SettingValues;
use super::strings::ModuleString;
use super::*;
use crate::engine::{Context, InfoBuilder};
use crate::protocol::Reply;

functions! {
    SetModuleAttribs: set_module_attribs,
    IsModuleNameBusy: is_module_name_busy,
    SetModuleOptions: set_module_options,
    GetModuleOptionsAll: get_module_options_all,
    ExportSharedAPI: export_shared_api,
    GetSharedAPI: get_shared_api,
}

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub struct ModuleOptions: c_int {
        const HANDLES_IO_ERRORS = 1;
        const NO_IMPLICIT_SIGNAL = 1 << 1;
        const NESTED_NOTIFICATIONS = 1 << 3;
    }
}

/// A loaded instance of a module library. Never freed, because a module thread may hold a context indefinitely.
pub struct Module {
    /// The library path followed by the module arguments.
    path_and_args: Vec<Vec<u8>>,
    name_and_version: OnceLock<(String, c_int)>,
    options: AtomicI32,
    /// `None` after the module is unloaded.
    library: NonPoisoningMutex<Option<Library>>,
    /// Number of clients that the module has blocked and not yet unblocked.
    pub(super) blocked_client_count: AtomicUsize,
}

struct SharedApi {
    name: Vec<u8>,
    function: OpaquePtr,
    owner: &'static Module,
    users: Vec<&'static Module>,
}

static MODULES: NonPoisoningMutex<Vec<&'static Module>> = NonPoisoningMutex::new(Vec::new());
static SHARED_APIS: NonPoisoningMutex<Vec<SharedApi>> = NonPoisoningMutex::new(Vec::new());

impl Module {
    pub fn name(&self) -> &str {
        self.name_and_version.get().map_or("", |(name, _)| name)
    }

    pub fn version(&self) -> c_int {
        self.name_and_version.get().map_or(0, |(_, version)| *version)
    }

    pub fn is_same_as(&self, other: Option<&Self>) -> bool {
        other.is_some_and(|other| std::ptr::eq(self, other))
    }

    pub fn is_loaded(&self) -> bool {
        self.library.lock().is_some()
    }

    pub fn has_option(&self, option: ModuleOptions) -> bool {
        self.options.load(Ordering::Relaxed) & option.bits() != 0
    }

    /// Looks up the symbol `name`.
    ///
    /// # Safety
    /// `F` must be the symbol's function type, and the function must not be called after the module is unloaded.
    unsafe fn find_symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller guarantees that the symbol has type `F`.
        self.library.lock().as_ref().and_then(|library| unsafe { library.get::<F>(name.as_bytes()) }.ok()).map(|it| *it)
    }

    fn call_on_load(&'static self, cx: &mut Context) -> Result<(), String> {
        // SAFETY: the module API specifies this type, and the library stays loaded during the call.
        let on_load: CommandFn = unsafe { self.find_symbol("RedisModule_OnLoad") }
            .ok_or("the library does not export RedisModule_OnLoad")?;
        let (mut ctx, mut args) = (
            ModuleContext::new(Some(self), 0),
            Vec::from_iter(self.path_and_args[1..].iter().map(|it| ModuleString::new(it))),
        );
        ctx.reason = CallbackReason::Loading;
        match ctx.run_callback(cx, |ctx| on_load(ctx, args.as_mut_ptr(), args.len() as c_int)) {
            OK if self.name_and_version.get().is_some() => Ok(()),
            _ if self.name_and_version.get().is_none() => Err("the module name is missing or already in use".into()),
            _ => Err("RedisModule_OnLoad returned an error; check the server log".into()),
        }
    }

    /// Returns false if the module's `OnUnload` rejects the unload.
    fn call_on_unload(&'static self, cx: &mut Context) -> bool {
        // SAFETY: the module API specifies this type, and the library stays loaded during the call.
        let on_unload = unsafe { self.find_symbol::<extern "C" fn(&ModuleContext) -> c_int>("RedisModule_OnUnload") };
        on_unload.is_none_or(|on_unload| ModuleContext::new(Some(self), 0).run_callback(cx, |ctx| on_unload(ctx)) == OK)
    }

    /// Removes all of the module's registrations and closes its library.
    fn unregister_module(&self, cx: &mut Context) {
        MODULES.lock().retain(|loaded_module| !self.is_same_as(Some(loaded_module)));
        SHARED_APIS.lock().retain_mut(|api| {
            api.users.retain(|user| !self.is_same_as(Some(user)));
            !self.is_same_as(Some(api.owner))
        });
        call::remove_module_promises(cx, self);
        commands::remove_module_commands(cx.engine, self);
        file_events::remove_module_file_events(cx, self);
        notifications::remove_module_subscriptions(cx.engine, self);
        [
            defrag::remove_module_defrag_callbacks,
            events::remove_module_subscriptions,
            info::remove_module_info_callback,
            settings::remove_module_settings,
            timers::remove_module_timers,
        ]
        .iter()
        .for_each(|remove_registrations| remove_registrations(self));
        let library = self.library.lock().take();
        // A module that failed to load may already have stored values, and freeing those requires its code.
        if types::remove_module_types(self) {
            std::mem::forget(library);
        }
        cx.engine.post_command_hook = cx.engine.post_command_hook.filter(|_| !MODULES.lock().is_empty());
    }
}

fn find_module(name: &[u8]) -> Option<&'static Module> {
    MODULES.lock().iter().copied().find(|module| module.name().as_bytes().eq_ignore_ascii_case(name))
}

/// Loads a module. `path_and_args` is the library path followed by the module arguments.
///
/// The module's own settings are removed from `config_values`. If `must_consume_all` is set, loading fails if any
/// remain.
pub fn load_module(
    cx: &mut Context,
    path_and_args: Vec<Vec<u8>>,
    config_values: &mut SettingValues,
    must_consume_all: bool,
) -> Result<(), String> {
    if global_lock::is_inside_module() {
        return Err("a module cannot load another module".into());
    }
    let path = OsStr::from_bytes(&path_and_args[0]).to_owned();
    // SAFETY: this runs the library's initializers. A user who is allowed to load modules is trusted to supply sound
    // code.
    let library = unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) };
    let library =
        library.map_err(|error| std::error::Error::source(&error).map_or(error.to_string(), |it| it.to_string()))?;
    let (name_and_version, options, blocked_client_count) = Default::default();
    let module = &*Box::leak(Box::new(Module {
        path_and_args,
        name_and_version,
        options,
        library: NonPoisoningMutex::new(Some(library)),
        blocked_client_count,
    }));
    cx.engine.post_command_hook = Some(notifications::after_command);

    let mut has_on_load_succeeded = false;
    let result = settings::with_pending_values(config_values, || {
        module.call_on_load(cx).inspect(|()| has_on_load_succeeded = true)
    })
    .and_then(|()| {
        config_values
            .keys()
            .next()
            .filter(|_| must_consume_all)
            .map_or(Ok(()), |name| Err(format!("unknown module setting '{name}'")))
    })
    .and_then(|()| Ok(commands::register_staged_commands(cx.engine)?));
    if result.is_ok() {
        MODULES.lock().push(module);
        tracing::info!("Module '{}' loaded from {path:?}", module.name());
        events::fire_module_change_event(cx, module, true);
    } else {
        has_on_load_succeeded.then(|| module.call_on_unload(cx));
        module.unregister_module(cx);
    }
    result
}

/// Unloads the module `name`. The error messages match those of Redis.
pub fn unload_module(cx: &mut Context, name: &[u8]) -> Result<(), &'static str> {
    let module = find_module(name).ok_or("no such module with that name")?;
    if types::get_all_types().iter().any(|data_type| module.is_same_as(Some(data_type.module))) {
        Err("the module exports one or more module-side data types, can't unload")
    } else if SHARED_APIS.lock().iter().any(|api| module.is_same_as(Some(api.owner)) && !api.users.is_empty()) {
        Err("the module exports APIs used by other modules. Please unload them first and try again")
    } else if module.blocked_client_count.load(Ordering::Relaxed) > 0 {
        Err("the module has blocked clients. Please wait for them to be unblocked and try again")
    } else if timers::has_module_timers(module) {
        Err("the module holds timer that is not fired. Please stop the timer or wait until it fires.")
    } else if global_lock::is_inside_module() || !module.call_on_unload(cx) {
        Err("operation not possible.")
    } else {
        module.unregister_module(cx);
        tracing::info!("Module {} unloaded", module.name());
        events::fire_module_change_event(cx, module, false);
        Ok(())
    }
}

/// Returns the path and arguments of each loaded module.
pub fn get_module_load_args() -> Vec<Vec<Vec<u8>>> {
    MODULES.lock().iter().map(|module| module.path_and_args.clone()).collect()
}

/// Writes the reply to MODULE LIST.
pub fn write_module_list(reply: &mut Reply) {
    let modules = MODULES.lock();
    reply.write_array_len(modules.len());
    for module in modules.iter() {
        reply.write_map_len(4);
        ["name", module.name(), "ver"].iter().for_each(|text| reply.write_bulk(text));
        reply.write_integer(module.version().into());
        [&b"path"[..], &module.path_and_args[0], b"args"].iter().for_each(|text| reply.write_bulk(text));
        reply.write_bulk_array(&module.path_and_args[1..]);
    }
}

/// Writes the Modules section of INFO.
pub fn write_info_modules(info: &mut InfoBuilder) {
    let (modules, shared_apis) = (MODULES.lock(), SHARED_APIS.lock());
    let depends_on = |user: &Module, owner: &Module| {
        shared_apis
            .iter()
            .any(|api| owner.is_same_as(Some(api.owner)) && api.users.iter().any(|it| user.is_same_as(Some(it))))
    };
    let join_names = |predicate: &dyn Fn(&Module) -> bool| {
        Vec::from_iter(modules.iter().filter(|it| predicate(it)).map(|it| it.name())).join("|")
    };
    for module in modules.iter() {
        let options = [
            (ModuleOptions::HANDLES_IO_ERRORS, "handle-io-errors"),
            (ModuleOptions::NO_IMPLICIT_SIGNAL, "no-implicit-signal-modified"),
        ];
        let options =
            Vec::from_iter(options.iter().filter(|(option, _)| module.has_option(*option)).map(|(_, name)| *name));
        let (name, version, options) = (module.name(), module.version(), options.join("|"));
        let (users, dependencies) = (
            join_names(&|other_module| depends_on(other_module, module)),
            join_names(&|other_module| depends_on(module, other_module)),
        );
        let line = format!(
            "name={name},ver={version},api=1,filters=0,usedby=[{users}],using=[{dependencies}],options=[{options}]"
        );
        info.write_field("module", line);
    }
}

extern "C" fn set_module_attribs(ctx: &ModuleContext, name: CStrPtr, version: c_int, _api_version: c_int) {
    if let Some(module) = ctx.loading_module().filter(|_| find_module(name.as_bytes()).is_none()) {
        module.name_and_version.get_or_init(|| (name.to_string_lossy().into_owned(), version));
    }
}

extern "C" fn is_module_name_busy(name: CStrPtr) -> c_int {
    find_module(name.as_bytes()).is_some().into()
}

extern "C" fn set_module_options(ctx: &ModuleContext, options: ModuleOptions) {
    ctx.module.inspect(|module| module.options.store(options.bits(), Ordering::Relaxed));
}

extern "C" fn get_module_options_all() -> ModuleOptions {
    ModuleOptions::all()
}

extern "C" fn export_shared_api(ctx: &ModuleContext, name: CStrPtr, function: OpaquePtr) -> ApiStatus {
    let mut shared_apis = SHARED_APIS.lock();
    let owner = ctx.module.filter(|_| shared_apis.iter().all(|api| api.name != name.as_bytes()));
    owner
        .map(|owner| shared_apis.push(SharedApi { name: name.as_bytes().into(), function, owner, users: Vec::new() }))
        .into()
}

extern "C" fn get_shared_api(ctx: &ModuleContext, name: CStrPtr) -> OpaquePtr {
    let mut shared_apis = SHARED_APIS.lock();
    let Some(api) = shared_apis.iter_mut().find(|api| api.name == name.as_bytes()) else { return OpaquePtr::NULL };
    let is_registered = api.users.iter().chain([&api.owner]).any(|module| module.is_same_as(ctx.module));
    api.users.extend(ctx.module.filter(|_| !is_registered));
    api.function
}
