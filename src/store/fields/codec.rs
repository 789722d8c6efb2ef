//! The RDB encodings of fields, which hashes and sets with TTLs have in common. A set has no values.

use std::io;

use super::{FieldTable, FieldType, FieldsRef, MAX_FIELD_EXPIRES_AT};
use crate::rdb::{DynOutput, RdbErrorKind, Result, ensure_valid};
use crate::store::codec::DynDecoder;
use crate::store::set::Member;
use crate::store::table::MemberRecord;
use crate::store::{Entry, ExpiryUpdate, Key, Millis, NEVER};

/// How a sequence of fields stores their expiry times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpiryFormat {
    None,
    /// The minimum expiry time precedes the sequence. Each field follows its offset from that time plus one, or 0.
    Offset,
    /// Each field follows its expiry time, or 0. Only prereleases of Redis 7.4 wrote this format.
    BeforeField,
    /// Each field precedes its expiry time, or -1, as in Valkey.
    AfterField,
}

/// `format` must not be [`ExpiryFormat::BeforeField`].
pub fn write_fields<T: FieldType>(out: &mut DynOutput, entry: &Entry, format: ExpiryFormat) -> io::Result<()> {
    let fields = FieldsRef::<T>::new(entry, Millis::MIN);
    let min_expires_at =
        (format == ExpiryFormat::Offset).then(|| fields.iter().filter_map(|field| field.expires_at).min().unwrap_or(0));
    if let Some(min_expires_at) = min_expires_at {
        out.write_array(min_expires_at.to_le_bytes());
    }
    out.write_count(fields.len());
    fields.iter().try_for_each(|field| {
        if let Some(min_expires_at) = min_expires_at {
            out.write_length(field.expires_at.map_or(0, |expires_at| expires_at.abs_diff(min_expires_at) + 1));
        }
        out.write_string(field.name)?;
        if T::HAS_VALUES {
            out.write_string(field.value)?;
        }
        if format == ExpiryFormat::AfterField {
            out.write_array(field.expires_at.unwrap_or(-1).to_le_bytes());
        }
        Ok(())
    })
}

/// Reads a sequence of fields into the empty `entry`. More than `max_packed_len` fields have the large encoding.
pub fn read_fields<T: FieldType>(
    decoder: &mut DynDecoder,
    entry: &mut Entry,
    format: ExpiryFormat,
    limits: T::Limits,
    max_packed_len: usize,
) -> Result {
    let has_expiry_before_field = matches!(format, ExpiryFormat::Offset | ExpiryFormat::BeforeField);
    let min_expires_at = if format == ExpiryFormat::Offset { decoder.input.read_timestamp_ms()? as u64 } else { 1 };
    let len = decoder.input.read_length()?;
    // The table is sized only after all fields are read, because `len` may be invalid.
    let (is_large, mut records) = (len > max_packed_len as u64, Vec::new());
    decoder.value_buffer.clear();
    for _ in 0..len {
        let expiry_offset = if has_expiry_before_field { decoder.input.read_length()?.checked_sub(1) } else { None };
        let mut expires_at = expiry_offset.map(|expiry_offset| min_expires_at.saturating_add(expiry_offset));
        decoder.input.read_string(&mut decoder.name_buffer)?;
        if T::HAS_VALUES {
            decoder.input.read_string(&mut decoder.value_buffer)?;
        }
        if format == ExpiryFormat::AfterField {
            expires_at = decoder.input.read_timestamp_ms()?.try_into().ok();
        }
        let (name, value) = (&decoder.name_buffer, &decoder.value_buffer);
        if is_large {
            records.push(MemberRecord::new(name, value, expires_at.map(clamp_expiry_time)));
        } else {
            add_field::<T>(entry, name, value, expires_at, limits)?;
        }
    }
    if is_large {
        let field_table = FieldTable::<T>::from_records(records);
        let field_table = field_table.ok_or(RdbErrorKind::Malformed(get_duplicate_error::<T>()))?;
        entry.set_encoding_flag(field_table.min_expires_at() != NEVER);
        entry.set_object(Box::new(field_table));
    }
    Ok(())
}

/// Reads the fields of a listpack or another compact encoding into the empty `entry`. With `has_expiry_times`, each
/// field precedes its expiry time, or 0.
pub fn read_compact_fields<T: FieldType>(
    decoder: &mut DynDecoder,
    entry: &mut Entry,
    tag: u8,
    has_expiry_times: bool,
    limits: T::Limits,
) -> Result {
    let expiry_index = 1 + usize::from(T::HAS_VALUES);
    let elements_per_field = expiry_index + usize::from(has_expiry_times);
    let elements = decoder.read_compact_elements(tag)?;
    let incomplete_error = if T::HAS_VALUES { "hash field without a value" } else { "set member without a TTL field" };
    ensure_valid(elements.len().is_multiple_of(elements_per_field), incomplete_error)?;
    elements.chunks(elements_per_field).try_for_each(|field| {
        let expires_at = field.get(expiry_index).map_or(Some(0), |it| it.to_integer()?.try_into().ok());
        let expires_at = expires_at.ok_or(RdbErrorKind::Malformed("invalid field or member expiry time"))?;
        let value = if T::HAS_VALUES { Member::from(field[1]) } else { Member::from(&b""[..]) };
        add_field::<T>(entry, &Member::from(field[0]), &value, (expires_at > 0).then_some(expires_at), limits)
    })
}

/// Returns an error if the field `name` exists.
pub fn add_field<T: FieldType>(
    entry: &mut Entry,
    name: &[u8],
    value: &[u8],
    expires_at: Option<u64>,
    limits: T::Limits,
) -> Result {
    let expiry = expires_at.map(clamp_expiry_time).map_or(ExpiryUpdate::Clear, ExpiryUpdate::At);
    ensure_valid(T::set_member(entry, Key::new(name), value, expiry, limits), get_duplicate_error::<T>())
}

pub fn get_duplicate_error<T: FieldType>() -> &'static str {
    if T::HAS_VALUES { "duplicate hash field" } else { "duplicate member" }
}

/// Valkey allows a later maximum expiry time than Redis does.
fn clamp_expiry_time(expires_at: u64) -> Millis {
    expires_at.min(MAX_FIELD_EXPIRES_AT as u64) as Millis
}
