//! Decodes hashes that Redis 8.10 and later store as a template (a list of field names) and one value per field.
//!
//! An RDB file defines each template once, and its hashes reference it by ID. A DUMP payload embeds the field names.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::codec::add_field;
use crate::rdb::{RdbErrorKind, Result, ensure_valid, listpack, tag};
use crate::store::Entry;
use crate::store::codec::DynDecoder;
use crate::store::set::Member;

/// The field names of a template.
type FieldNames = Arc<[Vec<u8>]>;
/// The templates that an RDB file has defined so far, by ID.
pub type HashTemplates = BTreeMap<u64, FieldNames>;

/// The encodings of the field names embedded in a DUMP payload.
const NAMES_AS_LISTPACK: u64 = 0;
const NAMES_AS_STRINGS: u64 = 1;

/// Reads the record that defines a template.
pub fn read_template(decoder: &mut DynDecoder) -> Result {
    let (id, names) = (decoder.input.read_length()?, read_name_strings(decoder)?);
    ensure_valid(decoder.hash_templates.insert(id, names).is_none(), "duplicate hash template ID")
}

/// Reads a hash with one of the four template tags into `entry`.
pub(super) fn read_template_hash(decoder: &mut DynDecoder, tag: u8, entry: &mut Entry) -> Result {
    let limits = decoder.limits.hash;
    let names = match tag {
        tag::HASH_TEMPLATE_LISTPACK | tag::HASH_TEMPLATE_STRINGS => Some(read_embedded_names(decoder)?),
        _ => None,
    };
    if matches!(tag, tag::HASH_TEMPLATE_STRINGS | tag::HASH_TEMPLATE_ID_STRINGS) {
        let names = match names {
            Some(names) => names,
            None => find_template(&decoder.hash_templates, Some(decoder.input.read_length()?))?,
        };
        return names.iter().try_for_each(|name| {
            decoder.input.read_string(&mut decoder.value_buffer)?;
            add_field(entry, name, &decoder.value_buffer, None, limits)
        });
    }
    decoder.input.read_string(&mut decoder.value_buffer)?;
    let elements = listpack::parse(&decoder.value_buffer).unwrap_or_default();
    // The first element is the template ID, even if the field names are embedded.
    let (id, values) = elements.split_first().ok_or(RdbErrorKind::Malformed("invalid listpack"))?;
    let names = match names {
        Some(names) => names,
        None => find_template(&decoder.hash_templates, id.to_integer().and_then(|id| id.try_into().ok()))?,
    };
    ensure_valid(names.len() == values.len(), "hash value count differs from the template's field count")?;
    names.iter().zip(values).try_for_each(|(name, value)| add_field(entry, name, &Member::from(*value), None, limits))
}

fn read_embedded_names(decoder: &mut DynDecoder) -> Result<FieldNames> {
    match decoder.input.read_length()? {
        NAMES_AS_LISTPACK => Ok(decoder
            .read_compact_elements(tag::HASH_LISTPACK)?
            .iter()
            .map(|name| Member::from(*name).to_vec())
            .collect()),
        NAMES_AS_STRINGS => read_name_strings(decoder),
        _ => Err(RdbErrorKind::Malformed("unknown encoding of hash template field names")),
    }
}

fn read_name_strings(decoder: &mut DynDecoder) -> Result<FieldNames> {
    // The count is untrusted, so the vector is not preallocated.
    let mut names = Vec::new();
    for _ in 0..decoder.input.read_length()? {
        decoder.input.read_string(&mut decoder.name_buffer)?;
        names.push(decoder.name_buffer.clone());
    }
    Ok(names.into())
}

fn find_template(templates: &HashTemplates, id: Option<u64>) -> Result<FieldNames> {
    id.and_then(|id| templates.get(&id)).cloned().ok_or(RdbErrorKind::Malformed("undefined hash template ID"))
}
