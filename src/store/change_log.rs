//! The change log: the command stream that propagates every write to the append-only file and to replicas.
//!
//! It holds *effects*: deterministic commands that give the same result whenever they are replayed. If one top-level
//! command has several effects, they are wrapped in MULTI and EXEC so that they replay atomically. Effects are appended
//! to the open *segment*, which is *sealed* (made immutable) between commands and passed to the consumers.

use std::mem;
use std::ops::Range;

use bytes::Bytes;

use super::allocator::MaxmemoryExemption;
use crate::protocol::CommandWriter;

const MULTI_FRAME: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC_FRAME: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";
/// Upper limit on the initial capacity of a new segment, and on the unused capacity of a sealed segment.
const MAX_UNUSED_CAPACITY_BYTES: usize = 1024 * 1024;

/// A consumer of the change log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogConsumer {
    Disk,
    Replicas,
}

/// A sealed part of the change log. Contains only complete commands and transactions.
#[derive(Default)]
pub struct LogSegment {
    bytes: Bytes,
    /// Byte ranges of the effects that are propagated to only one consumer.
    exclusive_ranges: Vec<(Range<usize>, LogConsumer)>,
}

/// Bytes that do not count towards `maxmemory`.
struct ExemptBytes {
    bytes: Bytes,
    _exemption: MaxmemoryExemption,
}

impl AsRef<[u8]> for ExemptBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl LogSegment {
    /// Returns the bytes to propagate to `consumer`. In the common case that is the whole segment, without a copy.
    ///
    /// Bytes for the disk do not count towards `maxmemory`. Replication does its own accounting, because the backlog
    /// does count.
    pub fn get_bytes_for(&self, consumer: LogConsumer) -> Bytes {
        let (mut filtered_bytes, mut start) = (Vec::new(), 0);
        for (range, _) in self.exclusive_ranges.iter().filter(|(_, range_consumer)| *range_consumer != consumer) {
            filtered_bytes.extend_from_slice(&self.bytes[mem::replace(&mut start, range.end)..range.start]);
        }
        let bytes =
            if start == 0 { self.bytes.clone() } else { [&filtered_bytes, &self.bytes[start..]].concat().into() };
        match consumer {
            LogConsumer::Disk => {
                Bytes::from_owner(ExemptBytes { _exemption: MaxmemoryExemption::new(bytes.len()), bytes })
            }
            LogConsumer::Replicas => bytes,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }
}

/// The open segment of the change log.
#[derive(Default)]
pub struct ChangeLog {
    /// True if the log has at least one consumer.
    pub is_enabled: bool,
    /// True if replicas consume the log.
    pub has_replicas: bool,
    /// Set while a script or a module restricts propagation. New effects then reach at most this consumer.
    pub exclusive_consumer: Option<LogConsumer>,
    bytes: Vec<u8>,
    exclusive_ranges: Vec<(Range<usize>, LogConsumer)>,
    /// The database of the last SELECT in the log.
    selected_db: Option<usize>,
    /// Start offset and count of the effects of the running command.
    current_command_effects: (usize, usize),
}

impl ChangeLog {
    /// Appends one effect on database `db`. Calls `write_effect` only if the log is enabled.
    #[inline]
    pub fn append(&mut self, db: usize, write_effect: impl FnOnce(CommandWriter) -> CommandWriter) {
        if self.is_enabled {
            let start = self.begin_effect(db);
            write_effect(CommandWriter::new(&mut self.bytes));
            self.end_effect(start);
        }
    }

    /// Appends an effect that is already RESP-encoded.
    #[inline]
    pub fn append_frame(&mut self, db: usize, frame: &[u8]) {
        if self.is_enabled {
            let start = self.begin_effect(db);
            self.bytes.extend_from_slice(frame);
            self.end_effect(start);
        }
    }

