//! `RedisModuleString`: a reference-counted byte string with a trailing NUL byte for C callers.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::abi::{ApiStatus, ArrayLen, ArrayPtr, CStrPtr, OutParam, PointerArgument, VarArgs};
use super::api::functions;
use super::auto_memory::AutoMemory;
use super::context::ModuleContext;
use crate::protocol::ToBulk;
use crate::protocol::number::{parse_f64, parse_i64};

functions! {
    CreateString: create_string,
    CreateStringFromLongLong: create_string_from_number::<i64>,
    CreateStringFromULongLong: create_string_from_number::<u64>,
    CreateStringFromDouble: create_string_from_number::<f64>,
    CreateStringFromString: create_string_from_string,
    FreeString: free_string,
    RetainString: retain_string,
    HoldString: hold_string,
    StringPtrLen: string_ptr_len,
    StringToLongLong: string_to_long_long,
    StringToULongLong: string_to_ulong_long,
    StringToDouble: string_to_double,
    StringCompare: string_compare,
    StringAppendBuffer: string_append_buffer,
    TrimStringAllocation: trim_string_allocation,
    MallocSizeString: malloc_size_string,
    ;
    CreateStringPrintf: ternkv_string_printf,
    CreateStringFromLongDouble: ternkv_string_from_long_double,
    StringToLongDouble: ternkv_string_to_long_double,
}

type StringData = UnsafeCell<Vec<u8>>;

/// A non-owning pointer to a module string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ModuleStr(NonNull<StringData>);

// SAFETY: `ModuleStr` is a `repr(transparent)` wrapper of a non-null pointer, so the `Option` has pointer layout.
unsafe impl PointerArgument for Option<ModuleStr> {}

/// An owning reference to a module string.
#[repr(transparent)]
pub struct ModuleString(ModuleStr);

// SAFETY: the reference count is atomic, and the bytes are modified only while the count is 1.
unsafe impl Send for ModuleString {}
// SAFETY: same as for `Send`.
unsafe impl Sync for ModuleString {}

impl ModuleStr {
    /// Creates a string that is owned by the module, or by `auto_memory` if that is enabled.
    pub fn new_for_module(auto_memory: Option<&AutoMemory>, bytes: &[u8]) -> Self {
        ModuleString::new(bytes).transfer_to_module(auto_memory)
    }

    fn as_bytes_with_nul(&self) -> &Vec<u8> {
        // SAFETY: by the API contract, the string is alive and is not being modified.
        unsafe { &*self.0.as_ref().get() }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.as_bytes_with_nul()[..self.as_bytes_with_nul().len() - 1]
    }

    /// Returns true for the `REDISMODULE_HASH_DELETE` sentinel, which is not a valid string.
    pub fn is_hash_delete_sentinel(self) -> bool {
        self.0.addr().get() == 1
    }

    pub fn clone_ref(self) -> ModuleString {
        // SAFETY: the pointer came from an `Arc` that is still alive.
        unsafe { Arc::increment_strong_count(self.0.as_ptr()) };
        ModuleString(self)
    }

    /// Takes over the reference that the module owned.
    ///
    /// # Safety
    /// The module, or the automatic memory of `ctx`, must own a reference and must not release it afterwards.
    pub unsafe fn take_ownership(self, ctx: Option<&ModuleContext>) -> ModuleString {
        ctx.inspect(|ctx| _ = ctx.auto_memory.untrack_object(self.0.cast()));
        ModuleString(self)
    }

    /// Returns true if the string has no other reference.
    pub fn is_unique(self) -> bool {
        self.modify_if_unique(|_| {}).is_some()
    }

    /// Applies `modify` to the bytes, including the trailing NUL. Returns `None` if the string is shared.
    fn modify_if_unique(self, modify: impl FnOnce(&mut Vec<u8>)) -> Option<()> {
        // SAFETY: the pointer came from an `Arc`, and `ManuallyDrop` leaves its count unchanged.
        let mut bytes = ManuallyDrop::new(unsafe { Arc::from_raw(self.0.as_ptr()) });
        Arc::get_mut(&mut bytes).map(|bytes| modify(bytes.get_mut()))
    }
}

impl ModuleString {
    #[expect(clippy::arc_with_non_send_sync, reason = "see `Send` above")]
    pub fn new(bytes: &[u8]) -> Self {
        let address = Arc::into_raw(Arc::new(StringData::new([bytes, b"\0"].concat())));
        Self(ModuleStr(NonNull::new(address.cast_mut()).expect("Arc::into_raw never returns null")))
    }

    /// Transfers this reference to the module, or to `auto_memory` if that is enabled.
    pub fn transfer_to_module(self, auto_memory: Option<&AutoMemory>) -> ModuleStr {
        let string = ManuallyDrop::new(self).0;
        // SAFETY: `auto_memory` owns the reference until the string is untracked.
        auto_memory.inspect(|auto_memory| unsafe {
            auto_memory.track_object(string.0.cast(), |address| drop(Self(ModuleStr(address.cast()))))
        });
        string
    }
}

