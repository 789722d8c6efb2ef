//! `RedisModuleKey`: operations common to all key types, and string operations.
//!
//! An open key stores only the key name. Each function looks the key up again and modifies it through the normal write
//! path, so a module can never hold a dangling entry, and snapshots need no special handling.

use std::cell::RefCell;
use std::ffi::c_int;
use std::{mem, ptr};

use super::abi::{ApiStatus, ErrnoResult, OutParam, ensure_condition};
use super::api::functions;
use super::auto_memory::Handle;
use super::context::ModuleContext;
use super::global_lock::{InheritedContextFlags, get_inherited_context_flags, with_server};
use super::loading::{Module, ModuleOptions};
use super::streams::StreamIterator;
use super::strings::{ModuleStr, ModuleString};
use crate::config::Config;
use crate::store::{
    Entry, Event, EventClass, ExpiryMode, ExpiryUpdate, Key, KeyWriter, Keyspace, Millis, ValueType, string,
};

functions! {
    OpenKey: open_key,
    CloseKey: close_key,
    GetOpenKeyModesAll: get_open_key_modes_all,
    KeyExists: key_exists,
    KeyType: key_type,
    ValueLength: value_length,
    DeleteKey: delete_key::<false>,
    UnlinkKey: delete_key::<true>,
    GetExpire: get_expire,
    GetAbsExpire: get_abs_expire,
    SetExpire: set_expire,
    SetAbsExpire: set_abs_expire,
    StringSet: string_set,
    StringDMA: string_dma,
    StringTruncate: string_truncate,
    SignalModifiedKey: signal_modified_key,
    GetKeyNameFromModuleKey: get_key_name_from_module_key,
    GetDbIdFromModuleKey: get_db_id_from_module_key,
}

const NO_EXPIRY_TIME: Millis = -1;

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub struct OpenMode: c_int {
        const READ = 1;
        const WRITE = 1 << 1;
        const NO_TOUCH = 1 << 16;
        const NO_NOTIFY = 1 << 17;
        const NO_STATS = 1 << 18;
        const NO_EXPIRE = 1 << 19;
        /// Implies the four `NO_*` flags above.
        const NO_EFFECTS = 1 << 20;
        const ACCESS_EXPIRED = 1 << 21;
    }
}

pub type KeyHandle = Handle<OpenKey>;

pub struct OpenKey {
    module: Option<&'static Module>,
    db: usize,
    pub name: ModuleString,
    mode: OpenMode,
    pub stream_iterator: RefCell<Option<StreamIterator>>,
}

/// Runs `action` with `expiry_mode` and without updating the LRU or LFU data of any key.
fn with_touch_disabled<R>(
    keyspace: &mut Keyspace,
    expiry_mode: ExpiryMode,
    action: impl FnOnce(&mut Keyspace) -> R,
) -> R {
    let previous_state =
        (mem::replace(&mut keyspace.is_touch_enabled, false), mem::replace(&mut keyspace.expiry_mode, expiry_mode));
    let result = action(keyspace);
    (keyspace.is_touch_enabled, keyspace.expiry_mode) = previous_state;
    result
}

impl OpenKey {
    pub fn new(ctx: &ModuleContext, name: ModuleString, mode: OpenMode) -> Self {
        Self { module: ctx.module, db: ctx.db.get(), name, mode, stream_iterator: RefCell::default() }
    }

