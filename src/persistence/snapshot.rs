//! Streams a snapshot to a destination: the RDB file, the AOF base file, or a socket.
//!
//! The main thread scans the keyspace in time slices (`store/snapshot.rs`) and queues the entries in batches. A BIO
//! thread encodes, compresses, checksums and writes them. The scan pauses when the queue reaches
//! `MAX_SCAN_BACKLOG_BYTES`. Write commands queue the old values of the keys that they modify, and wait when the queue
//! reaches the larger `MAX_WRITE_BACKLOG_BYTES`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::aux_fields::{AuxFields, SNAPSHOT_TIME_AUX_FIELD};
use super::delay::sleep_unless_cancelled;
use super::disk::lock_mutex;
use super::rdb::{RdbWriter, WriteOptions};
use super::scan_schedule::ScanSchedule;
use super::workers::{DiskIo, JobQueue};
use crate::engine::Engine;
use crate::modules::{self, AuxPosition};
use crate::protocol::REDIS_VERSION;
use crate::rdb::RdbFeatures;
use crate::scripting::functions::Functions;
use crate::store::module_value::SerializedModuleValue;
use crate::store::{AccessTracking, BlessedKeys, Keyspace, SnapshotBatch, allocator};

/// The scan pauses while this many bytes are queued for encoding.
const MAX_SCAN_BACKLOG_BYTES: usize = 2 << 20;
/// Write commands wait while this many bytes are queued for encoding.
const MAX_WRITE_BACKLOG_BYTES: usize = 32 << 20;
/// A batch is queued when it reaches this size. The BIO thread yields its CPU after each batch.
const BATCH_BYTES: usize = 128 << 10;
const KEYS_PER_CLOCK_CHECK: usize = 256;

fn get_access_count(keyspace: &Keyspace) -> u64 {
    keyspace.stats.hits + keyspace.stats.misses + keyspace.change_count
}

/// The destination of a snapshot. It is used and dropped on the snapshot BIO thread.
pub trait SnapshotDestination: Send + 'static {
    /// The writer that receives the encoded bytes.
    type Sink: Write + Send;
    /// The result of a completed snapshot.
    type Output: Send;

    /// Returns true if the reader prefers Valkey's RDB versions to Redis's.
    fn is_for_valkey(&self) -> bool {
        false
    }

    /// Opens the sink before the first byte is written. May add to `aux_fields`.
    fn open_sink(&mut self, aux_fields: &mut AuxFields) -> io::Result<Self::Sink>;
    /// Called after the last byte, unless the snapshot failed or was cancelled.
    fn close_sink(&mut self, sink: Self::Sink) -> io::Result<Self::Output>;
}

/// A handle to the result of a BIO job.
pub struct JobHandle<T> {
    result: Arc<Mutex<Option<T>>>,
    is_cancelled: Arc<AtomicBool>,
}

impl<T: Send + 'static> JobHandle<T> {
    pub(super) fn new() -> Self {
        Self { result: Arc::default(), is_cancelled: Arc::default() }
    }

    pub(super) fn spawn(io: &DiskIo, queue: JobQueue, job: impl FnOnce() -> T + Send + 'static) -> Self {
        let handle = Self::new();
        let result_slot = Arc::clone(&handle.result);
        io.submit(queue, move || {
            let result = job();
            *lock_mutex(&result_slot) = Some(result);
        });
        handle
    }

    /// Takes the result, or returns `None` if the job has not finished.
    pub fn take_result(&self) -> Option<T> {
        lock_mutex(&self.result).take()
    }

    /// Returns the flag that [`JobHandle::cancel`] sets.
    pub(super) fn get_cancellation_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.is_cancelled)
    }

    /// Requests that the snapshot stop with an `Interrupted` error. Has no effect if it has finished.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

/// Encodes one batch, or finishes the snapshot if called with `None`.
type EncodeFn = Box<dyn FnMut(Option<&SnapshotBatch>) + Send>;

/// The main thread's side of a snapshot: scans the keyspace and queues batches for the BIO thread.
pub(super) struct SnapshotProducer {
    encoder: Arc<Mutex<EncodeFn>>,
    is_cancelled: Arc<AtomicBool>,
    /// The number of bytes queued so far. `freed_bytes` counts those that have been encoded and dropped. The end
    /// marker, a `None` batch, counts as one byte.
    sent_bytes: usize,
    freed_bytes: Arc<AtomicUsize>,
    has_sent_end_marker: bool,
    schedule: ScanSchedule,
    /// `sent_bytes` and `freed_bytes` when the engine's backpressure limit was last updated.
    reported_byte_counts: (usize, usize),
    pub total_key_count: usize,
    pub sent_key_count: usize,
}

