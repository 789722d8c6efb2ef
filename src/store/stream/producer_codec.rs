//! Encodes and decodes the idempotent producers of a stream, which follow its consumer groups from version 4 on.
//!
//! ```text
//! section:   duration | maximum ID count | producer count | producers | added count | duplicate count
//! producer:  producer ID | ID count | for each ID, oldest first: idempotent ID, entry ID
//! ```

use std::io;
use std::ops::RangeInclusive;

use super::decode::read_stream_id;
use super::encode::write_stream_id;
use super::{ProducerCounters, ProducerKey, ProducerSettings, Producers};
use crate::rdb::{DynOutput, RdbErrorKind, Result, ensure_valid};
use crate::store::Key;
use crate::store::codec::DynDecoder;

pub(super) fn write_producers(out: &mut DynOutput, producers: &Producers) -> io::Result<()> {
    out.write_length(producers.settings().duration_seconds.into());
    out.write_length(producers.settings().max_id_count.into());
    out.write_count(producers.producer_count());
    for (producer_id, tracked_ids) in producers.iter() {
        out.write_string(producer_id)?;
        out.write_count(tracked_ids.len());
        for (idempotent_id, entry_id) in tracked_ids {
            out.write_string(idempotent_id)?;
            write_stream_id(out, entry_id);
        }
    }
    out.write_length(producers.counters().added_count);
    out.write_length(producers.counters().duplicate_count);
    Ok(())
}

fn read_setting<T: TryFrom<u64> + PartialOrd>(decoder: &mut DynDecoder, range: RangeInclusive<T>) -> Result<T> {
    let setting = T::try_from(decoder.input.read_length()?).ok().filter(|setting| range.contains(setting));
    setting.ok_or(RdbErrorKind::Malformed("stream IDMP setting out of range"))
}

/// Redis writes this section for every stream. If it has only the settings that a new stream would get, the result is
/// not [in use](Producers::is_in_use), so that the stream is written in an older encoding.
pub(super) fn read_producers(decoder: &mut DynDecoder) -> Result<Producers> {
    let settings = ProducerSettings {
        duration_seconds: read_setting(decoder, ProducerSettings::DURATION_SECONDS_RANGE)?,
        max_id_count: read_setting(decoder, ProducerSettings::MAX_ID_COUNT_RANGE)?,
    };
    let mut producers = Producers::new(settings);
    for _ in 0..decoder.input.read_length()? {
        let mut producer_id = Vec::new();
        decoder.input.read_string(&mut producer_id)?;
        let producer = ProducerKey::new(&producer_id);
        for _ in 0..decoder.input.read_length()? {
            decoder.input.read_string(&mut decoder.name_buffer)?;
            let entry_id = read_stream_id(decoder)?;
            let is_new = producers.record_id(producer, Key::new(&decoder.name_buffer), entry_id);
            ensure_valid(is_new, "duplicate idempotent ID")?;
        }
    }
    let counters =
        ProducerCounters { added_count: decoder.input.read_length()?, duplicate_count: decoder.input.read_length()? };
    if counters != producers.counters() || settings != decoder.limits.stream_producers {
        *producers.counters_mut() = counters;
    }
    Ok(producers)
}
