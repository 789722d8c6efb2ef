//! The RDB encodings of hashes. `template.rs` decodes those that use a template.

use std::io;

use super::template::read_template_hash;
use super::{HashLimits, HashType};
use crate::rdb::{DynOutput, RdbFeatures, RdbVersion, Result, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec};
use crate::store::fields::codec::{self, ExpiryFormat};
use crate::store::{Entry, Millis, NEVER, ValueType};

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[
        tag::HASH,
        tag::HASH_WITH_TTLS,
        tag::HASH_WITH_TTLS_PRERELEASE,
        tag::HASH_ZIPMAP,
        tag::HASH_ZIPLIST,
        tag::HASH_LISTPACK,
        tag::HASH_LISTPACK_WITH_TTLS,
        tag::HASH_LISTPACK_WITH_TTLS_PRERELEASE,
        tag::HASH_TEMPLATE_LISTPACK,
        tag::HASH_TEMPLATE_STRINGS,
        tag::HASH_TEMPLATE_ID_LISTPACK,
        tag::HASH_TEMPLATE_ID_STRINGS,
    ],
    valkey_tags: &[tag::HASH_WITH_TTLS_VALKEY],
    read: read_entry,
    select_tag,
    write: write_hash,
});

fn select_tag(entry: &Entry, version: RdbVersion) -> u8 {
    if entry.min_member_expires_at() == NEVER || !version.get_features().contains(RdbFeatures::FIELD_TTLS) {
        tag::HASH
    } else if version.is_valkey() {
        tag::HASH_WITH_TTLS_VALKEY
    } else {
        tag::HASH_WITH_TTLS
    }
}

fn write_hash(out: &mut DynOutput, tag: u8, entry: &Entry) -> io::Result<()> {
    let format = match tag {
        tag::HASH_WITH_TTLS => ExpiryFormat::Offset,
        tag::HASH_WITH_TTLS_VALKEY => ExpiryFormat::AfterField,
        _ => ExpiryFormat::None,
    };
    codec::write_fields::<HashType>(out, entry, format)
}

fn read_entry(decoder: &mut DynDecoder, tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let mut entry = Entry::new(key, ValueType::Hash, b"", expires_at);
    match tag {
        tag::HASH | tag::HASH_WITH_TTLS | tag::HASH_WITH_TTLS_PRERELEASE => read_hash(decoder, tag, &mut entry)?,
        tag::HASH_TEMPLATE_LISTPACK..=tag::HASH_TEMPLATE_ID_STRINGS => read_template_hash(decoder, tag, &mut entry)?,
        _ => read_compact_hash(decoder, tag, &mut entry)?,
    }
    Ok(entry)
}

fn read_hash(decoder: &mut DynDecoder, tag: u8, entry: &mut Entry) -> Result {
    let format = match tag {
        tag::HASH => ExpiryFormat::None,
        tag::HASH_WITH_TTLS => ExpiryFormat::Offset,
        _ if decoder.version.is_valkey() => ExpiryFormat::AfterField,
        _ => ExpiryFormat::BeforeField,
    };
    let limits = decoder.limits.hash;
    codec::read_fields::<HashType>(decoder, entry, format, limits, limits.max_field_count)
}

fn read_compact_hash(decoder: &mut DynDecoder, tag: u8, entry: &mut Entry) -> Result {
    if tag == tag::HASH_LISTPACK_WITH_TTLS {
        let _min_expires_at = decoder.input.read_timestamp_ms()?;
    }
    let (has_expiry_times, limits) = (tag >= tag::HASH_LISTPACK_WITH_TTLS_PRERELEASE, decoder.limits.hash);
    codec::read_compact_fields::<HashType>(decoder, entry, tag, has_expiry_times, limits)
}

pub(super) fn add_field(
    entry: &mut Entry,
    name: &[u8],
    value: &[u8],
    expires_at: Option<u64>,
    limits: HashLimits,
) -> Result {
    codec::add_field::<HashType>(entry, name, value, expires_at, limits)
}
