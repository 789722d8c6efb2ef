//! Work estimates, with which stream commands defer themselves. A unit is defined by [`InlineLimit`].

use crate::engine::{InlineLimit, Result};
use crate::protocol::Reply;
use crate::store::stream::{ReferencePolicy, Stream, StreamEntries, StreamEntry, TrimRequest};

/// The work of adding, replacing or removing a pending entry, including its propagation.
pub const PENDING_UPDATE_WORK: usize = 10;
/// The work of replying with a pending entry.
pub const PENDING_REPLY_WORK: usize = 4;
/// The work of replying with the description of a consumer or a group.
pub const DESCRIPTION_WORK: usize = 16;
const BLOCK_REMOVAL_WORK: usize = 5;

/// Returns the work of replying with an entry of `encoded_bytes`, which may consist of many small fields.
#[inline]
fn estimate_entry_work(encoded_bytes: usize) -> usize {
    4 + encoded_bytes / 32
}

/// Returns the work of replying with an entry of average size.
#[inline]
pub fn estimate_average_entry_work(entries: &StreamEntries) -> usize {
    estimate_entry_work(entries.estimate_entry_bytes())
}

/// Returns the work of a scan of at most `max_item_count` items that ends with its `match_count`th match. Only if a
/// full scan would reach `limit`, it calls `iter_matches`, which yields true for each item that matches.
#[inline]
pub fn estimate_scan_work<I: Iterator<Item = bool>>(
    limit: InlineLimit,
    (max_item_count, item_work): (usize, usize),
    mut match_count: usize,
    iter_matches: impl FnOnce() -> I,
) -> usize {
    let max_work = max_item_count.saturating_mul(item_work);
    if max_work < limit.max_work() {
        return max_work;
    }
    let scanned_items =
        iter_matches().take(max_item_count.min(limit.max_work() / item_work + 1)).take_while(|&is_match| {
            let is_scanned = match_count > 0;
            match_count = match_count.saturating_sub(is_match.into());
            is_scanned
        });
    scanned_items.count() * item_work
}

/// Returns the work of trimming `stream`.
#[inline]
pub fn estimate_trim_work(stream: &mut Stream, request: &TrimRequest) -> usize {
    let (entry_count, entries) = (stream.estimate_trimmed_count(request), &stream.entries);
    match request.reference_policy {
        _ if entry_count <= 1 => 0,
        ReferencePolicy::Keep => entry_count.saturating_mul(entries.block_count() * BLOCK_REMOVAL_WORK) / entries.len(),
        ReferencePolicy::Delete | ReferencePolicy::Acknowledged => entry_count * PENDING_UPDATE_WORK,
    }
}

/// The work of a read so far. The size of an ID range is not known without decoding it, so a read starts inline, and is
/// deferred when it reaches the limit. A short read therefore pays for no estimate.
pub struct ReadProgress {
    limit: InlineLimit,
    work: usize,
}

impl ReadProgress {
    pub fn new(limit: InlineLimit) -> Self {
        Self { limit, work: 0 }
    }

    /// Writes `entries` as an array, and returns their number. `reply` must not be streamed.
    #[inline]
    pub fn write_entry_array<'a>(
        &mut self,
        reply: &mut Reply,
        mut entries: impl Iterator<Item = StreamEntry<'a>>,
    ) -> Result<usize> {
        let (header, mut count) = (reply.defer_header(), 0);
        entries.try_for_each(|entry| {
            (self.work, count) = (self.work + estimate_entry_work(entry.encoded_bytes()), count + 1);
            self.limit.check_read(self.work).map(|()| super::write_entry(reply, entry))
        })?;
        reply.write_deferred_header(header, |reply| reply.write_array_len(count));
        Ok(count)
    }
}
