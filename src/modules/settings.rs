//! Module settings, named `module.setting`. The module stores each value, and CONFIG accesses it through callbacks.

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::sync::Arc;

use super::abi::{
    ApiStatus, ArrayLen, ArrayPtr, CStrPtr, ErrnoResult, NonPoisoningMutex, OK, OpaquePtr, ensure_condition,
};
use super::api::functions;
use super::context::ModuleContext;
use super::global_lock::run_with_server_access;
use super::loading::{Module, get_module_load_args};
use super::strings::{ModuleStr, ModuleString};
use crate::config::{Config, ValueDomain, parse_memory};
use crate::engine::Context;
use crate::protocol::number::parse_i64;

functions! {
    RegisterBoolConfig: register_bool_config,
    RegisterNumericConfig: register_numeric_config,
    RegisterStringConfig: register_string_config,
    RegisterEnumConfig: register_enum_config,
    LoadConfigs: load_configs,
}

bitflags::bitflags! {
    /// The `REDISMODULE_CONFIG_*` flags of a setting.
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub struct SettingFlags: u32 {
        /// Can be set only when the module is loaded.
        const IMMUTABLE = 1;
        /// The value is redacted from logs.
        const SENSITIVE = 1 << 1;
        /// Not matched by CONFIG GET patterns.
        const HIDDEN = 1 << 4;
        /// Changing it requires `enable-protected-configs`.
        const PROTECTED = 1 << 5;
        /// Cannot be changed while the dataset is loading.
        const DENY_LOADING = 1 << 6;
        /// A number that accepts a memory unit suffix.
        const MEMORY = 1 << 7;
        /// An enum that accepts several values, which are combined as bit flags.
        const BITFLAGS = 1 << 8;
    }
}

type GetterFn<T> = extern "C" fn(CStrPtr, OpaquePtr) -> T;
type SetterFn<T> = extern "C" fn(CStrPtr, T, OpaquePtr, &mut Option<ModuleStr>) -> c_int;
type ApplyFn = extern "C" fn(&ModuleContext, OpaquePtr, &mut Option<ModuleStr>) -> c_int;

enum SettingAccessors {
    Bool(GetterFn<c_int>, SetterFn<c_int>),
    Numeric(GetterFn<i64>, SetterFn<i64>, i64, i64),
    String(GetterFn<Option<ModuleStr>>, SetterFn<ModuleStr>),
    Enum(GetterFn<c_int>, SetterFn<c_int>, Vec<(String, c_int)>),
}

/// A setting registered by a module.
pub struct ModuleSetting {
    /// The full lowercase name, including the module prefix.
    pub name: String,
    /// Restrictions and format options.
    pub flags: SettingFlags,
    module: &'static Module,
    short_name: CString,
    default_value: Vec<u8>,
    accessors: SettingAccessors,
    apply_callback: Option<ApplyFn>,
    private_data: OpaquePtr,
}

/// Setting values keyed by full lowercase name.
pub type SettingValues = BTreeMap<String, Vec<u8>>;

static SETTINGS: NonPoisoningMutex<Vec<Arc<ModuleSetting>>> = NonPoisoningMutex::new(Vec::new());
/// During module loading: the configured values not yet consumed, and whether a `LoadConfigs` call is still required.
static PENDING_VALUES: NonPoisoningMutex<(SettingValues, bool)> = NonPoisoningMutex::new((BTreeMap::new(), false));

/// Runs `callback` and converts its status and optional error message to a `Result`.
fn call_fallible_callback(callback: impl FnOnce(&mut Option<ModuleStr>) -> c_int) -> Result<(), String> {
    let mut message = None;
    let status = callback(&mut message);
    // SAFETY: by the API contract, the callback transfers its reference to the message.
    let message = message.map(|message| unsafe { message.take_ownership(None) });
    let message = message.map(|message| String::from_utf8_lossy(message.as_bytes()).into_owned());
    if status == OK { Ok(()) } else { Err(message.unwrap_or_else(|| "the module rejected the value".into())) }
}

fn format_bool(value: c_int) -> Vec<u8> {
    if value == 0 { "no" } else { "yes" }.into()
}

