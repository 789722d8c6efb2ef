//! The module API for iterating over and trimming streams.
//!
//! An iterator stores the range of IDs that remain, so any modification of the stream leaves it valid.

use std::ffi::{c_int, c_long};
use std::vec;

use super::abi::{ApiStatus, ErrnoResult, OutParam, ensure_condition, report_errno};
use super::api::functions;
use super::keys::{KeyHandle, mark_modified};
use super::strings::{ModuleStr, ModuleString};
use crate::store::stream::{ReferencePolicy, Stream, StreamId, TrimRequest, TrimThreshold};
use crate::store::{KeyWriter, ValueType};

functions! {
    StreamIteratorStart: stream_iterator_start,
    StreamIteratorStop: stream_iterator_stop,
    StreamIteratorNextID: stream_iterator_next_id,
    StreamIteratorNextField: stream_iterator_next_field,
    StreamIteratorDelete: stream_iterator_delete,
    StreamTrimByLength: stream_trim_by_length,
    StreamTrimByID: stream_trim_by_id,
}

const ITERATOR_EXCLUSIVE: c_int = 1;
const ITERATOR_REVERSE: c_int = 1 << 1;
const TRIM_APPROXIMATE: c_int = 1;

/// `RedisModuleStreamID`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawStreamId {
    ms: u64,
    seq: u64,
}

impl From<&RawStreamId> for StreamId {
    fn from(&RawStreamId { ms, seq }: &RawStreamId) -> Self {
        Self { ms, seq }
    }
}

pub struct StreamIterator {
    /// The ID at which the search for the next entry starts, or `None` after the last possible ID.
    next_id: Option<StreamId>,
    last_id: StreamId,
    is_reverse: bool,
    /// The ID of the current entry, with its remaining field names and values.
    current_entry: Option<(StreamId, vec::IntoIter<ModuleString>)>,
}

impl StreamIterator {
    /// Moves to the next entry of `stream`, and returns its ID and its number of fields.
    fn advance(&mut self, Stream { entries, .. }: &Stream) -> Option<(StreamId, usize)> {
        self.current_entry = None;
        let entry = match self.is_reverse {
            true => entries.iter_rev_from(self.next_id?).next().filter(|entry| entry.id >= self.last_id)?,
            false => entries.iter_from(self.next_id?).next().filter(|entry| entry.id <= self.last_id)?,
        };
        self.next_id = if self.is_reverse { entry.id.checked_decrement() } else { entry.id.checked_increment() };
        let fields_and_values = Vec::from_iter(entry.iter_fields_and_values().map(ModuleString::new));
        self.current_entry = Some((entry.id, fields_and_values.into_iter()));
        Some((entry.id, entry.count_fields_and_values() / 2))
    }
}

fn require_stream(key: Option<&KeyHandle>) -> ErrnoResult<&KeyHandle> {
    let key = key.ok_or(libc::EINVAL)?;
    ensure_condition(key.get_value_type() == Some(ValueType::Stream), libc::ENOTSUP)?;
    Ok(key)
}

/// Calls `action` with the stream `key` and its iterator, which must have been started.
fn with_iterator<R>(
    key: Option<&KeyHandle>,
    action: impl FnOnce(&KeyHandle, &mut StreamIterator) -> ErrnoResult<R>,
) -> ErrnoResult<R> {
    let key = require_stream(key)?;
    action(key, key.stream_iterator.borrow_mut().as_mut().ok_or(libc::EBADF)?)
}

fn get_stream_mut<'w>(writer: &'w mut KeyWriter) -> ErrnoResult<&'w mut Stream> {
    writer.get_mut(ValueType::Stream).ok().flatten().map(Stream::from_entry_mut).ok_or(libc::ENOTSUP)
}

fn start_iterator(
    key: Option<&KeyHandle>,
    flags: c_int,
    start_id: Option<&RawStreamId>,
    end_id: Option<&RawStreamId>,
) -> ErrnoResult {
    ensure_condition(flags & !(ITERATOR_EXCLUSIVE | ITERATOR_REVERSE) == 0, libc::EINVAL)?;
    let mut iterator = require_stream(key)?.stream_iterator.borrow_mut();
    ensure_condition(iterator.is_none(), libc::EBADF)?;
    let resolve_bound = |id: Option<&RawStreamId>, default_id, exclude_id: fn(StreamId) -> Option<StreamId>| match id {
        Some(id) if flags & ITERATOR_EXCLUSIVE != 0 => exclude_id(id.into()).ok_or(libc::EDOM),
        _ => Ok(id.map_or(default_id, StreamId::from)),
    };
    let min_id = resolve_bound(start_id, StreamId::ZERO, StreamId::checked_increment)?;
    let max_id = resolve_bound(end_id, StreamId::MAX, StreamId::checked_decrement)?;
    let is_reverse = flags & ITERATOR_REVERSE != 0;
    let (first_id, last_id) = if is_reverse { (max_id, min_id) } else { (min_id, max_id) };
    *iterator = Some(StreamIterator { next_id: Some(first_id), last_id, is_reverse, current_entry: None });
    Ok(())
}

