//! Rust wrappers for the C types of the module API.
//!
//! Values of these types come only from a module's API call or are created to be passed to a module. Their methods are
//! sound only if the module follows the API contract, as in Redis: a module is native code, so this cannot be checked.
//! The signature of an API function states that contract, and must match the function's C declaration.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_longlong, c_void};
use std::marker::PhantomData;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

/// `REDISMODULE_OK` or `REDISMODULE_ERR`, the return value of most API functions.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum ApiStatus {
    Ok,
    Err,
}

/// `REDISMODULE_OK`, as returned by a module callback.
pub const OK: c_int = ApiStatus::Ok as c_int;

/// A result whose error is an `errno` value.
pub type ErrnoResult<T = ()> = Result<T, c_int>;

impl From<bool> for ApiStatus {
    fn from(is_ok: bool) -> Self {
        if is_ok { Self::Ok } else { Self::Err }
    }
}

impl From<Option<()>> for ApiStatus {
    fn from(option: Option<()>) -> Self {
        option.is_some().into()
    }
}

impl From<ErrnoResult> for ApiStatus {
    fn from(result: ErrnoResult) -> Self {
        report_errno(result).into()
    }
}

/// Sets `errno` from `result` (0 on success) and returns the success value.
pub fn report_errno<T>(result: ErrnoResult<T>) -> Option<T> {
    ternkv_set_errno(*result.as_ref().err().unwrap_or(&0));
    result.ok()
}

/// Returns `Err(errno)` unless `condition` is true.
pub fn ensure_condition(condition: bool, errno: c_int) -> ErrnoResult {
    condition.ok_or(errno)
}

/// A module's private data pointer, which is only passed back to the module, or the `Context` pointer in
/// `global_lock.rs`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct OpaquePtr(pub *mut c_void);

// SAFETY: a module's pointer is never dereferenced. Another thread dereferences the `Context` pointer only while the
// main thread is blocked, and the channels synchronize the two threads.
unsafe impl Send for OpaquePtr {}
// SAFETY: same as for `Send`.
unsafe impl Sync for OpaquePtr {}

impl OpaquePtr {
    pub const NULL: Self = Self(ptr::null_mut());
}

/// A nullable pointer to a NUL-terminated C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct CStrPtr<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> CStrPtr<'a> {
    pub const NULL: Self = Self(ptr::null(), PhantomData);

    pub fn from_c_str(text: &'a CStr) -> Self {
        Self(text.as_ptr(), PhantomData)
    }

    pub fn as_c_str(&self) -> Option<&CStr> {
        // SAFETY: by the API contract, the string is NUL-terminated and outlives `'a`.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    /// Returns an empty slice for a null pointer.
    pub fn as_bytes(&self) -> &[u8] {
        self.as_c_str().map_or(b"", CStr::to_bytes)
    }

    #[expect(clippy::wrong_self_convention, reason = "the result borrows from `self`")]
    pub fn to_string_lossy(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.as_bytes())
    }
}

/// Makes `'a` invariant, so that it identifies the array and length parameters that a signature declares together.
type ArrayId<'a> = PhantomData<fn(&'a ()) -> &'a ()>;

/// The length parameter for the arrays with the same lifetime `'a`. It has no constructor, so an array can be accessed
/// only with the length that the module passed for it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ArrayLen<'a, N = usize>(N, ArrayId<'a>);

impl<N: TryInto<usize>> ArrayLen<'_, N> {
    /// Returns 0 for a negative length.
    pub fn get(self) -> usize {
        self.0.try_into().unwrap_or(0)
    }
}

/// An input array, whose length is a separate parameter.
#[repr(transparent)]
pub struct ArrayPtr<'a, T = u8>(*const T, ArrayId<'a>);

impl<'a, T> ArrayPtr<'a, T> {
    /// Returns an empty slice for a null pointer.
    pub fn as_slice(&self, len: ArrayLen<'a, impl TryInto<usize>>) -> &[T] {
        // SAFETY: by the API contract, the array has `len` elements and outlives the call.
        if self.0.is_null() { &[] } else { unsafe { slice::from_raw_parts(self.0, len.get()) } }
    }
}

/// An output array, whose length is a separate parameter.
#[repr(transparent)]
pub struct OutArray<'a, T = u8>(*mut T, ArrayId<'a>);

