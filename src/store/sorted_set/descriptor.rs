//! The descriptor of the sorted set type.

use super::SortedSetRef;
use super::codec::CODEC;
use crate::rdb::digest::DigestBuilder;
use crate::store::{Entry, EventClass, Millis, PackedFormat, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "zset",
    rdb: CODEC,
    get_rdb_features: None,
    append_digest,
    get_length: |entry| SortedSetRef::from_entry(entry).len(),
    size_histogram_name: Some("distrib_zsets_items"),
    packed: Some(PackedFormat { get_encoding: |_| "listpack", is_collection: true }),
    member_expiry: None,
    event_class: EventClass::SORTED_SET,
    supports_blocking: true,
    acl_category: Some("sortedset"),
    module_key_type: 5,
};

fn append_digest(digest: DigestBuilder, entry: &Entry, _expiry_cutoff: Millis) -> DigestBuilder {
    // Adding 0.0 normalizes -0 to 0, which is how Redis stores it in a small sorted set.
    SortedSetRef::from_entry(entry)
        .iter()
        .fold(digest, |digest, (member, score)| digest.append(member).append(score + 0.0))
}
