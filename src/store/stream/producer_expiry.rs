//! Active expiry of the idempotent IDs of streams.
//!
//! Unlike the expiry of keys and members, it is not a change: it is not propagated, has no key event, and also runs on
//! a replica. Each database therefore has a schedule that is separate from its expiry index. A stream is scheduled when
//! it is stored under a key, and when its earliest expiry time decreases. Deleting a key does not update the schedule.

use super::Stream;
use crate::store::table::{ExpiryScanStep, MemberRecord};
use crate::store::{Database, Entry, Key, KeyWriter, Keyspace, Millis, NEVER, Table, ValueType, retention};

/// The maximum time between two visits of a scheduled key, and therefore for which a deleted key stays scheduled.
const MAX_VISIT_INTERVAL_MS: Millis = 60_000;
/// The maximum number of expiry steps in one visit.
const MAX_STEPS_PER_VISIT: usize = 64;

/// The keys of one database that may hold a stream with idempotent IDs. A record expires when its key must be visited.
#[derive(Default)]
pub(in crate::store) struct ProducerExpirySchedule(Option<Box<Table<MemberRecord>>>);

/// Returns a lower bound on the expiry times of the idempotent IDs in `entry`, which may have any type.
#[inline]
fn get_min_expires_at(entry: &Entry) -> Millis {
    entry.as_object::<Stream>().map_or(NEVER, |stream| stream.producers.get_min_expires_at())
}

impl ProducerExpirySchedule {
    /// Schedules the key of `entry` for the next expiry cycle if it is a stream with idempotent IDs.
    #[inline]
    pub fn add_entry(&mut self, entry: &Entry) {
        if get_min_expires_at(entry) != NEVER {
            self.add_key(Key::new(entry.key()));
        }
    }

    #[cold]
    fn add_key(&mut self, key: Key) {
        let (table, record) = (self.0.get_or_insert_default(), MemberRecord::new(key.bytes, b"", Some(0)));
        if let Some((position, _)) = table.find(key) {
            table.remove(position);
        }
        table.insert(key.hash, record);
    }

    /// Returns a lower bound on the time after which a key must be visited.
    pub fn get_min_visit_time(&self) -> Millis {
        self.0.as_ref().map_or(NEVER, |table| table.min_expires_at())
    }
}

impl Database {
    /// Visits at most one scheduled key. Returns the number of steps run, or `None` if no key is due.
    fn visit_next_scheduled_stream(&mut self, now: Millis) -> Option<usize> {
        let schedule = self.producer_expiry_schedule.0.as_mut()?;
        let schedule_position = match schedule.find_next_expired(now) {
            ExpiryScanStep::Done => return None,
            ExpiryScanStep::InProgress => return Some(1),
            ExpiryScanStep::Expired(position) => position,
        };
        let (mut step_count, mut min_expires_at) = (1, NEVER);
        if let Some((position, entry)) = self.table.find(Key::new(schedule[schedule_position].key())) {
            if get_min_expires_at(entry) < now {
                step_count += retention::track_write(&mut self.table[position], |entry| {
                    Stream::from_entry_mut(entry).producers.remove_expired_ids(now, MAX_STEPS_PER_VISIT)
                });
            }
            min_expires_at = get_min_expires_at(&self.table[position]);
        }
        if min_expires_at == NEVER {
            schedule.remove(schedule_position);
        } else {
            let visit_time = min_expires_at.min(now + MAX_VISIT_INTERVAL_MS);
            schedule[schedule_position].make_mut().set_expires_at(Some(visit_time));
            schedule.update_expiry_index(schedule_position);
        }
        Some(step_count)
    }
}

impl Keyspace {
    /// Runs about `remaining_steps` steps of the expiry of idempotent IDs. Returns true if expired IDs may remain.
    pub(in crate::store) fn expire_idempotent_ids(&mut self, mut remaining_steps: usize) -> bool {
        for database in &mut self.databases {
            while let Some(step_count) = database.visit_next_scheduled_stream(self.now) {
                remaining_steps = remaining_steps.saturating_sub(step_count);
                if remaining_steps == 0 {
                    return true;
                }
            }
        }
        false
    }
}

impl KeyWriter<'_> {
    /// Calls `edit` on the key's value, which must be a stream. Every change of its producers or of its RDB features
    /// must be made this way.
    #[inline]
    pub fn edit_stream<R>(&mut self, edit: impl FnOnce(&mut Stream) -> R) -> R {
        let position = self.position.expect("the key exists");
        self.keyspace.begin_value_edit(self.db, position, ValueType::Stream);
        let database = &mut self.keyspace.databases[self.db];
        let (result, must_schedule) = database.edit_collection(position, |entry| {
            let stream = Stream::from_entry_mut(entry);
            let old_min_expires_at = stream.producers.get_min_expires_at();
            (edit(stream), stream.producers.get_min_expires_at() < old_min_expires_at)
        });
        if must_schedule {
            database.producer_expiry_schedule.add_entry(&database.table[position]);
        }
        result
    }
}
