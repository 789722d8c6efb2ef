//! Delivers the entries of one stream to a consumer, for XREADGROUP.

use super::quota::ReadQuota;
use super::session::ConsumerSession;
use super::{write_entry, write_id_and_fields};
use crate::protocol::Reply;
use crate::store::Millis;
use crate::store::stream::{StreamEntry, StreamId};

/// Writes the elements of one stream's array in the reply, and updates the group.
pub struct GroupDelivery<'a, 's> {
    pub session: &'a mut ConsumerSession<'s>,
    pub quota: &'a mut ReadQuota,
    pub reply: &'a mut Reply,
    pub max_count: usize,
    /// The number of elements written.
    pub count: usize,
    /// True if there was an idle or a new entry to deliver, even if MAXSIZE excluded it.
    pub has_entries: bool,
}

/// Writes `entry` in the format of the CLAIM option.
fn write_claimed_entry(reply: &mut Reply, entry: StreamEntry, [idle_ms, delivery_count]: [i64; 2]) {
    reply.write_array_len(4);
    write_id_and_fields(reply, entry);
    reply.write_integer(idle_ms);
    reply.write_integer(delivery_count);
}

impl GroupDelivery<'_, '_> {
    /// Delivers the consumer's own pending entries after `after_id` again.
    pub fn read_history(&mut self, after_id: StreamId) {
        let Self { session, quota, reply, .. } = self;
        let pending_ids = session.group.consumers()[&session.consumer].pending_ids().iter_from(after_id);
        let pending_ids = pending_ids.map(|(&id, ())| id).filter(|&id| id != after_id).take(self.max_count);
        let pending_entries = Vec::from_iter(pending_ids.map(|id| (id, session.entries.get(id))).take_while(
            |&(id, entry)| match entry {
                Some(entry) => quota.try_add_entry(entry),
                None => quota.try_add_deleted_entry(id),
            },
        ));
        for &(id, entry) in &pending_entries {
            if let Some(entry) = entry {
                write_entry(reply, entry);
                let delivery_count = session.group.pending_entries()[&id].delivery_count.saturating_add(1);
                session.redeliver_entry(id, session.now, delivery_count);
            } else {
                reply.write_array_len(2);
                reply.write_bulk(id);
                reply.write_null_array();
            }
        }
        self.count += pending_entries.len();
    }

    /// Delivers the group's pending entries that have been idle for at least `min_idle_ms`.
    pub fn claim_idle_entries(&mut self, min_idle_ms: Millis) {
        let (entries, now) = (self.session.entries, self.session.now);
        let idle_entries =
            self.session.group.iter_claim_queue().take_while(|(_, it)| it.is_claimable(now, min_idle_ms));
        let candidates = idle_entries.filter_map(|(id, pending_entry)| {
            Some((entries.get(id)?, [(now - pending_entry.delivered_at()).max(0), pending_entry.delivery_count]))
        });
        let claimed_entries = Vec::from_iter(candidates.take(self.max_count).take_while(|&(entry, integers)| {
            self.has_entries = true;
            self.quota.try_add_claimed_entry(entry, integers)
        }));
        for &(entry, integers @ [_, delivery_count]) in &claimed_entries {
            write_claimed_entry(self.reply, entry, integers);
            self.session.deliver_entry(entry.id, now, delivery_count.saturating_add(1));
        }
        self.count += claimed_entries.len();
    }

    /// Delivers the entries that the group has not read. With `has_claim_format`, they have an idle time and a delivery
    /// count of zero.
    #[inline]
    pub fn read_new_entries(&mut self, no_ack: bool, has_claim_format: bool) {
        let Self { session, quota, reply, .. } = self;
        let entries = session.entries;
        for entry in entries.iter_after(session.group.last_delivered_id).take(self.max_count - self.count) {
            self.has_entries = true;
            match has_claim_format {
                true if quota.try_add_claimed_entry(entry, [0, 0]) => write_claimed_entry(reply, entry, [0, 0]),
                false if quota.try_add_entry(entry) => write_entry(reply, entry),
                _ => break,
            }
            session.group.advance_last_delivered(entries, entry.id);
            if !no_ack {
                session.deliver_entry(entry.id, session.now, 1);
            }
            self.count += 1;
        }
    }
}
