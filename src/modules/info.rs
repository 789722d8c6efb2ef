//! INFO sections provided by modules, and `RedisModule_GetServerInfo`, through which modules read INFO.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int};
use std::str::FromStr;

use super::abi::{ApiStatus, CStrPtr, NonPoisoningMutex, OutParam};
use super::api::functions;
use super::auto_memory::Handle;
use super::call::call_internal_command;
use super::context::ModuleContext;
use super::global_lock::run_with_server_access;
use super::loading::Module;
use super::strings::{ModuleStr, get_auto_memory};
use crate::engine::{Context, InfoBuilder};
use crate::protocol::ToBulk;

functions! {
    RegisterInfoFunc: register_info_func,
    InfoAddSection: info_add_section,
    InfoBeginDictField: info_begin_dict_field,
    InfoEndDictField: info_end_dict_field,
    InfoAddFieldString: info_add_field_string,
    InfoAddFieldCString: info_add_field_c_string,
    InfoAddFieldDouble: info_add_field::<f64>,
    InfoAddFieldLongLong: info_add_field::<i64>,
    InfoAddFieldULongLong: info_add_field::<u64>,
    GetServerInfo: get_server_info,
    FreeServerInfo: free_server_info,
    ServerInfoGetField: server_info_get_field,
    ServerInfoGetFieldC: server_info_get_field_c,
    ServerInfoGetFieldSigned: server_info_get_numeric_field::<i64>,
    ServerInfoGetFieldUnsigned: server_info_get_numeric_field::<u64>,
    ServerInfoGetFieldDouble: server_info_get_numeric_field::<f64>,
}

type InfoCallback = extern "C" fn(&InfoContext, c_int);

static INFO_CALLBACKS: NonPoisoningMutex<Vec<(&'static Module, InfoCallback)>> = NonPoisoningMutex::new(Vec::new());

/// `RedisModuleInfoCtx`.
type InfoContext<'a> = RefCell<ModuleInfoWriter<'a>>;

struct ModuleInfoWriter<'a> {
    module_name: &'static str,
    is_requested: &'a dyn Fn(&str) -> bool,
    info: &'a mut InfoBuilder,
    is_in_section: bool,
    /// The name and the `key=value` pairs of the dictionary field being written.
    dictionary_field: Option<(String, Vec<String>)>,
}

/// Replaces the characters that would terminate an INFO field name or line.
fn sanitize_name(name: &str) -> String {
    name.replace([':', '#', '\r', '\n'], "_")
}

impl ModuleInfoWriter<'_> {
    fn end_dictionary(&mut self) -> ApiStatus {
        let status = self.dictionary_field.take().map(|(name, pairs)| self.add_field(&name, &pairs.join(",")));
        status.unwrap_or(ApiStatus::Err)
    }

    fn add_field(&mut self, name: &str, value: &str) -> ApiStatus {
        match &mut self.dictionary_field {
            _ if !self.is_in_section => return ApiStatus::Err,
            Some((_, pairs)) => pairs.push(format!("{name}={value}")),
            None => self.info.write_field(sanitize_name(&format!("{}_{name}", self.module_name)), value),
        }
        ApiStatus::Ok
    }
}

/// Writes the module sections for which `is_requested` accepts the section title or the module name.
pub fn write_info_module_sections(cx: &mut Context, is_requested: &dyn Fn(&str) -> bool, info: &mut InfoBuilder) {
    let callbacks = INFO_CALLBACKS.lock().clone();
    for (module, callback) in callbacks {
        let writer = ModuleInfoWriter {
            module_name: module.name(),
            is_requested,
            info,
            is_in_section: false,
            dictionary_field: None,
        };
        let info_context = RefCell::new(writer);
        run_with_server_access(cx, Some(module), || callback(&info_context, 0));
        info_context.into_inner().end_dictionary();
    }
}

pub fn remove_module_info_callback(module: &Module) {
    INFO_CALLBACKS.lock().retain(|(owner, _)| !module.is_same_as(Some(owner)));
}

