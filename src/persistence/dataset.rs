//! Loads a snapshot into staging databases. The live dataset is unchanged until the load completes.
//!
//! The calling thread reads and decodes, while a second thread inserts the keys into the hash tables.

use std::io::BufRead;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use std::{mem, thread};

use crossbeam::channel::{self, Receiver, Sender};

use super::aux_fields::{AuxFields, decode_aux_field};
use super::delay::sleep_unless_cancelled;
use super::rdb::{RdbReader, RdbRecord};
use crate::engine::Engine;
use crate::modules::{self, AuxPosition};
use crate::rdb::{RdbError, RdbErrorKind, quote_for_log};
use crate::scripting::functions::{Functions, RestorePolicy};
use crate::store::module_value::SerializedModuleValue;
use crate::store::{EncodingLimits, Entry, Key, LoadedEntry, Millis, StagingKeyspace, StagingOptions, ValueType};

const KEYS_PER_BATCH: usize = 1024;
/// A short queue keeps the decoded entries in the CPU cache until they are inserted.
const MAX_QUEUED_BATCHES: usize = 4;

/// A message from the decoding thread to the inserting thread.
enum StagingMessage {
    KeyCountHint { db: usize, key_count: usize },
    Entries(Vec<LoadedEntry>),
}

/// Progress and cancellation state, shared with the loading thread.
#[derive(Default)]
pub struct LoadProgress {
    /// The number of bytes loaded so far.
    pub loaded_bytes: AtomicU64,
    /// Set to abort the load with an error.
    pub is_cancelled: AtomicBool,
}

/// The server settings that loading depends on.
#[derive(Clone, Copy)]
pub struct LoadOptions {
    pub(super) encoding_limits: EncodingLimits,
    pub(super) verify_checksum: bool,
    staging_options: StagingOptions,
    /// Keys with an expiry time before this are skipped.
    expiry_cutoff: Millis,
    pub(super) key_load_delay: Duration,
}

impl LoadOptions {
    /// `keep_expired` must be true if commands are replayed afterwards, since they executed before the keys expired.
    pub fn from_engine(engine: &Engine, keep_expired: bool) -> Self {
        let config = engine.config();
        Self {
            encoding_limits: EncodingLimits::from_config(config),
            verify_checksum: config.rdbchecksum,
            staging_options: engine.keyspace.get_staging_options(),
            expiry_cutoff: if keep_expired { Millis::MIN } else { engine.keyspace.now },
            key_load_delay: Duration::from_micros(config.key_load_delay),
        }
    }
}

/// Metadata of a loaded snapshot.
#[derive(Default)]
pub struct LoadSummary {
    pub aux_fields: AuxFields,
    /// The size of the snapshot.
    pub size_bytes: u64,
    /// The number of keys loaded.
    pub loaded_key_count: u64,
    /// The number of keys skipped because they had expired.
    pub expired_key_count: u64,
}

/// Loaded keys and function libraries that are ready to be installed.
pub struct Dataset {
    staging: StagingKeyspace,
    function_sources: Vec<Vec<u8>>,
    module_data: PendingModuleData,
    /// Aux fields, size and key counts.
    pub summary: LoadSummary,
}

/// Data that only a module can deserialize, which must happen on the main thread.
#[derive(Default)]
struct PendingModuleData {
    /// The database, entry and blessing of each key.
    entries: Vec<(usize, Entry, bool)>,
    aux_data: Vec<SerializedModuleValue>,
}

impl PendingModuleData {
    fn deserialize_into(self, staging: &mut StagingKeyspace) -> Result<(), String> {
        modules::load_aux_data(&self.aux_data, AuxPosition::BeforeKeys)?;
        for (db, mut entry, is_blessed) in self.entries {
            modules::deserialize_entry(db, &mut entry)
                .map_err(|reason| format!("{reason}, in key {}", quote_for_log(entry.key())))?;
            staging
                .insert_entries(vec![LoadedEntry::new(db, entry, is_blessed)])
                .map_err(format_duplicate_key_error)?;
        }
        modules::load_aux_data(&self.aux_data, AuxPosition::AfterKeys)
    }
}

