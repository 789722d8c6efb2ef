//! The RDB encodings of lists.

use std::io;

use super::{ListEnd, ListMut, ListRef};
use crate::rdb::{DynOutput, RdbErrorKind, Result, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec};
use crate::store::set::Member;
use crate::store::{Entry, Millis, ValueType};

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[tag::LIST, tag::LIST_ZIPLIST, tag::LIST_OF_ZIPLISTS, tag::LIST_OF_LISTPACKS],
    valkey_tags: &[],
    read: read_entry,
    select_tag: |_, _| tag::LIST,
    write: write_list,
});

fn write_list(out: &mut DynOutput, _tag: u8, entry: &Entry) -> io::Result<()> {
    let list = ListRef::from_entry(entry);
    out.write_count(list.len());
    list.iter().try_for_each(|element| out.write_string(element))
}

fn read_entry(decoder: &mut DynDecoder, tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let mut entry = Entry::new(key, ValueType::List, b"", expires_at);
    let mut list = ListMut::from_entry(&mut entry, decoder.limits.list);
    let node_count = if tag == tag::LIST_ZIPLIST { 1 } else { decoder.input.read_length()? };
    for _ in 0..node_count {
        let is_plain_node = match tag {
            tag::LIST_OF_LISTPACKS => match decoder.input.read_length()? {
                container_type @ (1 | 2) => container_type == 1,
                _ => return Err(RdbErrorKind::Malformed("unknown list node container type")),
            },
            _ => tag == tag::LIST,
        };
        if is_plain_node {
            decoder.input.read_string(&mut decoder.value_buffer)?;
            list.push(ListEnd::Back, &decoder.value_buffer);
        } else {
            decoder
                .read_compact_elements(tag)?
                .into_iter()
                .for_each(|element| _ = list.push(ListEnd::Back, &Member::from(element)));
        }
    }
    Ok(entry)
}