fn format_enum(variants: &[(String, c_int)], flags: SettingFlags, value: c_int) -> Vec<u8> {
    let mut remaining_bits = if flags.contains(SettingFlags::BITFLAGS) { value } else { 0 };
    let exact_match =
        variants.iter().find(|(_, number)| *number == value).map(|(variant_name, _)| variant_name.clone());
    let flag_variants = variants.iter().filter(|(_, bits)| {
        let is_set = *bits != 0 && remaining_bits & bits == *bits;
        remaining_bits &= if is_set { !bits } else { !0 };
        is_set
    });
    exact_match
        .unwrap_or_else(|| Vec::from_iter(flag_variants.map(|(variant_name, _)| variant_name.as_str())).join(" "))
        .into()
}

fn parse_enum(variants: &[(String, c_int)], flags: SettingFlags, text: &[u8]) -> Result<c_int, String> {
    let mut variant_names = text.split(|&byte| byte == b' ' && flags.contains(SettingFlags::BITFLAGS));
    let find_variant =
        |variant_name: &[u8]| variants.iter().find(|(name, _)| name.as_bytes().eq_ignore_ascii_case(variant_name));
    variant_names.try_fold(0, |value, variant_name| Some(value | find_variant(variant_name)?.1)).ok_or_else(|| {
        let variant_names = Vec::from_iter(variants.iter().map(|(variant_name, _)| variant_name.as_str()));
        format!("argument(s) must be one of the following: {}", variant_names.join(", "))
    })
}

impl ModuleSetting {
    /// Returns the current value, formatted as for CONFIG GET.
    pub fn get_value(&self, cx: &mut Context) -> Vec<u8> {
        let (name, private_data) = (CStrPtr::from_c_str(&self.short_name), self.private_data);
        run_with_server_access(cx, Some(self.module), || match &self.accessors {
            SettingAccessors::Bool(get, _) => format_bool(get(name, private_data)),
            SettingAccessors::Numeric(get, ..) => get(name, private_data).to_string().into(),
            SettingAccessors::String(get, _) => {
                get(name, private_data).map(|string| string.as_bytes().to_vec()).unwrap_or_default()
            }
            SettingAccessors::Enum(get, _, variants) => format_enum(variants, self.flags, get(name, private_data)),
        })
    }

    /// Returns the type and the valid values.
    pub fn get_domain(&self) -> ValueDomain {
        match &self.accessors {
            SettingAccessors::Bool(..) => ValueDomain::Bool,
            SettingAccessors::Numeric(_, _, min, max) => ValueDomain::Numeric(*min..=*max),
            SettingAccessors::String(..) => ValueDomain::String,
            SettingAccessors::Enum(_, _, variants) => ValueDomain::from_names(
                variants.iter().map(|(name, _)| name.as_str()),
                self.flags.contains(SettingFlags::BITFLAGS),
            ),
        }
    }

    /// Returns the reason why CONFIG SET must not change this setting, if any.
    pub fn get_config_set_error(&self, may_set_protected: bool, is_loading: bool) -> Option<&'static str> {
        match self.flags {
            flags if flags.contains(SettingFlags::IMMUTABLE) => Some("can't set immutable config"),
            flags if flags.contains(SettingFlags::PROTECTED) && !may_set_protected => {
                Some("can't set protected config")
            }
            flags if flags.contains(SettingFlags::DENY_LOADING) && is_loading => Some("can't be set while loading"),
            _ => None,
        }
    }

    fn parse_number(&self, text: &[u8]) -> Result<i64, &'static str> {
        if !self.flags.contains(SettingFlags::MEMORY) {
            return parse_i64(text).ok_or("argument couldn't be parsed into an integer");
        }
        let size = str::from_utf8(text).ok().and_then(parse_memory).and_then(|size| size.try_into().ok());
        size.ok_or("argument must be a memory value")
    }

    fn set_value(&self, text: &[u8]) -> Result<(), String> {
        let (name, private_data) = (CStrPtr::from_c_str(&self.short_name), self.private_data);
        match &self.accessors {
            SettingAccessors::Bool(_, set) => {
                let value = [0, 1].into_iter().find(|&value| format_bool(value).eq_ignore_ascii_case(text));
                let value = value.ok_or("argument must be 'yes' or 'no'")?;
                call_fallible_callback(|message| set(name, value, private_data, message))
            }
            SettingAccessors::Numeric(_, set, min, max) => match self.parse_number(text)? {
                value if (*min..=*max).contains(&value) => {
                    call_fallible_callback(|message| set(name, value, private_data, message))
                }
                _ => Err(format!("argument must be between {min} and {max} inclusive")),
            },
            SettingAccessors::String(_, set) => {
                call_fallible_callback(|message| set(name, *ModuleString::new(text), private_data, message))
            }
            SettingAccessors::Enum(_, set, variants) => {
                let value = parse_enum(variants, self.flags, text)?;
                call_fallible_callback(|message| set(name, value, private_data, message))
            }
        }
    }
}

