//! The limits on the reply of XREAD and XREADGROUP: COUNT for each stream, and MAXCOUNT and MAXSIZE for all of them.
//!
//! MAXSIZE applies to the RESP encoding. Its size is computed, not measured, because a reply may be streamed, or be
//! stored as typed values for a script. As in Redis, the header of an array counts only once the array is complete, and
//! the entry that reaches the limit is still returned.

use crate::engine::Result;
use crate::protocol::{Reply, ToBulk};
use crate::store::stream::{StreamEntry, StreamId};

/// The options that limit a reply. `usize::MAX` means no limit.
#[derive(Clone, Copy)]
pub struct ReadLimits {
    /// COUNT.
    pub max_stream_entries: usize,
    /// MAXCOUNT.
    pub max_total_entries: usize,
    /// MAXSIZE.
    pub max_bytes: usize,
}

impl Default for ReadLimits {
    fn default() -> Self {
        Self { max_stream_entries: usize::MAX, max_total_entries: usize::MAX, max_bytes: usize::MAX }
    }
}

impl ReadLimits {
    /// Estimates the maximum number of entries, of `entry_bytes` each, that one stream contributes.
    #[inline]
    pub fn estimate_max_count(self, entry_bytes: impl FnOnce() -> usize) -> usize {
        let max_count = self.max_stream_entries.min(self.max_total_entries);
        if self.max_bytes == usize::MAX { max_count } else { max_count.min(self.max_bytes / entry_bytes().max(1) + 1) }
    }
}

/// Returns the encoded size of an integer or a header with the non-negative `number`.
fn get_line_size(number: u64) -> usize {
    number.checked_ilog10().unwrap_or(0) as usize + 4
}

fn get_bulk_size(value: impl ToBulk) -> usize {
    value.with_bytes(|bytes| get_line_size(bytes.len() as u64) + bytes.len() + 2)
}

fn get_entry_size(entry: StreamEntry) -> usize {
    let (count, size) =
        entry.iter_fields_and_values().fold((0, 0), |(count, size), it| (count + 1, size + get_bulk_size(it)));
    get_line_size(2) + get_bulk_size(entry.id) + get_line_size(count) + size
}

/// The part of its [`ReadLimits`] that a reply has used.
#[derive(Clone, Copy)]
pub struct ReadQuota {
    limits: ReadLimits,
    /// The number of entries of the completed streams.
    entry_count: usize,
    /// Not counted without MAXSIZE.
    used_bytes: usize,
    /// True once `used_bytes` includes an entry. The first entry is returned regardless of MAXSIZE.
    has_entry: bool,
    is_resp3: bool,
}

impl ReadQuota {
    #[inline]
    pub fn new(limits: ReadLimits, reply: &Reply) -> Self {
        Self { limits, entry_count: 0, used_bytes: 0, has_entry: false, is_resp3: reply.is_resp3() }
    }

    /// Returns true if MAXSIZE was given.
    #[inline]
    pub fn is_size_limited(&self) -> bool {
        self.limits.max_bytes != usize::MAX
    }

    #[inline]
    fn is_size_reached(&self) -> bool {
        self.has_entry && self.used_bytes >= self.limits.max_bytes
    }

    /// Calls `read_entries` with the maximum number of entries for the stream at `key`, unless a limit has been
    /// reached. It returns the number of entries that it has read, or `None` if the reply omits the stream.
    #[inline]
    pub fn read_stream(
        &mut self,
        key: &[u8],
        read_entries: impl FnOnce(&mut Self, usize) -> Result<Option<usize>>,
    ) -> Result<Option<usize>> {
        let max_count = self.limits.max_stream_entries.min(self.limits.max_total_entries - self.entry_count);
        if max_count == 0 || self.is_size_reached() {
            return Ok(None);
        }
        let initial_bytes = self.used_bytes;
        if self.is_size_limited() {
            self.used_bytes += get_bulk_size(key) + if self.is_resp3 { 0 } else { get_line_size(2) };
        }
        let count = read_entries(self, max_count)?;
        self.entry_count += count.unwrap_or(0);
        if self.is_size_limited() {
            self.used_bytes = count.map_or(initial_bytes, |count| self.used_bytes + get_line_size(count as u64));
        }
        Ok(count)
    }

    #[inline]
    fn try_add(&mut self, get_size: impl FnOnce() -> usize) -> bool {
        #[cold]
        fn try_add_size(quota: &mut ReadQuota, get_size: impl FnOnce() -> usize) -> bool {
            let is_added = !quota.is_size_reached();
            if is_added {
                (quota.used_bytes, quota.has_entry) = (quota.used_bytes + get_size(), true);
            }
            is_added
        }
        !self.is_size_limited() || try_add_size(self, get_size)
    }

    /// Counts the size of `entry`. Returns false if MAXSIZE excludes it.
    #[inline]
    pub fn try_add_entry(&mut self, entry: StreamEntry) -> bool {
        self.try_add(move || get_entry_size(entry))
    }

    /// Like [`ReadQuota::try_add_entry`], in the format of the CLAIM option, which has two more integers.
    #[inline]
    pub fn try_add_claimed_entry(&mut self, entry: StreamEntry, integers: [i64; 2]) -> bool {
        self.try_add(move || get_entry_size(entry) + integers.map(|it| get_line_size(it as u64)).iter().sum::<usize>())
    }

    /// Like [`ReadQuota::try_add_entry`], for the pending `id` of a deleted entry, whose fields are null.
    pub fn try_add_deleted_entry(&mut self, id: StreamId) -> bool {
        let null_size = if self.is_resp3 { "_\r\n".len() } else { "*-1\r\n".len() };
        self.try_add(move || get_line_size(2) + get_bulk_size(id) + null_size)
    }
}
