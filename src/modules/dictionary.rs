//! `RedisModuleDict`: an ordered map from byte strings to pointers, for use by modules.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Bound::{Excluded, Included, Unbounded};

use super::abi::{ApiStatus, ArrayLen, ArrayPtr, CStrPtr, OpaquePtr, OutParam};
use super::api::functions;
use super::auto_memory::Handle;
use super::context::ModuleContext;
use super::strings::{ModuleStr, get_auto_memory};

functions! {
    CreateDict: create_dict,
    FreeDict: free_dict,
    DictSize: dict_size,
    DictSet: dict_set::<false>,
    DictSetC: dict_set_c::<false>,
    DictReplace: dict_set::<true>,
    DictReplaceC: dict_set_c::<true>,
    DictGet: dict_get,
    DictGetC: dict_get_c,
    DictDel: dict_del,
    DictDelC: dict_del_c,
    DictIteratorStart: dict_iterator_start,
    DictIteratorStartC: dict_iterator_start_c,
    DictIteratorReseek: dict_iterator_reseek,
    DictIteratorReseekC: dict_iterator_reseek_c,
    DictIteratorStop: dict_iterator_stop,
    DictNext: dict_iterator_step::<true>,
    DictNextC: dict_iterator_step_c::<true>,
    DictPrev: dict_iterator_step::<false>,
    DictPrevC: dict_iterator_step_c::<false>,
    DictCompare: dict_compare,
    DictCompareC: dict_compare_c,
}

type DictMap = BTreeMap<Vec<u8>, OpaquePtr>;
/// Uses `UnsafeCell` instead of `RefCell` because a module may read from several threads concurrently.
type DictHandle = Handle<UnsafeCell<DictMap>>;

fn get_map(dictionary: &DictHandle) -> &DictMap {
    // SAFETY: by the API contract, there is no concurrent modification.
    unsafe { &*dictionary.get() }
}

fn modify_map<R>(dictionary: &mut DictHandle, modify: impl FnOnce(&mut DictMap) -> R) -> R {
    // SAFETY: by the API contract, there is no concurrent access.
    modify(unsafe { &mut *dictionary.get() })
}

/// `RedisModuleDictIter`. Stores a key instead of a position, so it stays valid when the dictionary is modified.
struct DictIterator {
    dictionary: DictHandle,
    /// `None` if the iterator is exhausted.
    key: Option<Vec<u8>>,
    /// True after a seek: the next step yields `key` itself.
    is_at_seek_key: bool,
}

impl DictIterator {
    fn seek_key(&mut self, operator: CStrPtr, key: &[u8]) -> ApiStatus {
        let get_range = |start_bound, end_bound| get_map(&self.dictionary).range::<[u8], _>((start_bound, end_bound));
        let (entry, status) = match operator.as_bytes() {
            b"^" => (get_range(Unbounded, Unbounded).next(), ApiStatus::Ok),
            b"$" => (get_range(Unbounded, Unbounded).next_back(), ApiStatus::Ok),
            b">" => (get_range(Excluded(key), Unbounded).next(), ApiStatus::Ok),
            b">=" => (get_range(Included(key), Unbounded).next(), ApiStatus::Ok),
            b"<" => (get_range(Unbounded, Excluded(key)).next_back(), ApiStatus::Ok),
            b"<=" => (get_range(Unbounded, Included(key)).next_back(), ApiStatus::Ok),
            b"=" | b"==" => (get_range(Included(key), Included(key)).next(), ApiStatus::Ok),
            _ => (None, ApiStatus::Err),
        };
        (self.key, self.is_at_seek_key) = (entry.map(|(key, _)| key.clone()), true);
        status
    }

    fn next_key(&mut self, is_forward: bool, value: OutParam<OpaquePtr>) -> Option<&[u8]> {
        let (key, map) = (self.key.take()?, get_map(&self.dictionary));
        let start_bound = if std::mem::take(&mut self.is_at_seek_key) { Included(&key) } else { Excluded(&key) };
        let (key, entry_value) = match is_forward {
            true => map.range::<Vec<u8>, _>((start_bound, Unbounded)).next()?,
            false => map.range::<Vec<u8>, _>((Unbounded, start_bound)).next_back()?,
        };
        value.set(*entry_value);
        Some(self.key.insert(key.clone()))
    }

    fn compare_key(&self, operator: CStrPtr, other_key: &[u8]) -> ApiStatus {
        let is_satisfied = |key: &[u8]| match operator.as_bytes() {
            b">" => key > other_key,
            b">=" => key >= other_key,
            b"<" => key < other_key,
            b"<=" => key <= other_key,
            b"=" | b"==" => key == other_key,
            _ => false,
        };
        self.key.as_deref().is_some_and(is_satisfied).into()
    }
}

fn insert(dictionary: &mut DictHandle, key: &[u8], value: OpaquePtr, replace_existing: bool) -> ApiStatus {
    let is_new = !get_map(dictionary).contains_key(key);
    if is_new || replace_existing {
        modify_map(dictionary, |map| map.insert(key.to_vec(), value));
    }
    is_new.into()
}

