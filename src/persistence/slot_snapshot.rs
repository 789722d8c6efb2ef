//! A snapshot of some hash slots, for a slot migration. It is scanned and queued like any other snapshot, but the
//! caller defines its format.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};

use super::Persistence;
use super::snapshot::{JobHandle, SnapshotProducer};
use crate::engine::Engine;
use crate::store::{Entry, SlotSet, SnapshotBatch};

/// Encodes the entries of a slot snapshot. It is used on the snapshot BIO thread.
pub trait SlotSnapshotEncoder: Send + 'static {
    /// Encodes `entry`. A wait must end once `is_cancelled` is set.
    fn write_entry(&mut self, entry: &Entry, is_cancelled: &AtomicBool) -> io::Result<()>;
    /// Called after the last entry, unless the snapshot failed or was cancelled.
    fn finish(&mut self) -> io::Result<()>;
}

impl Persistence {
    /// Starts a point-in-time snapshot of the keys in `slots`. [`Self::is_snapshot_in_progress`] must be false.
    pub fn start_slot_snapshot(
        &mut self,
        engine: &mut Engine,
        slots: &SlotSet,
        mut encoder: impl SlotSnapshotEncoder,
    ) -> JobHandle<io::Result<()>> {
        let (handle, key_count) = (JobHandle::new(), engine.keyspace.count_keys_in_slots(slots));
        let is_cancelled = handle.get_cancellation_flag();
        let encode_batch = move |batch: Option<&SnapshotBatch>| {
            let check_cancellation = || {
                if is_cancelled.load(Ordering::Relaxed) { Err(io::Error::from(ErrorKind::Interrupted)) } else { Ok(()) }
            };
            let Some(batch) = batch else { return check_cancellation().and_then(|()| encoder.finish()).map(Some) };
            for (_, entry) in batch.entries.iter() {
                check_cancellation()?;
                encoder.write_entry(entry, &is_cancelled)?;
            }
            Ok(None)
        };
        engine.keyspace.begin_slot_snapshot(slots);
        self.snapshot = Some(SnapshotProducer::new(engine, &handle, key_count, encode_batch));
        handle
    }

    /// Returns the number of keys that the snapshot in progress has queued for encoding.
    pub fn get_snapshot_sent_key_count(&self) -> usize {
        self.snapshot.as_ref().map_or(0, |snapshot| snapshot.sent_key_count)
    }
}
