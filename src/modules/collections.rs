//! The module API for list elements and hash fields.

use std::ffi::{c_int, c_long};

use super::abi::{ApiStatus, CStrPtr, ErrnoResult, OutParam, VarArgs, ensure_condition, report_errno};
use super::api::functions;
use super::keys::{KeyHandle, mark_modified};
use super::strings::ModuleStr;
use crate::store::hash::{self, HashRef, HashWriter};
use crate::store::list::{self, ListEnd, ListMut, ListRef};
use crate::store::{ExpiryUpdate, Key, Millis, ValueType};

functions! {
    ListPush: list_push,
    ListPop: list_pop,
    ListGet: list_get,
    ListSet: list_set,
    ListInsert: list_insert,
    ListDelete: list_delete,
    ;
    HashSet: ternkv_hash_set,
    HashGet: ternkv_hash_get,
}

const HASH_NX: c_int = 1;
const HASH_XX: c_int = 1 << 1;
const HASH_CFIELDS: c_int = 1 << 2;
const HASH_EXISTS: c_int = 1 << 3;
const HASH_COUNT_ALL: c_int = 1 << 4;
const HASH_EXPIRE_TIME: c_int = 1 << 5;

/// Applies `modify` to the list at `key`. A missing key is created only if `create_if_missing` is set.
fn modify_list<R>(
    key: Option<&KeyHandle>,
    create_if_missing: bool,
    modify: impl FnOnce(&mut ListMut) -> ErrnoResult<R>,
) -> ErrnoResult<R> {
    let key = key.ok_or(libc::EINVAL)?;
    ensure_condition(
        key.get_value_type().map_or(create_if_missing, |value_type| value_type == ValueType::List),
        libc::ENOTSUP,
    )?;
    key.write_entry(|mut key, config| {
        let entry = key.get_or_create_mut(ValueType::List).or(Err(libc::ENOTSUP))?;
        let result = modify(&mut ListMut::from_entry(entry, list::ListLimits::from_config(config)))?;
        mark_modified(&mut key);
        Ok(result)
    })
}

fn parse_list_end(list_end: c_int) -> ListEnd {
    if list_end == 0 { ListEnd::Front } else { ListEnd::Back }
}

/// Converts `index` to an offset below `len`. A negative index counts from the end.
fn resolve_index(index: c_long, len: usize) -> ErrnoResult<usize> {
    let offset = if index < 0 { len.checked_add_signed(index as isize) } else { Some(index as usize) };
    offset.filter(|&offset| offset < len).ok_or(libc::EDOM)
}

extern "C" fn list_push(key: Option<KeyHandle>, list_end: c_int, element: Option<ModuleStr>) -> ApiStatus {
    modify_list(key.as_ref(), true, |list| {
        Ok(list.push(parse_list_end(list_end), element.ok_or(libc::EINVAL)?.as_bytes()))
    })
    .map(drop)
    .into()
}

extern "C" fn list_pop(key: Option<KeyHandle>, list_end: c_int) -> Option<ModuleStr> {
    let (auto_memory, mut popped_element) = (key.as_ref().and_then(KeyHandle::auto_memory), None);
    report_errno(modify_list(key.as_ref(), false, |list| {
        list.pop(parse_list_end(list_end), 1, |element| {
            popped_element = Some(ModuleStr::new_for_module(auto_memory, element))
        });
        Ok(())
    }));
    popped_element
}

extern "C" fn list_get(key: Option<KeyHandle>, index: c_long) -> Option<ModuleStr> {
    let element = key.ok_or(libc::EINVAL).and_then(|key| {
        let lookup_result = key.read_entry(|entry, _| {
            let list = ListRef::from_entry(entry.check_type(ValueType::List).ok()?);
            Some(
                resolve_index(index, list.len())
                    .map(|offset| list.get(offset).map(|it| ModuleStr::new_for_module(key.auto_memory(), it))),
            )
        });
        lookup_result.unwrap_or(Err(libc::ENOTSUP))
    });
    report_errno(element)?
}

extern "C" fn list_set(key: Option<KeyHandle>, index: c_long, element: Option<ModuleStr>) -> ApiStatus {
    let result = modify_list(key.as_ref(), false, |list| {
        list.set(resolve_index(index, list.as_view().len())?, element.ok_or(libc::EINVAL)?.as_bytes());
        Ok(())
    });
    result.into()
}

/// `index` is the position of the element after insertion.
extern "C" fn list_insert(key: Option<KeyHandle>, index: c_long, element: Option<ModuleStr>) -> ApiStatus {
    let result = modify_list(key.as_ref(), matches!(index, 0 | -1), |list| {
        list.insert(resolve_index(index, list.as_view().len() + 1)?, element.ok_or(libc::EINVAL)?.as_bytes());
        Ok(())
    });
    result.into()
}

