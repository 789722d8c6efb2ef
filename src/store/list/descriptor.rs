//! The descriptor of the list type.

use super::ListRef;
use super::codec::CODEC;
use crate::rdb::digest::DigestBuilder;
use crate::store::{Entry, EventClass, Millis, PackedFormat, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "list",
    rdb: CODEC,
    get_rdb_features: None,
    append_digest,
    get_length: |entry| ListRef::from_entry(entry).len(),
    size_histogram_name: Some("distrib_lists_items"),
    packed: Some(PackedFormat { get_encoding: |_| "listpack", is_collection: true }),
    member_expiry: None,
    event_class: EventClass::LIST,
    supports_blocking: true,
    acl_category: Some("list"),
    module_key_type: 2,
};

fn append_digest(digest: DigestBuilder, entry: &Entry, _expiry_cutoff: Millis) -> DigestBuilder {
    ListRef::from_entry(entry).iter().fold(digest, DigestBuilder::append)
}
