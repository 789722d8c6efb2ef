//! The RDB encodings of sorted sets.

use std::io;

use super::item::create_record;
use super::{LargeSortedSet, SortedSetLimits, SortedSetRef, UpdateOutcome, insert_member, reserve_members};
use crate::protocol::number::parse_f64;
use crate::rdb::compact::Element;
use crate::rdb::{DynOutput, RdbErrorKind, Result, ensure_valid, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec};
use crate::store::set::Member;
use crate::store::{Entry, Key, Millis, ValueType};

const DUPLICATE_MEMBER: &str = "duplicate member";

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[tag::ZSET, tag::ZSET_TEXT_SCORES, tag::ZSET_ZIPLIST, tag::ZSET_LISTPACK],
    valkey_tags: &[],
    read: read_entry,
    select_tag: |_, _| tag::ZSET,
    write: write_sorted_set,
});

fn write_sorted_set(out: &mut DynOutput, _tag: u8, entry: &Entry) -> io::Result<()> {
    let set = SortedSetRef::from_entry(entry);
    out.write_count(set.len());
    set.iter().try_for_each(|(member, score)| {
        out.write_string(member)?;
        out.write_bytes(&score.to_le_bytes())
    })
}

fn read_entry(decoder: &mut DynDecoder, tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let mut entry = Entry::new(key, ValueType::SortedSet, b"", expires_at);
    match tag {
        tag::ZSET | tag::ZSET_TEXT_SCORES => read_sorted_set(decoder, tag, &mut entry)?,
        _ => read_compact_sorted_set(decoder, tag, &mut entry)?,
    }
    Ok(entry)
}

fn read_sorted_set(decoder: &mut DynDecoder, tag: u8, entry: &mut Entry) -> Result {
    let len = decoder.input.read_length()?;
    // The table of a large set is sized only after all members are read, because `len` may be invalid.
    let (is_large, mut records) = (len > decoder.limits.sorted_set.max_member_count as u64, Vec::new());
    // The packed encoding drops the sign of a zero, but a later member may be too long for that encoding.
    let mut negative_zero_members = Vec::new();
    for _ in 0..len {
        decoder.input.read_string(&mut decoder.name_buffer)?;
        let score = if tag == tag::ZSET {
            Some(f64::from_le_bytes(decoder.input.read_array()?))
        } else {
            read_text_score(decoder)?
        };
        if is_large {
            records.push(create_record((&decoder.name_buffer, validate_score(score)?)));
        } else {
            add_scored_member(entry, &decoder.name_buffer, score, decoder.limits.sorted_set)?;
            if score.is_some_and(|score| score == 0.0 && score.is_sign_negative()) {
                negative_zero_members.push(decoder.name_buffer.clone());
            }
        }
    }
    if entry.as_dyn_object().is_some() {
        for member in negative_zero_members.iter().map(|member| Key::new(member)) {
            super::remove_member(entry, member);
            insert_member(entry, member, -0.0, decoder.limits.sorted_set);
        }
    }
    if is_large {
        let large_set = LargeSortedSet::from_records(records).ok_or(RdbErrorKind::Malformed(DUPLICATE_MEMBER))?;
        entry.set_object(Box::new(large_set));
    }
    Ok(())
}

/// Reads a score that is encoded as text with a one-byte length prefix.
fn read_text_score(decoder: &mut DynDecoder) -> Result<Option<f64>> {
    Ok(match decoder.input.read_byte()? {
        253 => None,
        254 => Some(f64::INFINITY),
        255 => Some(f64::NEG_INFINITY),
        len => {
            decoder.input.read_bytes(len.into(), &mut decoder.value_buffer)?;
            parse_f64(&decoder.value_buffer)
        }
    })
}

fn read_compact_sorted_set(decoder: &mut DynDecoder, tag: u8, entry: &mut Entry) -> Result {
    let limits = decoder.limits.sorted_set;
    let elements = decoder.read_compact_elements(tag)?;
    let (pairs, []) = elements.as_chunks() else {
        return Err(RdbErrorKind::Malformed("sorted set member without a score"));
    };
    reserve_members(entry, pairs.len(), limits);
    pairs.iter().try_for_each(|&[member, score]| {
        let score = match score {
            Element::Integer(number) => Some(number as f64),
            Element::Text(text) => parse_f64(text),
        };
        add_scored_member(entry, &Member::from(member), score, limits)
    })
}

fn add_scored_member(entry: &mut Entry, member: &[u8], score: Option<f64>, limits: SortedSetLimits) -> Result {
    let outcome = insert_member(entry, Key::new(member), validate_score(score)?, limits);
    ensure_valid(outcome == UpdateOutcome::Added, DUPLICATE_MEMBER)
}

fn validate_score(score: Option<f64>) -> Result<f64> {
    score.filter(|score| !score.is_nan()).ok_or(RdbErrorKind::Malformed("invalid sorted set score"))
}