fn format_duplicate_key_error(entry: Entry) -> String {
    format!("corrupt data: duplicate key {}", quote_for_log(entry.key()))
}

/// An error from reading a snapshot.
pub struct ReadError {
    /// The error message, which includes the offset or the key for invalid data.
    pub message: String,
    /// True if the failure is not caused by the snapshot itself (an IO error, for example), so that a retry may
    /// succeed.
    pub is_transient: bool,
}

impl From<String> for ReadError {
    fn from(message: String) -> Self {
        Self { message, is_transient: false }
    }
}

impl From<RdbError> for ReadError {
    fn from(error: RdbError) -> Self {
        let is_transient =
            matches!(error.kind, RdbErrorKind::Io(_) | RdbErrorKind::Truncated | RdbErrorKind::ChecksumMismatch);
        Self { message: error.to_string(), is_transient }
    }
}

impl Dataset {
    /// Returns a dataset with no keys and no functions.
    pub(super) fn empty(options: LoadOptions) -> Self {
        Self {
            staging: StagingKeyspace::new(options.staging_options),
            function_sources: Vec::new(),
            module_data: PendingModuleData::default(),
            summary: LoadSummary::default(),
        }
    }

    /// Reads one snapshot, and leaves `source` at the first byte after it. An error includes the offset or the key.
    pub fn read_snapshot(
        source: impl BufRead,
        options: LoadOptions,
        progress: &LoadProgress,
    ) -> Result<Self, ReadError> {
        let Self { mut staging, mut function_sources, mut module_data, mut summary } = Self::empty(options);
        let (sender, receiver) = channel::bounded(MAX_QUEUED_BATCHES);
        thread::scope(|scope| {
            let insert_batches = || fill_staging_keyspace(&mut staging, receiver);
            let insert_thread = thread::Builder::new().name("load_tables".into()).spawn_scoped(scope, insert_batches);
            let insert_thread =
                insert_thread.map_err(|error| ReadError { message: error.to_string(), is_transient: true })?;
            let decode_result = decode_records(
                source,
                options,
                progress,
                sender,
                &mut function_sources,
                &mut module_data,
                &mut summary,
            );
            let insert_result = insert_thread.join().expect("a panic aborts the process");
            insert_result.map_err(|entry| format_duplicate_key_error(entry).into()).and(decode_result)
        })?;
        Ok(Self { staging, function_sources, module_data, summary })
    }

    /// Replaces the keys of `engine` and the libraries of `functions` with this dataset. On error, both are unchanged.
    ///
    /// Nothing is propagated to the change log, so the caller must call
    /// [`Persistence::restart_aof`](super::Persistence::restart_aof).
    pub fn install_into(mut self, engine: &mut Engine, functions: &Functions) -> Result<LoadSummary, String> {
        self.module_data.deserialize_into(&mut self.staging)?;
        if self.function_sources.is_empty() {
            functions.flush_libraries(engine, true);
        } else {
            let restore_result = functions.restore_libraries(&self.function_sources, RestorePolicy::Flush);
            restore_result.map_err(|error| format!("cannot load a function library: {error}"))?;
        }
        engine.replace_databases(self.staging);
        Ok(self.summary)
    }

    /// Merges this dataset into `engine`, for DEBUG RELOAD. `policy` determines how existing keys and libraries are
    /// handled.
    pub(super) fn merge_into(
        mut self,
        engine: &mut Engine,
        functions: &Functions,
        policy: RestorePolicy,
    ) -> Result<LoadSummary, String> {
        self.module_data.deserialize_into(&mut self.staging)?;
        let is_existing_key =
            |(db, entry): &(usize, &Entry)| engine.keyspace.peek_entry(*db, Key::new(entry.key())).is_some();
        if let Some((_, entry)) =
            self.staging.iter_entries().find(is_existing_key).filter(|_| policy == RestorePolicy::Append)
        {
            return Err(format!("the key {} exists", quote_for_log(entry.key())));
        }
        functions.restore_libraries(&self.function_sources, policy).map_err(|error| error.to_string())?;
        for (db, entry) in self.staging.iter_entries() {
            let mut key = engine.keyspace.lookup_write(db, Key::new(entry.key()));
            key.set_entry(entry.clone_shallow());
            key.set_blessed(self.staging.is_blessed(db, entry));
            key.signal_modified_without_event();
        }
        Ok(self.summary)
    }
}

