//! The header of an RDB or AOF file, and the references from which `source_selection.rs` determines which file is
//! newer.
//!
//! A *fingerprint* is a hash of a file's length and first bytes. A *reference* is the fingerprint of another file,
//! stored in an aux field.

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::aux_fields::{AuxFields, SNAPSHOT_TIME_AUX_FIELD, decode_aux_field, find_aux_field};
use super::disk::{Disk, ignore_not_found};
use super::rdb::{RdbReader, RdbRecord, SnapshotSource};
use crate::config::Config;
use crate::store::{EncodingLimits, Millis};

const SUPERSEDES_AUX_FIELD: &str = "ternkv-supersedes";
const ACTIVE_AOF_AUX_FIELD: &str = "ternkv-beside";
/// The length of the file prefix that is read and fingerprinted. It includes the snapshot's creation time.
const HEADER_BYTES: u64 = 4096;

/// The metadata of a file, and the information in its first `HEADER_BYTES`.
#[derive(Clone)]
pub struct FileHeader {
    fingerprint: String,
    aux_fields: AuxFields,
    pub has_data: bool,
    pub len: u64,
    pub mtime_ms: Millis,
}

impl FileHeader {
    pub fn from_file(disk: &dyn Disk, path: &Path) -> io::Result<Self> {
        let ((len, mtime_ms), mut bytes) = (disk.stat(path)?, Vec::new());
        let mut file = disk.open_for_read(path)?;
        file.by_ref().take(HEADER_BYTES).read_to_end(&mut bytes)?;
        // An invalid file counts as one with data. Its error is reported if it is loaded.
        let (mut uncompressed_bytes, mut is_at_end) = (Vec::new(), false);
        if let Ok(mut source) = SnapshotSource::new(bytes.chain(BufReader::new(file))) {
            let result = source.by_ref().take(HEADER_BYTES).read_to_end(&mut uncompressed_bytes);
            is_at_end = result.is_ok() && source.get_source_offset() == len;
        }
        let limits = EncodingLimits::from_config(&Config::default());
        let (mut aux_fields, mut has_data) = (AuxFields::new(), len > 0);
        if let Ok(mut reader) = RdbReader::new(&uncompressed_bytes[..], limits, false) {
            has_data = loop {
                match reader.next() {
                    Some(Ok(RdbRecord::AuxField { name, value })) => aux_fields.push(decode_aux_field(&name, &value)),
                    Some(_) => break true,
                    None => break !is_at_end || reader.offset() < uncompressed_bytes.len() as u64,
                }
            };
        }
        Ok(Self {
            fingerprint: format!("{:016x}", xxh3_64_with_seed(&bytes, len)),
            aux_fields,
            has_data,
            len,
            mtime_ms,
        })
    }

    pub fn is_written_by_ternkv(&self) -> bool {
        find_aux_field(&self.aux_fields, SNAPSHOT_TIME_AUX_FIELD).is_some()
    }

    fn references_file(&self, aux_field_name: &str, other_header: &FileHeader) -> bool {
        find_aux_field(&self.aux_fields, aux_field_name)
            .is_some_and(|fingerprints| fingerprints.contains(&other_header.fingerprint))
    }

    /// Returns true if this base file was written while the file of `other_header` existed, and so replaces it.
    pub fn supersedes_file(&self, other_header: &FileHeader) -> bool {
        self.references_file(SUPERSEDES_AUX_FIELD, other_header)
    }

    /// Returns true if this RDB file was saved while the AOF with the base file `base` was enabled.
    pub fn was_saved_with_aof(&self, base: &FileHeader) -> bool {
        self.references_file(ACTIVE_AOF_AUX_FIELD, base)
    }

    /// Returns the earliest and the latest possible creation time of the snapshot, in Unix milliseconds.
    pub fn get_creation_time_range(&self) -> Option<(Millis, Millis)> {
        let parse_aux_field = |name| find_aux_field(&self.aux_fields, name)?.parse::<Millis>().ok();
        parse_aux_field(SNAPSHOT_TIME_AUX_FIELD).map(|time| (time, time)).or_else(|| {
            let earliest = parse_aux_field("ctime")?.checked_mul(1000)?;
            Some((earliest, earliest.checked_add(999)?))
        })
    }
}

/// Returns the aux field that marks a new base file as superseding the existing files among `paths`.
pub fn build_supersedes_field(disk: &dyn Disk, paths: impl Iterator<Item = PathBuf>) -> io::Result<(String, String)> {
    let mut fingerprints = Vec::new();
    for path in paths {
        fingerprints.extend(ignore_not_found(FileHeader::from_file(disk, &path))?.map(|header| header.fingerprint));
    }
    Ok((SUPERSEDES_AUX_FIELD.to_owned(), fingerprints.join(" ")))
}

/// Returns the aux field that references the first file of `aof_paths`. It records that the AOF contains all data of a
/// new RDB file.
pub fn build_active_aof_field(disk: &dyn Disk, aof_paths: &[PathBuf]) -> io::Result<(String, String)> {
    let header = aof_paths.first().map(|path| FileHeader::from_file(disk, path)).transpose()?;
    Ok((ACTIVE_AOF_AUX_FIELD.to_owned(), header.map(|header| header.fingerprint).unwrap_or_default()))
}
