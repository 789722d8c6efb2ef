//! Valkey's RDB encoding of path hashes: the number of paths, then each path followed by its fields as a plain hash.

use std::io;

use super::PathHash;
use crate::rdb::{DynOutput, Result, ensure_valid, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec};
use crate::store::{Entry, Millis, ValueType};

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[tag::PATH_HASH_COMBINED],
    valkey_tags: &[tag::PATH_HASH_VALKEY],
    read: read_entry,
    select_tag: |_, version| if version.is_valkey() { tag::PATH_HASH_VALKEY } else { tag::PATH_HASH_COMBINED },
    write: write_path_hash,
});

fn write_path_hash(out: &mut DynOutput, _tag: u8, entry: &Entry) -> io::Result<()> {
    let path_hash = PathHash::from_entry(entry);
    out.write_count(path_hash.path_count());
    let mut cursor = path_hash.create_cursor(b"", None);
    while let Some((path, fields)) = cursor.next_path() {
        out.write_string(path)?;
        fields.write_rdb_value(out, tag::HASH)?;
    }
    Ok(())
}

fn read_entry(decoder: &mut DynDecoder, _tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let RdbCodec::Tagged(hash_codec) = &ValueType::Hash.descriptor().rdb else { unreachable!("hashes have tags") };
    let (mut path_hash, mut path) = (PathHash::default(), Vec::new());
    for _ in 0..decoder.input.read_length()? {
        decoder.input.read_string(&mut path)?;
        path_hash.edit_fields(&path, |fields| {
            ensure_valid(fields.is_empty_collection(), "duplicate path in a path hash")?;
            *fields = (hash_codec.read)(decoder, tag::HASH, fields.key(), None)?;
            ensure_valid(!fields.is_empty_collection(), "path without fields in a path hash")
        })?;
    }
    Ok(Entry::with_object(key, Box::new(path_hash), expires_at))
}
