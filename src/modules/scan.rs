//! `RedisModule_Scan` and `RedisModule_ScanKey`. Each batch is copied before the callback runs, so the callback may
//! modify the data.

use std::ffi::c_int;

use super::abi::{ErrnoResult, OpaquePtr, report_errno};
use super::api::functions;
use super::auto_memory::Handle;
use super::context::ModuleContext;
use super::global_lock::with_server;
use super::keys::{KeyHandle, OpenKey, OpenMode};
use super::strings::{ModuleStr, ModuleString};
use crate::protocol::ToBulk;
use crate::store::hash::HashRef;
use crate::store::set::SetRef;
use crate::store::sorted_set::SortedSetRef;
use crate::store::{Entry, Keyspace, Millis, ValueType};

functions! {
    ScanCursorCreate: scan_cursor_create,
    ScanCursorRestart: scan_cursor_restart,
    ScanCursorDestroy: scan_cursor_destroy,
    Scan: scan_database,
    ScanKey: scan_key,
}

const SCAN_BATCH_SIZE: usize = 16;

#[derive(Default)]
struct ScanCursor {
    position: u64,
    is_done: bool,
}

impl ScanCursor {
    /// Visits the batch that `read_batch` returns for the current position. Returns 1 if the scan is not finished.
    fn visit_next_batch<T>(
        &mut self,
        read_batch: impl FnOnce(u64) -> Option<(u64, Vec<T>)>,
        visit: impl FnMut(T),
    ) -> c_int {
        let batch: ErrnoResult<_> =
            if self.is_done { Err(libc::ENOENT) } else { read_batch(self.position).ok_or(libc::EINVAL) };
        let has_more = batch.map(|(next_position, batch)| {
            *self = Self { position: next_position, is_done: next_position == 0 };
            batch.into_iter().for_each(visit);
            next_position != 0
        });
        report_errno(has_more).unwrap_or(false).into()
    }
}

extern "C" fn scan_cursor_create() -> Box<ScanCursor> {
    Box::default()
}

extern "C" fn scan_cursor_restart(cursor: &mut ScanCursor) {
    *cursor = ScanCursor::default();
}

extern "C" fn scan_cursor_destroy(cursor: Option<Box<ScanCursor>>) {
    drop(cursor);
}

/// Returns the next cursor position and the batch of keys starting at `position`.
pub fn scan_key_batch(keyspace: &Keyspace, db: usize, position: u64) -> (u64, Vec<ModuleString>) {
    let mut names = Vec::new();
    let next_position = keyspace.databases()[db].table().scan(position, SCAN_BATCH_SIZE, |_, entry| {
        names.extend(keyspace.is_live(entry).then(|| ModuleString::new(entry.key())));
    });
    (next_position, names)
}

extern "C" fn scan_database(
    ctx: &ModuleContext,
    cursor: &mut ScanCursor,
    visit: extern "C" fn(&ModuleContext, ModuleStr, KeyHandle, OpaquePtr),
    private_data: OpaquePtr,
) -> c_int {
    let read_batch = |position| with_server(|cx| scan_key_batch(&cx.engine.keyspace, ctx.db.get(), position));
    cursor.visit_next_batch(read_batch, |name| {
        let key = Handle::new(Some(&ctx.auto_memory), OpenKey::new(ctx, name, OpenMode::READ));
        // SAFETY: by the API contract, the callback neither closes nor retains the key.
        visit(ctx, *key.name, unsafe { key.clone_borrowed() }, private_data);
        key.free();
    })
}

/// A member with its optional score, or a field with its value.
type Element = (ModuleString, Option<ModuleString>);

fn scan_element_batch(entry: &Entry, expiry_cutoff: Millis, position: u64) -> Option<(u64, Vec<Element>)> {
    fn copy_batch<T>(
        (next_position, batch): (u64, Vec<T>),
        copy_element: impl Fn(T) -> Element,
    ) -> Option<(u64, Vec<Element>)> {
        Some((next_position, batch.into_iter().map(copy_element).collect()))
    }
    let create_string = ModuleString::new;
    match entry.value_type() {
        ValueType::Hash => copy_batch(HashRef::new(entry, expiry_cutoff).scan(position, SCAN_BATCH_SIZE), |it| {
            (create_string(it.name), Some(create_string(it.value)))
        }),
        ValueType::Set => copy_batch(SetRef::new(entry, expiry_cutoff).scan(position, SCAN_BATCH_SIZE), |member| {
            (create_string(&member), None)
        }),
        ValueType::SortedSet => copy_batch(SortedSetRef::from_entry(entry).scan(position, SCAN_BATCH_SIZE), |it| {
            (create_string(it.0), Some(it.1.with_bytes(create_string)))
        }),
        _ => None,
    }
}

extern "C" fn scan_key(
    key: Option<KeyHandle>,
    cursor: &mut ScanCursor,
    visit: extern "C" fn(Option<KeyHandle>, ModuleStr, Option<ModuleStr>, OpaquePtr),
    private_data: OpaquePtr,
) -> c_int {
    // SAFETY: by the API contract, the callback neither closes nor retains the key.
    let borrow_key = || key.as_ref().map(|key| unsafe { key.clone_borrowed() });
    cursor.visit_next_batch(
        |position| key.as_ref()?.read_entry(|entry, expiry_cutoff| scan_element_batch(entry, expiry_cutoff, position)),
        |(name, value)| visit(borrow_key(), *name, value.as_deref().copied(), private_data),
    )
}
