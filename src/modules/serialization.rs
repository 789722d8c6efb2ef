//! `RedisModuleIO`: serializes module values and aux data to the items of a [`SerializedModuleValue`], and deserializes
//! them.
//!
//! Module code is not thread-safe, so both run on the main thread. The threads that write and read RDB files handle
//! only the serialized items.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::c_int;

use super::abi::{ArrayLen, ArrayPtr, CStrPtr, OK, OpaquePtr, OutParam, VarArgs};
use super::api::functions;
use super::context::ModuleContext;
use super::loading::ModuleOptions;
use super::strings::{ModuleStr, ModuleString};
use super::types::{self, DataType, ModuleObject};
use super::{memory, server};
use crate::store::Entry;
use crate::store::module_value::{DbKeyRef, ModuleTypeId, SerializedItem, SerializedItems, SerializedModuleValue};

functions! {
    SaveUnsigned: save_integer,
    SaveSigned: save_integer,
    SaveFloat: save_float,
    SaveDouble: save_double,
    SaveString: save_string,
    SaveStringBuffer: save_string_buffer,
    LoadUnsigned: load_integer,
    LoadSigned: load_integer,
    LoadFloat: load_float,
    LoadDouble: load_double,
    LoadString: load_string,
    LoadStringBuffer: load_string_buffer,
    IsIOError: is_io_error,
    GetContextFromIO: get_context_from_io,
    GetKeyNameFromIO: get_key_name_from_io,
    GetDbIdFromIO: get_db_id_from_io,
    ;
    SaveLongDouble: ternkv_save_long_double,
    LoadLongDouble: ternkv_load_long_double,
    LogIOError: ternkv_log_io_error,
}

/// Position of a type's aux data in an RDB file. The discriminant is stored as the first item of the data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AuxPosition {
    /// `REDISMODULE_AUX_BEFORE_RDB`.
    BeforeKeys = 1,
    /// `REDISMODULE_AUX_AFTER_RDB`.
    AfterKeys = 2,
}

pub struct ModuleIo<'a> {
    data_type: &'static DataType,
    db_and_key: Option<(c_int, ModuleString)>,
    output: RefCell<SerializedModuleValue>,
    input: RefCell<SerializedItems<'a>>,
    has_failed: Cell<bool>,
    ctx: OnceCell<ModuleContext<'static>>,
}

impl<'a> ModuleIo<'a> {
    fn new(data_type: &'static DataType, db_key: Option<DbKeyRef>, input: SerializedItems<'a>) -> Self {
        Self {
            data_type,
            db_and_key: db_key.map(types::to_module_db_key),
            output: RefCell::new(SerializedModuleValue::new(data_type.id)),
            input: RefCell::new(input),
            has_failed: Cell::new(false),
            ctx: OnceCell::new(),
        }
    }

    fn save_item(&self, item: SerializedItem) {
        self.output.borrow_mut().push(item);
    }

    /// Reads the next item through `extract`. Returns `None` if it has the wrong type or an earlier read has failed.
    fn load_item<T>(&self, extract: impl FnOnce(SerializedItem<'a>) -> Option<T>) -> Option<T> {
        let value = self.input.borrow_mut().next().filter(|_| !self.has_failed.get()).and_then(extract);
        self.has_failed.set(value.is_none());
        value
    }

    /// On failure, returns an empty string instead of `None` if the module does not handle IO errors, because it would
    /// not check for null.
    fn load_bytes(&self) -> Option<&'a [u8]> {
        let bytes = self.load_item(|item| if let SerializedItem::String(bytes) = item { Some(bytes) } else { None });
        bytes.or((!self.data_type.module.has_option(ModuleOptions::HANDLES_IO_ERRORS)).then_some(b""))
    }

    fn is_fully_consumed(&self) -> bool {
        !self.has_failed.get() && self.input.borrow_mut().next().is_none()
    }
}

/// Runs `save` and returns the items that it wrote.
pub fn serialize_with(
    data_type: &'static DataType,
    db_key: Option<DbKeyRef>,
    save: impl FnOnce(&ModuleIo),
) -> SerializedModuleValue {
    let io = ModuleIo::new(data_type, db_key, SerializedItems::default());
    save(&io);
    io.output.into_inner()
}

/// Returns true if a loaded module has registered the type `id`.
pub fn is_type_registered(id: ModuleTypeId) -> bool {
    types::find_type(id).is_some()
}

fn format_load_error(id: ModuleTypeId) -> String {
    format!("data rejected by the module type {}", id.name())
}

/// If `entry` holds a serialized module value, deserializes it with the type's `rdb_load` callback. The error message
/// describes the rejected data.
pub fn deserialize_entry(db: usize, entry: &mut Entry) -> Result<(), String> {
    let Some(serialized_value) = entry.as_object::<SerializedModuleValue>() else { return Ok(()) };
    let value = types::find_type(serialized_value.id).and_then(|data_type| {
        let io = ModuleIo::new(data_type, Some(DbKeyRef { db, key: entry.key() }), serialized_value.iter());
        let pointer = data_type.methods.rdb_load?(&io, serialized_value.id.version());
        (pointer != OpaquePtr::NULL).then(|| ModuleObject::new(data_type, pointer)).filter(|_| io.is_fully_consumed())
    });
    entry.set_object(value.ok_or_else(|| format_load_error(serialized_value.id))?);
    Ok(())
}