extern "C" fn list_delete(key: Option<KeyHandle>, index: c_long) -> ApiStatus {
    let result = modify_list(key.as_ref(), false, |list| {
        list.remove_at(resolve_index(index, list.as_view().len())?);
        Ok(())
    });
    result.into()
}

/// Returns the next field name, or `None` at the null pointer that terminates the arguments.
///
/// # Safety
/// The next argument must be null or a field name, of the type that `flags` selects.
unsafe fn next_field(flags: c_int, varargs: &mut VarArgs) -> Option<Vec<u8>> {
    // SAFETY: guaranteed by the caller.
    unsafe {
        match flags & HASH_CFIELDS {
            0 => varargs.next_pointer::<Option<ModuleStr>>().map(|name| name.as_bytes().to_vec()),
            _ => varargs.next_pointer::<CStrPtr>().as_c_str().map(|name| name.to_bytes().to_vec()),
        }
    }
}

/// Returns the number of fields updated or deleted. Added fields are counted only with `HASH_COUNT_ALL`.
///
/// # Safety
/// `varargs` must be pairs of a field name and a value, followed by a null pointer.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternkv_hash_set_varargs(key: Option<KeyHandle>, flags: c_int, mut varargs: VarArgs) -> c_int {
    let key = key.filter(|_| flags & !(HASH_NX | HASH_XX | HASH_CFIELDS | HASH_COUNT_ALL) == 0).ok_or(libc::EINVAL);
    let field_count = key.and_then(|key| {
        ensure_condition(key.get_value_type().is_none_or(|value_type| value_type == ValueType::Hash), libc::ENOTSUP)?;
        key.write_entry(|key, config| {
            let mut hash = HashWriter::new(key, hash::HashLimits::from_config(config)).or(Err(libc::ENOTSUP))?;
            let (mut field_count, mut has_changed) = (0, false);
            // SAFETY: each iteration reads one pair.
            while let Some(name) = unsafe { next_field(flags, &mut varargs) } {
                // SAFETY: a value follows each name.
                let value = unsafe { varargs.next_pointer::<Option<ModuleStr>>() };
                let (name, value) = (Key::new(&name), value.filter(|it| !it.is_hash_delete_sentinel()));
                hash.expire_fields([name]);
                let exists = hash.get(name).is_some();
                if flags & if exists { HASH_NX } else { HASH_XX } == 0 && (exists || value.is_some()) {
                    match value {
                        Some(value) => hash.set(name, value.as_bytes(), ExpiryUpdate::Clear),
                        None => hash.remove(name),
                    };
                    field_count += c_int::from(exists || flags & HASH_COUNT_ALL != 0);
                    has_changed = true;
                }
            }
            has_changed.then(|| mark_modified(hash.key_writer()));
            ensure_condition(field_count > 0, libc::ENOENT).map(|()| field_count)
        })
    });
    report_errno(field_count).unwrap_or(0)
}

/// # Safety
/// `varargs` must be pairs of a field name and an output pointer of the type that `flags` selects, followed by a null
/// pointer.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternkv_hash_get_varargs(key: Option<KeyHandle>, flags: c_int, mut varargs: VarArgs) -> ApiStatus {
    let value_type = key.as_ref().and_then(|key| key.get_value_type());
    if value_type.is_some_and(|value_type| value_type != ValueType::Hash)
        || flags & (HASH_EXISTS | HASH_EXPIRE_TIME) == HASH_EXISTS | HASH_EXPIRE_TIME
    {
        return ApiStatus::Err;
    }
    // SAFETY: each iteration reads one pair.
    while let Some(name) = unsafe { next_field(flags, &mut varargs) } {
        let field = key.as_ref().and_then(|key| {
            key.read_entry(|entry, expiry_cutoff| {
                let field = HashRef::new(entry, expiry_cutoff).get(Key::new(&name))?;
                Some((
                    field.expires_at,
                    (flags & (HASH_EXISTS | HASH_EXPIRE_TIME) == 0)
                        .then(|| ModuleStr::new_for_module(key.auto_memory(), field.value)),
                ))
            })
        });
        // SAFETY: an output pointer of the type that `flags` selects follows each name.
        unsafe {
            match flags & (HASH_EXISTS | HASH_EXPIRE_TIME) {
                HASH_EXISTS => varargs.next_pointer::<OutParam<c_int>>().set(field.is_some().into()),
                HASH_EXPIRE_TIME => varargs
                    .next_pointer::<OutParam<Millis>>()
                    .set(field.and_then(|(expires_at, _)| expires_at).unwrap_or(-1)),
                _ => varargs.next_pointer::<OutParam<Option<ModuleStr>>>().set(field.and_then(|(_, value)| value)),
            }
        }
    }
    ApiStatus::Ok
}
