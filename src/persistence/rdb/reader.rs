//! The streaming reader of RDB files.

use std::io::BufRead;

use super::compression::SnapshotSource;
use super::key_metadata::skip_key_metadata;
use crate::rdb::{RdbError, RdbErrorKind, RdbInput, RdbVersion, Result, ensure_valid, opcode, quote_for_log};
use crate::store::module_value::{ModuleTypeId, SerializedModuleValue};
use crate::store::{AccessStats, Decoder, EncodingLimits, Entry, SLOT_COUNT, hash};

/// One record of an RDB file.
pub enum RdbRecord {
    /// An aux field: metadata about the file.
    AuxField { name: Vec<u8>, value: Vec<u8> },
    /// The source text of a function library.
    Function(Vec<u8>),
    /// A resize hint: the number of keys in a database, and of keys with a TTL. The values are not verified.
    DatabaseSize {
        db: usize,
        key_count: u64,
        #[cfg_attr(not(test), expect(dead_code, reason = "expiry times have no table of their own"))]
        expiring_key_count: u64,
    },
    /// A key. The key or its fields may have expired, its database may not exist, and a
    /// corrupt file may contain it twice. A module value is still serialized.
    Key { db: usize, entry: Entry, access_stats: AccessStats, is_blessed: bool },
    /// A module's aux data, which belongs to no key.
    ModuleAuxData(SerializedModuleValue),
    /// A description, for the log, of a skipped record that contains no key data.
    Skipped(String),
}

/// An iterator over the records of a file, up to its end or the first error. The checksum is verified only at the end.
pub struct RdbReader<R: BufRead> {
    decoder: Decoder<SnapshotSource<R>>,
    db: usize,
    key: Vec<u8>,
    is_reading_value: bool,
    has_skipped_key_metadata: bool,
    is_done: bool,
}

impl<R: BufRead> RdbReader<R> {
    /// Reads the header. The checksum is verified if `verify_checksum` is true and the file has one.
    pub fn new(source: R, limits: EncodingLimits, verify_checksum: bool) -> std::result::Result<Self, RdbError> {
        let build_error = |kind| RdbError { kind, offset: 0, key: None };
        let mut input = RdbInput::new(SnapshotSource::new(source).map_err(build_error)?, verify_checksum);
        let version = input.read_array().and_then(|header| match RdbVersion::from_header(&header) {
            Some(version) if version.is_supported() => Ok(version),
            Some(version) => Err(RdbErrorKind::UnsupportedVersion(version)),
            None => Err(RdbErrorKind::NotRdb),
        });
        let version = version.map_err(build_error)?;
        let decoder = Decoder::new(input, version, limits, crate::modules::is_type_registered);
        Ok(Self {
            decoder,
            db: 0,
            key: Vec::new(),
            is_reading_value: false,
            has_skipped_key_metadata: false,
            is_done: false,
        })
    }

    /// Returns the RDB version of the file.
    pub fn version(&self) -> RdbVersion {
        self.decoder.version
    }

    /// Returns the number of uncompressed bytes read so far.
    pub fn offset(&self) -> u64 {
        self.decoder.input.offset()
    }

    /// Returns the number of bytes consumed from the source. After the last record, that is the size of the snapshot.
    pub fn get_source_offset(&mut self) -> u64 {
        self.decoder.input.source_mut().get_source_offset()
    }

    #[inline]
    fn read_record(&mut self) -> Result<Option<RdbRecord>> {
        let (mut expires_at, mut access_stats) = (None, AccessStats::default());
        let (is_redis, mut is_blessed) = (!self.version().is_valkey(), false);
        loop {
            let input = &mut self.decoder.input;
            match input.read_byte()? {
                opcode::EXPIRE_TIME_MS => expires_at = Some(input.read_timestamp_ms()?),
                opcode::EXPIRE_TIME_SECONDS => {
                    expires_at = Some(i64::from(i32::from_le_bytes(input.read_array()?)) * 1000)
                }
                opcode::IDLE => access_stats.idle_seconds = Some(input.read_length()?),
                opcode::FREQUENCY => access_stats.frequency = Some(input.read_byte()?),
                opcode::SELECT_DB => self.db = input.read_length()?.try_into().unwrap_or(usize::MAX),
                opcode::SLOT_SIZE => _ = (input.read_length()?, input.read_length()?, input.read_length()?),
                opcode::EOF => return self.read_footer().map(|()| None),
                opcode::NO_EVICT if is_redis => is_blessed = true,
                opcode::HASH_TEMPLATE_OR_COMMAND if is_redis => hash::read_template(&mut self.decoder)?,
                opcode::KEY_METADATA_OR_SLOT_IMPORT if is_redis => self.skip_key_metadata()?,
                opcode @ opcode::HASH_TEMPLATE_OR_COMMAND.. => return self.read_non_key_record(opcode).map(Some),
                tag => {
                    input.read_string(&mut self.key)?;
                    self.is_reading_value = true;
                    let entry =
                        self.decoder.read_entry(tag, &self.key, expires_at.map(|expires_at| expires_at.max(0)))?;
                    self.is_reading_value = false;
                    // Old Redis versions could save empty collections.
                    return Ok(Some(match entry.is_empty_collection() {
                        true => RdbRecord::Skipped(format!("the empty key {}", quote_for_log(&self.key))),
                        false => RdbRecord::Key { db: self.db, entry, access_stats, is_blessed },
                    }));
                }
            }
        }
    }

