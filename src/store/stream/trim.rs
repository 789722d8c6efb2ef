//! Stream trimming: removes the oldest entries.

use super::block::BlockBuffer;
use super::{ReferencePolicy, Stream, StreamId, StreamRemoval};

/// The condition at which trimming stops.
#[derive(Clone, Copy, Debug)]
pub enum TrimThreshold {
    /// MAXLEN: trim until this many entries remain.
    MaxLen(usize),
    /// MINID: remove the entries with a smaller ID.
    MinId(StreamId),
}

/// The parameters of a trim.
#[derive(Clone, Copy, Debug)]
pub struct TrimRequest {
    /// The MAXLEN or MINID threshold.
    pub threshold: TrimThreshold,
    /// True if only whole blocks are removed. Has no effect if `reference_policy` requires checking entries
    /// individually.
    pub is_approximate: bool,
    /// Trimming stops before a block that could take the number of removed entries above this limit.
    pub limit: usize,
    /// How entries that consumer groups still reference are treated.
    pub reference_policy: ReferencePolicy,
}

/// The result of a trim.
pub struct TrimResult {
    /// The number of entries removed.
    pub removed_count: usize,
    /// An exact trim to this length removes the same entries, regardless of block boundaries, except those in
    /// `removals`.
    pub max_len: usize,
    /// The IDs that were acknowledged, or the entries that were removed after an entry was skipped.
    pub removals: Vec<StreamRemoval>,
}

impl Stream {
    /// Estimates the number of entries that [`Stream::trim_entries`] removes or skips, without decoding any.
    #[inline]
    pub fn estimate_trimmed_count(&mut self, request: &TrimRequest) -> usize {
        let Self { entries, groups, .. } = self;
        let excess_count = request.limit.min(match request.threshold {
            TrimThreshold::MaxLen(max_len) => entries.len.saturating_sub(max_len),
            TrimThreshold::MinId(min_id) => entries.estimate_count_before(min_id),
        });
        if request.reference_policy != ReferencePolicy::Acknowledged || excess_count == 0 {
            return excess_count;
        }
        (excess_count + groups.count_pending()).min(entries.estimate_count_before(groups.get_min_last_delivered_id()))
    }

    /// Removes the oldest entries. The buffers of removed blocks are appended to `unused_buffers` for the caller to
    /// free.
    #[inline]
    pub fn trim_entries(&mut self, request: &TrimRequest, unused_buffers: &mut Vec<BlockBuffer>) -> TrimResult {
        let Self { entries, groups, .. } = self;
        let (initial_len, mut index, mut has_skipped) = (entries.len, 0, false);
        let mut removals = Vec::new();
        let exceeds_threshold = |id: StreamId, len: usize| match request.threshold {
            TrimThreshold::MaxLen(max_len) => len > max_len,
            TrimThreshold::MinId(min_id) => id < min_id,
        };
        while let Some(block) = if index == 0 { entries.blocks.first_mut() } else { entries.blocks.get_mut(index) }
            && exceeds_threshold(block.base_id, entries.len)
            && initial_len - entries.len + block.len() <= request.limit
        {
            let can_remove_whole_block = exceeds_threshold(block.last_id, entries.len - block.len() + 1);
            if request.reference_policy == ReferencePolicy::Keep && can_remove_whole_block {
                unused_buffers.extend(entries.remove_block(index));
                continue;
            } else if request.reference_policy == ReferencePolicy::Keep && request.is_approximate {
                break;
            }
            let reached_end = block.delete_while(StreamId::ZERO, |id| {
                match request.reference_policy {
                    _ if !exceeds_threshold(id, entries.len) => return None,
                    ReferencePolicy::Keep => {}
                    ReferencePolicy::Delete => groups.acknowledge_in_all_groups(id, &mut removals),
                    // All entries after an unread entry are also unread.
                    ReferencePolicy::Acknowledged if groups.is_unread(id) => return None,
                    ReferencePolicy::Acknowledged if groups.is_pending(id) => {
                        has_skipped = true;
                        return Some(false);
                    }
                    ReferencePolicy::Acknowledged => removals.extend(has_skipped.then_some(StreamRemoval::Entry(id))),
                }
                entries.len -= 1;
                Some(true)
            });
            if block.len() == 0 {
                unused_buffers.extend(entries.remove_block(index));
            } else {
                index += 1;
            }
            if !reached_end {
                break;
            }
        }
        groups.update_index();
        let max_len = entries.len + if has_skipped { removals.len() } else { 0 };
        TrimResult { removed_count: initial_len - entries.len, max_len, removals }
    }
}