    /// Appends a command that modifies no data but is propagated to replicas.
    #[inline]
    pub fn append_for_replicas(&mut self, db: usize, frame: &[u8]) {
        if self.has_replicas && self.exclusive_consumer != Some(LogConsumer::Disk) {
            let previous_consumer = self.exclusive_consumer.replace(LogConsumer::Replicas);
            self.append_frame(db, frame);
            self.exclusive_consumer = previous_consumer;
        }
    }

    #[inline]
    fn end_effect(&mut self, start: usize) {
        if let Some(consumer) = self.exclusive_consumer {
            self.exclusive_ranges.push((start..self.bytes.len(), consumer));
        }
    }

    /// Writes MULTI and SELECT if required, and returns the start offset of the new effect.
    fn begin_effect(&mut self, db: usize) -> usize {
        match self.current_command_effects {
            (_, 0) => self.current_command_effects.0 = self.bytes.len(),
            (start, 1) => {
                self.bytes.splice(start..start, MULTI_FRAME.iter().copied());
                if let Some((first_range, _)) =
                    self.exclusive_ranges.last_mut().filter(|(range, _)| range.start >= start)
                {
                    *first_range = first_range.start + MULTI_FRAME.len()..first_range.end + MULTI_FRAME.len();
                }
            }
            _ => {}
        }
        self.current_command_effects.1 += 1;
        if self.selected_db.replace(db) != Some(db) {
            CommandWriter::new(&mut self.bytes).arg("SELECT").arg(db);
        }
        self.bytes.len()
    }

    /// Ends the running command's effects, appending EXEC if there was more than one.
    #[inline]
    pub fn end_command(&mut self) {
        if mem::take(&mut self.current_command_effects.1) > 1 {
            self.bytes.extend_from_slice(EXEC_FRAME);
        }
    }

    /// Continues with the running command of `other`, which must be its only command. The effects are not copied if the
    /// open segment is empty.
    pub(super) fn adopt_command(&mut self, other: Self) {
        if self.is_enabled && !other.is_empty() {
            self.end_command();
            self.current_command_effects = (self.bytes.len(), other.current_command_effects.1);
            self.selected_db = other.selected_db;
            if self.bytes.is_empty() { self.bytes = other.bytes } else { self.bytes.extend_from_slice(&other.bytes) }
        }
    }

    /// Returns the length of the open segment.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Returns true if the open segment has no effects.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Returns true if effects were appended since the last `end_command`.
    pub fn is_in_command(&self) -> bool {
        self.current_command_effects.1 > 0
    }

    /// Discards the running command's effects and disables the log. Used when the server shuts down during a command.
    pub fn abort_and_disable(&mut self) {
        if mem::take(&mut self.current_command_effects.1) > 0 {
            self.bytes.truncate(self.current_command_effects.0);
            self.exclusive_ranges.retain(|(range, _)| range.start < self.current_command_effects.0);
        }
        (self.is_enabled, self.selected_db) = (false, None);
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Forces a SELECT before the next effect, for a consumer that starts reading at this offset.
    pub fn reset_selected_db(&mut self) {
        self.selected_db = None;
    }

    /// Takes the open segment; no command may be in progress. Preallocates the next segment at the same length.
    pub(super) fn take_segment(&mut self) -> LogSegment {
        debug_assert!(!self.is_in_command());
        if self.bytes.is_empty() {
            return LogSegment::default();
        }
        // A segment's `maxmemory` exemption covers only its length, and a slow replica can retain any number of
        // segments.
        let max_unused_bytes = if self.has_replicas { 0 } else { MAX_UNUSED_CAPACITY_BYTES };
        if self.bytes.capacity() - self.bytes.len() > max_unused_bytes {
            self.bytes.shrink_to_fit();
        }
        let capacity = self.bytes.len().min(MAX_UNUSED_CAPACITY_BYTES);
        let bytes = mem::replace(&mut self.bytes, Vec::with_capacity(capacity)).into();
        LogSegment { bytes, exclusive_ranges: mem::take(&mut self.exclusive_ranges) }
    }
}