/// Returns the settings of all modules.
pub fn get_all_settings() -> Vec<Arc<ModuleSetting>> {
    SETTINGS.lock().clone()
}

/// Looks up a setting by case-insensitive `name`.
pub fn find_setting(name: &[u8]) -> Option<Arc<ModuleSetting>> {
    SETTINGS.lock().iter().find(|setting| setting.name.as_bytes().eq_ignore_ascii_case(name)).cloned()
}

/// Stores the list of loaded modules and their non-default setting values in `config`.
pub fn export_to_config(cx: &mut Context, config: &mut Config) {
    config.modules = get_module_load_args();
    let values = get_all_settings().into_iter().map(|setting| (setting.get_value(cx), setting));
    let non_default_values = values.filter(|(value, setting)| *value != setting.default_value);
    config.module_settings = non_default_values.map(|(value, setting)| (setting.name.clone(), value)).collect();
}

/// A setting and its new value.
pub type SettingChange = (Arc<ModuleSetting>, Vec<u8>);
/// A setting's name and an error message.
type SettingError = (String, String);

/// Sets all values, then calls each distinct apply callback once. The error includes the number of values that were
/// set.
fn store_and_apply(cx: &mut Context, changes: &[SettingChange]) -> Result<(), (usize, SettingError)> {
    for (index, (setting, value)) in changes.iter().enumerate() {
        let result = run_with_server_access(cx, Some(setting.module), || setting.set_value(value));
        result.map_err(|reason| (index, (setting.name.clone(), reason)))?;
    }
    let mut called_callbacks = Vec::new();
    for (setting, _) in changes {
        let Some(apply) =
            setting.apply_callback.filter(|&apply| !called_callbacks.contains(&(apply as usize, setting.private_data)))
        else {
            continue;
        };
        called_callbacks.push((apply as usize, setting.private_data));
        let result = ModuleContext::new(Some(setting.module), 0)
            .run_callback(cx, |ctx| call_fallible_callback(|message| apply(ctx, setting.private_data, message)));
        result.map_err(|reason| (changes.len(), (setting.name.clone(), reason)))?;
    }
    Ok(())
}

/// Applies `changes` atomically and returns the changes that undo them. On error, restores the previous values.
pub fn apply_setting_changes(cx: &mut Context, changes: &[SettingChange]) -> Result<Vec<SettingChange>, SettingError> {
    let undo_changes = Vec::from_iter(changes.iter().map(|(setting, _)| (Arc::clone(setting), setting.get_value(cx))));
    let Err((stored_count, error)) = store_and_apply(cx, changes) else { return Ok(undo_changes) };
    let _ = store_and_apply(cx, &undo_changes[..stored_count]);
    Err(error)
}

/// Runs `load` with `values` available to `LoadConfigs`, which removes the values of the module's settings. Fails if
/// the module registered settings but did not call `LoadConfigs`.
pub fn with_pending_values(
    values: &mut SettingValues,
    load: impl FnOnce() -> Result<(), String>,
) -> Result<(), String> {
    *PENDING_VALUES.lock() = (std::mem::take(values), false);
    let result = load();
    let is_load_configs_missing;
    (*values, is_load_configs_missing) = std::mem::take(&mut *PENDING_VALUES.lock());
    result.and(if is_load_configs_missing {
        Err("the module did not call RedisModule_LoadConfigs".into())
    } else {
        Ok(())
    })
}

pub fn remove_module_settings(module: &Module) {
    SETTINGS.lock().retain(|setting| !module.is_same_as(Some(setting.module)));
}

