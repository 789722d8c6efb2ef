//! The data store: hash tables of keys, their values, and the single write path.
//!
//! From the lowest layer up: a [`Record`] is one allocation with a key and a payload; a [`Table`] holds records; an
//! [`Entry`] is the record of a top-level key; the [`Keyspace`] holds one table of entries per database and returns a
//! [`KeyWriter`] for every modification. Each value type has a submodule that reads and edits entries, and a
//! [`TypeDescriptor`] that is registered below.
//!
//! The store reads no clock and does no IO. The caller sets the current time, and collects side effects from the
//! keyspace's key event buffer, change log and lazy-free queue.

mod access_tracking;
pub mod allocator;
mod blessed_keys;
mod change_log;
mod codec;
mod commit_tracker;
mod copy_on_write;
mod defrag;
mod entry;
mod entry_buffer;
mod eviction;
mod expiry;
mod hidden_keys;
mod key;
mod key_events;
pub mod key_sort;
mod keyspace;
mod member_expiry;
pub mod packed;
mod prefetcher;
mod private_keyspace;
mod record;
mod retention;
mod shared_map;
mod shared_tree;
mod size_histograms;
mod slots;
mod snapshot;
mod staging;
pub mod table;
mod value_type;
#[cfg(test)]
mod versions;
mod write;

pub mod array;
pub mod bitmap;
#[cfg(test)]
pub mod example;
pub mod fields;
pub mod hash;
pub mod hyperloglog;
pub mod list;
pub mod module_value;
pub mod path_hash;
pub mod set;
pub mod sorted_set;
pub mod stream;
pub mod string;

pub use access_tracking::{AccessClock, AccessStats, AccessTracking};
pub use blessed_keys::BlessedKeys;
pub use change_log::{ChangeLog, LogConsumer, LogSegment};
pub use codec::{Decoder, DynDecoder, EncodingLimits};
pub use commit_tracker::CommitTracker;
pub use defrag::{DefragState, MAX_RELOCATED_BYTES};
pub use entry::{BYTES_PER_WORK_UNIT, Entry, Object, PrefetchStage, WrongType};
pub use eviction::EvictionStep;
pub use expiry::ExpiryMode;
pub use key::{Key, hash_bytes};
pub use key_events::{Event, EventClass, KeyEvent, KeyEventBuffer, Subkeys};
pub use keyspace::{Database, Keyspace, LazyFreeOptions};
pub use member_expiry::MemberExpiry;
pub use prefetcher::{PREFETCH_WINDOW_SIZE, PrefetchHint, Prefetcher};
pub use private_keyspace::{KeyspaceChanges, PrivateKeyspace};
pub use record::Record;
pub use size_histograms::Histogram;
pub use slots::{SLOT_BITS, SLOT_COUNT, Slot, SlotSet, compute_key_slot, find_hash_tag};
pub use snapshot::SnapshotBatch;
pub use staging::{LoadedEntry, StagingKeyspace, StagingOptions};
pub use table::{Table, get_cursor_slot, get_slot_cursor};
pub use value_type::{PackedFormat, TypeDescriptor};
pub use write::{ExpiryUpdate, KeyWriter};

// Only the first seven types have their own type tags (see `entry.rs`), which a type with packed values needs.
value_type::register_value_types! {
    String => string::DESCRIPTOR,
    List => list::DESCRIPTOR,
    Set => set::DESCRIPTOR,
    SortedSet => sorted_set::DESCRIPTOR,
    Hash => hash::DESCRIPTOR,
    Stream => stream::DESCRIPTOR,
    Array => array::DESCRIPTOR,
    Module => module_value::DESCRIPTOR,
    Bitmap => bitmap::DESCRIPTOR,
    PathHash => path_hash::DESCRIPTOR,
    #[cfg(test)]
    Example => example::DESCRIPTOR,
}

/// A timestamp in milliseconds since the Unix epoch.
pub type Millis = i64;

/// Sentinel expiry time that is later than any reachable timestamp.
pub const NEVER: Millis = Millis::MAX;

/// Prefetches the cache line at `address`, which need not be valid.
#[inline]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of every x86-64 processor.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Like [`prefetch`], but only into the L2 cache. A core can have more such requests in flight, which makes a pass over
/// a large collection up to twice as fast.
#[inline]
pub fn prefetch_to_l2(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of every x86-64 processor.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
