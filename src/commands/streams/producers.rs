//! Idempotent producers: the IDMP and IDMPAUTO options of XADD, XIDMPRECORD and XCFGSET.
//!
//! A stream takes its settings from the configuration of each server. When it first uses them, they are therefore
//! propagated as XCFGSET, so that replicas and the AOF track the same IDs.

use std::fmt::Display;
use std::mem;
use std::ops::{Range, RangeInclusive};

use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::arguments::{self, is_option_with_value};
use super::get_stream_mut;
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::stream::{ProducerKey, ProducerSettings, Producers, Stream, StreamId};
use crate::store::{Key, Millis};

const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW update")];

/// The number of idempotent IDs whose size is about that of the allocation that a unit of free effort stands for.
const IDS_PER_FREE_EFFORT_UNIT: usize = 128;

pub const COMMANDS: &[Command] = &[
    Command::new("xcfgset", -2, execute_xcfgset).flags("write fast").acl("stream").keys(KEY_SPECS).doc(
        "key [IDMP-DURATION seconds] [IDMP-MAXSIZE count]",
        "Sets how long and how many idempotent IDs a stream tracks per producer. A change clears the tracked IDs.",
    ),
    Command::new("xidmprecord", 5, execute_xidmprecord).flags("write denyoom fast").acl("stream").keys(KEY_SPECS).doc(
        "key producer-id idempotent-id id",
        "Records an idempotent ID for an existing entry, as if the entry had been added with XADD IDMP.",
    ),
];

/// The argument range of `IDMP producer-id idempotent-id` or `IDMPAUTO producer-id`.
pub struct IdempotencyOption(Range<usize>);

impl IdempotencyOption {
    /// Parses the option at `index` into `option`. Returns the index of the next argument, or `None` if it is not this
    /// option.
    #[inline]
    pub fn parse(option: &mut Option<Self>, args: &Args, index: usize) -> Result<Option<usize>> {
        let (name, end) = match args.is_keyword(index, "IDMP") {
            true if index + 2 < args.len() => ("IDMP", index + 3),
            false if is_option_with_value(args, index, "IDMPAUTO") => ("IDMPAUTO", index + 2),
            _ => return Ok(None),
        };
        if option.replace(Self(index..end)).is_some() {
            return Err(Error::new("ERR syntax error, IDMP/IDMPAUTO specified multiple times"));
        }
        match (index + 1..end).zip(["producer", "idempotent"]).find(|&(index, _)| args[index].is_empty()) {
            Some((_, id_name)) => Err(format!("ERR syntax error, {name} requires a non-empty {id_name} ID").into()),
            None => Ok(Some(end)),
        }
    }

    /// Returns the IDs of the entry with `fields_and_values`. The idempotent ID of IDMPAUTO is stored in `id_buffer`.
    #[inline]
    pub fn resolve<'a, 'f>(
        &self,
        args: &Args<'a>,
        fields_and_values: impl Iterator<Item = &'f [u8]>,
        id_buffer: &'a mut [u8; 16],
    ) -> IdempotentRequest<'a> {
        let producer_id = args.at(self.0.start + 1);
        if self.0.len() == 3 {
            return IdempotentRequest::new(producer_id, args.at(self.0.start + 2));
        }
        *id_buffer = compute_idempotent_id(fields_and_values);
        IdempotentRequest::new(producer_id, id_buffer)
    }
}

/// Returns the XXH3-128 of `field`, its length as 8 little-endian bytes, and `value`.
#[inline]
fn hash_field(field: &[u8], value: &[u8]) -> u128 {
    /// Up to this size, copying the input is faster than initializing a streaming hasher.
    const MAX_COPIED_BYTES: usize = 256;
    let parts = [field, &(field.len() as u64).to_le_bytes(), value];
    let mut buffer = [0; MAX_COPIED_BYTES];
    let Some(input) = buffer.get_mut(..parts.iter().map(|part| part.len()).sum()) else {
        let mut hasher = Xxh3Default::new();
        parts.iter().for_each(|part| hasher.update(part));
        return hasher.digest128();
    };
    parts.iter().fold(0, |offset, part| {
        input[offset..offset + part.len()].copy_from_slice(part);
        offset + part.len()
    });
    xxh3_128(input)
}