/// Applies `messages` to `staging`. Stops at the first duplicate key and returns its entry as the error.
fn fill_staging_keyspace(staging: &mut StagingKeyspace, messages: Receiver<StagingMessage>) -> Result<(), Entry> {
    for message in messages {
        match message {
            StagingMessage::KeyCountHint { db, key_count } => staging.set_key_count_hint(db, key_count),
            StagingMessage::Entries(entries) => staging.insert_entries(entries)?,
        }
    }
    staging.release_unused_capacity();
    Ok(())
}

fn decode_records(
    source: impl BufRead,
    mut options: LoadOptions,
    progress: &LoadProgress,
    sender: Sender<StagingMessage>,
    function_sources: &mut Vec<Vec<u8>>,
    module_data: &mut PendingModuleData,
    summary: &mut LoadSummary,
) -> Result<(), ReadError> {
    let mut reader = RdbReader::new(source, options.encoding_limits, options.verify_checksum)?;
    let mut send_message = |message, offset| {
        progress.loaded_bytes.fetch_add(offset - mem::replace(&mut summary.size_bytes, offset), Ordering::Relaxed);
        let is_sent = !progress.is_cancelled.load(Ordering::Relaxed) && sender.send(message).is_ok();
        is_sent.ok_or_else(|| ReadError { message: "loading was cancelled".to_owned(), is_transient: true })
    };
    let mut batch = Vec::new();
    while let Some(record) = reader.next() {
        let mut record = record?;
        if let RdbRecord::Key { entry, access_stats, .. } = &mut record {
            let clock = options.staging_options.access_clock;
            entry.set_lru_bits(clock.encode_lru_bits(*access_stats).unwrap_or_else(|| clock.get_initial_lru_bits()));
        }
        match record {
            RdbRecord::Key { db, entry, .. } if db >= options.staging_options.database_count => {
                let (key, offset) = (quote_for_log(entry.key()), reader.offset());
                return Err(format!(
                    "the key {key}, before offset {offset}, is in database {db}: increase `databases`"
                )
                .into());
            }
            RdbRecord::Key { entry, .. } if entry.is_expired(options.expiry_cutoff) => summary.expired_key_count += 1,
            RdbRecord::Key { db, entry, is_blessed, .. } if entry.value_type() == ValueType::Module => {
                summary.loaded_key_count += 1;
                module_data.entries.push((db, entry, is_blessed));
            }
            RdbRecord::ModuleAuxData(data) => module_data.aux_data.push(data),
            RdbRecord::Key { db, entry, is_blessed, .. } => {
                summary.loaded_key_count += 1;
                batch.push(LoadedEntry::new(db, entry, is_blessed));
                if batch.len() == KEYS_PER_BATCH || !options.key_load_delay.is_zero() {
                    sleep_unless_cancelled(options.key_load_delay, &progress.is_cancelled);
                    let entries = mem::replace(&mut batch, Vec::with_capacity(KEYS_PER_BATCH));
                    send_message(StagingMessage::Entries(entries), reader.get_source_offset())?;
                }
            }
            RdbRecord::AuxField { name, value } => {
                // Replicas that partially resync from this position still have the expired keys, and must receive the
                // deletions.
                if name == super::position::REPL_ID_AUX_FIELD.as_bytes() {
                    options.expiry_cutoff = Millis::MIN;
                }
                summary.aux_fields.push(decode_aux_field(&name, &value));
            }
            RdbRecord::Function(source) => function_sources.push(source),
            RdbRecord::DatabaseSize { db, key_count, .. } => {
                let key_count = key_count.try_into().unwrap_or(usize::MAX);
                send_message(StagingMessage::KeyCountHint { db, key_count }, reader.get_source_offset())?;
            }
            RdbRecord::Skipped(reason) => tracing::warn!("Skipped loading {reason}"),
        }
    }
    send_message(StagingMessage::Entries(batch), reader.get_source_offset())
}
