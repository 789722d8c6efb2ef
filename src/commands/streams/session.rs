//! One command's access to a consumer group on behalf of a consumer, shared by XREADGROUP, XCLAIM and XAUTOCLAIM.
//!
//! These commands depend on the clock, so their effects are propagated instead: a forced XCLAIM for each delivery, XACK
//! for each pending ID whose entry was deleted, XGROUP SETID if the group's last delivered ID changed, and XGROUP
//! CREATECONSUMER if no XCLAIM creates the consumer.

use super::propagation::propagate_group_position;
use super::{build_no_key_or_group_error, create_stream_event, get_stream_mut};
use crate::engine::{Context, Result};
use crate::protocol::Reply;
use crate::store::stream::{ConsumerGroup, Delivery, SharedName, Stream, StreamEntries, StreamId};
use crate::store::{Key, Millis};

/// The stream, group and consumer that one command operates on.
pub struct ConsumerSession<'a> {
    pub entries: &'a StreamEntries,
    pub group: &'a mut ConsumerGroup,
    pub consumer: SharedName,
    pub now: Millis,
    /// True if an entry was delivered to or claimed by the consumer. Re-reading its own pending entries does not count.
    is_active: bool,
    has_removed_pending: bool,
    /// The effects to propagate, or `None` if the change log is disabled.
    effects: Option<Vec<SessionEffect>>,
}

enum SessionEffect {
    Delivered { id: StreamId, delivered_at: Millis, delivery_count: i64 },
    PendingRemoved(StreamId),
}

impl ConsumerSession<'_> {
    /// Adds `id` to the consumer's pending entries and marks the consumer active.
    pub fn deliver_entry(&mut self, id: StreamId, delivered_at: Millis, delivery_count: i64) {
        self.is_active = true;
        self.redeliver_entry(id, delivered_at, delivery_count);
    }

    /// Records another delivery of an entry that the consumer already owns. As in Redis, this alone counts neither as
    /// consumer activity nor toward save points.
    pub fn redeliver_entry(&mut self, id: StreamId, delivered_at: Millis, delivery_count: i64) {
        self.group.set_pending(id, Some(Delivery { consumer: self.consumer.clone(), delivered_at }), delivery_count);
        self.record_effect(SessionEffect::Delivered { id, delivered_at, delivery_count });
    }

    /// Removes the pending `id`, whose entry was deleted.
    pub fn remove_pending(&mut self, id: StreamId) {
        if self.group.acknowledge_entry(id) {
            self.has_removed_pending = true;
            self.record_effect(SessionEffect::PendingRemoved(id));
        }
    }

    fn record_effect(&mut self, effect: SessionEffect) {
        if let Some(effects) = &mut self.effects {
            effects.push(effect);
        }
    }
}

/// Runs `operation` as the named consumer, creating the consumer if needed. Then records key events and propagates the
/// effects.
pub fn run_as_consumer<R>(
    cx: &mut Context,
    key: Key,
    [group_name, consumer_name]: [&[u8]; 2],
    reply: &mut Reply,
    operation: impl FnOnce(&mut ConsumerSession, &mut Reply) -> R,
) -> Result<R> {
    let (now, effects) = (cx.now(), cx.is_propagation_enabled().then(Vec::new));
    let mut writer = cx.lookup_write(key);
    let build_missing_group_error = || build_no_key_or_group_error(key.bytes, group_name);
    let Stream { entries, groups, .. } = get_stream_mut(&mut writer)?.ok_or_else(build_missing_group_error)?;
    let group = groups.get_mut(group_name).ok_or_else(build_missing_group_error)?;
    let initial_last_delivered_id = group.last_delivered_id;
    let (consumer, is_new) = group.get_or_create_consumer(consumer_name, now);
    consumer.seen_at = now;
    let consumer = consumer.name().clone();

    let mut session =
        ConsumerSession { entries, group, consumer, now, is_active: false, has_removed_pending: false, effects };
    let result = operation(&mut session, reply);

    let ConsumerSession { group, is_active, has_removed_pending, effects, .. } = session;
    if is_active {
        group.get_or_create_consumer(consumer_name, now).0.active_at = Some(now);
    }
    let (last_delivered_id, entries_read) = (group.last_delivered_id, group.entries_read);
    groups.update_index();
    let has_advanced = last_delivered_id != initial_last_delivered_id;
    if is_new {
        writer.signal_modified(create_stream_event("xgroup-createconsumer"));
    }
    let is_counted_change = is_active || has_removed_pending || has_advanced;
    // Seen times and redeliveries do not count as changes, but a job's copy is applied only if it is signalled.
    let is_signalled = is_counted_change || reply.is_streamed();
    if is_signalled {
        writer.signal_modified_without_event();
    }
    drop(writer);
    cx.engine.keyspace.change_count -= u64::from(is_signalled && !is_counted_change);

    let Some(effects) = effects else { return Ok(result) };
    let key_and_group = [key.bytes, group_name];
    if is_new && !is_active {
        cx.propagate_as(|command| command.args(["XGROUP", "CREATECONSUMER"]).args(key_and_group).arg(consumer_name));
    }
    for effect in effects {
        cx.propagate_as(|command| match effect {
            SessionEffect::Delivered { id, delivered_at, delivery_count } => {
                let command = command.arg("XCLAIM").args(key_and_group).arg(consumer_name).arg("0").arg(id);
                command.arg("TIME").arg(delivered_at).arg("RETRYCOUNT").arg(delivery_count).args(["FORCE", "JUSTID"])
            }
            SessionEffect::PendingRemoved(id) => command.arg("XACK").args(key_and_group).arg(id),
        });
    }
    if has_advanced {
        propagate_group_position(cx, key_and_group, last_delivered_id, entries_read);
    }
    Ok(result)
}
