//! The streaming writer of RDB files.

use std::io::{Error, ErrorKind, Result, Write};

use crate::rdb::{RdbFeatures, RdbOutput, RdbVersion, opcode};
use crate::store::module_value::SerializedModuleValue;
use crate::store::{AccessStats, Entry};

/// Options for writing an RDB file.
#[derive(Clone, Copy, Debug)]
pub struct WriteOptions {
    pub is_compression_enabled: bool,
    pub is_checksum_enabled: bool,
}

/// Streams an RDB file to a sink, in large writes. After an error, the output is invalid.
pub struct RdbWriter<W> {
    out: RdbOutput<W>,
    version: RdbVersion,
    storable_features: RdbFeatures,
    selected_db: Option<usize>,
}

impl<W: Write> RdbWriter<W> {
    /// Starts a file by writing its header. `sink` need not be buffered.
    pub fn new(sink: W, version: RdbVersion, options: WriteOptions) -> Result<Self> {
        let mut out = RdbOutput::new(sink, options.is_compression_enabled, options.is_checksum_enabled);
        out.write_bytes(version.to_string().as_bytes())?;
        Ok(Self { out, version, storable_features: version.get_storable_features(), selected_db: None })
    }

    /// Writes an aux field, such as `ctime` or `aof-base`. Readers ignore unknown names.
    pub fn write_aux_field(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.out.write_array([opcode::AUX]);
        self.out.write_string(name.as_bytes())?;
        self.out.write_string(value.as_ref())
    }

    /// Writes the source text of a function library.
    pub fn write_function(&mut self, source: &[u8]) -> Result<()> {
        self.out.write_array([opcode::FUNCTION]);
        self.out.write_string(source)
    }

    /// Writes a module's aux data.
    pub fn write_module_aux_data(&mut self, data: &SerializedModuleValue) -> Result<()> {
        self.out.write_array([opcode::MODULE_AUX]);
        data.write_rdb(&mut self.out)
    }

    /// Writes the `key_count` and `expiring_key_count` of `db`, so that a reader can preallocate its tables.
    pub fn write_database_size(&mut self, db: usize, key_count: usize, expiring_key_count: usize) {
        self.select_database(db);
        self.out.write_array([opcode::DATABASE_SIZE]);
        self.out.write_count(key_count);
        self.out.write_count(expiring_key_count);
    }

    /// Marks the next entry, which must be in `db`, as protected from eviction. The version must support that.
    pub fn write_blessed_flag(&mut self, db: usize) {
        debug_assert!(self.storable_features.contains(RdbFeatures::BLESSED_KEY));
        self.select_database(db);
        self.out.write_array([opcode::NO_EVICT]);
    }

    /// Writes `entry`, even if it or some of its fields have expired. Databases may appear in any order, and more than
    /// once.
    #[inline]
    pub fn write_entry(&mut self, db: usize, entry: &Entry, access_stats: AccessStats) -> Result<()> {
        let features = entry.get_rdb_features();
        if !self.storable_features.contains(features) {
            return Err(Error::new(ErrorKind::InvalidInput, format!("{} cannot store {features:?}", self.version)));
        }
        let tag = entry.select_rdb_tag(self.version);
        self.select_database(db);
        if let Some(expires_at) = entry.expires_at() {
            self.out.write_array([opcode::EXPIRE_TIME_MS]);
            self.out.write_array(expires_at.to_le_bytes());
        }
        if let Some(idle_seconds) = access_stats.idle_seconds {
            self.out.write_array([opcode::IDLE]);
            self.out.write_length(idle_seconds);
        }
        if let Some(frequency) = access_stats.frequency {
            self.out.write_array([opcode::FREQUENCY, frequency]);
        }
        self.out.write_array([tag]);
        self.out.write_string(entry.key())?;
        entry.write_rdb_value(&mut self.out, tag)
    }

    #[inline]
    fn select_database(&mut self, db: usize) {
        if self.selected_db.replace(db) != Some(db) {
            self.out.write_array([opcode::SELECT_DB]);
            self.out.write_count(db);
        }
    }

    /// Writes the EOF opcode and the checksum, and returns the flushed sink.
    pub fn finish(mut self) -> Result<W> {
        self.out.write_array([opcode::EOF]);
        self.out.finish()
    }
}
