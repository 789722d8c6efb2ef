//! The descriptor of the set type.

use super::codec::CODEC;
use super::{SetRef, SetType, integers};
use crate::rdb::RdbFeatures;
use crate::rdb::digest::DigestBuilder;
use crate::store::fields::expiry;
use crate::store::{Entry, EventClass, MemberExpiry, Millis, NEVER, PackedFormat, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "set",
    rdb: CODEC,
    get_rdb_features: Some(get_rdb_features),
    append_digest,
    get_length: |entry| SetRef::from_entry(entry).len(),
    size_histogram_name: Some("distrib_sets_items"),
    packed: Some(PackedFormat {
        get_encoding: |entry| match entry.encoding_flag() {
            true => "listpackex",
            false if integers::is_intset(entry.packed()) => "intset",
            false => "listpack",
        },
        is_collection: true,
    }),
    member_expiry: Some(MEMBER_EXPIRY),
    event_class: EventClass::SET,
    supports_blocking: false,
    acl_category: Some("set"),
    module_key_type: 4,
};

const MEMBER_EXPIRY: MemberExpiry = MemberExpiry {
    get_min_expires_at: expiry::get_min_expires_at::<SetType>,
    remove_next_expired: expiry::remove_next_expired::<SetType>,
    visit_expiry_times: expiry::visit_expiry_times::<SetType>,
    event_name: "sexpired",
    delete_command: "SREM",
    expire_command: "SPEXPIREAT",
    members_keyword: "MEMBERS",
};

fn get_rdb_features(entry: &Entry) -> RdbFeatures {
    if entry.min_member_expires_at() == NEVER { RdbFeatures::empty() } else { RdbFeatures::MEMBER_TTLS }
}

fn append_digest(digest: DigestBuilder, entry: &Entry, expiry_cutoff: Millis) -> DigestBuilder {
    let set = SetRef::new(entry, expiry_cutoff);
    match set.as_fields() {
        Some(fields) => digest.append_unordered(fields.iter().map(|field| {
            let member_digest = DigestBuilder::default().append(field.name);
            if field.expires_at.is_some() { member_digest.append("ttl") } else { member_digest }
        })),
        None => digest.append_unordered(set.iter().map(|member| DigestBuilder::default().append(member))),
    }
}
