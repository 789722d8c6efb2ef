//! Module data types, and the store object that holds their values.

use std::ffi::{c_int, c_void};
use std::mem::{self, offset_of};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use super::abi::{ApiStatus, CStrPtr, NonPoisoningMutex, OpaquePtr, OutParam};
use super::api::functions;
use super::context::ModuleContext;
use super::defrag::{self, TypeDefragFn};
use super::keys::{KeyHandle, mark_modified};
use super::loading::Module;
use super::serialization::{self, ModuleIo};
use super::strings::{ModuleStr, ModuleString};
use crate::store::module_value::{DbKeyRef, ModuleTypeId, ModuleValue, SerializedModuleValue};
use crate::store::{Entry, Object, ValueType};

functions! {
    CreateDataType: create_data_type,
    GetTypeMethodVersion: get_type_method_version,
    ModuleTypeSetValue: module_type_set_value,
    ModuleTypeReplaceValue: module_type_replace_value,
    ModuleTypeGetType: module_type_get_type,
    ModuleTypeGetValue: module_type_get_value,
    GetKeyNameFromOptCtx: get_key_name_from_opt_ctx::<0>,
    GetToKeyNameFromOptCtx: get_key_name_from_opt_ctx::<1>,
    GetDbIdFromOptCtx: get_db_id_from_opt_ctx::<0>,
    GetToDbIdFromOptCtx: get_db_id_from_opt_ctx::<1>,
}

/// `RedisModuleTypeMethods`.
#[repr(C)]
pub struct TypeMethods {
    version: u64,
    pub rdb_load: Option<extern "C" fn(&ModuleIo, c_int) -> OpaquePtr>,
    pub rdb_save: Option<extern "C" fn(&ModuleIo, OpaquePtr)>,
    _aof_rewrite: OpaquePtr,
    mem_usage: Option<extern "C" fn(OpaquePtr) -> usize>,
    _digest: OpaquePtr,
    free: Option<extern "C" fn(OpaquePtr)>,
    pub aux_load: Option<extern "C" fn(&ModuleIo, c_int, c_int) -> c_int>,
    pub aux_save: Option<extern "C" fn(&ModuleIo, c_int)>,
    pub aux_save_triggers: c_int,
    free_effort: Option<extern "C" fn(ModuleStr, OpaquePtr) -> usize>,
    unlink: Option<extern "C" fn(ModuleStr, OpaquePtr)>,
    copy: Option<extern "C" fn(ModuleStr, ModuleStr, OpaquePtr) -> OpaquePtr>,
    defrag: Option<TypeDefragFn>,
    mem_usage2: Option<extern "C" fn(&KeyOptContext, OpaquePtr, usize) -> usize>,
    free_effort2: Option<extern "C" fn(&KeyOptContext, OpaquePtr) -> usize>,
    unlink2: Option<extern "C" fn(&KeyOptContext, OpaquePtr)>,
    copy2: Option<extern "C" fn(&KeyOptContext, OpaquePtr) -> OpaquePtr>,
    /// Unlike `aux_save`, writes nothing to the RDB file if the callback saves no data.
    pub aux_save2: Option<extern "C" fn(&ModuleIo, c_int)>,
}

/// The size of [`TypeMethods`] in each version, starting with version 1.
const TYPE_METHODS_SIZES: [usize; 5] = [
    offset_of!(TypeMethods, aux_load),
    offset_of!(TypeMethods, free_effort),
    offset_of!(TypeMethods, mem_usage2),
    offset_of!(TypeMethods, aux_save2),
    size_of::<TypeMethods>(),
];

/// `RedisModuleType`.
pub struct DataType {
    pub module: &'static Module,
    pub id: ModuleTypeId,
    name: &'static str,
    pub methods: TypeMethods,
}

static TYPES: NonPoisoningMutex<Vec<&'static DataType>> = NonPoisoningMutex::new(Vec::new());

/// `RedisModuleKeyOptCtx`: the database index and name of the source key and of the destination key.
struct KeyOptContext([(c_int, ModuleString); 2]);

/// Converts `db_key` to the types of the module API.
pub fn to_module_db_key(db_key: DbKeyRef) -> (c_int, ModuleString) {
    (db_key.db as c_int, ModuleString::new(db_key.key))
}

