//! The descriptor of the path hash type.

use super::PathHash;
use super::codec::CODEC;
use crate::rdb::RdbFeatures;
use crate::rdb::digest::DigestBuilder;
use crate::store::{Entry, EventClass, Millis, TypeDescriptor, module_value};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "pathhash",
    rdb: CODEC,
    get_rdb_features: Some(|_| RdbFeatures::PATH_HASH),
    append_digest,
    get_length: |entry| PathHash::from_entry(entry).path_count(),
    size_histogram_name: None,
    packed: None,
    member_expiry: None,
    event_class: EventClass::PATH_HASH,
    supports_blocking: false,
    acl_category: Some("pathhash"),
    // Valkey's constant means an array in Redis's module API.
    module_key_type: module_value::DESCRIPTOR.module_key_type,
};

fn append_digest(mut digest: DigestBuilder, entry: &Entry, expiry_cutoff: Millis) -> DigestBuilder {
    let mut cursor = PathHash::from_entry(entry).create_cursor(b"", None);
    while let Some((path, fields)) = cursor.next_path() {
        digest = fields.append_to_digest(digest.append(path), expiry_cutoff);
    }
    digest
}