    fn key(&self) -> Key<'_> {
        Key::new(self.name.as_bytes())
    }

    fn get_expiry_mode(&self, keyspace: &Keyspace) -> ExpiryMode {
        match keyspace.expiry_mode {
            _ if self.mode.contains(OpenMode::ACCESS_EXPIRED) => ExpiryMode::Ignore,
            ExpiryMode::Remove if self.mode.intersects(OpenMode::NO_EXPIRE | OpenMode::NO_EFFECTS) => ExpiryMode::Hide,
            default_mode => default_mode,
        }
    }

    /// Performs the lookup for opening the key, with the side effects that `mode` allows. Returns true if the key
    /// exists.
    fn look_up_key(&self, keyspace: &mut Keyspace) -> bool {
        let is_suppressed = |effect| self.mode.intersects(effect | OpenMode::NO_EFFECTS);
        let (saved_stats, saved_event_classes) =
            ((keyspace.stats.hits, keyspace.stats.misses), keyspace.key_events.subscribed_classes);
        if is_suppressed(OpenMode::NO_NOTIFY | OpenMode::WRITE) {
            keyspace.key_events.subscribed_classes -= EventClass::MISS;
        }
        let should_touch = keyspace.is_touch_enabled && !is_suppressed(OpenMode::NO_TOUCH);
        let exists = with_touch_disabled(keyspace, self.get_expiry_mode(keyspace), |keyspace| {
            keyspace.is_touch_enabled = should_touch;
            keyspace.lookup_read(self.db, self.key()).is_some()
        });
        keyspace.key_events.subscribed_classes = saved_event_classes;
        if is_suppressed(OpenMode::NO_STATS | OpenMode::WRITE) {
            (keyspace.stats.hits, keyspace.stats.misses) = saved_stats;
        }
        exists
    }

    /// Calls `reader` with the entry and the expiry cutoff for hash fields. Returns `None` if the key does not exist.
    pub fn read_entry<R>(&self, reader: impl FnOnce(&Entry, Millis) -> Option<R>) -> Option<R> {
        with_server(|cx| {
            let keyspace = &mut cx.engine.keyspace;
            with_touch_disabled(keyspace, self.get_expiry_mode(keyspace), |it| {
                reader(it.peek_entry(self.db, self.key())?, it.get_expiry_cutoff())
            })
        })?
    }

    pub fn get_value_type(&self) -> Option<ValueType> {
        self.read_entry(|entry, _| Some(entry.value_type()))
    }

    /// Lets a snapshot in progress capture the value before the module gets a mutable pointer to it.
    pub fn capture_before_write(&self) {
        with_server(|cx| {
            if cx.engine.keyspace.is_snapshot_scan_active() {
                with_touch_disabled(&mut cx.engine.keyspace, ExpiryMode::Ignore, |it| {
                    drop(it.lookup_write(self.db, self.key()))
                });
            }
        });
    }

    /// Applies `modify` to a key that is open for writing. `modify` must call [`mark_modified`] if it changed the key.
    pub fn write_entry<R>(&self, modify: impl FnOnce(KeyWriter, &Config) -> ErrnoResult<R>) -> ErrnoResult<R> {
        ensure_condition(self.mode.contains(OpenMode::WRITE), libc::EBADF)?;
        let result = with_server(|cx| {
            let (keyspace, config) = cx.engine.keyspace_and_config();
            with_touch_disabled(keyspace, self.get_expiry_mode(keyspace), |it| {
                modify(it.lookup_write(self.db, self.key()), config)
            })
        });
        result.unwrap_or(Err(libc::EPERM))
    }
}

/// Records a modification without a keyspace notification (modules publish their own), and deletes an empty collection.
pub fn mark_modified(key: &mut KeyWriter) {
    if key.entry().is_some_and(Entry::is_empty_collection) {
        key.take_entry();
    }
    key.signal_modified(Event::UNNAMED);
}

fn signal_key_change(db: usize, name: ModuleStr) -> Option<()> {
    let mark_key_modified =
        |keyspace: &mut Keyspace| mark_modified(&mut keyspace.lookup_write(db, Key::new(name.as_bytes())));
    with_server(|cx| with_touch_disabled(&mut cx.engine.keyspace, ExpiryMode::Ignore, mark_key_modified))
}

/// The module may have modified the value through a pointer, so closing a key opened for writing counts as a
/// modification.
impl Drop for OpenKey {
    fn drop(&mut self) {
        if self.mode.contains(OpenMode::WRITE)
            && !self.module.is_some_and(|it| it.has_option(ModuleOptions::NO_IMPLICIT_SIGNAL))
        {
            signal_key_change(self.db, *self.name);
        }
    }
}

extern "C" fn open_key(ctx: &ModuleContext, name: ModuleStr, mode: OpenMode) -> Option<KeyHandle> {
    let key = OpenKey::new(ctx, name.clone_ref(), mode);
    let exists = with_server(|cx| key.look_up_key(&mut cx.engine.keyspace))?;
    (exists || mode.contains(OpenMode::WRITE)).then(|| Handle::new(Some(&ctx.auto_memory), key))
}

extern "C" fn close_key(key: Option<KeyHandle>) {
    key.into_iter().for_each(Handle::free);
}

extern "C" fn get_open_key_modes_all() -> OpenMode {
    OpenMode::all()
}

extern "C" fn key_exists(ctx: &ModuleContext, name: ModuleStr) -> c_int {
    let key = OpenKey::new(ctx, name.clone_ref(), OpenMode::NO_TOUCH);
    (with_server(|cx| key.look_up_key(&mut cx.engine.keyspace)) == Some(true)).into()
}

extern "C" fn key_type(key: Option<KeyHandle>) -> c_int {
    key.and_then(|key| key.get_value_type()).map_or(0, |value_type| value_type.descriptor().module_key_type)
}