impl KeyOptContext {
    fn new(db_keys: [Option<DbKeyRef>; 2]) -> Self {
        Self(db_keys.map(|db_key| db_key.map_or_else(|| (-1, ModuleString::new(b"")), to_module_db_key)))
    }
}

pub struct ModuleObject {
    data_type: &'static DataType,
    pointer: AtomicPtr<c_void>,
    /// The result of the `free_effort` callback, cached when the value was unlinked from its key.
    free_effort: AtomicUsize,
}

impl ModuleObject {
    pub fn new(data_type: &'static DataType, pointer: OpaquePtr) -> Box<Self> {
        Box::new(Self { data_type, pointer: AtomicPtr::new(pointer.0), free_effort: AtomicUsize::new(1) })
    }

    fn pointer(&self) -> OpaquePtr {
        OpaquePtr(self.pointer.load(Ordering::Relaxed))
    }
}

impl Drop for ModuleObject {
    fn drop(&mut self) {
        self.data_type.methods.free.inspect(|free| free(self.pointer()));
    }
}

impl Object for ModuleObject {
    fn value_type(&self) -> ValueType {
        ValueType::Module
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }

    fn is_empty_collection(&self) -> bool {
        false
    }

    fn estimate_free_effort(&self) -> usize {
        self.free_effort.load(Ordering::Relaxed)
    }

    /// The `mem_usage2` callback requires the key, so only MEMORY USAGE calls it.
    fn estimate_memory_usage(&self, _samples: usize) -> usize {
        size_of::<Self>() + self.data_type.methods.mem_usage.map_or(0, |mem_usage| mem_usage(self.pointer()))
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        unreachable!("module values are never shared, and COPY uses the type's copy callback")
    }

    fn as_module_value(&self) -> Option<&dyn ModuleValue> {
        Some(self)
    }
}

impl ModuleValue for ModuleObject {
    fn type_name(&self) -> &'static str {
        self.data_type.name
    }

    fn type_id(&self) -> ModuleTypeId {
        self.data_type.id
    }

    fn serialize_value(&self, db_key: DbKeyRef) -> Option<SerializedModuleValue> {
        let save = self.data_type.methods.rdb_save?;
        Some(serialization::serialize_with(self.data_type, Some(db_key), |io| save(io, self.pointer())))
    }

    fn copy_value(&self, source: DbKeyRef, destination: DbKeyRef) -> Result<Box<dyn Object>, &'static str> {
        let (methods, key_context) = (&self.data_type.methods, KeyOptContext::new([Some(source), Some(destination)]));
        let new_pointer = match (methods.copy2, methods.copy) {
            (Some(copy), _) => copy(&key_context, self.pointer()),
            (_, Some(copy)) => copy(*key_context.0[0].1, *key_context.0[1].1, self.pointer()),
            _ => return Err("ERR not supported for this module key"),
        };
        if new_pointer == OpaquePtr::NULL {
            Err("ERR module key failed to copy")
        } else {
            Ok(Self::new(self.data_type, new_pointer))
        }
    }

    fn get_memory_usage(&self, db_key: DbKeyRef, samples: usize) -> Option<usize> {
        self.data_type
            .methods
            .mem_usage2
            .map(|mem_usage| mem_usage(&KeyOptContext::new([Some(db_key), None]), self.pointer(), samples))
    }

    fn defragment_value(&self, key: &[u8], cursor: u64) -> u64 {
        let Some(callback) = self.data_type.methods.defrag else { return 0 };
        let mut pointer = self.pointer();
        let next_cursor = defrag::defragment_value(callback, key, &mut pointer, cursor);
        self.pointer.store(pointer.0, Ordering::Relaxed);
        next_cursor
    }

    fn notify_unlink(&self, db_key: DbKeyRef) {
        let (methods, key_context, value) =
            (&self.data_type.methods, KeyOptContext::new([Some(db_key), None]), self.pointer());
        let name = *key_context.0[0].1;
        methods.unlink2.map(|unlink| unlink(&key_context, value)).or_else(|| methods.unlink.map(|it| it(name, value)));
        let effort = methods
            .free_effort2
            .map(|it| it(&key_context, value))
            .or_else(|| methods.free_effort.map(|it| it(name, value)));
        // An effort of 0 means that the value must always be freed on a BIO thread.
        self.free_effort.store(effort.map_or(1, |it| if it == 0 { usize::MAX } else { it }), Ordering::Relaxed);
    }
}