impl Deref for ModuleString {
    type Target = ModuleStr;

    fn deref(&self) -> &ModuleStr {
        &self.0
    }
}

impl Drop for ModuleString {
    fn drop(&mut self) {
        // SAFETY: the pointer came from an `Arc`, and `self` owns one reference.
        unsafe { Arc::decrement_strong_count(self.0.0.as_ptr()) }
    }
}

pub fn get_auto_memory<'a>(ctx: Option<&'a ModuleContext>) -> Option<&'a AutoMemory> {
    ctx.map(|ctx| &ctx.auto_memory)
}

#[unsafe(export_name = "ternkv_string_create")]
extern "C" fn create_string<'a>(ctx: Option<&ModuleContext>, bytes: ArrayPtr<'a>, len: ArrayLen<'a>) -> ModuleStr {
    ModuleStr::new_for_module(get_auto_memory(ctx), bytes.as_slice(len))
}

extern "C" fn create_string_from_number<T: ToBulk>(ctx: Option<&ModuleContext>, number: T) -> ModuleStr {
    number.with_bytes(|digits| ModuleStr::new_for_module(get_auto_memory(ctx), digits))
}

extern "C" fn create_string_from_string(ctx: Option<&ModuleContext>, string: ModuleStr) -> ModuleStr {
    ModuleStr::new_for_module(get_auto_memory(ctx), string.as_bytes())
}

/// # Safety
/// `varargs` must match `format`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternkv_string_printf_varargs(
    ctx: Option<&ModuleContext>,
    format: CStrPtr,
    varargs: VarArgs,
) -> ModuleStr {
    // SAFETY: guaranteed by the caller.
    ModuleStr::new_for_module(get_auto_memory(ctx), &unsafe { varargs.format_printf(format) })
}

/// # Safety
/// As for [`ModuleStr::take_ownership`].
unsafe extern "C" fn free_string(ctx: Option<&ModuleContext>, string: Option<ModuleStr>) {
    // SAFETY: guaranteed by the caller.
    drop(string.map(|string| unsafe { string.take_ownership(ctx) }));
}

/// A string tracked by automatic memory is only untracked, which transfers its existing reference to the module.
extern "C" fn retain_string(ctx: Option<&ModuleContext>, string: ModuleStr) {
    if !ctx.is_some_and(|ctx| ctx.auto_memory.untrack_object(string.0.cast())) {
        string.clone_ref().transfer_to_module(None);
    }
}

extern "C" fn hold_string(ctx: Option<&ModuleContext>, string: ModuleStr) -> ModuleStr {
    string.clone_ref().transfer_to_module(get_auto_memory(ctx))
}

#[unsafe(export_name = "ternkv_string_bytes")]
extern "C" fn string_ptr_len(string: Option<ModuleStr>, len: OutParam<usize>) -> *const u8 {
    len.set_len_and_get_ptr(Some(string.as_ref().map_or(c"(null string)".to_bytes(), ModuleStr::as_bytes)))
}

extern "C" fn string_to_long_long(string: ModuleStr, number: OutParam<i64>) -> ApiStatus {
    parse_i64(string.as_bytes()).map(|parsed_number| number.set(parsed_number)).into()
}

extern "C" fn string_to_ulong_long(string: ModuleStr, number: OutParam<u64>) -> ApiStatus {
    str::from_utf8(string.as_bytes())
        .ok()
        .and_then(|text| text.parse().ok())
        .map(|parsed_number| number.set(parsed_number))
        .into()
}

extern "C" fn string_to_double(string: ModuleStr, number: OutParam<f64>) -> ApiStatus {
    parse_f64(string.as_bytes()).map(|parsed_number| number.set(parsed_number)).into()
}

extern "C" fn string_compare(left: ModuleStr, right: ModuleStr) -> c_int {
    left.as_bytes().cmp(right.as_bytes()) as c_int
}

extern "C" fn string_append_buffer<'a>(
    _: Option<&ModuleContext>,
    string: ModuleStr,
    bytes: ArrayPtr<'a>,
    len: ArrayLen<'a>,
) -> ApiStatus {
    // Copy first, because the module may be appending the string to itself.
    let suffix = [bytes.as_slice(len), b"\0"].concat();
    let result = string.modify_if_unique(|bytes| {
        bytes.pop();
        bytes.extend(suffix);
    });
    result.into()
}

extern "C" fn trim_string_allocation(string: Option<ModuleStr>) {
    string.and_then(|string| string.modify_if_unique(Vec::shrink_to_fit));
}

extern "C" fn malloc_size_string(string: ModuleStr) -> usize {
    size_of::<(usize, usize, StringData)>() + string.as_bytes_with_nul().capacity()
}