/// Serializes the current aux data (module data outside the keyspace) for `position`.
pub fn save_aux_data(position: AuxPosition) -> Vec<SerializedModuleValue> {
    let save_type_aux_data = |data_type: &'static DataType| {
        let methods = &data_type.methods;
        let save =
            methods.aux_save2.or(methods.aux_save).filter(|_| methods.aux_save_triggers & position as c_int != 0)?;
        let serialized_value = serialize_with(data_type, None, |io| {
            io.save_item(SerializedItem::Integer(position as u64));
            save(io, position as c_int);
        });
        (methods.aux_save2.is_none() || serialized_value.iter().count() > 1).then_some(serialized_value)
    };
    types::get_all_types().into_iter().filter_map(save_type_aux_data).collect()
}

/// Passes the entries of `aux_data` that belong to `position` to their modules.
pub fn load_aux_data(aux_data: &[SerializedModuleValue], position: AuxPosition) -> Result<(), String> {
    let is_at_position = |serialized_value: &&SerializedModuleValue| {
        serialized_value.iter().next() == Some(SerializedItem::Integer(position as u64))
    };
    aux_data.iter().filter(is_at_position).try_for_each(|serialized_value| {
        let load_result = types::find_type(serialized_value.id).and_then(|data_type| {
            let io = ModuleIo::new(data_type, None, serialized_value.iter());
            io.load_item(Some);
            let status = data_type.methods.aux_load?(&io, serialized_value.id.version(), position as c_int);
            (status == OK && io.is_fully_consumed()).then_some(())
        });
        load_result.ok_or_else(|| format_load_error(serialized_value.id))
    })
}

extern "C" fn save_integer(io: &ModuleIo, number: u64) {
    io.save_item(SerializedItem::Integer(number));
}

extern "C" fn save_float(io: &ModuleIo, number: f32) {
    io.save_item(SerializedItem::Float(number));
}

extern "C" fn save_double(io: &ModuleIo, number: f64) {
    io.save_item(SerializedItem::Double(number));
}

extern "C" fn save_string(io: &ModuleIo, string: ModuleStr) {
    io.save_item(SerializedItem::String(string.as_bytes()));
}

#[unsafe(export_name = "ternkv_save_buffer")]
extern "C" fn save_string_buffer<'a>(io: &ModuleIo, bytes: ArrayPtr<'a>, len: ArrayLen<'a>) {
    io.save_item(SerializedItem::String(bytes.as_slice(len)));
}

extern "C" fn load_integer(io: &ModuleIo) -> u64 {
    io.load_item(|item| if let SerializedItem::Integer(number) = item { Some(number) } else { None }).unwrap_or(0)
}

extern "C" fn load_float(io: &ModuleIo) -> f32 {
    io.load_item(|item| if let SerializedItem::Float(number) = item { Some(number) } else { None }).unwrap_or(0.0)
}

extern "C" fn load_double(io: &ModuleIo) -> f64 {
    io.load_item(|item| if let SerializedItem::Double(number) = item { Some(number) } else { None }).unwrap_or(0.0)
}

extern "C" fn load_string(io: &ModuleIo) -> Option<ModuleStr> {
    io.load_bytes().map(|bytes| ModuleStr::new_for_module(None, bytes))
}

extern "C" fn load_string_buffer(io: &ModuleIo, len: OutParam<usize>) -> *mut u8 {
    io.load_bytes().inspect(|bytes| len.set(bytes.len())).map_or(std::ptr::null_mut(), memory::duplicate_bytes)
}

#[unsafe(no_mangle)]
extern "C" fn ternkv_load_borrowed_buffer(io: &ModuleIo, len: OutParam<usize>) -> *const u8 {
    len.set_len_and_get_ptr(io.load_bytes())
}

extern "C" fn is_io_error(io: &ModuleIo) -> c_int {
    io.has_failed.get().into()
}

extern "C" fn get_context_from_io<'a>(io: &'a ModuleIo) -> &'a ModuleContext<'static> {
    io.ctx.get_or_init(|| ModuleContext::new(Some(io.data_type.module), 0))
}

extern "C" fn get_key_name_from_io(io: &ModuleIo) -> Option<ModuleStr> {
    io.db_and_key.as_ref().map(|(_, name)| **name)
}

extern "C" fn get_db_id_from_io(io: &ModuleIo) -> c_int {
    io.db_and_key.as_ref().map_or(-1, |(db, _)| *db)
}

/// # Safety
/// `varargs` must match `format`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternkv_log_io_error_varargs(
    io: &ModuleIo,
    level: CStrPtr,
    format: CStrPtr,
    varargs: VarArgs,
) -> c_int {
    // SAFETY: guaranteed by the caller.
    unsafe { server::log_message(Some(io.data_type.module), level, format, varargs) }
}