pub fn get_all_types() -> Vec<&'static DataType> {
    TYPES.lock().clone()
}

/// Looks up the type with the same name as `id`, ignoring the encoding version.
pub fn find_type(id: ModuleTypeId) -> Option<&'static DataType> {
    TYPES.lock().iter().copied().find(|data_type| data_type.id.has_same_name(id))
}

/// Unregisters the types of `module`. Returns true if it had any.
pub fn remove_module_types(module: &Module) -> bool {
    TYPES.lock().extract_if(.., |data_type| module.is_same_as(Some(data_type.module))).count() > 0
}

/// # Safety
/// `methods_ptr` must be null or point to a `RedisModuleTypeMethods`.
unsafe extern "C" fn create_data_type(
    ctx: &ModuleContext,
    name: CStrPtr,
    version: c_int,
    methods_ptr: *const u64,
) -> Option<&'static DataType> {
    let (module, id) =
        (ctx.loading_module()?, ModuleTypeId::new(name.as_bytes(), version).filter(|&id| find_type(id).is_none())?);
    // SAFETY: the struct starts with its version, which determines its size. All-zero bytes are valid for every field.
    let methods = unsafe {
        let mut methods: TypeMethods = mem::zeroed();
        let size =
            TYPE_METHODS_SIZES[(*methods_ptr.as_ref()? as usize).min(TYPE_METHODS_SIZES.len()).checked_sub(1)?];
        ptr::copy_nonoverlapping(methods_ptr.cast::<u8>(), (&raw mut methods).cast(), size);
        methods
    };
    if methods.rdb_save.is_none() && methods.aux_save.or(methods.aux_save2).is_none() {
        tracing::warn!("Module type {} has no rdb_save callback: its keys are omitted from RDB snapshots", id.name());
    }
    let data_type = Box::leak(Box::new(DataType { module, id, name: id.name().leak(), methods }));
    TYPES.lock().push(data_type);
    Some(data_type)
}

extern "C" fn get_type_method_version() -> c_int {
    TYPE_METHODS_SIZES.len() as c_int
}

extern "C" fn module_type_set_value(key: KeyHandle, data_type: &'static DataType, value: OpaquePtr) -> ApiStatus {
    let result = key.write_entry(|mut writer, _| {
        writer.set_entry(Entry::with_object(key.name.as_bytes(), ModuleObject::new(data_type, value), None));
        mark_modified(&mut writer);
        Ok(())
    });
    result.into()
}

extern "C" fn module_type_replace_value(
    key: KeyHandle,
    data_type: &DataType,
    new_value: OpaquePtr,
    old_value: OutParam<OpaquePtr>,
) -> ApiStatus {
    let result = key.write_entry(|mut key, _| {
        let value =
            key.entry().and_then(Entry::as_object::<ModuleObject>).filter(|value| ptr::eq(value.data_type, data_type));
        old_value.set(OpaquePtr(value.ok_or(libc::ENOTSUP)?.pointer.swap(new_value.0, Ordering::Relaxed)));
        mark_modified(&mut key);
        Ok(())
    });
    result.into()
}

extern "C" fn module_type_get_type(key: Option<KeyHandle>) -> Option<&'static DataType> {
    key?.read_entry(|entry, _| entry.as_object::<ModuleObject>().map(|value| value.data_type))
}

/// Modules modify values through this pointer even if the key is open only for reading.
extern "C" fn module_type_get_value(key: Option<KeyHandle>) -> OpaquePtr {
    let key = key.inspect(|key| key.capture_before_write());
    key.and_then(|key| key.read_entry(|entry, _| entry.as_object().map(ModuleObject::pointer)))
        .unwrap_or(OpaquePtr::NULL)
}

extern "C" fn get_key_name_from_opt_ctx<const KEY_INDEX: usize>(key_context: &KeyOptContext) -> ModuleStr {
    *key_context.0[KEY_INDEX].1
}

extern "C" fn get_db_id_from_opt_ctx<const KEY_INDEX: usize>(key_context: &KeyOptContext) -> c_int {
    key_context.0[KEY_INDEX].0
}