    #[cold]
    fn read_non_key_record(&mut self, opcode: u8) -> Result<RdbRecord> {
        let unsupported_feature = match opcode {
            opcode::AUX => {
                return Ok(RdbRecord::AuxField { name: self.read_owned_string()?, value: self.read_owned_string()? });
            }
            opcode::FUNCTION => return self.read_owned_string().map(RdbRecord::Function),
            opcode::DATABASE_SIZE => {
                let input = &mut self.decoder.input;
                return Ok(RdbRecord::DatabaseSize {
                    db: self.db,
                    key_count: input.read_length()?,
                    expiring_key_count: input.read_length()?,
                });
            }
            opcode::MODULE_AUX => return self.read_module_aux_data(),
            opcode::FUNCTION_PRERELEASE => "a function from a release candidate of Redis 7.0",
            opcode::KEY_METADATA_OR_SLOT_IMPORT => return self.skip_slot_import(),
            // Valkey sends these only to a replica that announces `capa inband-repl`, and never writes them to a file.
            _ => "a command that Valkey embedded during a forkless full sync",
        };
        Err(RdbErrorKind::Unsupported(unsupported_feature.into()))
    }

    #[cold]
    fn skip_key_metadata(&mut self) -> Result {
        skip_key_metadata(&mut self.decoder)?;
        if !std::mem::replace(&mut self.has_skipped_key_metadata, true) {
            tracing::warn!("Skipped loading the key metadata of a module that is not loaded");
        }
        Ok(())
    }

    /// Skips the state of a slot import that was in progress on Valkey. Its keys are ordinary records.
    fn skip_slot_import(&mut self) -> Result<RdbRecord> {
        let (_job_name, mut slot_count) = (self.read_owned_string()?, 0);
        let input = &mut self.decoder.input;
        for _ in 0..input.read_length()? {
            let (first_slot, last_slot) = (input.read_length()?, input.read_length()?);
            ensure_valid(first_slot <= last_slot && last_slot < SLOT_COUNT as u64, "invalid slot range")?;
            slot_count += last_slot - first_slot + 1;
        }
        Ok(RdbRecord::Skipped(format!("the state of an import of {slot_count} slots, whose keys may be incomplete")))
    }

    fn read_owned_string(&mut self) -> Result<Vec<u8>> {
        let mut string = Vec::new();
        self.decoder.input.read_string(&mut string).map(|()| string)
    }

    /// Reads a module's aux data, and skips it if the module type is not registered. A loaded module always writes aux
    /// data, so an error would reject files that contain none of the module's keys.
    fn read_module_aux_data(&mut self) -> Result<RdbRecord> {
        let id = ModuleTypeId(self.decoder.input.read_length()?);
        let data = SerializedModuleValue::read_rdb(&mut self.decoder, id)?;
        let build_skipped_record =
            || RdbRecord::Skipped(format!("the auxiliary data of the module type {}", id.name()));
        Ok(if (self.decoder.is_module_type_registered)(id) {
            RdbRecord::ModuleAuxData(data)
        } else {
            build_skipped_record()
        })
    }

    fn read_footer(&mut self) -> Result {
        let input = &mut self.decoder.input;
        let computed_checksum = input.consume_read_bytes();
        let stored_checksum =
            if self.decoder.version.has_checksum() { u64::from_le_bytes(input.read_array()?) } else { 0 };
        input.consume_read_bytes();
        input.source_mut().finish_frame()?;
        if stored_checksum == 0
            || computed_checksum.is_none_or(|computed_checksum| computed_checksum == stored_checksum)
        {
            Ok(())
        } else {
            Err(RdbErrorKind::ChecksumMismatch)
        }
    }
}

impl<R: BufRead> Iterator for RdbReader<R> {
    type Item = std::result::Result<RdbRecord, RdbError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.is_done {
            return None;
        }
        let record = self.read_record();
        self.is_done = !matches!(record, Ok(Some(_)));
        record
            .map_err(|kind| RdbError {
                kind,
                offset: self.offset(),
                key: self.is_reading_value.then(|| self.key.clone()),
            })
            .transpose()
    }
}
