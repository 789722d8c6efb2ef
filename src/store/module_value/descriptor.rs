//! The descriptor that all module-defined types share.

use super::SerializedModuleValue;
use super::codec::CODEC;
use crate::rdb::digest::DigestBuilder;
use crate::store::{Entry, EventClass, Millis, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "module",
    rdb: CODEC,
    get_rdb_features: None,
    append_digest,
    get_length: |_| 0,
    size_histogram_name: None,
    packed: None,
    member_expiry: None,
    event_class: EventClass::MODULE,
    supports_blocking: true,
    acl_category: None,
    module_key_type: 6,
};

fn append_digest(digest: DigestBuilder, entry: &Entry, _expiry_cutoff: Millis) -> DigestBuilder {
    let serialized_value = SerializedModuleValue::from_entry(entry);
    digest.append(serialized_value.id.0).append(serialized_value.as_bytes())
}