fn register_setting(
    ctx: &ModuleContext,
    name: CStrPtr,
    flags: SettingFlags,
    default_value: Vec<u8>,
    accessors: SettingAccessors,
    apply: Option<ApplyFn>,
    private_data: OpaquePtr,
) -> ErrnoResult {
    let module = ctx.loading_module().ok_or(libc::EBUSY)?;
    let is_valid = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    let short_name =
        name.as_c_str().filter(|it| !it.is_empty() && it.to_bytes().iter().all(is_valid)).ok_or(libc::EINVAL)?;
    let invalid_flags = match accessors {
        SettingAccessors::Numeric(..) => SettingFlags::BITFLAGS,
        SettingAccessors::Enum(..) => SettingFlags::MEMORY,
        _ => SettingFlags::MEMORY | SettingFlags::BITFLAGS,
    };
    ensure_condition((SettingFlags::all() - invalid_flags).contains(flags), libc::EINVAL)?;
    let name = format!("{}.{}", module.name(), name.to_string_lossy()).to_ascii_lowercase();
    ensure_condition(find_setting(name.as_bytes()).is_none(), libc::EALREADY)?;
    SETTINGS.lock().push(Arc::new(ModuleSetting {
        name,
        flags,
        module,
        short_name: short_name.into(),
        default_value,
        accessors,
        apply_callback: apply,
        private_data,
    }));
    PENDING_VALUES.lock().1 = true;
    Ok(())
}

extern "C" fn register_bool_config(
    ctx: &ModuleContext,
    name: CStrPtr,
    default_value: c_int,
    flags: SettingFlags,
    get: GetterFn<c_int>,
    set: SetterFn<c_int>,
    apply: Option<ApplyFn>,
    private_data: OpaquePtr,
) -> ApiStatus {
    register_setting(
        ctx,
        name,
        flags,
        format_bool(default_value),
        SettingAccessors::Bool(get, set),
        apply,
        private_data,
    )
    .into()
}

extern "C" fn register_numeric_config(
    ctx: &ModuleContext,
    name: CStrPtr,
    default_value: i64,
    flags: SettingFlags,
    min: i64,
    max: i64,
    get: GetterFn<i64>,
    set: SetterFn<i64>,
    apply: Option<ApplyFn>,
    private_data: OpaquePtr,
) -> ApiStatus {
    register_setting(
        ctx,
        name,
        flags,
        default_value.to_string().into(),
        SettingAccessors::Numeric(get, set, min, max),
        apply,
        private_data,
    )
    .into()
}

extern "C" fn register_string_config(
    ctx: &ModuleContext,
    name: CStrPtr,
    default_value: CStrPtr,
    flags: SettingFlags,
    get: GetterFn<Option<ModuleStr>>,
    set: SetterFn<ModuleStr>,
    apply: Option<ApplyFn>,
    private_data: OpaquePtr,
) -> ApiStatus {
    register_setting(
        ctx,
        name,
        flags,
        default_value.as_bytes().into(),
        SettingAccessors::String(get, set),
        apply,
        private_data,
    )
    .into()
}

extern "C" fn register_enum_config<'a>(
    ctx: &ModuleContext,
    name: CStrPtr,
    default_value: c_int,
    flags: SettingFlags,
    variant_names: ArrayPtr<'a, CStrPtr>,
    variant_values: ArrayPtr<'a, c_int>,
    count: ArrayLen<'a, c_int>,
    get: GetterFn<c_int>,
    set: SetterFn<c_int>,
    apply: Option<ApplyFn>,
    private_data: OpaquePtr,
) -> ApiStatus {
    let variant_names =
        variant_names.as_slice(count).iter().map(|variant_name| variant_name.to_string_lossy().into_owned());
    let variants = Vec::from_iter(variant_names.zip(variant_values.as_slice(count).iter().copied()));
    register_setting(
        ctx,
        name,
        flags,
        format_enum(&variants, flags, default_value),
        SettingAccessors::Enum(get, set, variants),
        apply,
        private_data,
    )
    .into()
}

extern "C" fn load_configs(ctx: &ModuleContext) -> ApiStatus {
    let Some(module) = ctx.loading_module() else { return ApiStatus::Err };
    for setting in get_all_settings().iter().filter(|setting| module.is_same_as(Some(setting.module))) {
        let configured_value = PENDING_VALUES.lock().0.remove(&setting.name);
        if let Err(reason) = setting.set_value(configured_value.as_ref().unwrap_or(&setting.default_value)) {
            tracing::warn!("Invalid value for module setting '{}': {reason}", setting.name);
            return ApiStatus::Err;
        }
    }
    PENDING_VALUES.lock().1 = false;
    ApiStatus::Ok
}
