//! The RDB encodings of sets.

use std::io;

use super::{LargeSet, Member, SetMut, SetRef, SetType};
use crate::rdb::{DynOutput, RdbErrorKind, RdbFeatures, RdbVersion, Result, ensure_valid, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec};
use crate::store::fields::codec::{self, ExpiryFormat};
use crate::store::table::MemberRecord;
use crate::store::{Entry, Key, Millis, ValueType};

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[tag::SET, tag::SET_INTSET, tag::SET_LISTPACK, tag::SET_LISTPACK_MEMBER_EXPIRY, tag::SET_MEMBER_EXPIRY],
    valkey_tags: &[],
    read: read_entry,
    select_tag,
    write: write_set,
});

fn select_tag(entry: &Entry, version: RdbVersion) -> u8 {
    let has_ttls = (entry.get_rdb_features() & version.get_features()).contains(RdbFeatures::MEMBER_TTLS);
    if has_ttls { tag::SET_MEMBER_EXPIRY } else { tag::SET }
}

fn write_set(out: &mut DynOutput, tag: u8, entry: &Entry) -> io::Result<()> {
    if tag == tag::SET_MEMBER_EXPIRY {
        return codec::write_fields::<SetType>(out, entry, ExpiryFormat::Offset);
    }
    let set = SetRef::from_entry(entry);
    out.write_count(set.len());
    set.iter().try_for_each(|member| out.write_string(&member))
}

fn read_entry(decoder: &mut DynDecoder, tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let (mut entry, limits) = (Entry::new(key, ValueType::Set, b"", expires_at), decoder.limits.set);
    match tag {
        tag::SET_MEMBER_EXPIRY => codec::read_fields::<SetType>(
            decoder,
            &mut entry,
            ExpiryFormat::Offset,
            limits,
            limits.max_listpack_entries,
        )?,
        tag::SET_LISTPACK_MEMBER_EXPIRY => {
            let _min_expires_at = decoder.input.read_timestamp_ms()?;
            codec::read_compact_fields::<SetType>(decoder, &mut entry, tag, true, limits)?
        }
        _ => read_set(decoder, tag, &mut entry)?,
    }
    Ok(entry)
}

fn read_set(decoder: &mut DynDecoder, tag: u8, entry: &mut Entry) -> Result {
    let mut set = SetMut::from_entry(entry, decoder.limits.set);
    if tag != tag::SET {
        let members = decoder.read_compact_elements(tag)?;
        set.reserve(members.len());
        return members.into_iter().try_for_each(|member| add_member(&mut set, &Member::from(member)));
    }
    let len = decoder.input.read_length()? as usize;
    if len > decoder.limits.set.get_max_packed_len() {
        return read_large_set(decoder, len).map(|large_set| _ = entry.set_object(Box::new(large_set)));
    }
    set.reserve(len);
    (0..len).try_for_each(|_| {
        decoder.input.read_string(&mut decoder.name_buffer)?;
        add_member(&mut set, &decoder.name_buffer)
    })
}

/// Sizes the table only after all members are read, because `len` may be invalid.
fn read_large_set(decoder: &mut DynDecoder, len: usize) -> Result<LargeSet> {
    let mut records = Vec::new();
    for _ in 0..len {
        decoder.input.read_string(&mut decoder.name_buffer)?;
        records.push(MemberRecord::new(&decoder.name_buffer, b"", None));
    }
    LargeSet::from_records(records).ok_or(RdbErrorKind::Malformed(codec::get_duplicate_error::<SetType>()))
}

fn add_member(set: &mut SetMut, member: &[u8]) -> Result {
    ensure_valid(set.insert(Key::new(member)), codec::get_duplicate_error::<SetType>())
}