extern "C" fn stream_iterator_start(
    key: Option<KeyHandle>,
    flags: c_int,
    start_id: Option<&RawStreamId>,
    end_id: Option<&RawStreamId>,
) -> ApiStatus {
    start_iterator(key.as_ref(), flags, start_id, end_id).into()
}

extern "C" fn stream_iterator_stop(key: Option<KeyHandle>) -> ApiStatus {
    require_stream(key.as_ref()).and_then(|key| key.stream_iterator.take().map(drop).ok_or(libc::EBADF)).into()
}

extern "C" fn stream_iterator_next_id(
    key: Option<KeyHandle>,
    id: OutParam<RawStreamId>,
    field_count: OutParam<c_long>,
) -> ApiStatus {
    let result = with_iterator(key.as_ref(), |key, iterator| {
        key.read_entry(|entry, _| iterator.advance(Stream::from_entry(entry))).ok_or(libc::ENOENT)
    });
    let write_outputs = |(StreamId { ms, seq }, count)| {
        id.set(RawStreamId { ms, seq });
        field_count.set(count as c_long);
    };
    result.map(write_outputs).into()
}

extern "C" fn stream_iterator_next_field(
    key: Option<KeyHandle>,
    name: OutParam<ModuleStr>,
    value: OutParam<ModuleStr>,
) -> ApiStatus {
    let result = with_iterator(key.as_ref(), |key, iterator| {
        let (_, strings) = iterator.current_entry.as_mut().ok_or(libc::ENOENT)?;
        for output in [name, value] {
            let string = strings.next().ok_or(libc::ENOENT)?;
            output.set_with(|| string.transfer_to_module(key.auto_memory()));
        }
        Ok(())
    });
    result.into()
}

extern "C" fn stream_iterator_delete(key: Option<KeyHandle>) -> ApiStatus {
    let result = with_iterator(key.as_ref(), |key, iterator| {
        key.write_entry(|mut writer, _| {
            let (id, _) = iterator.current_entry.take().ok_or(libc::ENOENT)?;
            ensure_condition(get_stream_mut(&mut writer)?.entries.delete_entry(id), libc::ENOENT)?;
            mark_modified(&mut writer);
            Ok(())
        })
    });
    result.into()
}

/// Returns the number of removed entries, or -1 on an error. `threshold` is `None` if the module's value is invalid.
fn trim_stream(key: Option<&KeyHandle>, flags: c_int, threshold: Option<TrimThreshold>) -> i64 {
    let threshold = threshold.filter(|_| flags & !TRIM_APPROXIMATE == 0).ok_or(libc::EINVAL);
    let result = threshold.and_then(|threshold| {
        require_stream(key)?.write_entry(|mut writer, _| {
            let (is_approximate, reference_policy) = (flags & TRIM_APPROXIMATE != 0, ReferencePolicy::Keep);
            let request = TrimRequest { threshold, is_approximate, limit: usize::MAX, reference_policy };
            let mut removed_blocks = Vec::new();
            let removed_count = get_stream_mut(&mut writer)?.trim_entries(&request, &mut removed_blocks).removed_count;
            writer.free_detached_part(removed_blocks.len(), removed_blocks);
            mark_modified(&mut writer);
            Ok(removed_count as i64)
        })
    });
    report_errno(result).unwrap_or(-1)
}

extern "C" fn stream_trim_by_length(key: Option<KeyHandle>, flags: c_int, max_len: i64) -> i64 {
    trim_stream(key.as_ref(), flags, usize::try_from(max_len).ok().map(TrimThreshold::MaxLen))
}

extern "C" fn stream_trim_by_id(key: Option<KeyHandle>, flags: c_int, min_id: Option<&RawStreamId>) -> i64 {
    trim_stream(key.as_ref(), flags, min_id.map(|min_id| TrimThreshold::MinId(min_id.into())))
}
