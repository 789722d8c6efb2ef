//! Tracks whether a command depends on an uncommitted change, in which case its reply must be delayed.
//!
//! The change log is divided into numbered segments. The segments up to some number are *committed*: written, synced or
//! replicated, as the configuration requires. A small table, indexed by key hash, records the segment in which each key
//! was last modified. A collision can only delay a reply unnecessarily.

/// With a few thousand uncommitted changes, about one key in thirty collides with one of them.
const TABLE_SIZE: usize = 1 << 16;

/// Tracks which changes are committed, and whether a command depends on an uncommitted one.
#[derive(Default)]
pub struct CommitTracker {
    /// The low 16 bits of the segment of each key's last change. Empty while tracking is disabled.
    segment_by_key_hash: Vec<u16>,
    /// The number of sealed segments. The open segment has the next number.
    last_sealed_segment: u64,
    committed_segment: u64,
    /// The last segment that contains a change.
    last_changed_segment: u64,
    /// The last segment in which all keys may have changed.
    last_global_change_segment: u64,
    /// Set when an uncommitted change is made or read. The engine clears it.
    pub depends_on_uncommitted: bool,
}

impl CommitTracker {
    /// Enables or disables tracking. In both cases, all earlier changes count as committed.
    pub fn set_enabled(&mut self, is_enabled: bool) {
        self.segment_by_key_hash = vec![0; if is_enabled { TABLE_SIZE } else { 0 }];
        self.committed_segment = self.seal_segment();
    }

    /// Returns true if changes are tracked.
    #[inline]
    pub fn is_enabled(&self) -> bool {
        !self.segment_by_key_hash.is_empty()
    }

    #[inline]
    pub fn committed_segment(&self) -> u64 {
        self.committed_segment
    }

    /// Returns the segment that must be committed for every change made so far to be committed.
    #[inline]
    pub fn last_changed_segment(&self) -> u64 {
        self.last_changed_segment
    }

    pub fn last_sealed_segment(&self) -> u64 {
        self.last_sealed_segment
    }

    /// Marks the sealed segments up to and including `segment` as committed.
    pub fn mark_committed(&mut self, segment: u64) {
        self.committed_segment = self.committed_segment.max(segment.min(self.last_sealed_segment));
    }

    pub(super) fn has_unsealed_changes(&self) -> bool {
        self.last_changed_segment > self.last_sealed_segment
    }

    /// Seals the open segment and returns its number.
    pub(super) fn seal_segment(&mut self) -> u64 {
        self.last_sealed_segment += 1;
        self.last_sealed_segment
    }

    /// Records a change that is not associated with a single key.
    #[inline]
    pub fn record_keyless_change(&mut self) {
        if self.is_enabled() {
            (self.last_changed_segment, self.depends_on_uncommitted) = (self.last_sealed_segment + 1, true);
        }
    }

    /// Records a read of the keyspace as a whole, such as SCAN or DBSIZE.
    #[inline]
    pub fn record_keyspace_read(&mut self) {
        self.depends_on_uncommitted |= self.last_changed_segment > self.committed_segment;
    }

    #[inline]
    pub(super) fn record_key_change(&mut self, hash: u64) {
        if let Some(segment) = self.segment_by_key_hash.get_mut(hash as usize % TABLE_SIZE) {
            *segment = (self.last_sealed_segment + 1) as u16;
            self.record_keyless_change();
        }
    }

    pub(super) fn record_global_change(&mut self) {
        self.record_keyless_change();
        self.last_global_change_segment = self.last_changed_segment;
    }

    #[inline(always)]
    pub(super) fn record_key_read(&mut self, hash: u64) {
        if self.last_changed_segment > self.committed_segment && !self.depends_on_uncommitted {
            let segment_age =
                (self.last_changed_segment as u16).wrapping_sub(self.segment_by_key_hash[hash as usize % TABLE_SIZE]);
            self.depends_on_uncommitted = u64::from(segment_age) < self.last_changed_segment - self.committed_segment
                || self.last_global_change_segment > self.committed_segment;
        }
    }
}