/// Returns the idempotent ID of IDMPAUTO, which does not depend on the order of the fields. It is stored in RDB files,
/// so it must equal Redis's: each 64-bit half is the sum of that half of the fields' hashes, XORed with the XOR of
/// their other halves, rotated left by one bit.
#[inline]
fn compute_idempotent_id<'a>(mut fields_and_values: impl Iterator<Item = &'a [u8]>) -> [u8; 16] {
    let (mut low_sum, mut high_sum, mut xor) = (0_u64, 0_u64, 0);
    while let (Some(field), Some(value)) = (fields_and_values.next(), fields_and_values.next()) {
        let hash = hash_field(field, value);
        (low_sum, high_sum) = (low_sum.wrapping_add(hash as u64), high_sum.wrapping_add((hash >> 64) as u64));
        xor ^= hash;
    }
    let (low, high) = (low_sum ^ ((xor >> 64) as u64).rotate_left(1), high_sum ^ (xor as u64).rotate_left(1));
    (u128::from(high) << 64 | u128::from(low)).to_le_bytes()
}

/// The two IDs that identify a request to add an entry.
#[derive(Clone, Copy)]
pub struct IdempotentRequest<'a> {
    producer: ProducerKey<'a>,
    idempotent_id: Key<'a>,
}

impl<'a> IdempotentRequest<'a> {
    #[inline]
    fn new(producer_id: &'a [u8], idempotent_id: &'a [u8]) -> Self {
        Self { producer: ProducerKey::new(producer_id), idempotent_id: Key::new(idempotent_id) }
    }

    /// If this XADD with the ID `*` is a duplicate, counts it and returns the ID to reply with.
    ///
    /// A primary replaces `*` unless it has detected a duplicate. A replayed command is therefore one even if this
    /// server's record has expired.
    #[inline]
    pub fn detect_duplicate(self, stream: &mut Stream, now: Millis, is_replayed: bool) -> Option<StreamId> {
        let entry_id = match stream.producers.find_entry_id(self.producer, self.idempotent_id, now) {
            None if is_replayed && stream.producers.is_in_use() => stream.entries.last_id,
            entry_id => entry_id?,
        };
        let counters = stream.producers.counters_mut();
        counters.duplicate_count = counters.duplicate_count.saturating_add(1);
        Some(entry_id)
    }

    /// Records the request for the entry `entry_id`. Returns the stream's settings if this is their first use.
    #[inline]
    pub fn record(self, stream: &mut Stream, entry_id: StreamId) -> Option<ProducerSettings> {
        let new_settings = (!stream.producers.is_in_use()).then(|| stream.producers.settings());
        stream.producers.record_id(self.producer, self.idempotent_id, entry_id);
        new_settings
    }

    /// Returns the IDMP option that is equivalent to the request.
    pub fn to_option(self) -> [&'a [u8]; 3] {
        [b"IDMP", self.producer.id(), self.idempotent_id.bytes]
    }

    /// Propagates the first [`IdempotentRequest::record`] of the stream at `key`.
    pub fn propagate_first_record(self, cx: &mut Context, key: Key, entry_id: StreamId, settings: ProducerSettings) {
        propagate_settings(cx, key, settings);
        cx.propagate_as(|command| {
            command.arg("XIDMPRECORD").arg(key).arg(self.producer.id()).arg(self.idempotent_id).arg(entry_id)
        });
    }
}

fn propagate_settings(cx: &mut Context, key: Key, settings: ProducerSettings) {
    cx.propagate_as(|command| {
        let command = command.arg("XCFGSET").arg(key).arg("IDMP-DURATION").arg(u64::from(settings.duration_seconds));
        command.arg("IDMP-MAXSIZE").arg(u64::from(settings.max_id_count))
    });
}

