//! The replication history of the dataset: the replication ID, the offset, the previous ID and the backlog.

use std::collections::VecDeque;

use bytes::Bytes;

use super::backlog::Backlog;
use crate::persistence::ReplicationId;
use crate::store::Millis;
use crate::store::allocator::MaxmemoryExemption;

/// The maximum number of segment checkpoints. An older segment is treated as ending at the oldest checkpoint.
const MAX_CHECKPOINTS: usize = 4096;

pub fn generate_replication_id() -> ReplicationId {
    ReplicationId([0; 40].map(|_| fastrand::digit(16) as u8))
}

/// The replication offset at which a change log segment ends, and the monotonic time at which it was sealed.
#[derive(Clone, Copy)]
pub struct SegmentCheckpoint {
    pub segment: u64,
    pub offset: u64,
    pub sealed_at_ms: Millis,
}

pub struct ReplicationHistory {
    pub id: ReplicationId,
    /// The previous replication ID (`master_replid2`), and the offset up to which it is valid for a partial resync.
    pub previous_id: Option<(ReplicationId, u64)>,
    pub offset: u64,
    /// If `None`, writes do not advance `offset`, so `id` and `offset` are not valid for a partial resync.
    pub backlog: Option<Backlog>,
    pub checkpoints: VecDeque<SegmentCheckpoint>,
    /// Excludes `checkpoints` from `maxmemory`: it also grows with writes that add no data, and must not cause
    /// evictions.
    checkpoints_exemption: MaxmemoryExemption,
}

impl ReplicationHistory {
    pub fn new() -> Self {
        Self {
            id: generate_replication_id(),
            previous_id: None,
            offset: 0,
            backlog: None,
            checkpoints: VecDeque::new(),
            checkpoints_exemption: MaxmemoryExemption::default(),
        }
    }

    /// Resets the history to `offset` of the stream `id`, with an empty backlog.
    pub fn reset_to(&mut self, id: ReplicationId, offset: u64) {
        *self = Self { id, offset, backlog: Some(Backlog::default()), ..Self::new() };
    }

    /// Makes `id` the replication ID and keeps the current one as `previous_id`.
    pub fn shift_replication_id(&mut self, id: ReplicationId) {
        self.previous_id = Some((std::mem::replace(&mut self.id, id), self.offset));
    }

    /// Generates a new replication ID and frees the backlog, so that no partial resync with another server is possible.
    pub fn invalidate(&mut self) {
        (self.id, self.previous_id, self.backlog) = (generate_replication_id(), None, None);
    }

    pub fn push(&mut self, bytes: &Bytes, backlog_size: u64) {
        self.offset += bytes.len() as u64;
        self.backlog.iter_mut().for_each(|backlog| backlog.push(bytes, backlog_size as usize));
    }

    /// Returns the stream bytes after `offset`, if `id` is valid at that offset and the backlog contains them.
    pub fn get_bytes_since(&self, id: &[u8], offset: u64) -> Option<Vec<Bytes>> {
        let is_valid_id = id == self.id.0
            || self.previous_id.is_some_and(|(previous_id, end_offset)| id == previous_id.0 && offset <= end_offset);
        self.backlog.as_ref().filter(|_| is_valid_id)?.get_last_bytes(self.offset.checked_sub(offset)?.try_into().ok()?)
    }

    pub fn add_checkpoint(&mut self, segment: u64, sealed_at_ms: Millis) {
        if self.checkpoints.len() == MAX_CHECKPOINTS {
            self.checkpoints.pop_front();
        }
        self.checkpoints.push_back(SegmentCheckpoint { segment, offset: self.offset, sealed_at_ms });
        self.checkpoints_exemption.set_bytes(self.checkpoints.capacity() * size_of::<SegmentCheckpoint>());
    }

    /// Returns the first checkpoint at or after `segment`.
    pub fn find_checkpoint(&self, segment: u64) -> Option<SegmentCheckpoint> {
        self.checkpoints.get(self.checkpoints.partition_point(|checkpoint| checkpoint.segment < segment)).copied()
    }

    /// Returns the last checkpoint that satisfies `predicate`. All earlier checkpoints must satisfy it too.
    pub fn find_last_checkpoint(&self, predicate: impl Fn(&SegmentCheckpoint) -> bool) -> Option<SegmentCheckpoint> {
        Some(self.checkpoints[self.checkpoints.partition_point(predicate).checked_sub(1)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn previous_id_is_valid_only_up_to_divergence_offset() {
        let (mut history, old_id) = (ReplicationHistory::new(), generate_replication_id());
        history.reset_to(old_id, 100);
        history.push(&"abc".into(), 1000);
        history.shift_replication_id(generate_replication_id());
        history.push(&"de".into(), 1000);
        let read_since =
            |id: ReplicationId, offset| history.get_bytes_since(&id.0, offset).map(|chunks| chunks.concat());
        assert_eq!(
            [99, 101, 103, 104].map(|offset| read_since(old_id, offset)),
            [None, Some("bcde".into()), Some("de".into()), None]
        );
        assert_eq!(
            [104, 105, 106].map(|offset| read_since(history.id, offset)),
            [Some("e".into()), Some("".into()), None]
        );
        assert_eq!(read_since(generate_replication_id(), 103), None);
    }
}
