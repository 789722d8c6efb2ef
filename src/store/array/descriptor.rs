//! The descriptor of the array type.

use std::mem;

use super::codec::CODEC;
use super::{ArrayRef, DirectedRange, ENCODING_NAME};
use crate::rdb::RdbFeatures;
use crate::rdb::digest::DigestBuilder;
use crate::store::{Entry, EventClass, Millis, PackedFormat, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "array",
    rdb: CODEC,
    get_rdb_features: Some(|_| RdbFeatures::ARRAY),
    append_digest,
    get_length: |entry| ArrayRef::from_entry(entry).count_elements(),
    size_histogram_name: None,
    packed: Some(PackedFormat { get_encoding: |_| ENCODING_NAME, is_collection: true }),
    member_expiry: None,
    event_class: EventClass::ARRAY,
    supports_blocking: false,
    acl_category: Some("array"),
    module_key_type: 8,
};

fn append_digest(digest: DigestBuilder, entry: &Entry, _expiry_cutoff: Millis) -> DigestBuilder {
    let array = ArrayRef::from_entry(entry);
    let mut digest = digest.append(array.next_insert_index());
    array.visit_range(DirectedRange::ALL, |index, element| {
        digest = mem::take(&mut digest).append(index).append(element);
        true
    });
    digest
}
