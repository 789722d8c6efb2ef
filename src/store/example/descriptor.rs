//! The descriptor of the example type.
//!
//! The type is stored in the format of module types. For a type with its own RDB tags, see `list/codec.rs`.

use std::io;

use super::IntegerStack;
use crate::rdb::digest::DigestBuilder;
use crate::rdb::{DynOutput, RdbErrorKind, Result};
use crate::store::codec::{DynDecoder, ModuleFormatCodec, RdbCodec};
use crate::store::module_value::{self, ModuleTypeId, SerializedItem};
use crate::store::{Entry, EventClass, Millis, Object, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "example",
    rdb: RdbCodec::ModuleFormat(ModuleFormatCodec {
        id: ModuleTypeId::new(b"example-t", 1).expect("the name has nine valid characters"),
        read: read_stack,
        write: write_stack,
    }),
    get_rdb_features: None,
    append_digest,
    get_length: |entry| IntegerStack::from_entry(entry).0.len(),
    size_histogram_name: None,
    packed: None,
    member_expiry: None,
    event_class: EventClass::MODULE,
    supports_blocking: false,
    acl_category: Some("example"),
    module_key_type: module_value::DESCRIPTOR.module_key_type,
};

fn append_digest(digest: DigestBuilder, entry: &Entry, _expiry_cutoff: Millis) -> DigestBuilder {
    IntegerStack::from_entry(entry).0.iter().copied().fold(digest, DigestBuilder::append)
}

/// Writes the count, then the integers.
fn write_stack(out: &mut DynOutput, entry: &Entry) -> io::Result<()> {
    let IntegerStack(integers) = IntegerStack::from_entry(entry);
    module_value::write_item(out, SerializedItem::Integer(integers.len() as u64))?;
    integers.iter().try_for_each(|&integer| module_value::write_item(out, SerializedItem::Integer(integer)))
}

fn read_stack(decoder: &mut DynDecoder, _encoding_version: i32) -> Result<Box<dyn Object>> {
    // The count is untrusted, so the vector is not preallocated.
    let mut integers = Vec::new();
    for _ in 0..read_integer(decoder)? {
        integers.push(read_integer(decoder)?);
    }
    Ok(Box::new(IntegerStack(integers)))
}

fn read_integer(decoder: &mut DynDecoder) -> Result<u64> {
    match module_value::read_item(&mut decoder.input, &mut decoder.value_buffer)? {
        Some(SerializedItem::Integer(integer)) => Ok(integer),
        _ => Err(RdbErrorKind::Malformed("an example value with a missing integer")),
    }
}