impl SnapshotProducer {
    /// Starts a point-in-time snapshot to `destination`.
    pub fn start<D: SnapshotDestination>(
        engine: &mut Engine,
        functions: &Functions,
        destination: D,
    ) -> (Self, JobHandle<io::Result<D::Output>>) {
        let (header, handle) = (SnapshotHeader::capture(engine, functions), JobHandle::new());
        let (total_key_count, key_save_delay_us) = (
            header.database_sizes.iter().map(|database_size| database_size.1).sum(),
            engine.config().rdb_key_save_delay,
        );
        let mut encoder = SnapshotEncoder {
            destination,
            header,
            writer: None,
            key_save_delay: Duration::from_micros(key_save_delay_us),
            is_cancelled: handle.get_cancellation_flag(),
        };
        engine.keyspace.begin_snapshot();
        // A consumer that starts reading the change log here needs a SELECT first.
        engine.keyspace.change_log.reset_selected_db();
        (Self::new(engine, &handle, total_key_count, move |batch| encoder.encode_batch(batch)), handle)
    }

    /// Creates the producer for the snapshot that the keyspace has just begun. `encode_batch` receives each batch and
    /// then `None`, until it returns an output or an error, which becomes the result of `handle`.
    pub fn new<T: Send + 'static>(
        engine: &mut Engine,
        handle: &JobHandle<io::Result<T>>,
        total_key_count: usize,
        encode_batch: impl FnMut(Option<&SnapshotBatch>) -> io::Result<Option<T>> + Send + 'static,
    ) -> Self {
        let (result_slot, mut active_encoder) = (Arc::clone(&handle.result), Some(encode_batch));
        let encoder: EncodeFn = Box::new(move |batch| {
            if let Some(result) = active_encoder.as_mut().and_then(|encode_batch| encode_batch(batch).transpose()) {
                active_encoder = None;
                *lock_mutex(&result_slot) = Some(result);
            }
        });
        engine.set_snapshot_buffer_free_bytes(Some(MAX_WRITE_BACKLOG_BYTES));
        Self {
            encoder: Arc::new(Mutex::new(encoder)),
            is_cancelled: handle.get_cancellation_flag(),
            sent_bytes: 0,
            freed_bytes: Arc::default(),
            has_sent_end_marker: false,
            schedule: ScanSchedule::new(Instant::now(), get_access_count(&engine.keyspace)),
            reported_byte_counts: (0, 0),
            total_key_count,
            sent_key_count: 0,
        }
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    fn get_backlog_bytes(&self) -> usize {
        self.sent_bytes - self.freed_bytes.load(Ordering::Acquire)
    }

    /// Returns true if [`SnapshotProducer::advance`] can make progress without waiting for the BIO thread.
    pub fn has_work(&self) -> bool {
        !self.has_sent_end_marker && self.get_backlog_bytes() < MAX_SCAN_BACKLOG_BYTES
    }

    /// Returns true if the BIO thread has processed all batches and the end marker.
    pub fn is_done(&self) -> bool {
        self.has_sent_end_marker && self.get_backlog_bytes() == 0
    }

    /// Scans for one time slice unless it is deferred, and queues the entries captured by the scan and by write
    /// commands.
    pub fn advance(&mut self, engine: &mut Engine, io: &DiskIo) {
        let (keyspace, started_at) = (&mut engine.keyspace, Instant::now());
        let slice_duration = self.schedule.get_slice_duration(started_at, get_access_count(keyspace));
        loop {
            if slice_duration.is_some() && self.has_work() {
                keyspace.advance_snapshot_scan(KEYS_PER_CLOCK_CHECK, BATCH_BYTES);
            }
            let is_scanning = keyspace.is_snapshot_scan_active();
            if keyspace.snapshot_batch_bytes() >= if is_scanning { BATCH_BYTES } else { 1 } {
                self.send_batch(io, Some(keyspace.take_snapshot_batch()));
            }
            let (Some(slice_duration), now) = (slice_duration, Instant::now()) else { break };
            if !is_scanning || !self.has_work() || now - started_at >= slice_duration {
                self.schedule.record_slice_end(now);
                break;
            }
        }
        if !keyspace.is_snapshot_scan_active() && !std::mem::replace(&mut self.has_sent_end_marker, true) {
            self.send_batch(io, None);
        }
        // Each update makes the waiting clients retry, so update only if the counts have changed.
        let byte_counts = (self.sent_bytes, self.freed_bytes.load(Ordering::Acquire));
        if std::mem::replace(&mut self.reported_byte_counts, byte_counts) != byte_counts {
            engine.set_snapshot_buffer_free_bytes(Some(
                MAX_WRITE_BACKLOG_BYTES.saturating_sub(byte_counts.0 - byte_counts.1),
            ));
        }
    }

    fn send_batch(&mut self, io: &DiskIo, batch: Option<SnapshotBatch>) {
        let (byte_count, key_count) = batch.as_ref().map_or((1, 0), |batch| (batch.bytes, batch.entries.len()));
        (self.sent_bytes, self.sent_key_count) = (self.sent_bytes + byte_count, self.sent_key_count + key_count);
        let (encoder, freed_bytes) = (Arc::clone(&self.encoder), Arc::clone(&self.freed_bytes));
        io.submit(JobQueue::Snapshot, move || {
            lock_mutex(&encoder)(batch.as_ref());
            drop(batch);
            freed_bytes.fetch_add(byte_count, Ordering::Release);
        });
    }
}