impl<'a, T> OutArray<'a, T> {
    /// Writes the first `len` of `values`. Does nothing for a null pointer.
    pub fn write_values(&self, len: ArrayLen<'a>, values: impl IntoIterator<Item = T>) {
        for (index, value) in (0..len.get()).zip(values).take_while(|_| !self.0.is_null()) {
            // SAFETY: by the API contract, the pointer is valid for writing `len` elements.
            unsafe { self.0.add(index).write(value) }
        }
    }
}

/// An output parameter. Null if the module does not need the result.
#[repr(transparent)]
pub struct OutParam<T>(*mut T);

impl<T> OutParam<T> {
    pub fn set(&self, value: T) {
        self.set_with(|| value);
    }

    /// Calls `create_value` only if the module needs the result.
    pub fn set_with(&self, create_value: impl FnOnce() -> T) {
        if !self.0.is_null() {
            // SAFETY: by the API contract, the pointer is valid for writing one value.
            unsafe { self.0.write(create_value()) }
        }
    }
}

impl OutParam<usize> {
    /// Stores the length of `bytes` in this parameter and returns their pointer (null for `None`).
    pub fn set_len_and_get_ptr(&self, bytes: Option<&[u8]>) -> *const u8 {
        self.set(bytes.map_or(0, <[u8]>::len));
        bytes.map_or(ptr::null(), <[u8]>::as_ptr)
    }
}

/// The variadic arguments forwarded by `shim.c`. Their types are determined by the format string or the flags.
#[repr(transparent)]
pub struct VarArgs(*mut c_void);

unsafe extern "C" {
    safe fn ternkv_set_errno(value: c_int);
    fn ternkv_next_pointer(varargs: *mut c_void) -> *mut c_void;
    fn ternkv_next_size(varargs: *mut c_void) -> usize;
    fn ternkv_next_integer(varargs: *mut c_void) -> c_longlong;
    fn ternkv_format(out: *mut u8, capacity: usize, format: *const c_char, varargs: *mut c_void) -> c_int;
}

/// A nullable pointer type that can be read from variadic arguments.
///
/// # Safety
/// The type must have the layout of a pointer.
pub unsafe trait PointerArgument {}
// SAFETY: the type is a `repr(transparent)` wrapper of a pointer.
unsafe impl PointerArgument for CStrPtr<'_> {}
// SAFETY: the type is a `repr(transparent)` wrapper of a pointer.
unsafe impl<T> PointerArgument for OutParam<T> {}

impl VarArgs {
    /// # Safety
    /// The next argument must be a pointer of type `T`.
    pub unsafe fn next_pointer<T: PointerArgument>(&mut self) -> T {
        // SAFETY: guaranteed by the caller.
        unsafe { std::mem::transmute_copy(&ternkv_next_pointer(self.0)) }
    }

    /// Returns an empty slice for a null pointer.
    ///
    /// # Safety
    /// The next arguments must be a pointer to an array of `T`, and its length as a `size_t`.
    pub unsafe fn next_slice<T>(&mut self) -> &[T] {
        // SAFETY: guaranteed by the caller. By the API contract, the array outlives the call.
        unsafe {
            let (start, len) = (ternkv_next_pointer(self.0), ternkv_next_size(self.0));
            if start.is_null() { &[] } else { slice::from_raw_parts(start.cast(), len) }
        }
    }

    /// # Safety
    /// The next argument must be a `long long`.
    pub unsafe fn next_integer(&mut self) -> i64 {
        // SAFETY: guaranteed by the caller.
        unsafe { ternkv_next_integer(self.0) }
    }

    /// Formats the arguments according to the `printf` format string `format`.
    ///
    /// # Safety
    /// The arguments must match `format`.
    pub unsafe fn format_printf(&self, format: CStrPtr) -> Vec<u8> {
        // SAFETY: the caller guarantees that the arguments match `format`. At most `out.len()` bytes are written.
        let format_into = |out: &mut [u8]| unsafe { ternkv_format(out.as_mut_ptr(), out.len(), format.0, self.0) };
        let mut out = vec![0; format_into(&mut []).max(0) as usize + 1];
        format_into(&mut out);
        out.pop();
        out
    }
}

/// A mutex that ignores poisoning, for state that any module thread may access. Never locked while module code runs.
#[derive(Default)]
pub struct NonPoisoningMutex<T>(Mutex<T>);

impl<T> NonPoisoningMutex<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