fn look_up_value(dictionary: &DictHandle, key: &[u8], is_missing: OutParam<c_int>) -> OpaquePtr {
    let value = get_map(dictionary).get(key).copied();
    is_missing.set(value.is_none().into());
    value.unwrap_or(OpaquePtr::NULL)
}

fn remove(dictionary: &mut DictHandle, key: &[u8], old_value: OutParam<OpaquePtr>) -> ApiStatus {
    modify_map(dictionary, |map| map.remove(key)).map(|value| old_value.set(value)).into()
}

fn create_iterator(dictionary: DictHandle, operator: CStrPtr, key: &[u8]) -> Box<DictIterator> {
    let mut iterator = Box::new(DictIterator { dictionary, key: None, is_at_seek_key: true });
    iterator.seek_key(operator, key);
    iterator
}

extern "C" fn create_dict(ctx: Option<&ModuleContext>) -> DictHandle {
    Handle::new(get_auto_memory(ctx), UnsafeCell::default())
}

extern "C" fn free_dict(_: Option<&ModuleContext>, dictionary: DictHandle) {
    dictionary.free();
}

extern "C" fn dict_size(dictionary: DictHandle) -> u64 {
    get_map(&dictionary).len() as u64
}

extern "C" fn dict_set<const REPLACES: bool>(
    mut dictionary: DictHandle,
    key: ModuleStr,
    value: OpaquePtr,
) -> ApiStatus {
    insert(&mut dictionary, key.as_bytes(), value, REPLACES)
}

extern "C" fn dict_set_c<'a, const REPLACES: bool>(
    mut dictionary: DictHandle,
    key: ArrayPtr<'a>,
    len: ArrayLen<'a>,
    value: OpaquePtr,
) -> ApiStatus {
    insert(&mut dictionary, key.as_slice(len), value, REPLACES)
}

extern "C" fn dict_get(dictionary: DictHandle, key: ModuleStr, is_missing: OutParam<c_int>) -> OpaquePtr {
    look_up_value(&dictionary, key.as_bytes(), is_missing)
}

extern "C" fn dict_get_c<'a>(
    dictionary: DictHandle,
    key: ArrayPtr<'a>,
    len: ArrayLen<'a>,
    is_missing: OutParam<c_int>,
) -> OpaquePtr {
    look_up_value(&dictionary, key.as_slice(len), is_missing)
}

extern "C" fn dict_del(mut dictionary: DictHandle, key: ModuleStr, old_value: OutParam<OpaquePtr>) -> ApiStatus {
    remove(&mut dictionary, key.as_bytes(), old_value)
}

extern "C" fn dict_del_c<'a>(
    mut dictionary: DictHandle,
    key: ArrayPtr<'a>,
    len: ArrayLen<'a>,
    old_value: OutParam<OpaquePtr>,
) -> ApiStatus {
    remove(&mut dictionary, key.as_slice(len), old_value)
}

extern "C" fn dict_iterator_start(
    dictionary: DictHandle,
    operator: CStrPtr,
    key: Option<ModuleStr>,
) -> Box<DictIterator> {
    create_iterator(dictionary, operator, key.as_ref().map_or(b"", ModuleStr::as_bytes))
}

extern "C" fn dict_iterator_start_c<'a>(
    dictionary: DictHandle,
    operator: CStrPtr,
    key: ArrayPtr<'a>,
    len: ArrayLen<'a>,
) -> Box<DictIterator> {
    create_iterator(dictionary, operator, key.as_slice(len))
}

extern "C" fn dict_iterator_reseek(
    iterator: &mut DictIterator,
    operator: CStrPtr,
    key: Option<ModuleStr>,
) -> ApiStatus {
    iterator.seek_key(operator, key.as_ref().map_or(b"", ModuleStr::as_bytes))
}

extern "C" fn dict_iterator_reseek_c<'a>(
    iterator: &mut DictIterator,
    operator: CStrPtr,
    key: ArrayPtr<'a>,
    len: ArrayLen<'a>,
) -> ApiStatus {
    iterator.seek_key(operator, key.as_slice(len))
}

extern "C" fn dict_iterator_stop(iterator: Option<Box<DictIterator>>) {
    drop(iterator);
}

extern "C" fn dict_iterator_step<const IS_FORWARD: bool>(
    ctx: Option<&ModuleContext>,
    iterator: &mut DictIterator,
    value: OutParam<OpaquePtr>,
) -> Option<ModuleStr> {
    iterator.next_key(IS_FORWARD, value).map(|key| ModuleStr::new_for_module(get_auto_memory(ctx), key))
}

extern "C" fn dict_iterator_step_c<const IS_FORWARD: bool>(
    iterator: &mut DictIterator,
    len: OutParam<usize>,
    value: OutParam<OpaquePtr>,
) -> *const u8 {
    len.set_len_and_get_ptr(iterator.next_key(IS_FORWARD, value))
}

extern "C" fn dict_compare(iterator: &DictIterator, operator: CStrPtr, key: ModuleStr) -> ApiStatus {
    iterator.compare_key(operator, key.as_bytes())
}

extern "C" fn dict_compare_c<'a>(
    iterator: &DictIterator,
    operator: CStrPtr,
    key: ArrayPtr<'a>,
    len: ArrayLen<'a>,
) -> ApiStatus {
    iterator.compare_key(operator, key.as_slice(len))
}