/// The parts of a snapshot other than the keys.
struct SnapshotHeader {
    options: WriteOptions,
    features: RdbFeatures,
    /// True if each key is written with its idle time or LFU counter.
    has_access_stats: bool,
    aux_fields: AuxFields,
    function_sources: Vec<Vec<u8>>,
    /// Module aux data to write before the keys (index 0) and after them (index 1).
    module_aux_data: [Vec<SerializedModuleValue>; 2],
    /// The index, key count and count of keys with a TTL of each non-empty database.
    database_sizes: Vec<(usize, usize, usize)>,
    /// The blessed keys of each database that has any, by index.
    blessed_keys: BTreeMap<usize, BlessedKeys>,
}

impl SnapshotHeader {
    fn capture(engine: &Engine, functions: &Functions) -> Self {
        let (config, now) = (engine.config(), engine.keyspace.now);
        let non_empty_databases =
            || engine.keyspace.databases().iter().enumerate().filter(|(_, db)| !db.table().is_empty());
        let blessed_keys = non_empty_databases().map(|(db_index, db)| (db_index, db.blessed_keys().clone()));
        let blessed_keys = BTreeMap::from_iter(blessed_keys.filter(|(_, keys)| !keys.is_empty()));
        let mut features: RdbFeatures =
            non_empty_databases().map(|(_, db)| db.feature_counts().get_used_features()).collect();
        features.set(RdbFeatures::BLESSED_KEY, !blessed_keys.is_empty());
        let aux_fields = [
            ("redis-ver", REDIS_VERSION.to_owned()),
            ("redis-bits", usize::BITS.to_string()),
            ("ctime", (now / 1000).to_string()),
            ("used-mem", allocator::read_stats().allocated.to_string()),
            (SNAPSHOT_TIME_AUX_FIELD, now.to_string()),
        ];
        Self {
            options: WriteOptions {
                is_compression_enabled: config.rdbcompression,
                is_checksum_enabled: config.rdbchecksum,
            },
            features,
            blessed_keys,
            has_access_stats: AccessTracking::is_used_for_eviction(config),
            aux_fields: aux_fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
            function_sources: functions.get_library_sources(),
            module_aux_data: [AuxPosition::BeforeKeys, AuxPosition::AfterKeys].map(modules::save_aux_data),
            database_sizes: non_empty_databases()
                .map(|(db_index, db)| (db_index, db.table().len(), db.volatile_key_count()))
                .collect(),
        }
    }

    fn write_preamble<W: Write>(&self, sink: W, for_valkey: bool) -> io::Result<RdbWriter<W>> {
        let mut writer = RdbWriter::new(sink, self.features.select_version(for_valkey), self.options)?;
        self.aux_fields.iter().try_for_each(|(name, value)| writer.write_aux_field(name, value))?;
        self.module_aux_data[0].iter().try_for_each(|data| writer.write_module_aux_data(data))?;
        self.function_sources.iter().try_for_each(|source| writer.write_function(source))?;
        self.database_sizes.iter().for_each(|&(db, key_count, expiring_key_count)| {
            writer.write_database_size(db, key_count, expiring_key_count)
        });
        Ok(writer)
    }
}

/// The BIO thread's side of a snapshot: encodes batches and writes them to the destination.
struct SnapshotEncoder<D: SnapshotDestination> {
    destination: D,
    header: SnapshotHeader,
    writer: Option<RdbWriter<D::Sink>>,
    key_save_delay: Duration,
    is_cancelled: Arc<AtomicBool>,
}

impl<D: SnapshotDestination> SnapshotEncoder<D> {
    fn encode_batch(&mut self, batch: Option<&SnapshotBatch>) -> io::Result<Option<D::Output>> {
        self.check_cancellation()?;
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None => self
                .destination
                .open_sink(&mut self.header.aux_fields)
                .and_then(|sink| self.header.write_preamble(sink, self.destination.is_for_valkey()))?,
        };
        let Some(batch) = batch else {
            self.header.module_aux_data[1].iter().try_for_each(|data| writer.write_module_aux_data(data))?;
            return self.destination.close_sink(writer.finish()?).map(Some);
        };
        for (db, entry) in batch.entries.iter() {
            if self.header.blessed_keys.get(&db).is_some_and(|keys| keys.contains_entry(entry)) {
                writer.write_blessed_flag(db);
            }
            let access_stats = self.header.has_access_stats.then(|| batch.access_clock.get_stats(entry));
            writer.write_entry(db, entry, access_stats.unwrap_or_default())?;
            if !self.key_save_delay.is_zero() {
                sleep_unless_cancelled(self.key_save_delay, &self.is_cancelled);
            }
            self.check_cancellation()?;
        }
        self.writer = Some(writer);
        Ok(None)
    }

    fn check_cancellation(&self) -> io::Result<()> {
        if self.is_cancelled.load(Ordering::Relaxed) { Err(ErrorKind::Interrupted.into()) } else { Ok(()) }
    }
}