extern "C" fn register_info_func(ctx: &ModuleContext, callback: Option<InfoCallback>) -> ApiStatus {
    let result = ctx.module.map(|module| {
        remove_module_info_callback(module);
        INFO_CALLBACKS.lock().extend(callback.map(|callback| (module, callback)));
    });
    result.into()
}

extern "C" fn info_add_section(info_context: &InfoContext, name: CStrPtr) -> ApiStatus {
    let writer = &mut *info_context.borrow_mut();
    writer.end_dictionary();
    let title = sanitize_name(&format!(
        "{}{}{}",
        writer.module_name,
        if name.as_bytes().is_empty() { "" } else { "_" },
        name.to_string_lossy()
    ));
    writer.is_in_section = (writer.is_requested)(&title) || (writer.is_requested)(writer.module_name);
    writer.is_in_section.then(|| writer.info.write_section_header(&title)).into()
}

extern "C" fn info_begin_dict_field(info_context: &InfoContext, name: CStrPtr) -> ApiStatus {
    let writer = &mut *info_context.borrow_mut();
    writer.end_dictionary();
    writer.dictionary_field = writer.is_in_section.then(|| (name.to_string_lossy().into_owned(), Vec::new()));
    writer.is_in_section.into()
}

extern "C" fn info_end_dict_field(info_context: &InfoContext) -> ApiStatus {
    info_context.borrow_mut().end_dictionary()
}

extern "C" fn info_add_field<T: ToBulk>(info_context: &InfoContext, name: CStrPtr, value: T) -> ApiStatus {
    value.with_bytes(|value| {
        info_context.borrow_mut().add_field(&name.to_string_lossy(), &String::from_utf8_lossy(value))
    })
}

extern "C" fn info_add_field_string(info_context: &InfoContext, name: CStrPtr, value: ModuleStr) -> ApiStatus {
    info_add_field(info_context, name, value.as_bytes())
}

extern "C" fn info_add_field_c_string(info_context: &InfoContext, name: CStrPtr, value: CStrPtr) -> ApiStatus {
    info_add_field(info_context, name, value.as_bytes())
}

/// `RedisModuleServerInfoData`.
type ServerInfoHandle = Handle<HashMap<Vec<u8>, CString>>;

extern "C" fn get_server_info(ctx: Option<&ModuleContext>, section: CStrPtr) -> ServerInfoHandle {
    let (internal_ctx, section) = (ModuleContext::new(None, 0), section.as_c_str().unwrap_or(c"default"));
    internal_ctx.auto_memory.is_enabled.set(true);
    let reply = call_internal_command(&internal_ctx, &[b"info", section.to_bytes()]);
    let text = reply.as_ref().and_then(|reply| reply.get_text_if_type(b"$")).unwrap_or_default();
    let parse_field = |line: &[u8]| {
        let (name, value) = line.trim_ascii_end().split_at(memchr::memchr(b':', line)?);
        Some((name.to_vec(), CString::new(&value[1..]).ok()?))
    };
    Handle::new(get_auto_memory(ctx), text.split(|&byte| byte == b'\n').filter_map(parse_field).collect())
}

extern "C" fn free_server_info(_: Option<&ModuleContext>, fields: ServerInfoHandle) {
    fields.free();
}

extern "C" fn server_info_get_field(
    ctx: Option<&ModuleContext>,
    fields: ServerInfoHandle,
    name: CStrPtr,
) -> Option<ModuleStr> {
    fields.get(name.as_bytes()).map(|value| ModuleStr::new_for_module(get_auto_memory(ctx), value.as_bytes()))
}

extern "C" fn server_info_get_field_c(fields: ServerInfoHandle, name: CStrPtr) -> *const c_char {
    fields.get(name.as_bytes()).map_or(std::ptr::null(), |value| value.as_ptr())
}

extern "C" fn server_info_get_numeric_field<T: FromStr + Default>(
    fields: ServerInfoHandle,
    name: CStrPtr,
    status: OutParam<ApiStatus>,
) -> T {
    let number = fields.get(name.as_bytes()).and_then(|value| value.to_str().ok()?.parse().ok());
    status.set(number.is_some().into());
    number.unwrap_or_default()
}
