//! The descriptor of the hash type.

use super::codec::CODEC;
use super::{HashRef, HashType};
use crate::rdb::RdbFeatures;
use crate::rdb::digest::DigestBuilder;
use crate::store::fields::expiry;
use crate::store::{Entry, EventClass, MemberExpiry, Millis, NEVER, PackedFormat, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "hash",
    rdb: CODEC,
    get_rdb_features: Some(get_rdb_features),
    append_digest,
    get_length: |entry| HashRef::new(entry, Millis::MIN).len(),
    size_histogram_name: Some("distrib_hashes_items"),
    packed: Some(PackedFormat {
        get_encoding: |entry| if entry.encoding_flag() { "listpackex" } else { "listpack" },
        is_collection: true,
    }),
    member_expiry: Some(MEMBER_EXPIRY),
    event_class: EventClass::HASH,
    supports_blocking: false,
    acl_category: Some("hash"),
    module_key_type: 3,
};

fn get_rdb_features(entry: &Entry) -> RdbFeatures {
    if entry.min_member_expires_at() == NEVER { RdbFeatures::empty() } else { RdbFeatures::FIELD_TTLS }
}

const MEMBER_EXPIRY: MemberExpiry = MemberExpiry {
    get_min_expires_at: expiry::get_min_expires_at::<HashType>,
    remove_next_expired: expiry::remove_next_expired::<HashType>,
    visit_expiry_times: expiry::visit_expiry_times::<HashType>,
    event_name: "hexpired",
    delete_command: "HDEL",
    expire_command: "HPEXPIREAT",
    members_keyword: "FIELDS",
};

fn append_digest(digest: DigestBuilder, entry: &Entry, expiry_cutoff: Millis) -> DigestBuilder {
    digest.append_unordered(HashRef::new(entry, expiry_cutoff).iter().map(|field| {
        DigestBuilder::default().append(field.name).append(field.value).append(usize::from(field.expires_at.is_some()))
    }))
}