fn execute_xidmprecord(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (key, entry_id) = (args.get_key(1), arguments::parse_id(&args[4])?);
    if args[2].is_empty() {
        return Err(Error::new("ERR producer ID must be non-empty"));
    } else if args[3].is_empty() {
        return Err(Error::new("ERR idempotent ID must be non-empty"));
    }
    let (request, now, is_replayed) = (IdempotentRequest::new(args.at(2), args.at(3)), cx.now(), cx.is_replaying());
    let mut writer = cx.lookup_write(key);
    let stream = get_stream_mut(&mut writer)?.ok_or(Error::NO_SUCH_KEY)?;
    stream.entries.get(entry_id).ok_or(Error::new("ERR No such message in stream"))?;
    // A replayed command replaces a record, which had expired or been evicted on the server that propagated it.
    match stream.producers.find_entry_id(request.producer, request.idempotent_id, now).filter(|_| !is_replayed) {
        Some(recorded_id) if recorded_id == entry_id => {}
        Some(_) => return Err(Error::new("ERR IID already exists for this producer with a different stream ID")),
        None => {
            let new_settings = writer.edit_stream(|stream| request.record(stream, entry_id));
            writer.signal_modified_without_event();
            drop(writer);
            new_settings.inspect(|&settings| request.propagate_first_record(cx, key, entry_id, settings));
        }
    }
    reply.write_ok();
    Ok(())
}

/// If the argument at `index` is the option `name`, parses its value into `setting` and returns true.
fn parse_setting<T: TryFrom<i64> + PartialOrd + Display>(
    args: &Args,
    index: usize,
    (name, range, unit): (&str, RangeInclusive<T>, &str),
    setting: &mut Option<T>,
) -> Result<bool> {
    if !is_option_with_value(args, index, name) {
        return Ok(false);
    } else if setting.is_some() {
        return Err(format!("ERR {name} specified multiple times").into());
    }
    *setting = T::try_from(args.parse_integer(index + 1)?).ok().filter(|value| range.contains(value));
    match setting {
        Some(_) => Ok(true),
        None => Err(format!("ERR {name} must be between {} and {} {unit}", range.start(), range.end()).into()),
    }
}

/// Returns `settings` with the changes that the options of XCFGSET specify.
fn parse_settings(args: &Args, settings: ProducerSettings) -> Result<ProducerSettings> {
    const DURATION_OPTION: (&str, RangeInclusive<u32>, &str) =
        ("IDMP-DURATION", ProducerSettings::DURATION_SECONDS_RANGE, "seconds");
    const MAX_SIZE_OPTION: (&str, RangeInclusive<u16>, &str) =
        ("IDMP-MAXSIZE", ProducerSettings::MAX_ID_COUNT_RANGE, "entries");
    if args.len() == 2 {
        return Err(Error::new("ERR At least one parameter must be specified"));
    }
    let (mut duration_seconds, mut max_id_count) = (None, None);
    for index in (2..args.len()).step_by(2) {
        if !parse_setting(args, index, DURATION_OPTION, &mut duration_seconds)?
            && !parse_setting(args, index, MAX_SIZE_OPTION, &mut max_id_count)?
        {
            return Err(Error::SYNTAX);
        }
    }
    Ok(ProducerSettings {
        duration_seconds: duration_seconds.unwrap_or(settings.duration_seconds),
        max_id_count: max_id_count.unwrap_or(settings.max_id_count),
    })
}

fn execute_xcfgset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut writer = cx.lookup_write(args.get_key(1));
    let producers = &get_stream_mut(&mut writer)?.ok_or(Error::NO_SUCH_KEY)?.producers;
    let settings = parse_settings(args, producers.settings())?;
    if settings != producers.settings() || !producers.is_in_use() {
        let new_producers = Producers::with_own_settings(settings, producers.counters());
        let old_producers = writer.edit_stream(|stream| mem::replace(&mut stream.producers, new_producers));
        writer.free_detached_part(old_producers.id_count() / IDS_PER_FREE_EFFORT_UNIT, old_producers);
        writer.signal_modified_without_event();
        drop(writer);
        propagate_settings(cx, args.get_key(1), settings);
    }
    reply.write_ok();
    Ok(())
}
