//! The state of `maxmemory` enforcement: when and how far `engine/eviction.rs` evicts keys before a command, and
//! whether the command is rejected because that freed too little.
//!
//! A server that one time slice cannot bring under the limit has an *eviction backlog*. It then evicts for one slice
//! per tick, and each command evicts only as much as the preceding commands have allocated, so that a pipeline does not
//! cost one slice per command.

use crate::engine::Error;
use crate::store::allocator;

/// The state of `maxmemory` enforcement.
#[derive(Default)]
pub struct MemoryLimit {
    /// True if the server must not evict keys or reject commands: while loading, or as a replica.
    is_ignored: bool,
    /// `maxmemory`, or zero for no limit.
    max_bytes: usize,
    /// Commands skip the eviction check while [`allocator::get_counted_bytes`] is at most this value. `None` without a
    /// limit.
    check_threshold_bytes: Option<usize>,
    /// During an eviction backlog, the memory usage that commands must not exceed.
    backlog_limit_bytes: Option<usize>,
    /// True if memory exceeded the limit, with no key left to evict, when the current command started.
    is_out_of_memory: bool,
    /// The monotonic time since which memory has continuously exceeded the limit.
    exceeded_since_us: Option<i64>,
}

impl MemoryLimit {
    /// Returns true if the next command must be preceded by an eviction check.
    #[inline]
    pub(in crate::engine) fn needs_eviction_check(&self) -> bool {
        self.check_threshold_bytes
            .is_some_and(|threshold_bytes| self.is_out_of_memory || allocator::get_counted_bytes() > threshold_bytes)
    }

    /// Returns the OOM error for a `denyoom` command if the server is out of memory.
    #[inline]
    pub(super) fn check_oom(&self) -> Result<(), Error> {
        match self.is_out_of_memory && !self.is_ignored {
            true => Err(Error::new("OOM command not allowed when used memory > 'maxmemory'.")),
            false => Ok(()),
        }
    }

    /// Returns true if the next tick must evict for one time slice.
    pub fn has_eviction_backlog(&self) -> bool {
        self.backlog_limit_bytes.is_some()
    }

    pub(super) fn is_ignored(&self) -> bool {
        self.is_ignored
    }

    pub(super) fn set_ignored(&mut self, is_ignored: bool) {
        self.is_ignored = is_ignored;
    }

    /// Returns the memory usage down to which keys are evicted before a command.
    pub(in crate::engine) fn get_command_limit_bytes(&self) -> usize {
        self.backlog_limit_bytes.unwrap_or(self.max_bytes)
    }

    /// Returns true if there is an eviction backlog, for which the caller must evict for one time slice. Call it in
    /// every tick.
    pub(in crate::engine) fn begin_eviction_slice(&mut self) -> bool {
        let has_backlog = self.backlog_limit_bytes.take().is_some();
        if !has_backlog && let Some(threshold_bytes) = &mut self.check_threshold_bytes {
            // The buffers that raised the threshold may have been freed.
            *threshold_bytes = self.max_bytes;
        }
        has_backlog
    }

    /// Records that eviction has reached its time limit, with `used_bytes` still in use.
    pub(in crate::engine) fn record_slice_timeout(&mut self, used_bytes: usize) {
        self.backlog_limit_bytes = (used_bytes > self.max_bytes).then_some(used_bytes);
    }

    /// Records the result of an eviction check, at which `buffer_bytes` did not count towards the limit. If memory has
    /// just returned below the limit, returns the microseconds for which it was above, and otherwise zero.
    pub(in crate::engine) fn finish_evictions(
        &mut self,
        is_out_of_memory: bool,
        buffer_bytes: usize,
        now_us: i64,
    ) -> u64 {
        self.is_out_of_memory = is_out_of_memory;
        self.backlog_limit_bytes.take_if(|_| is_out_of_memory);
        self.check_threshold_bytes = Some(self.get_command_limit_bytes().saturating_add(buffer_bytes));
        if is_out_of_memory || self.has_eviction_backlog() {
            self.exceeded_since_us.get_or_insert(now_us);
            return 0;
        }
        let exceeded_us = self.get_exceeded_us(now_us);
        self.exceeded_since_us = None;
        exceeded_us
    }

    /// Makes the commands of this tick skip the eviction check until the counted memory exceeds `threshold_bytes`.
    pub(in crate::engine) fn postpone_eviction_check(&mut self, threshold_bytes: usize) {
        self.check_threshold_bytes = self.check_threshold_bytes.max(Some(threshold_bytes));
    }

    /// Returns the microseconds for which memory has continuously exceeded the limit.
    pub(in crate::engine) fn get_exceeded_us(&self, now_us: i64) -> u64 {
        self.exceeded_since_us.map_or(0, |since_us| (now_us - since_us) as u64)
    }

    /// Resets the state for a new value of `maxmemory`.
    pub(super) fn reset(&mut self, maxmemory: usize) {
        let threshold_bytes = (maxmemory > 0).then_some(maxmemory);
        *self = Self {
            is_ignored: self.is_ignored,
            max_bytes: maxmemory,
            check_threshold_bytes: threshold_bytes,
            backlog_limit_bytes: threshold_bytes,
            ..Self::default()
        };
    }
}
