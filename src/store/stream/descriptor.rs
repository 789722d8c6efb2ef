//! The descriptor of the stream type.

use super::{Stream, StreamId, decode, encode};
use crate::rdb::digest::DigestBuilder;
use crate::rdb::{RdbFeatures, RdbVersion, tag};
use crate::store::codec::{RdbCodec, TaggedCodec};
use crate::store::{Entry, EventClass, Millis, TypeDescriptor};

pub static DESCRIPTOR: TypeDescriptor = TypeDescriptor {
    name: "stream",
    rdb: RdbCodec::Tagged(TaggedCodec {
        tags: &[tag::STREAM_1, tag::STREAM_2, tag::STREAM_3, tag::STREAM_4, tag::STREAM_5],
        valkey_tags: &[],
        read: decode::read_entry,
        select_tag,
        write: |out, tag, entry| encode::write_stream(out, tag, Stream::from_entry(entry)),
    }),
    get_rdb_features: Some(get_rdb_features),
    append_digest,
    get_length: |entry| Stream::from_entry(entry).entries.len(),
    size_histogram_name: Some("distrib_streams_items"),
    packed: None,
    member_expiry: None,
    event_class: EventClass::STREAM,
    supports_blocking: true,
    acl_category: Some("stream"),
    module_key_type: 7,
};

fn get_rdb_features(entry: &Entry) -> RdbFeatures {
    let (stream, mut features) = (Stream::from_entry(entry), RdbFeatures::empty());
    features.set(RdbFeatures::STREAM_PRODUCERS, stream.producers.is_in_use());
    features.set(RdbFeatures::RELEASED_ENTRIES, stream.may_have_released_entries);
    features
}

fn select_tag(entry: &Entry, version: RdbVersion) -> u8 {
    match get_rdb_features(entry) & version.get_features() {
        features if features.contains(RdbFeatures::RELEASED_ENTRIES) => tag::STREAM_5,
        features if features.contains(RdbFeatures::STREAM_PRODUCERS) => tag::STREAM_4,
        _ => tag::STREAM_3,
    }
}

/// Omits what can differ between a primary and its replicas: timestamps, and the settings of producers that were never
/// used.
fn append_digest(mut digest: DigestBuilder, entry: &Entry, expiry_cutoff: Millis) -> DigestBuilder {
    let Stream { entries, groups, producers, .. } = Stream::from_entry(entry);
    digest = digest.append(entries.last_id).append(entries.len());
    for entry in entries.iter_from(StreamId::ZERO) {
        digest = digest.append(entry.id).append(entry.count_fields_and_values());
        digest = entry.iter_fields_and_values().fold(digest, DigestBuilder::append);
    }
    for (name, group) in groups.iter() {
        digest = digest.append(&name[..]).append(group.last_delivered_id).append(group.pending_entries().len());
        for (id, pending_entry) in group.pending_entries().iter() {
            digest = digest.append(id).append(pending_entry.consumer().map_or(&[][..], |name| name));
        }
    }
    let settings = producers.settings();
    if producers.counters().added_count > 0 {
        digest = digest.append(u64::from(settings.duration_seconds)).append(u64::from(settings.max_id_count));
    }
    for (producer_id, tracked_ids) in producers.iter() {
        for (id, entry_id) in tracked_ids.filter(|&(_, entry_id)| settings.get_expires_at(entry_id) >= expiry_cutoff) {
            digest = digest.append(producer_id).append(id).append(entry_id);
        }
    }
    digest
}
