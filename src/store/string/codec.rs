//! The RDB encoding of strings.

use std::mem;

use super::{LargeString, StringRef};
use crate::protocol::MIN_SHARED_BYTES;
use crate::rdb::{Result, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec};
use crate::store::{Entry, Millis, ValueType};

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[tag::STRING],
    valkey_tags: &[],
    read: read_entry,
    select_tag: |_, _| tag::STRING,
    write: |out, _, entry| match StringRef::from_entry(entry) {
        StringRef::Packed(bytes) => out.write_string(bytes),
        string => out.write_long_string(string.len(), |range| string.read_range(range)),
    },
});

fn read_entry(decoder: &mut DynDecoder, _tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    decoder.input.read_string_with_limit(u64::MAX, &mut decoder.value_buffer)?;
    Ok(if decoder.value_buffer.len() < MIN_SHARED_BYTES {
        Entry::new(key, ValueType::String, &decoder.value_buffer, expires_at)
    } else {
        let bytes = mem::take(&mut decoder.value_buffer).into_boxed_slice().into();
        Entry::with_object(key, Box::new(LargeString(bytes)), expires_at)
    })
}
