//! The descriptor of the string type.

use super::StringRef;
use super::codec::CODEC;
use crate::protocol::number::parse_i64;
use crate::rdb::digest::DigestBuilder;
use crate::store::{Entry, EventClass, Millis, PackedFormat, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "string",
    rdb: CODEC,
    get_rdb_features: None,
    append_digest,
    get_length: |entry| StringRef::from_entry(entry).len(),
    size_histogram_name: Some("distrib_strings_sizes"),
    packed: Some(PackedFormat { get_encoding: get_packed_encoding, is_collection: false }),
    member_expiry: None,
    event_class: EventClass::STRING,
    supports_blocking: false,
    acl_category: Some("string"),
    module_key_type: 1,
};

fn append_digest(digest: DigestBuilder, entry: &Entry, _expiry_cutoff: Millis) -> DigestBuilder {
    let string = StringRef::from_entry(entry);
    digest.append_parts(string.len(), string.iter_slices(0..string.len()))
}

/// Returns the encoding that Redis would use for this string. The encoding flag marks a string edited in place.
fn get_packed_encoding(entry: &Entry) -> &'static str {
    match entry.packed() {
        _ if entry.encoding_flag() => "raw",
        digits if parse_i64(digits).is_some() => "int",
        bytes if bytes.len() <= 44 => "embstr",
        _ => "raw",
    }
}