extern "C" fn value_length(key: Option<KeyHandle>) -> usize {
    key.and_then(|key| key.read_entry(|entry, _| Some(entry.get_value_length()))).unwrap_or(0)
}

extern "C" fn delete_key<const LAZY: bool>(key: KeyHandle) -> ApiStatus {
    key.write_entry(|mut key, config| {
        Ok(key.delete_key_with_event(Event::UNNAMED, LAZY || config.lazyfree_lazy_server_del))
    })
    .map(drop)
    .into()
}

fn get_now_ms() -> Millis {
    with_server(|cx| cx.now()).unwrap_or(0)
}

extern "C" fn get_abs_expire(key: Option<KeyHandle>) -> Millis {
    key.and_then(|key| key.read_entry(|entry, _| entry.expires_at())).unwrap_or(NO_EXPIRY_TIME)
}

extern "C" fn get_expire(key: Option<KeyHandle>) -> Millis {
    match get_abs_expire(key) {
        NO_EXPIRY_TIME => NO_EXPIRY_TIME,
        expires_at => (expires_at - get_now_ms()).max(0),
    }
}

extern "C" fn set_abs_expire(key: KeyHandle, expires_at: Millis) -> ApiStatus {
    let result = key.write_entry(|mut key, _| {
        ensure_condition(key.entry().is_some() && expires_at >= NO_EXPIRY_TIME, libc::EINVAL)?;
        key.set_expires_at(Some(expires_at).filter(|&expires_at| expires_at != NO_EXPIRY_TIME));
        mark_modified(&mut key);
        Ok(())
    });
    result.into()
}

extern "C" fn set_expire(key: KeyHandle, ttl_ms: Millis) -> ApiStatus {
    set_abs_expire(key, if ttl_ms < 0 { ttl_ms } else { get_now_ms().saturating_add(ttl_ms) })
}

extern "C" fn string_set(key: KeyHandle, value: ModuleStr) -> ApiStatus {
    let result = key.write_entry(|mut key, _| {
        key.set_string(value.as_bytes().into(), ExpiryUpdate::Clear);
        mark_modified(&mut key);
        Ok(())
    });
    result.into()
}

/// The pointer is valid until the key is modified by other means. A missing key reads as an empty string.
extern "C" fn string_dma(key: Option<KeyHandle>, len: OutParam<usize>, mode: OpenMode) -> *const u8 {
    let Some(key) = key.filter(|key| key.get_value_type().is_some()) else {
        return len.set_len_and_get_ptr(Some(c"".to_bytes()));
    };
    let get_writable_bytes = |mut key: KeyWriter, _: &Config| {
        let entry = key.get_mut(ValueType::String).ok().flatten().ok_or(libc::ENOTSUP)?;
        Ok(string::edit_bytes(entry, 0, |bytes| (bytes.as_mut_ptr().cast_const(), bytes.len())))
    };
    let get_readable_bytes = |entry: &Entry, _| {
        entry.check_type(ValueType::String).ok().map(string::get_bytes).map(|it| (it.as_ptr(), it.len()))
    };
    let pointer_and_len = if (mode & key.mode).contains(OpenMode::WRITE) {
        key.write_entry(get_writable_bytes).ok()
    } else {
        key.read_entry(get_readable_bytes)
    };
    pointer_and_len.inspect(|(_, length)| len.set(*length)).map_or(ptr::null(), |(start, _)| start)
}

extern "C" fn string_truncate(key: KeyHandle, len: usize) -> ApiStatus {
    // A replayed command was already checked against the limit of the server that propagated it.
    let is_replaying = get_inherited_context_flags().contains(InheritedContextFlags::REPLAY);
    let result = key.write_entry(|mut key, config| {
        ensure_condition(len as u64 <= config.proto_max_bulk_len || is_replaying, libc::E2BIG)?;
        if len > 0 || key.entry().is_some() {
            let entry = key.get_or_create_mut(ValueType::String).or(Err(libc::ENOTSUP))?;
            match string::StringRef::from_entry(entry).len() {
                old_len if old_len > len => string::splice_bytes(entry, len..old_len, &[]),
                _ => string::edit_bytes(entry, len, |_| ()),
            }
            mark_modified(&mut key);
        }
        Ok(())
    });
    result.into()
}

extern "C" fn signal_modified_key(ctx: &ModuleContext, name: ModuleStr) -> ApiStatus {
    signal_key_change(ctx.db.get(), name).into()
}

extern "C" fn get_key_name_from_module_key(key: Option<KeyHandle>) -> Option<ModuleStr> {
    key.map(|key| *key.name)
}

extern "C" fn get_db_id_from_module_key(key: Option<KeyHandle>) -> c_int {
    key.map_or(-1, |key| key.db as c_int)
}
