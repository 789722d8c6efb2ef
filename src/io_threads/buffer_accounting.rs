//! Memory accounting for connection buffers and batches, in one atomic counter that any thread can read cheaply.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use crate::store::allocator::{self, MaxmemoryExemption};

/// The approximate overhead of a queued output part: its [`SharedBufferAccounting`] entry and its reference count.
const PART_OVERHEAD_BYTES: usize = 80;
/// The capacity that an empty [`SharedBufferAccounting`] retains.
const RETAINED_CAPACITY: usize = 64;

static TOTAL_BUFFER_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Returns the memory of all connection buffers and batches.
pub fn get_total_buffer_bytes() -> usize {
    TOTAL_BUFFER_BYTES.load(Relaxed)
}

/// Adds a byte count to [`get_total_buffer_bytes`] until it is dropped. These bytes do not count towards `maxmemory`.
#[derive(Default)]
pub struct BufferMemoryGuard(MaxmemoryExemption);

impl BufferMemoryGuard {
    /// Updates the shared counter only if `bytes` differs from the previous value, so a steady load causes no atomic
    /// write.
    #[inline]
    pub fn set_bytes(&mut self, bytes: usize) {
        if bytes != self.0.bytes() {
            TOTAL_BUFFER_BYTES.fetch_add(bytes.wrapping_sub(self.0.bytes()), Relaxed);
            self.0.set_bytes(bytes);
        }
    }
}

impl Drop for BufferMemoryGuard {
    #[inline]
    fn drop(&mut self) {
        self.set_bytes(0);
    }
}

/// Tracks the queued output parts of one thread. A value or message shared by many connections is counted once.
#[derive(Default)]
pub struct SharedBufferAccounting {
    /// The reference count of each part, keyed by its end address, which a partial write does not change.
    parts: ahash::HashMap<usize, (usize, BufferMemoryGuard)>,
}

fn get_end_address(part: &Bytes) -> usize {
    part.as_ptr_range().end.addr()
}

/// Returns the memory that queuing `part` retains.
pub fn get_part_memory_usage(part: &Bytes) -> usize {
    allocator::round_to_size_class(part.len()) + PART_OVERHEAD_BYTES
}

impl SharedBufferAccounting {
    pub fn add_reference(&mut self, part: &Bytes) {
        let (reference_count, memory_guard) = self.parts.entry(get_end_address(part)).or_default();
        *reference_count += 1;
        memory_guard.set_bytes(get_part_memory_usage(part).max(memory_guard.0.bytes()));
    }

    pub fn remove_reference(&mut self, part: &Bytes) {
        let (reference_count, _) =
            self.parts.get_mut(&get_end_address(part)).expect("add_reference was called for this part");
        *reference_count -= 1;
        if *reference_count == 0 {
            self.parts.remove(&get_end_address(part));
            if self.parts.is_empty() {
                self.parts.shrink_to(RETAINED_CAPACITY);
            }
        }
    }
}
