//! The payload of DUMP and RESTORE: a type tag, the value, a 2-byte RDB version, and a checksum of all preceding bytes.

use std::io::{self, Write};

use super::key_metadata::skip_key_metadata;
use crate::rdb::{
    RdbErrorKind, RdbFeatures, RdbInput, RdbOutput, RdbVersion, ensure_valid, new_checksum, opcode, prefix,
};
use crate::store::{Decoder, EncodingLimits, Entry, Millis};

/// Returns the DUMP payload for the value of `entry`.
pub fn dump_value(entry: &Entry, should_compress: bool) -> Vec<u8> {
    write_value(entry, should_compress, Vec::new()).expect("writing to memory cannot fail")
}

/// Writes the payload of [`dump_value`] to `sink`, and returns `sink`. Each call for one entry writes the same bytes.
pub fn write_value<W: Write>(entry: &Entry, should_compress: bool, sink: W) -> io::Result<W> {
    write_with_version(entry.get_rdb_features().select_version(false), entry, should_compress, sink)
}

/// Returns a payload without the expiry times of fields and members, so that as many servers as possible accept it.
pub fn dump_portable_value(entry: &Entry, should_compress: bool) -> Vec<u8> {
    let features = entry.get_rdb_features() - RdbFeatures::FIELD_TTLS - RdbFeatures::MEMBER_TTLS;
    write_with_version(features.select_version(false), entry, should_compress, Vec::new())
        .expect("writing to memory cannot fail")
}

fn write_with_version<W: Write>(version: RdbVersion, entry: &Entry, should_compress: bool, sink: W) -> io::Result<W> {
    let (mut out, tag) = (RdbOutput::new(sink, should_compress, true), entry.select_rdb_tag(version));
    out.write_array([tag]);
    entry.write_rdb_value(&mut out, tag)?;
    out.write_array(version.0.to_le_bytes());
    out.finish()
}

/// Returns the approximate length of the value in the unverified `payload` of a string, which may be compressed.
pub fn get_string_len(payload: &[u8]) -> usize {
    let [_, prefix::LZF, lengths @ ..] = payload else { return payload.len() };
    let mut input = RdbInput::new(lengths, false);
    input.read_length().and_then(|_compressed_len| input.read_length()).map_or(0, |len| len as usize)
}

/// Returns the FUNCTION DUMP payload, which has the source of each library instead of a type tag and a value.
pub fn dump_functions(sources: &[Vec<u8>]) -> Vec<u8> {
    let mut out = RdbOutput::new(Vec::new(), true, true);
    let write_result = sources.iter().try_for_each(|source| {
        out.write_array([opcode::FUNCTION]);
        out.write_string(source)
    });
    out.write_array(RdbVersion::PORTABLE.0.to_le_bytes());
    write_result.and_then(|()| out.finish()).expect("writing to memory cannot fail")
}

/// Returns the library sources in a FUNCTION DUMP payload.
pub fn restore_functions(payload: &[u8]) -> Result<Vec<Vec<u8>>, RdbErrorKind> {
    let (body, _) = verify_footer(payload)?;
    let (mut input, mut sources) = (RdbInput::new(body, false), Vec::new());
    while input.offset() < body.len() as u64 {
        ensure_valid(input.read_byte()? == opcode::FUNCTION, "a record that is not a function library")?;
        let mut source = Vec::new();
        input.read_string(&mut source)?;
        sources.push(source);
    }
    Ok(sources)
}

/// Verifies the version and the checksum of `payload`. Returns the bytes before the version, and the version.
fn verify_footer(payload: &[u8]) -> Result<(&[u8], RdbVersion), RdbErrorKind> {
    let (checksummed_bytes, stored_checksum) = payload.split_last_chunk().ok_or(RdbErrorKind::ChecksumMismatch)?;
    let (body, version) = checksummed_bytes.split_last_chunk().ok_or(RdbErrorKind::ChecksumMismatch)?;
    let version = RdbVersion(u16::from_le_bytes(*version));
    if !version.is_supported() {
        return Err(RdbErrorKind::UnsupportedVersion(version));
    }
    let mut checksum = new_checksum();
    checksum.update(checksummed_bytes);
    // Zero means no checksum. Redis propagates such payloads, for HIMPORT among others.
    if ![0, checksum.finalize()].contains(&u64::from_le_bytes(*stored_checksum)) {
        return Err(RdbErrorKind::ChecksumMismatch);
    }
    Ok((body, version))
}

/// Verifies the version and the checksum of `payload`, and decodes its value into an entry for `key`.
pub fn restore_value(
    payload: &[u8],
    key: &[u8],
    expires_at: Option<Millis>,
    limits: EncodingLimits,
) -> Result<Entry, RdbErrorKind> {
    let (body, version) = verify_footer(payload)?;
    let mut decoder = Decoder::new(RdbInput::new(body, false), version, limits, crate::modules::is_type_registered);
    let mut tag = decoder.input.read_byte()?;
    if tag == opcode::KEY_METADATA_OR_SLOT_IMPORT && !version.is_valkey() {
        skip_key_metadata(&mut decoder)?;
        tag = decoder.input.read_byte()?;
    }
    let entry = decoder.read_entry(tag, key, expires_at)?;
    ensure_valid(!entry.is_empty_collection(), "empty collection")?;
    Ok(entry)
}
