//! Sorted set commands, and their shared lookup, store and reply helpers.

mod algebra;
mod bounds;
mod members;
mod moves;
mod pop;
mod ranges;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(super) use bounds::parse_f64_lenient;

use super::family::CommandFamily;
use crate::engine::{Command, Context, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::sorted_set::{self, RangeRemovalCleanup, ScoredMember, SortOrder, SortedSetRef};
use crate::store::{Entry, Event, Key, KeyWriter, ValueType};

pub const FAMILIES: &[CommandFamily] = &[
    define_family(members::COMMANDS),
    define_family(ranges::COMMANDS),
    define_family(pop::COMMANDS),
    define_family(moves::COMMANDS),
    define_family(algebra::COMMANDS),
];

const fn define_family(commands: &'static [Command]) -> CommandFamily {
    CommandFamily::new("sorted-set", commands)
}

pub(super) const READ_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RO access")];

pub(super) const fn create_zset_event(name: &'static str) -> Event {
    ValueType::SortedSet.create_event(name)
}

const END_KEYWORDS: [(&str, SortOrder); 2] = [("min", SortOrder::Ascending), ("max", SortOrder::Descending)];

/// Returns the event for removing the first members in `order`.
#[inline]
fn get_pop_event(order: SortOrder) -> Event {
    create_zset_event(if order == SortOrder::Ascending { "zpopmin" } else { "zpopmax" })
}

/// Looks up the sorted set at `key`. A missing key is treated as an empty set.
#[inline]
pub(super) fn read_sorted_set<'a>(cx: &'a mut Context, key: Key) -> Result<SortedSetRef<'a>> {
    Ok(cx.lookup_read(key, ValueType::SortedSet)?.map(SortedSetRef::from_entry).unwrap_or_default())
}

/// Removes the rank range returned by `select_ranks`. Returns the number of members removed, or `None` if the key does
/// not exist.
#[inline]
fn remove_ranks(
    mut writer: KeyWriter,
    event: Event,
    select_ranks: impl FnOnce(SortedSetRef) -> Range<usize>,
) -> Result<Option<usize>> {
    let Some(entry) = writer.get_mut(ValueType::SortedSet)? else { return Ok(None) };
    let ranks = select_ranks(SortedSetRef::from_entry(entry));
    let count = ranks.len();
    if count == SortedSetRef::from_entry(entry).len() {
        // Deleting the whole key lets a large set be freed lazily.
        writer.signal_modified(event);
        writer.delete_key();
    } else if count > 0 {
        match sorted_set::remove_range(entry, ranks) {
            RangeRemovalCleanup::None => {}
            RangeRemovalCleanup::Replaced(old_set) => writer.free_replaced_object(old_set),
            RangeRemovalCleanup::Deferred => writer.schedule_deferred_removals(),
        }
        writer.signal_modified(event);
    }
    Ok(Some(count))
}

/// The work of adding a member to a new sorted set, relative to reading one.
pub(super) const STORE_WORK: usize = 8;

/// Replaces the value of `key` with `result` and replies with its size. An empty result deletes the key.
pub(super) fn store_result(cx: &mut Context, key: Key, result: Entry, event: Event, reply: &mut Reply) {
    reply.write_count(SortedSetRef::from_entry(&result).len());
    cx.lookup_write(key).store_result(result, event);
}

/// The reply format for a list of members.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReplyLayout {
    /// Members without scores.
    Members,
    /// Alternating members and scores.
    Flat,
    /// One two-element array per member and score.
    Pairs,
}

impl ReplyLayout {
    /// Returns the layout for `with_scores` in the client's protocol version.
    #[inline]
    fn select_for_protocol(with_scores: bool, reply: &Reply) -> Self {
        match (with_scores, reply.is_resp3()) {
            (false, _) => Self::Members,
            (true, false) => Self::Flat,
            (true, true) => Self::Pairs,
        }
    }

    #[inline]
    fn write_members<'a>(self, members: impl ExactSizeIterator<Item = ScoredMember<'a>>, reply: &mut Reply) {
        reply.write_array_len(members.len() * if self == Self::Flat { 2 } else { 1 });
        reply.write_elements(members, |reply, (member, score)| {
            if self == Self::Pairs {
                reply.write_array_len(2);
            }
            reply.write_bulk(member);
            if self != Self::Members {
                reply.write_double(score);
            }
        });
    }
}
